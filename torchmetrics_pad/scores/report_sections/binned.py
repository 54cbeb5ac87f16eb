"""The confusion matrix figure of the binned scores."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from torchmetrics_pad.ir.expr import Expr
from torchmetrics_pad.reporting.formatters.numbers import format_count
from torchmetrics_pad.reporting.plotting import style
from torchmetrics_pad.reporting.snapshot import ReportSection, Snapshot

_MAX_ANNOTATED_CLASSES = 9
_MAX_TICK_LABELS = 12


class ConfusionMatrixSection(ReportSection):
    """Plots the predicted class against the true class, with one panel per output."""

    def __init__(self, build_counts: Callable[..., Expr]) -> None:
        self._build_counts = build_counts

    def create_figures(self, snapshot: Snapshot) -> dict[str, Figure]:
        key = next(key for key, score in snapshot.scores.items() if score.report_section is self)
        edges, names = snapshot.parameters[key]["edges"], snapshot.names
        left_closed = snapshot.parameters[key]["left_closed"] or ()
        # The axes of `counts` are the true class, the predicted class and the output.
        counts = snapshot.read_statistic(self._build_counts(edges, left_closed))
        if len(names) > style.MAX_PANELS_PER_ROW:
            counts, names = counts.sum(-1, keepdims=True), ("All outputs",)
        labels = [
            f"{'<' if edges[0] in left_closed else '≤'} {edges[0]:g}",
            *(f"{low:g} to {high:g}" for low, high in pairwise(edges)),
            f"{'≥' if edges[-1] in left_closed else '>'} {edges[-1]:g}",
        ]
        step = math.ceil(len(labels) / _MAX_TICK_LABELS)
        ticks = range(0, len(labels), step)
        figure, axes = style.create_panels(len(names), 3.5, 3.6, 1.4)
        for ax, name, matrix in zip(axes, names, counts.T, strict=True):
            fractions = matrix / matrix.sum(0)
            image = ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1, origin="lower")
            if len(matrix) <= _MAX_ANNOTATED_CLASSES:
                for (row, column), count in np.ndenumerate(matrix):
                    color = "white" if fractions[row, column] > 0.6 else "black"
                    text = format_count(count) if count else ""
                    ax.text(
                        column, row, text, ha="center", va="center", color=color, fontsize="x-small"
                    )
            ax.set_xticks(ticks, labels[::step], rotation=45, ha="right", fontsize="small")
            ax.set_yticks(ticks, labels[::step], fontsize="small")
            ax.set(xlabel="True", ylabel="Predicted")
            style.set_title(ax, name)
        percent = StrMethodFormatter("{x:.0%}")
        figure.colorbar(image, ax=axes, label="Share of the true class", format=percent, shrink=0.7)
        return {"classes": figure}
