"""An absorbed model against the stock model that is given the prefix as input."""

import copy
import json
import pickle

import pytest
import tokenizers
import torch
import transformers as T

from quiet_attention import convert, diagnostics, hf
from quiet_attention.hf._absorb import hooks
from quiet_attention.hf._absorb import record as absorbed_record
from tests.support.absorbed import START, after, in_steps, pair, text
from tests.support.hf_models import CACHE, DECODER, DECODERS, build, with_extra_logit
from tests.support.oracle import assert_near

PREFIX = [START, 9, 4]


def near(actual, expected):
    assert_near(actual, expected, torch.float32)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("prefix", [None, PREFIX])
def test_equals_the_stock_model_behind_the_prefix(name, prefix):
    stock, model = pair(name, prefix)
    ids, prefix = text(), prefix or [START]
    expected = after(stock, prefix, ids)
    assert (stock(ids).logits - expected).abs().max() > 0.01
    assert model.absorbed.prefix == tuple(prefix)
    near(model(ids).logits, expected)
    near(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, expected)


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral"])
def test_each_row_follows_the_prefix_however_it_is_padded_or_packed(name):
    stock, model = pair(name, PREFIX)
    ids = text()
    alone = torch.cat([after(stock, PREFIX, ids[:1, :6])[0], after(stock, PREFIX, ids[1:, 3:])[0]])
    real = torch.stack([torch.arange(9) < 6, torch.arange(9) >= 3])
    near(model(ids.masked_fill(~real, START), attention_mask=real.long()).logits[real], alone)

    packed, positions, offsets = ids[real][None], (torch.arange(12) % 6)[None], torch.tensor([0, 6, 12])
    near(model(packed, position_ids=positions, use_cache=False).logits[0], alone)
    for given in (positions, None):
        near(model(packed, position_ids=given, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits[0], alone)

    cache, whole = T.StaticCache(model.config, 12), torch.nn.functional.pad(real, (0, 3))
    with torch.no_grad():  # a mask as long as the static cache
        steps = [model(x, attention_mask=whole, **{CACHE: cache}).logits for x in ids.split([5, 3, 1], 1)]
    near(torch.cat(steps, 1)[real], alone)


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("beams", [1, 2])
def test_generate(name, beams):
    stock, model = pair(name, PREFIX)
    ids = text(length=3)
    options = {
        "max_new_tokens": 4,
        "num_beams": beams,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    whole = torch.tensor([[*PREFIX, *ids[0]], [0, 0, *PREFIX, ids[1, 2]]])
    expected = stock.float().generate(whole, attention_mask=(whole != 0).long(), **options)
    ids[1, :2] = START  # GPT-2 pads with its start token
    for cache in ({"use_cache": False}, {}, {"cache_implementation": "static"}):
        actual = model.generate(ids, attention_mask=(ids != START).long(), **options, **cache)
        assert torch.equal(actual.sequences[:, 3:], expected.sequences[:, 6:])
        near(actual.logits, expected.logits)


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_the_weights_are_those_of_the_text(name):
    stock, model = pair(name)
    ids = text()
    expected = stock(torch.cat([torch.full((2, 1), START), ids], 1), output_attentions=True).attentions
    near(model(ids, output_attentions=True).attentions, [x[:, :, 1:, 1:] for x in expected])


def test_a_softmax1_model_keeps_its_sink():
    model = build("llama", bos_token_id=START)
    expected = after(with_extra_logit(model).double(), [START], text())
    near(hf.absorb(convert(model, learn_sink=True))(text()).logits, expected)


@pytest.mark.parametrize("arguments", [{}, {"sink": 0.0}])
def test_converting_after_absorbing_is_refused(arguments):
    with pytest.raises(ValueError, match=r"no effect on the keys.*convert it, and then absorb it"):
        convert(pair("llama")[1], **arguments)


@pytest.mark.filterwarnings("error")
def test_an_absorbed_model_takes_another_back_end():
    stock, model = pair("llama")
    near(convert(model, backend="reference")(text()).logits, after(stock, [START], text()))


def test_a_base_model_and_a_head_that_pools():
    stock, _ = pair("llama")
    expected = stock.model(torch.cat([torch.full((2, 1), START), text()], 1))[0][:, 1:]
    near(hf.absorb(build("llama", bos_token_id=START).model)(text())[0], expected)
    classifier = T.LlamaForSequenceClassification(copy.deepcopy(stock.config)).eval()
    classifier.model.load_state_dict(stock.model.state_dict())
    near(hf.absorb(classifier)(text()).logits, expected[:, -1] @ classifier.score.weight.double().T)


def test_learned_positions_say_where_they_end():
    stock, model = pair("gpt2", PREFIX, n_positions=20)
    ids = text(length=17)
    near(model(ids).logits, after(stock, PREFIX, ids))
    for cache in (None, "static"):
        with pytest.raises(ValueError, match=r"at most 17 tokens.*end at 20"):
            model.generate(ids, max_new_tokens=2, cache_implementation=cache)


def test_going_around_the_decoders_hook_raises():
    _, model = pair("llama")
    with pytest.raises(RuntimeError, match="call the model"):
        model.model.forward(text())


def test_copies_and_moves():
    stock, model = pair("llama", window=20)
    expected = after(stock, [START], text())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).double()):
        near(twin(text()).logits, expected)
    assert all(x.is_meta for x in model.to("meta").state_dict().values())
    assert model(text().to("meta")).logits.shape == expected.shape


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_as_the_stock_model_does(dtype):
    stock, model = pair("llama", window=20)
    expected = after(stock, [START], text())
    rounding = (after(stock.to(dtype), [START], text()) - expected).norm()
    with torch.autocast("cpu", dtype):
        mixed = model(text()).logits
    for logits in (mixed, model.to(dtype)(text()).logits, hf.absorb(stock, window=20)(text()).logits):
        assert (logits - expected).norm() < 2 * rounding


