"""Renders expression graphs as lines of code. The LLVM and Triton backends supply the syntax."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from itertools import groupby
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from torchmetrics_pad.backends import transcendental
from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.expr import (
    CONSTANT_OPS,
    INLINE_CONSTANTS,
    OUTPUTS,
    REDUCE_OPS,
    TRUE,
    Axis,
    Expr,
    Op,
    create_leaf,
    get_constant_value,
    where,
)
from torchmetrics_pad.ir.runtime_constants import ACTIVE_CONSTANTS
from torchmetrics_pad.lowering.update_program import Increment

# A row of up to this many outputs is read one output at a time, and a longer one as vectors.
MAX_UNROLLED_OUTPUTS = 8

# These operations are rendered through simpler ones.
DECOMPOSITIONS: dict[Op, Callable[..., Expr]] = {
    Op.MINIMUM: transcendental.minimum,
    Op.MAXIMUM: transcendental.maximum,
    Op.ATAN: transcendental.atan,
    Op.FROZEN: lambda value: value,
}


def create_symbol(name: object, is_bool: bool = False) -> Expr:
    """Return a graph node that stands for a value of the generated code."""
    return create_leaf(Op.SYMBOL, str(name), is_bool=is_bool)


class ParameterTable:
    """A graph's constants. Code reads them from a table, so one kernel serves all their values."""

    def __init__(self) -> None:
        self._row_indices: dict[Expr, int] = {}

    def get_row_index(self, node: Expr) -> int:
        return self._row_indices.setdefault(node, len(self._row_indices))

    @property
    def has_runtime_constants(self) -> bool:
        return any(node.op is Op.RUNTIME_CONSTANT for node in self._row_indices)

    def get_active_table[Table](self, create_table: Callable[[], Table]) -> Table:
        """Return the result of `create_table`, which is called once for the active constants."""
        tables = ACTIVE_CONSTANTS.get().cache
        table: Table = tables.get(create_table) or tables.setdefault(create_table, create_table())
        return table

    def to_array(self, output_count: int, padding: int = 0) -> np.ndarray[Any, Any]:
        """Return a row for each constant. `padding` columns wrap around to the first outputs."""
        table = np.zeros((max(1, len(self._row_indices)), output_count + padding))
        for node, row_index in self._row_indices.items():
            values = np.arange(output_count) if node.op is Op.POSITION else get_constant_value(node)
            if node.axes:
                values = np.asarray(values).take(np.arange(output_count + padding), mode="wrap")
            table[row_index] = values
        return table


class Variable(Protocol):
    """A mutable value of the generated code."""

    def load(self) -> str: ...

    def store(self, value: str) -> None: ...


