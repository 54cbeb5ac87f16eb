"""Regression scores: errors, explained variance and correlation."""

import math
from functools import partial
from typing import Annotated, Literal, Unpack, get_args

from torch import Tensor

from torchmetrics_pad import _validation
from torchmetrics_pad import formula as f
from torchmetrics_pad._validation import NumberConstraint, Option, PerOutput
from torchmetrics_pad.core.arguments import FunctionalOptions, MetricOptions
from torchmetrics_pad.core.docstrings import document_functional
from torchmetrics_pad.core.inputs import Data
from torchmetrics_pad.core.score_metric import SingleMetric
from torchmetrics_pad.formula import Expr, Operand, Sample
from torchmetrics_pad.lowering.state_layout import MIN_SUM_OF_SQUARES
from torchmetrics_pad.scores.numerics import compute_log_ratio, evaluate_polynomial
from torchmetrics_pad.scores.registry import register_score
from torchmetrics_pad.scores.report_sections.regression import R2_GRADES_SECTION

NormalizationName = Literal["mean", "std", "range", "l2"]
Normalization = Annotated[
    NormalizationName,
    Option(
        'The divisor: "mean" for `|mean t|`, "std" for the population standard deviation, "range" '
        'for `max t − min t`, or "l2" for `√Σt²`.',
        partial(_validation.validate_choice, choices=get_args(NormalizationName)),
    ),
]
Adjusted = Annotated[
    int | None,
    Option(
        "The number of regressors `k`. If it is positive, `1 − R²` is multiplied by "
        "`(n − 1) / (n − k − 1)`, where `n` is the total weight of the rows.",
        # 0 becomes None, which matches the saved states that do not have this parameter.
        _validation.allow_none(
            lambda name, value: _validation.validate_int(name, value, minimum=0) or None
        ),
    ),
]
Squared = Annotated[
    bool,
    Option("If False, the square root of each output's value is taken.", _validation.validate_bool),
]
NormOrder = Annotated[
    float,
    Option(
        "The order of the norm, such as 1 for the Manhattan or 2 for the Euclidean distance.",
        NumberConstraint(
            "finite and at least 1 (`MaxError` is the limit at infinity)",
            lambda number: 1 <= number < math.inf,
        ).validate_scalar,
        example=3,
    ),
]
Threshold = Annotated[
    Operand,
    Option(
        "A value of at least this, after scaling, is an event. One number or one per output.",
        _validation.FINITE.validate_per_output,
        example=0.5,
    ),
]
_register_correlation = partial(register_score, higher_is_better=True, bounds=(-1, 1))
_register_r2 = partial(
    register_score, higher_is_better=True, bounds=(-math.inf, 1), report_section=R2_GRADES_SECTION
)
_ZERO_TARGET_REASON = "the target is always zero"
_CONSTANT_TARGET_REASON = "the target is constant"
_PREDS_OUTSIDE_LOG_DOMAIN = f.Problem(
    "msle_bad_preds",
    "`preds` had values of −1 or less, for which log(1 + preds) is undefined (`clamp` sets a "
    "floor)",
    everywhere=False,
)
_TARGET_OUTSIDE_LOG_DOMAIN = f.Problem(
    "msle_bad_target",
    "`target` had values of −1 or less, for which log(1 + target) is undefined",
    everywhere=False,
)
# The Taylor coefficients of log(cosh e) / e² in e². For |e| < 0.1, the relative error is 2e-13.
_LOG_COSH_COEFFICIENTS = (1 / 2, -1 / 12, 1 / 45, -17 / 2520, 31 / 14175)


@register_score("MAE", unit="target", example_output="0.2")
def mae(x: Sample) -> Expr:
    """Compute the mean absolute error, `mean |e|`, in the units of the target."""
    return f.mean(abs(x.error))


class MeanAbsoluteError(SingleMetric, score=mae): ...


