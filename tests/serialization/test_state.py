"""State dicts and pickles of every format load and merge, and invalid ones raise an error."""

import io
import json
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn

import torchmetrics_pad as tp
from tests.utils import saved_states
from tests.utils.helpers import (
    assert_close,
    build_metric,
    compute_reference,
    create_random_batch,
    get_extra_input_names,
    select_rows,
    update_metric,
)
from tests.utils.lightning_modules import (
    compute_reference_r2,
    create_loader,
    create_rows,
    run_validation,
)
from tests.utils.references import CASES, SUITES
from tests.utils.saved_intervals import replace_bounds, replace_summary_bounds
from tests.utils.saved_states import FIXTURE_DIRECTORY, assert_contains, load_fixture
from torchmetrics_pad.core.serialization.description import FORMAT_VERSION

for_every_format = pytest.mark.parametrize(
    "file_name", sorted(path.name for path in FIXTURE_DIRECTORY.glob("*.pt.gz"))
)

FIXTURES_WITH_OLD_INTERVALS = ("format_1.pt.gz", "format_2.pt.gz")

# These keys have become undefined since format 1: the MCC of an appliance that is never on and
# never predicted on, and the bin accuracies of a model with non-finite predictions.
CHANGED_KEYS = {
    ("format_1.pt.gz", "NILMMetrics, units"): ("mcc", "undefined"),
    ("format_1.pt.gz", "CalibrationMetrics, broken"): ("bins",),
    ("format_1.pt.gz", "PADMetrics, broken"): ("bins",),
}

# Saved rows keep the earlier penalty of `interval_score`, so a new metric is no reference
# for its bounds. test_interval_score_state_is_migrated checks its value after further rows.
INTERVAL_SCORE_BOUNDS = ("interval_score_low", "interval_score_high")


def drop_keys(keys, data):
    """Remove the entries whose keys end in one of `keys`, at every depth."""
    if not isinstance(data, dict):
        return data
    return {key: drop_keys(keys, value) for key, value in data.items() if not key.endswith(keys)}


def replace_intervals(entry, reference, variant):
    """Return the entry with the interval bounds of `reference`, after the same batches."""
    saved_states.update_with_batch(reference, saved_states.create_batch(variant, 0))
    result = replace_bounds(entry["result"], reference.compute())
    summary = replace_summary_bounds(entry["summary"], reference.summary())
    if "intervals" in summary:
        summary["intervals"] = drop_keys("interval_score", summary["intervals"])
    saved_states.update_with_batch(reference, saved_states.create_batch(variant, 1))
    continued = replace_bounds(entry["continued"], reference.compute())
    return entry | {"result": result, "summary": summary, "continued": continued}


def test_current_format_has_a_fixture():
    assert (
        load_fixture(f"format_{FORMAT_VERSION}.pt.gz")["metrics"].keys()
        == saved_states.create_metrics().keys()
    )


@for_every_format
@pytest.mark.parametrize("source", ["state_dict", "merge_state", "pickle"])
@pytest.mark.filterwarnings("ignore:.*so the scores that depend on it are NaN")
@pytest.mark.filterwarnings("ignore:This state was saved when `interval_score`")
def test_saved_state_loads_and_continues_to_accumulate(file_name, source):
    metrics, references = saved_states.create_metrics(), saved_states.create_metrics()
    assert len(load_fixture(file_name)["metrics"]) >= 75
    for title, entry in load_fixture(file_name)["metrics"].items():
        if (file_name, title) == ("format_2.pt.gz", "Stitched"):
            continue  # Its targets conflict, which gives NaN. test_stitched.py checks it in full.
        metric, variant = metrics[title]
        if source == "pickle":
            metric = pickle.loads(entry["pickle"])
        else:
            getattr(metric, source.replace("state_dict", "load_state_dict"))(entry["state_dict"])
        ignored_keys = CHANGED_KEYS.get((file_name, title), ()) + INTERVAL_SCORE_BOUNDS
        is_partitioned = "Bootstrap" in title or "Grouped" in title or "per period" in title
        if is_partitioned and file_name in FIXTURES_WITH_OLD_INTERVALS:
            entry = replace_intervals(entry, references[title][0], variant)
        try:
            assert_close(
                drop_keys(ignored_keys, metric.compute()), drop_keys(ignored_keys, entry["result"])
            )
            assert_contains(metric.summary(), drop_keys(ignored_keys, entry["summary"]))
            metric = pickle.loads(pickle.dumps(metric))
            saved_states.update_with_batch(metric, saved_states.create_batch(variant, 1))
            ignored_keys += ("interval_score",)
            assert_close(
                drop_keys(ignored_keys, metric.compute()),
                drop_keys(ignored_keys, entry["continued"]),
            )
        except (AssertionError, KeyError) as error:
            raise AssertionError(f"{title}: {error!r}") from error


