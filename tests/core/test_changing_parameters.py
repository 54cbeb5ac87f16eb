"""A parameter that changes between calls reuses the kernels, and gives a fresh trace's value."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as nnf

import torchmetrics_pad as tp
from torchmetrics_pad import formula as f
from torchmetrics_pad.backends.executor import Executor
from torchmetrics_pad.core.functional_score import FunctionalScore
from torchmetrics_pad.core.score import Score
from torchmetrics_pad.ir import runtime_constants

create_score = f.score("Custom")


def huber(x, *, delta=1.0):
    error = abs(x.error)
    return f.mean(f.where(error <= delta, error**2 / 2, delta * (error - delta / 2)))


def branching(x, *, delta):
    is_large = type(delta) is float and delta > 1.3
    return f.mean(x.error**2 * delta if is_large else abs(x.error) + delta)


def transcendental(x, *, delta):
    return f.mean(x.error**2 * math.log1p(abs(float(delta))) + np.tanh(delta) * x.preds)


def power(x, *, delta):
    return f.mean(x.error + x.preds**delta + (x.target - 1) ** f.maximum(f.ceil(delta), 1))


def quotient(x, *, delta):
    return f.mean(f.minimum(x.preds / delta, 3) + 0.7 * x.error)


def moments(x, *, delta):
    return f.variance(f.defined_if(x.target < delta, x.error)) + f.amax(x.preds * delta)


@cache
def build_smooth_error(delta):
    return f.sqrt(f.Sample.error**2 + delta)


def memoized(x, *, delta, factor=0.7):
    return factor * f.mean(build_smooth_error(delta))


def create_batch(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    preds, target = 0.1 + 3 * torch.rand(2, 11, 3, generator=generator, dtype=dtype)
    return preds.requires_grad_(), target


def compute_with_gradient(function, preds, target, **options):
    value = function(preds, target, **options)
    return value, torch.autograd.grad(value, preds)[0]


def assert_equals_fresh_trace(score, preds, target, **options):
    actual = compute_with_gradient(score, preds, target, **options)
    expected = compute_with_gradient(Score(score.definition), preds, target, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-13, atol=1e-15, equal_nan=True)


@pytest.fixture
def build_counts(monkeypatch):
    """Count the functionals and the executors that are constructed."""
    counts = {FunctionalScore: 0, Executor: 0}
    for cls in counts:

        def count_call(self, *args, original=cls.__init__, **kwargs):
            counts[type(self)] += 1
            original(self, *args, **kwargs)

        monkeypatch.setattr(cls, "__init__", count_call)
    return counts


@pytest.mark.parametrize("formula", [huber, branching, transcendental, power, quotient, moments])
def test_every_value_equals_a_fresh_trace(formula):
    score, batch = create_score(formula), create_batch()
    values = [0.3, 0.4, 0.7, 1.4, -1.25, 3, 0.0, 1.0, 2.0, 0.5, math.inf, math.nan, 1.6]
    for delta in values:
        assert_equals_fresh_trace(score, *batch, delta=delta, backend="torch")
    for delta in (0.3, 0.4, 1.4, 1.6):
        assert_equals_fresh_trace(score, *batch, delta=delta)


def test_backward_reads_the_value_of_its_own_forward(any_backend):
    score, (preds, target) = create_score(huber), create_batch()
    deltas = [0.3, 0.4, 0.9, 0.4]
    values = [score(preds, target, delta=delta, backend=any_backend) for delta in deltas]
    for value, delta in zip(values, deltas, strict=True):
        expected = compute_with_gradient(nnf.huber_loss, preds, target, delta=delta)
        torch.testing.assert_close((value, torch.autograd.grad(value, preds)[0]), expected)


def test_second_derivatives_and_transforms_read_the_value():
    score, (preds, target) = create_score(huber), create_batch()
    for delta in (0.3, 0.4, 0.9):
        assert torch.autograd.gradgradcheck(
            lambda preds, delta=delta: score(preds, target[:2], delta=delta), preds[:2]
        )
        expected = compute_with_gradient(nnf.huber_loss, preds, target, delta=delta)
        gradient = torch.func.grad(score(delta=delta))(preds, target)
        torch.testing.assert_close(gradient, expected[1])
        compiled = torch.compile(score, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(preds, target, delta=delta), expected[0])


HUBER = create_score(huber)
CALLS = {
    "float": lambda p, t, value: HUBER(p, t, delta=value),
    "bound": lambda p, t, value: HUBER(delta=value)(p, t),
    "numpy": lambda p, t, value: HUBER(p, t, delta=np.float32(value)),
    "tensor": lambda p, t, value: HUBER(p, t, delta=torch.tensor(value)),
    "per output": lambda p, t, value: HUBER(p, t, delta=[value, 1, 2 * value]),
    "loss": lambda p, t, value: tp.Loss(HUBER, delta=value)(p, t),
    "term weights": lambda p, t, value: tp.Loss({"mae": value, "mse": 1 - value})(p, t),
    "minkowski": lambda p, t, value: tp.functional.minkowski_distance(p, t, p=1 + value),
    "tweedie": lambda p, t, value: tp.functional.tweedie_deviance_score(p, t, power=1 + value),
    "pinball": lambda p, t, value: tp.functional.pinball_loss(p[..., None], t, [value]),
}


@pytest.mark.parametrize("name", CALLS)
def test_new_values_build_nothing(name, build_counts):
    batch = create_batch()
    for value in (0.61, 0.62):
        compute_with_gradient(CALLS[name], *batch, value=value)
    expected = dict(build_counts)
    for value in (0.63, 0.71, 0.87):
        compute_with_gradient(CALLS[name], *batch, value=value)
    assert build_counts == expected


@pytest.mark.parametrize("per_sample", [False, True])
def test_each_loss_keeps_its_parameters_and_term_weights(per_sample, backend):
    preds, target = (tensor[:10].view(2, 5, 3) for tensor in create_batch())
    values = [0.3, 0.4, 0.9]
    losses = [
        tp.Loss(
            {HUBER: value, "mse": 3 - value},
            delta=2 * value,
            per_sample=per_sample,
            backend=backend,
        )
        for value in values
    ]
    losses.append(torch.compile(pickle.loads(pickle.dumps(losses[1])), backend="eager"))
    for loss, value in zip(losses, [*values, values[1]], strict=True):
        expected = value * nnf.huber_loss(preds, target, delta=2 * value)
        expected = expected + (3 - value) * nnf.mse_loss(preds, target)
        torch.testing.assert_close(
            compute_with_gradient(loss, preds, target),
            (expected, torch.autograd.grad(expected, preds)[0]),
        )


def test_built_in_scores_equal_their_definitions(backend):
    preds, target = (tensor.detach() for tensor in create_batch())
    error = target - preds
    for value in (0.2, 0.3, 0.45, 0.5):
        order = 1 + value
        actual = [
            tp.functional.minkowski_distance(preds, target, p=order, backend=backend),
            tp.functional.tweedie_deviance_score(preds, target, power=order, backend=backend),
            tp.functional.pinball_loss(preds[..., None], target, [value], backend=backend),
        ]
        half_deviance = (
            target ** (1 - value) / (value * (value - 1))
            + target * preds**-value / value
            + preds ** (1 - value) / (1 - value)
        )
        expected = [
            error.norm(p=order, dim=0).mean(),
            2 * half_deviance.mean(),
            torch.maximum(value * error, (value - 1) * error).mean(),
        ]
        torch.testing.assert_close(actual, expected)


def test_per_output_values_are_validated_and_read(backend):
    score, batch = create_score(huber), create_batch()
    for deltas in ([0.3, 0.4, 0.6], [0.6, 0.0, 1.0], [0.9, 0.3, 0.2], [0.4] * 3, [0.7] * 3):
        assert_equals_fresh_trace(score, *batch, delta=deltas, backend=backend)
    for deltas in ([0.3, 0.4], [0.8, 0.8]):
        with pytest.raises(ValueError, match="`delta` has 2 values, but there are 3 outputs"):
            score(*batch, delta=deltas, backend=backend)


def test_invalid_values_raise_their_errors():
    batch = create_batch()
    for order in (1.1, 1.2, 1.3):
        tp.functional.minkowski_distance(*batch, p=order)
    with pytest.raises(ValueError, match=r"`p` must be finite and at least 1.*0\.9"):
        tp.functional.minkowski_distance(*batch, p=0.9)
    with pytest.raises(ValueError, match="requires_grad=True"):
        tp.functional.minkowski_distance(*batch, p=torch.tensor(1.4, requires_grad=True))


@pytest.mark.parametrize("options", [{}, {"scale": [1.0, 1.0], "offset": 0.0}])
def test_a_threshold_keeps_its_rounding_margin(options, backend):
    score = create_score(lambda x, *, level: f.mean(x.target >= level))
    for level in (0.3, 0.7, 0.9, 2.1):  # All but the first round down in float32.
        target = torch.tensor([[level, level], [0.0, 0.0]])
        assert score(target, target, level=level, backend=backend, **options) == 0.5


def test_quantile_levels_keep_their_median_subsets_and_column_labels():
    def median_error(x, *, levels=(0.5,)):
        return f.mean(x.error + 0 * sum(x.quantiles(levels)))

    def subset_error(x, *, levels=(0.5,)):
        return f.mean(x.quantiles([0.5])[0] - x.quantiles([0.2, 0.5])[0] * x.quantiles(levels)[0])

    preds, target = create_batch()
    for score in map(create_score, (median_error, subset_error)):
        for levels in ([0.2, 0.5, 0.7], [0.2, 0.5, 0.8], [0.5, 0.9, 0.2], [0.1, 0.2, 0.5]):
            assert_equals_fresh_trace(score, preds, target[:, 0], levels=levels)
    frame = pd.DataFrame({0.3: [1.0], 0.4: [2.0], 0.6: [4.0]})
    for level, prediction in frame.iloc[0].items():
        value = tp.functional.pinball_loss(frame[[level]], [5.0], [level])
        assert value.item() == pytest.approx(level * (5 - prediction))


def test_a_new_value_reads_the_current_closure():
    factor, (preds, target) = 0.0, create_batch()
    score = create_score(lambda x, *, step: f.mean(x.error) * factor)
    for step in range(5):
        factor = step + 0.25
        expected = (preds - target).mean() * factor
        torch.testing.assert_close(score(preds, target, step=step), expected)


def test_a_memoized_helper_keeps_its_own_value():
    score, (preds, target) = create_score(memoized), create_batch()
    for delta, factor in [(0.3, 0.7), (0.4, 0.7), (0.6, 0.8), (0.4, 0.9), (0.6, 0.7)]:
        expected = factor * ((preds - target) ** 2 + delta).sqrt().mean()
        torch.testing.assert_close(score(preds, target, delta=delta, factor=factor), expected)
        actual = score.metric(delta=delta, factor=factor)(preds, target)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("cached_delta", [0.35, 1.0])
def test_a_memoized_helper_is_detected_when_its_cache_is_filled(cached_delta):
    score, (preds, target) = create_score(memoized), create_batch()
    new_delta = cached_delta + 0.01
    for delta, factor in product([cached_delta, new_delta], [0.7, 0.8, 0.9]):
        expected = factor * ((preds - target) ** 2 + delta).sqrt().mean()
        actual = score(preds, target, delta=delta, factor=factor, backend="torch")
        torch.testing.assert_close(actual, expected)


def test_a_memoized_helper_in_a_later_branch_raises_an_error():
    def formula(x, *, delta, factor=0.7):
        return memoized(x, delta=delta, factor=factor) if delta > 5 else huber(x, delta=delta)

    score, batch = create_score(formula), create_batch()
    for delta in (0.3, 0.4):
        score(*batch, delta=delta, backend="torch")
    for factor in (0.7, 0.9):
        with pytest.raises(TypeError, match="numbers belong to an earlier call"):
            score(*batch, delta=5.1, factor=factor, backend="torch")


@pytest.mark.parametrize("name", ["scale", "offset"])
def test_a_threshold_accepts_equal_per_output_options(name):
    score = create_score(lambda x, *, level: f.mean(f.where(x.target > level, x.error**2, 0)))
    for level in (2.3, 2.7):
        assert_equals_fresh_trace(score, *create_batch(), level=level, **{name: [2.0] * 3})


def test_threads_read_their_own_values():
    score, (preds, target) = create_score(huber), create_batch()
    deltas = np.linspace(0.55, 0.95, 300).tolist()
    with ThreadPoolExecutor(4) as executor:
        actual = executor.map(
            lambda delta: compute_with_gradient(score, preds, target, delta=delta), deltas
        )
        for result, delta in zip(actual, deltas, strict=True):
            expected = compute_with_gradient(nnf.huber_loss, preds, target, delta=delta)
            torch.testing.assert_close(result, expected)


def test_the_memoized_calls_do_not_grow_with_the_values():
    score, batch, sizes = create_score(power), create_batch(), []
    for delta in np.linspace(1.1, 1.9, 300).tolist():
        score(*batch, delta=delta, backend="torch")
        sizes.append(len(runtime_constants._MEMOIZED_CALLS))
    assert len(set(sizes[1:])) == 1


@pytest.mark.cuda
def test_a_new_value_does_not_wait_for_the_gpu():
    score = create_score(huber)
    preds, target = (tensor.detach().cuda() for tensor in create_batch())
    for delta in (0.3, 0.4):
        compute_with_gradient(score, preds.requires_grad_(), target, delta=delta)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = [compute_with_gradient(score, preds, target, delta=delta) for delta in (0.6, 0.7)]
    finally:
        torch.cuda.set_sync_debug_mode(0)
    for result, delta in zip(actual, (0.6, 0.7), strict=True):
        expected = compute_with_gradient(nnf.huber_loss, preds, target, delta=delta)
        torch.testing.assert_close(result, expected)
