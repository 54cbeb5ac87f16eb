"""Reference implementations of every score, from scikit-learn, SciPy or two-pass NumPy.

A reference takes `x`, the labeled rows of one output, or of all outputs if the score is a single
number. Its attributes are `p` (predictions), `t` (targets), `e` (errors) and `w` (weights).
"""

from types import SimpleNamespace

import mpmath
import numpy as np
import scoringrules
import uncertainty_toolbox as uct
from scipy import special, stats
from scipy.spatial import distance
from sklearn import metrics as sk

import torchmetrics_pad as tp

THRESHOLD, TOLERANCE, NEUTRAL, SAMPLE_PERIOD = 3.0, 0.8, 2.5, 30
LOG_OFFSET = 2  # It moves the random batches into the domain of MSLE.
QUANTILES, EDGES = (0.1, 0.5, 0.8), (2.0, 3.0, 3.5)
MEMBER_COUNT = 5  # It differs from the number of quantiles, which identifies the last axis.


def weighted_mean(values, x):
    return np.average(values, weights=x.w)


def weighted_sum(values, x):
    return np.sum(values * x.w)


def weighted_covariance(a, b, x):
    return weighted_mean((a - weighted_mean(a, x)) * (b - weighted_mean(b, x)), x)


def sample_std(values, x):
    return np.sqrt(np.cov(values, fweights=x.w.astype(int)))


def repeat_by_weight(x, *columns):
    return [np.repeat(column, x.w.astype(int)) for column in columns]


def create_on_off_score(function):
    return lambda x: function(x.t >= THRESHOLD, x.p >= THRESHOLD, sample_weight=x.w)


def create_confusion_count(index):
    return lambda x: create_on_off_score(sk.confusion_matrix)(x)[index]


def compute_cosines(x):
    return sk.pairwise.paired_cosine_distances(x.p - NEUTRAL, x.t - NEUTRAL) * -1 + 1


def compute_angles(x):
    def compute_exact_angle(p, t):
        p, t = mpmath.matrix(p), mpmath.matrix(t)
        return float(mpmath.degrees(mpmath.acos((p.T * t)[0] / mpmath.norm(p) / mpmath.norm(t))))

    with mpmath.workdps(50):
        return np.array(
            [compute_exact_angle(p, t) for p, t in zip(x.p - NEUTRAL, x.t - NEUTRAL, strict=True)]
        )


def compute_probabilities(x):
    return special.softmax(x.p, axis=1), special.softmax(x.t, axis=1)


def find_correct_rows(x):
    return (abs(x.e) <= TOLERANCE * (1 + 1e-5)).reshape(len(x.e), -1).all(1)


def compute_bin_gaps(x):
    bins = np.digitize(x.confidence, np.arange(1, 10) / 10 + 1e-6, right=True)
    masks = [bins == index for index in np.unique(bins)]
    gaps = [
        abs(np.average((find_correct_rows(x) - x.confidence)[mask], weights=x.w[mask]))
        for mask in masks
    ]
    return np.array(gaps), [x.w[mask].sum() for mask in masks]


def create_toolbox_score(function, **options):
    return lambda x: function(*repeat_by_weight(x, x.p, x.std, x.t), **options)


def interval_coverage(x):
    low, high = stats.norm.interval(0.9, x.p, x.std)
    return weighted_mean((low <= x.t) & (x.t <= high), x)


def robust_r2(columns):
    total_sum_of_squares = sum(weighted_sum((x.t - weighted_mean(x.t, x)) ** 2, x) for x in columns)
    return 1 - sum(weighted_sum(x.e**2, x) for x in columns) / total_sum_of_squares


def energy_assigned(columns):
    true = np.array([weighted_sum(x.t, x) for x in columns])
    predicted = np.array([weighted_sum(x.p, x) for x in columns])
    return np.minimum(true / true.sum(), predicted / predicted.sum()).sum()


def pinball(x):
    losses = (
        sk.mean_pinball_loss(x.t, p, alpha=q, sample_weight=x.w)
        for q, p in zip(QUANTILES, x.quantiles, strict=True)
    )
    return sum(losses) / len(QUANTILES)


def interval_score(x):
    low, *_, high = x.quantiles
    penalty = (low - x.t).clip(0) / QUANTILES[0] + (x.t - high).clip(0) / (1 - QUANTILES[-1])
    return weighted_mean(high - low + penalty, x)


def create_binned_score(function, **options):
    def compute_score(x):
        true, predicted = (np.digitize(side, EDGES, right=True) for side in (x.t, x.p))
        return function(true, predicted, sample_weight=x.w, **options)

    return compute_score


