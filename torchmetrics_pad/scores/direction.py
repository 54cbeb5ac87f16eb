"""Scores of the direction of a prediction and its target, relative to a neutral point."""

import math
from functools import partial
from typing import Annotated, Unpack

from torch import Tensor

from torchmetrics_pad import _validation
from torchmetrics_pad import formula as f
from torchmetrics_pad._validation import Option, PerOutput
from torchmetrics_pad.core.arguments import FunctionalOptions, MetricOptions
from torchmetrics_pad.core.docstrings import document_functional
from torchmetrics_pad.core.inputs import Data
from torchmetrics_pad.core.score_metric import SingleMetric
from torchmetrics_pad.formula import Expr, Operand, Sample
from torchmetrics_pad.ir.expr import TRUE, ZERO, as_expr
from torchmetrics_pad.lowering.state_layout import MIN_SUM_OF_SQUARES
from torchmetrics_pad.scores.registry import register_score
from torchmetrics_pad.scores.report_sections.direction import DIRECTION_SECTION

Neutral = Annotated[
    Operand,
    Option(
        "The neutral point, such as 3 on a scale from 1 to 5. It is subtracted after scaling.",
        _validation.FINITE.validate_per_output,
    ),
]
OutputCount = Annotated[
    int | None,
    Option(
        "The number of leading outputs that form the vector of a row. By default, all outputs.",
        _validation.allow_none(partial(_validation.validate_int, minimum=1)),
    ),
]


class RowVectors:
    """Expressions for the prediction and the target of a row as two vectors.

    `domain` excludes the rows whose target is the zero vector.
    """

    def __init__(self, x: Sample, neutral: Operand, output_count: int | None) -> None:
        self._output_mask = TRUE if output_count is None else f.position() < output_count
        p, t = _subtract_neutral(x.preds, neutral), _subtract_neutral(x.target, neutral)
        self._preds, self._target = p, t
        preds_squares, target_squares, self._dot = map(self._sum_outputs, (p * p, t * t, p * t))
        keep = (target_squares != 0) | (self._dot != 0)
        self.domain = f.whole_rows("cosine and angle", keep=keep, outputs=self._output_mask)
        self._is_zero_prediction = (preds_squares == 0) & (self._dot == 0)
        self._norm_ratio = f.sqrt(preds_squares / target_squares)
        self._norm_product = self._norm_ratio * target_squares
        self._in_range = (preds_squares > MIN_SUM_OF_SQUARES) & (
            target_squares > MIN_SUM_OF_SQUARES
        )
        self._in_range &= (self._norm_product > 0) & (self._norm_product < math.inf)

    @property
    def cosine(self) -> Expr:
        return self._handle_degenerate_rows(self._dot / self._norm_product, self._dot)

    @property
    def angle(self) -> Expr:
        """The angle in degrees by Kahan's formula, `2 atan(‖p − u‖ / ‖p + u‖)`.

        `u` is the target, scaled to the norm of the prediction. Unlike `acos`, this formula is
        accurate near 0° and 180°.
        """
        p, u = self._preds, self._norm_ratio * self._target
        half_angle = f.atan(
            f.sqrt(self._sum_outputs((p - u) ** 2) / self._sum_outputs((p + u) ** 2))
        )
        return self._handle_degenerate_rows(half_angle * (360 / math.pi), 90)

    def count_rows(self, sign: int) -> Expr:
        """Return the total weight of the rows in which some `t − neutral` has the sign `sign`."""
        return f.total(self._sum_outputs(self._target * sign > 0) > 0, over=self.domain)

    def _handle_degenerate_rows(self, value: Expr, value_at_zero: Operand) -> Expr:
        """Use `value_at_zero` for a zero prediction, and NaN if a norm overflows or underflows."""
        fallback = f.where(self._is_zero_prediction, value_at_zero, math.nan)
        return f.where(self._in_range, value, fallback)

    def _sum_outputs(self, value: Expr) -> Expr:
        return f.sum_over(f.where(self._output_mask, value, 0))


def _subtract_neutral(value: Expr, neutral: Operand) -> Expr:
    """Return `value − neutral`, with a gradient of 1, and exactly 0 within rounding error."""
    if as_expr(neutral) is ZERO:
        return value
    return value - neutral - f.frozen(f.where(value == neutral, value - neutral, 0))


_register_auxiliary_score = partial(
    register_score, visibility="nowhere", report_section=DIRECTION_SECTION
)


@_register_auxiliary_score("Targets above neutral")
def targets_above(x: Sample, *, neutral: Neutral = 0.0) -> Expr:
    """Count the targets above `neutral`."""
    return f.total(x.target > neutral)


@_register_auxiliary_score("Targets below neutral")
def targets_below(x: Sample, *, neutral: Neutral = 0.0) -> Expr:
    """Count the targets below `neutral`."""
    return f.total(x.target < neutral)


