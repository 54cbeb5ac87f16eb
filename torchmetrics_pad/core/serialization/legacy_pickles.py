"""Converts the pickled attributes of formats 1 and 2 to the data of format 3.

Those formats pickled instance dictionaries, so the strings here are attribute names of earlier
releases. `pickle_aliases` resolves their class names to this module.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchmetrics_pad.core.compiled_metric import get_compiled_metric
from torchmetrics_pad.core.partition_config import describe_partitions
from torchmetrics_pad.core.serialization import format_1, window_migration
from torchmetrics_pad.core.serialization.description import Description
from torchmetrics_pad.core.serialization.formulas import decode_spec
from torchmetrics_pad.core.serialization.state_dict import export_entries, migrate_held_sums
from torchmetrics_pad.core.spec import MetricSpec
from torchmetrics_pad.core.state_store import StateReducer

# Maps a format 3 configuration key to the legacy attribute and its value if that is absent.
_METRIC_CONFIG: dict[str, tuple[str, Any]] = {
    "num_outputs": ("_outputs", None),
    "infers_num_outputs": ("_was_open", False),
    "partition_shape": ("_leading", ()),
    "partition_config": ("_cell_facts", None),
    "state_name": ("_state_name", None),
    "title": ("_title", ""),
    "reset_pending": ("_finished", False),
    "padding_count": ("_repeats_kept", 0),
    "legacy_description": ("_former_description", None),
    "groups": ("_groups", None),
    "resampling": ("_resampled", None),
    "row_count": ("_rows_seen", 0),
    "has_seen_units": ("_has_seen_units", None),
    "shard": ("_place", None),
    "metric": ("_inner", None),
}
_FORMAT_1_ATTRIBUTES = (
    *("_averages_groups", "_bare", "_columns", "_optional", "_required", "_round"),
    *("higher_is_better", "level"),
)
_FORMAT_2_ATTRIBUTES = ("_copies", "_has_own_compute", "_has_own_update", "_is_shared")


class Record:
    """An instance of a removed class, of which only the attributes are needed."""


def convert_built_in_score(name: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the format 3 data of a built-in score."""
    return {"name": name, "parameters": parameters}


def convert_custom_score(
    name: str, metadata: Record, graph: Any, parameters: Mapping[str, Any], per_output_values: Any
) -> dict[str, Any]:
    """Return the format 3 data of a user-defined score."""
    data = {"formula": graph, "per_output_values": per_output_values}
    return vars(metadata) | convert_built_in_score(name, parameters) | data


class ScoreEntryRecord(tuple[Any, ...]):
    """The key, the score data and the visibility of one score of a metric."""

    def __new__(cls, *fields: Any) -> "ScoreEntryRecord":
        return super().__new__(cls, fields)


def _convert_spec(record: Record) -> MetricSpec:
    fields = vars(record)
    return decode_spec(
        fields
        | {
            "scores": fields["entries"],
            "options": vars(fields["options"]),
            "unused_inputs": fields["unread"],
            "partition_type": fields["cells"],
        }
    )


class LegacyStateReducer:
    """The `dist_reduce_fx` of a pickled `Running`, whose states may have the layout of format 1."""

    def __init__(self, reducer: StateReducer, description: Description | None) -> None:
        self.reducer, self.description = reducer, description

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.description = attributes.get("description")
        if self.description is None:
            self.reducer = StateReducer(_convert_spec(attributes["recipe"]), attributes["outputs"])
        else:
            compiled = format_1.read_config(self.description).compiled
            self.reducer = StateReducer(compiled.spec, compiled.output_count)

    def __call__(self, states: Tensor) -> Tensor:
        compiled = get_compiled_metric(self.reducer.spec, self.reducer.output_count)
        migrated = [migrate_held_sums(sums, compiled, self.description) for sums in states]
        return self.reducer(torch.stack(migrated))


def convert_metric(pickled: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the configuration and the remaining attributes of a metric."""
    attributes = dict(pickled)
    config = {key: attributes.pop(*legacy) for key, legacy in _METRIC_CONFIG.items()}
    description = attributes.pop("_description")
    convert = _convert_format_1_metric if description["format"] == 1 else _convert_format_2_metric
    return config | convert(config, attributes, description), attributes


def _convert_format_1_metric(
    config: Mapping[str, Any], attributes: dict[str, Any], description: Description
) -> dict[str, Any]:
    """Return the configuration that the description implies, and remove obsolete `attributes`."""
    removed = {name: attributes.pop(name) for name in _FORMAT_1_ATTRIBUTES if name in attributes}
    legacy = format_1.read_config(
        description,
        averages_groups=removed.get("_averages_groups", False),
        has_unit_indices="group" in removed.get("_required", ()),
        level=removed.get("level", 0.95),
    )
    compiled, groups, resampling = legacy
    if groups is not None and "PerPeriod" in config["title"]:
        groups = groups._replace(min_rows=None)
    sums = legacy.convert_sums(description, attributes.pop(config["state_name"]))
    has_units = resampling is not None and resampling.has_unit_indices
    return {
        "spec": compiled.spec,
        "num_outputs": compiled.output_count,
        "partition_shape": tuple(sums.shape[:-1]),
        "partition_config": describe_partitions(groups, resampling),
        "legacy_description": description,
        "groups": groups,
        "resampling": resampling,
        "has_seen_units": has_units if config["row_count"] else None,
        "state_dict": {"state": sums, "description": legacy.describe_state()},
    }


def _convert_format_2_metric(
    config: Mapping[str, Any], attributes: dict[str, Any], description: Description
) -> dict[str, Any]:
    """Return the spec and the state dict, and remove them and obsolete names from `attributes`."""
    for name in _FORMAT_2_ATTRIBUTES:
        attributes.pop(name, None)
    spec_record, sums, batches = (attributes.pop(name) for name in ("_recipe", "_sums", "_kept"))
    if window_migration.is_legacy(description):
        # Without a spec, `Stitched` derives the current one from the metric that it wraps.
        description_with_dtypes = description | {"input_dtypes": attributes.pop("_dtypes")}
        entries = {"state": sums, "description": description_with_dtypes}
        return {"spec": None, "legacy_description": description, "state_dict": entries}
    spec = _convert_spec(spec_record)
    compiled = get_compiled_metric(spec, config["num_outputs"] or 1)
    samples = batches[0] if batches else None
    entries = export_entries(compiled, description, sums, samples, as_tensor=False)
    return {"spec": spec, "state_dict": entries}


def convert_view(pickled: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the configuration and the remaining attributes of a `MetricView`."""
    attributes = dict(pickled)
    return {"metric": attributes.pop("_suite"), "index": attributes.pop("_position")}, attributes


def convert_loss(pickled: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the configuration and the remaining attributes of a `Loss`."""
    attributes = dict(pickled)
    del attributes["_handle"], attributes["_positional"]
    spec = _convert_spec(attributes.pop("_recipe"))
    return {"spec": spec, "per_sample": attributes.pop("per_sample")}, attributes
