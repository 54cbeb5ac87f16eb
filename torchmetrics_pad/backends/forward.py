"""Creates forward kernels. Only Triton has a fused one, because a launch costs microseconds."""

from torch import Tensor

from torchmetrics_pad.backends.interface import (
    ComputeKernel,
    ForwardKernel,
    ForwardProgram,
    KernelBackend,
    MergeKernel,
    UpdateKernel,
)
from torchmetrics_pad.backends.triton.backend import TritonBackend
from torchmetrics_pad.lowering.batch_spec import BatchShape, Inputs


def create_forward_kernel(
    program: ForwardProgram, output_count: int, result_template: Tensor, backend: KernelBackend
) -> ForwardKernel:
    """Return the backend's fused kernel, or else a chain of its separate kernels."""
    if isinstance(backend, TritonBackend):
        return backend.create_forward_kernel(program, output_count, result_template)
    return chain_kernels(
        backend.create_update_kernel(program.update, output_count),
        backend.create_merge_kernel(program.update.layout, output_count),
        backend.create_compute_kernel(program.compute, output_count, result_template),
    )


def chain_kernels(
    update: UpdateKernel, merge: MergeKernel | None, compute: ComputeKernel
) -> ForwardKernel:
    """Return the forward kernel that runs three separate kernels."""

    def forward(
        state: Tensor, inputs: Inputs, shape: BatchShape, running_state: Tensor | None = None
    ) -> tuple[Tensor, bool]:
        update(state, inputs, shape, True, len(state) if state.ndim > 1 else 1)
        if merge is not None and running_state is not None:
            merge(running_state, state)
        return compute(state)

    return forward
