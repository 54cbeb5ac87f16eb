"""Interprets the outputs and labels that Hugging Face's `Trainer` passes to metrics and losses."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchmetrics_pad.lowering.options import Options

_PADDING_VALUE = -100  # The Trainer appends it on axis 1 to join sequences of different lengths.


def create_label_mask(
    target: Tensor, options: Options, ignore_minus_100: bool | None
) -> Tensor | None:
    """Return the mask that excludes the Trainer's padding, or None if `target` needs none."""
    is_declared = ignore_minus_100 is False or options.ignore_value == _PADDING_VALUE
    if is_declared or not target.is_signed():
        return None
    mask = target != _PADDING_VALUE
    if ignore_minus_100:
        return mask
    if target.ndim < 2 or mask.all():
        return None
    has_sequences = options.dim is None or options.dim % target.ndim != 1
    if not (has_sequences and _is_end_padding(mask)):
        raise ValueError(
            f"The labels of shape {tuple(target.shape)} contain -100 where the Trainer cannot have "
            "padded them. Pass `ignore_minus_100=True` to `compute_metrics` or `Loss` if it marks "
            "a missing label, or `ignore_minus_100=False` if it is a real value."
        )
    return mask


def _is_end_padding(mask: Tensor) -> bool:
    """Return whether `mask` is False only in whole time steps (axis 1) at the ends of sequences."""
    steps = mask.reshape(*mask.shape[:2], -1)
    has_label = steps.any(-1)
    return has_label.equal(steps.all(-1)) and bool((has_label[:, :-1] >= has_label[:, 1:]).all())


def compute_label_fraction(target: Tensor, num_items_in_batch: Tensor) -> Tensor:
    """Return the fraction of an optimizer step's labels that are in `target`.

    The Trainer counts the labels other than -100 in all accumulated batches. Under `DataParallel`,
    it passes one entry per GPU, and its own scaling of the loss requires their sum.
    """
    return (target != _PADDING_VALUE).sum() / num_items_in_batch.sum().clamp(min=1)


def to_list(value: Any) -> list[Any]:
    """Return a model's outputs, or the labels, in order."""
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]
