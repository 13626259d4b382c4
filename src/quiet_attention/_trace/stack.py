"""Which of a model's modules are running.

The answer is read from Python's own call stack. A hook on each module would turn off torch's fast paths,
which `verify` must see, and would be copied and saved with the model.
"""

import inspect
import traceback
from collections.abc import Callable, Container
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Generic, TypeVar

from torch import nn

from .._core import compat
from .._core.compat import ModuleCall

_State = TypeVar("_State")
Line = tuple[CodeType, int]


@dataclass(eq=False)
class Frame:
    """One call of a module. Unlike Python's frame, it keeps none of the call's tensors alive."""

    module: nn.Module


def running_lines() -> set[Line]:
    """Every line that this thread is in the middle of."""
    return {(frame.f_code, number) for frame, number in traceback.walk_stack(inspect.currentframe())}


def calling_line() -> Line:
    """The innermost running line that is neither PyTorch's nor this library's."""
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        line = frame.f_code, number
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "quiet_attention"):
            break
    return line


def running_calls(modules: Container[nn.Module]) -> list[ModuleCall]:
    """The calls of these modules that this thread is inside, outermost first."""
    return [call for call in compat.running_modules() if call.module in modules]


def running_module(modules: Container[nn.Module]) -> nn.Module | None:
    """The innermost of these modules that is running."""
    calls = running_calls(modules)
    return calls[-1].module if calls else None


class ModuleStack(Generic[_State]):
    """Keeps a state for each running call, which `enter` makes once from the state of the call around it."""

    def __init__(self, model: nn.Module, outside: _State, enter: Callable[[_State, ModuleCall], _State]):
        self.names = {module: name for name, module in model.named_modules()}
        self._outside, self._enter = outside, enter
        self._states: dict[FrameType, _State] = {}

    def states(self) -> list[_State]:
        """The state outside the model, and then that of each running call."""
        known, self._states, state = self._states, {}, self._outside
        for call in running_calls(self.names):
            state = known[call.frame] if call.frame in known else self._enter(state, call)
            self._states[call.frame] = state
        return [self._outside, *self._states.values()]

    def close(self) -> None:
        """Let go of the last calls, whose frames hold their tensors."""
        self._states = {}
