"""Builds the program of `update`, which defines what one observation adds to a state."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from torchmetrics_pad.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Op, as_float, where
from torchmetrics_pad.lowering.batch_spec import KernelSignature
from torchmetrics_pad.lowering.input_lowering import InputLowering
from torchmetrics_pad.lowering.maxima import Maximum
from torchmetrics_pad.lowering.moments import multiply_add
from torchmetrics_pad.lowering.state_layout import TOTAL, AccumulatorGroup, StateField, StateLayout


class Increment(NamedTuple):
    """A `value` that is added to a slot where `condition` is true."""

    condition: Expr
    value: Expr

    @classmethod
    def from_term(cls, term: Expr, mask: Expr = TRUE, weight: Expr = ONE) -> "Increment":
        """Create a weighted increment, hoisting `where(condition, value, 0)` into the condition."""
        term = as_float(term)
        if term.op is Op.WHERE and term.args[2] is ZERO:
            return cls.from_term(term.args[1], mask & term.args[0], weight)
        return cls(FALSE, ZERO) if term is ZERO or mask is FALSE else cls(mask, term * weight)

    def add_to(self, slot_value: Expr, in_bounds: Expr) -> Expr:
        """Return `slot_value`, incremented where `in_bounds` and `condition` are true."""
        value, total = self.value, slot_value + self.value
        if value.op is Op.MULTIPLY:
            total = multiply_add(value.args[0], value.args[1], slot_value)
        return where(in_bounds & self.condition, total, slot_value)

    def add_masked_term(
        self, slot_value: Expr, in_bounds: Expr, operands: Collection[Expr]
    ) -> Expr:
        """Return the value of `add_to` by masking the term instead of selecting the sum.

        The mask moves inside absolute values and products of `operands`, where terms share it.
        """
        condition, term = in_bounds & self.condition, self.value

        def apply_mask(node: Expr) -> Expr:
            return abs(apply_mask(node.args[0])) if node.op is Op.ABS else where(condition, node, 0)

        if term.op is Op.MULTIPLY:
            a, b = term.args
            if a is b or (a in operands and b in operands):
                return multiply_add(apply_mask(a), apply_mask(b), slot_value)
        return slot_value + apply_mask(term)

    @property
    def masked_value(self) -> Expr:
        """`value` where `condition` is true, and 0 elsewhere."""
        return where(self.condition, self.value, 0)


class Scatter(NamedTuple):
    """A histogram update, which adds `increment` to the slot `field.slot + bin`."""

    field: StateField
    bin: Expr
    increment: Increment


@dataclass(frozen=True, eq=False)
class AccumulatorUpdate:
    """The contribution of one observation, an element or a row, to an accumulator group.

    A kernel accumulates into lanes: private copies of the dense slots for a single output.
    """

    accumulators: AccumulatorGroup
    valid_mask: Expr
    weight: Expr
    variables: list[Expr]
    terms: list[Expr]  # The terms of the totals, before `valid_mask` and `weight` are applied
    counters: list[Expr]  # The increments of the counters, to which neither is applied
    maximized_values: list[Expr]
    scatters: list[Scatter]

    @property
    def summed_roots(self) -> list[Expr]:
        """The graphs that the moments, the totals and the counters read."""
        return [self.valid_mask, *self.variables, *self.terms, *self.counters]

    @cached_property
    def increments(self) -> list[Increment]:
        """The increments of the dense slots of the totals and the counters."""
        totals = [Increment.from_term(term, self.valid_mask, self.weight) for term in self.terms]
        return totals + [Increment.from_term(counter) for counter in self.counters]

    @cached_property
    def source_slots(self) -> list[int | None]:
        """For every dense slot, the first slot that always equals it, or None if it stays 0."""
        size, count_slot = len(self.variables), self.accumulators.count_slot
        sources: list[int | None] = list(range(count_slot))
        for slot in range(2 * size, count_slot):  # The matrix of products is symmetric.
            row, column = sorted(divmod(slot - 2 * size, size))
            sources[slot] = 2 * size + row * size + column
        first_slots: dict[Increment, int] = {}
        for slot, increment in enumerate(self.increments, count_slot):
            is_zero = increment.condition is FALSE
            sources.append(None if is_zero else first_slots.setdefault(increment, slot))
        return [*sources, *range(len(sources), self.accumulators.dense_slot_count)]

    @cached_property
    def complement_slots(self) -> dict[int, int]:
        """Map each slot that counts the invalid observations to one that counts the valid ones."""
        valid, invalid = (
            [
                slot
                for slot, increment in enumerate(self.increments, self.accumulators.count_slot)
                if increment.condition is mask and increment.value is ONE
            ]
            for mask in (self.valid_mask, ~self.valid_mask)
        )
        return dict.fromkeys(invalid, valid[0]) if valid else {}

    @property
    def has_fixed_shifts(self) -> bool:
        """Whether a lane keeps the shifts that `select_first_shifts` gives it."""
        return bool(self.variables) and self.weight is ONE

    def select_first_shifts(self, slots: Sequence[Expr], in_bounds: Expr = TRUE) -> list[Expr]:
        """Return a lane's shifts, which are those of this observation if it is the first.

        A lane accumulates few observations, so its first one is an adequate shift.
        """
        is_first = in_bounds & self.valid_mask & (slots[self.accumulators.count_slot] == 0)
        return [where(is_first, *pair) for pair in zip(self.variables, slots, strict=False)]

    def accumulate(
        self, slots: Sequence[Expr], in_bounds: Expr = TRUE, masks_terms: bool = False
    ) -> list[Expr]:
        """Return the `slots` of a lane after one more observation.

        If `has_fixed_shifts`, `slots` must start with the result of `select_first_shifts`.
        `masks_terms` suits hardware without masked additions, on which each select costs time.
        """
        shifts, additions = self._get_additions(slots, in_bounds)
        operands = {self.weight, *(increment.value for increment, _ in additions)}
        sums = [
            increment.add_masked_term(total, in_bounds, operands)
            if masks_terms
            else increment.add_to(total, in_bounds)
            for increment, total in additions
        ]
        maxima = self.accumulators.get_maxima(slots)
        merged = map(Maximum.merge, maxima, self.get_observed_maxima(in_bounds))
        return [*shifts, *sums, *chain.from_iterable(merged)]

    def get_observed_maxima(self, in_bounds: Expr = TRUE) -> list[Maximum]:
        """Return the state of each maximum for one observation alone."""
        # `valid_mask` includes weights of 0 where they are differentiated.
        mask = in_bounds & self.valid_mask & (self.weight > 0)
        return [Maximum.from_observation(value, mask) for value in self.maximized_values]

    def _get_additions(
        self, slots: Sequence[Expr], in_bounds: Expr
    ) -> tuple[Sequence[Expr], list[tuple[Increment, Expr]]]:
        """Return a lane's new shifts, and for every sum its increment and previous value."""
        mask, moments = in_bounds & self.valid_mask, self.accumulators.get_moments(slots)
        if self.weight is not ONE:
            moments = moments.recenter_for_merge(self.variables, where(mask, self.weight, 0))
        deviations = [
            value - shift for value, shift in zip(self.variables, moments.shifts, strict=True)
        ]
        terms = [*deviations, *(deviations[a] * deviations[b] for a, b in moments.pairs)]
        increments = [Increment.from_term(term, self.valid_mask, self.weight) for term in terms]
        previous = [
            *moments.shifted_sums,
            *moments.products,
            *slots[self.accumulators.count_slot : self.accumulators.first_maximum_slot],
        ]
        return moments.shifts, list(zip([*increments, *self.increments], previous, strict=True))


