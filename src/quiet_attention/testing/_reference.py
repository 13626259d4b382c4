"""The public float64 references. Their maths is in `_oracle.py`."""

import inspect
from typing import Any

import numpy as np

from ._arguments import Array, Arrays, AttentionArguments, as_grad_output
from ._oracle import AttentionOracle, SoftmaxOracle


def reference_softmax1(input: Any, dim: int = -1, *, sink: Any = 0.0) -> Array:
    """exp(x_i) / (exp(sink) + sum_j exp(x_j)) along `dim`, as a NumPy float64 array.

    `input` and `sink` are arrays, tensors, lists or numbers. `sink` broadcasts against `input` with `dim`
    of size 1.

    Example:
        >>> from quiet_attention.testing import reference_softmax1
        >>> reference_softmax1([0, 0, 0]).tolist()
        [0.25, 0.25, 0.25]
    """
    with np.errstate(all="ignore"):
        return SoftmaxOracle(input, dim, sink).output()


def reference_softmax1_grads(grad_output: Any, input: Any, dim: int = -1, *, sink: Any = 0.0) -> Arrays:
    """Analytic gradients of `sum(grad_output * reference_softmax1(...))`, under "input" and "sink".

    Example:
        >>> from quiet_attention.testing import reference_softmax1_grads
        >>> {name: x.tolist() for name, x in reference_softmax1_grads([1], [0]).items()}
        {'input': [0.25], 'sink': -0.25}
    """
    with np.errstate(all="ignore"):
        oracle = SoftmaxOracle(input, dim, sink)
        return oracle.gradients(as_grad_output(grad_output, oracle.shapes["output"]))


def reference_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    sink: Any = 0.0,
    window: tuple[int | None, int | None] | None = None,
    query_offset: int | None = None,
    softcap: float | None = None,
    sink_key: Any = None,
    sink_value: Any = None,
) -> Array:
    """softmax1(cap(scale * query @ key.T) + mask, sink) @ value, as a NumPy float64 array.

    The arguments are those of `quiet_attention`, as arrays, tensors or lists: `query` is (..., H, L, D),
    `key` (..., Hkv, S, D), `value` (..., Hkv, S, Dv) and the result (..., H, L, Dv). `dropout_p` must be 0.

    Example:
        >>> from quiet_attention.testing import reference_attention
        >>> reference_attention([[0]], [[0]], [[8]]).tolist()  # the sink takes half of the weight
        [[4.0]]
    """
    call = AttentionArguments(**locals())  # Nothing has been assigned yet, so these are the arguments.
    output = np.empty(call.shapes["output"])
    with np.errstate(all="ignore"):
        for block in call.blocks():
            output[block] = AttentionOracle(call, block).output()
    return output


def reference_attention_grads(grad_output: Any, *args: Any, **kwargs: Any) -> Arrays:
    """Analytic gradients of `sum(grad_output * reference_attention(*args, **kwargs))`.

    The keys are "query", "key", "value", "sink" and, if given, "sink_key", "sink_value" and a float
    "attn_mask".

    Example:
        >>> from quiet_attention.testing import reference_attention_grads
        >>> reference_attention_grads([[1]], [[0]], [[0]], [[8]])["value"].tolist()
        [[0.5]]
    """
    call = AttentionArguments(**inspect.signature(reference_attention).bind(*args, **kwargs).arguments)
    grad_output = as_grad_output(grad_output, call.shapes["output"])
    gradients: Arrays = {}
    with np.errstate(all="ignore"):
        for block in call.blocks():
            call.accumulate(gradients, block, AttentionOracle(call, block).gradients(grad_output[block]))
    return gradients
