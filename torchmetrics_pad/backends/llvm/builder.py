"""Builds LLVM IR as text: functions, control flow, variables and integer arithmetic."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchmetrics_pad.backends.llvm.compiler import LANE_COUNT

F64_VECTOR, F32_VECTOR, I64_VECTOR, I32_VECTOR, MASK_VECTOR = (
    f"<{LANE_COUNT} x {element_type}>" for element_type in ("double", "float", "i64", "i32", "i1")
)
_BRANCH_WEIGHTS = {
    None: "",
    True: ', !prof !{!"branch_weights", i32 1000, i32 1}',
    False: ', !prof !{!"branch_weights", i32 1, i32 1000}',
}
type Index = Int | int


def _define_operator(opcode: str, is_reflected: bool = False) -> Callable[["Int", Index], "Int"]:
    def emit_instruction(self: "Int", other: Index) -> "Int":
        left, right = (other, self) if is_reflected else (self, other)
        result = self.builder.emit(f"{opcode} i64 {left}, {right}")
        # Otherwise LLVM may recompute a quotient inside a loop whose addresses depend on it.
        if opcode == "udiv":
            result = self.builder.emit(f"freeze i64 {result}")
        return Int(self.builder, result)

    return emit_instruction


def _define_comparison(predicate: str) -> Callable[["Int", Index], str]:
    return lambda self, other: self.builder.emit(f"icmp {predicate} i64 {self}, {other}")


class Int:
    """A 64-bit integer of the generated code. A comparison returns the name of a condition."""

    def __init__(self, builder: "IRBuilder", name: object) -> None:
        self.builder, self._name = builder, str(name)

    def __str__(self) -> str:
        return self._name

    __add__ = __radd__ = _define_operator("add")
    __mul__ = __rmul__ = _define_operator("mul")
    __sub__, __rsub__ = _define_operator("sub"), _define_operator("sub", is_reflected=True)
    __floordiv__ = _define_operator("udiv")
    __rfloordiv__ = _define_operator("udiv", is_reflected=True)
    __mod__, __and__ = _define_operator("urem"), _define_operator("and")
    __lt__, __gt__, equals, not_equals = map(_define_comparison, ("slt", "sgt", "eq", "ne"))

    def minimum(self, other: Index) -> "Int":
        return self.builder.select(self < other, self, other)

    def maximum(self, other: Index) -> "Int":
        return self.builder.select(self > other, self, other)


class Variable:
    """A stack slot, which LLVM promotes to a register."""

    def __init__(self, builder: "IRBuilder", ir_type: str, initial_value: object) -> None:
        self._builder, self._ir_type = builder, ir_type
        self.address = builder.allocate(ir_type)
        self.store(initial_value)

    def load(self) -> str:
        return self._builder.emit(f"load {self._ir_type}, ptr {self.address}")

    def load_int(self) -> Int:
        return Int(self._builder, self.load())

    def store(self, value: object) -> None:
        self._builder.emit_line(f"store {self._ir_type} {value}, ptr {self.address}")


class IRBuilder:
    """Collects the text of a module, one function at a time."""

    def __init__(self) -> None:
        self._function_lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._allocations: list[str] = []
        self._body_lines: list[str] = []
        self._name_count = 0

    @property
    def source(self) -> str:
        return "\n".join([*self._declarations, *self._function_lines, "!0 = !{}"])

    def emit_line(self, text: str) -> None:
        self._body_lines.append(text)

    def emit(self, instruction: str) -> str:
        """Emit an instruction, and return the name of its result."""
        self.emit_line(f"{(name := self._create_name())} = {instruction}")
        return name

    def emit_call(self, return_type: str, function: str, *arguments: tuple[str, object]) -> str:
        """Call an intrinsic or a C function. Each argument is a pair of its type and its value."""
        types = ", ".join(ir_type for ir_type, _ in arguments)
        self._declarations[f"declare {return_type} @{function}({types})"] = None
        values = ", ".join(f"{ir_type} {value}" for ir_type, value in arguments)
        instruction = f"call {return_type} @{function}({values})"
        if return_type != "void":
            return self.emit(instruction)
        self.emit_line(instruction)
        return ""

    def allocate(self, ir_type: str) -> str:
        self._allocations.append(f"{(name := self._create_name())} = alloca {ir_type}")
        return name

    def create_int_variable(self, initial_value: Index) -> Variable:
        return Variable(self, "i64", initial_value)

    def select(self, condition: str, if_true: Index, if_false: Index) -> Int:
        return Int(self, self.emit(f"select i1 {condition}, i64 {if_true}, i64 {if_false}"))

    @contextmanager
    def emit_function(self, header: str) -> Iterator[None]:
        """Open a function definition, whose body must end with a `ret` instruction."""
        self._allocations, self._body_lines = [], []
        yield
        body = [*self._allocations, *self._body_lines]
        # The alignment keeps a spilled vector within one cache line.
        self._function_lines += [f"define {header} nounwind alignstack(64) {{", *body, "}"]

    @contextmanager
    def emit_if(self, condition: str, is_likely: bool | None = None) -> Iterator[None]:
        """Open a conditional block. `is_likely` keeps the usual path free of jumps and spills."""
        body, end = self._create_name(), self._create_name()
        weights = _BRANCH_WEIGHTS[is_likely]
        self.emit_line(f"br i1 {condition}, label {body}, label {end}{weights}\n{body[1:]}:")
        yield
        self.emit_line(f"br label {end}\n{end[1:]}:")

    @contextmanager
    def emit_while(self, emit_condition: Callable[[], str]) -> Iterator[None]:
        header, body, end = self._create_name(), self._create_name(), self._create_name()
        self.emit_line(f"br label {header}\n{header[1:]}:")
        self.emit_line(f"br i1 {emit_condition()}, label {body}, label {end}\n{body[1:]}:")
        yield
        self.emit_line(f"br label {header}\n{end[1:]}:")

    @contextmanager
    def emit_loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Int]:
        """Open a loop over `range(start, stop, step)`, and yield its index."""
        counter = self.create_int_variable(start)
        with self.emit_while(lambda: counter.load_int() < stop):
            index = counter.load_int()
            yield index
            counter.store(index + step)

    def _create_name(self) -> str:
        self._name_count += 1
        return f"%v{self._name_count}"
