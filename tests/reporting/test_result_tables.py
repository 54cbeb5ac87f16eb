"""`Results` selects outputs, quotes published values, compares groups and writes wide tables."""

import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close
from torchmetrics_pad._validation import format_suggestion
from torchmetrics_pad.reporting.formatters.numbers import format_column
from torchmetrics_pad.reporting.plotting.style import render_rgb

NAMES, SITES = ["kettle", "=a_b"], ["north", "south", "empty"]
TARGET = np.random.default_rng(0).normal(size=(600, 2))
SITE_INDICES = np.arange(600) % 2


def create_predictions(noise, seed=0):
    return TARGET + noise * np.random.default_rng([seed, 1]).normal(size=TARGET.shape)


def create_run(preds, wrap=tp.Bootstrap, **inputs):
    metric = wrap(tp.RegressionMetrics(names=NAMES, scores=["mae", "r2"]))
    metric.update(preds, TARGET, **inputs)
    return metric


def create_grouped_run(preds, labels=SITES):
    return create_run(
        preds,
        lambda suite: tp.Grouped(tp.Bootstrap(suite), labels, by="site"),
        site=np.array(SITES)[SITE_INDICES],
    )


def apply_holm(sorted_p_values):
    factors = np.arange(len(sorted_p_values), 0, -1)
    return np.maximum.accumulate(sorted_p_values * factors).clip(upper=1).tolist()


@pytest.fixture(scope="module")
def runs():
    return {
        "ours": create_run(create_predictions(0.5)),
        "base": create_run(create_predictions(0.55, 1)),
    }


@pytest.fixture(scope="module")
def results(runs):
    published = {"paper": {"mae": 0.25, "kettle/r2": 0.5}}
    return tp.Results(runs, baseline="base", published=published)


def test_single_unnamed_output_is_listed_once():
    metric = tp.NILMMetrics([1.0], sample_period=6)
    metric.update([2.0, 0.0, 3.0], [2.0, 2.0, 0.0])
    for frame in (metric.to_frame(), tp.Results({"a": metric}, scores=["mae", "tp"]).to_frame()):
        assert set(frame["output"]) == {"overall"}
        assert frame["score"].is_unique
        assert_close(frame.set_index("score")["value"][["mae", "tp"]].tolist(), [5 / 3, 1])


def test_holm_correction_covers_only_the_selected_outputs(runs):
    full = tp.Results(runs, baseline="base").to_frame()
    frame = tp.Results(runs, baseline="base", outputs=["kettle", "overall"]).to_frame()
    assert list(frame["output"].unique()) == ["kettle", "overall"]
    merged = frame.merge(full, on=["model", "output", "score"]).dropna(subset="p_x")
    assert_close(merged["p_x"].tolist(), merged["p_y"].tolist())
    tested = frame.dropna(subset="p").sort_values("p")
    assert len(tested) == 4
    assert_close(tested["p_holm"].tolist(), apply_holm(tested["p"]))
    assert "kettle" in tp.Results(runs, outputs=["kettle"]).report()


def test_published_values_are_marked_and_not_tested(runs, results):
    frame = results.to_frame()
    quoted = frame[frame["published"]]
    assert quoted[["output", "score", "value"]].to_numpy().tolist() == [
        ["overall", "mae", 0.25],
        ["kettle", "r2", 0.5],
    ]
    assert quoted[["low", "difference", "p", "p_holm"]].isna().all(axis=None)
    expected = tp.Results(runs, baseline="base").to_frame()
    pd.testing.assert_frame_equal(frame[~frame["published"]].drop(columns="published"), expected)
    assert re.search(r"paper \(published\) +0.250 \(best\) +–", results.report())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["ketle"]}, "Did you mean 'kettle'"),
        ({"scores": ["mea"]}, "Did you mean 'mae'"),
        ({"published": {"paper": {"Kettle/mae": 1}}}, "Did you mean 'kettle/mae'"),
        ({"published": {"paper": {"mae": np.inf}}}, "must be finite"),
        ({"published": {"ours": {"mae": 1}}}, "both `models` and `published`"),
        ({"published": {"paper": {"mae": 1}}, "baseline": "paper"}, "cannot be tested"),
        ({"published": {"paper": {"mae": 1}}, "per_group": True}, "no group"),
        ({"per_group": True}, "requires `Grouped`"),
    ],
)
def test_invalid_options_are_rejected(runs, options, message):
    with pytest.raises(ValueError, match=message):
        tp.Results(runs, **options)


