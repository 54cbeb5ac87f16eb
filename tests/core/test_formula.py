"""Custom scores that are defined with `formula.score`."""

import math
import pickle
import sys
from typing import TYPE_CHECKING

import numpy as np
import pytest
import torch
import yaml

import torchmetrics_pad as tp
from tests.utils.helpers import (
    assert_close,
    create_random_batch,
    select_rows,
    split_batch,
    to_tensors,
    update_metric,
)
from tests.utils.lightning_modules import create_loader, run_validation
from tests.utils.references import compute_expected
from torchmetrics_pad import formula as f

if TYPE_CHECKING:
    from collections.abc import Sequence


@f.score("Overshoot")
def overshoot(x, *, margin: float = 0.0):
    return f.mean(f.maximum(x.preds - x.target - margin, 0))


@f.score("Skill", higher_is_better=True)
def skill(x):
    return 1 - f.ratio(f.total(x.error**2), f.total((x.input("naive") - x.target) ** 2))


def compute_overshoot(batch, margin):
    excess = (batch["preds"] - batch["target"] - margin).clip(0)
    return np.nanmean(excess, 0)


def test_score_matches_reference_as_metric_functional_and_suite_member(any_backend, device, rng):
    batch = create_random_batch(rng, missing_fraction=0.1)
    inputs, small_margin = to_tensors(batch, device), overshoot(margin=0.1)
    scores = {"small_margin": small_margin, "large_margin": overshoot(margin=1), "mae": "mae"}
    suite = update_metric(
        tp.Suite(scores, 3, reduction="none", backend=any_backend), *split_batch(inputs, rng)
    )
    expected = {
        "small_margin": compute_overshoot(batch, 0.1),
        "large_margin": compute_overshoot(batch, 1),
        "mae": compute_expected("mae", batch),
    }
    assert_close(suite.compute(), expected)
    assert_close(
        small_margin.metric(3, reduction="none", backend=any_backend)(**inputs),
        expected["small_margin"],
    )
    assert_close(
        small_margin(*inputs.values(), backend=any_backend), expected["small_margin"].mean()
    )
    assert_close(
        overshoot(*inputs.values(), margin=[0, 1, 2]), compute_overshoot(batch, [0, 1, 2]).mean()
    )


def test_moments_are_weighted_centered_and_scaled(any_backend, device, rng):
    @f.score("Slope")
    def slope(x):
        return f.ratio(f.covariance(x.preds, x.target), f.variance(x.target))

    batch, weight = create_random_batch(rng, output_count=1), rng.random(120)
    metric = slope.metric(scale=2, offset=1e6, backend=any_backend)
    fit = np.polyfit(batch["target"][:, 0], batch["preds"][:, 0], 1, w=np.sqrt(weight))
    assert_close(metric(**to_tensors(batch | {"weight": weight}, device)), fit[0])
    assert slope(torch.rand(9), torch.full((9,), 0.1)).isnan()


def test_custom_score_supports_groups_bootstrap_reports_and_gradients(rng):
    batch, group = create_random_batch(rng), np.arange(120) % 2
    grouped = tp.Grouped(overshoot.metric(), ["even", "odd"])
    grouped.update(**batch, group=group)
    assert_close(
        grouped.per_group(),
        [compute_overshoot(select_rows(batch, group == index), 0).mean() for index in (0, 1)],
    )
    bootstrap = update_metric(tp.Bootstrap(overshoot(margin=0.25).metric()), batch)
    value, low, high = bootstrap.compute().values()
    assert low < value < high
    assert f"{value:.4f} [{low:.4f}, {high:.4f}]" in bootstrap.report()
    assert "overshoot(margin=0.25)" in bootstrap.report()
    preds, target = to_tensors(select_rows(batch, slice(9))).values()
    assert torch.autograd.gradcheck(
        lambda preds: tp.Loss(overshoot)(preds, target), preds.requires_grad_()
    )


def test_nonfinite_prediction_gives_nan_even_if_the_formula_clamps_it(any_backend):
    assert overshoot(torch.tensor([1, -math.inf]), torch.zeros(2), backend=any_backend).isnan()


def test_named_input_is_read_from_arguments_and_step_outputs(rng):
    batch = to_tensors(create_random_batch(rng) | {"naive": np.full((120, 3), 3.0)})
    errors = [((batch[name] - batch["target"]) ** 2).sum(0) for name in ("preds", "naive")]
    expected = (1 - errors[0] / errors[1]).mean()
    assert_close(skill.metric()(*batch.values()), expected)
    assert_close(
        run_validation(create_loader(batch, 32), tp.MetricsCallback(skill.metric()))["val/skill"],
        expected,
    )
    assert_close(tp.Loss(skill)(**batch), 1 - expected)
    with pytest.raises(TypeError, match="`naive`"):
        skill.metric().update(batch["preds"], batch["target"])


