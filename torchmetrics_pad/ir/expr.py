"""Defines the nodes of the expression graph. Nodes are interned: equal ones are the same object."""

import hashlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache
from numbers import Real
from typing import Any, NamedTuple, NoReturn, Union

import numpy as np

from torchmetrics_pad._validation import is_sequence, to_builtin
from torchmetrics_pad.ir.runtime_constants import (
    ACTIVE_CONSTANTS,
    ConstantRef,
    get_recorder,
    memoize_while_recording,
)

type Operand = Expr | float | Sequence[float]


class FormulaError(TypeError):
    """A function cannot be traced. The message completes "`name` cannot be a score: "."""


class OperandError(FormulaError):
    """A formula uses a value that is not a number, such as a variable that is still None."""


class Axis(NamedTuple):
    """A dimension along which a value varies. Formulas declare one for the bins of a histogram.

    Args:
        name: A name that distinguishes the axis from the other axes of the formula.
        size: The number of bins. It is 0 for the rows and the outputs, whose sizes depend on the
            data.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> f.Axis("error_sign", 2).size
        2
    """

    name: str
    size: int = 0


ROWS, OUTPUTS = Axis("rows"), Axis("outputs")


class Op(Enum):
    """The operation of a node. A trailing comment describes the node's `attr`.

    The values are hashed into `Expr.digest`, which saved states contain, so they must not change.
    """

    __hash__ = object.__hash__  # That of `Enum` is a Python function, which slows every lookup.

    # Leaves
    CONSTANT = "constant"  # A float, a bool, or a tuple with one float per output
    RUNTIME_CONSTANT = "runtime_constant"  # A `ConstantRef`
    POSITION = "position"  # An `Axis`
    PLACEHOLDER = "reading"  # The name of an input in real units, and which value of it to read
    INPUT = "input"  # An `InputSpec`
    HAS_INPUT = "given"  # The name of an optional input
    SCALE = "scale"
    # Arithmetic
    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"
    NEGATE = "negate"
    ABS = "abs"
    MINIMUM = "minimum"
    MAXIMUM = "maximum"
    CEIL = "ceil"
    SQRT = "sqrt"
    EXP = "exp"
    LOG = "log"
    ERF = "erf"
    ATAN = "atan"
    # Comparison and logic
    LESS = "less"
    LESS_EQUAL = "at_most"
    EQUAL = "equal"
    AND = "and"
    OR = "or"
    NOT = "not"
    WHERE = "where"
    # Annotations, which evaluate to their first argument
    DEFINED_IF = "defined_if"
    CHECKED = "checked"  # A `Problem`
    FROZEN = "frozen"
    # Reductions and scans along an axis other than the rows
    SUM_OVER = "sum_over"  # An `Axis`
    MAX_OVER = "max_over"  # An `Axis`
    RUNNING_SUM = "running_sum"  # An `Axis`
    # Statistics, which reduce over the rows. Their first argument is a DOMAIN node.
    DOMAIN = "population"  # The `purpose` of a row-level domain, or None for an element-level one
    BIN = "bin"  # An `Axis`
    TOTAL = "total"
    STABLE_MEAN = "centre"
    COMOMENT = "comoment"
    AMAX = "amax"
    QUANTILE = "quantile"  # The quantile level
    RANK_CORRELATION = "rank_correlation"
    KENDALL_CORRELATION = "kendall_correlation"
    AUROC = "auroc"
    AVERAGE_PRECISION = "average_precision"
    # Operations that occur only in lowered graphs
    LOAD = "load"  # A `Load`
    FIELD = "field"  # A `StateField`
    AUX_INPUT = "extra"  # The row and the first column, in a table with a column per output
    PARTITION_COUNT = "cells"
    SYMBOL = "symbol"  # A variable of the generated code
    LITERAL = "literal"  # A number that is inlined in the generated code
    MULTIPLY_ADD = "multiply_add"
    AS_FLOAT32 = "as_float32"
    POWER_OF_TWO = "power_of_two"
    EXPONENT = "exponent"


