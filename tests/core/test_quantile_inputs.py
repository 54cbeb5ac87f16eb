"""The accepted layouts of predicted quantiles, and the interval score's penalties."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, update_metric

LEVELS = [0.1, 0.5, 0.9]


@pytest.mark.parametrize(
    "labels",
    [
        [0.5, 0.1, 0.9],
        np.float32([0.5, 0.1, 0.9]),
        ["0.5", "0.1", "0.9"],
        ["q0.5", "q0.1", "q0.9"],
        ["p50", "p10", "p90"],
        ["50%", "10%", "90%"],
        [50, 10, 90],
    ],
)
def test_columns_are_matched_to_levels(labels):
    preds, target = pd.DataFrame([[10.0, 7.0, 13.0]], columns=labels), pd.Series([10.0])
    suite = tp.QuantileMetrics(quantiles=LEVELS)
    assert_close(suite(preds.assign(mean=0.0), target)["pinball"], 0.2)
    assert_close(suite(preds.iloc[0], target)["pinball"], 0.2)
    assert_close(tp.Bootstrap(suite)(preds, target)["pinball"], 0.2)
    assert_close(tp.functional.pinball_loss(preds, target, LEVELS), 0.2)


@pytest.mark.parametrize("names", [None, ["a", "b"]])
@pytest.mark.parametrize("level_order", [[0, 1], [1, 0]])
def test_two_column_levels_are_outputs_and_quantiles(level_order, names, rng):
    preds, target = rng.normal(size=(9, 2, 3)), rng.normal(size=(9, 2))
    columns = pd.MultiIndex.from_product([["a", "b"], LEVELS])
    frame = pd.DataFrame(preds.reshape(9, 6), columns=columns).iloc[:, [0, 5, 4, 1, 3, 2]]
    suite = tp.QuantileMetrics(quantiles=LEVELS, names=names)
    target_frame = pd.DataFrame(target, columns=["a", "b"])[["b", "a"]]
    actual = suite(frame.reorder_levels(level_order, axis=1), target_frame)
    assert_close(actual, suite(preds, target))


@pytest.mark.parametrize("labels", [["yhat", "lower", "upper"], [0.05, 0.5, 0.95], [0.1, 0.1, 0.9]])
def test_labels_that_name_no_level_are_rejected(labels):
    preds, suite = (
        pd.DataFrame([[7.0, 10, 13]], columns=labels),
        tp.QuantileMetrics(quantiles=LEVELS),
    )
    with pytest.raises(ValueError, match=r"`preds` is labeled.*to_numpy"):
        suite.update(preds, [10.0])
    assert_close(suite(pd.DataFrame(preds.to_numpy()), [10.0])["pinball"], 0.2)


def test_permuted_index_is_rejected():
    preds = pd.DataFrame(np.ones((2, 3)), columns=LEVELS)
    with pytest.raises(ValueError, match="another order"):
        tp.QuantileMetrics(quantiles=LEVELS).update(preds, pd.Series([1.0, 2.0])[::-1])


@pytest.mark.parametrize("linspace", [np.linspace, torch.linspace])
def test_the_median_is_found_among_rounded_levels(linspace):
    suite = tp.QuantileMetrics(quantiles=linspace(0.05, 0.95, 19), scores=["mae"])
    assert suite(np.tile(np.arange(19.0), (4, 1)), np.zeros(4))["mae"] == 9


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 2), (2, 3, 1), (1, 1)])
@pytest.mark.parametrize("has_axis", [False, True])
def test_a_single_level_needs_no_axis(shape, has_axis):
    target = torch.full(shape, 3.0)
    batch = {"preds": torch.ones(*shape, *[1] * has_axis), "target": target}
    metric = tp.PinballLoss(quantiles=[0.9])
    assert_close(tp.functional.pinball_loss(**batch, quantiles=[0.9]), 1.8, 1e-6)
    assert_close(update_metric(tp.Bootstrap(metric), batch).compute()["value"], 1.8)
    assert_close(update_metric(metric, batch, batch).compute(), 1.8)


def test_interval_score_penalizes_each_side_by_its_level():
    suite = tp.QuantileMetrics(quantiles=[0.5, 0.9])
    assert_close(suite([[1.0, 2.0]], [3.0])["interval_score"], 1 + 1 / 0.1)
    assert_close(suite([[1.0, 2.0]], [0.0])["interval_score"], 1 + 1 / 0.5)


@pytest.mark.parametrize("levels", [[0.5, 0.9], [0.05, 0.6], [0.1, 0.9]])
def test_the_true_quantiles_minimize_the_interval_score(levels):
    target = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    suite = tp.QuantileMetrics(quantiles=levels)
    true_score, *other_scores = (
        suite(np.tile(stats.norm.ppf(levels) + shift, (2000, 1)), target)["interval_score"]
        for shift in ([0, 0], [0.1, 0], [-0.1, 0], [0, 0.1], [0, -0.1])
    )
    assert true_score < min(other_scores)
