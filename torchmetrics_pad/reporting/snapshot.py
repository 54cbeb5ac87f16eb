"""`Snapshot`, the values and metadata of a metric from which all reports and figures are built."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from torchmetrics_pad.ir.expr import Expr
from torchmetrics_pad.reporting.tables import ReportBuilder
from torchmetrics_pad.stats.inference import UnitCount
from torchmetrics_pad.stats.types import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Summary = dict[str, Any]
# The result keys under which a suite returns a score: the overall and the per-output keys, only the
# per-output keys, or none. These strings are part of saved state.
type Visibility = Literal["everywhere", "per_output", "nowhere"]


class ReportSection:
    """The hooks by which a family of scores extends summaries, reports and figures."""

    def update_summary(self, snapshot: "Snapshot", summary: Summary) -> None:
        """Add entries to `summary`, in place."""

    def get_notes(self, snapshot: "Snapshot") -> Iterable[str]:
        """Return notes about properties of the data that make a score misleading."""
        return ()

    def update_report(self, snapshot: "Snapshot", summary: Summary, builder: ReportBuilder) -> None:
        """Modify the cells of `builder`, or add tables to it."""

    def create_figures(self, snapshot: "Snapshot") -> dict[str, "Figure"]:
        """Return additional figures by name."""
        return {}


@dataclass(frozen=True)
class ScoreMetadata:
    """The description of a score, apart from its formula.

    Attributes:
        label: The name in reports and figures.
        higher_is_better: The direction of improvement, or None if there is none.
        bounds: The minimum and maximum possible value.
        undefined_reason: Why the score is NaN if the targets leave it undefined.
        unscorable_reason: Why the score is not finite if the predictions are the cause.
        unit: The unit of the value. "target" stands for the unit of the target.
        ideal: The ideal value, or the name of the parameter that holds it.
        visibility: The result keys under which a suite returns the score.
        builtin_name: The function name of a built-in score. It is empty for a custom score.
        key: The default result key.
        report_section: The hooks that extend the reports of a metric with this score.
    """

    label: str
    higher_is_better: bool | None = False
    bounds: tuple[float, float] = (-math.inf, math.inf)
    undefined_reason: str = "a denominator is zero"
    unscorable_reason: str = "the predictions allow no value"
    unit: str = ""
    ideal: float | str | None = None
    visibility: Visibility = "everywhere"
    builtin_name: str = ""
    key: str = ""
    report_section: ReportSection | None = None


class ColumnIndex:
    """The layout of a result vector: all overall values, then each score's per-output values."""

    def __init__(
        self, overall_keys: Sequence[str], per_output_keys: Sequence[str], output_count: int
    ) -> None:
        self.overall = {key: index for index, key in enumerate(overall_keys)}
        self.per_output = {
            key: len(overall_keys) + index * output_count
            for index, key in enumerate(per_output_keys)
        }
        self.output_count = output_count
        self.size = len(overall_keys) + len(per_output_keys) * output_count

    @cached_property
    def keys_by_column(self) -> list[str]:
        """The score key of each column."""
        return [*self.overall, *(key for key in self.per_output for _ in range(self.output_count))]

    def get_index(self, key: str, output: int | None = None) -> int:
        """Return the column of a score's overall value, or of its value for `output`."""
        return self.overall[key] if output is None else self.per_output[key] + output

    def get_slice(self, key: str) -> slice:
        """Return the columns of a score's per-output values."""
        return slice(self.per_output[key], self.per_output[key] + self.output_count)


class Values(NamedTuple):
    """Score values and interval bounds. The last axis of each array follows a `ColumnIndex`."""

    value: Array
    is_valid: Array  # False where the score is undefined, which excludes it from means.
    low: Array | None = None
    high: Array | None = None


