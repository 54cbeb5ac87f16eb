"""Kernels that sum the weights of elements in many bootstrap resamples, one in each vector lane.

The weight of element `i` in resample `r` is `factors[i] * counts[buckets[i], r]`. It is computed in
registers, because storing it would take longer than using it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from torchmetrics_pad.backends.llvm.builder import Int, IRBuilder, Variable
from torchmetrics_pad.backends.llvm.compiler import compile_module
from torchmetrics_pad.backends.llvm.memory import Pointer, emit_splat

type Array = np.ndarray[Any, Any]

RESAMPLES_PER_VECTOR = 8  # One cache line.
_PREFETCH_DISTANCE = 16  # In elements.
_VECTOR, _ZERO = f"<{RESAMPLES_PER_VECTOR} x double>", "zeroinitializer"


def accumulate_weights(
    weights: Sequence[Array],
    block_size: int,
    order: Array,
    tie_stops: Array,
    tie_fraction: float,
    is_centered: bool,
) -> tuple[Array, Array]:
    """Sum the weight that precedes each element in its block.

    Args:
        weights: `counts` and `factors` as float64, with `buckets` as int64 between them.
        block_size: The number of consecutive entries of `order` after which the sum restarts.
        order: The indices of the elements, in the order of summation.
        tie_stops: For each entry of `order`, the end of the entries that are tied with it.
        tie_fraction: The fraction of the tied elements' weight that is included.
        is_centered: Whether half the weight of the block is subtracted.

    Returns:
        The sums, shaped (elements, resamples), and each block's weighted sum of their squares.
    """
    size = len(order)
    result = _allocate_aligned(size + size // block_size, weights[0].shape[1])
    options = (np.array([tie_fraction], float), np.array([is_centered], np.int64))
    _run_kernel(_build_accumulation(), weights, block_size, result, order, tie_stops, *options)
    return result[:size], result[size:]


def sum_products(weights: Sequence[Array], block_size: int, operands: Sequence[Array]) -> Array:
    """Return each block's weighted sum of the product of `operands`, shaped (blocks, resamples)."""
    result = np.empty((len(weights[1]) // block_size, weights[0].shape[1]))
    _run_kernel(_build_product_sum(len(operands)), weights, block_size, result, *operands)
    return result


def _allocate_aligned(row_count: int, width: int) -> Array:
    """Allocate a matrix in which no vector spans two cache lines."""
    buffer = np.empty(row_count * width + RESAMPLES_PER_VECTOR)
    start = -buffer.ctypes.data // 8 % RESAMPLES_PER_VECTOR
    return buffer[start : start + row_count * width].reshape(row_count, width)


def _run_kernel(
    kernel: Callable[[bytes], int], weights: Sequence[Array], block_size: int, *arrays: Array
) -> None:
    contiguous = [np.ascontiguousarray(array) for array in (*weights, *arrays)]
    sizes = (weights[0].shape[1], len(weights[1]), block_size)
    kernel(np.array([*sizes, *(array.ctypes.data for array in contiguous)], np.int64).tobytes())


class _KernelEmitter:
    """Emits a function whose arguments are those that `_run_kernel` packs."""

    def __init__(self, builder: IRBuilder, dtypes: Sequence[torch.dtype]) -> None:
        self._builder, arguments = builder, Pointer(builder, "%args", torch.int64)
        self._resample_count, self.element_count, self.block_size = (
            arguments[index] for index in range(3)
        )
        dtypes = (torch.float64, torch.int64, torch.float64, torch.float64, *dtypes)
        self._counts, self._buckets, self._factors, self.result, *self.arrays = (
            Pointer.from_address(arguments[index], dtype) for index, dtype in enumerate(dtypes, 3)
        )

    @contextmanager
    def emit_block_loop(self) -> Iterator[tuple[Int, Int]]:
        """Open loops over the vectors of resamples and over the blocks, whose range is yielded."""
        with (
            self._builder.emit_loop(0, self._resample_count, RESAMPLES_PER_VECTOR) as self._lane,
            self._builder.emit_loop(0, self.element_count, self.block_size) as start,
        ):
            yield start, start + self.block_size
        self._builder.emit_line("ret i64 0")

    def emit_sum(self, start: Int, stop: Int, emit_term: Callable[[Int], str]) -> str:
        total = Variable(self._builder, _VECTOR, _ZERO)
        with self._builder.emit_loop(start, stop) as index:
            total.store(self.emit_operation("fadd", emit_term(index), total.load()))
        return total.load()

    def emit_operation(self, opcode: str, left: str, right: str) -> str:
        return self._builder.emit(f"{opcode} {_VECTOR} {left}, {right}")

    def load_weight(self, element: Int) -> str:
        counts = self.load_row(self._counts, self._buckets[element])
        return self.emit_operation("fmul", counts, self.load_scalar(self._factors + element))

    def load_scalar(self, pointer: Pointer) -> str:
        return emit_splat(self._builder, pointer.load_scalar(), width=RESAMPLES_PER_VECTOR)

    def load_row(self, table: Pointer, row: Int) -> str:
        address = self._get_pointer(table, row).name
        return self._builder.emit(f"load {_VECTOR}, ptr {address}, align 8")

    def store_result(self, row: Int, value: str) -> None:
        address = self._get_pointer(self.result, row).name
        self._builder.emit_line(f"store {_VECTOR} {value}, ptr {address}, align 8")

    def prefetch_element(self, element: Int) -> None:
        (self._buckets + element).prefetch(1)
        (self._factors + element).prefetch(1)
        self._get_pointer(self.result, element).prefetch(1)

    def _get_pointer(self, table: Pointer, row: Int) -> Pointer:
        return table + (row * self._resample_count + self._lane)


@cache
def _build_accumulation() -> Callable[[bytes], int]:
    builder = IRBuilder()
    with builder.emit_function("i64 @run(ptr %args)"):
        emitter = _KernelEmitter(builder, [torch.int64, torch.int64, torch.float64, torch.int64])
        order, tie_stops, fraction_pointer, centered_pointer = emitter.arrays
        tie_fraction, is_centered = emitter.load_scalar(fraction_pointer), centered_pointer[0]

        def sum_weights(start: Int, stop: Int) -> str:
            return emitter.emit_sum(start, stop, lambda index: emitter.load_weight(order[index]))

        with emitter.emit_block_loop() as (start, stop):
            total = sum_weights(start, start + emitter.block_size * is_centered)
            offset = emitter.emit_operation("fmul", total, "splat (double -0.5)")
            preceding = Variable(builder, _VECTOR, offset)
            squares = Variable(builder, _VECTOR, _ZERO)
            cursor = builder.create_int_variable(start)
            with builder.emit_while(lambda: cursor.load_int() < stop):
                tie_start = cursor.load_int()
                tie_stop = tie_stops[tie_start]
                tied = sum_weights(tie_start, tie_stop)
                included = emitter.emit_operation("fmul", tied, tie_fraction)
                value = emitter.emit_operation("fadd", preceding.load(), included)
                with builder.emit_loop(tie_start, tie_stop) as index:
                    emitter.prefetch_element(order[(index + _PREFETCH_DISTANCE).minimum(stop - 1)])
                    emitter.store_result(order[index], value)
                square = emitter.emit_operation("fmul", value, value)
                square = emitter.emit_operation("fmul", square, tied)
                squares.store(emitter.emit_operation("fadd", squares.load(), square))
                preceding.store(emitter.emit_operation("fadd", preceding.load(), tied))
                cursor.store(tie_stop)
            emitter.store_result(
                emitter.element_count + start // emitter.block_size, squares.load()
            )
    return compile_module(builder.source).call


@cache
def _build_product_sum(operand_count: int) -> Callable[[bytes], int]:
    builder = IRBuilder()
    with builder.emit_function("i64 @run(ptr %args)"):
        emitter = _KernelEmitter(builder, [torch.float64] * operand_count)

        def emit_product(element: Int) -> str:
            product = emitter.load_weight(element)
            for table in emitter.arrays:
                product = emitter.emit_operation("fmul", product, emitter.load_row(table, element))
            return product

        with emitter.emit_block_loop() as (start, stop):
            total = emitter.emit_sum(start, stop, emit_product)
            emitter.store_result(start // emitter.block_size, total)
    return compile_module(builder.source).call
