"""NILM scores of the on/off status of appliances.

An appliance is on if its power is at least its threshold or, where a status input is passed, if
that status is at least 0.5.
"""

import math
from functools import partial
from typing import Annotated, NamedTuple, Unpack

from torch import Tensor

from torchmetrics_pad import _validation
from torchmetrics_pad import formula as f
from torchmetrics_pad._validation import Option
from torchmetrics_pad.appliances import Thresholds, parse_thresholds
from torchmetrics_pad.core.arguments import FunctionalOptions, MetricOptions
from torchmetrics_pad.core.docstrings import document_functional
from torchmetrics_pad.core.events import is_predicted_on, is_target_on
from torchmetrics_pad.core.inputs import Data
from torchmetrics_pad.core.score_metric import SingleMetric
from torchmetrics_pad.formula import Expr, Operand, Sample
from torchmetrics_pad.scores.registry import register_score
from torchmetrics_pad.scores.report_sections.nilm import (
    CONFUSION_COUNTS_SECTION,
    ZERO_BASELINE_SECTION,
)

OnThresholds = Annotated[
    Operand,
    Option(
        "The power at or above which each appliance is on: watts, a mapping from names to watts, "
        "or names of presets. The inputs `pred_status` and `target_status` (labels or "
        "probabilities) replace the thresholded `preds` and `target`, respectively.",
        _validation.FINITE.validate_per_output,
        example=[0.2, 0.5, 0.8],
        split_names=parse_thresholds,
    ),
]


class ConfusionCounts(NamedTuple):
    true_positives: Expr
    false_positives: Expr
    false_negatives: Expr
    true_negatives: Expr


def compute_confusion_counts(x: Sample, thresholds: Operand) -> ConfusionCounts:
    predicted = is_predicted_on(x, thresholds)
    true = is_target_on(x, thresholds)
    is_nan = f.isnan(x.input("pred_status", optional=True))
    cases = (predicted & true, predicted & ~true, ~predicted & true, ~predicted & ~true)
    return ConfusionCounts(*(f.total(f.where(is_nan, math.nan, case)) for case in cases))


class OnOffMetric(SingleMetric):
    """Base class of the metrics that take `thresholds`."""

    def __init__(self, thresholds: Thresholds, **options: Unpack[MetricOptions]) -> None:
        self._init_from_options(None, options, thresholds=thresholds)


_register_rate = partial(register_score, higher_is_better=True, bounds=(0, 1))
_register_zero_baseline = partial(
    register_score, visibility="nowhere", report_section=ZERO_BASELINE_SECTION
)
_register_count = partial(
    register_score,
    higher_is_better=None,
    unit="rows",
    visibility="per_output",
    report_section=CONFUSION_COUNTS_SECTION,
)
NEVER_ON_REASON = "the appliance is never on"
NO_POSITIVES_REASON = "the appliance is never on, nor predicted on"


@_register_zero_baseline("Accuracy")
def zero_accuracy(x: Sample, *, thresholds: OnThresholds) -> Expr:
    """Compute the accuracy of a model that always predicts zero."""
    return 1 - f.mean(is_target_on(x, thresholds))


@_register_zero_baseline("MAE")
def zero_mae(x: Sample) -> Expr:
    """Compute the MAE of a model that always predicts zero."""
    return f.mean(abs(x.target))


@_register_zero_baseline("RMSE")
def zero_rmse(x: Sample) -> Expr:
    """Compute the RMSE of a model that always predicts zero."""
    return f.sqrt(f.mean(x.target**2))


@_register_rate("Precision", undefined_reason=NO_POSITIVES_REASON, example_output="0.8889")
def precision(x: Sample, *, thresholds: OnThresholds) -> Expr:
    """Compute the on/off precision, `TP / (TP + FP)`.

    It is 0 if the appliance is sometimes on but is never predicted on.
    """
    tp, fp, fn, _ = compute_confusion_counts(x, thresholds)
    return f.defined_if(tp + fp + fn != 0, f.divide_or_zero(tp, tp + fp))


class OnOffPrecision(OnOffMetric, score=precision): ...


