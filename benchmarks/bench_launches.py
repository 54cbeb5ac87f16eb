"""Measures the host time of the GPU path behind a mock driver. It needs no GPU.

The mock driver patches Triton for a whole process, so the measurements run in a separate one.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial

import torch

import torchmetrics_pad as tp
from benchmarks.tables import format_microseconds, print_table
from benchmarks.timing import time_interleaved

_CPU = torch.device("cpu")


def run_launches(args):
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"TRITON_CACHE_DIR": cache_directory}
        subprocess.run([sys.executable, "-m", __name__], env=environment, check=True)


class CountingLauncher:
    """Mocks Triton's launcher and the CUDA driver."""

    launch_count = 0

    def __init__(self, source, metadata):
        pass

    def __call__(self, *arguments):
        CountingLauncher.launch_count += 1


def measure_warm_calls():
    preds, target = torch.rand(2, 64, 3)
    leaf, loss = preds.clone().requires_grad_(), tp.Loss("ccc")
    metric, suite = tp.MeanAbsoluteError(3), tp.RegressionMetrics(3)
    calls = {
        "`RegressionMetrics.update`": partial(suite.update, preds, target),
        "`RegressionMetrics.forward`": partial(suite, preds, target),
        "`MeanAbsoluteError.forward`": partial(metric, preds, target),
        "CCC loss and its gradient": lambda: torch.autograd.grad(loss(leaf, target), leaf),
    }
    durations = time_interleaved(list(calls.values()), _CPU, time_factor=15)
    for (name, call), seconds in zip(calls.items(), durations, strict=True):
        CountingLauncher.launch_count = 0
        call()
        yield name, CountingLauncher.launch_count, format_microseconds(seconds)


def measure_first_call(row_count):
    """Return the seconds of the first `forward` of the largest suite, without its self-test."""
    preds, target, std = torch.rand(3, row_count, 3)
    metric = tp.PADMetrics(tolerance=0.5, uncertainty=True)
    start_time = time.perf_counter()
    metric(preds, target, torch.rand(row_count), std)
    return time.perf_counter() - start_time


def main():
    from tests.utils.mock_driver import install_driver

    install_driver("sm_90", CountingLauncher)
    warnings.simplefilter("ignore")
    # A GPU's states are not checked on the host, and these hold uninitialized memory.
    tp.core.compiled_programs.CompiledPrograms.warn_failed_checks = lambda *_: False
    headers = ["Call", "Launches", "Host time (µs)"]
    print_table("Warm calls at 64 × 3, without the driver", headers, list(measure_warm_calls()))
    rows = [[f"{count:,} × 3", f"{measure_first_call(count):.1f}"] for count in (64, 100_000)]
    title = "The first `forward` of `PADMetrics` with all options, with an empty cache"
    print_table(title, ["Batch", "Seconds"], rows)


if __name__ == "__main__":
    main()
