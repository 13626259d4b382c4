"""Where the tokens of one forward pass stand behind an absorbed prefix, and which keys they may see.

A row's idle tokens are hidden like padding, and its text is numbered from the end of the stored prefix. So
the text computes the same with and without the prefix in front of it.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from ..._core import compat
from ..._core.band import Band, combine
from .. import _masks
from . import cache as _cache
from . import rotary
from . import rows as _rows
from .cache import Start
from .rows import Tokens

Faults = dict[str, Tensor]  # By the message to raise, flags (B, L) for the tokens that are at fault.
SOFT = "quiet_soft_tokens"  # The keyword for the number of slots that peft's soft prompt takes in front.

PARTIAL_PREFIX = (
    "a row that begins with the first token of the absorbed prefix must go on with the rest of it, {}: "
    "pass the whole conversation, with the system prompt that was absorbed"
)
_LATE_POSITIONS = (
    "position_ids must count from 0 in a row that begins with the absorbed prefix, got later positions"
)
_PACKED_CACHE = "a cache must hold one document in each row that begins with the absorbed prefix, got several"
_STOCK_CACHE = (
    "the cache must be filled by the absorbed model, got one that holds the stock model's keys for the "
    "prefix, which would count twice: run the prompt through the absorbed model"
)
_WEIGHTED_PREFIX = (
    "attention_mask must show or hide the absorbed prefix for all heads alike, got a bias on it or heads "
    "that differ: leave the prefix out of the input and the mask, or do not absorb this model"
)
_DROPPED_KEYS = (
    "a windowed model's cache has dropped keys that padding brought back into the window: pass padding "
    "between the tokens of a row in a step of two or more tokens, outside compiled code"
)


class Placement(NamedTuple):
    """One forward pass. It reaches the layers as the keyword `quiet_placement`."""

    positions: Tensor  # (B or 1, L), counted from the start of the prefix.
    most_keys: int | None  # An upper bound on the number of keys, the prefix's included.
    # By the name of a rotary frequency buffer, the cosine and sine that rotate each query back, so that it
    # meets the prefix from at most one window away.
    rotations: dict[str, tuple[Tensor, Tensor]]
    window: int | None
    cached: Any = 0  # The slots that the cache held before this pass. A static cache gives a tensor.
    soft: int = 0  # The number of soft tokens.
    start: Start | None = None  # How the rows begin, with this pass counted.
    has_gaps: bool = False  # Whether hidden keys may lie between the real keys of a row.
    # The next three are (B, L), or None if the pass is known to have no idle token.
    idle: Tensor | None = None
    prefix: Tensor | None = None  # True for those idle tokens that are the prefix, and not padding.
    state_index: Tensor | None = None  # Which of the stored final states belongs to a token of the prefix.
    invalid: Tensor | None = None  # (B, L), the tokens that an exported graph makes NaN, as it cannot raise.
    # By type of layer, two flags (B, 1, L, P) for each query and stored key: whether the user's 4-D mask has
    # a column for that key, and whether it shows it.
    prefix_masks: dict[str, tuple[Tensor, Tensor]] | None = None

    def restrict(
        self, mask: Tensor | None, band: Band, query: Tensor, keys: int, packed: bool, may_slice: bool
    ) -> tuple[Tensor | None, Band, int]:
        """A layer's mask and band, less the idle keys and those outside the window.

        If `may_slice` is set, the idle keys may be left in the mask. The last result then says how many
        leading keys to cut off, which keeps the call on the kernels that take no mask.
        """
        assert self.start is not None
        queries, skip, cut = query.shape[2], self.start.skip, 0
        if skip != 0 and not packed:  # Among packed documents, the idle tokens are documents of their own.
            dropped = self.cached + queries - keys  # A sliding layer no longer has its first keys.
            if may_slice and skip is not None and skip < self.cached + queries:
                cut = max(skip - max(dropped, 0), 0)
            else:
                mask = combine(mask, self._active_keys(keys, dropped).to(query.device))
        if self.window is None or compat.statically_true(keys <= self.window):
            return mask, band, cut
        if mask is not None and (queries == 1 or mask.shape[2] != 1 or self.has_gaps):
            # Padding takes no place in the window, so count the visible keys that follow each key.
            mask = combine(mask, band.mask(queries, keys, query.device))
            assert mask is not None
            real = _masks.as_bool(mask).int()
            later = real.sum(3, keepdim=True, dtype=torch.int32) - real.cumsum(3, dtype=torch.int32)
            return combine(mask, later < self.window), band, cut
        high = keys - queries if band.high is None else band.high
        low = high - self.window + 1
        return mask, Band(low if band.low is None else max(low, band.low), high), cut

    def fill_idle(self, x: Tensor) -> Tensor:
        """`x` (B, L, ...) with each row's last token in place of its idle ones, or zeros if all are idle.

        This is done to a layer's input and to its attention's output. Idle tokens then repeat the last
        token's activations, and widen no tensor's range. Zeros alone would still make outliers in GPT-2.
        """
        if self.idle is None or x.shape[:2] != self.idle.shape:
            return x
        idle = self.idle.to(x.device)[(..., *[None] * (x.ndim - 2))]
        return torch.where(idle, x[:, -1:].detach().masked_fill(idle[:, -1:], 0.0), x)

    def with_stored_states(self, hidden: Tensor, states: Tensor) -> Tensor:
        """The decoder's output (B, L, D), with the stored `states` (P, D) where the rows hold the prefix."""
        assert self.prefix is not None and self.state_index is not None
        stored = states.to(hidden.device, hidden.dtype)[self.state_index.to(hidden.device)]
        hidden = torch.where(self.prefix.to(hidden.device)[..., None], stored, hidden)
        return hidden if self.invalid is None else hidden.masked_fill(self.invalid[..., None], math.nan)

    def _active_keys(self, keys: int, dropped: Any) -> Tensor:
        """(B, 1, 1, S), False for the idle keys of a layer that has dropped its first `dropped` slots."""
        assert self.start is not None
        slots = torch.arange(keys, device=self.start.stop.device)
        slots = torch.maximum(slots, slots + dropped)  # `dropped` is negative while a static cache has room.
        active = (slots < self.soft) | (slots >= self.start.stop)
        if self.prefix is not None:  # Each packed document of a row may begin with the prefix.
            in_prefix = self.prefix[:, (slots - self.cached).clamp(0, self.prefix.shape[1] - 1)]
            active = active & ~(in_prefix & (slots >= self.cached))
        return active[:, None, None]


