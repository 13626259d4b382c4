"""The hooks that run an absorbed model. Pickled models refer to them by name.

1. `behind_the_prefix` reads the decoder's arguments into a `Placement`, and passes that down to the layers.
2. `fill_idle_tokens` runs before each layer.
3. The attention function in `attention.py` asks the layer's `StoredKeys` for its sink keys.
4. `after_the_prefix` puts the stored states into the output, and updates the cache.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from ..._core import compat
from ..._state_dict import update_entry
from ..._trace.model_state import full_precision, inspecting
from .. import _converted
from . import cache as _cache
from . import freshness, rotary
from .placement import Placement, place, refuse
from .stored import Absorbed, StoredKeys, decoder_of, is_absorbed

_UNABSORBED = "unabsorbed"  # In place of a placement, this runs the layers without their stored keys.
_ATTRIBUTES = ("absorbed", "_quiet_arguments", "_quiet_frequencies", "_quiet_last", freshness.STATE)


def attach(model: nn.Module, absorbed: Absorbed, keys: dict[nn.Module, StoredKeys]) -> None:
    """Give each attention module its stored keys, and the decoder its hooks."""
    decoder = decoder_of(model)
    for module, sink_keys in keys.items():
        module.sink_keys = sink_keys.train(module.training)
        update_entry(module)
    decoder.absorbed = model.absorbed = absorbed  # type: ignore[assignment]
    decoder._quiet_arguments = tuple(inspect.signature(decoder.forward).parameters)
    decoder._quiet_frequencies = tuple(sorted({x.rotation.frequencies for x in keys.values() if x.rotation}))
    decoder.register_forward_pre_hook(behind_the_prefix, with_kwargs=True)
    _hook_idle_tokens(decoder)
    freshness.watch(decoder)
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
    for embedding in {decoder.get_submodule(name.rpartition(".")[0]) for name in rotary.frequencies(decoder)}:
        if rotary.exact_angles not in embedding._forward_hooks.values():
            embedding.register_forward_hook(rotary.exact_angles, with_kwargs=True, prepend=True)


def release(model: nn.Module) -> None:
    """Undo `attach`. The model is then converted, and computes its prefix again."""
    ours = behind_the_prefix, after_the_prefix, fill_idle_tokens, rotary.exact_angles
    for module in list(model.modules()):
        compat.remove_hooks(module, *ours, freshness.before_load, freshness.note_load, freshness.after_load)
        if module._modules.pop("sink_keys", None) is not None:
            update_entry(module)
        if isinstance(module.__dict__.get("absorbed"), Absorbed):
            for name in _ATTRIBUTES:
                module.__dict__.pop(name, None)


def complete(model: nn.Module) -> None:
    """Take the stored keys to belong to the weights, and compute the decoder's output for the prefix."""
    decoders: list[Any] = [x for x in model.modules() if "_quiet_last" in vars(x)]
    for decoder in decoders:
        freshness.trust(decoder)
        # A sharded model may not be able to run yet, so it computes these at the first call that needs them.
        if not (decoder._quiet_last[0].key.is_meta or compat.is_distributed()):
            _stored_states(decoder)
            freshness.check(decoder)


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
    if decoder._quiet_last[0].key.is_meta and not tokens.is_meta:
        raise ValueError("absorbed keys must not be offloaded, got meta tensors: pass offload_buffers=False")
    cache, uses_cache = _cache_to_use(decoder, kwargs)
    placement = place(decoder, tokens, cache, uses_cache, kwargs)
    is_prompt = tokens.shape[1] > 1 or (isinstance(placement.cached, int) and placement.cached == 0)
    if is_prompt and placement.start is not None:  # A step of continuous batching has no start.
        freshness.check(decoder)

    end, taken, most_keys = absorbed.max_positions, len(absorbed.prefix), placement.most_keys
    if end is not None and most_keys is not None and not compat.exporting() and most_keys > end:
        refuse(
            placement.positions >= end,
            f"the text must have at most {end - taken} tokens, got more: this model's learned positions end "
            f"at {end}, and its absorbed prefix takes {taken}. Only a rotary model can stream without end",
        )
    return (), {**kwargs, "position_ids": placement.positions, "quiet_placement": placement}


def _cache_to_use(decoder: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """The call's cache, bounded by any window, and whether it will have one."""
    cache, use_cache = kwargs.get("cache", kwargs.get("past_key_values")), kwargs.get("use_cache")
    if getattr(cache, "offloading", False):  # Its first layer would be read while it is being copied back.
        raise ValueError("an absorbed model's cache must stay on its device, got one with offloading=True")
    use_cache = getattr(decoder.config, "use_cache", False) if use_cache is None else use_cache
    if decoder.training and torch.is_grad_enabled() and getattr(decoder, "gradient_checkpointing", False):
        use_cache = False
    if decoder.absorbed.window is not None:
        if cache is None and use_cache:  # The model would make a cache that grows without bound.
            kwargs.pop("past_key_values", None)
            name = "cache" if "cache" in decoder._quiet_arguments else "past_key_values"
            cache = kwargs[name] = DynamicCache(config=decoder.config)
        _cache.limit_to_window(cache, decoder.absorbed.window)
    return cache, use_cache or cache is not None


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
    freshness.notice_training(decoder, output[0])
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
