"""Assertions that run on every rank. tests/distributed/test_ranks.py starts the processes."""

import os
import sys
import warnings
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning import Fabric
from lightning.pytorch.callbacks import (
    ModelCheckpoint,
    OnExceptionCheckpoint,
    TQDMProgressBar,
    WeightAveraging,
)
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics.utilities.distributed import gather_all_tensors

import torchmetrics_pad as tp
from tests.utils import resume
from tests.utils.helpers import (
    assert_close,
    build_metric,
    compute_reference,
    get_extra_input_names,
    select_rows,
    update_metric,
)
from tests.utils.lightning_modules import (
    QUIET_TRAINER_OPTIONS,
    AttachedMetricModule,
    EchoMixin,
    StepModule,
    compute_reference_r2,
    concatenate_batches,
    create_loader,
    create_rows,
    create_trainer,
    run_validation,
)
from tests.utils.references import SUITES
from torchmetrics_pad.lightning import checkpoint

TRAIN, VAL, SHORT_VAL = create_rows(23, 1), create_rows(11, 2), create_rows(2, 3)


@contextmanager
def assert_collective_count(expected):
    """Assert that the process group runs `expected` collectives inside the block."""
    initial_count = dist.group.WORLD._get_sequence_number_for_group()
    yield
    assert dist.group.WORLD._get_sequence_number_for_group() - initial_count == expected


def check_process_group(world_size, directory):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    rank = dist.get_rank()
    batch = create_rows(61)
    local_batch = select_rows(batch, slice(rank, None, world_size))

    # The ranks have different row counts, and the last rank has none.
    for suite_type in SUITES:
        input_names = get_extra_input_names(suite_type)
        all_rows = create_rows(80, extra_inputs=input_names, missing_fraction=0.05)
        row_ranks = np.arange(80) ** 2 % 7 % (world_size - 1)
        metric = build_metric(suite_type)
        if rank < world_size - 1:
            metric.update(**select_rows(all_rows, row_ranks == rank))
        with assert_collective_count(1):
            result = metric.compute()
        assert_close(result, compute_reference(suite_type, all_rows))

    metric = update_metric(
        tp.MeanAbsoluteError(3),
        select_rows(select_rows(batch, slice(1)), slice(rank, None, world_size)),
    )
    assert_close(
        metric.compute(), compute_reference(tp.MeanAbsoluteError, select_rows(batch, slice(1)))
    )

    suite = tp.RegressionMetrics(3)
    for active_rank in range(world_size):  # One rank at a time receives rows.
        if rank == active_rank:
            suite.update(**select_rows(batch, slice(10 * rank, 10 * rank + 10)))
        key, view = suite.items()[active_rank]
        with assert_collective_count(1):
            result = suite.compute()
        assert_close(view.compute(), result[key])
        assert_close(
            result["r2"], compute_reference_r2(select_rows(batch, slice(10 * active_rank + 10)))
        )

    step_synced = tp.R2Score(3, dist_sync_on_step=True)
    assert_close(step_synced(**local_batch), compute_reference_r2(batch))
    with torch.inference_mode():
        assert_close(step_synced.compute(), compute_reference_r2(batch))
    with assert_collective_count(0):
        assert_close(tp.R2Score(3)(**local_batch), compute_reference_r2(local_batch))
        assert_close(
            update_metric(tp.R2Score(3, sync_on_compute=False), local_batch).compute(),
            compute_reference_r2(local_batch),
        )

    pair_group = dist.new_group([0, world_size - 1])
    pair_rows = concatenate_batches(
        [select_rows(batch, slice(member, None, world_size)) for member in (0, world_size - 1)]
    )
    result = update_metric(tp.R2Score(3, process_group=pair_group).clone(), local_batch).compute()
    assert_close(
        result, compute_reference_r2(pair_rows if rank in (0, world_size - 1) else local_batch)
    )

    calls = []
    custom = tp.R2Score(
        3, dist_sync_fn=lambda state, group: calls.append(state) or gather_all_tensors(state, group)
    )
    assert_close(update_metric(custom, local_batch).compute(), compute_reference_r2(batch))
    assert len(calls) == 1

    metric = update_metric(tp.R2Score(3), local_batch)
    with pytest.raises(KeyError), metric.sync_context():  # noqa: PT012
        saved = metric.state_dict()
        raise KeyError
    assert_close(metric.compute(), compute_reference_r2(batch))
    restored = tp.R2Score(3)
    if rank == 0:
        restored.load_state_dict(saved)
    assert_close(restored.compute(), compute_reference_r2(batch))

    inferred_suite = update_metric(
        tp.Suite(["r2", "spearman", "median_ae"]), *[batch] * (rank == world_size - 1)
    )
    assert_close(inferred_suite.compute()["r2"], compute_reference_r2(batch))
    uneven_batch = select_rows(batch, np.arange(61) ** 2 % 7 % world_size == rank)
    assert_close(
        update_metric(tp.SpearmanCorrCoef(), uneven_batch).compute(),
        compute_reference(tp.SpearmanCorrCoef, batch),
    )

    for wrap, extra_inputs in (
        (lambda inner: tp.Stitched(inner, 61), {"position": torch.arange(61)}),
        (tp.Bootstrap, {}),
        (lambda inner: tp.Grouped(inner, 5), {"group": torch.arange(61) % 5}),
    ):
        unsynced = update_metric(
            wrap(tp.RegressionMetrics(3, sync_on_compute=False)), batch | extra_inputs
        )
        synced = update_metric(
            wrap(tp.RegressionMetrics(3)),
            select_rows(batch | extra_inputs, slice(rank, None, world_size)),
        )
        assert_close(synced.compute(), unsynced.compute())
        assert synced.report() == unsynced.report()
    dist.destroy_process_group()


