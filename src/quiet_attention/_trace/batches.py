"""The one way to read a user's batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

Batch = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def unpack_batch(batch: object, label: str) -> Arguments:
    """The arguments and keywords that a batch stands for. `label` names the batch in an error."""
    if isinstance(batch, Tensor):
        return (batch,), {}
    if isinstance(batch, (tuple, list)):  # A DataLoader turns tuples into lists.
        return tuple(batch), {}
    if isinstance(batch, Mapping):
        return (), dict(batch)
    got = type(batch).__name__
    raise TypeError(f"{label} must be a tensor, a tuple of arguments or a dict of keywords, got {got}")


def each_batch(batches: Any) -> Iterator[Arguments]:
    """The batches of an iterable. A tensor or a dict is one batch."""
    if isinstance(batches, (str, bytes)) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be a batch or an iterable of batches, got {type(batches).__name__}")
    index = -1
    for index, batch in enumerate([batches] if isinstance(batches, (Tensor, Mapping)) else batches):
        yield unpack_batch(batch, f"batches[{index}]")
    if index < 0:
        raise ValueError("batches must hold at least one batch, got none (a generator can be used only once)")


def token_rows(batches: Any, vocab_size: int) -> Iterator[list[int]]:
    """Each row of a language model's batches, without its padding."""
    for args, keywords in each_batch(batches):
        ids = _as_rows(args[0] if args else keywords.get("input_ids"))
        mask = args[1] if len(args) > 1 else keywords.get("attention_mask")
        masks = [[1] * len(row) for row in ids] if mask is None else _as_rows(mask)
        if list(map(len, masks)) != list(map(len, ids)):
            raise ValueError(f"each attention_mask in batches must have its ids' shape, got {mask!r:.80}")
        for row in map(list, map(itertools.compress, ids, masks)):
            if not all(type(id) is int for id in row):
                raise TypeError(f"batches must hold integer token ids, got {row!r:.80}")
            if not all(0 <= id < vocab_size for id in row):
                got = f"{min(row)} to {max(row)}"
                raise ValueError(f"batches must hold token ids from 0 to {vocab_size - 1}, got {got}")
            yield row


def _as_rows(given: Any) -> list[list[Any]]:
    """One row or several, as a tensor, an array or the lists that a tokenizer gives."""
    values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, list):
        raise TypeError(f"batches must hold tensors of token ids, or dicts with input_ids, got {given!r:.80}")
    return values if all(isinstance(row, list) for row in values) else [values]
