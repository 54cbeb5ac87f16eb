"""The colors, fonts, layout and drawing functions that all figures share.

Styles are set on individual artists, so Matplotlib's global `rcParams` are never modified.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchmetrics_pad.reporting.snapshot import Snapshot
from torchmetrics_pad.stats.types import Array

# This is the colorblind-safe palette of Okabe and Ito. Series also differ in their line style.
BLUE, ORANGE, GRAY = "#0072B2", "#E69F00", "#666666"
COLORS = (BLUE, "#D55E00", "#009E73", "#CC79A7", ORANGE, "#56B4E9", "#000000")
LINE_STYLES = ("-", "--", "-.", ":")
MARKERS = "osD^vP<"
DIRECTION_ARROWS = {True: " ↑", False: " ↓", None: ""}  # The keys are `higher_is_better`.
MAX_LABELS = 80
MIN_CURVE_OUTPUTS = 13
MAX_PANELS_PER_ROW = 4
_MAX_LABEL_LENGTH = 40

_CJK_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Source Han Sans SC",
    "PingFang SC",
    "Hiragino Sans",
    "Microsoft YaHei",
    "WenQuanYi Zen Hei",
    "Arial Unicode MS",
)


def get_literal_text_style() -> dict[str, Any]:
    """Return text properties for user-supplied names: no math parsing, and a CJK fallback font."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    fallbacks = [name for name in _CJK_FONTS if name in installed][:1]
    return {"parse_math": False, "usetex": False, "family": [*rcParams["font.family"], *fallbacks]}


def get_series_style(index: int) -> dict[str, Any]:
    """Return the color and line style of the series at `index`."""
    return {
        "color": COLORS[index % len(COLORS)],
        "linestyle": LINE_STYLES[index % len(LINE_STYLES)],
    }


def get_series_offset(index: int, series_count: int) -> float:
    """Return the vertical offset that separates a series from the others in the same row."""
    return 0.7 * ((index + 0.5) / series_count - 0.5)


def style_axes(ax: Axes, grid_axis: Any = "both") -> None:
    """Hide the top and right spines, and draw a light grid behind the data."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis=grid_axis, color="#E5E5E5", linewidth=0.7)
    ax.set_axisbelow(True)


def set_row_labels(ax: Axes, names: Sequence[str]) -> None:
    """Label the y axis from top to bottom, with at most `MAX_LABELS` evenly spaced names."""
    step = math.ceil(len(names) / MAX_LABELS)
    labels = [truncate_label(name) for name in names[::step]]
    ax.set_yticks(range(0, len(names), step), labels, **get_literal_text_style())
    ax.set_ylim(len(names) - 0.5, -0.5)


def set_curve_labels(ax: Axes, names: Sequence[str]) -> None:
    """Label a few indices of the x axis with their `names`."""
    candidates = MaxNLocator(4, integer=True).tick_values(0, len(names) - 1)
    ticks = [int(tick) for tick in candidates if 0 <= tick < len(names)]
    labels = [truncate_label(names[tick].removeprefix("output ")) for tick in ticks]
    rotation: dict[str, Any] = {"rotation": 30, "ha": "right"} if max(map(len, labels)) > 5 else {}
    ax.set_xticks(ticks, labels, **rotation, **get_literal_text_style())


def truncate_label(name: str) -> str:
    """Shorten `name` to `_MAX_LABEL_LENGTH` characters, including an ellipsis."""
    return name if len(name) <= _MAX_LABEL_LENGTH else f"{name[: _MAX_LABEL_LENGTH - 1]}…"


def get_rows_height(row_count: int, row_height: float = 0.22) -> float:
    """Return the height in inches of a panel with `row_count` labeled rows."""
    return 1.0 + row_height * min(row_count, MAX_LABELS)


def get_label_width(names: Sequence[str]) -> float:
    """Return the margin in inches that `names` need as row labels."""
    return 0.4 + 0.09 * min(max(map(len, names)), _MAX_LABEL_LENGTH)


def add_legend(
    parent: Axes | Figure, handles: Sequence[Any], labels: Sequence[str], **options: Any
) -> None:
    """Add a legend that displays `labels` literally."""
    # The labels are set afterwards, since `legend` hides those that start with an underscore.
    legend = parent.legend(handles, ["x"] * len(labels), frameon=False, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **get_literal_text_style())


def add_bottom_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Add a legend below the panels, with as many columns as fit the width of `figure`."""
    labels = list(map(truncate_label, labels))
    for column_count in range(len(labels), 0, -1):
        add_legend(figure, handles, labels, loc="outside lower center", ncols=column_count)
        extent = figure.legends[-1].get_window_extent()
        if extent.width <= 0.98 * figure.bbox.width or column_count == 1:
            figure.set_figheight(figure.get_figheight() + extent.height / figure.dpi)
            return
        figure.legends[-1].remove()


