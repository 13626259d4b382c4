"""With no example, `convert` reads names: SDPA converts, and a softmax beside a product needs one."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from quiet_attention import convert, revert, verify
from tests.support import oracle
from tests.support.modules import encoder, sample
from tests.support.oracle import assert_near
from tests.support.written import Written

sdpa = F.scaled_dot_product_attention


def module(forward, name="MSA", **held):
    made = type(name, (nn.Module,), {"forward": forward})()
    for key, value in held.items():
        setattr(made, key, value)
    return made


def through_an_attribute(self, x):
    self.weights = (x @ x.mT).softmax(-1)
    return self.weights @ x


def from_a_comprehension(self, x):
    q, k, v = [part.clone() for part in x.chunk(3, -1)]
    scores = q.new_empty(2, 5, 5)
    scores[:] = q @ k.mT
    return {"weights": scores.softmax(-1)}["weights"] @ v


def graph_attention(self, x, edges):
    return torch.zeros_like(x).index_add_(0, edges, x[edges].softmax(0) * x[edges])


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x @ x.mT).softmax(-1) @ x


@torch.library.custom_op("tests::mix", mutates_args=())
def operator(x: torch.Tensor) -> torch.Tensor:
    return (x @ x.mT).softmax(-1) @ x


@functools.lru_cache
def cached():
    return lambda x: (x @ x.mT).softmax(-1) @ x


class Scorer(nn.Linear):
    def forward(self, x):
        return super().forward(x).softmax(1)


ASKED = {
    "through an attribute": lambda: module(through_an_attribute),
    "from a comprehension": lambda: module(from_a_comprehension),
    "nn.Softmax in a Sequential": lambda: module(
        lambda self, x: self.weights(x).mT @ x, weights=nn.Sequential(nn.Linear(8, 1), nn.Softmax(1))
    ),
    "a child's softmax": lambda: module(lambda self, x: (self.scorer(x) * x).sum(1), scorer=Scorer(8, 1)),
    "by cdist": lambda: module(lambda self, x: torch.bmm((-torch.cdist(x, x)).softmax(-1), x)),
    "additive": lambda: module(
        lambda self, x: (F.softmax(self.v(x.tanh()), 1) * x).sum(1), v=nn.Linear(8, 1)
    ),
    "over a graph": lambda: module(graph_attention),
    "by log_softmax": lambda: module(lambda self, x: (x @ x.mT).log_softmax(-1).exp() @ x),
    "an autograd function": lambda: module(lambda self, x: Function.apply(x)),
    "a custom operator": lambda: module(lambda self, x: operator(x)),
    "an operator by its path": lambda: module(lambda self, x: torch.ops.tests.mix(x), "FusedAttention"),
    "lru_cache": lambda: module(lambda self, x: cached()(x)),
    "a namespace": lambda: module(lambda self, x: self.kit.mix(x), kit=types.SimpleNamespace(mix=cached())),
    "a block in a list": lambda: module(lambda self, x: self.blocks[0](x), blocks=[Written()]),
    "a softmax in a class named so": lambda: module(lambda self, x: x.softmax(-1), "AttnWeights"),
}


@pytest.mark.parametrize("kind", ASKED)
def test_code_that_may_attend_needs_an_example_or_to_be_left_out(kind):
    model = nn.Sequential(encoder(), ASKED[kind]())
    with pytest.raises(ValueError, match=r"(?s)1 \(\w+\) .*example=batch.*where=lambda"):
        convert(model)
    assert len(verify(convert(model, where=lambda name, module: name != "1")[0], sample())) == 2


def test_attention_that_no_block_could_redirect_is_refused():
    for hidden, message in [
        (torch.fx.symbolic_trace(module(lambda self, x: sdpa(x, x, x))), "in an fx, exported or TorchScript"),
        (torch.fx.symbolic_trace(module(lambda self, x: (x @ x.mT).softmax(-1) @ x)), "in an fx"),
        (module(lambda self, x: self.layers[0](x), layers=[encoder()]), "multi_head_attention_forward"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert(nn.Sequential(encoder(), hidden))


class Helper:
    def attend(self, x):
        return sdpa(x, x, x)


def fused(x):
    return sdpa(x, x, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: module(lambda self, x: Helper().attend(x)),
        lambda: module(lambda self, x: self.helper.attend(x), helper=Helper()),
        lambda: module(lambda self, x: self.blocks[0](x), blocks=[module(lambda self, x: fused(x))]),
        lambda: module(lambda self, x: fused(x * self.softmax_scale), "Attention", softmax_scale=1.0),
    ],
    ids=["a local object", "a held object", "a block in a list", "beside a setting named after softmax"],
)
def test_sdpa_is_found_wherever_it_is_called(make):
    x = sample()
    assert_near(convert(make())(x), oracle.attention(x, x, x))


def test_each_module_is_read_as_it_is_now():
    cls, x = type(module(lambda self, x: self.steps[0](x))), sample()
    plain, block = cls(), cls()
    plain.steps, block.steps = [torch.tanh], [fused]
    model = convert(nn.Sequential(block, plain))
    assert_near(model(x), oracle.attention(x, x, x).tanh())
    assert type(plain) is cls
    revert(model)
    cls.forward = lambda self, x: (x @ x.mT).softmax(-1) @ x
    with pytest.raises(ValueError, match="written out"):
        convert(model)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = nn.Transformer(8, 2, 1, 1, 8, 0.0, batch_first=True)
        self.head = nn.Sequential(nn.Linear(8, 5), nn.Softmax(-1))

    def forward(self, x):
        return self.head(self.transformer(x, x).mean(1))

    def sample(self, x):
        shares = F.softmax(self.transformer(x, x)[:, -1], -1).sort().values[:, -3:]
        return torch.multinomial(shares / shares.sum(-1, keepdim=True), 1)

    def size(self):
        return sum(x.numel() for x in self.parameters())


def test_a_classifier_and_a_sampler_ask_nothing():
    model, x = convert(Classifier().double()), sample()
    assert [row.sink for row in verify(model, x)] == ["0"] * 3
    assert_near(model(x).sum(-1), torch.ones(2).double())


def test_repr_shows_a_blocks_sink():
    block = convert(module(lambda self, x: fused(x), num_heads=2), sink=1.5)
    assert repr(block) == "MSA(sink=1.5)" and "sink=learned" in repr(convert(block, learn_sink=True))
    assert repr(revert(block)) == "MSA()"


def test_a_string_that_is_compared_names_no_kernel():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.MultiheadAttention(8, 2)

        def forward(self, x):
            return x if getattr(self, "implementation", None) == "flex_attention" else self.layer(x, x, x)[0]

    assert [row.module for row in verify(convert(Model()), torch.randn(3, 8))] == ["layer"]
