"""Exact quantiles and rank statistics of buffered rows, on the device that holds them.

No shape depends on a value, so nothing waits for the device. A skipped element is NaN on input, and
stays in its sequence with a count of 0. Sequences lie along the last axis. The same code runs on
tensors and, since that is several times faster on the CPU, on NumPy views of them.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from torchmetrics_pad.ir.expr import Expr, Op
from torchmetrics_pad.lowering.elementwise_program import get_buffered_values
from torchmetrics_pad.lowering.state_layout import StateLayout
from torchmetrics_pad.stats.element_weights import ResampledWeights, StoredWeights, Weights
from torchmetrics_pad.stats.rank_statistics import RANK_ESTIMATORS
from torchmetrics_pad.stats.sequences import (
    Array,
    copy_contiguous,
    count_true,
    fill_masked,
    flatten_indices,
    get_namespace,
    search_sorted,
    select_sorted,
    split_range,
)

_FLOAT32_EPSILON = 2.0**-23


class Subsamples(NamedTuple):
    """Resamples or groups, each of which contains every bucket of rows some number of times.

    Attributes:
        size: The number of subsamples.
        row_buckets: The bucket index of each row.
        count_buckets: Takes a slice of subsamples and an array of bucket indices, and returns how
            often each subsample contains each bucket, shaped (subsamples, *array shape).
    """

    size: int
    row_buckets: Array
    count_buckets: Callable[[slice, Array], Array]

    def iterate_counts(self, buckets: Array, counts: Array) -> Iterator[Weights]:
        """Yield the repetitions of elements that occur `counts` times in their `buckets`."""
        for chunk in split_range(self.size, counts):
            yield StoredWeights(counts * self.count_buckets(chunk, buckets))


class Resamples(NamedTuple):
    """Bootstrap resamples on the CPU, several of which generated code processes at once.

    Attributes:
        size: The number of resamples.
        row_buckets: The bucket index of each row.
        draw_counts: How often each resample contains each bucket, shaped (resamples, buckets).
    """

    size: int
    row_buckets: Array
    draw_counts: Array

    def iterate_counts(self, buckets: Array, counts: Array) -> Iterator[Weights]:
        """Yield the repetitions of elements that occur `counts` times in their `buckets`."""
        return ResampledWeights.iterate_chunks(self.draw_counts, buckets, counts)


@np.errstate(all="ignore")
def compute_order_statistics(
    layout: StateLayout,
    values: Array,
    weights: Array | None,
    is_pooled: bool,
    subsamples: Subsamples | Resamples | None = None,
) -> Array:
    """Return the compute kernel's auxiliary inputs, shaped (subsamples or 1, inputs, outputs).

    Args:
        layout: The state layout, which declares the statistics.
        values: The sample buffer, shaped (buffered values, rows, outputs).
        weights: The sample weights, shaped (rows, outputs).
        is_pooled: Whether the statistics of all outputs together are needed too.
        subsamples: If not None, the statistics are those of each subsample.
    """
    channels = get_buffered_values(layout)
    _, row_count, output_count = values.shape
    shape = (subsamples.size if subsamples else 1, 1 + 2 * len(layout.order_statistics))
    xp = get_namespace(values)
    result = xp.zeros((*shape, output_count), dtype=values.dtype, device=values.device)
    if not row_count:
        result[:, 1:] = math.nan
        return result
    for index, statistic in enumerate(layout.order_statistics):
        domain, *operands = statistic.args
        inputs = [values[channels[domain, operand]].T for operand in operands]
        for outputs in split_range(output_count, values[0, :, 0]):
            result[:, 1 + 2 * index, outputs] = _compute_statistic(
                statistic,
                [sequences[outputs] for sequences in inputs],
                None if weights is None else weights.T[outputs],
                subsamples,
            )
        if is_pooled:
            result[:, 2 + 2 * index] = _compute_statistic(
                statistic,
                [sequences.reshape(1, -1) for sequences in inputs],
                None if weights is None else weights.T.reshape(1, -1),
                subsamples,
            )
    return result


def _compute_statistic(
    statistic: Expr,
    inputs: list[Array],
    weights: Array | None,
    subsamples: Subsamples | Resamples | None,
) -> Array:
    """Return one statistic of each sequence, shaped ([subsamples,] sequences)."""
    xp = get_namespace(inputs[0])
    inputs = [copy_contiguous(sequences) for sequences in inputs]
    is_skipped = xp.isnan(inputs[0])
    for sequences in inputs:
        fill_masked(sequences, is_skipped, math.inf)
    if statistic.op is Op.QUANTILE and weights is None and subsamples is None:
        count = is_skipped.shape[-1] - count_true(is_skipped)
        *ranks, fraction = _locate_quantile(count, statistic.attr)
        low, high = select_sorted(inputs[0], *ranks)
        return _interpolate(low, high, fraction)

    order = flatten_indices(inputs[0].argsort())
    ascending = inputs[0].take(order)
    counts = xp.asarray(~is_skipped.take(order), dtype=ascending.dtype, device=ascending.device)
    if weights is not None:
        weights = copy_contiguous(weights)
        fill_masked(weights, is_skipped, 0)
        weights = weights.take(order)
    estimate: Callable[[Weights], Array]
    if statistic.op is Op.QUANTILE:
        estimate = _Quantile(ascending, weights, statistic.attr)
    else:
        estimate_ranks = RANK_ESTIMATORS[statistic.op](ascending, inputs[1].take(order))

        def estimate(counts: Weights) -> Array:
            return estimate_ranks(
                counts if weights is None else counts.multiply(weights).normalize()
            )

    if subsamples is None:
        return estimate(StoredWeights(counts[None]))
    buckets = subsamples.row_buckets.take(order % len(subsamples.row_buckets))
    chunks = subsamples.iterate_counts(buckets, counts)
    return xp.concatenate([estimate(chunk) for chunk in chunks])[: subsamples.size]


def _locate_quantile(count: Array, level: float) -> tuple[Array, Array, Array]:
    """Return the two ranks that NumPy's linear method interpolates, and the fraction between."""
    xp, position = get_namespace(count), (count - (count > 0) * 1) * level
    low = xp.floor(position)
    return low, xp.ceil(position), (position - low) * (count / count)  # 0 / 0 gives NaN.


