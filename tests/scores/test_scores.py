"""Behavior that is specific to individual scores and suites, including their edge cases."""

import numpy as np
import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, build_metric, create_random_batch, update_metric
from tests.utils.references import NAMES, TOLERANCE, compute_expected, compute_expected_suite
from torchmetrics_pad import functional


def test_suites_have_the_documented_keys():
    regression_keys = ["mae", "rmse", "mape", "bias", "r2", "r2_robust", "pearson", "ccc"]
    assert list(tp.RegressionMetrics(3).compute()) == regression_keys
    pad_keys = set(tp.create_metrics("pad", prefix="val/").compute())
    assert {"val/angle_std", "val/arousal/sagr", "val/pleasure/ccc"} <= pad_keys
    assert not {"val/arousal/r2_robust", "val/arousal/cosine_mean", "val/ece"} & pad_keys
    nilm_keys = set(tp.create_metrics("nilm", thresholds=["kettle"], sample_period=6).compute())
    assert {"f1", "energy_assigned", "kettle/tn", "kettle/energy_pred_wh"} <= nilm_keys
    assert not {"tp", "energy_true_wh", "kettle/energy_assigned"} & nilm_keys


def test_direction_scores_skip_zero_targets_and_score_zero_predictions(backend):
    preds = torch.tensor([[0.0, 0, 0], [1, 1, 1], [1, 0, 0]])
    target = torch.tensor([[1.0, 2, 3], [0, 0, 0], [1, 0, 0]])
    assert functional.angle_error(preds[:1], target[:1], backend=backend) == 90
    assert functional.angle_error(preds, target, backend=backend) == 45
    assert functional.cosine_similarity(preds, target, backend=backend) == 0.5
    signs = functional.sign_agreement(preds.double(), target, reduction="none", backend=backend)
    assert_close(signs, [1 / 3] * 3)


def test_pad_suite_computes_angles_from_the_first_three_outputs(backend, rng):
    batch = create_random_batch(rng, output_count=4)
    batch["target"][::2, 3] = np.nan
    result = update_metric(
        tp.PADMetrics(names=list("abcd"), neutral=2.5, backend=backend), batch
    ).compute()
    assert_close(
        result["angle_mean"],
        compute_expected("angle_mean", {name: values[:, :3] for name, values in batch.items()}),
    )


def test_confidence_on_a_bin_edge_is_assigned_to_the_lower_bin(backend):
    confidence = torch.tensor([0, 0.1, 0.3, 0.3000005, 0.300002, 0.7, 1])
    metric = tp.CalibrationMetrics(tolerance=0.5, backend=backend)
    metric.update(torch.zeros(7), torch.tensor([0, 0.25, 1, 0, 0, 0, 0]), confidence[:, None])
    bins = metric.bins()
    assert bins["count"].tolist() == [2, 0, 2, 1, 0, 0, 1, 0, 0, 1]
    assert_close(bins["upper"], np.arange(1, 11) / 10)
    assert_close(bins["accuracy"][:3], [1, np.nan, 0.5])
    assert_close(bins["mean_squared_error"][:3], [0.03125, np.nan, 0.5])
    assert_close(bins["confidence"][0], 0.05, 1e-8)


def test_out_of_range_confidence_warns_and_makes_the_bins_nan():
    metric = tp.CalibrationMetrics(tolerance=1)
    metric.update(torch.ones(2), torch.ones(2), torch.tensor([0.5, 7]))
    with pytest.warns(UserWarning, match="`confidence` had"):
        assert metric.bins()["confidence"].isnan().all()


def test_error_equal_to_the_tolerance_is_a_hit_despite_rounding(backend):
    target = torch.arange(10, 48) / 10
    preds, confidence = torch.arange(12, 50) / 10, torch.ones(38)
    assert functional.brier_score(preds, target, confidence, 0.2, backend=backend) == 0
    assert functional.brier_score(preds, target, confidence, 0.1999, backend=backend) == 1


