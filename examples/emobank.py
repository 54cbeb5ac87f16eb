"""Read or generate EmoBank sentences and ratings, and batch them for the examples' models."""

import re
import sys
import zlib

import numpy as np
import pandas as pd
import torch
from common import exit_on_invalid_cell, parse_numbers, print_on_rank_zero, read_csv
from torch.utils.data import DataLoader, TensorDataset

NEUTRAL = 3.0  # EmoBank's ratings range from 1 to 5.
VOCABULARY_SIZE, MAX_WORDS = 2**15, 48
RATINGS = ["v", "a", "d"]
SPLITS = ["train", "dev", "test"]


def read_dataset(path, extra_columns=()):
    """Read and validate an EmoBank CSV file, or generate data if `path` is None."""
    if path is None:
        return _generate_dataset()
    frame = read_csv(path, ["split", *RATINGS, "text", *extra_columns])
    split = frame["split"].str.lower()
    exit_on_invalid_cell(path, frame["split"], ~split.isin(SPLITS), f"Write one of {SPLITS}.")
    if missing_splits := set(SPLITS) - set(split):
        sys.exit(f"{path} has no rows whose `split` is {sorted(missing_splits)}.")
    return frame.assign(split=split, **parse_numbers(frame[RATINGS], path))


def _generate_dataset(sentence_count=6001):
    print_on_rank_zero("No --data was given, so this run uses generated sentences and ratings.")
    rng = np.random.default_rng(0)
    words, word_ratings = rng.integers(500, size=(sentence_count, 8)), rng.normal(0, 1, (500, 3))
    ratings = (
        NEUTRAL + word_ratings[words].mean(1) + rng.normal(0, [0.1, 0.2, 0.4], (sentence_count, 3))
    )
    return pd.DataFrame(ratings, columns=RATINGS).assign(
        id=[f"document{index // 60}_0_0" for index in range(sentence_count)],
        category=rng.choice(["blog", "fiction", "news"], sentence_count),
        text=[" ".join(f"word{word}" for word in sentence) for sentence in words],
        split=rng.choice(SPLITS, sentence_count, p=[0.8, 0.1, 0.1]),
    )


def create_dataloader(frame, split, extra_columns=()):
    """Return batches of token IDs, ratings and the numeric `extra_columns` of one split."""
    frame = frame[frame["split"] == split]
    token_ids = torch.zeros(len(frame), MAX_WORDS, dtype=torch.long)
    for row, text in zip(token_ids, frame["text"], strict=True):
        tokens = re.findall(r"\w+|[!?]", str(text).lower())[:MAX_WORDS]
        ids = [1 + zlib.crc32(token.encode()) % (VOCABULARY_SIZE - 1) for token in tokens]
        row[: len(ids)] = torch.tensor(ids)
    ratings = torch.tensor(frame[RATINGS].to_numpy(), dtype=torch.float32)
    extra_tensors = (torch.tensor(frame[column].to_numpy()) for column in extra_columns)
    return DataLoader(
        TensorDataset(token_ids, ratings, *extra_tensors), 32, shuffle=split == "train"
    )
