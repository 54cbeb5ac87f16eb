"""Declares the options that every metric accepts, with their descriptions and validators."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, Any, Literal, get_args

import numpy as np

from torchmetrics_pad import _validation
from torchmetrics_pad._validation import Option, allow_none

type Reduction = Literal["mean", "sum", "none", "pooled"]
type Backend = Literal["auto", "torch", "compile"]
type Numbers = float | tuple[float, ...]  # One value for all outputs, or one per output


def _validate_bounds(name: str, value: Any) -> tuple[Numbers | None, Numbers | None] | None:
    value = _validation.to_builtin(value)
    if not _validation.is_sequence(value) or len(value) != 2:
        raise TypeError(f"`{name}` must be (low, high), either may be None, but got {value!r}.")
    validate_bound = allow_none(_validation.NOT_NAN.validate_per_output)
    low, high = (validate_bound(name, bound) for bound in value)
    if low is not None and high is not None:
        if isinstance(low, tuple):
            _validation.broadcast_to_outputs(name, high, len(low))
        if np.greater(low, high).any():
            raise ValueError(f"`{name}` must be (low, high) with low ≤ high, but got {value!r}.")
    return None if low is None and high is None else (low, high)


def _validate_ignore_value(name: str, value: Any) -> float | None:
    number = _validation.ANY.validate_scalar(name, value)
    return None if math.isnan(number) else number  # NaN targets are always skipped.


@dataclass(frozen=True)
class Options:
    """The validated values of the common options. Saved states contain the field names."""

    reduction: Annotated[
        Reduction,
        Option(
            'The reduction over the outputs: "mean", "sum", "none" for one value per output, or '
            '"pooled" to score the elements of all outputs as a single output.',
            partial(_validation.validate_choice, choices=get_args(Reduction.__value__)),
        ),
    ] = "mean"
    output_weights: Annotated[
        Numbers | None,
        Option(
            "The weights of the outputs in their mean.",
            allow_none(_validation.NON_NEGATIVE.validate_per_output),
        ),
    ] = None
    dim: Annotated[
        int | None,
        Option(
            "The axis of the outputs, such as 1 for the shape (B, D, T), or None for a single "
            "output. All other axes index rows.",
            allow_none(_validation.validate_int),
        ),
    ] = -1
    ignore_value: Annotated[
        float | None,
        Option(
            "A target value, before scaling, that marks a missing label, as NaN does.",
            allow_none(_validate_ignore_value),
        ),
    ] = None
    scale: Annotated[
        Numbers | None,
        Option(
            "Predictions and targets are scored as `x * scale + offset`.",
            allow_none(_validation.NONZERO.validate_per_output),
        ),
    ] = None
    offset: Annotated[
        Numbers | None, Option("See `scale`.", allow_none(_validation.FINITE.validate_per_output))
    ] = None
    clamp: Annotated[
        tuple[Numbers | None, Numbers | None] | None,
        Option(
            "The bounds (low, high) to which predictions are clamped after scaling. Either may be "
            "None.",
            allow_none(_validate_bounds),
        ),
    ] = None
    zero_below: Annotated[
        Numbers | None,
        Option(
            "Predictions below this value are scored as 0.",
            allow_none(_validation.FINITE.validate_per_output),
        ),
    ] = None
    min_labels: Annotated[
        int | None,
        Option(
            "An output with fewer labels is undefined, and is excluded from the mean.",
            allow_none(partial(_validation.validate_int, minimum=1)),
        ),
    ] = None
    backend: Annotated[
        Backend,
        Option(
            'The implementation: "auto" to select one, "torch" for torch operations, or "compile" '
            "for generated kernels, with an error if they are unavailable.",
            partial(_validation.validate_choice, choices=get_args(Backend.__value__)),
        ),
    ] = "auto"

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Options":
        """Validate user-supplied `values`, keyed by option name."""
        options = cls(
            **{name: OPTIONS[name].validate(name, value) for name, value in values.items()}
        )
        if options.output_weights is not None:
            if options.reduction in ("sum", "pooled"):
                raise ValueError(
                    f"`output_weights` apply only to the mean, but `reduction` is "
                    f'{options.reduction!r}. Omit them, or set `reduction="mean"`.'
                )
            if not np.any(options.output_weights):
                raise ValueError("`output_weights` are all 0. Pass at least one positive weight.")
        return options

    def get_non_defaults(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def get_per_output_values(self) -> list[tuple[str, tuple[Any, ...]]]:
        """Return `(name, values)` for every option, or bound of `clamp`, that varies by output."""
        options = self.get_non_defaults()
        pairs = [*(("clamp", bound) for bound in options.pop("clamp", ())), *options.items()]
        return [(name, value) for name, value in pairs if isinstance(value, tuple)]


OPTIONS: dict[str, Option] = {field.name: get_args(field.type)[1] for field in fields(Options)}
