"""Functionals and metrics under torch's transforms and tracers."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, update_metric
from tests.utils.lightning_modules import compute_reference_r2, create_rows
from tests.utils.references import compute_expected

PREDS, TARGET = create_rows(40).values()


def compute_ccc(preds, target):
    return tp.functional.concordance_corrcoef(preds, target, scale=[1, 2, 3])


def compute_reference_ccc(preds, target=TARGET):
    return compute_expected("ccc", {"preds": preds, "target": target}).mean()


class CCCModule(nn.Module):
    def forward(self, preds, target):
        return compute_ccc(preds, target)


TRACERS = {
    "make_fx": lambda function: make_fx(function)(PREDS, TARGET),
    "make_fx, symbolic": lambda function: make_fx(function, tracing_mode="symbolic")(PREDS, TARGET),
    "functionalize": torch.func.functionalize,
    "compile": lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_functional_depends_on_its_input(tracer):
    assert_close(TRACERS[tracer](compute_ccc)(PREDS * 2, TARGET), compute_reference_ccc(PREDS * 2))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_depends_on_its_input(strict):
    exported = torch.export.export(CCCModule(), (PREDS, TARGET), strict=strict)
    assert_close(exported.module()(PREDS * 2, TARGET), compute_reference_ccc(PREDS * 2))


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_update_adds_each_batch_that_it_is_run_on(tracer):
    metric = tp.R2Score(3)

    def run_step(preds, target):
        return metric(preds, target)

    traced = TRACERS[tracer](run_step)
    metric.reset()
    traced(PREDS * 2, TARGET)
    assert_close(traced(PREDS, TARGET), compute_reference_r2({"preds": PREDS, "target": TARGET}))
    assert_close(
        metric.compute(),
        compute_reference_r2(
            {"preds": torch.cat([PREDS * 2, PREDS]), "target": TARGET.repeat(2, 1)}
        ),
    )


@pytest.mark.slow
def test_inductor_keeps_an_update_whose_result_is_unused():
    metric, loss = tp.R2Score(3), tp.Loss("ccc")

    @torch.compile(fullgraph=True)
    def run_step(preds, target):
        metric.update(preds, target)
        return loss(preds, target)

    assert_close(run_step(PREDS.clone().requires_grad_(), TARGET), 1 - compute_reference_ccc(PREDS))
    assert_close(metric.compute(), compute_reference_r2({"preds": PREDS, "target": TARGET}))


def test_grad_jvp_and_vmap_match_eager_results():
    (gradient,) = torch.autograd.grad(
        compute_ccc(leaf := PREDS.clone().requires_grad_(), TARGET), leaf
    )
    assert_close(torch.func.grad(compute_ccc)(PREDS, TARGET), gradient)
    assert_close(
        torch.func.jvp(lambda preds: compute_ccc(preds, TARGET), (PREDS,), (TARGET,))[1],
        (gradient * TARGET).sum(),
    )
    with torch.autograd.forward_ad.dual_level():
        dual = compute_ccc(torch.autograd.forward_ad.make_dual(PREDS, TARGET), TARGET)
        assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, (gradient * TARGET).sum())
    slices = PREDS.view(4, 10, 3), TARGET.view(4, 10, 3)
    assert_close(
        torch.vmap(compute_ccc)(*slices),
        [compute_reference_ccc(*pair) for pair in zip(*slices, strict=True)],
    )


def test_fake_tensors_give_a_fake_result_and_add_nothing():
    metric = update_metric(tp.R2Score(3), {"preds": PREDS, "target": TARGET})
    with FakeTensorMode():
        fake = torch.empty(5, 3)
        assert compute_ccc(fake, fake).shape == metric(fake, fake).shape == ()
    assert_close(metric.compute(), compute_reference_r2({"preds": PREDS, "target": TARGET}))


def test_options_may_change_between_calls_of_a_full_graph():
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def compute_error(preds, target, scale):
        return tp.functional.mean_absolute_error(preds, target, scale=scale)

    for scale in (2.0, 3.0, 4.0):
        assert_close(compute_error(PREDS, TARGET, scale), scale * (PREDS - TARGET).abs().mean())


def run_in_fake_mode(function):
    with FakeTensorMode(allow_non_fake_inputs=True):
        function()


STATE_TRACERS = {
    "fake": run_in_fake_mode,
    "make_fx": lambda function: make_fx(lambda tensor: (function(), tensor + 1)[1])(PREDS),
    "functionalize": lambda function: torch.func.functionalize(
        lambda tensor: (function(), tensor)[1]
    )(PREDS),
    "grad": lambda function: torch.func.grad(lambda tensor: (function(), tensor.sum())[1])(PREDS),
}
STATE_READERS = {
    "compute": lambda metric: metric.compute(),
    "report": lambda metric: metric.report(),
    "merge_state": lambda metric: metric.merge_state(metric),
}
STATE_WRITERS = {
    "reset": lambda metric: metric.reset(),
    "load_state_dict": lambda metric: metric.load_state_dict(metric.state_dict()),
}


@pytest.mark.parametrize("tracer", STATE_TRACERS)
@pytest.mark.parametrize("method", STATE_READERS | STATE_WRITERS)
@pytest.mark.parametrize("key", ["mae", "median_ae"])
def test_state_access_under_a_tracer_raises_and_preserves_the_state(tracer, method, key):
    metric = update_metric(tp.Suite([key]), {"preds": PREDS, "target": TARGET})
    before = metric.compute()
    with pytest.raises((RuntimeError, ValueError)):
        STATE_TRACERS[tracer](lambda: (STATE_READERS | STATE_WRITERS)[method](metric))
    assert metric.update_count == 1
    assert_close(metric.compute(), before)


def test_a_first_compute_in_fake_mode_does_not_affect_the_shared_kernels():
    metric = update_metric(
        tp.MeanAbsoluteError(scale=7), {"preds": torch.ones(3), "target": torch.zeros(3)}
    )
    with pytest.raises(RuntimeError, match="FakeTensorMode"):
        run_in_fake_mode(metric.compute)
    assert_close(metric.compute(), 7)


def test_a_metric_built_in_fake_mode_accumulates_real_batches():
    tp.R2Score(3).update(PREDS, TARGET)
    with FakeTensorMode(allow_non_fake_inputs=True):
        metric = tp.R2Score(3)
    with pytest.raises(RuntimeError, match="no storage"):
        metric.compute()
    metric.update(PREDS, TARGET)
    assert_close(metric.compute(), compute_reference_r2({"preds": PREDS, "target": TARGET}))


def test_fake_inputs_outside_their_mode_raise():
    fake = FakeTensorMode(allow_non_fake_inputs=True).from_tensor(PREDS)
    with pytest.raises(TypeError, match="fake tensor"):
        tp.MedianAbsoluteError().update(fake, fake)
