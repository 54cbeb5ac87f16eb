"""Replaces the symbolic inputs of a formula with loads from the tensors of a batch.

This pass applies units, clamping, rounding margins, missing labels, masks, weights and checks.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torchmetrics_pad.ir import traversal
from torchmetrics_pad.ir.expr import (
    COMPARISONS,
    CONSTANT_OPS,
    FALSE,
    NAN,
    ONE,
    OUTPUTS,
    ROWS,
    ZERO,
    Expr,
    Op,
    apply_op,
    create_constant,
    create_leaf,
    map_constant,
    where,
)
from torchmetrics_pad.ir.ops import (
    any_of,
    any_over,
    collect_problems,
    frozen,
    isfinite,
    isnan,
    max_over,
)
from torchmetrics_pad.ir.placeholders import InputSpec, Quantile, Sample, find_level_index
from torchmetrics_pad.lowering import rounding
from torchmetrics_pad.lowering.batch_spec import KernelSignature, TensorSpec
from torchmetrics_pad.lowering.members import MemberUnroller
from torchmetrics_pad.lowering.options import Options
from torchmetrics_pad.lowering.state_layout import (
    BAD_WEIGHT,
    AccumulatorGroup,
    StateLayout,
    build_nonfinite_sentinel,
    reduce_to_domain,
)

# The number of groups, buckets or positions, which a kernel receives at run time.
PARTITION_COUNT = create_leaf(Op.PARTITION_COUNT)
_MARGIN_OPERANDS = [{Op.PLACEHOLDER, op} for op in CONSTANT_OPS]


class Load(NamedTuple):
    """One slot of an input tensor, converted to float64."""

    tensor: TensorSpec
    slot: int = 0

    def read(self) -> Expr:
        """Return the node that performs the load."""
        return create_leaf(Op.LOAD, self, [ROWS] if self.tensor.per_row else [ROWS, OUTPUTS])


class DomainMasks(NamedTuple):
    """Determines which observations a domain includes, and with which weight."""

    label_mask: Expr  # The observation has a label, is unmasked and is selected by the formula.
    valid_mask: Expr  # It also has a positive weight.
    weight: Expr  # An invalid weight is negative.


class InputLowering:
    """Lowers per-element and per-row graphs for batches with one kernel signature."""

    def __init__(
        self,
        layout: StateLayout,
        options: Options,
        inputs: Collection[InputSpec],
        signature: KernelSignature,
    ) -> None:
        self.layout, self.signature = layout, signature
        self._options = options
        self._label_names = [spec.name for spec in inputs if spec.is_label]
        self._scale = 1.0 if options.scale is None else options.scale
        self._offset = 0.0 if options.offset is None else options.offset
        preds = signature.get_tensor("preds")
        self._unroller = MemberUnroller(preds.slot_count) if preds and layout.has_members else None

    def lower(self, roots: Sequence[Expr]) -> list[Expr]:
        """Return `roots` with loads in place of their symbolic inputs."""
        if self._unroller is not None:
            roots = self._unroller.unroll(roots)
        return traversal.rewrite_graph(roots, self._lower_node)

    def lower_domain(self, accumulators: AccumulatorGroup) -> DomainMasks:
        """Return the masks and the weight of an observation in the domain of `accumulators`."""
        domain = accumulators.domain
        # A non-finite prediction is included even if the formula excludes its observation.
        is_nonfinite = ~isfinite(build_nonfinite_sentinel(domain, self.layout.levels).args[1])
        inclusion_mask, output_mask, is_nonfinite = self.lower([*domain.args, is_nonfinite])
        is_missing, weight = self._build_missing_mask(), ONE
        if self.signature.get_tensor("weight"):
            weight = where(self.load("weight") < math.inf, self.load("weight"), -1)
        if not accumulators.is_per_output:
            is_missing = any_over(is_missing & output_mask)
            if OUTPUTS in weight.axes:
                weight = -max_over(where(output_mask, -weight, -math.inf))
        label_mask = ~is_missing & (inclusion_mask | is_nonfinite)
        valid_mask = label_mask & (weight > 0)
        return DomainMasks(label_mask, valid_mask, frozen(weight) if weight.axes else ONE)

    def lower_counters(self, accumulators: AccumulatorGroup) -> list[Expr]:
        """Return the amount that one observation adds to every counter of `accumulators`."""
        label_mask, valid_mask, weight = self.lower_domain(accumulators)
        (target,) = self.lower([reduce_to_domain(accumulators.domain, Sample.target)])
        increments = {
            "used": valid_mask,
            "skipped": ~valid_mask,
            "target_sum": where(valid_mask, target, 0),
            "grouped": create_constant(self.signature.get_tensor("group") is not None),
            BAD_WEIGHT.name: label_mask & (weight < 0),
        }
        is_out_of_range = FALSE
        if partition_input := self.signature.partition_input:
            partition = Load(partition_input).read()
            is_out_of_range = (partition < 0) | (partition >= PARTITION_COUNT)
        for problem in self.layout.common_problems:
            increments.setdefault(problem.name, valid_mask & is_out_of_range)
        roots = [*accumulators.variables, *accumulators.totals, *accumulators.maxima]
        roots += accumulators.histograms
        for problem, condition in collect_problems([*roots, *self.layout.order_statistics]).items():
            is_violated = ~self.lower([condition])[0]
            is_violated = is_violated if accumulators.is_per_output else any_over(is_violated)
            increments[problem.name] = valid_mask & is_violated
        return [increments[name] for name in accumulators.counters]

    def load(self, name: str, slot: int = 0) -> Expr:
        """Return the unscaled value of the input `name`, or 0 if the batch does not have it."""
        tensor = self.signature.get_tensor(name)
        return ZERO if tensor is None else Load(tensor, slot).read()

    def _lower_node(self, node: Expr, args: list[Expr]) -> Expr | None:
        if node.op is Op.PLACEHOLDER:
            return self._lower_placeholder(node)
        if node.op is Op.INPUT:
            return self.load(node.attr.name)
        if node.op is Op.HAS_INPUT:
            return create_constant(self.signature.get_tensor(node.attr) is not None)
        if node.op is Op.SCALE:
            return create_constant(self._scale)
        if node.op is Op.CHECKED:
            return args[0]
        if node.op is Op.BIN:  # The index is clamped, and NaN maps to bin 0.
            last_bin = node.attr.size - 1
            return where(args[0] > 0, where(args[0] < last_bin, args[0], last_bin), 0)
        if node.op in COMPARISONS and {arg.op for arg in node.args} in _MARGIN_OPERANDS:
            return self._lower_comparison(node, *args)
        return None

    def _build_missing_mask(self) -> Expr:
        """Return whether an element is masked out or has a missing label."""
        target, ignore_value = self.load("target"), self._options.ignore_value
        conditions = [isnan(target), *(isnan(self.load(name)) for name in self._label_names)]
        if ignore_value is not None:
            conditions += [
                target == float(rounding.round_to_dtype(ignore_value, dtype))
                for dtype in rounding.get_source_dtypes(target.attr.tensor.dtype)
            ]
        if self.signature.get_tensor("mask"):
            conditions.append(self.load("mask") == 0)
        return any_of(traversal.deduplicate(conditions))

    def _load_placeholder(self, placeholder: Expr) -> Expr:
        name, selector = placeholder.attr
        if isinstance(selector, int):  # It is the index of a member.
            return self.load(name, selector)
        levels = self.layout.levels if name == "preds" else ()
        level = selector.level if isinstance(selector, Quantile) else 0.5
        return self.load(name, find_level_index(levels, level) or 0)

    def _lower_placeholder(self, placeholder: Expr) -> Expr:
        """Apply `scale` and `offset`, and for predictions also `clamp` and `zero_below`."""
        options, raw_value = self._options, self._load_placeholder(placeholder)
        if raw_value is ZERO:  # The batch omits this optional input.
            return ZERO
        value = raw_value * self._scale + self._offset
        if create_constant(self._offset) is not ZERO:
            # A value within the rounding margin of 0 becomes 0, but keeps its gradient.
            value -= frozen(where(abs(value) <= self._build_margin(raw_value, ZERO), value, 0))
        if placeholder.attr[0] == "target":
            return value
        low, high = options.clamp or (None, None)
        clamped = value if low is None else where(value < low, low, value)
        clamped = clamped if high is None else where(clamped > high, high, clamped)
        if (cutoff := options.zero_below) is not None:
            margin = self._build_margin(raw_value, create_constant(cutoff))
            clamped = where(clamped < cutoff - margin, 0, clamped)
        return where(isfinite(value), clamped, NAN) if clamped is not value else value

    def _lower_comparison(self, comparison: Expr, left: Expr, right: Expr) -> Expr:
        """Compare a placeholder with a constant. They are equal within the rounding margin."""
        placeholder, constant = comparison.args
        if placeholder.op in CONSTANT_OPS:
            constant, placeholder = placeholder, constant
        margin = self._build_margin(self._load_placeholder(placeholder), constant)
        if comparison.op is Op.EQUAL:
            is_equal = left == right
            return is_equal if margin is ZERO else is_equal | (abs(left - right) <= margin)
        tolerance = margin if comparison.op is Op.LESS_EQUAL else -margin
        operands = (left - tolerance, right) if left is constant else (left, right + tolerance)
        return apply_op(comparison.op, *operands)

    def _build_margin(self, raw_value: Expr, constant: Expr) -> Expr:
        """Return the margin around `constant`. It is float32's if `raw_value` fits in a float32."""
        if raw_value is ZERO:
            return ZERO
        margin, *float32_margins = (
            map_constant(rounding.compute_margin, constant, dtype, self._scale, self._offset)
            for dtype in rounding.get_source_dtypes(raw_value.attr.tensor.dtype)
        )
        if not float32_margins:
            return margin
        return where(apply_op(Op.AS_FLOAT32, raw_value) == raw_value, float32_margins[0], margin)
