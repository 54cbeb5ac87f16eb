"""NILM scores of whole activations, which work only inside `Stitched`. See `core/events.py`."""

import math
from functools import partial
from typing import Annotated

from torchmetrics_pad import _validation
from torchmetrics_pad import formula as f
from torchmetrics_pad._validation import Option
from torchmetrics_pad.core.events import get_mark_names, is_predicted_on, is_target_on
from torchmetrics_pad.formula import Expr, Operand, Sample
from torchmetrics_pad.scores.on_off import NEVER_ON_REASON, NO_POSITIVES_REASON, OnThresholds
from torchmetrics_pad.scores.registry import register_score
from torchmetrics_pad.stats.event_matching import EventMarks

MinIoU = Annotated[
    float,
    Option(
        "The intersection over union at or above which a predicted event matches a true one. "
        "With 0, any overlap is a match.",
        _validation.FRACTION.validate_scalar,
    ),
]

_register_rate = partial(register_score, higher_is_better=True, bounds=(0, 1))


def _count_events(x: Sample, thresholds: Operand, min_iou: float) -> EventMarks[Expr]:
    # A mark implies its status. Reading the status declares its inputs, with their checks.
    true, predicted = is_target_on(x, thresholds), is_predicted_on(x, thresholds)
    is_nan = f.isnan(x.input("pred_status", optional=True))
    marks = zip(get_mark_names(thresholds, min_iou), (true, true, predicted), strict=True)
    is_start = (is_on & (x.input(name, optional=True) != 0) for name, is_on in marks)
    return EventMarks(*(f.total(f.where(is_nan, math.nan, case)) for case in is_start))


@_register_rate("Event precision", undefined_reason=NO_POSITIVES_REASON)
def event_precision(x: Sample, *, thresholds: OnThresholds, min_iou: MinIoU = 0.5) -> Expr:
    """Compute the fraction of the predicted events that match a true event.

    It is 0 if there are true events but no predicted ones.
    """
    tp, fn, fp = _count_events(x, thresholds, min_iou)
    return f.defined_if(tp + fp + fn != 0, f.divide_or_zero(tp, tp + fp))


@_register_rate("Event recall", undefined_reason=NEVER_ON_REASON)
def event_recall(x: Sample, *, thresholds: OnThresholds, min_iou: MinIoU = 0.5) -> Expr:
    """Compute the fraction of the true events that match a predicted event."""
    tp, fn, _ = _count_events(x, thresholds, min_iou)
    return f.ratio(tp, tp + fn)


@_register_rate("Event F1", undefined_reason=NO_POSITIVES_REASON)
def event_f1(x: Sample, *, thresholds: OnThresholds, min_iou: MinIoU = 0.5) -> Expr:
    """Compute the F1 score of events, `2TP / (2TP + FP + FN)`."""
    tp, fn, fp = _count_events(x, thresholds, min_iou)
    return f.ratio(2 * tp, 2 * tp + fp + fn)
