"""The places where a model is quantized, and hooks that pass the activations there through a function."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ._structure import main_output, named_arguments

Site = tuple[str, str]  # A module's name, and which of its weights or activations.
Visit = Callable[[Site, Tensor], Tensor]  # It is given an activation, and returns what to use in its place.


def projections(model: nn.Module) -> Iterator[tuple[str, nn.Module, tuple[str, ...]]]:
    """Each module that multiplies by a weight matrix, with its name and the names of its matrices."""
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            separate = ("q_proj_weight", "k_proj_weight", "v_proj_weight")
            yield name, module, ("in_proj_weight",) if module._qkv_same_embed_dim else separate
        elif isinstance(module, nn.Linear) or any(kind.__name__ == "Conv1D" for kind in type(module).__mro__):
            yield name, module, ("weight",)


@contextlib.contextmanager
def at_sites(model: nn.Module, visit: Visit, blocks: Iterable[str] = ()) -> Iterator[None]:
    """Pass the inputs of every projection through `visit`, and the main output of each named block."""
    with contextlib.ExitStack() as stack:
        for name, module, _ in list(projections(model)):
            hook = partial(_visit_inputs, name, visit)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            if type(module).forward is nn.MultiheadAttention.forward:
                stack.enter_context(_calling_out_proj(module))
        for name in blocks:
            hook = partial(_visit_output, name, visit)
            stack.enter_context(model.get_submodule(name).register_forward_hook(hook))
        yield


def _visit_inputs(name: str, visit: Visit, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = ("query", "key", "value") if isinstance(module, nn.MultiheadAttention) else ("input",)
    positional, keywords, names = list(args), dict(kwargs), list(named_arguments(module, args, kwargs))
    for index, argument in enumerate(inputs):
        if index < len(args):
            positional[index] = visit((name, argument), args[index])
        elif index < len(names) and names[index] in kwargs:
            keywords[names[index]] = visit((name, argument), kwargs[names[index]])
    return tuple(positional), keywords


def _visit_output(name: str, visit: Visit, module: nn.Module, args: Any, output: Any) -> Any:
    tensor = main_output(output)
    return output if tensor is None else _replaced(output, tensor, visit((name, "output"), tensor))


def _replaced(output: Any, old: Tensor, new: Tensor) -> Any:
    if isinstance(output, MutableMapping):
        output = copy.copy(output)
        for key in list(output):
            output[key] = _replaced(output[key], old, new)
    elif isinstance(output, tuple | list):
        items = [_replaced(item, old, new) for item in output]
        return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
    return new if output is old else output


@contextlib.contextmanager
def _calling_out_proj(module: Any) -> Iterator[None]:
    """Make a stock attention module call `out_proj`, whose weights it otherwise only reads.

    During the module's forward an identity stands in, and the real projection is applied to the result.
    """
    projection = module.out_proj
    identity = nn.Module()

    def before(module: Any, args: Any) -> None:
        weight = projection.weight
        identity.weight = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
        identity.bias = weight.new_zeros(len(weight))
        module.out_proj = identity

    def after(module: Any, args: Any, output: Any) -> Any:
        module.out_proj = projection
        vars(identity).pop("weight", None)
        return None if output is None else (projection(output[0]), *output[1:])

    try:
        afterwards = module.register_forward_hook(after, prepend=True, always_call=True)
        with module.register_forward_pre_hook(before), afterwards:
            yield
    finally:
        module.out_proj = projection
