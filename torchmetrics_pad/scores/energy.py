"""NILM scores of the power and energy that are assigned to each appliance."""

import math
from functools import partial
from typing import Annotated, Unpack

from torch import Tensor

from torchmetrics_pad import _validation
from torchmetrics_pad import formula as f
from torchmetrics_pad._validation import Option
from torchmetrics_pad.core.arguments import FunctionalOptions, MetricOptions
from torchmetrics_pad.core.docstrings import document_functional
from torchmetrics_pad.core.inputs import Data
from torchmetrics_pad.core.score_metric import SingleMetric
from torchmetrics_pad.formula import Expr, Sample
from torchmetrics_pad.lowering.state_layout import mask_underflow
from torchmetrics_pad.scores.registry import register_score
from torchmetrics_pad.scores.report_sections.nilm import ENERGY_SECTION, NEGATIVE_POWER_SECTION

SamplePeriod = Annotated[
    float, Option("The time between rows, in seconds.", _validation.POSITIVE.validate_scalar, 6)
]
Squared = Annotated[
    bool,
    Option(
        "Whether to omit the square root of `nde`, as NILMFormer does.", _validation.validate_bool
    ),
]

_ZERO_TARGET_REASON = "the true energy is zero"
_BOTH_ZERO_REASON = "both the true and the predicted energy are zero"


@register_score("Negative power", visibility="nowhere", report_section=NEGATIVE_POWER_SECTION)
def negative_power(x: Sample) -> Expr:
    """Count the elements whose prediction or target is negative."""
    return f.total((x.preds < 0) | (x.target < 0))


# These scores assume non-negative power, so their report counts the negative values.
_register_power_ratio = partial(
    register_score, undefined_reason=_ZERO_TARGET_REASON, auxiliary_scores=[negative_power]
)
_register_energy_total = partial(
    register_score,
    higher_is_better=None,
    unit="Wh",
    visibility="per_output",
    report_section=ENERGY_SECTION,
)


@register_score("SAE", undefined_reason=_ZERO_TARGET_REASON, example_output="0.1299")
def sae(x: Sample) -> Expr:
    """Compute the signal aggregate error, `|Σe| / |Σt|`, the relative error of the total energy."""
    return abs(f.ratio(f.total(x.error), f.total(x.target)))


class SignalAggregateError(SingleMetric, score=sae): ...


