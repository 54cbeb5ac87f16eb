"""Migrates the description of a format 2 state that was saved before `interval_score` changed."""

from typing import Any

from torch import Tensor

from torchmetrics_pad._warnings import warn_user
from torchmetrics_pad.core.definition import trace_built_in
from torchmetrics_pad.core.serialization.description import Description
from torchmetrics_pad.ir.ops import maximum
from torchmetrics_pad.ir.placeholders import Sample
from torchmetrics_pad.ir.reductions import total
from torchmetrics_pad.ir.traversal import find_statistics


def migrate_description(description: Description, sums: object) -> Description:
    """Rename the `interval_score` field of a state that was saved with the penalty 2/α.

    For asymmetric levels that penalty was wrong. The saved sum does not separate the two sides of
    the interval, so it cannot be corrected: it is kept, with a warning. `Stitched` saves inputs
    instead of sums, and therefore gets the corrected score.
    """
    if description["format"] != 2:
        return description
    if (wrapped := description["cells"].get("scored by")) is not None:
        fields = _migrate_fields(wrapped["fields"], wrapped["scores"], wrapped.get("quantiles"))
        partition_config = description["cells"] | {"scored by": wrapped | {"fields": fields}}
        return description | {"cells": partition_config}
    levels = description["options"].get("quantiles")
    fields = _migrate_fields(description["fields"], description["scores"], levels)
    if fields != description["fields"] and isinstance(sums, Tensor) and sums.any():
        warn_user(
            "This state was saved when `interval_score` applied the penalty 2/α to both sides, "
            f"which is wrong for quantiles={levels}. Its rows keep that penalty until "
            "`reset()`. All other scores are unaffected."
        )
    return description | {"fields": fields}


def _migrate_fields(fields: list[str], scores: list[str], levels: Any) -> list[str]:
    if levels is None or "interval_score" not in scores:
        return fields
    graph = trace_built_in("interval_score", {"quantiles": levels}).graph
    (current,) = (node for node in find_statistics([graph]) if node is not total(1))
    levels = levels if isinstance(levels, list) else [levels]
    predicted = dict(zip(levels, Sample().quantiles(levels), strict=True))
    low, high = predicted[min(levels)], predicted[max(levels)]
    distance = maximum(low - Sample.target, 0) + maximum(Sample.target - high, 0)
    legacy = total(high - low + 2 / (1 - (max(levels) - min(levels))) * distance)
    return [field.replace(legacy.digest[:12], current.digest[:12]) for field in fields]