def test_scores_with_equal_names_stay_distinct_and_reject_each_others_state(rng):
    def define_mae(power):
        @f.score("MAE")
        def mae(x):
            return f.mean(abs(x.error) ** power)

        return mae

    batch = create_random_batch(rng)
    result = tp.Suite({"custom": define_mae(2), "built_in": "mae"})(**batch)
    assert_close(
        result,
        {
            "custom": compute_expected("mse", batch).mean(),
            "built_in": compute_expected("mae", batch).mean(),
        },
    )
    with pytest.raises(ValueError, match="'mae' twice"):
        tp.Suite([define_mae(2), "mae"])
    metric = update_metric(define_mae(2).metric(3), batch)
    assert_close(pickle.loads(pickle.dumps(metric)).compute(), result["custom"])
    define_mae(2).metric(3).load_state_dict(metric.state_dict())
    with pytest.raises(ValueError, match="different formula"):
        define_mae(3).metric(3).load_state_dict(metric.state_dict())
    with pytest.raises(ValueError, match="different parameters"):
        overshoot(margin=1).metric(3).merge_state(overshoot(margin=2).metric(3))


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        (lambda x: f.mean(x.error if x.error > 0 else 0), "branches on a value"),
        (lambda x: f.mean(max(x.error, 0)), "branches on a value"),
        (lambda x: f.mean(torch.tanh(x.error)), "unknown function"),
        (lambda x: f.mean(np.tanh(x.error)), "unknown function"),
        (lambda x: f.mean(math.tanh(x.error)), "unknown function"),
        (lambda x: f.mean(f.tanh(x.error)), "unknown function"),
        (lambda x: x.error.abs().mean(), "unknown function"),
        (lambda x: abs(x.error), "not summed"),
        (lambda x: f.mean(x.error) - x.target, "not summed"),
        (lambda x: 1.0, "not summed"),
        (lambda x: f.mean(x.target - f.mean(x.target)), "statistic inside another"),
    ],
)
def test_invalid_formula_raises_when_it_is_declared(formula, cause):
    with pytest.raises(TypeError, match=cause):
        f.score("Bad")(formula)


def test_a_score_can_be_saved_as_a_hyperparameter():
    assert pickle.loads(pickle.dumps(overshoot)) is overshoot
    assert yaml.unsafe_load(yaml.dump(overshoot(margin=2)))([5.0], [0.0]) == 3
    assert yaml.unsafe_load(yaml.dump(overshoot)) is overshoot


def test_score_can_read_a_subset_of_the_suites_quantiles(rng):
    @f.score("Reach")
    def reach(x):
        low, high = x.quantiles([0.1, 0.8])
        return f.mean(high - low)

    suite = tp.QuantileMetrics(quantiles=[0.1, 0.5, 0.8], scores=[reach, "interval_width"])
    assert_close(*suite(**create_random_batch(rng, extra_inputs=["quantiles"])).values())


def test_a_formula_reads_its_variables_when_a_metric_or_loss_is_built():
    config = {}

    @f.score("Scaled")
    def scaled(x, *, shift=0.0):
        return f.mean(x.error * config["factor"] + shift)

    batch, bound, scorers = (torch.ones(5), torch.zeros(5)), scaled(shift=1), {}
    for config["factor"] in (2, 3):
        scorers[config["factor"]] = scaled.metric(), tp.Loss(scaled), tp.Suite([bound])
    for factor, (metric, loss, suite) in scorers.items():
        assert metric(*batch) == loss(*batch) == suite(*batch)["scaled"] - 1 == factor


def test_a_direct_call_reads_variables_on_the_first_call_with_its_options():
    factor = None
    scaled = f.score("Scaled")(lambda x: f.mean(x.error * factor))
    factor = 2
    assert scaled([1.0], [0.0]) == 2
    factor = 3
    assert scaled([1.0], [0.0]) == 2
    assert scaled([1.0], [0.0], reduction="sum") == 3


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated eagerly")
def test_annotations_are_evaluated_only_for_a_list_and_may_be_undefined():
    evaluations = []

    @f.score("Shifted")
    def shifted(x: evaluations.append(1), *, shift: evaluations.append(2)):
        return f.mean(x.error + shift)

    @f.score("Scaled")
    def scaled(x, *, factors: Sequence[float] = (1.0, 2.0)):
        return f.mean(x.error * factors[1])

    assert shifted([1.0], [0.0], shift=1) == scaled([1.0], [0.0]) == 2
    assert not evaluations
