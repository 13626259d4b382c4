"""The ways in which users call the kit."""

import pickle
import random
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from quiet_attention.testing import (
    ConformanceError,
    attention_cases,
    check_attention,
    check_case,
    check_softmax1,
    softmax1_cases,
    strategies,
)
from tests.support import right_kernels as right
from tests.support import wrong_kernels as wrong

attention, softmax1 = right.extra_column, right.SOFTMAX1["shifted"]
# These are most of a run's time, and tests/testing/test_mutants.py is about them.
LONG = ["*-tiled-*", "*-with-*", "*-sinks"]
check = partial(check_attention, dtypes=[torch.float32], skip=LONG)
seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def failure(fn, **options):
    with pytest.raises(AssertionError) as caught:
        check(fn, **options)
    return caught.value


def calls_made(**options):
    calls = []

    def spy(query, key, value, **keywords):
        calls.append({"query": query, "value": value, **keywords})
        return attention(query, key, value, **keywords)

    check(spy, **options)
    return calls


def test_a_kernel_with_no_keywords_gets_none_and_is_told_what_was_left_out():
    report = check(lambda q, k, v: attention(q, k, v))
    assert report.left_out["attention-float32-causal"] == "needs is_causal"
    assert "attention-float32-one-key" in report.ran
    assert {*report.ran, *report.left_out} == {case.id for case in attention_cases(dtypes=["float32"])}
    assert 0 < report.worst < 1
    assert f"{len(report.ran)} cases passed" in str(report)
    assert "not checked: float16, bfloat16, float64" in str(report)


def test_features_come_from_the_signature():
    report = check(lambda q, k, v, is_causal=False, causal=False: attention(q, k, v, is_causal=is_causal))
    listed = attention_cases(dtypes=["float32"], features=["is_causal"], skip=LONG)
    assert report.ran == tuple(map(str, listed))
    assert "parameters of fn that the kit never sets: causal" in report.notes


def test_only_the_stated_features_are_passed():
    passed = {name for call in calls_made(features={"sink", "window"}) for name in call}
    assert passed == {"query", "value", "sink", "window"}


def test_a_modules_features_come_from_its_forward():
    class LastAxis(torch.nn.Module):
        def forward(self, input):
            return softmax1(input)

    assert check_softmax1(LastAxis()).left_out["softmax1-float32-dim-first"] == "needs dim"


def test_required_keywords_are_given_their_defaults():
    def kernel(q, k, v, sink, scale, is_causal):
        assert sink.shape == q.shape[1:2]
        return attention(q, k, v, sink=sink, scale=scale, is_causal=is_causal)

    assert "attention-float32-one-key" in check(kernel, sink_types=["tensor"]).ran
    check(lambda q, k, v, sink: attention(q, k, v, sink=float.__float__(sink)), sink_types=["float"])
    check_softmax1(lambda x, dim: softmax1(x, dim + 0), features=[])


def test_a_default_of_no_sink_is_pointed_out():
    error = failure(partial(attention, sink=-float("inf")))
    assert error.faults == ("sink-dropped",)
    assert "all with sink left to its default" in str(error)


def test_sink_types():
    def kinds(**options):
        sinks = [call["sink"] for call in calls_made(features=["sink"], **options) if "sink" in call]
        return {"float" if isinstance(sink, float) else sink.ndim for sink in sinks}

    assert kinds() == {"float", 0, 1}
    assert kinds(sink_types=["float"]) == {"float"}
    assert kinds(sink_types=["tensor"]) == {1}


def test_head_sizes_are_kept_to_and_other_widths_and_mask_gradients_are_opt_in():
    def summary(**options):
        calls = calls_made(features=["attn_mask"], head_dims=[16, 32], **options)
        widths = [{call[name].shape[-1] for call in calls} for name in ("query", "value")]
        return *widths, any(call["attn_mask"].requires_grad for call in calls if "attn_mask" in call)

    assert summary() == ({16, 32}, {16, 32}, False)
    assert summary(value_dims=[5], mask_grad=True) == ({16, 32}, {16, 32, 5}, True)


