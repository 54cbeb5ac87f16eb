"""Renders expression graphs as Triton operations on tiles of rows × outputs."""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple, Self

import torch

from torchmetrics_pad.backends import renderer
from torchmetrics_pad.backends.renderer import MAX_UNROLLED_OUTPUTS, Scope, create_symbol
from torchmetrics_pad.backends.triton.builder import KernelBuilder, Variable
from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.expr import ONE, OUTPUTS, ROWS, ZERO, Axis, Expr, Op, create_constant
from torchmetrics_pad.lowering.batch_spec import TensorSpec
from torchmetrics_pad.lowering.state_layout import StateField, StateLayout
from torchmetrics_pad.lowering.update_program import Increment

WARP_COUNT = 4
LANE_COUNT = 256  # The number of elements in a tile.
MAX_OVERHANG_ROWS = 2  # The idle lanes of an unmasked tile read at most this many further rows.
_MAX_COLUMNS, _MAX_PACKED_OUTPUTS = 32, 64

_OPERATIONS = {
    Op.ADD: "{} + {}",
    Op.SUBTRACT: "{} - {}",
    Op.MULTIPLY: "{} * {}",
    Op.DIVIDE: "{} / {}",
    Op.NEGATE: "{} * -1.0",  # Triton negates as 0 - x, which loses the sign of zero.
    Op.ABS: "tl.abs({})",
    Op.CEIL: "tl.ceil({})",
    Op.SQRT: "tl.sqrt({})",
    Op.EXP: "tl.exp({})",
    Op.LOG: "tl.log({})",
    Op.ERF: "tl.erf({})",
    Op.LESS: "{} < {}",
    Op.LESS_EQUAL: "{} <= {}",
    Op.EQUAL: "{} == {}",
    Op.AND: "{} & {}",
    Op.OR: "{} | {}",
    Op.NOT: "~{}",
    Op.WHERE: "tl.where({}, {}, {})",
    Op.MULTIPLY_ADD: "tl.fma({}, {}, {})",
    Op.AS_FLOAT32: "{}.to(tl.float32).to(tl.float64)",
}


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def get_column_count(output_count: int) -> int:
    """Return the width of a tile that has a column for each output, or for a block of them."""
    return min(round_up_to_power_of_two(output_count), _MAX_COLUMNS)


