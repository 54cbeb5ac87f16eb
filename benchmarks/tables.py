"""Formatting of measurements as Markdown tables."""

import statistics

from tabulate import tabulate


def print_table(title, headers, rows):
    table = tabulate(rows, headers, "github", disable_numparse=True)
    print(f"\n### {title}\n\n{table}", flush=True)


def format_microseconds(seconds):
    return f"{seconds * 1e6:,.{0 if seconds > 1e-4 else 1}f}"


def format_ratio(ratio):
    return f"{ratio:,.{0 if ratio >= 10 else 1 if ratio >= 0.95 else 2}f}"


def format_speedups(measurements):
    """Return the median speedup, followed by the minimum in parentheses."""
    speedups = [measurement.speedup for measurement in measurements]
    if not speedups:
        return ""
    return f"{format_ratio(statistics.median(speedups))} ({format_ratio(min(speedups))})"


def print_measurements(measurements, verbose):
    """Print the measurements in which a baseline is faster, or all of them if `verbose` is set."""
    rows = [
        [
            measurement.name,
            measurement.interface,
            measurement.scenario,
            measurement.thread_count,
            format_microseconds(measurement.seconds),
            measurement.baseline_name,
            format_microseconds(measurement.baseline_seconds),
            format_ratio(measurement.speedup),
        ]
        for measurement in measurements
        if verbose or measurement.speedup < 1
    ]
    headers = ["Name", "Interface", "Batch", "Threads", "µs", "Baseline", "Baseline µs", "Speedup"]
    print_table("All measurements" if verbose else "Slower than the baseline", headers, rows)
