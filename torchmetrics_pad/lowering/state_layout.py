"""Assigns every statistic its slots in a metric's flat state tensor.

A per-output slot holds one number for each of the D outputs. A scalar slot, which belongs to a
row-level domain, holds one number. The per-output slots come first::

    | per-output 0: D numbers | per-output 1: D numbers | ... | scalar 0 | scalar 1 | ... |

Property tests verify these invariants: the empty state is all zeros, merging is commutative and
associative up to rounding, and the state of concatenated batches is the merge of their states.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, chain, product
from typing import NamedTuple

from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.expr import (
    NAN,
    ORDER_STATISTICS,
    OUTPUTS,
    Axis,
    Expr,
    FormulaError,
    Op,
    create_leaf,
    where,
)
from torchmetrics_pad.ir.ops import Problem, any_of, collect_problems, divide_or_zero, sum_over
from torchmetrics_pad.ir.placeholders import MEMBERS, Sample, collect_quantile_levels, reads_members
from torchmetrics_pad.ir.reductions import total
from torchmetrics_pad.lowering.maxima import Maximum
from torchmetrics_pad.lowering.moments import Moments

BAD_WEIGHT = Problem("bad_weight", "`weight` had negative, infinite or NaN values")
BAD_GROUP = Problem(
    "bad_group", "`group` had values outside 0 … num_groups − 1, or outside the declared labels"
)
BAD_POSITION = Problem("bad_position", "`position` had values outside 0 … length − 1")

# The first item of a field's key. Saved states contain these strings, so they must not change.
SHIFT, SHIFTED_SUM, PRODUCT, TOTAL, COUNTER = "pivot", "first", "product", "total", "tally"
MAXIMUM, TIE_COUNT = "maximum", "tie count"

# A smaller sum of squares has lost precision to underflow.
MIN_SUM_OF_SQUARES = 1e-290


class StateField(NamedTuple):
    """The location of a value in a state. A histogram has one slot per bin, in row-major order."""

    is_per_output: bool
    slot: int  # The index of the first slot, among the per-output or the scalar slots
    bins: tuple[Axis, ...] = ()

    @property
    def slot_count(self) -> int:
        """The number of slots that the field occupies."""
        return math.prod(axis.size for axis in self.bins)

    def read(self) -> Expr:
        """Return the node that reads the field from a state."""
        axes = [*self.bins, OUTPUTS] if self.is_per_output else self.bins
        return create_leaf(Op.FIELD, self, axes)


@dataclass(frozen=True, eq=False)
class AccumulatorGroup:
    """The accumulators of one reduction domain, which a single pass over a batch updates.

    The slots hold, in order, the shifts, shifted sums and products of `variables` (see `Moments`),
    the `totals`, the `counters`, a pair for each of the `maxima` (see `Maximum`) and the bins of
    the `histograms`. The first total is the total weight. The slots before the histograms are
    dense: every observation updates them.
    """

    domain: Expr
    variables: tuple[Expr, ...]
    has_products: bool
    totals: tuple[Expr, ...]
    problems: tuple[Problem, ...]
    counters: tuple[str, ...]  # The names of the unweighted sums, including one per problem
    maxima: tuple[Expr, ...]
    histograms: tuple[Expr, ...]
    first_slot: int

    @property
    def purpose(self) -> str | None:
        """The label of a row-level domain, or None for an element-level domain."""
        purpose: str | None = self.domain.attr
        return purpose

    @property
    def is_per_output(self) -> bool:
        """Whether every slot holds one number per output."""
        return self.purpose is None

    @property
    def count_slot(self) -> int:
        """The index of the total weight in this group, which is the number of moment slots."""
        return len(self.variables) * (2 + len(self.variables) * self.has_products)

    @property
    def first_maximum_slot(self) -> int:
        """The index of the first slot after the sums."""
        return self.count_slot + len(self.totals) + len(self.counters)

    @property
    def dense_slot_count(self) -> int:
        """The number of slots before the histograms."""
        return self.first_maximum_slot + 2 * len(self.maxima)

    @property
    def slot_count(self) -> int:
        """The number of slots, including those of the histograms."""
        return sum(field.slot_count for field in self.fields.values())

    @property
    def sum_slots(self) -> range:
        """The dense slots that merge by addition, apart from the total weight."""
        return range(self.count_slot + 1, self.first_maximum_slot)

    @property
    def nonadditive_slots(self) -> list[int]:
        """The other dense slots: those of the moments, the total weight and the maxima."""
        return [slot for slot in range(self.dense_slot_count) if slot not in self.sum_slots]

    @property
    def histogram_slots(self) -> range:
        """The slots of the histograms' bins, which also merge by addition."""
        return range(self.dense_slot_count, self.slot_count)

    @cached_property
    def fields(self) -> dict[tuple[object, ...], StateField]:
        """The fields by key, such as `(COUNTER, "used")`, in the order of their slots."""
        pairs = product(self.variables, repeat=2) if self.has_products else ()
        keys: list[tuple[object, ...]] = [
            *((SHIFT, variable) for variable in self.variables),
            *((SHIFTED_SUM, variable) for variable in self.variables),
            *((PRODUCT, *pair) for pair in pairs),
            *((TOTAL, statistic) for statistic in self.totals),
            *((COUNTER, name) for name in self.counters),
            *((part, statistic) for statistic in self.maxima for part in (MAXIMUM, TIE_COUNT)),
        ]
        fields = {
            key: StateField(self.is_per_output, slot)
            for slot, key in enumerate(keys, self.first_slot)
        }
        slot = self.first_slot + len(fields)
        for statistic in self.histograms:
            bins = tuple(arg.attr for arg in statistic.args[2:])
            fields[TOTAL, statistic] = field = StateField(self.is_per_output, slot, bins)
            slot += field.slot_count
        return fields

    def read(self, *key: object) -> Expr:
        """Return the node that reads the field with this `key`."""
        return self.fields[key].read()

    def read_counter(self, name: str) -> Expr:
        """Return the node that reads the counter `name`."""
        return self.read(COUNTER, name)

    @property
    def count(self) -> Expr:
        """The node that reads the total weight."""
        return self.read(TOTAL, self.totals[0])

    def get_moments(self, slots: Sequence[Expr]) -> Moments:
        """Return the moments among the values of the dense `slots`."""
        size, end = len(self.variables), self.count_slot
        return Moments(slots[:size], slots[size : 2 * size], slots[2 * size : end], slots[end])

    def get_maxima(self, slots: Sequence[Expr]) -> list[Maximum]:
        """Return the maxima among the values of the dense `slots`."""
        return [Maximum(*pair) for pair in batched(slots[self.first_maximum_slot :], 2)]

    def read_maximum(self, statistic: Expr) -> Maximum:
        """Return the nodes that read the pair of an `amax` statistic."""
        return Maximum(self.read(MAXIMUM, statistic), self.read(TIE_COUNT, statistic))

    def merge_slots(self, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
        """Merge the dense slots of two states. Histograms merge by addition."""
        moments = self.get_moments(left).merge(self.get_moments(right)).fields
        sums = [left[slot] + right[slot] for slot in range(len(moments), self.first_maximum_slot)]
        maxima = map(Maximum.merge, self.get_maxima(left), self.get_maxima(right))
        return [*moments, *sums, *chain.from_iterable(maxima)]


class StateLayout:
    """The accumulator groups that a set of graphs requires, for any number of outputs.

    Args:
        roots: The graphs of the scores.
        counters: The names of the counters that every group has.
        problems: The problems that every group counts, in addition to those of its statistics.

    Attributes:
        levels: The quantile levels on the last axis of `preds`, or () if it holds no quantiles.
        has_members: Whether the last axis of `preds` holds the members of an ensemble.
        last_axis_size: The required size of that additional axis. It is 0 if `preds` has none, and
            None for members, whose number each batch determines.
    """

    def __init__(
        self,
        roots: Iterable[Expr],
        counters: Sequence[str] = (),
        problems: Sequence[Problem] = (BAD_WEIGHT,),
    ) -> None:
        statistics = traversal.find_statistics(roots)
        self.levels = collect_quantile_levels(statistics)
        self.has_members = reads_members(statistics)
        self.last_axis_size = None if self.has_members else len(self.levels)
        if self.has_members:
            _validate_member_statistics(statistics, self.levels)
        self.common_problems = tuple(problems)
        self.order_statistics = [node for node in statistics if node.op in ORDER_STATISTICS]
        self.accumulator_groups: list[AccumulatorGroup] = []
        self.per_output_slot_count = self.scalar_slot_count = 0
        for domain in traversal.deduplicate(node.args[0] for node in statistics):
            members = [node for node in statistics if node.args[0] is domain]
            accumulators = self._create_group(domain, members, counters)
            self.accumulator_groups.append(accumulators)
            if accumulators.is_per_output:
                self.per_output_slot_count += accumulators.slot_count
            else:
                self.scalar_slot_count += accumulators.slot_count

    def _create_group(
        self, domain: Expr, statistics: list[Expr], counters: Sequence[str]
    ) -> AccumulatorGroup:
        moments = [node for node in statistics if node.op in (Op.COMOMENT, Op.STABLE_MEAN)]
        totals = [node for node in statistics if node.op is Op.TOTAL]
        dense_totals = [total(1, over=domain), *(node for node in totals if len(node.args) == 2)]
        problems = (*self.common_problems, *collect_problems(statistics))
        return AccumulatorGroup(
            domain,
            variables=traversal.deduplicate(value for node in moments for value in node.args[1:]),
            has_products=any(node.op is Op.COMOMENT for node in moments),
            totals=traversal.deduplicate(dense_totals),
            problems=problems,
            counters=(*counters, *(problem.name for problem in problems)),
            maxima=tuple(node for node in statistics if node.op is Op.AMAX),
            histograms=tuple(node for node in totals if len(node.args) > 2),
            first_slot=self.per_output_slot_count
            if domain.attr is None
            else self.scalar_slot_count,
        )

    def read_problem_flag(self) -> Expr:
        """Return whether any accumulator group has counted an invalid input value."""
        return any_of(
            accumulators.read_counter(problem.name) > 0
            for accumulators in self.accumulator_groups
            for problem in accumulators.problems
        )

    def get_size(self, output_count: int) -> int:
        """Return the number of values in one state."""
        return self.per_output_slot_count * output_count + self.scalar_slot_count

    def get_slice(
        self, field: StateField, output_count: int, slot_count: int | None = None
    ) -> slice:
        """Return the range of `field` in a state, or that of `slot_count` slots from its start."""
        scalar_offset = self.per_output_slot_count * output_count
        width, offset = (output_count, 0) if field.is_per_output else (1, scalar_offset)
        start = offset + field.slot * width
        return slice(
            start, start + (field.slot_count if slot_count is None else slot_count) * width
        )

    def get_accumulator_group(self, statistic: Expr) -> AccumulatorGroup:
        """Return the group that accumulates `statistic`."""
        return next(group for group in self.accumulator_groups if group.domain is statistic.args[0])

    def lower_statistics(self, roots: Sequence[Expr]) -> list[Expr]:
        """Return `roots` with reads of state fields in place of their statistics."""
        return traversal.rewrite_graph(
            roots,
            lambda node, _: self._read_statistic(node) if traversal.is_statistic(node) else None,
            traversal.is_statistic,
        )

    def _read_statistic(self, statistic: Expr) -> Expr:
        accumulators = self.get_accumulator_group(statistic)
        if statistic.op is Op.TOTAL:
            return accumulators.read(TOTAL, statistic)
        if statistic.op is Op.AMAX:
            return accumulators.read_maximum(statistic).result
        a, b = statistic.args[1], statistic.args[-1]
        shifted_mean = divide_or_zero(accumulators.read(SHIFTED_SUM, b), accumulators.count)
        if statistic.op is Op.STABLE_MEAN:
            return accumulators.read(SHIFT, b) + shifted_mean
        correction = accumulators.read(SHIFTED_SUM, a) * shifted_mean
        comoment = accumulators.read(PRODUCT, a, b) - correction
        return mask_underflow(comoment) if a is b else comoment


def _validate_member_statistics(statistics: Sequence[Expr], levels: Sequence[float]) -> None:
    if levels:
        raise ValueError(
            f"The scores read the last axis of `preds` both as quantiles={list(levels)} and as "
            "the members of an ensemble. Use a separate metric for each."
        )
    if any(MEMBERS in operand.axes for statistic in statistics for operand in statistic.args):
        raise FormulaError(
            "A statistic has one value per member of the ensemble. Reduce its operand with "
            "`sum_over(value, x.member_axis)`."
        )


def mask_underflow(sum_of_squares: Expr) -> Expr:
    """Return `sum_of_squares`, or NaN if it has lost precision to underflow."""
    return where((sum_of_squares > 0) & (sum_of_squares < MIN_SUM_OF_SQUARES), NAN, sum_of_squares)


def sum_predictions(levels: Sequence[float]) -> Expr:
    """Return the sum of an element's predicted quantiles, which is non-finite if any of them is."""
    first, *others = Sample().quantiles(levels) or [Sample.preds]
    return sum(others, first)


def reduce_to_domain(domain: Expr, value: Expr) -> Expr:
    """Sum a per-element `value` over the selected outputs if `domain` is row-level."""
    return sum_over(where(domain.args[1], value, 0)) if domain.attr else value


def build_nonfinite_sentinel(domain: Expr, levels: Sequence[float]) -> Expr:
    """Return the total error, which remains non-finite after any non-finite prediction."""
    error = sum_predictions(levels) - Sample.target
    return total(reduce_to_domain(domain, error), over=domain)
