"""Writes reports and figures to TensorBoard, from rank 0 and without a collective."""

import time
from collections.abc import Mapping
from typing import Any, Literal

from torchmetrics_pad._validation import validate_int
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.lightning.internals import get_logger_step
from torchmetrics_pad.lightning.log_keys import find_loggers
from torchmetrics_pad.reporting.formatters.text import render_page
from torchmetrics_pad.reporting.plotting.figures import create_figures
from torchmetrics_pad.reporting.plotting.style import render_rgb
from torchmetrics_pad.reporting.report import build_page

# With `figures_every="auto"`, rendering takes at most this fraction of the training time.
_MAX_TIME_FRACTION = 0.02
_INITIAL_DELAY_SECONDS = 60


class TensorBoardWriter:
    """Writes every `interval` evaluation epochs, never for 0, or on a time budget for "auto"."""

    def __init__(self, interval: int | Literal["auto"]) -> None:
        self.interval: int | Literal["auto"] = (
            "auto" if interval == "auto" else validate_int("figures_every", interval, minimum=0)
        )
        self._epoch_count = 0
        self._next_write_time: float | None = None
        self._pending: tuple[int, dict[str, BaseMetric]] | None = None

    def submit_metrics(self, trainer: Any, metrics: Mapping[str, BaseMetric]) -> None:
        """Write `metrics` if a write is due. Otherwise they replace the pending ones."""
        if self.interval == 0 or not trainer.is_global_zero:
            return
        reportable = {
            tag: metric for tag, metric in metrics.items() if not metric.overrides_compute
        }
        self._pending = (get_logger_step(trainer), reportable)
        self._epoch_count += 1
        self._next_write_time = self._next_write_time or time.monotonic() + _INITIAL_DELAY_SECONDS
        if self.interval == "auto":
            is_due = time.monotonic() >= self._next_write_time
        else:
            is_due = self._epoch_count % self.interval == 0
        if is_due or trainer.state.fn != "fit":
            self.write_pending(trainer)

    def write_pending(self, trainer: Any) -> None:
        """Write the metrics that were submitted last, unless they have been written."""
        pending, self._pending = self._pending, None
        loggers = find_loggers(trainer, "TensorBoardLogger")
        if pending is None or not loggers:
            return
        start_time, (step, metrics) = time.monotonic(), pending
        for tag, metric in metrics.items():
            snapshot = metric.snapshot()
            report = render_page(build_page(snapshot), markdown=True)
            images = {name: render_rgb(figure) for name, figure in create_figures(snapshot).items()}
            for writer in (logger.experiment for logger in loggers):
                writer.add_text(f"{tag}/report", report, step)
                for name, image in images.items():
                    # TensorBoard would show only one of a figure and a score with the same tag.
                    writer.add_image(f"{tag}/{name}_figure", image, step, dataformats="HWC")
                writer.flush()
        self._next_write_time = start_time + (time.monotonic() - start_time) / _MAX_TIME_FRACTION
