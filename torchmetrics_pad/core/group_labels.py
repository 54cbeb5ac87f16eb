"""Maps group labels to indices. A label is a string, an integer, a time or a tuple of these."""

import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmetrics_pad import _validation
from torchmetrics_pad.backends import devices
from torchmetrics_pad.core.inputs import convert_to_array, convert_to_tensor, is_tensor_list
from torchmetrics_pad.core.partition_config import GroupConfig
from torchmetrics_pad.lowering.batch_spec import validate_dtype
from torchmetrics_pad.stats.types import Array

# JSON can store this normalized form of a label, in which a time is an ISO 8601 string.
type Label = str | int | tuple[str | int, ...]

_HASH_MULTIPLIER = 0x9E3779B97F4A7C15
_MAX_LISTED_LABELS = 20
_INTEGER_TYPES = (int, np.integer)


class GroupIndices(NamedTuple):
    """A `group` argument that has already been mapped to indices."""

    indices: Tensor


class GroupLabels(tuple[Label, ...]):
    """Declared labels, with lookup tables that make a batch's cost independent of their number."""

    @property
    def tuple_length(self) -> int | None:
        """The number of components of a label, or None if the labels are not tuples."""
        return len(self[0]) if isinstance(self[0], tuple) else None

    @property
    def is_integer(self) -> bool:
        """Whether the labels are integers or tuples of integers."""
        return all(isinstance(component, int) for component in _get_components(self[0]))

    @cached_property
    def ambiguous_label(self) -> Label | None:
        """The first string label that parses as an integer other than its index, if any."""
        return next(
            (
                label
                for index, label in enumerate(self)
                if isinstance(label, str) and re.fullmatch(r"-?\d+", label) and int(label) != index
            ),
            None,
        )

    @cached_property
    def _index_by_key(self) -> dict[str | datetime | None, int]:
        """The indices by text, and by instant so that a time matches in any format and zone."""
        texts = [str(label) for label in self]
        instants = {_parse_instant(text): index for index, text in enumerate(texts)}
        instants.pop(None, None)
        return instants | {text: index for index, text in enumerate(texts)}

    def find_index(self, name: str, label: Label) -> int:
        """Return the index of `label`. `name` is the parameter that an error message names."""
        index = self._index_by_key.get(str(label))
        if index is None and isinstance(label, str):
            index = self._index_by_key.get(_parse_instant(label))
        if index is None:
            label_list = ", ".join(map(repr, self[:_MAX_LISTED_LABELS]))
            raise ValueError(
                f"`{name}` contains {label!r}, which is not among the metric's group labels: "
                f"{label_list}{', …' if len(self) > _MAX_LISTED_LABELS else ''}."
            )
        return index

    @cached_property
    def _tables_by_device(self) -> dict[torch.device, Sequence[Tensor]]:
        """The lookup tables. None is evicted, since a captured CUDA graph holds its address."""
        return {}

    def _build_tables(self) -> tuple[Array, ...]:
        """Return hash multipliers, then hashes, labels and indices in the order of the hashes."""
        rows = [[component % 2**64 for component in _get_components(label)] for label in self]
        components = np.array(rows, np.uint64).view(np.int64)
        powers = [pow(_HASH_MULTIPLIER, exponent, 2**64) for exponent in range(len(rows[0]))]
        multipliers = np.array(powers, np.uint64).view(np.int64)
        hashes = (components * multipliers).sum(-1)
        order = np.argsort(hashes)
        # Without the last hash, a binary search cannot return an index past the end.
        return multipliers, hashes[order[:-1]], components[order], order

    def map_tensor(self, name: str, ids: Tensor) -> Tensor:
        """Map integer labels to indices on their device. An undeclared label becomes −1."""
        validate_dtype("group", ids)
        length = self.tuple_length
        if length is not None and ids.shape[-1:] != (length,):
            raise ValueError(
                f"`{name}` has shape {tuple(ids.shape)}, but the group labels are tuples of "
                f"{length} integers. Put their components on the last axis."
            )
        if (tables := self._tables_by_device.get(ids.device)) is None:
            devices.reject_graph_capture(ids.device, "the first `update` uploads the group labels")
            tables = [devices.upload_constant(table, ids.device) for table in self._build_tables()]
            self._tables_by_device[ids.device] = tables
        multipliers, hashes, labels, indices = tables
        ids = ids.long().contiguous()
        slots = torch.searchsorted(hashes, ids if length is None else (ids * multipliers).sum(-1))
        if length is None:
            is_declared = labels[:, 0].take(slots) == ids
        else:
            is_declared = (labels.index_select(0, slots.flatten()).view_as(ids) == ids).all(-1)
        return torch.where(is_declared, indices.take(slots), -1)