CONSTANT_OPS = {Op.CONSTANT, Op.RUNTIME_CONSTANT}
REDUCE_OPS = {Op.SUM_OVER, Op.MAX_OVER}
RANK_STATISTICS = {Op.RANK_CORRELATION, Op.KENDALL_CORRELATION, Op.AUROC, Op.AVERAGE_PRECISION}
ORDER_STATISTICS = {Op.QUANTILE, *RANK_STATISTICS}
STATISTICS = {Op.TOTAL, Op.STABLE_MEAN, Op.COMOMENT, Op.AMAX, *ORDER_STATISTICS}
COMPARISONS = {Op.LESS, Op.LESS_EQUAL, Op.EQUAL}
_BOOLEAN_OPS = {*COMPARISONS, Op.AND, Op.OR, Op.NOT}
# These numbers and NaN are inlined in generated code, and so they are never runtime constants.
INLINE_CONSTANTS = frozenset([0, 1, -1, 2, 0.5, math.inf, -math.inf])

type _Operator = Callable[["Expr", Operand], "Expr"]


def _create_operators(op: Op) -> tuple[_Operator, _Operator]:
    """Return the special method of a numeric binary operation and its reflected counterpart."""
    return (
        lambda self, other: _build_node(op, (as_float(self), as_float(other)), None),
        lambda self, other: _build_node(op, (as_float(other), as_float(self)), None),
    )


def _create_logical_operator(op: Op) -> Callable[["Expr", Union["Expr", bool]], "Expr"]:
    return lambda self, other: apply_op(op, as_bool(self), as_bool(other))


class Expr:
    """A symbolic number or Boolean in a formula.

    Operators build new nodes instead of computing values. Formulas obtain expressions from their
    argument `x` and from the functions of `formula`; they never call this constructor.

    Attributes:
        op: The operation.
        args: The operands.
        attr: The static attribute of the operation, such as the value of a constant.
        axes: The axes along which the value varies.
        is_bool: Whether the value is a Boolean.
        digest: A hash of the whole subgraph, which is the same in every process.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> x = f.Sample()
        >>> isinstance(x.error**2, f.Expr)
        True
    """

    __slots__ = ("__weakref__", "args", "attr", "axes", "digest", "is_bool", "op")
    op: Op
    args: tuple["Expr", ...]
    attr: Any
    axes: frozenset[Axis]
    is_bool: bool
    digest: str

    __add__, __radd__ = _create_operators(Op.ADD)
    __sub__, __rsub__ = _create_operators(Op.SUBTRACT)
    __mul__, __rmul__ = _create_operators(Op.MULTIPLY)
    __truediv__, __rtruediv__ = _create_operators(Op.DIVIDE)
    __lt__, __gt__ = _create_operators(Op.LESS)
    __le__, __ge__ = _create_operators(Op.LESS_EQUAL)
    __and__ = __rand__ = _create_logical_operator(Op.AND)
    __or__ = __ror__ = _create_logical_operator(Op.OR)

    def __eq__(self, other: Operand) -> "Expr":  # type: ignore[override]
        return apply_op(Op.EQUAL, as_float(self), as_float(other))

    def __ne__(self, other: Operand) -> "Expr":  # type: ignore[override]
        return ~(self == other)

    def __xor__(self, other: "Expr") -> "Expr":
        return (self | other) & ~(self & other)

    def __invert__(self) -> "Expr":
        return apply_op(Op.NOT, as_bool(self))

    def __neg__(self) -> "Expr":
        return apply_op(Op.NEGATE, as_float(self))

    def __pos__(self) -> "Expr":
        return as_float(self)

    def __abs__(self) -> "Expr":
        """Return the absolute value. Python's built-in `abs` is equivalent.

        Args:
            self: The operand.

        Returns:
            The absolute value, whose gradient at 0 is 0.

        Example:
            >>> from torchmetrics_pad import formula as f
            >>> @f.score("Absolute error")
            ... def absolute_error(x):
            ...     return f.mean(f.abs(x.error))
            >>> absolute_error([1.0, 4.0], [2.0, 2.0]).item()
            1.5
        """
        return apply_op(Op.ABS, as_float(self))

    def __pow__(self, exponent: Operand) -> "Expr":
        return _build_power(as_float(self), as_float(exponent))

    def __rpow__(self, base: Operand) -> "Expr":
        return _build_power(as_float(base), as_float(self))

    def __bool__(self) -> NoReturn:
        raise FormulaError(
            "it branches on a value, with `if`, `and`, `or`, `min` or `max`. "
            "Use `where`, `&`, `|`, `minimum` or `maximum`"
        )

    def __iter__(self) -> NoReturn:
        raise FormulaError(
            "it loops over a value. A list of numbers is read as one value per output, "
            "unless its parameter is annotated as `Sequence[float]`"
        )

    __hash__ = object.__hash__
    __array_ufunc__ = None  # This makes NumPy scalars defer to the reflected operators.

    def __reduce__(self) -> tuple[Any, ...]:
        return intern_node, (self.op, self.args, self.attr, self.axes, self.is_bool)

    def __deepcopy__(self, memo: Any) -> "Expr":
        return self

    def __repr__(self) -> str:
        return f"<{self.op.value} {self.digest[:8]}>"


