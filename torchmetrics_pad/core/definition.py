"""Traces a score's Python function, with values for its parameters, into an expression graph."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from numbers import Real
from types import FunctionType
from typing import Any, NamedTuple, get_args

from torchmetrics_pad import _validation
from torchmetrics_pad._validation import Option
from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.expr import (
    OUTPUTS,
    Expr,
    FormulaError,
    Op,
    OperandError,
    as_expr,
    as_float,
    collect_interned_nodes,
)
from torchmetrics_pad.ir.placeholders import Sample
from torchmetrics_pad.ir.reductions import ELEMENT_DOMAIN
from torchmetrics_pad.ir.runtime_constants import RuntimeConstants, call_with_constants
from torchmetrics_pad.reporting.snapshot import ScoreMetadata

if sys.version_info >= (3, 14):
    from annotationlib import Format

type Formula = Callable[..., Expr]
type _ParameterItems = tuple[tuple[str, Any], ...]

# The built-in scores by function name. Custom scores are not registered, so they cannot collide.
BUILT_IN_SCORES: dict[str, "ScoreDefinition"] = {}
_PREDEFINED_NODES = {Sample.preds, Sample.target, Sample.error, Sample.members, ELEMENT_DOMAIN}


@dataclass(frozen=True, eq=False)
class TracedScore:
    """A score's graph for one value of each of its parameters.

    Attributes:
        name: The name of the score's function.
        metadata: How reports present the score.
        graph: The expression that the function returned.
        parameters: The validated value of every parameter.
        per_output_values: The parameters and constants that have one value per output, by name.
        auxiliary_scores: Hidden scores that the score's report section reads.
    """

    name: str
    metadata: ScoreMetadata
    graph: Expr
    parameters: Mapping[str, Any]
    per_output_values: tuple[tuple[str, tuple[Any, ...]], ...]
    auxiliary_scores: tuple["TracedScore", ...] = ()

    def __deepcopy__(self, memo: Any) -> "TracedScore":
        return self


class Recording(NamedTuple):
    """A graph with runtime constants, their values, and the validated parameters of that run."""

    graph: Expr
    constants: RuntimeConstants
    parameters: _ParameterItems


def trace_built_in(name: str, parameters: Mapping[str, Any]) -> TracedScore:
    """Trace the built-in score `name`, ignoring the `parameters` that it does not accept."""
    definition = BUILT_IN_SCORES[name]
    return definition.trace(
        {key: value for key, value in parameters.items() if key in definition.parameters}
    )


class ScoreDefinition:
    """A score's function and metadata, before its parameters have values.

    Args:
        function: The formula, which takes a `Sample` and the score's parameters.
        metadata: How reports present the score.
        auxiliary_scores: Scores that its report section reads and that no result includes.
        suite_auxiliary_scores: Further auxiliary scores, which only a suite accumulates.
        min_loss_shape: The fewest rows and outputs for which the gradient can be nonzero.
        example_output: The expected output of the example in the generated docstrings.
        get_label: Returns the label for the values of the parameters, if it depends on them.
    """

    def __init__(
        self,
        function: Formula,
        metadata: ScoreMetadata,
        auxiliary_scores: Sequence["ScoreDefinition"] = (),
        suite_auxiliary_scores: Sequence["ScoreDefinition"] = (),
        min_loss_shape: tuple[int, int] = (1, 1),
        example_output: str = "",
        get_label: Callable[[Mapping[str, Any]], str] | None = None,
    ) -> None:
        self.function, self.metadata, self.name = function, metadata, function.__name__
        self.auxiliary_scores = auxiliary_scores
        self.suite_auxiliary_scores = suite_auxiliary_scores
        self.min_loss_shape, self.example_output = min_loss_shape, example_output
        self._get_label = get_label
        _, *parameters = inspect.signature(_strip_annotations(function)).parameters.values()
        self.parameters = {parameter.name: parameter for parameter in parameters}
        self.options: dict[str, Option] = {
            name: option
            for name in (self.parameters if metadata.builtin_name else ())
            for option in get_args(self._annotations[name])
            if isinstance(option, Option)
        }
        self.required_parameters = [
            parameter.name for parameter in parameters if parameter.default is parameter.empty
        ]
        self._trace_cached = lru_cache(maxsize=256)(self._trace)
        self._is_sequence_parameter = cache(self._is_declared_as_sequence)
        self._validated_types: set[tuple[type, ...]] = set()
        self._can_record: bool | None = None

    @cached_property
    def _annotations(self) -> dict[str, Any]:
        """The annotation of each parameter. An undefined name remains a forward reference."""
        if sys.version_info >= (3, 14):
            signature = inspect.signature(self.function, annotation_format=Format.FORWARDREF)
        else:
            signature = inspect.signature(self.function)
        return {name: parameter.annotation for name, parameter in signature.parameters.items()}

    def trace(self, parameters: Mapping[str, Any]) -> TracedScore:
        """Trace the score with `parameters`. Equal traces return the same object.

        A custom formula runs on every call, because its globals and closures may have changed.
        """
        items = self._bind_parameters(parameters)
        graph = None if self.metadata.builtin_name else self._build_graph(items)
        try:
            hash(items)
        except TypeError:
            return self._trace(items, "", graph)
        # The `repr` distinguishes True from 1.
        return self._trace_cached(items, repr(items), graph)

    def record(self, parameters: Mapping[str, Any]) -> Recording | None:
        """Run the formula with its numbers as runtime constants.

        Returns None if `parameters` name the outputs, or if the formula keeps nodes between runs,
        as a memoized helper does: they would refer to the constants of an earlier run.
        """
        if self.options and self.extract_names(parameters := dict(parameters)):
            return None
        items = self._bind_parameters(parameters)
        if self._can_record is None:
            self.detect_retained_nodes(items)
        if not self._can_record:
            return None
        constants = RuntimeConstants()
        graph = call_with_constants(constants, self._run_formula, items)
        constants.is_recording = False
        return Recording(graph, constants, items)

    def detect_retained_nodes(self, items: _ParameterItems) -> None:
        """Disable `record` if a run with `items` returns a node that it did not build itself."""
        run_formula = partial(call_with_constants, None, self._run_formula, items)
        run_formula()  # This fills any cache, so that the second run reads it.
        graph, built_nodes = collect_interned_nodes(run_formula)
        is_rebuilt = (built_nodes | _PREDEFINED_NODES).issuperset(traversal.toposort([graph]))
        self._can_record = is_rebuilt and self._can_record is not False

    def validate(self, parameters: Mapping[str, Any]) -> None:
        """Raise the errors in `parameters` and in the structure of the formula.

        Any other error is left to `trace`: it may come from a missing parameter's placeholder, or
        from a variable that is assigned before a metric is built. The structure is checked once for
        each combination of types, because a parameter may change in every training step.
        """
        placeholders = dict.fromkeys(self.required_parameters, 0.5)
        items = self._bind_parameters({**placeholders, **parameters})
        if (types := tuple([type(value) for _, value in items])) in self._validated_types:
            return
        try:
            self._build_graph(items)
        except Exception as error:
            if isinstance(error, FormulaError) and not isinstance(error, OperandError):
                raise
        self._validated_types.add(types)

    def extract_names(self, parameters: dict[str, Any]) -> tuple[str, ...] | None:
        """Return the output names that a parameter carries, as a mapping of thresholds does.

        That entry of `parameters` is replaced by its values.
        """
        for name, option in self.options.items():
            if option.split_names and parameters.get(name) is not None:
                names, parameters[name] = option.split_names(parameters[name])
                return names
        return None

    def _bind_parameters(self, parameters: Mapping[str, Any]) -> _ParameterItems:
        """Return the validated value of every parameter, with defaults filled in."""
        for name in parameters:
            if name not in self.parameters:
                raise TypeError(
                    f"`{self.name}` got an unexpected argument `{name}`. "
                    f"Its parameters are: {', '.join(self.parameters) or 'none'}."
                )
        values = {}
        for name, parameter in self.parameters.items():
            value, option = parameters.get(name, parameter.default), self.options.get(name)
            if value is parameter.empty or (value is None and name in self.required_parameters):
                raise TypeError(
                    f"`{name}` is None or missing, but `{self.name}` requires it."
                    + (f" {option.help}" if option else "")
                )
            if option:
                value = option.validate(name, value)
            elif type(value) is not float:
                value = _validation.to_hashable(value)
            values[name] = value
        return tuple(values.items())

    def _is_declared_as_sequence(self, name: str) -> bool:
        """Return whether the parameter is declared as a sequence, not as a per-output value."""
        annotation = self._annotations[name]
        if annotation is inspect.Parameter.empty:
            return _validation.is_sequence(self.parameters[name].default)
        annotation = get_args(annotation)[0] if name in self.options else annotation
        text = str(getattr(annotation, "__forward_arg__", annotation))
        return bool(re.match(r"(<class ')?([\w.]+\.)?(Sequence|[Tt]uple|[Ll]ist)\b", text))

    def _is_per_output(self, name: str, value: Any) -> bool:
        if not isinstance(value, tuple) or not value or self._is_sequence_parameter(name):
            return False
        return all(type(item) is float or isinstance(item, Real) for item in value)

    def _trace(self, items: _ParameterItems, cache_key: str, graph: Expr | None) -> TracedScore:
        graph, parameters = self._build_graph(items) if graph is None else graph, dict(items)
        constants = traversal.find_nodes([graph], Op.CONSTANT)
        per_output_values = (
            *(item for item in items if self._is_per_output(*item)),
            *((self.name, node.attr) for node in constants if node.axes),
        )
        auxiliary_scores = tuple(
            trace_built_in(definition.name, parameters) for definition in self.auxiliary_scores
        )
        metadata = self.metadata
        if self._get_label is not None:
            metadata = replace(metadata, label=self._get_label(parameters))
        return TracedScore(
            self.name, metadata, graph, parameters, per_output_values, auxiliary_scores
        )

    def _run_formula(self, items: _ParameterItems) -> Expr:
        arguments = {
            name: as_expr(value) if self._is_per_output(name, value) else value
            for name, value in items
        }
        return as_float(self.function(Sample(), **arguments))

    def _build_graph(self, items: _ParameterItems) -> Expr:
        try:
            graph = call_with_constants(None, self._run_formula, items)
            _validate_reduced(graph)
            if traversal.find_nodes([graph], Op.RUNTIME_CONSTANT):
                raise FormulaError(
                    "it reuses an expression whose numbers belong to an earlier call. Build its "
                    "expressions in every call, without a cache such as `functools.cache`"
                )
        except FormulaError as error:
            raise type(error)(f"`{self.name}` cannot be a score: {error}.") from error
        except (TypeError, AttributeError) as error:
            # The message names the class of a symbolic value, or the module that lacks a function.
            if not re.search(r"\bExpr\b|\bSample\b|torchmetrics_pad\.formula", str(error)):
                raise
            raise FormulaError(
                f"`{self.name}` cannot be a score: it calls an unknown function ({error}). A "
                "formula may use operators, `**`, `abs`, and the functions of "
                "`torchmetrics_pad.formula`, such as where, minimum, maximum, sqrt, exp, log, erf "
                "and sigmoid."
            ) from error
        return graph


def _strip_annotations(function: Formula) -> Formula:
    """Return a function with the same parameters, whose signature evaluates no annotation."""
    source = inspect.unwrap(function)
    if not isinstance(source, FunctionType) or hasattr(function, "__signature__"):
        return function
    stripped = FunctionType(source.__code__, {}, None, source.__defaults__, source.__closure__)
    stripped.__kwdefaults__ = source.__kwdefaults__
    return stripped


def _validate_reduced(graph: Expr) -> None:
    """Raise `FormulaError` unless `graph` is reduced over every axis but that of the outputs."""
    outer_nodes = traversal.toposort([graph], traversal.is_statistic)
    element_ops = (Op.PLACEHOLDER, Op.INPUT, Op.HAS_INPUT, Op.SCALE, Op.CHECKED)
    has_statistic = any(map(traversal.is_statistic, outer_nodes))
    if not has_statistic or any(node.op in element_ops for node in outer_nodes):
        raise FormulaError(
            "it returns a value that is not summed over the rows. Every use of `x` must be inside "
            "`total`, `mean`, `variance` or `covariance`"
        )
    if graph.axes - {OUTPUTS}:
        raise FormulaError("it returns one value per bin. Reduce the bins with `sum_over`")
