"""Weights and a config that do not belong together never load, however they came to lie side by side."""

import contextlib
import shutil

import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file

from quiet_attention import convert, sink_parameters
from tests.support.hf_models import build, logits
from tests.support.oracle import assert_near
from tests.support.saved import editing, oracle_for, trained

load = T.AutoModelForCausalLM.from_pretrained


def assert_is(loaded, model, sink=None):
    assert_near(logits(loaded, "llama"), logits(oracle_for(model, sink), "llama"))


def test_each_layer_has_a_weight_that_torch_itself_refuses(tmp_path):
    model = trained(sink=1.0)
    model.save_pretrained(tmp_path)
    weights, own = load_file(tmp_path / "model.safetensors"), model.state_dict()
    assert own.keys() - build("llama").state_dict().keys() == {
        f"model.layers.{i}.self_attn.needs_quiet_attention_convert_with_sink_1" for i in range(2)
    }
    assert all(torch.equal(weights[key].flatten(), x.flatten()) for key, x in own.items())
    for index, layer in enumerate(build("llama").model.layers):
        part = {key.removeprefix(f"model.layers.{index}."): x for key, x in weights.items()}
        with pytest.raises(RuntimeError, match="size mismatch"):
            layer.load_state_dict(part, strict=False)


def test_the_file_goes_into_a_model_that_is_converted_alike_and_no_other(tmp_path):
    model = trained(learn_sink=True)
    model.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    before = dict(weights)
    alike = convert(build("llama"), sink=-3.0, learn_sink=True, backend="reference")
    alike.load_state_dict(weights)
    assert_is(alike, model)
    assert weights.keys() == before.keys() and all(weights[key] is x for key, x in before.items())
    for other in (build("llama"), trained()):
        with pytest.raises(ValueError, match=r"model\.safetensors is of .* had learned sinks"):
            other.load_state_dict(weights, strict=False)


@pytest.mark.parametrize("options", [{}, {"ignore_mismatched_sizes": True}])
@pytest.mark.parametrize("other", [lambda: build("llama"), lambda: trained(sink=2.0)])
def test_another_config_is_refused(other, options, tmp_path):
    trained(sink=1.0).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"had sink=1\.0, and here has"):
        load(tmp_path, config=other().config, **options)
    other().config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"had sink=1\.0, and here has"):
        load(tmp_path, **options)


