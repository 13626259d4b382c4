"""Three other ways to let a head do nothing, each as the weights (B, H, L, S) that meet the values."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def clipped_softmax(logits, gamma=-0.03):
    """Softmax stretched to [gamma, 1] and clipped at 0 (Bondarenko et al., arXiv 2306.12929)."""
    return ((1 - gamma) * logits.softmax(-1) + gamma).clamp(0, 1)


class Gate(nn.Module):
    """Softmax times a sigmoid gate for each head and query (Qiu et al., arXiv 2505.06708).

    Gating the weights equals gating the head's output, and shows a closed gate as abstention.
    """

    def __init__(self, width, heads):
        super().__init__()
        self.linear = nn.Linear(width, heads)

    def forward(self, logits, x):
        return logits.softmax(-1) * self.linear(x).sigmoid().mT.unsqueeze(-1)


class Difference(nn.Module):
    """One softmax less lambda times another (Ye et al., arXiv 2410.05258). It takes two maps a head."""

    def __init__(self, width, depth):
        super().__init__()
        self.start = 0.8 - 0.6 * math.exp(-0.3 * depth)
        self.factors = nn.ParameterList(0.1 * torch.randn(width) for _ in range(4))

    def forward(self, logits):
        q1, k1, q2, k2 = self.factors
        weights = logits.softmax(-1)
        return (
            weights[:, 0::2] - ((q1 * k1).sum().exp() - (q2 * k2).sum().exp() + self.start) * weights[:, 1::2]
        )

    def normalise(self, output):
        return F.rms_norm(output, output.shape[-1:], eps=1e-5) * (1 - self.start)
