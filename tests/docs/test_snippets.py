"""Every Python snippet in the manual runs, and prints the `text` block that follows it."""

import re

import pytest

import torchmetrics_pad as tp
from tests.utils.manual import PAGES, read_snippets


@pytest.mark.parametrize("page", [*filter(read_snippets, PAGES)], ids=lambda page: page.name)
def test_snippets_print_their_documented_output(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__manual__"}
    for code, expected_output in read_snippets(page):
        capsys.readouterr()
        exec(compile(code, page.name, "exec"), namespace)
        assert not expected_output or capsys.readouterr().out == expected_output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_point_to_existing_files(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_manual_mentions_every_public_name():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in (*tp.__all__, *tp.functional.__all__) if name not in manual] == []
