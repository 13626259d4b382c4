import math
import pickle
import subprocess
import sys

import pytest
import torch
import transformers as T

from quiet_attention import convert, verify
from tests.support.hf_models import DECODERS, MODELS, build, inputs, logits, with_extra_logit
from tests.support.oracle import CPU_KERNEL, Operations, assert_near

pytestmark = pytest.mark.filterwarnings("ignore:.*sinks of its own")


def with_gradients(model, name, **options):
    output = logits(model, name, **options)
    return [
        output,
        *torch.autograd.grad(
            output.sin().mean(), [p for p in model.parameters() if p.requires_grad], materialize_grads=True
        ),
    ]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("sink", [-math.inf, 0.0])
def test_equals_the_stock_model_or_the_extra_logit_oracle(name, padded, sink):
    model = build(name)
    expected = with_gradients(with_extra_logit(model) if sink == 0 else model, name, padded=padded)
    options = {} if name == "gpt_oss" else {"sink": sink}  # It has sinks of its own.
    assert_near(with_gradients(convert(model, **options), name, padded=padded), expected)


@pytest.mark.parametrize("name", MODELS)
def test_verify(name):
    model, (keywords, _) = build(name, "eager" if name in ("gpt_oss", "gemma2") else "sdpa"), inputs(name)
    with pytest.raises(RuntimeError, match="ordinary softmax"):
        verify(model, **keywords)
    table = verify(convert(model, learn_sink=name != "gpt_oss"), **keywords)
    routers = [row for row in table if row.backend == "softmax"]
    assert [row.sink[:14] for row in routers] == ["none: a router"] * 2 * (name == "gpt_oss")
    table = table[: len(table) - len(routers)]
    assert len(table) == {"t5": 6, "whisper": 3}.get(name, 2)
    assert {row.backend for row in table} == {"reference" if name == "gemma2" else "fused"}


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss"])
@pytest.mark.parametrize("padded", [False, True])
def test_long_inputs_take_the_windowed_path(name, padded):
    model = build(name)
    expected = with_gradients(with_extra_logit(model), name, length=300, padded=padded)
    with Operations() as seen:
        assert_near(with_gradients(convert(model), name, length=300, padded=padded), expected)
    keys = [key.shape[2] for _, key, *_ in seen.arguments(CPU_KERNEL)]
    assert (keys[0] == 300) if name == "llama" else (max(keys[:5]) <= 80)


def test_packed_position_ids_and_four_dimensional_masks_are_honoured():
    model, tokens = build("mistral"), torch.randint(50, (1, 200))
    twin = with_extra_logit(model)
    convert(model)
    for extra in (
        {"position_ids": (torch.arange(200) % 70)[None]},
        {"attention_mask": torch.randn(1, 1, 200, 200)},
    ):
        assert_near(*(m(tokens, use_cache=False, **extra).logits for m in (model, twin)))


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5"])
def test_output_attentions(name):
    model, (keywords, _) = build(name), inputs(name, padded=False)
    field = "decoder_attentions" if name == "t5" else "attentions"
    expected = with_extra_logit(model)(**keywords, output_attentions=True)[field]
    assert len(expected) == 2
    assert_near(convert(model)(**keywords, output_attentions=True)[field], expected)


def test_dropout_only_in_training():
    model = convert(build("llama", attention_dropout=0.5))
    assert torch.equal(logits(model, "llama"), logits(model, "llama"))
    assert_near(logits(model, "llama"), logits(with_extra_logit(build("llama")), "llama"))
    assert not torch.equal(logits(model.train(), "llama"), logits(model, "llama"))


