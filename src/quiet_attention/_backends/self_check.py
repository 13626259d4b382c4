"""Checks each fused kernel, and an accelerator's SDPA, the first time that a device uses it.

Private operators can change without notice, and some devices' SDPA has been wrong without an error.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._core import compat
from .._core.band import CAUSAL, FULL, Band
from .._core.call import Call
from .._core.checks import accumulation_dtype
from .._core.packing import Packing
from . import reference, zero_key
from .fused import rescale
from .fused.kernel import Kernel
from .fused.registry import KERNELS

# These are relative to the largest expected value. Rounding stays well under them, and a lost sink far over.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_LENGTH, _HEADS, _WIDTH = 9, 4, 16
_GRADIENTS = ("dq", "dk", "dv", "dmask", "dsink")
_DROPOUT = 0.25

# These have no lock, since a forked child could inherit it locked. At worst two threads do the same check.
_faults: dict[tuple[str, torch.device, torch.dtype, bool, str | None], str] = {}
_warned: set[tuple[str, torch.device]] = set()


@compat.run_while_compiling
def find_fault(name: str, device: torch.device, dtype: torch.dtype, dropout: bool, warn: bool) -> str:
    """Why the kernel cannot be trusted, or "" when it can."""
    key = (name, device, dtype, dropout, compat.flash_implementation())
    fault = _faults.get(key)
    if fault is None and compat.capturing(device):
        fault = f"the {name} kernel cannot be checked during graph capture, so warm the call up first"
    elif fault is None:
        # A new thread is free of the caller's dispatch modes, hooks, autocast and tracing.
        results: list[str | Exception] = []
        thread = threading.Thread(target=lambda: results.append(_check(name, device, dtype, dropout)))
        thread.start()
        thread.join()
        if isinstance(results[0], Exception):
            raise results[0]
        fault = _faults[key] = results[0]
    if fault and warn and (name, device) not in _warned:
        _warned.add((name, device))
        advice = "using the next kernel or back end, such as backend='zero_key' or 'reference'"
        warnings.warn(f"{fault}; {advice}", RuntimeWarning, stacklevel=2)
    return fault


def _check(name: str, device: torch.device, dtype: torch.dtype, dropout: bool) -> str | Exception:
    """What is wrong with the kernel, or "". An out-of-memory error is returned for the caller to raise."""
    gpus = [device.index] if device.type == "cuda" else []
    try:
        # A new thread starts on GPU 0. Only the dropout case uses the global random state.
        with torch.cuda.device(gpus[0] if gpus else -1), torch.random.fork_rng(gpus, enabled=dropout):
            if name == "zero_key":
                for call in _sdpa_cases():
                    # SDPA may refuse a case under `sdpa_kernel`. Only a wrong result would go unnoticed.
                    with contextlib.suppress(RuntimeError):
                        output = zero_key.zero_key_attention(_to_device(call, device, dtype))
                        _compare("output", output, reference.attention_output(call), dtype)
            else:
                for call in _kernel_cases(KERNELS[name], dropout):
                    _check_kernel(KERNELS[name], call, device, dtype)
    except (torch.OutOfMemoryError, MemoryError) as error:
        return error
    except Exception as error:  # The operator is missing, has changed, or gave a wrong result.
        if "out of memory" in str(error) or "ALLOC" in str(error):  # The driver and cuDNN say it so.
            return error
        kernel, cause = f"the {name} kernel of torch {torch.__version__}", f"{type(error).__name__}: {error}"
        return f"{kernel} failed quiet-attention's check on {device} in {dtype} ({cause})"
    return ""


def _values(seed: int, *shape: int) -> Tensor:
    """Random numbers that every dtype holds exactly. They leave the global random state alone."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randint(-16, 17, shape, generator=generator, device="cpu").double() / 16


def _case(
    queries: int, keys: int, band: Band, kv_heads: int = _HEADS, batch: int = 1, width: int = _WIDTH
) -> Call:
    """A call in float64 on the CPU, whose inputs have the (B, L, H, E) layout that a model's have."""
    query = _values(0, batch, queries, _HEADS, width).transpose(1, 2)
    key, value = (_values(seed, batch, keys, kv_heads, width).transpose(1, 2) for seed in (1, 2))
    return Call(query, key, value, None, _values(4, 1, _HEADS, 1) + 1.5, band, 2 / width**0.5)


