"""Losses, scores, custom formulas and Trainer checkpoints that each format's fixture stores.

`python -m tests.utils.saved_objects tests/fixtures/objects/format_N.pt.gz` writes the fixture of a
new format. Pickled scores refer to this module by name, so it must not move. Add entries, but do
not change existing ones, and never rewrite a fixture.
"""

import gzip
import os
import pickle
import sys
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torchmetrics as tm
from torch.utils.data import DistributedSampler, StackDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import torchmetrics_pad as tp
from torchmetrics_pad import formula as f

QUANTILE_LEVELS = [0.1, 0.5, 0.9]
NEGATIVE_COST = f.Problem("negative cost", "`cost` is negative")
CHECKPOINT_CASES = [("step", 1), ("max_steps", 1), ("step", 2)]


@f.score("Huber")
def huber(x, *, delta: float = 1.0):
    error = abs(x.error)
    return f.mean(f.where(error < delta, error**2 / 2, delta * (error - delta / 2)))


@f.score("Error percentile")
def error_percentile(x, *, level: float = 0.9):
    return f.quantile(abs(x.error), level)


@f.score("Rank correlation of the error", higher_is_better=None)
def error_rank_correlation(x):
    return f.rank_correlation(x.error, x.target)


@f.score("Quantile range")
def quantile_range(x):
    low, _, high = x.quantiles(QUANTILE_LEVELS)
    return f.mean(high - low)


@f.score("Cost of the worst output")
def worst_output_cost(x):
    cost = x.input("cost", per_row=True)
    row_cost = f.checked(cost, cost >= 0, NEGATIVE_COST) * f.max_over(abs(x.error))
    return f.mean(row_cost, over=f.whole_rows("the worst output"))


@f.score("Modal error fraction")
def modal_error_fraction(x):
    axis = f.Axis("error class", 4)
    counts = f.total(1, by=(f.Bins(axis, f.ceil(2 * x.error) + 1),))
    return f.ratio(f.max_over(counts, axis), f.total(1))


def create_batch(seed, input_names=(), row_count=48):
    """Return `preds`, `target` and the named inputs. "quantiles" adds an axis to `preds`."""
    rng = np.random.default_rng(seed)
    target = rng.normal(3, 1, (row_count, 3))
    batch = {"preds": target + rng.normal(0.1, 0.5, target.shape), "target": target}
    position = rng.permutation(row_count)
    optional_inputs = {
        "cost": rng.random(row_count),
        "weight": rng.integers(1, 4, row_count).astype(float),
        "position": position + seed * row_count,
        "group": position // 6,
    }
    if "quantiles" in input_names:
        batch["preds"] = batch["preds"][..., None] + np.array([-0.5, 0, 0.4])
    batch |= {name: value for name, value in optional_inputs.items() if name in input_names}
    return {name: torch.as_tensor(value) for name, value in batch.items()}


def create_functions():
    """Return each loss and score with the names of its additional inputs."""
    return {
        "CCC loss": (tp.Loss("ccc"), ()),
        "per-sample loss": (tp.Loss("ccc", per_sample=True, dim=None), ()),
        "scaled loss": (tp.Loss("mse", scale=[1, 2, 3], output_weights=[3, 2, 1]), ("weight",)),
        "pinball loss": (tp.Loss("pinball", quantiles=QUANTILE_LEVELS), ("quantiles",)),
        "custom loss": (tp.Loss(huber(delta=0.3)), ()),
        "loss with an input": (tp.Loss(worst_output_cost), ("cost",)),
        "custom score": (huber, ()),
        "custom score with parameters": (huber(delta=[0.2, 0.3, 0.4]), ()),
        "quantile score": (error_percentile(level=0.75), ()),
        "functional": (tp.functional.concordance_corrcoef, ()),
    }


