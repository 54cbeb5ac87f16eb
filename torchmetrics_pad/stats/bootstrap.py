"""Resamples the states of buckets. States are sums, so all resamples take one matrix product."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmetrics_pad.backends.torch.backend import recenter_states
from torchmetrics_pad.lowering.state_layout import (
    MAXIMUM,
    PRODUCT,
    SHIFT,
    SHIFTED_SUM,
    TIE_COUNT,
    TOTAL,
    AccumulatorGroup,
    StateLayout,
)
from torchmetrics_pad.stats.buckets import BUCKET_COUNT
from torchmetrics_pad.stats.types import Array

RESAMPLE_COUNT = 2000
_MAX_CHUNK_ELEMENTS = 2**20


class ResampleWeights(NamedTuple):
    """The number of times that each resample contains each unit.

    Attributes:
        counts: The multiplicities, shaped (resamples, columns).
        unit_columns: The column of each unit. Past `BUCKET_COUNT` units, a column has several.
    """

    counts: Array
    unit_columns: Array

    def compute_sums(
        self, values: Array, unit_indices: Array | slice = slice(None), chunk: slice = slice(None)
    ) -> Array:
        """Return the weighted sum of `values` for each resample in `chunk`.

        `values` has one row for each unit in `unit_indices`.
        """
        columns, counts = self.unit_columns[unit_indices], self.counts[chunk]
        if len(self.unit_columns) > (column_count := counts.shape[1]):
            values, unit_values = np.zeros((column_count, values.shape[1])), values
            np.add.at(values, columns, unit_values)
        elif len(columns) < column_count:
            counts = counts[:, columns]
        # The product runs in torch, since NumPy's thread pool would contend with torch's.
        return (torch.from_numpy(np.ascontiguousarray(counts)) @ torch.from_numpy(values)).numpy()

    def compute_maxima(self, values: Array, unit_indices: Array, chunk: slice) -> Array:
        """Return the maximum of `values` over the units of each resample in `chunk`, or 0."""
        is_drawn = self.counts[chunk][:, self.unit_columns[unit_indices]] > 0
        maxima = [
            np.where(is_drawn, column, -math.inf).max(1, initial=-math.inf) for column in values.T
        ]
        return np.nan_to_num(np.column_stack(maxima), posinf=math.inf, neginf=0)


@lru_cache(maxsize=4)
def draw_bootstrap_weights(unit_count: int, seed: int) -> ResampleWeights:
    """Draw `RESAMPLE_COUNT` resamples with replacement."""
    rng, column_count = np.random.default_rng(seed), min(unit_count, BUCKET_COUNT)
    if unit_count == column_count:
        unit_columns = np.arange(column_count)
    else:
        unit_columns = rng.integers(column_count, size=unit_count)
    draws = rng.integers(column_count, size=(RESAMPLE_COUNT, column_count))
    draws += np.arange(RESAMPLE_COUNT)[:, None] * column_count
    counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
    return ResampleWeights(counts.astype(float), unit_columns)


@lru_cache(maxsize=4)
def create_jackknife_weights(unit_count: int) -> ResampleWeights:
    """Return the leave-one-out resamples: resample `i` contains every unit except unit `i`."""
    return ResampleWeights(1 - np.eye(unit_count), np.arange(unit_count))


def resample_states(
    layout: StateLayout,
    output_count: int,
    states: Tensor,
    merged_state: Tensor,
    sizes: Array,
    weights: ResampleWeights,
    unit_indices: Array,
) -> Iterator[tuple[slice, Tensor]]:
    """Yield chunks of resamples with their merged states, each scaled to the size of the sample.

    Args:
        layout: The layout of a state.
        output_count: The number of outputs.
        states: The states of the units, shaped (units, state size).
        merged_state: The result of merging `states`.
        sizes: The number of rows or groups in each of `states`.
        weights: The resamples.
        unit_indices: The index in `weights` of each of `states`.
    """
    # Moments about a common shift can be added like any other sums.
    recentered = recenter_states(merged_state, states, layout, output_count).numpy()
    unit_values = np.column_stack([recentered, sizes])
    chunk_size = max(1, _MAX_CHUNK_ELEMENTS // states.shape[-1])
    for start in range(0, len(weights.counts), chunk_size):
        chunk = slice(start, start + chunk_size)
        sums = weights.compute_sums(unit_values, unit_indices, chunk)
        resamples = sums[:, :-1] * (sizes.sum() / np.where(sums[:, -1:], sums[:, -1:], math.inf))
        for accumulators in layout.accumulator_groups:
            _correct_moments(layout, output_count, accumulators, resamples, recentered[0])
            for statistic in accumulators.maxima:
                values, tie_counts = (
                    layout.get_slice(accumulators.fields[part, statistic], output_count)
                    for part in (MAXIMUM, TIE_COUNT)
                )
                candidates = np.where(
                    recentered[:, tie_counts] != 0, recentered[:, values], -math.inf
                )
                resamples[:, values] = weights.compute_maxima(candidates, unit_indices, chunk)
        yield chunk, torch.from_numpy(resamples)


def _correct_moments(
    layout: StateLayout,
    output_count: int,
    accumulators: AccumulatorGroup,
    resamples: Array,
    unit_state: Array,
) -> None:
    """Restore the common shifts in `resamples` from `unit_state`, since they must not be summed.

    A resample whose values are all equal is also recentered on that value. Otherwise its rounding
    error would appear as variance.
    """

    def get_slice(*key: object) -> slice:
        return layout.get_slice(accumulators.fields[key], output_count)

    weight = resamples[:, get_slice(TOTAL, accumulators.totals[0])]
    for variable in accumulators.variables:
        shift = resamples[:, get_slice(SHIFT, variable)]
        shifted_sum = resamples[:, get_slice(SHIFTED_SUM, variable)]
        shift[...] = unit_state[get_slice(SHIFT, variable)]
        if accumulators.has_products:
            square_sum = resamples[:, get_slice(PRODUCT, variable, variable)]
            is_constant = shifted_sum * shifted_sum >= square_sum * weight * (1 - 1e-12)
            shift += np.where(is_constant & (weight > 0), shifted_sum / weight, 0)
            shifted_sum[is_constant] = 0
            for other in accumulators.variables:
                resamples[:, get_slice(PRODUCT, variable, other)][is_constant] = 0
                resamples[:, get_slice(PRODUCT, other, variable)][is_constant] = 0
