"""Presents one key of a metric's result as a metric that Lightning can log."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torchmetrics import Metric

from torchmetrics_pad.core.serialization import pickling


class MetricView(Metric):
    """A metric without state that computes and resets its parent.

    Args:
        parent: The `BaseMetric` that holds the state.
        index: The index of the key in `parent.keys()`.
    """

    parent: Any
    index: int

    def __init__(self, parent: Metric, index: int) -> None:
        super().__init__()
        # `Module.__setattr__` would register the parent as a submodule of its own submodule.
        self.__dict__.update(parent=parent, index=index)

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Raise `TypeError`, because only the parent accepts batches."""
        raise TypeError(
            f"This metric is a read-only view of the key {self.parent.keys()[self.index]!r}. "
            f"Update the {self.parent.display_name} that it belongs to instead."
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Raise `TypeError`, as `update` does."""
        self.update()

    def compute(self) -> Tensor:
        """Return the value of the key.

        A running training loop reads all keys in sequence on every rank, so the views then share
        one `parent.compute()` and its collective.
        """
        parent, store = self.parent, self.parent.state_store
        if not parent.find_runtime().is_running() or self.index not in (store.result_cache or ()):
            store.result_cache = dict(enumerate(list_result_values(parent.compute())))
        value: Tensor = store.result_cache.pop(self.index)
        return value

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        """Omit the syncing and caching of TorchMetrics, because the parent syncs."""
        return compute

    @property  # type: ignore[override]
    def _forward_cache(self) -> Tensor | None:
        """The value of the key for the parent's last batch, which Lightning logs per step."""
        result = self.parent._forward_cache  # noqa: SLF001
        return None if result is None else list_result_values(result)[self.index]

    @_forward_cache.setter
    def _forward_cache(self, value: Tensor | None) -> None:
        """Ignore `value`, because only the parent has a cache."""

    def reset(self) -> None:
        """Reset the parent, unless the view of another key has done so."""
        if self.parent.update_called:
            self.parent.reset()
        self.parent.state_store.result_cache = None

    @property
    def device(self) -> torch.device:
        """The device of the parent's state."""
        device: torch.device = self.parent.state_store.device
        return device

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Do nothing. Lightning calls this in every `log`, and the parent moves with its module."""
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return pickling.reduce_instance(self)

    def __getstate__(self) -> Any:
        attributes = super().__getstate__()
        config = {"metric": attributes.pop("parent"), "index": attributes.pop("index")}
        return pickling.pack_state(config, attributes)

    def __setstate__(self, state: Any) -> None:
        config, attributes = pickling.unpack_view(state)
        super().__setstate__(attributes | {"parent": config["metric"], "index": config["index"]})


def list_result_values(result: Any) -> list[Tensor]:
    """Return the tensors of a result of `compute` or `forward`, in the order of its keys."""
    return [result] if isinstance(result, Tensor) else list(result.values())
