"""Rounding does not change comparison results, and overflow gives no plausible number."""

import numpy as np
import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close

F = tp.functional
SCALES_AND_OFFSETS = [(1000, 700), (3100, 0), (522.3, 61.7), (-814, 368)]


def standardize_values(values, scale, offset, dtype=torch.float32):
    return (torch.tensor(values, dtype=torch.float32) - offset).div(scale).to(dtype)


@pytest.mark.parametrize(("scale", "offset"), SCALES_AND_OFFSETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.slow_interpreted
def test_comparisons_with_zero_and_thresholds_hold_after_standardization(
    scale, offset, dtype, any_backend
):
    def compute_score(function, preds, target, *args, **options):
        inputs = (standardize_values(values, scale, offset, dtype) for values in (preds, target))
        return function(*inputs, *args, scale=scale, offset=offset, backend=any_backend, **options)

    assert compute_score(F.signal_aggregate_error, [5] * 9, [0] * 9).isnan()
    assert_close(
        compute_score(F.mean_absolute_percentage_error, [5, 110, 180], [0, 100, 200]), 0.1, 1e-5
    )
    assert compute_score(F.on_off_recall, [2000, 1999.9], [2000, 2100], 2000) == 0.5
    assert compute_score(F.sign_agreement, [50, 51], [50, 50], neutral=50) == 0.5
    assert_close(compute_score(F.mean_error, [20, 19.9], [0, 0], zero_below=20), 10, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_margin_is_at_most_one_ulp(dtype):
    at_threshold = torch.tensor(2000 / 3100).to(dtype)
    below_threshold = (at_threshold.view(torch.int16) - 2).view(dtype)
    assert (
        F.on_off_recall(
            torch.stack([at_threshold, below_threshold]), torch.ones(2), 2000, scale=3100
        )
        == 0.5
    )


def test_ignore_value_matches_target_upcast_from_float32(any_backend):
    target = torch.tensor([1, 2, -999.9]).double()
    assert F.mean_absolute_error([1, 2, 3], target, ignore_value=-999.9, backend=any_backend) == 0


@pytest.mark.parametrize("magnitude", [1e-200, 1e-160, 1e-85, 1e85, 1e153, 1e200])
@pytest.mark.parametrize(
    "function",
    [
        F.pearson_corrcoef,
        F.r2_score,
        F.concordance_corrcoef,
        F.cosine_similarity,
        F.normalized_disaggregation_error,
        F.spearman_corrcoef,
        F.normalized_root_mean_squared_error,
    ],
)
def test_score_at_extreme_magnitude_is_correct_or_nonfinite(function, magnitude, backend, rng):
    target = rng.normal(size=(100, 3))
    preds = target + rng.normal(size=(100, 3))
    actual = function(preds * magnitude, target * magnitude, backend=backend)
    assert not actual.isfinite() or np.isclose(actual, function(preds, target), rtol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_margin_applies_to_stitched_averages(dtype):
    scaling, positions = {"scale": 522.3, "offset": 61.7}, [0, 0, 1, 1]
    idle_power, active_power = (
        standardize_values([watts] * 4, *scaling.values(), dtype) for watts in (0, 2000)
    )
    assert tp.Stitched(tp.SignalAggregateError(**scaling), 2)(
        active_power, idle_power, position=positions
    ).isnan()
    assert (
        tp.Stitched(tp.OnOffRecall(2000, **scaling), 2)(
            active_power * 2, active_power, position=positions
        )
        == 1
    )


def test_rounding_margin_applies_to_between_group_scores():
    metric = tp.Grouped(tp.SignAgreement(neutral=3, scale=0.7, offset=2.9), 2)
    for preds in (4, 2):
        metric.reset()
        metric.update(
            *(standardize_values([value] * 6, 0.7, 2.9) for value in (preds, 3)), group=[0, 1] * 3
        )
        assert metric.between() == 0


def test_smape_does_not_overflow_near_float64_maximum():
    assert_close(F.symmetric_mean_absolute_percentage_error([1.5e308], [1e308]), 0.4)
