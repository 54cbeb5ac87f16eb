"""`Suite`: several scores as one metric."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from torchmetrics_pad import _validation
from torchmetrics_pad.core.arguments import pop_sync_options
from torchmetrics_pad.core.definition import BUILT_IN_SCORES, ScoreDefinition, trace_built_in
from torchmetrics_pad.core.docstrings import build_suite_docstring
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.score import Score
from torchmetrics_pad.core.spec import ScoreEntry, create_suite_spec, split_options
from torchmetrics_pad.ir.expr import Expr
from torchmetrics_pad.ir.placeholders import collect_inputs, collect_quantile_levels, reads_members

type Scores = Mapping[str, Score | str] | Sequence[Score | str]


class Suite(BaseMetric):
    """Compute several scores with one pass over each batch and one synchronization.

    Args:
        scores: A list of custom scores and keys of built-in scores, or a mapping from result keys
            to either. The parameters of the built-in scores are keyword arguments of the suite.
    """

    _default_scores: ClassVar[Sequence[Score]] = ()
    _optional_scores: ClassVar[Sequence[Score]] = ()

    def __init_subclass__(
        cls, scores: Sequence[Score] = (), optional: Sequence[Score] = (), example_output: str = ""
    ) -> None:
        """Declare a built-in suite and generate its docstring.

        Args:
            scores: The scores that the suite computes by default.
            optional: The scores that its options can enable.
            example_output: The expected output of the example in the docstring.
        """
        if scores:
            cls._default_scores, cls._optional_scores = scores, optional
            cls.__doc__ = build_suite_docstring(
                cls, _get_definitions(scores), _get_definitions(optional), example_output
            )

    def __init__(
        self,
        scores: Scores,
        num_outputs: int | None = None,
        *,
        names: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        self._init_from_options(num_outputs, names, {**options, "scores": scores})

    def _init_from_options(
        self,
        num_outputs: int | None,
        names: Sequence[str] | None,
        options: Mapping[str, Any],
        enabled_scores: Sequence[Score] = (),
    ) -> None:
        """Initialize the suite. `enabled_scores` are the optional scores that are enabled.

        The default scores determine the inputs of `update`, even if `options` selects others.
        """
        defaults = _get_definitions([*self._default_scores, *enabled_scores])
        display_name, sync_options = type(self).__name__, pop_sync_options(kwargs := dict(options))
        prefix = _validation.validate_str("prefix", kwargs.pop("prefix", ""))
        selection = kwargs.pop("scores", None)
        selected: dict[str, ScoreDefinition | Score]
        if selection is None and defaults:
            selected = {definition.metadata.key: definition for definition in defaults}
        else:
            selected = {
                key: find_score("scores", score, kwargs)
                for key, score in _index_by_key(selection).items()
            }
        built_ins = [score for score in selected.values() if isinstance(score, ScoreDefinition)]
        available = _get_definitions([*self._default_scores, *self._optional_scores]) + built_ins
        names = _resolve_names(names, available, kwargs)
        common, parameters = split_options(
            display_name, _validation.align_labeled_options(names, kwargs), available
        )

        entries = []
        for key, score in selected.items():
            traced = (
                score.trace(names)
                if isinstance(score, Score)
                else trace_built_in(score.name, parameters)
            )
            visibility = traced.metadata.visibility if selection is None or names else "everywhere"
            entries.append(ScoreEntry(key, traced, visibility))
        _validate_parameters_used(display_name, parameters, defaults + built_ins)
        default_graphs = [trace_built_in(default.name, parameters).graph for default in defaults]
        if defaults:
            _validate_score_inputs(display_name, entries, default_graphs)
        if reads_members(default_graphs):
            # These scores read the members, so that a selection of point scores uses their mean.
            entries += [
                ScoreEntry(f"\t{definition.name}", definition.trace({}), "nowhere")
                for definition in defaults[0].suite_auxiliary_scores
                if not any(definition in score.suite_auxiliary_scores for score in built_ins)
            ]
        spec = create_suite_spec(entries, common, parameters, names, collect_inputs(default_graphs))
        spec.validate_reduction(display_name)
        super().__init__(spec, spec.resolve_output_count(num_outputs), **sync_options)
        self.display_name, self.prefix = display_name, prefix
        self.get_result_index()  # This raises if two result keys collide.


def find_score(argument: str, score: Any, parameters: Collection[str]) -> Score | ScoreDefinition:
    """Return a `Score` unchanged, or look up the built-in score that has the key `score`.

    If built-in scores share the key, the one whose required parameters best match `parameters` is
    returned. `argument` is the parameter name for error messages.
    """
    if isinstance(score, Score):
        return score
    if not isinstance(score, str):
        raise TypeError(
            f"`{argument}` takes keys of built-in scores, or functions decorated with "
            f"`formula.score`, but got {score!r}."
        )
    candidates: dict[str, list[ScoreDefinition]] = {}
    for definition in BUILT_IN_SCORES.values():
        if definition.metadata.visibility != "nowhere":
            candidates.setdefault(definition.metadata.key, []).append(definition)
    return max(
        candidates[_validation.validate_choice(argument, score, list(candidates))],
        key=lambda match: sum(
            1 if name in parameters else -1 for name in match.required_parameters
        ),
    )


def _get_definitions(scores: Sequence[Score]) -> list[ScoreDefinition]:
    return [score.definition for score in scores]


def _index_by_key(scores: Any) -> dict[str, Any]:
    """Return the argument `scores` as a dict with validated result keys."""
    if isinstance(scores, Mapping):
        keys, values = list(scores), list(scores.values())
    elif _validation.is_sequence(scores):
        values = list(scores)
        keys = [
            item.definition.metadata.key if isinstance(item, Score) else item for item in values
        ]
    else:
        raise TypeError(f"`scores` must be a list or a mapping of scores, but got {scores!r}.")
    return dict(zip(_validation.validate_names("scores", keys), values, strict=True))


def _resolve_names(
    names: Sequence[str] | None, definitions: Sequence[ScoreDefinition], parameters: dict[str, Any]
) -> tuple[str, ...] | None:
    """Return the output names, from `names` or from a parameter that carries them."""
    declared = None if names is None else _validation.validate_names("names", names)
    for definition in definitions:
        if (extracted := definition.extract_names(parameters)) is not None:
            if declared not in (None, extracted):
                raise ValueError(
                    f"`names` is {names}, but `thresholds` has the names {extracted}. Omit `names`."
                )
            return extracted
    return declared


def _validate_parameters_used(
    owner: str, parameters: Mapping[str, Any], definitions: Sequence[ScoreDefinition]
) -> None:
    """Raise `ValueError` for a parameter of optional scores that have not been enabled."""
    used = {name for definition in definitions for name in definition.parameters}
    for name, value in parameters.items():
        if value is not None and name not in used:
            raise ValueError(
                f"{owner} got {name}={value!r}, but none of its scores takes `{name}`. Remove it, "
                f"or enable the scores that take it, as `help({owner})` describes."
            )


def _validate_score_inputs(
    owner: str, entries: Sequence[ScoreEntry], default_graphs: Sequence[Expr]
) -> None:
    """Raise `ValueError` if a built-in score needs an input that no default score has."""
    # Every suite accepts the input of the skill scores.
    accepted = {"reference", *(input_spec.name for input_spec in collect_inputs(default_graphs))}
    has_levels = bool(collect_quantile_levels(default_graphs))
    for key, score, _ in entries:
        missing = [
            input_spec.name
            for input_spec in collect_inputs([score.graph])
            if not input_spec.optional and input_spec.name not in accepted
        ]
        if collect_quantile_levels([score.graph]) and not has_levels:
            missing.append("quantiles")
        if reads_members([score.graph]) and not reads_members(default_graphs):
            missing.append("members")
        if missing and score.metadata.builtin_name:
            raise ValueError(
                f"The score {key!r} needs `{missing[0]}`, which this {owner} does not accept. "
                "Use a suite that accepts it, or `Suite`."
            )


Suite.__doc__ = build_suite_docstring(Suite, [], [], "{'mae': 0.2, 'spearman': 0.6}")