def test_it_leaves_the_training_mode_and_can_be_trained():
    model = build("gpt2", bos_token_id=START).train()
    with torch.inference_mode():
        hf.absorb(model)
    assert all(module.training for module in model.modules())
    model(text(), labels=text()).loss.backward()
    assert model.transformer.wpe.weight.grad.abs().sum(1)[:3].sign().tolist() == [0, 1, 1]


def test_batches_add_the_tokens_that_still_have_outliers():
    def first_of_each(module, args, output):
        """As in a model that puts outliers on its first full stop and its first line break."""
        first = sum((args[0] == id) & ((args[0] == id).cumsum(1) == 1) for id in (7, 8))
        return output + 100.0 * first[..., None]

    def chosen(*batches):
        model = build("llama", bos_token_id=START)
        model.model.embed_tokens.register_forward_hook(first_of_each)
        return hf.absorb(model, batches=iter(batches)).absorbed.prefix

    plain, ids = torch.arange(10, 19)[None], torch.tensor([[START, 20, 7, 21, 7, 22, 23, 8, 24]] * 2)
    assert chosen(plain) == (START,)
    assert chosen(plain, ids) == (START, 7, 8)
    assert chosen({"input_ids": ids.flip(1), "attention_mask": (torch.arange(9) > 1).expand(2, 9)}) == (
        START,
        7,
    )


