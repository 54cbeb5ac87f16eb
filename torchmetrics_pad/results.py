"""`Results`, which compares several models in one table or figure."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from os import PathLike
from typing import TYPE_CHECKING, Any, get_args

from matplotlib.figure import Figure

from torchmetrics_pad._validation import (
    FINITE,
    is_sequence,
    validate_bool,
    validate_choice,
    validate_int,
    validate_names,
)
from torchmetrics_pad.core.group_snapshots import split_by_group
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.overrides import reject_overrides
from torchmetrics_pad.reporting.comparison import Comparison, GroupLabel, ModelRun, ModelRuns
from torchmetrics_pad.reporting.comparison_frame import (
    build_comparison_dataframe,
    build_export_dataframe,
    build_export_records,
)
from torchmetrics_pad.reporting.comparison_report import Layout, TableOptions, build_comparison_page
from torchmetrics_pad.reporting.formatters.files import render_and_save
from torchmetrics_pad.reporting.plotting.comparison_figure import plot_comparison
from torchmetrics_pad.reporting.snapshot import Snapshot

if TYPE_CHECKING:
    from pandas import DataFrame

type RunMetrics = BaseMetric | Mapping[str, BaseMetric]


class Results:
    """Compare models by their mean over runs, with intervals and p-values for `Bootstrap` metrics.

    Runs that were evaluated on the same rows use the same resamples, so three runs do not count as
    three times the data. With several runs per model, intervals and p-values include the variance
    between runs as well as that between rows. With one run per model, they compare only these
    trained models.

    The constructor reads the state of each metric, so under DDP every rank must call it.

    Args:
        models: A run or a list of runs for each model name. A run is a metric. If each output has
            a separate model, a run is a mapping from output names to one-output metrics.
        baseline: The name of the model that the others are tested against.
        scores: The score keys to compare, in display order. The default is those of the first run.
            With fewer scores, `p_holm` has more statistical power.
        outputs: The output names to compare, in display order, which may include "overall". The
            default is all. `p_holm` covers only these.
        published: For each quoted model, its values under keys such as "mae" or "kettle/f1". They
            are marked as published, and are not tested.
        per_group: Whether to compare each group of `Grouped` runs, instead of the means over
            groups. Intervals and tests require `Grouped(Bootstrap(...))`.

    Raises:
        TypeError: If a run is not a metric of this package or a mapping of such metrics, or if a
            metric overrides `compute`.
        ValueError: If a model has no run, if the runs differ in their outputs or in how they
            compute a score, or if `Bootstrap` runs must be paired but have seen different rows.
            Also if an output or a key is unknown, or if `published` is combined with `per_group`.

    Example:
        >>> import torch
        >>> import torchmetrics_pad as tp
        >>> target, runs = torch.arange(4.0), {}
        >>> for name, offset in {"proposed": 0.25, "baseline": 0.5}.items():
        ...     runs[name] = tp.MeanAbsoluteError()
        ...     runs[name].update(target + offset, target)
        >>> frame = tp.Results(runs).to_frame()
        >>> frame.set_index("model")["value"].to_dict()
        {'proposed': 0.25, 'baseline': 0.5}
    """

    def __init__(
        self,
        models: Mapping[str, RunMetrics | Sequence[RunMetrics]],
        *,
        baseline: str | None = None,
        scores: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        published: Mapping[str, Mapping[str, float]] | None = None,
        per_group: bool = False,
    ) -> None:
        if not isinstance(models, Mapping):
            raise TypeError(f"`models` must map names to runs, but got {type(models).__name__}.")
        names = validate_names("models", models)
        quoted = {} if published is None else _validate_published(published, names, baseline)
        if validate_bool("per_group", per_group) and quoted:
            raise ValueError(
                "`published` values belong to no group, so they cannot be combined with "
                "per_group=True. Pass them to a separate `Results`."
            )
        outputs = None if outputs is None else validate_names("outputs", outputs)
        baseline = None if baseline is None else validate_choice("baseline", baseline, names)
        keys = None if scores is None else validate_names("scores", scores)
        runs: dict[str, list[ModelRun]] = {}
        for name, value in models.items():
            model_runs: Any = value if is_sequence(value) else [value]
            if not model_runs:
                raise ValueError(f"`models[{name!r}]` has no run. Pass at least one metric.")
            runs[name] = [_create_run(name, metrics) for metrics in model_runs]
        runs_by_group: Mapping[GroupLabel | None, ModelRuns]
        runs_by_group = _split_runs(runs) if per_group else {None: runs}
        self._comparison = Comparison(runs_by_group, baseline, keys, outputs, quoted)

    def to_frame(self) -> "DataFrame":
        """Convert the comparison to a DataFrame with one row per model, output and score.

        Returns:
            A DataFrame with the columns `model`, `output`, `score`, `value` (the mean over runs)
            and `std` (their sample standard deviation). `Bootstrap` runs add `low` and `high`.
            With a `baseline`, they also add `difference`, `difference_low`, `difference_high`, the
            two-sided `p`, and `p_holm`, which is corrected over all comparisons in the table.
            `per_group` adds the column `group`, and `published` a Boolean column of that name.
        """
        return build_comparison_dataframe(self._comparison)

    def report(
        self,
        path: str | PathLike[str] | None = None,
        *,
        layout: Layout = "long",
        digits: int | Mapping[str, int] | None = None,
        intervals: bool | None = None,
    ) -> str:
        """Format the comparison as a table that marks the best values and significant differences.

        Args:
            path: A file to write. Its suffix selects the format: `.txt`, `.md`, `.csv`, `.tex` or
                `.json`. Missing directories are created.
            layout: "long" has one row per output and model. "wide" has one row per model, under a
                two-level header of outputs and scores.
            digits: The number of decimals, for all scores or by score key. By default, tables have
                about three significant digits, and CSV and JSON are not rounded.
            intervals: Whether to include the confidence intervals. By default, only the long layout
                does.

        Returns:
            The content of the file, or plain text if `path` is None.

        Raises:
            ValueError: If `path` has any other suffix, or if `layout` or `digits` is invalid.
        """
        is_wide = validate_choice("layout", layout, get_args(Layout.__value__)) == "wide"
        options = TableOptions(
            is_wide,
            _validate_digits(digits, self._comparison.keys),
            not is_wide if intervals is None else validate_bool("intervals", intervals),
        )
        return render_and_save(
            path,
            partial(build_comparison_page, self._comparison, options),
            partial(build_export_dataframe, self._comparison, options),
            partial(build_export_records, self._comparison, options),
        )

    def figure(self) -> Figure:
        """Plot the mean of each model, with its interval or its standard deviation over runs.

        From 13 outputs, such as horizons, each model is a curve over the outputs.

        Returns:
            A Matplotlib figure with one panel per score. It is not registered with pyplot.
        """
        return plot_comparison(self._comparison)


def _validate_published(
    published: Any, model_names: Sequence[str], baseline: str | None
) -> dict[str, dict[str, float]]:
    if not isinstance(published, Mapping) or not all(
        hasattr(values, "items") for values in published.values()
    ):
        raise TypeError(
            "`published` must map model names to their values by key, as in "
            f"{{'paper': {{'mae': 1.5}}}}, but got {published!r}."
        )
    for name in validate_names("published", published) if published else ():
        if name in model_names:
            raise ValueError(f"{name!r} is in both `models` and `published`. Rename one of them.")
        if name == baseline:
            raise ValueError(
                f"`baseline` is {name!r}, but `published` values cannot be tested. Pass a name "
                "from `models`."
            )
    return {
        name: {
            key: FINITE.validate_scalar(f"published[{name!r}][{key!r}]", value)
            for key, value in values.items()
        }
        for name, values in published.items()
    }


def _validate_digits(digits: Any, keys: Sequence[str]) -> dict[str, int]:
    """Return the number of decimals by score key, for the keys that `digits` covers."""
    if not isinstance(digits, Mapping):
        digits = {} if digits is None else dict.fromkeys(keys, digits)
    return {
        validate_choice("digits", key, keys): validate_int("digits", count, minimum=0)
        for key, count in digits.items()
    }


def _split_runs(runs: ModelRuns) -> dict[GroupLabel | None, ModelRuns]:
    """Return the runs of each group that has rows in any of `runs`. Groups are matched by label."""
    all_runs = [run for model_runs in runs.values() for run in model_runs]
    parts = {
        run: {output: split_by_group(snapshot) for output, snapshot in run.snapshots.items()}
        for run in all_runs
    }
    groups = [
        snapshot.groups
        for run in all_runs
        for snapshot in run.snapshots.values()
        if snapshot.groups
    ]
    labels, nonempty_labels = groups[0].names, set()
    for other in groups:
        if unshared := sorted(set(labels) ^ set(other.names), key=str):
            raise ValueError(
                f"per_group=True requires the same groups in all runs, but only some have "
                f"{unshared[0]!r}. Construct each `Grouped` with the same labels."
            )
        nonempty_labels |= set(compress(other.names, other.row_counts))

    def select_group(run: ModelRun, label: GroupLabel) -> ModelRun:
        snapshots = {output: by_label[label] for output, by_label in parts[run].items()}
        return ModelRun(snapshots if run.is_split_by_output else snapshots[""])

    return {
        label: {name: [select_group(run, label) for run in runs[name]] for name in runs}
        for label in labels
        if label in nonempty_labels or not nonempty_labels
    }


def _take_snapshot(metric: BaseMetric) -> Snapshot:
    reject_overrides(metric, "Results", ["compute"])
    return metric.snapshot()


def _create_run(model_name: str, run: object) -> ModelRun:
    if isinstance(run, BaseMetric):
        return ModelRun(_take_snapshot(run))
    if isinstance(run, Mapping) and all(isinstance(value, BaseMetric) for value in run.values()):
        names = validate_names("outputs", run)
        return ModelRun({name: _take_snapshot(run[name]) for name in names})
    raise TypeError(
        f"A run of {model_name!r} must be a torchmetrics_pad metric, or a mapping of them, but got "
        f"{type(run).__name__}. Pass the metric itself, not the result of `compute()`."
    )
