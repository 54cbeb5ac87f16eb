"""Scores of predicted quantiles, which are stored on an additional last axis of `preds`."""

import math
from collections.abc import Sequence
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
from torchmetrics_pad.ir.expr import as_expr
from torchmetrics_pad.scores.registry import register_score
from torchmetrics_pad.scores.report_sections.quantile import QuantileSection

Quantiles = Annotated[
    Sequence[float],
    Option(
        "The levels `q` of the quantiles on the last axis of `preds`.",
        _validation.validate_quantile_levels,
        [0.1, 0.5, 0.9],
    ),
]


def _compute_pinball(x: Sample, quantiles: Sequence[float]) -> Expr:
    residuals = (x.target - prediction for prediction in x.quantiles(quantiles))
    losses = (abs(u) * 0.5 + u * (q - 0.5) for q, u in zip(quantiles, residuals, strict=True))
    return f.mean(sum(losses)) / len(quantiles)


def _get_outer_quantiles(x: Sample, quantiles: Sequence[float]) -> tuple[Expr, Expr]:
    predicted = dict(zip(quantiles, x.quantiles(quantiles), strict=True))
    return predicted[min(quantiles)], predicted[max(quantiles)]


def compute_observed_levels(x: Sample, *, quantiles: Sequence[float]) -> list[Expr]:
    """Return, for each level, the fraction of targets at or below the predicted quantile."""
    return [f.mean(x.target <= prediction) for prediction in x.quantiles(quantiles)]


_QUANTILE_SECTION = QuantileSection(partial(compute_observed_levels, Sample()))


@register_score("Pinball", unit="target", example_output="0.0597")
def pinball(x: Sample, *, quantiles: Quantiles) -> Expr:
    """Compute the pinball loss, `mean max(q(t − p_q), (q − 1)(t − p_q))`, averaged over the levels
    `q`.
    """
    return _compute_pinball(x, quantiles)


class PinballLoss(SingleMetric, score=pinball):
    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        quantiles: Sequence[float],
        **options: Unpack[MetricOptions],
    ) -> None:
        self._init_from_options(num_outputs, options, quantiles=quantiles)


@document_functional(pinball)
def pinball_loss(
    preds: Data, target: Data, quantiles: Sequence[float], **options: Unpack[FunctionalOptions]
) -> Tensor:
    return pinball(preds, target, quantiles=quantiles, **options)


@register_score("WQL", undefined_reason="the target is always zero")
def wql(x: Sample, *, quantiles: Quantiles) -> Expr:
    """Compute the weighted quantile loss, `2 · pinball / mean |t|`."""
    return f.ratio(2 * _compute_pinball(x, quantiles), f.mean(abs(x.target)))


@register_score("Quantile ECE", bounds=(0, 1), report_section=_QUANTILE_SECTION)
def quantile_ece(x: Sample, *, quantiles: Quantiles) -> Expr:
    """Compute the calibration error `|mean(t ≤ p_q) − q|`, averaged over the levels `q`."""
    pairs = zip(compute_observed_levels(x, quantiles=quantiles), quantiles, strict=True)
    return as_expr(sum(abs(observed - q) for observed, q in pairs)) / len(quantiles)


@register_score("Coverage", key="coverage", higher_is_better=None, bounds=(0, 1), ideal="quantiles")
def quantile_coverage(x: Sample, *, quantiles: Quantiles) -> Expr:
    """Compute the fraction of targets in the closed interval from the lowest to the highest
    predicted quantile.
    """
    low, high = _get_outer_quantiles(x, quantiles)
    return f.mean((low <= x.target) & (x.target <= high))


@register_score("Interval width", key="interval_width", unit="target")
def quantile_width(x: Sample, *, quantiles: Quantiles) -> Expr:
    """Compute the mean distance from the lowest to the highest predicted quantile."""
    low, high = _get_outer_quantiles(x, quantiles)
    return f.mean(high - low)


@register_score("Interval score", unit="target")
def interval_score(x: Sample, *, quantiles: Quantiles) -> Expr:
    """Compute the interval score, `mean(h − l + max(l − t, 0) / q_l + max(t − h, 0) / (1 − q_h))`,
    where `l` and `h` are the lowest and the highest predicted quantile.
    """
    (low, high), low_level, high_level = (
        _get_outer_quantiles(x, quantiles),
        min(quantiles),
        max(quantiles),
    )
    below, above = f.maximum(low - x.target, 0), f.maximum(x.target - high, 0)
    if math.isclose(low_level, 1 - high_level, rel_tol=1e-10):
        # This equals the general formula. Saved states identify their sum by this expression.
        return f.mean(high - low + 2 / (1 - (high_level - low_level)) * (below + above))
    return f.mean(high - low + 1 / low_level * below + 1 / (1 - high_level) * above)


QUANTILE_SCORES = (pinball, wql, quantile_ece, quantile_coverage, quantile_width, interval_score)
