"""torch.compile, checkpointing, torch.func, torch.export and ONNX."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.ao.quantization import DeQuantStub, QuantStub
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from quiet_attention import QuietAttention, apply_sink, quiet_attention, quiet_varlen_attention, softmax1
from quiet_attention._backends import self_check
from tests.support import oracle, torchscript
from tests.support.modules import by_oracle
from tests.support.oracle import (
    CPU_KERNEL,
    assert_matches,
    assert_near,
    documents,
    own_keys,
    qkv,
    results,
    sinks,
)

OPTIONS = [{}, {"is_causal": True}, {"window": (3, 1)}]
# The other back ends take twice as long to trace. In .ci/run, test_sink_keys.py compiles each of them.
COMPILED = [x if x == "fused" else pytest.param(x, marks=pytest.mark.manual) for x in oracle.BACKENDS]


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    """Each test meets the kernel's first-use check inside its transform."""
    monkeypatch.setattr(self_check, "_faults", {})
    torch.compiler.reset()


def kernels_run(function):
    with torch.profiler.profile() as profile:
        function()
    return {event.name.removeprefix("aten::") for event in profile.events()}


@pytest.mark.parametrize(
    ("compiler", "options"),
    [
        ("aot_eager", OPTIONS[0]),
        ("inductor", OPTIONS[1]),
        pytest.param("inductor", OPTIONS[2], marks=pytest.mark.manual),
    ],
    ids=str,
)
@pytest.mark.slow
def test_compiles_once_for_all_lengths_and_keeps_the_kernel(compiler, options):
    function = lambda *args, sink: quiet_attention(*args, sink=sink, enable_gqa=True, **options)  # noqa: E731
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=compiler)
    expected = partial(oracle.attention, enable_gqa=True, **options)
    for length in (19, 90, 150):
        args = (*qkv(3, 4, length, groups=2, dtype=torch.float32), torch.rand(3, 1, 1, length) < 0.8)
        with torch.compiler.set_stance("default" if length == 19 else "fail_on_recompile"):
            assert_matches(compiled, *args, sink=sinks(dtype=torch.float32), oracle=expected)
    ran = kernels_run(lambda: results(compiled, *args, sink=sinks(dtype=torch.float32)))
    assert {CPU_KERNEL, CPU_KERNEL + "_backward"} <= ran


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.slow
def test_the_function_itself_compiles(backend):
    compiled = torch.compile(quiet_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_matches(compiled, *qkv(), is_causal=True, sink=1.5, scale=0.3, backend=backend)
    x = qkv()[0]
    assert_matches(
        lambda x, **k: compiled(x, x, x, **k), x, oracle=lambda x: oracle.attention(x, x, x), backend=backend
    )
    for keys in (9, 30):
        options = {"is_causal": True, "window": (4, 0), "query_offset": keys - 1, "enable_gqa": True}
        assert_matches(
            compiled, *qkv(queries=1, keys=keys, groups=2), sink=sinks(), backend=backend, **options
        )


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.slow
def test_packed_documents_compile_and_still_check_offsets(backend):
    compiled = torch.compile(quiet_varlen_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([3, 0, 9], [5, 7, 1, 6]):
        args = documents(lengths, lengths)
        assert_matches(compiled, *args, is_causal=True, sink=sinks(), oracle=oracle.packed, backend=backend)
    with pytest.raises(ValueError, match="cu_seq_q must run from 0"):
        compiled(*args[:3], args[3] + 1, *args[4:], is_causal=True, sink=sinks(), backend=backend)


@pytest.mark.slow
def test_apply_sink_compiles():
    args = (torch.randn(4, 5, 8, requires_grad=True), torch.randn(4, 5, requires_grad=True), sinks())
    compiled = torch.compile(apply_sink, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_matches(compiled, *args, oracle=lambda o, lse, s: o * (lse - s[:, None]).sigmoid()[..., None])


class Block(nn.Module):
    def __init__(self, learned=True, **options):
        super().__init__()
        self.options = options
        self.attention = QuietAttention(
            16, 2, batch_first=True, sink=float(learned), learn_sink=learned, window=options.get("window")
        )

    def forward(self, x):
        causal = self.options.get("is_causal", False)
        return softmax1(self.attention(x, x, x, need_weights=False, is_causal=causal)[0])

    def expected(self, x):
        sink = dict(self.attention.named_parameters()).get("sinks.weight", 0.0)
        return oracle.softmax1(by_oracle(self.attention, x, sink=sink, **self.options))


@pytest.mark.parametrize(("compiler", "autocast"), [("inductor", False), ("aot_eager", True)])
@pytest.mark.slow
def test_the_module_compiles(compiler, autocast):
    block = Block(is_causal=True)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=compiler)
    for length in (5, 11):
        x = torch.randn(3, length, 16)
        with torch.autocast("cpu", enabled=autocast):
            output = compiled(x)
        actual, expected = (
            [y, *torch.autograd.grad(y[..., 0].sum(), list(block.parameters()))]
            for y in (output, block.expected(x))
        )
        assert_near(actual, expected)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "selective"])
