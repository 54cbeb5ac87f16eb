"""The elementwise functions of formulas, and their reductions over outputs or bins."""

import math
from collections.abc import Iterable
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

from torchmetrics_pad.ir.expr import (
    FALSE,
    OUTPUTS,
    REDUCE_OPS,
    TRUE,
    Axis,
    Expr,
    Op,
    Operand,
    apply_op,
    as_bool,
    as_float,
    create_leaf,
    where,
)
from torchmetrics_pad.ir.traversal import find_nodes, is_statistic, rewrite_graph


def minimum(a: Operand, b: Operand) -> Expr:
    """Return the elementwise minimum.

    Args:
        a: The first operand.
        b: The second operand.

    Returns:
        The smaller operand, or NaN if either operand is NaN.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Capped error")
        ... def capped_error(x):
        ...     return f.mean(f.minimum(abs(x.error), 1))
        >>> capped_error([2.5, 5.0], [2.0, 2.0]).item()
        0.75
    """
    return apply_op(Op.MINIMUM, as_float(a), as_float(b))


def maximum(a: Operand, b: Operand) -> Expr:
    """Return the elementwise maximum.

    Args:
        a: The first operand.
        b: The second operand.

    Returns:
        The larger operand, or NaN if either operand is NaN.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Overshoot")
        ... def overshoot(x):
        ...     return f.mean(f.maximum(x.error, 0))
        >>> overshoot([1.0, 5.0], [2.0, 2.0]).item()
        1.5
    """
    return apply_op(Op.MAXIMUM, as_float(a), as_float(b))


def ceil(value: Operand) -> Expr:
    """Round up to an integer.

    Args:
        value: The operand.

    Returns:
        The smallest integer that is not less than `value`. Its gradient is 0.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Step error")
        ... def step_error(x):
        ...     return f.mean(f.ceil(abs(x.error)))
        >>> step_error([2.25, 3.5], [2.0, 2.0]).item()
        1.5
    """
    return apply_op(Op.CEIL, as_float(value))


def sqrt(value: Operand) -> Expr:
    """Return the square root.

    Args:
        value: The operand.

    Returns:
        The square root, or NaN if `value` is negative. Its gradient at 0 is 0, not infinity.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("RMS error")
        ... def rms_error(x):
        ...     return f.sqrt(f.mean(x.error**2))
        >>> rms_error([3.0, 9.0], [2.0, 2.0]).item()
        5.0
    """
    return apply_op(Op.SQRT, as_float(value))


def exp(value: Operand) -> Expr:
    """Return the exponential function.

    Args:
        value: The exponent.

    Returns:
        Euler's number raised to the power `value`.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Linex")
        ... def linex(x):
        ...     return f.mean(f.exp(x.error) - x.error - 1)
        >>> round(linex([2.0, 3.0], [2.0, 2.0]).item(), 3)
        0.359
    """
    return apply_op(Op.EXP, as_float(value))


def log(value: Operand) -> Expr:
    """Return the natural logarithm.

    Args:
        value: The operand.

    Returns:
        The logarithm, which is negative infinity at 0 and NaN if `value` is negative.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Log ratio")
        ... def log_ratio(x):
        ...     return f.mean(f.log(x.preds / x.target))
        >>> round(log_ratio([2.0, 8.0], [2.0, 2.0]).item(), 3)
        0.693
    """
    return apply_op(Op.LOG, as_float(value))


def erf(value: Operand) -> Expr:
    """Return the Gauss error function.

    Args:
        value: The operand.

    Returns:
        The error function of `value`, from -1 to 1.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Bounded error")
        ... def bounded_error(x):
        ...     return f.mean(f.erf(abs(x.error)))
        >>> round(bounded_error([2.0, 3.0], [2.0, 2.0]).item(), 3)
        0.421
    """
    return apply_op(Op.ERF, as_float(value))


def atan(value: Operand) -> Expr:
    """Return the inverse tangent.

    Args:
        value: The operand.

    Returns:
        The angle in radians, from -π/2 to π/2.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Arctangent error")
        ... def arctangent_error(x):
        ...     return f.mean(f.atan(abs(x.error / x.target)))
        >>> round(arctangent_error([2.0, 4.0], [2.0, 2.0]).item(), 3)
        0.393
    """
    return apply_op(Op.ATAN, as_float(value))