@document_functional(precision)
def on_off_precision(
    preds: Data, target: Data, thresholds: Thresholds, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return precision(preds, target, thresholds=thresholds, **options)


@_register_rate("Recall", undefined_reason=NEVER_ON_REASON, example_output="0.6111")
def recall(x: Sample, *, thresholds: OnThresholds) -> Expr:
    """Compute the on/off recall, `TP / (TP + FN)`."""
    tp, _, fn, _ = compute_confusion_counts(x, thresholds)
    return f.ratio(tp, tp + fn)


class OnOffRecall(OnOffMetric, score=recall): ...


@document_functional(recall)
def on_off_recall(
    preds: Data, target: Data, thresholds: Thresholds, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return recall(preds, target, thresholds=thresholds, **options)


@_register_rate(
    "Accuracy", suite_auxiliary_scores=[zero_accuracy, zero_mae, zero_rmse], example_output="0.6667"
)
def accuracy(x: Sample, *, thresholds: OnThresholds) -> Expr:
    """Compute the on/off accuracy, `(TP + TN) / n`.

    For an appliance that is rarely on, always predicting zero scores nearly 1.
    """
    tp, fp, fn, tn = compute_confusion_counts(x, thresholds)
    return f.ratio(tp + tn, tp + tn + fp + fn)


class OnOffAccuracy(OnOffMetric, score=accuracy): ...


@document_functional(accuracy)
def on_off_accuracy(
    preds: Data, target: Data, thresholds: Thresholds, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return accuracy(preds, target, thresholds=thresholds, **options)


@_register_rate("F1", undefined_reason=NO_POSITIVES_REASON, example_output="0.7111")
def f1(x: Sample, *, thresholds: OnThresholds) -> Expr:
    """Compute the on/off F1 score, `2TP / (2TP + FP + FN)`."""
    tp, fp, fn, _ = compute_confusion_counts(x, thresholds)
    return f.ratio(2 * tp, 2 * tp + fp + fn)


class OnOffF1Score(OnOffMetric, score=f1): ...


@document_functional(f1)
def on_off_f1_score(
    preds: Data, target: Data, thresholds: Thresholds, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return f1(preds, target, thresholds=thresholds, **options)


@_register_rate(
    "MCC",
    bounds=(-1, 1),
    undefined_reason="the appliance is never on or always on, and predicted so",
    example_output="0.2738",
)
def mcc(x: Sample, *, thresholds: OnThresholds) -> Expr:
    """Compute the Matthews correlation coefficient,
    `(TP · TN − FP · FN) / √((TP + FP)(TP + FN)(TN + FP)(TN + FN))`.

    It is 0 if the true or the predicted status is constant and there is an error.
    """
    counts = compute_confusion_counts(x, thresholds)
    # The counts are normalized, so that their products cannot overflow.
    tp, fp, fn, tn = (count / sum(counts) for count in counts)
    denominator = f.sqrt((tp + fp) * (fn + tn) * (tp + fn) * (fp + tn))
    is_defined = (tp + fp + fn != 0) & (tn + fp + fn != 0) & (sum(counts) != 0)
    return f.defined_if(is_defined, f.divide_or_zero(tp * tn - fp * fn, denominator))


class OnOffMatthewsCorrCoef(OnOffMetric, score=mcc): ...


@document_functional(mcc)
def on_off_matthews_corrcoef(
    preds: Data, target: Data, thresholds: Thresholds, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return mcc(preds, target, thresholds=thresholds, **options)


@_register_rate("Balanced accuracy", example_output="0.6389")
def balanced_accuracy(x: Sample, *, thresholds: OnThresholds) -> Expr:
    """Compute the balanced accuracy, `(TP / (TP + FN) + TN / (TN + FP)) / 2`.

    As in scikit-learn, a status that never occurs in the target is excluded from the mean.
    """
    tp, fp, fn, tn = compute_confusion_counts(x, thresholds)
    recalls = f.divide_or_zero(tp, tp + fn) + f.divide_or_zero(tn, tn + fp)
    return f.ratio(recalls, (tp + fn != 0) + (tn + fp != 0))


class OnOffBalancedAccuracy(OnOffMetric, score=balanced_accuracy): ...


@document_functional(balanced_accuracy)
def on_off_balanced_accuracy(
    preds: Data, target: Data, thresholds: Thresholds, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return balanced_accuracy(preds, target, thresholds=thresholds, **options)


@register_score(
    "MAE when on", undefined_reason=NEVER_ON_REASON, unit="target", example_output="0.1722"
)
def mae_on(x: Sample, *, thresholds: OnThresholds) -> Expr:
    """Compute `mean |e|` over the rows in which the appliance is truly on, in watts."""
    return f.mean(f.defined_if(is_target_on(x, thresholds), abs(x.error)))


class OnStateMeanAbsoluteError(OnOffMetric, score=mae_on): ...


@document_functional(mae_on)
def on_state_mean_absolute_error(
    preds: Data, target: Data, thresholds: Thresholds, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return mae_on(preds, target, thresholds=thresholds, **options)


@_register_count("TP")
def tp(x: Sample, *, thresholds: OnThresholds) -> Expr:
    """Count the rows in which the appliance is on and is predicted on."""
    return compute_confusion_counts(x, thresholds).true_positives


@_register_count("FP")
def fp(x: Sample, *, thresholds: OnThresholds) -> Expr:
    """Count the rows in which the appliance is off but is predicted on."""
    return compute_confusion_counts(x, thresholds).false_positives


@_register_count("FN")
def fn(x: Sample, *, thresholds: OnThresholds) -> Expr:
    """Count the rows in which the appliance is on but is predicted off."""
    return compute_confusion_counts(x, thresholds).false_negatives


@_register_count("TN")
def tn(x: Sample, *, thresholds: OnThresholds) -> Expr:
    """Count the rows in which the appliance is off and is predicted off."""
    return compute_confusion_counts(x, thresholds).true_negatives


ON_OFF_SCORES = (precision, recall, accuracy, f1, mcc, balanced_accuracy)
CONFUSION_SCORES = (tp, fp, fn, tn)
