"""The contract of every exports metric and suite. `--device cuda` runs these tests on a GPU."""

import copy
import inspect
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from torchmetrics import Metric

import torchmetrics_pad as tp
from tests.utils.helpers import (
    assert_close,
    build_metric,
    compute_reference,
    create_random_batch,
    get_extra_input_names,
    list_values,
    select_rows,
    split_batch,
    to_tensors,
    update_metric,
)
from tests.utils.references import CASES, SAMPLE_BUFFER_METRICS, SUITES, compute_expected


def get_class_name(cls):
    return cls.__name__


for_all_classes = pytest.mark.parametrize("cls", [*CASES, *SUITES], ids=get_class_name)
for_fixed_size_classes = pytest.mark.parametrize(
    "cls",
    [cls for cls in (*CASES, *SUITES) if cls not in SAMPLE_BUFFER_METRICS],
    ids=get_class_name,
)
for_single_metrics = pytest.mark.parametrize("cls", CASES, ids=get_class_name)
for_suites = pytest.mark.parametrize("cls", SUITES, ids=get_class_name)

# These take their scores from another metric. Other test files compare them with references.
WRAPPERS = {
    tp.Suite,
    tp.Stitched,
    tp.Grouped,
    tp.Bootstrap,
    tp.SignalAggregateErrorPerPeriod,
    tp.EnergyErrorPerPeriod,
}


def test_every_public_metric_and_functional_has_a_reference():
    exports = [getattr(tp, name) for name in tp.__all__]
    classes = {cls for cls in exports if inspect.isclass(cls) and issubclass(cls, Metric)}
    assert classes == {*CASES, *SUITES, *WRAPPERS}
    assert set(tp.functional.__all__) == {case[1] for case in CASES.values()}


@for_all_classes
def test_random_batches_with_missing_labels_match_the_reference(
    cls, any_backend, device, forbid_device_sync, rng
):
    batch = create_random_batch(rng, extra_inputs=get_extra_input_names(cls), missing_fraction=0.1)
    batch["preds"][np.isnan(batch["target"])] = np.nan  # These elements are skipped.
    metric, batches = (
        build_metric(cls, backend=any_backend).to(device),
        split_batch(to_tensors(batch, device), rng),
    )
    update_metric(metric, to_tensors(batch, device)).reset()  # Compilation may sync.
    with forbid_device_sync():
        update_metric(metric, *batches)
    result = metric.compute()
    assert_close(result, compute_reference(cls, batch))
    assert all(
        value.dtype is torch.float64 and value.device.type == device.type
        for value in list_values(result)
    )


@for_suites
@pytest.mark.parametrize("per_element", [False, True])
def test_sequences_with_masks_weights_and_scaling_match_the_reference(
    cls, any_backend, device, per_element, rng
):
    batch = create_random_batch(rng, extra_inputs=get_extra_input_names(cls), missing_fraction=0.05)
    shape = (120, 3) if per_element else (120,)
    batch |= {"mask": rng.random(shape) < 0.9, "weight": rng.integers(4, size=shape)}
    scale, offset = np.array([2, 0.5, -4]), np.array([1, -2, 0])
    raw_inputs = {
        name: ((batch[name].swapaxes(1, -1) - offset) / scale).swapaxes(1, -1)
        for name in ("preds", "target")
    }
    raw_inputs["target"] = np.nan_to_num(raw_inputs["target"], nan=-50)
    if "std" in batch:
        raw_inputs["std"] = batch["std"] / abs(scale)
    as_sequences = {
        name: value.unflatten(0, (4, 30)).transpose(1, min(2, value.ndim))
        for name, value in to_tensors(batch | raw_inputs, device).items()
    }
    options = {"dim": 1, "scale": scale, "offset": offset, "clamp": (1, 4.5), "ignore_value": -50}
    metric = update_metric(build_metric(cls, backend=any_backend, **options), as_sequences)
    assert_close(
        metric.compute(), compute_reference(cls, batch | {"preds": batch["preds"].clip(1, 4.5)})
    )


