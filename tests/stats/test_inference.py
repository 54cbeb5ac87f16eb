"""Intervals and p-values keep their nominal error rates, and invalid comparisons are rejected."""

import numpy as np
import pytest
import torch
from scipy import stats

import torchmetrics_pad as tp
from tests.utils import simulation
from tests.utils.helpers import assert_close
from torchmetrics_pad import formula as f


def create_run(preds, target, score="bias", **inputs):
    metric = tp.Bootstrap(tp.Suite({"score": score}))
    metric.update(preds, target, **inputs)
    return metric


def get_report_text(source):
    return " ".join(source.report().split())


# The quick simulations allow about two standard errors more than the slow ones.


def test_intervals_from_few_unequal_and_skewed_groups_have_nominal_coverage():
    rates = simulation.measure_coverage(7, "unequal, skewed", 400)
    assert rates["coverage"].between(0.9, 0.999).all()
    assert rates["nan"].max() < 0.02


@pytest.mark.parametrize("baseline_seed_count", [3, 1])
def test_variance_between_seeds_does_not_inflate_false_positives(baseline_seed_count):
    rates = simulation.measure_error_rates(3, 0.06, 300, baseline_seed_count)
    assert rates["false_positives"] <= 0.09
    assert rates["coverage"] >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("design", simulation.DESIGNS)
@pytest.mark.parametrize("group_count", simulation.GROUP_COUNTS)
def test_coverage_is_at_least_92_percent(group_count, design):
    rates = simulation.measure_coverage(group_count, design, 2000)
    assert rates["coverage"].min() >= 0.92
    assert rates["nan"].max() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("seed_spread", simulation.SEED_SPREADS)
@pytest.mark.parametrize("seed_count", simulation.SEED_COUNTS)
def test_false_positive_rate_is_at_most_7_percent(seed_count, seed_spread):
    rates = simulation.measure_error_rates(seed_count, seed_spread, 1000)
    assert rates["false_positives"] <= 0.07
    assert seed_spread > 0 or rates["power"] >= 0.45
    assert rates["coverage"] >= 0.92


@pytest.mark.parametrize("group_count", [2, 3, 4])
def test_too_few_groups_give_nan_bounds_and_the_reason(group_count, rng):
    group, target = np.arange(group_count).repeat(20), np.zeros(20 * group_count)
    a, b = (create_run(rng.normal(size=len(group)), target, group=group) for _ in range(2))
    results = tp.Results({"a": a, "b": b}, baseline="b")
    for result in (a.compute(), tp.compare(a, b)):
        assert [bool(value.isnan()) for value in result.values()] == [False, True, True]
    assert results.to_frame()["p"].isna().all()
    for source in (a, results):
        assert f"(whole groups), but the data have {group_count}" in get_report_text(source)