class GroupValues(NamedTuple):
    """The per-group results of a `Grouped` metric.

    Attributes:
        names: The label of each group.
        row_counts: The number of labeled rows in each group.
        values: The result vector of each group.
        in_mean: For each group and column, whether the mean over groups includes the value.
        pooled: The result vector of the rows of all groups together.
        by: The name of the input that assigns rows to groups.
        min_rows_description: The minimum size of a group in the mean, such as "20 rows".
        total_keys: The scores that grow with the row count, and so are not comparable to `pooled`.
    """

    names: Sequence[str | int | tuple[str | int, ...]]
    row_counts: Array
    values: Values
    in_mean: Array
    pooled: Array
    by: str
    min_rows_description: str
    total_keys: Sequence[str]


class ResamplingInfo(NamedTuple):
    """How the intervals of a `Bootstrap` were computed, and the means to compute paired ones.

    Attributes:
        level: The confidence level.
        seed: The seed of the resamples.
        unit: The resampling unit: "rows", "groups", "group scores" or "blocks".
        unit_count: The number of resampling units.
        draw_resamples: Takes a seed, and returns the result vector of each resample.
        compute_influence: Returns, for each unit, the result vector minus its leave-one-out value.
        limits: The minimum and the maximum possible result vector.
        row_counts: The number of rows in each bucket, for each output.
        target_sums: The sum of the targets in each bucket, a checksum for pairing two runs.
        description: The plural name of the unit in reports.
        invalid_reason: Why these units allow no interval, or an empty string.
        is_count_exact: False if hashing may have assigned several groups to one bucket.
        has_extremes: Whether a maximum or a minimum determines one of the scores.
    """

    level: float
    seed: int
    unit: str
    unit_count: UnitCount
    draw_resamples: Callable[[int], Array]
    compute_influence: Callable[[], Array]
    limits: Array
    row_counts: Array
    target_sums: Array
    description: str
    invalid_reason: str
    is_count_exact: bool
    has_extremes: bool

    def describe_units(self) -> str:
        """Name the resampling units, with their count unless they are rows."""
        if self.unit == "rows":
            return self.description
        relation = "=" if self.is_count_exact else "≥"
        return f"{self.description} (n {relation} {self.unit_count.total:,})"


class RowCounts(NamedTuple):
    """Unweighted counts of the rows that were scored, and of those that were skipped."""

    used: Array
    skipped: Array


