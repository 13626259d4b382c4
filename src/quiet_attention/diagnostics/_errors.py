"""How far a quantized copy's activations are from the model's, batch by batch."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._trace.model_state import SIMULATIONS, inspecting, no_fast_path
from ._structure import check_model, main_output
from ._tokens import Sequences


class QuantizationErrors:
    """Keeps one batch's activations from the model until the copy has run on the same batch."""

    def __init__(self, model: nn.Module, quantized: nn.Module) -> None:
        check_model("quantized", quantized)
        if quantized is model:
            raise ValueError("quantized must be a copy, got the model itself: quantize copy.deepcopy(model)")
        self.quantized, self.modules = quantized, dict(quantized.named_modules())
        self.expected: dict[str, list[Sequences]] = defaultdict(list)  # It has an entry for each call.
        self.has_logits = False
        self.batches: dict[tuple[str, str], list[float]] = defaultdict(list)  # By module and kind of figure.
        self.simulation = SIMULATIONS.get(quantized)

    def expect(self, name: str, sequences: Sequences, are_logits: bool) -> None:
        if name not in self.modules:
            raise ValueError(f"quantized must have the model's module names, got one without {name!r}")
        self.expected[name].append(sequences._replace(values=sequences.values.clone()))
        self.has_logits |= are_logits

    def add_batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.simulation and self.simulation.weight_bits and self.simulation.activation_bits:
            for side in ("weights", "activations"):
                with self.simulation.alone(side):
                    self._run(args, kwargs, {"": list(self.expected[""])}, f"{side}_alone")
        self._run(args, kwargs, self.expected, "error")

    def _run(self, args: Any, kwargs: Any, expected: dict[str, list[Sequences]], kind: str) -> None:
        by_token: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
        with no_fast_path(), inspecting(self.quantized), contextlib.ExitStack() as stack:
            for name in filter(expected.get, expected):
                hook = partial(self._compare, name, kind, expected[name], by_token)
                stack.enter_context(self.modules[name].register_forward_hook(hook))
            self.quantized(*args, **kwargs)
        for name in filter(expected.get, expected):
            raise _mismatch(name)
        for key, parts in by_token.items():
            if (figures := torch.cat(parts)).numel():
                self.batches[key].append(figures.mean().item())

    def _compare(self, name: str, kind: str, calls: list[Sequences], by_token: Any, *hooked: Any) -> None:
        if (tensor := main_output(hooked[-1])) is None or not calls:
            raise _mismatch(name)
        expected = calls.pop(0)
        actual = expected.arrange(tensor)
        if actual.shape != expected.values.shape:
            raise _mismatch(name)
        # This takes one sequence at a time, since a batch of logits in float64 is large.
        for reference, found, real in zip(expected.values, actual, expected.real, strict=True):
            dtype = torch.float32 if reference.is_mps else torch.float64
            reference, found = reference[real].to(dtype), found.to(reference.device)[real].to(dtype)
            gap = (found - reference).norm(dim=-1)
            by_token[name, kind].append(torch.where(gap == 0, 0, gap / reference.norm(dim=-1)))
            if self.has_logits and not name and kind == "error":
                reference, found = reference.log_softmax(-1), found.log_softmax(-1)
                terms = torch.where(reference == -math.inf, 0, reference.exp() * (reference - found))
                by_token[name, "kl"].append(terms.sum(-1))

    def summary(self, layers: Iterable[str]) -> dict[str, Any]:
        return {
            "quantizer": self.simulation and str(self.simulation),
            "layers": {name: interval(self.batches[name, "error"]) for name in layers},
            "output": {kind: interval(values) for (name, kind), values in self.batches.items() if not name},
        }


def _mismatch(name: str) -> ValueError:
    return ValueError(f"quantized must run as the model does, got other calls or shapes in {name!r}")


def interval(batches: Sequence[float]) -> dict[str, Any]:
    """The mean, and the half-width of its 95% interval by Student's t. One batch has no interval."""
    count, mean, margin = len(batches), fmean(batches), math.nan
    if count > 1:
        variance = sum((value - mean) ** 2 for value in batches) / (count - 1)
        margin = _t_quantile(count - 1) * math.sqrt(variance / count)
    return {"mean": mean, "margin": margin, "batches": list(batches)}


def _t_quantile(freedom: int) -> float:
    """The 97.5% quantile of Student's t, which torch does not provide.

    With t = sqrt(freedom) tan(a), the density of a is cos(a) ** (freedom - 1), which is easy to integrate.
    """
    edges = np.linspace(0, math.pi / 2, 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
