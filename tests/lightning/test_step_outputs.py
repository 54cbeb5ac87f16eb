"""`MetricsCallback` passes step outputs to the right metrics, and logs under distinct keys."""

import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import AdvancedProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, select_rows, update_metric
from tests.utils.lightning_modules import (
    StepModule,
    compute_reference_r2,
    create_loader,
    create_rows,
    create_trainer,
    run_validation,
)

ROWS = create_rows(12)


@pytest.mark.parametrize(
    ("metric", "name", "suggestion"),
    [
        (tp.R2Score(), "weights", "weight"),
        (tp.R2Score(), "sample_weight", "weight"),
        (tp.R2Score(), "Mask", "mask"),
        (tp.OnOffF1Score(3), "preds_status", "pred_status"),
        (tp.Bootstrap(tp.R2Score()), "gruop", "group"),
        (tm.MeanAbsoluteError(), "masks", "mask"),
    ],
)
def test_misspelled_input_name_is_rejected(metric, name, suggestion):
    with pytest.raises(ValueError, match=f'"{name}".*"{suggestion}"'):
        run_validation(create_loader(ROWS | {name: torch.ones(12)}), tp.MetricsCallback(metric))


def test_unrelated_output_keys_are_ignored():
    unused_outputs = dict.fromkeys(
        ["logits", "height", "task", "ids", "attention_mask"], torch.ones(12)
    )
    assert_close(
        run_validation(create_loader(ROWS | unused_outputs), tp.MetricsCallback(tp.R2Score()))[
            "val/r2"
        ],
        compute_reference_r2(ROWS),
    )


def test_metrics_group_by_different_output_keys():
    group_ids = {"speaker": torch.arange(12) % 2, "day": torch.arange(12) // 2}
    metrics = {
        "speakers": tp.Grouped(tp.R2Score(), 2, by="speaker"),
        "genres": tp.Grouped(tp.R2Score(), ["a", "b"], by="genre"),
        "days": tp.Bootstrap(tp.R2Score(), by="day"),
    }
    callback = tp.MetricsCallback(metrics)
    logged = run_validation(
        create_loader(ROWS | group_ids | {"genre": list("aaaaaaabbbbb")}), callback
    )
    assert_close(
        logged["val/speakers"],
        sum(compute_reference_r2(select_rows(ROWS, slice(index, None, 2))) for index in (0, 1)) / 2,
    )
    assert_close(
        callback.metric("val", "genres").per_group()[1],
        compute_reference_r2(select_rows(ROWS, slice(7, None))),
    )
    expected = update_metric(
        tp.Bootstrap(tp.R2Score()), ROWS | {"group": group_ids["day"]}
    ).compute()
    assert_close(logged["val/days_low"], expected["low"])


@pytest.mark.parametrize("per_element", [False, True])
def test_row_mask_applies_to_third_party_metrics(per_element):
    is_selected = torch.arange(12) > 4
    metrics = {"plain": tm.MeanAbsoluteError(), "wrapped": tm.MinMaxMetric(tm.MeanAbsoluteError())}
    mask = is_selected[:, None].expand(12, 3) if per_element else is_selected
    logged = run_validation(create_loader(ROWS | {"mask": mask}), tp.MetricsCallback(metrics))
    expected = (ROWS["preds"] - ROWS["target"])[is_selected].abs().mean()
    assert_close([logged["val/plain"], logged["val/wrapped/raw"]], [expected, expected], 1e-6)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"mask": ROWS["target"] > 3}, "does not select rows"),
        ({"weight": torch.ones(12)}, "no weights"),
    ],
)
def test_third_party_metric_rejects_weights_and_element_masks(extra, cause):
    with pytest.raises(ValueError, match=cause):
        run_validation(create_loader(ROWS | extra), tp.MetricsCallback(tm.MeanAbsoluteError()))


def test_colliding_keys_are_rejected_before_the_first_batch():
    suite, single = tp.MetricsCallback(tp.RegressionMetrics()), tp.MeanAbsoluteError(scale=9)
    with pytest.raises(ValueError, match="both log 'val/mae'"):
        run_validation(
            create_loader(ROWS), suite, tp.MetricsCallback(single, stages=["val"]), step=pytest.fail
        )


def test_an_epoch_without_labels_logs_nan():
    metrics = {
        "builtin": tp.MeanAbsoluteError(),
        "third_party": tm.MinMaxMetric(tm.MeanAbsoluteError()),
    }
    trainer = create_trainer(tp.MetricsCallback(metrics), max_epochs=2)
    model = StepModule(
        lambda self, batch: batch | {"mask": torch.full((4,), self.current_epoch == 0)}
    )
    trainer.fit(model, create_loader(ROWS), create_loader(ROWS))
    assert len(trainer.callback_metrics) == 8
    assert all(value.isnan() for value in trainer.callback_metrics.values())


def test_min_max_spans_the_epochs_but_not_the_sanity_check():
    def run_step(model, batch):
        error = 0.1 if model.trainer.sanity_checking else [2, 1, 3][model.current_epoch]
        return {"preds": batch + error, "target": batch}

    callback = tp.MetricsCallback({"m": tm.MinMaxMetric(tp.MeanAbsoluteError())})
    trainer = create_trainer(callback, max_epochs=3, num_sanity_val_steps=1)
    trainer.fit(StepModule(run_step), DataLoader([0.0]), DataLoader([0.0]))
    assert [trainer.callback_metrics[f"val/m/{key}"] for key in ("min", "raw")] == [1, 3]


