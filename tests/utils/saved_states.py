"""Creates the metrics whose saved state the fixture of each format stores.

`python -m tests.utils.saved_states tests/fixtures/format_N.pt.gz` writes the fixture of a new
format. Add entries, but do not change existing ones or their names, and never rewrite a fixture.
"""

import gzip
import io
import pickle
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics import MetricCollection
from torchmetrics.wrappers import Running

import torchmetrics_pad as tp
from tests.utils.helpers import build_metric, create_random_batch, to_tensors
from tests.utils.references import CASES, SUITES
from torchmetrics_pad import formula as f

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
UNIT_OPTIONS = {"scale": [2, 0.5, -4], "offset": 1, "clamp": (-20, 9), "ignore_value": -5}


@f.score("Overshoot")
def overshoot(x, *, margin: float = 0.0):
    return f.mean(f.maximum(x.error - margin, 0))


def create_batch(variant, seed):
    """Return all inputs that any of the metrics takes, modified as `variant` specifies."""
    rng = np.random.default_rng(seed)
    batch = create_random_batch(rng, 60, extra_inputs=("confidence", "std"), missing_fraction=0.1)
    batch["group"] = np.arange(60) % 3
    if "quantiles" in variant:
        batch["preds"] = batch["preds"][..., None] + np.array([-0.5, 0, 0.4])
    if "members" in variant:
        batch["preds"] = batch["preds"][..., None] + rng.normal(0, 0.6, (60, 3, 5))
    if variant == "reference":
        batch["reference"] = rng.normal(3, 1, (60, 3))
    if variant.endswith("windows"):
        batch["position"] = rng.integers(40, size=60)
    if variant == "windows":  # In "conflicting windows", a position has several targets.
        batch["target"] = np.random.default_rng(0).normal(3, 1, (40, 3))[batch["position"]]
    if variant.startswith("weighted"):
        batch["weight"] = rng.random((60, 3)) * 3
    if variant == "per element":
        batch["confidence"] = rng.normal(size=(60, 3))
    if variant == "status":
        batch |= {"pred_status": rng.random((60, 3)), "target_status": rng.random((60, 3)) < 0.4}
    if variant.startswith("non-finite"):
        batch["preds"][:9, 1] = np.inf
    if variant == "invalid":
        batch["confidence"][:9], batch["std"][:9] = 7, 0
    return to_tensors(batch)


def update_with_batch(metric, batch):
    resamples_rows = type(metric) is tp.Bootstrap and "group" not in metric.get_required_inputs()
    inputs = {name: batch[name] for name in batch if name != "group" or not resamples_rows}
    metric.update(**metric._filter_kwargs(**inputs))


