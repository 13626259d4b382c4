"""`convert(model, example=batch)`."""

import copy
import inspect
import json
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from quiet_attention import convert, quiet_attention, verify
from quiet_attention._convert.apply import Integration, Plan, apply
from quiet_attention._sinks import Settings
from tests.support import oracle
from tests.support.blocks import Attention
from tests.support.modules import by_oracle, compiled, encoder, randomised, sample, state_of, with_gradients
from tests.support.oracle import assert_near
from tests.support.written import Routed, Written, stack, with_oracle

SINKS = torch.tensor([-1.0, 2.0])
slow = pytest.mark.slow


def pair(model, **options):
    """The model converted, and a stock copy that attends by the oracle."""
    stock = copy.deepcopy(model)
    convert(model, **{"example": sample(), "sink": SINKS, "learn_sink": True, **options})
    return model, with_oracle(stock, model)


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(lambda model, x: model(x), id="plain"),
        pytest.param(lambda model, x: checkpoint(model, x, use_reentrant=True), id="reentrant"),
        pytest.param(lambda model, x: checkpoint(model, x, use_reentrant=False), id="non-reentrant"),
        pytest.param(lambda model, x: compiled(model)(x), id="compiled", marks=slow),
        pytest.param(
            lambda model, x: compiled(lambda x: checkpoint(model, x, use_reentrant=False))(x),
            id="compiled checkpoint",
            marks=slow,
        ),
    ],
)
def test_only_the_attentions_softmax_changes(run):
    (model, twin), x = pair(stack(Routed(), Written("(b h)"))), torch.randn(3, 7, 8).double().requires_grad_()
    assert_near(with_gradients(run(model, x), model), with_gradients(twin(x), model))


class Broken(Routed):
    def normalise(self, scores):
        torch._dynamo.graph_break()
        return scores.softmax(-1)


@slow
def test_a_graph_break_keeps_count_of_the_softmax_calls():
    (model, twin), x = pair(stack(Broken(), Broken())), sample()
    torch.compiler.reset()
    output = torch.compile(model, backend="aot_eager")(x)
    assert_near(with_gradients(output, model), with_gradients(twin(x), model))


@slow
def test_exports_with_a_free_batch_size_and_length():
    (model, twin), x = pair(stack(Written("(b h)"))), torch.randn(3, 7, 8).double()
    free = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    assert_near(torch.export.export(model, (sample(),), dynamic_shapes=[free]).module()(x), twin(x))


@pytest.mark.parametrize("layout", ["b h", "h b", "(b h)", "(h b)"])
def test_heads_are_found_when_every_size_is_the_same(layout):
    model, twin = pair(stack(Written(layout)), example=torch.randn(2, 2, 8).double())
    for x in (torch.randn(2, 2, 8).double(), torch.randn(4, 3, 8).double(), torch.randn(1, 1, 8).double()):
        assert_near(model(x), twin(x))


def test_one_sequence_cannot_show_how_heads_merge_with_the_batch():
    model, twin = pair(stack(Written("(h b)")), example=(x := sample()[:1]))
    assert_near(model(x), twin(x))
    with pytest.raises(RuntimeError, match="more than one sequence"):
        model(sample())


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.project = function, nn.Linear(8, 8).double()

    def forward(self, x):
        return self.function(self.project(x))


def grouped(x, normalise):
    q, k = x.unflatten(-1, (2, 2, 2)).permute(0, 2, 3, 1, 4), x[..., :4].unflatten(-1, (2, 1, 2))
    return normalise(q @ k.permute(0, 2, 3, 4, 1)) @ k.permute(0, 2, 3, 1, 4)


def one_key_head(x, normalise):
    scores = torch.einsum("blhd,bsd->bhls", x.unflatten(-1, (2, 4)), x[..., :4])  # the heads join the rows
    return torch.einsum("bhls,bsd->bhld", normalise(scores), x[..., 4:])


def keys_first(x, normalise):
    x = x.unflatten(-1, (2, 4))
    return torch.einsum("slbh,bshd->blhd", normalise(torch.einsum("blhd,bshd->slbh", x, x)), x)


@pytest.mark.parametrize(
    ("attend", "dim", "shape"),
    [
        (grouped, -1, (2, 2, 1, 1)),
        (one_key_head, -1, (2, 1, 1)),
        (keys_first, 0, (2,)),
        (lambda x, f: f(x @ x.mT) @ x, 2, (1,)),
    ],
    ids=["grouped heads", "one key head", "keys first", "one head"],
)
def test_other_layouts(attend, dim, shape):
    model, x = Lambda(lambda x: attend(x, lambda scores: scores.softmax(dim))), sample()
    sinks = nn.init.normal_(convert(model, example=x, learn_sink=True).sinks.weight).view(shape)
    assert_near(model(x), attend(model.project(x), lambda scores: oracle.softmax1(scores, dim, sinks)))


