"""The tests of the CUDA route. Each takes a `Card`: the real kernels, or their CPU stand-ins.

They need no pytest, so that `benchmarks/gpu_report.py` can run them on a machine with nothing but torch.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import TestCase

import torch
from torch.nn.attention import SDPBackend

from quiet_attention import QuietAttention, quiet_attention, quiet_varlen_attention
from tests.support import oracle
from tests.support.card import HALF, KERNELS
from tests.support.modules import by_oracle
from tests.support.oracle import (
    Operations,
    assert_matches,
    assert_near,
    documents,
    own_keys,
    qkv,
    results,
    sinks,
)


class Case(NamedTuple):
    name: str
    run: Callable
    needs_card: bool
    slow: bool


CASES = []


def cases(*axes, needs_card=False, slow=False):
    """Adds a case for each combination of the axes' entries. A list entry is several arguments."""

    def add(function):
        for entries in itertools.product(*axes):
            args = [x for entry in entries for x in (entry if isinstance(entry, list) else [entry])]
            name = f"{function.__name__}({', '.join(map(str, args))})"
            CASES.append(Case(name, lambda card, args=args: function(card, *args), needs_card, slow))

    return add


def check(card, *args, **options):
    sink = sinks(dtype=torch.float32, device=card.device)
    assert_matches(quiet_attention, *args, **{"sink": sink, "enable_gqa": True, **options}, backend="fused")


@cases(KERNELS, [torch.float16, torch.bfloat16], [[33, 64, 4, False], [130, 20, 2, True]])
def each_kernel(card, kernel, dtype, length, width, groups, causal):
    inputs = qkv(queries=length, width=width, groups=groups, dtype=dtype, device=card.device)
    with card.only(kernel):
        check(card, *inputs, is_causal=causal)
        check(card, *inputs, is_causal=causal, sink=0.0)


@cases(KERNELS)
def odd_layouts(card, kernel):
    q, k, v = (x.detach() for x in qkv(queries=9, width=17, **card.like))
    q, k, v = q[..., 1:].mT.contiguous().mT, k[..., 1:], v[:1, ..., :16].expand(2, -1, -1, -1)
    with card.only(kernel):
        check(card, *(x.requires_grad_() for x in (q, k, v)))


@cases(["efficient", "cudnn"], [(2, 1, 1, 13), (9, 13), (2, 4, 9, 1)], [False, True])
def masks_and_empty_rows(card, kernel, shape, causal):
    mask = torch.rand(shape, device=card.device) < 0.7
    mask[0] = False
    with card.only(kernel):
        for options in ({}, {"sink": -math.inf}, own_keys(4, 2, **card.like)):
            check(card, *qkv(queries=9, keys=13, **card.like), mask, is_causal=causal, **options)


@cases(["efficient", "cudnn"], [torch.float16, torch.bfloat16])
def rows_hidden_by_the_least_number(card, kernel, dtype):
    mask = torch.zeros(2, 1, 9, 13, dtype=dtype, device=card.device)
    mask[0, :, :4] = mask[1, ..., :5] = torch.finfo(dtype).min
    with card.only(kernel):
        check(card, *qkv(queries=9, keys=13, dtype=dtype, device=card.device), mask)


@cases()
def a_padded_causal_batch_builds_no_square_mask(card):
    mask = torch.arange(200, device=card.device) >= torch.tensor([0, 70], device=card.device).view(2, 1, 1, 1)
    inputs, options = qkv(queries=200, **card.like), {"is_causal": True}
    with card.only("cudnn", "efficient", watch=False):
        check(card, *inputs, mask, **options)
        with Operations() as seen:
            results(quiet_attention, *inputs, mask, **options)
    assert torch.version.hip or max(seen.allocated) < 200 * 200


@cases([False, True])
def decode_steps_spare_cudnn_a_plan_for_each_length(card, sliced):
    q, k, v = (x.detach() for x in qkv(queries=1, keys=30, groups=2, **card.like))
    options = {"enable_gqa": True, "sink": sinks(dtype=torch.float32, device=card.device)}
    with card.only("cudnn", "flash", watch=False), Operations() as seen:
        for keys in range(20, 25):
            cache = [x[:, :, :keys] if sliced else x for x in (k, v)]
            step = {} if sliced else {"is_causal": True, "query_offset": keys - 1}
            assert_matches(quiet_attention, q, *cache, **options, **step)
    assert not seen.arguments(KERNELS["cudnn"][1]) and len(seen.arguments(KERNELS["flash"][1])) == 5


