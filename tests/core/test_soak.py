"""Long runs and large batches keep constant memory, exact counts and full accuracy."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, create_random_batch, to_tensors, update_metric
from tests.utils.references import NAMES, compute_expected_suite

MIB = 2**20
pytestmark = pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")


def measure_peak_growth(function):
    """Return the peak increase of resident memory, in bytes, while `function` runs."""

    def read_peak_bytes():
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = read_peak_bytes()
    function()
    return read_peak_bytes() - before


@pytest.mark.parametrize(
    ("row_count", "round_count"),
    [(500_000, 167), (4, 250_000)],
    ids=["1e9 elements", "1e6 updates"],
)
def test_long_run_keeps_constant_memory_and_full_accuracy(row_count, round_count, rng):
    # The four batches have different means far from zero. Repeating them changes no score.
    batches = [
        {name: value + 1e6 + index for name, value in create_random_batch(rng, row_count).items()}
        for index in range(4)
    ]
    concatenated = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    batches = [to_tensors(batch) for batch in batches]
    metric = update_metric(tp.RegressionMetrics(names=NAMES), *batches)

    def repeat_updates():
        for _ in range(round_count - 1):
            update_metric(metric, *batches)

    assert measure_peak_growth(repeat_updates) < 4 * MIB
    assert metric.update_count == 4 * round_count
    assert metric.summary()["rows"]["outputs"]["c"] == {
        "used": 4 * row_count * round_count,
        "skipped": 0,
    }
    assert_close(metric.compute(), compute_expected_suite(metric.keys(), concatenated, NAMES))


@pytest.mark.parametrize(
    "convert",
    [
        lambda tensor: tensor,
        lambda tensor: tensor.half(),
        lambda tensor: tensor.int(),
        lambda tensor: tensor.T.contiguous().T,
        lambda tensor: tensor.numpy()[::2],
    ],
)
@pytest.mark.parametrize("wrap", [lambda metric: metric, tp.Bootstrap])
def test_update_memory_is_independent_of_batch_size(convert, wrap):
    torch.set_num_threads(2)
    rows, metric = convert(torch.rand(3_000_000, 3)), wrap(tp.RegressionMetrics(3))
    metric.update(rows[:200_000], rows[:200_000])
    assert measure_peak_growth(lambda: metric.update(rows, rows)) < 16 * MIB


@pytest.mark.parametrize("convert", [lambda tensor: tensor, lambda tensor: tensor.T.contiguous().T])
@pytest.mark.parametrize("score", ["ccc", "cosine_mean"])
def test_a_loss_needs_only_the_memory_of_its_gradient(score, convert):
    loss, target = tp.Loss(score), convert(torch.rand(3_000_000, 3))
    preds = (target + 0.1).requires_grad_()

    def run_backward(row_count):
        torch.autograd.grad(loss(preds_slice := preds[:row_count], target[:row_count]), preds_slice)

    run_backward(200_000)
    assert measure_peak_growth(lambda: run_backward(None)) < preds.nbytes + 16 * MIB


def test_plan_cache_memory_is_bounded_for_many_shapes():
    metric, rows = tp.MeanAbsoluteError(), torch.ones(20_000)
    metric.update(rows, rows)
    tracemalloc.start()
    for size in range(1, 8000):
        metric.update(rows[:size], rows[:size])
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated_bytes < 2 * MIB
