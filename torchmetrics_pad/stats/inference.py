"""Confidence intervals and p-values, from the variation between resampling units and between runs.

Every array has one column for each value. docs/groups.md gives the method and its coverage.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from torchmetrics_pad.stats.types import Array

MIN_UNIT_COUNT = 5  # With fewer, no estimate of the spread is reliable for skewed units.
_ASSUMED_KURTOSIS = 6  # A few units cannot show how heavy the tails are.
_MAX_JACKKNIFE_UNIT_COUNT = 200
_RESAMPLE_COUNT = 2000
_MIN_RESOLVED_TAIL = 10 / _RESAMPLE_COUNT
_MIN_P_VALUE = 1e-15
_BISECTION_STEPS = 40


def compute_normal_half_width(level: float) -> float:
    """Return half the width of a normal distribution's central interval, in units of σ."""
    return -NormalDist().inv_cdf((1 - level) / 2)


def _compute_t_quantile(degrees_of_freedom: Array | float, tail: Array) -> Array:
    """Return the value that Student's t exceeds with probability `tail`."""
    from scipy import special

    return np.asarray(-special.stdtrit(degrees_of_freedom, tail))


class UnitCount(NamedTuple):
    """The number of units, such as rows or groups, from which resamples are drawn.

    Attributes:
        total: The number of units.
        effective: Kish's effective sample size, which is lower if the units differ in size.
    """

    total: int
    effective: float

    @classmethod
    def from_sizes(cls, sizes: Array) -> "UnitCount":
        """Count units that have the row counts in `sizes`."""
        return cls(len(sizes), float(sizes.sum() ** 2 / max((sizes**2).sum(), 1)))

    @property
    def needs_jackknife(self) -> bool:
        """Whether bootstrap percentiles alone would be too narrow."""
        return self.effective <= _MAX_JACKKNIFE_UNIT_COUNT


class RunVariance(NamedTuple):
    """The variance of a mean over runs, or of a difference between two such means."""

    variance: Array
    degrees_of_freedom: Array | float
    resampled: Array  # This part of `variance` is also measured by resampling the rows.


class _Quantiles:
    """The empirical distribution of each column's values that are not NaN."""

    def __init__(self, samples: Array) -> None:
        self._sorted = np.sort(samples.T)  # NaN sorts last.
        self._last_index = np.maximum((~np.isnan(self._sorted)).sum(1) - 1, 0)

    def compute_tails(self, tail: Array, degrees_of_freedom: Array | float) -> Array:
        """Return the negated lower quantile and the upper quantile for the probability `tail`.

        Beyond the resolution of the resamples, they are extrapolated like those of Student's t.
        """
        resolved = np.maximum(tail, _MIN_RESOLVED_TAIL)
        index, fraction = np.divmod(np.stack([resolved, 1 - resolved]) * self._last_index, 1)
        columns = np.arange(len(self._sorted))
        below, above = (
            self._sorted[columns, np.minimum(index + offset, self._last_index).astype(int)]
            for offset in (0, 1)
        )
        lower, upper = np.where(below == above, below, below + (above - below) * fraction)
        tail_t, resolved_t = _compute_t_quantile(degrees_of_freedom, np.stack([tail, resolved]))
        extrapolation = np.where(tail < resolved, tail_t / resolved_t, 1)
        return np.asarray(np.stack([-lower, upper]) * extrapolation)


@lru_cache(maxsize=16)
def _draw_unit_fractions(unit_count: int) -> Array:
    """Return each unit's fraction of each resample, shaped (resamples, units)."""
    probabilities = np.full(unit_count, 1 / unit_count)
    draws = np.random.default_rng(0).multinomial(unit_count, probabilities, _RESAMPLE_COUNT)
    return draws / unit_count


class _Jackknife:
    """A t interval on the jackknife standard error, widened for heavy tails and for skew.

    Args:
        value: The estimates.
        influence: `value` minus its estimate without each unit, shaped (units, columns).
        effective_count: Kish's effective number of units.
    """

    def __init__(self, value: Array, influence: Array, effective_count: float) -> None:
        count = len(influence)
        self._standard_error = np.sqrt((influence**2).sum(0) * (count - 1) / count)
        # A score depends on fewer units if some have no labels or an event is rare.
        support = (abs(influence) > 1e-9 * self._standard_error + 1e-12 * abs(value)).sum(0)
        # This is Satterthwaite's rule. A kurtosis of 3 would give the t test's degrees of freedom.
        equal_count = np.minimum(support, effective_count)
        self._degrees_of_freedom = (2 * (equal_count - 1) / (_ASSUMED_KURTOSIS - 1)).clip(min=1)

        centered, fractions = influence - influence.mean(0), _draw_unit_fractions(count)
        mean = fractions @ centered
        variance = np.maximum(fractions @ centered**2 - mean**2, 1e-12 * mean**2)
        # The sign is negative because a high resample implies a true value below the estimate.
        self._studentized = _Quantiles(-mean / np.sqrt(variance / (count - 1)))

    def compute_margins(self, tail: Array) -> Array:
        studentized = self._studentized.compute_tails(tail, self._degrees_of_freedom)
        # The critical value for two units is the upper limit, for resamples without spread.
        critical = np.minimum(studentized, _compute_t_quantile(1, tail))
        critical = np.fmax(critical, _compute_t_quantile(self._degrees_of_freedom, tail))
        return np.asarray(critical * self._standard_error)


