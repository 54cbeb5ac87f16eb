"""The docstrings of all public callables have the required sections, and their examples run."""

import doctest
import inspect
import re

import lightning.pytorch as pl
import pytest

import torchmetrics_pad as tp
from tests.utils.references import CASES, SUITES

EXPORTS = {
    f"{module.__name__}.{name}".removeprefix("torchmetrics_pad."): export
    for module in (tp, tp.functional, tp.formula)
    for name in module.__all__
    if inspect.isclass(export := getattr(module, name)) or inspect.isfunction(export)
}
FUNCTIONALS = [getattr(tp.functional, name) for name in tp.functional.__all__]


def collect_members():
    """Return the public methods and properties that the package defines for exported classes."""
    members = {}
    for cls in filter(inspect.isclass, EXPORTS.values()):
        for name, member in inspect.getmembers_static(cls):
            function = member.fget if isinstance(member, property) else member
            function = getattr(function, "__func__", function)
            is_public = inspect.isfunction(function) and not name.startswith("_")
            if is_public and function.__module__.startswith("torchmetrics_pad"):
                members[function.__qualname__] = (
                    member if isinstance(member, property) else function
                )
    return members


CALLABLES = EXPORTS | collect_members()


def get_section(subject, title):
    """Return the body of a Google-style section, or an empty string if it is absent."""
    match = re.search(rf"^{title}:\n((?: .*\n|\n)*)", f"{inspect.getdoc(subject)}\n", re.MULTILINE)
    return match[1] if match else ""


def parse_examples(name):
    return doctest.DocTestParser().get_doctest(
        inspect.getdoc(CALLABLES[name]) or "", {}, name, None, 0
    )


@pytest.mark.parametrize("name", [name for name in CALLABLES if parse_examples(name).examples])
def test_example_prints_the_documented_output(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(False, False, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(parse_examples(name))
    assert attempted > failed == 0


def test_every_export_has_an_example_with_output():
    missing = [
        name
        for name, export in EXPORTS.items()
        if not get_section(export, "Example")
        or not any(example.want for example in parse_examples(name).examples)
    ]
    assert not missing


def find_missing_sections(subject):
    if not subject.__doc__:
        return ["summary"]
    # Lightning documents the parameters of its hooks.
    if isinstance(subject, property) or hasattr(pl.Callback, subject.__name__):
        return []
    signature = inspect.signature(subject)
    documented = get_section(subject, "Args") + get_section(subject, "Attributes")
    missing = [
        f"Args: {name}"
        for name, parameter in signature.parameters.items()
        if name not in ("self", "cls")
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and not re.search(rf"^    {name}:", documented, re.MULTILINE)
    ]
    returns_value = inspect.isfunction(subject) and signature.return_annotation is not None
    if returns_value and not (get_section(subject, "Returns") or get_section(subject, "Yields")):
        missing.append("Returns")
    return missing


def test_every_callable_documents_its_parameters_and_return_value():
    missing = {name: find_missing_sections(subject) for name, subject in CALLABLES.items()}
    assert not {name: sections for name, sections in missing.items() if sections}


def test_generated_docstrings_have_the_range_and_every_section():
    for subject in (*CASES, *SUITES, *FUNCTIONALS):
        assert "Range: " in inspect.getdoc(subject), subject
        for title in ("Args", "Returns", "Raises", "Example"):
            assert get_section(subject, title), (subject, title)


@pytest.mark.parametrize("subject", [tp.GaussianNLL, tp.functional.gaussian_nll])
def test_generated_docstring_has_the_formula_the_range_and_all_options(subject):
    text = inspect.getdoc(subject)
    assert all(part in text for part in ("2π", "Range", "min_std:", "reduction:", "clamp:"))
