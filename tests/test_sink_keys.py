"""Sink keys: a few keys that every query sees. The oracle concatenates them, in float64."""

import itertools
import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quiet_attention import QuietAttention, quiet_attention, quiet_varlen_attention
from quiet_attention._backends import attend
from quiet_attention._core.call import SinkKeys
from quiet_attention._core.options import Options, RawCall
from tests.support import oracle
from tests.support.oracle import (
    BACKENDS,
    CPU_KERNEL,
    TOLERANCE,
    Operations,
    assert_matches,
    assert_near,
    documents,
    own_keys,
    qkv,
    results,
    sinks,
)

every_backend = pytest.mark.parametrize("backend", BACKENDS)


@every_backend
def test_by_hand(backend):
    one, three = torch.ones(1, 1, 1), torch.full((1, 1, 1), math.log(3.0))
    run = partial(quiet_attention, one, 0 * one, one, sink_key=three, backend=backend)
    assert run().item() == pytest.approx(1 / 5)  # weights 1 : 3 : 1 for the key, the sink key and the sink
    assert run(sink_value=2 * one).item() == pytest.approx(7 / 5)
    assert run(sink_value=2 * one, sink=-math.inf).item() == pytest.approx(7 / 4)
    assert run(torch.tensor(False), sink_value=2 * one).item() == pytest.approx(6 / 4)


@every_backend
@settings(max_examples=120)
@given(
    lengths=st.sampled_from([(1, 9), (5, 5), (20, 7), (3, 0), (70, 70)]),
    groups=st.sampled_from([1, 2, 4]),
    dtype=st.sampled_from(list(TOLERANCE)),
    count=st.sampled_from([1, 3]),
    batch=st.sampled_from([(), (1,), (2,)]),
    valued=st.booleans(),
    mask=st.sampled_from([None, "padding", "rows", "bool", "float"]),
    sink=st.sampled_from([0.0, 1.5, -math.inf, sinks()]),
    is_causal=st.booleans(),
    window=st.sampled_from([None, (2, 0), (1, 3)]),
    query_offset=st.sampled_from([0, -2, 6]),
    scale=st.sampled_from([None, -0.4]),
)
def test_equals_concatenated_keys(backend, lengths, groups, dtype, count, batch, valued, mask, **options):
    torch.manual_seed(0)
    inputs = qkv(queries=lengths[0], keys=lengths[1], groups=groups, dtype=dtype)
    own = own_keys(*batch, groups, count, dtype=dtype)
    if not valued:
        del own["sink_value"]
    if mask is not None:
        visible = (
            torch.rand({"padding": (2, 1, 1, lengths[1]), "rows": (lengths[0], 1)}.get(mask, lengths)) < 0.4
        )
        mask = visible.to(dtype).log() if mask == "float" else visible
    assert_matches(quiet_attention, *inputs, mask, enable_gqa=True, backend=backend, **own, **options)


@every_backend
def test_one_sink_key_is_softmax1_over_shifted_keys_and_values(backend):
    q, k, v = qkv()
    own = own_keys(4, 1)
    shifted = oracle.attention(q, k - own["sink_key"], v - own["sink_value"], is_causal=True)
    output = quiet_attention(q, k, v, is_causal=True, sink=-math.inf, backend=backend, **own)
    assert_near(output, shifted + own["sink_value"])


@every_backend
def test_huge_equal_logits_share_the_weight(backend):
    one = torch.ones(1, 1, 1)
    output = quiet_attention(1e8 * one, one, one, sink_key=one, sink_value=3 * one, backend=backend)
    assert output.item() == 2.0


@every_backend
@pytest.mark.parametrize("lengths", [([3, 0, 9], [3, 0, 9]), ([2, 4, 1], [0, 2, 5])])
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "window": (1, 0)}], ids=str)
def test_each_packed_document_sees_them(backend, lengths, options):
    options = {"enable_gqa": True, "sink": sinks(), **own_keys(2, 2), **options}
    assert_matches(
        quiet_varlen_attention, *documents(*lengths, 2), oracle=oracle.packed, backend=backend, **options
    )


