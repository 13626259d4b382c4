"""Builds a stock transformers model on given tensors, as the loader would, and compares it with ours."""

import copy
import json
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from ..._core.distributed import is_dtensor
from ..._trace.model_state import full_precision, inspecting

_PROBE_LENGTH = 32
_UPCAST_ROWS = 1024  # A weight is cast to float32 this many rows at a time.
_HALF = (torch.float16, torch.bfloat16)


def check_is_model(name: str, model: object) -> None:
    if not isinstance(model, PreTrainedModel):
        advice = ": call its merge_and_unload() first" if hasattr(model, "merge_and_unload") else ""
        raise TypeError(f"{name} must be a transformers model, got {type(model).__name__}{advice}")


def check_weights_are_plain(model: Any) -> None:
    """Raise ValueError unless this process holds every weight whole and in floating point."""
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError("it is quantized. Pass it in floating point, and quantize the result")
    for name, weight in model.named_parameters():
        if is_dtensor(weight) or weight.is_meta:
            raise ValueError(
                f"{name} is {'offloaded or on the meta device' if weight.is_meta else 'sharded over ranks'}. "
                "Save the model, load it whole in one process, and pass that"
            )


def build(model_class: Any, config: dict[str, Any], weights: dict[str, Tensor], source: Any) -> Any:
    """A frozen model that holds these tensors themselves, with the generation settings of `source`."""
    # The config goes through JSON, so that it holds only what the loader will see.
    parsed = model_class.config_class.from_dict(json.loads(json.dumps(config)), attn_implementation="eager")
    with torch.device("meta"):
        stock = model_class(parsed)
    _make_buffers(stock)
    _give_weights(stock, weights)
    if source.can_generate():
        stock.generation_config = copy.deepcopy(source.generation_config)
    if source.config.model_type == "phi3" and parsed.rope_parameters["rope_type"] == "longrope":
        # Past the original length, longrope rotates every key anew. Phi-3's `generate` then computes its
        # cache again, and granite_swa's would go on with the old keys, so it must run without a cache.
        stock.generation_config.update(use_cache=False, cache_implementation=None)
    return stock.eval()


def _make_buffers(stock: Any) -> None:
    """Work out from the config, as the loader does, the buffers that a checkpoint leaves out."""
    for module in stock.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    stock.initialize_weights()  # This fills only the buffers, as the parameters are on the meta device.


def _give_weights(stock: Any, weights: dict[str, Tensor]) -> None:
    places = stock.state_dict()
    if extra := sorted(weights.keys() - places.keys()):
        raise ValueError(
            f"{type(stock).__name__} has no place for {extra[0]}. If that is an adapter's, merge it first"
        )
    for name, place in places.items():
        if name not in weights or weights[name].shape != place.shape:
            raise ValueError(f"it lacks the {name} of shape {tuple(place.shape)} that its config describes")
    stock.requires_grad_(False).load_state_dict(weights, assign=True)


def check_same_function(ours: Any, stock: Any) -> None:
    """Raise ValueError unless the buffers agree, and the logits on a fixed row of tokens."""
    vocabulary = ours.get_input_embeddings().weight
    tokens = torch.linspace(1, len(vocabulary) - 1, _PROBE_LENGTH, device=vocabulary.device).long()[None]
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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        floats = [x for x in args if isinstance(x, Tensor) and x.is_floating_point()]
        if func is F.embedding:
            rows = func(*args, **kwargs)
            return rows.float() if rows.dtype in _HALF else rows
        weights = {id(x) for x in floats if x.dtype in _HALF or isinstance(x, torch.nn.Parameter)}
        activation = next((x for x in floats if id(x) not in weights), None)
        if activation is None or len(floats) < 2:
            return func(*args, **kwargs)
        if func is F.linear and not kwargs:
            parts = [F.linear(activation, part.to(activation)) for part in args[1].split(_UPCAST_ROWS)]
            return torch.cat(parts, -1) + (floats[2].to(activation) if len(floats) > 2 else 0)
        return func(*(x.to(activation) if id(x) in weights else x for x in args), **kwargs)
