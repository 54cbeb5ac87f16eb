"""Benchmarks of losses, forward and backward, and of custom scores."""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
import torchmetrics.functional as tmf
from torch.nn import functional as nnf

import torchmetrics_pad as tp
from benchmarks.baselines import EAGER_TORCH, assert_results_agree, compute_pinball
from benchmarks.cases import QUANTILES
from benchmarks.scenarios import HEADLINE_SCENARIOS, LOSS_SCENARIOS, sample_scenarios
from benchmarks.tables import format_microseconds, format_speedups, print_measurements, print_table
from benchmarks.timing import iterate_thread_counts, time_against_baselines, time_interleaved
from torchmetrics_pad import formula as f


@f.score("Huber")
def huber(x, *, delta: float = 1.0):
    error = abs(x.error)
    return f.mean(f.where(error <= delta, error**2 / 2, delta * (error - delta / 2)))


@f.score("Pinball")
def custom_pinball(x, *, quantiles=QUANTILES):
    residuals = [x.target - prediction for prediction in x.quantiles(quantiles)]
    losses = [f.maximum(q * u, (q - 1) * u) for q, u in zip(quantiles, residuals, strict=True)]
    return f.mean(sum(losses)) / len(quantiles)


def _compute_ccc_loss(preds, target):
    preds_mean, target_mean = preds.mean(0), target.mean(0)
    p, t = preds - preds_mean, target - target_mean
    denominator = (p * p).mean(0) + (t * t).mean(0) + (preds_mean - target_mean) ** 2
    return 1 - (2 * (p * t).mean(0) / denominator).mean()


def _compute_crps(preds, target, std):
    z = (target - preds) / std
    density = torch.exp(-z * z / 2) * math.sqrt(2 / math.pi)
    return (std * (z * torch.erf(z / math.sqrt(2)) + density - math.pi**-0.5)).mean()


def _compute_huber(preds, target):
    error = (preds - target).abs()
    return torch.where(error <= 1, error * error / 2, error - 0.5).mean()


class LossCase(NamedTuple):
    score: str | f.Score
    baselines: Mapping[str, Callable]
    extra_input: str | None = None
    options: Mapping = {}


LOSS_CASES = {
    "CCC": LossCase(
        "ccc",
        {
            EAGER_TORCH: _compute_ccc_loss,
            "TorchMetrics": lambda p, t: 1 - tmf.concordance_corrcoef(p, t).mean(),
        },
    ),
    "NLL": LossCase(
        "nll",
        {"torch.nn": lambda p, t, std: nnf.gaussian_nll_loss(p, t, std * std, full=True)},
        "std",
    ),
    "CRPS": LossCase("crps", {EAGER_TORCH: _compute_crps}, "std"),
    "Cosine": LossCase(
        "cosine_mean",
        {
            "torch.nn": lambda p, t: 1 - nnf.cosine_similarity(p, t).mean(),
            "TorchMetrics": lambda p, t: 1 - tmf.cosine_similarity(p, t, "mean"),
        },
    ),
    "Pinball": LossCase(
        "pinball", {EAGER_TORCH: compute_pinball}, "quantiles", {"quantiles": QUANTILES}
    ),
    "Custom Huber": LossCase(huber, {EAGER_TORCH: _compute_huber}),
    "MSE": LossCase("mse", {"torch.nn": nnf.mse_loss}),
    "MAE": LossCase("mae", {"torch.nn": nnf.l1_loss}),
}


def run_losses(args):
    """Compare the forward and backward pass of every loss with its fastest baseline."""
    measurements = [
        measure_loss(name, scenario, args.device, args.backend)
        for _ in iterate_thread_counts(args.threads)
        for scenario in LOSS_SCENARIOS + sample_scenarios(3, args.seed)
        for name in LOSS_CASES
    ]

    def format_cell(name, is_large):
        return format_speedups(
            measurement
            for measurement in measurements
            if measurement.name == name and (measurement.scenario.row_count >= 4096) == is_large
        )

    rows = [[name, format_cell(name, False), format_cell(name, True)] for name in LOSS_CASES]
    headers = ["Loss", "Under 4,096 rows", "From 4,096 rows"]
    print_table("Median (minimum) speedup of losses, forward and backward", headers, rows)
    print_measurements(measurements, args.verbose)


