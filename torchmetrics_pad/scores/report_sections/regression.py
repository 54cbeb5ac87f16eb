"""The R² entries of the summary and the report."""

import math

from torchmetrics_pad.reporting.formatters.numbers import format_number
from torchmetrics_pad.reporting.snapshot import ReportSection, Snapshot, Summary
from torchmetrics_pad.reporting.tables import ReportBuilder

_MIN_R2_BY_GRADE = {"good": 0.8, "fair": 0.5, "poor": -math.inf}


class R2GradesSection(ReportSection):
    """Grades the R² of each output, and reports the robust R² minus the mean R²."""

    def update_summary(self, snapshot: Snapshot, summary: Summary) -> None:
        if (key := snapshot.find_visible_key("r2")) is None:
            return
        for scores in summary["outputs"].values():
            grades = (
                grade for grade, minimum in _MIN_R2_BY_GRADE.items() if scores[key] >= minimum
            )
            scores.setdefault("r2_grade", next(grades, None))
        robust_key = snapshot.find_visible_key("r2_robust")
        is_adjusted = snapshot.parameters[key].get("adjusted")  # The robust R² never is.
        if robust_key and not is_adjusted and snapshot.options.get("reduction") != "pooled":
            summary["r2_difference"] = snapshot.get_value(robust_key) - snapshot.get_value(key)

    def update_report(self, snapshot: Snapshot, summary: Summary, builder: ReportBuilder) -> None:
        if (key := snapshot.find_visible_key("r2")) is None:
            return
        builder.output_cells[key] = [
            f"{cell} {scores['r2_grade'] or ''}".rstrip()
            for cell, scores in zip(
                builder.output_cells[key], summary["outputs"].values(), strict=True
            )
        ]
        builder.outputs_note = (
            f"The grades are this library's rule of thumb (good from {_MIN_R2_BY_GRADE['good']}, "
            f"fair from {_MIN_R2_BY_GRADE['fair']}), not a field's standard: with noisy ratings, "
            "far less can be good."
        )
        if "r2_difference" in summary:
            builder.overall_rows[key][0][0] = f"Mean {builder.overall_rows[key][0][0]}"
            row = ["Robust − mean R²", format_number(summary["r2_difference"])]
            builder.overall_rows[snapshot.find_visible_key("r2_robust") or key].append(row)


R2_GRADES_SECTION = R2GradesSection()
