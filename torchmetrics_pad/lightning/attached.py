"""Connects an attached metric, one that a LightningModule holds, to its Trainer.

Lightning passes such a metric no reference to the Trainer, so the metric finds it on the call
stack when it is moved, saved, loaded or synced. This module does not import Lightning.
"""

import inspect
import sys
import weakref
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from torchmetrics_pad.core.distributed import Ranks
from torchmetrics_pad.core.runtime import RUNTIME_FINDERS, Runtime
from torchmetrics_pad.lightning.checkpoint import pack_state_dicts
from torchmetrics_pad.lightning.internals import saves_distributed_checkpoint
from torchmetrics_pad.lightning.logged_metrics import get_epoch_status
from torchmetrics_pad.lightning.ranks import get_ranks


class TrainerRuntime(Runtime):
    """The link from one metric to the Trainer that ran it last."""

    def __init__(self, trainer: Any, is_attached: bool) -> None:
        self._get_trainer = weakref.ref(trainer)
        self._has_strategy_ranks = get_ranks(trainer).strategy is not None
        self.is_attached = is_attached
        self.loaded_entries: Mapping[str, Any] | None = None

    def has_collectives(self) -> bool:
        return self._has_strategy_ranks and self.is_running()

    def is_running(self) -> bool:
        trainer = self._get_trainer()
        return trainer is not None and trainer.state.status == "running"

    def get_ranks(self, process_group: Any) -> Ranks:
        trainer = self._get_trainer()
        return Ranks(process_group) if trainer is None else get_ranks(trainer, process_group)

    def export_state(self, metric: Any) -> dict[str, Any]:
        """Return this rank's shard, without a collective: a single rank may be calling."""
        if (trainer := self._get_trainer()) is None:
            return super().export_state(metric)
        ranks = get_ranks(trainer, metric.process_group)
        is_partial = ranks.world_size > 1 and metric.is_sync_enabled and not metric.is_synced
        shard = is_partial and [ranks.rank, ranks.world_size]
        entries: dict[str, Any] = metric.export_state(
            epoch=get_epoch_status(trainer, metric), shard=shard
        )
        # A distributed checkpoint is read by key, and in format 2 it has only the packed entry.
        return pack_state_dicts([entries]) if saves_distributed_checkpoint(trainer) else entries

    def record_load(self, entries: Mapping[str, Any] | None) -> None:
        self.loaded_entries = entries


def register_runtime_finder() -> None:
    """Make metrics look for a calling Trainer. The package calls this on import."""
    RUNTIME_FINDERS.append(_find_runtime)


def _find_runtime(metric: Any) -> TrainerRuntime | None:
    """Link `metric` to the calling Trainer, and register the hooks if its module holds `metric`."""
    runtime = metric.runtime
    if isinstance(runtime, TrainerRuntime) and runtime.is_attached and runtime.is_running():
        return runtime  # Lightning moves a logged metric in every step.
    if (trainer := _find_trainer()) is None:
        return None
    module = trainer.lightning_module
    is_attached = module is not None and any(child is metric for child in module.modules())
    if is_attached:
        import_module("torchmetrics_pad.lightning.attached_hooks").register_hooks(trainer)
    return TrainerRuntime(trainer, is_attached)


def _find_trainer() -> Any:
    """Return the innermost Trainer with a method on the call stack, or None."""
    packages = (sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning"))
    classes = tuple(package.Trainer for package in packages if hasattr(package, "Trainer"))  # type: ignore[union-attr]
    frame = inspect.currentframe() if classes else None
    while frame is not None:
        if frame.f_code.co_argcount:
            receiver = frame.f_locals.get(frame.f_code.co_varnames[0])
            if issubclass(type(receiver), classes):
                return receiver
        frame = frame.f_back
    return None
