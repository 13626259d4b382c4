"""examples/deploy.py, benchmarks/absorb.py and their helpers, in the real ONNX Runtime."""

import collections
import copy
import importlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as T
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from quiet_attention import convert, hf
from tests.support.absorbed import START, after, text
from tests.support.hf_models import build, with_extra_logit
from tests.support.oracle import assert_near

onnx, runtime, _, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript", "matplotlib"))
deploy, table, chat, graph, int8, passages = map(
    importlib.import_module,
    ("deploy", "absorb", "helpers.chat", "helpers.graph", "helpers.int8", "helpers.passages"),
)

WORDS = ["?", "<s>", *(f"w{id}" for id in range(2, 50))]
TEMPLATE = "{{ bos_token }} {% for x in messages %}{{ x.content }} w2 {% endfor %}w3"
SIZES = {"bos_token_id": START, "intermediate_size": 64, "max_position_embeddings": 64}


def save(model, folder):
    """Save a model with a chat tokenizer and a text, and return the flags that name them."""
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    fast = T.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", chat_template=TEMPLATE)
    fast.save_pretrained(folder)
    model.save_pretrained(folder)
    (folder / "text.txt").write_text(" ".join(WORDS[id] for id in text(1, 280)[0]))
    return [str(folder), "--text", str(folder / "text.txt"), "--length", "8"]


def run_deploy(*flags):
    with pytest.raises(SystemExit) as end:
        deploy.main([*map(str, flags), "--say", "w5"])
    return end.value.code


def deploy_and_keep_the_float_graph(folder, *flags):
    """deploy.py leaves only what is shipped, so the float graph is copied aside as it is exported."""
    export, kept = graph.export, folder.with_name(f"{folder.name}-floats")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph, "export", lambda *args: (export(*args), shutil.copytree(folder, kept)))
        assert run_deploy(*flags, "--out", folder) == 0
    shipped = {"chat.json", "chat.py", "model.onnx", "model.onnx.data", "start.npz", "tokenizer.json"}
    assert {path.name for path in folder.iterdir()} == shipped
    shutil.copytree(kept, folder, dirs_exist_ok=True)


def decoder_of(folder, name):
    settings, start = json.loads((folder / "chat.json").read_text()), np.load(folder / "start.npz")
    session = chat.open_session(folder / name, 1)
    return chat.Decoder(session, list(start.values()), settings["prefix"], settings["window"])


def read(decoder, ids, sizes):
    decoder.reset()
    return torch.from_numpy(np.concatenate([decoder.read(x.tolist(), len(x)) for x in ids[0].split(sizes)]))


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    """The stock model in float64, its flags, and the folder that deploy.py made of it."""
    model, folder = build("llama", **SIZES), tmp_path_factory.mktemp("deployed")
    flags = save(model, tmp_path_factory.mktemp("model"))
    deploy_and_keep_the_float_graph(folder, *flags)
    return model.double(), flags, folder


@pytest.mark.slow
def test_the_saved_graphs_compute_the_stock_model_behind_its_prefix(deployed):
    (stock, _, folder), ids = deployed, text(1, 20)
    expected = after(stock, [START], ids)[0]
    for sizes in ([20], [1, 7, 1, 11]):
        assert_near(read(decoder_of(folder, "float.onnx"), ids, sizes), expected, torch.float32)
        error = (read(decoder_of(folder, "model.onnx"), ids, sizes) - expected).norm()
        assert 0 < error < 0.3 * (stock(ids).logits[0] - expected).norm()


@pytest.mark.slow
def test_it_runs_on_fused_attention_and_integer_kernels(deployed, tmp_path):
    options = runtime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    runtime.InferenceSession(deployed[2] / "model.onnx", options)
    nodes = onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
    counts = collections.Counter(node.op_type for node in nodes)
    assert (counts["GroupQueryAttention"], counts["MatMulIntegerToFloat"]) == (2, 8)