class Tiling(NamedTuple):
    """How the lanes of a tile map to rows and outputs.

    Triton's shapes are powers of two, so a column for each output would idle a quarter of the
    lanes at three outputs. A packed tile instead holds whole rows end to end in one column, as they
    are in memory, and lane i always reads output i % output_count.
    """

    row_count: int
    column_count: int
    is_packed: bool = False

    @classmethod
    def for_rows(cls, output_count: int) -> Self:
        """Return the tiling in which a lane reads a whole row."""
        is_unrolled = output_count <= MAX_UNROLLED_OUTPUTS
        return cls(
            32 * WARP_COUNT if is_unrolled else LANE_COUNT // get_column_count(output_count), 1
        )

    @classmethod
    def for_elements(cls, output_count: int, outputs_last: bool, can_pack: bool = True) -> Self:
        """Return the tiling in which a lane reads one element."""
        column_count = get_column_count(output_count) if outputs_last else 1
        if can_pack and output_count % column_count and output_count <= _MAX_PACKED_OUTPUTS:
            row_count = LANE_COUNT // output_count  # An even size keeps every tile aligned.
            return cls(row_count - row_count * output_count % 2, output_count, is_packed=True)
        return cls(LANE_COUNT // column_count, column_count)

    @property
    def shape(self) -> tuple[int, int]:
        return (LANE_COUNT, 1) if self.is_packed else (self.row_count, self.column_count)

    def count_blocks(self, output_count: int) -> int:
        """Return the number of tiles that lie side by side to cover all outputs."""
        return -(-output_count // self.column_count)


def format_constant(shape: tuple[int, int], value: float) -> str:
    """Return a float64 tile. Triton would round a bare Python float to float32."""
    literal = repr(value) if math.isfinite(value) else f"float('{value}')"
    return f"tl.full({shape}, {literal}, tl.float64)"


def format_pointer_name(spec: TensorSpec, specs: Sequence[TensorSpec]) -> str:
    """Return an argument name. The user's name for the input could shadow one of the kernel's."""
    return f"array{specs.index(spec)}"


def format_narrowing(value: str, dtype: torch.dtype) -> str:
    """Return the conversion of a float64 value to what is stored for `dtype`."""
    if dtype is torch.float64:
        return value
    if dtype is not torch.bfloat16:
        return f"{value}.to(tl.float32)"
    bits = f"{value}.to(tl.float32).to(tl.int32, bitcast=True)"
    nearest_even = f"({bits} + (({bits} >> 16) & 1) + 32767) >> 16"
    return f"tl.where({value} == {value}, {nearest_even}, 32704).to(tl.int16)"


def _format_widening(value: str, dtype: torch.dtype) -> str:
    if dtype is torch.bfloat16:
        value = f"({value}.to(tl.int32) << 16).to(tl.float32, bitcast=True)"
    return f"{value}.to(tl.float64)"


class _TileAddress(NamedTuple):
    """The indices of a tile's elements in an input whose outputs are last."""

    start: str  # A scalar
    offsets: str
    is_whole: bool


class TileScope(Scope):
    """A scope whose values are two-dimensional tiles. `lane_mask` is false in out-of-range lanes.

    The kernel must define whichever of `local_state`, `local_aux`, `inner_size`, `partition_count`
    and `row_stop` its graphs read.
    """

    decompositions: ClassVar = renderer.DECOMPOSITIONS

    def __init__(
        self,
        builder: KernelBuilder,
        layout: StateLayout,
        output_count: int,
        specs: Sequence[TensorSpec] = (),
        outputs_last: bool = True,
    ) -> None:
        super().__init__()
        self.builder, self._layout, self.output_count = builder, layout, output_count
        self._specs, self._outputs_last = specs, outputs_last
        self.shape = (1, 1)
        self._zero = builder.emit("tl.zeros((1, 1), tl.int32)")
        self.output, self.output_mask = self._zero, self.emit_literal(True)
        self.row, self.row_mask = self._zero, self.output_mask
        self.tile_address: _TileAddress | None = None

    # Nested scopes

    def enter(self, *axes: Axis) -> Self:
        scope = super().enter(*axes)
        if OUTPUTS in axes:
            scope.tile_address = None
        return scope

    def enter_outputs(self, first_output: object, column_count: int) -> Self:
        """Return a scope with a column for each of `column_count` outputs."""
        scope = self.enter(OUTPUTS)
        scope.shape = (self.shape[0], column_count)
        scope.output = self.builder.emit(f"{first_output} + tl.arange(0, {column_count})[None, :]")
        if self.output_count % column_count:
            scope.output_mask = self.builder.emit(f"{scope.output} < {self.output_count}")
        else:
            scope.output_mask = self.builder.emit(f"tl.zeros((1, {column_count}), tl.int32) == 0")
        scope.lane_mask = create_symbol(scope.output_mask, is_bool=True)
        return scope

    def enter_block(self, tiling: Tiling, block_index: str) -> Self:
        """Return the scope of the outputs that one instance reads."""
        if not tiling.is_packed:
            return self.enter_outputs(f"{block_index} * {tiling.column_count}", tiling.column_count)
        scope = self.enter(OUTPUTS)
        scope.shape = tiling.shape
        scope.output = self.builder.emit(
            f"tl.arange(0, {LANE_COUNT})[:, None] % {self.output_count}"
        )
        return scope

    def enter_lanes(self, height: int) -> Self:
        """Return a scope with `height` lanes in each column."""
        scope = self.enter(ROWS)
        scope.shape = (height, self.shape[1])
        return scope

    def enter_rows(
        self,
        tiling: Tiling,
        first_row: str,
        tile_index: int = 0,
        row_order: str | None = None,
        is_whole: bool = False,
    ) -> Self:
        """Return the scope of a tile of the rows before `row_stop`.

        Args:
            tiling: The tile's mapping.
            first_row: The first row of tile 0.
            tile_index: The number of tiles to skip, which becomes a constant offset.
            row_order: The name of an array through which row indices are looked up.
            is_whole: Whether all lanes may read memory, in aligned pairs. Nothing is then masked,
                and the lanes that `tiling` leaves idle read up to `MAX_OVERHANG_ROWS` more rows.
        """
        emit, scope = self.builder.emit, self.enter_lanes(tiling.shape[0])
        lane, row_offset = (
            emit(f"tl.arange(0, {scope.shape[0]})[:, None]"),
            tile_index * tiling.row_count,
        )
        lanes_per_row = self.output_count if tiling.is_packed else 1
        if not is_whole:
            row_count = f"tl.minimum(row_stop - {first_row} - {row_offset}, {tiling.row_count})"
            scope.row_mask = emit(f"{lane} < {row_count} * {lanes_per_row}")
            scope.lane_mask = create_symbol(
                emit(f"{scope.row_mask} & {self.output_mask}"), is_bool=True
            )
        scope.row = emit(f"{first_row} + {row_offset} + {lane} // {lanes_per_row}")
        if row_order:
            indices = f"tl.load({row_order} + {scope.row}, mask={scope.row_mask}, other=0)"
            scope.row = emit(f"{indices}.to(tl.int32)")
        elif self._outputs_last and OUTPUTS in self.axes:
            offset = lane if tiling.is_packed else f"{lane} * {self.output_count} + {self.output}"
            scope.tile_address = _TileAddress(
                emit(f"tl.cast({first_row}, tl.int64) * {self.output_count}"),
                emit(f"{offset} + {row_offset * self.output_count}"),
                is_whole,
            )
        return scope

    def hoist(self, roots: Sequence[Expr]) -> None:
        """Render the nodes that are invariant in nested scopes, such as loads of parameters."""
        self.render_reductions(roots)
        self.render_all([node for node in traversal.toposort(roots) if node.axes <= self.axes])

    # Memory

    def format_field_pointer(
        self, field: StateField, slot: object = 0, state: str = "local_state"
    ) -> str:
        """Return the address of the first output of one of a field's slots."""
        if field.is_per_output:
            return f"{state} + {self.output_count} * ({field.slot} + {slot})"
        offset = self.output_count * self._layout.per_output_slot_count + field.slot
        return f"{state} + ({offset} + {slot})"

    def write(self, spec: TensorSpec, values: Sequence[Expr]) -> None:
        is_whole_row = not spec.per_row and OUTPUTS not in self.axes
        for scope in self.iterate_axis(OUTPUTS) if is_whole_row else [self]:
            for slot, value in enumerate(scope.render_all(values)):
                pointers, mask = scope.format_access(spec, slot)
                stored = format_narrowing(value, spec.dtype)
                self.builder.emit_line(f"tl.store({pointers}, {stored}, mask={mask})")

    def stack_rows(self, roots: Sequence[Expr]) -> tuple[str, str, str]:
        """Return a tile with a row for each of `roots`, the rows' indices and the tile's mask.

        Triton's compile time grows with the number of loads and stores of tiles, so values that
        are adjacent in memory share one.
        """
        emit, values = self.builder.emit, self.render_all(roots)
        height = round_up_to_power_of_two(len(values))
        index = emit(f"tl.arange(0, {height})[:, None]")
        stacked = emit(format_constant((height, self.shape[1]), 0.0))
        for row, value in enumerate(values):
            stacked = emit(f"tl.where({index} == {row}, {value}, {stacked})")
        return stacked, index, emit(f"({index} < {len(values)}) & {self.output_mask}")

    def load_outputs(self, pointer: str, is_per_output: bool) -> str:
        """Load this scope's outputs from the array at `pointer`, or else its first value."""
        if is_per_output:
            load = f"tl.load({pointer} + {self.output}, mask={self.output_mask}, other=0)"
            return self.builder.emit(f"{load}.to(tl.float64)")
        return self.builder.emit(f"tl.full((1, 1), tl.load({pointer}), tl.float64)")

    def format_access(self, spec: TensorSpec, slot: int) -> tuple[str, str | None]:
        """Return the pointers to this tile's elements of `spec`, and their mask, if any."""
        array, row = format_pointer_name(spec, self._specs), self.row
        if spec.dtype is torch.bfloat16:  # Triton's interpreter has no bfloat16, so use the bits.
            array = f"{array}.to(tl.pointer_type(tl.int16))"
        if spec.per_row:
            return f"{array} + {row}", self.row_mask
        index = f"{row}.to(tl.int64) * {self.output_count} + {self.output}"
        if address := self.tile_address:
            if address.is_whole and spec.slot_count == 1:
                start = f"tl.multiple_of({array} + {address.start}, {2 * spec.dtype.itemsize})"
                return f"{start} + {address.offsets}", None
            index = f"{address.start} + {address.offsets}"
        if not self._outputs_last:
            sequence = f"({row} // inner_size).to(tl.int64) * {self.output_count} + {self.output}"
            index = f"({sequence}) * inner_size + {row} % inner_size"
        if spec.slot_count > 1:
            index = f"(({index}) * {spec.slot_count} + {slot})"
        return f"{array} + {index}", f"{self.row_mask} & {self.output_mask}"

    # The renderer's interface

    def emit_literal(self, value: float | bool) -> str:
        if isinstance(value, bool):
            return self.builder.emit(f"tl.zeros((1, 1), tl.int32) {'==' if value else '!='} 0")
        return self.builder.emit(format_constant((1, 1), value))

    def emit_parameter(self, node: Expr) -> str:
        if node.op is Op.POSITION:
            return self.builder.emit(f"{self.output}.to(tl.float64)")
        offset = self.output_count * self.builder.parameters.get_row_index(node)
        return self.load_outputs(f"parameters + {offset}", OUTPUTS in node.axes)

    def emit_read(self, node: Expr) -> str:
        if node.op is Op.LOAD:
            spec = node.attr.tensor
            pointers, mask = self.format_access(*node.attr)
            # Masked lanes read distinct nonzero values, since zeros take the slow path of division.
            default = 0 if spec.dtype is torch.bool else 1 + self._specs.index(spec)
            load = f"tl.load({pointers}, {mask}, {default})" if mask else f"tl.load({pointers})"
            return self.builder.emit(_format_widening(load, spec.dtype))
        if node.op is Op.POSITION or node.op is Op.PARTITION_COUNT:
            index = self.bin_indices[node.attr] if node.op is Op.POSITION else "partition_count"
            return self.builder.emit(f"({self._zero} + {index}).to(tl.float64)")
        if node.op is Op.AUX_INPUT:
            row, column = node.attr
            offset = row * self.output_count + column
            return self.load_outputs(f"local_aux + {offset}", OUTPUTS in node.axes)
        slot = "0"
        for axis in node.attr.bins:
            slot = f"({slot} * {axis.size} + {self.bin_indices[axis]})"
        return self.load_outputs(self.format_field_pointer(node.attr, slot), OUTPUTS in node.axes)

    def emit_operation(self, op: Op, args: list[str]) -> str:
        if op is Op.MULTIPLY_ADD:  # `tl.fma` does not broadcast.
            args = [f"tl.broadcast_to({arg}, {self.shape})" for arg in args]
        return self.builder.emit(_OPERATIONS[op].format(*args))

    def iterate_axis(self, axis: Axis) -> Iterator[Self]:
        if axis != OUTPUTS:
            scope = self.enter(axis)
            with self.builder.emit_loop(0, axis.size) as index:
                scope.bin_indices = self.bin_indices | {axis: index}
                yield scope
        elif self._unrolls_outputs:
            for output in range(len(self.unrolled_scopes), self.output_count):
                self.unrolled_scopes.append(scope := self.enter(OUTPUTS))
                scope.output = self.builder.emit(f"{self._zero} + {output}")
            yield from self.unrolled_scopes
        elif self.output_count <= _MAX_COLUMNS:  # All reductions then share one scope's values.
            if not self.unrolled_scopes:
                self.unrolled_scopes = [self.enter_outputs(0, get_column_count(self.output_count))]
            yield from self.unrolled_scopes
        else:
            with self.builder.emit_loop(0, self.output_count, _MAX_COLUMNS) as first_output:
                yield self.enter_outputs(first_output, _MAX_COLUMNS)

    def create_accumulator(self, axis: Axis, initial_value: float) -> Variable:
        shape = self.shape
        if axis == OUTPUTS and not self._unrolls_outputs:
            shape = (shape[0], get_column_count(self.output_count))
        return Variable(self.builder, format_constant(shape, initial_value))

    def reduce_lanes(self, reduction: Expr, accumulated: str) -> str:
        if reduction.attr != OUTPUTS or self._unrolls_outputs:
            return accumulated
        function = "tl.sum" if reduction.op is Op.SUM_OVER else "tl.max"
        return self.builder.emit(f"{function}({accumulated}, 1, keep_dims=True)")

    def _render_node(self, node: Expr) -> str:
        if node.op is Op.LITERAL:  # A loop would move an inline float64 into registers each time.
            return self.render(create_constant(node.attr))
        if node.op is Op.LESS and node.args[0] is ZERO and self._unrolls_outputs:
            # On an unrolled row, `any_over` is a disjunction instead of a float64 sum.
            total = node.args[1]
            if total.op is Op.SUM_OVER and total.attr == OUTPUTS:
                condition, value = Increment.from_term(total.args[0])
                if value is ONE:
                    names = [scope.render(condition) for scope in self.iterate_axis(OUTPUTS)]
                    return self.builder.emit(" | ".join(names))
        return super()._render_node(node)

    @property
    def _unrolls_outputs(self) -> bool:
        return ROWS in self.axes and self.output_count <= MAX_UNROLLED_OUTPUTS
