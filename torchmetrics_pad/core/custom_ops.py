"""The custom operators through which torch's tracers call metrics and functionals.

A traced graph cannot hold a Python object, so an operator receives a string handle and looks the
object up when the graph runs. Named inputs are passed as space-separated names and a tensor list.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmetrics_pad._torch_compat import disable_dynamo, mark_dynamo_constant

_LIBRARY: Any = torch.library.Library("torchmetrics_pad", "DEF")  # type: ignore[no-untyped-call]
_HANDLE_COUNTER = itertools.count()

# Metrics, scores and losses by handle. An entry is removed when its object is garbage collected.
OWNERS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
# Functionals by digest. They are never removed, because compiled code can outlive their callers.
FUNCTIONS: dict[str, Any] = {}


# A function with this decorator runs while Dynamo traces, and its result becomes a constant.
mark_trace_constant = mark_dynamo_constant


def register_owner(owner: object) -> str:
    """Add `owner` to `OWNERS` and return its handle."""
    OWNERS[handle := str(next(_HANDLE_COUNTER))] = owner
    return handle


@disable_dynamo
def call_eagerly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` after a graph break. This adds overhead, so use it only while tracing."""
    return function(*args, **kwargs)


def define_operator(
    schema: str, implementation: Callable[..., Any], fake_implementation: Callable[..., Any]
) -> Any:
    """Register and return an operator that tracers record as one node, outside CUDA graphs."""
    name = _LIBRARY.define(schema, tags=[torch.Tag.cudagraph_unsafe])
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.torchmetrics_pad, name).default
    torch.library.register_fake(operator, fake_implementation, lib=_LIBRARY)
    return operator


# Functionals


def call_function(handle: str, arguments: dict[str, Any]) -> Tensor:
    """Call the functional that is registered under `handle`."""
    result: Tensor = FUNCTIONS[handle](arguments)
    return result


def _compute_score(handle: str, names: str, values: Sequence[Tensor]) -> Tensor:
    return call_function(handle, dict(zip(names.split(), values, strict=True)))


# Dynamo treats this operator as opaque. Later tracers and `vmap` decompose it into ATen operators.
_LIBRARY.define("score(str handle, str names, Tensor[] values) -> Tensor")
_LIBRARY.impl("score", _compute_score, "CompositeImplicitAutograd")
_LIBRARY.impl("score", _compute_score, "FuncTorchBatchedDecomposition")
score_op = torch.ops.torchmetrics_pad.score.default

order_statistics_op = define_operator(
    "order_statistics(str handle, Tensor samples, int statistic_count) -> Tensor",
    lambda handle, samples, _: FUNCTIONS[handle].compute_aux_inputs(samples),
    lambda _, samples, statistic_count: samples.new_empty(1, statistic_count, samples.shape[-1]),
)


# Metrics


def trace_update(metric: Any, arguments: dict[str, Any], return_result: bool) -> Any:
    """Record an operator that adds `arguments` to `metric` whenever the traced graph runs.

    With `return_result`, return the result for that batch, as `forward` does.
    """
    if not all(isinstance(value, Tensor) for value in arguments.values()):
        return call_eagerly(metric.accumulate_batch, arguments, return_result)
    names, values = " ".join(arguments), [value.detach() for value in arguments.values()]
    if not return_result:
        return _update_op(metric.handle, names, values, 0)
    lengths = _get_result_lengths(metric.handle, infer_output_count(metric, arguments["target"]))
    vector = _update_op(metric.handle, names, values, sum(length or 1 for _, length in lengths))
    result, start = {}, 0
    for key, length in lengths:
        result[key] = vector[start : start + length] if length else vector[start]
        start += length or 1
    return result[lengths[0][0]] if metric.returns_tensor else result


def infer_output_count(metric: Any, target: Tensor) -> int:
    """Return the number of outputs in `target` if `metric` infers it from there, and else 0."""
    if not metric.state_store.infers_output_count or target.ndim < 2:
        return 0
    return int(target.shape[metric.spec.options.dim])


@mark_trace_constant
def _get_result_lengths(handle: str, output_count: int) -> tuple[tuple[str, int], ...]:
    """Return each result key of a metric with the length of its value, which is 0 for a scalar."""
    metric = OWNERS[handle]
    indices = metric.get_result_index(output_count or None).values()
    lengths = (0 if isinstance(index, int) else index.stop - index.start for index in indices)
    return tuple(zip(metric.keys(), lengths, strict=True))


def _update_metric(handle: str, names: str, values: Sequence[Tensor], result_size: int) -> Tensor:
    """Add a batch to a metric, and return the batch's result as a vector unless its size is 0."""
    metric, arguments = OWNERS[handle], dict(zip(names.split(), values, strict=True))
    result = metric.accumulate_batch(arguments, result_size > 0)
    if not result_size:
        return values[0].new_empty(0, dtype=torch.float64)
    tensors = [result] if metric.returns_tensor else result.values()
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _vmap_update(
    info: Any, in_dims: Any, handle: str, names: str, values: Sequence[Tensor], result_size: int
) -> tuple[Tensor, int]:
    """Add each slice along the mapped axis as a separate batch."""
    results = []
    for index in range(info.batch_size):
        pairs = zip(values, in_dims[2], strict=True)
        slices = [value if dim is None else value.select(dim, index) for value, dim in pairs]
        results.append(_update_op(handle, names, slices, result_size))
    return torch.stack(results), 0


_update_op = define_operator(
    "update(str handle, str names, Tensor[] values, SymInt result_size) -> Tensor",
    _update_metric,
    lambda _, names, values, result_size: values[0].new_empty(result_size, dtype=torch.float64),
)
torch.fx.node.has_side_effect(_update_op)
torch.library.register_vmap(_update_op, _vmap_update, lib=_LIBRARY)
