"""Assigns the entries of a step's output to the `update` parameters of each metric."""

from collections.abc import Collection, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

from torchmetrics import Metric

from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.lightning import third_party

STEP_METHODS = {"train": "training_step", "val": "validation_step", "test": "test_step"}

# Every metric receives these inputs, and raises an error if it cannot apply them.
_COMMON_INPUTS = ("mask", "weight")
_SIMILARITY_THRESHOLD = 0.8
_SYNONYMS = {"sample_weight": "weight", "sample_weights": "weight"}


def assign_inputs(stage: str, outputs: Any, metrics: Mapping[str, Metric]) -> dict[str, list[str]]:
    """Return, for each metric's name, the keys of `outputs` that its `update` receives.

    Unused entries are allowed, unless their keys look like misspelled input names.
    """
    entries = {}
    if isinstance(outputs, Mapping):
        entries = {
            key: value for key, value in outputs.items() if key != "loss" and value is not None
        }
    for metric in metrics.values():
        if any(name not in entries for name in _get_required_inputs(metric)):
            raise create_output_error(stage, outputs, metric)
    assignment = {name: _filter_inputs(metric, entries) for name, metric in metrics.items()}
    accepted_names = set(_COMMON_INPUTS).union(
        *(item.get_accepted_inputs() for item in metrics.values() if isinstance(item, BaseMetric))
    )
    for key, value in entries.items():
        has_rows = getattr(value, "ndim", isinstance(value, list | tuple))
        if has_rows and not any(key in keys for keys in assignment.values()):
            _reject_misspelling(stage, str(key), accepted_names - entries.keys())
    return assignment


def create_output_error(stage: str, outputs: Any, metric: Metric) -> TypeError:
    """Return the error for a step whose `outputs` lack an input that `metric` requires."""
    keys = ["loss"] * (stage == "train") + list(_get_required_inputs(metric))
    example = ", ".join(f'"{key}": {key}' for key in keys)
    actual = f"the keys {list(outputs)}" if isinstance(outputs, Mapping) else type(outputs).__name__
    return TypeError(
        f"MetricsCallback got {actual} from `{STEP_METHODS[stage]}`. End the step with\n\n"
        f"    return {{{example}}}\n\nor omit {stage!r} from the callback's `stages`."
    )


def _get_required_inputs(metric: Metric) -> Sequence[str]:
    if not isinstance(metric, BaseMetric):
        return third_party.get_required_inputs(metric)
    override_inputs = third_party.get_required_inputs(metric) if metric.overrides_update else []
    return list(dict.fromkeys([*metric.get_required_inputs(), *override_inputs]))


def _filter_inputs(metric: Metric, names: Collection[str]) -> list[str]:
    if isinstance(metric, BaseMetric):
        accepted_names = metric.filter_inputs(names)
    else:
        accepted_names = third_party.filter_inputs(metric, names)
    return [name for name in names if name in accepted_names or name in _COMMON_INPUTS]


def _reject_misspelling(stage: str, key: str, missing_names: Collection[str]) -> None:
    lowercase_key = key.lower()
    for name in sorted(missing_names):
        is_similar = SequenceMatcher(None, lowercase_key, name).ratio() >= _SIMILARITY_THRESHOLD
        if (
            (is_similar and lowercase_key[0] == name[0])
            or sorted(lowercase_key) == sorted(name)
            or _SYNONYMS.get(lowercase_key) == name
        ):
            raise ValueError(
                f'`{STEP_METHODS[stage]}` returned the key "{key}", which no metric accepts. '
                f'Rename it to "{name}" if it is that input, and otherwise to a less similar name.'
            )
