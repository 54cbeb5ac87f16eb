"""Lowers a spec to a state layout and to the programs that the backends render as kernels.

A program is built on first use and is valid for any number of outputs.
"""

from collections.abc import Collection
from functools import cache, cached_property, lru_cache

import torch

from torchmetrics_pad.core.spec import MetricSpec, ScoreEntry
from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.autodiff import UNIT_GRAD, compute_gradients
from torchmetrics_pad.ir.expr import (
    FALSE,
    ONE,
    ORDER_STATISTICS,
    RANK_STATISTICS,
    REDUCE_OPS,
    ZERO,
    Expr,
    Op,
    Operand,
    where,
)
from torchmetrics_pad.ir.ops import split_defined_mask
from torchmetrics_pad.ir.placeholders import Sample, collect_quantile_levels
from torchmetrics_pad.ir.reductions import ELEMENT_DOMAIN, comoment, total
from torchmetrics_pad.ir.scaling import is_replication_invariant
from torchmetrics_pad.lowering.batch_spec import KernelSignature
from torchmetrics_pad.lowering.compute_program import (
    ComputeProgram,
    ReducedScore,
    build_compute_program,
    build_reduction,
)
from torchmetrics_pad.lowering.elementwise_program import (
    ElementwiseProgram,
    WeightGradientLowering,
    build_gradient_program,
    build_sample_buffer_program,
)
from torchmetrics_pad.lowering.input_lowering import InputLowering
from torchmetrics_pad.lowering.state_layout import (
    BAD_GROUP,
    BAD_POSITION,
    BAD_WEIGHT,
    StateLayout,
    build_nonfinite_sentinel,
    reduce_to_domain,
    sum_predictions,
)
from torchmetrics_pad.lowering.update_program import UpdateProgram, build_update_program

_COUNTERS_BY_PARTITION_TYPE = {
    "groups": ("used", "skipped", "target_sum"),
    "buckets": ("used", "skipped", "target_sum", "grouped"),
    "groups of buckets": ("used", "skipped", "target_sum", "grouped"),
}
# With an irrational factor, changes in `preds` and `target` do not cancel in their weighted sum.
_IRRATIONAL_FACTOR = 0.6180339887498949


class BatchPrograms:
    """The programs that read a batch, cached by kernel signature. A subclass sets `layout`."""

    layout: StateLayout

    def __init__(self, spec: MetricSpec) -> None:
        self.spec = spec
        self.get_update_program = cache(
            lambda signature: build_update_program(self.create_lowering(signature))
        )
        self.get_sample_program = cache(
            lambda signature: build_sample_buffer_program(self.create_lowering(signature))
        )

    def create_lowering(
        self, signature: KernelSignature, differentiates_weight: bool = False
    ) -> InputLowering:
        """Return the lowering of symbolic inputs to loads from the tensors of `signature`."""
        cls = WeightGradientLowering if differentiates_weight else InputLowering
        return cls(self.layout, self.spec.options, self.spec.inputs.values(), signature)


