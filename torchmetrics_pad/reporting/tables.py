"""The content of a report, independent of its file format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class AnnotatedCell(str):
    """Cell text that a formatter may mark as the best of its column, or with significance stars."""

    is_best = False
    stars = ""


class Table(NamedTuple):
    """A table of formatted cells. A table without `headers` is a list of notes, one per row."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    text_column_count: int = 1  # The leading columns hold text, and the others hold numbers.
    keep_together: bool = False  # If True, the table is not split to fit the line width.
    top_headers: Sequence[str] = ()  # A second header level, with one entry per column.


class Page(NamedTuple):
    """A complete report."""

    title: str
    subtitle: str
    tables: Sequence[Table]


@dataclass
class ReportBuilder:
    """The parts of a report that a `ReportSection` may modify.

    Attributes:
        overall_rows: For each score key, its `[label, value]` rows in the "Overall" table.
        output_cells: For each score key, its column in the "Per output" table.
        outputs_note: The note below the "Per output" table.
        tables: Additional tables.
    """

    overall_rows: dict[str, list[list[str]]]
    output_cells: dict[str, list[str]]
    outputs_note: str = ""
    tables: list[Table] = field(default_factory=list)