@cases()
def a_document_of_one_head_at_an_odd_offset(card):
    q, k, v, *offsets = documents([3, 64], [3, 64], dtype=torch.float32, device=card.device)
    inputs = [x.detach()[:, :1].requires_grad_() for x in (q, k, v)]
    with card.only("efficient"):
        assert_matches(quiet_varlen_attention, *inputs, *offsets, is_causal=True, oracle=oracle.packed)


@cases(slow=True)
def a_compiled_decode_step_whose_window_starts_at_any_column(card):
    q, k, v = (x.detach() for x in qkv(queries=1, keys=64, **card.like))
    mask, options = torch.randn(2, 1, 1, 64, **card.like), {"window": (15, 0), "query_offset": 42}
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *args: quiet_attention(*args, backend="fused", **options),
        fullgraph=True,
        backend="inductor" if card.device == "cuda" else "aot_eager",
    )
    with card.only("efficient", watch=False):
        assert_near(compiled(q, k, v, mask), oracle.attention(q, k, v, mask, **options))


@cases(slow=True)
def compiled_documents_do_not_read_their_offsets_on_the_host(card):
    args, graphs = documents([3, 9], [5, 9], **card.like), []
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *args: quiet_varlen_attention(*args, is_causal=True),
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph.code) or graph,
    )
    with card.only("flash", watch=False):
        assert_matches(compiled, *args, oracle=partial(oracle.packed, is_causal=True))
        if card.device == "cpu":  # On a card, a failed assertion would end every later test too.
            with TestCase().assertRaisesRegex(RuntimeError, "cu_seq_k must rise from 0"):
                compiled(*args[:4], args[4].flip(0), *args[5:])
    assert "checked_offsets" not in graphs[0]


@cases(KERNELS)
def a_gradient_penalty(card, kernel):
    def penalised(function, q, k, v):
        (dq,) = torch.autograd.grad(function(q, k, v, is_causal=True).sum(), q, create_graph=True)
        return dq

    with card.only(kernel):
        expected = partial(penalised, oracle.attention)
        assert_matches(partial(penalised, quiet_attention), *qkv(queries=9, **card.like), oracle=expected)


@cases(needs_card=True)
def large_calls_on_the_reference_drop_the_same_weights_in_backward(card):
    q, k, _ = qkv(queries=1024, dtype=torch.float32, device="cuda")
    v = torch.eye(1024, device="cuda").repeat(2, 4, 1, 1).requires_grad_()
    actual = results(quiet_attention, q, k, v, dropout_p=0.5, backend="reference")
    assert_near(actual, results(lambda q, k, v: (oracle.weights(q, k) * (actual[0] != 0) * 2) @ v, q, k, v))


@cases(KERNELS, [1, 20])
def sink_keys(card, kernel, queries):
    inputs = qkv(queries=queries, keys=20, width=12, groups=2, **card.like)
    with card.only(kernel):
        check(card, *inputs, is_causal=queries > 1, **own_keys(2, 2, width=12, **card.like))


@cases([{}, {"window": (3, 1)}, {"is_causal": True}], [11, 200])
def a_learned_mask_float32_and_another_value_width(card, options, length):
    q, k, _ = qkv(queries=length, dtype=torch.float32, device=card.device)
    shapes = [(2, 4, length, 12), (4, length, length)]
    v, mask = (torch.randn(shape, device=card.device, requires_grad=True) for shape in shapes)
    torch.full((2, 4, length, 208), math.nan, device=card.device)  # what an unwritten gradient would hold
    with card.only("efficient", "flash", "cudnn"):
        check(card, q, k, v, mask, **options)


WINDOWS = [
    [150, 150, {"window": (31, 0)}],
    [150, 150, {"window": (5, 9)}],
    [150, 150, {"window": (5, None)}],
    [20, 150, {"is_causal": True, "query_offset": 130}],
    [20, 150, {"window": (40, 0), "query_offset": 100}],
    [1, 150, {"window": (40, 0), "query_offset": 149}],
    [20, 150, {"is_causal": True}],
]


@cases(WINDOWS)
def flash_takes_windows_itself(card, queries, keys, options):
    with card.only("flash", "efficient") as seen:
        check(card, *qkv(queries=queries, keys=keys, groups=2, **card.like), **options)
    assert len(seen.arguments("_flash_attention_forward")) == 1


