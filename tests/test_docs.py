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
PAGES = sorted(
    [*ROOT.glob("*.md"), *(x for y in ("docs", "examples", "benchmarks") for x in ROOT.glob(f"{y}/*.md"))]
)
# The library makes these and hands them to the user, so their constructors are not public.
RESULTS = {"AttentionMaps", "Case", "Comparison", "ConformanceError", "Report", "SinkModelReport", "Watcher"}


def read(page):
    return (ROOT / page).read_text("utf-8")


def code_blocks(page):
    """Each block of Python, with the block of text that follows it or else an empty string."""
    return re.findall(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", read(page), re.S)


def public_names(*prefixes):
    for prefix in prefixes:
        module = importlib.import_module(f"quiet_attention.{prefix}".rstrip("."))
        for name in module.__all__:
            yield pytest.param(prefix + name, getattr(module, name), id=prefix + name)


PUBLIC = list(public_names("", "diagnostics.", "hf.", "testing."))


@pytest.mark.parametrize("page", ["docs/converting.md", "docs/decoding.md"])
def test_the_first_example_prints_what_the_page_shows(page, capsys):
    code, shown = next(block for block in code_blocks(page) if block[1])
    exec(code, {"__name__": "page"})
    assert capsys.readouterr().out == shown


def test_the_readmes_examples_do_what_it_shows(capsys, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    from tests.support.sink_models import build

    # A tiny model in a folder of the same name stands in for the download.
    build("openai_privacy_filter").save_pretrained(tmp_path / "openai" / "privacy-filter")
    monkeypatch.chdir(tmp_path)
    (*printing, (loading, _), (failing, error)), names = code_blocks("README.md"), {"__name__": "page"}
    for code, shown in printing:
        exec(code, names)
        assert capsys.readouterr().out == shown
    exec(loading, names)
    assert len(printing) == 2 and names["model"].config._attn_implementation == "fused_sinks"
    with pytest.raises(ConformanceError) as caught:
        exec(failing, names)
    assert f"ConformanceError: {caught.value}".startswith(error.partition("\n...")[0])


def test_the_kits_first_example_raises_what_the_page_shows():
    code, shown = code_blocks("docs/conformance.md")[0]
    with pytest.raises(ConformanceError) as caught:
        exec(code, {})
    assert f"ConformanceError: {caught.value}".startswith(shown.partition("...")[0])


@pytest.mark.slow
def test_the_kits_examples_of_a_right_kernel_pass(capsys):
    names = {"__name__": "page"}
    for code, failure in code_blocks("docs/conformance.md"):
        exec("" if failure else code, names)
    assert "cases passed" in capsys.readouterr().out
    _, listed = names["test_listed"].pytestmark[0].args
    names["test_listed"](listed[0])
    names["test_drawn"]()


def test_the_examples_of_the_diagnostics_run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(code for code, _ in code_blocks("docs/diagnostics.md")), {})
    shown = capsys.readouterr().out
    assert "The weights alone cost" in " ".join(shown.split()) and (tmp_path / "heads.png").exists()
    assert "beyond batch noise" in shown and shown.count("'layers.1.self_attn/3': 0.0") == 4


@pytest.mark.parametrize(("name", "public"), [x for x in PUBLIC if x.values[1].__name__ not in RESULTS])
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
def test_the_kits_verdict_on_the_stock_zero_key_is_the_one_on_the_page():
    example = runpy.run_path(str(ROOT / "benchmarks" / "check_implementations.py"))
    name, check = next(example["stock_module"]())
    verdict = example["verdict"](check, ["float32"], verbose=False)
    assert f"{name} | {verdict} |" in read("benchmarks/README.md")
