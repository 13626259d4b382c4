"""`decoding`: a cache for a model whose layers pass none down, such as `nn.TransformerDecoder`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from ._convert.example_run import ExampleRun
from ._convert.find import Finder
from ._convert.question import label
from ._convert.reading import Reading
from ._core.checks import check_module
from ._entry import integration_for
from ._model_cache import ModelCache, model_cache_of, this_thread
from ._modules import QuietAttention
from ._sinks import settings_of
from ._trace.model_state import held_attribute
from ._trace.softmaxes import has_attention_name


@contextlib.contextmanager
def decoding(model: nn.Module) -> Iterator[ModelCache]:
    """Inside the `with`, each `QuietAttention` of the model has a cache, and takes the new tokens alone.

    Self-attention appends to its cache, and cross-attention projects its memory once. The result has the
    `length`, `reorder`, `crop` and `reset` of a `KVCache`. Other threads see the model as it was.

    Raises:
        ValueError: If the model has attention that is not a `QuietAttention`, which would not be cached.

    Example:
        >>> import torch
        >>> from quiet_attention import convert, decoding
        >>> layer = convert(torch.nn.TransformerEncoderLayer(8, 2, dropout=0.0))
        >>> x = torch.randn(5, 1, 8)
        >>> with decoding(layer) as cache:
        ...     _ = layer(x[:4], is_causal=True)
        ...     step = layer(x[4:])
        >>> cache.length, torch.allclose(step, layer(x, is_causal=True)[4:], atol=1e-6)
        (5, True)
    """
    check_module("model", model)
    names = {module: name or type(model).__name__ for name, module in model.named_modules()}
    attentions: list[nn.Module] = [x for x in names if isinstance(x, QuietAttention)]
    _check_attention(model, names, attentions)
    cache, caches = ModelCache(names, attentions), this_thread.caches
    with contextlib.ExitStack() as stack:
        # In inference an encoder would drop the padded tokens, which the cache's positions must count.
        for encoder in (x for x in names if vars(x).get("use_nested_tensor", False) is not False):
            stack.enter_context(held_attribute(encoder, "use_nested_tensor", _UnlessDecoding(encoder)))
        caches.append(cache)
        stack.callback(caches.remove, cache)
        stack.callback(this_thread.steps.clear)
        yield cache


def _check_attention(model: nn.Module, names: dict[nn.Module, str], attentions: list[nn.Module]) -> None:
    found = Finder(model, integration_for(model), (), ExampleRun()).found
    for module in (x for x in names if x not in attentions):
        # To leave out a module that may not be attention is how a user tells `convert` that it is none.
        is_doubtful = module in found and found[module].doubt and not has_attention_name(module)
        calls_ours = Reading(module, names).names & {"quiet_attention", "quiet_varlen_attention"}
        if calls_ours or (module in found and not (is_doubtful and settings_of(module))):
            raise ValueError(
                f"model must attend by QuietAttention alone, got {label(names[module], module)}, which would "
                "have no cache. Convert an nn.MultiheadAttention, and give your own block a KVCache. If that "
                "is no attention, show it by convert(model, example=batch)"
            )
    if not attentions:
        raise ValueError(f"model must hold a QuietAttention, got a {type(model).__name__} with none")
    if any(map(model_cache_of, attentions)):
        raise ValueError(f"model must not be decoding already, got a {type(model).__name__} that is")


class _UnlessDecoding:
    """Stands for True, except in a thread in which this encoder is decoding. A copy of it is True."""

    def __init__(self, encoder: Any) -> None:
        self.attention = encoder.layers[0].self_attn

    def __bool__(self) -> bool:
        return model_cache_of(self.attention) is None

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, (True,)
