"""`examples/long_document.py`, and the real privacy filter on fused_sinks."""

import itertools
import runpy
import sys

import pytest
import torch
import transformers as T

from tests.support.scripts import EXAMPLES, run

SCRIPT = runpy.run_path(str(EXAMPLES / "long_document.py"))
# These people and places are placeholders.
FIRST = ("Alice", "Bob", "Carol", "David", "Erin", "Frank", "Grace", "Henry", "Irene", "Jack")
NAMES = [
    f"{first} {last}"
    for last, first in itertools.product(("Doe", "Roe", "Smith", "Jones", "Brown", "Miller"), FIRST)
]
FILLER = "The committee met again to discuss the budget, and agreed to leave the remaining items for later. "


def letter(padding):
    lines = (
        f"Please write to {x}, who lives at {11 + i} Example Street, Springfield. "
        for i, x in enumerate(NAMES)
    )
    return "\n".join(line + FILLER * padding for line in lines)


def test_labels_are_joined_into_spans():
    labels = ["O", "B-a", "I-a", "E-a", "S-a", "E-a", "B-a", "I-b", "O", "I-b"]
    found = SCRIPT["spans"](labels, [(i, i + 1) for i in range(10)])
    assert found == [["a", 1, 4], ["a", 4, 5], ["a", 5, 6], ["a", 6, 7], ["b", 7, 8], ["b", 9, 10]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "must hold text"),
        ("Zoë".encode("utf-16"), "pass --encoding"),
        ("Zoe".encode("utf-16-le"), "pass --encoding"),
        ("Zoë.".encode("cp1252"), "pass --encoding"),
        pytest.param(b"word " * 130_000, "at most 128,000 tokens", marks=pytest.mark.manual, id="long"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(content, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["long_document.py", str(tmp_path / "text")])
    with pytest.raises(SystemExit):
        SCRIPT["main"]()
    assert message in capsys.readouterr().err


@pytest.mark.manual
@torch.no_grad()
def test_the_real_model_finds_what_it_finds_on_eager():
    """A router may pick another expert in bfloat16, so both are judged against the float32 model."""
    tokenizer = T.AutoTokenizer.from_pretrained(SCRIPT["MODEL"])
    ids = tokenizer(letter(3), return_tensors="pt").input_ids[:, :4096]
    assert ids.shape[1] == 4096 and sum(name in tokenizer.decode(ids[0]) for name in NAMES) >= 50
    results = {}
    for dtype in (torch.float32, torch.bfloat16):
        model = T.AutoModelForTokenClassification.from_pretrained(SCRIPT["MODEL"], dtype=dtype)
        for name in ("eager", "fused_sinks"):
            model.set_attn_implementation(name)
            results[name, dtype] = model(ids).logits[0].float().softmax(-1)
    exact = results["eager", torch.float32]
    kinds = [model.config.id2label[x] for x in exact.argmax(-1).tolist()]
    assert min(kinds.count(f"B-private_{x}") for x in ("person", "address")) >= 50
    torch.testing.assert_close(results["fused_sinks", torch.float32], exact, rtol=0, atol=1e-3)
    ours, eager = (
        (results[x, torch.bfloat16] - exact).abs().sum(-1).mean() for x in ("fused_sinks", "eager")
    )
    print(f"bfloat16, mean L1 distance from float32: {ours:.2e} on fused_sinks, {eager:.2e} on eager")
    assert ours <= eager


@pytest.mark.manual
def test_the_script_finds_every_name_in_32000_tokens(tmp_path):
    (tmp_path / "letter.txt").write_text(letter(28), "utf-8-sig", newline="\r\n")
    assert len(T.AutoTokenizer.from_pretrained(SCRIPT["MODEL"])(letter(28)).input_ids) > 32_000
    printed = run("examples/long_document.py", tmp_path / "letter.txt")
    assert [x for i, x in enumerate(NAMES) if f"line {i + 1}: private_person {x!r}" not in printed] == []
