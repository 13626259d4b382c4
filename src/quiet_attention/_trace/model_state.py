"""Runs someone's model to inspect it, and leaves the model and the process as they were.

Several threads may do that at once, so a setting is changed by the first to arrive and restored by the last
to leave.
"""

import contextlib
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._core import compat

_CONTAINERS = (dict, OrderedDict, list, set)
_FACTORIES: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.rand_like: torch.rand,
    torch.ops.aten.randn_like: torch.randn,
    torch.ops.aten.randint_like: torch.randint,
}
SIMULATIONS: dict[nn.Module, Any] = {}  # The models that are inside `fake_quantize`, and how each is rounded.
_lock = threading.RLock()
_holders: Counter[Hashable] = Counter()
_exits: dict[Hashable, contextlib.ExitStack] = {}
# Without this, a forked process could find the lock held by a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextlib.contextmanager
def inspecting(model: nn.Module, *, evaluation: bool = True) -> Iterator[None]:
    """The one way to run a model and leave it as it was: its buffers, its attributes and the RNGs.

    It runs uncompiled and without gradients, and with `evaluation` in evaluation mode. That sets the flags
    directly, since some modules rewrite their weights in `train()`.
    """
    with no_compile(), held("mode flags", compat.restoring_dispatch_flags), contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # What is computed here may later be trained on.
        stack.enter_context(torch.no_grad())
        stack.enter_context(_OwnRandomNumbers())
        for module in model.modules():
            stack.enter_context(held(("state", id(module)), partial(_on_copied_buffers, module)))
            if evaluation:
                stack.enter_context(held_attribute(module, "training", False))
        yield


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast, and the bfloat16 products that a CPU may be allowed in place of float32's."""
    mkldnn: Any = torch.backends.mkldnn
    with torch.autocast(device.type, enabled=False), held_attribute(mkldnn.matmul, "fp32_precision", "ieee"):
        yield


@contextlib.contextmanager
def held(key: Hashable, setting: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Enter `setting()` once, and keep it entered for as long as any thread is inside with this `key`."""
    with _lock:
        if key not in _holders:
            stack = contextlib.ExitStack()
            stack.enter_context(setting())
            _exits[key] = stack
        _holders[key] += 1
    try:
        yield
    finally:
        with _lock:
            _holders[key] -= 1
            if not _holders[key]:
                del _holders[key]
                _exits.pop(key).close()


def held_attribute(owner: object, name: str, value: Any) -> AbstractContextManager[None]:
    """Give an attribute this value for as long as any thread is inside."""
    setting = partial(_set_to, value, partial(getattr, owner, name), partial(setattr, owner, name))
    return held((id(owner), name), setting)


@contextlib.contextmanager
def _set_to(value: Any, read: Callable[[], Any], write: Callable[[Any], None]) -> Iterator[None]:
    before = read()
    try:
        write(value)
        yield
    finally:
        write(before)


def no_compile() -> AbstractContextManager[None]:
    """Make compiled models run their Python, where their modules and operators can be seen."""
    return held("compile", lambda: torch.compiler.set_stance("force_eager"))


def no_fast_path() -> AbstractContextManager[None]:
    """Turn off torch.nn's native inference kernels, which hide the weights and skip hooks."""
    mha = torch.backends.mha
    return held("fast path", lambda: _set_to(False, mha.get_fastpath_enabled, mha.set_fastpath_enabled))


def adding_hooks() -> AbstractContextManager[None]:
    """Hold this while hooks of ours come and go, so that another thread's `snapshot` leaves them alone."""
    return held("hooks", contextlib.nullcontext)


def snapshot(module: nn.Module, skip: str | None = None) -> Callable[[], None]:
    """A function that puts back a module's attributes, and the contents of its containers but `skip`."""
    attributes, hooked = vars(module), "hooks" in _holders
    before = attributes.copy()
    contents = {name: x.copy() for name, x in before.items() if type(x) in _CONTAINERS and name != skip}

    def restore() -> None:
        attributes.update(before, training=module.training)  # Another thread may be `inspecting`.
        for name in attributes.keys() - before.keys():
            del attributes[name]
        for name, content in contents.items():
            if "hooks" not in name or not (hooked or "hooks" in _holders):
                container = before[name]
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(content)

    return restore


class _OwnRandomNumbers(compat.DispatchMode):
    """Draws from generators of its own. Rewinding the global ones would repeat another thread's numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.generators: dict[torch.device, torch.Generator] = {}

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # SDPA's choice of a kernel has the tag too, but draws nothing, and must be told of the real dropout.
        is_choice = func is compat.SDPA_CHOICE
        if is_choice or torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        if func.overloadpacket in _FACTORIES and kwargs.keys().isdisjoint({"generator", "out"}):
            # On torch 2.9 these take no generator, so the numbers come from the factory that does.
            result, bounds = torch.empty_like(args[0], **kwargs), map(int, args[1:])
            factory = partial(_FACTORIES[func.overloadpacket], dtype=result.dtype, device=result.device)
            with self:
                return result.copy_(factory(*bounds, result.shape))
        names = compat.argument_names(func)
        given = {**compat.by_name(names, args), **kwargs}
        device = given.get("device") or getattr(args[0], "device", torch.device("cpu"))
        if (seeded := _with_generator(func, names)) is None:
            # An accelerator's fused dropout takes no generator, and an inspection can do without it.
            off = {"dropout_p": 0.0, "dropout": 0.0} if "dropout" not in func.__name__ else {"train": False}
            args = tuple(off.get(name, x) for name, x in zip(names, args, strict=False))
            return func(*args, **{name: off.get(name, x) for name, x in kwargs.items()})
        if given.get("generator") is not None or device.type == "meta" or "generator" in names[: len(args)]:
            return func(*args, **kwargs)
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(0)
        return seeded(*args, **{**kwargs, "generator": self.generators[device]})


def _with_generator(operator: Any, names: list[str]) -> Any:
    """The overload of a random operator that also takes a generator, or None."""
    packet = operator.overloadpacket
    overloads = (operator, *(getattr(packet, name) for name in packet.overloads()))
    return next((x for x in overloads if set(compat.argument_names(x)) == {*names, "generator"}), None)


@contextlib.contextmanager
def _on_copied_buffers(module: nn.Module) -> Iterator[None]:
    # The parameters are not put back, since peft replaces them in each forward pass and alters the old ones.
    restore = snapshot(module, skip="_parameters")
    try:
        for name, buffer in module._buffers.items():
            module._buffers[name] = None if buffer is None else buffer.detach().clone()
        yield
    finally:
        restore()
