"""The figures of a metric show its values, and display names literally."""

from itertools import pairwise

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.text import Text

import torchmetrics_pad as tp
from tests.utils.helpers import (
    assert_close,
    build_metric,
    create_random_batch,
    get_extra_input_names,
    update_metric,
)
from tests.utils.references import compute_expected
from tests.utils.special_names import SPECIAL_NAMES
from torchmetrics_pad.reporting.plotting.style import render_rgb

EXPECTED_FIGURES = {
    tp.RegressionMetrics: {"scores"},
    tp.CalibrationMetrics: {"reliability"},
    tp.UncertaintyMetrics: {"scores", "coverage"},
    tp.PADMetrics: {"scores", "reliability", "coverage"},
    tp.NILMMetrics: {"scores", "energy", "confusion"},
}


def create_figures(cls, rng, wrap=lambda metric: metric, **inputs):
    batch = create_random_batch(rng, extra_inputs=get_extra_input_names(cls))
    metric = update_metric(wrap(build_metric(cls)), batch | inputs)
    return metric, metric.figures(), batch


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cls", EXPECTED_FIGURES, ids=lambda cls: cls.__name__)
@pytest.mark.parametrize("has_rows", [True, False])
def test_figures_render_without_changing_global_matplotlib_state(cls, has_rows, rng):
    initial_state = dict(matplotlib.rcParams), pyplot.get_fignums()
    figures = create_figures(cls, rng)[1] if has_rows else build_metric(cls).figures()
    assert set(figures) == EXPECTED_FIGURES[cls]
    assert all(render_rgb(figure).std() > 5 for figure in figures.values())
    assert (dict(matplotlib.rcParams), pyplot.get_fignums()) == initial_state


def test_reliability_diagram_shows_the_bins(rng):
    metric, figures, _ = create_figures(tp.CalibrationMetrics, rng)
    (top, bottom), bins = figures["reliability"].axes, metric.bins()
    assert_close(top.lines[0].get_xydata(), [[0, 0], [1, 1]])
    assert_close(top.lines[1].get_xydata().T, np.stack([bins["confidence"], bins["accuracy"]]))
    assert_close([bar.get_height() for bar in bottom.patches], bins["count"])
    assert f"ECE = {metric.compute()['ece']:.4f}" in top.get_title()


def test_coverage_curve_matches_interval_ece(rng):
    _, figures, batch = create_figures(tp.UncertaintyMetrics, rng)
    coverage_errors = [
        abs(np.diff(line.get_xydata())).mean() for line in figures["coverage"].axes[0].lines[1:]
    ]
    assert_close(coverage_errors, compute_expected("interval_ece", batch))


def test_nilm_figures_show_energies_and_confusion_counts(rng):
    _, figures, batch = create_figures(tp.NILMMetrics, rng)
    energies = np.r_[
        compute_expected("energy_true_wh", batch), compute_expected("energy_pred_wh", batch)
    ]
    assert_close([bar.get_width() for bar in figures["energy"].axes[0].patches], energies)
    counts = np.stack([compute_expected(key, batch) for key in ("tp", "fn", "fp", "tn")], 1)
    assert [int(text.get_text()) for text in figures["confusion"].axes[0].texts] == list(
        counts.flat
    )


def test_figures_show_intervals_and_sorted_groups(rng):
    def wrap(metric):
        return tp.Bootstrap(tp.Grouped(metric, 6))

    metric, figures, batch = create_figures(
        tp.RegressionMetrics, rng, wrap, group=np.arange(120) // 20
    )
    result = metric.compute()
    assert_close(
        figures["scores"].axes[0].lines[0].get_xdata(), [result["a/mae_low"], result["a/mae_high"]]
    )
    per_group = abs(batch["preds"] - batch["target"]).reshape(6, -1).mean(1)
    groups = figures["groups"].axes[0]
    assert_close(groups.lines[0].get_xdata(), np.sort(per_group))
    names = [label.get_text() for label in groups.get_yticklabels()]
    assert names == [f"{group} (20)" for group in np.argsort(per_group)]


@pytest.mark.filterwarnings("ignore:Glyph")  # A Chinese font may not be installed.
@pytest.mark.parametrize(
    "names", [SPECIAL_NAMES[:7], ["alone"], [f"sensor {index}" for index in range(50)]]
)
def test_output_names_are_literal_and_do_not_overlap(names, rng):
    metric = tp.UncertaintyMetrics(names=names)
    figures = update_metric(
        metric, create_random_batch(rng, output_count=len(names), extra_inputs=["std"])
    ).figures()
    for figure in figures.values():
        render_rgb(figure)  # This would raise if "$x^$" were parsed as math text.
    labels = figures["scores"].axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == names
    assert not any(
        upper.get_window_extent().overlaps(lower.get_window_extent())
        for upper, lower in pairwise(labels)
    )
    if len(names) < 50:
        assert set(names) <= {text.get_text() for text in figures["coverage"].findobj(Text)}
