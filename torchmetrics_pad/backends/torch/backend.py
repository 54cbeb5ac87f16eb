"""Implements the update, merge, compute and elementwise kernels with torch operations."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from torchmetrics_pad import _torch_compat
from torchmetrics_pad.backends.interface import (
    ComputeKernel,
    ElementwiseKernel,
    MergeKernel,
    UpdateKernel,
)
from torchmetrics_pad.backends.torch.evaluator import (
    Evaluator,
    Value,
    create_state_reader,
    evaluate_on_states,
)
from torchmetrics_pad.backends.torch.update_kernel import (
    accumulate_batch,
    accumulate_partitions,
    create_batch_reader,
)
from torchmetrics_pad.ir.expr import Expr, Op, create_leaf
from torchmetrics_pad.lowering.batch_spec import BatchShape, Inputs
from torchmetrics_pad.lowering.compute_program import ComputeProgram
from torchmetrics_pad.lowering.elementwise_program import ElementwiseProgram
from torchmetrics_pad.lowering.state_layout import AccumulatorGroup, StateField, StateLayout
from torchmetrics_pad.lowering.update_program import UpdateProgram


class TorchBackend:
    """The `KernelBackend` that interprets programs instead of compiling them."""

    max_copy_elements = 2**20

    def get_storage_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def get_max_elements(self, output_count: int, is_partitioned: bool) -> float:
        return self.max_copy_elements

    def create_update_kernel(self, program: UpdateProgram, output_count: int) -> UpdateKernel:
        @torch.no_grad()
        def update_state(
            state: Tensor,
            inputs: Inputs,
            shape: BatchShape,
            overwrite: bool = False,
            sample_count: int = 1,
        ) -> None:
            states = (state.zero_() if overwrite else state).view(-1, state.shape[-1])
            if program.signature.partition_input:
                accumulate_partitions(program, states, inputs, shape)
            else:
                states.copy_(accumulate_batch(program, states, inputs, shape))

        return update_state

    def create_merge_kernel(self, layout: StateLayout, output_count: int) -> MergeKernel:
        merge_pair = partial(_combine_moments, AccumulatorGroup.merge_slots, layout, output_count)

        def merge_states(state: Tensor, parts: Tensor) -> None:
            parts = parts.reshape(-1, *state.shape)
            while (half := len(parts) // 2) > 0:
                left, right = parts[:half], parts[-half:]
                parts = torch.cat([merge_pair(left, right, left + right), parts[half:-half]])
            state.copy_(merge_pair(state, parts[0], state + parts[0]))

        return merge_states

    def create_compute_kernel(
        self, program: ComputeProgram, output_count: int, result_template: Tensor
    ) -> ComputeKernel:
        def compute_scores(states: Tensor, aux_inputs: Tensor | None = None) -> tuple[Tensor, bool]:
            results = evaluate_compute_program(program, output_count, states, aux_inputs)
            results = results.to(result_template.dtype)
            is_host_readable = states.is_cpu and not _torch_compat.is_transformed()
            return results.reshape(states.shape[:-1] + result_template.shape), is_host_readable

        return compute_scores

    def create_elementwise_kernel(
        self, program: ElementwiseProgram, output_count: int
    ) -> ElementwiseKernel:
        @torch.no_grad()
        def write_results(
            results: Sequence[Tensor],
            inputs: Inputs,
            shape: BatchShape,
            state: Tensor | None = None,
            aux_inputs: Tensor | None = None,
            sample_count: int = 1,
        ) -> None:
            values = iter(
                evaluate_elementwise_program(
                    program, inputs, shape, state, aux_inputs, sample_count
                )
            )
            for result, (tensor, _) in zip(results, program.destinations, strict=True):
                width = 1 if tensor.per_row else output_count
                slots = result.view(sample_count, -1, width, shape.inner_size, tensor.slot_count)
                for slot in slots.transpose(1, 2).unbind(-1):
                    slot.copy_(next(values).reshape(slot.shape))

        return write_results


def evaluate_elementwise_program(
    program: ElementwiseProgram,
    inputs: Inputs,
    shape: BatchShape,
    state: Tensor | None = None,
    aux_inputs: Tensor | None = None,
    sample_count: int = 1,
) -> list[Tensor]:
    """Return the value of every root of `program`, with shape (samples, outputs or 1, rows)."""
    output_count, rows_per_sample = shape.sizes[shape.axis], shape.row_count // sample_count

    def read_leaf(node: Expr) -> Value:
        if node.op is Op.LOAD or state is None:
            return create_batch_reader(inputs, shape, sample_count)(node)
        states = state.view(sample_count, -1)
        return create_state_reader(program.layout, output_count, states, aux_inputs)(node)

    evaluate = Evaluator(inputs["preds"].device, output_count, read_leaf)
    return [
        evaluate(value).expand(sample_count, 1 if tensor.per_row else output_count, rows_per_sample)
        for tensor, values in program.destinations
        for value in values
    ]


def evaluate_compute_program(
    program: ComputeProgram, output_count: int, states: Tensor, aux_inputs: Tensor | None
) -> Tensor:
    """Return the float64 result vector of every state."""
    roots, overall_count = [*program.overall, *program.per_output], len(program.overall)
    values = evaluate_on_states(roots, program.layout, output_count, states, aux_inputs)
    per_output = [value.expand(*value.shape[:-1], output_count) for value in values[overall_count:]]
    return torch.cat([*values[:overall_count], *per_output], -1)


def recenter_states(
    reference: Tensor, states: Tensor, layout: StateLayout, output_count: int
) -> Tensor:
    """Return `states` with the means of `reference` as shifts, which makes their sums additive."""

    def recenter_slots(
        accumulators: AccumulatorGroup, slots: Sequence[Expr], reference_slots: Sequence[Expr]
    ) -> list[Expr]:
        means = accumulators.get_moments(reference_slots).compute_means()
        return accumulators.get_moments(slots).recenter(means).fields

    return _combine_moments(recenter_slots, layout, output_count, states, reference, states.clone())


def _combine_moments(
    combine_slots: Callable[[AccumulatorGroup, Sequence[Expr], Sequence[Expr]], list[Expr]],
    layout: StateLayout,
    output_count: int,
    left: Tensor,
    right: Tensor,
    result: Tensor,
) -> Tensor:
    """Overwrite the moments and maxima in `result` with `combine_slots` of two states."""

    def get_slice(accumulators: AccumulatorGroup, slot: int) -> slice:
        field = StateField(accumulators.is_per_output, accumulators.first_slot + slot)
        return layout.get_slice(field, output_count)

    def read_leaf(node: Expr) -> Tensor:
        operand_index, group_index, slot = node.attr
        slot_slice = get_slice(layout.accumulator_groups[group_index], slot)
        return (left, right)[operand_index][..., slot_slice, None]

    evaluate = Evaluator(left.device, output_count, read_leaf)
    for group_index, accumulators in enumerate(layout.accumulator_groups):
        slots = range(accumulators.dense_slot_count)
        operands = (
            [create_leaf(Op.SYMBOL, (operand_index, group_index, slot)) for slot in slots]
            for operand_index in (0, 1)
        )
        for slot, value in enumerate(combine_slots(accumulators, *operands)):
            if not accumulators.count_slot <= slot < accumulators.first_maximum_slot:
                result[..., get_slice(accumulators, slot)] = evaluate(value)[..., 0]
    return result
