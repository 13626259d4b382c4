import copy
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from quiet_attention import QuietAttention, Softmax1, convert
from tests.support import oracle, torchscript
from tests.support.modules import by_oracle, encoder, randomised, swapped, zero_key_twin
from tests.support.oracle import CPU_KERNEL, Operations, assert_near

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested.tensor|mismatched)")


@settings(max_examples=250)
@given(data=st.data())
def test_equals_the_stock_module(data):
    """With add_zero_attn for sink=0, and as it is for sink=-inf."""
    flag = lambda: data.draw(st.booleans())  # noqa: E731
    pick = lambda *options: data.draw(st.sampled_from(options))  # noqa: E731
    torch.manual_seed(0)
    kdim, vdim = pick((None, None), (None, None), (5, 6))
    shared = {"bias": flag(), "add_bias_kv": flag(), "kdim": kdim, "vdim": vdim, "batch_first": flag()}
    sink = pick(0.0, 0.0, -math.inf)
    column = sink == 0 and flag()
    stock = randomised(nn.MultiheadAttention(8, 2, add_zero_attn=sink == 0, **shared))
    backend = pick("auto", *oracle.BACKENDS)
    ours = QuietAttention(
        8, 2, add_zero_attn=column, sink=sink, backend=backend, dtype=torch.float64, **shared
    )
    ours.load_state_dict(stock.state_dict())

    batch, keys = pick((), (3,)), pick(4, 6)
    shape = lambda n, width: (*batch, n, width) if shared["batch_first"] else (n, *batch, width)  # noqa: E731
    inputs = [torch.randn(shape(*s)).double() for s in [(4, 8), (keys, kdim or 8), (keys, vdim or 8)]]
    if kdim is None and keys == 4 and flag():
        inputs = [inputs[0]] * 3

    def mask(shape):
        if shape is None:
            return None
        blocked = torch.rand(shape) < 0.4
        blocked[..., 0] &= sink == 0  # the stock module gives NaN for a row with no key
        return blocked if flag() else torch.randn(shape).double().masked_fill(blocked, -math.inf)

    attn_mask = mask(pick(None, (4, keys), (2 * math.prod(batch), 4, keys)))
    options = {"key_padding_mask": mask(pick(None, (*batch, keys))), "average_attn_weights": flag()}
    causal, need_weights = flag(), flag()
    stock_mask = attn_mask
    if causal:
        future = torch.ones(4, keys, dtype=torch.bool).triu(1)
        stock_mask = (
            future
            if attn_mask is None
            else attn_mask.masked_fill(future, -math.inf if attn_mask.is_floating_point() else True)
        )
    expected, expected_weights = stock(*inputs, attn_mask=stock_mask, **options)
    options |= {"is_causal": causal, "query_offset": 0} if keys > 4 else {"is_causal": causal}
    output, weights = ours(*inputs, attn_mask=attn_mask, need_weights=need_weights, **options)

    assert_near(output, expected)
    if need_weights:
        assert_near(weights, expected_weights[..., :-1] if sink == 0 and not column else expected_weights)
    else:
        assert weights is None
    assert_near(
        *(
            torch.autograd.grad(y.square().sum(), list(m.parameters()))
            for y, m in [(output, ours), (expected, stock)]
        )
    )


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("learn", [False, True])
def test_sinks_and_window(learn, need_weights):
    start = torch.tensor([0.5, 2.0])
    module = QuietAttention(8, 2, batch_first=True, sink=start, learn_sink=learn, window=(2, 1)).double()
    x, sink = torch.randn(3, 9, 8).double(), start.double().requires_grad_()
    output, expected = (
        module(x, x, x, need_weights=need_weights)[0],
        by_oracle(module, x, sink=sink, window=(2, 1)),
    )
    assert_near(output, expected)
    extra = set(module.state_dict()) - set(nn.MultiheadAttention(8, 2).state_dict())
    assert extra == ({"sinks.weight"} if learn else set())
    if learn:
        assert_near(
            torch.autograd.grad(output.sum(), module.sinks.weight), torch.autograd.grad(expected.sum(), sink)
        )


