"""Running statistics of one layer's activations."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ._tokens import Sequences

OUTLIER_DEVIATIONS = 6.0  # This is from Bondarenko et al., arXiv 2306.12929.


class LayerStatistics:
    def __init__(self) -> None:
        self.sequences = 0
        self.norm: str | None = None  # The layer ends in this norm, whose input is what is measured.
        self.peak: dict[str, Any] = {"value": -1.0}
        self.max_norm = self.kurtosis = 0.0
        self.positions: Counter[int] = Counter()
        self.channels: Counter[int] = Counter()
        self.tokens: Counter[int] = Counter()

    def add(self, batch: Sequences) -> None:
        for index, real in enumerate(batch.real):
            values = batch.values[index][real]
            if values.numel():
                self._add_sequence(values, None if batch.ids is None else batch.ids[index][real])

    def _add_sequence(self, values: Tensor, ids: Tensor | None) -> None:
        values = values.to(torch.float32 if values.is_mps else torch.float64)
        squares = (values - values.mean()).square()
        squares = squares / squares.mean()
        self.sequences += 1
        largest, (position, channel) = (
            values.abs().max().item(),
            divmod(int(values.abs().argmax()), values.shape[1]),
        )
        self.max_norm += largest
        if not largest <= self.peak["value"]:
            token = None if ids is None else int(ids[position])
            self.peak = {"value": largest, "position": position, "channel": channel, "token": token}
        self.kurtosis += squares.square().mean().item()
        positions, channels = torch.nonzero(squares > OUTLIER_DEVIATIONS**2, as_tuple=True)
        self.positions.update(positions.tolist())
        self.channels.update(channels.tolist())
        if ids is not None:
            self.tokens.update(ids[positions].tolist())

    def summary(self) -> dict[str, Any]:
        return {
            "input_of": self.norm,
            "max_norm": self.max_norm / self.sequences,
            "kurtosis": self.kurtosis / self.sequences,
            "peak": self.peak,
            "outliers": self.positions.total(),
            "outlier_positions": _ranked(self.positions),
            "outlier_channels": _ranked(self.channels),
            "outlier_tokens": _ranked(self.tokens),
        }


def _ranked(counts: Counter[int]) -> list[list[int]]:
    return [list(pair) for pair in sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))]
