"""`Grouped` and the per-period metrics."""

import re

import numpy as np
import pandas as pd
import pytest
import torch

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
from tests.utils.launch_counter import OperationRecorder
from tests.utils.references import NAMES, SUITES, compute_expected


@pytest.mark.parametrize("cls", SUITES, ids=lambda cls: cls.__name__)
@pytest.mark.slow_interpreted
def test_each_group_matches_the_reference(cls, any_backend, rng):
    batch = create_random_batch(
        rng, 240, extra_inputs=get_extra_input_names(cls), missing_fraction=0.05
    )
    batch |= {"weight": rng.integers(3, size=240), "group": rng.choice([0, 1, 3], 240)}
    metric = update_metric(
        tp.Grouped(build_metric(cls, backend=any_backend), 4), *split_batch(batch, rng)
    )
    expected = [
        compute_reference(cls, select_rows(batch, batch["group"] == group)) for group in (0, 1, 3)
    ]
    by_key = {key: [result[key] for result in expected] for key in expected[0]}
    assert_close(
        metric.per_group(), {key: np.insert(values, 2, np.nan) for key, values in by_key.items()}
    )
    assert_close(metric.compute(), {key: np.mean(values) for key, values in by_key.items()})


def test_groups_with_distant_means_are_accurate(backend, rng):
    batch, group = create_random_batch(rng, 300), rng.integers(3, size=300)
    batch = {name: value + np.array([0, 1e6, -5e5])[group, None] for name, value in batch.items()}
    batch["target"][group == 2, 0] = 230.1
    metric = tp.Grouped(tp.R2Score(3, reduction="none", backend=backend), 3)
    per_group = update_metric(metric, *split_batch(batch | {"group": group}, rng)).per_group()
    assert_close(per_group[1], compute_expected("r2", select_rows(batch, group == 1)))
    assert per_group[2, 0].isnan()
    assert_close(metric.compute(), per_group.nanmean(0))


def test_single_outlier_in_a_large_group_is_accurate(backend):
    target = np.zeros((1_000_000, 1))
    target[500_000] = 2300.7
    batch = {"preds": target / 2, "target": target, "group": np.zeros(len(target), int)}
    assert_close(
        tp.Grouped(tp.R2Score(backend=backend), 2)(**batch), compute_expected("r2", batch)[0]
    )


def test_nan_prediction_in_one_group_makes_the_mean_nan():
    metric = tp.Grouped(tp.R2Score(), 2)
    metric.update(
        torch.tensor([1, 2, torch.nan]), torch.tensor([1.0, 3, 5]), group=torch.tensor([0, 0, 1])
    )
    assert metric.per_group()[0] == 0.5
    assert metric.compute().isnan()


@pytest.mark.parametrize("index", [-1, 3, 2**62, -(2**63)])
def test_out_of_range_group_gives_nan_and_a_warning_unless_masked(index, backend):
    ones, group = torch.ones(3), torch.tensor([0, 1, index])
    metric = tp.Grouped(tp.R2Score(backend=backend), 3)
    metric.update(ones, ones, group=group)
    with pytest.warns(UserWarning, match="`group` had values outside"):
        assert metric.compute().isnan()
    masked = tp.Grouped(tp.MeanAbsoluteError(backend=backend), 3)
    assert masked(ones * 3, ones, group=group, mask=torch.tensor([True, True, False])) == 2


def test_mean_over_100_000_groups_matches_pandas(rng):
    batch = create_random_batch(rng, 300_000) | {"group": rng.integers(100_000, size=300_000)}
    metric = update_metric(tp.Grouped(tp.RegressionMetrics(3), 100_000), *split_batch(batch, rng))
    errors = pd.DataFrame(abs(batch["preds"] - batch["target"]))
    assert_close(metric.compute()["mae"], errors.groupby(batch["group"]).mean().to_numpy().mean())


