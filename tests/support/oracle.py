"""The tests' definition: torch's own softmax over one more logit, in float64. It uses no library code."""

import math
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

BACKENDS = ("reference", "zero_key", "fused")
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def softmax1(x, dim=-1, sink=0.0):
    x = x.double()
    shape = list(x.shape)
    shape[dim] = 1
    extra = torch.as_tensor(sink, dtype=torch.float64, device=x.device).expand(shape)
    extra = torch.where((x == -math.inf).all(dim, keepdim=True), 0.0, extra)
    return torch.cat([x, extra], dim).softmax(dim).narrow(dim, 0, x.shape[dim])


def _scores(q, k, scale, softcap):
    x = q.double() @ k.double().mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    return x if softcap is None else softcap * torch.tanh(x / softcap)


def weights(
    q,
    k,
    attn_mask=None,
    is_causal=False,
    scale=None,
    sink=0.0,
    window=None,
    query_offset=None,
    softcap=None,
    sink_key=None,
    sink_query=None,
):
    """Of the keys, and then of any sink keys."""
    x = _scores(q, k, scale, softcap)
    if attn_mask is not None:
        x = x.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else x + attn_mask.double()
    left, right = window or (None, None)
    everything = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device)
    offset = query_offset or 0
    if is_causal:
        x = x.masked_fill(everything.triu(offset + 1), -math.inf)
    if right is not None:
        x = x.masked_fill(everything.triu(offset + right + 1), -math.inf)
    if left is not None:
        x = x.masked_fill(everything.tril(offset - left - 1), -math.inf)
    if sink_key is not None:
        own = _scores(q if sink_query is None else sink_query, sink_key, scale, softcap)
        x = torch.cat([x, own.expand(*x.shape[:-1], -1)], -1)
    if torch.is_tensor(sink) and sink.ndim == 1:
        sink = sink.view(-1, 1, 1) if x.ndim > 2 else sink
    elif torch.is_tensor(sink) and sink.ndim > 1:
        sink = sink[..., None]
    return softmax1(x, -1, sink)


def attention(q, k, v, attn_mask=None, enable_gqa=False, sink_key=None, sink_value=None, **options):
    if enable_gqa:
        k, v, sink_key, sink_value = (
            None if x is None else x.repeat_interleave(q.shape[-3] // x.shape[-3], -3)
            for x in (k, v, sink_key, sink_value)
        )
    w = weights(q, k, attn_mask, sink_key=sink_key, **options)
    if sink_key is None:
        return w @ v.double()
    output = w[..., : k.shape[-2]] @ v.double()
    return output if sink_value is None else output + w[..., k.shape[-2] :] @ sink_value.double()


def packed(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, **options):
    lengths = (cu_seq_q.diff().tolist(), cu_seq_k.diff().tolist(), cu_seq_k.diff().tolist())
    documents = zip(
        *(x.transpose(0, 1).split(n, 1) for x, n in zip((q, k, v), lengths, strict=True)), strict=True
    )
    outputs = [attention(q, k, v, query_offset=k.shape[1] - q.shape[1], **options) for q, k, v in documents]
    return torch.cat(outputs, 1).transpose(0, 1)


def results(function, *args, widen=False, **options):
    """The output, then the gradient of each argument that requires one, under a fixed cotangent."""
    leaves = []

    def leaf(x):
        if torch.is_tensor(x) and x.requires_grad:
            x = (x.double() if widen else x).detach().requires_grad_()
            leaves.append(x)
        return x

    output = function(*[leaf(x) for x in args], **{name: leaf(x) for name, x in sorted(options.items())})
    if not leaves:
        return [output]
    cotangent = torch.randint(-8, 9, output.shape, generator=torch.Generator().manual_seed(1)) / 8
    return [output.detach(), *torch.autograd.grad(output, leaves, cotangent.to(output))]


def assert_near(actual, expected, dtype=None):
    """Within the dtype's tolerance of the larger of 1 and the expected tensor's size."""
    if isinstance(actual, (list, tuple)):
        for got, want in zip(actual, expected, strict=True):
            assert_near(got, want, dtype or actual[0].dtype)
        return
    size = max(1.0, expected.detach().abs().max().item()) if expected.numel() else 1.0
    atol = TOLERANCE[dtype or actual.dtype] * size
    torch.testing.assert_close(actual.double().cpu(), expected.double().cpu(), rtol=0, atol=atol)


def assert_matches(function, *args, oracle=attention, backend=None, **options):
    """`function` equals the oracle, in its output and all its gradients."""
    named = {} if backend is None else {"backend": backend}
    assert_near(results(function, *args, **options, **named), results(oracle, *args, widen=True, **options))


def qkv(batch=2, heads=4, queries=7, keys=None, width=8, groups=None, dtype=torch.float64, device="cpu"):
    keys, groups = queries if keys is None else keys, groups or heads
    shapes = [(batch, heads, queries, width)] + [(batch, groups, keys, width)] * 2
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def documents(query_lengths, key_lengths, groups=4, dtype=torch.float64, device="cpu"):
    offsets = [torch.tensor([0, *n], device=device).cumsum(0).int() for n in (query_lengths, key_lengths)]
    shapes = [(sum(query_lengths), 4, 8)] + [(sum(key_lengths), groups, 8)] * 2
    tensors = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    return (*tensors, *offsets, max(query_lengths), max(key_lengths))


def sinks(heads=4, dtype=torch.float64, device="cpu"):
    """A different sink for each head, large enough to hold a real share of the weight."""
    return torch.linspace(0.5, 3.0, heads, dtype=dtype, device=device).requires_grad_()


def own_keys(*shape, width=8, dtype=torch.float64, device="cpu"):
    """`sink_key` and `sink_value`, each (*shape, width)."""
    names = ("sink_key", "sink_value")
    return {name: torch.randn(*shape, width).to(device, dtype).requires_grad_() for name in names}


class Operations(TorchDispatchMode):
    """Records each operator that runs, its arguments then its keywords, and the sizes that it allocates.

    `launches` names those that would start a kernel on a card, and `waits` those that would wait for it.

    Under a dispatch mode the library changes no result in place. This mode hides from that test, so that
    what it records is what runs without it.
    """

    def __init__(self):
        super().__init__()
        self.calls, self.allocated, self.launches, self.waits = [], [], [], []

    def __enter__(self):
        def other_modes():
            return sum(not isinstance(mode, Operations) for mode in _get_current_dispatch_mode_stack())

        self.hiding = patch("quiet_attention._core.compat._len_torch_dispatch_stack", other_modes)
        self.hiding.start()
        return super().__enter__()

    def __exit__(self, *error):
        self.hiding.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func.overloadpacket.__name__, (*args, kwargs or {})))
        name = func.overloadpacket.__name__
        if name in ("_local_scalar_dense", "nonzero", "equal", "masked_select"):
            self.waits.append(name)
        elif not (func.is_view or torch.Tag.inplace_view in func.tags or "empty" in name):
            self.launches.append(name)
        known = {x.untyped_storage()._cdata for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        for x in tree_leaves(result):
            if torch.is_tensor(x) and x.untyped_storage()._cdata not in known:
                self.allocated.append(x.numel())
        return result

    def arguments(self, name):
        return [args for called, args in self.calls if called == name]


CPU_KERNEL = "_scaled_dot_product_flash_attention_for_cpu"
