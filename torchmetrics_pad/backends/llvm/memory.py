"""Emits loads and stores that convert between any dtype and float64 vectors, within a count."""

import struct
from collections.abc import Iterable, Sequence

import torch

from torchmetrics_pad.backends.llvm.builder import (
    F32_VECTOR,
    F64_VECTOR,
    I32_VECTOR,
    MASK_VECTOR,
    Index,
    Int,
    IRBuilder,
    Variable,
)
from torchmetrics_pad.backends.llvm.compiler import HAS_FLOAT16, HAS_MASKS, LANE_COUNT

# Each dtype maps to its LLVM type and to the instruction that converts it to float64.
_IR_TYPES = {
    torch.float64: ("double", "bitcast"),
    torch.float32: ("float", "fpext"),
    torch.bfloat16: ("i16", "fpext"),
    torch.bool: ("i8", "uitofp"),
    **({torch.float16: ("half", "fpext")} if HAS_FLOAT16 else {}),
    **{getattr(torch, f"int{bits}"): (f"i{bits}", "sitofp") for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): (f"i{bits}", "uitofp") for bits in (8, 16, 32, 64)},
}
_INTRINSIC_SUFFIXES = {"double": "f64", "float": "f32", "half": "f16"}
_MAX_SHUFFLE_STRIDE = 16  # A larger stride uses gather and scatter instructions.
_CACHE_LINE_BYTES = 64


def get_storage_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in _IR_TYPES else torch.float32


def format_literal(value: float | bool) -> str:
    if isinstance(value, bool):
        return f"splat (i1 {str(value).lower()})"
    return f"splat (double 0x{struct.pack('>d', value).hex()})"


def format_constant_vector(values: Iterable[int], element_type: str = "i32") -> str:
    """Return the type and the value of a constant vector."""
    items = [f"{element_type} {value}" for value in values]
    return f"<{len(items)} x {element_type}> <{', '.join(items)}>"


def emit_splat(
    builder: IRBuilder, value: object, element_type: str = "double", width: int = LANE_COUNT
) -> str:
    vector = f"<{width} x {element_type}>"
    first = builder.emit(f"insertelement {vector} poison, {element_type} {value}, i64 0")
    return builder.emit(
        f"shufflevector {vector} {first}, {vector} poison, {format_constant_vector([0] * width)}"
    )


def emit_int_as_vector(builder: IRBuilder, value: object) -> str:
    return emit_splat(builder, builder.emit(f"sitofp i64 {value} to double"))


def emit_prefix_mask(builder: IRBuilder, count: Index, width: int = LANE_COUNT) -> str:
    """Return a mask that is true in the first `count` lanes."""
    if HAS_MASKS:  # LLVM would repeat a vector comparison in every iteration.
        bits = f"i{width + 1}"
        shift = builder.emit(f"{'trunc' if width < 63 else 'zext'} i64 {count} to {bits}")
        ones = builder.emit(f"sub {bits} {builder.emit(f'shl {bits} 1, {shift}')}, 1")
        return builder.emit(
            f"bitcast i{width} {builder.emit(f'trunc {bits} {ones} to i{width}')} to <{width} x i1>"
        )
    limit = emit_splat(builder, builder.emit(f"trunc i64 {count} to i32"), "i32", width)
    return builder.emit(f"icmp slt {format_constant_vector(range(width))}, {limit}")


def _get_access_width(stride: int) -> int:
    """Return the vector width. LLVM scalarizes a masked access unless it is a power of two."""
    return LANE_COUNT * (1 << (stride - 1).bit_length() if HAS_MASKS else stride)


