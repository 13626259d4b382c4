import math
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from quiet_attention import quiet_attention
from tests.support import oracle
from tests.support.oracle import (
    BACKENDS,
    CPU_KERNEL,
    Operations,
    assert_matches,
    assert_near,
    own_keys,
    qkv,
    results,
    sinks,
)

every_backend = pytest.mark.parametrize("backend", BACKENDS)


def relaid(draw, x):
    """The same shape in an awkward layout."""
    layout = draw(st.sampled_from(["plain", "plain", "permuted", "stepped", "expanded", "overlapping"]))
    if layout == "permuted":
        order = draw(st.permutations(range(x.ndim)))
        return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])
    if layout == "stepped" and x.ndim:
        return torch.stack([x, x], -1)[..., 1]
    if layout == "expanded" and x.ndim and x.numel():
        return x.narrow(draw(st.integers(0, x.ndim - 1)), 0, 1).expand(x.shape)
    if layout == "overlapping" and x.numel():
        return x.flatten().as_strided(x.shape, [1] * x.ndim)
    return x


@st.composite
def calls(draw, backend):
    torch.manual_seed(draw(st.integers(0, 1000)))
    dtype = draw(st.sampled_from([torch.float64, torch.float64, torch.float32]))
    lengths = st.sampled_from([0, 1, 1, 2, 5, 5, 17, 33, 70])
    queries, keys, width = draw(lengths), draw(lengths), draw(st.sampled_from([1, 4, 9]))
    value_width = width if backend == "fused" else draw(st.sampled_from([width, 3]))
    leading = draw(st.sampled_from([(), (4,), (2, 4), (2, 4), (1, 1), (3, 2, 4), (0, 4)]))
    grouped = bool(leading) and leading[-1] == 4 and draw(st.booleans())

    def broadcasting(shape):
        return [1 if draw(st.integers(0, 3)) == 0 else n for n in shape]

    def tensor(*shape, grad=True):
        return relaid(draw, torch.randn(shape, dtype=dtype)).requires_grad_(grad)

    def key_leading():
        return (
            [*broadcasting(leading[:-1]), draw(st.sampled_from([1, 2]))] if grouped else broadcasting(leading)
        )

    args = [tensor(*leading, queries, width), tensor(*key_leading(), keys, width)]
    args.append(tensor(*key_leading(), keys, value_width))
    mask_shape = broadcasting((*leading, queries, keys))[draw(st.integers(0, len(leading) + 1)) :]
    kind = draw(st.sampled_from([None, "bool", "float", "float32"] + ["learned"] * (backend != "fused")))
    if kind == "bool":
        args.append(relaid(draw, torch.rand(mask_shape) < 0.6))
    elif kind:
        mask = torch.randn(mask_shape, dtype=torch.float32 if kind == "float32" else dtype)
        mask = relaid(draw, mask.masked_fill(torch.rand(mask_shape) < 0.3, -math.inf))
        args.append(mask.to(dtype).requires_grad_() if kind == "learned" else mask)

    heads = leading[-1] if leading else 1
    learned = [sinks(heads, dtype), torch.tensor(1.0, dtype=dtype, requires_grad=True)]
    options = {
        "enable_gqa": grouped,
        "is_causal": draw(st.booleans()),
        "scale": draw(st.sampled_from([None, None, 0.3, -0.5, 0.0])),
        "sink": draw(st.sampled_from([0.0, 2.0, -math.inf, torch.full((heads,), -math.inf), *learned])),
    }
    if draw(st.booleans()):
        side = st.sampled_from([None, 0, 1, 3, 40])
        options["window"] = (draw(side), draw(side))
        options["query_offset"] = draw(st.sampled_from([0, keys - queries, -3, 2, 100]))
    if backend in ("reference", "auto"):
        options["softcap"] = draw(st.sampled_from([None, None, 1.5]))
    return args, options


@pytest.mark.parametrize("backend", [*BACKENDS, "auto"])
@settings(max_examples=400)
@given(data=st.data())
def test_equals_the_oracle_in_output_and_every_gradient(backend, data):
    args, options = data.draw(calls(backend))
    before = [x.detach().clone() for x in args]
    assert_matches(quiet_attention, *args, backend=backend, **options)
    with torch.no_grad():
        assert_near(quiet_attention(*args, backend=backend, **options), oracle.attention(*args, **options))
    assert all(torch.equal(x, y) for x, y in zip(args, before, strict=True))


