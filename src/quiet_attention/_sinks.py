"""The state that `QuietAttention` and every converted module hold.

A module's `Settings` are its attribute `_quiet`, which is outside the state dict. Its learned sinks, if it
has any, are the submodule `sinks`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ._core import checks, patching
from ._core.checks import FLOATS, Backend, Sink, accumulation_dtype, check_floating, check_integer, check_sink


@dataclass
class Settings:
    """Pickles store these fields by name. Give a new one a default, for old pickles."""

    sink: Sink = 0.0  # The fixed sink, or the value that the learned sinks started at.
    backend: Backend = "auto"
    left_out: bool = False  # The module keeps ordinary softmax.
    by_where: bool = False  # It is left out because `convert(where=...)` excluded it.
    softmax: dict[str, Any] | None = None  # For a block, which of its softmax calls are attention, as JSON.
    bias_is_unchecked: bool = False  # `convert` has made this module, and has yet to see a position bias.
    applies_sink: bool = False  # The block calls `apply_sink` itself, so it may call any kernel.
    owns_sinks: bool = False  # The block had `LearnedSinks` before `convert`, so `revert` must leave them.
    reads_text: bool = True  # False in a vision or audio tower, to which the text's offsets do not apply.

    def __post_init__(self) -> None:
        patching.start()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"bias_is_unchecked": state.get("is_new", False), **state})  # Its name in 0.3.0.
        patching.start()


def settings_of(module: nn.Module) -> Settings | None:
    return module.__dict__.get("_quiet")


def is_converted(module: nn.Module) -> bool:
    settings = settings_of(module)
    return settings is not None and not settings.left_out


def holds_converted(model: nn.Module) -> bool:
    return any(map(is_converted, model.modules()))


class LearnedSinks(nn.Module):
    """One trainable sink logit for each head, for an attention block that you write yourself.

    Name it `sinks` in the block, and its state dict key is `sinks.weight`, as `convert` gives.
    Call it for the logits, rather than reading `weight`, so that FSDP and peft can stand in for it.

    Args:
        num_heads: The number of query heads.
        sink: Where the logits start: a float, or a constant tensor (num_heads,).
        dtype: The model's dtype. The logits are float64 for float64, and otherwise float32. Half precision
            would round an optimizer's steps away, so they also stay float32 through `to`.

    Example:
        >>> import torch
        >>> from quiet_attention import LearnedSinks, quiet_attention, softmax1
        >>> sinks = LearnedSinks(2)
        >>> q = k = v = torch.ones(1, 2, 1, 4)
        >>> quiet_attention(0 * q, k, v, sink=sinks(q))[0, :, 0, 0].tolist()
        [0.5, 0.5]
        >>> scores = torch.zeros(1, 2, 1, 3)
        >>> softmax1(scores, sink=sinks(scores)[:, None, None])[0, 0].tolist()
        [[0.25, 0.25, 0.25]]
    """

    def __init__(
        self,
        num_heads: int,
        sink: Sink = 0.0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if check_integer("num_heads", num_heads) <= 0:
            raise ValueError(f"num_heads must be positive, got {num_heads}")
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, got {dtype!r}")
        sink = check_module_sink(sink, num_heads)
        self.num_heads = num_heads  # The weight's own shape changes when it is sharded.
        self.start = sink.tolist() if isinstance(sink, Tensor) else sink
        dtype = accumulation_dtype(dtype or torch.get_default_dtype())
        with torch.inference_mode(False):  # A parameter made in that mode could never be trained.
            self.weight = nn.Parameter(torch.empty(num_heads, device=device, dtype=dtype))
        self.reset_parameters()
        patching.start()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        patching.start()
        if "num_heads" not in state:  # Version 0.1.0 did not store it.
            self.num_heads = len(self.weight)
        if self.weight.itemsize < 4:  # Versions before 0.3.0 let the logits be cast.
            self.weight.data = self.weight.data.float()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Keep float32 under `assign=True` too. torch passes a copy of the dict, so it may be changed."""
        stored = state_dict.get(f"{prefix}weight")
        if isinstance(stored, Tensor) and stored.itemsize < 4:
            state_dict[f"{prefix}weight"] = stored.float()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def reset_parameters(self) -> None:
        """Put the logits back where they started."""
        weight: Any = self.weight
        start = torch.tensor(self.start, device=weight.device, dtype=torch.float64 if weight.is_cpu else None)
        start = start.to(weight.dtype).expand(weight.shape)
        if hasattr(weight, "placements"):  # It was sharded before it was initialised.
            from torch.distributed.tensor import distribute_tensor

            mesh, placements = weight.device_mesh, weight.placements
            start = distribute_tensor(start.contiguous(), mesh, placements, src_data_rank=None)
        with torch.no_grad():
            weight.copy_(start)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "LearnedSinks":
        """`to`, `half`, `cuda` and `to_empty` all call this. The logits move, but stay float32 or wider."""

        def without_rounding(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.itemsize >= 4 else tensor.to(result.device, torch.float32)

        was_meta = self.weight.is_meta
        super()._apply(without_rounding, recurse)
        if was_meta and not self.weight.is_meta:  # A model's own initialiser does not know of the logits.
            self.reset_parameters()
        return self

    def forward(self, input: Tensor | None = None) -> Tensor:
        """The logits, (num_heads,). `input` is not read, but peft's wrapper needs one: pass the query."""
        return self.weight.clone()  # FSDP needs a result that is not the parameter itself.

    def extra_repr(self) -> str:
        return str(self.num_heads)


def sink_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters of every `LearnedSinks` in `model`, for an optimizer group without weight decay.

    Example:
        >>> import torch
        >>> from quiet_attention import convert, sink_parameters
        >>> model = convert(torch.nn.TransformerEncoderLayer(8, 2), learn_sink=True)
        >>> sinks = sink_parameters(model)
        >>> rest = [p for p in model.parameters() if all(p is not sink for sink in sinks)]
        >>> optimizer = torch.optim.AdamW([{"params": rest}, {"params": sinks, "weight_decay": 0.0}])
        >>> [tuple(p.shape) for p in sinks]
        [(2,)]
    """
    checks.check_module("model", model)
    found = (p for x in model.modules() if isinstance(x, LearnedSinks) for p in x.parameters())
    return list(dict.fromkeys(found))


def check_module_sink(sink: Any, heads: int | None) -> Sink:
    """A module's `sink` argument as a float, or as a copy of one value a head."""
    if not isinstance(sink, Tensor):
        return check_sink(sink, torch.device("cpu"), torch.float64)
    check_floating("sink", sink)
    if sink.requires_grad:
        raise ValueError("sink must be a constant, got a tensor that needs a gradient; pass learn_sink=True")
    if sink.ndim > 1 or (sink.ndim == 1 and heads is not None and sink.shape[0] != heads):
        raise ValueError(
            f"sink must be a scalar or have shape ({heads or 'heads'},), got {tuple(sink.shape)}"
        )
    if sink.is_meta:
        raise ValueError("sink must hold values, got a tensor on the meta device")
    if not bool((sink < math.inf).all()):
        raise ValueError(f"sink must be finite or -inf, got {sink.tolist()}")
    with torch.inference_mode(False):  # Autograd cannot save a tensor that was made in that mode.
        return sink.item() if sink.ndim == 0 else sink.clone()


def sink_values(sink: Sink) -> list[float]:
    return sink.tolist() if isinstance(sink, Tensor) else [sink]


def first_weight(module: nn.Module) -> Tensor | None:
    """The first parameter that is not quantized. What we add to the module takes its dtype and device."""
    return next((x for x in module.parameters() if x.is_floating_point() and x.itemsize > 1), None)


def learns_sink(module: nn.Module) -> bool:
    """Whether the module has learned `sinks`, perhaps inside a wrapper such as peft's."""
    return module._modules.get("sinks") is not None


def add_learned_sinks(module: nn.Module, heads: int, start: Sink, like: Tensor) -> None:
    if hasattr(module, "sinks"):  # Some models have a placeholder of None there.
        delattr(module, "sinks")
    module.sinks = LearnedSinks(heads, start, like.device, like.dtype)
    module.sinks.training = module.training


def current_sink(module: Any, query: Tensor) -> Sink:
    """The sink to attend with, on the query's device."""
    if learns_sink(module):
        learned: Tensor = module.sinks(query)
        return learned.to(query.device)
    sink: Sink = module._quiet.sink
    if isinstance(sink, Tensor) and sink.device != query.device:
        # A fixed sink moves here, on first use. As a buffer, `to_empty` would wipe it and `half` round it.
        if query.is_meta or torch.compiler.is_compiling():
            return sink.to(query.device)
        with torch.inference_mode(False):
            sink = module._quiet.sink = sink.to(query.device)
    return sink
