"""Appliance presets and `on_off_status`."""

from itertools import groupby

import numpy as np
import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close


def compute_reference_status(is_on, min_on, min_off):
    runs = [(state, len(list(run))) for state, run in groupby(is_on)]
    filled = [
        state or (0 < index < len(runs) - 1 and length < min_off)
        for index, (state, length) in enumerate(runs)
        for _ in range(length)
    ]
    runs = [(state, len(list(run))) for state, run in groupby(filled)]
    return [state and length >= min_on for state, length in runs for _ in range(length)]


@pytest.mark.parametrize("seed", range(10))
def test_on_off_status_fills_short_gaps_and_then_removes_short_runs(seed):
    rng = np.random.default_rng(seed)
    power, (min_on, min_off) = rng.integers(4, size=(2, 60, 3)), rng.integers(30, size=(2, 3))
    status = tp.on_off_status(power, [1, 2, 3], min_on, min_off, 6)
    for series, output in np.ndindex(2, 3):
        is_on = power[series, :, output] >= output + 1
        assert status[series, :, output].tolist() == compute_reference_status(
            is_on, min_on[output] / 6, min_off[output] / 6
        )
    channels_first = tp.on_off_status(power.swapaxes(1, 2), [1, 2, 3], min_on, min_off, 6, dim=1)
    assert torch.equal(channels_first, status.transpose(1, 2))


def test_on_off_status_uses_preset_durations_and_preserves_nan():
    power = torch.tensor([0, 900, 0, 0, 0, 0, 0, 900, 900, 0, 900, torch.nan, 0])
    status = tp.on_off_status(power, "microwave", sample_period=6)
    assert_close(status, [0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, np.nan, 0])
    assert tp.APPLIANCES["washing_machine"] == (20, 2500, 1800, 160)
    with pytest.raises(TypeError, match="sample_period"):
        tp.on_off_status(power, "microwave")
    with pytest.raises(ValueError, match=r"no preset for 'toaster'.*`min_off`"):
        tp.on_off_status(power, {"toaster": 500}, sample_period=6)
