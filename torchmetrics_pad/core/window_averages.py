"""The state of `Stitched`: the statistics of each position, and the averages that they give."""

import math
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmetrics_pad.core.compiled_metric import CompiledMetric
from torchmetrics_pad.core.definition import TracedScore
from torchmetrics_pad.core.events import get_mark_inputs
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.partitioned import PartitionedMetric
from torchmetrics_pad.core.serialization.description import get_compatibility_key
from torchmetrics_pad.core.spec import MetricSpec, ScoreEntry
from torchmetrics_pad.ir.expr import Expr
from torchmetrics_pad.ir.ops import checked, collect_problems, defined_if, isnan
from torchmetrics_pad.ir.placeholders import InputSpec, Sample
from torchmetrics_pad.ir.reductions import ELEMENT_DOMAIN, comoment, stable_mean, total
from torchmetrics_pad.lowering.compute_program import ComputeProgram, build_compute_program
from torchmetrics_pad.lowering.options import Options
from torchmetrics_pad.reporting.snapshot import ScoreMetadata

# The state records the dtypes of these inputs, as the mean square of their machine epsilon.
EPSILON_INPUTS = {"preds": "preds_epsilon", "target": "target_epsilon"}

# Equal targets may differ by rounding. These are the standard deviations that are allowed, in
# machine epsilons of the target itself and of the series' standard deviation. The latter covers
# windows that were standardized separately.
_TARGET_TOLERANCE, _SERIES_TOLERANCE = 2, 4
_FLOAT32_EPSILON = torch.finfo(torch.float32).eps
# This variance is allowed in other labels and in group indices, relative to their square.
_LABEL_TOLERANCE, _GROUP_TOLERANCE = 1e-4, 1e-12


def get_group_inputs(metric: BaseMetric) -> list[str]:
    """Return the names of the inputs that select a group or a resampling unit."""
    return (
        list(filter(None, metric.partition_inputs)) if isinstance(metric, PartitionedMetric) else []
    )


def get_extra_inputs(metric: BaseMetric) -> dict[str, InputSpec]:
    """Map the inputs besides `preds` and `target` to their declarations in the stitched state.

    A group is renamed there, since it is a number to average and does not select the partition.
    """
    groups = {name: InputSpec(f"{name}_number", True, True) for name in get_group_inputs(metric)}
    marks = get_mark_inputs(metric.spec)  # They are computed from the averages.
    return {name: spec for name, spec in metric.spec.inputs.items() if name not in marks} | groups


def get_epsilon(dtype: torch.dtype | None) -> float:
    """Return the machine epsilon of a floating-point dtype, and 0 for any other."""
    return torch.finfo(dtype).eps if dtype is not None and dtype.is_floating_point else 0.0


def create_spec(metric: BaseMetric) -> MetricSpec:
    """Return the spec that accumulates the inputs of `metric` for each position."""
    graphs = create_average_graphs(metric)
    # This gives the target a separate accumulator group. Otherwise its variance would need the
    # products of all pairs of averaged inputs.
    target = defined_if(~isnan(Sample.target), create_checked_target(metric))
    graphs |= {
        "target": stable_mean(target),
        "target variance": comoment(target, target) / total(1),
    }
    for name, declaration in get_extra_inputs(metric).items():
        if declaration.is_label:
            graphs[f"{name}²"] = create_square_total(declaration) / total(1)
    for name in EPSILON_INPUTS.values():
        graphs[f"{name}²"] = create_square_total(InputSpec(name, True, True)) / total(1)
    return assemble_spec(metric, graphs)


def describe_partitions(metric: BaseMetric, length: int) -> dict[str, Any]:
    """Return the settings that must be equal for two states to be merged. The keys are saved."""
    return {"length": length, "scored by": get_compatibility_key(metric.describe_state())}


def create_checked_target(metric: BaseMetric) -> Expr:
    """Return the target with the scores' input checks, which an average could otherwise pass."""
    target = Sample.target
    graphs = (entry.score.graph for entry in metric.spec.entries)
    for problem, condition in collect_problems(graphs).items():
        if problem.everywhere:
            target = checked(target, condition, problem)
    return target


