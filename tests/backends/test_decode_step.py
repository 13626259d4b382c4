import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from quiet_attention import quiet_attention, verify
from tests.support import oracle
from tests.support.oracle import (
    BACKENDS,
    CPU_KERNEL,
    TOLERANCE,
    Operations,
    assert_matches,
    assert_near,
    qkv,
    sinks,
)


@pytest.mark.parametrize("backend", BACKENDS)
def test_decoding_equals_the_whole_sequence(backend):
    q, k, v = qkv(queries=12, groups=2)
    options = {"is_causal": True, "window": (4, 0), "enable_gqa": True, "sink": sinks()}
    steps = [
        quiet_attention(q[:, :, a:b], k[:, :, :b], v[:, :, :b], query_offset=a, backend=backend, **options)
        for a, b in [(0, 5), (5, 6), (6, 9), (9, 10), (10, 12)]
    ]
    assert_near(torch.cat(steps, 2), oracle.attention(q, k, v, **options))


def test_a_decode_step_reads_its_window_of_each_kv_head_once_and_in_place():
    q, k, v = (x.detach() for x in qkv(heads=8, groups=2, queries=1, keys=500))
    with Operations() as seen:
        quiet_attention(q, k, v, is_causal=True, window=(15, 0), query_offset=299, enable_gqa=True)
    ((query, key, value, *_),) = seen.arguments(CPU_KERNEL)
    assert query.shape == (2, 2, 4, 8) and key.shape == value.shape == (2, 2, 16, 8)
    assert (key.data_ptr(), value.data_ptr()) == (k[:, :, 284:].data_ptr(), v[:, :, 284:].data_ptr())


def one_query(**sizes):
    return [x.detach() for x in qkv(**{"queries": 1, "keys": 6, **sizes})]


@settings(max_examples=200)
@given(
    keys=st.sampled_from([0, 1, 6]),
    groups=st.sampled_from([1, 2, 4]),
    dtype=st.sampled_from(list(TOLERANCE)),
    strided=st.booleans(),
    sink=st.sampled_from([0.0, 2, -math.inf, torch.tensor(1.5), sinks().detach(), sinks()]),
    is_causal=st.booleans(),
    query_offset=st.sampled_from([None, -1, 4, 5, 9]),
    scale=st.sampled_from([None, 0.3, 0.0, -0.3, 1]),
)
def test_a_step_without_gradients_for_its_inputs(keys, groups, dtype, strided, **options):
    inputs = one_query(keys=keys, groups=groups, dtype=dtype, width=16 if strided else 8)
    inputs = [x[..., ::2] if strided else x for x in inputs]
    assert_matches(quiet_attention, *inputs, enable_gqa=groups < 4, **options)


def test_a_step_broadcasts_and_takes_another_value_width():
    q, k, v = one_query()
    assert_matches(quiet_attention, q, k[:1], v[:1])
    assert_matches(quiet_attention, q, k, v[..., :3])
    assert_matches(quiet_attention, q[0], k[0], v[0])


def test_a_step_follows_autocast_and_sdpa_kernel():
    inputs = one_query(dtype=torch.float32)
    with torch.autocast("cpu"):
        assert quiet_attention(*inputs).dtype == torch.bfloat16
    quiet_attention(*inputs)  # the kernel's first use runs its check
    with sdpa_kernel(SDPBackend.MATH), Operations() as seen:
        assert_matches(quiet_attention, *inputs)
    assert not seen.arguments(CPU_KERNEL)


def test_a_step_under_transforms():
    q, k, v = one_query()
    queries = torch.stack([q, -q])
    assert_near(torch.vmap(lambda q: quiet_attention(q, k, v))(queries), oracle.attention(queries, k, v))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q, torch.randn_like(q))
        ours, expected = (forward_ad.unpack_dual(f(dual, k, v)) for f in (quiet_attention, oracle.attention))
    assert_near(ours, expected)
    compiled = torch.compile(quiet_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_matches(compiled, q, k, v)


def test_verify_sees_a_step_as_quiet():
    class Step(nn.Module):
        def forward(self, *inputs):
            return quiet_attention(*inputs)

    assert "fused" in str(verify(Step(), *one_query()))
