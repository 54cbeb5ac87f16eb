"""Merges partial states: the lanes of a tile inside a kernel, and whole states in a kernel."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch

from torchmetrics_pad.backends.renderer import create_symbol
from torchmetrics_pad.backends.triton.builder import KernelBuilder, KernelSource, Variable
from torchmetrics_pad.backends.triton.renderer import (
    TileScope,
    format_constant,
    round_up_to_power_of_two,
)
from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.expr import ZERO, Expr, where
from torchmetrics_pad.lowering.moments import compute_mean
from torchmetrics_pad.lowering.state_layout import AccumulatorGroup, StateField, StateLayout

_LANE_COUNT = 128  # In a tile of states × outputs.
_SUM_TILE = (64, 16)  # States × values.


def _format_slot_pointer(
    scope: TileScope, accumulators: AccumulatorGroup, slot: object, state: str
) -> str:
    field = StateField(accumulators.is_per_output, accumulators.first_slot)
    return scope.format_field_pointer(field, slot, state)


def format_slot_pointers(
    scope: TileScope, accumulators: AccumulatorGroup, slot: object, state: str = "local_state"
) -> str:
    """Return the addresses of one of the accumulator group's slots, for the outputs of `scope`."""
    return f"{_format_slot_pointer(scope, accumulators, slot, state)} + {scope.output}"


def emit_clear(scope: TileScope, accumulators: AccumulatorGroup) -> None:
    """Zero the accumulator group's slots in `local_state`."""
    builder, slot_count = scope.builder, accumulators.slot_count
    with builder.emit_loop(0, slot_count, 32) as first_slot:
        slots = builder.emit(f"{first_slot} + tl.arange(0, 32)[:, None]")
        pointers = format_slot_pointers(scope, accumulators, slots)
        mask = f"({slots} < {slot_count}) & {scope.output_mask}"
        builder.emit_line(f"tl.store({pointers}, {format_constant((1, 1), 0.0)}, mask={mask})")
    builder.emit_line("tl.debug_barrier()")


def emit_lane_reduction(
    scope: TileScope, accumulators: AccumulatorGroup, lanes: Sequence[Expr], height: int
) -> list[Expr]:
    """Merge each column of `height` lanes, and return the dense slots."""
    builder, lane_scope = scope.builder, scope.enter_lanes(height)

    def reduce_columns(values: Sequence[Expr], reduction: str = "tl.sum") -> list[Expr]:
        reduced = {
            value: create_symbol(
                builder.emit(f"{reduction}({lane_scope.render(value)}, 0, keep_dims=True)")
            )
            for value in traversal.deduplicate(values)
            if value is not ZERO
        }
        return [reduced.get(value, ZERO) for value in values]

    sums = reduce_columns(lanes[accumulators.count_slot : accumulators.first_maximum_slot])
    moments = accumulators.get_moments(lanes)
    for maximum in accumulators.get_maxima(lanes):
        (value,) = reduce_columns([maximum.candidate], "tl.max")
        sums += [value, *reduce_columns([maximum.count_ties(value)])]
    if accumulators.variables:
        # Shift by an observed value first, so that a constant keeps a variance of exactly zero.
        is_heaviest = moments.weight == reduce_columns([moments.weight], "tl.max")[0]
        candidates = [where(is_heaviest, shift, -math.inf) for shift in moments.shifts]
        shifts = reduce_columns(candidates, "tl.max")
        shifted_sums = reduce_columns(moments.recenter(shifts).shifted_sums)
        means = [compute_mean(*pair, sums[0]) for pair in zip(shifts, shifted_sums, strict=True)]
        means = [create_symbol(name) for name in scope.render_all(means)]
        centered = moments.recenter(means)
        sums = [*means, *reduce_columns([*centered.shifted_sums, *centered.products]), *sums]
    return sums


def emit_slot_merge(
    scope: TileScope, accumulators: AccumulatorGroup, slots: Sequence[Expr], state: str
) -> None:
    """Merge the dense `slots` into the state at the pointer `state`."""
    stored = _load_moments_and_maxima(scope, accumulators, state)
    values, index, mask = scope.stack_rows(accumulators.merge_slots(stored, slots))
    pointers = scope.builder.emit(format_slot_pointers(scope, accumulators, index, state))
    sums = f"tl.load({pointers}, mask={mask} & {_format_is_sum(accumulators, index)}, other=0)"
    _emit_store(scope.builder, pointers, scope.builder.emit(f"{values} + {sums}"), mask)


