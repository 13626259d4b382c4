"""Checks of single arguments, shared by the functions and the modules."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
import torch.fx
from torch import Tensor

Backend = Literal["auto", "fused", "zero_key", "reference"]
Sink = float | Tensor
Window = tuple[int | None, int | None]

BACKENDS = get_args(Backend)
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_NO_FX = (
    "torch.fx cannot trace quiet attention: make its module a leaf (for prepare_fx, list it in "
    "set_non_traceable_module_classes), or use torch.export"
)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of logits, sums and the log-sum-exp, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast_dtype(tensor: Tensor, autocast: torch.dtype | None) -> torch.dtype:
    """The dtype that autocast gives a tensor, if it is on and casts to `autocast`."""
    is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64
    return autocast if autocast is not None and is_cast else tensor.dtype


def autocast_to(tensor: Tensor, autocast: torch.dtype | None) -> Tensor:
    return tensor if autocast is None else tensor.to(cast_dtype(tensor, autocast))


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    axes = range(-len(shape), 0)
    return len(shape) <= len(target) and all(shape[x] == target[x] or shape[x] == 1 for x in axes)


def head_count(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.ndim > 2 else 1


def is_causal_bias(mask: object) -> bool:
    """Whether this is torch's `causal_lower_right` or `causal_upper_left`, whose import takes seconds."""
    return hasattr(mask, "seq_len_kv")


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        hint = f". {_NO_FX}" if isinstance(value, torch.fx.Proxy) else ""
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}{hint}")


def check_floating(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor) or value.dtype not in FLOATS:
        check_tensor(name, value)
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {value.dtype}")


def check_device(name: str, value: Tensor, device: torch.device) -> None:
    check_tensor(name, value)
    if value.device != device:
        raise ValueError(f"{name} must be on {device} like the other inputs, got device {value.device}")


def check_module(name: str, value: object) -> None:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(f"{name} must be an nn.Module, got {type(value).__name__}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, (bool, torch.SymBool)):
        raise TypeError(f"{name} must be a bool, got {value!r}")


def check_number(name: str, value: Any) -> float:
    if isinstance(value, (float, torch.SymFloat)):
        return value  # type: ignore[return-value]
    if isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad:
        return float(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def check_integer(name: str, value: Any) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if isinstance(value, Tensor) and torch.jit.is_tracing():  # `jit.trace` makes sizes tensors.
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return int(value)


def check_probability(name: str, value: object) -> float:
    probability = check_number(name, value)
    if not 0.0 <= probability <= 1.0:
        raise ValueError(f"{name} must be between 0 and 1, got {value!r}")
    return probability


def check_backend(backend: object) -> None:
    if backend not in BACKENDS:
        error = ValueError if isinstance(backend, str) else TypeError
        raise error(f"backend must be one of {BACKENDS}, got {backend!r}")


def check_window(window: Any) -> Window | None:
    """The window as a tuple, or None when it is unbounded on both sides."""
    if window is None:
        return None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        error = ValueError if isinstance(window, (tuple, list)) else TypeError
        raise error(f"window must be a pair (left, right), such as (255, 0), got {window!r}")
    left, right = (None if side is None else check_integer("each side of window", side) for side in window)
    if (left is not None and left < 0) or (right is not None and right < 0):
        raise ValueError(f"each side of window must be at least 0, or None for unbounded, got {window!r}")
    return None if left is None and right is None else (left, right)


def check_sink(sink: Any, device: torch.device, dtype: torch.dtype) -> Sink:
    """The sink, within the range or in the dtype of the logits of `dtype` inputs. Callers check its shape."""
    if type(sink) is float and -1e38 < sink < 1e38:
        return sink
    if isinstance(sink, Tensor):
        check_floating("sink", sink)
        if not (sink.ndim == 0 and sink.is_cpu):  # PyTorch accepts a CPU scalar beside any device.
            check_device("sink", sink, device)
        return sink.to(device, accumulation_dtype(dtype))
    if sink is None:
        raise TypeError("sink must be a number or a tensor, got None; for ordinary softmax pass -inf")
    value = check_number("sink", sink)
    if not value < math.inf:
        raise ValueError(f"sink must be finite or -inf, got {sink!r}")
    largest = torch.finfo(accumulation_dtype(dtype)).max
    return -math.inf if value < -largest else min(value, largest)


def check_attention_sink(sink: Any, rows: Sequence[int], device: torch.device, dtype: torch.dtype) -> Sink:
    """As `check_sink`, for attention whose output has the shape `rows`, (..., H, L), before its width."""
    sink, rows = check_sink(sink, device, dtype), tuple(rows) if len(rows) > 1 else (1, *rows)
    if not isinstance(sink, Tensor) or sink.ndim == 0 or sink.shape == rows[-2:-1]:
        return sink
    # H and L must not broadcast, or (H, 1, 1) would pass as a sink for each row of a batch of H.
    if sink.shape[-2:] != rows[-2:] or not broadcasts_to(sink.shape, rows):
        raise ValueError(
            f"sink must be a scalar, or have shape ({rows[-2]},), one per query head, or {rows}, one per "
            f"query, got {tuple(sink.shape)}"
        )
    return sink


def sink_tensor(sink: Sink, like: Tensor) -> Tensor:
    """A checked sink as a tensor on `like`'s device."""
    if isinstance(sink, Tensor):
        return sink
    if torch.compiler.is_compiling():  # With `torch.full`, each new value of the sink would recompile.
        return torch.ones((), dtype=accumulation_dtype(like.dtype), device=like.device) * sink
    return torch.full((), sink, dtype=accumulation_dtype(like.dtype), device=like.device)
