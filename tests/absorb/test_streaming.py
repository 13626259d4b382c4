"""`absorb(window=n)`."""

import copy

import pytest
import torch
import transformers as T

from quiet_attention import convert, hf
from tests.support.absorbed import START, after, in_steps, pair, text
from tests.support.hf_models import CACHE, DECODER, build
from tests.support.oracle import assert_near

PREFIX = [START, 9]


def near(actual, expected):
    assert_near(actual, expected, torch.float32)


def cache_of(output):
    return next(x for x in output.values() if isinstance(x, T.Cache))


ROTARY = {
    "llama": {},
    "cohere": {},  # neighbouring columns turn together
    "gpt_neox": {"rotary_pct": 0.5},  # half of the columns turn
    "gemma3_text": {"layer_types": ["sliding_attention"], "sliding_window": 64},  # frequencies by layer type
    "gpt_oss": {"layer_types": ["full_attention"], "num_local_experts": 4},  # scaled, with sinks of its own
}


@pytest.mark.parametrize(("name", "window"), [*((name, 4) for name in ROTARY), ("llama", 1)])
def test_each_step_equals_the_stock_model_on_the_prefix_and_the_window(name, window):
    """With one layer a key depends on its own token alone, so the two must agree."""
    config = T.AutoConfig.for_model(name, **{**DECODER, "num_hidden_layers": 1, **ROTARY[name]})
    config.initializer_range = 0.2
    model = T.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    ids = text(length=10)
    expected = [after(model, PREFIX, ids[:, max(0, i + 1 - window) : i + 1])[:, -1] for i in range(10)]
    near(hf.absorb(model, PREFIX, window=window)(ids).logits, torch.stack(expected, 1).double())


def test_learned_positions_take_a_window_and_keep_their_numbers():
    stock, model = pair("gpt2", window=3)
    ids, index = text(), torch.arange(10)
    distance = index[:, None] - index
    mask = torch.where((distance >= 0) & ((distance < 3) | (index == 0)), 0.0, -torch.inf).double()
    whole = torch.cat([torch.full((2, 1), START), ids], 1)
    near(model(ids).logits, stock(whole, attention_mask=mask[None, None]).logits[:, 1:])


@pytest.mark.parametrize("start", [10**5, 2**24 + 1, 2**40])
def test_no_position_is_too_far(start):
    _, model = pair("llama", window=4)
    logits = [model(text(), position_ids=torch.arange(9)[None] + x).logits for x in (3, start)]
    near(logits[1], logits[0].double())


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generate_keeps_the_cache_bounded(name):
    _, model = pair(name, PREFIX, window=6, max_position_embeddings=16)
    ids, real = text(length=8), (torch.arange(8) >= torch.tensor([[0], [3]])).long()
    options = {"attention_mask": real, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(ids, max_new_tokens=12, **options)
    assert [layer.keys.shape[2] for layer in cache_of(output).layers] == [5, 5]
    expected = torch.cat(
        [model(x, use_cache=False).logits[:, -13:-1] for x in (output[0][:1], output[0][1:, 3:])]
    )
    near(torch.stack(output.logits, 1), expected.double())
    for cache in ({"cache_implementation": "static"}, {"prefill_chunk_size": 3}):
        near(
            torch.stack(model.generate(ids, max_new_tokens=4, **options, **cache).logits, 1),
            expected[:, :4].double(),
        )


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_assisted_generation_rolls_a_bounded_cache_back(name):
    (_, model), (_, other) = (
        pair(name, PREFIX, window=6),
        pair("llama", PREFIX, window=4, num_hidden_layers=1),
    )
    other.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    ids = text(length=4)[:1].repeat(1, 2)
    expected = model.generate(ids, max_new_tokens=12, use_cache=False)
    assert torch.equal(model.generate(ids, max_new_tokens=12, prompt_lookup_num_tokens=3), expected)
    assert torch.equal(model.generate(ids, max_new_tokens=12, assistant_model=other), expected)


@pytest.mark.parametrize("cache", [lambda: None, T.DynamicCache])
def test_reading_in_chunks(cache):
    _, model = pair("llama", window=4)
    ids, cache, logits = text(length=15), cache(), []
    for chunk in ids.split(5, 1):
        output = model(chunk, **{CACHE: cache})
        cache = cache_of(output)
        logits.append(output.logits)
        assert [layer.keys.shape[2] for layer in cache.layers] == [3, 3]
    near(torch.cat(logits, 1), model(ids, use_cache=False).logits.double())


def test_a_ready_made_mask_and_eager_attention_keep_the_window():
    _, model = pair("llama", window=4)
    expected = model(text()).logits.double()
    causal = torch.ones(1, 1, 9, 9, dtype=torch.bool).tril()
    for mask in (causal, *(torch.where(causal, 0.0, fill) for fill in (-torch.inf, -1e9, -1e4))):
        near(model(text(), attention_mask=mask).logits, expected)
    model.set_attn_implementation("eager")
    near(model(text()).logits, expected)


def test_frequencies_that_change_with_the_length_allow_no_window():
    options = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}}
    with pytest.raises(ValueError, match="no window"):
        hf.absorb(build("llama", **options), window=4)
    stock, model = pair("llama", max_position_embeddings=16, **options)
    near(model(text(length=30)).logits, after(stock, [START], text(length=30)))


@pytest.mark.parametrize("sizes", [[22], [9, 6, 1, 1, 5], [2, 3, 17]])
def test_padding_between_the_tokens_takes_no_place_in_the_window(sizes):
    _, model = pair("llama", window=5)
    ids, real = text(length=22), torch.ones(2, 22, dtype=torch.bool)
    ids[0, 0], real[0, 7:12], real[1, :2], real[1, 18:20] = START, False, False, False
    expected = torch.cat([model(x[keep][None]).logits[0] for x, keep in zip(ids, real, strict=True)])
    for cache in (T.DynamicCache(), T.StaticCache(model.config, 22)):
        with torch.no_grad():
            near(in_steps(model, ids, real, sizes, cache)[real], expected.double())


def test_padding_that_a_full_cache_had_no_warning_of_is_refused():
    _, model = pair("llama", window=4)
    with pytest.raises(RuntimeError, match="has dropped keys"):
        in_steps(model, text(1, 8), (torch.arange(8) != 6)[None], [6, 1, 1], T.DynamicCache())


def test_the_window_is_no_part_of_a_stock_config():
    stock, model = pair("llama", window=2)
    config = copy.deepcopy(model.config)
    del config.quiet_attention
    twin = T.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    twin.load_state_dict(stock.state_dict())
    assert torch.equal(*(x.generate(text(), max_new_tokens=5) for x in (twin, stock)))
    near(convert(twin, sink=-torch.inf)(text()).logits, stock(text()).logits)


def test_another_window_keeps_the_keys_that_the_model_was_trained_around():
    _, model = pair("llama", PREFIX, num_hidden_layers=1)
    ids = torch.cat([torch.tensor([PREFIX]), text(1)], 1)
    model(ids, labels=ids).loss.backward()
    torch.optim.Adam(model.parameters(), lr=0.1).step()
    expected, last = model(ids).logits.double(), model(ids[:, -3:]).logits[:, -1].double()
    near(hf.absorb(model, window=3)(ids).logits[:, -1], last)
    near(hf.absorb(model, PREFIX)(ids).logits, expected)
