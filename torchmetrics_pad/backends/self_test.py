"""Small edge-case inputs on which a new GPU kernel must agree with the torch backend.

Each `run_*` function runs one kernel of a backend on a device, and returns its results on the CPU.
"""

import numpy as np
import torch
from torch import Tensor

from torchmetrics_pad.backends.forward import create_forward_kernel
from torchmetrics_pad.backends.interface import ForwardProgram, KernelBackend
from torchmetrics_pad.backends.torch.backend import recenter_states
from torchmetrics_pad.ir.expr import Expr, Op
from torchmetrics_pad.ir.traversal import find_nodes
from torchmetrics_pad.lowering.batch_spec import (
    PARTITION_INPUTS,
    BatchShape,
    Inputs,
    KernelSignature,
    TensorSpec,
)
from torchmetrics_pad.lowering.compute_program import ComputeProgram
from torchmetrics_pad.lowering.elementwise_program import ElementwiseProgram
from torchmetrics_pad.lowering.state_layout import COUNTER, PRODUCT, StateField, StateLayout
from torchmetrics_pad.lowering.update_program import UpdateProgram

SPLIT_ROWS = 20  # The larger test batches have more rows, so they take the chunked path.
_MAIN_LOOP_ELEMENTS = 1024  # One iteration of an update's main loop reads up to this many.


