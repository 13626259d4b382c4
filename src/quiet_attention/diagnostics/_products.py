"""Reaches the weights that are not simply a Linear's: experts, convolutions, and those a model computes.

Names and shapes do not tell such a weight from a bias or a position embedding, and no hook sees its input.
So it is found at the operator that multiplies by it. A tensor is a weight there if it comes from a parameter
with several dimensions and does not depend on the model's input, as `weight * mask` does not.
"""

import contextlib
import threading
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._core import compat, events
from .._trace.model_state import held, held_attribute

# Each product, with the index of the first of its two factors among its arguments.
_PRODUCTS = dict.fromkeys(("mm", "mv", "bmm", "_grouped_mm", "grouped_mm_fallback", "convolution"), 0)
_PRODUCTS |= dict.fromkeys(("addmm", "addmv", "baddbmm"), 1)


class Weight(NamedTuple):
    parameter: str  # The name of the parameter that it comes from.
    values: Tensor
    channel_dims: tuple[int, ...]  # These dimensions make up the weights of one output channel.
    matrix_dims: tuple[int, ...]  # These make up one matrix. Any other dimension counts experts.


# It is given a product's weight and activation, and returns the two tensors to multiply in their place.
VisitProduct = Callable[[Weight, Tensor], tuple[Tensor, Tensor]]


@contextlib.contextmanager
def at_products(model: nn.Module, visit: VisitProduct, projections: Container[str]) -> Iterator[None]:
    """Pass the factors of each product with a weight through `visit`. `projections` names their weights."""
    thread = threading.local()

    def watched(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if hasattr(thread, "is_watched"):
            return forward(*args, **kwargs)
        torch.clear_autocast_cache()  # A weight that was cast in an earlier call would not be recognised.
        with (
            mock.patch.object(thread, "is_watched", True, create=True),
            # Our attention mutes its operators while it has a subscriber. Its sink keys are no weights.
            events.subscribed(lambda event: None),
            held("mode flags", compat.restoring_dispatch_flags),
            _ProductMode(model, visit, projections),
        ):
            return forward(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            for library in (torch.backends.mkldnn, torch.backends.cudnn):  # An LSTM then runs as products.
                stack.enter_context(held_attribute(library, "enabled", False))
        for module in model.modules():  # The user may call any part, as `generate` calls an encoder.
            # The wrapper keeps the signature, which `generate` reads.
            forward = update_wrapper(partial(watched, module.forward), module.forward)
            stack.enter_context(mock.patch.object(module, "forward", forward))
        yield


@dataclass
class _Origin:
    """Where a tensor's values come from. Views share one, so a write through any of them changes all."""

    parameter: str | None  # It is "" for other constants, such as a mask, and None for an activation.


class _ProductMode(compat.DispatchMode):
    def __init__(self, model: nn.Module, visit: VisitProduct, projections: Container[str]) -> None:
        super().__init__()
        self.visit, self.projections, self.origins = visit, projections, WeakIdKeyDictionary()
        for prefix, module in model.named_modules():
            for name, x in (vars(module) | module._buffers | module._parameters).items():
                if isinstance(x, Tensor):
                    # Pruning keeps the weight that it computes in a plain attribute.
                    is_weight = x.ndim > 1 and (name in module._parameters or name == "weight")
                    self.origins.setdefault(x, _Origin(f"{prefix}.{name}".lstrip(".") if is_weight else ""))

    def parameter(self, tensor: Tensor) -> str | None:
        return self.origins[tensor].parameter if tensor in self.origins else None

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.__name__.partition(".")[0]
        sources = [self.parameter(x) for x in compat.leaves(args) if isinstance(x, Tensor)]
        if name == "lift_fresh":  # This is `torch.tensor`, which makes a constant.
            sources = [""]
        if set(sources) == {None} or events.is_muted() or func.namespace == "higher_order":
            return func(*args, **kwargs)
        with self:  # In inference mode, `linear`, `einsum` and their like arrive whole.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        is_constant, parameter = None not in sources, next(filter(None, sources), "")
        if name in _PRODUCTS:
            if not is_constant:
                return func(*self._visit_factors(name, list(args)), **kwargs)
            # What a projection makes of a constant, such as a learned query, is an activation.
            is_constant = not any(source in self.projections for source in sources)
        elif name in ("index", "index_select") and sources[0] and args[0].ndim > 2:
            is_constant = True  # The router has picked among experts, and their matrices are still weights.
        elif name == "embedding":
            is_constant = False
        elif parameter and not is_constant and parameter not in self.projections and _is_opaque(func, name):
            raise ValueError(
                f"model must use its weights in matrix products or convolutions, got {parameter!r} "
                f"in the operator {name}, whose activations cannot be rounded"
            )
        result, origin = func(*args, **kwargs), _Origin(parameter if is_constant else None)
        if (func.is_view or name.endswith("_")) and args[0] in self.origins:
            self.origins[args[0]].parameter = origin.parameter
            origin = self.origins[args[0]]
        self.origins.update((x, origin) for x in compat.leaves(result) if isinstance(x, Tensor))
        return result

    def _visit_factors(self, name: str, args: list[Any]) -> list[Any]:
        left, right = _PRODUCTS[name], _PRODUCTS[name] + 1
        weight, activation = (right, left) if self.parameter(args[right]) else (left, right)
        parameter, every = self.parameter(args[weight]), tuple(range(args[weight].ndim))
        if not parameter:
            return args
        if name == "convolution":
            outputs = int(args[6])  # This is `transposed`, which swaps the weight's first two dimensions.
            dims = tuple(dim for dim in every if dim != outputs), every
        else:
            summed = every[-1] if weight == left else every[-2:][0]
            dims = (summed,), every[-2:]
        args[weight], args[activation] = self.visit(Weight(parameter, args[weight], *dims), args[activation])
        return args


def _is_opaque(func: Any, name: str) -> bool:
    """Whether the operator may hide products inside it."""
    return func.namespace not in ("aten", "prim") or "rnn" in name or name in ("_trilinear", "_lstm_mps")
