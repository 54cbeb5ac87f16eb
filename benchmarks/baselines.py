"""Existing implementations of each score, behind one interface.

In the formulas, `p` is the prediction and `t` is the target.
"""

from collections.abc import Callable
from dataclasses import dataclass

import ignite.metrics as ignite
import numpy as np
import scoringrules
import torch
import torchmetrics as tm
import torchmetrics.classification as tmc
import torchmetrics.functional as tmf
import torchmetrics.functional.classification as tmfc
import uncertainty_toolbox as uct
from ignite.metrics.regression import MeanError, PearsonCorrelation
from ignite.metrics.regression import R2Score as IgniteR2Score

from benchmarks import torch_baselines
from benchmarks.cases import (
    EDGES,
    NORM_ORDER,
    QUANTILES,
    SAMPLE_PERIOD,
    THRESHOLD,
    TOLERANCE,
    TWEEDIE_POWER,
)

NUMPY = "NumPy"  # A single expression, without state or input validation.
EAGER_TORCH = "eager torch"

# For these scores, TorchMetrics' `update` only stores the batch, and `compute` does the work.
_SAMPLE_STORING_KEYS = ("cosine_mean", "ece", "mce")


@dataclass
class Baseline:
    """Callables that take (rows, outputs) tensors. An unsupported interface is None."""

    name: str
    update: Callable
    evaluate_batch: Callable  # Returns the value of one batch, to verify that the results agree.
    forward: Callable | None = None
    compute: Callable | None = None
    functional: Callable | None = None


