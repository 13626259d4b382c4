"""A converted block runs at any length, in a loop, and on each of its paths."""

import pytest
import torch
from torch import nn

from quiet_attention import convert, verify
from tests.support import oracle
from tests.support.blocks import Attention
from tests.support.modules import compiled, randomised, sample
from tests.support.oracle import assert_near
from tests.support.written import Routed, with_oracle

SINKS = torch.tensor([-1.0, 2.0])
RUNS = [pytest.param(lambda x: x, id="eager"), pytest.param(compiled, id="compiled", marks=pytest.mark.slow)]


class Chunked(Attention):
    def __init__(self):
        super().__init__()
        self.classes = nn.Linear(4, 4)

    def forward(self, x, softmax=torch.softmax):
        q, k, v = self.heads(x)
        y = torch.cat([softmax(part @ k.mT, -1) @ v for part in q.split(2, 2)], 2)
        return self.classes(y).softmax(-1)


@pytest.mark.parametrize("run", RUNS)
def test_a_loop_over_chunks(run):
    block, inputs = randomised(Chunked()), [torch.randn(3, n, 8).double() for n in (1, 9)]
    expected = [block(x, lambda x, dim: oracle.softmax1(x, dim, SINKS.view(2, 1, 1))) for x in inputs]
    convert(block, example=sample(), sink=SINKS)
    assert_near([run(block)(x) for x in inputs], expected)
    assert len(block._quiet.softmax["calls"]) == 2


class AttentionDecoder(nn.Module):
    """Its attention and its classifier have the same rank and dimension, and each follows a linear layer."""

    def __init__(self):
        super().__init__()
        self.score, self.classes = nn.Linear(8, 1), nn.Linear(8, 5)

    def forward(self, x, classify=None, softmax=torch.softmax):
        state = x[:, 0]
        for _ in range(x.shape[1]):
            weights = softmax(self.score((x + state[:, None]).tanh()).squeeze(-1), 1)
            state = (weights[:, None] @ x).squeeze(1)
        logits = self.classes(state)
        return logits.softmax(1) if (not self.training if classify is None else classify) else logits


def test_a_loop_over_steps_and_a_softmax_only_in_evaluation():
    block, x = randomised(AttentionDecoder()), torch.randn(3, 9, 8).double()
    expected = [block.train(mode)(x, softmax=oracle.softmax1) for mode in (False, True)]
    convert(block, example=sample())
    assert_near([block.train(mode)(x) for mode in (False, True)], expected)


def test_a_new_softmax_that_cannot_be_told_from_the_attention_raises():
    block = convert(randomised(AttentionDecoder()), example=(sample(), False))
    with pytest.raises(RuntimeError, match=r"new softmax that looks like .* an example that takes this path"):
        block(sample(), True)


def test_a_block_whose_source_was_edited_still_runs():
    block, x = randomised(AttentionDecoder()).eval(), sample()
    expected = block(x, softmax=oracle.softmax1)
    for call in convert(block, example=x)._quiet.softmax["calls"]:
        call["site"] += "0"
    assert_near(block(x), expected)
    for length, message in [(4, "fewer"), (6, "more")]:  # Only their order now tells the calls apart.
        with pytest.raises(RuntimeError, match=f"took {message} of several"):
            block(torch.randn(2, length, 8).double())


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("classify", [False, True])
def test_a_classifier_on_one_path(classify, run):
    model, x = convert(randomised(Routed()), example=(sample(), classify), sink=SINKS), sample()
    assert_near(run(model)(x, not classify), with_oracle(Routed(), model, SINKS)(x, not classify))


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    "options", [{"example": sample()}, {"blocks": (Attention,)}], ids=["example", "listed"]
)
def test_a_block_may_go_from_sdpa_to_its_softmax(options, run):
    block, x = convert(randomised(Attention()), sink=SINKS, learn_sink=True, **options), sample()
    block.fused = False
    attended = oracle.attention(*block.heads(x), scale=1, sink=SINKS)
    assert_near(run(block)(x), x + attended.transpose(1, 2).flatten(2))
    assert [row.backend for row in verify(block, x)] == ["softmax1"]


class Fallback(Attention):
    def forward(self, x, fallback=None):
        return super().forward(x) if fallback is None else fallback(*self.heads(x))


@pytest.mark.parametrize(
    "fallback",
    [
        lambda q, k, v: ((s := q @ k.mT) - s.amax(-1, True)).softmax(-1) @ v,
        lambda q, k, v: (-torch.cdist(q, k)).softmax(-1) @ v,
    ],
    ids=["shifted", "distances"],
)
def test_a_block_may_skip_its_attention_but_not_take_a_softmax_that_it_cannot_judge(fallback):
    block, x = convert(randomised(Fallback()), example=sample()), sample()
    assert_near(block(x, lambda q, k, v: v), block.heads(x)[2])
    with pytest.raises(RuntimeError, match="ordinary softmax in place of its attention"):
        block(x, fallback)