class Model(EchoMixin, pl.LightningModule):
    """Has a synced epoch-level log and a hook, which can deadlock against a progress bar."""

    def __init__(self):
        super().__init__()
        self.manual_metric = tp.R2Score(3)

    def training_step(self, batch, batch_idx):
        self.log(
            "synced", 1.0, on_step=False, on_epoch=True, sync_dist=True, prog_bar=True, batch_size=1
        )
        self.manual_metric.update(
            *tp.drop_padding(self, batch_idx, batch["preds"], batch["target"])
        )
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.last_value = self.manual_metric.compute()
        self.manual_metric.reset()


class OverlongSampler(DistributedSampler):
    """Its length implies padding, but its indices contain none."""

    def __iter__(self):
        return iter(range(len(self)))


def create_distributed_trainer(world_size, strategy, *callbacks, **options):
    defaults = {"logger": False, "max_epochs": 2, "devices": world_size, "strategy": strategy}
    return pl.Trainer(callbacks=list(callbacks), **QUIET_TRAINER_OPTIONS | defaults | options)


def check_lightning_ddp(world_size, directory):
    for order in (1, -1):
        callback = tp.MetricsCallback(tp.RegressionMetrics(3))
        logger = TensorBoardLogger(directory, version=0) if order == 1 else False
        trainer = create_distributed_trainer(
            world_size, "ddp", *[callback, TQDMProgressBar()][::order], logger=logger
        )
        trainer.fit(
            Model(),
            create_loader(TRAIN, shuffle=True),
            [create_loader(VAL, 3), create_loader(SHORT_VAL)],
        )
        assert_close(trainer.callback_metrics["train/r2"], compute_reference_r2(TRAIN))
        assert_close(trainer.callback_metrics["val/r2/dataloader_idx_0"], compute_reference_r2(VAL))
        assert_close(
            trainer.callback_metrics["val/r2/dataloader_idx_1"], compute_reference_r2(SHORT_VAL)
        )
        if trainer.is_global_zero:
            assert "11 rows" in callback.report()

    model_checkpoint = ModelCheckpoint(directory, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = create_distributed_trainer(
        world_size, "ddp", model_checkpoint, TQDMProgressBar(), enable_checkpointing=True
    )
    trainer.fit(model := Model(), create_loader(TRAIN, 2, shuffle=True))
    assert_close(model.last_value, compute_reference_r2(TRAIN))

    def gather_batches(batches):
        gathered = [None] * world_size
        dist.all_gather_object(gathered, concatenate_batches(batches))
        return concatenate_batches(gathered)

    # The resumed loader starts over and stops short of the padding, so every row is real.
    trainer = create_distributed_trainer(world_size, "ddp", max_epochs=1)
    trainer.fit(
        model := Model(), create_loader(TRAIN, 2), ckpt_path=Path(directory) / "step=1.ckpt"
    )
    assert_close(model.last_value, compute_reference_r2(gather_batches(model.batches["train"])))

    def compute_logged_and_expected(data, **options):
        trainer = create_distributed_trainer(
            world_size, "ddp", tp.MetricsCallback(tp.R2Score(3)), **options
        )
        value = trainer.validate(model := Model(), data, verbose=False)[0]["val/r2"]
        inputs = gather_batches(model.batches["val"])
        return value, compute_reference_r2(
            {name: tensor.reshape(-1, 3) for name, tensor in inputs.items()}
        )

    assert_close(*compute_logged_and_expected(create_loader(VAL, 2), limit_val_batches=1))
    assert_close(
        *compute_logged_and_expected(
            create_loader(VAL, sampler=OverlongSampler(range(11), shuffle=False))
        )
    )
    assert_close(
        compute_logged_and_expected(create_loader(VAL, sampler=range(10, -1, -1)))[0],
        compute_reference_r2(VAL),
    )
    sequences = {name: value.view(5, 4, 3) for name, value in create_rows(20).items()}
    assert_close(
        compute_logged_and_expected(create_loader(sequences))[0],
        compute_reference_r2(create_rows(20)),
    )

    trainer = create_distributed_trainer(world_size, "ddp")
    model = AttachedMetricModule(build_metric(tp.RegressionMetrics), on_step=False, on_epoch=True)
    trainer.fit(model, create_loader(TRAIN, shuffle=True), create_loader(VAL))
    assert_close(
        trainer.callback_metrics["train/b/r2"],
        compute_reference(tp.RegressionMetrics, TRAIN)["b/r2"],
    )
    assert_close(trainer.callback_metrics["val/single"], compute_reference_r2(VAL))

    def count_validation_collectives(module, *callbacks):
        initial_count = dist.group.WORLD._get_sequence_number_for_group()
        create_distributed_trainer(world_size, "ddp", *callbacks).validate(
            module, create_loader(VAL), verbose=False
        )
        return dist.group.WORLD._get_sequence_number_for_group() - initial_count

    baseline_count = count_validation_collectives(Model())
    callback = tp.MetricsCallback(tp.PADMetrics())
    assert count_validation_collectives(Model(), callback) == baseline_count + 1
    model = AttachedMetricModule(tp.PADMetrics())  # It logs a suite and a single metric.
    assert count_validation_collectives(model) == baseline_count + 2


class ListStateMetric(tp.MeanAbsoluteError):
    def __init__(self):
        super().__init__()
        self.add_state("errors", [], "cat")

    def update(self, preds, target):
        super().update(preds, target)
        self.errors.append(preds - target)


def check_empty_ranks(world_size, directory):
    """List states are gathered although padding leaves some ranks without rows."""
    ddp_options = {"devices": world_size, "strategy": "ddp"}
    third_party_callback = tp.MetricsCallback({"cos": torchmetrics.CosineSimilarity("mean")})
    single_row = {"preds": torch.ones(1, 3), "target": torch.ones(1, 3)}
    logged = run_validation(create_loader(single_row), third_party_callback, **ddp_options)
    assert_close(logged["val/cos"], 1, 1e-6)
    callback = tp.MetricsCallback(ListStateMetric())
    assert run_validation(create_loader(single_row), callback, **ddp_options)["val/mae"] == 0


def check_resumed_runs(world_size, directory):
    ddp_options = {"devices": world_size, "strategy": "ddp"}
    for interruption in resume.INTERRUPTIONS:
        if interruption != "exception":
            resume.check_resume(interruption, Path(directory) / interruption, **ddp_options)


def check_resume_with_external_loading(world_size, directory):
    """WeightAveraging and DeepSpeed load the module themselves. SLURM may save in a handler."""

    class RequeuingEnvironment(LightningEnvironment):
        auto_requeue = True

    variants = {
        "averaging": lambda: {"callbacks": (WeightAveraging(),)},
        "external": lambda: {"strategy": resume.ExternalCheckpointStrategy()},
        "requeue": lambda: {"plugins": [RequeuingEnvironment()]},
    }
    for name, create_options in variants.items():
        for interruption in ("step", "epoch"):
            path = Path(directory, name, interruption)
            resume.check_resume(
                interruption, path, create_options, devices=world_size, strategy="ddp"
            )


def check_persistent_checkpoint(world_size, directory):
    """A full checkpoint has the rows of all ranks. A weights-only one warns."""

    def create_module():
        module = StepModule(lambda module, batch: module.metric.update(**batch), tp.R2Score())
        module.metric.persistent(True)
        return module

    data, path = create_rows(8 * world_size), Path(directory, "saved.ckpt")
    trainer = create_trainer(devices=world_size, strategy="ddp", max_epochs=1)
    trainer.fit(module := create_module(), create_loader(data))
    if trainer.is_global_zero:
        module.state_dict()  # A collective here would deadlock.
    trainer.save_checkpoint(path)
    restored = StepModule(metric=tp.R2Score(sync_on_compute=False))
    restored.load_state_dict(torch.load(path)["state_dict"])
    assert_close(restored.metric.compute(), compute_reference_r2(data))

    more_data = create_rows(4 * world_size, 1)
    trainer.validate(module := create_module(), create_loader(more_data), path, verbose=False)
    assert_close(
        module.metric.compute(), compute_reference_r2(concatenate_batches([data, more_data]))
    )

    trainer.save_checkpoint(path := Path(directory, "weights.ckpt"), weights_only=True)
    with pytest.warns(UserWarning, match=f"only the rows of rank 0 of {world_size}"):
        trainer.validate(create_module(), create_loader(data), path, verbose=False)


def check_single_rank_exception(world_size, directory):
    """Rank 0 fails and saves, while the others wait for it in a collective."""
    checkpoint._TIMEOUT = timedelta(seconds=1)
    model_checkpoint = OnExceptionCheckpoint(directory)
    strategy = type("NoBarrier", (DDPStrategy,), {"barrier": lambda *_, **__: None})()
    callbacks = tp.MetricsCallback(tp.R2Score()), resume.RaiseAtStep(1), model_checkpoint
    trainer = create_trainer(
        *callbacks, devices=world_size, strategy=strategy, enable_checkpointing=True
    )
    with pytest.raises((ArithmeticError, RuntimeError)):
        trainer.fit(resume.create_model(), create_loader(TRAIN))
    os._exit(0)


def create_energy_metric(**options):
    return tp.Bootstrap(tp.NILMMetrics({"a": 3, "b": 3, "c": 3}, sample_period=3600, **options))


def assert_counted_once(logged, data):
    unsynced = update_metric(
        tp.NILMMetrics({"a": 3, "b": 3, "c": 3}, sample_period=3600, sync_on_compute=False), data
    )
    assert_close({key: logged[f"val/{key}"] for key in unsynced.keys()}, unsynced.compute())  # noqa: SIM118


def check_replicated_data(world_size, directory):
    """Rows of all ranks add up, whatever their values. Identical states give one warning."""
    ddp_options, rank = {"devices": world_size, "strategy": "ddp"}, int(os.environ["RANK"])
    unsharded = {"use_distributed_sampler": False, **ddp_options}
    with pytest.warns(UserWarning, match="sync_on_compute=False"):
        logged = run_validation(
            create_loader(VAL), tp.MetricsCallback(create_energy_metric()), **unsharded
        )
    assert_counted_once(logged, concatenate_batches([VAL] * world_size))

    metric = update_metric(tp.RegressionMetrics(3), VAL)
    with pytest.warns(UserWarning, match="sync_on_compute=False") as records:
        assert_close(metric.compute(), metric.compute())
    assert len(records) == 1

    target = torch.zeros(1440)
    target[400 * rank : 400 * rank + 3] = 2000
    daily = update_metric(
        tp.EnergyError(1, sample_period=60), {"preds": 0 * target, "target": target}
    )
    assert_close(daily.compute(), 100 * world_size)

    warnings.filterwarnings("error", ".*sync_on_compute=False")
    callback = tp.MetricsCallback(create_energy_metric(sync_on_compute=False))
    assert_counted_once(run_validation(create_loader(VAL), callback, **unsharded), VAL)
    duplicated = {name: value.repeat_interleave(world_size, 0) for name, value in VAL.items()}
    logged = run_validation(
        create_loader(duplicated), tp.MetricsCallback(create_energy_metric()), **ddp_options
    )
    assert_counted_once(logged, duplicated)
    constant = update_metric(
        create_energy_metric(), {"preds": torch.ones(4, 3), "target": torch.ones(4, 3)}
    )
    assert constant.compute()["a/energy_true_wh"] == 4 * world_size


class ShardedModule(StepModule):
    """Has a sharded layer and a persistent attached metric."""

    def __init__(self):
        super().__init__(metric=create_energy_metric().clone(prefix="val/attached/"))
        del self.weight
        self.layer = torch.nn.Linear(4, 4)
        self.metric.persistent(True)

    def configure_model(self):
        if self.device_mesh["tensor_parallel"].size() > 1:
            plan = ColwiseParallel(output_layouts=Replicate())
            parallelize_module(self.layer, self.device_mesh["tensor_parallel"], plan)
        if self.device_mesh["data_parallel"].size() > 1:
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        return {"loss": self.layer(torch.ones(1, 4)).sum(), **batch}

    def validation_step(self, batch, batch_idx):
        self.metric.update(*tp.drop_padding(self, batch_idx, *batch.values()))
        self.log_dict(self.metric)
        return batch


def check_model_parallel(world_size, directory):
    for data_parallel in (count for count in (1, 2, world_size) if world_size % count == 0):

        def run_fit(ckpt_path=None, data_parallel=data_parallel):
            model_checkpoint = ModelCheckpoint(
                Path(directory) / str(data_parallel), "{step}", every_n_train_steps=1, save_top_k=-1
            )
            strategy = ModelParallelStrategy(data_parallel, world_size // data_parallel)
            trainer = create_trainer(
                tp.MetricsCallback(create_energy_metric()),
                model_checkpoint,
                devices=world_size,
                strategy=strategy,
                max_epochs=1,
                enable_checkpointing=True,
            )
            data = StatefulDataLoader(create_loader(TRAIN).dataset, 4)
            trainer.fit(ShardedModule(), data, create_loader(VAL), ckpt_path=ckpt_path)
            return trainer.callback_metrics

        for logged in (run_fit(), run_fit(Path(directory) / str(data_parallel) / "step=1.ckpt")):
            assert_counted_once(logged, VAL)
            assert_counted_once(
                {
                    key.replace("attached/", ""): value
                    for key, value in logged.items()
                    if "attached" in key
                },
                VAL,
            )
            assert_counted_once(
                {
                    key.replace("train", "val"): value
                    for key, value in logged.items()
                    if "train" in key
                },
                TRAIN,
            )

    mesh = init_device_mesh("cpu", (world_size,))
    dtensors = {name: distribute_tensor(value, mesh, [Shard(0)]) for name, value in VAL.items()}
    assert_close(tp.functional.r2_score(**dtensors), compute_reference_r2(VAL))
    result = update_metric(create_energy_metric(sync_on_compute=False), dtensors).compute()
    assert_counted_once({f"val/{key}": value for key, value in result.items()}, VAL)


def check_ddp_spawn(world_size, directory):
    trainer = create_distributed_trainer(
        world_size, "ddp_spawn", tp.MetricsCallback({"callback": tp.R2Score(3)})
    )
    trainer.fit(
        AttachedMetricModule(tp.RegressionMetrics(3), on_step=False, on_epoch=True),
        create_loader(TRAIN),
        create_loader(VAL),
    )
    assert_close(trainer.callback_metrics["val/r2"], compute_reference_r2(VAL), 1e-6)
    assert_close(trainer.callback_metrics["val/callback"], compute_reference_r2(VAL), 1e-6)
    assert_close(trainer.callback_metrics["train/single"], compute_reference_r2(TRAIN), 1e-6)


def check_fabric(world_size, directory):
    launcher = Fabric(accelerator="cpu", devices=world_size, strategy="ddp")
    launcher.launch()
    metric = tp.RegressionMetrics(3).to(launcher.device)
    metric.update(**select_rows(VAL, slice(launcher.global_rank, None, world_size)))
    assert_close(metric.compute()["r2"], compute_reference_r2(VAL))


if __name__ == "__main__":
    name, world_size, directory = sys.argv[1:]
    globals()[name](int(world_size), directory)
