"""The checker of stored records. A record is a JSON object, and a table says what each key must hold."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Field(NamedTuple):
    """One row of a table. `expected` finishes the sentence "It must be ..."."""

    expected: str
    fits: Callable[[Any], object]
    required: bool = True

    def optional(self) -> "Field":
        return self._replace(required=False)

    def or_null(self) -> "Field":
        return Field(f"{self.expected}, or null", lambda x: x is None or self.fits(x), self.required)


OBJECT = Field("an object", lambda x: isinstance(x, dict))
TEXT = Field("a string", lambda x: isinstance(x, str))
BOOLEAN = Field("true or false", lambda x: isinstance(x, bool))


def integer(low: int, high: float = math.inf) -> Field:
    """Both ends are included."""
    expected = f"an integer of at least {low}" if high == math.inf else f"an integer from {low} to {high}"
    return Field(expected, lambda x: type(x) is int and low <= x <= high)


def one_of(*values: object) -> Field:
    """Types are compared too, or true would pass for 1."""
    return Field(f"one of {values}", lambda x: any(type(x) is type(y) and x == y for y in values))


def list_of(item: Field, length: int | None = None) -> Field:
    """A list of this length, or else of any length but 0."""
    expected = f"a list of {length or 'one or more'} items, each {item.expected}"
    lengths = range(1, sys.maxsize) if length is None else [length]
    return Field(expected, lambda x: isinstance(x, list) and len(x) in lengths and all(map(item.fits, x)))


def damaged(path: str, problem: str) -> ValueError:
    return ValueError(f"the saved record is damaged: {path} {problem}")


def check(path: str, stored: Any, table: Mapping[str, Field]) -> dict[str, Any]:
    """Return `stored`, or raise a ValueError that names the key that is missing, unknown or wrong.

    The rows are checked in order, so a row's test may rely on the keys above it.
    """
    if not isinstance(stored, dict):
        raise damaged(path, f"must be an object, got {stored!r:.200}")
    for key, field in table.items():
        if key not in stored and field.required:
            raise damaged(f"{path}.{key}", "is missing")
        if key in stored and not field.fits(stored[key]):
            raise damaged(f"{path}.{key}", f"must be {field.expected}, got {stored[key]!r:.200}")
    if unknown := [key for key in stored if key not in table]:
        raise damaged(f"{path}.{unknown[0]}", "is not a key of this format")
    return stored
