"""The report tables, notes and figures of the NILM scores."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from torchmetrics_pad.reporting.formatters.numbers import format_count, format_names, format_rows
from torchmetrics_pad.reporting.plotting import style
from torchmetrics_pad.reporting.snapshot import ReportSection, Snapshot, Summary
from torchmetrics_pad.reporting.tables import ReportBuilder, Table
from torchmetrics_pad.stats.types import Array

_BASELINE_KEYS = ("accuracy", "mae", "rmse")
_COUNT_LABELS = {
    "tp": "On, found\n(TP)",
    "fn": "On, missed\n(FN)",
    "fp": "Off, called on\n(FP)",
    "tn": "Off, called off\n(TN)",
}


class ZeroBaselineSection(ReportSection):
    """Reports the scores of a model that always predicts zero."""

    def update_summary(self, snapshot: Snapshot, summary: Summary) -> None:
        values = _stack_scores(snapshot, *(f"zero_{key}" for key in _BASELINE_KEYS))
        summary["always_zero"] = {
            name: dict(zip(_BASELINE_KEYS, row, strict=True))
            for name, row in zip(snapshot.names, values.T.tolist(), strict=True)
        }

    def update_report(self, snapshot: Snapshot, summary: Summary, builder: ReportBuilder) -> None:
        baselines = summary["always_zero"]
        cells = format_rows(scores.values() for scores in baselines.values())
        rows = [[name, *row] for name, row in zip(baselines, cells, strict=True)]
        headers = ["Output", "Accuracy", "MAE", "RMSE"]
        note = "This takes no skill. It also scores F1 0, SAE 1, NDE 1, NEP 1 and TECA 0.5."
        builder.tables.append(Table("Always predicting zero", headers, rows, note))


class NegativePowerSection(ReportSection):
    """Notes the appliances that have a negative prediction or target."""

    def get_notes(self, snapshot: Snapshot) -> Iterator[str]:
        (counts,) = _stack_scores(snapshot, "negative_power")
        if names := [name for name, count in zip(snapshot.names, counts, strict=True) if count > 0]:
            yield (
                f"There is negative power for {format_names(names)}, so shares of energy such as "
                "the match rate can leave their range. `clamp=(0, None)` removes it from "
                "predictions."
            )


class EnergySection(ReportSection):
    """Plots the true and the predicted energy of each appliance."""

    def create_figures(self, snapshot: Snapshot) -> dict[str, Figure]:
        names = snapshot.names
        energies = _stack_scores(snapshot, "energy_true_wh", "energy_pred_wh")
        if len(energies) < 2:
            return {}
        figure = style.create_figure(
            5.5 + style.get_label_width(names), 0.5 + style.get_rows_height(len(names), 0.36)
        )
        ax = figure.add_subplot()
        unit, divisor = ("kWh", 1000) if (energies[0] >= 10_000).any() else ("Wh", 1)
        bars = []
        for values, offset, color in zip(
            energies / divisor, (-0.2, 0.2), (style.BLUE, style.ORANGE), strict=True
        ):
            lengths = np.nan_to_num(values, posinf=0, neginf=0)
            bars.append(ax.barh(np.arange(len(names)) + offset, lengths, 0.38, color=color))
            if len(names) <= style.MAX_LABELS:
                labels = [
                    format(value, ",.0f" if abs(value) >= 1000 else "#.4g") for value in values
                ]
                ax.bar_label(bars[-1], labels, fontsize="small", padding=3)
        style.set_row_labels(ax, names)
        style.style_axes(ax, "x")
        style.add_legend(ax, bars, ["True", "Predicted"], loc="upper left", bbox_to_anchor=(1, 1))
        ax.margins(x=0.15)
        ax.set(title=_format_title("Energy per appliance", snapshot), xlabel=f"Energy ({unit})")
        return {"energy": figure}


class ConfusionCountsSection(ReportSection):
    """Plots the four confusion counts of each appliance."""

    def create_figures(self, snapshot: Snapshot) -> dict[str, Figure]:
        names, counts = snapshot.names, _stack_scores(snapshot, *_COUNT_LABELS).T
        if counts.shape[-1] < 4:
            return {}
        # True negatives would dominate the color scale of an appliance that is rarely on.
        fractions = counts / counts[:, :3].sum(-1, keepdims=True)
        fractions[:, 3] = np.nan
        figure = style.create_figure(
            6.4 + style.get_label_width(names), 0.7 + style.get_rows_height(len(names), 0.3)
        )
        ax = figure.add_subplot(facecolor="#F2F2F2")
        image = ax.imshow(
            fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest"
        )
        if len(names) <= style.MAX_LABELS:
            for (row, column), count in np.ndenumerate(counts):
                color = "white" if fractions[row, column] > 0.6 else "black"
                ax.text(column, row, format_count(count), ha="center", va="center", color=color)
        ax.axvline(2.5, color="white", linewidth=4)
        ax.set_xticks(range(4), list(_COUNT_LABELS.values()))
        style.set_row_labels(ax, names)
        ax.set_title(_format_title("On/off counts per appliance", snapshot))
        percent, aspect = StrMethodFormatter("{x:.0%}"), 10 + len(names) // 2
        figure.colorbar(image, label="Share of\nTP + FN + FP", format=percent, aspect=aspect)
        return {"confusion": figure}


def _stack_scores(snapshot: Snapshot, *score_names: str) -> Array:
    """Return one row of per-output values for each of `score_names` that the metric has."""
    return np.array(
        [
            snapshot.get_output_values(key)
            for name in score_names
            if (key := snapshot.find_key(name))
        ]
    )


def _format_title(title: str, snapshot: Snapshot) -> str:
    return title if snapshot.groups is None else f"{title}, mean over groups"


ZERO_BASELINE_SECTION, NEGATIVE_POWER_SECTION = ZeroBaselineSection(), NegativePowerSection()
ENERGY_SECTION, CONFUSION_COUNTS_SECTION = EnergySection(), ConfusionCountsSection()
