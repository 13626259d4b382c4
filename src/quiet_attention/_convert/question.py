"""The question that `convert` and `verify` ask about code that may or may not be attention."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import nn

from .._trace.softmaxes import TracedSoftmax
from .._trace.stack import Line

IsBlock = Callable[[nn.Module], bool]
MIXES = "mixes activations by a softmax"


class Doubt(NamedTuple):
    what: str  # What the module does, or may do.
    line: Line | None


def label(name: str, module: nn.Module) -> str:
    return f"{name or 'model'} ({type(module).__name__})"


def reason_to_leave(softmax: TracedSoftmax, is_block: IsBlock) -> str | None:
    """Why a softmax stays as it is. A module that is no block is known to attend in another place."""
    is_in_layer = not all(is_block(frame.module) for frame in softmax.running)
    is_step = is_in_layer and not softmax.is_attention
    return softmax.reason or ("a step that prepares an attention layer's input" if is_step else None)


def question(doubts: Iterable[tuple[str, nn.Module, Doubt]], listed: tuple[type, ...] = ()) -> str:
    """A line for each class, from modules with their names, and then the answers that can be pasted."""
    lines: dict[type, str] = {}
    only_ran: dict[type, None] = {}
    for name, module, (what, line) in doubts:
        place = "" if line is None else f", at {line[0].co_filename}:{line[1]}"
        lines.setdefault(type(module), f"  {label(name, module)} {what}{place}")
        only_ran |= {type(module): None} if what == MIXES else {}
    answers = []
    if len(only_ran) < len(lines):
        answers.append("To find out, pass a batch that reaches that code: convert(model, example=batch)")
    if only_ran:
        answers.append(f"If that is attention, give convert blocks={_as_tuple([*listed, *only_ran])}")
    leave = f"where=lambda name, module: type(module) not in {_as_tuple(lines)}"
    return "\n".join([*lines.values(), *answers, f"If it is not attention, give convert {leave}"])


def _as_tuple(classes: Iterable[type]) -> str:
    names = list(dict.fromkeys(cls.__name__ for cls in classes))
    return f"({', '.join(names)}{',' if len(names) == 1 else ''})"
