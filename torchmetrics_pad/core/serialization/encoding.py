"""Converts saved state between Python objects, bytes and the tensors of a state dict."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def bytes_to_tensor(content: bytes) -> Tensor:
    """Return `content` as a uint8 tensor, because many checkpoint tools accept only tensors."""
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def tensor_to_bytes(entry: Any) -> bytes:
    """Invert `bytes_to_tensor`, even if the tensor has been moved or cast. Bytes pass through."""
    return entry if isinstance(entry, bytes) else bytes(entry.to("cpu", torch.uint8).numpy())


def serialize(data: Any) -> bytes:
    """Return tensors and builtin values in the format of `torch.save`."""
    torch.save(data, file := io.BytesIO())
    return file.getvalue()


def deserialize(content: bytes) -> Any:
    """Invert `serialize` onto the CPU. With `weights_only`, a checkpoint cannot run code."""
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def pack_shards(shards: Sequence[bytes | None]) -> Tensor:
    """Return the "shares" entry of a state dict, given the serialized entries of every rank."""
    return bytes_to_tensor(serialize(list(shards)))


def unpack_shards(entry: Any) -> list[bytes | None]:
    """Invert `pack_shards`."""
    return list(deserialize(tensor_to_bytes(entry)))


class _ResizableTensor(Tensor):
    """A state dict entry whose shape depends on the rows that the metric has accumulated.

    `torch.distributed.checkpoint` reads tensors in place, which requires equal shapes, so this
    class asks to be stored as bytes. Other tools see a tensor, and it pickles as a plain one.
    """

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        return [planner.WriteItem(metadata.MetadataIndex(name), planner.WriteItemType.BYTE_IO)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()


def as_resizable(entry: Tensor) -> Tensor:
    """Return a view of `entry` that `torch.distributed.checkpoint` can load with another shape."""
    return entry.as_subclass(_ResizableTensor)


def as_plain(entry: Any) -> Any:
    """Return a plain tensor for a resizable one, and for one that Lightning loads lazily."""
    if hasattr(entry, "contiguous"):
        entry = entry.contiguous()
    return entry.as_subclass(Tensor) if isinstance(entry, _ResizableTensor) else entry
