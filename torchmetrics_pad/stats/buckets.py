"""Assigns rows or resampling units to the fixed number of buckets that a bootstrap resamples."""

from functools import lru_cache

import torch
from torch import Tensor

from torchmetrics_pad.backends import devices

# The width of an interval varies by about 1 / √(2 · BUCKET_COUNT) between seeds.
BUCKET_COUNT = 1024
# A unit whose ID is below this limit has the bucket with that index, and other IDs are hashed.
DEDICATED_BUCKET_COUNT = 256
_CACHED_BLOCK_SIZE = 2**14
# This many rows are hashed at once. A chunk costs memory on the CPU, and launches elsewhere.
_CPU_CHUNK_SIZE, _ACCELERATOR_CHUNK_SIZE = 2**15, 2**24


def assign_row_buckets(
    start: int, row_count: int, rank: int, world_size: int, seed: int, device: torch.device
) -> Tensor:
    """Return the buckets of a rank's next `row_count` rows, which follow `start` earlier rows.

    The bucket is a hash of the row index. Round-robin assignment would stratify sorted data and
    make the intervals too narrow.
    """
    devices.reject_graph_capture(
        device, "`Bootstrap` without `group` numbers the rows on the host, which a replay skips"
    )
    block_index, offset = divmod(start, _CACHED_BLOCK_SIZE)
    if offset + row_count <= _CACHED_BLOCK_SIZE:  # One cached block serves many small batches.
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        block = _hash_row_block(block_index, rank, world_size, seed, device, stream)
        return block[offset : offset + row_count]
    buckets = torch.empty(row_count, dtype=torch.int16, device=device)
    chunk_size = _CPU_CHUNK_SIZE if buckets.is_cpu else _ACCELERATOR_CHUNK_SIZE
    for offset in range(0, row_count, chunk_size):
        chunk = buckets[offset : offset + chunk_size]
        chunk.copy_(_hash_rows(start + offset, len(chunk), rank, world_size, seed, device))
    return buckets


def assign_unit_buckets(unit_ids: Tensor) -> Tensor:
    """Return the bucket of each unit ID, which may be any integer.

    Units whose hashes collide are resampled together, which is also a valid bootstrap.
    """
    unit_ids = unit_ids.long()
    is_dedicated = unit_ids.clamp(0, DEDICATED_BUCKET_COUNT - 1) == unit_ids
    return torch.where(is_dedicated, unit_ids, _hash_to_bucket(unit_ids))


@lru_cache(maxsize=16)
def _hash_row_block(
    block_index: int, rank: int, world_size: int, seed: int, device: torch.device, stream: object
) -> Tensor:
    """Return the buckets of one block of rows.

    `stream` is in the cache key because another stream could read the block before it is filled.
    """
    start = block_index * _CACHED_BLOCK_SIZE
    with torch.inference_mode(False):
        return _hash_rows(start, _CACHED_BLOCK_SIZE, rank, world_size, seed, device).short()


def _hash_rows(
    start: int, row_count: int, rank: int, world_size: int, seed: int, device: torch.device
) -> Tensor:
    # These are the indices of `DistributedSampler`, so several ranks agree with a single process.
    indices = torch.arange(0, row_count * world_size, world_size, device=device)
    indices += _to_int64(start * world_size + rank + seed * 0xD1342543DE82EF95)
    return _hash_to_bucket(indices)


def _hash_to_bucket(integers: Tensor) -> Tensor:
    """Map int64 values to buckets with the mixing function of SplitMix64."""
    hashes = integers * _to_int64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes ^= hashes >> shift
        hashes *= _to_int64(factor)
    hashes >>= 40
    return hashes.bitwise_and_(BUCKET_COUNT - 1)


def _to_int64(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63
