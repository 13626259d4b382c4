"""An absorbed model's stored keys belong to its weights, or the model says that they do not."""

import copy
import io

import pytest
import torch
import transformers as T

from quiet_attention import hf, revert
from quiet_attention.diagnostics import fake_quantize
from quiet_attention.hf._absorb import freshness
from tests.support.absorbed import START, after, pair, text
from tests.support.hf_models import CACHE, build
from tests.support.oracle import assert_near
from tests.support.saved import with_lora

STALE = "absorbed keys must belong.*{}.*revert.*absorb it again"


def nudged(model):
    model = copy.deepcopy(model).float()
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    return model


def rescale_values(model, factor=None):
    """As AWQ does, which leaves the stock model's function as it was."""
    for layer in model.model.layers:
        attention = layer.self_attn
        groups = attention.v_proj.out_features // attention.head_dim
        scales = (factor or torch.rand(groups, 1, attention.head_dim) * 1.5 + 0.5) * torch.ones(
            groups, 1, attention.head_dim
        )
        attention.v_proj.weight.data *= scales.view(-1, 1)
        attention.o_proj.weight.data /= scales.expand(-1, attention.num_key_value_groups, -1).flatten()


def rotate_values(model):
    for attention in (layer.self_attn for layer in model.model.layers):
        rotation, size = (
            torch.linalg.qr(torch.randn(attention.head_dim, attention.head_dim))[0],
            attention.head_dim,
        )
        value, output = attention.v_proj.weight.data, attention.o_proj.weight.data
        value.copy_((rotation @ value.view(-1, size, value.shape[1])).view_as(value))
        output.copy_((output.view(len(output), -1, size) @ rotation.T).view_as(output))


