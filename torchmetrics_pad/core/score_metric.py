"""The `torchmetrics.Metric` of a single score."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, NoReturn, Unpack

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from torchmetrics_pad import _torch_compat, _validation
from torchmetrics_pad.core import custom_ops
from torchmetrics_pad.core.arguments import MetricOptions, pop_sync_options
from torchmetrics_pad.core.batch_gradient import attach_gradient, get_functional
from torchmetrics_pad.core.definition import ScoreDefinition
from torchmetrics_pad.core.docstrings import build_example_graph, build_metric_docstring
from torchmetrics_pad.core.inputs import convert_inputs, is_tensor_list
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.programs import is_differentiable
from torchmetrics_pad.core.spec import MetricSpec, create_single_spec, split_options


class FormulaMetric(BaseMetric):
    """The metric of one score, as `Score.metric` returns it.

    The value of `forward` has an autograd graph if the score is differentiable.
    """

    def __init__(
        self, definition: ScoreDefinition, num_outputs: int | None, options: Mapping[str, Any]
    ) -> None:
        display_name = definition.name if type(self) is FormulaMetric else type(self).__name__
        sync_options = pop_sync_options(kwargs := dict(options))
        names = definition.extract_names(kwargs)
        common, parameters = split_options(
            display_name, _validation.align_labeled_options(names, kwargs), [definition]
        )
        spec = create_single_spec(definition.trace(parameters), common, names)
        spec.validate_reduction(display_name)
        super().__init__(spec, spec.resolve_output_count(num_outputs), **sync_options)
        self.display_name = display_name
        if type(self) is FormulaMetric:  # `Metric.__setattr__` rejects these attributes.
            attributes = _get_torchmetrics_attributes(definition)
            self.__dict__.update(attributes, __doc__=definition.function.__doc__)

    def _initialize_transients(self) -> None:
        super()._initialize_transients()
        if type(self) is FormulaMetric:
            self.__dict__["is_differentiable"] = is_differentiable(self.spec.entries[0].score.graph)

    def _trace_forward(self, args: Any, kwargs: Any) -> Any:
        """Update the state, and compute a differentiable value with traceable operators."""
        needs_gradient = self.is_differentiable and (
            _torch_compat.has_implicit_gradients() or _requires_grad((*args, *kwargs.values()))
        )
        has_formula_gradient = needs_gradient and self._get_no_gradient_reason() is None
        if needs_gradient and not has_formula_gradient and is_dynamo_compiling():
            return custom_ops.call_eagerly(FormulaMetric.forward, self, *args, **kwargs)
        value = super()._trace_forward(args, kwargs)
        if not has_formula_gradient:
            return value
        inputs = self._bind_inputs(args, kwargs)
        output_count = custom_ops.infer_output_count(self, inputs["target"])
        handle = _get_functional_handle(self.handle, output_count)
        return custom_ops.score_op(handle, " ".join(inputs), list(inputs.values()))

    def _attach_gradient(self, value: Any, args: Any, kwargs: Any) -> Any:
        if not _requires_grad(arguments := (*args, *kwargs.values())):
            return value
        if (reason := self._get_no_gradient_reason()) is not None:
            return self._attach_error(value, arguments, reason)
        inputs, store = self._bind_inputs(args, kwargs), self.state_store
        # An empty first batch leaves `store.output_count` unset.
        output_count = store.output_count or store.get_compiled(inputs).output_count
        return attach_gradient(value, inputs, partial(_score_batch, self.spec, output_count))

    def _bind_inputs(self, args: Any, kwargs: Any) -> dict[str, Tensor]:
        """Return the arguments of `forward` as tensors, by name."""
        inputs = self._bind_arguments(args, kwargs)
        for argument in inputs.values():
            if not isinstance(argument, Tensor):
                levels = self.compiled.layout.levels
                return convert_inputs(inputs, self.device, self.spec.names, levels)
        return inputs

    def _get_no_gradient_reason(self) -> str | None:
        """Return why the value of `forward` is not the formula's value on the local inputs."""
        if self.overrides_update or self.overrides_compute:
            return "a subclass overrides `update` or `compute`"
        if self.syncs_on_step:
            return "`dist_sync_on_step=True` includes the rows of other ranks"
        return None

    def _attach_error(self, value: Any, arguments: Iterable[Any], reason: str) -> Any:
        """Make `backward` raise, so that a sum of losses cannot drop this term silently."""
        message = (
            f"The value of {self.display_name} has no gradient, because {reason}. Train on `Loss` "
            "or a functional, or detach the value."
        )

        def raise_error(inputs: Any) -> NoReturn:
            raise NotImplementedError(message)

        if not isinstance(value, Tensor):
            return value
        tensors = {
            str(index): argument
            for index, argument in enumerate(arguments)
            if isinstance(argument, Tensor)
        }
        return attach_gradient(value, tensors, raise_error)


class SingleMetric(FormulaMetric):
    """The base of the built-in metric classes.

    `class MeanAbsoluteError(SingleMetric, score=mae)` binds a score to a class and generates the
    docstring of that class.
    """

    definition: ClassVar[ScoreDefinition]

    def __init_subclass__(cls, score: Any = None) -> None:
        if score is not None:
            cls.definition = score.definition
            cls.__doc__ = build_metric_docstring(cls, score.definition)
            cls.is_differentiable = is_differentiable(build_example_graph(score.definition))
            for name, value in _get_torchmetrics_attributes(score.definition).items():
                setattr(cls, name, value)

    def __init__(self, num_outputs: int | None = None, **options: Unpack[MetricOptions]) -> None:
        self._init_from_options(num_outputs, options)

    def _init_from_options(
        self, num_outputs: int | None, options: Mapping[str, Any], **parameters: Any
    ) -> None:
        """Initialize the metric. A subclass whose score has parameters calls this."""
        super().__init__(self.definition, num_outputs, {**options, **parameters})


def _requires_grad(arguments: Iterable[Any]) -> bool:
    """Return whether an argument, or a tensor in a list of rows, requires a gradient."""
    if is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor):
                if argument.requires_grad:
                    return True
            elif is_tensor_list(argument) and _requires_grad(argument):
                return True
    return False


def _score_batch(spec: MetricSpec, output_count: int, inputs: dict[str, Tensor]) -> Tensor:
    return get_functional(spec, output_count)(inputs)


@custom_ops.mark_trace_constant
def _get_functional_handle(metric_handle: str, output_count: int) -> str:
    metric = custom_ops.OWNERS[metric_handle]
    return get_functional(metric.spec, output_count or metric.num_outputs).handle


def _get_torchmetrics_attributes(definition: ScoreDefinition) -> dict[str, Any]:
    """Return the attributes in which TorchMetrics expects a score's direction and bounds."""
    metadata = definition.metadata
    low, high = (None if math.isinf(bound) else float(bound) for bound in metadata.bounds)
    return {
        "higher_is_better": metadata.higher_is_better,
        "plot_lower_bound": low,
        "plot_upper_bound": high,
    }
