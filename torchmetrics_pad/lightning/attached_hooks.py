"""The callbacks that an attached metric registers with its Trainer."""

from collections.abc import Iterator
from typing import Any

from torchmetrics_pad._warnings import warn_user
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.serialization import description, encoding
from torchmetrics_pad.lightning.base_callback import BaseCallback
from torchmetrics_pad.lightning.checkpoint import (
    gather_shards,
    pack_state_dicts,
    read_entry,
    select_local_shards,
    write_entry,
)
from torchmetrics_pad.lightning.logged_metrics import (
    find_logging_loop,
    get_epoch_status,
    iterate_logged_metrics,
    skip_redundant_moves,
    sync_logged_values,
)
from torchmetrics_pad.lightning.padding.step import StepContext
from torchmetrics_pad.lightning.precision import warn_rounded_targets

_ENTRY_KEY = "attached"
_EPOCH_BOUNDARY_HOOKS = ("on_train_epoch_end", "on_train_epoch_start")


def register_hooks(trainer: Any) -> None:
    """Add the callbacks to `trainer`, unless it has them."""
    if not any(isinstance(callback, AttachedMetricHooks) for callback in trainer.callbacks):
        has_progress_bar = trainer.progress_bar_callback is not None
        leading = [EpochLogSync()] if trainer.world_size > 1 and has_progress_bar else []
        # A new list, since Lightning may be iterating over the current one.
        trainer.callbacks = [*leading, *trainer.callbacks, AttachedMetricHooks()]
        warn_rounded_targets(trainer)


class EpochLogSync(BaseCallback):
    """Runs the collectives of the module's epoch logs on every rank, before any other hook."""

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        sync_logged_values(trainer)


class AttachedMetricHooks(BaseCallback):
    """Separates dataloaders, and saves and restores the shards of persistent metrics.

    It is the last callback, so that it restores after those that load the module again.
    """

    def __init__(self) -> None:
        # Hooks that are due before the next training epoch. A resumed run may skip them.
        self._due_hooks: list[str] = []
        # By name, whether a non-empty metric was reset, for each epoch boundary so far.
        self._reset_history: dict[str, set[bool]] = {}
        self._nonempty_names: list[str] = []  # The non-empty metrics after the last batch.
        # The restored metrics that hold rows, and the stage that logged each: "train", "val" or "".
        self._restored_stages: dict[str, str] = {}
        self._is_restore_pending = True
        self._dataloader_idx = 0

    # Dataloaders and logged values

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Reset the previous dataloader's metrics, which Lightning computes but does not reset."""
        StepContext(trainer, batch, batch_idx, dataloader_idx).record_batch()
        if dataloader_idx > self._dataloader_idx:
            for entry, metric in iterate_logged_metrics(trainer):
                if entry.meta.dataloader_idx == self._dataloader_idx:
                    metric.reset_pending = True
        self._dataloader_idx = dataloader_idx

    on_test_batch_start = on_validation_batch_start

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if batch_idx == 0:
            _reject_logged_suites(trainer)
        skip_redundant_moves(trainer)

    on_test_batch_end = on_validation_batch_end

    # Epoch boundaries

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx == 0:
            _reject_logged_suites(trainer)
        skip_redundant_moves(trainer)
        if trainer.is_last_batch:
            self._nonempty_names = [
                name for name, metric in _iterate_metrics(pl_module) if metric.update_called
            ]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.on_validation_start(trainer, pl_module)
        if not trainer.fit_loop.epoch_loop.val_loop.restarted_mid_evaluation:
            for name, metric in _iterate_metrics(pl_module):
                if self._restored_stages.get(name) == "val":
                    metric.reset()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._due_hooks = [hook for hook in self._due_hooks if hook != "on_train_epoch_start"]

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._due_hooks = [hook for hook in self._due_hooks if hook != "on_train_epoch_end"]

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        StepContext(trainer, batch, batch_idx, 0).record_batch()
        if batch_idx == 0:
            for name, metric in _iterate_metrics(pl_module):
                if name in self._restored_stages and metric.update_called:
                    self._finish_restored_epoch(name, metric)
                elif name in self._nonempty_names:
                    self._reset_history.setdefault(name, set()).add(not metric.update_called)
        self._due_hooks, self._nonempty_names, self._restored_stages = (
            [*_EPOCH_BOUNDARY_HOOKS],
            [],
            {},
        )

    def _finish_restored_epoch(self, name: str, metric: BaseMetric) -> None:
        """Handle restored rows that are still present at the first batch of a new epoch."""
        if self._restored_stages[name]:
            metric.reset()
        elif self._due_hooks:
            outcome = "Its rows are kept, and count towards the new epoch."
            if self._reset_history.get(name) == {True}:
                outcome = "It was reset between all earlier epochs, so it has been reset now."
                metric.reset()
            warn_user(
                f"Resuming from this checkpoint makes Lightning skip {self._due_hooks}, so it is "
                f"unknown whether the persistent metric {name!r} would have been reset. {outcome} "
                "To have it reset in each epoch, pass it to `self.log` or use `persistent(False)`."
            )

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._restored_stages = {}

    # Checkpoints

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        metrics = {
            name: metric for name, metric in _iterate_metrics(pl_module) if metric.is_persistent
        }
        if not metrics:
            return
        records = {}
        for name, metric in metrics.items():
            local_shard, status = metric.state_dict(), get_epoch_status(trainer, metric)
            shards: list[bytes | None] = [encoding.serialize(local_shard)]
            if not metric.is_synced:
                shards = gather_shards(trainer, name, local_shard)
            stage = self._restored_stages.get(name) or _get_logging_stage(trainer, metric)
            records[name] = (shards, stage, status)
            if metric.is_sync_enabled and metric.process_group is None and None not in shards:
                # `load_from_checkpoint` runs no callback, and gets the rows of all ranks from here.
                entries = metric.export_state(metric.merge_shards(shards), epoch=status)
                if f"{name}.shares" in checkpoint["state_dict"]:
                    entries = pack_state_dicts([entries])
                for key, value in entries.items():
                    if f"{name}.{key}" in checkpoint["state_dict"]:
                        checkpoint["state_dict"][f"{name}.{key}"] = encoding.as_resizable(value)
        history = {name: list(outcomes) for name, outcomes in self._reset_history.items()}
        write_entry(checkpoint, _ENTRY_KEY, (records, history, self._due_hooks))

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        entry: Any = read_entry(checkpoint, _ENTRY_KEY) or (
            {},
            {},
            _get_default_due_hooks(checkpoint),
        )
        records, history, self._due_hooks = entry
        self._reset_history = {name: set(outcomes) for name, outcomes in history.items()}
        self._restored_stages, self._nonempty_names, self._is_restore_pending = {}, [], False
        for name, metric in _iterate_metrics(pl_module):
            if (record := records.get(name) or _read_loaded_entries(metric)) is None:
                continue
            shards, stage, status = record
            is_finished = status == "finished" or (stage and trainer.state.fn != "fit")
            try:
                _restore_shards(trainer, metric, [] if is_finished else shards)
            except ValueError:
                if pl_module.strict_loading:
                    raise
            metric.runtime.record_load(None)
            if trainer.state.fn == "fit":
                self._restored_stages[name] = stage

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Restore from a weights-only checkpoint, for which Lightning calls no loading hook."""
        if self._is_restore_pending and trainer.ckpt_path:
            self.on_load_checkpoint(trainer, pl_module, {})
        self._is_restore_pending = False

    on_test_start = on_validation_start

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._is_restore_pending = True


def _iterate_metrics(module: Any) -> Iterator[tuple[str, BaseMetric]]:
    for name, submodule in module.named_modules(remove_duplicate=False):
        if isinstance(submodule, BaseMetric):
            yield name, submodule


def _get_logging_stage(trainer: Any, metric: BaseMetric) -> str:
    """Return "train", "val" for any evaluation loop, or "" if `metric` is not logged."""
    if (loop := find_logging_loop(trainer, metric)) is None:
        return ""
    return "train" if loop is trainer.fit_loop.epoch_loop else "val"


def _get_default_due_hooks(checkpoint: dict[str, Any]) -> list[str]:
    """Return the due hooks of a checkpoint without a record, from Lightning's own counters."""
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_progress", {})
    counts = progress.get("total", {})
    has_ended = counts.get("processed") == counts.get("started")
    return [*_EPOCH_BOUNDARY_HOOKS[has_ended:]]


