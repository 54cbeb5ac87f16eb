"""Renders expression graphs as LLVM vector instructions."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Self

from torchmetrics_pad.backends import renderer, transcendental
from torchmetrics_pad.backends.llvm import memory
from torchmetrics_pad.backends.llvm.builder import (
    F32_VECTOR,
    F64_VECTOR,
    I64_VECTOR,
    MASK_VECTOR,
    Int,
    IRBuilder,
    Variable,
)
from torchmetrics_pad.backends.llvm.compiler import LANE_COUNT
from torchmetrics_pad.backends.llvm.memory import Pointer
from torchmetrics_pad.backends.renderer import ParameterTable, Scope, create_symbol
from torchmetrics_pad.ir.expr import OUTPUTS, Axis, Expr, Op
from torchmetrics_pad.lowering.state_layout import AccumulatorGroup, StateField, StateLayout

_INVARIANT_LOAD = ", !invariant.load !0"

# No fast-math flag is set, so NaN and rounding behave as they do in torch. In a sequence of
# instructions, `last` is the result of the previous one.
_INSTRUCTIONS = {
    Op.ADD: ["fadd {V} {0}, {1}"],
    Op.SUBTRACT: ["fsub {V} {0}, {1}"],
    Op.MULTIPLY: ["fmul {V} {0}, {1}"],
    Op.DIVIDE: ["fdiv {V} {0}, {1}"],
    Op.NEGATE: ["fneg {V} {0}"],
    Op.LESS: ["fcmp olt {V} {0}, {1}"],
    Op.LESS_EQUAL: ["fcmp ole {V} {0}, {1}"],
    Op.EQUAL: ["fcmp oeq {V} {0}, {1}"],
    Op.AND: ["and {M} {0}, {1}"],
    Op.OR: ["or {M} {0}, {1}"],
    Op.NOT: ["xor {M} {0}, splat (i1 true)"],
    Op.WHERE: ["select {M} {0}, {V} {1}, {V} {2}"],
    Op.AS_FLOAT32: [
        f"fptrunc {{V}} {{0}} to {F32_VECTOR}",
        f"fpext {F32_VECTOR} {{last}} to {{V}}",
    ],
    Op.POWER_OF_TWO: [
        f"fadd {{V}} {{0}}, {memory.format_literal(transcendental.ROUNDING_CONSTANT + 1023)}",
        "bitcast {V} {last} to {B}",
        "shl {B} {last}, splat (i64 52)",
        "bitcast {B} {last} to {V}",
    ],
    Op.EXPONENT: [
        "bitcast {V} {0} to {B}",
        "lshr {B} {last}, splat (i64 52)",
        f"or {{B}} {{last}}, splat (i64 {(1023 + 52) << 52})",
        "bitcast {B} {last} to {V}",
        f"fsub {{V}} {{last}}, {memory.format_literal(2.0**52 + 1023)}",
    ],
}
_INTRINSICS = {Op.ABS: "fabs", Op.CEIL: "ceil", Op.SQRT: "sqrt", Op.MULTIPLY_ADD: "fmuladd"}


@dataclass
class KernelContext:
    """The values that all scopes of a generated function share."""

    builder: IRBuilder
    layout: StateLayout
    output_count: Int
    parameter_array: Pointer
    parameters: ParameterTable
    partition_count: Int | None = None
    state: Pointer | None = None
    aux_inputs: Pointer | None = None
    # These per-output values are computed before the loops, and laid out as the parameters are.
    invariants: dict[Expr, Pointer] = field(default_factory=dict)

    def get_field_pointer(self, field: StateField, state: Pointer) -> Pointer:
        if field.is_per_output:
            return state + self.output_count * field.slot
        return state + (self.output_count * self.layout.per_output_slot_count + field.slot)

    def get_group_pointer(self, group: AccumulatorGroup, state: Pointer) -> Pointer:
        return self.get_field_pointer(StateField(group.is_per_output, group.first_slot), state)

    def get_slot_width(self, group: AccumulatorGroup) -> Int:
        return self.output_count if group.is_per_output else Int(self.builder, 1)


class VectorScope(Scope):
    """A scope of vectors, whose lanes hold consecutive outputs from `output`, or one scalar."""

    decompositions: ClassVar = renderer.DECOMPOSITIONS | {
        Op.EXP: transcendental.exp,
        Op.LOG: transcendental.log,
        Op.ERF: transcendental.erf,
    }

    def __init__(self, context: KernelContext) -> None:
        super().__init__()
        self.context, self.builder = context, context.builder
        self.output = Int(self.builder, 0)
        self.lanes_are_outputs = False
        self.active_lane_count = Int(self.builder, 1)

    def emit_literal(self, value: float | bool) -> str:
        return memory.format_literal(value)

    def emit_parameter(self, node: Expr) -> str:
        context = self.context
        row = context.parameter_array + (
            context.output_count + LANE_COUNT
        ) * context.parameters.get_row_index(node)
        return self._load_parameter(row, node, _INVARIANT_LOAD)

    def emit_read(self, node: Expr) -> str:
        context = self.context
        if node in context.invariants:
            return self._load_parameter(context.invariants[node], node)
        if node.op is Op.POSITION or node.op is Op.PARTITION_COUNT:
            integer = (
                self.bin_indices[node.attr] if node.op is Op.POSITION else context.partition_count
            )
            return memory.emit_int_as_vector(self.builder, integer)
        start: Pointer
        if node.op is Op.AUX_INPUT:
            assert context.aux_inputs is not None
            row, column = node.attr
            start = context.aux_inputs + (context.output_count * row + column)
        else:
            assert context.state is not None
            slot = Int(self.builder, 0)
            for axis in node.attr.bins:
                slot = slot * axis.size + self.bin_indices[axis]
            start = context.get_field_pointer(node.attr, context.state)
            start += slot * context.output_count if node.attr.is_per_output else slot
        return (
            (start + self.output).load(self.active_lane_count)
            if OUTPUTS in node.axes
            else start.load_broadcast()
        )

    def emit_operation(self, op: Op, args: list[str]) -> str:
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.v{LANE_COUNT}f64"
            return self.builder.emit_call(F64_VECTOR, name, *((F64_VECTOR, arg) for arg in args))
        last = ""
        for instruction in _INSTRUCTIONS[op]:
            last = self.builder.emit(
                instruction.format(*args, V=F64_VECTOR, M=MASK_VECTOR, B=I64_VECTOR, last=last)
            )
        return last

    def iterate_axis(self, axis: Axis) -> Iterator[Self]:
        scope, output_count = self.enter(axis), self.context.output_count
        if axis != OUTPUTS:
            with self.builder.emit_loop(0, axis.size) as index:
                scope.bin_indices = self.bin_indices | {axis: index}
                yield scope
            return
        with self.builder.emit_loop(0, output_count, LANE_COUNT) as scope.output:
            scope.lanes_are_outputs, scope.active_lane_count = (
                True,
                (output_count - scope.output).minimum(LANE_COUNT),
            )
            scope.lane_mask = create_symbol(
                memory.emit_prefix_mask(self.builder, scope.active_lane_count), is_bool=True
            )
            yield scope

    def create_accumulator(self, axis: Axis, initial_value: float) -> Variable:
        return Variable(self.builder, F64_VECTOR, memory.format_literal(initial_value))

    def reduce_lanes(self, reduction: Expr, accumulated: str) -> str:
        if reduction.attr != OUTPUTS:
            return accumulated
        total, distance = create_symbol(accumulated), LANE_COUNT // 2
        while distance:  # A butterfly reduction leaves the result in every lane.
            name, partners = (
                self.render(total),
                memory.format_constant_vector(i ^ distance for i in range(LANE_COUNT)),
            )
            other = create_symbol(
                self.builder.emit(
                    f"shufflevector {F64_VECTOR} {name}, {F64_VECTOR} poison, {partners}"
                )
            )
            total = (
                total + other
                if reduction.op is Op.SUM_OVER
                else transcendental.maximum(total, other)
            )
            distance //= 2
        return self.render(total)

    def emit_any_lane(self, condition: Expr) -> str:
        """Return the scalar that tells whether `condition` is true in any lane."""
        name = f"llvm.vector.reduce.or.v{LANE_COUNT}i1"
        return self.builder.emit_call("i1", name, (MASK_VECTOR, self.render(condition)))

    def _load_parameter(self, row: Pointer, node: Expr, metadata: str = "") -> str:
        if OUTPUTS not in node.axes:
            return row.load_broadcast(metadata)
        start = row + self.output
        return (
            start.load_vector(metadata)
            if self.lanes_are_outputs
            else start.load_broadcast(metadata)
        )