def test_a_missing_mask_gradient_is_caught_when_asked_for():
    def fn(q, k, v, attn_mask=None):
        return attention(q, k, v, attn_mask=None if attn_mask is None else attn_mask.detach())

    check(fn)
    error = failure(fn, mask_grad=True)
    assert "grad_attn_mask" in str(error)
    assert "mask_grad=True" in str(error)


def test_an_inference_kernel():
    kernel = torch.no_grad()(attention)
    assert failure(kernel).faults == ("no-backward",)
    assert "gradients" in check(kernel, backward=False).notes[-1]


def test_a_backward_that_raises():
    class Forward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            return attention(q, k, v)

    assert failure(lambda q, k, v: Forward.apply(q, k, v)).faults == ("backward-raises",)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_checked_whatever_the_callers_mode(mode):
    with mode():
        check(attention, features=["sink"])
        assert failure(wrong.ATTENTION["detached-sink"].fn, features=["sink"]).faults == ("no-sink-gradient",)
        assert not torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("change", "fault", "detail"),
    [
        (lambda out: (out, None), "wrong-type", "expected a Tensor, got tuple"),
        (lambda out: None, "wrong-type", "expected a Tensor, got NoneType"),
        (lambda out: out.detach().numpy(), "wrong-type", "expected a Tensor, got ndarray"),
        (lambda out: out.transpose(1, 2), "wrong-shape", "expected shape (2, 2, 3, 4), got (2, 3, 2, 4)"),
        (lambda out: out.double(), "wrong-dtype", "expected dtype torch.float32, got torch.float64"),
        (lambda out: out.to("meta"), "wrong-device", "expected device cpu, got meta"),
    ],
)
def test_a_malformed_result(change, fault, detail):
    error = failure(lambda q, k, v: change(attention(q, k, v)), only="*-layout-sliced")
    assert error.faults == (fault,)
    assert detail in str(error)


def test_an_exception_fails_its_case_and_keeps_its_traceback():
    def fn(q, k, v):
        if k.shape[2] == 17:
            raise NotImplementedError("seventeen keys")
        return attention(q, k, v)

    error = failure(fn)
    assert error.faults == ("raises",)
    assert [case.id for case in error.failed] == ["attention-float32-keys-17"]
    assert "NotImplementedError: seventeen keys" in str(error)
    assert isinstance(error.__cause__, NotImplementedError)
    assert check(fn, skip=["*-keys-17", *LONG]).left_out["attention-float32-keys-17"] == "skipped"


def test_a_flood_of_different_exceptions_is_cut_short():
    def fn(q, k, v):
        raise RuntimeError("x" * k.shape[2])

    assert "more findings: raises" in str(failure(fn))


def test_a_causal_only_kernel():
    kernel = partial(attention, is_causal=True)
    assert failure(kernel).faults[0] == "always-causal"
    check(kernel, skip=lambda case: "-tiled-" in case.id or not case.arguments.get("is_causal"))


def test_an_error_survives_pickling():
    error = failure(wrong.ATTENTION["twice"].fn, only="*-one-key")
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.faults) == (str(error), ("sink-counted-twice",))