def _read_loaded_entries(metric: Any) -> tuple[list[bytes | None], str, Any] | None:
    """Build the record that checkpoints of formats 1 and 2, and weights-only ones, lack."""
    if (entries := getattr(metric.runtime, "loaded_entries", None)) is None:
        return None
    shards = encoding.unpack_shards(entries["shares"]) if "shares" in entries else None
    shards = shards or [encoding.serialize(dict(entries))]
    metadata = description.decode_description(_read_first_shard(shards)["description"])
    status = metadata.get("epoch")
    if status != "finished" and metric.update_called and "shard" in metadata:
        description.warn_partial_state(metadata)
    return shards, "train" if status else "", status


def _read_first_shard(shards: list[bytes | None]) -> Any:
    return encoding.deserialize(next(filter(None, shards)))


def _restore_shards(trainer: Any, metric: BaseMetric, shards: list[bytes | None]) -> None:
    local_shards = select_local_shards(trainer, shards)
    has_local_shard = len(shards) > 1 and len(local_shards) == 1
    if shards and not metric.is_sync_enabled and not has_local_shard:
        # The states of its ranks are never merged, so no rank may receive several.
        local_shards = [_read_first_shard(shards)]
    if not local_shards:
        metric.reset()
    for index, shard in enumerate(local_shards):
        (metric.merge_state if index else metric.load_state_dict)(shard)
    metric.reset_pending = False


def _reject_logged_suites(trainer: Any) -> None:
    for entry, metric in iterate_logged_metrics(trainer):
        if entry.value is metric and not metric.returns_tensor and not metric.overrides_compute:
            raise ValueError(
                f"{entry.meta.name!r} was logged as one value, but {metric!r} has several keys. "
                "Call `self.log_dict(metric)` on it directly, and not `self.log` or `log_dict` "
                "on a container that holds it. `metric.clone(prefix=...)` sets its keys' prefix."
            )