def test_checkpointing(kind, options):
    extra = {}
    if kind == "selective":
        policy = lambda ctx, op, *a, **k: CheckpointPolicy(0 if CPU_KERNEL in str(op) else 3)  # noqa: E731
        extra["context_fn"] = partial(create_selective_checkpoint_contexts, policy)
    leaves = [*qkv(), sinks()]
    function = lambda q, k, v, s: quiet_attention(q, k, v, sink=s, backend="fused", **options)  # noqa: E731
    checkpoint(function, *leaves, use_reentrant=kind == "reentrant", **extra).square().sum().backward()
    expected = oracle.attention(*leaves[:3], sink=leaves[3], **options).square().sum()
    assert_near([x.grad for x in leaves], torch.autograd.grad(expected, leaves))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    "dims", [(0, 0, 0, 0, 0), (1, None, None, None, None), (None, None, None, None, 0), (None, 2, 2, 0, None)]
)
def test_vmap_and_grad(dims, options):
    def stacked(x, dim):
        return x if dim is None else torch.stack([x, x.flip(-1), x.roll(1, -1)], dim)

    base = (*qkv(), torch.rand(2, 1, 7, 7) < 0.8, sinks())
    args = [stacked(x, dim) for x, dim in zip(base, dims, strict=True)]

    def transformed(function):
        attend = lambda q, k, v, mask, sink: function(q, k, v, mask, sink=sink, **options)  # noqa: E731
        per_sample = torch.func.grad(lambda *a: attend(*a).square().sum(), (0, 1, 2, 4))
        return [*results(torch.vmap(attend, dims), *args), *torch.vmap(per_sample, dims)(*args)]

    assert_near(transformed(partial(quiet_attention, backend="fused")), transformed(oracle.attention))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd, torch.func.hessian])
def test_jacobians(transform):
    q, k, v = qkv(1, 2, 3, width=2)
    assert_near(transform(quiet_attention)(q, k, v), transform(oracle.attention)(q, k, v))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("backend", oracle.BACKENDS)
@pytest.mark.parametrize("options", [*OPTIONS, {"window": (1, 0), **own_keys(2, 1, width=2)}], ids=range(4))
def test_the_vectorized_jacobian(backend, options):
    inputs, jacobian = (*qkv(1, 2, 5, width=2), sinks(2)), torch.autograd.functional.jacobian
    ours = lambda q, k, v, s: quiet_attention(q, k, v, sink=s, backend=backend, **options)  # noqa: E731
    expected = lambda q, k, v, s: oracle.attention(q, k, v, sink=s, **options)  # noqa: E731
    assert_near(jacobian(ours, inputs, vectorize=True), jacobian(expected, inputs, vectorize=True))


def test_a_learned_mask_under_vmap():
    q, k, v = qkv()
    masks = torch.randn(3, 7, 7, dtype=torch.float64, requires_grad=True)
    mapped = lambda function: results(torch.vmap(lambda mask: function(q, k, v, mask)), masks)  # noqa: E731
    assert_near(mapped(quiet_attention), mapped(oracle.attention))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.slow
def test_compiled_vmap_keeps_the_gradient():
    compiled = torch.compile(torch.vmap(quiet_attention), fullgraph=True, backend="aot_eager")
    assert_matches(compiled, *qkv())