def test_the_global_generators_are_left_alone():
    def states():
        return torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state()), random.getstate()

    before = states()
    check(attention, only=["*-with-bias", "*-tiled-bool-15x257"], skip=None)
    check_softmax1(softmax1, dtypes=["float32"], sink_types=["float"])
    assert states() == before


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"features": ["causal"]}, ValueError, "features may hold attn_mask, .*; got 'causal'"),
        ({"features": "sink"}, TypeError, r"features must be a collection, such as \['sink'\]"),
        ({"dtypes": torch.float32}, TypeError, "dtypes must be a collection"),
        ({"dtypes": [torch.int32]}, ValueError, "dtypes may hold .*; got 'torch.int32'"),
        ({"dtypes": []}, ValueError, "dtypes is empty, so nothing would be checked"),
        ({"head_dims": [0]}, ValueError, r"head_dims must hold positive ints .*, got \[0\]"),
        ({"head_dims": [64128]}, ValueError, r"head_dims must hold .* at most 1024, got \[64128\]"),
        ({"shapes": []}, ValueError, "shapes is empty"),
        ({"shapes": (1, 2, 2, 8, 8, 4)}, ValueError, r"shapes must hold \(batch, heads, .*, got 1"),
        ({"shapes": [(1, 2, 8, 4)]}, ValueError, r"shapes must hold .*, got \(1, 2, 8, 4\)"),
        ({"shapes": [(1, 2, 2, 0, 8, 4)]}, ValueError, "positive ints"),
        ({"shapes": [(1, 3, 2, 8, 8, 4)]}, ValueError, "kv_heads must divide heads"),
        ({"shapes": [(1, 1, 1, 1, 2**20, 128)]}, ValueError, "more than 67108864 elements"),
        ({"shapes": [(1, 1, 1, 2**17, 2**17, 4)]}, ValueError, "more than 4294967296 logits"),
        ({"shapes": [(1, 1, 1, 8, 8, 4)], "head_dims": [8]}, ValueError, "cannot be combined with head_dims"),
        ({"sink_types": ["int"]}, ValueError, "sink_types may hold float, tensor; got 'int'"),
        ({"backward": "no"}, TypeError, "backward must be a bool, got 'no'"),
        ({"mask_grad": True, "backward": False}, ValueError, "mask_grad=True needs backward=True"),
        ({"only": "no-such-case"}, ValueError, "only='no-such-case' .* nothing would be checked"),
        ({"skip": "*"}, ValueError, "nothing would be checked"),
        ({"only": 3}, TypeError, "only must hold case ids"),
        ({"device": "abacus"}, ValueError, "device='abacus' cannot be used"),
        ({"device": "meta"}, ValueError, "device='meta' cannot be used"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        check(attention, **options)


def test_bad_functions():
    with pytest.raises(TypeError, match="fn must be callable, got str"):
        check("attention")
    with pytest.raises(TypeError, match="fn must take query, key, value by position"):
        check(lambda x: x)
    with pytest.raises(TypeError, match="fn requires sinks, which the kit cannot supply"):
        check(lambda q, k, v, sinks: q)
    with pytest.raises(ValueError, match="features names sink, which fn does not take"):
        check(lambda q, k, v: q, features=["sink"])
    with pytest.raises(TypeError, match="case must be a Case, got 'one-key'"):
        check_case(attention, "one-key")
    with pytest.raises(ValueError, match="needs is_causal, which fn does not take"):
        check_case(lambda q, k, v: q, attention_cases(only="*-float32-causal")[0])


@pytest.mark.parametrize("case", attention_cases(only="*-float32-causal-one-query"), ids=str)
def test_cases_parametrize_a_test(case):
    assert check_case(attention, case).ran == (case.id,)
    with pytest.raises(ConformanceError, match="bottom-right"):
        check_case(wrong.ATTENTION["bottom-right"].fn, case)


def test_ids_are_unique_and_cases_cannot_be_changed():
    cases = softmax1_cases() + attention_cases(mask_grad=True, value_dims=[4])
    assert len({case.id for case in cases}) == len(cases)
    with pytest.raises(ValueError, match="read-only"):
        cases[0].arguments["input"][0] = 1


@pytest.mark.slow
def test_hypothesis_finds_a_fault_and_shrinks_it():
    @seeded
    @given(strategies.attention_cases(dtypes=["float32"], features=["is_causal"]))
    def kernel_test(case):
        check_case(wrong.ATTENTION["bottom-right"].fn, case)

    with pytest.raises(ConformanceError) as caught:
        kernel_test()
    arguments = caught.value.failed[0].arguments
    assert arguments["query"].shape[2] + arguments["key"].shape[2] == 3


@seeded
@given(strategies.attention_cases(features=["window"], head_dims=[8], backward=False))
def test_drawn_cases_keep_to_their_options(case):
    assert case.arguments.keys() <= {"query", "key", "value", "window"}
    assert case.arguments["value"].shape[-1] == 8
    assert case.grad_output is None


@pytest.mark.slow
def test_the_kit_needs_neither_pytest_nor_hypothesis():
    script = """
import sys
sys.modules["pytest"] = sys.modules["hypothesis"] = None
from quiet_attention import softmax1
from quiet_attention.testing import check_softmax1
print(check_softmax1(softmax1, only="*-one-logit"))
import quiet_attention.testing.strategies
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.startswith("3 cases passed")
    assert "strategies needs Hypothesis" in result.stderr