def plot_dots(ax: Axes, values: Sequence[float], intervals: Sequence[Any]) -> None:
    """Plot one value per row, with its interval unless that is None, or "n/a" if not finite."""
    for row, (value, interval) in enumerate(zip(values, intervals, strict=True)):
        if interval is not None:
            ax.plot(interval, [row, row], "|-", color=BLUE, linewidth=1.2, markersize=6)
        if not np.isfinite(value) and len(values) <= MAX_LABELS:
            transform = ax.get_yaxis_transform()
            ax.text(0.5, row, "n/a", transform=transform, color=GRAY, ha="center", va="center")
    ax.plot(values, range(len(values)), "o", color=BLUE, markersize=4.5, clip_on=False)
    ax.margins(x=0.12)
    ax.locator_params(axis="x", nbins=4)
    style_axes(ax)


def format_heading(snapshot: Snapshot, key: str) -> str:
    """Return the label of a score, with its level, unit and direction of improvement."""
    label, metadata = snapshot.get_label(key), snapshot.scores[key]
    if metadata.builtin_name and "level" in snapshot.parameters[key]:
        label += f" ({snapshot.parameters[key]['level'] * 100:g}%)"
    if metadata.unit == "target" and "sample_period" in snapshot.options:
        label += " (W)"
    return label + DIRECTION_ARROWS[metadata.higher_is_better]


def set_title(ax: Axes, text: str) -> None:
    """Set a panel title that displays `text` literally."""
    ax.set_title(text, fontsize="medium", **get_literal_text_style())


def create_figure(width: float, height: float) -> Figure:
    """Create a figure that is not registered with pyplot. The size is in inches."""
    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def create_panels(
    panel_count: int, width: float, height: float, margin: float
) -> tuple[Figure, list[Axes]]:
    """Create a grid of panels of `width` by `height` inches, with a `margin` for row labels."""
    row_count = math.ceil(panel_count / MAX_PANELS_PER_ROW)
    column_count = math.ceil(panel_count / row_count)
    figure = create_figure(
        margin + max(width * column_count, 4.5), 0.35 + (height + 0.1) * row_count
    )
    figure.set_layout_engine("constrained", h_pad=0.09)
    axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
    return figure, axes


def is_first_column(ax: Axes) -> bool:
    """Return whether `ax` is in the leftmost column of its grid."""
    subplot_spec = ax.get_subplotspec()
    return subplot_spec is None or subplot_spec.is_first_col()


def plot_diagonal(ax: Axes) -> Any:
    """Show the unit square with the line y = x, and return that line."""
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    style_axes(ax)
    return ax.plot([0, 1], [0, 1], color=GRAY, linewidth=0.9, linestyle=(0, (5, 4)))[0]


def plot_calibration_curves(
    levels: Array, curves: Array, names: Sequence[str], **line_style: Any
) -> tuple[Figure, Axes]:
    """Plot each column of `curves`, one per output, against `levels` and the ideal diagonal."""
    figure = create_figure(4.8, 4.8)
    diagonal = plot_diagonal(ax := figure.add_subplot())
    if len(names) <= len(COLORS):
        lines = [
            ax.plot(levels, curve, **get_series_style(index), **line_style)[0]
            for index, curve in enumerate(curves.T)
        ]
    else:
        is_finite, names = np.isfinite(curves), [f"Each of {len(names)} outputs", "Mean"]
        mean = np.where(is_finite, curves, 0).sum(1) / is_finite.sum(1)
        lines = ax.plot(levels, curves, color=BLUE, linewidth=0.6, alpha=0.3)[:1]
        lines += ax.plot(levels, mean, color="black", linewidth=2, **line_style)
    add_legend(ax, [*lines, diagonal], [*names, "Perfectly calibrated"], loc="best")
    return figure, ax


def render_rgb(figure: Figure) -> Array:
    """Render `figure` to a uint8 array of shape `(height, width, 3)`."""
    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]