@lru_cache(maxsize=256)
def build_merge_kernel(layout: StateLayout, output_count: int) -> tuple[KernelSource, int]:
    """Return the kernel that merges `parts` into `state`, and its instances per partition.

    `parts` has the shape (part_count, partition_count, state size).
    """
    builder, groups = KernelBuilder(), layout.accumulator_groups
    sum_ranges = [
        get_value_range(layout, output_count, accumulators, slots)
        for accumulators in groups
        for slots in (accumulators.sum_slots, accumulators.histogram_slots)
        if slots
    ]
    # Few outputs come with many partial states, so their tile is tall.
    width = min(max(round_up_to_power_of_two(output_count) // 16, 1), 16)
    instance_counts = [-(-output_count // width) if group.is_per_output else 1 for group in groups]
    instance_counts += [-(-len(values) // _SUM_TILE[1]) for values in sum_ranges]
    state_size = layout.get_size(output_count)
    offset = builder.emit(
        f"(tl.program_id(0) // {sum(instance_counts)}).to(tl.int64) * {state_size}"
    )
    builder.emit_line(f"local_state, local_parts = state + {offset}, parts + {offset}")
    builder.emit_line(f"part_stride = partition_count.to(tl.int64) * {state_size}")
    builder.emit_line("is_accumulating = tl.zeros((1, 1), tl.int32) == overwrite")
    root = TileScope(builder, layout, output_count)
    for task, block_index in enumerate(builder.emit_grid_branches(instance_counts)):
        if task >= len(groups):
            _emit_sum_merge(builder, sum_ranges[task - len(groups)], block_index)
        elif groups[task].is_per_output:
            _emit_moment_merge(root.enter_outputs(f"{block_index} * {width}", width), groups[task])
        else:
            _emit_moment_merge(root.enter(), groups[task])
    pointers = {"state": torch.float64, "parts": torch.float64}
    source = builder.build("merge", pointers, ["partition_count", "part_count", "overwrite"])
    return source, sum(instance_counts)


def get_value_range(
    layout: StateLayout, output_count: int, accumulators: AccumulatorGroup, slots: range
) -> range:
    """Return the indices in a state of the values of an accumulator group's `slots`."""
    field = StateField(accumulators.is_per_output, accumulators.first_slot + slots.start)
    values = layout.get_slice(field, output_count, len(slots))
    return range(values.start, values.stop)


def _emit_sum_merge(builder: KernelBuilder, value_range: range, block_index: str) -> None:
    """Merge one block of the values in `value_range` by addition."""
    height, width = _SUM_TILE
    index = builder.emit(
        f"{value_range.start} + {block_index} * {width} + tl.arange(0, {width})[None, :]"
    )
    mask = builder.emit(f"{index} < {value_range.stop}")
    totals = Variable(builder, format_constant(_SUM_TILE, 0.0))
    with builder.emit_loop(0, "part_count", height) as first_part:
        part_index = builder.emit(f"{first_part} + tl.arange(0, {height})[:, None]")
        pointers = f"local_parts + {part_index} * part_stride + {index}"
        part_mask = f"({part_index} < part_count) & {mask}"
        totals.store(f"{totals.load()} + tl.load({pointers}, mask={part_mask}, other=0)")
    stored = f"tl.load(local_state + {index}, mask={mask} & is_accumulating, other=0)"
    total = builder.emit(f"{stored} + tl.sum({totals.load()}, 0, keep_dims=True)")
    _emit_store(builder, f"local_state + {index}", total, mask)


def _emit_moment_merge(scope: TileScope, accumulators: AccumulatorGroup) -> None:
    """Merge the slots that addition alone does not merge: the moments and the maxima."""
    builder, height = scope.builder, _LANE_COUNT // scope.shape[1]
    slots = range(accumulators.dense_slot_count)
    zeros = format_constant((height, scope.shape[1]), 0.0)
    lanes = {slot: Variable(builder, zeros) for slot in accumulators.nonadditive_slots}

    def read_lanes() -> list[Expr]:
        return [create_symbol(lanes[slot].load()) if slot in lanes else ZERO for slot in slots]

    with builder.emit_loop(0, "part_count", height) as first_part:
        part_index = builder.emit(f"{first_part} + tl.arange(0, {height})[:, None]")
        part = builder.emit(f"local_parts + {part_index} * part_stride")
        mask = builder.emit(f"({part_index} < part_count) & {scope.output_mask}")
        incoming = [ZERO for _ in slots]
        for slot in lanes:
            pointers = format_slot_pointers(scope, accumulators, slot, part)
            incoming[slot] = create_symbol(builder.emit(f"tl.load({pointers}, {mask}, other=0)"))
        merged = accumulators.merge_slots(read_lanes(), incoming)
        values = scope.enter_lanes(height).render_all([merged[slot] for slot in lanes])
        for lane, value in zip(lanes.values(), values, strict=True):
            lane.store(value)
    merged = emit_lane_reduction(scope, accumulators, read_lanes(), height)
    is_accumulating = create_symbol("is_accumulating", is_bool=True)
    stored = _load_moments_and_maxima(scope, accumulators, "local_state")
    stored = [where(is_accumulating, value, 0) for value in stored]
    merged = accumulators.merge_slots(stored, merged)
    stacked, index, mask = scope.stack_rows(merged)
    pointers = format_slot_pointers(scope, accumulators, index)
    _emit_store(builder, pointers, stacked, f"{mask} & ~{_format_is_sum(accumulators, index)}")


def _load_moments_and_maxima(
    scope: TileScope, accumulators: AccumulatorGroup, state: str
) -> list[Expr]:
    """Return the dense slots of the state at the pointer `state`, with zeros for the sums."""
    slots = [ZERO] * accumulators.dense_slot_count
    for slot in accumulators.nonadditive_slots:
        pointer = _format_slot_pointer(scope, accumulators, slot, state)
        slots[slot] = create_symbol(scope.load_outputs(pointer, accumulators.is_per_output))
    return slots


def _format_is_sum(accumulators: AccumulatorGroup, slot: str) -> str:
    slots = accumulators.sum_slots
    return f"(({slot} >= {slots.start}) & ({slot} < {slots.stop}))"


def _emit_store(builder: KernelBuilder, pointers: str, values: str, mask: str) -> None:
    # Several threads hold each value, and all must have loaded it before one stores.
    builder.emit_line("tl.debug_barrier()")
    builder.emit_line(f"tl.store({pointers}, {values}, mask={mask})")