@every_backend
def test_any_layout_of_the_incoming_gradient(backend):
    inputs = qkv()
    for grad in (
        torch.randn(8, 7, 4, 2).double().permute(3, 2, 1, 0),
        torch.ones(()).double().expand(2, 4, 7, 8),
    ):
        actual = torch.autograd.grad(quiet_attention(*inputs, backend=backend), inputs, grad)
        assert_near(actual, torch.autograd.grad(oracle.attention(*inputs), inputs, grad))


@every_backend
def test_identities(backend):
    q, k, v = qkv()
    zero_key = F.scaled_dot_product_attention(q, F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1)))
    assert_near(quiet_attention(q, k, v, backend=backend), zero_key)
    for causal in (False, True):
        ordinary = results(quiet_attention, q, k, v, is_causal=causal, sink=-math.inf, backend=backend)
        assert_near(ordinary, results(F.scaled_dot_product_attention, q, k, v, is_causal=causal))
    row_sums = quiet_attention(q, k, torch.ones_like(v), sink=1.5, backend=backend)[..., 0]
    assert_near(row_sums, ((q @ k.mT / 8**0.5).logsumexp(-1) - 1.5).sigmoid())
    shift = torch.full((7, 7), 300.0)
    assert_near(quiet_attention(q, k, v, shift, sink=300.0, backend=backend), zero_key)


@every_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("window", [None, (40, 0)])
def test_half_precision_is_as_good_as_sdpas(backend, dtype, window):
    inputs = qkv(queries=150, width=32, dtype=dtype)
    mask = torch.zeros(150, 151)
    mask[:, 150] = 3.0
    if window:
        mask[:, :150].masked_fill_(torch.ones(150, 150).tril().triu(-40) == 0, -math.inf)
    padded = lambda x: F.pad(x, (0, 0, 0, 1))  # noqa: E731
    stock = results(lambda q, k, v: F.scaled_dot_product_attention(q, padded(k), padded(v), mask), *inputs)
    exact = results(oracle.attention, *inputs, sink=3.0, window=window, widen=True)
    actual = results(quiet_attention, *inputs, sink=3.0, window=window, backend=backend)
    for ours, theirs, want in zip(actual, stock, exact, strict=True):
        assert ours.dtype == dtype
        rounding = torch.finfo(dtype).eps / 2 * want.abs().max()
        assert (ours - want).abs().max() <= 2 * (theirs - want).abs().max() + rounding


@every_backend
def test_autocast(backend):
    q, k, v = qkv(dtype=torch.float32)
    mask, sink = torch.randn(7, 7), sinks(dtype=torch.float32)

    def autocast(*args, **options):
        with torch.autocast("cpu", torch.bfloat16):
            return quiet_attention(*args, **options)

    assert autocast(q, k.bfloat16(), v, backend=backend).dtype == torch.bfloat16
    assert_matches(autocast, q, k, v, mask, sink=sink, backend=backend)
    rounded = quiet_attention(*(x.bfloat16() for x in (q, k, v, mask)), sink=sink, backend=backend)
    assert torch.equal(autocast(q, k, v, mask, sink=sink, backend=backend), rounded)


@every_backend
@pytest.mark.parametrize(("queries", "keys"), [(3, 7), (7, 3), (30, 50)])
def test_torchs_causal_biases(backend, queries, keys):
    inputs = qkv(queries=queries, keys=keys)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        biases = {0: causal_upper_left(queries, keys), keys - queries: causal_lower_right(queries, keys)}
    for offset, bias in biases.items():
        for window in (None, (1, 1)):
            expected = oracle.attention(*inputs, is_causal=True, query_offset=offset, window=window)
            assert_near(quiet_attention(*inputs, bias, window=window, backend=backend), expected)


@pytest.mark.parametrize("backend", ["auto", "zero_key", "reference"])
def test_dropout_drops_weights_and_rescales_the_rest(backend):
    q, k, _ = qkv(queries=32)
    weights = quiet_attention(q, k, torch.eye(32).double(), dropout_p=0.25, sink=3.0, backend=backend)
    kept = weights != 0
    assert kept.double().mean().item() == pytest.approx(0.75, abs=0.03)
    assert_near(weights, kept * oracle.weights(q, k, sink=3.0) / 0.75)
    assert not quiet_attention(q, k, k, dropout_p=1.0, backend=backend).any()


