"""Metrics that a LightningModule holds and logs itself."""

import pandas as pd
import pytest
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from torchmetrics import MetricCollection, MultitaskWrapper

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, build_metric, compute_reference, select_rows
from tests.utils.lightning_modules import (
    TEST,
    TRAIN,
    VAL,
    AttachedMetricModule,
    StepModule,
    compute_reference_r2,
    create_default_trainer,
    create_loader,
    create_rows,
    create_trainer,
)


@pytest.mark.parametrize(
    "suite",
    [
        build_metric(tp.RegressionMetrics),
        tp.Bootstrap(tp.RegressionMetrics(3)),
        MetricCollection(
            {"r2": tp.R2Score(3), "again": tp.R2Score(3), "mae": tp.MeanAbsoluteError(3)}
        ),
    ],
)
def test_epoch_values_match_the_reference_and_lightning_resets_them(suite):
    class DriftingModule(AttachedMetricModule):
        def run_step(self, stage, batch, *indices):
            is_early = self.trainer.sanity_checking or self.current_epoch == 0
            return super().run_step(
                stage, batch | {"preds": batch["preds"] + 9 * is_early}, *indices
            )

    model, trainer = (
        DriftingModule(suite, on_step=False, on_epoch=True),
        create_default_trainer(max_epochs=2),
    )
    trainer.validate(model, create_loader(TEST), verbose=False)
    trainer.fit(model, create_loader(TRAIN), create_loader(VAL))
    logged = (
        dict(trainer.callback_metrics) | trainer.test(model, create_loader(TEST), verbose=False)[0]
    )
    for stage, batch in {"train": TRAIN, "val": VAL, "test": TEST}.items():
        assert_close(logged[f"{stage}/single"], compute_reference_r2(batch))
        assert_close(logged[f"{stage}/r2"], compute_reference_r2(batch))
        assert_close(logged[f"{stage}/mae"], compute_reference(tp.MeanAbsoluteError, batch))


def test_sanity_check_rows_are_excluded_from_validation():
    trainer = create_default_trainer(num_sanity_val_steps=1)
    trainer.fit(
        AttachedMetricModule(build_metric(tp.RegressionMetrics)),
        create_loader(TRAIN),
        create_loader(VAL),
    )
    expected = compute_reference(tp.RegressionMetrics, VAL)
    assert_close({key: trainer.callback_metrics[f"val/{key}"] for key in expected}, expected)


def test_forward_logs_step_and_epoch_values(tmp_path):
    logger, batch = CSVLogger(tmp_path), create_rows(12)
    model = AttachedMetricModule(tp.RegressionMetrics(3), "forward", on_step=True, on_epoch=True)
    create_default_trainer(logger=logger, log_every_n_steps=1).fit(model, create_loader(batch))
    frame = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    steps = [
        compute_reference_r2(select_rows(batch, slice(start, start + 4))) for start in (0, 4, 8)
    ]
    for key in ("train/r2", "train/single"):
        assert_close(frame[f"{key}_step"].dropna().tolist(), steps)
        assert_close(frame[f"{key}_epoch"].dropna().tolist(), [compute_reference_r2(batch)])


@pytest.mark.parametrize("method", ["update", "forward"])
def test_one_metric_scores_several_dataloaders_separately(method):
    trainer = create_default_trainer(max_epochs=2)
    trainer.fit(
        AttachedMetricModule(tp.RegressionMetrics(3), method),
        create_loader(TRAIN),
        [create_loader(VAL), create_loader(TEST)],
    )
    for index, batch in enumerate([VAL, TEST]):
        for key in ("val/r2", "val/single"):
            assert_close(
                trainer.callback_metrics[f"{key}/dataloader_idx_{index}"],
                compute_reference_r2(batch),
            )


@pytest.mark.parametrize(
    "container",
    [MetricCollection([tp.RegressionMetrics()]), MultitaskWrapper({"pad": tp.RegressionMetrics()})],
)
def test_a_suite_logged_as_one_value_is_rejected_at_the_first_batch(container):
    module = StepModule(lambda module, batch: module.log_dict(module.metric), container)
    with pytest.raises(ValueError, match=r"several keys.*log_dict\(metric\)"):
        create_trainer().validate(module, create_loader(VAL), verbose=False)


@pytest.mark.parametrize("method", ["fit", "validate"])
@pytest.mark.parametrize("metric_class", [tp.RegressionMetrics, tp.MeanAbsoluteError])
def test_lightning_copies_a_log_entry_only_at_the_ends_of_an_epoch(
    method, metric_class, monkeypatch
):
    move, moved_steps = _ResultMetric.to, set()

    def record_move(entry, *args, **kwargs):
        moved_steps.add(module.batch_idx)
        return move(entry, *args, **kwargs)

    def run_step(module, batch):
        module.metric(**batch)
        module.log_dict(module.metric, on_epoch=True)

    monkeypatch.setattr(_ResultMetric, "to", record_move)
    module, loader = StepModule(run_step, metric_class()), create_loader(TRAIN)
    getattr(create_trainer(max_epochs=1), method)(module, loader)
    assert len(loader) > 2
    assert moved_steps == {0, len(loader) - 1}


def test_one_log_call_per_epoch_is_sufficient():
    def run_step(module, batch):
        module.metric.update(**batch)
        if module.batch_idx == 0:
            module.log_dict(module.metric)

    module, dataloaders = (
        StepModule(run_step, tp.RegressionMetrics()),
        [create_loader(VAL), create_loader(TEST)],
    )
    first, second = create_trainer().validate(module, dataloaders, verbose=False)
    assert_close(
        [first["r2/dataloader_idx_0"], second["r2/dataloader_idx_1"]],
        [compute_reference_r2(VAL), compute_reference_r2(TEST)],
    )


@pytest.mark.parametrize("sources", [["callback"], ["attached"], ["callback", "attached"]])
@pytest.mark.parametrize(
    ("precision", "expected_count"), [("bf16-true", 1), ("16-true", 1), ("bf16-mixed", 0)]
)
def test_a_precision_that_rounds_targets_warns_once(sources, precision, expected_count, recwarn):
    module = StepModule(metric=tp.R2Score() if "attached" in sources else None)
    callbacks = [tp.MetricsCallback(tp.R2Score())] if "callback" in sources else []
    trainer = create_trainer(*callbacks, precision=precision)
    for _ in range(2):
        trainer.validate(module, create_loader(VAL), verbose=False)
    assert sum("rounded targets" in str(record.message) for record in recwarn) == expected_count
