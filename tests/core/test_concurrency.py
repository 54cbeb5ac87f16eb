"""Metrics under threads, interrupts, subclassing, trackers and patched tensor factories."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, update_metric
from tests.utils.lightning_modules import create_rows


def test_threads_that_share_a_metric_lose_no_rows():
    metric, ones = tp.NILMMetrics({"a": 0.5}, sample_period=1), torch.ones(20_000)
    with ThreadPoolExecutor(4) as pool:
        true_positive_counts = list(pool.map(lambda _: metric(ones, ones)["a/tp"], range(400)))
    assert set(map(float, true_positive_counts)) == {20_000}
    assert metric.compute()["a/tp"] == 8_000_000


@pytest.mark.parametrize("keys", [["mae", "cosine_mean"], ["mae", "median_ae"]])
def test_interrupted_update_adds_all_rows_or_none(keys, backend):
    ones = torch.ones(3, 100_000).T  # A strided input is accumulated in chunks.
    metric = update_metric(tp.Suite(keys, 3, backend=backend), {"preds": ones, "target": ones})
    for interrupt_index in itertools.count(1, 23):
        call_counter = itertools.count()

        def raise_interrupt(
            frame, event, argument, interrupt_index=interrupt_index, call_counter=call_counter
        ):
            if event == "call" and next(call_counter) == interrupt_index:
                raise KeyboardInterrupt

        sys.setprofile(raise_interrupt)
        try:
            metric.update(ones, ones)
        except KeyboardInterrupt:
            assert metric.summary()["rows"]["seen"] % 100_000 == 0
        else:
            break
        finally:
            sys.setprofile(None)
    assert interrupt_index > 1


def test_summary_lists_all_undefined_outputs():
    zeros = torch.zeros(2, 20_000)
    summary = update_metric(tp.R2Score(), {"preds": zeros, "target": zeros}).summary()
    assert len({entry["output"] for entry in summary["undefined"]} - {None}) == 20_000


class RowCountingError(tp.MeanAbsoluteError):
    def __init__(self):
        super().__init__()
        self.add_state("row_count", torch.tensor(0.0), "sum")

    def update(self, preds, target):
        super().update(preds, target)
        self.row_count += len(preds)


def test_custom_state_is_merged_saved_moved_and_reset():
    metric, restored = update_metric(RowCountingError(), create_rows(5)), RowCountingError()
    metric(**create_rows(3))
    restored.load_state_dict(metric.state_dict())
    metric.merge_state(restored)
    assert metric.row_count == 16
    assert restored.to("meta").row_count.is_meta
    metric.reset()
    assert metric.row_count == 0


def test_a_tracker_finds_the_best_step_of_each_key():
    tracker, target = tp.MetricTracker(tp.RegressionMetrics(3)), torch.rand(20, 3)
    for error in (0.3, 0.1, 0.2):
        tracker.increment()
        tracker.update(target + error, target)
    best, step = tracker.best_metric(return_step=True)
    assert (step["mae"], step["r2"], step["bias"]) == (1, 1, None)
    assert_close(best["mae"], 0.1, 1e-6)


def test_state_stays_float64_when_tensor_factories_cast(monkeypatch):
    """DeepSpeed's `zero.Init` patches the tensor factories in this way."""
    for name in ("zeros", "empty", "ones", "full"):
        factory = getattr(torch, name)
        monkeypatch.setattr(
            torch, name, lambda *args, factory=factory, **kwargs: factory(*args, **kwargs).half()
        )
    metric = tp.PADMetrics()
    monkeypatch.undo()
    assert_close(metric(**create_rows(9)), tp.PADMetrics()(**create_rows(9)))
