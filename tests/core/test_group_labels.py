"""Group labels of every supported type, in every supported container."""

import pickle
from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, update_metric
from tests.utils.launch_counter import OperationRecorder

INDICES = [2, 0, 2, 1]
BATCH = {"preds": torch.tensor([1.0, 10, 3, 100]), "target": torch.zeros(4)}
EXPECTED = [10, 100, 2]

DAYS = pd.date_range("2013-09-17", periods=3)
HOURS = pd.date_range("2013-09-17", periods=3, freq="h")
LABELS = {
    "strings": ["b", "a", "c"],
    "digits": ["1", "2", "3"],
    "integers": [205, 1, -(2**62)],
    "permuted indices": [1, 2, 0],
    "dates": list(DAYS.date),
    "midnights": list(DAYS),
    "timestamps": list(HOURS),
    "zoned timestamps": list(HOURS.tz_localize("Europe/London")),
    "datetime64": list(HOURS.to_numpy().astype("datetime64[ns]")),
    "weeks": list(pd.period_range("2013-09-17", periods=3, freq="W")),
    "integer tuples": [(1, 2), (2, 1), (1, 1)],
    "mixed tuples": [("a", 1, date(2013, 9, 17)), ("a", 2, date(2013, 9, 17)), ("b", 1, date.min)],
}
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "array": np.array,
    "Series": pd.Series,
    "Index": pd.Index,
    "Categorical": lambda labels: pd.Categorical(pd.Series(labels)),
    "DataFrame": lambda labels: (
        pd.DataFrame(labels) if isinstance(labels[0], tuple) else pd.Series(labels).array
    ),
}


def select_labels(labels):
    return [labels[index] for index in INDICES]


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_labels_select_their_groups(labels, container):
    metric = tp.Grouped(tp.MeanError(), container(labels))
    update_metric(
        metric,
        *[BATCH | {"group": convert(select_labels(labels))} for convert in (container, list)],
    )
    assert metric.per_group().tolist() == EXPECTED


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_labels_survive_saving_and_appear_in_reports(labels):
    batch = BATCH | {"group": select_labels(labels)}
    metric, restored = (tp.Grouped(tp.MeanError(1), labels) for _ in range(2))
    restored.load_state_dict(update_metric(metric, batch).state_dict())
    restored = update_metric(pickle.loads(pickle.dumps(restored)), batch)
    frame = restored.to_frame().dropna(subset="group").query("output == 'overall'")
    assert frame["value"].tolist() == EXPECTED
    assert all(str(label) in restored.report() for label in frame["group"])
    with pytest.raises(ValueError, match="groups"):
        tp.Grouped(tp.MeanError(1), labels[::-1]).load_state_dict(metric.state_dict())


