"""Inside `decoding`, a stock model takes the new tokens alone, and gives those rows of the full pass."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from quiet_attention import QuietAttention, convert, decoding, quiet_attention
from tests.support.blocks import Attention
from tests.support.modules import encoder, randomised, state_of, zero_key_twin
from tests.support.oracle import assert_near
from tests.support.written import Written


def decoder(**options):
    """A quiet decoder, and its twin on the stock module's zero key."""
    layer = nn.TransformerDecoderLayer(8, 2, 16, dropout=0.0, **{"batch_first": True, **options})
    stock = randomised(nn.TransformerDecoder(layer, 2))
    return convert(copy.deepcopy(stock)).eval(), zero_key_twin(stock)


def future(length):
    return torch.ones(length, length).bool().triu(1)


def randn(rows, length):
    return torch.randn(rows, length, 8).double()


@settings(max_examples=25)
@given(data=st.data())
@torch.no_grad()
def test_steps_reorders_and_crops_of_a_decoder(data):
    pick = lambda *options: data.draw(st.sampled_from(options))  # noqa: E731
    torch.manual_seed(0)
    batch_first, follows, size = pick(False, True), pick(False, True), pick(1, 3)
    model, twin = decoder(batch_first=batch_first, norm_first=pick(False, True))
    swap = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
    first = memory, hidden = randn(2, size), torch.rand(2, size) < 0.3
    seen, padding = randn(2, 0), torch.zeros(2, 0).bool()
    with decoding(model) as cache:
        for index in range(8):
            action = pick("step", "step", "reorder", "crop") if index else "step"
            if action == "reorder":
                rows = torch.randint(len(seen), (pick(1, 3),))
                cache.reorder(rows)
                seen, padding, memory, hidden = (x[rows] for x in (seen, padding, memory, hidden))
            elif action == "crop":
                cache.crop(length := max(cache.length - pick(1, 2), 0))
                seen, padding = seen[:, :length], padding[:, :length]
            else:
                new = pick(1, 1, 3)
                x, pads = randn(len(seen), new), torch.rand(len(seen), new) < 0.2
                seen, padding = torch.cat([seen, x], 1), torch.cat([padding, pads], 1)
                passed, masked = (memory, hidden) if follows else first
                mask = pick(future(seen.shape[1])[-new:], *([None, future(1)] if new == 1 else []))
                output = model(swap(x), swap(passed), mask, None, pads, masked)
                expected = twin(swap(seen), swap(memory), future(cache.length), None, padding, hidden)
                assert_near(swap(output), swap(expected)[:, -new:])
            assert cache.length == seen.shape[1]


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_an_encoder_counts_its_padding_where_it_would_nest_its_input(side):
    stock, x, padding = encoder(), randn(2, 7), torch.zeros(2, 7).bool()
    padding[0, :2], padding[1, :1] = True, True
    padding[:, :4] = padding[:, :4].flip(1) if side == "right" else padding[:, :4]
    model = convert(copy.deepcopy(stock)).eval()
    with decoding(model) as cache:
        outputs = [model(x[:, :4], src_key_padding_mask=padding[:, :4], is_causal=True), model(x[:, 4:5])]
        outputs += [model(x[:, 5:6], None, padding[:, 5:6]), model(x[:, 6:], None, padding)]
    assert cache.length == 7
    assert_near(torch.cat(outputs, 1), zero_key_twin(stock)(x, future(7), padding))


@torch.no_grad()
def test_the_memory_is_projected_once_and_reset_forgets_it():
    (model, twin), x, memory = decoder(), randn(2, 2), randn(2, 300)
    with decoding(model) as cache:
        model(x[:, :1], memory)
        with torch.profiler.profile(record_shapes=True) as profile:
            model(x[:, 1:], memory)
        assert {x.input_shapes[0][1] for x in profile.events() if x.name == "aten::linear"} == {1}
        memory += 1
        with pytest.raises(ValueError, match=r"key of layers\.0\.multihead_attn must be the memory's"):
            model(x[:, 1:], memory)
        with pytest.raises(ValueError, match="a step that failed"):
            model(x[:, 1:], memory)
        cache.reset()
        assert_near(model(x, memory, future(2)), twin(x, memory, future(2)))


@torch.no_grad()
def test_it_leaves_nothing_behind_and_other_threads_untouched():
    model, x = convert(encoder()).eval(), randn(2, 5)
    padding = torch.arange(5) >= torch.tensor([[3], [4]])
    before, whole = state_of(model), model(x, None, padding)
    with pytest.raises(ZeroDivisionError), decoding(model) as cache, ThreadPoolExecutor(1) as pool:
        model(x, is_causal=True)
        assert torch.equal(pool.submit(torch.no_grad()(model), x, None, padding).result(), whole)
        assert copy.deepcopy(model).use_nested_tensor is True
        raise ZeroDivisionError
    assert torch.equal(model(x, None, padding), whole) and cache.length == 5
    assert state_of(model) == before and model.use_nested_tensor is True