class MetricPrograms(BatchPrograms):
    """The layout and the programs of a metric class.

    Attributes:
        variation_statistics: Statistics that are all zero if the data are constant. They are empty
            if replicating the data cannot change the result.
        group_totals: The sums of predictions, targets and rows, if the state has groups.
    """

    def __init__(self, spec: MetricSpec) -> None:
        super().__init__(spec)
        self.variation_statistics: list[Expr] = []
        self.group_totals: list[Expr] = []
        graphs = [entry.score.graph for entry in spec.entries]
        if spec.partition_type == "positions":
            self.layout = StateLayout(graphs, problems=(BAD_WEIGHT, BAD_POSITION))
        else:
            self.layout = self._build_layout(graphs)

    def _build_layout(self, graphs: list[Expr]) -> StateLayout:
        spec, statistics = self.spec, traversal.find_statistics(graphs)
        levels = collect_quantile_levels(graphs, spec.levels)
        has_groups = spec.partition_type in ("groups", "groups of buckets")
        if has_groups and not levels and not spec.extra_input_names:
            self.group_totals = [total(Sample.preds), total(Sample.target), total(1)]
        sentinels = _build_sentinels([*statistics, *self.group_totals], levels)
        if spec.is_suite or spec.partition_type or not all(map(is_replication_invariant, graphs)):
            self.variation_statistics = _build_variation_statistics(statistics, levels)
        default_counters = ("used", "skipped") if spec.is_suite else _get_label_counters(spec)
        return StateLayout(
            [*graphs, *sentinels, *self.group_totals, *self.variation_statistics],
            _COUNTERS_BY_PARTITION_TYPE.get(spec.partition_type or "", default_counters),
            (BAD_WEIGHT, BAD_GROUP) if spec.partition_type else (BAD_WEIGHT,),
        )

    @cached_property
    def result_keys(self) -> tuple[list[str], list[str]]:
        """The keys of the scores whose overall values, and per-output values, a result needs."""
        spec, is_unreduced = self.spec, self.spec.options.reduction == "none"
        top_level = [entry for entry in spec.visible_entries if entry.visibility == "everywhere"]
        has_names = spec.is_suite and spec.names is not None
        per_output = spec.visible_entries if has_names else top_level if is_unreduced else []
        return (
            [entry.key for entry in top_level if not (is_unreduced and entry.is_per_output)],
            [entry.key for entry in per_output if entry.is_per_output],
        )

    @cached_property
    def result_program(self) -> ComputeProgram:
        """The program of `compute` and `forward`."""
        (overall_keys, per_output_keys), scores = self.result_keys, self._reduced_scores
        return build_compute_program(
            self.layout,
            [scores[key].overall.value for key in overall_keys],
            [score.value for key in per_output_keys if (score := scores[key].per_output)],
        )

    @cached_property
    def values_program(self) -> ComputeProgram:
        """The program that computes every score, overall and per output, for reports."""
        return self._build_values_program(self._reduced_scores)

    @cached_property
    def group_values_program(self) -> ComputeProgram:
        """The equivalent of `values_program` for the state of one group."""
        return self._build_values_program(self._reduce_scores(is_grouped=True))

    @cached_property
    def _reduced_scores(self) -> dict[str, ReducedScore]:
        return self._reduce_scores(is_grouped=False)

    def _reduce_scores(self, is_grouped: bool) -> dict[str, ReducedScore]:
        spec = self.spec
        return {
            entry.key: build_reduction(
                entry.score.graph,
                self.layout,
                spec.get_reduction(entry),
                spec.options,
                is_grouped=is_grouped,
            )
            for entry in spec.entries
        }

    def _build_values_program(self, scores: dict[str, ReducedScore]) -> ComputeProgram:
        """Order the results: overall values, their validity, per-output values, their validity."""
        overall = [score.overall for score in scores.values()]
        per_output = [score.per_output for score in scores.values() if score.per_output]
        roots = (
            [score.value for score in part] + [score.is_valid for score in part]
            for part in (overall, per_output)
        )
        return build_compute_program(self.layout, *roots)


get_metric_programs = lru_cache(maxsize=512)(MetricPrograms)


class FunctionalPrograms(BatchPrograms):
    """The layout and the programs that score one batch and compute the gradient of that score.

    Args:
        spec: A spec with one entry for each term of the value.
        as_loss: Whether each term decreases as its score improves, and is 0 if it is undefined.
        per_sample: Whether the result is the terms, followed by the validity flags that their means
            over samples need. Otherwise it is the sum of the terms.
        term_weights: The factor of each entry.
    """

    def __init__(
        self, spec: MetricSpec, as_loss: bool, per_sample: bool, term_weights: tuple[Operand, ...]
    ) -> None:
        super().__init__(spec)
        graphs = [entry.score.graph for entry in spec.entries]
        levels = collect_quantile_levels(graphs)
        sentinels = _build_sentinels(traversal.find_statistics(graphs), levels)
        self.layout = StateLayout([*graphs, *sentinels], _get_label_counters(spec))
        self.is_differentiable = all(map(is_differentiable, graphs))
        self.has_gradient_kernel = all(map(_has_only_sums, graphs))
        self.gradient_inputs = frozenset(["weight"]).union(*map(find_gradient_inputs, graphs))
        self.is_per_output = spec.options.reduction == "none" and spec.entries[0].is_per_output
        values, flags = zip(
            *(self._build_term(entry, as_loss) for entry in spec.entries), strict=True
        )
        terms = [weight * value for weight, value in zip(term_weights, values, strict=True)]
        self._results = terms if per_sample else [sum(terms, ZERO)]
        roots = [*self._results, *flags] if per_sample else self._results
        self.result_program = build_compute_program(
            self.layout, *(([], roots) if self.is_per_output else (roots, []))
        )
        self.get_gradient_program = cache(self._build_gradient_program)
        self.get_differentiable_update_program = cache(self._build_differentiable_update_program)

    def _build_term(self, entry: ScoreEntry, as_loss: bool) -> tuple[Expr, Expr]:
        """Return the reduced value of `entry`, and whether it is valid."""
        graph, options = entry.score.graph, self.spec.options
        if as_loss and entry.score.metadata.higher_is_better:
            graph = 1 - graph
        overall, per_output = build_reduction(graph, self.layout, options.reduction, options)
        value, is_valid = per_output if per_output is not None and self.is_per_output else overall
        return where(is_valid, value, 0) if as_loss else value, is_valid

    def _build_gradient_program(
        self, signature: KernelSignature, names: Collection[str], dtype: torch.dtype
    ) -> ElementwiseProgram:
        lowering = self.create_lowering(signature, "weight" in names)
        return build_gradient_program(lowering, self._results, self.is_per_output, names, dtype)

    def _build_differentiable_update_program(self, signature: KernelSignature) -> UpdateProgram:
        has_weight = signature.get_tensor("weight") is not None
        return build_update_program(self.create_lowering(signature, has_weight))


