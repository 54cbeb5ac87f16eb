"""The base class of all metrics, which implements the interface of `torchmetrics.Metric`."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial, wraps
from itertools import chain
from operator import neg, pos
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torchmetrics.metric import CompositionalMetric, Metric
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torchmetrics_pad._torch_compat import is_transformed
from torchmetrics_pad._validation import validate_str
from torchmetrics_pad._warnings import warn_user
from torchmetrics_pad.backends.devices import CPU, create_zeros, get_state_device
from torchmetrics_pad.core import custom_ops, distributed, sample_buffer, snapshot_builder
from torchmetrics_pad.core.arguments import SyncOptions
from torchmetrics_pad.core.compiled_metric import (
    CompiledMetric,
    ResultIndex,
    ScoredBatch,
    get_compiled_metric,
)
from torchmetrics_pad.core.distributed import Ranks
from torchmetrics_pad.core.events import validate_marks_given
from torchmetrics_pad.core.inputs import Data, convert_inputs
from torchmetrics_pad.core.kernel_plan import get_plan_key
from torchmetrics_pad.core.metric_view import MetricView
from torchmetrics_pad.core.overrides import reject_overrides
from torchmetrics_pad.core.runtime import DEFAULT_RUNTIME, RUNTIME_FINDERS, Runtime
from torchmetrics_pad.core.serialization import encoding, pickling
from torchmetrics_pad.core.serialization.description import (
    Description,
    describe_state,
    get_compatibility_key,
    validate_compatible,
    warn_partial_state,
)
from torchmetrics_pad.core.serialization.state_dict import (
    ENTRY_NAMES,
    export_entries,
    migrate_held_sums,
    read_entries,
)
from torchmetrics_pad.core.spec import MetricSpec, validate_input_names
from torchmetrics_pad.core.state import State
from torchmetrics_pad.core.state_store import StateReducer, StateStore
from torchmetrics_pad.core.tracker import DirectionsByKey
from torchmetrics_pad.reporting.dataframe import build_dataframe
from torchmetrics_pad.reporting.plotting.figures import create_figures
from torchmetrics_pad.reporting.plotting.result_plot import plot_results
from torchmetrics_pad.reporting.report import write_report
from torchmetrics_pad.reporting.snapshot import ScoreMetadata, Snapshot
from torchmetrics_pad.reporting.summary import build_summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame


class BaseMetric(Metric):
    """The base class of all metrics, suites and wrappers of this library.

    The state is held by `state_store`. TorchMetrics sees the accumulator as a state whose name is a
    digest of the configuration, because `MetricCollection` shares states with equal names. Reading
    that attribute returns a copy, and assigning it copies in place. States that a subclass
    registers with `add_state`, called custom states here, are handled by TorchMetrics.

    Subclasses in this package override the methods that are documented as template methods. The
    hot paths access `__dict__` directly, because `Module.__setattr__` costs more than a batch.

    Args:
        spec: The scores and their options.
        output_count: The number of outputs, or None to infer it from the first batch.
        partition_count: The size of a leading state axis, such as the number of groups.
        partition_config: The configuration of that axis, which must be equal for states to merge.
        sync_options: The options of `torchmetrics.Metric`.

    Raises:
        ValueError: If `compute_with_cache` is True, or if the state would exceed its size limit.
    """

    full_state_update = False
    is_differentiable = False

    prefix = postfix = ""
    display_name = ""
    overrides_update = overrides_compute = False  # These are True for a user-defined method.
    duplicate_count = 0  # This counts the padding samples of a sampler that were not removed.
    has_warned_of_replicas = False
    reset_pending: bool  # If this is True, the next batch resets the state first.
    handle: str  # This identifies the metric in a traced graph.
    runtime: Runtime

    _max_state_bytes = 2**30
    _legacy_description: Description | None = None  # This is set by a pickle of an old format.

    # A pickle omits these attributes. A subclass lists only the attributes that it adds.
    _internal_attributes: ClassVar[tuple[str, ...]] = (
        "spec",
        "partition_config",
        "state_name",
        "state_store",
        "display_name",
        "overrides_update",
        "overrides_compute",
        "reset_pending",
        "duplicate_count",
        "handle",
        "runtime",
        "_legacy_description",
    )

    def __init__(
        self,
        spec: MetricSpec,
        output_count: int | None,
        partition_count: int | None = None,
        partition_config: Mapping[str, Any] | None = None,
        **sync_options: Unpack[SyncOptions],
    ) -> None:
        if sync_options.get("compute_with_cache") is True:
            raise ValueError(
                "`compute_with_cache=True` is not supported, because a cached result would skip "
                "the collective on some ranks. Omit the argument."
            )
        super().__init__(**{"compute_with_cache": False, **sync_options})
        self.spec, self.partition_config = spec, dict(partition_config or {})
        self.reset_pending = False
        partition_shape = () if partition_count is None else (partition_count,)
        self._create_store(output_count, output_count is None, partition_shape, self._device)
        key = get_compatibility_key(self.describe_state())
        if self.compiled.stores_samples:
            # Members of a compute group would pass all samples to each other after every batch.
            key["reduction"] = spec.options.reduction
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        self._register_states(f"state_{digest[:16]}")

    def _create_store(
        self,
        output_count: int | None,
        infers_output_count: bool,
        partition_shape: tuple[int, ...],
        device: torch.device,
    ) -> None:
        """Create an empty `state_store` and the transient attributes."""
        self.state_store = StateStore(
            self.spec,
            output_count,
            partition_shape,
            get_state_device(device),
            infers_output_count=infers_output_count,
            allows_fast_path=self._allows_fast_path(),
            keeps_samples_on_cpu=self.compute_on_cpu,
            max_bytes=self._max_state_bytes,
        )
        self._initialize_transients()

    def _initialize_transients(self) -> None:
        """Template method: create the attributes that a pickle does not restore."""
        # Dynamo cannot fill a cached property, so these are read once beforehand.
        _ = self.spec.required_input_names, self.spec.accepted_input_names
        self.__dict__.update(handle=custom_ops.register_owner(self), runtime=DEFAULT_RUNTIME)

    def _allows_fast_path(self) -> bool:
        """Template method: return whether `_update` may skip `_accumulate` for a cached plan."""
        return self.spec.partition_type in (None, "groups")

    # Properties

    @property
    def compiled(self) -> CompiledMetric:
        """The state layout and kernels for the current number of outputs."""
        return self.state_store.compiled

    @property
    def num_outputs(self) -> int:
        """The number of outputs. If it is inferred, it is 1 until the first batch."""
        return self.compiled.output_count

    num_classes = num_outputs  # `MetricTracker` reads this from the metric of a `ClasswiseWrapper`.

    @property
    def names(self) -> tuple[str, ...] | None:
        """The name of each output, or None if the outputs are unnamed."""
        return self.spec.names

    @property
    def higher_is_better(self) -> Any:  # type: ignore[override]
        """Whether a higher value is better. For a dict result, a list with one entry per key."""
        directions = [score.higher_is_better for score in self.get_score_metadata().values()]
        return directions[0] if self.returns_tensor else DirectionsByKey(directions)

    @property
    def device(self) -> torch.device:
        """The device of the state."""
        return self.state_store.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the state, which is always `torch.float64`."""
        return torch.float64

    @property
    def result_spec(self) -> MetricSpec:
        """Template method: the spec of the scores in the result."""
        return self.spec

    @property
    def returns_tensor(self) -> bool:
        """Template method: whether the result is a tensor instead of a dict."""
        return not self.spec.is_suite

    @property
    def is_persistent(self) -> bool:
        """Whether the state dict of a parent module includes the state."""
        return self._persistent[self.state_name]

    @property
    def is_synced(self) -> bool:
        """Whether the metric holds the state of all ranks, as it does inside `sync_context`."""
        return self._is_synced

    @property
    def is_sync_enabled(self) -> bool:
        """Whether `compute` merges the states of all ranks."""
        return self._to_sync

    @property
    def syncs_on_step(self) -> bool:
        """Whether `forward` merges the batches of all ranks."""
        return self.dist_sync_on_step and bool(self.distributed_available_fn())

    def extra_repr(self) -> str:
        """Format the options for `repr`.

        Returns:
            The options that differ from their defaults, as keyword arguments.
        """
        outputs = {"num_outputs": self.state_store.output_count, "names": self.names}
        options = {name: value for name, value in outputs.items() if value}
        options |= self.spec.get_non_default_options()
        return ", ".join(f"{name}={value!r}" for name, value in options.items())

    def __repr__(self) -> str:
        return f"{self.display_name}({self.extra_repr()})"

    def __hash__(self) -> int:
        return id(self)

    # TorchMetrics takes the absolute value in both of these operators.

    def __neg__(self) -> CompositionalMetric:
        return CompositionalMetric(neg, self, None)

    def __pos__(self) -> CompositionalMetric:
        return CompositionalMetric(pos, self, None)

    # Update

    def update(
        self,
        preds: Data,
        target: Data,
        *inputs: Data | None,
        mask: Data | None = None,
        weight: Data | None = None,
        **named: Data | None,
    ) -> None:
        """Add a batch to the state. If this raises an error, no part of the batch is added.

        Args:
            preds: The predictions.
            target: The labels. NaN marks a missing label, which is skipped.
            inputs: Further inputs that the scores need, such as `confidence` or `std`, by position.
            mask: True for the values to include, per element, per row or per sequence.
            weight: Frequency weights, per element, per row or per sequence.
            named: Further inputs by name.

        Raises:
            TypeError: If a required input is missing or an unknown input is passed.
            ValueError: If the shape or device of an input does not match.

        Example:
            >>> import torch, torchmetrics_pad as tp
            >>> metric = tp.MeanAbsoluteError()
            >>> metric.update(torch.tensor([1.0, 4.0]), torch.tensor([2.0, torch.nan]))
            >>> metric.compute().item()
            1.0
        """
        arguments: dict[str, Any] = {"preds": preds, "target": target}
        if inputs or named:
            arguments = self._bind_arguments((preds, target, *inputs), named)
        if mask is not None:
            arguments["mask"] = mask
        if weight is not None:
            arguments["weight"] = weight
        if is_transformed():
            custom_ops.trace_update(self, arguments, return_result=False)
        else:
            self._update(arguments, False)

    def _update(self, arguments: dict[str, Any], return_batch: bool) -> Any:
        """Add a batch. With `return_batch`, return its input to `_compute_forward_value`."""
        attributes = self.__dict__
        store = attributes["state_store"]
        with store.lock:
            plan, batch = store.fast_plans.get(get_plan_key(arguments)), None
            recorded_batches = store.recorded_batches
            return_batch = return_batch or recorded_batches is not None
            if (
                plan is None
                or plan.device != store.device
                or attributes["_is_synced"]
                or attributes["reset_pending"]
                or type(store.accumulator) is not Tensor
            ):
                batch = self._accumulate(arguments, return_batch)
            elif return_batch or plan.channel_count:
                batch = store.accumulate(arguments, plan, return_batch)
            else:
                plan.update_kernel(store.accumulator, arguments, plan.shape)
            attributes["_update_count"] += 1
            attributes["_forward_cache"] = store.result_cache = None
            if recorded_batches is not None:
                recorded_batches.append(batch)
        return batch

    def _accumulate(self, arguments: dict[str, Any], return_batch: bool) -> Any:
        """Template method: the slow path of `_update`.

        Validate and convert `arguments`, build and cache the kernel plan for their signature, and
        accumulate the batch. Return what `StateStore.accumulate` does, or None if it is empty.
        """
        store = self.state_store
        compiled = store.compiled
        plan = compiled.plan_cache.get(get_plan_key(arguments)) if store.output_count else None
        if plan is None:
            if not store.partition_shape:  # A wrapper validates before it adds partition indices.
                self._validate_input_names(arguments)
            arguments = convert_inputs(arguments, store.device, self.names, compiled.layout.levels)
            compiled = store.get_compiled(arguments)
            arguments, plan = compiled.plan_cache.resolve(arguments, store.device)
        self._prepare_state(plan.device)
        if not plan.shape.element_count:
            return None
        if store.output_count is None:
            store.set_output_count(compiled.output_count)
        return store.accumulate(arguments, plan, return_batch)

    def _prepare_state(self, device: torch.device) -> None:
        """Make the state ready for a batch on `device`. Only an empty state is moved there."""
        store = self.state_store
        self.validate_not_synced()
        if type(store.accumulator) is not Tensor:  # It was allocated under `FakeTensorMode`.
            store.allocate(store.compiled, store.device)
        if self.reset_pending:
            self.reset()
        if device != store.device:
            if self._update_count:
                raise ValueError(
                    f"`preds` is on {device}, but the metric's state is on {store.device}. "
                    "Move the metric with `metric.to(preds.device)`."
                )
            store.move_to(device)

    def _wrap_update(self, update: Callable[..., Any]) -> Callable[..., Any]:
        """Replace the wrapper of TorchMetrics with only the parts that this metric needs."""
        is_builtin = type(self).update.__module__.startswith("torchmetrics_pad.")
        self.__dict__["overrides_update"] = not is_builtin
        update = update if is_builtin else torch.no_grad()(update)
        if not self.compute_on_cpu:
            return update

        @wraps(update)
        def update_and_move(*args: Any, **kwargs: Any) -> None:
            update(*args, **kwargs)
            if not is_dynamo_compiling():
                self._move_list_states_to_cpu()

        return update_and_move

    # The inputs of `update` and `forward`

    def get_positional_inputs(self) -> tuple[str, ...]:
        """Template method: list the inputs that may follow `preds` and `target` by position.

        Returns:
            The names of the inputs, in order.
        """
        return self.spec.extra_input_names

    def get_required_inputs(self) -> tuple[str, ...]:
        """Template method: list the inputs that every batch must have.

        Returns:
            The names of the inputs, including `preds` and `target`.
        """
        return self.spec.required_input_names

    def get_accepted_inputs(self) -> tuple[str, ...]:
        """Template method: list the inputs that a batch may have.

        Returns:
            The names of the required and the optional inputs.
        """
        return self.spec.accepted_input_names

    def filter_inputs(self, names: Iterable[str]) -> list[str]:
        """Select the keywords that `update` accepts.

        A user-defined `update` with variadic keywords is assumed to pass them to its superclass.

        Args:
            names: The candidate keywords.

        Returns:
            The accepted keywords, in the order of `names`.
        """
        accepted = self.get_accepted_inputs()
        if self.overrides_update:
            parameters = self._update_signature.parameters
            is_variadic = any(value.kind is value.VAR_KEYWORD for value in parameters.values())
            accepted = (*parameters, *(accepted if is_variadic else ()))
        return [name for name in names if name in accepted]

    def _filter_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        return {name: kwargs[name] for name in self.filter_inputs(kwargs)}

    def _validate_input_names(self, arguments: Mapping[str, Any]) -> None:
        required, accepted = self.get_required_inputs(), self.get_accepted_inputs()
        validate_marks_given(self.display_name, self.spec, arguments)
        validate_input_names(self.display_name, arguments, required, accepted)

    def _bind_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of `update` by name, without the optional ones that are None."""
        if len(args) == 2:
            arguments = {"preds": args[0], "target": args[1]}
        else:
            arguments, inputs = dict(zip(("preds", "target"), args, strict=False)), args[2:]
            if self.state_store.partition_shape:
                inputs = [value for value in inputs if value is not None]
            if len(inputs) > len(names := self.get_positional_inputs()):
                raise TypeError(
                    f"{self.display_name} takes only {['preds', 'target', *names]} by position, "
                    f"but got {len(args)} positional arguments. Pass the others by keyword."
                )
            pairs = zip(names, inputs, strict=False)
            arguments |= {name: value for name, value in pairs if value is not None}
        for name, value in kwargs.items():
            if value is not None or name in ("preds", "target"):
                if name in arguments:
                    raise TypeError(
                        f"{self.display_name} got `{name}` both by position and by keyword. "
                        "Pass it once."
                    )
                arguments[name] = value
        return arguments

    # Forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch to the state, as `update` does, and compute the value for that batch alone.

        Args:
            args: The positional arguments of `update`.
            kwargs: The keyword arguments of `update`.

        Returns:
            The batch's value, in the format of `compute`. It has an autograd graph if the metric
            `is_differentiable` and an input requires a gradient. The state never has one.

        Example:
            >>> import torch, torchmetrics_pad as tp
            >>> metric = tp.MeanAbsoluteError()
            >>> [metric(torch.full((2,), error), torch.zeros(2)).item() for error in (1.0, 3.0)]
            [1.0, 3.0]
            >>> metric.compute().item()
            2.0
        """
        if is_transformed():
            return self._trace_forward(args, kwargs)
        if self.overrides_compute:
            value = self._forward_with_overrides(args, kwargs)
        elif getattr(self.update, "__func__", None) is BaseMetric.update:
            value = self.accumulate_batch(self._bind_arguments(args, kwargs), True)
        else:
            value = self._forward_through_update(args, kwargs)
        if self.is_differentiable and is_grad_enabled():
            for argument in (*args, *kwargs.values()) if kwargs else args:
                if getattr(argument, "requires_grad", True):  # A list may hold tensors that do.
                    return self._attach_gradient(value, args, kwargs)
        return value

    def accumulate_batch(self, arguments: dict[str, Any], return_result: bool) -> Any:
        """Add a batch without tracing, gradients or user-defined methods.

        Args:
            arguments: The arguments of `update` by name.
            return_result: Whether to compute the value for the batch.

        Returns:
            The batch's value with `return_result`, and else None.
        """
        if not return_result:
            self._update(arguments, False)
            return None
        with self.state_store.lock:
            batch = self._update(arguments, True)
            value = self._compute_forward_value([] if batch is None else [batch])
            self.__dict__["_forward_cache"] = value
        return value

    def _forward_through_update(self, args: Any, kwargs: Any) -> Any:
        """Call an overridden or wrapped `update`, and compute the value of the batches it adds.

        Such a method returns nothing and may call `super().update` any number of times, so the
        batches are recorded in the store.
        """
        store, batches = self.state_store, list[Any]()
        with store.lock:
            store.recorded_batches = batches
            try:
                self.update(*args, **kwargs)
            finally:
                store.recorded_batches = None
            value = self._compute_forward_value([batch for batch in batches if batch is not None])
            self.__dict__["_forward_cache"] = value
        return value

    def _forward_with_overrides(self, args: Any, kwargs: Any) -> Any:
        """Run `Metric.forward`, which calls `update` and `compute`. Restore the state on error."""
        previous_state, update_count = self._copy_state_dict(), self._update_count
        try:
            return super().forward(*args, **kwargs)
        except BaseException:
            self.reset()
            for name, value in previous_state.items():
                setattr(self, name, value)
            self._update_count = update_count
            self._to_sync, self._should_unsync = self.sync_on_compute, True
            raise

    def _compute_forward_value(self, batches: list[Any]) -> Any:
        """Template method: compute the value of `forward` from the results of `_accumulate`."""
        syncs_on_step = self.dist_sync_on_step and self.syncs_on_step
        if len(batches) == 1 and type(batches[0]) is ScoredBatch and not syncs_on_step:
            return self._build_batch_result(*batches[0])
        states = [
            State(item.accumulator) if type(item) is ScoredBatch else item for item in batches
        ]
        if len(states) == 1:
            state = states[0]
        else:
            store = self.state_store
            empty_state = State(store.create_zeros(store.compiled, store.device))
            state = store.merge_states([empty_state, *states])
        if syncs_on_step:
            state = self._gather_and_merge(state, self.dist_sync_fn, self.process_group)
        return self._compute_batch_result(state)

    def _trace_forward(self, args: Any, kwargs: Any) -> Any:
        """Template method: implement `forward` under a tracer or a `torch.func` transform."""
        if self.overrides_compute or self.overrides_update:
            return custom_ops.call_eagerly(self._forward_with_overrides, args, kwargs)
        return custom_ops.trace_update(self, self._bind_arguments(args, kwargs), return_result=True)

    def _attach_gradient(self, value: Any, args: Any, kwargs: Any) -> Any:
        """Template method: return the `value` of `forward` with an autograd graph to its inputs."""
        return value

    # Compute and reset

    def compute(self) -> Any:
        """Compute the value for all rows since the last `reset`.

        In a distributed run this is a collective, so every rank must call it.

        Returns:
            A float64 tensor on the metric's device, or a dict of such tensors for a suite or a
            `Bootstrap`.

        Example:
            >>> import torch, torchmetrics_pad as tp
            >>> metric = tp.MeanSquaredError()
            >>> metric.update(torch.tensor([1.0, 3.0]), torch.zeros(2))
            >>> metric.compute()
            tensor(5., dtype=torch.float64)
        """
        if is_dynamo_compiling():
            return custom_ops.call_eagerly(BaseMetric.compute, self)
        attributes = self.__dict__
        if attributes["_to_sync"] and (
            attributes["distributed_available_fn"]() or attributes["runtime"].has_collectives()
        ):
            return self._compute_result(self.get_synced_state())
        store = attributes["state_store"]
        with store.lock:
            accumulator, compiled = store.accumulator, store.compiled
            if accumulator.is_cpu and not store.partition_shape and not compiled.stores_samples:
                vector, has_invalid_inputs = compiled.host_compute_kernel(accumulator)
                if not has_invalid_inputs:
                    return self._build_result(vector) if attributes["spec"].is_suite else vector
            return self._compute_result(store.state)

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        """Sync around a user-defined `compute`. A cache would skip the collective on some ranks."""
        self.__dict__["overrides_compute"] = type(self).compute is not BaseMetric.compute
        if not self.overrides_compute:
            return compute

        @wraps(compute)
        def sync_and_compute() -> Any:
            should_sync = self._to_sync and not self._is_synced
            with self.sync_context(self.dist_sync_fn, should_sync=should_sync):
                return compute()

        return sync_and_compute

    def _compute_result(self, state: State) -> Any:
        """Template method: compute the result of `state` on the host, and warn of invalid input."""
        if state.accumulator.is_meta:
            return self._compute_batch_result(state)
        compiled, accumulator = self.compiled, state.accumulator.cpu()
        aux_inputs = None
        if compiled.stores_samples:
            aux_inputs = compiled.compute_state_aux_inputs(state).cpu()
        vector, _ = compiled.host_compute_kernel(accumulator, aux_inputs)
        compiled.warn_failed_checks(accumulator)
        return self._build_result(vector.to(self.device))

    def _compute_batch_result(self, state: State) -> Any:
        """Template method: compute the result of `state` on its device, without a host sync."""
        compiled, accumulator = self.state_store.compiled, state.accumulator
        aux_inputs = compiled.compute_state_aux_inputs(state) if compiled.stores_samples else None
        kernel = compiled.get_compute_kernel(accumulator.device)
        return self._build_batch_result(accumulator, *kernel(accumulator, aux_inputs))

    def _build_batch_result(
        self, accumulator: Tensor, vector: Tensor, may_have_invalid_inputs: bool
    ) -> Any:
        if may_have_invalid_inputs:
            self.compiled.warn_failed_checks(accumulator)
        return self._build_result(vector)

    def _build_result(self, vector: Tensor) -> Any:
        """Convert the output of a compute kernel to a tensor, or to a dict for a suite."""
        if not self.spec.is_suite:
            return vector
        return dict(zip(self.keys(), self.state_store.compiled.split_result(vector), strict=True))

    def reset(self) -> None:
        """Remove all rows from the state. An inferred `num_outputs` is retained."""
        with self.state_store.lock:
            self.state_store.clear()
            self.__dict__.update(
                _update_count=0,
                _forward_cache=None,
                _cache=None,
                _is_synced=False,
                reset_pending=False,
            )
            if self._has_custom_states():
                with self._hide_builtin_states():
                    super().reset()

    # Result keys. Lightning's `log_dict` logs each of `items()` and looks it up in the submodules.

    def get_result_index(self, output_count: int | None = None) -> ResultIndex:
        """Template method: locate the value of each key in the vector of all values.

        Args:
            output_count: The number of outputs, which defaults to `num_outputs`.

        Returns:
            The index or slice of each key, without `prefix` and `postfix`.
        """
        if output_count is None:
            return self.state_store.compiled.result_index
        return get_compiled_metric(self.spec, output_count).result_index

    def get_score_metadata(self) -> dict[str, ScoreMetadata]:
        """Template method: look up the score of each key.

        Returns:
            The metadata of the score, by result key.
        """
        keys_by_column, metadata = self.compiled.columns.keys_by_column, self.spec.metadata
        indices = self.get_result_index().values()
        starts = (index if isinstance(index, int) else index.start for index in indices)
        scores = (metadata[keys_by_column[start % len(keys_by_column)]] for start in starts)
        return dict(zip(self.keys(), scores, strict=True))

    def keys(self) -> list[str]:
        """List the keys of the result.

        Returns:
            The keys, with `prefix` and `postfix`.

        Example:
            >>> import torchmetrics_pad as tp
            >>> tp.Suite(["mae", "r2"], prefix="val/").keys()
            ['val/mae', 'val/r2']
        """
        result_index, prefix, postfix = self.get_result_index(), self.prefix, self.postfix
        if not prefix and not postfix:
            return list(result_index)
        return [prefix + key + postfix for key in result_index]

    def items(self) -> list[tuple[str, MetricView]]:
        """Pair each key with a metric, so that `LightningModule.log_dict` accepts this object.

        Returns:
            Each key with a metric that computes its value. All of them share this metric's state.
        """
        return list(zip(self.keys(), self._get_views(), strict=True))

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Iterate over this module and its submodules, which include the metrics of `items`.

        Args:
            args: The positional arguments of `torch.nn.Module.named_modules`.
            kwargs: Its keyword arguments.

        Returns:
            An iterator over pairs of name and module.
        """
        if not self.returns_tensor:
            self._get_views()
        yield from super().named_modules(*args, **kwargs)

    def _get_views(self) -> list[MetricView]:
        """Return one view per key. They are created lazily, because that is slow."""
        if "views" not in self._modules:
            self.views = nn.ModuleList(MetricView(self, index) for index in range(len(self.keys())))
        return list(self.views)  # type: ignore[arg-type]

    def clone(self, prefix: str | None = None, postfix: str | None = None) -> Self:
        """Copy the metric together with its state.

        Args:
            prefix: The text before each key of the copy. By default it is unchanged.
            postfix: The text after each key of the copy. By default it is unchanged.

        Returns:
            An independent copy.

        Example:
            >>> import torchmetrics_pad as tp
            >>> tp.Suite(["mae"]).clone(prefix="test/").keys()
            ['test/mae']
        """
        copy = deepcopy(self)
        copy.prefix = self.prefix if prefix is None else validate_str("prefix", prefix)
        copy.postfix = self.postfix if postfix is None else validate_str("postfix", postfix)
        return copy

    # Reports

    def snapshot(self) -> Snapshot:
        """Collect the data from which reports, data frames and figures are built.

        In a distributed run this is a collective, so every rank must call it. The same holds for
        `summary`, `to_frame`, `report` and `figures`.

        Returns:
            The values and row counts of all scores, as NumPy arrays.

        Raises:
            TypeError: If a user-defined subclass overrides `compute`.
        """
        reject_overrides(self, "snapshot", ("compute",))
        return self.build_snapshot(self.get_synced_state().to(CPU))

    def build_snapshot(self, state: State) -> Snapshot:
        """Template method: build the snapshot of a state.

        Args:
            state: A state of this metric on the CPU.

        Returns:
            The snapshot.
        """
        return snapshot_builder.build_snapshot(
            self.display_name, self.compiled, state, self.duplicate_count
        )

    def summary(self) -> dict[str, Any]:
        """Summarize the results as plain data.

        Returns:
            The content of the report as nested dicts and lists that are valid JSON. NaN is None.

        Example:
            >>> import torch, torchmetrics_pad as tp
            >>> metric = tp.RegressionMetrics()
            >>> metric.update(torch.ones(4), torch.zeros(4))
            >>> metric.summary()["rows"]["seen"]
            4
        """
        return build_summary(self.snapshot())

    def to_frame(self) -> "DataFrame":
        """Tabulate the results in long format.

        Returns:
            A pandas data frame with the columns `output`, `score` and `value`, and with `group`,
            `low` and `high` where they apply.
        """
        return build_dataframe(self.snapshot())

    def report(self, path: str | PathLike[str] | None = None) -> str:
        """Format the results as a report.

        Args:
            path: A file to write the report to. Its suffix selects the format: `.txt`, `.md`,
                `.csv`, `.tex` or `.json`.

        Returns:
            The text of the report.
        """
        return write_report(self.snapshot(), path)

    def figures(self) -> dict[str, "Figure"]:
        """Draw all figures for which the state has data.

        Returns:
            Matplotlib figures by name. They are not registered with pyplot.
        """
        return create_figures(self.snapshot())

    def plot(
        self,
        val: Tensor | Mapping[str, Tensor] | Sequence[Any] | None = None,
        ax: "Axes | None" = None,
    ) -> tuple["Figure", "Axes"]:
        """Plot one result or a history of results. Scores with different units get separate axes.

        Args:
            val: A result of `compute` or `forward`, or a list of them. The default is `compute()`.
            ax: The axes to draw on. By default a new figure is created.

        Returns:
            The figure and its first axes.
        """
        result = self.compute() if val is None else val
        return plot_results(self.get_score_metadata(), self.names, result, ax)

    # The state as TorchMetrics sees it

    def _register_states(self, state_name: str) -> None:
        """Register the accumulator and the sample buffer as `add_state` would, without a copy."""
        store, self.state_name = self.state_store, state_name
        shape = (*store.partition_shape, store.compiled.state_size)
        self._defaults[state_name] = create_zeros((), CPU).expand(shape)
        self._reductions[state_name] = StateReducer(self.spec, store.compiled.output_count)
        self._persistent.setdefault(state_name, False)
        if store.compiled.stores_samples:
            samples_name = f"{state_name}_rows"
            self._defaults[samples_name], self._reductions[samples_name] = [], dim_zero_cat
            self._persistent.setdefault(samples_name, False)

    def __getattr__(self, name: str) -> Any:
        if name in ENTRY_NAMES:  # torch's `get_model_state_dict` reads an attribute for each entry.
            return self.export_state().get(name)
        if name not in self.__dict__.get("_defaults", ()) or not name.startswith(self.state_name):
            return super().__getattr__(name)
        with (store := self.state_store).lock:
            if name == self.state_name:
                return store.accumulator.clone()
            # A compute group reads the samples after every batch, so their list must stay short.
            store.samples = sample_buffer.compact_batches(store.samples)
            return sample_buffer.to_list_state(store.samples)

    def __setattr__(self, name: str, value: Any) -> None:
        state_name = self.__dict__.get("state_name")
        if state_name is None or name not in (state_name, f"{state_name}_rows"):
            super().__setattr__(name, value)
        elif name != state_name:
            self.state_store.samples = sample_buffer.from_list_state(value)
        elif isinstance(value, Tensor) and value.dtype is not torch.float64:
            self.state_store.move_to(value.device)  # A wrapper's cast must not round the state.
        else:
            self.set_state(State(value, self.state_store.samples))

    def _has_custom_states(self) -> bool:
        return len(self._defaults) > 1 + self.state_store.compiled.stores_samples

    @contextmanager
    def _hide_builtin_states(self) -> Iterator[None]:
        """Unregister the states of `state_store`, so that `Metric` handles only custom states."""
        registries: list[dict[str, Any]] = [self._defaults, self._reductions, self._persistent]
        names = [name for name in self._defaults if name.startswith(self.state_name)]
        hidden = [{name: registry.pop(name) for name in names} for registry in registries]
        try:
            yield
        finally:
            for registry, builtin_entries in zip(registries, hidden, strict=True):
                entries = builtin_entries | registry
                registry.clear()
                registry.update(entries)

    def _apply(self, fn: Callable[[Tensor], Tensor], *_: Any, **__: Any) -> Self:
        """Move the state to the device that `fn` selects, ignoring a cast or `to_empty`."""
        device = fn(torch.empty(0, device=self.device)).device
        self.find_runtime()
        has_submodules = bool(self._modules.keys() - {"views"})
        if has_submodules or self._buffers or self._parameters or self._has_custom_states():
            with self._hide_builtin_states():
                super()._apply(fn)
        self.state_store.move_to(device)
        return self

    def _move_list_states_to_cpu(self) -> None:
        """Apply `compute_on_cpu` after an update."""
        with (store := self.state_store).lock, self._hide_builtin_states():
            store.samples = sample_buffer.move_latest_to_cpu(store.samples)
            super()._move_list_states_to_cpu()

    # Replacing and merging states

    def set_state(self, state: State) -> None:
        """Replace the state, without counting an update.

        Args:
            state: The new state, whose accumulator is copied.
        """
        self.state_store.assign(state)

    def commit_state(self, state: State) -> None:
        """Template method: replace the state with a merged or loaded one, and count an update.

        Args:
            state: The new state, whose accumulator is copied.
        """
        self.validate_not_synced()
        self.set_state(state)
        self._update_count += 1

    def validate_not_synced(self) -> None:
        """Check that the state can be changed.

        Raises:
            TorchMetricsUserError: If the metric is synced, because `unsync` would undo the change.
        """
        if self._is_synced:
            raise TorchMetricsUserError("The metric is synced. Call `unsync()` before adding rows.")

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the rows of another metric that has the same configuration.

        Args:
            incoming_state: The other metric, its `metric_state` or its `state_dict()`.

        Raises:
            ValueError: If the scores or options differ. The state is then unchanged.

        Example:
            >>> import torch, torchmetrics_pad as tp
            >>> first, second = tp.MeanAbsoluteError(), tp.MeanAbsoluteError()
            >>> first.update(torch.ones(1), torch.zeros(1))
            >>> second.update(torch.full((1,), 3.0), torch.zeros(1))
            >>> first.merge_state(second)
            >>> first.compute().item()
            2.0
        """
        if isinstance(incoming_state, BaseMetric):
            validate_compatible(self.describe_state(), incoming_state.describe_state())
            state, incoming_state = incoming_state.state_store.state, vars(incoming_state)
        elif not isinstance(incoming_state, dict):
            raise ValueError(
                f"`incoming_state` must be another {type(self).__name__} or its `state_dict()`, "
                f"but got {type(incoming_state).__name__}."
            )
        elif self.state_name in incoming_state:
            state = self._read_metric_state(incoming_state)
        elif "state" in incoming_state:
            state, _ = self._read_state_dict(incoming_state)
        else:
            raise ValueError(
                f"`incoming_state` has the keys {list(incoming_state)} instead of "
                f"{self.state_name!r}, so it comes from a metric with other options or scores. "
                "Construct both metrics with the same arguments."
            )
        with (store := self.state_store).lock:
            self.validate_not_synced()
            self.commit_state(store.merge_states([store.state, self._align_incoming_state(state)]))
        self._reduce_custom_states(incoming_state)

    def _align_incoming_state(self, state: State) -> State:
        """Template method: adapt a `state` that `merge_state` is about to add."""
        return state

    def _read_metric_state(self, metric_state: Mapping[str, Any]) -> State:
        """Convert a `metric_state`, which a pickled wrapper may hold in an old layout."""
        accumulator = metric_state[self.state_name]
        accumulator = migrate_held_sums(accumulator, self.compiled, self._legacy_description)
        samples = sample_buffer.from_list_state(metric_state.get(f"{self.state_name}_rows", ()))
        return State(self.state_store.validate_incoming(accumulator), samples)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        store = self.state_store
        self.set_state(store.merge_states([store.state, self._read_metric_state(incoming_state)]))
        self._reduce_custom_states(incoming_state)

    def _reduce_custom_states(self, incoming_state: dict[str, Any]) -> None:
        if self._has_custom_states():
            with self._hide_builtin_states():
                super()._reduce_states(incoming_state)

    # Syncing

    def find_runtime(self) -> Runtime:
        """Look for a training loop that is calling this metric, and store it as `runtime`.

        Returns:
            The runtime of that loop, or else the previous runtime.
        """
        candidates = (find(self) for find in RUNTIME_FINDERS)
        self.__dict__["runtime"] = next(filter(None, candidates), self.runtime)
        return self.runtime

    def disable_sync(self) -> None:
        """Make `compute` and the reports use only the local state."""
        self._to_sync = self.sync_on_compute = False

    def get_synced_state(self) -> State:
        """Merge the states of all ranks. If syncing applies, every call is a collective.

        Returns:
            A new state. The local state is unchanged.
        """
        with (store := self.state_store).lock:
            has_ranks = self.runtime.has_collectives() or self.distributed_available_fn()
            if has_ranks and self._to_sync and not self._is_synced:
                return self._gather_and_merge(store.state, self.dist_sync_fn, self.process_group)
            return State(store.accumulator.clone(), store.samples)

    def gather_states(
        self, ranks: Ranks, metadata: Sequence[int] = ()
    ) -> tuple[list[State], list[list[int]]]:
        """Gather the local state and some integers from all ranks.

        Args:
            ranks: The ranks to gather from.
            metadata: The integers to send in the same collective.

        Returns:
            The state of each rank, and the metadata of each rank.
        """
        store = self.state_store
        return distributed.gather_states(store, store.state, ranks, self.dist_sync_fn, metadata)

    def merge_rank_states(self, states: Sequence[State], are_distinct: bool = False) -> State:
        """Merge the states of all ranks, from which an empty metric also infers `num_outputs`.

        Args:
            states: The state of each rank.
            are_distinct: Whether a sampler gave each rank different rows. Otherwise, bit-identical
                states cause one warning.

        Returns:
            A new state with the rows of all ranks.
        """
        store = self.state_store
        if store.output_count is None:
            accumulators = (state.accumulator for state in states)
            if (output_count := max(map(store.compiled.infer_output_count, accumulators))) > 1:
                store.set_output_count(output_count)
        should_check = not are_distinct and not self.has_warned_of_replicas
        if should_check and distributed.are_replicas(store.compiled, states):
            self.has_warned_of_replicas = True
            warn_user(
                f"All {len(states)} ranks hold bit-identical states of {type(self).__name__}, and "
                "the rows of all ranks are counted. If every rank received the same rows, as after "
                "`gather_for_metrics` or without a distributed sampler, pass "
                "`sync_on_compute=False` to count them once."
            )
        return store.merge_states(states)

    def sync_custom_states(
        self, ranks: Ranks, dist_sync_fn: Callable[..., Any] | None = None
    ) -> None:
        """Replace each state that a subclass added with its reduction over all ranks.

        Args:
            ranks: The ranks to gather from.
            dist_sync_fn: The collective to use instead of the metric's `dist_sync_fn`.
        """
        if self._has_custom_states():
            default = partial(distributed.gather_nonempty, ranks)
            with self._hide_builtin_states():
                super()._sync_dist(dist_sync_fn or self.dist_sync_fn or default, ranks.group)

    @contextmanager
    def sync_context(
        self,
        dist_sync_fn: Callable[..., Any] | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        should_unsync: bool = True,
        distributed_available: Callable[..., Any] | None = None,
    ) -> Iterator[None]:
        """Hold the state of all ranks inside a `with` block, and restore the local one on any exit.

        Args:
            dist_sync_fn: The function that gathers a tensor from all ranks.
            process_group: The process group, which defaults to that of the metric.
            should_sync: Whether to sync at all.
            should_unsync: Whether to restore the local state.
            distributed_available: A function that returns whether the run is distributed.

        Returns:
            A context manager.
        """
        self.sync(dist_sync_fn, process_group, should_sync, distributed_available)
        try:
            yield
        finally:
            self.unsync(should_unsync=self._is_synced and should_sync and should_unsync)

    def _sync_dist(
        self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None
    ) -> None:
        gather = self.dist_sync_fn if dist_sync_fn is gather_all_tensors else dist_sync_fn
        process_group = process_group or self.process_group
        self.set_state(self._gather_and_merge(self.state_store.state, gather, process_group))
        self.sync_custom_states(self.runtime.get_ranks(process_group), gather)

    def _gather_and_merge(
        self, state: State, dist_sync_fn: Callable[..., Any] | None, process_group: Any
    ) -> State:
        ranks = self.find_runtime().get_ranks(process_group)
        states, _ = distributed.gather_states(self.state_store, state, ranks, dist_sync_fn)
        return self.merge_rank_states(states)

    # State dicts

    def describe_state(self) -> Description:
        """Describe the configuration and layout of the state.

        Returns:
            The plain data that is saved with the state and compared when it is loaded or merged.
        """
        store = self.state_store
        layout = store.compiled.layout
        return describe_state(self.spec, layout, store.output_count, self.partition_config)

    def state_dict(  # type: ignore[override]
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Export the local state. A parent module includes it only after `persistent(True)`.

        Args:
            destination: The state dict of a parent module, to which the entries are added.
            prefix: The text before each key.
            keep_vars: Whether states that a subclass added stay attached to autograd.

        Returns:
            A dict of tensors for `load_state_dict` or `merge_state`.

        Example:
            >>> import torch, torchmetrics_pad as tp
            >>> metric, restored = tp.MeanAbsoluteError(), tp.MeanAbsoluteError()
            >>> metric.update(torch.ones(2), torch.zeros(2))
            >>> restored.load_state_dict(metric.state_dict())
            <All keys matched successfully>
            >>> restored.compute().item()
            1.0
        """
        if destination is None:
            entries = {prefix + name: value for name, value in self.export_state().items()}
        else:
            entries = destination
            if self.is_persistent:
                for name, value in self.find_runtime().export_state(self).items():
                    entries[prefix + name] = encoding.as_resizable(value)
        if self._has_custom_states():
            with self._hide_builtin_states():
                persistent = self._persistent
                if destination is None:  # A direct call exports all states.
                    self._persistent = dict.fromkeys(persistent, True)
                entries.update(super().state_dict(prefix=prefix, keep_vars=keep_vars))
                self._persistent = persistent
        return entries

    def export_state(self, state: State | None = None, **metadata: Any) -> dict[str, Any]:
        """Convert a state to state dict entries.

        Args:
            state: The state to export, which defaults to the local state.
            metadata: Values to add to the description if they are set. `epoch` marks the rows of an
                epoch that has ended. `shard` is the rank and world size of a partial state.

        Returns:
            The entries, without a prefix.
        """
        metadata = {name: value for name, value in metadata.items() if value}
        return self._export_entries(state, self.describe_state() | metadata, as_tensor=True)

    def _export_entries(
        self, state: State | None, description: Description, as_tensor: bool
    ) -> dict[str, Any]:
        with (store := self.state_store).lock:
            state = state or store.state
            accumulator = state.accumulator.clone()
        samples = next(iter(sample_buffer.concatenate_batches(state.samples)), None)
        return export_entries(
            store.compiled, description, accumulator, samples, as_tensor=as_tensor
        )

    def load_state(self, entries: Mapping[str, Any]) -> None:
        """Replace the state with a saved one, in the format of any release.

        Args:
            entries: The state dict entries of this metric, without a prefix.

        Raises:
            ValueError: If `entries` is damaged or comes from a metric with another configuration.
        """
        runtime, store = self.find_runtime(), self.state_store
        entries = {name: encoding.as_plain(value) for name, value in entries.items()}
        shards = encoding.unpack_shards(entries["shares"]) if entries.keys() == {"shares"} else []
        first_entries = encoding.deserialize(next(filter(None, shards))) if shards else entries
        state, description = self._read_state_dict(first_entries)
        with store.lock:
            self.validate_not_synced()
            if store.accumulator.is_meta:
                store.move_to(CPU)
            if store.output_count is None and description["num_outputs"]:
                store.set_output_count(description["num_outputs"])
            self.commit_state((self.merge_shards(shards) if shards else state).to(store.device))
            self.reset_pending = "epoch" in description
        runtime.record_load(entries)
        if "shard" in description and not runtime.is_running() and state.accumulator.any():
            ranks = runtime.get_ranks(None)
            if tuple(description["shard"]) != (ranks.rank, ranks.world_size):
                warn_partial_state(description)

    def merge_shards(self, shards: Sequence[bytes | None]) -> State:
        """Merge the saved states of several ranks.

        Args:
            shards: The serialized state dict entries of each rank, or None for a missing rank.

        Returns:
            A state with the rows of all shards.
        """
        states = [
            self._read_state_dict(encoding.deserialize(shard))[0] for shard in shards if shard
        ]
        return self.merge_rank_states(states, are_distinct=True) if len(states) > 1 else states[0]

    def _read_state_dict(self, entries: Mapping[str, Any]) -> tuple[State, Description]:
        """Validate and migrate state dict `entries`, and return their state and description."""
        accumulator, samples, description = read_entries(
            entries, self.compiled, self.describe_state(), self.state_store.partition_shape
        )
        batches = [] if samples is None else [samples]
        return State(accumulator, sample_buffer.append_batches(None, batches)), description

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        names = [name for name in ENTRY_NAMES if prefix + name in state_dict]
        try:
            if names:
                self.load_state({name: state_dict[prefix + name] for name in names})
        except ValueError as error:
            if not prefix:
                raise
            # Only the parent's `load_state_dict` knows `strict`, and it has weights left to load.
            unexpected_keys.extend(prefix + name for name in names)
            warn_user(f"The state of the metric {prefix[:-1]!r} was not loaded. {error}")
        custom_entries = {
            key: value
            for key, value in state_dict.items()
            if key.startswith(prefix) and key.removeprefix(prefix) not in ENTRY_NAMES
        }
        with self._hide_builtin_states():
            arguments = (local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
            super()._load_from_state_dict(custom_entries, prefix, *arguments)

    # Pickling and copying

    def __reduce_ex__(self, protocol: Any) -> Any:
        return pickling.reduce_instance(self)

    def __getstate__(self) -> Any:
        name_lists = (vars(cls).get("_internal_attributes", ()) for cls in type(self).__mro__)
        with self.state_store.lock:
            attributes = super().__getstate__()
            config = self._get_config()
        for name in chain.from_iterable(name_lists):
            attributes.pop(name, None)
        attributes["_modules"] = {
            name: module for name, module in self._modules.items() if name != "views"
        }
        attributes["process_group"] = self.process_group and _SharedReference(self.process_group)
        return pickling.pack_state(config, attributes)

    def __setstate__(self, state: Any) -> None:
        config, attributes = pickling.unpack_metric(state)
        if isinstance(process_group := attributes["process_group"], _SharedReference):
            process_group = process_group.referent
        super().__setstate__(
            attributes | {"process_group": process_group, "compute_with_cache": False}
        )
        self._set_config(config)

    def _get_config(self) -> dict[str, Any]:
        """Template method: return the data to pickle. Its keys are part of the saved format."""
        store = self.state_store
        return {
            "spec": self.spec,
            "num_outputs": store.output_count,
            "infers_num_outputs": store.infers_output_count,
            "partition_shape": store.partition_shape,
            "partition_config": self.partition_config,
            "state_name": self.state_name,
            "title": self.display_name,
            "reset_pending": self.reset_pending,
            "padding_count": self.duplicate_count,
            "legacy_description": self._legacy_description,
            "state_dict": self._export_entries(None, self.describe_state(), as_tensor=False),
        }

    def _set_config(self, config: Mapping[str, Any]) -> None:
        """Template method: restore the attributes and the state from the data of `_get_config`."""
        self.__dict__.update(
            spec=config["spec"],
            partition_config=config["partition_config"],
            display_name=config["title"],
            reset_pending=config["reset_pending"],
            duplicate_count=config["padding_count"],
            _legacy_description=config["legacy_description"],
        )
        # The state is copied, because `torch.multiprocessing` would share it among all processes.
        entries = config["state_dict"]
        self._create_store(
            config["num_outputs"],
            config["infers_num_outputs"],
            config["partition_shape"],
            entries["state"].device,
        )
        self._register_states(config["state_name"])
        self.set_state(self._read_state_dict(entries)[0])


class _SharedReference:
    """Passes an object that cannot be copied, such as a process group, through `deepcopy`.

    `BaseMetric` cannot define `__deepcopy__`, because `ClasswiseWrapper` forwards that attribute.
    """

    def __init__(self, referent: Any) -> None:
        self.referent = referent

    def __deepcopy__(self, memo: object) -> Self:
        return self
