"""Scores based on order statistics. They are exact, and store every sample on the device."""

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

QuantileLevel = Annotated[
    float,
    Option("The quantile of `|e|` to compute, such as 0.9.", _validation.FRACTION.validate_scalar),
]


@register_score(
    "Spearman",
    higher_is_better=True,
    bounds=(-1, 1),
    undefined_reason="the target is constant",
    unscorable_reason="the prediction is constant",
    example_output="0.6",
)
def spearman(x: Sample) -> Expr:
    """Compute Spearman's correlation, which is Pearson's correlation of the ranks of `p` and `t`.

    Tied values get their average rank, as in SciPy. The state stores 16 bytes per element.
    """
    return f.defined_if(f.variance(x.target) != 0, f.rank_correlation(x.preds, x.target))


class SpearmanCorrCoef(SingleMetric, score=spearman): ...


@document_functional(spearman)
def spearman_corrcoef(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return spearman(preds, target, **options)


@register_score(
    "Kendall",
    higher_is_better=True,
    bounds=(-1, 1),
    undefined_reason="the target is constant",
    unscorable_reason="the prediction is constant",
    example_output="0.4444",
)
def kendall(x: Sample) -> Expr:
    """Compute Kendall's τ-b: the concordant less the discordant pairs of rows, divided by the
    geometric mean of the numbers of pairs that are untied in `p` and in `t`.

    It takes O(n log n) time. The state stores 16 bytes per element.
    """
    return f.defined_if(f.variance(x.target) != 0, f.kendall_correlation(x.preds, x.target))


class KendallRankCorrCoef(SingleMetric, score=kendall): ...


@document_functional(kendall)
def kendall_rank_corrcoef(
    preds: Data, target: Data, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return kendall(preds, target, **options)


@register_score("Median AE", unit="target", example_output="0.1833")
def median_ae(x: Sample, *, quantile: QuantileLevel = 0.5) -> Expr:
    """Compute the median absolute error, `median |e|`, with linear interpolation as in NumPy.

    The state stores 8 bytes per element.
    """
    return f.quantile(abs(x.error), quantile)


class MedianAbsoluteError(SingleMetric, score=median_ae):
    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        quantile: float = 0.5,
        **options: Unpack[MetricOptions],
    ) -> None:
        self._init_from_options(num_outputs, options, quantile=quantile)


@document_functional(median_ae)
def median_absolute_error(
    preds: Data, target: Data, *, quantile: float = 0.5, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return median_ae(preds, target, quantile=quantile, **options)
