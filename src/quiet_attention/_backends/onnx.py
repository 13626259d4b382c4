"""ONNX Runtime's `GroupQueryAttention`, which takes the sink itself. It exists only in an exported graph."""

import warnings
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from .._core import compat
from .._core.band import to_additive
from .._core.call import Call
from .._core.checks import sink_tensor

_DOMAIN, _OPERATOR = "com.microsoft", "GroupQueryAttention"
_is_exporting = ContextVar("quiet_attention.onnxruntime", default=False)


def export_for_onnxruntime(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`torch.onnx.export`, with ONNX Runtime's fused sink kernel for each quiet attention call that fits it.

    The other calls become standard operators, as in a plain `torch.onnx.export`. It takes the same arguments,
    and returns the `ONNXProgram`, which other runtimes may be unable to run.

    >>> import torch, quiet_attention as qa
    >>> layer = qa.convert(torch.nn.TransformerEncoderLayer(16, 2, batch_first=True)).eval()
    >>> program = qa.export_for_onnxruntime(layer, (torch.randn(1, 5, 16),), verbose=False)  # doctest: +SKIP
    >>> program.save("layer.onnx")  # doctest: +SKIP
    """
    if not isinstance(model, nn.Module) or isinstance(model, (torch.jit.ScriptModule, torch.fx.GraphModule)):
        raise TypeError(f"model must be an nn.Module that has not been traced, got {type(model).__name__}")
    if not kwargs.setdefault("dynamo", True):
        raise ValueError(
            "dynamo must be True, as the TorchScript exporter cannot emit this operator, got False"
        )
    if kwargs.get("verify"):
        raise ValueError(
            "verify must be False, as PyTorch cannot run this operator, got True. "
            "Compare program(*inputs) with model(*inputs) instead"
        )
    token = _is_exporting.set(True)
    try:
        program: Any = torch.onnx.export(model, *args, **kwargs)
    finally:
        _is_exporting.reset(token)
    program.exported_program = None  # In PyTorch's own copy of the graph, the operator returns zeros.
    if not any(node.op_type == _OPERATOR for node in program.model.graph.all_nodes()):
        problem = f"no quiet attention call of {type(model).__name__} fits {_OPERATOR}"
        warnings.warn(f"{problem}, so the graph has standard operators. See docs/shipping.md", stacklevel=2)
    return program


@compat.run_while_compiling
def recording() -> bool:
    """Whether `export_for_onnxruntime` is tracing a model in this thread."""
    return _is_exporting.get() and compat.exporting()


def fits(call: Call) -> bool:
    """Whether `export_for_onnxruntime` is recording the call, and the operator takes it at all its sizes."""
    if not recording():
        return False
    (batch, heads, queries, width), (_, kv_heads, keys, value_width) = call.query.shape, call.value.shape
    if not all(map(_is_fixed, (heads, kv_heads, width, value_width))):
        return False
    if call.query.dtype not in (torch.float32, torch.float16) or width % 8 or width != value_width:
        return False
    if call.dropout_p or call.packing is not None or call.sink_keys is not None:
        return False
    if isinstance(call.sink, Tensor) and not compat.statically_true(call.sink.numel() == call.sink.shape[1]):
        return False
    if call.query.dtype == torch.float16 and not _is_right_on_cuda(call):
        return False
    # The earlier keys go in as `past_key`, with which the operator takes only one sequence or one query.
    is_single = compat.statically_true(batch == 1) or compat.statically_true(queries == 1)
    has_past = _is_causal(call) or compat.statically_true(keys >= queries)
    return compat.statically_true(queries == keys) or (has_past and is_single)


def _is_right_on_cuda(call: Call) -> bool:
    """Whether ONNX Runtime's CUDA provider, which has no float32 kernel, would get the call right.

    On a card without flash attention it runs every sink as 0, with no error. It also refuses a mask beside a
    sink. A tensor sink may be 0 now, but its values are not known while the model is traced.
    """
    needs_mask = call.mask is not None or not (call.band.is_full() or _is_causal(call))
    return not isinstance(call.sink, Tensor) and call.sink == 0.0 and not needs_mask


def _is_fixed(size: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import is_concrete_int

    return is_concrete_int(size)


def _is_causal(call: Call) -> bool:
    """Whether the band is causal as the operator means it: bottom-right, and with a window of fixed size."""
    low, high = call.band
    if high is None or not compat.statically_true(high == call.key.shape[2] - call.query.shape[2]):
        return False
    return low is None or _is_fixed(high - low)


def group_query_attention(call: Call) -> Tensor:
    """Record the operator in the graph that is being exported, for a call that `fits`."""
    query, causal, (low, high) = call.query, _is_causal(call), call.band
    (batch, heads, queries, width), (_, kv_heads, keys, _) = query.shape, call.key.shape
    new = [call.key, call.value]
    past: list[Tensor] | list[None] = [None, None]
    if not compat.statically_true(queries == keys):
        past = [x.narrow(2, 0, keys - queries) for x in new]
        new = [x.narrow(2, keys - queries, queries) for x in new]
    bias = call.mask if causal else call.full_mask()
    if bias is not None:
        bias = to_additive(bias, query.dtype).to(query.dtype).expand(-1, -1, queries, keys)
    # A sink of -inf would give NaN for a row that sees no key.
    sink = sink_tensor(call.sink, query).reshape(-1).expand(heads).clamp(min=torch.finfo(query.dtype).min)
    attributes: dict[str, Any] = {"num_heads": int(heads), "kv_num_heads": int(kv_heads), "scale": call.scale}
    if not causal:
        attributes["causal"] = 0
    elif low is not None and high is not None:
        attributes["local_window_size"] = int(high - low) + 1
        # ONNX Runtime 1.23 gets windows wrong with no error. This default is new in 1.30, so 1.23 refuses it.
        attributes["causal"] = 1
    if call.softcap is not None:
        attributes["softcap"] = call.softcap
    tokens = [x.transpose(1, 2).flatten(2) for x in (query, *new)]
    last_keys = query.new_full((batch,), keys - 1, dtype=torch.int32)
    lengths = last_keys, query.new_full((), keys, dtype=torch.int32)
    rotary = [None] * 3  # The model has already applied its rotary embeddings.
    inputs = [*tokens, *past, *lengths, *rotary, bias, sink.to(query.dtype)]
    shapes = [(batch, queries, heads * width), call.key.shape, call.value.shape]
    output, _, _ = torch.onnx.ops.symbolic_multi_out(
        f"{_DOMAIN}::{_OPERATOR}", inputs, attributes, dtypes=[query.dtype] * 3, shapes=shapes, version=1
    )
    return output.unflatten(2, (heads, width)).transpose(1, 2)
