"""The kernel plan of a functional, and the autograd function that runs its gradient kernel."""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, Protocol

import torch
from torch import Tensor, contiguous_format, empty_like, is_grad_enabled

from torchmetrics_pad._torch_compat import is_transformed
from torchmetrics_pad.backends.devices import create_zeros
from torchmetrics_pad.backends.interface import ElementwiseKernel, ForwardKernel, ForwardProgram
from torchmetrics_pad.core import sample_buffer
from torchmetrics_pad.core.compiled_programs import CompiledPrograms
from torchmetrics_pad.core.kernel_plan import KernelPlan, get_plan_key
from torchmetrics_pad.core.programs import FunctionalPrograms
from torchmetrics_pad.ir.runtime_constants import ACTIVE_CONSTANTS, call_with_constants
from torchmetrics_pad.lowering.batch_spec import BatchShape, BatchSpec, Inputs


class _Functional(Protocol):
    """The members of `FunctionalScore` that its plans use."""

    programs: FunctionalPrograms
    per_sample: bool

    def compute_with_torch(self, inputs: Inputs) -> Tensor: ...

    def compute_vectors_with_torch(self, inputs: Inputs) -> Tensor: ...

    def average_samples(self, vectors: Tensor) -> Tensor: ...


class FunctionalPlan(KernelPlan):
    """A `KernelPlan` that also has the compute kernel and the gradient kernels of a functional."""

    def __init__(
        self,
        functional: _Functional,
        compiled: CompiledPrograms,
        batch: BatchSpec,
        inputs: Inputs,
        sample_count: int,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(compiled, batch, inputs)
        self._functional, self._compiled = functional, compiled
        self._sample_count, self._dtype = sample_count, dtype
        self._key, self._input_names = get_plan_key(inputs), tuple(inputs)
        programs, per_sample = functional.programs, functional.per_sample
        program = programs.result_program
        size = program.get_size(compiled.output_count)
        result_shape = (size,) if programs.is_per_output or per_sample else ()
        if self.channel_count:
            self._compute_kernel = self.executor.get_compute_kernel(program, result_shape, dtype)
            self._forward_kernel: ForwardKernel = self._score_with_order_statistics
        else:
            self._forward_kernel = self.executor.get_forward_kernel(
                ForwardProgram(self._update_program, program, has_running_state=False),
                *(result_shape, dtype, batch, inputs, sample_count),
            )
        sample_shape = (sample_count,) if per_sample else ()
        self._state_template = create_zeros((*sample_shape, compiled.state_size), self.device)
        self._tracked_names = [
            name
            for name in inputs
            if programs.is_differentiable or name in programs.gradient_inputs
        ]
        self._gradient_kernels: dict[Hashable, ElementwiseKernel] = {}

    def __call__(self, inputs: Inputs) -> Tensor:
        if is_grad_enabled():
            for name in self._tracked_names:
                if inputs[name].requires_grad:
                    return self._call_with_gradient(inputs)
        functional, vectors = self._functional, self.run_forward(inputs)[0]
        return functional.average_samples(vectors) if functional.per_sample else vectors

    def _call_with_gradient(self, inputs: Inputs) -> Tensor:
        functional = self._functional
        if self._compiled.spec.options.backend == "torch" and not self.channel_count:
            return functional.compute_with_torch(inputs)
        vectors = _apply_kernel_gradient((self, inputs), *inputs.values())
        return functional.average_samples(vectors) if functional.per_sample else vectors

    def run_forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the result, before any mean over samples, and the accumulator of the batch."""
        state = empty_like(self._state_template)
        vectors, may_have_invalid_inputs = self._forward_kernel(state, inputs, self.shape)
        if may_have_invalid_inputs:
            self._compiled.warn_failed_checks(state)
        return vectors, state

    def _score_with_order_statistics(
        self, state: Tensor, inputs: Inputs, shape: BatchShape, running_state: Tensor | None = None
    ) -> tuple[Tensor, bool]:
        sample_buffer.validate_size(None, 8 * self.channel_count * shape.element_count)
        aux_inputs = self._compiled.compute_aux_inputs(self.extract_samples(inputs))
        self.update_kernel(state, inputs, shape, True, self._sample_count)
        return self._compute_kernel(state, aux_inputs)

    def run_backward(
        self,
        tensors: Sequence[Tensor],
        needs_grad: tuple[bool, ...],
        state: Tensor,
        grad_output: Tensor,
    ) -> Sequence[Tensor]:
        """Return the gradients of the input `tensors` that `needs_grad` selects."""
        inputs = dict(zip(self._input_names, tensors, strict=True))
        if is_grad_enabled() or is_transformed():
            return self._differentiate_with_torch(inputs, needs_grad, grad_output)
        # The key is read again, because hooks may restore saved tensors with different strides.
        plan_key = get_plan_key({**inputs, "": grad_output})
        if (kernel := self._gradient_kernels.get((needs_grad, plan_key))) is None:
            kernel = None if plan_key is None else self._create_gradient_kernel(inputs, needs_grad)
            if kernel is None:
                return self._differentiate_with_torch(inputs, needs_grad, grad_output)
            if (dense_grad_output := grad_output.resolve_neg().contiguous()) is grad_output:
                self._gradient_kernels[needs_grad, plan_key] = kernel
            grad_output = dense_grad_output
        gradients = [
            empty_like(tensor, memory_format=contiguous_format)
            for tensor in compress(tensors, needs_grad)
        ]
        kernel(gradients, inputs, self.shape, state, grad_output, self._sample_count)
        return gradients

    def _create_gradient_kernel(
        self, inputs: Inputs, needs_grad: tuple[bool, ...]
    ) -> ElementwiseKernel | None:
        """Return None if no kernel can write these gradients, as for a per-sequence weight."""
        programs, batch = self._functional.programs, self.batch
        names = tuple(compress(inputs, needs_grad))
        has_kernel = programs.has_gradient_kernel and batch.per_sequence.isdisjoint(names)
        if not has_kernel or get_plan_key(inputs) != self._key:
            return None
        program = programs.get_gradient_program(batch.signature, names, self._dtype)
        return self.executor.get_elementwise_kernel(program, batch, inputs)

    def _differentiate_with_torch(
        self, inputs: Inputs, needs_grad: tuple[bool, ...], grad_output: Tensor
    ) -> Sequence[Tensor]:
        """Compute gradients that have no kernel, or that are differentiated again or batched."""
        if self.channel_count:
            raise NotImplementedError(
                f"`{self._compiled.spec.entries[0].key}` uses a quantile or ranks, whose gradient "
                f"is not implemented, but {list(compress(inputs, needs_grad))} require one. Detach "
                "them, or train on another score."
            )
        create_graph = is_grad_enabled()
        with torch.enable_grad():  # With views, a tensor that is passed twice gets both gradients.
            inputs = {name: value.view_as(value) for name, value in inputs.items()}
            vectors = self._functional.compute_vectors_with_torch(inputs)
        sources = list(compress(inputs.values(), needs_grad))
        if not vectors.requires_grad:
            return [torch.zeros_like(source) for source in sources]
        return torch.autograd.grad(
            vectors, sources, grad_output, create_graph=create_graph, materialize_grads=True
        )


class _KernelGradient(torch.autograd.Function):
    """Connects `FunctionalPlan.run_forward` and `run_backward` to autograd."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[FunctionalPlan, Inputs], *tensors: Tensor) -> Tensor:
        plan, inputs = arguments
        vectors, state = plan.run_forward(inputs)
        ctx.call = plan, state, ACTIVE_CONSTANTS.get()
        ctx.save_for_backward(*tensors)
        return vectors

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (plan, state, constants), needs_grad = ctx.call, ctx.needs_input_grad[1:]
        arguments = (ctx.saved_tensors, needs_grad, state, grad_output)
        gradients = iter(
            plan.run_backward(*arguments)
            if constants is None
            else call_with_constants(constants, plan.run_backward, *arguments)
        )
        return None, *[next(gradients) if is_needed else None for is_needed in needs_grad]


# This skips `Function.apply`, which only prepares for transforms; those use torch's operators.
_apply_kernel_gradient: Callable[..., Tensor] = super(
    torch.autograd.Function, _KernelGradient
).apply
