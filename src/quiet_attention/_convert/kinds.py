"""The kinds of attention module, and how each is made quiet and stock again.

There are two here: `nn.MultiheadAttention`, and a block, which is any other module. Both are converted in
place by a change of class, so their parameters, their hooks and every reference to them stay. `hf` adds a
third kind, whose class does not change.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from .._core import compat
from .._modules import QuietAttention, _keep_forward
from .._sinks import Settings, is_converted, learns_sink
from .blocks import QuietBlock, redirected_method
from .heads import has_builtin_sinks, module_heads
from .question import label
from .reading import Reading
from .softmax_layout import heads_of


def repr_with_sink(module: nn.Module, stock: str) -> str:
    sink = "learned" if learns_sink(module) or has_builtin_sinks(module) else vars(module)["_quiet"].sink
    return ", ".join(filter(None, (stock, f"sink={sink}")))


class Kind:
    """How to convert one kind of module. The checks raise before `apply` or `undo` changes anything."""

    def takes(self, module: nn.Module) -> bool:
        raise NotImplementedError

    def heads(self, module: nn.Module, settings: Settings) -> int | None:
        """The number of heads, where it is known for certain."""
        return module_heads(module)

    def check(self, name: str, module: nn.Module) -> None:
        """Raise unless this module can be converted."""

    def apply(self, module: Any, settings: Settings) -> None:
        vars(module)["_quiet"] = settings

    def check_undo(self, name: str, module: nn.Module) -> None:
        """Raise unless this converted module has a stock form to go back to."""

    def undo(self, module: nn.Module) -> None:
        if is_converted(module) and learns_sink(module) and not vars(module)["_quiet"].owns_sinks:
            del module.sinks
        del vars(module)["_quiet"]


class _Subclassed(Kind):
    """A kind that is converted by giving the module a subclass of its class."""

    def check(self, name: str, module: nn.Module) -> None:
        if _has_own_forward(module) and not is_converted(module):
            raise ValueError(
                f"{label(name, module)} has had its forward replaced, which would hide the conversion: "
                "convert first"
            )

    def check_undo(self, name: str, module: nn.Module) -> None:
        if _stock_class(module) is None or _has_own_forward(module):
            raise ValueError(
                f"{label(name, module)} cannot be reverted: its class or its forward is not the one that "
                "convert gave it. Revert a model before wrapping it"
            )

    def undo(self, module: nn.Module) -> None:
        if stock := _stock_class(module):
            _change_class(module, stock)
        super().undo(module)


class MultiheadKind(_Subclassed):
    """`nn.MultiheadAttention`, which becomes `QuietAttention`."""

    def takes(self, module: nn.Module) -> bool:
        return isinstance(module, nn.MultiheadAttention)

    def check(self, name: str, module: nn.Module) -> None:
        super().check(name, module)
        if type(module).forward in (nn.MultiheadAttention.forward, QuietAttention.forward):
            return
        code = Reading(module, only_forward=True)
        reaches_ours = is_converted(module) or {"super", "forward"} <= code.names
        attends = code.calls_sdpa or code.kernel or "MultiheadAttention" in code.names
        if attends or code.softmax_lines(products=2, sums=False) or not reaches_ours:
            raise ValueError(
                f"{label(name, module)} is a subclass of nn.MultiheadAttention whose forward attends in "
                "its own way: call super().forward or quiet_attention there, or leave it out with where"
            )

    def apply(self, module: Any, settings: Settings) -> None:
        if not isinstance(module, QuietAttention):
            _change_class(module, quiet_class(_own_class(module), ()))
        super().apply(module, settings)
        module._disable_fast_path()

    def check_undo(self, name: str, module: nn.Module) -> None:
        super().check_undo(name, module)
        if module.window is not None:
            raise ValueError(f"{label(name, module)} cannot be reverted: nn.MultiheadAttention has no window")

    def undo(self, module: nn.Module) -> None:
        compat.remove_hooks(module, _keep_forward)
        vars(module).pop("window", None)
        super().undo(module)


class BlockKind(_Subclassed):
    """Any other module. While it runs, its calls of SDPA and its attention's softmax are redirected."""

    def takes(self, module: nn.Module) -> bool:
        return True

    def heads(self, module: nn.Module, settings: Settings) -> int | None:
        # An attribute such as `num_heads` is not certain here, since an example may have shown otherwise.
        return None if settings.softmax is None else heads_of(settings.softmax)

    def apply(self, module: Any, settings: Settings) -> None:
        if not isinstance(module, QuietBlock):
            inside = set(module.modules())
            settings.applies_sink = any("apply_sink" in Reading(x, inside).names for x in inside)
            settings.owns_sinks = learns_sink(module)
            methods = tuple(sorted(Reading(module, inside).attending_methods() - {"forward"}))
            _change_class(module, quiet_class(_own_class(module), methods))
        super().apply(module, settings)


def _own_class(module: nn.Module) -> type:
    """The module's class, under the one that torch makes for a parametrization."""
    return type(module).__bases__[0] if parametrize.is_parametrized(module) else type(module)


def _stock_class(module: nn.Module) -> type | None:
    cls = _own_class(module)
    return nn.MultiheadAttention if cls is QuietAttention else vars(cls).get("_quiet_stock")


def _has_accelerate_hook(module: nn.Module) -> bool:
    """Whether the module's own `forward` is accelerate's, which calls the class's as `_old_forward`."""
    return getattr(vars(module).get("_old_forward"), "__func__", None) is type(module).forward


def _has_own_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) and not _has_accelerate_hook(module)


def _change_class(module: nn.Module, cls: type) -> None:
    is_hooked = _has_accelerate_hook(module)
    if parametrize.is_parametrized(module):  # torch undoes a parametrization by going back to the first base.
        cls = type(type(module).__name__, (cls,), dict(vars(type(module))))
    module.__class__ = cls
    if is_hooked:
        forward = vars(module)["_old_forward"] = type(module).forward.__get__(module)
        # accelerate leaves the bound method on the module when it removes its hook.
        if getattr(vars(module).get("forward"), "__self__", None) is module:
            vars(module)["forward"] = forward


@functools.cache
def quiet_class(cls: Any, methods: tuple[str, ...]) -> type[nn.Module]:
    """The subclass that a converted module gets. Beside `forward`, it redirects these methods."""
    if cls is nn.MultiheadAttention:
        return QuietAttention

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank, (cls, methods), self.__getstate__()

    members: dict[str, Any] = {"__reduce_ex__": reduce, "__module__": cls.__module__, "_quiet_stock": cls}
    # The subclass keeps the name, since FSDP's and accelerate's policies go by it.
    if issubclass(cls, nn.MultiheadAttention):
        return type(cls.__name__, (cls, QuietAttention), members)
    members["extra_repr"] = lambda self: repr_with_sink(self, cls.extra_repr(self))
    for name in ("forward", *methods):
        stock = getattr(cls, name, None)
        method: Callable[..., Any] = redirected_method(name, inspect.isgeneratorfunction(stock))
        if inspect.isfunction(stock):
            # Callers such as the Trainer choose their arguments by the signature.
            method.__signature__ = inspect.signature(stock)  # type: ignore[attr-defined]
        members[name] = method
    return type(cls.__name__, (QuietBlock, cls), members)


def blank(cls: type, methods: tuple[str, ...] = ()) -> nn.Module:
    """An empty converted module. Pickles name this, as they cannot name a class made at run time."""
    return object.__new__(quiet_class(cls, methods))
