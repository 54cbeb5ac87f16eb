"""Converts inputs to base tensors: arrays, lists, pandas objects and tensor subclasses."""

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchmetrics_pad.backends import devices
from torchmetrics_pad.core.quantile_columns import select_quantiles
from torchmetrics_pad.lowering.batch_spec import Inputs

if TYPE_CHECKING:
    from pandas import DataFrame, Series

type Data = Tensor | np.ndarray[Any, Any] | Sequence[Any] | Series | DataFrame

# The tensor types whose memory a generated kernel can read directly.
BASE_TENSOR_TYPES = frozenset([Tensor, torch.nn.Parameter])


def are_base_tensors(inputs: Inputs) -> bool:
    """Return whether no input is a tensor subclass other than `Parameter`."""
    return all(type(value) in BASE_TENSOR_TYPES for value in inputs.values())


def convert_inputs(
    arguments: Mapping[str, Any],
    default_device: torch.device,
    names: Sequence[str] | None = None,
    levels: Sequence[float] = (),
) -> Inputs:
    """Convert `arguments` to tensors on the device of the first tensor, or on `default_device`.

    Labeled pandas columns are matched to the output `names` and to the quantile `levels`.
    """
    if "pandas" in sys.modules:
        arguments = _align_pandas_objects(arguments, names, levels)
    tensors = (value for value in arguments.values() if isinstance(value, Tensor))
    device = next((tensor.device for tensor in tensors), default_device)
    inputs = {
        name: _unwrap_subclass(convert_to_tensor(name, value)) for name, value in arguments.items()
    }
    if host_names := [name for name, value in arguments.items() if not isinstance(value, Tensor)]:
        inputs = _move_host_inputs(inputs, host_names, device)
    if len(levels) == 1:  # The axis of a single quantile is optional.
        preds = inputs["preds"]
        if preds.shape[-1:] != (1,) or preds.shape == inputs["target"].shape:
            inputs["preds"] = preds.unsqueeze(-1)
    return inputs


def _move_host_inputs(inputs: Inputs, host_names: Sequence[str], device: torch.device) -> Inputs:
    state_device = devices.get_state_device(device)
    if state_device != device and any(inputs[name].dtype is torch.float64 for name in host_names):
        # The device has no float64, so its batches are scored on the CPU in any case.
        return {name: value.to(state_device) for name, value in inputs.items()}
    for name in host_names:
        value = inputs[name]
        inputs[name] = devices.upload_async(value, device) if value.is_cpu else value.to(device)
    return inputs


def _unwrap_subclass(value: Any) -> Tensor:
    """Return a base tensor, unless `value` is a subclass that overrides `__torch_dispatch__`."""
    if type(value) in BASE_TENSOR_TYPES:
        return value  # type: ignore[no-any-return]
    if hasattr(value, "full_tensor"):  # It is a DTensor.
        value = value.full_tensor()
    if type(value).__name__ == "AsyncCollectiveTensor" and not value.requires_grad:
        value = value.wait()
    if type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
        value = value.as_subclass(Tensor)
    return value  # type: ignore[no-any-return]


def is_tensor_list(value: Any) -> bool:
    """Return whether `value` is a non-empty list or tuple of tensors."""
    is_sequence = isinstance(value, list | tuple) and len(value) > 0
    return is_sequence and all(isinstance(item, Tensor) for item in value)


