"""Evaluates graphs on tensors of shape (..., bins, outputs, rows). An unused axis has size 1."""

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmetrics_pad import _torch_compat
from torchmetrics_pad.backends import devices
from torchmetrics_pad.ir.expr import (
    ONE,
    OUTPUTS,
    ZERO,
    Axis,
    Expr,
    Op,
    create_leaf,
    get_constant_value,
)
from torchmetrics_pad.ir.traversal import toposort
from torchmetrics_pad.lowering.state_layout import StateLayout

type Value = Tensor | float | bool
_OUTPUT_DIM = -2

# These operators accept a Python scalar as either operand.
_OPERATORS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.LESS: operator.lt,
    Op.LESS_EQUAL: operator.le,
    Op.EQUAL: operator.eq,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
}
_FUNCTIONS: dict[Op, Callable[..., Tensor]] = {
    Op.DIVIDE: torch.div,
    Op.NEGATE: torch.neg,
    Op.ABS: torch.abs,
    Op.MINIMUM: torch.minimum,
    Op.MAXIMUM: torch.maximum,
    Op.CEIL: torch.ceil,
    Op.SQRT: torch.sqrt,
    Op.EXP: torch.exp,
    Op.LOG: torch.log,
    Op.ERF: torch.erf,
    Op.ATAN: torch.atan,
    Op.NOT: torch.logical_not,
    Op.WHERE: torch.where,
    Op.FROZEN: torch.detach,
    Op.MULTIPLY_ADD: lambda a, b, addend: torch.addcmul(addend, a, b),
    Op.AS_FLOAT32: lambda value: value.float().double(),
}
# These operations can have non-finite derivatives, which turn an upstream gradient of 0 into NaN.
_NONFINITE_GRADIENT_OPS = {Op.MULTIPLY, Op.DIVIDE, Op.SQRT, Op.EXP, Op.LOG, Op.ERF, Op.ATAN}


class Evaluator:
    """Evaluates graphs with torch operations, and caches the value of every node.

    Args:
        device: The device on which constants are created.
        output_count: The size of the output axis.
        read_leaf: Returns the value of a load, a state field, an auxiliary input or a symbol.
        bins: The histogram axes, from the innermost to the outermost.
    """

    def __init__(
        self,
        device: torch.device,
        output_count: int,
        read_leaf: Callable[[Expr], Value],
        bins: Sequence[Axis] = (),
    ) -> None:
        self._device, self._output_count = device, output_count
        self._read_leaf, self._bins = read_leaf, list(bins)
        self._cache: dict[Expr, Value] = {}
        self._is_traced = _torch_compat.is_transformed()

    def __call__(self, root: Expr) -> Tensor:
        return self._as_tensor(self._evaluate_graph(root))

    def _evaluate_graph(self, root: Expr) -> Value:
        for node in toposort([root], lambda node: node in self._cache or _is_not_equal(node)):
            if node not in self._cache:
                self._cache[node] = self._evaluate_node(node)
        return self._cache[root]

    def _evaluate_node(self, node: Expr) -> Value:
        if _is_not_equal(node):  # The two nodes are fused into one operation.
            return self(node.args[0].args[0]) != self._evaluate_graph(node.args[0].args[1])
        op, attr, args = node.op, node.attr, [self._cache[arg] for arg in node.args]
        if op is Op.CONSTANT:
            return self._as_tensor(attr) if node.axes else attr
        if op is Op.RUNTIME_CONSTANT:
            return self._upload_runtime_constant(get_constant_value(node))
        if op is Op.POSITION:
            indices = self._as_tensor(tuple(map(float, range(attr.size or self._output_count))))
            return indices.view(-1, *[1] * (-1 - self._get_dim(attr)))
        if not args:
            return self._read_leaf(node)
        if op in (Op.SUM_OVER, Op.MAX_OVER, Op.RUNNING_SUM):
            return self._apply_along_axis(op, attr, self._as_tensor(args[0]))
        if is_bool_cast(node):
            return self._as_tensor(args[0]).double()
        if op in _NONFINITE_GRADIENT_OPS and any(_is_differentiated(arg) for arg in args):
            return self._apply_with_masked_gradient(op, args)
        return self._apply_op(op, args)

    def _apply_op(self, op: Op, args: Sequence[Value]) -> Tensor:
        if op in _OPERATORS and any(isinstance(arg, Tensor) for arg in args):
            result: Tensor = _OPERATORS[op](*args)
            return result
        return (_FUNCTIONS.get(op) or _OPERATORS[op])(*map(self._as_tensor, args))

    def _apply_with_masked_gradient(self, op: Op, args: Sequence[Value]) -> Tensor:
        """Apply `op` with a gradient of 0 where its derivative is not finite, as kernels do."""
        tensors = [self._as_tensor(arg) for arg in args]
        result = self._apply_op(op, [tensor.detach() for tensor in tensors])
        mask = reduce(operator.and_, (tensor.isfinite() for tensor in (result, *tensors)))
        if op is Op.SQRT:
            mask = mask & (result != 0)
        masked_args = [torch.where(mask, tensor, 1.0) for tensor in tensors]
        return torch.where(mask, self._apply_op(op, masked_args), result)

    def _apply_along_axis(self, op: Op, axis: Axis, value: Tensor) -> Tensor:
        dim = self._get_dim(axis)
        sizes = [1] * max(0, -dim - value.ndim) + list(value.shape)
        sizes[dim] = axis.size or self._output_count
        value = value.expand(sizes)
        if op is Op.RUNNING_SUM:
            return value.cumsum(dim)
        return value.sum(dim, keepdim=True) if op is Op.SUM_OVER else value.amax(dim, keepdim=True)

    def _get_dim(self, axis: Axis) -> int:
        return _OUTPUT_DIM if axis == OUTPUTS else _OUTPUT_DIM - 1 - self._bins.index(axis)

    def _upload_runtime_constant(self, value: Any) -> Tensor:
        """Return `value` on the device. Unlike `_as_tensor`, this never waits for a GPU."""
        if not np.ndim(value):
            return torch.full((1, 1), float(value), dtype=torch.float64, device=self._device)
        values = torch.tensor([*map(float, value)], dtype=torch.float64, device=devices.CPU)
        if self._is_traced:
            return values.to(self._device)[:, None]
        return devices.upload_async(values, self._device)[:, None]

    def _as_tensor(self, value: Value | tuple[float, ...]) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if self._is_traced:  # A cached tensor must be neither created nor used during a trace.
            dtype = torch.bool if isinstance(value, bool) else torch.float64
            return torch.tensor(value, dtype=dtype, device=self._device).reshape(-1, 1)
        return _get_constant(repr(value), value, self._device)