def divide_or_zero(a, b):
    return np.divide(a, b, out=np.zeros_like(a), where=b != 0)


PER_OUTPUT = {
    "mae": lambda x: sk.mean_absolute_error(x.t, x.p, sample_weight=x.w),
    "mse": lambda x: sk.mean_squared_error(x.t, x.p, sample_weight=x.w),
    "rmse": lambda x: sk.root_mean_squared_error(x.t, x.p, sample_weight=x.w),
    "mape": lambda x: np.average(abs(x.e[x.t != 0] / x.t[x.t != 0]), weights=x.w[x.t != 0]),
    "nrmse": lambda x: np.sqrt(weighted_mean(x.e**2, x)) / abs(weighted_mean(x.t, x)),
    "msle": lambda x: sk.mean_squared_log_error(
        x.t + LOG_OFFSET, x.p + LOG_OFFSET, sample_weight=x.w
    ),
    "log_cosh": lambda x: weighted_mean(np.log(np.cosh(x.e)), x),
    "minkowski": lambda x: distance.minkowski(x.p, x.t, 3, x.w),
    "max_error": lambda x: sk.max_error(x.t, x.p),
    "rse": lambda x: 1 - sk.r2_score(x.t, x.p, sample_weight=x.w),
    "explained_variance": lambda x: sk.explained_variance_score(x.t, x.p, sample_weight=x.w),
    "tweedie_deviance": lambda x: sk.mean_tweedie_deviance(x.t, x.p, sample_weight=x.w),
    "csi": create_on_off_score(sk.jaccard_score),
    "wape": lambda x: weighted_sum(abs(x.e), x) / weighted_sum(abs(x.t), x),
    "smape": lambda x: weighted_mean(divide_or_zero(2 * abs(x.e), abs(x.p) + abs(x.t)), x),
    "mre": lambda x: weighted_mean(divide_or_zero(abs(x.e), np.maximum(abs(x.p), abs(x.t))), x),
    "rete": lambda x: abs(weighted_sum(x.e, x)) / max(weighted_sum(x.p, x), weighted_sum(x.t, x)),
    "spearman": lambda x: stats.spearmanr(*repeat_by_weight(x, x.p, x.t)).statistic,
    "kendall": lambda x: stats.kendalltau(*repeat_by_weight(x, x.p, x.t)).statistic,
    "median_ae": lambda x: np.median(*repeat_by_weight(x, abs(x.e))),
    "binned_accuracy": create_binned_score(sk.accuracy_score),
    "binned_f1": create_binned_score(sk.f1_score, average="weighted"),
    "kappa": create_binned_score(
        sk.cohen_kappa_score, weights="quadratic", labels=range(len(EDGES) + 1)
    ),
    "bias": lambda x: weighted_mean(x.e, x),
    "r2": lambda x: sk.r2_score(x.t, x.p, sample_weight=x.w),
    "pearson": lambda x: stats.pearsonr(*repeat_by_weight(x, x.p, x.t)).statistic,
    "ccc": lambda x: (
        2
        * weighted_covariance(x.p, x.t, x)
        / (
            weighted_covariance(x.p, x.p, x)
            + weighted_covariance(x.t, x.t, x)
            + weighted_mean(x.e, x) ** 2
        )
    ),
    "sagr": lambda x: weighted_mean(np.sign(x.p - NEUTRAL) == np.sign(x.t - NEUTRAL), x),
    "nll": create_toolbox_score(uct.nll_gaussian),
    "crps": create_toolbox_score(uct.crps_gaussian),
    "coverage": interval_coverage,
    "interval_width": lambda x: weighted_mean(
        np.diff(stats.norm.interval(0.9, 0, x.std), axis=0)[0], x
    ),
    "interval_ece": create_toolbox_score(uct.mean_absolute_calibration_error, vectorized=True),
    "rms_std": lambda x: uct.sharpness(*repeat_by_weight(x, x.std)),
    "precision": create_on_off_score(sk.precision_score),
    "recall": create_on_off_score(sk.recall_score),
    "accuracy": create_on_off_score(sk.accuracy_score),
    "f1": create_on_off_score(sk.f1_score),
    "mcc": create_on_off_score(sk.matthews_corrcoef),
    "balanced_accuracy": create_on_off_score(sk.balanced_accuracy_score),
    "auroc": lambda x: sk.roc_auc_score(x.t >= THRESHOLD, x.p, sample_weight=x.w),
    "average_precision": lambda x: sk.average_precision_score(
        x.t >= THRESHOLD, x.p, sample_weight=x.w
    ),
    "mae_on": lambda x: np.average(abs(x.e[x.t >= THRESHOLD]), weights=x.w[x.t >= THRESHOLD]),
    "tp": create_confusion_count((1, 1)),
    "fp": create_confusion_count((0, 1)),
    "fn": create_confusion_count((1, 0)),
    "tn": create_confusion_count((0, 0)),
    "sae": lambda x: abs(weighted_sum(x.e, x) / weighted_sum(x.t, x)),
    "nde": lambda x: np.sqrt(weighted_sum(x.e**2, x) / weighted_sum(x.t**2, x)),
    "nep": lambda x: weighted_sum(abs(x.e), x) / weighted_sum(x.t, x),
    "teca": lambda x: 1 - weighted_sum(abs(x.e), x) / (2 * weighted_sum(x.t, x)),
    "match_rate": lambda x: (
        weighted_sum(np.minimum(x.p, x.t), x) / weighted_sum(np.maximum(x.p, x.t), x)
    ),
    "absolute_bias": lambda x: abs(weighted_mean(x.e, x)),
    "energy_error_wh": lambda x: abs(weighted_sum(x.e, x)) * SAMPLE_PERIOD / 3600,
    "energy_true_wh": lambda x: weighted_sum(x.t, x) * SAMPLE_PERIOD / 3600,
    "energy_pred_wh": lambda x: weighted_sum(x.p, x) * SAMPLE_PERIOD / 3600,
}
QUANTILE_SCORES = {
    "pinball": pinball,
    "wql": lambda x: 2 * pinball(x) / weighted_mean(abs(x.t), x),
    "quantile_ece": lambda x: np.mean(
        [abs(weighted_mean(x.t <= p, x) - q) for q, p in zip(QUANTILES, x.quantiles, strict=True)]
    ),
    "coverage": lambda x: weighted_mean((x.quantiles[0] <= x.t) & (x.t <= x.quantiles[-1]), x),
    "interval_width": lambda x: weighted_mean(x.quantiles[-1] - x.quantiles[0], x),
    "interval_score": interval_score,
}


