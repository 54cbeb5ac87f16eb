"""Skill scores, which compare the error of `preds` with that of a reference prediction."""

import math
from functools import partial
from typing import Unpack

from torch import Tensor

from torchmetrics_pad import formula as f
from torchmetrics_pad.core.arguments import FunctionalOptions
from torchmetrics_pad.core.docstrings import document_functional
from torchmetrics_pad.core.inputs import Data
from torchmetrics_pad.core.score_metric import SingleMetric
from torchmetrics_pad.formula import Expr, Sample
from torchmetrics_pad.scores.registry import register_score

_INVALID_REFERENCE = f.Problem(
    "bad_reference", "`reference` had infinite or NaN values (`mask` can exclude their rows)"
)

_register_skill = partial(
    register_score,
    higher_is_better=True,
    bounds=(-math.inf, 1),
    undefined_reason="the reference has no error",
)


def _compute_reference_error(x: Sample) -> Expr:
    reference = x.input("reference", is_prediction=True)
    return f.checked(reference, abs(reference) < math.inf, _INVALID_REFERENCE) - x.target


@_register_skill("MAE skill", example_output="0.2631")
def mae_skill(x: Sample) -> Expr:
    """Compute `1 − Σ|e| / Σ|r − t|`, the fraction by which the MAE is below that of the reference
    prediction `r`.
    """
    return 1 - f.ratio(f.total(abs(x.error)), f.total(abs(_compute_reference_error(x))))


class MeanAbsoluteErrorSkill(SingleMetric, score=mae_skill): ...


@document_functional(mae_skill)
def mean_absolute_error_skill(
    preds: Data, target: Data, reference: Data, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return mae_skill(preds, target, reference, **options)


@_register_skill("MSE skill", example_output="0.3801")
def mse_skill(x: Sample) -> Expr:
    """Compute `1 − Σe² / Σ(r − t)²`, the fraction by which the MSE is below that of the reference
    prediction `r`.
    """
    return 1 - f.ratio(f.total(x.error**2), f.total(_compute_reference_error(x) ** 2))


class MeanSquaredErrorSkill(SingleMetric, score=mse_skill): ...


@document_functional(mse_skill)
def mean_squared_error_skill(
    preds: Data, target: Data, reference: Data, **options: Unpack[FunctionalOptions]
) -> Tensor:
    return mse_skill(preds, target, reference, **options)