def test_per_group_tests_match_paired_t_tests_and_per_group_intervals():
    first, second = create_predictions(0.5), create_predictions(0.53, 1)
    a, b = create_grouped_run(first), create_grouped_run(second)
    options = {"baseline": "b", "scores": ["mae"], "outputs": ["kettle"], "per_group": True}
    results = tp.Results({"a": a, "b": b}, **options)
    frame = results.to_frame().query("model == 'a'")
    assert frame["group"].tolist() == ["north", "south"]
    errors = [abs(preds - TARGET)[:, 0].reshape(-1, 2) for preds in (first, second)]
    assert_close(frame["difference"].tolist(), (errors[0] - errors[1]).mean(0))
    assert frame["p"].tolist() == pytest.approx(stats.ttest_rel(*errors).pvalue, abs=0.05)
    assert_close(sorted(frame["p_holm"]), apply_holm(frame["p"].sort_values()))
    assert_close(frame["low"].tolist(), a.per_group()["kettle/mae_low"][:2])

    differences = tp.compare(a, b, per_group=True)
    assert_close(differences["kettle/mae_high"][:2], frame["difference_high"].tolist())
    assert differences["kettle/mae"][2].isnan()
    assert_close(tp.compare(a, b)["kettle/mae"], frame["difference"].mean())
    assert re.search(r"south +kettle +a", results.report())
    assert [label.get_text() for label in results.figure().axes[0].get_yticklabels()] == SITES[:2]

    reordered = tp.Results({"a": a, "b": create_grouped_run(second, SITES[::-1])}, **options)
    pd.testing.assert_frame_equal(reordered.to_frame(), results.to_frame())
    with pytest.raises(ValueError, match="only some have 'empty'"):
        tp.Results({"a": a, "b": create_grouped_run(second, SITES[:2])}, **options)


def test_per_group_intervals_of_few_units_match_the_metric():
    metric = create_run(
        create_predictions(0.5),
        lambda suite: tp.Grouped(tp.Bootstrap(suite, by="day"), 3, by="site"),
        site=np.digitize(np.arange(600), [60, 300]),
        day=np.arange(600) // 20,
    )
    frame = tp.Results({"a": metric}, scores=["r2"], outputs=["overall"], per_group=True).to_frame()
    assert frame["low"].isna().tolist() == [True, False, False]
    assert_close(frame["low"][1:].tolist(), metric.per_group()["r2_low"][1:])


def test_runs_on_different_rows_report_both_counts(runs):
    shorter = create_run(TARGET, mask=np.arange(600) < 590)
    with pytest.raises(ValueError, match=r"600 and 590 labeled rows.*`mask`.*omit `baseline`"):
        tp.Results({"a": runs["ours"], "b": shorter}, baseline="b")
    with pytest.raises(ValueError, match="600 and 590 labeled rows"):
        tp.compare(runs["ours"], shorter)


def test_wide_layout_has_one_row_per_model_in_every_format(results, tmp_path):
    texts = {
        suffix: results.report(tmp_path / f"table.{suffix}", layout="wide", digits=2)
        for suffix in ("txt", "md", "tex", "csv", "json")
    }
    expected = results.to_frame().query("model == 'ours'")["value"].round(2).tolist()
    for suffix in ("txt", "md", "tex"):
        (row,) = [line for line in texts[suffix].splitlines() if "ours" in line]
        assert list(map(float, re.findall(r"\d\.\d+", row))) == expected
        assert not re.search(r"\d, \d\.\d", texts[suffix])
    assert re.search(r"overall +overall +kettle +kettle.*\nModel +MAE", texts["txt"])
    assert "kettle<br>MAE" in texts["md"]
    assert r"\multicolumn{2}{c}{=a\_b}" in texts["tex"]
    assert r"\cmidrule(lr){6-7}" in texts["tex"]
    frame = pd.read_csv(tmp_path / "table.csv", header=[0, 1], index_col=0)
    assert frame.index.tolist() == ["ours", "base", "paper"]
    assert frame.loc["ours", ("'=a_b", "r2")] == expected[-1]
    assert json.loads(texts["json"])[0]["outputs"]["kettle"]["mae"] == expected[2]


def test_wide_latex_has_standard_deviations_as_subscripts(runs, tmp_path):
    results = tp.Results({"a": list(runs.values())}, scores=["mae"], outputs=["overall"])
    mean, std = results.to_frame().loc[0, ["value", "std"]]
    text = results.report(tmp_path / "table.tex", layout="wide", digits=3)
    assert rf"a & {mean:.3f}$_{{\pm{std:.3f}}}$" in text


