"""The CPU kernel is not given the keys that padding or causality hides, and the results do not change."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from quiet_attention import QuietAttention, convert, quiet_attention, quiet_varlen_attention
from quiet_attention._backends.fused import schedule
from quiet_attention.testing import check_attention
from tests.backends.test_long_sequences import peak
from tests.support import oracle, torchscript
from tests.support.oracle import (
    CPU_KERNEL,
    Operations,
    assert_matches,
    assert_near,
    documents,
    own_keys,
    qkv,
    results,
    sinks,
)


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def small_blocks_pay(monkeypatch):
    """Small calls are then split as large ones are."""
    for name in ("_MIN_WORK", "_CALL_COST", "_COPY_COST", "_MIN_CAUSAL_QUERIES"):
        monkeypatch.setattr(schedule, name, 0)
    schedule._fastest_plan.cache_clear()
    yield
    schedule._fastest_plan.cache_clear()


def padding(length, lengths, side="right"):
    mask = torch.arange(length) < torch.tensor(lengths).view(-1, 1, 1, 1)
    return mask if side == "right" else mask.flip(3)


def logits_computed(function):
    """How many logits the kernel was handed in forward and in backward, and in how many calls."""
    with Operations() as seen:
        function()
    forward, backward = seen.arguments(CPU_KERNEL), [x[1:] for x in seen.arguments(CPU_KERNEL + "_backward")]
    counts = [sum(q.shape[:3].numel() * k.shape[2] for q, k, *_ in calls) for calls in (forward, backward)]
    return *counts, len(forward) + len(backward)


@settings(max_examples=150)
@given(
    sizes=st.sampled_from([(1, 150), (40, 150), (150, 150), (300, 300), (300, 70)]),
    lengths=st.lists(st.floats(0, 1), min_size=1, max_size=3),
    kind=st.sampled_from([None, "right", "left", "holes", "square", "per head", "shared"]),
    additive=st.booleans(),
    groups=st.sampled_from([1, 2, 4]),
    dtype=st.sampled_from([torch.float64, torch.float64, torch.bfloat16]),
    sink=st.sampled_from([0.0, -math.inf, sinks(), "keys"]),
    band=st.sampled_from([{}, {"is_causal": True}, {"is_causal": True}, {"window": (20, 9)}]),
    query_offset=st.sampled_from([0, 0, -5, 30]),
)
def test_results_and_gradients_do_not_change(
    small_blocks_pay, sizes, lengths, kind, additive, groups, dtype, sink, band, query_offset
):
    torch.manual_seed(0)
    (queries, keys), batch = sizes, len(lengths)
    mask = padding(keys, [round(x * keys) for x in lengths], "left" if kind == "left" else "right")
    shape = {"holes": (keys,), "square": (queries, keys), "per head": (4, 1, keys)}.get(kind)
    mask = mask[:1] if kind == "shared" else mask if shape is None else mask & (torch.rand(shape) < 0.8)
    if additive:
        mask = torch.randn(mask.shape).to(dtype).masked_fill(~mask, -math.inf)
    options = own_keys(groups, 2, width=4, dtype=dtype) if isinstance(sink, str) else {"sink": sink}
    options |= {"enable_gqa": True, "query_offset": query_offset, **band}
    inputs = qkv(batch, 4, queries, keys, 4, groups, dtype)
    assert_matches(quiet_attention, *inputs, mask if kind else None, backend="fused", **options)


@pytest.mark.manual
def test_the_conformance_kit_passes_the_blocks(small_blocks_pay):
    small_call = partial(quiet_attention, *qkv(queries=64), padding(64, [5, 64]))
    assert logits_computed(small_call)[0] < 2 * 4 * 64 * 64
    check_attention(quiet_attention, dtypes=[torch.float32])


IN_PLACE = [
    {},
    {"sink": sinks()},
    {"is_causal": True},
    {"window": (20, 0)},
    {"sink": -math.inf, **own_keys(4, 1)},
    {"is_causal": True, **own_keys(4, 2)},
]


@pytest.mark.parametrize("options", IN_PLACE, ids=range(len(IN_PLACE)))
@pytest.mark.parametrize("training", [False, True])
def test_a_dispatch_mode_may_keep_the_kernels_results(small_blocks_pay, options, training):
    """Selective checkpointing does. Without such a mode the same results are overwritten."""
    kept = []

    class Keep(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if CPU_KERNEL in func.__name__:
                kept.extend((x, x.clone()) for x in result)
            return result

    inputs = qkv(1, queries=300)
    if not training:
        inputs = [x.detach() for x in inputs]
        options = {name: x.detach() if torch.is_tensor(x) else x for name, x in options.items()}
    assert_matches(quiet_attention, *inputs, **options)
    with Keep():
        assert_matches(quiet_attention, *inputs, **options)
    assert kept and all(torch.equal(*pair) for pair in kept)


@pytest.mark.parametrize(
    "options", [{}, {"sink": sinks()}, {"sink": -math.inf, **own_keys(4, 1)}], ids=range(3)
)
@torch.no_grad()
def test_the_sink_is_applied_without_a_copy_of_the_output(options):
    inputs = qkv(queries=64)
    with Operations() as seen:
        output = quiet_attention(*inputs, **options)
    assert seen.allocated.count(output.numel()) == 1
    assert_near(output, oracle.attention(*inputs, **options))


def test_causal_documents_are_split_too(small_blocks_pay):
    args = documents([300, 5, 200], [300, 9, 250])
    assert_matches(quiet_varlen_attention, *args, is_causal=True, sink=sinks(), oracle=oracle.packed)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize(("causal", "most"), [(False, 0.55), (True, 0.45)])
def test_padding_is_not_computed(side, additive, causal, most):
    inputs, mask = qkv(3, 4, 256, width=64, dtype=torch.float32), padding(256, [30, 110, 256], side)
    mask = mask.float().log() if additive else mask
    run = partial(assert_matches, quiet_attention, *inputs, mask, is_causal=causal)
    assert max(logits_computed(run)[:2]) < most * 3 * 4 * 256 * 256


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("length", "options"),
    [(20, {}), (300, {}), (20, {"window": (9, 0)}), (20, {"softcap": 5.0}), (520, {"softcap": 5.0})],
)
def test_a_bool_mask_may_be_refilled_before_backward(length, options, inference):
    """SDPA allows this, and a mask from inference mode, so neither may depend on the size or the route."""
    inputs, lengths = qkv(2, 4, length, width=64), [length // 5, length]

    def attend(*inputs):
        with torch.inference_mode(inference):
            mask = padding(length, lengths)
        output = quiet_attention(*inputs, mask, **options)
        with torch.inference_mode(inference):
            mask.fill_(True)
        return output

    expected = results(oracle.attention, *inputs, padding(length, lengths), **options)
    assert_near(results(attend, *inputs), expected)


def test_most_of_the_future_is_not_computed():
    inputs = qkv(1, 4, 512, width=64, dtype=torch.float32)
    run = partial(assert_matches, quiet_attention, *inputs, is_causal=True)
    assert max(logits_computed(run)[:2]) < 0.65 * 4 * 512 * 512


@pytest.mark.parametrize("fill", [-1e4, torch.finfo(torch.float64).min, math.nan])
def test_only_minus_infinity_hides_a_key(small_blocks_pay, fill):
    (q, k, v), mask = qkv(queries=64), torch.zeros(2, 1, 1, 64, dtype=torch.float64)
    mask[0, ..., 8:] = fill
    k = torch.cat([k[:, :, :8], 1e4 * k[:, :, 8:]], 2)  # These keys can outweigh -1e4.
    assert logits_computed(lambda: quiet_attention(q, k, v, mask))[0] == 2 * 4 * 64 * 64
    torch.testing.assert_close(
        quiet_attention(q, k, v, mask), oracle.attention(q, k, v, mask), equal_nan=True
    )


@pytest.mark.parametrize(
    ("shape", "causal", "threads"),
    [((8, 12, 128, 64), True, 1), ((1, 1, 512, 16), True, 1), ((2, 1, 256, 16), False, 1)]
    + [((2, 12, 256, 64), causal, 64) for causal in (False, True)],
)
def test_one_call_is_made_where_blocks_do_not_pay(monkeypatch, shape, causal, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    inputs = qkv(*shape[:3], width=shape[3], dtype=torch.float32)
    mask = None if causal else padding(shape[2], [100, shape[2]])
    assert logits_computed(lambda: results(quiet_attention, *inputs, mask, is_causal=causal))[2] == 2


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "AVX2", reason="blocks cost less with AVX2")
@pytest.mark.parametrize(("length", "threads"), [(256, 1), (768, 1), (1024, 1), (384, 2), (512, 2), (768, 2)])
def test_one_call_is_made_where_wide_vectors_beat_the_blocks(monkeypatch, length, threads):
    """In blocks, these took up to 1.27 of SDPA's time with AVX-512. One call took at most 1.1."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    inputs = [x.detach() for x in qkv(1, 12, length, width=64, dtype=torch.float32)]
    assert logits_computed(lambda: quiet_attention(*inputs, is_causal=True))[2] == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("side", ["left", "right"])
