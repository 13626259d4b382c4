"""Reads the caller's batches as rows of token ids: some to fit to, and some to measure on."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...._trace.batches import token_rows
from ..._absorb.stored import Absorbed, without_prefix

_FEWEST_TOKENS, _MOST_TOKENS = 64, 4096
_MOST_ROWS = 64
_MEASURED_LENGTH, _FITTED_LENGTH = 512, 128
_HOLD_OUT_EVERY = 4
_BY_CHANCE = 3  # This many tokens may repeat the beginning of another row by chance.


class Split(NamedTuple):
    """Distinct rows, with no padding and no prefix."""

    fitted: list[list[int]]
    held_out: list[tuple[list[int], int]]  # Each has the index at which it parts from every fitted row.
    is_templated: bool  # Every text begins in the same way, as under a chat template.


def read_rows(batches: Iterable[Any], record: Absorbed, vocab_size: int) -> Split:
    texts = []
    for ids in itertools.islice(token_rows(batches, vocab_size), _MOST_ROWS):
        if (text := without_prefix(record, ids)[:_MOST_TOKENS]) and text not in texts:
            texts.append(text)
    shared = _shared_beginning(texts)
    # Each text after the first repeats the shared tokens.
    is_templated = shared * (len(texts) - 1) > _BY_CHANCE

    def cut(ids: list[int], length: int) -> list[list[int]]:
        """The text as rows of this length."""
        if is_templated:  # The model will meet no row without the template, so only a beginning will do.
            parts = [ids[: max(length, shared + _FEWEST_TOKENS)]]
        else:
            parts = [ids[start : start + length] for start in range(0, len(ids), length)]
        # The absorbed model would take the prefix's first token, at the start of a row, for the prefix.
        rows = (list(itertools.dropwhile(lambda id: id == record.prefix[0], part)) for part in parts)
        return [row for row in rows if len(row) > 1]

    half = (sum(map(len, texts)) + 1) // 2  # A row with most of the text would leave too little beside it.
    rows: list[list[int]] = []
    for row in (row for text in texts for row in cut(text, min(_MEASURED_LENGTH, half))):
        if row not in rows and _tokens(rows) + len(row) <= _MOST_TOKENS:
            rows.append(row)
    fitted, held_out = _hold_out(rows)
    if _tokens(rows) < _FEWEST_TOKENS or not held_out:
        raise ValueError(
            f"batches must hold at least {_FEWEST_TOKENS} tokens in distinct rows, and two such rows within "
            f"{_MOST_TOKENS} tokens, got {_tokens(rows)} in {len(rows)}"
        )
    return Split([part for row in fitted for part in cut(row, _FITTED_LENGTH)], held_out, is_templated)


def _hold_out(rows: list[list[int]]) -> tuple[list[list[int]], list[tuple[list[int], int]]]:
    """Hold out every fourth row, and more where those have less than half of their share of the tokens."""
    fitted: list[list[int]] = []
    held_out: list[list[int]] = []
    for index, row in enumerate(rows):
        is_short = 2 * _HOLD_OUT_EVERY * _tokens(held_out) < _tokens(fitted)
        (held_out if index % _HOLD_OUT_EVERY == 1 or is_short else fitted).append(row)
    # What a held-out row shares with a fitted one, such as a system prompt, would flatter the report.
    shared = (max(_shared_beginning([row, other]) for other in fitted) for row in held_out)
    starts = (count if count > _BY_CHANCE else 0 for count in shared)
    return fitted, [(row, start) for row, start in zip(held_out, starts, strict=True) if len(row) - start > 1]


def _shared_beginning(rows: list[list[int]]) -> int:
    """How many tokens all the rows have in common before they part."""
    columns = zip(*rows, strict=False)
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))


def _tokens(rows: list[list[int]]) -> int:
    return sum(map(len, rows))
