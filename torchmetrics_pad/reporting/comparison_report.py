"""Converts a model comparison to the table of `Results.report()`."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from torchmetrics_pad.reporting.comparison import Comparison, GroupLabel, ModelStatistics
from torchmetrics_pad.reporting.dataframe import OVERALL
from torchmetrics_pad.reporting.formatters.numbers import apply_format, count_decimals, pluralize
from torchmetrics_pad.reporting.plotting.style import format_heading
from torchmetrics_pad.reporting.summary import compute_sort_keys, describe_missing_interval
from torchmetrics_pad.reporting.tables import AnnotatedCell, Page, Table

type Layout = Literal["long", "wide"]
type _Cell = tuple[str, str]  # The text of a value, and that of its interval.
# The position of one value of all models: a group, and an index into `value_ids` or None if the
# score has no value for that output.
type _Block = tuple[GroupLabel | None, int | None]

_MAX_UNSPLIT_SCORES = 6  # Up to this many scores stay in one table, regardless of its width.
_MAX_DECIMALS = 12
_SIGNIFICANCE_LEVELS = {"***": 0.001, "**": 0.01, "*": 0.05}


class TableOptions(NamedTuple):
    """The validated arguments of `Results.report()`. `digits` has decimals by score key."""

    is_wide: bool
    digits: Mapping[str, int]
    has_intervals: bool


def build_comparison_page(comparison: Comparison, options: TableOptions) -> Page:
    """Return a table with one row per group and model. The outputs are rows or columns."""
    snapshot, outputs, keys = (
        comparison.first_snapshot,
        comparison.displayed_outputs,
        comparison.keys,
    )
    indices = {value_id: index for index, value_id in enumerate(comparison.value_ids)}
    # An empty output name stands for an axis that does not list the outputs.
    row_outputs = [""] if options.is_wide or outputs == [OVERALL] else outputs
    column_ids = [("" if row_outputs[0] else OVERALL, key) for key in keys]
    if options.is_wide:
        column_ids = [value_id for value_id in comparison.value_ids if value_id[0] in outputs]
    sections = [(group, output) for group in comparison.statistics for output in row_outputs]
    columns = [
        _format_column(
            comparison,
            key,
            [(group, indices.get((column_output or output, key))) for group, output in sections],
            options.digits.get(key),
        )
        for column_output, key in column_ids
    ]

    labels = ["Output", "Model"] if row_outputs[0] else ["Model"]
    if comparison.is_per_group and snapshot.groups is not None:
        labels.insert(0, snapshot.groups.by[:1].upper() + snapshot.groups.by[1:])
    row_labels = []
    for group, output in sections:
        prefix = [str(label) for label in (group, output) if label not in (None, "")]
        for index, name in enumerate(comparison.list_model_labels()):
            row_labels.append([*([""] * len(prefix) if index else prefix), name])
    rows = []
    for row_label, *cells in zip(row_labels, *columns, strict=True):
        values, intervals = zip(*cells, strict=True)
        rows.append([*row_label, *values])
        if options.has_intervals and any(intervals):  # A separate row keeps the columns narrow.
            rows.append([*[""] * len(labels), *intervals])
    top_headers = [*[""] * len(labels), *(output for output, _ in column_ids)]
    table = Table(
        "Scores",
        [*labels, *(format_heading(snapshot, key) for _, key in column_ids)],
        rows,
        _format_note(comparison, options.has_intervals),
        text_column_count=len(labels),
        keep_together=options.is_wide or len(keys) <= _MAX_UNSPLIT_SCORES,
        top_headers=top_headers if options.is_wide else (),
    )
    run_counts = _get_run_counts(comparison)
    low, high = min(run_counts), max(run_counts)
    runs = pluralize(low, "run") if low == high else f"{low} to {high} runs"
    return Page("Results", f"{pluralize(len(run_counts), 'model')}, with {runs} each", [table])


def _get_run_counts(comparison: Comparison) -> list[int]:
    models = next(iter(comparison.statistics.values()))
    return [model.run_count for model in models.values() if not model.is_published]


def _format_note(comparison: Comparison, has_intervals: bool) -> str:
    """Explain the values, intervals and stars of the table."""
    sentences = []
    if (groups := comparison.first_snapshot.groups) and not comparison.is_per_group:
        sentences.append(f"Each score is the mean of its values per {groups.by}.")
    run_counts = _get_run_counts(comparison)
    if max(run_counts) > 1:
        sentences.append("Means over runs, ± their standard deviation.")
    if (resampling := comparison.resampling) is not None:
        # The number of units differs among groups.
        units = resampling.description if comparison.is_per_group else resampling.describe_units()
        method = f"from resampling {units}" + (
            " and from the variance between runs." if max(run_counts) > 1 else "."
        )
        is_tested = comparison.baseline is not None and len(run_counts) > 1
        if has_intervals:
            sentences.append(f"In brackets: {resampling.level * 100:g}% intervals {method}")
        elif is_tested:
            sentences.append(f"The paired tests are {method}")
        if has_intervals or is_tested:
            sentences += _explain_missing_intervals(comparison)
        if is_tested:
            sentences.append(
                f"Stars: differs from {comparison.baseline} "
                "with Holm's p < 0.05 (*), 0.01 (**) or 0.001 (***)."
            )
    elif comparison.is_per_group and comparison.baseline is not None:
        sentences.append("Nothing is tested, since that requires `Grouped(Bootstrap(...))`.")
    if max(run_counts) == 1 < len(run_counts):
        sentences.append(
            "With one run each, this compares these trained models only, not their methods."
        )
    elif min(run_counts) == 1 < max(run_counts) and resampling is not None:
        sentences.append(
            "A single run's interval, and a test between two single runs, hold for these trained "
            "models only. In a test against several runs, a single run is assumed to have their "
            "variance."
        )
    if any(model.is_published for model in comparison.list_models()):
        sentences.append("Published values are quoted, not measured on these rows, and not tested.")
    return " ".join(sentences)


def _explain_missing_intervals(comparison: Comparison) -> list[str]:
    reasons = (
        describe_missing_interval(model.replicates.limiting_resampling)
        for model in comparison.list_models()
        if model.replicates and model.bounds
        if (np.isfinite(model.mean) & np.isnan(model.bounds[0])).any()
    )
    return list(dict.fromkeys(reasons))


def _format_column(
    comparison: Comparison, key: str, blocks: Sequence[_Block], decimals: int | None
) -> list[_Cell]:
    """Format the cell of each model in each of `blocks`, all with the same number of decimals."""
    if decimals is None:
        decimals = _select_decimals(comparison, blocks)
    cells: list[_Cell] = []
    for group, index in blocks:
        models = list(comparison.statistics[group].values())
        if index is None:
            cells += [("", "")] * len(models)
            continue
        values = np.array([model.mean[index] for model in models])
        sort_keys = compute_sort_keys(comparison.first_snapshot, key, values)
        contender_count = sum(
            not model.is_published or math.isfinite(model.mean[index]) for model in models
        )
        for row, model in enumerate(models):
            cell, interval = _format_cell(model, index, f"z,.{decimals}f")
            if contender_count > 1 and sort_keys is not None:
                cell.is_best = sort_keys[row] == sort_keys.min() < math.inf
            cells.append((cell, interval))
    return cells


def _select_decimals(comparison: Comparison, blocks: Sequence[_Block]) -> int:
    """Return decimals for three digits of a column's largest block, and two of its smallest."""
    statistics = [
        np.array([(model.mean[index], model.std[index]) for model in models.values()]).T
        for group, index in blocks
        if index is not None and (models := comparison.statistics[group])
    ]
    magnitudes = [np.nan_to_num(abs(means), posinf=0).max() for means, _ in statistics]
    magnitudes = [magnitude for magnitude in magnitudes if magnitude] or [1]
    decimals = 3 if 0.01 <= max(magnitudes) <= 1 else count_decimals(max(magnitudes), 3)
    decimals = min(max(decimals, count_decimals(min(magnitudes), 2)), _MAX_DECIMALS)
    # A standard deviation that would round to zero adds one decimal.
    return decimals + any(0 < std < 0.5 * 10**-decimals for _, stds in statistics for std in stds)


def _format_cell(model: ModelStatistics, index: int, format_spec: str) -> tuple[AnnotatedCell, str]:
    """Format a model's value for `value_ids[index]` with its stars, and its interval."""
    value = model.mean[index]
    text = "–" if model.is_published and math.isnan(value) else apply_format(value, format_spec)
    if model.run_count > 1 and math.isfinite(value):
        text += f" ± {model.std[index]:{format_spec}}"
    cell = AnnotatedCell(text)
    p_value = math.nan if model.holm_p_value is None else model.holm_p_value[index]
    cell.stars = next(
        (stars for stars, level in _SIGNIFICANCE_LEVELS.items() if p_value < level), ""
    )
    bounds = [bound[index] for bound in model.bounds or () if math.isfinite(bound[index])]
    interval = ", ".join(format(bound, format_spec) for bound in bounds)
    return cell, interval and f"[{interval}]"
