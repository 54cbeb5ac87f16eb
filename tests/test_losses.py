"""Combined losses, and losses that are called as Hugging Face's `Trainer` calls them."""

import pickle

import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, create_random_batch, to_tensors
from torchmetrics_pad import formula as f

WEIGHTS = {"ccc": 1.0, "mse": 0.5}


@f.score("Overshoot")
def overshoot(x, *, margin: float = 0.0):
    return f.mean(f.maximum(x.error - margin, 0))


def create_batch(rng, **options):
    batch = to_tensors(create_random_batch(rng, 24, missing_fraction=0.1, **options))
    batch["preds"].requires_grad_()
    return batch


def assert_same_value_and_gradient(actual, expected, preds):
    assert_close(actual, expected)
    upstream = torch.arange(1.0, 1 + actual.numel()).view_as(actual)
    assert_close(*(torch.autograd.grad(value, preds, upstream)[0] for value in (actual, expected)))


def test_combined_loss_equals_plain_torch(backend, rng):
    preds, target = torch.tensor(rng.normal(size=(2, 20, 3)), requires_grad=True)
    covariance = (preds * target).mean(0) - preds.mean(0) * target.mean(0)
    mse = (preds - target).square().mean(0)
    expected = (1 - 2 * covariance / (mse + 2 * covariance) + 0.5 * mse).mean()
    expected = expected + 2 * (preds - target - 0.1).relu().mean()
    loss = tp.Loss(WEIGHTS | {overshoot(margin=0.1): 2}, backend=backend)
    assert_same_value_and_gradient(loss(preds, target), expected, preds)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none", "pooled"])
def test_each_term_excludes_only_its_own_undefined_values(reduction, per_sample, rng):
    preds, target = (value.view(4, 6, 3) for value in create_batch(rng).values())
    target[0] = target[..., 1] = 3  # Pearson is undefined for this sample and for this output.
    weights, options = (
        {"pearson": 2, "mse": 0.5},
        {"reduction": reduction, "per_sample": per_sample},
    )
    terms = [weight * tp.Loss(key, **options)(preds, target) for key, weight in weights.items()]
    assert_same_value_and_gradient(tp.Loss(weights, **options)(preds, target), sum(terms), preds)


def test_terms_share_parameters_and_may_need_different_inputs(rng):
    batch = create_batch(rng, extra_inputs=["std"])
    preds, target, std = batch.values()
    loss = tp.Loss({"nll": 1, "cosine_mean": 3, overshoot: 2}, neutral=2.5, margin=0.2)
    expected = (
        tp.Loss("nll")(**batch)
        + 3 * tp.Loss("cosine_mean", neutral=2.5)(preds, target)
        + 2 * overshoot(preds, target, margin=0.2)
    )
    assert_same_value_and_gradient(loss(preds, target, std), expected, preds)


def test_point_score_reads_the_median_of_quantiles(rng):
    preds, target = create_batch(rng, extra_inputs=["quantiles"]).values()
    levels = [0.1, 0.5, 0.9]
    expected = tp.Loss("pinball", quantiles=levels)(preds, target)
    expected = expected + 2 * tp.Loss("mse")(preds[..., 1], target)
    actual = tp.Loss({"pinball": 1, "mse": 2}, quantiles=levels)(preds, target)
    assert_same_value_and_gradient(actual, expected, preds)


def test_combined_loss_with_a_local_score_survives_pickling(rng):
    @f.score("Cubic")
    def cubic(x):
        return f.mean(abs(x.error) ** 3)

    loss, batch = tp.Loss({"ccc": 1, cubic: 0.25}, ignore_minus_100=True), create_batch(rng)
    restored = pickle.loads(pickle.dumps(loss))
    assert repr(restored) == "Loss({'ccc': 1.0, 'cubic': 0.25}, ignore_minus_100=True)"
    assert restored(**batch) == loss(**batch)


def test_traced_losses_that_differ_only_in_weights_stay_distinct(rng):
    batch = create_batch(rng)
    for weight in (0.5, 2):
        loss = tp.Loss({"ccc": 1, "mse": weight})
        traced = torch.compile(loss, fullgraph=True, backend="eager")
        assert_same_value_and_gradient(traced(**batch), loss(**batch), batch["preds"])


@pytest.mark.parametrize(
    ("score", "options", "error", "message"),
    [
        ({}, {}, ValueError, "positive weight"),
        ({"mse": 0}, {}, ValueError, "positive weight"),
        ({"mse": 1, "ccc": -1}, {}, ValueError, r"score\['ccc'\]"),
        ({"mse": "1"}, {}, TypeError, r"score\['mse'\]"),
        (["mse", "ccc"], {}, TypeError, "mapping"),
        ({"mse": 1, "spearman": 1}, {}, ValueError, "`spearman`, which has no gradient"),
        ({"mse": 1, "bias": 1}, {}, ValueError, "lower `bias`"),
        (WEIGHTS, {"margin": 1}, TypeError, "unexpected argument `margin`"),
        ({"mse": 1, "cosine_mean": 1}, {"reduction": "none"}, ValueError, "`cosine_mean` computes"),
    ],
)
def test_invalid_terms_raise_an_error_that_names_the_cause(score, options, error, message):
    with pytest.raises(error, match=message):
        tp.Loss(score, **options)


def test_term_without_a_gradient_for_one_row_warns():
    with pytest.warns(UserWarning, match="'pearson'"):
        assert tp.Loss({"mse": 1, "pearson": 1})([3.0], [1.0]) == 4


def test_trainer_call_binds_outputs_in_order_and_skips_the_model_loss(rng):
    preds, target, std = create_batch(rng, extra_inputs=["std"]).values()
    loss = tp.Loss("nll")
    for outputs in ((preds, std), {"loss": None, "logits": preds, "std": std, "hidden": std[0]}):
        assert loss(outputs, target, num_items_in_batch=None) == loss(preds, target, std)
    with pytest.raises(ValueError, match='"labels"'):
        loss((preds, std), None, num_items_in_batch=None)


def test_trainer_call_treats_minus_100_as_compute_metrics_does():
    preds, labels = torch.tensor([[-61.0], [-61]]), torch.tensor([[-100.0], [-60]])
    with pytest.raises(ValueError, match="ignore_minus_100"):
        tp.Loss("mae")(preds, labels, num_items_in_batch=1)
    assert tp.Loss("mae", ignore_minus_100=True)(preds, labels, num_items_in_batch=1) == 1
    assert tp.Loss("mae", ignore_minus_100=False)(preds, labels, num_items_in_batch=1) == 20
    assert tp.Loss("mae", ignore_value=-100)(preds[:1], labels[:1], num_items_in_batch=0) == 0
