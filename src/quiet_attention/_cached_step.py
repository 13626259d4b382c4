"""Runs one attention call with a `KVCache`, eagerly or from a compiled graph.

In a compiled graph the whole step is one operator, which finds the cache as it runs. So the step still writes
in place, and no graph depends on how full the cache is.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ._backends.layout import laid_out_like
from ._cache import CACHES, KVCache, Step
from ._core import compat
from ._core.band import to_additive
from ._core.call import SinkKeys
from ._core.checks import check_floating, check_tensor, check_window, is_causal_bias
from ._core.options import Options, dtype_after_autocast


def attend_cached(cache: KVCache, step: Step, owner: nn.Module | None = None) -> list[Tensor]:
    """The output, and the weights if the step needs them. A module passes itself as `owner`."""
    _check(cache, step, owner)
    if not torch.compiler.is_compiling() or cache._handle is None or cache._needs_autograd(step):
        results = cache._attend(step)
    else:
        results = _attend_by_operator(cache, step)
    if owner is not None:
        cache._owner = weakref.ref(owner)
    return results


def split_padding(mask: Any, query: Any) -> tuple[Any, Tensor | None, bool]:
    """`attn_mask` as a step's `mask`, `padding` and `mask_has_padding`, which go by its shape."""
    if not (type(mask) is Tensor and isinstance(query, Tensor) and mask.ndim == query.ndim == 4):
        return mask, None, False
    if mask.shape[1:] != (1, 1, query.shape[2]) or mask.shape[0] not in (query.shape[0], 1):
        return mask, None, True if mask.shape[0] == query.shape[0] else False  # noqa: SIM210
    return None, to_additive(mask[:, 0, 0], query.dtype).expand(query.shape[0], -1), False


def _check(cache: KVCache, step: Step, owner: nn.Module | None) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache or None, got {type(cache).__name__}")
    if compat.exporting():
        raise ValueError("a graph cannot record a cache: pass all the keys and a mask, and no cache")
    if cache._owner is not None and cache._owner() is not owner:
        raise ValueError("cache holds another module's keys: give each attention a KVCache of its own")
    for name, x in (("query", step.query), ("key", step.key), ("value", step.value)):
        check_floating(name, x)
        if x.is_nested or x.ndim < 2:
            raise ValueError(f"with a cache, {name} must be a padded tensor of shape (..., tokens, width)")
    q, k, v = step.query.shape, step.key.shape, step.value.shape
    if not (q[-2] == k[-2] == v[-2] and q[:-3] == k[:-3] == v[:-3]):
        raise ValueError(
            "with a cache, query, key and value must be the new tokens alone, of one batch, "
            f"got {tuple(q)}, {tuple(k)} and {tuple(v)}"
        )
    if is_causal_bias(step.mask):
        raise TypeError("with a cache, attn_mask must be a tensor, got a CausalBias: pass is_causal=True")
    if step.mask is not None:
        check_tensor("attn_mask", step.mask)


def _attend_by_operator(cache: KVCache, step: Step) -> list[Tensor]:
    query, sink, length = step.query, step.sink, cache._length
    sinks, sink = (sink, 0.0) if isinstance(sink, Tensor) else (None, sink)
    tensors = [*step[:5], sinks, *(step.sink_keys or (None, None))[:2]]
    dropout_p, is_causal, scale, enable_gqa, window, softcap, backend = step.options
    left, right = check_window(window) or (None, None)
    options = dropout_p, is_causal, scale, enable_gqa, left, right, softcap, backend
    output, weights = _step(
        cache._handle, length, tensors, sink, *options, *step[-3:], compat.autocast_dtype(query.device)
    )
    cache._length = length + query.shape[-2]  # The rest of the graph may read it.
    return [laid_out_like(query, output) if query.ndim == 4 else output, weights]


@torch.library.custom_op("quiet_attention::cached_step", mutates_args=("handle",))
def _step(
    handle: Tensor,
    length: int,
    tensors: list[Tensor | None],
    sink: float,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    left: int | None,
    right: int | None,
    softcap: float | None,
    backend: str,
    query_offset: int | None,
    mask_has_padding: bool,
    need_weights: bool,
    autocast: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """It says that it changes `handle`, so that the compiler neither drops steps nor reorders them."""
    *inputs, sinks, sink_key, sink_value = tensors
    window = None if left is None and right is None else (left, right)
    options = Options(dropout_p, is_causal, scale, enable_gqa, window, softcap, backend)  # type: ignore[arg-type]
    sink_keys = None if sink_key is None and sink_value is None else SinkKeys(sink_key, sink_value)  # type: ignore[arg-type]
    rest = sink if sinks is None else sinks, sink_keys, options, query_offset, mask_has_padding, need_weights
    step = Step._make((*inputs, *rest))
    with torch.autocast(step.query.device.type, autocast, enabled=autocast is not None):
        output, *weights = (x.contiguous() for x in CACHES[int(handle)]._attend(step))
    return output, weights[0] if need_weights else output.new_empty(0)


@_step.register_fake
def _(handle: Tensor, length: int, tensors: list[Any], *options: Any) -> tuple[Tensor, Tensor]:
    (query, _, value, *_, sink_key, _), (need_weights, autocast) = tensors, options[-2:]
    output = query.new_empty(*query.shape[:-1], value.shape[-1], dtype=dtype_after_autocast(query, autocast))
    # The weights have a column for each key, each sink key and the sink.
    columns = length + query.shape[-2] + (0 if sink_key is None else sink_key.shape[-2]) + 1
    return output, output.new_empty((*query.shape[:-1], columns) if need_weights else 0)