get_functional_programs = lru_cache(maxsize=512)(FunctionalPrograms)


def _get_label_counters(spec: MetricSpec) -> tuple[str, ...]:
    return () if spec.options.min_labels is None else ("used",)


def _build_sentinels(statistics: list[Expr], levels: tuple[float, ...]) -> list[Expr]:
    """Return, for each domain of `statistics`, a sum that propagates non-finite predictions."""
    domains = traversal.deduplicate(statistic.args[0] for statistic in statistics)
    return [build_nonfinite_sentinel(domain, levels) for domain in domains]


def _build_variation_statistics(statistics: list[Expr], levels: tuple[float, ...]) -> list[Expr]:
    """Return second moments that distinguish constant data from data that ranks duplicate."""
    variables = {
        variable
        for statistic in statistics
        if statistic.op is Op.COMOMENT and statistic.args[0] is ELEMENT_DOMAIN
        for variable in statistic.args[1:]
    }
    if {Sample.preds, Sample.target} <= variables:
        return [comoment(variable, variable) for variable in (Sample.preds, Sample.target)]
    domain = statistics[0].args[0]
    combined = reduce_to_domain(
        domain, sum_predictions(levels) + _IRRATIONAL_FACTOR * Sample.target
    )
    return [comoment(combined, combined, over=domain)]


@lru_cache(maxsize=512)
def is_differentiable(graph: Expr) -> bool:
    """Return whether `graph` consists of sums and has a gradient in an input besides `target`."""
    return _has_only_sums(graph) and bool(find_gradient_inputs(graph) - {"target"})


def _has_only_sums(graph: Expr) -> bool:
    return not traversal.find_nodes([graph], *ORDER_STATISTICS, Op.BIN)


def find_gradient_inputs(graph: Expr) -> frozenset[str]:
    """Return the inputs, apart from `weight`, in which `graph` is not piecewise constant."""
    statistics = [
        node
        for node in compute_gradients([(graph, UNIT_GRAD)])
        if traversal.is_statistic(node) and node.op not in RANK_STATISTICS
    ]
    nodes = compute_gradients(
        (value, UNIT_GRAD) for statistic in statistics for value in statistic.args[1:]
    )
    return frozenset(node.attr[0] for node in nodes if node.op in (Op.PLACEHOLDER, Op.INPUT))


def needs_several_rows(graph: Expr) -> bool:
    """Return whether, for any single row, `graph` is undefined or has no gradient."""

    def substitute_single_row(node: Expr, args: list[Expr]) -> Expr | None:
        if node.op is Op.COMOMENT or (node.op in REDUCE_OPS and args[0] is ZERO):
            return ZERO
        is_row_count = node.op is Op.TOTAL and len(node.args) == 2 and node.args[1] is ONE
        return ONE if is_row_count else None

    value, is_defined = traversal.rewrite_graph(
        split_defined_mask(graph), substitute_single_row, traversal.is_statistic
    )
    return is_defined is FALSE or not is_differentiable(value)
