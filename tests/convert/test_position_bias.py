"""A causal position bias must be measured from the query, since a sink does not ignore a row's offset."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F

from quiet_attention import convert, revert, verify
from tests.support import oracle
from tests.support.modules import compiled, encoder, sample, state_of, zero_key_twin
from tests.support.oracle import assert_near
from tests.support.projected import Projected, module_with, sdpa
from tests.support.written import stack

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested.tensor|flex_attention called)")


class Biased(Projected):
    def __init__(self, origin, fused):
        super().__init__()
        self.origin, self.fused = origin, fused

    def bias(self, length):
        keys = torch.arange(length, dtype=torch.float64)
        origin = {"last": length - 1, "first": 0, "query": keys[:, None]}[self.origin]
        bias = torch.tensor([0.5, 0.01]).view(2, 1, 1) * (keys - origin)
        return bias + torch.full((length, length), -math.inf).triu(1)

    def forward(self, x):
        (q, k, v), bias = self.heads(x), self.bias(x.shape[1])
        return sdpa(q, k, v, bias) if self.fused else (q @ k.mT / 2 + bias).softmax(-1) @ v


@pytest.mark.parametrize("fused", [False, True])
def test_a_causal_bias_must_be_measured_from_the_query(fused):
    x = sample()
    for origin in ("last", "first"):
        model = stack(Biased(origin, fused))
        before = state_of(model)
        with pytest.raises(ValueError, match=r"Biased.*position bias.*from each query"):
            convert(model, example=x)
        assert state_of(model) == before
    block = convert(Biased("query", fused), example=x)
    assert_near(block(x), oracle.attention(*block.heads(x), block.bias(5)))


def test_with_no_example_the_bias_is_judged_at_the_first_call():
    block = convert(Biased("last", True), blocks=(Biased,))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="position bias"):
            block(sample())


@pytest.mark.parametrize(
    "edit",
    [
        lambda bias: F.pad(bias, (0, 3), value=-math.inf),  # A static cache has room for more keys.
        lambda bias: F.pad(bias, (2, 0)),  # Every query sees some keys from a memory.
        lambda bias: torch.cat([bias[:, 1:2], bias[:, 1:]], 1),  # The first two tokens see each other.
        lambda bias: bias[:1] - 1000,  # The bias was made for a much longer sequence.
    ],
    ids=["static cache", "memory", "prefix", "sliced"],
)
def test_the_bias_is_judged_wherever_the_keys_stand(edit):
    def forward(self, x, origin):
        bias = edit(Biased(origin, True).bias(5))
        q, k, v = self.heads(x)
        return sdpa(q, *(F.pad(y, (0, 0, 0, bias.shape[-1] - 5)) for y in (k, v)), bias)

    x = sample()
    assert len(verify(convert(module_with(forward=forward), example=(x, "query")), x, "query")) == 1
    with pytest.raises(ValueError, match="position bias"):
        convert(module_with(forward=forward), example=(x, "last"))


def test_the_bias_of_a_stock_module_is_judged_too():
    x, masks = sample(), {name: Biased(name, True).bias(5).repeat(2, 1, 1) for name in ("last", "query")}
    model = convert(encoder())
    with pytest.raises(RuntimeError, match="position bias"):
        model(x, masks["last"])
    assert_near(
        model(x, masks["query"]), zero_key_twin(revert(pickle.loads(pickle.dumps(model))))(x, masks["query"])
    )


@pytest.mark.parametrize("run", [lambda x: x, pytest.param(compiled, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["block", "2-D mask"])
def test_the_first_bias_is_judged_in_compiled_code_and_in_a_mask_for_all_heads(kind, run):
    x, masks = sample(), {name: Biased(name, True).bias(5)[0] for name in ("last", "query")}
    if kind == "block":
        model = convert(module_with(forward=lambda self, x, mask, is_causal: sdpa(*self.heads(x), mask)))
        expected = oracle.attention(*model.heads(x), masks["query"])
    else:
        stock = encoder()
        expected, model = zero_key_twin(stock)(x, masks["query"]), convert(stock)
    model = run(model)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="position bias"):
            model(x, masks["last"], is_causal=False)
    assert_near([model(x, masks["query"], is_causal=False) for _ in range(2)], [expected] * 2)
