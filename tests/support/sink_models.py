"""Tiny random models of the architectures that ship with sinks."""

import copy

import torch
import transformers as T

BASE = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
WINDOWS = {**BASE, "head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
ROUTED = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
INDEXED = {"q_lora_rank": 16, "index_n_heads": 8, "index_head_dim": 8, "index_topk": 6, "hc_mult": 2}
LATENT = {"kv_lora_rank": 16, "qk_nope_head_dim": 4, "qk_rope_head_dim": 8, "v_head_dim": 8}
HUNYUAN = {**BASE, **ROUTED, **INDEXED, **LATENT, "num_key_value_heads": 4}
INKLING = {
    **BASE,
    **ROUTED,
    "unpadded_vocab_size": 50,
    "head_dim": 8,
    "swa_head_dim": 8,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "sliding_window_size": 5,
    "layer_types": ["hybrid_sliding", "hybrid"],
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "out_hidden_size": 32}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_image_size": 64}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
CONFIGS = {
    "gpt_oss": {**WINDOWS, **EXPERTS},
    "flint": {**WINDOWS, "mlp_only_layers": [0, 1]},
    "granite_swa": WINDOWS,
    "granitemoe_swa": {**WINDOWS, **EXPERTS},
    "openai_privacy_filter": {**BASE, **EXPERTS, "head_dim": 8, "sliding_window": 3},
    "mimo_v2_flash": {**WINDOWS, **ROUTED, "head_dim": 12, "v_head_dim": 8},
    "deepseek_v4": {
        **BASE,
        **ROUTED,
        **INDEXED,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "qk_rope_head_dim": 4,
        "o_groups": 2,
        "o_lora_rank": 8,
        "sliding_window": 5,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "mlp_layer_types": ["moe", "moe"],
    },
    "hy_v4": HUNYUAN,
    "hy_v4_vl": {"text_config": {**HUNYUAN, "rope_parameters": SECTIONS}, "vision_config": VISION},
    "inkling2_text": INKLING,
    "inkling2_loop_text": {
        **INKLING,
        "num_hidden_layers": 3,
        "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "loop_num_passes": 2,
    },
}
AUTO = {"openai_privacy_filter": T.AutoModelForTokenClassification, "hy_v4_vl": T.AutoModelForImageTextToText}
GENERATORS = [name for name in CONFIGS if name != "openai_privacy_filter"]


def auto_class(name):
    return AUTO.get(name, T.AutoModelForCausalLM)


def build(name, dtype=None):
    """On eager attention, with sinks that hold a real share of the weight.

    It is in float64, unless the stock model fails in that: Inkling raises, and padded Granite gives NaN.
    """
    dtype = dtype or (torch.float32 if name.startswith(("inkling", "granite")) else torch.float64)
    torch.manual_seed(0)
    config = T.AutoConfig.for_model(name, **copy.deepcopy(CONFIGS[name]))
    model = auto_class(name).from_config(config, attn_implementation="eager", experts_implementation="eager")
    for key, parameter in model.named_parameters():
        if key.endswith("sinks"):
            torch.nn.init.uniform_(parameter, 0.5, 2.5)
        elif parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.2)
    return model.to(dtype).eval()


def fused(model):
    model = copy.deepcopy(model)
    model.set_attn_implementation("fused_sinks")
    return model
