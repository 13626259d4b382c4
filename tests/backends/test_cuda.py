"""The CUDA route: the cases that also run on a card, then what only the stand-ins can count or provoke."""

import math
from unittest.mock import Mock, patch

import pytest
import torch
from torch import nn

from quiet_attention import QuietAttention, convert, quiet_attention, quiet_varlen_attention
from quiet_attention._backends import self_check
from quiet_attention._backends.fused import cuda, registry, rescale, schedule
from quiet_attention._core import compat
from quiet_attention._core.band import FULL
from quiet_attention._core.call import Call
from quiet_attention._core.packing import Packing
from tests.backends.cuda_cases import CASES, WINDOWS, check
from tests.support import oracle, stand_ins
from tests.support.card import HALF, KERNELS, Card
from tests.support.modules import by_oracle
from tests.support.oracle import Operations, assert_matches, assert_near, documents, qkv, results, sinks

FLASH, EFFICIENT, CUDNN = (operator for _, operator in KERNELS.values())


def on(device, case):
    marks = [pytest.mark.cuda] * (device == "cuda") + [pytest.mark.slow] * (case.slow and device == "cpu")
    return pytest.param(device, case, marks=marks, id=f"{device}-{case.name}")


@pytest.mark.parametrize(
    ("device", "case"),
    [on("cpu", case) for case in CASES if not case.needs_card] + [on("cuda", case) for case in CASES],
)
def test_case(device, case):
    with Card(device) as card:
        case.run(card)


@pytest.fixture
def card():
    with Card("cpu") as card:
        yield card


@pytest.mark.parametrize("name", ["cuda_flash", "cuda_packed_flash", "cuda_efficient", "cuda_cudnn"])
def test_adapters_fit_the_real_operators_on_meta_tensors(name):
    q, k, v = (x.detach() for x in qkv(1, queries=9, keys=13, dtype=HALF, device="meta"))
    mask = None if "flash" in name else torch.empty(1, 1, 9, 13, dtype=HALF, device="meta")
    offsets = torch.empty(2, 3, dtype=torch.int32, device="meta")
    packing = Packing(offsets, 9, 13, False) if "packed" in name else None
    call = Call(q, k, v, mask, torch.empty(1, 4, 1, device="meta"), FULL, 0.5, 0.1, None, packing)
    output, _, lse, state = rescale.forward(registry.KERNELS[name], call, True)
    dq, dk, dv, _, dsink, *_ = rescale.backward(
        registry.KERNELS[name], call, output, (output, lse, *state), False, True
    )
    assert [x.shape for x in (output, dq, dk, dv)] == [x.shape for x in (q, q, k, v)]
    assert lse.shape == dsink.shape[:3] == (1, 4, 9) and lse.dtype == torch.float32


@pytest.mark.slow
@torch._inductor.config.patch(comprehensive_padding=True, disable_padding_cpu=False)
def test_the_compiled_backward_keeps_its_layouts_when_inductor_pads(card):
    def three_kernels(function, q, k, v, wide):
        mask = torch.arange(9) < 7
        outputs = [function(q, k, v), function(*[wide.float()] * 3), function(wide, wide, wide, mask)]
        return torch.cat([x.flatten().to(q.dtype) for x in outputs])

    inputs = [*qkv(1, 2, 1030, dtype=HALF), qkv(1, 18, 9, width=72, dtype=HALF)[0]]
    inputs = [(x.detach() / 2).transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in inputs]
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: three_kernels(quiet_attention, *x), fullgraph=True, dynamic=False)
    with card.only("flash", "cudnn", "efficient", watch=False):
        assert_matches(compiled, *inputs, oracle=lambda *x: three_kernels(oracle.attention, *x))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("learned", "most"), [(False, (3, 0)), (True, (4, 7))])
def test_launches_beside_the_kernels_own(card, kernel, learned, most):
    inputs = [x.detach().transpose(1, 2).requires_grad_() for x in qkv(2, 64, 4, dtype=HALF)]
    sink = sinks(dtype=torch.float32) if learned else 0.0
    with card.only(kernel):
        grad = torch.ones_like(quiet_attention(*inputs, is_causal=True, sink=sink))
        with Operations() as forward:
            output = quiet_attention(*inputs, is_causal=True, sink=sink)
        with Operations() as backward:
            torch.autograd.grad(output, [*inputs, sink] if learned else inputs, grad)
    assert (len(forward.launches) - 1, len(backward.launches) - 1) == most, (
        forward.launches + backward.launches
    )
    assert not forward.waits and not backward.waits


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True, dtype=HALF)
    layers = convert(nn.Sequential(layer, *(nn.TransformerEncoderLayer(16, 2, 16, 0.0, dtype=HALF),) * 2))

    def run(x, mask):
        for layer in layers:
            x = layer(x, mask, is_causal=True)
        return x

    return run


