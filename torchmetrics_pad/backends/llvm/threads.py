"""Runs a compiled loop on torch's own OpenMP threads.

A separate pool would compete with them, because they spin between operations.
"""

import ctypes
import os

import torch

from torchmetrics_pad._torch_compat import TORCH_LIBRARY_PATH
from torchmetrics_pad.backends import fork

# LLVM's and Intel's runtimes also export GNU's entry point. Some builds of torch have no OpenMP.
_gomp_parallel = getattr(ctypes.CDLL(TORCH_LIBRARY_PATH), "GOMP_parallel", None)


def get_thread_count() -> int:
    """Return the number of usable threads. OpenMP's threads do not survive a fork."""
    return (
        1 if _gomp_parallel is None or os.getpid() != fork.IMPORT_PID else torch.get_num_threads()
    )


def run_parallel(function_address: int, argument: bytes) -> None:
    """Call the C function `void f(void *)` once on each thread."""
    if _gomp_parallel is not None:
        _gomp_parallel(ctypes.c_void_p(function_address), argument, get_thread_count(), 0)
