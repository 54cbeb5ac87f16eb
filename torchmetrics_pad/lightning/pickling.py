"""Converts between the state of `MetricsCallback` and the plain data in its pickles.

Format 3 pickles a tuple of a configuration and the attributes that the callback does not define.
Formats 1 and 2 pickled the callback's `__dict__`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from torchmetrics_pad.lightning.epoch_state import EpochState

# Maps the attributes of an epoch in formats 1 and 2 to the fields of `EpochState`.
_LEGACY_EPOCH_FIELDS = {
    "metrics": "metrics",
    "name": "name",
    "suffix": "suffix",
    "keys": "keys",
    "batches": "batch_count",
    "fed": "has_updates",
    "repeats": "padding_count",
    "may_share_rows": "may_share_rows",
}


class LegacyObject:
    """Receives the attributes of an internal class that a pickle of format 1 or 2 names."""


def export_epochs(epochs_by_stage: Mapping[str, Sequence[EpochState]]) -> dict[str, list[Any]]:
    names = [field.name for field in fields(EpochState)]
    return {
        stage: [{name: getattr(epoch, name) for name in names} for epoch in epochs]
        for stage, epochs in epochs_by_stage.items()
    }


def import_epochs(configs_by_stage: Mapping[str, Sequence[Any]]) -> dict[str, list[EpochState]]:
    return {
        stage: [EpochState(**config) for config in configs]
        for stage, configs in configs_by_stage.items()
    }


def migrate_state(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Convert a state of format 1 or 2 to format 3. Format 1 lacks several attributes."""
    attributes = dict(state)
    interval, resume = vars(attributes.pop("_media"))["_every"], attributes.pop("_resuming", None)
    config = {
        "metrics": attributes.pop("_templates"),
        "stages": attributes.pop("_stages"),
        "prog_bar": attributes.pop("_prog_bar"),
        "figures_every": "auto" if interval is None else interval,
        "dataloader_names": attributes.pop("_dataloader_names", False),
        "state_key": attributes.pop("_state_key", None),
        "logged_keys": attributes.pop("_logged", {}),
        "running": _migrate_epochs(attributes.pop("_running")),
        "finished": _migrate_epochs(attributes.pop("_finished")),
        "resume": {
            "loaded": getattr(resume, "loaded", {}),
            "interrupted": getattr(resume, "cut_short", None),
            "persistent": getattr(resume, "lasting", {}),
        },
    }
    return config, attributes


def _migrate_epochs(epochs_by_stage: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
    def migrate_epoch(attributes: Mapping[str, Any]) -> dict[str, Any]:
        config = {"name": "", "updated": list(attributes.get("_updated", ()))}
        renames = _LEGACY_EPOCH_FIELDS.items()
        return config | {new: attributes[old] for old, new in renames if old in attributes}

    return {
        stage: [migrate_epoch(vars(epoch)) for epoch in epochs]
        for stage, epochs in epochs_by_stage.items()
    }
