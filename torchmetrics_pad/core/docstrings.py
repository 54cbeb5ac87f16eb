"""Generates the docstrings of metric classes, suites and functionals from their scores.

Nothing is evaluated for an example: the declaration of each score or class supplies the expected
output as text, and tests/core/test_docstrings.py verifies it.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from torchmetrics_pad._validation import Option
from torchmetrics_pad.core.definition import ScoreDefinition
from torchmetrics_pad.core.programs import is_differentiable
from torchmetrics_pad.ir.expr import Expr
from torchmetrics_pad.ir.placeholders import collect_inputs, collect_quantile_levels, reads_members
from torchmetrics_pad.lowering.options import OPTIONS, Options

_NOTATION = "Here `p` is the prediction, `t` is the target, and `e = p − t`."
_CLASS_PARAMETERS = {
    "num_outputs": "The number of outputs. By default, it is inferred from the first batch.",
    "names": "The names of the outputs. They add result keys such as `name/mae`.",
}
_SUITE_PARAMETERS = {
    "scores": "The keys of the scores to compute, in order. Any built-in score is allowed if the "
    "suite accepts its inputs.",
    "prefix": "A prefix for every result key.",
}
_SYNC_PARAMETERS = {"**options": "The options of `torchmetrics.Metric`, such as `process_group`."}
_INPUTS = {
    "preds": "The predictions, as a tensor, array, list or pandas object.",
    "target": "The targets, one per predicted element. NaN marks a missing target.",
    "confidence": "The predicted probability that the error is within the tolerance.",
    "std": "The predicted standard deviation of each element.",
    "reference": "The predictions of a reference model, which are scaled as `preds` is.",
    "pred_status": "The predicted on/off status. By default, `thresholds` determine it.",
    "target_status": "The true on/off status. By default, `thresholds` determine it.",
    "mask": "True for the data to include, with one value per element, row or sequence.",
    "weight": "Frequency weights, with one value per element, row or sequence.",
}
_RESULT_SHAPE = 'A per-output score has one value per output if `reduction="none"`.'
_ERRORS = {
    "TypeError": "If an argument is unknown, missing or of the wrong type.",
    "ValueError": "If an argument is out of range or conflicts with another, or if the shapes or "
    "devices of the inputs do not match.",
}
_EXAMPLE_DATA = {
    "preds": "[[0.1, 0.9, 0.4], [0.6, 0.2, 0.9], [0.9, 0.6, 0.3], [0.3, 0.4, 0.7]]",
    "target": "[[0.3, 0.7, 0.2], [0.1, 0.1, 0.9], [0.8, 0.9, 0.5], [0.4, 0.6, 1.0]]",
    "confidence": "[0.9, 0.6, 0.7, 0.8]",
    "std": "[[0.1, 0.3, 0.2], [0.2, 0.1, 0.1], [0.3, 0.2, 0.4], [0.1, 0.2, 0.1]]",
    "reference": "[[0.5, 0.5, 0.5], [0.5, 0.5, 0.5], [0.5, 0.5, 0.5], [0.5, 0.5, 0.5]]",
}


def build_metric_docstring(cls: type, definition: ScoreDefinition) -> str:
    """Return the docstring of `cls`, the metric class of the score `definition`."""
    description = inspect.cleandoc(definition.function.__doc__ or "")
    return _build_scalar_class_docstring(
        cls, description, definition, {}, definition.example_output
    )


def document_grouped_class[Class: type](
    metric_class: Any, descriptions: Mapping[str, str], example_output: str, **example_options: int
) -> Callable[[Class], Class]:
    """Return a decorator that completes the docstring of a `Grouped` around `metric_class`.

    Args:
        metric_class: The class of the wrapped metric.
        descriptions: The description of each parameter that the decorated class adds.
        example_output: The expected output of the example, which has two groups.
        **example_options: The values of the added parameters in the example.
    """

    def document(cls: Class) -> Class:
        description, parameters = _split_docstring(cls)
        cls.__doc__ = _build_scalar_class_docstring(
            cls,
            description,
            metric_class.definition,
            {**descriptions, **parameters},
            example_output,
            example_options,
        )
        return cls

    return document


def _build_scalar_class_docstring(
    cls: type,
    description: str,
    definition: ScoreDefinition,
    parameters: Mapping[str, str],
    example_output: str,
    group_options: Mapping[str, int] | None = None,
) -> str:
    options = _get_example_parameters([definition]) | dict(group_options or {})
    statements = [
        f"metric = tp.{cls.__name__}({', '.join(_format_keywords(options))})",
        f"metric.update({{inputs}}{', group=[0, 0, 1, 1]' if group_options else ''})",
        "round(metric.compute().item(), 4)",
    ]
    return _join_sections(
        [description, _describe_range_and_direction(definition)],
        _describe_class_parameters(cls, [definition], parameters),
        f"A float64 tensor from `compute` and `forward`. {_RESULT_SHAPE}",
        _format_example([definition], statements, example_output),
    )


def build_suite_docstring(
    cls: type,
    defaults: Sequence[ScoreDefinition],
    optional: Sequence[ScoreDefinition],
    example_output: str,
) -> str:
    """Return the docstring of the suite `cls`, which has `defaults` and can enable `optional`."""
    description, parameters = _split_docstring(cls)
    definitions = [*defaults, *optional]
    score_list = "\n".join(
        _wrap(f"- `{score.metadata.key}`: {_summarize(score)} {_format_range(score)}", "", "  ")
        for score in definitions
    )
    options = _get_example_parameters(defaults) if defaults else {"scores": ["mae", "spearman"]}
    statements = [
        f"suite = tp.{cls.__name__}({', '.join(_format_keywords(options))})",
        "suite.update({inputs})",
        "result = suite.compute()",
        "{key: round(result[key].item(), 4) for key in list(result)[:3]}",
    ]
    return _join_sections(
        [description, *([f"The scores are:\n\n{score_list}", _NOTATION] if definitions else [])],
        _describe_class_parameters(cls, definitions, _SUITE_PARAMETERS | parameters),
        f"A flat dict of float64 tensors from `compute` and `forward`. {_RESULT_SHAPE}",
        _format_example(defaults, statements, example_output),
    )


def document_functional[Function: Callable[..., Any]](score: Any) -> Callable[[Function], Function]:
    """Return a decorator that generates the docstring of the functional of `score`."""
    definition = score.definition

    def document(function: Function) -> Function:
        graph = build_example_graph(definition)
        input_names = ["preds", "target", *(spec.name for spec in collect_inputs([graph]))]
        parameters = {name: _INPUTS[name] for name in (*input_names, "mask", "weight")}
        arguments = ["{inputs}", *_format_keywords(_get_example_parameters([definition]))]
        statements = [
            f"value = tp.functional.{function.__name__}({', '.join(arguments)})",
            "round(value.item(), 4)",
        ]
        gradient = "It is differentiable." if is_differentiable(graph) else "It cannot be a loss."
        function.__doc__ = _join_sections(
            [inspect.cleandoc(score.__doc__ or ""), _describe_range_and_direction(definition)],
            parameters | _describe_score_parameters([definition]) | _describe_common_options(),
            "The score of the batch, as a float32 tensor, or float64 if `preds` or `target` is. "
            f"{_RESULT_SHAPE} {gradient}",
            _format_example([definition], statements, definition.example_output),
        )
        return function

    return document


def document_common_options[Class: type](cls: Class) -> Class:
    """Insert the common options before the `**options` entry in the docstring of `cls`."""
    entries = _format_entries(_describe_common_options())
    docstring = inspect.cleandoc(cls.__doc__ or "")
    cls.__doc__ = docstring.replace("    **options:", f"{entries}\n    **options:")
    return cls


def build_example_graph(definition: ScoreDefinition) -> Expr:
    """Trace a built-in score with the example values of its required parameters."""
    return definition.trace(_get_example_parameters([definition])).graph


def _split_docstring(cls: type) -> tuple[str, dict[str, str]]:
    """Return the handwritten description of `cls` and the entries of its final `Args` section."""
    description, _, section = inspect.cleandoc(cls.__doc__ or "").partition("\n\nArgs:\n")
    entries = re.findall(r"^    (\S+): (.*(?:\n        .*)*)", section, re.MULTILINE)
    return description, {name: " ".join(text.split()) for name, text in entries}


def _summarize(definition: ScoreDefinition) -> str:
    """Return the first paragraph of the score's docstring on one line."""
    return " ".join((definition.function.__doc__ or "").split("\n\n")[0].split())