@every_backend
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_poisoned_query_leaves_other_rows_alone(backend, value):
    q, k, v = (x.detach() for x in qkv(groups=2))
    expected = oracle.attention(q, k, v, enable_gqa=True)
    q[:, :, 0, 0] = value
    assert_near(quiet_attention(q, k, v, enable_gqa=True, backend=backend)[:, :, 1:], expected[:, :, 1:])


@every_backend
@pytest.mark.parametrize("size", ["batch", "heads", "queries", "keys", "width"])
def test_empty_sizes_reach_no_kernel(backend, size):
    q, k, v = qkv(**{size: 0})
    with Operations() as seen:
        output, *grads = results(quiet_attention, q, k, v, backend=backend)
    assert output.shape == q.shape and not any(x.any() for x in (output, *grads))
    assert not seen.arguments(CPU_KERNEL)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    sequences = [torch.randn(n, 4, 8) for n in (3, 6)]
    x = torch.nested.nested_tensor(sequences, layout=layout).transpose(1, 2)
    output = quiet_attention(x, x, x, is_causal=True) + x
    for got, sequence in zip(output.unbind(), x.unbind(), strict=True):
        assert_near(got, oracle.attention(sequence, sequence, sequence, is_causal=True) + sequence)


def test_meta_tensors():
    assert quiet_attention(*qkv(device="meta"), is_causal=True).shape == (2, 4, 7, 8)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_auto_runs_the_kernel_on_k_and_v_in_place(causal, padded):
    q, k, v = qkv(queries=100, groups=2)
    mask = (torch.rand(2, 1, 1, 100) < 0.8).expand(2, 4, 100, 100) if padded else None
    with Operations() as seen:
        results(quiet_attention, q, k, v, mask, is_causal=causal, enable_gqa=True, sink=sinks())
    (forward,), (backward,) = seen.arguments(CPU_KERNEL), seen.arguments(CPU_KERNEL + "_backward")
    assert [x.data_ptr() for x in (*forward[1:3], *backward[2:4])] == [k.data_ptr(), v.data_ptr()] * 2
    assert max(seen.allocated) < 100 * 100


@pytest.mark.parametrize(
    ("backend", "change", "reason"),
    [
        ("fused", {"dropout_p": 0.1}, "dropout"),
        ("fused", {"softcap": 5.0}, "softcap"),
        ("fused", {"attn_mask": torch.zeros(7, 7, requires_grad=True)}, "attn_mask"),
        ("zero_key", {"softcap": 5.0}, "softcap"),
    ],
)
def test_a_named_backend_raises_and_never_falls_back(backend, change, reason):
    arguments = {**dict(zip(("query", "key", "value"), qkv(), strict=True)), **change}
    with pytest.raises(ValueError, match=f"backend='{backend}' cannot run this call.*{reason}"):
        quiet_attention(**arguments, backend=backend)


def test_sdpa_kernel_is_honoured():
    with sdpa_kernel(SDPBackend.MATH), Operations() as seen:
        assert_matches(quiet_attention, *qkv())
        with pytest.raises(ValueError, match="sdpa_kernel"):
            quiet_attention(*qkv(), backend="fused")
    assert not seen.arguments(CPU_KERNEL)


@pytest.mark.parametrize("backend", ["auto", "fused", "reference"])
@pytest.mark.parametrize(
    "kind", ["4-D", "3-D", "5-D", "broadcast", "one tensor", "masked window", "grouped sink keys", "no sink"]
)
def test_a_gradient_penalty(backend, kind):
    q, k, v = qkv(groups=2 if kind == "grouped sink keys" else 4)
    arguments, options = {
        "4-D": ((q, k, v), {"is_causal": True, "sink": sinks()}),
        "3-D": ((q[0], k[0], v[0]), {}),
        "5-D": ((q.unflatten(1, (2, -1)), k.unflatten(1, (2, -1)), v.unflatten(1, (2, -1))), {"sink": 1.5}),
        "broadcast": ((q, k[:1], v[:1, :1]), {}),
        "one tensor": ((q, q, q), {}),
        "masked window": ((q, k, v, torch.rand(2, 1, 1, 7) < 0.6), {"window": (2, 1)}),
        "grouped sink keys": ((q, k, v), {"enable_gqa": True, "sink": sinks(), **own_keys(2, 2)}),
        "no sink": ((q, k, v, torch.rand(7, 1) < 0.6), {"sink": -math.inf}),
    }[kind]
    leaves = [x for x in (q, k, v, *options.values()) if torch.is_tensor(x)][
        : 1 if kind == "one tensor" else None
    ]

    def penalised(function, **more):
        grads = torch.autograd.grad(
            function(*arguments, **options, **more).sin().sum(), leaves, create_graph=True
        )
        return torch.autograd.grad(sum(x.square().sum() for x in grads), leaves, retain_graph=True)

    assert_near(penalised(quiet_attention, backend=backend), penalised(oracle.attention))


