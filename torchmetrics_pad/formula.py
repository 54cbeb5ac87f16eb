"""Defines scores as Python functions, which is also how the built-in scores are written.

A function is traced with symbolic inputs whenever a metric or a loss is built from it, and it reads
its globals and closures at that time. A score that is called directly is traced on the first call
with each set of options, and new values of its parameters reuse its kernels.
"""

import math
from collections.abc import Callable

from torchmetrics_pad import _validation
from torchmetrics_pad.core.definition import Formula, ScoreDefinition
from torchmetrics_pad.core.score import Score
from torchmetrics_pad.ir.expr import Axis, Expr, Operand, where
from torchmetrics_pad.ir.ops import (
    Problem,
    atan,
    ceil,
    checked,
    defined_if,
    divide_or_zero,
    erf,
    exp,
    frozen,
    isnan,
    log,
    max_over,
    maximum,
    minimum,
    position,
    ratio,
    running_sum,
    sigmoid,
    sqrt,
    sum_over,
)
from torchmetrics_pad.ir.placeholders import Sample
from torchmetrics_pad.ir.reductions import (
    Bins,
    amax,
    amin,
    auroc,
    average_precision,
    comoment,
    covariance,
    kendall_correlation,
    mean,
    quantile,
    rank_correlation,
    sample_std,
    total,
    variance,
    whole_rows,
)
from torchmetrics_pad.lowering.options import OPTIONS
from torchmetrics_pad.reporting.snapshot import ScoreMetadata

__all__ = [
    "Axis",
    "Bins",
    "Expr",
    "Operand",
    "Problem",
    "Sample",
    "Score",
    "abs",
    "amax",
    "amin",
    "atan",
    "auroc",
    "average_precision",
    "ceil",
    "checked",
    "comoment",
    "covariance",
    "defined_if",
    "divide_or_zero",
    "erf",
    "exp",
    "frozen",
    "isnan",
    "kendall_correlation",
    "log",
    "max_over",
    "maximum",
    "mean",
    "minimum",
    "position",
    "quantile",
    "rank_correlation",
    "ratio",
    "running_sum",
    "sample_std",
    "score",
    "sigmoid",
    "sqrt",
    "sum_over",
    "total",
    "variance",
    "where",
    "whole_rows",
]

_RESERVED_PARAMETER_NAMES = {*OPTIONS, "preds", "target", "mask", "weight", "num_outputs"}


def abs(value: Expr) -> Expr:
    """Compute the absolute value. Python's built-in `abs` is equivalent.

    Args:
        value: A symbolic value.

    Returns:
        The absolute value of each element.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Distance")
        ... def distance(x):
        ...     return f.mean(f.abs(x.error))
        >>> distance([3.0, 1.0], [1.0, 2.0]).item()
        1.5
    """
    return Expr.__abs__(value)


def score(
    label: str,
    *,
    higher_is_better: bool | None = False,
    bounds: tuple[float, float] = (-math.inf, math.inf),
    undefined: str = "a denominator is zero",
) -> Callable[[Formula], Score]:
    """Create a decorator that turns a function into a `Score`.

    The function takes the symbolic inputs `x` and its parameters, and returns a statistic. Its name
    becomes the key of the score.

    Args:
        label: The name of the score in reports and figures.
        higher_is_better: Whether a higher value is better, or None if neither direction is.
        bounds: The minimum and the maximum of the score.
        undefined: The reason that a report states if `ratio` or `defined_if` yields no value.

    Returns:
        The decorator.

    Raises:
        TypeError: If the function is not a valid formula, or a parameter has a reserved name.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Overshoot")
        ... def overshoot(x, *, margin: float = 0.0):
        ...     return f.mean(f.maximum(x.error - margin, 0))
        >>> overshoot([3.0, 1.0], [1.0, 2.0], margin=1).item()
        0.5
    """
    if callable(label):
        raise TypeError('`score` needs a label for reports, as in `@f.score("Overshoot")`.')
    (label,) = _validation.validate_names("label", [label])
    validate_direction = _validation.allow_none(_validation.validate_bool)
    direction = validate_direction("higher_is_better", higher_is_better)
    low, high = _validation.NOT_NAN.validate_ascending("bounds", bounds)

    def create_score(function: Formula) -> Score:
        metadata = ScoreMetadata(label, direction, (low, high), undefined, key=function.__name__)
        definition = ScoreDefinition(function, metadata)
        if reserved := sorted(_RESERVED_PARAMETER_NAMES & definition.parameters.keys()):
            raise TypeError(
                f"`{definition.name}` has a parameter `{reserved[0]}`, but every metric has an "
                "argument of that name. Rename it."
            )
        definition.validate({})
        return Score(definition)

    return create_score