def convert_to_tensor(name: str, value: Any) -> Tensor:
    """Convert the argument `name` to a tensor, without a copy where possible."""
    if isinstance(value, Tensor):
        return value
    if is_tensor_list(value):
        return _convert_list(name, torch.stack, value)
    array = convert_to_array(name, value)
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise TypeError(f"`{name}` has dtype {array.dtype}. Pass real numbers of at most 64 bits.")
    has_invalid_stride = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if has_invalid_stride or not array.dtype.isnative:  # Torch cannot view such an array.
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():  # The warning does not apply, since inputs are only read.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def convert_to_array(name: str, value: Any) -> np.ndarray[Any, Any]:
    """Convert the argument `name`, which is not a tensor, to an array. None becomes NaN."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"`{name}` is a masked array, whose mask would be lost. "
            "Pass `.filled(np.nan)` for missing targets, or use `mask=`."
        )
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if _is_pandas(value):
        return _convert_pandas(name, value)
    if not isinstance(value, list | tuple | range):
        raise TypeError(
            f"`{name}` must be a tensor, an array, a list or a pandas object, but got "
            f"{type(value).__name__}."
        )
    array: np.ndarray[Any, Any] = _convert_list(name, np.array, value)
    if not array.size:
        return array.astype(bool if name == "mask" else int)
    if array.dtype == object:
        return _convert_list(name, partial(np.array, dtype=float), value)
    return array


def _convert_list[Result](name: str, convert: Callable[[Any], Result], value: Any) -> Result:
    try:
        return convert(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` is a list whose items are not numbers of one shape. Pad the sequences to "
            f"one length, and use NaN or None as the padded targets. ({error})"
        ) from None


def _is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame | pandas.Index)


def _is_series_or_frame(value: object) -> bool:
    return _is_pandas(value) and hasattr(value, "loc")


def _convert_pandas(name: str, value: Any) -> np.ndarray[Any, Any]:
    dtypes = dict(value.dtypes.items()) if value.ndim == 2 else {value.name: value.dtype}
    dtype_kinds = {dtype.kind for dtype in dtypes.values()}
    has_missing = np.asarray(value.isna()).any()
    if name in ("mask", "group", "position") and has_missing:
        raise ValueError(f"`{name}` has missing values. Fill them in, or drop those rows.")
    if dtype_kinds <= set("biu") and not has_missing:
        return np.asarray(value.to_numpy(bool if dtype_kinds == {"b"} else np.int64))
    if dtype_kinds & set("mM"):
        raise TypeError(f"`{name}` has a datetime or timedelta dtype. Pass numbers.")
    fits_float32 = all(dtype.kind == "f" and dtype.itemsize < 8 for dtype in dtypes.values())
    try:
        return np.asarray(value.to_numpy(np.float32 if fits_float32 else float, na_value=np.nan))
    except (TypeError, ValueError):
        labels = [label for label, dtype in dtypes.items() if dtype.kind not in "biuf"]
        raise TypeError(
            f"`{name}` has columns that are not numbers: {labels}. Drop or convert them."
        ) from None


def _align_pandas_objects(
    arguments: Mapping[str, Any], names: Sequence[str] | None, levels: Sequence[float]
) -> Mapping[str, Any]:
    """Order labeled columns by output, and those of `preds` also by quantile level."""
    preds = arguments.get("preds")
    has_labels = levels and _is_series_or_frame(preds)
    if not has_labels or (quantiles := select_quantiles(preds, levels)) is None:
        return _align_columns(arguments, names)
    # Every level is matched to one order of outputs: `names`, or else that of the first level.
    aligned = _align_columns({**arguments, "preds": quantiles[0]}, names)
    order = names or (list(quantiles[0].columns) if quantiles[0].ndim == 2 else None)
    quantiles = [_align_columns({"preds": quantile}, order)["preds"] for quantile in quantiles]
    arrays = [convert_to_array("preds", quantile) for quantile in quantiles]
    return {**aligned, "preds": np.stack(arrays, -1)}


def _align_columns(arguments: Mapping[str, Any], names: Sequence[str] | None) -> Mapping[str, Any]:
    """Order the columns of every DataFrame as `names`, or else as those of the first one."""
    frames = {name: value for name, value in arguments.items() if _is_series_or_frame(value)}
    order: Any = names
    aligned, is_one_row = dict(arguments), getattr(arguments.get("target"), "ndim", 0) == 1
    for name, frame in frames.items():
        labels: Any = frame.columns if frame.ndim == 2 else frame.index if is_one_row else ()
        missing = [label for label in order or () if label not in labels]
        if order and not missing and labels.is_unique and (names or len(labels) == len(order)):
            aligned[name] = frame[list(order)]
        elif frame.ndim == 2 and names and len(missing) < len(names):
            raise ValueError(
                f"`{name}` has the columns {list(labels)}, but the outputs are {list(names)}. "
                "Pass one column of each name, or pass `.to_numpy()` to match by position."
            )
        elif frame.ndim == 2 and order and _has_moved_label(labels, order):
            raise ValueError(
                f"`{name}` has the columns {list(labels)}, but an earlier argument has {order}. "
                "Use the same columns in both, or pass `.to_numpy()` to match by position."
            )
        if frame.ndim == 2 and not order:
            order = list(labels)
    validate_index_order(aligned)
    return aligned


def _has_moved_label(labels: Iterable[Any], order: Sequence[Any]) -> bool:
    """Return whether a column name occurs in both `labels` and `order`, at different indices."""
    pairs = zip(labels, order, strict=False)
    return any(
        isinstance(label, str) and label != other and label in order for label, other in pairs
    )


def validate_index_order(arguments: Mapping[str, Any]) -> None:
    """Raise `ValueError` if a pandas argument's index is a permutation of the first one's."""
    indices = {name: value.index for name, value in arguments.items() if _is_series_or_frame(value)}
    first_index = next(iter(indices.values()), None)
    for name, index in indices.items():
        if not index.equals(first_index) and _has_same_labels(index, first_index):
            raise ValueError(
                f"`{name}` has the same index as an earlier argument, in another order. Align "
                "them with `reindex`, or pass `.to_numpy()` to match by position."
            )


def _has_same_labels(index: Any, other: Any) -> bool:
    return bool(len(index) == len(other) and index.isin(other).all() and other.isin(index).all())
