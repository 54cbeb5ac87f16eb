"""The reliability table and diagram of the confidence scores."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from torchmetrics_pad.reporting.formatters.numbers import (
    format_count,
    format_counts,
    format_number,
    format_rows,
)
from torchmetrics_pad.reporting.plotting import style
from torchmetrics_pad.reporting.snapshot import ReportSection, Snapshot, Summary
from torchmetrics_pad.reporting.tables import ReportBuilder, Table
from torchmetrics_pad.stats.types import Array

_MAX_ANNOTATED_BINS = 15


class ReliabilitySection(ReportSection):
    """Compares the mean confidence of each bin with its hit rate."""

    def __init__(self, build_bin_totals: Callable[..., Sequence[Any]]) -> None:
        """`build_bin_totals` takes the parameters of the score and returns its `BinTotals`."""
        self._build_bin_totals = build_bin_totals

    @np.errstate(all="ignore")
    def compute_bins(self, snapshot: Snapshot, output: int | None = None) -> dict[str, Array]:
        """Return the columns of the reliability table for `output`, or pooled over all outputs."""
        key = snapshot.find_key("reliability") or ""
        parameters = snapshot.parameters[key]
        totals = map(snapshot.read_statistic, self._build_bin_totals(**parameters)[1:])
        counts, confidence, hits, squared_error = (
            total.sum(-1) if output is None else total[:, output] for total in totals
        )
        if snapshot.input_errors[key]:
            counts = counts * np.nan
        if snapshot.is_nonfinite[key][slice(None) if output is None else output].any():
            hits = hits * np.nan
        edges = np.arange(len(counts) + 1) / len(counts)
        outputs_per_confidence = 1 if parameters["per_output"] else len(snapshot.names)
        return {
            "lower": edges[:-1],
            "upper": edges[1:],
            "count": counts,
            "confidence": confidence / counts,
            "accuracy": hits / counts,
            "mean_squared_error": squared_error / counts / outputs_per_confidence,
        }

    def update_summary(self, snapshot: Snapshot, summary: Summary) -> None:
        bins = {name: column.tolist() for name, column in self.compute_bins(snapshot).items()}
        summary["bins"] = [
            dict(zip(bins, row, strict=True)) for row in zip(*bins.values(), strict=True)
        ]

    def update_report(self, snapshot: Snapshot, summary: Summary, builder: ReportBuilder) -> None:
        mean_keys = ("confidence", "accuracy", "mean_squared_error")
        bins = [row for row in summary["bins"] if row["count"] != 0]
        counts = format_counts([row["count"] for row in bins])
        means = format_rows([row[key] for key in mean_keys] for row in bins)
        rows = [
            [f"{row['lower']:.3g} – {row['upper']:.3g}", count, *cells]
            for row, count, cells in zip(bins, counts, means, strict=True)
        ]
        if rows:
            note = (
                "Confidence can be trusted where the hit rate matches it. Empty bins are left out."
            )
            headers = ["Bin", "Count", "Confidence", "Hit rate", "MSE"]
            builder.tables.append(Table("Calibration", headers, rows, note))

    def create_figures(self, snapshot: Snapshot) -> dict[str, Figure]:
        bins, figure = self.compute_bins(snapshot), style.create_figure(4.8, 5.8)
        curve_ax, count_ax = figure.subplots(2, sharex=True, height_ratios=(3.2, 1))
        is_nonempty, diagonal = bins["count"] > 0, style.plot_diagonal(curve_ax)
        (curve,) = curve_ax.plot(
            bins["confidence"][is_nonempty], bins["accuracy"][is_nonempty], "o-", color=style.BLUE
        )
        style.add_legend(curve_ax, [curve, diagonal], ["Model", "Perfectly calibrated"], loc="best")
        ece_key = snapshot.find_visible_key("ece")
        details = [f"ECE = {format_number(snapshot.get_value(ece_key))}"] if ece_key else []
        details += ["bins pool all outputs"] if ece_key in snapshot.columns.per_output else []
        title = f"Reliability ({'; '.join(details)})" if details else "Reliability"
        curve_ax.set(title=title, ylabel="Hit rate")

        widths = bins["upper"] - bins["lower"]
        bars = count_ax.bar(
            bins["lower"], bins["count"], widths, align="edge", color=style.BLUE, ec="white"
        )
        if len(widths) <= _MAX_ANNOTATED_BINS:
            labels = [format_count(count) if count else "" for count in bins["count"]]
            count_ax.bar_label(bars, labels, fontsize="x-small", padding=1)
        count_ax.set(xlabel="Mean confidence", ylabel="Count")
        count_ax.margins(y=0.2)
        style.style_axes(count_ax, "y")
        return {"reliability": figure}
