"""Ensemble scores, the rank histogram, and formulas that read the members."""

import itertools
import pickle

import numpy as np
import pytest
import scoringrules
import torch
from torchmetrics.functional.regression import continuous_ranked_probability_score as peer_crps

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, mark_slow, select_rows, update_metric
from torchmetrics_pad import formula as f
from torchmetrics_pad.backends import executor
from torchmetrics_pad.backends.llvm.backend import LlvmBackend
from torchmetrics_pad.backends.torch.backend import TorchBackend
from torchmetrics_pad.functional import continuous_ranked_probability_score as compute_crps
from torchmetrics_pad.lowering.members import generate_sorting_network


def create_ensemble(rng, member_count, shape=(40, 2)):
    """Return rounded values, so that members are tied with each other and with the target."""
    preds, target = rng.normal(size=(*shape, member_count)), rng.normal(size=shape)
    return {"preds": preds.round(1), "target": target.round(1)}


def compute_element_crps(preds, target, fair=False):
    return scoringrules.crps_ensemble(target, preds, estimator="fair" if fair else "nrg")


def test_the_sorting_network_sorts_every_size(rng):
    for size in range(2, 129):
        # A network that sorts all binary sequences sorts all sequences.
        is_exhaustive = size <= 12
        rows = itertools.product((0, 1), repeat=size) if is_exhaustive else rng.random((99, size))
        values = np.array(list(rows)).T
        for low, high in generate_sorting_network(size):
            values[[low, high]] = np.sort(values[[low, high]], 0)
        assert (np.diff(values, axis=0) >= 0).all()


@pytest.mark.parametrize("fair", [False, True])
@pytest.mark.parametrize("member_count", [2, 7, 20, mark_slow(128)])
def test_crps_matches_scoringrules_far_from_zero(member_count, fair, any_backend, device, rng):
    batch = {name: value + 1e9 for name, value in create_ensemble(rng, member_count).items()}
    metric = tp.ContinuousRankedProbabilityScore(fair=fair, reduction="none", backend=any_backend)
    expected = compute_element_crps(batch["preds"] - 1e9, batch["target"] - 1e9, fair)
    assert_close(metric.to(device)(**batch), expected.mean(0))


def test_crps_and_its_gradient_match_torchmetrics():
    preds = torch.randn(30, 9, dtype=torch.float64, requires_grad=True)
    target = torch.randn(30, dtype=torch.float64, requires_grad=True)
    expected = peer_crps(preds, target)
    for function in (compute_crps, tp.ContinuousRankedProbabilityScore(), tp.Loss("ensemble_crps")):
        assert_close(actual := function(preds, target), expected)
        gradients = (
            torch.autograd.grad(value, (preds, target), retain_graph=True)
            for value in (actual, expected)
        )
        for pair in zip(*gradients, strict=True):
            assert_close(*pair)


def test_groups_merge_states_with_different_member_counts(rng):
    batches = [create_ensemble(rng, count) | {"group": np.arange(40) % 2} for count in (3, 6)]
    first, second = (
        update_metric(tp.Grouped(tp.ContinuousRankedProbabilityScore(2), 2), batch)
        for batch in batches
    )
    first.merge_state(pickle.loads(pickle.dumps(second)))
    expected = [compute_element_crps(batch["preds"], batch["target"]) for batch in batches]
    assert_close(first.compute(), np.mean(expected))


def test_bootstrap_infers_the_outputs_without_the_member_axis(rng):
    batch = create_ensemble(rng, 4, (300, 2))
    metric = update_metric(tp.Bootstrap(tp.EnsembleMetrics()), batch)
    assert metric.num_outputs == 2
    assert_close(metric.snapshot().get_value("ensemble_crps"), compute_element_crps(**batch).mean())


def test_a_calibrated_ensemble_has_a_spread_skill_of_one(rng):
    batch = create_ensemble(rng, 3, (100_000,))
    assert tp.functional.spread_skill_ratio(**batch) == pytest.approx(1, abs=0.01)


def test_a_selection_of_point_scores_uses_the_mean_of_the_members(rng):
    batch = create_ensemble(rng, 4)
    suite = pickle.loads(pickle.dumps(tp.EnsembleMetrics(scores=["r2", "spearman"])))
    expected = tp.Suite(["r2", "spearman"])(sum(batch["preds"].T).T / 4, batch["target"])
    assert_close(suite(**batch), expected)
    assert "ranks" in suite.figures()


