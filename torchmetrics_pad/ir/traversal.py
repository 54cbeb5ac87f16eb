"""Traverses and rewrites expression graphs."""

from collections.abc import Callable, Iterable, Sequence

from torchmetrics_pad.ir.expr import STATISTICS, Expr, Op, apply_op

type NodePredicate = Callable[[Expr], bool]
type RewriteRule = Callable[[Expr, list[Expr]], Expr | None]


def is_statistic(node: Expr) -> bool:
    """Return whether `node` is a reduction over the rows."""
    return node.op in STATISTICS


def _is_leaf(node: Expr) -> bool:
    return not node.args


def toposort(roots: Iterable[Expr], stop: NodePredicate = _is_leaf) -> list[Expr]:
    """Return every node once, after its arguments. Nodes that satisfy `stop` count as leaves."""
    ordered: dict[Expr, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, is_expanded = stack.pop()
        if node in ordered:
            continue
        if is_expanded or stop(node):
            ordered[node] = None
        else:
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(ordered)


def find_nodes(roots: Iterable[Expr], *ops: Op) -> list[Expr]:
    """Return the nodes whose operation is one of `ops`, in topological order."""
    return [node for node in toposort(roots) if node.op in ops]


def find_statistics(roots: Iterable[Expr]) -> list[Expr]:
    """Return the outermost statistics of `roots`."""
    return [node for node in toposort(roots, is_statistic) if is_statistic(node)]


def rewrite_graph(
    roots: Sequence[Expr], rule: RewriteRule, stop: NodePredicate = _is_leaf
) -> list[Expr]:
    """Rebuild `roots` bottom-up. Nodes that satisfy `stop` count as leaves.

    `rule` receives an original node and its rewritten arguments. It returns a replacement, or None
    to apply the node's operation to those arguments.
    """
    rewritten: dict[Expr, Expr] = {}
    for node in toposort(roots, stop):
        args = [] if stop(node) else [rewritten[arg] for arg in node.args]
        if (replacement := rule(node, args)) is not None:
            rewritten[node] = replacement
        elif all(arg is original for arg, original in zip(args, node.args, strict=False)):
            rewritten[node] = node
        else:
            rewritten[node] = apply_op(node.op, *args, attr=node.attr)
    return [rewritten[root] for root in roots]


def deduplicate(nodes: Iterable[Expr]) -> tuple[Expr, ...]:
    """Return the distinct nodes in order of first occurrence."""
    return tuple(dict.fromkeys(nodes))
