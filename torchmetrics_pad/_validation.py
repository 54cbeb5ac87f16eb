"""Validates user-supplied options and converts them to hashable built-in values.

A validator takes the parameter's `name`, for its error message, and the `value` received.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

type PerOutput = float | Sequence[float] | Tensor | np.ndarray[Any, Any]
type Validator = Callable[[str, Any], Any]

MAX_QUANTILE_COUNT = 128  # Kernel size grows with the number of quantile levels.
_MIN_SUGGESTION_SIMILARITY = 0.8


class Option(NamedTuple):
    """The metadata in a parameter's `Annotated` type.

    Attributes:
        help: The parameter's description in generated docstrings.
        validate: The parameter's validator.
        example: The value that generated examples use if the parameter has no default.
        split_names: Splits a value that also names the outputs into `(names, value)`.
    """

    help: str
    validate: Validator
    example: object = None
    split_names: Callable[[Any], tuple[tuple[str, ...] | None, Any]] | None = None


class NumberConstraint(NamedTuple):
    """A predicate on numbers, with the description that completes "must be ..." in errors."""

    description: str
    predicate: Callable[[float], bool]

    def validate_scalar(self, name: str, value: Any) -> float:
        """Validate a single number."""
        # NumPy's durations are integers, so they would be accepted in an arbitrary unit.
        if isinstance(value, np.timedelta64 | timedelta):
            raise TypeError(f"`{name}` is the duration {value!r}. Pass it as a number of seconds.")
        value = to_builtin(value)
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"`{name}` must be a number, but got {value!r}.")
        if not self.predicate(float(value)):
            raise ValueError(f"`{name}` must be {self.description}, but got {value!r}.")
        return float(value)

    def validate_per_output(self, name: str, value: Any) -> float | tuple[float, ...]:
        """Validate a single number, or a sequence with one number per output."""
        value = to_builtin(value)
        if not is_sequence(value):
            return self.validate_scalar(name, value)
        if not value:
            raise ValueError(f"`{name}` is empty. Pass one number, or one for each output.")
        return tuple(self.validate_scalar(name, item) for item in value)

    def validate_ascending(self, name: str, value: Any) -> tuple[float, ...]:
        """Validate a non-empty, strictly increasing sequence of numbers."""
        if not is_sequence(value := to_builtin(value)) or not value:
            raise TypeError(f"`{name}` must be a list of numbers, but got {value!r}.")
        numbers = tuple(self.validate_scalar(name, item) for item in value)
        if sorted(set(numbers)) != list(numbers):
            raise ValueError(f"`{name}` must be strictly increasing, but got {value!r}.")
        return numbers


ANY = NumberConstraint("a number", lambda number: True)
NOT_NAN = NumberConstraint("a number", lambda number: not math.isnan(number))
FINITE = NumberConstraint("finite", math.isfinite)
POSITIVE = NumberConstraint("finite and above 0", lambda number: 0 < number < math.inf)
NON_NEGATIVE = NumberConstraint("finite and at least 0", lambda number: 0 <= number < math.inf)
NONZERO = NumberConstraint("finite and not 0", lambda number: 0 < abs(number) < math.inf)
PROBABILITY = NumberConstraint("between 0 and 1, such as 0.9", lambda number: 0 < number < 1)
FRACTION = NumberConstraint("from 0 to 1", lambda number: 0 <= number <= 1)


def validate_quantile_levels(name: str, value: Any) -> tuple[float, ...]:
    """Validate one quantile level, or distinct levels in any order."""
    validated = PROBABILITY.validate_per_output(name, value)
    levels = validated if isinstance(validated, tuple) else (validated,)
    if len(set(levels)) < len(levels) or len(levels) > MAX_QUANTILE_COUNT:
        raise ValueError(
            f"`{name}` must be distinct and at most {MAX_QUANTILE_COUNT} in number, "
            f"but got {value!r}."
        )
    return levels


def validate_int(name: str, value: Any, minimum: float = -math.inf) -> int:
    """Validate an integer that is at least `minimum`."""
    value = to_builtin(value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        hint = " Names go in `names=`." if name == "num_outputs" and is_sequence(value) else ""
        raise TypeError(f"`{name}` must be an integer, but got {value!r}.{hint}")
    if int(value) < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, but got {value}.")
    return int(value)


def validate_names(name: str, value: Any) -> tuple[str, ...]:
    """Validate an ordered, non-empty collection of distinct single-line strings."""
    if isinstance(value, str | set | frozenset) or not isinstance(value, Iterable):
        raise TypeError(f"`{name}` must be a list of strings, but got {value!r}.")
    names: dict[str, None] = {}
    for item in value:
        if not isinstance(item, str):
            raise TypeError(f"`{name}` must hold strings, but got {item!r}.")
        if not item.strip() or any(character < " " for character in item):
            raise ValueError(f"`{name}` must be non-empty text on one line, but got {item!r}.")
        if item in names:
            raise ValueError(f"`{name}` contains {item!r} twice. Pass distinct names.")
        names[str(item)] = None
    if not names:
        raise ValueError(f"`{name}` is empty. Pass at least one name.")
    return tuple(names)


def validate_bool(name: str, value: Any) -> bool:
    """Validate a Python or NumPy Boolean."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, but got {value!r}.")
    return bool(value)


