"""Bootstrap confidence intervals, computed in one pass over the data and in fixed memory."""

from typing import Any

import numpy as np
from torch import Tensor

from torchmetrics_pad import _validation
from torchmetrics_pad.backends.devices import CPU
from torchmetrics_pad.core.group_snapshots import split_by_group
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.overrides import reject_overrides
from torchmetrics_pad.core.partition_config import ResamplingConfig
from torchmetrics_pad.core.partitioned import PartitionedMetric, validate_by
from torchmetrics_pad.core.wrapper import WrapperMetric, create_metric_type_error
from torchmetrics_pad.reporting.comparison import ModelRun, validate_same_scoring
from torchmetrics_pad.reporting.pairing import create_pairing_error, have_same_rows
from torchmetrics_pad.reporting.snapshot import Snapshot, Values
from torchmetrics_pad.stats.buckets import BUCKET_COUNT
from torchmetrics_pad.stats.inference import Uncertainty
from torchmetrics_pad.stats.types import Array


class Bootstrap(PartitionedMetric):
    """Add confidence intervals to a metric or suite.

    For a metric, the result has the keys `value`, `low` and `high`. For a suite, it has `r2`,
    `r2_low`, `r2_high` and so on. With fewer than five rows or groups, the bounds are NaN.
    `forward` returns the batch's value without resampling, so its bounds are NaN too.

    Rows are assumed to be independent. If they are not, as in a time series, pass integers or
    labels as `group` to `update`, and whole groups are resampled.

    Args:
        metric: The metric or suite whose scores and options are used. Its state is not copied. With
            a `Grouped`, the interval is that of the mean over its groups.
        level: The confidence level of the intervals.
        seed: The seed of the resampling. Metrics that are to be compared need the same seed.
        num_groups: If not None, `update` requires `group`, which must hold indices below this
            number.
        by: The key of the step output that `MetricsCallback` passes as `group`.

    Raises:
        TypeError: If `metric` contains a `Bootstrap`, is a `Stitched`, is not from this package, or
            overrides `update` or `compute`.
        ValueError: If `level` is not between 0 and 1, or if `num_groups` or `by` conflicts with a
            wrapped `Grouped`.

    Example:
        >>> import torch, torchmetrics_pad as tp
        >>> metric = tp.Bootstrap(tp.MeanAbsoluteError())
        >>> metric.update(torch.linspace(0, 2, 500), torch.zeros(500))
        >>> {key: round(value.item(), 2) for key, value in metric.compute().items()}
        {'value': 1.0, 'low': 0.95, 'high': 1.05}
    """

    resampling_config: ResamplingConfig

    def __init__(
        self,
        metric: BaseMetric,
        *,
        level: float = 0.95,
        seed: int = 0,
        num_groups: int | None = None,
        by: str = "group",
    ) -> None:
        groups = None
        if isinstance(metric, PartitionedMetric) and metric.resampling_config is None:
            groups = metric.group_config
        elif isinstance(metric, WrapperMetric) or not isinstance(metric, BaseMetric):
            raise create_metric_type_error(metric, "metric, suite or `Grouped` without `Bootstrap`")
        if groups is not None and (
            num_groups not in (None, groups.size) or by not in ("group", groups.by)
        ):
            raise ValueError(
                f"`metric` already has {groups.size} groups with by={groups.by!r}, but got "
                f"num_groups={num_groups!r} and by={by!r}. Omit `num_groups` and `by`."
            )
        bucket_count = BUCKET_COUNT if groups is None else 1
        if has_unit_indices := groups is None and num_groups is not None:
            bucket_count = _validation.validate_int("num_groups", num_groups, minimum=2)
        resampling = ResamplingConfig(
            _validation.PROBABILITY.validate_scalar("level", level),
            _validation.validate_int("seed", seed, minimum=0),
            bucket_count,
            validate_by(by, metric),
            has_unit_indices,
        )
        super().__init__(metric, groups, resampling)

    @property
    def level(self) -> float:
        """The confidence level of the intervals."""
        return self.resampling_config.level

    @property
    def seed(self) -> int:
        """The seed of the resampling."""
        return self.resampling_config.seed


