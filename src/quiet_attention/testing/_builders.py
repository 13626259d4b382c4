"""Builds cases, either from a few chosen logits or from sizes and a seed.

The case's name is the seed. Exported test vectors hold these numbers, so the draws must keep their order.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._arguments import Array
from ._case import STALE, Case
from ._options import CaseOptions

Operands = tuple[Array, Array, Array, Array | None]  # These are query, key, value and grad_output.


def rng_for(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


@dataclass
class SoftmaxBuilder:
    dtype: str
    options: CaseOptions

    def from_logits(
        self, name: str, logits: Any, *, layout: str = "contiguous", backward: bool = True, **keywords: Any
    ) -> Case:
        """A `sink` that is a list becomes a tensor, or its first number if tensors are not supported."""
        logits = np.array(logits, np.float64)
        floats, tensors = "float" in self.options.sink_types, "tensor" in self.options.sink_types
        if "sink" in keywords and not (isinstance(keywords["sink"], float) and floats):
            sink = np.array(keywords["sink"], np.float64)
            keywords["sink"] = sink if tensors else float(sink.flat[0])
        grad_output = None
        if backward and self.options.backward:
            grad_output = np.ones(logits.shape)
            if logits.size > 1 and layout != "expanded":
                grad_output = grad_output + rng_for(f"{name} gradient").standard_normal(logits.shape)
        inputs = ({"input": logits, **keywords}, grad_output)
        id = f"softmax1-{self.dtype}-{name}"
        return Case(id, "softmax1", self.dtype, frozenset(keywords), lambda: inputs, layout, False, tensors)

    def random(
        self, name: str, shape: tuple[int, ...], *, spread: float = 1.0, hidden: float = 0.0, **keywords: Any
    ) -> Case:
        """Normal logits, lowered so that a sink near 0 gets about half of each row's weight.

        `spread` is their standard deviation, and `hidden` is the share of them that are -inf.
        """
        rng = rng_for(name)
        length = max(shape[keywords.get("dim", -1)], 1)
        logits = spread * rng.standard_normal(shape) - math.log(length)
        logits[rng.random(shape) < hidden] = -math.inf
        return self.from_logits(name, logits, **keywords)


@dataclass
class AttentionBuilder:
    dtype: str
    options: CaseOptions

    def from_operands(
        self,
        name: str,
        operands: Callable[[], Operands],
        heads: int,
        kv_heads: int | None = None,
        *,
        layout: str = "contiguous",
        mask_grad: bool = False,
        sink_shape: str = "heads",
        **keywords: Any,
    ) -> Case:
        """`operands` is called when the case's arrays are needed. So is an `attn_mask` that is a function.

        `sink_shape` is "heads", "scalar" or "float". Another is used if `sink_types` rules it out.
        """
        floats, tensors = "float" in self.options.sink_types, "tensor" in self.options.sink_types
        if "sink" in keywords:
            sink = np.broadcast_to(np.array(keywords["sink"], np.float64), heads)
            if floats and (sink_shape == "float" or not tensors):
                keywords["sink"] = float(sink[0])
            else:
                keywords["sink"] = np.array(sink[0]) if floats and sink_shape == "scalar" else sink
        if kv_heads not in (None, heads):
            keywords["enable_gqa"] = True

        def make() -> tuple[dict[str, Any], Array | None]:
            query, key, value, grad_output = operands()
            arguments = {"query": query, "key": key, "value": value, **keywords}
            if (mask := keywords.get("attn_mask")) is not None:
                mask = np.asarray(mask() if callable(mask) else mask)
                arguments["attn_mask"] = mask if mask.dtype == bool else mask.astype(np.float64)
            return arguments, grad_output if self.options.backward and layout != STALE else None

        id = f"attention-{self.dtype}-{name}"
        return Case(id, "attention", self.dtype, frozenset(keywords), make, layout, mask_grad, tensors)

    def from_logits(
        self,
        name: str,
        logits: Any,
        *,
        values: Any = 1.0,
        extra: Any = 0.0,
        queries: int = 1,
        heads: int = 1,
        kv_heads: int | None = None,
        backward: bool = True,
        **keywords: Any,
    ) -> Case:
        """Make queries and keys such that every query gives key j the logit `logits[j] + extra[j]`.

        The two terms are separate components of the key, so their sum may need more precision than the dtype
        has. With values of 1, the output is the weight that the sink does not take.
        """
        width = self.options.head_dims[0]

        def operands() -> Operands:
            query = np.zeros((1, heads, queries, width))
            key = np.zeros((1, kv_heads or heads, len(logits), width))
            query[..., :2] = 1 / keywords.get("scale", width**-0.5)
            key[..., 0] = logits
            key[..., 1:2] = np.reshape(extra, (-1, 1))
            value = np.ones(key.shape) * np.reshape(values, (-1, 1))
            grad_output = np.zeros(query.shape)
            grad_output[..., 0] = 1
            return query, key, value, grad_output if backward else None

        return self.from_operands(name, operands, heads, kv_heads, **keywords)

    def random(
        self,
        name: str,
        queries: int,
        keys: int,
        *,
        batch: int = 1,
        heads: int = 2,
        kv_heads: int | None = None,
        width: int | None = None,
        value_width: int | None = None,
        spread: float | tuple[float, ...] = 1.0,
        last_key: float = 1.0,
        sinks: bool = False,
        **keywords: Any,
    ) -> Case:
        """Normal inputs on which the sink gets about half of the weight.

        With `sinks`, each head has a sink near the log of the number of keys. Without, the sink is 0 and the
        logits are lowered by that log. `spread` is the logits' standard deviation, or several that the rows
        take in turn. `last_key` multiplies the last key.
        """
        width = width or self.options.head_dims[0]
        value_width = value_width or width
        window = keywords.get("window", (None, None))
        log_keys = math.log(max(keys if None in window else min(keys, sum(window) + 1), 1))
        if sinks:
            keywords["sink"] = log_keys + np.linspace(1.25, -0.75, heads)

        def operands() -> Operands:
            normal, rows = rng_for(name).standard_normal, (batch, heads, queries)
            query = np.resize(spread, (*rows, 1)) * normal((*rows, width))
            key = normal((batch, kv_heads or heads, keys, width))
            key[:, :, -1:] *= last_key
            # Values and gradients that averaged to zero would hide a wrong denominator.
            signs = np.resize([1.0, -1.0, 1.0], value_width)
            value = signs + normal((*key.shape[:-1], value_width))
            grad_output = signs + normal((*rows, value_width))
            if keywords.get("layout") == "expanded":
                grad_output = np.ones(grad_output.shape)
            if not sinks and (scale := keywords.get("scale", width**-0.5)):
                # The first component adds -log_keys to every logit, with a little noise.
                query[..., 0] = 2 / scale
                key[..., 0] = (key[..., 0] / 4 - log_keys) / 2
            return query, key, value, grad_output

        return self.from_operands(name, operands, heads, kv_heads, **keywords)

    def random_pair(self, name: str, queries: int, keys: int, **keywords: Any) -> Iterator[Case]:
        """Two random cases: one with the default sink, and one with a sink for each head."""
        yield self.random(name, queries, keys, **keywords)
        yield self.random(f"{name}-sinks", queries, keys, sinks=True, **keywords)
