"""`FunctionalScore`: scores one batch without a `Metric`, for functionals and losses."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from torchmetrics_pad import _validation
from torchmetrics_pad._torch_compat import is_transformed
from torchmetrics_pad._version import VERSION
from torchmetrics_pad._warnings import warn_user
from torchmetrics_pad.backends.devices import CPU, get_state_device
from torchmetrics_pad.backends.torch.backend import (
    evaluate_compute_program,
    evaluate_elementwise_program,
)
from torchmetrics_pad.backends.torch.update_kernel import accumulate_batch
from torchmetrics_pad.core import custom_ops, sample_buffer
from torchmetrics_pad.core.autograd import FunctionalPlan
from torchmetrics_pad.core.compiled_programs import CompiledPrograms
from torchmetrics_pad.core.definition import BUILT_IN_SCORES, ScoreDefinition
from torchmetrics_pad.core.inputs import are_base_tensors, convert_inputs
from torchmetrics_pad.core.kernel_plan import PlanCache, get_plan_key
from torchmetrics_pad.core.programs import get_functional_programs, needs_several_rows
from torchmetrics_pad.core.spec import (
    MetricSpec,
    ScoreEntry,
    create_entry,
    split_options,
    validate_input_names,
)
from torchmetrics_pad.ir.expr import Operand
from torchmetrics_pad.lowering.batch_spec import (
    BatchSpec,
    Inputs,
    get_element_shape,
    infer_output_count,
)


class FunctionalScore:
    """A score with fixed options, as a function of a dict of inputs.

    An eager call runs the kernels of a `FunctionalPlan`. Under a tracer or a transform, and for
    tensor subclasses, the same programs are evaluated with torch's operators.

    Args:
        spec: A spec with one entry, or one for each term of a combined loss.
        as_loss: Whether the value decreases as the score improves, and is 0 if it is undefined.
        per_sample: Whether to score each index of the first axis separately, and return the mean.
        metric_output_count: If set, behave as a metric with this many outputs does, and return
            float64 on the device of the state.
        term_weights: The factor of each entry in the sum that is returned.
    """

    def __init__(
        self,
        spec: MetricSpec,
        as_loss: bool = False,
        per_sample: bool = False,
        metric_output_count: int | None = None,
        term_weights: tuple[Operand, ...] = (1.0,),
    ) -> None:
        self.spec, self.per_sample = spec, per_sample
        self.programs = get_functional_programs(spec, as_loss, per_sample, term_weights)
        self.positional_names = spec.required_input_names
        self.plan_cache: PlanCache[FunctionalPlan] = PlanCache(self)
        self._metric_output_count = metric_output_count
        self._declared_output_count = spec.resolve_output_count(None)
        self._should_warn_of_shape = as_loss
        self._compile = lru_cache(maxsize=64)(partial(CompiledPrograms, self.programs))

    @cached_property
    def handle(self) -> str:
        """The string by which a traced graph refers to this functional.

        It is a digest of the whole computation, because torch caches compiled code by it.
        """
        program = self.programs.result_program
        graphs = (entry.score.graph for entry in self.spec.entries)
        roots = (*graphs, *program.overall, *program.per_output)
        options = (self.spec.options, self.per_sample, self._metric_output_count)
        description = repr((VERSION, [root.digest for root in roots], options))
        custom_ops.FUNCTIONS[handle := hashlib.sha256(description.encode()).hexdigest()[:24]] = self
        return handle

    def __call__(self, arguments: dict[str, Any]) -> Tensor:
        if is_transformed():
            return self.compute_with_torch(self._convert_arguments(arguments))
        plan = self.plan_cache.get(get_plan_key(arguments))
        if plan is not None:
            return plan(arguments)
        inputs = self._convert_arguments(arguments)
        if not are_base_tensors(inputs):
            return self.compute_with_torch(inputs)
        device = inputs["preds"].device
        inputs, plan = self.plan_cache.resolve(inputs, CPU)
        return self._move_result(plan(inputs), device)

    def validate_batch(self, inputs: Inputs) -> BatchSpec:
        """Validate the dtypes, devices and shapes of `inputs`, and describe them."""
        return self._get_compiled(inputs).validate_batch(inputs)

    def create_plan(self, batch: BatchSpec, inputs: Inputs) -> FunctionalPlan:
        """Select the kernels for the validated `inputs`."""
        compiled, dtype = self._get_compiled(inputs), self._get_result_dtype(inputs)
        return FunctionalPlan(self, compiled, batch, inputs, self._count_samples(batch), dtype)

    def compute_with_torch(self, inputs: Inputs) -> Tensor:
        """Compute the result with torch's operators, which every transform supports."""
        vectors = self.compute_vectors_with_torch(inputs)
        value = self.average_samples(vectors) if self.per_sample else vectors
        return self._move_result(value, inputs["preds"].device)

    def compute_vectors_with_torch(self, inputs: Inputs) -> Tensor:
        """Compute what a plan's compute kernel returns: the result before `average_samples`."""
        compiled, programs = self._get_compiled(inputs), self.programs
        batch, device = compiled.validate_batch(inputs), get_state_device(inputs["preds"].device)
        dtype, sample_count = self._get_result_dtype(inputs), self._count_samples(batch)
        inputs = {name: value.to(device) for name, value in batch.align_inputs(inputs).items()}
        if not programs.is_differentiable:
            tracked = () if compiled.stores_samples else programs.gradient_inputs
            inputs = {
                name: value if name in tracked else value.detach() for name, value in inputs.items()
            }
        states = inputs["preds"].new_zeros((sample_count, compiled.state_size), dtype=torch.float64)
        if batch.shape.element_count:
            update_program = programs.get_differentiable_update_program(batch.signature)
            states = accumulate_batch(update_program, states, inputs, batch.shape)
        else:  # The empty sums connect the result to the autograd graph of the inputs.
            states = states + sum(value.sum() for value in inputs.values())
        aux_inputs = None
        if compiled.stores_samples:
            sample_program = programs.get_sample_program(batch.signature)
            channels = evaluate_elementwise_program(sample_program, inputs, batch.shape)
            aux_input_count = 1 + 2 * len(programs.layout.order_statistics)
            aux_inputs = custom_ops.order_statistics_op(
                self.handle, torch.stack(channels)[:, 0].mT, aux_input_count
            )
        vectors = evaluate_compute_program(
            programs.result_program, compiled.output_count, states, aux_inputs
        ).to(dtype)
        if states.is_cpu and type(states) is Tensor and not is_transformed():
            compiled.warn_failed_checks(states)
        if self.per_sample:
            return vectors
        return vectors[0] if programs.is_per_output else vectors[0, 0]

    def compute_aux_inputs(self, samples: Tensor) -> Tensor:
        """Return the order statistics of `samples`, which is shaped (channels, rows, outputs)."""
        sample_buffer.validate_size(None, samples.nbytes)
        return self._compile(samples.shape[-1]).compute_aux_inputs(samples)

    def average_samples(self, vectors: Tensor) -> Tensor:
        """Return the sum of each term's mean over its valid samples, under `per_sample`."""
        total, count = vectors.sum(0).view(2, len(self.spec.entries), -1)
        means: Tensor = total / count.detach().clamp(min=1)
        return means.sum(0) if self.programs.is_per_output else means.sum()

    def _convert_arguments(self, arguments: dict[str, Any]) -> Inputs:
        spec, owner = self.spec, _format_keys(entry.key for entry in self.spec.entries)
        validate_input_names(owner, arguments, spec.required_input_names, spec.accepted_input_names)
        return convert_inputs(arguments, CPU, spec.names, self.programs.layout.levels)

    def _get_compiled(self, inputs: Inputs) -> CompiledPrograms:
        """Return the programs for the number of outputs that `inputs` have."""
        if self._metric_output_count is not None:
            return self._compile(self._metric_output_count)
        spec, layout = self.spec, self.programs.layout
        shape = get_element_shape(inputs["preds"], layout.last_axis_size)
        output_count = infer_output_count(shape, spec.options.dim)
        if len(shape) < 2 and spec.options.dim is not None:
            # A row-level score without extra inputs, such as a cosine, reads 1-D data as one row.
            is_one_row = not layout.per_output_slot_count and not spec.extra_input_names
            default_count = max(1, int(math.prod(shape))) if is_one_row else 1
            output_count = self._declared_output_count or default_count
        return self._compile(spec.resolve_output_count(output_count))

    def _get_result_dtype(self, inputs: Inputs) -> torch.dtype:
        has_float64 = torch.float64 in (inputs["preds"].dtype, inputs["target"].dtype)
        return torch.float64 if has_float64 or self._metric_output_count else torch.float32

    def _move_result(self, value: Tensor, input_device: torch.device) -> Tensor:
        # MPS has no float64, so a metric's value stays on the device of its state.
        return value if self._metric_output_count else value.to(input_device)

    def _count_samples(self, batch: BatchSpec) -> int:
        """Return the number of separately scored samples, after validating the batch's shape."""
        shape = batch.shape
        if self.per_sample and (len(shape.sizes) < 3 or shape.axis == 0):
            raise ValueError(
                f"`per_sample` needs sequences, but `preds` has shape {shape.sizes}. Pass axes "
                "for samples, time and outputs; or with `dim=None`, for samples and time."
            )
        sample_count = max(1, shape.sizes[0]) if self.per_sample else 1
        if self._should_warn_of_shape:
            for entry in self.spec.entries:
                row_count = shape.row_count // sample_count
                self._warn_if_too_small(entry, row_count, shape.sizes[shape.axis])
        return sample_count

    def _warn_if_too_small(self, entry: ScoreEntry, row_count: int, output_count: int) -> None:
        """Warn once if no batch of this shape has a gradient of the score `entry`."""
        key, score, _ = entry
        min_rows, min_outputs = (
            BUILT_IN_SCORES[score.name].min_loss_shape if score.metadata.builtin_name else (1, 1)
        )
        element_count = row_count * (output_count if self.spec.options.reduction == "pooled" else 1)
        # Comparing a symbolic size would constrain an exported program's dynamic shape.
        has_few_rows = type(element_count) is int and (
            0 < element_count < min_rows or (element_count == 1 and needs_several_rows(score.graph))
        )
        if has_few_rows or (type(output_count) is int and output_count < min_outputs):
            self._should_warn_of_shape = False
            remedy = "more rows, as with `drop_last=True`" if has_few_rows else "more outputs"
            warn_user(
                f"Loss({key!r}) is undefined or constant for {row_count} row(s) of {output_count} "
                f"output(s){' per sample' if self.per_sample else ''}, so this batch has a zero "
                f"gradient. Pass {remedy}, or set `dim` to the axis of the outputs."
            )


