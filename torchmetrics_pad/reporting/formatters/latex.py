"""Renders tables as LaTeX for the `booktabs` package, with special characters escaped."""

import re
import unicodedata
from itertools import groupby

from torchmetrics_pad.reporting.formatters.text import split_columns
from torchmetrics_pad.reporting.tables import AnnotatedCell, Page, Table

_LINE_WIDTH = 92  # This many characters in `\small` fit the text width of the article class.
_MAX_ROWS_PER_PAGE = 48
_TABLE_SEPARATOR = "\n\\par\\medskip\n"
_GREEK_LETTERS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
_FORMAT_ESCAPES = str.maketrans({"{": "{{", "}": "}}"})  # pandas treats labels as format strings.


def _get_greek_command(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA").lower()
    return f"$\\{name.title() if letter.isupper() else name}$"


_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # Braces keep these characters from combining with a preceding command or character.
    **{character: f"{{{character}}}" for character in "[]*`'"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"},
    **{"−": "$-$", "±": r"$\pm$", "²": "$^2$", "°": r"$^\circ$", "–": "--", "…": r"\ldots{}"},
    **{"↑": r"$\uparrow$", "↓": r"$\downarrow$", "≤": r"$\le$", "≥": r"$\ge$", "×": r"$\times$"},
    **{letter: _get_greek_command(letter) for letter in _GREEK_LETTERS},
}


def render_latex(page: Page) -> str:
    """Return `tabular` environments without floats or captions. Titles and notes are comments."""
    blocks = []
    for table in page.tables:
        notes = [table.note] if table.headers else [note for (note,) in table.rows]
        comments = "\n".join(f"% {line}" for line in (table.title, *notes) if line)
        tabulars = [
            _render_tabular(table, columns, first_row)
            for columns in (split_columns(table, _LINE_WIDTH) if table.headers else ())
            for first_row in range(0, len(table.rows), _MAX_ROWS_PER_PAGE)
        ]
        blocks.append("\n".join([comments, _TABLE_SEPARATOR.join(tabulars)]))
    header = f"% {page.title}: {page.subtitle}\n% Needs the package booktabs.\n"
    return header + _TABLE_SEPARATOR.join(blocks)


def _render_tabular(table: Table, columns: list[int], first_row: int) -> str:
    import pandas as pd

    rows = [
        [_render_cell(table, row[index], index) for index in columns]
        for row in table.rows[first_row : first_row + _MAX_ROWS_PER_PAGE]
    ]
    headers = [_escape_latex(table.headers[index]).translate(_FORMAT_ESCAPES) for index in columns]
    styler = pd.DataFrame(rows).style.hide()
    styler.relabel_index(headers, axis=1)
    alignments = "".join("l" if index < table.text_column_count else "r" for index in columns)
    column_format = f"@{{}}{alignments}@{{}}" if table.top_headers else alignments
    tabular = styler.to_latex(column_format=column_format, hrules=True)
    size, padding = ("footnotesize", 3) if table.top_headers else ("small", 4)
    if table.top_headers:
        top_row = _render_top_headers([table.top_headers[index] for index in columns])
        tabular = tabular.replace("\\toprule\n", f"\\toprule\n{top_row}\n", 1)
    return f"{{\\{size}\\setlength{{\\tabcolsep}}{{{padding}pt}}\\noindent\n{tabular}}}"


def _render_top_headers(headers: list[str]) -> str:
    """Return a row in which equal adjacent `headers` span their columns, with a rule below each."""
    cells, rules, start = [], [], 1
    for header, run in groupby(headers):
        width = len(list(run))
        cells.append(f"\\multicolumn{{{width}}}{{c}}{{{_escape_latex(header)}}}")
        if header:
            rules.append(f"\\cmidrule(lr){{{start}-{start + width - 1}}}")
        start += width
    return f"{' & '.join(cells)} \\\\\n{' '.join(rules)}"


def _render_cell(table: Table, cell: str, column: int) -> str:
    is_number = column >= table.text_column_count
    text = _escape_latex(re.sub(r"(?<!e)-(?=\d)", "−", cell) if is_number else cell)
    if not isinstance(cell, AnnotatedCell):
        return text
    scripts = f"^{{{cell.stars}}}" if cell.stars else ""
    value, _, std = text.partition(f" {_ESCAPES['±']} ")
    if table.top_headers and std:  # A subscript keeps the many columns of such a table narrow.
        text, scripts = value, f"{scripts}_{{\\pm{std}}}"
    text = f"\\textbf{{{text}}}" if cell.is_best else text
    return f"{text}${scripts}$" if scripts else text


def _escape_latex(text: str) -> str:
    # NUL is a placeholder for the `{}` that keeps consecutive hyphens from forming a dash.
    text = re.sub(r"-(?=-)", "-\0", text)
    return "".join(_ESCAPES.get(character, character) for character in text).replace("\0", "{}")