def train(model, steps=8, lr=0.1):
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], lr=lr)
    for _ in range(steps):
        model(text(), labels=text()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def round_weights(model, bits):
    for weight in (x.weight.data for x in model.modules() if isinstance(x, torch.nn.Linear)):
        step = weight.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        weight.copy_((weight / step).round() * step)


@pytest.mark.parametrize("shards", [1, 3])
def test_other_weights_raise_until_the_model_is_absorbed_again(shards):
    stock, model = pair("llama")
    tuned = nudged(stock)
    items = list(tuned.state_dict().items())
    for shard in range(shards):
        model.load_state_dict(dict(items[shard::shards]), strict=False)
    for _ in range(2):
        with pytest.raises(ValueError, match=STALE.format("without their sink_keys")):
            model(text())
    assert_near(hf.absorb(revert(model))(text()).logits, after(tuned.double(), [START], text()))


@pytest.mark.parametrize("part", ["embed_tokens", "layers", "layers.0", "layers.0.mlp.up_proj"])
@pytest.mark.parametrize("history", ["fresh", "copied", "loaded"])
def test_other_weights_raise_when_they_are_loaded_into_one_part(part, history, tmp_path):
    stock, model = pair("llama")
    if history == "copied":
        model = copy.deepcopy(model)
    elif history == "loaded":
        model.save_pretrained(tmp_path)
        model = T.AutoModelForCausalLM.from_pretrained(tmp_path)
    model(text())
    weights = nudged(stock).model.get_submodule(part).state_dict()
    for each in (stock, model):
        each.model.get_submodule(part).load_state_dict(weights, strict=False)
    with pytest.raises(ValueError, match=STALE.format("without their sink_keys")):
        model(text())
    assert not any(x._load_state_dict_pre_hooks for x in revert(model).modules())
    assert_near(hf.absorb(model)(text()).logits, after(stock, [START], text()))


def test_parts_that_come_with_their_keys_load():
    model, trained = pair("llama")[1], train(pair("llama")[1], lr=1e-3)
    for part, source in zip(model.modules(), trained.modules(), strict=True):
        if not list(part.children()):
            part.load_state_dict(source.state_dict())
    assert torch.equal(model(text()).logits, trained(text()).logits)


@pytest.mark.parametrize("shards", [1, 3])
def test_weights_that_come_with_their_keys_load(shards):
    (_, model), trained = pair("llama"), train(pair("llama")[1])
    items = list(trained.state_dict().items())
    for shard in range(shards):
        model.load_state_dict(dict(items[shard::shards]), strict=False)
    assert torch.equal(model(text()).logits, trained(text()).logits)


@pytest.mark.parametrize("route", ["load_adapter", "from_pretrained", "set_peft_model_state_dict"])
def test_a_stock_adapter_is_refused_by_every_route(route, tmp_path):
    peft = pytest.importorskip("peft")
    stock, model = pair("llama")
    adapter = with_lora(stock.float(), init_lora_weights=False)
    adapter.save_pretrained(tmp_path)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    with pytest.raises(ValueError, match="not absorbed"):
        if route == "load_adapter":
            with_lora(model).load_adapter(tmp_path, "default")
        elif route == "from_pretrained":
            peft.PeftModel.from_pretrained(model, tmp_path, config=config)
        else:
            peft.set_peft_model_state_dict(with_lora(model), peft.get_peft_model_state_dict(adapter))


def test_keys_that_were_never_filled_raise():
    with pytest.raises(ValueError, match=STALE.format("never filled")):
        T.AutoModelForCausalLM.from_config(pair("llama")[1].config)(text())


@pytest.mark.parametrize("edit", [rescale_values, rotate_values, lambda model: rescale_values(model, 0.5)])
@pytest.mark.parametrize("history", ["fresh", "trained", "loaded", "restored", "pickled"])
def test_a_change_of_basis_raises(edit, history, tmp_path):
    stock, model = pair("llama")
    before = stock.float()(text()).logits
    edit(stock)
    assert_near(stock(text()).logits, before)
    if history == "trained":
        train(model)(text())
    elif history == "loaded":
        model.save_pretrained(tmp_path)
        model = T.AutoModelForCausalLM.from_pretrained(tmp_path)
    elif history == "restored":
        model.load_state_dict(train(pair("llama")[1]).state_dict())
        model(text())
    elif history == "pickled":
        torch.save(model, file := io.BytesIO())
        model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    edit(model)
    with pytest.raises(ValueError, match=STALE.format("have changed by")):
        model.generate(text(), max_new_tokens=1)


@pytest.mark.parametrize("history", ["trained", "restored"])
def test_a_rotation_raises_with_no_call_before_it(history):
    model = pair("llama")[1]
    train(model.train(), lr=1e-3) if history == "trained" else model.load_state_dict(model.state_dict())
    rotate_values(model)
    with pytest.raises(ValueError, match=STALE.format("have changed by")):
        model(text())


@pytest.mark.parametrize("step", ["save", "adapter"])
@pytest.mark.parametrize("cause", ["have changed by", "without their sink_keys", "never filled"])
def test_saving_or_adding_an_adapter_does_not_hide_stale_keys(cause, step, tmp_path):
    stock, model = pair("llama")
    if cause == "have changed by":
        rotate_values(model)
    elif cause == "never filled":
        model = T.AutoModelForCausalLM.from_config(model.config)
    else:
        model.load_state_dict(nudged(stock).state_dict(), strict=False)
    with pytest.raises(ValueError, match=STALE.format(cause)):
        model.save_pretrained(tmp_path) if step == "save" else with_lora(model)
    assert not list(tmp_path.iterdir())


def test_a_compiled_model_raises_after_other_weights_are_loaded():
    stock, model = pair("llama")
    compiled = torch.compile(model, backend="eager")
    model.load_state_dict(nudged(stock).state_dict(), strict=False)
    with pytest.raises(ValueError, match=STALE.format("without their sink_keys")):
        compiled(text())


def test_weights_that_were_trained_around_the_keys_load_when_the_keys_follow():
    model, trained = pair("llama")[1], train(pair("llama")[1])
    model.load_state_dict(dict(trained.named_parameters()), strict=False)
    with pytest.raises(ValueError, match="Load those too"):
        model(text())
    model.load_state_dict(dict(model.named_buffers()), strict=False)
    assert torch.equal(model(text()).logits, trained(text()).logits)


def test_an_average_of_the_trained_weights_passes():
    model = pair("llama")[1]
    average = torch.optim.swa_utils.AveragedModel(model)
    average.update_parameters(train(model, 20, lr=5e-3))
    assert_near(average(text()).logits, model(text()).logits)


def test_training_on_an_inner_layer_passes():
    model = pair("llama")[1].train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, weight_decay=50)
    for _ in range(20):
        model(text(), output_hidden_states=True).hidden_states[1].mean().backward()
        optimizer.step()
    assert model.eval()(text()).logits.isfinite().all()


def test_an_adapter_that_was_switched_off_at_the_last_call_merges():
    model = train(with_lora(pair("llama")[1]))
    expected = copy.deepcopy(model)(text()).logits
    with model.disable_adapter():
        model(text())
    assert_near(model.merge_and_unload()(text()).logits, expected)


