"""What an absorbed model keeps in a cache beside the keys: where each row's idle slots end, and the window.

A dynamic cache holds that as a `Start` in an attribute. A static cache is refilled without the host's
knowledge, and an exported graph is given a cache's tensors alone. So one layer's values at the idle slots,
which no query sees, are also overwritten with marker values, from which the `Start` can be read back.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..._core import compat

_PADDING_MARKER, _PREFIX_MARKER = 0.25, 0.5  # No real value has the same number in all of its columns.
_START = "quiet_attention_start"


class Start(NamedTuple):
    """How the rows of a cache begin. Pickled caches refer to this class by name."""

    stop: Tensor  # (B or 1, 1), the slot after the last idle one.
    # (B or 1, 1), how many idle slots hold the prefix. It is negated if packed documents lie between them.
    held: Tensor
    # The next two let a decode step skip work. They are None unless the host has read the tensors.
    ready: int | None = None  # Once this many slots are filled, every row is past its prefix.
    skip: int | None = None  # Cutting off this many leading keys hides the prefix in every row.

    def after(self, idle: Tensor, prefix: Tensor, slots: Tensor) -> "Start":
        """The start once `slots` are filled. The flags (B, L) say what those hold."""
        stop = torch.maximum(self.stop, (idle * (slots + 1)).amax(1, keepdim=True))
        held = self.held + prefix.sum(1, keepdim=True)
        contiguous = stop - self.stop == idle.sum(1, keepdim=True)
        return Start(torch.where(contiguous, stop, self.stop), torch.where(contiguous, held, -held))


def cached_length(cache: Cache) -> Any:
    """The number of slots in use. It is a tensor for a static cache, unless a sliding layer counts it."""
    cached: Any = cache.get_seq_length(cache.is_sliding.index(True) if True in cache.is_sliding else 0)
    return cached.clone() if isinstance(cached, Tensor) else cached  # The layers add to it in place.


def load_start(cache: Any, cached: Any, soft: int, tokens: Tensor) -> Start:
    """The start of the rows of `tokens`, which continue the `cached` slots of `cache`."""
    start: Start | None = None if cache is None or compat.exporting() else getattr(cache, _START, None)
    is_fresh = start is None or isinstance(cached, Tensor) or cached == 0
    if start is not None and (is_fresh or len(start.stop) not in (1, len(tokens))):
        start = None  # The attribute is left over from other rows.
    layer = _marked_layer(cache, cached)
    has_markers = layer is not None and not getattr(layer, "is_sliding", False)
    # Rows that began differently may have been reordered in the tensors alone. Only the markers follow that.
    if start is not None and (start.skip is not None or len(start.stop) == 1 or not has_markers):
        if start.ready is not None and cached >= start.ready:
            return start
        cropped = (start.stop - max(cached, soft)).clamp(min=0)  # `Cache.crop` may have cut into the prefix.
        return Start(start.stop - cropped, start.held - cropped.minimum(start.held.clamp(min=0)), start.ready)

    zero = torch.zeros((1, 1), dtype=torch.long, device=tokens.device)
    ready, start = None if start is None else start.ready, Start(zero + soft, zero)
    if layer is None or (isinstance(cached, int) and cached == 0):
        return start
    values = layer.values[:, 0, :, :8].to(tokens.device)
    slots = torch.arange(values.shape[1], device=tokens.device)
    padding, prefix = ((values == x).all(2) & (slots < cached) for x in (_PADDING_MARKER, _PREFIX_MARKER))
    return start.after(padding | prefix, prefix, slots)._replace(ready=ready)


def store_start(cache: Cache, start: Start, cached: Any, idle: Tensor | None, prefix: Tensor | None) -> None:
    """Record the start after a forward pass, which was added behind `cached` slots."""
    if not isinstance(cached, Tensor) and not compat.exporting():
        setattr(cache, _START, start)
    if idle is None or prefix is None or (layer := _marked_layer(cache, cached + idle.shape[1])) is None:
        return
    values = layer.values
    slots = (torch.arange(idle.shape[1], device=idle.device) + cached).to(values.device)
    marked = values.index_select(2, slots)
    for flags, marker in ((idle, _PADDING_MARKER), (prefix, _PREFIX_MARKER)):
        marked = marked.masked_fill(flags.to(values.device)[:, None, :, None], marker)
    if layer.is_compileable:
        values.index_copy_(2, slots, marked)
    else:
        layer.values = values.index_copy(2, slots, marked)


def _marked_layer(cache: Any, length: Any) -> Any:
    """The layer that takes the markers, or None if it has dropped any of its first `length` slots."""
    layers = getattr(cache, "layers", None) or [None]
    layer: Any = next((x for x in layers if not getattr(x, "is_sliding", False)), layers[0])
    values = getattr(layer, "values", None)
    if values is None or values.ndim != 4:
        return None
    if isinstance(length, Tensor):
        return None if layer.is_sliding else layer
    # `length` was read from the keys, and an exporter does not know that the values are as long.
    return layer if compat.statically_true(layer.keys.shape[2] >= length) else None


def begins_with(cache: Any, value: Tensor, mask: Tensor | None) -> Tensor | None:
    """(B, 1), whether the last layer's first real slot holds `value` (E,) in its first head, or None."""
    values = getattr((getattr(cache, "layers", None) or [None])[-1], "values", None)
    if values is None or values.ndim != 4 or values.shape[3] != len(value):
        return None
    slot = torch.zeros(1, dtype=torch.long, device=values.device)
    if mask is not None and mask.ndim == 2:
        slot = (mask.to(values.device) != 0).long().argmax(1).clamp(max=values.shape[2])
    head = F.pad(values[:, 0], (0, 0, 0, 1))  # An exported graph may be given an empty cache.
    first = head.gather(1, slot[:, None, None].expand(values.shape[0], 1, values.shape[3]))
    tolerance = max(1e-3, 4 * torch.finfo(values.dtype).eps)
    value = value.to(values.device, torch.float32)
    return (first - value).abs().amax(2) < tolerance * value.abs().max()


