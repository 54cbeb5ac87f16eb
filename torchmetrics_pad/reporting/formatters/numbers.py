"""Formats numbers and lists of names for table cells and notes."""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest

type Bounds = Sequence[float | None] | None

_MAX_NAME_COUNT = 6
_MAX_FIXED_DECIMALS = 6
_ROUNDING_ERROR = 1e-12  # A value below this fraction of its column's maximum counts as zero.


def count_decimals(magnitude: float, significant_digits: int) -> int:
    """Return the number of decimals that shows `significant_digits` of a positive `magnitude`."""
    return max(significant_digits - 1 - math.floor(math.log10(magnitude)), 0)


def _select_format(values: Iterable[float | None]) -> str:
    """Return a format with about four digits for the largest value, and two for the smallest."""
    magnitudes = [abs(value) for value in values if value and math.isfinite(value)] or [1]
    largest = max(magnitudes)
    smallest = min(value for value in magnitudes if value >= _ROUNDING_ERROR * largest)
    decimals = max(4 if largest < 10 else 2 if largest < 1000 else 0, count_decimals(smallest, 2))
    is_fixed = 1e-3 <= largest < 1e9 and decimals <= _MAX_FIXED_DECIMALS
    return f"z,.{decimals}f" if is_fixed else "z.2e"


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def apply_format(value: float | None, format_spec: str) -> str:
    """Format `value` with `format_spec`, or as "n/a" if it is not finite."""
    return format(value, format_spec) if _is_finite(value) else "n/a"


def format_column(values: Sequence[float | None], intervals: Sequence[Bounds] = ()) -> list[str]:
    """Format all `values` and bounds alike, as "value [low, high]" where both bounds are finite."""
    format_spec = _select_format(values)
    return [
        apply_format(value, format_spec)
        + (
            f" [{bounds[0]:{format_spec}}, {bounds[1]:{format_spec}}]"
            if bounds is not None and all(map(_is_finite, bounds))
            else ""
        )
        for value, bounds in zip_longest(values, intervals)
    ]


def format_rows(rows: Iterable[Iterable[float | None]]) -> list[tuple[str, ...]]:
    """Format a matrix of values, with one number format in each column."""
    return list(zip(*map(format_column, zip(*rows, strict=True)), strict=True))


def format_counts(values: Sequence[float | None]) -> list[str]:
    """Format a column of counts as integers, unless weights have made one of them fractional."""
    if all(float(value).is_integer() for value in values if value and math.isfinite(value)):
        return [apply_format(value, ",.0f") for value in values]
    return format_column(values)


def format_number(value: float | None) -> str:
    """Format `value` with about four significant digits, or as "n/a" if it is not finite."""
    return format_column([value])[0]


def format_count(value: float | None) -> str:
    """Format a count as an integer, unless weights have made it fractional."""
    return format_counts([value])[0]


def pluralize(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 run" or "3 runs"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_names(names: Sequence[str]) -> str:
    """Join the first `_MAX_NAME_COUNT` names with commas, and append the number of the others."""
    omitted_count = len(names) - _MAX_NAME_COUNT
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_NAME_COUNT]) + suffix
