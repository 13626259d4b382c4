import contextlib
import json
import math
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import quiet_attention as qa
from quiet_attention.diagnostics import measure
from tests.support import oracle
from tests.support.measured_models import Function, encoder, hugging_face, snapshot


def assert_heads(head, maps, tolerance=1e-10):
    """`maps` holds each sequence's weights (H, L, S), without padding."""
    first = np.mean([w[:, :, 0].mean(1).tolist() for w in maps], 0)
    abstention = np.mean([(1 - w.sum(2)).mean(1).tolist() for w in maps], 0)
    assert head["first_token"] == pytest.approx(first, abs=tolerance)
    assert head["abstention"] == pytest.approx(abstention, abs=tolerance)


def assert_layer(layer, sequences, tolerance=1e-10):
    arrays = [x.detach().double().numpy() for x in sequences]
    assert layer["max_norm"] == pytest.approx(np.mean([np.abs(x).max() for x in arrays]), rel=tolerance)
    kurtoses = [np.mean((x - x.mean()) ** 4) / x.var() ** 2 for x in arrays]
    assert layer["kurtosis"] == pytest.approx(np.mean(kurtoses), rel=tolerance)


@contextlib.contextmanager
def inputs_of(module):
    seen = []
    with module.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        yield seen


def assert_same(report, other, tolerance=1e-10):
    assert report.sink_rate == other.sink_rate
    for ours, theirs in ((report.layers, other.layers), (report.heads, other.heads)):
        assert list(ours) == list(theirs) != []
        for name, figures in ours.items():
            for key, value in figures.items():
                if key == "input_of":
                    assert value == theirs[name][key]
                elif key == "peak":
                    assert value == {
                        **theirs[name][key],
                        "value": pytest.approx(theirs[name][key]["value"], rel=tolerance),
                    }
                else:
                    np.testing.assert_allclose(value, theirs[name][key], rtol=tolerance, atol=tolerance)


def eager(q, k, v, sink=-math.inf):
    future = torch.full((q.shape[2], k.shape[2]), -math.inf, dtype=q.dtype).triu(1)
    logits = q @ k.mT / math.sqrt(q.shape[-1]) + future
    return (logits.softmax(-1) if sink == -math.inf else qa.softmax1(logits, sink=sink)) @ v


def finished_kernel(q, k, v):
    output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True)
    return qa.apply_sink(output, lse, SINKS)


SINKS = torch.tensor([-1.0, 0.0, 2.0, 4.0], dtype=torch.float64)
ROUTES = {
    "sdpa": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), -math.inf),
    "eager": (eager, -math.inf),
    "eager softmax1": (lambda *x: eager(*x, sink=0.5), 0.5),
    "apply_sink": (finished_kernel, SINKS),
    **{
        name: (lambda *x, name=name: qa.quiet_attention(*x, is_causal=True, sink=SINKS, backend=name), SINKS)
        for name in oracle.BACKENDS
    },
}


@pytest.mark.parametrize("route", ROUTES)
def test_heads_match_the_oracle_on_batches_of_different_sizes(route):
    function, sink = ROUTES[route]
    batches = [oracle.qkv(batch=3, queries=5), oracle.qkv(batch=1, queries=150)]
    report = measure(Function(function), map(tuple, batches))
    maps = [w for q, k, _ in batches for w in oracle.weights(q, k, is_causal=True, sink=sink)]
    assert_heads(report.heads[""], maps)
    sinks = [value > 0.3 for w in maps for value in w[:, :, 0].mean(1).tolist()]
    assert 0 < report.sink_rate == pytest.approx(np.mean(sinks))


def test_windows_caps_and_grouped_heads():
    q, k, v = oracle.qkv(queries=140, groups=2)
    options = {"window": (135, 0), "softcap": 2.0, "scale": 0.7}
    report = measure(Function(lambda *x: qa.quiet_attention(*x, enable_gqa=True, **options)), [(q, k, v)])
    assert_heads(report.heads[""], oracle.weights(q, k.repeat_interleave(2, 1), **options))


