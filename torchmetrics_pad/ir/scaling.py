"""Determines how a score scales when every row is replicated."""

import math

from torchmetrics_pad.ir.expr import COMPARISONS, NAN, ZERO, Expr, Op
from torchmetrics_pad.ir.traversal import is_statistic, toposort

_ADDITIVE_STATISTICS = {Op.TOTAL, Op.COMOMENT}
_DEGREE_PRESERVING_OPS = {
    *(Op.ADD, Op.SUBTRACT, Op.NEGATE, Op.ABS, Op.MINIMUM, Op.MAXIMUM, Op.WHERE),
    *(Op.SUM_OVER, Op.MAX_OVER, Op.RUNNING_SUM, Op.DEFINED_IF, Op.FROZEN),
}


def is_replication_invariant(graph: Expr) -> bool:
    """Return whether replicating every row provably leaves the score unchanged, as for a mean.

    A node has degree `d` if replicating every row `k` times multiplies it by `k ** d`. The degree
    is NaN if the node is not homogeneous.
    """
    degrees: dict[Expr, float] = {}
    for node in toposort([graph], is_statistic):
        if is_statistic(node):
            degrees[node] = float(node.op in _ADDITIVE_STATISTICS)
            continue
        arg_degrees = [degrees[arg] for arg in node.args]
        if any(map(math.isnan, arg_degrees)):
            degrees[node] = math.nan
        elif node.op in (Op.MULTIPLY, Op.DIVIDE):
            degrees[node] = arg_degrees[0] + arg_degrees[1] * (1 if node.op is Op.MULTIPLY else -1)
        elif node.op is Op.SQRT:
            degrees[node] = arg_degrees[0] / 2
        elif node.op in _DEGREE_PRESERVING_OPS | COMPARISONS:
            # Zero and NaN are homogeneous of every degree.
            numeric_degrees = {
                degrees[arg] for arg in node.args if not (arg.is_bool or arg is ZERO or arg is NAN)
            }
            degree = math.nan if len(numeric_degrees) > 1 else sum(numeric_degrees)
            degrees[node] = degree * 0 if node.is_bool else degree  # The product propagates NaN.
        else:
            degrees[node] = math.nan if any(arg_degrees) else 0
    return degrees[graph] == 0
