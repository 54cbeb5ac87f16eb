"""Benchmarks of how time scales with the batch size, the thread count and the problem size."""

import time
from functools import partial

import torch
from torchmetrics import MetricCollection

import torchmetrics_pad as tp
from benchmarks.scenarios import Scenario
from benchmarks.tables import format_microseconds, format_ratio, print_table
from benchmarks.timing import iterate_thread_counts, time_interleaved
from benchmarks.torch_baselines import compute_regression_sums
from torchmetrics_pad.reporting.plotting.style import render_rgb

_CPU = torch.device("cpu")


def run_bandwidth(args):
    """Compare `update` with a copy and with `torch.compile`, on a batch that exceeds the cache."""
    scenario = Scenario(2**24 if args.device.type == "cuda" else 2**22, 3)
    preds, target = scenario.create_batch(args.device).values()
    metric, destination = tp.RegressionMetrics(3, backend=args.backend), torch.empty_like(preds)
    compiled_sums = torch.compile(compute_regression_sums, dynamic=False)
    calls = [
        lambda: metric.update(preds, target),
        lambda: destination.copy_(preds),  # It moves as many bytes as `update` reads.
        lambda: compiled_sums(preds, target),
    ]
    rows = []
    for thread_count in iterate_thread_counts(args.threads):
        durations = time_interleaved(calls, args.device, time_factor=10)
        bandwidth = f"{durations[1] / durations[0]:.0%}"
        rows.append([scenario, thread_count, *map(format_microseconds, durations), bandwidth])
    headers = [
        "Batch",
        "Threads",
        "`update` (µs)",
        "Copy (µs)",
        "`torch.compile` (µs)",
        "Bandwidth",
    ]
    print_table("`RegressionMetrics.update` on a batch that exceeds the cache", headers, rows)


def run_thread_scaling(args):
    """Time `update` on one long sequence with `dim=1`, for each thread count."""
    metric, (preds, target) = tp.PADMetrics(dim=1), torch.randn(2, 1, 3, 2**21)
    rows = []
    for thread_count in iterate_thread_counts(args.threads):
        (seconds,) = time_interleaved([lambda: metric.update(preds, target)], _CPU, time_factor=5)
        rows.append([thread_count, format_microseconds(seconds)])
    print_table("`PADMetrics.update` on one sequence of 2,097,152 steps", ["Threads", "µs"], rows)


def run_size_scaling(args):
    """Time wrappers, reports and figures at a base size and at ten times that size."""
    rows = []
    for name, (size, create_call) in WORKLOADS.items():
        durations = time_interleaved([create_call(size), create_call(10 * size)], _CPU)
        milliseconds = (f"{seconds * 1e3:,.1f}" for seconds in durations)
        rows.append([name, f"{size:,}", *milliseconds, format_ratio(durations[1] / durations[0])])
    headers = ["Workload", "Base size", "Base (ms)", "Ten times the size (ms)", "Ratio"]
    print_table("Scaling with the problem size", headers, rows)


def run_wrapper_scaling(args):
    """Time small batches among many partitions, merges, resampling and a year of `Stitched`."""
    _time_partition_counts(args.device, 100_000)
    _time_repeated_merges(400)
    _time_resampling(100_000)
    _time_long_series(5_256_000)


def _time_partition_counts(device, large_count):
    rows, batch = [], Scenario(64, 3).create_batch(device)
    for name, create_metric in PARTITIONED_METRICS.items():
        cases = [
            create_metric(count, torch.randperm(count, device=device)[:64])
            for count in (100, large_count)
        ]
        for method in ("update", "forward"):
            calls = [
                partial(getattr(metric, method), **batch, **kwargs) for metric, kwargs in cases
            ]
            small, large = time_interleaved(calls, device)
            durations = map(format_microseconds, (small, large))
            rows.append([name, f"`{method}`", *durations, format_ratio(large / small)])
    headers = ["Metric", "Call", "100 (µs)", f"{large_count:,} (µs)", "Ratio"]
    print_table("A 64 × 3 batch, by the number of groups or positions", headers, rows)


def _time_repeated_merges(call_count):
    batch = Scenario(256, 3).create_batch(_CPU)

    def merge_repeatedly(create_metric, count):
        total, part = create_metric(), _update_metric(create_metric(), 256)
        for _ in range(count):
            total.merge_state(part)

    def update_compute_group(count):
        collection = MetricCollection({name: tp.SpearmanCorrCoef(3) for name in "ab"})
        for _ in range(count):
            collection.update(**batch)

    rows = []
    for name, run_calls in {
        "`SpearmanCorrCoef.merge_state`": partial(merge_repeatedly, tp.SpearmanCorrCoef),
        "`Bootstrap(SpearmanCorrCoef).merge_state`": partial(
            merge_repeatedly, lambda: tp.Bootstrap(tp.SpearmanCorrCoef())
        ),
        "A compute group of two `SpearmanCorrCoef`": update_compute_group,
    }.items():
        calls = [partial(run_calls, count) for count in (call_count, 4 * call_count)]
        few, many = time_interleaved(calls, _CPU)
        rows.append([name, f"{few * 1e3:,.0f}", f"{many * 1e3:,.0f}", format_ratio(many / few)])
    headers = ["Call", f"{call_count:,} calls (ms)", f"{4 * call_count:,} calls (ms)", "Ratio"]
    print_table(
        "Repeated calls with buffered rows, which are linear at a ratio of 4", headers, rows
    )


