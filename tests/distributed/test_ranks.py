"""Ranks over gloo match a single process. The assertions are in tests/utils/rank_workers.py."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchmetrics_pad as tp
from tests.utils import rank_workers
from tests.utils.helpers import assert_close, mark_slow
from tests.utils.lightning_modules import (
    StepModule,
    compute_reference_r2,
    concatenate_batches,
    create_loader,
    create_rows,
    create_trainer,
)
from tests.utils.processes import check_python_output, run_on_ranks

WORLD_SIZES = [pytest.param(2, marks=pytest.mark.integration), mark_slow(3), mark_slow(4)]


@pytest.mark.parametrize(
    ("worker_name", "world_size"),
    [
        ("check_process_group", 2),
        ("check_process_group", 3),
        mark_slow("check_process_group", 4),
        ("check_empty_ranks", 3),
        ("check_resumed_runs", 2),
        mark_slow("check_resumed_runs", 3),
        pytest.param("check_resume_with_external_loading", 2, marks=pytest.mark.integration),
        ("check_replicated_data", 2),
        ("check_replicated_data", 3),
        pytest.param("check_model_parallel", 2, marks=pytest.mark.integration),
        mark_slow("check_model_parallel", 4),
    ],
)
def test_ranks_match_one_uninterrupted_process(worker_name, world_size, tmp_path):
    run_on_ranks(getattr(rank_workers, worker_name), world_size, tmp_path)


@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_lightning_ddp_logs_the_single_process_values(world_size, tmp_path):
    check_python_output(
        "-m", "tests.utils.rank_workers", "check_lightning_ddp", world_size, tmp_path
    )
    events = EventAccumulator(str(tmp_path / "lightning_logs" / "version_0")).Reload()
    logged = [event.value for event in events.Scalars("val/r2/dataloader_idx_0")]
    assert_close(logged, [compute_reference_r2(create_rows(11, 2))] * 2, 1e-7)
    assert len(events.Images("val/dataloader_idx_0/scores_figure")) == 1


@pytest.mark.integration
def test_torchrun_matches_a_single_process(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    check_python_output(
        *launcher,
        "--nproc-per-node=2",
        "-m",
        "tests.utils.rank_workers",
        "check_process_group",
        2,
        tmp_path,
    )


@pytest.mark.parametrize("worker_name", ["check_ddp_spawn", "check_fabric"])
@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_ddp_spawn_and_fabric_match_a_single_process(worker_name, world_size, tmp_path):
    check_python_output("-m", "tests.utils.rank_workers", worker_name, world_size, tmp_path)


def test_a_rank_that_saves_alone_after_an_exception_does_not_hang(tmp_path):
    run_on_ranks(rank_workers.check_single_rank_exception, 2, tmp_path, timeout=90)
    assert (tmp_path / "on_exception.ckpt").exists()


def test_a_persistent_metric_saves_the_rows_of_all_ranks_for_any_rank_count(tmp_path):
    run_on_ranks(rank_workers.check_persistent_checkpoint, 2, tmp_path)
    module, batch = (
        StepModule(lambda module, batch: module.metric.update(**batch), tp.R2Score()),
        create_rows(5, 1),
    )
    create_trainer().validate(module, create_loader(batch), tmp_path / "saved.ckpt", verbose=False)
    assert_close(
        module.metric.compute(), compute_reference_r2(concatenate_batches([create_rows(16), batch]))
    )
