"""Building blocks for formulas whose closed forms cancel near a perfect prediction."""

from collections.abc import Sequence

from torchmetrics_pad import formula as f
from torchmetrics_pad.formula import Expr
from torchmetrics_pad.ir.expr import as_float


def evaluate_polynomial(coefficients: Sequence[float], value: Expr) -> Expr:
    """Evaluate the polynomial with `coefficients`, constant term first, by Horner's method."""
    result = as_float(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * value + coefficient
    return result


def compute_log_ratio(numerator: Expr, denominator: Expr, difference: Expr) -> Expr:
    """Return `log(numerator / denominator)`, with full relative accuracy for a ratio near 1.

    `difference` is `numerator − denominator`, computed from the operands before they were rounded.
    """
    ratio = numerator / denominator
    rounding_error = difference / denominator - (ratio - 1)
    return f.log(ratio) + f.frozen(f.where(abs(ratio - 1) < 0.5, rounding_error, 0))
