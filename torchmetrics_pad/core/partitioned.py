"""The base class of `Grouped` and `Bootstrap`, which assigns each row to a state partition."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmetrics_pad import _validation
from torchmetrics_pad.backends.devices import CPU
from torchmetrics_pad.core import sample_buffer, snapshot_builder
from torchmetrics_pad.core.compiled_metric import ResultIndex, add_result_key, get_compiled_metric
from torchmetrics_pad.core.distributed import Ranks
from torchmetrics_pad.core.estimates import Estimates
from torchmetrics_pad.core.group_labels import accepts_indices, map_group_indices, map_unit_ids
from torchmetrics_pad.core.inputs import convert_inputs, validate_index_order
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.overrides import reject_overrides
from torchmetrics_pad.core.partition_config import (
    MIXED_UNITS_MESSAGE,
    GroupConfig,
    ResamplingConfig,
    describe_partitions,
    get_partitioning,
)
from torchmetrics_pad.core.state import State
from torchmetrics_pad.core.wrapper import WrapperMetric, renumber_partitions
from torchmetrics_pad.lowering.batch_spec import (
    Inputs,
    get_element_shape,
    resolve_output_axis,
    validate_dtype,
)
from torchmetrics_pad.reporting.snapshot import Snapshot, Values
from torchmetrics_pad.stats.buckets import assign_row_buckets, assign_unit_buckets

_RESERVED_INPUT_NAMES = ("preds", "target", "mask", "weight", "position", "loss")
_ATTRIBUTES_BY_CONFIG_KEY = {
    "groups": "group_config",
    "resampling": "resampling_config",
    "shard": "shard",
    "row_count": "_row_count",
    "has_seen_units": "_has_units",
}


class PartitionedMetric(WrapperMetric):
    """Accumulates the statistics of `metric` separately for each group and bootstrap bucket.

    Attributes:
        group_config: The groups, or None without `Grouped`.
        resampling_config: The resampling, or None without `Bootstrap`.
        shard: The rank and world size among which the rows are divided, if a sampler declares them.
    """

    shard: tuple[int, int] | None = None
    _row_count = 0  # This many rows have been assigned to buckets by their index.
    _has_units: bool | None = (
        None  # Whether batches have resampling units is None before the first.
    )
    _internal_attributes = tuple(_ATTRIBUTES_BY_CONFIG_KEY.values())

    def __init__(
        self, metric: BaseMetric, groups: GroupConfig | None, resampling: ResamplingConfig | None
    ) -> None:
        reject_overrides(metric, type(self).__name__)
        self.group_config, self.resampling_config = groups, resampling
        super().__init__(
            type(self).__name__,
            metric,
            replace(metric.spec, partition_type=get_partitioning(groups, resampling)),
            (groups.size if groups else 1) * (resampling.bucket_count if resampling else 1),
            describe_partitions(groups, resampling),
        )
        self.get_result_index()  # This raises if two values have the same key.

    # Inputs

    @property
    def partition_inputs(self) -> tuple[str | None, str | None]:
        """The names of the inputs that hold a row's group and its resampling unit, or None."""
        group_name = self.group_config.by if self.group_config else None
        resampling = self.resampling_config
        if resampling is None or resampling.bucket_count == 1 or resampling.by == group_name:
            return group_name, None
        return group_name, resampling.by

    def get_required_inputs(self) -> tuple[str, ...]:
        """Return the names of the inputs that `update` requires.

        Returns:
            Those of the wrapped metric, the group, and the resampling unit if it was declared.
        """
        (group_name, unit_name), resampling = self.partition_inputs, self.resampling_config
        if unit_name == "group" and resampling is not None and not resampling.has_unit_indices:
            unit_name = None
        return (*super().get_required_inputs(), *filter(None, (group_name, unit_name)))

    def get_accepted_inputs(self) -> tuple[str, ...]:
        """Return the names of the inputs that `update` accepts.

        Returns:
            Those of the wrapped metric, the group and the resampling unit.
        """
        return (*super().get_accepted_inputs(), *filter(None, self.partition_inputs))

    def get_positional_inputs(self) -> tuple[str, ...]:
        """Return the names of the inputs that may follow `preds` and `target` by position.

        Returns:
            Those of the wrapped metric, the group and the resampling unit.
        """
        return (*super().get_positional_inputs(), *filter(None, self.partition_inputs))

    def map_labels(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Replace the labels of groups and resampling units with integers.

        Args:
            arguments: The arguments of `update`, by name.

        Returns:
            A copy of `arguments`, in which `group` is renamed to the name given as `by`.
        """
        arguments, (group_name, unit_name) = dict(arguments), self.partition_inputs
        if type(arguments.get("preds")) is not Tensor:
            validate_index_order(arguments)  # Mapping the labels drops their pandas index.
        if (name := group_name or unit_name or "group") not in arguments and "group" in arguments:
            arguments[name] = arguments.pop("group")
        groups, resampling = self.group_config, self.resampling_config
        if groups is not None and group_name in arguments:
            arguments[group_name] = map_group_indices(groups, arguments[group_name])
        if resampling is not None and unit_name in arguments and not resampling.has_unit_indices:
            arguments[unit_name] = map_unit_ids(arguments[unit_name])
        return arguments

    # Accumulation

    def _allows_fast_path(self) -> bool:
        return super()._allows_fast_path() and accepts_indices(self.group_config)

    def _accumulate(self, arguments: dict[str, Any], return_batch: bool) -> Any:
        """Convert the group and the resampling unit to a partition index, and add the batch."""
        arguments = self.map_labels(arguments)
        self._validate_input_names(arguments)
        (group_name, unit_name), resampling = self.partition_inputs, self.resampling_config
        if resampling is None or resampling.bucket_count == 1:
            arguments = {
                "group" if name == group_name else name: value for name, value in arguments.items()
            }
            return super()._accumulate(arguments, return_batch)

        groups, units = arguments.pop(group_name or "", None), arguments.pop(unit_name or "", None)
        if self.reset_pending:
            self.reset()
        if self._has_units not in (None, units is not None):
            raise ValueError(MIXED_UNITS_MESSAGE)
        store, inputs, row_count = self.state_store, arguments, 0
        levels = store.compiled.layout.levels
        if len(levels) == 1 or any(type(value) is not Tensor for value in arguments.values()):
            inputs = convert_inputs(arguments, store.device, self.names, levels)
        if units is None:
            buckets = self._assign_row_buckets(inputs, resampling.seed)
            row_count = buckets.numel()
        else:
            buckets = self._convert_indices(inputs, units)
            buckets = buckets if resampling.has_unit_indices else assign_unit_buckets(buckets)
        partitions = buckets
        if groups is not None:
            partitions = self._combine_indices(inputs, groups, buckets, resampling)
        inputs = inputs | {"bucket" if units is None else "group": partitions}
        batch = super()._accumulate(inputs, return_batch)
        self.__dict__.update(_row_count=self._row_count + row_count, _has_units=units is not None)
        return batch

    def _assign_row_buckets(self, inputs: Inputs, seed: int) -> Tensor:
        compiled, preds = self.state_store.get_compiled(inputs), inputs["preds"]
        element_shape = get_element_shape(preds, compiled.layout.last_axis_size)
        row_shape = _get_row_shape(element_shape, compiled.output_count, self.spec.options.dim)
        rank, world_size = self.shard or (0, 1)
        if self.shard is None and self.is_sync_enabled:
            ranks = Ranks(self.process_group)
            rank, world_size = ranks.rank, ranks.world_size
        buckets = assign_row_buckets(
            self._row_count, row_shape.numel(), rank, world_size, seed, preds.device
        )
        return buckets if len(row_shape) == 1 else buckets.view(row_shape)

    def _convert_indices(self, inputs: Inputs, indices: Any) -> Tensor:
        """Return `indices` as an integer tensor on the device of `preds`."""
        arguments = {"preds": inputs["preds"], "group": indices}
        tensor = convert_inputs(arguments, self.state_store.device)["group"]
        validate_dtype("group", tensor)
        return tensor

    def _combine_indices(
        self, inputs: Inputs, groups: Any, buckets: Tensor, resampling: ResamplingConfig
    ) -> Tensor:
        """Return each row's partition index, or −1 if its group or bucket is out of range."""
        compiled, bucket_count = self.state_store.get_compiled(inputs), resampling.bucket_count

        def align_with_rows(indices: Any) -> Tensor:
            pair = {"preds": inputs["preds"], "group": self._convert_indices(inputs, indices)}
            return compiled.validate_batch(pair).align_inputs(pair)["group"].long()

        groups, buckets = align_with_rows(groups), align_with_rows(buckets)
        buckets = buckets if resampling.has_unit_indices else buckets % bucket_count
        is_valid = (buckets >= 0) & (buckets < bucket_count) & (groups.clamp(0, 2**31) == groups)
        return torch.where(is_valid, groups * bucket_count + buckets, -1)

    # State

    def reset(self) -> None:
        """Discard all accumulated rows."""
        super().reset()
        self._row_count, self._has_units = 0, None

    def commit_state(self, state: State) -> None:
        """Replace the state, and continue numbering rows after those that it holds.

        Args:
            state: The new state.
        """
        super().commit_state(state)
        if self.spec.partition_type != "groups":
            used, skipped, grouped = (
                int(self.compiled.get_counter(name, self.state_store.accumulator)[:, 0].sum())
                for name in ("used", "skipped", "grouped")
            )
            self._row_count = used + skipped
            self._has_units = grouped > 0 if self._row_count else None

    def _align_incoming_state(self, state: State) -> State:
        """Rotate the buckets of a state that is to be merged.

        Every metric numbers its rows from 0, so small states would otherwise fill the same buckets.
        """
        resampling, accumulator = self.resampling_config, state.accumulator
        if resampling is None or resampling.bucket_count == 1 or resampling.has_unit_indices:
            return state
        compiled = get_compiled_metric(self.spec, self.compiled.infer_output_count(accumulator))
        has_units = bool(compiled.get_counter("grouped", accumulator).any())
        if accumulator.any() and self._has_units not in (None, has_units):
            raise ValueError(MIXED_UNITS_MESSAGE)
        if has_units:
            return state
        first_bucket, next_bucket = (
            int(assign_row_buckets(row, 1, 0, 1, resampling.seed, CPU))
            for row in (0, self._row_count)
        )
        offset, partition_channel = next_bucket - first_bucket, compiled.sample_channel_count - 1
        return _rotate_buckets(state, offset, resampling.bucket_count, partition_channel)

    def _get_config(self) -> dict[str, Any]:
        config = {key: getattr(self, name) for key, name in _ATTRIBUTES_BY_CONFIG_KEY.items()}
        return super()._get_config() | config

    def _set_config(self, config: Mapping[str, Any]) -> None:
        self.__dict__.update({name: config[key] for key, name in _ATTRIBUTES_BY_CONFIG_KEY.items()})
        super()._set_config(config)

    # Results

    @property
    def returns_tensor(self) -> bool:
        """Whether the result is a tensor rather than a dict."""
        return self.resampling_config is None and not self.spec.is_suite

    def get_result_index(self, output_count: int | None = None) -> ResultIndex:
        """Locate each key of the result in a vector of values, lower bounds and upper bounds.

        Args:
            output_count: The number of outputs. By default, that of this metric.

        Returns:
            The index or slice of each key.
        """
        value_index = super().get_result_index(output_count)
        if self.resampling_config is None:
            return value_index
        compiled = get_compiled_metric(self.spec, output_count) if output_count else self.compiled
        result_index, size = ResultIndex(), compiled.columns.size
        for key, index in value_index.items():
            names = (key, f"{key}_low", f"{key}_high")
            names = names if self.spec.is_suite else ("value", "low", "high")
            for offset, name in zip(range(0, 3 * size, size), names, strict=True):
                add_result_key(result_index, name, _offset_index(index, offset))
        return result_index

    def _compute_forward_value(self, batches: list[Any]) -> Any:
        """Score a batch of input tensors on a state of only its groups, without buckets."""
        if len(batches) != 1 or isinstance(inputs := batches[0], State) or self.syncs_on_step:
            return super()._compute_forward_value(batches)
        groups, resampling, store = self.group_config, self.resampling_config, self.state_store
        name = "bucket" if "bucket" in inputs else "group"
        indices = inputs[name].long()
        if resampling is not None and resampling.bucket_count > 1:
            indices = indices // resampling.bucket_count
        if groups is None:  # Every valid index is now 0.
            state = store.create_state(inputs | {name: indices}, 1)
        else:
            (indices,), _ = renumber_partitions([indices], groups.size)
            state = store.create_state(inputs | {name: indices}, indices.numel())
        return self._score_batch(Estimates(store.compiled, state, groups, None), state)

    def _create_estimates(self, state: State) -> Estimates:
        return Estimates(self.compiled, state, self.group_config, self.resampling_config)

    def _compute_result(self, state: State) -> Any:
        if state.accumulator.is_meta:
            return self._compute_batch_result(state)
        state = state.to(CPU)
        self.compiled.warn_failed_checks(state.accumulator)
        estimates = self._create_estimates(state)
        if self.resampling_config is None:
            return self._unpack_vector(estimates.compute_overall_values()[0])
        return self.build_result(estimates.compute_intervals()[0])

    def _compute_batch_result(self, state: State) -> Any:
        return self._score_batch(self._create_estimates(state), state)

    def _score_batch(self, estimates: Estimates, state: State) -> Any:
        """Score a batch with NaN bounds, since resampling is slow and waits for the device."""
        if state.accumulator.is_cpu:
            self.compiled.warn_failed_checks(state.accumulator)
        vector = estimates.compute_overall_values()[0]
        if self.resampling_config is not None:
            vector = torch.nn.functional.pad(vector, (0, 2 * len(vector)), value=math.nan)
        return self._unpack_vector(vector)

    def build_result(self, values: Values) -> Any:
        """Arrange scores and their bounds as `compute` does.

        Args:
            values: Arrays whose last axis is indexed by `compiled.columns`.

        Returns:
            A tensor, or a dict of tensors, on the metric's device.
        """
        arrays = [array for array in (values.value, values.low, values.high) if array is not None]
        return self._unpack_vector(torch.from_numpy(np.concatenate(arrays, -1)))

    def _unpack_vector(self, vector: Tensor) -> Any:
        """Split the last axis of `vector` into the tensors of a result."""
        vector = vector.to(self.device)
        result = {
            self.prefix + key + self.postfix: vector[..., index]
            for key, index in self.get_result_index().items()
        }
        if len(result) == 1 and not self.spec.is_suite:
            return next(iter(result.values()))
        return result

    def build_snapshot(self, state: State) -> Snapshot:
        """Compute the data of reports and figures, with groups and intervals.

        Args:
            state: A state of this metric on the CPU.

        Returns:
            The snapshot of `state`.
        """
        return snapshot_builder.build_snapshot(
            self.display_name,
            self.compiled,
            state,
            self.duplicate_count,
            self.group_config,
            self.resampling_config,
        )


def validate_by(by: object, metric: BaseMetric) -> str:
    """Return `by` if it can name an input of a wrapper around `metric`."""
    (name,) = _validation.validate_names("by", [by])
    if name in _RESERVED_INPUT_NAMES or name in metric.spec.inputs or " " in name:
        raise ValueError(
            f"`by` is {name!r}, which has a space or is the name of another input. "
            "Pass another name, such as 'speaker'."
        )
    return name


@lru_cache(maxsize=256)
def _get_row_shape(shape: tuple[int, ...], output_count: int, dim: int | None) -> torch.Size:
    """Return `shape` without its output axis."""
    sizes, axis = resolve_output_axis(shape, output_count, dim)
    return torch.Size([*sizes[:axis], *sizes[axis + 1 :]])


def _offset_index(index: int | slice, offset: int) -> int | slice:
    if isinstance(index, int):
        return index + offset
    return slice(index.start + offset, index.stop + offset)


def _rotate_buckets(state: State, offset: int, bucket_count: int, partition_channel: int) -> State:
    """Return a copy of `state` in which each group's buckets are rotated by `offset`."""
    bucket_states = torch.unflatten(state.accumulator, 0, (-1, bucket_count))
    batches = [batch.clone() for batch in sample_buffer.concatenate_batches(state.samples)]
    for partitions in (batch[partition_channel] for batch in batches):
        partitions += (partitions + offset) % bucket_count - partitions % bucket_count
    accumulator = bucket_states.roll(offset, 1).flatten(0, 1)
    return State(accumulator, sample_buffer.append_batches(None, batches))