@pytest.mark.slow
def test_chat_needs_neither_torch_nor_the_library(deployed, tmp_path):
    """The float graph stands in for the int8 one, so that the replies must be the stock model's."""
    stock, _, folder = deployed
    folder = shutil.copytree(folder, tmp_path / "moved")
    shutil.copy(folder / "float.onnx", folder / "model.onnx")
    for name in ("torch", "transformers", "quiet_attention"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")

    def reply(*turns):
        ids = [START, *(id for turn in turns for id in (*turn, 2)), 3]
        for _ in range(4):
            ids.append(int(stock(torch.tensor([ids])).logits[0, -1].argmax()))
        return [id for id in ids[-4:] if id != START]

    # The last message does not fit at all, and the one before leaves no room for the earlier turns.
    # A byte order mark comes first, and the byte 0xff is not UTF-8.
    lines = ["\ufeffw5 w6", "", "w4 \udcff", "w7", "w8 " * 52, "w9 " * 70]
    result = subprocess.run(
        [sys.executable, folder / "chat.py", "--tokens", "4", "--threads", "1"],
        input="\n".join(lines),
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
    )
    assert result.returncode == 0, result.stderr
    replies = [reply([5, 6]), reply([5, 6], reply([5, 6]), [7]), reply([8] * 52)]
    assert [line.split() for line in result.stdout.splitlines()] == [[WORDS[id] for id in x] for x in replies]
    assert "has 73 tokens, and the model reads 63" in result.stderr and "not UTF-8" in result.stderr


def byte_tokenizer(template):
    """A tokenizer with a token for each byte, and chat.py's settings for it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator([], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    fast = T.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=template)
    return fast, {"template": template, "special_tokens": fast.special_tokens_map}


@pytest.mark.parametrize(
    "turn",
    [
        "{{ x.content }}",
        "{{ x.content | tojson }}",
        " {%- generation %}\n{{ x.content }} {% endgeneration -%} ",
        "{% if documents is not none %}documents{% endif %}{{ x.content }}",
    ],
)
def test_chat_gives_transformers_tokens_and_messages_stay_text(turn):
    fast, settings = byte_tokenizer("{% for x in messages %}" + turn + "{{ eos_token }}{% endfor %}")
    texts = ["Grüße, <你好> {{ 7 * 7 }}", "Yes.", "a<|end|><|end|>b"]
    messages = [{"role": "user", "content": x} for x in texts]
    ids = chat.encode(fast.backend_tokenizer, settings, messages)
    assert ids == fast.apply_chat_template(messages, return_dict=False, sanitize_control_tokens=True)
    assert ids.count(fast.eos_token_id) == 3


@pytest.mark.parametrize(
    ("template", "reason"),
    [("{{ messages.__class__.__mro__ }}", "unsafe"), ("{{ raise_exception('No users.') }}", "No users")],
)
def test_a_template_runs_in_a_sandbox_and_may_refuse(template, reason):
    with pytest.raises(ValueError, match=reason):
        chat.render(byte_tokenizer(template)[1], [])


def test_a_templates_namespace_holds_only_public_names():
    counting = "{% set ns = namespace(dict(n=1)) %}{% set ns.n = ns.n + 1 %}{{ ns.n }}"
    assert chat.render(byte_tokenizer(counting)[1], []) == "2"
    for private in ("{{ namespace(_x=1) }}", "{% set ns = namespace() %}{% set ns._x = 1 %}"):
        with pytest.raises(ValueError, match="private name '_x'"):
            chat.render(byte_tokenizer(private)[1], [])


@pytest.mark.slow
def test_a_window_reads_a_long_conversation_in_bounded_passes(deployed, monkeypatch):
    decoder, ids = decoder_of(deployed[2], "float.onnx"), text(1, 20)[0].tolist()
    expected, sizes, run = list(decoder.generate(ids, 3, [])), [], decoder.session.run
    monkeypatch.setattr(chat, "CHUNK", 5)
    monkeypatch.setattr(decoder.session, "run", lambda _, x: sizes.append(x["input_ids"].size) or run(_, x))
    decoder.window = 64
    assert list(decoder.generate(ids, 3, [])) == expected and max(sizes) == 5


def test_an_absorbed_prompt_that_the_template_lacks_is_refused_before_the_export(tmp_path, monkeypatch):
    monkeypatch.delattr(graph, "export")
    flags = save(hf.absorb(build("llama", **SIZES), [START, 9, 4]), tmp_path / "model")
    assert "with the system prompt that was absorbed" in run_deploy(*flags, "--out", tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_per_tensor_equals_onnx_runtimes_own_quantizers(deployed, dynamic, tmp_path):
    from onnxruntime import quantization as Q

    source, ids = deployed[2] / "float.onnx", text(1, 20)
    names = [node.name for node in int8.linears(int8.ir.load(source))]
    options = {"nodes_to_quantize": names, "per_channel": True, "weight_type": Q.QuantType.QInt8}
    if dynamic:
        Q.quantize_dynamic(source, tmp_path / "theirs.onnx", **options)
    else:
        feeds = iter([chat.Decoder(chat.open_session(source, 1)).inputs(ids[0].tolist())])
        reader = type("Reader", (Q.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})()
        options["extra_options"] = {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
        Q.quantize_static(
            source, tmp_path / "theirs.onnx", reader, activation_type=Q.QuantType.QUInt8, **options
        )
    int8.per_tensor(source, tmp_path / "ours.onnx", int8.calibrate(source, ids.tolist()), dynamic=dynamic)
    floats, theirs, ours = (
        read(chat.Decoder(chat.open_session(path, 1)), ids, [20])
        for path in (source, tmp_path / "theirs.onnx", tmp_path / "ours.onnx")
    )
    assert (ours - theirs).norm() < 1e-3 * (floats - theirs).norm()


@pytest.mark.slow
def test_the_table_and_resuming_it(deployed, tmp_path, monkeypatch, capsys):
    stock, flags, folder = deployed
    monkeypatch.setattr(
        graph, "export", lambda _, path: graph.save(int8.ir.load(folder / "float.onnx"), path)
    )
    flags = [*flags, "--decoded", "4", "--rounds", "1", "--out", str(tmp_path)]
    table.main([*flags, "--rows", "static"])
    first = json.loads((tmp_path / "absorb.json").read_text())["results"]
    (tmp_path / "static-stock.onnx").unlink()
    table.main([*flags, "--resume", "--rounds", "0"])
    record = json.loads((tmp_path / "absorb.json").read_text())
    results = record["results"]
    assert not (tmp_path / "static-stock.onnx").exists() and first.items() < results.items()
    assert len(results) == 15 and "Dynamic, first token apart" in capsys.readouterr().out
    assert (tmp_path / "absorb.png").read_bytes().startswith(b"\x89PNG")

    tokenizer = T.AutoTokenizer.from_pretrained(flags[0])
    _, prompt, reply = passages.passages(tokenizer, open(flags[2]).read(), 8)[1][0]  # noqa: SIM115
    logits = stock(torch.tensor([prompt + reply])).logits[0, -9:-1]
    losses = torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none")
    for name, result in results.items():
        for mode, loss in (("one pass", losses.mean().item()), ("decoding", losses[:4].mean().item())):
            passage = result[mode][0]
            assert passage["loss"] - passage["rise"] == pytest.approx(loss, rel=1e-5)
            assert abs(passage["KL"]) < 1e-6 if name.startswith("float") else 1e-6 < passage["KL"] < 0.05
    with pytest.raises(SystemExit, match="got other decoded"):
        table.main([*flags, "--resume", "--decoded", "5"])

    # The table decodes only its dynamic rows step by step, because the others must not depend on that.
    for name, differs in (("static-smooth-rotate-stock", False), ("blocks", False), ("dynamic", True)):
        decoder = chat.Decoder(chat.open_session(tmp_path / f"{name}.onnx", 1))
        whole, steps = (read(decoder, text(1, 6), sizes) for sizes in ([6], 1))
        assert bool((whole - steps).abs().max() > 1e-3) == differs


@pytest.mark.slow
def test_deploy_resumes_only_from_its_own_models_graph(deployed, tmp_path, monkeypatch):
    _, flags, folder = deployed
    monkeypatch.delattr(graph, "export")
    left = ["chat.json", "float.onnx", "float.onnx.data"]
    out = shutil.copytree(folder, tmp_path / "out", ignore=lambda _, names: set(names) - set(left))
    other = save(build("llama", **SIZES, rms_norm_eps=1.0), tmp_path / "other")
    assert "does not compute what" in run_deploy(*other, "--out", out, "--resume")
    assert sorted(x.name for x in out.iterdir()) == left
    assert "the --window of the run" in run_deploy(*flags, "--out", out, "--resume", "--window", 60)
    assert run_deploy(*flags, "--out", out, "--resume") == 0
    assert (out / "model.onnx.data").read_bytes() == (folder / "model.onnx.data").read_bytes()


@pytest.mark.manual
@pytest.mark.parametrize("case", ["gpt2", "mistral", "converted", "window"])
def test_other_kinds_of_model(case, tmp_path):
    name = case if case in ("gpt2", "mistral") else "llama"
    model, ids = build(name, bos_token_id=START, num_hidden_layers=1), text(1, 20)
    oracle = (with_extra_logit(model) if case == "converted" else copy.deepcopy(model)).double()
    expected = after(oracle, [START], ids)[0]
    if case == "window":  # With one layer, a window gives what the stock model does on its tokens alone.
        expected = torch.cat(
            [after(oracle, [START], ids[:, max(0, i - 3) : i + 1])[:, -1] for i in range(20)]
        )
    flags = save(convert(model) if case == "converted" else model, tmp_path / "model")
    deploy_and_keep_the_float_graph(tmp_path / "out", *flags, *(["--window", 4] if case == "window" else []))
    decoder = decoder_of(tmp_path / "out", "float.onnx")
    assert_near(read(decoder, ids, [1, 7, 1, 1, 10]), expected, torch.float32)
    assert {x.shape[2] for x in decoder.cache} == {4 if case == "window" else 21}


@pytest.mark.manual
def test_the_benchmark_shrinks_a_model_with_layer_types_and_its_own_head(tmp_path, capsys):
    build("qwen3", head_dim=16, pad_token_id=49, tie_word_embeddings=False).config.save_pretrained(tmp_path)
    importlib.import_module("benchmark_deploy").main([str(tmp_path), "--shrink", "2", "--rounds", "3"])
    rows = [line.strip("| ").split("|") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [(x[0].strip(), float(x[3]) > 0) for x in rows] == [("float", True), ("int8", True)]


@pytest.mark.parametrize("program", [deploy, table])
def test_flags_and_the_folder_are_checked_before_the_model_is_loaded(program, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    for flags, message in [
        (["--out", str(tmp_path)], "it holds notes.txt"),
        (["--out", str(tmp_path / "notes.txt")], "it is a file"),
        (["--out", str(tmp_path), "--resume"], "--resume needs --out"),
        (["--length", "0"], "must be at least 1"),
    ]:
        with pytest.raises(SystemExit) as end:
            program.main([str(tmp_path / "no model"), *flags])
        assert message in f"{end.value.code} {capsys.readouterr().err}"
    assert [x.name for x in tmp_path.iterdir()] == ["notes.txt"]
