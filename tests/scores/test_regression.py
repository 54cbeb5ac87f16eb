"""The options, domains and numerical accuracy of the regression scores and the divergences."""

import math

import mpmath
import numpy as np
import pytest
import torch
from scipy import special, stats
from scipy.spatial import distance
from sklearn import metrics as sk
from torchmetrics import functional as tmf

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, select_rows, update_metric
from torchmetrics_pad import functional

TWEEDIE_POWERS = [-1.5, 1, 1.5, 1.7, 2, 3]


def create_positive_batch(rng, row_count=60):
    target = rng.gamma(2, 2, (row_count, 3)) + 0.01
    return {"preds": target * rng.lognormal(0, 0.3, target.shape), "target": target}


def apply_per_output(function, **options):
    def compute_reference(preds, target):
        columns = zip(torch.tensor(preds.T), torch.tensor(target.T), strict=True)
        return np.mean([function(*pair, **options) for pair in columns])

    return compute_reference


def apply_sklearn(function, **options):
    return apply_per_output(lambda preds, target: function(target, preds, **options))


def compute_kl(preds, target):
    return stats.entropy(preds, target, axis=1).mean()


def compute_jensen_shannon(preds, target):
    return (distance.jensenshannon(preds, target, axis=1) ** 2).mean()


def create_case(cls, options, reference):
    return pytest.param(cls, options, reference, id=f"{cls.__name__}{list(options.values())}")


def create_torchmetrics_case(cls, function, **options):
    return create_case(cls, options, apply_per_output(function, **options))


OPTION_CASES = [
    create_torchmetrics_case(tp.R2Score, tmf.r2_score, adjusted=4),
    create_torchmetrics_case(tp.RelativeSquaredError, tmf.relative_squared_error, squared=False),
    *(
        create_torchmetrics_case(
            tp.NormalizedRootMeanSquaredError,
            tmf.normalized_root_mean_squared_error,
            normalization=normalization,
        )
        for normalization in ("range", "l2")
    ),
    *(
        create_torchmetrics_case(tp.MinkowskiDistance, tmf.minkowski_distance, p=p)
        for p in (1, 2.5)
    ),
    *(
        create_case(
            tp.TweedieDevianceScore,
            {"power": power},
            apply_sklearn(sk.mean_tweedie_deviance, power=power),
        )
        for power in TWEEDIE_POWERS
    ),
    create_torchmetrics_case(tp.MeanSquaredLogError, tmf.mean_squared_log_error),
    create_torchmetrics_case(tp.LogCoshError, tmf.log_cosh_error),
    create_case(tp.ExplainedVariance, {}, apply_sklearn(sk.explained_variance_score)),
    create_case(tp.MaxError, {}, apply_sklearn(sk.max_error)),
    create_case(
        tp.CriticalSuccessIndex,
        {"threshold": 3},
        apply_per_output(lambda preds, target: sk.jaccard_score(target >= 3, preds >= 3)),
    ),
    create_case(tp.KLDivergence, {}, compute_kl),
    create_case(tp.JensenShannonDivergence, {}, compute_jensen_shannon),
]


@pytest.mark.parametrize(("cls", "options", "reference"), OPTION_CASES)
def test_merged_groups_with_masks_and_weights_match_the_reference(
    cls, options, reference, backend, rng
):
    batch = create_positive_batch(rng)
    batch |= {"mask": rng.random(60) < 0.9, "weight": rng.integers(4, size=60)}
    group = np.arange(60) % 2

    def compute_expected(is_selected):
        repeats = batch["weight"] * batch["mask"] * is_selected
        return reference(*(np.repeat(batch[name], repeats, 0) for name in ("preds", "target")))

    def merge_halves(create_metric, inputs):
        first, second = (
            update_metric(create_metric(), select_rows(inputs, rows))
            for rows in (slice(25), slice(25, None))
        )
        first.merge_state(second)
        return first

    metric = merge_halves(lambda: cls(**options, backend=backend), batch)
    assert_close(metric.compute(), compute_expected(True))
    grouped = merge_halves(
        lambda: tp.Grouped(cls(**options, backend=backend), 2), batch | {"group": group}
    )
    assert_close(grouped.compute(), np.mean([compute_expected(group == index) for index in (0, 1)]))


