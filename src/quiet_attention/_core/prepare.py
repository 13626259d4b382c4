"""Turns the arguments of an attention call into a `Call`.

Checking the arguments takes longer than a small call's kernel does. So the result of the checks is cached
under the call's signature: its shapes, dtypes, devices and options, and PyTorch's global settings.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import compat
from .call import Call, SinkKeys
from .checks import accumulation_dtype, autocast_to, check_integer, head_count, is_causal_bias
from .options import CheckedOptions, RawCall, Shape, check_arguments, without_causal_bias

_MAX_SIGNATURES = 512
_CACHEABLE_TYPES = frozenset({Tensor, nn.Parameter})  # Another subclass may report a shape of its own making.
_checked: dict[tuple[Any, ...], CheckedOptions] = {}  # Dict operations are atomic, so threads need no lock.


def prepare(raw: RawCall) -> tuple[Call, CheckedOptions]:
    """Check the arguments unless their signature is cached, then cast and reshape them into a `Call`."""
    if raw.query_offset is not None and type(raw.query_offset) is not int:
        raw = raw._replace(query_offset=check_integer("query_offset", raw.query_offset))
    signature, checked = _look_up(raw)
    if checked is None and is_causal_bias(raw.mask):
        raw = without_causal_bias(raw)
    query, key, value, mask, sink, options, query_offset, sink_keys, packing = raw
    if checked is None:
        checked = check_arguments(raw)
        # An option that is given as a tensor, such as `scale`, can change in place, so it is never cached.
        if signature is not None and not any(isinstance(x, Tensor) for x in options):
            if len(_checked) >= _MAX_SIGNATURES:
                _checked.clear()
            is_square = query_offset is None and query.shape[-2] == key.shape[-2] > 1
            uses_all_keys = checked.band.is_full() or (checked.band.is_causal() and is_square)
            checked = _checked[signature] = checked._replace(routes={}, uses_all_keys=uses_all_keys)

    leading, autocast, needs_reshape, _, sign, fixed_sink, band, scale, dropout_p, softcap, _, _ = checked
    if autocast is not None or sign != 1.0:
        query, key, value = (
            _cast_query(query, checked),
            autocast_to(key, autocast),
            autocast_to(value, autocast),
        )
    if needs_reshape:
        query, key, value = _to_four_dimensions(query, key, value, leading)
    if mask is not None:
        mask = _prepare_mask(mask, query.dtype, checked)
    if query_offset is not None and not band.is_full():
        band = band.shifted(query_offset)
    sink = _prepare_sink(sink, query, leading) if fixed_sink is None else fixed_sink
    if sink_keys is not None:
        sink_keys = _prepare_sink_keys(sink_keys, key.shape[1], checked)
    return Call(query, key, value, mask, sink, band, scale, dropout_p, softcap, packing, sink_keys), checked


def _look_up(raw: Any) -> tuple[tuple[Any, ...] | None, CheckedOptions | None]:
    """The call's signature, or None if it cannot be cached, and what is cached under that signature.

    A signature must hold everything that the checks depend on. So that decode steps share one, it leaves out
    the value of `query_offset`, and rounds the number of keys to a power of two.
    """
    query, key, value, mask, sink, options, query_offset, sink_keys, _ = raw
    modes = compat.eager_modes()
    if modes is None or not {type(query), type(key), type(value)} <= _CACHEABLE_TYPES:
        return None, None
    try:
        *key_heads, keys, width = key.shape
        *value_heads, values, value_width = value.shape
        shape = query.shape
        devices = None
        if modes[1] or not (query.is_cpu and key.is_cpu and value.is_cpu):  # `modes[1]` is autocast.
            devices = (query.device, key.device, value.device, *compat.device_modes(query.device))
        if mask is not None:
            *rows, columns = mask.shape or (1,)
            mask = (_tensor_signature(mask, tuple(rows)), columns == keys, columns == 1)
        if type(sink) is not float:
            sink = _tensor_signature(sink, sink.shape) if isinstance(sink, Tensor) else (type(sink), sink)
        if sink_keys is not None:
            sink_keys = tuple([None if x is None else _tensor_signature(x, x.shape) for x in sink_keys])
        dropout_p, is_causal, scale, enable_gqa, window, softcap, _ = options
        signature = (
            options,
            # Key on types too, or True would reuse the checks that 1 has passed.
            (type(dropout_p), type(is_causal), type(scale), type(enable_gqa), type(softcap)),
            window and tuple(map(type, window)),
            (modes, devices, F.scaled_dot_product_attention),  # `context_parallel` replaces that function.
            (shape, query.dtype, query.requires_grad),
            (*key_heads, width, key.dtype, key.requires_grad),
            (*value_heads, value_width, value.dtype, value.requires_grad),
            (keys == values, keys == shape[-2], keys > shape[-2], keys.bit_length()),
            (query_offset is None, mask, sink, sink_keys),
        )
        return signature, _checked.get(signature)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None, None  # An argument cannot be hashed, or is wrong in a way that the checks will name.


def _tensor_signature(tensor: Tensor, shape: Shape) -> tuple[Any, ...]:
    if type(tensor) is not Tensor and not compat.is_plain(tensor):
        raise TypeError("a tensor subclass has no signature")  # `_look_up` catches this.
    return shape, tensor.dtype, tensor.is_cpu or tensor.device, tensor.requires_grad


def _cast_query(query: Tensor, checked: CheckedOptions) -> Tensor:
    query = autocast_to(query, checked.autocast)
    return query if checked.scale_sign == 1.0 else query * checked.scale_sign


def _prepare_sink(sink: Any, query: Tensor, leading: Shape) -> Tensor:
    sinks: Tensor = sink.to(query.device, accumulation_dtype(query.dtype))
    if sinks.ndim < 2:
        return sinks.view(1, -1, 1)
    return _merge_batch_unless_shared(sinks.unsqueeze(-1), leading, query.shape[1]).squeeze(3)


def _prepare_mask(mask: Tensor, dtype: torch.dtype, checked: CheckedOptions) -> Tensor:
    if checked.may_unexpand_mask and 0 in mask.stride():
        # Undo `expand`, or casting the mask would allocate it at its full size.
        for axis, (size, stride) in enumerate(zip(mask.shape, mask.stride(), strict=True)):
            if stride == 0 and size > 1:
                mask = mask.narrow(axis, 0, 1)
    if dtype == torch.float64 and mask.dtype == torch.float32:
        mask = mask.double()  # The CPU kernel would read its float32 bytes as float64.
    elif checked.autocast is not None:
        mask = autocast_to(mask, checked.autocast)
    while mask.ndim < 4:
        mask = mask.unsqueeze(0)
    leading = checked.leading_shape
    return mask if len(leading) <= 2 else _merge_batch_unless_shared(mask, leading, mask.shape[-3])


def _prepare_sink_keys(sink_keys: SinkKeys, kv_heads: int, checked: CheckedOptions) -> SinkKeys | None:
    key, value, query, mask = sink_keys
    leading = checked.leading_shape
    if key.shape[-2] == 0:
        return None
    key = _merge_batch_unless_shared(autocast_to(key, checked.autocast), leading, kv_heads)
    if value is not None:
        value = _merge_batch_unless_shared(autocast_to(value, checked.autocast), leading, kv_heads)
    if query is not None:
        query = _merge_batch(_cast_query(query, checked), leading[:-1], leading[-1] if leading else 1)
    return SinkKeys(key, value, query, mask)


def _to_four_dimensions(query: Tensor, key: Tensor, value: Tensor, leading: Shape) -> tuple[Tensor, ...]:
    batch, heads = leading[:-1], leading[-1] if leading else 1
    kv_heads = head_count(key)
    if head_count(value) != kv_heads:  # A `Call` has one number of heads for both.
        key, value, kv_heads = _repeat_heads(key, heads), _repeat_heads(value, heads), heads
    return _merge_batch(query, batch, heads), *(_merge_batch(x, batch, kv_heads) for x in (key, value))


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    given = head_count(tensor)
    return tensor if given == 1 or given == heads else tensor.repeat_interleave(heads // given, -3)


def _merge_batch(tensor: Tensor, batch: Shape, heads: int) -> Tensor:
    """Broadcast to (*batch, heads, rows, columns), and merge the batch dimensions into one."""
    tensor = tensor.expand(*batch, heads, *tensor.shape[-2:])
    return tensor.flatten(0, -4) if batch else tensor.unsqueeze(0)


def _merge_batch_unless_shared(tensor: Tensor, leading: Shape, heads: int) -> Tensor:
    """As `_merge_batch`, but a tensor that the whole batch shares keeps a batch size of 1."""
    tensor = _repeat_heads(tensor, heads)
    if tensor.ndim == 4 and len(leading) == 2 and tensor.shape[1] == heads:
        return tensor
    batch = tuple(tensor.shape[:-3])
    return _merge_batch(tensor, batch if all(size == 1 for size in batch) else leading[:-1], heads)
