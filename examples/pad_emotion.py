"""Predict pleasure, arousal and dominance from text, with MC dropout, on two processes."""

import emobank
import lightning.pytorch as pl
import torch
from common import create_ddp_trainer, parse_arguments, print_on_rank_zero
from emobank import NEUTRAL, VOCABULARY_SIZE, create_dataloader
from torch import nn

import torchmetrics_pad as tp

TOLERANCE = 0.3


class TextToPAD(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding = nn.EmbeddingBag(VOCABULARY_SIZE, 16, mode="mean", padding_idx=0)
        nn.init.normal_(self.embedding.weight, std=0.01)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(16, 6))
        self.loss = tp.Loss("nll")

    def forward(self, token_ids):
        """Return the three ratings, followed by their three predicted standard deviations."""
        ratings, log_std = self.head(self.embedding(token_ids)).chunk(2, dim=1)
        return torch.cat([NEUTRAL + ratings, (log_std - 1).exp()], dim=1)

    def training_step(self, batch, batch_idx):
        token_ids, target = batch
        preds, noise_std = self(token_ids).chunk(2, dim=1)
        return {"loss": self.loss(preds, target, std=noise_std), "preds": preds, "target": target}

    def validation_step(self, batch, batch_idx):
        token_ids, target = batch
        mean, dropout_std = tp.mc_dropout(self, token_ids, samples=30)
        preds, noise_std = mean.chunk(2, dim=1)
        std = noise_std.hypot(dropout_std[:, :3])
        confidence = tp.confidence_from_std(std, TOLERANCE)
        return {"preds": preds, "target": target, "std": std, "confidence": confidence}

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 2e-3)


def main():
    arguments = parse_arguments(__doc__, epochs=6, data_help="EmoBank's emobank.csv")
    frame = emobank.read_dataset(arguments.data)
    pl.seed_everything(0, verbose=False)

    train_callback = tp.MetricsCallback(tp.PADMetrics(neutral=NEUTRAL), stages=["train"])
    eval_suite = tp.PADMetrics(neutral=NEUTRAL, tolerance=TOLERANCE, uncertainty=True)
    eval_callback = tp.MetricsCallback(eval_suite, stages=["val", "test"], prog_bar=["val/ccc"])
    trainer = create_ddp_trainer(
        "pad", arguments, [train_callback, eval_callback], "val/r2_robust", "max"
    )
    trainer.fit(TextToPAD(), create_dataloader(frame, "train"), create_dataloader(frame, "dev"))
    trainer.test(ckpt_path="best", dataloaders=create_dataloader(frame, "test"), verbose=False)

    print_on_rank_zero(eval_callback.report("test"))
    print_on_rank_zero("Always predicting the mean rating would score R² 0 and CCC 0.")
    print_on_rank_zero(f"Figures: tensorboard --logdir {arguments.logs}")


if __name__ == "__main__":
    main()
