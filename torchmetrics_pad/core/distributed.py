"""Gathers tensors, bytes and metric states from all ranks."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

from torchmetrics_pad.backends.devices import CPU
from torchmetrics_pad.core import sample_buffer
from torchmetrics_pad.core.compiled_metric import CompiledMetric
from torchmetrics_pad.core.serialization.encoding import deserialize, serialize
from torchmetrics_pad.core.state import State
from torchmetrics_pad.core.state_store import StateStore


def is_initialized() -> bool:
    """Return whether a default process group exists."""
    return dist.is_available() and dist.is_initialized()


class Ranks(NamedTuple):
    """The processes among which the rows of a metric are distributed.

    Attributes:
        group: A process group, or None for the default group.
        strategy: An object with `all_gather` that replaces the process group, as under XLA.
    """

    group: Any = None
    strategy: Any = None

    @property
    def rank(self) -> int:
        """The index of this process, or 0 if it is not a member of the group."""
        if self.strategy is not None:
            return int(self.strategy.global_rank)
        return max(0, dist.get_rank(self.group)) if is_initialized() else 0

    @property
    def world_size(self) -> int:
        """The number of processes, or 1 if this process is not a member of the group."""
        if self.strategy is not None:
            return int(self.strategy.world_size)
        is_member = is_initialized() and dist.get_rank(self.group) >= 0
        return dist.get_world_size(self.group) if is_member else 1

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Return each rank's float64 `tensor`, all of one shape, with one collective."""
        if (world_size := self.world_size) < 2:
            return [tensor]
        if self.strategy is not None:
            # The strategy's device may not support float64, so the bits are sent as int32.
            bits = tensor.cpu().view(torch.int32).to(self.strategy.root_device)
            gathered_bits = self.strategy.all_gather(bits).cpu()
            if gathered_bits.shape != (world_size, *bits.shape):
                raise RuntimeError(
                    f"The Trainer has world_size={world_size}, but there is no process group and "
                    "the strategy's `all_gather` does not return one tensor per process. Use a "
                    "strategy that implements `all_gather`, or initialize a process group."
                )
            return list(gathered_bits.view(torch.float64))
        with torch.inference_mode(False):  # Gloo cannot write to inference tensors.
            local = tensor.to(self._select_device(tensor.device), copy=True)
            gathered = [torch.empty_like(local) for _ in range(world_size)]
            dist.all_gather(gathered, local, group=self.group)
        return gathered

    def all_gather_uneven(self, vector: Tensor, expected_length: int) -> list[Tensor]:
        """Return each rank's float64 `vector`, whose lengths may differ.

        A second collective is needed only if a vector is longer than `expected_length`.
        """
        header = vector.new_full([1], len(vector))
        messages = self.all_gather(torch.cat([header, _resize_vector(vector, expected_length)]))
        lengths = [int(message[0]) for message in messages]
        vectors = [message[1:] for message in messages]
        if max(lengths) > expected_length:
            vectors = self.all_gather(_resize_vector(vector, max(lengths)))
        return [padded[:length] for padded, length in zip(vectors, lengths, strict=True)]

    def _select_device(self, preferred: torch.device) -> torch.device:
        """Return a device of the type that all ranks select, even those with a state on the CPU."""
        backends = dist.get_backend_config(self.group).split(",")
        device_types = [backend.partition(":")[0] for backend in backends]
        if "cpu" in device_types:
            return CPU
        if preferred.type in device_types:
            return preferred
        return torch.device(device_types[0], torch.accelerator.current_device_index())


def _resize_vector(vector: Tensor, length: int) -> Tensor:
    """Truncate `vector` to `length`, or pad it with zeros."""
    return torch.nn.functional.pad(vector[:length], (0, max(0, length - len(vector))))


