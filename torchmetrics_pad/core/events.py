"""The on/off status of appliances, and the event marks that `Stitched` derives from it.

A formula reads one row at a time, so it cannot find events. `Stitched` marks them in the averaged
series and passes the marks as further inputs, which the event scores only have to sum.
"""

import hashlib
from collections.abc import Collection

from torchmetrics_pad.core.spec import MetricSpec, ScoreEntry
from torchmetrics_pad.ir.expr import Expr, Operand, as_expr, where
from torchmetrics_pad.ir.ops import Problem, checked
from torchmetrics_pad.ir.placeholders import Sample
from torchmetrics_pad.stats.event_matching import EventMarks

_EVENT_SCORE_NAMES = ("event_precision", "event_recall", "event_f1")


def is_predicted_on(x: Sample, thresholds: Operand) -> Expr:
    """Return whether `pred_status` is on or, without it, `preds` reaches `thresholds`."""
    return _is_on(x, x.preds, thresholds, "pred_status")


def is_target_on(x: Sample, thresholds: Operand) -> Expr:
    """Return whether `target_status` is on or, without it, `target` reaches `thresholds`."""
    return _is_on(x, x.target, thresholds, "target_status")


def _is_on(x: Sample, power: Expr, thresholds: Operand, name: str) -> Expr:
    status = x.input(name, optional=True, is_label=name == "target_status")
    message = f"`{name}` had values outside [0, 1] (apply the sigmoid to logits)"
    status = checked(status, ~((status < 0) | (status > 1)), Problem(f"bad_{name}", message))
    return where(x.given(name), status >= 0.5, power >= thresholds)


def get_mark_names(thresholds: Operand, min_iou: float) -> EventMarks[str]:
    """Return the names of the inputs that hold the marks. Each set of parameters has its own."""
    digest = hashlib.sha256(repr((as_expr(thresholds).attr, min_iou)).encode()).hexdigest()[:12]
    return EventMarks(*(f"{outcome}_events_{digest}" for outcome in EventMarks._fields))


def get_mark_inputs(spec: MetricSpec) -> list[str]:
    """Return the names of all inputs of `spec` that `Stitched` must compute."""
    return [name for names in find_event_entries(spec) for name in names if name in spec.inputs]


def find_event_entries(spec: MetricSpec) -> dict[EventMarks[str], ScoreEntry]:
    """Return one event score for each set of marks that `spec` reads."""
    return {
        get_mark_names(**entry.score.parameters): entry
        for entry in spec.entries
        if entry.score.metadata.builtin_name in _EVENT_SCORE_NAMES
    }


def validate_marks_given(owner: str, spec: MetricSpec, received: Collection[str]) -> None:
    """Raise `TypeError` if `spec` has an event score but the batch is not from `Stitched`."""
    for names, entry in find_event_entries(spec).items():
        if names.matched not in received:
            raise TypeError(
                f"{owner} has the score {entry.key!r}, which works only inside `Stitched`, because "
                "an event can span several batches. Use `Stitched(metric, length)`, and pass "
                "`position` to its `update`."
            )
