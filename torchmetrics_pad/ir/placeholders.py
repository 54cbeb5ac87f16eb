"""The symbolic inputs of a formula, and queries for the inputs that a graph reads."""

import keyword
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchmetrics_pad.ir.expr import OUTPUTS, ROWS, Axis, Expr, FormulaError, Op, create_leaf
from torchmetrics_pad.ir.runtime_constants import get_recorder
from torchmetrics_pad.ir.traversal import find_nodes, toposort

# The members of an ensemble. Each batch determines their number, up to `MAX_MEMBER_COUNT`.
MEMBERS = Axis("ensemble members")
MAX_MEMBER_COUNT = 128  # Kernel size grows with the number of members.

_RESERVED_NAMES = ("preds", "target", "mask", "weight", "group", "position", "loss", "self")
# This relative tolerance exceeds the rounding error of a float32 `linspace`.
_LEVEL_TOLERANCE = 1e-6


class InputSpec(NamedTuple):
    """An additional argument of `update` that a formula reads. See `Sample.input`."""

    name: str
    per_row: bool = False
    optional: bool = False
    is_label: bool = False


class Quantile(NamedTuple):
    """One predicted quantile: its `level`, and all `levels` that the formula declared with it."""

    level: float
    levels: tuple[float, ...]


class Sample:
    """The symbolic argument `x` of a formula, which represents one output of one row.

    Attributes:
        preds: The prediction in real units, that is, after `scale`, `offset` and `clamp`.
        target: The target in real units.
        error: `preds - target`.
        members: The members of an ensemble in real units, which vary along `member_axis`. A
            formula that reads them declares that `preds` holds them on an additional last axis,
            and `x.preds` then refers to their mean.
        member_axis: The axis of `members`, for `sum_over`, `max_over` and `position`. The members
            are in ascending order along it.

    Example:
        >>> from torchmetrics_pad import formula as f
        >>> @f.score("Relative bias")
        ... def relative_bias(x: f.Sample):
        ...     return f.ratio(f.total(x.error), f.total(x.target))
        >>> relative_bias([2.0, 4.0], [2.0, 2.0]).item()
        0.5
    """

    preds = create_leaf(Op.PLACEHOLDER, ("preds", None), [ROWS, OUTPUTS])
    target = create_leaf(Op.PLACEHOLDER, ("target", None), [ROWS, OUTPUTS])
    error = preds - target
    members = create_leaf(Op.PLACEHOLDER, ("preds", "members"), [ROWS, OUTPUTS, MEMBERS])
    member_axis = MEMBERS

    def input(
        self,
        name: str,
        *,
        per_row: bool = False,
        optional: bool = False,
        is_label: bool = False,
        is_prediction: bool = False,
    ) -> Expr:
        """Declare an additional argument of `update`.

        Args:
            name: The name of the argument, and of the step output that the callback passes to it.
            per_row: Whether it has one value per row instead of one per element.
            optional: Whether it may be omitted, in which case it is 0. See `given`.
            is_label: Whether a NaN in it marks a missing label, as a NaN in the target does.
            is_prediction: Whether it is converted to real units as `preds` is, by `scale`,
                `offset`, `clamp` and `zero_below`.

        Returns:
            The value. Without `is_prediction` it is unscaled, except that an input named "std" is
            multiplied by `abs(scale)`.

        Raises:
            TypeError: If `name` is reserved or is not an identifier.

        Example:
            >>> from torchmetrics_pad import formula as f
            >>> @f.score("Cost error")
            ... def cost_error(x):
            ...     return f.mean(abs(x.error) * x.input("price"))
            >>> cost_error([3.0, 4.0], [2.0, 2.0], price=[1.0, 3.0]).item()
            3.5
        """
        if not name.isidentifier() or keyword.iskeyword(name) or name in _RESERVED_NAMES:
            raise FormulaError(
                f"an input is named {name!r}, which is reserved or not an identifier. Rename it"
            )
        axes = [ROWS] if per_row else [ROWS, OUTPUTS]
        spec = InputSpec(name, per_row, optional, is_label)
        if is_prediction:
            return create_leaf(Op.PLACEHOLDER, (name, spec), axes)
        value = create_leaf(Op.INPUT, spec, axes)
        return value * abs(create_leaf(Op.SCALE, None, [OUTPUTS])) if name == "std" else value

    def given(self, name: str) -> Expr:
        """Test whether the batch includes an optional input.

        Args:
            name: The name of an input that is declared with `optional=True`.

        Returns:
            A Boolean expression that is true if the input was passed.

        Example:
            >>> from torchmetrics_pad import formula as f
            >>> @f.score("Cost error")
            ... def cost_error(x):
            ...     price = f.where(x.given("price"), x.input("price", optional=True), 1)
            ...     return f.mean(abs(x.error) * price)
            >>> cost_error([3.0, 4.0], [2.0, 2.0]).item()
            1.5
        """
        return create_leaf(Op.HAS_INPUT, name, is_bool=True)

    def quantiles(self, levels: Iterable[float]) -> list[Expr]:
        """Declare that `preds` holds predicted quantiles on an additional last axis.

        `x.preds` then refers to the median.

        Args:
            levels: The quantile levels, in the order of that axis.

        Returns:
            The predicted quantile for every level, in real units.

        Example:
            >>> from torchmetrics_pad import formula as f
            >>> @f.score("Interval width")
            ... def width(x):
            ...     low, high = x.quantiles([0.1, 0.9])
            ...     return f.mean(high - low)
            >>> width([[1.0, 3.0], [0.0, 4.0]], [2.0, 2.0]).item()
            3.0
        """
        levels = _replace_recorded_levels(tuple(map(float, levels)))
        return [
            create_leaf(Op.PLACEHOLDER, ("preds", Quantile(level, levels)), [ROWS, OUTPUTS])
            for level in levels
        ]


