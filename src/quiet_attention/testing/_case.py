"""One call to check. Its arrays are made when they are asked for, so a list of cases costs no memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from ._arguments import Array, AttentionArguments, RowSlices
from ._oracle import AttentionOracle, Oracle, SoftmaxOracle

DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")}
HALF = ("float16", "bfloat16")
# The arguments that are passed by position, and the keywords that an implementation may support.
OPERANDS = {"softmax1": ("input",), "attention": ("query", "key", "value")}
_SDPA_FEATURES = ("attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
FEATURES = {
    "softmax1": ("dim", "sink", "dtype"),
    "attention": (*_SDPA_FEATURES, "sink", "window", "query_offset", "softcap"),
}
# The memory layouts that are tried besides "contiguous", and what a report says of each.
LAYOUTS = {
    "transposed": "the tensors' second and third last dimensions are swapped in memory",
    "sliced": "the tensors are slices of wider ones",
    "strided": "the tensors' last stride is 2",
    "expanded": "grad_output has strides of 0",
}
STALE = "stale-cache"  # In this layout, which runs only on request, the slots past the last query hold NaN.

ELEMENT_LIMIT = 2**26  # For any one array of a case.
LOGIT_LIMIT = 2**32  # For batch * heads * queries * keys, which sets the reference's time.


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """One call to check. Cases come from `softmax1_cases`, `attention_cases` and `strategies`.

    Attributes:
        id: Unique in a list of cases, such as "attention-float32-one-key". `str(case)` is the same.
        op: "softmax1" or "attention".
        dtype: The name of the dtype of every floating-point tensor.
        arguments: The call's arguments by name. Tensors are read-only NumPy arrays, bool or float64, whose
            values `dtype` holds exactly.
        grad_output: The gradient sent backward, or None if only the output is checked.
    """

    id: str
    op: str
    dtype: str
    _features: frozenset[str]  # The keywords that an implementation must support to run it.
    _make: Callable[[], tuple[Mapping[str, Any], Array | None]]  # Returns the arguments and grad_output.
    _layout: str = "contiguous"
    _mask_grad: bool = False
    _tensor_sink: bool = True  # A function that requires `sink` gets the default as a tensor, not as 0.0.
    _sink_dtype: str | None = None  # It is set if the sink has more precision than the other tensors.

    @property
    def arguments(self) -> Mapping[str, Any]:
        return inputs_of(self)[0]

    @property
    def grad_output(self) -> Array | None:
        return inputs_of(self)[1]

    def __str__(self) -> str:
        return self.id

    def __repr__(self) -> str:
        return f"<Case {self.id}>"


@lru_cache(maxsize=1)
def inputs_of(case: Case) -> tuple[Mapping[str, Any], Array | None]:
    """Make a case's arrays, rounded to its dtype. Only those of the last case that was used are cached."""

    def frozen(name: str, item: Any) -> Any:
        if isinstance(item, np.ndarray):
            item = item.copy() if item.dtype == bool else rounded(item, dtype_of(case, name))
            item.flags.writeable = False
        return float(rounded(item, dtype_of(case, name))) if name == "sink" and type(item) is float else item

    arguments, grad_output = case._make()
    return MappingProxyType({name: frozen(name, x) for name, x in arguments.items()}), frozen("", grad_output)


def dtype_of(case: Case, argument: str) -> str:
    return (case._sink_dtype if argument == "sink" else None) or case.dtype


def check_size(name: str, shape: tuple[int, ...]) -> None:
    """Raise if attention of shape (batch, heads, kv_heads, queries, keys, width) is past the limits."""
    batch, heads, kv_heads, queries, keys, width = shape
    if batch * max(heads * queries, kv_heads * keys) * width > ELEMENT_LIMIT:
        raise ValueError(f"{name} {shape} has more than {ELEMENT_LIMIT} elements in query or key")
    if batch * heads * queries * keys > LOGIT_LIMIT:
        raise ValueError(
            f"{name} {shape} has more than {LOGIT_LIMIT} logits (batch * heads * queries * keys)"
        )


def oracle_of(case: Case, block: RowSlices | None = None, **changes: Any) -> Oracle:
    """The oracle for a case, or for one block of its rows. `changes` replaces some of its arguments."""
    arguments = {**case.arguments, **changes}
    arguments.pop("dtype", None)  # Cases only cast to a wider dtype, which changes no value.
    with np.errstate(all="ignore"):
        if case.op == "softmax1":
            return SoftmaxOracle(**arguments)
        return AttentionOracle(AttentionArguments(**arguments), block)


def arrays_of(case: Case) -> dict[str, Array]:
    return {name: item for name, item in case.arguments.items() if isinstance(item, np.ndarray)}


def output_dtype(case: Case) -> str:
    return case.arguments.get("dtype", case.dtype)


def differentiated_inputs(case: Case) -> list[str]:
    """The arguments whose gradients are checked, in the order in which a wrong one is reported."""
    if case.grad_output is None:
        return []
    names = [*OPERANDS[case.op], *(["attn_mask"] if case._mask_grad else []), "sink"]
    return [name for name in names if name in arrays_of(case)]


def rounded(values: Any, dtype: str) -> Array:
    """The nearest values that `dtype` holds, in a new float64 array."""
    return torch.from_numpy(np.array(values, np.float64)).to(DTYPES[dtype]).double().numpy()


def roundoff(dtype: str) -> float:
    """The largest relative error of one rounding."""
    return torch.finfo(DTYPES[dtype]).eps / 2


def underflow(dtype: str) -> float:
    """The absolute error allowed near zero. Only float16 must keep its subnormal numbers."""
    info = torch.finfo(DTYPES[dtype])
    return 2 * info.tiny * (info.eps if dtype == "float16" else 1)


def max_finite(dtype: str) -> float:
    return torch.finfo(DTYPES[dtype]).max
