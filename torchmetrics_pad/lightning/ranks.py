"""Determines the ranks of a Trainer whose metric states are merged."""

from typing import Any

from torchmetrics_pad.core.distributed import Ranks, is_initialized
from torchmetrics_pad.lightning.internals import get_data_parallel_group


def get_ranks(trainer: Any, process_group: Any = None) -> Ranks:
    """Return the ranks of `process_group`, or by default the Trainer's data-parallel ranks."""
    if process_group is not None:
        return Ranks(process_group)
    if is_initialized():
        return Ranks(get_data_parallel_group(trainer))
    # Once a run has finished, the processes that it spawned no longer exist.
    has_ranks = trainer.world_size > 1 and not trainer.state.finished
    return Ranks(strategy=trainer.strategy if has_ranks else None)
