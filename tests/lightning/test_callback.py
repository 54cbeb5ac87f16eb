"""`MetricsCallback` under a real Trainer, in one process."""

import pickle

import lightning.pytorch as pl
import pandas as pd
import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchmetrics_pad as tp
from tests.utils.helpers import (
    assert_close,
    build_metric,
    compute_reference,
    select_rows,
    update_metric,
)
from tests.utils.lightning_modules import (
    TEST,
    TRAIN,
    VAL,
    EchoMixin,
    compute_reference_r2,
    concatenate_batches,
    create_default_trainer,
    create_loader,
    create_rows,
)


class Model(EchoMixin, pl.LightningModule):
    pass


def read_events(logger):
    return EventAccumulator(logger.log_dir, size_guidance={"images": 0, "tensors": 0}).Reload()


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
def test_every_stage_is_logged_by_either_distribution(package):
    class PackageModel(EchoMixin, package.LightningModule):
        pass

    suite = build_metric(tp.RegressionMetrics)
    trainer = create_default_trainer(
        tp.MetricsCallback(suite),
        tp.MetricsCallback(tp.MeanSquaredError(3)),
        package=package,
        max_epochs=2,
    )
    # Validation runs in inference mode, which must not affect the later `fit`.
    trainer.validate(model := PackageModel(), create_loader(TEST), verbose=False)
    trainer.fit(model, create_loader(TRAIN), create_loader(VAL))
    logged = (
        dict(trainer.callback_metrics) | trainer.test(model, create_loader(TEST), verbose=False)[0]
    )
    for stage, batch in {"train": TRAIN, "val": VAL, "test": TEST}.items():
        expected = compute_reference(tp.RegressionMetrics, batch) | {
            "mse": compute_reference(tp.MeanSquaredError, batch)
        }
        assert_close({key: logged[f"{stage}/{key}"] for key in expected}, expected)
    assert not suite.update_called


def test_each_metric_of_a_mapping_receives_its_inputs():
    batch = create_rows(40, extra_inputs=("confidence", "std"))
    batch |= {"video": torch.arange(40) % 2, "group": torch.arange(40) % 10}
    metrics = {
        "pad": build_metric(tp.PADMetrics),
        "videos": tp.Grouped(tp.R2Score(3), 2, by="video"),
        "mae": tp.Bootstrap(tp.MeanAbsoluteError(3)),
        "per_output": tp.R2Score(3, reduction="none"),
        "third_party": torchmetrics.MeanAbsoluteError(),
    }
    callback = tp.MetricsCallback(metrics)
    (logged,) = create_default_trainer(callback).validate(
        Model(), create_loader(batch), verbose=False
    )
    assert_close(logged["val/pad/ece"], compute_reference(tp.ExpectedCalibrationError, batch))
    assert_close(
        logged["val/videos"],
        (
            compute_reference_r2(select_rows(batch, slice(0, 40, 2)))
            + compute_reference_r2(select_rows(batch, slice(1, 40, 2)))
        )
        / 2,
    )
    assert logged["val/mae_low"] < logged["val/mae"] < logged["val/mae_high"]
    assert_close(logged["val/per_output/2"], logged["val/pad/c/r2"])
    assert_close(logged["val/third_party"], logged["val/mae"], 1e-6)
    assert_close(callback.metric("val", "videos").per_group().mean(), logged["val/videos"])
    assert "[val/pad] PADMetrics" in callback.report()


def test_dataloaders_are_scored_separately():
    trainer = create_default_trainer(tp.MetricsCallback(tp.R2Score(3)))
    trainer.fit(Model(), create_loader(TRAIN), [create_loader(VAL), create_loader(TEST)])
    assert_close(trainer.callback_metrics["val/r2/dataloader_idx_0"], compute_reference_r2(VAL))
    assert_close(trainer.callback_metrics["val/r2/dataloader_idx_1"], compute_reference_r2(TEST))


