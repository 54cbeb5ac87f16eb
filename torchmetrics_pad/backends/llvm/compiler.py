"""Compiles LLVM IR for the host CPU, and caches the object code on disk."""

import ctypes
import hashlib
import os
import platform
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import binding as llvm

from torchmetrics_pad.backends import fork

# Finalizers and other libraries enter llvmlite without holding `COMPILER_LOCK`.
fork.acquire_during_fork(llvm.ffi.lib._lock)  # noqa: SLF001

_TRIPLE = llvm.get_default_triple()
_CPU = llvm.get_host_cpu_name()
_FEATURES = llvm.get_host_cpu_features().flatten()

HAS_MASKS = "+avx512bw" in _FEATURES  # A masked load is then as fast as a full one.
HAS_FLOAT16 = "+f16c" in _FEATURES or platform.machine().lower() in ("aarch64", "arm64")
LANE_COUNT = 8 if HAS_MASKS else 4

_CHECKSUM_BYTES = 32


class CompiledFunction(NamedTuple):
    """The function `int64 run(int64 *args)` of a compiled module."""

    call: Callable[[bytes], int]
    address: int
    execution_engine: Any  # It owns the function's memory.


@cache
def compile_module(source: str) -> CompiledFunction:
    cache_key = repr((llvm.llvm_version_info, _TRIPLE, _CPU, _FEATURES, source))
    name = hashlib.sha256(cache_key.encode()).hexdigest()
    with fork.COMPILER_LOCK:
        machine = _create_target_machine()
        object_code = _read_cache(name)
        if object_code is None:
            object_code = _generate_object_code(source, machine)
            _write_cache(name, object_code)
        execution_engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        execution_engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        execution_engine.finalize_object()
        address = execution_engine.get_function_address("run")
    return CompiledFunction(
        ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(address), address, execution_engine
    )


def _create_target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(_TRIPLE)
    return target.create_target_machine(cpu=_CPU, features=_FEATURES, opt=2, jit=True)


def _generate_object_code(source: str, machine: Any) -> bytes:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _get_cache_directory() -> Path:
    root = os.environ.get("XDG_CACHE_HOME")
    return Path(root or Path.home() / ".cache") / "torchmetrics_pad"


def _compute_checksum(name: str, object_code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + object_code).digest()


def _read_cache(name: str) -> bytes | None:
    """Return the cached object code, or None if its file is missing or corrupt."""
    with suppress(OSError, RuntimeError):
        content = (_get_cache_directory() / f"{name}.o").read_bytes()
        object_code = content[_CHECKSUM_BYTES:]
        return (
            object_code
            if content[:_CHECKSUM_BYTES] == _compute_checksum(name, object_code)
            else None
        )
    return None


def _write_cache(name: str, object_code: bytes) -> None:
    with suppress(OSError, RuntimeError):  # Without a writable cache, each process compiles.
        directory = _get_cache_directory()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=directory, delete=False) as temporary_file:
            temporary_file.write(_compute_checksum(name, object_code) + object_code)
        Path(temporary_file.name).replace(directory / f"{name}.o")
