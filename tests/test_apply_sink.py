import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from quiet_attention import apply_sink
from tests.support import oracle
from tests.support.oracle import assert_matches, assert_near, qkv, sinks


def ordinary(q, k, v):
    logits = q @ k.mT / q.shape[-1] ** 0.5
    return logits.softmax(-1) @ v, logits.logsumexp(-1)


def test_finishes_merged_halves_with_one_sink():
    def merged(q, k, v, sink):
        outputs, lses = zip(
            *(ordinary(q, *half) for half in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)), strict=True
        )
        lse = torch.logaddexp(*lses)
        return apply_sink(
            sum(o * (part - lse).exp()[..., None] for o, part in zip(outputs, lses, strict=True)), lse, sink
        )

    assert_matches(merged, *qkv(), sink=sinks())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_flex_attention_recipe():
    q, k, v = (x.detach() for x in qkv(queries=20, dtype=torch.float32))
    block_mask = flex.create_block_mask(lambda b, h, i, j: j < i, None, None, 20, 20, device="cpu")
    with torch.no_grad():
        output, aux = flex.flex_attention(
            q, k, v, block_mask=block_mask, return_aux=flex.AuxRequest(lse=True)
        )
        output = apply_sink(output, aux.lse, sinks())
    assert_near(output, oracle.attention(q, k, v, is_causal=True, query_offset=-1, sink=sinks()))


@pytest.mark.parametrize("sink", [0.0, -math.inf])
def test_empty_row_sentinels(sink):
    output = torch.tensor([[math.nan], [math.nan], [1.0]], requires_grad=True)
    lse = torch.tensor([-math.inf, math.inf, 0.0], requires_grad=True)
    result, *grads = oracle.results(apply_sink, output, lse, torch.tensor(sink, requires_grad=True))
    assert result.flatten().tolist() == [0, 0, 0.5 if sink == 0 else 1]
    assert all(grad.isfinite().all() for grad in grads)


def test_refuses_an_lse_without_gradient():
    output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*(inputs := qkv()))
    with pytest.raises(ValueError, match="lse carries none"):
        apply_sink(output, lse)
    with torch.no_grad():
        assert_near(apply_sink(output, lse), oracle.attention(*inputs))


def test_refuses_the_lse_whose_gradient_torchs_varlen_attn_discards():
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    x = torch.empty(6, 2, 8, device="meta", dtype=torch.float16, requires_grad=True)
    offsets = torch.empty(3, device="meta", dtype=torch.int32)
    output, lse = varlen.varlen_attn(x, x, x, offsets, offsets, 3, 3, return_aux=varlen.AuxRequest(lse=True))
    with pytest.raises(ValueError, match="lse carries none"):
        apply_sink(output.transpose(0, 1), lse.contiguous())


@pytest.mark.parametrize(
    ("lse", "sink", "error", "message"),
    [
        (torch.zeros(5, 4), 0.0, ValueError, r"lse.*\(5, 4\)"),
        (torch.zeros(4, 5).bfloat16(), 0.0, TypeError, "lse.*bfloat16"),
        (torch.zeros(4, 5), torch.zeros(5), ValueError, r"sink.*\(5,\)"),
        (None, 0.0, TypeError, "lse.*NoneType"),
    ],
)
def test_bad_input(lse, sink, error, message):
    with pytest.raises(error, match=message):
        apply_sink(torch.zeros(4, 5, 8), lse, sink)


@pytest.mark.parametrize("shape", [(4, 7), (1, 4, 7), (2, 4, 7)])
def test_a_sink_for_each_query(shape):
    def attend(q, k, v, sink):
        return apply_sink(*ordinary(q, k, v), sink)

    assert_matches(attend, *qkv(), sink=(torch.randn(shape).double() + 1).requires_grad_())