@dataclass(frozen=True)
class Snapshot:
    """The values and metadata of a metric at one moment, as NumPy arrays.

    `metric.snapshot()` creates it from the state of all ranks. Later updates of the metric do not
    change it, and it can be pickled.

    Args:
        title: The name of the metric in reports.
        names: The name of each output.
        scores: The metadata of each score, by key.
        parameters: The parameters of each score, by key.
        formulas: The expression graph of each custom score, by key.
        options: The options and score parameters that differ from their defaults.
        columns: The layout of the vectors in `values`.
        values: The score values, and the interval bounds of a `Bootstrap`.
        input_errors: Messages about the invalid input values that each score has read, by key.
        is_nonfinite: Whether each score has read a NaN or infinite prediction, by key.
        row_counts: The counts of used and skipped rows. The key None holds those of each output.
            Any other key names a family of scores that read all outputs of a row together.
        has_rows: Whether each output has had a labeled row.
        read_statistic: Evaluates an expression on the state, pooled over all groups.
        summed_keys: The keys whose overall value is a sum over outputs.
        notes: Additional notes for the report.
        padding_count: The number of samples that a distributed sampler duplicated as padding, and
            that are counted twice.
        groups: The per-group results of a `Grouped` metric.
        resampling: How the intervals of a `Bootstrap` were computed.
        points: The predictions and targets, of shape `(rows, outputs)`, if the metric stores them;
            and their positions in the series of a `Stitched` metric, or None.
        source: The internal data from which unpickling rebuilds the snapshot.

    Example:
        >>> import torch
        >>> import torchmetrics_pad as tp
        >>> metric = tp.RegressionMetrics(names=["a", "b"], scores=["mae"])
        >>> metric.update(torch.tensor([[1.0, 2.0], [3.0, 6.0]]), torch.ones(2, 2))
        >>> snapshot = metric.snapshot()
        >>> snapshot.names, snapshot.get_value("mae"), snapshot.get_output_values("mae").tolist()
        (('a', 'b'), 2.0, [1.0, 3.0])
    """

    title: str
    names: tuple[str, ...]
    scores: Mapping[str, ScoreMetadata]
    parameters: Mapping[str, Mapping[str, Any]]
    formulas: Mapping[str, Expr]
    options: Mapping[str, Any]
    columns: ColumnIndex
    values: Values
    input_errors: Mapping[str, Sequence[str]]
    is_nonfinite: Mapping[str, Array]
    row_counts: Mapping[str | None, RowCounts]
    has_rows: Array
    read_statistic: Callable[[Expr], Array]
    summed_keys: Sequence[str] = ()
    notes: Sequence[str] = ()
    padding_count: int = 0
    groups: GroupValues | None = None
    resampling: ResamplingInfo | None = None
    points: tuple[Array, Array, Array | None] | None = None
    source: Any = field(default=None, repr=False, compare=False)

    def list_keys(self, *visibilities: Visibility, by_output: bool = False) -> list[str]:
        """List the keys of the scores that have one of the `visibilities`.

        Args:
            *visibilities: "everywhere" selects the scores whose overall value is in the result,
                "per_output" those with only per-output values there, and "nowhere" the auxiliary
                scores that only reports read.
            by_output: Whether to list only scores that have a value for each output.

        Returns:
            The keys, in the metric's order.
        """
        keys = self.columns.per_output if by_output else self.scores
        return [key for key in keys if self.scores[key].visibility in visibilities]

    def find_key(self, built_in: str) -> str | None:
        """Find the key of a built-in score.

        Args:
            built_in: The function name of the score, such as "r2".

        Returns:
            The first key of that score, or None if the metric does not have it.
        """
        return next(
            (key for key, metadata in self.scores.items() if metadata.builtin_name == built_in),
            None,
        )

    def find_visible_key(self, built_in: str) -> str | None:
        """Find the key of a built-in score whose overall value is in the result.

        Args:
            built_in: The function name of the score.

        Returns:
            The key, or None if the result has no overall value of that score.
        """
        key = self.find_key(built_in)
        return key if key and self.scores[key].visibility == "everywhere" else None

    def get_label(self, key: str) -> str:
        """Get the name of a score in reports.

        Args:
            key: The key of the score.

        Returns:
            The label, followed by the key in parentheses if that is not the score's default key.
        """
        metadata = self.scores[key]
        return metadata.label if key == metadata.key else f"{metadata.label} ({key})"

    def get_ideal_value(self, key: str) -> float | None:
        """Get the ideal value of a score for which neither higher nor lower is better.

        Args:
            key: The key of the score.

        Returns:
            The ideal value, or None if there is none. For a list of quantile levels, it is the
            highest level minus the lowest.
        """
        ideal = self.scores[key].ideal
        value = self.parameters[key][ideal] if isinstance(ideal, str) else ideal
        return float(np.ptp(value)) if isinstance(value, tuple) else value

    def get_value(self, key: str, output: int | None = None) -> float:
        """Get one value of a score.

        Args:
            key: The key of the score.
            output: The index of an output, or None for the overall value.

        Returns:
            The value, which is NaN if the score is undefined.
        """
        return float(self.values.value[self.columns.get_index(key, output)])

    def get_output_values(self, key: str) -> Array:
        """Get the value of a score for each output.

        Args:
            key: The key of a per-output score.

        Returns:
            An array in the order of `names`.
        """
        return self.values.value[self.columns.get_slice(key)]

    def get_interval(self, key: str, output: int | None = None) -> tuple[float, float] | None:
        """Get the confidence interval of one value of a score.

        Args:
            key: The key of the score.
            output: The index of an output, or None for the overall value.

        Returns:
            The lower and the upper bound, or None if the metric has no intervals.
        """
        column, low, high = self.columns.get_index(key, output), self.values.low, self.values.high
        return None if low is None or high is None else (float(low[column]), float(high[column]))

    @cached_property
    def report_sections(self) -> list[ReportSection]:
        """The distinct report sections of the scores."""
        sections = (metadata.report_section for metadata in self.scores.values())
        return list(dict.fromkeys(filter(None, sections)))