def assert_results_agree(actual, expected, description):
    """Raise `AssertionError` if the result `actual` differs from the baseline's `expected`."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_results_agree(actual[key], value, f"{description}, {key}")
        return
    # The tolerance is loose, because baselines sum in float32, pool outputs or divide by n − 1.
    expected = torch.as_tensor(expected).double().mean().item()
    if not abs(actual.item() - expected) <= 0.03 * max(abs(expected), 0.1):
        raise AssertionError(f"{description}: got {actual.item()}, but the baseline has {expected}")


def create_baselines(key, output_count, device):
    """Return every baseline that computes the score `key` for `output_count` outputs."""
    baselines = []
    if parts := _create_torchmetrics_parts(key, output_count):
        baselines.append(_wrap_torchmetrics(*parts, device, key in _SAMPLE_STORING_KEYS))

    def add_torch_baseline(metric, finalize=float):
        baselines.append(_wrap_stateful(EAGER_TORCH, metric, metric.update, finalize))

    def add_ignite_baseline(cls, finalize=float):
        metric = cls(device=device)
        baselines.append(
            _wrap_stateful("Ignite", metric, lambda *inputs: metric.update(inputs), finalize)
        )

    if key == "mae":
        add_ignite_baseline(ignite.MeanAbsoluteError, lambda total: total / output_count)
    if key == "mse":
        add_ignite_baseline(ignite.MeanSquaredError, lambda total: total / output_count)
        add_torch_baseline(torch_baselines.SquaredError(), torch.mean)
    if key == "rmse":
        add_torch_baseline(torch_baselines.SquaredError(), torch.sqrt)
    if key in ("r2", "r2_robust"):
        add_torch_baseline(torch_baselines.R2Score(is_pooled=key == "r2_robust"))
    if key == "cosine_mean":
        add_ignite_baseline(ignite.CosineSimilarity)
    if output_count == 1 and key in ("r2", "pearson", "bias"):
        cls = {"r2": IgniteR2Score, "pearson": PearsonCorrelation, "bias": MeanError}[key]
        add_ignite_baseline(cls, lambda value: -value if key == "bias" else value)
    if output_count == 1 and key in ("precision", "recall", "accuracy", "f1"):
        add_torch_baseline(torch_baselines.OnOffScore(key, THRESHOLD))

    if key == "ensemble_crps":
        baselines.append(_wrap_stateless("TorchMetrics", _compute_ensemble_crps))
        baselines.append(
            _wrap_numpy(
                "scoringrules", lambda p, t: scoringrules.crps_ensemble(t, p, estimator="qd").mean()
            )
        )
    if key in _TORCH_FORMULAS:
        baselines.append(_wrap_stateless(EAGER_TORCH, _TORCH_FORMULAS[key]))
    if key in _NUMPY_FORMULAS:
        baselines.append(_wrap_numpy(NUMPY, _NUMPY_FORMULAS[key]))
    if key in _UNCERTAINTY_TOOLBOX_FORMULAS:
        baselines.append(_wrap_numpy("uncertainty-toolbox", _UNCERTAINTY_TOOLBOX_FORMULAS[key]))
    return baselines


def create_collection(keys, output_count):
    """Return a `MetricCollection` of the TorchMetrics classes for the scores `keys`."""
    return tm.MetricCollection(
        {key: _create_torchmetrics_parts(key, output_count)[0] for key in keys}
    )


def create_suite_baseline(keys, output_count, device):
    """Return the baseline of a suite with the scores `keys`.

    It has one `MetricCollection` for each input conversion, and calls the other scores singly.
    """
    keys_by_conversion, separate_baselines = {}, []
    for key in keys:
        parts = _create_torchmetrics_parts(key, output_count)
        if parts is None or key in _SAMPLE_STORING_KEYS:
            separate_baselines.append((key, create_baselines(key, output_count, device)[0]))
        else:
            convert = _pass_inputs if parts[2] is _select_first_output else parts[2]
            keys_by_conversion.setdefault(convert, []).append(key)
    collections = {
        convert: create_collection(member_keys, output_count).to(device)
        for convert, member_keys in keys_by_conversion.items()
    }

    def create_call(method):
        def call(*inputs):
            is_flat = output_count == 1 and collections
            pair = _select_first_output(*inputs[:2]) if is_flat else inputs[:2]
            results = {
                key: getattr(baseline, method)(*inputs) for key, baseline in separate_baselines
            }
            for convert, collection in collections.items():
                if method == "evaluate_batch":
                    collection.reset()
                function = collection.update if method == "update" else collection
                results |= function(*convert(*pair)) or {}
            return results

        return call

    def compute():
        return [collection.compute() for collection in collections.values()]

    calls = map(create_call, ("update", "evaluate_batch", "forward"))
    return Baseline("collection", *calls, compute=None if separate_baselines else compute)


def compute_pinball(p, t):
    """Compute the pinball loss as it is commonly written in eager torch."""
    levels, residual = p.new_tensor(QUANTILES), t[..., None] - p
    return torch.maximum(levels * residual, (levels - 1) * residual).mean()


def _wrap_torchmetrics(metric, function, convert, device, stores_samples):
    metric.to(device)

    def add_conversion(method):
        return method if convert is _pass_inputs else lambda *inputs: method(*convert(*inputs))

    def evaluate_batch(*inputs):
        metric.reset()
        metric.update(*convert(*inputs))
        return metric.compute()

    functional = function and add_conversion(function)
    if stores_samples:
        return Baseline("TorchMetrics", functional, evaluate_batch, functional, None, functional)
    update, forward = add_conversion(metric.update), add_conversion(metric)
    return Baseline("TorchMetrics", update, evaluate_batch, forward, metric.compute, functional)


def _wrap_stateful(name, metric, update, finalize):
    def evaluate_batch(*inputs):
        metric.reset()
        update(*inputs)
        return finalize(metric.compute())

    return Baseline(name, update, evaluate_batch, compute=metric.compute)


def _wrap_stateless(name, function):
    """Return a baseline whose `update` and `forward` both compute the value of one batch."""
    return Baseline(name, function, function, function, functional=function)


def _wrap_numpy(name, function):
    return _wrap_stateless(
        name, lambda *inputs: function(*(tensor.cpu().numpy() for tensor in inputs))
    )


def _pass_inputs(*inputs):
    return inputs


def _select_first_output(preds, target):
    return preds[:, 0], target[:, 0]


def _apply_threshold(preds, target):
    return preds >= THRESHOLD, target >= THRESHOLD


def _apply_tolerance(preds, target, confidence):
    return confidence, ((preds - target).abs() <= TOLERANCE).all(1)


def _assign_classes(*inputs):
    return [torch.bucketize(tensor, tensor.new_tensor(EDGES)).flatten() for tensor in inputs]


def _sum_rows(values):
    # With few columns, this is several times faster than `sum(0)`.
    return np.einsum("ij->j", values)


def _compute_angle(p, t):
    dot, pp, tt = (np.einsum("ij,ij->i", a, b) for a, b in ((p, t), (p, p), (t, t)))
    return np.degrees(np.arccos(np.clip(dot / np.sqrt(pp * tt), -1, 1))).mean()


def _compute_balanced_accuracy(p, t):
    predicted_on, true_on = p >= THRESHOLD, t >= THRESHOLD
    positives, true_positives, predicted_positives = (
        np.count_nonzero(mask, 0) for mask in (true_on, predicted_on & true_on, predicted_on)
    )
    false_positive_rate = (predicted_positives - true_positives) / (len(t) - positives)
    return ((true_positives / positives + 1 - false_positive_rate) / 2).mean()


def _compute_on_state_mae(p, t):
    true_on = t >= THRESHOLD
    return (_sum_rows(abs(p - t) * true_on) / np.count_nonzero(true_on, 0)).mean()


def _compute_energy_assigned(p, t):
    predicted, true = _sum_rows(p), _sum_rows(t)
    return np.minimum(predicted / predicted.sum(), true / true.sum()).sum()


def _compute_ensemble_crps(p, t):
    # TorchMetrics' class only stores what this functional computes, and it has no output axis.
    return tmf.regression.continuous_ranked_probability_score(p.flatten(0, 1), t.flatten())


def _compute_spread_skill(p, t):
    variance = p.var(-1).sum(0) * (1 + 1 / p.shape[-1])
    return (variance / (p.mean(-1) - t).square().sum(0)).sqrt().mean()


def _compute_rete(p, t):
    predicted, true = p.sum(0), t.sum(0)
    return (predicted - true).abs().div(torch.maximum(predicted, true)).mean()


def _compute_interval_ece(p, t, std):
    outputs = zip(p.T, std.T, t.T, strict=True)
    return np.mean(
        [uct.mean_absolute_calibration_error(*columns, vectorized=True) for columns in outputs]
    )


def _compute_interval_score(p, t):
    low, high = p[..., 0], p[..., -1]
    penalty = (low - t).clamp(0) / QUANTILES[0] + (t - high).clamp(0) / (1 - QUANTILES[-1])
    return (high - low + penalty).mean()


_TORCH_FORMULAS = {
    "pinball": compute_pinball,
    "spread_skill": _compute_spread_skill,
    "wql": lambda p, t: 2 * compute_pinball(p, t) / t.abs().mean(),
    "quantile_ece": lambda p, t: (
        ((t[..., None] <= p).float().mean(0) - p.new_tensor(QUANTILES)).abs().mean()
    ),
    "interval_score": _compute_interval_score,
    "mre": lambda p, t: ((p - t).abs() / torch.maximum(p.abs(), t.abs()).clamp(1e-9)).mean(),
    "rete": _compute_rete,
    "max_error": lambda p, t: (p - t).abs().amax(0).mean(),
}
_NUMPY_FORMULAS = {
    "bias": lambda p, t: (p - t).mean(),
    "angle_mean": _compute_angle,
    "sagr": lambda p, t: np.count_nonzero(np.sign(p) == np.sign(t)) / t.size,
    "brier": lambda p, t, confidence: np.square(
        confidence - (abs(p - t) <= TOLERANCE).all(1)
    ).mean(),
    "sharpness": lambda p, t, confidence: confidence.std(ddof=1),
    "coverage": lambda p, t, std: np.count_nonzero(abs(p - t) <= 1.6448536 * std) / t.size,
    "interval_width": lambda p, t, std: 2 * 1.6448536 * std.mean(),
    "balanced_accuracy": _compute_balanced_accuracy,
    "mae_on": _compute_on_state_mae,
    "sae": lambda p, t: abs(_sum_rows(p - t) / _sum_rows(t)).mean(),
    "mae_skill": lambda p, t, r: 1 - (_sum_rows(abs(p - t)) / _sum_rows(abs(r - t))).mean(),
    "mse_skill": lambda p, t, r: 1 - (_sum_rows((p - t) ** 2) / _sum_rows((r - t) ** 2)).mean(),
    "nde": lambda p, t: np.sqrt(_sum_rows(np.square(p - t)) / _sum_rows(t * t)).mean(),
    "nep": lambda p, t: (_sum_rows(abs(p - t)) / _sum_rows(t)).mean(),
    "teca": lambda p, t: 1 - (_sum_rows(abs(p - t)) / _sum_rows(t)).mean() / 2,
    "match_rate": lambda p, t: (_sum_rows(np.minimum(p, t)) / _sum_rows(np.maximum(p, t))).mean(),
    "energy_assigned": _compute_energy_assigned,
    "absolute_bias": lambda p, t: abs(_sum_rows(p - t)).mean() / len(t),
    "energy_error_wh": lambda p, t: abs(_sum_rows(p - t)).mean() * SAMPLE_PERIOD / 3600,
}
_UNCERTAINTY_TOOLBOX_FORMULAS = {
    "nll": lambda p, t, std: uct.nll_gaussian(p.ravel(), std.ravel(), t.ravel()),
    "crps": lambda p, t, std: uct.crps_gaussian(p.ravel(), std.ravel(), t.ravel()),
    "interval_ece": _compute_interval_ece,
}
_ON_OFF_NAMES = {
    "precision": ("Precision", "precision"),
    "recall": ("Recall", "recall"),
    "accuracy": ("Accuracy", "accuracy"),
    "f1": ("F1Score", "f1_score"),
    "mcc": ("MatthewsCorrCoef", "matthews_corrcoef"),
}
_MULTICLASS_METRICS = {
    "binned_accuracy": (tmc.MulticlassAccuracy, {"average": "micro"}),
    "binned_f1": (tmc.MulticlassF1Score, {"average": "weighted"}),
    "kappa": (tmc.MulticlassCohenKappa, {"weights": "quadratic"}),
}
_REGRESSION_METRICS = {
    "mae": (tm.MeanAbsoluteError, tmf.mean_absolute_error, {}),
    "mse": (tm.MeanSquaredError, tmf.mean_squared_error, {}),
    "rmse": (tm.MeanSquaredError, tmf.mean_squared_error, {"squared": False}),
    "mape": (tm.MeanAbsolutePercentageError, tmf.mean_absolute_percentage_error, {}),
    "nrmse": (tm.NormalizedRootMeanSquaredError, tmf.normalized_root_mean_squared_error, {}),
    "wape": (
        tm.WeightedMeanAbsolutePercentageError,
        tmf.weighted_mean_absolute_percentage_error,
        {},
    ),
    "smape": (
        tm.SymmetricMeanAbsolutePercentageError,
        tmf.symmetric_mean_absolute_percentage_error,
        {},
    ),
    "msle": (tm.MeanSquaredLogError, tmf.mean_squared_log_error, {}),
    "log_cosh": (tm.LogCoshError, tmf.log_cosh_error, {}),
    "minkowski": (tm.MinkowskiDistance, tmf.minkowski_distance, {"p": NORM_ORDER}),
    "rse": (tm.RelativeSquaredError, tmf.relative_squared_error, {}),
    "explained_variance": (tm.ExplainedVariance, tmf.explained_variance, {}),
    "csi": (tm.CriticalSuccessIndex, tmf.critical_success_index, {"threshold": THRESHOLD}),
    "tweedie_deviance": (
        tm.TweedieDevianceScore,
        tmf.tweedie_deviance_score,
        {"power": TWEEDIE_POWER},
    ),
    "kl": (tm.KLDivergence, tmf.kl_divergence, {}),
    "jensen_shannon": (
        tm.regression.JensenShannonDivergence,
        tmf.regression.jensen_shannon_divergence,
        {},
    ),
    "r2": (tm.R2Score, tmf.r2_score, {}),
    "r2_robust": (tm.R2Score, tmf.r2_score, {"multioutput": "variance_weighted"}),
    "pearson": (tm.PearsonCorrCoef, tmf.pearson_corrcoef, {}),
    "ccc": (tm.ConcordanceCorrCoef, tmf.concordance_corrcoef, {}),
    "cosine_mean": (tm.CosineSimilarity, tmf.cosine_similarity, {"reduction": "mean"}),
}


def _create_torchmetrics_parts(key, output_count):
    """Return TorchMetrics' metric, functional and input conversion for `key`, or None."""
    no_cache = {"compute_with_cache": False}  # Otherwise `compute` would only time a cache lookup.
    if key in _ON_OFF_NAMES:
        class_name, function_name = _ON_OFF_NAMES[key]
        task, options = (
            ("binary", {}) if output_count == 1 else ("multilabel", {"num_labels": output_count})
        )
        options["validate_args"] = False
        metric = getattr(tmc, task.title() + class_name)(**options, **no_cache)
        function = getattr(tmfc, f"{task}_{function_name}")
        return metric, lambda p, t: function(p, t, **options), _apply_threshold
    if key in ("ece", "mce"):
        options = {"n_bins": 10, "norm": "l1" if key == "ece" else "max", "validate_args": False}
        metric, function = (
            tmc.BinaryCalibrationError(**options, **no_cache),
            tmfc.binary_calibration_error,
        )
        return metric, lambda p, t: function(p, t, **options), _apply_tolerance
    if key in _MULTICLASS_METRICS:
        cls, options = _MULTICLASS_METRICS[key]
        return (
            cls(len(EDGES) + 1, **options, validate_args=False, **no_cache),
            None,
            _assign_classes,
        )
    if key not in _REGRESSION_METRICS:
        return None
    cls, function, options = _REGRESSION_METRICS[key]
    if key in ("rmse", "nrmse", "pearson", "ccc", "log_cosh", "rse"):
        options = options | {"num_outputs": output_count}
    function_options = {} if key in ("pearson", "ccc", "log_cosh", "rse") else options
    needs_vectors = output_count == 1 and key in ("nrmse", "pearson", "ccc")
    convert = _select_first_output if needs_vectors else _pass_inputs
    return cls(**options, **no_cache), lambda p, t: function(p, t, **function_options), convert
