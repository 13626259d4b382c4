"""What users stored with earlier releases still opens, and computes the same. The samples never change."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from quiet_attention import QuietAttention, convert, verify
from tests.support import oracle
from tests.support.blocks import Attention
from tests.support.modules import by_oracle, zero_key_twin
from tests.support.oracle import assert_near
from tests.support.written import Routed, Written, stack, with_oracle

PICKLES = Path(__file__).parent / "stored" / "pickles_v1"
PICKLES_2 = PICKLES.with_name("pickles_v2")
SINKS = torch.tensor([0.5, 2.0])


def load(name, folder=PICKLES):
    return torch.load(folder / f"{name}.pt", weights_only=False)


def test_softmax1():
    x = torch.randn(3, 4, 5, dtype=torch.float64)
    assert_near(load("softmax1")(x), oracle.softmax1(x, 1))


def test_a_module_and_its_state_dict():
    x = torch.randn(2, 6, 8, dtype=torch.float64)
    built = QuietAttention(8, 2, batch_first=True, learn_sink=True, window=(2, 1)).double()
    built.load_state_dict(load("quiet_attention_state_dict"))
    pickled = load("quiet_attention")
    expected = by_oracle(pickled, x, sink=torch.tensor([1.0, 1.5]), window=(2, 1))
    for module in (pickled, built):
        assert_near(module(x, x, x, need_weights=False)[0], expected)
    pickled.reset_parameters()
    assert pickled.sinks.weight.tolist() == SINKS.tolist()


def test_a_converted_encoder_stays_off_the_fast_path():
    model, x = load("encoder"), torch.randn(2, 5, 8, dtype=torch.float64)
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), 2)
    stock.double().load_state_dict(model.state_dict())
    with torch.no_grad():
        assert_near(model(x), zero_key_twin(stock)(x))


def test_converted_blocks():
    model, x = load("blocks"), torch.randn(2, 5, 8, dtype=torch.float64)
    expected = x
    for block in model:
        attended = oracle.attention(*block.heads(expected), is_causal=True, sink=SINKS)
        expected = expected + attended.transpose(1, 2).flatten(2)
    assert_near(model(x), expected)
    verify(model, x)


def test_a_hugging_face_model():
    pytest.importorskip("transformers")
    from tests.support.hf_models import with_extra_logit

    model, tokens = load("llama"), torch.arange(7)[None]
    assert_near(model(tokens).logits, with_extra_logit(stock_llama(model), SINKS)(tokens).logits)


def _sizes(config):
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return {name: getattr(config, name) for name in (*names.split(), "vocab_size")}


@pytest.mark.slow
def test_a_hugging_face_pickle_needs_no_import_first():
    pytest.importorskip("transformers")
    code = (
        f"import torch; model = torch.load({str(PICKLES / 'llama.pt')!r}, weights_only=False)\n"
        "model(torch.arange(3)[None]).logits.sum().backward()\n"
        "assert model.model.layers[0].self_attn.sinks.weight.grad.abs().min() > 0"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_model_that_was_converted_with_an_example():
    model, x = load("example", PICKLES_2), torch.randn(3, 5, 8, dtype=torch.float64)
    assert_near(model(x), with_oracle(stack(Routed(), Written("(b h)")), model, SINKS)(x))


def stock_llama(model):
    import transformers

    config = transformers.LlamaConfig(**_sizes(model.config), head_dim=model.config.head_dim)
    stock = transformers.LlamaForCausalLM(config).eval()
    stock.load_state_dict({name: x for name, x in model.state_dict().items() if "sink" not in name})
    return stock


def test_an_absorbed_model():
    pytest.importorskip("transformers")
    model, text = load("absorbed", PICKLES_2), torch.arange(10, 19)[None]
    expected = stock_llama(model).double()(torch.cat([torch.tensor([[1]]), text], 1)).logits[:, 1:]
    assert_near(model(text).logits, expected)


def test_a_windowed_model():
    """With one layer, a query computes what it would with only its window of 3 behind the prefix."""
    pytest.importorskip("transformers")
    model = load("windowed", PICKLES_2)
    expected = stock_llama(model).double()(torch.tensor([[1, 7, 16, 17, 18]])).logits[:, -1]
    assert_near(model(torch.arange(10, 19)[None]).logits[:, -1], expected)


def test_sinks_in_half_precision_come_back_in_float32():
    weight = load("half_sinks", PICKLES_2).weight
    assert weight.dtype == torch.float32 and weight.tolist() == SINKS.tolist()


def test_a_block_and_a_module_that_have_yet_to_see_a_bias():
    (layers, block), x = load("converted", PICKLES.with_name("pickles_v3")), torch.randn(2, 5, 8).double()
    attention = layers.layers[0].self_attn
    assert_near(attention(x, x, x)[0], by_oracle(attention, x, sink=1.0))
    attended = oracle.attention(*block.heads(x), is_causal=True, sink=1.0)
    assert_near(block(x), x + attended.transpose(1, 2).flatten(2))


IN_0_3_AND_0_4 = pytest.mark.parametrize(
    "folder", [PICKLES.with_name(f"pickles_v{n}") for n in (4, 5)], ids=lambda path: path.name
)
BLOCKS = {
    "sdpa": (lambda: stack(Attention(), Attention()), True),
    "written": (lambda: stack(Written(), Written("(h b)")), False),
    "mixed": (lambda: stack(Routed(), Written("(b h)")), True),
}


@IN_0_3_AND_0_4
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_of_each_kind_and_their_state_dicts(name, folder):
    (make, learns), x = BLOCKS[name], torch.randn(3, 6, 8, dtype=torch.float64)
    pickled, built = load(name, folder), convert(make(), example=x, sink=SINKS, learn_sink=learns)
    built.load_state_dict(load(f"{name}_state_dict", folder))
    expected = with_oracle(make(), pickled, SINKS)(x)
    if name == "sdpa":
        expected = x
        for block in pickled:
            attended = oracle.attention(*block.heads(expected), is_causal=True, sink=SINKS)
            expected = expected + attended.transpose(1, 2).flatten(2)
    assert_near([pickled(x), built(x)], [expected, expected])


@pytest.mark.parametrize(("name", "prefix", "window"), [("absorbed", [1], None), ("windowed", [1, 7], 3)])
@IN_0_3_AND_0_4
def test_absorbed_models_and_their_state_dicts(name, prefix, window, folder):
    pytest.importorskip("transformers")
    from quiet_attention import hf

    pickled, text = load(name, folder), list(range(10, 19))
    built = hf.absorb(type(pickled)(stock_llama(pickled).config).eval(), prefix, window=window)
    built.load_state_dict(load(f"{name}_state_dict", folder))
    expected = stock_llama(pickled).double()(torch.tensor([prefix + text[-(window or 9) :]])).logits[:, -1]
    for model in (pickled, built):
        assert_near(model(torch.tensor([text])).logits[:, -1], expected)
    if window:  # The cache holds the first six tokens.
        cache = load("windowed_cache", folder)
        assert_near(pickled(torch.tensor([text[6:]]), cache=cache).logits[:, -1], expected)


def test_an_absorbed_model_whose_parts_notice_a_load():
    pytest.importorskip("transformers")
    model, text = load("absorbed", PICKLES.with_name("pickles_v6")), torch.arange(10, 19)[None]
    expected = stock_llama(model).double()(torch.cat([torch.tensor([[1]]), text], 1)).logits[:, 1:]
    assert_near(model(text).logits, expected)
    model.model.embed_tokens.load_state_dict({"weight": model.model.embed_tokens.weight + 0.01})
    with pytest.raises(ValueError, match="without their sink_keys"):
        model(text)


@IN_0_3_AND_0_4
def test_a_cache_with_a_window_and_padding(folder):
    attention, cache, x, padding = load("cache", folder).values()
    new, bias = x[:, 5:], torch.zeros(2, 1, 1, 7).masked_fill(padding[:, None, None], -torch.inf)
    expected = by_oracle(attention, x, attn_mask=bias, sink=1.0, window=(3, 0))
    assert_near(attention(new, new, new, is_causal=True, cache=cache)[0], expected[:, 5:])
