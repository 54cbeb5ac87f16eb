"""Migrates the states of format 1, which identified each accumulated field by a name."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmetrics_pad.core.compiled_metric import CompiledMetric, get_compiled_metric
from torchmetrics_pad.core.definition import BUILT_IN_SCORES, trace_built_in
from torchmetrics_pad.core.partition_config import (
    GroupConfig,
    ResamplingConfig,
    describe_partitions,
    get_partitioning,
)
from torchmetrics_pad.core.serialization.description import (
    Description,
    describe_state,
    validate_compatible,
)
from torchmetrics_pad.core.spec import MetricSpec, ScoreEntry, create_single_spec, create_suite_spec
from torchmetrics_pad.core.state import validate_state_tensor
from torchmetrics_pad.ir.expr import Op
from torchmetrics_pad.ir.placeholders import Sample, collect_inputs
from torchmetrics_pad.ir.reductions import total
from torchmetrics_pad.ir.traversal import find_statistics
from torchmetrics_pad.lowering.options import OPTIONS, Options
from torchmetrics_pad.lowering.state_layout import (
    COUNTER,
    SHIFT,
    SHIFTED_SUM,
    TOTAL,
    AccumulatorGroup,
    build_nonfinite_sentinel,
)
from torchmetrics_pad.stats.types import Array

_RENAMED_SCORES = {
    "match_rate": "overlap",
    "sharpness": "confidence_std",
    "interval_width": "mean_width",
}
_AUXILIARY_SCORES = ("binned_mse", "zero_accuracy", "zero_mae", "zero_rmse")
_BUCKET_COUNT = 1024

# Maps a score to the format 1 names of its totals, in graph order and without the total weight.
_TOTAL_NAMES = {
    "mae": "absolute_error",
    "mse": "squared_error",
    "rmse": "squared_error",
    "mape": "relative_error nonzero_target",
    "bias": "error",
    "r2": "squared_error",
    "r2_robust": "squared_error",
    "ccc": "squared_error",
    "cosine_mean": "cosine",
    "angle_mean": "angle",
    "sagr": "same_sign",
    "ece": "bin_hits bin_confidence count",
    "mce": "bin_hits bin_confidence count",
    "brier": "squared_surprise",
    "reliability": "count bin_confidence bin_hits bin_squared_error",
    "nll": "negative_log_density",
    "crps": "ranked_probability",
    "coverage": "covered",
    "mean_width": "predicted_std",
    "interval_ece": "level_count",
    "rms_std": "predicted_variance",
    "precision": "hits false_alarms misses",
    "recall": "hits misses",
    "accuracy": "hits rejections false_alarms misses",
    "f1": "hits false_alarms misses",
    "mcc": "hits false_alarms misses rejections",
    "balanced_accuracy": "hits misses rejections false_alarms",
    "mae_on": "absolute_error_on time_on",
    "zero_accuracy": "time_on",
    "zero_mae": "absolute_target",
    "zero_rmse": "squared_target",
    "sae": "error true_power",
    "nde": "squared_error squared_target",
    "nep": "absolute_error true_power",
    "teca": "absolute_error true_power",
    "overlap": "lesser_power greater_power",
    "energy_assigned": "predicted_power true_power",
    "absolute_bias": "error",
    "energy_error_wh": "error",
}
# Maps a score to the format 1 name of the variable whose moments it accumulates.
_VARIABLE_NAMES = {
    "cosine_std": "centred_cosine",
    "angle_std": "centred_angle",
    "confidence_std": "centred_confidence",
}
_INPUT_VARIABLE_NAMES = {Sample.preds: "centred_preds", Sample.target: "centred_target"}


class Config(NamedTuple):
    """The configuration of the metric that saved a format 1 state."""

    compiled: CompiledMetric
    groups: GroupConfig | None
    resampling: ResamplingConfig | None

    def describe_state(self) -> Description:
        """Return the description in the current format."""
        compiled, partition_config = self.compiled, describe_partitions(*self[1:])
        return describe_state(
            compiled.spec, compiled.layout, compiled.output_count, partition_config
        )

    def convert_sums(self, legacy: Description, sums: Any) -> Tensor:
        """Return the accumulator that `legacy` describes, in the current layout."""
        has_units = self.resampling is not None and self.resampling.has_unit_indices
        return convert_sums(legacy, sums, self.compiled, has_units)


def migrate_state(
    legacy: Description, sums: Any, expected: Description, spec: MetricSpec
) -> tuple[Tensor, Description]:
    """Return the accumulator and the description of a format 1 state dict in the current format.

    `expected` and `spec` belong to the metric that loads the state, which must be compatible.
    """
    config = read_config(
        legacy,
        averages_groups=spec.partition_type == "groups",
        has_unit_indices=expected["cells"].get("num_groups") == _BUCKET_COUNT,
    )
    incoming = config.describe_state()
    validate_compatible(expected, incoming)
    return config.convert_sums(legacy, sums), incoming


def read_config(
    legacy: Description,
    averages_groups: bool = False,
    has_unit_indices: bool = False,
    level: float = 0.95,
) -> Config:
    """Return the configuration in a description. The other arguments were not part of it."""
    partition_count, seed = legacy["num_groups"], legacy["seed"]
    spec, groups, resampling = _create_spec(legacy), None, None
    if partition_count is not None:
        if seed is None or averages_groups:
            groups = GroupConfig(partition_count)
            resampling = None if seed is None else ResamplingConfig(level, seed, 1)
        else:
            has_unit_indices = has_unit_indices or partition_count != _BUCKET_COUNT
            resampling = ResamplingConfig(
                level, seed, partition_count, has_unit_indices=has_unit_indices
            )
        spec = replace(spec, partition_type=get_partitioning(groups, resampling))
    return Config(get_compiled_metric(spec, legacy["options"]["num_outputs"]), groups, resampling)


def _create_spec(legacy: Description) -> MetricSpec:
    arguments = dict(legacy["options"])
    output_count, names = arguments.pop("num_outputs"), arguments.pop("names", None)
    if arguments.get("direction_outputs") == output_count:
        del arguments["direction_outputs"]
    options = Options.parse({name: value for name, value in arguments.items() if name in OPTIONS})
    keys = [key for key in legacy["scores"] if key not in _AUXILIARY_SCORES]
    if unknown := [key for key in keys if _RENAMED_SCORES.get(key, key) not in BUILT_IN_SCORES]:
        raise ValueError(
            f"Incompatible state: it was saved with scores={unknown}, which are not built-in "
            "scores. Load a state that torchmetrics_pad saved."
        )
    scores = [trace_built_in(_RENAMED_SCORES.get(key, key), arguments) for key in keys]
    names = None if names is None else tuple(names)
    if len(scores) == 1:
        return create_single_spec(scores[0], options, names)
    entries = [ScoreEntry(score.metadata.key, score, score.metadata.visibility) for score in scores]
    inputs = collect_inputs(score.graph for score in scores)
    return create_suite_spec(entries, options, arguments, names, inputs)


class _LegacyFields(NamedTuple):
    """The format 1 tables that correspond to one accumulator group, those without bins first.

    A table maps a field's name to an array of shape (partitions, bins, outputs or 1).
    """

    tables: list[dict[str, Array]]

    def read_field(self, name: str | None, bin_count: int = 1) -> Any:
        """Return the first field with this name, or None. `bin_count=1` sums over its bins."""
        for table in self.tables:
            if name in table and bin_count in (1, table[name].shape[1]):
                return table[name] if bin_count > 1 else table[name].sum(1, keepdims=True)
        return None

    def read_weight(self) -> Array:
        """Return the total weight of the rows."""
        candidates = map(self.read_field, ("count", "level_count"))
        zeros: Array = np.zeros_like(self.read_field("bad_weight"))
        return np.asarray(next((weight for weight in candidates if weight is not None), zeros))

    def derive_total(self, statistic: object) -> Array:
        """Return a total that format 1 did not store: from an input's moments, or else 0."""
        weight = self.read_weight()
        for variable, name in _INPUT_VARIABLE_NAMES.items():
            if statistic is total(variable):
                if (shift := self.read_field(f"pivot({name})")) is None:
                    return np.asarray(np.where(weight == 0, 0, math.nan))
                return np.asarray(shift * weight + self.read_field(name))
        return np.zeros_like(weight)

    def detect_nonfinite(self) -> Any:
        """Return NaN where any field is non-finite, and 0 elsewhere."""
        fields = (field for table in self.tables for field in table.values())
        return sum((field * 0).sum(1, keepdims=True) for field in fields)