def test_autocast_does_not_round_the_statistics():
    q, k, v = (x.detach() for x in oracle.qkv(dtype=torch.bfloat16))
    with torch.autocast("cpu", torch.bfloat16):
        report = measure(Function(qa.quiet_attention), [(q, k, v)])
    assert_heads(report.heads[""], oracle.weights(q, k), 2e-5)


def test_each_packed_document_has_its_own_first_token():
    q, k, v = torch.randn(3, 12, 2, 8, dtype=torch.float64)
    offsets = torch.tensor([0, 3, 3, 12], dtype=torch.int32)
    model = Function(lambda *x: qa.quiet_varlen_attention(*x, offsets, offsets, 9, 9, is_causal=True))
    spans = pairwise([0, 3, 12])
    maps = [oracle.weights(q[a:b].transpose(0, 1), k[a:b].transpose(0, 1), is_causal=True) for a, b in spans]
    assert_heads(measure(model, [(q, k, v)]).heads[""], maps)


def test_a_planted_sink_a_planted_abstainer_and_a_uniform_head():
    q, k = torch.ones(2, 3, 64, 1, dtype=torch.float64), torch.zeros(2, 3, 64, 1, dtype=torch.float64)
    k[:, 0, 0], k[:, 1] = 50, -50
    sink = torch.tensor([0, 0, -math.inf], dtype=torch.float64)
    report = measure(Function(lambda *x: qa.quiet_attention(*x, is_causal=True, sink=sink)), [(q, k, k)])
    uniform = sum(1 / n for n in range(1, 65)) / 64
    assert report.heads[""]["first_token"] == pytest.approx([1, 0, uniform], abs=1e-12)
    assert report.heads[""]["abstention"] == pytest.approx([0, 1, 0], abs=1e-12)
    assert report.sink_rate == 1 / 3


def test_weights_that_underflow_are_not_taken_for_padding():
    q, k = torch.ones(1, 1, 5, 1), torch.zeros(1, 1, 5, 1)
    k[:, :, 3] = 1000
    report = measure(Function(lambda q, k, v: (q @ k.mT).softmax(-1) @ v), [(q, k, k)])
    assert report.heads[""]["first_token"] == [0.0]


