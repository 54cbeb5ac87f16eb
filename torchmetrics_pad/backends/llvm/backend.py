"""The LLVM backend: passes validated memory to the compiled kernels, on torch's threads."""

import math
from collections.abc import Sequence
from ctypes import addressof, c_char
from functools import cache
from struct import Struct
from typing import NoReturn

from torch import Tensor, empty_like

from torchmetrics_pad._torch_compat import is_tracing, reject_tracing
from torchmetrics_pad.backends.interface import (
    RESIZED_STATE_MESSAGE,
    ComputeKernel,
    ElementwiseKernel,
    MergeKernel,
    UpdateKernel,
)
from torchmetrics_pad.backends.llvm import memory, threads
from torchmetrics_pad.backends.llvm.compiler import LANE_COUNT
from torchmetrics_pad.backends.llvm.compute_kernel import (
    build_compute_kernel,
    build_elementwise_kernel,
)
from torchmetrics_pad.backends.llvm.kernel_args import HEADER, Kernel
from torchmetrics_pad.backends.llvm.merge_kernel import build_merge_kernel
from torchmetrics_pad.backends.llvm.update_kernel import build_update_kernel
from torchmetrics_pad.backends.renderer import MAX_UNROLLED_OUTPUTS
from torchmetrics_pad.lowering.batch_spec import BatchShape, Inputs
from torchmetrics_pad.lowering.compute_program import ComputeProgram
from torchmetrics_pad.lowering.elementwise_program import ElementwiseProgram
from torchmetrics_pad.lowering.state_layout import StateLayout
from torchmetrics_pad.lowering.update_program import UpdateProgram

_MIN_WORK_PER_THREAD = 2**18  # In elements × slots.
_get_address = Tensor.data_ptr
_pack_prefix = Struct("3q").pack


class _BoundKernel:
    """A kernel with its table of parameters for one output count."""

    def __init__(self, kernel: Kernel, output_count: int, argument_count: int) -> None:
        self._function = kernel.function
        self._table, self._output_count = kernel.parameters, output_count
        self.call = kernel.function.call
        self.pack = Struct(f"{len(HEADER) - 3 + argument_count}q").pack
        # The first three arguments are the same in every call, unless there are runtime constants.
        self.prefix = b""
        if not self._table.has_runtime_constants:
            self.prefix, self._parameters = self._create_prefix()

    def get_active_prefix(self) -> bytes:
        return self._table.get_active_table(self._create_prefix)[0]

    def _create_prefix(self) -> tuple[bytes, object]:
        """Return the first three arguments, and the owner of the table that they point to."""
        parameters = c_char.from_buffer(self._table.to_array(self._output_count, LANE_COUNT).data)
        return _pack_prefix(0, self._output_count, addressof(parameters)), parameters

    def run(self, is_parallel: bool, *arguments: int) -> None:
        packed = (self.prefix or self.get_active_prefix()) + self.pack(*arguments)
        if is_parallel:
            threads.run_parallel(self._function.address, packed)
        # After a parallel run, this call finds a chunk only if the threads' allocations failed.
        if self.call(packed):
            raise MemoryError("Allocating the workspace of a metric's kernel failed.")


