"""The interface between a metric and the training loop that runs it."""

from collections.abc import Callable, Mapping
from typing import Any

from torchmetrics import Metric

from torchmetrics_pad.core.distributed import Ranks


class Runtime:
    """The behavior outside a training framework. `lightning.attached` subclasses it."""

    def has_collectives(self) -> bool:
        """Return whether the loop connects several ranks without a process group."""
        return False

    def is_running(self) -> bool:
        """Return whether the loop is currently running."""
        return False

    def get_ranks(self, process_group: Any) -> Ranks:
        """Return the ranks whose states are merged, given the metric's `process_group`."""
        return Ranks(process_group)

    def export_state(self, metric: Any) -> dict[str, Any]:
        """Return the entries of `metric` for the state dict of a parent module."""
        entries: dict[str, Any] = metric.export_state()
        return entries

    def record_load(self, entries: Mapping[str, Any] | None) -> None:
        """Record the state dict `entries` that the metric has loaded. None clears the record."""


DEFAULT_RUNTIME = Runtime()

# A finder returns the runtime of the loop that is calling the metric, or None.
RUNTIME_FINDERS: list[Callable[[Metric], Runtime | None]] = []
