"""Integration with Hugging Face's `Trainer`, Accelerate, LightningCLI and Hydra."""

import sys

import torch
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, compute_reference
from tests.utils.lightning_modules import (
    StepModule,
    compute_reference_r2,
    create_loader,
    create_rows,
    run_validation,
)
from tests.utils.processes import ROOT, run_on_ranks


def test_trainer_and_accelerate_match_the_reference_on_two_ranks(tmp_path):
    # This module is slow to import, and only this test needs it.
    from tests.utils import hugging_face_workers

    run_on_ranks(hugging_face_workers.run_worker, 2, tmp_path)


def read_documented_config(index):
    page = (ROOT / "docs" / "integrations.md").read_text(encoding="utf-8")
    return page.split("```yaml\n")[1 + index].split("```")[0]


class LossModule(StepModule):
    def __init__(self, loss: torch.nn.Module):
        super().__init__()
        self.loss = loss


def test_lightning_cli_builds_the_documented_config(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text(read_documented_config(0))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    cli = LightningCLI(LossModule, args=["--config=config.yaml", "--trainer.devices=1"], run=False)
    (logged,) = cli.trainer.validate(cli.model, create_loader(create_rows(9)), verbose=False)
    assert_close(logged["val/r2"], compute_reference_r2(create_rows(9)))
    assert_close(
        cli.model.loss(**create_rows(9)),
        1 - compute_reference(tp.ConcordanceCorrCoef, create_rows(9)),
    )


def test_hydra_builds_the_documented_config():
    objects = instantiate(OmegaConf.create(read_documented_config(1)))
    logged = run_validation(create_loader(create_rows(9)), objects["callback"])
    assert_close(logged["val/mae"], compute_reference(tp.MeanAbsoluteError, create_rows(9)))
    assert logged["val/kettle/mae_low"] < logged["val/kettle/mae"]
