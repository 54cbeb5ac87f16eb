"""Appliance presets, and the conversion of a power signal to an on/off status."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmetrics_pad._validation import (
    FINITE,
    NON_NEGATIVE,
    NOT_NAN,
    POSITIVE,
    NumberConstraint,
    PerOutput,
    broadcast_to_outputs,
    is_sequence,
    to_builtin,
    validate_int,
    validate_names,
)
from torchmetrics_pad.backends.devices import CPU, get_state_device
from torchmetrics_pad.core.inputs import Data, convert_inputs
from torchmetrics_pad.lowering import rounding
from torchmetrics_pad.lowering.batch_spec import normalize_output_axis, validate_dtype

type Thresholds = PerOutput | Mapping[str, float] | Sequence[str]


class Appliance(NamedTuple):
    """The parameters that define when an appliance is on. `APPLIANCES` holds the presets.

    Args:
        on_watts: The power at or above which the appliance is on.
        max_watts: The maximum power of the appliance.
        min_on_seconds: The minimum duration of an activation.
        min_off_seconds: The minimum duration of a gap between two activations.

    Example:
        >>> import torchmetrics_pad as tp
        >>> tp.APPLIANCES["kettle"]
        Appliance(on_watts=2000, max_watts=3100, min_on_seconds=12, min_off_seconds=0)
    """

    on_watts: float
    max_watts: float
    min_on_seconds: float
    min_off_seconds: float


# The presets are from Kelly and Knottenbelt, "Neural NILM" (2015).
APPLIANCES: Mapping[str, Appliance] = MappingProxyType(
    {
        "kettle": Appliance(2000, 3100, 12, 0),
        "fridge": Appliance(50, 300, 60, 12),
        "washing_machine": Appliance(20, 2500, 1800, 160),
        "dishwasher": Appliance(10, 2500, 1800, 1800),
        "microwave": Appliance(200, 3000, 12, 30),
    }
)


def parse_thresholds(thresholds: Thresholds) -> tuple[tuple[str, ...] | None, Any]:
    """Return the names of the appliances, or None, and their thresholds as a number or a list."""
    if isinstance(thresholds, str):
        thresholds = [thresholds]
    if hasattr(thresholds, "items"):
        by_name = dict(thresholds.items())
        watts = [
            value.on_watts if isinstance(value, Appliance) else value for value in by_name.values()
        ]
        return validate_names("thresholds", by_name), watts
    values = to_builtin(thresholds)
    if not is_sequence(values):
        return None, FINITE.validate_scalar("thresholds", values)
    if not values:
        raise ValueError("`thresholds` is empty. Pass one threshold per appliance.")
    if not any(isinstance(value, str) for value in values):
        return None, values
    names = validate_names("thresholds", values)
    return names, [_get_preset(name, "`thresholds` as {name: watts}").on_watts for name in names]


def on_off_status(
    power: Data,
    thresholds: Thresholds,
    min_on: PerOutput | None = None,
    min_off: PerOutput | None = None,
    sample_period: float | None = None,
    *,
    dim: int = -1,
    time_dim: int | None = None,
) -> Tensor:
    """Convert power to on/off status labels, by the procedure that NILM papers use.

    A sample is on if its power is at least the threshold. Then gaps shorter than `min_off` between
    two activations are filled, and after that activations shorter than `min_on` are removed. In
    these durations, a sample with non-finite power counts as off.

    Args:
        power: The power in watts, with the appliances along `dim`. A one-dimensional input is the
            time series of one appliance.
        thresholds: The watts of each appliance, a mapping from names to watts, or names of presets.
        min_on: The minimum duration of an activation in seconds, as one number or one per
            appliance. It defaults to the presets' values, or to 0 if `thresholds` has no names.
        min_off: The minimum duration of a gap, in the same format as `min_on`.
        sample_period: The seconds between samples. It is required unless both durations are 0.
        dim: The axis of the appliances.
        time_dim: The time axis, by default the last axis other than `dim`. Any further axes hold
            independent series.

    Returns:
        A float32 tensor with the shape of `power`: 1 for on, 0 for off, and NaN where the power is
        not finite.

    Raises:
        ValueError: If a preset is unknown, `time_dim` is invalid, or the length of `thresholds`
            differs from the size of the axis `dim`.
        TypeError: If a duration is positive and `sample_period` is None.

    Example:
        >>> import torch
        >>> import torchmetrics_pad as tp
        >>> power = torch.tensor([0.0, 900, 0, 900, 0, 0, 900, 0])
        >>> tp.on_off_status(power, 200, min_on=12, min_off=12, sample_period=6)
        tensor([0., 1., 1., 1., 0., 0., 0., 0.])
    """
    names, on_watts = parse_thresholds(thresholds)
    watts = convert_inputs({"power": power}, CPU, names)["power"].detach()
    validate_dtype("power", watts)
    series = watts.to(get_state_device(watts.device)).to(torch.float64)
    if watts.ndim < 2:
        series, dim, time_dim = series.reshape(-1, 1), 1, 0
    appliance_axis = normalize_output_axis(tuple(series.shape), validate_int("dim", dim))
    other_axes = [axis for axis in range(series.ndim) if axis != appliance_axis]
    time_axis = other_axes[-1] if time_dim is None else validate_int("time_dim", time_dim)
    if time_axis not in other_axes and time_axis + series.ndim not in other_axes:
        raise ValueError(f"`time_dim` is {time_dim}, but must be one of the axes {other_axes}.")
    series = series.movedim((appliance_axis, time_axis), (-2, -1))
    appliance_count = series.shape[-2]
    if is_sequence(on_watts) and len(on_watts) != appliance_count:
        raise ValueError(
            f"`power` has shape {tuple(watts.shape)}, but `thresholds` has {len(on_watts)} "
            f"appliance(s), which must lie on axis `dim`={dim}. Add that axis, or set `dim`."
        )

    def create_column(name: str, values: Any, constraint: NumberConstraint) -> Tensor:
        values = constraint.validate_per_output(name, values)
        return series.new_tensor(broadcast_to_outputs(name, values, appliance_count))[:, None]

    def convert_to_sample_counts(name: str, seconds: Any) -> Tensor:
        if seconds is None:
            presets = [_get_preset(appliance, f"`{name}`") for appliance in names or ()]
            seconds = [getattr(preset, f"{name}_seconds") for preset in presets] or 0
        durations = create_column(name, seconds, NON_NEGATIVE)
        if not durations.any():
            return durations
        if sample_period is None:
            raise TypeError(
                f"`{name}` is {seconds} seconds, but `sample_period` is None. Pass the seconds "
                "between samples as `sample_period`."
            )
        period = POSITIVE.validate_scalar("sample_period", sample_period)
        # Without rounding, 2.1 s would be more than three samples of 0.7 s.
        return (durations / period).round(decimals=9)

    is_on = series >= create_column("thresholds", on_watts, FINITE)
    # A sample is also on if it equals the threshold rounded to the dtype that it was stored in.
    for dtype in rounding.get_source_dtypes(watts.dtype):
        rounded_watts = rounding.round_to_dtype(np.array(on_watts, float), dtype)
        is_on |= series == create_column("thresholds", rounded_watts, NOT_NAN)
    gap_lengths, is_interior = _compute_run_lengths(~is_on)
    is_on = is_on | (is_interior & (gap_lengths < convert_to_sample_counts("min_off", min_off)))
    is_on = is_on & (_compute_run_lengths(is_on)[0] >= convert_to_sample_counts("min_on", min_on))
    status = is_on.float().masked_fill(~series.isfinite(), torch.nan)
    status = status.movedim((-2, -1), (appliance_axis, time_axis))
    return status.reshape(watts.shape).to(watts.device)


def _compute_run_lengths(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the length of the run around each True sample, and whether that run is interior.

    A run is interior if it touches neither end of the last axis.
    """
    length = mask.shape[-1]
    index = torch.arange(length, device=mask.device).expand(mask.shape)
    previous_false = index.masked_fill(mask, -1).cummax(-1).values
    next_false = index.masked_fill(mask, length).flip(-1).cummin(-1).values.flip(-1)
    return next_false - previous_false - 1, (previous_false >= 0) & (next_false < length)


def _get_preset(name: str, alternative: str) -> Appliance:
    if name not in APPLIANCES:
        raise ValueError(
            f"There is no preset for {name!r}, only for {', '.join(APPLIANCES)}. "
            f"Pass {alternative}."
        )
    return APPLIANCES[name]
