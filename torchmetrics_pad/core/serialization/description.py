"""The description of a state: JSON data that determines which metrics can load or merge it."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from torch import Tensor

from torchmetrics_pad._warnings import warn_user
from torchmetrics_pad.core.serialization.encoding import bytes_to_tensor, tensor_to_bytes
from torchmetrics_pad.core.spec import MetricSpec
from torchmetrics_pad.ir.expr import Expr, Op
from torchmetrics_pad.ir.traversal import rewrite_graph
from torchmetrics_pad.lowering.state_layout import StateLayout

FORMAT_VERSION = 3

# These options do not change the accumulated values, so they need not match.
_IGNORED_OPTIONS = ("reduction", "output_weights", "backend")
_IDENTITY_VALUES = {"scale": 1, "offset": 0}

type Description = dict[str, Any]


def describe_state(
    spec: MetricSpec,
    layout: StateLayout,
    num_outputs: int | None,
    partition_config: Mapping[str, Any],
) -> Description:
    """Return the description of a metric's state, with the types that JSON decodes to."""
    options = {"names": spec.names, **spec.options.get_non_defaults()}
    scores, formulas = [], {}
    for key, score, _ in spec.visible_entries:
        scores.append(score.metadata.builtin_name or key)
        if score.metadata.builtin_name:
            options |= score.parameters
        else:
            formulas[key] = score.graph.digest
    description = {
        "format": FORMAT_VERSION,
        "scores": scores,
        "formulas": formulas,
        "num_outputs": num_outputs,
        "options": options,
        "cells": partition_config,
        "fields": _describe_fields(layout),
    }
    return dict(json.loads(json.dumps(description)))


@lru_cache(maxsize=512)
def _describe_fields(layout: StateLayout) -> list[str]:
    """Identify each field by the digests of the expressions that it accumulates."""

    def describe_part(part: object) -> str:
        if not isinstance(part, Expr):
            return str(part)
        # Input checks do not change the accumulated value, so they are left out of the digest.
        (unchecked,) = rewrite_graph(
            [part], lambda node, args: args[0] if node.op is Op.CHECKED else None
        )
        return unchecked.digest[:12]

    keys = (key for group in layout.accumulator_groups for key in group.fields)
    return [" ".join(map(describe_part, key)) for key in keys]


def get_compatibility_key(description: Description) -> Description:
    """Return the values, other than `num_outputs`, that must be equal in compatible states.

    State names and the callback's state key hash the result, so its keys and order are fixed.
    """
    options = {name: _normalize_option(value) for name, value in description["options"].items()}
    options = {
        name: value
        for name, value in options.items()
        if name not in _IGNORED_OPTIONS and value not in (None, _IDENTITY_VALUES.get(name))
    }
    scores = {"scores": description["scores"], "formulas": description["formulas"]}
    return {**scores, **options, **description["cells"], "fields": description["fields"]}


def _normalize_option(value: Any) -> Any:
    """Convert integers to floats, and a list of equal numbers to that number."""
    if not isinstance(value, list):
        return float(value) if type(value) is int else value
    items = [_normalize_option(item) for item in value]
    is_uniform = all(isinstance(item, float) and item == items[0] for item in items)
    return items[0] if is_uniform else items


def validate_compatible(expected: Description, incoming: Description) -> None:
    """Raise `ValueError` unless a metric described by `expected` can load the `incoming` state."""
    local, saved = get_compatibility_key(expected), get_compatibility_key(incoming)
    if expected["num_outputs"] and incoming["num_outputs"]:
        local = {"num_outputs": expected["num_outputs"]} | local
        saved = {"num_outputs": incoming["num_outputs"]} | saved
    local_digests, saved_digests = local["formulas"], saved["formulas"]
    if local["scores"] == saved["scores"] and local_digests != saved_digests:
        keys = [key for key in local["scores"] if local_digests.get(key) != saved_digests.get(key)]
        raise ValueError(
            "Incompatible state: it was saved with a different formula or different parameters "
            f"for {keys}. Declare the score as it was declared when the state was saved."
        )
    # "fields" is compared last, because any other difference makes a clearer message.
    for name in sorted(local | saved, key="fields".__eq__):
        if local.get(name) != saved.get(name):
            raise ValueError(
                f"Incompatible state: it was saved with {name}={saved.get(name)!r}, but this "
                f"metric has {name}={local.get(name)!r}. Construct the metric with the arguments "
                "of the metric that saved the state."
            )


def encode_description(description: Description) -> Tensor:
    """Return the "description" entry of a state dict."""
    return bytes_to_tensor(json.dumps(description).encode())


def decode_description(entry: Any) -> Description:
    """Return the description in a "description" entry, which a pickle holds as a dict.

    Raises:
        ValueError: If the entry is missing or damaged, or if its format is too new.
    """
    try:
        description = dict(entry if isinstance(entry, dict) else json.loads(tensor_to_bytes(entry)))
        validate_format(description["format"])
    except (AttributeError, KeyError, TypeError, UnicodeDecodeError, json.JSONDecodeError):
        raise ValueError(
            "The state's `description` entry is missing or damaged. "
            "Pass the complete, unmodified `state_dict()`."
        ) from None
    return description


def validate_format(version: int) -> None:
    """Raise `ValueError` if `version` is the format of a later release."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The state has format {version}, but this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade torchmetrics_pad to load it."
        )


def warn_partial_state(description: Description) -> None:
    """Warn that a loaded state holds the rows of only one rank."""
    rank, world_size = description["shard"]
    warn_user(
        f"The loaded state of a persistent metric holds only the rows of rank {rank} of "
        f"{world_size}. For all rows, save a full Lightning checkpoint (`weights_only=False`), or "
        "call `state_dict()` inside `sync_context()`. To save none, use `persistent(False)`."
    )