def _is_differentiated(value: Value) -> bool:
    # `requires_grad` does not reflect forward-mode differentiation.
    return isinstance(value, Tensor) and (value.requires_grad or _torch_compat.has_tangents())


def _is_not_equal(node: Expr) -> bool:
    return node.op is Op.NOT and node.args[0].op is Op.EQUAL


def is_bool_cast(node: Expr) -> bool:
    """Return whether `node` converts a Boolean to 1 or 0."""
    return node.op is Op.WHERE and node.args[1] is ONE and node.args[2] is ZERO


@lru_cache(maxsize=4096)
def _get_constant(cache_key: str, value: Any, device: torch.device) -> Tensor:
    """Return `value` on `device`. `cache_key` distinguishes 0.0, -0.0 and False."""
    return devices.upload_constant(np.array(value).reshape(-1, 1), device)


def evaluate_on_tensors(function: Callable[..., Expr], *tensors: Tensor) -> Tensor:
    """Apply a `function` of expressions to broadcastable `tensors`."""
    symbols = [create_leaf(Op.SYMBOL, index) for index in range(len(tensors))]
    return Evaluator(tensors[0].device, 1, lambda node: tensors[node.attr])(function(*symbols))


def evaluate_on_states(
    roots: Sequence[Expr],
    layout: StateLayout,
    output_count: int,
    states: Tensor,
    aux_inputs: Tensor | None = None,
) -> list[Tensor]:
    """Evaluate graphs that read state fields.

    The axes of a result are the leading axes of `states`, the root's histogram axes in descending
    order of name, and the output axis, which has size 1 if the root does not vary by output.
    """
    bins = sorted({axis for node in toposort(roots) for axis in node.axes} - {OUTPUTS})
    read_leaf = create_state_reader(layout, output_count, states, aux_inputs, bins)
    evaluate = Evaluator(states.device, output_count, read_leaf, bins)
    leading_shape, results = states.shape[:-1], []
    for root in roots:
        sizes = [axis.size if axis in root.axes else 1 for axis in reversed(bins)]
        bin_sizes = [axis.size for axis in reversed(bins) if axis in root.axes]
        width = output_count if OUTPUTS in root.axes else 1
        value = evaluate(root).expand(*leading_shape, *sizes, width, 1)
        results.append(value.reshape(*leading_shape, *bin_sizes, width))
    return results


def create_state_reader(
    layout: StateLayout,
    output_count: int,
    states: Tensor,
    aux_inputs: Tensor | None,
    bins: Sequence[Axis] = (),
) -> Callable[[Expr], Tensor]:
    """Return a `read_leaf` function for state fields and auxiliary inputs."""
    leading_shape = states.shape[:-1]

    def read_leaf(node: Expr) -> Tensor:
        width, field_bins = output_count if OUTPUTS in node.axes else 1, ()
        if node.op is Op.AUX_INPUT:
            assert aux_inputs is not None
            row, column = node.attr
            start = row * output_count + column
            values = aux_inputs.reshape(*leading_shape, -1)[..., start : start + width].double()
        else:
            values = states[..., layout.get_slice(node.attr, output_count)]
            field_bins = node.attr.bins
        axes = [*field_bins, *(axis for axis in bins if axis not in field_bins)]
        sizes = (axis.size if axis in field_bins else 1 for axis in axes)
        values = values.reshape(*leading_shape, *sizes, width, 1)
        target_dims = tuple(_OUTPUT_DIM - 1 - bins.index(axis) for axis in axes)
        return values.movedim(tuple(range(_OUTPUT_DIM - len(axes), _OUTPUT_DIM)), target_dims)

    return read_leaf
