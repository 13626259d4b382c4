import multiprocessing
import os
import subprocess
import sys
import threading
import warnings
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch.nn.attention import SDPBackend

from quiet_attention import quiet_attention
from quiet_attention._backends import self_check
from quiet_attention._backends.fused import choice, cuda_choice
from quiet_attention._trace.model_state import inspecting
from tests.support import oracle
from tests.support.oracle import CPU_KERNEL, Operations, assert_matches, assert_near, qkv


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    monkeypatch.setattr(self_check, "_faults", {})
    monkeypatch.setattr(self_check, "_warned", set())


def missing(result):
    raise AttributeError("no such operator")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("operator", "spoil"),
    [
        (CPU_KERNEL, missing),
        (CPU_KERNEL, lambda r: (r[0], r[1] / 0.693)),
        (CPU_KERNEL, lambda r: (r[0], r[1].unsqueeze(-1))),
        (CPU_KERNEL, lambda r: (r[0], r[1].masked_fill(r[1] == 0, torch.nan))),
        (CPU_KERNEL + "_backward", lambda r: (r[0], r[1] * 1.1, r[2])),
    ],
    ids=["missing", "base 2", "reshaped", "NaN for an empty row", "wrong dk"],
)
def test_a_wrong_kernel_is_not_used(monkeypatch, operator, spoil, dtype):
    owner, name = (
        (torch, operator) if operator == CPU_KERNEL else (getattr(torch.ops.aten, operator), "default")
    )
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: spoil(real(*a, **k)))
    with pytest.raises(ValueError, match=r"backend='fused'.*failed quiet-attention's check"):
        quiet_attention(*qkv(dtype=dtype), backend="fused")
    with pytest.raises(ValueError, match="failed quiet-attention's check"), torch.no_grad():
        quiet_attention(*qkv(queries=1, keys=7, dtype=dtype), backend="fused")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_matches(quiet_attention, *qkv(dtype=dtype), is_causal=True)
    assert ["zero_key" in str(warning.message) for warning in caught] == [True]


def leaks_the_future(sdpa, q, k, v, mask, dropout_p, is_causal, **options):
    if is_causal and q.dtype == torch.float16 and q.shape[3] == 64:  # four queries share one diagonal
        mask, is_causal = torch.arange(k.shape[2]) <= torch.arange(q.shape[2]).unsqueeze(1) | 3, False
    return sdpa(q, k, v, mask, dropout_p, is_causal, **options)


def misreads_a_broadcast_mask(sdpa, q, k, v, mask, *args, **options):
    if mask is not None and q.shape[2] <= 8 and q.shape[3] == 64 and mask.shape[0] > mask.shape[1] == 1:
        mask = mask[:1]
    return sdpa(q, k, v, mask, *args, **options)


@pytest.mark.parametrize("wrong", [None, leaks_the_future, misreads_a_broadcast_mask])
def test_an_accelerators_sdpa_is_checked_before_zero_key_uses_it(monkeypatch, wrong):
    """The faults are those that PyTorch has had on Apple's GPUs."""
    monkeypatch.setattr(self_check.compat, "on_accelerator", lambda tensor: True)
    monkeypatch.setattr(choice, "_DEVICES", {})
    inputs, mask = qkv(queries=8, width=64, dtype=torch.float16), torch.rand(2, 1, 8, 8) < 0.7
    if wrong is None:
        assert_matches(quiet_attention, *inputs, is_causal=True, backend="zero_key")
        assert list(self_check._faults.values()) == [""]
        return
    name = "scaled_dot_product_attention"
    monkeypatch.setattr(torch.ops.aten, name, partial(wrong, getattr(torch.ops.aten, name)))
    with pytest.warns(RuntimeWarning, match="zero_key.*failed quiet-attention's check"):
        assert_matches(quiet_attention, *inputs, is_causal=True)
    assert_matches(quiet_attention, *inputs, mask)
    with pytest.raises(ValueError, match=r"backend='zero_key'.*output is off"):
        quiet_attention(*inputs, backend="zero_key")


def test_what_sdpa_kernel_forbids_is_not_held_against_zero_key(monkeypatch):
    monkeypatch.setattr(self_check.compat, "on_accelerator", lambda tensor: True)
    with torch.nn.attention.sdpa_kernel([]), pytest.raises(RuntimeError):
        quiet_attention(*qkv(), backend="zero_key")
    assert_matches(quiet_attention, *qkv(), backend="zero_key")


