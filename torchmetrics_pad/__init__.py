"""Exact, fused, distributed metrics for multi-output regression, PAD emotion and NILM."""

from typing import TYPE_CHECKING

from torchmetrics_pad import formula, functional
from torchmetrics_pad._version import VERSION
from torchmetrics_pad.appliances import APPLIANCES, Appliance, on_off_status
from torchmetrics_pad.bootstrap import Bootstrap, compare
from torchmetrics_pad.core.serialization import pickle_aliases as _pickle_aliases
from torchmetrics_pad.core.serialization import pickling as _pickling
from torchmetrics_pad.core.suite import Suite
from torchmetrics_pad.core.tracker import MetricTracker
from torchmetrics_pad.groups import EnergyErrorPerPeriod, Grouped, SignalAggregateErrorPerPeriod
from torchmetrics_pad.huggingface import compute_metrics
from torchmetrics_pad.lightning import attached as _attached
from torchmetrics_pad.lightning.padding.attached import drop_padding
from torchmetrics_pad.losses import Loss
from torchmetrics_pad.reporting.snapshot import Snapshot
from torchmetrics_pad.results import Results
from torchmetrics_pad.samplers import UnpaddedBatchSampler
from torchmetrics_pad.scores.confidence import (
    BrierScore,
    ExpectedCalibrationError,
    MaximumCalibrationError,
    Sharpness,
)
from torchmetrics_pad.scores.direction import AngleError, CosineSimilarity, SignAgreement
from torchmetrics_pad.scores.divergence import (
    JensenShannonDivergence,
    KLDivergence,
    TweedieDevianceScore,
)
from torchmetrics_pad.scores.energy import (
    AbsoluteMeanError,
    EnergyError,
    EstimatedAccuracy,
    FractionOfEnergyAssigned,
    MatchRate,
    MeanRelativeError,
    NormalizedDisaggregationError,
    NormalizedErrorInAssignedPower,
    RelativeErrorInTotalEnergy,
    SignalAggregateError,
)
from torchmetrics_pad.scores.ensemble import ContinuousRankedProbabilityScore, SpreadSkillRatio
from torchmetrics_pad.scores.gaussian import (
    GaussianCRPS,
    GaussianNLL,
    IntervalCalibrationError,
    IntervalCoverage,
    IntervalWidth,
)
from torchmetrics_pad.scores.on_off import (
    OnOffAccuracy,
    OnOffBalancedAccuracy,
    OnOffF1Score,
    OnOffMatthewsCorrCoef,
    OnOffPrecision,
    OnOffRecall,
    OnStateMeanAbsoluteError,
)
from torchmetrics_pad.scores.order_statistics import (
    KendallRankCorrCoef,
    MedianAbsoluteError,
    SpearmanCorrCoef,
)
from torchmetrics_pad.scores.quantile import PinballLoss
from torchmetrics_pad.scores.regression import (
    ConcordanceCorrCoef,
    CriticalSuccessIndex,
    ExplainedVariance,
    LogCoshError,
    MaxError,
    MeanAbsoluteError,
    MeanAbsolutePercentageError,
    MeanError,
    MeanSquaredError,
    MeanSquaredLogError,
    MinkowskiDistance,
    NormalizedRootMeanSquaredError,
    PearsonCorrCoef,
    R2Score,
    RelativeSquaredError,
    RobustR2Score,
    RootMeanSquaredError,
    SymmetricMeanAbsolutePercentageError,
    WeightedAbsolutePercentageError,
    WeightedMeanAbsolutePercentageError,
)
from torchmetrics_pad.scores.skill import MeanAbsoluteErrorSkill, MeanSquaredErrorSkill
from torchmetrics_pad.scores.status_ranking import OnOffAUROC, OnOffAveragePrecision
from torchmetrics_pad.stitched import Stitched, plot_series
from torchmetrics_pad.suites import (
    BinnedMetrics,
    CalibrationMetrics,
    EnsembleMetrics,
    NILMMetrics,
    PADMetrics,
    QuantileMetrics,
    RegressionMetrics,
    UncertaintyMetrics,
    create_metrics,
)
from torchmetrics_pad.uncertainty import confidence_from_std, mc_dropout

__version__ = VERSION

__all__ = [
    "APPLIANCES",
    "AbsoluteMeanError",
    "AngleError",
    "Appliance",
    "BinnedMetrics",
    "Bootstrap",
    "BrierScore",
    "CalibrationMetrics",
    "ConcordanceCorrCoef",
    "ContinuousRankedProbabilityScore",
    "CosineSimilarity",
    "CriticalSuccessIndex",
    "EnergyError",
    "EnergyErrorPerPeriod",
    "EnsembleMetrics",
    "EstimatedAccuracy",
    "ExpectedCalibrationError",
    "ExplainedVariance",
    "FractionOfEnergyAssigned",
    "GaussianCRPS",
    "GaussianNLL",
    "Grouped",
    "IntervalCalibrationError",
    "IntervalCoverage",
    "IntervalWidth",
    "JensenShannonDivergence",
    "KLDivergence",
    "KendallRankCorrCoef",
    "LogCoshError",
    "Loss",
    "MatchRate",
    "MaxError",
    "MaximumCalibrationError",
    "MeanAbsoluteError",
    "MeanAbsoluteErrorSkill",
    "MeanAbsolutePercentageError",
    "MeanError",
    "MeanRelativeError",
    "MeanSquaredError",
    "MeanSquaredErrorSkill",
    "MeanSquaredLogError",
    "MedianAbsoluteError",
    "MetricTracker",
    "MetricsCallback",
    "MinkowskiDistance",
    "NILMMetrics",
    "NormalizedDisaggregationError",
    "NormalizedErrorInAssignedPower",
    "NormalizedRootMeanSquaredError",
    "OnOffAUROC",
    "OnOffAccuracy",
    "OnOffAveragePrecision",
    "OnOffBalancedAccuracy",
    "OnOffF1Score",
    "OnOffMatthewsCorrCoef",
    "OnOffPrecision",
    "OnOffRecall",
    "OnStateMeanAbsoluteError",
    "PADMetrics",
    "PearsonCorrCoef",
    "PinballLoss",
    "QuantileMetrics",
    "R2Score",
    "RegressionMetrics",
    "RelativeErrorInTotalEnergy",
    "RelativeSquaredError",
    "Results",
    "RobustR2Score",
    "RootMeanSquaredError",
    "Sharpness",
    "SignAgreement",
    "SignalAggregateError",
    "SignalAggregateErrorPerPeriod",
    "Snapshot",
    "SpearmanCorrCoef",
    "SpreadSkillRatio",
    "Stitched",
    "Suite",
    "SymmetricMeanAbsolutePercentageError",
    "TweedieDevianceScore",
    "UncertaintyMetrics",
    "UnpaddedBatchSampler",
    "WeightedAbsolutePercentageError",
    "WeightedMeanAbsolutePercentageError",
    "compare",
    "compute_metrics",
    "confidence_from_std",
    "create_metrics",
    "drop_padding",
    "formula",
    "functional",
    "mc_dropout",
    "on_off_status",
    "plot_series",
]

_restore = _pickling.restore  # Pickles refer to this name, so it must not change.

_pickle_aliases.install_aliases()
_attached.register_runtime_finder()

if TYPE_CHECKING:
    from torchmetrics_pad.lightning.callback import MetricsCallback
else:

    def __getattr__(name):
        """Import the callback on first use, because importing Lightning takes seconds."""
        if name != "MetricsCallback":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from torchmetrics_pad.lightning.callback import MetricsCallback

        return MetricsCallback
