"""The kernels that compute scores from states, and that write a value for each element."""

from functools import lru_cache

import torch

from torchmetrics_pad.backends.llvm.builder import MASK_VECTOR, IRBuilder
from torchmetrics_pad.backends.llvm.compiler import LANE_COUNT
from torchmetrics_pad.backends.llvm.kernel_args import Kernel, KernelArgs
from torchmetrics_pad.backends.llvm.loop_nest import LoopNest
from torchmetrics_pad.backends.llvm.memory import Pointer
from torchmetrics_pad.backends.llvm.renderer import KernelContext, VectorScope
from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.expr import OUTPUTS, Expr, Op, apply_op, as_float, create_leaf
from torchmetrics_pad.lowering.compute_program import ComputeProgram
from torchmetrics_pad.lowering.elementwise_program import ElementwiseProgram


@lru_cache(maxsize=512)
def build_compute_kernel(program: ComputeProgram, dtype: torch.dtype) -> Kernel:
    """Build the kernel in which a chunk is a state. Status 1 reports invalid inputs."""
    builder, overall_count = IRBuilder(), len(program.overall)
    args = KernelArgs(builder, program.layout, ["aux_inputs", "aux_stride", "results"])
    with args.emit_function() as context, builder.emit_loop(0, args["chunk_count"]) as chunk:
        context.state = Pointer.from_address(args["state"]) + chunk * args["state_stride"]
        context.aux_inputs = Pointer.from_address(args["aux_inputs"]) + chunk * args["aux_stride"]
        result_size = context.output_count * len(program.per_output) + overall_count
        result = Pointer.from_address(args["results"], dtype) + chunk * result_size
        root = VectorScope(context)
        root.render_reductions([*program.overall, *program.per_output, program.has_problems])
        for index, value in enumerate(root.render_all(program.overall)):
            (result + index).store([value], root.active_lane_count)
        for scope in root.iterate_axis(OUTPUTS):
            for index, value in enumerate(scope.render_all(program.per_output)):
                offset = context.output_count * index + scope.output + overall_count
                (result + offset).store([value], scope.active_lane_count)
        flags = root.render(program.has_problems)
        has_problems = builder.emit(f"extractelement {MASK_VECTOR} {flags}, i64 0")
        args.status.store(builder.select(has_problems, 1, args.status.load_int()))
    return args.compile_kernel()


@lru_cache(maxsize=256)
def build_elementwise_kernel(
    program: ElementwiseProgram, unrolled_output_count: int | None
) -> Kernel:
    builder, signature = IRBuilder(), program.signature
    args = KernelArgs(
        builder, program.layout, ["row_count", "inner_size", "aux_inputs", "aux_stride"]
    )
    invariants, roots = _extract_invariants(program.roots)
    with args.emit_function() as context:
        specs = [destination.tensor for destination in program.destinations]
        pointers = args.get_tensor_pointers([*signature.tensors, *specs])
        loop_nest = LoopNest(
            context,
            signature,
            pointers,
            args["inner_size"],
            program.needs_whole_rows,
            unrolled_output_count,
        )
        row_stride = context.output_count + LANE_COUNT
        with (
            args.allocate_workspace(row_stride * len(invariants)) as workspace,
            args.emit_chunk_loop() as (chunk, state),
        ):
            aux_inputs = Pointer.from_address(args["aux_inputs"], program.aux_dtype)
            context.state, context.aux_inputs = state, aux_inputs + chunk * args["aux_stride"]
            context.invariants = {
                leaf: workspace + row_stride * i for i, leaf in enumerate(invariants)
            }
            _emit_invariants(list(invariants.values()), context)
            start, stop = args.get_row_range(chunk)
            for block in loop_nest.iterate_output_blocks():
                for tile in loop_nest.iterate_tiles(block, start, stop - start):
                    for step in tile.iterate_steps(roots):
                        step.render_reductions(roots)
                        remaining = iter(roots)
                        for spec in specs:
                            step.write(spec, [next(remaining) for _ in range(spec.slot_count)])
    return args.compile_kernel()


def _extract_invariants(roots: list[Expr]) -> tuple[dict[Expr, Expr], list[Expr]]:
    """Replace the subgraphs that read the state but no row by leaves.

    Returns:
        The subgraph for each new leaf, and the rewritten roots.
    """
    reachable_ops: dict[Expr, set[Op]] = {}
    for node in traversal.toposort(roots):
        reachable_ops[node] = {node.op}.union(*(reachable_ops[arg] for arg in node.args))
    invariants: dict[Expr, Expr] = {}

    def is_invariant(node: Expr) -> bool:
        ops = reachable_ops[node]
        return Op.LOAD not in ops and not ops.isdisjoint({Op.FIELD, Op.AUX_INPUT})

    def replace_invariant(node: Expr, _: object) -> Expr | None:
        if not is_invariant(node):
            return None
        leaf = create_leaf(Op.AUX_INPUT, (-1 - len(invariants), 0), list(node.axes))
        invariants[leaf] = as_float(node)
        # A mask as narrow as those of float32 inputs combines with them without a shuffle.
        return apply_op(Op.AS_FLOAT32, leaf) != 0 if node.is_bool else leaf

    return invariants, traversal.rewrite_graph(roots, replace_invariant, is_invariant)


def _emit_invariants(graphs: list[Expr], context: KernelContext) -> None:
    root, rows = VectorScope(context), list(context.invariants.values())
    root.render_reductions(graphs)
    for scope in root.iterate_axis(OUTPUTS):
        for row, value in zip(rows, scope.render_all(graphs), strict=True):
            (row + scope.output).store_vector(value)
    # As in the table of parameters, each row's padding wraps around to the first outputs.
    with context.builder.emit_loop(0, LANE_COUNT) as output:
        for row in rows:
            row[context.output_count + output] = (row + output).load_scalar()
