"""The one way to split a call: into blocks, which are ranges of its batch, heads, queries and keys."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import compat
from .._core.band import Band
from .._core.call import Call, SinkKeys

Tensors = Sequence[Tensor]


class Block(NamedTuple):
    batch: range
    heads: range  # The query heads that `kv_heads` serve.
    kv_heads: range
    queries: range
    keys: range
    band: Band  # It counts from the block's own first query and first key.

    def rows(self) -> int:
        """The number of rows of the output that this block adds to."""
        return len(self.batch) * len(self.heads) * len(self.queries)

    def narrowed(self, start: int, stop: int, first: int, last: int) -> "Block":
        """This block's queries from `start` to `stop`, with its keys from `first` to `last`."""
        band = self.band.within(start, stop, first, last)
        return Block(*self[:3], self.queries[start:stop], self.keys[first:last], band)

    def transposed(self) -> "Block":
        """The block with queries and keys swapped."""
        return Block(*self[:3], self.keys, self.queries, self.band.transposed())

    def by_queries(self, size: int, multiple: int = 1) -> Iterator["Block"]:
        """Blocks of `size` queries, each with only the keys that it sees, which may be none.

        Where possible, hidden keys are added in front until `multiple` divides the number of keys.
        """
        for start in range(0, len(self.queries), size):
            stop = min(start + size, len(self.queries))
            first, last = self.band.key_range(start, stop, len(self.keys))
            yield self.narrowed(start, stop, max(first - (first - last) % multiple, 0), last)

    def by_keys(self, size: int) -> Iterator["Block"]:
        """Blocks of `size` keys, each with only the queries that see it, which may be none."""
        return (block.transposed() for block in self.transposed().by_queries(size))

    def by_heads(self, size: int) -> Iterator["Block"]:
        """Blocks of `size` KV heads."""
        group_size = len(self.heads) // len(self.kv_heads)
        for start in range(0, len(self.kv_heads), size):
            heads = self.heads[start * group_size : (start + size) * group_size]
            yield self._replace(heads=heads, kv_heads=self.kv_heads[start : start + size])

    def slice_queries(self, tensor: Any) -> Any:
        """This block's view of a tensor that broadcasts to (B, H, L, ...). A number or None is kept."""
        return _view(tensor, self.batch, self.heads, self.queries)

    def slice_keys(self, tensor: Any) -> Any:
        """This block's view of a tensor that broadcasts to (B, G, S, ...)."""
        return _view(tensor, self.batch, self.kv_heads, self.keys)

    def slice_mask(self, tensor: Any) -> Any:
        """This block's view of a tensor that broadcasts to (B, H, L, S)."""
        return _view(tensor, self.batch, self.heads, self.queries, self.keys)

    def slice_call(self, call: Call) -> Call:
        """The part of `call` that is this block, as a call on views."""
        query, key, value, mask, sink, _, scale, dropout_p, softcap, _, sink_keys = call
        query, key, value = self.slice_queries(query), self.slice_keys(key), self.slice_keys(value)
        mask, sink = self.slice_mask(mask), self.slice_queries(sink)
        if sink_keys is not None:
            sink_key, sink_value = (_view(tensor, self.batch, self.kv_heads) for tensor in sink_keys[:2])
            sink_keys = SinkKeys(sink_key, sink_value, *map(self.slice_queries, sink_keys[2:]))
        return Call(query, key, value, mask, sink, self.band, scale, dropout_p, softcap, None, sink_keys)


def sequences(call: Call) -> list[Block]:
    """One block for each packed document, or else the whole call as one block."""
    (batch, heads, queries, _), (_, kv_heads, keys, _) = call.query.shape, call.key.shape
    shared = range(batch), range(heads), range(kv_heads)
    if call.packing is None:
        return [Block(*shared, range(queries), range(keys), call.band)]
    query_offsets, key_offsets = call.packing.host_offsets or call.packing.offsets.tolist()
    return [
        Block(*shared, range(start, stop), range(first, last), call.band.shifted(last - first - stop + start))
        for (start, stop), (first, last) in zip(pairwise(query_offsets), pairwise(key_offsets), strict=True)
    ]


def assemble(results: Tensors, blocks: Sequence[Block], parts: Iterator[Tensors]) -> Tensors:
    """Fill uninitialised (B, H, L, ...) tensors from each block's parts. A row in no block gets zeros."""
    shape = results[0].shape[:3]
    if blocks and not compat.may_overwrite():
        numbers = torch.arange(shape.numel(), device=results[0].device).view(shape)
        rows = torch.cat([block.slice_queries(numbers).flatten() for block in blocks])
        index = rows // (shape[1] * shape[2]), rows // shape[2] % shape[1], rows % shape[2]
        joined = (torch.cat([x.flatten(0, 2) for x in pieces]) for pieces in zip(*parts, strict=True))
        return [torch.zeros_like(x).index_put(index, y) for x, y in zip(results, joined, strict=True)]
    if sum(block.rows() for block in blocks) < shape.numel():
        results = [torch.zeros_like(x) for x in results]
    for block in blocks:
        for result, piece in zip(results, next(parts), strict=True):
            block.slice_queries(result).copy_(piece)
    return results


def _view(tensor: Any, *spans: range) -> Any:
    shape: Any = getattr(tensor, "shape", None)
    for dim, span in enumerate(spans if shape else ()):
        length = len(span)
        if shape[dim] != length and (shape[dim] != 1 or length == 0):  # A dimension of size 1 broadcasts.
            tensor = tensor.narrow(dim, span.start if length else 0, length)
    return tensor
