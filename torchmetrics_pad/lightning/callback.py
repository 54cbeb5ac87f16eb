"""`MetricsCallback`, which logs epoch-level values computed from the outputs of steps."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Literal

from torch import Tensor
from torchmetrics import Metric, MetricCollection

from torchmetrics_pad._validation import validate_bool, validate_choice
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.serialization.description import get_compatibility_key
from torchmetrics_pad.core.serialization.pickling import reduce_instance
from torchmetrics_pad.lightning import log_keys, pickling
from torchmetrics_pad.lightning.base_callback import BaseCallback
from torchmetrics_pad.lightning.checkpoint import read_entry, write_entry
from torchmetrics_pad.lightning.epoch_state import EpochState
from torchmetrics_pad.lightning.logged_metrics import sync_logged_values
from torchmetrics_pad.lightning.padding.step import StepContext
from torchmetrics_pad.lightning.precision import warn_rounded_targets
from torchmetrics_pad.lightning.resume import ResumeState, gather_partial_epoch
from torchmetrics_pad.lightning.step_outputs import STEP_METHODS
from torchmetrics_pad.lightning.tensorboard import TensorBoardWriter
from torchmetrics_pad.results import Results

Stage = Literal["train", "val", "test"]
Pass = pickling.LegacyObject  # Pickles of format 1 name this class in this module.

# `sync_dist` together with `rank_zero_only` declares that a value already covers all ranks.
_LOG_OPTIONS = {
    "sync_dist": True,
    "rank_zero_only": True,
    "add_dataloader_idx": False,
    "batch_size": 1,
}


class MetricsCallback(BaseCallback):
    """Compute metrics from the outputs of steps, and log them at the end of each epoch.

    Each step returns a dict with `preds`, `target` and any other arguments of the metrics'
    `update`. The logged keys start with `train/`, `val/` or `test/`. On several ranks, and after
    resuming from a checkpoint, the values equal those of one uninterrupted process. The callback
    works with the Trainer of `lightning.pytorch` and with that of `pytorch_lightning`.

    `metric`, `report` and `results` run no collective, so a single rank may call them.

    Args:
        metrics: A metric, a suite, or a mapping of them by name. They are copied, not modified.
        stages: The stages to score.
        prog_bar: The logged keys to show in the progress bar, such as `"val/ccc"`.
        figures_every: The interval, in validation and test epochs, at which figures and the
            report are written to TensorBoard. `"auto"` limits rendering to 2% of the training
            time, and 0 disables it. Unless it is 0, the last epoch is always written.
        dataloader_names: Whether the keys for a dict of dataloaders end in their names instead of
            their indices.

    Raises:
        TypeError: If `metrics` is neither a metric nor a non-empty mapping of metrics.
        ValueError: If `stages` contains an unknown stage, or `figures_every` is negative.

    Example:
        >>> import lightning.pytorch as pl
        >>> import torch
        >>> import torchmetrics_pad as tp
        >>> class Model(pl.LightningModule):
        ...     def validation_step(self, batch, batch_idx):
        ...         return {"preds": batch + 0.5, "target": batch}
        >>> callback = tp.MetricsCallback(tp.MeanAbsoluteError())
        >>> trainer = pl.Trainer(
        ...     accelerator="cpu", callbacks=[callback], logger=False, enable_progress_bar=False
        ... )
        >>> loader = torch.utils.data.DataLoader(torch.zeros(8, 3), batch_size=4)
        >>> trainer.validate(Model(), loader, verbose=False)
        [{'val/mae': 0.5}]
        >>> callback.metric("val").compute().item()
        0.5
    """

    # Slots keep these out of `vars(self)`, whose remaining attributes are pickled as they are.
    __slots__ = (
        "_dataloader_names",
        "_finished_epochs",
        "_has_warned_of_replicas",
        "_is_batch_scored",
        "_prog_bar",
        "_resume_state",
        "_running_epochs",
        "_stages",
        "_state_key",
        "_templates",
        "_writer",
        "expected_keys",
        "logged_keys",
        "pending_batch",
    )

    def __init__(
        self,
        metrics: Metric | MetricCollection | Mapping[str, Metric],
        *,
        stages: Collection[Stage] = ("train", "val", "test"),
        prog_bar: Collection[str] = (),
        figures_every: int | Literal["auto"] = "auto",
        dataloader_names: bool = False,
    ) -> None:
        self._templates = _parse_metrics(metrics)
        valid_stages = (
            validate_choice("stages", stage, list(STEP_METHODS))
            for stage in _parse_names("stages", stages)
        )
        self._stages = list(dict.fromkeys(valid_stages))
        self._prog_bar = _parse_names("prog_bar", prog_bar)
        self._dataloader_names = validate_bool("dataloader_names", dataloader_names)
        self._writer, self._resume_state = TensorBoardWriter(figures_every), ResumeState()
        # By stage, the state of each dataloader.
        self._running_epochs: dict[str, list[EpochState]] = {}
        self._finished_epochs: dict[str, list[EpochState]] = {}
        # The callbacks of one Trainer compare these keys, to detect collisions.
        self.expected_keys: list[str] = []
        self.logged_keys: dict[str, list[str]] = {}
        # The arguments of an `on_train_batch_end` that only `BatchRecorder` has received so far.
        self.pending_batch: tuple[Any, ...] | None = None
        self._is_batch_scored = self._has_warned_of_replicas = False
        self._state_key = _compute_state_key(self._templates, self._stages)

    @property
    def state_key(self) -> str:
        """The key of this callback's entry in a checkpoint, derived from its metrics and stages."""
        return self._state_key

    # Results of the last epoch

    def metric(self, stage: Stage = "val", name: str = "", dataloader_idx: int | str = 0) -> Any:
        """Return a metric of the last finished epoch.

        Args:
            stage: The stage of the epoch.
            name: The metric's key, if `metrics` is a mapping with several entries.
            dataloader_idx: The index of the dataloader, or its key in a dict of dataloaders.

        Returns:
            The callback's copy of the metric, which holds the state of all ranks.

        Raises:
            ValueError: If no epoch of `stage` has finished, or a stage or name is unknown.
        """
        epochs = self._get_finished_epochs(stage)
        if isinstance(dataloader_idx, str):
            names = [epoch.name for epoch in epochs]
            dataloader_idx = names.index(validate_choice("dataloader_idx", dataloader_idx, names))
        return epochs[dataloader_idx].metrics[self._resolve_name(name)]

    def report(self, stage: Stage = "val") -> str:
        """Return the reports of the last finished epoch.

        Args:
            stage: The stage of the epoch.

        Returns:
            The text report of each metric of this package, for each dataloader.

        Raises:
            ValueError: If no epoch of `stage` has finished.
        """
        metrics = _get_reportable_metrics(stage, self._get_finished_epochs(stage))
        return "\n\n".join(f"[{tag}] {metric.report()}" for tag, metric in metrics.items())

    def results(self, name: str = "", *, scores: Sequence[str] | None = None) -> Results:
        """Compare the last finished epoch of each stage and dataloader.

        Args:
            name: The metric's key, if `metrics` is a mapping with several entries.
            scores: The keys of the scores to compare, as for `Results`.

        Returns:
            A `Results` with an entry for each stage and dataloader.

        Raises:
            ValueError: If no epoch has finished, or `name` is unknown.
        """
        if not self._finished_epochs:
            raise ValueError("No epoch has finished in this process. Run the Trainer first.")
        metrics = {
            "/".join(filter(None, (stage, epoch.name))): epoch.metrics[self._resolve_name(name)]
            for stage in STEP_METHODS
            for epoch in self._finished_epochs.get(stage, ())
        }
        return Results(metrics, scores=scores)  # type: ignore[arg-type]

    def _resolve_name(self, name: str) -> str:
        names = list(self._templates)
        return names[0] if not name and len(names) == 1 else validate_choice("name", name, names)

    def _get_finished_epochs(self, stage: str) -> list[EpochState]:
        if validate_choice("stage", stage, self._stages) not in self._finished_epochs:
            raise ValueError(
                f"No epoch with stage={stage!r} has finished in this process. Run that stage first."
            )
        return self._finished_epochs[stage]

    # Lightning's hooks

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Reject colliding keys, and register a `BatchRecorder` if another callback runs first."""
        self.expected_keys = log_keys.list_expected_keys(self._stages, self._templates)
        log_keys.validate_unique_keys(
            key for callback in _find_callbacks(trainer) for key in callback.expected_keys
        )
        warn_rounded_targets(trainer)
        callbacks = trainer.callbacks
        has_recorder = any(isinstance(callback, BatchRecorder) for callback in callbacks)
        if stage == "fit" and callbacks[0] is not self and not has_recorder:
            trainer.callbacks = [BatchRecorder(), *callbacks]
        self._running_epochs.clear()  # An exception may have ended the previous run.

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Start an epoch, since Lightning skips `on_train_epoch_start` for a resumed one."""
        self._start_epoch("train", trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """Start a training epoch."""
        self._start_epoch("train", trainer)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        """Record the batch, and restore the partial epoch of a checkpoint."""
        StepContext(trainer, batch, batch_idx, 0).record_batch()
        self._is_batch_scored = False
        if self._resume_state.loaded:
            self._resume_training(trainer, is_same_epoch=batch_idx > 0)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Update the training metrics, unless a checkpoint has already required that."""
        if not self._is_batch_scored:
            self._is_batch_scored, self.pending_batch = True, None
            self._update_metrics("train", StepContext(trainer, batch, batch_idx, 0), outputs)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Log the training metrics."""
        self._resume_training(trainer, is_same_epoch=None)
        self._log_epoch("train", trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Log a checkpoint's epoch if no batch has run, and write the pending figures."""
        self._resume_training(trainer, is_same_epoch=False)
        self._running_epochs.pop("train", None)
        self._writer.write_pending(trainer)

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """Start a validation epoch, or continue that of a checkpoint."""
        self._start_epoch("val", trainer)
        loaded = None if trainer.sanity_checking else self._resume_state.loaded.pop("val", None)
        if loaded is not None and trainer.fit_loop.epoch_loop.val_loop.restarted_mid_evaluation:
            loaded.restore_epochs(trainer, self._running_epochs["val"])

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Record the batch before the step can modify it."""
        StepContext(trainer, batch, batch_idx, dataloader_idx).record_batch()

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
        """Update the validation metrics."""
        self._update_metrics("val", StepContext(trainer, batch, batch_idx, dataloader_idx), outputs)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Log the validation metrics."""
        self._log_epoch("val", trainer, pl_module)

    def on_test_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """Start a test epoch."""
        self._start_epoch("test", trainer)

    def on_test_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Update the test metrics."""
        self._update_metrics(
            "test", StepContext(trainer, batch, batch_idx, dataloader_idx), outputs
        )

    def on_test_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Log the test metrics."""
        self._log_epoch("test", trainer, pl_module)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Score the pending batch, which Lightning counts as processed."""
        self._score_pending_batch(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Add the partial epochs of all ranks to the checkpoint."""
        self._score_pending_batch(trainer, pl_module)
        entry = self._resume_state.export_entry(trainer, self.state_key, self._running_epochs)
        write_entry(checkpoint, self.state_key, entry)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Read the partial epochs that a resumed `fit` continues."""
        if trainer.state.fn == "fit" and (entry := read_entry(checkpoint, self.state_key)):
            self._resume_state.load_entry(entry)

    # The life cycle of an epoch

    def _start_epoch(self, stage: str, trainer: Any) -> None:
        if stage not in self._stages:
            return
        if stage == "train":
            self._resume_state.interrupted = None
        self._running_epochs[stage] = epochs = []
        for index, name in enumerate(log_keys.list_dataloader_names(trainer)):
            suffix = name and (f"/{name}" if self._dataloader_names else f"/dataloader_idx_{index}")
            metrics = {key: self._create_metric(key, trainer) for key in self._templates}
            self._resume_state.restore_persistent_tensors(stage + suffix, metrics)
            epochs.append(EpochState(metrics, name, suffix))
        for epoch, previous in zip(epochs, self._finished_epochs.get(stage, ()), strict=False):
            epoch.keys = previous.keys

    def _create_metric(self, name: str, trainer: Any) -> Metric:
        metric = deepcopy(self._templates[name])
        metric.reset()
        if isinstance(metric, BaseMetric):
            metric.has_warned_of_replicas = self._has_warned_of_replicas
        return metric.to(trainer.strategy.root_device)

    def _resume_training(self, trainer: Any, is_same_epoch: bool | None) -> None:
        """Continue the checkpoint's epoch, or log it if Lightning has skipped its end.

        `is_same_epoch` is None at the end of an epoch in which no batch has run.
        """
        if (loaded := self._resume_state.loaded.pop("train", None)) is None:
            return
        if is_same_epoch is None:
            is_same_epoch = loaded.epoch == trainer.current_epoch and not loaded.is_logged
        if is_same_epoch or not loaded.is_logged:
            self._start_epoch("train", trainer)
            loaded.restore_epochs(trainer, self._running_epochs["train"])
        if not is_same_epoch and not loaded.is_logged:
            loaded.log_values(trainer, self._finish_epoch("train", trainer))
            self._start_epoch("train", trainer)

    def _update_metrics(self, stage: str, step: StepContext, outputs: Any) -> None:
        if stage in self._running_epochs:
            self._running_epochs[stage][step.dataloader_idx].update_metrics(stage, step, outputs)

    def _score_pending_batch(self, trainer: Any, pl_module: Any) -> None:
        """Score a batch that a checkpoint counts as processed before this callback receives it."""
        if self.pending_batch is not None:
            self.on_train_batch_end(trainer, pl_module, *self.pending_batch)

    def _log_epoch(self, stage: str, trainer: Any, pl_module: Any) -> None:
        if stage not in self._running_epochs:
            return
        sync_logged_values(trainer)
        is_interrupted = stage == "train" and not trainer.is_last_batch
        suffixes = ["", *(epoch.suffix for epoch in self._running_epochs[stage])]
        prog_bar_keys = {key + suffix for key in self._prog_bar for suffix in suffixes}
        for key, value in self._finish_epoch(stage, trainer, is_interrupted).items():
            log = partial(pl_module.log, value=value, **_LOG_OPTIONS)
            logger_key = log_keys.get_logger_key(trainer, key)
            log(key, prog_bar=key in prog_bar_keys, logger=None if logger_key == key else False)
            if logger_key != key:
                log(logger_key)
        if stage != "train" and stage in self._finished_epochs and not trainer.sanity_checking:
            metrics = _get_reportable_metrics(stage, self._finished_epochs[stage])
            self._writer.submit_metrics(trainer, metrics)

    def _finish_epoch(
        self, stage: str, trainer: Any, is_interrupted: bool = False
    ) -> dict[str, Tensor]:
        """Sync and compute the running epoch's metrics, and return their values by logged key."""
        epochs = self._running_epochs.pop(stage)
        items: list[tuple[str, Tensor]] = []
        # Syncing replaces the local state, from which an interrupted epoch must be resumed.
        local_shards = [epoch.export_shard() for epoch in epochs] if is_interrupted else None
        for epoch in epochs:
            scalars, is_any_interrupted = epoch.compute_values(stage, trainer, is_interrupted)
            items += [(f"{stage}/{key}{epoch.suffix}", value) for key, value in scalars]
            if not trainer.sanity_checking:
                self._resume_state.record_persistent_tensors(stage + epoch.suffix, epoch.metrics)
            self._has_warned_of_replicas |= any(
                getattr(metric, "has_warned_of_replicas", False)
                for metric in epoch.metrics.values()
            )
        self.logged_keys[stage] = [key for key, _ in items]
        log_keys.validate_unique_keys(
            key
            for callback in _find_callbacks(trainer)
            for key in callback.logged_keys.get(stage, ())
        )
        if items:
            self._finished_epochs[stage] = epochs
            if is_any_interrupted:
                self._resume_state.interrupted = gather_partial_epoch(
                    trainer, self.state_key, local_shards, is_logged=True
                )
        return dict(items)

    # Pickling

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reduce_instance(self)

    def __getstate__(self) -> Any:
        config = {
            "metrics": self._templates,
            "stages": self._stages,
            "prog_bar": self._prog_bar,
            "figures_every": self._writer.interval,
            "dataloader_names": self._dataloader_names,
            "state_key": self._state_key,
            "logged_keys": self.logged_keys,
            "running": pickling.export_epochs(self._running_epochs),
            "finished": pickling.export_epochs(self._finished_epochs),
            "resume": self._resume_state.export_config(),
        }
        return config, dict(vars(self))

    def __setstate__(self, state: Any) -> None:
        config, attributes = pickling.migrate_state(state) if isinstance(state, dict) else state
        parameters = ("metrics", "stages", "prog_bar", "figures_every", "dataloader_names")
        MetricsCallback.__init__(self, **{name: config[name] for name in parameters})
        vars(self).update(attributes)
        self._state_key = config["state_key"] or self._state_key  # Format 1 has none.
        self.logged_keys = dict(config["logged_keys"])
        self._running_epochs = pickling.import_epochs(config["running"])
        self._finished_epochs = pickling.import_epochs(config["finished"])
        self._resume_state.load_config(config["resume"])


class BatchRecorder(BaseCallback):
    """Runs first, since a callback may save or raise before `MetricsCallback` gets the batch."""

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *arguments: Any) -> None:
        for callback in _find_callbacks(trainer):
            callback.pending_batch = arguments


def _find_callbacks(trainer: Any) -> list[MetricsCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, MetricsCallback)]


