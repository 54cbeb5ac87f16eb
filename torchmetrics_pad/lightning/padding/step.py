"""Removes the padding from the values of a Trainer's running step."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from torchmetrics_pad._torch_compat import tree_map
from torchmetrics_pad._warnings import warn_user
from torchmetrics_pad.lightning import internals
from torchmetrics_pad.lightning.padding import collation, matching
from torchmetrics_pad.lightning.padding.collation import BatchTensor
from torchmetrics_pad.lightning.padding.loader import LoaderPadding, get_loader_padding
from torchmetrics_pad.lightning.padding.matching import Location

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
# For each Trainer, the running batch and a copy of its containers from before the step.
_SNAPSHOTS: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()


class Selection(NamedTuple):
    """The rows of a step's values that are not padding."""

    locations: Sequence[Location | None]  # For each value; None leaves it unchanged.
    unlocated_count: int = 0  # Padding samples whose rows were not proved.
    is_all_padding: bool = False

    def select_rows(self, values: Sequence[Any]) -> list[Any]:
        if self.is_all_padding:
            return [_select_no_rows(value) for value in values]
        return list(map(_select_rows, values, self.locations))


class _LoaderBatch(NamedTuple):
    """One dataloader's part of the step's batch."""

    loader: Any
    padding: LoaderPadding | None
    batch_index: int

    def get_padding_rows(self) -> list[int]:
        return self.padding.rows.get(self.batch_index, []) if self.padding else []

    def count_unlocated(self) -> int:
        """Attribute the padding whose batch is unknown to the last batch."""
        is_last = self.padding and self.batch_index == self.padding.batch_count - 1
        return self.padding.unlocated_count if self.padding and is_last else 0

    def is_all_padding(self) -> bool:
        rows = self.get_padding_rows()
        return bool(
            rows and self.padding and len(rows) == self.padding.count_samples(self.batch_index)
        )

    def mark_tensors(self, batch: Any, has_hooks: bool) -> list[BatchTensor]:
        if not (rows := self.get_padding_rows()) or self.padding is None:
            tensors = (tensor for tensor in collation.iterate_tensors(batch) if tensor.ndim)
            return [collation.mark_rows(tensor, []) for tensor in tensors]
        if self.loader.collate_fn is default_collate and batch is not None and not has_hooks:
            sample_count = self.padding.count_samples(self.batch_index)
            return collation.mark_stacked_rows(batch, sample_count, rows)
        indices = self.padding.list_indices(self.batch_index)
        return collation.mark_collated_rows(self.loader, batch, indices, rows)


class StepContext(NamedTuple):
    """The running step of a Trainer. `batch` is None where Lightning does not expose it."""

    trainer: Any
    batch: Any
    batch_idx: int
    dataloader_idx: int

    def get_loaders(self) -> list[Any]:
        """Return the loaders that contribute to the batch."""
        combined_loader, mode = internals.get_combined_loader(self.trainer)
        loaders: list[Any] = combined_loader.flattened
        return [loaders[self.dataloader_idx]] if mode == "sequential" else loaders

    def is_batch_view(self, value: Any) -> bool:
        """Return whether `value` shares memory with the batch, so it has no other rank's rows."""
        output, tensors = collation.to_tensor(value), collation.iterate_tensors(self.batch)
        return output is not None and any(
            matching.shares_storage(tensor, output) for tensor in tensors
        )

    def record_batch(self) -> None:
        """Copy the batch's containers before the step, which may replace their tensors."""
        _SNAPSHOTS.pop(self.trainer, None)
        if self.trainer.world_size > 1 and any(
            item.get_padding_rows() for item in self._list_loader_batches()
        ):
            _SNAPSHOTS[self.trainer] = self.batch, tree_map(lambda leaf: leaf, self.batch)

    def select_real_rows(self, values: Sequence[Any], target_index: int) -> Selection | None:
        """Return None if the batch has no padding. Warn if its rows cannot be proved."""
        loader_batches = self._list_loader_batches()
        unlocated_count = sum(item.count_unlocated() for item in loader_batches)
        padding_count = unlocated_count + sum(
            len(item.get_padding_rows()) for item in loader_batches
        )
        if not padding_count:
            return None
        if all(item.is_all_padding() for item in loader_batches):
            return Selection([], is_all_padding=True)
        if not unlocated_count:
            with torch.device("cpu"):
                locations = _locate_padding(
                    self._mark_tensors(loader_batches), values, target_index
                )
            if locations is not None:
                return Selection(locations)
        _warn_once([item.padding for item in loader_batches if item.padding], padding_count)
        return Selection([None] * len(values), padding_count)

    def _list_loader_batches(self) -> list[_LoaderBatch]:
        return [
            self._get_loader_batch(index, loader) for index, loader in enumerate(self.get_loaders())
        ]

    def _get_loader_batch(self, loader_index: int, loader: Any) -> _LoaderBatch:
        if (padding := get_loader_padding(loader)) is None or not padding.batch_count:
            return _LoaderBatch(loader, None, 0)
        _, mode = internals.get_combined_loader(self.trainer)
        if mode != "max_size_cycle" and self.batch_idx >= padding.batch_count:
            return _LoaderBatch(loader, None, 0)
        # After a resume, `batch_idx` continues even if the loader has restarted.
        batch_index = internals.get_training_batch_index(self.trainer, loader_index)
        batch_index = self.batch_idx if batch_index is None else batch_index
        return _LoaderBatch(loader, padding, batch_index % padding.batch_count)

    def _mark_tensors(self, loader_batches: Sequence[_LoaderBatch]) -> list[BatchTensor]:
        recorded, snapshot = _SNAPSHOTS.get(self.trainer, (None, None))
        combined_batch = snapshot if recorded is self.batch else self.batch
        batches = [combined_batch] if len(loader_batches) == 1 else [None] * len(loader_batches)
        if len(loader_batches) > 1:
            with suppress(ValueError):  # A hook may have restructured the batch.
                batches = internals.split_combined_batch(self.trainer, combined_batch)
        owners = (self.trainer.lightning_module, self.trainer.datamodule)
        has_hooks = any(_is_overridden(owner, hook) for owner in owners for hook in _BATCH_HOOKS)
        sources: list[BatchTensor] = []
        for loader_batch, batch in zip(loader_batches, batches, strict=True):
            tensors = loader_batch.mark_tensors(batch, has_hooks)
            if not tensors and loader_batch.get_padding_rows():
                return []
            sources += tensors
        return sources


