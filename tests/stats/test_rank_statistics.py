"""Kendall's τ-b, AUROC and average precision, with ties, weights and subsamples."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, select_rows, split_batch, update_metric
from tests.utils.processes import run_on_ranks
from torchmetrics_pad.core import sample_buffer
from torchmetrics_pad.scores.order_statistics import kendall
from torchmetrics_pad.scores.status_ranking import auroc, average_precision
from torchmetrics_pad.stats.order_statistics import compute_order_statistics

THRESHOLD = 5
KEYS = ["kendall", "auroc", "average_precision"]


def create_batch(rng, row_count=90):
    """Return rows with ties, missing labels and weights, some of which are zero."""
    preds, target, status = rng.integers(0, 9, (3, row_count, 3)).astype(float)
    target[rng.random(target.shape) < 0.1] = np.nan
    weight = rng.random(target.shape) * (rng.random(target.shape) < 0.9)
    return {"preds": preds, "target": target, "pred_status": status / 8, "weight": weight}


def create_suite(**options):
    return tp.Suite(KEYS, num_outputs=3, thresholds=THRESHOLD, **options)


def compute_pairwise_kendall(preds, target, weight):
    pair_weights = np.outer(weight, weight)
    a, b = (np.sign(values[:, None] - values) for values in (preds, target))
    ab, aa, bb = (np.sum(pair_weights * product) for product in (a * b, a * a, b * b))
    return ab / np.sqrt(aa * bb)


def compute_expected(batch, output=slice(None)):
    """Return the scores of one output, or of all outputs pooled."""
    has_label = ~np.isnan(batch["target"][:, output])
    preds, target, status, weight = (values[:, output][has_label] for values in batch.values())
    is_on = target >= THRESHOLD
    return {
        "kendall": compute_pairwise_kendall(preds, target, weight),
        "auroc": roc_auc_score(is_on, status, sample_weight=weight),
        "average_precision": average_precision_score(is_on, status, sample_weight=weight),
    }


def compute_expected_means(batch):
    outputs = [compute_expected(batch, output) for output in range(3)]
    return {key: np.mean([scores[key] for scores in outputs]) for key in KEYS}


@pytest.mark.parametrize("row_count", [2, 3, 8, 9, 127, 20_000])
@pytest.mark.parametrize("level_count", [3, 2**40])
def test_kendall_equals_scipy_at_any_length(row_count, level_count, rng):
    preds, target = rng.integers(0, level_count, (2, row_count, 3)).astype(float)
    preds += target
    expected = [stats.kendalltau(*pair).statistic for pair in zip(preds.T, target.T, strict=True)]
    assert_close(kendall(preds, target, reduction="none"), expected)


def test_kendall_is_exact_for_monotonic_data_and_nan_for_a_constant(rng):
    values, weight = rng.random((2, 50))
    assert kendall(values**3, values) == 1
    assert kendall(-values, values) == -1
    assert kendall(0 * values, values, weight=weight).isnan()
    assert kendall(values, 0 * values, weight=weight).isnan()
    assert kendall(values[:1], values[:1]).isnan()


@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
def test_merged_states_equal_the_references_at_any_scale_of_the_weights(scale, rng):
    batch = create_batch(rng)
    parts = split_batch(batch | {"weight": batch["weight"] * scale}, rng)
    metric = update_metric(create_suite(), *parts[:2])
    metric.merge_state(update_metric(create_suite(), *parts[2:]))
    assert_close(metric.compute(), compute_expected_means(batch))


def check_synced_scores(world_size, directory):
    torch.distributed.init_process_group("gloo")
    batch = create_batch(np.random.default_rng(0))
    rows = slice(20) if torch.distributed.get_rank() else slice(20, None)
    metric = update_metric(create_suite(), select_rows(batch, rows))
    assert_close(metric.compute(), compute_expected_means(batch))
    torch.distributed.destroy_process_group()


def test_two_ranks_with_unequal_row_counts_equal_the_references(tmp_path):
    run_on_ranks(check_synced_scores, 2, tmp_path)


def test_pooled_scores_rank_all_outputs_together(rng):
    batch = create_batch(rng)
    assert_close(create_suite(reduction="pooled")(**batch), compute_expected(batch))


def test_tensors_give_the_values_of_numpy_arrays(rng):
    """The CPU uses NumPy views, so this is what checks the values of every other device."""
    metric = update_metric(create_suite(reduction="pooled"), create_batch(rng))
    (rows,) = sample_buffer.concatenate_batches(metric.state_store.samples)
    actual = compute_order_statistics(metric.compiled.layout, rows, rows[-1], is_pooled=True)
    assert_close(actual, metric.compiled.compute_state_aux_inputs(metric.state_store.state))


def test_groups_equal_the_references_on_the_host_and_on_the_device(rng):
    batch, group = create_batch(rng, 150), rng.integers(3, size=150)
    grouped = update_metric(tp.Grouped(create_suite(), 3, min_rows=1), batch | {"group": group})
    groups = [select_rows(batch, group == index) for index in range(3)]
    for key in KEYS:
        expected = np.mean([compute_expected_means(rows)[key] for rows in groups])
        assert_close(grouped.compute()[key], expected)
    aux_inputs = grouped.compiled.compute_group_aux_inputs(grouped.state_store.state, 3, 1)
    for rows, actual in zip(groups, aux_inputs, strict=True):
        metric = update_metric(create_suite(), rows)
        assert_close(actual, metric.compiled.compute_state_aux_inputs(metric.state_store.state)[0])


@pytest.mark.parametrize("row_count", [1, 90, 9000])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_resamples_equal_repeated_rows(row_count, is_weighted, backend, rng):
    def create_metric():
        scores = [*KEYS, "spearman", "median_ae"]
        return tp.Suite(
            scores, num_outputs=3, thresholds=THRESHOLD, reduction="pooled", backend=backend
        )

    batch, buckets = create_batch(rng, row_count), rng.integers(12, size=row_count)
    batch["preds"][:, 0] += rng.random(row_count)  # The other outputs have ties.
    # Some resamples have constant predictions and equal weights, or no rows.
    batch["preds"][buckets < 2], batch["weight"][buckets < 2] = 0.1, 0.3
    counts = rng.integers(3, size=(11, 12))
    counts[0], counts[1, 2:] = 0, 0
    if not is_weighted:
        del batch["weight"]
    metric = update_metric(create_metric(), batch)
    (rows,) = sample_buffer.concatenate_batches(metric.state_store.samples)
    aux_inputs = metric.compiled.compute_aux_inputs(rows.numpy(), (counts, buckets))
    for bucket_counts, actual in zip(counts, aux_inputs, strict=True):
        indices = np.arange(row_count).repeat(bucket_counts[buckets])
        other = update_metric(create_metric(), select_rows(batch, indices))
        assert_close(actual, other.compiled.compute_state_aux_inputs(other.state_store.state)[0])


def test_forward_stays_on_the_meta_device():
    """Any host read of a meta tensor raises."""
    values = torch.empty(9, 3, device="meta")
    batch = dict.fromkeys(["preds", "target", "pred_status", "weight"], values)
    assert create_suite()(**batch)["kendall"].is_meta
    assert tp.Grouped(create_suite(), 4)(**batch, group=values[:, 0].long())["auroc"].is_meta


def test_nilm_suite_ranks_pred_status_against_target_status(backend, rng):
    preds, target, status = rng.random((3, 80))
    is_on = rng.random(80) < status
    metric = tp.NILMMetrics(THRESHOLD, sample_period=6, scores=KEYS[1:], backend=backend)
    result = metric(preds, target, pred_status=status, target_status=is_on)
    assert_close(result["auroc"], roc_auc_score(is_on, status))
    assert_close(result["average_precision"], average_precision_score(is_on, status))


@pytest.mark.parametrize("score", [auroc, average_precision])
def test_logits_and_power_rank_as_probabilities_do(score, rng):
    target, status = rng.random((2, 40))
    expected = score(target, target, thresholds=0.5, pred_status=status)
    assert score(target, target, thresholds=0.5, pred_status=stats.norm.ppf(status)) == expected
    assert score(2000 * status, target, thresholds=0.5) == expected


def test_appliances_with_one_status_are_left_out_of_the_mean():
    preds, target = [[0.0, 0, 1], [1, 1, 0]], [[0.0, 9, 0], [0, 9, 9]]
    for score, expected in {
        auroc: [np.nan, np.nan, 0],
        average_precision: [np.nan, 1, 0.5],
    }.items():
        assert_close(score(preds, target, thresholds=THRESHOLD, reduction="none"), expected)
        assert_close(score(preds, target, thresholds=THRESHOLD), np.nanmean(expected))


@pytest.mark.parametrize("score", [auroc, average_precision])
def test_nan_or_partly_passed_pred_status_gives_nan(score, rng):
    preds, target, status = rng.random((3, 20, 2))
    batch = {"preds": preds, "target": target}
    mixed = update_metric(score.metric(thresholds=0.5), batch, batch | {"pred_status": status})
    assert mixed.compute().isnan()
    status[0, 0] = np.nan
    assert score(**batch, pred_status=status, thresholds=0.5).isnan()
    assert score(**batch, pred_status=status, thresholds=0.5, mask=status == status).isfinite()