class _Input(NamedTuple):
    """What a pass's arguments say of its tokens. The tensors are (B or 1, L), but for `slots`, (L,)."""

    cache: Any
    cached: Any
    soft: int
    slots: Tensor
    masks: dict[str, Tensor | None]
    before: Start
    rows: Tokens
    is_packed: bool


def place(decoder: Any, tokens: Tensor, cache: Any, uses_cache: bool, kwargs: dict[str, Any]) -> Placement:
    """Read the decoder's arguments, and change `kwargs` to match. `tokens` are its ids or embeddings."""
    absorbed, stored = decoder.absorbed, len(decoder.absorbed.prefix)
    if cache is not None and not isinstance(cache, Cache):
        # This is continuous batching, whose prompts had the prefix taken off as they were added.
        return _at_positions(decoder, kwargs["position_ids"] + stored, None)
    given = _read_input(tokens, cache, uses_cache, kwargs)
    _, cached, soft, slots, masks, before, rows, _ = given

    # For each token, count the tokens of its document that are the prefix, and the slots in front of those.
    count, leading = rows.if_continuing(before.held), rows.if_continuing(before.stop - before.held - soft)
    if rows.begins is not None:
        leading = leading + rows.document_sum(rows.begins * slots)
    is_decode_step = tokens.shape[1] == 1 and before.ready is not None and cached >= before.ready
    if not is_decode_step:
        prefix, matches, count = _find_prefix(decoder, tokens, rows, count)
        idle = prefix
        if rows.real is not None:
            padding = ~rows.real & (rows.rank >= 0) & (rows.rank < count.clamp(min=1))
            idle, leading = prefix | padding, leading + rows.document_sum(padding)

    placement: Placement
    placement, gaps, is_late = _number(decoder, given, kwargs.get("position_ids"), count, leading)
    faults: Faults = {}
    if absorbed.window is None and not soft and (mask := _main_mask(masks)) is not None and mask.ndim == 4:
        prefix_masks, faults[_WEIGHTED_PREFIX] = _read_prefix_masks(given, leading, count, stored)
        placement = placement._replace(prefix_masks=prefix_masks)
    if is_decode_step:
        _assert_on_device(faults)
        _fit_cache(cache, placement, gaps, None)
        return placement

    # The last token that stands for the prefix takes the state of the prefix's last token.
    state_index = torch.where(rows.rank < count - 1, rows.rank.clamp(0, stored - 1), stored - 1)
    start = before.after(idle, prefix, slots)
    placement = placement._replace(start=start, idle=idle, prefix=prefix, state_index=state_index)
    faults[PARTIAL_PREFIX.format(list(absorbed.prefix[: absorbed.given]))] = prefix & ~matches
    faults[_LATE_POSITIONS] = prefix & is_late
    faults[_PACKED_CACHE] = (before.held < 0).expand_as(prefix)
    return _finish(decoder, placement, given, faults, gaps, kwargs)