def validate_str(name: str, value: object) -> str:
    """Validate a string. None becomes the empty string."""
    if not isinstance(value, str | None):
        raise TypeError(f"`{name}` must be a string, but got {value!r}.")
    return value or ""


def validate_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """Validate a string that is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{format_suggestion(str(value), choices)}`{name}` must be one of "
            f"{', '.join(map(repr, choices))}, but got {value!r}."
        )
    return value


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Return "Did you mean ...? " if `value` is a misspelling or a prefix of one of `choices`."""
    text, by_text = value.casefold(), {choice.casefold(): choice for choice in choices}
    matches = (
        [choice for choice in by_text if choice == text]
        # Transposed characters make short keys too dissimilar for `get_close_matches`.
        or [choice for choice in by_text if sorted(choice) == sorted(text)]
        or get_close_matches(text, by_text, 1, _MIN_SUGGESTION_SIMILARITY)
        or [choice for choice in by_text if len(text) > 2 and choice.startswith(text)]
    )
    return f"Did you mean {by_text[matches[0]]!r}? " if matches else ""


def allow_none(validator: Validator) -> Validator:
    """Return a validator that accepts None and passes any other value to `validator`."""
    return lambda name, value: None if value is None else validator(name, value)


def broadcast_to_outputs(
    name: str, value: float | tuple[Any, ...], output_count: int
) -> tuple[Any, ...]:
    """Repeat a scalar for every output, or validate that a tuple has one value per output."""
    if not isinstance(value, tuple):
        return (value,) * output_count
    if len(value) != output_count:
        raise ValueError(
            f"`{name}` has {len(value)} {'entries' if name == 'names' else 'values'}, but there "
            f"are {output_count} outputs. Pass one for each output."
        )
    return value


def align_labeled_options(
    names: Sequence[str] | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Convert every mapping or Series keyed by output name to a list in the order of `names`."""

    def align_value(name: str, value: Any) -> Any:
        if isinstance(value, tuple | list):
            # Either bound of `clamp` may be labeled.
            return [align_value(name, bound) for bound in value] if name == "clamp" else value
        labels = set(value.keys()) if hasattr(value, "keys") else set()
        if not names or not any(isinstance(label, str) for label in labels):
            return value
        if missing := [output_name for output_name in names if output_name not in labels]:
            raise ValueError(
                f"`{name}` is labeled by output, but has no value for the outputs {missing}. "
                "Add those values, or pass a list in the order of the outputs."
            )
        return [value[output_name] for output_name in names]

    return {name: align_value(name, value) for name, value in options.items()}


def is_sequence(value: object) -> bool:
    """Return whether `value` is a sequence other than a string."""
    return isinstance(value, Sequence) and not isinstance(value, str)


def to_builtin(value: Any) -> Any:
    """Convert a tensor, an array or a pandas Series to Python numbers and lists."""
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(
            "Options and constants of a formula receive no gradient, but got a tensor of shape "
            f"{tuple(value.shape)} with requires_grad=True. Pass `.detach()`, or pass a learned "
            "value with each batch, as `weight` or through `x.input`."
        )
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "m":
        # `tolist` would turn some durations into integers, which validation could not reject.
        return list(np.ravel(value)) if value.ndim else np.ravel(value)[0]
    return value.tolist() if hasattr(value, "tolist") else value


def to_hashable(value: Any) -> Any:
    """Apply `to_builtin`, and convert sequences to tuples recursively."""
    value = to_builtin(value)
    return tuple(map(to_hashable, value)) if is_sequence(value) else value
