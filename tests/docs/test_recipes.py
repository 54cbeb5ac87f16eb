"""Each recipe of the manual matches its source's definition on real data."""

import re
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn import metrics as sk

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close, update_metric
from tests.utils.manual import read_snippets
from tests.utils.processes import ROOT

PAGE = ROOT / "docs" / "recipes.md"
THRESHOLDS, CUTOFF = np.array([2000, 10, 20, 200]), np.array([3100, 2500, 2500, 3000])
LINES = {
    re.sub(r"\]\[[^]]*\]|\[", "", name): line
    for name, line in re.findall(r"^\| (.+?) \| `(.+?)` \|", PAGE.read_text(encoding="utf-8"), re.M)
}


def evaluate_recipe(name):
    namespace = {
        "on": THRESHOLDS.tolist(),
        "cutoff": CUTOFF.tolist(),
        "recordings": 200,
        "users": 200,
    }
    exec(read_snippets(PAGE)[0][0], namespace)
    return eval(LINES[name], namespace)


@pytest.fixture(scope="module")
def ratings(data_directory):
    """Return valence and arousal on a scale from −3 to 3, and each sentence's document."""
    frame = pd.read_csv(data_directory / "emobank_writer_vs_reader.csv.gz")
    preds, target = (
        (frame[[f"{values}_V", f"{values}_A"]].to_numpy() - 3) * 1.5
        for values in ("pred", "target")
    )
    document = frame["id"].str.replace(r"(_\d+)+$", "", regex=True)
    keep = (document.map(document.value_counts()) >= 30).to_numpy()
    return preds[keep].round(3), target[keep].round(3), pd.factorize(document[keep])[0]


@pytest.fixture(scope="module")
def watts(data_directory):
    frame = pd.read_csv(data_directory / "ukdale_house2_2013-09_30s.csv.gz", index_col=0).dropna()
    true_power = frame.drop(columns="mains")
    preds = (0.9 * true_power.shift(fill_value=0)).add(0.005 * frame["mains"], axis=0)
    return preds.to_numpy(), true_power.to_numpy()


def compute_ccc(preds, target, in_covariance=0, in_variances=0):
    covariance = ((preds - preds.mean(0)) * (target - target.mean(0))).sum(0) / (
        len(target) - in_covariance
    )
    variance_sum = preds.var(0, ddof=in_variances) + target.var(0, ddof=in_variances)
    return (2 * covariance / (variance_sum + (preds - target).mean(0) ** 2)).mean()


def average_over_groups(function, preds, target, group):
    return np.mean(
        [function(preds[group == index], target[group == index]) for index in np.unique(group)], 0
    )


def compute_class_scores(preds, target):
    return {
        "binned_accuracy": np.mean(preds == target),
        "binned_f1": sk.f1_score(target, preds, average="weighted"),
    }


def average_status_score(function, preds, target, thresholds=THRESHOLDS):
    return np.mean(
        [
            function(*pair)
            for pair in zip((target >= thresholds).T, (preds >= thresholds).T, strict=True)
        ]
    )


def assert_recipe_matches(name, preds, target, expected, **extra_inputs):
    result = update_metric(
        evaluate_recipe(name), {"preds": preds, "target": target, **extra_inputs}
    ).compute()
    assert_close(
        {key: result[key] for key in expected} if isinstance(expected, dict) else result, expected
    )


def test_every_recipe_is_tested():
    source = Path(__file__).read_text(encoding="utf-8")
    assert len(LINES) == 16
    assert [name for name in LINES if f'"{name}"' not in source] == []