def _read_input(tokens: Tensor, cache: Any, uses_cache: bool, kwargs: dict[str, Any]) -> _Input:
    """Find the padding and the documents."""
    soft, length = kwargs.pop(SOFT, 0), tokens.shape[1]
    cached: Any = 0 if cache is None else _cache.cached_length(cache)
    is_static = isinstance(cached, Tensor)
    slots = torch.arange(length, device=tokens.device) + (cached.to(tokens.device) if is_static else cached)
    given = kwargs.get("position_ids"), kwargs.get("cu_seq_lens_q")
    position_ids, offsets = (None if x is None else x.to(slots.device) for x in given)
    masks = _rows.plain_masks(kwargs.get("attention_mask"))
    mask, total = _main_mask(masks), None if is_static or compat.exporting() else cached + length
    if mask is not None and total is not None and mask.ndim == 2 and mask.shape[1] < total:
        raise ValueError(f"attention_mask must cover all {total} tokens so far, got {mask.shape[1]}")
    # With no mask and no cache, transformers takes a jump in the positions for a new document. They also
    # jump behind a soft prompt, so there we pass a mask.
    jumps_split = kwargs.get("attention_mask") is None and not uses_cache
    if jumps_split and soft:
        kwargs["attention_mask"] = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    begins = _rows.document_starts(offsets, position_ids if jumps_split and not soft else None, length)
    before = _cache.load_start(cache, cached, soft, tokens)
    rows = _rows.read_mask(mask, slots, begins, before, soft)
    return _Input(cache, cached, soft, slots, masks, before, rows, begins is not None)


def _main_mask(masks: dict[str, Tensor | None]) -> Tensor | None:
    return masks.get("full_attention", next(iter(masks.values()), None))


def _number(decoder: Any, given: _Input, position_ids: Any, count: Tensor, leading: Tensor) -> Any:
    """Number the text from the end of the stored prefix.

    The second result counts, for each token, the hidden keys between it and the first real key of its row.
    The third says where `position_ids` run ahead of the tokens.
    """
    (cache, cached, soft, slots, _, before, rows, _), stored = given, len(decoder.absorbed.prefix)
    unpadded = numbers = rows.rank + soft
    if position_ids is not None:  # They may count the padding in front, which would move the text away.
        position_ids = position_ids.to(slots.device)
        numbers = position_ids - (position_ids - unpadded).clamp(min=0).minimum(leading)
    positions = (numbers + stored - (count * (rows.rank >= 0) if soft else count)).clamp(min=0)
    gaps = None
    if decoder.absorbed.window is not None and (soft or rows.real is not None):
        gaps = slots - unpadded + (count if soft else -leading)
        if rows.real is not None:
            gaps = (gaps + (~rows.real).long()) * ((rows.rank > count) | rows.real).long()
    length = slots.shape[0]
    keys = sum(cache.get_mask_sizes(length, 0)) if isinstance(cached, Tensor) else cached + length
    placement = _at_positions(decoder, positions, stored + keys)._replace(cached=cached, soft=soft)
    return placement._replace(start=before, has_gaps=gaps is not None), gaps, numbers != unpadded


