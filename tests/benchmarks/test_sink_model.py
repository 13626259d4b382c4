"""benchmarks/sink_model.py, and the flags and output of export_model.py and streaming.py."""

import argparse
import copy
import io
import json
import math

import pytest
import torch

pytest.importorskip("matplotlib")
pytest.importorskip("onnxruntime")
pytest.importorskip("tqdm")
pytest.importorskip("transformers")

import export_model
import sink_model
import streaming
import transformers as T
from helpers import sink_study
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.hf_models import DECODER, with_extra_logit

WORDS = ["?", "<s>", "the", "a", "and", "to", *(f"w{index}" for index in range(44))]


def save_model(folder, kind="llama"):
    """Saves a random model of one layer, and a random text. Gives the model, and the text's tokens."""
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    T.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", add_bos_token=True
    ).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {**DECODER, "num_hidden_layers": 1, "initializer_range": 0.1, "bos_token_id": 1}
    model = T.AutoModelForCausalLM.from_config(T.AutoConfig.for_model(kind, **sizes)).eval()
    model.save_pretrained(folder)
    ids = torch.randint(2, 10, (4096,))
    (folder / "text.txt").write_text(" ".join(WORDS[id] for id in ids))
    return model, ids


def run_study(folder, *flags):
    sink_model.main(
        ["--model", str(folder), "--text", str(folder / "text.txt"), "--out", str(folder), *flags]
    )
    return json.loads((folder / "sink_model.json").read_text())["results"]


def tiny_pair(window=None):
    """A stock model, and a `granite_swa` with the same weights and large sinks."""
    torch.manual_seed(0)
    stock = T.LlamaForCausalLM(T.LlamaConfig(**DECODER, initializer_range=0.2)).eval()
    layers = {"sliding_window": window or 99, "layer_types": ["sliding_attention"] * 2}
    config = T.GraniteSWAConfig(**DECODER, **layers, attention_multiplier=8**-0.5, tie_word_embeddings=False)
    sinks = T.GraniteSWAForCausalLM(config).eval()
    sinks.load_state_dict(stock.state_dict(), strict=False)
    for layer in sinks.model.layers:
        layer.self_attn.sinks.data.fill_(3.0)
    return stock, sinks


@torch.no_grad()
def test_fidelity_compares_the_same_tokens():
    (stock, sinks), row = tiny_pair(), torch.randint(2, 50, (70,))
    p = with_extra_logit(stock, -math.inf).double()(torch.cat([torch.tensor([1]), row])[None]).logits[0, 1:-1]
    q = with_extra_logit(sinks).double()(row[None]).logits[0, :-1]
    p, q = p.softmax(1), q.softmax(1)
    kl = (p * (p / q).log()).sum(1)
    actual = sink_study.fidelity(stock, [1], sinks, [row])
    assert [actual["KL, first 64"], actual["KL, later"]] == pytest.approx(
        [x.mean().item() for x in kl.split(64)], 1e-4
    )
    expected = [x[range(69), row[1:]].log().mean().neg().exp().item() for x in (p, q)]
    assert [actual["stock perplexity"], actual["perplexity"]] == pytest.approx(expected, rel=1e-4)
    sinks.model.layers[-1].mlp.down_proj.weight.mul_(1e4)
    assert sink_study.fidelity(stock, [1], sinks, [row])["largest activation"] > 1e4


@torch.no_grad()
def test_a_stream_in_chunks_equals_one_pass_under_the_window(monkeypatch):
    monkeypatch.setattr(sink_study, "CHUNK", 7)
    (_, sinks), ids = tiny_pair(window=5), torch.randint(2, 50, (31,))
    losses = -with_extra_logit(sinks).double()(ids[None]).logits[0].log_softmax(1)[range(30), ids[1:]]
    whole, far = sink_study.stream_sink_model(sinks, ids, 20)
    expected = [x.mean().exp().item() for x in losses.split(20)]
    assert [whole["to 20"], whole["to 30"]] == pytest.approx(expected, rel=1e-5)
    assert far["to 20"] == pytest.approx(whole["to 20"], rel=1e-2) and far["to 20"] != whole["to 20"]