class _LegacyState:
    """A format 1 accumulator, split into its tables."""

    def __init__(self, legacy: Description, sums: Any) -> None:
        options, partition_count = legacy["options"], legacy["num_groups"]
        bin_counts = {"confidence_bins": options.get("n_bins", 10), "interval_levels": 101}
        self._per_row_tables = {"direction"}
        if not options.get("per_output"):
            self._per_row_tables |= {"claim", "confidence_bins"}
        shapes = {
            table: (
                len(names),
                bin_counts.get(table, 1),
                1 if table in self._per_row_tables else options["num_outputs"],
            )
            for table, names in legacy["fields"].items()
        }
        sizes = [math.prod(shape) for shape in shapes.values()]
        partition_shape = () if partition_count is None else (partition_count,)
        sums = validate_state_tensor(sums, (*partition_shape, sum(sizes)))
        blocks = sums.detach().cpu().view(partition_count or 1, -1).split(sizes, 1)
        self._tables: dict[str, dict[str, Array]] = {}
        for (table, shape), block in zip(shapes.items(), blocks, strict=True):
            fields = block.view(len(block), *shape).transpose(0, 1).numpy()
            self._tables[table] = dict(zip(legacy["fields"][table], fields, strict=True))

    def select_fields(self, group: AccumulatorGroup) -> _LegacyFields:
        """Return the tables that accumulated the same rows as `group`."""
        if group.is_per_output:
            candidates = ("element", "claim", "interval_levels", "confidence_bins")
            names = [name for name in candidates if name not in self._per_row_tables]
        elif group.purpose == "calibration":
            names = ["claim", "confidence_bins"]
        else:
            names = ["direction"]
        return _LegacyFields([self._tables[name] for name in names if name in self._tables])


