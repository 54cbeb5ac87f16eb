"""Tests for objects that are arguments of a spawned process."""

import torch
from torch.testing import assert_close

import torchmetrics_pad as tp


def check_received_objects(_, metrics, snapshot, batch, expected_values):
    assert snapshot.get_value("ccc") == metrics[0].snapshot().get_value("ccc")
    for metric, expected in zip(metrics, expected_values, strict=True):
        assert_close(metric.compute(), expected)
        metric.update(batch[0] + 1, batch[1])


def test_spawned_process_receives_a_copy_of_each_state():
    torch.manual_seed(0)
    batch = torch.randn(2, 50, 3)
    metrics = [tp.PADMetrics(), tp.R2Score(3), tp.SpearmanCorrCoef(3), tp.Bootstrap(tp.R2Score(3))]
    for metric in metrics:
        metric.update(*batch)
    expected_values = [metric.compute() for metric in metrics]
    arguments = (metrics, metrics[0].snapshot(), batch, expected_values)
    torch.multiprocessing.spawn(check_received_objects, arguments)
    assert_close([metric.compute() for metric in metrics], expected_values)
