"""`Results` compares models correctly, and reports are saved in per_run file format."""

import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, update_metric
from tests.utils.references import NAMES, compute_expected
from tests.utils.special_names import SPECIAL_NAMES
from torchmetrics_pad.reporting.plotting.style import render_rgb

TARGET = np.random.default_rng(1).normal(size=(400, 3))
NOISE_LEVELS = {"proposed": 0.5, "equivalent": 0.7, "baseline": 0.7}


def create_predictions(noise, seed):
    return TARGET + noise * np.random.default_rng([seed, 9]).normal(size=TARGET.shape)


def create_run(preds, wrap=tp.Bootstrap):
    suite = tp.RegressionMetrics(names=NAMES, scores=["mae", "r2"])
    return update_metric(wrap(suite), {"preds": preds, "target": TARGET})


@pytest.fixture(scope="module")
def results():
    runs = {
        name: [create_run(create_predictions(noise, 3 * index + seed)) for seed in range(3)]
        for index, (name, noise) in enumerate(NOISE_LEVELS.items())
    }
    return tp.Results(runs, baseline="baseline")


def test_frame_has_means_over_runs_and_tests_against_baseline(results):
    frame = results.to_frame()
    assert list(frame) == [
        *("model", "output", "score", "value", "std", "low", "high"),
        *("difference", "difference_low", "difference_high", "p", "p_holm"),
    ]
    per_run = [
        compute_expected("r2", {"preds": create_predictions(0.5, seed), "target": TARGET})[1]
        for seed in range(3)
    ]
    indexed_frame = frame.set_index(["model", "output", "score"])
    proposed, baseline = (
        indexed_frame.loc["proposed", "b", "r2"],
        indexed_frame.loc["baseline", "b", "r2"],
    )
    assert_close([proposed["value"], proposed["std"]], [np.mean(per_run), np.std(per_run, ddof=1)])
    assert_close(proposed["difference"], proposed["value"] - baseline["value"])
    assert 0 < proposed["difference_low"] < proposed["difference"] < proposed["difference_high"]

    tested = frame.dropna(subset="p").sort_values("p")
    holm = np.maximum.accumulate(tested["p"] * np.arange(len(tested), 0, -1)).clip(upper=1)
    assert_close(tested["p_holm"].tolist(), holm.tolist())
    assert (tested.query("model == 'proposed'")["p"] < 0.05).all()
    assert set(tested.query("p_holm < 0.05")["model"]) == {"proposed"}


def test_p_value_is_close_to_paired_t_test():
    first, second = create_predictions(0.7, 1), create_predictions(0.72, 2)
    frame = tp.Results(
        {"a": create_run(first), "b": create_run(second)}, baseline="b", scores=["mae"]
    ).to_frame()
    expected_p_value = stats.ttest_rel(abs(first - TARGET), abs(second - TARGET)).pvalue
    assert_close(
        frame.query("model == 'a' and output != 'overall'")["p"].tolist(), expected_p_value, 0.05
    )


def test_identical_runs_do_not_narrow_the_interval():
    run = create_run(create_predictions(0.5, 0))
    frame = tp.Results({"one": run, "three": [run] * 3}).to_frame().groupby("model")
    assert_close(
        *(frame.get_group(name)[["low", "high"]].to_numpy().copy() for name in ("one", "three"))
    )
    assert_close(frame.get_group("one")["low"].iloc[0], run.compute()["mae_low"])


def test_per_output_metrics_match_a_joint_metric():
    preds = create_predictions(0.5, 0)
    separate = {
        name: update_metric(
            tp.Bootstrap(tp.Suite(["mae", "r2"])),
            {"preds": preds[:, index], "target": TARGET[:, index]},
        )
        for index, name in enumerate(NAMES)
    }
    frames = (tp.Results({"model": run}).to_frame() for run in (separate, create_run(preds)))
    pd.testing.assert_frame_equal(*frames)


def test_runs_on_different_rows_are_rejected():
    other = update_metric(
        tp.Bootstrap(tp.RegressionMetrics(names=NAMES)), {"preds": TARGET, "target": -TARGET}
    )
    with pytest.raises(ValueError, match="not seen the same rows"):
        tp.Results({"a": create_run(TARGET), "b": other}, baseline="b")