class Planted(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(10, 64), nn.MultiheadAttention(64, 2, batch_first=True)
        with torch.no_grad():
            self.embedding.weight[0] = 1e4  # padding
            self.embedding.weight[7, 13], self.embedding.weight[8, 40] = -90, 80

    def forward(self, input_ids, attention_mask):
        x = self.embedding(input_ids)
        return self.attention(x, x, x, key_padding_mask=attention_mask == 0)


def test_planted_outliers_are_placed_by_position_channel_and_token():
    model, ids = Planted(), torch.tensor([[0, 0, 7, 1, 2, 8], [7, 3, 4, 5, 0, 0]])
    layer = measure(model, [(ids, ids != 0)], layers=["embedding"]).layers["embedding"]
    assert_layer(layer, [model.embedding(row[row != 0]) for row in ids])
    assert (layer["max_norm"], layer["outliers"]) == (90, 3)
    assert layer["outlier_positions"] == [[0, 2], [3, 1]]
    assert layer["outlier_channels"] == [[13, 2], [40, 1]]
    assert layer["outlier_tokens"] == [[7, 2], [8, 1]]


# As many sequences as tokens, so that shapes alone cannot tell the layout.
REAL = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 1, 0], [0, 0, 0, 0]], dtype=torch.bool)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("converted", [True, False])
@pytest.mark.parametrize("additive", [True, False])
def test_torch_encoder_leaves_padding_out(batch_first, converted, additive):
    model, x = encoder(batch_first).eval(), torch.randn(4, 4, 16, dtype=torch.float64)
    model = qa.convert(model, learn_sink=True) if converted else model
    mask = torch.where(REAL, 0, -math.inf).double() if additive else ~REAL
    report = measure(model, [(x if batch_first else x.transpose(0, 1), None, mask)])
    assert list(report.layers) == ["layers.0", "layers.1"]
    states = [row[real] for row, real in zip(x[:3], REAL, strict=False)]
    for index, layer in enumerate(model.layers):
        weight, bias = layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias
        heads = [(s @ weight.T + bias).view(-1, 3, 2, 8).permute(1, 2, 0, 3) for s in states]
        maps = [oracle.weights(q, k, sink=0.0 if converted else -math.inf) for q, k, _ in heads]
        assert_heads(report.heads[f"layers.{index}.self_attn"], maps)
        with inputs_of(layer.norm2) as before_the_norm:
            states = [layer(s) for s in states]
        assert_layer(report.layers[f"layers.{index}"], before_the_norm)


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("kind", [nn.MultiheadAttention, qa.QuietAttention])
def test_a_zero_key_is_abstention_and_key_padding_hides_no_query(kind, need_weights):
    module = kind(8, 2, add_zero_attn=True, batch_first=True, dtype=torch.float64)
    x, memory = torch.randn(2, 3, 4, 8, dtype=torch.float64)
    report = measure(module, [(x, memory, memory, ~REAL[:3], need_weights)])
    (wq, wk, _), maps = module.in_proj_weight.chunk(3), []
    for row, keys, real in zip(x, memory, REAL, strict=False):
        q, k = ((y @ w.T).view(-1, 2, 4).transpose(0, 1) for y, w in ((row, wq), (keys[real], wk)))
        maps.append(oracle.weights(q, k))
    assert_heads(report.heads[""], maps)


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("kind", [nn.MultiheadAttention, qa.QuietAttention])
def test_a_bias_key_is_abstention(kind, need_weights):
    module = kind(8, 2, add_bias_kv=True, add_zero_attn=True, batch_first=True, dtype=torch.float64)
    x, (wq, wk, _) = torch.randn(1, 4, 8, dtype=torch.float64), module.in_proj_weight.chunk(3)
    q, k = (y.view(1, -1, 2, 4).transpose(1, 2) for y in (x @ wq.T, torch.cat([x @ wk.T, module.bias_k], 1)))
    assert_heads(measure(module, [(x, x, x, None, need_weights)]).heads[""], oracle.weights(q, k)[..., :4])


@pytest.mark.parametrize("pad_target", [True, False])
def test_torch_encoder_decoder_keeps_its_two_paddings_apart(pad_target):
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True, dtype=torch.float64)
    source, target = torch.randn(2, 3, 4, 16, dtype=torch.float64)
    real = REAL[[2, 0, 1]] if pad_target else torch.ones(3, 4, dtype=torch.bool)
    padded = (source, target, None, None, None, ~REAL[:3], ~real if pad_target else None, ~REAL[:3])
    alone = [(source[i, REAL[i]][None], target[i, real[i]][None]) for i in range(3)]
    assert_same(measure(model, [padded]), measure(model, alone))


def test_padding_under_any_name_is_read_from_the_attention_mask():
    model = Function(
        lambda x, real: F.scaled_dot_product_attention(*[x[:, None]] * 3, real[:, None, None])[:, 0]
    )
    x = torch.randn(3, 4, 8, dtype=torch.float64)
    report = measure(model, [(x, REAL[:3])])
    rows = [x[i, REAL[i]][None] for i in range(3)]
    assert_heads(report.heads[""], [oracle.weights(row, row, sink=-math.inf) for row in rows])
    assert_layer(report.layers[""], [oracle.attention(row, row, row, sink=-math.inf) for row in rows])


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
def test_hugging_face_matches_its_own_attentions_and_hidden_states(kind, implementation):
    from transformers import BatchEncoding

    model, ids, real = hugging_face(kind, implementation).float(), torch.randint(3, 50, (3, 4)), REAL[:3]
    batch = {
        "input_ids": ids,
        "attention_mask": real.long(),
        "position_ids": (real.cumsum(1) - 1).clamp(min=0),
    }
    report = measure(model, [BatchEncoding(batch)])
    model.double().set_attn_implementation("eager")
    name, layer = next(iter(report.layers.items()))
    assert layer["input_of"] == (f"{name}.output.LayerNorm" if kind == "bert" else None)
    with inputs_of(model.get_submodule(layer["input_of"] or name)) as states:
        runs = [
            model(ids[i, real[i]][None], output_attentions=True, output_hidden_states=True) for i in range(3)
        ]
    assert len(report.layers) == len(report.heads) == 2
    for index, head in enumerate(report.heads.values()):
        assert_heads(head, [run.attentions[index][0] for run in runs], 2e-5)
    assert_layer(layer, states if kind == "bert" else [run.hidden_states[1] for run in runs], 2e-5)


