"""The statistics of formulas: weighted reductions over the rows.

Every statistic has a domain, a node whose arguments are an inclusion mask and an output mask. An
observation is one element in an element-level domain, and one row in a row-level domain.
"""

from typing import NamedTuple

from torchmetrics_pad.ir.expr import (
    OUTPUTS,
    ROWS,
    TRUE,
    Axis,
    Expr,
    FormulaError,
    Op,
    Operand,
    apply_op,
    as_bool,
    as_float,
    where,
)
from torchmetrics_pad.ir.ops import all_of, defined_if, ratio, split_defined_mask, sqrt
from torchmetrics_pad.ir.runtime_constants import memoize_while_recording
from torchmetrics_pad.ir.traversal import find_statistics

ELEMENT_DOMAIN = apply_op(Op.DOMAIN, TRUE, TRUE)


def whole_rows(purpose: str, *, keep: Expr = TRUE, outputs: Expr = TRUE) -> Expr:
    """Define a domain in which every row is one observation.

    By default, a statistic is computed separately for every output, from that output's elements.
    In this domain, a row is skipped if any of its selected elements is skipped, and its weight is
    the minimum of their weights.

    Args:
        purpose: The label of the domain's row count in reports.
        keep: A Boolean expression that is true for the rows to include.
        outputs: A Boolean expression that selects the outputs that make up a row.

    Returns:
        The domain, to be passed as the `over` argument of a statistic.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Distance in active rows")
        ... def active_distance(x):
        ...     active_rows = f.whole_rows("distance", keep=f.sum_over(x.target) > 0)
        ...     return f.mean(f.sum_over(abs(x.error)), over=active_rows)
        >>> active_distance([[9.0, 9.0], [2.0, 3.0]], [[0.0, 0.0], [1.0, 1.0]]).item()
        3.0
    """
    return apply_op(Op.DOMAIN, as_bool(keep), as_bool(outputs), attr=purpose)


class Bins(NamedTuple):
    """One dimension of a histogram, for the `by` argument of `total`.

    Args:
        axis: The axis of the bins, whose size is the number of bins.
        index: The zero-based bin index of an observation. It is clamped to the valid range.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Majority sign fraction")
        ... def majority_fraction(x):
        ...     sign = f.Axis("sign", 2)
        ...     counts = f.total(1, by=(f.Bins(sign, x.error > 0),))
        ...     return f.max_over(counts, sign) / f.total(1)
        >>> majority_fraction([1.0, 3.0, 4.0, 5.0], [2.0, 2.0, 2.0, 2.0]).item()
        0.75
    """

    axis: Axis
    index: Expr  # type: ignore[assignment]


def total(value: Operand, *, over: Expr | None = None, by: tuple[Bins, ...] = ()) -> Expr:
    """Return the weighted sum over the rows.

    Args:
        value: The term to sum. `total(1)` is the weighted number of rows.
        over: A domain from `whole_rows`. By default, it is inferred from the operands' axes.
        by: The dimensions of a histogram. If passed, there is one sum per bin.

    Returns:
        The sum for every output, or a single sum in a row-level domain.

    Raises:
        TypeError: If `value` contains a statistic, or varies by output in a row-level domain.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Total error")
        ... def total_error(x):
        ...     return f.total(abs(x.error))
        >>> total_error([1.0, 4.0], [2.0, 2.0]).item()
        3.0
    """
    domain, (term,), is_defined = _resolve_operands(over, value)
    bins = [apply_op(Op.BIN, _resolve_operands(over, index)[1][0], attr=axis) for axis, index in by]
    return apply_op(Op.TOTAL, domain, where(is_defined, term, 0), *bins)


def mean(value: Operand, *, over: Expr | None = None) -> Expr:
    """Return the weighted mean over the rows.

    Args:
        value: The term to average. Its undefined elements are excluded.
        over: A domain from `whole_rows`. By default, it is inferred from the operands' axes.

    Returns:
        The mean for every output, or a single mean in a row-level domain. It is undefined if
        there are no observations.

    Raises:
        TypeError: If `value` contains a statistic, or varies by output in a row-level domain.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Bias")
        ... def bias(x):
        ...     return f.mean(x.error)
        >>> bias([1.0, 4.0], [2.0, 2.0]).item()
        0.5
    """
    return _build_mean(as_float(value), over)


@memoize_while_recording
def _build_mean(value: Expr, over: Expr | None) -> Expr:
    domain, _, is_defined = _resolve_operands(over, value)
    return ratio(total(value, over=domain), total(is_defined, over=domain))


def stable_mean(value: Operand, *, over: Expr | None = None) -> Expr:
    """Return the mean from shifted sums, which is exact for a constant and 0 without rows."""
    return _create_statistic(Op.STABLE_MEAN, over, value)


