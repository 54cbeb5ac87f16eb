"""Accepted input types and shapes, and the errors for invalid arguments and values."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchmetrics_pad as tp
from tests.utils.helpers import (
    assert_close,
    build_metric,
    create_random_batch,
    list_values,
    select_rows,
    to_tensors,
    update_metric,
)
from tests.utils.references import NAMES, compute_expected

ROWS = torch.rand(4, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": torch.rand(4, 1)}, ValueError, r"`target` has shape \(4, 1\).*\(4, 3\)"),
        ({"target": torch.rand(3)}, ValueError, "nothing is broadcast"),
        ({"preds": ROWS.T, "target": ROWS.T}, ValueError, "expects 3 output.*`dim`"),
        ({"preds": [[1, 2], [3]]}, ValueError, "`preds` is a list whose items are not numbers"),
        ({"target": None}, TypeError, "`target` must be a tensor"),
        ({"preds": ROWS.cfloat()}, TypeError, "`preds` has dtype torch.complex64"),
        ({"preds": ROWS.to_sparse()}, TypeError, "sparse"),
        ({"target": ROWS.numpy().astype(object)}, TypeError, "`target` has dtype object"),
        ({"target": np.ma.masked_array(ROWS.numpy())}, TypeError, "masked array"),
        ({"mask": torch.ones(4)}, TypeError, "`mask` must be boolean"),
        ({"mask": torch.ones(3, dtype=torch.bool)}, ValueError, "`mask` has shape.*per row"),
        ({"weight": torch.ones(1, 3)}, ValueError, "`weight` has shape"),
        ({"target": ROWS.to("meta")}, ValueError, "`target` is on meta"),
        ({"preds": ROWS.to("meta"), "target": ROWS.to("meta")}, ValueError, r"metric.to\("),
        ({"weights": torch.ones(4)}, TypeError, "weights"),
    ],
)
@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize("wrap", [lambda metric: metric, tp.Bootstrap])
def test_invalid_batch_raises_and_leaves_the_state_unchanged(
    arguments, error, message, method, wrap, rng
):
    batch = create_random_batch(rng)
    metric, control = (update_metric(wrap(tp.R2Score(3)), batch) for _ in range(2))
    with pytest.raises(error, match=message):
        getattr(metric, method)(**{"preds": ROWS, "target": ROWS, **arguments})
    assert metric.update_count == 1
    assert torch.equal(
        *(update_metric(instance, batch).state_dict()["state"] for instance in (metric, control))
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tp.R2Score(0), "`num_outputs` must be at least 1"),
        (lambda: tp.R2Score(2.0), "`num_outputs` must be an integer"),
        (lambda: tp.R2Score(reduction="avg"), "`reduction` must be one of"),
        (lambda: tp.R2Score(3, scale=[1, 2]), "`scale` has 2 values, but there are 3"),
        (lambda: tp.R2Score(scale=0), "`scale` must be finite and not 0"),
        (lambda: tp.R2Score(clamp=(2, 1)), "low ≤ high"),
        (lambda: tp.R2Score(clamp=0), r"`clamp` must be \(low, high\)"),
        (lambda: tp.R2Score(multioutput="raw_values"), "unexpected argument `multioutput`"),
        (lambda: tp.R2Score(tolerance=1), "unexpected argument `tolerance`"),
        (lambda: tp.BrierScore(tolerance=None), "`tolerance` is None"),
        (lambda: tp.BrierScore(tolerance=-1), "`tolerance` must be finite and at least 0"),
        (lambda: tp.BrierScore(tolerance=1, from_logits="no"), "`from_logits` must be True"),
        (lambda: tp.IntervalCoverage(level=90), "`level` must be between 0 and 1"),
        (lambda: tp.OnOffF1Score([]), "`thresholds` is empty"),
        (lambda: tp.OnOffF1Score(["toaster"]), "no preset for 'toaster'"),
        (lambda: tp.NILMMetrics([1], sample_period=0), "`sample_period` must be finite"),
        (lambda: tp.EnergyError(sample_period=np.timedelta64(6, "ns")), "number of seconds"),
        (lambda: tp.on_off_status(ROWS, 1, np.timedelta64(6, "ns"), 0, 6), "number of seconds"),
        (lambda: tp.OnOffF1Score([10]).update(ROWS, ROWS), "threshold for each"),
        (lambda: tp.RegressionMetrics(2, names=["a"]), "`names` has 1 entries"),
        (lambda: tp.RegressionMetrics(names="abc"), "`names` must be a list"),
        (lambda: tp.RegressionMetrics(names=["a", "a"]), "'a' twice"),
        (lambda: tp.RegressionMetrics(names=["a", " "]), "non-empty"),
        (lambda: tp.create_metrics("emotion"), "`kind` must be one of 'regression'"),
        (lambda: tp.PADMetrics(tolerance=1).update(ROWS, ROWS), "`confidence` is missing"),
        (lambda: tp.PADMetrics().update(ROWS, ROWS, std=ROWS), "uncertainty=True"),
        (lambda: tp.Sharpness(3).update(ROWS, ROWS, ROWS), "per_output"),
        (lambda: tp.functional.r2_score(ROWS, ROWS, dim=2), "`dim` is 2"),
        (lambda: tp.functional.r2_score(ROWS, ROWS, wieght=ROWS), "unexpected argument `wieght`"),
    ],
)
def test_invalid_option_error_names_the_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_scalar_1d_and_empty_inputs_are_accepted():
    assert (
        tp.MeanAbsoluteError(3, reduction="none")(ROWS[0], ROWS[0] * 0).tolist() == ROWS[0].tolist()
    )
    assert tp.MeanAbsoluteError(reduction="none")(ROWS[:, 0], ROWS[:, 0]).shape == (1,)
    assert tp.MeanAbsoluteError()(torch.tensor(3.0), torch.tensor(1.0)) == 2
    assert tp.MeanAbsoluteError(3)(torch.empty(0), torch.empty(0)).isnan()
    assert tp.MeanAbsoluteError(3)(ROWS[0], ROWS[1], mask=torch.tensor([False])).isnan()


@pytest.mark.parametrize("dim", [0, 1, 2, -2, -1])
def test_dim_selects_any_axis_as_the_outputs(dim, backend, rng):
    batch = create_random_batch(rng) | {"mask": rng.random(120) < 0.8}
    inputs = {
        name: value.view(2, 5, 12, -1).movedim(-1, dim).squeeze(dim)
        for name, value in to_tensors(batch).items()
    }
    assert_close(
        tp.functional.r2_score(**inputs, dim=dim, reduction="none", backend=backend),
        compute_expected("r2", batch),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_ignore_value_matches_after_rounding_to_the_input_dtype(dtype, backend):
    target = torch.tensor([1, -999.9, 3], dtype=dtype)
    assert (
        tp.functional.mean_absolute_error(target * 0, target, ignore_value=-999.9, backend=backend)
        == 2
    )


def test_clamp_does_not_hide_a_nonfinite_prediction(backend):
    preds = torch.tensor([1, torch.inf])
    assert tp.functional.mean_absolute_error(
        preds, torch.ones(2), clamp=(0, 5), backend=backend
    ).isnan()


@pytest.mark.parametrize(
    ("name", "invalid_value"),
    [
        ("confidence", 1.2),
        ("confidence", -0.1),
        ("confidence", np.nan),
        ("std", -1),
        ("std", np.inf),
        ("weight", -1),
        ("weight", np.nan),
        ("weight", np.inf),
    ],
)
def test_invalid_values_make_the_dependent_scores_nan(name, invalid_value, backend, rng):
    batch = create_random_batch(rng, extra_inputs=("confidence", "std")) | {"weight": np.ones(120)}
    batch[name][5] = invalid_value
    metric = update_metric(build_metric(tp.PADMetrics, backend=backend), batch)
    with pytest.warns(UserWarning, match=f"`{name}` had") as records:
        result = metric.compute()
    assert records[0].filename == __file__
    suite_by_input = {
        "confidence": tp.CalibrationMetrics,
        "std": tp.UncertaintyMetrics,
        "weight": tp.PADMetrics,
    }
    assert {key for key, value in result.items() if value.isnan()} == set(
        build_metric(suite_by_input[name]).keys()
    )

    batch["target"][5] = np.nan  # A skipped row may contain any value.
    assert all(
        value.isfinite()
        for value in list_values(
            update_metric(build_metric(tp.PADMetrics, backend=backend), batch).compute()
        )
    )


def test_lists_and_pandas_objects_give_the_same_result_as_tensors(rng):
    batch = create_random_batch(rng, 30, missing_fraction=0.1)
    expected = compute_expected("mae", batch)
    frames = {name: pd.DataFrame(value, columns=NAMES) for name, value in batch.items()}
    with_none = np.where(np.isnan(batch["target"]), None, batch["target"]).tolist()
    for arguments in (
        {"preds": batch["preds"].tolist(), "target": with_none},
        {"preds": list(torch.tensor(batch["preds"])), "target": batch["target"]},
        {name: frame.astype("Float64") for name, frame in frames.items()},
        {"preds": frames["preds"][["c", "a", "b"]].assign(text="x"), "target": frames["target"]},
    ):
        result = tp.RegressionMetrics(names=NAMES)(**arguments)
        assert_close([result[f"{name}/mae"] for name in NAMES], expected)
    swapped = frames["target"][["b", "a", "c"]]
    assert_close(
        tp.functional.mean_absolute_error(frames["preds"], swapped, reduction="none"), expected
    )
    series = frames["preds"]["a"], frames["target"]["a"].astype("Float64")
    assert_close(tp.MeanAbsoluteError()(*series), expected[0])
    assert (
        tp.MeanAbsoluteError()(pd.Series([1, 2, 3]), pd.Series([2, None, 3], dtype="Int8")) == 0.5
    )


def test_misaligned_dataframes_raise():
    frame = pd.DataFrame(ROWS.numpy(), columns=NAMES)
    with pytest.raises(ValueError, match="one column of each name"):
        tp.RegressionMetrics(names=NAMES).update(frame.rename(columns={"a": "A"}), frame)
    with pytest.raises(ValueError, match="the same columns"):
        tp.R2Score().update(frame, frame.set_axis(["b", "a", "C"], axis=1))
    with pytest.raises(ValueError, match="another order"):
        tp.R2Score().update(frame, frame[::-1])
    with pytest.raises(ValueError, match="another order"):
        tp.Grouped(tp.R2Score(), ["x", "y"]).update(frame, frame, group=pd.Series([*"xxyy"])[::-1])
    square = pd.DataFrame(np.diag([3.0, 6, 9]), index=[2, 0, 1])
    assert (
        tp.functional.mean_error(square, square * 0, weight=pd.Series([1, 0, 0], square.index)) == 1
    )


def test_output_count_is_inferred_from_the_first_batch(backend, rng):
    batch = create_random_batch(rng)
    metric = tp.R2Score(reduction="none", backend=backend)
    assert metric.compute().isnan().all()
    assert_close(update_metric(metric, batch).compute(), compute_expected("r2", batch))
    with pytest.raises(ValueError, match="expects 3 output"):
        metric.update(ROWS[:, :2], ROWS[:, :2])
    empty = tp.R2Score(reduction="none")
    empty.merge_state(metric)
    metric.merge_state(tp.R2Score(reduction="none"))
    assert_close(empty.compute(), metric.compute())


def test_dim_none_treats_all_elements_as_rows(any_backend, rng):
    batch = create_random_batch(rng)
    flat = {name: value.reshape(-1, 1) for name, value in batch.items()}
    assert_close(
        tp.R2Score(dim=None, backend=any_backend)(**batch), compute_expected("r2", flat)[0]
    )


@pytest.mark.parametrize("dim", [1, -1])
def test_mask_weight_and_group_accept_one_value_per_sequence(dim, any_backend, rng):
    batch = create_random_batch(rng)
    per_sequence = {"mask": np.arange(6) != 2, "weight": rng.random(6), "group": np.arange(6) % 2}
    sequences = {
        name: value.view(6, 20, 3).movedim(-1, dim) for name, value in to_tensors(batch).items()
    }
    metric = tp.Grouped(tp.R2Score(3, dim=dim, reduction="none", backend=any_backend), 2)
    batch |= {name: value.repeat(20) for name, value in per_sequence.items()}
    expected = [
        compute_expected("r2", select_rows(batch, batch["group"] == group)) for group in (0, 1)
    ]
    assert_close(update_metric(metric, sequences | per_sequence).per_group(), np.array(expected))


def test_clamp_and_zero_below_accept_per_output_values(any_backend, rng):
    batch, high, zero_below = create_random_batch(rng), [3, 4, 5], [2, 0, 3]
    options = {
        "clamp": (1, high),
        "zero_below": zero_below,
        "reduction": "none",
        "backend": any_backend,
    }
    clamped = batch["preds"].clip(1, high)
    expected = compute_expected(
        "mae", batch | {"preds": np.where(clamped < zero_below, 0, clamped)}
    )
    assert_close(tp.functional.mean_absolute_error(**batch, **options), expected)


def test_suite_returns_only_the_selected_scores(rng):
    batch, keys = create_random_batch(rng), ["spearman", "mae", "mre", "f1"]
    result = tp.NILMMetrics([3] * 3, sample_period=1, scores=keys)(**batch)
    assert list(result) == keys
    assert_close(result, {key: compute_expected(key, batch).mean() for key in keys})
    with pytest.raises(ValueError, match="needs `std`"):
        tp.RegressionMetrics(scores=["nll"])
    with pytest.raises(ValueError, match="`scores` must be one of"):
        tp.RegressionMetrics(scores=["mea"])


@pytest.mark.parametrize("mapping_type", [dict, pd.Series])
def test_labeled_options_are_matched_by_name(mapping_type):
    scale, high = mapping_type({"b": 1, "a": 1000}), mapping_type({"b": 0.5, "a": 5000})
    suite = tp.Suite(["mae"], names=["a", "b"], scale=scale, clamp=(0, high))
    assert_close(
        suite(torch.ones(4, 2), torch.zeros(4, 2)), {"mae": 500.25, "a/mae": 1000, "b/mae": 0.5}
    )
    recall = tp.OnOffRecall({"a": 900, "b": 900}, scale=scale, reduction="none")
    assert_close(recall(torch.ones(4, 2), torch.ones(4, 2)), [1, np.nan])
    with pytest.raises(ValueError, match=r"no value for the outputs \['c'\]"):
        tp.RegressionMetrics(names=NAMES, scale=scale)
