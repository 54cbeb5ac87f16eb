"""Stores the samples that order statistics, such as ranks and medians, are computed from."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from torchmetrics_pad.backends.devices import reject_graph_capture

MAX_BUFFER_BYTES = 2**32


class SampleBuffer(NamedTuple):
    """An immutable linked list of batches, which several metrics can share. None is the empty list.

    A batch has the shape (channels, rows, outputs). Its channels are the values to be sorted, with
    NaN for a skipped element; the partition index, if the state is partitioned; and the weight, if
    `update` received one.

    Attributes:
        latest: The batch that was appended last.
        previous: The buffer before `latest` was appended.
        nbytes: The total size of all batches.
    """

    latest: Tensor
    previous: "SampleBuffer | None"
    nbytes: int

    def __repr__(self) -> str:
        return f"SampleBuffer({self.nbytes} bytes)"


def validate_size(buffer: SampleBuffer | None, nbytes: int) -> int:
    """Return the size of `buffer` plus `nbytes`. Raise `ValueError` if that exceeds the limit."""
    total_bytes = nbytes + (buffer.nbytes if buffer else 0)
    if total_bytes > MAX_BUFFER_BYTES:
        raise ValueError(
            f"Order statistics store every row, which requires {total_bytes / 2**30:,.2f} GiB and "
            f"exceeds the limit of {MAX_BUFFER_BYTES // 2**30} GiB. Pass fewer rows, or call "
            "`reset()` more often."
        )
    return total_bytes


def append_batches(buffer: SampleBuffer | None, batches: Iterable[Tensor]) -> SampleBuffer | None:
    """Return `buffer` followed by the non-empty `batches`."""
    for batch in batches:
        if batch.numel():
            reject_graph_capture(batch.device, "ranks and quantiles buffer their rows on each call")
            buffer = SampleBuffer(batch, buffer, validate_size(buffer, batch.nbytes))
    return buffer


def list_batches(buffer: SampleBuffer | None) -> list[Tensor]:
    """Return the batches of `buffer` in the order in which they were appended."""
    batches = []
    while buffer is not None:
        batches.append(buffer.latest)
        buffer = buffer.previous
    return batches[::-1]


def concatenate_batches(buffer: SampleBuffer | None) -> list[Tensor]:
    """Return a list of one batch with all samples, or an empty list if `buffer` is empty."""
    batches = list_batches(buffer)
    if len(batches) < 2:
        return batches
    channel_count = max(map(len, batches))
    return [torch.cat([_add_unit_weights(batch, channel_count) for batch in batches], 1)]


def compact_batches(buffer: SampleBuffer | None) -> SampleBuffer | None:
    """Return the same samples in O(log n) batches, which all have the same channels.

    If the result replaces `buffer`, compacting after every batch copies each row O(log n) times.
    """
    batches, merged = list_batches(buffer), list[Tensor]()
    channel_count = max(map(len, batches), default=0)
    for batch in batches:
        merged.append(_add_unit_weights(batch, channel_count))
        while len(merged) > 1 and merged[-2].shape[1] < 2 * merged[-1].shape[1]:
            merged[-2:] = [torch.cat(merged[-2:], 1)]
    return append_batches(None, merged)


def move_latest_to_cpu(buffer: SampleBuffer | None) -> SampleBuffer | None:
    """Move the batches that follow the last CPU batch to the CPU. Meta tensors are not moved."""
    batches = []
    while buffer is not None and not buffer.latest.is_cpu:
        batches.append(buffer.latest if buffer.latest.is_meta else buffer.latest.cpu())
        buffer = buffer.previous
    return append_batches(buffer, reversed(batches))


def to_list_state(buffer: SampleBuffer | None) -> list[Tensor]:
    """Return `buffer` as a TorchMetrics list state, whose tensors have the rows on axis 0."""
    return [batch.transpose(0, 1) for batch in list_batches(buffer)]


def from_list_state(list_state: Tensor | Iterable[Tensor]) -> SampleBuffer | None:
    """Invert `to_list_state`. After a sync, TorchMetrics holds one tensor instead of a list."""
    tensors = [list_state] if isinstance(list_state, Tensor) else list_state
    return append_batches(None, (tensor.transpose(0, 1) for tensor in tensors if tensor.numel()))


def _add_unit_weights(batch: Tensor, channel_count: int) -> Tensor:
    """Append a weight channel of ones if `batch` has fewer than `channel_count` channels."""
    return batch if len(batch) == channel_count else torch.cat([batch, torch.ones_like(batch[:1])])
