"""`mc_dropout` and `confidence_from_std`."""

import pytest
import torch
from torch import nn

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close


def test_mc_dropout_enables_only_dropout_and_restores_training_modes():
    model = nn.Sequential(nn.BatchNorm1d(2, eps=1e-12), nn.Dropout(0.2), nn.Identity())
    model[1].eval()
    mean, std = tp.mc_dropout(model, torch.full((50, 2), 4.0), 400)
    assert mean.mean() == pytest.approx(4, rel=0.02)
    assert std.mean() == pytest.approx(4 * (0.2 / 0.8) ** 0.5, rel=0.02)
    assert model[0].num_batches_tracked == 0
    with pytest.raises(RuntimeError):
        tp.mc_dropout(model, torch.ones(5, 7), 2)
    assert [module.training for module in model.modules()] == [True, True, False, True]


def test_mc_dropout_enables_dropout_inside_transformer_layers():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True).eval()
    assert tp.mc_dropout(layer, {"src": torch.randn(2, 5, 8)}, 5)[1].mean() > 0.05
    with pytest.raises(ValueError, match="no dropout layer"):
        tp.mc_dropout(nn.Linear(2, 2), torch.ones(2), 5)


@pytest.mark.parametrize("per_output", [False, True])
def test_confidence_from_the_true_std_is_calibrated(per_output):
    std, tolerance = torch.rand(50_000, 3), [0.3, 0.5, 0.9]
    std[0] = 0
    confidence = tp.confidence_from_std(std, tolerance, per_output=per_output)
    metric = tp.ExpectedCalibrationError(3, tolerance=tolerance, per_output=per_output)
    assert metric(torch.randn_like(std) * std, std * 0, confidence) < 0.01
    assert (confidence[0] == 1).all()


@pytest.mark.parametrize(("entry", "options"), [("logits", {}), ("valence", {"key": "valence"})])
def test_mc_dropout_accepts_a_model_that_returns_a_mapping(entry, options):
    class Model(torch.nn.Dropout):
        def forward(self, values):
            return {"loss": values.sum(), "hidden": values, entry: super().forward(values)}

    mean, std = tp.mc_dropout(Model(), {"values": torch.ones(3)}, 2000, **options)
    assert_close(torch.stack([mean, std]), torch.ones(2, 3), 0.1)


class FirstOutput(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *inputs):
        return self.layer(*inputs)[0]


@pytest.mark.parametrize("cls", [nn.RNN, nn.GRU, nn.LSTM, nn.MultiheadAttention])
def test_mc_dropout_samples_equal_passes_in_training_mode(cls):
    is_attention = cls is nn.MultiheadAttention
    model = FirstOutput(cls(4, 2, dropout=0.5) if is_attention else cls(4, 4, 2, dropout=0.5))
    inputs = (torch.randn(5, 3, 4),) * (3 if is_attention else 1)
    torch.manual_seed(1)
    with torch.no_grad():
        expected = torch.stack([model(*inputs) for _ in range(6)], -1)
    torch.manual_seed(1)
    assert_close(tp.mc_dropout(model.eval(), inputs, 6, return_samples=True), expected, 1e-6)
    assert expected.std(-1).mean() > 0.01
    assert not model.layer.training


def test_mc_dropout_enables_the_declared_layer_types():
    class FunctionalDropout(nn.Module):
        def forward(self, values):
            return nn.functional.dropout(values, 0.5, self.training)

    _, std = tp.mc_dropout(FunctionalDropout(), torch.ones(500), layer_types=[FunctionalDropout])
    assert std.mean() == pytest.approx(1, rel=0.05)