def test_lora_trains_and_merges():
    peft = pytest.importorskip("peft")
    stock, model = pair("llama")
    keys = model.model.layers[1].self_attn.sink_keys.key.clone()
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    near(tuned(text()).logits, after(stock, [START], text()))
    tuned.gradient_checkpointing_enable()
    optimizer, losses = torch.optim.SGD(tuned.train().parameters(), lr=0.1), []
    for _ in range(2):
        losses.append(tuned(text(), labels=text()).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[1] < losses[0]
    expected = tuned.eval()(text()).logits
    near(tuned.merge_and_unload()(text()).logits, expected)
    assert torch.equal(model.model.layers[1].self_attn.sink_keys.key, keys)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantizing_leaves_the_keys_alone_and_must_come_second():
    stock, model = pair("llama")
    quantized = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    keys = {name: x for name, x in model.state_dict().items() if "sink_keys" in name}
    assert len(keys) == 5 and all(torch.equal(quantized.get_buffer(name), x) for name, x in keys.items())
    expected = after(stock, [START], text())
    assert 0 < (quantized(text()).logits - expected).norm() < 0.3 * (stock(text()).logits - expected).norm()
    with pytest.raises(ValueError, match="absorb first, then quantize"):
        hf.absorb(torch.ao.quantization.quantize_dynamic(stock.float(), {torch.nn.Linear}))


@pytest.mark.slow
def test_torchao_quantizes_it():
    torchao = pytest.importorskip("torchao.quantization")
    stock, model = pair("llama")
    key, expected = model.model.layers[1].self_attn.sink_keys.key.clone(), after(stock, [START], text())
    torchao.quantize_(model, torchao.Int8DynamicActivationInt8WeightConfig())
    assert torch.equal(model.model.layers[1].self_attn.sink_keys.key, key)
    with torch.no_grad():
        assert (
            1e-3 < (model(text()).logits - expected).norm() < 0.3 * (stock(text()).logits - expected).norm()
        )


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_diagnostics_count_the_stored_keys_as_abstention(name):
    stock, model = pair(name)
    whole = torch.cat([torch.full((2, 1), START), text()], 1)
    expected = stock(whole, output_attentions=True).attentions[1][:, :, 1:, 0].mean((0, 2))
    near(
        torch.tensor(diagnostics.measure(model, [text()]).heads["model.layers.1.self_attn"]["abstention"]),
        expected,
    )


@pytest.mark.slow
def test_compiles():
    _, model = pair("gemma2", PREFIX, window=6)
    torch.compiler.reset()
    compiled, ids = torch.compile(model, fullgraph=True, backend="aot_eager"), text()
    with torch.no_grad():
        near(compiled(ids).logits, model(ids).logits)
        ids[0, :3] = torch.tensor(PREFIX)
        near(compiled(ids).logits, model(ids).logits)
        ids[0, 1] = START
        with pytest.raises(RuntimeError, match="pass the whole conversation"):
            compiled(ids)


@pytest.mark.pretrained
def test_real_weights():
    try:
        model = T.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False)
    except OSError as error:
        pytest.skip(f"distilgpt2 could not be downloaded: {error}")
    ids = torch.tensor([[220, 32, 1182, 351, 2147, 284, 910, 815, 2652, 5897, 13]])  # A space comes first.
    stock = model(ids, output_hidden_states=True)
    absorbed = hf.absorb(model)(ids, output_hidden_states=True)
    near(absorbed.logits, stock.logits)
    near(model(ids[:, 1:]).logits, stock.logits[:, 1:])
    assert absorbed.hidden_states[3].abs().max() < 0.1 * stock.hidden_states[3].abs().max()


def test_the_description_rebuilds_it():
    stock, model = pair("gemma2", PREFIX, window=20)
    blank = convert(build("gemma2"), sink=-torch.inf)
    assert absorbed_record.describe_prefix(blank) is None
    description = json.loads(json.dumps(absorbed_record.describe_prefix(model)))
    for key, value in [("prefix", []), ("window", "8"), ("layers", description["layers"][:1])]:
        with pytest.raises(ValueError, match=f"absorbed.{key} must"):
            absorbed_record.rebuild(blank, {**description, key: value})
    absorbed_record.rebuild(blank, description)
    blank.load_state_dict(model.state_dict())
    near(blank(text()).logits, after(stock, PREFIX, text()))
    assert torch.equal(blank(text(length=30)).logits, model(text(length=30)).logits)

    hooks.release(blank)
    near(blank(text(length=30)).logits, stock(text(length=30)).logits)
    assert list(blank.state_dict()) == list(stock.state_dict())


def tiny(name, **options):
    config = T.AutoConfig.for_model(name, **{**DECODER, "bos_token_id": START, **options})
    return T.AutoModelForCausalLM.from_config(config).eval()


def shifts_tokens():
    """Each position is also given the one before it, which no key and value can stand in for."""
    model = build("llama", sliding_window=3)  # Absorbing clears this setting, and must put it back.
    model.model.norm.register_forward_hook(lambda _, __, x: x + 0.01 * x.roll(1, 1))
    return model


DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
REFUSED = {
    "start token reads the text": lambda: build("bert"),
    "has an encoder": lambda: build("t5"),
    "BloomAttention. may have attention that is written out": lambda: tiny("bloom"),
    "recurrent or convolution": lambda: tiny("lfm2", layer_types=["conv", "full_attention"]),
    "do not pass keywords down": lambda: tiny("stablelm"),
    "such as chunks": lambda: tiny("llama4_text", intermediate_size_mlp=32, num_local_experts=2),
    "change with the length": lambda: build("llama", rope_parameters=DYNAMIC),
    "on a probe, its outputs moved": shifts_tokens,
    "its outputs moved": lambda: convert(shifts_tokens()),
    "already is": lambda: pair("llama")[1],
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refused_model_is_left_as_it_was(reason):
    model = REFUSED[reason]()
    ids = {"input_ids": text(), **({"decoder_input_ids": text()} if model.config.is_encoder_decoder else {})}

    def state():
        hooks = [(len(x._forward_pre_hooks), len(x._forward_hooks), *vars(x)) for x in model.modules()]
        return hooks, list(model.state_dict()), model.config.to_dict(), model(**ids).logits.tolist()

    before = state()
    with pytest.raises(ValueError, match=f"(?s)cannot be absorbed: .*{reason}"):
        hf.absorb(model, PREFIX)
    assert state() == before


@pytest.mark.parametrize("stray", [3, 20])
@torch.no_grad()
def test_a_window_that_llama_ignores_drops_no_keys(stray, tmp_path):
    (stock, model), ids = pair("llama", sliding_window=stray), text(length=30)
    model.save_pretrained(tmp_path)
    for x in (model, T.AutoModelForCausalLM.from_pretrained(tmp_path)):
        for cache in (T.DynamicCache(config=x.config), T.StaticCache(x.config, 30)):
            near(in_steps(x, ids, None, [28, 1, 1], cache), after(stock, [START], ids))


def test_the_real_reason_comes_first():
    with pytest.raises(ValueError, match="it is an encoder"):
        hf.absorb(build("bert", bos_token_id=None, eos_token_id=None))
    with pytest.raises(TypeError, match="must be a transformers model, got Linear: absorbing needs"):
        hf.absorb(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="absorb before you wrap it"):
        hf.absorb(torch.nn.Sequential(build("llama")))


@pytest.mark.parametrize(
    ("adds", "template", "expected"),
    [
        (True, "[CHAT] {{ messages[0].content }}", "[BOS]"),
        (False, "[CHAT] {{ messages[0].content }}", "[CHAT]"),
        (False, "{{ messages[0].content }} [CHAT]", "Ġ"),
        (False, None, "Ġ"),
    ],
)
def test_the_default_prefix_is_what_the_models_own_input_begins_with(adds, template, expected, tmp_path):
    words = ["[END]", "[CONFIG]", "[BOS]", "[CHAT]", *"ĠYes1."]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: id for id, word in enumerate(words)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(words[:4])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="[BOS] $A" if adds else "$A [END]", special_tokens=[("[END]", 0), ("[BOS]", 2)]
    )
    build("llama", bos_token_id=1, num_hidden_layers=1).save_pretrained(tmp_path)
    assert hf.absorb(T.LlamaForCausalLM.from_pretrained(tmp_path)).absorbed.prefix == (1,)
    T.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(tmp_path)
    assert hf.absorb(T.LlamaForCausalLM.from_pretrained(tmp_path)).absorbed.prefix == (words.index(expected),)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prefix": "<s>"}, TypeError, "prefix must be a list or a tensor of token ids, got '<s>'"),
        ({"prefix": torch.ones(2)}, TypeError, "prefix must be"),
        ({"prefix": []}, ValueError, "one or more token ids"),
        ({"prefix": [50]}, ValueError, r"from 0 to 49, got \[50\]"),
        ({"prefix": None}, ValueError, "names no start token"),
        ({"window": 0}, ValueError, "window must be at least 1, got 0"),
        ({"window": 2.5}, TypeError, "window"),
        ({"batches": []}, ValueError, "batches must hold"),
        ({"batches": ["some text"]}, TypeError, "batch"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        hf.absorb(build("llama", bos_token_id=None), **{"prefix": [START], **arguments})