class Scope(ABC):
    """A lexical scope of generated code, in which some axes have a current index.

    A scope caches the name of each node that it renders, and reuses those of its parent scopes.

    Attributes:
        axes: The axes that have a current index.
        lane_mask: The condition that is false in lanes beyond the last row or output.
    """

    decompositions: ClassVar[Mapping[Op, Callable[..., Expr]]]

    def __init__(self) -> None:
        self.axes: frozenset[Axis] = frozenset()
        self.lane_mask = TRUE
        self.names: dict[Expr, str] = {}
        self.parent: Scope | None = None
        self.entered_axes: frozenset[Axis] = frozenset()
        self.bin_indices: dict[Axis, Any] = {}
        self.unrolled_scopes: list[Self] = []

    @abstractmethod
    def emit_literal(self, value: float | bool) -> str: ...

    @abstractmethod
    def emit_parameter(self, node: Expr) -> str: ...

    @abstractmethod
    def emit_read(self, node: Expr) -> str:
        """Emit the read of an input, a state field, an auxiliary input or a bin index."""

    @abstractmethod
    def emit_operation(self, op: Op, args: list[str]) -> str: ...

    @abstractmethod
    def iterate_axis(self, axis: Axis) -> Iterator[Self]:
        """Yield the body of a loop over `axis`, or a scope for each index if it is unrolled."""

    @abstractmethod
    def create_accumulator(self, axis: Axis, initial_value: float) -> Variable: ...

    @abstractmethod
    def reduce_lanes(self, reduction: Expr, accumulated: str) -> str:
        """Finish a reduction whose loop has kept a separate accumulator in each lane."""

    def enter(self, *axes: Axis) -> Self:
        """Return a nested scope in which `axes` get a new index."""
        scope = copy(self)
        scope.parent, scope.entered_axes, scope.axes = self, frozenset(axes), self.axes.union(axes)
        scope.lane_mask, scope.names, scope.unrolled_scopes = TRUE, {}, []
        return scope

    def render(self, root: Expr) -> str:
        """Emit the code for `root`, and return the name of its value."""
        return self.render_all([root])[0]

    def render_all(self, roots: Sequence[Expr]) -> list[str]:
        """Emit the code for `roots`, and return the names of their values."""
        self.render_reductions(roots)
        for node in traversal.toposort(roots, self._is_rendered):
            if not self._is_rendered(node):
                self.names[node] = self._render_node(node)
        return [self.find_name(root) or "" for root in roots]

    def render_reductions(self, roots: Sequence[Expr]) -> None:
        """Render the reductions whose axes are in scope. Those of equal depth share a loop."""
        depths: dict[Expr, int] = {}
        for node in traversal.toposort(roots, self._is_rendered):
            argument_depth = max((depths.get(arg, 0) for arg in node.args), default=0)
            depths[node] = argument_depth + (node.op in REDUCE_OPS and not self._is_rendered(node))

        def get_loop_key(reduction: Expr) -> tuple[int, Axis]:
            return depths[reduction], reduction.attr

        pending = [
            node
            for node in depths
            if node.op in REDUCE_OPS and node.axes <= self.axes and not self._is_rendered(node)
        ]
        for (_, axis), reductions in groupby(sorted(pending, key=get_loop_key), get_loop_key):
            self._render_loop(axis, list(reductions))

    def find_name(self, node: Expr) -> str | None:
        """Return the name of the node's value, or None if it has not been rendered."""
        if node in self.names or self.parent is None or node.axes & self.entered_axes:
            return self.names.get(node)
        return self.parent.find_name(node)

    def _render_loop(self, axis: Axis, reductions: list[Expr]) -> None:
        terms = [reduction.args[0] for reduction in reductions]
        body = traversal.toposort(terms, lambda node: axis not in node.axes)
        cumulative_sums = [node for node in body if node.op is Op.RUNNING_SUM and node.attr == axis]
        accumulators = {
            node: self.create_accumulator(axis, -math.inf if node.op is Op.MAX_OVER else -0.0)
            for node in (*cumulative_sums, *reductions)
        }
        for scope in self.iterate_axis(axis):
            for node, accumulator in accumulators.items():
                previous, term = create_symbol(accumulator.load()), node.args[0]
                if node.op is Op.MAX_OVER:
                    updated = where(scope.lane_mask & (term > previous), term, previous)
                else:
                    updated = Increment(TRUE, term).add_to(previous, scope.lane_mask)
                accumulator.store(name := scope.render(updated))
                if node.op is Op.RUNNING_SUM:
                    scope.names[node] = name
        for reduction in reductions:
            self.names[reduction] = self.reduce_lanes(reduction, accumulators[reduction].load())

    def _render_node(self, node: Expr) -> str:
        op, attr = node.op, node.attr
        if op is Op.SYMBOL:
            return str(attr)
        if op is Op.LITERAL or (op is Op.CONSTANT and (attr in INLINE_CONSTANTS or attr != attr)):
            return self.emit_literal(attr)
        if op in CONSTANT_OPS or (op is Op.POSITION and attr == OUTPUTS):
            return self.emit_parameter(node)
        if not node.args:
            return self.emit_read(node)
        if op in self.decompositions:
            return self.render(self.decompositions[op](*node.args))
        return self.emit_operation(op, [self.find_name(arg) or "" for arg in node.args])

    def _is_rendered(self, node: Expr) -> bool:
        return self.find_name(node) is not None
