"""Every wrong implementation is caught, and its fault is named first."""

import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from quiet_attention import quiet_attention
from quiet_attention.testing import ConformanceError, check_attention, check_softmax1, reference_attention
from quiet_attention.testing._faults import DESCRIPTIONS
from tests.support import wrong_kernels as wrong

LN3 = math.log(3)
# No fault here needs these.
SLOWEST = ["*-causal-300", "*-causal-129*", "*-causal-64*", "*-square-65*", "*-window-long", "*-with-*"]
SLOWEST += ["*-window-causal*", "*-keys-4097*", "*-keys-513*", "*-length-4097", "*-length-102?*"]
SLOWEST += ["*-float32-zeros-70000", "*-tiled-*"]


def diagnosis(check, fn, **options):
    with pytest.raises(ConformanceError) as caught:
        check(fn, **options)
    return caught.value


def assert_named(check, fault, fn, dtype):
    error = diagnosis(check, fn, dtypes=[dtype], skip=SLOWEST)
    assert error.faults[0] == fault, error
    assert DESCRIPTIONS[fault] in str(error).splitlines()[0]

    rerun = re.search(r"rerun: (.*)", str(error))[1]
    with pytest.raises(ConformanceError, match=r"^1 of 1 cases failed") as again:
        eval(rerun, {check.__name__: check, "fn": fn})
    assert again.value.failed[0].id == error.failed[0].id


