"""Reverse-mode differentiation of expression graphs. Gradients are graphs too."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torchmetrics_pad.ir.expr import CONSTANT_OPS, FALSE, ONE, OUTPUTS, TRUE, ZERO, Expr, Op, where
from torchmetrics_pad.ir.ops import any_over, exp, sum_over
from torchmetrics_pad.ir.traversal import is_statistic, toposort


class Gradient(NamedTuple):
    """A derivative that is exactly zero where `mask` is false, even if `value` is NaN there.

    The mask keeps NaN in unselected branches and skipped rows out of the result.
    """

    value: Expr
    mask: Expr = TRUE

    def apply_mask(self) -> Expr:
        """Return the derivative as a single expression."""
        return where(self.mask, self.value, ZERO)

    def multiply(self, other: "Gradient") -> "Gradient":
        """Return the product, as in the chain rule."""
        return Gradient(self.value * other.value, self.mask & other.mask)

    def add(self, other: "Gradient") -> "Gradient":
        """Return the sum of two contributions to the same node."""
        if self.mask is other.mask:
            return Gradient(self.value + other.value, self.mask)
        return Gradient(self.apply_mask() + other.apply_mask(), self.mask | other.mask)


ZERO_GRAD, UNIT_GRAD = Gradient(ZERO, FALSE), Gradient(ONE)


def _differentiate_extremum(operand: Expr, other: Expr, is_selected: Expr) -> Gradient:
    """Return the partial derivative of a minimum or maximum, which is split evenly on a tie."""
    return Gradient(where(operand == other, 0.5, 1), is_selected | (operand == other))


# Each rule maps a node `y` and its arguments to the partial derivative for every argument.
# Operations and trailing arguments that are not listed have a zero derivative.
_PARTIALS: dict[Op, Callable[..., list[Gradient]]] = {
    Op.ADD: lambda y, a, b: [UNIT_GRAD, UNIT_GRAD],
    Op.SUBTRACT: lambda y, a, b: [UNIT_GRAD, Gradient(-ONE)],
    Op.MULTIPLY: lambda y, a, b: [Gradient(b), Gradient(a)],
    Op.DIVIDE: lambda y, a, b: [Gradient(1 / b, b != 0), Gradient(-y * (1 / b), b != 0)],
    Op.NEGATE: lambda y, a: [Gradient(-ONE)],
    Op.ABS: lambda y, a: [Gradient(where(a < 0, -1, 1), a != 0)],
    Op.MINIMUM: lambda y, a, b: [
        _differentiate_extremum(a, b, ~(a > b)),
        _differentiate_extremum(b, a, ~(b > a)),
    ],
    Op.MAXIMUM: lambda y, a, b: [
        _differentiate_extremum(a, b, ~(a < b)),
        _differentiate_extremum(b, a, ~(b < a)),
    ],
    Op.SQRT: lambda y, a: [Gradient(0.5 / y, a != 0)],
    Op.EXP: lambda y, a: [Gradient(y)],
    Op.LOG: lambda y, a: [Gradient(1 / a, a != 0)],
    Op.ERF: lambda y, a: [Gradient(exp(-(a * a)) * (2 / math.sqrt(math.pi)))],
    Op.ATAN: lambda y, a: [Gradient(1 / (1 + a * a), abs(a) != math.inf)],
    Op.WHERE: lambda y, condition, a, b: [
        ZERO_GRAD,
        Gradient(ONE, condition),
        Gradient(ONE, ~condition),
    ],
    Op.DEFINED_IF: lambda y, a, condition: [UNIT_GRAD],
    Op.CHECKED: lambda y, a, condition: [UNIT_GRAD],
    Op.SUM_OVER: lambda y, a: [UNIT_GRAD],
    # This rule only records the dependence, because histograms have no gradient kernel.
    Op.RUNNING_SUM: lambda y, a: [UNIT_GRAD],
    Op.MAX_OVER: lambda y, a: [Gradient(1 / sum_over(a == y, y.attr), a == y)],
}


def compute_gradients(seeds: Iterable[tuple[Expr, Gradient]]) -> dict[Expr, Gradient]:
    """Backpropagate from `(node, gradient)` pairs. Statistics are treated as leaves."""
    gradients: dict[Expr, Gradient] = {}

    def accumulate_gradient(node: Expr, gradient: Gradient, is_per_output: bool) -> None:
        if gradient.mask is FALSE or node.op in CONSTANT_OPS:
            return
        if is_per_output and OUTPUTS not in node.axes:  # The node was broadcast over the outputs.
            gradient = Gradient(sum_over(gradient.apply_mask()), any_over(gradient.mask))
        gradients[node] = gradients[node].add(gradient) if node in gradients else gradient

    seeds = list(seeds)
    for node, gradient in seeds:
        accumulate_gradient(node, gradient, OUTPUTS in gradient.value.axes | gradient.mask.axes)
    for node in reversed(toposort([node for node, _ in seeds], is_statistic)):
        if node in gradients and node.op in _PARTIALS:
            is_per_output = OUTPUTS in node.axes or node.op is Op.SUM_OVER
            for arg, partial in zip(node.args, _PARTIALS[node.op](node, *node.args), strict=False):
                accumulate_gradient(arg, gradients[node].multiply(partial), is_per_output)
    return gradients
