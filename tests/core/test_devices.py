"""Metrics under dtype casts, autograd modes, `torch.compile` and different devices."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

import torchmetrics_pad as tp
from tests.utils.helpers import (
    assert_close,
    build_metric,
    compute_reference,
    create_random_batch,
    select_rows,
    split_batch,
    to_tensors,
    update_metric,
)
from tests.utils.launch_counter import OperationRecorder
from torchmetrics_pad.backends import devices


@pytest.fixture
def batch(rng):
    return create_random_batch(rng, extra_inputs=("confidence", "std"))


def test_regression_update_dispatches_at_most_34_kernels():
    metric, rows = tp.RegressionMetrics(3), torch.empty(32, 3, device="meta")
    metric.update(rows, rows)
    with OperationRecorder() as recorder:
        metric.update(rows, rows)
    assert len(recorder.operations) <= 34, recorder.operations


@pytest.mark.parametrize(
    "convert",
    [
        lambda module: module.to(torch.bfloat16),
        lambda module: module.half(),
        lambda module: module.type(torch.float32),
        lambda module: module[0].set_dtype(torch.float16),
        lambda module: module.to_empty(device="cpu"),
    ],
)
def test_casting_a_module_leaves_the_state_exact(convert, batch):
    parent = nn.Sequential(
        update_metric(build_metric(tp.PADMetrics), select_rows(batch, slice(60)))
    )
    convert(parent)
    assert_close(
        update_metric(parent[0], select_rows(batch, slice(60, None))).compute(),
        compute_reference(tp.PADMetrics, batch),
    )
    parent[0].reset()
    assert_close(update_metric(parent[0], batch).compute(), compute_reference(tp.PADMetrics, batch))


def test_a_module_built_on_the_meta_device_starts_empty(batch):
    with torch.device("meta"):
        parent = nn.Sequential(build_metric(tp.PADMetrics))
    parent.to_empty(device="cpu")
    assert_close(update_metric(parent[0], batch).compute(), compute_reference(tp.PADMetrics, batch))


def test_inference_deterministic_and_autocast_modes_do_not_change_the_result(backend, batch, rng):
    first, second, third = split_batch(to_tensors(batch), rng, 3)
    with torch.inference_mode():
        metric = build_metric(tp.PADMetrics, backend=backend)
        metric(**first)
    metric.update(**second)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(
                update_metric(metric, third).compute(), compute_reference(tp.PADMetrics, batch)
            )
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_device_without_float64_keeps_its_state_on_the_cpu(monkeypatch, batch):
    """The meta device simulates MPS, and a dispatch mode supplies its copies to the CPU."""
    monkeypatch.setattr(devices, "has_float64", lambda device: device.type != "meta")
    cpu_inputs = {name: value.float() for name, value in to_tensors(batch).items()}
    device_inputs = {name: value.to("meta") for name, value in cpu_inputs.items()}

    class RejectFloat64Mode(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            for name, value in device_inputs.items():
                if args and args[0] is value and operation is torch.ops.aten._to_copy.default:
                    return cpu_inputs[name].clone()
            result = operation(*args, **(kwargs or {}))
            assert not (getattr(result, "is_meta", False) and result.dtype is torch.float64)
            return result

    with RejectFloat64Mode():
        metric = update_metric(build_metric(tp.PADMetrics).to("meta"), device_inputs)
    assert metric.device.type == "cpu"
    assert_close(metric.compute(), compute_reference(tp.PADMetrics, cpu_inputs))


@pytest.mark.parametrize("wrap", [lambda metric: metric, tp.Bootstrap])
def test_a_compiled_step_gives_the_same_values_and_compiles_once(wrap):
    torch._dynamo.reset()
    update_only_metric, forward_metric, eager_metric = (wrap(tp.R2Score(3)) for _ in range(3))
    counter = CompileCounter()

    @torch.compile(backend=counter, fullgraph=True)
    def run_step(inputs, target):
        preds = inputs * 2
        update_only_metric.update(preds, target)
        forward_metric(preds, target)
        return tp.functional.mean_squared_error(preds, target) * 3

    frame_counts = []
    for _ in range(12):
        inputs, target = torch.randn(16, 3, requires_grad=True), torch.randn(16, 3)
        run_step(inputs, target).backward()
        assert torch.allclose(inputs.grad, (inputs * 2 - target) / 4, atol=1e-6)
        eager_metric.update(inputs * 2, target)
        frame_counts.append(counters["frames"]["total"])
    assert frame_counts[1] == frame_counts[-1]
    assert counter.frame_count > 0
    assert_close(update_only_metric.compute(), eager_metric.compute())
    assert_close(forward_metric.compute(), eager_metric.compute())


@pytest.mark.cuda
def test_compute_merges_states_over_nccl(tmp_path, batch):
    world_size = torch.cuda.device_count()
    torch.multiprocessing.spawn(
        run_nccl_worker, (world_size, tmp_path / "store", batch), world_size
    )


def run_nccl_worker(rank, world_size, store_path, batch):
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group(
        "nccl", f"file://{store_path}", rank=rank, world_size=world_size
    )
    metric = update_metric(
        build_metric(tp.PADMetrics),
        to_tensors(select_rows(batch, slice(rank, None, world_size)), "cuda"),
    )
    assert_close(metric.compute(), compute_reference(tp.PADMetrics, batch))
    assert tp.R2Score(3).compute().isnan()  # This state is still on the CPU.
    torch.distributed.destroy_process_group()
