"""The lanes of a vector tile, each of which accumulates a private state for one output."""

from collections.abc import Mapping

from torchmetrics_pad.backends.llvm import memory
from torchmetrics_pad.backends.llvm.builder import F64_VECTOR, MASK_VECTOR, Variable
from torchmetrics_pad.backends.llvm.compiler import HAS_MASKS, LANE_COUNT
from torchmetrics_pad.backends.llvm.loop_nest import MAX_BLOCK_WIDTH, VectorTile
from torchmetrics_pad.backends.llvm.memory import Pointer
from torchmetrics_pad.backends.renderer import create_symbol
from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.expr import ONE, TRUE, ZERO, Expr
from torchmetrics_pad.lowering.update_program import AccumulatorUpdate

# The distance between the lanes' slots. A power of two would cause cache conflicts.
SLOT_STRIDE = MAX_BLOCK_WIDTH + LANE_COUNT


class Lanes:
    """The dense slots of one tile's lanes, which stay in registers until `store`."""

    def __init__(self, update: AccumulatorUpdate, tile: VectorTile, workspace: Pointer) -> None:
        self._update, self._tile, builder = update, tile, tile.builder
        self._pointers = [
            workspace + (tile.first_lane + slot * SLOT_STRIDE)
            for slot in range(len(update.source_slots))
        ]
        self._variables = {
            slot: Variable(builder, F64_VECTOR, self._pointers[slot].load_vector())
            for slot, source in enumerate(update.source_slots)
            if slot == source
        }
        self._has_empty_lanes = Variable(builder, "i1", "true")

    def accumulate(self, step: VectorTile) -> None:
        """Add the valid observations of `step`."""
        update = self._update
        if update.has_fixed_shifts:
            step.render_all([*update.variables, update.valid_mask])
            # Once every lane has its shifts, the loop skips their selection.
            with step.builder.emit_if(self._has_empty_lanes.load(), is_likely=False):
                scope, slots = step.enter(), self._read()
                self._write(scope, dict(enumerate(update.select_first_shifts(slots))))
                is_empty = ~update.valid_mask & (slots[update.accumulators.count_slot] == 0)
                self._has_empty_lanes.store(scope.emit_any_lane(is_empty))
        updated = update.accumulate(self._read(), masks_terms=not HAS_MASKS)
        self._write(step, {slot: updated[slot] for slot in self._variables})

    def accumulate_unmasked(self) -> str:
        """Add all steps as if they were valid, and return whether any observation was not."""
        update, tile = self._update, self._tile
        if update.has_fixed_shifts:
            shifts = update.select_first_shifts(self._read())
            self._write(tile.enter_step(), dict(enumerate(shifts)))
        is_invalid = Variable(tile.builder, MASK_VECTOR, memory.format_literal(False))
        # An unweighted count needs no register, because it grows by the number of steps.
        count_slot = update.accumulators.count_slot if update.weight is ONE else None
        for step in tile.iterate_steps():
            updated = traversal.rewrite_graph(
                update.accumulate(self._read(), masks_terms=not HAS_MASKS),
                lambda node, _: TRUE if node is update.valid_mask else None,
            )
            self._write(
                step, {slot: updated[slot] for slot in self._variables if slot != count_slot}
            )
            previous = create_symbol(is_invalid.load(), is_bool=True)
            is_invalid.store(step.render(previous | ~update.valid_mask))
        if count_slot is not None:
            step_count = memory.emit_int_as_vector(tile.builder, tile.row_block.step_count)
            self._write(tile, {count_slot: self._read()[count_slot] + create_symbol(step_count)})
        return tile.emit_any_lane(create_symbol(is_invalid.load(), is_bool=True))

    def store(self) -> None:
        """Write the slots back to the workspace."""
        for pointer, source in zip(self._pointers, self._update.source_slots, strict=True):
            if source is not None:
                pointer.store([self._variables[source].load()], self._tile.active_lane_count)

    def _read(self) -> list[Expr]:
        values = {slot: create_symbol(item.load()) for slot, item in self._variables.items()}
        return [ZERO if source is None else values[source] for source in self._update.source_slots]

    def _write(self, scope: VectorTile, values: Mapping[int, Expr]) -> None:
        for slot, name in zip(values, scope.render_all(list(values.values())), strict=True):
            self._variables[slot].store(name)
