"""Checkpoints restore metric state, so that a resumed run logs the uninterrupted values."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.fabric.utilities.load import _lazy_load
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, update_metric
from tests.utils.lightning_modules import (
    StepModule,
    compute_reference_r2,
    concatenate_batches,
    create_loader,
    create_rows,
    create_trainer,
)
from tests.utils.resume import INTERRUPTIONS, check_resume


@pytest.mark.parametrize("interruption", INTERRUPTIONS)
def test_resumed_run_logs_the_uninterrupted_values(interruption, tmp_path):
    check_resume(interruption, tmp_path)


def test_finished_epoch_is_excluded_from_a_later_validation(tmp_path):
    def run_step(model, batch):
        if not model.training:
            model.metric.update(**batch)
            model.log("r2", model.metric)

    def create_module():
        metric = tp.R2Score()
        metric.persistent(True)
        return StepModule(run_step, metric)

    model_checkpoint = ModelCheckpoint(tmp_path, monitor="r2")
    create_trainer(model_checkpoint, max_epochs=1, enable_checkpointing=True).fit(
        create_module(), *[create_loader(create_rows(9))] * 2
    )
    other_rows = create_rows(7, 5)
    (logged,) = create_trainer().validate(
        create_module(), create_loader(other_rows), model_checkpoint.best_model_path, False
    )
    assert_close(logged["r2"], compute_reference_r2(other_rows))


def test_monitored_values_are_restored_exactly(tmp_path):
    def create_callbacks():
        model_checkpoint = ModelCheckpoint(tmp_path, monitor="val/mae")
        return (
            tp.MetricsCallback(tp.MeanAbsoluteError()),
            model_checkpoint,
            EarlyStopping("val/mae"),
        )

    first, second, data = (
        create_callbacks(),
        create_callbacks(),
        [create_loader(create_rows(9))] * 2,
    )
    create_trainer(*first, max_epochs=1, enable_checkpointing=True).fit(StepModule(), *data)
    trainer = create_trainer(*second, max_epochs=2, enable_checkpointing=True)
    trainer.fit(StepModule(), *data, ckpt_path=first[1].best_model_path)
    assert second[1].best_model_score == second[2].best_score == first[1].best_model_score
    assert second[2].wait_count == 1


def test_get_model_state_dict_includes_a_persistent_metric():
    module = nn.Sequential(nn.Linear(1, 1), update_metric(tp.RegressionMetrics(), create_rows(9)))
    module[1].persistent(True)
    restored = nn.Sequential(nn.Linear(1, 1), tp.RegressionMetrics())
    restored.load_state_dict(get_model_state_dict(module))
    assert_close(restored[1].compute(), module[1].compute())


class UnloggedMetricModule(StepModule):
    """Counts its rows at the end of each epoch, and resets its metric if `should_reset` is set."""

    def __init__(self, should_reset):
        super().__init__(
            lambda module, batch: module.metric.update(**batch), tp.RegressionMetrics()
        )
        self.should_reset = should_reset
        self.metric.persistent(True)

    def on_train_epoch_end(self):
        self.row_count = self.metric.summary()["rows"]["seen"]
        if self.should_reset:
            self.metric.reset()


def resume_unlogged_metric(directory, should_reset, step, **checkpoint_options):
    """Return the last row count of a run with two steps per epoch that resumes after `step`."""
    model_checkpoint = ModelCheckpoint(directory, "{step}", save_top_k=-1, **checkpoint_options)
    options, data = {"max_epochs": step // 2 + 1}, create_loader(create_rows(8))
    create_trainer(model_checkpoint, enable_checkpointing=True, **options).fit(
        UnloggedMetricModule(should_reset), data
    )
    module = UnloggedMetricModule(should_reset)
    create_trainer(**options).fit(module, data, ckpt_path=directory / f"step={step}.ckpt")
    return module.row_count


@pytest.mark.parametrize(
    ("should_reset", "step", "expected", "outcome"),
    [(True, 4, 8, "reset now"), (False, 4, 24, "kept"), (False, 2, 16, "kept")],
)
def test_skipped_epoch_hooks_follow_the_history_and_warn(
    should_reset, step, expected, outcome, tmp_path
):
    with pytest.warns(UserWarning, match=f"persistent metric 'metric'.*{outcome}"):
        assert (
            resume_unlogged_metric(tmp_path, should_reset, step, every_n_train_steps=1) == expected
        )


@pytest.mark.parametrize("should_reset", [True, False])
@pytest.mark.parametrize(("step", "options"), [(3, {"every_n_train_steps": 1}), (2, {})])
def test_unlogged_metric_resumes_silently_if_no_hook_is_skipped(
    should_reset, step, options, tmp_path
):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*persistent")
        assert resume_unlogged_metric(tmp_path, should_reset, step, **options) == (
            8 if should_reset else 16
        )


def test_logged_metric_resumes_in_the_middle_of_validation(tmp_path):
    def run_step(module, batch):
        if not module.training:
            if module.batch_idx == 1 and module.trainer.ckpt_path is None:
                module.trainer.save_checkpoint(tmp_path / "validation.ckpt")
            module.metric.update(**batch)
            module.log("r2", module.metric)
            module.batches.append(batch)

    def run_fit(**options):
        module, trainer = StepModule(run_step, tp.R2Score()), create_trainer(max_epochs=1)
        module.metric.persistent(True)
        module.batches = []
        trainer.fit(
            module, create_loader(create_rows(4)), create_loader(create_rows(12, 1)), **options
        )
        return module.batches, trainer.callback_metrics["r2"]

    first_batches, _ = run_fit()
    resumed_batches, actual = run_fit(ckpt_path=tmp_path / "validation.ckpt")
    assert_close(
        actual, compute_reference_r2(concatenate_batches(first_batches[:1] + resumed_batches))
    )


def test_loading_the_state_dict_during_an_epoch_keeps_the_rows():
    def run_step(module, batch):
        module.load_state_dict(copy.deepcopy(module.state_dict()))
        module.metric.update(**batch)
        module.log("r2", module.metric)

    module = StepModule(run_step, tp.R2Score())
    module.metric.persistent(True)
    (logged,) = create_trainer().validate(module, create_loader(create_rows(12)), verbose=False)
    assert_close(logged["r2"], compute_reference_r2(create_rows(12)))


def create_parent(metric, row_count=0):
    metric.persistent(True)
    update_metric(metric, *[create_rows(row_count)] * (row_count > 0))
    return nn.ModuleDict({"metric": metric, "layer": nn.Linear(2, 1)})


def load_full_checkpoint(source, destination, path):
    torch.save(source.state_dict(), path)
    assert all(type(value) is torch.Tensor for value in torch.load(path).values())
    destination.load_state_dict(_lazy_load(path))


def load_sharded_checkpoint(source, destination, path):
    dcp.save(source.state_dict(), checkpoint_id=path)
    dcp.load(state_dict := destination.state_dict(), checkpoint_id=path)
    destination.load_state_dict(state_dict)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("load", [load_full_checkpoint, load_sharded_checkpoint])
@pytest.mark.parametrize("metric", [tp.R2Score(3), tp.R2Score(), tp.SpearmanCorrCoef()], ids=repr)
def test_fsdp_checkpoint_formats_restore_weights_and_state(load, metric, tmp_path):
    source, destination = create_parent(metric.clone(), 8), create_parent(metric.clone())
    load(source, destination, tmp_path / "checkpoint")
    assert torch.equal(destination.layer.weight, source.layer.weight)
    assert_close(destination.metric.compute(), source.metric.compute())


def test_non_strict_loading_skips_the_state_of_a_changed_suite():
    source = create_parent(tp.Suite(["mae"]), 8)
    destination = create_parent(tp.Suite(["mae", "r2"]), 5)
    with pytest.warns(UserWarning, match="'metric' was not loaded.*scores="):
        result = destination.load_state_dict(source.state_dict(), strict=False)
    assert result.unexpected_keys == ["metric.state", "metric.description"]
    assert torch.equal(destination.layer.weight, source.layer.weight)
    assert_close(destination.metric.compute()["r2"], compute_reference_r2(create_rows(5)))
    with pytest.warns(UserWarning, match="scores="), pytest.raises(RuntimeError, match=r"\.state"):
        destination.load_state_dict(source.state_dict())
