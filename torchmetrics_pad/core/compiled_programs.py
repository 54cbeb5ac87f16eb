"""Binds a spec's programs to a number of outputs: the part that metrics and functionals share."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchmetrics_pad._torch_compat import is_deterministic, reject_tracing
from torchmetrics_pad._warnings import warn_user
from torchmetrics_pad.backends.executor import Executor
from torchmetrics_pad.backends.triton.launcher import is_interpreted
from torchmetrics_pad.core.programs import BatchPrograms
from torchmetrics_pad.ir.ops import Problem
from torchmetrics_pad.lowering.batch_spec import BatchSpec, Inputs, validate_batch
from torchmetrics_pad.lowering.elementwise_program import get_buffered_values
from torchmetrics_pad.lowering.options import Backend
from torchmetrics_pad.lowering.state_layout import COUNTER, AccumulatorGroup
from torchmetrics_pad.stats.order_statistics import Resamples, Subsamples, compute_order_statistics
from torchmetrics_pad.stats.types import Array


class CompiledPrograms:
    """A spec's programs for `output_count` outputs, with the executors that run them.

    Attributes:
        state_size: The number of float64 values in an accumulator.
        stores_samples: Whether a score uses an order statistic, and so needs a sample buffer.
    """

    def __init__(self, programs: BatchPrograms, output_count: int) -> None:
        self.programs, self.spec, self.layout = programs, programs.spec, programs.layout
        self.output_count, self.state_size = output_count, self.layout.get_size(output_count)
        self.stores_samples = bool(self.layout.order_statistics)
        self._executors: dict[Hashable, Executor] = {}

    @cached_property
    def sample_channel_count(self) -> int:
        """The number of channels in the sample buffer, excluding the optional one for weights."""
        return len(get_buffered_values(self.layout)) + (self.spec.partition_type is not None)

    def validate_batch(self, inputs: Inputs) -> BatchSpec:
        """Validate the dtypes, devices and shapes of `inputs`, and describe them."""
        row_inputs = [name for name, input_spec in self.spec.inputs.items() if input_spec.per_row]
        return validate_batch(
            inputs, self.output_count, self.spec.options.dim, row_inputs, self.layout.last_axis_size
        )

    def get_executor(self, device: torch.device, backend: Backend | None = None) -> Executor:
        """Return the executor for `device` and `backend`, which defaults to that of the spec."""
        reject_tracing()  # Kernels are shared, so none may capture a traced tensor.
        backend = backend or self.spec.options.backend
        key = (device, backend, is_interpreted(), is_deterministic())
        if key not in self._executors:
            self._executors[key] = Executor(self.layout, self.output_count, backend, device)
        return self._executors[key]

    def get_compute_executor(self, device: torch.device) -> Executor:
        """Return an executor for `device` that is never Triton's slow CPU interpreter."""
        uses_torch = self.spec.options.backend == "torch"
        return self.get_executor(
            device, "auto" if device.type == "cpu" and not uses_torch else None
        )

    def get_counter[Sums: (Tensor, Array)](
        self, name: str, sums: Sums, group: AccumulatorGroup | None = None
    ) -> Sums:
        """Return a counter of `group`, by default the first, shaped (..., outputs or 1)."""
        field = (group or self.layout.accumulator_groups[0]).fields[COUNTER, name]
        return sums[..., self.layout.get_slice(field, self.output_count)]

    def find_failed_checks(self, sums: Tensor) -> list[Problem]:
        """Return the input checks for which the accumulator `sums` has counted invalid values."""
        values = sums.numpy(force=True)
        failed = (
            problem
            for group in self.layout.accumulator_groups
            for problem in group.problems
            if self.get_counter(problem.name, values, group).any()
        )
        return list(dict.fromkeys(failed))

    def warn_failed_checks(self, sums: Tensor) -> bool:
        """Warn about every failed input check, and return whether there is any."""
        for problem in (failed := self.find_failed_checks(sums)):
            warn_user(f"{problem.message}, so the scores that depend on it are NaN.")
        return bool(failed)

    def compute_aux_inputs(
        self, samples: Tensor | Array | None, resamples: tuple[Array, Array] | None = None
    ) -> Tensor:
        """Return the order statistics of `samples`, shaped (resamples or 1, values, outputs).

        Args:
            samples: The concatenated sample buffer, or None if it is empty.
            resamples: The number of times that each resample draws each bucket, and the bucket of
                each row. It requires `samples` on the CPU.
        """
        if samples is None:
            samples = np.empty((self.sample_channel_count, 0, self.output_count))
        if resamples is None:
            return self._compute_order_statistics(samples, None)
        draw_counts, row_buckets = resamples
        if self.spec.options.backend != "torch":
            return self._compute_order_statistics(
                samples, Resamples(len(draw_counts), row_buckets, draw_counts)
            )
        subsamples = Subsamples(
            len(draw_counts),
            row_buckets,
            lambda chunk, buckets: draw_counts[chunk].take(buckets, 1),
        )
        return self._compute_order_statistics(samples, subsamples)

    def _compute_order_statistics(
        self, samples: Tensor | Array, subsamples: Subsamples | Resamples | None
    ) -> Tensor:
        if isinstance(samples, Tensor) and samples.is_cpu and subsamples is None:
            samples = samples.numpy(force=True)
        weights = samples[-1] if len(samples) > self.sample_channel_count else None
        is_pooled = self.spec.options.reduction == "pooled"
        values = compute_order_statistics(self.layout, samples, weights, is_pooled, subsamples)
        return values if isinstance(values, Tensor) else torch.from_numpy(values)
