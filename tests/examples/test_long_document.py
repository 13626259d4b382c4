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


def first_4096_tokens():
    tokenizer = T.AutoTokenizer.from_pretrained(SCRIPT["MODEL"])
    ids = tokenizer(letter(3), return_tensors="pt").input_ids[:, :4096]
    assert ids.shape[1] == 4096 and sum(name in tokenizer.decode(ids[0]) for name in NAMES) >= 50
    return ids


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
    ids = first_4096_tokens()
    model, results = T.AutoModelForTokenClassification.from_pretrained(SCRIPT["MODEL"], dtype="float32"), {}
    for name in ("eager", "fused_sinks"):
        model.set_attn_implementation(name)
        results[name] = model(ids).logits[0].softmax(-1)
    kinds = [model.config.id2label[x] for x in results["eager"].argmax(-1).tolist()]
    assert min(kinds.count(f"B-private_{x}") for x in ("person", "address")) >= 50
    torch.testing.assert_close(results["fused_sinks"], results["eager"], rtol=0, atol=1e-3)


@pytest.mark.manual
@torch.no_grad()
def test_the_real_models_attention_has_no_more_error_in_bfloat16_than_eager(monkeypatch):
    """Each layer is judged on the same inputs, since the logits' error mixes in that of the routers."""
    model = T.AutoModelForTokenClassification.from_pretrained(SCRIPT["MODEL"], dtype="bfloat16")
    source, errors = sys.modules[type(model).__module__], []
    eager = source.eager_attention_forward

    def compared(module, query, key, value, mask, **options):
        stock = eager(module, query, key, value, mask, **options)[0]
        ours = T.AttentionInterface()["fused_sinks"](module, query, key, value, mask, **options)[0]
        for head in range(0, query.shape[1], 3):
            shared = head // (query.shape[1] // key.shape[1])
            logits = query[0, head].double() @ key[0, shared].double().T * options["scaling"] + mask[0, 0]
            sink = options["s_aux"][head].double().expand(len(logits), 1)
            exact = torch.cat([logits, sink], 1).softmax(1)[:, :-1] @ value[0, shared].double()
            errors.append([float((x[0, :, head] - exact).norm() / exact.norm()) for x in (ours, stock)])
        return stock, None

    monkeypatch.setattr(source, "eager_attention_forward", compared)
    model.set_attn_implementation("eager")
    model(first_4096_tokens())
    ours, stock = torch.tensor(errors).mean(0)
    print(f"mean relative error of a head: {ours:.2e} on fused_sinks, {stock:.2e} on eager")
    assert ours <= stock


@pytest.mark.manual
def test_the_script_finds_every_name_in_32000_tokens(tmp_path):
    (tmp_path / "letter.txt").write_text(letter(28), "utf-8-sig", newline="\r\n")
    assert len(T.AutoTokenizer.from_pretrained(SCRIPT["MODEL"])(letter(28)).input_ids) > 32_000
    printed = run("examples/long_document.py", tmp_path / "letter.txt")
    assert [x for i, x in enumerate(NAMES) if f"line {i + 1}: private_person {x!r}" not in printed] == []
