"""The kit, measured as a test suite is: it passes a correct tiled kernel and catches every mutant of it."""

import functools
import gc
import math
import re
import tracemalloc
import weakref
from itertools import combinations
from pathlib import Path

import pytest
import torch.nn.functional as F

from quiet_attention import quiet_attention
from quiet_attention.testing import ConformanceError, attention_cases, check_attention, check_case
from tests.support import tiled_kernel, wrong_kernels
from tests.support.mutants import BACKWARD, MUTANTS, mutant

DTYPES = ["float32", "float16", "bfloat16", "float64"]
STRONG_CASES = [
    "layout-expanded",
    *(f"tiled-all-{name}" for name in ("layout-strided", "layout-transposed", "square", "decode")),
    *(f"tiled-bool-{name}" for name in ("padding", "documents", "128x128", "and-causal")),
    *(f"tiled-{name}" for name in ("grouped-256x256", "plain-64x129", "softcap-15x257", "causal-65x65")),
    *(f"tiled-window-{name}" for name in ("65x65", "right")),
]
manual = functools.partial(pytest.param, marks=pytest.mark.manual)


@pytest.mark.parametrize(
    ("dtype", "only"), [("bfloat16", "*-tiled-all-*"), *(manual(dtype, "*") for dtype in DTYPES)]
)
def test_the_correct_kernel_passes(dtype, only):
    report = check_attention(
        tiled_kernel.attention, dtypes=[dtype], mask_grad=True, value_dims=[3], only=only
    )
    assert set(report.left_out.values()) <= {"not in only"}


def first_to_fail(fn, cases):
    """The name of the first of these cases that `fn` fails, or None."""
    for name, case in cases:
        try:
            check_case(fn, case)
        except ConformanceError as error:
            assert error.__cause__ is None, "the mutant raises, which is no test of the kit"
            return name
    return None


def survivors(mutants, runs):
    """The mutants that pass a whole run. Cases that caught something lately are tried first, to save time."""
    listed = [{case.id.split("-", 2)[2]: case for case in attention_cases(**options)} for options in runs]
    priority, found = dict.fromkeys(STRONG_CASES, 1), []
    for name in mutants:
        for options, cases in zip(runs, listed, strict=True):
            if name in BACKWARD and options.get("backward") is False:
                continue
            catcher = first_to_fail(mutant(name), sorted(cases.items(), key=lambda x: -priority.get(x[0], 0)))
            if catcher:
                priority[catcher] = max(priority.values()) + 1
            else:
                found.append((name, options))
    return found


@pytest.mark.manual
def test_each_dtype_alone_catches_every_mutant_with_or_without_gradients():
    runs = [{"dtypes": [dtype], "backward": backward} for backward in (False, True) for dtype in DTYPES[:3]]
    assert survivors(MUTANTS, runs) == []


@pytest.mark.slow
def test_a_few_cases_of_the_default_run_catch_every_ninth_mutant():
    run = {"only": [f"attention-bfloat16-{name}" for name in STRONG_CASES]}
    assert survivors(list(MUTANTS)[::9], [run]) == []


def test_the_manual_gives_the_score():
    page = (Path(__file__).parents[2] / "docs" / "conformance.md").read_text(encoding="utf-8")
    assert f"catches all {len(MUTANTS)} " in page


@pytest.mark.slow
@pytest.mark.parametrize("name", ["output-not-rescaled", "denominator-not-rescaled"])
def test_the_rescaling_faults_are_named_in_a_kernel_that_splits_its_keys(name):
    with pytest.raises(ConformanceError) as caught:
        check_attention(mutant(name), dtypes=["bfloat16"], features=["is_causal"], backward=False)
    assert caught.value.faults == (name,), caught.value


def test_each_feature_meets_every_tile_edge_and_every_other_feature():
    features = ["attn_mask", "is_causal", "scale", "enable_gqa", "sink", "window", "query_offset", "softcap"]
    edges = {tile + step for tile in (16, 32, 64, 128, 256) for step in (-1, 0, 1)}
    seen = []
    for case in attention_cases(dtypes=["float32"], backward=False):
        (batch, heads, queries, _), keys = case.arguments["query"].shape, case.arguments["key"].shape[2]
        if batch > 1 and heads > 1:
            seen.append((set(case.arguments) & set(features), queries, keys))
    for feature in features:
        needed = {feature, "is_causal"} if feature == "query_offset" else {feature}
        queries, keys = zip(*(lengths for used, *lengths in seen if used == needed), strict=True)
        assert edges <= set(queries) & set(keys), feature
    for pair in combinations(features, 2):
        assert any(set(pair) <= used and len(used) <= 3 and min(lengths) > 128 for used, *lengths in seen), (
            pair
        )


