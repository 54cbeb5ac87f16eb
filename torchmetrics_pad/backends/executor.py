"""Adapts a backend's kernels to tensors of any strides, dtype and size."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torchmetrics_pad._torch_compat import is_zero_tensor
from torchmetrics_pad.backends import devices, self_test
from torchmetrics_pad.backends.forward import chain_kernels, create_forward_kernel
from torchmetrics_pad.backends.interface import (
    ComputeKernel,
    ElementwiseKernel,
    ForwardKernel,
    ForwardProgram,
    KernelBackend,
    MergeKernel,
    UpdateKernel,
)
from torchmetrics_pad.backends.selection import TRITON_DEVICE_TYPES, prefers_triton, select_backend
from torchmetrics_pad.backends.torch.backend import TorchBackend
from torchmetrics_pad.backends.triton.backend import TritonBackend
from torchmetrics_pad.lowering.batch_spec import BatchShape, BatchSpec, Inputs, split_batch
from torchmetrics_pad.lowering.compute_program import ComputeProgram
from torchmetrics_pad.lowering.elementwise_program import ElementwiseProgram
from torchmetrics_pad.lowering.options import Backend
from torchmetrics_pad.lowering.state_layout import StateLayout
from torchmetrics_pad.lowering.update_program import UpdateProgram

_MIN_BLOCKED_COPY_WIDTH = 128
# Triton's compile time grows steeply with the number of ensemble members, to minutes above these.
_MAX_TRITON_UPDATE_MEMBERS, _MAX_TRITON_ELEMENTWISE_MEMBERS = 32, 16


class Executor:
    """Creates and caches the kernels for states of one layout on one device."""

    def __init__(
        self, layout: StateLayout, output_count: int, backend: Backend, device: torch.device
    ) -> None:
        self._layout, self._output_count = layout, output_count
        self._requested_backend, self._device = backend, device
        self._kernels: dict[Hashable, tuple[KernelBackend, Any]] = {}

    @cached_property
    def merge(self) -> MergeKernel:
        """The kernel that merges states."""
        layout, output_count = self._layout, self._output_count
        return self._get_kernel(
            layout,
            lambda backend: backend.create_merge_kernel(layout, output_count),
            partial(self_test.run_merge, layout, output_count),
        )[1]

    def get_compute_kernel(
        self,
        program: ComputeProgram,
        result_shape: tuple[int, ...],
        dtype: torch.dtype = torch.float64,
    ) -> ComputeKernel:
        """Return the kernel that computes a result of `result_shape` and `dtype` for each state."""
        if cached := self._kernels.get((program, dtype)):
            kernel: ComputeKernel = cached[1]
            return kernel
        template = _create_template(result_shape, dtype)
        return self._get_kernel(
            (program, dtype),
            lambda backend: backend.create_compute_kernel(program, self._output_count, template),
            partial(self_test.run_compute, program, self._output_count, template),
        )[1]

    def get_update_kernel(
        self, program: UpdateProgram, batch: BatchSpec, example_inputs: Inputs
    ) -> UpdateKernel:
        """Return the kernel for inputs with the dtypes, shapes and strides of `example_inputs`."""
        if not batch.shape.element_count:
            return _update_with_empty_batch
        backend, kernel = self._get_kernel(
            program,
            lambda backend: backend.create_update_kernel(program, self._output_count),
            partial(self_test.run_update, program, self._output_count),
            is_too_large_for_triton=self._count_members(batch) > _MAX_TRITON_UPDATE_MEMBERS,
        )
        is_partitioned = batch.signature.partition_input is not None
        max_elements = self._get_max_elements(backend, batch, is_partitioned)
        if _can_read_in_place(backend, batch, example_inputs, max_elements):
            return kernel

        def update_from_copies(
            state: Tensor,
            inputs: Inputs,
            shape: BatchShape,
            overwrite: bool = False,
            sample_count: int = 1,
        ) -> None:
            chunk_size = int(min(backend.max_copy_elements, max_elements))
            # Chunks need a second state, so a batch that is smaller than the state is not split.
            is_small = shape.element_count <= min(max_elements, state.numel() // len(inputs))
            if sample_count > 1 or is_small:
                chunk_size = shape.element_count
            chunks = split_batch(batch.align_inputs(inputs), shape, chunk_size)
            if shape.element_count <= chunk_size:
                copies = _make_readable(backend, next(chunks)[0])
                kernel(state, copies, shape, overwrite, sample_count)
                return
            # With a temporary state, an interrupted update adds none of the chunks.
            batch_state = state if overwrite else torch.empty_like(state)
            for index, (chunk, chunk_shape) in enumerate(chunks):
                kernel(batch_state, _make_readable(backend, chunk), chunk_shape, index == 0)
            if not overwrite:
                self.merge(state, batch_state)

        return update_from_copies

    def get_forward_kernel(
        self,
        program: ForwardProgram,
        result_shape: tuple[int, ...],
        dtype: torch.dtype,
        batch: BatchSpec,
        example_inputs: Inputs,
        sample_count: int = 1,
    ) -> ForwardKernel:
        """Return the kernel that scores a batch. On a GPU, a small batch takes a single launch."""
        device, output_count = self._device, self._output_count
        max_elements = TritonBackend.max_forward_elements * sample_count
        if (
            batch.shape.element_count
            and prefers_triton(self._requested_backend, device)
            and self._count_members(batch) <= _MAX_TRITON_UPDATE_MEMBERS
            and _can_read_in_place(TritonBackend(device), batch, example_inputs, max_elements)
        ):
            template = _create_template(result_shape, dtype)
            return self._get_kernel(
                (program, dtype),
                partial(create_forward_kernel, program, output_count, template),
                partial(self_test.run_forward, program, output_count, template),
            )[1]
        return chain_kernels(
            self.get_update_kernel(program.update, batch, example_inputs),
            self.merge if program.has_running_state else None,
            self.get_compute_kernel(program.compute, result_shape, dtype),
        )

    def get_elementwise_kernel(
        self, program: ElementwiseProgram, batch: BatchSpec, example_inputs: Inputs
    ) -> ElementwiseKernel:
        """Return the kernel for inputs with the dtypes, shapes and strides of `example_inputs`."""
        if not batch.shape.element_count:
            return _write_empty_batch
        backend, kernel = self._get_kernel(
            program,
            lambda backend: backend.create_elementwise_kernel(program, self._output_count),
            partial(self_test.run_elementwise, program, self._output_count),
            is_too_large_for_triton=self._count_members(batch) > _MAX_TRITON_ELEMENTWISE_MEMBERS,
        )
        specs = [destination.tensor for destination in program.destinations]
        max_elements = self._get_max_elements(backend, batch, is_partitioned=False)
        can_write = all(backend.get_storage_dtype(spec.dtype) is spec.dtype for spec in specs)
        if can_write and _can_read_in_place(backend, batch, example_inputs, max_elements):
            return kernel

        def write_through_copies(
            results: Sequence[Tensor],
            inputs: Inputs,
            shape: BatchShape,
            state: Tensor | None = None,
            aux_inputs: Tensor | None = None,
            sample_count: int = 1,
        ) -> None:
            views = {
                spec.name: result.view(*(shape.row_sizes if spec.per_row else shape.sizes), -1)
                for spec, result in zip(specs, results, strict=True)
            }
            chunk_size = int(min(backend.max_copy_elements, max_elements))
            chunk_size = shape.element_count if sample_count > 1 else chunk_size
            tensors = batch.align_inputs(inputs) | views
            for chunk, chunk_shape in split_batch(tensors, shape, chunk_size):
                destinations = [chunk.pop(name) for name in views]
                buffers = [_allocate_buffer(backend, destination) for destination in destinations]
                copies = _make_readable(backend, chunk)
                kernel(buffers, copies, chunk_shape, state, aux_inputs, sample_count)
                for destination, buffer in zip(destinations, buffers, strict=True):
                    destination.copy_(buffer)

        return write_through_copies

    def _count_members(self, batch: BatchSpec) -> int:
        """Return the number of ensemble members, which is 1 if `preds` has no member axis."""
        preds = batch.signature.get_tensor("preds")
        return preds.slot_count if preds and self._layout.has_members else 1

    def _get_max_elements(
        self, backend: KernelBackend, batch: BatchSpec, is_partitioned: bool
    ) -> float:
        max_elements = backend.get_max_elements(self._output_count, is_partitioned)
        if isinstance(backend, TorchBackend):  # It keeps the intermediate tensors of every member.
            return max_elements // self._count_members(batch)
        return max_elements

    def _get_kernel[Kernel](
        self,
        key: Hashable,
        create_kernel: Callable[[KernelBackend], Kernel],
        run_self_test: Callable[[KernelBackend, torch.device], list[Tensor]],
        is_too_large_for_triton: bool = False,
    ) -> tuple[KernelBackend, Kernel]:
        if key not in self._kernels:
            kernel_key = (key, self._output_count)
            requested, has_triton = (
                self._requested_backend,
                self._device.type in TRITON_DEVICE_TYPES,
            )
            if requested == "auto" and has_triton and is_too_large_for_triton:
                requested = "torch"
            backend = select_backend(requested, self._device, kernel_key, run_self_test)
            self._kernels[key] = backend, create_kernel(backend)
        return self._kernels[key]


def _create_template(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return devices.create_zeros(shape, devices.CPU).to(dtype)


def _update_with_empty_batch(
    state: Tensor, inputs: Inputs, shape: BatchShape, overwrite: bool = False, sample_count: int = 1
) -> None:
    if overwrite:
        state.zero_()


def _write_empty_batch(*args: object, **kwargs: object) -> None:
    """Do nothing, because the results have no elements."""


def _can_read_in_place(
    backend: KernelBackend, batch: BatchSpec, inputs: Inputs, max_elements: float
) -> bool:
    return (
        not batch.per_sequence
        and batch.shape.element_count <= max_elements
        and all(_is_readable(backend, tensor) for tensor in inputs.values())
    )


def _is_readable(backend: KernelBackend, tensor: Tensor) -> bool:
    """Return whether the tensor's memory holds its values in order, in a supported dtype."""
    return (
        tensor.dtype is backend.get_storage_dtype(tensor.dtype)
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and not is_zero_tensor(tensor)
    )


def _make_readable(backend: KernelBackend, inputs: Inputs) -> Inputs:
    return {
        name: tensor if _is_readable(backend, tensor) else _copy_to_buffer(backend, tensor)
        for name, tensor in inputs.items()
    }


def _allocate_buffer(backend: KernelBackend, tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=backend.get_storage_dtype(tensor.dtype))


def _copy_to_buffer(backend: KernelBackend, tensor: Tensor) -> Tensor:
    buffer, tensor = _allocate_buffer(backend, tensor), tensor.detach()
    # A third axis avoids torch's blocked copy of transposed matrices, which is slow on narrow ones.
    if tensor.shape[-1] < _MIN_BLOCKED_COPY_WIDTH:
        return buffer[None].copy_(tensor[None])[0]
    return buffer.copy_(tensor)
