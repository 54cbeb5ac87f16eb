"""Reads which metrics a LightningModule has passed to `log`, and which Lightning will reset."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

from torchmetrics import Metric

from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.metric_view import MetricView
from torchmetrics_pad.lightning.internals import get_log_entries

# Checkpoints store these strings. "cut short" means a training epoch that was interrupted before
# its last batch, as by `max_steps`.
type EpochStatus = Literal["finished", "cut short"] | None


def iterate_logged_metrics(owner: Any) -> Iterator[tuple[Any, BaseMetric]]:
    """Yield each log entry of a loop or Trainer that awaits its reset, with each of its metrics."""
    for entry in get_log_entries(owner):
        if not entry.has_reset and isinstance(value := getattr(entry, "value", None), Metric):
            modules = [value.parent] if isinstance(value, MetricView) else value.modules()
            yield from ((entry, module) for module in modules if isinstance(module, BaseMetric))


def skip_redundant_moves(trainer: Any) -> None:
    """Stop the running loop from moving each logged metric to the device that it is on.

    Every `log` calls `to` on the entry of its key. That copies all attributes of the entry
    recursively, and takes 80% of the call.
    """
    for entry in get_log_entries(trainer):
        if "to" not in vars(entry) and isinstance(
            getattr(entry, "value", None), BaseMetric | MetricView
        ):
            entry.to = partial(_move_entry, entry)


def _move_entry(entry: Any, *args: Any, **kwargs: Any) -> Any:
    # Between epochs the entry may hold results from another device.
    if not entry.has_reset and args == (entry.value.device,) and not kwargs:
        return entry
    return type(entry).to(entry, *args, **kwargs)


def find_logging_loop(trainer: Any, metric: BaseMetric) -> Any:
    """Return the first loop in which `metric` is logged and awaits its reset, or None."""
    training_loop = trainer.fit_loop.epoch_loop
    for loop in (training_loop, training_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        if any(logged_metric is metric for _, logged_metric in iterate_logged_metrics(loop)):
            return loop
    return None


def get_epoch_status(trainer: Any, metric: BaseMetric) -> EpochStatus:
    """Return the status of the epoch for which `metric` is logged, or None if rows may follow.

    Lightning resets a logged metric only after it has written the epoch's checkpoint.
    """
    if metric.reset_pending:
        return "finished"
    if (loop := find_logging_loop(trainer, metric)) is None:
        return None
    batches, epochs = loop.batch_progress, trainer.fit_loop.epoch_progress.total
    if batches.is_last_batch and batches.current.processed == batches.current.started:
        return "finished"
    has_ended = loop is trainer.fit_loop.epoch_loop and epochs.processed == epochs.started
    return "cut short" if has_ended else None


def sync_logged_values(trainer: Any) -> None:
    """Run the pending collectives of the module's epoch-level logs. Every rank must call this.

    Otherwise the progress bar starts them on rank 0 alone, which deadlocks against `compute`.
    """
    _ = trainer.callback_metrics
