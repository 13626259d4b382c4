"""The options of an attention call, and the checks of all its arguments. No check reads a tensor's values."""

import math
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from . import checks, compat
from .band import CAUSAL, FULL, Band
from .call import SinkKeys
from .checks import Backend, Sink, Window, broadcasts_to, check_device, check_flag, check_number, head_count
from .packing import Packing

Shape = tuple[int, ...]


class Options(NamedTuple):
    """The arguments of `quiet_attention` that are not tensors, and do not change between decode steps."""

    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    window: Window | None = None
    softcap: float | None = None
    backend: Backend = "auto"


class RawCall(NamedTuple):
    """A call as it was made. `prepare` checks it, and turns it into a `Call`."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    sink: Sink
    options: Options
    query_offset: int | None = None
    sink_keys: SinkKeys | None = None
    packing: Packing | None = None


class CheckedOptions(NamedTuple):
    """What `check_arguments` found out about a call. None of it depends on the exact number of keys."""

    leading_shape: Shape  # The output's dimensions before (L, Ev).
    autocast: torch.dtype | None
    needs_reshape: bool  # Query, key and value do not yet have the shapes that a `Call` needs.
    may_unexpand_mask: bool  # Nothing traces or differentiates the mask, so its strides can be relied on.
    scale_sign: float  # -1, 0 or 1. It is multiplied into the query, so that `scale` is always positive.
    fixed_sink: float | None  # None if the sink is a tensor.
    band: Band  # The band before any `query_offset` shifts it.
    scale: float
    dropout_p: float
    softcap: float | None
    # `prepare` sets these two when it caches the checks.
    routes: dict[Any, Any] | None = None  # `dispatch` caches its choices of a back end here.
    uses_all_keys: bool = False  # Some query sees each key, in every call with this signature.


def check_arguments(raw: RawCall) -> CheckedOptions:
    """Raise for any argument of `quiet_attention` that is wrong, or that does not fit the others."""
    query, key, value, mask, sink, options, query_offset, sink_keys, _ = raw
    dropout_p, is_causal, scale, enable_gqa, window, softcap, backend = options
    check_flag("is_causal", is_causal)
    check_flag("enable_gqa", enable_gqa)
    autocast, dtype = _check_inputs(query, key, value)
    q, k, v = (tuple(x.shape) for x in (query, key, value))
    leading = _leading_shape(q, k, v, enable_gqa)
    band = _band(q[-2], k[-2], is_causal, checks.check_window(window), query_offset is not None)
    if mask is not None:
        _check_mask(mask, query, autocast, (*leading, q[-2], k[-2]))
    sink = checks.check_attention_sink(sink, (*leading, q[-2]), query.device, dtype)
    if sink_keys is not None:
        _check_sink_keys(sink_keys, raw, autocast, leading)
    dropout_p = checks.check_probability("dropout_p", dropout_p)
    if softcap is not None:
        softcap = check_number("softcap", softcap)
        if not 0.0 < softcap < math.inf:
            raise ValueError(f"softcap must be positive and finite, got {softcap!r}")
    checks.check_backend(backend)
    sign, scale = _split_scale(scale, q[-1])
    is_4d = len(q) == len(k) == len(v) == 4
    return CheckedOptions(
        leading_shape=leading,
        autocast=autocast,
        needs_reshape=not (is_4d and q[:2] == leading and k[0] == v[0] == q[0] and k[1] == v[1]),
        may_unexpand_mask=not (compat.tracing() or compat.needs_grad(mask) or compat.forward_mode()),
        scale_sign=sign,
        fixed_sink=None if isinstance(sink, Tensor) else sink,
        band=band,
        scale=scale,
        dropout_p=dropout_p,
        softcap=softcap,
    )


def _split_scale(scale: float | None, width: int) -> tuple[float, float]:
    """The scale as a sign and a positive factor.

    Kernels scale after they mask, so a negative scale would turn -inf into +inf, and 0 would give NaN.
    """
    if scale is None:
        return 1.0, 1.0 / math.sqrt(max(width, 1))
    scale = check_number("scale", scale)
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, got {scale!r}")
    if scale > 0.0:
        return 1.0, scale
    return (-1.0, -scale) if scale < 0.0 else (0.0, 1.0)


def without_causal_bias(raw: RawCall) -> RawCall:
    """Replace a `causal_upper_left` or `causal_lower_right` mask by an equivalent window and query offset."""
    query, key, mask, offset = raw.query, raw.key, cast(Any, raw.mask), raw.query_offset
    is_causal, window = raw.options.is_causal, raw.options.window
    check_flag("is_causal", is_causal)
    _check_inputs(query, key, key)
    queries, keys = query.shape[-2], key.shape[-2]
    if mask.seq_len_q != queries or mask.seq_len_kv != keys:
        raise ValueError(
            f"attn_mask must be made for (L, S) = {(queries, keys)}, got {(mask.seq_len_q, mask.seq_len_kv)}"
        )
    diagonal = keys - queries if mask.variant.name == "LOWER_RIGHT" else 0
    if offset is None:
        if is_causal and diagonal != 0:
            raise ValueError(
                "is_causal=True aligns top-left but attn_mask is causal_lower_right: "
                f"drop one of them, or pass query_offset (got L = {queries}, S = {keys})"
            )
        offset = diagonal
    left, right = checks.check_window(window) or (None, None)
    right = 0 if is_causal else right
    # The new offset is the last key that the first query sees, so the new window has no right side.
    high = diagonal if right is None else min(offset + right, diagonal)
    left = None if left is None else high - offset + left
    if left is not None and left < 0:  # No key is visible, so the queries move past the last one.
        left, high = 0, keys
    options = raw.options._replace(is_causal=False, window=(left, 0))
    return raw._replace(mask=None, options=options, query_offset=high)


def _check_inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[torch.dtype | None, torch.dtype]:
    """Returns autocast's dtype, or None if it is off, and the dtype that attention runs in."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.dtype not in checks.FLOATS or tensor.ndim < 2:
            checks.check_floating(name, tensor)
            raise ValueError(f"{name} must have shape (..., length, width), got {tuple(tensor.shape)}")
    check_device("key", key, query.device)
    check_device("value", value, query.device)
    autocast = compat.autocast_dtype(query.device)
    q, k, v = (checks.cast_dtype(x, autocast) for x in (query, key, value))
    if not q == k == v:
        raise TypeError(f"query, key and value must have one dtype, got {q}, {k} and {v}")
    return autocast, q