def test_a_stock_tower_of_a_quiet_model_opens_as_stock(tmp_path):
    """Both towers call their attention modules by the same names."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = T.CLIPModel(T.CLIPConfig(text_config=sizes, vision_config={**sizes, "image_size": 32})).eval()
    pixels = torch.randn(1, 3, 32, 32)
    expected = model.vision_model(pixels).pooler_output
    convert(model, where=lambda name, _: "text" in name).save_pretrained(tmp_path)
    assert_near(T.CLIPVisionModel.from_pretrained(tmp_path)(pixels).pooler_output, expected)
    with pytest.raises(ValueError, match=r"had sink=0\.0, and here has ordinary"):
        T.CLIPTextModel.from_pretrained(tmp_path, config=T.CLIPTextConfig(**sizes))


def test_a_quiet_variant_beside_stock_weights(tmp_path):
    stock, model = build("llama"), trained(sink=1.0)
    stock.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, variant="quiet")
    assert_is(load(tmp_path, variant="quiet"), model, 1.0)
    with pytest.raises(ValueError, match=r"model\.quiet\.safetensors, but .* pass their own config"):
        load(tmp_path)
    assert_near(logits(load(tmp_path, config=stock.config), "llama"), logits(stock, "llama"))


@pytest.mark.parametrize("sizes", [("1GB", "20KB"), ("20KB", "1GB")])
def test_saving_over_another_number_of_files(sizes, tmp_path):
    old, new = trained(learn_sink=True), trained(learn_sink=True)
    torch.nn.init.ones_(sink_parameters(new)[0])
    old.save_pretrained(tmp_path, max_shard_size=sizes[0])
    new.save_pretrained(tmp_path, max_shard_size=sizes[1])
    assert_is(load(tmp_path), new)


@pytest.mark.parametrize(("old", "new"), [(None, 1.0), (1.0, None), (1.0, 2.0)])
def test_a_save_that_stops_after_any_file_is_refused(old, new, tmp_path):
    for name, sink in (("old", old), ("new", new)):
        model = build("llama") if sink is None else trained(sink=sink)
        model.save_pretrained(tmp_path / name, max_shard_size="30KB")
    files = [tmp_path / "new/config.json", *sorted((tmp_path / "new").glob("*.safetensors"))]
    assert len(files) > 3
    for file in files[:-1]:
        shutil.copy(file, tmp_path / "old")
        with pytest.raises(ValueError, match=r"model.*\.safetensors"):
            load(tmp_path / "old")


def test_weights_that_another_program_wrote_from_the_quiet_model(tmp_path):
    model = trained(learn_sink=True)
    model.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"delete quiet_attention\.weights"):
        load(tmp_path)
    with editing(tmp_path / "config.json") as config:
        del config["quiet_attention"]["weights"]
    assert_is(load(tmp_path), model)
    model.config.save_pretrained(tmp_path)
    assert_is(load(tmp_path), model)
    with pytest.raises(ValueError, match="the config is that of a stock model"):
        load(tmp_path, config=build("llama").config)


def test_a_damaged_label_is_named(tmp_path):
    trained().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    cut = {key: (x[:9] if "quiet attention" in key else x).clone() for key, x in weights.items()}
    save_file(cut, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="label is not JSON"):
        load(tmp_path)


def test_a_stock_tensor_that_is_named_like_ours_is_no_mark(tmp_path):
    model = build("llama")
    model.save_pretrained(
        tmp_path, state_dict={**model.state_dict(), "model.norm.sinks.weight": torch.ones(2)}
    )
    assert_near(logits(load(tmp_path), "llama"), logits(model, "llama"))
    model.mem = torch.nn.ModuleDict({"sinks": torch.nn.Embedding(2, 2)})
    model.save_pretrained(tmp_path)
    assert_near(logits(load(tmp_path), "llama"), logits(model, "llama"))

    class WithMemory(T.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.mem = torch.nn.ModuleDict()

    assert_near(logits(WithMemory.from_pretrained(tmp_path), "llama"), logits(model, "llama"))


def test_what_is_pushed_to_the_hub_loads(tmp_path, monkeypatch):
    """The calls to the Hub are replaced by a copy of the folder that they would upload."""
    model, hub = trained(learn_sink=True), T.utils.hub
    api = type("Api", (), {"create_repo": lambda *a, **k: type("Repo", (), {"repo_id": "user/model"})})
    card = type("Card", (), {"save": lambda *a: None})
    monkeypatch.setattr(hub, "hf_api", api)
    monkeypatch.setattr(hub, "create_and_tag_model_card", lambda *a, **k: card)
    upload = lambda self, folder, *a, **k: shutil.copytree(folder, tmp_path / "hub")  # noqa: E731
    monkeypatch.setattr(hub.PushToHubMixin, "_upload_modified_files", upload)
    model.push_to_hub("user/model")
    assert_is(load(tmp_path / "hub"), model)


@pytest.mark.parametrize(
    "how", ["float16", "device_map", "disk", pytest.param("torchao", marks=pytest.mark.slow)]
)
def test_no_loader_rounds_learned_sinks(how, tmp_path):
    model = convert(build("llama"), sink=-9.98, learn_sink=True)
    model.save_pretrained(tmp_path)
    options = {"dtype": torch.float16 if how == "float16" else torch.bfloat16}
    if how in ("device_map", "disk"):
        options["device_map"] = {"model": "disk" if how == "disk" else "cpu", "lm_head": "cpu"}
        options["offload_folder"] = tmp_path / "disk"
    if how == "torchao":
        quantization = pytest.importorskip("torchao.quantization")
        config = T.TorchAoConfig(quantization.Int8WeightOnlyConfig(version=2))
        load(tmp_path, quantization_config=config, **options).save_pretrained(tmp_path / "int8")
    loaded, seen = load(tmp_path / "int8" if how == "torchao" else tmp_path, **options), []
    with contextlib.ExitStack() as stack:
        for layer in loaded.model.layers:
            stack.enter_context(layer.self_attn.sinks.register_forward_hook(lambda *x: seen.append(x[-1])))
        assert logits(loaded, "llama").isfinite().all()
    torch.testing.assert_close(seen, [torch.full((4,), -9.98)] * 2, rtol=0, atol=0)


def test_tied_embeddings_in_a_shard_of_their_own_on_disk(tmp_path):
    model = convert(build("llama", tie_word_embeddings=True), sink=1.0)
    model.save_pretrained(tmp_path, max_shard_size="6KB")
    assert_is(load(tmp_path, device_map={"": "disk"}, offload_folder=tmp_path / "disk"), model, 1.0)
