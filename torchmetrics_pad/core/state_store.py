"""The mutable state of one metric: its accumulator, its sample buffer and their lock."""

import os
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, empty_like

from torchmetrics_pad._torch_compat import reject_tracing
from torchmetrics_pad.backends import devices, streams
from torchmetrics_pad.core import sample_buffer
from torchmetrics_pad.core.compiled_metric import (
    CompiledMetric,
    MetricPlan,
    ScoredBatch,
    get_compiled_metric,
)
from torchmetrics_pad.core.sample_buffer import SampleBuffer
from torchmetrics_pad.core.spec import MetricSpec
from torchmetrics_pad.core.state import State, validate_state_tensor
from torchmetrics_pad.lowering.batch_spec import Inputs, get_element_shape, infer_output_count

# Up to this many partitions, a batch's own state costs less than renumbering its partitions.
_MAX_DENSE_PARTITION_COUNT = 256
_STORES: weakref.WeakSet["StateStore"] = weakref.WeakSet()


class StateStore:
    """Allocates, updates, replaces and merges the state of one metric.

    The accumulator is reallocated only if its shape or device changes, because a captured CUDA
    graph writes to its address.

    Args:
        spec: The scores and options of the metric.
        output_count: The number of outputs, or None until a batch or a state determines it.
        partition_shape: The leading shape of the accumulator: `()` or `(partition_count,)`.
        device: The device of the accumulator.
        infers_output_count: Whether the metric was constructed without `num_outputs`.
        allows_fast_path: Whether a cached kernel plan can run on unconverted arguments.
        keeps_samples_on_cpu: Whether `assign` moves the sample buffer to the CPU.
        max_bytes: The maximum size of the accumulator.

    Attributes:
        compiled: The layout and kernels for `output_count`, or for one output while that is None.
        lock: Must be held to access the state. On CUDA it also orders the kernels across streams.
        fast_plans: The kernel plans that the fast path of `update` may use.
        result_cache: The values that `MetricView` has not read yet. Any change of state clears it.
        recorded_batches: Receives the batches of an overridden `update` while `forward` calls it.
    """

    accumulator: Tensor
    device: torch.device

    def __init__(
        self,
        spec: MetricSpec,
        output_count: int | None,
        partition_shape: tuple[int, ...],
        device: torch.device,
        *,
        infers_output_count: bool,
        allows_fast_path: bool,
        keeps_samples_on_cpu: bool,
        max_bytes: int,
    ) -> None:
        self.partition_shape, self.infers_output_count = partition_shape, infers_output_count
        self._spec, self._max_bytes = spec, max_bytes
        self._allows_fast_path, self._keeps_samples_on_cpu = allows_fast_path, keeps_samples_on_cpu
        self.lock: AbstractContextManager[Any] = threading.RLock()
        self.samples: SampleBuffer | None = None
        self.result_cache: dict[int, Tensor] | None = None
        self.recorded_batches: list[Any] | None = None
        self._select_compiled(output_count)
        self.allocate(self.compiled, device)
        _STORES.add(self)

    @property
    def state(self) -> State:
        """The current state. Its accumulator is not a copy."""
        return State(self.accumulator, self.samples)

    # The number of outputs

    def get_compiled(self, inputs: Inputs) -> CompiledMetric:
        """Return the compiled metric for `inputs`, which determine an unknown `output_count`."""
        if self.output_count is not None:
            return self.compiled
        shape = get_element_shape(inputs["preds"], self.compiled.layout.last_axis_size)
        return get_compiled_metric(self._spec, infer_output_count(shape, self._spec.options.dim))

    def set_output_count(self, output_count: int) -> None:
        """Set the number of outputs of an empty state."""
        compiled = get_compiled_metric(self._spec, output_count)
        if compiled.state_size != self.compiled.state_size:
            self.allocate(compiled, self.device)
        self._select_compiled(output_count)

    def _select_compiled(self, output_count: int | None) -> None:
        self.output_count = output_count
        self.compiled: CompiledMetric = get_compiled_metric(self._spec, output_count or 1)
        has_fast_path = self._allows_fast_path and output_count is not None
        self.fast_plans: Mapping[Hashable, MetricPlan] = (
            self.compiled.plan_cache if has_fast_path else {}
        )

    def _infer_compiled(self, accumulator: Tensor) -> CompiledMetric:
        """Return the compiled metric for the number of outputs that `accumulator` has."""
        return get_compiled_metric(self._spec, self.compiled.infer_output_count(accumulator))

    # Allocation

    def create_zeros(self, compiled: CompiledMetric, device: torch.device) -> Tensor:
        """Return an accumulator without rows. Raise `ValueError` if it would exceed the limit."""
        shape = torch.Size([*self.partition_shape, compiled.state_size])
        if (nbytes := 8 * shape.numel()) > self._max_bytes:
            raise ValueError(
                f"The state requires {nbytes / 2**30:,.2f} GiB, which exceeds the limit of "
                f"{self._max_bytes // 2**30} GiB. Use fewer groups, positions, outputs or bins, or "
                "a single metric instead of a suite."
            )
        return devices.create_zeros(shape, device)

    def allocate(self, compiled: CompiledMetric, device: torch.device) -> None:
        """Replace the accumulator with one without rows."""
        self.accumulator = self.create_zeros(compiled, device)
        self.device = self.accumulator.device
        self.lock = streams.bind_lock(self.lock, self.accumulator)

    def move_to(self, device: torch.device) -> None:
        """Move the state to `device`, or to the CPU if `device` does not support float64."""
        if (device := devices.get_state_device(device)) != self.device:
            with self.lock:
                if self.accumulator.is_meta:
                    self.assign(State(self.create_zeros(self.compiled, device)))
                else:
                    self.assign(self.state.to(device))

    # Mutation

    def accumulate(
        self, inputs: Inputs, plan: MetricPlan, return_batch: bool
    ) -> ScoredBatch | State | Inputs | None:
        """Add `inputs` to the running state. The caller holds `lock`.

        With `return_batch`, return their result if the plan can score them, and else their state.
        If most partitions of that state would be empty, return the inputs instead, so that the cost
        does not depend on the number of partitions.
        """
        if return_batch and plan.can_score:
            return plan.score_batch(self.accumulator, inputs)
        samples, batches, shape = self.samples, [], self.partition_shape
        if plan.channel_count:
            sample_buffer.validate_size(samples, 8 * plan.channel_count * plan.shape.element_count)
            batches = [plan.extract_samples(inputs)]
            # These calls can raise, so they precede the first change of the running state.
            samples = sample_buffer.append_batches(samples, batches)
        is_sparse = shape and shape[0] > max(plan.shape.row_count, _MAX_DENSE_PARTITION_COUNT)
        if is_sparse or not return_batch:
            plan.update_kernel(self.accumulator, inputs, plan.shape)
            self.samples = samples
            return self.retain_inputs(inputs) if return_batch else None
        batch = State(empty_like(self.accumulator), sample_buffer.append_batches(None, batches))
        plan.update_kernel(batch.accumulator, inputs, plan.shape, True)
        plan.executor.merge(self.accumulator, batch.accumulator)
        self.samples = samples
        return batch

    def retain_inputs(self, inputs: Inputs) -> Inputs:
        """Return `inputs`, as copies if an overridden `update` could modify them before use."""
        if self.recorded_batches is None:
            return inputs
        return {name: value.clone() for name, value in inputs.items()}

    def create_state(self, inputs: Inputs, partition_count: int) -> State:
        """Return a state of `partition_count` partitions with only the validated `inputs`."""
        inputs, plan = self.compiled.plan_cache.resolve(inputs, self.device)
        accumulator = self.accumulator.new_empty(partition_count, self.compiled.state_size)
        plan.update_kernel(accumulator, inputs, plan.shape, True)
        batches = [plan.extract_samples(inputs)] if plan.channel_count else []
        return State(accumulator, sample_buffer.append_batches(None, batches))

    def assign(self, state: State) -> None:
        """Validate `state` and copy it into the store. Generated kernels rely on the validation."""
        self._reject_tracing()
        (accumulator, samples), compiled = state, self.compiled
        is_tensor = isinstance(accumulator, Tensor) and accumulator.ndim > 0
        if is_tensor and accumulator.shape[-1] != compiled.state_size:
            has_one_output = compiled.infer_output_count(accumulator) == 1
            if self.infers_output_count and has_one_output and not accumulator.any():
                # This state was copied before the first batch determined the number of outputs.
                accumulator = self.create_zeros(compiled, accumulator.device)
            elif self.output_count is None:
                compiled = self._infer_compiled(accumulator)
        validate_state_tensor(accumulator, (*self.partition_shape, compiled.state_size))
        if self._keeps_samples_on_cpu:
            samples = sample_buffer.move_latest_to_cpu(samples)
        with self.lock:
            if self.accumulator.shape != accumulator.shape or self.device != accumulator.device:
                self.allocate(compiled, accumulator.device)
            self.accumulator.copy_(accumulator.detach())
            self.samples, self.result_cache = samples, None
            if compiled is not self.compiled:
                self._select_compiled(compiled.output_count)

    def clear(self) -> None:
        """Remove all rows. The caller holds `lock`."""
        self._reject_tracing()
        self.accumulator.zero_()
        self.samples = self.result_cache = None

    def _reject_tracing(self) -> None:
        # An accumulator that was allocated under `FakeTensorMode` has no rows to lose.
        if type(self.accumulator) is Tensor:
            reject_tracing()

    # Merging

    def validate_incoming(self, accumulator: Any) -> Tensor:
        """Return `accumulator` if its dtype and shape allow merging it into this state."""
        compiled = self.compiled
        if self.infers_output_count and isinstance(accumulator, Tensor) and accumulator.ndim:
            compiled = self._infer_compiled(accumulator)
        return validate_state_tensor(accumulator, (*self.partition_shape, compiled.state_size))

    def merge_states(self, states: Sequence[State]) -> State:
        """Return a new state on `device` with the rows of all `states`. The store is unchanged."""
        compiled = self.compiled
        if self.infers_output_count or len({state.accumulator.shape for state in states}) > 1:
            # The size of a state without rows does not indicate its number of outputs.
            states = [
                state for state in states if state.accumulator.is_meta or state.accumulator.any()
            ] or states[:1]
            compiled = self._infer_compiled(states[0].accumulator)
            output_counts = {compiled.infer_output_count(state.accumulator) for state in states}
            if len(output_counts) > 1:
                raise ValueError(
                    f"States with num_outputs in {sorted(output_counts)} cannot be merged. Update "
                    "all metrics with the same number of outputs."
                )
        for state in states:
            validate_state_tensor(state.accumulator, (*self.partition_shape, compiled.state_size))
        states = [state.to(self.device) for state in states]
        # The first buffer is not traversed, so repeated merges take time linear in the rows.
        samples = states[0].samples
        device = samples.latest.device if samples else self.device  # See `compute_on_cpu`.
        for state in states[1:]:
            batches = sample_buffer.list_batches(state.samples)
            moved = (batch if batch.is_meta else batch.to(device) for batch in batches)
            samples = sample_buffer.append_batches(samples, moved)
        stacked = torch.stack([state.accumulator for state in states])
        return State(compiled.merge_states(stacked), samples)


class StateReducer:
    """The `dist_reduce_fx` of the accumulator, for wrappers such as `Running` that merge states."""

    def __init__(self, spec: MetricSpec, output_count: int) -> None:
        self.spec, self.output_count = spec, output_count

    def __call__(self, accumulators: Tensor) -> Tensor:
        """Merge `accumulators` along their first axis."""
        compiled = get_compiled_metric(self.spec, self.output_count)
        compiled = get_compiled_metric(self.spec, compiled.infer_output_count(accumulators))
        return compiled.merge_states(accumulators)


def _reset_locks() -> None:
    """Replace all locks, because a thread that held one does not exist in a forked child."""
    for store in _STORES:
        store.lock, store.recorded_batches = threading.RLock(), None


os.register_at_fork(after_in_child=_reset_locks)
