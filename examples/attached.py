"""Log metrics that are attributes of a LightningModule, without the callback, on two processes."""

import lightning.pytorch as pl
import torch
from common import create_ddp_trainer, parse_arguments
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, TensorDataset

import torchmetrics_pad as tp


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 3)
        scores = tp.RegressionMetrics(3)
        self.train_scores = scores.clone(prefix="train/")
        self.val_scores = scores.clone(prefix="val/")

    def training_step(self, batch, batch_idx):
        inputs, target = batch
        preds = self.layer(inputs)
        self.train_scores(preds, target)  # This updates the state and computes the batch's values.
        self.log_dict(self.train_scores, on_step=True, on_epoch=True)
        return 1 - tp.functional.concordance_corrcoef(preds, target)

    def validation_step(self, batch, batch_idx):
        inputs, target = batch
        self.val_scores.update(self.layer(inputs), target)
        self.log_dict(self.val_scores)  # Lightning computes and resets them at the epoch's end.

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def main():
    arguments = parse_arguments(__doc__, epochs=5)
    pl.seed_everything(0, verbose=False)
    inputs = torch.randn(1202, 8)
    data = TensorDataset(inputs, inputs @ torch.randn(8, 3) + torch.randn(1202, 3))
    train_data, val_data = torch.utils.data.random_split(data, [1001, 201])
    # Both sizes are odd, so DistributedSampler would duplicate one sample of each on two processes.
    train_loader, val_loader = (
        DataLoader(sampler.data_source, batch_sampler=tp.UnpaddedBatchSampler(sampler, 32))
        for sampler in (RandomSampler(train_data), SequentialSampler(val_data))
    )
    trainer = create_ddp_trainer("attached", arguments, [], "val/r2", "max")
    trainer.fit(Regressor(), train_loader, val_loader)
    trainer.print(f"On generated data, val/r2 = {trainer.callback_metrics['val/r2']:.4f}")


if __name__ == "__main__":
    main()
