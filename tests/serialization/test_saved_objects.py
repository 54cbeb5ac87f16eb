"""Losses, scores, custom formulas and Trainer checkpoints of every released format load whole."""

import pickle
from pathlib import Path

import pytest
import torch

from tests.utils import saved_objects
from tests.utils.helpers import assert_close
from tests.utils.processes import run_on_ranks
from tests.utils.saved_intervals import replace_bounds
from tests.utils.saved_states import FIXTURE_DIRECTORY, load_fixture

pytestmark = pytest.mark.parametrize(
    "file_name", sorted(path.name for path in FIXTURE_DIRECTORY.glob("objects/*.pt.gz"))
)


@pytest.mark.parametrize("name", saved_objects.create_functions())
def test_pickled_function_returns_the_saved_value(name, file_name):
    entry = load_fixture(f"objects/{file_name}")["functions"][name]
    _, input_names = saved_objects.create_functions()[name]
    function = pickle.loads(entry["pickle"])
    assert_close(function(**saved_objects.create_batch(0, input_names)), entry["value"])


@pytest.mark.parametrize("source", ["state_dict", "pickle"])
@pytest.mark.parametrize("name", saved_objects.create_metrics())
def test_custom_metric_state_loads_and_accumulates(name, source, file_name):
    entry = load_fixture(f"objects/{file_name}")["metrics"][name]
    metric, input_names = saved_objects.create_metrics()[name]
    if source == "pickle":
        metric = pickle.loads(entry["pickle"])
    else:
        metric.load_state_dict(entry["state_dict"])
    reference, _ = saved_objects.create_metrics()[name]
    reference.update(**saved_objects.create_batch(0, input_names))
    assert_close(metric.compute(), replace_bounds(entry["result"], reference.compute()))
    for updated_metric in (metric, reference):
        updated_metric.update(**saved_objects.create_batch(1, input_names))
    assert_close(metric.compute(), replace_bounds(entry["continued"], reference.compute()))


def resume_and_compare(rank_count, directory):
    case = torch.load(Path(directory, "case.pt"))
    path = Path(directory, "saved.ckpt")
    trainer, _ = saved_objects.run_training(rank_count, ckpt_path=path, **case["options"])
    logged = dict(trainer.callback_metrics)
    uninterrupted, _ = saved_objects.run_training(rank_count)
    assert_close(logged, replace_bounds(case["logged"], uninterrupted.callback_metrics), 1e-6)


@pytest.mark.parametrize(("interruption", "rank_count"), saved_objects.CHECKPOINT_CASES)
def test_mid_epoch_checkpoint_resumes_to_the_uninterrupted_values(
    interruption, rank_count, file_name, tmp_path
):
    entry = load_fixture(f"objects/{file_name}")["checkpoints"][interruption, rank_count]
    options = {"max_steps": 6, "max_epochs": -1} if interruption == "max_steps" else {}
    (tmp_path / "saved.ckpt").write_bytes(entry["checkpoint"])
    torch.save({"logged": entry["logged"], "options": options}, tmp_path / "case.pt")
    if rank_count == 1:
        resume_and_compare(rank_count, tmp_path)
    else:
        run_on_ranks(resume_and_compare, rank_count, tmp_path)


def test_pickled_callback_keeps_its_last_epoch(file_name):
    entry = load_fixture(f"objects/{file_name}")["checkpoints"]["step", 1]
    metric = pickle.loads(entry["callback"]).metric("train", "pad")
    assert_close(metric.compute()["ccc"], entry["logged"]["train/pad/ccc"], 1e-6)