class Uncertainty:
    """The sampling error of estimates, which gives intervals and p-values that agree exactly.

    Args:
        value: The estimates.
        resamples: Their bootstrap replicates, shaped (resamples, columns).
        unit_count: The number of units that were resampled.
        compute_influence: Returns `value` minus its estimate without each unit.
        run_variance: The variance between runs, if `value` consists of means over runs.
    """

    @np.errstate(all="ignore")
    def __init__(
        self,
        value: Array,
        resamples: Array,
        unit_count: UnitCount,
        compute_influence: Callable[[], Array],
        run_variance: RunVariance | None = None,
    ) -> None:
        self._value, self._run_variance = value, run_variance
        self._is_defined = np.isfinite(value) & (unit_count.total >= MIN_UNIT_COUNT)
        self._deviations = _Quantiles(resamples - value)
        self._jackknife = None
        if unit_count.needs_jackknife and self._is_defined.any():
            self._jackknife = _Jackknife(value, compute_influence(), unit_count.effective)
        if run_variance is not None:
            overlap = np.nan_to_num(run_variance.resampled / compute_variance(resamples))
            self._resampling_fraction = 1 - overlap.clip(0, 1)
        if unit_count.needs_jackknife:  # A few units may be equal by chance, so width 0 is invalid.
            margins = self._compute_margins(np.full(value.shape, _MIN_RESOLVED_TAIL))
            self._is_defined &= margins.max(0) > 1e-12 * abs(value)

    def _compute_margins(self, tail: Array) -> Array:
        """Return the distances from the estimates to both bounds, shaped (2, columns)."""
        margins = self._deviations.compute_tails(tail, math.inf).clip(min=0)
        if self._jackknife is not None:
            margins = np.maximum(margins, self._jackknife.compute_margins(tail))
        if (runs := self._run_variance) is not None:
            # Each variance has a separate critical value (Banerjee, 1961). Pooled degrees of
            # freedom would be too high exactly when few runs happen to agree.
            run_term = _compute_t_quantile(runs.degrees_of_freedom, tail) ** 2 * runs.variance
            margins = np.maximum(
                margins, np.sqrt(self._resampling_fraction * margins**2 + run_term)
            )
        return np.where(self._is_defined, margins, math.nan)

    @np.errstate(all="ignore")
    def compute_interval(self, level: float, limits: Array | None = None) -> tuple[Array, Array]:
        """Return the lower and upper bounds, clamped to `limits`, which is shaped (2, columns)."""
        below, above = self._compute_margins(np.full(self._value.shape, (1 - level) / 2))
        low, high = self._value - below, self._value + above
        if limits is None:
            return low, high
        minimum, maximum = np.minimum(limits[0], self._value), np.maximum(limits[1], self._value)
        return np.maximum(low, minimum), np.minimum(high, maximum)

    @np.errstate(all="ignore")
    def compute_p_value(self) -> Array:
        """Return the two-sided p-value: 1 minus the level at which the interval reaches zero."""
        value = self._value
        low, high = np.full(value.shape, _MIN_P_VALUE), np.ones(value.shape)
        for _ in range(_BISECTION_STEPS):
            middle = np.sqrt(low * high)
            margin = np.where(value > 0, *self._compute_margins(middle / 2))
            excludes_zero = margin < abs(value)
            low, high = np.where(excludes_zero, [low, middle], [middle, high])
        return np.where(np.isnan(margin), math.nan, high)


@np.errstate(all="ignore")
def compute_variance(resamples: Array) -> Array:
    """Return the variance of each column's finite values, or NaN if there are none."""
    is_finite = np.isfinite(resamples)
    count = is_finite.sum(0)
    deviations = resamples - resamples.sum(0, where=is_finite) / count
    return np.asarray((deviations**2).sum(0, where=is_finite) / count)


@np.errstate(all="ignore")
def combine_run_variances(
    first: RunVariance | None, second: RunVariance | None
) -> RunVariance | None:
    """Return the variance of the difference of two models' means. None denotes a single run."""
    if first is None or second is None:
        if (measured := first or second) is None:
            return None
        # The single run is assumed to vary as much as each run of the other model.
        factor = 1 + (measured.degrees_of_freedom + 1)
        return measured._replace(
            variance=measured.variance * factor, resampled=measured.resampled * factor
        )
    variance = first.variance + second.variance
    degrees_of_freedom = np.minimum(first.degrees_of_freedom, second.degrees_of_freedom)
    if first.degrees_of_freedom == second.degrees_of_freedom:
        # With few runs, Welch's rule is reliable only for equal numbers of runs.
        welch_factor = 1 / ((first.variance / variance) ** 2 + (second.variance / variance) ** 2)
        degrees_of_freedom = degrees_of_freedom * np.fmax(welch_factor, 1)
    return RunVariance(variance, degrees_of_freedom, first.resampled + second.resampled)


def apply_holm_correction(p_values: Array) -> Array:
    """Adjust the p-values that are not NaN for multiple comparisons, by Holm's method."""
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    corrected = np.full_like(p_values, math.nan)
    factors = np.arange(len(order), 0, -1)
    corrected[order] = np.maximum.accumulate(p_values[order] * factors).clip(max=1)
    return corrected
