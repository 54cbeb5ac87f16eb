"""The state that `MetricsCallback` saves, so that a resumed run logs uninterrupted values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torchmetrics import Metric

from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.lightning import third_party
from torchmetrics_pad.lightning.checkpoint import gather_shards, select_local_shards
from torchmetrics_pad.lightning.epoch_state import EpochState
from torchmetrics_pad.lightning.internals import get_logger_step
from torchmetrics_pad.lightning.log_keys import get_logger_key


class PartialEpoch(NamedTuple):
    """An epoch that a resumed run may continue. Checkpoints store it as a plain tuple."""

    shards: list[bytes | None]  # For each rank, a serialized list with a shard per dataloader.
    epoch: int
    step: int
    is_logged: bool

    def restore_epochs(self, trainer: Any, epochs: Sequence[EpochState]) -> None:
        """Load this rank's shards into the state of each dataloader."""
        rank_shards = [shards for shards in select_local_shards(trainer, self.shards) if shards]
        for index, epoch in enumerate(epochs):
            epoch.restore_shards([shards[index] for shards in rank_shards if index < len(shards)])

    def log_values(self, trainer: Any, values: Mapping[str, Tensor]) -> None:
        """Log under the saved epoch and step, which `LightningModule.log` can no longer do."""
        trainer.callback_metrics.update(values)
        scalars = {get_logger_key(trainer, key): value.item() for key, value in values.items()}
        for logger in trainer.loggers if values else ():
            logger.log_metrics(scalars | {"epoch": self.epoch}, self.step)


def gather_partial_epoch(
    trainer: Any, name: str, local_shards: Any, *, is_logged: bool
) -> PartialEpoch:
    """Return the running epoch with the shards of all ranks. Every rank must call this."""
    shards = gather_shards(trainer, name, local_shards)
    return PartialEpoch(shards, trainer.current_epoch, get_logger_step(trainer), is_logged)


@dataclass
class ResumeState:
    """What the callback has loaded from a checkpoint, and what it adds to the next one."""

    # By stage, the epochs from a checkpoint that have not been restored yet.
    loaded: dict[str, PartialEpoch] = field(default_factory=dict)
    # A training epoch that ended before its last batch, as with `max_steps`.
    interrupted: PartialEpoch | None = None
    # By stage and dataloader, then by name, the tensors of third-party metrics that survive resets.
    persistent: dict[str, dict[str, third_party.SavedAttributes]] = field(default_factory=dict)

    def record_persistent_tensors(self, key: str, metrics: Mapping[str, Metric]) -> None:
        self.persistent[key] = {
            name: third_party.export_persistent_tensors(metric)
            for name, metric in metrics.items()
            if not isinstance(metric, BaseMetric)
        }

    def restore_persistent_tensors(self, key: str, metrics: Mapping[str, Metric]) -> None:
        for name, attributes in self.persistent.get(key, {}).items():
            third_party.restore_attributes(metrics[name], [attributes])

    def export_entry(
        self, trainer: Any, name: str, running: Mapping[str, Sequence[EpochState]]
    ) -> tuple[Any, Any]:
        """Return the callback's checkpoint entry. Every rank must call this."""
        partial_epochs = {"train": self.interrupted} if self.interrupted else {}
        for stage in ("train", "val") if trainer.state.fn == "fit" else ():
            if stage in running and stage not in self.loaded:
                shards = [epoch.export_shard() for epoch in running[stage]]
                partial_epochs[stage] = gather_partial_epoch(
                    trainer, f"{name}/{stage}", shards, is_logged=False
                )
        return _to_tuples(partial_epochs | self.loaded), self.persistent

    def load_entry(self, entry: tuple[Any, Any]) -> None:
        partial_epochs, self.persistent = entry
        self.loaded = {stage: PartialEpoch(*fields) for stage, fields in partial_epochs.items()}

    def export_config(self) -> dict[str, Any]:
        """Return plain data for a pickle of the callback."""
        return {
            "loaded": _to_tuples(self.loaded),
            "interrupted": self.interrupted and tuple(self.interrupted),
            "persistent": self.persistent,
        }

    def load_config(self, config: Mapping[str, Any]) -> None:
        self.load_entry((config["loaded"], config["persistent"]))
        self.interrupted = config["interrupted"] and PartialEpoch(*config["interrupted"])


def _to_tuples(partial_epochs: Mapping[str, PartialEpoch]) -> dict[str, tuple[Any, ...]]:
    return {stage: tuple(epoch) for stage, epoch in partial_epochs.items()}
