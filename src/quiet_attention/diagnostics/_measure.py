"""`measure`: one pass over the batches that gathers every statistic."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .._trace.batches import Batch, each_batch
from .._trace.tracer import TracedAttention
from ._errors import QuantizationErrors
from ._heads import MapReader, Observer
from ._report import Report
from ._statistics import HeadStatistics, LayerStatistics, sink_summary
from ._structure import block_of, check_layers, check_model, is_logits, main_output

_NORM = re.compile("(Layer|RMS)Norm")


def measure(
    model: nn.Module,
    batches: Iterable[Batch],
    *,
    layers: Iterable[str] | None = None,
    quantized: nn.Module | None = None,
    tokenizer: Any = None,
) -> Report:
    """Find a model's attention sinks, on whichever tokens they are, and its activation outliers.

    The model runs once on each batch, in evaluation mode and without gradients, and is left as it was.
    Padding is left out, and the first token is the first real one.

    Args:
        model: Stock, converted or absorbed; torch.nn, Hugging Face or your own.
        batches: Each is a tensor, a tuple of arguments or a dict of keywords, on the model's device.
        layers: Names, as in `named_modules`, of the modules whose outputs to measure. By default, the
            transformer blocks. One that ends in a norm is measured in front of it.
        quantized: A quantized copy of the model, by any quantizer that keeps the modules' names. It runs
            on the same batches, and the report says how far its layers and its output are from the model's.
        tokenizer: With this, the report shows tokens as text.

    Example:
        >>> import torch
        >>> from quiet_attention import QuietAttention
        >>> from quiet_attention.diagnostics import measure
        >>> x = torch.zeros(1, 3, 8)  # three keys and the sink share each row equally
        >>> report = measure(QuietAttention(8, 2, batch_first=True), [(x, x, x)])
        >>> report.heads[""]["abstention"]
        [0.25, 0.25]
    """
    check_model("model", model)
    if tokenizer is not None and not hasattr(tokenizer, "decode"):
        raise TypeError(f"tokenizer must have a decode method, got {type(tokenizer).__name__}")
    errors = None if quantized is None else QuantizationErrors(model, quantized)
    measurement = _Measurement(model, check_layers(model, layers), errors)
    for args, kwargs in each_batch(batches):
        measurement.run(args, kwargs)
        if errors is not None:
            errors.add_batch(args, kwargs)
    return measurement.report(tokenizer)


class _Measurement(Observer):
    """The running statistics of every module."""

    def __init__(self, model: nn.Module, chosen: list[str] | None, errors: QuantizationErrors | None) -> None:
        super().__init__(model)
        self.chosen, self.errors, self.layer_names = chosen, errors, set(chosen or ())
        self.layers: dict[str, LayerStatistics] = defaultdict(LayerStatistics)
        self.heads: dict[str, HeadStatistics] = {}
        self.norms = {name for name, x in model.named_modules() if _NORM.search(type(x).__name__)}
        self.last_norm: tuple[str, Any, Any] = "", None, None  # Its name, its input and its output.
        # The tracer reports Soft MoE and linear attention too, and withdraws them later in the same pass.
        self.unconfirmed: list[TracedAttention] = []
        self.confirmed: set[str] = set()

    def on_weights(self, reader: MapReader) -> None:
        name = reader.attention.name
        self.unconfirmed.append(reader.attention)
        if self.chosen is None:
            self.layer_names.add(block_of(self.model, name))
        heads = self.heads.setdefault(name, HeadStatistics(name))
        heads.is_cross_attention |= reader.is_cross_attention
        for maps in reader.read():
            heads.add(maps)

    def on_output(self, name: str, args: Any, output: Any) -> None:
        if name == "":
            self.confirmed.update(x.name for x in self.unconfirmed if not x.is_withdrawn)
            self.unconfirmed.clear()
        if (tensor := main_output(output)) is None:
            return
        if name in self.norms and self.chosen is None:
            self.last_norm = name, main_output(args), tensor
        if name in self.layer_names:
            self.add_layer(name, tensor)
        if self.errors is not None and (name in self.layer_names or name == ""):
            are_logits = name == "" and is_logits(self.model, output, tensor)
            self.errors.expect(name, self.tracker.sequences(name, tensor), are_logits)

    def add_layer(self, name: str, output: Tensor) -> None:
        """A norm hides the outliers that it is given, so a block that ends in one is measured before it."""
        (norm, before, after), layer = self.last_norm, self.layers[name]
        layer.norm = norm if after is output and before is not None else None
        layer.add(self.tracker.sequences(name, before if layer.norm else output))

    def report(self, tokenizer: Any) -> Report:
        if not self.confirmed:
            raise ValueError(
                f"model must run some attention, got a {type(self.model).__name__} that ran none"
            )
        heads = {name: head for name, head in self.heads.items() if head.sequences and name in self.confirmed}
        if not heads:
            raise ValueError("batches must hold some real tokens, got only padding")
        wanted = {block_of(self.model, name) for name in heads} if self.chosen is None else self.chosen
        layers = {name: x.summary() for name, x in self.layers.items() if x.sequences and name in wanted}
        for name in self.chosen or ():
            if name not in layers:
                raise ValueError(f"layers must name modules that run and return floats, got {name!r}")
        counts = [head.counts for head in heads.values()]
        sinks = {kind: sink_summary(modules) for kind, modules in self._by_kind(list(heads.values())).items()}
        ids = {id for x in sinks.values() for id, _ in x["tokens"]}
        ids |= {layer["peak"]["token"] for layer in layers.values()} - {None}
        texts = None if tokenizer is None else {id: tokenizer.decode([id]) for id in ids}
        rate = sum(x["first_token"] for x in counts) / sum(x["all"] for x in counts)
        errors = None if self.errors is None else self.errors.summary(layers)
        return Report(layers, {name: x.summary() for name, x in heads.items()}, rate, sinks, errors, texts)

    def _by_kind(self, modules: list[HeadStatistics]) -> dict[str, list[HeadStatistics]]:
        """Self-attention is a decoder's if it is causal, or if its block has cross-attention too."""
        decoder_blocks = {block_of(self.model, x.name) for x in modules if x.is_cross_attention}
        kinds = defaultdict(list)
        for module in modules:
            is_decoder = module.is_causal or block_of(self.model, module.name) in decoder_blocks
            kind = "cross-attention" if module.is_cross_attention else "decoder" if is_decoder else "encoder"
            kinds[kind].append(module)
        return kinds