def create_metrics():
    """Return each metric with the names of its additional inputs."""
    order_suite = tp.Suite([error_percentile, error_rank_correlation, "mae"], names=["a", "b", "c"])
    return {
        "quantile formula": (error_percentile(level=0.75).metric(3), ()),
        "order statistics": (order_suite, ()),
        "weighted rank correlation": (error_rank_correlation.metric(), ("weight",)),
        "predicted quantiles": (quantile_range.metric(3, reduction="none"), ("quantiles",)),
        "checked row input": (worst_output_cost.metric(3), ("cost",)),
        "histogram": (modal_error_fraction.metric(3), ("weight",)),
        "Grouped(quantile formula)": (tp.Grouped(error_percentile.metric(3), 8), ("group",)),
        "Bootstrap(quantile formula)": (tp.Bootstrap(error_percentile.metric(3)), ()),
        "Stitched(Grouped)": (
            tp.Stitched(tp.Grouped(tp.R2Score(3), 8), 96),
            ("position", "group"),
        ),
        "Stitched(Bootstrap)": (tp.Stitched(tp.Bootstrap(huber.metric(3)), 96), ("position",)),
    }


class ReplayModule(pl.LightningModule):
    """Returns each batch with an offset that identifies the step."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.mse = tp.MeanSquaredError()
        self.mse.persistent(True)

    def training_step(self, batch, batch_idx):
        preds, target = batch["preds"] + self.global_step / 7, batch["target"]
        self.mse.update(*tp.drop_padding(self, batch_idx, preds, target))
        self.log("attached", self.mse, on_step=False, on_epoch=True)
        return {"loss": self.weight * 0, "preds": preds, "target": target}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def run_training(rank_count, *callbacks, ckpt_path=None, **options):
    """Train for one epoch unless `options` say otherwise. Return the Trainer and the callback."""
    metrics = {
        "suite": tp.Bootstrap(tp.Suite(["mae", "r2", "spearman"])),
        "pad": tp.PADMetrics(),
        "third_party": tm.MeanAbsoluteError(),
    }
    callback = tp.MetricsCallback(metrics, stages=["train"])
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=rank_count,
        strategy="ddp" if rank_count > 1 else "auto",
        callbacks=[*callbacks, callback],
        logger=False,
        enable_checkpointing=bool(callbacks),
        enable_model_summary=False,
        enable_progress_bar=False,
        **{"max_epochs": 1} | options,
    )
    dataset = StackDataset(**create_batch(0, row_count=23))
    rank = int(os.environ.get("LOCAL_RANK", 0))
    sampler = DistributedSampler(dataset, rank_count, rank, shuffle=False)
    loader = StatefulDataLoader(dataset, 4, sampler=sampler)
    trainer.fit(ReplayModule(), loader, ckpt_path=ckpt_path)
    return trainer, callback


def _write_checkpoint(rank_count, directory):
    """Save checkpoints after two steps, and the values that the uninterrupted epoch logs."""
    saver = pl.callbacks.ModelCheckpoint(directory, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer, callback = run_training(rank_count, saver)
    logged = dict(trainer.callback_metrics)
    run_training(rank_count, pl.callbacks.ModelCheckpoint(directory, "max_steps"), max_steps=2)
    if trainer.is_global_zero:
        torch.save(
            {"logged": logged, "callback": pickle.dumps(callback)}, Path(directory, "run.pt")
        )


def _create_checkpoint_entry(interruption, rank_count):
    from tests.utils.processes import run_on_ranks

    with tempfile.TemporaryDirectory() as directory:
        run_on_ranks(_write_checkpoint, rank_count, directory)
        file_name = "step=2.ckpt" if interruption == "step" else "max_steps.ckpt"
        entry = torch.load(Path(directory, "run.pt"), weights_only=False)
        return entry | {"checkpoint": Path(directory, file_name).read_bytes()}


def write_fixture(path):
    functions, metrics = {}, {}
    for name, (function, input_names) in create_functions().items():
        value = function(**create_batch(0, input_names))
        functions[name] = {"pickle": pickle.dumps(function), "value": value}
    for name, (metric, input_names) in create_metrics().items():
        metric.update(**create_batch(0, input_names))
        metrics[name] = {
            "state_dict": metric.state_dict(),
            "pickle": pickle.dumps(metric),
            "result": metric.compute(),
        }
        metric.update(**create_batch(1, input_names))
        metrics[name]["continued"] = metric.compute()
    checkpoints = {case: _create_checkpoint_entry(*case) for case in CHECKPOINT_CASES}
    with gzip.open(path, "xb") as file:
        torch.save({"functions": functions, "metrics": metrics, "checkpoints": checkpoints}, file)


if __name__ == "__main__":
    from tests.utils import saved_objects  # Pickles must name this module, not `__main__`.

    saved_objects.write_fixture(sys.argv[1])
