"""Validates the tensors of a batch, and describes their shapes and dtypes for the backends."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchmetrics_pad.ir.placeholders import MAX_MEMBER_COUNT

type Inputs = dict[str, Tensor]

# These inputs hold, for every row, the index of the state partition that it is accumulated into.
PARTITION_INPUTS = ("group", "bucket", "position")
_PER_ROW_OR_ELEMENT_INPUTS = ("mask", "weight")
# These inputs are never expanded from one value per sequence. The hint ends their shape error.
_STRICTLY_PER_ROW_HINTS = {
    "confidence": " The option `per_output` selects which shape is expected.",
    "position": " For windows, that is `start[:, None] + torch.arange(window)`.",
}


class BatchShape(NamedTuple):
    """The shape of a batch, with an output axis inserted if the caller's tensors have none."""

    sizes: tuple[int, ...]
    axis: int  # The index of the output axis
    row_count: int
    inner_size: int  # The product of the sizes after the output axis
    element_count: int

    @classmethod
    def from_sizes(cls, sizes: tuple[int, ...], axis: int) -> "BatchShape":
        """Create the shape of a batch whose outputs are on `axis`."""
        inner_size = math.prod(sizes[axis + 1 :])
        row_count = math.prod(sizes[:axis]) * inner_size
        return cls(sizes, axis, row_count, inner_size, row_count * sizes[axis])

    @property
    def row_sizes(self) -> tuple[int, ...]:
        """The sizes of an input that has one value per row."""
        return (*self.sizes[: self.axis], 1, *self.sizes[self.axis + 1 :])


class TensorSpec(NamedTuple):
    """The compile-time properties of a tensor that a kernel reads or writes."""

    name: str
    dtype: torch.dtype
    per_row: bool = False
    slot_count: int = 1  # The number of values per element: 1, or of quantiles or members


class KernelSignature(NamedTuple):
    """The properties of a batch that determine its kernels. The batch size is not one of them."""

    tensors: tuple[TensorSpec, ...]
    outputs_last: bool

    def get_tensor(self, name: str) -> TensorSpec | None:
        """Return the input called `name`, or None if the batch has none."""
        return next((tensor for tensor in self.tensors if tensor.name == name), None)

    @property
    def partition_input(self) -> TensorSpec | None:
        """The input that holds partition indices, if there is one."""
        return next((tensor for tensor in self.tensors if tensor.name in PARTITION_INPUTS), None)


class BatchSpec(NamedTuple):
    """The result of `validate_batch`."""

    shape: BatchShape
    signature: KernelSignature
    per_sequence: frozenset[str]  # The inputs with one value per index of the first row axis
    has_last_axis: bool  # Whether `preds` has an additional last axis, of quantiles or members

    def align_inputs(self, inputs: Inputs) -> Inputs:
        """Reshape every input to the axes of `shape`, followed by the last axis of `preds`."""
        shape, aligned = self.shape, {}
        for tensor, value in zip(self.signature.tensors, inputs.values(), strict=True):
            sizes = shape.row_sizes if tensor.per_row else shape.sizes
            if tensor.name in self.per_sequence:
                row_axis = 1 if shape.axis == 0 else 0
                value = value.view([-1 if axis == row_axis else 1 for axis in range(len(sizes))])
                value = value.expand(sizes)
            if tensor.name == "preds" and self.has_last_axis:
                sizes = (*sizes, tensor.slot_count)
            aligned[tensor.name] = value.reshape(sizes)
        return aligned


def get_element_shape(preds: Tensor, last_axis_size: int | None) -> tuple[int, ...]:
    """Return the shape of `preds` without its axis of quantiles or members.

    `StateLayout` documents `last_axis_size`.
    """
    shape = tuple(preds.shape)
    if last_axis_size is None:
        if not shape or not 2 <= shape[-1] <= MAX_MEMBER_COUNT:
            raise ValueError(
                f"`preds` has shape {shape}, but needs 2 to {MAX_MEMBER_COUNT} ensemble members on "
                "the last axis. Move them there with `movedim`, or pass a subset of them."
            )
        return shape[:-1]
    if last_axis_size and shape[-1:] != (last_axis_size,):
        raise ValueError(
            f"`preds` has shape {shape}, but needs its {last_axis_size} quantile(s) on the last "
            "axis. Move them there with `movedim`."
        )
    return shape[:-1] if last_axis_size else shape


