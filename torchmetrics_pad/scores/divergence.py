"""Divergences: the Tweedie deviance of each element, and those between the rows' distributions."""

import math
from functools import partial
from typing import Annotated, Unpack

from torch import Tensor

from torchmetrics_pad import _validation
from torchmetrics_pad import formula as f
from torchmetrics_pad._validation import NumberConstraint, Option
from torchmetrics_pad.core.arguments import FunctionalOptions, MetricOptions
from torchmetrics_pad.core.docstrings import document_functional
from torchmetrics_pad.core.inputs import Data
from torchmetrics_pad.core.score_metric import SingleMetric
from torchmetrics_pad.formula import Expr, Sample
from torchmetrics_pad.scores.numerics import evaluate_polynomial
from torchmetrics_pad.scores.registry import register_score

Power = Annotated[
    float,
    Option(
        "The power of the Tweedie distribution: 0 for normal, 1 for Poisson, between 1 and 2 for "
        "compound Poisson-gamma, 2 for gamma, and 3 for inverse Gaussian.",
        NumberConstraint(
            "finite, and at most 0 or at least 1",
            lambda number: math.isfinite(number) and not 0 < number < 1,
        ).validate_scalar,
    ),
]
LogProb = Annotated[
    bool,
    Option(
        "Whether both inputs are log-probabilities or logits instead of probabilities or counts.",
        _validation.validate_bool,
    ),
]

_create_problem = partial(f.Problem, everywhere=False)
_NONPOSITIVE_MEAN = _create_problem(
    "tweedie_nonpositive_preds",
    "`preds` had values of 0 or less, which have a Tweedie deviance only for `power=0` (`clamp` "
    "sets a floor)",
)
_NEGATIVE_TARGET = _create_problem(
    "tweedie_negative_target",
    "`target` had negative values, which have no Tweedie deviance for a `power` of 1 or more",
)
_NONPOSITIVE_TARGET = _create_problem(
    "tweedie_nonpositive_target",
    "`target` had values of 0 or less, which have no Tweedie deviance for a `power` of 2 or more",
)
_INVALID_DISTRIBUTION = {
    name: _create_problem(
        f"bad_{name}_distribution",
        f"`{name}` had rows with a negative value or a sum of 0, which are not distributions "
        "(`log_prob=True` reads log-probabilities and logits)",
    )
    for name in ("preds", "target")
}
# With this many terms, the truncation error of the series is below 1e-13 within the radius.
_SERIES_TERM_COUNT, _SERIES_RADIUS = 9, 0.03


@register_score("Tweedie deviance", example_output="0.055")
def tweedie_deviance(x: Sample, *, power: Power = 0.0) -> Expr:
    """Compute the mean Tweedie deviance, `mean 2 ∫ₚᵗ (t − u) / u^power du`.

    For `power=0` it is the mean squared error. Any other `power` requires `p > 0`. A `power` of 1
    or more also requires `t ≥ 0`, and one of 2 or more `t > 0`.
    """
    if power == 0:
        return f.mean(x.error**2)
    preds, target = f.checked(x.preds, ~(x.preds <= 0), _NONPOSITIVE_MEAN), x.target
    if power >= 2:
        target = f.checked(target, target > 0, _NONPOSITIVE_TARGET)
    elif power >= 1:
        target = f.checked(target, target >= 0, _NEGATIVE_TARGET)
    degree = 2 - power  # The deviance is homogeneous of this degree in `p` and `t`.
    return 2 * f.mean(preds**degree * _compute_half_deviance(target, preds, degree))


def _compute_half_deviance(target: Expr, preds: Expr, degree: float) -> Expr:
    """Return half the deviance of the target `target / preds` from a prediction of 1."""
    ratio, excess = target / preds, (target - preds) / preds
    if degree == 1:
        closed_form = _multiply_by_log(ratio, ratio) - excess
    elif degree == 0:
        closed_form = excess - f.log(ratio)
    else:
        ratio_power = f.where(ratio > 0, ratio**degree, 0)
        closed_form = (ratio_power - 1 - degree * excess) / (degree * (degree - 1))
    # The closed forms cancel for a small `excess`, where their binomial series converges quickly.
    coefficients = [0.5]
    for order in range(2, _SERIES_TERM_COUNT + 1):
        coefficients.append(coefficients[-1] * (degree - order) / (order + 1))
    series = excess**2 * evaluate_polynomial(coefficients, excess)
    return f.where(abs(excess) < _SERIES_RADIUS / max(1, abs(degree)), series, closed_form)


