"""Chooses the device of a state, and allocates and uploads tensors there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
# `torch.zeros` is not used, because DeepSpeed overrides its dtype while it builds a model.
_FLOAT64 = torch.from_numpy(np.zeros(()))


@cache
def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type != "mps"


def get_state_device(device: torch.device) -> torch.device:
    """Return the device that holds the state for inputs on `device`."""
    return device if has_float64(device) else CPU


def create_zeros(shape: Sequence[int], device: torch.device) -> Tensor:
    """Return float64 zeros that can be modified both inside and outside inference mode."""
    with torch.inference_mode(False):
        return _FLOAT64.new_zeros(shape, device=device)


def upload_constant(values: np.ndarray[Any, Any], device: torch.device) -> Tensor:
    """Copy `values` to `device` and wait for the copy, so that any stream can read it."""
    with torch.inference_mode(False), allow_synchronization(device):
        return torch.from_numpy(values).to(device)


def upload_async(host_tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device` on the current stream, without waiting for that stream."""
    if device.type != "cuda":
        return host_tensor.to(device)
    reject_graph_capture(device, "an input is on the host, and a replay would not read it again")
    # A new buffer, because the caller may overwrite its own before the transfer starts.
    pinned = torch.empty_like(host_tensor, pin_memory=True).copy_(host_tensor)
    return pinned.to(device, non_blocking=True)


def reject_graph_capture(device: torch.device, reason: str) -> None:
    """Raise `RuntimeError` if a CUDA graph is being captured. `reason` follows "because"."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"This call cannot be captured in a CUDA graph, because {reason}. "
            "Call it outside the captured region."
        )


@contextmanager
def allow_synchronization(device: torch.device) -> Iterator[None]:
    """Suspend `torch.cuda.set_sync_debug_mode` for one-time setup work."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