def sigmoid(value: Operand) -> Expr:
    """Return the logistic function, computed without overflow.

    Args:
        value: The logit.

    Returns:
        `1 / (1 + exp(-value))`.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Brier")
        ... def brier(x):
        ...     return f.mean((f.sigmoid(x.preds) - x.target) ** 2)
        >>> brier([0.0, 0.0], [0.0, 1.0]).item()
        0.25
    """
    value = as_float(value)
    exponential = exp(where(value >= 0, -value, value))
    return where(value >= 0, 1, exponential) / (1 + exponential)


def isnan(value: Expr) -> Expr:
    """Test for NaN.

    Args:
        value: The operand.

    Returns:
        A Boolean expression that is true where `value` is NaN.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Invalid fraction")
        ... def invalid_fraction(x):
        ...     return f.mean(f.isnan(f.log(x.preds)))
        >>> invalid_fraction([-1.0, 3.0], [2.0, 2.0]).item()
        0.5
    """
    return value != value


def isfinite(value: Expr) -> Expr:
    """Return whether `value` is neither NaN nor infinite."""
    return abs(value) < math.inf


def all_of(conditions: Iterable[Expr]) -> Expr:
    """Return the conjunction of `conditions`."""
    return reduce(and_, conditions, TRUE)


def any_of(conditions: Iterable[Expr]) -> Expr:
    """Return the disjunction of `conditions`."""
    return reduce(or_, conditions, FALSE)


def frozen(value: Expr) -> Expr:
    """Stop the gradient, as `Tensor.detach` does.

    Args:
        value: The operand.

    Returns:
        `value`, treated as a constant in differentiation.

    Example:
        >>> import torch
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Relative error")
        ... def relative_error(x):
        ...     return f.mean(abs(x.error) / f.frozen(x.preds))
        >>> preds = torch.tensor([4.0], requires_grad=True)
        >>> relative_error(preds, torch.tensor([2.0])).backward()
        >>> preds.grad
        tensor([0.2500])
    """
    return apply_op(Op.FROZEN, value)


def position(axis: Axis = OUTPUTS) -> Expr:
    """Return the index along an axis.

    Args:
        axis: The axis of a histogram's bins. The default is the axis of the outputs.

    Returns:
        The zero-based index of the current output or bin.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Last output error")
        ... def last_output_error(x):
        ...     return f.mean(f.sum_over(f.where(f.position() == 1, x.error, 0)))
        >>> last_output_error([[3.0, 5.0]], [[2.0, 2.0]]).item()
        3.0
    """
    return create_leaf(Op.POSITION, axis, [axis])


def sum_over(value: Operand, axis: Axis = OUTPUTS) -> Expr:
    """Sum over the outputs or over the bins of a histogram.

    Args:
        value: The elements of a row if used inside a statistic, and statistics otherwise.
        axis: The axis to reduce. The default is the axis of the outputs.

    Returns:
        The sum, which does not vary along `axis`.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Distance")
        ... def distance(x):
        ...     return f.mean(f.sqrt(f.sum_over(x.error**2)))
        >>> distance([[3.0, 4.0]], [[0.0, 0.0]]).item()
        5.0
    """
    return apply_op(Op.SUM_OVER, as_float(value), attr=axis)


def max_over(value: Operand, axis: Axis = OUTPUTS) -> Expr:
    """Take the maximum over the outputs or over the bins of a histogram.

    Args:
        value: The elements of a row if used inside a statistic, and statistics otherwise.
        axis: The axis to reduce. The default is the axis of the outputs.

    Returns:
        The maximum, which does not vary along `axis`.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Worst output error")
        ... def worst_output_error(x):
        ...     return f.max_over(f.mean(abs(x.error)))
        >>> worst_output_error([[3.0, 4.0]], [[0.0, 0.0]]).item()
        4.0
    """
    return apply_op(Op.MAX_OVER, as_float(value), attr=axis)


def any_over(condition: Expr, axis: Axis = OUTPUTS) -> Expr:
    """Return whether `condition` is true at any index along `axis`."""
    return sum_over(condition, axis) > 0 if axis in condition.axes else condition


def running_sum(value: Expr, axis: Axis) -> Expr:
    """Return the cumulative sum over the bins of a histogram.

    Args:
        value: An expression with one value per bin.
        axis: The axis of the bins. The formula must reduce it with `sum_over` before it returns.

    Returns:
        The sum of `value` over the bins up to and including the current one.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Median bin")
        ... def median_bin(x):
        ...     axis = f.Axis("error", 4)
        ...     counts = f.total(1, by=(f.Bins(axis, f.ceil(abs(x.error))),))
        ...     return f.sum_over(f.running_sum(counts, axis) < f.total(1) / 2, axis)
        >>> median_bin([0.0, 2.0, 3.0], [0.0, 0.0, 0.0]).item()
        2.0
    """
    return apply_op(Op.RUNNING_SUM, as_float(value), attr=axis)


