"""Simulates the error rates of intervals and p-values.

`python -m tests.utils.simulation` prints the tables in docs/groups.md and docs/results.md.

Each output of a metric is an independent dataset, so that one call runs many trials.
"""

import numpy as np
import pandas as pd

import torchmetrics_pad as tp

ERROR_STD = 0.6
OUTPUT_COUNT = 100
OUTPUT_NAMES = [str(index) for index in range(OUTPUT_COUNT)]
SCORES = ["mae", "r2", "ccc", "f1"]
GROUP_COUNTS = [5, 10, 20, 60]
SEED_COUNTS = [2, 3, 5, 10]
SEED_SPREADS = [0, 0.03, 0.1, 0.3]
# These are the standard deviations of the logarithms of a group's size and of its error scale.
DESIGNS = {"equal": (0, 0), "unequal": (1, 0), "skewed": (0, 0.5), "unequal, skewed": (1, 0.5)}
EXTREME_DESIGNS = {"extremely skewed": (0, 1)}


def compute_true_scores(log_scale_std):
    """Return the scores for standard normal targets and normal errors with a lognormal scale."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    scale, weights = ERROR_STD * np.exp(log_scale_std * nodes), weights / weights.sum()
    mse = weights @ scale**2
    return {
        "mae": weights @ scale * np.sqrt(2 / np.pi),
        "r2": 1 - mse,
        "ccc": 2 / (2 + mse),
        "f1": 0.5 + weights @ np.arcsin(1 / np.sqrt(1 + scale**2)) / np.pi,
    }


def draw_normal(rng, group):
    """Draw standard normal values with an intraclass correlation of 0.5 in each group."""
    shared = rng.normal(size=(group[-1] + 1, OUTPUT_COUNT))[group]
    return (shared + rng.normal(size=shared.shape)) / np.sqrt(2)


def measure_coverage(group_count, design, trial_count, unit="groups"):
    """Return the coverage of 95% intervals and the fraction of NaN bounds, for each score.

    `unit` is "groups", "rows" for groups of one row, or "group scores" for a mean over groups.
    """
    log_size_std, log_scale_std = (DESIGNS | EXTREME_DESIGNS)[design]
    rng, true_scores, trials = np.random.default_rng(1), compute_true_scores(log_scale_std), []
    keys = ["mae"] if unit == "group scores" else SCORES  # The others' means have no closed form.
    options = {"thresholds": [0] * OUTPUT_COUNT} if "f1" in keys else {}
    suite = tp.Suite(keys, OUTPUT_COUNT, reduction="none", **options)
    for seed in range(trial_count // OUTPUT_COUNT):
        sizes = np.ceil(20 * np.exp(log_size_std * rng.normal(size=group_count))).astype(int)
        group = np.arange(group_count).repeat(1 if unit == "rows" else sizes)
        scale = ERROR_STD * np.exp(log_scale_std * rng.normal(size=(group_count, OUTPUT_COUNT)))
        target = draw_normal(rng, group)
        if unit == "groups":
            metric = tp.Bootstrap(suite, seed=seed, num_groups=group_count)
        else:
            wrapped = suite if unit == "rows" else tp.Grouped(suite, group_count)
            metric = tp.Bootstrap(wrapped, seed=seed)
        preds = target + scale[group] * draw_normal(rng, group)
        metric.update(preds, target, group=None if unit == "rows" else group)
        result = metric.compute()
        for key in keys:
            low, high = result[f"{key}_low"].numpy(), result[f"{key}_high"].numpy()
            covers = np.where(
                np.isnan(low), np.nan, (low <= true_scores[key]) & (true_scores[key] <= high)
            )
            trials.append(pd.DataFrame({"score": key, "coverage": covers, "nan": np.isnan(low)}))
    return pd.concat(trials).groupby("score", sort=False).mean()


def measure_error_rates(seed_count, seed_spread, trial_count, baseline_seed_count=None):
    """Return the false positive rate, the power and the coverage for MAE on 40 groups of 25 rows.

    The significance level is 0.05, and the power is that for a method with 10% less error.
    `seed_spread` is the standard deviation of the logarithm of a run's error scale.
    """
    rng, group, frames = np.random.default_rng(2), np.arange(40).repeat(25), []
    suite = tp.Suite(["mae"], names=OUTPUT_NAMES)
    methods = {
        "baseline": (1, baseline_seed_count or seed_count),
        "equal": (1, seed_count),
        "better": (0.9, seed_count),
    }
    for seed in range(trial_count // OUTPUT_COUNT):
        target, common_error = draw_normal(rng, group), draw_normal(rng, group)
        runs = {name: [] for name in methods}
        for name, (factor, run_count) in methods.items():
            # Errors are correlated between methods, and more so between the runs of one method.
            method_error = 0.9 * common_error + 0.3 * draw_normal(rng, group)
            for _ in range(run_count):
                error = method_error + np.sqrt(0.1) * rng.normal(size=target.shape)
                scale = factor * ERROR_STD * np.exp(seed_spread * rng.normal(size=OUTPUT_COUNT))
                runs[name].append(tp.Bootstrap(suite, seed=seed, num_groups=40))
                runs[name][-1].update(target + scale * error, target, group=group)
        frames.append(tp.Results(runs, baseline="baseline").to_frame())
    frame = pd.concat(frames).query("output != 'overall'").set_index("model")
    true_value, equal = compute_true_scores(seed_spread)["mae"], frame.loc["equal"]
    return {
        "false_positives": (equal["p"] < 0.05).mean(),
        "power": (frame.loc["better", "p"] < 0.05).mean(),
        "coverage": ((equal["low"] <= true_value) & (true_value <= equal["high"])).mean(),
    }


def print_tables():
    def print_row(label, cells):
        print(f"| {label} |", " | ".join(cells), "|", flush=True)

    def format_coverage(*arguments, **options):
        rates = measure_coverage(*arguments, 2000, **options)
        text, nan = (
            " / ".join(f"{100 * rate:.1f}" for rate in rates["coverage"]),
            rates["nan"].max(),
        )
        return text + (f" (NaN: up to {nan:.0%})" if nan >= 0.01 else "")

    for design in DESIGNS | EXTREME_DESIGNS:
        print_row(design, (format_coverage(count, design) for count in GROUP_COUNTS))
    for unit in ("rows", "group scores"):
        print_row(unit, (format_coverage(count, "skewed", unit=unit) for count in GROUP_COUNTS))
    print_row("300 rows", [format_coverage(300, "skewed", unit="rows")])
    for seed_count in SEED_COUNTS:
        rates = (measure_error_rates(seed_count, spread, 1000) for spread in SEED_SPREADS)
        print_row(
            seed_count, (" / ".join(f"{100 * rate:.1f}" for rate in row.values()) for row in rates)
        )


if __name__ == "__main__":
    print_tables()