@pytest.mark.parametrize("options", [{}, {"kdim": 3, "add_bias_kv": True}, {"bias": False}])
def test_same_initialisation_also_from_the_meta_device(options):
    def seeded(build):
        torch.manual_seed(3)
        return build()

    stock = seeded(lambda: nn.MultiheadAttention(8, 2, **options))
    ours = seeded(lambda: QuietAttention(8, 2, **options))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    stock.load_state_dict(ours.state_dict())
    with torch.device("meta"):
        late = QuietAttention(8, 2, sink=-3.0, learn_sink=True, **options)
    seeded(late.to_empty(device="cpu").reset_parameters)
    expected = {**stock.state_dict(), "sinks.weight": torch.full((2,), -3.0)}
    torch.testing.assert_close(late.state_dict(), expected, rtol=0, atol=0)


def test_a_fixed_sink_survives_the_meta_device_and_half_precision():
    sink = torch.tensor([0.123, 2.345])
    module = QuietAttention(8, 2, batch_first=True, sink=sink, device="meta")
    module.to_empty(device="cpu").bfloat16().double().reset_parameters()
    x = torch.randn(1, 3, 8).double()
    assert_near(module(x, x, x)[0], by_oracle(module, x, sink=sink))


def test_dropout_only_in_training_and_the_weights_are_those_used():
    module = QuietAttention(8, 1, dropout=0.5, bias=False, batch_first=True).double()
    x = torch.randn(2, 9, 8).double()
    output, weights = module(x, x, x)
    assert (weights == 0).any()
    assert_near(output, module.out_proj(weights @ x @ module.in_proj_weight[16:].T))
    assert_near(module.eval()(x, x, x, need_weights=False)[0], by_oracle(module, x))


