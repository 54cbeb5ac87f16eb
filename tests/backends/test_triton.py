"""The Triton backend's launch counts, its fallback, and its kernels as compiled for real GPUs."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import (
    assert_close,
    build_metric,
    compute_reference,
    create_random_batch,
    get_extra_input_names,
    mark_slow,
    to_tensors,
    update_metric,
)
from tests.utils.launch_counter import install_launch_counter, record_launches
from tests.utils.processes import ROOT
from tests.utils.references import SUITES
from torchmetrics_pad.backends import selection
from torchmetrics_pad.backends.triton import launcher, renderer, update_kernel
from torchmetrics_pad.core.compiled_metric import get_compiled_metric

for_each_suite = pytest.mark.parametrize(
    "metric_class", SUITES, ids=lambda metric_class: metric_class.__name__
)


@pytest.fixture
def list_launches(monkeypatch):
    """Return a function that lists the kernels which a warm call launches."""
    install_launch_counter(monkeypatch)
    get_compiled_metric.cache_clear()

    def record_warm_call(call):
        call()  # The first call also compiles and tests its kernels.
        with record_launches() as names:
            call()
        return names

    return record_warm_call


@for_each_suite
def test_update_and_forward_of_a_small_batch_take_one_launch(
    metric_class, list_launches, device, rng
):
    batch = to_tensors(
        create_random_batch(rng, 32, extra_inputs=get_extra_input_names(metric_class)), device
    )
    metric = build_metric(metric_class, backend="compile")
    assert list_launches(lambda: metric.update(**batch)) == ["triton"]
    assert list_launches(lambda: metric(**batch)) == ["triton"]


def test_a_large_batch_takes_two_launches_and_groups_add_a_sort(list_launches, device, rng):
    batch, group = create_random_batch(rng, 5000), torch.arange(5000, device=device) % 3
    inputs, metric = (
        to_tensors(batch, device),
        build_metric(tp.RegressionMetrics, backend="compile"),
    )
    assert list_launches(lambda: metric.update(**inputs)) == ["triton"] * 2
    assert_close(metric.compute(), compute_reference(tp.RegressionMetrics, batch))
    grouped = tp.Grouped(tp.R2Score(backend="compile"), 3)
    assert list_launches(lambda: grouped.update(**inputs, group=group)) == ["sort", *["triton"] * 2]


@pytest.mark.parametrize(("row_count", "launch_count"), [(32, 2), (5000, 4)])
@pytest.mark.parametrize("score", ["mse", "ccc", "cosine_mean"])
def test_a_loss_takes_at_most_four_launches_with_its_gradient(
    score, row_count, launch_count, list_launches, device
):
    preds, target = torch.randn(2, row_count, 3, device=device).unbind()
    loss, grad_output = tp.Loss(score, backend="compile"), torch.ones((), device=device)
    preds.requires_grad_()
    assert (
        list_launches(lambda: torch.autograd.grad(loss(preds, target), preds, grad_output))
        == ["triton"] * launch_count
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_combined_per_sample_loss_has_a_gradient_kernel(reduction, list_launches, device):
    preds, target = torch.randn(2, 4, 9, 3, dtype=torch.float64, device=device).unbind()
    target[1, 1:] = torch.nan  # In this sample, only the MSE is defined.
    weights, options = {"ccc": 1.0, "mse": 0.5}, {"per_sample": True, "reduction": reduction}
    factors = torch.arange(1, 4, device=device)

    def compute_gradient(weights, backend):
        loss = tp.Loss(weights, backend=backend, **options)(preds.requires_grad_(), target)
        return torch.autograd.grad((loss * factors).sum(), preds)[0]

    expected = sum(compute_gradient({key: weight}, "torch") for key, weight in weights.items())
    for backend in ("auto", "compile"):
        assert_close(compute_gradient(weights, backend), expected)
    assert list_launches(lambda: compute_gradient(weights, "compile")).count("triton") == 2


def test_one_kernel_is_reused_for_all_batch_sizes_and_parameters(device):
    def run_update(row_count, scale):
        metric = tp.R2Score(3, scale=scale, backend="compile")
        metric.update(*torch.rand(2, row_count, 3, device=device))

    run_update(5, 3.0)
    kernel_count = launcher.create_launcher.cache_info().currsize
    for row_count, scale in ((1, 7.0), (16, 0.3), (4500, 9.0)):
        run_update(row_count, scale)
    assert launcher.create_launcher.cache_info().currsize == kernel_count


@pytest.fixture
def triton_by_default(monkeypatch, device):
    """Triton is the default for the device, and none of its kernels has been tested yet."""
    monkeypatch.setattr(selection, "TRITON_DEVICE_TYPES", {device.type})
    caches = (
        get_compiled_metric,
        selection._warn_of_fallback,
        launcher.create_launcher,
        update_kernel.build_update_kernel,
        update_kernel.build_forward_kernel,
    )
    monkeypatch.setattr(selection, "_failure_reasons", {})
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


FAULT_INJECTORS = {
    "Triton is missing": lambda patch: patch.setitem(sys.modules, "triton", None),
    "could not compile": lambda patch: patch.setitem(
        renderer._OPERATIONS, renderer.Op.ABS, "tl.no({})"
    ),
    "disagreed": lambda patch: patch.setitem(renderer._OPERATIONS, renderer.Op.ABS, "{} * 1.0"),
}


@pytest.mark.parametrize("reason", FAULT_INJECTORS)
@pytest.mark.usefixtures("triton_by_default")
def test_a_kernel_that_fails_its_self_test_falls_back_to_torch(reason, monkeypatch, device, rng):
    batch = to_tensors(create_random_batch(rng), device)
    metric = update_metric(tp.MeanAbsoluteError(3, backend="torch"), batch)
    auto_metric, compile_metric = (
        tp.MeanAbsoluteError(3, backend=name) for name in ("auto", "compile")
    )
    FAULT_INJECTORS[reason](monkeypatch)
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        update_metric(auto_metric, batch, batch)
    assert [reason in str(record.message) for record in records] == [True]
    assert_close(auto_metric.compute(), metric.compute())
    with pytest.raises(RuntimeError, match=reason):
        compile_metric.update(**batch)
    assert not compile_metric.update_called


@pytest.mark.parametrize(
    ("scenario", "target"),
    [
        ("dtypes", "sm_90"),
        ("dtypes", "gfx942"),
        pytest.param("metrics", "sm_90", marks=pytest.mark.integration),
        *(mark_slow("metrics", target) for target in ("sm_75", "gfx942")),
        *(mark_slow("functionals", target) for target in ("sm_75", "sm_90", "gfx942")),
    ],
)
def test_each_launch_matches_the_kernel_compiled_for_a_real_gpu(scenario, target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.utils.mock_driver", scenario, target]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    assert int(process.stdout.split()[0]) >= 20  # The number of compiled kernels.


@pytest.mark.parametrize("output_count", [5, 63, 65])
@pytest.mark.parametrize("row_count", [1, 200])
def test_packed_and_blocked_tiles_equal_the_torch_backend(output_count, row_count, device, rng):
    batch = to_tensors(
        create_random_batch(rng, row_count, output_count, missing_fraction=0.1), device
    )
    actual, expected = (
        tp.Suite(["mae", "ccc"], reduction="none", backend=backend)(**batch)
        for backend in ("compile", "torch")
    )
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("output_count", "row_count", "dtype"),
    [
        (1, 2100, torch.float32),
        (3, 700, torch.bfloat16),
        (5, 5000, torch.float32),
        (63, 40, torch.float64),
        (66, 70, torch.float16),
        (67, 70, torch.float32),
    ],
)
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
def test_unmasked_loop_counts_each_row_once(output_count, row_count, dtype, offset, device):
    size = row_count * output_count
    # The padding is infinite, so accumulating an element beyond the batch changes the result.
    storage = torch.full((2, size + 4), torch.inf, dtype=dtype, device=device)
    preds, target = (row[offset : offset + size].view(row_count, -1).normal_() for row in storage)
    target[::7, 0] = torch.nan
    metric = tp.MeanAbsoluteError(reduction="none", backend="compile")
    metric.update(preds, target)
    assert_close(metric.compute(), (preds.double() - target.double()).abs().nanmean(0))
