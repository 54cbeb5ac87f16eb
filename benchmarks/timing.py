"""Interleaved timing, so that background load slows all candidates equally."""

import gc
import statistics
import time
from typing import NamedTuple

import torch

from benchmarks.scenarios import Scenario


class Measurement(NamedTuple):
    """The time of one call of this library, and that of the fastest baseline."""

    name: str
    interface: str
    scenario: Scenario
    thread_count: int
    seconds: float
    baseline_seconds: float
    baseline_name: str

    @property
    def speedup(self):
        return self.baseline_seconds / self.seconds


def time_against_baselines(name, interface, scenario, call, baseline_calls, device, time_factor):
    """Time `call` and the calls in the mapping `baseline_calls`, and return a `Measurement`."""
    seconds, *baseline_seconds = time_interleaved(
        [call, *baseline_calls.values()], device, time_factor
    )
    fastest = min(zip(baseline_seconds, baseline_calls, strict=True))
    return Measurement(name, interface, scenario, torch.get_num_threads(), seconds, *fastest)


def time_interleaved(calls, device, time_factor=1):
    """Return the median duration of each call, in seconds.

    In every round, each call is repeated for about 2 ms × `time_factor`, and runs at least once.
    """
    estimates = [_time_call(call, 1, device, warm_up=True) for call in calls]
    repeat_counts = [max(1, int(0.002 * time_factor / seconds)) for seconds in estimates]
    rounds, deadline = [], time.perf_counter() + 0.6 * time_factor
    gc.disable()
    try:
        while len(rounds) < 3 or (len(rounds) < 6 + time_factor and time.perf_counter() < deadline):
            pairs = zip(calls, repeat_counts, strict=True)
            rounds.append([_time_call(call, count, device) for call, count in pairs])
    finally:
        gc.enable()
    return [statistics.median(durations) for durations in zip(*rounds, strict=True)]


def iterate_thread_counts(thread_counts):
    """Yield each thread count while torch is set to it, and then restore one thread."""
    for thread_count in thread_counts:
        torch.set_num_threads(thread_count)
        yield thread_count
    torch.set_num_threads(1)


def _time_call(call, repeat_count, device, warm_up=False):
    if warm_up:
        call()
    _synchronize_device(device)
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        call()
    _synchronize_device(device)
    return (time.perf_counter() - start_time) / repeat_count


def _synchronize_device(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
