"""The small pre-norm language model of the A/B, with a choice of attention."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from helpers.rivals import Difference, Gate, clipped_softmax
from quiet_attention import quiet_attention

VARIANTS = ("softmax", "softmax1", "learned-sink", "gated", "clipped", "differential")


def rotate(x, positions, frequencies):
    """Rotary positions, as Llama lays them out, for x (..., L, E)."""
    angles = positions[:, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    def __init__(self, variant, width, heads, depth, rotary):
        super().__init__()
        self.variant, self.heads, self.rotary = variant, heads, rotary
        self.maps = 2 * heads if variant == "differential" else heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.sink = nn.Parameter(torch.zeros(heads)) if variant == "learned-sink" else 0.0
        if variant == "gated":
            self.gate = Gate(width, heads)
        if variant == "differential":
            self.difference = Difference(width // self.maps, depth)

    def project(self, x):
        counts = (self.maps, self.maps, self.heads)
        parts = zip(self.qkv(x).chunk(3, -1), counts, strict=True)
        return [part.unflatten(-1, (count, -1)).transpose(1, 2) for part, count in parts]

    def forward(self, x, cache=None):
        """`cache(q, k, frequencies)` gives the queries, keys and mask of a rolling cache."""
        q, k, v = self.project(x)
        width, mask = q.shape[-1], None
        if self.rotary:
            frequencies = 1e4 ** -(torch.arange(0, width, 2, device=x.device) / width)
            positions = torch.arange(x.shape[1], device=x.device)
            q, k = rotate(q, positions, frequencies), rotate(k, positions, frequencies)
            if cache is not None:
                q, k, mask = cache(q, k, frequencies)
        return self.out(self.attend(x, q, k, v, mask, width**-0.5).transpose(1, 2).flatten(2))

    def attend(self, x, q, k, v, mask, scale):
        if self.variant == "softmax":
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
        if self.variant in ("softmax1", "learned-sink"):
            return quiet_attention(q, k, v, mask, is_causal=mask is None, scale=scale, sink=self.sink)
        if mask is None:
            mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        logits = (q * scale) @ k.mT + torch.where(mask, 0.0, -math.inf)
        if self.variant == "gated":
            return self.gate(logits, x) @ v
        if self.variant == "clipped":
            return clipped_softmax(logits) @ v
        return self.difference.normalise(self.difference(logits) @ v)


class Block(nn.Module):
    def __init__(self, variant, width, heads, depth, rotary):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(variant, width, heads, depth, rotary)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, cache=None):
        x = x + self.attention(self.norm(x), cache)
        return x + self.mlp(x)


class TinyLM(nn.Module):
    def __init__(self, variant, vocabulary, length, width, layers, heads, rotary):
        super().__init__()
        if variant not in VARIANTS:
            raise ValueError(f"variant must be one of {VARIANTS}, got {variant!r}")
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = None if rotary else nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(variant, width, heads, depth, rotary) for depth in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids, cache=None):
        x = self.embedding(ids)
        if self.positions is not None:
            x = x + self.positions.weight[: ids.shape[1]]
        for block in self.blocks:
            x = block(x, cache)
        return self.head(self.norm(x))


def paired_model(variant, seed, init, **shape):
    """For one seed, every variant starts from the same values in all the weights that they share."""

    def build(variant):
        torch.manual_seed(seed)
        model = TinyLM(variant, **shape)
        for module in model.modules() if init == "normal" else ():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)
        return model

    model = build(variant)
    model.load_state_dict(build("softmax").state_dict(), strict=False)
    return model


def next_token_loss(model, ids):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1).float(), ids[:, 1:].flatten())
