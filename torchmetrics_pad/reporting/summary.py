"""Converts a snapshot to the nested dictionaries and lists that `metric.summary()` returns."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from torchmetrics_pad.reporting.formatters.files import replace_nonfinite
from torchmetrics_pad.reporting.formatters.numbers import pluralize
from torchmetrics_pad.reporting.snapshot import (
    GroupValues,
    ResamplingInfo,
    Snapshot,
    Summary,
    Values,
)
from torchmetrics_pad.stats.inference import MIN_UNIT_COUNT
from torchmetrics_pad.stats.types import Array


def build_summary(snapshot: Snapshot) -> Summary:
    """Return the summary, without the entries that do not apply to the metric."""
    summary: Summary = {"metric": snapshot.title, "options": dict(snapshot.options)}
    summary |= _unflatten_values(snapshot, snapshot.values.value)
    if (resampling := snapshot.resampling) is not None:
        summary["intervals"] = {
            "level": resampling.level,
            "resampled": resampling.unit,
            "units": resampling.describe_units(),
            **_unflatten_intervals(snapshot, snapshot.values),
        }
    for section in snapshot.report_sections:
        section.update_summary(snapshot, summary)
    if snapshot.row_counts:
        summary["rows"] = _summarize_row_counts(snapshot)
    if snapshot.groups is not None:
        summary["groups"] = _summarize_groups(snapshot, snapshot.groups)
    summary["undefined"] = list(_explain_undefined_scores(snapshot))
    summary["notes"] = list(_generate_notes(snapshot))
    result: Summary = replace_nonfinite(summary)
    return result


def _unflatten_values(snapshot: Snapshot, vector: Array) -> Summary:
    """Convert a result vector to the entries "overall" (by key) and "outputs" (by name and key)."""
    values, get_index = vector.tolist(), snapshot.columns.get_index
    per_output_keys = snapshot.list_keys("everywhere", "per_output", by_output=True)
    return {
        "overall": {key: values[get_index(key)] for key in snapshot.list_keys("everywhere")},
        "outputs": {
            name: {key: values[get_index(key, output)] for key in per_output_keys}
            for output, name in enumerate(snapshot.names)
        },
    }


def _unflatten_intervals(snapshot: Snapshot, values: Values, *group_index: int) -> Summary:
    assert values.low is not None
    assert values.high is not None
    bounds = np.stack([values.low[group_index], values.high[group_index]], -1)
    return _unflatten_values(snapshot, bounds)


def _summarize_row_counts(snapshot: Snapshot) -> Summary:
    """Return the counts of each output, and of each family of scores that read whole rows."""
    summary: Summary = {"outputs": {}, "whole": {}}
    for purpose, row_counts in snapshot.row_counts.items():
        pairs = zip(row_counts.used.tolist(), row_counts.skipped.tolist(), strict=True)
        counts = [{"used": used, "skipped": skipped} for used, skipped in pairs]
        summary["seen"] = sum(counts[0].values())
        if purpose is None:
            summary["outputs"] = dict(zip(snapshot.names, counts, strict=True))
        else:
            summary["whole"] = {purpose: counts[0]} | summary["whole"]
    return summary


@np.errstate(invalid="ignore")  # The difference of two infinite values is NaN.
def _summarize_groups(snapshot: Snapshot, groups: GroupValues) -> Summary:
    nonempty_groups, values = np.flatnonzero(groups.row_counts), groups.values
    is_total = np.isin(snapshot.columns.keys_by_column, groups.total_keys)
    reference = np.where(is_total, np.nan, groups.pooled)
    per_group = {}
    for index in nonempty_groups.tolist():
        per_group[str(groups.names[index])] = entry = {
            "rows": int(groups.row_counts[index]),
            **_unflatten_values(snapshot, values.value[index]),
            "difference": _unflatten_values(snapshot, values.value[index] - reference),
        }
        if values.low is not None:
            entry["intervals"] = _unflatten_intervals(snapshot, values, index)
    return {
        "by": groups.by,
        "total": len(groups.row_counts),
        "with_rows": len(nonempty_groups),
        "each": per_group,
        "pooled": _unflatten_values(snapshot, groups.pooled),
        "worst": {
            key: _find_worst_group(snapshot, groups, key)
            for key in snapshot.list_keys("everywhere")
        },
        "left_out": _unflatten_values(snapshot, (~groups.in_mean[nonempty_groups]).sum(0)),
    }


def compute_sort_keys(snapshot: Snapshot, key: str, values: Array) -> Array | None:
    """Return sort keys that order the `values` of a score from best to worst, with NaN last.

    Returns None if the score has neither a direction of improvement nor an ideal value.
    """
    higher_is_better, ideal = snapshot.scores[key].higher_is_better, snapshot.get_ideal_value(key)
    if higher_is_better is not None:
        values = -values if higher_is_better else values
    elif ideal is not None:
        values = abs(values - ideal)
    else:
        return None
    return np.where(np.isnan(values), np.inf, values)


def _find_worst_group(snapshot: Snapshot, groups: GroupValues, key: str) -> str | None:
    """Return the name of the worst group among those that the mean over groups includes."""
    column = snapshot.columns.get_index(key)
    candidates = np.flatnonzero(groups.in_mean[:, column])
    sort_keys = compute_sort_keys(snapshot, key, groups.values.value[candidates, column])
    if sort_keys is None or not len(sort_keys):
        return None
    return str(groups.names[int(candidates[sort_keys.argmax()])])


def _explain_undefined_scores(snapshot: Snapshot) -> Iterator[dict[str, Any]]:
    """Yield the reason for each non-finite value: per output if possible, and otherwise overall."""
    columns, groups = snapshot.columns, snapshot.groups
    for key in snapshot.list_keys("everywhere", "per_output"):
        is_per_output = key in columns.per_output
        metadata, is_nonfinite = snapshot.scores[key], snapshot.is_nonfinite[key]
        values = snapshot.get_output_values(key) if is_per_output else snapshot.get_value(key)
        for index in np.flatnonzero(~np.isfinite(values)).tolist():
            column = columns.get_index(key, index if is_per_output else None)
            is_valid = bool(snapshot.values.is_valid[column])
            has_flag_per_output = is_per_output and len(is_nonfinite) > 1
            if snapshot.input_errors[key]:
                reason = "; ".join(snapshot.input_errors[key])
            elif is_nonfinite[index] if has_flag_per_output else is_nonfinite.any():
                reason = "NaN or infinite predictions, or infinite targets"
            elif is_valid:
                reason = metadata.unscorable_reason
            elif not (snapshot.has_rows[index] if is_per_output else snapshot.has_rows.any()):
                reason = "no rows"
            elif groups is not None and groups.values.is_valid[:, column].any():
                reason = f"no group has {groups.min_rows_description}"
            else:
                min_labels = snapshot.options.get("min_labels")
                causes = (
                    min_labels and f"fewer than {min_labels} labels",
                    metadata.undefined_reason,
                )
                reason = ", or ".join(filter(None, causes)) or "no rows"
            yield {
                "score": key,
                "output": snapshot.names[index] if is_per_output else None,
                "reason": reason,
                "left_out": is_per_output and not is_valid,
            }


def _explain_missing_intervals(snapshot: Snapshot) -> Iterator[str]:
    if (resampling := snapshot.resampling) is None:
        return
    visible_keys = snapshot.list_keys("everywhere", "per_output")
    is_visible = np.isin(snapshot.columns.keys_by_column, visible_keys)

    def lacks_interval(values: Values) -> bool:
        if values.low is None:
            return False
        return bool((is_visible & np.isfinite(values.value) & np.isnan(values.low)).any())

    if lacks_interval(snapshot.values):
        yield describe_missing_interval(resampling)
    elif snapshot.groups is not None and lacks_interval(snapshot.groups.values):
        yield (
            f"A group has no interval if it has fewer than {MIN_UNIT_COUNT} resampling units, if "
            "they all agree, or if its score is undefined without one of them."
            + _describe_extremes(resampling)
        )


def describe_missing_interval(resampling: ResamplingInfo) -> str:
    """Explain why a finite value has NaN bounds."""
    if resampling.invalid_reason:
        return resampling.invalid_reason
    if (unit_count := resampling.unit_count.total) < MIN_UNIT_COUNT:
        return (
            f"No interval: it needs at least {MIN_UNIT_COUNT} resampling units "
            f"({resampling.description}), but the data have {unit_count}."
        )
    return (
        f"No interval is given where all resampling units ({resampling.description}) agree, or "
        "where the score is undefined without one of them." + _describe_extremes(resampling)
    )


def _describe_extremes(resampling: ResamplingInfo) -> str:
    if not resampling.has_extremes:
        return ""
    return " A score that an extreme value determines never has one."


def _generate_notes(snapshot: Snapshot) -> Iterator[str]:
    yield from snapshot.notes
    yield from _explain_missing_intervals(snapshot)
    if snapshot.padding_count:
        yield (
            f"{pluralize(snapshot.padding_count, 'sample')} that the distributed sampler "
            "duplicated as padding could not be identified, and so counted twice."
        )
    averaged_keys = [
        key
        for key in snapshot.list_keys("everywhere", by_output=True)
        if key not in snapshot.summed_keys
    ]
    if averaged_keys and snapshot.options.get("reduction") == "sum":
        labels = ", ".join(map(snapshot.get_label, averaged_keys))
        yield f"A sum over outputs is not meaningful for {labels}, so these are means."
    groups = snapshot.groups
    if groups is not None and (groups.values.is_valid & ~groups.in_mean).any():
        yield (
            f"Groups with fewer than {groups.min_rows_description} are left out of the mean "
            "(`min_rows`)."
        )
    for section in snapshot.report_sections:
        yield from section.get_notes(snapshot)
