"""Bounds the rounding error of stored inputs, so that it does not decide comparisons.

For example, 0 W standardized in float32 is rescaled to ±1e-5 W, and 0.7 is stored as 0.699999988.
A value within the rounding margin of a constant is therefore treated as equal to that constant.
"""

from typing import Any

import numpy as np
import torch

from torchmetrics_pad.lowering.options import Numbers

type Array = np.ndarray[Any, Any]


def get_source_dtypes(dtype: torch.dtype) -> list[torch.dtype]:
    """Return the dtypes that an input may have been rounded to. Float64 is often upcast float32."""
    if dtype is torch.float64:
        return [torch.float64, torch.float32]
    return [dtype if dtype.is_floating_point else torch.float64]


def round_to_dtype(value: Numbers | Array, dtype: torch.dtype) -> Array:
    """Return the nearest value that the floating-point `dtype` can represent."""
    ulp = _compute_ulp(value, dtype)
    with np.errstate(all="ignore"):
        nearest = np.where(np.isfinite(value), np.round(value / ulp) * ulp, value)
        return np.where(abs(nearest) > torch.finfo(dtype).max, nearest * np.inf, nearest)


@np.errstate(all="ignore")
def compute_margin(constant: Numbers, dtype: torch.dtype, scale: Numbers, offset: Numbers) -> Array:
    """Return the margin around `constant`, in real units, for inputs stored as `dtype`."""

    def compute_error(value: Numbers, dtype: torch.dtype) -> Array:
        return np.asarray(np.nan_to_num(abs(round_to_dtype(value, dtype) - value), posinf=0))

    if np.all(np.equal(scale, 1)) and not np.any(offset):
        return compute_error(constant, dtype)
    # Standardization rounds the constant, the offset, the scale, the difference and the quotient.
    distance = np.nan_to_num(abs(np.subtract(constant, offset)), posinf=0)
    math_dtype = torch.promote_types(dtype, torch.float32) if dtype.itemsize > 1 else torch.float32
    operand_error = compute_error(constant, math_dtype) + compute_error(offset, math_dtype)
    margin = operand_error + 2 * torch.finfo(math_dtype).eps * distance
    margin += torch.finfo(torch.float64).eps * np.abs(offset)  # The inverse transform rounds too.
    if math_dtype is dtype:
        return np.asarray(margin)
    # In half precision, the margin is just under one ULP. At a power of two, the smaller is used.
    ulp = _compute_ulp(np.nextafter(distance / np.abs(scale), 0), dtype)
    return np.asarray(np.maximum(margin, 0.99 * ulp * np.abs(scale)))


def _compute_ulp(value: Numbers | Array, dtype: torch.dtype) -> Array:
    """Return the unit in the last place: the spacing of `dtype` at the magnitude of `value`."""
    limits = torch.finfo(dtype)
    magnitude = np.maximum(np.abs(value), limits.smallest_normal)
    return np.asarray(np.ldexp(limits.eps, np.frexp(magnitude)[1] - 1))
