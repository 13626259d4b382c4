"""The attention of a converted model: that of `_interface.py`, with each module's own sink and back end.

A model picks its attention function, and the function that makes its masks, by `config._attn_implementation`.
`register` gives both three names, and `_models.py` puts one of those into the config.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from .._core import compat
from .._core.band import CAUSAL, Band
from .._core.distributed import local_heads
from .._core.packing import Packing, make_packing
from .._sinks import Settings, current_sink, settings_of
from . import _masks
from ._interface import LayerCall, read_call

BOOL_MASKS = "quiet_attention"  # The model makes bool masks as for SDPA, and none for plain causal attention.
ADDITIVE_MASKS = "quiet_attention_additive"  # The model always makes a float mask, as for eager attention.
EAGER = "quiet_attention_eager"  # The same, and every call returns its weights. It stands in for "eager".
IMPLEMENTATIONS = (BOOL_MASKS, ADDITIVE_MASKS, EAGER)


def register(forward: Callable[..., tuple[Tensor, Tensor | None]]) -> None:
    for name in IMPLEMENTATIONS:
        AttentionInterface.register(name, forward)
        make_mask = _masks.bool_mask if name == BOOL_MASKS else _masks.additive_mask
        AttentionMaskInterface.register(name, make_mask)


def converted_call(module: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> LayerCall:
    """`read_call` for a converted module, which also takes continuous batching and `cu_seq_lens_*`."""
    settings, implementation = settings_of(module), module.config._attn_implementation_internal
    if settings is None:
        raise RuntimeError(
            f"{type(module).__name__} was built from a converted model's config but is not converted: call "
            "quiet_attention.convert(model), or load it with quiet_attention.hf.from_pretrained"
        )
    if implementation == EAGER or "quiet_output_attentions" in kwargs:
        kwargs["output_attentions"] = True
    kwargs.update(compat.by_name(("value", "attention_mask", "dropout", "scaling"), args))
    if "read_index" in kwargs:
        kwargs["attention_mask"] = _paged_mask(query, key, kwargs)
    elif settings.reads_text and not (kwargs.get("cu_seq_lens_q") is kwargs.get("cu_seq_lens_k") is None):
        kwargs["packing"] = _packing(module, query, key, kwargs)
    call = read_call(module, query, key, **kwargs)

    band, sink, is_causal = call.band, call.sink, kwargs.get("is_causal")
    if kwargs.get("attention_mask") is None and query.shape[2] > 1 and implementation == BOOL_MASKS:
        band = CAUSAL if (getattr(module, "is_causal", True) if is_causal is None else is_causal) else band
    if not (isinstance(sink, Tensor) or settings.left_out):
        sink = local_heads(module, current_sink(module, query), query.shape[1])
    return call._replace(band=band, sink=sink, backend=settings.backend)


def _packing(module: nn.Module, query: Tensor, key: Tensor, kwargs: dict[str, Any]) -> Packing:
    """The documents of a padding-free batch."""
    offsets_q, offsets_k, length = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k"), query.shape[2]
    if offsets_q is None or offsets_k is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be passed together, got only one of them")
    if query.shape[0] != 1 or key.shape[2] != length:
        raise ValueError(
            "cu_seq_lens_q and cu_seq_lens_k must describe one row that attends to itself, with no cached "
            f"keys, got {query.shape[0]} rows, {length} queries and {key.shape[2]} keys in "
            f"{type(module).__name__}"
        )
    longest = [kwargs.get(name) for name in ("max_length_q", "max_length_k")]
    max_q, max_k = (size if isinstance(size, int) else length for size in longest)
    return make_packing(offsets_q, offsets_k, (length, length, max_q, max_k), query.device)


def _paged_mask(query: Tensor, key: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """The mask of a step of continuous batching, which is causal within each request."""
    if kwargs.get("block_table") is not None:
        raise ValueError("block_table must be None, since only flash attention reads it, got a tensor")
    window, queries, keys = kwargs.get("sliding_window"), query.shape[2], key.shape[2]
    band = Band(1 - window, 0) if window else CAUSAL
    # A step may be padded to a fixed size. The padding becomes one more document.
    offsets_q = F.pad(kwargs["cu_seq_lens_q"], (0, 1), value=queries)
    offsets_k = F.pad(kwargs["cu_seq_lens_k"], (0, 1), value=keys)
    packing = Packing(torch.stack([offsets_q, offsets_k]), queries, keys, is_square=False)
    return packing.mask(band, queries, keys, query.device)


def still_quiet(module: Any, args: tuple[Any, ...]) -> None:
    """A forward pre-hook that refuses a model whose config has been switched to a stock attention function.

    Pickled models refer to it by name, so unpickling imports this file and registers its functions.
    """
    name = module.config._attn_implementation_internal  # The property would double this hook's cost.
    if name == "eager":  # The caller wants the weights, and has made the masks that `EAGER` takes.
        module.config._attn_implementation_internal = EAGER
    elif name not in IMPLEMENTATIONS:
        backend = (settings_of(module) or Settings()).backend
        raise RuntimeError(
            f"this converted {type(module).__name__} has been switched to attn_implementation={name!r}, "
            f"which is ordinary softmax: call quiet_attention.convert(model, backend={backend!r}) to switch "
            "it back"
        )


def pass_on_output_attentions(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook, which pickled models refer to by name.

    Some modules take `output_attentions` and do not pass it on, since the eager path always has the weights.
    """
    return (args, {**kwargs, "quiet_output_attentions": True}) if kwargs.get("output_attentions") else None


def add_hooks(module: nn.Module) -> None:
    """Give a converted attention module the two hooks above, unless it has them."""
    hooks = list(module._forward_pre_hooks.values())
    if still_quiet not in hooks:
        module.register_forward_pre_hook(still_quiet)
    parameters = inspect.signature(type(module).forward).parameters
    if {"output_attentions", "kwargs"} <= parameters.keys() and pass_on_output_attentions not in hooks:
        module.register_forward_pre_hook(pass_on_output_attentions, with_kwargs=True)
