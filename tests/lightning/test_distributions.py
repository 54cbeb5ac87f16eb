"""Either Lightning distribution is sufficient for the callback and for attached metrics."""

import pytest

from tests.utils.processes import check_python_output

SCRIPT = """
import sys
sys.modules[{blocked!r}] = None
import torch
import {installed} as pl
import torchmetrics_pad as tp

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.error = tp.MeanAbsoluteError()

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.error.update(batch, 0 * batch)
        self.log("attached", self.error)
        return {{"preds": batch, "target": 0 * batch}}

callback = tp.MetricsCallback(tp.MeanAbsoluteError())
trainer = pl.Trainer(accelerator="cpu", callbacks=[callback], logger=False)
loaders = [torch.utils.data.DataLoader([error]) for error in (1.0, 3.0)]
logged = trainer.validate(Module(), loaders, verbose=False)[1]
print(logged["val/mae/dataloader_idx_1"], logged["attached/dataloader_idx_1"])
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    ("installed", "blocked"),
    [("lightning.pytorch", "pytorch_lightning"), ("pytorch_lightning", "lightning")],
)
def test_trainer_works_without_the_other_distribution(installed, blocked):
    output = check_python_output("-c", SCRIPT.format(installed=installed, blocked=blocked))
    assert output.split()[-2:] == ["3.0", "3.0"]
