"""`attn_implementation="fused_sinks"` computes what eager attention does, and leaves a stock model."""

import copy
import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers as T

from quiet_attention import convert, hf, verify
from tests.support import hf_models
from tests.support.oracle import CPU_KERNEL, Operations, assert_near
from tests.support.sink_models import CONFIGS, GENERATORS, auto_class, build, fused

TOKENS = torch.randint(2, 50, (2, 24), generator=torch.Generator().manual_seed(1))
LEFT = (torch.arange(24) >= torch.tensor([[0], [7]])).long()
BATCHES = {
    "plain": {},
    "left": {"attention_mask": LEFT},
    "right": {"attention_mask": LEFT.flip(1)},
    "packed": {"position_ids": torch.arange(24) % torch.tensor([[16], [8]])},
}
every_model = pytest.mark.parametrize("name", CONFIGS)


def near(actual, expected):
    """The models round some steps to float32 whatever their dtype."""
    assert_near(actual, expected, torch.float32)


def results(model, batch="left"):
    """The logits of the real tokens, and the gradient of each parameter that has one, by name."""
    keywords = BATCHES[batch]
    real = keywords.get("attention_mask", torch.ones_like(TOKENS)).bool()
    logits = model(input_ids=TOKENS, use_cache=False, **keywords).logits[real]
    model.zero_grad()
    logits.sin().sum().backward()
    return logits.detach(), {key: x.grad for key, x in model.named_parameters() if x.grad is not None}


def assert_same(actual, expected):
    near(actual[0], expected[0])
    assert actual[1].keys() == expected[1].keys()
    near(list(actual[1].values()), list(expected[1].values()))


@every_model
@pytest.mark.parametrize("batch", BATCHES)
def test_logits_and_gradients_are_eagers(name, batch):
    eager = build(name)
    model, expected = fused(eager), results(eager, batch)
    assert_same(results(model, batch), expected)
    assert max(x.abs().max() for key, x in expected[1].items() if "sink" in key) > 0.01


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(name, cache):
    eager = build(name)
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    options |= {"attention_mask": LEFT, "cache_implementation": cache}
    near(fused(eager).generate(TOKENS, **options).logits, eager.generate(TOKENS, **options).logits)


@every_model
def test_gradient_checkpointing(name):
    eager = build(name).train()
    model = fused(eager)
    model.gradient_checkpointing_enable()
    assert_same(results(model), results(eager))


@every_model
def test_a_lora_trains_and_is_saved_as_a_stock_one(name, tmp_path):
    def with_lora(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))

    eager, targets = build(name), r".*self_attn\.(q_proj|q_b_proj|o_proj)(\.proj)?"
    if name.startswith("inkling"):
        targets = r".*self_attn\.(sink_proj|o_proj\.linear)"
    models = {"ours": with_lora(fused(eager)), "stock": with_lora(eager)}
    assert_same(*map(results, models.values()))
    assert_saved_alike(models, tmp_path)


def assert_saved_alike(models, folder):
    for side, model in models.items():
        model.save_pretrained(folder / side)
    ours, stock = ({x.name: x.read_bytes() for x in (folder / side).iterdir()} for side in models)
    assert ours == stock


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.slow if x == "flint" else pytest.mark.manual) for x in CONFIGS]
)
def test_compiled(name):
    eager = build(name)
    model = fused(eager)
    torch.compiler.reset()
    model.compile(backend="inductor" if name == "granite_swa" else "aot_eager")
    assert_same(results(model), results(eager))


