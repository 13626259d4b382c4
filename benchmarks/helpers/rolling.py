"""StreamingLLM's rolling cache, which keeps a text's first tokens and its latest ones."""

import torch
import torch.nn.functional as F

from helpers.tiny_lm import rotate


def rolling_cache(q, k, frequencies, *, size, keep):
    """Queries, keys and a mask that give every step of a rolling cache in one pass.

    Rotated q and k (B, H, L, E) already put the recent keys at the right distances. To a kept key a query
    must seem to stand at the end of the cache, so each query comes twice, side by side, and each key
    meets only the copy that is meant for it.
    """
    positions = torch.arange(q.shape[2], device=q.device)
    at_end = rotate(q, positions.clamp(max=size - 1) - positions, frequencies)
    kept, distances = positions < keep, positions[:, None] - positions
    keys = torch.cat([k * ~kept[:, None], k * kept[:, None]], -1)
    return torch.cat([q, at_end], -1), keys, (distances >= 0) & (kept | (distances < size - keep))


def check_family(model):
    if (kind := model.config.model_type) not in ("llama", "mistral", "qwen2", "qwen3"):
        raise ValueError(f"a rolling cache needs a llama, mistral or qwen model, got {kind}")


def use_attention(model, attention):
    """Gives a model with Llama's rotary positions this attention function. Returns its frequencies."""
    from transformers import AttentionInterface

    check_family(model)
    name = f"rolling_cache_{id(model)}"  # The registry is global, and each model must keep its own function.
    AttentionInterface.register(name, attention)
    model.set_attn_implementation(name)
    return model.base_model.rotary_emb.inv_freq


def pretrained_logits(model):
    """A function (ids, cache) -> logits, like TinyLM."""

    def attention(module, q, k, v, attention_mask, scaling, rolling, **ignored):
        q, k, mask = (q, k, None) if rolling is None else rolling(q, k, frequencies)
        options = {"is_causal": mask is None, "scale": scaling, "enable_gqa": True}
        return F.scaled_dot_product_attention(q, k, v, mask, **options).transpose(1, 2), None

    frequencies = use_attention(model, attention)
    return lambda ids, cache: model(ids, use_cache=False, rolling=cache).logits


def streaming_llm(model, size, keep):
    """A function that takes a stream's next tokens and gives their logits. It shares no code with absorb."""
    caches, held = {}, 0

    def attention(module, q, k, v, attention_mask, scaling, **ignored):
        if held:
            k, v = (torch.cat(pair, 2) for pair in zip(caches[module], (k, v), strict=True))
        dropped = max(k.shape[2] - size, 0)
        recent = k[:, :, keep + dropped :]
        renumbered = rotate(recent, torch.full(recent.shape[2:3], -dropped, device=k.device), frequencies)
        caches[module] = [
            torch.cat([x[:, :, :keep], rest], 2)
            for x, rest in ((k, renumbered), (v, v[:, :, keep + dropped :]))
        ]
        q, k, mask = rolling_cache(F.pad(q, (0, 0, held, 0)), k, frequencies, size=size, keep=keep)
        wide = F.pad(v, (0, k.shape[3] - v.shape[3]))  # the fused kernel wants one width
        output = F.scaled_dot_product_attention(
            q[:, :, held:], k, wide, mask[held:], scale=scaling, enable_gqa=True
        )
        return output[..., : v.shape[3]].transpose(1, 2), None

    def read(ids):
        nonlocal held
        positions = torch.arange(held, held + ids.shape[1], device=ids.device)[None]
        logits = model(ids, position_ids=positions, use_cache=False).logits
        held = min(held + ids.shape[1], size)
        return logits

    frequencies = use_attention(model, attention)
    return read
