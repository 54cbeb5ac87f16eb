"""Predict appliance power from mains power, with bootstrap intervals, on two processes."""

import random
import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import torch
from common import (
    create_ddp_trainer,
    exit_on_invalid_cell,
    parse_arguments,
    parse_numbers,
    print_on_rank_zero,
    read_csv,
)
from pandas.tseries.api import guess_datetime_format
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import torchmetrics_pad as tp

WINDOW_LENGTH, KILOWATT = 256, 1000
MAX_UNIX_SECONDS = 1e10  # Larger numbers are in a finer unit, such as milliseconds.
DEFAULT_APPLIANCE = tp.Appliance(10, max_watts=3000, min_on_seconds=0, min_off_seconds=0)
TEST_SCORES = [
    *("precision", "recall", "f1", "mcc", "event_precision", "event_recall", "event_f1"),
    *("sae", "mae", "mae_on", "rmse", "nde", "energy_true_wh", "energy_pred_wh"),
]


class Disaggregator(pl.LightningModule):
    """A dilated convolutional network that predicts each appliance's power and on/off status."""

    def __init__(self, appliance_count):
        super().__init__()
        self.input_layer = nn.Conv1d(2, 32, 5, padding="same")
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(), nn.Conv1d(32, 32, 3, padding="same", dilation=2**depth))
            for depth in range(7)
        )
        self.output_layer = nn.Conv1d(32, 2 * appliance_count, 1)
        self.mae_loss = tp.Loss("mae", dim=1)

    def forward(self, mains):
        # The compressed differences resolve a 50 W motor as well as a 2 kW heater.
        differences = mains.diff(prepend=mains[..., :1])
        hidden = self.input_layer(torch.cat([mains / KILOWATT, (differences / 50).asinh() / 2], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        power, logits = self.output_layer(hidden).chunk(2, dim=1)
        return nn.functional.softplus(power) * logits.sigmoid() * KILOWATT, logits

    def training_step(self, batch, batch_idx):
        # `mains` is (B, 1, T). `target` and `status` are (B, appliances, T), with NaN for missing
        # values. `day` and `position` are (B, T).
        mains, target, status, day, position = batch
        preds, logits = self(mains)
        status_loss = nn.functional.binary_cross_entropy_with_logits(
            logits, status.nan_to_num(), weight=status.isfinite().float()
        )
        return {
            "loss": status_loss + 2 * self.mae_loss(preds, target) / KILOWATT,
            "preds": preds,
            "target": target,
            "pred_status": logits.sigmoid(),
            "target_status": status,
            "group": day,
            "position": position,
        }

    validation_step = test_step = training_step

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def parse_times(column, path):
    """Parse Unix seconds, ISO 8601, or any other one format whose day and month are unambiguous."""
    seconds = pd.to_numeric(column, errors="coerce")
    candidates = [
        pd.to_datetime(seconds.where(seconds < MAX_UNIX_SECONDS), unit="s", utc=True),
        pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce"),
    ]
    if all(times.isna().all() for times in candidates):
        with warnings.catch_warnings(action="ignore"):  # Both orders are tried on purpose.
            formats = {
                guess_datetime_format(column.iloc[0], dayfirst=dayfirst)
                for dayfirst in (False, True)
            }
        candidates += [
            pd.to_datetime(column, format=time_format, utc=True, errors="coerce")
            for time_format in formats - {None}
        ]
    times, alternative_times = sorted(candidates, key=pd.Series.count, reverse=True)[:2]
    remedy = "Write ISO 8601, such as 2013-09-01 18:30:00, or Unix seconds."
    exit_on_invalid_cell(path, column, times.isna(), remedy)
    if alternative_times.notna().all():
        exit_on_invalid_cell(
            path,
            column,
            times != alternative_times,
            f"The order of day and month is ambiguous. {remedy}",
        )
    return times


def read_house(path):
    """Return watts at regular time intervals, with NaN for missing values and missing rows."""
    frame = read_csv(path, ["timestamp", "mains"])
    times = parse_times(frame.pop("timestamp"), path)
    is_text = frame.apply(lambda column: not column.str.match(r"[-+]?\.?\d").any())
    if text_columns := list(frame.columns[is_text].drop("mains", errors="ignore")):
        print_on_rank_zero(f"These columns contain no numbers and are ignored: {text_columns}")
    frame = parse_numbers(frame.drop(columns=text_columns), path).set_index(times).sort_index()
    if frame.shape[1] < 2 or frame.index.normalize().nunique() < 5:
        sys.exit(f"{path} needs a column of watts for each appliance, and at least five days.")
    return frame.resample(frame.index.unique().diff().median()).mean()


def generate_house(day_count=20):
    """Return synthetic power readings at 30-second intervals, with periodic gaps."""
    print_on_rank_zero("No --data was given, so this run uses generated data.")
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(index=pd.date_range("2024-01-01", periods=day_count * 2880, freq="30s"))
    usage = {"kettle": (2800, 6, 6), "microwave": (1200, 8, 4), "dishwasher": (1900, 60, 1)}
    for name, (watts, duration, daily_count) in usage.items():
        starts = rng.random(len(frame)) < daily_count / 2880
        frame[name] = watts * (np.convolve(starts, np.ones(duration), "same") > 0)
    frame["mains"] = frame.sum(axis=1) + rng.gamma(4, 50, len(frame))
    return frame.mask(pd.Series(np.arange(len(frame)) % 9000 < 400, frame.index), axis=0)


class AugmentedWindows(Dataset):
    """Training windows, to which activations from other training windows are added at random.

    A washing machine runs about twice a week. Without this, the network memorizes the mains power
    around its few cycles.
    """

    def __init__(self, windows):
        self.windows = windows
        _, self.target, self.status, *_ = windows.tensors
        is_active = self.status.sum(-1) > 0  # A window with a gap has a NaN sum.
        self.active_indices = [column.nonzero()[:, 0].tolist() for column in is_active.T]

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        mains, target, status, day, position = (item.clone() for item in self.windows[index])
        for appliance, indices in enumerate(self.active_indices):
            if indices and not status[appliance].any() and random.random() < 0.3:
                source = random.choice(indices), appliance
                power = self.target[source] * random.uniform(0.85, 1.15)
                mains += power
                target[appliance] += power
                status[appliance] = self.status[source]
        return mains, target, status, day, position


def create_windows(frame, appliances, period, stride):
    """Return the windows over `frame` whose starts are `stride` rows apart."""
    table = torch.tensor(frame[["mains", "day", *appliances]].to_numpy(), dtype=torch.float32)
    table = nn.functional.pad(table, (0, 0, 0, -len(table) % WINDOW_LENGTH), value=torch.nan)
    mains, day = table[:, :1], table[:, 1]
    target = table[:, 2:].masked_fill(mains.isnan(), torch.nan)
    thresholds, _, min_on, min_off = zip(*appliances.values(), strict=True)
    status = tp.on_off_status(target, thresholds, min_on, min_off, period)
    series = mains.nan_to_num(), target, status, day.nan_to_num().long(), torch.arange(len(table))
    return TensorDataset(*(values.unfold(0, WINDOW_LENGTH, stride) for values in series))


def split_days(frame):
    """Split `frame` in time: 50% of the days with data to train, 20% to validate, 30% to test."""
    days = frame.dropna(subset="mains")["day"].unique()
    splits = np.split(days, [int(0.5 * len(days)), int(0.7 * len(days))])
    return [frame[frame["day"].between(split[0], split[-1])] for split in splits]


def main():
    arguments = parse_arguments(
        __doc__, epochs=20, data_help="a CSV of timestamp, mains and appliances"
    )
    frame = read_house(arguments.data) if arguments.data else generate_house()
    names = frame.columns.drop("mains")
    appliances = {name: tp.APPLIANCES.get(name, DEFAULT_APPLIANCE) for name in names}
    thresholds = {name: appliance.on_watts for name, appliance in appliances.items()}
    print_on_rank_zero(f"On-power thresholds in watts: {thresholds}")
    period = (frame.index[1] - frame.index[0]).total_seconds()
    frame["day"] = (frame.index - frame.index[0].normalize()).days
    train_frame, val_frame, test_frame = split_days(frame)
    train_windows = create_windows(train_frame, appliances, period, WINDOW_LENGTH // 4)
    val_windows = create_windows(val_frame, appliances, period, WINDOW_LENGTH)
    test_windows = create_windows(test_frame, appliances, period, WINDOW_LENGTH // 4)
    pl.seed_everything(0, verbose=False)

    # Test windows overlap, so `Stitched` averages them and counts each row's energy once. It also
    # finds the events. Adjacent rows are strongly correlated, so the bootstrap resamples days.
    suite = tp.NILMMetrics(thresholds, sample_period=period, dim=1)
    test_suite = tp.NILMMetrics(thresholds, sample_period=period, dim=1, scores=TEST_SCORES)
    stitched = tp.Stitched(tp.Bootstrap(test_suite), length=len(test_frame))
    fit_callback = tp.MetricsCallback(suite, stages=["train", "val"], prog_bar=["val/f1"])
    test_callback = tp.MetricsCallback(stitched, stages=["test"])
    trainer = create_ddp_trainer("nilm", arguments, [fit_callback, test_callback], "val/f1", "max")
    trainer.fit(
        Disaggregator(len(appliances)),
        DataLoader(AugmentedWindows(train_windows), batch_size=8, shuffle=True),
        DataLoader(val_windows, batch_size=8),
    )
    trainer.test(ckpt_path="best", dataloaders=DataLoader(test_windows, 8), verbose=False)

    print_on_rank_zero(test_callback.report("test"))
    metric = test_callback.metric("test")
    figures = {
        "scores": metric.figures()["scores"],
        "series": tp.plot_series(
            {"Predicted": metric}, mains=test_frame["mains"], start_time=test_frame.index[0]
        ),
    }
    if trainer.is_global_zero:
        output_directory = Path(trainer.logger.log_dir)
        for name, figure in figures.items():
            figure.savefig(output_directory / f"{name}.png", dpi=150)
        print(f"Saved series.png and scores.png in {output_directory}.")
        print(f"More figures: tensorboard --logdir {arguments.logs}")


if __name__ == "__main__":
    main()