def plain_copy(cache: Cache, config: Any, has_window: bool) -> Cache:
    """A cache with the same tensors, and without the attribute and the sliding layers that we gave it."""
    if has_window and type(cache) is DynamicCache:
        layers: list[Any] = cache.layers
        plain = DynamicCache(config=config)
        for index, layer in enumerate(layers):
            if layer.is_initialized:
                plain.update(layer.keys, layer.values, index)
        return plain
    cache = copy.copy(cache)
    vars(cache).pop(_START, None)
    return cache


def follow_rows(cache: Cache, select: Callable[[Tensor], Tensor]) -> None:
    """Select or repeat the rows of the start, as has been done to the rows of the keys."""
    start: Start | None = getattr(cache, _START, None)
    if start is not None and len(start.stop) > 1:
        setattr(cache, _START, start._replace(stop=select(start.stop), held=select(start.held)))


def limit_to_window(cache: Any, window: int) -> None:
    """Make every layer of an empty dynamic cache slide. All must, since one layer sizes the masks of all.

    An exported graph cannot count the slots that it has dropped, so its caller cuts the cache instead.
    """
    if type(cache) is DynamicCache and not compat.exporting() and cache.get_seq_length() == 0:
        size = max(window, 2)  # transformers keeps everything at a size of 1.
        layer: Any = functools.partial(DynamicSlidingWindowLayer, sliding_window=size)
        if cache.layer_class_to_replicate is not None:
            cache.layer_class_to_replicate = layer
        plain = (DynamicLayer, DynamicSlidingWindowLayer)
        is_unbounded = [type(x) in plain and getattr(x, "sliding_window", None) != size for x in cache.layers]
        cache.layers = [layer() if swap else x for x, swap in zip(cache.layers, is_unbounded, strict=True)]


def window_size(cache: Any) -> int | None:
    """The size that `limit_to_window` or `widen` gave this cache, if it has one."""
    if type(cache) is not DynamicCache:
        return None
    layers = cache.layers or [(cache.layer_class_to_replicate or DynamicLayer)()]
    sizes = {getattr(layer, "sliding_window", None) for layer in layers}
    return sizes.pop() if len(sizes) == 1 else None


def widen(cache: Any, size: int) -> None:
    """Let a sliding cache keep more slots, as it must when padding lies between the keys of a window."""
    if cache.layer_class_to_replicate is not None:
        cache.layer_class_to_replicate = functools.partial(DynamicSlidingWindowLayer, sliding_window=size)
    for layer in cache.layers:
        layer.sliding_window = size
        if (cached := layer.get_seq_length()) > 0:  # Zeros stand for dropped keys, which no window reaches.
            missing = (0, 0, max(min(size - 1, cached) - layer.keys.shape[2], 0), 0)
            layer.keys, layer.values = F.pad(layer.keys, missing), F.pad(layer.values, missing)
