"""The state dicts of converted transformers models, and saved weights in tools that do not know our files."""

import math
import pickle

import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file

from quiet_attention import convert, hf, revert
from quiet_attention.hf._storage import checks
from tests.support.hf_models import build, logits
from tests.support.oracle import assert_near
from tests.support.saved import oracle_for, trained, with_lora
from tests.test_state_dict import ENTRY, entries

load = T.AutoModelForCausalLM.from_pretrained


def assert_is(loaded, model, sink=None):
    assert_near(logits(loaded, "llama"), logits(oracle_for(model, sink), "llama"))


def test_a_state_dict_goes_only_into_a_model_with_its_sink():
    model, alike = trained(sink=2.0), trained(sink=2.0)
    for other in (build("llama"), trained()):
        with pytest.raises(RuntimeError, match=rf"Unexpected key.*layers\.0\.self_attn\.{ENTRY}sink_2"):
            other.load_state_dict(model.state_dict())
    alike.load_state_dict(model.state_dict())
    alike.load_state_dict(build("llama").state_dict())
    assert_is(alike, model, 2.0)


def test_only_a_changed_function_has_entries():
    assert not entries(trained("gpt_oss")) and not entries(trained(sink=-math.inf))
    absorbed = hf.absorb(build("llama"), prefix=[1])
    with pytest.raises(RuntimeError, match=f"{ENTRY}sink_minus_inf"):
        hf.absorb(trained(), prefix=[1]).load_state_dict(absorbed.state_dict())
    assert not entries(revert(absorbed))


def test_repr_shows_the_sink():
    model = pickle.loads(pickle.dumps(trained(sink=2.0)))
    assert repr(model).count("sink=2.0") == 1  # Equal layers are printed once.
    assert "sink=learned" in repr(convert(model, learn_sink=True))
    assert repr(revert(model)) == repr(build("llama"))


@pytest.mark.parametrize("cls", [T.LlamaForCausalLM, T.LlamaModel])
@pytest.mark.parametrize("is_older", [False, True])
def test_a_folder_loads_with_no_key_missing(cls, is_older, tmp_path):
    model = trained(sink=2.0)
    weights = {key: x for key, x in model.state_dict().items() if not (is_older and ENTRY in key)}
    model.save_pretrained(tmp_path, state_dict=weights)
    loaded, report = cls.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not any(ENTRY in key for key in report["unexpected_keys"])
    assert len(entries(loaded)) == 2
    tokens = torch.arange(1, 6)[None]
    assert_near(loaded.base_model(tokens)[0], oracle_for(model, 2.0).model(tokens)[0])


def test_a_stock_adapter_that_holds_a_whole_attention_module(tmp_path):
    import peft

    stock = with_lora(build("llama"), target_modules=["up_proj"], modules_to_save=["layers.0"])
    stock.save_pretrained(tmp_path)
    assert_is(peft.PeftModel.from_pretrained(trained(sink=2.0), tmp_path), trained(sink=2.0), 2.0)


def test_the_mean_of_three_saved_models(tmp_path):
    models, mean = [trained(learn_sink=True) for _ in range(3)], trained(learn_sink=True)
    files = []
    for index, model in enumerate(models):
        torch.nn.init.constant_(model.model.layers[0].self_attn.sinks.weight, index)
        model.save_pretrained(tmp_path / str(index))
        files.append(load_file(tmp_path / str(index) / "model.safetensors"))
    save_file({key: sum(x[key] for x in files) / 3 for key in files[0]}, tmp_path / "0/model.safetensors")
    mean.load_state_dict({key: sum(x.state_dict()[key] for x in models) / 3 for key in mean.state_dict()})
    assert_is(load(tmp_path / "0"), mean)


def test_a_moving_average_of_an_adapter():
    import peft

    model = with_lora(trained(sink=2.0), init_lora_weights=False)
    average = {key: x.clone() for key, x in peft.get_peft_model_state_dict(model).items()}
    other = with_lora(trained(sink=2.0))
    for key, x in peft.get_peft_model_state_dict(other).items():
        average[key].lerp_(x, 0.25)
    peft.set_peft_model_state_dict(other, average)
    for ours, theirs in zip(model.parameters(), with_lora(trained(sink=2.0)).parameters(), strict=True):
        ours.data.lerp_(theirs, 0.25)
    assert_is(other, model.merge_and_unload(), 2.0)


def test_the_hubs_loader_on_shards(tmp_path):
    from huggingface_hub import load_torch_model

    model, loaded = trained(learn_sink=True), convert(build("llama"), learn_sink=True)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert not load_torch_model(loaded, tmp_path).missing_keys
    assert_is(loaded, model)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*this model uses quiet attention"):
        load_torch_model(loaded, tmp_path, strict=True)


def test_the_record_is_compared_once_for_all_shards(tmp_path, monkeypatch):
    model, calls, difference = trained(sink=2.0), [], checks.difference
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    monkeypatch.setattr(checks, "difference", lambda *args: calls.append(args) or difference(*args))
    assert_is(load(tmp_path), model, 2.0)
    assert len(calls) == 1 < len(list(tmp_path.glob("*.safetensors")))
