"""Notices when the stored keys no longer belong to the weights.

A load that brings weights and no stored keys is refused outright. After any other change, the first layer's
keys and values are computed again for a spread of tokens, since there are no outliers yet. Rounding adds
noise to each channel, which averages out over the tokens. A change of basis scales the channel or replaces
it. Training may move them freely, since the model then learns around its stored keys.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import compat
from ..._trace.model_state import SIMULATIONS, inspecting

STATE = "_quiet_freshness"  # The decoder has its `Freshness` under this name.
_TOKENS = 64
_MOST_CHANGE = 0.25  # Weights of 4 bits change the channels of SmolLM2 by 0.06, and a rotation by about 1.
_LARGEST_STEP = 0.5  # No step of an optimizer moves the weights by this share of their size.
_REMEDY = "Call quiet_attention.revert(model), and absorb it again"


@dataclass
class Freshness:
    """Pickled models refer to this class by name."""

    sample: list[float] | None = None  # Some of the first attention's weights, as they were last found right.
    baseline: tuple[Tensor, ...] = ()  # Some tokens, and their keys and values by the trusted weights.
    is_vouched: bool = False  # Training, an adapter or a load with keys has changed the weights since then.
    had_adapter: bool = False  # An adapter's weights may change in any way, and may be merged.
    loaded: set[str] = field(default_factory=set)  # Since the last check, "weights" or "keys" or both.


class FirstAttention(Exception):
    """In place of a placement, this asks the first attention to raise it with its keys and values."""


def watch(decoder: Any) -> None:
    state = vars(decoder)[STATE] = Freshness()
    decoder.register_load_state_dict_pre_hook(before_load)
    decoder.register_load_state_dict_post_hook(after_load)
    for path, part in list(decoder.named_modules())[1:]:  # A load into one part never reaches the decoder.
        part.register_load_state_dict_pre_hook(partial(note_load, state, path))


def trust(decoder: Any) -> None:
    """Take the stored keys to belong to the weights as they are now."""
    state = vars(decoder)[STATE]
    state.sample, state.is_vouched, state.had_adapter, state.loaded = _sample(decoder), True, False, set()


def check_model(model: nn.Module) -> list[nn.Module]:
    """Check each absorbed decoder in a model, before a step that would hide the evidence, and return them."""
    decoders = [x for x in model.modules() if STATE in vars(x)]
    for decoder in decoders:
        check(decoder)
    return decoders


@contextlib.contextmanager
def accepting_adapter(model: nn.Module) -> Iterator[None]:
    """An adapter that belongs to the absorbed model changes the weights as training does."""
    decoders = check_model(model)
    yield
    for decoder in decoders:
        trust(decoder)


def notice_training(decoder: Any, hidden: Tensor) -> None:
    if hidden.requires_grad and (state := vars(decoder).get(STATE)) is not None:
        if not compat.tracing():
            state.is_vouched |= decoder.training  # The loss may not depend on this output.
            hidden.register_hook(lambda grad: setattr(state, "is_vouched", True))
        elif not compat.exporting():
            state.is_vouched, state.sample = True, None


def before_load(decoder: Any, state_dict: dict[str, Any], prefix: str, *unused: Any) -> None:
    """A hook, which pickles name. A sharded checkpoint brings its keys and its weights in several loads."""
    if sum(name.startswith(prefix) for name in state_dict) >= len(list(decoder.parameters())):
        vars(decoder)[STATE].loaded.clear()
    note_load(vars(decoder)[STATE], "", decoder, state_dict, prefix)


def note_load(state: Freshness, path: str, part: Any, tensors: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook, which pickles name, for the part of the decoder that is at `path`."""
    names = [f"{path}.{name.removeprefix(prefix)}" for name in tensors if name.startswith(prefix)]
    state.loaded |= {"keys" for name in names if ".sink_keys." in name}
    state.loaded |= {"weights" for name in names if "sink" not in name}


