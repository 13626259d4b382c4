"""The running statistics of `measure`: an attention module's sinks, and a layer's outliers."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from .._core.checks import accumulation_dtype
from ._heads import Maps, check_heads
from ._tokens import Sequences

SINK_THRESHOLD = 0.3  # This is from Gu et al., arXiv 2410.10781.
OUTLIER_DEVIATIONS = 6.0  # This is from Bondarenko et al., arXiv 2306.12929.
TIMES_EVEN_SHARE = 5  # Most queries give a sink token over this many times the weight 1 / keys.
FEWEST_QUERIES = 4  # With fewer, a sink cannot be told from a token that the queries looked up.
HEAD_FIGURES = ("first_token", "abstention", "sink_weight")


class HeadStatistics:
    def __init__(self, name: str) -> None:
        self.name, self.sequences = name, 0
        self.is_cross_attention, self.is_causal = False, True
        self.sums: Tensor | None = None  # (3, H), each of HEAD_FIGURES summed over the sequences.
        self.counts: Counter[str] = Counter()  # Each head counts once for each sequence.
        # The weight on the sink tokens of the heads that have a sink, by place, by position and by token id.
        self.holders: dict[str, Any] = {key: Counter() for key in ("places", "positions", "tokens")}

    def add(self, maps: Maps) -> None:
        queries = maps.real_queries.sum(1).cpu()
        received, votes = self._sum_over_queries(maps)
        check_heads(self.name, self.sums, received.shape[1])
        visible, real = maps.visible_keys.cpu(), maps.real_keys.cpu()
        for row, count in enumerate(queries.tolist()):
            if count:
                keys = visible[row]
                ids = None if maps.key_ids is None else maps.key_ids[row].cpu()[keys]
                most_agree = votes[row][:, keys] > count / 2
                self._add_sequence(received[row][:, keys] / count, most_agree, count, real[row, keys], ids)

    def _sum_over_queries(self, maps: Maps) -> tuple[Tensor, Tensor]:
        """Two tensors (B, H, S): the weight on each key, and how many queries gave it a sink's share."""
        received = votes = torch.zeros((), dtype=torch.float64)
        # A real key's even share is among the real keys alone. Otherwise, in a model that can see its
        # padding, a head that merely ignores the padding would seem to sink into every real token.
        real, visible = maps.real_keys.sum(1, keepdim=True), maps.visible_keys.sum(1, keepdim=True)
        share = TIMES_EVEN_SHARE / torch.where(maps.real_keys, real, visible)
        share = share.clamp(max=SINK_THRESHOLD)[:, None, None]
        cached_keys = max(maps.visible_keys.shape[1] - maps.real_queries.shape[1], 0)
        for rows, weights in maps.weights:
            weights = torch.where(maps.real_queries[:, None, rows, None], weights, 0)
            received = received + weights.sum(2, dtype=accumulation_dtype(weights.dtype)).cpu().double()
            votes = votes + (weights > share).sum(2).cpu()
            self.is_causal = self.is_causal and not weights.triu(1 + cached_keys + (rows.start or 0)).any()
        return received, votes

    def _add_sequence(
        self, weights: Tensor, most_agree: Tensor, queries: int, real: Tensor, ids: Tensor | None
    ) -> None:
        """`weights` (H, S) is each head's mean weight on each visible key.

        `most_agree` (H, S) is True where over half of the queries gave the key a sink's share.
        """
        is_sink = most_agree | (weights > SINK_THRESHOLD)
        if queries < FEWEST_QUERIES:
            is_sink[:, 1:] = False
        on_sinks = weights * is_sink
        figures = torch.stack([weights[:, 0], 1 - weights.sum(1), on_sinks.sum(1)])
        self.sums = figures if self.sums is None else self.sums + figures
        self.sequences += 1

        has_sink = on_sinks.sum(1) > SINK_THRESHOLD
        self.counts.update(all=len(weights), first_token=int((weights[:, 0] > SINK_THRESHOLD).sum()))
        self.counts.update(anywhere=int(has_sink.sum()), sink_tokens=int(is_sink[has_sink].sum()))
        held = on_sinks[has_sink].sum(0)
        for position in held.nonzero().flatten().tolist():
            weight = held[position].item()
            self.holders["places"][_place(position, real)] += weight
            self.holders["positions"][position] += weight
            if ids is not None:
                self.holders["tokens"][int(ids[position])] += weight

    def summary(self) -> dict[str, list[float]]:
        assert self.sums is not None
        return dict(zip(HEAD_FIGURES, (self.sums / self.sequences).tolist(), strict=True))


def _place(position: int, real: Tensor) -> str:
    if not real[position]:
        return "padding"
    return "first token" if position == 0 else "elsewhere" if real[position + 1 :].any() else "last token"


def sink_summary(modules: list[HeadStatistics]) -> dict[str, Any]:
    """The sinks of several modules together, as an entry of `Report.sinks`."""
    counts: Counter[str] = sum((module.counts for module in modules), Counter())
    summary = {
        "modules": [module.name for module in modules],
        "rate": counts["anywhere"] / counts["all"],
        "first_token_rate": counts["first_token"] / counts["all"],
        "tokens_per_head": counts["sink_tokens"] / max(counts["anywhere"], 1),
    }
    total = sum(module.holders["places"].total() for module in modules)
    for key in ("places", "positions", "tokens"):
        weights: Counter[Any] = sum((module.holders[key] for module in modules), Counter())
        summary[key] = [[holder, weight / total] for holder, weight in weights.most_common()]
    return summary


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
        position, channel = divmod(int(values.abs().argmax()), values.shape[1])
        largest = values[position, channel].abs().item()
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