@_register_auxiliary_score("Targets on neutral")
def targets_on(x: Sample, *, neutral: Neutral = 0.0) -> Expr:
    """Count the targets that equal `neutral`."""
    return f.total(~((x.target > neutral) | (x.target < neutral)))


@_register_auxiliary_score("Rows above neutral")
def rows_above(x: Sample, *, neutral: Neutral = 0.0, direction_outputs: OutputCount = None) -> Expr:
    """Count the rows that have a target above `neutral`."""
    return RowVectors(x, neutral, direction_outputs).count_rows(1)


@_register_auxiliary_score("Rows below neutral")
def rows_below(x: Sample, *, neutral: Neutral = 0.0, direction_outputs: OutputCount = None) -> Expr:
    """Count the rows that have a target below `neutral`."""
    return RowVectors(x, neutral, direction_outputs).count_rows(-1)


_TARGET_COUNTS = (targets_above, targets_below, targets_on)
_NO_DIRECTION_REASON = "no complete row has a target away from the neutral point"
_register_mean_score = partial(
    register_score,
    undefined_reason=_NO_DIRECTION_REASON,
    auxiliary_scores=(rows_above, rows_below),
    min_loss_shape=(1, 2),
)
_register_std_score = partial(
    register_score,
    higher_is_better=None,
    undefined_reason="fewer than two rows have a direction",
    report_section=DIRECTION_SECTION,
)


class DirectionMetric(SingleMetric):
    """Base class of the metrics that take a `neutral` point."""

    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        neutral: PerOutput = 0.0,
        **options: Unpack[MetricOptions],
    ) -> None:
        self._init_from_options(num_outputs, options, neutral=neutral)


@_register_mean_score("Cosine", higher_is_better=True, bounds=(-1, 1), example_output="0.9501")
def cosine_mean(
    x: Sample, *, neutral: Neutral = 0.0, direction_outputs: OutputCount = None
) -> Expr:
    """Compute the cosine similarity, `p · t / (‖p‖ ‖t‖)`, averaged over the rows.

    A row whose target is the zero vector is skipped, and a zero prediction scores 0. The functional
    treats a one-dimensional input as one vector.
    """
    vectors = RowVectors(x, neutral, direction_outputs)
    return f.mean(vectors.cosine, over=vectors.domain)


class CosineSimilarity(DirectionMetric, score=cosine_mean): ...


@document_functional(cosine_mean)
def cosine_similarity(
    preds: Data, target: Data, *, neutral: PerOutput = 0.0, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return cosine_mean(preds, target, neutral=neutral, **options)


@_register_std_score("Cosine std")
def cosine_std(x: Sample, *, neutral: Neutral = 0.0, direction_outputs: OutputCount = None) -> Expr:
    """Compute the sample standard deviation of the cosine similarities of the rows."""
    vectors = RowVectors(x, neutral, direction_outputs)
    return f.sample_std(vectors.cosine, over=vectors.domain)


@_register_mean_score("Angle (°)", bounds=(0, 180), unit="°", example_output="15.7751")
def angle_mean(x: Sample, *, neutral: Neutral = 0.0, direction_outputs: OutputCount = None) -> Expr:
    """Compute the angle in degrees, `acos(p · t / (‖p‖ ‖t‖))`, averaged over the rows.

    A row whose target is the zero vector is skipped, and a zero prediction scores 90. The
    functional treats a one-dimensional input as one vector.
    """
    vectors = RowVectors(x, neutral, direction_outputs)
    return f.mean(vectors.angle, over=vectors.domain)


class AngleError(DirectionMetric, score=angle_mean): ...


@document_functional(angle_mean)
def angle_error(
    preds: Data, target: Data, *, neutral: PerOutput = 0.0, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return angle_mean(preds, target, neutral=neutral, **options)


@_register_std_score("Angle std (°)", unit="°")
def angle_std(x: Sample, *, neutral: Neutral = 0.0, direction_outputs: OutputCount = None) -> Expr:
    """Compute the sample standard deviation of the angles of the rows."""
    vectors = RowVectors(x, neutral, direction_outputs)
    return f.sample_std(vectors.angle, over=vectors.domain)


@register_score(
    "SAGR",
    higher_is_better=True,
    bounds=(0, 1),
    auxiliary_scores=_TARGET_COUNTS,
    example_output="1.0",
)
def sagr(x: Sample, *, neutral: Neutral = 0.0) -> Expr:
    """Compute the sign agreement, the fraction of rows with
    `sign(p − neutral) = sign(t − neutral)`.

    Zero counts as a third sign.
    """
    above = (x.preds > neutral) ^ (x.target > neutral)
    below = (x.preds < neutral) ^ (x.target < neutral)
    return f.mean(~(above | below))


class SignAgreement(DirectionMetric, score=sagr): ...


@document_functional(sagr)
def sign_agreement(
    preds: Data, target: Data, *, neutral: PerOutput = 0.0, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return sagr(preds, target, neutral=neutral, **options)


DIRECTION_SCORES = (cosine_mean, cosine_std, angle_mean, angle_std, sagr)