@pytest.mark.parametrize("source", ["state_dict", "pickle"])
def test_interval_score_state_is_migrated(source):
    entry = load_fixture("format_2.pt.gz")["metrics"]["QuantileMetrics"]
    metric = build_metric(tp.QuantileMetrics)
    load = metric.load_state_dict if source == "state_dict" else pickle.loads
    with pytest.warns(UserWarning, match=r"2/α.*quantiles=\[0.1, 0.5, 0.8\]"):
        loaded = load(entry[source])
    metric = metric if source == "state_dict" else loaded
    batches = [saved_states.create_batch("default quantiles", seed) for seed in (0, 1)]
    saved_count, new_count = (int(batch["target"][:, 0].isfinite().sum()) for batch in batches)
    new_batch = {name: batches[1][name].numpy() for name in ("preds", "target")}
    saved_sum = entry["result"]["a/interval_score"] * saved_count
    new_sum = compute_reference(tp.QuantileMetrics, new_batch)["a/interval_score"] * new_count
    actual = update_metric(metric, new_batch).compute()["a/interval_score"]
    assert_close(actual, (saved_sum + new_sum) / (saved_count + new_count))


def test_central_interval_score_keeps_its_format_2_field():
    suite = tp.Suite(["interval_score"], 1, quantiles=[0.1, 0.5, 0.9])
    description = json.loads(bytes(suite.state_dict()["description"].tolist()))
    assert "total b205265d397b" in description["fields"]


@for_every_format
def test_pickled_containers_continue_to_accumulate(file_name):
    loaded, batch = (
        pickle.loads(load_fixture(file_name)["holders"]),
        saved_states.create_batch("default", 1),
    )
    reference = saved_states.create_containers(saved_states.create_batch("default", 0))
    for containers in (loaded, reference):
        containers["module"] = containers["module"][0]
        for key in ("module", "collection", "running"):
            containers[key].update(batch["preds"], batch["target"])
    for key in ("module", "collection", "running", "view"):
        assert_close(loaded[key].compute(), reference[key].compute())
    logged = run_validation(create_loader(create_rows(9)), loaded["callback"])
    assert_close(logged["val/r2"], compute_reference_r2(create_rows(9)))


def test_first_format_1_fixture_gives_the_saved_results():
    saved = torch.load(FIXTURE_DIRECTORY / "format_1.pt", weights_only=False)
    metrics = {cls.__name__: build_metric(cls) for cls in (*CASES, *SUITES)}
    metrics["Grouped"] = tp.Grouped(build_metric(tp.RegressionMetrics, scale=2, clamp=(0, None)), 3)
    metrics["Bootstrap"] = tp.Bootstrap(tp.R2Score(3), seed=5, num_groups=3)
    assert len(saved["metrics"]) == 43
    for name, entry in saved["metrics"].items():
        metrics[name].load_state_dict(entry["state_dict"])
        for metric in (metrics[name], pickle.loads(entry["pickle"])):
            # The fixture's three groups are too few for an interval.
            expected = replace_bounds(entry["result"], {"low": torch.nan, "high": torch.nan})
            assert_close(metric.compute(), expected)


