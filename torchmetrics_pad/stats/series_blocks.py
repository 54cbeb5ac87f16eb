"""Splits a series into the contiguous blocks that a bootstrap resamples.

The blocks depend on the targets alone, so that runs on the same series can be paired. The errors
only decide whether those blocks are long enough to be treated as independent.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from torchmetrics_pad.stats.types import Array

# Few long blocks widen an interval a little, whereas short ones miss slow variation.
_BLOCK_COUNTS = (16, 8, 5)
# Dependence is measured as the correlation between the sums of adjacent segments of the blocks.
_SEGMENTS_PER_BLOCK = 8
# For an AR(1) series, 0.7 means a block of about 4.5 time constants, where intervals still cover
# 92%. The limit for the targets is lower, since they are only a proxy for the errors.
_MAX_TARGET_CORRELATION, _MAX_ERROR_CORRELATION = 0.3, 0.7
# With fewer activations, a sample too often contains no instance of a 1-in-5 failure of the model.
_MIN_EVENT_COUNT = 15


class Blocks(NamedTuple):
    """The blocks of a series.

    Attributes:
        indices: The block index of each position.
        description: The name of the blocks in reports.
        invalid_reason: Why the blocks give no valid interval, or an empty string if they do.
    """

    indices: Array
    description: str
    invalid_reason: str


def select_blocks(target: Array, error: Array, groups: Array | None = None) -> Blocks:
    """Split the labeled positions, or those of each group, into blocks of equal length.

    Args:
        target: The targets, shaped (positions, outputs), with NaN where there is no label.
        error: The prediction errors, shaped like `target`.
        groups: The group of each position.
    """
    is_labeled = ~np.isnan(target).all(1)
    groups = np.zeros(len(target), int) if groups is None else groups
    series = _GroupedSeries(groups, is_labeled)
    for block_count in _BLOCK_COUNTS:
        segment_count = block_count * _SEGMENTS_PER_BLOCK
        is_long_enough = series.median_length >= segment_count
        if (
            is_long_enough
            and series.compute_autocorrelation(target, segment_count) <= _MAX_TARGET_CORRELATION
        ):
            break

    correlation = max(
        series.compute_autocorrelation(values, segment_count) for values in (error, abs(error))
    )
    reason = ""
    if not is_long_enough:
        reason = (
            f"No interval: blocks need {segment_count} labelled positions, but the series has "
            f"{series.median_length}."
        )
    elif (event_count := series.count_events(target)) < _MIN_EVENT_COUNT:
        reason = (
            f"No interval: an output's target is active in effectively {int(event_count)} "
            f"separate periods, and blocks need {_MIN_EVENT_COUNT}. Score a longer series, or "
            "score the other outputs with a metric of their own."
        )
    elif correlation > _MAX_ERROR_CORRELATION:
        reason = (
            "No interval: the errors vary too slowly for the blocks to be independent "
            f"(autocorrelation {correlation:.2f}, limit {_MAX_ERROR_CORRELATION}). Score a longer "
            "series, or pass independent units as `group`."
        )
    block_length = max(1, round(series.median_length / block_count))
    description = f"contiguous blocks of {block_length:,} positions"
    return Blocks(series.assign_parts(block_count), description, reason)


class _GroupedSeries:
    """A series whose labeled positions are indexed within each group."""

    def __init__(self, groups: Array, is_labeled: Array) -> None:
        self._is_labeled = is_labeled
        _, self._groups, self._lengths = np.unique(
            groups[is_labeled], return_inverse=True, return_counts=True
        )
        starts = np.repeat(self._lengths.cumsum() - self._lengths, self._lengths)
        self._ranks = np.empty_like(self._groups)
        self._ranks[self._groups.argsort(kind="stable")] = np.arange(len(starts)) - starts
        self.median_length = int(np.median(self._lengths))

    def assign_parts(self, part_count: int) -> Array:
        """Split each group into `part_count` equal parts, and return each position's part index."""
        parts = np.zeros(len(self._is_labeled), int)
        parts[self._is_labeled] = self._ranks * part_count // self._lengths[self._groups]
        return parts

    @np.errstate(all="ignore")
    def compute_autocorrelation(self, values: Array, segment_count: int) -> float:
        """Return the largest lag-1 autocorrelation of any output's segment sums."""
        correlations = [0.0]
        for column, sum_segments in self._iterate_outputs(values, segment_count):
            # Subtracting an observed value makes a constant column exactly 0.
            sums, counts = sum_segments(column - column[0]), sum_segments(None)
            means = sums.sum(1, keepdims=True) / counts.sum(1, keepdims=True).clip(1)
            deviations = sums - counts * means
            lagged_products = deviations[:, 1:] * deviations[:, :-1]
            correlations.append(lagged_products.sum() / (deviations**2).sum())
        return float(np.nanmax(correlations))

    @np.errstate(all="ignore")
    def count_events(self, values: Array) -> float:
        """Return the effective number of segments in which the sparsest output is active."""
        event_counts, segment_count = [math.inf], max(_BLOCK_COUNTS) * _SEGMENTS_PER_BLOCK
        for column, sum_segments in self._iterate_outputs(values, segment_count):
            activity = sum_segments(abs(column - np.median(column)))
            event_counts.append(activity.sum() ** 2 / (activity**2).sum())
        return float(np.nanmin(event_counts))

    def _iterate_outputs(
        self, values: Array, segment_count: int
    ) -> Iterator[tuple[Array, Callable[[Array | None], Array]]]:
        """Yield each output's finite values, and a function that sums them by group and segment."""
        segments = self._groups * segment_count + self.assign_parts(segment_count)[self._is_labeled]
        shape = (len(self._lengths), segment_count)
        for column in values.T:
            column = column[self._is_labeled]
            if (is_finite := np.isfinite(column)).any():
                yield column[is_finite], partial(_sum_segments, segments[is_finite], shape)


def _sum_segments(segments: Array, shape: tuple[int, int], values: Array | None) -> Array:
    return np.bincount(segments, values, math.prod(shape)).reshape(shape)