def _parse_metrics(metrics: Any) -> dict[str, Metric]:
    """Return `metrics` by name. A single metric has the name ""."""
    is_mapping = isinstance(metrics, Mapping | MetricCollection)
    metrics_by_name = dict(metrics.items()) if is_mapping else {"": metrics}
    if not metrics_by_name or not all(
        isinstance(item, Metric) for item in metrics_by_name.values()
    ):
        raise TypeError(
            f"`metrics` must be a suite, a metric, or a mapping of them, but got {metrics!r}."
        )
    return metrics_by_name


def _parse_names(parameter: str, names: Collection[str]) -> list[str]:
    if not isinstance(names, Collection):
        raise TypeError(f"`{parameter}` must be a list of names, but got {names!r}.")
    return [names] if isinstance(names, str) else list(names)


def _compute_state_key(metrics: Mapping[str, Metric], stages: Sequence[str]) -> str:
    """Hash the configuration to a key that is short enough for a profiler's file names.

    Checkpoints store the key, so the hashed text must not change.
    """
    configs = {
        name: get_compatibility_key(metric.describe_state())
        if isinstance(metric, BaseMetric)
        else repr(metric)
        for name, metric in metrics.items()
    }
    text = repr((configs, stages, log_keys.list_expected_keys(stages, metrics)))
    return f"MetricsCallback_{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def _get_reportable_metrics(stage: str, epochs: Sequence[EpochState]) -> dict[str, BaseMetric]:
    """Return the metrics of this package, by a tag of the stage, the name and the dataloader."""
    return {
        "/".join(filter(None, (stage, name))) + epoch.suffix: metric
        for epoch in epochs
        for name, metric in epoch.metrics.items()
        if isinstance(metric, BaseMetric)
    }
