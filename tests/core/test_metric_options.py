"""TorchMetrics' options and a subclass's `compute` are honored or rejected."""

import pickle

import pytest
from lightning.pytorch.loggers import TensorBoardLogger

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, compute_reference, update_metric
from tests.utils.lightning_modules import (
    concatenate_batches,
    create_loader,
    create_rows,
    run_validation,
)


class PercentError(tp.MeanAbsoluteError):
    def compute(self):
        return 100 * super().compute()


@pytest.mark.parametrize("method", ["snapshot", "summary", "to_frame", "report", "figures"])
def test_reports_reject_an_overridden_compute(method):
    with pytest.raises(TypeError, match="PercentError overrides `compute`"):
        getattr(update_metric(PercentError(), create_rows(5)), method)()


def test_callback_logs_an_overridden_compute_to_tensorboard(tmp_path):
    callback = tp.MetricsCallback(PercentError())
    logged = run_validation(
        create_loader(create_rows(5)), callback, logger=TensorBoardLogger(tmp_path)
    )
    assert_close(logged["val/mae"], 100 * compute_reference(tp.MeanAbsoluteError, create_rows(5)))


def test_compute_with_cache_is_rejected_unless_false():
    assert not tp.Bootstrap(tp.R2Score(compute_with_cache=False)).compute_with_cache
    with pytest.raises(ValueError, match="compute_with_cache=True"):
        tp.R2Score(compute_with_cache=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_compute_on_cpu_keeps_the_sample_buffer_on_the_cpu(device):
    batches = [
        {key: value.to(device) for key, value in create_rows(9, seed).items()} for seed in range(3)
    ]
    metric = update_metric(tp.SpearmanCorrCoef(compute_on_cpu=True).to(device), batches[0])
    metric = pickle.loads(pickle.dumps(metric))
    metric(**batches[1])
    metric.update(**batches[2])
    buffers = [state for state in metric.metric_state.values() if isinstance(state, list)]
    assert {batch.device.type for buffer in buffers for batch in buffer} == {"cpu"}
    expected = compute_reference(
        tp.SpearmanCorrCoef, concatenate_batches([create_rows(9, seed) for seed in range(3)])
    )
    assert_close(metric.compute(), expected)


class TwoStepError(tp.MeanAbsoluteError):
    def update(self, preds, target):
        super().update(2 * preds[:2], target[:2])
        super().update(2 * preds[2:], target[2:])


def test_forward_scores_all_batches_that_an_overridden_update_adds():
    def compute_expected_error(batch):
        return compute_reference(tp.MeanAbsoluteError, batch | {"preds": 2 * batch["preds"]})

    metric, batches = TwoStepError(), [create_rows(4, seed=1), create_rows(5)]
    for batch in batches:
        assert_close(metric(**batch), compute_expected_error(batch))
    assert_close(metric.compute(), compute_expected_error(concatenate_batches(batches)))


def test_forward_calls_an_update_that_is_replaced_on_the_instance():
    metric, batch = tp.MeanAbsoluteError(), create_rows(5)
    original_update = metric.update
    metric.update = lambda preds, target: original_update(target + 1, target)
    assert_close(metric(**batch), 1, 1e-6)
