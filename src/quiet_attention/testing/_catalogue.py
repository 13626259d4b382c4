"""The list of cases for softmax1 and for attention.

Random normal inputs hide most faults, because the sink's share of a long row is tiny. Every case here either
gives the sink a real share or is built around one hazard.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, cycle
from typing import Any

import numpy as np

from ._builders import AttentionBuilder, Operands, SoftmaxBuilder, rng_for
from ._case import ELEMENT_LIMIT, HALF, LAYOUTS, STALE, Case, max_finite
from ._options import CaseOptions
from ._tiled_cases import shape_cases, tiled_cases, tiled_combinations

INF, LN3 = math.inf, math.log(3)


def catalogue(options: CaseOptions) -> list[Case]:
    """Every case for these options, including those that need a feature which is not among them."""
    cases: list[Case] = []
    for dtype in options.dtypes:
        softmax, attention = SoftmaxBuilder(dtype, options), AttentionBuilder(dtype, options)
        if options.op == "softmax1":
            for softmax_family in (_softmax_formula, _softmax_extremes, _softmax_lengths, _softmax_shapes):
                cases += softmax_family(softmax)
        elif options.shapes:
            cases += shape_cases(attention)
        else:
            for family in (_formula, _heads, _extremes, _masks, _positions, _combinations, _lengths, _shapes):
                cases += family(attention)
            cases += [*tiled_cases(attention), *tiled_combinations(attention)]
    return cases


def _softmax_formula(build: SoftmaxBuilder) -> Iterator[Case]:
    yield build.from_logits("one-logit", [0])
    yield build.from_logits("positive-logit", [LN3])
    yield build.from_logits("negative-logit", [-3])
    yield build.from_logits("three-logits", [1, -1, 2])
    yield build.from_logits("sink", [0], sink=LN3)
    yield build.from_logits("negative-sink", [-1, 0.5], sink=-2.0)
    yield build.from_logits("tensor-sink", [0], sink=[LN3])
    yield build.from_logits("scalar-sink", [[0.5], [-1]], sink=np.array(1.5))
    yield build.from_logits("sink-per-row", [[0, 1], [1, -1], [2, 0]], sink=[[0.5], [-1], [2]])
    yield build.from_logits("no-sink", [1, -1, 2], sink=-INF)
    yield build.from_logits("no-sink-in-one-row", [[0, 1], [1, -1]], sink=[[-INF], [1]])


def _softmax_extremes(build: SoftmaxBuilder) -> Iterator[Case]:
    for logit in (12, 89, 800, 30_000):
        yield build.from_logits(f"logit-{logit}", [logit])
        yield build.from_logits(f"logit-minus-{logit}", [-logit])
    yield build.from_logits("wide-range", [[-1000, 0, 1000], [-1000, 0, -1], [100, 101, 99]])
    yield build.from_logits("lowest-logit", [[-max_finite(build.dtype), 0], [-max_finite(build.dtype)] * 2])
    for level in (32, 256, 2048):
        yield build.from_logits(f"ties-at-{level}", [level] * 3)
        yield build.from_logits(f"sink-at-{level}", [level] * 2, sink=[level])
        yield build.from_logits(f"sink-at-minus-{level}", [-level] * 2, sink=[-level])
    yield build.from_logits("sink-far-above", [0, 1], sink=[800])
    if build.dtype in HALF:
        yield replace(build.from_logits("unrounded-sink", [18], sink=[18.06]), _sink_dtype="float32")
    yield build.from_logits("hidden-logit", [0, -INF])
    yield build.from_logits("hidden-row", [[-INF, -INF], [0, 1]])
    yield build.from_logits("hidden-row-low-sink", [-INF], sink=[-2e4])
    yield build.from_logits("hidden-row-no-sink", [[-INF, -INF], [0, 1]], sink=np.array(-INF))
    yield build.from_logits("nan-row", [[math.nan, 0], [0, 1]], backward=False)
    yield build.from_logits("inf-row", [[INF, 0], [0, 1]], backward=False)


def _softmax_lengths(build: SoftmaxBuilder) -> Iterator[Case]:
    for tile in (8, 16, 32, 64, 128, 256, 1024):
        for length in (tile - 1, tile, tile + 1):
            yield build.random(f"length-{length}", (2, length))
        yield build.random(f"length-{tile + 1}-sink", (2, tile + 1), sink=[[1], [-0.5]])
    yield build.from_logits("zeros-65", np.zeros(65))
    yield build.from_logits("zeros-4097", np.zeros(4097))
    yield build.from_logits("zeros-70000", np.zeros(70_000), backward=False)
    yield build.random("length-4097", (2, 4097))
    yield build.from_logits("rising-300", np.linspace(-40, 0, 300))
    yield build.random("spread-300", (6, 300), spread=4)
    yield build.from_logits("falling-300", np.linspace(0, -40, 300))
    yield build.from_logits("hidden-first-tiles", [-INF] * 256 + [0, -1])
    yield build.random("rows-257", (257, 5))
    yield build.random("spread", (6, 33), spread=8)
    yield build.random("partly-hidden", (6, 33), hidden=0.5)


def _softmax_shapes(build: SoftmaxBuilder) -> Iterator[Case]:
    yield build.from_logits("zero-dimensional", LN3)
    yield build.from_logits("empty-dim", np.zeros((3, 0)))
    yield build.from_logits("empty-batch", np.zeros((0, 3)))
    yield build.random("four-dimensions", (2, 3, 4, 5))
    yield build.random("sink-per-head", (2, 3, 3, 5), sink=[[[1]], [[-1]], [[0.5]]])
    for name, dim in (("first", 0), ("middle", 1), ("last", 2), ("negative", -2)):
        yield build.random(f"dim-{name}", (3, 4, 5), dim=dim)
    yield build.random("dim-first-sink", (4, 3), dim=0, sink=[1, -1, 0.5])
    for layout in LAYOUTS:
        yield build.random(f"layout-{layout}", (2, 3, 5), layout=layout)
    yield build.random("layout-strided-sink", (3, 5), layout="strided", sink=[[1], [-1], [0.5]])
    if build.dtype in HALF:
        yield build.random("to-float32", (3, 9), dtype="float32")


def _formula(build: AttentionBuilder) -> Iterator[Case]:
    yield build.from_logits("one-key", [0])
    yield build.from_logits("positive-logit", [LN3])
    yield build.from_logits("negative-logit", [-3], values=2)
    yield build.from_logits("two-keys", [1, -1], values=[2, -1])
    yield build.from_logits("no-dropout", [1], dropout_p=0.0)
    yield build.from_logits("sink", [0], sink=LN3)
    yield build.from_logits("negative-sink", [-1, 0.5], values=[1, 2], sink=-2)
    yield build.from_logits("high-sink", [1], sink=4)
    yield build.from_logits("float-sink", [0.5], sink=1.5, heads=2, sink_shape="float")
    yield build.from_logits("scalar-sink", [0.5], sink=1.5, heads=2, sink_shape="scalar")
    yield build.from_logits("no-sink", [1, -1], values=[2, -1], sink=-INF)
    yield build.from_logits("no-float-sink", [1, -1], values=[2, -1], sink=-INF, sink_shape="float")
    yield build.from_logits("scale", [1], scale=2.0)
    yield build.from_logits("scale-and-sink", [0], scale=0.25, sink=LN3)
    yield from build.random_pair("scale-random", 5, 7, scale=0.3)
    yield build.from_logits("softcap", [3, -1], values=[1, 2], softcap=2.0)
    yield build.from_logits("softcap-and-sink", [3], softcap=2.0, sink=3)
    yield build.from_logits("softcap-and-bias", [3], softcap=2.0, attn_mask=[[-3.0]])
    yield build.from_logits("softcap-and-mask", [3, 1], softcap=2.0, attn_mask=[[True, False]])
    yield from build.random_pair("softcap-causal", 9, 9, softcap=5.0, spread=3, is_causal=True)


def _heads(build: AttentionBuilder) -> Iterator[Case]:
    yield build.from_logits("sink-per-head", [0], heads=2, sink=[-1, LN3])
    yield build.from_logits("sink-per-head-and-row", [0], heads=2, queries=2, sink=[-1, LN3])
    yield build.from_logits("no-sink-in-one-head", [0.5], heads=2, sink=[-INF, 1])
    yield build.from_logits("one-kv-head", [0], heads=2, kv_heads=1, sink=[-1, LN3])
    yield from build.random_pair("batches", 3, 5, batch=2, heads=3)
    yield from build.random_pair("grouped", 3, 5, batch=2, heads=6, kv_heads=2)
    yield from build.random_pair("grouped-causal", 17, 17, heads=4, kv_heads=2, is_causal=True)
    yield from build.random_pair("grouped-decode", 1, 130, heads=4, kv_heads=2)


def _extremes(build: AttentionBuilder) -> Iterator[Case]:
    for logit in (12, 89, 800):
        yield build.from_logits(f"logit-{logit}", [logit])
        yield build.from_logits(f"logit-minus-{logit}", [-logit])
    for level in (32, 256, 2048):
        yield build.from_logits(f"ties-at-{level}", [level] * 3)
        yield build.from_logits(f"near-tie-at-{level}", [level] * 2, extra=[0.625, 0], values=[1, -1])
        yield build.from_logits(f"sink-at-{level}", [level] * 2, sink=level)
    yield build.from_logits("sink-at-minus-256", [-256] * 2, sink=-256)
    yield build.from_logits("sink-far-above", [0, 1], sink=800)
    if build.dtype in HALF:
        yield replace(build.from_logits("unrounded-sink", [18], sink=18.06), _sink_dtype="float32")

    # The product q . k overflows float16. The scaled logit does not, unless the width is 1.
    width = build.options.head_dims[-1]
    large = np.full((1, 1, 1, width), math.ceil(math.sqrt(8e4 / width)), np.float64)
    yield build.from_operands("large-product", lambda: (large, large, np.ones(large.shape), None), heads=1)

    def with_nan() -> Operands:
        plain, _ = build.random("nan-query", 3, 5)._make()
        plain["query"][0, 0, 1, 0] = math.nan
        return plain["query"], plain["key"], plain["value"], None

    yield build.from_operands("nan-query", with_nan, heads=2)


def _masks(build: AttentionBuilder) -> Iterator[Case]:
    yield build.from_logits("bool-mask", [0, 0], values=[1, 2], attn_mask=[[True, False]])
    yield build.from_logits("float-mask", [0, 0], values=[1, 2], attn_mask=[[1.0, -INF]])
    yield build.from_logits("masked-high-logit", [0, 30_000], attn_mask=[[True, False]])
    yield build.from_logits("hidden-row", [0], attn_mask=[[False]])
    yield build.from_logits("hidden-row-float-mask", [0], attn_mask=[[-INF]])
    yield build.from_logits("hidden-row-sink", [0], queries=2, attn_mask=[[False], [True]], sink=1)
    yield build.from_logits("hidden-row-low-sink", [0], attn_mask=[[False]], sink=-2e4)
    yield build.from_logits("hidden-row-no-sink", [0], queries=2, attn_mask=[[False], [True]], sink=-INF)
    lowest = -max_finite(build.dtype)
    yield build.from_logits("lowest-mask", [0, 0], queries=2, attn_mask=[[0, lowest], [lowest, lowest]])

    rng = rng_for("masks")
    for name, shape in (("shared", (5, 7)), ("padding", (2, 1, 1, 7)), ("per-head", (2, 2, 5, 7))):
        keep = rng.random(shape) < 0.6
        keep[..., 3] = True
        bias = np.where(keep, rng.standard_normal(shape), -INF)
        yield from build.random_pair(f"bool-mask-{name}", 5, 7, batch=2, attn_mask=keep)
        yield from build.random_pair(f"float-mask-{name}", 5, 7, batch=2, attn_mask=bias)
        if build.options.mask_grad:
            learned: dict[str, Any] = {"attn_mask": bias, "mask_grad": True}
            yield from build.random_pair(f"mask-gradient-{name}", 5, 7, batch=2, **learned)
    last_keys = np.tile(np.arange(260) >= 256, (2, 1))
    yield from build.random_pair("hidden-first-tiles", 2, 260, attn_mask=last_keys)
    without_third_key = np.tile(np.arange(7) != 2, (7, 1))
    yield from build.random_pair("mask-and-causal", 7, 7, attn_mask=without_third_key, is_causal=True)


def _positions(build: AttentionBuilder) -> Iterator[Case]:
    yield build.from_logits("causal", [0, 0], queries=2, is_causal=True)
    yield build.from_logits("causal-one-query", [0, 0], is_causal=True)
    yield build.from_logits("causal-high-future", [0, 30_000], queries=2, is_causal=True)
    yield build.from_logits(
        "causal-low-sink", [-2e4] * 2, queries=2, values=[1, 2], is_causal=True, sink=-2e4
    )
    yield from build.random_pair("causal-wide", 3, 7, is_causal=True)
    yield from build.random_pair("causal-tall", 7, 3, is_causal=True)
    yield from build.random_pair("decode", 1, 9, is_causal=True, query_offset=8)
    yield from build.random_pair("chunk", 5, 70, is_causal=True, query_offset=65)
    yield from build.random_pair("offset-inside", 3, 9, is_causal=True, query_offset=2)
    yield from build.random_pair("offset-before-keys", 5, 3, is_causal=True, query_offset=-2)
    for queries in (1, 66):
        yield build.random(f"{STALE}-{queries}", queries, 200, is_causal=True, query_offset=70, layout=STALE)
    yield build.from_logits("window", [0] * 7, queries=7, window=(2, 0))
    yield from build.random_pair("window-causal", 70, 70, window=(15, 0), is_causal=True)
    yield from build.random_pair("window-both-sides", 9, 9, window=(1, 2))
    yield build.random("window-left-only", 9, 9, window=(2, None))
    yield build.random("window-right-only", 9, 9, window=(None, 1))
    yield build.random("window-one-key", 5, 5, window=(0, 0))
    yield build.random("window-top-left", 4, 9, window=(2, 0), is_causal=True)
    yield build.random("window-past-keys", 8, 3, window=(1, 0), is_causal=True)
    yield from build.random_pair("window-decode", 2, 140, window=(63, 0), query_offset=138)
    yield build.random("window-long", 260, 260, heads=1, window=(127, 0))


def _combinations(build: AttentionBuilder) -> Iterator[Case]:
    """Kernels branch on their features, so each pair of features may take a path of its own."""
    rng = rng_for("combinations")
    keep = (rng.random((2, 1, 7, 7)) < 0.7) | np.eye(7, dtype=bool)
    features: dict[str, dict[str, Any]] = {
        "bool": {"attn_mask": keep},
        "bias": {"attn_mask": np.where(keep, rng.standard_normal(keep.shape), -INF)},
        "causal": {"is_causal": True},
        "offset": {"is_causal": True, "query_offset": 1},
        "window": {"window": (2, 2)},
        "grouped": {"heads": 4, "kv_heads": 2},
        "scale": {"scale": 0.75},
        "softcap": {"softcap": 2.0},
        "sinks": {"sinks": True},
    }
    for (first, one), (second, other) in combinations(features.items(), 2):
        if not one.keys() & other.keys():
            yield build.random(f"{first}-with-{second}", 7, 7, batch=2, **one, **other)
    for name in ("causal", "window", "scale", "softcap"):
        yield build.random(f"{name}-with-batches", 7, 7, batch=2, **features[name])
    everything = {key: value for keywords in features.values() for key, value in keywords.items()}
    yield build.random("every-option", 7, 7, batch=2, **everything)


def _lengths(build: AttentionBuilder) -> Iterator[Case]:
    widths = cycle(build.options.head_dims)
    for tile in (16, 32, 64, 128, 256):
        for keys in (tile - 1, tile, tile + 1):
            yield build.random(f"keys-{keys}", 3, keys, heads=1, width=next(widths))
        yield build.random(f"keys-{tile + 1}-sinks", 3, tile + 1, sinks=True)
    for length in (33, 64, 129):
        yield from build.random_pair(f"causal-{length}", length, length, is_causal=True, width=next(widths))
    yield build.random("causal-300", 300, 300, heads=1, is_causal=True)
    yield from build.random_pair("square-65", 65, 65)
    yield from build.random_pair("queries-257", 257, 5)
    yield from build.random_pair("keys-513", 2, 513)
    yield from build.random_pair("keys-4097", 1, 4097)
    yield build.from_logits("equal-keys-65", [0] * 65)
    yield build.from_logits("rising-300", np.linspace(-40, 0, 300), values=np.linspace(2, 1, 300))
    # A running max that starts at the sink moves only when the logits pass it.
    yield build.random("spread-300", 5, 300, spread=4)
    yield build.from_logits("falling-300", np.linspace(0, -40, 300), values=np.linspace(2, 1, 300))
    yield build.from_logits("equal-keys-1025", [0] * 1025, backward=False)
    # The denominator of so many equal keys overflows float16.
    if build.dtype == "float16" and 70_000 * build.options.head_dims[0] <= ELEMENT_LIMIT:
        yield build.from_logits("equal-keys-70000", np.zeros(70_000), backward=False)


def _shapes(build: AttentionBuilder) -> Iterator[Case]:
    for width in build.options.head_dims:
        yield from build.random_pair(f"width-{width}", 5, 9, width=width)
    for width in build.options.value_dims:
        yield from build.random_pair(f"value-width-{width}", 5, 9, value_width=width)
    for layout in LAYOUTS:
        yield from build.random_pair(f"layout-{layout}", 3, 5, batch=2, layout=layout)
    yield build.random("layout-strided-mask", 3, 5, layout="strided", attn_mask=np.tri(3, 5, 1, bool))
    yield from build.random_pair("empty-keys", 2, 0)
    yield build.random("empty-queries", 0, 3)
    yield build.random("empty-batch", 2, 3, batch=0)
