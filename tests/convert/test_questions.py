"""With an example, `convert` changes what is certain, and asks about what it cannot know."""

import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from quiet_attention import convert, quiet_attention, verify
from quiet_attention._trace.softmaxes import GATE, LINEAR_ATTENTION, ROUTER, SOFT_ARGMAX, SOFT_MOE
from tests.support import oracle
from tests.support.modules import encoder, sample, state_of
from tests.support.oracle import assert_near


class Mixer(nn.Module):
    """Runs a function that takes its softmax as an argument, so that the function is its own oracle."""

    def __init__(self, function):
        super().__init__()
        self.function, self.table = function, nn.Parameter(torch.randn(8, 5))
        self.qkv, self.gate, self.score = nn.Linear(8, 24), nn.Linear(8, 5), nn.Linear(8, 1)
        self.conv, self.gates = nn.Conv1d(8, 8, 1), nn.ModuleList(nn.Linear(8, 1) for _ in range(3))
        self.double()

    def heads(self, x):
        return self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)

    def forward(self, x, softmax=torch.softmax):
        return self.function(self, x, softmax)


class MixerAttention(Mixer):
    pass


def cosine(self, x, softmax):
    q, k, v = self.heads(x)
    return softmax(F.cosine_similarity(q.unsqueeze(3), k.unsqueeze(2), dim=-1), -1) @ v


def distance(self, x, softmax):
    q, k, v = self.heads(x)
    return softmax(-(q.unsqueeze(3) - k.unsqueeze(2)).pow(2).sum(-1), -1) @ v


def additive(self, x, softmax):
    return softmax(self.score((x.unsqueeze(1) + x.unsqueeze(2)).tanh()).squeeze(-1), -1) @ x


def pooling(self, x, softmax):
    return (softmax(self.score(x), 1) * x).sum(1)


def masked_pooling(self, x, softmax):
    return (softmax(self.score(x), 1) * x * (x[..., :1] > 0)).sum(1)


def pooling_after_a_convolution(self, x, softmax):
    return (softmax(self.conv(x.mT), -1) * x.mT).sum(-1)


def learned_queries(self, x, softmax):
    pooled = softmax(self.gate(x), 1).mT @ x
    return torch.softmax(self.gate(x[:, :1]), -1) @ pooled + (x @ pooled.mT).mean()


def nearest_neighbours(self, x, softmax):
    q, k, _ = self.heads(x)
    return (
        softmax(q @ k.mT, -1) @ F.one_hot(torch.tensor([0, 1, 1, 2, 0])).double().expand(2, 2, 5, 3).clone()
    )


def a_gate_for_each_expert(self, x, softmax):
    shares = softmax(torch.cat([gate(x) for gate in self.gates], -1), -1)
    return (shares.unsqueeze(-1) * self.qkv(x).unflatten(-1, (3, 8))).sum(-2)


def soft_k_means(self, x, softmax):
    points = self.qkv(x)
    return softmax(points @ points[:, :2].mT, -1).mT @ points


def dice(self, x, softmax):
    return (softmax(x @ x.mT, -1) * (x[..., :5] > 0).double()).sum()


DOUBTFUL = [
    *(cosine, distance, additive, pooling, masked_pooling, pooling_after_a_convolution, learned_queries),
    *(nearest_neighbours, a_gate_for_each_expert, soft_k_means, dice),
]


def answers(error):
    """The arguments that the error offers, as the user would paste them."""
    return [eval(f"dict({text})") for text in re.findall("give convert (.*)", str(error.value))]


@pytest.mark.parametrize("function", DOUBTFUL)
def test_either_answer_settles_a_question_for_good(function):
    x = sample()
    for index, softmax in enumerate([oracle.softmax1, torch.softmax]):
        model = nn.Sequential(encoder(), Mixer(function))
        before, y = state_of(model), sample()
        expected = model[1](y, softmax)
        with pytest.raises(ValueError, match=r"1 \(Mixer\) mixes .* at .*test_questions.py:\d+\n") as error:
            convert(model, example=x)
        assert state_of(model) == before
        model = pickle.loads(pickle.dumps(convert(model, example=x, **answers(error)[index])))
        assert_near(convert(convert(model), example=x)[1](y), expected)
        assert verify(model, x)[2].sink == ["0", "none: left out by where"][index]


