"""Simulates the coverage of the block bootstrap of `Stitched` on series with dependent errors.

`python -m tests.utils.series_simulation [scenario ...]` prints the manual's table.
Each `simulate_*` function returns predictions, targets and the true scores.
"""

import sys
from functools import partial

import numpy as np
from scipy import signal

import torchmetrics_pad as tp

LENGTH = 20_000
NORMAL_TRUE_SCORES = {"bias": 0, "mae": np.sqrt(2 / np.pi)}


def simulate_autoregression(rng, coefficient, length=LENGTH):
    """Simulate AR(1) errors of unit variance. The constant targets do not show the dependence."""
    innovations = rng.normal(size=length) * np.sqrt(1 - coefficient**2)
    innovations[0] = rng.normal()
    return signal.lfilter([1], [1, -coefficient], innovations), np.zeros(length), NORMAL_TRUE_SCORES


def simulate_steps(rng, step_length):
    start = rng.integers(step_length)
    errors = rng.normal(size=LENGTH // step_length + 1).repeat(step_length)[start : start + LENGTH]
    return errors, np.zeros(LENGTH), NORMAL_TRUE_SCORES


def simulate_activations(rng, expected_count, duration=50):
    """Simulate 2,000 W activations. A fifth are missed, and the others have a 10% gain error."""
    slot_count = LENGTH // duration
    on_fraction = expected_count / slot_count
    power = 2000.0 * (rng.random(slot_count) < on_fraction)
    gain = rng.normal(1, 0.1, slot_count) * (rng.random(slot_count) > 0.2)
    energy = 2000 * on_fraction
    true_scores = {"bias": -0.2 * energy, "mae": (0.2 + 0.08 * np.sqrt(2 / np.pi)) * energy}
    return (power * gain).repeat(duration), power.repeat(duration), true_scores


SCENARIOS = {
    "Independent": partial(simulate_autoregression, coefficient=0),
    "AR(1), 0.9": partial(simulate_autoregression, coefficient=0.9),
    "AR(1), 0.99": partial(simulate_autoregression, coefficient=0.99),
    "AR(1), 0.995": partial(simulate_autoregression, coefficient=0.995),
    "AR(1), 0.999": partial(simulate_autoregression, coefficient=0.999),
    "Constant for 100 positions": partial(simulate_steps, step_length=100),
    "Constant for 400 positions": partial(simulate_steps, step_length=400),
    "100 activations": partial(simulate_activations, expected_count=100),
    "30 activations": partial(simulate_activations, expected_count=30),
    "20 activations": partial(simulate_activations, expected_count=20),
    "10 activations": partial(simulate_activations, expected_count=10),
}


def create_run(preds, target, wrapped=None, **inputs):
    metric = tp.Stitched(wrapped or tp.Bootstrap(tp.Suite(["bias", "mae"])), len(target))
    metric.update(preds, target, position=np.arange(len(target)), **inputs)
    return metric


def measure_coverage(scenario, trial_count):
    """Return the fraction of trials without intervals, and for each score that of misses."""
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(trial_count):
        preds, target, true_scores = SCENARIOS[scenario](rng)
        result = create_run(preds, target).compute()
        misses = [
            result[f"{key}_low"] > value or result[f"{key}_high"] < value
            for key, value in true_scores.items()
        ]
        outcomes.append([bool(flag) for flag in (result["bias_low"].isnan(), *misses)])
    nan_fraction, *miss_fractions = np.mean(outcomes, 0)
    return nan_fraction, miss_fractions


def print_table(scenarios):
    for scenario in scenarios:
        nan_fraction, miss_fractions = measure_coverage(scenario, 300)
        valid_fraction = 1 - nan_fraction
        coverage = [1 - misses / valid_fraction for misses in miss_fractions if valid_fraction]
        print(f"| {scenario} | {nan_fraction:.1%} |", *(f"{value:.1%} |" for value in coverage))


if __name__ == "__main__":
    print_table(sys.argv[1:] or SCENARIOS)