def compute_skill(error, x):
    return 1 - error(x.t, x.p, sample_weight=x.w) / error(x.t, x.reference, sample_weight=x.w)


PER_OUTPUT |= {
    "mae_skill": lambda x: compute_skill(sk.mean_absolute_error, x),
    "mse_skill": lambda x: compute_skill(sk.mean_squared_error, x),
    "ensemble_crps": lambda x: weighted_mean(
        scoringrules.crps_ensemble(x.t, x.members, estimator="nrg"), x
    ),
    "spread_skill": lambda x: np.sqrt(
        (1 + 1 / MEMBER_COUNT)
        * weighted_mean(x.members.var(-1, ddof=1), x)
        / sk.mean_squared_error(x.t, x.p, sample_weight=x.w)
    ),
}
POOLED = {"r2_robust": robust_r2, "energy_assigned": energy_assigned}
PER_ROW = {
    "cosine_mean": lambda x: weighted_mean(compute_cosines(x), x),
    "cosine_std": lambda x: sample_std(compute_cosines(x), x),
    "angle_mean": lambda x: weighted_mean(compute_angles(x), x),
    "angle_std": lambda x: sample_std(compute_angles(x), x),
    "kl": lambda x: weighted_mean(stats.entropy(*compute_probabilities(x), axis=1), x),
    "jensen_shannon": lambda x: weighted_mean(
        distance.jensenshannon(*compute_probabilities(x), axis=1) ** 2, x
    ),
    "ece": lambda x: np.average(compute_bin_gaps(x)[0], weights=compute_bin_gaps(x)[1]),
    "mce": lambda x: compute_bin_gaps(x)[0].max(),
    "brier": lambda x: sk.brier_score_loss(find_correct_rows(x), x.confidence, sample_weight=x.w),
    "sharpness": lambda x: sample_std(x.confidence, x),
}


def _select_rows(batch, mask, weight, output=slice(None)):
    def select(values):
        return (values[:, output] if values.ndim > 1 else values)[mask]

    p, t = select(batch["preds"]), select(batch["target"])
    extra_inputs = {name: select(batch[name]) for name in ("std", "confidence") if name in batch}
    if "reference" in batch:
        extra_inputs["reference"] = select(batch["reference"])
    if batch["preds"].shape[2:] == (MEMBER_COUNT,):
        extra_inputs["members"], p = p, p.mean(-1)
    elif batch["preds"].ndim == 3:
        return SimpleNamespace(quantiles=p.T, t=t, w=weight[mask])
    return SimpleNamespace(p=p, t=t, e=p - t, w=weight[mask], **extra_inputs)


