"""The summary and the report of a metric agree with its result, and explain missing values."""

import html
import json
import re

import markdown
import numpy as np
import pytest
import torch
from tensorboard.plugin_util import markdown_to_safe_html
from wcwidth import wcswidth

import torchmetrics_pad as tp
from tests.utils.helpers import (
    assert_close,
    build_metric,
    create_random_batch,
    get_extra_input_names,
    update_metric,
)
from tests.utils.references import SUITES
from tests.utils.special_names import SPECIAL_NAMES


def find_line(report, prefix):
    return next(line for line in report.splitlines() if line.startswith(prefix))


@pytest.mark.parametrize("cls", SUITES, ids=lambda cls: cls.__name__)
@pytest.mark.parametrize(
    "wrap", [lambda metric: metric, lambda metric: tp.Grouped(metric, 3), tp.Bootstrap]
)
@pytest.mark.parametrize("data", ["finite", "empty", "nonfinite"])
def test_summary_is_strict_json_and_matches_compute(cls, wrap, data, rng):
    metric, batch = (
        wrap(build_metric(cls)),
        create_random_batch(rng, extra_inputs=get_extra_input_names(cls), missing_fraction=0.05),
    )
    batch["preds"][:9, 0] += np.inf if data == "nonfinite" else 0
    if data != "empty":
        metric.update(**metric._filter_kwargs(**batch, group=np.arange(120) % 2))
    summary = json.loads(json.dumps(metric.summary(), allow_nan=False))
    values = summary["overall"] | {
        f"{name}/{key}": value
        for name, scores in summary["outputs"].items()
        for key, value in scores.items()
    }
    for key, value in metric.compute().items():
        if not key.endswith(("_low", "_high")):
            assert values[key] == (value.item() if value.isfinite() else None)
    assert bool(summary["undefined"]) == (data != "finite")
    assert ("Undefined scores" in metric.report()) == (data != "finite")


def test_report_grades_outputs_and_explains_undefined_scores(rng):
    target = rng.normal(size=(1000, 6))
    preds = target + rng.normal(size=(1000, 6)) * [0.2, 0.6, 1, 1, 1, 1]
    target[:, 3], target[:, 4], target[:250, 0], preds[:, 5] = 2, np.nan, np.nan, 1
    metric = tp.RegressionMetrics(
        names=["accurate", "noisy", "noisiest", "constant_target", "unlabeled", "constant_preds"]
    )
    result = metric(preds, target)
    report, summary = metric.report(), metric.summary()
    for name, grade in {"accurate": "good", "noisy": "fair", "noisiest": "poor"}.items():
        assert f"{result[f'{name}/r2']:.4f} {grade}" in find_line(report, name)
    assert f"{result['r2_robust'] - result['r2']:.4f}" in find_line(report, "Robust − mean R²")
    assert re.search(r"accurate +750 +250 +25.0%", report)
    reasons = {(entry["output"], entry["score"]): entry["reason"] for entry in summary["undefined"]}
    assert reasons["constant_target", "r2"] == "the target is constant"
    assert reasons["unlabeled", "r2"] == "no rows"
    assert reasons["constant_preds", "pearson"] == "the prediction is constant"
    assert re.search(
        r"constant_target +the target is constant; left out of the mean +R², Pearson", report
    )


def test_report_names_nonfinite_predictions_and_invalid_inputs():
    metric = tp.CalibrationMetrics(tolerance=1)
    metric.update(torch.tensor([torch.nan]), torch.ones(1), torch.ones(1))
    assert "NaN or infinite predictions" in metric.report()
    metric.update(torch.ones(1), torch.ones(1), torch.tensor([7.0]))
    assert "`confidence` had values outside [0, 1]" in metric.report()