@pytest.mark.parametrize("kind", ["bart", "t5"])
@pytest.mark.parametrize("padded", [("source",), ("target",), ("source", "target")])
def test_hugging_face_encoder_decoders_keep_their_two_paddings_apart(kind, padded):
    model, (source, target) = hugging_face(kind), torch.randint(3, 50, (2, 2, 5))
    lengths = [(3, 5) if "source" in padded else (5, 5), (5, 2) if "target" in padded else (5, 5)]
    batch = {"input_ids": source, "decoder_input_ids": target}
    for side, name, pair in zip(
        ("source", "target"), ("attention_mask", "decoder_attention_mask"), lengths, strict=True
    ):
        if side in padded:
            batch[name] = (torch.arange(5) < torch.tensor(pair)[:, None]).long()
    alone = [
        {"input_ids": source[[i], : lengths[0][i]], "decoder_input_ids": target[[i], : lengths[1][i]]}
        for i in range(2)
    ]
    report = measure(model, [batch])
    assert (len(report.layers), len(report.heads)) == (4, 6)
    assert_same(report, measure(model, alone), 2e-5)  # T5 normalises in float32


def test_a_converted_hugging_face_model_abstains_as_the_oracle_does():
    model, ids = qa.convert(hugging_face("gpt2"), sink=1.0, learn_sink=True), torch.randint(3, 50, (2, 6))
    inner = model.transformer
    x = inner.h[0].ln_1(inner.wte(ids) + inner.wpe.weight[:6])
    q, k, _ = inner.h[0].attn.c_attn(x).view(2, 6, 3, 4, 4).permute(2, 0, 3, 1, 4)
    report = measure(model, [ids])
    assert_heads(report.heads["transformer.h.0.attn"], oracle.weights(q, k, is_causal=True, sink=1.0))


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_batches_are_left_as_they_were(fails):
    model = nn.Sequential(nn.BatchNorm1d(5, dtype=torch.float64), encoder(dropout=0.5))
    model[1].layers[0].eval()
    x = torch.randn(3, 5, 16, dtype=torch.float64)
    before, copy = snapshot(model), x.clone()
    if fails:
        with pytest.raises((AssertionError, RuntimeError), match="dimension"):
            measure(model, [x, x[..., :7]])
    else:
        report = measure(model, [x])
    assert snapshot(model) == before and torch.equal(x, copy)
    if not fails:
        with torch.inference_mode():
            assert_same(report, measure(model.eval(), [[x.clone()]]))


def test_no_batch_is_kept():
    alive = []

    def batches():
        for _ in range(5):
            assert sum(ref() is not None for ref in alive) <= 1
            x = torch.randn(2, 5, 16, dtype=torch.float64)
            alive.append(weakref.ref(x))
            yield x

    measure(encoder(), batches())
    assert len(alive) == 5


def test_no_whole_map_is_made():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    with Largest() as largest:
        measure(Function(ROUTES["sdpa"][0]), [tuple(oracle.qkv(batch=1, heads=1, queries=1024))])
    assert 1024 * 8 < largest.size <= 1024 * 1024 // 8