@every_backend
@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (600, 600)])
def test_they_can_have_a_query_of_their_own(backend, queries, keys):
    inputs = qkv(1, queries=queries, keys=keys, groups=2)
    options = {"window": (3, 0), "query_offset": keys - queries, "enable_gqa": True, "sink": sinks()}
    own = {"sink_query": torch.randn_like(inputs[0]).requires_grad_(), **own_keys(2, 2)}

    def run(q, k, v, sink, sink_key, sink_value, sink_query, query_offset, **options):
        sink_keys = SinkKeys(sink_key, sink_value, sink_query)
        return attend(RawCall(q, k, v, None, sink, Options(**options), query_offset, sink_keys))

    assert_matches(run, *inputs, backend=backend, **own, **options)


@every_backend
@pytest.mark.parametrize(
    ("queries", "keys", "padded", "sink"),
    [
        *itertools.product([1, 20], [20], [False, True], [-math.inf, sinks(), torch.full((4,), -math.inf)]),
        (600, 600, True, 0.0),
    ],
)
def test_they_can_have_a_mask_of_their_own(backend, queries, keys, padded, sink):
    inputs, own = qkv(queries=queries, keys=keys, groups=2), own_keys(2, 2)
    visible = torch.rand(2, 1, queries, 2) < 0.5
    visible[0, 0, 0] = False
    padding = torch.arange(keys) >= torch.tensor([keys * padded, 0]).view(2, 1, 1, 1)
    window, offset = (3, 0) if padded else None, keys - queries

    def run(q, k, v, sink, sink_key, sink_value):
        options = Options(window=window, enable_gqa=True, backend=backend)
        sink_keys = SinkKeys(sink_key, sink_value, mask=visible)
        return attend(RawCall(q, k, v, padding if padded else None, sink, options, offset, sink_keys))

    def concatenated(q, k, v, sink, sink_key, sink_value):
        band = torch.ones(queries, keys, dtype=torch.bool)
        mask = torch.cat([padding & (band.tril(offset).triu(offset - 3) if padded else band), visible], 3)
        k, v = (torch.cat([x, y.expand(2, -1, -1, -1)], 2) for x, y in ((k, sink_key), (v, sink_value)))
        return oracle.attention(q, k, v, mask, enable_gqa=True, sink=sink)

    assert_matches(run, *inputs, sink=sink, **own, oracle=concatenated)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("queries", [1, 20])
@torch.no_grad()
def test_one_key_in_place_of_the_sink_without_gradients(dtype, queries):
    inputs, own = qkv(queries=queries, keys=20, groups=2, dtype=dtype), own_keys(2, 1, dtype=dtype)
    for mask in (None, torch.arange(20) >= torch.tensor([20, 3]).view(2, 1, 1, 1)):
        options = {"enable_gqa": True, "sink": -math.inf, **own}
        assert_near(quiet_attention(*inputs, mask, **options), oracle.attention(*inputs, mask, **options))


def test_softcap_other_widths_and_more_batch_dimensions():
    q, k, v = (torch.stack([x, -x]).detach().requires_grad_() for x in qkv())
    own = {"sink_key": own_keys(2, 1, 1, 2)["sink_key"], "sink_value": torch.randn(2, 3, dtype=torch.float64)}
    assert_matches(quiet_attention, q, k, v[..., :3], is_causal=True, **own)
    assert_matches(quiet_attention, q, k, v[..., :3], softcap=0.7, **own)


@pytest.mark.parametrize("backend", ["zero_key", "reference"])
def test_they_are_dropped_out_like_any_key(backend):
    q, k, v = qkv(queries=200, keys=3, width=2)
    own = {"sink_key": torch.randn_like(k[0, :, :2]), "sink_value": torch.eye(2, dtype=torch.float64)}
    output = quiet_attention(q, k, 0 * v, dropout_p=0.25, backend=backend, **own)
    assert (output != 0).double().mean().item() == pytest.approx(0.75, abs=0.03)
    assert_near(output, oracle.attention(q, k, 0 * v, **own) * (output != 0) / 0.75)


def test_fused_does_not_copy_keys_or_values():
    q, k, v = (x.detach() for x in qkv(queries=1, keys=500, groups=2))
    with Operations() as seen:
        quiet_attention(q, k, v, enable_gqa=True, **own_keys(2, 1))
    ((_, key, value, *_),) = seen.arguments(CPU_KERNEL)
    assert (key.data_ptr(), value.data_ptr()) == (k.data_ptr(), v.data_ptr())
    assert max(seen.allocated) < 500


