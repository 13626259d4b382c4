"""The forward pass of a converted block, which is any module of someone else's that attends in its own code.

While the block runs, a torch function mode turns its calls of SDPA into `quiet_attention`, and its
attention's softmax into `softmax1`. The block raises if it attends in a way that cannot be redirected.
"""

from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _backends
from .._attention import quiet_attention
from .._core import compat, position_bias
from .._core.checks import head_count
from .._core.distributed import local_heads
from .._sinks import current_sink, settings_of
from .._softmax import softmax1
from .._trace.stack import calling_line, running_lines, running_module
from .._trace.tracer import KERNEL_WORDS
from . import softmax_layout
from .softmax_layout import agree, broadcast_by_head, follows_product, signature, site_name, softmax_arguments

_BACKENDS_FOLDER = _backends.__path__[0]


class QuietBlock(nn.Module):
    """Marks a converted block. It goes before the block's own class."""


def redirected_method(name: str, is_generator: bool) -> Callable[..., Any]:
    """A method that runs the stock class's method of this name with its attention redirected.

    The mode is entered in each block, and not around the model, so that a checkpoint which runs the block
    again gets the same attention.
    """

    def method(self: QuietBlock, *args: Any, **kwargs: Any) -> Any:
        stock = getattr(super(QuietBlock, self), name)
        if name != "forward" and any(getattr(x, "block", None) is self for x in compat.function_modes()):
            return stock(*args, **kwargs)  # Another of the block's methods has entered the mode.
        if is_generator:
            return _redirected_steps(self, stock(*args, **kwargs))
        return compat.self_contained(_call_redirected, self, stock, args, kwargs)

    method.__name__ = name
    return method


def _redirected_steps(block: QuietBlock, steps: Generator[Any, Any, Any]) -> Any:
    """A generator's body runs only as it is asked for items, so each step enters the mode."""
    sent = None
    while True:
        try:
            item = _call_redirected(block, steps.send, (sent,), {})
        except StopIteration as stop:
            return stop.value
        sent = yield item


def _call_redirected(block: Any, stock: Any, args: Any, kwargs: Any) -> Any:
    mode, name = _Redirect(block), type(block).__name__
    with mode:
        output = stock(*args, **kwargs)
    is_traced = any(isinstance(x, torch.fx.Proxy) for x in (*args, *kwargs.values()))
    if is_traced and (softmax_layout.is_written_out(block._quiet.softmax) or not mode.attended):
        raise TypeError(
            f"torch.fx cannot trace the converted {name}, and would record ordinary softmax: "
            "make it a leaf module, or use torch.export"
        )
    if mode.ordinary_kernel:
        raise RuntimeError(
            f"the converted {name} attended by {mode.ordinary_kernel}, which is ordinary "
            "softmax: switch it back to F.scaled_dot_product_attention, or call apply_sink on the result"
        )
    if any(mode.still_to_come.values()):
        raise mode.new_path("took fewer of several softmax calls that look alike")
    # A block may skip its attention, or leave it to its children, but not take another softmax in its place.
    if mode.unknown_was_used and not (mode.attended or _inner_settings(block)):
        raise mode.new_path("multiplied by an ordinary softmax in place of its attention")
    return output


@compat.run_while_compiling
def _kernel_name(name: str) -> str:
    """The name of a function if it is an attention kernel's, and otherwise an empty string."""
    return name if "att" in name and any(word in name for word in KERNEL_WORDS) else ""


def _inner_settings(block: nn.Module) -> list[Any]:
    return [settings for settings in map(settings_of, list(block.modules())[1:]) if settings is not None]