@document_functional(mae)
def mean_absolute_error(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return mae(preds, target, **options)


@register_score("MSE", unit="target²", example_output="0.055")
def mse(x: Sample) -> Expr:
    """Compute the mean squared error, `mean e²`."""
    return f.mean(x.error**2)


class MeanSquaredError(SingleMetric, score=mse): ...


@document_functional(mse)
def mean_squared_error(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return mse(preds, target, **options)


@register_score("RMSE", unit="target", example_output="0.2322")
def rmse(x: Sample) -> Expr:
    """Compute the root mean squared error, `√(mean e²)`, in the units of the target.

    The mean over outputs averages the roots, whereas `reduction="pooled"` takes a single root.
    """
    return f.sqrt(f.mean(x.error**2))


class RootMeanSquaredError(SingleMetric, score=rmse): ...


@document_functional(rmse)
def root_mean_squared_error(
    preds: Data, target: Data, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return rmse(preds, target, **options)


@register_score("NRMSE", undefined_reason="what it is divided by is zero", example_output="0.4607")
def nrmse(x: Sample, *, normalization: Normalization = "mean") -> Expr:
    """Compute the normalized RMSE: `√(mean e²)` divided by the mean, standard deviation, range or
    Euclidean norm of `t`.
    """
    denominator = {
        "mean": abs(f.mean(x.target)),
        "std": f.sqrt(f.variance(x.target)),
        "range": f.amax(x.target) - f.amin(x.target),
        "l2": f.sqrt(f.total(x.target**2)),
    }[normalization]
    mean_square = f.mean(x.error**2)
    has_underflow = (mean_square < MIN_SUM_OF_SQUARES) & (denominator < MIN_SUM_OF_SQUARES**0.45)
    return f.ratio(f.where(has_underflow, math.nan, f.sqrt(mean_square)), denominator)


class NormalizedRootMeanSquaredError(SingleMetric, score=nrmse):
    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        normalization: NormalizationName = "mean",
        **options: Unpack[MetricOptions],
    ) -> None:
        self._init_from_options(num_outputs, options, normalization=normalization)


@document_functional(nrmse)
def normalized_root_mean_squared_error(
    preds: Data,
    target: Data,
    *,
    normalization: NormalizationName = "mean",
    **options: Unpack[FunctionalOptions],
) -> Tensor:
    return nrmse(preds, target, normalization=normalization, **options)


@register_score("MSLE", example_output="0.0262")
def msle(x: Sample) -> Expr:
    """Compute the mean squared logarithmic error, `mean (log(1 + p) − log(1 + t))²`.

    Predictions and targets must be above −1.
    """
    preds = f.checked(x.preds, ~(x.preds <= -1), _PREDS_OUTSIDE_LOG_DOMAIN)
    target = f.checked(x.target, x.target > -1, _TARGET_OUTSIDE_LOG_DOMAIN)
    return f.mean(compute_log_ratio(1 + preds, 1 + target, x.error) ** 2)


class MeanSquaredLogError(SingleMetric, score=msle): ...


@document_functional(msle)
def mean_squared_log_error(
    preds: Data, target: Data, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return msle(preds, target, **options)


@register_score("Log-cosh", example_output="0.0269")
def log_cosh(x: Sample) -> Expr:
    """Compute `mean log(cosh e)`, which is `e² / 2` for small errors and `|e| − log 2` for large
    ones.
    """
    magnitude, square = abs(x.error), x.error**2
    # This form cannot overflow, but it cancels for small errors.
    closed_form = magnitude + f.log(0.5 + 0.5 * f.exp(-2 * magnitude))
    series = square * evaluate_polynomial(_LOG_COSH_COEFFICIENTS, square)
    return f.mean(f.where(magnitude < 0.1, series, closed_form))


class LogCoshError(SingleMetric, score=log_cosh): ...


@document_functional(log_cosh)
def log_cosh_error(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return log_cosh(preds, target, **options)


@register_score("Minkowski distance", unit="target", example_output="0.4055")
def minkowski(x: Sample, *, p: NormOrder) -> Expr:
    """Compute the Minkowski distance, the norm of order `p` of the errors of all rows.

    The mean over outputs averages their norms, whereas `reduction="pooled"` takes a single norm.
    """
    power_sum = f.total(abs(x.error) ** p)
    has_underflow = (power_sum < MIN_SUM_OF_SQUARES) & (f.total(abs(x.error)) > 0)
    return f.defined_if(f.total(1) > 0, f.where(has_underflow, math.nan, power_sum ** (1 / p)))


class MinkowskiDistance(SingleMetric, score=minkowski):
    def __init__(
        self, num_outputs: int | None = None, *, p: float, **options: Unpack[MetricOptions]
    ) -> None:
        self._init_from_options(num_outputs, options, p=p)


@document_functional(minkowski)
def minkowski_distance(
    preds: Data, target: Data, p: float, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return minkowski(preds, target, p=p, **options)


@register_score("Max error", key="max_error", unit="target", example_output="0.3667")
def max_ae(x: Sample) -> Expr:
    """Compute the maximum absolute error, `max |e|`, in the units of the target."""
    return f.amax(abs(x.error))


class MaxError(SingleMetric, score=max_ae): ...


@document_functional(max_ae)
def max_error(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return max_ae(preds, target, **options)


@register_score("MAPE", undefined_reason=_ZERO_TARGET_REASON, example_output="0.8078")
def mape(x: Sample) -> Expr:
    """Compute the mean absolute percentage error, `mean |e / t|`, as a fraction.

    Elements whose target is zero are skipped.
    """
    return f.mean(abs(f.ratio(x.error, x.target)))


class MeanAbsolutePercentageError(SingleMetric, score=mape): ...


@document_functional(mape)
def mean_absolute_percentage_error(
    preds: Data, target: Data, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return mape(preds, target, **options)


@register_score("WAPE", undefined_reason=_ZERO_TARGET_REASON, example_output="0.3932")
def wape(x: Sample) -> Expr:
    """Compute the weighted absolute percentage error, `Σ|e| / Σ|t|`, as a fraction."""
    return f.ratio(f.total(abs(x.error)), f.total(abs(x.target)))


class WeightedAbsolutePercentageError(SingleMetric, score=wape): ...


@document_functional(wape)
def weighted_absolute_percentage_error(
    preds: Data, target: Data, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return wape(preds, target, **options)


# TorchMetrics has the same score under these names.
class WeightedMeanAbsolutePercentageError(SingleMetric, score=wape): ...


@document_functional(wape)
def weighted_mean_absolute_percentage_error(
    preds: Data, target: Data, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return wape(preds, target, **options)


@register_score("sMAPE", bounds=(0, 2), example_output="0.5057")
def smape(x: Sample) -> Expr:
    """Compute the symmetric mean absolute percentage error, `mean 2|e| / (|p| + |t|)`.

    An element whose prediction and target are both zero contributes 0.
    """
    # Each term is halved first, because their sum could overflow.
    denominator = abs(x.preds) * 0.5 + abs(x.target) * 0.5
    return f.mean(f.divide_or_zero(abs(x.error), denominator))


class SymmetricMeanAbsolutePercentageError(SingleMetric, score=smape): ...


@document_functional(smape)
def symmetric_mean_absolute_percentage_error(
    preds: Data, target: Data, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return smape(preds, target, **options)


@register_score(
    "Bias",
    higher_is_better=None,
    bounds=(-math.inf, math.inf),
    unit="target",
    ideal=0,
    example_output="-0.0167",
)
def bias(x: Sample) -> Expr:
    """Compute the mean error, `mean e`, which is positive if the predictions are too high."""
    return f.mean(x.error)


class MeanError(SingleMetric, score=bias): ...


@document_functional(bias)
def mean_error(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return bias(preds, target, **options)


@_register_r2(
    "R²",
    undefined_reason=_CONSTANT_TARGET_REASON,
    example_output="0.2917",
    get_label=lambda parameters: "Adjusted R²" if parameters["adjusted"] else "R²",
)
def r2(x: Sample, *, adjusted: Adjusted = None) -> Expr:
    """Compute the coefficient of determination, `1 − Σe² / Σ(t − t̄)²`.

    A perfect prediction scores 1, and predicting the mean of the target scores 0. The adjusted
    score is undefined unless there are more than `adjusted + 1` rows.
    """
    unexplained = _compute_relative_squared_error(x)
    if not adjusted:
        return 1 - unexplained
    degrees_of_freedom = f.total(1) - (adjusted + 1)
    adjustment = (f.total(1) - 1) / degrees_of_freedom
    return f.defined_if(degrees_of_freedom > 0, 1 - unexplained * adjustment)


def _compute_relative_squared_error(x: Sample) -> Expr:
    return f.ratio(f.total(x.error**2), f.comoment(x.target, x.target))


class R2Score(SingleMetric, score=r2):
    def __init__(
        self, num_outputs: int | None = None, *, adjusted: int = 0, **options: Unpack[MetricOptions]
    ) -> None:
        self._init_from_options(num_outputs, options, adjusted=adjusted)


@document_functional(r2)
def r2_score(
    preds: Data, target: Data, adjusted: int = 0, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return r2(preds, target, adjusted=adjusted, **options)


@_register_r2("Robust R²", undefined_reason="every target is constant", example_output="0.3514")
def r2_robust(x: Sample) -> Expr:
    """Compute one R² over all outputs `d`, as `1 − Σ_d Σe² / Σ_d Σ(t − t̄_d)²`.

    Unlike the mean R², it is not dominated by an output with a very small variance, and it includes
    the errors of a constant output. It is not robust to outliers.
    """
    target_squares = f.sum_over(f.comoment(x.target, x.target))
    return 1 - f.ratio(f.sum_over(f.total(x.error**2)), target_squares)


class RobustR2Score(SingleMetric, score=r2_robust): ...


@document_functional(r2_robust)
def robust_r2_score(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return r2_robust(preds, target, **options)


@register_score("RSE", undefined_reason=_CONSTANT_TARGET_REASON, example_output="0.7083")
def rse(x: Sample, *, squared: Squared = True) -> Expr:
    """Compute the relative squared error, `Σe² / Σ(t − t̄)²`, which is `1 − R²`."""
    ratio = _compute_relative_squared_error(x)
    return ratio if squared else f.sqrt(ratio)


class RelativeSquaredError(SingleMetric, score=rse):
    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        squared: bool = True,
        **options: Unpack[MetricOptions],
    ) -> None:
        self._init_from_options(num_outputs, options, squared=squared)


@document_functional(rse)
def relative_squared_error(
    preds: Data, target: Data, squared: bool = True, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return rse(preds, target, squared=squared, **options)


@register_score(
    "Explained variance",
    key="explained_variance",
    higher_is_better=True,
    bounds=(-math.inf, 1),
    undefined_reason=_CONSTANT_TARGET_REASON,
    example_output="0.3484",
)
def explained_variance_ratio(x: Sample) -> Expr:
    """Compute the explained variance, `1 − var(e) / var(t)`. Unlike R², it ignores a bias."""
    return 1 - f.ratio(f.comoment(x.error, x.error), f.comoment(x.target, x.target))


class ExplainedVariance(SingleMetric, score=explained_variance_ratio): ...


@document_functional(explained_variance_ratio)
def explained_variance(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return explained_variance_ratio(preds, target, **options)


@_register_correlation(
    "Pearson",
    undefined_reason=_CONSTANT_TARGET_REASON,
    unscorable_reason="the prediction is constant",
    min_loss_shape=(3, 1),
    example_output="0.694",
)
def pearson(x: Sample) -> Expr:
    """Compute Pearson's correlation coefficient, `cov(p, t) / (σ_p σ_t)`.

    A constant prediction makes the value of its output NaN, and therefore also the mean over
    outputs.
    """
    preds_squares, target_squares = f.comoment(x.preds, x.preds), f.comoment(x.target, x.target)
    # The product of the two sums of squares could overflow, so the root is taken of their ratio.
    correlation = f.comoment(x.preds, x.target) / (
        target_squares * f.sqrt(preds_squares / target_squares)
    )
    return f.defined_if(target_squares != 0, f.minimum(f.maximum(correlation, -1), 1))


class PearsonCorrCoef(SingleMetric, score=pearson): ...


@document_functional(pearson)
def pearson_corrcoef(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return pearson(preds, target, **options)


@_register_correlation(
    "CCC",
    undefined_reason="there is one row, or a constant target is predicted exactly",
    example_output="0.6592",
)
def ccc(x: Sample) -> Expr:
    """Compute Lin's concordance correlation coefficient,
    `2 cov(p, t) / (σ_p² + σ_t² + (p̄ − t̄)²)`.

    Variances are divided by `n`, as in Lin's definition. TorchMetrics divides them by `n − 1`.
    """
    # The denominator times n equals 2n cov + Σe². Cancellation in this sum loses at most one bit.
    numerator = 2 * f.comoment(x.preds, x.target)
    has_variance = f.comoment(x.preds, x.preds) + f.comoment(x.target, x.target) != 0
    concordance = f.ratio(numerator, numerator + f.total(x.error**2))
    return f.defined_if(has_variance | (f.total(1) >= 2), concordance)


class ConcordanceCorrCoef(SingleMetric, score=ccc): ...


@document_functional(ccc)
def concordance_corrcoef(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return ccc(preds, target, **options)


@register_score(
    "CSI",
    higher_is_better=True,
    bounds=(0, 1),
    undefined_reason="no target and no prediction reaches the threshold",
    example_output="0.6111",
)
def csi(x: Sample, *, threshold: Threshold) -> Expr:
    """Compute the critical success index, `hits / (hits + misses + false alarms)`."""
    is_predicted, is_observed = x.preds >= threshold, x.target >= threshold
    return f.ratio(f.total(is_predicted & is_observed), f.total(is_predicted | is_observed))


class CriticalSuccessIndex(SingleMetric, score=csi):
    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        threshold: PerOutput,
        **options: Unpack[MetricOptions],
    ) -> None:
        self._init_from_options(num_outputs, options, threshold=threshold)


@document_functional(csi)
def critical_success_index(
    preds: Data, target: Data, threshold: PerOutput, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return csi(preds, target, threshold=threshold, **options)


REGRESSION_SCORES = (mae, rmse, mape, bias, r2, r2_robust, pearson, ccc)
