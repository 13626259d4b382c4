"""The specification in NumPy float64, forward and backward.

An oracle keeps every intermediate result as an attribute. The tolerances are derived from those, and a fault
is modelled by replacing one of them.
"""

import copy
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from .._core.checks import broadcasts_to, check_integer
from ._arguments import KEYS_AND_VALUES, Array, Arrays, AttentionArguments, RowSlices, as_float64, as_sink


class Oracle(ABC):
    """What softmax1 and attention share: rows of logits along the last axis, each row with a sink."""

    block: RowSlices | None = None  # Which rows of the call these are, if they are not all of them.
    shapes: dict[str, tuple[int, ...]]  # Those of the whole call's arguments and of its "output".
    logits: Array  # (..., S), and -inf where a key is hidden.
    sink: Array  # (..., 1)

    def _compute_weights(self) -> None:
        self.sink = np.broadcast_to(self.sink, (*self.logits.shape[:-1], 1))
        self.max_logit = np.maximum(row_max(self.logits), self.sink)  # The sink counts as a logit.
        shift = np.where(self.max_logit == -np.inf, 0.0, self.max_logit)
        terms, sink_term = np.exp(self.logits - shift), np.exp(self.sink - shift)
        total = row_sum(terms) + sink_term
        self.lse = shift + np.log(total)
        self.denominator = np.where(total == 0, 1.0, total)  # A row with no key and no sink gives zeros.
        self.weights = np.divide(terms, self.denominator, out=terms)
        self.sink_weight = sink_term / self.denominator
        # The derivative of lse by each logit equals the weight. It has its own name for faults to replace.
        self.lse_slope = self.weights

    def replace(self, **attributes: Any) -> "Oracle":
        """A copy with other attributes. The weights are computed again if the logits or the sink change."""
        other = copy.copy(self)
        vars(other).update(attributes)
        if "logits" in attributes or "sink" in attributes:
            other._compute_weights()
        return other

    def output(self) -> Array:
        return self.output_from(self.weights)

    def gradients(self, grad_output: Array) -> Arrays:
        """The gradient of each argument, by name."""
        d_weights = self.weight_gradients(grad_output)
        delta = row_sum(self.lse_slope * d_weights)
        d_logits = self.weights * (d_weights - delta)
        return self.input_gradients(self.weights, d_logits, -self.sink_weight * delta, grad_output)

    @abstractmethod
    def output_from(self, weights: Array) -> Array:
        """The output that these weights give. It is linear in them."""

    @abstractmethod
    def weight_gradients(self, grad_output: Array) -> Array:
        """The backward pass of `output_from`."""

    @abstractmethod
    def input_gradients(self, weights: Array, d_logits: Array, d_sink: Array, grad_output: Array) -> Arrays:
        """Carry the gradients of the logits and of each row's sink back to the arguments."""


class SoftmaxOracle(Oracle):
    def __init__(self, input: Any, dim: int = -1, sink: Any = 0.0) -> None:
        input, sink, self.dim = as_float64("input", input), as_sink(sink), check_integer("dim", dim)
        rank = max(input.ndim, 1)
        if not -rank <= dim < rank:
            raise ValueError(f"dim={dim} is out of range for an input of shape {input.shape}")
        rows = tuple(1 if axis == dim % rank else size for axis, size in enumerate(input.shape))
        if not broadcasts_to(sink.shape, rows):
            raise ValueError(f"sink must broadcast to shape {rows}, got shape {sink.shape}")

        self.shapes = {"input": input.shape, "sink": sink.shape, "output": input.shape}
        self.logits, self.sink = self.to_rows(input), self.to_rows(np.broadcast_to(sink, rows))
        self._compute_weights()

    def to_rows(self, array: Array) -> Array:
        return np.moveaxis(np.atleast_1d(array), self.dim, -1)

    def output_from(self, weights: Array) -> Array:
        return np.moveaxis(weights, -1, self.dim).reshape(self.shapes["output"])

    def weight_gradients(self, grad_output: Array) -> Array:
        return self.to_rows(grad_output)

    def input_gradients(self, weights: Array, d_logits: Array, d_sink: Array, grad_output: Array) -> Arrays:
        d_sink = _sum_to(np.moveaxis(d_sink, -1, self.dim), self.shapes["sink"])
        return {"input": self.output_from(d_logits), "sink": d_sink}


