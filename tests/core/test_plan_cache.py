"""The kernel-plan cache that metric classes, functionals and losses share."""

import pytest
import torch

import torchmetrics_pad as tp
from torchmetrics_pad.core.cache import BoundedCache
from torchmetrics_pad.core.kernel_plan import get_plan_key


def create_metric():
    metric = tp.MeanAbsoluteError(2)
    return metric, metric.compiled.plan_cache


def create_loss():
    loss = tp.Loss("mae")
    return loss, loss.functional.plan_cache


def test_bounded_cache_evicts_only_the_oldest_entry():
    cache = BoundedCache(2)
    assert [cache.store(key, key.upper()) for key in "abc"] == ["A", "B", "C"]
    assert cache == {"b": "B", "c": "C"}


@pytest.mark.parametrize("create_scorer", [create_metric, create_loss])
def test_plan_is_reused_until_deterministic_mode_changes(create_scorer):
    scorer, plan_cache = create_scorer()
    inputs, plans = {"preds": torch.ones(4, 2), "target": torch.zeros(4, 2)}, []
    try:
        for is_deterministic in (False, True, False):
            torch.use_deterministic_algorithms(is_deterministic)
            assert scorer(**inputs) == 1
            plans.append(plan_cache[get_plan_key(inputs)])
    finally:
        torch.use_deterministic_algorithms(False)
    assert plans[0] is plans[2]
    assert plans[0].executor is not plans[1].executor