class _Redirect(TorchFunctionMode):
    """The mode of one call of a block."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block, self.checkpoint_scope = block, compat.checkpoint_scope()
        self.attended, self.ordinary_kernel, self.after_product = False, "", False
        self.took_unknown = self.unknown_was_used = False  # These are of a new softmax that stayed ordinary.
        self.sites: dict[Any, set[str]] = {}  # For each signature, the sites that have taken it.
        self.still_to_come: dict[Any, int] = {}  # This counts down the calls that only order tells apart.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        self.after_product = follows_product(name, args, self.after_product)
        if func is compat.STOCK_SDPA:
            return self.quiet_sdpa(*args, **kwargs)
        if func is Tensor.unflatten and torch.compiler.is_compiling():
            func = torch.unflatten  # The compiler cannot trace the method from inside a mode.
        softmax = softmax_arguments(func, args, kwargs)
        if softmax is not None and self.block._quiet.softmax is not None:
            return self.softmax(*softmax)
        if softmax is not None:  # Before 0.4.0, a block that calls SDPA had no layout.
            self.took_unknown = True
        elif name in softmax_layout.PRODUCTS:
            self.unknown_was_used = self.took_unknown
        elif (kernel := _kernel_name(name)) and self.is_ordinary(kernel):
            self.ordinary_kernel = kernel
        return func(*args, **kwargs)

    def quiet_sdpa(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Tensor:
        options.update(compat.by_name(("attn_mask", "dropout_p", "is_causal"), args))
        if self.block._quiet.bias_is_unchecked:
            mask, is_causal = options.get("attn_mask"), options.get("is_causal", False)
            position_bias.check_once(self.block, mask, query.shape[-2], key.shape[-2], is_causal)
        sink = local_heads(self.block, self.take_sink(query), head_count(query))
        return quiet_attention(query, key, value, sink=sink, backend=self.block._quiet.backend, **options)

    def softmax(self, logits: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
        """`softmax1` if this call is attention, and otherwise softmax."""
        call = self.recorded_call(logits.ndim, dim)
        if call is None:
            # On a path that no example took, attention is the softmax over a product of activations. The
            # block cannot tell its own from that of a child which `where` left out.
            attends = self.after_product and not any(x.left_out for x in _inner_settings(self.block))
            heads = [[1, logits.shape[1], "whole"]] if logits.ndim == 4 else None
            call, self.took_unknown = {"attends": attends, "heads": heads}, self.took_unknown or not attends
        if not call["attends"]:
            # `softmax_arguments` ignores this spelling, so a block around this one does not see the call.
            plain: Tensor = torch.special.softmax(logits, dim, dtype=dtype)
            return plain
        sink = self.take_sink(logits)
        if isinstance(sink, Tensor):
            sink = None if call["heads"] is None else broadcast_by_head(sink, call["heads"], logits.shape)
            if sink is None:
                raise RuntimeError(
                    f"{type(self.block).__name__} has scores of shape {tuple(logits.shape)}, whose heads are "
                    "not where an example had them: convert it with an example of more than one sequence, "
                    "which takes this path"
                )
        return softmax1(logits, dim, sink=sink, dtype=dtype)

    def recorded_call(self, ndim: int, dim: int) -> dict[str, Any] | None:
        """The layout's entry for this call, by its site, or else its signature, and last its order."""
        calls, own = self.block._quiet.softmax["calls"], (ndim, dim, self.after_product)
        is_compiled = torch.compiler.is_compiling() or not calls or compat.in_compiled_code()
        site = "" if is_compiled else site_name(calling_line())
        here = [x for x in calls if x.get("site") == site and signature(x)[:2] == own[:2]]
        alike = [x for x in calls if signature(x, self.after_product) == own]
        # The block's source may have been edited since, so a site can be new and still be the old call.
        self.sites[own] = self.sites.get(own, set()) | {site}
        is_extra = len(self.sites[own]) > len({x.get("site", index) for index, x in enumerate(alike)})
        if is_extra and not (here or self.after_product) and any(x["attends"] for x in alike):
            raise self.new_path("took a new softmax that looks like its attention's")
        candidates = here or alike
        if agree(candidates):
            return candidates[0] if candidates else None
        key = tuple(index for index, x in enumerate(calls) if x in candidates)
        self.still_to_come[key] = self.still_to_come.get(key, len(candidates)) - 1
        if self.still_to_come[key] < 0:
            raise self.new_path("took more of several softmax calls that look alike")
        return candidates[-1 - self.still_to_come[key]]

    def take_sink(self, like: Tensor) -> Any:
        """The block's sink, for an attention that is about to run."""
        if compat.checkpoint_scope() != self.checkpoint_scope:
            raise RuntimeError(
                f"{type(self.block).__name__} checkpoints its attention inside its own forward, and the "
                "recomputation would be ordinary attention. Checkpoint the whole module, list the module "
                "that is checkpointed in convert(blocks=...), or call quiet_attention or softmax1 yourself"
            )
        self.attended = True
        return current_sink(self.block, like)

    def is_ordinary(self, kernel: str) -> bool:
        """Whether a kernel is neither one that we launch, nor left out, nor finished by `apply_sink`."""
        if self.block._quiet.applies_sink:
            return False
        if torch.compiler.is_compiling() or compat.in_compiled_code():  # There is no call stack to read.
            is_ours = "scaled_dot_product" in kernel or kernel.startswith("_flash_attention")
            return not (is_ours or _inner_settings(self.block))
        is_ours = any(code.co_filename.startswith(_BACKENDS_FOLDER) for code, _ in running_lines())
        innermost = running_module(set(filter(settings_of, self.block.modules())))
        return not is_ours and innermost in (None, self.block)

    def new_path(self, what: str) -> RuntimeError:
        return RuntimeError(
            f"the converted {type(self.block).__name__} {what}, so it cannot tell which softmax is "
            "attention. Revert the model and convert it with an example that takes this path, or replace "
            "the attention's softmax with softmax1"
        )