def comoment(a: Operand, b: Operand, *, over: Expr | None = None) -> Expr:
    """Return the weighted sum of `(a - mean(a)) * (b - mean(b))` over the rows.

    It is accurate for data with a large offset, and exactly 0 if an operand is constant.

    Args:
        a: The first variable.
        b: The second variable.
        over: A domain from `whole_rows`. By default, it is inferred from the operands' axes.

    Returns:
        The co-moment for every output, or a single one in a row-level domain.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Slope")
        ... def slope(x):
        ...     return f.ratio(f.comoment(x.preds, x.target), f.comoment(x.target, x.target))
        >>> slope([0.0, 4.0], [1.0, 3.0]).item()
        2.0
    """
    return _create_statistic(Op.COMOMENT, over, a, b)


def covariance(a: Operand, b: Operand, *, over: Expr | None = None) -> Expr:
    """Return the weighted population covariance over the rows.

    Args:
        a: The first variable.
        b: The second variable.
        over: A domain from `whole_rows`. By default, it is inferred from the operands' axes.

    Returns:
        `comoment(a, b)` divided by the total weight. It is undefined if there are no observations.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Cross covariance")
        ... def cross_covariance(x):
        ...     return f.covariance(x.preds, x.target)
        >>> cross_covariance([0.0, 4.0], [1.0, 3.0]).item()
        2.0
    """
    statistic = comoment(a, b, over=over)
    return ratio(statistic, get_total_weight(statistic))


def variance(value: Operand, *, over: Expr | None = None) -> Expr:
    """Return the weighted population variance over the rows.

    Args:
        value: The variable.
        over: A domain from `whole_rows`. By default, it is inferred from the operands' axes.

    Returns:
        `covariance(value, value)`, which divides by n rather than n - 1.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Error variance")
        ... def error_variance(x):
        ...     return f.variance(x.error)
        >>> error_variance([1.0, 5.0], [2.0, 2.0]).item()
        4.0
    """
    return covariance(value, value, over=over)


def sample_std(value: Operand, *, over: Expr | None = None) -> Expr:
    """Return the sample standard deviation over the rows. Weights are treated as frequencies.

    Args:
        value: The variable.
        over: A domain from `whole_rows`. By default, it is inferred from the operands' axes.

    Returns:
        The standard deviation with n - 1 degrees of freedom, where n is the total weight. It is
        undefined unless n exceeds 1.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Error std")
        ... def error_std(x):
        ...     return f.sample_std(x.error)
        >>> error_std([0.0, 2.0, 4.0], [2.0, 2.0, 2.0]).item()
        2.0
    """
    sum_of_squares = comoment(value, value, over=over)
    degrees_of_freedom = get_total_weight(sum_of_squares) - 1
    return defined_if(degrees_of_freedom > 0, sqrt(sum_of_squares / degrees_of_freedom))


def amax(value: Operand, *, over: Expr | None = None) -> Expr:
    """Return the maximum over the rows, in fixed memory. Rows with a weight of 0 are excluded.

    Args:
        value: The variable.
        over: A domain from `whole_rows`. By default, it is inferred from the operands' axes.

    Returns:
        The maximum for every output, or NaN if a value is NaN. It is undefined if there are no
        observations. Tied maxima share its gradient equally.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Largest overshoot")
        ... def largest_overshoot(x):
        ...     return f.amax(x.error)
        >>> largest_overshoot([0.0, 2.0, 5.0], [2.0, 2.0, 2.0]).item()
        3.0
    """
    statistic = _create_statistic(Op.AMAX, over, value)
    return defined_if(get_total_weight(statistic) != 0, statistic)


def amin(value: Operand, *, over: Expr | None = None) -> Expr:
    """Return the minimum over the rows, under the same rules as `amax`.

    Args:
        value: The variable.
        over: A domain from `whole_rows`. By default, it is inferred from the operands' axes.

    Returns:
        The minimum for every output.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Smallest prediction")
        ... def smallest_prediction(x):
        ...     return f.amin(x.preds)
        >>> smallest_prediction([4.0, 1.0, 5.0], [2.0, 2.0, 2.0]).item()
        1.0
    """
    return -amax(-as_float(value), over=over)


def quantile(value: Operand, level: float) -> Expr:
    """Return a quantile over the rows. The metric stores every row to compute it.

    Equal weights give NumPy's linear interpolation, and unequal weights give scikit-learn's
    weighted percentile.

    Args:
        value: The variable.
        level: The quantile level, from 0 to 1.

    Returns:
        The quantile for every output. It is undefined if there are no observations.

    Raises:
        ValueError: If `level` is not a single number from 0 to 1.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Median error")
        ... def median_error(x):
        ...     return f.quantile(abs(x.error), 0.5)
        >>> median_error([1.0, 4.0, 9.0], [2.0, 2.0, 2.0]).item()
        2.0
    """
    if isinstance(level, Expr) or not 0 <= level <= 1:
        raise ValueError(f"A quantile's level must be one number from 0 to 1, but got {level!r}.")
    return _create_order_statistic(Op.QUANTILE, value, attr=float(level))


