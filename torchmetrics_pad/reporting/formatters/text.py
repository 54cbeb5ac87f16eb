"""Renders tables and notes as plain text, or as Markdown with special characters escaped."""

import math
import re
from collections.abc import Sequence

from tabulate import tabulate

from torchmetrics_pad.reporting.tables import AnnotatedCell, Page, Table

_LINE_WIDTH = 100


def render_page(page: Page, *, markdown: bool) -> str:
    """Return `page` as Markdown or as plain text."""
    escape = _escape_markdown if markdown else str
    heading_prefix, separator = ("### ", "\n\n") if markdown else ("", "\n")
    title, subtitle = escape(page.title), escape(page.subtitle)
    blocks = [f"## {title}\n\n{subtitle}" if markdown else f"{title}: {subtitle}"]
    for table in page.tables:
        if table.headers:
            parts = (_render_table(table, columns, markdown) for columns in split_columns(table))
            body = "\n\n".join(parts) + (separator + escape(table.note) if table.note else "")
        else:
            body = "\n".join(f"- {escape(note)}" for (note,) in table.rows)
        blocks.append(heading_prefix + escape(table.title) + separator + body)
    return "\n\n".join(blocks)


def _render_table(table: Table, columns: Sequence[int], markdown: bool) -> str:
    headers, *rows = (
        [_render_cell(row[index], markdown) for index in columns]
        for row in (table.headers, *table.rows)
    )
    if table.top_headers:  # Neither format has cells that span columns.
        line_break = "<br>" if markdown else "\n"
        headers = [
            (_render_cell(table.top_headers[index], markdown) + line_break + header).removeprefix(
                "<br>"
            )
            for index, header in zip(columns, headers, strict=True)
        ]
    alignments = ["left" if index < table.text_column_count else "right" for index in columns]
    table_format = "pipe" if markdown else "simple"
    return tabulate(rows, headers, table_format, disable_numparse=True, colalign=alignments)


def _render_cell(cell: str, markdown: bool) -> str:
    text = _escape_markdown(cell) if markdown else str(cell)
    if not isinstance(cell, AnnotatedCell):
        return text
    if cell.is_best:
        text = f"**{text}**" if markdown else f"{text} (best)"
    return text + (cell.stars.replace("*", r"\*") if markdown else cell.stars)


def split_columns(table: Table, line_width: int = _LINE_WIDTH) -> list[list[int]]:
    """Split the column indices into the fewest equally sized parts that fit `line_width`.

    Every part starts with the text columns. Splitting stops at two number columns per part.
    """
    text_columns = range(table.text_column_count)
    number_columns = range(table.text_column_count, len(table.headers))
    widths = [max(map(len, column)) + 4 for column in zip(table.headers, *table.rows, strict=True)]
    for part_count in range(1, 0 if table.keep_together else len(number_columns)):
        part_size = math.ceil(len(number_columns) / part_count)
        parts = [
            [*text_columns, *number_columns[start : start + part_size]]
            for start in range(0, len(number_columns), part_size)
        ]
        max_width = max(sum(widths[index] for index in part) for part in parts)
        if max_width <= line_width or part_size <= 2:
            return parts
    return [[*text_columns, *number_columns]]


def _escape_markdown(text: str) -> str:
    # HTML entities work in every Markdown dialect. Brackets that cannot start a link, a `<` before
    # a space, and an underscore inside a word need no escaping.
    pattern = r"[\\`*|>&$~]|<(?! )|\[(?![-\d])|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(pattern, lambda match: f"&#{ord(match[0])};", text)