@pytest.mark.parametrize(
    ("create_other", "message"),
    [
        (lambda: tp.OnOffF1Score([3, 3, 4]), "thresholds="),
        (lambda: tp.OnOffF1Score([3, 3]), "num_outputs="),
        (lambda: tp.OnOffF1Score([3, 3, 3], scale=2), "scale="),
        (lambda: tp.OnOffRecall([3, 3, 3]), "scores="),
        (lambda: tp.Grouped(tp.OnOffF1Score([3, 3, 3]), 2), "num_groups="),
    ],
)
def test_incompatible_state_raises_and_keeps_the_current_state(create_other, message, rng):
    batch = create_random_batch(rng)
    metric = update_metric(build_metric(tp.OnOffF1Score), batch)
    with pytest.raises(ValueError, match=message):
        metric.load_state_dict(create_other().state_dict())
    with pytest.raises(ValueError, match=message):
        metric.merge_state(create_other())
    with pytest.raises(ValueError, match=r"other options|shape"):
        metric.merge_state(create_other().metric_state)
    assert_close(metric.compute(), compute_reference(tp.OnOffF1Score, batch))


def increment_format(description):
    fields = json.loads(bytes(description.tolist())) | {"format": FORMAT_VERSION + 1}
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("key", "corrupt", "message"),
    [
        ("description", increment_format, f"format {FORMAT_VERSION + 1}.*Upgrade"),
        ("description", lambda value: value[:9], "damaged"),
        ("description", lambda value: None, "missing"),
        ("state", lambda value: value[:-1], "shape"),
        ("state", lambda value: value.half(), "float16"),
    ],
)
def test_damaged_or_newer_state_raises_and_keeps_the_current_state(key, corrupt, message, rng):
    batch, saved = create_random_batch(rng), tp.R2Score(3).state_dict()
    metric = update_metric(tp.R2Score(3), batch)
    with pytest.raises(ValueError, match=message):
        metric.load_state_dict(saved | {key: corrupt(saved[key])})
    assert_close(metric.compute(), compute_reference(tp.R2Score, batch))


def test_load_state_dict_copies_the_state_and_discards_the_previous_result(rng):
    first, second = create_random_batch(rng), create_random_batch(rng)
    saved = update_metric(tp.R2Score(3, reduction="none"), first).state_dict()
    before = saved["state"].clone()
    metric = update_metric(tp.R2Score(3), second)
    metric.compute()
    metric.load_state_dict(saved)
    assert_close(metric.compute(), compute_reference(tp.R2Score, first))
    metric.update(**second)
    assert torch.equal(saved["state"], before)


@pytest.mark.parametrize(
    "export",
    [lambda source: source, lambda source: source.metric_state, lambda source: source.state_dict()],
)
def test_merge_state_accepts_a_metric_its_metric_state_or_its_state_dict(export, rng):
    batch = create_random_batch(rng)
    metric = update_metric(tp.R2Score(3, dist_sync_on_step=True), select_rows(batch, slice(40)))
    metric.compute()
    metric.merge_state(export(update_metric(tp.R2Score(3), select_rows(batch, slice(40, None)))))
    assert_close(metric.compute(), compute_reference(tp.R2Score, batch))


def test_module_saves_its_metric_only_when_persistent(rng):
    batch = create_random_batch(rng, extra_inputs=get_extra_input_names(tp.PADMetrics))
    parent, restored = (
        nn.Sequential(update_metric(build_metric(tp.PADMetrics), batch)),
        nn.Sequential(build_metric(tp.PADMetrics)),
    )
    list(parent.modules())
    assert not parent.state_dict()
    parent[0].persistent(True)
    file = io.BytesIO()
    torch.save(parent.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(restored[0].compute(), compute_reference(tp.PADMetrics, batch))


def test_copies_sent_to_other_processes_share_no_memory(rng):
    metric = tp.R2Score(3)
    copies = [pickle.loads(ForkingPickler.dumps(metric)) for _ in range(2)]
    update_metric(copies[0], create_random_batch(rng))
    assert copies[1].compute().isnan()
    assert metric.compute().isnan()
