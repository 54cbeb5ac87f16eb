"""The state of a metric as a value, which can be moved, sent to other ranks and saved."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmetrics_pad.core.sample_buffer import SampleBuffer, append_batches, concatenate_batches


class State(NamedTuple):
    """The statistics of a set of rows.

    Attributes:
        accumulator: A float64 tensor whose last axis is laid out by a `StateLayout`. A partitioned
            metric has a leading axis with one entry per partition.
        samples: The samples that order statistics need, or None if there are none.
    """

    accumulator: Tensor
    samples: SampleBuffer | None = None

    def to(self, device: torch.device) -> "State":
        """Return the state on `device`, without a copy if the accumulator is already there."""
        if device == self.accumulator.device:
            return self
        batches = [batch.to(device) for batch in concatenate_batches(self.samples)]
        return State(self.accumulator.to(device), append_batches(None, batches))


def validate_state_tensor(tensor: object, shape: tuple[int, ...]) -> Tensor:
    """Return `tensor` if it is a float64 tensor of `shape`, and raise an error otherwise."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"A state must be a tensor, but got {type(tensor).__name__}.")
    if tensor.shape != shape or tensor.dtype is not torch.float64:
        raise ValueError(
            f"Incompatible state: the tensor is {tensor.dtype} with shape {tuple(tensor.shape)}, "
            f"but this metric requires torch.float64 with shape {shape}. Pass the state as it was "
            "saved."
        )
    return tensor
