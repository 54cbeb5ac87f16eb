"""Migrates the format 2 state of `Stitched`, which had no target variances or input dtypes."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from torchmetrics_pad.backends.torch.evaluator import evaluate_on_states
from torchmetrics_pad.core.compiled_metric import CompiledMetric, get_compiled_metric
from torchmetrics_pad.core.serialization.description import Description, describe_state
from torchmetrics_pad.core.spec import MetricSpec
from torchmetrics_pad.core.state import validate_state_tensor
from torchmetrics_pad.ir.expr import Expr
from torchmetrics_pad.ir.placeholders import Sample
from torchmetrics_pad.ir.reductions import stable_mean, total
from torchmetrics_pad.lowering.state_layout import PRODUCT, SHIFTED_SUM

# In the legacy layout, a smaller variance relative to the mean square cannot be distinguished from
# rounding in an unknown dtype.
_LEGACY_TOLERANCE = 1e-3
_LEGACY_KEY = "target²"


def is_legacy(description: Description) -> bool:
    """Return whether `description` is that of a `Stitched` state in the legacy layout."""
    return "scored by" in description["cells"] and _LEGACY_KEY in description["scores"]


def describe_legacy_state(spec: MetricSpec, description: Description) -> Description:
    """Return the description that a metric with the given one would have saved in format 2."""
    if spec.partition_type != "positions":
        return description
    legacy_spec, num_outputs = _create_legacy_spec(spec), description["num_outputs"]
    layout = get_compiled_metric(legacy_spec, num_outputs or 1).layout
    return describe_state(legacy_spec, layout, num_outputs, description["cells"])


def _create_legacy_spec(spec: MetricSpec) -> MetricSpec:
    """Replace the statistics from "target" onwards with the two target statistics of format 2."""
    graphs = _get_graphs(spec)
    averages = {key: graphs[key] for key in takewhile("target".__ne__, graphs)}
    predictions = {key: graph for key, graph in averages.items() if key.startswith("preds ")}
    # The arguments of a `stable_mean` node are its domain and its value.
    checked_target = graphs["target"].args[1]
    targets = {
        "target": stable_mean(checked_target),
        _LEGACY_KEY: total(Sample.target**2) / total(1),
    }
    template = spec.entries[0]
    entries = (
        template._replace(key=key, score=replace(template.score, name=key, graph=graph))
        for key, graph in (predictions | targets | averages).items()
    )
    return replace(spec, entries=tuple(entries))


def _get_graphs(spec: MetricSpec) -> dict[str, Expr]:
    return {entry.key: entry.score.graph for entry in spec.entries}


def migrate_sums(
    legacy_sums: Any,
    compiled: CompiledMetric,
    partition_shape: tuple[int, ...],
    input_dtypes: Mapping[str, Any],
) -> Tensor:
    """Return the accumulator in the layout of `compiled`. Only pickles recorded `input_dtypes`."""
    output_count = compiled.output_count
    legacy = get_compiled_metric(_create_legacy_spec(compiled.spec), output_count)
    legacy_sums = validate_state_tensor(legacy_sums, (*partition_shape, legacy.state_size))
    (legacy_group,) = legacy.layout.accumulator_groups
    graphs, legacy_graphs = _get_graphs(compiled.spec), _get_graphs(legacy.spec)

    def read_field(*key: object) -> Tensor:
        columns = legacy.layout.get_slice(legacy_group.fields[key], output_count)
        return legacy_sums[:, columns]  # type: ignore[no-any-return]

    def read_statistic(graph: Expr) -> Tensor:
        lowered = legacy.layout.lower_statistics([graph])
        return evaluate_on_states(lowered, legacy.layout, output_count, legacy_sums)[0]

    weight = read_statistic(total(1))
    squared_mean = read_statistic(legacy_graphs["target"]) ** 2
    mean_square = read_statistic(legacy_graphs[_LEGACY_KEY])
    variance = mean_square - squared_mean
    is_conflict = variance > _LEGACY_TOLERANCE * (squared_mean + mean_square.nanmean(0))

    mean_squares: dict[str, Tensor | float] = {
        f"{name}_epsilon²": _get_epsilon(input_dtypes.get(name)) ** 2
        for name in ("preds", "target")
    }
    for key in graphs.keys() - legacy_graphs.keys():
        if (label := key.removesuffix("²")) in legacy_graphs:
            mean_squares[key] = read_statistic(legacy_graphs[label]) ** 2
    # The graph of a mean square is `total(value**2) / total(1)`.
    totals = {graphs[key].args[0]: weight * value for key, value in mean_squares.items()}

    sums: Tensor = legacy_sums.new_zeros(len(legacy_sums), compiled.state_size)
    for group in compiled.layout.accumulator_groups:
        totals[group.totals[0]] = weight
        for field_key, field in group.fields.items():
            if field_key in legacy_group.fields:
                value = read_field(*field_key)
            elif field_key[0] == PRODUCT:  # It is centered on the target's shift, not on its mean.
                shift_term = read_field(SHIFTED_SUM, field_key[1]) ** 2 / weight
                value = (variance.where(is_conflict, 0) * weight + shift_term).where(weight > 0, 0)
            else:
                value = totals[field_key[1]]  # type: ignore[index]
            sums[:, compiled.layout.get_slice(field, output_count)] = value
    return sums


def _get_epsilon(dtype: object) -> float:
    """Return the machine epsilon, or 0 unless `dtype` is a floating-point dtype of torch."""
    if isinstance(dtype, torch.dtype) and dtype.is_floating_point:
        return torch.finfo(dtype).eps
    return 0.0
