"""NILM scores of how well a status head ranks the on rows above the off rows, at all thresholds."""

import math
from collections.abc import Callable
from functools import partial
from typing import Unpack

from torch import Tensor

from torchmetrics_pad import formula as f
from torchmetrics_pad.appliances import Thresholds
from torchmetrics_pad.core.arguments import FunctionalOptions
from torchmetrics_pad.core.docstrings import document_functional
from torchmetrics_pad.core.events import is_target_on
from torchmetrics_pad.core.inputs import Data
from torchmetrics_pad.formula import Expr, Sample
from torchmetrics_pad.scores.on_off import OnOffMetric, OnThresholds
from torchmetrics_pad.scores.registry import register_score

_register_ranking = partial(
    register_score,
    higher_is_better=True,
    bounds=(0, 1),
    unscorable_reason="`pred_status` has NaN, or was passed with only some batches",
)


def _rank_status(x: Sample, statistic: Callable[[Expr, Expr], Expr], is_on: Expr) -> Expr:
    """Return `statistic` of `pred_status` or, if no batch has that input, of `preds`."""
    status, has_status = x.input("pred_status", optional=True), x.given("pred_status")
    # Probabilities and watts cannot be ranked together.
    is_mixed = (f.total(has_status) != 0) & (f.total(~has_status) != 0)
    is_unscorable = is_mixed | (f.total(f.isnan(status)) != 0)
    return f.where(is_unscorable, math.nan, statistic(f.where(has_status, status, x.preds), is_on))


@_register_ranking(
    "AUROC", undefined_reason="the appliance is never on or always on", example_output="0.7778"
)
def auroc(x: Sample, *, thresholds: OnThresholds) -> Expr:
    """Compute the area under the ROC curve of `pred_status` against the true status.

    `pred_status` may hold probabilities or logits; without it, `preds` is ranked. A tie counts
    half, as in scikit-learn. The state stores 16 bytes per element.
    """
    is_on = is_target_on(x, thresholds)
    has_both_statuses = (f.total(is_on) != 0) & (f.total(~is_on) != 0)
    return f.defined_if(has_both_statuses, _rank_status(x, f.auroc, is_on))


class OnOffAUROC(OnOffMetric, score=auroc): ...


@document_functional(auroc)
def on_off_auroc(
    preds: Data, target: Data, thresholds: Thresholds, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return auroc(preds, target, thresholds=thresholds, **options)


@_register_ranking(
    "Average precision", undefined_reason="the appliance is never on", example_output="0.9352"
)
def average_precision(x: Sample, *, thresholds: OnThresholds) -> Expr:
    """Compute the average precision of `pred_status` against the true status.

    `pred_status` may hold probabilities or logits; without it, `preds` is ranked. The precision is
    not interpolated, as in scikit-learn. The state stores 16 bytes per element.
    """
    is_on = is_target_on(x, thresholds)
    return f.defined_if(f.total(is_on) != 0, _rank_status(x, f.average_precision, is_on))


class OnOffAveragePrecision(OnOffMetric, score=average_precision): ...


@document_functional(average_precision)
def on_off_average_precision(
    preds: Data, target: Data, thresholds: Thresholds, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return average_precision(preds, target, thresholds=thresholds, **options)