def compute_expected(key, batch):
    """Return a score of (rows, outputs) arrays: one value per output, or a single number."""
    batch = {name: np.asarray(value, dtype=float) for name, value in batch.items()}
    target = batch["target"]
    weight = np.where(np.isnan(target), 0.0, 1.0)
    for name in ("mask", "weight"):
        weight = weight * batch.get(name, np.ones(len(target))).reshape(len(target), -1)
    if key in PER_ROW and np.ndim(batch.get("confidence")) < 2:
        return PER_ROW[key](_select_rows(batch, weight.min(1) > 0, weight.min(1)))
    columns = [_select_rows(batch, w > 0, w, output) for output, w in enumerate(weight.T)]
    if key in POOLED:
        return POOLED[key](columns)
    references = QUANTILE_SCORES if hasattr(columns[0], "quantiles") else PER_OUTPUT | PER_ROW
    return np.array([references[key](x) for x in columns])


def compute_expected_suite(keys, batch, names=()):
    """Return the values of a suite's result `keys`, whose outputs have the given `names`."""
    values = {key: compute_expected(key, batch) for key in {key.split("/")[-1] for key in keys}}
    per_output = {
        f"{name}/{key}": value[index]
        for key, value in values.items()
        if np.ndim(value)
        for index, name in enumerate(names)
    }
    return {key: per_output[key] if "/" in key else np.mean(values[key]) for key in keys}


_NEUTRAL, _TOLERANCE = {"neutral": NEUTRAL}, {"tolerance": TOLERANCE}
_THRESHOLD, _QUANTILES = {"thresholds": THRESHOLD}, {"quantiles": QUANTILES}

