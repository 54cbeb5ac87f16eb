"""The kernels that read a batch into a state.

An instance reads a chunk of one partition's rows for a block of one accumulator group's outputs.
Each lane of its tile accumulates a private state in registers, and the lanes are merged at the end.
Outside histograms every value has one writer, so results are reproducible to the bit.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from torchmetrics_pad.backends.interface import ForwardProgram
from torchmetrics_pad.backends.renderer import create_symbol
from torchmetrics_pad.backends.triton.accumulation import emit_accumulation
from torchmetrics_pad.backends.triton.builder import KernelBuilder, KernelSource
from torchmetrics_pad.backends.triton.compute_kernel import emit_results
from torchmetrics_pad.backends.triton.merge_kernel import (
    emit_clear,
    emit_lane_reduction,
    emit_slot_merge,
    format_slot_pointers,
    get_value_range,
)
from torchmetrics_pad.backends.triton.renderer import (
    LANE_COUNT,
    TileScope,
    Tiling,
    format_pointer_name,
    round_up_to_power_of_two,
)
from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.expr import ZERO, Expr
from torchmetrics_pad.lowering.batch_spec import KernelSignature
from torchmetrics_pad.lowering.update_program import AccumulatorUpdate, UpdateProgram


class UpdateKernelSource(NamedTuple):
    source: KernelSource
    instances_per_chunk: int
    rows_per_tile: int


class _GroupTask(NamedTuple):
    """The update of one accumulator group, and how its tiles cover a batch."""

    update: AccumulatorUpdate
    tiling: Tiling
    block_count: int

    @classmethod
    def create_all(
        cls, program: UpdateProgram, output_count: int, can_pack: bool
    ) -> list["_GroupTask"]:
        tiling = Tiling.for_elements(output_count, program.signature.outputs_last, can_pack)
        return [
            cls(update, tiling, tiling.count_blocks(output_count))
            if update.accumulators.is_per_output
            else cls(update, Tiling.for_rows(output_count), 1)
            for update in program.updates
        ]

    def enter_state(self, root: TileScope, block_index: str) -> TileScope:
        """Return the scope of the outputs whose slots one block updates."""
        if not self.update.accumulators.is_per_output:
            return root.enter()
        width = round_up_to_power_of_two(self.tiling.column_count)
        return root.enter_outputs(f"{block_index} * {width}", width)

    def emit_slots(
        self,
        root: TileScope,
        block_index: str,
        signature: KernelSignature,
        is_deterministic: bool,
        is_unrolled: bool,
    ) -> list[Expr]:
        """Read the rows from `row_start` to `row_stop`, and return their dense slots."""
        update, tiling, _ = self
        accumulators, state_scope = update.accumulators, self.enter_state(root, block_index)
        scope = (
            root.enter_block(tiling, block_index) if accumulators.is_per_output else root.enter()
        )
        lanes = emit_accumulation(scope, update, tiling, signature, is_deterministic, is_unrolled)
        height = round_up_to_power_of_two(tiling.row_count)
        if tiling.is_packed:
            lanes = _emit_unpacking(state_scope, lanes, tiling, height)
        slots = emit_lane_reduction(state_scope, accumulators, lanes, height)
        row_count = root.builder.emit("tl.full((1, 1), row_stop - row_start, tl.float64)")
        for slot, valid_slot in update.complement_slots.items():
            slots[slot] = create_symbol(row_count) - slots[valid_slot]
        return slots


@lru_cache(maxsize=256)
def build_update_kernel(
    program: UpdateProgram, output_count: int, is_deterministic: bool
) -> UpdateKernelSource:
    """Build the kernel. If `is_deterministic`, it fills histograms without atomic additions."""
    builder, layout, signature = KernelBuilder(), program.layout, program.signature
    tasks = _GroupTask.create_all(program, output_count, can_pack=not is_deterministic)
    block_counts = [task.block_count for task in tasks]
    builder.emit_line(f"group_index = tl.program_id(0) // {sum(block_counts)}")
    _emit_row_range(builder, is_partitioned=signature.partition_input is not None)
    state_index = "(chunk * partition_count + partition).to(tl.int64)"
    builder.emit_line(f"local_state = state + {state_index} * {layout.get_size(output_count)}")
    root = TileScope(builder, layout, output_count, signature.tensors, signature.outputs_last)
    for block_index, task in zip(builder.emit_grid_branches(block_counts), tasks, strict=True):
        accumulators, scope = task.update.accumulators, task.enter_state(root, block_index)
        with builder.emit_block("if overwrite != 0:"):
            emit_clear(scope, accumulators)
        with builder.emit_block("if row_start < row_stop:"):
            slots = task.emit_slots(root, block_index, signature, is_deterministic, True)
            emit_slot_merge(scope, accumulators, slots, "local_state")

    pointers = {"state": torch.float64}
    if signature.partition_input:
        pointers |= {"sorted_partitions": signature.partition_input.dtype, "row_order": torch.int64}
    integers = "row_count inner_size partition_count chunk_count min_chunk_rows overwrite is_sparse"
    source = builder.build("update", pointers | _get_input_pointers(signature), integers.split())
    return UpdateKernelSource(
        source, sum(block_counts), min(task.tiling.row_count for task in tasks)
    )


@lru_cache(maxsize=256)
def build_forward_kernel(
    program: ForwardProgram, output_count: int, dtype: torch.dtype, is_deterministic: bool
) -> KernelSource:
    """Build the kernel in which one instance reads a whole small batch and computes its result.

    Each sample is such a batch of `row_count` rows, whose state is written to `state`.
    """
    update_program, compute_program, has_running_state = program
    builder, layout, signature = KernelBuilder(), update_program.layout, update_program.signature
    builder.emit_line("row_start = tl.program_id(0) * row_count")
    builder.emit_line("row_stop = row_start + row_count")
    state_size = layout.get_size(output_count)
    builder.emit_line(f"local_state = state + tl.program_id(0).to(tl.int64) * {state_size}")
    root = TileScope(builder, layout, output_count, signature.tensors, signature.outputs_last)
    # Packed tiles and unrolled loops save nothing on a small batch, but take time to compile.
    for task in _GroupTask.create_all(update_program, output_count, can_pack=False):
        with builder.emit_loop(0, task.block_count) as block_index:
            accumulators, scope = task.update.accumulators, task.enter_state(root, block_index)
            if accumulators.histograms:
                emit_clear(scope, accumulators)
            slots = task.emit_slots(root, block_index, signature, is_deterministic, False)
            values, index, mask = scope.stack_rows(slots)
            slot_pointers = format_slot_pointers(scope, accumulators, index)
            builder.emit_line(f"tl.store({slot_pointers}, {values}, mask={mask})")
            if has_running_state:
                emit_slot_merge(scope, accumulators, slots, "running_state")
    builder.emit_line("tl.debug_barrier()")
    for accumulators in layout.accumulator_groups:
        if has_running_state and (bins := accumulators.histogram_slots):
            _emit_running_sums(builder, get_value_range(layout, output_count, accumulators, bins))
    emit_results(root, compute_program, dtype)
    pointers = {"running_state": torch.float64, "state": torch.float64, "results": dtype}
    return builder.build(
        "forward", pointers | _get_input_pointers(signature), ["row_count", "inner_size"]
    )


def _get_input_pointers(signature: KernelSignature) -> dict[str, torch.dtype]:
    return {format_pointer_name(spec, signature.tensors): spec.dtype for spec in signature.tensors}


def _emit_running_sums(builder: KernelBuilder, value_range: range) -> None:
    """Add the values of `local_state` in `value_range` to `running_state`."""
    with builder.emit_loop(value_range.start, value_range.stop, LANE_COUNT) as first_index:
        index = builder.emit(f"{first_index} + tl.arange(0, {LANE_COUNT})")
        mask = builder.emit(f"{index} < {value_range.stop}")
        total = f"tl.load(running_state + {index}, {mask}) + tl.load(local_state + {index}, {mask})"
        builder.emit_line(f"tl.store(running_state + {index}, {total}, {mask})")


def _emit_row_range(builder: KernelBuilder, is_partitioned: bool) -> None:
    """Define `partition`, `chunk`, `row_start` and `row_stop`. Rows are sorted by partition."""
    emit_line = builder.emit_line
    if not is_partitioned:
        emit_line("partition, chunk = group_index * 0, group_index")
        emit_line("row_start, row_stop = group_index * 0, row_count")
    else:
        # With fewer rows than partitions, the instances of a partition's first row process it.
        emit_line("first = tl.load(sorted_partitions + group_index, mask=is_sparse != 0, other=0)")
        emit_line("clipped = tl.minimum(tl.maximum(first.to(tl.int64), 0), partition_count - 1)")
        emit_line("dense = group_index % partition_count")
        emit_line("partition = tl.where(is_sparse != 0, clipped.to(tl.int32), dense)")
        emit_line("chunk = tl.where(is_sparse != 0, 0, group_index // partition_count)")
        for low, key in (("row_start", "partition"), ("row_stop", "partition + 1")):
            # This is a binary search. Out-of-range indices go to the first or the last partition.
            high = f"{low}_bound"
            emit_line(f"{low} = tl.where({key} == partition_count, row_count, 0)")
            emit_line(f"{high} = tl.where({key} == 0, 0, row_count)")
            with builder.emit_block(f"while {low} < {high}:"):
                middle = builder.emit(f"{low} + ({high} - {low}) // 2")
                is_less = builder.emit(
                    f"tl.load(sorted_partitions + {middle}).to(tl.int64) < {key}"
                )
                emit_line(f"{low} = tl.where({is_less}, {middle} + 1, {low})")
                emit_line(f"{high} = tl.where({is_less}, {high}, {middle})")
        is_redundant = "(is_sparse != 0) & (row_start != group_index)"
        emit_line(f"row_stop = tl.where({is_redundant}, row_start, row_stop)")
    emit_line("chunk_rows = tl.maximum(tl.cdiv(row_stop - row_start, chunk_count), min_chunk_rows)")
    emit_line("row_start = row_start + chunk * chunk_rows")
    emit_line("row_stop = tl.minimum(row_stop, row_start + chunk_rows)")


def _emit_unpacking(
    scope: TileScope, lanes: Sequence[Expr], tiling: Tiling, height: int
) -> list[Expr]:
    """Rearrange packed lanes into `height` rows with a column for each output."""
    emit, width = scope.builder.emit, scope.shape[1]
    position = emit(f"tl.arange(0, {height * width})")
    row, output = emit(f"{position} // {width}"), emit(f"{position} % {width}")
    is_used = emit(f"({row} < {tiling.row_count}) & ({output} < {tiling.column_count})")
    index = emit(f"tl.where({is_used}, {row} * {tiling.column_count} + {output}, 0)")
    unpacked = {}
    for lane in traversal.deduplicate(lane for lane in lanes if lane is not ZERO):
        # With two axes, Triton would gather by warp shuffles, which take minutes to compile.
        flat = f"tl.reshape({scope.render(lane)}, {tiling.shape[:1]})"
        gathered = f"tl.where({is_used}, tl.gather({flat}, {index}, 0), 0.0)"
        unpacked[lane] = create_symbol(emit(f"tl.reshape({gathered}, {(height, width)})"))
    return [unpacked.get(lane, ZERO) for lane in lanes]
