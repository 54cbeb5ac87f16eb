"""`drop_padding`, for metrics that a LightningModule updates itself."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from torchmetrics_pad._warnings import warn_user
from torchmetrics_pad.core import custom_ops
from torchmetrics_pad.lightning.internals import get_running_batch, get_trainer
from torchmetrics_pad.lightning.padding.step import Selection, StepContext

# A compiled graph cannot hold a module, so it holds the module's `id`.
_MODULES: WeakValueDictionary[int, Any] = WeakValueDictionary()


def drop_padding[Rows](
    module: Any, batch_idx: int, *tensors: Rows, dataloader_idx: int | None = None
) -> tuple[Rows, ...]:
    """Return the tensors of a step without the samples that `DistributedSampler` duplicated.

    If the rows of those samples cannot be identified, all rows are returned, with a warning.
    `UnpaddedBatchSampler` makes this call unnecessary.

    Args:
        module: The LightningModule whose step is running.
        batch_idx: The step's batch index.
        tensors: The predictions, the target, and any other values with the same rows.
        dataloader_idx: The index of the step's dataloader. By default, Lightning supplies it.

    Returns:
        `tensors` in the same order, without the padding rows. In one process they are unchanged.

    Example:
        >>> import lightning.pytorch as pl
        >>> import torch
        >>> import torchmetrics_pad as tp
        >>> class Model(pl.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.mae = tp.MeanAbsoluteError()
        ...     def validation_step(self, batch, batch_idx):
        ...         preds, target = tp.drop_padding(self, batch_idx, batch + 0.5, batch)
        ...         self.mae.update(preds, target)
        ...         self.log("mae", self.mae)
        >>> trainer = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        >>> loader = torch.utils.data.DataLoader(torch.zeros(8, 3), batch_size=4)
        >>> trainer.validate(Model(), loader, verbose=False)
        [{'mae': 0.5}]
    """
    if (trainer := get_trainer(module)) is None or not tensors:
        return tensors
    if not torch.compiler.is_dynamo_compiling():
        selection = _select_real_rows(module, batch_idx, tensors, dataloader_idx)
        return tensors if selection is None else tuple(selection.select_rows(tensors))
    if trainer.world_size == 1:
        return tensors
    if not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in tensors):
        arguments = (module, batch_idx, *tensors)
        return custom_ops.call_eagerly(drop_padding, *arguments, dataloader_idx=dataloader_idx)  # type: ignore[no-any-return]
    return _drop_padding_in_graph(module, batch_idx, tensors, dataloader_idx)


def _select_real_rows(
    module: Any, batch_idx: int, values: Sequence[Any], dataloader_idx: int | None
) -> Selection | None:
    trainer = get_trainer(module)
    if trainer.state.stage is None:
        return None
    batch, running_idx = get_running_batch(trainer)
    step = StepContext(
        trainer, batch, batch_idx, running_idx if dataloader_idx is None else dataloader_idx
    )
    return step.select_real_rows(values, _get_target_index(values))


def _get_target_index(values: Sequence[Any]) -> int:
    return min(1, len(values) - 1)


def _drop_padding_in_graph(
    module: Any, batch_idx: int, tensors: Sequence[Any], dataloader_idx: int | None
) -> tuple[Any, ...]:
    """Compute the indices at run time in an operator, and select rows differentiably."""
    _register_module(module)
    detached = [tensor.detach() for tensor in tensors]
    results = list(tensors)
    for axis, indices in enumerate(
        _RETAINED_INDICES_OP(id(module), batch_idx, detached, dataloader_idx)
    ):
        for position, tensor in enumerate(tensors):
            if _has_target_size(tensor, tensors, axis):
                results[position] = results[position].index_select(axis, indices.to(tensor.device))
    return tuple(results)


@custom_ops.mark_trace_constant
def _register_module(module: Any) -> None:
    _MODULES[id(module)] = module


def _list_dynamic_axes(tensors: Sequence[Tensor]) -> range:
    """Omit the last of several axes. It holds the outputs, whose number must be static."""
    return range(max(1, tensors[_get_target_index(tensors)].ndim - 1))


def _has_target_size(tensor: Tensor, tensors: Sequence[Tensor], axis: int) -> bool:
    target = tensors[_get_target_index(tensors)]
    return tensor.ndim > axis and tensor.shape[axis] == target.shape[axis]


def _compute_retained_indices(
    module_id: int, batch_idx: int, tensors: Sequence[Tensor], dataloader_idx: int | None
) -> list[Tensor]:
    """Return the indices to keep on each dynamic axis of the target."""
    target_index = _get_target_index(tensors)
    target = tensors[target_index]
    retained: list[Sequence[int]] = [
        range(target.shape[axis]) for axis in _list_dynamic_axes(tensors)
    ]
    selection = _select_real_rows(_MODULES[module_id], batch_idx, tensors, dataloader_idx)
    if selection is not None and selection.is_all_padding:
        retained[0] = ()
    elif selection is not None and (location := selection.locations[target_index]):
        axis = location.axis
        in_graph = [
            location if _has_target_size(tensor, tensors, axis) else None for tensor in tensors
        ]
        if axis < len(retained) and in_graph == selection.locations:
            retained[axis] = location.retained_indices
        else:
            warn_user(
                "Under torch.compile, drop_padding needs the samples on the same axis of each "
                "tensor, and not on the last of several. The padding is counted twice. For exact "
                "values, use `batch_sampler=torchmetrics_pad.UnpaddedBatchSampler(...)`."
            )
    return [torch.tensor(indices, dtype=torch.int64, device=target.device) for indices in retained]


def _create_fake_indices(
    module_id: int, batch_idx: int, tensors: Sequence[Tensor], dataloader_idx: int | None
) -> list[Tensor]:
    context, target = torch.library.get_ctx(), tensors[_get_target_index(tensors)]
    axes = _list_dynamic_axes(tensors)
    return [target.new_empty(context.new_dynamic_size(), dtype=torch.int64) for _ in axes]


_RETAINED_INDICES_OP = custom_ops.define_operator(
    "retained_indices(int module_id, SymInt batch_idx, Tensor[] tensors, SymInt? dataloader_idx)"
    " -> Tensor[]",
    _compute_retained_indices,
    _create_fake_indices,
)