def _interpolate(low: Array, high: Array, fraction: Array) -> Array:
    """Interpolate linearly. Equal infinite ends give that infinity; a NaN `fraction` gives NaN."""
    return low + get_namespace(low).where(low == high, 0, high - low) * fraction


class _Quantile:
    """The quantile of sorted sequences, for any number of repetitions of each element.

    Equal weights give the unweighted quantile. Others give scikit-learn's weighted percentile,
    which is NumPy's `averaged_inverted_cdf`. For the median, the two definitions agree.
    """

    def __init__(self, ascending: Array, weights: Array | None, level: float) -> None:
        self._ascending, self._weights, self._level = ascending, weights, level

    def __call__(self, counts: Weights) -> Array:
        xp, cumulative = get_namespace(self._ascending), counts.compute_cumsum()
        count, length, weights = cumulative[..., -1], cumulative.shape[-1], self._weights
        *ranks, fraction = _locate_quantile(count, self._level)
        indices = search_sorted(cumulative, xp.stack(ranks, -1) + 1)
        if weights is not None:
            is_uniform = counts.compute_max(weights) <= -counts.compute_max(-weights)
            weighted_indices = self._locate_weighted(counts.multiply(weights), count)
            indices = xp.where(is_uniform[..., None], indices, weighted_indices)
            fraction = xp.where(is_uniform, fraction, 0.5)
        ends = self._ascending.take(flatten_indices(indices.clip(max=length - 1), length))
        return _interpolate(ends[..., 0], ends[..., 1], fraction)

    def _locate_weighted(self, weights: Weights, count: Array) -> Array:
        """Return the indices of the two values whose mean is the weighted quantile."""
        xp, cumulative = get_namespace(count), weights.compute_cumsum()
        # A cumulative weight within rounding error of the level is a tie, at any scale of float32
        # weights. The tolerance stays far below one row's weight, but above float64's rounding.
        tolerance = (1e-4 / count).clip(1e-13, _FLOAT32_EPSILON) * (0 < self._level < 1)
        levels = xp.stack([self._level - tolerance, self._level + tolerance], -1).clip(max=1)
        smallest_positive = math.ulp(0.0)  # It makes level 0 skip elements of weight 0.
        return search_sorted(cumulative, (levels * cumulative[..., -1:]).clip(smallest_positive))