@dataclass(frozen=True, eq=False)
class UpdateProgram:
    """Accumulates a batch into a state, with one update per accumulator group."""

    layout: StateLayout
    signature: KernelSignature
    updates: list[AccumulatorUpdate]


def build_update_program(lowering: InputLowering) -> UpdateProgram:
    """Build the update program for the layout and the kernel signature of `lowering`."""
    updates = [_build_update(lowering, group) for group in lowering.layout.accumulator_groups]
    return UpdateProgram(lowering.layout, lowering.signature, updates)


def _build_update(lowering: InputLowering, accumulators: AccumulatorGroup) -> AccumulatorUpdate:
    _, valid_mask, weight = lowering.lower_domain(accumulators)
    scatters = []
    for statistic in accumulators.histograms:
        field, flat_index = accumulators.fields[TOTAL, statistic], ZERO
        term, *indices = lowering.lower(statistic.args[1:])
        for axis, index in zip(field.bins, indices, strict=True):
            flat_index = flat_index * axis.size + index
        scatters.append(Scatter(field, flat_index, Increment.from_term(term, valid_mask, weight)))
    variables = lowering.lower(accumulators.variables)
    terms = lowering.lower([statistic.args[1] for statistic in accumulators.totals])
    counters = lowering.lower_counters(accumulators)
    maximized_values = lowering.lower([statistic.args[1] for statistic in accumulators.maxima])
    return AccumulatorUpdate(
        accumulators, valid_mask, weight, variables, terms, counters, maximized_values, scatters
    )
