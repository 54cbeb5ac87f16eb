"""Scores of an ensemble, whose members are stored on an additional last axis of `preds`."""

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
from torchmetrics_pad.ir.placeholders import MAX_MEMBER_COUNT, MEMBERS
from torchmetrics_pad.scores.registry import register_score
from torchmetrics_pad.scores.report_sections.ensemble import RankHistogramSection

Fair = Annotated[
    bool,
    Option(
        "Whether to estimate the CRPS of the distribution that the members are drawn from, which "
        "does not depend on their number.",
        _validation.validate_bool,
    ),
]

_MEMBER_COUNT = f.sum_over(1, MEMBERS)
_RANK_AXIS = f.Axis("rank of the target", MAX_MEMBER_COUNT + 1)


def _count_ranks(x: Sample) -> Expr:
    """Return the histogram of the number of members below the target.

    A target that is tied with members is divided equally among the ranks that it could have. Only
    the two ends of that range are accumulated, and a running sum fills in the ranks between them.
    """
    lowest = f.sum_over(x.members < x.target, MEMBERS)
    highest = f.sum_over(x.members <= x.target, MEMBERS)
    starts, ends = (
        f.total(1 / (highest - lowest + 1), by=(f.Bins(_RANK_AXIS, rank),))
        for rank in (lowest, highest)
    )
    return f.running_sum(starts - ends, _RANK_AXIS) + ends


_RANK_SECTION = RankHistogramSection(_count_ranks(Sample()))


@register_score("Most frequent rank", visibility="nowhere", report_section=_RANK_SECTION)
def rank_histogram(x: Sample) -> Expr:
    """Compute the fraction of targets that have the most frequent rank among the members."""
    return f.ratio(f.max_over(_count_ranks(x), _RANK_AXIS), f.total(1))


@register_score("Members", visibility="nowhere")
def member_count(x: Sample) -> Expr:
    """Compute the number of members, which is undefined if it differs between batches."""
    largest = f.amax(_MEMBER_COUNT)
    return f.defined_if(largest == f.amin(_MEMBER_COUNT), largest)


_RANK_SCORES = (rank_histogram, member_count)


@register_score(
    "Ensemble CRPS", unit="target", suite_auxiliary_scores=_RANK_SCORES, example_output="0.1383"
)
def ensemble_crps(x: Sample, *, fair: Fair = False) -> Expr:
    """Compute the continuous ranked probability score of the `m` members `p_i` on the last axis of
    `preds`, `mean(Σ_i |p_i − t| / m − Σ_ij |p_i − p_j| / 2m²)`.

    With `fair=True`, the second divisor is `2m(m − 1)`. There may be 2 to 128 members.
    """
    # Since the members are sorted, the sum over pairs is a weighted sum of the members. Its weights
    # add up to 0, so the errors can replace the members, which avoids cancellation.
    errors, count = x.members - x.target, _MEMBER_COUNT
    weights = (2 * f.position(MEMBERS) + 1 - count) / (count - 1 if fair else count)
    return f.mean(f.sum_over(abs(errors) - weights * errors, MEMBERS) / count)


class ContinuousRankedProbabilityScore(SingleMetric, score=ensemble_crps):
    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        fair: bool = False,
        **options: Unpack[MetricOptions],
    ) -> None:
        self._init_from_options(num_outputs, options, fair=fair)


@document_functional(ensemble_crps)
def continuous_ranked_probability_score(
    preds: Data, target: Data, *, fair: bool = False, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return ensemble_crps(preds, target, fair=fair, **options)


@register_score(
    "Spread/skill",
    higher_is_better=None,
    ideal=1.0,
    undefined_reason="the members' mean has no error",
    suite_auxiliary_scores=_RANK_SCORES,
    example_output="0.9495",
)
def spread_skill(x: Sample) -> Expr:
    """Compute the ratio of the spread of the `m` members on the last axis of `preds` to the RMSE of
    their mean `p`, `√((m + 1) / m · mean(Σ_i (p_i − p)² / (m − 1)) / mean(e²))`.

    It is 1 for a calibrated ensemble of any size, and less for an overconfident one.
    """
    count = _MEMBER_COUNT
    variance = f.sum_over((x.members - x.preds) ** 2, MEMBERS) / (count - 1)
    return f.sqrt(f.ratio(f.total(variance * ((count + 1) / count)), f.total(x.error**2)))


class SpreadSkillRatio(SingleMetric, score=spread_skill): ...


@document_functional(spread_skill)
def spread_skill_ratio(preds: Data, target: Data, **options: Unpack[FunctionalOptions]) -> Tensor:
    return spread_skill(preds, target, **options)


ENSEMBLE_SCORES = (ensemble_crps, spread_skill)
