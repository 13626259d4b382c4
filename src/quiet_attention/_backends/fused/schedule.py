"""Which blocks a kernel is called on. On the CPU, an estimate of the time decides whether to split a call."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import compat
from ..._core.call import Call
from ..blocks import Block, sequences

KeyRanges = tuple[tuple[int, int], ...]  # A start and a stop for each row of the batch.

_MIN_CAUSAL_QUERIES = 192  # With fewer queries, the CPU kernel loses more on small blocks than they save.
_IS_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
# A block's keys are rounded up to a multiple of this, since a partly filled SIMD vector is slow.
_SIMD_WIDTH = 8 if _IS_AVX2 else 16
_GPU_BLOCK_QUERIES = 1024

# Work is counted in logits times the head width. One thread does about 2**24 of it in a millisecond.
_CALL_COST = 2**20  # The Python around one block takes as long as this much work.
_MIN_WORK = 3 * 2**23  # With less work for each thread, reading the mask would cost over 3% of the time.
# Setting up a row of a block and copying its results take as long as this many keys. AVX-512 makes the keys
# faster but not the rows. Other processors get its figure too, which is the one that splits fewer calls.
_COPY_COST = 32 if _IS_AVX2 else 68
_MAX_TIME_RATIO = 0.95  # Blocks are used only if their estimated time is under this share of one call's.
_MAX_EXTRA_MEMORY = 0.28  # One block's results may add this share to the memory of the whole call's.


def blocks_may_be_faster(call: Call) -> bool:
    """Whether blocks might beat one call. The answer is cached, so it must hold for twice the keys too."""
    is_short = compat.true_without_guard(call.query.shape[2] < _MIN_CAUSAL_QUERIES)
    if call.mask is None and (call.band.is_full() or is_short):
        return False
    return not compat.true_without_guard(2 * _work(call) < _MIN_WORK)


def _work(call: Call) -> int:
    # A decode step takes as long to read its keys as eight queries take to compute on them.
    batch, heads, queries, width = call.query.shape
    return batch * heads * (queries + 7) * call.key.shape[2] * width


def schedule(call: Call, backward: bool) -> Sequence[Block] | None:
    """The blocks that hold every visible key, or None if one call on the whole is best."""
    query, mask, threads = call.query, call.mask, torch.get_num_threads()
    if compat.on_accelerator(query):  # Only windows and documents are split here, and the mask is never read.
        parts, size = sequences(call), _GPU_BLOCK_QUERIES
        plans = ([x] if x.band.is_full_or_causal() else x.by_queries(size, _SIMD_WIDTH) for x in parts)
        return [block for plan in plans for block in plan if block.queries and block.keys]
    may_run_whole, work = call.packing is None and call.band.is_full_or_causal(), _work(call)
    # Each row of the batch may become a block, so it must have more work than a call costs.
    is_large = work >= _MIN_WORK * threads and work >= 2 * _CALL_COST * query.shape[0]
    # With wider vectors than AVX2's, skipping the future pays in a forward pass only at these lengths.
    may_pay = backward or _IS_AVX2 or mask is not None or (threads == 1 and 256 < query.shape[2] <= 512)
    if may_run_whole and not (is_large and may_pay):
        return None
    key_ranges: KeyRanges = ()
    if is_large and mask is not None and compat.is_plain(mask) and compat.readable(mask):
        key_ranges = _unmasked_key_ranges(mask)
    rows = query.shape[:3].numel()
    result_rows = 2 * (rows + call.key.shape[:3].numel()) if backward else rows
    most_rows = _MAX_EXTRA_MEMORY * result_rows if may_run_whole else None
    planner = _Planner(backward, query.element_size() == 2, query.shape[3], threads, rows, most_rows)
    return _fastest_plan(planner, tuple(sequences(call)), key_ranges, may_run_whole)


def _unmasked_key_ranges(mask: Tensor) -> KeyRanges:
    """For each row of the batch, the range from the first to the last key that the mask shows to a query."""
    keys, hidden = mask.shape[3], -math.inf
    if mask.dtype == torch.bool:
        mask, hidden = mask.view(torch.uint8), 0  # Bytes are reduced faster than bools.
    # A bias for each head is slow to read. If its first and last keys are visible, no key can be skipped.
    if keys == 1 or (mask.shape[1] > 1 and mask[..., :: keys - 1].amax((1, 2)).min() > hidden):
        return ()
    shown, key_ranges = (mask.amax((1, 2)) != hidden).view(torch.uint8), []
    for first, after in zip(shown.argmax(1).tolist(), shown.flip(1).argmax(1).tolist(), strict=True):
        last = min(keys - after + (after - keys) % _SIMD_WIDTH, keys)
        key_ranges.append((max(first - (first - last) % _SIMD_WIDTH, 0), last))
    return tuple(key_ranges)


@lru_cache(maxsize=16)  # Every layer of a model needs the same plan.
def _fastest_plan(
    planner: "_Planner", parts: tuple[Block, ...], key_ranges: KeyRanges, may_run_whole: bool
) -> Sequence[Block] | None:
    """Compare the plan that skips keys by position with one that also skips each row's padding."""
    plans = [planner.blocks(parts)]
    if key_ranges:
        unpadded, start = [], 0
        for key_range, rows in groupby(key_ranges):  # Neighbouring rows with one range share a block.
            stop = start + len(list(rows))
            block = parts[0].narrowed(0, len(parts[0].queries), *key_range)
            unpadded.append(block if len(key_ranges) == 1 else block._replace(batch=range(start, stop)))
            start = stop
        plans.append(planner.blocks(unpadded))
    best = min(plans, key=planner.time)
    return None if may_run_whole and planner.time(best) > _MAX_TIME_RATIO * planner.time(parts) else best