class AllGatherStrategy(SingleDeviceStrategy):
    """Has two ranks and no process group, as under XLA. A function supplies the second rank."""

    def __init__(self, get_peer_tensor):
        super().__init__()
        self.get_peer_tensor, self.world_size = get_peer_tensor, 2

    def all_gather(self, tensor, group=None, sync_grads=False):
        return (
            torch.stack([tensor, self.get_peer_tensor(tensor)]) if self.get_peer_tensor else tensor
        )


def test_ranks_without_a_process_group_require_the_all_gather_of_the_strategy():
    messages, other_rows = [], create_rows(8, 5)

    def run_ranks(data, get_peer_tensor):
        strategy = AllGatherStrategy(get_peer_tensor)
        return run_validation(
            create_loader(data), tp.MetricsCallback(tp.R2Score(3)), strategy=strategy
        )

    run_ranks(other_rows, lambda message: messages.append(message) or message)
    all_rows = {name: torch.cat([ROWS[name], other_rows[name]]) for name in ROWS}
    assert_close(run_ranks(ROWS, lambda _: messages[0])["val/r2"], compute_reference_r2(all_rows))
    with pytest.raises(RuntimeError, match="no process group"):
        run_ranks(ROWS, None)


def test_non_ascii_names_get_distinct_mlflow_keys(tmp_path):
    logger = type("MLFlowLogger", (CSVLogger,), {})(tmp_path)
    suite = tp.RegressionMetrics(names=["冰箱", "水壶", "oven"], scores=["mae"])
    trainer = create_trainer(tp.MetricsCallback(suite), logger=logger)
    trainer.validate(StepModule(), create_loader(ROWS), verbose=False)
    header = next(tmp_path.rglob("metrics.csv")).read_text().splitlines()[0].split(",")
    assert {"val/u51b0u7bb1/mae", "val/u6c34u58f6/mae", "val/oven/mae"} < set(header)
    assert "val/冰箱/mae" in trainer.callback_metrics


def test_a_profiler_can_name_a_file_after_the_callback(tmp_path):
    metrics = {f"a rather long name/{index}": tp.R2Score() for index in range(20)}
    profiler = AdvancedProfiler(tmp_path, "profile", dump_stats=True)
    run_validation(create_loader(ROWS), tp.MetricsCallback(metrics), profiler=profiler)
    assert list(tmp_path.glob("*MetricsCallback*"))


@pytest.mark.parametrize("use_names", [False, True])
def test_dataloader_names_appear_in_keys_and_results(use_names):
    callback, other_rows = (
        tp.MetricsCallback(tp.R2Score(), dataloader_names=use_names),
        create_rows(9, 4),
    )
    trainer = create_trainer(callback, max_epochs=1)
    trainer.fit(
        StepModule(),
        create_loader(ROWS),
        {"seen": create_loader(ROWS), "unseen": create_loader(other_rows)},
    )
    key = "val/r2/unseen" if use_names else "val/r2/dataloader_idx_1"
    assert_close(trainer.callback_metrics[key], compute_reference_r2(other_rows))
    assert_close(
        callback.metric("val", dataloader_idx="unseen").compute(), compute_reference_r2(other_rows)
    )
    frame = callback.results().to_frame().query("output == 'overall'")
    assert list(frame["model"]) == ["train", "val/seen", "val/unseen"]
    assert_close(
        frame["value"].tolist(),
        [compute_reference_r2(ROWS), compute_reference_r2(ROWS), compute_reference_r2(other_rows)],
    )


def test_drop_padding_works_in_predict_step():
    def run_step(model, batch):
        return tp.drop_padding(model, model.batch_idx, batch["preds"])[0]

    assert torch.equal(
        torch.cat(create_trainer().predict(StepModule(run_step), create_loader(ROWS))),
        ROWS["preds"],
    )


def test_wrappers_log_their_result_keys_and_collisions_are_rejected():
    def create_callback(metric, prefix):
        return tp.MetricsCallback(tm.ClasswiseWrapper(metric(3, reduction="none"), prefix=prefix))

    running = tp.MetricsCallback({"last": tm.wrappers.Running(tp.R2Score(3), window=1)})
    logged = run_validation(
        create_loader(ROWS),
        create_callback(tp.R2Score, "r2_"),
        create_callback(tp.MeanError, "bias_"),
        running,
    )
    assert {"val/r2_0", "val/bias_0"} < set(logged)
    assert_close(logged["val/last"], compute_reference_r2(select_rows(ROWS, slice(8, None))))
    colliding = map(tp.MetricsCallback, (tm.MinMaxMetric(tp.R2Score()), {"raw": tp.MeanError()}))
    with pytest.raises(ValueError, match="both log 'val/raw'"):
        run_validation(create_loader(ROWS), *colliding)


def test_mask_applies_to_every_metric_in_a_wrapper():
    is_selected = torch.arange(12) > 4
    metrics = {
        "difference": tp.MeanAbsoluteError() - tm.MeanAbsoluteError(),
        "multioutput": tm.MultioutputWrapper(tp.R2Score(), 3),
    }
    logged = run_validation(
        create_loader(ROWS | {"mask": is_selected}), tp.MetricsCallback(metrics)
    )
    assert_close(logged["val/difference"], 0, 1e-6)
    assert_close(
        sum(logged[f"val/multioutput/{index}"] for index in range(3)) / 3,
        compute_reference_r2(select_rows(ROWS, is_selected)),
    )