class AttentionOracle(Oracle):
    """Attention for one block of a call's rows, or for all of them."""

    def __init__(self, call: AttentionArguments, block: RowSlices | None = None) -> None:
        self.block, self.shapes, options = block, call.shapes, call.options
        block = block or tuple(slice(0, size) for size in call.rows)
        arrays = {name: call.view(name, array, block) for name, array in call.arrays.items()}
        batch = tuple(span.stop - span.start for span in block[:-1])
        self.gradient_shapes = {name: array.shape for name, array in arrays.items() if array.dtype != bool}
        # How many query heads share each head of the keys and of the values.
        heads = {x: arrays[x].shape[-3:-2] for x in KEYS_AND_VALUES if x in arrays}
        self.group_sizes = {x: batch[-1] // n[0] if n and options.enable_gqa else 1 for x, n in heads.items()}
        arrays |= {name: np.repeat(arrays[name], n, -3) for name, n in self.group_sizes.items() if n != 1}
        self.query = np.broadcast_to(arrays["query"], batch + arrays["query"].shape[-2:])
        self.key, self.value, self.sink = arrays["key"], arrays["value"], arrays["sink"]
        self.scale, self.softcap, self.key_length = call.scale, options.softcap, call.key_length

        self.query_index = np.arange(block[-1].start, block[-1].stop)[:, None]
        # (L, S): the key's position minus the query's, so it is positive for a key in the query's future.
        self.distance = np.arange(call.key_length) - (self.query_index + call.query_offset)
        left, right = options.window or (None, None)
        self.visible = self.distance <= 0 if options.is_causal else np.ones(self.distance.shape, bool)
        if left is not None:
            self.visible = self.visible & (self.distance >= -left)
        if right is not None:
            self.visible = self.visible & (self.distance <= right)
        mask = arrays.get("attn_mask", np.array(True))
        self.visible = self.visible & (mask if mask.dtype == bool else mask != -np.inf)
        self.bias = None if mask.dtype == bool else mask
        if "sink_key" in arrays:
            self._append_sink_keys(batch, arrays["sink_key"], arrays.get("sink_value"))

        self.products = self.query @ self.key.swapaxes(-1, -2)
        self.scores = self.products * self.scale
        self.softcap_slope = 1.0 if self.softcap is None else 1 / np.cosh(self.scores / self.softcap) ** 2
        self.logits = self.masked(self.capped(self.scores))
        self._compute_weights()

    def _append_sink_keys(self, batch: tuple[int, ...], key: Array, value: Array | None) -> None:
        """Put the sink keys after the others, visible to every query and with no bias."""
        count = key.shape[-2]
        value = np.zeros((count, self.value.shape[-1])) if value is None else value
        self.key, self.value = (
            np.concatenate([np.broadcast_to(x, batch + x.shape[-2:]) for x in pair], -2)
            for pair in ((self.key, key), (self.value, value))
        )
        padding = [(0, 0)] * (self.visible.ndim - 1) + [(0, count)]
        if self.bias is not None:
            self.bias = np.pad(np.broadcast_to(self.bias, self.visible.shape), padding)
        self.visible = np.pad(self.visible, padding, constant_values=True)

    def capped(self, scores: Array) -> Array:
        return scores if self.softcap is None else self.softcap * np.tanh(scores / self.softcap)

    def masked(self, scores: Array) -> Array:
        scores = scores if self.bias is None else scores + self.bias
        return scores if self.visible.all() else np.where(self.visible, scores, -np.inf)

    def output_from(self, weights: Array) -> Array:
        return weights @ self.value

    def weight_gradients(self, grad_output: Array) -> Array:
        return grad_output @ self.value.swapaxes(-1, -2)

    def input_gradients(
        self, weights: Array, d_logits: Array, d_sink: Array, grad_output: Array, for_key: Array | None = None
    ) -> Arrays:
        """`for_key` stands in for `d_logits` in the gradient of the keys, whose tolerance is wider."""
        d_scores = d_logits if np.isscalar(self.softcap_slope) else d_logits * self.softcap_slope
        d_key = (d_scores if for_key is None else for_key).swapaxes(-1, -2) @ (self.query * self.scale)
        d_value = weights.swapaxes(-1, -2) @ grad_output
        gradients = {
            "query": d_scores @ self.key * self.scale,
            "key": d_key[..., : self.key_length, :],
            "value": d_value[..., : self.key_length, :],
            "sink_key": d_key[..., self.key_length :, :],
            "sink_value": d_value[..., self.key_length :, :],
            "attn_mask": d_logits[..., : self.key_length],
            "sink": d_sink,
        }
        for name, size in self.group_sizes.items():
            if size != 1:
                shape = gradients[name].shape
                grouped = (*shape[:-3], self.gradient_shapes[name][-3], size, *shape[-2:])
                gradients[name] = gradients[name].reshape(grouped).sum(-3)
        return {name: _sum_to(gradients[name], shape) for name, shape in self.gradient_shapes.items()}


def row_sum(array: Array) -> Array:
    return array.sum(-1, keepdims=True)


def row_max(array: Array) -> Array:
    return array.max(-1, keepdims=True, initial=-np.inf)


def finite_or_zero(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0.0)


def _sum_to(array: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting in a gradient."""
    if array.shape == shape:
        return array
    array = np.asarray(array.sum(tuple(range(array.ndim - len(shape)))))
    return np.asarray(array.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True))