@for_single_metrics
def test_reductions_match_the_reference(cls, device, rng):
    batch = create_random_batch(rng, extra_inputs=get_extra_input_names(cls))
    per_output = compute_expected(CASES[cls][0], batch)
    if not np.ndim(per_output):
        for options in ({"reduction": "none"}, {"reduction": "sum"}, {"output_weights": [1, 0, 3]}):
            with pytest.raises(ValueError, match="one value for all outputs"):
                build_metric(cls, **options)
        return
    assert_close(
        update_metric(build_metric(cls, reduction="none"), to_tensors(batch, device)).compute(),
        per_output,
    )
    assert_close(
        update_metric(build_metric(cls, reduction="sum"), to_tensors(batch, device)).compute(),
        np.sum(per_output),
    )
    weighted = update_metric(build_metric(cls, output_weights=[1, 0, 3]), to_tensors(batch, device))
    assert_close(weighted.compute(), np.average(per_output, weights=[1, 0, 3]))
    pooled_batch = {name: value.reshape(360, 1, *value.shape[2:]) for name, value in batch.items()}
    pooled = update_metric(build_metric(cls, reduction="pooled"), to_tensors(batch, device))
    assert_close(pooled.compute(), compute_expected(CASES[cls][0], pooled_batch)[0])


@for_single_metrics
@pytest.mark.parametrize("requires_grad", [False, True])
def test_functional_matches_the_reference(cls, requires_grad, device, rng):
    _, name, _, options = CASES[cls]
    batch = create_random_batch(rng, extra_inputs=get_extra_input_names(cls), missing_fraction=0.1)
    inputs = to_tensors(batch, device)
    inputs["preds"].requires_grad_(requires_grad)
    result = getattr(tp.functional, name)(**inputs, **options)
    assert result.dtype is torch.float64
    assert_close(result, compute_reference(cls, batch))


@for_all_classes
def test_forward_returns_the_batch_value_and_accumulates(
    cls, any_backend, device, forbid_device_sync, rng
):
    batch = create_random_batch(rng, extra_inputs=get_extra_input_names(cls))
    metric = build_metric(cls, backend=any_backend).to(device)
    for rows in (slice(70), slice(70, None)):
        inputs = to_tensors(select_rows(batch, rows), device)
        inputs["preds"].requires_grad_()
        with nullcontext() if cls in SAMPLE_BUFFER_METRICS else forbid_device_sync():
            result = metric(**inputs)
        assert_close(result, compute_reference(cls, select_rows(batch, rows)))
        assert all(value.requires_grad == metric.is_differentiable for value in list_values(result))
        assert not any(value.requires_grad for value in list_values(metric.compute()))
    assert_close(metric.compute(), compute_reference(cls, batch))


@for_all_classes
@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf, -np.inf])
def test_nonfinite_prediction_propagates_to_every_score(cls, backend, nonfinite_value, device, rng):
    batch = create_random_batch(rng, extra_inputs=get_extra_input_names(cls))
    batch["target"][:, 1] = 0  # An undefined output must not hide the prediction.
    batch["preds"][7, 1] = nonfinite_value
    result = update_metric(build_metric(cls, backend=backend), to_tensors(batch, device)).compute()
    if cls in SUITES:
        unaffected_prefixes = ("a/", "c/", "b/energy_true_wh")
        assert all(
            value.isfinite() for key, value in result.items() if key.startswith(unaffected_prefixes)
        )
        result = {
            key: value for key, value in result.items() if not key.startswith(unaffected_prefixes)
        }
    assert not any(value.isfinite() for value in list_values(result))


