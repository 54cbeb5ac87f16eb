"""`amax` and `amin` equal NumPy's through batches, merges, groups, gradients and resamples."""

import numpy as np
import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import (
    assert_close,
    create_random_batch,
    split_batch,
    to_tensors,
    update_metric,
)
from torchmetrics_pad import formula as f


@f.score("Error range")
def error_range(x):
    return f.amax(x.error) - f.amin(x.error)


@f.score("Largest error")
def largest_error(x):
    return f.amax(x.error)


def compute_range(error, axis=0):
    return np.nanmax(error, axis) - np.nanmin(error, axis)


@pytest.mark.parametrize("reduction", ["none", "pooled"])
def test_extremes_equal_numpy_over_batches_and_merges(reduction, any_backend, device, rng):
    batch = create_random_batch(rng, missing_fraction=0.2)
    batch["preds"] -= 100  # The empty state is 0, which must not count as the maximum.
    batch["weight"] = rng.integers(3, size=batch["preds"].shape).astype(float)
    metrics = [error_range.metric(3, reduction=reduction, backend=any_backend) for _ in range(3)]
    for index, part in enumerate(split_batch(to_tensors(batch, device), rng)):
        metrics[index % 2].update(**part)
    for metric in metrics[1:]:
        metrics[0].merge_state(metric)
    error = np.where(batch["weight"] > 0, batch["preds"] - batch["target"], np.nan)
    assert_close(metrics[0].compute(), compute_range(error, 0 if reduction == "none" else None))


def test_extremes_of_a_multithreaded_batch_equal_numpy(backend, device, rng):
    batch = create_random_batch(rng, 300_000)
    torch.set_num_threads(2)
    actual = error_range(**to_tensors(batch, device), reduction="none", backend=backend)
    assert_close(actual, compute_range(batch["preds"] - batch["target"]))


def test_grouped_extremes_are_nan_for_an_empty_group(any_backend, device, rng):
    batch = create_random_batch(rng) | {"group": rng.integers(2, size=120)}
    metric = tp.Grouped(error_range.metric(3, reduction="none", backend=any_backend), 3)
    update_metric(metric, *split_batch(to_tensors(batch, device), rng, 2))
    error = batch["preds"] - batch["target"]
    expected = [compute_range(error[batch["group"] == group]) for group in range(2)]
    assert_close(metric.per_group(), np.array([*expected, [np.nan] * 3]))


def test_nan_value_makes_the_maximum_nan(any_backend, device):
    largest_root = f.score("Largest root")(lambda x: f.amax(f.sqrt(x.preds)))
    metric = largest_root.metric(2, reduction="none", backend=any_backend)
    for preds in ([[4.0, 4.0], [-1.0, 1.0]], [[9.0, 9.0]]):
        metric.update(preds := torch.tensor(preds, device=device), torch.zeros_like(preds))
    assert_close(metric.compute(), [np.nan, 3])


def test_tied_maxima_share_the_gradient_whatever_their_weights(any_backend, device):
    preds = torch.tensor([3.0, 1.0, 3.0, 7.0], device=device, requires_grad=True)
    weight = torch.tensor([1.0, 2.0, 5.0, 0.0], device=device)
    largest_error(preds, torch.zeros_like(preds), weight=weight, backend=any_backend).backward()
    assert_close(preds.grad, [0.5, 0, 0.5, 0], 1e-7)


def test_resampled_maxima_are_observed_values():
    @f.score("Largest target, plus the bias")
    def largest_target(x):
        return f.amax(x.target) + f.mean(x.error)

    target = -torch.arange(1.0, 501, dtype=torch.float64)
    metric = tp.Bootstrap(largest_target.metric(), num_groups=500)
    metric.update(target, target, group=torch.arange(500))
    # A resample lacks the k largest values with probability exp(-k), which is 2.5% at k = 3.7.
    assert_close(metric.compute(), {"value": -1, "low": -4, "high": -1})
