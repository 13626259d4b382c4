"""diffusers' attention, which lives in processors that can be swapped after the conversion."""

import copy

import pytest
import torch

from quiet_attention import convert
from tests.support import oracle
from tests.support.oracle import assert_near

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*flex_attention called")]


@pytest.fixture(scope="module")
def diffusers():
    return pytest.importorskip("diffusers")


def by_oracle(module, x, monkeypatch):
    with monkeypatch.context() as patch:
        attend = lambda query, key, value, **unused: oracle.attention(query, key, value).float()  # noqa: E731
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
        return module(x)


def test_a_processor_that_writes_its_softmax_out(diffusers, monkeypatch):
    from diffusers.models import attention_processor as processors

    x = torch.randn(2, 5, 8)
    stock = processors.Attention(8, heads=2, dim_head=4)
    module, expected = convert(copy.deepcopy(stock)), by_oracle(stock, x, monkeypatch)
    assert_near(module(x), expected)
    for each in (module, stock):
        each.set_processor(processors.AttnProcessor())
    assert_near(module(x), expected)
    module.set_attention_slice(1)
    assert_near(module(x), expected)
    with pytest.raises(ValueError, match=r"(?s)written out.*example="):
        convert(stock)
    assert_near(convert(stock, example=x)(x), expected)


@torch.no_grad()
def test_another_attention_back_end(diffusers, monkeypatch):
    from diffusers.models.transformers.transformer_flux import FluxAttention

    stock, x = FluxAttention(32, heads=2, dim_head=16, pre_only=True), torch.randn(2, 5, 32)
    module = convert(copy.deepcopy(stock))
    assert_near(module(x), by_oracle(stock, x, monkeypatch))
    module.set_attention_backend("flex")
    with pytest.raises(RuntimeError, match="attended by flex_attention"):
        module(x)