@pytest.mark.parametrize("copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("masks", ["none", "padding", "causal"])
@pytest.mark.parametrize("part", ["encoder.layers.0", "encoder", "decoder", ""])
def test_really_runs_in_torchs_stacks(part, masks, training, copied):
    stock = randomised(nn.Transformer(8, 2, 2, 2, 16, dropout=0.0, batch_first=True)).get_submodule(part)
    x, real = torch.randn(2, 5, 8).double(), torch.arange(5) < torch.tensor([[5], [3]])
    causal = nn.Transformer.generate_square_subsequent_mask(5, dtype=torch.float64)
    mask, padding = causal if masks == "causal" else None, ~real if masks == "padding" else None

    def run(model):
        if part.startswith("encoder"):
            return model(x, mask, padding)[real]
        source = {} if part else {"src_key_padding_mask": padding}
        return model(x, x, tgt_mask=mask, memory_key_padding_mask=padding, **source)

    ours = copied(swapped(stock, QuietAttention)).train(training)
    with torch.set_grad_enabled(training):
        assert_near(run(ours), run(zero_key_twin(stock)))


def test_the_stacks_causal_mask_does_not_reach_the_kernel():
    module, x = QuietAttention(8, 2), torch.randn(5, 2, 8)
    with Operations() as seen:
        module(x, x, x, need_weights=False, attn_mask=torch.ones(5, 5).triu(1).bool(), is_causal=True)
    ((*_, causal, keywords),) = seen.arguments(CPU_KERNEL)
    assert causal is True and keywords.get("attn_mask") is None


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("window", [None, (2, 0)])
def test_query_offset_gives_the_last_rows_of_the_full_pass(window, need_weights):
    module, x = (
        randomised(QuietAttention(8, 2, batch_first=True, window=window)),
        torch.randn(2, 6, 8).double(),
    )
    expected = by_oracle(module, x, is_causal=True, window=window)
    for first in (4, 5):
        for mask in (None, torch.ones(6, 6).triu(1).bool()[first:]):
            options = {"attn_mask": mask, "is_causal": True, "query_offset": first}
            assert_near(module(x[:, first:], x, x, None, need_weights, **options)[0], expected[:, first:])


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("rows", [slice(4, 6), slice(0, 2)])
def test_with_fewer_queries_than_keys_the_mask_decides(rows, need_weights):
    module, x = randomised(QuietAttention(8, 2, batch_first=True)), torch.randn(2, 6, 8).double()
    mask = torch.ones(6, 6).triu(1).bool()[rows]
    output, _ = module(x[:, rows], x, x, need_weights=need_weights, attn_mask=mask, is_causal=True)
    assert_near(output, by_oracle(module, x, is_causal=True)[:, rows])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("need_weights", [False, True])
def test_a_trace_of_the_full_pass_lets_the_mask_decide_too(need_weights):
    module = randomised(QuietAttention(8, 2, batch_first=True)).requires_grad_(False)
    x, mask = torch.randn(2, 6, 8).double(), torch.ones(6, 6).triu(1).bool()
    traced = torchscript.trace(
        lambda query, x, mask: module(query, x, x, None, need_weights, mask, is_causal=True)[0],
        (x.clone(), x, mask),
        check_trace=False,
    )
    for rows in (slice(0, 6), slice(4, 6), slice(0, 2)):
        assert_near(traced(x[:, rows], x, mask[rows]), by_oracle(module, x, is_causal=True)[:, rows])


@pytest.mark.parametrize("window", [None, (2, 0)])
@pytest.mark.parametrize("options", [{}, {"key_padding_mask": torch.zeros(6).bool()}])
def test_queries_that_could_stand_anywhere_are_refused(window, options):
    module, x = QuietAttention(8, 2, window=window), torch.randn(6, 8)
    with pytest.raises(ValueError, match="pass query_offset, 5 if the queries are the last"):
        module(x[-1:], x, x, is_causal=True, **options)
    if window:
        with pytest.raises(ValueError, match="pass query_offset, 5 if the queries are the last"):
            module(x[-1:], x, x, **options)


def test_takes_the_stock_modules_loose_arguments():
    x = torch.randn(2, 5, 8).double()
    stock = randomised(nn.MultiheadAttention(8, 2, dropout=False, batch_first=True))
    for module in (convert(stock), randomised(QuietAttention(8, 2, dropout=False, batch_first=True))):
        assert_near(module(x, x, x, is_causal=None)[0], by_oracle(module, x))
        assert_near(module(x, x, x, is_causal=1)[0], by_oracle(module, x, is_causal=True))


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_inputs_give_each_sequences_output_and_no_weights_to_padding(layout):
    module = randomised(QuietAttention(8, 2, batch_first=True))
    parts = [torch.randn(n, 8).double().requires_grad_() for n in (3, 0, 5)]
    x = torch.nested.as_nested_tensor(parts, layout=layout)
    output, weights = module(x, x, x)
    expected = [by_oracle(module, part[None])[0] for part in parts]
    assert_near(list(output.unbind()), expected)
    assert_near(
        *(torch.autograd.grad(torch.cat(y).square().sum(), parts[0]) for y in (output.unbind(), expected))
    )
    assert weights[0, :3, :3].all() and weights.count_nonzero() == 3 * 3 + 5 * 5


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_traced_encoder_serves_other_padding():
    stock = encoder()
    model = convert(copy.deepcopy(stock)).eval()

    def batch(size, *lengths):
        x, padding = (
            torch.randn(len(lengths), size, 8).double(),
            torch.arange(size) >= torch.tensor(lengths)[:, None],
        )
        return {"src": x, "src_key_padding_mask": padding}

    with torch.no_grad():
        traced = torchscript.trace(model, example_kwarg_inputs=batch(5, 5, 3), check_trace=False)
        for inputs in (batch(5, 2, 5), batch(5, 4, 1), batch(7, 7, 2, 6)):
            real = ~inputs["src_key_padding_mask"]
            assert_near(traced(**inputs)[real], zero_key_twin(stock)(**inputs)[real])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("build", [lambda: QuietAttention(8, 2), Softmax1, lambda: convert(encoder())])
def test_scripting_names_what_works(build):
    with pytest.raises(TypeError, match=r"use torch\.export\.export or torch\.jit\.trace"):
        torchscript.script(build())


@pytest.mark.manual
def test_opacus_is_told_the_order_that_works():
    opacus = pytest.importorskip("opacus")
    from opacus.validators import ModuleValidator

    # Opacus 1.6's own attention mixes up the heads and the tokens with batch_first=True.
    stock, x = randomised(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)).float(), torch.randn(5, 3, 8)
    with pytest.raises(TypeError, match=r"ModuleValidator\.fix .* then quiet_attention\.convert"):
        opacus.GradSampleModule(ModuleValidator.fix(swapped(copy.deepcopy(stock), QuietAttention)))(x)
    # A converted module has its state dict's entry in a buffer, which Opacus itself refuses.
    with pytest.raises(NotImplementedError, match=r"buffers.*QuietAttention"):
        opacus.GradSampleModule(ModuleValidator.fix(convert(copy.deepcopy(stock))))

    model = convert(ModuleValidator.fix(stock), example=(x,))
    output = opacus.GradSampleModule(model, batch_first=False, loss_reduction="sum")(x)
    twin = zero_key_twin(stock.double())
    output.square().sum().backward()
    assert_near(output, twin(x.double()).float())
    (expected,) = torch.autograd.grad(twin(x[:, 1:2].double()).square().sum(), twin.self_attn.in_proj_weight)
    torch.testing.assert_close(model.self_attn.qlinear.weight.grad_sample[1], expected[:8].float())


