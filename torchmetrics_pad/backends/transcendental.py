"""Transcendental functions, minimum and maximum as graphs of simpler operations.

Calls into the C library would not be vectorized. Each polynomial interpolates the `math` module's
function at import time, so there are no tables of coefficients. The error is about 1e-14.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from torchmetrics_pad.ir import ops
from torchmetrics_pad.ir.expr import NAN, Expr, Op, apply_op, create_leaf, where
from torchmetrics_pad.lowering.moments import multiply_add

ROUNDING_CONSTANT = 1.5 * 2**52  # Adding it rounds a float64 to an integer.


def minimum(a: Expr, b: Expr) -> Expr:
    a, b = (b, a) if a.op is Op.CONSTANT else (a, b)
    return _propagate_nan(b, where(b < a, b, a))


def maximum(a: Expr, b: Expr) -> Expr:
    a, b = (b, a) if a.op is Op.CONSTANT else (a, b)
    return _propagate_nan(b, where(b > a, b, a))


def exp(x: Expr) -> Expr:
    low, high = _create_literal(-746), _create_literal(710)  # The result saturates here.
    x = where(x < low, low, where(x > high, high, x))
    power = _round_product(x, 1 / math.log(2))
    remainder = multiply_add(power, _create_literal(-math.log(2)), x)
    expm1_ratio = _interpolate(lambda r: math.expm1(r) / r if r else 1, remainder, -0.35, 0.35, 9)
    half = _round_product(power, 0.5)  # Scaling in two steps reaches both ends of the range.
    value = multiply_add(expm1_ratio, remainder, _create_literal(1)) * apply_op(
        Op.POWER_OF_TWO, half
    )
    return value * apply_op(Op.POWER_OF_TWO, power - half)


def log(x: Expr) -> Expr:
    is_tiny = x < _create_literal(1e-290)
    scaled = where(is_tiny, x * _create_literal(2.0**128), x)
    power = apply_op(Op.EXPONENT, scaled * _create_literal(math.sqrt(0.5))) + 1
    # The mantissa lies between √½ and √2.
    mantissa = scaled * apply_op(Op.POWER_OF_TWO, 2 - power) * _create_literal(0.25)
    series = _interpolate_odd(math.atanh, (mantissa - 1) / (mantissa + 1), 0.172, degree=6)
    power = where(is_tiny, power - _create_literal(128), power)
    value = where(
        x < math.inf, multiply_add(power, _create_literal(math.log(2)), series + series), x
    )
    return where(x > 0, value, where(x == 0, -math.inf, NAN))


def erf(x: Expr) -> Expr:
    def compute_scaled_erfc(transformed: float) -> float:
        point = 3 / transformed - 3
        return math.erfc(point) * math.exp(point * point)

    magnitude, three, six = abs(x), _create_literal(3), _create_literal(6)  # erf(6) is 1.
    transformed = three / (three + where(magnitude > six, six, magnitude))
    far = 1 - ops.exp(-(x * x)) * _interpolate(compute_scaled_erfc, transformed, 1 / 3, 0.97, 15)
    near = _interpolate_odd(math.erf, x, 0.1, degree=4)
    return where(magnitude < _create_literal(0.1), near, where(x < 0, -far, far))


def atan(x: Expr) -> Expr:
    if x.op is Op.SQRT and x.args[0].op is Op.DIVIDE:
        # In a half-angle formula, exchanging the quotient's operands saves the reciprocal.
        a, b = x.args[0].args
        is_steep = abs(a) > abs(b)
        return _build_slope_angle(ops.sqrt(where(is_steep, b, a) / where(is_steep, a, b)), is_steep)
    is_steep = abs(x) > 1
    angle = _build_slope_angle(where(is_steep, 1 / abs(x), abs(x)), is_steep)
    return where(x < 0, -angle, angle)


def _build_slope_angle(slope: Expr, is_reciprocal: Expr) -> Expr:
    """Return the arctangent of a `slope` between 0 and 1, or that of its reciprocal."""
    angle = _interpolate_odd(math.atan, slope, 1, degree=17)
    return where(is_reciprocal, _create_literal(math.pi / 2) - angle, angle)


def _propagate_nan(operand: Expr, result: Expr) -> Expr:
    is_number = operand.op is Op.CONSTANT and not np.isnan(operand.attr).any()
    return result if is_number else where(operand != operand, operand, result)


def _create_literal(value: float) -> Expr:
    return create_leaf(Op.LITERAL, float(value))


def _round_product(x: Expr, factor: float) -> Expr:
    return multiply_add(
        x, _create_literal(factor), _create_literal(ROUNDING_CONSTANT)
    ) - _create_literal(ROUNDING_CONSTANT)


def _interpolate_odd(
    function: Callable[[float], float], x: Expr, limit: float, degree: int
) -> Expr:
    """Approximate an odd function on ±`limit` as x·P(x²), which stays accurate near 0."""

    def divide_by_argument(square: float) -> float:
        return function(math.sqrt(square)) / math.sqrt(square)

    return x * _interpolate(divide_by_argument, x * x, 0, limit**2, degree)


def _interpolate(
    function: Callable[[float], float], x: Expr, low: float, high: float, degree: int
) -> Expr:
    middle, radius = (low + high) / 2, (high - low) / 2
    series = chebyshev.chebinterpolate(
        np.vectorize(lambda u: function(middle + radius * u)), degree
    )
    terms = [_create_literal(coefficient) for coefficient in chebyshev.cheb2poly(series)]
    power = multiply_add(x, _create_literal(1 / radius), _create_literal(-middle / radius))
    # Estrin's scheme has shorter dependency chains than Horner's.
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        combined = [multiply_add(high, power, low) for low, high in pairs]
        terms, power = combined + terms[2 * len(combined) :], power * power
    return terms[0]
