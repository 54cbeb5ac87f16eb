"""Draws the figures of `metric.figures()`: per-output scores, scatter plots and time series."""

import math
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchmetrics_pad.reporting.plotting import style
from torchmetrics_pad.reporting.plotting.group_figure import plot_groups
from torchmetrics_pad.reporting.plotting.series import collect_series, draw_series
from torchmetrics_pad.reporting.snapshot import Snapshot
from torchmetrics_pad.stats.types import Array

_MAX_SAMPLE_PANELS = 8
_MAX_SCATTER_POINTS = 2000


@np.errstate(all="ignore")
def create_figures(snapshot: Snapshot) -> dict[str, Figure]:
    """Return all figures that apply to the metric, by name."""
    figures, output_count = {}, len(snapshot.names)
    if keys := snapshot.list_keys("everywhere", by_output=True):
        plot_scores = _plot_score_dots if output_count <= style.MAX_LABELS else _plot_score_curves
        figures["scores"] = plot_scores(snapshot, keys)
        if style.MIN_CURVE_OUTPUTS <= output_count <= style.MAX_LABELS:
            figures["curve"] = _plot_score_curves(snapshot, keys)
    for section in snapshot.report_sections:
        figures |= section.create_figures(snapshot)
    if snapshot.groups is not None and snapshot.list_keys("everywhere"):
        figures["groups"] = plot_groups(snapshot, snapshot.groups)
    if snapshot.points is not None:
        preds, target, positions = snapshot.points
        figures["predicted"] = _plot_predicted_against_true(snapshot, preds, target)
        if positions is not None:
            figures["series"] = _plot_series(snapshot)
    return figures


def _format_scores_title(snapshot: Snapshot) -> str:
    level = snapshot.resampling and snapshot.resampling.level
    return "Scores per output" + (f", with {level * 100:g}% intervals" if level else "")


def _plot_score_dots(snapshot: Snapshot, keys: list[str]) -> Figure:
    """Plot one panel per score, with one row per output."""
    names = snapshot.names
    height = style.get_rows_height(len(names), 0.22 if len(names) < 20 else 0.16)
    figure, axes = style.create_panels(len(keys), 2.1, height, style.get_label_width(names))
    for ax, key in zip(axes, keys, strict=True):
        intervals = [snapshot.get_interval(key, output) for output in range(len(names))]
        style.plot_dots(ax, snapshot.get_output_values(key).tolist(), intervals)
        style.set_row_labels(ax, names if style.is_first_column(ax) else [""] * len(names))
        _add_reference_line(ax, snapshot, key)
        style.set_title(ax, style.format_heading(snapshot, key))
    figure.suptitle(_format_scores_title(snapshot))
    return figure


def _add_reference_line(ax: Axes, snapshot: Snapshot, key: str) -> None:
    """Include zero or the ideal value in the x axis, so that small differences look small."""
    metadata, ideal = snapshot.scores[key], snapshot.get_ideal_value(key)
    if ideal is not None or any(map(math.isfinite, metadata.bounds)):
        ax.axvline(ideal or 0, color=style.GRAY, linewidth=0.8, linestyle="--" if ideal else "-")
    if metadata.higher_is_better and metadata.bounds[1] == 1 and key not in snapshot.summed_keys:
        ax.set_xlim(right=1)


def _plot_score_curves(snapshot: Snapshot, keys: list[str]) -> Figure:
    """Plot each score against the output index, for many ordered outputs such as horizons."""
    names, low, high = snapshot.names, snapshot.values.low, snapshot.values.high
    figure, axes = style.create_panels(len(keys), 2.9, 2.3, 0.2)
    marker = "." if len(names) < 50 else ""
    for ax, key in zip(axes, keys, strict=True):
        ax.plot(snapshot.get_output_values(key), color=style.BLUE, linewidth=1.3, marker=marker)
        if low is not None and high is not None:
            columns = snapshot.columns.get_slice(key)
            ax.fill_between(
                range(len(names)), low[columns], high[columns], color=style.BLUE, alpha=0.2, lw=0
            )
        if ideal := snapshot.get_ideal_value(key):
            ax.axhline(ideal, color=style.GRAY, linewidth=0.8, linestyle="--")
        style.set_curve_labels(ax, names)
        ax.set_xlabel("Output")
        style.set_title(ax, style.format_heading(snapshot, key))
        style.style_axes(ax)
    figure.suptitle(_format_scores_title(snapshot))
    return figure


def _select_plotted_outputs(snapshot: Snapshot) -> tuple[tuple[str, ...], str]:
    """Return the names of the outputs that get a panel, and a title suffix if any are omitted."""
    names = snapshot.names[:_MAX_SAMPLE_PANELS]
    return names, "" if names == snapshot.names else f" (the first {len(names)} outputs)"


def _plot_predicted_against_true(snapshot: Snapshot, preds: Array, target: Array) -> Figure:
    names, title_suffix = _select_plotted_outputs(snapshot)
    figure, axes = style.create_panels(len(names), 3.0, 3.1, 0.2)
    for output, (ax, name) in enumerate(zip(axes, names, strict=True)):
        is_finite = np.isfinite(preds[:, output] + target[:, output])
        x, y = target[is_finite, output], preds[is_finite, output]
        low, high = (min(x.min(), y.min()), max(x.max(), y.max())) if len(x) else (0, 1)
        margin = 0.04 * (high - low) or 0.5
        limits = (low - margin, high + margin)
        if len(x) <= _MAX_SCATTER_POINTS:
            ax.plot(x, y, ".", color=style.BLUE, alpha=0.45, markersize=4, markeredgewidth=0)
        else:
            ax.hexbin(
                x, y, gridsize=40, extent=limits * 2, bins="log", mincnt=1, cmap="viridis_r", lw=0
            )
        ax.axline((low, low), slope=1, color=style.GRAY, linewidth=0.9, linestyle=(0, (5, 4)))
        ax.set(xlim=limits, ylim=limits, aspect="equal", xlabel="True", ylabel="Predicted")
        style.set_title(ax, name)
        style.style_axes(ax)
    density_note = "; darker is denser" if len(preds) > _MAX_SCATTER_POINTS else ""
    figure.suptitle(f"Predicted against true{title_suffix}{density_note}")
    return figure


def _plot_series(snapshot: Snapshot) -> Figure:
    names, title_suffix = _select_plotted_outputs(snapshot)
    figure = draw_series(replace(collect_series({"Predicted": snapshot}), names=names))
    if title_suffix:
        figure.suptitle(f"Over time{title_suffix}", x=0.01, ha="left")
    return figure
