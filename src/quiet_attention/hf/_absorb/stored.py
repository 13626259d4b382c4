"""What an absorbed model holds.

Each attention module has the submodule `sink_keys`. The decoder, which is the part that numbers the
positions, has the attribute `absorbed`.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..._core import compat
from ..._core.call import SinkKeys
from ..._sinks import settings_of
from .placement import PARTIAL_PREFIX
from .rotary import Rotation

LONGEST_FOUND = 8  # The search lengthens a prefix of one token to at most this many.


class NotPlaced(RuntimeError):
    """An attention module was not told where its queries stand."""


@dataclass(frozen=True)
class Absorbed:
    """What `absorb` did to a model, which holds this as `model.absorbed`."""

    prefix: tuple[int, ...]
    window: int | None
    # The length of the prefix before the search added to it. A row that has the prefix has only that part.
    # It is None for a model that was saved in format 2, whose rows may have the first token or all of them.
    given: int | None
    max_positions: int | None  # Where learned positions end, the prefix's included.
    rope_parameters: str | None = None  # The rotary settings that the keys were computed with, as JSON.

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "start_token" in state:
            state["given"] = given_in_format_2(state["prefix"], state.pop("start_token"))
        vars(self).update(state)


def given_in_format_2(prefix: Sequence[int], start_token: int | None) -> int | None:
    """`Absorbed.given` for format 2, which does not say whether the search lengthened the prefix."""
    return None if 1 < len(prefix) <= LONGEST_FOUND and prefix[0] == start_token else len(prefix)


class StoredKeys(nn.Module):
    """One layer's keys and values for the prefix. As buffers, no quantizer or optimizer touches them.

    The last layer's also has `states`, which is the decoder's output for the prefix.
    """

    key: Tensor
    value: Tensor

    def __init__(self, key: Tensor, value: Tensor, span: int | None, rotation: Rotation | None) -> None:
        super().__init__()
        self.register_buffer("key", key)
        self.register_buffer("value", value)
        self.span = span  # The layer's own sliding window, which loses the prefix as the stock model's does.
        self.rotation = rotation  # With `absorb(window=...)`, how to rotate a query back to the prefix.

    def forward(self, query: Tensor, placement: Any) -> SinkKeys:
        """The sink keys for these queries."""
        if placement is None:
            raise NotPlaced(
                "an absorbed model's attention ran without its positions being moved behind the prefix: call "
                "the model, and not its decoder's forward method or one of its layers"
            )
        key, value, rotated, visible = self.key, self.value, None, None
        if key.dtype != query.dtype or key.device != query.device:
            key, value = key.to(query.device, query.dtype), value.to(query.device, query.dtype)
        most = placement.most_keys
        if self.span is not None and (most is None or not compat.statically_true(most <= self.span)):
            positions = placement.positions.to(query.device)[:, None, :, None]
            visible = positions - torch.arange(key.shape[1], device=query.device) < self.span
        elif self.rotation is not None:
            cos, sin = placement.rotations[self.rotation.frequencies]
            rotated = self.rotation.apply(query, cos.to(query.device), sin.to(query.device))
        layer_type = "full_attention" if self.span is None else "sliding_attention"
        if placement.prefix_masks and layer_type in placement.prefix_masks:
            has_column, shown = (x.to(query.device) for x in placement.prefix_masks[layer_type])
            visible = (has_column & shown) | (~has_column if visible is None else ~has_column & visible)
        return SinkKeys(key[None], value[None], rotated, visible)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Take `states` if the state dict has them. Format 2 has none, so they are computed again later."""
        if (states := state_dict.get(f"{prefix}states")) is not None and "states" not in self._buffers:
            self.register_buffer("states", torch.empty_like(states).to(self.key))
        elif states is None and f"{prefix}key" in state_dict and f"{prefix}value" in state_dict:
            self._buffers.pop("states", None)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"heads={self.key.shape[0]}, tokens={self.key.shape[1]}"


def is_absorbed(model: nn.Module) -> bool:
    return any("sink_keys" in module._modules for module in model.modules())


def absorbed_of(model: nn.Module) -> Absorbed | None:
    """What the decoder inside `model` has absorbed."""
    found = (vars(module).get("absorbed") for module in model.modules())
    return next((x for x in found if isinstance(x, Absorbed)), None)


def decoder_of(model: nn.Module) -> Any:
    """The innermost model that holds all the attention modules."""
    layers, models = set(filter(settings_of, model.modules())), model.modules()
    return [x for x in models if isinstance(x, PreTrainedModel) and layers <= set(x.modules())][-1]


def rope_parameters(config: Any) -> str | None:
    parameters = getattr(config, "rope_parameters", None)
    return json.dumps(parameters, sort_keys=True) if parameters else None


def without_prefix(absorbed: Absorbed, ids: Sequence[int]) -> list[int]:
    """The text of one row of token ids, for code that has them on the host."""
    ids, whole = list(ids), list(absorbed.prefix[: absorbed.given])
    if ids[: len(whole)] == whole:
        return ids[len(whole) :]
    if ids[:1] == whole[:1] and absorbed.given is not None:
        raise ValueError(PARTIAL_PREFIX.format(whole))
    return ids[1:] if ids[:1] == whole[:1] else ids


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference, over the norm of what was expected."""
    actual, expected = actual.float(), expected.to(actual.device).float()
    expected_size = torch.linalg.vector_norm(expected.nan_to_num(0.0, 0.0, 0.0)).clamp(min=1e-30)
    difference = torch.where(actual == expected, 0.0, actual - expected)  # Equal infinities cancel.
    return float(torch.linalg.vector_norm(difference) / expected_size)