@every_model
@torch.no_grad()
def test_bfloat16_has_no_more_error_than_eager(name):
    """Both get the same inputs in each layer, since a router that picks another expert would swamp this."""
    errors = {"eager": 0.0, "fused_sinks": 0.0}

    def measure(module, *args, **kwargs):
        eager = sys.modules[type(module).__module__].eager_attention_forward
        half, wide = rounded((args, kwargs)), rounded(rounded((args, kwargs)), torch.float64)
        exact = eager(module, *wide[0], **wide[1])[0]
        for side, function in zip(errors, (eager, T.AttentionInterface()["fused_sinks"]), strict=True):
            output = function(copy.deepcopy(module).bfloat16(), *half[0], **half[1])[0]
            errors[side] += (output - exact).square().sum().item()
        return exact.float(), None

    def rounded(tree, dtype=torch.bfloat16):
        def cast(x):
            return x.clamp(min=-3e38).to(dtype) if x.is_floating_point() else x

        return torch.utils._pytree.tree_map_only(torch.Tensor, cast, tree)

    T.AttentionInterface.register("measured", measure)
    T.AttentionMaskInterface.register("measured", T.masking_utils.eager_mask)
    model = build(name, torch.bfloat16).float()
    model.set_attn_implementation("measured")
    model(input_ids=TOKENS)
    # Flint's eager path keeps float32 scores, and so rounds twice. The rescale is a third rounding.
    assert 0 < errors["fused_sinks"] <= errors["eager"] * (3 / 2 if name == "flint" else 1)


@every_model
@pytest.mark.parametrize("training", [False, True])
def test_attention_builds_no_weights(name, training):
    """Inkling's bias has that size, and so has its gradient."""
    length, calls = 800, []
    model, function = build(name, torch.float32), T.AttentionInterface()["fused_sinks"]

    def record(*args, **kwargs):
        calls.append((args, kwargs))
        return function(*args, **kwargs)

    T.AttentionInterface.register("recorded", record)
    T.AttentionMaskInterface.register("recorded", T.AttentionMaskInterface()["fused_sinks"])
    model.set_attn_implementation("recorded")
    with torch.set_grad_enabled(training):
        model(input_ids=torch.randint(2, 50, (1, length)), use_cache=False)
        for args, kwargs in calls:
            bias = kwargs.get("position_bias")
            leaves = [x for x in (*args[1:4], bias) if x is not None]
            with Operations() as seen:
                output = function(*args, **kwargs)[0]
                if training:
                    torch.autograd.grad(output.sum(), leaves)
            assert sum(size >= 4 * length**2 for size in seen.allocated) == (training and bias is not None)
            assert seen.arguments(CPU_KERNEL) or (training and bias is not None)
    assert len(calls) >= 2


@every_model
def test_the_model_stays_stock(name, tmp_path):
    eager = build(name, torch.float32)
    model, expected = fused(eager), results(eager)
    results(model)
    assert [sorted(vars(x)) for x in model.modules()] == [sorted(vars(x)) for x in eager.modules()]
    assert not any(x._forward_pre_hooks or x._forward_hooks for x in model.modules())
    assert_saved_alike({"ours": model, "stock": eager}, tmp_path)
    options = {"attn_implementation": "fused_sinks", "experts_implementation": "eager"}
    with Operations() as seen, torch.no_grad():
        logits = (
            auto_class(name).from_pretrained(tmp_path / "ours", **options)(TOKENS, attention_mask=LEFT).logits
        )
    near(logits[LEFT.bool()], expected[0])
    model.set_attn_implementation("eager")
    assert seen.arguments(CPU_KERNEL) and torch.equal(results(model)[0], expected[0])


@pytest.mark.parametrize("name", ["llama", "gemma2", "bert", "t5", "vit"])
def test_a_model_without_sinks_gets_none(name):
    expected = hf_models.logits(hf_models.with_extra_logit(hf_models.build(name), -torch.inf), name)
    model = hf_models.build(name, "fused_sinks")
    assert_near(hf_models.logits(model, name), expected)
    with pytest.raises(RuntimeError, match="ordinary softmax"):
        verify(model, hf_models.inputs(name)[0])
    expected = hf_models.logits(hf_models.with_extra_logit(model), name)
    assert_near(hf_models.logits(convert(model), name), expected)