def test_half_precision_is_as_exact_as_in_one_call(small_blocks_pay, monkeypatch, dtype, side):
    inputs, mask = qkv(2, 2, 300, width=16, dtype=dtype), padding(300, [90, 300], side)
    exact = results(oracle.attention, *inputs, mask, is_causal=True, widen=True)
    in_blocks = results(quiet_attention, *inputs, mask, is_causal=True)
    monkeypatch.setattr(schedule, "_MIN_WORK", math.inf)
    for ours, whole, want in zip(
        in_blocks, results(quiet_attention, *inputs, mask, is_causal=True), exact, strict=True
    ):
        assert (ours - want).norm() <= 1.05 * (whole - want).norm()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("lengths", "causal"), [([512], True), ([400], False), ([256, 512], False), ([300, 512], True)]
)
def test_peak_memory_stays_near_sdpas(training, lengths, causal):
    inputs = [x.detach().transpose(1, 2) for x in qkv(len(lengths), 512, 8, width=32, dtype=torch.float32)]
    inputs, grad = [x.requires_grad_(training) for x in inputs], torch.randn_like(inputs[0])
    mask = None if lengths == [512] else padding(512, lengths)

    if causal and mask is not None:  # SDPA takes a mask or the flag.
        stock = partial(F.scaled_dot_product_attention, *inputs, mask & torch.ones(512, 512).tril().bool())
    else:
        stock = partial(F.scaled_dot_product_attention, *inputs, mask, is_causal=causal)

    def used(run):
        return peak((lambda: torch.autograd.grad(run(), inputs, grad)) if training else run)

    quiet_attention(*qkv(dtype=torch.float32))  # The kernel's check is no part of the call.
    assert used(partial(quiet_attention, *inputs, mask, is_causal=causal)) < 1.3 * used(stock)