def validate_batch(
    inputs: Inputs,
    output_count: int,
    dim: int | None,
    row_inputs: Collection[str],
    last_axis_size: int | None,
) -> BatchSpec:
    """Validate the dtypes, devices and shapes of `inputs`, without reading any value."""
    device = inputs["preds"].device
    for name, value in inputs.items():
        validate_dtype(name, value)
        if value.device != device:
            raise ValueError(
                f"`{name}` is on {value.device}, but `preds` is on {device}. "
                f"Move it with `{name}.to(preds.device)`."
            )
    preds_shape = get_element_shape(inputs["preds"], last_axis_size)
    has_last_axis = last_axis_size != 0
    if last_axis_size is None and inputs["target"].numel() != math.prod(preds_shape):
        raise ValueError(
            f"`preds` has shape {tuple(inputs['preds'].shape)}, but `target` has "
            f"{tuple(inputs['target'].shape)}. Pass `preds` with the shape of `target` and the "
            "ensemble members on an additional last axis, as `torch.stack(members, -1)` returns."
        )
    shape = BatchShape.from_sizes(*resolve_output_axis(preds_shape, output_count, dim))
    row_shape = (*shape.sizes[: shape.axis], *shape.sizes[shape.axis + 1 :])
    element_shapes, row_shapes = [preds_shape, shape.sizes], [row_shape, shape.row_sizes]
    if len(shape.sizes) == 2 and output_count == 1:
        element_shapes += row_shapes
    if len(preds_shape) < len(shape.sizes) and row_shape == (1,):
        row_shapes.append(())

    tensors, per_sequence = [], set()
    for name, value in inputs.items():
        input_shape = preds_shape if name == "preds" else tuple(value.shape)
        requires_per_row = name in PARTITION_INPUTS or name in row_inputs
        allows_per_row = requires_per_row or name in _PER_ROW_OR_ELEMENT_INPUTS
        allows_per_sequence = allows_per_row and name not in _STRICTLY_PER_ROW_HINTS
        per_row = allows_per_row and input_shape in row_shapes
        if allows_per_sequence and not per_row and input_shape == row_shape[:1]:
            per_row = True
            per_sequence.add(name)
        if not per_row and (requires_per_row or input_shape not in element_shapes):
            expected = [f"one value per row, {row_shape}"] if allows_per_row else []
            expected += [] if requires_per_row else [f"one value per element, {preds_shape}"]
            raise ValueError(
                f"`{name}` has shape {input_shape}, but `preds` has {preds_shape} and nothing is "
                f"broadcast. Pass {', or '.join(expected)}.{_STRICTLY_PER_ROW_HINTS.get(name, '')}"
            )
        slot_count = int(value.shape[-1]) if name == "preds" and has_last_axis else 1
        tensors.append(TensorSpec(name, value.dtype, per_row, slot_count))
    signature = KernelSignature(tuple(tensors), bool(shape.inner_size == 1))
    return BatchSpec(shape, signature, frozenset(per_sequence), has_last_axis)


def validate_dtype(name: str, value: Tensor) -> None:
    """Raise `TypeError` unless `value` is dense and has a dtype that the input `name` accepts."""
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(f"`{name}` is sparse, nested or quantized. Pass a dense tensor.")
    if value.is_complex():
        raise TypeError(f"`{name}` has dtype {value.dtype}. Pass real numbers.")
    if name == "mask" and value.dtype is not torch.bool:
        raise TypeError(
            f"`mask` must be boolean (True = keep), but got {value.dtype}. "
            "Pass `mask != 0`, or pass weights as `weight=`."
        )
    if name in PARTITION_INPUTS and (value.is_floating_point() or value.dtype is torch.bool):
        raise TypeError(
            f"`{name}` must hold integers, but got {value.dtype}. Pass `{name}.long()`."
        )


def normalize_output_axis(shape: tuple[int, ...], dim: int) -> int:
    """Return `dim` as a non-negative index into `shape`."""
    if not -len(shape) <= dim < len(shape):
        raise ValueError(
            f"`dim` is {dim}, but the input has shape {shape}. Set it to the axis of the outputs."
        )
    return dim % len(shape)


def infer_output_count(shape: tuple[int, ...], dim: int | None) -> int:
    """Return the number of outputs in a batch, for a metric that does not declare it."""
    if dim is None or len(shape) < 2:
        return 1
    if not (output_count := int(shape[normalize_output_axis(shape, dim)])):
        raise ValueError(f"`preds` has shape {shape}, with no outputs on axis {dim}.")
    return output_count


def resolve_output_axis(
    shape: tuple[int, ...], output_count: int, dim: int | None
) -> tuple[tuple[int, ...], int]:
    """Return `shape` with a row axis and an output axis, and the index of the output axis."""
    if dim is None:
        return (*(shape or (1,)), 1), max(len(shape), 1)
    if len(shape) < 2:
        if dim not in (-1, 0, 1):
            normalize_output_axis(shape, dim)
        if output_count == 1 or shape in ((output_count,), (0,)):
            row_count = math.prod(shape) // output_count
            return ((output_count, row_count), 0) if dim == 0 else ((row_count, output_count), 1)
    elif shape[axis := normalize_output_axis(shape, dim)] == output_count:
        return shape, axis
    raise ValueError(
        f"`preds` has shape {shape}, but the metric expects {output_count} output(s) on axis "
        f"{dim}. Construct it with the batch's number of outputs (`num_outputs`, or one name or "
        "threshold for each) and with `dim` as their axis, or with `dim=None` if there is no "
        "output axis."
    )


def split_batch(
    inputs: Inputs, shape: BatchShape, max_elements: int
) -> Iterator[tuple[Inputs, BatchShape]]:
    """Yield views of aligned inputs in row order. Each has at most `max_elements`, or one row."""
    sizes = shape.sizes
    row_axes = (axis for axis, size in enumerate(sizes) if axis != shape.axis and size > 1)
    split_axis = next(row_axes, None)
    if shape.element_count <= max_elements or split_axis is None:
        yield inputs, shape
        return
    step = max(1, max_elements * sizes[split_axis] // shape.element_count)
    for start in range(0, sizes[split_axis], step):
        length = min(step, sizes[split_axis] - start)
        chunk = {name: value.narrow(split_axis, start, length) for name, value in inputs.items()}
        chunk_sizes = (*sizes[:split_axis], length, *sizes[split_axis + 1 :])
        yield from split_batch(chunk, BatchShape.from_sizes(chunk_sizes, shape.axis), max_elements)
