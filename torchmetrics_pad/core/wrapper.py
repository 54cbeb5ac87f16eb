"""The base class of the metrics that wrap another metric: `Grouped`, `Bootstrap` and `Stitched`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchmetrics_pad.core.arguments import SyncOptions
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.spec import MetricSpec
from torchmetrics_pad.core.state import State


class WrapperMetric(BaseMetric):
    """A partitioned metric with the outputs, keys, device and sync options of another metric.

    Args:
        wrapper_name: The wrapper's name in reports and error messages.
        metric: The wrapped metric. Its state is not copied.
        spec: The statistics that each partition accumulates.
        partition_count: The size of the leading axis of the state.
        partition_config: The settings that must be equal for two states to be merged.
    """

    _valid_input_names: set[tuple[str, ...]]
    _internal_attributes: ClassVar[tuple[str, ...]] = ("_valid_input_names",)

    def __init__(
        self,
        wrapper_name: str,
        metric: BaseMetric,
        spec: MetricSpec,
        partition_count: int,
        partition_config: Mapping[str, Any],
    ) -> None:
        sync_options = {name: getattr(metric, name) for name in SyncOptions.__optional_keys__}
        output_count = metric.state_store.output_count
        super().__init__(spec, output_count, partition_count, partition_config, **sync_options)
        self.prefix, self.postfix = metric.prefix, metric.postfix
        self.display_name = f"{wrapper_name}({metric.display_name})"
        self.state_store.move_to(metric.device)

    def _initialize_transients(self) -> None:
        super()._initialize_transients()
        self.__dict__["_valid_input_names"] = set()

    def _validate_input_names(self, arguments: Mapping[str, Any]) -> None:
        """Validate each combination of names once, since a wrapper calls this for every batch."""
        if (names := tuple(arguments)) not in self._valid_input_names:
            super()._validate_input_names(arguments)
            self._valid_input_names.add(names)

    def _compute_forward_value(self, batches: list[Any]) -> Any:
        """Convert each batch of input tensors to a state with all partitions, and score them."""
        store = self.state_store
        states = [
            batch if isinstance(batch, State) else store.create_state(batch, len(store.accumulator))
            for batch in batches
        ]
        return super()._compute_forward_value(states)


def renumber_partitions(indices: Sequence[Tensor], count: int) -> tuple[list[Tensor], Tensor]:
    """Map partition `indices` to numbers below their total size, without waiting for the device.

    Returns:
        The new numbers, which are −1 for an index outside `range(count)`, and the index that each
        number stands for. If several numbers stand for one index, only the first is used.
    """
    indices = [tensor.long().contiguous() for tensor in indices]
    parts = [tensor.flatten() for tensor in indices]
    ascending = (torch.cat(parts) if len(parts) > 1 else parts[0]).sort().values
    numbers = [
        torch.searchsorted(ascending, tensor).masked_fill_(tensor.clamp(0, count - 1) != tensor, -1)
        for tensor in indices
    ]
    return numbers, ascending


def create_metric_type_error(metric: object, expected: str) -> TypeError:
    """Return the error for a `metric` argument that is none of the types listed in `expected`."""
    remedy = ""
    if isinstance(metric, BaseMetric):
        remedy = " Use each wrapper at most once, with `Stitched` as the outermost."
    elif hasattr(metric, "definition"):
        remedy = " Pass a score's `.metric()`, or an instance of a metric class."
    actual = getattr(metric, "display_name", None) or repr(metric)
    return TypeError(f"`metric` must be a torchmetrics_pad {expected}, but got {actual}.{remedy}")
