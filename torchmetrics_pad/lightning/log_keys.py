"""Builds and validates the keys under which `MetricsCallback` logs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torchmetrics import Metric
from torchmetrics.wrappers.abstract import WrapperMetric

from torchmetrics_pad.core.scalars import list_scalar_keys
from torchmetrics_pad.lightning.internals import get_combined_loader

_INVALID_MLFLOW_CHARACTER = re.compile("[^a-zA-Z0-9_/. -]")


def list_expected_keys(stages: Sequence[str], metrics: Mapping[str, Metric]) -> list[str]:
    """Return the keys that are known before the first batch, which an unnamed wrapper's are not."""
    return [
        f"{stage}/{key}"
        for stage in stages
        for name, metric in metrics.items()
        if name or not isinstance(metric, WrapperMetric)
        for key in list_scalar_keys(name, metric)
    ]


def validate_unique_keys(keys: Iterable[str]) -> None:
    seen_keys = set()
    for key in keys:
        if key in seen_keys:
            raise ValueError(
                f"Two metrics would both log {key!r}, and Lightning would average their values. "
                'Name them, as in `MetricsCallback({"energy": metric})`, or pass different '
                "`stages` to their callbacks."
            )
        seen_keys.add(key)


def get_logger_key(trainer: Any, key: str) -> str:
    """Return `key`, with code points for the characters that an MLflow logger would strip."""
    if not find_loggers(trainer, "MLFlowLogger"):
        return key
    return _INVALID_MLFLOW_CHARACTER.sub(lambda match: f"u{ord(match[0]):04x}", key)


def find_loggers(trainer: Any, class_name: str) -> list[Any]:
    """Match classes by name, since Fabric and each Lightning distribution define their own."""
    return [
        logger
        for logger in trainer.loggers
        if any(cls.__name__ == class_name for cls in type(logger).__mro__)
    ]


def list_dataloader_names(trainer: Any) -> list[str]:
    """Return a name for each dataloader of the running loop.

    A single dataloader has the name "", and so do several that yield one combined batch.
    """
    combined_loader, mode = get_combined_loader(trainer)
    loaders, loader_count = combined_loader.iterables, len(combined_loader.flattened)
    if mode != "sequential" or loader_count == 1:
        return [""]
    if isinstance(loaders, Mapping) and len(loaders) == loader_count:
        return [str(name) for name in loaders]
    return [f"dataloader_idx_{index}" for index in range(loader_count)]
