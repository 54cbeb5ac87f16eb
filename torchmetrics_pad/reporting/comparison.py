"""Computes each model's mean over its runs, and its paired difference from a baseline model."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, cycle, product
from typing import NamedTuple

import numpy as np

from torchmetrics_pad._validation import format_suggestion, validate_choice
from torchmetrics_pad.ir.expr import Expr, Op, create_constant
from torchmetrics_pad.ir.traversal import rewrite_graph
from torchmetrics_pad.reporting.dataframe import OVERALL, list_visible_columns
from torchmetrics_pad.reporting.pairing import (
    create_pairing_error,
    have_same_rows,
    have_same_totals,
)
from torchmetrics_pad.reporting.snapshot import ResamplingInfo, Snapshot
from torchmetrics_pad.stats.inference import (
    RunVariance,
    Uncertainty,
    UnitCount,
    apply_holm_correction,
    combine_run_variances,
    compute_variance,
)
from torchmetrics_pad.stats.types import Array

type ValueId = tuple[str, str]  # An output name or `OVERALL`, and a score key.
type GroupLabel = str | int | tuple[str | int, ...]
type ModelRuns = Mapping[str, Sequence["ModelRun"]]

# These parameters describe a model's predictions and not the score, so they may differ among runs.
_MODEL_PARAMETERS = ("from_logits", "min_std", "direction_outputs")


class ModelRun:
    """The results of one training run: one snapshot, or one snapshot per output, by output name."""

    def __init__(self, snapshots: Snapshot | Mapping[str, Snapshot]) -> None:
        self.is_split_by_output = isinstance(snapshots, Mapping)
        self.snapshots = dict(snapshots) if isinstance(snapshots, Mapping) else {"": snapshots}
        self.first_snapshot = next(iter(self.snapshots.values()))
        self.resamplings = [
            snapshot.resampling for snapshot in self.snapshots.values() if snapshot.resampling
        ]
        self.keys: list[str] = []

    def select_scores(self, keys: Sequence[str]) -> None:
        """Set the score keys to compare, and raise `ValueError` unless the run provides all."""
        self.keys = list(keys)
        for snapshot in self.snapshots.values():
            available_keys = snapshot.list_keys("everywhere", "per_output")
            if missing_keys := [key for key in keys if key not in available_keys]:
                raise ValueError(
                    f"{format_suggestion(missing_keys[0], available_keys)}A run has no score "
                    f"{missing_keys[0]!r}. Select `scores` from its keys: "
                    f"{', '.join(available_keys)}."
                )
            if not self.is_split_by_output:
                continue
            if len(snapshot.names) != 1:
                raise ValueError(
                    "A run that is a mapping must hold one-output metrics, but one has "
                    f"{len(snapshot.names)} outputs. Pass that metric itself as the run."
                )
            if joint_keys := [key for key in keys if key not in snapshot.columns.per_output]:
                raise ValueError(
                    f"{joint_keys[0]!r} is a score of all outputs together, so it cannot be "
                    "computed from one metric per output. Remove it from `scores`, or update one "
                    "metric with the predictions for all outputs."
                )

    def get_scoring_config(self) -> dict[tuple[str, str, str], object]:
        """Return the settings that must match among runs, by output, score key and setting name."""
        config: dict[tuple[str, str, str], object] = {}
        for snapshot_name, snapshot in self.snapshots.items():
            outputs = [snapshot_name] if self.is_split_by_output else snapshot.names
            groups, output_count = snapshot.groups, len(snapshot.names)
            reduction = snapshot.options.get("reduction", "none").replace("none", "mean")
            for key in self.keys:
                for index, output in enumerate(outputs):
                    for name, value in snapshot.parameters[key].items():
                        is_per_output = isinstance(value, tuple) and len(value) == output_count
                        if name not in _MODEL_PARAMETERS:
                            config[output, key, name] = value[index] if is_per_output else value
                    config[output, key, "formula"] = _identify_formula(snapshot, key, index)
                config[OVERALL, key, "reduction"] = "mean" if self.is_split_by_output else reduction
                config[OVERALL, key, "output_weights"] = snapshot.options.get("output_weights")
                config[OVERALL, key, "groups"] = groups and len(groups.names)
                config[OVERALL, key, "min_rows"] = groups and groups.min_rows_description
        return config

    def get_values(self) -> dict[ValueId, Array]:
        """Return the run's value of each selected score."""
        return self.extract_values([snapshot.values.value for snapshot in self.snapshots.values()])

    def extract_values(self, vectors: Sequence[Array]) -> dict[ValueId, Array]:
        """Extract the selected scores from the last axis of `vectors`, one array per snapshot.

        If the run is split by output, the overall value is the mean of the valid outputs.
        """
        if not self.is_split_by_output:
            return {
                (output, key): vectors[0][..., column]
                for output, key, column in list_visible_columns(self.first_snapshot)
                if key in self.keys
            }
        values = {}
        for key in self.keys:
            per_output, valid_values = {}, []
            for (name, snapshot), vector in zip(self.snapshots.items(), vectors, strict=True):
                column = snapshot.columns.get_index(key)
                per_output[name, key] = vector[..., column]
                if snapshot.values.is_valid[column]:
                    valid_values.append(vector[..., column])
            values[OVERALL, key] = np.mean(valid_values or list(per_output.values()), 0)
            values |= per_output
        return values


