"""Converts a model comparison to a DataFrame, and to the CSV and JSON of `Results.report()`."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from torchmetrics_pad.reporting.comparison import Comparison
from torchmetrics_pad.reporting.comparison_report import TableOptions

if TYPE_CHECKING:
    from pandas import DataFrame

_TEST_COLUMNS = ("difference", "difference_low", "difference_high", "p", "p_holm")
_BOUND_COLUMNS = ("low", "high", "difference_low", "difference_high")
_ROUNDED_COLUMNS = ("value", "std", "difference", *_BOUND_COLUMNS)
_LABEL_COLUMNS = ("model", "group", "published")
_WIDE_SUFFIXES = {"value": "", "std": "_std", "low": "_low", "high": "_high", "p_holm": "_p_holm"}


def build_comparison_dataframe(comparison: Comparison) -> "DataFrame":
    """Return one row per group, model, output and score."""
    import pandas as pd

    outputs, keys = zip(*comparison.value_ids, strict=True)
    has_published = any(model.is_published for model in comparison.list_models())
    frames = []
    for group, models in comparison.statistics.items():
        for name, model in models.items():
            data: dict[str, Any] = {"model": name}
            if comparison.is_per_group:
                data["group"] = [group] * len(keys)
            if has_published:
                data["published"] = model.is_published
            data |= {"output": outputs, "score": keys, "value": model.mean, "std": model.std}
            if model.bounds is not None:
                data["low"], data["high"] = model.bounds
            if model.difference is not None:
                test_results = (*model.difference, model.p_value, model.holm_p_value)
                data |= dict(zip(_TEST_COLUMNS, test_results, strict=True))
            elif model.bounds is not None and name == comparison.baseline:
                data |= dict.fromkeys(_TEST_COLUMNS, math.nan)
            frame = pd.DataFrame(data)
            frames.append(frame[~np.isnan(model.mean)] if model.is_published else frame)
    return pd.concat(frames, ignore_index=True)


def build_export_dataframe(comparison: Comparison, options: TableOptions) -> "DataFrame":
    """Return the content of a CSV report. In the wide layout, its columns have two levels."""
    import pandas as pd

    frame = _build_long_dataframe(comparison, options)
    if not options.is_wide:
        return frame
    rows = [
        {(name, ""): record[name] for name in _LABEL_COLUMNS if name in record}
        | {
            (output, key): value
            for output, values in record["outputs"].items()
            for key, value in values.items()
        }
        for record in _pivot_records(comparison, frame)
    ]
    frame = pd.DataFrame(rows)
    columns: Any = frame.columns
    return frame.set_axis(pd.MultiIndex.from_tuples(columns), axis=1)


def build_export_records(comparison: Comparison, options: TableOptions) -> Any:
    """Return the content of a JSON report, with one record per row of the CSV report."""
    frame = _build_long_dataframe(comparison, options)
    return _pivot_records(comparison, frame) if options.is_wide else frame.to_dict("records")


def _build_long_dataframe(comparison: Comparison, options: TableOptions) -> "DataFrame":
    """Apply `digits` and `has_intervals` to the DataFrame. P-values are not rounded."""
    frame = build_comparison_dataframe(comparison)
    if not options.has_intervals:
        frame = frame.drop(columns=list(_BOUND_COLUMNS), errors="ignore")
    columns = [column for column in _ROUNDED_COLUMNS if column in frame]
    for key, decimals in options.digits.items():
        rows = frame["score"] == key
        frame.loc[rows, columns] = frame.loc[rows, columns].round(decimals)
    return frame


def _pivot_records(comparison: Comparison, frame: "DataFrame") -> list[dict[str, Any]]:
    """Return one record per group and model, with the wide table's values by output and key."""
    has_std = any(model.run_count > 1 for model in comparison.list_models())
    columns = [name for name in _WIDE_SUFFIXES if name in frame and (has_std or name != "std")]
    records: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in frame[frame["output"].isin(comparison.displayed_outputs)].to_dict("records"):
        labels = {name: row[name] for name in _LABEL_COLUMNS if name in row}
        record = records.setdefault(tuple(labels.values()), labels | {"outputs": {}})
        record["outputs"].setdefault(row["output"], {}).update(
            {row["score"] + _WIDE_SUFFIXES[name]: row[name] for name in columns}
        )
    return list(records.values())
