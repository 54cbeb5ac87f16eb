"""Flattens the result of a metric into named scalars, as loggers require."""

from collections.abc import Iterator, Mapping

from torch import Tensor
from torchmetrics import Metric

from torchmetrics_pad.core.metric import BaseMetric


def list_scalar_keys(name: str, metric: Metric) -> list[str]:
    """Return the log key of each entry in the result of `metric`, which is logged as `name`.

    The keys of a third-party metric are unknown before `compute`, so only their prefix is returned.
    """
    if not isinstance(metric, BaseMetric):
        return [name or type(metric).__name__]
    if metric.result_spec.is_suite:
        return [f"{name}/{key}" if name else key for key in metric.keys()]  # noqa: SIM118
    key = name or metric.prefix + metric.result_spec.visible_entries[0].key
    return [key] if metric.returns_tensor else [key, f"{key}_low", f"{key}_high"]


def compute_scalars(name: str, metric: Metric) -> Iterator[tuple[str, Tensor]]:
    """Call `metric.compute()`, and yield the log key and value of each scalar in the result."""
    result = metric.compute()
    if not isinstance(result, Mapping):
        result = {list_scalar_keys(name, metric)[0]: result}
    elif isinstance(metric, BaseMetric):
        result = dict(zip(list_scalar_keys(name, metric), result.values(), strict=True))
    else:
        result = {f"{name}/{key}" if name else key: value for key, value in result.items()}
    for key, value in result.items():
        if value.ndim == 0:
            yield key, value
            continue
        labels = getattr(metric, "names", None) or range(value.numel())
        for label, scalar in zip(labels, value.flatten(), strict=True):
            yield f"{key}/{label}", scalar