def _is_overridden(owner: Any, hook: str) -> bool:
    return (
        sum(hook in getattr(scope, "__dict__", ()) for scope in (owner, *type(owner).__mro__)) > 1
    )


def _warn_once(paddings: Sequence[LoaderPadding], padding_count: int) -> None:
    if not all(padding.has_warned for padding in paddings):
        warn_user(
            f"DistributedSampler duplicated {padding_count} sample(s) on rank "
            f"{paddings[0].sampler.rank} as padding. Their rows cannot be identified in the step's "
            "outputs, so they are counted twice. For exact values, construct the DataLoader with "
            "`batch_sampler=torchmetrics_pad.UnpaddedBatchSampler(sampler, batch_size)`."
        )
    for padding in paddings:
        padding.has_warned = True


def _locate_padding(
    sources: Sequence[BatchTensor], values: Sequence[Any], target_index: int
) -> list[Location | None] | None:
    """Return the location in each value, or None if one of them is not proved."""
    tensors = map(collation.to_tensor, (values[target_index], *values))
    outputs = [tensor for tensor in tensors if tensor is not None and tensor.ndim]
    if not outputs or not outputs[0].numel():
        return [None] * len(values) if outputs else None
    # A value that shares the target's leading axes, such as `position`, has its row order too.
    shape = outputs[0].shape
    outputs = [
        output
        for output in outputs
        if output.shape[: len(shape)] == shape[: output.ndim] and output.numel()
    ]
    for locate, output in product((matching.locate_view, matching.locate_copy), outputs):
        if (location := locate(sources, output)) is not None:
            return _broadcast_location(location, max(shape, output.shape, key=len), values)
    return None


def _broadcast_location(
    location: Location, shape: Sequence[int], values: Sequence[Any]
) -> list[Location | None] | None:
    """Transfer the location in a target of `shape` to each value."""
    axis, size = location.axis, shape[location.axis]
    locations: list[Location | None] = []
    for value in values:
        is_list = isinstance(value, list | tuple)
        sizes = (len(value),) if is_list else tuple(getattr(value, "shape", ()))
        if sizes[axis : axis + 1] == (size,):
            locations.append(location)
        elif sizes.count(size) == shape.count(size) == 1:
            locations.append(location._replace(axis=sizes.index(size)))
        elif not sizes or sizes[axis : axis + 1] == (1,):
            locations.append(None)
        else:
            return None
    return locations


def _select_rows(value: Any, location: Location | None) -> Any:
    if location is None:
        return value
    if isinstance(value, list | tuple):
        return [value[index] for index in location.retained_indices]
    indices = np.array(location.retained_indices, np.int64)
    if isinstance(value, Tensor):
        return value.index_select(location.axis, torch.from_numpy(indices).to(value.device))
    return value.take(indices, location.axis)


def _select_no_rows(value: Any) -> Any:
    if getattr(value, "ndim", None) == 0:
        return value[None][:0]
    return value[:0] if hasattr(value, "__len__") else value
