"""Builds the `Snapshot` of a metric's state, from which reports and figures are made."""

from functools import partial

import numpy as np

from torchmetrics_pad.core.compiled_metric import CompiledMetric, get_host_samples
from torchmetrics_pad.core.estimates import Estimates, is_total, to_host_values
from torchmetrics_pad.core.partition_config import GroupConfig, ResamplingConfig
from torchmetrics_pad.core.state import State
from torchmetrics_pad.ir.placeholders import Sample
from torchmetrics_pad.ir.reductions import ELEMENT_DOMAIN
from torchmetrics_pad.lowering.compute_program import get_score_problems, has_nonfinite_prediction
from torchmetrics_pad.lowering.elementwise_program import get_buffered_values
from torchmetrics_pad.reporting.snapshot import (
    GroupValues,
    ResamplingInfo,
    RowCounts,
    Snapshot,
    Values,
)
from torchmetrics_pad.stats.types import Array

_UNIT_DESCRIPTIONS = {
    "rows": "rows",
    "groups": "whole groups",
    "group scores": "the groups' scores",
}


def build_snapshot(
    title: str,
    compiled: CompiledMetric,
    state: State,
    padding_count: int,
    groups: GroupConfig | None = None,
    resampling: ResamplingConfig | None = None,
) -> Snapshot:
    """Return the snapshot of a state on the CPU.

    Args:
        title: The metric's name in reports.
        compiled: The layout and kernels of the state.
        state: The state, merged over all ranks.
        padding_count: The number of samples that a distributed sampler duplicated in the state.
        groups: The groups into which the state is partitioned, if any.
        resampling: The bootstrap buckets into which the state is partitioned, if any.
    """
    spec, layout = compiled.spec, compiled.layout
    group_values = resampling_info = None
    if groups is None and resampling is None:
        aux_inputs = compiled.compute_state_aux_inputs(state) if compiled.stores_samples else None
        pooled_state = state.accumulator
        values = to_host_values(compiled.compute_values(pooled_state, aux_inputs))
    else:
        estimates = Estimates(compiled, state, groups, resampling)
        pooled_state, (values, per_group) = estimates.pooled_state, estimates.compute_intervals()
        if groups is not None and per_group is not None:
            group_values = _build_group_values(compiled, estimates, groups, per_group)
        if resampling is not None:
            resampling_info = _build_resampling_info(compiled, state, estimates, resampling)

    evaluate = partial(compiled.evaluate, sums=pooled_state)
    failed_checks = compiled.find_failed_checks(pooled_state)
    graphs = {entry.key: entry.score.graph for entry in spec.entries}
    flag_graphs = {key: has_nonfinite_prediction(graph, layout) for key, graph in graphs.items()}
    flags = {graph: evaluate(graph) != 0 for graph in dict.fromkeys(flag_graphs.values())}
    return Snapshot(
        title,
        names=spec.names or tuple(f"output {index}" for index in range(compiled.output_count)),
        scores=spec.metadata,
        parameters={entry.key: entry.score.parameters for entry in spec.entries},
        formulas={key: graphs[key] for key in graphs if not spec.metadata[key].builtin_name},
        options=spec.get_non_default_options(),
        columns=compiled.columns,
        values=values,
        input_errors={
            key: [
                problem.message
                for problem in (get_score_problems(graph, layout) if failed_checks else ())
                if problem in failed_checks
            ]
            for key, graph in graphs.items()
        },
        is_nonfinite={key: flags[graph] for key, graph in flag_graphs.items()},
        row_counts={
            accumulators.purpose: RowCounts(
                *(
                    compiled.get_counter(name, pooled_state, accumulators).numpy().astype(int)
                    for name in ("used", "skipped")
                )
            )
            for accumulators in reversed(layout.accumulator_groups)
            if "used" in accumulators.counters
        },
        has_rows=np.resize(
            evaluate(layout.accumulator_groups[0].count) != 0, compiled.output_count
        ),
        read_statistic=evaluate,
        summed_keys=[
            entry.key
            for entry in spec.visible_entries
            if entry.is_per_output and spec.get_reduction(entry) == "sum"
        ],
        padding_count=padding_count,
        groups=group_values,
        resampling=resampling_info,
        points=_get_points(compiled, state),
        source=(compiled, state, groups, resampling),
    )


def _build_group_values(
    compiled: CompiledMetric, estimates: Estimates, groups: GroupConfig, values: Values
) -> GroupValues:
    min_rows, entries = groups.min_rows, compiled.spec.visible_entries
    return GroupValues(
        names=groups.labels or range(groups.size),
        row_counts=estimates.count_rows(estimates.group_states).numpy().astype(int),
        values=values,
        in_mean=estimates.eligible_group_values[1].numpy(),
        pooled=estimates.compute_pooled_values()[0].numpy(),
        by=groups.by,
        min_rows_description=(
            "half the rows of the fullest" if min_rows is None else f"{min_rows:,} rows"
        ),
        total_keys=[entry.key for entry in entries if is_total(entry.score.graph)],
    )


def _build_resampling_info(
    compiled: CompiledMetric, state: State, estimates: Estimates, resampling: ResamplingConfig
) -> ResamplingInfo:
    unit = "groups" if estimates.has_group_units else "rows"
    unit = "group scores" if resampling.bucket_count == 1 else unit
    return ResamplingInfo(
        resampling.level,
        resampling.seed,
        unit="blocks" if resampling.block_description else unit,
        unit_count=estimates.unit_count,
        draw_resamples=estimates.draw_resamples,
        compute_influence=estimates.compute_influence,
        limits=estimates.limits,
        has_extremes=bool(estimates.is_extreme.any()),
        row_counts=compiled.get_counter("used", state.accumulator).numpy(),
        target_sums=compiled.get_counter("target_sum", state.accumulator).numpy(),
        description=resampling.block_description or _UNIT_DESCRIPTIONS[unit],
        invalid_reason=resampling.invalid_reason,
        is_count_exact=estimates.is_unit_count_exact,
    )


def _get_points(compiled: CompiledMetric, state: State) -> tuple[Array, Array, None] | None:
    """Return the predictions and targets for scatter plots, if the sample buffer holds both."""
    channels = {
        value: index
        for (domain, value), index in get_buffered_values(compiled.layout).items()
        if domain is ELEMENT_DOMAIN
    }
    if Sample.preds not in channels or Sample.target not in channels:
        return None
    if (samples := get_host_samples(state.samples)) is None:
        return None
    return samples[channels[Sample.preds]], samples[channels[Sample.target]], None
