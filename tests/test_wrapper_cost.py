"""A wrapper's work for a batch stays on the device, and depends on the batch alone."""

import numpy as np
import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close
from tests.utils.launch_counter import OperationRecorder
from torchmetrics_pad.core import sample_buffer

ROW_COUNT = 16


def create_suite():
    return tp.Suite(["r2", "max_error", "spearman", "median_ae"], num_outputs=2)


def create_case(name, size, indices):
    """Return a wrapper of `size` groups or positions, and its arguments for the list `indices`."""
    strings, integers = [f"s{index}" for index in range(size)], range(3, 7 * size, 7)
    tensor, names = torch.tensor(indices), [strings[index] for index in indices]
    suite = create_suite()
    create = {
        "indices": lambda: (tp.Grouped(suite, size), {"group": tensor}),
        "string list": lambda: (tp.Grouped(suite, strings), {"group": names}),
        "string array": lambda: (tp.Grouped(suite, strings), {"group": np.array(names)}),
        "integer tensor": lambda: (tp.Grouped(suite, integers), {"group": 7 * tensor + 3}),
        "integer list": lambda: (tp.Grouped(suite, integers), {"group": (7 * tensor + 3).tolist()}),
        "tuple tensor": lambda: (
            tp.Grouped(suite, [(1, index) for index in range(size)]),
            {"group": torch.stack([tensor * 0 + 1, tensor], -1)},
        ),
        "min_rows": lambda: (tp.Grouped(suite, size, min_rows=5), {"group": tensor}),
        "Bootstrap": lambda: (tp.Bootstrap(suite), {}),
        "Bootstrap of IDs": lambda: (tp.Bootstrap(suite), {"group": tensor}),
        "Bootstrap of names": lambda: (tp.Bootstrap(suite), {"group": names}),
        "Bootstrap of indices": lambda: (tp.Bootstrap(suite, num_groups=size), {"group": tensor}),
        "Bootstrap(Grouped)": lambda: (tp.Bootstrap(tp.Grouped(suite, size)), {"group": tensor}),
        "Grouped(Bootstrap)": lambda: (tp.Grouped(tp.Bootstrap(suite), size), {"group": tensor}),
        "Stitched": lambda: (tp.Stitched(suite, size), {"position": tensor}),
        "Stitched(Bootstrap)": lambda: (
            tp.Stitched(tp.Bootstrap(suite), size),
            {"position": tensor},
        ),
        "Stitched(Grouped)": lambda: (
            tp.Stitched(tp.Grouped(suite, ["a", "b"]), size),
            {"position": tensor, "group": ["ab"[index % 2] for index in indices]},
        ),
    }
    return create[name]()


CASES = [
    *("indices", "string list", "string array", "integer tensor", "integer list", "tuple tensor"),
    *("min_rows", "Bootstrap", "Bootstrap of IDs", "Bootstrap of names", "Bootstrap of indices"),
    *("Bootstrap(Grouped)", "Grouped(Bootstrap)", "Stitched", "Stitched(Grouped)"),
    "Stitched(Bootstrap)",
]


