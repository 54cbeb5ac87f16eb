"""Merges states, and the lanes of a tile, which have the same layout as a state's slots."""

from functools import lru_cache

from torchmetrics_pad.backends.llvm.builder import Index, Int, IRBuilder
from torchmetrics_pad.backends.llvm.compiler import LANE_COUNT
from torchmetrics_pad.backends.llvm.kernel_args import Kernel, KernelArgs
from torchmetrics_pad.backends.llvm.memory import Pointer
from torchmetrics_pad.backends.llvm.renderer import KernelContext, VectorScope
from torchmetrics_pad.backends.renderer import ParameterTable, create_symbol
from torchmetrics_pad.lowering.state_layout import AccumulatorGroup, StateLayout


class SlotMerger:
    """A generated function that merges the dense slots of one accumulator group."""

    def __init__(
        self, builder: IRBuilder, layout: StateLayout, accumulators: AccumulatorGroup
    ) -> None:
        self._builder = builder
        self._name = f"@merge_{layout.accumulator_groups.index(accumulators)}"
        arguments = "ptr %total, i64 %total_stride, ptr %part, i64 %part_stride, i64 %width"
        with builder.emit_function(f"internal void {self._name}({arguments}) noinline"):
            width, null = Int(builder, "%width"), Pointer(builder, "null")
            scope = VectorScope(KernelContext(builder, layout, width, null, ParameterTable()))
            with builder.emit_loop(0, width, LANE_COUNT) as lane:
                count = (width - lane).minimum(LANE_COUNT)
                total_slots, part_slots = (
                    [
                        Pointer(builder, name) + (Int(builder, f"{name}_stride") * slot + lane)
                        for slot in range(accumulators.dense_slot_count)
                    ]
                    for name in ("%total", "%part")
                )
                totals = [create_symbol(slot.load(count)) for slot in total_slots]
                parts = [create_symbol(slot.load(count)) for slot in part_slots]
                merged = scope.render_all(accumulators.merge_slots(totals, parts))
                for slot, value in zip(total_slots, merged, strict=True):
                    slot.store([value], count)
            builder.emit_line("ret void")

    def emit_call(
        self, total: Pointer, total_stride: Index, part: Pointer, part_stride: Index, width: Index
    ) -> None:
        """Merge `width` values of each slot. A stride is the distance between two slots."""
        self._builder.emit_line(
            f"call void {self._name}(ptr {total.name}, i64 {total_stride}, "
            f"ptr {part.name}, i64 {part_stride}, i64 {width})"
        )


def emit_array_addition(
    context: KernelContext,
    total: Pointer,
    part: Pointer,
    size: Int,
    stride: int = 1,
    offset: int = 0,
) -> None:
    """Emit `total[i] += part[i * stride + offset]` for each i below `size`."""
    with context.builder.emit_loop(0, size, LANE_COUNT) as index:
        count = (size - index).minimum(LANE_COUNT)
        previous = create_symbol((total + index).load(count))
        addend = create_symbol((part + index * stride).load(count, stride, offset))
        (total + index).store([VectorScope(context).render(previous + addend)], count)


@lru_cache(maxsize=256)
def build_merge_kernel(layout: StateLayout) -> Kernel:
    """Build the kernel that merges `part_count` states into one. A chunk is a partition."""
    builder = IRBuilder()
    mergers = [SlotMerger(builder, layout, group) for group in layout.accumulator_groups]
    args = KernelArgs(builder, layout, ["parts", "part_count"])
    with (
        args.emit_function() as context,
        builder.emit_loop(0, args["part_count"]) as part_index,
        builder.emit_loop(0, args["chunk_count"]) as partition,
    ):
        state = Pointer.from_address(args["state"]) + partition * args["state_stride"]
        part_offset = (part_index * args["chunk_count"] + partition) * args["state_stride"]
        part_state = Pointer.from_address(args["parts"]) + part_offset
        for group, merger in zip(layout.accumulator_groups, mergers, strict=True):
            total, part = (context.get_group_pointer(group, base) for base in (state, part_state))
            width = context.get_slot_width(group)
            merger.emit_call(total, width, part, width, width)
            dense_size = width * group.dense_slot_count
            bin_count = width * len(group.histogram_slots)
            emit_array_addition(context, total + dense_size, part + dense_size, bin_count)
    return args.compile_kernel()
