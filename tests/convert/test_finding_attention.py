"""`convert` finds attention wherever a block keeps it: in a method, a helper, a child or another kernel."""

import functools
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

from quiet_attention import LearnedSinks, apply_sink, convert, quiet_attention, revert, softmax1, verify
from tests.support import oracle, torchscript
from tests.support.modules import compiled, encoder, sample, state_of, zero_key_twin
from tests.support.oracle import assert_near
from tests.support.projected import Plain, Projected, module_with, sdpa
from tests.support.written import Written

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested.tensor|flex_attention called)")


def test_a_block_that_calls_sdpa_needs_no_example():
    model, x = nn.Sequential(encoder(), Plain()), sample()
    expected = oracle.attention(*model[1].heads(zero_key_twin(model[0])(x)))
    assert_near(convert(model)(x), expected)


@pytest.mark.parametrize("copied", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("example", [None, sample()], ids=["by its code", "by an example"])
def test_a_method_other_than_forward_is_quiet(example, copied):
    block, x = copied(convert(Plain(), example=example, sink=1.0, learn_sink=True)), sample()
    assert_near(block.step(x), oracle.attention(*block.heads(x), sink=1.0)[:, :, -1:])


class Shared(Projected):
    def attend(self, q, k, v):
        return (q @ k.mT / 2).softmax(-1) @ v

    def forward(self, x):
        return self.attend(*self.heads(x))

    def step(self, x):
        q, k, v = self.heads(x)
        return (q[:, :, -1:] @ k.mT / 2).softmax(-1) @ v

    def sample(self, x):
        return self.attend(*self.heads(x)).softmax(-1), self.forward(x).softmax(-1)


@pytest.mark.parametrize("run", [lambda x: x, pytest.param(compiled, marks=pytest.mark.slow)])
def test_methods_that_write_their_attention_out_are_quiet(run):
    sinks, x = torch.tensor([0.5, 2.0]), sample()
    block = convert(Shared(), example=x, sink=sinks)
    expected = oracle.attention(*block.heads(x), sink=sinks)
    assert_near([run(block)(x), run(block.step)(x)], [expected, expected[:, :, -1:]])
    assert_near(list(run(block.sample)(x)), [expected.softmax(-1)] * 2)


class Optional(nn.Module):
    def __init__(self, cross):
        super().__init__()
        self.own, self.cross = Written().double(), cross

    def forward(self, x, memory=None):
        return self.own(x) if memory is None else self.cross(memory)


def test_a_block_that_the_example_misses_is_converted_if_it_calls_sdpa():
    model, x = convert(Optional(Plain()), example=sample()), sample()
    assert_near(model(x, x), oracle.attention(*model.cross.heads(x)))


def helper(q, k, v):
    return torch.matmul(torch.softmax(torch.matmul(q, k.transpose(-1, -2)), dim=-1), v)


def branching(self, x, mask=None):
    q, k, v = self.heads(x)
    scores = torch.einsum("bhld,bhsd->bhls", q, k)
    scores = scores if mask is None else scores + mask
    weights = F.dropout(self.normalise(scores), 0.1)
    return torch.einsum("bhls,bhsd->bhld", weights, v)


def divides_last(self, x):
    q, k, v = self.heads(x)
    terms = (q @ k.mT).exp()
    return terms @ v / terms.sum(-1, keepdim=True)


def elementwise(self, x):
    q, k, v = self.heads(x)
    return ((q @ k.mT / 2).softmax(-1).unsqueeze(-1) * v.unsqueeze(2)).sum(3)


def remembers(self, x):
    q, self.seen, self.said = self.heads(x)
    return (q @ self.seen.mT).softmax(-1) @ self.said


def chooses(self, x):
    function = helper if self.training else torch.stack
    return function(*self.heads(x))


def imports(self, x):
    from tests.convert.test_finding_attention import helper

    return helper(*self.heads(x))


def collects(self, x):
    (q, k, v), weights = self.heads(x), []
    weights.append(self.act(self.talk(self.product(q, k.mT))))
    return self.product(weights[0], v)


def both_elementwise(self, x):
    q, k, v = self.heads(x)
    scores = (q.unsqueeze(3) * k.unsqueeze(2)).sum(-1) / 2
    return (scores.softmax(-1).unsqueeze(-1) * v.unsqueeze(2)).sum(-2)


HERE = sys.modules[__name__]
IMPLEMENTATIONS = {"eager": helper}
ATTENTION = {
    "from a table": lambda self, x: IMPLEMENTATIONS["eager"](*self.heads(x)),
    "checkpointed": lambda self, x: checkpoint(helper, *self.heads(x), use_reentrant=False),
    "by a literal name": lambda self, x: getattr(HERE, "helper", None)(*self.heads(x)),
    "by a stored name": lambda self, x: getattr(HERE, self.implementation)(*self.heads(x)),
    "by getattr's default": lambda self, x: getattr(self, "absent", helper)(*self.heads(x)),
    "passed to a child": lambda self, x: self.applies(helper, x),
    "by default": lambda self, x, function=helper: function(*self.heads(x)),
    **{f.__name__: f for f in (remembers, chooses, imports, collects, both_elementwise)},
    "helper": lambda self, x: helper(*self.heads(x)),
    "branching": branching,
    "in a list": lambda self, x: [(y @ y.mT).softmax(-1) @ y for y in self.heads(x)],
    "from a cache": lambda self, x: (self.heads(x)[0] @ self.key_cache.mT).softmax(-1) @ self.key_cache,
    "divides last": divides_last,
    "elementwise": elementwise,
    "flex": lambda self, x: flex.flex_attention(*self.heads(x)),
}


@pytest.mark.parametrize("method", ["forward", "step"])
@pytest.mark.parametrize("kind", ATTENTION)
@pytest.mark.parametrize("example", [None, sample()], ids=["no example", "unreached"])
def test_other_attention_that_no_example_reached_is_refused(example, kind, method):
    model = Optional(module_with(**{method: ATTENTION[kind]}))
    if example is None:
        model.own = encoder()
    before = state_of(model)
    with pytest.raises(ValueError, match=r"(?s)cross \(Mixer\).*(example|apply_sink)"):
        convert(model, example=example)
    assert state_of(model) == before
    convert(convert(model, example=example, where=lambda name, module: name != "cross"), sink=1.0)
    assert {row.sink for row in verify(model, sample())} == {"1"}


def imports_late(self, x):
    from a_package_that_is_not_loaded import attend

    return attend(*self.heads(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, function: function(*self.heads(x)),
        lambda self, x, name: getattr(HERE, name)(*self.heads(x)),
        lambda self, x, name: getattr(self, name)(x @ x.mT) @ x,
        imports_late,
    ],
    ids=["an argument", "getattr", "a softmax of its own by getattr", "an import"],
)
def test_an_attention_class_whose_code_is_chosen_later_needs_an_example(forward):
    with pytest.raises(ValueError, match=r"(?s)1 \(SelfAttention\) is named as attention.*example="):
        convert(nn.Sequential(encoder(), module_with("SelfAttention", forward=forward)))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: sum(getattr(self, f"fc{i}")(x) for i in range(2)),
        lambda self, x: functools.reduce(lambda y, layer: layer(y), self.children(), x),
    ],
    ids=["getattr", "a lambda"],
)
def test_a_gate_that_loops_over_its_layers_needs_no_example(forward):
    members = {"forward": lambda self, x: x * self.logits(x).sigmoid(), "logits": forward}
    gate, x = type("ChannelAttention", (nn.Module,), members)(), sample()
    gate.fc0, gate.fc1 = nn.Linear(8, 8).double(), nn.Linear(8, 8).double()
    block, expected = Plain(), gate(x)
    convert(nn.Sequential(block, gate))
    assert_near(block(x), oracle.attention(*block.heads(x)))
    assert torch.equal(gate(x), expected)