def _identify_formula(snapshot: Snapshot, key: str, output: int) -> str:
    """Return a built-in score's name, or the digest of a custom formula for one output."""

    def select_constant(node: Expr, _: list[Expr]) -> Expr | None:
        return create_constant(node.attr[output]) if node.op is Op.CONSTANT and node.axes else None

    if name := snapshot.scores[key].builtin_name:
        return name
    return rewrite_graph([snapshot.formulas[key]], select_constant)[0].digest


class Replicates:
    """The bootstrap and jackknife replicates of a model's mean over runs, one column per value."""

    @np.errstate(all="ignore")
    def __init__(
        self, runs: Sequence[ModelRun], value_ids: Sequence[ValueId], seed: int, std: Array
    ) -> None:
        self._runs, self._value_ids, run_count = runs, value_ids, len(runs)
        resamplings = [resampling for run in runs for resampling in run.resamplings]
        totals, effective_counts = zip(*(info.unit_count for info in resamplings), strict=True)
        self.unit_count = UnitCount(min(totals), min(effective_counts))
        self.max_unit_count: int = max(totals)
        # If the model has no interval, the report explains that with this resampling.
        self.limiting_resampling = min(
            resamplings, key=lambda info: (not info.invalid_reason, info.unit_count.total)
        )
        self.limits = self._stack_values(runs[0], [info.limits for info in runs[0].resamplings])

        total, total_variance = np.zeros(()), np.zeros(())
        for run in runs:
            vectors = [resampling.draw_resamples(seed) for resampling in run.resamplings]
            resamples = self._stack_values(run, vectors)
            total, total_variance = total + resamples, total_variance + compute_variance(resamples)
        self.resamples = total / run_count
        self.run_variance = None
        if run_count > 1:
            within_runs = total_variance / run_count - compute_variance(self.resamples)
            self.run_variance = RunVariance(
                std**2 / run_count, run_count - 1, within_runs / (run_count - 1)
            )

    def _stack_values(self, run: ModelRun, vectors: Sequence[Array]) -> Array:
        values = run.extract_values(vectors)
        return np.stack([values[value_id] for value_id in self._value_ids], -1)

    @cached_property
    def influence(self) -> Array:
        """The jackknife influence of each resampling unit, averaged over the runs."""
        influences = (
            self._stack_values(
                run,
                [
                    _pad_units(resampling.compute_influence(), self.max_unit_count)
                    for resampling in run.resamplings
                ],
            )
            for run in self._runs
        )
        return np.asarray(sum(influences) / len(self._runs))

    def estimate_difference(self, baseline: "Replicates", difference: Array) -> Uncertainty:
        """Return the uncertainty of `difference`, this model's mean minus that of `baseline`."""
        count = max(self.max_unit_count, baseline.max_unit_count)
        return Uncertainty(
            difference,
            self.resamples - baseline.resamples,
            min(self.unit_count, baseline.unit_count),
            lambda: _pad_units(self.influence, count) - _pad_units(baseline.influence, count),
            combine_run_variances(self.run_variance, baseline.run_variance),
        )


