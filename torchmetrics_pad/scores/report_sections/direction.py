"""The report rows and notes of the direction scores."""

from collections.abc import Iterator

import numpy as np

from torchmetrics_pad.reporting.formatters.numbers import format_names, format_number
from torchmetrics_pad.reporting.snapshot import ReportSection, Snapshot, Summary
from torchmetrics_pad.reporting.tables import ReportBuilder

_MIN_REPORTED_NEUTRAL_FRACTION = 0.01
_REMEDY = "Set `neutral` to the middle of the scale."


class DirectionSection(ReportSection):
    """Joins each mean with its standard deviation, and notes a misplaced `neutral` point."""

    def get_notes(self, snapshot: Snapshot) -> Iterator[str]:
        keys = [
            key
            for side in ("above", "below", "on")
            if (key := snapshot.find_key(f"targets_{side}"))
        ]
        one_sided_names: list[str] = []
        if len(keys) == 3:
            above, below, neutral = (np.nan_to_num(snapshot.get_output_values(key)) for key in keys)
            one_sided_names = [
                snapshot.names[i] for i in np.flatnonzero((above > 0) != (below > 0))
            ]
            fraction = neutral.sum() / max((above + below + neutral).sum(), 1e-300)
            if fraction >= _MIN_REPORTED_NEUTRAL_FRACTION:
                yield (
                    f"{fraction:.1%} of the targets are exactly on `neutral`, where only a "
                    f"prediction on it agrees. That puts a ceiling of about {1 - fraction:.2f} on "
                    "SAGR."
                )
        occupied_side_count = sum(
            snapshot.get_value(key) > 0
            for side in ("above", "below")
            if (key := snapshot.find_key(f"rows_{side}"))
        )
        if one_sided_names:
            yield (
                f"All targets of {format_names(one_sided_names)} are on one side of `neutral`, so "
                f"even shuffled predictions agree in sign and direction. {_REMEDY}"
            )
        elif occupied_side_count == 1:
            yield (
                "All targets are on one side of `neutral`, so even shuffled predictions point "
                f"nearly the right way. {_REMEDY}"
            )

    def update_report(self, snapshot: Snapshot, summary: Summary, builder: ReportBuilder) -> None:
        for name in ("cosine", "angle"):
            mean_key, std_key = (
                snapshot.find_visible_key(f"{name}_mean"),
                snapshot.find_visible_key(f"{name}_std"),
            )
            if mean_key and std_key:
                ((label, mean),) = builder.overall_rows[mean_key]
                std = format_number(snapshot.get_value(std_key))
                builder.overall_rows[mean_key] = [[f"{label}, mean ± std", f"{mean} ± {std}"]]
                del builder.overall_rows[std_key]


DIRECTION_SECTION = DirectionSection()
