"""Every backend matches the two-pass references for random shapes, strides, dtypes and inputs."""

import numpy as np
import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, create_random_batch, select_rows
from tests.utils.references import EDGES, NEUTRAL, THRESHOLD, TOLERANCE, compute_expected

FAMILIES = [
    (["mae", "rmse", "r2", "r2_robust", "pearson", "ccc", "smape"], {}, ()),
    (["cosine_mean", "cosine_std", "sagr"], {"neutral": NEUTRAL}, ()),
    (["f1", "sae", "match_rate", "mae_on"], {"thresholds": THRESHOLD}, ()),
    (["ece", "brier", "bias"], {"tolerance": TOLERANCE}, ("confidence",)),
    (["nll", "crps", "interval_width"], {}, ("std",)),
    (["kappa", "spearman", "median_ae"], {"edges": EDGES}, ()),
]
DTYPES = [torch.float64, torch.float32, torch.float32, torch.float16, torch.bfloat16]


def apply_random_layout(value, sizes, dim, rng):
    """Reshape rows into sequences with the outputs on `dim`, and give them random strides."""
    value = value.unflatten(0, sizes)
    value = value.movedim(-1, dim) if value.ndim == 3 else value
    if rng.random() < 0.3:
        order = rng.permutation(value.ndim).tolist()
        return value.permute(order).contiguous().permute(np.argsort(order).tolist())
    return value.repeat_interleave(2, -1)[..., ::2] if rng.random() < 0.2 else value.contiguous()


def check_random_case(seed, any_backend, device):
    rng = np.random.default_rng(seed)
    keys, options, extra_inputs = FAMILIES[seed % len(FAMILIES)]
    is_interpreted = any_backend == "compile" and device.type == "cpu"
    output_count = int(rng.choice([2, 3, 5, 9] if is_interpreted else [2, 3, 4, 7, 8, 9, 33, 270]))
    sizes = (int(rng.integers(2, 9)), int(rng.integers(60, 100 if output_count > 8 else 400)))
    if seed // len(FAMILIES) % 3 == 2:  # Use many short sequences.
        sizes = (sizes[1] // 2, sizes[0] * int(rng.choice([1, 3])))
    dim, group_count, row_count = (
        int(rng.choice([0, 1, 2])),
        int(rng.choice([0, 2])),
        sizes[0] * sizes[1],
    )

    batch = create_random_batch(
        rng,
        row_count,
        output_count,
        extra_inputs,
        missing_fraction=rng.choice([0, 0.3 / output_count]),
    )
    dtype = DTYPES[rng.integers(len(DTYPES))] if "confidence" not in extra_inputs else torch.float64
    batch = {name: torch.tensor(value).to(dtype) for name, value in batch.items()}
    for name, values in (("mask", [True] * 10 * output_count + [False]), ("weight", [1, 2, 3])):
        if rng.random() < 0.5:
            batch[name] = torch.tensor(
                rng.choice(values, [(row_count,), (row_count, output_count)][rng.integers(2)])
            )
    if group_count:
        batch["group"] = torch.tensor(rng.integers(group_count, size=row_count))

    metric = tp.Suite(keys, output_count, dim=dim, reduction="none", backend=any_backend, **options)
    metric = tp.Grouped(metric, group_count) if group_count else metric
    for first, stop in ((0, 1), (1, sizes[0])):
        chunk, sizes_of_chunk = (
            select_rows(batch, slice(first * sizes[1], stop * sizes[1])),
            (stop - first, sizes[1]),
        )
        metric.update(
            **{
                name: apply_random_layout(value.to(device), sizes_of_chunk, dim, rng)
                for name, value in chunk.items()
            }
        )

    exact = {name: value.double().numpy() for name, value in batch.items()}
    if group_count:
        group_batches = [
            select_rows(exact, exact["group"] == group) for group in range(group_count)
        ]
        expected = {
            key: np.array([compute_expected(key, rows) for rows in group_batches]) for key in keys
        }
    else:
        expected = {key: compute_expected(key, exact) for key in keys}
    assert_close(metric.per_group() if group_count else metric.compute(), expected)


@pytest.mark.parametrize("seed", range(7))
def test_random_case_matches_the_reference(seed, any_backend, device):
    check_random_case(seed, any_backend, device)


@pytest.mark.slow_interpreted
@pytest.mark.parametrize("seed", range(7, 18))
def test_further_random_case_matches_the_reference(seed, any_backend, device):
    check_random_case(seed, any_backend, device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(18, 400))
def test_long_run_of_random_cases_matches_the_reference(seed, any_backend, device):
    check_random_case(seed, any_backend, device)
