"""The weight of each element in each subsample, and the sums that order statistics take of it.

An argument with one value for each element is shaped (sequences, elements). A result is shaped
(subsamples, sequences), or (subsamples, sequences, elements) if it has a value for each element.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from torchmetrics_pad.backends.fork import COMPILER_LOCK
from torchmetrics_pad.stats.sequences import Array, get_namespace, sum_by_index, take_flat

type Weights = StoredWeights | ResampledWeights

_RESAMPLED_CHUNK_SIZE = 2**17  # In elements × resamples.


class Ranking:
    """An order of the elements, given by `ranks`: flat indices that are equal for tied elements."""

    def __init__(self, ranks: Array) -> None:
        self.ranks = ranks

    @cached_property
    def order_and_tie_stops(self) -> tuple[Array, Array]:
        """The elements by ascending rank, and for each of them the end of its run of ties."""
        ranks = self.ranks.ravel()
        order = ranks.argsort()
        return order, np.bincount(ranks).cumsum()[ranks[order]]


class StoredWeights(NamedTuple):
    """Weights in an array or a tensor, shaped (subsamples, sequences, elements)."""

    values: Array

    def multiply(self, factors: Array) -> "StoredWeights":
        """Multiply each element's weight by its entry of `factors`."""
        return StoredWeights(self.values * factors)

    def normalize(self) -> "StoredWeights":
        """Scale each sequence's weights, so that their products stay in float64's range."""
        values = self.values
        return StoredWeights(values / get_namespace(values).amax(values, -1)[..., None])

    def take(self, flat_indices: Array) -> "StoredWeights":
        """Select elements."""
        return StoredWeights(take_flat(self.values, flat_indices))

    def compute_cumsum(self, block_size: int | None = None) -> Array:
        """Return the cumulative weights, which restart after `block_size` elements."""
        values = self.values
        return values.reshape(-1, block_size or values.shape[-1]).cumsum(-1).reshape(values.shape)

    def sum_below(self, ranking: Ranking, tie_fraction: float) -> Array:
        """Return the weight below each element's rank, plus `tie_fraction` of that at its rank."""
        tied = sum_by_index(ranking.ranks, self.values)
        below = tied[..., :-1].cumsum(-1)
        tied *= tie_fraction
        tied[..., 1:] += below
        return take_flat(tied, ranking.ranks)

    def center_ranks(self, ranking: Ranking) -> tuple[Array, Array]:
        """Return the average ranks minus their mean, and their weighted sum of squares."""
        tied = sum_by_index(ranking.ranks, self.values)
        ranks = tied.cumsum(-1)
        ranks -= 0.5 * (tied + ranks[..., -1:])
        tied *= ranks
        return take_flat(ranks, ranking.ranks), get_namespace(ranks).linalg.vecdot(tied, ranks)

    def sum_products(self, *operands: Array) -> Array:
        """Return the weighted sum of the product of `operands`, which are results of this class."""
        if not operands:
            return self.values.sum(-1)
        product = math.prod(operands[1:], start=self.values)
        return get_namespace(product).linalg.vecdot(product, operands[0])

    def compute_max(self, values: Array) -> Array:
        """Return the maximum of `values` over the elements whose weight is positive."""
        xp = get_namespace(values)
        return xp.amax(xp.where(self.values > 0, values, -math.inf), -1)


class ResampledWeights(NamedTuple):
    """Computes the weighted sums of bootstrap resamples on the CPU, without storing the weights.

    Attributes:
        counts: How often each resample draws each bucket, shaped (buckets, resamples).
        buckets: The bucket of each element.
        factors: The weight of each element in a resample that draws its bucket once.
    """

    counts: Array
    buckets: Array
    factors: Array

    @classmethod
    def iterate_chunks(
        cls, draw_counts: Array, buckets: Array, factors: Array
    ) -> Iterator["ResampledWeights"]:
        """Yield the resamples in the rows of `draw_counts`. The last chunk may have extra ones."""
        width = _import_kernels().RESAMPLES_PER_VECTOR
        step = width * max(1, _RESAMPLED_CHUNK_SIZE // (width * buckets.size))
        used_buckets, buckets = np.unique(buckets, return_inverse=True)  # A group may use few.
        for start in range(0, len(draw_counts), step):
            chunk = draw_counts[start : start + step].take(used_buckets, 1)
            indices = np.arange(len(chunk) + -len(chunk) % width) % len(chunk)
            yield cls(np.ascontiguousarray(chunk[indices].T, float), buckets, factors)

    def multiply(self, factors: Array) -> "ResampledWeights":
        return self._replace(factors=self.factors * factors)

    def normalize(self) -> "ResampledWeights":
        return self._replace(factors=self.factors / self.factors.max(-1, keepdims=True))

    def take(self, flat_indices: Array) -> "ResampledWeights":
        buckets, factors = self.buckets.take(flat_indices), self.factors.take(flat_indices)
        return ResampledWeights(self.counts, buckets, factors)

    def compute_cumsum(self, block_size: int | None = None) -> Array:
        indices = np.arange(self.buckets.size + 1)
        block_size = block_size or self.buckets.shape[-1]
        return self._accumulate(block_size, indices[:-1], indices[1:], 1, False)[0]

    def sum_below(self, ranking: Ranking, tie_fraction: float) -> Array:
        length = self.buckets.shape[-1]
        return self._accumulate(length, *ranking.order_and_tie_stops, tie_fraction, False)[0]

    def center_ranks(self, ranking: Ranking) -> tuple[Array, Array]:
        return self._accumulate(self.buckets.shape[-1], *ranking.order_and_tie_stops, 0.5, True)

    def sum_products(self, *operands: Array) -> Array:
        tables = [operand.transpose(1, 2, 0) for operand in operands]
        return _import_kernels().sum_products(self._flatten(), self.buckets.shape[-1], tables).T

    def compute_max(self, values: Array) -> Array:
        maxima = np.full((len(values), len(self.counts)), -math.inf)
        candidates = np.where(self.factors > 0, values, -math.inf)
        for sequence in zip(maxima, self.buckets, candidates, strict=True):
            np.maximum.at(*sequence)
        return np.where(self.counts.T[:, None] > 0, maxima, -math.inf).max(-1)

    def _accumulate(self, *arguments: Any) -> tuple[Array, Array]:
        sums, squares = _import_kernels().accumulate_weights(self._flatten(), *arguments)
        return sums.T.reshape(-1, *self.buckets.shape), squares.T

    def _flatten(self) -> tuple[Array, Array, Array]:
        return self.counts, self.buckets.ravel(), self.factors.ravel()


def _import_kernels() -> Any:
    # LLVM is slow to load, and a child forked meanwhile would inherit a held import lock.
    with COMPILER_LOCK:
        from torchmetrics_pad.backends.llvm import resampling
    return resampling