@np.errstate(all="ignore")
def compare(
    a: PartitionedMetric, b: PartitionedMetric, *, per_group: bool = False
) -> dict[str, Tensor]:
    """Compute the difference `a − b` of each score, with its paired confidence interval.

    The interval applies to these two trained models only. `Results` compares methods over several
    runs, with p-values and a table. Under DDP, every rank must call this function.

    Args:
        a: The metric of the first model: a `Bootstrap` or a `Grouped(Bootstrap(...))`.
        b: The metric of the second model. It must have the same configuration as `a`, and must have
            been updated with the same rows in the same order.
        per_group: Whether to compare each group of a `Grouped(Bootstrap(...))`, instead of the
            means over groups. Each tensor then has a leading axis of groups.

    Returns:
        The differences and their bounds, under the keys of `a.compute()`.

    Raises:
        TypeError: If `a` or `b` has no `Bootstrap`, or overrides `compute`.
        ValueError: If `a` and `b` differ in their configuration or in their rows, or if
            `per_group` is True and they have no interval for each group.

    Example:
        >>> import torch, torchmetrics_pad as tp
        >>> a, b = tp.Bootstrap(tp.MeanAbsoluteError()), tp.Bootstrap(tp.MeanAbsoluteError())
        >>> a.update(torch.linspace(0, 4, 500), torch.zeros(500))
        >>> b.update(torch.linspace(0, 2, 500), torch.zeros(500))
        >>> {key: round(value.item(), 2) for key, value in tp.compare(a, b).items()}
        {'value': 1.0, 'low': 0.95, 'high': 1.05}
    """
    for name, metric in (("a", a), ("b", b)):
        if not isinstance(metric, PartitionedMetric) or metric.resampling_config is None:
            raise TypeError(
                f"`{name}` must be a `Bootstrap` or a `Grouped(Bootstrap(...))`, but got "
                f"{type(metric).__name__}."
            )
        reject_overrides(metric, "compare", ["compute"])
    per_group = _validation.validate_bool("per_group", per_group)
    state_a, state_b = a.get_synced_state().to(CPU), b.get_synced_state().to(CPU)
    settings_b = _get_pairing_settings(b)
    for name, value in _get_pairing_settings(a).items():
        if value != settings_b[name]:
            raise ValueError(
                f"`a` has {name} {value}, but `b` has {settings_b[name]}. "
                "Construct both with the same arguments."
            )
    snapshot_a, snapshot_b = a.build_snapshot(state_a), b.build_snapshot(state_b)
    runs = [ModelRun(snapshot_a), ModelRun(snapshot_b)]
    for run in runs:
        run.select_scores(snapshot_a.list_keys("everywhere", "per_output"))
    validate_same_scoring(runs)

    resampling_a, resampling_b = snapshot_a.resampling, snapshot_b.resampling
    assert resampling_a is not None
    assert resampling_b is not None
    is_paired = have_same_rows(resampling_a, resampling_b)
    nonfinite_flags = [*snapshot_a.is_nonfinite.values(), *snapshot_b.is_nonfinite.values()]
    # A non-finite prediction makes the scores NaN, so the rows need not be paired.
    if not is_paired and not any(flags.any() for flags in nonfinite_flags):
        raise create_pairing_error(("`a`", "`b`"), resampling_a, resampling_b)
    a.compiled.warn_failed_checks(state_a.accumulator)
    b.compiled.warn_failed_checks(state_b.accumulator)
    if per_group:
        pairs = zip(*(split_by_group(run.first_snapshot).values() for run in runs), strict=True)
        estimates = np.stack([_estimate_difference(x, y, is_paired) for x, y in pairs], 1)
    else:
        estimates = _estimate_difference(snapshot_a, snapshot_b, is_paired)
    difference, low, high = estimates
    return dict(a.build_result(Values(difference, ~np.isnan(difference), low, high)))


def _estimate_difference(a: Snapshot, b: Snapshot, is_paired: bool) -> Array:
    """Return the differences `a − b`, their lower bounds and their upper bounds as three rows."""
    first, second = a.resampling, b.resampling
    if first is None or second is None:
        raise ValueError(
            "per_group=True requires an interval for each group, which `Bootstrap(Grouped(...))` "
            "does not have. Use `Grouped(Bootstrap(...))`."
        )
    estimates = np.full((3, a.columns.size), np.nan)
    estimates[0] = a.values.value - b.values.value
    if is_paired:
        estimates[1:] = Uncertainty(
            estimates[0],
            first.draw_resamples(first.seed) - second.draw_resamples(first.seed),
            first.unit_count,
            lambda: first.compute_influence() - second.compute_influence(),
        ).compute_interval(first.level)
    return estimates


def _get_pairing_settings(metric: PartitionedMetric) -> dict[str, Any]:
    """Return the settings that paired metrics must have in common, by their name in messages."""
    resampling, groups = metric.resampling_config, metric.group_config
    assert resampling is not None
    return {
        "the metric": metric.display_name,
        "the scores": [entry.key for entry in metric.spec.visible_entries],
        "`num_outputs`": metric.num_outputs,
        "`names`": metric.names,
        "`reduction`": metric.spec.options.reduction,
        "`seed`": resampling.seed,
        "`level`": resampling.level,
        "`num_groups`": metric.partition_config.get("num_groups"),
        "the groups": groups and (groups.labels or groups.size),
        "the bucket count": resampling.bucket_count,
    }
