"""Train two models with three seeds each, and write LaTeX tables and figures comparing them."""

import logging
from pathlib import Path

import emobank
import lightning.pytorch as pl
import pandas as pd
import torch
from common import parse_arguments
from emobank import NEUTRAL, VOCABULARY_SIZE, create_dataloader
from torch import nn

import torchmetrics_pad as tp

LOSSES = {"MSE loss": "mse", "CCC loss": "ccc"}
SEED_COUNT = 3


class BagOfWords(pl.LightningModule):
    def __init__(self, loss):
        super().__init__()
        self.embedding = nn.EmbeddingBag(VOCABULARY_SIZE, 16, mode="mean", padding_idx=0)
        nn.init.normal_(self.embedding.weight, std=0.01)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(16, 3))
        nn.init.constant_(self.head[1].bias, NEUTRAL)
        self.loss = tp.Loss(loss)

    def training_step(self, batch, batch_idx):
        token_ids, target = batch
        return self.loss(self.head(self.embedding(token_ids)), target)

    def test_step(self, batch, batch_idx):
        token_ids, target, document, category = batch
        preds = self.head(self.embedding(token_ids))
        return {"preds": preds, "target": target, "document": document, "category": category}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 2e-3)


def main():
    arguments = parse_arguments(
        __doc__, epochs=5, data_help="EmoBank with `id` and `category` columns"
    )
    frame = emobank.read_dataset(arguments.data, ["id", "category"])
    frame["document"] = pd.factorize(frame["id"].str.replace(r"_\d+_\d+$", "", regex=True))[0]
    frame["category"], categories = pd.factorize(frame["category"], sort=True)
    train_loader = create_dataloader(frame, "train")
    test_loader = create_dataloader(frame, "test", ["document", "category"])
    logging.disable(logging.INFO)  # This hides the startup messages of the six Trainers.

    # The sentences of one document are correlated, so the bootstrap resamples whole documents.
    suite = tp.PADMetrics(neutral=NEUTRAL, scores=["ccc", "pearson", "mae", "spearman"])
    overall = tp.Bootstrap(suite, by="document")
    by_category = tp.Grouped(overall, list(categories), by="category")
    runs, category_runs = ({name: [] for name in LOSSES} for _ in range(2))
    for name, loss in LOSSES.items():
        for seed in range(SEED_COUNT):
            pl.seed_everything(seed, verbose=False)
            callback = tp.MetricsCallback(
                {"all": overall, "category": by_category}, stages=["test"]
            )
            trainer_options = {
                "logger": False,
                "enable_checkpointing": False,
                "enable_model_summary": False,
            }
            trainer = pl.Trainer(
                callbacks=callback, max_epochs=arguments.epochs, devices=1, **trainer_options
            )
            trainer.fit(model := BagOfWords(loss), train_loader)
            trainer.test(model, test_loader, verbose=False)
            runs[name].append(callback.metric("test", "all"))
            category_runs[name].append(callback.metric("test", "category"))

    output_directory = Path(arguments.logs) / "compare_models"
    options = {"baseline": "MSE loss", "scores": ["ccc", "mae"]}
    results = tp.Results(runs, outputs=suite.names, **options)
    results.report(output_directory / "table.tex", layout="wide", digits=3)
    results.figure().savefig(output_directory / "models.png")
    per_category = tp.Results(category_runs, outputs=["overall"], per_group=True, **options)
    per_category.report(output_directory / "models_by_category.tex", digits=3)
    per_category.figure().savefig(output_directory / "models_by_category.png")
    last_run = callback.metric("test", "category")
    last_run.report(output_directory / "categories.md")
    for name, figure in last_run.figures().items():
        figure.savefig(output_directory / f"{name}.png")
    print(results.report(), per_category.report(), sep="\n")
    print(f"The tables, the last run's report by category and the figures: {output_directory}")


if __name__ == "__main__":
    main()