def test_an_example_shows_what_the_chosen_code_does():
    block = module_with("SelfAttention", forward=lambda self, x, function: function(*self.heads(x)))
    x = sample()
    convert(block, example=(x, helper), sink=1.0)
    assert_near(block(x, helper), oracle.attention(*block.heads(x), scale=1, sink=1.0))


def test_layers_that_name_different_functions_are_read_apart():
    def forward(self, x):
        return getattr(F, self.implementation)(*self.heads(x))

    cls, x = type(module_with(forward=forward)), sample()
    other, block = cls(), cls()
    other.implementation, block.implementation = "cosine_embedding_loss", "scaled_dot_product_attention"
    convert(nn.Sequential(block, other))
    assert_near(block(x), oracle.attention(*block.heads(x)))
    assert type(other) is cls


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_graph_that_attends_is_refused():
    traced = torchscript.trace(Plain(), sample())
    with pytest.raises(ValueError, match=r"1 .*TorchScript graph"):
        convert(nn.Sequential(encoder(), traced))


def test_attention_that_is_quiet_already_is_left_alone():
    def forward(self, x):
        q, k, v = self.heads(x)
        terms = (q @ k.mT).exp()
        return softmax1(q @ k.mT) @ v + terms @ v / (1 + terms.sum(-1, keepdim=True))

    model, x = nn.Sequential(encoder(), module_with(forward=forward)), sample()
    assert [row.sink for row in verify(convert(model, example=x), x)[2:]] == ["0", "written by hand"]


def in_chunks(self, x):
    q, k, v = self.heads(x)
    terms = [(q @ part.mT).exp() for part in k.split(3, 2)]
    total = sum(e.sum(-1, True) for e in terms)
    return sum(e @ part for e, part in zip(terms, v.split(3, 2), strict=True)) * total.reciprocal()


