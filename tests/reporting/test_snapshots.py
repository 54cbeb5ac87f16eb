"""A `Snapshot` can be pickled, and states its resampling unit."""

import pickle

import numpy as np
import pytest

import torchmetrics_pad as tp
from tests.utils.helpers import (
    build_metric,
    create_random_batch,
    get_extra_input_names,
    update_metric,
)
from tests.utils.references import SUITES
from torchmetrics_pad import formula as f
from torchmetrics_pad.reporting.report import write_report


@pytest.mark.parametrize("cls", SUITES, ids=lambda cls: cls.__name__)
def test_unpickled_snapshot_gives_the_same_report(cls, rng):
    metric = update_metric(
        build_metric(cls), create_random_batch(rng, extra_inputs=get_extra_input_names(cls))
    )
    assert write_report(pickle.loads(pickle.dumps(metric.snapshot())), None) == metric.report()


def test_unpickled_snapshot_of_a_local_score_draws_the_same_resamples(rng):
    score = f.score("Overshoot")(lambda x: f.mean(f.maximum(x.error, 0)))
    metric = tp.Grouped(tp.Bootstrap(tp.Suite({"over": score, "rho": "spearman"})), 2)
    metric.update(*rng.normal(size=(2, 40)), group=np.arange(40) % 2)
    snapshot = metric.snapshot()
    restored = pickle.loads(pickle.dumps(snapshot))
    assert write_report(restored, None) == metric.report()
    np.testing.assert_equal(
        restored.resampling.draw_resamples(1), snapshot.resampling.draw_resamples(1)
    )


def test_report_states_the_resampling_unit_and_count(rng):
    metric = tp.Bootstrap(tp.MeanError())
    metric.update(*rng.normal(size=(2, 120)), group=np.arange(120) // 10)
    assert "whole groups (n = 12)" in " ".join(metric.report().split())
    metric.resampling_config = metric.resampling_config._replace(
        block_description="blocks of 10 rows"
    )
    assert "blocks of 10 rows (n = 12)" in " ".join(metric.report().split())


def test_invalid_units_give_nan_bounds_and_the_reason(rng):
    valid, invalid = (tp.Bootstrap(tp.MeanError()) for _ in range(2))
    for metric in (valid, invalid):
        metric.update(rng.normal(size=120), np.zeros(120), group=np.arange(120) // 10)
    invalid.resampling_config = invalid.resampling_config._replace(
        invalid_reason="The blocks are too short."
    )
    results = tp.Results({"a": [valid, invalid], "b": valid}, baseline="b")
    assert invalid.compute()["low"].isnan()
    assert tp.compare(valid, invalid)["high"].isnan()
    assert results.to_frame()["p"].isna().all()
    for source in (invalid, results):
        assert "The blocks are too short." in " ".join(source.report().split())
