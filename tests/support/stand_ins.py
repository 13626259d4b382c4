"""CPU stand-ins for the CUDA operators, which assert each one's contract as PyTorch's source states it.

They are registered as the real operators' CPU kernels, so arguments pass through the real schemas.
Like the real ones, their backward works from the output and log-sum-exp that it is handed.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F

from quiet_attention._backends.fused import cuda, cuda_choice

INF = math.inf
CUDNN_DECODES = True  # on some cards it does not take a single query


def _rows_are_aligned(*tensors):
    for x in tensors:
        assert x.stride(-1) == 1 and x.storage_offset() % 8 == 0 and x.numel() > 0
        assert all(stride % 8 == 0 for stride, n in zip(x.stride()[:-1], x.shape, strict=False) if n > 1)


def _steps(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def _logits(q, k, bias, scale):
    assert q.shape[-1] % 8 == 0 and scale > 0
    k = k.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    return q.double() @ k.mT * scale + bias, k


def _dropout(shape, p, seed):
    return (
        (torch.rand(shape, generator=torch.Generator().manual_seed(int(seed))) >= p) / (1 - p) if p else 1.0
    )


def _seed(p):
    return torch.randint(1, 2**31, ()) if p else torch.tensor(0)


def _forward(q, k, v, bias, scale, p, seed, empty_lse, empty_output=0.0):
    x, _ = _logits(q, k, bias, scale)
    lse = x.logsumexp(-1)
    weights = (x - lse[..., None]).exp() * _dropout(x.shape, p, seed)
    output = weights @ v.double().repeat_interleave(q.shape[1] // v.shape[1], 1)
    empty = lse == -INF
    return output.masked_fill(empty[..., None], empty_output).to(q.dtype), lse.masked_fill(
        empty, empty_lse
    ).float()


def _backward(grad, q, k, v, bias, output, lse, scale, p, seed):
    assert lse.dtype == torch.float32 and grad.dtype == output.dtype == q.dtype
    x, keys = _logits(q, k, bias, scale)
    grad, weights, kept = grad.double(), (x - lse[..., None]).exp(), _dropout(x.shape, p, seed)
    values = v.double().repeat_interleave(q.shape[1] // v.shape[1], 1)
    dx = weights * (grad @ values.mT * kept - (grad * output).sum(-1, keepdim=True))
    dk, dv = (
        y.unflatten(1, (k.shape[1], -1)).sum(2)
        for y in (dx.mT @ q.double() * scale, (weights * kept).mT @ grad)
    )
    return [y.to(q.dtype) for y in (dx @ keys * scale, dk, dv, dx)]


def _top_left(q, k, bias, causal):
    hidden = torch.full((q.shape[2], k.shape[2]), -INF).triu(1) if causal else 0.0
    if bias is None:
        return hidden
    assert bias.dtype == q.dtype and bias.ndim == 4 and bias.shape[2:] == (q.shape[2], k.shape[2])
    assert bias.stride(3) == 1
    return bias.double() + hidden


def _flash_bias(q, k, cu_q, cu_k, max_q, max_k, causal, window):
    """Bottom-right within each document. A side of at least max_k counts as unbounded."""
    assert q.dtype in (torch.float16, torch.bfloat16)
    if cu_q is not None:
        assert cu_q.dtype == cu_k.dtype == torch.int32 and cu_q.is_contiguous() and cu_k.is_contiguous()
        assert max_q >= max(cu_q.diff().max(), 2) and max_k >= cu_k.diff().max()
    left, right = (window.get(f"window_size_{side}") for side in ("left", "right"))
    if cuda.ROCM:
        assert -1 not in (left, right) and (q.shape[2] == k.shape[2] or not (causal or window))
    left, right = (-1 if side is None or side >= max_k else side for side in (left, right))
    right = 0 if causal else right
    if left >= 0 or right >= 0:
        left, right = (max_k if side < 0 else side for side in (left, right))
    bounds = ([0, q.shape[2]], [0, k.shape[2]]) if cu_q is None else (cu_q.tolist(), cu_k.tolist())
    bias = torch.full((q.shape[2], k.shape[2]), -INF)
    for (q0, q1), (k0, k1) in zip(*map(pairwise, bounds), strict=True):
        visible, diagonal = torch.ones(q1 - q0, k1 - k0), (k1 - k0) - (q1 - q0)
        bias[q0:q1, k0:k1] = (
            visible if left < 0 else visible.tril(diagonal + right).triu(diagonal - left)
        ).log()
    return bias


def _heads_first(tensors, packed):
    assert all(x.ndim == (3 if packed else 4) for x in tensors)
    return [(x[None] if packed else x).transpose(1, 2) for x in tensors]


def _tokens_first(x, packed):
    return (x[0].transpose(0, 1) if packed else x.transpose(1, 2)).contiguous()


def flash(q, k, v, cu_q, cu_k, max_q, max_k, p, causal, debug, *, scale, **window):
    _rows_are_aligned(q, k, v)
    packed, seed = cu_q is not None, _seed(p)
    q, k, v = _heads_first((q, k, v), packed)
    bias = _flash_bias(q, k, cu_q, cu_k, max_q, max_k, causal, window)
    output, lse = _forward(q, k, v, bias, scale, p, seed, INF)
    rng = torch.stack([seed, seed]).to(torch.uint64)
    return (
        _tokens_first(output, packed),
        lse[0].clone() if packed else lse,
        rng,
        torch.tensor(7, dtype=torch.uint64),
        torch.empty(0),
    )


def flash_backward(
    grad, q, k, v, output, lse, cu_q, cu_k, max_q, max_k, p, causal, rng, unused, *, scale, **window
):
    _rows_are_aligned(q, k, v)
    packed = cu_q is not None
    grad, q, k, v, output = _heads_first((grad, q, k, v, output), packed)
    assert lse.is_contiguous() and lse.shape == q.shape[packed:3] and rng.shape == (2,) and unused == 7
    bias = _flash_bias(q, k, cu_q, cu_k, max_q, max_k, causal, window)
    grads = _backward(grad, q, k, v, bias, output, lse.view(q.shape[:3]), scale, p, rng[0])
    return tuple(_tokens_first(x, packed) for x in grads[:3])


def _efficient_contract(q, k, v, bias, causal):
    assert not (cuda.ROCM and causal and q.shape[2] != k.shape[2])
    _rows_are_aligned(q, k, v)
    assert cuda.Efficient.takes_groups or q.shape[1] == k.shape[1]
    if bias is not None:  # SDPA pads a mask for this kernel, and hands it to cuDNN as it is
        assert bias.shape[:2] == q.shape[:2]
        _rows_are_aligned(bias)


def _lse_padding(q):
    return 0 if cuda.ROCM else -q.shape[2] % 32


def efficient(q, k, v, bias, with_lse, p=0.0, causal=False, *, scale):
    _efficient_contract(q, k, v, bias, causal)
    assert with_lse
    seed = _seed(p)
    output, lse = _forward(q, k, v, _top_left(q, k, bias, causal), scale, p, seed, 0.0)
    if cuda.ROCM and causal and bias is not None:  # AOTriton has no such kernel, and its error is ignored
        output = torch.full_like(output, math.nan)
    padded = F.pad(lse, (0, _lse_padding(q)), value=INF)
    return output.transpose(1, 2).contiguous().transpose(1, 2), padded, seed, -seed


def efficient_backward(grad, q, k, v, bias, output, lse, seed, offset, p, wanted, causal=False, *, scale):
    _efficient_contract(q, k, v, bias, causal)
    length = q.shape[2]
    assert output.transpose(1, 2).is_contiguous() and seed >= 0 and offset == -seed
    assert (
        lse.is_contiguous() and lse.shape[2] == length + _lse_padding(q) and (lse[..., length:] == INF).all()
    )
    assert cuda.ROCM or lse.storage_offset() % 4 == 0  # it is read 16 bytes at a time
    *grads, dbias = _backward(
        grad, q, k, v, _top_left(q, k, bias, causal), output, lse[..., :length], scale, p, seed
    )
    if causal:  # it skips these blocks, and allocates the gradient with `empty`
        dbias = dbias + torch.full(dbias.shape[2:], math.nan, dtype=dbias.dtype).triu(1)
    return (*grads, dbias if wanted[3] else None)


def _cudnn_takes(q, p):
    return max(q.shape[:2]) <= 65535 and p * 16 % 1 == 0


def cudnn(q, k, v, bias, with_lse, p=0.0, causal=False, debug=False, *, scale):
    """What the real one makes of a row with no key is unknown, so this one does its worst."""
    if bias is not None:  # it works in base 2, where bfloat16's least value overflows
        bias = bias.masked_fill(bias.float() * math.log2(math.e) == -INF, -INF)
    _rows_are_aligned(q, k, v)
    assert with_lse and not (causal and bias is not None) and _cudnn_takes(q, p)
    seed = _seed(p)
    output, lse = _forward(q, k, v, _top_left(q, k, bias, causal), scale, p, seed, -INF, math.nan)
    output = torch.empty_like(q).copy_(output) if output.shape == q.shape else output
    return output, lse[..., None], None, None, q.shape[2], k.shape[2], seed, -seed, None


def _cudnn_lse_is_as_in_forward(lse, q, k, v, bias):
    ragged = cuda.CUDNN_RAGGED and bias is None and all(x.transpose(1, 2).is_contiguous() for x in (q, k, v))
    return (lse.transpose(1, 2) if ragged else lse).is_contiguous() and lse.shape == (*q.shape[:3], 1)


def cudnn_backward(
    grad, q, k, v, output, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, p, causal, *, scale
):
    _rows_are_aligned(q, k, v)
    assert output.shape != q.shape or _steps(output) == _steps(torch.empty_like(q))  # as in its forward
    assert _steps(grad) == _steps(output) and _cudnn_lse_is_as_in_forward(lse, q, k, v, bias)
    assert (
        (cu_q, cu_k, max_q, max_k) == (None, None, q.shape[2], k.shape[2]) and seed >= 0 and offset == -seed
    )
    return tuple(
        _backward(grad, q, k, v, _top_left(q, k, bias, causal), output, lse[..., 0], scale, p, seed)[:3]
    )


OPERATORS = {
    "_flash_attention_forward": flash,
    "_flash_attention_backward": flash_backward,
    "_scaled_dot_product_efficient_attention": efficient,
    "_scaled_dot_product_efficient_attention_backward": efficient_backward,
    "_scaled_dot_product_cudnn_attention": cudnn,
    "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
}


def laid_out(name):
    """A stand-in whose results have the strides that torch's meta function gives for the real operator."""

    def run(*args, **kwargs):
        meta = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
            if torch.is_tensor(x)
            else x
            for x in args
        ]
        results = zip(
            OPERATORS[name](*args, **kwargs), getattr(torch.ops.aten, name)(*meta, **kwargs), strict=True
        )
        return tuple(
            x.new_empty_strided(x.shape, like.stride()).copy_(x)
            if torch.is_tensor(x) and torch.is_tensor(like) and x.shape == like.shape
            else x
            for x, like in results
        )

    return run


def usable_among(names):
    """SDPA's rules in brief, for a card that offers these kernels in this order."""

    def usable(*args, **kwargs):
        call = cuda_choice.SdpaCase(*args, **kwargs)
        query, *_, p, _ = call.arguments()
        half = call.dtype in (torch.float16, torch.bfloat16)
        plain = not call.masked and call.width == call.value_width
        allowed = {
            "cuda_flash": half and plain and (call.square or not call.causal),
            "cuda_efficient": call.dtype != torch.float64
            and (cuda.Efficient.takes_groups or not call.grouped),
            "cuda_cudnn": half
            and not (call.mask_grad or call.one_key)
            and _cudnn_takes(query, p)
            and (CUDNN_DECODES or query.shape[2] > 1),
        }
        return tuple(name for name in names if allowed[name])

    return usable
