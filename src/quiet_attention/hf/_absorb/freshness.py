"""Notices when the stored keys no longer belong to the weights.

A load that brings weights and no stored keys is refused outright. After any other change, the first layer's
keys and values for the prefix are computed again, where there are no outliers yet. Rounding moves those a
little, and a change of their basis moves them far. Training may move them freely, since the model then learns
around its stored keys.
"""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import compat
from ..._trace.model_state import SIMULATIONS, inspecting
from .stored import relative_error

STATE = "_quiet_freshness"  # The decoder has its `Freshness` under this name.
_MOST_CHANGE = 0.3  # Weights of 4 bits move the keys and values by up to about 0.2 of their size.
_REMEDY = "call quiet_attention.revert(model), and absorb it again"


@dataclass
class Freshness:
    """Pickled models refer to this class by name."""

    sample: list[float] | None = None  # Some of the first attention's weights, as they were last found right.
    computed: list[Tensor] | None = None  # The keys and values that those weights gave.
    was_trained: bool = False
    loaded: set[str] = field(default_factory=set)  # Since the last call, "weights" or "keys" or both.


class FirstAttention(Exception):
    """In place of a placement, this asks the first attention to raise it with its keys and values."""


def watch(decoder: Any) -> None:
    vars(decoder)[STATE] = Freshness()
    decoder.register_load_state_dict_pre_hook(note_load)


def trust(decoder: Any) -> None:
    """Take the stored keys to belong to the weights as they are now."""
    vars(decoder)[STATE] = Freshness(_sample(decoder))


def accept_adapter(model: nn.Module) -> None:
    """An adapter that was added to the absorbed model changes the weights as training does."""
    for state in (vars(x)[STATE] for x in model.modules() if STATE in vars(x)):
        state.was_trained, state.loaded = True, set()


def notice_training(decoder: Any, hidden: Tensor) -> None:
    if hidden.requires_grad and (state := vars(decoder).get(STATE)) is not None:
        if not compat.tracing():
            hidden.register_hook(lambda grad: setattr(state, "was_trained", True))
        elif decoder.training and not compat.exporting():
            state.was_trained = True


def note_load(decoder: Any, state_dict: dict[str, Any], prefix: str, *unused: Any) -> None:
    """A hook, which pickles name. A sharded checkpoint brings its keys and its weights in several loads."""
    state, names = vars(decoder)[STATE], [name for name in state_dict if name.startswith(prefix)]
    if len(names) >= len(list(decoder.parameters())):
        state.loaded.clear()
    state.loaded |= {"keys" for name in names if ".sink_keys." in name}
    state.loaded |= {"weights" for name in names if "sink" not in name[len(prefix) :]}


def _refuse(problem: str) -> None:
    raise ValueError(f"the absorbed keys must belong to the model's weights, but {problem}: {_REMEDY}")


def check(decoder: Any) -> None:
    """Raise if the stored keys are stale. While the weights stay the same, this reads only a few."""
    if compat.tracing() or compat.transforming() or any(decoder in x.modules() for x in SIMULATIONS):
        return
    if STATE not in vars(decoder):  # It was pickled before 0.4.0.
        watch(decoder)
        trust(decoder)
    state, sample = vars(decoder)[STATE], _sample(decoder)
    if state.loaded == {"weights"}:
        _refuse("weights were loaded without their sink_keys")
    is_trusted = state.was_trained or "keys" in state.loaded or sample == state.sample
    is_training = state.was_trained and decoder.training and torch.is_grad_enabled()
    state.loaded = set()
    if sample is None or is_training or (sample == state.sample and state.computed is not None):
        return
    stored, computed = _first_attention(decoder).sink_keys, _compute(decoder)
    references = filter(None, (state.computed, [stored.key, stored.value]))
    change = min(max(map(relative_error, computed, known)) for known in references)
    if not (is_trusted or change <= _MOST_CHANGE):
        moved = f"its first layer's keys or values have moved by {change:.0%}"
        _refuse(moved if stored.value.any() else "they were never filled")
    state.sample, state.computed = sample, computed if is_trusted else state.computed
    state.was_trained = False


def _first_attention(decoder: Any) -> Any:
    return next(x for x in decoder.modules() if "sink_keys" in x._modules)


def _sample(decoder: Any) -> list[float] | None:
    """None for a model that is sharded or offloaded, and so cannot run a part of a forward pass."""
    weights = [x.detach() for x in _first_attention(decoder).parameters()]
    if compat.is_distributed() or any(map(compat.is_fake, weights)):
        return None
    plain = [x.flatten()[:: x.numel() // 61 + 1].float() for x in weights if compat.is_plain(x)]
    return torch.cat(plain).nan_to_num().tolist() if plain else []


def _compute(decoder: Any) -> list[Tensor]:
    ids, stop = torch.tensor([decoder.absorbed.prefix], device=decoder.device), FirstAttention()
    with inspecting(decoder), contextlib.suppress(FirstAttention):
        decoder.forward(input_ids=ids, use_cache=False, quiet_placement=stop)
    return list(stop.args)