def _finish(
    decoder: Any, placement: Placement, given: _Input, faults: Faults, gaps: Any, kwargs: Any
) -> Placement:
    """Report the faults of a pass that may hold the prefix. A prompt may wait for the device to do so."""
    (cache, cached, soft, slots, masks, before, rows, packed), absorbed = given, decoder.absorbed
    idle, prefix, offsets, most_gaps = placement.idle, placement.prefix, kwargs.get("cu_seq_lens_q"), None
    assert idle is not None and prefix is not None
    if before.ready is None:  # Otherwise this model is known to have filled the cache.
        is_stock = _cache.begins_with(cache, decoder._quiet_last[0].value[0, 0], _main_mask(masks))
        if is_stock is not None:
            faults[_STOCK_CACHE] = (is_stock.to(slots.device) & (before.held == 0)).expand_as(prefix)
    is_first = isinstance(cached, int) and (cached <= soft or before.ready is not None)
    if (slots.shape[0] > 1 or is_first) and compat.readable(idle) and not compat.transforming():
        whole = absorbed.given or len(absorbed.prefix)
        placement, has_several, most_gaps = _read_on_host(placement, rows, whole, faults, gaps)
        # Attention takes offsets as packing even if they hold one document, so its prefix is split off too.
        packed = packed and (has_several or offsets is not None) and placement.prefix is not None
    elif compat.exporting():
        fault_count: Any = sum(flags.long() for flags in faults.values())
        placement = placement._replace(invalid=rows.document_sum(fault_count) > 0)
    else:
        _assert_on_device(faults)
    _fit_cache(cache, placement, gaps, most_gaps)
    if not packed:
        return placement
    # Make each packed document's prefix a document of its own. The text begins behind the stored prefix, so
    # with the prefix one position later than that, transformers sees a jump between the two.
    if offsets is not None and kwargs.get("cu_seq_lens_k") is not None:
        kwargs["cu_seq_lens_q"] = kwargs["cu_seq_lens_k"] = _rows.split_documents(offsets, idle[0])
    return placement._replace(positions=placement.positions.masked_fill(prefix, len(absorbed.prefix) + 1))


def _at_positions(decoder: Any, positions: Tensor, most_keys: int | None) -> Placement:
    """A placement that says no more than where the queries stand."""
    absorbed, rotations = decoder.absorbed, {}
    for name in decoder._quiet_frequencies:
        back = (len(absorbed.prefix) + (absorbed.window or 0) - 1 - positions).clamp(max=0)
        rotations[name] = rotary.cos_sin(back.unsqueeze(1), decoder.get_buffer(name))
    return Placement(positions, most_keys, rotations, absorbed.window)


