import copy
import math

import pytest
import torch
import transformers as T

from quiet_attention import LearnedSinks, convert, hf, revert, sink_parameters, verify
from tests.support.hf_models import MODELS, build, inputs, logits, with_extra_logit
from tests.support.oracle import assert_near
from tests.support.saved import editing, oracle_for, trained

load = T.AutoModelForCausalLM.from_pretrained
OPTIONS = {
    "default": {},
    "learned": {"learn_sink": True, "where": lambda name, module: ".0." not in name or "decoder" in name},
    "fixed": {"sink": 1.5, "backend": "reference"},
}


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", "default"), ("llama", "fixed"), ("gpt_oss", "default")]
    + [(name, "learned") for name in ("llama", "gpt2", "bert", "t5", "whisper", "vit")],
)
def test_any_number_of_rounds(name, options, tmp_path):
    model = trained(name, **OPTIONS[options])
    kind, expected, table = type(model), logits(model, name), verify(model, **inputs(name)[0])
    for round_, (loader, shard) in enumerate([(MODELS[name][0], "20KB"), (kind, "1GB")]):
        model.save_pretrained(tmp_path / str(round_), max_shard_size=shard)
        model = loader.from_pretrained(tmp_path / str(round_))
        assert_near(logits(model, name), expected)
    if name == "gpt_oss":  # The conversion changes no result, so the folder is a stock one.
        model = hf.from_pretrained(kind, tmp_path / "1")
    assert type(model) is kind and verify(model, **inputs(name)[0]) == table
    assert len(list((tmp_path / "0").glob("*.safetensors"))) > 1


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with learned sinks, and the oracle's logits for it."""
    model, folder = trained(implementation="sdpa", learn_sink=True), tmp_path_factory.mktemp("saved")
    model.save_pretrained(folder)
    return folder, logits(oracle_for(model), "llama")


@pytest.mark.parametrize(
    "loader",
    [
        lambda path: hf.from_pretrained(T.AutoModelForCausalLM, path),
        lambda path: hf.from_pretrained(T.LlamaForCausalLM, path, output_loading_info=True)[0],
        lambda path: load(path, attn_implementation="sdpa"),
        lambda path: load(path, attn_implementation="flash_attention_2"),
        lambda path: load(path, output_attentions=True),
        lambda path: load(path, config=T.AutoConfig.from_pretrained(path)),
        lambda path: load(path, device_map={"model": "disk", "lm_head": "cpu"}, offload_folder=path / "disk"),
    ],
)
def test_however_it_is_loaded(saved, loader):
    assert_near(logits(loader(saved[0]), "llama"), saved[1])


@pytest.mark.parametrize(
    "make",
    [
        lambda config: T.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa"),
        lambda config: T.LlamaForCausalLM(config),
        lambda config: T.LlamaForCausalLM(config=T.LlamaConfig(**config.to_dict())),
    ],
)
def test_a_model_built_from_a_saved_config_is_quiet(make, tmp_path):
    model = convert(build("llama"), sink=2.0, learn_sink=True)
    model.config.save_pretrained(tmp_path)
    built = make(T.AutoConfig.from_pretrained(tmp_path)).eval()
    assert [x.tolist() for x in sink_parameters(built)] == [[2.0] * 4] * 2
    built.load_state_dict(model.state_dict())
    assert type(built) is T.LlamaForCausalLM
    assert_near(logits(built, "llama"), logits(oracle_for(model, 2.0), "llama"))


def test_a_config_for_another_model_is_refused_with_advice_that_works():
    config = copy.deepcopy(trained().config)
    config.num_hidden_layers = 3
    with pytest.raises(ValueError, match=r"how layers.2.self_attn .* `del config.quiet_attention`"):
        T.LlamaForCausalLM(config)
    del config.quiet_attention
    assert len(verify(convert(T.LlamaForCausalLM(config)), torch.arange(4)[None])) == 3


def test_a_loaded_model_reverts_to_the_implementation_that_it_had(saved):
    model = revert(load(saved[0]))
    assert model.config._attn_implementation == "sdpa"
    assert_near(logits(model, "llama"), logits(build("llama"), "llama"))


def test_a_stock_model_is_saved_and_loaded_as_ever(tmp_path):
    model = build("llama")
    model.save_pretrained(tmp_path)
    assert "quiet" not in (tmp_path / "config.json").read_text()
    assert load(tmp_path).config._attn_implementation == "sdpa"
    with pytest.raises(ValueError, match="name_or_path must be a converted model"):
        hf.from_pretrained(T.AutoModelForCausalLM, tmp_path)


