"""Follows padding samples through a `collate_fn` into the tensors of a batch."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmetrics_pad._shards import GENERATOR_TYPES, preserve_rng_state

_MAX_DEPTH = 6
_MAX_CHILDREN = 32  # A longer container holds samples, not transforms.


class BatchTensor(NamedTuple):
    """A tensor of a batch, viewed with its samples on the first axis."""

    values: Tensor
    is_padding: Tensor  # One Boolean for each sample, on the CPU.


def mark_stacked_rows(batch: Any, sample_count: int, rows: Sequence[int]) -> list[BatchTensor]:
    """Mark `rows` in a batch of `default_collate`, which stacks samples in order."""
    return [
        mark_rows(tensor, rows)
        for tensor in iterate_tensors(batch)
        if tensor.shape[:1] == (sample_count,) and tensor.is_contiguous()
    ]


def mark_collated_rows(
    loader: Any, batch: Any, indices: Sequence[Any], rows: Sequence[int]
) -> list[BatchTensor]:
    """Load and collate `indices` again, and find the samples at `rows` by their content.

    If the result differs from `batch`, because of augmentation or a hook, the reloaded tensors
    are returned. They prove a row only if the step's values match theirs.
    """
    try:
        with preserve_rng_state(_iterate_generators([loader.dataset, loader.collate_fn])):
            reloaded, *singles = _load_batches(loader, indices, rows)
    except Exception:  # A dataset may work only in a worker, and a `collate_fn` only on a batch.
        return []
    if any(len(single) != len(reloaded) for single in singles):
        return []
    actual = list(iterate_tensors(batch))
    is_reproduced = len(actual) == len(reloaded) and all(
        tensor.shape == copy.shape and is_equal(tensor, copy).all()
        for tensor, copy in zip(actual, reloaded, strict=True)
    )
    axes = {
        field: axis
        for field, tensor in enumerate(reloaded)
        if (axis := _find_sample_axis(tensor, singles[0][field], len(indices))) is not None
    }
    tensors = [reloaded[field].movedim(axis, 0) for field, axis in axes.items()]
    collated_rows: list[int] = []
    for single in singles:
        samples = [single[field].movedim(axis, 0) for field, axis in axes.items()]
        matches = [row for row in _find_sample(tensors, samples) if row not in collated_rows]
        if not matches:
            return []
        collated_rows.append(matches[-1])
    sources = actual if is_reproduced else reloaded
    return [
        mark_rows(sources[field].movedim(axis, 0), collated_rows) for field, axis in axes.items()
    ]


def iterate_tensors(batch: Any, depth: int = _MAX_DEPTH) -> Iterator[Tensor]:
    """Yield the tensors and numeric arrays of a nested batch, in a fixed order."""
    if (tensor := to_tensor(batch)) is not None:
        yield tensor
    elif depth:
        for child in _list_children(batch):
            yield from iterate_tensors(child, depth - 1)


def to_tensor(value: Any) -> Tensor | None:
    """Return None unless `value` is a dense tensor or a numeric array."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.astype(np.float64, order="C"))
    return value.detach() if isinstance(value, Tensor) and value.layout is torch.strided else None


def is_equal(actual: Tensor, source: Tensor) -> Tensor:
    """Compare elementwise. NaN equals NaN, and `actual` may be a floating-point cast."""
    source = source.to(actual.device, actual.dtype if actual.is_floating_point() else None)
    return (actual == source) | (actual.isnan() & source.isnan())


def mark_rows(values: Tensor, rows: Sequence[int]) -> BatchTensor:
    is_padding = torch.zeros(len(values), dtype=torch.bool, device="cpu")
    is_padding[list(rows)] = True
    return BatchTensor(values, is_padding)


def _load_batches(loader: Any, indices: Sequence[Any], rows: Sequence[int]) -> list[list[Tensor]]:
    """Return the tensors of the batch of `indices`, then those of each of `rows` alone."""
    dataset, selections = loader.dataset, [range(len(indices)), *([row] for row in rows)]
    if loader.batch_sampler is None:  # The dataset is indexed with a list.
        inputs = [dataset[[indices[row] for row in selection]] for selection in selections]
    else:
        load_many = getattr(dataset, "__getitems__", None)
        samples = load_many(list(indices)) if load_many else [dataset[index] for index in indices]
        # A `collate_fn` may modify its samples in place.
        inputs = [[deepcopy(samples[row]) for row in selection] for selection in selections[1:]]
        inputs.insert(0, samples)
    return [list(iterate_tensors(loader.collate_fn(samples))) for samples in inputs]


def _find_sample_axis(tensor: Tensor, single: Tensor, sample_count: int) -> int | None:
    """Return the only axis that shrinks from `sample_count` to 1 for a batch of one sample."""
    if tensor.ndim != single.ndim:
        return None
    sizes = list(zip(tensor.shape, single.shape, strict=True))
    return sizes.index((sample_count, 1)) if sizes.count((sample_count, 1)) == 1 else None


def _find_sample(tensors: Sequence[Tensor], samples: Sequence[Tensor]) -> list[int]:
    """Return the rows that hold the sample, if they are identical and so interchangeable."""
    # A tensor that matches nowhere depends on the other samples, as after normalization.
    matches = [rows for rows in map(_find_rows, tensors, samples) if rows]
    rows = sorted(set.intersection(*matches)) if matches else []
    are_identical = all(is_equal(tensor[rows], tensor[rows[:1]]).all() for tensor in tensors)
    return rows if are_identical else []


def _find_rows(tensor: Tensor, sample: Tensor) -> set[int]:
    """Return the rows that equal `sample`, apart from a constant fill value at either end."""
    if any(size > limit for size, limit in zip(sample.shape, tensor.shape, strict=True)):
        return set()
    rows, sizes = set(), sample.shape[1:]
    for window in ([slice(size) for size in sizes], [slice(-size, None) for size in sizes]):
        if (content := tensor[(slice(None), *window)]).shape[1:] != sizes:
            continue
        is_fill = torch.ones(tensor.shape[1:], dtype=torch.bool, device=tensor.device)
        is_fill[tuple(window)] = False
        fill = tensor.unsqueeze(-1).flatten(1)[:, is_fill.flatten()]
        has_content = is_equal(content, sample).unsqueeze(-1).flatten(1).all(1)
        rows.update((has_content & is_equal(fill, fill[:, :1]).all(1)).nonzero()[:, 0].tolist())
    return rows


def _list_children(container: Any) -> Sequence[Any]:
    if isinstance(container, list | tuple):
        return container
    mapping = container if isinstance(container, Mapping) else getattr(container, "__dict__", {})
    return list(mapping.values())


def _iterate_generators(owner: Any, depth: int = _MAX_DEPTH - 1) -> Iterator[Any]:
    """Yield the random generators of a dataset or its transforms, which reloading would advance."""
    if isinstance(owner, GENERATOR_TYPES):
        yield owner
    elif depth:
        closure = [cell.cell_contents for cell in getattr(owner, "__closure__", None) or ()]
        for child in (*_list_children(owner)[:_MAX_CHILDREN], *closure):
            yield from _iterate_generators(child, depth - 1)