WRAPPERS = {
    "Grouped": lambda labels: tp.Grouped(tp.MeanError(), labels),
    "Bootstrap(Grouped)": lambda labels: tp.Bootstrap(tp.Grouped(tp.MeanError(), labels)),
    "Grouped(Bootstrap)": lambda labels: tp.Grouped(tp.Bootstrap(tp.MeanError()), labels),
    "Stitched(Grouped)": lambda labels: tp.Stitched(tp.Grouped(tp.MeanError(), labels), 4),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("name", ["integers", "permuted indices", "integer tuples"])
def test_integer_tensors_are_labels_in_every_batch(name, wrap):
    metric = wrap(torch.tensor(LABELS[name]))
    batch = BATCH | {"group": torch.tensor(select_labels(LABELS[name]))}
    if isinstance(metric, tp.Stitched):
        batch["position"] = torch.arange(4)
    frame = update_metric(metric, batch, batch, batch).to_frame().dropna(subset="group")
    assert dict(zip(frame["group"], frame["value"], strict=True)) == dict(
        zip(LABELS[name], EXPECTED, strict=True)
    )


@pytest.mark.parametrize("name", ["integers", "integer tuples"])
def test_integer_labels_are_mapped_without_reading_the_device(name):
    metric = tp.Grouped(tp.MeanError(), LABELS[name])
    batch = BATCH | {"group": torch.tensor(select_labels(LABELS[name]))}
    with OperationRecorder() as recorder:
        metric.update(**{key: value.to("meta") for key, value in batch.items()})
    assert "searchsorted" in {operation for operation, _ in recorder.operations}


@pytest.mark.parametrize("undeclared", [0, 3, 999])
def test_an_undeclared_integer_label_is_never_an_index(undeclared):
    metric, group = tp.Grouped(tp.MeanError(), [1, 2, 205, 7]), [1, 2, 205, undeclared]
    with pytest.raises(ValueError, match=f"contains {undeclared}, which is not among"):
        metric.update(**BATCH, group=group)
    metric.update(**BATCH, group=torch.tensor(group))
    with pytest.warns(UserWarning, match="`group` had values outside"):
        assert metric.compute().isnan()


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_integers_are_ambiguous_among_digit_strings(convert):
    metric = tp.Grouped(tp.MeanError(1), ["1", "2", "3"])
    metric.update(**BATCH, group=select_labels(["1", "2", "3"]))
    with pytest.raises(ValueError, match="either a label or an index"):
        metric.update(**BATCH, group=convert([1, 2, 1, 2]))
    for labels in (["0", "1", "2"], ["x", "y", "z"], DAYS):
        metric = update_metric(
            tp.Grouped(tp.MeanError(), labels), BATCH | {"group": convert(INDICES)}
        )
        assert metric.per_group().tolist() == EXPECTED


@pytest.mark.parametrize(
    ("declared", "actual"),
    [
        (DAYS.date, DAYS),
        (DAYS, DAYS.to_period("D")),
        (DAYS.to_numpy().astype("datetime64[D]"), DAYS.date),
        ([day.isoformat() for day in DAYS], DAYS),
        (HOURS.tz_localize("UTC"), HOURS.tz_localize("UTC").tz_convert("Asia/Tokyo")),
    ],
)
def test_a_time_matches_in_any_type_and_zone(declared, actual):
    metric = update_metric(tp.Grouped(tp.MeanError(), declared), BATCH | {"group": actual[INDICES]})
    assert metric.per_group().tolist() == EXPECTED


@pytest.mark.parametrize("name", ["strings", "integers", "mixed tuples"])
def test_nested_lists_label_each_row_of_a_sequence(name):
    rows = select_labels(LABELS[name])
    metric = tp.Grouped(tp.MeanError(dim=None), LABELS[name])
    metric.update(BATCH["preds"].view(2, 2), torch.zeros(2, 2), group=[rows[:2], rows[2:]])
    assert metric.per_group().tolist() == EXPECTED


@pytest.mark.parametrize("name", ["timestamps", "weeks", "integer tuples", "mixed tuples"])
def test_bootstrap_resamples_labeled_units(name):
    rows = select_labels(LABELS[name])
    results = [
        update_metric(tp.Bootstrap(tp.MeanError()), BATCH | {"group": group}).state_dict()["state"]
        for group in (rows, pd.Series(rows))
    ]
    assert_close(*results)
    assert results[0].any(1).sum() == 3


@pytest.mark.parametrize(
    ("labels", "group", "message"),
    [
        ([1, 1], None, "contains 1 2 times"),
        ([1, "1"], None, "different types"),
        ([0.5, 1.5], None, "must be a string, an integer"),
        ({1, 2}, None, "list of labels"),
        ([], None, "is empty"),
        (["a", "b"], ["a", None, "b", "a"], "contains None"),
        (DAYS, pd.Series([*DAYS, pd.NaT]), "NaT"),
        ([1, 2], pd.Series([1, 2, None, 1], dtype="Int64"), "missing"),
        (3, list("abca"), "labels such as 'a'"),
        ([(1, 2), (2, 1)], torch.tensor([0, 1, 0, 1]), "tuples of 2 integers"),
        ([(1, 2), (2, 1)], [torch.ones(4).long()] * 2, "list of tensors"),
    ],
)
def test_invalid_labels_name_their_cause(labels, group, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tp.Grouped(tp.MeanError(), labels).update(**BATCH, group=group)
