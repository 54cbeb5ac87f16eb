"""Functionals whose parameters change between calls, and which therefore share their kernels."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from torchmetrics_pad.core.cache import BoundedCache
from torchmetrics_pad.core.definition import Recording, ScoreDefinition
from torchmetrics_pad.core.functional_score import FunctionalScore, create_functional_spec
from torchmetrics_pad.core.spec import MetricSpec, create_entry
from torchmetrics_pad.ir.expr import Expr, Op, Operand, as_expr, create_constant
from torchmetrics_pad.ir.runtime_constants import RuntimeConstants, call_with_constants
from torchmetrics_pad.ir.traversal import rewrite_graph
from torchmetrics_pad.lowering.options import OPTIONS

_CACHE_SIZE = 256
_FIRST_LOSS_VALUES: BoundedCache[list[Any]] = BoundedCache(_CACHE_SIZE)
_LOSS_TEMPLATES: BoundedCache[FunctionalScore] = BoundedCache(_CACHE_SIZE)


class ParametricFunctional:
    """A template with the constants of one set of parameter values.

    Args:
        template: The functional of a graph with runtime constants.
        constants: Their values.
        create_static: Returns the equivalent functional whose graph holds the values.
    """

    def __init__(
        self,
        template: FunctionalScore,
        constants: RuntimeConstants,
        create_static: Callable[[], FunctionalScore],
    ) -> None:
        self._template, self._constants, self._create_static = template, constants, create_static
        self.positional_names = template.positional_names

    @property
    def handle(self) -> str:
        """The string by which a traced graph refers to an equivalent functional."""
        return self._static.handle

    def __call__(self, arguments: dict[str, Any]) -> Tensor:
        # The template lacks the recorded levels, by which the columns of a frame are selected.
        if self._constants.levels and not isinstance(arguments.get("preds"), Tensor):
            return self._static(arguments)
        return call_with_constants(self._constants, self._template, arguments)

    @cached_property
    def _static(self) -> FunctionalScore:
        return self._create_static()


type Functional = FunctionalScore | ParametricFunctional


class TemplateCache:
    """The templates of a formula's direct calls. Each serves all values that yield its graph."""

    def __init__(self, definition: ScoreDefinition) -> None:
        self.definition = definition
        self.option_names = frozenset([*OPTIONS, *definition.parameters])
        self._seen_options: BoundedCache[bool] = BoundedCache(_CACHE_SIZE)
        self._templates: BoundedCache[FunctionalScore] = BoundedCache(_CACHE_SIZE)

    def find_functional(
        self, parameters: Mapping[str, Any], options: Mapping[str, Any], options_key: Hashable
    ) -> ParametricFunctional | None:
        """Return a template with the constants of `parameters`, or None if they need a full trace.

        That is the case for the first parameters that come with the common `options`, so fixed
        values cost nothing at run time.
        """
        if options_key not in self._seen_options:
            self._seen_options.store(options_key, True)
            return None
        try:
            if (recording := self.definition.record(parameters)) is None:
                return None
            graph, constants, items = recording
            key: tuple[Hashable, ...] = (graph, options_key)
            # The lengths of per-output values determine the number of outputs.
            for name, value in (*enumerate(constants.values), *items):
                if type(value) is tuple:
                    key += (name, len(value))
            template = self._templates.get(key) or self._templates.store(
                key, call_with_constants(None, self._create_template, recording, options)
            )
        except Exception:  # The full trace raises any error again, in terms of the real values.
            return None
        return ParametricFunctional(
            template, constants, partial(self._create_static, template.spec, recording)
        )

    def _create_template(self, recording: Recording, options: Mapping[str, Any]) -> FunctionalScore:
        # A new graph may come from a branch of the formula that has not run before.
        self.definition.detect_retained_nodes(recording.parameters)
        spec = create_functional_spec([(self.definition, dict(recording.parameters))], options)
        return FunctionalScore(_replace_graphs(spec, [recording.graph]))

    def _create_static(self, spec: MetricSpec, recording: Recording) -> FunctionalScore:
        score = self.definition.trace(dict(recording.parameters))
        return FunctionalScore(replace(spec, entries=(create_entry(score),)))


def create_loss_functional(
    spec: MetricSpec, per_sample: bool, term_weights: tuple[float, ...]
) -> Functional:
    """Return the functional of a loss.

    It uses a template if an earlier loss differed only in its constants or its `term_weights`.
    """

    def create_functional(spec: MetricSpec, weights: tuple[Operand, ...]) -> FunctionalScore:
        return FunctionalScore(spec, as_loss=True, per_sample=per_sample, term_weights=weights)

    constants = RuntimeConstants()
    roots = [*(entry.score.graph for entry in spec.entries), *map(create_constant, term_weights)]
    roots = call_with_constants(constants, rewrite_graph, roots, _record_constant)
    constants.is_recording = False
    graphs, weights = roots[: len(term_weights)], tuple(roots[len(term_weights) :])
    lengths = [(name, len(values)) for name, values in spec.per_output_values]
    key = (*roots, spec.options, spec.names, per_sample, *spec.metadata.items(), *lengths)
    if (first_values := _FIRST_LOSS_VALUES.get(key)) is None:
        first_values = _FIRST_LOSS_VALUES.store(key, constants.values)
    if first_values == constants.values:
        return create_functional(spec, term_weights)
    template = _LOSS_TEMPLATES.get(key) or _LOSS_TEMPLATES.store(
        key, create_functional(_replace_graphs(spec, graphs), weights)
    )
    return ParametricFunctional(template, constants, partial(create_functional, spec, term_weights))


def _record_constant(node: Expr, _: object) -> Expr | None:
    return as_expr(node.attr) if node.op is Op.CONSTANT else None


def _replace_graphs(spec: MetricSpec, graphs: Sequence[Expr]) -> MetricSpec:
    entries = (
        entry._replace(score=replace(entry.score, graph=graph))
        for entry, graph in zip(spec.entries, graphs, strict=True)
    )
    return replace(spec, entries=tuple(entries))
