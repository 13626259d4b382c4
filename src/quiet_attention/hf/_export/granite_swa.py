"""Rewrites a Llama-like model as transformers' `granite_swa`, which is a dense Llama with sinks."""

import copy
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import accumulation_dtype
from ..._sinks import current_sink, is_converted
from ..._state_dict import is_entry

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "phi3": "Phi-3", "granite": "Granite"}

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_POSITIONS = ("max_position_embeddings", "rope_parameters")
_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id")
_OTHERS = ("hidden_act", "initializer_range", "rms_norm_eps", "attention_dropout")
_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling")
# This stands for a sink of -inf, which a kernel that subtracts the largest logit could turn into NaN.
_NO_SINK = -1e4
# This is longer than any context, yet small enough for llama.cpp's 32-bit cache sizes.
_NO_WINDOW = 2**23


def check_family(model: Any) -> None:
    if model.config.model_type not in FAMILIES:
        raise ValueError(
            f"no stock architecture with sinks computes what {model.config.model_type} does. Only "
            f"{', '.join(FAMILIES.values())} can be rewritten as one. Use save_pretrained, or export to ONNX"
        )
    if not hasattr(model, "lm_head"):
        raise ValueError("it has no language-modelling head. Load it with AutoModelForCausalLM")


def rewrite(model: Any, *, biases: bool = False, window: int | None = None) -> tuple[Any, dict[str, Tensor]]:
    """The config and the weights of the same function as a `granite_swa`. The weights are not copied.

    With `biases`, attention gets biases of zero if it has none. With `window`, no layer sees more keys.
    """
    config = _config(model, window)
    config["attention_bias"] |= biases
    weights = {name: x for name, x in model.state_dict().items() if not (is_entry(name) or ".sink" in name)}
    heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
    head_dim, inner = config["head_dim"], config["intermediate_size"]
    widths = {"q_proj": heads * head_dim, "k_proj": groups * head_dim, "v_proj": groups * head_dim}
    for index, layer in enumerate(model.model.layers):
        attention, mlp = f"model.layers.{index}.self_attn", f"model.layers.{index}.mlp"
        _split_fused(weights, attention, "qkv_proj", widths)
        _split_fused(weights, mlp, "gate_up_proj", {"gate_proj": inner, "up_proj": inner})
        like = layer.input_layernorm.weight
        if config["attention_bias"]:  # It is for all four projections, and Qwen2 has a bias on only three.
            for name, width in {**widths, "o_proj": config["hidden_size"]}.items():
                weights.setdefault(f"{attention}.{name}.bias", like.new_zeros(width))
        sink = current_sink(layer.self_attn, like) if is_converted(layer.self_attn) else _NO_SINK
        sinks = torch.as_tensor(sink, dtype=accumulation_dtype(like.dtype), device=model.device)
        weights[f"{attention}.sinks"] = sinks.detach().expand(heads).clamp(min=_NO_SINK).contiguous()
    return config, weights


def _config(model: Any, window: int | None) -> dict[str, Any]:
    source, layers = model.config, model.model.layers
    if (part := source.rope_parameters.get("partial_rotary_factor", 1.0)) != 1.0:
        raise ValueError(f"it has partial_rotary_factor={part}, and granite_swa rotates whole heads")
    windows = layer_windows(source)
    if window is not None:
        windows = [min(own or window, window) for own in windows]
    first = layers[0]
    config = {x: copy.deepcopy(getattr(source, x)) for x in _SIZES + _POSITIONS + _TOKENS + _OTHERS}
    config |= {x: getattr(source, x) if source.model_type == "granite" else 1.0 for x in _MULTIPLIERS}
    if source.model_type == "phi3":
        config["original_max_position_embeddings"] = source.original_max_position_embeddings
    return {
        **config,
        **window_settings(source, windows),
        "model_type": "granite_swa",
        "num_hidden_layers": len(layers),
        "head_dim": first.self_attn.head_dim,
        "attention_multiplier": first.self_attn.scaling,
        "attention_bias": getattr(getattr(first.self_attn, "q_proj", None), "bias", None) is not None,
        "mlp_bias": first.mlp.down_proj.bias is not None,
        "tie_word_embeddings": model.lm_head.weight is model.model.embed_tokens.weight,
    }


def layer_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, or None where it sees every earlier key."""
    layers = config.num_hidden_layers
    if config.model_type in ("llama", "granite"):  # These ignore a `sliding_window` in their config.
        return [None] * layers
    if config.model_type in ("mistral", "phi3"):
        return [config.sliding_window] * layers
    return [config.sliding_window if x == "sliding_attention" else None for x in config.layer_types[:layers]]


def window_settings(config: Any, windows: list[int | None]) -> dict[str, Any]:
    """The entries of a `granite_swa` config that give its layers these windows."""
    if not any(windows):
        # llama.cpp aborts unless some layer slides, so the last one does, with a window that hides nothing.
        windows = [*windows[:-1], max(config.max_position_embeddings, _NO_WINDOW)]
    sizes = sorted({x for x in windows if x})
    if len(sizes) > 1:
        raise ValueError(f"its layers have windows of {sizes}, and granite_swa has one size for all")
    layer_types = ["sliding_attention" if x else "full_attention" for x in windows]
    return {"sliding_window": sizes[0], "layer_types": layer_types}


def _split_fused(weights: dict[str, Tensor], module: str, fused: str, rows: dict[str, int]) -> None:
    """Replace one of Phi-3's fused weights by its parts."""
    if (whole := weights.pop(f"{module}.{fused}.weight", None)) is not None:
        for name, part in zip(rows, whole.split(list(rows.values())), strict=True):
            # DLPack gives the same memory a storage of its own. `save_pretrained` would copy plain views,
            # and all of them at once.
            weights[f"{module}.{name}.weight"] = torch.from_dlpack(part)