def gather_states(
    store: StateStore,
    state: State,
    ranks: Ranks,
    dist_sync_fn: Callable[..., Any] | None,
    metadata: Sequence[int] = (),
) -> tuple[list[State], list[list[int]]]:
    """Gather a state and integer metadata from all ranks.

    Each rank sends one vector: the shape of its samples, `metadata`, the accumulator and the
    samples. One collective suffices unless there are samples or an inferred number of outputs.

    Args:
        store: The store that defines the layout of `state`.
        state: The local state.
        ranks: The ranks to gather from.
        dist_sync_fn: A user-defined collective, or None for `ranks.all_gather_uneven`.
        metadata: Integers to send with the state. All ranks must send equally many.

    Returns:
        The state of each rank, and the metadata of each rank.
    """
    compiled, accumulator = store.compiled, state.accumulator
    if dist_sync_fn is gather_all_tensors:
        dist_sync_fn = None
    if dist_sync_fn is not None and not compiled.stores_samples and not metadata:
        states = [State(gathered) for gathered in dist_sync_fn(accumulator, group=ranks.group)]
        return states, [[] for _ in states]

    batches, partition_shape = (
        sample_buffer.concatenate_batches(state.samples),
        accumulator.shape[:-1],
    )
    header = accumulator.new_tensor([*(batches[0].shape if batches else (0, 0, 0)), *metadata])
    sections = (header, accumulator, *batches)
    local_message = torch.cat([section.flatten().to(header.device) for section in sections])
    if dist_sync_fn is None:
        # All ranks must expect the same length, even one that has not inferred `num_outputs` yet.
        size = compiled.layout.get_size(1 if store.infers_output_count else compiled.output_count)
        expected_length = len(header) + partition_shape.numel() * size
        messages = ranks.all_gather_uneven(local_message, expected_length)
    else:
        messages = dist_sync_fn(local_message, group=ranks.group)

    states, gathered_metadata = [], []
    for message in messages:
        integers = [int(value) for value in message[: len(header)].tolist()]
        samples_start = len(message) - math.prod(integers[:3])
        samples = sample_buffer.append_batches(None, [message[samples_start:].view(integers[:3])])
        states.append(
            State(message[len(header) : samples_start].view(*partition_shape, -1), samples)
        )
        gathered_metadata.append(integers[3:])
    return states, gathered_metadata


def are_replicas(compiled: CompiledMetric, states: Sequence[State]) -> bool:
    """Return whether all `states` are bit-identical although their data are not constant.

    The result is False for a metric whose value does not change when rows are replicated, because
    it has no `variation_statistics`.
    """
    accumulator, statistics = states[0].accumulator, compiled.programs.variation_statistics
    if len(states) < 2 or not statistics or accumulator.is_meta:
        return False
    bits = accumulator.view(torch.int64)
    if not all(torch.equal(bits, state.accumulator.view(torch.int64)) for state in states[1:]):
        return False
    pooled = compiled.merge_states(accumulator.cpu().view(-1, compiled.state_size))
    return bool(compiled.evaluate_all(statistics, pooled).any())


def gather_bytes(ranks: Ranks, content: bytes) -> list[bytes]:
    """Return each rank's `content`, which is sent with a length prefix as float64 words."""
    words = np.frombuffer(len(content).to_bytes(8, "little") + content + bytes(-len(content) % 8))
    tensors = ranks.all_gather_uneven(torch.from_numpy(words.copy()), 0)
    messages = (tensor.cpu().numpy().tobytes() for tensor in tensors)
    return [message[8 : 8 + int.from_bytes(message[:8], "little")] for message in messages]


def gather_nonempty(ranks: Ranks, state: Tensor, group: Any = None) -> list[Tensor]:
    """Return the non-empty `state` tensors of all ranks, or all tensors if each is empty.

    With `ranks` bound, this is a `dist_sync_fn` whose `group` is `ranks.group`. The default one of
    TorchMetrics aborts if a list state is empty on one rank.
    """
    messages = gather_bytes(ranks, serialize(state.cpu()))
    tensors = [deserialize(message).to(state.device) for message in messages]
    return [tensor for tensor in tensors if tensor.numel()] or tensors