def test_score_that_depends_on_one_group_has_no_interval():
    target = np.r_[np.zeros(40), 7.0, 8.0]
    metric = create_run(target + 0.1, target, "r2", group=np.arange(42) // 2)
    assert metric.compute()["score_low"].isnan()
    assert "undefined without one of them" in get_report_text(metric)


def test_few_equal_groups_do_not_give_a_zero_width_interval():
    metric = create_run(np.ones(8), np.zeros(8), group=np.arange(8))
    assert metric.compute()["score_low"].isnan()
    assert "(whole groups) agree" in get_report_text(metric)


def test_interval_of_few_groups_contains_the_t_interval_within_the_score_range():
    errors = np.array([0.1, 0.2, 0.4, 0.3, 3.0])
    result = create_run(errors, errors * 0, "mae", group=np.arange(5)).compute()
    assert result["score_low"] == 0
    assert result["score_high"] >= stats.ttest_1samp(errors, 0).confidence_interval().high


@pytest.mark.parametrize("run_count", [2, 3, 5])
def test_runs_without_row_variance_give_welchs_test(run_count, rng):
    biases, target = rng.normal([[1], [0]], [[1], [2]], (2, run_count)), np.zeros(500)
    runs = {
        name: [create_run(target + bias, target) for bias in row]
        for name, row in zip("ab", biases, strict=True)
    }
    row = tp.Results(runs, baseline="b").to_frame().iloc[0]
    expected = stats.ttest_ind(*biases, equal_var=False)
    assert_close(row["p"], expected.pvalue, 1e-6)
    assert_close(
        [row["difference_low"], row["difference_high"]], expected.confidence_interval(), 1e-6
    )
    one_sample = stats.ttest_1samp(biases[0], 0).confidence_interval()
    assert_close([row["low"], row["high"]], one_sample, 1e-6)


def test_report_states_whether_it_compares_models_or_methods(rng):
    runs = [create_run(rng.normal(size=50), np.zeros(50)) for _ in range(4)]
    assert "these trained models only" in get_report_text(tp.Results({"a": runs[0], "b": runs[1]}))
    text = get_report_text(tp.Results({"a": runs[:2], "b": runs[2:]}))
    assert "variance between runs" in text
    assert "trained models only" not in text


def create_tolerance_score(tolerance):
    return f.score("Within")(lambda x: f.mean(abs(x.error) < tolerance))


@pytest.mark.parametrize(
    "scores",
    [(create_tolerance_score(2.0), create_tolerance_score(0.5)), ("mae", "mse")],
    ids=["custom", "built-in"],
)
def test_different_formulas_under_one_key_are_rejected(scores):
    a, b = (create_run(np.linspace(0, 3, 20), np.zeros(20), score) for score in scores)
    with pytest.raises(ValueError, match="`formula`"):
        tp.Results({"a": a, "b": b})
    with pytest.raises(ValueError, match="`formula`"):
        tp.compare(a, b)


def test_formula_with_per_output_constants_matches_a_model_for_each_output():
    preds, target = np.linspace(0, 3, 40).reshape(20, 2), np.zeros((20, 2))
    joint = tp.Suite({"within": create_tolerance_score([1.0, 2.0])}, names=["x", "y"])
    joint.update(preds, target)
    separate = {}
    for index, name in enumerate("xy"):
        separate[name] = tp.Suite({"within": create_tolerance_score(index + 1.0)})
        separate[name].update(preds[:, index], target[:, index])
    values = tp.Results({"joint": joint, "separate": separate}).to_frame()["value"].tolist()
    assert_close(values[:3], values[3:])


@pytest.mark.parametrize("row_count", [500, 100_000])
@pytest.mark.parametrize("offset", [0, 101_325, 1e9])
def test_different_targets_are_rejected_at_any_offset(offset, row_count, rng):
    a, b = (
        create_run(target + 0.1, target)
        for target in offset + 0.1 * rng.normal(size=(2, row_count))
    )
    with pytest.raises(ValueError, match="same rows"):
        tp.Results({"a": a, "b": b}, baseline="b")
    with pytest.raises(ValueError, match="same rows"):
        tp.compare(a, b)


@pytest.mark.parametrize(("offset", "std"), [(0, 1), (101_325, 0.1), (0.1, 0)])
def test_targets_rounded_to_float32_are_the_same_targets(offset, std, rng):
    target = offset + std * rng.normal(size=5000)
    a, b = (create_run(target + 1, target.astype(dtype)) for dtype in (np.float32, np.float64))
    assert_close(tp.compare(a, b)["score"], 0, 1e-3)


class LogError(tp.MeanAbsoluteError):
    def update(self, preds, target):
        super().update(preds.log1p(), target.log1p())


class PercentError(tp.MeanAbsoluteError):
    def compute(self):
        return super().compute() * 100


@pytest.mark.parametrize("create_wrapper", [tp.Bootstrap, lambda metric: tp.Grouped(metric, 2)])
@pytest.mark.parametrize(("cls", "method"), [(LogError, "update"), (PercentError, "compute")])
def test_wrappers_reject_overridden_methods(cls, method, create_wrapper):
    with pytest.raises(TypeError, match=f"{cls.__name__} overrides `{method}`"):
        create_wrapper(cls())


def test_results_honor_an_overridden_update_and_reject_an_overridden_compute():
    metric = LogError()
    metric.update(torch.ones(3), torch.zeros(3))
    assert_close(tp.Results({"a": metric}).to_frame()["value"][0], np.log(2), 1e-6)
    with pytest.raises(TypeError, match="overrides `compute`"):
        tp.Results({"a": PercentError()})


def test_group_total_is_not_compared_with_the_pooled_total():
    metric = tp.Grouped(tp.Suite(["mae", "energy_error_wh"], sample_period=30), 2)
    metric.update([3.0, 1.0], [0.0, 0.0], group=[0, 1])
    difference = metric.summary()["groups"]["each"]["0"]["difference"]["overall"]
    assert difference == {"mae": 1, "energy_error_wh": None}


WRAPPERS = {
    "rows": tp.Bootstrap,
    "groups": lambda metric: tp.Bootstrap(metric, num_groups=6),
    "group scores": lambda metric: tp.Bootstrap(tp.Grouped(metric, 6)),
    "rows of groups": lambda metric: tp.Grouped(tp.Bootstrap(metric), 6),
}


@pytest.mark.parametrize("unit", WRAPPERS)
def test_forward_gives_the_batch_value_and_reads_nothing_from_the_device(unit, rng):
    batch = dict(zip(("preds", "target"), torch.tensor(rng.normal(size=(2, 60, 3))), strict=True))
    batch |= {} if unit == "rows" else {"group": torch.arange(60) % 6}
    metric, on_meta = (WRAPPERS[unit](tp.R2Score(3)) for _ in range(2))
    result = metric(**batch)
    assert_close(result, metric.compute() | {"low": np.nan, "high": np.nan})
    meta_result = on_meta(**{name: value.to("meta") for name, value in batch.items()})
    assert [value.is_meta for value in meta_result.values()] == [True] * 3
