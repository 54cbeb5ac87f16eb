"""Calibration scores of a model's confidence.

The confidence is the predicted probability of a hit, which is a prediction within `tolerance` of
its target.
"""

from functools import partial
from typing import Annotated, NamedTuple, Unpack

from torch import Tensor

from torchmetrics_pad import _validation
from torchmetrics_pad import formula as f
from torchmetrics_pad._validation import Option, PerOutput
from torchmetrics_pad.core.arguments import FunctionalOptions, MetricOptions
from torchmetrics_pad.core.docstrings import document_functional
from torchmetrics_pad.core.inputs import Data
from torchmetrics_pad.core.score_metric import SingleMetric
from torchmetrics_pad.formula import Expr, Operand, Sample
from torchmetrics_pad.ir.expr import as_expr
from torchmetrics_pad.ir.reductions import ELEMENT_DOMAIN
from torchmetrics_pad.scores.registry import register_score
from torchmetrics_pad.scores.report_sections.confidence import ReliabilitySection

Tolerance = Annotated[
    Operand,
    Option(
        "The largest `|e|` that counts as a hit, as one number or one per output.",
        _validation.NON_NEGATIVE.validate_per_output,
        0.5,
    ),
]
BinCount = Annotated[
    int,
    Option(
        "The number of equal-width bins `(lower, upper]`.",
        partial(_validation.validate_int, minimum=1),
    ),
]
PerElement = Annotated[
    bool,
    Option(
        "Whether there is one confidence per element. If False, there is one per row, and the row "
        "is a hit only if all of its outputs are.",
        _validation.validate_bool,
    ),
]
FromLogits = Annotated[
    bool, Option("Whether to apply the sigmoid to the confidence first.", _validation.validate_bool)
]

# Discrete ratings can differ by exactly the tolerance, and a confidence can equal a bin edge. These
# margins keep float32 rounding from deciding such comparisons.
_TOLERANCE_FACTOR = 1 + 1e-5
_EDGE_MARGIN = 1e-6
_OUT_OF_RANGE = f.Problem(
    "bad_confidence", "`confidence` had values outside [0, 1] (for logits, set `from_logits=True`)"
)


class BinTotals(NamedTuple):
    """The axis of the confidence bins, and the totals of each bin."""

    axis: f.Axis
    weight: Expr
    confidence: Expr
    hits: Expr
    squared_error: Expr


class ConfidenceInput:
    """Expressions for the confidence and the hit of a row, or of an element with `per_output`."""

    def __init__(self, x: Sample, per_output: bool, from_logits: bool) -> None:
        value = x.input("confidence", per_row=not per_output)
        value = f.sigmoid(value) if from_logits else value
        self.confidence = f.checked(value, (value >= 0) & (value <= 1), _OUT_OF_RANGE)
        self.domain = ELEMENT_DOMAIN if per_output else f.whole_rows("calibration")
        self._error, self._per_output = x.error, per_output

    def is_hit(self, tolerance: Operand) -> Expr:
        return self.sum_outputs(abs(self._error) > as_expr(tolerance) * _TOLERANCE_FACTOR) == 0

    def sum_outputs(self, value: Expr) -> Expr:
        """Sum `value` over the outputs that one confidence applies to."""
        return value if self._per_output else f.sum_over(value)


def compute_bin_totals(
    x: Sample, tolerance: Operand, n_bins: int, per_output: bool, from_logits: bool
) -> BinTotals:
    inputs, axis = ConfidenceInput(x, per_output, from_logits), f.Axis("confidence", n_bins)
    bins = f.Bins(axis, f.ceil((inputs.confidence - _EDGE_MARGIN) * n_bins) - 1)
    terms = (1, inputs.confidence, inputs.is_hit(tolerance), inputs.sum_outputs(x.error**2))
    return BinTotals(axis, *(f.total(term, over=inputs.domain, by=(bins,)) for term in terms))


RELIABILITY_SECTION = ReliabilitySection(partial(compute_bin_totals, Sample()))


@register_score("Reliability table", visibility="nowhere", report_section=RELIABILITY_SECTION)
def reliability(
    x: Sample,
    *,
    tolerance: Tolerance,
    n_bins: BinCount = 10,
    per_output: PerElement = False,
    from_logits: FromLogits = False,
) -> Expr:
    """Reference every total that `bins()` reads, so that the state of a suite contains them."""
    axis, *totals = compute_bin_totals(x, tolerance, n_bins, per_output, from_logits)
    return f.sum_over(sum(totals[1:], totals[0]), axis)


_register_calibration_score = partial(
    register_score, bounds=(0, 1), suite_auxiliary_scores=[reliability]
)


class ConfidenceInputOptions(MetricOptions, total=False):
    per_output: bool
    from_logits: bool


class ConfidenceOptions(ConfidenceInputOptions, total=False):
    n_bins: int


