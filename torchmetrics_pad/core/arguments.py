"""Static types of the keyword arguments that metrics, suites and functionals have in common."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from torchmetrics_pad._validation import PerOutput
from torchmetrics_pad.core.inputs import Data
from torchmetrics_pad.lowering.options import Backend, Reduction


class CommonOptions(TypedDict, total=False):
    """The options that `lowering.options.Options` validates and documents."""

    reduction: Reduction
    output_weights: PerOutput | None
    dim: int | None
    ignore_value: float | None
    scale: PerOutput | None
    offset: PerOutput | None
    clamp: tuple[PerOutput | None, PerOutput | None] | None
    zero_below: PerOutput | None
    min_labels: int | None
    backend: Backend


class SyncOptions(TypedDict, total=False):
    """The options of `torchmetrics.Metric`."""

    dist_sync_on_step: bool
    process_group: Any
    dist_sync_fn: Callable[..., Any] | None
    distributed_available_fn: Callable[[], bool] | None
    sync_on_compute: bool
    compute_on_cpu: bool
    compute_with_cache: bool


class MetricOptions(CommonOptions, SyncOptions, total=False):
    """The options of every metric class."""


class SuiteOptions(MetricOptions, total=False):
    """The options of every suite, and the parameters of the scores that `scores` can select."""

    prefix: str
    scores: Sequence[str] | None
    adjusted: int
    log_prob: bool
    min_iou: float
    normalization: str
    p: float
    power: float
    quantile: float
    threshold: PerOutput


class FunctionalOptions(CommonOptions, total=False):
    """The options of every functional."""

    mask: Data | None
    weight: Data | None


def pop_sync_options(kwargs: dict[str, Any]) -> Any:
    """Remove the options of `torchmetrics.Metric` from `kwargs` and return them."""
    return {name: kwargs.pop(name) for name in SyncOptions.__optional_keys__ if name in kwargs}
