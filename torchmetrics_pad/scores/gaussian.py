"""Scores of a normal distribution with a predicted mean and standard deviation.

In the formulas, `z = e / std`. A `std` of 0 is a point forecast.
"""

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
from torchmetrics_pad.scores.registry import register_score
from torchmetrics_pad.scores.report_sections.gaussian import (
    COVERAGE_LABEL_SECTION,
    CoverageCurveSection,
)
from torchmetrics_pad.stats.inference import compute_normal_half_width

Level = Annotated[
    float,
    Option("The probability of the central interval.", _validation.PROBABILITY.validate_scalar),
]
MinStd = Annotated[
    float | None,
    Option(
        "A lower bound for `std`, applied after scaling.",
        _validation.allow_none(_validation.NON_NEGATIVE.validate_scalar),
    ),
]

_LEVEL_COUNT = 100
_INVALID_STD = f.Problem("bad_std", "`std` had negative, infinite or NaN values")
_ZERO_STD = f.Problem(
    "zero_std",
    "`std` had zeros, which have no likelihood (`min_std` sets a floor)",
    everywhere=False,
)
# Each element is counted in the bin of the lowest level whose interval contains its target. The
# last bin is for point forecasts with a nonzero error, which no interval contains.
_LEVEL_AXIS = f.Axis("first covering level", _LEVEL_COUNT + 1)


class Forecast:
    """Expressions for the predicted normal distribution of one element."""

    def __init__(self, x: Sample, min_std: float | None) -> None:
        raw_std = x.input("std")
        self.std = f.checked(raw_std, (raw_std >= 0) & (raw_std < math.inf), _INVALID_STD)
        if min_std is not None:
            self.std = f.where(self.std < min_std, min_std, self.std)
        self.is_point = self.std <= 0
        self.has_density = ~self.is_point | (raw_std != 0)
        self.nonzero_std = f.where(self.is_point, 1, self.std)
        self.distance = abs(x.error) / self.nonzero_std * math.sqrt(0.5)  # This is |z| / √2.
        # This is the probability of the smallest central interval that contains the target.
        self.covering_level = f.erf(self.distance)


class StdOptions(MetricOptions, total=False):
    min_std: float | None


class GaussianOptions(StdOptions, total=False):
    level: float


class StdFunctionalOptions(FunctionalOptions, total=False):
    min_std: float | None


class IntervalFunctionalOptions(StdFunctionalOptions, total=False):
    level: float


class GaussianMetric(SingleMetric):
    """Base class of the metrics that take the input `std`."""

    def __init__(self, num_outputs: int | None = None, **options: Unpack[StdOptions]) -> None:
        self._init_from_options(num_outputs, options)


class IntervalMetric(SingleMetric):
    """Base class of the metrics of the central interval with probability `level`."""

    def __init__(self, num_outputs: int | None = None, **options: Unpack[GaussianOptions]) -> None:
        self._init_from_options(num_outputs, options)


@register_score("NLL", bounds=(-math.inf, math.inf), unit="nats", example_output="0.2421")
def nll(x: Sample, *, min_std: MinStd = None) -> Expr:
    """Compute the negative log-likelihood, `mean(½ log(2π std²) + z² / 2)`, where `z = e / std`.

    A `std` of 0 makes it NaN, unless `min_std` is set.
    """
    forecast = Forecast(x, min_std)
    element_nll = f.log(forecast.nonzero_std) + forecast.distance**2 + math.log(2 * math.pi) / 2
    return f.mean(f.checked(element_nll, forecast.has_density, _ZERO_STD))


class GaussianNLL(GaussianMetric, score=nll): ...


@document_functional(nll)
def gaussian_nll(
    preds: Data, target: Data, std: Data, **options: Unpack[StdFunctionalOptions]
) -> Tensor:
    return nll(preds, target, std, **options)


@register_score("CRPS", unit="target", example_output="0.1415")
def crps(x: Sample, *, min_std: MinStd = None) -> Expr:
    """Compute the continuous ranked probability score, `mean(std · (z(2Φ(z) − 1) + 2φ(z) − 1/√π))`,
    where `z = e / std`.

    An element with a `std` of 0 contributes `|e|`.
    """
    forecast = Forecast(x, min_std)
    density = f.exp(-(forecast.distance**2)) * math.sqrt(2 / math.pi)
    element_crps = abs(x.error) * forecast.covering_level + forecast.std * (density - math.pi**-0.5)
    return f.mean(f.where(forecast.is_point, abs(x.error), element_crps))


