"""How far a sink model is from the absorbed model that it was made from."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._trace.model_state import inspecting

_FIRST_TOKENS = 64


@dataclass(frozen=True)
class SinkModelReport:
    """What `to_sink_model` measured on text that it did not fit to. Print it for a table.

    Attributes:
        tokens: How many tokens were measured.
        kl: The mean KL divergence of the sink model's predictions from the absorbed model's, in nats.
        kl_first: The same over the first 64 tokens that were measured in each row.
        kl_rest: The same over the later tokens, or None if no row is that long.
        perplexity_before: The absorbed model's perplexity.
        perplexity_after: The sink model's perplexity.
        largest_activation_before: The largest magnitude in any layer's output, for the model as it was
            before absorbing, when it computed its prefix.
        largest_activation_after: The same for the sink model.
    """

    tokens: int
    kl: float
    kl_first: float
    kl_rest: float | None
    perplexity_before: float
    perplexity_after: float
    largest_activation_before: float
    largest_activation_after: float

    def __str__(self) -> str:
        change = self.perplexity_after / self.perplexity_before - 1
        before, after = self.largest_activation_before, self.largest_activation_after
        lines = {
            f"KL, first {_FIRST_TOKENS} tokens": f"{self.kl_first:.4f}",
            "KL, later tokens": "no row is long enough" if self.kl_rest is None else f"{self.kl_rest:.4f}",
            "Perplexity": f"{self.perplexity_before:.2f} -> {self.perplexity_after:.2f} ({change:+.1%})",
            "Largest activation": f"{before:,.1f} (with the prefix) -> {after:,.1f}",
        }
        title = f"The sink model against the absorbed model, on {self.tokens:,} held-out tokens:"
        return "\n".join([title, *(f"  {name:<21}{value}" for name, value in lines.items())])


def evaluate(sink_model: Any, absorbed: Any, rows: list[Any], prefix_activation: float) -> SinkModelReport:
    """Compare the models on each row from its given index on. `prefix_activation` is the prefix's largest."""
    divergences, losses, activations = [], [], []
    for ids, start in rows:
        row = torch.tensor(ids, device=absorbed.device)
        runs = [run_for_activations(model, row[None]) for model in (absorbed, sink_model)]
        (before, after), row = (logits[0, start:].float().log_softmax(1) for logits, _ in runs), row[start:]
        divergences.append(F.kl_div(after, before, reduction="none", log_target=True).sum(1))
        losses.append(torch.stack([F.nll_loss(x[:-1], row[1:], reduction="none") for x in (before, after)]))
        activations.append([largest.max().item() for _, largest in runs])
    later = torch.cat([x[_FIRST_TOKENS:] for x in divergences])
    perplexity_before, perplexity_after = torch.cat(losses, 1).mean(1).exp().tolist()
    return SinkModelReport(
        tokens=sum(map(len, divergences)),
        kl=torch.cat(divergences).mean().item(),
        kl_first=torch.cat([x[:_FIRST_TOKENS] for x in divergences]).mean().item(),
        kl_rest=later.mean().item() if len(later) else None,
        perplexity_before=perplexity_before,
        perplexity_after=perplexity_after,
        largest_activation_before=max(prefix_activation, *(before for before, _ in activations)),
        largest_activation_after=max(after for _, after in activations),
    )


def run_for_activations(model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and the largest magnitude in each layer's output, (layers, rows).

    `output_hidden_states` would miss the last layer's, and would leave hooks that cannot be pickled.
    """
    largest = []

    def keep(layer: Any, args: Any, states: Tensor) -> None:
        largest.append(states.abs().amax((1, 2)).float())

    with inspecting(model), contextlib.ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(layer.register_forward_hook(keep))
        logits = model(input_ids=ids, use_cache=False, return_dict=True).logits
    return logits, torch.stack(largest)
