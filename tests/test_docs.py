"""The manual and the docstrings are true: their examples run, and their links lead somewhere."""

import doctest
import importlib
import inspect
import re
import runpy
from pathlib import Path

import pytest

from quiet_attention.testing import ConformanceError
from quiet_attention.testing._faults import DESCRIPTIONS

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])
# The library makes these and hands them to the user, so their constructors are not public.
RESULTS = {"AttentionMaps", "Case", "Comparison", "ConformanceError", "Report", "SinkModelReport", "Watcher"}


def read(page):
    return (ROOT / page).read_text("utf-8")


def first_example(page):
    """The page's first block of Python that is followed by a block of text, and that text."""
    return re.search(r"```python\n((?:(?!```).)*)```\s*```text\n(.*?)```", read(page), re.S).groups()


def public_names(*prefixes):
    for prefix in prefixes:
        module = importlib.import_module(f"quiet_attention.{prefix}".rstrip("."))
        for name in module.__all__:
            yield pytest.param(prefix + name, getattr(module, name), id=prefix + name)


PUBLIC = list(public_names("", "diagnostics.", "hf.", "testing."))


@pytest.mark.parametrize("page", ["README.md", "docs/converting.md", "docs/decoding.md"])
def test_the_first_example_prints_what_the_page_shows(page, capsys):
    code, shown = first_example(page)
    exec(code, {"__name__": "page"})
    assert capsys.readouterr().out == shown


def test_the_kits_first_example_raises_what_the_page_shows():
    code, shown = first_example("docs/conformance.md")
    with pytest.raises(ConformanceError) as caught:
        exec(code, {})
    assert f"ConformanceError: {caught.value}".startswith(shown.partition("...")[0])


@pytest.mark.parametrize(("name", "public"), PUBLIC)
def test_each_public_docstring_has_an_example_that_passes(name, public):
    names = dict(vars(importlib.import_module(public.__module__)))
    test = doctest.DocTestParser().get_doctest(public.__doc__, names, name, None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, tried = runner.run(test)
    assert tried and not failed


@pytest.mark.parametrize(("name", "public"), [*PUBLIC, *public_names("testing.strategies.")])
def test_the_api_reference_has_each_public_name_with_its_signature(name, public):
    page = " ".join(read("docs/api.md").split())
    if public.__name__ in RESULTS:
        assert f"`{name}`" in page
    else:
        parameters = [x.replace(annotation=x.empty) for x in inspect.signature(public).parameters.values()]
        assert name + str(inspect.Signature(parameters)).replace("'", '"') in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_leads_to_a_file_and_a_heading(page):
    def prose(path):
        return re.sub(r"```.*?```", "", read(path), flags=re.S)

    def anchors(path):
        headings = re.findall(r"^#+ (.*)", prose(path), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_every_fault_that_the_kit_can_name_is_listed():
    assert [name for name in DESCRIPTIONS if f"`{name}`" not in read("docs/conformance.md")] == []


@pytest.mark.slow
def test_the_kits_verdict_on_the_stock_zero_key_is_the_one_on_the_page(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = runpy.run_path(str(ROOT / "examples" / "check_implementations.py"))
    name, check = next(example["stock_module"]())
    verdict = example["verdict"](check, ["float32"], verbose=False)
    assert f"{name} | {verdict} |" in read("docs/conformance.md")