def _leading_shape(query: Shape, key: Shape, value: Shape, enable_gqa: bool) -> Shape:
    """Check that the shapes fit together. Returns the broadcast batch dimensions, then the heads."""

    def shape_error(rule: str) -> ValueError:
        return ValueError(f"{rule}, got query {query}, key {key} and value {value}")

    if query[-1] != key[-1]:
        raise shape_error("query and key must have the same width")
    if key[-2] != value[-2]:
        raise shape_error("key and value must have the same length")
    leading = query[:-2]
    heads = leading[-1] if leading else 1
    for shape in (key[:-2], value[:-2]):
        if enable_gqa and shape and shape[-1] != heads:
            if shape[-1] == 0 or heads % shape[-1] != 0:
                raise shape_error(
                    "with enable_gqa, the heads of key and value must divide the heads of query"
                )
            shape = (*shape[:-1], heads)
        merged = [1] * (len(shape) - len(leading)) + list(leading)
        for axis in (x for x in range(-len(shape), 0) if shape[x] != merged[x] and shape[x] != 1):
            if merged[axis] != 1:
                rule = "heads must match unless enable_gqa=True" if axis == -1 else "batches must broadcast"
                raise shape_error(rule)
            merged[axis] = shape[axis]
        leading = tuple(merged)
    return leading


def _check_mask(mask: Tensor, query: Tensor, autocast: torch.dtype | None, logits: Shape) -> None:
    check_device("attn_mask", mask, query.device)
    dtype = checks.cast_dtype(query, autocast)
    if not broadcasts_to(mask.shape, logits):
        raise ValueError(f"attn_mask must broadcast to (..., L, S) = {logits}, got {tuple(mask.shape)}")
    if mask.dtype != torch.float32 and checks.cast_dtype(mask, autocast) not in (torch.bool, dtype):
        raise TypeError(f"attn_mask must be bool, float32 or {dtype} like query, got {mask.dtype}")


def _check_sink_keys(given: SinkKeys, raw: RawCall, autocast: torch.dtype | None, leading: Shape) -> None:
    if given.key is None:
        raise ValueError("sink_value needs a sink_key, got sink_key=None")
    dtype = checks.cast_dtype(raw.query, autocast)
    for name, tensor, like in (("sink_key", given.key, raw.key), ("sink_value", given.value, raw.value)):
        if tensor is None:
            continue
        checks.check_floating(name, tensor)
        check_device(name, tensor, raw.query.device)
        if checks.cast_dtype(tensor, autocast) != dtype:
            raise TypeError(f"{name} must be {dtype} like query, got {tensor.dtype}")
        fits = tensor.ndim >= 2 and tensor.shape[-1] == like.shape[-1]
        if not (fits and broadcasts_to(tensor.shape[:-2], (*leading[:-1], head_count(like)))):
            raise ValueError(
                f"{name} must have shape ({head_count(like)}, P, {like.shape[-1]}), P keys for each KV head, "
                f"after any batch dimensions that broadcast to {leading[:-1]}, got {tuple(tensor.shape)}"
            )
    if given.value is not None and given.value.shape[-2] != given.key.shape[-2]:
        raise ValueError(
            "sink_key and sink_value must hold the same number of keys, "
            f"got shapes {tuple(given.key.shape)} and {tuple(given.value.shape)}"
        )


def _band(queries: int, keys: int, is_causal: bool, window: Window | None, has_offset: bool) -> Band:
    if window is None:
        return CAUSAL if is_causal else FULL
    if not has_offset and not is_causal and queries != keys:
        raise ValueError(
            f"window={window} is ambiguous with {queries} queries and {keys} keys: pass query_offset, "
            f"{keys - queries} if the queries are the last positions or 0 if they are the first"
        )
    left, right = window
    return Band(None if left is None else -left, 0 if is_causal else right)
