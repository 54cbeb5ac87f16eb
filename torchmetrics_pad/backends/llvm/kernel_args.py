"""The entry point of a compiled kernel, which takes one array of integers and addresses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from torchmetrics_pad.backends.llvm.builder import Int, IRBuilder
from torchmetrics_pad.backends.llvm.compiler import CompiledFunction, compile_module
from torchmetrics_pad.backends.llvm.memory import Pointer
from torchmetrics_pad.backends.llvm.renderer import KernelContext
from torchmetrics_pad.backends.renderer import ParameterTable
from torchmetrics_pad.lowering.batch_spec import TensorSpec
from torchmetrics_pad.lowering.state_layout import StateLayout

# Every kernel's arguments start with these. Threads claim chunks by incrementing the first from 0.
HEADER = ("next_chunk", "output_count", "parameters", "chunk_count", "state", "state_stride")


class Kernel(NamedTuple):
    function: CompiledFunction
    parameters: ParameterTable


class KernelArgs:
    """Emits the function `run`, and reads its arguments by name.

    Args:
        builder: The builder of the module.
        layout: The layout of the state.
        names: The integer arguments after `HEADER`. The tensors' addresses follow them.
    """

    def __init__(self, builder: IRBuilder, layout: StateLayout, names: Sequence[str]) -> None:
        self._builder, self._layout, self._names = builder, layout, (*HEADER, *names)
        self._array = Pointer(builder, "%args", torch.int64)
        self._parameters = ParameterTable()

    def __getitem__(self, name: str) -> Int:
        return self._values[name]

    @contextmanager
    def emit_function(self) -> Iterator[KernelContext]:
        """Open the function. It returns `self.status`, which is 0 unless the body sets it."""
        builder = self._builder
        with builder.emit_function("i64 @run(ptr %args)"):
            self._values = {name: self._array[i] for i, name in enumerate(self._names) if i}
            self.status = builder.create_int_variable(0)
            table = Pointer.from_address(self["parameters"])
            yield KernelContext(
                builder, self._layout, self["output_count"], table, self._parameters
            )
            builder.emit_line(f"ret i64 {self.status.load_int()}")

    def get_tensor_pointers(self, specs: Sequence[TensorSpec]) -> dict[TensorSpec, Pointer]:
        return {
            spec: Pointer.from_address(self._array[index], spec.dtype)
            for index, spec in enumerate(specs, len(self._names))
        }

    @contextmanager
    def allocate_workspace(self, size: Int) -> Iterator[Pointer]:
        """Yield `size` float64 values. If allocation fails, skip the block and set status 1."""
        builder = self._builder
        pointer = builder.emit_call("ptr", "malloc", ("i64", size * 8 + 64))
        address = Int(builder, builder.emit(f"ptrtoint ptr {pointer} to i64"))
        self.status.store(builder.select(address.equals(0), 1, 0))
        with builder.emit_if(address.not_equals(0)):
            yield Pointer.from_address((address + 63) & -64)
            builder.emit_call("void", "free", ("ptr", pointer))

    @contextmanager
    def emit_chunk_loop(self) -> Iterator[tuple[Int, Pointer]]:
        """Open a loop over the chunks that this thread claims, and yield their index and state."""
        chunk = self._builder.create_int_variable(0)

        def claim_chunk() -> str:
            chunk.store(self._builder.emit("atomicrmw add ptr %args, i64 1 monotonic"))
            return chunk.load_int() < self["chunk_count"]

        with self._builder.emit_while(claim_chunk):
            index = chunk.load_int()
            yield index, Pointer.from_address(self["state"]) + index * self["state_stride"]

    def get_row_range(self, chunk: Int) -> tuple[Int, Int]:
        """Return the start and the stop of a chunk's rows."""
        size = self["row_count"] // self["chunk_count"]
        remainder = self["row_count"] % self["chunk_count"]
        start = chunk * size + chunk.minimum(remainder)
        return start, (chunk + 1) * size + (chunk + 1).minimum(remainder)

    def compile_kernel(self) -> Kernel:
        return Kernel(compile_module(self._builder.source), self._parameters)
