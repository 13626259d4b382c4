"""Tiny random models, and an oracle that shares nothing with the library."""

import copy
import math
from pathlib import Path

import torch
import transformers as T

from tests.support import oracle

FORMAT_3 = Path(__file__).parents[1] / "hf" / "format_v3"
CACHE = "cache"  # The keyword that was `past_key_values`.
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {
    **SIZES,
    "vocab_size": 50,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "eos_token_id": None,
}
SPEECH = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in [("layers", 1), ("ffn_dim", 32)]}
SPEECH |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2, "d_model": 32, "num_mel_bins": 4}
SPEECH |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
MODELS = {
    "gpt2": (
        T.AutoModelForCausalLM,
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 50, "pad_token_id": 0},
    ),
    "llama": (T.AutoModelForCausalLM, DECODER),
    "mistral": (T.AutoModelForCausalLM, {**DECODER, "sliding_window": 4}),
    "qwen3": (T.AutoModelForCausalLM, DECODER),
    "gemma2": (T.AutoModelForCausalLM, {**DECODER, "sliding_window": 4, "attn_logit_softcapping": 0.3}),
    "gpt_oss": (T.AutoModelForCausalLM, {**DECODER, "sliding_window": 4, "num_local_experts": 4}),
    "bert": (T.AutoModelForMaskedLM, {**SIZES, "vocab_size": 50}),
    "t5": (T.AutoModelForSeq2SeqLM, {**T5, "vocab_size": 50}),
    "whisper": (T.AutoModelForSpeechSeq2Seq, {**SPEECH, "vocab_size": 50, "max_source_positions": 6}),
    "vit": (T.AutoModelForImageClassification, {**SIZES, "image_size": 8, "patch_size": 4}),
}
DECODERS = [name for name, (auto, _) in MODELS.items() if auto is T.AutoModelForCausalLM]


def build(name, implementation="eager", **changes):
    auto, options = MODELS[name]
    torch.manual_seed(0)
    config = T.AutoConfig.for_model(name, **{**options, **changes})
    model = auto.from_config(config, attn_implementation=implementation).eval()
    for parameter in model.parameters():  # large enough for attention to matter
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def inputs(name, length=9, padded=True):
    """Keywords for the model, and which positions of its logits are real."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(1, 50, (2, length), generator=generator)
    real = torch.arange(length) >= torch.tensor([[0], [3 if padded else 0]])
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 8, 8, generator=generator)}, ...
    if name == "whisper":
        return {
            "input_features": torch.randn(2, 4, 12, generator=generator),
            "decoder_input_ids": tokens,
        }, ...
    keywords = {"input_ids": tokens, "attention_mask": real.long()}
    return ({**keywords, "decoder_input_ids": tokens[:, :5]}, ...) if name == "t5" else (keywords, real)


def logits(model, name, **options):
    keywords, real = inputs(name, **options)
    return model(**keywords).logits[real]


def _extra_logit(module, q, k, v, attention_mask=None, scaling=None, softcap=None, **kwargs):
    bias = (
        0.0
        if attention_mask is None
        else attention_mask.double().masked_fill(attention_mask < -1e30, -math.inf)
    )
    if kwargs.get("position_bias") is not None:
        bias = bias + kwargs["position_bias"]
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    sink = kwargs.get("s_aux", module.oracle_sink)
    weights = oracle.weights(q, k, torch.as_tensor(bias), scale=scaling, softcap=softcap, sink=sink)
    return (weights @ v.double()).transpose(1, 2).to(q.dtype).contiguous(), weights.to(q.dtype)


T.AttentionInterface.register("extra_logit", _extra_logit)
T.AttentionMaskInterface.register("extra_logit", T.masking_utils.eager_mask)


def with_extra_logit(model, sink=0.0):
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        module.oracle_sink = sink(name) if callable(sink) else sink
        if hasattr(module, "config"):
            module.config._attn_implementation = "extra_logit"
    return model
