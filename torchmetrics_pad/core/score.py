"""`Score`: a formula that can be called on a batch or turned into a metric."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack, overload

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchmetrics_pad import _validation
from torchmetrics_pad.core import custom_ops
from torchmetrics_pad.core.arguments import MetricOptions
from torchmetrics_pad.core.cache import BoundedCache
from torchmetrics_pad.core.definition import ScoreDefinition, TracedScore
from torchmetrics_pad.core.functional_score import (
    FunctionalScore,
    bind_inputs,
    call_under_dynamo,
    create_functional_spec,
)
from torchmetrics_pad.core.inputs import Data
from torchmetrics_pad.core.parametric import Functional, TemplateCache
from torchmetrics_pad.core.score_metric import FormulaMetric
from torchmetrics_pad.core.serialization import pickling
from torchmetrics_pad.core.spec import MetricSpec
from torchmetrics_pad.lowering.options import OPTIONS

_SCALAR_TYPES = frozenset([int, float, bool, str, type(None)])
_OPTIONS_CACHE_SIZE = 256


class Score:
    """A formula with its metadata, as the decorator `formula.score` returns it.

    Called with only keyword arguments, it returns a `Score` with those parameters bound. Called
    with `preds` and `target`, it is a functional: it scores that batch, with gradients where the
    formula has any. The formula runs on the first call with each set of options, and new values of
    its parameters reuse the same kernels.

    Args:
        definition: The formula and its metadata.
        parameters: The values of the parameters that are bound.
        templates: The kernels that this score shares with the one whose parameters it binds.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Overshoot")
        ... def overshoot(x, *, margin: float = 0.0):
        ...     return f.mean(f.maximum(x.error - margin, 0))
        >>> overshoot([3.0, 1.0], [1.0, 2.0]).item()
        1.0
        >>> overshoot(margin=1)
        overshoot(margin=1)
        >>> overshoot(margin=1)([3.0, 1.0], [1.0, 2.0]).item()
        0.5
    """

    def __init__(
        self,
        definition: ScoreDefinition,
        parameters: Mapping[str, Any] | None = None,
        templates: TemplateCache | None = None,
    ) -> None:
        self.definition, self.parameters = definition, dict(parameters or {})
        function = definition.function
        self.__name__, self.__qualname__ = function.__name__, function.__qualname__
        self.__module__, self.__doc__ = function.__module__, function.__doc__
        self._templates = templates or TemplateCache(definition)
        self._option_names = self._templates.option_names
        self._functionals: BoundedCache[Functional] = BoundedCache(_OPTIONS_CACHE_SIZE)
        self._bound_scores: BoundedCache[Score] = BoundedCache(_OPTIONS_CACHE_SIZE)
        self._handle = custom_ops.register_owner(self)

    @overload
    def __call__(self, preds: Data, target: Data, /, *inputs: Data, **options: Any) -> Tensor: ...

    @overload
    def __call__(self, /, **parameters: Any) -> "Score": ...

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not args and "preds" not in kwargs:
            return partial(self, **kwargs) if is_dynamo_compiling() else self._bind(kwargs)
        options = (
            {name: kwargs.pop(name) for name in [*kwargs] if name in self._option_names}
            if kwargs
            else kwargs
        )
        if is_dynamo_compiling():
            if not _is_constant(options):
                return custom_ops.call_eagerly(self, *args, **kwargs, **options)
            handle, names = _describe_functional(self._handle, _specialize(options)).split(":")
            return call_under_dynamo(handle, bind_inputs(names.split(), args, kwargs))
        functional = self._functionals.get(key := _get_cache_key(options) if options else ())
        if functional is None:
            functional = self._create_functional(key, options)
        return functional(bind_inputs(functional.positional_names, args, kwargs))

    def metric(
        self, num_outputs: int | None = None, **options: Unpack[MetricOptions]
    ) -> FormulaMetric:
        """Create a `torchmetrics.Metric` that accumulates the score over batches.

        Args:
            num_outputs: The number of outputs. By default, it is inferred from the first batch.
            **options: The score's parameters and the options that every metric class accepts.

        Returns:
            A new metric.

        Example:
            >>> from torchmetrics_pad import formula as f
            >>> @f.score("Overshoot")
            ... def overshoot(x):
            ...     return f.mean(f.maximum(x.error, 0))
            >>> metric = overshoot.metric()
            >>> metric.update([3.0, 1.0], [1.0, 2.0])
            >>> metric.compute().item()
            1.0
        """
        return FormulaMetric(self.definition, num_outputs, {**self.parameters, **options})

    def trace(self, names: Sequence[str] | None = None) -> TracedScore:
        """Trace the formula with the bound parameters. Suites call this.

        Args:
            names: The names of the outputs, which order the parameters that are labeled by name.

        Returns:
            The graph of the formula, with its metadata.
        """
        return self.definition.trace(_validation.align_labeled_options(names, self.parameters))

    def create_spec(self, options: Mapping[str, Any]) -> MetricSpec:
        """Create the configuration of a functional or a loss.

        Args:
            options: The score's parameters and the common options.

        Returns:
            A spec that has this score as its only entry.

        Raises:
            TypeError: If an option is unknown or has the wrong type.
            ValueError: If an option is out of range or would have no effect.
        """
        return create_functional_spec([(self.definition, self.parameters)], options)

    def get_functional(self, options: Mapping[str, Any]) -> Functional:
        """Return the cached implementation of a direct call, creating it if necessary.

        Args:
            options: The score's parameters and the common options.

        Returns:
            A callable that scores a dict of inputs.
        """
        key = _get_cache_key(options)
        return self._functionals.get(key) or self._create_functional(key, options)

    def _create_functional(self, key: Hashable, options: Mapping[str, Any]) -> Functional:
        common: dict[str, Any] = {}
        parameters = self.parameters.copy()
        for name, value in options.items():
            (common if name in OPTIONS else parameters)[name] = value
        common_key = _get_cache_key(common) if common else ()
        functional = self._templates.find_functional(parameters, common, common_key)
        return self._functionals.store(
            key, functional or FunctionalScore(self.create_spec(options))
        )

    def _bind(self, parameters: dict[str, Any]) -> "Score":
        if (score := self._bound_scores.get(key := _get_cache_key(parameters))) is None:
            score = Score(self.definition, self.parameters | parameters, self._templates)
            self.definition.validate(score.parameters)
            self._bound_scores.store(key, score)
        return score

    def __reduce__(self) -> Any:
        return pickling.reduce_score(self)

    def __deepcopy__(self, memo: Any) -> "Score":
        return self

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.parameters.items())
        return f"{self.__name__}({arguments})"


@custom_ops.mark_trace_constant
def _describe_functional(score_handle: str, options: dict[str, Any]) -> str:
    """Return a functional's handle and positional names as a string, which Dynamo can embed."""
    functional = custom_ops.OWNERS[score_handle].get_functional(options)
    return f"{functional.handle}:{' '.join(functional.positional_names)}"


def _specialize(value: Any) -> Any:
    """Replace the numbers that Dynamo has made symbolic with guarded constants."""
    # The import is slow, but Dynamo has already loaded the module.
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, dict):
        return {name: _specialize(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_specialize(item) for item in value]
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _is_constant(value: Any) -> bool:
    """Return whether `value` consists only of Python scalars, strings and None."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return all(_is_constant(item) for item in value)
    return value is None or isinstance(value, (int, float, str))


def _get_cache_key(options: Mapping[str, Any]) -> Hashable:
    """Return a key that distinguishes True from 1 and holds a tensor's current values."""
    key: tuple[Any, ...] = ()
    for name, value in options.items():
        if (cls := type(value)) not in _SCALAR_TYPES:
            items = list(value.items()) if hasattr(value, "items") else value
            if not _is_constant(value := _validation.to_hashable(items)):
                value = object()  # It equals no other value, so the lookup always misses.
        key += (name, cls, value)
    return key
