"""`plot_series` selects activations, labels time, and rejects inputs that do not match."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from matplotlib import dates

import torchmetrics_pad as tp
from torchmetrics_pad.reporting.plotting.style import render_rgb

LENGTH = 6000
TARGET = np.zeros((LENGTH, 2))
TARGET[:5] = TARGET[5000:5100] = np.nan
for start in range(100, 600, 100):
    TARGET[start : start + 5, 0] = 3000


def create_model(gains=(0.9, 1.0, 0.1, 0.8, 0.7), target=TARGET, suite=None):
    preds = np.nan_to_num(target)
    preds[100:600, 0] *= np.repeat(gains, 100)
    suite = suite or tp.NILMMetrics(["kettle", "fridge"], sample_period=60)
    metric = tp.Stitched(suite, LENGTH)
    metric.update(preds, target, position=range(LENGTH))
    return metric


def test_default_shows_the_best_the_median_and_a_missed_activation():
    metric = create_model()
    for figure in (tp.plot_series({"ours": metric}), metric.figures()["series"]):
        *kettle, fridge = figure.axes
        assert [ax.get_title("right") for ax in kettle] == [
            "best, from position 190",
            "median, from position 390",
            "missed, from position 290",
        ]
        assert [ax.lines[0].get_ydata().max() for ax in kettle] == [3000, 2400, 300]
        assert (kettle[0].get_xlabel(), kettle[0].get_ylabel()) == ("Time (min)", "Power (W)")
        assert fridge.get_xlabel() == "Time (days)"  # It is never on, so it is shown whole.


@pytest.mark.parametrize(
    "start_time",
    [
        "2013-09-22 02:00+02:00",
        datetime(2013, 9, 22),
        pd.Timestamp("2013-09-22 01:00", tz="Europe/London"),
        np.datetime64("2013-09-22T00:00:00.000000000"),
    ],
)
def test_range_shows_every_model_and_the_mains_at_clock_time(start_time):
    models = {"ours": create_model(), "_$a^$": create_model([0.5] * 5)}
    mains = pd.Series(np.arange(LENGTH) + 9000.0)
    figure = tp.plot_series(models, start=90, stop=120, mains=mains, start_time=start_time)
    kettle, _ = figure.axes
    assert [line.get_ydata().max() for line in kettle.lines] == [2700, 1500]
    expected_start = dates.date2num(datetime(2013, 9, 22, 1, 30, tzinfo=UTC))
    minutes = (kettle.lines[0].get_xdata() - expected_start) * 1440
    assert minutes == pytest.approx(np.arange(30), abs=1e-6)
    target_fill, mains_fill = (fill.get_paths()[0].vertices[:, 1] for fill in kettle.collections)
    assert (target_fill.max(), mains_fill.max()) == (3000, 9119)
    assert 3000 < kettle.get_ylim()[1] < 4000
    assert [text.get_text() for text in figure.legends[0].texts] == ["Mains", "True", *models]
    assert render_rgb(figure).std() > 0


def test_activation_with_negligible_energy_is_not_shown():
    target = TARGET.copy()
    target[1000:1100, 1] = target[2000, 1] = 90
    *_, last_kettle, fridge = tp.plot_series({"ours": create_model(target=target)}).axes
    assert last_kettle.get_title("right").startswith("missed")
    assert fridge.get_title("right") == "from position 976"


def test_metric_without_thresholds_is_shown_whole_with_its_peaks():
    metric = create_model(suite=tp.MeanAbsoluteError(2))
    first, _ = tp.plot_series({"ours": metric}).axes
    assert (first.get_xlabel(), first.get_ylabel()) == ("Position", "Value")
    assert np.nanmax(first.lines[0].get_ydata()) == 3000
    with pytest.raises(ValueError, match="as `sample_period`"):
        tp.plot_series({"ours": metric}, start_time="2013-09-22")
    assert tp.plot_series({"ours": metric}, sample_period=6).axes[0].get_xlabel() == "Time (h)"


def test_invalid_arguments_raise():
    metric = create_model()
    for models, options, message in [
        (metric, {}, "must map names"),
        ({"ours": metric.stitched()}, {}, "must be a `Stitched`"),
        ({"ours": tp.Stitched(tp.MeanError(), 5)}, {}, "no series to draw"),
        ({"ours": metric, "other": create_model(target=TARGET * 2)}, {}, "other targets"),
        ({"ours": metric, "other": create_model(suite=tp.MeanError(2))}, {}, "has the outputs"),
        ({"ours": metric}, {"start": LENGTH}, "select nothing"),
        ({"ours": metric}, {"mains": [1.0]}, "6,000 positions"),
        ({"ours": metric}, {"start_time": 1_378_000_000}, "ISO 8601"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            tp.plot_series(models, **options)