@cases(
    [
        [1100, 1100, True, {"window": (31, 0)}],
        [40, 10, False, {"is_causal": True}],
        [40, 10, False, {"window": (3, 12), "query_offset": -30}],
    ]
)
def what_flash_would_misread_goes_to_the_efficient_kernel(card, queries, keys, padded, options):
    mask = torch.rand(1, 1, 1, keys, device=card.device) < 0.8 if padded else None
    with card.only("efficient", "flash") as seen:
        check(card, *qkv(1, queries=queries, keys=keys, groups=2, **card.like), mask, **options)
    assert not seen.arguments("_flash_attention_forward")


@cases(KERNELS, [0, 8])
def dropout_uses_one_mask_forward_and_backward(card, kernel, own):
    q, k, _ = qkv(queries=64, keys=64 - own, width=64, **card.like)
    rows = torch.eye(64, **card.like).repeat(2, 4, 1, 1)  # so that the output is the weights
    v, sink = rows[:, :, : 64 - own].requires_grad_(), sinks(dtype=torch.float32, device=card.device)
    options = {"sink": sink}
    if own:
        options |= {
            **own_keys(4, own, width=64, **card.like),
            "sink_value": rows[:, :, -own:].requires_grad_(),
        }
    with card.only(kernel):
        actual = results(quiet_attention, q, k, v, dropout_p=0.25, backend="fused", **options)
    kept = actual[0] != 0
    assert abs(kept[..., -8:].float().mean().item() - 0.75) < 0.03

    def dropped(q, k, v, sink_value=None, **options):
        values = v if sink_value is None else torch.cat([v, sink_value], 2)
        return (oracle.weights(q, k, **options) * kept / 0.75) @ values

    assert_near(actual, results(dropped, q, k, v, widen=True, **options))


@cases()
def cudnn_is_not_given_a_dropout_that_it_would_round(card):
    with card.only("cudnn", "efficient", watch=False), Operations() as seen:
        quiet_attention(*qkv(queries=64, **card.like), dropout_p=0.1, backend="fused")
    chosen = torch._fused_sdp_choice(*qkv(queries=64, **card.like), dropout_p=0.1)
    assert bool(seen.arguments(KERNELS["cudnn"][1])) == (chosen == SDPBackend.CUDNN_ATTENTION.value)


@cases(
    [
        ["flash", (5, 0, 40), (5, 0, 40), {"is_causal": True}],
        ["flash", (5, 0, 40), (5, 0, 40), {"window": (3, 2)}],
        ["flash", (1, 0, 1), (0, 4, 9), {}],
        ["flash", (5, 3, 0, 9, 1), (8, 0, 4, 2, 7), {"is_causal": True}],
        ["flash", (20, 2), (3, 5), {"window": (1, 6)}],
        ["flash", (20, 2), (3, 5), {"window": (1, None)}],
        ["efficient", (5, 3, 0, 9), (8, 0, 4, 2), {"is_causal": True}],
    ]
)
def packed_documents(card, kernel, queries, keys, options):
    args = documents(queries, keys, 2, **card.like)
    options = {"enable_gqa": True, "sink": sinks(dtype=torch.float32, device=card.device), **options}
    with card.only(kernel):
        for own in ({}, own_keys(2, 1, **card.like)):
            assert_matches(
                quiet_varlen_attention, *args, oracle=oracle.packed, backend="fused", **own, **options
            )


@cases()
def the_module_under_autocast(card):
    module = QuietAttention(32, 2, batch_first=True, sink=1.0, learn_sink=True, device=card.device)
    x = torch.randn(2, 9, 32, device=card.device)
    future = torch.nn.Transformer.generate_square_subsequent_mask(9, device=card.device)
    with card.only("flash"), torch.autocast(card.device, HALF):
        output, _ = module(x, x, x, need_weights=False, attn_mask=future, is_causal=True)
    assert output.dtype == HALF
    assert_near(output, by_oracle(module, x, sink=1.0, is_causal=True))


@cases()
def what_no_kernel_takes_is_refused(card):
    with (
        card.only("flash", watch=False),
        TestCase().assertRaisesRegex(ValueError, "none of its fused kernels"),
    ):
        quiet_attention(*qkv(dtype=torch.float32, device=card.device), backend="fused")