def test_a_second_derivative_by_torch_func():
    q, k, v = (x.detach() for x in qkv(1, 2, 3, width=2))
    second = lambda f: torch.func.jacrev(torch.func.grad(lambda q: f(q, k, v).sin().sum()))(q)  # noqa: E731
    assert_near(second(partial(quiet_attention, backend="fused")), second(oracle.attention))


@every_backend
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=["BHLE", "BLHE", "LBHE"])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": (2, 0)}], ids=str)
@pytest.mark.parametrize("groups", [2, 4])
def test_the_output_lies_like_the_query_as_sdpas_does(backend, order, options, groups):
    q, k, v = qkv(groups=groups)
    q = torch.empty_permuted(q.shape, order, dtype=q.dtype).copy_(q)
    output = quiet_attention(q, k, v, enable_gqa=True, sink=1.5, backend=backend, **options)
    assert output.stride() == q.stride()
    assert_near(output, oracle.attention(q, k, v, enable_gqa=True, sink=1.5, **options))


@every_backend
def test_autocast_leaves_float64_and_its_float32_mask_alone(backend):
    inputs, mask = qkv(), torch.randn(7, 7)
    with torch.autocast("cpu"):
        output = quiet_attention(*inputs, mask, backend=backend)
    assert output.dtype == torch.float64
    assert_near(output, oracle.attention(*inputs, mask))


def test_fused_passes_gradcheck():
    def function(q, k, v, sink):
        return quiet_attention(q, k, v, is_causal=True, sink=sink, backend="fused")

    q, k, v, sink = *qkv(batch=1, heads=2, queries=3, width=4), sinks(2)
    assert_near(function(q, k, v, sink), oracle.attention(q, k, v, is_causal=True, sink=sink))
    assert torch.autograd.gradcheck(function, (q, k, v, sink))


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": None}, TypeError, "query.*NoneType"),
        ({"query": zeros(8)}, ValueError, r"query.*\(8,\)"),
        ({"query": zeros(2, 4, 5, 8, dtype=torch.int64)}, TypeError, "query.*int64"),
        ({"key": zeros(2, 4, 7, 8, dtype=torch.float64)}, TypeError, "key.*float64"),
        ({"key": zeros(2, 4, 7, 8, device="meta")}, ValueError, "key.*meta"),
        ({"key": zeros(2, 4, 7, 6)}, ValueError, r"width.*\(2, 4, 7, 6\)"),
        ({"value": zeros(2, 4, 6, 8)}, ValueError, r"length.*\(2, 4, 6, 8\)"),
        ({"key": zeros(3, 4, 7, 8)}, ValueError, "batches must broadcast"),
        ({"key": zeros(2, 2, 7, 8)}, ValueError, "enable_gqa"),
        ({"key": zeros(2, 3, 7, 8), "enable_gqa": True}, ValueError, "must divide"),
        ({"key": zeros(2, 2, 7, 8), "value": zeros(2, 2, 7, 8)}, ValueError, "enable_gqa"),
        ({"key": zeros(2, 3, 7, 8), "value": zeros(2, 3, 7, 8), "enable_gqa": True}, ValueError, "divide"),
        ({"enable_gqa": 1}, TypeError, "enable_gqa.*1"),
        ({"attn_mask": zeros(7, 5)}, ValueError, r"attn_mask.*\(7, 5\)"),
        ({"attn_mask": zeros(3, 2, 4, 5, 7)}, ValueError, "attn_mask"),
        ({"attn_mask": zeros(5, 7, dtype=torch.int64)}, TypeError, "attn_mask.*int64"),
        ({"attn_mask": zeros(5, 7, dtype=torch.float16)}, TypeError, "attn_mask.*float16"),
        ({"attn_mask": zeros(5, 7, device="meta")}, ValueError, "attn_mask.*meta"),
        ({"attn_mask": causal_lower_right(4, 7)}, ValueError, r"attn_mask.*\(4, 7\)"),
        ({"attn_mask": causal_lower_right(5, 7), "is_causal": True}, ValueError, "top-left"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p.*1.5"),
        ({"dropout_p": math.nan}, ValueError, "dropout_p.*nan"),
        ({"is_causal": "yes"}, TypeError, "is_causal.*yes"),
        ({"scale": math.inf}, ValueError, "scale.*inf"),
        ({"softcap": 0}, ValueError, "softcap.*0"),
        ({"sink": None}, TypeError, "sink.*None"),
        ({"sink": math.inf}, ValueError, "sink.*inf"),
        ({"sink": zeros(5)}, ValueError, r"sink.*\(4,\).*\(5,\)"),
        ({"sink": zeros(4, 1)}, ValueError, r"sink.*\(4, 1\)"),
        ({"sink": zeros(4, dtype=torch.int64)}, TypeError, "sink.*int64"),
        ({"window": 3}, TypeError, "window.*3"),
        ({"window": (1, 2, 3)}, ValueError, "window"),
        ({"window": (-1, 0)}, ValueError, "window.*-1"),
        ({"window": (1.5, 0)}, TypeError, "window.*1.5"),
        ({"window": (2, 0)}, ValueError, "ambiguous.*query_offset"),
        ({"query_offset": 0.5}, TypeError, "query_offset.*0.5"),
    ],
)
def test_bad_input_gets_one_error_on_every_backend(change, error, message):
    arguments = {"query": zeros(2, 4, 5, 8), "key": zeros(2, 4, 7, 8), "value": zeros(2, 4, 7, 8), **change}
    messages = set()
    for backend in (*BACKENDS, "auto"):
        with pytest.raises(error, match=message) as raised:
            quiet_attention(**arguments, backend=backend)
        messages.add(str(raised.value))
    assert len(messages) == 1


