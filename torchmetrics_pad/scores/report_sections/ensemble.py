"""The rank histogram of an ensemble."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from torchmetrics_pad.ir.expr import Expr
from torchmetrics_pad.reporting.plotting import style
from torchmetrics_pad.reporting.snapshot import ReportSection, Snapshot, Summary
from torchmetrics_pad.stats.types import Array

_MAX_PANEL_COUNT = 12  # More outputs are pooled into one panel.


class RankHistogramSection(ReportSection):
    """Reports how often the target has each rank among the members."""

    def __init__(self, rank_counts: Expr) -> None:
        self._rank_counts = rank_counts

    def update_summary(self, snapshot: Snapshot, summary: Summary) -> None:
        if (counts := self._read_counts(snapshot)) is not None:
            fractions = _normalize_counts(counts).T.tolist()
            summary["rank_histogram"] = dict(zip(snapshot.names, fractions, strict=True))

    def get_notes(self, snapshot: Snapshot) -> Iterator[str]:
        if _get_valid_mask(snapshot).any() and self._read_counts(snapshot) is None:
            yield "The number of members differs between batches, so there is no rank histogram."

    def create_figures(self, snapshot: Snapshot) -> dict[str, Figure]:
        if (counts := self._read_counts(snapshot)) is None:
            return {}
        names, rank_count = list(snapshot.names), len(counts)
        if len(names) > _MAX_PANEL_COUNT:
            names = [f"{_get_valid_mask(snapshot).sum()} outputs, pooled"]
            counts = counts.sum(1, keepdims=True)
        figure, axes = style.create_panels(len(names), 2.8, 2.7, 0.6)
        fractions = _normalize_counts(counts)
        top = 1.08 * max(np.nanmax(fractions), 1.5 / rank_count)
        for ax, name, heights in zip(axes, names, fractions.T, strict=True):
            ax.bar(range(rank_count), heights, 0.85 if rank_count <= 32 else 1, color=style.BLUE)
            line = ax.axhline(1 / rank_count, color="black", linewidth=1, linestyle="--")
            ax.set(ylim=(0, top), xlabel="Members below the target")
            ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
            ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=None))
            ax.set_xlim(-0.5 - rank_count / 40, rank_count - 0.5 + rank_count / 40)
            style.set_title(ax, style.truncate_label(name))
            style.style_axes(ax, "y")
            if style.is_first_column(ax):
                ax.set_ylabel("Fraction of targets")
        figure.suptitle(f"Rank histogram of {rank_count - 1} members")
        style.add_legend(figure, [line], ["Perfectly calibrated"], loc="outside lower center")
        return {"ranks": figure}

    def _read_counts(self, snapshot: Snapshot) -> Array | None:
        """Return the counts, shaped (ranks, outputs), or None without a common number of members.

        The counts of an output with an invalid input are 0.
        """
        is_valid = _get_valid_mask(snapshot)
        member_counts = np.unique(
            snapshot.get_output_values(snapshot.find_key("member_count") or "")[is_valid]
        )
        if len(member_counts) != 1 or np.isnan(member_counts[0]):
            return None
        counts = snapshot.read_statistic(self._rank_counts)[: int(member_counts[0]) + 1]
        return np.where(is_valid, counts.clip(0), 0)  # Rounding can leave an empty bin below 0.


def _get_valid_mask(snapshot: Snapshot) -> Array:
    return np.isfinite(snapshot.get_output_values(snapshot.find_key("rank_histogram") or ""))


def _normalize_counts(counts: Array) -> Array:
    totals = counts.sum(0)
    return counts / np.where(totals > 0, totals, np.nan)
