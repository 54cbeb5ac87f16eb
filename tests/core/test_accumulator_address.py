"""The accumulator keeps its address, because a captured CUDA graph writes to it."""

import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.wrappers import Running

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, update_metric
from tests.utils.lightning_modules import compute_reference_r2, concatenate_batches, create_rows


def simulate_two_rank_sync(metric):
    def gather_twice(state, group):
        return [state, state]

    with metric.sync_context(gather_twice, distributed_available=lambda: True):
        assert metric.is_synced


def compute_running_window(metric):
    update_metric(Running(metric, 2), create_rows(5), create_rows(6)).compute()


def list_addresses(metrics):
    return [metric.state_store.accumulator.data_ptr() for metric in metrics]


OPERATIONS = {
    "metric_state": lambda metric: metric.metric_state,
    "load_state_dict": lambda metric: metric.load_state_dict(metric.state_dict()),
    "merge_state": lambda metric: metric.merge_state(metric.clone()),
    "sync_context": simulate_two_rank_sync,
    "cast": lambda metric: metric.to("cpu", torch.float16),
    "Running": compute_running_window,
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_address_is_unchanged_by_an_operation_and_by_reset(operation):
    metric = update_metric(tp.R2Score(3), create_rows(9))
    accumulator = metric.state_store.accumulator
    OPERATIONS[operation](metric)
    metric(**create_rows(4))
    metric.reset()
    metric.update(**create_rows(7, seed=1))
    assert metric.state_store.accumulator is accumulator
    assert_close(metric.compute(), compute_reference_r2(create_rows(7, seed=1)))


def test_members_of_a_compute_group_keep_separate_accumulators():
    members = {"mean": tp.R2Score(3), "per_output": tp.R2Score(3, reduction="none")}
    collection, batches = MetricCollection(members), [create_rows(5, seed) for seed in range(3)]
    addresses = list_addresses(members.values())
    expected = compute_reference_r2(concatenate_batches(batches))
    for _ in range(2):
        collection.reset()
        update_metric(collection, *batches[:2])(**batches[2])
        assert len(collection.compute_groups) == 1
        assert_close([value.mean() for value in collection.compute().values()], [expected] * 2)
    assert list_addresses(members.values()) == addresses


def test_metric_state_is_not_changed_by_later_updates():
    metric, restored = update_metric(tp.R2Score(3), create_rows(9)), tp.R2Score(3)
    state = metric.metric_state
    metric.update(**create_rows(4, seed=1))
    metric.reset()
    restored.merge_state(state)
    assert_close(restored.compute(), compute_reference_r2(create_rows(9)))
