"""The kernels that compute scores from states, and that write a value for each element."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from torchmetrics_pad.backends.triton.builder import KernelBuilder, KernelSource
from torchmetrics_pad.backends.triton.renderer import (
    TileScope,
    Tiling,
    format_narrowing,
    format_pointer_name,
)
from torchmetrics_pad.ir.expr import OUTPUTS, Expr
from torchmetrics_pad.lowering.compute_program import ComputeProgram
from torchmetrics_pad.lowering.elementwise_program import ElementwiseProgram
from torchmetrics_pad.lowering.state_layout import StateLayout


def _emit_local_pointers(
    builder: KernelBuilder, layout: StateLayout, output_count: int, index: str
) -> None:
    builder.emit_line(
        f"local_state = state + {index}.to(tl.int64) * {layout.get_size(output_count)}"
    )
    builder.emit_line(f"local_aux = aux + {index}.to(tl.int64) * aux_stride")


def emit_results(scope: TileScope, program: ComputeProgram, dtype: torch.dtype) -> None:
    """Compute the result vector of `local_state`, and store it in this instance's `results`."""
    builder, output_count = scope.builder, scope.output_count
    result = builder.emit(
        f"results + tl.program_id(0).to(tl.int64) * {program.get_size(output_count)}"
    )

    def store_values(scope: TileScope, roots: Sequence[Expr], offset: int, stride: int) -> None:
        values, index, mask = scope.stack_rows(roots)
        pointers = f"{result} + {offset} + {index} * {stride} + {scope.output}"
        builder.emit_line(f"tl.store({pointers}, {format_narrowing(values, dtype)}, mask={mask})")

    scope.render_reductions([*program.overall, *program.per_output])
    if program.overall:
        store_values(scope, program.overall, 0, 1)
    for outputs in scope.iterate_axis(OUTPUTS) if program.per_output else ():
        store_values(outputs, program.per_output, len(program.overall), output_count)


@lru_cache(maxsize=512)
def build_compute_kernel(
    program: ComputeProgram, output_count: int, dtype: torch.dtype
) -> KernelSource:
    """Build the kernel in which each instance computes the result vector of one state."""
    builder = KernelBuilder()
    _emit_local_pointers(builder, program.layout, output_count, "tl.program_id(0)")
    emit_results(TileScope(builder, program.layout, output_count), program, dtype)
    pointer_types = {"state": torch.float64, "aux": torch.float64, "results": dtype}
    return builder.build("compute", pointer_types, ["aux_stride"])


@lru_cache(maxsize=256)
def build_elementwise_kernel(
    program: ElementwiseProgram, output_count: int
) -> tuple[KernelSource, int, int]:
    """Return the kernel's source, its instances per chunk and its rows per tile.

    In the kernel, a sample is a sequence with a separate state. Its `row_count` rows are split into
    `chunk_count` chunks. `inner_size` is the size of the axes after the output axis, and `aux`
    points to the auxiliary inputs.
    """
    builder, signature = KernelBuilder(), program.signature
    if program.needs_whole_rows:
        tiling, block_count = Tiling.for_rows(output_count), 1
    else:
        tiling = Tiling.for_elements(output_count, signature.outputs_last)
        block_count = tiling.count_blocks(output_count)
    builder.emit_line(f"chunk = tl.program_id(0) // {block_count}")
    builder.emit_line("sample, chunk_rows = chunk // chunk_count, tl.cdiv(row_count, chunk_count)")
    builder.emit_line("row_start = sample * row_count + chunk % chunk_count * chunk_rows")
    builder.emit_line("row_stop = tl.minimum(row_start + chunk_rows, (sample + 1) * row_count)")
    _emit_local_pointers(builder, program.layout, output_count, "sample")
    specs = [*signature.tensors, *(destination.tensor for destination in program.destinations)]
    scope = TileScope(builder, program.layout, output_count, specs, signature.outputs_last)
    scope.render_reductions(program.roots)
    if not program.needs_whole_rows:
        scope = scope.enter_block(tiling, f"tl.program_id(0) % {block_count}")
    scope.hoist(program.roots)
    with builder.emit_loop("row_start", "row_stop", tiling.row_count) as first_row:
        tile = scope.enter_rows(tiling, first_row)
        tile.render_reductions(program.roots)
        for spec, values in program.destinations:
            tile.write(spec, values)
    pointers = {"state": torch.float64, "aux": program.aux_dtype}
    pointers |= {format_pointer_name(spec, specs): spec.dtype for spec in specs}
    integers = ["row_count", "inner_size", "chunk_count", "aux_stride"]
    return builder.build("elementwise", pointers, integers), block_count, tiling.row_count
