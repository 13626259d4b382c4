"""Hypothesis strategies that draw cases for `check_case`. Only this module of the kit needs Hypothesis."""

import math
from typing import Any

import numpy as np

try:
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError("testing.strategies needs Hypothesis: pip install hypothesis") from error

from ._builders import AttentionBuilder, SoftmaxBuilder, rng_for
from ._case import HALF, LAYOUTS, Case
from ._options import CaseOptions, Dtypes, Names, Sizes

__all__ = ["attention_cases", "softmax1_cases"]

_LENGTHS = st.integers(1, 9) | st.sampled_from([15, 16, 17, 31, 33, 63, 64, 65, 127, 129])
_LAYOUTS = st.sampled_from(["contiguous", *LAYOUTS])
_SPREADS = st.sampled_from([1.0, 4.0, 30.0])
_HIDDEN_SHARES = st.sampled_from([0.0, 0.3, 0.9])
_SINKS = st.floats(-6, 6) | st.sampled_from([-math.inf, -100.0, 100.0])
_NAMES = st.integers(0, 2**16).map("drawn-{}".format)  # A case's name is the seed of its arrays.


def softmax1_cases(
    *, dtypes: Dtypes = None, features: Names = None, backward: bool = True, sink_types: Names = None
) -> st.SearchStrategy[Case]:
    """Cases for softmax1, with the options of `check_softmax1`. `features` defaults to all of them.

    Example:
        >>> from hypothesis import given, settings
        >>> from quiet_attention import softmax1
        >>> from quiet_attention.testing import check_case, strategies
        >>> @settings(max_examples=2, deadline=None, database=None)
        ... @given(strategies.softmax1_cases())
        ... def test(case):
        ...     check_case(softmax1, case)
        >>> test()
    """
    return _softmax1_case(CaseOptions("softmax1", dtypes, features, backward, sink_types))


def attention_cases(
    *,
    dtypes: Dtypes = None,
    features: Names = None,
    backward: bool = True,
    sink_types: Names = None,
    head_dims: Sizes = None,
    value_dims: Sizes = None,
    mask_grad: bool = False,
) -> st.SearchStrategy[Case]:
    """Cases for attention, with the options of `check_attention`. `features` defaults to all of them.

    Example:
        >>> from hypothesis import given, settings
        >>> from quiet_attention import quiet_attention
        >>> from quiet_attention.testing import check_case, strategies
        >>> @settings(max_examples=2, deadline=None, database=None)
        ... @given(strategies.attention_cases(features=["is_causal"]))
        ... def test(case):
        ...     check_case(quiet_attention, case)
        >>> test()
    """
    return _attention_case(
        CaseOptions("attention", dtypes, features, backward, sink_types, head_dims, value_dims, mask_grad)
    )


@st.composite
def _softmax1_case(draw: st.DrawFn, options: CaseOptions) -> Case:
    used = {feature for feature in options.features if draw(st.booleans())}
    dtype = draw(st.sampled_from(options.dtypes))
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    keywords: dict[str, Any] = {}
    if "dim" in used:
        keywords["dim"] = draw(st.integers(-len(shape), len(shape) - 1))
    rows = shape.copy()
    rows[keywords.get("dim", -1)], shape[keywords.get("dim", -1)] = 1, draw(_LENGTHS)
    if "sink" in used:
        count = math.prod(rows)
        per_row = st.lists(_SINKS, min_size=count, max_size=count).map(lambda sinks: np.reshape(sinks, rows))
        keywords["sink"] = draw(_SINKS | per_row)
    if "dtype" in used and dtype in HALF:
        keywords["dtype"] = "float32"
    keywords.update(spread=draw(_SPREADS), hidden=draw(_HIDDEN_SHARES), layout=draw(_LAYOUTS))
    return SoftmaxBuilder(dtype, options).random(draw(_NAMES), tuple(shape), **keywords)


@st.composite
def _attention_case(draw: st.DrawFn, options: CaseOptions) -> Case:
    used = {feature for feature in options.features if draw(st.booleans())}
    name = draw(_NAMES)
    batch, kv_heads = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    heads = kv_heads * (draw(st.integers(2, 3)) if "enable_gqa" in used else 1)
    queries, keys = draw(_LENGTHS), draw(_LENGTHS)

    keywords: dict[str, Any] = {}
    if "is_causal" in used:
        keywords["is_causal"] = True
    if "query_offset" in used and used & {"is_causal", "window"}:
        keywords["query_offset"] = draw(st.just(keys - queries) | st.integers(-2, keys))
    if "window" in used:
        side = st.none() | st.integers(0, 20)
        keywords["window"] = draw(st.tuples(side, side))
        if not used & {"is_causal", "query_offset"}:
            keys = queries
    if "scale" in used:
        keywords["scale"] = draw(st.floats(0.05, 2))
    if "softcap" in used:
        keywords["softcap"] = draw(st.floats(1, 50))
    if "sink" in used:
        keywords["sink"] = draw(st.lists(_SINKS, min_size=heads, max_size=heads))
        keywords["sink_shape"] = draw(st.sampled_from(["heads", "float", "scalar"]))
    if "attn_mask" in used:
        shape = draw(st.sampled_from([(queries, keys), (batch, 1, 1, keys), (batch, heads, queries, keys)]))
        rng = rng_for(f"{name} mask")
        keywords["attn_mask"] = keep = rng.random(shape) < draw(st.sampled_from([0.7, 0.1]))
        if draw(st.booleans()):
            keywords["attn_mask"] = np.where(keep, rng.standard_normal(shape), -math.inf)
            keywords["mask_grad"] = options.mask_grad
    keywords.update(batch=batch, heads=heads, kv_heads=kv_heads, spread=draw(_SPREADS), layout=draw(_LAYOUTS))
    keywords["width"] = draw(st.sampled_from(options.head_dims))
    keywords["value_width"] = draw(st.sampled_from([None, *options.value_dims]))
    build = AttentionBuilder(draw(st.sampled_from(options.dtypes)), options)
    return build.random(name, queries, keys, **keywords)
