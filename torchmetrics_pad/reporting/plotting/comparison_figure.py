"""Draws the figure of `Results.figure()`: each model's mean over its runs, with error bars."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchmetrics_pad.reporting.comparison import Comparison, ModelStatistics
from torchmetrics_pad.reporting.dataframe import OVERALL
from torchmetrics_pad.reporting.plotting import style
from torchmetrics_pad.stats.types import Array


class _Panel(NamedTuple):
    """A title, and the means, lower bounds and upper bounds, shaped (models, 3, positions)."""

    title: str
    estimates: Array


def plot_comparison(comparison: Comparison) -> Figure:
    """Plot the models against the groups, or against the outputs: as rows, or as curves if many."""
    labels, outputs = comparison.list_model_labels(), comparison.displayed_outputs
    curve_outputs = [output for output in outputs if output != OVERALL]
    has_curves = not comparison.is_per_group and len(curve_outputs) >= style.MIN_CURVE_OUTPUTS
    if comparison.is_per_group:
        names, panels = list(map(str, comparison.statistics)), _build_group_panels(comparison)
    else:
        names = curve_outputs if has_curves else outputs
        panels = _build_output_panels(comparison, names)
    has_row_per_model = len(names) == 1 and not comparison.is_per_group
    if has_curves:
        figure, axes = style.create_panels(len(panels), 3.2, 2.6, 0.2)
    else:
        names = labels if has_row_per_model else names
        row_height = 0.25 if has_row_per_model else 0.12 + 0.1 * len(labels)
        height = style.get_rows_height(len(names), row_height)
        figure, axes = style.create_panels(len(panels), 2.5, height, style.get_label_width(names))
    for ax, panel in zip(axes, panels, strict=True):
        if has_curves:
            handles = _plot_curves(ax, panel.estimates, names)
        else:
            handles = _plot_rows(ax, panel.estimates, names, has_row_per_model)
        style.set_title(ax, panel.title)
    if not has_row_per_model:
        style.add_bottom_legend(figure, handles, labels)
    error_bars = (
        "± their standard deviation"
        if comparison.resampling is None
        else f"with {comparison.resampling.level * 100:g}% intervals"
    )
    figure.suptitle(f"Means over runs, {error_bars}", fontsize="medium")
    return figure


def _stack_estimates(models: dict[str, ModelStatistics]) -> Array:
    """Return the means and the ends of their error bars, shaped (models, 3, values)."""
    return np.array(
        [
            (model.mean, *(model.bounds or (model.mean - model.std, model.mean + model.std)))
            for model in models.values()
        ]
    )


def _format_title(comparison: Comparison, output: str, key: str) -> str:
    heading = style.format_heading(comparison.first_snapshot, key)
    return heading if output == OVERALL else f"{style.truncate_label(output)}: {heading}"


def _build_group_panels(comparison: Comparison) -> list[_Panel]:
    """Return one panel per output and score, with one position per group."""
    estimates = np.stack(list(map(_stack_estimates, comparison.statistics.values())), -1)
    return [
        _Panel(_format_title(comparison, output, key), estimates[:, :, index])
        for index, (output, key) in enumerate(comparison.value_ids)
        if output in comparison.displayed_outputs
    ]


def _build_output_panels(comparison: Comparison, outputs: list[str]) -> list[_Panel]:
    """Return one panel per score that has a value for `outputs`, with one position per output."""
    estimates, panels = _stack_estimates(comparison.statistics[None]), []
    indices = {value_id: index for index, value_id in enumerate(comparison.value_ids)}
    for key in comparison.keys:
        columns = np.array([indices.get((output, key), -1) for output in outputs])
        if (columns >= 0).any():
            title = _format_title(comparison, outputs[0] if len(outputs) == 1 else OVERALL, key)
            panels.append(_Panel(title, np.where(columns >= 0, estimates[..., columns], np.nan)))
    return panels


def _get_marker(index: int) -> str:
    return style.MARKERS[(index + index // len(style.COLORS)) % len(style.MARKERS)]


def _plot_rows(ax: Axes, estimates: Array, names: list[str], has_row_per_model: bool) -> list[Any]:
    """Plot a marker with an error bar for each model and position, and return legend handles."""
    handles: list[Any] = []
    for index, (mean, low, high) in enumerate(estimates):
        offset = index if has_row_per_model else style.get_series_offset(index, len(estimates))
        y, color = np.arange(len(mean)) + offset, style.COLORS[index % len(style.COLORS)]
        ax.hlines(y, low, high, color, linewidth=1.2)
        handles += ax.plot(mean, y, _get_marker(index), color=color, markersize=4.5)
    style.set_row_labels(ax, names if style.is_first_column(ax) else [""] * len(names))
    ax.locator_params(axis="x", nbins=4)
    style.style_axes(ax, "x")
    return handles


def _plot_curves(ax: Axes, estimates: Array, names: list[str]) -> list[Any]:
    """Plot a curve with an error band for each model, and return the legend handles."""
    handles: list[Any] = []
    for index, (mean, low, high) in enumerate(estimates):
        series_style = style.get_series_style(index)
        # Without a marker, a value between two missing ones would be invisible.
        marker = "" if np.isfinite(mean).all() else _get_marker(index)
        handles += ax.plot(mean, linewidth=1.4, marker=marker, markersize=4, **series_style)
        ax.fill_between(range(len(mean)), low, high, color=series_style["color"], alpha=0.2, lw=0)
    style.set_curve_labels(ax, names)
    ax.set_xlabel("Output")
    style.style_axes(ax)
    return handles