@for_all_classes
def test_every_score_is_nan_without_labeled_rows(cls, device, rng):
    empty = to_tensors(
        select_rows(create_random_batch(rng, extra_inputs=get_extra_input_names(cls)), slice(0)),
        device,
    )
    unlabeled = to_tensors(
        create_random_batch(rng, extra_inputs=get_extra_input_names(cls), missing_fraction=1),
        device,
    )
    result = update_metric(build_metric(cls), empty, unlabeled).compute()
    if cls is tp.NILMMetrics:
        total_keys = [key for key in result if key.endswith(("/tp", "/fp", "/fn", "/tn", "_wh"))]
        assert all(result.pop(key) == 0 for key in total_keys)
    assert all(value.isnan() for value in list_values(result))


@for_all_classes
def test_state_survives_pickling_copying_loading_and_merging(cls, device, rng):
    batch = create_random_batch(rng, extra_inputs=get_extra_input_names(cls))
    first, second = (
        to_tensors(select_rows(batch, rows), device) for rows in (slice(50), slice(50, None))
    )
    metric = update_metric(build_metric(cls), first)
    loaded, merged = build_metric(cls).to(device), build_metric(cls).to(device)
    loaded.load_state_dict(metric.state_dict())
    merged.merge_state(metric)
    for restored in (pickle.loads(pickle.dumps(metric)), copy.deepcopy(metric), loaded, merged):
        assert_close(update_metric(restored, second).compute(), compute_reference(cls, batch))
    assert_close(metric.compute(), compute_reference(cls, select_rows(batch, slice(50))))


@for_fixed_size_classes
@pytest.mark.parametrize(
    "wrap", [lambda metric: metric, lambda metric: tp.Grouped(metric, 4), tp.Bootstrap]
)
def test_update_does_not_read_the_device_or_grow_the_state(cls, wrap, rng):
    metric = wrap(build_metric(cls, ignore_value=-5, scale=2, clamp=(0, 9))).to("meta")
    batch = create_random_batch(rng, extra_inputs=get_extra_input_names(cls))
    batch |= {"mask": np.ones(120, bool), "weight": np.ones((120, 3))}
    if isinstance(metric, tp.Grouped):
        batch["group"] = np.zeros(120, int)
    (before,) = metric.metric_state.values()
    (after,) = update_metric(metric, to_tensors(batch, "meta")).metric_state.values()
    assert (after.shape, after.dtype, after.is_meta) == (before.shape, torch.float64, True)


@for_fixed_size_classes
def test_forward_does_not_read_the_device(cls, rng):
    result = build_metric(cls)(
        **to_tensors(create_random_batch(rng, extra_inputs=get_extra_input_names(cls)), "meta")
    )
    assert all(value.is_meta and value.dtype is torch.float64 for value in list_values(result))


@for_all_classes
def test_undefined_outputs_have_equal_values_on_device_and_host(cls, backend, device, rng):
    batch = create_random_batch(rng, extra_inputs=get_extra_input_names(cls))
    batch["target"][:, 1], batch["target"][:, 2] = 0, np.nan
    result = build_metric(cls, backend=backend)(**to_tensors(batch, device))
    assert_close(result, update_metric(build_metric(cls), batch).compute())


@for_all_classes
def test_plot_draws_a_result_and_a_history(cls, rng):
    metric = build_metric(cls)
    history = [
        metric(**create_random_batch(rng, extra_inputs=get_extra_input_names(cls)))
        for _ in range(3)
    ]
    figure, ax = metric.plot()
    assert ax.figure is figure
    plotted_values = [view.compute() for key, view in metric.items() if "/" not in key]
    points = np.concatenate([axes.lines[-1].get_xdata() for axes in figure.axes])
    assert {value.item() for value in plotted_values} <= set(points)
    pyplot.close(figure)
    figure, ax = pyplot.subplots()
    assert metric.plot(history, ax=ax) == (figure, ax)
    assert_close(ax.lines[0].get_ydata(), torch.stack([list_values(step)[0] for step in history]))
    pyplot.close(figure)