def compiled_training(card, kernel, lengths, compiler, heads=4, width=8, **options):
    torch.compiler.reset()
    function = lambda *a, **k: quiet_attention(*a, **k, backend="fused")  # noqa: E731
    compiled = torch.compile(function, fullgraph=True, dynamic=len(lengths) > 1, backend=compiler)
    with card.only(kernel, watch=False):
        for length in lengths:
            inputs = qkv(1, heads, length, width=width, **card.like)
            inputs = [
                x.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in inputs
            ]
            sink = sinks(heads, dtype=torch.float32, device=card.device)
            assert_matches(compiled, *inputs, is_causal=True, sink=sink, **options)


@cases([["flash", (3, 0)], ["efficient", (3, 0)], ["cudnn", None]], slow=True)
def compiles_for_all_lengths(card, kernel, window):
    compiled_training(
        card, kernel, (19, 45), "inductor" if card.device == "cuda" else "aot_eager", window=window
    )


@cases(KERNELS, [[1030, 2, 64], [4099, 2, 64], [130, 18, 72]], needs_card=True)
def compiled_training_at_sizes_that_inductor_pads(card, kernel, length, heads, width):
    compiled_training(card, kernel, (length,), "inductor", heads, width)


@cases(["auto", "zero_key", "reference"], oracle.TOLERANCE, needs_card=True)
def every_backend(card, backend, dtype):
    inputs, sink = qkv(queries=40, groups=2, dtype=dtype, device="cuda"), sinks(device="cuda")
    own = own_keys(2, 1, dtype=dtype, device="cuda")
    for options in ({}, {"is_causal": True}, {"window": (5, 0), "sink": sink}, {"sink": sink, **own}):
        assert_matches(quiet_attention, *inputs, enable_gqa=True, backend=backend, **options)


@cases(needs_card=True)
def the_kernel_is_sdpas_choice(card):
    inputs = qkv(queries=512, width=128, dtype=torch.bfloat16, device="cuda")
    choice = SDPBackend(torch._fused_sdp_choice(*inputs, is_causal=True))
    with Operations() as seen:
        quiet_attention(*inputs, is_causal=True)
    assert seen.arguments(dict(KERNELS.values())[choice])


@cases(["fused", "zero_key"], needs_card=True)
def graph_capture_and_the_rng(card, warmed_up):
    inputs = [x.detach() for x in qkv(queries=64, **card.like)]
    state = torch.cuda.get_rng_state()
    quiet_attention(*inputs, backend=warmed_up)
    assert torch.equal(state, torch.cuda.get_rng_state())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = quiet_attention(*inputs)
    inputs[0].neg_()
    graph.replay()
    assert_near(output, oracle.attention(*inputs))


@cases(needs_card=True)
def a_graphed_module_trains(card):
    module = QuietAttention(32, 2, batch_first=True, sink=1.0, learn_sink=True, **card.like)
    future = torch.nn.Transformer.generate_square_subsequent_mask(9, **card.like)

    class Causal(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x, x, x, need_weights=False, attn_mask=future, is_causal=True)[0]

    sample = lambda: torch.randn(2, 9, 32, requires_grad=True, **card.like)  # noqa: E731
    graphed = torch.cuda.make_graphed_callables(Causal(module), (sample(),))
    expected = lambda x: by_oracle(module, x.to(HALF), sink=1.0, is_causal=True)  # noqa: E731
    assert_matches(graphed, sample(), oracle=expected)


@cases(KERNELS, needs_card=True)
def two_streams(card, kernel):
    work = [(torch.cuda.Stream(), qkv(queries=700, width=64, **card.like)) for _ in range(2)]
    run, found = partial(results, is_causal=True, sink=sinks(dtype=torch.float32, device="cuda")), []
    with card.only(kernel):
        for stream, inputs in work:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                found.append(run(quiet_attention, *inputs, backend="fused"))
    torch.cuda.synchronize()
    for (_, inputs), actual in zip(work, found, strict=True):
        assert_near(actual, run(oracle.attention, *inputs, widen=True))


@cases(needs_card=True)
def a_decode_step_never_waits(card):
    q, k, v = (x.detach() for x in qkv(queries=1, keys=90, groups=2, **card.like))
    options = {"is_causal": True, "enable_gqa": True, "sink": sinks(device="cuda"), "query_offset": 70}
    quiet_attention(q, k, v, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = quiet_attention(q, k, v, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(output, oracle.attention(q, k, v, **options))
