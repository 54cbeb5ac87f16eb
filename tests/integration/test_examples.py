"""The examples run, and their two-process values match a single-process computation."""

import importlib
import runpy

import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close
from tests.utils.processes import ROOT, check_python_output, run_python


def run_with_recording(name, log_directory, monkeypatch, *arguments):
    """Run an example, and return its stdout, its logged test values and its test outputs."""
    monkeypatch.setenv("EXAMPLE", name)
    stdout = check_python_output(
        "-m", "tests.utils.record_example", "--logs", log_directory, *arguments
    )
    (run,) = log_directory.glob("*/version_0")
    assert list(run.glob("checkpoints/*.ckpt"))
    events = EventAccumulator(str(run)).Reload()
    assert "test/scores_figure" in events.Tags()["images"]
    assert not set(events.Tags()["images"]) & set(events.Tags()["scalars"])
    tags = [tag for tag in events.Tags()["scalars"] if tag.startswith("test/")]
    logged = {tag.removeprefix("test/"): events.Scalars(tag)[-1].value for tag in tags}

    samples = torch.load(log_directory / "rank_1.pt") | torch.load(log_directory / "rank_0.pt")
    assert len(samples) % 2 == 1  # An odd count makes the sampler add padding.
    ordered = [samples[index] for index in sorted(samples)]
    return (
        stdout,
        logged,
        {key: torch.stack([sample[key] for sample in ordered]) for key in ordered[0]},
    )


@pytest.mark.integration
def test_pad_example_matches_single_process_values(data_directory, tmp_path, monkeypatch):
    frame = pd.read_csv(data_directory / "emobank_text.csv.gz", keep_default_na=False)
    frame.drop(frame.index[frame["split"] == "test"][-1]).to_csv(tmp_path / "odd.csv")
    arguments = ["--data", tmp_path / "odd.csv", "--epochs", 2]
    stdout, logged, outputs = run_with_recording("pad_emotion", tmp_path, monkeypatch, *arguments)
    suite = tp.PADMetrics(neutral=3, tolerance=0.3, uncertainty=True)
    assert_close(logged, suite(**outputs), 1e-7)  # Event files store float32.
    assert suite.report() in stdout
    compiled_suite = tp.PADMetrics(neutral=3, tolerance=0.3, uncertainty=True, backend="compile")
    assert_close(compiled_suite(**outputs), suite.compute())
    assert logged["r2_robust"] > 0.05


@pytest.mark.integration
def test_nilm_example_matches_single_process_values(data_directory, tmp_path, monkeypatch):
    arguments = ["--data", data_directory / "ukdale_house2_2013-09_30s.csv.gz", "--epochs", 8]
    stdout, logged, outputs = run_with_recording("nilm", tmp_path, monkeypatch, *arguments)
    appliances = ["kettle", "dishwasher", "washing_machine", "microwave"]

    monkeypatch.syspath_prepend(ROOT / "examples")
    scores = importlib.import_module("nilm").TEST_SCORES
    suite = tp.NILMMetrics(appliances, sample_period=30, dim=1, scores=scores)
    metric = tp.Stitched(tp.Bootstrap(suite), int(outputs["position"].max()) + 1)
    metric.update(**outputs)
    assert_close(logged, metric.compute(), 1e-7)
    assert metric.report().split("\n", 1)[1] in stdout
    assert logged["mae"] < 0.75 * outputs["target"].nanmean()
    assert logged["washing_machine/f1"] > 0.4
    assert logged["kettle/event_f1"] > 0.7
    assert list(tmp_path.glob("nilm/version_0/series.png"))
    kettle = pd.Series(outputs["target"][:, 0].double().flatten())
    watts = kettle.groupby(outputs["position"].flatten().numpy()).mean().sum()
    assert_close(logged["kettle/energy_true_wh"], watts * 30 / 3600, 1e-7)

    pairs = outputs["preds"][:64], outputs["target"][:64]
    suites = (
        tp.NILMMetrics(appliances, sample_period=30, dim=1, backend=backend)
        for backend in ("compile", "auto")
    )
    assert_close(*(suite(*pairs) for suite in suites))


@pytest.mark.integration
def test_comparison_example_writes_table_and_figures(data_directory, tmp_path):
    arguments = [
        "--data",
        data_directory / "emobank_text.csv.gz",
        "--epochs",
        1,
        "--logs",
        tmp_path,
    ]
    assert "CCC loss" in check_python_output("examples/compare_models.py", *arguments)
    file_names = {file.name for file in (tmp_path / "compare_models").iterdir()}
    assert {"table.tex", "categories.md", "models.png", "groups.png", "predicted.png"} <= file_names


def test_custom_score_example_reports_each_group(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_score.py"), run_name="__main__")
    assert "noisy site" in capsys.readouterr().out


@pytest.fixture
def read_house(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("nilm").read_house


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", "),
        lambda text: text.replace("\n", ",\n"),
        lambda text: text.replace("\n", ",kitchen\n"),
        lambda text: "\ufeff" + text.title().replace("_", " ").replace("\n", "\r\n"),
    ],
)
def test_csv_dialects_parse_to_the_same_frame(transform, read_house, tmp_path):
    rows = [f"2024-01-0{day} 12:00:00,{day}00.5,{day}" for day in range(1, 8)]
    clean = "\n".join(["timestamp,mains,washing_machine", *rows, ""])
    (tmp_path / "clean.csv").write_text(clean)
    (tmp_path / "other.csv").write_bytes(transform(clean).encode())
    pd.testing.assert_frame_equal(
        *(read_house(tmp_path / f"{name}.csv") for name in ("other", "clean"))
    )


@pytest.mark.integration
@pytest.mark.parametrize("name", ["attached", "pad_emotion", "nilm", "compare_models"])
def test_example_without_data_reports_generated_data(name, tmp_path):
    assert "generated" in check_python_output(
        f"examples/{name}.py", "--epochs", 1, "--logs", tmp_path
    )


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [("pad_emotion", None, "No such file"), ("nilm", "time,mains\n1,2\n", "['timestamp']")],
)
def test_invalid_file_exits_with_one_line_message(name, content, expected_message, tmp_path):
    if content:
        (tmp_path / "data.csv").write_text(content)
    result = run_python(f"examples/{name}.py", "--data", tmp_path / "data.csv")
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert expected_message in message