def _format_range(definition: ScoreDefinition) -> str:
    low, high = (
        f"{bound:g}".replace("inf", "∞").replace("-", "−") for bound in definition.metadata.bounds
    )
    return f"Range: {low} to {high}."


def _describe_range_and_direction(definition: ScoreDefinition) -> str:
    metadata = definition.metadata
    direction = {True: " Higher is better.", False: " Lower is better.", None: ""}
    text = f"{_NOTATION}\n{_format_range(definition)}{direction[metadata.higher_is_better]}"
    if metadata.undefined_reason:
        text += f"\nThe score is undefined, and therefore NaN, if {metadata.undefined_reason}."
    return text


def _describe_class_parameters(
    cls: type, definitions: Iterable[ScoreDefinition], parameters: Mapping[str, str]
) -> dict[str, str]:
    """Describe the named parameters of `cls.__init__`, in order, and then its other options."""
    names = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    entries = {name: text for name, text in _CLASS_PARAMETERS.items() if name in names}
    entries |= {**_describe_score_parameters(definitions), **parameters}
    named = {name: entries[name] for name in names if name in entries}
    return named | entries | _describe_common_options() | _SYNC_PARAMETERS


def _describe_score_parameters(definitions: Iterable[ScoreDefinition]) -> dict[str, str]:
    return {
        name: _describe_option(option, definition.parameters[name].default)
        for definition in definitions
        for name, option in definition.options.items()
    }