@pytest.mark.parametrize("causal", [False, True])
def test_the_output_lies_as_that_of_one_call(small_blocks_pay, causal):
    for q in (qkv(2, 2, 300)[0], qkv(2, 300, 2)[0].transpose(1, 2)):
        mask = None if causal else padding(300, [9, 300])
        assert quiet_attention(q, q, q, mask, is_causal=causal).stride() == q.stride()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "tool",
    ["make_fx", "trace", "vmap", *(pytest.param(x, marks=pytest.mark.slow) for x in ("export", "compile"))],
)
def test_a_graph_does_not_keep_the_padding_of_its_example(small_blocks_pay, tool):
    class Attend(torch.nn.Module):
        def forward(self, x, mask):
            return quiet_attention(x, x, x, mask)

    x, example, mask = qkv(queries=64)[0].detach(), padding(64, [5, 20]), padding(64, [64, 40])
    graph = {
        "make_fx": lambda: make_fx(Attend())(x, example),
        "trace": lambda: torchscript.trace(Attend(), (x, example)),
        "vmap": lambda: torch.vmap(Attend()),
        "export": lambda: torch.export.export(Attend(), (x, example)).module(),
        "compile": lambda: torch.compile(Attend(), fullgraph=True, backend="aot_eager"),
    }[tool]()
    graph(x, example)
    assert_near(graph(x, mask), oracle.attention(x, x, x, mask))


