"""Fits one layer's sinks and biases, so that its attention gives what the absorbed model's gives.

Let `k0` and `v0` be a head's stored key and value. Attention over those and the text equals `v0` plus
attention with a constant sink over the keys `k - k0` and the values `v - v0`. The values' part is exact: it
is a bias of `-v0` on `v_proj`, and a bias of `W_o @ v0` on `o_proj`.

The keys' part is not, because a bias on `k_proj` is rotated with each key's position and `k0` is not. So the
bias starts as `-k0` in the dimensions that hardly rotate, where much of `k0` lies. It is then fitted, with
the sinks, by least squares on the layer's output.

In shapes, B is the rows, H the query heads, G the KV heads, E the width of a head, L the sampled queries,
S the text's keys, and P the prefix's.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...._backends import dispatch
from ...._convert.auto_sink import observe_attention, sink_for_share
from ...._core import events
from ...._core.band import FULL
from ...._core.call import Call
from ...._trace.weights import all_logits, log_sum_exps

# Neighbouring queries say much the same, so the fit takes a row's first few and then one in this many.
_QUERY_STRIDE = 8
# A dimension hardly rotates if it turns by at most this many radians over the whole context.
_STILL_ANGLE = 0.5
_ITERATIONS = 20


class Sample(NamedTuple):
    """What one layer of the absorbed model did on one batch, in float32. N counts the unpadded queries."""

    call: Call  # The sampled queries and the text's keys and values, with a mask and no sink keys.
    is_real: Tensor  # (B, L): which of those queries are not padding
    output: Tensor  # (N, H, E)
    outside: Tensor  # (N, H, P + 1): the weights on the prefix, and on the sink that the layer already had


class Rotary(NamedTuple):
    """How the model rotates its keys, and so where a bias on them is safe."""

    cos: Tensor  # (S, E), at the positions of the text's keys
    sin: Tensor
    scaling: float  # YaRN also scales what it rotates.
    is_still: Tensor  # (E,): which dimensions hardly rotate
    is_fitted: Tensor  # (E,): which dimensions of the key bias may change

    def add_key_bias(self, call: Call, bias: Tensor) -> Call:
        """The call as it would be with this bias, (G, E), on `k_proj`."""
        first, second = bias[:, None].chunk(2, 2)
        rotated = bias[:, None] * self.cos + torch.cat([-second, first], 2) * self.sin
        return call._replace(key=call.key + rotated[:, : call.key.shape[2]])


def sample_layers(absorbed: Any, rows: list[list[int]]) -> list[Sample]:
    """Run the rows as one batch, and return a sample for each layer."""
    # Attention is causal, so no token sees the padding behind it.
    ids = pad_sequence([torch.tensor(row, device=absorbed.device) for row in rows], batch_first=True)
    positions = torch.arange(ids.shape[1], device=ids.device)
    queries = positions[(positions < _QUERY_STRIDE) | ((positions + 1) % _QUERY_STRIDE == 0)]
    is_real = queries < ids.new_tensor([len(row) for row in rows])[:, None]
    samples = []

    def keep(module: nn.Module, event: events.Event) -> None:
        call = event.call
        assert call is not None
        keys = call.key.shape[2]
        logits = all_logits(call)[:, :, queries].float()
        sink = torch.as_tensor(call.sink).to(logits).expand(logits.shape[:3])
        weights = torch.cat([logits, sink[..., None]], 3).softmax(3)
        query, key, value = (x.float() for x in (call.query[:, :, queries], call.key, call.value))
        on_text = Call(query, key, value, logits[:, :1, :, :keys] > -math.inf, -math.inf, FULL, call.scale)
        output = _real_queries(event.output[:, :, queries], is_real).float()
        samples.append(Sample(on_text, is_real, output, _real_queries(weights[..., keys:], is_real)))

    observe_attention(absorbed.model, (ids,), {"use_cache": False}, keep)
    return samples


def _real_queries(x: Tensor, is_real: Tensor) -> Tensor:
    """(B, H, L, ...) as (N, H, ...), without the padding."""
    return x.transpose(1, 2)[is_real]


def rotary_at(sink_model: Any, positions: Tensor) -> Rotary:
    """The model's rotation at the positions of the longest row that is fitted to."""
    config, (embedding,) = sink_model.config, sink_model.model.rotary_embs
    cos, sin = embedding(positions.float(), positions[None])
    frequencies = embedding.inv_freq.repeat(2)
    context = config.max_position_embeddings
    if "full_attention" not in config.layer_types:
        context = min(context, config.sliding_window)
    is_still = frequencies * context <= _STILL_ANGLE
    # The rows show what a bias does at every distance only if they span a whole turn of its dimension. A bias
    # in the remaining dimensions would help on the rows, and would do great harm on a longer text.
    is_seen = (frequencies * len(positions) >= math.tau) | (context <= len(positions))
    return Rotary(cos[0], sin[0], embedding.attention_scaling, is_still, is_still | is_seen)


def fit_layer(attention: Any, stored: Any, samples: list[Sample], rotary: Rotary) -> dict[str, Tensor]:
    """The sinks, and what to add to each bias, by their names in the sink model's `attention`."""
    outside = torch.cat([x.outside for x in samples]).mean(0)
    # A longer prefix counts as the weighted mean of its keys and values, with zeros for the layer's own sink.
    by_group = outside.view(len(stored.key), -1, outside.shape[1]).sum(1, keepdim=True)
    mixture = nn.functional.normalize(by_group, p=1, dim=2)[..., :-1]
    k0, v0 = ((mixture @ x.to(mixture)).squeeze(1) for x in (stored.key, stored.value))
    v0_of_head = v0.repeat_interleave(attention.num_key_value_groups, 0)
    projection = attention.o_proj.weight.float()

    # At the start, each sink takes the share of the weight that the prefix took on average.
    key_bias = -k0 * rotary.is_still / rotary.scaling
    lse = [_real_queries(log_sum_exps(rotary.add_key_bias(x.call, key_bias)), x.is_real) for x in samples]
    sinks = sink_for_share(torch.cat(lse).mean(0), outside.sum(1))

    def error(sample: Sample) -> Tensor:
        call = rotary.add_key_bias(sample.call, key_bias * rotary.is_fitted)
        output = dispatch(call._replace(value=call.value - v0[:, None], sink=sinks.view(1, -1, 1)), "auto")
        return (_real_queries(output, sample.is_real) + v0_of_head - sample.output).flatten(1) @ projection.T

    _minimize(lambda: torch.cat([error(x) for x in samples]).square().mean(), [key_bias, sinks])
    for_values = {"v_proj.bias": -v0.flatten(), "o_proj.bias": projection @ v0_of_head.flatten()}
    return {"sinks": sinks, "k_proj.bias": key_bias.flatten(), **for_values}


def _minimize(loss: Callable[[], Tensor], variables: list[Tensor]) -> None:
    """Run L-BFGS in place. Its tolerances are absolute, so the loss is scaled to start at 1."""
    if not (start := loss()) > 0:
        return
    variables = [x.requires_grad_() for x in variables]
    optimizer = torch.optim.LBFGS(variables, max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        scaled = loss() / start
        scaled.backward()  # type: ignore[no-untyped-call]
        return scaled

    optimizer.step(closure)  # type: ignore[no-untyped-call]
