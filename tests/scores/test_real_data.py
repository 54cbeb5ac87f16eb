"""Scores and bootstrap intervals on EmoBank and UK-DALE, compared with independent references."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, split_batch, update_metric

APPLIANCES = ["kettle", "dishwasher", "washing_machine", "microwave"]


@pytest.fixture(scope="module")
def emobank(data_directory):
    frame = pd.read_csv(data_directory / "emobank_writer_vs_reader.csv.gz")
    prefixes = {"preds": "pred", "target": "target", "std": "pred_std"}
    return {
        name: frame[[f"{prefix}_{dimension}" for dimension in "VAD"]].to_numpy()
        for name, prefix in prefixes.items()
    }


@pytest.fixture(scope="module")
def ukdale(data_directory):
    frame = pd.read_csv(data_directory / "ukdale_house2_2013-09_30s.csv.gz")
    preds = (
        0.9 * frame[APPLIANCES].shift().fillna(0) + 0.005 * frame[["mains"]].fillna(0).to_numpy()
    )
    return {"preds": preds.to_numpy(), "target": frame[APPLIANCES].to_numpy()}


def assert_matches_reference(metric, batch, data_directory, reference_key, rng):
    expected = json.loads((data_directory / "reference.json").read_text())[reference_key]
    result = update_metric(metric, *split_batch(batch, rng)).compute()
    assert_close({key: result[key] for key in expected}, expected)


def test_pad_scores_on_emobank_match_the_reference(emobank, backend, data_directory, rng):
    batch = {name: emobank[name] for name in ("preds", "target")}
    assert_matches_reference(
        tp.PADMetrics(neutral=3, backend=backend), batch, data_directory, "emobank_pad", rng
    )


def test_uncertainty_scores_on_emobank_match_the_reference(emobank, backend, data_directory, rng):
    metric = tp.PADMetrics(neutral=3, uncertainty=True, backend=backend)
    assert_matches_reference(
        metric, emobank | {"mask": emobank["std"] > 0}, data_directory, "emobank_uncertainty", rng
    )


def test_nilm_scores_on_ukdale_match_the_reference(ukdale, backend, data_directory, rng):
    metric = tp.NILMMetrics(APPLIANCES, sample_period=30, backend=backend)
    assert_matches_reference(metric, ukdale, data_directory, "ukdale_nilm", rng)
    summary = metric.summary()
    assert summary["always_zero"]["kettle"]["accuracy"] == pytest.approx(0.992, abs=5e-4)
    assert summary["rows"]["outputs"]["kettle"] == {"used": 74_755, "skipped": 11_645}


def test_calibration_scores_on_ukdale_match_the_reference(backend, data_directory, rng):
    frame = pd.read_csv(data_directory / "ukdale_house2_2013-09_1min_onprob.csv.gz")
    on_probability = frame["dishwasher_prob_bigru"].to_numpy()
    batch = {
        "preds": on_probability >= 0.5,
        "target": frame["dishwasher_status"].to_numpy(),
        "confidence": np.maximum(on_probability, 1 - on_probability),
        "mask": frame["gap"].to_numpy() == 0,
    }
    assert_matches_reference(
        tp.CalibrationMetrics(tolerance=0.5, backend=backend),
        batch,
        data_directory,
        "ukdale_calibration",
        rng,
    )


def assert_agrees_with_scipy(result, statistic, unit_count):
    expected = stats.bootstrap(
        (np.arange(unit_count),), statistic, n_resamples=2000, method="percentile", rng=0
    )
    low, high = expected.confidence_interval
    assert abs(result["low"] - low) < 0.1 * (high - low)
    assert abs(result["high"] - high) < 0.1 * (high - low)


def compute_ccc(p, t):
    covariance = ((p - p.mean(0)) * (t - t.mean(0))).mean(0)
    return (2 * covariance / (p.var(0) + t.var(0) + (p - t).mean(0) ** 2)).mean()


@pytest.mark.parametrize(
    ("cls", "statistic"),
    [
        (tp.MeanAbsoluteError, lambda p, t: abs(p - t).mean()),
        (tp.RobustR2Score, lambda p, t: 1 - ((p - t) ** 2).mean() / t.var(0).mean()),
        (tp.ConcordanceCorrCoef, compute_ccc),
    ],
)
def test_bootstrap_interval_over_rows_agrees_with_scipy(cls, statistic, emobank):
    preds, target = emobank["preds"], emobank["target"]
    metric = tp.Bootstrap(cls(3))
    metric.update(preds, target)
    result = metric.compute()
    assert_agrees_with_scipy(result, lambda rows: statistic(preds[rows], target[rows]), len(preds))


def test_bootstrap_interval_over_days_contains_the_scipy_interval(ukdale):
    preds, target = (ukdale[name][:, 0].reshape(30, -1) for name in ("preds", "target"))
    true_positives = ((preds >= 2000) & (target >= 2000)).sum(1)
    errors = (((preds >= 2000) != (target >= 2000)) & ~np.isnan(target)).sum(1)
    days = np.flatnonzero(~np.isnan(target).all(1))
    metric = tp.Bootstrap(tp.OnOffF1Score(["kettle"]), num_groups=30)
    metric.update(preds.ravel(), target.ravel(), group=np.arange(30).repeat(preds.shape[1]))

    def compute_f1(indices):
        return 1 / (1 + errors[days[indices]].sum() / (2 * true_positives[days[indices]].sum()))

    # With 30 days, percentiles alone are too narrow, so the interval must contain SciPy's.
    options = {"n_resamples": 2000, "method": "percentile", "rng": 0}
    low, high = stats.bootstrap((np.arange(len(days)),), compute_f1, **options).confidence_interval
    result, width = metric.compute(), high - low
    assert low - 0.6 * width < result["low"] < low + 0.05 * width
    assert high - 0.05 * width < result["high"] < high + 0.6 * width