@pytest.mark.parametrize(("mode", "waits"), [(torch.enable_grad, 1), (torch.inference_mode, 0)])
def test_a_stack_of_layers_waits_at_most_once_for_its_mask(card, mode, waits):
    run = encoder()
    with card.only("flash", "efficient", watch=False), mode():
        future = nn.Transformer.generate_square_subsequent_mask(9, dtype=HALF)
        with Operations() as seen:
            run(torch.randn(9, 9, 16, dtype=HALF), future)
    assert len(seen.waits) == waits and len(seen.arguments(FLASH if waits else EFFICIENT)) == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_was_read_of_a_mask_does_not_outlive_an_edit(card, mode):
    module, x = QuietAttention(16, 2, batch_first=True, dtype=HALF), torch.randn(2, 9, 16, dtype=HALF)
    with card.only("flash", "efficient", watch=False), mode():
        mask = nn.Transformer.generate_square_subsequent_mask(9, dtype=HALF)
        for _ in range(2):
            output, _ = module(x, x, x, need_weights=False, attn_mask=mask, is_causal=True)
            assert_near(output, by_oracle(module, x, attn_mask=mask))
            mask[:, :4] = -math.inf


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_packed_layers_read_their_offsets_once(card, kernel):
    args = documents([3, 9], [3, 9], dtype=HALF)
    copies, tolist = [], torch.Tensor.tolist
    with card.only(kernel), patch.object(torch.Tensor, "tolist", lambda x: copies.append(x) or tolist(x)):
        for _ in range(3):
            results(quiet_varlen_attention, *args, is_causal=True)
    assert sum(not x.is_floating_point() and x.ndim == 2 for x in copies) == 1
    args[3][1] = 13
    with card.only(kernel, watch=False), pytest.raises(ValueError, match="cu_seq_q must not decrease"):
        quiet_varlen_attention(*args, is_causal=True)


def test_decode_steps_never_wait(card):
    q, k, v = (x.detach() for x in qkv(queries=1, keys=30, groups=2, dtype=HALF))
    options = {"is_causal": True, "enable_gqa": True, "sink": sinks(dtype=torch.float32)}
    with card.only("flash") as seen:
        steps = [quiet_attention(q, k, v, query_offset=step, **options) for step in range(20, 25)]
    assert not seen.waits
    assert_near(steps, [oracle.attention(q, k, v, query_offset=step, **options) for step in range(20, 25)])


def test_a_mask_is_not_read_to_skip_keys(card, monkeypatch):
    monkeypatch.setattr(schedule, "_MIN_WORK", 0)
    inputs, mask = qkv(queries=90, dtype=HALF), torch.arange(90) < torch.tensor([90, 9]).view(2, 1, 1, 1)
    with card.only("efficient") as seen, patch.object(torch.Tensor, "tolist", side_effect=AssertionError):
        output = quiet_attention(*inputs, mask, window=(5, 5))
    assert not seen.waits and all(key.shape[:3] == (2, 4, 90) for _, key, *_ in seen.arguments(EFFICIENT))
    assert_near(output, oracle.attention(*inputs, mask, window=(5, 5)))


def test_capture_takes_the_route_of_its_warm_up(card, monkeypatch):
    module, x = QuietAttention(16, 2, batch_first=True, dtype=HALF), torch.randn(2, 9, 16, dtype=HALF)

    def step(hidden=0):
        mask = nn.Transformer.generate_square_subsequent_mask(9, dtype=HALF)
        mask[:, :hidden] = -math.inf
        with Operations() as seen:
            module(x, x, x, need_weights=False, attn_mask=mask, is_causal=True)
            quiet_varlen_attention(*packed, is_causal=True)
        return [name for name, _ in seen.calls if "attention" in name], seen.waits

    packed = documents([3, 9], [3, 9], dtype=HALF)
    with card.only("flash", "efficient", watch=False):
        warm_up, _ = step()
        monkeypatch.setattr(compat, "capturing", lambda device: True)
        captured, waits = step()
        assert captured == warm_up == [FLASH, FLASH] and "_local_scalar_dense" not in waits
        with pytest.raises(RuntimeError, match="as at warm-up"):
            step(hidden=2)


@pytest.mark.parametrize("shape", [(65536, 1, 2, 8), (1, 65536, 2, 8)])
def test_cudnn_is_not_given_more_batch_elements_or_heads_than_it_takes(card, shape):
    x = torch.randn(shape, dtype=HALF)
    with card.only("cudnn", "efficient", watch=False):
        assert_matches(quiet_attention, x, x, x, backend="fused")


def test_a_folded_decode_step_is_asked_about_as_one_query(card, monkeypatch):
    monkeypatch.setattr(stand_ins, "CUDNN_DECODES", False)
    with card.only("cudnn", "flash", watch=False), Operations() as seen:
        check(card, *qkv(queries=1, keys=9, groups=2, dtype=HALF))
    assert seen.arguments(FLASH) and not seen.arguments(CUDNN)


