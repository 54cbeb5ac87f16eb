"""Scores the window averages of a `Stitched` with a copy of the metric that it wraps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmetrics_pad._warnings import warn_user
from torchmetrics_pad.backends import devices
from torchmetrics_pad.backends.devices import CPU
from torchmetrics_pad.backends.torch.evaluator import Evaluator
from torchmetrics_pad.backends.torch.update_kernel import create_batch_reader
from torchmetrics_pad.core import events, window_averages
from torchmetrics_pad.core.compiled_metric import CompiledMetric
from torchmetrics_pad.core.group_labels import GroupIndices
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.partitioned import PartitionedMetric
from torchmetrics_pad.core.wrapper import renumber_partitions
from torchmetrics_pad.ir.expr import Expr
from torchmetrics_pad.ir.ops import isnan
from torchmetrics_pad.ir.placeholders import Sample
from torchmetrics_pad.lowering.batch_spec import Inputs
from torchmetrics_pad.stats.event_matching import mark_events
from torchmetrics_pad.stats.series_blocks import select_blocks

_HALF_PRECISION_DTYPES = (torch.float16, torch.bfloat16)


class StitchedSeries(NamedTuple):
    """The averaged series, from the first labeled position to the last.

    Attributes:
        metric: A copy of the wrapped metric, updated with `inputs`.
        inputs: The averages, with the axes that `metric` reads.
        positions: The position of each row of `inputs`.
        input_errors: The reasons why the scores are NaN, if they are.
    """

    metric: BaseMetric
    inputs: Inputs
    positions: Tensor
    input_errors: list[str]


def stitch_series(
    metric: BaseMetric, compiled: CompiledMetric, accumulator: Tensor
) -> StitchedSeries:
    """Update `metric`, which must be empty, with the averages in an `accumulator` on the CPU."""
    start, stop = window_averages.find_labeled_range(compiled, accumulator)
    states, positions = accumulator[start:stop], torch.arange(start, stop, device=CPU)
    input_names = window_averages.read_input_names(metric, compiled, states)
    inputs, conflicts = window_averages.compute_averages(metric, compiled, states, input_names)
    input_errors = _find_input_errors(metric, compiled, accumulator, conflicts, positions)
    if len(positions) and isinstance(metric, PartitionedMetric):
        _assign_blocks(metric, inputs)
    # The rounding margin at a threshold depends on the dtype, so restore it if that is exact.
    for name, dtype in window_averages.read_dtypes(compiled, states).items():
        if _is_representable(inputs[name], dtype):
            inputs[name] = inputs[name].to(dtype)
    inputs = _arrange_axes(inputs, metric.spec.options.dim)
    if len(positions):
        call_with_inputs(metric, metric.update, inputs | _compute_event_marks(metric, inputs))
    return StitchedSeries(metric, inputs, positions, input_errors)


def score_batches(
    metric: BaseMetric, compiled: CompiledMetric, batches: Sequence[Inputs], length: int
) -> Any:
    """Return the result for the averages of `batches` alone, without waiting for the device.

    Args:
        metric: An empty copy of the wrapped metric on the batches' device. It stays empty.
        compiled: The layout and kernels of the `Stitched`.
        batches: The validated inputs of one call to `forward`.
        length: The number of positions in the series. The cost does not depend on it.
    """

    def score_averages(averages: Inputs) -> Any:
        try:
            averages = _arrange_axes(averages, metric.spec.options.dim)
            averages |= _compute_event_marks(metric, averages)
            return call_with_inputs(metric, metric.forward, averages)
        finally:
            metric.reset()

    states, positions = _accumulate_compactly(compiled, batches, length, metric.device)
    extra_inputs = window_averages.get_extra_inputs(metric)
    input_names = [name for name, spec in extra_inputs.items() if spec.name in batches[0]]
    inputs, conflicts = window_averages.compute_averages(metric, compiled, states, input_names)
    if states.is_cpu:
        warn_input_errors(_find_input_errors(metric, compiled, states, conflicts, positions))
    preds_dtype, target_dtype = batches[0]["preds"].dtype, batches[0]["target"].dtype
    if target_dtype in _HALF_PRECISION_DTYPES:
        inputs["target"] = inputs["target"].to(target_dtype)
    result = score_averages(inputs)
    if preds_dtype not in _HALF_PRECISION_DTYPES:
        return result
    # The dtype is restored as in `stitch_series`, but the result is selected on the device.
    is_exact = _is_representable(inputs["preds"], preds_dtype)
    half_precision_result = score_averages(inputs | {"preds": inputs["preds"].to(preds_dtype)})
    return map_results(
        lambda exact, fallback: exact.where(is_exact, fallback), half_precision_result, result
    )


def call_with_inputs(
    metric: BaseMetric, method: Callable[..., Any], inputs: Mapping[str, Any]
) -> Any:
    """Call a method of `metric` with `preds` and `target` by position, as it may rename them."""
    kwargs = dict(inputs)
    if isinstance(metric, PartitionedMetric) and (group_name := metric.partition_inputs[0]):
        kwargs[group_name] = GroupIndices(kwargs[group_name])
    return method(kwargs.pop("preds"), kwargs.pop("target"), **kwargs)


def evaluate_series(metric: BaseMetric, inputs: Inputs, graphs: Sequence[Expr]) -> list[Tensor]:
    """Evaluate per-element `graphs` with the options of `metric`, such as `scale` and `clamp`.

    Each result is shaped (outputs, positions), and is on the device of `inputs`.
    """
    group_names = window_averages.get_group_inputs(metric)
    inputs = {name: value for name, value in inputs.items() if name not in group_names}
    compiled = metric.state_store.get_compiled(inputs)
    batch = compiled.validate_batch(inputs)
    read_leaf = create_batch_reader(inputs, batch.shape)
    evaluate = Evaluator(inputs["target"].device, compiled.output_count, read_leaf)
    lowering = compiled.programs.create_lowering(batch.signature)
    return [evaluate(graph)[0] for graph in lowering.lower(graphs)]


def map_results(function: Callable[..., Tensor], *results: Any) -> Any:
    """Apply `function` to the corresponding tensors of results that have the same keys."""
    if isinstance(first := results[0], dict):
        return {key: map_results(function, *(result[key] for result in results)) for key in first}
    return function(*results) if isinstance(first, Tensor) else first


def warn_input_errors(messages: Sequence[str]) -> None:
    """Issue a warning for each reason why scores are NaN."""
    for message in messages:
        warn_user(f"{message}, so the scores that depend on it are NaN.")


def _find_input_errors(
    metric: BaseMetric,
    compiled: CompiledMetric,
    accumulator: Tensor,
    conflicts: Mapping[str, Tensor],
    positions: Tensor,
) -> list[str]:
    """Return the causes of NaN scores in a state on the CPU. Raise if groups are in conflict."""
    messages = [problem.message for problem in compiled.find_failed_checks(accumulator)]
    if messages:  # Rows with an invalid position also cause spurious conflicts.
        return messages
    for name, is_conflict in conflicts.items():
        if not len(conflicting := positions[is_conflict]):
            continue
        message = (
            f"Windows have different values of `{name}` at {len(conflicting):,} position(s), "
            f"first at {int(conflicting[0])} (`position` must be the index in the whole "
            "series, and each series needs positions of its own)"
        )
        if name in window_averages.get_group_inputs(metric):
            raise ValueError(f"{message}.")
        messages.append(message)
    return messages


def _compute_event_marks(metric: BaseMetric, inputs: Inputs) -> Inputs:
    """Return the further inputs that the event scores of `metric` read, if it has any."""
    marks: dict[str, Any] = {}
    sample = Sample()
    for names, entry in events.find_event_entries(metric.spec).items():
        thresholds, min_iou = (entry.score.parameters[name] for name in ("thresholds", "min_iou"))
        graphs = [
            events.is_target_on(sample, thresholds),
            events.is_predicted_on(sample, thresholds),
            ~isnan(sample.target),
        ]
        is_true_on, is_predicted_on, is_labeled = evaluate_series(metric, inputs, graphs)
        masks = mark_events(is_true_on, is_predicted_on, is_labeled, min_iou)
        marks |= {name: mask.T.float() for name, mask in zip(names, masks, strict=True)}
    marks = {name: marks[name] for name in events.get_mark_inputs(metric.spec)}
    return _arrange_axes(marks, metric.spec.options.dim)


def _arrange_axes(inputs: Inputs, dim: int | None) -> Inputs:
    """Convert from (positions, outputs, ...) to the axes that a metric with `dim` reads."""
    if dim is None:
        return {name: value[:, 0] for name, value in inputs.items()}
    axis_count = max(2, dim + 1, -dim)
    sizes = (*[1] * (axis_count - 2), -1)
    return {
        name: torch.unflatten(value, 1, sizes).movedim(axis_count - 1, dim % axis_count)
        for name, value in inputs.items()
    }


def _accumulate_compactly(
    compiled: CompiledMetric, batches: Sequence[Inputs], length: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return a state with one partition for each row, and the position of each partition.

    Of the partitions with the same position, only the first is used.
    """
    positions = [batch["position"].to(device) for batch in batches]
    partitions, sorted_positions = renumber_partitions(positions, length)
    states = devices.create_zeros((len(sorted_positions), compiled.state_size), device)
    for batch, partition in zip(batches, partitions, strict=True):
        inputs = {name: value.to(device) for name, value in batch.items()}
        inputs, plan = compiled.plan_cache.resolve(inputs | {"position": partition}, device)
        plan.update_kernel(states, inputs, plan.shape)
    return states, sorted_positions


def _is_representable(values: Tensor, dtype: torch.dtype) -> Tensor:
    return ((values.to(dtype) == values) | values.isnan()).all()


def _assign_blocks(metric: PartitionedMetric, inputs: Inputs) -> None:
    """If `metric` would resample single rows, add contiguous blocks to `inputs` as its units."""
    resampling, (group_name, unit_name) = metric.resampling_config, metric.partition_inputs
    if resampling is None or resampling.bucket_count == 1 or unit_name in inputs:
        return
    preds, target = inputs["preds"], inputs["target"]
    error = preds.view(*target.shape, -1).mean(-1) - target
    groups = inputs[group_name][:, 0].numpy() if group_name else None
    blocks = select_blocks(target.numpy(), error.numpy(), groups)
    unit_name = unit_name or f"{group_name}_block"
    inputs[unit_name] = torch.from_numpy(blocks.indices)[:, None]
    metric.resampling_config = resampling._replace(
        by=unit_name, block_description=blocks.description, invalid_reason=blocks.invalid_reason
    )
