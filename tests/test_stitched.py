"""`Stitched`, which averages overlapping windows before scoring."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchmetrics_pad as tp
from tests.utils import saved_states
from tests.utils.helpers import (
    assert_close,
    build_metric,
    compute_reference,
    create_random_batch,
    get_extra_input_names,
    select_rows,
    split_batch,
    update_metric,
)
from tests.utils.references import SUITES, compute_expected
from torchmetrics_pad.core import window_averages


def create_windows(rng, extra_inputs=()):
    """Return windows that predict each of 100 positions up to four times, and their averages."""
    position = torch.arange(100).unfold(0, 20, 5).flatten().numpy()
    series = create_random_batch(rng, 100, extra_inputs=extra_inputs, missing_fraction=0.05)
    batch = select_rows(series, position)
    batch["preds"] = batch["preds"] + rng.normal(0, 0.2, batch["preds"].shape)
    means = pd.DataFrame(batch["preds"].reshape(len(position), -1)).groupby(position).mean()
    averages = series | {"preds": means.to_numpy().reshape(series["preds"].shape)}
    return batch | {"position": position}, averages


def test_ensemble_members_are_rejected():
    with pytest.raises(ValueError, match="cannot average the ensemble members"):
        tp.Stitched(tp.EnsembleMetrics(), 120)


@pytest.mark.parametrize(
    "cls", [cls for cls in SUITES if cls is not tp.EnsembleMetrics], ids=lambda cls: cls.__name__
)
@pytest.mark.slow_interpreted
def test_each_position_is_scored_once(cls, any_backend, rng):
    batch, averaged = create_windows(rng, get_extra_input_names(cls))
    shuffled = select_rows(batch, rng.permutation(len(batch["preds"])))
    metric = update_metric(
        tp.Stitched(build_metric(cls, backend=any_backend), 120), *split_batch(shuffled, rng, 2)
    )
    assert_close(metric.compute(), compute_reference(cls, averaged))


def test_compiled_backend_averages_windows():
    metric = tp.Stitched(tp.MeanAbsoluteError(backend="compile"), 3)
    assert metric([4.0, -2, 3], [0.0, 0, 0], position=[0, 0, 2]) == 2


def test_standardized_windows_give_group_scores_and_intervals(rng):
    batch, averaged = create_windows(rng)
    batch["group"], group = batch["position"] // 25, np.arange(100) // 25
    batch["preds"], batch["target"] = (batch["preds"] - 1) / 2, (batch["target"] - 1) / 2
    inputs = {
        name: torch.tensor(value).unflatten(0, (17, 20)).movedim(-1, 1)
        for name, value in batch.items()
    }
    wrapped = tp.SignalAggregateError(3, dim=1, scale=2, offset=1)
    per_group = (
        update_metric(tp.Stitched(tp.Grouped(wrapped, 4), 100), inputs).stitched().per_group()
    )
    assert_close(
        per_group,
        [
            compute_expected("sae", select_rows(averaged, group == index)).mean()
            for index in range(4)
        ],
    )
    inputs["group"] = inputs["position"] // 10
    reference = tp.Bootstrap(tp.SignalAggregateError())
    reference.update(**averaged, group=np.arange(100) // 10)
    assert_close(
        update_metric(tp.Stitched(tp.Bootstrap(wrapped), 100), inputs).compute(),
        reference.compute(),
    )


def test_weights_apply_only_to_the_average_at_a_position():
    metric = tp.Stitched(tp.MeanError(), 2)
    assert metric([4.0, 0, 3], [0.0, 0, 0], position=[0, 0, 1], weight=[1, 3, 9]) == 2


def test_figures_show_the_series(rng):
    batch, averaged = create_windows(rng)
    metric = update_metric(tp.Stitched(build_metric(tp.NILMMetrics), 100), batch)
    figures = metric.figures()
    (line,) = tp.plot_series({"ours": metric}, start=0).axes[1].lines
    assert_close(line.get_ydata(), averaged["preds"][:, 1] + 0 * averaged["target"][:, 1])
    assert "series" in figures
    assert "predicted" in figures


def test_invalid_positions_and_sizes_warn_or_raise():
    with pytest.warns(UserWarning, match="`position` had values outside"):
        assert tp.Stitched(tp.MeanError(), 2)([1.0, 1], [0.0, 0], position=[0, 2]).isnan()
    with pytest.raises(ValueError, match="limit of 8 GiB"):
        tp.Stitched(tp.MeanError(5), 10**9)
    with pytest.raises(ValueError, match="different values of `group`"):
        tp.Stitched(tp.Grouped(tp.MeanError(), 3), 1)([1, 1], [0, 0], position=[0, 0], group=[0, 2])
    with pytest.raises(TypeError, match="`position`"):
        tp.Stitched(tp.MeanError(), 2).update([1.0], [0.0])


def test_sample_buffer_rejects_a_batch_over_its_limit_and_keeps_its_rows(rng):
    batch = create_random_batch(rng)
    metric, oversized = (
        update_metric(tp.SpearmanCorrCoef(), batch),
        torch.zeros(1, 3).expand(10**9, 3),
    )
    with pytest.raises(ValueError, match="limit of 4 GiB"):
        metric.update(oversized, oversized)
    assert_close(metric.compute(), compute_reference(tp.SpearmanCorrCoef, batch))


def test_missing_labels_count_as_skipped():
    metric = tp.Stitched(tp.RegressionMetrics(dim=None), 9)
    metric.update([1.0, 2, 3, 4], [1, np.nan, 3, 4], position=[2, 3, 4, 5])
    assert metric.summary()["rows"]["outputs"]["output 0"] == {"used": 3, "skipped": 1}


def test_infinite_target_is_not_a_missing_label():
    metric = tp.Stitched(tp.MeanAbsoluteError(), 2)
    assert not metric([1.0, 1, 1], [np.inf, np.inf, 0], position=[0, 0, 1]).isfinite()


@pytest.mark.parametrize(
    ("targets", "dtype"),
    [
        ((-5, 5), torch.float64),
        ((1e12, 1e12 + 1), torch.float64),
        ((101_325, 101_325.1), torch.float32),
        ((1000, 1010), torch.float16),
        ((1000, 1060), torch.bfloat16),
        ((10**9, 10**9 + 1), torch.int64),
    ],
)
def test_conflicting_targets_give_nan_and_the_cause(targets, dtype, any_backend):
    def create_metric():
        return tp.Stitched(tp.MeanAbsoluteError(backend=any_backend), 9)

    target, cause = torch.tensor(targets, dtype=dtype), "`target` at 1 position.*first at 7"
    metric, other = create_metric(), create_metric()
    metric.update([0.0], target[:1], position=[7])
    other.update([0.0], target[1:], position=[7])
    metric.merge_state(other)
    with pytest.warns(UserWarning, match=cause):
        assert metric.compute().isnan()
    with pytest.warns(UserWarning, match=cause):
        assert create_metric()([0.0, 0], target, position=[7, 7]).isnan()
    assert "different values of `target`" in " ".join(metric.report().split())


def test_conflicting_status_labels_give_nan():
    metric = tp.Stitched(tp.OnOffF1Score(10), 1)
    with pytest.warns(UserWarning, match="different values of `target_status`"):
        assert metric([20.0, 20], [20.0, 20], position=[0, 0], target_status=[0, 1]).isnan()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("offset", [0, 20_000])
def test_rounding_of_equal_targets_is_no_conflict(dtype, offset, rng):
    """The targets are passed exactly, rounded, and after standardizing each window."""
    series = torch.tensor(offset + 3000 * rng.random(2000) * (rng.random(2000) < 0.1))
    position = torch.arange(2000).unfold(0, 100, 10)
    target, metric = series[position], tp.Stitched(tp.MeanAbsoluteError(dim=None), 2000)
    mean, std = target.mean(1, keepdim=True).to(dtype), target.std(1, keepdim=True).to(dtype)
    for rounded in (target, target.to(dtype), (target.to(dtype) - mean) / std * std + mean):
        metric.update(target + 1000, rounded, position=position, weight=rng.random(target.shape))
    assert metric.compute() == pytest.approx(1000, abs=torch.finfo(dtype).eps * 23_000)


def test_windows_of_one_output_need_dim_none():
    position = torch.arange(6).unfold(0, 4, 2)
    preds = position + torch.tensor([[1.0], [-1.0]])
    for num_outputs in (None, 1, 4):
        with pytest.raises(ValueError, match="`dim=None`"):
            tp.Stitched(tp.MeanAbsoluteError(num_outputs), 6)(preds, position, position=position)
    metric = tp.Stitched(tp.MeanAbsoluteError(dim=None), 6)
    assert_close(metric(preds, position, position=position), 4 / 6)


@pytest.mark.parametrize("transfer", ["load", "merge", "metric_state", "pickle", "sync"])
def test_input_dtype_is_part_of_the_state(transfer):
    """Standardized in bfloat16, 2,000 W is just below the threshold but within its margin."""

    def create_metric():
        return tp.Stitched(tp.OnOffF1Score([2000], scale=1000, offset=700), 4)

    watts = torch.tensor([[2500.0, 0, 3000, 0], [2000.0, 0, 3000, 0]])[..., None]
    original, restored = create_metric(), create_metric()
    assert original(*((watts - 700) / 1000).bfloat16(), position=torch.arange(4)) == 1
    if transfer == "load":
        restored.load_state_dict(original.state_dict())
    elif transfer == "pickle":
        restored = pickle.loads(pickle.dumps(original))
    elif transfer == "sync":
        (other_rank,) = original.metric_state.values()
        restored.sync(lambda sums, group: [sums, other_rank], distributed_available=lambda: True)
    else:
        restored.merge_state(original if transfer == "merge" else original.metric_state)
    assert restored.compute() == 1


def test_results_do_not_depend_on_the_default_device():
    metric = tp.Stitched(tp.Bootstrap(tp.R2Score(3)), 40)
    metric.update(*torch.rand(2, 40, 3), position=torch.arange(40))
    expected_report, expected_result = metric.report(), metric.compute()
    with torch.device("meta"):
        report, result = metric.report(), metric.compute()
    assert report == expected_report
    assert_close(result, expected_result)


class RootLogError(tp.MeanSquaredError):
    def update(self, estimate, truth):
        super().update(estimate.log1p(), truth.log1p())

    def compute(self):
        return super().compute().sqrt()


class ScaledError(tp.MeanError):
    def update(self, preds, target, factor):
        super().update(preds * factor, target)


def test_methods_of_a_subclass_receive_the_averages():
    metric = tp.Stitched(RootLogError(), 1)
    for value in (metric([1.0, 5], [0.0, 0], position=[0, 0]), metric.compute()):
        assert_close(value, np.log(4))
    with pytest.raises(TypeError, match="overrides `compute`"):
        metric.to_frame()
    with pytest.raises(TypeError, match="'factor'"):
        tp.Stitched(ScaledError(), 1)


def test_forward_scores_only_its_batch(rng):
    batch, _ = create_windows(rng)
    metric = tp.Stitched(build_metric(tp.NILMMetrics, prefix="val/"), 100)
    for part in split_batch(select_rows(batch, rng.permutation(len(batch["preds"]))), rng, 2):
        expected_result = update_metric(
            tp.Stitched(build_metric(tp.NILMMetrics, prefix="val/"), 100), part
        ).compute()
        assert_close(metric(**part), expected_result)
    assert_close(
        metric.compute(), update_metric(tp.Stitched(metric.wrapped_metric, 100), batch).compute()
    )


class LargestAllocationRecorder(TorchDispatchMode):
    """Records the largest tensor that an operation allocates."""

    element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function._schema.returns[0].alias_info:
            self.element_count = max(self.element_count, result.numel())
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_forward_neither_synchronizes_nor_allocates_in_proportion_to_length(dtype, is_grouped):
    """The state is that of a year at 6 s with five appliances. A host read of it would raise."""
    length, wrapped = 365 * 14_400, tp.NILMMetrics([10] * 5, sample_period=6)
    power = torch.empty(4, 16, 5, dtype=dtype, device="meta")
    inputs = {"position": power[..., 0].long()}
    if is_grouped:
        wrapped, inputs["group"] = tp.Grouped(wrapped, 3), inputs["position"]
    with torch.device("meta"):
        metric = tp.Stitched(wrapped.to("meta"), length)
    with LargestAllocationRecorder() as mode:
        assert metric(power, power, **inputs)["f1"].is_meta
    assert mode.element_count < 100_000


@pytest.mark.parametrize("source", ["load_state_dict", "merge_state", "pickle"])
def test_format_2_state_loads_completely(source, monkeypatch):
    """The fixture's windows have conflicting targets, which its release averaged."""
    entry = saved_states.load_fixture("format_2.pt.gz")["metrics"]["Stitched"]
    metric = tp.Stitched(build_metric(tp.NILMMetrics), 40)
    if source == "pickle":
        metric = pickle.loads(entry["pickle"])
    else:
        getattr(metric, source)(entry["state_dict"])
    with pytest.warns(UserWarning, match="different values of `target`"):
        assert metric.compute()["mae"].isnan()
    monkeypatch.setattr(window_averages, "_SERIES_TOLERANCE", 1e100)
    assert_close(metric.compute(), entry["result"])
    saved_states.assert_contains(metric.summary(), entry["summary"])
    metric = pickle.loads(pickle.dumps(metric))
    saved_states.update_with_batch(metric, saved_states.create_batch("conflicting windows", 1))
    assert_close(metric.compute(), entry["continued"])
    with pytest.raises(ValueError, match=r"length=40.*length=41"):
        tp.Stitched(build_metric(tp.NILMMetrics), 41).load_state_dict(entry["state_dict"])