def test_report_marks_best_value_and_significance_in_each_format(results, tmp_path):
    texts = {
        suffix: results.report(tmp_path / f"table.{suffix}")
        for suffix in ("txt", "md", "csv", "tex", "json")
    }
    best = f"{results.to_frame()['value'][0]:.3f}"
    assert re.search(rf"\\textbf\{{{best}", texts["tex"])
    assert f"**{best}" in texts["md"]
    assert re.search(rf"proposed +.*{best} ± .*\*", texts["txt"])
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "table.csv"), results.to_frame())
    assert json.loads(texts["json"])[0]["model"] == "proposed"
    with pytest.raises(ValueError, match=r"\.tex"):
        results.report(tmp_path / "table.xlsx")
    assert render_rgb(results.figure()).std() > 5


def create_sources_with_special_names():
    names = [*SPECIAL_NAMES, "=1+1", "@x", "-2+3", "50% #1 {a} ~"]
    metric = tp.Grouped(tp.RegressionMetrics(names=names[-3:], scores=["r2"]), names)
    metric.update(TARGET * 2, TARGET, group=np.arange(400) % len(names))
    return metric, tp.Results(
        {name: create_run(create_predictions(1, 0)) for name in names}, baseline="@x"
    )


def test_csv_escapes_spreadsheet_formulas(tmp_path):
    for source in create_sources_with_special_names():
        source.report(tmp_path / "table.csv")
        text = pd.read_csv(tmp_path / "table.csv").select_dtypes(exclude="number").stack().dropna()
        assert "'=1+1" in set(text)
        assert not text.str.match("[-=+@]").any()


def test_latex_escapes_special_characters(tmp_path):
    text = create_sources_with_special_names()[1].report(tmp_path / "table.tex")
    assert r"50\% \#1 \{a\}" in text
    assert "$x^$" not in text


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(results, tmp_path):
    results.report(tmp_path / "results.tex")
    tp.Grouped(tp.PADMetrics(), ["a_b", "50% & $x^$"]).report(tmp_path / "report.tex")
    page = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    page += r"\input{results}\input{report}\end{document}"
    (tmp_path / "main.tex").write_text(page)
    subprocess.run(["pdflatex", "-halt-on-error", "main"], cwd=tmp_path, check=True)
    assert (tmp_path / "main.pdf").stat().st_size


def test_metric_frame_has_interval_columns_only_for_bootstrap():
    frame = create_run(create_predictions(0.5, 0)).to_frame()
    assert list(frame) == ["output", "score", "value", "low", "high"]
    assert list(frame["output"].unique()) == ["overall", *NAMES]
    assert list(create_run(TARGET, lambda metric: metric).to_frame()) == [
        "output",
        "score",
        "value",
    ]


def test_per_appliance_runs_exclude_joint_scores():
    def create_nilm_run(names, columns):
        metric = tp.Bootstrap(tp.NILMMetrics(dict.fromkeys(names, 0), sample_period=6))
        return update_metric(
            metric,
            {"preds": create_predictions(0.5, 0)[:, columns] + 3, "target": TARGET[:, columns] + 3},
        )

    runs = {
        "joint": create_nilm_run(NAMES, [0, 1, 2]),
        "separate": {name: create_nilm_run([name], [index]) for index, name in enumerate(NAMES)},
    }
    frame = tp.Results(runs, baseline="separate").to_frame()
    assert "energy_assigned" not in set(frame["score"])
    assert_close(frame["difference"].abs().max(), 0)
    with pytest.raises(ValueError, match="all outputs together"):
        tp.Results(runs, scores=["energy_assigned"])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (tp.OnOffF1Score([0, 0, 1]), "`thresholds` is 0.0"),
        (tp.OnOffF1Score([0, 0, 0], reduction="pooled"), "`reduction`"),
        (tp.Grouped(tp.OnOffF1Score([0, 0, 0]), 2), "`groups`"),
    ],
)
def test_runs_with_different_score_settings_are_rejected(other, message):
    with pytest.raises(ValueError, match=message):
        tp.Results({"a": tp.OnOffF1Score([0, 0, 0]), "b": other})
