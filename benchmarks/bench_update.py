"""Benchmarks of `update`, `forward`, `compute` and the functionals of all metrics and suites."""

import re

import numpy as np
import torchmetrics as tm
import torchmetrics.classification as tmc

import torchmetrics_pad as tp
from benchmarks import baselines
from benchmarks.cases import METRIC_CASES, SUITE_CASES, THRESHOLD
from benchmarks.scenarios import HEADLINE_SCENARIOS, METRIC_SCENARIOS, Scenario, sample_scenarios
from benchmarks.tables import (
    format_microseconds,
    format_ratio,
    format_speedups,
    print_measurements,
    print_table,
)
from benchmarks.timing import iterate_thread_counts, time_against_baselines, time_interleaved

INTERFACES = ("update", "forward", "functional", "compute")


def run_headline(args):
    """Compare `RegressionMetrics.update` with the equivalent `MetricCollection`."""
    rows = [
        [
            scenario,
            thread_count,
            format_microseconds(measurement.baseline_seconds),
            format_microseconds(measurement.seconds),
            format_ratio(measurement.speedup),
        ]
        for thread_count in iterate_thread_counts(args.threads)
        for scenario in HEADLINE_SCENARIOS
        for measurement in measure_metric(
            tp.RegressionMetrics, scenario, args.device, args.backend, ["update"], time_factor=15
        )
    ]
    headers = ["Batch", "Threads", "Collection (µs)", "Suite (µs)", "Speedup"]
    print_table("`RegressionMetrics.update`", headers, rows)


def run_wide_batches(args):
    """Compare `update` with its fastest baseline, on random shapes with 100 to 1,000 outputs."""
    by_class = {tp.RegressionMetrics: [], tp.MeanAbsoluteError: [], tp.MeanSquaredError: []}
    for scenario in sample_scenarios(10, args.seed, output_range=(100, 1000)):
        for cls, measurements in by_class.items():
            measurements += measure_metric(cls, scenario, args.device, args.backend, ["update"], 5)
    rows = [[f"`{cls.__name__}`", format_speedups(values)] for cls, values in by_class.items()]
    print_table("Median (minimum) speedup on wide batches", ["Metric", "`update`"], rows)
    print_measurements([item for values in by_class.values() for item in values], args.verbose)


def run_metrics(args):
    """Compare every interface of every metric and suite with its fastest baseline."""
    classes = [
        cls for cls in (*METRIC_CASES, *SUITE_CASES) if re.search(args.class_pattern, cls.__name__)
    ]
    by_class = {cls: [] for cls in classes}
    for _ in iterate_thread_counts(args.threads):
        for scenario in METRIC_SCENARIOS + sample_scenarios(3, args.seed):
            for cls in classes:
                by_class[cls] += measure_metric(cls, scenario, args.device, args.backend)

    rows = []
    by_category = {"Single metrics": [], "Suites": [], "Against stateless NumPy": []}
    for cls, measurements in by_class.items():
        baseline_names = sorted({measurement.baseline_name for measurement in measurements})
        rows.append([f"`{cls.__name__}`", ", ".join(baseline_names), *_format_row(measurements)])
        for measurement in measurements:
            if cls in SUITE_CASES:
                by_category["Suites"].append(measurement)
            elif measurement.baseline_name == baselines.NUMPY:
                by_category["Against stateless NumPy"].append(measurement)
            else:
                by_category["Single metrics"].append(measurement)
    headers = ["Metric", "Fastest baselines", *INTERFACES]
    print_table("Median (minimum) speedup by metric", headers, rows)
    rows = [[name, *_format_row(measurements)] for name, measurements in by_category.items()]
    print_table("Median (minimum) speedup by category", ["", *INTERFACES], rows)
    all_measurements = [measurement for cls in classes for measurement in by_class[cls]]
    print_measurements(all_measurements, args.verbose)


def run_order_statistics(args):
    """Compare whole epochs of the metrics that store their samples."""
    rows = [
        [
            name,
            f"{batch_size:,}",
            format_microseconds(seconds),
            baseline_name,
            format_microseconds(baseline_seconds),
            format_ratio(baseline_seconds / seconds),
        ]
        for batch_size in (256, 4096)
        for name, baseline_name, seconds, baseline_seconds in measure_order_statistics(
            100_000, batch_size, args.device
        )
    ]
    headers = ["Metric", "Batch size", "µs", "Baseline", "Baseline µs", "Speedup"]
    print_table("An epoch of 100,000 × 3", headers, rows)


