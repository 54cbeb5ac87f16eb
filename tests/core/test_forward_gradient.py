"""The autograd graph of the value that a metric's `forward` returns."""

import copy
import pickle
import weakref

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

import torchmetrics_pad as tp
from tests.utils.helpers import (
    assert_close,
    build_metric,
    create_random_batch,
    get_extra_input_names,
    to_tensors,
)
from tests.utils.references import CASES
from torchmetrics_pad import formula as f

PREDS, TARGET = torch.randn(2, 9, 2, dtype=torch.float64, generator=torch.manual_seed(0))


def compute_gradient(function, preds=PREDS):
    preds = preds.clone().requires_grad_()
    return torch.autograd.grad(function(preds), preds)[0]


def compute_ccc(preds):
    covariance = ((preds - preds.mean(0)) * (TARGET - TARGET.mean(0))).mean(0)
    variances = preds.var(0, correction=0) + TARGET.var(0, correction=0)
    return (2 * covariance / (variances + (preds - TARGET).mean(0) ** 2)).mean()


@pytest.mark.parametrize(
    "cls", [cls for cls in CASES if cls.is_differentiable], ids=lambda cls: cls.__name__
)
def test_forward_has_the_gradient_of_the_functional(cls, device, rng):
    _, name, _, options = CASES[cls]
    inputs = to_tensors(
        create_random_batch(rng, 10, extra_inputs=get_extra_input_names(cls)), device
    )
    sources = [tensor.requires_grad_() for tensor in inputs.values()]
    values = build_metric(cls)(**inputs), getattr(tp.functional, name)(**inputs, **options)
    actual, expected = (
        torch.autograd.grad(value, sources, materialize_grads=True) for value in values
    )
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


def test_metric_arithmetic_trains_on_every_term():
    loss = tp.MeanSquaredError() + 1 - tp.ConcordanceCorrCoef()
    expected = compute_gradient(lambda preds: ((preds - TARGET) ** 2).mean() - compute_ccc(preds))
    assert_close(compute_gradient(lambda preds: loss(preds, TARGET)), expected)


def test_per_output_values_have_correct_second_derivatives():
    metric = tp.ConcordanceCorrCoef(reduction="none")
    assert torch.autograd.gradgradcheck(
        lambda preds: metric(preds, TARGET), PREDS.clone().requires_grad_()
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda metric, preds: metric(preds, TARGET.numpy()),
        lambda metric, preds: metric(list(preds), target=TARGET, mask=None),
        lambda metric, preds: metric(preds, torch.inference_mode()(torch.clone)(TARGET)),
        lambda metric, preds: metric(preds, TARGET).mul_(1),
    ],
    ids=["array", "list", "inference tensor", "in place"],
)
def test_every_input_type_preserves_the_gradient(call):
    actual = compute_gradient(lambda preds: call(tp.ConcordanceCorrCoef(), preds))
    assert_close(actual, compute_gradient(compute_ccc))


def test_single_row_gradient_uses_the_output_count_of_the_metric():
    metric = tp.MeanSquaredError(2, reduction="sum")
    actual = compute_gradient(lambda preds: metric(preds, TARGET[0]), PREDS[0])
    assert_close(actual, 2 * (PREDS[0] - TARGET[0]))


def test_is_differentiable_follows_the_formula():
    smooth = f.score("Smooth")(lambda x: f.mean(x.error**2)).metric()
    stepwise = f.score("Stepwise")(lambda x: f.mean(x.error > 0)).metric()
    assert pickle.loads(pickle.dumps(smooth)).is_differentiable
    assert not stepwise.is_differentiable
    assert not tp.SpearmanCorrCoef.is_differentiable


def test_the_metric_keeps_no_reference_to_the_graph():
    metric, preds = tp.R2Score(), PREDS.clone().requires_grad_() * 2
    assert metric(preds, TARGET).requires_grad
    reference = weakref.ref(preds)
    del preds
    assert reference() is None
    assert not copy.deepcopy(metric).compute().requires_grad


def test_a_subclass_that_transforms_its_inputs_raises_in_backward():
    class DoubledError(tp.MeanAbsoluteError):
        def update(self, preds, target):
            super().update(2 * preds, 2 * target)

    with pytest.raises(NotImplementedError, match="overrides"):
        compute_gradient(lambda preds: preds.sum() + DoubledError()(preds, TARGET))


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda function: compute_gradient(
            torch.compile(function, fullgraph=True, backend="aot_eager")
        ),
        lambda function: torch.func.grad(function)(PREDS),
    ],
    ids=["dynamo", "func.grad"],
)
def test_a_transformed_forward_has_the_gradient_and_adds_the_batch_once(differentiate):
    metric = tp.ConcordanceCorrCoef()
    assert_close(differentiate(lambda preds: metric(preds, TARGET)), compute_gradient(compute_ccc))
    assert metric.update_count == 1
    assert_close(metric.compute(), compute_ccc(PREDS))


def test_vmap_scores_each_slice_and_forward_mode_has_a_tangent():
    metric, batches = tp.MeanSquaredError(), (PREDS.view(3, 3, 2), TARGET.view(3, 3, 2))
    assert_close(torch.vmap(metric)(*batches), (PREDS - TARGET).view(3, 6).square().mean(1))
    _, tangent = torch.func.jvp(lambda preds: metric(preds, TARGET), (PREDS,), (TARGET,))
    assert_close(tangent, (2 * (PREDS - TARGET) * TARGET).mean())
    assert metric.update_count == 4


def test_an_undefined_value_that_is_only_logged_leaves_a_traced_loss_finite():
    metric = tp.PearsonCorrCoef()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(preds):
        return preds.sum(), metric(preds, TARGET)

    assert_close(compute_gradient(lambda preds: step(preds)[0], PREDS * 0), torch.ones(9, 2))


def test_a_trainer_optimizes_a_logged_metric_and_retains_no_graph():
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.bias, self.mse = torch.nn.Parameter(torch.zeros(())), tp.MeanSquaredError()
            self.references = []

        def training_step(self, batch, batch_idx):
            preds = self.bias + 0 * batch
            self.references.append(weakref.ref(preds))
            loss = self.mse(preds, batch)
            self.log("mse", self.mse, on_step=True, on_epoch=True)
            assert not self.mse._forward_cache.requires_grad
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.25)

    options = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, enable_model_summary=False, **options)
    trainer.fit(model := Model(), DataLoader(torch.ones(4), 2))
    assert_close(model.bias, 0.75)
    assert_close(trainer.callback_metrics["mse_epoch"], (1 + 0.25) / 2)
    assert all(reference() is None for reference in model.references)
