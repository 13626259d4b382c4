"""Follows a forward pass to know which tokens are padding, and which token ids they are.

Throughout the diagnostics a token is "real" if it is not padding.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._core.compat import ModuleCall
from .._core.position_bias import HIDDEN
from .._trace.model_state import adding_hooks
from .._trace.stack import ModuleStack
from ._structure import ancestors, batch_first_by_name, main_output, named_arguments

# A module may take several of these masks, and the first in this order is taken to describe its output.
# The decoder's come first, because an encoder-decoder returns the decoder's tokens.
_DECODER_MASKS = ("decoder_attention_mask", "tgt_key_padding_mask")
_MASKS = (*_DECODER_MASKS, "src_key_padding_mask", "attention_mask", "key_padding_mask")


class TokenContext(NamedTuple):
    """What the arguments of the running modules say about the tokens."""

    real: Tensor | None = None  # (B, L), False at padding.
    # The argument that decided `real`. If it is named and `real` is None, the tokens are known to hold no
    # padding. If both are None, nothing is known.
    mask_name: str | None = None
    ids: Tensor | None = None  # (B, L) or (L, B).
    real_keys: Tensor | None = None  # (B, S), inside a cross-attention.
    real_audio: Tensor | None = None  # (B, frames), inside a speech model.

    def entering(self, arguments: dict[str, Any], may_sync: bool = True) -> "TokenContext":
        """The context inside a module. Without `may_sync`, no value is read back from the device."""
        name = next((name for name in _MASKS if name in arguments), None)
        if name is None:
            return self
        real = _real_tokens(name, arguments[name], may_sync)
        if "input_ids" not in arguments and arguments.keys() & {"input_features", "input_values"}:
            # Whisper is given the mask of its audio, and does not pass it on to its encoder.
            audio = _real_tokens("attention_mask", arguments.get("attention_mask"), may_sync)
            self = self._replace(real_audio=self.real_audio if audio is None else audio)
            real = self.real_audio if name == "attention_mask" else real

        query, key = arguments.get("query"), arguments.get("key")
        if name == "key_padding_mask" and query is not key:
            # This mask describes the queries only in self-attention, where they equal the keys.
            same_shape = isinstance(query, Tensor) and isinstance(key, Tensor) and query.shape == key.shape
            if not (same_shape and may_sync and torch.equal(arguments["query"], arguments["key"])):
                real_queries = self.real
                if same_shape and not may_sync and self.real is None and real is not None:
                    # Without a sync: every query counts as real if the queries differ from the keys.
                    real_queries = real | (arguments["query"] != key).any()
                return self._replace(real=real_queries, mask_name=self.mask_name or name, real_keys=real)
        if real is not None:
            return self._replace(real=real, mask_name=name)
        if self.real is None and isinstance(arguments[name], Tensor):
            # This mask is over pairs of tokens, so the padding stays unknown until attention applies it.
            return self._replace(mask_name=None)
        # A module that is given no mask inherits one, except that an encoder and a decoder share none.
        if name in _DECODER_MASKS or (self.mask_name in _DECODER_MASKS and name != "key_padding_mask"):
            return self._replace(real=None, mask_name=name)
        return self

    def real_tokens(self, batch: int, length: int) -> Tensor | None:
        """(B, L), True at the real ones of the `length` tokens now running. None if no mask says."""
        if self.real is None:
            return None if self.mask_name is None else torch.ones(batch, length, dtype=torch.bool)
        rows, columns = self.real.shape
        if rows != batch or columns < length:
            return None
        if self.real is self.real_audio:  # Strided convolutions have made one token of several frames.
            return self.real[:, torch.arange(length, device=self.real.device) * columns // length]
        return self.real[:, columns - length :]  # The earlier tokens are in a KV cache.


class Sequences(NamedTuple):
    """An activation, with what is known of its tokens."""

    values: Tensor  # (B, L, C)
    real: Tensor  # (B, L)
    ids: Tensor | None  # (B, L)
    arrange: Callable[[Tensor], Tensor]  # This brings a tensor of the activation's layout to (B, L, C).


class TokenTracker:
    """Keeps a `TokenContext` for each running module."""

    def __init__(self, model: nn.Module) -> None:
        self.outside = TokenContext()
        self.stack = ModuleStack(model, self.outside, self._enter)
        self.batch_first = batch_first_by_name(model)
        self._start_batch()

    def _start_batch(self) -> None:
        self.masks: list[Tensor] = []  # Every padding mask of this batch, as real tokens.
        self.real_queries: Tensor | None = None  # (B, L), of this batch's latest attention.
        # The context in which each output was made, so that an encoder's output keeps it in the decoder.
        self.context_of = WeakIdKeyDictionary()

    def _enter(self, outer: TokenContext, call: ModuleCall) -> TokenContext:
        if outer is self.outside:
            self._start_batch()
            outer = TokenContext()
        arguments = named_arguments(call.module, call.args, call.kwargs)
        context = _with_ids(outer, arguments).entering(arguments)
        for mask in (context.real, context.real_keys):
            if mask is not None and mask is not outer.real and mask is not outer.real_keys:
                self.masks.append(mask)
        return context

    @contextlib.contextmanager
    def tracking(self, on_output: Callable[[str, Any, Any], None]) -> Iterator[None]:
        """Follow this thread's calls, and give `on_output` each module's name, input and output."""
        names, thread = self.stack.names, threading.get_ident()

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            if threading.get_ident() != thread:
                return
            context, tensor = self.context(), main_output(output)
            on_output(names[module], args, output)
            if tensor is not None:
                self.context_of.setdefault(tensor, context)

        with adding_hooks(), contextlib.closing(self.stack), contextlib.ExitStack() as stack:
            for module in names:
                stack.enter_context(module.register_forward_hook(leave))
            yield

    def context(self) -> TokenContext:
        """What is known inside the innermost running module."""
        return self.stack.states()[-1]

    def is_batch_first(self, name: str) -> bool:
        return next((self.batch_first[x] for x in ancestors(name) if x in self.batch_first), True)

    def ids(self, name: str, context: TokenContext, shape: tuple[int, ...]) -> Tensor | None:
        """The context's token ids, if they can be given the shape (B, L) at the module `name`."""
        if context.ids is None:
            return None
        layouts = (context.ids, context.ids.T) if self.is_batch_first(name) else (context.ids.T, context.ids)
        return next((layout for layout in layouts if layout.shape == shape), None)

    def sequences(self, name: str, tensor: Tensor, are_keys: bool = False) -> Sequences:
        """An activation at the module `name`, batch first, with what is known of its tokens."""
        if tensor.is_nested:
            lengths = torch.tensor([len(row) for row in tensor.unbind()], device=tensor.device)
            values = _padded(tensor)
            positions = torch.arange(values.shape[1], device=tensor.device)
            return Sequences(values, positions < lengths[:, None], None, _padded)
        context = self.context()
        if are_keys and context.real_keys is not None:
            context = TokenContext(context.real_keys, "key_padding_mask")
        elif self.context_of.get(tensor, self.outside).mask_name is not None:
            context = self.context_of[tensor]
        masks = [mask for mask in (context.real, self.real_queries) if mask is not None]
        arrange = partial(_arranged, shapes=[x.shape for x in masks], batch_first=self.is_batch_first(name))
        values = arrange(tensor)
        shape = values.shape[:2]
        real = next((mask for mask in masks if mask.shape == shape), None)
        known_unpadded = context.real is None and context.mask_name not in (None, "key_padding_mask")
        if real is None or known_unpadded:
            real = torch.ones(shape, dtype=torch.bool)
        ids, device = self.ids(name, context, shape), tensor.device
        return Sequences(values, real.to(device), None if ids is None else ids.to(device), arrange)


