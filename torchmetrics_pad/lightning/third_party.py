"""Updates, syncs, saves and restores third-party metrics, such as those of TorchMetrics."""

# TorchMetrics has no public interface to the signature or the registered states of a metric.
# ruff: noqa: SLF001

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from torchmetrics_pad.core.distributed import Ranks, gather_nonempty

# Maps the module path of a metric, and of each metric nested in it, to its attributes.
type SavedAttributes = dict[str, dict[str, Any]]

_COUNTER_NAMES = ("_update_count", "_num_vals_seen")  # The second belongs to `Running`.


def get_required_inputs(metric: Metric) -> list[str]:
    """Return the parameters of `update` that have no default."""
    names = [
        parameter.name
        for parameter in _list_update_parameters(metric)
        if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
        and parameter.default is Parameter.empty
    ]
    return names or ["preds", "target"]


def filter_inputs(
    metric: Metric, names: Collection[str], quantifier: Callable[..., bool] = any
) -> list[str]:
    """Return the `names` that `metric` accepts, or `any` or `all` of the metrics that it wraps."""
    leaves = [child for child in _list_delegates(metric) if not _list_delegates(child)] or [metric]
    accepted_names = [leaf._filter_kwargs(**dict.fromkeys(names)) for leaf in leaves]
    return [name for name in names if quantifier(name in accepted for accepted in accepted_names)]


def update_metric(metric: Metric, arguments: Mapping[str, Any]) -> bool:
    """Update `metric` with the rows that "mask" selects, and return whether there were any."""
    class_name, accepted_by_all = type(metric).__name__, filter_inputs(metric, arguments, all)
    if "weight" in arguments and "weight" not in accepted_by_all:
        raise ValueError(
            f'The step returned "weight", but {class_name} accepts no weights. Use a metric of '
            "torchmetrics_pad, or rename the key."
        )
    inputs = {name: _detach_tensor(arguments[name]) for name in filter_inputs(metric, arguments)}
    # A wrapper may slice its arguments, so it receives a mask only if that is elementwise.
    mask_shape = getattr(inputs.get("mask"), "shape", None)
    target_shape = getattr(inputs.get("target"), "shape", None)
    is_elementwise = mask_shape is not None and mask_shape == target_shape
    if "mask" in arguments and (
        "mask" not in accepted_by_all or (_list_delegates(metric) and not is_elementwise)
    ):
        inputs.pop("mask", None)
        inputs = _select_rows(class_name, inputs, torch.as_tensor(arguments["mask"]) != 0)
    if has_rows := all(value.numel() for value in inputs.values() if isinstance(value, Tensor)):
        metric.update(**inputs)
    return has_rows


@contextmanager
def sync_over_ranks(metric: Metric, ranks: Ranks) -> Iterator[None]:
    """Make `compute` gather from `ranks`, in each nested metric with default sync options."""
    originals: list[tuple[Any, Any]] = [
        (member, member.distributed_available_fn)
        for member in (_get_members(metric).values() if ranks.world_size > 1 else ())
        if member.dist_sync_fn is None and member.process_group is None
    ]
    for member, _ in originals:
        member.dist_sync_fn = partial(gather_nonempty, ranks)
        member.distributed_available_fn = lambda: True
    try:
        yield
    finally:
        for member, is_available in originals:
            member.dist_sync_fn, member.distributed_available_fn = None, is_available


def export_persistent_tensors(metric: Metric) -> SavedAttributes:
    """Return the tensors that survive `reset`, such as the extremes of a `MinMaxMetric`."""
    return {
        path: {
            name: value
            for name, value in vars(member).items()
            if isinstance(value, Tensor) and name[0] != "_" and name not in member._defaults
        }
        for path, member in _get_members(metric).items()
    }


def export_states(metric: Metric) -> SavedAttributes:
    """Return the registered states, whether or not they are persistent, and the update counts."""
    return {
        path: {
            name: getattr(member, name)
            for name in (*member._defaults, *_COUNTER_NAMES)
            if hasattr(member, name)
        }
        for path, member in _get_members(metric).items()
    }


def restore_attributes(metric: Metric, shards: Sequence[SavedAttributes]) -> None:
    """Merge the attributes that one or more ranks have exported, and assign them to `metric`."""
    for path, member in _get_members(metric).items():
        for name in shards[0].get(path, ()):
            values = [shard[path][name] for shard in shards]
            if isinstance(values[0], list):
                merged: Any = [item.to(member.device) for items in values for item in items]
            elif not isinstance(values[0], Tensor):
                merged = sum(values)
            elif len(values) == 1:
                merged = values[0].to(member.device)
            elif callable(reduce := member._reductions.get(name)):
                merged = reduce(torch.stack(values)).to(member.device)
            else:
                raise ValueError(
                    f"The checkpoint holds a partial epoch from {len(values)} ranks, and the state "
                    f"{name!r} of {type(member).__name__} has no `dist_reduce_fx` to merge them. "
                    f"Resume on {len(values)} ranks."
                )
            setattr(member, name, merged)


def _get_members(metric: Metric) -> dict[str, Metric]:
    """Return `metric` and the metrics nested in it, by module path."""
    return {path: module for path, module in metric.named_modules() if isinstance(module, Metric)}


def _list_update_parameters(metric: Metric) -> list[Parameter]:
    return list(metric._update_signature.parameters.values())


def _list_delegates(metric: Metric) -> list[Metric]:
    """Return the metrics nested in a wrapper whose `update` forwards `**kwargs`."""
    parameters = _list_update_parameters(metric)
    if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters):
        return []
    return [member for member in _get_members(metric).values() if member is not metric]


def _detach_tensor(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _select_rows(class_name: str, inputs: Mapping[str, Any], mask: Tensor) -> dict[str, Any]:
    tensors = {name: value for name, value in inputs.items() if getattr(value, "ndim", 0)}
    is_elementwise = mask.ndim > 1 and any(value.ndim == mask.ndim for value in tensors.values())
    if is_elementwise and torch.equal(mask.all(-1), mask.any(-1)):
        mask = mask[..., 0]
    is_row_mask = mask.ndim == 1 or all(value.ndim > mask.ndim for value in tensors.values())
    if not is_row_mask or any(value.shape[: mask.ndim] != mask.shape for value in tensors.values()):
        raise ValueError(
            f'{class_name} accepts no mask, so only whole rows can be excluded, but "mask" with '
            f"shape {tuple(mask.shape)} does not select rows. Use a metric of torchmetrics_pad."
        )
    return {**inputs, **{name: value[mask.to(value.device)] for name, value in tensors.items()}}
