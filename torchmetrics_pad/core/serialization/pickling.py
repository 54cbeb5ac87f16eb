"""Pickles the package's objects in format 3, which names none of its modules or internal classes.

The only name of this package in a pickle is `torchmetrics_pad._restore`. Its first argument is a
type tag from `_DECODERS`, and the others are data. The tags, the order of their arguments and the
keys of each `config` are the saved format, so they must not change when code is renamed or moved.
"""

import copyreg
import multiprocessing.context
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torchmetrics_pad.core import sample_buffer
from torchmetrics_pad.core.compiled_metric import get_compiled_metric
from torchmetrics_pad.core.group_labels import GroupLabels
from torchmetrics_pad.core.partition_config import GroupConfig, ResamplingConfig
from torchmetrics_pad.core.serialization import formulas, legacy_pickles
from torchmetrics_pad.core.serialization.description import (
    FORMAT_VERSION,
    describe_state,
    validate_format,
)
from torchmetrics_pad.core.serialization.legacy_pickles import LegacyStateReducer
from torchmetrics_pad.core.serialization.state_dict import export_entries, read_entries
from torchmetrics_pad.core.snapshot_builder import build_snapshot
from torchmetrics_pad.core.spec import MetricSpec
from torchmetrics_pad.core.state import State
from torchmetrics_pad.core.state_store import StateReducer
from torchmetrics_pad.ir.expr import Axis, Expr
from torchmetrics_pad.ir.ops import Problem
from torchmetrics_pad.ir.placeholders import InputSpec, Quantile
from torchmetrics_pad.reporting.snapshot import Snapshot

# The `config` of an object, and the attributes that torch, TorchMetrics or a user's subclass set.
type Unpacked = tuple[dict[str, Any], dict[str, Any]]

_PACKAGE = "torchmetrics_pad"
# The classes that users have instances of, but that the package does not export.
_UNEXPORTED_CLASSES = {
    "custom metric": f"{_PACKAGE}.core.score_metric:FormulaMetric",
    "metric view": f"{_PACKAGE}.core.metric_view:MetricView",
}


def restore(tag: str, *args: Any) -> Any:
    """Return the object that a pickle holds as a type tag and data."""
    if tag not in _DECODERS:
        raise ValueError(
            f"The pickle holds an object of the unknown type {tag!r}. "
            "Upgrade torchmetrics_pad to load it."
        )
    return _DECODERS[tag](*args)


restore.__module__, restore.__name__, restore.__qualname__ = _PACKAGE, "_restore", "_restore"


# Metrics, views, losses and callbacks


def reduce_instance(instance: Any) -> tuple[Any, ...]:
    """Implement `__reduce_ex__`. A class of this package is saved as its public name."""
    cls = type(instance)
    path = f"{cls.__module__}:{cls.__qualname__}"
    names = {class_path: name for name, class_path in _UNEXPORTED_CLASSES.items()}
    exports = pkgutil.resolve_name(f"{_PACKAGE}:__all__")
    is_exported = path.startswith(f"{_PACKAGE}.") and cls.__qualname__ in exports
    reference = cls.__qualname__ if is_exported else names.get(path, cls)
    return restore, ("instance", reference), _retain_during_spawn(instance.__getstate__())


def _retain_during_spawn[T](state: T) -> T:
    """Return `state`, and keep it alive with the process that is being spawned, if there is one.

    torch sends a tensor to a new process as a file descriptor, which it closes with the tensor.
    The tensors of `state` are copies that would be freed before the process starts.
    """
    if (popen := multiprocessing.context.get_spawning_popen()) is not None:
        vars(popen).setdefault("torchmetrics_pad_states", []).append(state)
    return state


def _create_instance(cls: Any) -> Any:
    if isinstance(cls, str):
        cls = pkgutil.resolve_name(_UNEXPORTED_CLASSES.get(cls, f"{_PACKAGE}:{cls}"))
    return cls.__new__(cls)


