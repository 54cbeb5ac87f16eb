"""Converts a snapshot to a pandas DataFrame."""

from typing import TYPE_CHECKING, Any

import numpy as np

from torchmetrics_pad.reporting.snapshot import Snapshot

if TYPE_CHECKING:
    from pandas import DataFrame

OVERALL = "overall"  # The output name under which tables list a score's overall value.
_SINGLE_UNNAMED_OUTPUT = ("output 0",)


def list_visible_columns(snapshot: Snapshot) -> list[tuple[str, str, int]]:
    """Return the output name, score key and column index of each value in the metric's result.

    The values of a single unnamed output are listed once, under `OVERALL`.
    """
    if OVERALL in snapshot.names:
        raise ValueError(
            f"`names` contains {OVERALL!r}, which tables reserve for the value over all outputs. "
            "Rename that output."
        )
    get_index = snapshot.columns.get_index
    per_output_keys = snapshot.list_keys("everywhere", "per_output", by_output=True)
    overall = [(OVERALL, key, get_index(key)) for key in snapshot.list_keys("everywhere")]
    if snapshot.names == _SINGLE_UNNAMED_OUTPUT:
        keys = snapshot.list_keys("per_output", by_output=True)
        return overall + [(OVERALL, key, get_index(key, 0)) for key in keys]
    return overall + [
        (name, key, get_index(key, output))
        for output, name in enumerate(snapshot.names)
        for key in per_output_keys
    ]


def build_dataframe(snapshot: Snapshot) -> "DataFrame":
    """Return one row per value. The means over groups come first, and their `group` is None."""
    import pandas as pd

    outputs, keys, columns = map(list, zip(*list_visible_columns(snapshot), strict=True))
    groups = snapshot.groups
    nonempty_groups = np.flatnonzero(groups.row_counts) if groups else np.empty(0, int)
    block_count = 1 + len(nonempty_groups)
    data: dict[str, Any] = {"output": outputs * block_count, "score": keys * block_count}
    if groups is not None:
        names = [None, *(groups.names[index] for index in nonempty_groups.tolist())]
        data["group"] = pd.Series(np.array(names, object).repeat(len(keys)), dtype=object)
    for field in ("value", "low", "high"):
        if (overall := getattr(snapshot.values, field)) is not None:
            per_group = getattr(groups.values, field) if groups else None
            group_values = (
                np.full(len(nonempty_groups) * len(keys), np.nan)
                if per_group is None
                else per_group[nonempty_groups][:, columns]
            )
            data[field] = np.concatenate([overall[columns], group_values.ravel()])
    return pd.DataFrame(data)