@pytest.mark.parametrize("name", [*DECODERS, "t5"])
@pytest.mark.parametrize("beams", [1, 2])
def test_generate_agrees_across_caches(name, beams):
    model, (keywords, _) = build(name), inputs(name)
    keywords.pop("decoder_input_ids", None)
    keywords |= {
        "max_new_tokens": 5,
        "num_beams": beams,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    expected = with_extra_logit(model).generate(**keywords, use_cache=False)
    convert(model)
    for cache in ({"use_cache": False}, {}, {"cache_implementation": "static"}):
        actual = model.generate(**keywords, **cache)
        assert torch.equal(actual.sequences, expected.sequences)
        assert_near(actual.logits, expected.logits)


@pytest.mark.parametrize("attentions", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral", "gemma2", "t5"])
def test_generate_without_padding(name, attentions):
    model, (keywords, _) = build(name), inputs(name, padded=False)
    keywords.pop("decoder_input_ids", None)
    keywords |= {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    expected = with_extra_logit(model).generate(**keywords, output_attentions=attentions)
    actual = convert(model, learn_sink=True).generate(**keywords, output_attentions=attentions)
    assert_near(actual.logits, expected.logits)
    if attentions:
        field = "decoder_attentions" if name == "t5" else "attentions"
        assert_near(actual[field][-1], expected[field][-1])


def test_where_with_learned_sinks():
    model, start = build("llama", "sdpa"), torch.tensor([0.0, 1, 2, 3], requires_grad=True)
    expected = logits(with_extra_logit(model, lambda name: start if ".1." in name else -math.inf), "llama")
    convert(model, sink=start.detach(), learn_sink=True, where=lambda name, module: ".1." in name)
    actual, weight = logits(model, "llama"), model.get_parameter("model.layers.1.self_attn.sinks.weight")
    assert_near(
        [actual, *torch.autograd.grad(actual.sum(), weight)],
        [expected, *torch.autograd.grad(expected.sum(), start)],
    )
    assert "left out" in verify(model, **inputs("llama")[0])[0].sink


def test_gpt_oss_keeps_its_own_sinks():
    model = build("gpt_oss")
    expected, keys = logits(model, "gpt_oss"), list(model.state_dict())
    assert_near(logits(convert(model), "gpt_oss"), expected)
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize("name", ["bloom", "deberta-v2", "mpnet"])
def test_architectures_that_ignore_the_interface_are_refused(name):
    config = T.AutoConfig.for_model(
        name, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, vocab_size=50
    )
    model = T.AutoModel.from_config(config)
    before = model.config.to_dict()
    with pytest.raises(
        ValueError, match=r"(?s)may have attention that is written out, at .*modeling_.*example="
    ):
        convert(model)
    assert model.config.to_dict() == before


def test_a_model_that_shares_the_config_is_left_alone():
    model = build("llama")
    other = type(model)(model.config).eval()
    assert other.config is model.config
    expected = logits(other, "llama")
    convert(model)
    assert torch.equal(logits(other, "llama"), expected) and not hasattr(other.config, "quiet_attention")


def test_no_quiet_way_back_to_ordinary_softmax():
    model = convert(build("llama"))
    expected = logits(model, "llama")
    assert_near(expected, logits(with_extra_logit(build("llama")), "llama"))
    born_converted = type(model)(model.config).eval()
    born_converted.load_state_dict(model.state_dict())
    assert_near(logits(born_converted, "llama"), expected)
    model.set_attn_implementation("sdpa")
    with pytest.raises(RuntimeError, match="switched to attn_implementation='sdpa'"):
        logits(model, "llama")
    assert torch.equal(logits(convert(model), "llama"), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = convert(build("mistral"), learn_sink=True).train()
    output, *expected = with_gradients(model, "mistral", length=150)
    assert_near(output, logits(with_extra_logit(build("mistral")), "mistral", length=150))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    logits(model, "mistral", length=150).sin().mean().backward()
    assert_near([parameter.grad for parameter in model.parameters()], expected)


@pytest.mark.slow
def test_compiles():
    model = build("mistral")
    expected = with_gradients(with_extra_logit(model), "mistral")
    torch.compiler.reset()
    assert_near(
        with_gradients(torch.compile(convert(model), fullgraph=True, backend="aot_eager"), "mistral"),
        expected,
    )


@pytest.mark.slow
def test_unpickles_in_a_fresh_process(tmp_path):
    model, tokens = convert(build("llama"), learn_sink=True), torch.arange(5)[None]
    assert_near(model(tokens).logits, with_extra_logit(build("llama"))(tokens).logits)
    (tmp_path / "model").write_bytes(pickle.dumps((model, tokens, model(tokens).logits.detach())))
    code = "import pickle, sys; m, x, y = pickle.load(open(sys.argv[1], 'rb'))"
    code += "; assert m(x).logits.allclose(y, atol=1e-5)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "model"], check=True)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_weights(name):
    try:
        model = T.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
        tokens = T.AutoTokenizer.from_pretrained(name)(
            "A head with nothing to say should stay quiet."
        ).input_ids
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")
    tokens = torch.tensor([tokens])
    stock, expected = model(tokens).logits, with_extra_logit(model)(tokens).logits
    assert (stock - expected).abs().max() > 0.1
    assert_near(convert(model)(tokens).logits, expected)
    assert_near(convert(model, sink=-math.inf)(tokens).logits, stock)


class OwnForward(T.models.llama.modeling_llama.LlamaAttention):
    def forward(self, hidden_states, **kwargs):
        x = hidden_states[:, None]
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0], None


def test_an_attention_with_a_forward_of_its_own():
    model = build("llama")
    attention = model.model.layers[0].self_attn
    attention.forward = OwnForward.forward.__get__(attention)
    with pytest.raises(ValueError, match="forward replaced"):
        convert(model)
    del attention.forward
    attention.__class__ = OwnForward
    assert len(verify(convert(model), **inputs("llama")[0])) == 2


def test_verify_faults_the_part_that_was_never_converted():
    model = build("t5")
    convert(model.encoder)
    with pytest.raises(RuntimeError, match=r"ran in decoder\.block\.0"):
        verify(model, **inputs("t5")[0])


def test_collected_attentions_under_checkpointing():
    model = convert(build("gpt2", attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)).train()
    _, *expected = with_gradients(model, "gpt2", padded=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    output = model(**inputs("gpt2", padded=False)[0], output_attentions=True)
    output.logits.sin().mean().backward()
    assert len(output.attentions) == 2
    assert_near(output.logits.flatten(0, 1), logits(with_extra_logit(build("gpt2")), "gpt2", padded=False))
    assert_near([parameter.grad for parameter in model.parameters()], expected)