def test_torch_backend_update_creates_no_state_sized_tensor():
    metric = tp.Grouped(tp.PADMetrics(), 100_000).to("meta")
    rows = torch.empty(8, 3, device="meta")
    with OperationRecorder() as recorder:
        metric.update(rows, rows, group=torch.empty(8, dtype=torch.long, device="meta"))
    large_operations = {name for name, size in recorder.operations if size > 10_000}
    assert large_operations == {"index_copy_"}  # It writes only the indexed partitions.


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="limit of 1 GiB"):
        tp.Grouped(tp.RegressionMetrics(3), 10**9)
    with pytest.raises(TypeError, match="ungrouped `Bootstrap`"):
        tp.Grouped(tp.Grouped(tp.R2Score(), 2), 2)
    metric, ones = tp.Grouped(tp.R2Score(), 2), torch.ones(3)
    with pytest.raises(TypeError, match="takes `preds`, `target`, `group`"):
        metric.update(ones, ones)
    with pytest.raises(TypeError, match="`group` must hold integers"):
        metric.update(ones, ones, group=ones)


def test_period_scores_do_not_depend_on_row_order_or_batch_boundaries(rng):
    batch = create_random_batch(rng, 500, missing_fraction=0.1) | {"group": np.arange(500) // 50}
    errors = pd.DataFrame(batch["preds"] - batch["target"]).groupby(batch["group"])
    batches = split_batch(select_rows(batch, rng.permutation(500)), rng)
    watts = update_metric(
        tp.SignalAggregateErrorPerPeriod(3, num_periods=20, reduction="none"), *batches
    )
    assert_close(watts.compute(), np.array(errors.mean().abs().mean()))
    energy = update_metric(tp.EnergyErrorPerPeriod(3, num_periods=20, sample_period=1800), *batches)
    assert_close(energy.compute(), errors.sum().abs().to_numpy().mean() / 2)


def test_short_period_is_excluded_from_the_mean_by_default():
    preds = torch.cat([torch.full((100,), 10.0), torch.tensor([2000.0])])
    batch = {"preds": preds, "target": 0 * preds, "group": torch.arange(101) // 100}
    metric = tp.SignalAggregateErrorPerPeriod(num_periods=2)
    assert metric(**batch) == 10
    assert "half" in metric.report()
    assert tp.SignalAggregateErrorPerPeriod(num_periods=2, min_rows=1)(**batch) == 1005


def test_single_row_group_is_excluded_from_the_mean_concordance():
    metric = tp.Grouped(tp.ConcordanceCorrCoef(), 2)
    assert metric([1.0, 2, 3, 5], [1.0, 2, 3, 4], group=[0, 0, 0, 1]) == 1


def test_equal_rows_accumulate_no_rounding_error():
    metric, rows = (
        tp.Grouped(tp.MeanAbsoluteError(), 2),
        torch.full((1_000_000,), 0.1, dtype=torch.float64),
    )
    for _ in range(100):
        metric.update(rows, 0 * rows, group=torch.arange(len(rows)) % 2)
    assert_close(metric.compute() * 10, 1, 1e-11)


@pytest.fixture
def genres(rng):
    sizes = {"news": 50, "blog": 40, "poem": 3}
    batch = create_random_batch(rng, 93) | {"group": np.repeat(list(sizes), list(sizes.values()))}
    batch["preds"][50:90] += 1
    return batch


def compute_by_genre(key, batch):
    pairs = {name: batch[name] for name in ("preds", "target")}
    groups = (select_rows(pairs, batch["group"] == name) for name in ("news", "blog", "poem"))
    return np.array([compute_expected(key, rows) for rows in groups])


@pytest.mark.parametrize(
    "convert", [np.asarray, list, pd.Series, lambda labels: pd.Series(labels, dtype="category")]
)
def test_string_labels_select_their_groups(convert, genres):
    metric = tp.Grouped(
        tp.MeanAbsoluteError(reduction="none"), ["news", "blog", "poem"], min_rows=4
    )
    metric.update(**genres | {"group": convert(genres["group"])})
    assert_close(metric.compute(), compute_by_genre("mae", genres)[:2].mean(0))
    assert_close(metric.per_group(), compute_by_genre("mae", genres))
    with pytest.raises(ValueError, match="'play'"):
        metric.update(np.ones((1, 3)), np.ones((1, 3)), group=["play"])


def test_report_and_frame_show_each_group(genres):
    suite = tp.RegressionMetrics(names=NAMES, scores=["mae", "r2"])
    metric = update_metric(tp.Grouped(suite, ["news", "blog", "poem"], min_rows=4), genres)
    report, frame = metric.report(), metric.to_frame().set_index(["group", "output", "score"])
    assert_close(frame.loc[("blog", "b", "r2"), "value"], compute_by_genre("r2", genres)[1, 1])
    pooled = compute_expected("mae", {name: genres[name] for name in ("preds", "target")}).mean()
    assert f"{compute_by_genre('mae', genres)[1].mean() - pooled:+.4f}" in report
    assert re.search(r"blog +40", report)
    assert re.search(r"MAE +blog", report)  # The report names the worst group.


def test_between_scores_the_group_means(rng):
    batch = create_random_batch(rng, 200, missing_fraction=0.1) | {
        "group": rng.integers(9, size=200)
    }
    metric = update_metric(tp.Grouped(tp.PearsonCorrCoef(reduction="none"), 12), batch)
    batch["preds"][np.isnan(batch["target"])] = np.nan
    means = {
        name: pd.DataFrame(batch[name]).groupby(batch["group"]).mean()
        for name in ("preds", "target")
    }
    assert_close(metric.between(), compute_expected("pearson", means))


def test_between_omits_totals():
    batch = {"preds": [900.0] * 4, "target": [1000.0] * 4, "group": [0, 0, 1, 1]}
    result = update_metric(
        tp.Grouped(tp.NILMMetrics(["kettle"], sample_period=30), 2), batch
    ).between()
    assert result["kettle/mae"] == 100
    assert "kettle/energy_true_wh" not in result
    with pytest.raises(ValueError, match="cannot give a total"):
        update_metric(tp.EnergyErrorPerPeriod(num_periods=2, sample_period=30), batch).between()


@pytest.mark.parametrize("key", ["spearman", "median_ae"])
def test_order_statistics_of_each_group_match_the_reference(key, genres):
    metric = tp.Grouped(tp.Suite([key], reduction="none"), ["news", "blog", "poem"])
    assert_close(
        update_metric(
            metric, select_rows(genres, slice(70)), select_rows(genres, slice(70, None))
        ).per_group()[key],
        compute_by_genre(key, genres),
    )


def test_group_interval_matches_that_of_a_separate_bootstrap(rng):
    batch = create_random_batch(rng, 4000) | {"group": rng.integers(2, size=4000)}
    batch["preds"] += 3 * rng.normal(size=(4000, 3)) * batch["group"][:, None]
    per_group = update_metric(
        tp.Grouped(tp.Bootstrap(tp.MeanAbsoluteError()), 2), batch
    ).per_group()
    for group in (0, 1):
        rows = select_rows(batch, batch["group"] == group)
        separate = update_metric(
            tp.Bootstrap(tp.MeanAbsoluteError()), {name: rows[name] for name in ("preds", "target")}
        ).compute()
        assert_close(per_group["value"][group], separate["value"])
        width_ratio = (per_group["high"] - per_group["low"])[group] / (
            separate["high"] - separate["low"]
        )
        assert 0.8 < width_ratio < 1.25


def test_dates_match_iso_string_labels():
    days = pd.Series(pd.to_datetime(["2024-01-02", "2024-01-01", "2024-01-02"])).dt.date
    metric = tp.Grouped(tp.MeanError(), ["2024-01-01", "2024-01-02"])
    assert update_metric(
        metric, {"preds": [1, 2, 5], "target": [0] * 3, "group": days}
    ).per_group().tolist() == [2, 3]
