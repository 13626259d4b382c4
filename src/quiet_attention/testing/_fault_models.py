"""Models of known faults. Each says what an implementation with that fault would compute.

A model is given a case and its correct oracle, and yields an altered oracle for each form that the fault can
take. A failure is put down to the fault if its numbers agree with one of them. Where two faults explain the
same failures, the one that comes first in this file is named.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ._arguments import Array
from ._case import HALF, Case, oracle_of, rounded, roundoff
from ._oracle import AttentionOracle, Oracle, finite_or_zero, row_max, row_sum

Predictions = Iterator[Oracle]
Model = Callable[[Case, Any], Predictions]

_TILES = (8, 16, 32, 64, 128, 256, 512, 1024)


class ModelledFault(NamedTuple):
    name: str
    description: str
    model: Model
    needs: str | None = None  # The model applies only to cases with this argument. "query" means attention.
    backward: bool = False  # The output is right, and only gradients are wrong.
    gives_zeros: bool = False  # It may be suspected from an output of all zeros, which fits many faults.


MODELLED_FAULTS: list[ModelledFault] = []


def _fault(name: str, description: str, **fields: Any) -> Callable[[Model], Model]:
    def register(model: Model) -> Model:
        MODELLED_FAULTS.append(ModelledFault(name, description, model, **fields))
        return model

    return register


def _without_sink(correct: Oracle) -> Oracle:
    return correct.replace(sink=-np.inf)


# The backward pass


@_fault("no-sink-gradient", "the sink gets no gradient", backward=True)
def _no_sink_gradient(case: Case, correct: Oracle) -> Predictions:
    yield correct.replace(sink_weight=0.0)


@_fault("sink-gradient-sign", "the sink's gradient has the wrong sign", backward=True)
def _sink_gradient_sign(case: Case, correct: Oracle) -> Predictions:
    yield correct.replace(sink_weight=-correct.sink_weight)


@_fault("no-lse-gradient", "no gradient flows through the log-sum-exp", backward=True)
def _no_lse_gradient(case: Case, correct: Oracle) -> Predictions:
    yield correct.replace(lse_slope=_without_sink(correct).weights)  # A softmax times a detached factor.
    yield correct.replace(lse_slope=0.0)  # A detached denominator.


@_fault("backward-drops-sink", "the backward pass is ordinary softmax's, without the sink", backward=True)
def _backward_drops_sink(case: Case, correct: Oracle) -> Predictions:
    yield _without_sink(correct)
    yield correct.replace(weights=_without_sink(correct).weights)


@_fault("no-softcap-gradient", "the backward pass omits the soft cap's slope", needs="softcap", backward=True)
def _no_softcap_gradient(case: Case, correct: AttentionOracle) -> Predictions:
    yield correct.replace(softcap_slope=1.0)


# The sink


@_fault("sink-dropped", "the sink is dropped: this is ordinary softmax")
def _sink_dropped(case: Case, correct: Oracle) -> Predictions:
    ordinary = _without_sink(correct)
    yield ordinary
    empty = row_max(correct.logits) == -np.inf
    if empty.any() and (~empty & (correct.sink > -np.inf)).any():
        # torch.softmax also makes a row with no visible key NaN.
        yield correct.replace(weights=np.where(empty, np.nan, ordinary.weights))
    if isinstance(correct, AttentionOracle) and "is_causal" in case.arguments and correct.key_length:
        # A zero key that is appended as the sink lies in most queries' future, so the causal mask hides it.
        yield correct.replace(sink=np.where(correct.distance[:, -1:] < 0, correct.sink, -np.inf))


@_fault("sink-counted-twice", "the sink is counted twice or more, as when every split of the keys adds it")
def _sink_counted_twice(case: Case, correct: Oracle) -> Predictions:
    keys = correct.logits.shape[-1]
    counts = {2, 3, 4, 8} | {math.ceil(keys / tile) for tile in _TILES}
    for count in sorted(counts - {0, 1}):
        yield correct.replace(sink=correct.sink + math.log(count))


@_fault("one-as-logit", "1 is used as the sink's logit, not as the term added to the denominator")
def _one_as_logit(case: Case, correct: Oracle) -> Predictions:
    yield correct.replace(sink=correct.sink + 1)
    yield correct.replace(sink=np.exp(correct.sink))


@_fault("one-after-max", "1 is added after the max is subtracted: the sink is not shifted with the logits")
def _one_after_max(case: Case, correct: Oracle) -> Predictions:
    top = finite_or_zero(row_max(correct.logits))
    for shift in (top, np.maximum(top, 0.0), np.maximum(top, correct.sink)):
        yield correct.replace(sink=correct.sink + shift)


@_fault("sink-ignored", "the sink argument is ignored: the sink is always 0", needs="sink")
def _sink_ignored(case: Case, correct: Oracle) -> Predictions:
    yield correct.replace(sink=0.0)


@_fault("sink-scaled", "the sink is multiplied by the scale", needs="query")
def _sink_scaled(case: Case, correct: AttentionOracle) -> Predictions:
    yield correct.replace(sink=correct.sink * correct.scale)


@_fault("sink-base-2", "the sink is taken in base 2: a factor of log2(e) is missing or applied twice")
def _sink_base_2(case: Case, correct: Oracle) -> Predictions:
    yield correct.replace(sink=correct.sink * math.log(2))
    yield correct.replace(sink=correct.sink / math.log(2))


@_fault("sink-capped", "the soft cap is applied to the sink", needs="softcap")
def _sink_capped(case: Case, correct: AttentionOracle) -> Predictions:
    yield correct.replace(sink=correct.capped(correct.sink))


@_fault("sink-by-kv-head", "the sink is indexed by KV head, not by query head", needs="query")
def _sink_by_kv_head(case: Case, correct: AttentionOracle) -> Predictions:
    heads, size = np.arange(correct.sink.shape[1]), correct.group_sizes["key"]
    if size > 1:
        for index in (heads // size, heads // size * size, heads % (len(heads) // size)):
            yield correct.replace(sink=correct.sink[:, index])


@_fault("sink-of-first-head", "every head uses the first head's sink", needs="query")
def _sink_of_first_head(case: Case, correct: AttentionOracle) -> Predictions:
    yield correct.replace(sink=correct.sink[:, :1])


@_fault("sink-by-row", "the sink is indexed by row, not by head", needs="query")
def _sink_by_row(case: Case, correct: AttentionOracle) -> Predictions:
    sinks = case.arguments.get("sink", 0.0)
    if np.ndim(sinks):
        heads, queries = case.arguments["query"].shape[1:3]
        head, row = np.arange(heads)[:, None, None], correct.query_index
        for index in (row % heads, np.minimum(row, heads - 1), (head * queries + row) % heads):
            yield correct.replace(sink=np.asarray(sinks)[index])


@_fault("sink-leaves-window", "the sink's zero key slides out of the window", needs="window")
def _sink_leaves_window(case: Case, correct: AttentionOracle) -> Predictions:
    left, _ = case.arguments["window"]
    if left is not None:
        for position in (-1, 0):  # The zero key is put before the first key, or at its position.
            inside = correct.distance[:, :1] + position >= -left
            yield correct.replace(sink=np.where(inside, correct.sink, -np.inf))


# Tiles


@_fault("padding-counted", "the padding of the last tile is counted as keys")
def _padding_counted(case: Case, correct: Oracle) -> Predictions:
    for padding in sorted({-correct.logits.shape[-1] % tile for tile in _TILES} - {0}):
        yield correct.replace(sink=np.logaddexp(correct.sink, math.log(padding)))


@_fault("last-tile-dropped", "the keys of the last, partial tile are left out")
def _last_tile_dropped(case: Case, correct: Oracle) -> Predictions:
    keys = correct.logits.shape[-1]
    for kept in sorted({keys - keys % tile for tile in _TILES} - {keys}):
        yield correct.replace(logits=np.where(np.arange(keys) < kept, correct.logits, -np.inf))


def _missed_rescalings(correct: Oracle) -> Iterator[tuple[Array, Array]]:
    """How much too large an online softmax's terms stay if it never rescales them, for each way of tiling.

    A term's factor is exp(the final running max - the running max when the term was added). Where the keys
    are split, each split has a max of its own. The second array is the sink's weight if its term is the first
    of the sum, and so is never rescaled either.
    """
    keys = correct.logits.shape[-1]
    for tile in _TILES if keys else ():
        tile_max = np.maximum.reduceat(correct.logits, np.arange(0, keys, tile), -1)
        tiles = tile_max.shape[-1]
        for per_split in (tiles, *(size // tile for size in _TILES if tile < size < keys and size >= 128)):
            starts = np.arange(0, tiles, per_split)
            splits = np.split(tile_max, starts[1:], -1)
            running = np.concatenate([np.maximum.accumulate(split, -1) for split in splits], -1)
            final = np.maximum.reduceat(tile_max, starts, -1).repeat(per_split, -1)[..., :tiles]
            # The running max starts at -inf or, where the keys are not split, perhaps at the sink.
            for initial in (-np.inf, correct.sink) if per_split == tiles else (-np.inf,):
                moved = finite_or_zero(np.maximum(final, initial) - np.maximum(running, initial))
                sink = np.maximum(final[..., :1], initial) if initial is correct.sink else correct.sink
                yield np.exp(moved.clip(max=700)).repeat(tile, -1)[..., :keys], np.exp(sink - correct.lse)
        if tiles == 1:
            return


@_fault("output-not-rescaled", "the output so far is not rescaled when the running max moves")
def _output_not_rescaled(case: Case, correct: Oracle) -> Predictions:
    for factors, _ in _missed_rescalings(correct):
        yield correct.replace(weights=correct.weights * factors)


@_fault("denominator-not-rescaled", "the denominator so far is not rescaled when the running max moves")
def _denominator_not_rescaled(case: Case, correct: Oracle) -> Predictions:
    for factors, unscaled_sink in _missed_rescalings(correct):
        total = row_sum(correct.weights * factors)
        # The sink's term is either added last, or added first and then left unscaled like the others.
        for sink_weight in (correct.sink_weight, finite_or_zero(unscaled_sink)):
            yield correct.replace(weights=correct.weights / np.maximum(total + sink_weight, 1.0))


# Half precision. A kernel may use it for one step even when its inputs are float32.


@_fault("logits-in-half", "the QK product is rounded to half precision, or overflows it", needs="query")
def _logits_in_half(case: Case, correct: AttentionOracle) -> Predictions:
    for half in HALF:
        scaled = rounded(correct.products, half) * correct.scale
        for scores in (scaled, rounded(scaled, half), rounded(correct.scores, half)):
            yield correct.replace(logits=correct.masked(correct.capped(scores)))
        # Here every step is in half precision, including the subtraction of the max.
        logits = rounded(correct.masked(correct.capped(rounded(scaled, half))), half)
        top = np.maximum(row_max(logits), correct.sink)
        top = np.where(top == -np.inf, 0.0, top)
        yield correct.replace(logits=rounded(logits - top, half), sink=rounded(correct.sink - top, half))


@_fault("query-scaled-in-half", "the query is scaled and then rounded to half precision", needs="query")
def _query_scaled_in_half(case: Case, correct: AttentionOracle) -> Predictions:
    if case.dtype in HALF and (scale := correct.scale):
        # The factor may include log2(e), or leave 1/sqrt(D) for a stock kernel to apply.
        for factor in (scale, scale / math.log(2), scale * correct.query.shape[-1] ** 0.5):
            query = rounded(correct.query * factor, case.dtype)
            scores = query @ correct.key.swapaxes(-1, -2) * (scale / factor)
            yield correct.replace(logits=correct.masked(correct.capped(scores)))


@_fault("sink-in-half", "a float32 sink is rounded to half precision", needs="sink")
def _sink_in_half(case: Case, correct: Oracle) -> Predictions:
    for half in HALF:
        yield correct.replace(sink=rounded(correct.sink, half))


@_fault("lse-in-half", "the log-sum-exp is rounded to half precision")
def _lse_in_half(case: Case, correct: Oracle) -> Predictions:
    for half in HALF:
        lse = finite_or_zero(rounded(_without_sink(correct).lse, half))
        yield correct.replace(weights=_without_sink(correct).weights / (1 + np.exp(correct.sink - lse)))
    yield from _saved_lse_in_half(case, correct)


@_fault("saved-lse-in-half", "the backward pass gets the log-sum-exp in half precision", backward=True)
def _saved_lse_in_half(case: Case, correct: Oracle) -> Predictions:
    for half in HALF:
        lse = finite_or_zero(rounded(correct.lse, half))
        yield correct.replace(weights=np.exp(correct.logits - lse), sink_weight=np.exp(correct.sink - lse))


@_fault("denominator-in-half", "the denominator is summed in half precision", gives_zeros=True)
def _denominator_in_half(case: Case, correct: Oracle) -> Predictions:
    terms, total = np.exp(correct.logits - finite_or_zero(correct.max_logit)), correct.denominator
    for half in HALF:
        yield correct.replace(weights=terms / rounded(total, half))
        # A running sum stops growing once a term of 1 is lost in its rounding.
        yield correct.replace(weights=terms / np.minimum(total, 1 / roundoff(half)))


# Masks and positions


@_fault("causal-alignment", "is_causal is aligned bottom-right, not top-left", needs="is_causal")
def _causal_alignment(case: Case, correct: AttentionOracle) -> Predictions:
    queries, keys = (case.arguments[name].shape[2] for name in ("query", "key"))
    yield oracle_of(case, correct.block, query_offset=keys - queries)


@_fault("causal-off-by-one", "the causal mask is off by one", needs="is_causal")
def _causal_off_by_one(case: Case, correct: AttentionOracle) -> Predictions:
    yield correct.replace(logits=np.where(correct.distance < 0, correct.logits, -np.inf))
    yield oracle_of(case, correct.block, query_offset=case.arguments.get("query_offset", 0) + 1)


@_fault("always-causal", "a causal mask is applied though none was asked for", needs="query")
def _always_causal(case: Case, correct: AttentionOracle) -> Predictions:
    yield correct.replace(logits=np.where(correct.distance <= 0, correct.logits, -np.inf))


def _add_ignored_argument(name: str, keyword: str, default: Any) -> None:
    @_fault(name, f"{keyword} is ignored", needs=keyword)
    def model(case: Case, correct: AttentionOracle) -> Predictions:
        # An explicit offset keeps a window unambiguous when is_causal is taken away.
        changes = {"query_offset": case.arguments.get("query_offset", 0), keyword: default}
        yield oracle_of(case, correct.block, **changes)


_add_ignored_argument("mask-ignored", "attn_mask", None)
_add_ignored_argument("causal-ignored", "is_causal", False)
_add_ignored_argument("window-ignored", "window", None)
_add_ignored_argument("offset-ignored", "query_offset", 0)
_add_ignored_argument("scale-ignored", "scale", None)
_add_ignored_argument("softcap-ignored", "softcap", None)


@_fault("mask-inverted", "a bool mask is inverted: True must mean attend", needs="attn_mask")
def _mask_inverted(case: Case, correct: AttentionOracle) -> Predictions:
    if (mask := case.arguments["attn_mask"]).dtype == bool:
        yield oracle_of(case, correct.block, attn_mask=~mask)


@_fault("bool-mask-added", "a bool mask is added to the logits as 0 and 1", needs="attn_mask")
def _bool_mask_added(case: Case, correct: AttentionOracle) -> Predictions:
    if (mask := case.arguments["attn_mask"]).dtype == bool:
        yield oracle_of(case, correct.block, attn_mask=mask.astype(np.float64))


@_fault("finite-mask-fill", "hidden keys get a finite logit, such as -1e4, in place of -inf")
def _finite_mask_fill(case: Case, correct: Oracle) -> Predictions:
    hidden = correct.logits == -np.inf
    if hidden.any():
        for fill in (-1e4, float(rounded(-1e4, case.dtype)), -1e30):
            yield correct.replace(logits=np.where(hidden, fill, correct.logits))
        if isinstance(correct, AttentionOracle):
            yield correct.replace(logits=np.where(hidden, correct.scores - 1e4, correct.logits))


@_fault("window-off-by-one", "the window is off by one: both of its ends are inclusive", needs="window")
def _window_off_by_one(case: Case, correct: AttentionOracle) -> Predictions:
    left, right = (np.inf if side is None else side for side in case.arguments["window"])
    unbounded = oracle_of(case, correct.block, window=None).logits
    for more_left, more_right in ((-1, 0), (1, 0), (0, -1), (0, 1), (-1, -1), (1, 1)):
        inside = (correct.distance >= -left - more_left) & (correct.distance <= right + more_right)
        yield correct.replace(logits=np.where(inside, unbounded, -np.inf))


# The other arguments


@_fault("default-scale", "the default scale is not 1/sqrt(head size)", needs="query")
def _default_scale(case: Case, correct: AttentionOracle) -> Predictions:
    if "scale" not in case.arguments:
        width = correct.query.shape[-1]
        # The scale may be 1 or 1/D, or come from a head size padded to a multiple of 8 or a power of 2.
        for other in sorted({1, width**2, width + -width % 8, 1 << (width - 1).bit_length()} - {width}):
            yield oracle_of(case, correct.block, scale=other**-0.5)


@_fault("softcap-after-mask", "the soft cap is applied after the mask, not before", needs="softcap")
def _softcap_after_mask(case: Case, correct: AttentionOracle) -> Predictions:
    logits = correct.capped(correct.masked(correct.scores))
    yield correct.replace(logits=logits)
    yield correct.replace(logits=np.where(correct.visible, logits, -np.inf))


@_fault("group-order", "query head h reads KV head h % kv_heads, not h // group size", needs="query")
def _group_order(case: Case, correct: AttentionOracle) -> Predictions:
    if (size := correct.group_sizes["key"]) > 1:
        key, value = (np.tile(case.arguments[name], (1, size, 1, 1)) for name in ("key", "value"))
        yield oracle_of(case, correct.block, key=key, value=value)


@_fault("dim-ignored", "dim is ignored: the last dimension is used", needs="dim")
def _dim_ignored(case: Case, correct: Oracle) -> Predictions:
    if not np.ndim(case.arguments.get("sink", 0.0)):
        yield oracle_of(case, correct.block, dim=-1)