def test_the_rank_histogram_divides_ties_equally(any_backend, device, rng):
    batch = create_ensemble(rng, 5, (60,)) | {"weight": rng.random(60)}
    batch["preds"][:9], batch["target"][:9] = 0, 0
    expected = np.zeros(6)
    for members, target, weight in zip(*batch.values(), strict=True):
        ranks = np.arange((members < target).sum(), (members <= target).sum() + 1)
        expected[ranks] += weight / len(ranks) / batch["weight"].sum()
    suite = tp.EnsembleMetrics(names=["$load"], backend=any_backend).to(device)
    update_metric(suite, select_rows(batch, slice(25)), select_rows(batch, slice(25, None)))
    assert_close(suite.summary()["rank_histogram"]["$load"], expected)
    (ax,) = suite.figures()["ranks"].axes
    assert_close([bar.get_height() for bar in ax.patches], expected)


def test_different_member_counts_have_no_rank_histogram(rng):
    suite = update_metric(tp.EnsembleMetrics(), create_ensemble(rng, 4), create_ensemble(rng, 3))
    assert "ranks" not in suite.figures()
    assert any("number of members differs" in note for note in suite.summary()["notes"])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_nonfinite_member_invalidates_only_its_output(value, rng):
    batch = create_ensemble(rng, 4)
    batch["preds"][3, 0, 2] = value
    suite = update_metric(tp.EnsembleMetrics(reduction="none"), batch)
    assert all(scores.isfinite().tolist() == [False, True] for scores in suite.compute().values())
    first, second = suite.figures()["ranks"].axes
    assert np.isnan(first.patches[0].get_height())
    assert_close(sum(bar.get_height() for bar in second.patches), 1)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((8, 3, 1), "2 to 128 ensemble members"),
        ((8, 3, 129), "2 to 128 ensemble members"),
        ((8, 3), "additional last axis"),
        ((5, 8, 3), "additional last axis"),
    ],
)
def test_a_wrong_member_axis_is_rejected(shape, message):
    with pytest.raises(ValueError, match=message):
        tp.EnsembleMetrics().update(torch.zeros(shape), torch.zeros(8, 3))


def test_a_formula_reads_sorted_members_in_real_units(rng):
    @f.score("Range")
    def member_range(x):
        members = f.checked(x.members, x.members < 99, f.Problem("large", "A member was large"))
        lowest = f.where(f.position(x.member_axis) == 0, members, 0)
        return f.mean(f.max_over(members, x.member_axis) - f.sum_over(lowest, x.member_axis))

    batch, metric = create_ensemble(rng, 5), member_range.metric(scale=-2)
    metric = update_metric(pickle.loads(pickle.dumps(metric)), batch)
    assert_close(metric.compute(), 2 * np.ptp(batch["preds"], axis=-1).mean())
    batch["preds"][0, 0, 3] = -50
    with pytest.warns(UserWarning, match="A member was large"):
        assert update_metric(metric, batch).compute().isnan()


def test_invalid_uses_of_members_are_rejected():
    with pytest.raises(TypeError, match="one value per member"):
        f.score("Unreduced")(lambda x: f.mean(x.members)).metric()
    with pytest.raises(ValueError, match="both as quantiles"):
        tp.Suite(["pinball", "ensemble_crps"], quantiles=[0.1, 0.5])
    with pytest.raises(ValueError, match="needs `members`"):
        tp.RegressionMetrics(scores=["ensemble_crps"])


def test_a_large_ensemble_uses_torch_in_chunks_instead_of_triton(monkeypatch):
    def reject_compilation(*args):
        raise AssertionError("A kernel that reads 40 members was compiled.")

    monkeypatch.setattr(executor, "TRITON_DEVICE_TYPES", {"cpu"})
    monkeypatch.setattr(LlvmBackend, "create_update_kernel", reject_compilation)
    monkeypatch.setattr(LlvmBackend, "create_elementwise_kernel", reject_compilation)
    monkeypatch.setattr(TorchBackend, "max_copy_elements", 40 * 8)
    preds = torch.randn(20, 40, dtype=torch.float64, requires_grad=True)
    target = torch.randn(20, dtype=torch.float64)
    actual, expected = compute_crps(preds, target), peer_crps(preds, target)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(value, preds)[0] for value in (actual, expected)))
