"""The functional form of each metric, which scores one batch and keeps no state.

A functional infers the number of outputs from its inputs and is differentiable if its score is. It
returns float32, or float64 if an input is float64. It accepts the options of its metric class, and
`mask` and `weight`.
"""

from torchmetrics_pad.scores.confidence import (
    brier_score,
    expected_calibration_error,
    maximum_calibration_error,
    sharpness,
)
from torchmetrics_pad.scores.direction import angle_error, cosine_similarity, sign_agreement
from torchmetrics_pad.scores.divergence import (
    jensen_shannon_divergence,
    kl_divergence,
    tweedie_deviance_score,
)
from torchmetrics_pad.scores.energy import (
    absolute_mean_error,
    energy_error,
    estimated_accuracy,
    fraction_of_energy_assigned,
    match_rate,
    mean_relative_error,
    normalized_disaggregation_error,
    normalized_error_in_assigned_power,
    relative_error_in_total_energy,
    signal_aggregate_error,
)
from torchmetrics_pad.scores.ensemble import continuous_ranked_probability_score, spread_skill_ratio
from torchmetrics_pad.scores.gaussian import (
    gaussian_crps,
    gaussian_nll,
    interval_calibration_error,
    interval_coverage,
    interval_width,
)
from torchmetrics_pad.scores.on_off import (
    on_off_accuracy,
    on_off_balanced_accuracy,
    on_off_f1_score,
    on_off_matthews_corrcoef,
    on_off_precision,
    on_off_recall,
    on_state_mean_absolute_error,
)
from torchmetrics_pad.scores.order_statistics import (
    kendall_rank_corrcoef,
    median_absolute_error,
    spearman_corrcoef,
)
from torchmetrics_pad.scores.quantile import pinball_loss
from torchmetrics_pad.scores.regression import (
    concordance_corrcoef,
    critical_success_index,
    explained_variance,
    log_cosh_error,
    max_error,
    mean_absolute_error,
    mean_absolute_percentage_error,
    mean_error,
    mean_squared_error,
    mean_squared_log_error,
    minkowski_distance,
    normalized_root_mean_squared_error,
    pearson_corrcoef,
    r2_score,
    relative_squared_error,
    robust_r2_score,
    root_mean_squared_error,
    symmetric_mean_absolute_percentage_error,
    weighted_absolute_percentage_error,
    weighted_mean_absolute_percentage_error,
)
from torchmetrics_pad.scores.skill import mean_absolute_error_skill, mean_squared_error_skill
from torchmetrics_pad.scores.status_ranking import on_off_auroc, on_off_average_precision

__all__ = [
    "absolute_mean_error",
    "angle_error",
    "brier_score",
    "concordance_corrcoef",
    "continuous_ranked_probability_score",
    "cosine_similarity",
    "critical_success_index",
    "energy_error",
    "estimated_accuracy",
    "expected_calibration_error",
    "explained_variance",
    "fraction_of_energy_assigned",
    "gaussian_crps",
    "gaussian_nll",
    "interval_calibration_error",
    "interval_coverage",
    "interval_width",
    "jensen_shannon_divergence",
    "kendall_rank_corrcoef",
    "kl_divergence",
    "log_cosh_error",
    "match_rate",
    "max_error",
    "maximum_calibration_error",
    "mean_absolute_error",
    "mean_absolute_error_skill",
    "mean_absolute_percentage_error",
    "mean_error",
    "mean_relative_error",
    "mean_squared_error",
    "mean_squared_error_skill",
    "mean_squared_log_error",
    "median_absolute_error",
    "minkowski_distance",
    "normalized_disaggregation_error",
    "normalized_error_in_assigned_power",
    "normalized_root_mean_squared_error",
    "on_off_accuracy",
    "on_off_auroc",
    "on_off_average_precision",
    "on_off_balanced_accuracy",
    "on_off_f1_score",
    "on_off_matthews_corrcoef",
    "on_off_precision",
    "on_off_recall",
    "on_state_mean_absolute_error",
    "pearson_corrcoef",
    "pinball_loss",
    "r2_score",
    "relative_error_in_total_energy",
    "relative_squared_error",
    "robust_r2_score",
    "root_mean_squared_error",
    "sharpness",
    "sign_agreement",
    "signal_aggregate_error",
    "spearman_corrcoef",
    "spread_skill_ratio",
    "symmetric_mean_absolute_percentage_error",
    "tweedie_deviance_score",
    "weighted_absolute_percentage_error",
    "weighted_mean_absolute_percentage_error",
]