def test_the_report_prints_plots_and_is_strict_json():
    model = encoder()
    nn.init.zeros_(model.layers[1].norm2.weight)
    nn.init.zeros_(model.layers[1].norm2.bias)
    report = measure(model, torch.randn(2, 5, 16, dtype=torch.float64), layers=["layers.0", "layers.1"])
    plain = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert plain == report.to_dict() and list(plain) == ["layers", "heads", "sink_rate", "sinks"]
    assert plain["layers"]["layers.1"]["kurtosis"] is None and plain["heads"] == report.heads
    row = next(line for line in str(report).splitlines() if line.startswith("layers.0 "))
    assert row.split()[1:3] == [f"{report.layers['layers.0'][key]:.1f}" for key in ("max_norm", "kurtosis")]
    pytest.importorskip("matplotlib")
    drawn = report.plot().axes[2].images[0].get_array().tolist()
    assert drawn == [head["first_token"] for head in report.heads.values()]


@pytest.mark.slow
def test_optional_packages_stay_optional(monkeypatch):
    code = "import sys, quiet_attention.diagnostics; print({'transformers', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        measure(encoder(), [torch.randn(1, 3, 16, dtype=torch.float64)]).plot()


X = torch.ones(2, 3, 16, dtype=torch.float64)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": len}, TypeError, "model must be an nn.Module, got builtin"),
        ({"model": nn.Linear(16, 4).double()}, ValueError, "some attention, got a Linear"),
        ({"batches": iter(())}, ValueError, "at least one batch"),
        ({"batches": None}, TypeError, "an iterable of batches, got NoneType"),
        ({"tokenizer": "gpt2"}, TypeError, "tokenizer must have a decode method, got str"),
        ({"batches": [X, "text"]}, TypeError, r"batches\[1\] must be a tensor.*got str"),
        ({"batches": [(X, None, torch.ones(2, 3, dtype=torch.bool))]}, ValueError, "only padding"),
        ({"layers": "layers.0"}, TypeError, "layers must be a list"),
        ({"layers": [nn.ReLU()]}, TypeError, "module names, got ReLU"),
        ({"layers": ["layers.9"]}, ValueError, "got 'layers.9'"),
        ({"layers": ["layers"]}, ValueError, "modules that run"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        measure(**{"model": encoder(), "batches": [X], **changes})


def test_a_kernel_that_hides_its_weights_is_an_error():
    module = nn.MultiheadAttention(16, 2, dtype=torch.float64)
    weights = (module.in_proj_weight, module.in_proj_bias, module.out_proj.weight, module.out_proj.bias)
    model = Function(lambda x: torch._native_multi_head_attention(x, x, x, 16, 2, *weights))
    with pytest.raises(ValueError, match="weights can be seen"):
        measure(model, [X])


@pytest.mark.parametrize("shared", [False, True], ids=["two models", "one model"])
def test_overlapping_calls_get_their_own_figures_and_restore_the_settings(shared):
    """The first to start is the first to finish, so neither may put back what it found."""
    models = [qa.convert(encoder(dropout=0.5))] * 2 if shared else [encoder(), encoder()]
    inputs = torch.randn(2, 2, 5, 16, dtype=torch.float64)
    alone, before = [measure(m, [x]) for m, x in zip(models, inputs, strict=True)], snapshot(models[0])
    first_inside, second_inside = threading.Event(), threading.Event()

    def meet(module, args):
        if threading.current_thread() is threading.main_thread():
            second_inside.set()
            first.result(30)
        else:
            first_inside.set()
            assert second_inside.wait(30)

    hooks = [model.layers[1].register_forward_pre_hook(meet) for model in set(models)]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(measure, models[0], [inputs[0]])
        assert first_inside.wait(30)
        second = measure(models[1], [inputs[1]])
    for hook in hooks:
        hook.remove()
    assert_same(first.result(), alone[0])
    assert_same(second, alone[1])
    assert snapshot(models[0]) == before
    assert torch._dynamo.eval_frame._stance.stance == "default"
