"""Runs the unquantized model to find the range of each activation that `fake_quantize` will round."""

import contextlib
import math
from collections.abc import Container, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._trace.batches import Batch, each_batch
from .._trace.stack import running_module
from .._trace.tracer import TracedAttention
from ._heads import MapReader, Observer
from ._products import Weight, at_products
from ._sites import Site, at_sites, projections
from ._structure import ancestors, block_of, main_output

Range = tuple[float, float]  # The least and the greatest value. It always includes zero.


class Calibration(Observer):
    """After `calibrate`, it holds each site's range and the names of the blocks."""

    def __init__(self, model: nn.Module, matrices: Container[str]) -> None:
        """`matrices` names the parameters that are projections' weights."""
        super().__init__(model)
        self.matrices = matrices
        self.projections: dict[nn.Module | None, str] = {x: name for name, x, _ in projections(model)}
        self.ranges: dict[Site, Range] = {}  # They are in running order.
        self.blocks: set[str] = set()
        # The model may multiply by these parameters where no projection's hook sees it.
        embeddings = {x.weight for x in model.modules() if isinstance(x, nn.Embedding)}
        others = {name for name, x in model.named_parameters() if x.ndim > 1 and x not in embeddings}
        self.other_weights = {name for name in others if name not in matrices}
        # A later attention may yet show that a token is padding, so these wait for the end of the batch.
        self.extremes: list[tuple[Site, Tensor, Tensor]] = []  # (B, L, 2), and the real tokens (B, L).
        self.visible: dict[torch.Size, Tensor] = {}  # By shape (B, L), the tokens that any attention may see.

    def calibrate(self, batches: Iterable[Batch]) -> None:
        products = at_products(self.model, self._on_product, self.matrices)
        with at_sites(self.model, self._on_activation), products, contextlib.ExitStack() as stack:
            for name, module in self.model.named_modules():
                if hasattr(module, "experts"):
                    stack.enter_context(module.register_forward_pre_hook(partial(self._fill_padding, name)))
            for args, kwargs in each_batch(batches):
                self.run(args, kwargs)
                self._finish_batch()
        if not self.ranges:
            raise ValueError("batches must bring some real tokens to a projection, got none")

    def running_projection(self) -> str | None:
        """The name of the innermost running module, if it is a projection."""
        return self.projections.get(running_module(self.tracker.stack.names))

    def output_heads(self) -> set[str]:
        """The last projection to run, if it is in no block, and the one that a Hugging Face model names."""
        last, named = list(self.ranges)[-1][0], getattr(self.model, "get_output_embeddings", lambda: None)()
        heads = {name for name, module in self.model.named_modules() if module is named}
        return heads if self.blocks.intersection(ancestors(last)) else heads | {last}

    def _on_activation(self, site: Site, tensor: Tensor) -> Tensor:
        values, real, *_ = self.tracker.sequences(site[0], tensor, are_keys=site[1] in ("key", "value"))
        self._keep_extremes(site, values, real)
        return tensor

    def _on_product(self, weight: Weight, activation: Tensor) -> tuple[Tensor, Tensor]:
        if self.running_projection() is None:
            self.other_weights.add(weight.parameter)
            # Its rows need not be the batch's tokens, so all of it counts as one real token.
            real = activation.new_ones(1, 1, dtype=torch.bool)
            self._keep_extremes((weight.parameter, "input"), activation.reshape(1, 1, -1), real)
        return weight.values, activation

    def on_output(self, name: str, args: Any, output: Any) -> None:
        if name in self.blocks and (tensor := main_output(output)) is not None:
            self._on_activation((name, "output"), tensor)

    def _on_attention(self, attention: TracedAttention) -> None:
        if block := block_of(self.model, attention.name):  # The model's own output is not rounded.
            self.blocks.add(block)
        if attention.call is not None or attention.weights is not None:
            # The padding is needed at once, by the projection that follows.
            for maps in MapReader(attention, self.tracker, None).read():
                keys = maps.visible_keys.cpu()
                self.visible[keys.shape] = keys | self.visible.get(keys.shape, False)
            self.tracker.real_queries = None  # An encoder's padding must not be taken for its decoder's.

    def _fill_padding(self, name: str, module: nn.Module, args: Any) -> Any:
        """Give a mixture of experts copies of a real token in place of padding, which then widens no range.

        Padding cannot be left out later, since nothing says which tokens an expert has been sent.
        """
        if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point()):
            return None
        filled = args[0].clone()
        values, real, *_ = self.tracker.sequences(name, filled)
        if real.any():
            values[~real] = values[real][0]
        return filled, *args[1:]

    def _keep_extremes(self, site: Site, values: Tensor, real: Tensor) -> None:
        if values.numel():
            self.extremes.append((site, torch.stack([values.amin(2), values.amax(2)], 2), real))

    def _finish_batch(self) -> None:
        for site, extremes, real in self.extremes:
            if (kept := extremes.cpu()[real.cpu() & self.visible.get(real.shape, True)]).numel():
                (low, high), before = range_of(site, kept), self.ranges.get(site, (0.0, 0.0))
                self.ranges[site] = min(before[0], low), max(before[1], high)
        self.extremes, self.visible = [], {}


def range_of(site: Site, tensor: Tensor) -> Range:
    low, high = tensor.min().item(), tensor.max().item()
    if not math.isfinite(high - low):
        raise ValueError(f"batches must give finite activations, got {low} to {high} in {site[0]!r}")
    return min(low, 0.0), max(high, 0.0)
