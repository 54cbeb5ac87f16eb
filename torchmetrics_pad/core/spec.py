"""`MetricSpec`: the immutable configuration of a metric, independent of its number of outputs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from torchmetrics_pad import _validation
from torchmetrics_pad.core.definition import (
    BUILT_IN_SCORES,
    ScoreDefinition,
    TracedScore,
    trace_built_in,
)
from torchmetrics_pad.ir.expr import OUTPUTS
from torchmetrics_pad.ir.placeholders import InputSpec, collect_inputs
from torchmetrics_pad.lowering.options import OPTIONS, Options, Reduction
from torchmetrics_pad.reporting.snapshot import ScoreMetadata, Visibility

# What the leading axis of a partitioned state indexes. A bucket is a unit of bootstrap resampling.
type PartitionType = Literal["groups", "buckets", "groups of buckets", "positions"]

# What to use instead of each keyword of TorchMetrics that a metric here does not accept.
_KEYWORD_REPLACEMENTS = {
    "squared": "For `MeanSquaredError(squared=False)`, use `RootMeanSquaredError`, with "
    '`reduction="pooled"` for a single root over all outputs. Omit `squared=True`.',
    "multioutput": 'Use `reduction="none"` for "raw_values", and the default for '
    '"uniform_average". For "variance_weighted", use `RobustR2Score`, or pass the variances of the '
    "targets as `output_weights`.",
    "keep_sequence_dim": 'Pass that axis as `dim`, with `reduction="none"`.',
    "num_outputs": 'A functional infers it. For one value per output, use `reduction="none"`.',
    "variant": 'Only τ-b is computed. Omit `variant="b"`, or use `scipy.stats.kendalltau`.',
    **dict.fromkeys(
        ("t_test", "alternative"),
        "Use `Bootstrap` for a confidence interval, or `scipy.stats.kendalltau` for a p-value.",
    ),
    "targets": "Use `target`.",
    **dict.fromkeys("pq", "The inputs `p` and `q` of a divergence are `preds` and `target`."),
}


class ScoreEntry(NamedTuple):
    """A score of a metric, with its result key and its visibility in results."""

    key: str
    score: TracedScore
    visibility: Visibility

    @property
    def is_per_output(self) -> bool:
        """Whether the score has one value per output before the reduction."""
        return OUTPUTS in self.score.graph.axes


@dataclass(frozen=True)
class MetricSpec:
    """Everything that determines what a metric accumulates and returns.

    Attributes:
        entries: The scores, followed by their hidden auxiliary scores.
        options: The options that all metrics have in common.
        names: The names of the outputs.
        unused_inputs: Inputs that `update` accepts although no selected score reads them.
        is_suite: Whether the result is a dict.
        levels: The quantile levels in `preds`, including those that no score reads.
        partition_type: What the leading axis of the state indexes, if it has one.
    """

    entries: tuple[ScoreEntry, ...]
    options: Options
    names: tuple[str, ...] | None = None
    unused_inputs: tuple[InputSpec, ...] = ()
    is_suite: bool = False
    levels: tuple[float, ...] = ()
    partition_type: PartitionType | None = None

    def __deepcopy__(self, memo: object) -> "MetricSpec":
        return self

    @cached_property
    def visible_entries(self) -> list[ScoreEntry]:
        """The entries that appear in a result."""
        return [entry for entry in self.entries if entry.visibility != "nowhere"]

    @cached_property
    def metadata(self) -> dict[str, ScoreMetadata]:
        """The metadata of each score, by key."""
        return {
            key: replace(score.metadata, visibility=visibility)
            for key, score, visibility in self.entries
        }

    @cached_property
    def inputs(self) -> dict[str, InputSpec]:
        """The score-specific inputs, such as `std`, by name."""
        used = collect_inputs(entry.score.graph for entry in self.entries)
        unused = (input_spec._replace(optional=True) for input_spec in self.unused_inputs)
        return {input_spec.name: input_spec for input_spec in (*unused, *used)}

    @cached_property
    def extra_input_names(self) -> tuple[str, ...]:
        """The required inputs other than `preds` and `target`."""
        return tuple(name for name, input_spec in self.inputs.items() if not input_spec.optional)

    @cached_property
    def required_input_names(self) -> tuple[str, ...]:
        """The inputs that every batch must have, in positional order."""
        return ("preds", "target", *self.extra_input_names)

    @cached_property
    def accepted_input_names(self) -> tuple[str, ...]:
        """The required and the optional inputs."""
        return ("preds", "target", "mask", "weight", *self.inputs)

    @cached_property
    def per_output_values(self) -> list[tuple[str, tuple[Any, ...]]]:
        """The name and the values of every argument that has one value per output."""
        names = [("names", self.names)] if self.names else []
        parameters = [item for entry in self.entries for item in entry.score.per_output_values]
        return [*names, *parameters, *self.options.get_per_output_values()]

    def resolve_output_count(self, num_outputs: int | None) -> int | None:
        """Return the validated number of outputs, or None if the first batch determines it."""
        if num_outputs is not None:
            num_outputs = _validation.validate_int("num_outputs", num_outputs, minimum=1)
        for name, values in self.per_output_values:
            num_outputs = num_outputs or len(values)
            _validation.broadcast_to_outputs(name, values, num_outputs)
        if self.options.dim is not None:
            return num_outputs
        if (num_outputs or 1) != 1:
            raise ValueError(
                f"`dim=None` reads one output, but the other arguments imply {num_outputs}. "
                "Set `dim` to the axis of the outputs."
            )
        return 1

    def get_reduction(self, entry: ScoreEntry) -> Reduction:
        """Return the reduction over outputs that applies to `entry`.

        Under `reduction="sum"`, a suite averages its bounded scores, because a sum of F1 scores or
        of correlations has no meaning.
        """
        is_bounded = entry.score.metadata.bounds[1] < float("inf")
        is_averaged = self.is_suite and is_bounded and self.options.reduction == "sum"
        return "mean" if is_averaged else self.options.reduction

    def validate_reduction(self, owner: str) -> None:
        """Raise `ValueError` if a reduction over outputs is set, but no score is per-output.

        A suite accepts "none", which leaves all of its scores unchanged.
        """
        if any(entry.is_per_output for entry in self.visible_entries):
            return
        for name, value in self.options.get_non_defaults().items():
            if name in ("reduction", "output_weights") and not (self.is_suite and value == "none"):
                raise ValueError(
                    f"{owner} got {name}={value!r}, which combines the values of the outputs, but "
                    f"it computes one value for all outputs. Remove `{name}`."
                )

    def get_non_default_options(self) -> dict[str, Any]:
        """Return the options and built-in scores' parameters that differ from their defaults."""
        return self.options.get_non_defaults() | {
            name: value
            for _, score, _ in self.visible_entries
            if score.metadata.builtin_name
            for name, value in score.parameters.items()
            if value != BUILT_IN_SCORES[score.name].parameters[name].default
        }