def rank_correlation(a: Operand, b: Operand) -> Expr:
    """Return Spearman's correlation over the rows. The metric stores every row to compute it.

    Args:
        a: The first variable.
        b: The second variable.

    Returns:
        Pearson's correlation of the average ranks for every output, or NaN if a variable is
        constant.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Spearman")
        ... def spearman(x):
        ...     return f.rank_correlation(x.preds, x.target)
        >>> round(spearman([1.0, 9.0, 4.0], [1.0, 2.0, 3.0]).item(), 3)
        0.5
    """
    return _create_order_statistic(Op.RANK_CORRELATION, a, b)


def kendall_correlation(a: Operand, b: Operand) -> Expr:
    """Return Kendall's τ-b over the rows. The metric stores every row to compute it.

    Args:
        a: The first variable.
        b: The second variable.

    Returns:
        The correlation for every output, or NaN if a variable is constant. The weight of a pair of
        rows is the product of their weights, so integer weights equal repeated rows.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Kendall")
        ... def kendall(x):
        ...     return f.kendall_correlation(x.preds, x.target)
        >>> round(kendall([1.0, 9.0, 4.0], [1.0, 2.0, 3.0]).item(), 3)
        0.333
    """
    return _create_order_statistic(Op.KENDALL_CORRELATION, a, b)


def auroc(value: Operand, is_positive: Expr) -> Expr:
    """Return the area under the ROC curve. The metric stores every row to compute it.

    Args:
        value: The variable that should be higher in the positive rows.
        is_positive: A Boolean expression that is true for the positive rows.

    Returns:
        The area for every output, or NaN unless there are both positive and negative rows.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Sign AUROC")
        ... def sign_auroc(x):
        ...     return f.auroc(x.preds, x.target > 0)
        >>> sign_auroc([1.0, 2.0, 3.0, 4.0], [-1.0, 1.0, -1.0, 1.0]).item()
        0.75
    """
    return _create_order_statistic(Op.AUROC, value, as_bool(is_positive))


def average_precision(value: Operand, is_positive: Expr) -> Expr:
    """Return the average precision. The metric stores every row to compute it.

    Args:
        value: The variable that should be higher in the positive rows.
        is_positive: A Boolean expression that is true for the positive rows.

    Returns:
        The mean precision at the positive rows' values for every output, or NaN if there are none.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Sign AP")
        ... def sign_average_precision(x):
        ...     return f.average_precision(x.preds, x.target > 0)
        >>> sign_average_precision([1.0, 2.0, 3.0, 4.0], [1.0, -1.0, -1.0, 1.0]).item()
        0.75
    """
    return _create_order_statistic(Op.AVERAGE_PRECISION, value, as_bool(is_positive))


def get_total_weight(statistic: Expr) -> Expr:
    """Return the total weight of the observations in the domain of `statistic`."""
    return total(1, over=statistic.args[0])


def _create_order_statistic(op: Op, *values: Operand, attr: object = None) -> Expr:
    """Create a statistic of the buffered rows, which is undefined if there are none."""
    statistic = _create_statistic(op, ELEMENT_DOMAIN, *values, attr=attr)
    return defined_if(get_total_weight(statistic) != 0, statistic)


def _create_statistic(op: Op, over: Expr | None, *values: Operand, attr: object = None) -> Expr:
    """Create a statistic whose domain excludes the observations in which a value is undefined."""
    domain, terms, is_defined = _resolve_operands(over, *values)
    inclusion_mask, output_mask = domain.args
    domain = apply_op(Op.DOMAIN, inclusion_mask & is_defined, output_mask, attr=domain.attr)
    return apply_op(op, domain, *terms, attr=attr)


def _resolve_operands(domain: Expr | None, *values: Operand) -> tuple[Expr, tuple[Expr, ...], Expr]:
    """Return the domain (inferred if None), the numeric terms, and where all terms are defined."""
    return _resolve_nodes(domain, tuple(map(as_float, values)))


@memoize_while_recording
def _resolve_nodes(
    domain: Expr | None, values: tuple[Expr, ...]
) -> tuple[Expr, tuple[Expr, ...], Expr]:
    terms, masks = zip(*map(split_defined_mask, values), strict=True)
    if find_statistics(terms):
        raise FormulaError(
            "it has a statistic inside another, which would require a second pass over the rows. "
            "`variance` and `covariance` already subtract the mean"
        )
    axes = frozenset().union(*(term.axes for term in terms))
    if domain is None:
        domain = whole_rows("whole rows") if axes == {ROWS} else ELEMENT_DOMAIN
    if domain.attr and OUTPUTS in axes:
        raise FormulaError("it counts whole rows, but has a value for each output. Use `sum_over`")
    return domain, terms, all_of(masks)
