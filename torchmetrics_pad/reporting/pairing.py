"""Checks that two runs were updated with the same rows, by the target sums of their buckets."""

import numpy as np

from torchmetrics_pad.reporting.snapshot import ResamplingInfo
from torchmetrics_pad.stats.types import Array

_FLOAT32_TOLERANCE = 2.0**-22  # One run may have had its targets in float32 and another in float64.


@np.errstate(all="ignore")
def have_same_rows(first: ResamplingInfo, second: ResamplingInfo) -> bool:
    """Return whether each bucket has the same row count and target sum in both runs.

    The targets' mean and their deviations from it are checked separately, since a tolerance
    relative to the sums would accept any targets that vary little around a large offset.
    """
    if not np.array_equal(first.row_counts, second.row_counts):
        return False
    is_finite = np.isfinite(first.target_sums) & np.isfinite(second.target_sums)
    if not np.array_equal(
        first.target_sums[~is_finite], second.target_sums[~is_finite], equal_nan=True
    ):
        return False
    counts, sums, other_sums = (
        np.where(is_finite, values, 0)
        for values in (first.row_counts, first.target_sums, second.target_sums)
    )
    mean, deviations = _center_sums(sums, counts)
    mean_error, errors = _center_sums(sums - other_sums, counts)
    spread, magnitude = abs(deviations).max(0), abs(sums / counts.clip(min=1)).max(0)
    # Rounding errors grow with the square root of the row count. Their tolerance is capped, since
    # an error that is comparable to the spread indicates different targets.
    rounding = np.minimum(_FLOAT32_TOLERANCE * magnitude * np.sqrt(counts.max(0)), 0.1 * spread)
    tolerance = rounding + 1e-5 * spread + 1e-12 * abs(sums).max(0)
    mean_tolerance = _FLOAT32_TOLERANCE * abs(mean) + tolerance / counts.max(0).clip(min=1)
    return bool((abs(errors) <= tolerance).all() and (abs(mean_error) <= mean_tolerance).all())


def _center_sums(sums: Array, counts: Array) -> tuple[Array, Array]:
    """Return the mean over all rows, and each bucket's sum of deviations from it."""
    mean = sums.sum(0) / counts.sum(0).clip(min=1)
    return mean, sums - counts * mean


def create_pairing_error(
    names: tuple[str, str], first: ResamplingInfo, second: ResamplingInfo, alternative: str = ""
) -> ValueError:
    """Return the error for two runs on different rows, with the row count of each."""
    counts, other_counts = first.row_counts.sum(0), second.row_counts.sum(0)
    output = int(abs(counts - other_counts).argmax())
    detail = f"they have {counts[output]:,.0f} and {other_counts[output]:,.0f} labeled rows"
    if counts[output] == other_counts[output]:
        detail += ", which differ in their targets, groups or order"
    elif np.ptp(counts) or np.ptp(other_counts):
        detail += f" for the output at index {output}"
    return ValueError(
        f"{names[0]} and {names[1]} have not seen the same rows, so they cannot be paired: "
        f"{detail}. Update both with the same targets and groups in the same order, and pass both "
        f"a `mask` of the rows that they have in common.{alternative}"
    )


def have_same_totals(first: ResamplingInfo, second: ResamplingInfo) -> bool:
    """Return whether the row counts and target sums are equal when summed over all buckets."""
    scale = np.nan_to_num(abs(first.target_sums), posinf=0).sum()
    return np.array_equal(first.row_counts.sum(0), second.row_counts.sum(0)) and bool(
        (abs(first.target_sums.sum(0) - second.target_sums.sum(0)) <= 1e-7 * scale).all()
    )
