"""Benchmarks of the time that wrappers, Lightning logging and kernel compilation add."""

import itertools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time

import lightning.pytorch as pl
import torch
import torchmetrics as tm

import torchmetrics_pad as tp
from benchmarks.baselines import create_collection
from benchmarks.cases import REGRESSION_KEYS
from benchmarks.scenarios import Scenario
from benchmarks.tables import format_microseconds, format_ratio, print_table
from benchmarks.timing import time_interleaved

_FIRST_UPDATE_SCRIPT = """
import time, torch, torchmetrics_pad as tp
metric, rows = tp.{constructor}, torch.rand(32, 3)
start_time = time.perf_counter()
metric.update(rows, rows{extra_arguments})
print(time.perf_counter() - start_time)
"""
# Each constructor call is mapped to the arguments of `update` that follow `preds` and `target`.
_STARTUP_CASES = {
    "MeanAbsoluteError(3)": "",
    "RegressionMetrics(3)": "",
    "PADMetrics()": "",
    "PADMetrics(tolerance=1, uncertainty=True)": ", rows[:, 0], rows",
    "NILMMetrics([1, 2, 3], sample_period=6)": "",
}


def run_wrappers(args):
    """Time the `update` of `Bootstrap` and of `Grouped`."""
    preds, target = Scenario(256, 3).create_batch(args.device).values()
    bootstrap = tp.Bootstrap(tp.R2Score(3, backend=args.backend))
    bootstrapper = tm.BootStrapper(tm.R2Score(), 200).to(args.device)

    def create_grouped_update(group_count):
        metric = tp.Grouped(tp.RegressionMetrics(3, backend=args.backend), group_count)
        labels = itertools.cycle(torch.randint(group_count, (2000, 256), device=args.device))
        return lambda: metric.update(preds, target, group=next(labels))

    cases = {
        ("`Bootstrap(R2Score)`", "`BootStrapper` with 200 copies"): [
            lambda: bootstrap.update(preds, target),
            lambda: bootstrapper.update(preds, target),
        ],
        ("`Grouped(RegressionMetrics)`, 100,000 groups", "the same with 10 groups"): [
            create_grouped_update(100_000),
            create_grouped_update(10),
        ],
    }
    rows = []
    for (name, baseline_name), calls in cases.items():
        seconds, baseline_seconds = time_interleaved(calls, args.device, time_factor=10)
        rows.append(
            [
                name,
                format_microseconds(seconds),
                baseline_name,
                format_microseconds(baseline_seconds),
                format_ratio(baseline_seconds / seconds),
            ]
        )
    headers = ["Wrapper", "µs", "Baseline", "Baseline µs", "Speedup"]
    print_table("`update` of wrappers at 256 × 3", headers, rows)


def run_epoch_overhead(args):
    """Measure the time that each way of logging metrics adds to a validation epoch."""
    base_seconds, overheads = measure_epoch_overhead(args.device)
    *_, baseline_seconds = overheads.values()
    rows = [
        [name, f"{seconds * 1e3:.1f}", f"{seconds / baseline_seconds:.0%}"]
        for name, seconds in overheads.items()
    ]
    title = (
        "Time added to a validation epoch of 200 batches of 32 × 3 "
        f"({base_seconds * 1e3:.0f} ms without metrics)"
    )
    print_table(title, ["Method", "ms", "Relative to the collection"], rows)


def run_startup(args):
    """Time the first `update` of a new process, with a cold and with a warm kernel cache."""
    rows = []
    for constructor, extra_arguments in _STARTUP_CASES.items():
        script = _FIRST_UPDATE_SCRIPT.format(
            constructor=constructor, extra_arguments=extra_arguments
        )
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = os.environ | {"XDG_CACHE_HOME": cache_directory}
            cold_seconds, *warm_seconds = (
                float(subprocess.check_output([sys.executable, "-c", script], env=environment))
                for _ in range(4)
            )
        rows.append(
            [f"`{constructor}`", f"{cold_seconds:.2f}", f"{statistics.median(warm_seconds):.2f}"]
        )
    headers = ["Metric", "Cold cache (s)", "Warm cache (s)"]
    print_table("First `update` of a process", headers, rows)


def measure_epoch_overhead(device, batch_count=200, round_count=15):
    """Return the median seconds of an epoch without metrics, and those that each method adds."""
    logging.disable(logging.INFO)
    batch = tuple(Scenario(32, 3).create_batch(device).values())
    dataloader = torch.utils.data.DataLoader([batch] * batch_count, batch_size=None)

    def create_timer(metric=None, callback=None):
        module = _IdentityModule(metric)
        trainer = pl.Trainer(
            callbacks=callback,
            logger=False,
            enable_progress_bar=False,
            accelerator=device.type,
            devices=1,
        )

        def time_epoch():
            start_time = time.perf_counter()
            trainer.validate(module, dataloader, verbose=False)
            return time.perf_counter() - start_time

        return time_epoch

    time_base_epoch = create_timer()
    timers = {
        "`MetricsCallback(RegressionMetrics)`": create_timer(
            callback=tp.MetricsCallback(tp.RegressionMetrics(3))
        ),
        "`log_dict(RegressionMetrics)`": create_timer(
            tp.RegressionMetrics(3, scores=REGRESSION_KEYS)
        ),
        "`log_dict(MetricCollection)`": create_timer(_create_scalar_collection()),
    }
    rounds = []
    for _ in range(round_count + 1):
        base_seconds = time_base_epoch()
        rounds.append([base_seconds, *(timer() - base_seconds for timer in timers.values())])
    # The first round is a warm-up.
    base_seconds, *overheads = map(statistics.median, zip(*rounds[1:], strict=True))
    return base_seconds, dict(zip(timers, overheads, strict=True))


class _IdentityModule(pl.LightningModule):
    def __init__(self, metric):
        super().__init__()
        self.metric = metric

    def validation_step(self, batch, batch_idx):
        if self.metric is not None:
            self.metric.update(*batch)
            self.log_dict(self.metric)
        return {"preds": batch[0], "target": batch[1]}


class _MeanConcordance(tm.ConcordanceCorrCoef):
    def compute(self):
        return super().compute().mean()


def _create_scalar_collection():
    """Return the regression `MetricCollection` with scalar results, as `log_dict` requires."""
    collection = create_collection(["mae", "mape", "r2", "r2_robust"], 3)
    collection.add_metrics({"rmse": tm.MeanSquaredError(squared=False), "ccc": _MeanConcordance(3)})
    return collection