def test_per_output_confidence_from_logits_matches_the_reference(backend, rng):
    batch = create_random_batch(rng, missing_fraction=0.1) | {"confidence": rng.random((120, 3))}
    logits = batch | {"confidence": torch.tensor(batch["confidence"]).logit()}
    options = {"per_output": True, "from_logits": True, "backend": backend}
    metric = update_metric(
        tp.CalibrationMetrics(names=NAMES, tolerance=TOLERANCE, **options), logits
    )
    assert "b/ece" in metric.compute()
    assert_close(metric.compute(), compute_expected_suite(metric.keys(), batch, NAMES))
    has_label = ~np.isnan(batch["target"])
    assert metric.bins()["count"].sum() == has_label.sum()
    assert metric.bins(output=1)["count"].sum() == has_label[:, 1].sum()


def test_zero_std_is_scored_as_a_point_forecast(backend):
    batch = {
        "preds": torch.tensor([1.0, 2]),
        "target": torch.tensor([1.0, 5]),
        "std": torch.zeros(2),
    }
    with pytest.warns(UserWarning, match="min_std"):
        result = update_metric(tp.UncertaintyMetrics(backend=backend), batch).compute()
    expected_ece = np.abs(0.5 - np.linspace(0, 1, 100)).mean()
    expected = {"nll": np.nan, "crps": 1.5, "coverage": 0.5, "interval_width": 0}
    assert_close(result, expected | {"interval_ece": expected_ece, "rms_std": 0})
    bounded_nll = functional.gaussian_nll(**batch, min_std=0.5, backend=backend)
    assert bounded_nll == functional.gaussian_nll(**batch | {"std": torch.full((2,), 0.5)})


def test_interval_coverage_and_width_follow_the_level():
    batch = {"preds": torch.zeros(4), "target": torch.tensor([0.5, 1, 2, 3]), "std": torch.ones(4)}
    assert functional.interval_coverage(**batch, level=0.5) == 0.25
    assert functional.interval_coverage(**batch, level=0.99) == 0.75
    assert functional.interval_width(**batch, level=0.95) == pytest.approx(2 * 1.959964)


def test_nilm_scores_without_positives_are_zero_or_nan_as_documented():
    # The four appliances are: on but never predicted, neither on nor predicted, predicted but never
    # on, and exactly at the threshold.
    preds = torch.tensor([[0.0, 0, 9, 5], [0, 0, 0, 0]])
    target = torch.tensor([[9.0, 0, 0, 5], [0, 0, 0, 0]])
    nan = np.nan
    for function, expected in {
        functional.on_off_precision: [0, nan, 0, 1],
        functional.on_off_recall: [0, nan, nan, 1],
        functional.on_off_f1_score: [0, nan, 0, 1],
        functional.on_off_matthews_corrcoef: [0, nan, 0, 1],
        functional.on_off_balanced_accuracy: [0.5, 1, 0.5, 1],
    }.items():
        assert_close(function(preds, target, 5, reduction="none"), expected)
        assert_close(function(preds, target, [5] * 4), np.nanmean(expected), 1e-7)
    assert_close(
        functional.signal_aggregate_error(preds, target, reduction="none"), [1, nan, nan, 0]
    )
    assert functional.fraction_of_energy_assigned(preds * 0, target).isnan()


def test_squared_nde_equals_the_square_of_nde(rng):
    batch = create_random_batch(rng)
    actual = functional.normalized_disaggregation_error(**batch, squared=True, reduction="none")
    assert_close(actual, compute_expected("nde", batch) ** 2)


def test_status_inputs_replace_thresholded_power_and_are_validated(backend, rng):
    batch = create_random_batch(rng)
    status = {"pred_status": rng.random((120, 3)), "target_status": rng.random((120, 3)) < 0.3}
    result = update_metric(build_metric(tp.NILMMetrics, backend=backend), batch | status).compute()
    status_as_power = {
        "preds": (status["pred_status"] >= 0.5) * 9,
        "target": status["target_status"] * 9,
    }
    assert_close(result["f1"], compute_expected("f1", status_as_power).mean())
    assert_close(result["mae"], compute_expected("mae", batch).mean())
    assert_close(
        result["mae_on"], compute_expected("mae", batch | {"mask": status["target_status"]}).mean()
    )

    status["pred_status"][0, 0] = np.nan
    assert (
        update_metric(build_metric(tp.NILMMetrics, backend=backend), batch | status)
        .compute()["f1"]
        .isnan()
    )
    status["pred_status"][0, 0] = -3
    with pytest.warns(UserWarning, match="`pred_status` had values outside"):
        assert (
            update_metric(build_metric(tp.NILMMetrics, backend=backend), batch | status)
            .compute()["f1"]
            .isnan()
        )