def test_unknown_backend():
    with pytest.raises(ValueError, match=r"backend.*'flash'"):
        quiet_attention(*qkv(), backend="flash")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("batch", [(), (1,), (3,), (2, 1), (2, 3)])
@pytest.mark.parametrize(
    ("queries", "options"),
    [(1, {}), (7, {"is_causal": True}), (700, {"window": (9, 0)}), (7, own_keys(2, 3))],
    ids=["decode", "causal", "window", "sink keys"],
)
def test_a_sink_for_each_query(backend, batch, queries, options):
    leading = (2, 3) if len(batch) == 2 and queries < 100 else (3,)
    inputs = [
        x.detach().unflatten(0, leading).requires_grad_()
        for x in qkv(math.prod(leading), 4, queries, groups=2)
    ]
    sink = (torch.randn(*batch[-len(leading) :], 4, queries).double() + 1).requires_grad_()
    assert_matches(quiet_attention, *inputs, sink=sink, enable_gqa=True, backend=backend, **options)


@pytest.mark.parametrize("shape", [(4, 1, 1), (1, 7), (4, 1), (7, 4), (3, 4, 7), (1, 4, 4, 7)])
def test_a_sink_for_each_query_has_all_the_heads_and_queries(shape):
    with pytest.raises(ValueError, match=r"sink must .* \(4, 4, 7\), one per query, got"):
        quiet_attention(*qkv(batch=4), sink=torch.zeros(shape))


@pytest.mark.parametrize("width", [3, 12])
@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (1, {}),
        (40, {"is_causal": True}),
        (300, {"window": (9, 0)}),
        (40, {"sink_key": torch.randn(2, 1, 8).double()}),
    ],
    ids=["decode", "causal", "window", "sink keys"],
)
def test_values_of_another_width_run_fused(width, queries, options):
    q, k, _ = qkv(2, 4, queries, max(queries, 40), groups=2)
    v = qkv(2, 2, k.shape[2], width=width)[0]
    options = (
        {**options, "sink_value": torch.randn(2, 1, width).double()} if "sink_key" in options else options
    )
    assert_matches(quiet_attention, q, k, v, sink=sinks(), enable_gqa=True, backend="fused", **options)
