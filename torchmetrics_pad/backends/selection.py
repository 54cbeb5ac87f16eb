"""Selects the backend for a kernel, and falls back to torch if a GPU kernel fails its self-test."""

from collections.abc import Callable, Hashable
from functools import cache

import torch
from torch import Tensor

from torchmetrics_pad._warnings import warn_user
from torchmetrics_pad.backends import devices, self_test
from torchmetrics_pad.backends.fork import COMPILER_LOCK
from torchmetrics_pad.backends.interface import KernelBackend
from torchmetrics_pad.backends.torch.backend import TorchBackend
from torchmetrics_pad.backends.triton import launcher
from torchmetrics_pad.backends.triton.backend import TritonBackend
from torchmetrics_pad.lowering.options import Backend

type SelfTest = Callable[[KernelBackend, torch.device], list[Tensor]]

TRITON_DEVICE_TYPES = {"cuda"}  # ROCm devices have this type too.

_failure_reasons: dict[Hashable, str | None] = {}


def prefers_triton(requested: Backend, device: torch.device) -> bool:
    """Return whether `select_backend` returns Triton for each kernel that passes its self-test."""
    if requested == "torch" or device.type == "meta":
        return False
    is_interpreted = requested == "compile" and launcher.is_interpreted()
    return is_interpreted or device.type in TRITON_DEVICE_TYPES


def select_backend(
    requested: Backend, device: torch.device, kernel_key: Hashable, run_self_test: SelfTest
) -> KernelBackend:
    """Return the backend for one kernel. A Triton kernel is tested once for each `kernel_key`.

    Raises:
        RuntimeError: If `requested` is "compile" and generated code cannot be used.
    """
    if requested == "torch" or device.type == "meta":
        return TorchBackend()
    if prefers_triton(requested, device):
        key = (kernel_key, device, torch.are_deterministic_algorithms_enabled())
        if key not in _failure_reasons:
            _failure_reasons[key] = find_failure_reason(device, run_self_test)
        reason = _failure_reasons[key]
        if reason is None:
            return TritonBackend(device)
    elif device.type == "cpu":
        # LLVM is slow to load, and a child forked meanwhile would inherit a held import lock.
        with COMPILER_LOCK:
            from torchmetrics_pad.backends.llvm.backend import LlvmBackend
        return LlvmBackend()
    elif requested == "auto":
        return TorchBackend()
    else:
        reason = f"there is no code generator for {device.type} devices"
    if requested == "compile":
        raise RuntimeError(
            f'`backend="compile"` requires generated code, but {reason}. Pass `backend="auto"` '
            "to fall back to torch's operations."
        )
    _warn_of_fallback(reason)
    return TorchBackend()


def find_failure_reason(device: torch.device, run_self_test: SelfTest) -> str | None:
    """Run a Triton kernel on test inputs, and return why it is unusable, or None if it works."""
    devices.reject_graph_capture(device, "a metric's first batch compiles and tests its kernels")
    with devices.allow_synchronization(device), torch.no_grad():
        try:
            actual = run_self_test(TritonBackend(device, self_test.SPLIT_ROWS), device)
        except ImportError as error:
            return f"Triton is missing ({error})"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton, its C compiler and the driver share no error type.
            last_line = (str(error).strip().splitlines() or [""])[-1]
            return f"Triton could not compile or run a kernel ({type(error).__name__}: {last_line})"
        expected = run_self_test(TorchBackend(), devices.CPU)
        if not all(map(self_test.is_close, actual, expected)):
            return "a Triton kernel disagreed with torch's operations in its self-test"
    return None


@cache
def _warn_of_fallback(reason: str) -> None:
    warn_user(f"torchmetrics_pad uses torch's operations, which are slower, since {reason}.")
