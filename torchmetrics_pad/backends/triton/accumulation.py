"""The loops of an update kernel, in which each lane of a tile accumulates a private state.

They are written for a low instruction count, because above about 85 instructions per element an
H100 cannot keep up with its memory.
"""

from torchmetrics_pad.backends.renderer import create_symbol
from torchmetrics_pad.backends.triton.builder import KernelBuilder, Variable
from torchmetrics_pad.backends.triton.merge_kernel import format_slot_pointers
from torchmetrics_pad.backends.triton.renderer import (
    MAX_OVERHANG_ROWS,
    TileScope,
    Tiling,
    format_constant,
    format_pointer_name,
)
from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.expr import ONE, ZERO, Expr, Op, where
from torchmetrics_pad.lowering.batch_spec import KernelSignature
from torchmetrics_pad.lowering.state_layout import AccumulatorGroup
from torchmetrics_pad.lowering.update_program import AccumulatorUpdate, Scatter

MAX_TILES_PER_ITERATION = 4
MAX_ELEMENTS = 2**31  # A lane then has at most 2**24 observations, which float32 counts exactly.


def emit_accumulation(
    scope: TileScope,
    update: AccumulatorUpdate,
    tiling: Tiling,
    signature: KernelSignature,
    is_deterministic: bool,
    is_unrolled: bool,
) -> list[Expr]:
    """Emit the loops over the rows from `row_start` to `row_stop`, and return the lanes' states.

    If `is_unrolled`, a main loop reads whole tiles with vector loads where the inputs allow it, and
    a masked loop reads the remaining rows.
    """
    builder, lanes = scope.builder, _Lanes(scope.builder, update, tiling)
    roots = [*update.summed_roots, *update.maximized_values]
    scatter_roots = [
        root
        for scatter in update.scatters
        for root in (scatter.bin, scatter.increment.masked_value)
    ]
    scope.hoist([*roots, *scatter_roots])
    nodes = traversal.toposort(roots)
    loads = [node for node in nodes if node.op is Op.LOAD and update.accumulators.is_per_output]
    row_order = "row_order" if signature.partition_input else None

    def emit_loop(start: str, stop: str, tile_count: int, is_whole: bool = False) -> None:
        with builder.emit_loop(start, stop, tiling.row_count * tile_count) as first_row:
            tiles = [
                scope.enter_rows(tiling, first_row, index, row_order, is_whole)
                for index in range(tile_count)
            ]
            for tile in tiles:
                tile.render_all(loads)
            for tile in tiles:
                lanes.accumulate(tile)
                for scatter in update.scatters:
                    _emit_scatter(tile, update.accumulators, scatter, is_deterministic)

    # Issuing the loads of several tiles together hides their latency, but lengthens compilation.
    tile_count = MAX_TILES_PER_ITERATION if len(nodes) <= 32 else 2
    if not is_unrolled or not loads or len(nodes) > 64:
        emit_loop("row_start", "row_stop", 1)
    elif row_order or update.scatters or not signature.outputs_last:
        emit_loop("row_start", "row_stop", tile_count)
    else:
        stop = _emit_whole_tile_stop(scope, signature, tiling.row_count * tile_count)
        emit_loop("row_start", stop, tile_count, is_whole=True)
        emit_loop(stop, "row_stop", 1)
    return lanes.read()


def _emit_whole_tile_stop(scope: TileScope, signature: KernelSignature, step: int) -> str:
    """Return the row at which whole tiles end, which is `row_start` if an input is misaligned."""
    emit = scope.builder.emit
    start = emit(f"row_start.to(tl.int64) * {scope.output_count}")
    is_aligned = " & ".join(
        f"(({format_pointer_name(spec, signature.tensors)} + {start}).to(tl.int64)"
        f" % {2 * spec.dtype.itemsize} == 0)"
        for spec in signature.tensors
        if not spec.per_row
    )
    row_count = emit(f"tl.minimum(row_stop, row_count - {MAX_OVERHANG_ROWS}) - row_start")
    whole_row_count = f"tl.maximum({row_count}, 0) // {step} * {step}"
    return emit(f"row_start + tl.where({is_aligned}, {whole_row_count}, 0)")


class _Lanes:
    """The variables that hold the dense slots of an accumulator group for each lane of a tile."""

    def __init__(self, builder: KernelBuilder, update: AccumulatorUpdate, tiling: Tiling) -> None:
        self._builder, self._update = builder, update
        # Unweighted counts are float32, which needs half the registers of float64 and fewer
        # instructions than an integer. `MAX_ELEMENTS` keeps them exact.
        self._counter_slots = {
            slot
            for slot, increment in enumerate(update.increments, update.accumulators.count_slot)
            if increment.value is ONE
        }
        self._variables = {
            slot: Variable(
                builder,
                f"tl.zeros({tiling.shape}, tl.float32)"
                if slot in self._counter_slots
                else format_constant(tiling.shape, 0.0),
            )
            for slot, source_slot in enumerate(update.source_slots)
            if slot == source_slot and slot not in update.complement_slots
        }

    def read(self) -> list[Expr]:
        """Return the current values of all dense slots, with zeros in the `complement_slots`."""
        values: dict[int | None, Expr] = {
            slot: create_symbol(self._builder.emit(f"{variable.load()}.to(tl.float64)"))
            for slot, variable in self._variables.items()
        }
        return [values.get(slot, ZERO) for slot in self._update.source_slots]

    def accumulate(self, tile: TileScope) -> None:
        """Add the observations of `tile`."""
        update, first_total = self._update, self._update.accumulators.count_slot
        slots = self.read()
        if update.has_fixed_shifts:
            slots[: len(update.variables)] = update.select_first_shifts(slots, tile.lane_mask)
        updated = update.accumulate(slots, tile.lane_mask, masks_terms=True)
        for slot in self._counter_slots:
            updated[slot] = tile.lane_mask & update.increments[slot - first_total].condition
        roots = [updated[slot] for slot in self._variables]
        for (slot, variable), name in zip(
            self._variables.items(), tile.render_all(roots), strict=True
        ):
            is_counter = slot in self._counter_slots
            variable.store(f"{variable.load()} + {name}.to(tl.float32)" if is_counter else name)


def _emit_scatter(
    tile: TileScope, accumulators: AccumulatorGroup, scatter: Scatter, is_deterministic: bool
) -> None:
    builder, first_slot = tile.builder, scatter.field.slot - accumulators.first_slot
    index, amount = tile.render_all(
        [scatter.bin, where(tile.lane_mask, scatter.increment.masked_value, 0)]
    )
    index = builder.emit(f"tl.broadcast_to({index}.to(tl.int32), {tile.shape})")
    if not is_deterministic:
        pointers = format_slot_pointers(tile, accumulators, f"{first_slot} + {index}")
        builder.emit_line(f"tl.atomic_add({pointers}, {amount}, mask={amount} != 0, sem='relaxed')")
        return
    with builder.emit_loop(0, scatter.field.slot_count) as bin_index:
        pointers = builder.emit(
            format_slot_pointers(tile, accumulators, f"{first_slot} + {bin_index}")
        )
        mask = f"mask={tile.output_mask}"
        added = f"tl.sum(tl.where({index} == {bin_index}, {amount}, 0.0), 0, keep_dims=True)"
        total = builder.emit(f"tl.load({pointers}, {mask}, other=0) + {added}")
        builder.emit_line("tl.debug_barrier()")
        builder.emit_line(f"tl.store({pointers}, {total}, {mask})")
    builder.emit_line("tl.debug_barrier()")
