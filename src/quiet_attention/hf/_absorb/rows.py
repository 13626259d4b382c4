"""Reads from a mask which tokens are padding, and where each of the others stands in its document.

Nothing here reads a tensor on the host, so it all runs in compiled and exported graphs too.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _masks
from .cache import Start


class Tokens(NamedTuple):
    """The tokens of one forward pass. Each tensor is (B or 1, L)."""

    real: Tensor | None  # False for padding. None if there is none.
    rank: Tensor  # The number of real tokens before this one in its document. Soft tokens are negative.
    begins: Tensor | None  # True where a document begins. None if each row is one document.

    def document_sum(self, counts: Tensor) -> Tensor:
        """For each token, the sum of `counts` (B, L) over its document's tokens in this pass."""
        counts = counts.long()
        if self.begins is None:
            return counts.sum(1, keepdim=True)
        documents, counts = torch.broadcast_tensors(self.begins.long().cumsum(1), counts)
        sums = F.pad(torch.zeros_like(counts), (0, 1))
        return sums.scatter_add(1, documents, counts).gather(1, documents)

    def if_continuing(self, counts: Tensor) -> Tensor:
        """`counts` (B, 1) for the tokens that continue the cache's document, and 0 for the others."""
        return counts if self.begins is None else counts * (self.begins.long().cumsum(1) == 0)


def plain_masks(mask: Any) -> dict[str, Tensor | None]:
    """A mask in any form that transformers takes, as a 2-D or 4-D tensor for each type of layer."""
    masks = mask if isinstance(mask, dict) else dict.fromkeys(("full_attention", "sliding_attention"), mask)
    return {name: _masks.padding_or_dense(x) if isinstance(x, Tensor) else None for name, x in masks.items()}


def read_mask(mask: Tensor | None, slots: Tensor, begins: Tensor | None, start: Start, soft: int) -> Tokens:
    """The tokens at `slots` (L,), under one of the `plain_masks`."""
    real, before = None, slots[None]
    if mask is not None and mask.ndim == 2:
        visible = (mask.to(slots.device) != 0).long()
        real = visible[:, slots] != 0
        before = visible.cumsum(1)[:, slots] - real.long()
    elif mask is not None and mask.ndim == 4:
        real, before, firsts = _read_dense(_masks.as_bool(mask.to(slots.device)).any(1), slots, start, soft)
        begins = firsts if begins is None else begins | firsts
    rows = Tokens(real, before - soft, begins)
    return rows if begins is None else rows._replace(rank=rows.rank - rows.document_sum(begins * before))


def first_column(keys: int, slots: Tensor) -> Tensor:
    """The slot of the first column of a 4-D mask. It is over 0 once a sliding window has dropped keys."""
    return (slots[-1] + 1 - keys).clamp(min=0)


def _read_dense(visible: Tensor, slots: Tensor, start: Start, soft: int) -> tuple[Tensor, Tensor, Tensor]:
    """From a mask (B, L, S): the real tokens, how many come before each, and which begin a document.

    A real token sees itself, and one that begins a document sees nothing earlier.
    """
    keys = visible.shape[2]
    columns = torch.arange(keys, device=slots.device) + first_column(keys, slots)
    real = (visible & (columns == slots[:, None])).any(2)
    begins = real & ~(visible & (columns < slots[:, None])).any(2)
    cached_text = visible.any(1) & (columns >= start.stop) & (columns < slots[0])
    # Cached text that is older than every visible key has left a sliding window, and still counts.
    older = (torch.where(cached_text, columns, slots[0]).amin(1, keepdim=True) - start.stop).clamp(min=0)
    cached = slots[0].clamp(max=soft) + start.held + older + cached_text.sum(1, keepdim=True)
    return real, cached + real.long().cumsum(1) - real.long(), begins


def document_starts(offsets: Tensor | None, positions: Tensor | None, length: int) -> Tensor | None:
    """Where packed documents begin, by `cu_seq_lens_q`, or else by the jumps in the positions."""
    if offsets is not None:
        flags = torch.zeros(length + 1, dtype=torch.bool, device=offsets.device)
        return flags.index_fill(0, offsets.long().clamp(0, length), True)[None, :length]
    if positions is None or positions.ndim != 2:
        return None
    return positions != torch.cat([positions[:, :1] - 1, positions[:, :-1]], 1) + 1


def split_documents(offsets: Tensor, idle: Tensor) -> Tensor:
    """The offsets with each document's idle tokens (L,) as a document of their own, which no text sees."""
    ends = offsets.to(idle.device, torch.long)
    counts = F.pad(idle.long().cumsum(0), (1, 0))[ends.clamp(0, len(idle))]
    pairs = torch.stack([ends[:-1], ends[:-1] + counts[1:] - counts[:-1]], 1)
    return torch.cat([pairs.flatten(), ends[-1:]]).to(offsets.dtype)