def run_update(
    program: UpdateProgram, output_count: int, backend: KernelBackend, device: torch.device
) -> list[Tensor]:
    layout, signature, results = program.layout, program.signature, []
    kernel = backend.create_update_kernel(program, output_count)
    # A small batch with both signs is accumulated. A positive one overwrites the state, and is
    # large enough for the loop with vector loads.
    large_row_count = 45 + 3 * (_MAIN_LOOP_ELEMENTS // (3 * output_count))
    for row_count, partition_count, is_signed in ((6, 7, True), (large_row_count, 2, False)):
        shape = _create_shape(signature, output_count, row_count)
        state_count = partition_count if signature.partition_input else 1
        state = _create_states(layout, output_count, state_count).to(device)
        inputs = _create_inputs(signature, shape, backend, device, is_signed)
        kernel(state, inputs, shape, overwrite=not is_signed)
        results.append(_normalize_state(state, layout, output_count))
    return results


def run_forward(
    program: ForwardProgram,
    output_count: int,
    result_template: Tensor,
    backend: KernelBackend,
    device: torch.device,
) -> list[Tensor]:
    layout, signature, results = program.update.layout, program.update.signature, []
    kernel = create_forward_kernel(program, output_count, result_template, backend)
    shape = _create_shape(signature, output_count, 45)
    for is_signed in (True, False):
        states = _create_states(layout, output_count, 2).to(device)
        inputs = _create_inputs(signature, shape, backend, device, is_signed)
        vector, _ = kernel(
            states[0], inputs, shape, states[1] if program.has_running_state else None
        )
        results += [vector.cpu(), _normalize_state(states, layout, output_count)]
    return results


def run_merge(
    layout: StateLayout, output_count: int, backend: KernelBackend, device: torch.device
) -> list[Tensor]:
    states = _create_states(layout, output_count, 3).to(device)
    backend.create_merge_kernel(layout, output_count)(states[0], states[1:])
    return [_normalize_state(states[0], layout, output_count)]


def run_compute(
    program: ComputeProgram,
    output_count: int,
    result_template: Tensor,
    backend: KernelBackend,
    device: torch.device,
) -> list[Tensor]:
    states = _create_states(program.layout, output_count, 2)
    states[1, ::2] = 0
    aux_inputs = _create_aux_inputs([*program.overall, *program.per_output], output_count, 2)
    kernel = backend.create_compute_kernel(program, output_count, result_template)
    return [kernel(states.to(device), aux_inputs.to(device))[0].cpu()]


def run_elementwise(
    program: ElementwiseProgram, output_count: int, backend: KernelBackend, device: torch.device
) -> list[Tensor]:
    shape = _create_shape(program.signature, output_count, 45)
    specs = [destination.tensor for destination in program.destinations]
    results = [_create_tensor(spec, shape, backend, device, is_signed=True) for spec in specs]
    state = _create_states(program.layout, output_count, 1).to(device)
    aux_inputs = _create_aux_inputs(program.roots, output_count, 1).to(device, program.aux_dtype)
    inputs = _create_inputs(program.signature, shape, backend, device, is_signed=True)
    kernel = backend.create_elementwise_kernel(program, output_count)
    kernel(results, inputs, shape, state, aux_inputs)
    return [result.to("cpu", spec.dtype) for result, spec in zip(results, specs, strict=True)]


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether each pair of elements is equal up to rounding, or both are non-finite."""
    relative_tolerance = max(1e-8, 2 * torch.finfo(expected.dtype).eps)
    absolute_tolerance = 1e-9 * float(expected.nan_to_num(0, 0, 0).abs().max())
    matches = actual.double().isclose(expected.double(), relative_tolerance, absolute_tolerance)
    return bool((matches | ~(actual.isfinite() | expected.isfinite())).all())


def _create_shape(signature: KernelSignature, output_count: int, row_count: int) -> BatchShape:
    inner_size = 1 if signature.outputs_last else 3
    return BatchShape.from_sizes((row_count // inner_size, output_count, inner_size), 1)


def _create_inputs(
    signature: KernelSignature,
    shape: BatchShape,
    backend: KernelBackend,
    device: torch.device,
    is_signed: bool,
) -> Inputs:
    return {
        spec.name: _create_tensor(spec, shape, backend, device, is_signed)
        for spec in signature.tensors
    }


def _create_tensor(
    spec: TensorSpec,
    shape: BatchShape,
    backend: KernelBackend,
    device: torch.device,
    is_signed: bool,
) -> Tensor:
    """Return random values with zeros and missing labels, misaligned if `is_signed`."""
    rng = np.random.default_rng(list(spec.name.encode()))
    size = spec.slot_count * (shape.row_count if spec.per_row else shape.element_count)
    values = rng.random(1 + size)
    if spec.name in PARTITION_INPUTS or not spec.dtype.is_floating_point:
        values = np.floor(values * (8 if spec.dtype is torch.bool else 3))
    elif spec.name in ("preds", "target"):
        values = 5 * values - 2 * is_signed
        values[rng.random(len(values)) < 0.1 * is_signed] = 0
        values[3 :: 5 * shape.sizes[1] + 1] *= np.nan if spec.name == "target" else 1
    rounded = torch.from_numpy(values).to(spec.dtype)
    return rounded.to(device, backend.get_storage_dtype(spec.dtype))[int(is_signed) :][:size]


def _create_states(layout: StateLayout, output_count: int, state_count: int) -> Tensor:
    """Return random states that count no invalid inputs, and whose moments data could have."""
    states = 1 + np.random.default_rng(0).random((state_count, layout.get_size(output_count)))
    for group in layout.accumulator_groups:
        for problem in group.problems:
            states[:, layout.get_slice(group.fields[COUNTER, problem.name], output_count)] = 0
        variable_count = len(group.variables)
        shifted_sums = StateField(group.is_per_output, group.first_slot + variable_count)
        states[:, layout.get_slice(shifted_sums, output_count, variable_count)] /= 8
        for (field_type, *variables), field in group.fields.items():
            if field_type == PRODUCT and variables[0] is not variables[1]:
                states[:, layout.get_slice(field, output_count)] = 0.25
    return torch.from_numpy(states)


def _create_aux_inputs(roots: list[Expr], output_count: int, state_count: int) -> Tensor:
    last_index = max((sum(node.attr) for node in find_nodes(roots, Op.AUX_INPUT)), default=0)
    shape = (state_count, 1 + last_index, output_count)
    return torch.from_numpy(np.random.default_rng(1).random(shape))


def _normalize_state(state: Tensor, layout: StateLayout, output_count: int) -> Tensor:
    """Center the moments on their means, because each backend chooses different shifts."""
    state = state.cpu()
    return recenter_states(state, state, layout, output_count)