LENGTH = ({1: torch.export.Dim("length", min=2, max=512)},)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_export_keeps_values_and_gradients(strict, options):
    block = Block(**options)
    exported = torch.export.export(
        block, (torch.randn(2, 9, 16),), dynamic_shapes=LENGTH, strict=strict
    ).module()
    for length in (3, 20):
        assert_matches(
            exported,
            torch.randn(2, length, 16, requires_grad=True),
            oracle=lambda x: block.expected(x.float()),
        )


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("learned", [pytest.param(False, marks=pytest.mark.manual), True])
@pytest.mark.slow
def test_onnx(learned, options, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    block = Block(learned, **options).eval()
    path = tmp_path / "block.onnx"
    torch.onnx.export(
        block, (torch.randn(2, 9, 16),), path, dynamo=True, dynamic_shapes=LENGTH, verbose=False
    )
    x = torch.randn(2, 13, 16)
    (output,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_near(torch.from_numpy(output), block.expected(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("learned", [False, True])
def test_torchscripts_onnx_exporter_with_dynamic_lengths(learned, options, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    block, path, axes = (
        Block(learned, **options).eval(),
        tmp_path / "block.onnx",
        {"x": {0: "batch", 1: "length"}},
    )
    torch.onnx.export(
        block, (torch.randn(2, 9, 16),), path, dynamo=False, input_names=["x"], dynamic_axes=axes
    )
    x = torch.randn(3, 13, 16)
    (output,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_near(torch.from_numpy(output), block.expected(x))


class Stubbed(nn.Module):
    def __init__(self, dequantizes):
        super().__init__()
        stubs = [QuantStub(), DeQuantStub()]
        self.before, self.block = nn.Sequential(*stubs[: 1 + dequantizes]), Block(learned=False)

    def forward(self, x):
        return self.block(self.before(x))


@pytest.mark.filterwarnings("ignore")
def test_static_quantization_is_refused_with_a_remedy_that_works():
    def quantized(dequantizes, left_out=False):
        model = Stubbed(dequantizes).eval()
        model.qconfig = torch.ao.quantization.default_qconfig
        if left_out:
            model.block.attention.qconfig = None
        return torch.ao.quantization.quantize(model, lambda model: model(x), ())

    x = torch.randn(2, 5, 16)
    for dequantizes, what in ((False, "query"), (True, "out_proj")):
        with pytest.raises(TypeError, match=f"got a quantized {what}. Set its qconfig to None"):
            quantized(dequantizes)(x)
    model = quantized(True, left_out=True)
    assert_near(model(x), model.block.expected(model.before(x)))


@pytest.mark.filterwarnings("ignore")
def test_fx_is_refused_with_a_remedy_that_works():
    from torch.ao.quantization.fx.custom_config import PrepareCustomConfig
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    model, x = nn.Sequential(nn.Linear(16, 16), Block(learned=False)).eval(), torch.randn(2, 5, 16)
    mapping = torch.ao.quantization.QConfigMapping().set_module_name(
        "0", torch.ao.quantization.default_qconfig
    )
    with pytest.raises(TypeError, match="set_non_traceable_module_classes"):
        prepare_fx(model, mapping, (x,))
    leaves = PrepareCustomConfig().set_non_traceable_module_classes([Block])
    observed = prepare_fx(model, mapping, (x,), leaves)
    observed(x)
    quantized, seen = convert_fx(observed), []
    block = quantized.get_submodule("1")
    block.register_forward_pre_hook(lambda _, args: seen.extend(args))
    assert_near(quantized(x), block.expected(*seen))


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_keeps_the_sink():
    block = Block(is_causal=True)
    traced = torchscript.trace(block, torch.randn(2, 9, 16))
    assert_matches(
        traced, torch.randn(2, 9, 16, requires_grad=True), oracle=lambda x: block.expected(x.float())
    )


class Viewing(nn.Module):
    """It merges the heads with `view`, which works only if the output lies like the query."""

    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, x, function=quiet_attention):
        q, k, v = (part.view(*x.shape[:2], 2, 8).transpose(1, 2) for part in x.chunk(3, 2))
        output = function(q, k, v, **self.options).transpose(1, 2)
        return (output if function is quiet_attention else output.contiguous()).view(*x.shape[:2], 16)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"is_causal": True}, {"softcap": 2.0}], ids=str)
@pytest.mark.parametrize("tool", ["trace", pytest.param("export", marks=pytest.mark.slow)])
def test_a_graph_keeps_the_layout_that_sdpa_gives(tool, options):
    module, example, x = Viewing(**options), torch.randn(2, 9, 48), torch.randn(2, 13, 48)
    if tool == "trace":
        graph = torchscript.trace(module, example)
    else:
        graph = torch.export.export(module, (example,), dynamic_shapes=LENGTH).run_decompositions().module()
    assert_near(graph(x), module(x, oracle.attention))


class Step(nn.Module):
    def forward(self, q, k):
        return quiet_attention(q, k, k, is_causal=True, query_offset=k.shape[2] - q.shape[2])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_one_exported_or_traced_graph_serves_prefill_and_decoding():
    example = lambda queries, keys: (torch.randn(1, 2, queries, 8), torch.randn(1, 2, keys, 8))  # noqa: E731
    shapes = ({2: torch.export.Dim("queries", max=64)}, {2: torch.export.Dim("keys", max=64)})
    exported = torch.export.export(Step(), example(3, 9), dynamic_shapes=shapes).module()
    for graph in (exported, torchscript.trace(Step(), example(5, 5))):
        for queries, keys in [(5, 5), (2, 9)]:
            q, k = example(queries, keys)
            assert_near(graph(q, k), oracle.attention(q, k, k, is_causal=True, query_offset=keys - queries))