def _describe_common_options() -> dict[str, str]:
    return {
        name: _describe_option(option, getattr(Options, name)) for name, option in OPTIONS.items()
    }


def _describe_option(option: Option, default: object) -> str:
    has_default = default is not None and default is not inspect.Parameter.empty
    return f"{option.help} Default: `{default!r}`." if has_default else option.help


def _get_example_parameters(definitions: Iterable[ScoreDefinition]) -> dict[str, object]:
    return {
        name: definition.options[name].example
        for definition in definitions
        for name in definition.required_parameters
    }


def _format_keywords(options: Mapping[str, object]) -> list[str]:
    return [f"{name}={value!r}" for name, value in options.items()]


def _format_example(
    definitions: Iterable[ScoreDefinition], statements: Sequence[str], output: str
) -> str:
    """Return a doctest that defines the inputs and substitutes them for `{inputs}`."""
    graphs = [build_example_graph(definition) for definition in definitions]
    names = [
        "preds",
        "target",
        *(spec.name for spec in collect_inputs(graphs) if not spec.optional),
    ]
    lines = ["import torch, torchmetrics_pad as tp"]
    lines += [f"{name} = torch.tensor({_EXAMPLE_DATA[name]})" for name in names]
    if levels := collect_quantile_levels(graphs):
        lines.append(f"preds = preds[..., None] + torch.linspace(-0.25, 0.25, {len(levels)})")
    if reads_members(graphs):
        lines.append("preds = preds[..., None] + torch.linspace(-0.25, 0.25, 5)  # The members")
    lines += [statement.replace("{inputs}", ", ".join(names)) for statement in statements]
    return textwrap.indent("\n".join([*(f">>> {line}" for line in lines), output]), "    ")


def _join_sections(
    paragraphs: Sequence[str], parameters: Mapping[str, str], returns: str, example: str
) -> str:
    sections = [
        f"Args:\n{_format_entries(parameters)}",
        f"Returns:\n{_wrap(returns, ' ' * 4, ' ' * 4)}",
        f"Raises:\n{_format_entries(_ERRORS)}",
        f"Example:\n{example}\n",
    ]
    return "\n\n".join([*paragraphs, *sections])


def _format_entries(entries: Mapping[str, str]) -> str:
    return "\n".join(_wrap(f"{name}: {text}", " " * 4, " " * 8) for name, text in entries.items())


@cache  # Most entries occur in every docstring, and wrapping them would slow the import.
def _wrap(text: str, first_indent: str, indent: str) -> str:
    return textwrap.fill(
        text, 92, initial_indent=first_indent, subsequent_indent=indent, break_on_hyphens=False
    )
