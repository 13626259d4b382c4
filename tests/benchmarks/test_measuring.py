import json
import math
from functools import partial

import pytest
import torch

pytest.importorskip("matplotlib")
pytest.importorskip("tqdm")
pytest.importorskip("transformers")

import ab
import inspect_model
import sink_picture
import streaming
from helpers.common import spread
from helpers.tiny_lm import VARIANTS, TinyLM

from quiet_attention.diagnostics import Report
from tests.support import oracle
from tests.support.measured_models import hugging_face

SMALL = ["--layers", "1", "--heads", "2", "--width", "16", "--length", "8", "--eval-batches", "1"]


def is_png(path):
    return path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("keep", streaming.KEPT)
@pytest.mark.parametrize("variant", [*VARIANTS, "llama"])
def test_a_rolling_cache_equals_running_on_the_cached_tokens(variant, keep):
    """With one layer a key depends on its own token alone, so the two must agree."""
    if variant == "llama":
        stock = hugging_face("llama", num_hidden_layers=1)
        streamed = hugging_face("llama", num_hidden_layers=1)
        streamed.load_state_dict(stock.state_dict())
        logits, plain = streaming.pretrained_logits(streamed), lambda ids: stock(ids).logits
    else:
        logits = plain = TinyLM(variant, 50, 6, 16, 1, 2, rotary=True).double()
    ids = torch.randint(50, (1, 14))
    actual = logits(ids, partial(streaming.rolling_cache, size=6, keep=keep))
    for i in range(14):
        cached = [j for j in range(i + 1) if j < keep or j > i - (6 - keep)]
        oracle.assert_near(actual[0, i], plain(ids[:, cached])[0, -1], torch.float32)  # the angles' dtype


@pytest.mark.slow
def test_the_text_ab_learns_and_its_models_stream(tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text("abcd" * 200, encoding="utf-16")
    flags = ["--variants", "softmax", "softmax1", "--seeds", "0", "--steps", "40", "--lr", "0.03"]
    ab.main(["--text", str(text), "--encoding", "utf-16", "--out", str(tmp_path), *flags, *SMALL])
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    plain, quiet = results["softmax"]["0"], results["softmax1"]["0"]
    assert math.log(4) / 8 * 0.8 < quiet["loss"] < 0.5  # only the first byte of eight is unpredictable
    assert abs(plain["abstention"]) < 1e-6 < quiet["abstention"]
    assert f"| softmax1  | {quiet['loss']:.3f}" in capsys.readouterr().out and is_png(tmp_path / "ab.png")

    streaming.main(["--models", str(tmp_path), "--sequences", "1", "--out", str(tmp_path)])
    record = json.loads((tmp_path / "streaming.json").read_text())
    assert (record["cache"], record["length"]) == (8, 32) and is_png(tmp_path / "streaming.png")
    assert 1 <= record["results"]["softmax1"][0]["keep 1"] < 1.5


@pytest.mark.slow
def test_every_variant_runs_on_backcopy(tmp_path):
    ab.main(["--out", str(tmp_path), "--seeds", "3", "--steps", "2", *SMALL])
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert tuple(results) == VARIANTS
    assert all(runs["3"]["loss"] == pytest.approx(math.log(33), abs=0.1) for runs in results.values())
    assert results["gated"]["3"]["abstention"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
def test_the_picture_draws_the_weights_that_the_model_uses(tmp_path):
    model, ids = TinyLM("softmax1", 33, 8, 16, 1, 1, rotary=False).double(), torch.randint(33, (2, 8))
    block = model.blocks[0]
    x = block.norm(model.embedding(ids) + model.positions.weight)
    mixed = sink_picture.attention_weights(model, ids, 0.0) @ block.attention.project(x)[2][:, 0]
    oracle.assert_near(block.attention.out(mixed), block.attention(x))
    sink_picture.main(["--steps", "2", "--out", str(tmp_path / "picture.png")])
    assert is_png(tmp_path / "picture.png")


@pytest.fixture
def saved_llama(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["?", "<s>", "the", "cat", "sat", "."]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(tmp_path)
    model = hugging_face("llama").float()
    model.save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("the cat sat . " * 10)
    return model, [str(tmp_path), "--text", str(tmp_path / "text.txt"), "--out", str(tmp_path)]


@pytest.mark.slow
def test_inspecting_a_saved_model(saved_llama, tmp_path):
    model, flags = saved_llama
    inspect_model.main([*flags, "--length", "9"])
    record = json.loads((tmp_path / "report.json").read_text())
    ids = torch.tensor([1, 2, 3, 4, 5, 2, 3, 4, 5])
    loss = -model.double()(ids[None]).logits[0].log_softmax(1)[range(8), ids[1:]].mean()
    assert record["perplexity"]["float32"] == pytest.approx(loss.exp().item(), rel=1e-4)
    assert len(set(record["perplexity"].values())) == 5 and is_png(tmp_path / "report.png")
    assert list(record["shares"]["tokens"].values()) == pytest.approx([1 / 9, 0, 2 / 9, 6 / 9])
    with pytest.raises(SystemExit, match="too short: it has 40 tokens, and 126 are needed"):
        inspect_model.main([*flags, "--out", str(tmp_path / "second")])
    with pytest.raises(SystemExit, match="--length asks for 9999 positions"):
        inspect_model.main([*flags, "--out", str(tmp_path / "second"), "--length", "9999"])


@pytest.mark.slow
def test_streaming_a_saved_model(saved_llama, tmp_path):
    model, flags = saved_llama
    streaming.main(["--pretrained", *flags, "--cache", "5", "--length", "8"])
    (scores,) = json.loads((tmp_path / "streaming.json").read_text())["results"][str(tmp_path)]
    ids = torch.tensor([1, 2, 3, 4, 5, 2, 3, 4, 5])
    loss = -model.double()(ids[None]).logits[0].log_softmax(1)[range(5, 8), ids[6:]].mean()
    assert scores["no eviction"] == pytest.approx(loss.exp().item(), rel=1e-4)
    assert len(set(scores.values())) == 4


def test_outliers_on_the_first_token_are_counted_once():
    pieces = [".", "\n\n", " —", "cat"]
    layers = {
        "a": {
            "outliers": 9,
            "outlier_positions": [[0, 3]],
            "outlier_tokens": [[0, 4], [1, 2], [2, 1], [3, 2]],
        },
        "b": {"outliers": 1, "outlier_positions": [[0, 1]], "outlier_tokens": [[0, 1]]},
        "c": {"outliers": 0, "outlier_positions": [], "outlier_tokens": []},
    }
    ids = torch.tensor([[0, 1, 2, 3, 0]])
    shares = inspect_model.outlier_shares(Report(layers, {}, 0.0, {}), ids, lambda ids: pieces[ids[0]])
    expected = [[0.2, 0.2, 0.4, 0.2], [0.4, 0.2, 0.2, 0.2], [6 / 9, 1 / 9, 1 / 9, 1 / 9]]
    assert [list(row.values()) for row in shares.values()] == [pytest.approx(row) for row in expected]


def test_spread_is_the_sample_standard_deviation():
    assert (spread([1, 2, 3], ".1f"), spread([-1e-9], ".2f")) == ("2.0 ± 1.0", "0.00")


@pytest.mark.parametrize(("content", "message"), [("", "is empty"), ("short", "5 bytes, and 640 are needed")])
def test_the_ab_refuses_a_text_that_it_cannot_use(tmp_path, content, message):
    (tmp_path / "text.txt").write_text(content)
    with pytest.raises(SystemExit, match=message):
        ab.main(["--text", str(tmp_path / "text.txt"), "--out", str(tmp_path)])
