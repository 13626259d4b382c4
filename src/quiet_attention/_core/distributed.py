"""Attention on many devices: DTensor inputs, heads split by tensor parallelism, and what is refused."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .call import SinkKeys
from .checks import check_attention_sink, check_tensor, head_count, is_causal_bias
from .compat import STOCK_SDPA, is_distributed
from .options import RawCall

_HEADS = -3  # Axes count from the end here, since tensors with different ranks broadcast.


def refuse_context_parallel() -> None:
    """`context_parallel` works by replacing SDPA, so any other route would see one shard of the keys."""
    sdpa = F.scaled_dot_product_attention
    if sdpa is not STOCK_SDPA and getattr(sdpa, "__module__", "").startswith("torch.distributed"):
        raise RuntimeError(
            "quiet attention cannot run under context_parallel: it would attend to this rank's keys only. "
            "Outside that context, pass quiet_attention DTensors that are sharded over the sequence"
        )


def is_dtensor(value: object) -> bool:
    # Importing the class is slow, and fails on a build of PyTorch without distributed support.
    return hasattr(value, "placements")


def local_heads(module: nn.Module, whole: Any, heads: int) -> Any:
    """This rank's `heads` rows of the tensor `whole`, if tensor parallelism has split the heads of `module`.

    Such a module has DTensor weights but attends with plain tensors. Its sinks are replicated, as its norms
    are, so backward gathers the gradient of all heads on every rank.
    """
    if not isinstance(whole, Tensor) or not is_distributed():
        return whole
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if isinstance(whole, DTensor):  # accelerate makes replicated DTensors of what a plan leaves out.
        whole = whole.full_tensor()
    if whole.ndim == 0 or (whole.shape[0] == heads and not whole.requires_grad):
        return whole
    for weight in module.parameters():
        if not isinstance(weight, DTensor) or not {type(p) for p in weight.placements} <= {Shard, Replicate}:
            continue
        mesh, splits = weight.device_mesh, [p.is_shard() for p in weight.placements]
        parts = math.prod(size for size, split in zip(mesh.shape, splits, strict=True) if split)
        if any(splits) and heads * parts == whole.shape[0]:
            # transformers gives each of the ranks that share a head an equal part of its gradient.
            return (
                DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)
                .redistribute(mesh, [Shard(0) if split else Replicate() for split in splits])
                .to_local(grad_placements=[Shard(0) if split else Partial() for split in splits])
            )
    return whole


def map_shards(attention: Callable[[RawCall], Tensor], raw: RawCall) -> Tensor:
    """Call `attention` on this rank's shard of DTensors.

    The inputs are redistributed so that only the batch and the heads are sharded. A rank then has whole
    sequences, and so counts each row's sink once. The output is sharded as the query was.
    """
    query, key, value, mask, sink, options, offset, sink_keys, _ = raw
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not is_dtensor(tensor):
            raise TypeError(f"query, key and value must all be DTensors or none, got a plain {name}")
    if key.ndim > query.ndim or value.ndim > query.ndim:
        raise ValueError(f"a sharded query must have every batch dimension, got shape {tuple(query.shape)}")
    sharding = _Sharding(query, max(head_count(key), head_count(value)))
    local = sharding.to_local
    if mask is not None and not is_causal_bias(mask):
        mask = local("attn_mask", mask)
    if isinstance(sink, Tensor):
        check_attention_sink(sink, query.shape[:-1], query.device, query.dtype)
        if sink.ndim == 1:
            sink = local("sink", sink[:, None, None])[:, 0, 0]
        else:
            sink = local("sink", sink[..., None])[..., 0] if sink.ndim else local("sink", sink)
    key, value = local("key", key, options.enable_gqa), local("value", value, options.enable_gqa)
    if sink_keys is not None:
        named = sink_keys._asdict().items()
        sink_keys = SinkKeys._make(
            x if x is None else local(f"sink_{y}", x, options.enable_gqa) for y, x in named
        )
    shard = RawCall(local("query", query), key, value, mask, sink, options, offset, sink_keys)
    return sharding.from_local(attention(shard))


class _Sharding:
    """How one call is sharded. For each dimension of the mesh, `axes` has the axis that it shards or None."""

    def __init__(self, query: Any, key_heads: int) -> None:
        self.query, self.mesh = query, query.device_mesh
        # A mesh dimension that shards the length or the width shards the heads instead, if there are any.
        instead = _HEADS if query.ndim > 2 and key_heads <= head_count(query) else None
        given = [p.dim % query.ndim - query.ndim if p.is_shard() else None for p in query.placements]
        self.axes = [instead if axis in (-2, -1) else axis for axis in given]

    def to_local(self, name: str, tensor: Any, grouped: bool = False) -> Tensor:
        """This rank's shard. Where the query is sharded and the tensor is not, the ranks' gradients add."""
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        check_tensor(name, tensor)
        if not is_dtensor(tensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)
        elif tensor.device_mesh != self.mesh:
            raise ValueError(f"{name} must be on the mesh of query, {self.mesh}, got {tensor.device_mesh}")
        splits = [axis is not None and self._can_shard(name, tensor, axis, grouped) for axis in self.axes]
        pairs = list(zip(self.axes, splits, strict=True))
        placements = [Shard(tensor.ndim + axis) if split else Replicate() for axis, split in pairs]
        gradients = [
            Shard(tensor.ndim + x) if y else Replicate() if x is None else Partial() for x, y in pairs
        ]
        part: Tensor = tensor.redistribute(self.mesh, placements).to_local(grad_placements=gradients)
        if _HEADS in self.axes and head_count(tensor) > 1 and not splits[self.axes.index(_HEADS)]:
            # The KV heads do not divide among the ranks, so each has all. Pick those of its query heads.
            heads = torch.arange(head_count(self.query), device=part.device)
            kv_heads = heads // (head_count(self.query) // head_count(tensor))
            part = part.index_select(_HEADS, self.to_local("heads", kv_heads[:, None, None])[:, 0, 0])
        return part

    def _can_shard(self, name: str, tensor: Tensor, axis: int, grouped: bool) -> bool:
        if -axis > tensor.ndim:
            return False
        size, whole = tensor.shape[axis], self.query.shape[axis]
        if size == whole or size == 1:
            return size == whole
        if not (grouped and axis == _HEADS and size > 0 and whole % size == 0):
            raise ValueError(
                f"{name} of shape {tuple(tensor.shape)} cannot be split over the ranks "
                f"to match query of shape {tuple(self.query.shape)}"
            )
        ranks = math.prod(n for n, other in zip(self.mesh.shape, self.axes, strict=True) if other == axis)
        return size % ranks == 0

    def from_local(self, output: Tensor) -> Tensor:
        """The ranks' outputs as one DTensor, sharded as the query is."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        axes = range(-output.ndim, 0)
        shape = torch.Size((self.query if axis in self.axes else output).shape[axis] for axis in axes)
        placements = [Replicate() if axis is None else Shard(output.ndim + axis) for axis in self.axes]
        sizes: Any = {"shape": shape, "stride": torch.empty(shape, device="meta").stride()}
        whole = DTensor.from_local(output.contiguous(), self.mesh, placements, run_check=False, **sizes)
        as_query = [p if p.is_shard() else Replicate() for p in self.query.placements]
        return whole.redistribute(self.mesh, as_query)