def test_the_check_ignores_and_keeps_the_callers_state():
    inputs = [x.detach() for x in qkv(dtype=torch.float32)]
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        output = quiet_attention(*inputs, backend="fused")
    assert list(self_check._faults.values()) == [""]
    assert torch.equal(state, torch.get_rng_state())
    assert_near(output, oracle.attention(*inputs))


def test_no_check_runs_during_graph_capture(monkeypatch):
    monkeypatch.setattr(self_check.compat, "capturing", lambda device: True)
    with pytest.warns(RuntimeWarning, match="warm the call up"):
        assert_matches(quiet_attention, *qkv())
    with pytest.raises(ValueError, match="warm the call up"):
        quiet_attention(*qkv(), backend="fused")
    assert not self_check._faults
    monkeypatch.undo()
    with Operations() as seen:
        quiet_attention(*qkv())
    assert seen.arguments(CPU_KERNEL)[0][1].shape[2] == 7  # no zero key: the capture's route was not kept


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), RuntimeError("CUDA error: out of memory")])
def test_running_out_of_memory_is_raised_and_not_held_against_the_kernel(monkeypatch, error):
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(torch, CPU_KERNEL, Mock(side_effect=error))
        quiet_attention(*qkv())
    assert_matches(quiet_attention, *qkv(), backend="fused")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_the_check_runs_its_own(monkeypatch):
    parent, checking, forked, cases = (
        os.getpid(),
        threading.Event(),
        threading.Event(),
        self_check._kernel_cases,
    )

    def held(*args):
        if os.getpid() == parent:
            checking.set()
            forked.wait()
        return cases(*args)

    monkeypatch.setattr(self_check, "_kernel_cases", held)
    inputs = [x.detach() for x in qkv()]
    expected = oracle.attention(*inputs)
    first_call = threading.Thread(target=quiet_attention, args=inputs)
    first_call.start()
    checking.wait()

    def child():
        torch.set_num_threads(1)  # as DataLoader's workers do
        assert_near(quiet_attention(*inputs, backend="fused"), expected)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    forked.set()
    first_call.join()
    process.join(60)
    assert process.exitcode == 0


@pytest.mark.skipif(bool(torch.version.cuda) and not torch.cuda.is_available(), reason="needs a CUDA driver")
def test_sdpa_is_asked_in_a_form_that_it_takes():
    assert cuda_choice.ask_sdpa(torch.device("cpu"), torch.float16, 64, 64, *[True] * 11) == ()


@pytest.mark.slow
def test_the_first_call_does_not_import_sympy():
    code = "import sys, torch, quiet_attention as qa; qa.quiet_attention(*[torch.ones(1, 2, 8)] * 3)"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'sympy' not in sys.modules"], check=True)


@pytest.mark.parametrize("fault", ["a hidden first tile", "a single query"])
def test_a_kernel_that_is_wrong_only_on_a_path_of_its_own_is_not_used(monkeypatch, fault):
    real = getattr(torch, CPU_KERNEL)

    def kernel(q, k, v, *args, attn_mask, **options):
        output, lse = real(q, k, v, *args, attn_mask=attn_mask, **options)
        has_hidden_tile = k.shape[2] > 256 and attn_mask is not None and attn_mask[..., :256].isinf().all()
        is_wrong = q.shape[2] == 1 if fault == "a single query" else has_hidden_tile
        return output * torch.nan if is_wrong else output, lse

    monkeypatch.setattr(torch, CPU_KERNEL, kernel)
    with pytest.raises(ValueError, match="failed quiet-attention's check"):
        quiet_attention(*qkv(), backend="fused")


def test_sdpa_is_asked_about_the_real_call_during_an_inspection():
    """The CPU has a fused kernel only without dropout, so its choice shows what it was told."""
    ask = partial(torch._fused_sdp_choice, *qkv(dtype=torch.float32), None)
    with inspecting(torch.nn.Identity()):
        inside = ask(0.5)
    assert inside == ask(0.5) != ask(0.0)


def test_sdpas_choice_counts_only_if_that_kernel_is_allowed(monkeypatch):
    for kernel in ("flash", "efficient", "cudnn"):
        allows = Mock(return_value=kernel == "efficient")
        monkeypatch.setattr(torch.backends.cuda, f"can_use_{kernel}_attention", allows)
    monkeypatch.setattr(torch, "_fused_sdp_choice", Mock(return_value=SDPBackend.CUDNN_ATTENTION.value))
    assert "cuda_cudnn" not in cuda_choice.ask_sdpa(torch.device("cpu"), torch.half, 8, 8, *[False] * 11)
