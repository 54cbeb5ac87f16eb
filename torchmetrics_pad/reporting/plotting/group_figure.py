"""Draws the scores of each group of a `Grouped` metric, in time order or from best to worst."""

import re
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchmetrics_pad.reporting.plotting import style
from torchmetrics_pad.reporting.snapshot import GroupValues, Snapshot
from torchmetrics_pad.reporting.summary import compute_sort_keys
from torchmetrics_pad.stats.types import Array

_MAX_LABELED_GROUPS = 60  # More groups are plotted as a curve of value against rank.
_EXTREME_GROUP_COUNT = 3  # Such a curve names this many of the best and of the worst groups.
_MAX_OUTPUT_COUNT = 6  # With more outputs, only the overall values are plotted.
_TIME_LABEL = re.compile(
    r"\d{4}(-\d\d(-\d\d([ T/].+)?)?|Q\d)"
)  # An ISO date, a month or a quarter.


def plot_groups(snapshot: Snapshot, groups: GroupValues) -> Figure:
    """Plot one panel per score, with one series for the overall value and one per output."""
    nonempty_groups, all_keys = np.flatnonzero(groups.row_counts), snapshot.list_keys("everywhere")
    has_row_labels = len(nonempty_groups) <= _MAX_LABELED_GROUPS
    panel_row_count = 1 if has_row_labels and len(nonempty_groups) > 15 else 2
    keys = all_keys[: style.MAX_PANELS_PER_ROW * panel_row_count]
    outputs = snapshot.names if 1 < len(snapshot.names) <= _MAX_OUTPUT_COUNT else ()
    get_index = snapshot.columns.get_index
    is_excluded = ~groups.in_mean[:, get_index(keys[0])].astype(bool)
    if is_chronological := all(map(_is_time_label, groups.names)):
        order = np.array(sorted(nonempty_groups.tolist(), key=groups.names.__getitem__), int)
    else:
        order = _sort_groups(snapshot, groups, keys[0], get_index(keys[0]), nonempty_groups)
        order = order[np.argsort(is_excluded[order], kind="stable")]
    if has_row_labels:
        names = [
            f"{style.truncate_label(str(groups.names[index]))} "
            f"({groups.row_counts[index]:,}{', left out' if is_excluded[index] else ''})"
            for index in order
        ] or [""]
        height = style.get_rows_height(len(names), 0.2 + 0.045 * len(outputs))
        figure, axes = style.create_panels(len(keys), 2.6, height, style.get_label_width(names))
    else:
        figure, axes = style.create_panels(len(keys), 3.6, 3.1, 0.2)
    handles: dict[str, Any] = {}
    for ax, key in zip(axes, keys, strict=True):
        columns = {"overall": get_index(key)}
        if key in snapshot.columns.per_output:
            # The leading space keeps an output's name distinct from the other legend labels.
            columns |= {f" {name}": get_index(key, index) for index, name in enumerate(outputs)}
        if has_row_labels:
            handles |= _plot_group_rows(ax, groups, order, columns)
            style.set_row_labels(ax, names if style.is_first_column(ax) else [""] * len(names))
        elif is_chronological:
            handles |= _plot_time_curves(ax, groups, order, columns)
        else:
            handles |= _plot_rank_curves(ax, snapshot, groups, key, nonempty_groups, columns)
        add_line = ax.axvline if has_row_labels else ax.axhline
        handles["mean over groups"] = add_line(
            snapshot.get_value(key), color=style.GRAY, lw=1, ls="--"
        )
        style.set_title(ax, style.format_heading(snapshot, key))
        style.style_axes(ax)
    labels = [label.removeprefix(" ") for label in handles]
    style.add_bottom_legend(figure, [*handles.values()], labels)
    if is_chronological:
        ordering = "in time order"
    elif has_row_labels:
        is_ranked = compute_sort_keys(snapshot, keys[0], np.empty(0)) is not None
        ordering = f"{'best' if is_ranked else 'lowest'} {snapshot.get_label(keys[0])} first"
    else:
        ordering = "ranked by each score"
    phrases = ["rows in brackets"] if has_row_labels else []
    if groups.values.low is not None and snapshot.resampling is not None:
        phrases.append(f"{snapshot.resampling.level * 100:g}% intervals")
    if keys != all_keys:
        phrases.append(f"the first {len(keys)} scores")
    title = f"Per {groups.by}, {ordering}" + (f"\n({'; '.join(phrases)})" if phrases else "")
    figure.suptitle(title, fontsize="medium", **style.get_literal_text_style())
    return figure