def after_load(decoder: Any, unused: Any) -> None:
    """A hook, which pickles name."""
    if "keys" in (state := vars(decoder)[STATE]).loaded:
        state.is_vouched, state.sample = True, _sample(decoder)


def _refuse(problem: str) -> None:
    raise ValueError(f"the absorbed keys must belong to the model's weights, but {problem}. {_REMEDY}")


def check(decoder: Any) -> None:
    """Raise if the stored keys are stale. While the weights stay the same, this reads only a few."""
    if STATE in vars(decoder) and vars(decoder)[STATE].loaded == {"weights"}:
        _refuse("weights were loaded without their sink_keys. Load those too, if the weights have any")
    if compat.tracing() or compat.transforming() or any(decoder in x.modules() for x in SIMULATIONS):
        return
    if STATE not in vars(decoder):  # It was pickled before 0.4.0.
        watch(decoder)
    state, sample = vars(decoder)[STATE], _sample(decoder)
    state.loaded = set()
    if sample is None or (state.is_vouched and decoder.training and torch.is_grad_enabled()):
        state.sample = sample
        return
    if sample == state.sample and not state.is_vouched:
        return
    ids = state.baseline[0] if state.baseline else _spread_of_tokens(decoder)
    if not (computed := _keys_and_values(decoder, ids)):
        return
    if computed[1][0].any() and not _first_attention(decoder).sink_keys.value.any():
        _refuse("they were never filled")
    has_adapter = any("base_layer" in x._modules for x in decoder.modules())
    is_explained = state.is_vouched and not _has_jumped(state.sample, sample)
    if is_explained or has_adapter or state.had_adapter or not state.baseline:
        state.baseline = (ids, *computed)
    elif (change := max(map(_change_of_basis, state.baseline[1:], computed))) > _MOST_CHANGE:
        _refuse(f"the channels of its first layer's keys or values have changed by {change:.0%}")
    state.sample, state.is_vouched, state.had_adapter = sample, False, has_adapter


def _first_attention(decoder: Any) -> Any:
    return next(x for x in decoder.modules() if "sink_keys" in x._modules)


def _sample(decoder: Any) -> list[float] | None:
    """None for a model that may be sharded or is offloaded, and so cannot run a part of a forward pass."""
    weights = [x.detach() for x in _first_attention(decoder).parameters()]
    if compat.is_distributed() or any(map(compat.is_fake, weights)):
        return None
    plain = [x.flatten()[:: x.numel() // 61 + 1].float() for x in weights if compat.is_plain(x)]
    return torch.cat(plain).nan_to_num().tolist() if plain else []


def _has_jumped(before: list[float] | None, now: list[float]) -> bool:
    if before is None or len(before) != len(now):
        return False
    return math.dist(before, now) > _LARGEST_STEP * math.hypot(*before)


def _spread_of_tokens(decoder: Any) -> Tensor:
    """The prefix's first token, and then others from all over the vocabulary."""
    ids = torch.linspace(0, decoder.config.vocab_size - 1, _TOKENS, dtype=torch.long, device="cpu")
    ids[0] = decoder.absorbed.prefix[0]
    return ids


def _keys_and_values(decoder: Any, ids: Tensor) -> list[Tensor]:
    """The first layer's, as (tokens, channels). A model that was packed for another device gives none."""
    ids, stop = ids[:, None].to(decoder.device) % decoder.config.vocab_size, FirstAttention()
    with inspecting(decoder), contextlib.suppress(Exception):
        decoder.forward(input_ids=ids, use_cache=False, quiet_placement=stop)
    return [x.flatten(1).float().cpu() for x in stop.args]


def _change_of_basis(before: Tensor, now: Tensor) -> float:
    """Regress each channel on its old self, and return how far the slopes are from 1, as a weighted RMS."""
    before, now = before.cpu() - before.cpu().mean(0), now - now.mean(0)
    along = (before * (now - before)).sum(0) / before.norm(dim=0).clamp(min=1e-30)
    return float(along.norm() / before.norm())
