"""The endless mode of benchmarks/streaming.py."""

import copy
import importlib
import json
from functools import partial

import pytest
import torch

from tests.support.absorbed import START, pair, text
from tests.support.hf_models import build
from tests.support.oracle import assert_near

pytest.importorskip("matplotlib")
pytest.importorskip("psutil")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def save(model, folder):
    """The flags that run an example on this model, and on a text of the tokens 2, 3, 4, 5 over and over."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["?", "<s>", "the", "cat", "sat", "."]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(folder)
    model.save_pretrained(folder)
    (folder / "text.txt").write_text("the cat sat . " * 10)
    return [str(folder), "--text", str(folder / "text.txt"), "--out", str(folder)]


@torch.no_grad()
def test_streaming_llm_in_chunks_and_absorbing_equal_a_rolling_cache():
    streaming, (stock, model), ids = (
        importlib.import_module("streaming"),
        pair("llama", window=7),
        text(1, 30),
    )
    whole = torch.cat([torch.tensor([[START]]), ids], 1)
    for keep in (4, 1):
        expected = streaming.pretrained_logits(stock)(
            whole, partial(streaming.rolling_cache, size=8, keep=keep)
        )
        read = streaming.streaming_llm(copy.deepcopy(stock), 8, keep)
        assert_near(
            torch.cat([read(x) for x in whole.split([1, 5, 11, 4, 10], 1)], 1), expected, torch.float32
        )
    assert_near(model(ids).logits, expected[:, 1:])


@pytest.mark.slow
def test_the_endless_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.import_module("helpers.endless"), "CHUNK", 4)
    flags = save(build("llama", bos_token_id=START, num_hidden_layers=1), tmp_path)
    importlib.import_module("streaming").main(
        ["--pretrained", *flags, "--endless", "32", "--cache", "5", "--every", "2"]
    )
    steps = json.loads((tmp_path / "endless.json").read_text())["steps"]
    assert [step["read"] for step in steps] == [12, 16, 28, 32]
    assert len({step["cache MB"] for step in steps}) == 1
    assert steps[0]["absorbed"] == pytest.approx(steps[-1]["absorbed"], rel=1e-5)  # the text repeats
    assert (tmp_path / "endless.png").read_bytes().startswith(b"\x89PNG")
