"""`attention_maps`: each attention module's weights for one batch."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core import compat
from ._heads import MapReader, Observer
from ._plot import plot_heads
from ._structure import ancestors, check_layers, check_model

_MOST_WEIGHTS = 2**29  # In float32 they take 2 GiB.
_MOST_EXTRA_TOKENS = 8  # A vision model may put a class token and a few registers in front of its patches.


class AttentionMaps(dict[str, Tensor]):
    """By module name, the weights (batch, heads, queries, keys). What a row lacks of 1 went to the sink."""

    _images: Tensor | None = None

    def plot(self, name: str | None = None, *, tokens: Sequence[str] | None = None, index: int = 0) -> Any:
        """A matplotlib Figure of one module's heads, by default the last, on row `index` of the batch.

        `tokens` label the keys. A vision model's weights are drawn over its patches, for the class token or
        else as a mean over the queries.
        """
        name = list(self)[-1] if name is None else name
        if name not in self:
            raise ValueError(f"name must be one of {list(self)}, got {name!r}")
        (rows, _, _, keys), image = self[name].shape, None
        if not isinstance(index, int) or not -rows <= index < rows:
            raise ValueError(f"index must pick one of the batch's {rows} rows, got {index!r}")
        if tokens is not None and (isinstance(tokens, str) or len(tokens) != keys):
            raise ValueError(f"tokens must list a label for each of the {keys} keys, got {tokens!r:.80}")
        if tokens is None and self._images is not None and len(self._images) == rows:
            image = self._images[index].mean(0)
        grid = None if image is None else _grid(keys, *image.shape)
        return plot_heads(name or "(model)", self[name][index], tokens, image, grid)


def attention_maps(
    model: nn.Module, /, *args: Any, layers: Iterable[str] | None = None, **kwargs: Any
) -> AttentionMaps:
    """Run `model(*args, **kwargs)` as `measure` does, and return its attention weights on the CPU.

    `layers` names the modules, or those around them, whose weights to keep. A module's later calls get
    "#2" and so on after its name.

    Raises:
        ValueError: If the weights would take more than 2 GiB. The first attention that runs shows that.

    Example:
        >>> import torch
        >>> from quiet_attention import QuietAttention
        >>> from quiet_attention.diagnostics import attention_maps
        >>> x = torch.zeros(1, 3, 8)
        >>> attention_maps(QuietAttention(8, 2, batch_first=True), x, x, x)[""][0, 0, 0]
        tensor([0.2500, 0.2500, 0.2500])
    """
    check_model("model", model)
    collector = _Collector(model, check_layers(model, layers))
    collector.run(args, kwargs)
    maps = AttentionMaps({name: x for name, (ran, x) in collector.found.items() if not ran.is_withdrawn})
    if not maps:
        where = f"in a {type(model).__name__}" if layers is None else f"in layers={collector.chosen}"
        raise ValueError(f"model must run some attention, got none {where}")
    pictures = (x for x in compat.leaves((args, kwargs)) if isinstance(x, Tensor) and x.ndim == 4)
    images = (x.detach().float().cpu() for x in pictures if x.is_floating_point() and x.shape[1] <= 4)
    maps._images = next(images, None)
    return maps


class _Collector(Observer):
    def __init__(self, model: nn.Module, chosen: list[str] | None) -> None:
        super().__init__(model)
        self.chosen, self.found = chosen, dict[str, tuple[Any, Tensor]]()

    def is_wanted(self, name: str) -> bool:
        return self.chosen is None or any(x in self.chosen for x in ancestors(name))

    def on_weights(self, reader: MapReader) -> None:
        name, cls = reader.attention.name, type(reader.attention.module)
        if not self.is_wanted(name):
            return
        alike = {x for x, module in self.model.named_modules() if type(module) is cls and self.is_wanted(x)}
        to_come = len(alike - self.found.keys() | {name})
        total = sum(x.numel() for _, x in self.found.values()) + reader.size() * to_come
        if total > _MOST_WEIGHTS:
            raise ValueError(
                f"the weights must fit in 2 GiB, got about {total / 2**28:.1f}: ask for fewer layers, as by "
                f"layers=[{name!r}], or pass fewer or shorter rows"
            )
        documents = [torch.cat([x.float().cpu() for _, x in maps.weights], 2) for maps in reader.read()]
        if len(documents) > 1:  # Packed documents lie along the diagonal.
            by_head = zip(*(document[0] for document in documents), strict=True)
            documents = [torch.stack([torch.block_diag(*x) for x in by_head])[None]]
        calls = sum(attention.name == name for attention, _ in self.found.values())
        for weights in documents:
            self.found[f"{name}#{calls + 1}" if calls else name] = reader.attention, weights


def _grid(keys: int, height: int, width: int) -> tuple[int, int] | None:
    """The rows and columns of square patches that make up most of the keys, if there are any such."""
    for patches in range(keys, max(keys - _MOST_EXTRA_TOKENS - 1, 0), -1):
        rows = round((patches * height / width) ** 0.5)
        if rows > 1 and rows * rows * width == patches * height and patches % rows == 0:
            return rows, patches // rows
    return None
