"""Selects the format of a report by the suffix of its path, and writes the file."""

import json
import math
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchmetrics_pad.reporting.formatters.latex import render_latex
from torchmetrics_pad.reporting.formatters.text import render_page
from torchmetrics_pad.reporting.tables import Page

if TYPE_CHECKING:
    from pandas import DataFrame

_SUFFIXES = (".txt", ".md", ".csv", ".tex", ".json")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "＝", "＋", "－", "＠")


def render_and_save(
    path: str | PathLike[str] | None,
    build_page: Callable[[], Page],
    build_dataframe: Callable[[], "DataFrame"],
    build_json_data: Callable[[], Any],
) -> str:
    """Return the report as text, and write it to `path` unless that is None.

    Only the one `build_*` function that the format needs is called.
    """
    file = None if path is None else Path(path).expanduser()
    suffix = ".txt" if file is None else file.suffix.lower().replace(".markdown", ".md")
    if suffix not in _SUFFIXES:
        raise ValueError(
            f"`path` must end in one of {', '.join(_SUFFIXES)}, but got {str(path)!r}."
        )
    if suffix == ".csv":
        frame = build_dataframe().map(_escape_formula).rename(columns=_escape_formula)
        content = frame.to_csv(index=False, lineterminator="\n")
    elif suffix == ".json":
        data = replace_nonfinite(build_json_data())
        content = json.dumps(data, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    elif suffix == ".tex":
        content = render_latex(build_page()) + "\n"
    else:
        content = render_page(build_page(), markdown=suffix == ".md") + "\n"
    if file is not None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content, encoding="utf-8")
    return content


def replace_nonfinite(data: Any) -> Any:
    """Recursively replace NaN and infinity, which JSON cannot represent, with None."""
    if isinstance(data, dict):
        return {key: replace_nonfinite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [replace_nonfinite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell
