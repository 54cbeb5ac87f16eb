"""`Bootstrap` and `compare`."""

import numpy as np
import pytest
import torch
from scipy import stats

import torchmetrics_pad as tp
from tests.utils.helpers import (
    assert_close,
    build_metric,
    compute_reference,
    create_random_batch,
    get_extra_input_names,
    select_rows,
    split_batch,
    update_metric,
)
from tests.utils.references import SUITES
from torchmetrics_pad import formula as f


@pytest.mark.parametrize("cls", SUITES, ids=lambda cls: cls.__name__)
def test_suite_result_has_the_reference_values_and_bounds(cls, backend, rng):
    batch = create_random_batch(rng, extra_inputs=get_extra_input_names(cls), missing_fraction=0.05)
    result = update_metric(
        tp.Bootstrap(build_metric(cls, backend=backend)), *split_batch(batch, rng)
    ).compute()
    expected = compute_reference(cls, batch)
    assert set(result) == {key + suffix for key in expected for suffix in ("", "_low", "_high")}
    assert_close({key: result[key] for key in expected}, expected)
    assert all(result[f"{key}_low"] < result[f"{key}_high"] for key in expected)


def compute_once(metric, preds, target, **inputs):
    metric.update(preds, target, **inputs)
    return metric.compute()


def test_interval_depends_on_the_seed_and_not_on_batching_or_global_rng(rng):
    batch = create_random_batch(rng, 70_000)
    rng_states = torch.get_rng_state(), np.random.get_state()[1].copy()
    expected = update_metric(tp.Bootstrap(tp.R2Score(3)), batch).compute()
    assert_close(
        update_metric(tp.Bootstrap(tp.R2Score(3)), *split_batch(batch, rng)).compute(), expected
    )
    interrupted = tp.Bootstrap(tp.R2Score(3))
    interrupted(**select_rows(batch, slice(100)))
    resumed = tp.Bootstrap(tp.R2Score(3))
    resumed.load_state_dict(interrupted.state_dict())
    assert_close(update_metric(resumed, select_rows(batch, slice(100, None))).compute(), expected)
    assert (
        update_metric(tp.Bootstrap(tp.R2Score(3), seed=1), batch).compute()["low"]
        != expected["low"]
    )
    assert torch.equal(torch.get_rng_state(), rng_states[0])
    assert np.array_equal(np.random.get_state()[1], rng_states[1])


def assert_is_t_interval(result, samples, level=0.95):
    low, high = stats.ttest_1samp(samples, 0).confidence_interval(level)
    assert result["value"] == pytest.approx(samples.mean())
    assert result["high"] - result["low"] == pytest.approx(high - low, rel=0.1)


@pytest.mark.parametrize("order", [np.sort, lambda errors: errors])
@pytest.mark.parametrize("level", [0.8, 0.95])
def test_sorted_rows_do_not_narrow_the_interval(order, level, rng):
    errors = order(rng.normal(size=20_480))
    assert_is_t_interval(
        compute_once(tp.Bootstrap(tp.MeanError(), level=level), errors, errors * 0), errors, level
    )


@pytest.mark.parametrize("group_count", [40, 5000])
def test_interval_of_a_mean_over_groups_matches_the_t_interval(group_count, rng):
    group = rng.integers(group_count, size=group_count * 20)
    errors = rng.normal(size=group_count)[group] + rng.normal(size=len(group))
    result = compute_once(
        tp.Bootstrap(tp.Grouped(tp.MeanError(), group_count)), errors, errors * 0, group=group
    )
    assert_is_t_interval(result, np.bincount(group, errors) / np.bincount(group))


@pytest.mark.parametrize("batch_size", [1, 4])
def test_interval_of_many_merged_metrics_matches_the_t_interval(batch_size, rng):
    errors, merged = rng.normal(size=400), tp.Bootstrap(tp.MeanError())
    for preds in errors.reshape(-1, batch_size):
        merged.merge_state(
            update_metric(tp.Bootstrap(tp.MeanError()), {"preds": preds, "target": preds * 0})
        )
    assert_is_t_interval(merged.compute(), errors)


def test_interval_of_a_count_matches_the_binomial_interval():
    power = np.r_[np.full(100, 2500.0), np.zeros(9900)]
    result = compute_once(tp.Bootstrap(tp.NILMMetrics(["kettle"], sample_period=6)), power, power)
    bounds = [result["kettle/tn_low"].item(), result["kettle/tn_high"].item()]
    assert bounds == pytest.approx(stats.binom.interval(0.95, 10_000, 0.99), abs=3)


@pytest.mark.parametrize("cls", [tp.MeanAbsoluteError, tp.AngleError])
def test_compare_rejects_rows_in_another_order(cls, backend, rng):
    batch = create_random_batch(rng, 5000)
    metric = update_metric(tp.Bootstrap(cls(3, backend=backend)), batch)
    assert tp.compare(metric, update_metric(tp.Bootstrap(cls(3)), batch))["high"] == pytest.approx(
        0, abs=1e-9
    )
    with pytest.raises(ValueError, match="same order"):
        tp.compare(
            metric, update_metric(tp.Bootstrap(cls(3)), select_rows(batch, rng.permutation(5000)))
        )


