"""Builds the source text of one Triton kernel."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from torchmetrics_pad.backends.renderer import ParameterTable


class KernelSource(NamedTuple):
    """The text of a kernel, and everything else that its compiled code depends on.

    Attributes:
        text: A module that defines `kernel`. Its arguments are the table of parameters, the other
            pointers and then the 32-bit integers.
        argument_types: The name of each argument with its pointer's dtype, or None for an integer.
        parameters: The constants that the kernel reads from the table.
    """

    text: str
    argument_types: tuple[tuple[str, torch.dtype | None], ...]
    parameters: ParameterTable


class Variable:
    """A name that a loop assigns to. Triton requires that it keeps its initial shape and dtype."""

    def __init__(self, builder: "KernelBuilder", initial_value: str) -> None:
        self._builder, self._name = builder, builder.emit(initial_value)

    def load(self) -> str:
        return self._builder.emit(self._name)

    def store(self, value: str) -> None:
        self._builder.emit_line(f"{self._name} = {value}")


class KernelBuilder:
    """Collects the indented lines of a kernel's body."""

    def __init__(self) -> None:
        self.parameters = ParameterTable()
        self._lines: list[str] = []
        self._indent_level = 1

    def emit_line(self, text: str) -> None:
        self._lines.append("    " * self._indent_level + text)

    def emit(self, expression: str) -> str:
        """Assign `expression` to a new name, and return that name."""
        name = f"v{len(self._lines)}"
        self.emit_line(f"{name} = {expression}")
        return name

    @contextmanager
    def emit_block(self, header: str) -> Iterator[None]:
        self.emit_line(header)
        self._indent_level += 1
        yield
        self._indent_level -= 1

    @contextmanager
    def emit_loop(self, start: object, stop: object, step: object = 1) -> Iterator[str]:
        """Open a `for` loop, and yield the name of its index."""
        index = f"i{len(self._lines)}"
        with self.emit_block(f"for {index} in range({start}, {stop}, {step}):"):
            yield index

    def emit_grid_branches(self, instance_counts: Sequence[int]) -> Iterator[str]:
        """Open a branch for each task that shares the launch, and yield an instance's index in it.

        The grid consists of equal groups, each with `instance_counts[i]` instances for task i. The
        instances of a group are adjacent, so all but one find the group's rows in the L2 cache.
        """
        task_index = self.emit(f"tl.program_id(0) % {sum(instance_counts)}")
        start = 0
        for count in instance_counts:
            with self.emit_block(
                f"if ({task_index} >= {start}) & ({task_index} < {start + count}):"
            ):
                yield self.emit(f"{task_index} - {start}")
            start += count

    def build(
        self, name: str, pointers: Mapping[str, torch.dtype], integers: Sequence[str]
    ) -> KernelSource:
        argument_types = {"parameters": torch.float64, **pointers, **dict.fromkeys(integers)}
        header = [
            "import triton",
            "import triton.language as tl",
            "@triton.jit",
            f"def {name}({', '.join(argument_types)}):",
        ]
        text = "\n".join([*header, *self._lines, f"kernel = {name}", ""])
        return KernelSource(text, tuple(argument_types.items()), self.parameters)
