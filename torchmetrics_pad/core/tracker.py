"""A `MetricTracker` for metrics whose result is a dict."""

import math
from typing import Any, NoReturn

import torchmetrics
from torchmetrics import MetricCollection


class DirectionsByKey(list[bool | None]):
    """The `higher_is_better` of each result key.

    It has no truth value, because TorchMetrics would read a non-empty list as "maximize".
    """

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"`higher_is_better` is {list(self)}, with one entry per key, so it has no truth "
            "value. For `best_metric`, use `torchmetrics_pad.MetricTracker`."
        )


class MetricTracker(torchmetrics.MetricTracker):
    """The tracker of TorchMetrics, extended to suites and to collections that contain suites.

    Args:
        metric: The metric, suite or `MetricCollection` to track.
        maximize: Whether higher values are better. By default, each score's `higher_is_better`.

    Example:
        >>> import torch, torchmetrics_pad as tp
        >>> tracker = tp.MetricTracker(tp.Suite(["mae", "mse"]))
        >>> for error in (2.0, 0.5, 1.0):
        ...     tracker.increment()
        ...     tracker.update(torch.full((4,), error), torch.zeros(4))
        >>> tracker.best_metric(return_step=True)
        ({'mae': 0.5, 'mse': 0.25}, {'mae': 1, 'mse': 1})
    """

    def best_metric(self, return_step: bool = False) -> Any:
        """Return the best value of each key over all steps.

        Args:
            return_step: Whether to also return the index of the best step.

        Returns:
            The best values, or the pair of best values and best steps. A key for which neither
            direction is better has None.
        """
        if all(map(_returns_tensor, _list_members(self._base_metric))):
            return super().best_metric(return_step)
        return find_best_values(self, return_step)


def find_best_values(tracker: Any, return_step: bool = False) -> Any:
    """Implement `best_metric` for dict results. Trackers pickled in format 2 also call this."""
    histories, base_metric = tracker.compute_all(), tracker._base_metric  # noqa: SLF001
    members, member_settings = _list_members(base_metric), tracker.maximize
    if not isinstance(base_metric, MetricCollection) or not isinstance(member_settings, list):
        member_settings = [member_settings] * len(members)
    directions: list[bool | None] = []
    for member, maximize in zip(members, member_settings, strict=True):
        defaults = [maximize] if _returns_tensor(member) else member.higher_is_better
        directions += [maximize] * len(defaults) if isinstance(maximize, bool) else defaults
    best_values: dict[str, float | None] = dict.fromkeys(histories)
    best_steps: dict[str, int | None] = dict.fromkeys(histories)
    for (key, history), higher_is_better in zip(histories.items(), directions, strict=True):
        if higher_is_better is not None and history.ndim == 1 and not history.isnan().all():
            step = int((history if higher_is_better else -history).nan_to_num(-math.inf).argmax())
            best_values[key], best_steps[key] = history[step].item(), step
    return (best_values, best_steps) if return_step else best_values


def _list_members(metric: Any) -> list[Any]:
    return list(metric.values()) if isinstance(metric, MetricCollection) else [metric]


def _returns_tensor(metric: Any) -> bool:
    """Return whether the result of `metric` is a tensor, which is assumed for other libraries."""
    return getattr(metric, "returns_tensor", True)
