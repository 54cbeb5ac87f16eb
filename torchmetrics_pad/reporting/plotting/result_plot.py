"""Implements TorchMetrics' `plot(val, ax)`: one result as dots, or a list of results as lines."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchmetrics_pad.reporting.plotting import style
from torchmetrics_pad.reporting.snapshot import ScoreMetadata
from torchmetrics_pad.stats.types import Array

_MAX_LEGEND_ROWS = 16
_UNIT_LABELS = {
    "": "No unit",
    "target": "In the target's units",
    "target²": "In the target's units, squared",
    "°": "Degrees",
}

# Each array has one row per step, which holds `(value,)` or `(value, low, high)`.
type SeriesByLabel = dict[str, Array]


def plot_results(
    scores: Mapping[str, ScoreMetadata], names: Sequence[str] | None, val: Any, ax: Axes | None
) -> tuple[Figure, Axes]:
    """Plot `val` with one panel per unit, and return the figure and its first panel.

    Args:
        scores: The metadata of the score of each result key.
        names: The output names, if the metric has any.
        val: A result of `compute()`, or a sequence of results.
        ax: The axes to draw in, or None to create a pyplot figure.
    """
    is_history = isinstance(val, Sequence)
    results = [_flatten_result(scores, names, result) for result in (val if is_history else [val])]
    if not results:
        raise ValueError("`val` is empty. Pass a result of `compute()`, or a list of them.")
    labels, distinct_scores = list(results[0]), {id(score): score for score in scores.values()}
    if len(distinct_scores) > 1 and len(labels) > _MAX_LEGEND_ROWS:
        # Only the overall values are plotted. `figures()` displays the per-output values.
        prefixes = [f"{name}/" for name in names or ()]
        labels = [
            label for label in labels if not any(prefix in label for prefix in prefixes)
        ] or labels
    series_by_unit: dict[str, SeriesByLabel] = {}
    for label in labels:
        steps = np.array([result[label][1] for result in results])
        series_by_unit.setdefault(results[0][label][0], {})[label] = steps

    heights = [
        2.6 if is_history else style.get_rows_height(len(series)) - 0.3
        for series in series_by_unit.values()
    ]
    panels = _create_stacked_axes(ax, heights)
    for panel, (unit, series) in zip(panels, series_by_unit.items(), strict=True):
        axis_label = _UNIT_LABELS.get(unit, unit[:1].upper() + unit[1:])
        if len(distinct_scores) == 1:
            (metadata,) = distinct_scores.values()
            axis_label = metadata.label + style.DIRECTION_ARROWS[metadata.higher_is_better]
        set_label = panel.set_ylabel if is_history else panel.set_xlabel
        set_label(axis_label, **style.get_literal_text_style())
        if is_history:
            _plot_history(panel, series, with_legend=len(labels) > 1)
        else:
            rows = [steps[0] for steps in series.values()]
            intervals = [row[1:] if row.size > 1 else None for row in rows]
            style.plot_dots(panel, [row[0] for row in rows], intervals)
            style.set_row_labels(panel, list(series))
    if is_history:
        panels[-1].set_xlabel("Step")
    figure: Any = panels[0].figure
    return figure, panels[0]


def _create_stacked_axes(ax: Axes | None, heights: list[float]) -> list[Axes]:
    """Split the area of `ax` vertically, in the ratios of `heights`. `ax` becomes the top panel."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(7.5, max(2.0, 0.5 + sum(heights))), layout="constrained")[1]
    if len(heights) == 1:
        return [ax]
    area: Any = ax.get_subplotspec()
    if area is None:
        box = ax.get_position()
        area = ax.figure.add_gridspec(left=box.x0, right=box.x1, bottom=box.y0, top=box.y1)[0]
    grid = area.subgridspec(len(heights), 1, height_ratios=heights)
    ax.set_subplotspec(grid[0])
    return [ax, *(ax.figure.add_subplot(grid[index]) for index in range(1, len(heights)))]


def _plot_history(ax: Axes, series: SeriesByLabel, with_legend: bool) -> None:
    lines = []
    for index, steps in enumerate(series.values()):
        line_style = style.get_series_style(index)
        lines += ax.plot(steps[:, 0], marker="o", markersize=3, **line_style)
        if steps.shape[1] > 1:
            color = line_style["color"]
            ax.fill_between(range(len(steps)), *steps.T[1:], color=color, alpha=0.2, lw=0)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    style.style_axes(ax)
    if with_legend:
        options = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "x-small"}
        column_count = math.ceil(len(series) / _MAX_LEGEND_ROWS)
        style.add_legend(ax, lines, list(series), ncols=column_count, **options)


def _flatten_result(
    scores: Mapping[str, ScoreMetadata], names: Sequence[str] | None, result: Any
) -> dict[str, tuple[str, Array]]:
    """Return the unit and the `(value,)` or `(value, low, high)` of each scalar, by label."""
    first_score = next(iter(scores.values()))
    tensors = {
        key: torch.as_tensor(value).detach().cpu().double().reshape(-1)
        for key, value in (result if isinstance(result, Mapping) else {"": result}).items()
    }
    scalars = {}
    while tensors:
        key = next(iter(tensors))
        stem, unit = key.removesuffix("value"), _get_unit(scores.get(key, first_score))
        bound_prefix = stem if stem != key else f"{key}_"
        bound_keys = [f"{bound_prefix}low", f"{bound_prefix}high"]
        has_bounds = all(bound_key in tensors for bound_key in bound_keys)
        column_keys = [key, *bound_keys] if has_bounds else [key]
        rows = torch.stack([tensors.pop(column_key) for column_key in column_keys], -1).numpy()
        if len(rows) == 1:
            scalars[(stem if has_bounds else key) or first_score.label] = unit, rows[0]
            continue
        for index, row in enumerate(rows):
            name = names[index] if names and len(names) == len(rows) else f"output {index}"
            scalars[f"{stem} {name}".strip()] = unit, row
    return scalars


def _get_unit(metadata: ScoreMetadata) -> str:
    """Return the unit of a built-in score, or a custom score's label, since its unit is unknown."""
    return metadata.unit if metadata.builtin_name else metadata.label