class UnprojectedAttention(nn.Module):
    def forward(self, x):
        x = x.unflatten(-1, (2, 4)).transpose(1, 2)
        return (x @ x.mT).softmax(-1) @ x


@pytest.mark.parametrize("options", [{"learn_sink": True}, {"sink": SINKS}])
def test_unknown_heads_take_one_sink_only(options):
    model, x = UnprojectedAttention(), sample()
    with pytest.raises(ValueError, match="where the heads are"):
        convert(model, example=x, **options)
    heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
    assert_near(convert(model, example=x, sink=1.0)(x), oracle.attention(*[heads] * 3, scale=1, sink=1.0))


@pytest.mark.parametrize(
    "normalise",
    [
        lambda s: torch.softmax(s, 2),
        lambda s: torch.softmax(input=s, dim=-1),
        lambda s: s.softmax(axis=-1),
        lambda s: F.softmax(s.float(), -1, dtype=torch.float64),
        lambda s: s.float().softmax(-1, torch.float64),
        nn.Softmax(-1),
    ],
)
def test_every_spelling_of_softmax(normalise):
    model, x = Lambda(lambda x: normalise(x @ x.mT) @ x), sample()
    model.child = normalise
    expected = oracle.attention(*[model.project(x)] * 3, scale=1)
    assert_near(convert(model, example=x)(x), expected, torch.float32)
    assert [row.module for row in verify(model, x)] == ["Lambda"]


def test_every_kind_of_attention_in_one_model():
    quiet = Lambda(lambda x: quiet_attention(x, x, x))
    model, x = stack(Attention(), encoder(), Written(), quiet), sample()
    del model[0].n_head
    convert(model, example={"input": x}, sink=SINKS, learn_sink=True)
    assert [row.sink for row in verify(model, x)] == ["-1 to 2 (2 values)"] * 4 + ["0"]
    assert type(quiet) is Lambda and type(model) is nn.Sequential


