"""Unrolls the reductions over an ensemble's members, once a batch has determined their number.

The result has no member axis, so the backends and the derivatives need no support for one.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial, reduce

from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.expr import (
    OUTPUTS,
    REDUCE_OPS,
    ROWS,
    Expr,
    Op,
    apply_op,
    create_constant,
    create_leaf,
    where,
)
from torchmetrics_pad.ir.ops import any_over
from torchmetrics_pad.ir.placeholders import MEMBERS, Sample

_MEMBER_INDEX = create_leaf(Op.POSITION, MEMBERS, [MEMBERS])
_BINARY_OPS = {Op.SUM_OVER: Op.ADD, Op.MAX_OVER: Op.MAXIMUM}


class MemberUnroller:
    """Rewrites graphs in terms of one placeholder for each of `member_count` members."""

    def __init__(self, member_count: int) -> None:
        self._members = [
            create_leaf(Op.PLACEHOLDER, ("preds", index), [ROWS, OUTPUTS])
            for index in range(member_count)
        ]
        self._mean = reduce(Expr.__add__, self._members) / member_count

    def unroll(self, roots: Sequence[Expr]) -> list[Expr]:
        """Return `roots` without the member axis, and with the members' mean for `x.preds`.

        A root that varies by member is the condition of an input check, which all must satisfy.
        """
        roots = [~any_over(~root, MEMBERS) if MEMBERS in root.axes else root for root in roots]
        return traversal.rewrite_graph(roots, self._unroll_node)

    @cached_property
    def _sorted_members(self) -> list[Expr]:
        members = list(self._members)
        for low, high in generate_sorting_network(len(members)):
            a, b = members[low], members[high]
            members[low], members[high] = where(b < a, b, a), where(b < a, a, b)
        return members

    def _unroll_node(self, node: Expr, args: list[Expr]) -> Expr | None:
        if node is Sample.preds:
            return self._mean
        if node.op not in REDUCE_OPS or node.attr != MEMBERS:
            return None
        # Only a term that reads the index of its member depends on their order.
        positions = traversal.find_nodes(args, Op.POSITION)
        needs_order = any(position is _MEMBER_INDEX for position in positions)
        members = self._sorted_members if needs_order else self._members
        terms = (_substitute_member(args[0], *pair) for pair in enumerate(members))
        return reduce(partial(apply_op, _BINARY_OPS[node.op]), terms)


def _substitute_member(term: Expr, index: int, member: Expr) -> Expr:
    replacements = {Sample.members: member, _MEMBER_INDEX: create_constant(index)}
    (result,) = traversal.rewrite_graph(
        [term],
        lambda node, _: replacements.get(node),
        stop=lambda node: MEMBERS not in node.axes,
    )
    return result


def generate_sorting_network(size: int) -> Iterator[tuple[int, int]]:
    """Yield the index pairs that Batcher's odd-even merge sort compares, in order.

    There are O(size log² size) pairs: 1,104 for 100 values, which have 4,950 pairs in all. The
    recursion is depth first, so that consecutive comparisons reuse the values in registers.
    """

    def merge(indices: range) -> Iterator[tuple[int, int]]:
        if len(indices) == 2:
            yield indices[0], indices[1]
        else:
            yield from merge(indices[::2])
            yield from merge(indices[1::2])
            yield from zip(indices[1:-1:2], indices[2::2], strict=True)

    def sort(indices: range) -> Iterator[tuple[int, int]]:
        if len(indices) > 1:
            yield from sort(indices[: len(indices) // 2])
            yield from sort(indices[len(indices) // 2 :])
            yield from merge(indices)

    # The padding up to a power of two acts as infinity, which no comparison moves.
    padded_size = 1 << (size - 1).bit_length()
    return (pair for pair in sort(range(padded_size)) if pair[1] < size)
