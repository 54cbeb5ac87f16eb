"""The kernel that adds a batch: each tile accumulates in its lanes, which merge into the state."""

from collections.abc import Iterable
from functools import lru_cache

from torchmetrics_pad.backends.llvm import memory, segments
from torchmetrics_pad.backends.llvm.builder import Int, IRBuilder, Variable
from torchmetrics_pad.backends.llvm.compiler import LANE_COUNT
from torchmetrics_pad.backends.llvm.histograms import Histograms
from torchmetrics_pad.backends.llvm.kernel_args import Kernel, KernelArgs
from torchmetrics_pad.backends.llvm.lanes import SLOT_STRIDE, Lanes
from torchmetrics_pad.backends.llvm.loop_nest import LoopNest, OutputBlock, RowBlock, VectorTile
from torchmetrics_pad.backends.llvm.memory import Pointer
from torchmetrics_pad.backends.llvm.merge_kernel import SlotMerger
from torchmetrics_pad.backends.llvm.segments import Segment, SegmentIndex, SegmentList
from torchmetrics_pad.ir import traversal
from torchmetrics_pad.lowering.update_program import AccumulatorUpdate, UpdateProgram

# This bounds how many standard deviations a lane's shift, its first value, can be from its mean.
_STEPS_PER_MERGE = 2048
# In a larger graph, a second loop saves little and delays the first call.
_MAX_SPECULATED_NODES = 24


@lru_cache(maxsize=256)
def build_update_kernel(program: UpdateProgram, unrolled_output_count: int | None) -> Kernel:
    builder, layout, signature = IRBuilder(), program.layout, program.signature
    groups, partition_input = layout.accumulator_groups, signature.partition_input
    mergers = [SlotMerger(builder, layout, group) for group in groups]
    args = KernelArgs(builder, layout, ["row_count", "inner_size", "partition_count", "overwrite"])
    with args.emit_function() as context:
        context.partition_count, inner_size = args["partition_count"], args["inner_size"]
        pointers = args.get_tensor_pointers(signature.tensors)
        loop_nests = [
            LoopNest(
                context,
                signature,
                pointers,
                inner_size,
                not group.is_per_output,
                unrolled_output_count,
            )
            for group in groups
        ]
        step_rows = (
            Int(builder, LANE_COUNT) if signature.outputs_last else inner_size.minimum(LANE_COUNT)
        )
        for loop_nest in loop_nests:
            step_rows = step_rows.minimum(loop_nest.rows_per_step)
        merge_interval = (
            Int(builder, segments.MAX_ROWS) if partition_input else step_rows * _STEPS_PER_MERGE
        )

        lanes_size = SLOT_STRIDE * max(group.dense_slot_count for group in groups)
        index_size = segments.get_workspace_size(args["row_count"]) if partition_input else 0
        bins_size = context.output_count * max(len(group.histogram_slots) for group in groups)
        state_size = context.output_count * layout.per_output_slot_count + layout.scalar_slot_count
        with (
            args.allocate_workspace(bins_size + lanes_size + index_size) as lanes,
            args.emit_chunk_loop() as (chunk, state),
        ):
            with builder.emit_if(args["overwrite"].not_equals(0)):
                state.fill_zeros(state_size * args["partition_count"])
            start, stop = args.get_row_range(chunk)
            with builder.emit_loop(start, stop, merge_interval) as first_row:
                rows = Segment(first_row, (stop - first_row).minimum(merge_interval))
                for segment_list in (
                    SegmentIndex(
                        lanes + lanes_size, pointers[partition_input], args["partition_count"], rows
                    )
                    if partition_input
                    else [SegmentList(Int(builder, 0), rows)]
                ):
                    for update, loop_nest, merger in zip(
                        program.updates, loop_nests, mergers, strict=True
                    ):
                        bins = lanes + (index_size + lanes_size)
                        emitter = _AccumulationEmitter(update, loop_nest, merger, lanes, bins)
                        emitter.emit_update(
                            segment_list, state + segment_list.partition * state_size
                        )
    return args.compile_kernel()