def _is_time_label(label: object) -> bool:
    """Return whether `label` or a component of it is a time, which sorts correctly as text."""
    components = label if isinstance(label, tuple) else (label,)
    return any(_TIME_LABEL.fullmatch(str(component)) for component in components)


def _sort_groups(
    snapshot: Snapshot, groups: GroupValues, key: str, column: int, indices: Array
) -> Array:
    """Sort the group `indices` from best to worst, or by ascending value if neither is defined."""
    values = groups.values.value[indices, column]
    sort_keys = compute_sort_keys(snapshot, key, values)
    order = np.argsort(values if sort_keys is None else sort_keys, kind="stable")
    return np.asarray(indices[order])


def _get_series_color(index: int) -> str:
    return "black" if index == 0 else style.COLORS[index - 1]


def _plot_group_rows(
    ax: Axes, groups: GroupValues, order: Array, columns: dict[str, int]
) -> dict[str, Any]:
    """Plot one row per group, and return the legend handles by label."""
    (value, _, low, high), handles = groups.values, {}
    for index, (label, column) in enumerate(columns.items()):
        rows = np.arange(len(order)) + style.get_series_offset(index, len(columns))
        color, marker, size = _get_series_color(index), style.MARKERS[index], 3.5 if index else 4.5
        (handles[label],) = ax.plot(
            value[order, column], rows, ls="", color=color, marker=marker, markersize=size
        )
        if low is not None and high is not None:
            ax.hlines(rows, low[order, column], high[order, column], color, linewidth=1)
    ax.locator_params(axis="x", nbins=4)
    return handles


def _plot_time_curves(
    ax: Axes, groups: GroupValues, order: Array, columns: dict[str, int]
) -> dict[str, Any]:
    """Plot each series over the groups in `order`, and return the legend handles by label."""
    (value, _, low, high), handles = groups.values, {}
    for index, (label, column) in enumerate(columns.items()):
        color = _get_series_color(index)
        (handles[label],) = ax.plot(
            value[order, column],
            ".-",
            color=color,
            lw=0.8 if index else 1.6,
            markersize=2,
            zorder=3 if index else 4,
        )
        if index == 0 and low is not None and high is not None:
            bounds = low[order, column], high[order, column]
            ax.fill_between(range(len(order)), *bounds, color=color, alpha=0.15, lw=0)
    style.set_curve_labels(ax, [str(groups.names[group]) for group in order])
    return handles


def _plot_rank_curves(
    ax: Axes,
    snapshot: Snapshot,
    groups: GroupValues,
    key: str,
    indices: Array,
    columns: dict[str, int],
) -> dict[str, Any]:
    """Plot each series against its ranks, and return the legend handles by label.

    Only the first series, the overall value, has intervals and names its extreme groups.
    """
    (value, _, low, high), handles = groups.values, {}
    for index, (label, column) in enumerate(columns.items()):
        finite_groups = indices[np.isfinite(value[indices, column])]
        order = _sort_groups(snapshot, groups, key, column, finite_groups)
        ranks, is_overall = np.arange(1, len(order) + 1), index == 0
        (handles[label],) = ax.plot(
            ranks,
            value[order, column],
            color=_get_series_color(index),
            marker="",
            lw=1.8 if is_overall else 1,
            zorder=4 if is_overall else 3,
        )
        if is_overall and low is not None and high is not None:
            bounds = low[order, column], high[order, column]
            ax.vlines(ranks, *bounds, "#BBBBBB", lw=0.6, rasterized=len(order) > 2000)
        if is_overall and len(order):
            has_direction = compute_sort_keys(snapshot, key, value[:0, column]) is not None
            captions = ("Best", "Worst") if has_direction else ("Lowest", "Highest")
            names = [str(groups.names[group])[:14] for group in order]
            lines = (
                f"{caption}: {', '.join(sorted_names[:_EXTREME_GROUP_COUNT])}"
                for caption, sorted_names in zip(captions, (names, names[::-1]), strict=True)
            )
            text = "\n".join(["Rank", *lines])
            ax.set_xlabel(text, fontsize="small", **style.get_literal_text_style())
    return handles
