"""Follows padding rows from a batch's tensors into the tensors that a step returns.

A row is proved if the output is a view of a batch tensor. It is also proved if the output equals
one up to layout, selection, sample order and an overdetermined affine map, and every such match
puts the padding at the same location.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

from torchmetrics_pad.lightning.padding.collation import BatchTensor, is_equal

_MAX_AXES = 5
_MAX_WINDOWS = 1024


class Location(NamedTuple):
    """The indices on one axis of an output that are not padding."""

    axis: int
    retained_indices: tuple[int, ...]


class _Match(NamedTuple):
    location: Location | None  # None if several rows equal the padding sample.
    is_overdetermined: bool


class _Fit(NamedTuple):
    """An elementwise map that takes the paired source values to the output values."""

    is_image: Callable[[Tensor, Tensor], Tensor]  # Compares output values with source values.
    redundancy: int  # See `_compute_redundancy`.


type _Fitter = Callable[[Tensor, Tensor], Iterator[_Fit]]


def locate_view(sources: Sequence[BatchTensor], output: Tensor) -> Location | None:
    """Locate the padding in an `output` that shares its memory with one of the sources."""
    for values, is_padding in sources:
        if shares_storage(values, output):
            source_offsets, offsets = _compute_offsets(values), _compute_offsets(output)
            if torch.isin(offsets, source_offsets).all():
                return _to_location(torch.isin(offsets, source_offsets[is_padding]))
    return None


def locate_copy(sources: Sequence[BatchTensor], output: Tensor) -> Location | None:
    """Locate the padding by value. The simplest relation that has any match decides."""
    output = output.cpu()
    sources = [BatchTensor(values.cpu(), is_padding) for values, is_padding in sources]
    same_size = [source for source in sources if source.values.numel() == output.numel()]
    larger = [source for source in sources if source.values.numel() > output.numel()]
    supersets = [source for source in larger if _contains_values(source.values, output)]
    for relation in (
        _match_layouts(same_size, output, _fit_identity),
        _match_layouts(_iterate_windows(supersets, output), output, _fit_identity, 2),
        _match_masks(supersets, sources, output),
        _match_layouts(same_size, output, _fit_increasing),
        _match_layouts(same_size, output, _fit_affine),
        _match_layouts(_iterate_windows(larger, output), output, _fit_affine, 2),
    ):
        if matches := list(relation):
            is_unique = len({match.location for match in matches}) == 1
            is_proved = is_unique and any(match.is_overdetermined for match in matches)
            return matches[0].location if is_proved else None
    return None


def shares_storage(source: Tensor, output: Tensor) -> bool:
    """Return whether the elements of both tensors are addressed in one storage."""
    return source.dtype == output.dtype and source.untyped_storage() is output.untyped_storage()


def _compute_offsets(tensor: Tensor) -> Tensor:
    """Return the storage offset of each element."""
    offsets = torch.tensor(tensor.storage_offset())
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = offsets[..., None] + torch.arange(size) * stride
    return offsets


def _to_location(is_padding: Tensor) -> Location | None:
    """Return None unless the padding elements are same_size slices of one axis."""
    for axis, size in enumerate(is_padding.shape):
        slices = is_padding.movedim(axis, 0).reshape(size, -1)
        if torch.equal(slices.all(1), slices.any(1)):
            return Location(axis, tuple((~slices[:, 0]).nonzero()[:, 0].tolist()))
    return None


def _contains_values(values: Tensor, output: Tensor) -> bool:
    return bool((_is_member(output, values.to(output.dtype)) | output.isnan()).all())


def _is_member(values: Tensor, candidates: Tensor) -> Tensor:
    return torch.isin(values.double().contiguous(), candidates.double().contiguous())


def _compute_redundancy(rows: Tensor) -> int:
    """Count the informative values of `rows` beyond two, which any line fits.

    These are the distinct values or, if more, the elements that differ from the most frequent
    value in rows that vary, such as the time steps of an activation.
    """
    rows = rows.double().nan_to_num(torch.inf).reshape(len(rows), -1)
    levels, counts = torch.unique(rows, return_counts=True)
    varying_rows = rows[(rows != rows[:, :1]).any(1)]
    return max(len(levels), int((varying_rows != levels[counts.argmax()]).sum())) - 2


def _iterate_windows(sources: Sequence[BatchTensor], output: Tensor) -> Iterator[BatchTensor]:
    """Yield each contiguous range of one axis that has as many elements as `output`."""
    for values, is_padding in sources:
        for axis, size in enumerate(values.shape[1:], 1):
            length, remainder = divmod(output.numel() * size, values.numel())
            if not remainder and size - length < _MAX_WINDOWS:
                for start in range(size - length + 1):
                    yield BatchTensor(values.narrow(axis, start, length), is_padding)


def _iterate_layouts(values: Tensor, output: Tensor) -> Iterator[Tensor]:
    """For each order of the axes of `values`, yield the flat `output` index of each element."""
    for order in permutations(range(values.ndim)) if values.ndim <= _MAX_AXES else ():
        indices = torch.arange(values.numel()).view(values.permute(order).shape)
        indices = indices.movedim(tuple(range(values.ndim)), order)
        if _locate_elements(indices[0], output) is not None:
            yield indices


def _locate_elements(flat_indices: Tensor, output: Tensor) -> Location | None:
    is_selected = torch.zeros(output.numel(), dtype=torch.bool)
    is_selected[flat_indices] = True
    return _to_location(is_selected.view(output.shape))


def _match_layouts(
    sources: Iterable[BatchTensor], output: Tensor, fitter: _Fitter, min_redundancy: int = 1
) -> Iterator[_Match]:
    """Match `output` to each source in any layout, with its samples in any order."""
    for values, is_padding in sources:
        values = values.squeeze(tuple(range(1, values.ndim))) if values.ndim > 1 else values
        for indices in _iterate_layouts(values, output):
            rows = output.flatten()[indices]
            # Sorting both sides pairs the values whatever the order of the samples is.
            sorted_values, sorted_rows = values.sort(0).values, rows.sort(0).values
            pairs = [(values, rows), (sorted_values, sorted_rows)]
            if fitter is _fit_affine:
                pairs.append((sorted_values, -(-rows.double()).sort(0).values.to(rows.dtype)))
            for pair_index, pair in enumerate(pairs):
                for fit in fitter(*pair):
                    is_match = torch.zeros_like(is_padding)
                    for sample in values[is_padding]:
                        is_match |= fit.is_image(rows, sample).reshape(len(rows), -1).all(1)
                    if (surplus := is_match.sum() - is_padding.sum()) >= 0:
                        location = None if surplus else _locate_elements(indices[is_match], output)
                        # An unknown order, like an unknown window, needs one more value.
                        yield _Match(location, fit.redundancy - (pair_index > 0) >= min_redundancy)


def _match_masks(
    sources: Sequence[BatchTensor], batch: Sequence[BatchTensor], output: Tensor
) -> Iterator[_Match]:
    """Match `output` to `source[mask]`, with a mask from the batch or from the values."""
    for values, is_padding in sources:
        is_present = _is_member(values.to(output.dtype), output)
        masks = [is_present, is_present.all(-1)]
        for other, _ in batch:
            if other.shape == values.shape[: other.ndim]:
                masks += [other != 0, other == 0]
            if other.shape == values.shape[:1] and values.ndim > 1:
                masks.append(torch.arange(values.shape[1]) < other[:, None])
        labels = is_padding.view(-1, *[1] * (values.ndim - 1)).expand(values.shape)
        for mask in masks:
            selected = values[mask]
            if selected.numel() == output.numel() and next(
                _fit_identity(selected.reshape(output.shape), output), None
            ):
                is_selected = labels[mask].reshape(output.shape)
                # The padding's elements must occur once, or the step may have reordered samples.
                content, padding = (
                    tensor.double().numpy().tobytes() for tensor in (output, output[is_selected])
                )
                is_unique = not padding or content.find(padding) == content.rfind(padding)
                location = _to_location(is_selected) if is_unique else None
                yield _Match(location, _compute_redundancy(output[None]) > 0)


def _fit_identity(values: Tensor, rows: Tensor) -> Iterator[_Fit]:
    if is_equal(rows, values).all():
        yield _Fit(is_equal, _compute_redundancy(rows))


def _fit_increasing(values: Tensor, rows: Tensor) -> Iterator[_Fit]:
    return _fit_line(values, rows, tuple(range(values.ndim)), min_slope=0)


def _fit_affine(values: Tensor, rows: Tensor) -> Iterator[_Fit]:
    """Fit one line to all values, and one to each channel of each axis."""
    for channel_axis in (None, *range(1, values.ndim)):
        axes = tuple(axis for axis in range(values.ndim) if axis != channel_axis)
        yield from _fit_line(values, rows, axes, min_slope=-torch.inf)


def _fit_line(
    values: Tensor, rows: Tensor, axes: tuple[int, ...], min_slope: float
) -> Iterator[_Fit]:
    """Yield the least-squares line over `axes`, if it holds to within rounding error."""
    dtypes = [
        torch.float32,
        *(tensor.dtype for tensor in (values, rows) if tensor.is_floating_point()),
    ]
    epsilon = max(torch.finfo(dtype).eps for dtype in dtypes)
    x, y = values.double(), rows.double()
    x_mean, y_mean = x.nanmean(axes, keepdim=True), y.nanmean(axes, keepdim=True)
    covariance = ((x - x_mean) * (y - y_mean)).nansum(axes, keepdim=True)
    slope = (covariance / (x - x_mean).square().nansum(axes, keepdim=True)).nan_to_num()
    magnitude = (y.abs() + (slope * x).abs()).nan_to_num().amax(axes, keepdim=True)
    tolerance = 2 * epsilon * magnitude

    def is_image(actual: Tensor, source: Tensor) -> Tensor:
        residual = actual.double() - y_mean - slope * (source.double() - x_mean)
        return (residual.abs() <= tolerance) | (actual.isnan() & source.isnan())

    if (slope >= min_slope).all() and is_image(rows, values).all():
        # Values closer than a few rounding errors do not count as distinct.
        levels = ((y - y_mean) / (4 * tolerance)).round().where(slope != 0, 0)
        levels = levels.movedim(axes, tuple(range(len(axes))))
        channels = levels.reshape(len(rows), -1, slope.numel()).unbind(-1)
        yield _Fit(is_image, max(map(_compute_redundancy, channels)))