class Pointer:
    """A typed pointer of the generated code. Indexing loads and stores single integers."""

    def __init__(self, builder: IRBuilder, name: str, dtype: torch.dtype = torch.float64) -> None:
        self.builder, self.name, self.dtype = builder, name, get_storage_dtype(dtype)
        self._element_type = _IR_TYPES[self.dtype][0]

    @classmethod
    def from_address(cls, address: Int, dtype: torch.dtype = torch.float64) -> "Pointer":
        return cls(address.builder, address.builder.emit(f"inttoptr i64 {address} to ptr"), dtype)

    def __add__(self, index: Index) -> "Pointer":
        pointer = self.builder.emit(
            f"getelementptr {self._element_type}, ptr {self.name}, i64 {index}"
        )
        return Pointer(self.builder, pointer, self.dtype)

    def __getitem__(self, index: Index) -> Int:
        value = (self + index).load_scalar()
        if self._element_type != "i64":
            extension = "sext" if self.dtype.is_signed else "zext"
            value = self.builder.emit(f"{extension} {self._element_type} {value} to i64")
        return Int(self.builder, value)

    def __setitem__(self, index: Index, value: object) -> None:
        self.builder.emit_line(
            f"store {self._element_type} {value}, ptr {(self + index).name}, align 1"
        )

    def load_scalar(self, metadata: str = "") -> str:
        return self.builder.emit(f"load {self._element_type}, ptr {self.name}, align 1{metadata}")

    def load_broadcast(self, metadata: str = "") -> str:
        return self._emit_to_float64(
            emit_splat(self.builder, self.load_scalar(metadata), self._element_type)
        )

    def load_vector(self, metadata: str = "") -> str:
        """Load a full vector without a mask."""
        return self.builder.emit(f"load {F64_VECTOR}, ptr {self.name}, align 1{metadata}")

    def store_vector(self, vector: str) -> None:
        self.builder.emit_line(f"store {F64_VECTOR} {vector}, ptr {self.name}, align 1")

    def fill_zeros(self, count: Int) -> None:
        size = ("i64", count * self.dtype.itemsize)
        arguments = (("ptr", self.name), ("i8", 0), size, ("i1", "false"))
        self.builder.emit_call("void", "llvm.memset.p0.i64", *arguments)

    def prefetch(self, count: int) -> None:
        for start in range(0, count, _CACHE_LINE_BYTES // self.dtype.itemsize):
            arguments = (("ptr", (self + start).name), ("i32", 0), ("i32", 2), ("i32", 1))
            self.builder.emit_call("void", "llvm.prefetch.p0", *arguments)

    def load(self, count: Int, stride: int = 1, offset: int = 0) -> str:
        """Load the value at `offset` from each of `count` records of `stride` values."""
        if stride > _MAX_SHUFFLE_STRIDE:
            vector, suffix, pointers, mask = self._emit_strided_pointers(count, stride, offset)
            arguments = (pointers, ("i32", 1), mask, (vector, "zeroinitializer"))
            return self._emit_to_float64(
                self.builder.emit_call(vector, f"llvm.masked.gather.{suffix}", *arguments)
            )
        width = _get_access_width(stride)
        vector, value = self._format_vector_type(width), self._emit_load(count * stride, width)
        if stride > 1:
            indices = format_constant_vector(range(offset, LANE_COUNT * stride, stride))
            value = self.builder.emit(f"shufflevector {vector} {value}, {vector} poison, {indices}")
        return self._emit_to_float64(value)

    def store(self, vectors: Sequence[str], count: Int) -> None:
        """Store `count` records, each of which has one value of each vector."""
        builder, stride = self.builder, len(vectors)
        values = [self._emit_from_float64(vector) for vector in vectors]
        if stride > _MAX_SHUFFLE_STRIDE:
            for offset, value in enumerate(values):
                vector, suffix, pointers, mask = self._emit_strided_pointers(count, stride, offset)
                arguments = ((vector, value), pointers, ("i32", 1), mask)
                builder.emit_call("void", f"llvm.masked.scatter.{suffix}", *arguments)
            return
        width = LANE_COUNT
        while len(values) > 1:  # Concatenate the vectors pairwise.
            vector, concatenation = (
                self._format_vector_type(width),
                format_constant_vector(range(2 * width)),
            )
            pairs = zip(values[::2], [*values[1::2], "poison"], strict=False)
            values = [
                builder.emit(f"shufflevector {vector} {a}, {vector} {b}, {concatenation}")
                for a, b in pairs
            ]
            width *= 2
        access_width = _get_access_width(stride)
        order = format_constant_vector(
            i // stride % LANE_COUNT + i % stride * LANE_COUNT for i in range(access_width)
        )
        vector = self._format_vector_type(width)
        interleaved = builder.emit(f"shufflevector {vector} {values[0]}, {vector} poison, {order}")
        self._emit_store(interleaved, count * stride, access_width)

    def _format_vector_type(self, width: int) -> str:
        return f"<{width} x {self._element_type}>"

    def _format_suffix(self, width: int) -> str:
        return f"v{width}{_INTRINSIC_SUFFIXES.get(self._element_type, self._element_type)}"

    def _emit_strided_pointers(
        self, count: Int, stride: int, offset: int
    ) -> tuple[str, str, tuple[str, str], tuple[str, str]]:
        indices = format_constant_vector(range(offset, LANE_COUNT * stride, stride))
        pointers = self.builder.emit(
            f"getelementptr {self._element_type}, ptr {self.name}, {indices}"
        )
        suffix, mask = (
            f"{self._format_suffix(LANE_COUNT)}.v{LANE_COUNT}p0",
            emit_prefix_mask(self.builder, count),
        )
        return (
            self._format_vector_type(LANE_COUNT),
            suffix,
            (f"<{LANE_COUNT} x ptr>", pointers),
            (MASK_VECTOR, mask),
        )

    def _emit_load(self, count: Int, width: int) -> str:
        builder, vector = self.builder, self._format_vector_type(width)

        def emit_masked_access() -> str:
            mask = (f"<{width} x i1>", emit_prefix_mask(builder, count, width))
            arguments = (("ptr", self.name), ("i32", 1), mask, (vector, "zeroinitializer"))
            return builder.emit_call(
                vector, f"llvm.masked.load.{self._format_suffix(width)}.p0", *arguments
            )

        if HAS_MASKS:
            return emit_masked_access()
        value = Variable(builder, vector, "poison")
        with builder.emit_if(count.equals(width), is_likely=True):
            value.store(builder.emit(f"load {vector}, ptr {self.name}, align 1"))
        with builder.emit_if(count.not_equals(width), is_likely=False):
            value.store(emit_masked_access())
        return value.load()

    def _emit_store(self, value: str, count: Int, width: int) -> None:
        builder, vector = self.builder, self._format_vector_type(width)

        def emit_masked_access() -> None:
            mask = (f"<{width} x i1>", emit_prefix_mask(builder, count, width))
            arguments = ((vector, value), ("ptr", self.name), ("i32", 1), mask)
            builder.emit_call(
                "void", f"llvm.masked.store.{self._format_suffix(width)}.p0", *arguments
            )

        if HAS_MASKS:
            emit_masked_access()
            return
        with builder.emit_if(count.equals(width), is_likely=True):
            builder.emit_line(f"store {vector} {value}, ptr {self.name}, align 1")
        with builder.emit_if(count.not_equals(width), is_likely=False):
            if width > LANE_COUNT:
                emit_masked_access()
                return
            # On AMD CPUs without AVX-512, a masked store costs more than a few scalar stores.
            for lane in range(width - 1):
                with builder.emit_if(count > lane):
                    self[lane] = builder.emit(f"extractelement {vector} {value}, i64 {lane}")

    def _emit_to_float64(self, value: str) -> str:
        emit, vector = self.builder.emit, self._format_vector_type(LANE_COUNT)
        if self.dtype is torch.bfloat16:  # A bfloat16 is the upper half of a float32.
            bits = emit(
                f"shl {I32_VECTOR} {emit(f'zext {vector} {value} to {I32_VECTOR}')}, splat (i32 16)"
            )
            vector, value = F32_VECTOR, emit(f"bitcast {I32_VECTOR} {bits} to {F32_VECTOR}")
        if self.dtype is torch.bool:
            vector, value = MASK_VECTOR, emit(f"icmp ne {vector} {value}, zeroinitializer")
        return emit(f"{_IR_TYPES[self.dtype][1]} {vector} {value} to {F64_VECTOR}")

    def _emit_from_float64(self, value: str) -> str:
        emit = self.builder.emit
        if self.dtype is torch.float64:
            return value
        value = emit(f"fptrunc {F64_VECTOR} {value} to {F32_VECTOR}")
        if self.dtype is torch.float16:  # The fence prevents a slow direct conversion in software.
            value = self.builder.emit_call(
                F32_VECTOR, f"llvm.arithmetic.fence.v{LANE_COUNT}f32", (F32_VECTOR, value)
            )
            return emit(f"fptrunc {F32_VECTOR} {value} to {self._format_vector_type(LANE_COUNT)}")
        if self.dtype is torch.bfloat16:  # Round to nearest, with ties to even.
            bits = emit(f"bitcast {F32_VECTOR} {value} to {I32_VECTOR}")
            upper = emit(f"lshr {I32_VECTOR} {bits}, splat (i32 16)")
            odd = emit(f"and {I32_VECTOR} {upper}, splat (i32 1)")
            biased = emit(
                f"add {I32_VECTOR} {emit(f'add {I32_VECTOR} {bits}, {odd}')}, splat (i32 32767)"
            )
            nearest = emit(f"lshr {I32_VECTOR} {biased}, splat (i32 16)")
            is_nan = emit(f"fcmp uno {F32_VECTOR} {value}, {value}")
            upper = emit(
                f"select {MASK_VECTOR} {is_nan}, {I32_VECTOR} {upper}, {I32_VECTOR} {nearest}"
            )
            return emit(f"trunc {I32_VECTOR} {upper} to {self._format_vector_type(LANE_COUNT)}")
        return value