def test_add_bias_kv_with_a_window_is_linear():
    module = QuietAttention(8, 1, add_bias_kv=True, window=(15, 0))

    def largest(length):
        x = torch.randn(length, 8, requires_grad=True)
        with Operations() as seen:
            module(x, x, x, need_weights=False)[0].sum().backward()
        return max(seen.allocated)

    assert largest(2048) <= 4 * largest(512)


def test_autocast_casts_them():
    inputs, own = qkv(dtype=torch.float32), own_keys(4, 2, dtype=torch.float32)
    with torch.autocast("cpu"):
        output = quiet_attention(*inputs, **own)
    assert output.dtype == torch.bfloat16
    assert_near(output, oracle.attention(*inputs, **own))


@pytest.mark.parametrize("dims", [(0, None, None), (None, 0, 0), (None, None, 0)])
def test_vmap_and_grad(dims):
    q, k, v = qkv()
    base = (q, *own_keys(4, 2).values())
    args = [x if dim is None else torch.stack([x, x.flip(-1), -x]) for x, dim in zip(base, dims, strict=True)]

    def transformed(function):
        run = lambda q, a, b: function(q, k, v, window=(1, 0), query_offset=-2, sink_key=a, sink_value=b)  # noqa: E731
        per_sample = torch.func.grad(lambda *a: run(*a).square().sum(), (0, 1, 2))
        return [*results(torch.vmap(run, dims), *args), *torch.vmap(per_sample, dims)(*args)]

    assert_near(transformed(partial(quiet_attention, backend="fused")), transformed(oracle.attention))


class Windowed(torch.nn.Module):
    def __init__(self, backend="auto"):
        super().__init__()
        self.own, self.backend = torch.nn.ParameterDict(own_keys(2, 2)), backend

    def forward(self, q, k, function=quiet_attention, **options):
        options = {"backend": self.backend} if function is quiet_attention else {}
        own = {name: self.own[name] for name in ("sink_key", "sink_value")}
        return function(q, k, k, window=(2, 0), enable_gqa=True, sink=0.5, **own, **options)


@pytest.mark.slow
@pytest.mark.parametrize("tool", [*BACKENDS, "export"])
def test_compile_and_export(tool):
    torch.compiler.reset()
    module = Windowed("auto" if tool == "export" else tool)
    if tool == "export":
        shapes = ({2: torch.export.Dim("length", min=2, max=99)},) * 2
        graph = torch.export.export(module, tuple(qkv(groups=2)[:2]), dynamic_shapes=shapes).module()
    else:
        graph = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (5, 30):
        q, k, _ = qkv(queries=length, groups=2)
        actual, expected = (
            [y, *torch.autograd.grad(y.square().sum(), [q, k, *owner.parameters()])]
            for y, owner in ((graph(q, k), graph), (module(q, k, oracle.attention), module))
        )
        assert_near(actual, expected)


@pytest.mark.parametrize(
    ("own", "error", "message"),
    [
        ({"sink_value": torch.zeros(4, 1, 8)}, ValueError, "sink_value needs a sink_key"),
        ({"sink_key": 1.0}, TypeError, "sink_key must be a tensor, got float"),
        ({"sink_key": torch.zeros(4, 1, 8).half()}, TypeError, "sink_key must be torch.float32.*float16"),
        ({"sink_key": torch.zeros(4, 1, 8, device="meta")}, ValueError, "sink_key must be on cpu"),
        (
            {"sink_key": torch.zeros(4, 1, 7)},
            ValueError,
            r"sink_key must have shape \(4, P, 8\).*\(4, 1, 7\)",
        ),
        ({"sink_key": torch.zeros(3, 1, 8)}, ValueError, r"sink_key.*got \(3, 1, 8\)"),
        ({"sink_key": torch.zeros(5, 4, 1, 8)}, ValueError, r"sink_key.*got \(5, 4, 1, 8\)"),
        ({"sink_key": torch.zeros(4, 1, 8), "sink_value": torch.zeros(4, 2, 8)}, ValueError, "same number"),
    ],
)
def test_bad_input(own, error, message):
    with pytest.raises(error, match=message):
        quiet_attention(*qkv(dtype=torch.float32), **own)