@pytest.mark.parametrize(("cls", "options", "reference"), OPTION_CASES)
def test_gradient_matches_finite_differences_of_the_reference(cls, options, reference, rng):
    batch, direction = create_positive_batch(rng, 20), rng.normal(size=(20, 3))
    batch["preds"][0] = batch["target"][0] * 1.001  # This is within the radius of the series.
    preds = torch.tensor(batch["preds"], requires_grad=True)
    value = cls(**options)(preds, torch.tensor(batch["target"]))
    high, low = (
        reference(batch["preds"] + step * direction, batch["target"]) for step in (1e-6, -1e-6)
    )
    gradient = torch.autograd.grad(value, preds)[0].numpy() if cls.is_differentiable else 0
    assert_close((gradient * direction).sum(), (high - low) / 2e-6, 1e-6)


def assert_relatively_accurate(function, compute_exact, preds, target, **options):
    """Score each pair as its own output, and compare it with 100-digit arithmetic."""
    preds, target = np.broadcast_arrays(np.array(preds, float), np.array(target, float))
    actual = function(preds[None].copy(), target[None].copy(), reduction="none", **options)
    with mpmath.workdps(100):
        pairs = zip(map(mpmath.mpf, preds), map(mpmath.mpf, target), strict=True)
        expected = [float(compute_exact(*pair)) for pair in pairs]
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


def test_log_cosh_is_accurate_for_tiny_and_huge_errors(backend):
    errors = [0, 1e-30, -1e-8, 1e-3, 0.0999, -0.1001, 1, 20, -800, 1e12, 1e300]
    assert_relatively_accurate(
        functional.log_cosh_error,
        lambda preds, _: mpmath.log(mpmath.cosh(preds)),
        errors,
        0,
        backend=backend,
    )


def test_msle_is_accurate_for_tiny_values_and_close_large_values(backend):
    assert_relatively_accurate(
        functional.mean_squared_log_error,
        lambda preds, target: (mpmath.log1p(preds) - mpmath.log1p(target)) ** 2,
        [1e-20, 1e-9, 1e12 + 1, -1 + 1e-12, 0, 1e15, 48],
        [3e-20, 0, 1e12, 5, 1e15, 0, 48],
        backend=backend,
    )


@pytest.mark.parametrize("power", TWEEDIE_POWERS)
def test_tweedie_deviance_is_accurate_near_a_perfect_prediction(power, backend):
    def integrate_deviance(preds, target):
        with mpmath.workdps(30):
            return 2 * mpmath.quad(lambda mean: (target - mean) / mean**power, [preds, target])

    excess = np.array([0, 1e-12, -1e-6, 0.008, 0.009, 0.029, -0.031, 0.5])
    assert_relatively_accurate(
        functional.tweedie_deviance_score,
        integrate_deviance,
        700,
        700 * (1 + excess),
        power=power,
        backend=backend,
    )


@pytest.mark.parametrize(
    ("power", "lowest_target"), [(-1.5, -2), (-1, -2), (1, 0), (1.5, 0), (1.7, 0)]
)
def test_tweedie_deviance_accepts_the_targets_of_its_domain(power, lowest_target, backend):
    preds = torch.tensor([1.0, 2, 3], dtype=torch.float64, requires_grad=True)
    target = torch.tensor([lowest_target, 0, 5], dtype=torch.float64)
    value = functional.tweedie_deviance_score(preds, target, power, backend=backend)
    assert_close(value, sk.mean_tweedie_deviance(target, preds.detach(), power=power))
    assert_close(torch.autograd.grad(value, preds)[0], 2 * (preds - target) / preds**power / 3)


@pytest.mark.parametrize(
    ("key", "options", "name", "value", "message"),
    [
        ("msle", {}, "preds", -1, "`preds` had values of −1 or less"),
        ("msle", {}, "target", -2, "`target` had values of −1 or less"),
        ("tweedie_deviance", {"power": -1}, "preds", 0, "`preds` had values of 0 or less"),
        ("tweedie_deviance", {"power": 1.5}, "target", -1, "`target` had negative values"),
        ("tweedie_deviance", {"power": 2}, "target", 0, "`target` had values of 0 or less"),
    ],
)
def test_invalid_value_affects_only_its_score_and_output(
    key, options, name, value, message, backend, rng
):
    batch = create_positive_batch(rng)
    batch[name][3, 1] = value
    suite = tp.Suite([key, "mae"], names=list("abc"), backend=backend, **options)
    with pytest.warns(UserWarning, match=message):
        result = update_metric(suite, batch).compute()
    assert {name for name, value in result.items() if not value.isfinite()} == {key, f"b/{key}"}


