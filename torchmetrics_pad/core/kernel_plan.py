"""Kernel plans and their cache, which serves metric classes, functionals and losses.

The first batch with a new combination of input names, dtypes, shapes and devices is validated, and
its kernels are selected. Later batches with that combination cost one dictionary lookup.
"""

from collections.abc import Hashable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from torchmetrics_pad._torch_compat import is_deterministic, is_fake
from torchmetrics_pad.backends.devices import get_state_device
from torchmetrics_pad.backends.interface import UpdateKernel
from torchmetrics_pad.core.cache import BoundedCache
from torchmetrics_pad.core.compiled_programs import CompiledPrograms
from torchmetrics_pad.core.inputs import BASE_TENSOR_TYPES, are_base_tensors, convert_inputs
from torchmetrics_pad.core.spec import MetricSpec
from torchmetrics_pad.lowering.batch_spec import BatchShape, BatchSpec, Inputs

_PLAN_CACHE_SIZE = 1024


def get_plan_key(arguments: Mapping[str, Any]) -> Hashable | None:
    """Return everything that determines how `arguments` are validated and which kernels read them.

    Returns None unless all arguments are base tensors. The key includes torch's deterministic mode,
    which selects GPU histogram kernels without atomic additions.
    """
    key: tuple[Any, ...] = (is_deterministic(),)
    try:
        for name, value in arguments.items():
            if type(value) not in BASE_TENSOR_TYPES:
                return None
            is_dense = value.is_contiguous() and not value.is_neg() and value.data_ptr() != 0
            device = value.is_cpu or value.device  # A device object is slow to create and compare.
            key += (name, value.dtype, value.shape, device, is_dense or value.layout)
    except RuntimeError:  # The tensor is sparse or nested, which validation reports.
        return None
    return key


class KernelPlan:
    """The kernels that accumulate every batch with the same plan key as `inputs`.

    Attributes:
        update_kernel: Adds a batch to a state.
        channel_count: The number of values per element that go into the sample buffer; 0 if no
            score uses an order statistic.
    """

    def __init__(self, compiled: CompiledPrograms, batch: BatchSpec, inputs: Inputs) -> None:
        self.batch, self.shape, self.device = batch, batch.shape, inputs["preds"].device
        # A tensor subclass may have no memory that a generated kernel could read.
        has_memory = are_base_tensors(inputs)
        self.executor = compiled.get_executor(self.device, None if has_memory else "torch")
        self._update_program = compiled.programs.get_update_program(batch.signature)
        self.update_kernel: UpdateKernel = self._bind_update_kernel
        self.channel_count = 0
        if compiled.stores_samples:
            program = compiled.programs.get_sample_program(batch.signature)
            self._sample_kernel = self.executor.get_elementwise_kernel(program, batch, inputs)
            self.channel_count = len(program.roots)

    def _bind_update_kernel(
        self,
        state: Tensor,
        inputs: Inputs,
        shape: BatchShape,
        overwrite: bool = False,
        sample_count: int = 1,
    ) -> None:
        """Compile on the first call, because a plan that only runs `forward` needs no update."""
        self.update_kernel = self.executor.get_update_kernel(
            self._update_program, self.batch, inputs
        )
        self.update_kernel(state, inputs, shape, overwrite, sample_count)

    def extract_samples(self, inputs: Inputs) -> Tensor:
        """Return the batch's entries of the sample buffer, shaped (channels, rows, outputs)."""
        shape = self.shape
        samples = inputs["preds"].new_empty((self.channel_count, *shape.sizes), dtype=torch.float64)
        channels = [samples] if self.channel_count == 1 else samples.unbind()
        self._sample_kernel(channels, inputs, shape)
        if samples.ndim == 3 and shape.axis:
            return samples
        return samples.movedim(1 + shape.axis, -1).flatten(1, -2)


class PlanFactory[Plan: KernelPlan](Protocol):
    """The owner of a `PlanCache`: a `CompiledMetric` or a `FunctionalScore`."""

    spec: MetricSpec

    def validate_batch(self, inputs: Inputs) -> BatchSpec:
        """Validate the dtypes, devices and shapes of `inputs`, and describe them."""

    def create_plan(self, batch: BatchSpec, inputs: Inputs) -> Plan:
        """Select the kernels for the validated `inputs`."""


class PlanCache[Plan: KernelPlan](BoundedCache[Plan]):
    """Kernel plans by plan key.

    Hot paths call `get(get_plan_key(arguments))`, and `resolve` only if that returns None.
    """

    def __init__(self, factory: PlanFactory[Plan]) -> None:
        super().__init__(_PLAN_CACHE_SIZE)
        self._factory = factory

    def resolve(
        self, arguments: Mapping[str, Any], default_device: torch.device
    ) -> tuple[Inputs, Plan]:
        """Return `arguments` as tensors on the device of their state, and their plan."""
        inputs = convert_inputs(arguments, default_device, self._factory.spec.names)
        if (plan := self.get(key := get_plan_key(inputs))) is not None:
            return inputs, plan
        batch, device = self._factory.validate_batch(inputs), inputs["preds"].device
        if (state_device := get_state_device(device)) != device:
            moved = {name: value.to(state_device) for name, value in inputs.items()}
            return self.resolve(moved, state_device)
        if not are_base_tensors(inputs) and any(map(is_fake, inputs.values())):
            raise TypeError(
                "An input is a fake tensor, which has no values to accumulate. Pass real tensors, "
                "or call the metric inside the tensor's FakeTensorMode."
            )
        plan = self._factory.create_plan(batch, inputs)
        return inputs, plan if key is None else self.store(key, plan)