@pytest.mark.manual
@pytest.mark.parametrize("name", wrong.ATTENTION)
def test_attention_fault_is_named(name):
    assert_named(check_attention, *wrong.ATTENTION[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", wrong.SOFTMAX1)
def test_softmax1_fault_is_named(name):
    assert_named(check_softmax1, *wrong.SOFTMAX1[name])


@pytest.mark.parametrize(
    ("name", "logits", "heads", "keywords", "right", "faulty"),
    [
        ("dropped", [0], 1, {}, 0.5, 1),
        ("twice", [0], 1, {}, 0.5, 0.333),
        ("one-as-logit", [0], 1, {}, 0.5, 0.269),
        ("one-after-max", [LN3], 1, {}, 0.75, 0.5),
        ("sink-scaled", [0], 1, {"sink": LN3, "scale": 0.5}, 0.25, 0.366),
        ("base-2", [0], 1, {"sink": LN3}, 0.25, 0.318),
        ("sink-ignored", [0], 1, {"sink": LN3}, 0.25, 0.5),
        ("sink-by-kv-head", [0], 2, {"sink": torch.tensor([0, LN3]), "enable_gqa": True}, 0.25, 0.5),
        ("no-max-shift", [89], 1, {}, 1, math.nan),
        ("max-omits-sink", [0], 1, {"attn_mask": torch.tensor([False])}, 0, math.nan),
        ("lse-in-bfloat16", [256, 256], 1, {"sink": 256.0}, 0.667, 0.5),
        ("finite-fill", [0], 1, {"attn_mask": torch.tensor([False]), "sink": -2e4}, 0, 1),
        ("bottom-right", [0, 0], 1, {"is_causal": True}, 0.5, 0.667),
        ("bool-mask-ignored", [0, 0], 1, {"attn_mask": torch.tensor([True, False])}, 0.5, 0.667),
        ("padding-counted", [0] * 65, 1, {}, 65 / 66, 65 / 129),
    ],
)
def test_wrong_implementations_are_wrong_in_the_known_way(name, logits, heads, keywords, right, faulty):
    query = torch.ones(1, heads, 1, 1)
    key = torch.tensor(logits, dtype=torch.float32).reshape(1, 1, -1, 1)
    inputs = (query, key, torch.ones_like(key))
    assert reference_attention(*inputs, **keywords).flat[-1] == pytest.approx(right, abs=5e-4)
    got = wrong.ATTENTION[name].fn(*inputs, **keywords).flatten()[-1].item()
    assert got == pytest.approx(faulty, abs=5e-4, nan_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("name", ["dropped", "twice", "one-after-max", "detached-lse", "padding-counted"])
def test_faults_are_named_in_every_dtype_by_a_kernel_with_no_keywords(name, dtype):
    fault, fn, _ = wrong.ATTENTION[name]
    assert (
        diagnosis(check_attention, lambda q, k, v: fn(q, k, v), dtypes=[dtype], skip=SLOWEST).faults[0]
        == fault
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scope"),
    [
        ("dropped-in-eval", "under no_grad"),
        ("dropped-in-training", "when the inputs require grad"),
        ("dropped-if-causal", "with is_causal"),
        ("dropped-in-window", "with window"),
    ],
)
def test_a_fault_on_one_path_names_the_path(name, scope):
    def unwanted(case):
        return "-tiled-" in case.id or case.grad_output is None

    fn = wrong.ATTENTION[name].fn
    error = diagnosis(check_attention, fn, dtypes=["float32"], skip=unwanted)
    assert re.search(rf"explains \d+ cases, all {scope}\n", str(error)), error


@pytest.mark.slow
def test_torchs_own_functions_drop_the_sink():
    error = diagnosis(check_attention, F.scaled_dot_product_attention, dtypes=["bfloat16"])
    assert error.faults == ("sink-dropped",)
    assert diagnosis(check_softmax1, torch.softmax).faults == ("sink-dropped",)
    assert diagnosis(check_softmax1, F.softmax).faults[0] == "sink-dropped"


def test_a_wrong_formula_is_named_ahead_of_exceptions():
    error = diagnosis(
        check_attention,
        lambda *a, **k: F.scaled_dot_product_attention(*a, **k),
        dtypes=["float32"],
        skip=SLOWEST,
    )
    assert error.faults[0] == "sink-dropped"
    assert "unexpected keyword argument 'sink'" in str(error)


def test_two_faults_are_both_named():
    def fn(query, key, value, **keywords):
        keywords |= wrong.bottom_right(query, key, keywords)
        return wrong.ATTENTION["detached-sink"].fn(query, key, value, **keywords)

    faults = diagnosis(check_attention, fn, dtypes=["float32"], skip=SLOWEST).faults
    assert faults[:2] == ("no-sink-gradient", "causal-alignment")


@pytest.mark.parametrize("stale", ["output", "denominator"])
@pytest.mark.parametrize("from_sink", [False, True], ids=["max from the keys", "max from the sink"])
def test_a_tiled_kernel_that_does_not_rescale_is_named(stale, from_sink):
    fn = wrong.not_rescaled(stale, 32, from_sink)
    error = diagnosis(check_attention, fn, dtypes=["float32"], backward=False)
    assert error.faults == (f"{stale}-not-rescaled",), error
    assert DESCRIPTIONS[error.faults[0]] in str(error).splitlines()[0]


def test_a_query_that_is_scaled_in_half_precision_is_named():
    error = diagnosis(check_attention, wrong.scales_query_in_half, only="*-bfloat16-tiled-scale-*")
    assert error.faults == ("query-scaled-in-half",), error


def test_the_headline_says_so_when_no_fault_explains_most_failures():
    def fn(query, key, value):
        return wrong.ATTENTION["twice" if key.shape[2] == 1 else "dropped"].fn(query, key, value)

    error = diagnosis(check_attention, fn, only=["*-float32-one-key", "*-float32-two-keys"])
    assert str(error).startswith("2 of 2 cases failed. No one fault explains most of them.\n")
    assert set(error.faults) == {"sink-counted-twice", "sink-dropped"}


def test_an_output_of_zeros_is_not_given_a_known_faults_name():
    error = diagnosis(check_attention, lambda q, k, v: q * 0, dtypes=["float32"], skip=SLOWEST)
    assert error.faults[0] == "wrong-output"


def test_the_message_shows_the_smallest_input_and_both_values():
    error = diagnosis(check_softmax1, wrong.SOFTMAX1["one-after-max"].fn, dtypes=["float32"])
    assert "Likely fault: 1 is added after the max is subtracted" in str(error)
    np.testing.assert_allclose(error.failed[0].arguments["input"], [LN3], rtol=1e-7)
    for line in ("input (1,) = [1.09861]", "expected output (1,) = [0.75]", "actual output (1,) = [0.5]"):
        assert line in str(error)


def test_one_case_that_fits_two_faults_names_both():
    error = diagnosis(check_attention, wrong.ATTENTION["bottom-right"].fn, only="*-float32-causal-one-query")
    assert error.faults == ("causal-alignment",)
    assert re.search("the same results would come from: .*causal-ignored", str(error))


def seeing(change):
    """A right kernel, but for the keys that it sees: `change(visible, key, query's position, offset)`."""

    def attention(query, key, value, is_causal=False, query_offset=0, sink=0.0):
        keys, positions = torch.arange(key.shape[2]), torch.arange(query.shape[2])[:, None] + query_offset
        visible = (keys <= positions) | (not is_causal)
        return wrong.right(
            query, key, value, attn_mask=change(visible, keys, positions, query_offset), sink=sink
        )

    return attention


@pytest.mark.parametrize(
    ("change", "fault", "sentence"),
    [
        (
            lambda seen, key, query, offset: seen & (key >= offset),
            "keys-dropped",
            "the keys before the offset are dropped",
        ),
        (
            lambda seen, key, query, offset: seen & (key != 2),
            "keys-dropped",
            "the keys at positions 2 are dropped",
        ),
        (
            lambda seen, key, query, offset: seen | (key == query + 2),
            "keys-wrongly-seen",
            "the keys at +2 from their query are wrongly seen",
        ),
    ],
)
def test_the_weights_explain_a_fault_that_has_no_model(change, fault, sentence):
    error = diagnosis(check_attention, seeing(change), dtypes=["float32"], backward=False, skip=SLOWEST)
    assert error.faults[0] == fault and str(error).splitlines()[0].endswith(sentence), error
    assert error.failed[0].arguments.get("query_offset", 0) >= 0


def test_the_picture_shows_the_kernels_keys_beside_the_right_ones():
    kernel = seeing(lambda seen, key, query, offset: seen & (key >= offset))
    error = diagnosis(check_attention, kernel, only="*-float32-offset-inside")
    rows = [" ".join(line.split()) for line in str(error).splitlines() if re.fullmatch(r"[ .x]+", line)]
    assert rows == [
        ". . x . . . . . . x x x . . . . . .",
        ". . x x . . . . . x x x x . . . . .",
        ". . x x x . . . . x x x x x . . . .",
    ]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "mishandle", [lambda v: v.flip(-1), lambda v: v.roll(1, -1), lambda v: v.roll(2, -1)]
)
def test_a_kernel_that_moves_the_values_columns_is_not_said_to_drop_keys(mishandle, dtype):
    def kernel(query, key, value, is_causal=False):
        return wrong.right(query, key, mishandle(value), is_causal=is_causal)

    error = diagnosis(check_attention, kernel, dtypes=[dtype], backward=False, skip=SLOWEST)
    assert error.faults[0] == "wrong-output" and "its weights" not in str(error)


@pytest.mark.parametrize(
    ("name", "applied"), [("sink-halved-and-moved", "a sink of 1.6"), ("dropped", "no sink")]
)
def test_the_weights_show_the_sink_that_was_applied(name, applied):
    error = diagnosis(check_attention, wrong.ATTENTION[name].fn, only="*-float32-high-sink")
    assert f"query 0 of head 0 got {applied}, for 4" in str(error)


@pytest.mark.parametrize("check", [check_attention, check_softmax1])
def test_a_float32_sink_that_is_rounded_to_the_inputs_dtype_fails(check):
    right = wrong.right if check is check_attention else wrong.rows_of(wrong.column_weights)
    check(lambda *x, sink: right(*x, sink=sink), only="*-unrounded-sink")
    error = diagnosis(
        check, lambda *x, sink: right(*x, sink=sink.to(x[0].dtype)), only="*-bfloat16-unrounded-sink"
    )
    assert error.faults == ("sink-in-half",) or "come from: sink-in-half" in str(error)
    assert re.search(r"is 0\.5, expected 0\.485", str(error))


def test_nan_in_a_caches_unused_slots_is_checked_on_request():
    kernel = seeing(lambda seen, *unused: seen)
    report = check_attention(kernel, only=["*-float32-decode", "*-cache-1"])
    assert "only='*-stale-cache-*'" in str(report) and not any("stale" in id for id in report.ran)
    assert diagnosis(check_attention, kernel, only="*-stale-cache-*").faults == ("reads-unused-slots",)
    assert len(check_attention(quiet_attention, only="*-stale-cache-*").ran) == 6


def test_a_numpy_kernel_is_given_arrays():
    def kernel(query, key, value, sink):
        logits = query.astype(float) @ key.astype(float).swapaxes(2, 3) / np.sqrt(query.shape[3])
        top = np.maximum(np.max(logits, axis=3, keepdims=True), sink[:, None, None])
        terms = np.exp(logits - top)
        return (terms / (terms.sum(3, keepdims=True) + np.exp(sink[:, None, None] - top)) @ value).astype(
            value.dtype
        )

    options = {"sink_types": ["tensor"], "skip": [*SLOWEST, "*-empty-*"]}
    assert "not checked: bfloat16, float64, gradients" in str(check_attention(kernel, **options))
    error = diagnosis(check_attention, lambda q, k, v, sink: kernel(q, k, v, sink + 1), **options)
    assert error.faults[0] == "one-as-logit"