@np.errstate(all="ignore")
def convert_sums(
    legacy: Description, sums: Any, compiled: CompiledMetric, has_units: bool = False
) -> Tensor:
    """Return a format 1 accumulator in the layout of `compiled`.

    A field that format 1 did not store is 0 if only a report's notes read it, and otherwise NaN.
    `has_units` says that the rows were assigned to resampling units by `group`.
    """
    state = _LegacyState(legacy, sums)
    total_names, variable_names = _collect_legacy_names(compiled.spec)
    partition_shape = sums.shape[:-1]
    result = np.zeros((partition_shape.numel(), compiled.state_size))
    for group in compiled.layout.accumulator_groups:
        fields = state.select_fields(group)
        for (field_type, *operands), field in group.fields.items():
            operand = operands[0]
            if field_type == COUNTER and operand == "grouped":
                value = (fields.read_field("used") + fields.read_field("skipped")) * has_units
            elif field_type == COUNTER:
                value = fields.read_field(str(operand))
            elif field_type != TOTAL:
                names = [variable_names.get(variable, "") for variable in operands]
                moment_names = {SHIFT: f"pivot({names[0]})", SHIFTED_SUM: names[0]}
                value = fields.read_field(moment_names.get(str(field_type), "*".join(names)))
            elif operand is group.totals[0]:
                value = fields.read_weight()
            else:
                value = fields.read_field(total_names.get(operand), field.slot_count)
                value = fields.derive_total(operand) if value is None else value
                if operand is build_nonfinite_sentinel(group.domain, ()):
                    value = np.where(np.isfinite(value), value + fields.detect_nonfinite(), value)
            if value is not None:
                columns = compiled.layout.get_slice(field, compiled.output_count)
                result[:, columns] = value.reshape(len(result), -1)
    return torch.from_numpy(result).view(*partition_shape, -1).to(sums.device)


def _collect_legacy_names(spec: MetricSpec) -> tuple[dict[Any, str], dict[Any, str]]:
    """Return the format 1 names of the totals and of the variables that `spec` accumulates."""
    total_names: dict[Any, str] = {}
    variable_names: dict[Any, str] = dict(_INPUT_VARIABLE_NAMES)
    for _, score, _ in spec.entries:
        statistics = find_statistics([score.graph])
        if score.name in _TOTAL_NAMES:
            totals = [
                node
                for node in statistics
                if node.op is Op.TOTAL and node is not total(1, over=node.args[0])
            ]
            total_names |= zip(totals, _TOTAL_NAMES[score.name].split(), strict=True)
        if score.name in _VARIABLE_NAMES:
            variables = (node.args[1] for node in statistics if node.op is Op.COMOMENT)
            variable_names |= dict.fromkeys(variables, _VARIABLE_NAMES[score.name])
    return total_names, variable_names