def test_mid_epoch_validation_with_batch_limits_reaches_both_loggers(tmp_path):
    tensorboard_logger, csv_logger = TensorBoardLogger(tmp_path), CSVLogger(tmp_path, "csv")
    limits = {"val_check_interval": 2, "limit_train_batches": 4, "limit_val_batches": 2}
    callback = tp.MetricsCallback(tp.R2Score(3), figures_every=0)
    create_default_trainer(callback, logger=[tensorboard_logger, csv_logger], **limits).fit(
        Model(), create_loader(TRAIN), create_loader(VAL)
    )
    frame = pd.read_csv(f"{csv_logger.log_dir}/metrics.csv")
    assert_close(
        frame["val/r2"].dropna().tolist(), [compute_reference_r2(select_rows(VAL, slice(8)))] * 2
    )
    assert_close(
        frame["train/r2"].dropna().tolist(), [compute_reference_r2(select_rows(TRAIN, slice(16)))]
    )
    assert_close(
        [event.value for event in read_events(tensorboard_logger).Scalars("val/r2")],
        [compute_reference_r2(select_rows(VAL, slice(8)))] * 2,
        1e-7,
    )
    assert not read_events(tensorboard_logger).Tags()["images"]


@pytest.mark.parametrize(("interval", "epochs"), [("auto", [4]), (2, [1, 3, 4])])
def test_figures_and_report_reach_tensorboard(interval, epochs, tmp_path):
    tensorboard_logger, batch = (
        TensorBoardLogger(tmp_path),
        create_rows(22, extra_inputs=("confidence",)),
    )
    callback = tp.MetricsCallback(tp.CalibrationMetrics(3, tolerance=0.5), figures_every=interval)
    create_default_trainer(callback, logger=tensorboard_logger, max_epochs=5).fit(
        Model(), create_loader(batch), create_loader(batch)
    )
    scalar_steps = [event.step for event in read_events(tensorboard_logger).Scalars("val/ece")]
    assert [
        image.step for image in read_events(tensorboard_logger).Images("val/reliability_figure")
    ] == [scalar_steps[epoch] for epoch in epochs]
    (*_, text) = read_events(tensorboard_logger).Tensors("val/report/text_summary")
    assert "### Calibration" in text.tensor_proto.string_val[0].decode()


def test_sequence_outputs_are_scored_along_dim():
    sequences = {
        name: value.view(4, 5, 3).transpose(1, 2) for name, value in create_rows(20).items()
    }
    trainer = create_default_trainer(tp.MetricsCallback(tp.R2Score(3, dim=1)))
    assert_close(
        trainer.validate(Model(), create_loader(sequences, 3), verbose=False)[0]["val/r2"],
        compute_reference_r2(create_rows(20)),
    )


@pytest.mark.parametrize("monitor", ["val/mae", "train/mae"])
def test_checkpointing_early_stopping_and_schedulers_can_monitor_logged_keys(monitor, tmp_path):
    class WorseningModel(Model):
        def run_step(self, stage, batch, *indices):
            error = [3, 1, 2, 4, 5, 6][self.current_epoch]
            return super().run_step(stage, batch | {"preds": batch["target"] + error}, *indices)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
            return {
                "optimizer": optimizer,
                "lr_scheduler": {"scheduler": plateau, "monitor": monitor},
            }

    model_checkpoint = ModelCheckpoint(tmp_path, monitor=monitor)
    callbacks = (
        model_checkpoint,
        EarlyStopping(monitor, patience=2),
        tp.MetricsCallback(tp.RegressionMetrics(3)),
    )
    trainer = create_default_trainer(*callbacks, max_epochs=6, enable_checkpointing=True)
    trainer.fit(WorseningModel(), create_loader(TRAIN), create_loader(VAL))
    assert_close(model_checkpoint.best_model_score, 1)
    assert "epoch=1" in model_checkpoint.best_model_path
    assert trainer.current_epoch == 4
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01)


