"""What `convert` and `revert` do with transformers' models, beyond the attention interface itself."""

import copy
import functools
import gc
import inspect
import math
import sys
import types

import pytest
import torch
import transformers as T
from torch.overrides import TorchFunctionMode
from transformers.models.llama.modeling_llama import LlamaAttention

from quiet_attention import convert, hf, revert, sink_parameters, verify
from quiet_attention.hf import _converted
from tests.support import oracle
from tests.support.hf_models import SIZES, build, inputs, logits, with_extra_logit
from tests.support.modules import state_of
from tests.support.oracle import assert_near

BATCH, REAL = inputs("llama")
WRITTEN = {
    "bloom": (T.AutoModelForCausalLM, {}),
    "deberta-v2": (T.AutoModelForMaskedLM, {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "mpnet": (T.AutoModelForMaskedLM, {}),
    "xglm": (T.AutoModelForCausalLM, {"ffn_dim": 32}),  # its scores merge the batch and the heads
}


def written(name):
    auto, options = WRITTEN.get(name, (T.AutoModelForCausalLM, {}))
    model = auto.from_config(T.AutoConfig.for_model(name, vocab_size=50, **SIZES, **options)).eval()
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.2)
    return model


class ExtraLogit(TorchFunctionMode):
    """In these models every softmax is attention, with the heads after the batch.

    Bloom's scores hold its bias from the first key, so the sink is raised by each query's own bias.
    """

    def __init__(self, sinks, name):
        super().__init__()
        slopes = torch.tensor([2.0**-2, 2**-4, 2**-6, 2**-8]) * (name == "bloom")
        self.sinks, self.own = iter(sinks), slopes.view(4, 1, 1) * (REAL.cumsum(1) - 1)[:, None, :, None]

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ != "softmax":
            return func(*args, **(kwargs or {}))
        scores = args[0].view(2, 4, *args[0].shape[-2:])
        return oracle.softmax1(scores, -1, next(self.sinks).view(4, 1, 1) + self.own).float().view_as(args[0])


@pytest.mark.parametrize("name", WRITTEN)
def test_an_architecture_that_ignores_the_interface(name, tmp_path):
    stock = written(name)
    model = convert(copy.deepcopy(stock), example=BATCH, learn_sink=True)
    sinks = [torch.nn.init.normal_(sink, 1.0) for sink in sink_parameters(model)]
    with ExtraLogit(sinks, name):
        expected = stock(**BATCH).logits[REAL]
    actual = model(**BATCH).logits[REAL]
    assert_near(*([x, *torch.autograd.grad(x.sin().sum(), sinks)] for x in (actual, expected)))
    assert len(verify(model, BATCH)) == 2
    model.save_pretrained(tmp_path)
    loaded = hf.from_pretrained(type(model), tmp_path)
    assert_near(loaded(**BATCH).logits[REAL], expected)
    assert torch.equal(revert(loaded)(**BATCH).logits, stock(**BATCH).logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_written_out_attention_generates_and_checkpoints(reentrant):
    model = convert(written("bloom"), example=BATCH, sink=2.0, learn_sink=True)
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    assert_near(*(model.generate(**BATCH, **options, use_cache=cache).logits for cache in (True, False)))
    gradients = []
    for _ in range(2):
        model.train().zero_grad()
        model(**BATCH, use_cache=False).logits[REAL].sin().sum().backward()
        gradients.append([sink.grad for sink in sink_parameters(model)])
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_near(*gradients)
    assert all(gradient.all() for gradient in gradients[1])


def test_written_out_attention_under_a_device_map(tmp_path):
    stock = written("bloom")
    stock.save_pretrained(tmp_path)
    places = {"device_map": {"transformer": "disk", "lm_head": "disk"}, "offload_folder": tmp_path / "disk"}
    model = T.AutoModelForCausalLM.from_pretrained(tmp_path, **places)
    with ExtraLogit([torch.ones(4)] * 2, "bloom"):
        expected = stock(**BATCH).logits[REAL]
    assert_near(convert(model, example=BATCH, sink=1.0, learn_sink=True)(**BATCH).logits[REAL], expected)
    assert_near(revert(model)(**BATCH).logits, stock(**BATCH).logits)


def test_a_bias_that_counts_from_the_last_key_is_refused():
    with pytest.raises(ValueError, match=r"MptAttention.*position bias.*from each query"):
        convert(written("mpt"), example=BATCH)


def test_an_example_changes_nothing_for_a_model_that_needs_none():
    model = build("gpt_oss")  # it has a router, and sinks of its own
    kinds, expected = [type(module) for module in model.modules()], logits(model, "gpt_oss")
    assert_near(logits(convert(model, example=BATCH), "gpt_oss"), expected)
    assert kinds == [type(module) for module in model.modules()]
    for options in ({"sink": 5.0}, {"learn_sink": True}):
        with pytest.raises(ValueError, match=r"no effect on .*sinks of its own"):
            convert(model, **options)


def attend(x):
    return (x @ x.mT).softmax(-1) @ x, None


def undisclosed(forward):
    return lambda *args, **kwargs: forward(*args, **kwargs)


class CompiledAttention(LlamaAttention):
    forward = functools.partialmethod(lambda self, hidden_states, **kwargs: attend(hidden_states))


class DecoratedAttention(LlamaAttention):
    @undisclosed
    def forward(self, hidden_states, **kwargs):
        return attend(hidden_states)


@pytest.mark.parametrize("kind", [CompiledAttention, DecoratedAttention])
def test_a_subclass_that_attends_in_its_own_way_is_not_passed_over(kind):
    model = build("llama")
    model.model.layers[1].self_attn.__class__ = kind
    with pytest.raises(ValueError, match=rf"{kind.__name__}.*written out"):
        convert(model)
    assert [row.backend for row in verify(convert(model, example=BATCH), BATCH)] == ["fused", "softmax1"]


NOTEBOOK = """
import transformers
class Model(transformers.LlamaForCausalLM):
    def takes_care(self):
        return self.config._attn_implementation == {name!r}
"""


@pytest.mark.parametrize(
    ("name", "masks"), [("sdpa", _converted.ADDITIVE_MASKS), ("other", _converted.BOOL_MASKS)]
)
def test_a_model_with_no_source_file_is_read_all_the_same(name, masks, monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
    exec(NOTEBOOK.format(name=name), vars(notebook))
    with pytest.raises((OSError, TypeError)):
        inspect.getsource(notebook)
    assert convert(notebook.Model(build("llama").config)).config._attn_implementation == masks


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("part", ["model", "model.layers.1", "model.layers.1.self_attn"])
def test_a_part_converts_and_reverts_alone(part, implementation, monkeypatch):
    model = build("llama", implementation)
    other, before = type(model)(model.config).eval(), state_of(model)
    twin = with_extra_logit(model, lambda name: 0.0 if name.startswith(part) else -math.inf)
    stock, others = logits(model, "llama"), logits(other, "llama")
    monkeypatch.delattr(gc, "get_objects")
    convert(model.get_submodule(part))
    for padded in (False, True):
        assert_near(logits(model, "llama", padded=padded), logits(twin, "llama", padded=padded))
    assert torch.equal(logits(other, "llama"), others) and other.config._attn_implementation == implementation
    revert(model.get_submodule(part))
    assert torch.equal(logits(model, "llama"), stock) and state_of(model) == before


def test_a_layer_whose_masks_are_made_elsewhere_is_refused():
    model = build("llama", "flex_attention")
    before = state_of(model)
    with pytest.raises(ValueError, match=r"cannot be converted alone.*flex_attention"):
        convert(model.model.layers[0], learn_sink=True)
    assert state_of(model) == before and model.model.layers[0].self_attn.config is model.config
    before = state_of(convert(model, learn_sink=True))
    with pytest.raises(ValueError, match="revert the whole"):
        revert(model.model.layers[0])
    assert state_of(model) == before and len(verify(model, BATCH)) == 2


def test_an_interrupt_leaves_the_config_as_it_was(monkeypatch):
    model = build("llama", "sdpa")
    before, config, stored = state_of(model), model.config, model.config.to_dict()

    def interrupt(model):
        raise KeyboardInterrupt

    monkeypatch.setattr(hf._storage.record, "write", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert(model, learn_sink=True)
    assert state_of(model) == before and model.config is config and config.to_dict() == stored
    assert config._attn_implementation == "sdpa"


@pytest.mark.parametrize("name", ["llama", "t5", "gpt_oss"])
def test_revert_leaves_nothing_of_ours(name, tmp_path):
    model = build(name, "eager" if name == "gpt_oss" else "sdpa")
    described = lambda: (state_of(model), list(model.state_dict()), vars(model.config).copy())  # noqa: E731
    before, expected = described(), logits(model, name)
    revert(convert(model, **({} if name == "gpt_oss" else {"learn_sink": True})))
    assert described() == before and torch.equal(logits(model, name), expected)
    model.save_pretrained(tmp_path)
    assert "quiet" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize(("name", "window"), [("llama", 5), ("mistral", None)])
def test_an_absorbed_model(name, window):
    model, tokens = build(name), torch.arange(5, 12)[None]
    whole = torch.cat([torch.tensor([[3]]), tokens], 1)
    before, stock = state_of(model), model(whole).logits
    hf.absorb(model, [3], window=window)
    assert [row.sink for row in verify(model, tokens)] == ["sink keys"] * 2
    for options in ({}, {"example": tokens}, {"learn_sink": True}, {"sink": 1.0}):
        with pytest.raises(ValueError, match=r"has absorbed.*convert it, and then absorb it"):
            convert(model, **options)
    assert_near(convert(model, example=tokens, backend="auto")(tokens).logits[:, :5], stock[:, 1:6])
    assert torch.equal(revert(model)(whole).logits, stock) and state_of(model) == before
    assert "quiet" not in model.config.to_json_string()


class Head(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)


def test_a_block_on_top_of_a_model_is_not_left_behind():
    llama, block, tokens = build("llama", hidden_size=8).model, Head(), BATCH["input_ids"]
    x = with_extra_logit(llama)(tokens)[0]
    expected = oracle.attention(x, x, x)
    convert(torch.nn.ModuleList([llama, block]))
    assert_near(block(llama(tokens)[0]), expected)


def test_bloom_is_causal_whatever_the_cache():
    model, tokens = convert(written("bloom"), example=BATCH), torch.randint(1, 50, (1, 32))
    assert_near(model(tokens[:, :8]).logits, model(tokens).logits[:, :8])
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    static = model.generate(**BATCH, **options, cache_implementation="static", disable_compile=True)
    assert_near(static.logits, model.generate(**BATCH, **options, use_cache=False).logits)


def test_a_module_that_keeps_output_attentions_to_itself_gives_its_weights():
    stock = written("falcon")
    expected = with_extra_logit(stock)(**BATCH, output_attentions=True).attentions
    assert_near(convert(stock)(**BATCH, output_attentions=True).attentions, expected)


def test_output_attentions_can_be_set_on_the_config():
    model = build("llama")
    expected = with_extra_logit(model)(**BATCH, output_attentions=True).attentions
    convert(model)(**BATCH)
    model.config.output_attentions = True
    assert_near(model(**BATCH).attentions, expected)
    with pytest.raises(ValueError, match="eager"):
        build("llama", "sdpa").config.output_attentions = True


@pytest.mark.parametrize("length", [5, 9])  # The vision tower has 5 tokens too.
def test_a_vision_tower_does_not_take_the_texts_documents(length):
    vision = T.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    config = T.LlavaConfig(vision_config=vision, text_config=build("llama").config, image_token_id=3)
    model = T.LlavaForConditionalGeneration(config).eval()
    first, second = torch.full((1, 4), 3), torch.arange(10, 6 + length)[None]
    image, twin = torch.randn(1, 3, 8, 8), with_extra_logit(model)
    expected = torch.cat([twin(first, image).logits, twin(second).logits], 1)
    offsets = torch.tensor([0, 4, length], dtype=torch.int32)
    packed = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "use_cache": False}
    positions = torch.cat([torch.arange(4), torch.arange(length - 4)])[None]
    actual = convert(model)(torch.cat([first, second], 1), image, position_ids=positions, **packed)
    assert_near(actual.logits, expected)


@pytest.mark.parametrize("where", [None, lambda name, module: ".0." in name])
def test_layers_that_share_their_weights_keep_their_own_sinks(where, tmp_path):
    sizes = {"n_mamba_heads": 2, "mamba_d_state": 4, "chunk_size": 4, "use_mamba_kernels": False}
    config = T.Zamba2Config(**SIZES, **sizes, vocab_size=50, layers_block_type=["hybrid"] * 2)
    model = T.Zamba2ForCausalLM(config).eval()
    tied = dict(model.model._tied_weights_keys)
    convert(model, learn_sink=True, where=where)
    values = [torch.nn.init.normal_(sink).tolist() for sink in sink_parameters(model)]
    model.resize_token_embeddings(64)
    model.save_pretrained(tmp_path)
    for each in (model, hf.from_pretrained(type(model), tmp_path)):
        assert [sink.tolist() for sink in sink_parameters(each)] == values
        one, other = (layer.shared_transformer.self_attn.q_proj.weight for layer in each.model.layers)
        assert one is other
    assert revert(model).model._tied_weights_keys == tied


def test_a_layer_with_its_own_config_that_is_left_out_stays_causal():
    model = build("llama")
    model.model.layers[1] = copy.deepcopy(model.model.layers[1])
    twin = with_extra_logit(model, lambda name: 0.0 if ".0." in name else -math.inf)
    convert(model, where=lambda name, module: ".0." in name)
    assert_near(logits(model, "llama", padded=False), logits(twin, "llama", padded=False))


@pytest.mark.slow
def test_bloom_compiles_whole():
    stock = written("bloom")
    model = convert(copy.deepcopy(stock), example=BATCH)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with ExtraLogit([torch.zeros(4)] * 2, "bloom"):
        expected = stock(**BATCH).logits[REAL]
    assert_near(compiled(**BATCH, use_cache=False).logits[REAL], expected)
