"""An option that would have no effect raises."""

import pytest
import torch

import torchmetrics_pad as tp

BATCH = torch.eye(2), torch.tensor([[1.0, 0.0], [1.0, 0.0]])
MODEL = torch.nn.Dropout()


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: tp.CosineSimilarity(reduction="sum"), "reduction"),
        (lambda: tp.functional.cosine_similarity(*BATCH, reduction="none"), "reduction"),
        (lambda: tp.Loss("r2_robust", output_weights=[1, 2]), "output_weights"),
        (lambda: tp.Loss("mse", reduction="none", output_weights=[1, 2]), "output_weights"),
        (lambda: tp.CalibrationMetrics(tolerance=1, reduction="pooled"), "reduction"),
        (lambda: tp.BrierScore(tolerance=1, n_bins=5), "n_bins"),
        (lambda: tp.Sharpness(tolerance=1), "tolerance"),
        (lambda: tp.functional.sharpness(*BATCH, [0.5, 0.5], tolerance=1), "tolerance"),
        (lambda: tp.GaussianNLL(level=0.5), "level"),
        (lambda: tp.Suite(["crps"], level=0.5), "level"),
        (lambda: tp.PADMetrics(n_bins=5), "n_bins"),
        (lambda: tp.PADMetrics(tolerance=1, min_std=0.1), "min_std"),
        (lambda: tp.mc_dropout(MODEL, BATCH[0], key="preds"), "key"),
    ],
)
def test_an_unused_option_raises(call, name):
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        call()


def test_a_reduction_applies_once_a_score_has_a_value_per_output():
    result = tp.Suite(["cosine_mean", "mae"], reduction="sum")(*BATCH)
    assert (result["cosine_mean"], result["mae"]) == (0.5, 1)
    brier = tp.BrierScore(tolerance=0.5, per_output=True, reduction="none")
    assert brier(*BATCH, torch.ones(2, 2)).tolist() == [0.5, 0.5]
