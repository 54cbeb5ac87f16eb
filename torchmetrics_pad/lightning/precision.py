"""Warns if the precision setting of a Trainer rounds the targets."""

from typing import Any
from weakref import WeakSet

import torch

from torchmetrics_pad._warnings import warn_user

_CHECKED_TRAINERS: WeakSet[Any] = WeakSet()


def warn_rounded_targets(trainer: Any) -> None:
    """Warn once per Trainer if its precision plugin casts batches to fewer than 32 bits."""
    if trainer in _CHECKED_TRAINERS:
        return
    _CHECKED_TRAINERS.add(trainer)
    dtype = trainer.precision_plugin.convert_input(torch.zeros(1, dtype=torch.float32)).dtype
    if dtype.itemsize < 4:
        warn_user(
            f"With precision={trainer.precision!r}, Lightning rounds each batch to {dtype} before "
            "the step receives it, so metrics are computed against rounded targets. Use mixed "
            'precision, or evaluate with precision="32-true".'
        )