@pytest.mark.parametrize("function", DOUBTFUL[:7])
def test_a_class_that_is_named_as_attention_is_not_asked_about(function):
    block, x = MixerAttention(function), sample()
    expected = block(x, oracle.softmax1)
    with pytest.raises(RuntimeError, match="ordinary softmax attention ran"):
        verify(block, x)
    assert_near(convert(block, example=x)(x), expected)


class Other(Mixer):
    pass


class Several(nn.ModuleList):
    def forward(self, x):
        return [module(x) for module in self]


def test_one_question_lists_each_class_once():
    model, x = Several([Mixer(pooling), Mixer(cosine), Other(additive), encoder()]), sample()
    with pytest.raises(ValueError) as error:
        convert(model, example=x)
    assert re.findall(r"(\d) \((\w+)\)", str(error.value)) == [("0", "Mixer"), ("2", "Other")]
    assert answers(error)[0] == {"blocks": (Mixer, Other)}
    with pytest.raises(ValueError) as error:
        convert(model, example=x, blocks=(Other,))
    assert answers(error)[0] == {"blocks": (Other, Mixer)}
    convert(model, example=x, blocks=(Other,), **answers(error)[1])
    assert [row.backend for row in verify(model, x)][2:] == ["softmax1", "fused", "fused"]


class Own(nn.Module):
    def forward(self, x):
        return quiet_attention(x, x, x)


def test_verify_asks_too_and_convert_takes_the_answer_for_a_model_that_is_quiet_by_hand():
    model, x = Several([Own(), Mixer(pooling)]), sample()
    with pytest.raises(RuntimeError, match="verify cannot tell") as error:
        verify(model, x)
    convert(model, example=x, **answers(error)[1])
    assert [row.sink for row in verify(model, x)] == ["0", "none: left out by where"]


class Around(Mixer):
    def forward(self, x, softmax=torch.softmax):
        q, k, v = self.heads(x)
        return softmax(q @ k.mT, -1) @ v + self.inner(x).sum()


def test_where_answers_for_a_module_inside_a_block():
    block, x = Around(None), sample()
    block.inner = Other(nearest_neighbours)
    expected = block(x, oracle.softmax1)
    assert_near(convert(block, example=x, where=lambda name, module: name != "inner")(x), expected)


def router(self, x, softmax):
    return softmax(self.gate(x), -1) @ x


def top_two(self, x, softmax):
    logits, picked = self.gate(x).topk(2)
    return (softmax(logits, -1).unsqueeze(-1) * x[0][picked]).sum(2)


def soft_moe(self, x, softmax):
    logits = torch.einsum("bld,ds->bls", x, F.normalize(self.table, dim=0))
    slots = torch.einsum("bld,bls->bsd", x, softmax(logits, 1))
    return torch.einsum("bsd,bls->bld", self.qkv(slots)[..., :8].relu(), softmax(logits, 2))


def linear_attention(self, x, softmax):
    q, k, v = self.heads(x)
    context = torch.einsum("bhld,bhle->bhde", softmax(k, 2), v) / 2
    return torch.einsum("bhde,bhld->bhle", context, softmax(q, -1))


def factorised_attention(self, x, softmax):
    q, k, v = self.heads(x)
    return q @ (softmax(k, 2).mT @ v)


def soft_argmax(self, x, softmax):
    return softmax(x @ x.mT, -1) @ torch.linspace(0, 1, 5, dtype=x.dtype)[:, None].repeat(2, 1, 2)


LEFT = [
    (router, [ROUTER]),
    (top_two, [ROUTER]),
    (lambda self, x, softmax: torch.einsum("ble,bed->bld", softmax(x @ self.table, -1), x), [ROUTER]),
    (lambda self, x, softmax: (softmax(self.table[0], 0)[:, None] * x).sum(1), [ROUTER]),
    (soft_moe, [SOFT_MOE, ROUTER]),
    (linear_attention, [LINEAR_ATTENTION, ROUTER]),
    (factorised_attention, [LINEAR_ATTENTION]),
    (soft_argmax, [SOFT_ARGMAX]),
    (lambda self, x, softmax: (softmax(self.gate(x), 1)[..., None] * torch.arange(2)).sum(1), [SOFT_ARGMAX]),
    (lambda self, x, softmax: x * softmax(x.mean(-1, keepdim=True), 1), [GATE]),
    (lambda self, x, softmax: softmax(self.gate(x), -1), []),
    (lambda self, x, softmax: softmax(x @ x.mT, -1)[..., 0].log(), []),
    (lambda self, x, softmax: ((x @ x.mT).log_softmax(-1) * x[..., :5]).sum() + softmax(x, 0).max(), []),
]


