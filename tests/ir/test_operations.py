"""Tests every operation of `formula` on every backend, over the full float64 range."""

import operator

import numpy as np
import pytest
import torch
from scipy import special

from torchmetrics_pad import formula as f

POSITIVE_OPERANDS = np.r_[
    5e-324, 1e-310, 2.3e-308, np.geomspace(1e-300, 1e300, 25), np.linspace(0.05, 6.5, 40),
    1, 2, 3, 27.3, 709, 709.9, 745, 746, 1.79e308, np.inf,
]  # fmt: skip
UNARY_OPERANDS = np.r_[POSITIVE_OPERANDS, -POSITIVE_OPERANDS, 0.0, -0.0, np.nan]
BINARY_OPERANDS = np.array(
    [-np.inf, -1e300, -3, -1, -0.5, 0, 1e-300, 0.5, 1, 2, 3, 1e300, np.inf, np.nan]
)

# Each entry is the operation and its reference implementation.
UNARY_OPS = {
    "abs": (abs, np.abs),
    "negate": (operator.neg, np.negative),
    "sqrt": (f.sqrt, np.sqrt),
    "exp": (f.exp, np.exp),
    "log": (f.log, np.log),
    "erf": (f.erf, special.erf),
    "sigmoid": (f.sigmoid, special.expit),
    "atan": (f.atan, np.arctan),
    "ceil": (f.ceil, np.ceil),
    "isnan": (f.isnan, np.isnan),
    **{
        f"** {exponent}": (lambda base, exponent=exponent: base**exponent,) * 2
        for exponent in (1, 2, 3, -1, -2, 0.5, 1.5, -0.3, 7)
    },
    "2 **": (lambda exponent: 2**exponent,) * 2,
}
BINARY_OPS = {
    **{
        name: (getattr(operator, name),) * 2
        for name in ("add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne")
    },
    "minimum": (f.minimum, np.minimum),
    "maximum": (f.maximum, np.maximum),
    "where": (lambda a, b: f.where(a > 0, a, b), lambda a, b: np.where(a > 0, a, b)),
    "logic": (lambda a, b: (a > 0) & ~(b > 1) | (a == b),) * 2,
}


def assert_matches_reference(operation, reference, operands, backend, device):
    """Evaluate one row with one output per operand, so that every total has a single term."""

    @f.score("Operation")
    def operation_total(x):
        return f.total(operation(*map(x.input, operands)))

    zeros = torch.zeros(1, len(operands["a"]), dtype=torch.float64, device=device)
    inputs = {name: torch.tensor(values, device=device)[None] for name, values in operands.items()}
    actual = operation_total(zeros, zeros, **inputs, reduction="none", backend=backend)
    with np.errstate(all="ignore"):
        expected = reference(*operands.values()).astype(float)
    np.testing.assert_allclose(actual.cpu(), expected, rtol=1e-12, atol=1e-307, equal_nan=True)


@pytest.mark.parametrize("name", UNARY_OPS)
@pytest.mark.slow_interpreted
def test_unary_operation_matches_reference(name, any_backend, device):
    assert_matches_reference(*UNARY_OPS[name], {"a": UNARY_OPERANDS}, any_backend, device)


@pytest.mark.parametrize("name", BINARY_OPS)
@pytest.mark.slow_interpreted
def test_binary_operation_matches_reference(name, any_backend, device):
    a, b = (grid.ravel() for grid in np.meshgrid(BINARY_OPERANDS, BINARY_OPERANDS))
    assert_matches_reference(*BINARY_OPS[name], {"a": a, "b": b}, any_backend, device)


@pytest.mark.parametrize("name", sorted(UNARY_OPS.keys() - {"ceil", "isnan"}))
def test_gradient_inside_and_outside_statistic_matches_finite_differences(
    name, any_backend, device
):
    operation, reference = UNARY_OPS[name]

    @f.score("Nested operation")
    def nested_operation(x):
        return operation(f.mean(abs(operation(x.preds))))

    preds = torch.linspace(0.3, 1.4, 8, dtype=torch.float64, device=device).requires_grad_()
    value = nested_operation(preds, preds.detach(), backend=any_backend)
    (gradient,) = torch.autograd.grad(value, preds)

    def evaluate_reference(values):
        return reference(abs(reference(values)).mean(-1))

    point, steps = preds.numpy(force=True), 1e-6 * np.eye(8)
    np.testing.assert_allclose(value.item(), evaluate_reference(point), rtol=1e-12)
    expected = (evaluate_reference(point + steps) - evaluate_reference(point - steps)) / 2e-6
    np.testing.assert_allclose(gradient.cpu(), expected, rtol=1e-5, atol=1e-7)
