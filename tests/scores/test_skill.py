"""Skill scores, and inputs that are scaled as `preds` is."""

import pickle

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, create_random_batch, update_metric
from torchmetrics_pad import formula as f

KEYS = ["mae_skill", "mse_skill"]


@pytest.fixture
def batch(rng):
    return create_random_batch(rng, 40) | {"reference": rng.normal(3, 1, (40, 3))}


def compute_skills(preds, target, reference):
    errors = zip(KEYS, (sk.mean_absolute_error, sk.mean_squared_error), strict=True)
    return {
        key: np.mean(
            1
            - error(target, preds, multioutput="raw_values")
            / error(target, reference, multioutput="raw_values")
        )
        for key, error in errors
    }


@pytest.mark.parametrize("cls", [tp.RegressionMetrics, tp.PADMetrics])
def test_the_reference_is_scaled_and_clamped_as_preds_is(cls, batch, any_backend, device):
    scale = np.array([2, 0.5, -4])
    suite = cls(scores=KEYS, scale=scale, offset=1, clamp=(2, 4), backend=any_backend).to(device)
    suite.update(**{name: (value - 1) / scale for name, value in batch.items()})
    clamped = {name: batch[name].clip(2, 4) for name in ("preds", "reference")}
    assert_close({key: suite.compute()[key] for key in KEYS}, compute_skills(**batch | clamped))


def test_a_nonfinite_reference_gives_nan_unless_it_is_masked(batch):
    batch["reference"][0] = np.nan
    suite = update_metric(tp.Suite(["mae", *KEYS]), batch)
    with pytest.warns(UserWarning, match="`reference` had infinite or NaN values"):
        assert [value.isnan().item() for value in suite.compute().values()] == [False, True, True]
    expected = compute_skills(**{name: value[1:] for name, value in batch.items()})
    assert_close(tp.Suite(KEYS)(**batch, mask=np.arange(40) > 0), expected)


def test_an_output_with_a_perfect_reference_is_undefined(batch):
    batch["reference"][:, 0] = batch["target"][:, 0]
    expected = compute_skills(**{name: value[:, 1:] for name, value in batch.items()})
    assert_close(tp.Suite(KEYS)(**batch), expected)


def test_stitched_windows_are_scaled_once(batch):
    stitched = tp.Stitched(tp.Suite(KEYS, 3, scale=2, offset=1), 40)
    windows = {name: (value - 1) / 2 for name, value in batch.items()} | {"position": np.arange(40)}
    assert_close(update_metric(stitched, windows, windows).compute(), compute_skills(**batch))


def test_a_formula_declares_an_optional_prediction():
    @f.score("Prior")
    def prior(x):
        value = x.input("prior", optional=True, is_prediction=True)
        return f.mean(f.where(value > 0, value, -1))

    metric = pickle.loads(pickle.dumps(prior.metric(scale=2, offset=1)))
    assert metric([0.0], [0.0], prior=[3.0]) == 7
    assert metric([0.0], [0.0]) == -1


def test_the_callback_passes_the_reference(batch):
    class Model(pl.LightningModule):
        def validation_step(self, rows):
            return rows

    rows = torch.utils.data.StackDataset(**batch)
    callback = tp.MetricsCallback(tp.Suite(KEYS), stages=["val"])
    trainer = pl.Trainer(
        accelerator="cpu", callbacks=[callback], logger=False, enable_progress_bar=False
    )
    (logged,) = trainer.validate(Model(), torch.utils.data.DataLoader(rows, 16), verbose=False)
    assert_close({key: logged[f"val/{key}"] for key in KEYS}, compute_skills(**batch), 1e-6)
