"""Compares an interrupted and resumed run with an uninterrupted one, on any number of ranks."""

import math
import os
from pathlib import Path

import lightning.pytorch as pl
import torchmetrics as tm
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close
from tests.utils.lightning_modules import StepModule, create_loader, create_rows, create_trainer

TRAIN, VAL = create_rows(23, 1), create_rows(5, 2)
INTERRUPTIONS = [
    "step",
    "last step",
    "epoch",
    "validation",
    "max_steps",
    "exception",
    "custom callback",
]


class HistoryLogger(Logger):
    """Records the last value of each key in each epoch."""

    name, version = "history", 0

    def __init__(self):
        super().__init__()
        self.values = {}

    def log_hyperparams(self, params):
        """Ignore the hyperparameters."""

    def log_metrics(self, metrics, step=None):
        self.values |= {(metrics["epoch"], key): metrics[key] for key in metrics if key != "epoch"}


class SaveAtStep(pl.Callback):
    def __init__(self, path, step):
        self.path, self.step = path, step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint(self.path)


class RaiseAtStep(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step and trainer.is_global_zero:
            raise ArithmeticError


def create_model():
    def run_step(model, batch):
        outputs = batch | {"preds": batch["preds"] + model.global_step / 7}
        if model.training:
            model.metric.update(*tp.drop_padding(model, model.batch_idx, *outputs.values()))
            model.log("attached", model.metric, on_step=False, on_epoch=True)
        return outputs

    metric = tp.MeanSquaredError()
    metric.persistent(True)
    return StepModule(run_step, metric)


class ExternalCheckpointStrategy(DDPStrategy):
    """Saves and loads the module outside Lightning's checkpoint, as `DeepSpeedStrategy` does."""

    restore_checkpoint_after_setup = True

    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        client_state = {key: value for key, value in checkpoint.items() if key != "state_dict"}
        super().save_checkpoint(
            {"module": self.lightning_module.state_dict(), **client_state}, filepath
        )

    def load_checkpoint(self, checkpoint_path, weights_only=None):
        checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        self.lightning_module.load_state_dict(checkpoint.pop("module"))
        return checkpoint

    def load_model_state_dict(self, checkpoint, strict=True):
        """`load_checkpoint` has loaded it."""


def check_resume(interruption, directory, create_options=dict, **options):
    """Assert that a run that resumes after `interruption` logs the uninterrupted values.

    `create_options` returns the Trainer arguments that must be new objects in each run.
    """
    world_size, history = options.get("devices", 1), HistoryLogger()
    steps_per_epoch = math.ceil(len(TRAIN["preds"]) / (4 * world_size))
    metrics = {
        "suite": tp.Bootstrap(tp.Suite(["mae", "r2", "spearman"])),
        "extremes": tm.MinMaxMetric(tm.MeanAbsoluteError()),
    }

    def run_fit(logger, *callbacks, ckpt_path=None, **overrides):
        is_saving = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
        defaults = {"logger": logger, "enable_checkpointing": is_saving, "max_epochs": 3}
        overrides = options | defaults | overrides | create_options()
        callbacks += overrides.pop("callbacks", ())
        trainer = create_trainer(*callbacks, tp.MetricsCallback(metrics), **overrides)
        # A stateful loader that was saved at its end would make the next epoch an empty one.
        loader_type = DataLoader if interruption == "last step" else StatefulDataLoader
        samples, rank = create_loader(TRAIN).dataset, int(os.environ.get("LOCAL_RANK", 0))
        sampler = DistributedSampler(samples, world_size, rank, shuffle=False)
        train_loader = loader_type(samples, 4, sampler=sampler)
        trainer.fit(create_model(), train_loader, create_loader(VAL), ckpt_path=ckpt_path)
        return trainer

    run_fit(uninterrupted := HistoryLogger())
    path, stop_step = Path(directory) / "interrupted.ckpt", steps_per_epoch + 1
    checkpoint_options = {"dirpath": directory, "filename": "{step}", "save_top_k": -1}
    if interruption == "max_steps":
        run_fit(False, ModelCheckpoint(**checkpoint_options), max_steps=stop_step)
        path = Path(directory) / f"step={stop_step}.ckpt"
    elif interruption == "custom callback":
        run_fit(False, SaveAtStep(path, stop_step))
    elif interruption == "exception":
        model_checkpoint = ModelCheckpoint(**checkpoint_options, save_on_exception=True)
        try:
            run_fit(False, model_checkpoint, RaiseAtStep(stop_step))
        except ArithmeticError:
            path = Path(directory) / f"step={stop_step}.ckpt"
    else:
        schedule = (
            {"every_n_train_steps": 1}
            if "step" in interruption
            else {"save_on_train_epoch_end": interruption == "epoch"}
        )
        run_fit(False, ModelCheckpoint(**checkpoint_options, **schedule))
        saved_step = stop_step if interruption == "step" else 2 * steps_per_epoch
        path = Path(directory) / f"step={saved_step}.ckpt"
    limits = (
        {"max_steps": 3 * steps_per_epoch, "max_epochs": -1} if interruption == "max_steps" else {}
    )
    trainer = run_fit(history, ckpt_path=path, **limits)

    if trainer.is_global_zero:
        assert_close(
            history.values, {key: uninterrupted.values[key] for key in history.values}, 1e-6
        )
        first_epoch = 2 if interruption == "epoch" else 1
        logged_epochs = {epoch for epoch, key in history.values if key == "train/suite/r2"}
        assert logged_epochs == set(range(first_epoch, 3))
        assert (2, "attached") in history.values
