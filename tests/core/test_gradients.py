"""The gradients of functionals and of `Loss`."""

import warnings

import numpy as np
import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, create_random_batch, get_extra_input_names, to_tensors
from tests.utils.references import CASES, compute_expected

PIECEWISE_CONSTANT_KEYS = {
    "csi", "sagr", "ece", "mce", "coverage", "interval_ece",
    "precision", "recall", "accuracy", "f1", "mcc", "balanced_accuracy", "spearman", "median_ae",
    "kendall", "auroc", "average_precision",
}  # fmt: skip
parametrize_losses = pytest.mark.parametrize(
    "cls",
    [cls for cls in CASES if CASES[cls][0] not in PIECEWISE_CONSTANT_KEYS],
    ids=lambda cls: cls.__name__,
)


def create_loss(cls, batch, **overrides):
    _, name, _, options = CASES[cls]
    inputs = {key: torch.as_tensor(value).detach() for key, value in batch.items()}
    options = options | overrides
    names = [key for key in ("preds", "std", "confidence", "weight") if key in inputs]
    differentiable_inputs = {key: inputs.pop(key).requires_grad_() for key in names}

    def loss(*values):
        arguments = dict(zip(differentiable_inputs, values, strict=True))
        return getattr(tp.functional, name)(**arguments, **inputs, **options)

    return loss, list(differentiable_inputs.values())


@parametrize_losses
def test_first_and_second_derivatives_match_finite_differences(cls, rng):
    extra_inputs = get_extra_input_names(cls)
    batch = create_random_batch(rng, 10, extra_inputs=extra_inputs, missing_fraction=0.1)
    batch["weight"] = rng.random(10) + 1
    assert torch.autograd.gradcheck(*create_loss(cls, batch))
    assert torch.autograd.gradgradcheck(*create_loss(cls, batch), fast_mode=True)


@parametrize_losses
@pytest.mark.parametrize("backend_name", ["auto", "compile"])
@pytest.mark.slow_interpreted
def test_generated_gradients_equal_those_of_autograd(cls, backend_name, device, rng):
    extra_inputs = get_extra_input_names(cls)
    batch = create_random_batch(rng, 60, extra_inputs=extra_inputs, missing_fraction=0.1)
    batch["mask"] = rng.random(60) < 0.9
    batch["weight"] = rng.integers(3, size=(60, 3)) * rng.random((60, 3))
    batch = {
        name: value.unflatten(0, (3, 20)).transpose(1, min(2, value.ndim))
        for name, value in to_tensors(batch, device).items()
    }
    options = {"dim": 1, "scale": [1, 2, 0.5], "clamp": (1, 6)}
    reference = compute_expected(CASES[cls][0], create_random_batch(rng, extra_inputs=extra_inputs))
    if np.ndim(reference):
        options["reduction"] = "none"
    gradients = []
    for name in (backend_name, "torch"):
        loss, inputs = create_loss(cls, batch, backend=name, **options)
        value = loss(*inputs)
        grad_output = torch.arange(2.0, 2 + value.numel(), device=device).view_as(value)
        gradients.append(torch.autograd.grad(value, inputs, grad_output, materialize_grads=True))
    for pair in zip(*gradients, strict=True):
        assert_close(*pair)


@parametrize_losses
@pytest.mark.parametrize(
    "scenario", ["perfect", "missing labels", "no labels", "zero target", "zero row"]
)
def test_gradients_are_finite(cls, scenario, rng):
    batch = create_random_batch(rng, 20, extra_inputs=get_extra_input_names(cls))
    if scenario == "perfect":
        batch["preds"].T[...] = batch["target"].T
    elif scenario == "zero target":
        batch["target"][:, 0] = 0
    elif scenario == "zero row":
        batch["target"][0] = batch["preds"][1] = 2.5
    else:
        missing = (slice(None, None, 3 if scenario == "missing labels" else 1), 0)
        for name in {"preds", "target", "std"} & set(batch):
            batch[name][missing] = np.nan
    loss, inputs = create_loss(cls, batch)
    gradients = torch.autograd.grad(loss(*inputs), inputs, materialize_grads=True)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert (gradients[0][np.isnan(batch["target"])] == 0).all()