_NODES: weakref.WeakValueDictionary[str, Expr] = weakref.WeakValueDictionary()
_LOCK = threading.RLock()
_INTERN_LOGS: list[set[Expr]] = []  # One for each running call of `collect_interned_nodes`.
# A forked process must not inherit the lock from a thread that is tracing a formula.
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


def intern_node(
    op: Op, args: tuple[Expr, ...], attr: Any, axes: frozenset[Axis], is_bool: bool
) -> Expr:
    """Return the unique node with these attributes, creating it if necessary."""
    attr_key, axes_key = _to_nested_lists(attr), _to_nested_lists(tuple(sorted(axes)))
    key = (op.value, [arg.digest for arg in args], attr_key, axes_key, is_bool)
    digest = hashlib.blake2b(repr(key).encode(), digest_size=12).hexdigest()
    with _LOCK:
        if (node := _NODES.get(digest)) is None:
            node = _NODES[digest] = Expr()
            node.op, node.args, node.attr = op, args, attr
            node.axes, node.is_bool, node.digest = axes, is_bool, digest
        for nodes in _INTERN_LOGS:
            nodes.add(node)
    return node


def collect_interned_nodes(build_graph: Callable[[], Expr]) -> tuple[Expr, set[Expr]]:
    """Return the result of `build_graph`, and the inline constants and the nodes that it built."""
    nodes = {NAN, TRUE, FALSE, *_INLINE_NODES.values()}
    with _LOCK:
        _INTERN_LOGS.append(nodes)
        try:
            return build_graph(), nodes
        finally:
            _INTERN_LOGS.pop()


def _to_nested_lists(value: Any) -> Any:
    """Convert tuples to lists, so that digests do not depend on class names or field names."""
    return [_to_nested_lists(item) for item in value] if isinstance(value, tuple) else value


def create_leaf(op: Op, attr: Any = None, axes: Sequence[Axis] = (), is_bool: bool = False) -> Expr:
    """Return a node without operands."""
    return _intern_leaf(op, (), attr, frozenset(axes), is_bool)


_intern_leaf = memoize_while_recording(intern_node)


def create_constant(value: Any) -> Expr:
    """Return a scalar or per-output constant. Equal per-output values collapse to a scalar."""
    value = _normalize_constant(value)
    axes = frozenset([OUTPUTS] if isinstance(value, tuple) else [])
    return intern_node(Op.CONSTANT, (), value, axes, isinstance(value, bool))


def _normalize_constant(value: Any) -> float | bool | tuple[float, ...]:
    items = np.asarray(value).tolist()
    if isinstance(items, list):
        if any(item != items[0] for item in items):
            return tuple(map(float, items))
        items = items[0]
    return items if isinstance(items, bool) else float(items)


ZERO, ONE, NAN, TRUE, FALSE = map(create_constant, (0, 1, math.nan, True, False))
_INLINE_NODES: dict[object, Expr] = {value: create_constant(value) for value in INLINE_CONSTANTS}
_POSITIVE_FRACTION, _NEGATIVE_FRACTION = map(create_constant, (1.5, -1.5))


def _create_number(value: float | bool | tuple[float, ...]) -> Expr:
    """Return the constant `value`, which is a runtime constant while those are recorded."""
    if (node := _INLINE_NODES.get(value)) is not None:
        if type(value) is bool:
            return TRUE if value else FALSE
        is_negative_zero = type(value) is float and not value and math.copysign(1, value) < 0
        return create_constant(value) if is_negative_zero else node
    if value != value:
        return NAN
    if (constants := ACTIVE_CONSTANTS.get()) is None or not constants.is_recording:
        return create_constant(value)
    return _get_runtime_constant(constants.record(value), type(value) is tuple)


