"""A block with the projections and spare parts that attention is written with, to give a `forward` to."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

sdpa = F.scaled_dot_product_attention


class MatMul(nn.Module):
    def forward(self, a, b):
        return a @ b


class Applies(nn.Linear):
    def forward(self, function, x):
        return function(x, x, F.linear(x, self.weight))


class Projected(nn.Module):
    num_heads = 2

    def __init__(self):
        super().__init__()
        self.qkv, self.gate = nn.Linear(8, 24).double(), nn.Linear(8, 5).double()
        self.table, self.normalise = nn.Parameter(torch.randn(8, 5).double()), nn.Softmax(-1)
        self.act, self.product, self.talk = functools.partial(F.softmax, dim=-1), MatMul(), nn.Conv2d(2, 2, 1)
        self.implementation, self.applies = "helper", Applies(8, 8).double()
        self.register_buffer("key_cache", torch.randn(2, 2, 5, 4).double())

    def heads(self, x):
        return self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        return x


def module_with(name="Mixer", **methods):
    return type(name, (Projected,), methods)()


class Plain(Projected):
    def forward(self, x):
        return sdpa(*self.heads(x))

    def step(self, x):
        q, k, v = self.heads(x)
        return F.scaled_dot_product_attention(q[:, :, -1:], k, v)