def test_a_loss_still_works_after_use_in_inference_mode():
    preds, target = torch.randn(8, 5), torch.randn(8, 5)
    with torch.inference_mode():
        inference_value = tp.functional.concordance_corrcoef(
            preds, target, scale=2, backend="torch"
        )
    loss = tp.functional.concordance_corrcoef(
        preds.requires_grad_(), target, scale=2, backend="torch"
    )
    loss.backward()
    assert loss == inference_value
    assert preds.grad.abs().sum() > 0


def test_an_empty_batch_can_be_backpropagated():
    preds = torch.empty(0, 3, requires_grad=True)
    tp.functional.mean_squared_error(preds, torch.empty(0, 3)).backward()
    assert preds.grad.shape == (0, 3)


def test_loss_equals_the_score_or_one_minus_the_score(any_backend, device, rng):
    batch = create_random_batch(rng, extra_inputs=["std"], missing_fraction=0.1)
    inputs = to_tensors(batch, device)
    assert_close(
        tp.Loss("nll", backend=any_backend)(**inputs), compute_expected("nll", batch).mean()
    )
    ccc = tp.Loss("ccc", backend=any_backend)(inputs["preds"], inputs["target"])
    assert_close(ccc, 1 - compute_expected("ccc", batch).mean())


@pytest.mark.parametrize("dim", [1, 2])
def test_per_sample_loss_averages_the_sequences_that_have_labels(dim, any_backend, device, rng):
    batch = create_random_batch(rng)
    batch["target"][:20] = np.nan  # The mean excludes a sequence without labels.
    sequence_scores = [
        compute_expected("ccc", {name: value[start : start + 20] for name, value in batch.items()})
        for start in range(20, 120, 20)
    ]
    preds, target = (
        value.view(6, 20, 3).movedim(2, dim) for value in to_tensors(batch, device).values()
    )
    losses = [
        tp.Loss("ccc", per_sample=True, dim=dim, backend=name) for name in (any_backend, "torch")
    ]
    values = [loss(preds.requires_grad_(), target) for loss in losses]
    assert_close(values[0], 1 - np.mean(sequence_scores))
    assert_close(*(torch.autograd.grad(value, preds)[0] for value in values))


@pytest.mark.parametrize("score", ["ccc", "mse", "cosine_mean"])
def test_a_batch_without_labels_gives_a_loss_of_zero(score, any_backend, device):
    preds = torch.randn(8, 3, device=device, requires_grad=True)
    loss = tp.Loss(score, backend=any_backend)(preds, torch.full_like(preds, torch.nan))
    loss.backward()
    assert loss == 0
    assert not preds.grad.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_low_precision_gradients_equal_the_rounded_exact_gradients(dtype, any_backend, device):
    preds, target = (torch.randn(40, 3, device=device).to(dtype) for _ in range(2))
    tp.Loss("mse", backend=any_backend)(preds.requires_grad_(), target).backward()
    assert torch.equal(preds.grad, ((preds.double() - target.double()) / 60).float().to(dtype))


@pytest.mark.parametrize(("score", "cause"), [("sagr", "no gradient"), ("bias", "Neither")])
def test_loss_rejects_a_score_without_gradient_or_direction(score, cause):
    with pytest.raises(ValueError, match=cause):
        tp.Loss(score)


def test_weighted_mean_has_the_analytic_weight_gradient(any_backend):
    weight = torch.ones(2, requires_grad=True)
    tp.Loss("mse", backend=any_backend)([1.0, 3.0], [0.0, 0.0], weight=weight).backward()
    assert_close(weight.grad, [-2, 2])


