"""Computes the scores of a partitioned state: for each group, over all groups and for resamples."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from torchmetrics_pad.core.compiled_metric import CompiledMetric, get_host_samples
from torchmetrics_pad.core.partition_config import (
    MIXED_UNITS_MESSAGE,
    GroupConfig,
    ResamplingConfig,
)
from torchmetrics_pad.core.state import State
from torchmetrics_pad.ir.expr import Expr, Op
from torchmetrics_pad.ir.ops import split_defined_mask
from torchmetrics_pad.ir.placeholders import Sample
from torchmetrics_pad.ir.reductions import total
from torchmetrics_pad.ir.scaling import is_replication_invariant
from torchmetrics_pad.ir.traversal import find_nodes, find_statistics
from torchmetrics_pad.reporting.snapshot import ResamplingInfo, Values
from torchmetrics_pad.stats.bootstrap import (
    RESAMPLE_COUNT,
    ResampleWeights,
    create_jackknife_weights,
    draw_bootstrap_weights,
    resample_states,
)
from torchmetrics_pad.stats.buckets import BUCKET_COUNT, DEDICATED_BUCKET_COUNT
from torchmetrics_pad.stats.inference import MIN_UNIT_COUNT, Uncertainty, UnitCount
from torchmetrics_pad.stats.types import Array

# Up to this many groups × elements, one pass over all groups is faster than a loop over them.
_MAX_SHARED_SORT_SIZE = 2**17


def is_total(graph: Expr) -> bool:
    """Return whether a score is proportional to the number of rows, like a count or an energy."""
    return is_replication_invariant(graph / total(1))


def is_determined_by_extreme(graph: Expr) -> bool:
    """Return whether a score depends on an extreme of the predictions, or on extremes alone.

    No resample exceeds the sample's extreme, so the bootstrap gives no valid interval for it. An
    extreme of the labels that only normalizes other statistics, as a range does, is tolerated.
    """
    statistics = find_statistics([split_defined_mask(graph)[0]])
    extremes = [
        node
        for node in statistics
        if node.op is Op.AMAX or (node.op is Op.QUANTILE and node.attr in (0, 1))
    ]
    inputs = find_nodes([node.args[1] for node in extremes], Op.PLACEHOLDER, Op.INPUT)
    are_labels = all(
        node is Sample.target or (node.op is Op.INPUT and node.attr.is_label) for node in inputs
    )
    return bool(inputs) and (not are_labels or len(extremes) == len(statistics))


def to_host_values(values: tuple[Tensor, Tensor]) -> Values:
    """Convert CPU tensors of scores and of their validity to NumPy arrays."""
    return Values(values[0].numpy(), values[1].numpy())


class Estimates:
    """The scores of one partitioned state, computed on demand.

    The partitions are the buckets of the first group, then those of the second, and so on. Scores
    are vectors indexed by `compiled.columns`, paired with a mask of those that count in a mean.
    Resampling requires a state on the CPU.
    """

    def __init__(
        self,
        compiled: CompiledMetric,
        state: State,
        groups: GroupConfig | None,
        resampling: ResamplingConfig | None,
    ) -> None:
        self._compiled, self._state = compiled, state
        self._groups, self._resampling = groups, resampling
        self._bucket_count = resampling.bucket_count if resampling else 1
        self._bucket_states = state.accumulator.view(-1, self._bucket_count, compiled.state_size)

    # Merged states

    @cached_property
    def group_states(self) -> Tensor:
        """The state of each group.

        A failed global input check invalidates all groups, since its row may belong to any of them.
        """
        compiled, states = self._compiled, self._bucket_states
        if self._bucket_count == 1:
            states = states[:, 0].clone()
        else:
            states = compiled.merge_states(states.transpose(0, 1))
        for accumulators in compiled.layout.accumulator_groups:
            for problem in accumulators.problems:
                counts = compiled.get_counter(problem.name, states, accumulators)
                if problem.everywhere and (not states.is_cpu or counts.any()):
                    counts.copy_(counts.sum(0))
        return states

    @cached_property
    def pooled_state(self) -> Tensor:
        """The state of all rows together."""
        return self._compiled.merge_states(self._bucket_states.flatten(0, 1))

    def count_rows(self, states: Tensor) -> Tensor:
        """Return each state's number of labeled rows, for the output that has the most."""
        counts = [
            self._compiled.get_counter("used", states, accumulators)
            for accumulators in self._compiled.layout.accumulator_groups
        ]
        return torch.cat(counts, -1).amax(-1)

    # Point estimates

    def compute_pooled_values(self) -> tuple[Tensor, Tensor]:
        """Return the scores of all rows together."""
        compiled, state = self._compiled, self._state
        aux_inputs = compiled.compute_state_aux_inputs(state) if compiled.stores_samples else None
        return compiled.compute_values(self.pooled_state, aux_inputs)

    @cached_property
    def group_values(self) -> tuple[Tensor, Tensor]:
        """The scores of each group, regardless of `min_rows`."""
        return self._compiled.compute_values(
            self.group_states, self._group_aux_inputs, per_group=True
        )

    @cached_property
    def eligible_group_values(self) -> tuple[Tensor, Tensor]:
        """The scores of each group, which are invalid if it has fewer than `min_rows` rows."""
        assert self._groups is not None
        min_rows = self._groups.min_rows
        if min_rows is not None and min_rows <= 1:
            return self.group_values
        aux_inputs = self._group_aux_inputs.clone()
        max_row_count = self._compiled.get_counter("used", self.group_states).amax(0)
        aux_inputs[:, 0] = max_row_count / 2 if min_rows is None else min_rows
        return self._compiled.compute_values(self.group_states, aux_inputs, per_group=True)

    def compute_overall_values(self) -> tuple[Tensor, Tensor]:
        """Return the mean over the eligible groups, or the pooled scores if there are no groups."""
        if self._groups is None:
            return self.compute_pooled_values()
        values, is_valid = self.eligible_group_values
        return values.masked_fill(~is_valid, 0).sum(0) / is_valid.sum(0), is_valid.any(0)

    @cached_property
    def _samples_by_group(self) -> dict[int, tuple[Array, Array]]:
        """The buffered samples of each group that has any, with the bucket of each sample."""
        if (samples := get_host_samples(self._state.samples)) is None:
            return {}
        partitions = samples[self._compiled.sample_channel_count - 1, :, 0]
        partitions = partitions.clip(0, self._bucket_states.shape[:2].numel() - 1)
        groups, buckets = np.divmod(partitions.astype(int), self._bucket_count)
        order = np.argsort(groups, kind="stable")
        group_rows = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
        return {int(groups[rows[0]]): (samples[:, rows], buckets[rows]) for rows in group_rows}

    @cached_property
    def _group_aux_inputs(self) -> Tensor:
        """The compute kernel's inputs for each group: `min_rows`, then the order statistics."""
        compiled, states = self._compiled, self._bucket_states
        samples = self._state.samples
        element_count = samples.nbytes // (8 * compiled.sample_channel_count) if samples else 0
        if samples and (not states.is_cpu or len(states) * element_count <= _MAX_SHARED_SORT_SIZE):
            return compiled.compute_group_aux_inputs(self._state, len(states), self._bucket_count)
        input_count = 1 + 2 * len(compiled.layout.order_statistics)
        aux_inputs = states.new_zeros(len(states), input_count, compiled.output_count)
        for group, (group_samples, _) in self._samples_by_group.items():
            aux_inputs[group] = compiled.compute_aux_inputs(group_samples)[0]
        return aux_inputs

    # Resampling

    @cached_property
    def has_group_units(self) -> bool:
        """Whether the resampling units are whole groups rather than rows."""
        if self._bucket_count == 1:
            return True
        grouped, used, skipped = (
            self._compiled.get_counter(name, self.pooled_state)[0]
            for name in ("grouped", "used", "skipped")
        )
        if 0 < grouped < used + skipped:
            raise ValueError(MIXED_UNITS_MESSAGE)
        return bool(grouped) or (self._resampling is not None and self._resampling.has_unit_indices)

    @cached_property
    def _row_counts(self) -> Array:
        """The number of labeled rows, shaped (groups, buckets)."""
        return self.count_rows(self._bucket_states).numpy()

    @cached_property
    def _has_rows(self) -> Array:
        return self._row_counts > 0

    @cached_property
    def unit_count(self) -> UnitCount:
        """The number of eligible groups or nonempty buckets, whichever are resampled."""
        if self._bucket_count == 1:
            return UnitCount.from_sizes(np.ones(int(self.eligible_group_values[1].any(1).sum())))
        return UnitCount.from_sizes(self._row_counts.sum(0)[self._has_rows.any(0)])

    @property
    def is_unit_count_exact(self) -> bool:
        """Whether each unit has a separate bucket, which hashing does not guarantee."""
        if self._resampling is None or self._resampling.has_unit_indices or self._bucket_count == 1:
            return True
        is_hashed = self._has_rows[:, DEDICATED_BUCKET_COUNT:].any()
        return self._bucket_count == BUCKET_COUNT and not is_hashed

    @cached_property
    def limits(self) -> Array:
        """The score ranges, shaped (2, columns). A sum over outputs keeps only limits of 0."""
        spec, columns = self._compiled.spec, self._compiled.columns
        limits = np.array([spec.metadata[key].bounds for key in columns.keys_by_column], float)
        for entry in spec.entries:
            if entry.is_per_output and spec.get_reduction(entry) == "sum":
                overall = limits[columns.get_index(entry.key)]
                overall[:] = np.where(overall == 0, 0, [-math.inf, math.inf])
        return limits.T

    @cached_property
    def is_extreme(self) -> Array:
        """For each column, whether `is_determined_by_extreme` holds for its score."""
        entries = self._compiled.spec.entries
        keys = [entry.key for entry in entries if is_determined_by_extreme(entry.score.graph)]
        return np.isin(self._compiled.columns.keys_by_column, keys)

    def draw_resamples(self, seed: int) -> Array:
        """Return the overall scores of each bootstrap resample."""
        return self._score_resamples(partial(draw_bootstrap_weights, seed=seed))

    @np.errstate(all="ignore")
    def compute_influence(self) -> Array:
        """Return the overall scores minus those without each unit, shaped (units, columns)."""
        values = self.compute_overall_values()[0].numpy()
        return np.asarray(values - self._score_resamples(create_jackknife_weights))

    def compute_intervals(self) -> tuple[Values, Values | None]:
        """Return the overall scores and, if there are groups, those of each group.

        Scores have confidence bounds where the resampling provides them.
        """
        overall = to_host_values(self.compute_overall_values())
        per_group = None if self._groups is None else to_host_values(self.group_values)
        if self._resampling is None:
            return overall, per_group
        level, visit_group = self._resampling.level, None
        if per_group is not None and self._bucket_count > 1:
            low, high = np.full((2, *per_group.value.shape), math.nan)
            per_group = per_group._replace(low=low, high=high)

            def visit_group(group: int, resamples: Array) -> None:
                uncertainty = self._estimate_group_uncertainty(group, resamples)
                low[group], high[group] = uncertainty.compute_interval(level, self.limits)

        create_weights = partial(draw_bootstrap_weights, seed=self._resampling.seed)
        resamples = self._score_resamples(create_weights, visit_group)
        uncertainty = Uncertainty(overall.value, resamples, self.unit_count, self.compute_influence)
        bounds = uncertainty.compute_interval(level, self.limits)
        return Values(overall.value, overall.is_valid, *bounds), per_group

    @np.errstate(all="ignore")
    def _score_resamples(
        self,
        create_weights: Callable[[int], ResampleWeights],
        visit_group: Callable[[int, Array], None] | None = None,
    ) -> Array:
        """Return the overall scores of each resample, and pass each group's to `visit_group`."""
        assert self._resampling is not None
        weights = create_weights(max(self.unit_count.total, 1))
        shape = (len(weights.counts), self._compiled.columns.size)
        if self.unit_count.total < MIN_UNIT_COUNT or self._resampling.invalid_reason:
            return np.full(shape, math.nan)
        if self._groups is None:
            return self._score_group_resamples(0, weights)
        values, is_valid, *_ = to_host_values(self.eligible_group_values)
        if self._bucket_count == 1:
            terms = np.concatenate([np.where(is_valid, values, 0), is_valid], 1)[is_valid.any(1)]
            sums, counts = np.split(weights.compute_sums(terms), 2, axis=1)
            return np.asarray(sums / counts)
        sums, counts = np.zeros(shape), np.zeros(shape)
        for group in np.flatnonzero(self._has_rows.any(1)).tolist():
            resamples = self._score_group_resamples(group, weights)
            is_included = is_valid[group] & ~np.isnan(resamples)
            sums, counts = sums + np.where(is_included, resamples, 0), counts + is_included
            if visit_group is not None:
                visit_group(group, resamples)
        return np.asarray(sums / counts)

    def _score_group_resamples(self, group: int, weights: ResampleWeights) -> Array:
        """Return the scores of one group in each resample.

        All groups use the same `weights`, since one unit may have rows in several groups.
        """
        compiled, has_rows = self._compiled, self._has_rows[group]
        states = self._bucket_states[group][has_rows]
        unit_by_bucket = self._has_rows.any(0).cumsum() - 1
        row_counts = compiled.get_counter("used", states) + compiled.get_counter("skipped", states)
        sizes = np.ones(len(states)) if self.has_group_units else row_counts[:, 0].numpy()
        aux_inputs = states.new_zeros(len(weights.counts), 1, compiled.output_count)
        if compiled.stores_samples:
            samples, buckets = self._samples_by_group[group]
            sample_columns = weights.unit_columns[unit_by_bucket[buckets]]
            aux_inputs = compiled.compute_aux_inputs(samples, (weights.counts, sample_columns))
        chunks = resample_states(
            compiled.layout,
            compiled.output_count,
            states,
            compiled.merge_states(states),
            sizes,
            weights,
            unit_by_bucket[has_rows],
        )
        per_group = self._groups is not None
        values = [
            compiled.compute_values(resampled_states, aux_inputs[chunk], per_group)[0]
            for chunk, resampled_states in chunks
        ]
        return np.where(self.is_extreme, math.nan, torch.cat(values).numpy())

    # Resampling of single groups

    def select_group(self, resampling: ResamplingInfo, group: int) -> ResamplingInfo:
        """Restrict the `resampling` of all groups to `group`."""
        buckets = slice(group * self._bucket_count, (group + 1) * self._bucket_count)
        return resampling._replace(
            unit_count=self._count_group_units(group),
            draw_resamples=partial(self._draw_group_resamples, group),
            compute_influence=partial(self._compute_group_influence, group),
            row_counts=resampling.row_counts[buckets],
            target_sums=resampling.target_sums[buckets],
        )

    def _count_group_units(self, group: int) -> UnitCount:
        return UnitCount.from_sizes(self._row_counts[group][self._has_rows[group]])

    @np.errstate(all="ignore")
    def _draw_group_resamples(self, group: int, seed: int) -> Array:
        assert self._resampling is not None
        if self._resampling.invalid_reason or self._has_rows[group].sum() < MIN_UNIT_COUNT:
            return np.full((RESAMPLE_COUNT, self._compiled.columns.size), math.nan)
        weights = draw_bootstrap_weights(self.unit_count.total, seed)
        return self._score_group_resamples(group, weights)

    def _estimate_group_uncertainty(self, group: int, resamples: Array) -> Uncertainty:
        values, unit_count = self.group_values[0][group].numpy(), self._count_group_units(group)
        compute_influence = partial(self._compute_group_influence, group)
        return Uncertainty(values, resamples, unit_count, compute_influence)

    @np.errstate(all="ignore")
    def _compute_group_influence(self, group: int) -> Array:
        """Return the scores of `group` minus their jackknife replicates."""
        weights = create_jackknife_weights(self.unit_count.total)
        is_in_group = self._has_rows[group][self._has_rows.any(0)]
        weights = weights._replace(counts=weights.counts[is_in_group])
        values = self.group_values[0][group].numpy()
        return np.asarray(values - self._score_group_resamples(group, weights))
