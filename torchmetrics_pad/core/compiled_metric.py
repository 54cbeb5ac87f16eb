"""`CompiledMetric`: the kernels that update, merge and evaluate the state of a metric."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor, empty_like

from torchmetrics_pad.backends.devices import CPU, create_zeros
from torchmetrics_pad.backends.interface import ComputeKernel, ForwardKernel, ForwardProgram
from torchmetrics_pad.backends.torch.evaluator import evaluate_on_states
from torchmetrics_pad.core.compiled_programs import CompiledPrograms
from torchmetrics_pad.core.kernel_plan import KernelPlan, PlanCache
from torchmetrics_pad.core.programs import MetricPrograms, get_metric_programs
from torchmetrics_pad.core.sample_buffer import SampleBuffer, concatenate_batches
from torchmetrics_pad.core.spec import MetricSpec
from torchmetrics_pad.core.state import State
from torchmetrics_pad.ir.expr import Expr
from torchmetrics_pad.lowering.batch_spec import BatchSpec, Inputs
from torchmetrics_pad.reporting.snapshot import ColumnIndex
from torchmetrics_pad.stats.order_statistics import Subsamples
from torchmetrics_pad.stats.types import Array

# Maps each key of a result to the index or slice of its values in a result vector.
ResultIndex = dict[str, int | slice]


class ScoredBatch(NamedTuple):
    """The accumulator of one batch, and what a compute kernel returns for it."""

    accumulator: Tensor
    vector: Tensor
    may_have_invalid_inputs: bool


class MetricPlan(KernelPlan):
    """A `KernelPlan` that also has the kernel of a metric's `forward`.

    Attributes:
        can_score: Whether a batch's result depends on nothing but its single accumulator.
    """

    def __init__(self, compiled: "CompiledMetric", batch: BatchSpec, inputs: Inputs) -> None:
        super().__init__(compiled, batch, inputs)
        self.can_score = not compiled.stores_samples and compiled.spec.partition_type is None
        self._compiled = compiled
        self._forward_kernel: ForwardKernel | None = None

    def score_batch(self, accumulator: Tensor, inputs: Inputs) -> ScoredBatch:
        """Add a batch to `accumulator`, and return the result of that batch alone."""
        if (kernel := self._forward_kernel) is None:
            compiled = self._compiled
            program = ForwardProgram(self._update_program, compiled.programs.result_program, True)
            kernel = self._forward_kernel = self.executor.get_forward_kernel(
                program, compiled.result_shape, torch.float64, self.batch, inputs
            )
        state = empty_like(accumulator)
        return ScoredBatch(state, *kernel(state, inputs, self.shape, accumulator))


class CompiledMetric(CompiledPrograms):
    """The stateless part of a metric, shared by all metrics with one spec and number of outputs.

    Use `get_compiled_metric` to obtain an instance. A parameter named `sums` is an accumulator, or
    a stack of accumulators along leading axes.

    Attributes:
        plan_cache: The update kernels, by plan key.
        columns: The layout of the vectors that `compute_values` returns.
    """

    programs: MetricPrograms

    def __init__(self, spec: MetricSpec, output_count: int) -> None:
        super().__init__(get_metric_programs(spec), output_count)
        self.plan_cache: PlanCache[MetricPlan] = PlanCache(self)
        per_output_keys = [entry.key for entry in spec.entries if entry.is_per_output]
        self.columns = ColumnIndex(
            [entry.key for entry in spec.entries], per_output_keys, output_count
        )

    def create_plan(self, batch: BatchSpec, inputs: Inputs) -> MetricPlan:
        """Select the kernels for the validated `inputs`."""
        return MetricPlan(self, batch, inputs)

    def infer_output_count(self, sums: Tensor) -> int:
        """Return the number of outputs that the size of `sums` implies."""
        per_output, scalar = self.layout.per_output_slot_count, self.layout.scalar_slot_count
        return max(1, (sums.shape[-1] - scalar) // per_output) if per_output else self.output_count

    def merge_states(self, parts: Tensor) -> Tensor:
        """Merge the accumulators in `parts` along the first axis."""
        merged = create_zeros(parts.shape[1:], parts.device)
        if len(parts):
            self.get_compute_executor(parts.device).merge(merged, parts.contiguous())
        return merged

    # The result of `compute` and `forward`

    @cached_property
    def result_index(self) -> ResultIndex:
        """The location of each result key in the vectors of `compute_values`."""
        return self._build_result_index(self.columns)

    @cached_property
    def host_compute_kernel(self) -> ComputeKernel:
        """The kernel that computes the result vector from an accumulator on the CPU."""
        executor = self.get_compute_executor(CPU)
        return executor.get_compute_kernel(self.programs.result_program, self.result_shape)

    def get_compute_kernel(self, device: torch.device) -> ComputeKernel:
        """Return the kernel that computes the result vector from an accumulator on `device`."""
        if device == CPU and self.spec.options.backend != "compile":
            return self.host_compute_kernel
        executor = self.get_executor(device)
        return executor.get_compute_kernel(self.programs.result_program, self.result_shape)

    @cached_property
    def split_result(self) -> Callable[[Tensor], Sequence[Tensor]]:
        """A function that splits a suite's result vector into one tensor per key."""
        indices = list(self._build_result_index(self._result_columns).values())
        if self.spec.options.reduction == "none" or len(indices) == 1:
            return lambda vector: [vector[index] for index in indices]
        select_items = itemgetter(*indices)
        return lambda vector: select_items(vector.unbind())

    @cached_property
    def _result_columns(self) -> ColumnIndex:
        return ColumnIndex(*self.programs.result_keys, self.output_count)

    @cached_property
    def result_shape(self) -> tuple[int, ...]:
        """The shape of the result vector."""
        columns = self._result_columns
        return (columns.size,) if self.spec.is_suite or columns.per_output else ()

    def _build_result_index(self, columns: ColumnIndex) -> ResultIndex:
        spec, result_index = self.spec, ResultIndex()
        for entry in spec.visible_entries:
            if entry.visibility == "everywhere":
                is_vector = entry.is_per_output and spec.options.reduction == "none"
                index = columns.get_slice(entry.key) if is_vector else columns.get_index(entry.key)
                result_index[entry.key] = index
        for output, name in enumerate(spec.names if spec.is_suite and spec.names else ()):
            for entry in spec.visible_entries:
                if entry.is_per_output:
                    index = columns.get_index(entry.key, output)
                    add_result_key(result_index, f"{name}/{entry.key}", index)
        return result_index

    # Values for reports and wrappers

    def compute_values(
        self, sums: Tensor, aux_inputs: Tensor | None, per_group: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the values of all scores, laid out as `columns`, and a mask of the valid ones."""
        programs = self.programs
        program = programs.group_values_program if per_group else programs.values_program
        executor = self.get_compute_executor(sums.device)
        kernel = executor.get_compute_kernel(program, (program.get_size(self.output_count),))
        overall_size = len(self.columns.overall)
        per_output_size = self.columns.size - overall_size
        packed, _ = kernel(sums.contiguous(), aux_inputs)
        parts = torch.split(packed, [overall_size] * 2 + [per_output_size] * 2, -1)
        return torch.cat(parts[::2], -1), torch.cat(parts[1::2], -1) != 0

    def evaluate(self, graph: Expr, sums: Tensor) -> Array:
        """Evaluate a graph of accumulated statistics. The shape is (..., bins, outputs or 1)."""
        return self._evaluate_graphs([graph], sums)[0].numpy()

    def evaluate_all(self, graphs: Sequence[Expr], sums: Tensor) -> Array:
        """Evaluate graphs that have no bins, and concatenate the values along the last axis."""
        return torch.cat(self._evaluate_graphs(graphs, sums), -1).numpy()

    def _evaluate_graphs(self, graphs: Sequence[Expr], sums: Tensor) -> list[Tensor]:
        lowered = self.layout.lower_statistics(graphs)
        return evaluate_on_states(lowered, self.layout, self.output_count, sums)

    # Order statistics

    def compute_state_aux_inputs(self, state: State) -> Tensor:
        """Return the order statistics of the samples in `state`, on its device."""
        return self._compute_order_statistics(self._concatenate_samples(state), None)

    def compute_group_aux_inputs(
        self, state: State, group_count: int, buckets_per_group: int
    ) -> Tensor:
        """Return each group's order statistics on the device of `state`, without a host read.

        The cost is proportional to the groups times the rows, which suits a single batch.
        """
        samples = self._concatenate_samples(state)
        row_groups = samples[self.sample_channel_count - 1, :, 0].long() // buckets_per_group

        def count_buckets(chunk: slice, groups: Tensor) -> Tensor:
            indices = torch.arange(chunk.start, chunk.stop, device=samples.device)
            return groups == indices[:, None, None]

        subsamples = Subsamples(group_count, row_groups, count_buckets)
        return self._compute_order_statistics(samples, subsamples)

    def _concatenate_samples(self, state: State) -> Tensor:
        if batches := concatenate_batches(state.samples):
            return batches[0]
        return state.accumulator.new_empty(self.sample_channel_count, 0, self.output_count)


get_compiled_metric = lru_cache(maxsize=512)(CompiledMetric)


def add_result_key(result_index: ResultIndex, key: str, index: int | slice) -> None:
    """Add `key` to `result_index`, or raise `ValueError` if it is already present."""
    if key in result_index:
        raise ValueError(f"Two values would have the key {key!r}. Rename a score or an output.")
    result_index[key] = index


def get_host_samples(samples: SampleBuffer | None) -> Array | None:
    """Return the buffered samples as one array, or None if there are none or they are on meta."""
    batches = concatenate_batches(samples)
    return next((batch.numpy(force=True) for batch in batches if not batch.is_meta), None)
