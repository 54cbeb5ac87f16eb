"""Builds the programs that write one value per element: gradients and buffered samples."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.autodiff import ZERO_GRAD, Gradient, compute_gradients
from torchmetrics_pad.ir.expr import NAN, ONE, REDUCE_OPS, ROWS, ZERO, Expr, Op, create_leaf, where
from torchmetrics_pad.ir.ops import all_of, any_over, collect_problems, isfinite
from torchmetrics_pad.ir.reductions import get_total_weight, stable_mean
from torchmetrics_pad.lowering.batch_spec import KernelSignature, TensorSpec
from torchmetrics_pad.lowering.compute_program import create_aux_input
from torchmetrics_pad.lowering.input_lowering import DomainMasks, InputLowering, Load
from torchmetrics_pad.lowering.state_layout import AccumulatorGroup, StateLayout


class Destination(NamedTuple):
    """A tensor that a kernel writes, with one expression for each of its slots."""

    tensor: TensorSpec
    values: list[Expr]


@dataclass(frozen=True, eq=False)
class ElementwiseProgram:
    """Maps a batch to `destinations`. It may read a state and auxiliary inputs of `aux_dtype`."""

    layout: StateLayout
    signature: KernelSignature
    destinations: list[Destination]
    aux_dtype: torch.dtype = torch.float64

    @cached_property
    def roots(self) -> list[Expr]:
        """The expressions of all destinations."""
        return [value for destination in self.destinations for value in destination.values]

    @cached_property
    def needs_whole_rows(self) -> bool:
        """Whether the elements of a row must be processed together."""
        reductions = traversal.find_nodes(self.roots, *REDUCE_OPS)
        reduces_rows = any(ROWS in node.axes for node in reductions)
        return reduces_rows or any(tensor.per_row for tensor, _ in self.destinations)


class WeightGradientLowering(InputLowering):
    """Lowers a batch so that `weight` is differentiable, including where it is 0."""

    def lower_domain(self, accumulators: AccumulatorGroup) -> DomainMasks:
        label_mask, valid_mask, weight = super().lower_domain(accumulators)
        weight = weight.args[0] if weight.op is Op.FROZEN else weight
        # A weight of 0 may mask invalid values. Those elements stay excluded, with a gradient of 0.
        statistics = [*accumulators.totals, *accumulators.histograms]
        values = [*accumulators.variables, *(statistic.args[1] for statistic in statistics)]
        conditions = [*map(isfinite, values), *collect_problems([*values, *statistics]).values()]
        is_invalid = ~all_of(self.lower(conditions))
        is_invalid = is_invalid if accumulators.is_per_output else any_over(is_invalid)
        return DomainMasks(
            label_mask, valid_mask | (label_mask & (weight == 0) & ~is_invalid), weight
        )


def build_gradient_program(
    lowering: InputLowering,
    results: Sequence[Expr],
    is_per_output: bool,
    names: Collection[str],
    dtype: torch.dtype,
) -> ElementwiseProgram:
    """Differentiate `results` with respect to the inputs in `names`.

    The auxiliary inputs are their upstream gradients, which have this `dtype`.
    """
    layout = lowering.layout
    grad_outputs = [
        create_aux_input(index) if is_per_output else create_leaf(Op.AUX_INPUT, (0, index))
        for index in range(len(results))
    ]
    upstream_gradients = zip(results, map(Gradient, grad_outputs), strict=True)
    seeds = []
    for node, gradient in compute_gradients(upstream_gradients).items():
        if not traversal.is_statistic(node):
            continue
        _, valid_mask, weight = lowering.lower_domain(layout.get_accumulator_group(node))
        operand_partials, weight_partial = _differentiate_statistic(node, weight, lowering)
        for operand, partial in operand_partials:
            upstream, mask, partial = layout.lower_statistics([*gradient, partial])
            seeds.append((operand, Gradient(upstream * partial * weight, mask & valid_mask)))
        if "weight" in names:
            upstream, mask, partial = layout.lower_statistics([*gradient, weight_partial])
            seeds.append((weight, Gradient(upstream * partial, mask & valid_mask)))
    gradients = compute_gradients(seeds)
    destinations = [
        Destination(
            tensor._replace(name=f"{tensor.name}_gradient"),
            [
                gradients.get(Load(tensor, slot).read(), ZERO_GRAD).apply_mask()
                for slot in range(tensor.slot_count)
            ],
        )
        for tensor in lowering.signature.tensors
        if tensor.name in names
    ]
    return ElementwiseProgram(layout, lowering.signature, destinations, dtype)


def _differentiate_statistic(
    statistic: Expr, weight: Expr, lowering: InputLowering
) -> tuple[list[tuple[Expr, Expr]], Expr]:
    """Return the partial derivatives of `statistic` with respect to one observation.

    The first result pairs every lowered operand with its derivative at a weight of 1. The second
    is the derivative with respect to the observation's weight.
    """
    domain, *operands = statistic.args
    lowered = lowering.lower(operands)
    if statistic.op is Op.TOTAL:
        return [(lowered[0], ONE)], lowered[0]
    if statistic.op is Op.AMAX:
        maximum = lowering.layout.get_accumulator_group(statistic).read_maximum(statistic)
        # The caller multiplies by the weight, on which a maximum does not depend.
        is_selected = (lowered[0] == maximum.value) & (weight > 0)
        return [(lowered[0], where(is_selected, 1 / (maximum.tie_count * weight), 0))], ZERO
    deviations = [
        value - stable_mean(operand, over=domain)
        for value, operand in zip(lowered, operands, strict=True)
    ]
    if statistic.op is Op.STABLE_MEAN:
        total_weight = get_total_weight(statistic)
        return [(lowered[0], 1 / total_weight)], deviations[0] / total_weight
    return [(lowered[0], deviations[1]), (lowered[1], deviations[0])], deviations[0] * deviations[1]


def get_buffered_values(layout: StateLayout) -> dict[tuple[Expr, Expr], int]:
    """Return the sample buffer's channel for each (domain, operand) of the order statistics.

    A channel marks the elements outside its domain, so two domains cannot share one.
    """
    keys = dict.fromkeys(
        (node.args[0], value) for node in layout.order_statistics for value in node.args[1:]
    )
    return {key: index for index, key in enumerate(keys)}


def build_sample_buffer_program(lowering: InputLowering) -> ElementwiseProgram:
    """Build the program that writes the channels of the sample buffer.

    The buffered values come first, with NaN for skipped elements and infinity for NaN values. The
    partition index and the weight follow if the batch has them.
    """
    layout, signature = lowering.layout, lowering.signature
    channels = []
    for domain, value in get_buffered_values(layout):
        statistic = next(node for node in layout.order_statistics if node.args[0] is domain)
        _, valid_mask, weight = lowering.lower_domain(layout.get_accumulator_group(statistic))
        (value,) = lowering.lower([value])
        channels.append(where(valid_mask, where(value == value, value, math.inf), NAN))
    if signature.partition_input is not None:
        channels.append(Load(signature.partition_input).read())
    if signature.get_tensor("weight"):
        channels.append(weight)
    destinations = [
        Destination(TensorSpec(f"channel_{index}", torch.float64), [value])
        for index, value in enumerate(channels)
    ]
    return ElementwiseProgram(layout, signature, destinations)