def test_another_head_dtype_and_per_head_sinks(tmp_path):
    model = trained(sink=torch.tensor([-math.inf, 0, 1, 2]))
    convert(model, sink=1.0, learn_sink=True, where=lambda name, module: ".1." in name)
    model.save_pretrained(tmp_path)
    tokens = torch.arange(1, 6)[None]
    loaded = T.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3, dtype=torch.float64)
    assert loaded(tokens).logits.shape == (1, 3)
    assert loaded.model.layers[1].self_attn.sinks.weight.dtype == torch.float64
    for base in (loaded.model, T.AutoModel.from_pretrained(tmp_path)):
        assert_near(model.model(tokens)[0], base(tokens)[0])


def test_float32_sinks_in_a_half_precision_model_are_not_rounded(tmp_path):
    model = convert(build("llama").bfloat16(), learn_sink=True)
    for parameter in sink_parameters(model):
        parameter.data = torch.randn(4) - 10
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert loaded.dtype == torch.bfloat16
    torch.testing.assert_close(sink_parameters(loaded), sink_parameters(model), rtol=0, atol=0)


@pytest.mark.parametrize("part", ["model", "model.layers.1"])
def test_converting_a_part_is_saved_with_the_whole(part, tmp_path):
    model = build("llama")
    oracle = with_extra_logit(model, lambda name: 0.0 if name.startswith(part) else -math.inf)
    convert(model.get_submodule(part))
    model.save_pretrained(tmp_path)
    assert_near(logits(load(tmp_path), "llama"), logits(oracle, "llama"))


