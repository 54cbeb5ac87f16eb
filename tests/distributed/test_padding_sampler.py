"""`UnpaddedBatchSampler` yields each sample once, in equally many batches on all ranks."""

import pickle
import random
import warnings
from itertools import chain, product

import pytest
import torch
import torch.distributed as dist
from lightning import Fabric
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    TensorDataset,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import torchmetrics_pad as tp
from tests.utils.lightning_modules import StepModule, create_trainer
from tests.utils.padding_cases import MultipleOfFourSampler, NonPaddingSampler, SortedSampler
from tests.utils.processes import run_on_ranks


class UnseededSampler(DistributedSampler):
    def __iter__(self):
        return iter(random.sample(list(super().__iter__()), len(self)))


def list_batches(sampler_type, dataset, rank_count, batch_size, drop_last=False):
    """Return the batches of each rank."""
    samplers = [sampler_type(dataset, rank_count, rank) for rank in range(rank_count)]
    batch_samplers = [
        tp.UnpaddedBatchSampler(sampler, batch_size, drop_last) for sampler in samplers
    ]
    batches = [list(batch_sampler) for batch_sampler in batch_samplers]
    assert list(map(len, batches)) == list(map(len, batch_samplers))
    return batches


def flatten_batches(rank_batches):
    return list(chain.from_iterable(chain.from_iterable(rank_batches)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "sampler_type",
    [
        DistributedSampler,
        DistributedSamplerWrapper,
        MultipleOfFourSampler,
        SortedSampler,
        NonPaddingSampler,
    ],
)
def test_each_sample_occurs_once_in_equally_many_batches(sampler_type):
    for size, rank_count, batch_size in product(range(4, 22), (2, 3, 4), (2, 3, 8)):
        batches = list_batches(sampler_type, range(size), rank_count, batch_size)
        assert sorted(flatten_batches(batches)) == list(range(size))
        assert len(set(map(len, batches))) == 1
        assert all(0 < len(batch) <= batch_size for batch in chain.from_iterable(batches))


def test_intended_duplicates_of_a_wrapped_sampler_remain():
    batches = list_batches(DistributedSamplerWrapper, [0, 0, 0, 1, 1], 2, 2)
    assert sorted(flatten_batches(batches)) == [0, 0, 0, 1, 1]


def test_a_shorter_rank_avoids_a_batch_of_one():
    batches = list_batches(DistributedSampler, range(35), 2, 8)
    assert [list(map(len, rank_batches)) for rank_batches in batches] == [[8, 8, 2], [8, 5, 4]]


def test_drop_last_yields_the_full_batches_that_all_ranks_can_fill():
    batches = list_batches(DistributedSampler, range(15), 2, 4, drop_last=True)
    assert [list(map(len, rank_batches)) for rank_batches in batches] == [[4], [4]]


@pytest.mark.parametrize(("size", "batch_size"), [(5, 1), (2, 4)])
def test_unavoidable_duplicate_forms_a_separate_batch(size, batch_size):
    with pytest.warns(UserWarning, match="keeps 1 duplicate"):
        batches = list_batches(DistributedSampler, range(size), 3, batch_size)
    assert len(set(map(len, batches))) == 1
    assert len(batches[-1].pop()) == 1
    assert sorted(flatten_batches(batches)) == list(range(size))


def test_unidentified_padding_is_kept_with_a_warning():
    with pytest.warns(UserWarning, match="padding of UnseededSampler"):
        batches = list_batches(UnseededSampler, range(7), 2, 2)
    assert set(flatten_batches(batches)) == set(range(7))


@pytest.mark.parametrize("drop_last", [False, True])
def test_one_process_matches_batch_sampler(drop_last):
    expected = list(BatchSampler(range(10), 4, drop_last))
    for sampler in (range(10), DistributedSampler(range(10), 1, 0, shuffle=False)):
        batch_sampler = tp.UnpaddedBatchSampler(sampler, 4, drop_last)
        assert (list(batch_sampler), len(batch_sampler)) == (expected, len(expected))
        assert list(pickle.loads(pickle.dumps(batch_sampler))) == expected


def test_invalid_arguments_are_rejected():
    with pytest.raises(TypeError, match=r"SequentialSampler\(dataset\)"):
        tp.UnpaddedBatchSampler(TensorDataset(torch.zeros(3)), 2)
    with pytest.raises(ValueError, match="batch_size"):
        tp.UnpaddedBatchSampler(range(3), 0)


def test_a_stateful_loader_resumes_at_the_next_batch():
    def create_loader():
        batch_sampler = tp.UnpaddedBatchSampler(DistributedSampler(range(13), 2, 1), 2)
        return StatefulDataLoader(range(13), batch_sampler=batch_sampler, collate_fn=list)

    loader, resumed = create_loader(), create_loader()
    iterator = iter(loader)
    next(iterator)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(iterator)


def gather_epoch(batches):
    """Return the indices of all ranks, after checking that their batch counts are equal."""
    rank_batches = [None] * dist.get_world_size()
    dist.all_gather_object(rank_batches, [batch.tolist() for batch in batches])
    assert len(set(map(len, rank_batches))) == 1
    return flatten_batches(rank_batches)


def check_launchers(rank_count, _):
    warnings.filterwarnings("error", ".*UnpaddedBatchSampler")
    fabric = Fabric(accelerator="cpu", devices=rank_count, strategy="ddp")
    fabric.launch()
    torch.manual_seed(fabric.global_rank)  # The order must not depend on the seed of a rank.
    dataset, subset = range(25), list(range(3, 20))
    cases = [
        (SequentialSampler(dataset), dataset),
        (RandomSampler(dataset), dataset),
        (SubsetRandomSampler(subset), subset),
        (DistributedSampler(subset), range(len(subset))),
    ]
    for sampler, expected in cases:

        def create_loader(sampler=sampler):
            return DataLoader(dataset, batch_sampler=tp.UnpaddedBatchSampler(sampler, 4))

        loader = fabric.setup_dataloaders(pickle.loads(pickle.dumps(create_loader())))
        epochs = [gather_epoch(loader) for _ in range(2)]
        assert (epochs[0] == epochs[1]) == isinstance(sampler, SequentialSampler)

        batches = [[], []]
        model = StepModule(lambda model, batch, log=batches: log[model.current_epoch].append(batch))
        model.train_dataloader = create_loader  # Lightning records the arguments in this hook.
        trainer = create_trainer(devices=rank_count, strategy="ddp", max_epochs=2)
        trainer.fit(model)
        epochs += map(gather_epoch, batches)
        assert epochs[2] != epochs[3]
        epochs.append(gather_epoch(trainer.predict(StepModule(), create_loader())))
        assert [sorted(epoch) for epoch in epochs] == [list(expected)] * 5

    # As under torchrun, without Lightning.
    batch_sampler, epochs = tp.UnpaddedBatchSampler(DistributedSampler(dataset), 4), []
    for epoch in range(2):
        batch_sampler.set_epoch(epoch)
        epochs.append(gather_epoch(DataLoader(dataset, batch_sampler=batch_sampler)))
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(dataset)


@pytest.mark.parametrize("rank_count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_launchers_keep_the_subset_and_the_shuffling(rank_count, tmp_path):
    run_on_ranks(check_launchers, rank_count, tmp_path)


def test_predict_on_one_device_keeps_the_subset():
    loader = DataLoader(range(9), batch_sampler=tp.UnpaddedBatchSampler([7, 2, 5], 2))
    assert torch.cat(create_trainer().predict(StepModule(), loader)).tolist() == [7, 2, 5]
