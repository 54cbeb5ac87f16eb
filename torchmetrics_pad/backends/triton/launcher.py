"""Compiles and launches kernels. This is the only module that imports Triton."""

import hashlib
import linecache
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmetrics_pad.backends.triton.renderer import WARP_COUNT

type Launcher = Callable[[int, Sequence[Tensor], Sequence[int]], None]
"""Launches a kernel, given the number of instances, the tensors and the integers."""

type ArgumentTypes = tuple[tuple[str, torch.dtype | None], ...]

# Contracting a * b + c to one instruction would round differently from the other backends.
_COMPILER_OPTIONS = {"num_warps": WARP_COUNT, "enable_fp_fusion": False}


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def compile_concurrently(device: torch.device, *kernels: tuple[str, ArgumentTypes]) -> None:
    """Fill Triton's disk cache for `create_launcher`, with a thread for each of `kernels`."""
    if is_interpreted():
        return

    import triton

    with _select_device(device):
        target = triton.runtime.driver.active.get_current_target()
    with ThreadPoolExecutor(len(kernels)) as pool:
        for future in [pool.submit(compile_kernel, *kernel, target) for kernel in kernels]:
            future.result()


@cache
def create_launcher(text: str, argument_types: ArgumentTypes, device: torch.device) -> Launcher:
    """Compile the kernel that `text` defines, and return the function that launches it.

    The cache key holds everything that the compiled code assumes, so launches can skip the
    dispatch of Triton's JIT.
    """
    if is_interpreted():
        return _create_interpreted_launcher(_load_kernel(text))

    import triton

    driver = triton.runtime.driver.active

    with _select_device(device):
        compiled = compile_kernel(text, argument_types)
        run, device_index = compiled.run, driver.get_current_device()
    get_device_index, get_stream = driver.get_current_device, driver.get_current_stream
    get_address = Tensor.data_ptr

    def launch(instance_count: int, tensors: Sequence[Tensor], integers: Sequence[int]) -> None:
        if get_device_index() != device_index:
            with torch.cuda.device(device_index):
                return launch(instance_count, tensors, integers)
        run(
            instance_count,
            1,
            1,
            get_stream(device_index),
            compiled.function,
            compiled.packed_metadata,
            None,  # This is the launch metadata, and the hooks of Triton's profiler follow.
            None,
            None,
            *map(get_address, tensors),
            *integers,
        )
        return None

    return launch


def compile_kernel(text: str, argument_types: ArgumentTypes, target: Any = None) -> Any:
    """Compile a kernel for `target`, which defaults to the current GPU.

    Triton's JIT specializes a kernel on the arguments of a call: their dtypes, alignment and
    values, and on ROCm their size. This function specializes it on `argument_types` alone.
    """
    import triton
    from triton.runtime.jit import mangle_type

    signature = {
        name: "i32" if dtype is None else mangle_type(triton.MockTensor(dtype))
        for name, dtype in argument_types
    }
    source = triton.compiler.ASTSource(_load_kernel(text), signature)
    return triton.compile(source, target, _COMPILER_OPTIONS)


def _select_device(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _create_interpreted_launcher(kernel: Any) -> Launcher:
    def launch(instance_count: int, tensors: Sequence[Tensor], integers: Sequence[int]) -> None:
        with np.errstate(all="ignore"):
            kernel[instance_count,](*tensors, *integers)

    return launch


def _load_kernel(text: str) -> Any:
    # Triton reads a kernel's text through `inspect`, which finds it in the line cache.
    file_name = f"<torchmetrics_pad kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file_name] = (len(text), None, text.splitlines(keepends=True), file_name)
    namespace: dict[str, Any] = {"__name__": "torchmetrics_pad_kernel"}
    exec(compile(text, file_name, "exec"), namespace)
    return namespace["kernel"]
