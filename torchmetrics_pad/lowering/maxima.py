"""Represents a maximum over rows as a mergeable pair whose empty state is all zeros."""

import math
from typing import NamedTuple

from torchmetrics_pad.ir.expr import NAN, Expr, where


class Maximum(NamedTuple):
    """A running maximum, and the number of observations that equal it.

    A `tie_count` of 0 marks the empty state. A NaN observation is stored as an infinite `value`
    with a `tie_count` of NaN, so that comparisons never meet NaN and it still reaches the result.
    """

    value: Expr
    tie_count: Expr

    @classmethod
    def from_observation(cls, value: Expr, is_valid: Expr) -> "Maximum":
        """Return the state of one observation, which is empty unless `is_valid`."""
        is_number = value == value
        return cls(where(is_number, value, math.inf), where(is_valid, where(is_number, 1, NAN), 0))

    def merge(self, other: "Maximum") -> "Maximum":
        """Return the state of the observations of both operands."""
        is_replaced = (other.tie_count != 0) & ((self.tie_count == 0) | (other.value > self.value))
        value = where(is_replaced, other.value, self.value)
        return Maximum(value, self.count_ties(value) + other.count_ties(value))

    def count_ties(self, maximum: Expr) -> Expr:
        """Return this state's contribution to the `tie_count` of an overall `maximum`."""
        return where(self.value == maximum, self.tie_count, 0)

    @property
    def candidate(self) -> Expr:
        """`value`, or negative infinity for the empty state."""
        return where(self.tie_count != 0, self.value, -math.inf)

    @property
    def result(self) -> Expr:
        """`value`, or NaN if an observation was NaN."""
        return where(self.tie_count == self.tie_count, self.value, NAN)
