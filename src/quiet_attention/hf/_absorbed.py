"""What an absorbed model holds, and the hooks that run it. `_absorb/absorb.py` makes one.

Each attention module has the submodule `sink_keys`. The decoder, which is the part that numbers the
positions, has the attribute `absorbed`. Pickled models refer to the classes and the hooks by name.

A forward pass goes through these in order:

1. `behind_the_prefix` reads the decoder's arguments into a `Placement`, and passes that down to the layers.
2. `fill_idle_tokens` runs before each layer. `_placement/__init__.py` says what an idle token is.
3. The attention function in `_absorb/attention.py` asks the layer's `StoredKeys` for its sink keys.
4. `after_the_prefix` puts the stored states into the output, and updates the cache.
"""

import inspect
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel

from .._core import compat
from .._core.call import SinkKeys
from .._sinks import settings_of
from .._state_dict import update_entry
from .._trace.model_state import full_precision, inspecting
from . import _converted, _rotary
from ._placement import cache as _cache
from ._placement.placement import PARTIAL_PREFIX, Placement, place, refuse
from ._rotary import Rotation

LONGEST_FOUND = 8  # The search lengthens a prefix of one token to at most this many.
_MOST_COPIED = 2**17  # `StoredKeys.plain_step` copies a layer's keys up to this many elements.
_UNABSORBED = "unabsorbed"  # In place of a placement, this runs the layers without their stored keys.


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
        if self.span is not None and (
            placement.most_keys is None or not compat.statically_true(placement.most_keys <= self.span)
        ):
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

    def plain_step(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, placement: Any
    ) -> Tensor | None:
        """(B, 1, H, Ev) for a decode step of a layer with no sink logit, or None if the cache is too long.

        That is ordinary attention over the prefix and the text. While the cache is short, to copy the prefix
        in front of it costs less than the small operators that sink keys need.
        """
        stored_key, stored_value = self._buffers["key"], self._buffers["value"]
        assert stored_key is not None and stored_value is not None
        rows, groups, keys, width = key.shape
        if (
            self.span is not None
            or rows * groups * keys * width > _MOST_COPIED
            or keys != placement.cached + 1
            or (stored_key.shape[0], stored_key.dtype, stored_key.device) != (groups, key.dtype, key.device)
        ):
            return None
        if idle := placement.start.skip:
            key, value = key[:, :, idle:], value[:, :, idle:]
        key = torch.cat([stored_key.expand(rows, -1, -1, -1), key], 2)
        value = torch.cat([stored_value.expand(rows, -1, -1, -1), value], 2)
        # The heads of a group attend as that many queries of one head, which the kernels run faster.
        output = F.scaled_dot_product_attention(
            query.reshape(rows, groups, -1, width), key, value, scale=scale
        )
        return output.reshape(rows, 1, query.shape[1], -1)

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


def attention_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if settings_of(module) is not None]


def decoder_of(model: nn.Module, layers: list[nn.Module]) -> Any:
    """The innermost model that holds all these attention modules."""
    holders = [
        x for x in model.modules() if isinstance(x, PreTrainedModel) and set(layers) <= set(x.modules())
    ]
    return holders[-1]


def rope_parameters(config: Any) -> str | None:
    parameters = getattr(config, "rope_parameters", None)
    return json.dumps(parameters, sort_keys=True) if parameters else None


def attach(model: nn.Module, absorbed: Absorbed, keys: dict[nn.Module, StoredKeys]) -> None:
    """Give each attention module its stored keys, and the decoder its hooks."""
    decoder = decoder_of(model, list(keys))
    for module, sink_keys in keys.items():
        module.sink_keys = sink_keys.train(module.training)
        update_entry(module)
    decoder.absorbed = model.absorbed = absorbed  # type: ignore[assignment]
    decoder._quiet_arguments = tuple(inspect.signature(decoder.forward).parameters)
    decoder._quiet_frequencies = tuple(sorted({x.rotation.frequencies for x in keys.values() if x.rotation}))
    decoder.register_forward_pre_hook(behind_the_prefix, with_kwargs=True)
    _hook_idle_tokens(decoder)
    if absorbed.window is not None:
        use_exact_angles(decoder)