def test_raises_rather_than_lose_to_the_fast_path():
    layer = swapped(nn.TransformerEncoderLayer(8, 2, batch_first=True).double(), QuietAttention).eval()
    layer.self_attn._forward_pre_hooks.clear()
    with torch.no_grad(), pytest.raises(RuntimeError, match="ordinary softmax"):
        layer(torch.randn(1, 3, 8).double())


def test_calls_out_proj_as_a_module():
    module, x = QuietAttention(8, 2), torch.randn(3, 8)
    module.out_proj.register_forward_hook(lambda *args: torch.ones(()))
    assert module(x, x, x)[0] == 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_heads": 3}, ValueError, "num_heads.*3"),
        ({"embed_dim": 0}, ValueError, "embed_dim.*0"),
        ({"dropout": 2}, ValueError, "dropout.*2"),
        ({"sink": None}, TypeError, "sink.*None"),
        ({"sink": torch.zeros(3)}, ValueError, r"sink.*\(3,\)"),
        ({"sink": torch.tensor([0, math.nan])}, ValueError, "sink.*nan"),
        ({"sink": torch.zeros(2, requires_grad=True)}, ValueError, "learn_sink"),
        ({"window": (-1, 0)}, ValueError, "window"),
        ({"backend": "fast"}, ValueError, "backend.*fast"),
    ],
)
def test_bad_constructor_arguments(change, error, message):
    with pytest.raises(error, match=message):
        QuietAttention(**{"embed_dim": 8, "num_heads": 2, **change})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.zeros(5, 3, 7)}, ValueError, r"query.*\(5, 3, 7\)"),
        ({"query": torch.zeros(5, 1, 8)}, ValueError, "batch size"),
        ({"key": torch.zeros(5, 8)}, ValueError, r"key.*\(5, 8\)"),
        ({"value": torch.zeros(5, 3, 8).double()}, TypeError, "value.*float64"),
        ({"attn_mask": torch.zeros(3, 5, 5)}, ValueError, r"attn_mask.*\(3, 5, 5\)"),
        ({"is_causal": "no"}, TypeError, "is_causal.*no"),
        ({"query_offset": 1.5}, TypeError, "query_offset.*1.5"),
        ({"key_padding_mask": torch.zeros(5, 3)}, ValueError, r"key_padding_mask.*\(5, 3\)"),
        ({"key_padding_mask": torch.zeros(3, 5).long()}, TypeError, "key_padding_mask.*int64"),
    ],
)
def test_bad_forward_arguments(change, error, message):
    with pytest.raises(error, match=message):
        QuietAttention(8, 2)(**{**dict.fromkeys(("query", "key", "value"), torch.zeros(5, 3, 8)), **change})
