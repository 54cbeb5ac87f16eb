"""Argument parsing, CSV reading and Trainer construction that the examples share."""

import argparse
import csv
import sys

import lightning.pytorch as pl
import pandas as pd
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

print_on_rank_zero = rank_zero_only(print)

MISSING_MARKERS = {"", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"}


def parse_arguments(description, epochs, data_help=None):
    """Parse `--epochs` and `--logs`, and also `--data` if there is a `data_help` for it."""
    parser = argparse.ArgumentParser(description=description)
    if data_help:
        parser.add_argument("--data", help=f"{data_help}; without it, data is generated")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--logs", default="runs", help="the output directory")
    return parser.parse_args()


def read_csv(path, columns):
    """Return the non-empty rows as text, with lower-case headers, or exit with a message."""
    dialect = {"sep": None, "engine": "python", "skipinitialspace": True, "encoding": "utf-8-sig"}
    try:
        frame = pd.read_csv(path, index_col=False, dtype=str, na_filter=False, **dialect)
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"Cannot read {path}: {' '.join(str(error).split())}")
    # A trailing comma creates an unnamed column.
    frame = frame.loc[:, ~frame.columns.str.startswith("Unnamed: ")]
    frame.columns = frame.columns.str.strip().str.lower().str.replace(" ", "_")
    if missing := [column for column in columns if column not in frame]:
        sys.exit(f"{path} lacks the columns {missing}; it has {list(frame.columns)}.")
    if frame.columns.has_duplicates:
        sys.exit(f"{path} has duplicate column names: {list(frame.columns)}.")
    frame = frame.fillna("").map(str.strip)
    frame = frame[(frame != "").any(axis=1)]
    if frame.empty:
        sys.exit(f"{path} has a header but no data rows.")
    return frame


def exit_on_invalid_cell(path, column, is_invalid, requirement):
    """Exit with a message about the first cell of `column` that `is_invalid` marks, if any."""
    if is_invalid.any():
        row = is_invalid.idxmax()
        sys.exit(f"{path}, data row {row + 1}: `{column.name}` is {column[row]!r}. {requirement}")


def parse_numbers(frame, path):
    """Convert columns of text to numbers, with NaN for missing values."""
    numbers = frame.apply(pd.to_numeric, errors="coerce")
    for name, column in frame.items():
        is_invalid = numbers[name].isna() & ~column.str.lower().isin(MISSING_MARKERS)
        exit_on_invalid_cell(path, column, is_invalid, "Write a plain number, such as 1234.5.")
    return numbers


def create_ddp_trainer(name, arguments, callbacks, monitor, mode):
    """Create a Trainer with two processes, or with one if there is exactly one GPU."""
    gpu_count = torch.cuda.device_count()
    return pl.Trainer(
        accelerator="cuda" if gpu_count else "cpu",
        devices=min(2, gpu_count or 2),
        strategy="ddp",
        max_epochs=arguments.epochs,
        logger=TensorBoardLogger(arguments.logs, name, default_hp_metric=False),
        callbacks=[*callbacks, ModelCheckpoint(monitor=monitor, mode=mode), TQDMProgressBar(10)],
        log_every_n_steps=1,
        enable_model_summary=False,
    )
