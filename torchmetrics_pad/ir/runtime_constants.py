"""Separates the numbers of a formula from its graph, so that one graph serves all their values.

While constants are recorded, the formula runs on its real parameters, but each number that meets a
symbolic value is appended to a list and enters the graph as its index in that list. Two runs that
return the same graph differ only in their lists, which kernels read when they are called.
"""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple

_MAX_MEMOIZED_CALLS = 2**13


class ConstantRef(NamedTuple):
    """Refers to the constant in `slot`, or to `function(constant, *args)` if one is given."""

    slot: int
    function: Callable[..., Any] | None = None
    args: tuple[Hashable, ...] = ()


class RuntimeConstants:
    """The numbers of one run of a formula. They do not change after the run.

    Attributes:
        values: A float, or a tuple with one float per output, for each slot.
        is_recording: Whether the formula is still running.
        access_count: The number of times that a value has been recorded or read.
        levels: The first quantile levels that the formula declared.
        cache: What has been derived from the values, such as the table of each kernel.
    """

    __slots__ = ("_slots", "access_count", "cache", "is_recording", "levels", "values")

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.is_recording, self.access_count = True, 0
        self.levels: tuple[float, ...] = ()
        self.cache: dict[Hashable, Any] = {}
        self._slots: dict[Hashable, int] = {}

    def record(self, value: float | tuple[float, ...]) -> int:
        """Return the slot of `value`. Equal values share one, as equal nodes are one object."""
        self.access_count += 1
        # The `repr` distinguishes 0.0 from -0.0, which a scalar runtime constant never equals.
        key = repr(value) if isinstance(value, tuple) and 0 in value else value
        if (slot := self._slots.setdefault(key, len(self.values))) == len(self.values):
            self.values.append(value)
        return slot

    def read(self, reference: ConstantRef) -> Any:
        """Return the value to which `reference` refers."""
        self.access_count += 1
        slot, function, args = reference
        if function is None:
            return self.values[slot]
        if reference not in self.cache:
            self.cache[reference] = function(self.values[slot], *args)
        return self.cache[reference]


# The constants that the running formula records, or that the running kernels read.
ACTIVE_CONSTANTS: ContextVar[Any] = ContextVar("constants", default=None)
_MEMOIZED_CALLS: dict[Hashable, Any] = {}


def call_with_constants[Result](
    constants: RuntimeConstants | None, function: Callable[..., Result], *args: Any
) -> Result:
    """Call `function(*args)` while `constants` are active."""
    token = ACTIVE_CONSTANTS.set(constants)
    try:
        return function(*args)
    finally:
        ACTIVE_CONSTANTS.reset(token)


def get_recorder() -> RuntimeConstants | None:
    """Return the active constants if they are being recorded."""
    constants = ACTIVE_CONSTANTS.get()
    return constants if constants is not None and constants.is_recording else None


def memoize_while_recording[*Args, Result](
    function: Callable[[*Args], Result],
) -> Callable[[*Args], Result]:
    """Reuse the results of a graph builder in later runs, unless they use a recorded value."""

    @wraps(function)
    def call_memoized(*args: *Args) -> Result:
        if (constants := ACTIVE_CONSTANTS.get()) is None or not constants.is_recording:
            return function(*args)
        result: Result | None = _MEMOIZED_CALLS.get(key := (function, args))
        if result is None:
            access_count = constants.access_count
            result = function(*args)
            if constants.access_count == access_count:
                if len(_MEMOIZED_CALLS) >= _MAX_MEMOIZED_CALLS:
                    _MEMOIZED_CALLS.clear()
                _MEMOIZED_CALLS[key] = result
        return result

    return call_memoized