def _real_tokens(name: str, mask: Any, may_sync: bool) -> Tensor | None:
    """(B, L), True where the argument `name` marks a real token. None if it is no padding mask."""
    if not isinstance(mask, Tensor) or mask.ndim not in (1, 2):
        return None
    mask = torch.atleast_2d(mask)
    if not name.endswith("attention_mask"):
        return mask > HIDDEN if mask.is_floating_point() else mask == 0
    if not mask.is_floating_point():
        return mask != 0
    additive = (mask < 0).any()  # A mask that is added to the logits is (L, S), and marks no padding.
    return None if may_sync and additive else (mask != 0) | additive


def _with_ids(context: TokenContext, arguments: dict[str, Any]) -> TokenContext:
    name = next((name for name in ("decoder_input_ids", "input_ids") if name in arguments), None)
    ids = next(iter(arguments.values()), None) if name is None else arguments[name]
    if isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64) and ids.ndim in (1, 2):
        return context._replace(ids=torch.atleast_2d(ids))
    # A decoder, an audio encoder or an image encoder runs on other tokens than the module around it.
    other_tokens = name is not None or arguments.keys() & {"memory", "input_features", "pixel_values"}
    return context._replace(ids=None) if other_tokens else context


def _padded(nested: Tensor) -> Tensor:
    return torch.nested.to_padded_tensor(nested, 0.0).flatten(2)


def _arranged(tensor: Tensor, shapes: list[torch.Size], batch_first: bool) -> Tensor:
    """The tensor as (B, L, C). `shapes` are the (B, L) of the masks at hand, which tell its layout."""
    if tensor.ndim > 3:
        return tensor.flatten(1, -2)
    if tensor.ndim == 3:
        layouts = (tensor, tensor.transpose(0, 1)) if batch_first else (tensor.transpose(0, 1), tensor)
        return next((x for shape in shapes for x in layouts if x.shape[:2] == shape), layouts[0])
    tensor = torch.atleast_2d(tensor)
    for shape in shapes:
        if len(tensor) == shape.numel():
            return tensor.unflatten(0, shape)
        if len(tensor) == shape[0]:  # It has been pooled to one vector for each sequence.
            return tensor.unsqueeze(1)
    return tensor.unsqueeze(0)
