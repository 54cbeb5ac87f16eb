"""Quantiles and rank correlations, with weights and on any device."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import median_absolute_error
from torchmetrics import MetricCollection

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, compute_reference, create_random_batch, update_metric
from torchmetrics_pad import formula as f
from torchmetrics_pad.core import sample_buffer
from torchmetrics_pad.stats.order_statistics import compute_order_statistics

LEVELS = [0, 0.1, 0.25, 0.5, 0.9, 1]


def compute_quantile(errors, weight=None, level=0.5):
    return tp.functional.median_absolute_error(
        errors, np.zeros(len(errors)), weight=weight, quantile=level
    )


@pytest.mark.parametrize("weight", [[45.0, 55.0], [4.5, 5.5], [0.45, 0.55]])
def test_weighted_median_selects_the_heavier_value(weight):
    assert tp.MedianAbsoluteError()([1.0, 100.0], [0.0, 0.0], weight=weight) == 100


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [1e-20, 0.1, 1 / 3, 1, 7e11])
def test_weighted_quantile_equals_the_references_at_any_scale(scale, dtype, rng):
    for _ in range(20):
        errors = rng.integers(0, 12, rng.integers(3, 12)).astype(float)
        weight = np.concatenate([[1, 2], rng.integers(0, 4, len(errors) - 2)])
        scaled_weight = (weight * scale).astype(dtype)
        expected = median_absolute_error(errors, 0 * errors, sample_weight=weight)
        assert_close(compute_quantile(errors, scaled_weight), expected)
        for level in LEVELS:
            expected = np.quantile(errors.repeat(weight), level, method="averaged_inverted_cdf")
            assert_close(compute_quantile(errors, scaled_weight, level), expected)


@pytest.mark.parametrize("weight", [1e-9, 0.1, 1, 3])
def test_equal_weights_give_the_unweighted_quantile(weight, rng):
    for level in LEVELS:
        errors = rng.random(rng.integers(1, 30))
        actual = compute_quantile(errors, np.full(len(errors), weight), level)
        assert_close(actual, np.quantile(errors, level))


def test_weighted_spearman_does_not_depend_on_the_scale_of_the_weights(rng):
    preds, target = rng.integers(0, 9, (2, 40)).astype(float)
    weight = rng.integers(0, 4, 40)
    expected = stats.spearmanr(preds.repeat(weight), target.repeat(weight)).statistic
    for scale in (1e-9, 1, 1e9):
        assert_close(tp.SpearmanCorrCoef()(preds, target, weight=weight * scale), expected)


def test_statistics_of_one_value_over_different_rows_are_independent(backend):
    @f.score("Median when on")
    def median_on(x):
        return f.quantile(f.defined_if(x.target > 0, abs(x.error)), 0.5)

    for scores in (["median_ae", median_on], [median_on, "median_ae"]):
        result = tp.Suite(scores, backend=backend)([1.0, 2, 3, 11, 21], [0.0, 0, 0, 1, 1])
        assert_close(result, {"median_ae": 3, "median_on": 15})


def create_batch(rng, is_weighted):
    """Return rows with ties and missing labels. The last output has no label."""
    preds, target = rng.integers(0, 9, (2, 60, 3)).astype(float)
    target[rng.random(target.shape) < 0.2] = target[:, 2] = np.nan
    weight = rng.integers(0, 4, (60, 3)) / 10 if is_weighted else None
    return {"preds": preds, "target": target, "weight": weight}


def create_suite():
    return tp.Suite(["spearman", "median_ae"], num_outputs=3, quantile=0.3, reduction="pooled")


@pytest.mark.parametrize("is_weighted", [False, True])
def test_tensors_give_the_values_of_numpy_arrays(is_weighted, rng):
    """The CPU uses NumPy views, so this is what checks the values of every other device."""
    metric = create_suite()
    metric.update(**create_batch(rng, is_weighted))
    (rows,) = sample_buffer.concatenate_batches(metric.state_store.samples)
    weights = rows[-1] if is_weighted else None
    actual = compute_order_statistics(metric.compiled.layout, rows, weights, is_pooled=True)
    assert_close(actual, metric.compiled.compute_state_aux_inputs(metric.state_store.state))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_group_statistics_on_the_device_equal_those_of_separate_metrics(is_weighted, rng):
    batch, group = create_batch(rng, is_weighted), rng.integers(3, size=60)
    grouped = tp.Grouped(create_suite(), 4)
    grouped.update(**batch, group=group)
    aux_inputs = grouped.compiled.compute_group_aux_inputs(grouped.state_store.state, 4, 1)
    for index, actual in enumerate(aux_inputs):
        metric = create_suite()
        metric.update(**batch, mask=group == index)
        assert_close(actual, metric.compiled.compute_state_aux_inputs(metric.state_store.state)[0])


@pytest.mark.parametrize("is_weighted", [False, True])
def test_order_statistics_stay_on_the_meta_device(is_weighted):
    """Any host read of a meta tensor raises."""
    preds = torch.empty(8, 3, device="meta")
    weight = preds if is_weighted else None
    metric, grouped = create_suite(), tp.Grouped(create_suite(), 4)
    assert metric(preds, preds, weight=weight)["spearman"].is_meta
    assert grouped(preds, preds, weight=weight, group=preds[:, 0].long())["spearman"].is_meta
    assert tp.functional.median_absolute_error(preds, preds, weight=weight).is_meta
    assert metric.compiled.compute_state_aux_inputs(metric.state_store.state).is_meta


def test_compute_group_shares_compacted_rows(rng):
    collection = MetricCollection({name: tp.SpearmanCorrCoef(3) for name in ("first", "second")})
    preds, target = torch.tensor(rng.random((2, 200, 3)))
    for batch in zip(preds.split(2), target.split(2), strict=True):
        collection.update(*batch)
    assert len(collection.compute_groups) == 1
    assert len(sample_buffer.list_batches(collection["second"].state_store.samples)) <= 7
    expected = np.mean([stats.spearmanr(preds[:, i], target[:, i]).statistic for i in range(3)])
    assert_close(collection.compute()["second"], expected)


def test_graph_capture_is_rejected_and_no_row_is_lost(rng, monkeypatch):
    def reject_graph_capture(device, reason):
        raise RuntimeError(reason)

    batch = create_random_batch(rng)
    metric = update_metric(tp.SpearmanCorrCoef(), batch)
    with monkeypatch.context() as patch:
        patch.setattr(sample_buffer, "reject_graph_capture", reject_graph_capture)
        with pytest.raises(RuntimeError, match="buffer their rows"):
            update_metric(metric, create_random_batch(rng))
    assert metric.update_count == 1
    assert_close(metric.compute(), compute_reference(tp.SpearmanCorrCoef, batch))


def test_compacted_rows_keep_their_order_and_are_copied_logarithmically_often():
    buffer, copied_row_count = None, 0
    for index in range(500):
        channel_count = 1 + (index == 250)  # One batch has weights.
        buffer = sample_buffer.append_batches(
            buffer, [torch.full((channel_count, 1, 1), float(index))]
        )
        before = sample_buffer.list_batches(buffer)
        after = sample_buffer.list_batches(buffer := sample_buffer.compact_batches(buffer))
        copied_row_count += sum(
            batch.shape[1] for batch in after if not any(batch is previous for previous in before)
        )
    values, weights = torch.cat(after, 1)[..., 0].tolist()
    assert values == list(range(500))
    assert weights == [1] * 250 + [250] + [1] * 249
    assert copied_row_count < 500 * np.log2(500)