def parse_labels(name: str, value: Any) -> GroupLabels:
    """Validate the labels that a constructor received as its parameter `name`."""
    if isinstance(value, str | set | frozenset) or not isinstance(value, Iterable):
        raise TypeError(f"`{name}` must be an integer or a list of labels, but got {value!r}.")
    items: Any = value
    if isinstance(value, Tensor):
        items = value.tolist()
    elif hasattr(value, "itertuples"):
        items = value.itertuples(index=False)
    labels = GroupLabels(_normalize_label(name, item) for item in items)
    if not labels:
        raise ValueError(f"`{name}` is empty. Pass at least one label.")
    for label, count in Counter(labels).items():
        if count > 1:
            raise ValueError(f"`{name}` contains {label!r} {count} times. List each label once.")
        if _get_types(label) != _get_types(labels[0]):
            raise TypeError(
                f"`{name}` mixes labels of different types, such as {labels[0]!r} and {label!r}."
            )
    if isinstance(labels[0], str):
        _validation.validate_names(name, labels)
    return labels


def accepts_indices(groups: GroupConfig | None) -> bool:
    """Return whether an integer in `group` is an index, which needs no mapping or validation."""
    labels = _get_labels(groups)
    return labels is None or not (labels.is_integer or labels.ambiguous_label is not None)


def map_group_indices(groups: GroupConfig, value: Any) -> Any:
    """Return the group index of each entry of `value`, the `group` argument of `update`.

    An integer is a label if the declared labels are integers, and an index otherwise.
    """
    if isinstance(value, GroupIndices):
        return value.indices
    name, labels = groups.by, _get_labels(groups)
    length = None if labels is None else labels.tuple_length
    if is_tensor_list(value):
        if length is not None:  # `default_collate` transposes tuples, which the shape may not show.
            raise TypeError(
                f"`{name}` is a list of tensors, which may be either rows or tuple components. "
                f"Pass one tensor whose last axis has the {length} components: `torch.stack`."
            )
        value = convert_to_tensor(name, value)
    if isinstance(value, Tensor) and labels is not None and labels.is_integer:
        return labels.map_tensor(name, value)
    if not isinstance(value, Tensor):
        value = _to_array(name, value, length)
        if labels is not None and (labels.is_integer or not _is_numeric(value)):
            distinct, codes = _factorize(name, value)
            indices = [labels.find_index(name, label) for label in distinct]
            return np.array(indices, np.int64)[codes]
        if not _is_numeric(value):
            example = _factorize(name, value)[0][0]
            raise TypeError(
                f"`{name}` contains labels such as {example!r}, but the metric was created with a "
                f"count of {groups.size} groups. Construct it with the list of labels instead."
            )
    if labels is not None and labels.ambiguous_label is not None:
        raise ValueError(
            f"`{name}` contains numbers, but the metric's labels are strings such as "
            f"{labels.ambiguous_label!r}, so a number could be either a label or an index. "
            "Construct the metric with integer labels, or pass strings."
        )
    return value


def map_unit_ids(value: Any) -> Any:
    """Return an integer ID for each resampling unit: the integer itself, or a label's checksum."""
    if isinstance(value, Tensor) or is_tensor_list(value):
        return value
    if _is_numeric(array := _to_array("group", value, None)):
        return array
    distinct, codes = _factorize("group", array)
    return np.array([zlib.crc32(str(label).encode()) for label in distinct], np.int64)[codes]


