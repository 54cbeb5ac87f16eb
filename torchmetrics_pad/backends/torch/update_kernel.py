"""Accumulates a batch with traceable torch operations that never synchronize with the host.

In shapes, `width` is the number of outputs for per-output values, and 1 for per-row values.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchmetrics_pad.backends.torch.evaluator import (
    Evaluator,
    Value,
    evaluate_on_tensors,
    is_bool_cast,
)
from torchmetrics_pad.ir.expr import ONE, Expr, Op, where
from torchmetrics_pad.lowering import moments
from torchmetrics_pad.lowering.batch_spec import BatchShape, Inputs
from torchmetrics_pad.lowering.maxima import Maximum
from torchmetrics_pad.lowering.state_layout import AccumulatorGroup, StateField
from torchmetrics_pad.lowering.update_program import AccumulatorUpdate, UpdateProgram


def create_batch_reader(
    inputs: Inputs, shape: BatchShape, sample_count: int = 1, partition_count: int = 1
) -> Callable[[Expr], Value]:
    """Return a `read_leaf` function for float64 loads of shape (samples, width, rows)."""

    def read_leaf(node: Expr) -> Value:
        if node.op is Op.PARTITION_COUNT:
            return float(partition_count)
        tensor, slot = node.attr
        width = 1 if tensor.per_row else shape.sizes[shape.axis]
        sizes = (sample_count, -1, width, shape.inner_size, tensor.slot_count)
        value = inputs[tensor.name].reshape(sizes)[..., slot].transpose(1, 2)
        return value.to(torch.float64, memory_format=torch.contiguous_format).flatten(2)

    return read_leaf


def accumulate_batch(
    program: UpdateProgram, states: Tensor, inputs: Inputs, shape: BatchShape
) -> Tensor:
    """Return updated `states` of shape (samples, size). The rows are split evenly among them."""
    read_leaf = create_batch_reader(inputs, shape, states.shape[0])
    return _accumulate_rows(program, states, shape, read_leaf, _RowReducer())


def accumulate_partitions(
    program: UpdateProgram, state: Tensor, inputs: Inputs, shape: BatchShape
) -> None:
    """Accumulate every row into its partition of `state`, of shape (partitions, size), in place."""
    partition_input, partition_count = program.signature.partition_input, len(state)
    assert partition_input is not None
    read_leaf = create_batch_reader(inputs, shape, partition_count=partition_count)
    indices = inputs[partition_input.name].flatten().long().clamp(0, partition_count - 1)
    if partition_count <= shape.row_count:
        reducer = _PartitionReducer(indices, partition_count)
        state.copy_(_accumulate_rows(program, state, shape, read_leaf, reducer))
        return
    # Only the partitions that occur are updated, each at its first position in `sorted_indices`.
    sorted_indices = indices.sort().values
    reducer = _PartitionReducer(torch.searchsorted(sorted_indices, indices), shape.row_count)
    updated = _accumulate_rows(program, state[sorted_indices], shape, read_leaf, reducer)
    first_positions = torch.searchsorted(sorted_indices, sorted_indices)
    state.index_copy_(0, sorted_indices, updated[first_positions])


class _RowReducer:
    """Reduces values of shape (samples, slots, width, rows) to (states, slots, width, 1)."""

    def sum_rows(self, values: Tensor) -> Tensor:
        """Sum the rows of every state."""
        return values.sum(-1, keepdim=True)

    def reduce_max(self, values: Tensor) -> Tensor:
        """Return the maximum over the rows of every state."""
        return values.amax(-1, keepdim=True)

    def broadcast_to_rows(self, per_state: Tensor) -> Tensor:
        """Return the value of every row's state, in a shape that broadcasts with the rows."""
        return per_state

    def propose_shifts(self, values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return a candidate shift for every variable, and the weight of the data it represents."""
        max_weight, row = weight.max(-1, keepdim=True)
        return values.gather(-1, row.expand(-1, values.shape[1], -1, -1)), max_weight

    def get_state_indices(self, states: Tensor) -> Tensor:
        """Return the index of every row's state."""
        return torch.arange(states.shape[0], device=states.device)[:, None, None]


class _PartitionReducer(_RowReducer):
    """Reduces every row into the state that its entry of `indices` selects."""

    def __init__(self, indices: Tensor, state_count: int) -> None:
        self._indices, self._state_count = indices, state_count

    def sum_rows(self, values: Tensor) -> Tensor:
        sums = values.new_zeros(self._state_count, *values.shape[1:-1], 1)
        return sums.index_add_(0, self._indices, values.transpose(0, -1))

    def broadcast_to_rows(self, per_state: Tensor) -> Tensor:
        return per_state[self._indices].transpose(0, -1)

    def propose_shifts(self, values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        is_below_max = weight < self.broadcast_to_rows(self.reduce_max(weight))
        shifts = self.reduce_max(values.masked_fill(is_below_max, -math.inf))
        # That value may be an outlier, and `index_add_` sums sequentially, so move to the mean.
        weighted_deviations = (values - self.broadcast_to_rows(shifts)) * weight
        shifted_sums = self.sum_rows(torch.where(weight > 0, weighted_deviations, 0.0))
        total_weight = self.sum_rows(weight)
        means = evaluate_on_tensors(moments.compute_mean, shifts, shifted_sums, total_weight)
        return means, total_weight

    def get_state_indices(self, states: Tensor) -> Tensor:
        return self._indices

    def reduce_max(self, values: Tensor) -> Tensor:
        values = values.transpose(0, -1)
        indices = self._indices.view(-1, 1, 1, 1).expand(values.shape)
        maxima = values.new_zeros(self._state_count, *values.shape[1:])
        return maxima.scatter_reduce_(0, indices, values, "amax", include_self=False)


def _accumulate_rows(
    program: UpdateProgram,
    states: Tensor,
    shape: BatchShape,
    read_leaf: Callable[[Expr], Value],
    reducer: _RowReducer,
) -> Tensor:
    output_count, blocks = shape.sizes[shape.axis], []
    evaluate = Evaluator(states.device, output_count, read_leaf)
    # The sort is stable, so it yields the order of the slots.
    for update in sorted(program.updates, key=lambda update: not update.accumulators.is_per_output):
        group = update.accumulators
        first_field = StateField(group.is_per_output, group.first_slot)
        slots = states[:, program.layout.get_slice(first_field, output_count, group.slot_count)]
        slots = slots.reshape(states.shape[0], group.slot_count, -1, 1)
        blocks += _accumulate_group(update, slots, evaluate, reducer)
    return torch.cat([block.flatten(1) for block in blocks], 1)


def _accumulate_group(
    update: AccumulatorUpdate, slots: Tensor, evaluate: Evaluator, reducer: _RowReducer
) -> list[Tensor]:
    """Return the updated `slots` of one group, in blocks of shape (states, slots, width, 1)."""
    accumulators, sizes = update.accumulators, evaluate(update.valid_mask).shape

    def evaluate_slot(root: Expr) -> Tensor:
        return evaluate(root).expand(sizes)[:, None]

    def evaluate_slots(roots: list[Expr]) -> list[Tensor]:
        # `torch.cat` promotes Booleans, which saves a separate cast.
        return [evaluate_slot(root.args[0] if is_bool_cast(root) else root) for root in roots]

    is_skipped = evaluate_slot(~update.valid_mask)
    weight = where(update.valid_mask, update.weight, 0)
    terms = [evaluate_slot(update.valid_mask), *evaluate_slots(update.terms[1:])]
    previous, blocks = [slots[:, accumulators.count_slot : accumulators.first_maximum_slot]], []
    if update.variables:
        values = torch.cat([evaluate_slot(variable) for variable in update.variables], 1)
        proposal = reducer.propose_shifts(values.detach(), evaluate_slot(weight))
        shifts, recentered = _recenter_for_merge(accumulators, slots, *proposal)
        deviations = values - reducer.broadcast_to_rows(shifts)
        if deviations.requires_grad:  # The products must not backpropagate a skipped NaN.
            deviations = deviations.masked_fill(is_skipped, 0)
        if accumulators.has_products:
            terms.insert(0, (deviations[:, :, None] * deviations[:, None]).flatten(1, 2))
        terms, previous, blocks = [deviations, *terms], [*recentered, *previous], [shifts]
    increments = torch.cat([*terms, *evaluate_slots(update.counters)], 1)
    weighted_increments = increments[:, : -len(update.counters)]
    if update.weight is not ONE:
        weighted_increments.mul_(evaluate_slot(weight))
    weighted_increments.masked_fill_(is_skipped, 0)
    blocks.append(torch.cat(previous, 1) + reducer.sum_rows(increments))

    for index, observation in enumerate(update.get_observed_maxima()):
        candidates, tie_counts = map(evaluate_slot, (observation.candidate, observation.tie_count))
        maximum = reducer.reduce_max(candidates)
        is_tied = candidates == reducer.broadcast_to_rows(maximum)
        tie_count = reducer.sum_rows(tie_counts.masked_fill(~is_tied, 0))
        stored = slots.narrow(1, accumulators.first_maximum_slot + 2 * index, 2).chunk(2, 1)
        blocks += [
            evaluate_on_tensors(partial(_merge_maxima, part), *stored, maximum, tie_count)
            for part in (0, 1)
        ]

    for field, bin_index, increment in update.scatters:
        histogram = slots[:, field.slot - accumulators.first_slot :][:, : field.slot_count]
        first_bins, width = reducer.get_state_indices(histogram) * field.slot_count, slots.shape[2]
        bins = first_bins + evaluate_slot(bin_index)[:, 0].long()
        indices = bins * width + torch.arange(width, device=slots.device)[:, None]
        values = evaluate_slot(increment.masked_value).flatten()
        sums = values.new_zeros(histogram.numel()).index_add(0, indices.flatten(), values)
        blocks.append(histogram + sums.view(histogram.shape))
    return blocks


def _merge_maxima(part: int, *slots: Expr) -> Expr:
    """Return one `part` of the merge of two `Maximum` pairs, which `slots` holds end to end."""
    return Maximum(*slots[:2]).merge(Maximum(*slots[2:]))[part]


def _recenter_for_merge(
    accumulators: AccumulatorGroup, slots: Tensor, batch_shifts: Tensor, batch_weight: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Return the common shifts of a state and a batch, and the state's sums relative to them."""
    size, count_slot = len(accumulators.variables), accumulators.count_slot
    shifts, sums, weight = slots[:, :size], slots[:, size : 2 * size], slots[:, count_slot, None]
    new_shifts = evaluate_on_tensors(
        moments.select_shift, shifts, sums, weight, batch_shifts, batch_weight
    )
    deltas = shifts - new_shifts
    new_sums = evaluate_on_tensors(moments.recenter_sum, sums, weight, deltas)
    if not accumulators.has_products:
        return new_shifts, [new_sums]
    products = torch.unflatten(slots[:, 2 * size : count_slot], 1, (size, size))
    operands = (deltas[:, :, None], deltas[:, None], new_sums[:, :, None], sums[:, None])
    new_products = evaluate_on_tensors(moments.recenter_product, products, *operands)
    return new_shifts, [new_sums, new_products.flatten(1, 2)]
