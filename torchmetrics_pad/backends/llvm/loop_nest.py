"""The loops over a batch, arranged so that each vector lane always reads the same output.

One loop step reads several short rows, to fill whole vectors. A tile is one vector of each step in
a block of rows, and its sums stay in registers for the whole block. With three outputs a, b and c,
and four lanes:

              tile 0    tile 1    tile 2
    step 0  | a b c a | b c a b | c a b c |   rows 0 to 3
    step 1  | a b c a | b c a b | c a b c |   rows 4 to 7

Wide rows are split into blocks of outputs. If the outputs are not on the last axis, a block is one
output, and a short sequence is one step. For statistics of whole rows, each lane reads one row; if
the rows are long, all lanes read the same row.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from torchmetrics_pad.backends.llvm import memory
from torchmetrics_pad.backends.llvm.builder import F64_VECTOR, I64_VECTOR, Index, Int
from torchmetrics_pad.backends.llvm.compiler import LANE_COUNT
from torchmetrics_pad.backends.llvm.memory import Pointer
from torchmetrics_pad.backends.llvm.renderer import KernelContext, VectorScope
from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.expr import OUTPUTS, ROWS, Axis, Expr, Op
from torchmetrics_pad.lowering.batch_spec import KernelSignature, TensorSpec

MAX_BLOCK_WIDTH = 256
_BLOCK_ELEMENTS = 2048  # A block of this size stays in the cache for all of its tiles.
_MIN_BLOCK_STEPS = 16
_MAX_SHORT_SEQUENCE = 128
_PREFETCH_OFFSET = 64  # In elements.
_PREFETCH_DISTANCE = 1024  # The hardware does not prefetch for masked loads.


class OutputBlock(NamedTuple):
    first_output: Int
    width: Int
    rows_per_step: Int


class RowBlock(NamedTuple):
    first_row: Int
    rows_per_step: Int
    step_count: Int


@dataclass
class LoopNest:
    """The loops over one batch, for a statistic of either its elements or its whole rows."""

    context: KernelContext
    signature: KernelSignature
    pointers: dict[TensorSpec, Pointer]
    inner_size: Int
    reads_whole_rows: bool
    unrolled_output_count: int | None  # It is set if whole rows are short.

    @property
    def has_row_per_lane(self) -> bool:
        return self.reads_whole_rows and (
            self.unrolled_output_count is not None or not self.signature.outputs_last
        )

    @property
    def is_flat(self) -> bool:
        return self.signature.outputs_last and not self.reads_whole_rows

    @property
    def rows_per_step(self) -> Int:
        builder, output_count = self.context.builder, self.context.output_count
        if not self.is_flat:
            is_one_row = self.reads_whole_rows and not self.has_row_per_lane
            return Int(builder, 1 if is_one_row else LANE_COUNT)
        rows_filling_vectors = LANE_COUNT // (output_count & (0 - output_count)).minimum(LANE_COUNT)
        return builder.select(output_count < MAX_BLOCK_WIDTH // LANE_COUNT, rows_filling_vectors, 1)

    def iterate_output_blocks(self) -> Iterator[OutputBlock]:
        builder, output_count = self.context.builder, self.context.output_count
        if self.reads_whole_rows:
            yield OutputBlock(Int(builder, 0), Int(builder, 1), self.rows_per_step)
            return
        with builder.emit_loop(0, output_count, MAX_BLOCK_WIDTH if self.is_flat else 1) as first:
            width = (
                (output_count - first).minimum(MAX_BLOCK_WIDTH) if self.is_flat else Int(builder, 1)
            )
            yield OutputBlock(first, width, self.rows_per_step)

    def iterate_tiles(
        self, block: OutputBlock, first_row: Int, row_count: Int
    ) -> Iterator["VectorTile"]:
        builder = self.context.builder
        finished_rows, max_steps = builder.create_int_variable(0), self._get_max_steps(block)
        with builder.emit_while(lambda: finished_rows.load_int() < row_count):
            row = first_row + finished_rows.load_int()
            remaining_rows = row_count - finished_rows.load_int()
            if self.signature.outputs_last:
                rows_per_step = block.rows_per_step.minimum(remaining_rows)
                step_count = (remaining_rows // rows_per_step).minimum(max_steps)
                row_block = RowBlock(row, rows_per_step, step_count)
                tile_block = block._replace(rows_per_step=rows_per_step)
                with builder.emit_loop(0, rows_per_step * block.width, LANE_COUNT) as lane:
                    yield VectorTile(self, tile_block, row_block, lane)
            else:
                row_block = self._get_sequence_block(
                    row, remaining_rows, block.rows_per_step, max_steps
                )
                with builder.emit_loop(0, row_block.rows_per_step, block.rows_per_step) as offset:
                    rows_per_step = block.rows_per_step.minimum(row_block.rows_per_step - offset)
                    tile_block = block._replace(rows_per_step=rows_per_step)
                    tile_rows = row_block._replace(first_row=row + offset)
                    yield VectorTile(self, tile_block, tile_rows, Int(builder, 0))
            block_rows = row_block.step_count * row_block.rows_per_step
            finished_rows.store(finished_rows.load_int() + block_rows)

    def _get_sequence_block(
        self, row: Int, remaining_rows: Int, max_rows: Int, max_steps: Int
    ) -> RowBlock:
        """Return a block of several short sequences, or of part of one sequence."""
        builder, inner_size = self.context.builder, self.inner_size
        is_at_short_sequence = builder.emit(
            f"and i1 {(row % inner_size).equals(0)}, {inner_size < _MAX_SHORT_SEQUENCE}"
        )
        available_count = builder.select(is_at_short_sequence, remaining_rows // inner_size, 0)
        sequence_count = available_count.minimum(_BLOCK_ELEMENTS // inner_size)
        remaining_rows = remaining_rows.minimum(inner_size - row % inner_size)
        rows = builder.select(sequence_count > 1, inner_size, max_rows.minimum(remaining_rows))
        step_count = (remaining_rows // rows).minimum(max_steps)
        return RowBlock(row, rows, builder.select(sequence_count > 1, sequence_count, step_count))

    def _get_max_steps(self, block: OutputBlock) -> Int:
        step_size = block.rows_per_step * block.width
        max_steps = (_BLOCK_ELEMENTS // step_size).maximum(_MIN_BLOCK_STEPS)
        if not self.is_flat:
            return max_steps
        # Rows whose distance is a large power of two would cause cache conflicts.
        lowest_bit = self.context.output_count & (0 - self.context.output_count)
        return max_steps.minimum((_BLOCK_ELEMENTS // lowest_bit).maximum(4))


class VectorTile(VectorScope):
    """The scope before a tile's loop. `iterate_steps` yields the scope of the loop's body."""

    def __init__(
        self, loop_nest: LoopNest, block: OutputBlock, row_block: RowBlock, first_lane: Int
    ) -> None:
        super().__init__(loop_nest.context)
        self.loop_nest, self.first_lane = loop_nest, first_lane
        self._block, self.row_block = block, row_block
        step_size = block.rows_per_step * block.width
        self.active_lane_count = (step_size - first_lane).minimum(LANE_COUNT)
        self.lanes_are_outputs = loop_nest.is_flat
        self.output = block.first_output + first_lane % block.width
        self.row = row_block.first_row
        self.element_index = self._get_element_index(self.row)
        self._lane_rows = self._emit_lane_rows()
        self.fixed_output: int | None = None
        self.prefetch_distance: Index = 0

    @property
    def _row_stride(self) -> Int:
        """The distance between the first elements of consecutive rows."""
        if not self.loop_nest.signature.outputs_last:
            return Int(self.builder, 1)
        if self.loop_nest.has_row_per_lane:
            return Int(self.builder, self.loop_nest.unrolled_output_count)
        return self.context.output_count

    def _get_element_index(self, row: Int) -> Int:
        """Return the index of the row's first element."""
        if self.loop_nest.signature.outputs_last:
            return row * self._row_stride
        inner_size = self.loop_nest.inner_size
        return row // inner_size * (self.context.output_count - 1) * inner_size + row

    def enter_full_vector(self) -> Self:
        """Return the scope of this tile in a branch that only a tile without idle lanes takes."""
        scope = self.enter()
        scope.active_lane_count = Int(self.builder, LANE_COUNT)
        return scope

    def enter_step(self, roots: Sequence[Expr] = ()) -> Self:
        """Return the first step's scope, after the parts of `roots` that read no row."""
        scope = self.enter() if self.loop_nest.reads_whole_rows else self.enter(OUTPUTS)
        scope.render_all([node for node in traversal.toposort(roots) if node.axes <= scope.axes])
        return scope.enter(ROWS)

    def iterate_rows(self, segments: Iterable[tuple[Int, Int]]) -> Iterator[Self]:
        """Yield the body of a loop that reads the rows of `segments`, one in each step."""
        step = self.enter_step()
        for first, count in segments:
            with self.builder.emit_loop(first, first + count) as step.row:
                step.element_index = self._get_element_index(step.row)
                yield step

    def iterate_steps(self, roots: Sequence[Expr] = ()) -> Iterator[Self]:
        """Yield the body of the loop over the steps. `enter_step` documents `roots`."""
        step, (_, rows, step_count) = self.enter_step(roots), self.row_block
        row, stride = self.builder.create_int_variable(self.row), rows * self._row_stride
        if not self.loop_nest.signature.outputs_last:
            is_sequence = rows.equals(self.loop_nest.inner_size)
            stride = self.builder.select(is_sequence, rows * self.context.output_count, rows)
        block_size = step_count * stride
        stop = self.element_index + block_size
        first_distance, distance_change = self._get_prefetch_distances(block_size, stride)
        distance = self.builder.create_int_variable(first_distance)
        with self.builder.emit_loop(self.element_index, stop, stride) as element_index:
            step.row, step.element_index = row.load_int(), element_index
            row.store(step.row + rows)
            step.prefetch_distance = distance.load_int()
            distance.store(step.prefetch_distance + distance_change)
            yield step

    def _get_prefetch_distances(self, block_size: Int, stride: Int) -> tuple[Index, Index]:
        """Return how many elements ahead the first step prefetches, and the change per step.

        The tiles of a block of whole rows prefetch the next block in sequence and at an even rate.
        Part of a wider row prefetches the same outputs of the next block, with an offset that
        avoids the cache sets in use.
        """
        if not self.loop_nest.is_flat:
            return _PREFETCH_DISTANCE, 0
        select, has_whole_rows = self.builder.select, self._block.width.equals(self._row_stride)
        tile_offset = self.first_lane * (self.row_block.step_count - 1)
        return (
            block_size + select(has_whole_rows, tile_offset, _PREFETCH_OFFSET),
            select(has_whole_rows, LANE_COUNT - stride, 0),
        )

    def iterate_axis(self, axis: Axis) -> Iterator[Self]:
        if not self.loop_nest.has_row_per_lane:
            yield from super().iterate_axis(axis)
        elif self.loop_nest.unrolled_output_count is None:
            scope = self.enter(OUTPUTS)
            with self.builder.emit_loop(0, self.context.output_count) as scope.output:
                yield scope
        else:
            for output in range(len(self.unrolled_scopes), self.loop_nest.unrolled_output_count):
                self.unrolled_scopes.append(scope := self.enter(OUTPUTS))
                scope.output, scope.fixed_output = Int(self.builder, output), output
            yield from self.unrolled_scopes

    def reduce_lanes(self, reduction: Expr, accumulated: str) -> str:
        if self.loop_nest.has_row_per_lane:
            return accumulated
        return super().reduce_lanes(reduction, accumulated)

    def emit_parameter(self, node: Expr) -> str:
        if node.op is Op.POSITION and self.fixed_output is not None:
            return self.emit_literal(float(self.fixed_output))
        return super().emit_parameter(node)

    def emit_read(self, node: Expr) -> str:
        if node.op is not Op.LOAD:
            return super().emit_read(node)
        spec, slot = node.attr
        if spec.per_row:
            start = self.loop_nest.pointers[spec] + self.row
            (start + _PREFETCH_DISTANCE).prefetch(LANE_COUNT)
            values = start.load(self._block.rows_per_step)
            return values if self.loop_nest.has_row_per_lane else self._emit_row_broadcast(values)
        start, stride = self.get_pointer(spec), spec.slot_count
        if self._is_interleaved:
            start = self.loop_nest.pointers[spec] + self.element_index * stride
            slot += stride * (self.fixed_output or 0)
            stride *= self.loop_nest.unrolled_output_count or 1
        if slot == 0:
            self.emit_prefetch(start, spec, stride)
        return start.load(self.active_lane_count, stride, slot)

    def write(self, spec: TensorSpec, values: Sequence[Expr]) -> None:
        pointer = self.loop_nest.pointers[spec]
        self.render_reductions(values)
        if spec.per_row:
            (pointer + self.row).store(self.render_all(values), self.active_lane_count)
        elif self._is_interleaved:
            vectors = [
                name for scope in self.iterate_axis(OUTPUTS) for name in scope.render_all(values)
            ]
            (pointer + self.element_index * spec.slot_count).store(vectors, self.active_lane_count)
        else:
            for scope in self.iterate_axis(OUTPUTS) if self.loop_nest.reads_whole_rows else [self]:
                start = scope.get_pointer(spec)
                scope.emit_prefetch(start, spec, spec.slot_count)
                start.store(scope.render_all(values), scope.active_lane_count)

    def emit_prefetch(self, start: Pointer, spec: TensorSpec, stride: int) -> None:
        (start + self.prefetch_distance * spec.slot_count).prefetch(LANE_COUNT * stride)

    @property
    def _is_interleaved(self) -> bool:
        return self.loop_nest.has_row_per_lane and self.loop_nest.signature.outputs_last

    def get_pointer(self, spec: TensorSpec) -> Pointer:
        loop_nest = self.loop_nest
        if loop_nest.is_flat:
            index = self.element_index + self._block.first_output + self.first_lane
        else:
            output_stride = 1 if loop_nest.signature.outputs_last else loop_nest.inner_size
            index = self.element_index + self.output * output_stride
        return loop_nest.pointers[spec] + index * spec.slot_count

    def _emit_lane_rows(self) -> str:
        """Return each lane's row within a step. Unused lanes get the last row."""
        emit, block = self.builder.emit, self._block
        inverse = (2**16 - 1 + block.width) // block.width  # Vectors have no integer division.
        first, inverse_width, last = (
            memory.emit_splat(self.builder, value, "i64")
            for value in (self.first_lane, inverse, block.rows_per_step - 1)
        )
        lanes = emit(f"add {memory.format_constant_vector(range(LANE_COUNT), 'i64')}, {first}")
        products = emit(f"mul {I64_VECTOR} {lanes}, {inverse_width}")
        rows = emit(f"lshr {I64_VECTOR} {products}, splat (i64 16)")
        return self.builder.emit_call(
            I64_VECTOR, f"llvm.smin.v{LANE_COUNT}i64", (I64_VECTOR, rows), (I64_VECTOR, last)
        )

    def _emit_row_broadcast(self, per_row: str) -> str:
        emit, result = self.builder.emit, "poison"
        for lane in range(LANE_COUNT):  # LLVM combines these into one permutation.
            row = emit(f"extractelement {I64_VECTOR} {self._lane_rows}, i64 {lane}")
            value = emit(f"extractelement {F64_VECTOR} {per_row}, i64 {row}")
            result = emit(f"insertelement {F64_VECTOR} {result}, double {value}, i64 {lane}")
        return result