def test_published_value_of_a_single_named_output_is_also_its_overall_value():
    metric = tp.RegressionMetrics(names=["kettle"], scores=["mae"])
    metric.update([2.0], [0.0])
    results = tp.Results({"a": metric}, published={"paper": {"kettle/mae": 3}})
    assert re.search(r"paper \(published\) +3\.00", results.report())
    with pytest.raises(ValueError, match="two values for 'mae'"):
        tp.Results({"a": metric}, published={"paper": {"kettle/mae": 3, "mae": 4}})


def test_intervals_and_digits_apply_to_both_layouts(results, tmp_path):
    text = results.report(layout="wide", intervals=True, digits={"mae": 1, "r2": 4})
    assert re.search(r"\[0\.\d, 0\.\d\] +\[0\.\d{4}, 0\.\d{4}\]", text)
    assert "[" not in results.report(intervals=False)
    assert "low" not in results.report(tmp_path / "table.csv", intervals=False)
    with pytest.raises(ValueError, match="`digits` must be at least 0"):
        results.report(digits=-1)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_wide_latex_compiles(results, tmp_path):
    table = results.report(tmp_path / "table.tex", layout="wide", intervals=True)
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "main.tex").write_text(f"{preamble}\n{table}\\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "main"], cwd=tmp_path, check=True)
    assert (tmp_path / "main.pdf").stat().st_size


@pytest.mark.parametrize(
    ("values", "intervals", "expected"),
    [
        ([-0.02], [(-0.04, 8.71e-4)], ["-0.0200 [-0.0400, 0.0009]"]),
        ([8.6878], [(6.9129, 10.61)], ["8.6878 [6.9129, 10.6100]"]),
        ([1234.5, 0.25, None], [], ["1,234.50", "0.25", "n/a"]),
        ([0.5, -1e-17], [], ["0.5000", "0.0000"]),
        ([0.5, 3e-8], [], ["5.00e-01", "3.00e-08"]),
    ],
)
def test_column_has_one_number_format(values, intervals, expected):
    assert format_column(values, intervals) == expected


def test_outputs_of_different_scales_share_a_number_format():
    metric = tp.MeanAbsoluteError(2)
    metric.update([[120.0, 8.6]], [[0.0, 0.0]])
    assert re.findall(r"\d+\.\d+", tp.Results({"a": metric}).report()) == ["64.3", "120.0", "8.6"]
    assert re.search(r"120\.00\n.* 8\.60\n", metric.report())


@pytest.mark.parametrize(
    ("value", "expected"),
    [("kendall", ""), ("acc", "accuracy"), ("rsme", "rmse"), ("MAE", "mae"), ("recal", "recall")],
)
def test_suggestion_is_close_or_absent(value, expected):
    suggestion = format_suggestion(value, ["recall", "ccc", "accuracy", "mae", "mse", "rmse"])
    assert suggestion == (expected and f"Did you mean {expected!r}? ")


def test_figure_draws_many_outputs_as_curves():
    metric, errors = tp.MeanAbsoluteError(96), np.arange(96.0)
    metric.update(errors[None], np.zeros((1, 96)))
    (line,) = tp.Results({"a": metric}).figure().axes[0].lines
    assert_close(line.get_ydata(), errors)


@pytest.mark.parametrize("day_count", [5, 70])
def test_group_figure_keeps_dates_in_order(day_count, rng):
    days, errors = pd.date_range("2013-09-17", periods=day_count), rng.random(day_count)
    metric = tp.Grouped(tp.MeanAbsoluteError(), list(days[::-1]))
    metric.update(errors, np.zeros(day_count), group=days)
    line = metric.figures()["groups"].axes[0].lines[0]
    assert_close(line.get_xdata() if day_count == 5 else line.get_ydata(), errors)


def test_group_figure_names_its_order_and_fits_its_legend(rng):
    names = ["washing machine", "dishwasher", "fridge freezer", "microwave oven"]
    metric = tp.Grouped(tp.RegressionMetrics(names=names, scores=["mae", "r2"]), 3)
    metric.update(*rng.normal(size=(2, 30, 4)), group=np.arange(30) % 3)
    figure = metric.figures()["groups"]
    render_rgb(figure)
    extent = figure.legends[0].get_window_extent()
    assert 0 <= extent.x0 < extent.x1 <= figure.bbox.width
    assert "best MAE first" in figure.get_suptitle()
