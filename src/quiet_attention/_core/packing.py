"""The document boundaries of a packed batch."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from . import compat
from .band import Band
from .checks import check_device, check_integer, check_tensor
from .host_cache import read_on_host

Limits = tuple[int, int, int, int]  # The numbers of queries and keys, and the most of each in one document.


class Packing(NamedTuple):
    """Documents that lie end to end. In each, the queries stand at the positions of its last keys."""

    offsets: Tensor  # (2, documents + 1), int32. The first row is `cu_seq_q`, and the second `cu_seq_k`.
    max_q: int
    max_k: int
    is_square: bool  # Every document is known to have as many queries as keys.
    host_offsets: list[list[int]] | None = None  # The values of `offsets`, if the host could read them.

    def mask(self, band: Band, queries: int, keys: int, device: torch.device) -> Tensor:
        """(1, 1, L, S), True within a document and the band. It reads no offset on the host."""
        offsets = self.offsets.to(device, torch.int64)
        query_documents, query_positions = _locate(offsets[0], queries)
        key_documents, key_positions = _locate(offsets[1], keys)
        visible = query_documents.unsqueeze(-1) == key_documents
        if not band.is_full():
            visible = visible & band.visible(query_positions, key_positions)
        return visible[None, None]

    def fully_masked_rows(self, band: Band, queries: int, device: torch.device) -> Tensor:
        """(L,), True for a query that sees no key of its document."""
        offsets = self.offsets.to(device, torch.int64)
        documents, positions = _locate(offsets[0], queries)
        keys = offsets[1].diff()[documents]
        first, last = band.key_ranges(positions + keys, keys)
        return first >= last


def _locate(offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Each token's document, and its position counted back from that document's end."""
    tokens, ends = torch.arange(total, device=offsets.device), offsets[1:]
    if compat.exporting():  # ONNX has no sorted search.
        documents = (tokens.unsqueeze(-1) >= ends).sum(-1)
    else:
        documents = torch.searchsorted(ends.contiguous(), tokens, right=True)
    return documents, tokens - ends[documents]


def make_packing(cu_seq_q: Tensor, cu_seq_k: Tensor, limits: Limits, device: torch.device) -> Packing:
    """Check the offsets against the numbers of tokens. Their values are checked wherever they can be read."""
    for name, cu_seq in (("cu_seq_q", cu_seq_q), ("cu_seq_k", cu_seq_k)):
        check_tensor(name, cu_seq)
        if cu_seq.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32 or int64, got {cu_seq.dtype}")
        if cu_seq.ndim != 1 or cu_seq.shape[0] == 0:
            raise ValueError(f"{name} must have shape (documents + 1,), got {tuple(cu_seq.shape)}")
        if not cu_seq.is_cpu:
            check_device(name, cu_seq, device)
    check_device("cu_seq_k", cu_seq_k, cu_seq_q.device)
    if cu_seq_q.shape != cu_seq_k.shape:
        raise ValueError(
            "cu_seq_q and cu_seq_k must describe the same number of documents, "
            f"got shapes {tuple(cu_seq_q.shape)} and {tuple(cu_seq_k.shape)}"
        )
    max_q, max_k = check_integer("max_q", limits[2]), check_integer("max_k", limits[3])
    offsets = torch.stack([cu_seq_q, cu_seq_k])
    if torch.compiler.is_compiling() and not compat.exporting():
        if compat.on_accelerator(offsets):
            _assert_on_device(offsets, limits)
        else:
            offsets = _checked_offsets(offsets, list(limits))
    values = None
    if compat.readable(offsets):  # Not during capture, since a CUDA graph is replayed with other offsets.
        values = read_on_host("offsets", offsets.tolist, cu_seq_q, cu_seq_k)
    if values is not None:
        _check_values(values, limits)
    is_square = cu_seq_q is cu_seq_k or (values is not None and values[0] == values[1])
    return Packing(offsets.int(), max_q, max_k, is_square, values)


def _check_values(values: list[list[int]], limits: Sequence[int]) -> None:
    for side, offsets, total, longest in zip("qk", values, limits[:2], limits[2:], strict=True):
        if offsets[0] != 0 or offsets[-1] != total:
            got = f"{offsets[0]} to {offsets[-1]}"
            raise ValueError(f"cu_seq_{side} must run from 0 to the number of tokens, {total}, got {got}")
        for start, stop in pairwise(offsets):
            if stop < start:
                raise ValueError(f"cu_seq_{side} must not decrease, got {start} followed by {stop}")
        needed = max((stop - start for start, stop in pairwise(offsets)), default=0)
        if longest < needed:
            raise ValueError(f"max_{side} must be at least the longest document, {needed}, got {longest}")


def _assert_on_device(offsets: Tensor, limits: Limits) -> None:
    """The same check for a compiled graph on an accelerator, where the host must not wait."""
    for side, row, total, longest in zip("qk", offsets, limits[:2], limits[2:], strict=True):
        valid = (row[0] == 0) & (row[-1] == total) & ((row.diff() >= 0) & (row.diff() <= longest)).all()
        compat.assert_in_graph(
            valid, f"cu_seq_{side} must rise from 0 to the number of tokens, in steps of at most max_{side}"
        )


@torch.library.custom_op(  # type: ignore[call-overload]  # torch 2.9 takes `tags` but does not declare it
    "quiet_attention::checked_offsets", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _checked_offsets(offsets: Tensor, limits: list[int]) -> Tensor:
    """The same check, each time that a compiled graph runs with offsets on the CPU."""
    _check_values(offsets.tolist(), limits)
    return offsets.clone()


_checked_offsets.register_fake(lambda offsets, *limits: torch.empty_like(offsets))
