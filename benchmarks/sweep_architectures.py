"""Convert every causal and masked language model of transformers that builds from a tiny config.

    python benchmarks/sweep_architectures.py            # all of them
    python benchmarks/sweep_architectures.py llama bert   # some
    python benchmarks/sweep_architectures.py --absorb     # hf.absorb, against the stock model
    python benchmarks/sweep_architectures.py --fused-sinks  # attn_implementation="fused_sinks", against eager

Each is converted with an example. It is exact when, with and without padding, sink=-inf gives the stock
eager model's logits, sink=0 gives those of an extra-logit softmax, `verify` passes with learned sinks,
and `revert` restores the logits bit for bit. One that needs the example must also stay causal if it was, and
in any other the example must find nothing more.
The exit status is 1 if any is neither exact nor refused.
"""

import argparse
import collections
import copy
import functools
import inspect
import itertools
import math
import sys
import traceback
import warnings

import torch
import transformers as T
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode
from transformers.models.auto import modeling_auto

import quiet_attention as qa
from quiet_attention import hf

SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size intermediate_size ffn_dim d_ff"
    " n_inner moe_intermediate_size shared_expert_intermediate_size encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size "
    "word_embed_proj_dim intermediate_size_mlp shared_intermediate_size expert_ffn_hidden_size lru_width",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads num_experts "
    "decoder_attention_heads num_local_experts n_routed_experts moe_num_experts rotary_dim "
    "sliding_window mamba_n_heads mamba_num_heads",
    16: "kv_lora_rank q_lora_rank mamba_d_state ssm_state_size mamba_chunk_size chunk_size mamba_d_head",
    8: "head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim hidden_size_per_layer_input",
    2: "num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group first_k_dense_replace",
    128: "vocab_size vocab_size_per_layer_input",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers")


def shrink(options, depth, groups):
    """A config's dict with every known size made small."""
    small = {}
    for name, value in options.items():
        if name == "per_layer_config" and value and depth:  # it may name only the layers that are left
            value = {layer: shrink(x, depth, groups) for layer, x in value.items() if int(layer) < depth}
        elif isinstance(value, dict) and name.endswith("config"):
            value = shrink(value, depth, groups)
        elif name == "num_key_value_heads":
            value = groups
        elif name == "head_dim":
            value = TINY[name]
        elif name in DEPTHS and depth and isinstance(value, int):
            value = min(value, depth)
        elif name in TINY and type(value) is int and value > 0:
            value = TINY[name]
        elif name.endswith("token_id") and isinstance(value, int):
            value = min(value, 2)
        elif isinstance(value, list) and depth and len(value) == options.get("num_hidden_layers"):
            value = value[:depth]
        small[name] = value
    return small


def build(auto, name, batches):
    """A tiny stock model: shallow, with grouped heads and in float64, as far as the architecture allows."""
    for depth, groups, dtype in itertools.product((4, None), (2, 4), (torch.float64, torch.float32)):
        try:
            kind = T.CONFIG_MAPPING[name]
            config = kind.from_dict(shrink(kind().to_dict(), depth, groups))
            with torch.device("meta"):
                if auto.from_config(copy.deepcopy(config)).num_parameters() > 3e7:
                    continue
            torch.manual_seed(0)
            model = auto.from_config(config, attn_implementation="eager").to(dtype).eval()
            for parameter in model.parameters():  # large enough for attention to matter
                if parameter.ndim > 1:
                    torch.nn.init.normal_(parameter, std=0.15)
            if logits(model, batches).isfinite().all():
                return model
        except Exception:  # this config does not suit the architecture
            continue
    return None


def logits(model, batches):
    torch.manual_seed(0)
    return torch.cat([model(**batch).logits[batch["attention_mask"].bool()] for batch in batches])