@pytest.mark.parametrize(("function", "reasons"), LEFT)
@pytest.mark.parametrize("cls", [Mixer, MixerAttention])
def test_what_is_known_not_to_attend_is_left_with_its_reason_unless_it_is_listed(cls, function, reasons):
    other, x = cls(function), sample()
    model, ordinary, quiet = nn.Sequential(encoder(), other), other(x), other(x, oracle.softmax1)
    rows = verify(convert(model, example=x), x)
    assert list(rows[2:]) == [("1", "softmax", f"none: {reason}") for reason in reasons]
    assert torch.equal(convert(model)[1](x), ordinary) and "_quiet" not in vars(other)
    assert_near(convert(model, example=x, blocks=(cls,))[1](x), quiet)


def test_a_listed_block_that_attends_keeps_its_router():
    block, x = Mixer(lambda self, x, f: pooling(self, router(self, x, torch.softmax), f)), sample()
    expected = block(x, oracle.softmax1)
    assert_near(convert(block, example=x, blocks=(Mixer,))(x), expected)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Sequential(nn.Linear(8, 1).double(), nn.Softmax(1))

    def forward(self, x):
        return self.logits(x)


@pytest.mark.parametrize("listed", [Mixer, Scores])
def test_the_answer_may_name_the_child_that_makes_the_weights(listed):
    block, x = Mixer(lambda self, x, _: self.scores(x).mT @ x), sample()
    block.scores = Scores()
    expected = oracle.softmax1(block.scores.logits[0](x), 1).mT @ x
    assert_near(convert(block, example=x, blocks=(listed,))(x), expected)


def test_a_listed_class_that_does_not_attend_is_told_so():
    with pytest.raises(ValueError, match=r"1 \(Tanh\) is in blocks, but .* neither softmax nor SDPA"):
        convert(nn.Sequential(encoder(), nn.Tanh()), example=sample(), blocks=(nn.Tanh,))


def test_an_example_with_one_key_shows_attention():
    def attend(self, x, softmax):
        q, k, v = self.heads(x)
        return torch.einsum("bhls,bhsd->bhld", softmax(torch.einsum("bhld,bhsd->bhls", q, k), -1), v)

    block, x = MixerAttention(attend), sample()
    expected = block(x, oracle.softmax1)
    assert_near(convert(block, example=x[:, :1])(x), expected)


def test_weights_that_are_computed_again_for_a_plot_are_quiet():
    def attend(self, x, softmax):
        q, k, v = self.heads(x)
        return F.scaled_dot_product_attention(q, k, v), softmax(q @ k.mT / 2, -1), v, self.gate(x).softmax(-1)

    block, x = Mixer(attend), sample()
    _, expected, _, classes = block(x, oracle.softmax1)
    output, weights, v, probabilities = convert(block, example=x, learn_sink=True, backend="zero_key")(x)
    assert_near([weights, output, probabilities], [expected, expected @ v, classes])


def test_a_token_whose_value_is_zero_is_no_sink():
    class ChanceAttention(nn.Module):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(x, x, x)

    x = nn.functional.pad(torch.randn(2, 2, 4, 8).double(), (0, 0, 1, 0))
    assert_near(convert(ChanceAttention(), example=x)(x), oracle.attention(x, x, x))


@pytest.mark.parametrize("count", [1, 2])
def test_a_router_over_its_best_experts_is_left_alone(count):
    class Best(nn.Linear):
        def forward(self, x):
            return (super().forward(x).topk(count).values.softmax(-1)[..., None] * x[..., None, :]).sum(-2)

    model = convert(nn.Sequential(encoder(), Best(8, 4).double()), example=sample())
    assert verify(model, sample())[-1].sink == f"none: {ROUTER}"