def defined_if(condition: Expr, value: Operand) -> Expr:
    """Declare where a value is defined.

    An undefined score is NaN and is excluded from the mean over the outputs. An undefined element
    is excluded from its statistic. Any other NaN propagates to the mean.

    Args:
        condition: A Boolean expression that is true where `value` is defined.
        value: The value.

    Returns:
        `value`, which is undefined where `condition` is false.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Active error")
        ... def active_error(x):
        ...     return f.mean(f.defined_if(x.target > 0, abs(x.error)))
        >>> active_error([9.0, 3.0], [0.0, 2.0]).item()
        1.0
    """
    return apply_op(Op.DEFINED_IF, as_float(value), as_bool(condition))


def ratio(a: Operand, b: Operand) -> Expr:
    """Divide, with an undefined result where the denominator is 0. See `defined_if`.

    Args:
        a: The numerator.
        b: The denominator.

    Returns:
        `a / b`, which is undefined where `b` is 0.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Relative error")
        ... def relative_error(x):
        ...     return f.mean(f.ratio(abs(x.error), x.target))
        >>> relative_error([9.0, 3.0], [0.0, 2.0]).item()
        0.5
    """
    return defined_if(as_float(b) != 0, as_float(a) / b)


def divide_or_zero(a: Operand, b: Expr) -> Expr:
    """Divide, with 0 / 0 defined as 0.

    Args:
        a: The numerator, which is expected to be 0 wherever `b` is.
        b: The denominator.

    Returns:
        `a / b`, or `a` where `b` is 0.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Symmetric error")
        ... def symmetric_error(x):
        ...     return f.mean(f.divide_or_zero(abs(x.error), abs(x.preds) + abs(x.target)))
        >>> symmetric_error([0.0, 3.0], [0.0, 1.0]).item()
        0.25
    """
    return a / where(b == 0, 1, b)


def split_defined_mask(root: Expr) -> tuple[Expr, Expr]:
    """Return `root` without its `defined_if` nodes, and the condition under which it is defined."""
    defined_masks: dict[Expr, Expr] = {}

    def strip_node(node: Expr, args: list[Expr]) -> Expr | None:
        masks = [defined_masks[arg] for arg in node.args[: len(args)]]
        if node.op is Op.WHERE and any(mask is not TRUE for mask in masks[1:]):
            masks = [masks[0], where(args[0], masks[1], masks[2])]
        if node.op in REDUCE_OPS:
            masks = [~any_over(~masks[0], node.attr)]
        defined_masks[node] = all_of([*masks, args[1]] if node.op is Op.DEFINED_IF else masks)
        return args[0] if node.op is Op.DEFINED_IF else None

    (value,) = rewrite_graph([root], strip_node, is_statistic)
    return value, defined_masks[root]


class Problem(NamedTuple):
    """A category of invalid input values, for use with `checked`.

    Args:
        name: The name of the counter that records the invalid values in the metric's state.
        message: The description of the invalid values in warnings and reports.
        everywhere: If True, an invalid value makes the score NaN for all outputs and groups. If
            False, it affects only the output and the group in which it occurs.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> f.Problem("negative_target", "`target` had negative values").name
        'negative_target'
    """

    name: str
    message: str
    everywhere: bool = True


def checked(value: Expr, condition: Expr, problem: Problem) -> Expr:
    """Validate input values inside the kernel, without synchronizing with the device.

    Args:
        value: The value to validate.
        condition: A Boolean expression that must be true in every row that has a label.
        problem: The problem to report where `condition` is false.

    Returns:
        `value`. After a violation, the score is NaN and a warning is issued.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> negative_target = f.Problem("negative_target", "`target` had negative values")
        >>> @f.score("Root error")
        ... def root_error(x):
        ...     target = f.checked(x.target, x.target >= 0, negative_target)
        ...     return f.mean(abs(x.preds - f.sqrt(target)))
        >>> root_error([2.0, 4.0], [4.0, 9.0]).item()
        0.5
    """
    return apply_op(Op.CHECKED, as_float(value), as_bool(condition), attr=problem)


def collect_problems(roots: Iterable[Expr]) -> dict[Problem, Expr]:
    """Map every problem that `roots` check for to the condition that valid inputs satisfy."""
    return {node.attr: node.args[1] for node in find_nodes(roots, Op.CHECKED)}
