"""The interface that every backend implements.

A state is a contiguous float64 tensor whose last axis is described by a `StateLayout`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchmetrics_pad.lowering.batch_spec import BatchShape, Inputs
from torchmetrics_pad.lowering.compute_program import ComputeProgram
from torchmetrics_pad.lowering.elementwise_program import ElementwiseProgram
from torchmetrics_pad.lowering.state_layout import StateLayout
from torchmetrics_pad.lowering.update_program import UpdateProgram

RESIZED_STATE_MESSAGE = "The metric's state has changed shape in place. Construct a new metric."


class UpdateKernel(Protocol):
    def __call__(
        self,
        state: Tensor,
        inputs: Inputs,
        shape: BatchShape,
        overwrite: bool = False,
        sample_count: int = 1,
    ) -> None:
        """Add a batch to `state` atomically, or replace its contents if `overwrite` is set.

        With several samples, the rows are split evenly and each sample has a separate state.
        """


class MergeKernel(Protocol):
    def __call__(self, state: Tensor, parts: Tensor) -> None:
        """Merge `parts` into `state`. It is one state, or several along an extra first axis."""


class ComputeKernel(Protocol):
    def __call__(self, states: Tensor, aux_inputs: Tensor | None = None) -> tuple[Tensor, bool]:
        """Return each state's result vector, and whether to check its counters of invalid inputs.

        The flag is False where that check would wait for a device. `aux_inputs` has the shape
        (..., input count, output count), with the leading axes of `states`.
        """


class ForwardProgram(NamedTuple):
    """Scores one batch, which it also adds to a running state if `has_running_state`."""

    update: UpdateProgram
    compute: ComputeProgram
    has_running_state: bool


class ForwardKernel(Protocol):
    def __call__(
        self, state: Tensor, inputs: Inputs, shape: BatchShape, running_state: Tensor | None = None
    ) -> tuple[Tensor, bool]:
        """Overwrite `state` with a batch, and return what a `ComputeKernel` returns for it.

        A leading axis of `state` splits the rows evenly into samples, and excludes `running_state`.
        """


class ElementwiseKernel(Protocol):
    def __call__(
        self,
        results: Sequence[Tensor],
        inputs: Inputs,
        shape: BatchShape,
        state: Tensor | None = None,
        aux_inputs: Tensor | None = None,
        sample_count: int = 1,
    ) -> None:
        """Fill a contiguous result for each of the program's destinations.

        Each sample has a separate state and separate auxiliary inputs.
        """


class KernelBackend(Protocol):
    """Creates kernels, whose inputs must be contiguous and have their storage dtypes."""

    max_copy_elements: int
    """The size of a chunk in which other inputs are copied, which bounds the extra memory."""

    def get_storage_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype to which a tensor of `dtype` is converted before a kernel reads it."""

    def get_max_elements(self, output_count: int, is_partitioned: bool) -> float:
        """Return the size of the largest batch that one call of a kernel takes."""

    def create_update_kernel(self, program: UpdateProgram, output_count: int) -> UpdateKernel: ...

    def create_merge_kernel(self, layout: StateLayout, output_count: int) -> MergeKernel: ...

    def create_compute_kernel(
        self, program: ComputeProgram, output_count: int, result_template: Tensor
    ) -> ComputeKernel:
        """Return a kernel whose result vectors have the shape and dtype of `result_template`."""

    def create_elementwise_kernel(
        self, program: ElementwiseProgram, output_count: int
    ) -> ElementwiseKernel: ...
