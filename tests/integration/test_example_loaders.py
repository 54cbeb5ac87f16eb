"""The examples' CSV loaders parse valid files, and name the first invalid cell of others."""

import importlib

import pandas as pd
import pytest

from tests.utils.processes import ROOT

TIMES = pd.date_range("2013-09-01 18:30", periods=14, tz="UTC")
RATINGS = "split,V,A,D,text\ntrain,{rating},2,3,None\n,,,,\n{split},1,2,3,n/a\nTest,1,2,3,c\n"


@pytest.fixture
def load_csv(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")

    def load_text(module_name, function_name, text):
        (path := tmp_path / "data.csv").write_text(text)
        return getattr(importlib.import_module(module_name), function_name)(path)

    return load_text


def format_house(timestamps):
    return "timestamp,mains,kettle\n" + "".join(f'"{time}",100,0\n' for time in timestamps)


@pytest.mark.parametrize(
    "timestamps",
    [
        [f"{time.day} Sep 2013 18:30" for time in TIMES],
        TIMES.strftime("%B %d, %Y %H:%M"),
        TIMES.strftime("%d/%m/%Y %H:%M"),
        TIMES.strftime("%m/%d/%Y %H:%M"),
        TIMES.tz_convert("Europe/London"),
        [int(time.timestamp()) for time in TIMES],
    ],
)
def test_unambiguous_timestamps_are_parsed(timestamps, load_csv):
    frame = load_csv("nilm", "read_house", format_house(timestamps))
    assert frame["mains"].tolist() == [100] * len(TIMES)
    assert frame.index.normalize().tolist() == TIMES.normalize().tolist()


@pytest.mark.parametrize(
    ("timestamps", "message"),
    [
        (TIMES[:12].strftime("%d/%m/%Y"), "row 1: `timestamp` is '01/09/2013'.*ambiguous"),
        ([int(time.timestamp()) * 1000 for time in TIMES], "row 1: .*Unix seconds"),
        ([*TIMES, "Total"], "row 15: `timestamp` is 'Total'"),
        ([], "no data rows"),
    ],
)
def test_ambiguous_or_invalid_timestamps_are_rejected(timestamps, message, load_csv):
    with pytest.raises(SystemExit, match=message):
        load_csv("nilm", "read_house", format_house(timestamps))


@pytest.mark.parametrize("marker", ["", "n/a", "N/A", "NULL", "#N/A"])
def test_missing_value_markers_apply_to_ratings_and_not_to_text(marker, load_csv):
    frame = load_csv("emobank", "read_dataset", RATINGS.format(rating=marker, split="dev"))
    assert frame["v"].isna().tolist() == [True, False, False]
    assert frame["text"].tolist() == ["None", "n/a", "c"]


def test_unknown_split_is_rejected(load_csv):
    text = RATINGS.format(rating=1, split="dev") + "validation,1,2,3,d\n"
    with pytest.raises(SystemExit, match="row 5: `split` is 'validation'"):
        load_csv("emobank", "read_dataset", text)
