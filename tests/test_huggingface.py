"""`compute_metrics`, called directly with the arguments that a Trainer would pass."""

import numpy as np
import pytest
import torch

import torchmetrics_pad as tp


def test_sequence_padding_of_the_trainer_is_ignored():
    preds, labels = torch.ones(2, 3).numpy(), torch.tensor([[0.0, 0, 0], [3, -100, -100]]).numpy()
    assert tp.compute_metrics(tp.MeanAbsoluteError(dim=None))((preds, labels)) == {"mae": 1.25}


def test_unconcatenated_batches_are_all_scored():
    labels = [np.array([1.0, 2, 3, 4]), np.array([10.0, 20, 30, 40])]
    function = tp.compute_metrics(tp.Suite(["mae"]))
    assert function(([batch * 0 for batch in labels], labels)) == {"mae": 13.75}


@pytest.mark.parametrize(
    ("shape", "dim"), [((2, 1), -1), ((1, 2), -1), ((1, 2), None), ((1, 2, 1), 1), ((1, 1, 2), -1)]
)
def test_minus_100_requires_an_explicit_option_where_it_cannot_be_padding(shape, dim):
    labels = np.reshape([-100.0, -60.0], shape)

    def compute_mae(metric_options=None, **options):
        metric = tp.MeanAbsoluteError(dim=dim, **metric_options or {})
        return tp.compute_metrics(metric, **options)((labels * 0 - 61, labels))["mae"]

    with pytest.raises(ValueError, match="ignore_minus_100"):
        compute_mae()
    assert compute_mae(ignore_minus_100=False) == 20
    assert compute_mae(ignore_minus_100=True) == 1
    assert compute_mae({"ignore_value": -100}) == 1


@pytest.mark.parametrize(
    ("metric", "labels"),
    [
        (tp.R2Score(), ()),
        (tp.R2Score(), []),
        (tp.R2Score(), None),
        (tp.Grouped(tp.R2Score(), 2), np.ones(3)),
    ],
)
def test_missing_labels_raise_an_error_that_mentions_label_names(metric, labels):
    with pytest.raises(ValueError, match="label_names"):
        tp.compute_metrics(metric)((np.ones(3), labels))