@document_functional(sae)
def signal_aggregate_error(
    preds: Data, target: Data, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return sae(preds, target, **options)


@_register_power_ratio(
    "RETE", undefined_reason=_BOTH_ZERO_REASON, bounds=(0, 1), example_output="0.1201"
)
def rete(x: Sample) -> Expr:
    """Compute the relative error in total energy, `|Σe| / max(Σp, Σt)`, as in torch-nilm."""
    predicted, true = f.total(x.preds), f.total(x.target)
    relative_error = abs(f.total(x.error)) / f.maximum(predicted, true)
    return f.defined_if((predicted != 0) | (true != 0), relative_error)


class RelativeErrorInTotalEnergy(SingleMetric, score=rete): ...


@document_functional(rete)
def relative_error_in_total_energy(
    preds: Data, target: Data, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return rete(preds, target, **options)


@register_score("MRE", bounds=(0, 2), example_output="0.3708")
def mre(x: Sample) -> Expr:
    """Compute the mean relative error, `mean |e| / max(|p|, |t|)`, as in BERT4NILM and ELECTRIcity.

    An element whose prediction and target are both zero contributes 0.
    """
    return f.mean(f.divide_or_zero(abs(x.error), f.maximum(abs(x.preds), abs(x.target))))


class MeanRelativeError(SingleMetric, score=mre): ...


@document_functional(mre)
def mean_relative_error(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return mre(preds, target, **options)


@register_score("NDE", undefined_reason=_ZERO_TARGET_REASON, example_output="0.3999")
def nde(x: Sample, *, squared: Squared = False) -> Expr:
    """Compute the normalized disaggregation error, `√(Σe² / Σt²)`, as in NILMTK.

    Always predicting zero scores 1.
    """
    ratio = f.ratio(f.total(x.error**2), mask_underflow(f.total(x.target**2)))
    return ratio if squared else f.sqrt(ratio)


class NormalizedDisaggregationError(SingleMetric, score=nde):
    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        squared: bool = False,
        **options: Unpack[MetricOptions],
    ) -> None:
        self._init_from_options(num_outputs, options, squared=squared)


@document_functional(nde)
def normalized_disaggregation_error(
    preds: Data, target: Data, *, squared: bool = False, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return nde(preds, target, squared=squared, **options)


@_register_power_ratio("NEP", example_output="0.3932")
def nep(x: Sample) -> Expr:
    """Compute the normalized error in assigned power, `Σ|e| / Σt`.

    Always predicting zero scores 1.
    """
    return f.ratio(f.total(abs(x.error)), f.total(x.target))


class NormalizedErrorInAssignedPower(SingleMetric, score=nep): ...


@document_functional(nep)
def normalized_error_in_assigned_power(
    preds: Data, target: Data, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return nep(preds, target, **options)


@_register_power_ratio(
    "TECA", higher_is_better=True, bounds=(-math.inf, 1), example_output="0.8034"
)
def teca(x: Sample) -> Expr:
    """Compute the total energy correctly assigned, `1 − Σ|e| / (2Σt)`.

    Always predicting zero scores 0.5.
    """
    return 1 - f.ratio(f.total(abs(x.error)), f.total(x.target)) / 2


class EstimatedAccuracy(SingleMetric, score=teca): ...


@document_functional(teca)
def estimated_accuracy(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return teca(preds, target, **options)


@_register_power_ratio(
    "Match rate",
    key="match_rate",
    higher_is_better=True,
    bounds=(0, 1),
    undefined_reason=_BOTH_ZERO_REASON,
    unscorable_reason="the true energy is zero and the predictions are negative",
    example_output="0.6777",
)
def overlap(x: Sample) -> Expr:
    """Compute the match rate, `Σ min(p, t) / Σ max(p, t)`.

    The stated range holds for non-negative power.
    """
    intersection, union = (f.total(select(x.preds, x.target)) for select in (f.minimum, f.maximum))
    return f.defined_if((intersection != 0) | (union != 0), intersection / union)


class MatchRate(SingleMetric, score=overlap): ...


@document_functional(overlap)
def match_rate(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return overlap(preds, target, **options)


@_register_power_ratio(
    "Energy assigned",
    min_loss_shape=(1, 2),
    higher_is_better=True,
    bounds=(0, 1),
    unscorable_reason="the predicted energy is zero",
    example_output="0.9446",
)
def energy_assigned(x: Sample) -> Expr:
    """Compute the fraction of energy assigned correctly, `Σ_d min(t_d, p_d)`, where `t_d` and `p_d`
    are appliance `d`'s fractions of the true and the predicted energy.

    The result is one number for all appliances.
    """
    predicted, true = f.total(x.preds), f.total(x.target)
    fractions = f.minimum(predicted / f.sum_over(predicted), true / f.sum_over(true))
    # `minimum` would hide the infinite fractions of predictions that sum to 0.
    assigned = f.where(f.sum_over(predicted) != 0, f.sum_over(fractions), math.nan)
    return f.defined_if(f.sum_over(true) != 0, assigned)


class FractionOfEnergyAssigned(SingleMetric, score=energy_assigned): ...


@document_functional(energy_assigned)
def fraction_of_energy_assigned(
    preds: Data, target: Data, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return energy_assigned(preds, target, **options)


@register_score("|Mean error|", unit="target", example_output="0.0667")
def absolute_bias(x: Sample) -> Expr:
    """Compute the absolute mean error, `|Σe| / n`, in watts.

    `SignalAggregateErrorPerPeriod` computes its mean over periods.
    """
    return abs(f.mean(x.error))


class AbsoluteMeanError(SingleMetric, score=absolute_bias): ...


@document_functional(absolute_bias)
def absolute_mean_error(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return absolute_bias(preds, target, **options)


@register_score("Energy error (Wh)", unit="Wh", example_output="0.0004")
def energy_error_wh(x: Sample, *, sample_period: SamplePeriod) -> Expr:
    """Compute the error of the total energy in watt-hours, `|Σe| · sample_period / 3600`.

    `EnergyErrorPerPeriod` computes its mean over periods, such as days.
    """
    return f.defined_if(f.total(1) != 0, abs(f.total(x.error)) * (sample_period / 3600))


class EnergyError(SingleMetric, score=energy_error_wh):
    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        sample_period: float,
        **options: Unpack[MetricOptions],
    ) -> None:
        self._init_from_options(num_outputs, options, sample_period=sample_period)


@document_functional(energy_error_wh)
def energy_error(
    preds: Data, target: Data, sample_period: float, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return energy_error_wh(preds, target, sample_period=sample_period, **options)


@_register_energy_total("True (Wh)")
def energy_true_wh(x: Sample, *, sample_period: SamplePeriod) -> Expr:
    """Compute the true energy in watt-hours, `Σt · sample_period / 3600`."""
    return f.total(x.target) * (sample_period / 3600)


@_register_energy_total("Predicted (Wh)")
def energy_pred_wh(x: Sample, *, sample_period: SamplePeriod) -> Expr:
    """Compute the predicted energy in watt-hours, `Σp · sample_period / 3600`."""
    return f.total(x.preds) * (sample_period / 3600)


ENERGY_SCORES = (sae, nde, nep, teca, overlap, energy_assigned, energy_true_wh, energy_pred_wh)
