"""The options that decide which cases are built and what is in them."""

from collections.abc import Collection, Iterable
from numbers import Integral
from typing import Any

import torch

from .._core.checks import check_flag
from ._case import DTYPES, FEATURES, check_size

DEFAULT_DTYPES = ("float32", "float16", "bfloat16")
_SINKS = ("float", "tensor")
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_WIDTH_LIMIT = 1024  # For head_dims and value_dims, which hundreds of cases use.

Dtypes = Iterable[torch.dtype | str] | None
Names = Iterable[str] | None
Sizes = Iterable[int] | None
Shapes = Iterable[Iterable[int]] | None


class CaseOptions:
    """Checked options, with their defaults filled in. `check_attention` documents each of them."""

    def __init__(
        self,
        op: str,
        dtypes: Dtypes = None,
        features: Names = None,
        backward: bool = True,
        sink_types: Names = None,
        head_dims: Sizes = None,
        value_dims: Sizes = None,
        mask_grad: bool = False,
        shapes: Shapes = None,
    ) -> None:
        check_flag("backward", backward)
        check_flag("mask_grad", mask_grad)
        self.op = op
        self.dtypes = DEFAULT_DTYPES if dtypes is None else _subset("dtypes", dtypes, DTYPES)
        self.features = FEATURES[op] if features is None else _subset("features", features, FEATURES[op])
        self.backward = backward
        self.sink_types = _subset("sink_types", _SINKS if sink_types is None else sink_types, _SINKS)
        self.head_dims = (4, 20, 64) if head_dims is None else _widths("head_dims", head_dims)
        self.value_dims = () if value_dims is None else _widths("value_dims", value_dims)
        self.mask_grad = mask_grad
        self.shapes = () if shapes is None else tuple(dict.fromkeys(map(_shape, _as_list("shapes", shapes))))

        if shapes is not None and (head_dims is not None or value_dims is not None):
            raise ValueError("shapes gives every size, so it cannot be combined with head_dims or value_dims")
        for name in ("dtypes", "sink_types", "head_dims" if shapes is None else "shapes"):
            if not getattr(self, name):
                raise ValueError(f"{name} is empty, so nothing would be checked")
        if mask_grad and not (backward and "attn_mask" in self.features):
            raise ValueError("mask_grad=True needs backward=True and the feature 'attn_mask'")


def _as_list(name: str, items: Any) -> list[Any]:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a collection, such as [{items!r}]; got {items!r}")
    return list(items)


def _subset(name: str, items: Any, known: Collection[str]) -> tuple[str, ...]:
    """The chosen names, in the order of `known`. A torch dtype stands for its name."""
    items = [_DTYPE_NAMES.get(x, str(x)) if isinstance(x, torch.dtype) else x for x in _as_list(name, items)]
    if unknown := [item for item in items if not isinstance(item, str) or item not in known]:
        raise ValueError(f"{name} may hold {', '.join(known)}; got {', '.join(map(repr, unknown))}")
    return tuple(item for item in known if item in items)


def _is_size(item: Any) -> bool:
    return isinstance(item, Integral) and not isinstance(item, bool) and int(item) > 0


def _widths(name: str, items: Any) -> tuple[int, ...]:
    items = _as_list(name, items)
    if not all(_is_size(item) and item <= _WIDTH_LIMIT for item in items):
        raise ValueError(f"{name} must hold positive ints of at most {_WIDTH_LIMIT}, got {items!r}")
    return tuple(sorted(set(map(int, items))))


def _shape(item: Any) -> tuple[int, ...]:
    sizes = tuple(item) if isinstance(item, Iterable) else ()
    if len(sizes) != 6 or not all(map(_is_size, sizes)):
        raise ValueError(
            f"shapes must hold (batch, heads, kv_heads, queries, keys, width) as positive ints, got {item!r}"
        )
    shape = tuple(map(int, sizes))
    if shape[1] % shape[2]:
        raise ValueError(f"shapes: kv_heads must divide heads, got {shape}")
    check_size("shapes:", shape)
    return shape