def test_the_module_skips_its_key_padding():
    module, x = QuietAttention(256, 4, batch_first=True), torch.randn(3, 256, 256)
    hidden = ~padding(256, [30, 110, 256]).flatten(1)
    run = lambda: module(x, x, x, hidden, need_weights=False)[0].sum().backward()  # noqa: E731
    assert max(logits_computed(run)[:2]) < 0.55 * 3 * 4 * 256 * 256


@pytest.mark.parametrize(("kind", "side", "most"), [("bert", "right", 0.55), ("llama", "left", 0.35)])
def test_a_converted_model_skips_its_padding(kind, side, most):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(kind, vocab_size=9, **sizes)
    model = convert(transformers.AutoModel.from_config(config).eval())
    ids, real = torch.randint(9, (3, 256)), padding(256, [30, 110, 256], side).flatten(1)
    run = lambda: model(ids, attention_mask=real.long())[0].sum().backward()  # noqa: E731
    assert 0 < max(logits_computed(run)[:2]) < most * 3 * 4 * 256 * 256


@pytest.mark.parametrize(("query", "key"), [(1.0, -math.inf), (2.0, torch.finfo(torch.float32).min)])
@pytest.mark.parametrize(
    "options", [{}, {"sink": -math.inf, **own_keys(8, 1, width=64, dtype=torch.float32)}]
)
@pytest.mark.parametrize("hidden", [slice(0, 128), slice(128, 256)])
@torch.no_grad()
def test_keys_whose_logits_are_minus_infinity_take_no_weight(query, key, options, hidden):
    """The kernel reports a log-sum-exp of 0 for a row or a block that has only such keys."""
    q, k, v = qkv(2, 8, 384, width=64, dtype=torch.float32)
    q[..., 0], k[..., 0], real = query, 0.0, torch.ones(384, dtype=torch.bool)
    real[hidden] = False
    expected = oracle.attention(q, k, v, real, is_causal=True, **options)
    k[..., hidden, 0] = key
    assert_near(quiet_attention(q, k, v, is_causal=True, **options), expected)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"window": (9, 0)}, {"softcap": 5.0}, {"backend": "zero_key"}])
@pytest.mark.parametrize("length", [20, 320])
def test_a_compiled_call_keeps_its_own_bool_mask(options, length):
    inputs, lengths = qkv(3, 4, length, width=32, dtype=torch.float32), [length // 5, length // 2, length]
    torch.compiler.reset()
    compiled = torch.compile(quiet_attention, fullgraph=True, backend="aot_eager_decomp_partition")

    def attend(*inputs):
        output = compiled(*inputs, mask := padding(length, lengths), **options)
        mask.numpy()[:] = True
        return output

    plain = {name: x for name, x in options.items() if name != "backend"}
    expected = results(oracle.attention, *inputs, padding(length, lengths), widen=True, **plain)
    assert_near(results(attend, *inputs), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"window": (9, 0)},
        {"softcap": 5.0},
        {"sink": sinks(), **own_keys(4, 2, width=32)},
    ],
    ids=range(5),
)
@pytest.mark.parametrize("padded", [False, True])
def test_selective_checkpointing_may_save_every_operator(small_blocks_pay, options, padded):
    inputs, mask = qkv(3, 4, 420, width=32), padding(420, [60, 200, 420]) if padded else None
    context = partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    attend = partial(checkpoint, quiet_attention, use_reentrant=False, context_fn=context)
    assert_matches(attend, *inputs, mask, **options)
