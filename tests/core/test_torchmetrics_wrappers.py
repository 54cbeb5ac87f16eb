"""The collection, wrappers and arithmetic of TorchMetrics work with this package's metrics."""

import numpy as np
import pytest
import torch
import torchmetrics
from torchmetrics import MetricCollection
from torchmetrics.wrappers import (
    BootStrapper,
    ClasswiseWrapper,
    MetricTracker,
    MinMaxMetric,
    Running,
)

import torchmetrics_pad as tp
from tests.utils.helpers import (
    assert_close,
    compute_reference,
    create_random_batch,
    select_rows,
    to_tensors,
    update_metric,
)
from tests.utils.references import compute_expected


@pytest.fixture
def batch(rng):
    return to_tensors(create_random_batch(rng))


def split_into_thirds(batch):
    return [select_rows(batch, slice(start, start + 40)) for start in (0, 40, 80)]


def test_members_with_different_thresholds_do_not_share_an_equal_state():
    collection = MetricCollection({"low": tp.OnOffF1Score(10), "high": tp.OnOffF1Score(100)})
    collection.update(torch.zeros(4), torch.zeros(4))
    collection.update(torch.tensor([50.0]), torch.tensor([500.0]))
    assert collection.compute() == {"low": 1, "high": 0}


def test_members_that_share_a_state_count_each_row_once(batch):
    collection = MetricCollection(
        {"mean": tp.R2Score(3), "per_output": tp.R2Score(3, reduction="none")}
    )
    for _ in range(2):
        first, second, third = split_into_thirds(batch)
        collection.update(**first)
        collection(**second)
        collection.update(**third)
        assert len(collection.compute_groups) == 1
        per_output = compute_expected("r2", batch)
        assert_close(collection.compute(), {"per_output": per_output, "mean": per_output.mean()})
        collection.reset()


def test_collection_passes_each_member_its_accepted_inputs(rng):
    batch = create_random_batch(rng, extra_inputs=("confidence", "std")) | {
        "mask": rng.random(120) < 0.7
    }
    members = {
        "brier": tp.BrierScore(3, tolerance=0.8),
        "grouped": tp.Grouped(tp.GaussianCRPS(3), 1),
        "suite": tp.PADMetrics(),
    }
    result = update_metric(
        MetricCollection(members), batch | {"group": np.zeros(120, int)}
    ).compute()
    assert_close(result["brier"], compute_reference(tp.BrierScore, batch))
    assert_close(result["grouped"], compute_reference(tp.GaussianCRPS, batch))
    assert_close(result["ccc"], compute_reference(tp.ConcordanceCorrCoef, batch))


@pytest.mark.parametrize("output_count", [1, 3])
def test_classwise_wrapper_matches_the_reference_after_a_cast(output_count, rng):
    batch, labels = create_random_batch(rng, output_count=output_count), list("abc"[:output_count])
    wrapper = update_metric(
        ClasswiseWrapper(tp.R2Score(output_count, reduction="none"), labels), batch
    )
    expected = {
        f"r2score_{label}": value
        for label, value in zip(labels, compute_expected("r2", batch), strict=True)
    }
    assert_close(wrapper.to(torch.bfloat16).compute(), expected)


@pytest.mark.parametrize(("cls", "select_best"), [(tp.R2Score, max), (tp.MeanAbsoluteError, min)])
def test_tracker_follows_higher_is_better(cls, select_best, batch):
    tracker = MetricTracker(cls(3), maximize=None)
    for third in split_into_thirds(batch):
        tracker.increment()
        tracker.update(**third)
    assert_close(
        tracker.best_metric(),
        select_best(compute_reference(cls, third) for third in split_into_thirds(batch)),
    )


def test_bootstrapper_mean_is_near_the_reference(batch):
    result = update_metric(BootStrapper(tp.MeanAbsoluteError(3), 50), batch).compute()
    assert 0 < result["std"] < 0.05
    assert result["mean"] == pytest.approx(compute_reference(tp.MeanAbsoluteError, batch), abs=0.01)


def test_min_max_metric_tracks_the_extremes(batch):
    wrapper = MinMaxMetric(tp.R2Score(3))
    raw_values = [
        update_metric(wrapper, third).compute()["raw"] for third in split_into_thirds(batch)
    ]
    assert_close(
        wrapper.compute(),
        {
            "raw": compute_reference(tp.R2Score, batch),
            "max": max(raw_values),
            "min": min(raw_values),
        },
    )


@pytest.mark.parametrize("method", ["update", "forward"])
def test_running_wrapper_scores_the_last_batches(method, batch):
    wrapper = Running(tp.ConcordanceCorrCoef(3), window=2)
    for third in split_into_thirds(batch):
        getattr(wrapper, method)(**third)
    assert_close(
        wrapper.compute(),
        compute_reference(tp.ConcordanceCorrCoef, select_rows(batch, slice(40, None))),
    )


def test_metric_arithmetic_matches_the_reference(batch):
    combined = 1 - tp.R2Score(3) + 2 * tp.MeanAbsoluteError(3) - torchmetrics.MeanAbsoluteError()
    expected = (
        1 - compute_reference(tp.R2Score, batch) + compute_reference(tp.MeanAbsoluteError, batch)
    )
    assert_close(update_metric(combined, *split_into_thirds(batch)).compute(), expected, 1e-6)
    assert (-tp.MeanError())(torch.zeros(1), torch.ones(1)) == 1
    assert (+tp.MeanError())(torch.zeros(1), torch.ones(1)) == -1


@pytest.mark.parametrize("wrap", [lambda suite: suite, lambda suite: MetricCollection([suite])])
def test_only_this_packages_tracker_finds_the_best_value_of_a_suite(wrap, batch):
    trackers = [cls(wrap(tp.Suite(["mae"]))) for cls in (tp.MetricTracker, MetricTracker)]
    for tracker in trackers:
        for third in split_into_thirds(batch):
            tracker.increment()
            tracker.update(**third)
    best = min(compute_reference(tp.MeanAbsoluteError, third) for third in split_into_thirds(batch))
    assert_close(trackers[0].best_metric(), {"mae": best})
    with pytest.raises(TypeError, match=r"torchmetrics_pad\.MetricTracker"):
        trackers[1].best_metric()
