"""Suites, which compute all scores of a task with one pass over each batch and one sync."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from torchmetrics_pad import _validation
from torchmetrics_pad._validation import PerOutput
from torchmetrics_pad.appliances import Thresholds
from torchmetrics_pad.core.arguments import SuiteOptions
from torchmetrics_pad.core.inputs import Data
from torchmetrics_pad.core.suite import Suite
from torchmetrics_pad.scores.binned import BINNED_SCORES
from torchmetrics_pad.scores.confidence import (
    CONFIDENCE_SCORES,
    RELIABILITY_SECTION,
    ConfidenceOptions,
)
from torchmetrics_pad.scores.direction import DIRECTION_SCORES
from torchmetrics_pad.scores.energy import ENERGY_SCORES
from torchmetrics_pad.scores.ensemble import ENSEMBLE_SCORES
from torchmetrics_pad.scores.gaussian import GAUSSIAN_SCORES, GaussianOptions
from torchmetrics_pad.scores.on_off import CONFUSION_SCORES, ON_OFF_SCORES, mae_on
from torchmetrics_pad.scores.quantile import QUANTILE_SCORES
from torchmetrics_pad.scores.regression import REGRESSION_SCORES, mae, rmse

# For each optional input of `PADMetrics`, this holds the argument that enables its scores.
_ENABLING_ARGUMENTS = {"confidence": "tolerance=...", "std": "uncertainty=True"}


class CalibrationOptions(ConfidenceOptions, SuiteOptions, total=False):
    pass


class UncertaintyOptions(GaussianOptions, SuiteOptions, total=False):
    pass


class PADOptions(CalibrationOptions, UncertaintyOptions, total=False):
    pass


class RegressionMetrics(
    Suite, scores=REGRESSION_SCORES, example_output="{'mae': 0.2, 'rmse': 0.2322, 'mape': 0.8078}"
):
    """Compute the errors, the R² and the correlations of each output."""

    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        names: Sequence[str] | None = None,
        **options: Unpack[SuiteOptions],
    ) -> None:
        self._init_from_options(num_outputs, names, options)


class ReliabilitySuite(Suite):
    """Base class of the suites that can have calibration scores."""

    def bins(self, output: int | None = None) -> dict[str, Tensor]:
        """Return the reliability table. In distributed mode, every rank must call this method.

        Args:
            output: The index of one output, which requires `per_output=True`. By default, the
                outputs are pooled.

        Returns:
            The columns `lower`, `upper`, `count`, `confidence`, `accuracy` and
            `mean_squared_error`, each with one value per bin. The means of an empty bin are NaN.

        Raises:
            ValueError: If the suite has no calibration score, or no separate bins for `output`.

        Example:
            >>> import torch
            >>> import torchmetrics_pad as tp
            >>> suite = tp.CalibrationMetrics(tolerance=0.5, n_bins=2)
            >>> preds, confidence = torch.tensor([0.0, 0.0, 1.0]), torch.tensor([0.9, 0.8, 0.2])
            >>> suite.update(preds, torch.zeros(3), confidence)
            >>> bins = suite.bins()
            >>> bins["count"].tolist(), bins["accuracy"].tolist()
            ([1.0, 2.0], [0.0, 1.0])
        """
        state = self.get_synced_state().to(torch.device("cpu"))
        snapshot = self.build_snapshot(state)
        if (key := snapshot.find_key("reliability")) is None:
            raise ValueError(
                "`bins()` requires one of the scores `ece`, `mce` and `brier`, but this suite has "
                "none. Construct it with `tolerance=` and at least one of them."
            )
        binned_count = self.num_outputs if snapshot.parameters[key]["per_output"] else 0
        if (
            output is not None
            and _validation.validate_int("output", output, minimum=0) >= binned_count
        ):
            raise ValueError(
                f"`output` is {output}, but {binned_count} outputs have separate bins. Omit "
                "`output`, or construct the suite with `per_output=True` and pass a valid index."
            )
        self.compiled.warn_failed_checks(state.accumulator)
        columns = RELIABILITY_SECTION.compute_bins(snapshot, output)
        return {name: torch.tensor(column, device=self.device) for name, column in columns.items()}


class CalibrationMetrics(
    ReliabilitySuite,
    scores=CONFIDENCE_SCORES,
    example_output="{'ece': 0.25, 'mce': 0.4, 'brier': 0.075}",
):
    """Compute the calibration scores of `confidence`, the predicted probability of
    `|e| ≤ tolerance`.

    `bins()` returns the reliability table.
    """

    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        tolerance: PerOutput,
        names: Sequence[str] | None = None,
        **options: Unpack[CalibrationOptions],
    ) -> None:
        self._init_from_options(num_outputs, names, {**options, "tolerance": tolerance})


class UncertaintyMetrics(
    Suite,
    scores=GAUSSIAN_SCORES,
    example_output="{'nll': 0.2421, 'crps': 0.1415, 'coverage': 0.75}",
):
    """Score a normal distribution with the mean `preds` and the standard deviation `std`."""

    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        names: Sequence[str] | None = None,
        **options: Unpack[UncertaintyOptions],
    ) -> None:
        self._init_from_options(num_outputs, names, options)


class QuantileMetrics(
    Suite,
    scores=QUANTILE_SCORES,
    example_output="{'pinball': 0.0597, 'wql': 0.2391, 'quantile_ece': 0.0833}",
):
    """Compute the scores of predicted quantiles on an additional last axis of `preds`.

    If `quantiles` contains 0.5, `scores` may also name scores of a point prediction, which then use
    the median.
    """

    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        quantiles: Sequence[float],
        names: Sequence[str] | None = None,
        **options: Unpack[SuiteOptions],
    ) -> None:
        self._init_from_options(num_outputs, names, {**options, "quantiles": quantiles})


class EnsembleMetrics(
    Suite,
    scores=(*ENSEMBLE_SCORES, mae, rmse),
    example_output="{'ensemble_crps': 0.1383, 'spread_skill': 0.9495, 'mae': 0.2}",
):
    """Score an ensemble whose 2 to 128 members are on an additional last axis of `preds`.

    Scores of a point prediction use the members' mean. `figures()["ranks"]` is the rank histogram.
    """

    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        fair: bool = False,
        names: Sequence[str] | None = None,
        **options: Unpack[SuiteOptions],
    ) -> None:
        self._init_from_options(num_outputs, names, {**options, "fair": fair})


class BinnedMetrics(
    Suite,
    scores=BINNED_SCORES,
    example_output="{'binned_accuracy': 0.4167, 'binned_f1': 0.4444, 'kappa': 0.6632}",
):
    """Compute classification scores after binning the predictions and targets at `edges`."""

    def __init__(
        self,
        num_outputs: int | None = None,
        *,
        edges: Sequence[float],
        left_closed: Sequence[float] | None = None,
        names: Sequence[str] | None = None,
        **options: Unpack[SuiteOptions],
    ) -> None:
        self._init_from_options(
            num_outputs, names, {**options, "edges": edges, "left_closed": left_closed}
        )


class PADMetrics(
    ReliabilitySuite,
    scores=REGRESSION_SCORES + DIRECTION_SCORES,
    optional=CONFIDENCE_SCORES + GAUSSIAN_SCORES,
    example_output="{'mae': 0.2, 'rmse': 0.2322, 'mape': 0.8078}",
):
    """Compute the scores of emotion dimensions, by default pleasure, arousal and dominance.

    The cosine and the angle use the first three outputs. Setting `tolerance` adds the calibration
    scores, for which `update` requires `confidence`.

    Args:
        uncertainty: Whether to add the Gaussian scores, for which `update` requires `std`.
    """

    def __init__(
        self,
        *,
        names: Sequence[str] = ("pleasure", "arousal", "dominance"),
        neutral: PerOutput = 0.0,
        tolerance: PerOutput | None = None,
        uncertainty: bool = False,
        **options: Unpack[PADOptions],
    ) -> None:
        names = _validation.validate_names("names", names)
        added_scores = [
            *(CONFIDENCE_SCORES if tolerance is not None else ()),
            *(GAUSSIAN_SCORES if _validation.validate_bool("uncertainty", uncertainty) else ()),
        ]
        parameters = {
            "neutral": neutral,
            "tolerance": tolerance,
            "direction_outputs": 3 if len(names) > 3 else None,
        }
        self._init_from_options(None, names, parameters | dict(options), added_scores)

    def update(  # type: ignore[override]
        self,
        preds: Data,
        target: Data,
        confidence: Data | None = None,
        std: Data | None = None,
        *,
        mask: Data | None = None,
        weight: Data | None = None,
        **named: Data | None,
    ) -> None:
        """Accumulate one batch into the state.

        Args:
            preds: The predictions.
            target: The targets, with the same shape as `preds`.
            confidence: The predicted probability of a hit. It is required if the suite was
                constructed with `tolerance`.
            std: The predicted standard deviations. They are required if the suite was constructed
                with `uncertainty=True`.
            mask: True for the values to include, per element, per row or per sequence.
            weight: Frequency weights, in any shape that `mask` accepts.
            named: Further inputs that the selected scores read, such as `reference`.

        Raises:
            ValueError: If `confidence` or `std` is missing but required, or is passed but unused.
        """
        for name, value in (("confidence", confidence), ("std", std)):
            if value is None and name in self.spec.extra_input_names:
                raise ValueError(
                    f"`{name}` is missing. Pass it, or construct the suite without "
                    f"`{_ENABLING_ARGUMENTS[name]}`."
                )
            if value is not None and name not in self.spec.inputs:
                raise ValueError(
                    f"`{name}` was passed, but no score uses it. Construct the suite with "
                    f"`{_ENABLING_ARGUMENTS[name]}`."
                )
        if confidence is None and std is None:
            super().update(preds, target, mask=mask, weight=weight, **named)
        else:
            named |= {"confidence": confidence, "std": std}
            super().update(preds, target, mask=mask, weight=weight, **named)

    def get_positional_inputs(self) -> tuple[str, ...]:
        """Return the inputs that `update` accepts positionally after `preds` and `target`.

        Returns:
            The names of the inputs, in order.
        """
        return tuple(_ENABLING_ARGUMENTS)


class NILMMetrics(
    Suite,
    scores=(*ON_OFF_SCORES, mae, mae_on, rmse, *ENERGY_SCORES, *CONFUSION_SCORES),
    example_output="{'precision': 0.8889, 'recall': 0.6111, 'accuracy': 0.6667}",
):
    """Compute the on/off, power and energy scores of energy disaggregation.

    If the appliances have names, the result also contains their confusion counts and energies.
    """

    def __init__(
        self,
        thresholds: Thresholds,
        *,
        sample_period: float,
        names: Sequence[str] | None = None,
        squared: bool = False,
        **options: Unpack[SuiteOptions],
    ) -> None:
        parameters = {"thresholds": thresholds, "sample_period": sample_period, "squared": squared}
        self._init_from_options(None, names, parameters | dict(options))


_SUITE_CLASSES: Mapping[str, type[Suite]] = {
    "regression": RegressionMetrics,
    "calibration": CalibrationMetrics,
    "uncertainty": UncertaintyMetrics,
    "quantile": QuantileMetrics,
    "ensemble": EnsembleMetrics,
    "binned": BinnedMetrics,
    "pad": PADMetrics,
    "nilm": NILMMetrics,
}


def create_metrics(kind: str, **options: Any) -> Suite:
    """Create a suite from its name, for example from a configuration file.

    Args:
        kind: One of "regression", "calibration", "uncertainty", "quantile", "ensemble", "binned",
            "pad" and "nilm".
        **options: The keyword arguments of the suite's constructor.

    Returns:
        The new suite.

    Raises:
        ValueError: If `kind` is not the name of a suite.

    Example:
        >>> import torchmetrics_pad as tp
        >>> suite = tp.create_metrics("nilm", thresholds=["kettle", "fridge"], sample_period=6)
        >>> type(suite).__name__, suite.num_outputs
        ('NILMMetrics', 2)
    """
    return _SUITE_CLASSES[_validation.validate_choice("kind", kind, list(_SUITE_CLASSES))](
        **options
    )