def test_pad_report_has_directions_bins_and_intervals(rng):
    batch = create_random_batch(rng, extra_inputs=("confidence", "std"))
    metric, bootstrap = (
        update_metric(build_metric(tp.PADMetrics), batch),
        update_metric(tp.Bootstrap(build_metric(tp.PADMetrics)), batch),
    )
    result, report = bootstrap.compute(), metric.report()
    assert f"{result['angle_mean']:.2f} ± {result['angle_std']:.2f}" in find_line(report, "Angle")
    assert int(find_line(report, "0.9 – 1").split()[3]) == (batch["confidence"] > 0.9).sum()
    assert f"[{result['ccc_low']:.4f}, {result['ccc_high']:.4f}]" in find_line(
        bootstrap.report(), "CCC"
    )
    interval = bootstrap.summary()["intervals"]["outputs"]["b"]["mae"]
    assert_close(interval, [result["b/mae_low"], result["b/mae_high"]])


def test_nilm_report_shows_scores_of_zero_predictions(rng):
    target = np.where(rng.random((500, 2)) < 0.05, 2500.0, 0)
    model, zero = (tp.NILMMetrics(["kettle", "fridge"], sample_period=6) for _ in range(2))
    model.update(target * 0.9, target)
    result = zero(target * 0, target)
    expected = {key: result[f"kettle/{key}"] for key in ("accuracy", "mae", "rmse")}
    assert_close(model.summary()["always_zero"]["kettle"], expected)
    assert [result[key] for key in ("f1", "sae", "nde", "nep", "teca")] == [0, 1, 1, 1, 0.5]
    assert f"{expected['accuracy']:.4f}" in model.report().split("Always predicting zero")[1]


@pytest.fixture
def special_metric(rng):
    return update_metric(
        tp.RegressionMetrics(names=SPECIAL_NAMES),
        create_random_batch(rng, output_count=len(SPECIAL_NAMES)),
    )


def test_text_tables_are_aligned_and_preserve_names(special_metric, tmp_path):
    report = special_metric.report(tmp_path / "new" / "report.txt")
    assert (
        (tmp_path / "new" / "report.txt").read_bytes().decode("utf-8")
        == report
        == special_metric.report()
    )
    assert len({wcswidth(find_line(report, name)) for name in ["Output", *SPECIAL_NAMES]}) == 1


@pytest.mark.parametrize(
    "render", [markdown_to_safe_html, lambda text: markdown.markdown(text, extensions=["tables"])]
)
def test_rendered_markdown_preserves_names(render, special_metric, tmp_path):
    special_metric.report(tmp_path / "report.md")
    page = render((tmp_path / "report.md").read_text(encoding="utf-8"))
    cells = [html.unescape(cell) for cell in re.findall(r"<td[^>]*>([^<]*)</td>", page)]
    assert set(SPECIAL_NAMES) <= set(cells)


def test_report_lists_options_that_affect_values(rng):
    metric = tp.NILMMetrics([3] * 3, sample_period=6, squared=True, scale=2, offset=[0, 1, 2])
    subtitle = update_metric(metric, create_random_batch(rng)).report().splitlines()[0]
    assert all(option in subtitle for option in ("squared=True", "scale=2", "offset=[0, 1, 2]"))
    assert "neutral=3" in tp.PADMetrics(neutral=3).report()


def test_summary_notes_data_that_make_a_score_misleading(rng):
    batch = create_random_batch(rng)
    ratings = {name: value.clip(1, 5).round() for name, value in batch.items()}

    def get_notes(metric, inputs):
        return " ".join(update_metric(metric, inputs).summary()["notes"])

    assert "one side of `neutral`" in get_notes(tp.PADMetrics(), ratings)
    assert "exactly on `neutral`" in get_notes(tp.PADMetrics(neutral=3), ratings)
    assert not get_notes(tp.PADMetrics(neutral=3), batch)
    negative = batch | {"preds": batch["preds"] - 3}
    assert "negative" in get_notes(tp.NILMMetrics([3] * 3, sample_period=6), negative)


def test_sum_reduction_sums_errors_and_averages_rates():
    power = torch.tensor([[0.0, 90], [3000, 0]])
    metric = tp.NILMMetrics(["kettle", "fridge"], sample_period=6, reduction="sum")
    result = metric(power + 1, power)
    assert (result["f1"], result["mae"]) == (1, 2)
    assert "these are means" in " ".join(metric.summary()["notes"])