PATHS = {
    "one KV head": lambda q, k, **_: k.shape[1] == 1 < q.shape[1],
    "one query and no option": lambda q, k, **options: q.shape[2] == 1 and not options,
    "a cache with room": lambda q, k, query_offset=0, **_: 0 < query_offset < k.shape[2] - q.shape[2],
    "causal with more queries": lambda q, k, **o: set(o) == {"is_causal"} and q.shape[2] > k.shape[2],
    "causal with more keys": lambda q, k, **o: set(o) == {"is_causal"} and 64 < q.shape[2] < k.shape[2],
    "a narrow window": lambda q, k, window=(None, None), **_: None not in window and sum(window) < 16,
    "a mask of one column": lambda q, k, attn_mask=None, **_: (
        attn_mask is not None and attn_mask.shape[-1] == 1
    ),
    "a float sink": lambda q, k, sink=None, **_: isinstance(sink, float) and sink > -math.inf,
    "no sink": lambda q, k, sink=None, **_: isinstance(sink, float) and sink == -math.inf,
}


@pytest.mark.parametrize("path", PATHS)
def test_a_fault_in_the_later_tiles_of_a_special_path_is_caught(path):
    def fn(query, key, value, **options):
        if PATHS[path](query, key, **options):
            key = key.clone()
            key[1:, :, 64:] = key[:1, :, 64:]
        return quiet_attention(query, key, value, **options)

    names = [
        "plain-decode",
        "one-kv-*",
        "*-mid-cache-*",
        "causal-*x130",
        "*-narrow",
        "bool-queries",
        "sink-*",
    ]
    with pytest.raises(ConformanceError) as caught:
        check_attention(
            fn, backward=False, only=[f"*-float32-tiled-{name}" for name in names], dtypes=["float32"]
        )
    assert "raises" not in caught.value.faults


def test_shapes_are_checked_in_place_of_the_kits_own_cases():
    calls = []

    def kernel(query, key, value, is_causal=False):
        calls.append((query.shape, key.shape, is_causal))
        return quiet_attention(query, key, value, is_causal=is_causal, enable_gqa=True)

    report = check_attention(kernel, shapes=[(2, 4, 2, 30, 50, 8)], dtypes=["float16"])
    assert set(calls) == {((2, 4, 30, 8), (2, 2, 50, 8), causal) for causal in (False, True)}
    assert len(report.ran) == 2 and "the kit's own cases" in str(report)


def test_a_fault_that_shows_only_at_a_users_size_is_found_placed_and_rerun():
    def fn(query, key, value, **keywords):
        output = quiet_attention(query, key, value, **keywords).clone()
        output[1:, 2, 700:701] = 0
        return output

    with pytest.raises(ConformanceError, match=r"worst: output\[1, 2, 700, \d\] is 0,") as caught:
        check_attention(fn, shapes=[(2, 4, 2, 800, 200, 8)], dtypes=["bfloat16"], features=[])
    with pytest.raises(ConformanceError, match=r"^1 of 1 cases failed"):
        eval(re.search(r"rerun: (.*)", str(caught.value))[1], {"check_attention": check_attention, "fn": fn})


@pytest.mark.parametrize(
    ("fn", "fault"),
    [
        (F.scaled_dot_product_attention, "sink-dropped"),
        (wrong_kernels.ATTENTION["detached-lse"].fn, "no-lse-gradient"),
        (wrong_kernels.ATTENTION["detached-sink"].fn, "wrong-gradient"),
        (mutant("dv-of-batch-0-past-64"), "wrong-gradient"),
    ],
    ids=["dropped", "detached-lse", "detached-sink", "dv"],
)
def test_a_case_of_several_blocks_is_diagnosed(fn, fault):
    features = ["is_causal"] if fault == "sink-dropped" else ["is_causal", "sink"]
    options = {"shapes": [(2, 2, 2, 520, 520, 8)], "dtypes": ["float32"], "only": "*-causal"}
    with pytest.raises(ConformanceError) as caught:
        check_attention(fn, features=features, **options)
    assert caught.value.faults == (fault,), caught.value


def test_a_run_keeps_one_exception_of_a_kind_with_the_tensors_in_its_frames():
    queries = []

    def fn(query, key, value):
        queries.append(weakref.ref(query))
        raise NotImplementedError(f"{key.shape[2]} keys")

    with pytest.raises(ConformanceError) as caught:
        check_attention(fn, only="*-float32-keys-*")
    assert len(queries) > 10 and sum(ref() is not None for ref in queries) == 1
    assert isinstance(caught.value.__cause__, NotImplementedError)


@pytest.mark.slow
def test_a_run_holds_one_block_of_logits_and_gives_its_memory_back():
    check_case(quiet_attention, attention_cases(only="*-float32-one-key")[0])  # torch's own lazy imports
    tracemalloc.start()
    try:
        check_attention(quiet_attention, dtypes=["float32"], only="*-tiled-plain-*")
        check_attention(quiet_attention, dtypes=["float32"], features=[], shapes=[(2, 4, 2, 1024, 2048, 8)])
        gc.collect()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 2**20
    assert peak < 2 * 4 * 1024 * 2048 * 8  # the bytes of one array of all the logits