class ExtraLogit(TorchFunctionMode):
    """Gives the stock eager attention's softmax one more logit, unless the model has a sink of its own.

    It goes by the names in the call stack, and so shares nothing with the way that `convert` finds attention.
    A row with no visible key gets zeros, as under SDPA. The eager path would average the hidden keys.
    """

    def __init__(self, sink):
        super().__init__()
        self.sink = sink

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        if name == "max" and self.in_plain_attention():  # a shift would move the logits against the sink
            return type(result)((torch.zeros_like(result.values), result.indices))
        if name != "softmax":
            return result
        last = (args[1] if len(args) > 1 else kwargs["dim"]) in (-1, result.ndim - 1)
        written = last and self.in_written_attention()
        if not (written or self.in_plain_attention()):
            return result
        weights = torch.nn.functional.pad(args[0] - self.own_bias(), (0, 1), value=self.sink).softmax(-1)
        weights = weights[..., :-1]
        return weights.masked_fill(args[0].amax(-1, keepdim=True) < -1e30, 0.0).to(
            result if written else args[0]
        )

    def own_bias(self):
        """Bloom's bias on each query's own key, which a conversion takes off the query's row."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if type(module := frame.f_locals.get("self")).__name__ == "BloomAttention":
                return frame.f_locals["alibi"].unflatten(0, (-1, module.num_heads)).mT
        return 0.0

    def in_plain_attention(self):
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code.co_name.endswith("eager_attention_forward"):
                own = frame.f_locals.get("sinks"), getattr(frame.f_locals["module"], "sinks", None)
                return all(sinks is None for sinks in own)
        return False

    def in_written_attention(self):
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            module = frame.f_locals.get("self")
            if isinstance(module, torch.nn.Module) and "Softmax" not in type(module).__name__:
                names = inspect.unwrap(type(module).forward).__code__.co_names
                return "Attention" in type(module).__name__ and "ALL_ATTENTION_FUNCTIONS" not in names
        return False


def ignores_later_tokens(model, batch):
    prefix = {name: value[:, :7] for name, value in batch.items()}
    whole = model(**batch).logits[:, :7]
    return torch.allclose(model(**prefix).logits, whole, rtol=0, atol=1e-4 * whole.abs().max())


def judge(auto, name):
    tokens = torch.randint(3, 100, (2, 12), generator=torch.Generator().manual_seed(0))
    masks = (torch.ones_like(tokens), (torch.arange(12) >= torch.tensor([[0], [3]])).long())
    batches = [{"input_ids": tokens, "attention_mask": mask} for mask in masks]
    model = build(auto, name, batches)
    if model is None:
        return "not built", ""
    untouched = logits(model, batches)
    with ExtraLogit(-math.inf):
        stock = logits(model, batches)
    with ExtraLogit(0.0):
        expected = logits(model, batches)
    try:
        kinds = [type(module) for module in qa.convert(model).modules()]
        detail, causal = "", False
        qa.revert(model)
    except ValueError as error:
        detail, causal = "by its example", ignores_later_tokens(model, batches[0])
        detail += " (its code did not show it)" if "found no attention" in str(error) else ""
    try:
        qa.convert(model, example=batches[0])
    except ValueError as error:
        return "refused", str(error)
    try:
        torch.testing.assert_close(logits(model, batches), expected, rtol=0, atol=1e-4 * stock.abs().max())
        if not torch.equal(stock, expected):  # Otherwise every layer has sinks of its own.
            ordinary = logits(qa.convert(model, sink=-math.inf), batches)
            torch.testing.assert_close(ordinary, stock, rtol=0, atol=1e-4 * stock.abs().max())
            qa.convert(model, sink=0.0)
        assert detail or kinds == [type(module) for module in model.modules()], "the example found more"
        assert not causal or ignores_later_tokens(model, batches[0]), "later tokens change the logits"
        try:
            qa.convert(model, learn_sink=True)
        except ValueError as error:
            if "sinks of its own" not in str(error):
                detail = f"{detail} with fixed sinks only: {error}".strip()
        qa.verify(model, batches[1])
        assert torch.equal(logits(qa.revert(model), batches), untouched), "revert changed the logits"
    except Exception as error:
        return "WRONG", f"{type(error).__name__}: {' '.join(str(error).split())}"
    return "exact", detail


def judge_fused_sinks(auto, name):
    """Against eager: switched over and built with the argument, with either padding, and in generation."""
    tokens = torch.randint(3, 100, (2, 12), generator=torch.Generator().manual_seed(0))
    left = (torch.arange(12) >= torch.tensor([[0], [3]])).long()
    batches = [
        {"input_ids": tokens, "attention_mask": x} for x in (torch.ones_like(left), left, left.flip(1))
    ]
    model = build(auto, name, batches)
    if model is None:
        return "not built", ""
    with ExtraLogit(-math.inf):
        expected = logits(model, batches)
    try:
        steps = decoded(model, tokens[:1], 8)
    except Exception:  # The stock model does not generate.
        steps = None
    try:
        built = type(model)._from_config(copy.deepcopy(model.config), attn_implementation="fused_sinks")
        built.to(model.dtype).eval().load_state_dict(model.state_dict())
        model.set_attn_implementation("fused_sinks")
        results = [logits(x, batches) for x in (built, model)]
    except (KeyError, ValueError) as error:
        return "refused", f"{type(error).__name__}: {error}"
    same = functools.partial(torch.testing.assert_close, rtol=0, atol=1e-4 * expected.abs().max())
    try:
        same(results, [expected, expected])
        if steps is not None:
            same(decoded(built, tokens[:1], 8), steps)
    except Exception as error:
        return "WRONG", f"{type(error).__name__}: {' '.join(str(error).split())}"
    return "exact", ""


def decoded(model, ids, prompt):
    """The logits of `generate`, when it is made to go on from the first `prompt` ids with the others."""
    forced = {"prefix_allowed_tokens_fn": lambda _, seen: [ids[0, len(seen)].item()], "do_sample": False}
    options = {"output_logits": True, "return_dict_in_generate": True, **forced}
    return torch.stack(
        model.generate(ids[:, :prompt], max_new_tokens=ids.shape[1] - prompt, **options).logits, 1
    )


def judge_absorbed(auto, name):
    """Against the stock model, with the prefix given and implied: padded, cached, rebuilt and windowed."""
    prefix, ids = (
        torch.tensor([[5, 6]]),
        torch.randint(7, 100, (1, 10), generator=torch.Generator().manual_seed(0)),
    )
    whole = torch.cat([prefix, ids], 1)
    model = build(auto, name, [{"input_ids": whole, "attention_mask": torch.ones_like(whole)}])
    if model is None:
        return "not built", ""
    stock, windowed, untouched = model(whole).logits, copy.deepcopy(model), copy.deepcopy(model)
    same = functools.partial(
        torch.testing.assert_close, rtol=0, atol=1e-4 * stock.abs().max(), check_dtype=False
    )
    try:
        hf.absorb(model, prefix)
    except ValueError as error:
        return "refused", str(error)
    try:
        same(model(ids).logits, stock[:, 2:])
        output = model(whole, labels=whole)
        same(output.logits, stock)
        same(output.loss, untouched(whole, labels=whole).loss)
        mixed = torch.cat([pad(whole, (3, 2)), pad(ids, (5, 2))])
        padded = model(mixed, attention_mask=(mixed != 0).long()).logits
        same(padded[:1, 3:-2], stock)
        same(padded[1:, 5:-2], stock[:, 2:])
        same(decoded(model, whole, 2), stock[:, 1:-1])
        same(decoded(model, ids, 3), stock[:, 4:-1])
        rebuilt = type(model)(model.config).to(model.dtype).eval()
        rebuilt.load_state_dict(model.state_dict())
        same(rebuilt(whole).logits, stock)
        try:
            hf.absorb(windowed, prefix, window=6)
        except ValueError as error:
            return "exact", f"without a window only: {error}"
        streamed = windowed(whole).logits
        same(streamed[:, :8], stock[:, :8])
        same(windowed(ids).logits, streamed[:, 2:])
        same(decoded(windowed, whole, 5), streamed[:, 4:-1])
        if windowed.absorbed.max_positions is None:
            same(*(windowed(ids, position_ids=torch.arange(10)[None] + x).logits for x in (6, 10**9)))
    except Exception as error:
        return "WRONG", f"{type(error).__name__}: {' '.join(str(error).split())}"
    return "exact", ""


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="model types; the default is all")
    routes = parser.add_mutually_exclusive_group()
    for flag, route in (("--absorb", judge_absorbed), ("--fused-sinks", judge_fused_sinks)):
        routes.add_argument(flag, dest="judge", action="store_const", const=route, help="in place of convert")
    args = parser.parse_args()
    names = args.names
    known = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    }
    if unknown := sorted(set(names) - known):
        parser.error(f"names must be transformers' types of causal or masked language model, got {unknown}")
    warnings.simplefilter("ignore")
    T.logging.set_verbosity(T.logging.CRITICAL)
    counts = collections.Counter()
    for kind, auto, mapping in (
        ("causal", T.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        ("masked", T.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    ):
        for name in mapping:
            if not names or name in names:
                with torch.no_grad():
                    verdict, detail = (args.judge or judge)(auto, name)
                counts[kind, verdict] += 1
                print(f"{kind} {name}: {verdict} {detail[:200]}", flush=True)
    print(f"\ntransformers {T.__version__}")
    for (kind, verdict), count in sorted(counts.items()):
        print(f"{kind}, {verdict}: {count}")
    return any(verdict == "WRONG" for _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
