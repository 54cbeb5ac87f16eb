"""The event scores agree with an independent matcher, and work only inside `Stitched`."""

import itertools
import math
import pickle

import numpy as np
import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close
from torchmetrics_pad.scores.events import event_f1
from torchmetrics_pad.stats.event_matching import mark_events

KEYS = ["event_precision", "event_recall", "event_f1"]
THRESHOLDS = {"kettle": 2000, "fridge": 50}


def find_events(status, labeled_positions):
    runs = itertools.groupby(labeled_positions, lambda position: bool(status[position]))
    return [set(positions) for is_on, positions in runs if is_on]


def count_events(true_status, predicted_status, is_labeled, min_iou=0.5):
    """Return TP, FN and FP of a maximum bipartite matching, found with augmenting paths."""
    positions = [position for position, has_label in enumerate(is_labeled) if has_label]
    true, predicted = (find_events(status, positions) for status in (true_status, predicted_status))
    matches = {}

    def augment_matching(event, visited):
        for index, other in enumerate(predicted):
            overlap = len(event & other)
            if overlap and overlap / len(event | other) >= min_iou and index not in visited:
                visited.add(index)
                if index not in matches or augment_matching(matches[index], visited):
                    matches[index] = event
                    return True
        return False

    match_count = sum(augment_matching(event, set()) for event in true)
    return match_count, len(true) - match_count, len(predicted) - match_count


def create_status(rng, shape, switch_probability=0.3):
    return (rng.random(shape) < switch_probability).cumsum(0) % 2 == 1


def create_metric(length, wrap=lambda suite: suite, **options):
    suite = tp.NILMMetrics(THRESHOLDS, sample_period=6, scores=KEYS, **options)
    return tp.Stitched(wrap(suite), length)


def score_text(target, preds, **options):
    """Score one appliance whose series are text: "#" is on, "." is off and "?" is NaN."""
    watts = {"#": 100.0, ".": 0.0, "?": math.nan}
    metric = tp.Stitched(tp.Suite(KEYS, thresholds=50, **options), len(target))
    series = ([watts[symbol] for symbol in text] for text in (preds, target))
    metric.update(*series, position=range(len(target)))
    return [value.item() for value in metric.compute().values()]


@pytest.mark.parametrize("min_iou", [0, 0.1, 0.2, 1 / 3, 0.5, 0.75, 1])
def test_marks_count_a_maximum_matching(min_iou, rng):
    true, predicted = (create_status(rng, (60, 300), 0.35).T for _ in range(2))
    is_labeled = rng.random(true.shape) < 0.85
    marks = mark_events(*map(torch.from_numpy, (true, predicted, is_labeled)), min_iou)
    rows = zip(true, predicted, is_labeled, strict=True)
    expected = [count_events(*row, min_iou) for row in rows]
    assert np.array_equal(torch.stack(marks).sum(-1).T, expected)


def test_marking_reads_no_value_on_the_host():
    mask = torch.empty(2, 50, dtype=torch.bool, device="meta")  # Reading its values would raise.
    assert mark_events(mask, mask, mask, 0.5).matched.shape == (2, 50)


@pytest.mark.parametrize("has_status", [False, True])
def test_windows_match_the_reference_through_forward_merge_and_pickle(has_status, rng):
    true, predicted = create_status(rng, (400, 2)), create_status(rng, (400, 2))
    is_labeled = rng.random((400, 2)) < 0.9
    position = rng.permutation(torch.arange(400).unfold(0, 40, 20).numpy())
    series = {"preds": predicted * 3.0, "target": true * 3.0, "mask": is_labeled}
    if has_status:
        series |= {"pred_status": predicted * 0.7, "target_status": true * 1.0}
        series |= {"preds": rng.random((400, 2)), "target": rng.random((400, 2))}
    batch = {name: value[position].transpose(0, 2, 1) for name, value in series.items()}
    batch |= {"position": position, "weight": rng.random(position.shape) + 0.1}
    whole, first, second = (create_metric(400, dim=1, scale=1000, min_iou=0.3) for _ in range(3))
    first.update(**{name: value[:7] for name, value in batch.items()})
    second.update(**{name: value[7:] for name, value in batch.items()})
    first.merge_state(pickle.loads(pickle.dumps(second)))
    for result in (whole(**batch), whole.compute(), first.compute()):
        for output, name in enumerate(THRESHOLDS):
            columns = (values[:, output] for values in (true, predicted, is_labeled))
            hits, misses, extras = count_events(*columns, 0.3)
            expected = [hits / (hits + extras), hits / (hits + misses)]
            expected.append(2 * hits / (2 * hits + misses + extras))
            assert_close([result[f"{name}/{key}"].item() for key in KEYS], expected)


@pytest.mark.parametrize(
    ("target", "preds", "expected"),
    [
        (".####.", ".##...", [1, 1, 1]),
        (".#####", ".##...", [0, 0, 0]),
        ("#####.", "###.#.", [0.5, 1, 2 / 3]),
        ("##??##", "##..##", [1, 1, 1]),
        ("#.??..", "#.##..", [1, 1, 1]),
        (".##...", "......", [0, 0, 0]),
        ("......", ".##...", [0, math.nan, 0]),
        ("......", "......", [math.nan] * 3),
        (".##...", ".##..?", [math.nan] * 3),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_known_series(target, preds, expected):
    assert_close(score_text(target, preds), expected)
    assert_close(score_text(target, preds, dim=None), expected)


def test_one_suite_scores_several_values_of_min_iou():
    scores = {f"iou_{iou}": event_f1(thresholds=1, min_iou=iou) for iou in (0.25, 0.5)}
    result = tp.Stitched(tp.Suite(scores), 4)([1.0, 0, 0, 0], [1.0] * 4, position=range(4))
    assert {key: value.item() for key, value in result.items()} == {"iou_0.25": 1, "iou_0.5": 0}


def test_event_that_spans_groups_counts_once_where_it_starts():
    metric = tp.Stitched(tp.Grouped(tp.Suite(["event_recall"], thresholds=1), 2), 8)
    preds, target = [0.0, 0, 0, 0, 1, 1, 0, 0], [0.0, 0, 0, 1, 1, 1, 0, 1]
    metric.update(preds, target, position=range(8), group=[0] * 4 + [1] * 4)
    assert metric.stitched().per_group()["event_recall"].tolist() == [1, 0]


def test_bootstrap_reports_an_interval(rng):
    true = create_status(rng, (4000, 2), 0.1)
    metric = create_metric(4000, tp.Bootstrap)
    metric.update(np.roll(true, 2, 0) * 3000.0, true * 3000.0, position=range(4000))
    snapshot = metric.snapshot()
    low, high = snapshot.get_interval("event_f1")
    assert 0 < low < snapshot.get_value("event_f1") < high < 1
    assert "Event F1" in metric.report()


@pytest.mark.parametrize("wrap", [lambda suite: suite, tp.Bootstrap])
def test_update_outside_stitched_raises(wrap):
    metric = wrap(tp.NILMMetrics(THRESHOLDS, sample_period=6, scores=["mae", "event_f1"]))
    for method in (metric.update, metric.forward):
        with pytest.raises(TypeError, match="'event_f1', which works only inside `Stitched`"):
            method(torch.zeros(4, 2), torch.zeros(4, 2))


def test_invalid_min_iou_raises():
    with pytest.raises(ValueError, match="min_iou"):
        create_metric(10, min_iou=50)


def test_stitched_rejects_ensemble_members():
    with pytest.raises(ValueError, match="cannot average the ensemble members"):
        tp.Stitched(tp.Suite(["ensemble_crps"]), 10)