def create_rows(rng, size):
    """Return predictions, and targets that depend only on the indices, which are returned too."""
    indices = rng.choice([0, 1, size // 2, size - 1], ROW_COUNT).tolist()
    target = torch.tensor(indices, dtype=torch.float64)[:, None] * torch.tensor([1, -2])
    return target + torch.randn_like(target), target, indices


@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.parametrize("name", CASES)
def test_forward_and_update_make_no_host_read(name, size, rng):
    """Any host read of a meta tensor raises."""
    preds, _, indices = create_rows(rng, size)
    (metric, arguments), preds = create_case(name, size, indices), preds.to("meta")
    arguments = {
        key: value.to("meta") if isinstance(value, torch.Tensor) else value
        for key, value in arguments.items()
    }
    assert all(value.is_meta for value in metric(preds, preds, **arguments).values())
    metric.update(preds, preds, **arguments)
    assert metric.update_count == 2


@pytest.mark.parametrize("name", CASES)
def test_no_tensor_of_a_batch_grows_with_the_partition_count(name, rng):
    def record_sizes(size):
        preds, target, indices = create_rows(rng, size)
        metric, arguments = create_case(name, size, indices)
        metric(preds, target, **arguments)
        with OperationRecorder() as recorder:
            metric.update(preds, target, **arguments)
            metric(preds, target, **arguments)
        return [operation for operation in recorder.operations if operation[1] != 2**14]

    assert record_sizes(300) == record_sizes(500)


@pytest.mark.parametrize("name", CASES)
def test_forward_among_many_partitions_equals_compute(name, rng):
    preds, target, indices = create_rows(rng, 300)
    metric, arguments = create_case(name, 300, indices)
    if not name.startswith("Stitched"):
        target = target + torch.randn_like(target).round()
    target[0, 0] = torch.nan
    actual = metric(preds, target, weight=rng.random(ROW_COUNT), **arguments)
    expected = metric.compute()
    keys = create_suite().keys()
    assert_close([actual[key] for key in keys], [expected[key] for key in keys])
    assert all(actual[key].isfinite() for key in keys)


@pytest.mark.parametrize("index", [-1, 300])
@pytest.mark.parametrize(
    "name", ["indices", "Bootstrap of indices", "Grouped(Bootstrap)", "Stitched"]
)
def test_forward_among_many_partitions_reports_an_index_out_of_range(name, index):
    metric, arguments = create_case(name, 300, [0, 1, 2])
    next(iter(arguments.values()))[1] = index
    with pytest.warns(UserWarning, match="outside 0"):
        assert metric(torch.rand(3, 2), torch.rand(3, 2), **arguments)["max_error"].isnan()


def test_forward_of_an_update_that_reuses_its_buffer():
    class RowByRow(tp.Grouped):
        def update(self, preds, target, group):
            buffer = torch.empty(1)
            for row in zip(preds, target.split(1), group.split(1), strict=True):
                super().update(buffer.fill_(row[0]), *row[1:])

    metric = RowByRow(tp.MedianAbsoluteError(), 1000)
    assert metric(torch.tensor([1.0, 3, 8]), torch.zeros(3), torch.tensor([999, 999, 5])) == 5


def test_bootstrap_hashes_a_batch_of_any_size_with_the_same_operations():
    def record_names(row_count):
        metric, rows = tp.Bootstrap(tp.R2Score(1)), torch.empty(row_count, device="meta")
        with OperationRecorder() as recorder:
            metric._assign_row_buckets({"preds": rows}, seed=0)
        return [name for name, _ in recorder.operations]

    assert len(record_names(20_000)) == len(record_names(16_000_000)) <= 13


@pytest.mark.parametrize("compute_on_cpu", [False, True])
@pytest.mark.parametrize("export", [lambda metric: metric, lambda metric: metric.state_dict()])
@pytest.mark.parametrize("wrap", [None, tp.Bootstrap, lambda metric: tp.Grouped(metric, 2)])
def test_merge_state_neither_copies_nor_traverses_earlier_rows(
    wrap, export, compute_on_cpu, monkeypatch
):
    metric = tp.SpearmanCorrCoef(compute_on_cpu=compute_on_cpu)
    total = wrap(metric) if wrap else metric
    part, visited_counts, list_batches = total.clone(), [], sample_buffer.list_batches
    part.update(
        *torch.rand(2, 8), **{"group": torch.arange(8) % 2} if "Grouped" in repr(part) else {}
    )

    def count_batches(buffer):
        visited_counts.append(len(batches := list_batches(buffer)))
        return batches

    monkeypatch.setattr(sample_buffer, "list_batches", count_batches)
    for _ in range(20):
        previous = total.state_store.samples
        total.merge_state(export(part))
        assert total.state_store.samples.previous is previous
    assert max(visited_counts) == 1


@pytest.mark.parametrize("name", ["indices", "Bootstrap", "Grouped(Bootstrap)", "Stitched"])
def test_forward_that_syncs_gives_the_same_value_on_one_rank(name, rng):
    preds, target, indices = create_rows(rng, 300)
    metric, arguments = create_case(name, 300, indices)
    expected = metric(preds, target, **arguments)
    metric.dist_sync_on_step, metric.distributed_available_fn = True, lambda: True
    assert_close(metric(preds, target, **arguments), expected)
