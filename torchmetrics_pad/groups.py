"""Scores for each group of rows, such as a video, a speaker, a house or a day."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor

from torchmetrics_pad import _validation
from torchmetrics_pad.backends.devices import CPU
from torchmetrics_pad.core.arguments import MetricOptions
from torchmetrics_pad.core.docstrings import document_grouped_class
from torchmetrics_pad.core.estimates import is_total
from torchmetrics_pad.core.group_labels import parse_labels
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.partition_config import GroupConfig
from torchmetrics_pad.core.partitioned import PartitionedMetric, validate_by
from torchmetrics_pad.core.wrapper import WrapperMetric, create_metric_type_error
from torchmetrics_pad.ir.placeholders import Sample
from torchmetrics_pad.ir.reductions import total
from torchmetrics_pad.lowering.options import Backend, Options
from torchmetrics_pad.scores.energy import AbsoluteMeanError, EnergyError

# If the buckets of all groups would exceed the first limit, each group gets the second number.
_MAX_TOTAL_BUCKET_COUNT, _REDUCED_BUCKET_COUNT = 2**15, 256


class Grouped(PartitionedMetric):
    """Compute a metric or suite for each group, and the mean over the groups that have rows.

    `update` also takes `group`, which holds a label for each row or for each sequence. Unless the
    labels are integers, it may hold zero-based indices instead. The cost of `update` does not
    depend on the number of groups.

    Args:
        metric: The metric or suite whose scores and options are used. Its state is not copied. With
            a `Bootstrap`, each group gets a confidence interval.
        num_groups: The number of groups, or a list of their labels: strings, integers, dates,
            timestamps, periods or tuples of these.
        by: The key of the step output that `MetricsCallback` passes as `group`.
        min_rows: Groups with fewer labeled rows are excluded from the mean.

    Raises:
        TypeError: If `metric` is a `Grouped` or a `Stitched`, is not from this package, or
            overrides `update` or `compute`.
        ValueError: If a label is repeated, `by` names another input, or the state would exceed
            1 GiB.

    Example:
        >>> import torchmetrics_pad as tp
        >>> metric = tp.Grouped(tp.MeanAbsoluteError(), ["news", "blog"])
        >>> metric.update([1.0, 6.0, 3.0], [0.0, 0.0, 0.0], group=["news", "blog", "news"])
        >>> metric.compute().item()
        4.0
    """

    group_config: GroupConfig

    def __init__(
        self,
        metric: BaseMetric,
        num_groups: int | Collection[Any],
        *,
        by: str = "group",
        min_rows: int = 1,
    ) -> None:
        self._init_groups(metric, num_groups, by, _validate_min_rows(min_rows))

    def _init_groups(self, metric: Any, num_groups: Any, by: str, min_rows: int | None) -> None:
        is_bootstrap = isinstance(metric, PartitionedMetric) and metric.group_config is None
        resampling = metric.resampling_config if is_bootstrap else None
        if not is_bootstrap and (
            isinstance(metric, WrapperMetric) or not isinstance(metric, BaseMetric)
        ):
            raise create_metric_type_error(metric, "metric, suite or ungrouped `Bootstrap`")
        if not hasattr(num_groups, "__len__") or getattr(num_groups, "ndim", 1) == 0:
            size, labels = _validation.validate_int("num_groups", num_groups, minimum=1), None
        else:
            labels = parse_labels("num_groups", num_groups)
            size = len(labels)
        groups = GroupConfig(size, labels, validate_by(by, metric), min_rows)
        if resampling is not None:
            if resampling.by == groups.by and (resampling.has_unit_indices or by != "group"):
                raise ValueError(
                    f"Both `Grouped` and its `Bootstrap` have by={by!r}. "
                    "Pass a different `by` to one of them."
                )
            is_large = size * resampling.bucket_count > _MAX_TOTAL_BUCKET_COUNT
            if is_large and not resampling.has_unit_indices:
                resampling = resampling._replace(bucket_count=_REDUCED_BUCKET_COUNT)
        super().__init__(metric, groups, resampling)

    def per_group(self) -> Any:
        """Compute the result for each group. Under DDP, every rank must call this method.

        Returns:
            A result like that of `compute`, in which each tensor has a leading axis of groups. The
            values of a group without rows are NaN.

        Example:
            >>> import torchmetrics_pad as tp
            >>> metric = tp.Grouped(tp.MeanAbsoluteError(), 3)
            >>> metric.update([1.0, 6.0, 3.0], [0.0, 0.0, 0.0], group=[0, 1, 0])
            >>> metric.per_group().tolist()
            [2.0, 6.0, nan]
        """
        state = self.get_synced_state().to(CPU)
        self.compiled.warn_failed_checks(state.accumulator)
        _, per_group = self._create_estimates(state).compute_intervals()
        assert per_group is not None
        return self.build_result(per_group)

    def between(self) -> Any:
        """Score the groups' mean predictions against their mean targets.

        Each group with at least `min_rows` rows counts as one row, so totals such as counts and
        energies are omitted. Under DDP, every rank must call this method.

        Returns:
            A result like that of the wrapped metric or suite, without confidence intervals.

        Raises:
            ValueError: If all scores are totals, if a score needs inputs other than `preds` and
                `target`, or if the state was saved in format 1.

        Example:
            >>> import torchmetrics_pad as tp
            >>> metric = tp.Grouped(tp.MeanAbsoluteError(), 2)
            >>> metric.update([1.0, 3.0, 5.0], [3.0, 1.0, 4.0], group=[0, 0, 1])
            >>> metric.between().item()
            0.5
        """
        estimates = self._create_estimates(self.get_synced_state().to(CPU))
        compiled, options, min_rows = self.compiled, self.spec.options, self.group_config.min_rows
        entries = tuple(
            entry._replace(visibility="nowhere") if is_total(entry.score.graph) else entry
            for entry in self.spec.entries
        )
        if all(entry.visibility == "nowhere" for entry in entries):
            raise ValueError(
                "`between` counts each group as one row, so it cannot give a total such as a count "
                "or an energy. Use `per_group()` for each group's total."
            )
        if not (totals := compiled.programs.group_totals):
            raise ValueError(
                "`between` uses only the groups' mean predictions and mean targets, but these "
                "scores need more inputs. Select scores that do not, for example with `scores=`."
            )
        states = estimates.group_states
        preds_sum, target_sum, weight = (
            torch.from_numpy(compiled.evaluate(graph, states)) for graph in totals
        )
        has_finite_errors = compiled.evaluate(total(Sample.error), states) * 0 == 0
        if (preds_sum + target_sum).isnan().numpy()[has_finite_errors].any():
            raise ValueError(
                "`between` needs the groups' means, which a state saved in format 1 does not "
                "contain. Call `reset()` and pass the rows to `update` again."
            )
        if compiled.warn_failed_checks(states):
            preds_sum = preds_sum * torch.nan
        accumulators = compiled.layout.get_accumulator_group(totals[0])
        row_counts = compiled.get_counter("used", states, accumulators)
        is_eligible = row_counts >= (row_counts.amax(0) / 2 if min_rows is None else min_rows)

        # The means have the default axes, and `update` has already clamped the predictions.
        backend: Backend = "torch" if options.backend == "torch" else "auto"
        mean_options = replace(
            options, dim=-1, ignore_value=None, clamp=None, zero_below=None, backend=backend
        )
        spec = replace(self.spec, entries=entries, options=mean_options, partition_type=None)
        metric = BaseMetric(spec, compiled.output_count, sync_on_compute=False)
        metric.prefix, metric.postfix = self.prefix, self.postfix
        means = (_to_input_units(sums / weight, options) for sums in (preds_sum, target_sum))
        metric.update(*means, mask=(weight > 0) & is_eligible)
        return metric.to(self.device).compute()


def _validate_min_rows(min_rows: int) -> int:
    return _validation.validate_int("min_rows", min_rows, minimum=0)


def _to_input_units(mean: Tensor, options: Options) -> Tensor:
    """Invert `scale` and `offset`.

    A mean of equal float32 values is restored exactly, so it keeps that dtype's rounding margin.
    """
    scale, offset = mean.new_tensor(options.scale or 1), mean.new_tensor(options.offset or 0)
    unscaled = (mean - offset) / scale
    rounded = unscaled.float().double()
    is_close = (unscaled - rounded).abs() <= 1e-13 * (unscaled.abs() + (offset / scale).abs())
    return torch.where(is_close, rounded, unscaled)


_PERIOD_PARAMETER_DESCRIPTIONS = {
    "num_periods": (
        "The number of periods, or a list of their labels. `update` takes each row's period as "
        "`group`."
    ),
    "by": "The key of the step output that `MetricsCallback` passes as `group`.",
    "min_rows": (
        "Periods with fewer labeled rows are excluded from the mean. The default is half the row "
        "count of the longest period."
    ),
}


@document_grouped_class(
    AbsoluteMeanError, _PERIOD_PARAMETER_DESCRIPTIONS, example_output="0.15", num_periods=2
)
class SignalAggregateErrorPerPeriod(Grouped):
    """The signal aggregate error (SAE) in watts: the mean over periods of `|Σe| / rows`."""

    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        num_periods: int | Collection[Any],
        by: str = "group",
        min_rows: int | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        metric = AbsoluteMeanError(num_outputs, **options)
        min_rows = None if min_rows is None else _validate_min_rows(min_rows)
        self._init_groups(metric, num_periods, by, min_rows)


@document_grouped_class(
    EnergyError, _PERIOD_PARAMETER_DESCRIPTIONS, example_output="0.0005", num_periods=2
)
class EnergyErrorPerPeriod(Grouped):
    """The mean over periods of `|Σe|` in watt-hours. For days, it is the daily energy error."""

    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        num_periods: int | Collection[Any],
        sample_period: float,
        by: str = "group",
        min_rows: int | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        metric = EnergyError(num_outputs, sample_period=sample_period, **options)
        min_rows = None if min_rows is None else _validate_min_rows(min_rows)
        self._init_groups(metric, num_periods, by, min_rows)