def create_average_graphs(metric: BaseMetric) -> dict[str, Expr]:
    """Return the statistics of the predictions and of the extra inputs."""
    if metric.compiled.layout.has_members:
        raise ValueError(
            f"`Stitched` cannot average the ensemble members that {metric.display_name} reads. "
            "Use that metric on the windows, or stitch a point metric of `preds.mean(-1)`."
        )
    sample = Sample()
    predictions = sample.quantiles(metric.compiled.layout.levels) or [sample.preds]
    graphs = {f"preds {index}": stable_mean(value) for index, value in enumerate(predictions)}
    for name, declaration in get_extra_inputs(metric).items():
        graphs[name] = stable_mean(_read_input(declaration), over=ELEMENT_DOMAIN)
        if name in get_group_inputs(metric):
            graphs[f"{name}²"] = create_square_total(declaration) / total(1)
        if declaration.optional:
            graphs[f"{name} given"] = total(sample.given(declaration.name))
    return graphs


def create_square_total(declaration: InputSpec) -> Expr:
    """Return the sum of squares of an input."""
    return total(_read_input(declaration) ** 2, over=ELEMENT_DOMAIN)


def _read_input(declaration: InputSpec) -> Expr:
    return Sample().input(**declaration._asdict())


def assemble_spec(metric: BaseMetric, graphs: Mapping[str, Expr]) -> MetricSpec:
    """Return a spec that computes `graphs` for each position, with the axes of `metric`."""
    entries = (
        ScoreEntry(key, TracedScore(key, ScoreMetadata(key), graph, {}, ()), "everywhere")
        for key, graph in graphs.items()
    )
    wrapped = metric.spec.options
    options = Options(dim=wrapped.dim, ignore_value=wrapped.ignore_value, backend=wrapped.backend)
    return MetricSpec(tuple(entries), options, metric.spec.names, partition_type="positions")


@lru_cache(maxsize=256)
def _build_program(compiled: CompiledMetric, keys: tuple[str, ...]) -> ComputeProgram:
    graphs = {entry.key: entry.score.graph for entry in compiled.spec.entries}
    graphs["total weight"] = total(1)
    graphs["has invalid input"] = compiled.layout.read_problem_flag()
    return build_compute_program(compiled.layout, [], [graphs[key] for key in keys])


def _read_statistics(
    compiled: CompiledMetric, accumulator: Tensor, *keys: str
) -> dict[str, Tensor]:
    """Return the statistics named `keys`, each shaped (positions, outputs), with one kernel."""
    program, output_count = _build_program(compiled, keys), compiled.output_count
    executor = compiled.get_compute_executor(accumulator.device)
    values, _ = executor.get_compute_kernel(program, (program.get_size(output_count),))(accumulator)
    return dict(zip(keys, torch.split(values, output_count, -1), strict=True))


def find_labeled_range(compiled: CompiledMetric, accumulator: Tensor) -> tuple[int, int]:
    """Return the start and the stop of the positions with a label. Needs a state on the CPU."""
    (weight,) = _read_statistics(compiled, accumulator, "total weight").values()
    labeled = weight.any(1).nonzero()[:, 0]
    return (int(labeled[0]), int(labeled[-1]) + 1) if len(labeled) else (0, 0)


def read_dtypes(compiled: CompiledMetric, accumulator: Tensor) -> dict[str, torch.dtype]:
    """Return the dtypes of `preds` and `target` if half precision. Needs a state on the CPU."""
    dtypes = {}
    statistics = _read_statistics(
        compiled, accumulator, *(f"{key}²" for key in EPSILON_INPUTS.values())
    )
    for name, mean_square in zip(EPSILON_INPUTS, statistics.values(), strict=True):
        for dtype in (torch.float16, torch.bfloat16):
            if (mean_square > get_epsilon(dtype) ** 2 / 2).any():
                dtypes[name] = dtype
    return dtypes


