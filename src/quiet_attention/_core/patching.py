"""Wraps a method of another library, in a way that survives a release in which that method has changed.

Importing the library changes no other one: patches are only noted until `start` is called.
"""

import functools
import importlib.abc
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from .compat import by_name

Replacement = Callable[..., Any]
REPEAT = object()  # A replacement returns this to have its call start again, through any newer patches.


class Patch(NamedTuple):
    module: str
    name: str
    replacement: Replacement


PATCHES: dict[Patch, bool] = {}  # Each patch, and whether it has been applied.
_waiting: dict[str, list[Patch]] = {}


def patch(module: str, name: str) -> Callable[[Replacement], Replacement]:
    """Wrap `name`, a function or a "Class.method" of `module`, once `start` has run and it is imported.

    The decorated function replaces it. Its first parameter receives a function that makes the original call,
    and whose keywords override that call's arguments. Its other parameters receive the original's arguments
    of the same names, however the caller passed them.

    If the target is gone, or lacks a parameter that the replacement needs, it is left unpatched, and
    `require` raises when a quiet model needs it.
    """

    def register(replacement: Replacement) -> Replacement:
        new = Patch(module, name, replacement)
        PATCHES[new] = False
        if _FINDER in sys.meta_path and module in sys.modules:
            _apply(new)
        else:  # Importing the module now would take seconds, and the user may never need it.
            _waiting.setdefault(module, []).append(new)
        return replacement

    return register


def start() -> None:
    """Let the patches take effect. This is called as a quiet module is made or unpickled, and by `hf`."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        for module in _waiting.keys() & sys.modules.keys():
            for target in _waiting.pop(module, []):
                _apply(target)


def require(feature: str, *replacements: Replacement) -> None:
    """Refuse a feature of a quiet model, if a patch that it needs found no target."""
    for (module, name, replacement), is_applied in PATCHES.items():
        if replacement in replacements and not is_applied:
            library = module.partition(".")[0]
            raise RuntimeError(
                f"{feature} needs {library}'s {name}, which version {sys.modules[library].__version__} "
                f"lacks or has changed: upgrade quiet-attention "
                f"{sys.modules['quiet_attention'].__version__}, or install the {library} that it was made for"
            )


def _apply(target: Patch) -> None:
    *path, name = target.name.split(".")
    needs = list(inspect.signature(target.replacement).parameters.values())[1:]
    try:
        owner = functools.reduce(getattr, path, sys.modules[target.module])
        found = inspect.getattr_static(owner, name)
        is_bound = isinstance(found, classmethod | staticmethod)
        original = found.__func__ if is_bound else found
        parameters = inspect.signature(original).parameters
        needs = [parameters[x.name] if x.default is x.empty else parameters.get(x.name, x) for x in needs]
    except (AttributeError, KeyError, TypeError):
        return
    positional = [x.name for x in parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        named = by_name(positional, args)

        def call_original(**changes: Any) -> Any:
            changed = [changes.pop(x, value) for x, value in named.items()]
            return original(*changed, *args[len(changed) :], **{**kwargs, **changes})

        given = {**named, **kwargs}
        values = [kwargs if x.kind is x.VAR_KEYWORD else given.get(x.name, x.default) for x in needs]
        if any(x is inspect.Parameter.empty for x in values):  # The original says which argument is missing.
            return call_original()
        result = target.replacement(call_original, *values)
        return getattr(owner, name)(*args, **kwargs) if result is REPEAT else result

    setattr(owner, name, type(found)(patched) if is_bound else patched)
    if inspect.ismodule(owner):  # Other modules, the user's among them, may have imported it by name.
        for module in list(sys.modules.values()):
            if inspect.ismodule(module) and object.__getattribute__(module, "__dict__").get(name) is found:
                setattr(module, name, patched)
    PATCHES[target] = True


class _PatchingFinder(importlib.abc.MetaPathFinder):
    """An import hook that applies the waiting patches of a module just after it has been executed."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        # A finder or a loader in the style from before Python 3.4 lacks these two methods.
        finders = [x for x in sys.meta_path if x is not self and hasattr(x, "find_spec")]
        spec = next(filter(None, (x.find_spec(name, path, target) for x in finders)), None)
        if spec is not None and spec.loader is not None and hasattr(spec.loader, "exec_module"):
            original_exec_module = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                original_exec_module(module)
                for target in _waiting.pop(module.__name__, []):
                    _apply(target)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


_FINDER = _PatchingFinder()