@pytest.mark.parametrize(
    "function", [functional.kl_divergence, functional.jensen_shannon_divergence]
)
@pytest.mark.parametrize("name", ["preds", "target"])
@pytest.mark.parametrize("row", [[0, 0, 0], [-1, 2, 3], [-1, -2, -3]])
def test_row_that_is_not_a_distribution_warns_and_gives_nan(function, name, row, backend, rng):
    batch = create_positive_batch(rng)
    batch[name][3] = row
    with pytest.warns(UserWarning, match=f"`{name}` had rows .* not distributions"):
        assert function(**batch, backend=backend).isnan()


def test_divergences_accept_zero_probabilities_and_extreme_logits(backend):
    sparse, dense = np.array([[0.0, 1, 0], [0, 0.5, 0.5]]), np.array([[0.2, 0.7, 0.1], [0, 1, 3]])
    assert_close(
        functional.kl_divergence(sparse, dense, backend=backend), compute_kl(sparse, dense)
    )
    assert functional.kl_divergence(dense, sparse, backend=backend) == math.inf
    assert_close(
        functional.jensen_shannon_divergence(dense, sparse, backend=backend),
        compute_jensen_shannon(dense, sparse),
    )
    logits = np.array([[2000.0, 0, -2000]])
    options = {"log_prob": True, "backend": backend}
    expected = -special.log_softmax(-logits)[0, 0]
    assert_close(functional.kl_divergence(logits, -logits, **options), expected)
    assert_close(functional.jensen_shannon_divergence(logits, -logits, **options), math.log(2))


def test_divergence_of_a_single_output_is_undefined(backend):
    assert tp.KLDivergence(backend=backend)([0.2, 0.8], [0.5, 0.5]).isnan()
    assert functional.kl_divergence([0.2, 0.8], [0.5, 0.5], backend=backend) > 0


def test_reports_name_the_adjusted_r2(rng):
    batch = create_positive_batch(rng)
    plain, adjusted = (tp.RegressionMetrics(adjusted=count) for count in (0, 2))
    for metric in (plain, adjusted):
        metric.update(**batch)
    assert "Adjusted" not in plain.report()
    assert "Adjusted R²" in adjusted.report()
    assert "r2_difference" in plain.summary().keys() - adjusted.summary().keys()


def test_adjusted_r2_is_undefined_without_degrees_of_freedom(rng):
    batch = create_positive_batch(rng, 5)
    assert functional.r2_score(**batch, adjusted=3).isfinite()
    assert functional.r2_score(**batch, adjusted=4).isnan()
    assert functional.r2_score(**batch, adjusted=9).isnan()


def test_minkowski_distance_is_not_finite_after_underflow_or_overflow(backend):
    preds, target = np.array([[0.1, 10, 0]]), np.zeros((1, 3))
    actual = functional.minkowski_distance(preds, target, 400, reduction="none", backend=backend)
    assert_close(actual, [math.nan, math.inf, 0])


@pytest.mark.parametrize(
    ("create_metric", "message"),
    [
        (lambda: tp.MinkowskiDistance(p=0.5), "`p` must be finite and at least 1"),
        (lambda: tp.MinkowskiDistance(p=math.inf), "MaxError"),
        (lambda: tp.TweedieDevianceScore(power=0.5), "at most 0 or at least 1, but got 0.5"),
        (lambda: tp.R2Score(adjusted=-1), "`adjusted` must be at least 0"),
        (lambda: tp.CriticalSuccessIndex(3, threshold=[1, 2]), "`threshold` has 2 values"),
    ],
)
def test_parameter_out_of_range_raises(create_metric, message):
    with pytest.raises(ValueError, match=message):
        create_metric()


@pytest.mark.slow
@pytest.mark.parametrize(("cls", "options", "reference"), OPTION_CASES)
def test_gpu_kernels_match_the_reference(cls, options, reference, device, rng):
    batch = create_positive_batch(rng, 20)
    metric = update_metric(cls(**options, backend="compile").to(device), batch)
    assert_close(metric.compute(), reference(**batch))