def _get_labels(groups: GroupConfig | None) -> GroupLabels | None:
    if groups is None or groups.labels is None:
        return None
    # A format 2 pickle stores a plain tuple.
    return groups.labels if isinstance(groups.labels, GroupLabels) else GroupLabels(groups.labels)


def _to_array(name: str, value: Any, tuple_length: int | None) -> Array:
    """Return an array with one label per element. Integers get an integer dtype."""
    if isinstance(value, np.ndarray | np.generic):
        array = convert_to_array(name, value)
    elif isinstance(value, list | tuple | range):
        array = _to_object_array(value)
    elif hasattr(value, "to_numpy"):
        # Casting a frame to `object` first keeps each column's type.
        array = (value.astype(object) if value.ndim == 2 else value).to_numpy()
    else:
        array = np.array(value, object)
    if not array.size:
        return np.empty(array.shape[:-1] if tuple_length and array.ndim > 1 else array.shape, int)
    has_component_axis = array.ndim > 1 and array.shape[-1] == tuple_length
    if has_component_axis and not isinstance(array.flat[0], tuple | np.void):
        rows = array.reshape(-1, array.shape[-1])
        return np.fromiter(map(tuple, rows), object).reshape(array.shape[:-1])
    if array.dtype == object and all(isinstance(item, _INTEGER_TYPES) for item in array.flat):
        return np.array(array.tolist())
    return array


def _to_object_array(items: Sequence[Any]) -> Array:
    """Convert `items` to an array in which nested lists are axes and nested tuples are labels."""
    if any(isinstance(item, list) for item in items[:1]) and len(set(map(len, items))) == 1:
        return np.stack([_to_object_array(item) for item in items])
    if any(isinstance(item, np.ndarray) for item in items[:1]):
        return convert_to_array("group", items)
    return np.fromiter(items, object, len(items))


def _is_numeric(array: Array) -> bool:
    return array.dtype.kind in "biuf"


def _factorize(name: str, array: Array) -> tuple[list[Label], Array]:
    """Return the distinct labels, and each element's index among them."""
    distinct: Iterable[Any]
    if array.dtype == object:
        code_by_item: dict[Any, int] = {}
        try:
            codes = np.array(
                [code_by_item.setdefault(item, len(code_by_item)) for item in array.flat]
            )
        except TypeError:
            raise ValueError(
                f"`{name}` contains sequences of different lengths. Pad them to one length."
            ) from None
        distinct = code_by_item
    else:
        unique, codes = np.unique(array, return_inverse=True)
        distinct = unique.tolist() if array.dtype.kind in "iuU" else unique
    return [_normalize_label(name, item) for item in distinct], codes.reshape(array.shape)


def _normalize_label(name: str, value: Any) -> Label:
    if type(value) in (str, int):  # The checks below would take most of a small batch's time.
        return value  # type: ignore[no-any-return]
    if isinstance(value, Tensor):
        value = value.tolist()
    if isinstance(value, tuple | list | np.ndarray | np.void):
        components: Any = value
        return tuple(_normalize_component(name, component) for component in components)
    return _normalize_component(name, value)


def _normalize_component(name: str, value: Any) -> str | int:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Integral) and not isinstance(value, bool | np.timedelta64):
        return int(value)
    pandas = sys.modules.get("pandas")
    is_period = pandas is not None and isinstance(value, pandas.Period)
    # Only NaT differs from itself.
    if not (is_period or isinstance(value, date | np.datetime64)) or value != value:
        raise TypeError(
            f"`{name}` contains {value!r}, but a group label must be a string, an integer, a date, "
            "a timestamp, a period or a tuple of these, and must not be missing."
        )
    if isinstance(value, np.datetime64) and np.datetime_data(value.dtype)[0] not in ("Y", "M"):
        value = value.astype("datetime64[us]").item()
    if isinstance(value, datetime) and value.tzinfo is None and value.time() == time.min:
        value = value.date()
    return str(value)


def _parse_instant(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if text[4:5] == "-" else None
    except ValueError:
        return None


def _get_components(label: Label) -> tuple[Any, ...]:
    return label if isinstance(label, tuple) else (label,)


def _get_types(label: Label) -> object:
    return tuple(map(type, label)) if isinstance(label, tuple) else type(label)
