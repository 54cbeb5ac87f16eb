"""Scores for a series that was predicted in overlapping windows."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from torchmetrics_pad import _validation
from torchmetrics_pad.backends import devices
from torchmetrics_pad.backends.devices import CPU
from torchmetrics_pad.core import stitching, window_averages
from torchmetrics_pad.core.compiled_metric import ResultIndex
from torchmetrics_pad.core.events import get_mark_inputs
from torchmetrics_pad.core.inputs import Data, convert_inputs, convert_to_tensor
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.partitioned import PartitionedMetric
from torchmetrics_pad.core.spec import MetricSpec
from torchmetrics_pad.core.state import State
from torchmetrics_pad.core.wrapper import WrapperMetric, create_metric_type_error
from torchmetrics_pad.ir.placeholders import Sample, find_level_index
from torchmetrics_pad.lowering.batch_spec import Inputs
from torchmetrics_pad.reporting.plotting.series import collect_series, draw_series
from torchmetrics_pad.reporting.snapshot import ScoreMetadata, Snapshot
from torchmetrics_pad.scores import events  # noqa: F401  (The import registers the scores.)
from torchmetrics_pad.stats.types import Array


class Stitched(WrapperMetric):
    """Average overlapping windows at each position of a series, and score each position once.

    `update` also takes `position`, which holds each row's index in the whole series. `weight` is a
    row's weight in the average at its position. Additional inputs, such as `std`, are averaged too.
    Windows must agree on the target and the `group` of a position. The state takes at least 104
    bytes for each position and output.

    A suite inside it can also compute `event_precision`, `event_recall` and `event_f1`.

    Args:
        metric: The metric, suite, `Grouped` or `Bootstrap` that receives the averages, also through
            an overridden `update` or `compute`. Without `group`, a `Bootstrap` resamples contiguous
            blocks of positions.
        length: The number of positions in the series.

    Raises:
        TypeError: If `metric` is a `Stitched`, is not from this package, or overrides `update` with
            additional required parameters.
        ValueError: If `length` is less than 1, or the state would exceed 8 GiB.

    Example:
        The errors of the two windows cancel at position 1.

        >>> import torchmetrics_pad as tp
        >>> metric = tp.Stitched(tp.MeanAbsoluteError(dim=None), length=3)
        >>> preds, target = [[3.0, 3.0], [-3.0, -3.0]], [[0.0, 0.0], [0.0, 0.0]]
        >>> metric.update(preds, target, position=[[0, 1], [1, 2]])
        >>> metric.compute().item()
        2.0
    """

    # Both copies of the wrapped metric are empty, and are stored in `__dict__` rather than as
    # submodules. The first stays on the CPU, and `forward` uses the second on the state's device.
    wrapped_metric: BaseMetric
    _batch_metric: BaseMetric | None = None
    _internal_attributes = ("wrapped_metric", "_batch_metric")
    _max_state_bytes = 8 * 2**30

    def __init__(self, metric: BaseMetric, length: int) -> None:
        if not isinstance(metric, BaseMetric) or isinstance(metric, Stitched):
            raise create_metric_type_error(metric, "metric, suite, `Grouped` or `Bootstrap`")
        _validate_update_signature(metric)
        length = _validation.validate_int("length", length, minimum=1)
        spec = window_averages.create_spec(metric)
        partition_config = window_averages.describe_partitions(metric, length)
        super().__init__("Stitched", metric, spec, length, partition_config)
        wrapped_metric = metric.clone()
        wrapped_metric.reset()
        wrapped_metric.disable_sync()
        # `to` cannot leave the meta device, but it moves the states that a subclass has added.
        wrapped_metric.state_store.move_to(CPU)
        self.__dict__["wrapped_metric"] = wrapped_metric.to(CPU)

    def extra_repr(self) -> str:
        """Describe the configuration for `repr`.

        Returns:
            `length`, and the options of the wrapped metric.
        """
        return f"length={self.partition_config['length']}, {self.wrapped_metric.extra_repr()}"

    def stitched(self) -> Any:
        """Update a copy of the wrapped metric with the average at each position.

        Under DDP, every rank must call this method.

        Returns:
            The copy, on the CPU. It has the methods of its class, such as `Grouped.per_group`.

        Raises:
            ValueError: If windows disagree on the `group` of a position.

        Example:
            >>> import torchmetrics_pad as tp
            >>> metric = tp.Stitched(tp.Grouped(tp.MeanAbsoluteError(), 2), length=2)
            >>> metric.update([1.0, 3.0, 5.0], [0.0] * 3, position=[0, 0, 1], group=[0, 0, 1])
            >>> metric.stitched().per_group().tolist()
            [2.0, 5.0]
        """
        series = self._stitch_series(self.get_synced_state())
        stitching.warn_input_errors(series.input_errors)
        return series.metric

    # Inputs

    def get_required_inputs(self) -> tuple[str, ...]:
        """Return the names of the inputs that `update` requires.

        Returns:
            Those of the wrapped metric, and `position`.
        """
        return (*self.wrapped_metric.get_required_inputs(), "position")

    def get_accepted_inputs(self) -> tuple[str, ...]:
        """Return the names of the inputs that `update` accepts.

        Returns:
            Those of the wrapped metric, and `position`.
        """
        metric, marks = self.wrapped_metric, get_mark_inputs(self.wrapped_metric.spec)
        return (*(name for name in metric.get_accepted_inputs() if name not in marks), "position")

    def get_positional_inputs(self) -> tuple[str, ...]:
        """Return the names of the inputs that may follow `preds` and `target` by position.

        Returns:
            The additional inputs that the scores require, and `position`.
        """
        return (*self.wrapped_metric.spec.extra_input_names, "position")

    def _accumulate(self, arguments: dict[str, Any], return_batch: bool) -> Any:
        """Add a batch. For `forward`, return its inputs, since its state has `length` partitions.

        With `syncs_on_step`, return its state instead, because the ranks need a common layout.
        """
        metric = self.wrapped_metric
        if isinstance(metric, PartitionedMetric):
            arguments = metric.map_labels(arguments)
        self._validate_input_names(arguments)
        for name in window_averages.get_group_inputs(metric):
            if name in arguments:
                arguments[window_averages.get_extra_inputs(metric)[name].name] = arguments.pop(name)
        inputs = convert_inputs(arguments, self.device, self.names, self.compiled.layout.levels)
        _validate_position_shape(inputs, self.spec.options.dim)
        position = inputs["position"]
        for name, key in window_averages.EPSILON_INPUTS.items():
            epsilon = window_averages.get_epsilon(inputs[name].dtype)
            inputs[key] = position.new_full(position.shape, epsilon, dtype=torch.float32)
        if not return_batch or self.syncs_on_step:
            return super()._accumulate(inputs, return_batch)
        super()._accumulate(inputs, False)
        return self.state_store.retain_inputs(inputs) if position.numel() else None

    def _compute_forward_value(self, batches: list[Any]) -> Any:
        if self.syncs_on_step:
            return super()._compute_forward_value(batches)
        if not batches:
            empty_state = devices.create_zeros((1, self.compiled.state_size), CPU)
            return self._compute_result(State(empty_state))
        metric, device = self._batch_metric, self.device
        if metric is None or metric.device != device:
            with devices.allow_synchronization(device):
                metric = self.__dict__["_batch_metric"] = self.wrapped_metric.clone().to(device)
        metric.__dict__.update(prefix=self.prefix, postfix=self.postfix, dist_sync_on_step=False)
        length = self.partition_config["length"]
        return stitching.score_batches(metric, self.compiled, batches, length)

    # Results

    @property
    def returns_tensor(self) -> bool:
        """Whether the result is a tensor rather than a dict."""
        return self.wrapped_metric.returns_tensor

    @property
    def result_spec(self) -> MetricSpec:
        """The spec of the scores in the result, which is that of the wrapped metric."""
        return self.wrapped_metric.spec

    def get_result_index(self, output_count: int | None = None) -> ResultIndex:
        """Locate each key of the result in the wrapped metric's vector of values.

        Args:
            output_count: The number of outputs. By default, that of this metric.

        Returns:
            The index or slice of each key.
        """
        return self.wrapped_metric.get_result_index(output_count or self.state_store.output_count)

    def get_score_metadata(self) -> dict[str, ScoreMetadata]:
        """Describe the score behind each key of the result.

        Returns:
            The metadata of the wrapped metric's scores, under this metric's keys.
        """
        metadata = self.wrapped_metric.get_score_metadata().values()
        return dict(zip(self.keys(), metadata, strict=True))

    def _compute_result(self, state: State) -> Any:
        series = self._stitch_series(state)
        stitching.warn_input_errors(series.input_errors)
        return stitching.map_results(lambda value: value.to(self.device), series.metric.compute())

    _compute_batch_result = _compute_result

    def build_snapshot(self, state: State) -> Snapshot:
        """Compute the data of reports and figures, with the averaged series.

        Args:
            state: A state of this metric on the CPU.

        Returns:
            The snapshot of the wrapped metric after an update with the averages in `state`.
        """
        metric, inputs, positions, input_errors = self._stitch_series(state)
        snapshot = replace(metric.snapshot(), title=self.display_name, padding_count=0)
        if input_errors:
            snapshot = replace(snapshot, input_errors=dict.fromkeys(snapshot.scores, input_errors))
        levels = metric.compiled.layout.levels
        if not len(positions) or (levels and find_level_index(levels, 0.5) is None):
            return snapshot
        values = stitching.evaluate_series(metric, inputs, [Sample.preds, Sample.target])
        preds, target = (value.T.numpy() for value in values)
        return replace(snapshot, points=(preds + 0 * target, target, positions.numpy()))

    def _stitch_series(self, state: State) -> stitching.StitchedSeries:
        metric = self.wrapped_metric.clone(self.prefix, self.postfix)
        series = stitching.stitch_series(metric, self.compiled, state.accumulator.to(CPU))
        output_count = self.state_store.output_count
        if output_count is not None and metric.state_store.output_count is None:
            metric.state_store.set_output_count(output_count)  # No position has a label.
        return series

    # Pickling

    def _get_config(self) -> dict[str, Any]:
        return super()._get_config() | {"metric": self.wrapped_metric}

    def _set_config(self, config: Mapping[str, Any]) -> None:
        metric = self.__dict__["wrapped_metric"] = config["metric"]
        if config["spec"] is None:  # The spec in a format 2 pickle has an obsolete layout.
            (length,) = config["partition_shape"]
            config = {
                **config,
                "spec": window_averages.create_spec(metric),
                "partition_config": window_averages.describe_partitions(metric, length),
            }
        super()._set_config(config)


def plot_series(
    models: Mapping[str, Stitched],
    *,
    start: int | None = None,
    stop: int | None = None,
    mains: Data | None = None,
    start_time: datetime | str | None = None,
    sample_period: float | None = None,
) -> Figure:
    """Plot the true series and the predictions of each model, with one row for each output.

    By default, a row shows the best, the median and the worst activation of an appliance. The worst
    is a missed one, if there is any. An output without a threshold or an activation is shown whole.
    Under DDP, every rank must call this function.

    Args:
        models: A `Stitched` metric for each model name. All must have the same targets.
        start: The first position to show. With `start` or `stop`, a row has one panel.
        stop: The position after the last one to show.
        mains: The aggregate power in watts, with one value for each position of the series.
        start_time: The time of position 0, as a `datetime` or in ISO 8601. With it, the x axis
            shows the time of day.
        sample_period: The seconds between positions. By default, that of the energy scores.

    Returns:
        A Matplotlib figure. It is not registered with pyplot.

    Raises:
        TypeError: If `models` does not map names to `Stitched` metrics, or `start_time` is not a
            time.
        ValueError: If the models differ in their outputs or targets, if there is no position to
            show, if `mains` has another length than the series, or if `start_time` is given and the
            sample period is unknown.

    Example:
        >>> import torchmetrics_pad as tp
        >>> metric = tp.Stitched(tp.NILMMetrics(["kettle"], sample_period=60), length=4)
        >>> metric.update([0.0, 900, 0, 0], [0.0, 2800, 2900, 0], position=[0, 1, 2, 3])
        >>> figure = tp.plot_series({"ours": metric}, start_time="2013-09-22 07:30")
        >>> figure.axes[0].get_title("right")
        'missed, 22 Sep 2013'
    """
    if not isinstance(models, Mapping):
        raise TypeError(
            f"`models` must map names to `Stitched` metrics, but got {type(models).__name__}."
        )
    metrics = dict(zip(_validation.validate_names("models", models), models.values(), strict=True))
    for name, metric in metrics.items():
        if not isinstance(metric, Stitched):
            raise TypeError(
                f"`models[{name!r}]` must be a `Stitched` metric, but got {type(metric).__name__}."
            )
    series = collect_series({name: metric.snapshot() for name, metric in metrics.items()})
    if sample_period is not None:
        sample_period = _validation.POSITIVE.validate_scalar("sample_period", sample_period)
        series = replace(series, sample_period=sample_period)
    if start_time is not None:
        if series.sample_period is None:
            raise ValueError(
                "`start_time` is given, but no score of the metric has a `sample_period`. "
                "Pass the seconds between positions as `sample_period`."
            )
        series = replace(series, start_time=_parse_start_time(start_time))
    if mains is not None:
        length = next(iter(metrics.values())).partition_config["length"]
        series = replace(series, mains=_convert_mains(mains, length)[series.positions])
    return draw_series(series, _select_rows(series.positions, start, stop))


def _parse_start_time(start_time: object) -> datetime:
    if isinstance(start_time, datetime):
        return start_time
    if isinstance(start_time, str | date | np.datetime64):
        with suppress(ValueError):
            return datetime.fromisoformat(str(start_time))
    raise TypeError(
        "`start_time` must be a `datetime` or ISO 8601 text, such as '2013-09-22 07:30', but got "
        f"{start_time!r}."
    )


def _convert_mains(mains: Data, length: int) -> Array:
    values = convert_to_tensor("mains", mains)
    if values.shape not in ((length,), (length, 1)):
        raise ValueError(
            f"`mains` has shape {tuple(values.shape)}, but the series has {length:,} positions. "
            "Pass one value for each position, with NaN in gaps."
        )
    return values.detach().to(CPU).double().flatten().numpy()


def _select_rows(positions: Array, start: int | None, stop: int | None) -> slice | None:
    """Return the rows of the consecutive `positions` from `start` to `stop`, if either is given."""
    if start is None and stop is None:
        return None
    first, end = int(positions[0]), int(positions[-1]) + 1
    low = first if start is None else _validation.validate_int("start", start, minimum=0)
    high = end if stop is None else _validation.validate_int("stop", stop, minimum=0)
    if max(low, first) >= min(high, end):
        raise ValueError(
            f"start={start} and stop={stop} select nothing. The labeled positions are from "
            f"{first} to {end - 1}."
        )
    return slice(max(low - first, 0), high - first)


def _validate_update_signature(metric: BaseMetric) -> None:
    """Raise `TypeError` if an overridden `update` cannot be called with the averages alone."""
    arguments = dict.fromkeys([*metric.get_required_inputs(), *get_mark_inputs(metric.spec)])
    try:
        stitching.call_with_inputs(metric, inspect.signature(metric.update).bind, arguments)
    except TypeError as error:
        raise TypeError(
            f"`Stitched` calls {type(metric).__name__}.update with only {list(arguments)}, which "
            f"its signature does not allow: {error}."
        ) from None


def _validate_position_shape(inputs: Inputs, dim: int | None) -> None:
    shape = tuple(inputs["position"].shape)
    if dim is None or len(shape) < 2 or shape != inputs["target"].shape:
        return
    if -len(shape) <= dim < len(shape) and shape[dim] > 1:
        raise ValueError(
            f"`position` and `target` both have shape {shape}, but the metric reads axis {dim} as "
            f"{shape[dim]} outputs. For (windows, time) inputs of one output, construct the "
            "wrapped metric with `dim=None`. For several outputs, omit their axis in `position`."
        )