def read_input_names(
    metric: BaseMetric, compiled: CompiledMetric, accumulator: Tensor
) -> list[str]:
    """Return the names of the extra inputs that the batches had. Needs a state on the CPU."""
    names, declarations = [], get_extra_inputs(metric)
    keys = [f"{name} given" for name, declaration in declarations.items() if declaration.optional]
    statistics = _read_statistics(compiled, accumulator, "total weight", *keys)
    total_weight = statistics["total weight"]
    for name in declarations:
        weight = statistics.get(f"{name} given", total_weight)
        if weight.any() and not torch.equal(weight, total_weight):
            raise ValueError(
                f"Some batches had `{name}` and others did not. "
                f"Pass `{name}` with every batch, or with none."
            )
        if weight.any() or name in metric.get_required_inputs():
            names.append(name)
    return names


class Averages(NamedTuple):
    """The averages of the windows at each position.

    Attributes:
        inputs: Tensors shaped (positions, outputs or 1). `preds` may have a last axis of quantiles.
        conflicts: For each label and group input, a mask of the positions where windows disagree.
    """

    inputs: dict[str, Tensor]
    conflicts: dict[str, Tensor]


def compute_averages(
    metric: BaseMetric, compiled: CompiledMetric, accumulator: Tensor, input_names: Collection[str]
) -> Averages:
    """Average the windows on the device. After a conflict or an invalid input, `preds` is NaN."""
    levels, group_names = compiled.layout.levels, get_group_inputs(metric)
    extra_inputs = {
        name: declaration
        for name, declaration in get_extra_inputs(metric).items()
        if name in input_names
    }
    preds_keys = [f"preds {index}" for index in range(len(levels) or 1)]
    epsilon_key = f"{EPSILON_INPUTS['target']}²"
    statistics = _read_statistics(
        compiled,
        accumulator,
        *("total weight", "has invalid input", "target", "target variance", epsilon_key),
        *preds_keys,
        *extra_inputs,
        *(
            f"{name}²"
            for name, spec in extra_inputs.items()
            if name in group_names or spec.is_label
        ),
    )
    total_weight = statistics["total weight"]
    # Only an infinite target has a NaN average, and it must not be mistaken for a missing label.
    target = statistics["target"].nan_to_num(math.inf, math.inf, -math.inf)
    inputs = {"target": target.masked_fill_(total_weight == 0, math.nan)}
    tolerance = _compute_target_tolerance(target, statistics[epsilon_key])
    conflicts = {"target": (statistics["target variance"] > tolerance).any(1)}
    for name, declaration in extra_inputs.items():
        value, is_group = statistics[name], name in group_names
        if is_group or declaration.is_label:
            limit = value**2 * (1 + (_GROUP_TOLERANCE if is_group else _LABEL_TOLERANCE)) + 1e-9
            conflicts[name] = (statistics[f"{name}²"] > limit).any(1)
        if declaration.per_row:
            value = value.gather(1, total_weight.argmax(1, keepdim=True))
        if is_group:
            conflicts[name] |= (value != value.round())[:, 0]
            value = value.long()
        inputs[name] = value

    flags = [mask.any() for mask in (statistics["has invalid input"], *conflicts.values())]
    preds = torch.stack([statistics[key] for key in preds_keys], -1)
    preds.masked_fill_(torch.stack(flags).any(), math.nan)
    return Averages({"preds": preds if levels else preds[..., 0]} | inputs, conflicts)


def _compute_target_tolerance(target: Tensor, squared_epsilon: Tensor) -> Tensor:
    """Return the largest variance among a position's targets that rounding explains."""
    finite = target.nan_to_num(math.nan, math.nan, math.nan)
    series_variance = (finite - finite.nanmean(0)).square_().nanmean(0)
    # Float64 targets have often been standardized in float32.
    working_epsilon = squared_epsilon.clamp(min=_FLOAT32_EPSILON**2)
    tolerance = finite.square_().mul_(squared_epsilon).mul_(_TARGET_TOLERANCE**2)
    return tolerance.addcmul_(working_epsilon, series_variance, value=_SERIES_TOLERANCE**2)