@compat.run_while_compiling
def _hook_idle_tokens(decoder: Any) -> None:
    """Add the hooks for a row's own prefix. A pickle of format 2 gets them at its first call."""
    stored = [x for x in decoder.modules() if isinstance(x, StoredKeys)]
    decoder._quiet_last = (stored[-1],)  # The tuple keeps it from becoming a submodule of the decoder too.
    decoder.register_forward_hook(after_the_prefix, with_kwargs=True, prepend=True)
    stacks = (x for x in decoder.modules() if isinstance(x, nn.ModuleList))
    for layer in filter(is_absorbed, next(filter(is_absorbed, stacks), ())):
        layer.register_forward_pre_hook(fill_idle_tokens, with_kwargs=True)


def use_exact_angles(decoder: nn.Module) -> None:
    for rotary in {decoder.get_submodule(name.rpartition(".")[0]) for name in _rotary.frequencies(decoder)}:
        if _rotary.exact_angles not in rotary._forward_hooks.values():
            rotary.register_forward_hook(_rotary.exact_angles, with_kwargs=True, prepend=True)


def release(model: nn.Module) -> None:
    """Undo `attach`. The model is then converted, and computes its prefix again."""
    ours = (behind_the_prefix, after_the_prefix, fill_idle_tokens, _rotary.exact_angles)
    for module in list(model.modules()):
        if module._modules.pop("sink_keys", None) is not None:
            update_entry(module)
        if isinstance(module.__dict__.get("absorbed"), Absorbed):
            for name in ("absorbed", "_quiet_arguments", "_quiet_frequencies", "_quiet_last"):
                module.__dict__.pop(name, None)
        for hooks, flags in (
            (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs),
            (module._forward_hooks, module._forward_hooks_with_kwargs),
        ):
            for handle in [x for x, hook in hooks.items() if hook in ours]:
                del hooks[handle], flags[handle]


def complete(model: nn.Module) -> None:
    """Compute the decoder's output for the prefix, if the model is absorbed and does not have it yet."""
    decoders: list[Any] = [x for x in model.modules() if "_quiet_last" in vars(x)]
    for decoder in decoders:
        if not decoder._quiet_last[0].key.is_meta:
            _stored_states(decoder)


def _stored_states(decoder: Any) -> Tensor:
    """The decoder's output (P, D) for the prefix, which is computed at the first call and then kept."""
    (last,) = decoder._quiet_last
    if (states := last._buffers.get("states")) is not None:
        return states  # type: ignore[no-any-return]
    device = decoder.device if decoder.device.type != "meta" else last.key.device
    ids = torch.tensor([decoder.absorbed.prefix], device=device)
    keywords = {"use_cache": False, "quiet_placement": _UNABSORBED}
    if compat.tracing():  # A graph cannot leave the result on the model, so it computes it each time.
        return decoder.forward(input_ids=ids, **keywords)[0][0].detach()  # type: ignore[no-any-return]
    with inspecting(decoder), full_precision(device):
        states = decoder.forward(input_ids=ids.clone(), **keywords)[0][0].to(last.key.device, copy=True)
    last.register_buffer("states", states)
    return states  # type: ignore[no-any-return]


