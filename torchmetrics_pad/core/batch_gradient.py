"""Makes the value that a single metric's `forward` returns differentiable.

Most callers only log that value, so nothing is computed for the gradient until `backward`.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from torchmetrics_pad.core.functional_score import FunctionalScore
from torchmetrics_pad.core.spec import MetricSpec


@lru_cache(maxsize=512)
def get_functional(spec: MetricSpec, output_count: int) -> FunctionalScore:
    """Return the float64 functional that scores a batch as the metric of `spec` does."""
    return FunctionalScore(
        replace(spec, entries=spec.entries[:1]), metric_output_count=output_count
    )


def attach_gradient(
    value: Tensor, inputs: Mapping[str, Tensor], functional: Callable[[Any], Tensor]
) -> Tensor:
    """Return a copy of `value` whose backward pass differentiates `functional(inputs)`."""
    # Autograd cannot save an inference tensor, such as a teacher model's output.
    tensors = [tensor.clone() if tensor.is_inference() else tensor for tensor in inputs.values()]
    return _apply_deferred_gradient((value, tuple(inputs), functional), *tensors)


class _DeferredGradient(torch.autograd.Function):
    """Passes a value through, and recomputes it from the inputs in the backward pass."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Tensor, Any, Any], *tensors: Tensor) -> Tensor:
        value, ctx.names, ctx.functional = arguments
        ctx.save_for_backward(*tensors)
        return value.clone()  # The metric caches `value`, which must stay without a graph.

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needs_grad, create_graph = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad():  # With views, a tensor that is passed twice gets both gradients.
            views = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            value = ctx.functional(dict(zip(ctx.names, views, strict=True)))
        sources = list(compress(views, needs_grad))
        gradients = iter(
            torch.autograd.grad(
                value,
                sources,
                grad_output.to(value.device),
                create_graph=create_graph,
                materialize_grads=True,
            )
        )
        return None, *[next(gradients) if is_needed else None for is_needed in needs_grad]


# This skips `Function.apply`, which only prepares for transforms; those use torch's operators.
_apply_deferred_gradient: Callable[..., Tensor] = super(
    torch.autograd.Function, _DeferredGradient
).apply
