"""Values that can be worked out by hand, on every back end.

Unless a test says otherwise: one key, logit 0, value 1, sink 0 and scale 1.
"""

import math
from functools import partial

import pytest
import torch
from pytest import approx

from quiet_attention import quiet_attention, softmax1
from tests.support.oracle import BACKENDS

LN3 = math.log(3)


@pytest.fixture(params=BACKENDS)
def attend(request):
    return partial(quiet_attention, scale=1.0, backend=request.param)


@pytest.fixture
def probe(attend):
    def run(x=0.0, queries=1, keys=1, heads=1, groups=None, dtype=torch.float32, **options):
        ones = torch.ones(1, groups or heads, keys, 1, dtype=dtype)
        query = torch.full((1, heads, queries, 1), x, dtype=dtype)
        return attend(query, ones, ones, **options).flatten().tolist()

    return run


def test_the_sink_is_counted_once_and_as_exp_of_zero(probe):
    assert (
        probe() == probe(is_causal=True) == probe(window=(0, 0)) == softmax1(torch.zeros(1)).tolist() == [0.5]
    )
    assert probe(keys=1500, sink=math.log(1500), dtype=torch.float64) == approx([0.5], rel=1e-12)


def test_one_is_added_before_the_max_is_subtracted(probe):
    assert probe(LN3) == approx([0.75])
    assert softmax1(torch.tensor(LN3)).item() == approx(0.75)


def test_the_sink_is_read_unscaled_and_in_base_e(probe):
    assert probe(sink=LN3) == approx([0.25])
    assert probe(sink=LN3, scale=0.5) == approx([0.25])


def test_the_sink_belongs_to_the_query_head(probe):
    sink = torch.tensor([0, LN3])
    assert probe(heads=2, groups=1, enable_gqa=True, sink=sink) == approx([0.5, 0.25])
    assert probe(heads=2, queries=2, sink=sink) == approx([0.5, 0.5, 0.25, 0.25])


def test_gradients_pass_through_the_log_sum_exp_and_reach_the_sink(attend):
    one = torch.ones(1, 1, 1, 1)
    query, sink = one.clone().requires_grad_(), torch.zeros((), requires_grad=True)
    attend(query, one, 2 * one).backward()
    attend(0 * one, one, one, sink=sink).backward()
    assert (query.grad.item(), sink.grad.item()) == approx((0.3932, -0.25), abs=1e-4)


def test_the_shift_is_the_max_of_logits_and_sink(probe, attend):
    assert probe(89.0) == softmax1(torch.tensor([89.0])).tolist() == [1]
    assert probe(attn_mask=torch.tensor([[False]])) == [0]
    x, one = torch.full((1, 1, 1, 1), -89.0, requires_grad=True), torch.ones(1, 1, 1, 1)
    (attend(x, one, one) + softmax1(x)).backward()
    assert x.grad.item() == approx(0, abs=1e-30)


def test_half_precision_keeps_float32_inside(probe, attend):
    assert probe(256.0, keys=2, sink=256.0, dtype=torch.bfloat16) == approx([2 / 3], abs=4e-3)
    assert softmax1(torch.zeros(70_000, dtype=torch.float16))[0].item() == approx(1.43e-5, rel=5e-3)
    assert probe(keys=70_000, sink=math.log(70_000), dtype=torch.float16) == approx([0.5], abs=1e-3)
    forty = torch.full((1, 1, 1, 64), 40.0, dtype=torch.float16)
    assert (attend(forty, forty, torch.ones_like(forty), scale=1 / 8) == 1).all()


def test_masks(probe):
    assert probe(attn_mask=torch.tensor([[False]]), sink=-2e4) == [0]
    assert probe(keys=2, is_causal=True) == [0.5]
    assert probe(keys=2, attn_mask=torch.tensor([[True, False]])) == [0.5]


def test_the_sink_stays_in_every_window(probe):
    assert probe(queries=7, keys=7, window=(2, 0))[6] == approx(0.75)


def test_tile_padding_is_not_counted(probe):
    assert probe(keys=65) == approx([65 / 66])


def test_an_empty_dimension():
    assert softmax1(torch.zeros(3, 0)).shape == (3, 0)
