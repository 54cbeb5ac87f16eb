"""Reads the code snippets of the manual."""

import re

from tests.utils.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_snippets(page):
    """Return each Python block with the `text` block that directly follows it, or with ""."""
    pattern = r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL)
