"""Splits the snapshot of a `Grouped` metric by group, so that groups can be compared separately."""

from dataclasses import replace

from torchmetrics_pad.core.estimates import Estimates
from torchmetrics_pad.reporting.comparison import GroupLabel
from torchmetrics_pad.reporting.snapshot import Snapshot, Values


def split_by_group(snapshot: Snapshot) -> dict[GroupLabel, Snapshot]:
    """Return, by group label, a copy of `snapshot` with that group's `values` and `resampling`.

    `resampling` is None unless the metric has an interval for each group.
    """
    if (groups := snapshot.groups) is None:
        raise ValueError(
            f"per_group=True requires `Grouped` metrics, but got {snapshot.title}. Wrap it, as in "
            "`Grouped(Bootstrap(metric), labels)`."
        )
    estimates = Estimates(*snapshot.source)
    resampling = None if groups.values.low is None else snapshot.resampling
    return {
        label: replace(
            snapshot,
            values=Values(groups.values.value[group], groups.values.is_valid[group]),
            resampling=resampling and estimates.select_group(resampling, group),
        )
        for group, label in enumerate(groups.names)
    }
