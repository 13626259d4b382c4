"""Right implementations pass, in every dtype."""

from functools import partial

import pytest
from hypothesis import given, settings

import quiet_attention as qa
from quiet_attention.testing import check_attention, check_case, check_softmax1, strategies
from quiet_attention.testing._builders import AttentionBuilder
from quiet_attention.testing._options import CaseOptions
from tests.support import right_kernels as right

DTYPES = ["float32", "float16", "bfloat16", "float64"]
NO_SOFTCAP = ["attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa", "sink", "window", "query_offset"]
EXTRAS = {"mask_grad": True, "value_dims": [3, 9]}
BACKENDS = {
    "reference": EXTRAS,
    "zero_key": {"features": NO_SOFTCAP, **EXTRAS},
    "fused": {"features": NO_SOFTCAP},
}

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def most_tiled_cases(case):
    return "-tiled-" in case.id and not (case.dtype == "bfloat16" and "-tiled-all-" in case.id)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("skip", [most_tiled_cases, pytest.param(None, marks=pytest.mark.manual)])
def test_our_back_ends_pass(backend, skip):
    fn = partial(qa.quiet_attention, backend=backend)
    report = check_attention(fn, dtypes=DTYPES, skip=skip, **BACKENDS[backend])
    assert set(report.left_out.values()) <= {"needs softcap", "skipped"}


@pytest.mark.slow
def test_our_functions_pass_as_they_are():
    assert not check_attention(qa.quiet_attention, dtypes=["float32"]).left_out
    assert not check_softmax1(qa.softmax1, dtypes=DTYPES).left_out


@pytest.mark.manual
@pytest.mark.parametrize("name", right.ATTENTION)
def test_other_attention_passes(name):
    assert not check_attention(right.ATTENTION[name], dtypes=DTYPES, **EXTRAS).left_out


@pytest.mark.slow
def test_the_worst_order_of_addition_passes():
    check_attention(right.one_key_at_a_time, backward=False, skip=most_tiled_cases)


@pytest.mark.slow
@pytest.mark.parametrize("name", right.SOFTMAX1)
def test_other_softmax1_passes(name):
    assert not check_softmax1(right.SOFTMAX1[name], dtypes=DTYPES).left_out


@pytest.mark.manual
@pytest.mark.parametrize("head_dim", [1, 3, 128])
def test_any_head_size_passes(head_dim):
    check_attention(right.online, head_dims=[head_dim], dtypes=["bfloat16"], features=["sink", "scale"])


def test_the_stock_kernels_half_precision_sums_over_query_blocks_and_groups_pass():
    build = AttentionBuilder("bfloat16", CaseOptions("attention"))
    case = build.random("many-queries", 129, 33, heads=16, kv_heads=1, spread=30, width=20)
    check_case(partial(qa.quiet_attention, backend="fused"), case)


@pytest.mark.slow
@seeded
@given(strategies.attention_cases(dtypes=DTYPES, **EXTRAS))
def test_drawn_attention_cases_pass(case):
    for fn in (qa.quiet_attention, *right.ATTENTION.values()):
        check_case(fn, case)


@pytest.mark.slow
@seeded
@given(strategies.softmax1_cases(dtypes=DTYPES))
def test_drawn_softmax1_cases_pass(case):
    for fn in (qa.softmax1, *right.SOFTMAX1.values()):
        check_case(fn, case)
