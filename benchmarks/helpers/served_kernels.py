"""Sink attention kernels that people serve, each wrapped so that the conformance kit can call it."""

import ctypes
import math
from functools import cache
from pathlib import Path

import torch


def additive_mask(query, key, attn_mask=None, is_causal=False, window=None, query_offset=None):
    """One float mask for all that the keywords hide, or None if they hide nothing."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -math.inf)
    if not (is_causal or window):
        return attn_mask
    distance = torch.arange(key.shape[2]) - torch.arange(query.shape[2])[:, None] - (query_offset or 0)
    left, right = (math.inf if x is None else x for x in window or (None, None))
    hidden = (distance < -left) | (distance > (0 if is_causal else right))
    band = query.new_zeros(hidden.shape).masked_fill(hidden, -math.inf)
    return band if attn_mask is None else attn_mask + band


def gpt_oss(function):
    """The package's Triton kernel or its reference, which are always causal and take one layout."""

    def attention(query, key, value, sink, scale, is_causal, enable_gqa=False, window=None, query_offset=0):
        q, k, v = (x.transpose(1, 2).contiguous() for x in (query, key, value))
        size, start = window and window[0] + 1, torch.tensor([query_offset], dtype=torch.int32)
        output = function(q.unflatten(2, (k.shape[2], -1)), k, v, sink.contiguous(), scale, size, start)
        return output.view(q.shape).transpose(1, 2).to(query.dtype)

    return attention


def is_beyond_causal(case):
    """Whether a case is more than causal attention of queries that stand among the keys."""
    arguments = case.arguments
    start, (left, _) = arguments.get("query_offset", 0), arguments.get("window", (0, 0))
    stop, keys = start + arguments["query"].shape[2], arguments["key"].shape[2]
    return not (arguments.get("is_causal") and 0 <= start < stop <= keys and left is not None)


def onnxruntime(
    query,
    key,
    value,
    sink,
    scale,
    is_causal,
    enable_gqa=False,
    window=None,
    query_offset=0,
    softcap=0.0,
    attn_mask=None,
):
    """`GroupQueryAttention` with `head_sink`. The keys before the queries go in as its past."""
    import onnx
    from onnxruntime import InferenceSession

    (batch, heads, queries, _), stop = query.shape, query_offset + query.shape[2]
    new = [query, key[:, :, query_offset:stop], value[:, :, query_offset:stop]]
    inputs = dict(zip("qkv", (x.transpose(1, 2).flatten(2) for x in new), strict=True))
    inputs |= {"past_k": key[:, :, :query_offset], "past_v": value[:, :, :query_offset]}
    inputs |= {"lengths": torch.full((batch,), stop - 1).int(), "total": torch.tensor(stop).int()}
    if attn_mask is not None:
        inputs["bias"] = additive_mask(query, key, attn_mask).expand(batch, heads, queries, key.shape[2])[
            ..., :stop
        ]
    names = [*list(inputs)[:7], "", "", "", "bias" if "bias" in inputs else "", "sink"]
    arrays = {name: x.contiguous().numpy() for name, x in {**inputs, "sink": sink.to(query.dtype)}.items()}
    sizes = {
        "num_heads": heads,
        "kv_num_heads": key.shape[1],
        "local_window_size": window[0] + 1 if window else -1,
    }
    make = onnx.helper
    node = make.make_node(
        "GroupQueryAttention",
        names,
        ["y", "k_out", "v_out"],
        domain="com.microsoft",
        scale=scale,
        softcap=softcap,
        **sizes,
    )
    declared = [
        make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    graph = make.make_graph(
        [node], "attention", declared, [make.make_empty_tensor_value_info(x) for x in node.output]
    )
    model = make.make_model(
        graph, ir_version=10, opset_imports=[make.make_opsetid("com.microsoft", 1), make.make_opsetid("", 21)]
    )
    output = InferenceSession(model.SerializeToString()).run(None, arrays)[0]
    return torch.from_numpy(output).unflatten(2, (heads, -1)).transpose(1, 2)


class _Parameters(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


@cache
def _ggml(folder):
    """A function that calls ggml's C functions by name. Its pointers stay `c_void_p`."""
    base, cpu = (
        ctypes.CDLL(str(Path(folder, f"libggml-{x}.so")), ctypes.RTLD_GLOBAL) for x in ("base", "cpu")
    )
    cpu.ggml_cpu_init()

    def call(name, *args):
        function = getattr(cpu if hasattr(cpu, f"ggml_{name}") else base, f"ggml_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*(ctypes.c_float(x) if isinstance(x, float) else x for x in args)))

    return call


def ggml_version(folder):
    return ctypes.string_at(_ggml(folder)("version")).decode()


def ggml(folder, flash):
    """ggml's CPU flash attention with sinks, or the `soft_max_ext` that llama.cpp runs without it."""
    call, types = _ggml(folder), {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}

    def attention(
        query,
        key,
        value,
        sink,
        scale,
        enable_gqa=False,
        attn_mask=None,
        is_causal=False,
        window=None,
        query_offset=None,
    ):
        context = call("init", _Parameters(2**27, None, False))

        def tensor(x):
            x = x.contiguous()
            made = call(
                "new_tensor", context, types[x.dtype], x.ndim, (ctypes.c_int64 * x.ndim)(*x.shape[::-1])
            )
            ctypes.memmove(call("get_data", made), x.data_ptr(), x.nbytes)
            return made

        (batch, heads, queries, _), q, k = query.shape, tensor(query.float()), tensor(key)
        mask = additive_mask(query, key, attn_mask, is_causal, window, query_offset)
        if mask is not None:  # The flash kernel takes only float16 masks.
            mask = tensor(mask.expand(batch, heads, queries, key.shape[2]).half())
        if flash:
            result = call("flash_attn_ext", context, q, k, tensor(value), mask, scale, 0.0, 0.0)
            call("flash_attn_ext_add_sinks", result, tensor(sink.float()))
            call("flash_attn_ext_set_prec", result, 10)  # This is GGML_PREC_F32, which llama.cpp sets too.
        else:
            weights = call("soft_max_ext", context, call("mul_mat", context, k, q), mask, scale, 0.0)
            call("soft_max_add_sinks", weights, tensor(sink.float()))
            result = call("mul_mat", context, tensor(value.mT), weights)
        graph = call("new_graph", context)
        call("build_forward_expand", graph, result)
        call("graph_compute_with_ctx", context, graph, 1)
        output = torch.empty(batch, *((queries, heads) if flash else (heads, queries)), value.shape[3])
        ctypes.memmove(output.data_ptr(), call("get_data", result), output.nbytes)
        call("free", context)
        return (output.transpose(1, 2) if flash else output).to(query.dtype)

    return attention


def is_beyond_ggml(case):
    """ggml aborts on an empty tensor, and its masks are float16."""
    mask = case.arguments.get("attn_mask")
    is_rounded = mask is not None and not torch.equal(
        torch.tensor(mask).half().double(), torch.tensor(mask).double()
    )
    return "-empty-" in case.id or is_rounded