def _masked(call: Call, heads: int) -> Call:
    mask = _values(3, call.query.shape[0], heads, call.query.shape[2], call.key.shape[2])
    mask[0, :, 3], mask[..., 1] = -torch.inf, -torch.inf  # This hides a whole row, and a whole column.
    return call._replace(mask=mask)


def _kernel_cases(kernel: Kernel, dropout: bool) -> Iterator[Call]:
    kv_heads = 2 if kernel.takes_groups else _HEADS
    calls = [_case(_LENGTH, _LENGTH + 2, FULL, kv_heads), _case(_LENGTH, _LENGTH, CAUSAL)]
    if dropout:  # With these values the output is the weights, and shows which were dropped.
        rows = torch.eye(_LENGTH, _WIDTH, dtype=torch.float64, device="cpu").repeat(1, _HEADS, 1, 1)
        calls.append(_case(_LENGTH, _LENGTH, FULL)._replace(value=rows, dropout_p=_DROPOUT))
    if kernel.takes_window:
        calls.append(_case(_LENGTH, _LENGTH, Band(-2, 1)))
    if kernel.takes_mask:
        calls += [_masked(_case(_LENGTH, keys, CAUSAL), _HEADS) for keys in (_LENGTH, _LENGTH + 2)]
        for queries in (1, _LENGTH):  # Kernels have tiles of up to 256 keys, and a path for one query.
            mask = _values(3, 1, _HEADS, queries, 272)
            mask[..., :260] = -torch.inf
            calls.append(_case(queries, 272, FULL)._replace(mask=mask))
    for call in calls:
        ends = [[0, 4, 4, _LENGTH], [0, 4, 4, call.key.shape[2]]]
        packing = Packing(torch.tensor(ends, dtype=torch.int32, device="cpu"), _LENGTH, _LENGTH, False)
        yield call._replace(packing=packing) if kernel.takes_documents else call


def _sdpa_cases() -> Iterator[Call]:
    """Apple's SDPA picks a kernel by the width and the lengths. These reach each one that has been wrong."""
    causal = _case(63, 63, CAUSAL, width=64)
    masked = _masked(_case(8, 11, FULL, batch=2, width=64), 1)
    for call in (causal, masked, _case(1, 1100, FULL, 2, width=64)):
        yield call._replace(sink=0.0)
    yield causal


def _to_device(call: Call, device: torch.device, dtype: torch.dtype) -> Call:
    query, key, value, mask = (None if x is None else x.to(dtype).to(device) for x in call[:4])
    sink = call.sink.to(accumulation_dtype(dtype)).to(device) if isinstance(call.sink, Tensor) else call.sink
    return Call(query, key, value, mask, sink, *call[5:])  # type: ignore[arg-type]


def _check_kernel(kernel: Kernel, call: Call, device: torch.device, dtype: torch.dtype) -> None:
    """Compare the output and the gradients with the reference's."""
    on_device, grad = _to_device(call, device, dtype), _values(5, *call.query.shape)
    mask_grad = kernel.gives_mask_grad and call.mask is not None
    # Backward is called directly. Autograd would wait for its device thread, which may be our caller.
    output, _, lse, state = rescale.forward(kernel, on_device, True)
    assert lse is not None
    saved = output, lse, *state
    grads = rescale.backward(kernel, on_device, grad.to(device, dtype), saved, mask_grad, True)

    leaves: list[Any] = [x.requires_grad_() if x is not None else x for x in call.tensors()[:5]]
    expected, weights = reference.output_and_weights(call._replace(dropout_p=0.0))
    if call.dropout_p > 0.0:
        expected = (weights[..., :-1] * (output[..., :_LENGTH] != 0).cpu() / (1 - _DROPOUT)) @ call.value
    (expected * grad).sum().backward()  # Given a gradient, `backward` would take seconds to import SymPy.
    _compare("output", output, expected.detach(), dtype)
    for label, got, leaf in zip(_GRADIENTS, grads, leaves, strict=False):
        if label != "dmask" or mask_grad:
            assert got is not None, f"{label} is missing"
            _compare(label, got.sum(2, keepdim=True) if label == "dsink" else got, leaf.grad, dtype)


def _compare(label: str, got: Tensor, want: Tensor, dtype: torch.dtype) -> None:
    if got.shape != want.shape:
        raise ArithmeticError(f"{label} does not have shape {tuple(want.shape)}")
    error = float((got.cpu().double() - want).abs().max() / want.abs().max())
    if not error <= _TOLERANCE[dtype]:
        raise ArithmeticError(f"{label} is off by {error:.2g} of its size")
