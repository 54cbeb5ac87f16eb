"""Determines which of a `DistributedSampler`'s indices are padding, and batches the others."""

import math
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DistributedSampler

# Subclasses that shard and pad as `DistributedSampler` does, although they override `__iter__`.
_EQUIVALENT_SAMPLERS = (
    "lightning.fabric.utilities.distributed.DistributedSamplerWrapper",
    "lightning_fabric.utilities.distributed.DistributedSamplerWrapper",
    "lightning.pytorch.overrides.distributed.UnrepeatedDistributedSamplerWrapper",
    "pytorch_lightning.overrides.distributed.UnrepeatedDistributedSamplerWrapper",
    "torchdata.stateful_dataloader.sampler.StatefulDistributedSampler",
)
GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# A random order of very few samples can recur by chance, so at least this many are compared.
_MIN_COMPARED_INDICES = 128


class ShardLayout(NamedTuple):
    """How a sampler divides one epoch among the ranks."""

    sample_counts: Sequence[int]  # For each rank, without padding.
    padding_count: int  # On this rank.
    padding_positions: Sequence[int] | None  # In this rank's order; None if they are unknown.


class ShardedSampler(DistributedSampler[Any]):
    """Shards the indices of the sampler `source` with the rank and seed of `template`."""

    def __init__(self, source: Any, template: DistributedSampler[Any]) -> None:
        super().__init__(
            source, template.num_replicas, template.rank, template.shuffle, template.seed
        )
        self.source = source

    def __iter__(self) -> Iterator[Any]:
        # All ranks must draw the same order from a random source, whatever their local seeds are.
        with preserve_rng_state():
            seed = (self.seed + self.epoch) % 2**32
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            indices = list(self.source)
        return (indices[position] for position in super().__iter__())

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)


def compute_shard_layout(sampler: Any) -> ShardLayout:
    """Return the layout of the current epoch, without advancing `sampler`."""
    has_standard_order = is_standard_sampler(sampler)
    if not has_standard_order and (layout := _replay_all_ranks(sampler)):
        return layout
    size, rank_count = len(sampler.dataset), sampler.num_replicas
    size = min(size, sampler.total_size)  # The sampler's `drop_last` truncates instead of padding.
    sample_counts = [len(range(rank, size, rank_count)) for rank in range(rank_count)]
    positions = range(sample_counts[sampler.rank], len(sampler))
    is_known = has_standard_order or not positions
    return ShardLayout(sample_counts, len(positions), positions if is_known else None)


def plan_batches(
    layout: ShardLayout, rank: int, batch_size: int, drop_last: bool
) -> tuple[list[int], list[int]]:
    """Return the sizes of a rank's real batches, and of the padding batches after them."""
    counts = layout.sample_counts
    if drop_last:
        return [batch_size] * (min(counts) // batch_size), []
    sample_count = counts[rank]
    if layout.padding_positions is None:
        sample_count += layout.padding_count
    batch_count = math.ceil(max(*counts, sample_count) / batch_size)
    if sample_count <= batch_count:
        return [1] * sample_count, [1] * min(batch_count - sample_count, layout.padding_count)
    # A rank with fewer samples resizes at least two batches, so that it is not left with a
    # batch of one sample, which batch normalization rejects, where other ranks have two.
    resized_count = math.ceil((batch_count * batch_size - sample_count) / (batch_size - 1))
    resized_count = min(batch_count, max(resized_count, 1 + (sample_count < max(counts))))
    full_count = batch_count - resized_count
    size, remainder = divmod(sample_count - full_count * batch_size, resized_count)
    resized = [size + 1] * remainder + [size] * (resized_count - remainder)
    return [batch_size] * full_count + resized, []


def is_standard_sampler(sampler: Any) -> bool:
    """Return whether `sampler` assigns indices round-robin and appends its padding."""
    return inherits_iter(sampler, [DistributedSampler, ShardedSampler], _EQUIVALENT_SAMPLERS)


def inherits_iter(instance: Any, classes: Sequence[Any], optional_classes: Sequence[str]) -> bool:
    """Return whether `instance` uses the `__iter__` of one of the classes.

    `optional_classes` are import paths. A class that was never imported can have no instances.
    """
    paths = (path.rpartition(".") for path in optional_classes)
    imported = [getattr(sys.modules.get(module), name, None) for module, _, name in paths]
    method = getattr(type(instance), "__iter__", None)
    return any(cls and method is cls.__iter__ for cls in (*classes, *imported))


def list_epoch_indices(sampler: Any) -> list[Any]:
    """Return the dataset indices of the running epoch on this rank, without advancing `sampler`."""
    if not is_standard_sampler(sampler):
        return _replay_rank(sampler, sampler.rank, 1)[0]
    positions = list(DistributedSampler.__iter__(sampler))
    # Lightning's wrapper holds the indices that the wrapped sampler drew for this epoch.
    indices = getattr(sampler.dataset, "_sampler_list", None)
    return positions if indices is None else [indices[position] for position in positions]


def _replay_rank(sampler: Any, rank: int, repetitions: int) -> list[list[Any]]:
    """Return the indices that a copy of `sampler` yields on `rank`, once for each repetition."""
    replica = deepcopy(sampler, {id(sampler.dataset): sampler.dataset})
    replica.rank = rank
    with preserve_rng_state():
        return [list(replica) for _ in range(repetitions)]


def _replay_all_ranks(sampler: Any) -> ShardLayout | None:
    """Treat each further occurrence of an index as padding. Return None if that is not proved."""
    size, orders = len(sampler.dataset), []
    repetitions = 2 + _MIN_COMPARED_INDICES // max(1, size)
    try:
        for rank in range(sampler.num_replicas):
            order, *other_orders = _replay_rank(sampler, rank, repetitions)
            if any(other != order for other in other_orders):
                return None
            orders.append(order)
        unique_count = len(set().union(*orders))
    except Exception:  # A user-defined sampler need not support copying or another rank.
        return None
    if unique_count not in (size, sum(map(len, orders))):
        return None  # It draws with replacement, or it computed its shard in `__init__`.
    by_rank = [
        (rank, position) for rank, order in enumerate(orders) for position in range(len(order))
    ]
    by_position = sorted(by_rank, key=lambda slot: slot[1])
    # Any one occurrence may be the real sample. The more even division needs fewer batches.
    layouts = (_mark_duplicates(orders, slots, sampler.rank) for slots in (by_position, by_rank))
    return max(layouts, key=lambda layout: min(layout.sample_counts))


def _mark_duplicates(
    orders: Sequence[Sequence[Any]], slots: Sequence[tuple[int, int]], local_rank: int
) -> ShardLayout:
    """Visit the (rank, position) `slots` in order; an index that was seen before is padding."""
    seen, sample_counts, padding_positions = set(), [0] * len(orders), []
    for rank, position in slots:
        if (index := orders[rank][position]) not in seen:
            seen.add(index)
            sample_counts[rank] += 1
        elif rank == local_rank:
            padding_positions.append(position)
    return ShardLayout(sample_counts, len(padding_positions), padding_positions)


@contextmanager
def preserve_rng_state(generators: Iterable[Any] = ()) -> Iterator[None]:
    """Restore `generators` and the global CPU generators of Python, NumPy and torch on exit."""
    global_generators: list[Any] = [random, np.random, torch.default_generator]
    with ExitStack() as stack:
        for generator in [*global_generators, *generators]:
            if isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                stack.callback(setattr, bits, "state", bits.state)
            elif hasattr(generator, "getstate"):
                stack.callback(generator.setstate, generator.getstate())
            else:
                stack.callback(generator.set_state, generator.get_state())
        yield