def create_functional_spec(
    scores: Sequence[tuple[ScoreDefinition, Mapping[str, Any]]], options: Mapping[str, Any]
) -> MetricSpec:
    """Create the spec of a functional or a loss.

    Args:
        scores: The definition of each term, with the parameters that are already bound.
        options: The common options, and parameters, which go to every score that accepts them.
    """
    definitions, kwargs = [definition for definition, _ in scores], dict(options)
    owner = _format_keys(definition.name for definition in definitions)
    names = next(filter(None, (item.extract_names(kwargs) for item in definitions)), None)
    common, parameters = split_options(
        owner, _validation.align_labeled_options(names, kwargs), definitions
    )
    entries = []
    for definition, bound in scores:
        accepted = {name: parameters[name] for name in definition.parameters if name in parameters}
        entries.append(create_entry(definition.trace({**bound, **accepted})))
    spec = MetricSpec(tuple(entries), common, names)
    spec.validate_reduction(owner)
    if common.reduction == "none" and common.output_weights is not None:
        raise ValueError(
            "`output_weights` apply to the mean over outputs, but `reduction` is 'none'. "
            "Remove one of the two."
        )
    for entry in entries:
        if common.reduction == "none" and not entry.is_per_output:
            raise ValueError(
                f"{owner} got reduction='none', but `{entry.key}` computes one value for all "
                "outputs. Remove `reduction` or that score."
            )
    return spec


def _format_keys(keys: Iterable[str]) -> str:
    return " + ".join(f"`{key}`" for key in keys)


def bind_inputs(
    positional_names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return the inputs of a call by name, omitting those that are None."""
    if len(args) == 2 and not kwargs:
        return {"preds": args[0], "target": args[1]}
    names = positional_names[: len(args)]
    if len(args) > len(names) or any(name in kwargs for name in names):
        raise TypeError(
            f"Too many inputs: got {len(args)} by position and {list(kwargs)} by keyword. Only "
            f"{', '.join(positional_names)} may be positional, and each may be passed once."
        )
    arguments = dict(zip(names, args, strict=True)) | kwargs
    return {name: value for name, value in arguments.items() if value is not None}


def call_under_dynamo(handle: str, arguments: dict[str, Any]) -> Any:
    """Call the functional `handle` as an operator, or after a graph break for non-tensor inputs."""
    if not all(isinstance(value, Tensor) for value in arguments.values()):
        return custom_ops.call_eagerly(custom_ops.call_function, handle, arguments)
    return custom_ops.score_op(handle, " ".join(arguments), list(arguments.values()))