def _pad_units(influence: Array, unit_count: int) -> Array:
    """Pad with zero influence, since runs on different rows may differ in their unit count."""
    return np.pad(influence, [(0, unit_count - len(influence)), (0, 0)])


class Estimate(NamedTuple):
    """Values with the bounds of their confidence intervals."""

    value: Array
    low: Array
    high: Array


@dataclass
class ModelStatistics:
    """The statistics of one model. Each array has one element per `Comparison.value_ids`."""

    run_count: int
    mean: Array
    std: Array
    bounds: tuple[Array, Array] | None = None
    difference: Estimate | None = None
    p_value: Array | None = None
    holm_p_value: Array | None = None
    replicates: Replicates | None = field(default=None, repr=False)
    dataset_ids: list[int] = field(default_factory=list)

    @property
    def is_published(self) -> bool:
        """Whether `mean` holds quoted values, which are NaN where none was given."""
        return self.run_count == 0


class Comparison:
    """The statistics of several models, with tests against a baseline if the runs have intervals.

    Args:
        runs: For each group label, the runs of each model by name. The only label is None unless
            the groups are compared separately.
        baseline: The name of the model that the others are tested against, or None.
        keys: The score keys to compare, or None for those of the first run.
        outputs: The output names to compare, or None for all.
        published: For each quoted model, its values by result key.

    Attributes:
        value_ids: The output and score key of each compared value.
        displayed_outputs: The outputs of tables and figures. By default, a single output is omitted
            if it equals `OVERALL`.
        statistics: For each group label, the statistics of each model by name.
    """

    def __init__(
        self,
        runs: Mapping[GroupLabel | None, ModelRuns],
        baseline: str | None,
        keys: Sequence[str] | None,
        outputs: Sequence[str] | None,
        published: Mapping[str, Mapping[str, float]],
    ) -> None:
        runs_by_group = [list(chain(*models.values())) for models in runs.values()]
        all_runs = runs_by_group[0]
        self.first_snapshot, self.baseline = all_runs[0].first_snapshot, baseline
        self.is_per_group = None not in runs
        self._has_split_runs = any(run.is_split_by_output for run in all_runs)
        visible_keys = self.first_snapshot.list_keys("everywhere")
        default_keys = self.first_snapshot.list_keys("everywhere", by_output=self._has_split_runs)
        self.keys = list(keys or default_keys or visible_keys)
        for run in chain(*runs_by_group):
            run.select_scores(self.keys)
        available_ids = _get_common_value_ids(all_runs)
        validate_same_scoring(all_runs)
        self._all_outputs = list(dict.fromkeys(output for output, _ in available_ids))
        self._has_one_output = len(set(self._all_outputs) - {OVERALL}) <= 1
        self._select_values(available_ids, outputs, requires_all_keys=keys is not None)
        self.resampling = _get_common_resampling(all_runs)
        quoted = {name: self._quote_values(name, values) for name, values in published.items()}
        self.statistics = {
            group: self._compare_models(group, models) | quoted for group, models in runs.items()
        }
        self._correct_p_values()

    def list_models(self) -> list[ModelStatistics]:
        """Return the statistics of every model in every group."""
        return [model for models in self.statistics.values() for model in models.values()]

    def list_model_labels(self) -> list[str]:
        """Return the label of each model in tables and figures."""
        models = next(iter(self.statistics.values())).items()
        return [f"{name} (published)" if model.is_published else name for name, model in models]

    def _select_values(
        self, available_ids: Set[ValueId], outputs: Sequence[str] | None, requires_all_keys: bool
    ) -> None:
        """Set `value_ids` and `displayed_outputs`, and drop the `keys` that have no value."""
        for output in outputs or ():
            validate_choice("outputs", output, self._all_outputs)
        selected = list(outputs or self._all_outputs)
        self.value_ids = [
            value_id for value_id in product(selected, self.keys) if value_id in available_ids
        ]
        keys_with_values = {key for _, key in self.value_ids}
        missing_keys = [key for key in self.keys if key not in keys_with_values]
        if missing_keys and (requires_all_keys or not keys_with_values):
            raise ValueError(
                f"The score {missing_keys[0]!r} has no value for outputs={selected}. Remove it "
                "from `scores`, or omit `outputs`."
            )
        self.keys = [key for key in self.keys if key in keys_with_values]
        is_redundant = self._has_one_output and all(
            (OVERALL, key) in self.value_ids for key in self.keys
        )
        self.displayed_outputs = [OVERALL] if is_redundant and outputs is None else selected

    def _get_canonical_id(self, value_id: ValueId) -> ValueId:
        """Return one ID for a single output's value and the overall value, which are equal."""
        return (OVERALL, value_id[1]) if self._has_one_output else value_id

    def _quote_values(self, name: str, values: Mapping[str, float]) -> ModelStatistics:
        """Arrange published `values`. Those of unselected scores and outputs are left out."""
        snapshot = self.first_snapshot
        overall_keys = snapshot.list_keys("everywhere")
        output_keys = snapshot.list_keys("everywhere", "per_output", by_output=True)
        outputs = [output for output in self._all_outputs if output != OVERALL]
        ids_by_key = {key: (OVERALL, key) for key in overall_keys + output_keys * (not outputs)}
        ids_by_key |= {"/".join(value_id): value_id for value_id in product(outputs, output_keys)}
        quoted: dict[ValueId, float] = {}
        for key, value in values.items():
            value_id = ids_by_key[validate_choice(f"published[{name!r}]", key, list(ids_by_key))]
            if quoted.setdefault(self._get_canonical_id(value_id), value) != value:
                raise ValueError(
                    f"`published[{name!r}]` has two values for {value_id[1]!r}, but the runs have "
                    "one output. Remove one of them."
                )
        mean = np.array(
            [quoted.get(self._get_canonical_id(value_id), math.nan) for value_id in self.value_ids]
        )
        return ModelStatistics(0, mean, np.full_like(mean, math.nan))

    def _compare_models(
        self, group: GroupLabel | None, runs: ModelRuns
    ) -> dict[str, ModelStatistics]:
        datasets: list[ResamplingInfo] = []
        models = {
            # Without a baseline, only the runs of one model are paired.
            name: self._compute_statistics(model_runs, [] if self.baseline is None else datasets)
            for name, model_runs in runs.items()
        }
        if self.resampling is None or self.baseline is None:
            return models
        baseline = models[self.baseline]
        for name, model in models.items():
            if set(model.dataset_ids) != set(baseline.dataset_ids):
                first, second = _find_mismatch(model.dataset_ids, baseline.dataset_ids)
                raise create_pairing_error(
                    (
                        repr(name),
                        f"{self.baseline!r}{'' if group is None else f' in group {group!r}'}",
                    ),
                    datasets[first],
                    datasets[second],
                    " For a table without tests, omit `baseline`.",
                )
            if model is not baseline:
                _test_difference(model, baseline, self.resampling.level)
        return models

    @np.errstate(all="ignore")
    def _compute_statistics(
        self, runs: Sequence[ModelRun], datasets: list[ResamplingInfo]
    ) -> ModelStatistics:
        """Compute a model's statistics, and add the datasets of its `runs` to `datasets`."""
        run_values = [run.get_values() for run in runs]
        values = np.array([[row[value_id] for value_id in self.value_ids] for row in run_values])
        std = values.std(0, ddof=1) if len(runs) > 1 else np.full(len(self.value_ids), math.nan)
        model = ModelStatistics(len(runs), values.mean(0), std)
        if self.resampling is None:
            return model
        resamplings = [resampling for run in runs for resampling in run.resamplings]
        if self._has_split_runs:
            resamplings = [
                _select_output(resampling, output)
                for resampling in resamplings
                for output in range(resampling.row_counts.shape[1])
            ]
        model.dataset_ids = [_identify_dataset(resampling, datasets) for resampling in resamplings]
        model.replicates = replicates = Replicates(runs, self.value_ids, self.resampling.seed, std)
        uncertainty = Uncertainty(
            model.mean,
            replicates.resamples,
            replicates.unit_count,
            lambda: replicates.influence,
            replicates.run_variance,
        )
        model.bounds = uncertainty.compute_interval(self.resampling.level, replicates.limits)
        return model

    def _correct_p_values(self) -> None:
        """Apply Holm's correction over the distinct tests of all models and groups."""
        if not (models := [model for model in self.list_models() if model.p_value is not None]):
            return
        canonical_ids = list(map(self._get_canonical_id, self.value_ids))
        test_ids = list(map(canonical_ids.index, canonical_ids))
        distinct_tests, inverse = np.unique(test_ids, return_inverse=True)
        p_values = np.array([model.p_value for model in models])[:, distinct_tests]
        corrected = apply_holm_correction(p_values.ravel()).reshape(p_values.shape)
        for model, holm_p_values in zip(models, corrected, strict=True):
            model.holm_p_value = holm_p_values[inverse]


