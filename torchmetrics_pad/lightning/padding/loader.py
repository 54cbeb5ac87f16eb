"""Determines which batches of a dataloader hold padding samples, and at which rows."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from torchmetrics_pad import _shards
from torchmetrics_pad.samplers import UnpaddedBatchSampler

_STATEFUL_BATCH_SAMPLER = "torchdata.stateful_dataloader.sampler.BatchSampler"


class LoaderPadding:
    """The padding of one dataloader on this rank, in one epoch."""

    def __init__(self, loader: Any, sampler: Any) -> None:
        self.sampler, self.epoch, self.batch_count = sampler, sampler.epoch, len(loader)
        self.rows: dict[int, list[int]] = {}  # By batch index, before collation.
        self.unlocated_count = 0  # Padding samples whose batch is unknown.
        self.has_warned = False

        batch_sampler, layout = get_batch_sampler(loader), _shards.compute_shard_layout(sampler)
        self._batch_size: int = getattr(batch_sampler, "batch_size", 1)
        self._sample_count = layout.sample_counts[sampler.rank] + layout.padding_count
        is_unpadded = _shards.inherits_iter(batch_sampler, [UnpaddedBatchSampler], ())
        is_sequential = batch_sampler is None or _shards.inherits_iter(
            batch_sampler, [BatchSampler], [_STATEFUL_BATCH_SAMPLER]
        )
        positions = layout.padding_positions
        if is_unpadded and positions is not None:
            real_sizes, padding_sizes = _shards.plan_batches(
                layout, sampler.rank, batch_sampler.batch_size, batch_sampler.drop_last
            )
            self._batch_size, self._sample_count = 1, self.batch_count
            positions = range(len(real_sizes), len(real_sizes) + len(padding_sizes))

        if positions is None:
            self.unlocated_count = layout.padding_count
        elif not (is_unpadded or is_sequential) or (loader.num_workers and not loader.in_order):
            self.unlocated_count = len(positions)
        else:
            for position in positions:
                batch_index, row = divmod(position, self._batch_size)
                self.rows.setdefault(batch_index, []).append(row)

    def count_samples(self, batch_index: int) -> int:
        """Return the size of a batch that holds padding."""
        return min(self._batch_size, self._sample_count - batch_index * self._batch_size)

    def list_indices(self, batch_index: int) -> Sequence[Any]:
        """Return the dataset indices of a batch that holds padding."""
        start = batch_index * self._batch_size
        return _shards.list_epoch_indices(self.sampler)[start : start + self._batch_size]


_CACHE: WeakKeyDictionary[Any, LoaderPadding] = WeakKeyDictionary()


def get_loader_padding(loader: Any) -> LoaderPadding | None:
    """Return None unless the loader has a `DistributedSampler` for several ranks."""
    if (sampler := get_distributed_sampler(loader)) is None:
        return None
    cached = _CACHE.get(loader)
    if cached is None or cached.epoch != sampler.epoch:
        _CACHE[loader] = LoaderPadding(loader, sampler)
        _CACHE[loader].has_warned = cached is not None and cached.has_warned
    return _CACHE[loader]


def get_batch_sampler(loader: Any) -> Any:
    """Return None if each index yields a whole batch."""
    if loader.batch_sampler is None:
        return loader.sampler if isinstance(loader.sampler, BatchSampler) else None
    # `Trainer.predict` wraps the batch sampler to record its indices.
    return getattr(loader.batch_sampler, "_batch_sampler", loader.batch_sampler)


def get_distributed_sampler(loader: Any) -> Any:
    """Return the sampler that divides the loader's samples among several ranks, or None."""
    if not isinstance(loader, DataLoader):
        return None
    batch_sampler = get_batch_sampler(loader)
    for sampler in (loader.sampler, *getattr(batch_sampler, "__dict__", {}).values()):
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            return sampler
    return None
