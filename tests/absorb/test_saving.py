"""An absorbed model must come back computing what the stock model computes behind the prefix."""

import copy
import functools
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as T

from quiet_attention import convert, hf
from tests.support.hf_models import DECODER, build
from tests.support.oracle import assert_near
from tests.support.saved import editing, train, with_lora

load = T.AutoModelForCausalLM.from_pretrained
PREFIX, TEXT = [1, 7], torch.arange(10, 19)[None]
WHOLE = torch.cat([torch.tensor([PREFIX]), TEXT], 1)
TESTS = Path(__file__).parents[1]


def behind_the_prefix(stock):
    return stock.double()(WHOLE).logits[:, len(PREFIX) :]


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_two_rounds(name, tmp_path):
    model = hf.absorb(build(name), PREFIX)
    for round_ in "12":
        model.save_pretrained(tmp_path / round_, max_shard_size="20KB")
        model = load(tmp_path / round_)
    assert model.absorbed.prefix == tuple(PREFIX)
    assert_near(model(TEXT).logits, behind_the_prefix(build(name)))
    assert_near(model(WHOLE).logits, build(name).double()(WHOLE).logits)
    assert_near(T.AutoModel.from_pretrained(tmp_path / "2")(TEXT)[0], model.base_model(TEXT)[0])


def test_a_window_comes_back(tmp_path):
    """With one layer, a windowed query computes what it would with only its window behind the prefix."""
    hf.absorb(build("llama", num_hidden_layers=1), PREFIX, window=3).save_pretrained(tmp_path)
    short = torch.cat([torch.tensor([PREFIX]), TEXT[:, -3:]], 1)
    expected = build("llama", num_hidden_layers=1).double()(short).logits[:, -1]
    assert_near(load(tmp_path)(TEXT).logits[:, -1], expected)


@pytest.fixture(scope="module")
def absorbed():
    return hf.absorb(build("llama"), PREFIX)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda record: record.pop("absorbed"), "converted differently"),
        (lambda record: record.update(absorbed=None), "absorbed must be an object"),
        (lambda record: record["absorbed"].pop("window"), "absorbed.window is missing"),
        (lambda record: record["absorbed"].update(window=4), r"layers\[0\].window must be"),
        (lambda record: record["absorbed"].update(windw=4), "absorbed.windw is not a key"),
        (lambda record: record["absorbed"]["layers"][1].update(spam=4), r"layers\[1\].spam is not a key"),
        (lambda record: record["absorbed"].update(prefix=[1, 50]), "absorbed.prefix must be .* 0 to 49"),
        (lambda record: record["absorbed"].update(given=3), "absorbed.given must be within"),
    ],
)
def test_a_damaged_record_is_refused(absorbed, spoil, message, tmp_path):
    absorbed.save_pretrained(tmp_path)
    with editing(tmp_path / "config.json") as config:
        spoil(config["quiet_attention"])
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_other_rotary_settings_are_refused(absorbed, tmp_path):
    absorbed.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="rope_parameters must be those that the absorbed keys"):
        load(tmp_path, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0})


def stock_twin(model):
    config = T.LlamaConfig(**{x: getattr(model.config, x) for x in (*DECODER, "rms_norm_eps")})
    twin = T.LlamaForCausalLM(config)
    twin.load_state_dict({name: x for name, x in model.state_dict().items() if "sink" not in name})
    return twin.double()


OLD = {
    "folder": lambda: load(TESTS / "hf/format_v2/absorbed"),
    "pickle": lambda: torch.load(TESTS / "stored/pickles_v2/absorbed.pt", weights_only=False),
    "windowed pickle": lambda: torch.load(TESTS / "stored/pickles_v2/windowed.pt", weights_only=False),
}


@pytest.mark.parametrize("kind", OLD)
def test_what_format_2_stored_takes_ordinary_input(kind, tmp_path):
    """It does not say whether the prefix was searched for, so the first token may stand for all of it."""
    model = OLD[kind]()
    assert (kind == "folder") == any(name.endswith("sink_keys.states") for name in model.state_dict())
    prefix, ids = torch.tensor([model.absorbed.prefix]), TEXT[:, :3]
    expected = stock_twin(model)(torch.cat([prefix, ids], 1)).logits
    for _ in range(2):
        assert_near(model(torch.cat([prefix, ids], 1)).logits, expected)
        assert_near(model(torch.cat([prefix[:, :1], ids], 1)).logits, expected[:, -4:])
        model.save_pretrained(tmp_path)
        model = load(tmp_path)


