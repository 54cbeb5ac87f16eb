"""The metrics and suites that are timed, with their options."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torchmetrics_pad as tp
from torchmetrics_pad import functional

THRESHOLD, TOLERANCE, SAMPLE_PERIOD = 3.0, 0.8, 30
QUANTILES, EDGES = (0.1, 0.5, 0.8), (2.0, 3.0, 3.5)
NORM_ORDER, TWEEDIE_POWER = 3, 1.5
REGRESSION_KEYS = ["mae", "rmse", "mape", "r2", "r2_robust", "ccc"]
_ON_OFF_KEYS = ["precision", "recall", "accuracy", "f1", "mcc", "balanced_accuracy", "mae_on"]
_ENERGY_KEYS = ["sae", "nde", "nep", "teca", "match_rate", "energy_assigned"]


class MetricCase(NamedTuple):
    key: str
    functional: Callable
    extra_input: str | None = None
    options: Mapping = {}


class SuiteCase(NamedTuple):
    baseline_keys: Sequence[str]  # The scores that the baseline computes.
    extra_input: str | None = None
    options: Mapping = {}


def _create_confidence_case(key, function):
    return MetricCase(key, function, "confidence", {"tolerance": TOLERANCE})


def _create_on_off_case(key, function):
    return MetricCase(key, function, options={"thresholds": THRESHOLD})


# Order statistics are absent: their cost is in `compute`, so they are timed over a whole epoch.
METRIC_CASES = {
    tp.MeanAbsoluteError: MetricCase("mae", functional.mean_absolute_error),
    tp.MeanSquaredError: MetricCase("mse", functional.mean_squared_error),
    tp.RootMeanSquaredError: MetricCase("rmse", functional.root_mean_squared_error),
    tp.MeanAbsolutePercentageError: MetricCase("mape", functional.mean_absolute_percentage_error),
    tp.MeanSquaredLogError: MetricCase("msle", functional.mean_squared_log_error, "positive"),
    tp.LogCoshError: MetricCase("log_cosh", functional.log_cosh_error),
    tp.MinkowskiDistance: MetricCase(
        "minkowski", functional.minkowski_distance, options={"p": NORM_ORDER, "reduction": "pooled"}
    ),
    tp.MaxError: MetricCase("max_error", functional.max_error),
    tp.RelativeSquaredError: MetricCase("rse", functional.relative_squared_error),
    tp.ExplainedVariance: MetricCase("explained_variance", functional.explained_variance),
    tp.CriticalSuccessIndex: MetricCase(
        "csi",
        functional.critical_success_index,
        options={"threshold": THRESHOLD, "reduction": "pooled"},
    ),
    tp.TweedieDevianceScore: MetricCase(
        "tweedie_deviance", functional.tweedie_deviance_score, "positive", {"power": TWEEDIE_POWER}
    ),
    tp.KLDivergence: MetricCase("kl", functional.kl_divergence, "positive"),
    tp.JensenShannonDivergence: MetricCase(
        "jensen_shannon", functional.jensen_shannon_divergence, "positive"
    ),
    tp.MeanError: MetricCase("bias", functional.mean_error),
    tp.R2Score: MetricCase("r2", functional.r2_score),
    tp.RobustR2Score: MetricCase("r2_robust", functional.robust_r2_score),
    tp.PearsonCorrCoef: MetricCase("pearson", functional.pearson_corrcoef),
    tp.ConcordanceCorrCoef: MetricCase("ccc", functional.concordance_corrcoef),
    tp.CosineSimilarity: MetricCase("cosine_mean", functional.cosine_similarity),
    tp.AngleError: MetricCase("angle_mean", functional.angle_error),
    tp.SignAgreement: MetricCase("sagr", functional.sign_agreement),
    tp.ExpectedCalibrationError: _create_confidence_case(
        "ece", functional.expected_calibration_error
    ),
    tp.MaximumCalibrationError: _create_confidence_case(
        "mce", functional.maximum_calibration_error
    ),
    tp.BrierScore: _create_confidence_case("brier", functional.brier_score),
    tp.Sharpness: MetricCase("sharpness", functional.sharpness, "confidence"),
    tp.GaussianNLL: MetricCase("nll", functional.gaussian_nll, "std"),
    tp.GaussianCRPS: MetricCase("crps", functional.gaussian_crps, "std"),
    tp.IntervalCoverage: MetricCase("coverage", functional.interval_coverage, "std"),
    tp.IntervalWidth: MetricCase("interval_width", functional.interval_width, "std"),
    tp.IntervalCalibrationError: MetricCase(
        "interval_ece", functional.interval_calibration_error, "std"
    ),
    tp.OnOffPrecision: _create_on_off_case("precision", functional.on_off_precision),
    tp.OnOffRecall: _create_on_off_case("recall", functional.on_off_recall),
    tp.OnOffAccuracy: _create_on_off_case("accuracy", functional.on_off_accuracy),
    tp.OnOffF1Score: _create_on_off_case("f1", functional.on_off_f1_score),
    tp.OnOffMatthewsCorrCoef: _create_on_off_case("mcc", functional.on_off_matthews_corrcoef),
    tp.OnOffBalancedAccuracy: _create_on_off_case(
        "balanced_accuracy", functional.on_off_balanced_accuracy
    ),
    tp.OnStateMeanAbsoluteError: _create_on_off_case(
        "mae_on", functional.on_state_mean_absolute_error
    ),
    tp.SignalAggregateError: MetricCase("sae", functional.signal_aggregate_error),
    tp.NormalizedDisaggregationError: MetricCase("nde", functional.normalized_disaggregation_error),
    tp.NormalizedErrorInAssignedPower: MetricCase(
        "nep", functional.normalized_error_in_assigned_power
    ),
    tp.EstimatedAccuracy: MetricCase("teca", functional.estimated_accuracy),
    tp.MatchRate: MetricCase("match_rate", functional.match_rate),
    tp.FractionOfEnergyAssigned: MetricCase(
        "energy_assigned", functional.fraction_of_energy_assigned
    ),
    tp.AbsoluteMeanError: MetricCase("absolute_bias", functional.absolute_mean_error),
    tp.EnergyError: MetricCase(
        "energy_error_wh", functional.energy_error, options={"sample_period": SAMPLE_PERIOD}
    ),
    tp.NormalizedRootMeanSquaredError: MetricCase(
        "nrmse", functional.normalized_root_mean_squared_error
    ),
    tp.WeightedAbsolutePercentageError: MetricCase(
        "wape", functional.weighted_absolute_percentage_error
    ),
    tp.SymmetricMeanAbsolutePercentageError: MetricCase(
        "smape", functional.symmetric_mean_absolute_percentage_error
    ),
    tp.MeanRelativeError: MetricCase("mre", functional.mean_relative_error),
    tp.RelativeErrorInTotalEnergy: MetricCase("rete", functional.relative_error_in_total_energy),
    tp.ContinuousRankedProbabilityScore: MetricCase(
        "ensemble_crps", functional.continuous_ranked_probability_score, "members"
    ),
    tp.SpreadSkillRatio: MetricCase("spread_skill", functional.spread_skill_ratio, "members"),
    tp.MeanAbsoluteErrorSkill: MetricCase(
        "mae_skill", functional.mean_absolute_error_skill, "reference"
    ),
    tp.MeanSquaredErrorSkill: MetricCase(
        "mse_skill", functional.mean_squared_error_skill, "reference"
    ),
    tp.PinballLoss: MetricCase(
        "pinball", functional.pinball_loss, "quantiles", {"quantiles": QUANTILES}
    ),
}
SUITE_CASES = {
    tp.RegressionMetrics: SuiteCase(REGRESSION_KEYS),
    tp.PADMetrics: SuiteCase(
        [*REGRESSION_KEYS, "bias", "pearson", "cosine_mean", "angle_mean", "sagr"]
    ),
    tp.CalibrationMetrics: SuiteCase(
        ["ece", "mce", "brier", "sharpness"], "confidence", {"tolerance": TOLERANCE}
    ),
    tp.UncertaintyMetrics: SuiteCase(
        ["nll", "crps", "coverage", "interval_width", "interval_ece"], "std"
    ),
    tp.NILMMetrics: SuiteCase(
        [*_ON_OFF_KEYS, "mae", "rmse", *_ENERGY_KEYS],
        options={"thresholds": THRESHOLD, "sample_period": SAMPLE_PERIOD},
    ),
    tp.QuantileMetrics: SuiteCase(
        ["pinball", "wql", "quantile_ece", "interval_score"], "quantiles", {"quantiles": QUANTILES}
    ),
    tp.EnsembleMetrics: SuiteCase(["ensemble_crps", "spread_skill"], "members"),
    tp.BinnedMetrics: SuiteCase(
        ["binned_accuracy", "binned_f1", "kappa"], options={"edges": EDGES}
    ),
}
