"""Lightning modules whose batches contain the predictions, and helpers to run them."""

import lightning.pytorch as pl
import numpy as np
import torch
from torch.utils.data import DataLoader

import torchmetrics_pad as tp
from tests.utils.helpers import create_random_batch, to_tensors
from tests.utils.references import compute_expected

QUIET_TRAINER_OPTIONS = {
    "accelerator": "cpu",
    "enable_model_summary": False,
    "enable_checkpointing": False,
}


def create_rows(count, seed=0, **options):
    return to_tensors(create_random_batch(np.random.default_rng(seed), count, **options))


TRAIN, VAL, TEST = create_rows(22, 1), create_rows(11, 2), create_rows(9, 3)


def create_loader(batch, batch_size=4, **options):
    samples = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    return DataLoader(samples, batch_size, **options)


def compute_reference_r2(batch):
    return compute_expected("r2", batch).mean()


class EchoMixin:
    """Each step records and returns its batch. It suits the module of either distribution."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.batches = {"train": [], "val": [], "test": []}

    def run_step(self, stage, batch, batch_idx, dataloader_idx):
        self.batches[stage].append(batch)
        return {"loss": self.weight**2, **batch}

    def training_step(self, batch, batch_idx):
        return self.run_step("train", batch, batch_idx, 0)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.run_step("val", batch, batch_idx, dataloader_idx)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return self.run_step("test", batch, batch_idx, dataloader_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class StepModule(pl.LightningModule):
    """Each step returns `step(self, batch)`; by default, the batch."""

    def __init__(self, step=None, metric=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.step, self.metric = step or (lambda _, batch: batch), metric

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.batch_idx = batch_idx
        return self.step(self, batch)

    predict_step = test_step = validation_step

    def training_step(self, batch, batch_idx):
        return {"loss": self.weight * 0, **(self.validation_step(batch, batch_idx) or {})}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def create_trainer(*callbacks, **options):
    """Return a CPU Trainer without a logger, a progress bar or a sanity check."""
    defaults = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    return pl.Trainer(callbacks=list(callbacks), **QUIET_TRAINER_OPTIONS | defaults | options)


def create_default_trainer(*callbacks, package=pl, **options):
    """Return a Trainer for one epoch that keeps Lightning's default sanity check."""
    defaults = {"logger": False, "enable_progress_bar": False, "max_epochs": 1}
    return package.Trainer(callbacks=list(callbacks), **QUIET_TRAINER_OPTIONS | defaults | options)


def run_validation(dataloaders, *callbacks, step=None, **options):
    """Return the values that are logged for the first dataloader."""
    return create_trainer(*callbacks, **options).validate(
        StepModule(step), dataloaders, verbose=False
    )[0]


def concatenate_batches(batches):
    return {name: torch.cat([batch[name] for batch in batches]).double() for name in batches[0]}


class AttachedMetricModule(EchoMixin, pl.LightningModule):
    """Holds, updates and logs a single metric and a copy of `suite` for each stage."""

    def __init__(self, suite, method="update", **log_options):
        super().__init__()
        self.method, self.log_options = method, log_options
        for stage in self.batches:
            setattr(self, f"{stage}_single", tp.R2Score(3))
            setattr(self, f"{stage}_suite", suite.clone(prefix=f"{stage}/"))

    def run_step(self, stage, batch, batch_idx, dataloader_idx):
        single, suite = getattr(self, f"{stage}_single"), getattr(self, f"{stage}_suite")
        inputs = tp.drop_padding(self, batch_idx, *batch.values(), dataloader_idx=dataloader_idx)
        for metric in (single, suite):
            getattr(metric, self.method)(*inputs)
        self.log(f"{stage}/single", single, **self.log_options)
        self.log_dict(suite, **self.log_options)
        return super().run_step(stage, batch, batch_idx, dataloader_idx)
