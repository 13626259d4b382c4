"""Exports in real llama.cpp. Set LLAMA_CPP to a checkout that was built as docs/shipping.md describes."""

import importlib
import os
import re
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import pytest

import quiet_attention as qa
from tests.support import served
from tests.support.exported import FAMILIES, NOT_FOR_LLAMA_CPP, SINKS, sentencepiece_tokenizer, stock
from tests.support.hf_models import with_extra_logit
from tests.support.scripts import run

pytestmark = [
    pytest.mark.manual,
    pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP does not name a llama.cpp checkout"),
]


@pytest.fixture
def llama_cpp():
    return importlib.import_module("helpers.llama_cpp")


def test_smollm2_with_trained_sinks(tmp_path):
    output = run("examples/export_model.py", "--out", tmp_path, "--llama-cpp", os.environ["LLAMA_CPP"])
    before, quiet, *exports = re.findall(r"\| (\d+\.\d+) +\| (.*\S) +\|", output)
    assert len(exports) == 2 and float(before[0]) != pytest.approx(float(quiet[0]), rel=0.01)
    for perplexity, words in exports:
        assert float(perplexity) == pytest.approx(float(quiet[0]), rel=0.005) and words == quiet[1]


def perplexities(llama_cpp, tmp_path, kind, changes, lose_original=False, refusal=None):
    """Of a tiny model: in llama.cpp, by the oracle, and with ordinary softmax.

    With a `refusal`, the export must give that reason, and is then made for transformers alone.
    """
    tokenizer, folder = sentencepiece_tokenizer(tmp_path), tmp_path / "export"
    if lose_original:
        (tmp_path / "tokenizer.model").unlink()
    model, text = stock(kind, **changes, vocab_size=len(tokenizer)), topics["function"]
    right, ordinary = (
        llama_cpp.perplexity_of(x, tokenizer, text, 64, 2) for x in (with_extra_logit(model, SINKS), model)
    )
    export = partial(qa.hf.export, qa.convert(model, sink=SINKS), folder, tokenizer=tokenizer)
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            export(runtimes=["llama.cpp"])
    export(runtimes=["transformers" if refusal else "llama.cpp"])
    engine = llama_cpp.Checkout(Path(os.environ["LLAMA_CPP"]))
    return engine.perplexity(engine.convert(folder), text, 64, 2), right, ordinary


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(llama_cpp, family, tmp_path):
    actual, right, ordinary = perplexities(llama_cpp, tmp_path, *FAMILIES[family])
    assert actual == pytest.approx(right, rel=2e-5) and ordinary != pytest.approx(right, rel=2e-4)
    assert b"<|user|>" in (tmp_path / "export/model.gguf").read_bytes()


@pytest.mark.parametrize("family", NOT_FOR_LLAMA_CPP)
def test_each_refusal_still_holds(llama_cpp, family, tmp_path):
    kind, changes, refusal = NOT_FOR_LLAMA_CPP[family]
    if family == "wide-heads":
        with pytest.raises(RuntimeError, match="wrong shape"):
            perplexities(llama_cpp, tmp_path, kind, changes, refusal=refusal)
    else:
        actual, right, _ = perplexities(llama_cpp, tmp_path, kind, changes, refusal=refusal)
        assert actual != pytest.approx(right, rel=2e-4)


def test_the_refusal_of_a_tokenizer_still_holds(llama_cpp, tmp_path):
    actual, right, _ = perplexities(
        llama_cpp, tmp_path, "llama", {}, lose_original=True, refusal="tokenizer.model"
    )
    assert actual != pytest.approx(right, rel=2e-4)


def test_a_sink_model_is_given_no_start_token(llama_cpp, tmp_path):
    tokenizer, folder, text = sentencepiece_tokenizer(tmp_path), tmp_path / "export", topics["function"]
    sink_model = served.tiny_sink_model(len(tokenizer))
    qa.hf.export(sink_model, folder, tokenizer=tokenizer)
    oracle, engine = served.in_float64(sink_model), llama_cpp.Checkout(os.environ["LLAMA_CPP"])
    actual = engine.perplexity(engine.convert(folder), text, 64, 2)
    assert actual != pytest.approx(llama_cpp.perplexity_of(oracle, tokenizer, text, 64, 2), rel=2e-4)
    tokenizer.add_bos_token = False
    assert actual == pytest.approx(llama_cpp.perplexity_of(oracle, tokenizer, text, 64, 2), rel=2e-5)


def test_smollm2_as_a_sink_model(llama_cpp, tmp_path):
    (sink_model, tokenizer), text = served.smollm2_sink_model(), topics["function"]
    qa.hf.export(sink_model, tmp_path)
    engine = llama_cpp.Checkout(os.environ["LLAMA_CPP"])
    gguf, oracle = engine.convert(tmp_path), served.in_float64(sink_model)
    actual = engine.perplexity(gguf, text, 128, 2)
    right, ordinary = (
        llama_cpp.perplexity_of(x, tokenizer, text, 128, 2)
        for x in (oracle, served.without_sinks(sink_model))
    )
    words = engine.continuation(gguf, "A function definition is", 12)
    assert actual == pytest.approx(right, rel=1e-4) and ordinary != pytest.approx(right, rel=0.1)
    assert words == llama_cpp.continuation_of(oracle, tokenizer, "A function definition is", 12)