def _find_prefix(
    decoder: Any, tokens: Tensor, rows: Tokens, in_cache: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens that are in the prefix's place, those that match it, and their number in each document.

    A document has the prefix if it begins with its first token, or if the cache has `in_cache` of them.
    """
    absorbed = decoder.absorbed
    ids = absorbed.prefix[: absorbed.given]
    if len(ids) == 1:  # This needs no copy to the device.
        expected = torch.full((1,), ids[0], device=tokens.device)
    else:
        expected = torch.tensor(ids, device="cpu").to(tokens.device, non_blocking=True)
    index = rows.rank.clamp(0, len(ids) - 1)
    if tokens.ndim == 2:
        matches = tokens == expected[index]
    else:
        embeddings = decoder.get_input_embeddings()(expected[None])[0].detach()
        embeddings = embeddings.to(tokens.device, tokens.dtype)[index]
        # The caller's may have been rounded to half precision on the way.
        matches = ((tokens - embeddings).abs() <= embeddings.abs() / 128 + 1e-7).all(2)
    in_reach = index == rows.rank if rows.real is None else (index == rows.rank) & rows.real
    matches = matches & in_reach
    count = (rows.document_sum(matches & (rows.rank == 0)) + in_cache > 0).long() * (absorbed.given or 1)
    if absorbed.given is None:
        count = torch.where(rows.document_sum(matches) + in_cache == len(ids), len(ids), count)
    return in_reach & (rows.rank < count), matches, count


def _read_prefix_masks(given: _Input, leading: Tensor, count: Tensor, stored: int) -> tuple[Any, Tensor]:
    """`Placement.prefix_masks`, and the queries whose mask does more to the prefix than show or hide it.

    A document's prefix has `count` tokens behind `leading` slots. Of the `stored` keys, those that the search
    added have no token, and go with the last one.
    """
    masks, rows, slots = given.masks, given.rows, given.slots
    assert rows.real is not None
    is_text = (rows.real & (count > 0) & (rows.rank >= count))[..., None]
    ranks = torch.arange(stored, device=slots.device)
    prefix_slots = leading[..., None] + ranks.minimum(count[..., None] - 1)
    found, is_weighted = {}, torch.zeros_like(rows.real)
    for name, mask in masks.items():
        if mask is None or mask.ndim != 4:
            continue
        columns = prefix_slots - _rows.first_column(mask.shape[3], slots)
        columns, has_column = torch.broadcast_tensors(columns, is_text & (columns >= 0))
        index = columns.clamp(0, mask.shape[3] - 1)[:, None].expand(-1, mask.shape[1], -1, -1)
        entries = mask.to(slots.device).expand(*index.shape[:3], -1).gather(3, index)
        visible = _masks.as_bool(entries)
        is_plain = visible if entries.dtype == torch.bool else entries == 0
        is_weighted = is_weighted | (has_column & visible.any(1) & ~is_plain.all(1)).any(2)
        found[name] = has_column[:, None], visible[:, :1]
    return found, is_weighted


def _read_on_host(
    placement: Placement, rows: Tokens, whole: int, faults: Faults, gaps: Tensor | None
) -> tuple[Placement, bool, int]:
    """Synchronize with the device once, raise for any fault, and drop what this pass does not need.

    A complete prefix has `whole` tokens. The other results say whether a row has several documents, and the
    most hidden keys that lie among a row's real ones.
    """
    start, idle = placement.start, placement.idle
    assert start is not None and idle is not None
    zero = start.stop.new_zeros(1)
    tensors = {
        "idle": idle,
        "has prefix": start.held != 0,
        "packed cache": start.held < 0,
        "stop": start.stop,
        "rows differ": start.stop != start.stop[:1],
        "ready": start.stop + (start.held < whole),
        "several": zero if rows.begins is None else rows.begins[:, 1:].sum(1),
        "gaps": zero if gaps is None else gaps,
        **faults,
    }
    most = dict(zip(tensors, torch.stack([x.long().amax() for x in tensors.values()]).tolist(), strict=True))
    for message in faults:
        if most[message]:
            raise ValueError(message)
    rows_agree = not (most["rows differ"] or placement.soft or most["packed cache"])
    skip = 0 if not most["has prefix"] else most["stop"] if rows_agree else None
    start = start._replace(ready=None if most["packed cache"] else most["ready"], skip=skip)
    if not most["idle"]:
        placement = placement._replace(idle=None, prefix=None, state_index=None)
    return placement._replace(start=start, has_gaps=most["gaps"] > 0), most["several"] > 0, most["gaps"]


def _fit_cache(cache: Any, placement: Placement, gaps: Tensor | None, most_gaps: int | None) -> None:
    """Make a sliding cache keep a whole window of real keys. It grows only if the host knows `most_gaps`."""
    if gaps is None or placement.window is None or (size := _cache.window_size(cache)) is None:
        return
    if most_gaps is None and not compat.statically_true(placement.cached < size):
        _assert_on_device({_DROPPED_KEYS: gaps > size - placement.window})
    elif most_gaps is not None and placement.window + most_gaps > size:
        _cache.widen(cache, placement.window + most_gaps)


def _assert_on_device(faults: Faults) -> None:
    for message, flags in () if compat.exporting() or compat.transforming() else faults.items():
        compat.assert_in_graph(~flags.any(), message)


def refuse(flags: Tensor, message: str) -> None:
    """Raise if any flag is set: on the host if it may read them, and else by an assertion on the device."""
    if not compat.readable(flags) or compat.transforming():
        _assert_on_device({message: flags})
    elif flags.any():
        raise ValueError(message)
