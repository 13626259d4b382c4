"""Cases that run each feature at many sizes: those around tile edges, and those that the user asks for.

A tiled kernel takes another path for each feature, and another again in its second tile, second batch and
second head. So every case here has several batches and heads, and most span several tiles.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, cycle, product
from typing import Any

import numpy as np

from ._arguments import Array
from ._builders import AttentionBuilder, rng_for
from ._case import Case

# Each feature as the ids name it, and the keywords that it needs. "bool" and "bias" are kinds of mask.
_KEYWORDS = {
    "bool": {"attn_mask"},
    "bias": {"attn_mask"},
    "causal": {"is_causal"},
    "offset": {"is_causal", "query_offset"},
    "window": {"window"},
    "grouped": {"enable_gqa"},
    "scale": {"scale"},
    "softcap": {"softcap"},
    "sinks": {"sink"},
}
_MASK_KINDS = ("padding", "shared", "documents", "per-head", "full")
_TILES = (16, 32, 64, 128, 256)
_EDGES = [tile + step for tile in _TILES for step in (-1, 0, 1)]
_SQUARES = [(length, length) for length in _EDGES]
# These are (queries, keys), with every length in _EDGES on both sides. A long side is paired with a short one
# to save time. Exact multiples of a tile are paired together, since kernels drop their bounds checks there.
_RECTANGLES = [
    *((tile, tile) for tile in _TILES),
    *((a + step, b - step) for a, b in zip(_TILES, _TILES[::-1], strict=True) for step in (-1, 1)),
    (64, 129),
    (129, 64),
]
# Rows take these standard deviations in turn. A flat row shows a wrong sink, and a peaked row shows one wrong
# key, even at bfloat16's tolerance.
_SPREADS = (1.0, 2.0, 4.0)


def _tiled(build: AttentionBuilder, name: str, features: list[str], *sizes: int, **keywords: Any) -> Case:
    """`sizes` are the queries, the keys and perhaps the width."""
    queries, keys, width = sizes if len(sizes) == 3 else (*sizes, build.options.head_dims[0])
    batch, heads, kv_heads = 2, 4 if "grouped" in features else 2, 2
    return _case(build, f"tiled-{name}", features, (batch, heads, kv_heads, queries, keys, width), **keywords)


def tiled_cases(build: AttentionBuilder) -> Iterator[Case]:
    """Each feature alone."""
    narrow, tiled = build.options.head_dims[0], partial(_tiled, build)
    for feature in ("plain", *_KEYWORDS):
        # With few queries and no offset, a causal mask or a window would hide most of the keys.
        for queries, keys in _SQUARES if feature in ("causal", "window") else _RECTANGLES:
            yield tiled(f"{feature}-{queries}x{keys}", [feature], queries, keys)
    for feature, kind in product(("bool", "bias"), _MASK_KINDS):
        yield _case(build, f"tiled-{feature}-{kind}", [feature], (3, 2, 2, 130, 200, narrow), mask_kind=kind)
    for side, window in (("left", (70, None)), ("right", (None, 70))):
        yield tiled(f"window-{side}", [], 200, 200, window=window)
    for width in build.options.value_dims:
        yield tiled(f"value-width-{width}", [], 130, 130, value_width=width)

    # Kernels keep a path of their own for one query, for one KV head and for some values of an argument.
    for feature in ("plain", *_KEYWORDS):
        yield tiled(f"{feature}-decode", [feature], 1, 257)
    for queries in (1, 66):
        yield _case(build, f"tiled-one-kv-head-{queries}", [], (2, 4, 1, queries, 130, narrow))
        # In a preallocated cache, the queries are at neither the first nor the last positions.
        for name, keywords in (("offset", {"is_causal": True}), ("window", {"window": (40, 0)})):
            yield tiled(f"{name}-mid-cache-{queries}", [], queries, 257, query_offset=100, **keywords)
    for queries, keys in ((66, 130), (200, 130)):
        yield tiled(f"causal-{queries}x{keys}", ["causal"], queries, keys)
    yield tiled("window-narrow", [], 130, 130, window=(3, 0))
    yield tiled("bool-queries", ["bool"], 66, 130, mask_kind="queries")
    for name, sink in (("float", 0.75), ("off", -math.inf)):
        yield tiled(f"sink-{name}", [], 66, 130, sink=sink, sink_shape="float")


def tiled_combinations(build: AttentionBuilder) -> Iterator[Case]:
    """Each pair of features, and then all of them."""
    widths, tiled = cycle(build.options.head_dims), partial(_tiled, build)
    lengths, mask_kinds = cycle([(130, 130), (129, 160), (144, 129), (129, 257)]), cycle(_MASK_KINDS)
    for first, second in combinations(_KEYWORDS, 2):
        if not _KEYWORDS[first] & _KEYWORDS[second]:
            pair, (queries, keys) = [first, second], next(lengths)
            if "offset" not in pair and ("causal" in pair or "window" in pair):
                keys = queries
            yield tiled("-and-".join(pair), pair, queries, keys, next(widths), mask_kind=next(mask_kinds))

    # Batches, heads and groups differ in number here, so that a kernel cannot mix up their indices.
    features = _supported(build, _KEYWORDS)
    heads = 6 if "grouped" in features else 2
    # With no offset, a single causal query would be at position 0 and see only one key.
    decoding = features if "offset" in features else [feature for feature in features if feature != "causal"]
    yield _case(build, "tiled-all-decode", decoding, (5, heads, 2, 1, 257, next(widths)))
    yield tiled("all-square", features, 257, 257)
    for layout in ("transposed", "sliced", "strided"):
        shape = (3, heads, 2, 66, 130, next(widths))
        yield _case(build, f"tiled-all-layout-{layout}", features, shape, layout=layout)


def shape_cases(build: AttentionBuilder) -> Iterator[Case]:
    """A large case takes the reference many seconds, so each shape gets few, with many features at once."""
    causal = _supported(build, ["causal", "offset", "sinks"])
    unused = ("grouped", "bool" if build.options.mask_grad else "bias")
    choices = {"": [], "-causal": causal if "causal" in causal else []}
    choices["-all"] = _supported(build, [feature for feature in _KEYWORDS if feature not in unused])
    for shape in build.options.shapes:
        done = []
        for suffix, features in choices.items():
            if features not in done:
                done.append(features)
                # A mask with an element for every logit of a large case would not fit in memory.
                mask_kind = "full" if math.prod(shape[:2] + shape[3:5]) <= 2**22 else "padding"
                name = f"shape-{'x'.join(map(str, shape))}{suffix}"
                case = _case(build, name, features, shape, mask_kind=mask_kind)
                # The user asked for these head counts, so the case runs even if fn has no enable_gqa.
                yield replace(case, _features=case._features - {"enable_gqa"})


def _supported(build: AttentionBuilder, features: Iterable[str]) -> list[str]:
    return [feature for feature in features if _KEYWORDS[feature] <= set(build.options.features)]


def _case(build: AttentionBuilder, name: str, features: list[str], shape: Any, **keywords: Any) -> Case:
    """A random case with these features turned on, and with arguments for them that suit its shape."""
    (batch, heads, kv_heads, queries, keys, width), mask_kind = shape, keywords.pop("mask_kind", "full")
    if "bool" in features or "bias" in features:
        keywords["attn_mask"] = partial(_mask, name, shape, mask_kind, "bias" in features)
        keywords["mask_grad"] = build.options.mask_grad and "bias" in features
    if "causal" in features or "offset" in features:
        keywords["is_causal"] = True
    if "offset" in features:
        # The queries come last, as in decoding. Equal lengths would make that 0, so they get 5.
        keywords["query_offset"] = keys - queries or 5
    if "window" in features:
        keywords["window"] = (keys // 3, keys // 7)
        # With unequal lengths, a window needs is_causal or query_offset to say where the queries are.
        if queries != keys and "is_causal" not in keywords:
            if "query_offset" in build.options.features:
                keywords["query_offset"] = keys - queries
            else:
                del keywords["window"]
    if "scale" in features:
        keywords["scale"] = 0.7 * width**-0.5
    if "softcap" in features:
        keywords["softcap"] = 9.0
    keywords.update(batch=batch, heads=heads, kv_heads=kv_heads, width=width, sinks="sinks" in features)
    # A wrong loop bound loses the last key first, so that key is made large enough to dominate some rows.
    return build.random(name, queries, keys, spread=_SPREADS, last_key=3.0, **keywords)


def _mask(name: str, shape: tuple[int, ...], mask_kind: str, additive: bool) -> Array:
    """Padding and documents hide whole tiles, which kernels skip, and differ from one batch to the next."""
    batch, heads, _, queries, keys, _ = shape
    rng = rng_for(f"{name} mask")
    edge = np.resize([keys * 2 // 3, keys // 3, keys // 2], (batch, 1, 1, 1))
    before = np.arange(keys) < edge
    if mask_kind == "padding":  # It is on the right in one batch, and on the left in the next.
        keep = before == np.resize([True, False], edge.shape)
    elif mask_kind == "documents":
        keep = before == (np.arange(queries)[:, None] < edge * queries // keys)
    elif mask_kind == "queries":  # The mask has one column, which broadcasts over the keys.
        keep = rng.random((batch, 1, queries, 1)) < 0.8
    else:
        leading = {"shared": (), "per-head": (1, heads), "full": (batch, heads)}[mask_kind]
        keep = rng.random((*leading, queries, keys)) < 0.8
    return np.where(keep, rng.standard_normal(keep.shape), -math.inf) if additive else keep