def _get_common_value_ids(runs: Sequence[ModelRun]) -> Set[ValueId]:
    """Return the first run's value IDs, after checking that all `runs` have the same."""
    value_ids = [run.get_values().keys() for run in runs]
    if any(ids != value_ids[0] for ids in value_ids):
        names = {tuple(dict.fromkeys(output for output, _ in ids)) for ids in value_ids}
        raise ValueError(
            f"The runs have different outputs: {sorted(names)}. Construct their metrics with "
            "the same `names`."
        )
    return value_ids[0]


def _identify_dataset(resampling: ResamplingInfo, datasets: list[ResamplingInfo]) -> int:
    """Return the index in `datasets` of the rows of a run, which are appended if they are new."""
    for index, dataset in enumerate(datasets):
        if have_same_rows(dataset, resampling):
            return index
        if have_same_totals(dataset, resampling):
            raise ValueError(
                f"Two runs have {resampling.row_counts.sum(0).max():,.0f} labeled rows each and "
                "equal sums of targets, but not the same rows in each bucket, so they cannot be "
                "paired. Construct each `Bootstrap` with the same `seed`, and update it with the "
                "same targets in the same order."
            )
    datasets.append(resampling)
    return len(datasets) - 1


def _find_mismatch(first: Sequence[int], second: Sequence[int]) -> tuple[int, int]:
    """Return the first pair of dataset IDs that differ, repeating the shorter list."""
    pairs = zip(cycle(first), cycle(second))
    return next(pair for pair in pairs if pair[0] != pair[1])


