"""A Triton driver that compiles for a real GPU and checks each launch instead of running it.

Triton's interpreter never takes the compiled launch path, so it cannot show that a kernel is
launched with arguments for which it was not compiled. This module patches Triton and torch for the
whole process, so it runs in its own: `python -m tests.utils.mock_driver dtypes sm_90`.
"""

import sys
import warnings
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import torchmetrics_pad as tp
from tests.utils.helpers import build_metric, create_random_batch, get_extra_input_names, to_tensors
from tests.utils.references import CASES, SUITES
from torchmetrics_pad.backends import selection
from torchmetrics_pad.backends.triton import launcher

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
POINTER_TYPES = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int16: "*i16",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.bool: "*u1",
}
launched_types = set()


class Address(int):
    """The result of `data_ptr`, which remembers its tensor."""

    tensor: torch.Tensor


def check_argument(argument, expected_type, attributes):
    """Assert that `argument` has the type and the properties that the compiled kernel assumes."""
    if expected_type == "i32":
        assert type(argument) is int, f"expected an integer, got {argument!r}"
        assert -(2**31) <= argument < 2**31, f"{argument} overflows 32 bits"
    else:
        actual_type = POINTER_TYPES[argument.tensor.dtype]
        assert actual_type == expected_type, f"compiled for {expected_type}, got {actual_type}"
        assert argument.tensor.is_contiguous(), "the tensor is not contiguous"
        launched_types.add(actual_type)
    for name, value in attributes:
        if name == "tt.divisibility":
            assert argument % value == 0, f"{argument} is not a multiple of {value}"
        else:
            assert name == "tt.pointer_range", f"unknown specialization {name}"
            assert argument.tensor.untyped_storage().nbytes() < 2 ** (value - 1), "over 2 GiB"


class CheckingLauncher:
    def __init__(self, source, metadata):
        assert not source.constants, f"specialized on the values {source.constants}"
        self.source = source

    def __call__(self, grid_x, grid_y, grid_z, stream, function, *arguments):
        assert 0 < grid_x < 2**31
        kernel_arguments = arguments[4:]  # After the metadata and the hooks.
        types = self.source.signature.values()
        for index, (argument, expected) in enumerate(zip(kernel_arguments, types, strict=True)):
            check_argument(argument, expected, self.source.attrs.get((index,), ()))


def install_driver(target, launcher_class):
    """Send CPU tensors through the compiled launch path. Results are uninitialized memory."""
    utilities = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 2**16},
        load_binary=lambda *_: (object(), object(), 0, 0, 1024),
        unload_module=lambda module: None,
    )
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: TARGETS[target],
        launcher_cls=launcher_class,
        utils=utilities,
    )
    triton.runtime.driver.set_active(driver)
    selection.TRITON_DEVICE_TYPES, selection.find_failure_reason = {"cpu"}, lambda *_: None


def trace_addresses():
    """Make every address remember its tensor, which `CheckingLauncher` needs."""
    get_address = torch.Tensor.data_ptr

    def get_traced_address(tensor):
        address = Address(get_address(tensor))
        address.tensor = tensor
        return address

    torch.Tensor.data_ptr = get_traced_address


def create_variants(dtype):
    """Yield inputs that are aligned, misaligned, chunked, of one row, and in a storage of 2 GiB."""
    small = torch.ones(3 * 5000 + 1, dtype=dtype)
    huge = torch.empty(2**31 // dtype.itemsize + 96, dtype=dtype)  # Its pages are never touched.
    for values in (small[:96], small[1:97], small[:-1], small[:3], huge[-96:]):
        yield values.view(-1, 3)


def launch_with_all_dtypes():
    """Launch each kind of kernel with every dtype, in both orders."""
    for order in (1, -1):
        launcher.create_launcher.cache_clear()
        for dtype in list(POINTER_TYPES)[::order]:
            options = {"scale": 4 + order}  # Another parameter, so that nothing else is cached.
            for preds in create_variants(dtype):
                target = torch.ones(preds.shape)
                tp.MeanAbsoluteError(3, **options)(preds, target)
            if dtype.is_floating_point:
                tp.Loss("mae", **options)(preds.requires_grad_(), target).backward()
            elif dtype is not torch.bool:
                grouped = tp.Grouped(tp.MeanAbsoluteError(3, **options), 2)
                grouped.update(target, target, group=torch.zeros(len(target), dtype=dtype))
    assert launched_types == set(POINTER_TYPES.values())


def launch_all_metrics():
    """Launch the kernels of every suite, functional and gradient, and of the rarer layouts."""
    rng = np.random.default_rng(0)
    for metric_class in SUITES:
        for row_count in (8, 2000):  # The fused kernel, and the three separate ones.
            extra_inputs = get_extra_input_names(metric_class)
            batch = to_tensors(create_random_batch(rng, row_count, extra_inputs=extra_inputs))
            build_metric(metric_class)(**{name: value.float() for name, value in batch.items()})
    rows, group = torch.rand(4, 3, 5).bfloat16(), torch.zeros(4, 5, dtype=torch.long)
    tp.Grouped(tp.R2Score(dim=1), 2).update(rows, rows, group=group, weight=rows, mask=rows > 0)
    tp.Loss("ccc", dim=1)(rows.requires_grad_(), rows.detach()).backward()
    torch.use_deterministic_algorithms(True)
    calibration = build_metric(tp.CalibrationMetrics, scale=3)
    calibration.update(
        **create_random_batch(rng, 8, extra_inputs=get_extra_input_names(tp.CalibrationMetrics))
    )


def launch_all_functionals():
    rng = np.random.default_rng(0)
    for metric_class, (_, name, _, options) in CASES.items():
        for size in (3, 80):  # The fused kernel, and the separate ones.
            batch = to_tensors(
                create_random_batch(rng, size, size, get_extra_input_names(metric_class))
            )
            batch["preds"].requires_grad_(metric_class.is_differentiable)
            value = getattr(tp.functional, name)(**batch, **options)
            if metric_class.is_differentiable:
                value.backward()


SCENARIOS = {
    "dtypes": launch_with_all_dtypes,
    "metrics": launch_all_metrics,
    "functionals": launch_all_functionals,
}

if __name__ == "__main__":
    scenario, target = sys.argv[1:]
    install_driver(target, CheckingLauncher)
    trace_addresses()
    warnings.simplefilter("ignore")  # The states are uninitialized, so they report invalid values.
    SCENARIOS[scenario]()
    print(launcher.create_launcher.cache_info().currsize, "kernels")