# Maps a class to its reference key, its functional, its extra input and its required options.
CASES = {
    tp.MeanAbsoluteError: ("mae", "mean_absolute_error", None, {}),
    tp.MeanSquaredError: ("mse", "mean_squared_error", None, {}),
    tp.RootMeanSquaredError: ("rmse", "root_mean_squared_error", None, {}),
    tp.MeanAbsolutePercentageError: ("mape", "mean_absolute_percentage_error", None, {}),
    tp.MeanSquaredLogError: ("msle", "mean_squared_log_error", None, {"offset": LOG_OFFSET}),
    tp.LogCoshError: ("log_cosh", "log_cosh_error", None, {}),
    tp.MinkowskiDistance: ("minkowski", "minkowski_distance", None, {"p": 3}),
    tp.MaxError: ("max_error", "max_error", None, {}),
    tp.RelativeSquaredError: ("rse", "relative_squared_error", None, {}),
    tp.ExplainedVariance: ("explained_variance", "explained_variance", None, {}),
    tp.CriticalSuccessIndex: ("csi", "critical_success_index", None, {"threshold": THRESHOLD}),
    tp.WeightedMeanAbsolutePercentageError: (
        "wape",
        "weighted_mean_absolute_percentage_error",
        None,
        {},
    ),
    # The random batches have negative values. test_regression.py covers the other options.
    tp.TweedieDevianceScore: ("tweedie_deviance", "tweedie_deviance_score", None, {"power": 0}),
    tp.KLDivergence: ("kl", "kl_divergence", None, {"log_prob": True}),
    tp.JensenShannonDivergence: (
        "jensen_shannon",
        "jensen_shannon_divergence",
        None,
        {"log_prob": True},
    ),
    tp.MeanError: ("bias", "mean_error", None, {}),
    tp.R2Score: ("r2", "r2_score", None, {}),
    tp.RobustR2Score: ("r2_robust", "robust_r2_score", None, {}),
    tp.PearsonCorrCoef: ("pearson", "pearson_corrcoef", None, {}),
    tp.ConcordanceCorrCoef: ("ccc", "concordance_corrcoef", None, {}),
    tp.CosineSimilarity: ("cosine_mean", "cosine_similarity", None, _NEUTRAL),
    tp.AngleError: ("angle_mean", "angle_error", None, _NEUTRAL),
    tp.SignAgreement: ("sagr", "sign_agreement", None, _NEUTRAL),
    tp.ExpectedCalibrationError: ("ece", "expected_calibration_error", "confidence", _TOLERANCE),
    tp.MaximumCalibrationError: ("mce", "maximum_calibration_error", "confidence", _TOLERANCE),
    tp.BrierScore: ("brier", "brier_score", "confidence", _TOLERANCE),
    tp.Sharpness: ("sharpness", "sharpness", "confidence", {}),
    tp.GaussianNLL: ("nll", "gaussian_nll", "std", {}),
    tp.GaussianCRPS: ("crps", "gaussian_crps", "std", {}),
    tp.IntervalCoverage: ("coverage", "interval_coverage", "std", {}),
    tp.IntervalWidth: ("interval_width", "interval_width", "std", {}),
    tp.IntervalCalibrationError: ("interval_ece", "interval_calibration_error", "std", {}),
    tp.OnOffPrecision: ("precision", "on_off_precision", None, _THRESHOLD),
    tp.OnOffRecall: ("recall", "on_off_recall", None, _THRESHOLD),
    tp.OnOffAccuracy: ("accuracy", "on_off_accuracy", None, _THRESHOLD),
    tp.OnOffF1Score: ("f1", "on_off_f1_score", None, _THRESHOLD),
    tp.OnOffMatthewsCorrCoef: ("mcc", "on_off_matthews_corrcoef", None, _THRESHOLD),
    tp.OnOffBalancedAccuracy: ("balanced_accuracy", "on_off_balanced_accuracy", None, _THRESHOLD),
    tp.OnStateMeanAbsoluteError: ("mae_on", "on_state_mean_absolute_error", None, _THRESHOLD),
    tp.SignalAggregateError: ("sae", "signal_aggregate_error", None, {}),
    tp.NormalizedDisaggregationError: ("nde", "normalized_disaggregation_error", None, {}),
    tp.NormalizedErrorInAssignedPower: ("nep", "normalized_error_in_assigned_power", None, {}),
    tp.EstimatedAccuracy: ("teca", "estimated_accuracy", None, {}),
    tp.MatchRate: ("match_rate", "match_rate", None, {}),
    tp.FractionOfEnergyAssigned: ("energy_assigned", "fraction_of_energy_assigned", None, {}),
    tp.AbsoluteMeanError: ("absolute_bias", "absolute_mean_error", None, {}),
    tp.EnergyError: ("energy_error_wh", "energy_error", None, {"sample_period": SAMPLE_PERIOD}),
    tp.NormalizedRootMeanSquaredError: ("nrmse", "normalized_root_mean_squared_error", None, {}),
    tp.WeightedAbsolutePercentageError: ("wape", "weighted_absolute_percentage_error", None, {}),
    tp.SymmetricMeanAbsolutePercentageError: (
        "smape",
        "symmetric_mean_absolute_percentage_error",
        None,
        {},
    ),
    tp.MeanRelativeError: ("mre", "mean_relative_error", None, {}),
    tp.RelativeErrorInTotalEnergy: ("rete", "relative_error_in_total_energy", None, {}),
    tp.ContinuousRankedProbabilityScore: (
        "ensemble_crps",
        "continuous_ranked_probability_score",
        "members",
        {},
    ),
    tp.SpreadSkillRatio: ("spread_skill", "spread_skill_ratio", "members", {}),
    tp.MeanAbsoluteErrorSkill: ("mae_skill", "mean_absolute_error_skill", "reference", {}),
    tp.MeanSquaredErrorSkill: ("mse_skill", "mean_squared_error_skill", "reference", {}),
    tp.PinballLoss: ("pinball", "pinball_loss", "quantiles", _QUANTILES),
    tp.SpearmanCorrCoef: ("spearman", "spearman_corrcoef", None, {}),
    tp.KendallRankCorrCoef: ("kendall", "kendall_rank_corrcoef", None, {}),
    tp.OnOffAUROC: ("auroc", "on_off_auroc", None, _THRESHOLD),
    tp.OnOffAveragePrecision: ("average_precision", "on_off_average_precision", None, _THRESHOLD),
    tp.MedianAbsoluteError: ("median_ae", "median_absolute_error", None, {}),
}
SAMPLE_BUFFER_METRICS = (
    tp.SpearmanCorrCoef,
    tp.KendallRankCorrCoef,
    tp.MedianAbsoluteError,
    tp.OnOffAUROC,
    tp.OnOffAveragePrecision,
)

NAMES = ("a", "b", "c")
# Maps a suite to its extra inputs and its options.
SUITES = {
    tp.RegressionMetrics: ((), {}),
    tp.CalibrationMetrics: (("confidence",), _TOLERANCE),
    tp.UncertaintyMetrics: (("std",), {}),
    tp.PADMetrics: (("confidence", "std"), {**_NEUTRAL, **_TOLERANCE, "uncertainty": True}),
    tp.NILMMetrics: ((), {**_THRESHOLD, "sample_period": SAMPLE_PERIOD}),
    tp.QuantileMetrics: (("quantiles",), _QUANTILES),
    tp.EnsembleMetrics: (("members",), {}),
    tp.BinnedMetrics: ((), {"edges": EDGES}),
}
