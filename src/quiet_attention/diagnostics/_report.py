"""What `measure` returns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ._advice import advice
from ._plot import plot

OUTPUT_LABELS = {"error": "output error", "kl": "output KL divergence"}
OUTPUT_LABELS |= {f"{side}_alone": f"output error, {side} alone" for side in ("weights", "activations")}
MARGINS = "+/- is a 95% interval over batches, and needs two or more of them"
HEAD_LABELS = {"first_token": "first token", "abstention": "abstention", "sink_weight": "sink tokens"}


@dataclass(frozen=True, repr=False)
class Report:
    """A model's sinks and outliers. It prints as a table, and ends in what the figures mean.

    Attributes:
        layers: By module name: `max_norm`, `kurtosis`, the count of `outliers`, and `[index, count]` pairs,
            commonest first, as `outlier_positions`, `outlier_channels` and `outlier_tokens`. `peak` says
            where the largest value is, and `input_of` names the norm if the figures are of its input.
        heads: By module name: `first_token`, `abstention` and `sink_weight`, each with one value a head.
        sink_rate: The share of (sequence, module, head) whose mean attention to the first token exceeds 0.3.
        sinks: By kind of attention ("encoder", "decoder", "cross-attention"): its `modules`, the `rate` of
            heads with a sink on any tokens, the `first_token_rate`, the sink `tokens_per_head`, and what
            holds the sinks, as `[holder, share]` pairs under `places`, `positions` and `tokens`.
        quantization: None unless `measure` was given `quantized`. Under "layers", each layer's relative
            error. Under "output", the model's own as "error" and, for logits, the divergence "kl". Each
            holds its `mean`, the `margin` of its 95% interval, and the figure of each of the `batches`.
        token_texts: None unless `measure` was given `tokenizer`. The text of the sinks' and peaks' tokens.
    """

    layers: dict[str, dict[str, Any]]
    heads: dict[str, dict[str, list[float]]]
    sink_rate: float
    sinks: dict[str, dict[str, Any]]
    quantization: dict[str, Any] | None = None
    token_texts: dict[int, str] | None = None

    def to_dict(self) -> dict[str, Any]:
        """A copy that is valid JSON: NaN and infinity become None."""
        return _as_json({name: value for name, value in vars(self).items() if value is not None})

    def plot(self) -> Any:
        """A matplotlib Figure of the layers and heads; call its `savefig`. Needs matplotlib."""
        return plot({"": self})

    def __repr__(self) -> str:
        layers = [["layer", "max norm", "kurtosis", "outliers", "on first token", "top channels"]]
        for name, layer in self.layers.items():
            count, on_first = layer["outliers"], dict(layer["outlier_positions"]).get(0, 0)
            channels = ", ".join(str(channel) for channel, _ in layer["outlier_channels"][:3])
            figures = [f"{layer['max_norm']:.1f}", f"{layer['kurtosis']:.1f}", str(count)]
            share_on_first = f"{on_first / count:.0%}" if count else "-"
            layers.append([name or "(model)", *figures, share_on_first, channels or "-"])
        if self.quantization is not None:
            errors = self.quantization["layers"]
            cells = [with_margin(errors[name]) for name in self.layers]
            layers = [[*row, cell] for row, cell in zip(layers, ["quantization error", *cells], strict=True)]
        tables = [layers]
        for kind, sinks in self.sinks.items():
            rows = [[kind, "heads", *(y for x in HEAD_LABELS.values() for y in (f"{x}: mean", "max"))]]
            for name in sinks["modules"]:
                head = self.heads[name]
                figures = [share(summarise(head[key])) for key in HEAD_LABELS for summarise in (fmean, max)]
                rows.append([name or "(model)", str(len(head["first_token"])), *figures])
            tables.append(rows)
        lines = [f"sink rate on the first token: {self.sink_rate:.1%}"]
        lines += describe_sinks(self)
        if self.quantization is not None:
            output = self.quantization["output"]
            lines += [f"{OUTPUT_LABELS[key]}: {with_margin(output[key], key)}" for key in output] + [MARGINS]
        return "\n\n".join([*(table(x) for x in tables if len(x) > 1), "\n".join(lines), advice(self)])


def describe_sinks(report: Report) -> Iterator[str]:
    """Each entry of `Report.sinks` in words."""
    for kind, sinks in report.sinks.items():
        rate, texts = sinks["rate"], report.token_texts
        text = f"{kind}: {rate:.1%} of heads have a sink, {sinks['first_token_rate']:.1%} on the first token"
        text += f"; such a head has {sinks['tokens_per_head']:.1f} sink tokens" if rate else ""
        tokens = [(repr(texts[id]), part) for id, part in sinks["tokens"]] if texts else sinks["tokens"]
        labels = "held by", "positions", "tokens" if texts else "token ids"
        for label, holders in zip(labels, (sinks["places"], sinks["positions"], tokens), strict=True):
            text += f"\n  {label}: " + ", ".join(f"{x} ({y:.0%})" for x, y in holders[:4]) if holders else ""
        yield text


def share(value: float) -> str:
    return f"{round(value, 3) + 0.0:.3f}"  # Adding zero turns -0.0 into 0.0.


def with_margin(figure: dict[str, Any], kind: str = "error", sign: str = "") -> str:
    """A mean and the half-width of its interval, which one batch does not give."""
    spec = ".3g" if kind == "kl" else ".2%"
    margin = f"{figure['margin']:{spec}}" if math.isfinite(figure["margin"]) else "?"
    return f"{figure['mean']:{sign}{spec}} +/- {margin}"


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([x[0].ljust(widths[0]), *map(str.rjust, x[1:], widths[1:])]) for x in rows)


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