def test_fine_tuning_sees_a_rare_outlier_and_the_sinks_and_trains_a_copy():
    (stock, sinks), rows = tiny_pair(), torch.arange(2, 10).repeat(4, 1)
    rows[3, 5] = 49
    sinks.model.embed_tokens.weight.data[49, 0] = 5000
    before = copy.deepcopy(sinks.state_dict())
    first, *_, last = sink_study.fine_tune(sinks, [], rows, rows, steps=9, lr=0.03)
    assert first["largest activation"] == pytest.approx(5000, rel=0.01)
    assert first["sink rate"] < 0.2 < 0.4 < sink_study.outliers(stock, [], rows)["sink rate"]
    assert last["step"] == 9 and last["perplexity"] < first["perplexity"] / 2
    torch.testing.assert_close(sinks.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_part_runs(tmp_path):
    model, ids = save_model(tmp_path)
    results = run_study(tmp_path, "--steps", "3", "--stream", "60", "--window", "8")
    rows = sink_model.spread_rows(ids[2048:], 8, 128)
    logits = model.double()(torch.cat([torch.ones(8, 1).long(), rows], 1)).logits[:, 1:-1]
    stock = -logits.log_softmax(2).gather(2, rows[:, 1:, None]).mean().item()
    prose = results["fidelity"][0]
    assert prose["stock perplexity"] == pytest.approx(math.exp(stock), rel=1e-4)
    for name, expected in (("stock", prose["stock perplexity"]), ("sink", prose["perplexity"])):
        floats, *integers = (row for row in results["int8"] if row["model"] == name)
        assert floats["perplexity"] == pytest.approx(expected, rel=1e-4)
        assert all(1e-6 < abs(row["KL"] - floats["KL"]) < 0.05 for row in integers)
        start, *later = (row for row in results["fine-tuning"] if row["model"] == name)
        assert start["perplexity"] == pytest.approx(expected, rel=1e-4) and len(later) == 3
    assert [row["model"] for row in results["streaming"] if "to 60" in row] == ["stock", "sink"]


@pytest.mark.slow
def test_chats_are_fitted_apart_from_those_that_are_scored(tmp_path):
    save_model(tmp_path)
    flags = {"model": tmp_path, "text": tmp_path / "text.txt", "encoding": None, "parts": [], "only": None}
    study = sink_model.Study(argparse.Namespace(**flags, chats=True))
    fitted, scored = ([row.tolist() for row in rows] for rows in (study.fitted, study.chat))
    assert len(fitted) > len(scored) > 1 and not any(row in fitted for row in scored)
    assert study.prefix == [1] and not any(row[0] == 1 for row in fitted + scored)


def test_a_stopped_study_keeps_its_rows(tmp_path, monkeypatch):
    def stopped(*args):
        yield {"step": 0}
        raise KeyboardInterrupt

    save_model(tmp_path)
    monkeypatch.setattr(sink_study, "fine_tune", stopped)
    with pytest.raises(KeyboardInterrupt):
        run_study(tmp_path, "--only", "stock", "--parts", "fine-tuning")
    saved = json.loads((tmp_path / "sink_model.json").read_text())
    assert saved["results"] == {"fine-tuning": [{"model": "stock", "step": 0}]}


@pytest.mark.parametrize(
    ("script", "flags", "earlier"),
    [
        (sink_model, ["--model"], "sink_model.json"),
        (export_model, ["--model"], "config.json"),
        (streaming, ["--pretrained"], "streaming.png"),
        (streaming, ["--endless", "999", "--pretrained"], "endless.json"),
    ],
)
def test_earlier_results_are_refused_before_a_model_is_loaded(script, flags, earlier, tmp_path):
    (tmp_path / earlier).write_text("kept")
    with pytest.raises(SystemExit, match=f"it holds {earlier}"):
        script.main([*flags, str(tmp_path / "no model"), "--out", str(tmp_path)])
    assert (tmp_path / earlier).read_text() == "kept"


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (sink_model, ["--window", "4"], "--window must be above 4"),
        (sink_model, ["--only", "stock"], "fidelity needs the sink model"),
        (export_model, ["--sink", "nan"], "--sink must be a finite number"),
        (export_model, ["--llama-cpp", ""], "must not be empty"),
        (streaming, ["--pretrained", "x", "--every", "2"], "--every needs --endless"),
        (streaming, ["--pretrained", "x", "--endless", "999", "--length", "9"], "takes neither --length"),
    ],
)
def test_bad_flags(script, flags, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        script.main([*flags, "--out", str(tmp_path / "out")])
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_model_that_cannot_be_exported_is_refused_before_any_training(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.optim.Optimizer, "__init__", lambda *_: pytest.fail("training began"))
    save_model(tmp_path, "qwen3")
    flags = ["--model", str(tmp_path), "--text", str(tmp_path / "text.txt"), "--out", str(tmp_path / "out")]
    with pytest.raises(SystemExit):
        export_model.main(flags)
    with pytest.raises(SystemExit, match="cannot become a sink model"):
        sink_model.main([*flags, "--parts", "fine-tuning"])
    assert "cannot be exported" in capsys.readouterr().err and not any((tmp_path / "out").iterdir())


def test_a_models_name_is_drawn_as_it_is():
    names = ["_base", r"cost_$a_$b"]
    figure = streaming.plot({name: [dict.fromkeys(streaming.COLUMNS, 2.0)] for name in names}, "")
    figure.savefig(io.BytesIO())  # As maths, the second name would raise here.
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == names
