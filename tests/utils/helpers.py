"""Creates batches and metrics for tests, and compares results."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.utils.references import (
    CASES,
    MEMBER_COUNT,
    NAMES,
    SUITES,
    THRESHOLD,
    compute_expected,
    compute_expected_suite,
)


def create_random_batch(rng, row_count=120, output_count=3, extra_inputs=(), missing_fraction=0.0):
    """Return float64 arrays for which every score is defined."""
    target = rng.normal(3, 1, (row_count, output_count))
    batch = {"preds": target + rng.normal(0.1, 0.5, target.shape), "target": target}
    target[rng.random(target.shape) < missing_fraction] = np.nan
    if "confidence" in extra_inputs:
        batch["confidence"] = rng.random(row_count)
    if "std" in extra_inputs:
        batch["std"] = rng.uniform(0.2, 1, target.shape)
    if "quantiles" in extra_inputs:
        offsets = np.sort(rng.normal(0, 0.6, (row_count, output_count, 3)))
        batch["preds"] = batch["preds"][..., None] + offsets
    if "members" in extra_inputs:
        offsets = rng.normal(0, 0.6, (row_count, output_count, MEMBER_COUNT))
        batch["preds"] = batch["preds"][..., None] + offsets
    if "reference" in extra_inputs:
        batch["reference"] = rng.normal(3, 1, target.shape)
    return batch


def get_extra_input_names(cls):
    """Return the `extra_inputs` of `create_random_batch` that a metric class requires."""
    return SUITES[cls][0] if cls in SUITES else tuple(filter(None, [CASES[cls][2]]))


def build_metric(cls, output_count=3, **options):
    """Construct a metric or suite with the options that its reference implementation assumes."""
    if cls in SUITES:
        return cls(**{"names": NAMES, **SUITES[cls][1], **options})
    required_options = CASES[cls][3]
    if "thresholds" in required_options:
        return cls([THRESHOLD] * output_count, **options)
    return cls(output_count, **required_options, **options)


def compute_reference(cls, batch):
    """Return the result that `build_metric(cls)` must compute for `batch`."""
    if cls in SUITES:
        return compute_expected_suite(build_metric(cls).keys(), batch, NAMES)
    return np.mean(compute_expected(CASES[cls][0], batch))


def to_tensors(batch, device="cpu"):
    return {name: torch.as_tensor(value, device=device) for name, value in batch.items()}


def select_rows(batch, rows):
    return {name: value[rows] for name, value in batch.items()}


def split_batch(batch, rng, part_count=5):
    """Split `batch` at random row indices. Some parts may be empty."""
    row_count = len(batch["preds"])
    boundaries = [0, *sorted(rng.integers(row_count + 1, size=part_count - 1)), row_count]
    return [select_rows(batch, slice(start, stop)) for start, stop in pairwise(boundaries)]


def update_metric(metric, *batches):
    """Update `metric` with every batch, and return it."""
    for batch in batches:
        metric.update(**batch)
    return metric


def assert_close(actual, expected, tolerance=1e-9):
    """Compare with a tolerance that is relative, or absolute for magnitudes below 1."""
    if isinstance(expected, Mapping):
        assert actual.keys() == expected.keys()
        for key in expected:
            try:
                assert_close(actual[key], expected[key], tolerance)
            except AssertionError as error:
                raise AssertionError(f"{key}: {error}") from None
        return
    actual, expected = (
        torch.as_tensor(value, dtype=torch.float64).detach().cpu().numpy()
        for value in (actual, expected)
    )
    assert actual.shape == expected.shape
    with np.errstate(invalid="ignore"):
        is_close = abs(actual - expected) <= tolerance * np.maximum(1, abs(expected))
    is_identical = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    assert (is_close | is_identical).all(), f"{actual} != {expected}"


def list_values(result):
    """Return the tensors of a result, which is a tensor or a mapping."""
    return list(result.values()) if isinstance(result, Mapping) else [result]


def mark_slow(*values):
    """Return a case of a parametrized test that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