class Around(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.attention, self.call = randomised(QuietAttention(8, 2, batch_first=True)), call

    def forward(self, x):
        return self.call(lambda *inputs, **options: self.attention(*inputs, **options)[0], x)


def twice(attend, x):
    x = attend(x, x, x)
    return attend(x, x, x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda attend, x: attend(2 * x, x, x), "key of attention must be the memory's"),
        (lambda attend, x: attend(2 * x, x, x, is_causal=True), "needs query_offset"),
        (lambda attend, x: attend(*[x.repeat(1, 2, 1)] * 3), "attention must be causal to decode"),
        (twice, "attention runs more than once"),
    ],
)
def test_a_call_that_no_cache_can_serve_raises(call, message):
    model = Around(call)
    with decoding(model), pytest.raises(ValueError, match=message):
        for _ in range(2):
            model(randn(2, 1))


def test_equal_queries_and_keys_are_self_attention():
    model, x = Around(lambda attend, x: attend(2 * x, 2 * x, x, is_causal=True)), randn(2, 3)
    with decoding(model):
        steps = [model(token) for token in x.split(1, 1)]
    assert_near(torch.cat(steps, 1), zero_key_twin(model).attention(2 * x, 2 * x, x, attn_mask=future(3))[0])


class OwnBlock(nn.Module):
    def forward(self, x):
        return quiet_attention(x, x, x)


@pytest.mark.parametrize(
    "other",
    [
        lambda: nn.MultiheadAttention(8, 2),
        Attention,
        lambda: convert(Attention(), blocks=(Attention,)),
        Written,
        OwnBlock,
    ],
)
def test_a_model_with_attention_that_would_not_be_cached_raises(other):
    with pytest.raises(ValueError, match=r"QuietAttention alone, got 1 \("):
        decoding(nn.ModuleList([QuietAttention(8, 2), other()])).__enter__()


def test_bad_models():
    with pytest.raises(TypeError, match="model must be an nn.Module, got str"):  # noqa: RUF043
        decoding("model").__enter__()
    with pytest.raises(ValueError, match="got a Linear with none"):
        decoding(nn.Linear(1, 1)).__enter__()
    with decoding(model := QuietAttention(8, 2)), pytest.raises(ValueError, match="decoding already"):
        decoding(model).__enter__()


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_decoder():
    model, twin = decoder()
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x, memory: model(x, memory, tgt_is_causal=True), fullgraph=True, backend="aot_eager"
    )
    x, memory, rows = randn(2, 16), randn(2, 3), torch.tensor([1, 0, 1])
    expected = twin(x, memory, future(16))
    assert_near(compiled(x, memory), expected)
    with decoding(model) as cache:
        assert_near(compiled(x[:, :4], memory), expected[:, :4])
        for index in range(4, 15):
            assert_near(compiled(x[:, index, None].clone(), memory), expected[:, index, None])
        cache.reorder(rows)
        assert_near(compiled(x[rows, 15:], memory[rows]), expected[rows, 15:])
        with pytest.raises(RuntimeError, match="must be the memory's"):
            compiled(x[rows, 15:], -memory[rows])
    assert_near(compiled(x, memory), expected)
    looped = Around(twice)
    with decoding(looped), pytest.raises(Exception, match="runs more than once"):
        torch.compile(looped, backend="aot_eager")(x[:, :1])


def test_a_loop_that_still_passes_the_whole_prefix_raises():
    (model, _), x, memory = decoder(), randn(2, 2), randn(2, 3)
    with decoding(model) as cache:
        model(x[:, :1], memory, future(1))
        with pytest.raises(ValueError, match=r"cover the 3 tokens so far, got \(2, 2\): pass the new tokens"):
            model(x, memory, future(2))
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.copy(cache)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 2), nn.Linear(8, 16)

    def forward(self, x):
        return (self.gate(x).softmax(-1)[..., None] * self.experts(x).unflatten(-1, (2, 8))).sum(-2)


@pytest.mark.parametrize("answer", ["example", "where"])
def test_what_convert_has_learned_is_no_attention_may_decode(answer):
    part, x = (
        nn.Sequential(Around(lambda attend, x: attend(x, x, x, is_causal=True)), Experts().double()),
        randn(2, 3),
    )
    with pytest.raises(ValueError, match=r"got 1 \(Experts\).*example=batch"):
        decoding(part).__enter__()
    convert(
        nn.Sequential(part), **{answer: x if answer == "example" else lambda name, x: type(x) is not Experts}
    )
    with decoding(part):
        steps = [part(token) for token in x.split(1, 1)]
    assert_near(torch.cat(steps, 1), part(x))