def behind_the_prefix(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The decoder's forward pre-hook, which moves the positions behind the prefix."""
    absorbed: Absorbed = decoder.absorbed
    _converted.still_quiet(decoder, args)
    if not hasattr(decoder, "_quiet_last"):
        _hook_idle_tokens(decoder)
    kwargs = {**compat.by_name(decoder._quiet_arguments, args), **kwargs}
    name = "inputs_embeds" if kwargs.get("input_ids") is None else "input_ids"
    if (tokens := kwargs.get(name)) is None:
        return None  # The model raises its own error.
    if tokens.ndim < 2 or tokens.shape[0] == 0 or tokens.shape[1] == 0:
        raise ValueError(f"{name} must hold rows of one or more tokens, got shape {tuple(tokens.shape)}")
    if kwargs.get("is_causal", getattr(decoder.config, "is_causal", None)) is False:
        raise ValueError("is_causal must be True, since an absorbed prefix cannot read the text, got False")

    cache, use_cache = kwargs.get("cache", kwargs.get("past_key_values")), kwargs.get("use_cache")
    use_cache = getattr(decoder.config, "use_cache", False) if use_cache is None else use_cache
    if decoder.training and torch.is_grad_enabled() and getattr(decoder, "gradient_checkpointing", False):
        use_cache = False
    if absorbed.window is not None:
        if cache is None and use_cache:  # The model would make a cache that grows without bound.
            kwargs.pop("past_key_values", None)
            name = "cache" if "cache" in decoder._quiet_arguments else "past_key_values"
            cache = kwargs[name] = DynamicCache(config=decoder.config)
        _cache.limit_to_window(cache, absorbed.window)
    placement = place(decoder, tokens, cache, use_cache or cache is not None, kwargs)

    end, taken, most_keys = absorbed.max_positions, len(absorbed.prefix), placement.most_keys
    if end is not None and most_keys is not None and not compat.exporting() and most_keys > end:
        refuse(
            placement.positions >= end,
            f"the text must have at most {end - taken} tokens, got more: this model's learned positions end "
            f"at {end}, and its absorbed prefix takes {taken}. Only a rotary model can stream without end",
        )
    return (), {**kwargs, "position_ids": placement.positions, "quiet_placement": placement}


def fill_idle_tokens(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each layer's forward pre-hook. A token that sees only the stored keys would grow the outliers again."""
    placement: Any = kwargs.get("quiet_placement")
    if getattr(placement, "idle", None) is None:
        return None
    hidden = args[0] if args else kwargs.get("hidden_states")
    if not isinstance(hidden, Tensor) or hidden.shape[:-1] != placement.idle.shape:
        return None
    hidden = placement.fill_idle(hidden)
    return ((hidden, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": hidden})


def after_the_prefix(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """The decoder's forward hook, which puts the stored states in and tells the cache how the rows began."""
    placement: Placement | None = kwargs.get("quiet_placement")
    if placement is None or placement.start is None:
        return None
    parts = dict(enumerate(output)) if isinstance(output, tuple) else dict(output)
    caches = (kwargs.get("cache"), kwargs.get("past_key_values"), *parts.values())
    if (cache := next((x for x in caches if isinstance(x, Cache)), None)) is not None:
        _cache.store_start(cache, placement.start, placement.cached, placement.idle, placement.prefix)
    if placement.prefix is None or placement.start.skip == 0:
        return None
    computed = output[0]
    hidden = placement.with_stored_states(computed, _stored_states(decoder))
    result = parts if isinstance(output, tuple) else output
    for name, part in list(parts.items()):
        if part is computed:
            result[name] = hidden
        elif isinstance(part, tuple) and part and part[-1] is computed:  # This is `hidden_states`.
            result[name] = (*part[:-1], hidden)
    return tuple(parts.values()) if isinstance(output, tuple) else output


def without_prefix(absorbed: Absorbed, ids: Sequence[int]) -> list[int]:
    """The text of one row of token ids, for code that has them on the host."""
    ids, whole = list(ids), list(absorbed.prefix[: absorbed.given])
    if ids[: len(whole)] == whole:
        return ids[len(whole) :]
    if ids[:1] == whole[:1] and absorbed.given is not None:
        raise ValueError(PARTIAL_PREFIX.format(whole))
    return ids[1:] if ids[:1] == whole[:1] else ids
