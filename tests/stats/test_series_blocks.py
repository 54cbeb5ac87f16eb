"""The block bootstrap of `Stitched`."""

import numpy as np
import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close
from tests.utils.series_simulation import (
    LENGTH,
    SCENARIOS,
    create_run,
    measure_coverage,
    simulate_activations,
    simulate_autoregression,
)


@pytest.mark.parametrize("scenario", ["AR(1), 0.99", "Constant for 100 positions"])
def test_intervals_cover_dependent_errors(scenario):
    nan_fraction, miss_fractions = measure_coverage(scenario, 60)
    assert nan_fraction <= 0.1
    assert max(miss_fractions) <= 0.12


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_intervals_cover_at_least_92_percent_or_are_nan(scenario):
    nan_fraction, miss_fractions = measure_coverage(scenario, 300)
    assert max(miss_fractions) <= 0.08 * (1 - nan_fraction)


def test_report_states_a_block_length_that_follows_the_targets(rng):
    noise = rng.normal(size=(2, 16_000))
    slow_target = simulate_autoregression(rng, 0.999, 16_000)[0]
    for target, block_length in ((noise[0], "1,000"), (slow_target, "3,200")):
        report = " ".join(create_run(target + noise[1], target).report().split())
        assert f"contiguous blocks of {block_length} positions" in report


def test_blocks_equal_explicit_groups(rng):
    preds, target = rng.normal(size=(2, 1600))
    expected = create_run(preds, target, group=np.arange(1600) // 100).compute()
    assert_close(create_run(preds, target).compute(), expected)


def test_each_group_is_split_into_blocks(rng):
    errors, position = rng.normal(size=160).repeat(20), np.arange(3200)
    inputs = {"preds": errors, "target": 0 * errors, "group": position // 1600}
    actual = create_run(wrapped=tp.Grouped(tp.Bootstrap(tp.MeanError()), 2), **inputs).stitched()
    expected = tp.Grouped(tp.Bootstrap(tp.MeanError(), by="block"), 2)
    expected.update(**inputs, block=position % 1600 // 100)
    assert_close(actual.per_group(), expected.per_group())


def test_runs_with_different_dependence_are_paired(rng):
    target = rng.normal(size=LENGTH)
    runs = {
        name: create_run(target + simulate_autoregression(rng, coefficient)[0], target)
        for name, coefficient in {"white": 0, "red": 0.98, "drifting": 0.99999}.items()
    }
    p_values = tp.Results(runs, baseline="white").to_frame().groupby("model")["p"].count()
    assert p_values["red"] > 0
    assert p_values["drifting"] == 0
    assert tp.bootstrap.compare(runs["red"].stitched(), runs["white"].stitched())["mae_low"] < 0


@pytest.mark.parametrize(
    ("errors", "reason"),
    [(np.linspace(0, 1, 2000), "vary too slowly"), (np.arange(20.0) % 2, "need 40 labelled")],
)
def test_intervals_are_nan_with_the_reason(errors, reason):
    metric = create_run(errors, 0 * errors)
    result = metric.compute()
    assert_close(result["bias"], 0.5)
    assert torch.stack([result["bias_low"], result["bias_high"]]).isnan().all()
    assert reason in " ".join(metric.report().split())


def test_intervals_are_nan_for_a_few_activations(rng):
    metric = create_run(*simulate_activations(rng, expected_count=5)[:2])
    assert metric.compute()["mae_low"].isnan()
    assert "separate periods" in " ".join(metric.report().split())