class _Planner(NamedTuple):
    """A cost model of the CPU kernel, and the ways to split a call that it chooses among."""

    backward: bool
    is_half: bool
    width: int
    threads: int
    rows: int  # The number of rows in the whole output.
    max_block_rows: float | None  # The most rows that one block's results may have.

    def blocks(self, parts: Sequence[Block]) -> list[Block]:
        """Each of `parts` in one piece or split along its band, whichever is faster."""
        chosen = []
        for part in parts:
            for block in part.by_keys(len(part.keys) or 1):  # This only drops the queries that see no key.
                plans = [[block]] if block.band.is_full_or_causal() else []
                if self._may_split(block):
                    plans.append(self._split(block))
                limited = ([piece for x in plan for piece in self._limit_memory(x)] for plan in plans)
                chosen += min(limited, key=self.time)
        return chosen

    def _may_split(self, block: Block) -> bool:
        if not block.band.is_causal():
            return not block.band.is_full()
        # In half precision, the sums over blocks would be rounded once more, or need float32 copies.
        return len(block.queries) >= _MIN_CAUSAL_QUERIES and not self.is_half

    def _split(self, block: Block) -> list[Block]:
        """Small blocks waste less on hidden keys, and large ones run the kernel better."""
        (low, high), queries, keys = block.band, len(block.queries), len(block.keys)
        window = keys if low is None or high is None else high - low
        if self.backward and not self.is_half and keys < 2 * queries:
            return list(block.by_keys(96 if window < 384 else 128 if window < 768 else 192))
        # The last blocks are the largest. When they come first, the others can reuse their mask.
        return list(block.by_queries(64 if window < 768 else 256, _SIMD_WIDTH))[::-1]

    def _limit_memory(self, block: Block) -> list[Block]:
        """The block, split by heads if its results would take too much memory. An empty block is dropped."""
        if not (block.queries and block.keys):
            return []
        rows, key_rows = block.rows(), 0
        if self.backward:
            key_rows = 2 * len(block.batch) * len(block.kv_heads) * len(block.keys)
        # If a block has every query, its output or `dq` becomes the whole call's, and costs nothing more.
        if self.max_block_rows is None or (rows == self.rows and key_rows <= self.max_block_rows):
            return [block]
        pieces = math.ceil((rows + key_rows) / self.max_block_rows)
        return list(block.by_heads(max(len(block.kv_heads) // pieces, 1)))

    def time(self, blocks: Sequence[Block]) -> float:
        """An estimate of the time that the blocks take, in units of work."""
        # Copies are bound by memory, so they gain less from threads than the kernel does.
        total, copy = 0.0, _COPY_COST / math.sqrt(self.threads)
        for batch, heads, kv_heads, queries, keys, band in blocks:
            rows, columns = len(queries), len(keys)
            if band.is_causal():  # The kernel skips keys only in whole blocks of 512.
                columns = min(columns, (rows + 512) // 2)
            # The kernel takes this many queries at a time, and reading their keys costs as much as 8 more.
            step = min(rows, 256 if rows >= 768 else 64 if rows >= 192 else 32)
            work = len(batch) * len(heads) * rows * (1 + 8 / step) * self.width
            # Forward shares those steps among the threads, and backward only the KV heads.
            tasks = len(batch) * (len(kv_heads) if self.backward else len(heads) * math.ceil(rows / step))
            busy_threads = tasks / math.ceil(tasks / self.threads)
            total += _CALL_COST + work * (columns * (2 if self.backward else 1) / busy_threads + copy)
        return total
