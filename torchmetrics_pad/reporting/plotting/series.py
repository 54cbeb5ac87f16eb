"""Draws true and predicted series over time, with one row of panels for each output."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchmetrics_pad.reporting.plotting import style
from torchmetrics_pad.reporting.snapshot import Snapshot
from torchmetrics_pad.stats.types import Array

_MAX_BINS = 4000
_MAX_PAUSE_SECONDS = 600  # A shorter pause, as in a washing program, does not end an activation.
_MAX_PAUSE_POSITIONS = 10  # This applies if the sample period is unknown.
_MIN_MARGIN_POSITIONS = 10
_MIN_RELATIVE_ENERGY = 0.05  # An activation below this fraction of the mean energy is noise.
_TIME_UNITS = {"days": 86_400, "h": 3600, "min": 60, "s": 1}
_MAINS_STYLE: dict[str, Any] = {"facecolor": "#E9E9E9", "linewidth": 0}
_TARGET_STYLE: dict[str, Any] = {"facecolor": "#BDBDBD", "edgecolor": "#444444", "linewidth": 0.6}


@dataclass(frozen=True)
class Series:
    """The data of a series figure.

    Attributes:
        names: The name of each output that is drawn.
        positions: The consecutive positions of the rows of `target`, `predictions` and `mains`.
        target: The true values, shaped (positions, outputs), with NaN in gaps.
        predictions: The values of each model, in the same shape.
        thresholds: The on-power threshold of each output, if the metric has any.
        sample_period: The seconds between positions, if known.
        mains: The aggregate power.
        start_time: The time of position 0. It requires `sample_period`.
    """

    names: tuple[str, ...]
    positions: Array
    target: Array
    predictions: Mapping[str, Array]
    thresholds: Array | None
    sample_period: float | None
    mains: Array | None = None
    start_time: datetime | None = None


class _Panel(NamedTuple):
    rows: slice
    label: str = ""


def collect_series(snapshots: Mapping[str, Snapshot]) -> Series:
    """Combine the snapshots of `Stitched` metrics, by model name, if they have the same targets."""
    (first_name, first), *_ = snapshots.items()
    _, target, positions = _get_points(first_name, first)
    tolerance = 0.01 * np.abs(target[np.isfinite(target)]).max(initial=0)  # It covers bfloat16.
    predictions = {}
    for name, snapshot in snapshots.items():
        predictions[name], model_target, model_positions = _get_points(name, snapshot)
        if snapshot.names != first.names:
            raise ValueError(
                f"`models[{name!r}]` has the outputs {list(snapshot.names)}, but {first_name!r} "
                f"has {list(first.names)}. Use the same outputs in the same order."
            )
        if not np.array_equal(model_positions, positions) or not np.allclose(
            model_target, target, rtol=0, atol=tolerance, equal_nan=True
        ):
            raise ValueError(
                f"`models[{name!r}]` has other targets or labeled positions than {first_name!r}. "
                "Evaluate all models on the same series."
            )
    thresholds = _find_parameter(first, "thresholds")
    if thresholds is not None:
        thresholds = np.broadcast_to(thresholds, len(first.names))
    sample_period = _find_parameter(first, "sample_period")
    return Series(first.names, positions, target, predictions, thresholds, sample_period)


def _get_points(name: str, snapshot: Snapshot) -> tuple[Array, Array, Array]:
    if snapshot.points is None or snapshot.points[2] is None:
        raise ValueError(
            f"`models[{name!r}]` has no series to draw. Update it with labeled rows, and include "
            "the level 0.5 if it scores quantiles."
        )
    return snapshot.points[0], snapshot.points[1], snapshot.points[2]


def _find_parameter(snapshot: Snapshot, name: str) -> Any:
    """Return a parameter of the first built-in score that has it, or None."""
    values = (
        parameters[name]
        for key, parameters in snapshot.parameters.items()
        if name in parameters and snapshot.scores[key].builtin_name
    )
    return next(values, None)


@np.errstate(all="ignore")
def draw_series(series: Series, rows: slice | None = None) -> Figure:
    """Draw `rows` of every output or, by default, up to three of its activations."""
    panels = [
        [_Panel(rows)] if rows else _select_activations(series, output) or [_Panel(slice(None))]
        for output in range(len(series.names))
    ]
    figure = style.create_figure(9, 0.45 + (1.8 if series.start_time else 2.0) * len(panels))
    figure.set_layout_engine("constrained", w_pad=0.08, h_pad=0.06)
    grid = figure.add_gridspec(len(panels), 6)  # Six columns divide into one, two or three panels.
    is_power = series.thresholds is not None or series.sample_period is not None
    for output, row_panels in enumerate(panels):
        width, axes = 6 // len(row_panels), list[Axes]()
        for column, panel in enumerate(row_panels):
            cell = grid[output, column * width : (column + 1) * width]
            axes.append(ax := figure.add_subplot(cell, sharey=axes[0] if axes else None))
            handles = _draw_panel(ax, series, output, panel)
            ax.tick_params(labelleft=column == 0, labelsize="small")
        if min(ax.dataLim.y0 for ax in axes) >= 0:
            # The margin keeps a prediction of 0 off the x axis.
            axes[0].set_ylim(bottom=-0.03 * axes[0].get_ylim()[1])
        axes[0].set_ylabel("Power (W)" if is_power else "Value")
        # The line break places the name above the panel's own title.
        name = f"{style.truncate_label(series.names[output])}\n"
        text_style = style.get_literal_text_style()
        axes[0].set_title(
            name, loc="left", size="medium", weight="bold", linespacing=0.9, **text_style
        )
    if series.start_time:
        figure.supxlabel(f"Time {series.start_time:(%Z)}".removesuffix(" ()"), fontsize="medium")
    labels = [*["Mains"] * (series.mains is not None), "True", *series.predictions]
    style.add_legend(figure, handles, labels, loc="outside upper center", ncols=min(len(labels), 5))
    return figure


def _select_activations(series: Series, output: int) -> list[_Panel]:
    """Return the best, the median and the worst activation, by their relative absolute error.

    An activation is missed if a model is on for less than half of it. Missed activations rank
    last, and the one with the most energy is the worst.
    """
    if series.thresholds is None:
        return []
    target, threshold = series.target[:, output], series.thresholds[output]
    on_rows = np.flatnonzero(target >= threshold)
    if not len(on_rows):
        return []
    period = series.sample_period
    max_pause = _MAX_PAUSE_SECONDS / period if period else _MAX_PAUSE_POSITIONS
    activations = np.split(on_rows, np.flatnonzero(np.diff(on_rows) - 1 > max_pause) + 1)
    min_energy = _MIN_RELATIVE_ENERGY * np.abs(target[on_rows]).sum() / len(activations)
    activations = [rows for rows in activations if np.abs(target[rows]).sum() >= min_energy]

    def compute_rank(rows: Array) -> tuple[bool, float]:
        preds = np.array([values[rows, output] for values in series.predictions.values()])
        is_missed = bool(((preds >= threshold).mean(1) < 0.5).any())
        energy = np.abs(target[rows]).sum()
        return is_missed, energy if is_missed else np.abs(preds - target[rows]).sum() / energy

    activations.sort(key=compute_rank)
    count = len(activations)
    labels = {count // 2: "median", 0: "best", count - 1: "worst"} if count > 1 else {0: ""}
    panels = []
    for index, label in sorted(labels.items()):
        first, last = activations[index][[0, -1]]
        margin = max((last - first) // 4, _MIN_MARGIN_POSITIONS)
        rows = slice(max(first - margin, 0), last + margin + 1)
        panels.append(_Panel(rows, "missed" if compute_rank(activations[index])[0] else label))
    return panels


def _draw_panel(ax: Axes, series: Series, output: int, panel: _Panel) -> list[Any]:
    """Draw one panel, and return the handles for the legend."""
    x, origin = _set_time_axis(ax, series, series.positions[panel.rows])
    target = _compute_envelope(x, series.target[panel.rows, output])
    handles: list[Any] = [ax.fill_between(*target, step="mid", zorder=1.5, **_TARGET_STYLE)]
    for index, values in enumerate(series.predictions.values()):
        envelope = _compute_envelope(x, values[panel.rows, output])
        line_style = style.get_series_style(index)
        handles += ax.plot(*envelope, drawstyle="steps-mid", linewidth=1.1, **line_style)
    if series.mains is not None:
        mains = _compute_envelope(x, series.mains[panel.rows])
        # The mains must not extend the y axis, or a small appliance would be unreadable.
        limits = ax.dataLim.frozen()
        handles.insert(0, ax.fill_between(*mains, step="mid", zorder=1, **_MAINS_STYLE))
        ax.dataLim.set(limits)
    ax.margins(x=0, y=0.2 if series.mains is not None else 0.05)
    title = ", ".join(filter(None, (panel.label, origin)))
    ax.set_title(title, loc="right", fontsize="small", color=style.GRAY)
    ax.locator_params(axis="y", nbins=5)
    ax.spines[["top", "right"]].set_visible(False)
    return handles


def _set_time_axis(ax: Axes, series: Series, positions: Array) -> tuple[Array, str]:
    """Format the x axis. Return the coordinates of `positions`, and a description of the first."""
    period, start_time = series.sample_period, series.start_time
    if period is None:
        ax.set_xlabel("Position", fontsize="small")
        ax.locator_params(axis="x", nbins=5, integer=True)
        return positions, ""
    seconds = (positions - positions[0]) * period
    if start_time is None:
        unit = next((unit for unit, size in _TIME_UNITS.items() if seconds[-1] >= 3 * size), "s")
        ax.set_xlabel(f"Time ({unit})", fontsize="small")
        return seconds / _TIME_UNITS[unit], f"from position {positions[0]:,}"
    timezone: Any = start_time.tzinfo or UTC
    locator = dates.AutoDateLocator(timezone, minticks=2, maxticks=5)
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, timezone, show_offset=False))
    # The addition is in UTC, where no change to daylight saving time can shift it.
    first = start_time.replace(tzinfo=timezone).astimezone(UTC)
    first += timedelta(seconds=float(positions[0] * period))
    date = f"{first.astimezone(timezone):%d %b %Y}".lstrip("0")
    return dates.date2num(first) + seconds / _TIME_UNITS["days"], date


def _compute_envelope(x: Array, values: Array) -> tuple[Array, Array]:
    """Downsample a long series to the minimum and maximum of each bin, which preserves peaks."""
    if len(x) <= _MAX_BINS:
        return x, values
    starts = np.arange(0, len(x), -(-len(x) // _MAX_BINS))
    extrema = [ufunc.reduceat(values, starts) for ufunc in (np.fmin, np.fmax)]
    return x[starts].repeat(2), np.column_stack(extrema).ravel()
