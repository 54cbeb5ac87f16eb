"""Matches the labels of a pandas object of predicted quantiles to the declared levels."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchmetrics_pad.ir.placeholders import find_level_index

_NUMBER_PATTERN = re.compile(r"\d*\.?\d+(?:e-\d+)?")


def select_quantiles(preds: Any, levels: Sequence[float]) -> list[Any] | None:
    """Split the Series or DataFrame `preds` into one pandas object per level, in their order.

    Returns None if `preds` has no labeled quantile axis, and so is read by position.
    """
    if preds.ndim == 1:
        # A Series is one element's quantiles, or with a single level one value per row.
        return None if len(levels) == 1 else _select_in_series(preds, levels)
    columns = preds.columns
    if columns.nlevels == 2:
        for axis in (1, 0):
            if (labels := _match_labels(columns.unique(axis), levels)) is not None:
                return [preds.xs(label, axis=1, level=axis) for label in labels]
    elif (labels := _match_labels(columns, levels)) is not None:
        return [preds[label] for label in labels]
    elif list(columns) == list(range(len(columns))):
        return None
    elif len(levels) == 1 and not any(isinstance(label, float) for label in columns):
        return None  # The columns are outputs.
    raise _create_mismatch_error(columns, levels)


def _select_in_series(preds: Any, levels: Sequence[float]) -> list[Any] | None:
    if (labels := _match_labels(preds.index, levels)) is not None:
        return [np.asarray(preds.loc[label]) for label in labels]
    if preds.index.dtype.kind in "iu":
        return None
    raise _create_mismatch_error(preds.index, levels)


def _match_labels(labels: Any, levels: Sequence[float]) -> list[Any] | None:
    """Return the label of each level, such as 0.1, "q0.1", "p10" or "10%", if all are unique."""
    if list(labels) == list(range(len(labels))):
        return None
    label_numbers = [(label, _NUMBER_PATTERN.findall(str(label))) for label in labels]
    for divisor in (1, 100):
        matches: list[list[Any]] = [[] for _ in levels]
        for label, numbers in label_numbers:
            index = find_level_index(levels, float(numbers[-1]) / divisor) if numbers else None
            if index is not None:
                matches[index].append(label)
        if all(len(match) == 1 for match in matches):
            return [label for (label,) in matches]
    return None


def _create_mismatch_error(labels: Any, levels: Sequence[float]) -> ValueError:
    return ValueError(
        f"`preds` is labeled {list(labels)}, but `quantiles` is {list(levels)}. Label exactly one "
        "column with each level, as in 0.1, 'q0.1' or 'p10', or pass `.to_numpy()` to read the "
        "columns in the order of `quantiles`."
    )
