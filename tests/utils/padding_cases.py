"""Samplers, loaders and step transformations for tests of padding on several ranks."""

import warnings
from contextlib import contextmanager

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import CombinedLoader
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import torchmetrics_pad as tp
from tests.utils.lightning_modules import create_rows, create_trainer

# Neither 2 nor 3 ranks divide the sample count.
# A full batch has as many samples as time steps, so that a shape does not identify the sample axis.
SAMPLE_COUNT, STEP_COUNT, BATCH_SIZE = 23, 4, 4
ALL_SAMPLES = {
    name: value.view(SAMPLE_COUNT, STEP_COUNT, 3)
    for name, value in create_rows(SAMPLE_COUNT * STEP_COUNT, 7).items()
}
DATASET = [
    {name: value[index] for name, value in ALL_SAMPLES.items()} for index in range(SAMPLE_COUNT)
]


class MultipleOfFourSampler(DistributedSampler):
    """Pads each rank to a multiple of four samples."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.num_samples += -self.num_samples % 4
        self.total_size = self.num_samples * self.num_replicas


class SortedSampler(DistributedSampler):
    """Its padding is not at the end."""

    def __iter__(self):
        return iter(sorted(super().__iter__()))


class NonPaddingSampler(DistributedSampler):
    """Inherits a `__len__` that includes padding, but yields none."""

    def __iter__(self):
        return iter(range(self.rank, len(self.dataset), self.num_replicas))


class AugmentedDataset:
    """Each access draws a new input, from the global generator and from `self.generator`."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __len__(self):
        return SAMPLE_COUNT

    def __getitem__(self, index):
        return DATASET[index] | {"x": torch.rand(2) + torch.rand(2, generator=self.generator)}


class ReversedBatchSampler(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def collate_sorted(samples):
    return default_collate(sorted(samples, key=lambda sample: -sample["target"][0, 0]))


def collate_padded(samples):
    """Pad with NaN to a length that depends on the batch."""
    longest = torch.full((STEP_COUNT + len(samples), 3), torch.nan, dtype=torch.float64)
    return {
        name: pad_sequence([*(sample[name] for sample in samples), longest], True, torch.nan)[:-1]
        for name in ALL_SAMPLES
    }


def create_sharded_loader(sampler_type, batch_size=BATCH_SIZE, **options):
    return DataLoader(DATASET, batch_size, sampler=sampler_type(DATASET), **options)


def create_unpadded_loader(dataset, batch_size, **options):
    batch_sampler = tp.UnpaddedBatchSampler(range(len(dataset)), batch_size)
    return DataLoader(dataset, batch_sampler=batch_sampler, **options)


LOADERS = {
    "plain": lambda: DataLoader(DATASET, BATCH_SIZE),
    "shuffled": lambda: create_sharded_loader(DistributedSampler),
    "wrapped sampler": lambda: DataLoader(
        DATASET, BATCH_SIZE, sampler=range(SAMPLE_COUNT)[::-1], collate_fn=collate_sorted
    ),
    "sorting": lambda: create_sharded_loader(DistributedSampler, collate_fn=collate_sorted),
    "padding": lambda: DataLoader(DATASET, BATCH_SIZE, collate_fn=collate_padded),
    "augmented": lambda: DataLoader(AugmentedDataset(), BATCH_SIZE),
    "augmented, sorting": lambda: DataLoader(
        AugmentedDataset(), BATCH_SIZE, collate_fn=collate_sorted
    ),
    "stateful": lambda: StatefulDataLoader(DATASET, BATCH_SIZE),
    "sorted sampler": lambda: create_sharded_loader(SortedSampler),
    "non-padding sampler": lambda: create_sharded_loader(NonPaddingSampler),
    "unbatched": lambda: DataLoader([default_collate([sample]) for sample in DATASET], None),
    "combined": lambda: CombinedLoader(
        {"main": DataLoader(DATASET, BATCH_SIZE), "other": DataLoader(range(11), 3)},
        "max_size_cycle",
    ),
    "unpadded": lambda: create_unpadded_loader(DATASET, BATCH_SIZE),
}

# Loaders for which the batch that holds the padding is unknown.
OPAQUE_LOADERS = {
    "custom batch sampler": lambda: DataLoader(
        DATASET, batch_sampler=ReversedBatchSampler(DistributedSampler(DATASET), BATCH_SIZE, False)
    ),
    "out of order": lambda: DataLoader(DATASET, BATCH_SIZE, in_order=False, num_workers=1),
}


def create_multiply_padded_loader(**options):
    """17 samples are padded to 24, on 2 or 3 ranks."""
    dataset = DATASET[:17]
    return DataLoader(dataset, 5, sampler=MultipleOfFourSampler(dataset), **options)


# Each takes a tensor of the batch, and the batch's target.
TRANSFORMS = {
    "unchanged": lambda value, _: value,
    "squeezed": lambda value, _: value[:, :1].squeeze(1),
    "transposed": lambda value, _: value.transpose(0, 1),
    "flattened": lambda value, _: value.flatten(0, 1),
    "transposed, flattened": lambda value, _: value.transpose(0, 1).flatten(0, 1),
    "cropped, flattened": lambda value, _: value[:, 1:3].flatten(0, 1),
    "cast": lambda value, _: value.float(),
    "rescaled": lambda value, _: value * torch.tensor([-3, 2, 5]) + torch.arange(3),
    "rescaled, transposed": lambda value, _: value.transpose(0, 1) * 2 + 1,
    "rescaled time step": lambda value, _: value[:, 2] * 2 + 1,
    "sorted": lambda value, target: value[target[:, 1, 1].argsort()],
    "sorted, rescaled": lambda value, target: 2 * value[target[:, 1, 1].argsort()],
    "masked": lambda value, target: value[~target.isnan().any(-1)],
}


def create_ddp_trainer(*callbacks, **options):
    return create_trainer(*callbacks, devices=dist.get_world_size(), strategy="ddp", **options)


@contextmanager
def count_warnings():
    """Yield a tensor that receives the number of padding warnings on all ranks."""
    count = torch.tensor(0)
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        yield count
    count += sum("UnpaddedBatchSampler" in str(record.message) for record in records)
    dist.all_reduce(count)