@pytest.mark.parametrize("name", ["hy_v4", "gpt_oss"])
def test_a_conversion_that_adds_no_sink_saves_a_stock_checkpoint(name, tmp_path):
    eager = build(name, torch.float32)
    models = {"ours": convert(copy.deepcopy(eager)), "stock": eager}
    assert_same(*map(results, models.values()))
    assert_saved_alike(models, tmp_path / "whole")
    models["ours"].config.save_pretrained(tmp_path / "config")
    assert "quiet" not in (tmp_path / "config" / "config.json").read_text()
    loaded = hf.from_pretrained(auto_class(name), tmp_path / "whole" / "ours")
    assert {row.backend for row in verify(loaded, TOKENS) if "attn" in row.module} == {"fused"}
    for side, model in models.items():
        torch.manual_seed(0)
        models[side] = peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"]))
    assert_saved_alike(models, tmp_path / "adapter")


def test_a_sink_of_minus_infinity_saves_a_stock_checkpoint_and_a_new_sink_does_not(tmp_path):
    stock = hf_models.build("llama")
    assert_saved_alike({"ours": convert(copy.deepcopy(stock), sink=-torch.inf), "stock": stock}, tmp_path)
    convert(build("mimo_v2_flash")).save_pretrained(tmp_path / "mimo")
    modules = json.loads((tmp_path / "mimo" / "config.json").read_text())["quiet_attention"]["modules"]
    assert [entry["sink"] for entry in modules.values()] == [None, 0.0]


def test_the_trainer_resumes_such_a_conversion(tmp_path):
    rows = [{"input_ids": x, "labels": x} for x in TOKENS]
    options = T.TrainingArguments(tmp_path, max_steps=2, save_steps=1, report_to=[], use_cpu=True)
    models = [convert(build("granite_swa", torch.float32)) for _ in range(2)]
    T.Trainer(models[0], options, train_dataset=rows).train()
    T.Trainer(models[1], options, train_dataset=rows).train(str(tmp_path / "checkpoint-1"))
    assert_same(*map(results, models))


def test_a_folder_that_was_saved_with_its_conversion_still_opens(tmp_path):
    folder = hf_models.FORMAT_3 / "own_sinks"
    model = T.AutoModelForCausalLM.from_pretrained(folder)
    stock = build("gpt_oss", torch.float32)
    stock.load_state_dict(model.state_dict())
    near(results(model)[0], results(stock.double())[0])
    assert {row.backend for row in verify(model, TOKENS) if "attn" in row.module} == {"fused"}


def test_sparse_keys_without_their_mask_are_refused():
    attention, x = T.AttentionInterface()["fused_sinks"], torch.zeros(1, 1, 2, 4)
    with pytest.raises(ValueError, match="given indices and no mask"):
        attention(torch.nn.Identity(), x, x, x, None, indices=torch.zeros(1, 2, 1))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("route", ["fused_sinks", "auto", "fused"])
def test_the_logits_have_a_gradient_by_each_map(route, dtype):
    def gradients(model):
        output = model(TOKENS, output_attentions=True)
        return torch.autograd.grad(output.logits.sum(), output.attentions)

    eager = build("flint")
    model = fused(eager) if route == "fused_sinks" else convert(copy.deepcopy(eager), backend=route)
    assert_near(gradients(model.to(dtype)), gradients(eager), torch.float32 if dtype.itemsize > 2 else dtype)


@pytest.mark.slow
def test_transformers_may_rename_its_private_collector():
    code = """
import torch, transformers
from transformers.utils import output_capturing
collector = vars(output_capturing).pop("_active_collector")
import quiet_attention.hf
output_capturing._active_collector = collector
from tests.support import hf_models
folder = hf_models.FORMAT_3 / "converted"
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
assert model(torch.arange(3)[None], output_attentions=True).attentions[-1].sum(-1).min() < 0.9
"""
    subprocess.run([sys.executable, "-c", code], check=True)
