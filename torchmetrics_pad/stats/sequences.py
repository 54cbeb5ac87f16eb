"""Operations on sequences, along the last axis, whose interfaces differ between NumPy and torch."""

import math
from typing import Any

import numpy as np
import torch

type Array = Any  # This is a NumPy array on the CPU, and a tensor on any other device.

# This many elements are processed at once. On the CPU, temporaries of this size stay in the cache.
_CPU_CHUNK_SIZE, _ACCELERATOR_CHUNK_SIZE = 2**14, 2**24


def flatten_indices(indices: Array, length: int | None = None) -> Array:
    """Turn indices within each sequence into indices of all sequences together, in place."""
    sequence_count, length = indices.shape[-2], length or indices.shape[-1]
    if sequence_count > 1:
        xp = get_namespace(indices)
        indices += xp.arange(0, sequence_count * length, length, device=indices.device)[:, None]
    return indices


def get_namespace(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else torch


def split_range(count: int, item: Array) -> list[slice]:
    """Split `count` items, each of the size of `item`, into chunks."""
    chunk_size = _CPU_CHUNK_SIZE if isinstance(item, np.ndarray) else _ACCELERATOR_CHUNK_SIZE
    step = max(1, chunk_size // math.prod(item.shape))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def copy_contiguous(values: Array) -> Array:
    if isinstance(values, np.ndarray):
        return values.copy()
    return values.clone(memory_format=torch.contiguous_format)


def fill_masked(values: Array, mask: Array, fill_value: float) -> None:
    if isinstance(values, np.ndarray):
        values[mask] = fill_value
    else:
        values.masked_fill_(mask, fill_value)


def count_true(mask: Array) -> Array:
    if isinstance(mask, np.ndarray):
        return np.array([np.count_nonzero(sequence) for sequence in mask], float)
    return mask.sum(-1, dtype=torch.float64)


def select_sorted(values: Array, low_ranks: Array, high_ranks: Array) -> Array:
    """Return each sequence's values at two equal or adjacent ranks. `values` is reordered."""
    if not isinstance(values, np.ndarray):
        return values.sort().values.gather(-1, torch.stack([low_ranks, high_ranks], -1).long()).T
    selected = []
    for sequence, low, high in zip(values, low_ranks.tolist(), high_ranks.tolist(), strict=True):
        sequence.partition(int(low))
        selected.append((sequence[int(low)], sequence[int(high) :].min()))
    return np.array(selected).T


def search_sorted(ascending: Array, thresholds: Array) -> Array:
    """Return the index of each sequence's first value that reaches each of its thresholds."""
    if not isinstance(ascending, np.ndarray):
        return torch.searchsorted(ascending, thresholds)
    pairs = zip(ascending.reshape(-1, ascending.shape[-1]), thresholds.reshape(-1, 2), strict=True)
    return np.array([sequence.searchsorted(pair) for sequence, pair in pairs]).reshape(
        thresholds.shape
    )


def take_flat(values: Array, flat_indices: Array) -> Array:
    """Index the sequences of each subsample."""
    values = values.reshape(len(values), -1)
    if isinstance(values, np.ndarray):
        return values.take(flat_indices, 1)
    return values[:, flat_indices]


def sum_by_index(flat_indices: Array, weights: Array) -> Array:
    """Sum each subsample's weights at `flat_indices`, into an array of the same shape."""
    indices, rows = flat_indices.reshape(-1), weights.reshape(len(weights), -1)
    if not isinstance(weights, np.ndarray):
        return torch.zeros_like(rows).index_add_(1, indices, rows).view(weights.shape)
    sums = [np.bincount(indices, row, len(row)) for row in rows]
    return (sums[0] if len(sums) == 1 else np.stack(sums)).reshape(weights.shape)


def pad_zeros(values: Array, length: int) -> Array:
    """Extend each sequence with zeros to `length` elements."""
    shape = (*values.shape[:-1], length)
    padded = get_namespace(values).zeros(shape, dtype=values.dtype, device=values.device)
    padded[..., : values.shape[-1]] = values
    return padded
