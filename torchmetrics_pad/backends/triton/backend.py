"""The Triton backend: chooses each launch's grid, and passes the kernel its arguments."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache

import torch
from torch import Tensor

from torchmetrics_pad.backends import devices
from torchmetrics_pad.backends.interface import (
    RESIZED_STATE_MESSAGE,
    ComputeKernel,
    ElementwiseKernel,
    ForwardKernel,
    ForwardProgram,
    MergeKernel,
    UpdateKernel,
)
from torchmetrics_pad.backends.streams import bind_lock
from torchmetrics_pad.backends.triton import launcher
from torchmetrics_pad.backends.triton.accumulation import MAX_ELEMENTS, MAX_TILES_PER_ITERATION
from torchmetrics_pad.backends.triton.builder import KernelSource
from torchmetrics_pad.backends.triton.compute_kernel import (
    build_compute_kernel,
    build_elementwise_kernel,
)
from torchmetrics_pad.backends.triton.merge_kernel import build_merge_kernel
from torchmetrics_pad.backends.triton.update_kernel import build_forward_kernel, build_update_kernel
from torchmetrics_pad.lowering.batch_spec import BatchShape, Inputs
from torchmetrics_pad.lowering.compute_program import ComputeProgram
from torchmetrics_pad.lowering.elementwise_program import ElementwiseProgram
from torchmetrics_pad.lowering.state_layout import StateLayout
from torchmetrics_pad.lowering.update_program import UpdateProgram

_MAX_INSTANCES = 1056  # This is 8 for each multiprocessor of an H100.
_MAX_SINGLE_CHUNK_TILES = 32  # Up to this many tiles, a second launch costs more than it saves.
_MIN_TILES_PER_CHUNK = 8
_MIN_PARTITION_CHUNK_ROWS = 1024
_MAX_SCRATCH_VALUES = 2**21  # In the partial states of all chunks.
_MAX_ROWS = 2**30  # Row indices have 32 bits.
_MAX_SORTED_ROWS = 2**20  # This bounds the memory of the sort.
_SUPPORTED_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


class TritonBackend:
    """Runs programs as Triton kernels.

    A small batch is one chunk, which is added to the state in place. A large batch fills a partial
    state for each chunk, and a second launch merges those.

    Args:
        device: The device of all tensors.
        split_rows: If given, a batch with more rows has two chunks, so that a small one tests them.
    """

    max_copy_elements = 2**20
    max_forward_elements = 4096  # One instance reads them, so a larger batch needs the grid.

    def __init__(self, device: torch.device, split_rows: int | None = None) -> None:
        self._device, self._split_rows = device, split_rows

    def get_storage_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype in _SUPPORTED_DTYPES:
            return dtype
        return torch.float32 if dtype.is_floating_point else torch.int64

    def get_max_elements(self, output_count: int, is_partitioned: bool) -> float:
        return min(output_count * (_MAX_SORTED_ROWS if is_partitioned else _MAX_ROWS), MAX_ELEMENTS)

    def create_update_kernel(self, program: UpdateProgram, output_count: int) -> UpdateKernel:
        layout, partition_input = program.layout, program.signature.partition_input
        source, instances_per_chunk, tile_rows = build_update_kernel(
            program, output_count, _needs_deterministic_histograms(layout)
        )
        sources = source, build_merge_kernel(layout, output_count)[0]
        launcher.compile_concurrently(
            self._device, *((item.text, item.argument_types) for item in sources)
        )
        launch_kernel, parameters = self._bind(source, output_count)
        merge, state_size = self._create_merge(layout, output_count), layout.get_size(output_count)

        @lru_cache(maxsize=64)
        def plan_launch(
            value_count: int, row_count: int, inner_size: int, overwrite: bool, sample_count: int
        ) -> tuple[int, tuple[int, ...], int]:
            """Return the number of instances, the integers and the number of partial states."""
            if value_count % state_size or not value_count:
                raise ValueError(RESIZED_STATE_MESSAGE)
            partition_count = value_count // state_size // sample_count
            is_sparse = partition_count > row_count and not overwrite
            chunk_count, part_count, min_chunk_rows = sample_count, 0, 0
            if sample_count == 1 and not is_sparse:
                chunk_count = self._count_chunks(row_count, tile_rows, instances_per_chunk)
                chunk_count = min(chunk_count, _MAX_SCRATCH_VALUES // value_count or 1)
                part_count = chunk_count if chunk_count > 1 else 0
                # With whole iterations, every chunk of an aligned input starts aligned.
                step = tile_rows * MAX_TILES_PER_ITERATION
                min_chunk_rows = -(-row_count // (chunk_count * step)) * step
            integers = (
                *(row_count, inner_size, partition_count, chunk_count),
                _MIN_PARTITION_CHUNK_ROWS if partition_input else min_chunk_rows,
                *(int(overwrite or part_count > 0), int(is_sparse)),
            )
            group_count = row_count if is_sparse else chunk_count * partition_count
            return instances_per_chunk * group_count, integers, part_count

        def update(
            state: Tensor,
            inputs: Inputs,
            shape: BatchShape,
            overwrite: bool = False,
            sample_count: int = 1,
        ) -> None:
            instance_count, integers, part_count = plan_launch(
                state.numel(), shape.row_count, shape.inner_size, overwrite, sample_count
            )
            parts = state.new_empty(part_count, state.numel()) if part_count else state
            order = (
                inputs[partition_input.name].view(-1).sort(stable=True) if partition_input else ()
            )
            launch_kernel(instance_count, (parameters, parts, *order, *inputs.values()), integers)
            if part_count:
                merge(state, parts, overwrite)

        return update

    def create_forward_kernel(
        self, program: ForwardProgram, output_count: int, result_template: Tensor
    ) -> ForwardKernel:
        layout, dtype = program.update.layout, result_template.dtype
        source = build_forward_kernel(
            program, output_count, dtype, _needs_deterministic_histograms(layout)
        )
        launch_kernel, parameters = self._bind(source, output_count)
        state_size, is_cpu = layout.get_size(output_count), self._device.type == "cpu"
        with torch.inference_mode(False):
            template = torch.empty_like(result_template, device=self._device)

        def forward(
            state: Tensor, inputs: Inputs, shape: BatchShape, running_state: Tensor | None = None
        ) -> tuple[Tensor, bool]:
            if state.shape == (state_size,):
                sample_count, results = 1, torch.empty_like(template)
            elif running_state is None:
                sample_count, results = len(state), template.new_empty(len(state), *template.shape)
            else:
                raise ValueError(RESIZED_STATE_MESSAGE)
            running_state = state if running_state is None else running_state
            launch_kernel(
                sample_count,
                (parameters, running_state, state, results, *inputs.values()),
                (shape.row_count // sample_count, shape.inner_size),
            )
            return results, is_cpu

        return forward

    def create_merge_kernel(self, layout: StateLayout, output_count: int) -> MergeKernel:
        return self._create_merge(layout, output_count)

    def create_compute_kernel(
        self, program: ComputeProgram, output_count: int, result_template: Tensor
    ) -> ComputeKernel:
        source = build_compute_kernel(program, output_count, result_template.dtype)
        launch_kernel, parameters = self._bind(source, output_count)
        state_size = program.layout.get_size(output_count)
        result_shape, dtype = result_template.shape, result_template.dtype

        def compute(states: Tensor, aux_inputs: Tensor | None = None) -> tuple[Tensor, bool]:
            state_count = states.numel() // state_size
            results = states.new_empty(states.shape[:-1] + result_shape, dtype=dtype)
            # An unused pointer still needs a value.
            aux = states if aux_inputs is None else aux_inputs
            launch_kernel(
                state_count, (parameters, states, aux, results), (aux.numel() // state_count,)
            )
            return results, states.is_cpu

        return compute

    def create_elementwise_kernel(
        self, program: ElementwiseProgram, output_count: int
    ) -> ElementwiseKernel:
        source, instances_per_chunk, tile_rows = build_elementwise_kernel(program, output_count)
        launch_kernel, parameters = self._bind(source, output_count)

        def write(
            results: Sequence[Tensor],
            inputs: Inputs,
            shape: BatchShape,
            state: Tensor | None = None,
            aux_inputs: Tensor | None = None,
            sample_count: int = 1,
        ) -> None:
            row_count = shape.row_count // sample_count
            chunk_count = self._count_chunks(
                row_count, tile_rows, instances_per_chunk * sample_count
            )
            state = parameters if state is None else state  # An unused pointer still needs a value.
            aux = parameters if aux_inputs is None else aux_inputs
            launch_kernel(
                sample_count * chunk_count * instances_per_chunk,
                (parameters, state, aux, *inputs.values(), *results),
                (row_count, shape.inner_size, chunk_count, aux.numel() // sample_count),
            )

        return write

    def _bind(self, source: KernelSource, output_count: int) -> tuple[launcher.Launcher, Tensor]:
        """Return the kernel's launcher and its table of parameters."""
        launch_kernel = launcher.create_launcher(source.text, source.argument_types, self._device)
        table, device = source.parameters, self._device
        if not table.has_runtime_constants:
            return launch_kernel, devices.upload_constant(table.to_array(output_count), device)

        def upload_table() -> tuple[Tensor, AbstractContextManager[object]]:
            tensor = devices.upload_async(torch.from_numpy(table.to_array(output_count)), device)
            return tensor, bind_lock(nullcontext(), tensor)  # Other streams wait for the upload.

        def launch_with_active_table(
            instance_count: int, tensors: Sequence[Tensor], integers: Sequence[int]
        ) -> None:
            tensor, stream_lock = table.get_active_table(upload_table)
            with stream_lock:
                launch_kernel(instance_count, (tensor, *tensors[1:]), integers)

        return launch_with_active_table, devices.create_zeros((1,), device)

    def _count_chunks(self, row_count: int, tile_rows: int, instances_per_chunk: int) -> int:
        if self._split_rows:
            return 2 if row_count > self._split_rows else 1
        if (tile_count := row_count // tile_rows) <= _MAX_SINGLE_CHUNK_TILES:
            return 1
        return max(
            1, min(tile_count // _MIN_TILES_PER_CHUNK, _MAX_INSTANCES // instances_per_chunk)
        )

    def _create_merge(self, layout: StateLayout, output_count: int) -> Callable[..., None]:
        source, instances_per_partition = build_merge_kernel(layout, output_count)
        launch_kernel, parameters = self._bind(source, output_count)
        state_size = layout.get_size(output_count)

        def merge(state: Tensor, parts: Tensor, overwrite: bool = False) -> None:
            partition_count = state.numel() // state_size
            launch_kernel(
                partition_count * instances_per_partition,
                (parameters, state, parts),
                (partition_count, parts.numel() // state.numel(), int(overwrite)),
            )

        return merge


def _needs_deterministic_histograms(layout: StateLayout) -> bool:
    has_histograms = any(accumulators.histograms for accumulators in layout.accumulator_groups)
    return has_histograms and torch.are_deterministic_algorithms_enabled()