def split_options(
    owner: str, kwargs: Mapping[str, Any], definitions: Iterable[ScoreDefinition]
) -> tuple[Options, dict[str, Any]]:
    """Split `kwargs` into the common options and the parameters of `definitions`."""
    accepted = [*OPTIONS, *(name for definition in definitions for name in definition.parameters)]
    for name in kwargs:
        if name not in accepted:
            raise TypeError(
                f"{owner} got an unexpected argument `{name}`. "
                f"{_format_replacement(name)}Its options are: {', '.join(dict.fromkeys(accepted))}."
            )
    options = Options.parse({name: value for name, value in kwargs.items() if name in OPTIONS})
    return options, {name: value for name, value in kwargs.items() if name not in OPTIONS}


def create_entry(score: TracedScore) -> ScoreEntry:
    """Return a visible entry for `score` under its default key."""
    return ScoreEntry(score.metadata.key, score, "everywhere")


def create_single_spec(
    score: TracedScore, options: Options, names: tuple[str, ...] | None = None
) -> MetricSpec:
    """Return the spec of the metric that computes only `score`."""
    entries = _append_auxiliary_entries([create_entry(score)], score.auxiliary_scores)
    return MetricSpec(entries, options, names)


def create_suite_spec(
    entries: Sequence[ScoreEntry],
    options: Options,
    parameters: Mapping[str, Any],
    names: tuple[str, ...] | None,
    unused_inputs: Sequence[InputSpec] = (),
) -> MetricSpec:
    """Return the spec of the suite that computes `entries`."""
    auxiliary_scores = [score for entry in entries for score in entry.score.auxiliary_scores]
    auxiliary_scores += [
        trace_built_in(definition.name, parameters)
        for _, score, _ in entries
        if score.metadata.builtin_name
        for definition in BUILT_IN_SCORES[score.name].suite_auxiliary_scores
    ]
    quantiles = parameters.get("quantiles")
    levels = (
        () if quantiles is None else _validation.validate_quantile_levels("quantiles", quantiles)
    )
    entries = _append_auxiliary_entries(entries, auxiliary_scores)
    return MetricSpec(entries, options, names, tuple(unused_inputs), is_suite=True, levels=levels)


def _append_auxiliary_entries(
    entries: Sequence[ScoreEntry], auxiliary_scores: Iterable[TracedScore]
) -> tuple[ScoreEntry, ...]:
    # A user's key cannot contain a tab, so it cannot collide with these keys.
    hidden = {f"\t{score.name}": score for score in auxiliary_scores}
    return (*entries, *(ScoreEntry(key, score, "nowhere") for key, score in hidden.items()))


def validate_input_names(
    owner: str, received: Collection[str], required: Sequence[str], accepted: Sequence[str]
) -> None:
    """Raise `TypeError` if `received` has a name that is not accepted or lacks a required one."""
    for name in received:
        if name not in accepted:
            raise TypeError(
                f"{owner} got an unexpected argument `{name}`. "
                f"{_format_replacement(name)}Its inputs are {_format_names(accepted)}."
            )
    if any(name not in received for name in required):
        raise TypeError(
            f"{owner} takes {_format_names(required)}, but got {_format_names(received)}."
        )


def _format_replacement(keyword: str) -> str:
    return f"{_KEYWORD_REPLACEMENTS[keyword]} " if keyword in _KEYWORD_REPLACEMENTS else ""


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