@pytest.mark.parametrize("forward", [divides_last, in_chunks])
def test_attention_that_divides_after_its_values_is_seen(forward):
    model, x = nn.Sequential(convert(encoder()), module_with(forward=forward)), sample()
    with pytest.raises(RuntimeError, match="ordinary softmax attention ran in 1"):
        verify(model, x)
    with pytest.raises(ValueError, match=r"1 \(Mixer\).*call quiet_attention"):
        convert(model, example=x)


@pytest.mark.parametrize("forward", [elementwise, both_elementwise])
def test_attention_by_a_product_and_a_sum_is_converted(forward):
    block, x = module_with("DotAttention", forward=forward), sample()
    assert_near(convert(block, example=x)(x), oracle.attention(*block.heads(x)))


class Switching(Projected):
    kernel = staticmethod(sdpa)

    def forward(self, x):
        return self.kernel(*self.heads(x.double()).float())


@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(flex.flex_attention, marks=pytest.mark.slow),
        lambda *x: torch._scaled_dot_product_flash_attention_for_cpu(*x)[0],
        lambda *x: sdpa(*x) + torch.ops.aten.scaled_dot_product_attention(*x),
    ],
    ids=["flex", "raw", "beside SDPA"],
)
@torch.no_grad()
def test_a_block_that_goes_over_to_another_kernel_raises(kernel):
    block, x = convert(Switching(), example=sample()), sample()
    assert_near(block(x), oracle.attention(*block.heads(x)))
    block.kernel = kernel
    with pytest.raises(RuntimeError, match=r"Switching.*ordinary"):
        block(x)


def finished(q, k, v):
    return apply_sink(*torch._scaled_dot_product_flash_attention_for_cpu(q, k, v))


@pytest.mark.parametrize("kernel", [quiet_attention, finished, lambda q, k, v: helper(q / 2, k, v)])
@torch.no_grad()
def test_a_block_may_go_over_to_quiet_or_written_out_attention(kernel):
    block = module_with(forward=lambda self, x, fast: (sdpa if fast else kernel)(*self.heads(x).float()))
    x = sample()
    assert_near(convert(block, example=(x, True))(x, False), oracle.attention(*block.heads(x)))


def test_a_generator_is_quiet():
    def stream(self, x):
        for length in (2, 5):
            yield sdpa(*self.heads(x[:, :length]))

    block, x = convert(module_with(stream=stream)), sample()
    assert_near(list(block.stream(x)), [oracle.attention(*block.heads(x[:, :n])) for n in (2, 5)])


def test_a_branch_that_attends_by_exp_is_refused():
    block = module_with(
        forward=lambda self, x, fast=True: sdpa(*self.heads(x)) if fast else divides_last(self, x)
    )
    with pytest.raises(ValueError, match=r"written out, at .*test_finding_attention.py:\d+"):
        convert(block, example=sample())


def test_a_block_may_skip_its_attention_and_still_classify():
    block = module_with(forward=lambda self, x, pool: self.gate(sdpa(x, x, x) if pool else x).softmax(-1))
    x = sample()
    assert_near(convert(block)(x, False), block.gate(x).softmax(-1))
    assert_near(block(x, True), block.gate(oracle.attention(x, x, x)).softmax(-1))


def test_what_an_example_cleared_needs_no_second_one():
    def forward(self, x, table=None):
        return (x @ x.mT).softmax(-1) @ (self.table.T if table is None else table)

    other = module_with(forward=forward)
    model, x = nn.Sequential(encoder(), other), sample()
    before = state_of(model)
    with pytest.raises(ValueError, match="written out"):
        convert(model)
    convert(convert(model, example=x), sink=2.0)
    assert [row.sink for row in verify(model, x)] == ["2", "2"]
    assert state_of(revert(model)) == before


def test_a_child_whose_forward_is_called_directly_shares_its_parents_sinks():
    parent, x = module_with(forward=lambda self, x: self.inner.forward(x)), sample()
    parent.inner = Plain()
    convert(parent, example=x, sink=1.0, learn_sink=True)
    assert [name for name in parent.state_dict() if "sinks" in name] == ["sinks.weight"]
    assert_near(parent(x), oracle.attention(*parent.inner.heads(x), sink=1.0))


def test_a_blocks_own_sinks_stay_its_own():
    def forward(self, x):
        return quiet_attention(*self.heads(x), sink=self.sinks(x)) if self.training else sdpa(*self.heads(x))

    block, x = module_with(forward=forward), sample()
    block.sinks = LearnedSinks(2, 1.0)
    model, expected = nn.Sequential(encoder(), block), oracle.attention(*block.heads(x), sink=1.0)
    convert(model, sink=-3.0, learn_sink=True)
    assert_near(block.eval()(x), expected)
    assert_near(revert(model)[1].train()(x), expected)