@cache
def _get_runtime_constant(slot: int, is_per_output: bool) -> Expr:
    return create_leaf(Op.RUNTIME_CONSTANT, ConstantRef(slot), [OUTPUTS] if is_per_output else [])


def get_constant_value(constant: Expr) -> Any:
    """Return the value of a constant, or the active value of a runtime constant."""
    if constant.op is Op.CONSTANT:
        return constant.attr
    return ACTIVE_CONSTANTS.get().read(constant.attr)


def map_constant(function: Callable[..., Any], constant: Expr, *args: Any) -> Expr:
    """Return the constant `function(value, *args)`, which is computed on the host."""
    if constant.op is Op.CONSTANT:
        return create_constant(function(constant.attr, *args))
    args = tuple(_normalize_constant(arg) if type(arg) is tuple else arg for arg in args)
    is_per_output = constant.axes or any(type(arg) is tuple for arg in args)
    reference = ConstantRef(constant.attr.slot, function, args)
    return create_leaf(Op.RUNTIME_CONSTANT, reference, [OUTPUTS] if is_per_output else [])


def as_expr(value: Any) -> Expr:
    """Convert a number or a sequence of numbers to a constant. An `Expr` is returned unchanged."""
    if isinstance(value, Expr):
        return value
    if type(value) in (float, int):
        return _create_number(float(value))
    value = to_builtin(value)
    items = value if is_sequence(value) else [value]
    if not items or not all(type(item) is float or isinstance(item, Real) for item in items):
        raise OperandError(
            f"it uses {value!r}, which is neither a number nor a value of the formula"
        )
    return _create_number(_normalize_constant(value))


def as_float(value: Operand) -> Expr:
    """Convert `value` to a numeric node. A Boolean becomes 1 or 0."""
    if type(value) is float or type(value) is int:
        return _create_number(float(value))
    node = value if type(value) is Expr else as_expr(value)
    return apply_op(Op.WHERE, node, ONE, ZERO) if node.is_bool else node


def as_bool(value: Expr | bool) -> Expr:
    """Convert `value` to a Boolean node. A number raises `FormulaError`."""
    if not (node := as_expr(value)).is_bool:
        raise FormulaError("it uses a number as a condition. Compare it first, as in `(a > 0) & b`")
    return node


def where(condition: Expr | bool, chosen: Operand, otherwise: Operand) -> Expr:
    """Select between two values. A NaN in the unselected one affects neither result nor gradient.

    Args:
        condition: A Boolean expression, such as a comparison.
        chosen: The result where `condition` is true.
        otherwise: The result where `condition` is false.

    Returns:
        The selected value, which is a Boolean if both alternatives are.

    Raises:
        TypeError: If `condition` is not a Boolean.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Overshoot")
        ... def overshoot(x):
        ...     return f.mean(f.where(x.error > 0, x.error, 0))
        >>> overshoot([1.0, 5.0], [2.0, 2.0]).item()
        1.5
    """
    condition, if_true, if_false = as_bool(condition), as_expr(chosen), as_expr(otherwise)
    if if_true.is_bool and if_false.is_bool:
        return (condition & if_true) | (~condition & if_false)
    return _build_node(Op.WHERE, (condition, as_float(if_true), as_float(if_false)), None)


def apply_op(op: Op, *args: Expr, attr: Any = None) -> Expr:
    """Return the node for an operation, or a simpler node with the same value."""
    return _build_node(op, args, attr)


@memoize_while_recording
def _build_node(op: Op, args: tuple[Expr, ...], attr: Any) -> Expr:
    if (simplified := _simplify_op(op, args)) is not None:
        return simplified
    axes = frozenset().union(*(arg.axes for arg in args))
    if op in REDUCE_OPS:
        axes -= {attr}
    elif op in STATISTICS:
        bins = {arg.attr for arg in args if arg.op is Op.BIN}
        axes = frozenset(bins if args[0].attr else {*bins, OUTPUTS})
    return intern_node(op, args, attr, axes, op in _BOOLEAN_OPS)


