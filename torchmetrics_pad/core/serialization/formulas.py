"""Converts expression graphs, scores and metric specs to and from the data of a pickle.

The dictionary keys in this module are part of the saved format. Attribute names are not.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torchmetrics_pad.core.definition import TracedScore, trace_built_in
from torchmetrics_pad.core.spec import MetricSpec, ScoreEntry
from torchmetrics_pad.ir.expr import Expr, Op, intern_node
from torchmetrics_pad.ir.traversal import toposort
from torchmetrics_pad.lowering.options import Options
from torchmetrics_pad.reporting.snapshot import ScoreMetadata


def encode_formula(graph: Expr) -> list[tuple[Any, ...]]:
    """Return the nodes in topological order. A node refers to its arguments by their indices."""
    nodes = toposort([graph])
    indices = {node: index for index, node in enumerate(nodes)}
    return [
        (node.op.value, [indices[arg] for arg in node.args], node.attr, [*node.axes], node.is_bool)
        for node in nodes
    ]


def decode_formula(encoded_nodes: Sequence[tuple[Any, ...]]) -> Expr:
    """Invert `encode_formula`."""
    nodes: list[Expr] = []
    for op, argument_indices, attr, axes, is_bool in encoded_nodes:
        args = tuple(nodes[index] for index in argument_indices)
        nodes.append(intern_node(Op(op), args, attr, frozenset(axes), is_bool))
    return nodes[-1]


def encode_score(score: TracedScore) -> dict[str, Any]:
    """Return a built-in score's name and parameters, or the graph of any other score.

    The function of a user-defined score therefore need not be importable.
    """
    data = {"name": score.name, "parameters": dict(score.parameters)}
    if (metadata := score.metadata).builtin_name:
        return data
    return data | {
        "formula": score.graph,
        "per_output_values": score.per_output_values,
        "key": metadata.key,
        "label": metadata.label,
        "higher_is_better": metadata.higher_is_better,
        "bounds": metadata.bounds,
        "undefined": metadata.undefined_reason,
    }


def decode_score(data: Mapping[str, Any]) -> TracedScore:
    """Invert `encode_score`."""
    if "formula" not in data:
        return trace_built_in(data["name"], data["parameters"])
    metadata = ScoreMetadata(
        data["label"], data["higher_is_better"], data["bounds"], data["undefined"], key=data["key"]
    )
    return TracedScore(
        data["name"], metadata, data["formula"], data["parameters"], data["per_output_values"]
    )


def encode_spec(spec: MetricSpec) -> dict[str, Any]:
    """Return the scores and the options of a metric."""
    return {
        "scores": [
            (key, encode_score(score), visibility) for key, score, visibility in spec.entries
        ],
        "options": spec.options.get_non_defaults(),
        "names": spec.names,
        "unused_inputs": spec.unused_inputs,
        "is_suite": spec.is_suite,
        "levels": spec.levels,
        "partition_type": spec.partition_type,
    }


def decode_spec(data: Mapping[str, Any]) -> MetricSpec:
    """Invert `encode_spec`."""
    entries = (
        ScoreEntry(key, decode_score(score), visibility)
        for key, score, visibility in data["scores"]
    )
    return MetricSpec(
        tuple(entries),
        Options(**data["options"]),
        data["names"],
        data["unused_inputs"],
        data["is_suite"],
        data["levels"],
        data["partition_type"],
    )
