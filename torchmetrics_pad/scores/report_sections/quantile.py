"""The calibration table and figure of the quantile scores."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from torchmetrics_pad.ir.expr import Expr
from torchmetrics_pad.ir.ops import split_defined_mask
from torchmetrics_pad.reporting.formatters.numbers import format_number
from torchmetrics_pad.reporting.plotting import style
from torchmetrics_pad.reporting.snapshot import ReportSection, Snapshot, Summary
from torchmetrics_pad.reporting.tables import ReportBuilder, Table
from torchmetrics_pad.stats.types import Array


class QuantileSection(ReportSection):
    """Reports the fraction of targets at or below each predicted quantile."""

    def __init__(self, build_fractions: Callable[..., Sequence[Expr]]) -> None:
        self._build_fractions = build_fractions

    def update_summary(self, snapshot: Snapshot, summary: Summary) -> None:
        levels, fractions = self._compute_fractions(snapshot)
        summary["quantiles"] = [
            {"quantile": level, "shares": dict(zip(snapshot.names, row, strict=True))}
            for level, row in zip(levels.tolist(), fractions.tolist(), strict=True)
        ]

    def get_notes(self, snapshot: Snapshot) -> Iterator[str]:
        if (np.diff(self._compute_fractions(snapshot)[1], axis=0) < 0).any():
            yield "Predicted quantiles cross. Are they in the order of `quantiles`?"

    def update_report(self, snapshot: Snapshot, summary: Summary, builder: ReportBuilder) -> None:
        entries = summary["quantiles"]
        rows = [
            [name, *(format_number(entry["shares"][name]) for entry in entries)]
            for name in snapshot.names
        ]
        headers = ["Output", *(f"q = {entry['quantile']:g}" for entry in entries)]
        note = "Each share should be close to its q."
        builder.tables.append(Table("Targets at or under each quantile", headers, rows, note))

    def create_figures(self, snapshot: Snapshot) -> dict[str, Figure]:
        levels, fractions = self._compute_fractions(snapshot)
        figure, ax = style.plot_calibration_curves(levels, fractions, snapshot.names, marker="o")
        ece = format_number(snapshot.get_value(snapshot.find_key("quantile_ece") or ""))
        ax.set(
            title=f"Quantiles (quantile ECE = {ece})",
            xlabel="Quantile",
            ylabel="Share of targets at or under it",
        )
        return {"quantiles": figure}

    def _compute_fractions(self, snapshot: Snapshot) -> tuple[Array, Array]:
        """Return the levels in ascending order, and the fractions with shape (levels, outputs)."""
        key = snapshot.find_key("quantile_ece") or ""
        levels = np.array(snapshot.parameters[key]["quantiles"])
        graphs = self._build_fractions(**snapshot.parameters[key])
        fractions = np.array(
            [snapshot.read_statistic(split_defined_mask(graph)[0]) for graph in graphs]
        )
        order = np.argsort(levels)
        return levels[order], np.where(
            np.isfinite(snapshot.get_output_values(key)), fractions[order], np.nan
        )