def _replace_recorded_levels(levels: tuple[float, ...]) -> tuple[float, ...]:
    """While constants are recorded, return levels that identify only the median and each index.

    Only the formula's first declaration is replaced, so `collect_quantile_levels` rejects a graph
    that would have to match the levels of two.
    """
    if (recorder := get_recorder()) is None:
        return levels
    recorder.levels = recorder.levels or levels
    if levels != recorder.levels:
        return levels
    indices, median_index = map(levels.index, levels), find_level_index(levels, 0.5)
    return tuple(0.5 if index == median_index else -1.0 - index for index in indices)


def collect_inputs(roots: Iterable[Expr]) -> tuple[InputSpec, ...]:
    """Return the additional inputs that `roots` read. Conflicting declarations raise an error."""
    inputs: dict[str, InputSpec] = {}
    for node in find_nodes(roots, Op.INPUT, Op.PLACEHOLDER):
        spec = node.attr if node.op is Op.INPUT else node.attr[1]
        if isinstance(spec, InputSpec) and inputs.setdefault(spec.name, spec) != spec:
            raise ValueError(
                f"Two scores read `{spec.name}` in different ways: as {spec} and as "
                f"{inputs[spec.name]}. Use the same declaration, or rename one input."
            )
    return tuple(inputs.values())


def reads_members(roots: Iterable[Expr]) -> bool:
    """Return whether `roots` require `preds` to hold the members of an ensemble."""
    return any(MEMBERS in node.axes or node.attr == MEMBERS for node in toposort(roots))


def find_level_index(levels: Sequence[float], level: float) -> int | None:
    """Return the index of `level` in `levels`, allowing for rounding, or None if it is absent."""
    index = min(range(len(levels)), key=lambda index: abs(levels[index] - level), default=None)
    is_match = index is not None and math.isclose(levels[index], level, rel_tol=_LEVEL_TOLERANCE)
    return index if is_match else None


def collect_quantile_levels(
    roots: Iterable[Expr], declared_levels: tuple[float, ...] = ()
) -> tuple[float, ...]:
    """Return the quantile levels that `preds` must hold, or () for point predictions.

    The result is the longest declaration, and every other one must be a proper subset of it.
    """
    placeholders = find_nodes(roots, Op.PLACEHOLDER)
    declarations = {
        node.attr[1].levels for node in placeholders if isinstance(node.attr[1], Quantile)
    }
    declarations |= {declared_levels} if declared_levels else set()
    levels: tuple[float, ...] = max(declarations, key=len, default=())
    if any(
        len(subset) == len(levels) or None in (find_level_index(levels, level) for level in subset)
        for subset in declarations - {levels}
    ):
        raise ValueError(
            f"The scores expect different `quantiles`: {sorted(declarations)}. "
            "Pass the same levels to all of them."
        )
    has_median = find_level_index(levels, 0.5) is not None
    if levels and not has_median and any(node is Sample.preds for node in placeholders):
        raise ValueError(
            f"A score of point predictions uses the median, but `quantiles` is {list(levels)}. "
            "Add 0.5, or remove that score."
        )
    return levels
