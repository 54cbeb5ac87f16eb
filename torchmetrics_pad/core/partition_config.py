"""The configuration that divides a metric's state into groups and bootstrap buckets."""

from typing import Any, NamedTuple

from torchmetrics_pad.core.spec import PartitionType

MIXED_UNITS_MESSAGE = (
    "Some batches had `group` and others did not, so neither rows nor groups can be resampled. "
    "Pass `group` with every batch, or with none."
)


class GroupConfig(NamedTuple):
    """The groups of a `Grouped`.

    Attributes:
        size: The number of groups.
        labels: The normalized label of each group, or None if groups have only indices.
        by: The name of the input that holds each row's group.
        min_rows: The number of rows that a group needs to be included in the mean. None means half
            the row count of the largest group.
    """

    size: int
    labels: tuple[str | int | tuple[str | int, ...], ...] | None = None
    by: str = "group"
    min_rows: int | None = 1


class ResamplingConfig(NamedTuple):
    """The resampling of a `Bootstrap`.

    Attributes:
        level: The confidence level of the intervals.
        seed: The seed of the bucket assignment and of the resamples.
        bucket_count: The number of buckets in each group. If 1, the groups' scores are resampled.
        by: The name of the input that holds each row's resampling unit.
        has_unit_indices: Whether that input holds bucket indices, rather than IDs to be hashed.
        block_description: The name of the units in reports, if `Stitched` has assigned them.
        invalid_reason: If not empty, all bounds are NaN, and reports state this sentence.
    """

    level: float
    seed: int
    bucket_count: int
    by: str = "group"
    has_unit_indices: bool = False
    block_description: str = ""
    invalid_reason: str = ""


def get_partitioning(
    groups: GroupConfig | None, resampling: ResamplingConfig | None
) -> PartitionType:
    """Return what the leading axis of the state indexes."""
    if resampling is None or resampling.bucket_count == 1:
        return "groups"
    return "buckets" if groups is None else "groups of buckets"


def describe_partitions(
    groups: GroupConfig | None, resampling: ResamplingConfig | None
) -> dict[str, Any]:
    """Return the settings that must be equal for two states to be merged. The keys are saved."""
    settings: dict[str, Any] = {}
    if groups is not None:
        settings |= {"num_groups": groups.size, "groups": groups.labels, "by": groups.by}
    if resampling is not None:
        settings["seed"] = resampling.seed
    if resampling is not None and resampling.bucket_count > 1:
        count_key = "num_groups" if groups is None else "num_groups of the Bootstrap"
        settings |= {
            count_key: resampling.bucket_count if resampling.has_unit_indices else None,
            "resampled by": resampling.by,
        }
    return settings