@pytest.mark.parametrize(("queries", "keys", "options"), [*WINDOWS, (40, 10, {"is_causal": True})], ids=str)
def test_rocm_is_given_no_band_that_it_reads_another_way(card, monkeypatch, queries, keys, options):
    monkeypatch.setattr(cuda, "ROCM", True)
    with card.only("flash", "efficient", watch=False):
        check(card, *qkv(queries=queries, keys=keys, dtype=HALF), **options)


@pytest.mark.parametrize("window", [None, (5, 0)])
def test_rocm_is_given_no_mask_beside_the_causal_flag(card, monkeypatch, window):
    monkeypatch.setattr(cuda, "ROCM", True)
    mask = torch.arange(9) >= torch.tensor([0, 4]).view(2, 1, 1, 1)
    with card.only("efficient"):
        check(card, *qkv(queries=9, dtype=HALF), mask, is_causal=True, window=window)


def test_rocms_packed_flash_gets_only_documents_whose_corners_agree(card, monkeypatch):
    monkeypatch.setattr(cuda, "ROCM", True)
    with card.only("flash", "efficient", watch=False), Operations() as seen:
        args = documents([2, 6], [5, 3], dtype=HALF)
        assert_matches(quiet_varlen_attention, *args, is_causal=True, oracle=oracle.packed)
    assert seen.arguments(EFFICIENT) and not seen.arguments(FLASH)


def test_the_check_finds_a_kernel_that_is_wrong_only_for_a_square_masked_causal_call(card, monkeypatch):
    def unwritten(q, k, v, bias, with_lse, p=0.0, causal=False, **options):
        output, *rest = stand_ins.efficient(q, k, v, bias, with_lse, p, causal, **options)
        return output * (0 if causal and bias is not None and q.shape == k.shape else 1), *rest

    monkeypatch.setitem(stand_ins.OPERATORS, EFFICIENT, unwritten)
    with card.only("efficient", watch=False), pytest.raises(ValueError, match="output is off"):
        quiet_attention(*qkv(dtype=HALF), backend="fused")


def test_cudnn_gets_its_log_sum_exp_back_as_it_lies_when_it_avoids_recompiling(card, monkeypatch):
    monkeypatch.setattr(cuda, "CUDNN_RAGGED", True)
    with card.only("cudnn"):
        check(card, *qkv(dtype=HALF))
        check(card, *(x.detach().transpose(1, 2).requires_grad_() for x in qkv(2, 9, 4, dtype=HALF)))


def test_a_kernel_that_fails_its_check_gives_way_to_the_next(card, monkeypatch):
    monkeypatch.setitem(stand_ins.OPERATORS, FLASH, Mock(side_effect=RuntimeError("no kernel image")))
    with card.only("flash", "efficient", watch=False), Operations() as seen:
        with pytest.warns(RuntimeWarning, match="cuda_flash.*no kernel image"):
            assert_matches(quiet_attention, *qkv(dtype=HALF))
        check(card, *qkv(dtype=HALF))
    assert [args[1].shape[2] for args in seen.arguments(EFFICIENT)] == [7, 7]  # with no zero key


def test_the_check_finds_a_backward_with_another_dropout_mask(card, monkeypatch):
    def forgets_the_seed(*args, **kwargs):
        *results, rng, unused, debug = stand_ins.flash(*args, **kwargs)
        return *results, (rng.long() + 1).to(rng.dtype), unused, debug

    monkeypatch.setitem(stand_ins.OPERATORS, FLASH, forgets_the_seed)
    inputs, state = qkv(dtype=HALF), torch.get_rng_state()
    with card.only("flash", watch=False):
        quiet_attention(*inputs, backend="fused")
        with pytest.raises(ValueError, match=r"failed quiet-attention's check.*dq is off"):
            quiet_attention(*inputs, dropout_p=0.5, backend="fused")
    assert torch.equal(state, torch.get_rng_state())


def test_the_check_runs_again_for_another_flash_implementation(card, monkeypatch):
    inputs = qkv(dtype=HALF)
    with card.only("flash", watch=False), torch.autocast("cpu", HALF):  # which keys a plan as a card does
        quiet_attention(*inputs, backend="fused")
        monkeypatch.setitem(stand_ins.OPERATORS, FLASH, Mock(side_effect=RuntimeError("changed")))
        monkeypatch.setattr(torch.nn.attention, "current_flash_attention_impl", lambda: "FA4", raising=False)
        with pytest.raises(ValueError, match=r"failed quiet-attention's check.*changed"):
            quiet_attention(*inputs, backend="fused")


def test_the_check_runs_on_the_calls_card(monkeypatch):
    entered = Mock(wraps=lambda index: torch.no_grad())
    monkeypatch.setattr(torch.cuda, "device", entered)
    monkeypatch.setattr(self_check, "_check_kernel", lambda *args: None)
    assert self_check._check("cuda_flash", torch.device("cuda", 3), HALF, False) == ""
    entered.assert_called_once_with(3)