@pytest.mark.pretrained
def test_a_real_model_may_be_rounded_but_not_rescaled():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.absorb(T.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    round_weights(model, 4)
    assert model(text()).logits.isfinite().all()
    rescale_values(model)
    with pytest.raises(ValueError, match=STALE.format("have changed by")):
        model(text())


@pytest.mark.parametrize("mode", ["train", "eval", "lora"])
def test_training_casting_and_rounding_pass(mode, tmp_path):
    model = pair("llama")[1]
    model = (
        train(with_lora(model)).merge_and_unload() if mode == "lora" else train(model.train(mode == "train"))
    )
    expected = model(text()).logits
    model.save_pretrained(tmp_path)
    for each in (model, T.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert_near(each(text()).logits, expected)
        with fake_quantize(each, [text()], weight_bits=2, activation_bits=4):
            assert each(text()).logits.isfinite().all()
        for bits in (8, 4):
            round_weights(each, bits)
            assert each(text()).logits.isfinite().all() and each.bfloat16()(text()).logits.isfinite().all()


@torch.no_grad()
def test_a_decode_step_reads_no_weight_for_the_check(monkeypatch):
    stock, model = pair("llama")
    cache = getattr(model(text()[:, :-1], use_cache=True), CACHE)
    monkeypatch.setattr(freshness, "check", None)
    assert_near(model(text()[:, -1:], **{CACHE: cache}).logits, after(stock, [START], text())[:, -1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_embeddings_that_were_rounded_still_hold_the_prefix(dtype):
    stock, model = pair("llama")
    embeddings = model.get_input_embeddings()(torch.nn.functional.pad(text(), (1, 0), value=START))
    rounded = embeddings.to(dtype).float()
    expected = stock(inputs_embeds=torch.cat([embeddings[:, :1], rounded[:, 1:]], 1).double()).logits
    assert_near(model(inputs_embeds=rounded).logits, expected)


def test_what_cannot_work_says_why():
    _, model = pair("llama")
    cache = getattr(model(text(), use_cache=True), CACHE)
    with pytest.raises(ValueError, match="attention_mask must cover all 10 tokens so far, got 1"):
        model(text()[:, :1], attention_mask=torch.ones(2, 1), **{CACHE: cache})
    cache.offloading = True
    with pytest.raises(ValueError, match="offloading=True"):
        model(text()[:, :1], **{CACHE: cache})
    with pytest.raises(ValueError, match="offload_buffers=False"):
        pytest.importorskip("accelerate").cpu_offload(model, "cpu", offload_buffers=True)(text())


def test_a_tuple_of_ids_and_mask_keeps_its_mask():
    model, ids = build("llama", bos_token_id=START), text()
    model.model.embed_tokens.weight.data[0] *= 1000
    ids[:, -3:] = 0
    assert hf.absorb(copy.deepcopy(model), batches=[(ids, ids != 0)]).absorbed.prefix == (START,)
    with pytest.raises(ValueError, match="got none"):
        hf.absorb(model, batches=[(ids, ids < 0)])


def test_a_lower_matmul_precision_is_turned_off_while_keys_are_computed():
    model, seen = build("llama", bos_token_id=START), set()
    model.model.layers[0].register_forward_pre_hook(
        lambda *_: seen.add(torch.backends.mkldnn.matmul.fp32_precision)
    )
    torch.set_float32_matmul_precision("medium")
    try:
        hf.absorb(model)
        assert seen == {"ieee"} and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_window_that_is_a_little_narrower_than_the_layers_own():
    """With one layer, a query computes what it would with only its window behind the prefix."""
    _, model = pair("mistral", [1, 7, 8], window=4, sliding_window=6, num_hidden_layers=1)
    unbounded, _ = pair("mistral", sliding_window=None, num_hidden_layers=1)
    unbounded.load_state_dict({name: x for name, x in model.state_dict().items() if "sink" not in name})
    assert_near(model(text()).logits[:, -1], after(unbounded, [1, 7, 8], text()[:, -4:])[:, -1])
    with pytest.raises(ValueError, match="sliding window of 3 keys cannot hold the prefix"):
        pair("mistral", [1, 7, 8], window=2, sliding_window=3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_torchscripts_onnx_exporter_takes_a_mask():
    runtime, (stock, model) = pytest.importorskip("onnxruntime"), pair("llama")

    class Logits(torch.nn.Module):
        def forward(self, ids, mask):
            return self.model(ids, attention_mask=mask, use_cache=False).logits

    wrapper, ids, mask, file = Logits(), text(), (torch.arange(9) > 1).expand(2, 9).long(), io.BytesIO()
    wrapper.model = model
    torch.onnx.export(wrapper.eval(), (ids, mask), file, dynamo=False, input_names=["ids", "mask"])
    (found,) = runtime.InferenceSession(file.getvalue()).run(None, {"ids": ids.numpy(), "mask": mask.numpy()})
    assert_near(torch.tensor(found)[:, 2:], after(stock, [START], ids[:, 2:]))