def measure_metric(cls, scenario, device, backend, interfaces=INTERFACES, time_factor=1):
    """Yield a `Measurement` for each of `interfaces` that a baseline of `cls` supports."""
    output_count = scenario.output_count
    if cls is tp.PADMetrics and output_count != 3:
        return
    if cls in (tp.KLDivergence, tp.JensenShannonDivergence) and output_count == 1:
        return
    if cls in SUITE_CASES:
        case, function = SUITE_CASES[cls], None
        candidates = [baselines.create_suite_baseline(case.baseline_keys, output_count, device)]
    else:
        case, function = METRIC_CASES[cls], METRIC_CASES[cls].functional
        candidates = baselines.create_baselines(case.key, output_count, device)
    options = case.options | scenario.metric_options
    if backend != "auto":
        options["backend"] = backend
    metric = _create_metric(cls, output_count, options)

    batch = scenario.create_batch(device, case.extra_input)
    inputs = [tensor for name, tensor in batch.items() if name != "mask"]
    kwargs = {name: tensor for name, tensor in batch.items() if name == "mask"}
    for baseline in candidates:
        baseline_inputs = scenario.convert_batch(batch) if scenario.needs_conversion else inputs
        baselines.assert_results_agree(
            metric(**batch),
            baseline.evaluate_batch(*baseline_inputs),
            f"{cls.__name__}, {scenario}, {baseline.name}",
        )

    def bind_inputs(method):
        if scenario.needs_conversion:
            return lambda: method(*scenario.convert_batch(batch))
        return lambda: method(*inputs)

    functional_kwargs = options | kwargs
    calls = {
        "update": lambda: metric.update(*inputs, **kwargs),
        "forward": lambda: metric(*inputs, **kwargs),
        "compute": metric.compute,
        "functional": lambda: function(*inputs, **functional_kwargs),
    }
    for interface in interfaces:
        baseline_calls = {
            baseline.name: method if interface == "compute" else bind_inputs(method)
            for baseline in candidates
            if (method := getattr(baseline, interface))
        }
        if baseline_calls:
            call = calls[interface]
            yield time_against_baselines(
                cls.__name__, interface, scenario, call, baseline_calls, device, time_factor
            )


def measure_order_statistics(row_count, batch_size, device):
    """Yield the names of a metric and its baseline, and the seconds of one epoch of each."""
    inputs = Scenario(row_count, 3).create_batch(device).values()
    batches = list(zip(*(tensor.split(batch_size) for tensor in inputs), strict=True))

    def run_epoch(metric, batches=batches):
        metric.reset()
        for batch in batches:
            metric.update(*batch)
        return metric.compute()

    def compute_numpy_median():
        errors = [(preds - target).abs().cpu().numpy() for preds, target in batches]
        return np.median(np.concatenate(errors), 0)

    spearman, median = tp.SpearmanCorrCoef(3), tp.MedianAbsoluteError(3)
    baseline = tm.SpearmanCorrCoef(3).to(device)
    calls = [lambda: run_epoch(spearman), lambda: run_epoch(baseline)]
    yield "Spearman", "TorchMetrics", *time_interleaved(calls, device)
    calls = [lambda: run_epoch(median), compute_numpy_median]
    yield "Median AE", "NumPy", *time_interleaved(calls, device)

    def compare_epochs(metric, baseline, batches, convert=lambda *batch: batch):
        calls = [
            lambda: run_epoch(metric, batches),
            lambda: run_epoch(baseline.to(device), (convert(*batch) for batch in batches)),
        ]
        baselines.assert_results_agree(*(call() for call in calls), type(metric).__name__)
        return time_interleaved(calls, device)

    # TorchMetrics compares all pairs of rows, which takes too long for a whole epoch.
    first_rows = [[tensor[:2000] for tensor in inputs]]
    metrics = tp.KendallRankCorrCoef(3), tm.KendallRankCorrCoef(num_outputs=3)
    yield "Kendall, 2,000 rows", "TorchMetrics", *compare_epochs(*metrics, first_rows)
    for name, cls, baseline_cls in (
        ("AUROC", tp.OnOffAUROC, tmc.MultilabelAUROC),
        ("Average precision", tp.OnOffAveragePrecision, tmc.MultilabelAveragePrecision),
    ):
        metrics = cls([THRESHOLD] * 3), baseline_cls(3, validate_args=False)
        seconds = compare_epochs(*metrics, batches, lambda p, t: (p, (t >= THRESHOLD).long()))
        yield name, "TorchMetrics", *seconds


def _create_metric(cls, output_count, options):
    if "thresholds" in options:
        return cls(**options | {"thresholds": [THRESHOLD] * output_count})
    return cls(**options) if cls is tp.PADMetrics else cls(output_count, **options)


def _format_row(measurements):
    return [
        format_speedups(
            measurement for measurement in measurements if measurement.interface == name
        )
        for name in INTERFACES
    ]
