"""Writes and reads this package's entries in a Trainer's checkpoint.

A shard is the metric state of one rank. Only rank 0 writes the checkpoint, so it gathers them all.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from torchmetrics_pad._torch_compat import get_default_store
from torchmetrics_pad._warnings import warn_user
from torchmetrics_pad.core.distributed import Ranks, gather_bytes, is_initialized
from torchmetrics_pad.core.serialization.encoding import (
    bytes_to_tensor,
    deserialize,
    pack_shards,
    serialize,
    tensor_to_bytes,
)
from torchmetrics_pad.lightning.ranks import get_ranks

_CHECKPOINT_KEY = "torchmetrics_pad"
_TIMEOUT = timedelta(seconds=30)
_CHUNK_BYTES = 2**22  # The store rejects much longer values.
_EXCHANGE_COUNTS: Counter[str] = Counter()


def write_entry(checkpoint: dict[str, Any], key: str, entry: Any) -> None:
    """Store `entry` as a byte tensor, which neither `map_location` nor a precision can alter."""
    checkpoint.setdefault(_CHECKPOINT_KEY, {})[key] = bytes_to_tensor(serialize(entry))


def read_entry(checkpoint: Mapping[str, Any], key: str) -> Any:
    """Return the entry that `write_entry` has stored under `key`, or None."""
    content = checkpoint.get(_CHECKPOINT_KEY, {}).get(key)
    return None if content is None else deserialize(tensor_to_bytes(content))


def pack_state_dicts(state_dicts: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """Return a state dict with a single entry, which loads as the merge of `state_dicts`."""
    return {"shares": pack_shards(list(map(serialize, state_dicts)))}


def gather_shards(trainer: Any, name: str, local_shard: Any) -> list[bytes | None]:
    """Return each rank's serialized shard in rank order, or None for a rank that timed out.

    After an exception, and in the signal handler that requeues a SLURM job, other ranks may be
    blocked in a different collective. The shards then go through the process group's store.
    """
    ranks, content = get_ranks(trainer), serialize(local_shard)
    if ranks.world_size < 2:
        return [content]
    may_requeue = getattr(trainer.strategy.cluster_environment, "auto_requeue", False)
    if trainer.interrupted or (may_requeue and is_initialized()):
        return _exchange_through_store(trainer, ranks, name, content)
    return [*gather_bytes(ranks, content)]


def _exchange_through_store(
    trainer: Any, ranks: Ranks, name: str, content: bytes
) -> list[bytes | None]:
    if is_initialized():
        store: Any = get_default_store()
        group_ranks = dist.get_process_group_ranks(ranks.group or dist.group.WORLD)
        _EXCHANGE_COUNTS[name] += 1
        exchange_count = _EXCHANGE_COUNTS[name]
        # Two alternating buffers bound the store's size, since no rank gets two exchanges ahead.
        buffers = [
            f"{_CHECKPOINT_KEY}/{name}/{rank}/buffer_{exchange_count % 2}" for rank in group_ranks
        ]
        # Shards from different batches do not belong to one checkpoint.
        batch_count = trainer.fit_loop.epoch_loop.batch_progress.total.completed
        headers = [f"{buffer}/{exchange_count}/{batch_count}" for buffer in buffers]
        with suppress(RuntimeError):
            offsets = range(0, len(content), _CHUNK_BYTES)
            for index, offset in enumerate(offsets):
                store.set(f"{buffers[ranks.rank]}/{index}", content[offset : offset + _CHUNK_BYTES])
            store.set(headers[ranks.rank], str(len(offsets)))
            store.wait(headers, _TIMEOUT)
            return [
                b"".join(store.get(f"{buffer}/{index}") for index in range(int(store.get(header))))
                for buffer, header in zip(buffers, headers, strict=True)
            ]
    return [content if rank == ranks.rank else None for rank in range(ranks.world_size)]


def select_local_shards(trainer: Any, shards: Sequence[bytes | None]) -> list[Any]:
    """Return this rank's shard. If the number of ranks has changed, rank 0 gets all of them."""
    ranks = get_ranks(trainer)
    if None in shards and ranks.rank == 0:
        warn_user(
            f"The checkpoint lacks the metric state of {shards.count(None)} of {len(shards)} "
            "ranks, which had failed or did not respond when it was written. The scores of the "
            "resumed epoch omit the earlier rows of those ranks."
        )
    if len(shards) == ranks.world_size:
        shards = shards[ranks.rank : ranks.rank + 1]
    elif ranks.rank > 0:
        return []
    return [deserialize(shard) for shard in shards if shard is not None]