class _AccumulationEmitter:
    """Emits the loops that add one partition's rows to one accumulator group."""

    def __init__(
        self,
        update: AccumulatorUpdate,
        loop_nest: LoopNest,
        merger: SlotMerger,
        lanes: Pointer,
        bins: Pointer,
    ) -> None:
        self._update, self._loop_nest, self._merger, self._lanes = update, loop_nest, merger, lanes
        self._context, self._builder = loop_nest.context, loop_nest.context.builder
        self._histograms = Histograms(update, loop_nest.context, bins)

    def emit_update(self, segment_list: SegmentList, state: Pointer) -> None:
        builder = self._builder
        self._histograms.emit_clear()
        for block in self._loop_nest.iterate_output_blocks():
            if self._loop_nest.signature.partition_input is None:
                self._emit_by_segment(segment_list, block, state)
                continue
            is_short = segment_list.first_segment.row_count < 4
            is_scattered = builder.emit(f"and i1 {is_short}, {block.width < 32}")
            with builder.emit_if(is_scattered):
                self._emit_by_row(
                    segment_list, block._replace(rows_per_step=Int(builder, 1)), state
                )
            with builder.emit_if(builder.emit(f"xor i1 {is_scattered}, true")):
                self._emit_by_segment(segment_list, block, state)
        self._histograms.emit_merge(state)

    def _emit_by_segment(
        self, segment_list: SegmentList, block: OutputBlock, state: Pointer
    ) -> None:
        rows_per_step = block.rows_per_step.minimum(segment_list.first_segment.row_count)
        block = block._replace(rows_per_step=rows_per_step)
        self._emit_lane_clear(block)
        is_complete = Variable(self._builder, "i1", "true")
        for segment in segment_list.iterate_segments():
            for tile in self._loop_nest.iterate_tiles(block, *segment):
                self._emit_tile(tile, is_complete)
        self._emit_lane_merge(block, state)

    def _emit_by_row(self, segment_list: SegmentList, block: OutputBlock, state: Pointer) -> None:
        """Keep the sums in registers from one short segment to the next."""
        self._emit_lane_clear(block)
        first_row, row_count = segment_list.first_segment
        rows = RowBlock(first_row, block.rows_per_step, row_count)
        with self._builder.emit_loop(0, block.width, LANE_COUNT) as first_lane:
            tile = VectorTile(self._loop_nest, block, rows, first_lane)
            self._emit_accumulation(tile, tile.iterate_rows(segment_list.iterate_segments()))
        self._emit_lane_merge(block, state)

    def _emit_lane_clear(self, block: OutputBlock) -> None:
        with self._builder.emit_loop(0, block.rows_per_step * block.width, LANE_COUNT) as lane:
            for slot in range(self._update.accumulators.dense_slot_count):
                (self._lanes + (lane + slot * SLOT_STRIDE)).store_vector(memory.format_literal(0.0))

    def _emit_tile(self, tile: VectorTile, is_complete: Variable) -> None:
        """Accumulate a tile, first without masks while `is_complete` says that no label is missing.

        If one is missing after all, the sums are discarded, and the masked loop repeats the tile.
        """
        builder, update = self._builder, self._update
        is_pending = Variable(builder, "i1", "true")
        if self._can_speculate:
            is_full = tile.active_lane_count.equals(LANE_COUNT)
            with builder.emit_if(builder.emit(f"and i1 {is_complete.load()}, {is_full}")):
                lanes = Lanes(update, tile.enter_full_vector(), self._lanes)
                is_pending.store(lanes.accumulate_unmasked())
                is_complete.store(builder.emit(f"xor i1 {is_pending.load()}, true"))
                with builder.emit_if(is_complete.load()):
                    lanes.store()
        with builder.emit_if(is_pending.load()):
            self._emit_accumulation(tile, tile.iterate_steps())

    @property
    def _can_speculate(self) -> bool:
        """Whether masks are a large part of the work, and no input exists to exclude rows."""
        update, signature = self._update, self._loop_nest.signature
        if update.scatters or signature.partition_input or signature.get_tensor("mask"):
            return False
        return len(traversal.toposort(update.summed_roots)) <= _MAX_SPECULATED_NODES

    def _emit_accumulation(self, tile: VectorTile, steps: Iterable[VectorTile]) -> None:
        lanes = Lanes(self._update, tile, self._lanes)
        for step in steps:
            lanes.accumulate(step)
            self._histograms.emit_scatter(step)
        lanes.store()

    def _emit_lane_merge(self, block: OutputBlock, state: Pointer) -> None:
        """Reduce the rows of a step pairwise to one, and merge that into `state`."""
        lanes, emit_merge, group = self._lanes, self._merger.emit_call, self._update.accumulators
        row_count = self._builder.create_int_variable(block.rows_per_step)
        with self._builder.emit_while(lambda: row_count.load_int() > 1):
            lower_count = (row_count.load_int() + 1) // 2
            upper_half = lanes + lower_count * block.width
            upper_size = (row_count.load_int() - lower_count) * block.width
            emit_merge(lanes, SLOT_STRIDE, upper_half, SLOT_STRIDE, upper_size)
            row_count.store(lower_count)
        total = self._context.get_group_pointer(group, state) + block.first_output
        emit_merge(total, self._context.get_slot_width(group), lanes, SLOT_STRIDE, block.width)
