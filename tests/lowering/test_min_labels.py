"""An output with fewer than `min_labels` labels is undefined."""

import numpy as np
import pytest
from sklearn.metrics import r2_score

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, create_random_batch, split_batch, update_metric


@pytest.fixture
def sparse_batch(rng):
    """Return a batch whose last output has two labels, and the R² of the other outputs."""
    batch = create_random_batch(rng)
    batch["target"][2:, 2] = np.nan
    return batch, r2_score(batch["target"][:, :2], batch["preds"][:, :2], multioutput="raw_values")


def test_sparse_output_is_excluded_from_the_mean(sparse_batch, backend, rng):
    batch, expected = sparse_batch
    options = {"min_labels": 3, "backend": backend}
    metric = update_metric(tp.R2Score(**options), *split_batch(batch, rng))
    assert_close(metric.compute(), expected.mean())
    assert_close(tp.functional.r2_score(**batch, reduction="none", **options), [*expected, np.nan])


def test_labels_are_counted_without_their_weights(sparse_batch):
    batch, _ = sparse_batch
    for weight, min_labels, is_defined in ((100.0, 3, False), (0.01, 2, True)):
        metric = tp.R2Score(reduction="none", min_labels=min_labels)
        assert metric(**batch, weight=np.full(120, weight))[2].isfinite() == is_defined


def test_report_names_the_label_count_as_a_cause(sparse_batch):
    suite = update_metric(tp.RegressionMetrics(min_labels=3, scores=["mae"]), sparse_batch[0])
    (entry,) = suite.summary()["undefined"]
    assert entry["reason"] == "fewer than 3 labels"


def test_nonfinite_prediction_of_a_sparse_output_reaches_the_mean(sparse_batch):
    batch, _ = sparse_batch
    batch["preds"][0, 2] = np.nan
    assert tp.MeanAbsoluteError(min_labels=3)(**batch).isnan()
