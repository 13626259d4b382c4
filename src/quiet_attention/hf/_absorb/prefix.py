"""Which tokens `absorb` takes."""

import collections
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._trace.batches import token_rows
from ..._trace.model_state import inspecting
from .._models import find_tokenizer
from .stored import LONGEST_FOUND

_OUTLIER = 10.0  # A token is an outlier if its largest activation is this many times the median token's.
_TRIED = 2  # Each round of the search tries this many of the commonest outlier tokens.
_ENOUGH = 0.8  # A longer prefix must leave at most this share of the outliers.


def default(model: Any) -> int | None:
    """The token that the model's own input begins with, or a space if it begins with the text."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tokenizer = find_tokenizer(model.name_or_path) if model.name_or_path else None
    holders = (model.config.get_text_config(), getattr(model, "generation_config", None))
    ids = [getattr(holder, name, None) for name in ("bos_token_id", "eos_token_id") for holder in holders]
    if tokenizer is not None:
        ids = [_first_token(tokenizer), *tokenizer.encode(" ", add_special_tokens=False)[:1], *ids]
    return next((id for id in ids if isinstance(id, int) and 0 <= id < holders[0].vocab_size), None)


def _first_token(tokenizer: Any) -> int | None:
    """The token that the tokenizer, or else its chat template, puts in front of any text."""
    texts = ("Yes", "1.")
    firsts = {tuple(tokenizer.encode(text)[:1]) for text in texts}
    plain = {tuple(tokenizer.encode(text, add_special_tokens=False)[:1]) for text in texts}
    if firsts == plain and tokenizer.chat_template:
        chats = ([{"role": "user", "content": text}] for text in texts)
        firsts = {tuple(tokenizer.apply_chat_template(chat, return_dict=False)[:1]) for chat in chats}
    return next(iter(firsts.pop()), None) if len(firsts) == 1 and firsts != plain else None


def input_device(model: Any) -> torch.device:
    """Where the model's input goes. A model whose weights accelerate has offloaded reports "meta"."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def check(model: Any, prefix: Any) -> list[int]:
    """`absorb`'s argument as a list of token ids."""
    if isinstance(prefix, Tensor):
        prefix = prefix[0].tolist() if prefix.ndim == 2 and len(prefix) == 1 else prefix.tolist()
    if not isinstance(prefix, (list, tuple)) or not all(type(id) is int for id in prefix):
        raise TypeError(f"prefix must be a list or a tensor of token ids, got {prefix!r:.80}")
    size = model.config.get_text_config().vocab_size
    if not prefix or not all(0 <= id < size for id in prefix):
        raise ValueError(f"prefix must hold one or more token ids from 0 to {size - 1}, got {prefix!r:.80}")
    return list(prefix)


def extend(model: Any, prefix: list[int], batches: Iterable[Any]) -> list[int]:
    """Add the tokens that take the most outliers out of the text, until no token helps enough.

    A model may put an outlier on its first full stop. With a full stop in the prefix, the text's has none.
    Some tokens become outliers only after another word, so each is also tried with a token that it followed.
    """
    given = token_rows(batches, model.config.get_text_config().vocab_size)
    rows = [text for x in given if (text := x[len(prefix) :] if x[: len(prefix)] == prefix else x)]
    if not rows:
        raise ValueError("batches must hold some tokens, got none")
    outliers, limit = _outliers(model, prefix, rows), len(prefix) + LONGEST_FOUND - 1
    while outliers:
        before = {id: previous for previous, id in outliers}
        commonest = collections.Counter(id for _, id in outliers).most_common(_TRIED)
        longer = [[*prefix, *end] for id, _ in commonest for end in ([id], [before[id], id])]
        trials = [(x, _outliers(model, x, rows)) for x in longer if len(x) <= limit]
        best = min(trials, key=lambda trial: (len(trial[1]), len(trial[0])), default=None)
        if best is None or len(best[1]) > _ENOUGH * len(outliers):
            break
        prefix, outliers = best
    return prefix


def _outliers(model: Any, prefix: list[int], rows: list[list[int]]) -> list[list[int]]:
    """The pair [previous id, id] for each token that is an outlier in some layer, behind this prefix."""
    by_row, pairs = [], []
    with inspecting(model):
        for row in rows:
            ids = torch.tensor([prefix + row], device=input_device(model))
            states = model.base_model(input_ids=ids, use_cache=False, output_hidden_states=True).hidden_states
            by_row.append(torch.stack([x[0, len(prefix) :].abs().amax(-1).float().cpu() for x in states]))
            pairs.append(ids[0, len(prefix) - 1 :].unfold(0, 2, 1).cpu())
    peaks = torch.cat(by_row, 1)
    return torch.cat(pairs)[(peaks > _OUTLIER * peaks.median(1, keepdim=True).values).any(0)].tolist()