def _time_resampling(row_count):
    """Compare with `backend="torch"`, which stores the weights of each resample."""
    rows = []
    for cls in (tp.SpearmanCorrCoef, tp.MedianAbsoluteError):
        metrics = [tp.Bootstrap(cls(backend=backend)) for backend in ("auto", "torch")]
        _update_metric(metrics[0].clone(), 100).compute()  # This compiles the kernels.
        fused, stored = (
            _time_once(_update_metric(metric, row_count).compute) for metric in metrics
        )
        rows.append(
            [f"`{cls.__name__}`", f"{fused:.2f}", f"{stored:.2f}", format_ratio(stored / fused)]
        )
    headers = ["Metric", "Default (s)", '`backend="torch"` (s)', "Ratio"]
    print_table(f"`Bootstrap.compute` on {row_count:,} × 3", headers, rows)


def _time_long_series(length):
    """Time `Stitched(NILMMetrics)` on windows of 480 positions that overlap by half."""
    rows = []
    for position_count in (length // 10, length):
        metric = tp.Stitched(tp.NILMMetrics([2000] * 5, sample_period=6), position_count)
        power, update_seconds = torch.rand(position_count, 5) * 3000, 0
        for position in torch.arange(position_count).unfold(0, 480, 240).split(64):
            target = power[position]
            update_seconds += _time_once(
                partial(metric.update, target * 1.1, target, position=position)
            )
        durations = (update_seconds, _time_once(metric.compute))
        rows.append([f"{position_count:,}", *(f"{seconds:.2f}" for seconds in durations)])
    headers = ["Positions", "All calls of `update` (s)", "`compute` (s)"]
    print_table("`Stitched(NILMMetrics)` with five appliances", headers, rows)


def _time_once(call):
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


# Each function takes a number of partitions and 64 indices, and returns a metric and its inputs.
PARTITIONED_METRICS = {
    "`Grouped`": lambda count, indices: (tp.Grouped(tp.R2Score(3), count), {"group": indices}),
    "`Grouped`, integer labels": lambda count, indices: (
        tp.Grouped(tp.R2Score(3), range(0, 7 * count, 7)),
        {"group": 7 * indices},
    ),
    "`Grouped`, string labels": lambda count, indices: (
        tp.Grouped(tp.R2Score(3), [f"speaker {index}" for index in range(count)]),
        {"group": [f"speaker {index}" for index in indices.tolist()]},
    ),
    "`Grouped(SpearmanCorrCoef)`": lambda count, indices: (
        tp.Grouped(tp.SpearmanCorrCoef(3), count),
        {"group": indices},
    ),
    "`Stitched`": lambda count, indices: (tp.Stitched(tp.R2Score(3), count), {"position": indices}),
}


def _update_metric(metric, row_count, output_count=3, **kwargs):
    metric.update(**Scenario(row_count, output_count).create_batch(_CPU), **kwargs)
    return metric


def _create_grouped(group_count, bootstrap=False):
    suite, row_count = tp.RegressionMetrics(3), 100 * group_count
    metric = tp.Grouped(tp.Bootstrap(suite) if bootstrap else suite, group_count)
    return _update_metric(metric, row_count, group=torch.arange(row_count) % group_count)


def _create_results_call(model_count):
    def create_run():
        return _update_metric(tp.Bootstrap(tp.NILMMetrics([3] * 5, sample_period=6)), 20_000, 5)

    runs = {str(model): [create_run() for _ in range(5)] for model in range(model_count)}
    return lambda: tp.Results(runs, baseline="0").report()


def _create_stitched_call(position_count):
    metric = tp.Stitched(tp.NILMMetrics([3] * 3, sample_period=6), position_count)
    batch = Scenario(4 * position_count, 3).create_batch(_CPU)
    position = torch.arange(position_count).repeat(4)
    return lambda: (metric.update(**batch, position=position), metric.compute())


def _create_figures_call(metric):
    return lambda: [render_rgb(figure) for figure in metric.figures().values()]


# Each workload has a base size, and a function that creates the timed call for a size.
WORKLOADS = {
    "`Grouped.compute`, groups": (1000, lambda size: _create_grouped(size).compute),
    "`Grouped.report`, groups": (100, lambda size: _create_grouped(size).report),
    "`Grouped.figures`, groups": (50, lambda size: _create_figures_call(_create_grouped(size))),
    "`Grouped(Bootstrap).per_group`, groups": (
        10,
        lambda size: _create_grouped(size, bootstrap=True).per_group,
    ),
    "`Bootstrap.compute`, outputs": (
        3,
        lambda size: _update_metric(tp.Bootstrap(tp.RegressionMetrics()), 5000, size).compute,
    ),
    "`Bootstrap(SpearmanCorrCoef).compute`, rows": (
        10_000,
        lambda size: _update_metric(tp.Bootstrap(tp.SpearmanCorrCoef()), size).compute,
    ),
    "`Stitched.update` of four windows and `compute`, positions": (100_000, _create_stitched_call),
    "`Results` of 5 seeds of `Bootstrap(NILMMetrics)`, models": (10, _create_results_call),
    "`report`, outputs": (
        30,
        lambda size: _update_metric(tp.RegressionMetrics(), 100, size).report,
    ),
    "`figures`, outputs": (
        30,
        lambda size: _create_figures_call(_update_metric(tp.RegressionMetrics(), 100, size)),
    ),
}