def test_a_model_with_sub_configs_and_a_torch_nn_head(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = T.SiglipConfig(
        text_config={**sizes, "vocab_size": 50}, vision_config={**sizes, "image_size": 32}
    )
    keywords = {"input_ids": torch.arange(5)[None], "pixel_values": torch.randn(1, 3, 32, 32)}
    model = T.SiglipModel(config).eval()
    text = with_extra_logit(model, 1.0).text_model(keywords["input_ids"]).pooler_output
    for parameter in sink_parameters(convert(model, sink=-3.0, learn_sink=True)):
        torch.nn.init.ones_(parameter)
    model.save_pretrained(tmp_path)
    loaded = T.AutoModel.from_pretrained(tmp_path)
    assert len(verify(loaded, **keywords)) == 3
    assert [x.tolist() for x in sink_parameters(loaded)] == [[1.0, 1.0]] * 3
    assert_near(loaded(**keywords).image_embeds, model(**keywords).image_embeds)
    for part in (loaded.text_model, T.SiglipTextModel.from_pretrained(tmp_path)):
        assert_near(part(keywords["input_ids"]).pooler_output, text)


def given_a_converted_backbone():
    model = build("llama")
    model.model = convert(build("llama").model)
    return model


def with_a_layer_removed():
    model = convert(build("llama", use_cache=False), where=lambda name, module: ".1." in name)
    del model.model.layers[0]
    model.config.num_hidden_layers = 1
    return model


def with_output_attentions():
    return convert(build("llama", output_attentions=True))


def with_checkpoint_wrappers():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = convert(build("llama", use_cache=False))
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    return model


@pytest.mark.parametrize(
    "make",
    [given_a_converted_backbone, with_a_layer_removed, with_output_attentions, with_checkpoint_wrappers],
)
def test_what_is_saved_is_the_model_as_it_stands(make, tmp_path):
    model = make()
    model.save_pretrained(tmp_path)
    for opened in (model, load(tmp_path)):
        assert_near(logits(opened, "llama"), logits(oracle_for(model, 0.0), "llama"))


def test_a_model_that_is_no_longer_quiet_is_saved_as_stock(tmp_path):
    model = trained()
    model.model = build("llama").model
    model.save_pretrained(tmp_path)
    assert "quiet" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("make", [trained, given_a_converted_backbone, with_output_attentions])
def test_saving_never_changes_the_live_model(make, tmp_path):
    """The model is run from inside the save, where another thread could run it."""
    model = make()
    model.config.dtype, model.config.architectures = (
        "float32",
        ["LlamaForCausalLM"],
    )  # transformers sets these
    state = lambda: [(id(x.config), dict(vars(x.config))) for x in (model, model.model)]  # noqa: E731
    before, during = copy.deepcopy(state()), []
    model.register_state_dict_pre_hook(lambda *_: during.append((state(), logits(model, "llama"))))
    model.save_pretrained(tmp_path)
    [(seen, output)] = during
    assert seen == state() == before
    assert_near(output, logits(oracle_for(model, 0.0), "llama"))


def test_learned_sinks_on_an_offloaded_model(tmp_path):
    build("llama").save_pretrained(tmp_path)
    model = load(tmp_path, device_map={"model": "disk", "lm_head": "cpu"}, offload_folder=tmp_path / "disk")
    expected = logits(with_extra_logit(build("llama")), "llama")
    assert_near(logits(convert(model, learn_sink=True), "llama"), expected)


def test_hand_written_sinks_that_a_checkpoint_lacks_hold_their_start(tmp_path):
    class WithSinks(T.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.sinks = LearnedSinks(3, -7.0)

    build("llama").save_pretrained(tmp_path)
    assert WithSinks.from_pretrained(tmp_path).sinks.weight.tolist() == [-7.0] * 3


def test_loaded_sinks_survive_an_initialiser_and_a_tie(tmp_path):
    class WithSinks(T.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.first, self.second = LearnedSinks(3, -7.0), LearnedSinks(3, -7.0)
            self._tied_weights_keys = {**self._tied_weights_keys, "second.weight": "first.weight"}
            self.post_init()

        def _init_weights(self, module):
            super()._init_weights(module)
            if isinstance(module, LearnedSinks):
                module.weight.data.zero_()

    model = WithSinks(build("llama", tie_word_embeddings=True).config)
    torch.nn.init.constant_(model.first.weight, 2.0)
    model.save_pretrained(tmp_path)
    loaded = WithSinks.from_pretrained(tmp_path)
    assert loaded.first.weight.tolist() == loaded.second.weight.tolist() == [2.0] * 3


FIXED, LEARNED = "layers.0.self_attn", "layers.1.self_attn"
GONE = object()
CALL = {"ndim": 4, "dim": 3, "attends": True, "heads": [[1, 4, "whole"]]}


@pytest.fixture(scope="module")
def mixed():
    return convert(trained(), learn_sink=True, where=lambda name, module: LEARNED in name)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ((), GONE, "quiet_attention is missing"),
        ((), [], "quiet_attention must be an object"),
        (("format_version",), 5, "format_version 5"),
        (("format_version",), True, "format_version must"),
        (("modules",), None, r"\.modules must"),
        (("modules",), {FIXED: None, LEARNED: None}, r"\.modules must"),
        (("implementation",), "other/kernel", r"\.implementation must"),
        (("modules", FIXED), GONE, f"does not say how {FIXED}"),
        (("modules", FIXED), 0, rf"{FIXED}'\] must"),
        (("modules", FIXED, "sink"), GONE, r"\.sink is missing"),
        *[
            (("modules", FIXED, "sink"), x, r"\.sink must")
            for x in ("0", True, math.nan, math.inf, [], [[0]])
        ],
        (("modules", FIXED, "sink"), [0, 1], r"sink must have shape \(4,\) for .*layers\.0"),
        (("modules", FIXED, "softmax"), {"calls": [{}]}, r"\.softmax.calls\[0\].ndim is missing"),
        (("modules", FIXED, "softmax"), {"calls": [CALL], "bias": "other"}, r"\.softmax.bias must"),
        (("modules", FIXED, "softmax"), {"calls": [{**CALL, "heads": [[3, 4, "whole"]]}]}, r"\.heads must"),
        (("modules", FIXED, "softmax"), {"calls": [{**CALL, "site": 3}]}, r"\.site must"),
        (("modules", FIXED, "sink"), 1.0, f"{FIXED} had sink=0.0, and here has sink=1.0"),
        (("modules", FIXED, "snik"), 1, r"\.snik is not a key"),
        (("modules", FIXED, "backend"), "flash", r"\.backend must"),
        (("modules", FIXED, "learned_heads"), 4, "had sink=0.0, and here has learned sinks"),
        *[
            (("modules", LEARNED, "learned_heads"), x, "learned_heads must")
            for x in (None, 0, -1, "4", 10**12)
        ],
        (("modules", LEARNED, "learned_heads"), 3, "learned_heads must be 4 for .*layers.1"),
        (("modules", LEARNED, "learned_heads"), GONE, "had learned sinks, and here has sink=0.0"),
        (("modules", LEARNED), None, "had learned sinks, and here has ordinary attention"),
    ],
)
def test_a_damaged_record_is_refused_with_the_key_named(mixed, path, value, message, tmp_path):
    mixed.save_pretrained(tmp_path)
    with editing(tmp_path / "config.json") as holder:
        *parents, key = "quiet_attention", *path
        for parent in parents:
            holder = holder[parent]
        if value is GONE:
            del holder[key]
        else:
            holder[key] = value
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
