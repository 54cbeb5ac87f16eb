"""Fills an accumulator group's histograms one lane at a time, since lanes may share a bin.

In the workspace, histograms with the same bins are interleaved, so one addition updates them all.
"""

from collections.abc import Iterator

import torch

from torchmetrics_pad.backends.llvm import memory
from torchmetrics_pad.backends.llvm.builder import F64_VECTOR, I64_VECTOR, Int, Variable
from torchmetrics_pad.backends.llvm.compiler import LANE_COUNT
from torchmetrics_pad.backends.llvm.loop_nest import VectorTile
from torchmetrics_pad.backends.llvm.memory import Pointer
from torchmetrics_pad.backends.llvm.merge_kernel import emit_array_addition
from torchmetrics_pad.backends.llvm.renderer import KernelContext
from torchmetrics_pad.backends.renderer import create_symbol
from torchmetrics_pad.ir.ops import position
from torchmetrics_pad.lowering.update_program import AccumulatorUpdate, Scatter


class Histograms:
    def __init__(
        self, update: AccumulatorUpdate, context: KernelContext, workspace: Pointer
    ) -> None:
        self._update, self._context, self._workspace = update, context, workspace
        self._width = context.get_slot_width(update.accumulators)

    def emit_clear(self) -> None:
        if (group := self._update.accumulators).histograms:
            self._workspace.fill_zeros(self._width * len(group.histogram_slots))

    def emit_scatter(self, step: VectorTile) -> None:
        """Add the elements of one loop step to the workspace."""
        builder = self._context.builder
        for scatters, start in self._group_scatters():
            width = create_symbol(memory.emit_int_as_vector(builder, self._width))
            index, histogram_count = scatters[0].bin, len(scatters)
            if self._update.accumulators.is_per_output:
                index = index * width + position()
            integers = builder.emit(f"fptosi {F64_VECTOR} {step.render(index)} to {I64_VECTOR}")
            indices = Pointer(builder, Variable(builder, I64_VECTOR, integers).address, torch.int64)
            increments = Pointer(builder, builder.allocate(f"[{histogram_count} x {F64_VECTOR}]"))
            values = step.render_all([scatter.increment.masked_value for scatter in scatters])
            increments.store(values, Int(builder, LANE_COUNT))
            record = f"<{histogram_count} x double>"
            with builder.emit_loop(0, step.active_lane_count) as lane:
                destination = (start + indices[lane] * histogram_count).name
                previous = builder.emit(f"load {record}, ptr {destination}, align 8")
                source = (increments + lane * histogram_count).name
                increment = builder.emit(f"load {record}, ptr {source}, align 8")
                total = builder.emit(f"fadd {record} {previous}, {increment}")
                builder.emit_line(f"store {record} {total}, ptr {destination}, align 8")

    def emit_merge(self, state: Pointer) -> None:
        """Add the workspace to `state`."""
        for scatters, start in self._group_scatters():
            for offset, (field, _, _) in enumerate(scatters):
                total, size = (
                    self._context.get_field_pointer(field, state),
                    self._width * field.slot_count,
                )
                emit_array_addition(self._context, total, start, size, len(scatters), offset)

    def _group_scatters(self) -> Iterator[tuple[list[Scatter], Pointer]]:
        """Yield the scatters that share their bins, with their address in the workspace."""
        scatters_by_bins: dict[object, list[Scatter]] = {}
        for scatter in self._update.scatters:
            scatters_by_bins.setdefault((scatter.bin, scatter.field.bins), []).append(scatter)
        start = self._workspace
        for scatters in scatters_by_bins.values():
            yield scatters, start
            start += self._width * (scatters[0].field.slot_count * len(scatters))
