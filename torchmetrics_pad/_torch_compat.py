"""Wraps every private torch name that the package uses, so that an upgrade affects one module.

The predicates detect tracing and function transforms. Generated kernels cannot run under either,
because they read raw addresses, which no tracer records and which fake tensors do not have.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import _C, _compile
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree

TORCH_LIBRARY_PATH = _C.__file__
DropoutBase = torch.nn.modules.dropout._DropoutNd
tree_map = _pytree.tree_map
is_fake = fake_tensor.is_fake
is_zero_tensor = torch.Tensor._is_zerotensor
is_deterministic = _C._get_deterministic_algorithms
# This is equivalent to `torch.compiler.disable`, but does not import the compiler.
disable_dynamo = _compile._disable_dynamo

_is_functorch_active = _C._are_functorch_transforms_active
_count_dispatch_modes = _C._len_torch_dispatch_stack
_count_function_modes = _C._len_torch_function_stack
_TRACING_MODES = [getattr(_C._TorchDispatchModeKey, key) for key in ("FAKE", "PROXY", "FUNCTIONAL")]
_PRE_DISPATCH = _C.DispatchKey.PreDispatch


def get_raw_stream(device_index: int) -> int:
    """Return the handle of the current CUDA stream. CPU-only builds of torch lack this call."""
    return _C._cuda_getCurrentRawStream(device_index)


def get_default_store() -> Any:
    """Return the key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def mark_dynamo_constant[F: Callable[..., Any]](function: F) -> F:
    """Apply `torch.compiler.assume_constant_result` without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_tracing() -> bool:
    """Return whether a tracer or a `torch.func` transform intercepts torch's operators.

    A dispatch mode that only observes, such as a profiler's, does not count.
    """
    return bool(
        _is_functorch_active()
        or (_count_dispatch_modes() and any(_C._get_dispatch_mode(key) for key in _TRACING_MODES))
        or (_count_function_modes() and _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH))
    )


def is_transformed() -> bool:
    """Return whether Dynamo, forward-mode differentiation or `is_tracing` applies."""
    return is_dynamo_compiling() or forward_ad._current_level >= 0 or is_tracing()


def reject_tracing() -> None:
    """Raise `RuntimeError` if `is_tracing`, before a metric's state is read or replaced."""
    if is_tracing():
        raise RuntimeError(
            "A metric's state cannot be read or replaced under FakeTensorMode, make_fx, "
            "torch.export or a torch.func transform; only `update` and `forward` can be traced. "
            "Call `compute`, `reset`, reports and merges outside the traced region."
        )


def has_tangents() -> bool:
    """Return whether forward-mode differentiation is active."""
    return bool(forward_ad._current_level >= 0)


def has_implicit_gradients() -> bool:
    """Return whether a tensor may be differentiated although its `requires_grad` is False."""
    return has_tangents() or _is_functorch_active()
