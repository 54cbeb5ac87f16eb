"""Estimators of the statistics that depend only on the ranks of their inputs.

An estimator takes sorted sequences, shaped (sequences, elements), with a second variable in the
same order. It is then called with the weights of the elements in some subsamples, so that all
resamples and groups share one sort.
"""

import math
import sys
from collections.abc import Callable

from torchmetrics_pad.ir.expr import Op
from torchmetrics_pad.stats.element_weights import Ranking, Weights
from torchmetrics_pad.stats.sequences import Array, flatten_indices, get_namespace, pad_zeros


class _SpearmanCorrelation:
    """Pearson's correlation of the average ranks."""

    def __init__(self, ascending: Array, other: Array) -> None:
        self._rankings = (Ranking(_compute_dense_ranks(ascending)), Ranking(_rank_unsorted(other)))

    def __call__(self, weights: Weights) -> Array:
        (x, x_squares), (y, y_squares) = map(weights.center_ranks, self._rankings)
        return (weights.sum_products(x, y) / (x_squares**0.5 * y_squares**0.5)).clip(-1, 1)


class _KendallCorrelation:
    """Kendall's τ-b, in which the weight of a pair is the product of its elements' weights."""

    def __init__(self, ascending: Array, other: Array) -> None:
        x_ranks, y_ranks = _compute_dense_ranks(ascending), _rank_unsorted(other)
        # Ties in x are ordered by y, so that only discordant pairs are inversions.
        keys = x_ranks * ascending.shape[-1] + y_ranks
        self._order = flatten_indices(keys.argsort())
        y_ranks, joint_ranks = (
            y_ranks.take(self._order),
            _compute_dense_ranks(keys.take(self._order)),
        )
        self._rankings = [Ranking(ranks) for ranks in (x_ranks, y_ranks, joint_ranks)]
        self._permutation = y_ranks.argsort(stable=True)

    def __call__(self, weights: Weights) -> Array:
        weights = weights.take(self._order)
        # These are the weights of the pairs that are not tied, which are exactly 0 for a constant.
        in_x, in_y, in_either = (
            weights.sum_products(weights.sum_below(ranking, 0)) for ranking in self._rankings
        )
        # A pair that is untied in both variables is either concordant or discordant.
        difference = in_x + in_y - in_either - 2 * _sum_inversions(self._permutation, weights)
        norm = (in_x * in_y) ** 0.5
        return (difference / get_namespace(norm).where(norm > 0, norm, math.nan)).clip(-1, 1)


class _AUROC:
    """The probability that a positive label outranks a negative one. A tie counts half."""

    def __init__(self, ascending: Array, labels: Array) -> None:
        self._ranking, self._is_positive = Ranking(_compute_dense_ranks(ascending)), labels == 1

    def __call__(self, weights: Weights) -> Array:
        positives = weights.multiply(self._is_positive)
        negatives = weights.multiply(~self._is_positive)
        area = positives.sum_products(negatives.sum_below(self._ranking, 0.5))
        return (area / (positives.sum_products() * negatives.sum_products())).clip(0, 1)


class _AveragePrecision:
    """The mean, over the positive labels, of the precision at a threshold of their score."""

    def __init__(self, ascending: Array, labels: Array) -> None:
        descending_ranks = math.prod(ascending.shape) - 1 - _compute_dense_ranks(ascending)
        self._ranking, self._is_positive = Ranking(descending_ranks), labels == 1

    def __call__(self, weights: Weights) -> Array:
        positives = weights.multiply(self._is_positive)
        precision, selected = (part.sum_below(self._ranking, 1) for part in (positives, weights))
        selected += sys.float_info.min  # This prevents 0 / 0 at the elements without weight.
        precision /= selected
        return (positives.sum_products(precision) / positives.sum_products()).clip(0, 1)


RANK_ESTIMATORS: dict[Op, Callable[[Array, Array], Callable[[Weights], Array]]] = {
    Op.RANK_CORRELATION: _SpearmanCorrelation,
    Op.KENDALL_CORRELATION: _KendallCorrelation,
    Op.AUROC: _AUROC,
    Op.AVERAGE_PRECISION: _AveragePrecision,
}


def _rank_unsorted(values: Array) -> Array:
    """Return the dense ranks of unsorted sequences, as flat indices."""
    order = flatten_indices(values.argsort())
    ranks = get_namespace(order).empty_like(order)
    ranks.reshape(-1)[order] = _compute_dense_ranks(values.take(order))
    return ranks


def _compute_dense_ranks(ascending: Array) -> Array:
    """Return the number of distinct values below each value, as flat indices."""
    xp = get_namespace(ascending)
    is_step = xp.zeros_like(ascending, dtype=xp.int64)
    is_step[:, 1:] = ascending[:, 1:] != ascending[:, :-1]
    return flatten_indices(is_step.cumsum(-1))


def _sum_inversions(permutation: Array, weights: Weights) -> Array:
    """Return the weight of the pairs that `permutation` lists in descending order, in O(n log n).

    `weights` is indexed by the values of `permutation`. The values are partitioned stably by each
    bit, from the highest, as in a wavelet matrix. Those that share all higher bits then form a
    block, in which an inversion is a set bit before a clear one. Padding to a power of two gives
    all blocks the same size, so no shape depends on a value.
    """
    xp, length = get_namespace(permutation), permutation.shape[-1]
    bit_count = int(length - 1).bit_length()
    values = pad_zeros(permutation, 2**bit_count)
    values[:, length:] = xp.arange(length, 2**bit_count, device=values.device)
    elements = flatten_indices(values.clip(max=length - 1), length)
    weights, total = weights.take(elements).multiply(values < length), 0
    for bit in reversed(range(bit_count)):
        is_set = (values & 2**bit) != 0
        preceding = weights.multiply(is_set).compute_cumsum(2 ** (bit + 1))
        total += weights.multiply(~is_set).sum_products(preceding)
        order = flatten_indices(is_set.view(xp.uint8).argsort(stable=True))
        values, weights = values.take(order), weights.take(order)
    return total