@np.errstate(all="ignore")
def _test_difference(model: ModelStatistics, baseline: ModelStatistics, level: float) -> None:
    """Set the `difference` and `p_value` of `model`."""
    assert model.replicates is not None
    assert baseline.replicates is not None
    difference = model.mean - baseline.mean
    uncertainty = model.replicates.estimate_difference(baseline.replicates, difference)
    model.difference = Estimate(difference, *uncertainty.compute_interval(level))
    model.p_value = uncertainty.compute_p_value()


def _select_output(resampling: ResamplingInfo, output: int) -> ResamplingInfo:
    return resampling._replace(
        row_counts=resampling.row_counts[:, [output]],
        target_sums=resampling.target_sums[:, [output]],
    )


def validate_same_scoring(runs: Sequence[ModelRun]) -> None:
    """Raise `ValueError` if a selected key has different formulas or parameters among `runs`."""
    expected_config, *other_configs = (run.get_scoring_config() for run in runs)
    for config in other_configs:
        for (output, key, name), expected in expected_config.items():
            if (actual := config.get((output, key, name), expected)) != expected:
                raise ValueError(
                    f"The runs compute {key!r} differently: `{name}` is {expected} for one and "
                    f"{actual} for another. Construct their metrics with the same arguments."
                )


def _get_common_resampling(runs: Sequence[ModelRun]) -> ResamplingInfo | None:
    """Return the first run's resampling, after checking that all have its level and unit."""
    resamplings = [snapshot.resampling for run in runs for snapshot in run.snapshots.values()]
    methods = {
        "no intervals" if info is None else f"level={info.level} over {info.unit}"
        for info in resamplings
    }
    if len(methods) > 1:
        raise ValueError(
            "Either no run or every run must be a `Bootstrap`, with the same `level` and "
            f"resampling unit, but the runs have {sorted(methods)}. Construct their metrics with "
            "the same arguments, and update them with the same inputs."
        )
    return resamplings[0]