def pack_state(config: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the value of `__getstate__`. `attributes` must have no internal attribute.

    They stay at the top level, where a subclass's `__getstate__` expects to find its own.
    """
    return {**attributes, _PACKAGE: {"format": FORMAT_VERSION, **config}}


def _unpack_state(state: dict[str, Any], convert_legacy: Callable[[Any], Unpacked]) -> Unpacked:
    if _PACKAGE not in state:
        return convert_legacy(state)
    attributes = dict(state)
    config = dict(attributes.pop(_PACKAGE))
    validate_format(config.pop("format"))
    return config, attributes


def unpack_metric(state: dict[str, Any]) -> Unpacked:
    """Invert `pack_state` for a metric of any format."""
    return _unpack_state(state, legacy_pickles.convert_metric)


def unpack_view(state: dict[str, Any]) -> Unpacked:
    """Invert `pack_state` for a `MetricView` of any format."""
    return _unpack_state(state, legacy_pickles.convert_view)


def unpack_loss(state: dict[str, Any]) -> Unpacked:
    """Invert `pack_state` for a `Loss` of any format."""
    return _unpack_state(state, legacy_pickles.convert_loss)


# Scores


def reduce_score(score: Any) -> tuple[Any, ...]:
    """Implement `Score.__reduce__`. Like a function, a score is saved by name."""
    if "<locals>" in score.__qualname__:
        raise TypeError(
            f"Cannot pickle the local score `{score.__name__}`. "
            "Define it at module level, or pickle its metric instead."
        )
    return restore, ("score", score.__module__, score.__qualname__, score.parameters)


def resolve_score(module_name: str, qualified_name: str, parameters: Mapping[str, Any]) -> Any:
    """Import a score, and bind its `parameters`."""
    score = pkgutil.resolve_name(f"{module_name}:{qualified_name}")
    return score(**parameters) if parameters else score


# Snapshots

# These fields can differ from the values that the state alone gives.
_SNAPSHOT_FIELDS = ("title", "names", "notes", "input_errors", "points", "padding_count")


def _reduce_snapshot(snapshot: Snapshot) -> tuple[Any, ...]:
    """Save the state from which the snapshot was built, instead of its derived values."""
    compiled, state, groups, resampling = snapshot.source
    description = describe_state(compiled.spec, compiled.layout, compiled.output_count, {})
    samples = next(iter(sample_buffer.concatenate_batches(state.samples)), None)
    entries = export_entries(compiled, description, state.accumulator, samples, as_tensor=False)
    fields = [getattr(snapshot, name) for name in _SNAPSHOT_FIELDS]
    arguments = ("snapshot", compiled.spec, entries, groups, resampling, fields)
    return restore, _retain_during_spawn(arguments)


def _rebuild_snapshot(
    spec: MetricSpec,
    entries: Mapping[str, Any],
    groups: GroupConfig | None,
    resampling: ResamplingConfig | None,
    fields: list[Any],
) -> Snapshot:
    compiled = get_compiled_metric(spec, entries["description"]["num_outputs"])
    description = describe_state(spec, compiled.layout, compiled.output_count, {})
    sums, samples, _ = read_entries(entries, compiled, description, entries["state"].shape[:-1])
    state = State(sums, sample_buffer.append_batches(None, [] if samples is None else [samples]))
    snapshot = build_snapshot("", compiled, state, 0, groups, resampling)
    return replace(snapshot, **dict(zip(_SNAPSHOT_FIELDS, fields, strict=True)))


# Values

# Maps a type tag to a class, a function that returns its arguments, and the inverse function.
_CODECS: dict[str, tuple[type, Callable[[Any], Any], Callable[..., Any]]] = {
    "axis": (Axis, tuple, Axis),
    "problem": (Problem, tuple, Problem),
    "input": (InputSpec, tuple, InputSpec),
    "quantile": (Quantile, tuple, Quantile),
    "groups": (GroupConfig, tuple, GroupConfig),
    "resampling": (ResamplingConfig, tuple, ResamplingConfig),
    "labels": (GroupLabels, lambda labels: [tuple(labels)], GroupLabels),
    "formula": (Expr, lambda graph: [formulas.encode_formula(graph)], formulas.decode_formula),
    "spec": (MetricSpec, lambda spec: [formulas.encode_spec(spec)], formulas.decode_spec),
    "reducer": (StateReducer, lambda value: [value.spec, value.output_count], StateReducer),
    "legacy reducer": (
        LegacyStateReducer,
        lambda value: [value.reducer, value.description],
        LegacyStateReducer,
    ),
}
_DECODERS: dict[str, Callable[..., Any]] = {
    "instance": _create_instance,
    "score": resolve_score,
    "snapshot": _rebuild_snapshot,
    **{tag: decode for tag, (_, _, decode) in _CODECS.items()},
}


def _register_codec(tag: str, cls: type, encode: Callable[[Any], Any]) -> None:
    copyreg.pickle(cls, lambda value: (restore, (tag, *encode(value))))


# The classes of lower layers cannot import this module, so their reducers are registered here.
for _tag, (_cls, _encode, _) in _CODECS.items():
    _register_codec(_tag, _cls, _encode)
copyreg.pickle(Snapshot, _reduce_snapshot)
