"""Whether two language models compute the same logits, judged in float32 whatever they are stored in."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._trace.model_state import full_precision, inspecting

_PROBE_LENGTH = 32
_UPCAST_ROWS = 1024  # A weight is cast to float32 this many rows at a time.
_HALF = (torch.float16, torch.bfloat16)


def check_same_function(ours: Any, stock: Any) -> None:
    """Raise ValueError unless the buffers agree, and the logits on a fixed row of tokens."""
    vocabulary = ours.get_input_embeddings().weight
    tokens = (
        torch.linspace(1, len(vocabulary) - 1, _PROBE_LENGTH, device=vocabulary.device).long().unsqueeze(0)
    )
    with inspecting(ours), inspecting(stock), full_precision(tokens.device):
        _logits(ours, tokens[:, :1])  # A short input resets the dynamic rotary frequencies.
        _share_buffers(ours, stock)
        expected, actual = _logits(ours, tokens), _logits(stock, tokens)
    if not expected.isfinite().all():
        raise ValueError("its own logits are not finite")
    error, size = (actual - expected).abs().max().item(), expected.abs().max().item()
    if not error <= size * (2e-4 if tokens.is_cpu else 5e-3):  # A GPU may multiply in TF32.
        raise ValueError(
            f"the logits of the stock {type(stock).__name__} differ from its own by {error:.3g} "
            f"(the largest is {size:.3g}), so a hook or a changed module does something that the config and "
            "the weights do not describe"
        )


def _share_buffers(ours: Any, stock: Any) -> None:
    """Compare the rotary frequencies, and then give the stock model the same buffers as ours.

    A short probe would not notice a change in the slow frequencies, so they are compared directly. The
    comparison allows for `model.bfloat16()`, which rounds them until the model is next loaded.
    """
    own = dict(ours.named_buffers(remove_duplicate=False))
    for name, fresh in list(stock.named_buffers(remove_duplicate=False)):
        source = name if name in own else name.replace("rotary_embs.0", "rotary_emb")
        buffer = own[source]
        if buffer.shape != fresh.shape or not torch.allclose(buffer.to(fresh), fresh, rtol=2**-7, atol=1e-7):
            raise ValueError(f"its {source} is not what its config describes")
        owner, _, attribute = name.rpartition(".")
        setattr(stock.get_submodule(owner), attribute, buffer)


def _logits(model: Any, tokens: Tensor) -> Tensor:
    forward = getattr(model, "_original_forward", model)  # accelerate wraps `forward` in autocast.
    with _InFloat32():
        logits: Tensor = forward(input_ids=tokens, use_cache=False, return_dict=True)[0]
    return logits.cpu()


class _InFloat32(TorchFunctionMode):
    """Keeps activations in float32, and casts each weight up only for the operator that uses it.

    Rounding in half precision would hide real differences, and a float32 copy of the model might not fit.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        floats = [x for x in args if isinstance(x, Tensor) and x.is_floating_point()]
        if func is F.embedding:
            rows = func(*args, **kwargs)
            return rows.float() if rows.dtype in _HALF else rows
        activation = next(
            (x for x in floats if x.dtype not in _HALF and not isinstance(x, torch.nn.Parameter)), None
        )
        if activation is None or len(floats) < 2:
            return func(*args, **kwargs)
        if func is F.linear and not kwargs:
            output = torch.cat(
                [F.linear(activation, part.to(activation)) for part in args[1].split(_UPCAST_ROWS)], -1
            )
            return output + floats[2].to(activation) if len(floats) > 2 else output
        weights = {id(x) for x in floats if x.dtype in _HALF or isinstance(x, torch.nn.Parameter)}
        return func(*(x.to(activation) if id(x) in weights else x for x in args), **kwargs)
