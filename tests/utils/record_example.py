"""Runs the example named by $EXAMPLE, and saves the test outputs of each rank."""

import importlib
import os
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch


class OutputRecorder(pl.Callback):
    """Records the test outputs of each sample by its dataset index."""

    def on_test_start(self, trainer, module):
        self.indices, self.samples = iter(trainer.test_dataloaders.sampler), {}

    def on_test_batch_end(self, trainer, module, outputs, batch, batch_idx):
        tensors = {name: value for name, value in outputs.items() if name != "loss"}
        for row in zip(*tensors.values(), strict=True):
            self.samples[next(self.indices)] = dict(zip(tensors, row, strict=True))

    def on_test_end(self, trainer, module):
        torch.save(self.samples, Path(trainer.logger.save_dir) / f"rank_{trainer.global_rank}.pt")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
    example = importlib.import_module(os.environ["EXAMPLE"])
    create_trainer = example.create_ddp_trainer

    def create_trainer_with_recorder(name, arguments, callbacks, *args):
        return create_trainer(name, arguments, [*callbacks, OutputRecorder()], *args)

    example.create_ddp_trainer = create_trainer_with_recorder
    example.main()
