"""Classification scores of binned predictions and targets, defined as in scikit-learn."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from torchmetrics_pad import _validation
from torchmetrics_pad import formula as f
from torchmetrics_pad._validation import Option
from torchmetrics_pad.formula import Expr, Sample
from torchmetrics_pad.ir.expr import as_expr
from torchmetrics_pad.scores.registry import register_score
from torchmetrics_pad.scores.report_sections.binned import ConfusionMatrixSection

_MAX_EDGE_COUNT = 255


def _validate_edges(name: str, value: Any) -> tuple[float, ...]:
    edges = _validation.FINITE.validate_ascending(name, value)
    if len(edges) > _MAX_EDGE_COUNT:
        raise ValueError(f"`{name}` has {len(edges)} values. Pass at most {_MAX_EDGE_COUNT}.")
    return edges


Edges = Annotated[
    Sequence[float],
    Option(
        "The boundaries of the classes `(lower, upper]`. The outer two classes are unbounded.",
        _validate_edges,
        [0.25, 0.5, 0.75],
    ),
]
LeftClosed = Annotated[
    Sequence[float] | None,
    Option(
        "The values in `edges` that belong to the class above them instead of the one below.",
        _validation.allow_none(_validate_edges),
    ),
]


class ConfusionMatrix:
    """Expressions for the total weight of each pair of a true and a predicted class."""

    def __init__(
        self, x: Sample, edges: Sequence[float], left_closed: Sequence[float] | None
    ) -> None:
        closed_edges = set(left_closed or ())
        if unknown_edges := sorted(closed_edges - set(edges)):
            raise ValueError(
                f"`left_closed` contains {unknown_edges}, but `edges` is {list(edges)}. "
                "Pass only values that are in `edges`."
            )
        self._axes = [f.Axis(name, len(edges) + 1) for name in ("true", "predicted")]
        classes = (
            as_expr(sum(value >= edge if edge in closed_edges else value > edge for edge in edges))
            for value in (x.target, x.preds)
        )
        self.counts = f.total(1, by=tuple(map(f.Bins, self._axes, classes)))
        self.true_counts, self.predicted_counts = (
            f.sum_over(self.counts, axis) for axis in self._axes[::-1]
        )
        self.distance = f.position(self._axes[0]) - f.position(self._axes[1])

    def average_over_rows(self, value: Expr) -> Expr:
        """Return the sum of `value` over the matrix, divided by the number of rows."""
        return f.ratio(f.sum_over(f.sum_over(value, self._axes[1]), self._axes[0]), f.total(1))


def _build_confusion_counts(edges: Sequence[float], left_closed: Sequence[float] | None) -> Expr:
    return ConfusionMatrix(Sample(), edges, left_closed).counts


_register_class_score = partial(
    register_score,
    higher_is_better=True,
    bounds=(0, 1),
    report_section=ConfusionMatrixSection(_build_confusion_counts),
)


@_register_class_score("Accuracy of classes")
def binned_accuracy(x: Sample, *, edges: Edges, left_closed: LeftClosed = None) -> Expr:
    """Compute the fraction of predictions that are in the same class as their target."""
    matrix = ConfusionMatrix(x, edges, left_closed)
    return matrix.average_over_rows(f.where(matrix.distance == 0, matrix.counts, 0))


@_register_class_score("Weighted F1")
def binned_f1(x: Sample, *, edges: Edges, left_closed: LeftClosed = None) -> Expr:
    """Compute the mean of the classes' F1 scores, weighted by their numbers of targets."""
    matrix = ConfusionMatrix(x, edges, left_closed)
    f1 = f.divide_or_zero(2 * matrix.counts, matrix.true_counts + matrix.predicted_counts)
    return matrix.average_over_rows(f.where(matrix.distance == 0, f1 * matrix.true_counts, 0))


@_register_class_score(
    "Kappa", bounds=(-1, 1), undefined_reason="all targets and predictions are in one class"
)
def kappa(x: Sample, *, edges: Edges, left_closed: LeftClosed = None) -> Expr:
    """Compute Cohen's kappa with quadratic weights, `1 − Σ(i − j)² n_ij / Σ(i − j)² E_ij`, where
    `E_ij` is the count expected by chance.

    Empty classes keep their indices `i` and `j`.
    """
    matrix = ConfusionMatrix(x, edges, left_closed)
    chance_counts = matrix.true_counts * (matrix.predicted_counts / f.total(1))
    observed, expected = (
        matrix.average_over_rows(matrix.distance**2 * counts)
        for counts in (matrix.counts, chance_counts)
    )
    return 1 - f.ratio(observed, expected)


BINNED_SCORES = (binned_accuracy, binned_f1, kappa)