class Pooling(Written):
    """Written-out attention around other converted attention."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        inner = self.inner(x, x, x)[0] if isinstance(self.inner, nn.MultiheadAttention) else self.inner(x)
        return super().forward(inner)


def test_nested_blocks_each_add_their_own_sink():
    (model, twin), x = pair(stack(Pooling(Routed()))), sample()
    randomised(model)
    assert_near(with_gradients(model(x), model), with_gradients(twin(x), model))


def test_the_librarys_own_softmax_is_not_counted():
    (model, twin), x = pair(stack(Pooling(nn.MultiheadAttention(8, 2, batch_first=True)))), sample()
    assert_near(model(x), Written.forward(twin[0], by_oracle(model[0].inner, x, sink=SINKS)))


def test_a_layer_that_the_example_skips_is_converted_like_its_twin():
    class Dropping(nn.Sequential):
        def forward(self, x, depth=2):
            for layer in list(self)[:depth]:
                x = layer(x)
            return x

    (model, twin), x = pair(Dropping(*stack()), example=(sample(), 1)), sample()
    assert_near(model(x), twin(x))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(copied):
    model, x = randomised(copied(pair(stack(Routed()))[0])), sample()
    assert_near(model(x), with_oracle(stack(Routed()), model)(x))


def test_a_description_in_json_rebuilds_the_conversion():
    (model, twin), x = pair(stack(Routed())), sample()
    stored = json.dumps(model[0]._quiet.softmax)
    rebuilt = Routed().double()
    rebuilt.load_state_dict(twin[0].state_dict())
    apply(rebuilt, {rebuilt: Plan(Settings(SINKS, softmax=json.loads(stored)))}, Integration())
    assert_near(rebuilt(x), twin(x))


def test_a_block_may_switch_from_its_softmax_to_sdpa():
    block, x = Attention().double(), sample()
    block.fused = False
    convert(block, example=x, sink=SINKS).fused = True
    attended = oracle.attention(*block.heads(x), is_causal=True, sink=SINKS)
    assert_near(block(x), x + attended.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("prior", [lambda s: s.log_softmax(-1), lambda s: s + s.softmax(-1)])
def test_scores_that_hold_earlier_weights_are_attention(prior):
    model, x = Lambda(lambda x: prior(x @ x.mT).softmax(-1) @ x), sample()
    y = model.project(x)
    assert_near(convert(model, example=x, blocks=(Lambda,))(x), oracle.softmax1(prior(y @ y.mT)) @ y)


def test_a_router_by_distance_is_left_alone():
    router, x = Lambda(lambda x: (-torch.cdist(x, router.centres)).softmax(-1) @ x), sample()
    router.centres = nn.Parameter(torch.randn(x.shape[1], 8, dtype=torch.float64))
    assert [row.backend for row in verify(convert(stack(Written(), router), example=x), x)] == [
        "softmax1",
        "softmax",
    ]


def test_fx_does_not_record_ordinary_softmax():
    model = convert(stack(Lambda(lambda x: (x @ x.mT).softmax(-1) @ x)), example=sample())
    with pytest.raises(TypeError, match="cannot trace the converted Lambda"):
        torch.fx.symbolic_trace(model)


def functional(x):
    weight, x = torch.ones(24, 8).double(), x.transpose(0, 1)
    return F.multi_head_attention_forward(
        x, x, x, 8, 2, weight, None, None, None, False, 0, weight[:8], None
    )[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ((s := x @ x.mT) - s.amax(-1, True).detach()).softmax(-1) @ x, "subtracts the largest"),
        (lambda x: (((s := x @ x.mT) - s.max()) * 2).softmax(-1) @ x, "subtracts the largest"),
        (lambda x: ((w := (x @ x.mT).softmax(-1).tril()) / (w.sum(-1, True) + 1e-9)) @ x, "cancel the sink"),
        (lambda x: F.normalize((x @ x.mT).softmax(-1).tril(), p=1, dim=-1) @ x, "cancel the sink"),
        (lambda x: (w := (x @ x.mT).softmax(-1).tril()) @ x / w.sum(-1, True), "cancel the sink"),
        (lambda x: (e := (x @ x.mT).exp()) / e.sum(-1, True) @ x, "without calling"),
        (functional, "without calling"),
        (lambda x: (x @ x.mT).log_softmax(-1).exp() @ x, "without calling"),
        (lambda x: (x @ (k := F.pad(x, (0, 0, 1, 0))).mT).softmax(-1) @ k, "has a sink already, as a key"),
        (
            lambda x: F.scaled_dot_product_attention(x, *[F.pad(x, (0, 0, 0, 1))] * 2),
            "sink already, as a key",
        ),
        (lambda x: F.pad(x @ x.mT, (1, 0)).softmax(-1)[..., 1:] @ x, "has a sink already, as a logit"),
        (lambda x: F.dropout(F.pad(x @ x.mT, (0, 1)).softmax(-1), 0.1)[..., :-1] @ x, "as a logit"),
    ],
)
def test_attention_that_cannot_take_a_sink_is_refused_or_left_out(function, message):
    model, x = stack(Written(), Lambda(function)), sample()
    before = state_of(model)
    with pytest.raises(ValueError, match=rf"1 \(Lambda\) .*{message}"):
        convert(model, example=x, blocks=(Lambda,))
    assert state_of(model) == before
    convert(model, example=x, where=lambda name, module: name == "0")
    assert [row.sink for row in verify(model, x)] == ["0", "none: left out by where"]


def test_a_failed_verification_is_rolled_back():
    calls = iter([Written.normalise, lambda self, scores: torch.special.softmax(scores, -1)])

    class Fickle(Written):
        def normalise(self, scores):
            return next(calls)(self, scores)

    model = stack(Written(), Fickle()).eval()
    before = state_of(model)
    with pytest.raises(ValueError, match=r"cannot be converted: ordinary softmax attention ran in 1"):
        convert(model, example=sample(), learn_sink=True)
    assert state_of(model) == before


def test_the_example_leaves_no_trace():
    model, x = stack(Written(), nn.BatchNorm1d(5), nn.Dropout()), sample()
    state, expected = torch.get_rng_state(), model[0](x)
    convert(model, example=[x], sink=-math.inf)
    assert torch.equal(state, torch.get_rng_state()) and not model[1].running_mean.any() and model.training
    assert_near(model[0](x), expected)
    assert list(inspect.signature(model[0].forward).parameters) == ["x"]


def test_a_second_call_needs_no_example():
    stock, x = stack(), sample()
    model = convert(convert(copy.deepcopy(stock), example=x), sink=SINKS, learn_sink=True)
    assert_near(convert(model, example=x)(x), with_oracle(stock, model, SINKS)(x))
    with pytest.raises(ValueError, match=r"backend='fused' has no effect on 0 .and 1 more"):
        convert(model, backend="fused")


def test_an_example_on_the_meta_device():
    with torch.device("meta"):
        model = convert(stack(), example=sample(), sink=2.0, learn_sink=True)
    x = sample()
    for name, parameter in model.to_empty(device="cpu").named_parameters():
        if "sinks" not in name:
            nn.init.normal_(parameter)
    assert_near(model(x), with_oracle(stack(), model, 2.0)(x))


def test_bad_examples():
    with pytest.raises(TypeError, match=r"example must be a tensor.*got str"):
        convert(stack(), example="text")
    with pytest.raises(ValueError, match="no ordinary one ran on the example"):
        convert(Lambda(lambda x: x.softmax(-1)), example=sample())
