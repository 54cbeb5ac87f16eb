"""Converts between a metric's state and the entries of its state dict, in any format."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from torchmetrics_pad.core.compiled_metric import CompiledMetric, get_compiled_metric
from torchmetrics_pad.core.serialization import format_1, format_2, window_migration
from torchmetrics_pad.core.serialization.description import (
    Description,
    decode_description,
    encode_description,
    validate_compatible,
)
from torchmetrics_pad.core.serialization.encoding import as_plain
from torchmetrics_pad.core.state import validate_state_tensor

# The accumulator, its description and the sample buffer. Instead of these, a Lightning checkpoint
# may have "shares", which holds the serialized entries of every rank.
ENTRY_NAMES = ("state", "description", "rows", "shares")


class SavedState(NamedTuple):
    """The validated contents of a state dict, in the current layout."""

    sums: Tensor  # This may alias the entry.
    samples: Tensor | None
    description: Description


def export_entries(
    compiled: CompiledMetric,
    description: Description,
    sums: Tensor,
    samples: Tensor | None,
    as_tensor: bool = True,
) -> dict[str, Any]:
    """Return the entries of a state dict, which alias `sums` and `samples`.

    Args:
        compiled: The layout of the state.
        description: The description of the state.
        sums: The accumulator.
        samples: The concatenated sample buffer, or None if it is empty.
        as_tensor: Whether to encode `description` as a tensor. Pickles keep it as a dict.
    """
    entries = {
        "state": sums,
        "description": encode_description(description) if as_tensor else description,
    }
    if compiled.stores_samples:
        if samples is None:
            samples = sums.new_empty(compiled.sample_channel_count, 0, compiled.output_count)
        entries["rows"] = samples.contiguous()
    return entries


def read_entries(
    entries: Mapping[str, Any],
    compiled: CompiledMetric,
    description: Description,
    partition_shape: tuple[int, ...],
) -> SavedState:
    """Validate the entries of a state dict, and migrate them to the current format.

    Args:
        entries: The entries, without a prefix.
        compiled: The layout of the metric that loads the state.
        description: The description of that metric's state.
        partition_shape: The leading shape of that metric's accumulator.

    Raises:
        ValueError: If the entries are damaged or belong to an incompatible metric.
    """
    sums, spec = as_plain(entries.get("state")), compiled.spec
    incoming = decode_description(as_plain(entries.get("description")))
    if incoming["format"] == 1:
        sums, incoming = format_1.migrate_state(incoming, sums, description, spec)
        return SavedState(sums, None, incoming)

    compiled = get_compiled_metric(spec, incoming["num_outputs"] or 1)
    migrated = format_2.migrate_description(incoming, sums)
    if window_migration.is_legacy(incoming):
        validate_compatible(window_migration.describe_legacy_state(spec, description), migrated)
        sums = window_migration.migrate_sums(
            sums, compiled, partition_shape, incoming.get("input_dtypes", {})
        )
        return SavedState(sums, None, incoming)

    validate_compatible(description, migrated)
    sums = validate_state_tensor(sums, (*partition_shape, compiled.state_size))
    if not compiled.stores_samples:
        return SavedState(sums, None, incoming)
    return SavedState(sums, _read_samples(as_plain(entries.get("rows")), compiled), incoming)


def _read_samples(entry: Any, compiled: CompiledMetric) -> Tensor:
    """Return a copy of the "rows" entry. A partitioned metric saves one additional channel."""
    sizes = tuple(getattr(entry, "shape", ()))[:2] or (0, 0)
    channel_count = compiled.sample_channel_count + (sizes[0] > compiled.sample_channel_count)
    return validate_state_tensor(entry, (channel_count, sizes[-1], compiled.output_count)).clone()


def migrate_held_sums(
    sums: Any, compiled: CompiledMetric, legacy_description: Description | None
) -> Any:
    """Migrate an accumulator that a TorchMetrics wrapper, such as `Running`, was pickled with.

    Such a tensor has no description, so its layout is recognized by its size. `legacy_description`
    is that of the wrapped metric's pickle, or None if its layout was the current one.
    """
    is_current = not isinstance(sums, Tensor) or sums.shape[-1:] == (compiled.state_size,)
    if legacy_description is None or is_current:
        return sums
    if legacy_description["format"] == 1:
        return format_1.convert_sums(legacy_description, sums, compiled)
    return window_migration.migrate_sums(sums, compiled, tuple(sums.shape[:-1]), {})