def run_custom_scores(args):
    """Compare the `update` of custom scores with that of the most similar built-in scores."""
    rows = [
        [
            name,
            scenario,
            format_microseconds(custom_seconds),
            format_microseconds(built_in_seconds),
            f"{custom_seconds / built_in_seconds:.2f}",
        ]
        for scenario in HEADLINE_SCENARIOS[:3]
        for name, custom_seconds, built_in_seconds in measure_custom_scores(
            scenario, args.device, args.backend
        )
    ]
    headers = ["Score", "Batch", "Custom (µs)", "Built-in (µs)", "Custom / built-in"]
    print_table("`update` of a custom score", headers, rows)
    rows = [
        [name, scenario, *(f"{ratio:.1f}" for ratio in ratios)]
        for scenario in LOSS_SCENARIOS[:2]
        for name, *ratios in measure_changing_parameters(scenario, args.device, args.backend)
    ]
    headers = ["Call", "Batch", "Forward and backward", "Forward"]
    print_table("Time with a new parameter value in every call, over a fixed one", headers, rows)


def measure_loss(name, scenario, device, backend):
    """Return the `Measurement` of one forward and backward pass of the loss `name`."""
    case = LOSS_CASES[name]
    inputs = list(scenario.create_batch(device, case.extra_input).values())
    leaves = [tensor.requires_grad_() for tensor in inputs[::2]]  # All inputs except the target.
    loss = tp.Loss(case.score, backend=backend, **case.options)
    for baseline in case.baselines.values():
        assert_results_agree(loss(*inputs), baseline(*inputs).detach(), f"{name}, {scenario}")

    def create_step(function):
        return lambda: torch.autograd.grad(function(*inputs), leaves)

    baseline_steps = {label: create_step(baseline) for label, baseline in case.baselines.items()}
    return time_against_baselines(
        name, "loss", scenario, create_step(loss), baseline_steps, device, time_factor=3
    )


def measure_custom_scores(scenario, device, backend):
    """Yield a name, and the seconds of one `update` of the custom and of the built-in score."""
    built_in_pinball = partial(tp.PinballLoss, quantiles=QUANTILES)
    cases = {
        "Huber against MAE": (huber.metric, tp.MeanAbsoluteError, None),
        "Pinball": (custom_pinball.metric, built_in_pinball, "quantiles"),
    }
    for name, (*factories, extra_input) in cases.items():
        inputs = scenario.create_batch(device, extra_input).values()
        calls = [partial(factory(backend=backend).update, *inputs) for factory in factories]
        yield name, *time_interleaved(calls, device, time_factor=10)


def measure_changing_parameters(scenario, device, backend):
    """Yield a name, and the time of a call with a new value over that with a fixed value.

    The first ratio includes the backward pass.
    """
    batch = scenario.create_batch(device).values()
    preds, target = (tensor.abs() + 0.1 for tensor in batch)  # The Tweedie deviance needs p > 0.
    quantile_preds = preds[..., None].clone()
    output_offsets = [0.01 * index for index in range(preds.shape[-1])]
    functional, options = tp.functional, {"backend": backend}
    cases = {
        "Custom Huber": lambda p, value: huber(p, target, delta=value, **options),
        "Custom Huber, bound": lambda p, value: huber(delta=value)(p, target, **options),
        "Custom Huber, per output": lambda p, value: huber(
            p, target, delta=[value + offset for offset in output_offsets], **options
        ),
        "Pinball": lambda p, value: functional.pinball_loss(p, target, [value], **options),
        "Minkowski": lambda p, value: functional.minkowski_distance(
            p, target, 1 + value, **options
        ),
        "Tweedie": lambda p, value: functional.tweedie_deviance_score(
            p, target, 1 + value, **options
        ),
    }
    schedule = itertools.count(0.6, 1e-9)
    for name, function in cases.items():
        source = quantile_preds if name == "Pinball" else preds
        steps = [
            partial(_run_step, function, tensor, values)
            for tensor in (source.clone().requires_grad_(), source)
            for values in (itertools.repeat(0.3), schedule)
        ]
        seconds = time_interleaved(steps, device, time_factor=3)
        yield name, seconds[1] / seconds[0], seconds[3] / seconds[2]


def _run_step(function, preds, values):
    loss = function(preds, next(values))
    if preds.requires_grad:
        torch.autograd.grad(loss, preds)