class LlvmBackend:
    """Runs programs as vectorized CPU loops."""

    max_copy_elements = 2**17
    get_storage_dtype = staticmethod(memory.get_storage_dtype)

    def get_max_elements(self, output_count: int, is_partitioned: bool) -> float:
        return math.inf

    def create_update_kernel(self, program: UpdateProgram, output_count: int) -> UpdateKernel:
        layout, state_size = program.layout, program.layout.get_size(output_count)
        unrolled_count = _get_unrolled_count(layout.scalar_slot_count > 0, output_count)
        argument_count = 4 + len(program.signature.tensors)
        kernel = _BoundKernel(
            build_update_kernel(program, unrolled_count), output_count, argument_count
        )
        slot_count = sum(group.dense_slot_count for group in layout.accumulator_groups)
        get_merge_kernel = cache(lambda: self.create_merge_kernel(layout, output_count))

        def update(
            state: Tensor,
            inputs: Inputs,
            shape: BatchShape,
            overwrite: bool = False,
            sample_count: int = 1,
        ) -> None:
            stride = state.numel() // sample_count
            if stride % state_size or not stride:
                raise ValueError(RESIZED_STATE_MESSAGE)
            # Each thread needs a private state, whose cost must be small relative to its chunk's.
            chunk_count = shape.element_count * slot_count // (_MIN_WORK_PER_THREAD + 64 * stride)
            if chunk_count > 1:
                chunk_count = min(chunk_count, shape.row_count, threads.get_thread_count())
            sizes = (stride, shape.row_count, shape.inner_size, stride // state_size)
            addresses = map(_get_address, inputs.values())
            if chunk_count <= 1 or sample_count > 1:
                kernel.run(
                    chunk_count > 1, sample_count, state.data_ptr(), *sizes, overwrite, *addresses
                )
                return
            parts = state.new_empty(chunk_count, *state.shape)
            kernel.run(True, chunk_count, parts.data_ptr(), *sizes, True, *addresses)
            get_merge_kernel()(state.zero_() if overwrite else state, parts)

        return update

    def create_merge_kernel(self, layout: StateLayout, output_count: int) -> MergeKernel:
        kernel = _BoundKernel(build_merge_kernel(layout), output_count, 2)
        state_size = layout.get_size(output_count)

        def merge(state: Tensor, parts: Tensor) -> None:
            if type(parts) is not Tensor:
                _raise_missing_storage()
            value_count = state.numel()
            header = (value_count // state_size, state.data_ptr(), state_size)
            kernel.call(
                kernel.prefix + kernel.pack(*header, parts.data_ptr(), parts.numel() // value_count)
            )

        return merge

    def create_compute_kernel(
        self, program: ComputeProgram, output_count: int, result_template: Tensor
    ) -> ComputeKernel:
        kernel = _BoundKernel(build_compute_kernel(program, result_template.dtype), output_count, 3)
        state_size = program.layout.get_size(output_count)

        def compute(states: Tensor, aux_inputs: Tensor | None = None) -> tuple[Tensor, bool]:
            if type(states) is not Tensor or is_tracing():
                _raise_missing_storage()
            prefix = kernel.prefix or kernel.get_active_prefix()
            if aux_inputs is None and states.shape == (state_size,):  # This is the hot path.
                result = empty_like(result_template)
                packed = kernel.pack(1, states.data_ptr(), 0, 0, 0, result.data_ptr())
                return result, kernel.call(prefix + packed) != 0
            state_count = states.numel() // state_size
            results = result_template.new_empty(states.shape[:-1] + result_template.shape)
            aux = (
                (0, 0)
                if aux_inputs is None
                else (aux_inputs.data_ptr(), aux_inputs.numel() // state_count)
            )
            packed = kernel.pack(
                state_count, states.data_ptr(), state_size, *aux, results.data_ptr()
            )
            return results, kernel.call(prefix + packed) != 0

        return compute

    def create_elementwise_kernel(
        self, program: ElementwiseProgram, output_count: int
    ) -> ElementwiseKernel:
        unrolled_count = _get_unrolled_count(program.needs_whole_rows, output_count)
        argument_count = 4 + len(program.signature.tensors) + len(program.destinations)
        kernel = _BoundKernel(
            build_elementwise_kernel(program, unrolled_count), output_count, argument_count
        )
        state_size = program.layout.get_size(output_count)

        def write(
            results: Sequence[Tensor],
            inputs: Inputs,
            shape: BatchShape,
            state: Tensor | None = None,
            aux_inputs: Tensor | None = None,
            sample_count: int = 1,
        ) -> None:
            chunk_count = shape.element_count * 4 // _MIN_WORK_PER_THREAD
            if chunk_count > 1:
                chunk_count = min(chunk_count, shape.row_count, threads.get_thread_count())
            is_parallel, is_per_sample = chunk_count > 1, sample_count > 1
            kernel.run(
                is_parallel,
                chunk_count if is_parallel and not is_per_sample else sample_count,
                0 if state is None else state.data_ptr(),
                state_size * is_per_sample,
                shape.row_count,
                shape.inner_size,
                0 if aux_inputs is None else aux_inputs.data_ptr(),
                aux_inputs.numel() // sample_count
                if is_per_sample and aux_inputs is not None
                else 0,
                *map(_get_address, inputs.values()),
                *map(_get_address, results),
            )

        return write


def _get_unrolled_count(reads_whole_rows: bool, output_count: int) -> int | None:
    return output_count if reads_whole_rows and output_count <= MAX_UNROLLED_OUTPUTS else None


def _raise_missing_storage() -> NoReturn:
    reject_tracing()
    raise RuntimeError(
        "The metric's state has no storage, as when it was built under FakeTensorMode. "
        "Build the metric outside that mode."
    )