class ConfidenceInputFunctionalOptions(FunctionalOptions, total=False):
    per_output: bool
    from_logits: bool


class ConfidenceFunctionalOptions(ConfidenceInputFunctionalOptions, total=False):
    n_bins: int


class ConfidenceMetric(SingleMetric):
    """Base class of the calibration metrics that bin the confidence."""

    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        tolerance: PerOutput,
        **options: Unpack[ConfidenceOptions],
    ) -> None:
        self._init_from_options(num_outputs, options, tolerance=tolerance)


@_register_calibration_score("ECE", example_output="0.25")
def ece(
    x: Sample,
    *,
    tolerance: Tolerance,
    n_bins: BinCount = 10,
    per_output: PerElement = False,
    from_logits: FromLogits = False,
) -> Expr:
    """Compute the expected calibration error, `Σ (n_b / n) · |hit rate_b − mean confidence_b|` over
    the bins `b`.
    """
    bins = compute_bin_totals(x, tolerance, n_bins, per_output, from_logits)
    errors = f.sum_over(abs(bins.hits - bins.confidence), bins.axis)
    return f.ratio(errors, f.sum_over(bins.weight, bins.axis))


class ExpectedCalibrationError(ConfidenceMetric, score=ece): ...


@document_functional(ece)
def expected_calibration_error(
    preds: Data,
    target: Data,
    confidence: Data,
    tolerance: PerOutput,
    **options: Unpack[ConfidenceFunctionalOptions],
) -> Tensor:
    return ece(preds, target, confidence, tolerance=tolerance, **options)


@_register_calibration_score("MCE", example_output="0.4")
def mce(
    x: Sample,
    *,
    tolerance: Tolerance,
    n_bins: BinCount = 10,
    per_output: PerElement = False,
    from_logits: FromLogits = False,
) -> Expr:
    """Compute the maximum calibration error, `max |hit rate_b − mean confidence_b|` over the
    non-empty bins `b`.
    """
    bins = compute_bin_totals(x, tolerance, n_bins, per_output, from_logits)
    errors = f.divide_or_zero(abs(bins.hits - bins.confidence), bins.weight)
    return f.defined_if(f.sum_over(bins.weight, bins.axis) != 0, f.max_over(errors, bins.axis))


class MaximumCalibrationError(ConfidenceMetric, score=mce): ...


@document_functional(mce)
def maximum_calibration_error(
    preds: Data,
    target: Data,
    confidence: Data,
    tolerance: PerOutput,
    **options: Unpack[ConfidenceFunctionalOptions],
) -> Tensor:
    return mce(preds, target, confidence, tolerance=tolerance, **options)


@_register_calibration_score("Brier", example_output="0.075")
def brier(
    x: Sample,
    *,
    tolerance: Tolerance,
    per_output: PerElement = False,
    from_logits: FromLogits = False,
) -> Expr:
    """Compute the Brier score, `mean (confidence − hit)²`.

    Unlike the expected calibration error, it penalizes a constant confidence.
    """
    inputs = ConfidenceInput(x, per_output, from_logits)
    return f.mean((inputs.confidence - inputs.is_hit(tolerance)) ** 2, over=inputs.domain)


class BrierScore(SingleMetric, score=brier):
    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        tolerance: PerOutput,
        **options: Unpack[ConfidenceInputOptions],
    ) -> None:
        self._init_from_options(num_outputs, options, tolerance=tolerance)


@document_functional(brier)
def brier_score(
    preds: Data,
    target: Data,
    confidence: Data,
    tolerance: PerOutput,
    **options: Unpack[ConfidenceInputFunctionalOptions],
) -> Tensor:
    return brier(preds, target, confidence, tolerance=tolerance, **options)


@register_score(
    "Sharpness",
    key="sharpness",
    higher_is_better=True,
    undefined_reason="there are fewer than two rows",
    example_output="0.1291",
)
def confidence_std(
    x: Sample, *, per_output: PerElement = False, from_logits: FromLogits = False
) -> Expr:
    """Compute the sharpness, which is the sample standard deviation of the confidence.

    It is 0 if the confidence is the same for all rows.
    """
    inputs = ConfidenceInput(x, per_output, from_logits)
    return f.sample_std(inputs.confidence, over=inputs.domain)


class Sharpness(SingleMetric, score=confidence_std):
    def __init__(
        self, num_outputs: int | None = None, **options: Unpack[ConfidenceInputOptions]
    ) -> None:
        self._init_from_options(num_outputs, options)


@document_functional(confidence_std)
def sharpness(
    preds: Data, target: Data, confidence: Data, **options: Unpack[ConfidenceInputFunctionalOptions]
) -> Tensor:
    return confidence_std(preds, target, confidence, **options)


CONFIDENCE_SCORES = (ece, mce, brier, confidence_std)
