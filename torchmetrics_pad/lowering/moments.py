"""Computes numerically stable second moments with the shifted-data algorithm.

Sums of `x - shift` and of their products are additive, and suffer no cancellation while the shift
lies within the range of the data. Before two sets of sums are added, both are recentered on the
mean of the set with the larger weight. The initial shift is an observed value, so the variance of a
constant is exactly zero.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from torchmetrics_pad.ir.expr import Expr, Op, apply_op, where
from torchmetrics_pad.ir.ops import divide_or_zero


def multiply_add(a: Expr, b: Expr, addend: Expr) -> Expr:
    """Return `a * b + addend`, with a single rounding if the hardware supports it."""
    return apply_op(Op.MULTIPLY_ADD, a, b, addend)


def compute_mean(shift: Expr, shifted_sum: Expr, weight: Expr) -> Expr:
    """Return the mean of a variable, or its `shift` if `weight` is 0."""
    return shift + divide_or_zero(shifted_sum, weight)


def select_shift(
    shift: Expr, shifted_sum: Expr, weight: Expr, other_mean: Expr, other_weight: Expr
) -> Expr:
    """Return the common shift for a merge: the mean of the operand with the larger weight."""
    return where(weight >= other_weight, compute_mean(shift, shifted_sum, weight), other_mean)


def recenter_sum(shifted_sum: Expr, weight: Expr, delta: Expr) -> Expr:
    """Return `shifted_sum` relative to a new shift. `delta` is the old shift minus the new one."""
    return multiply_add(delta, weight, shifted_sum)


def recenter_product(
    old_product: Expr, delta_a: Expr, delta_b: Expr, new_sum_a: Expr, old_sum_b: Expr
) -> Expr:
    """Return the sum of products of two variables relative to their new shifts."""
    return multiply_add(new_sum_a, delta_b, multiply_add(delta_a, old_sum_b, old_product))


class Moments(NamedTuple):
    """The weighted first and second moments of V variables."""

    shifts: Sequence[Expr]
    shifted_sums: Sequence[Expr]  # Σ w (x - shift)
    products: Sequence[Expr]  # Σ w (x - shift)(y - shift), as a row-major V × V matrix, or empty
    weight: Expr  # Σ w

    @property
    def fields(self) -> list[Expr]:
        """All values, in the order of their slots in a state."""
        return [*self.shifts, *self.shifted_sums, *self.products, self.weight]

    @property
    def pairs(self) -> list[tuple[int, ...]]:
        """The indices of the two variables of every entry of `products`."""
        return list(product(range(len(self.shifts)), repeat=2)) if self.products else []

    def compute_means(self) -> list[Expr]:
        """Return the mean of every variable."""
        variables = zip(self.shifts, self.shifted_sums, strict=True)
        return [compute_mean(shift, shifted_sum, self.weight) for shift, shifted_sum in variables]

    def recenter(self, shifts: Sequence[Expr]) -> "Moments":
        """Return the moments of the same data relative to new `shifts`."""
        deltas = [old - new for old, new in zip(self.shifts, shifts, strict=True)]
        new_sums = [
            recenter_sum(old_sum, self.weight, delta)
            for old_sum, delta in zip(self.shifted_sums, deltas, strict=True)
        ]
        products = [
            recenter_product(old_product, deltas[a], deltas[b], new_sums[a], self.shifted_sums[b])
            for old_product, (a, b) in zip(self.products, self.pairs, strict=True)
        ]
        return Moments(shifts, new_sums, products, self.weight)

    def recenter_for_merge(self, other_means: Sequence[Expr], other_weight: Expr) -> "Moments":
        """Recenter on the shifts that `select_shift` returns for a merge with other data."""
        variables = zip(self.shifts, self.shifted_sums, other_means, strict=True)
        return self.recenter(
            [
                select_shift(shift, shifted_sum, self.weight, other_mean, other_weight)
                for shift, shifted_sum, other_mean in variables
            ]
        )

    def merge(self, other: "Moments") -> "Moments":
        """Return the moments of the union of both data sets."""
        left = self.recenter_for_merge(other.compute_means(), other.weight)
        right = other.recenter(left.shifts)
        sums = [a + b for a, b in zip(left.shifted_sums, right.shifted_sums, strict=True)]
        products = [a + b for a, b in zip(left.products, right.products, strict=True)]
        return Moments(left.shifts, sums, products, left.weight + right.weight)
