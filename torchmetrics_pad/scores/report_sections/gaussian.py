"""The coverage label and the calibration figure of the Gaussian scores."""

from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure

from torchmetrics_pad.ir.expr import Expr
from torchmetrics_pad.reporting.formatters.numbers import format_number
from torchmetrics_pad.reporting.plotting import style
from torchmetrics_pad.reporting.snapshot import ReportSection, Snapshot, Summary
from torchmetrics_pad.reporting.tables import ReportBuilder


class CoverageLabelSection(ReportSection):
    """Appends the level of the interval to the label of the coverage."""

    def update_report(self, snapshot: Snapshot, summary: Summary, builder: ReportBuilder) -> None:
        if key := snapshot.find_visible_key("coverage"):
            level = snapshot.parameters[key]["level"]
            builder.overall_rows[key][0][0] += f" of the {level * 100:g}% interval"


class CoverageCurveSection(ReportSection):
    """Plots the observed against the expected coverage of the central intervals."""

    def __init__(self, build_curve: Callable[..., Expr]) -> None:
        self._build_curve = build_curve

    def create_figures(self, snapshot: Snapshot) -> dict[str, Figure]:
        key = snapshot.find_key("interval_ece") or ""
        curves = snapshot.read_statistic(self._build_curve(**snapshot.parameters[key]))[:-1]
        curves = np.where(np.isfinite(snapshot.get_output_values(key)), curves, np.nan)
        levels = np.linspace(0, 1, len(curves))
        figure, ax = style.plot_calibration_curves(levels, curves, snapshot.names)
        ax.set(
            title=f"Central intervals (interval ECE = {format_number(snapshot.get_value(key))})",
            xlabel="Expected coverage",
            ylabel="Observed coverage",
        )
        return {"coverage": figure}


COVERAGE_LABEL_SECTION = CoverageLabelSection()