def create_metrics():
    """Map the name of each fixture entry to a new metric and the variant of its batches."""
    metrics = {cls.__name__: (build_metric(cls), "default") for cls in (*CASES, *SUITES)}
    for cls in SUITES:
        name = cls.__name__
        metrics[f"{name}, units"] = (
            build_metric(cls, prefix="val/", reduction="none", **UNIT_OPTIONS),
            "weighted",
        )
        metrics[f"{name}, broken"] = build_metric(cls), "non-finite"
        metrics[f"Grouped({name})"] = tp.Grouped(build_metric(cls), 4), "weighted"
        metrics[f"Bootstrap({name})"] = (
            tp.Bootstrap(build_metric(cls), seed=5, level=0.9),
            "default",
        )
    for name, (metric, variant) in metrics.items():
        if "Quantile" in name or "Pinball" in name:
            metrics[name] = metric, f"{variant} quantiles"
        if any(part in name for part in ("Ensemble", "RankedProbability", "SpreadSkill")):
            metrics[name] = metric, f"{variant} members"
        if name.endswith("ErrorSkill"):
            metrics[name] = metric, "reference"
    logit_options = {"per_output": True, "from_logits": True, "n_bins": 4}
    period_options = {"num_periods": 3}
    return metrics | {
        "PADMetrics, default": (tp.PADMetrics(), "default"),
        "PADMetrics, per output": (
            build_metric(tp.PADMetrics, level=0.5, **logit_options),
            "per element",
        ),
        "PADMetrics, bad values": (build_metric(tp.PADMetrics), "invalid"),
        "ECE, per output": (
            build_metric(tp.ExpectedCalibrationError, **logit_options),
            "per element",
        ),
        "NLL, floored": (tp.GaussianNLL(3, min_std=0.5), "default"),
        "NDE, squared": (tp.NormalizedDisaggregationError(3, squared=True), "default"),
        "F1, by name": (tp.OnOffF1Score({"a": 2, "b": 3, "c": 4}, reduction="sum"), "status"),
        "NILMMetrics, status": (build_metric(tp.NILMMetrics, squared=True), "status"),
        "SAE per period": (tp.SignalAggregateErrorPerPeriod(3, **period_options), "default"),
        "Energy per period": (
            tp.EnergyErrorPerPeriod(3, sample_period=6, **period_options),
            "default",
        ),
        "Grouped(MAE)": (tp.Grouped(tp.MeanAbsoluteError(3), 3), "default"),
        "Bootstrap(angle)": (tp.Bootstrap(tp.AngleError(3)), "default"),
        "Bootstrap of groups": (tp.Bootstrap(tp.R2Score(3), num_groups=3), "default"),
        "Bootstrap(Grouped)": (tp.Bootstrap(tp.Grouped(build_metric(tp.PADMetrics), 3)), "default"),
        "open outputs": (tp.RegressionMetrics(), "default"),
        "own score": (overshoot(margin=[0, 0.1, 0.2]).metric(3), "weighted"),
        "own suite": (tp.Suite({"over": overshoot, "rho": "spearman", "mae": "mae"}), "weighted"),
        "pooled": (tp.RegressionMetrics(3, reduction="pooled", zero_below=2), "default"),
        "named groups": (tp.Grouped(tp.R2Score(3), ["x", "y", "z"], min_rows=2), "default"),
        "Grouped(Bootstrap)": (tp.Grouped(tp.Bootstrap(tp.MeanAbsoluteError(3)), 3), "default"),
        "Bootstrap(Spearman)": (tp.Bootstrap(tp.SpearmanCorrCoef(3)), "default"),
        "Stitched": (tp.Stitched(build_metric(tp.NILMMetrics), 40), "windows"),
    }


def create_containers(batch):
    """Return objects that contain metrics and are pickled with them."""
    suite = build_metric(tp.RegressionMetrics)
    collection = MetricCollection({"mean": tp.R2Score(3), "each": tp.R2Score(3, reduction="none")})
    running = Running(tp.MeanAbsoluteError(3), window=2)
    for metric in (suite, collection, running):
        metric.update(batch["preds"], batch["target"])
    module = nn.Sequential(suite)
    list(module.modules())
    callback = tp.MetricsCallback(tp.PADMetrics(), stages=["val"])
    view = dict(suite.items())["b/r2"]
    return {
        "module": module,
        "collection": collection,
        "running": running,
        "callback": callback,
        "view": view,
    }


@cache
def load_fixture(file_name):
    """Return the contents of a fixture, inputs its path relative to `FIXTURE_DIRECTORY`."""
    with gzip.open(FIXTURE_DIRECTORY / file_name) as file:
        return torch.load(io.BytesIO(file.read()), weights_only=False)


def assert_contains(summary, saved_summary):
    """Assert that `summary` has every entry of `saved_summary`. It may have additional keys."""
    if isinstance(saved_summary, dict):
        for key, value in saved_summary.items():
            assert_contains(summary[key], value)
    elif isinstance(saved_summary, list):
        assert len(summary) == len(saved_summary), f"{summary} != {saved_summary}"
        for pair in zip(summary, saved_summary, strict=True):
            assert_contains(*pair)
    else:
        is_float = isinstance(saved_summary, float)
        expected = pytest.approx(saved_summary, 1e-9) if is_float else saved_summary
        assert summary == expected, f"{summary} != {expected}"


def write_fixture(path):
    entries = {}
    for name, (metric, variant) in create_metrics().items():
        update_with_batch(metric, create_batch(variant, 0))
        entries[name] = {
            "state_dict": metric.state_dict(),
            "pickle": pickle.dumps(metric),
            "result": metric.compute(),
            "summary": metric.summary(),
        }
        update_with_batch(metric, create_batch(variant, 1))
        entries[name]["continued"] = metric.compute()
    containers = pickle.dumps(create_containers(create_batch("default", 0)))
    with gzip.open(path, "xb") as file:
        torch.save({"metrics": entries, "holders": containers}, file)


if __name__ == "__main__":
    write_fixture(sys.argv[1])