_CONSTANT_FOLDERS: dict[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.DIVIDE: np.divide,
    Op.NEGATE: np.negative,
    Op.ABS: np.abs,
    Op.MINIMUM: np.minimum,
    Op.MAXIMUM: np.maximum,
    Op.CEIL: np.ceil,
    Op.SQRT: np.sqrt,
    Op.LESS: np.less,
    Op.LESS_EQUAL: np.less_equal,
    Op.EQUAL: np.equal,
    Op.NOT: np.logical_not,
}
_IDENTITY_ELEMENTS = {
    Op.ADD: ZERO,
    Op.SUBTRACT: ZERO,
    Op.MULTIPLY: ONE,
    Op.DIVIDE: ONE,
    Op.AND: TRUE,
    Op.OR: FALSE,
}


def _simplify_op(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    """Apply constant folding and algebraic identities, or return None if none applies.

    Every rule also holds for NaN and infinity, so `x * 0` is not simplified.
    """
    first, last = args[0], args[-1]
    if op in _CONSTANT_FOLDERS and first.op in CONSTANT_OPS and last.op in CONSTANT_OPS:
        is_static = first.op is last.op is Op.CONSTANT
        if is_static or get_recorder():
            with np.errstate(all="ignore"):
                value = _CONSTANT_FOLDERS[op](*map(get_constant_value, args))
            if op not in _BOOLEAN_OPS or not value.ndim:
                value = _normalize_constant(value)
                return create_constant(value) if is_static else _create_number(value)
    if op in (Op.ADD, Op.MULTIPLY, Op.AND, Op.OR) and first is _IDENTITY_ELEMENTS[op]:
        return last
    if last is _IDENTITY_ELEMENTS.get(op):
        return first
    if op in (Op.AND, Op.OR):
        absorbing_element = FALSE if op is Op.AND else TRUE
        if first is absorbing_element or last is absorbing_element:
            return absorbing_element
        if first is last:
            return first
    if op in (Op.NOT, Op.NEGATE) and first.op is op:
        return first.args[0]
    if op is Op.WHERE and (first is TRUE or first is FALSE or args[1] is last):
        return args[1] if first is TRUE else last
    return None


@memoize_while_recording
def _build_power(base: Expr, exponent: Expr) -> Expr:
    """Expand `base ** exponent` into primitive operations."""
    is_scalar = exponent.op in CONSTANT_OPS and not exponent.axes
    constant = get_constant_value(exponent) if is_scalar else math.nan
    if constant == 0.5:
        return apply_op(Op.SQRT, base)
    if constant == 0:
        return ONE
    if constant == 1:
        return base
    if constant.is_integer() and abs(constant) <= 64:
        if constant < 0:
            return _build_power(1 / base, -exponent)
        half_power = base ** (constant // 2)
        return half_power * half_power * base if constant % 2 else half_power * half_power
    if constant % 1 > 0:  # All fractions of one sign have the same special cases.
        fraction = _POSITIVE_FRACTION if constant > 0 else _NEGATIVE_FRACTION
        return _build_general_power(base, exponent, fraction)
    return _build_general_power(base, exponent, exponent)


@memoize_while_recording
def _build_general_power(base: Expr, exponent: Expr, proxy: Expr) -> Expr:
    """Return `base ** exponent`, with the special cases of C's `pow`.

    `proxy` selects the special cases. It is `exponent`, or a constant that has the same ones.
    """
    magnitude, is_integer = abs(base), apply_op(Op.CEIL, proxy) == proxy
    is_odd = is_integer & (apply_op(Op.CEIL, proxy / 2) != proxy / 2)
    value = apply_op(Op.EXP, exponent * apply_op(Op.LOG, magnitude))
    value = where(magnitude == 0, where(proxy > 0, 0, abs(proxy) * math.inf), value)
    value = where((magnitude == 1) & (abs(proxy) == math.inf), 1, value)
    value = where(is_odd & ((base < 0) | (1 / base < 0)), -value, value)
    value = where((base < 0) & (magnitude < math.inf) & ~is_integer, NAN, value)
    return where((proxy == 0) | ((base == 1) & (proxy != proxy)), 1, value)
