"""Frozen samples of each saved format, which every release must open. They are never rewritten."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers as T
from safetensors.torch import load_file

from quiet_attention import convert, hf
from tests.support import oracle
from tests.support.hf_models import logits, with_extra_logit
from tests.support.oracle import assert_near
from tests.support.saved import oracle_for, train

FORMAT_1, FORMAT_2, FORMAT_3, FORMAT_4 = (Path(__file__).parent / f"format_v{x}" for x in "1234")
LEARNED = torch.tensor([0.5, 2.0])
load = T.AutoModelForCausalLM.from_pretrained


def weights_in(folder):
    """Format 3 gives some tensors six more dimensions, and adds one whose name is a sentence."""
    stored = {key: x for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}
    return {key: x.reshape(x.shape[:-6]) if x.ndim > 6 else x for key, x in stored.items() if " " not in key}


def stock(folder):
    """An ordinary model with a sample's weights, made without any of the library's loading."""
    stored = json.loads((folder / "config.json").read_text())
    sizes = {key: x for key, x in stored.items() if "quiet" not in f"{key} {x}"}
    model = T.AutoModelForCausalLM.from_config(T.AutoConfig.for_model(**sizes), attn_implementation="eager")
    model.load_state_dict(weights_in(folder), strict=False)
    return model.eval()


@pytest.mark.parametrize(
    "folder",
    [FORMAT_1, FORMAT_2 / "converted", FORMAT_3 / "converted", FORMAT_4 / "converted"],
    ids=list("1234"),
)
@pytest.mark.parametrize("options", [{}, {"output_attentions": True}])
def test_a_converted_model(folder, options):
    """Its layers have no sink, a fixed one for each head, and learned ones."""
    sinks = {"model.layers.1.self_attn": torch.tensor([-math.inf, 1.0]), "model.layers.2.self_attn": LEARNED}
    expected = logits(with_extra_logit(stock(folder), lambda name: sinks.get(name, -math.inf)), "llama")
    assert_near(logits(load(folder, **options), "llama"), expected)


@pytest.mark.parametrize("heads", [None, 0])
@pytest.mark.parametrize("auto", [T.AutoModel, T.AutoModelForCausalLM])
def test_format_1_does_not_drop_trained_sinks(auto, heads):
    config = T.AutoConfig.from_pretrained(FORMAT_1)
    config.quiet_attention["modules"]["layers.2.self_attn"]["learned_heads"] = heads
    with pytest.raises(ValueError, match=r"layers.2.self_attn'\].learned_heads"):
        hf.from_pretrained(auto, FORMAT_1, config=config)


def test_attention_that_is_written_out(monkeypatch):
    """A Bloom, which was converted with an example and opens without one."""
    actual = logits(load(FORMAT_2 / "written"), "llama")
    extra_logit = lambda x, dim, dtype: oracle.softmax1(x, dim, LEARNED[:, None, None]).to(dtype)  # noqa: E731
    monkeypatch.setattr(torch.nn.functional, "softmax", extra_logit)
    assert_near(actual, logits(stock(FORMAT_2 / "written"), "llama"))


def test_attention_that_is_written_out_and_known_by_its_site():
    fresh = convert(stock(FORMAT_4 / "written"), example=torch.arange(10).view(2, 5), sink=LEARNED)
    actual = logits(load(FORMAT_4 / "written"), "llama")
    assert_near(actual, logits(fresh, "llama"))
    assert not torch.allclose(actual, logits(stock(FORMAT_4 / "written"), "llama"), atol=1e-4)


def test_an_absorbed_model():
    """With one layer, a query computes what it would with only its window of 3 behind the prefix."""
    text = torch.arange(10, 19)[None]
    expected = stock(FORMAT_2 / "absorbed").double()(torch.tensor([[1, 7, 16, 17, 18]])).logits[:, -1]
    assert_near(load(FORMAT_2 / "absorbed")(text).logits[:, -1], expected)


@pytest.mark.parametrize(
    "folder", [FORMAT_2 / "adapter", FORMAT_3 / "adapter", FORMAT_3 / "frozen_adapter", FORMAT_4 / "adapter"]
)
def test_an_adapter(folder):
    """LoRA of rank 1 and alpha 2 on the values, with learned sinks, loaded onto a stock base."""
    peft = pytest.importorskip("peft")
    merged, weights = stock(FORMAT_2 / "converted"), weights_in(folder)
    for index, layer in enumerate(merged.model.layers):
        a, b = (
            weights[f"base_model.model.model.layers.{index}.self_attn.v_proj.lora_{x}.weight"] for x in "AB"
        )
        layer.self_attn.v_proj.weight.data += 2 * b @ a
    model = peft.PeftModel.from_pretrained(stock(FORMAT_2 / "converted"), folder)
    assert_near(logits(model, "llama"), logits(with_extra_logit(merged, LEARNED), "llama"))


def test_a_trainer_checkpoint(tmp_path):
    """It is from the middle of a run of four steps, which a stock model takes up and finishes."""
    pytest.importorskip("accelerate")
    folder = FORMAT_2 / "checkpoint"
    halfway = load_file(folder / "model.safetensors")["model.layers.0.self_attn.sinks.weight"]
    loaded = load(folder)
    assert torch.equal(loaded.model.layers[0].self_attn.sinks.weight, halfway)
    expected = logits(oracle_for(train(loaded, tmp_path / "loaded", folder)), "llama")
    resumed = train(stock(folder), tmp_path / "stock", folder)
    assert not torch.equal(resumed.model.layers[0].self_attn.sinks.weight, halfway)
    assert_near(logits(resumed, "llama"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("folder", [FORMAT_2 / "diffusers", FORMAT_3 / "diffusers"])
def test_a_diffusers_model(folder, monkeypatch):
    unet = pytest.importorskip("diffusers").UNet2DModel
    image = torch.randn(1, 3, 4, 4)
    actual = unet.from_pretrained(folder)(image, 1).sample
    stored = json.loads((folder / "config.json").read_text())
    ordinary = unet.from_config({key: x for key, x in stored.items() if "quiet" not in f"{key} {x}"}).eval()
    ordinary.load_state_dict(weights_in(folder), strict=False)
    attend = lambda q, k, v, **unused: oracle.attention(q, k, v, sink=LEARNED).float()  # noqa: E731
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    assert_near(actual, ordinary(image, 1).sample)
