"""Builds the program of `compute`, which maps a state to per-output and overall scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.expr import (
    FALSE,
    NAN,
    ONE,
    ORDER_STATISTICS,
    OUTPUTS,
    REDUCE_OPS,
    TRUE,
    Expr,
    Op,
    as_float,
    create_constant,
    create_leaf,
    where,
)
from torchmetrics_pad.ir.ops import (
    Problem,
    all_of,
    any_of,
    any_over,
    collect_problems,
    divide_or_zero,
    frozen,
    isfinite,
    max_over,
    split_defined_mask,
    sum_over,
)
from torchmetrics_pad.ir.placeholders import Sample
from torchmetrics_pad.ir.reductions import get_total_weight, stable_mean
from torchmetrics_pad.lowering.options import Options, Reduction
from torchmetrics_pad.lowering.state_layout import StateLayout, build_nonfinite_sentinel


def create_aux_input(index: int) -> Expr:
    """Return an auxiliary input: a per-output value that is passed in addition to the state."""
    return create_leaf(Op.AUX_INPUT, (index, 0), [OUTPUTS])


# Auxiliary input 0 is the minimum row count of a group. Two inputs follow for every order
# statistic: its per-output values and its pooled value.
MIN_ROW_COUNT = create_aux_input(0)


class ScoreValue(NamedTuple):
    """A score, and whether it is included in a mean over outputs or groups.

    A score that the targets leave undefined is excluded. A NaN that the model causes is included.
    """

    value: Expr
    is_valid: Expr


class ReducedScore(NamedTuple):
    """A score after and before its reduction over the outputs."""

    overall: ScoreValue
    per_output: ScoreValue | None  # None if the score does not vary by output


@dataclass(frozen=True, eq=False)
class ComputeProgram:
    """Maps a state to a vector of the `overall` values, followed by the `per_output` values.

    `has_problems` is true if the state has recorded an invalid input value.
    """

    layout: StateLayout
    overall: list[Expr]
    per_output: list[Expr]
    has_problems: Expr

    def get_size(self, output_count: int) -> int:
        """Return the length of the result vector."""
        return len(self.overall) + len(self.per_output) * output_count


def build_compute_program(
    layout: StateLayout, overall: Sequence[Expr], per_output: Sequence[Expr]
) -> ComputeProgram:
    """Lower the `overall` and `per_output` graphs to read from a state with this `layout`."""
    roots = layout.lower_statistics([as_float(root) for root in (*overall, *per_output)])
    overall_count, has_problems = len(overall), any_over(layout.read_problem_flag())
    return ComputeProgram(layout, roots[:overall_count], roots[overall_count:], has_problems)


def get_score_problems(graph: Expr, layout: StateLayout) -> list[Problem]:
    """Return the problems that make the score `graph` NaN."""
    return [*layout.common_problems, *collect_problems([graph])]


def has_nonfinite_prediction(graph: Expr, layout: StateLayout) -> Expr:
    """Return whether a prediction was NaN or infinite. It is false for a score of labels only."""
    is_label = [
        node is Sample.target or (node.op is Op.INPUT and node.attr.is_label)
        for node in traversal.find_nodes([graph], Op.PLACEHOLDER, Op.INPUT)
    ]
    if is_label and all(is_label):
        return FALSE
    domains = traversal.deduplicate(node.args[0] for node in traversal.find_statistics([graph]))
    return any_of(~isfinite(build_nonfinite_sentinel(domain, layout.levels)) for domain in domains)


def build_reduction(
    graph: Expr,
    layout: StateLayout,
    reduction: Reduction,
    options: Options,
    *,
    is_grouped: bool = False,
) -> ReducedScore:
    """Reduce the score `graph` over the outputs, with the weights in `options`.

    If `is_grouped`, the score of an empty state or of fewer than `MIN_ROW_COUNT` rows is invalid.
    """
    build_value = partial(_build_score_value, graph, layout, options.min_labels, is_grouped)
    score, weights = build_value(is_pooled=False), options.output_weights
    if OUTPUTS not in graph.axes:
        return ReducedScore(score, None)
    if reduction == "pooled":
        return ReducedScore(build_value(is_pooled=True), score)
    weight = ONE if weights is None else create_constant(weights)
    is_valid = score.is_valid
    if weights is not None:
        is_valid &= (weight > 0) | has_nonfinite_prediction(graph, layout)
    total_weight, weighted_sum = (
        sum_over(where(is_valid, term, 0)) for term in (weight, score.value * weight)
    )
    any_valid = any_over(is_valid) if weights is not None else total_weight > 0
    is_sum = reduction == "sum"
    value = where(any_valid, weighted_sum, NAN) if is_sum else weighted_sum / total_weight
    return ReducedScore(ScoreValue(value, any_valid), score)


def _build_score_value(
    graph: Expr, layout: StateLayout, min_labels: int | None, is_grouped: bool, is_pooled: bool
) -> ScoreValue:
    """Apply the rules for undefined scores, invalid inputs and non-finite predictions."""
    statistics = traversal.find_statistics([graph])
    accumulator_groups = list(dict.fromkeys(map(layout.get_accumulator_group, statistics)))
    value, is_defined = traversal.rewrite_graph(
        split_defined_mask(graph),
        lambda node, _: _rewrite_statistic(node, layout, is_pooled),
        traversal.is_statistic,
    )
    reduces_outputs = any(
        node.op in REDUCE_OPS and node.attr == OUTPUTS
        for node in traversal.toposort([graph], traversal.is_statistic)
    )
    if is_pooled and (OUTPUTS in value.axes | is_defined.axes or reduces_outputs):
        raise ValueError(
            "A score distinguishes between outputs outside its statistics, so they cannot be "
            'pooled. Choose a `reduction` other than "pooled".'
        )

    def reduce_to_score(condition: Expr) -> Expr:
        return condition if OUTPUTS in graph.axes and not is_pooled else any_over(condition)

    is_nonfinite, has_problem = reduce_to_score(has_nonfinite_prediction(graph, layout)), FALSE
    for accumulators in accumulator_groups:
        for problem in filter(
            accumulators.problems.__contains__, get_score_problems(graph, layout)
        ):
            occurred = accumulators.read_counter(problem.name) > 0
            has_problem |= any_over(occurred) if problem.everywhere else reduce_to_score(occurred)
    # An infinite prediction or sum must not yield a finite score, as 1 / ∞ would.
    sums = [statistic for statistic in statistics if statistic.op not in ORDER_STATISTICS]
    has_overflow = reduce_to_score(~all_of(map(_is_finite_in_all_bins, sums)))
    hides_nonfinite = (is_nonfinite | has_overflow) & isfinite(value)

    if min_labels is not None:
        label_count = accumulator_groups[0].read_counter("used")
        if OUTPUTS in label_count.axes and (is_pooled or OUTPUTS not in graph.axes):
            label_count = sum_over(label_count)
        is_defined &= label_count >= min_labels
    has_enough_rows = TRUE
    if is_grouped:
        row_count = accumulator_groups[0].read_counter("used")
        has_rows = any_of(
            any_over(accumulators.read_counter("used") > 0)
            for accumulators in layout.accumulator_groups
        )
        has_enough_rows = has_rows & reduce_to_score(row_count >= MIN_ROW_COUNT)
        is_defined &= has_rows
    # Multiplying by NaN, rather than selecting it, makes the gradient NaN too.
    value = where(is_defined, value, NAN) * where(has_problem | hides_nonfinite, NAN, 1)
    return ScoreValue(value, (is_defined & has_enough_rows) | has_problem | is_nonfinite)


def _is_finite_in_all_bins(statistic: Expr) -> Expr:
    magnitude = abs(statistic)
    for axis in sorted(statistic.axes - {OUTPUTS}):
        magnitude = sum_over(magnitude, axis)
    return magnitude < math.inf


def _rewrite_statistic(node: Expr, layout: StateLayout, is_pooled: bool) -> Expr | None:
    """Replace an order statistic by its auxiliary input, and pool others if `is_pooled`."""
    if node.op in ORDER_STATISTICS:
        index = 1 + 2 * [statistic is node for statistic in layout.order_statistics].index(True)
        return create_leaf(Op.AUX_INPUT, (index + 1, 0)) if is_pooled else create_aux_input(index)
    if not (is_pooled and traversal.is_statistic(node) and OUTPUTS in node.axes):
        return None
    if node.op is Op.TOTAL:
        return sum_over(node)
    weight = get_total_weight(node)
    if node.op is Op.AMAX:
        return where(any_over(node != node), NAN, max_over(where(weight != 0, node, -math.inf)))

    def pool_means(value: Expr) -> tuple[Expr, Expr]:
        """Return the pooled mean of `value`, and the deviation of every output's mean from it."""
        means = stable_mean(value, over=node.args[0])
        # Shifting by one output's mean gives equal means a deviation of exactly zero.
        shift = frozen(max_over(where(weight == max_over(weight), means, -math.inf)))
        shifted_mean = divide_or_zero(sum_over(weight * (means - shift)), sum_over(weight))
        return shift + shifted_mean, means - shift - shifted_mean

    (mean, deviation_a), (_, deviation_b) = map(pool_means, (node.args[1], node.args[-1]))
    if node.op is Op.STABLE_MEAN:
        return mean
    return sum_over(node + weight * deviation_a * deviation_b)
