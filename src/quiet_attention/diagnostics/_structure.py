"""Finds the parts of any model: its blocks, its cross-attention, a call's arguments and its main output."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .._core import compat
from .._core.checks import check_module

_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict)
# The names under which an attention module takes another sequence to make its keys from.
_SOURCE_ARGUMENTS = ("key_value_states", "encoder_hidden_states", "memory", "context", "xa", "key")


def check_model(name: str, model: nn.Module) -> None:
    check_module(name, model)
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(f"{name} must take hooks, got a TorchScript module at {path!r}")


def check_layers(model: nn.Module, layers: Any) -> list[str] | None:
    if layers is None:
        return None
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        raise TypeError(f"layers must be a list of module names, got {layers!r}")
    layers, known = list(layers), dict(model.named_modules())
    for name in layers:
        if not isinstance(name, str):
            raise TypeError(f"layers must hold module names, got {type(name).__name__}")
        if name not in known:
            raise ValueError(f"layers must hold names from model.named_modules(), got {name!r}")
    return layers


def ancestors(name: str) -> list[str]:
    """`name`, then its parent's name, and so on up to the model's own, which is empty."""
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


def block_of(model: nn.Module, attention: str) -> str:
    """The name of the transformer block around an attention module.

    A stack is a ModuleList or a Sequential. The block is the first of these that exists:

    1. The innermost module around the attention that is alone in a stack, or has a twin of its type there.
    2. The attention itself, if it is such a member of a stack. It comes second as it may be a single head.
    3. The outermost member of any stack.
    4. The attention's parent.
    """
    names = ancestors(attention)
    block, repeated = names[min(1, len(names) - 1)], False
    for name, parent in pairwise(names):
        module, stack = model.get_submodule(name), model.get_submodule(parent)
        if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            return name
        if isinstance(stack, nn.ModuleList | nn.Sequential) and not isinstance(module, _NEVER_CALLED):
            block, own, members = name, name.rpartition(".")[2], stack._modules.items()
            if len(stack) == 1 or any(type(x) is type(module) and key != own for key, x in members):
                if name != attention:
                    return name
                repeated = True
    return attention if repeated or isinstance(model.get_submodule(block), _NEVER_CALLED) else block


def cross_attention_source(module: nn.Module, arguments: dict[str, Any]) -> Tensor | None:
    """The sequence that an attention module makes its keys from, unless that is its queries' own."""
    tensors = [x for x in arguments.values() if isinstance(x, Tensor) and x.is_floating_point()]
    declared = _parameters(type(module).forward)
    sources = [arguments[name] for name in _SOURCE_ARGUMENTS if name in declared]
    if "cross" in type(module).__name__.lower():
        sources += tensors[1:]
    source = next((x for x in sources if isinstance(x, Tensor) and x.is_floating_point()), None)
    # Keys that are already split into heads differ from the queries in self-attention too.
    if source is None or source.ndim > 3 or source is tensors[0]:
        return None
    return None if not source.is_nested and torch.equal(source, tensors[0]) else source


def batch_first_by_name(model: nn.Module) -> dict[str, bool]:
    """For each module that holds an `nn.MultiheadAttention`, the `batch_first` of the first one."""
    layouts: dict[str, bool] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            for ancestor in ancestors(name):
                layouts.setdefault(ancestor, module.batch_first)
    return layouts


def named_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, in the signature's order. Those left out are None."""
    names = _parameters(type(module).forward)
    return {**dict.fromkeys(names), **compat.by_name(names, args), **kwargs}


@functools.lru_cache(maxsize=256)
def _parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):  # A built-in or a descriptor has no signature.
        return ()
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


def is_logits(model: nn.Module, output: Any, tensor: Tensor) -> bool:
    """Whether the main output is named `logits`, comes with a loss, or is as wide as a vocabulary."""
    if tensor is (output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)):
        return True
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, Sequence) else ()
    has_loss = any(isinstance(x, Tensor) and x.ndim == 0 and x.is_floating_point() for x in parts)
    embeddings = [module.weight.shape for module in model.modules() if isinstance(module, nn.Embedding)]
    fits_vocabulary = any(tensor.shape[-1] == vocabulary for vocabulary, _ in embeddings)
    if any(tensor.shape[-1] == width for _, width in embeddings):
        return has_loss and fits_vocabulary  # Hidden states have this width too, so both signs are needed.
    return has_loss or fits_vocabulary


def main_output(output: Any) -> Tensor | None:
    """The first floating-point tensor with channels in a module's output."""
    if isinstance(output, Tensor):
        return output if output.is_floating_point() and output.ndim > 0 else None
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, tuple | list):
        return next((found for found in map(main_output, output) if found is not None), None)
    return None
