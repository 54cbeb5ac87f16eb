"""`UnpaddedBatchSampler`: distributed batches without duplicated samples."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from torchmetrics_pad._shards import ShardedSampler, ShardLayout, compute_shard_layout, plan_batches
from torchmetrics_pad._warnings import warn_user


class UnpaddedBatchSampler(BatchSampler):
    """A `BatchSampler` that yields each sample once over all ranks, in equally many batches.

    It omits the samples that a `DistributedSampler` duplicates, and shrinks the last batches of
    the ranks that have fewer samples. Lightning and Fabric inject their `DistributedSampler`;
    under `torchrun`, pass one as `sampler`. In one process it is a plain `BatchSampler`.

    A rank with fewer samples than batches, as at `batch_size=1`, keeps a duplicate as a separate
    batch and warns. `MetricsCallback` and `drop_padding` exclude that batch.

    Args:
        sampler: The source of indices, such as a `SequentialSampler` or a `RandomSampler`.
        batch_size: The maximum number of samples in a batch.
        drop_last: Yield only full batches, as many as every rank can fill.

    Raises:
        TypeError: If `sampler` is not iterable.
        ValueError: If `batch_size` is not a positive integer.

    Example:
        >>> from torch.utils.data import DistributedSampler
        >>> from torchmetrics_pad import UnpaddedBatchSampler
        >>> sampler = DistributedSampler(range(5), num_replicas=2, rank=1, shuffle=False)
        >>> list(sampler), list(UnpaddedBatchSampler(sampler, batch_size=2))
        ([1, 3, 0], [[1], [3]])
    """

    _original_sampler: Any = None
    _cached_layout: tuple[tuple[int, int], ShardLayout] | None = None

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool = False) -> None:
        if not isinstance(sampler, Iterable):
            raise TypeError(
                f"`sampler` must be an iterable of indices, but got {type(sampler).__name__}. "
                "For a dataset, pass `SequentialSampler(dataset)` or `RandomSampler(dataset)`."
            )
        if self._original_sampler is None:
            self.__class__ = _bind_sampler(type(self), sampler)
        else:
            sampler = _merge_samplers(self._original_sampler, sampler)
        super().__init__(sampler, batch_size, drop_last)

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_instance, (type(self).__base__, self._original_sampler), vars(self)

    def set_epoch(self, epoch: int) -> None:
        """Forward `epoch` to the sampler, which seeds its shuffling with it.

        Args:
            epoch: The index of the epoch that is about to start.
        """
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        if not isinstance(self.sampler, DistributedSampler):
            return super().__len__()
        layout = self._get_layout(self.sampler)
        return sum(
            map(len, plan_batches(layout, self.sampler.rank, self.batch_size, self.drop_last))
        )

    def __iter__(self) -> Iterator[list[int]]:
        if not isinstance(self.sampler, DistributedSampler):
            yield from super().__iter__()
            return
        layout = self._get_layout(self.sampler)
        if layout.padding_positions is None:
            warn_user(
                f"UnpaddedBatchSampler cannot identify the padding of {type(self.sampler).__name__}"
                f", so {layout.padding_count} sample(s) on rank {self.sampler.rank} may be counted "
                "twice. Make its `__iter__` depend only on `rank`, `seed` and `epoch`."
            )
        batch_sizes, padding_batches = plan_batches(
            layout, self.sampler.rank, self.batch_size, self.drop_last
        )
        if padding_batches:
            warn_user(
                f"UnpaddedBatchSampler with batch_size={self.batch_size} has {len(batch_sizes)} "
                f"sample(s) for {len(self)} batch(es) on rank {self.sampler.rank}, so it keeps "
                f"{len(padding_batches)} duplicate(s). MetricsCallback and drop_padding exclude "
                "duplicates; other code counts them. Use a larger batch_size or fewer ranks."
            )
        indices = list(self.sampler)
        padding = [indices.pop(position) for position in reversed(layout.padding_positions or ())]
        remaining = iter(indices + padding)
        for size in (*batch_sizes, *padding_batches):
            yield list(islice(remaining, size))

    def _get_layout(self, sampler: DistributedSampler[Any]) -> ShardLayout:
        """Cache the layout, since a user-defined sampler is replayed for all ranks."""
        key = (sampler.epoch, len(sampler))
        if self._cached_layout is None or self._cached_layout[0] != key:
            self._cached_layout = key, compute_shard_layout(sampler)
        return self._cached_layout[1]


def _bind_sampler(cls: Any, sampler: Any) -> Any:
    """Return a subclass of `cls` that records `sampler`.

    Lightning and Fabric rebuild a batch sampler as `type(instance)(injected_sampler, ...)`, with
    a sampler over the whole dataset. Only the type can carry the user's subset and shuffling over.
    """
    attributes = {"_original_sampler": sampler, "__module__": cls.__module__}
    return type(cls.__name__, (cls,), attributes)


def _create_instance(cls: Any, sampler: Any) -> Any:
    return object.__new__(_bind_sampler(cls, sampler))


def _merge_samplers(original: Any, injected: Any) -> Any:
    """Return a sampler of the indices of `original`, sharded as `injected` is."""
    if not isinstance(injected, DistributedSampler):
        # `Trainer.predict` on one device injects the loader's unused default sampler.
        return original if isinstance(injected, SequentialSampler) else injected
    if isinstance(original, DistributedSampler):
        return original
    dataset: Any = injected.dataset
    if type(original) is SequentialSampler and len(original) == len(dataset):
        return injected
    return ShardedSampler(original, injected)