def test_the_frozen_samples_of_format_3():
    """With one layer, a query computes what it would with only its window of 3 behind the prefix."""
    pickled = torch.load(TESTS / "stored/pickles_v3/absorbed.pt", weights_only=False)
    stock = stock_twin(pickled)
    for model in (pickled, load(TESTS / "hf/format_v3/absorbed")):
        logits = model(WHOLE).logits
        assert_near(logits[:, :5], stock(WHOLE[:, :5]).logits)
        assert_near(logits[:, -1], stock(torch.cat([WHOLE[:, :2], WHOLE[:, -3:]], 1)).logits[:, -1])


def test_a_state_dict_of_format_2_loads():
    """It has no final states, and those of the model that it is loaded into are of other weights."""
    stored = load(TESTS / "hf/format_v2/absorbed")
    model = hf.absorb(T.LlamaForCausalLM(stock_twin(stored).config), PREFIX, window=3)
    model.load_state_dict(safetensors.torch.load_file(TESTS / "hf/format_v2/absorbed/model.safetensors"))
    assert_near(model(WHOLE[:, :5]).logits, stock_twin(stored)(WHOLE[:, :5]).logits)


def test_weights_without_the_keys_are_refused(absorbed, tmp_path):
    absorbed.save_pretrained(tmp_path)
    safetensors.torch.save_file(build("llama").state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="not marked as quiet"):
        load(tmp_path)


def test_an_adapter_absorbs_a_stock_base_and_refuses_one_with_another_prefix(absorbed, tmp_path):
    peft = pytest.importorskip("peft")
    absorbed.save_pretrained(tmp_path / "base")
    model = with_lora(load(tmp_path / "base"), init_lora_weights=False)
    model.save_pretrained(tmp_path / "adapter")
    assert_near(load(tmp_path / "adapter")(TEXT).logits, model(TEXT).logits)
    assert_near(
        peft.PeftModel.from_pretrained(build("llama"), tmp_path / "adapter")(WHOLE).logits,
        model(WHOLE).logits,
    )
    with pytest.raises(ValueError, match=r"the prefix \[1, 7\]"):
        peft.PeftModel.from_pretrained(hf.absorb(build("llama"), [1]), tmp_path / "adapter")


@pytest.mark.slow
def test_the_trainer_resumes_with_a_stock_model(tmp_path):
    """The start token is one that the training text does not use."""
    whole = train(hf.absorb(build("llama", bos_token_id=0), [0]), tmp_path)
    resumed = train(build("llama", bos_token_id=0), tmp_path / "resumed", tmp_path / "checkpoint-2")
    assert resumed.absorbed.prefix == (0,)
    assert_near(resumed(TEXT).logits, whole(TEXT).logits)


def test_an_adapter_of_the_stock_model_must_be_merged_first(tmp_path):
    peft = pytest.importorskip("peft")
    tuned = with_lora(build("llama"), init_lora_weights=False)
    tuned.save_pretrained(tmp_path)
    for attach in (peft.PeftModel.from_pretrained, T.PreTrainedModel.load_adapter):
        with pytest.raises(ValueError, match="merge it, and absorb the result"):
            attach(hf.absorb(build("llama"), PREFIX), str(tmp_path))
    with pytest.raises(ValueError, match="merge it first"):
        hf.absorb(tuned.get_base_model(), PREFIX)
    expected = behind_the_prefix(copy.deepcopy(tuned))
    assert_near(hf.absorb(tuned.merge_and_unload(), PREFIX)(TEXT).logits, expected)


@pytest.mark.parametrize("make_quiet", [hf.absorb, functools.partial(convert, learn_sink=True)])
def test_a_stock_config_does_not_discard_our_weights(make_quiet, tmp_path):
    make_quiet(build("llama")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="converted differently"):
        load(tmp_path, config=build("llama").config)