@pytest.mark.parametrize("step", [2, 6])
def test_resuming_without_saved_state_scores_the_remaining_batches(step, tmp_path):
    model_checkpoint = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    create_default_trainer(model_checkpoint, enable_checkpointing=True).fit(
        Model(), create_loader(TRAIN)
    )
    trainer = create_default_trainer(tp.MetricsCallback(tp.R2Score(3)), max_epochs=1 + (step == 6))
    trainer.fit(model := Model(), create_loader(TRAIN), ckpt_path=tmp_path / f"step={step}.ckpt")
    assert_close(
        trainer.callback_metrics["train/r2"],
        compute_reference_r2(concatenate_batches(model.batches["train"])),
    )


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_step_outputs_are_scored_exactly_in_any_precision(precision):
    model = Model()
    model.attached = tp.R2Score(3)
    trainer = create_default_trainer(tp.MetricsCallback(tp.R2Score(3)), precision=precision)
    trainer.fit(model, create_loader(TRAIN), create_loader(VAL))
    inputs = concatenate_batches(model.batches["train"])
    assert_close(trainer.callback_metrics["train/r2"], compute_reference_r2(inputs))
    assert_close(update_metric(model.attached, inputs).compute(), compute_reference_r2(inputs))


def test_prog_bar_selects_the_keys_of_the_progress_bar():
    callback = tp.MetricsCallback(tp.RegressionMetrics(3), prog_bar=["val/ccc"])
    trainer = create_default_trainer(callback, TQDMProgressBar(), enable_progress_bar=True)
    trainer.fit(Model(), create_loader(TRAIN), create_loader(VAL))
    assert list(trainer.progress_bar_metrics) == ["val/ccc"]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda outputs: outputs["loss"],
        lambda _: None,
        lambda outputs: {"loss": outputs["loss"], "y": 1},
    ],
)
@pytest.mark.parametrize("stage", ["train", "val"])
def test_invalid_step_output_raises_with_the_expected_return_statement(corrupt, stage):
    class InvalidOutputModel(Model):
        def run_step(self, current_stage, *args):
            outputs = super().run_step(current_stage, *args)
            return corrupt(outputs) if current_stage == stage else outputs

    example = '"loss": loss, ' * (stage == "train") + '"preds": preds, "target": target'
    with pytest.raises(TypeError, match=f"return {{{example}}}"):
        create_default_trainer(tp.MetricsCallback(tp.R2Score(3))).fit(
            InvalidOutputModel(), create_loader(TRAIN), create_loader(VAL)
        )
    other_stage = "val" if stage == "train" else "train"
    trainer = create_default_trainer(tp.MetricsCallback(tp.R2Score(3), stages=[other_stage]))
    trainer.fit(InvalidOutputModel(), create_loader(TRAIN), create_loader(VAL))
    assert list(trainer.callback_metrics) == [f"{other_stage}/r2"]


def test_step_that_returns_none_skips_its_batch():
    class SkippingModel(Model):
        def run_step(self, stage, batch, batch_idx, dataloader_idx):
            return super().run_step(stage, batch, batch_idx, dataloader_idx) if batch_idx else None

    trainer = create_default_trainer(tp.MetricsCallback(tp.R2Score(3)))
    trainer.fit(SkippingModel(), create_loader(TRAIN), create_loader(VAL))
    assert_close(
        trainer.callback_metrics["train/r2"],
        compute_reference_r2(select_rows(TRAIN, slice(4, None))),
    )
    assert_close(
        trainer.callback_metrics["val/r2"], compute_reference_r2(select_rows(VAL, slice(4, None)))
    )


def test_pickle_restores_results_and_options_without_naming_internal_classes():
    callback = tp.MetricsCallback(tp.R2Score(3), stages=["val"], dataloader_names=True)
    dataloaders = {"first": create_loader(VAL), "second": create_loader(TEST)}
    create_default_trainer(callback).validate(Model(), dataloaders, verbose=False)
    del callback.log, callback.log_dict  # Lightning binds these to the module.
    callback.user_attribute = 7
    content = pickle.dumps(callback)
    assert b"torchmetrics_pad.lightning" not in content
    restored = pickle.loads(content)
    assert (restored.state_key, restored.user_attribute) == (callback.state_key, 7)
    assert restored.report() == callback.report()
    _, logged = create_default_trainer(restored).validate(Model(), dataloaders, verbose=False)
    assert_close(logged["val/r2/second"], compute_reference_r2(TEST))