@pytest.mark.parametrize("shape", [(4,), (4, 5), (4, 5, 3)], ids=["sequence", "row", "element"])
def test_weight_gradients_match_a_reference_also_at_zero(shape, backend):
    preds, target = torch.randn(2, 4, 5, 3, dtype=torch.float64)
    weight = torch.rand(shape, dtype=torch.float64)
    weight[1] = 0
    weight.requires_grad_()
    normalized = weight.view(*shape, *[1] * (3 - len(shape))).expand(4, 5, 3)
    normalized = normalized / normalized.sum((0, 1))
    deviations = target - (normalized * target).sum((0, 1))
    mse, variance = (
        (normalized * residual**2).sum((0, 1)) for residual in (preds - target, deviations)
    )
    actual = tp.functional.r2_score(preds, target, weight=weight, backend=backend)
    reference = (1 - mse / variance).mean()
    assert_close(*(torch.autograd.grad(value, weight)[0] for value in (actual, reference)))


def test_zero_weight_excludes_an_invalid_row_from_the_gradients(backend):
    preds = torch.tensor([1.0, 3.0, torch.nan, 2.0], requires_grad=True)
    std, weight = torch.tensor([1.0, 1, 1, -1]), torch.tensor([1.0, 1, 0, 0], requires_grad=True)
    tp.functional.gaussian_nll(
        preds, torch.zeros(4), std, weight=weight, backend=backend
    ).backward()
    assert_close(weight.grad, [-1, 1, 0, 0], 1e-6)
    assert_close(preds.grad, [0.5, 1.5, 0, 0], 1e-6)


def test_piecewise_constant_scores_are_differentiable_in_their_continuous_inputs(backend):
    preds, target = torch.tensor([1.0, -1.0]), torch.ones(2)
    weight = torch.ones(2, requires_grad=True)
    tp.functional.sign_agreement(preds, target, weight=weight, backend=backend).backward()
    assert_close(weight.grad, [0.25, -0.25])
    confidence = torch.tensor([0.75, 0.25], requires_grad=True)
    ece = tp.functional.expected_calibration_error(preds, target, confidence, 0.5, backend=backend)
    ece.backward()
    assert_close(confidence.grad, [-0.5, 0.5])


def test_a_median_in_a_sum_of_losses_raises_in_backward(backend):
    preds, target = torch.randn(5, requires_grad=True), torch.randn(5)
    loss = preds.sum() + tp.functional.median_absolute_error(preds, target, backend=backend)
    with pytest.raises(NotImplementedError, match="median_ae"):
        loss.backward()


@pytest.mark.parametrize("name", ["scale", "output_weights"])
def test_an_option_that_requires_a_gradient_raises(name):
    with pytest.raises(ValueError, match="requires_grad"):
        tp.Loss("mse", **{name: torch.ones(3, requires_grad=True)})


@pytest.mark.parametrize(
    ("key", "options", "shape", "warning_count"),
    [
        ("ccc", {}, (1, 3), 1),
        ("ccc", {}, (2, 3), 0),
        ("ccc", {"reduction": "pooled"}, (1, 3), 0),
        ("ccc", {"per_sample": True}, (8, 1, 3), 1),
        ("r2", {}, (1, 3), 1),
        ("r2_robust", {}, (1, 3), 1),
        ("nrmse", {"normalization": "std"}, (1, 3), 1),
        ("nrmse", {}, (1, 3), 0),
        ("pearson", {}, (2, 3), 1),
        ("pearson", {}, (3, 3), 0),
        ("cosine_mean", {}, (8, 1), 1),
        ("cosine_mean", {}, (1, 3), 0),
        ("mse", {}, (1, 1), 0),
    ],
)
def test_a_loss_warns_once_if_the_shape_allows_no_gradient(key, options, shape, warning_count):
    loss, preds = tp.Loss(key, **options), torch.randn(shape, requires_grad=True)
    with warnings.catch_warnings(record=True, action="always") as records:
        loss(preds, torch.randn(shape)).backward()
        loss(preds.double(), torch.randn(shape))
    assert sum("zero gradient" in str(record.message) for record in records) == warning_count
    assert bool(preds.grad.abs().max() < 1e-6) == bool(warning_count)
