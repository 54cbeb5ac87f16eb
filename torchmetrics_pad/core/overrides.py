"""Rejects a user-defined `update` or `compute` where it would be bypassed."""

from collections.abc import Sequence

from torchmetrics import Metric

_REMEDIES = {
    "update": "Transform the inputs beforehand, or declare the score with `formula.score`.",
    "compute": "Declare the score with `formula.score`, or transform the result afterwards.",
}


def reject_overrides(
    metric: Metric, consumer: str, method_names: Sequence[str] = ("update", "compute")
) -> None:
    """Raise `TypeError` if code outside this package defines one of the methods of `metric`.

    Args:
        metric: The metric whose formulas or state `consumer` reads.
        consumer: The class or function that would not call the methods, for the message.
        method_names: The methods that `consumer` bypasses.
    """
    for name in method_names:
        defining_class = next(cls for cls in type(metric).__mro__ if name in vars(cls))
        if not defining_class.__module__.startswith("torchmetrics_pad."):
            raise TypeError(
                f"{defining_class.__name__} overrides `{name}`, which `{consumer}` cannot call, so "
                f"its values would differ from those of the metric. {_REMEDIES[name]}"
            )