def test_ccc_recipes_match_their_sources(ratings):
    preds, target, group = ratings
    partly_labeled = np.where((group == 0)[:, None], -5, target)
    assert_recipe_matches(
        "ABAW, Aff-Wild's script",
        preds,
        partly_labeled,
        compute_ccc(preds[group > 0], target[group > 0]),
    )
    assert_recipe_matches(
        "AVEC 2016, 2018 and 2019 CES", preds, target, compute_ccc(preds, target, 0, 1)
    )
    assert_recipe_matches(
        "AVEC 2018 GES",
        preds,
        target,
        average_over_groups(compute_ccc, preds, target, group),
        group=group,
    )
    assert_recipe_matches("MuSe 2021 and 2022", preds, target, compute_ccc(preds, target, 1, 1))
    loss = evaluate_recipe("MuSe's loss")(
        preds[:5000].reshape(50, 100, 2), target[:5000].reshape(50, 100, 2)
    )
    assert_close(
        loss,
        1 - average_over_groups(compute_ccc, preds[:5000], target[:5000], np.arange(5000) // 100),
    )


def test_semeval_recipes_match_their_sources(ratings):
    preds, target, group = ratings
    squares = ((preds - target) ** 2).sum()
    assert_recipe_matches("DimABSA, its README", preds, target, np.sqrt(squares / len(target)))
    assert_recipe_matches(
        "DimABSA, its script", preds, target, np.sqrt(squares / (2 * len(target)))
    )

    def compute_scores(preds, target):
        return stats.pearsonr(preds, target).statistic, abs(preds - target).mean(0)

    metric = update_metric(
        evaluate_recipe("SemEval-2026 Task 2"), {"preds": preds, "target": target, "group": group}
    )
    means = (pd.DataFrame(values).groupby(group).mean().to_numpy() for values in (preds, target))
    assert_close(
        np.stack([*metric.compute().values()]),
        average_over_groups(compute_scores, preds, target, group),
    )
    assert_close(np.stack([*metric.between().values()]), np.stack(compute_scores(*means)))


def test_mosi_recipes_match_their_sources(ratings):
    # Rounding to quarters puts many values on a class edge.
    preds, target = ((values[:, 0] * 4).round() / 4 for values in ratings[:2])
    classes = (values.clip(-3, 3).round().astype(int) for values in (preds, target))
    assert_recipe_matches("MOSI and MOSEI, Acc-7", preds, target, compute_class_scores(*classes))
    assert_recipe_matches(
        "MOSI and MOSEI, Acc-2 and F1",
        preds,
        target,
        compute_class_scores(preds[target != 0] > 0, target[target != 0] > 0),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_acc_7_rounds_halves_to_even_in_every_dtype(dtype):
    halves = torch.arange(-3.5, 4, dtype=dtype)
    neighbors = [halves.nextafter(halves + step) for step in (-1, 1)]
    preds = torch.cat([halves, *neighbors])
    result = evaluate_recipe("MOSI and MOSEI, Acc-7")(preds, preds.clip(-3, 3).round())
    assert result["binned_accuracy"] == 1


def test_left_closed_must_be_among_the_edges():
    with pytest.raises(ValueError, match=r"`left_closed` contains \[2.0\]"):
        tp.BinnedMetrics(edges=[0, 1], left_closed=[2])


@pytest.mark.parametrize(("min_on", "min_off"), [(1, 0), (2, 1), (4, 3)])
def test_bert4nilm_status_bridges_gaps_of_exactly_min_off(min_on, min_off, rng):
    is_on = [True, *(rng.random(400) < 0.4).tolist(), True]
    runs = [(state, len(list(run))) for state, run in groupby(is_on)]
    bridged = [state or length <= min_off for state, length in runs for _ in range(length)]
    runs = [(state, len(list(run))) for state, run in groupby(bridged)]
    expected = [state and length >= min_on for state, length in runs for _ in range(length)]
    (call,) = re.findall(r"`(tp\.on_off_status\(.+?)`", PAGE.read_text(encoding="utf-8"))
    variables = {"target": np.multiply(is_on, 50.0), "on": 10, "min_on": min_on, "min_off": min_off}
    assert eval(call, {"tp": tp, **variables}).tolist() == expected


def test_nilmtk_and_torch_nilm_recipes_match_their_sources(watts):
    preds, target = watts
    expected = {
        "mae": sk.mean_absolute_error(target, preds),
        "rmse": sk.root_mean_squared_error(target, preds),
        "f1": average_status_score(sk.f1_score, preds, target, 10),
        "r2": sk.r2_score(target, preds),
        "nde": np.sqrt(((preds - target) ** 2).sum(0) / (target**2).sum(0)).mean(),
        "nep": (abs(preds - target).sum(0) / target.sum(0)).mean(),
        "relative_error": np.mean(abs(preds - target) / (1 + preds)),
    }
    assert_recipe_matches("NILMTK", preds, target, expected)
    expected = {
        key: average_status_score(getattr(sk, f"{key}_score"), preds, target)
        for key in ("precision", "recall", "accuracy", "f1")
    }
    expected["rete"] = (
        abs(preds.sum(0) - target.sum(0)) / np.maximum(preds.sum(0), target.sum(0))
    ).mean()
    assert_recipe_matches("torch-nilm", preds, target, expected)


def test_nilmformer_and_bert4nilm_recipes_match_their_sources(watts):
    preds, target = watts
    thresholded = np.where(preds < THRESHOLDS, 0, preds)
    expected = {
        "teca": (1 - abs(thresholded - target).sum(0) / (2 * abs(target).sum(0))).mean(),
        "nde": (((thresholded - target) ** 2).sum(0) / (target**2).sum(0)).mean(),
        "sae": (abs(thresholded.sum(0) - target.sum(0)) / target.sum(0)).mean(),
        "match_rate": (
            np.minimum(thresholded, target).sum(0) / np.maximum(thresholded, target).sum(0)
        ).mean(),
        "balanced_accuracy": average_status_score(sk.balanced_accuracy_score, thresholded, target),
    }
    assert_recipe_matches("NILMFormer", preds, target, expected)
    thresholded, target = np.minimum(thresholded, CUTOFF), np.minimum(target, CUTOFF)
    expected = {
        "mre": np.mean(
            abs(thresholded - target) / np.maximum(np.maximum(thresholded, target), 1e-9)
        ),
        "mae": abs(thresholded - target).mean(),
        "f1": average_status_score(sk.f1_score, thresholded, target),
    }
    assert_recipe_matches("BERT4NILM, ELECTRIcity", preds, target, expected)


def test_unet_nilm_recipes_match_their_source(watts):
    preds, target = watts
    levels = np.array([0.0025, 0.1, 0.5, 0.9, 0.975])
    quantiles = preds[..., None] * (0.5 + levels)
    excess = target[..., None] - quantiles
    expected = {
        "pinball": np.maximum(levels * excess, (levels - 1) * excess).mean(),
        "teca": (1 - abs(preds - target).sum(0) / (2 * target.sum(0))).mean(),
        "nde": (((preds - target) ** 2).sum(0) / (target**2).sum(0)).mean(),
    }
    assert_recipe_matches("UNet-NILM, power", quantiles, target, expected)
    assert_recipe_matches(
        "UNet-NILM, micro F1",
        preds,
        target,
        sk.f1_score(target >= THRESHOLDS, preds >= THRESHOLDS, average="micro"),
    )