class GaussianCRPS(GaussianMetric, score=crps): ...


@document_functional(crps)
def gaussian_crps(
    preds: Data, target: Data, std: Data, **options: Unpack[StdFunctionalOptions]
) -> Tensor:
    return crps(preds, target, std, **options)


@register_score(
    "Coverage",
    higher_is_better=None,
    bounds=(0, 1),
    ideal="level",
    report_section=COVERAGE_LABEL_SECTION,
    example_output="0.75",
)
def coverage(x: Sample, *, level: Level = 0.9, min_std: MinStd = None) -> Expr:
    """Compute the fraction of targets inside the central interval with probability `level`.

    For a calibrated model, it is close to `level`.
    """
    return f.mean(abs(x.error) <= compute_normal_half_width(level) * Forecast(x, min_std).std)


class IntervalCoverage(IntervalMetric, score=coverage): ...


@document_functional(coverage)
def interval_coverage(
    preds: Data, target: Data, std: Data, **options: Unpack[IntervalFunctionalOptions]
) -> Tensor:
    return coverage(preds, target, std, **options)


@register_score("Interval width", key="interval_width", unit="target", example_output="0.6305")
def mean_width(x: Sample, *, level: Level = 0.9, min_std: MinStd = None) -> Expr:
    """Compute the mean width of the central interval with probability `level`, in the units of the
    target.
    """
    return 2 * compute_normal_half_width(level) * f.mean(Forecast(x, min_std).std)


class IntervalWidth(IntervalMetric, score=mean_width): ...


@document_functional(mean_width)
def interval_width(
    preds: Data, target: Data, std: Data, **options: Unpack[IntervalFunctionalOptions]
) -> Tensor:
    return mean_width(preds, target, std, **options)


def compute_coverage_curve(x: Sample, *, min_std: float | None) -> Expr:
    """Return the observed coverage at each of the levels, followed by a final 1."""
    forecast = Forecast(x, min_std)
    index = f.minimum(
        f.maximum(f.ceil(forecast.covering_level * (_LEVEL_COUNT - 1)), 1), _LEVEL_COUNT - 1
    )
    index = f.where(x.error == 0, 0, f.where(forecast.is_point, _LEVEL_COUNT, index))
    counts = f.total(1, by=(f.Bins(_LEVEL_AXIS, index),))
    return f.running_sum(counts, _LEVEL_AXIS) / f.sum_over(counts, _LEVEL_AXIS)


@register_score(
    "Interval ECE",
    bounds=(0, 1),
    report_section=CoverageCurveSection(partial(compute_coverage_curve, Sample())),
    example_output="0.1722",
)
def interval_ece(x: Sample, *, min_std: MinStd = None) -> Expr:
    """Compute the interval calibration error, `mean |coverage(q) − q|` over 100 levels `q` from 0
    to 1.
    """
    level = f.position(_LEVEL_AXIS)
    errors = f.where(
        level < _LEVEL_COUNT,
        abs(compute_coverage_curve(x, min_std=min_std) - level / (_LEVEL_COUNT - 1)),
        0,
    )
    return f.defined_if(f.total(1) != 0, f.sum_over(errors, _LEVEL_AXIS) / _LEVEL_COUNT)


class IntervalCalibrationError(GaussianMetric, score=interval_ece): ...


@document_functional(interval_ece)
def interval_calibration_error(
    preds: Data, target: Data, std: Data, **options: Unpack[StdFunctionalOptions]
) -> Tensor:
    return interval_ece(preds, target, std, **options)


@register_score("RMS std", higher_is_better=None, unit="target")
def rms_std(x: Sample, *, min_std: MinStd = None) -> Expr:
    """Compute `√(mean std²)`, which is close to the RMSE for a calibrated model."""
    return f.sqrt(f.mean(Forecast(x, min_std).std ** 2))


GAUSSIAN_SCORES = (nll, crps, coverage, mean_width, interval_ece, rms_std)