class TweedieDevianceScore(SingleMetric, score=tweedie_deviance):
    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        power: float | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        # Otherwise TorchMetrics' `TweedieDevianceScore(1)` would silently be the MSE of one output.
        if power is None and num_outputs is not None:
            raise TypeError(
                f"TweedieDevianceScore got num_outputs={num_outputs!r} without `power`. Its first "
                "argument is `num_outputs`, whereas in TorchMetrics it is `power`. Pass `power=`."
            )
        self._init_from_options(num_outputs, options, power=0.0 if power is None else power)


@document_functional(tweedie_deviance)
def tweedie_deviance_score(
    preds: Data, target: Data, power: float = 0.0, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return tweedie_deviance(preds, target, power=power, **options)


def _multiply_by_log(factor: Expr, value: Expr) -> Expr:
    """Return `factor · log(value)`, which is 0 wherever `factor` is."""
    return f.where(factor == 0, 0, factor * f.log(value))


def _compute_log_softmax(logits: Expr) -> Expr:
    shifted = logits - f.frozen(f.max_over(logits))
    return shifted - f.log(f.sum_over(f.exp(shifted)))


def _normalize_rows(x: Sample, log_prob: bool) -> list[Expr]:
    """Return the probabilities of the prediction and of the target, which sum to 1 in each row."""
    if log_prob:
        return [f.exp(_compute_log_softmax(logits)) for logits in (x.preds, x.target)]
    return [
        f.checked(values, ~((values < 0) | (f.sum_over(values) == 0)), _INVALID_DISTRIBUTION[name])
        / f.sum_over(values)
        for name, values in (("preds", x.preds), ("target", x.target))
    ]


def _average_row_sums(terms: Expr) -> Expr:
    """Sum `terms` over the outputs, and average over the rows.

    A single output would always score 0, so its score is undefined.
    """
    mean = f.mean(f.sum_over(terms), over=f.whole_rows("divergence"))
    return f.defined_if(f.max_over(f.position()) > 0, mean)


_register_divergence = partial(
    register_score,
    undefined_reason="there is no complete row of at least two outputs",
    min_loss_shape=(1, 2),
)


class DistributionMetric(SingleMetric):
    """Base class of the metrics that read each row as a probability distribution."""

    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        log_prob: bool = False,
        **options: Unpack[MetricOptions],
    ) -> None:
        self._init_from_options(num_outputs, options, log_prob=log_prob)


@_register_divergence("KL divergence", example_output="0.1114")
def kl(x: Sample, *, log_prob: LogProb = False) -> Expr:
    """Compute the Kullback-Leibler divergence, `Σ_d p log(p / t)`, averaged over the rows.

    Each row is normalized to a distribution over the outputs `d`. As in TorchMetrics, the first
    argument weights the logarithms, so the result is infinite if `t = 0` where `p > 0`.
    """
    preds, target = _normalize_rows(x, log_prob)
    if log_prob:  # The probabilities can underflow, but their logarithms cannot.
        log_ratio = _compute_log_softmax(x.preds) - _compute_log_softmax(x.target)
        return _average_row_sums(preds * log_ratio)
    return _average_row_sums(_multiply_by_log(preds, preds / target))


class KLDivergence(DistributionMetric, score=kl): ...


@document_functional(kl)
def kl_divergence(
    preds: Data, target: Data, log_prob: bool = False, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return kl(preds, target, log_prob=log_prob, **options)


@_register_divergence("JS divergence", bounds=(0, math.log(2)), example_output="0.0256")
def jensen_shannon(x: Sample, *, log_prob: LogProb = False) -> Expr:
    """Compute the Jensen-Shannon divergence, `(KL(p ‖ m) + KL(t ‖ m)) / 2` with `m = (p + t) / 2`,
    averaged over the rows.

    Each row is normalized to a distribution over the outputs. The logarithm is the natural one.
    """
    preds, target = _normalize_rows(x, log_prob)
    preds_term, target_term = (
        _multiply_by_log(side, 2 * side / (preds + target)) for side in (preds, target)
    )
    return _average_row_sums(preds_term + target_term) / 2


class JensenShannonDivergence(DistributionMetric, score=jensen_shannon): ...


@document_functional(jensen_shannon)
def jensen_shannon_divergence(
    preds: Data, target: Data, log_prob: bool = False, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return jensen_shannon(preds, target, log_prob=log_prob, **options)
