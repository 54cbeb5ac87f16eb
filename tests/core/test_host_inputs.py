"""Lists and arrays that are passed together with tensors on an accelerator."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close
from torchmetrics_pad.backends import devices


class DeviceWithoutFloat64(TorchDispatchMode):
    """Simulates MPS with the meta device. A copy to the CPU is filled with ones."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_copy = operation is torch.ops.aten._to_copy.default
        if is_copy and args[0].is_meta and kwargs.get("device") == devices.CPU:
            return torch.ones_like(args[0], device="cpu")
        result = operation(*args, **kwargs)
        assert not (getattr(result, "is_meta", False) and result.dtype is torch.float64)
        return result


@pytest.mark.parametrize("convert", [list, np.array])
@pytest.mark.parametrize("create_metric", [tp.MeanAbsoluteError, lambda: tp.Loss("mae")])
def test_float64_host_inputs_stay_off_a_device_without_float64(create_metric, convert, monkeypatch):
    monkeypatch.setattr(devices, "has_float64", lambda device: device.type != "meta")
    preds, metric = torch.empty(2, device="meta"), create_metric()
    with DeviceWithoutFloat64():
        actual = metric(preds, convert([101_325.01, 0.0]), weight=convert([1.0, 0.0]))
    assert_close(actual, 101_324.01, 1e-12)


def update_with_host_inputs(metric, preds):
    metric.update(preds, np.zeros(3), mask=[True] * 3, group=["b", "a", "b"])


@pytest.mark.cuda
def test_host_inputs_do_not_block_and_cannot_be_captured():
    metric, preds = tp.Grouped(tp.MeanError(), ["a", "b"]), torch.tensor([1.0, 5, 3], device="cuda")
    by_id, ids = tp.Grouped(tp.MeanError(), [205, 1]), torch.tensor([1, 205, 1], device="cuda")
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            update_with_host_inputs(metric, preds)
            by_id.update(preds, preds * 0, group=ids)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="on the host"):
        update_with_host_inputs(metric, preds + 0)
    assert metric.per_group().tolist() == by_id.per_group().tolist() == [5, 2]
