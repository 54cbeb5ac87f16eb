"""Tests accuracy on inputs for which float32 sums, raw moments and epsilons are inaccurate."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import (
    assert_close,
    create_random_batch,
    select_rows,
    split_batch,
    to_tensors,
    update_metric,
)
from tests.utils.references import NAMES, compute_expected, compute_expected_suite

F = tp.functional


def create_suite(**options):
    return tp.RegressionMetrics(names=NAMES, **options)


def compute_expected_scores(batch):
    float64_batch = {name: torch.as_tensor(value).double().numpy() for name, value in batch.items()}
    return compute_expected_suite(create_suite().keys(), float64_batch, NAMES)


@pytest.mark.parametrize(
    ("scale", "offset", "dtype"),
    [
        (1, 1e4, torch.float32),
        (1e-5, 0, torch.float32),
        (0.3, 3, torch.bfloat16),
        (300, 500, torch.float16),
        (1, 1e6, torch.float64),
        (1e-12, 1e-6, torch.float64),
        (1e12, -1e18, torch.float64),
        (1e12, 0, torch.float32),
        (20, 120, torch.uint8),
        (1000, 1e9, torch.int32),
        (1e6, 1e12, torch.int64),
    ],
)
def test_scores_are_accurate_at_any_scale_offset_and_dtype(scale, offset, dtype, backend):
    target = torch.randn(8192, 3, dtype=torch.float64)
    batch = {"preds": target + 0.3 * torch.randn_like(target), "target": target}
    batch = {name: (value * scale + offset).to(dtype) for name, value in batch.items()}
    batches = [select_rows(batch, slice(start, start + 256)) for start in range(0, 8192, 256)]
    result = update_metric(create_suite(backend=backend), *batches).compute()
    assert_close(result, compute_expected_scores(batch))
    assert result["r2"] == pytest.approx(0.910, abs=0.004)


@pytest.mark.parametrize("constant", [230.1, 0.1])
@pytest.mark.parametrize("weighted", [False, True])
def test_r2_of_constant_target_is_nan_and_excluded_from_mean(constant, weighted, backend, rng):
    batch = create_random_batch(rng, 1000, missing_fraction=0.1)
    batch["target"][:, 1] = batch["target"][:, 1] * 0 + constant
    if weighted:
        batch["weight"] = rng.random(1000)
    metric = create_suite(backend=backend)
    for sub_batch in split_batch(batch, rng, 9):
        metric.merge_state(
            update_metric(create_suite(backend=backend), *split_batch(sub_batch, rng, 3))
        )
    result = metric.compute()
    assert result["b/r2"].isnan()
    assert result["b/pearson"].isnan()
    assert result["b/ccc"] == 0
    assert_close(result["r2"], (result["a/r2"] + result["c/r2"]) / 2)
    assert_close(result["r2_robust"], compute_expected("r2_robust", batch))


def test_constant_prediction_makes_mean_correlation_nan(rng):
    batch = create_random_batch(rng)
    batch["preds"][:, 1] = 0.1
    result = update_metric(create_suite(), batch).compute()
    assert result["pearson"].isnan()
    assert result["b/ccc"] == 0


def test_counts_are_exact_beyond_float32_precision(backend):
    metric = tp.NILMMetrics({"a": 1}, sample_period=3600, backend=backend)
    metric.update(torch.ones(1), torch.ones(1), weight=torch.tensor([2.0**24]))
    update_metric(metric, *[{"preds": torch.ones(1), "target": torch.ones(1)}] * 1000)
    assert metric.compute()["a/tp"] == metric.compute()["a/energy_true_wh"] == 2**24 + 1000


def test_angle_of_parallel_vectors_is_exact(backend):
    for vectors in (torch.randn(500, 3).bfloat16(), torch.randn(500, 3) * 1e-9):
        assert F.angle_error(vectors, vectors, backend=backend) == 0
        assert F.angle_error(vectors, -vectors, backend=backend) == 180
        assert F.cosine_similarity(vectors, vectors, backend=backend) == 1


@pytest.mark.parametrize("radians", [1e-12, 1e-7, 0.5, math.pi / 2, 2.5, math.pi - 1e-7])
def test_angle_is_accurate_near_0_and_180_degrees(radians, backend):
    preds = torch.tensor([math.cos(radians), math.sin(radians), 0], dtype=torch.float64) * 3
    angle = F.angle_error(preds, torch.tensor([1.0, 0, 0]).double(), backend=backend)
    assert angle.item() == pytest.approx(math.degrees(radians), rel=1e-12, abs=0)


def test_column_and_vector_are_paired_without_broadcasting():
    values = torch.rand(50)
    assert F.mean_absolute_error(values, values[:, None]) == 0
    assert tp.MeanAbsoluteError()(values[:, None], values) == 0


def test_small_batches_accumulate_to_dataset_r2(rng):
    batch, metric = create_random_batch(rng, 400), tp.R2Score(3)
    batch_average = np.mean(
        [metric(**select_rows(batch, slice(start, start + 4))) for start in range(0, 400, 4)]
    )
    assert_close(metric.compute(), compute_expected("r2", batch).mean())
    assert batch_average < metric.compute() - 0.3


@pytest.mark.parametrize("weight", [1, 1e-12])
@pytest.mark.parametrize("is_separate_batch", [False, True])
def test_variance_is_accurate_with_outlier_in_first_row(weight, is_separate_batch, backend, rng):
    batch = create_random_batch(rng, 200_000) | {"weight": np.ones(200_000)}
    batch["target"][0] += 1e6
    batch["preds"][0] += 5e5
    batch["weight"][0] = weight
    if weight == 1:
        del batch["weight"]
    batches = (
        [select_rows(batch, slice(1)), select_rows(batch, slice(1, None))]
        if is_separate_batch
        else [batch]
    )
    result = update_metric(create_suite(backend=backend), *batches).compute()
    for key in ("r2", "ccc"):
        assert_close(result[key], compute_expected(key, batch).mean())


def test_r2_of_drifting_signal_with_large_offset_matches_exact_arithmetic(rng):
    target = 1e6 + np.linspace(-2, 2, 5000)
    preds = target + rng.normal(0, 1, 5000)
    metric = update_metric(
        tp.R2Score(),
        *({"preds": row[0], "target": row[1]} for row in zip(preds, target, strict=True)),
    )
    exact_target = [Fraction(value) for value in target]
    target_mean = sum(exact_target) / len(exact_target)
    squared_error = sum((Fraction(p) - t) ** 2 for p, t in zip(preds, exact_target, strict=True))
    assert_close(
        metric.compute(),
        float(1 - squared_error / sum((t - target_mean) ** 2 for t in exact_target)),
        1e-13,
    )


@pytest.mark.parametrize("seed", range(25))
def test_merge_is_associative_and_commutative_with_empty_state_as_identity(seed):
    rng = np.random.default_rng(seed)
    scale = 10 ** rng.uniform(-12, 12)
    offset = scale * 10 ** rng.uniform(0, 6)
    batch = create_random_batch(rng, 90, missing_fraction=0.2)
    batch = {name: value * scale + offset for name, value in batch.items()}
    first, second, third = (
        update_metric(create_suite(), sub_batch) for sub_batch in split_batch(batch, rng, 3)
    )

    def merge_metrics(left, right):
        result = left.clone()
        result.merge_state(right)
        return result

    expected = compute_expected_scores(batch)
    assert_close(merge_metrics(merge_metrics(first, second), third).compute(), expected)
    assert_close(merge_metrics(first, merge_metrics(second, third)).compute(), expected)
    assert_close(merge_metrics(third, merge_metrics(second, first)).compute(), expected)
    assert_close(merge_metrics(create_suite(), first).compute(), first.compute(), 1e-13)
    assert_close(merge_metrics(first, create_suite()).compute(), first.compute(), 1e-13)


def test_functionals_return_float32_for_inputs_other_than_float64(rng):
    batch = to_tensors(create_random_batch(rng))
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.int32):
        inputs = {name: value.to(dtype) for name, value in batch.items()}
        assert F.r2_score(**inputs).dtype is torch.float32
