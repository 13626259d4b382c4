"""Which keys a query sees: by position, as a band of diagonals, and by a mask.

Causality, query offsets and sliding windows are all one `Band`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import compat
from .checks import FLOATS


class Band(NamedTuple):
    """Query `i` sees key `j` when `low <= j - i <= high`; None is unbounded.

    ```text
    Band(None, 0)   Band(-1, 0)   Band(None, 2)
    x . . .         x . . .       x x x .
    x x . .         x x . .       x x x x
    x x x .         . x x .
    ```
    """

    low: int | None
    high: int | None

    def is_full(self) -> bool:
        return self.low is None and self.high is None

    def is_causal(self) -> bool:
        """Whether this is what `is_causal=True` means to SDPA."""
        return self.low is None and self.high is not None and compat.statically_true(self.high == 0)

    def is_full_or_causal(self) -> bool:
        """Whether SDPA and its kernels can apply this band without a mask."""
        return self.low is None and (self.high is None or compat.statically_true(self.high == 0))

    def shifted(self, offset: int) -> "Band":
        """The band of queries that stand `offset` positions later."""
        low, high = self
        return Band(None if low is None else low + offset, None if high is None else high + offset)

    def transposed(self) -> "Band":
        """The band with queries and keys swapped, which says which queries see a key."""
        low, high = self
        return Band(None if high is None else -high, None if low is None else -low)

    def key_ranges(self, queries: Tensor, keys: Tensor | int) -> tuple[Tensor, Tensor]:
        """For each query position, the start and stop of the range that it sees among `keys` keys."""
        low, high = self
        start, end = torch.zeros_like(queries), torch.zeros_like(queries) + keys
        first = start if low is None else (queries + low).clamp(start, end)
        return first, end if high is None else (queries + high + 1).clamp(start, end)

    def key_range(self, start: int, stop: int, length: int) -> tuple[int, int]:
        """The start and stop of the range, among `length` keys, that queries `start:stop` see together."""
        first = 0 if self.low is None else min(max(start + self.low, 0), length)
        last = length if self.high is None else min(max(stop + self.high, first), length)
        return first, last

    def within(self, start: int, stop: int, first: int, last: int) -> "Band":
        """The band of queries `start:stop` over keys `first:last`. A bound that hides none of them goes."""
        shift = start - first
        low = None if self.low is None or self.low + stop - 1 <= first else self.low + shift
        high = None if self.high is None or self.high + start >= last - 1 else self.high + shift
        return FULL if low is None and high is None else Band(low, high)

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """(L, S), True where visible, for positions (L,) and (S,). The band must have a bound."""
        queries = queries.unsqueeze(-1)
        if self.low is None:
            assert self.high is not None
            return keys <= queries + self.high
        above = keys >= queries + self.low
        return above if self.high is None else above & (keys <= queries + self.high)

    def mask(self, queries: int, keys: int, device: torch.device) -> Tensor | None:
        """(1, 1, L, S), True where visible, or None when every key is."""
        if self.is_full():
            return None
        return self.visible(*(torch.arange(count, device=device) for count in (queries, keys)))[None, None]

    def additive_mask(self, queries: int, keys: int, like: Tensor) -> Tensor:
        """The same as 0 and -inf, faster than `to_additive` would make it. The band must have a bound."""
        low, high = self
        hidden = like.new_full((1, 1, queries, keys), -math.inf)
        if low is None:
            assert high is not None
            return hidden.triu(high + 1)
        return hidden.tril(low - 1) if high is None else hidden.triu(high + 1) + hidden.tril(low - 1)


FULL, CAUSAL = Band(None, None), Band(None, 0)
# The scalars 0 and -inf. They are made once, since a short decode step would notice the time.
_SCALARS = {dtype: torch.tensor([0.0, -math.inf], dtype=dtype, device="cpu").unbind() for dtype in FLOATS}


def to_additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A bool mask (True attends) as 0 and -inf in `dtype`. A float mask is returned as it is."""
    if mask.dtype != torch.bool:
        return mask
    if compat.eager_modes() and mask.is_cpu and (type(mask) is Tensor or compat.is_plain(mask)):
        zero, minus_infinity = _SCALARS[dtype]
        return torch.where(mask, zero, minus_infinity)
    return torch.where(mask, torch.zeros((), dtype=dtype, device=mask.device), -math.inf)


def to_bool(mask: Tensor) -> Tensor:
    """True where a mask lets a query attend. In a kernel, a fill near float32's minimum may become -inf."""
    if mask.dtype == torch.bool:
        return mask
    return mask > (-1e38 if mask.dtype in (torch.float32, torch.bfloat16) else -math.inf)


def combine(mask: Tensor | None, visible: Tensor | None) -> Tensor | None:
    """A bool or float mask that also hides what the bool mask `visible` hides."""
    if mask is None or visible is None:
        return visible if mask is None else mask
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -math.inf)