def test_compare_is_paired(rng):
    target, noise, extra = rng.normal(size=(3, 3000))
    a, b = (tp.Bootstrap(tp.MeanAbsoluteError()) for _ in range(2))
    a.update(target + noise, target)
    b.update(target + noise + 0.2 * extra, target)
    assert_is_t_interval(tp.compare(a, b), abs(noise) - abs(noise + 0.2 * extra))
    assert a.compute()["high"] > b.compute()["low"]  # The unpaired intervals overlap.
    assert tp.compare(a, b)["high"] < 0

    b.update(target[:1], target[:1])
    with pytest.raises(ValueError, match="same rows"):
        tp.compare(a, b)
    with pytest.raises(ValueError, match="`seed`"):
        tp.compare(a, tp.Bootstrap(tp.MeanAbsoluteError(), seed=1))


def test_resamples_with_a_constant_target_do_not_widen_the_interval(rng):
    target = np.r_[np.full(400, 0.1), 20.0]
    result = compute_once(tp.Bootstrap(tp.R2Score()), target + rng.normal(0, 0.1, 401), target)
    assert 0.9 < result["low"] < result["high"] < 1


def test_single_row_or_nan_prediction_gives_nan_bounds():
    one_row = compute_once(tp.Bootstrap(tp.MeanAbsoluteError()), torch.ones(1), torch.zeros(1))
    assert_close(one_row, {"value": 1, "low": np.nan, "high": np.nan})
    preds = torch.ones(50).index_fill(0, torch.tensor(3), torch.nan)
    result = compute_once(tp.Bootstrap(tp.MeanAbsoluteError()), preds, torch.zeros(50))
    assert all(value.isnan() for value in result.values())


@pytest.mark.parametrize(
    "unit_ids", [np.arange(40), np.arange(40) * 1024 + 10**9, np.arange(40).astype(str)]
)
def test_whole_groups_are_resampled_for_any_ids(unit_ids, rng):
    group = np.arange(40).repeat(100)
    preds = rng.random(40)[group]
    hashed, indexed = (
        tp.Bootstrap(tp.MeanAbsoluteError(), num_groups=count) for count in (None, 40)
    )
    actual = compute_once(hashed, preds, 0 * preds, group=unit_ids[group])
    expected = compute_once(indexed, preds, 0 * preds, group=group)
    assert 0.8 < (actual["high"] - actual["low"]) / (expected["high"] - expected["low"]) < 1.25
    assert "resampling whole groups" in hashed.report()
    with pytest.raises(ValueError, match="group"):
        hashed.update(preds, preds)


@pytest.mark.parametrize(
    ("cls", "statistic"),
    [
        (tp.SpearmanCorrCoef, lambda preds, target: stats.spearmanr(preds, target).statistic),
        (tp.MedianAbsoluteError, lambda preds, target: np.median(abs(preds - target))),
    ],
)
def test_intervals_of_order_statistics_match_scipy(cls, statistic, rng):
    preds, target = (value[:, 0].round(2) for value in create_random_batch(rng, 600).values())
    result = compute_once(tp.Bootstrap(cls()), preds, target)
    options = {"paired": True, "method": "percentile", "n_resamples": 2000, "rng": rng}
    low, high = stats.bootstrap((preds, target), statistic, **options).confidence_interval
    assert_close(result["value"], statistic(preds, target))
    assert_close([result["low"], result["high"]], [low, high], 0.15 * (high - low))


@pytest.mark.parametrize("row_count", [30, 3000])
@pytest.mark.parametrize(
    ("formula", "has_interval"),
    [
        (lambda x: f.amax(abs(x.error)), False),
        (lambda x: f.amin(x.preds) / f.mean(x.target**2), False),
        (lambda x: f.amax(x.target) - f.amin(x.target), False),
        (lambda x: f.quantile(abs(x.error), 1), False),
        (lambda x: f.quantile(abs(x.error), 0.6), True),
        (lambda x: f.mean(abs(x.error)) / (f.amax(x.target) - f.amin(x.target)), True),
        (lambda x: f.defined_if(f.amax(x.preds) > 0, f.mean(x.error)), True),
    ],
)
def test_score_that_an_extreme_determines_has_nan_bounds(formula, has_interval, row_count, rng):
    @f.score("Score")
    def score(x):
        return formula(x)

    metric = tp.Bootstrap(score.metric())
    value, *bounds = compute_once(metric, *rng.normal(size=(2, row_count))).values()
    assert value.isfinite()
    assert [bool(bound.isfinite()) for bound in bounds] == [has_interval] * 2


def test_only_a_mean_over_groups_gives_max_error_an_interval(rng):
    preds, target, other = rng.normal(size=(3, 600))
    suite, group = tp.Suite(["max_error", "mae"]), np.arange(600) % 20
    a, b = (tp.Grouped(tp.Bootstrap(suite), 20) for _ in range(2))
    a.update(preds, target, group)
    b.update(other, target, group)
    for result in (a.compute(), a.per_group(), tp.compare(a, b), tp.compare(a, b, per_group=True)):
        assert result["max_error_low"].isnan().all()
        assert result["mae_low"].isfinite().all()
    assert "No interval" in a.report()
    result = compute_once(tp.Bootstrap(tp.Grouped(suite, 20)), preds, target, group=group)
    assert result["max_error_low"] < result["max_error"] < result["max_error_high"]


def test_report_explains_the_missing_interval_of_an_extreme():
    metric = tp.Bootstrap(tp.MaxError())
    metric.update(*torch.randn(2, 200))
    assert "an extreme value determines" in metric.report()
