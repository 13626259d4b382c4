import copy
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from quiet_attention import QuietAttention, convert, revert, verify
from tests.support import oracle
from tests.support.blocks import Attention
from tests.support.modules import (
    by_oracle,
    compiled,
    encoder,
    randomised,
    sample,
    state_of,
    with_gradients,
    zero_key_twin,
)
from tests.support.oracle import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


@pytest.mark.parametrize("training", [False, True])
def test_converts_in_place_and_keeps_everything_else(training):
    model, x = encoder().train(training), sample()
    model.shared = model.layers[0].self_attn
    expected, parameters, calls = zero_key_twin(model)(x), list(model.parameters()), []
    model.shared.register_forward_hook(lambda *args: calls.append(1))
    keys, state = list(model.state_dict()), torch.get_rng_state()
    assert convert(convert(model)) is model
    assert model.shared is model.layers[0].self_attn and type(model.shared) is QuietAttention
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert keys == [x for x in model.state_dict() if "needs_quiet_attention" not in x]
    assert torch.equal(state, torch.get_rng_state())
    assert all(module.training == training for module in model.modules())
    with torch.no_grad():
        assert_near(model(x), expected)
    assert calls == [1]


def test_a_second_call_changes_only_what_it_is_given():
    module, x = convert(nn.MultiheadAttention(8, 2, batch_first=True).double(), sink=-math.inf), sample()
    for options, sink in [({"sink": 2.0}, 2.0), ({}, 2.0), ({"sink": 0.0}, 0.0), ({"learn_sink": True}, 0.0)]:
        assert_near(convert(module, **options)(x, x, x)[0], by_oracle(module, x, sink=sink))
    weight = nn.init.constant_(module.sinks.weight, 1.5)
    # The same call again, as a notebook's cell or a resumed run makes it.
    assert convert(module, sink=0.0, learn_sink=True).sinks.weight is weight
    for options in (
        {"sink": -math.inf},
        {"sink": 0.0},
        {"sink": 3.0, "learn_sink": True},
        {"learn_sink": False},
    ):
        with pytest.raises(ValueError, match=rf"{next(iter(options))}.* no effect on model.*revert"):
            convert(module, **options)
    assert module.sinks.weight is weight and weight.dtype == torch.float64
    assert_near(module(x, x, x)[0], by_oracle(module, x, sink=1.5))


def test_where():
    model = convert(encoder(), where=lambda name, module: name == "layers.1.self_attn")
    assert [type(layer.self_attn) for layer in model.layers] == [nn.MultiheadAttention, QuietAttention]
    x = sample()
    expected = model(x)
    assert convert(model, backend="reference").layers[1].self_attn.backend == "reference"
    assert type(model.layers[0].self_attn) is nn.MultiheadAttention
    assert_near(model(x), expected)
    convert(model, where=lambda name, module: True)
    assert_near(model(x), zero_key_twin(revert(copy.deepcopy(model)))(x))


def test_a_module_that_was_left_out_can_be_converted_alone():
    model = convert(encoder(), where=lambda name, module: name == "layers.1.self_attn")
    convert(model.layers[0])
    assert [row.sink for row in verify(model, sample())] == ["0", "0"]


def test_a_trained_zero_key_is_kept():
    x, stock = sample(), nn.MultiheadAttention(8, 2, batch_first=True, add_zero_attn=True).double()
    for sink in (-10.0, -math.inf, torch.ones(2)):
        with pytest.raises(ValueError, match=r"sink must be 0 for model.*add_zero_attn"):
            convert(stock, sink=sink)
    model = convert(copy.deepcopy(stock), learn_sink=True)
    assert_near(model(x, x, x), stock(x, x, x))
    model = convert(copy.deepcopy(stock), example=(x, x, x), sink="auto", learn_sink=True)
    assert_near(model(x, x, x), stock(x, x, x))
    assert model.sinks.weight.tolist() == [0.0, 0.0]


class Tagged(nn.MultiheadAttention):
    def tag(self):
        return "kept"


class SelfOnly(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


class OwnForward(nn.MultiheadAttention):
    def forward(self, x):
        return nn.MultiheadAttention.forward(self, x, x, x)[0]


class Headless(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x)


class Rotary(QuietAttention):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x)


def test_a_subclass_whose_forward_calls_the_stock_one():
    stock, x = SelfOnly(8, 2, batch_first=True).double(), sample()
    module = pickle.loads(pickle.dumps(convert(copy.deepcopy(stock), sink=1.0)))
    assert_near(module(x), by_oracle(stock, x, sink=1.0))
    assert torch.equal(revert(module)(x), stock(x))


def test_subclasses_and_parametrizations_are_kept():
    x = sample()
    module = pickle.loads(pickle.dumps(convert(Tagged(8, 2, batch_first=True).double())))
    assert module.tag() == "kept"
    assert_near(module(x, x, x)[0], by_oracle(module, x))
    module = convert(
        parametrizations.weight_norm(nn.MultiheadAttention(8, 2, batch_first=True), "in_proj_weight")
    )
    assert_near(module.double()(x, x, x)[0], by_oracle(module, x))
    parametrize.remove_parametrizations(module, "in_proj_weight")
    assert_near(module(x, x, x)[0], by_oracle(module, x))


@pytest.mark.parametrize(
    ("last", "options", "error", "message"),
    [
        (OwnForward(8, 2), {}, ValueError, r"1 \(OwnForward\).*in its own way"),
        (Rotary(8, 2), {}, ValueError, r"1 \(Rotary\).*in its own way"),
        (nn.MultiheadAttention(8, 4), {"sink": torch.zeros(2)}, ValueError, r"sink.*\(4,\)"),
        (nn.ReLU(), {"where": lambda name, module: False}, ValueError, "where left out all 1"),
        (nn.ReLU(), {"where": "0"}, TypeError, "where.*'0'"),
        (nn.ReLU(), {"blocks": nn.ReLU}, TypeError, "blocks.*ReLU"),
        (nn.ReLU(), {"blocks": (nn.Tanh,)}, ValueError, "blocks lists Tanh"),
        (nn.ReLU(), {"blocks": (nn.ReLU,)}, ValueError, "shows no call of SDPA"),
        (Headless(), {"blocks": (Headless,), "learn_sink": True}, ValueError, "number of heads"),
        (nn.ReLU(), {"sink": None}, TypeError, "sink.*None"),
        (nn.ReLU(), {"backend": "x"}, ValueError, "backend.*'x'"),
    ],
)
def test_a_failed_conversion_changes_nothing(last, options, error, message):
    model = nn.Sequential(nn.MultiheadAttention(8, 2), last)
    before = state_of(model)
    with pytest.raises(error, match=message):
        convert(model, **options)
    assert state_of(model) == before


def test_nothing_to_convert():
    with pytest.raises(ValueError, match=r"no attention.*blocks="):
        convert(nn.Linear(2, 2))


ALONE = """
import gc, sys, torch, quiet_attention as qa
def convert():
    gc.get_objects, scan = None, gc.get_objects
    qa.revert(qa.convert(torch.nn.MultiheadAttention(2, 1)))
    gc.get_objects = scan
convert()
assert "transformers" not in sys.modules
from transformers import PreTrainedModel
before = dict(vars(PreTrainedModel))
convert()
assert "quiet_attention.hf" not in sys.modules and before == dict(vars(PreTrainedModel))
"""


@pytest.mark.slow
def test_a_model_with_no_hugging_face_part_leaves_transformers_alone():
    subprocess.run([sys.executable, "-c", ALONE], check=True)


WITHOUT_TRANSFORMERS = """
import sys
sys.modules["transformers"] = None
import diffusers, pytest, quiet_attention as qa
from diffusers.models.attention_processor import Attention
module = Attention(8, heads=2, dim_head=4)
with pytest.raises(ModuleNotFoundError, match="install the 'hf' extra"):
    qa.convert(module)
assert type(module) is Attention
"""
ONE_PART = """
import sys, torch, transformers as T, quiet_attention as qa
torch.manual_seed(0)
config = T.SiglipVisionConfig(hidden_size=12, intermediate_size=8, num_hidden_layers=1, image_size=32)
model, folder, images = T.SiglipVisionModel(config).eval(), sys.argv[1], torch.randn(1, 3, 32, 32)
stock = model(images).pooler_output
model.save_pretrained(f"{folder}/stock")
load = T.SiglipVisionModel.from_pretrained
if sys.argv[2] == "adapter":
    import peft
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).eval()
    load = lambda path: peft.PeftModel.from_pretrained(
        T.SiglipVisionModel.from_pretrained(f"{folder}/stock"), path
    )
qa.convert(next(x for x in model.modules() if isinstance(x, torch.nn.MultiheadAttention)))
assert "quiet_attention.hf" not in sys.modules
model.save_pretrained(f"{folder}/quiet")
loaded = load(f"{folder}/quiet")(images).pooler_output
assert torch.allclose(loaded, model(images).pooler_output) and not torch.allclose(loaded, stock)
"""


@pytest.mark.slow
def test_a_diffusers_model_that_could_not_be_saved_is_not_converted():
    subprocess.run([sys.executable, "-c", WITHOUT_TRANSFORMERS], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("saved", ["model", "adapter"])
def test_a_model_is_saved_with_a_plain_part_that_was_converted_alone(saved, tmp_path):
    subprocess.run([sys.executable, "-c", ONE_PART, tmp_path, saved], check=True)


@pytest.mark.parametrize("converted", [False, True])
def test_an_interrupt_is_rolled_back(converted):
    model, x = convert(encoder(), sink=1.0) if converted else encoder(), sample()
    before, expected = state_of(model), model(x)

    def interrupt(module, name, child):
        if module is model.layers[1].self_attn:
            raise KeyboardInterrupt

    hook = nn.modules.module.register_module_module_registration_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        convert(model, sink=3.0, learn_sink=True)
    assert state_of(model) == before and torch.equal(model(x), expected)


@pytest.mark.parametrize("learn", [False, True])
def test_converting_under_inference_mode_still_trains(learn):
    module, x = nn.MultiheadAttention(8, 2, batch_first=True).double(), sample()
    with torch.inference_mode():
        convert(module, sink=torch.tensor([1.0, 2]).double(), learn_sink=learn, example=(x, x, x))
    optimizer = torch.optim.SGD(module.parameters(), 1.0)
    module(x, x, x)[0].square().sum().backward()
    optimizer.step()
    sink = module.sinks.weight if learn else module.sink
    assert (sink.tolist() != [1, 2]) == learn
    assert_near(module(x, x, x)[0], by_oracle(module, x, sink=sink))


def stack(**options):
    return convert(nn.Sequential(Attention(), Attention()).double(), blocks=(Attention,), **options)


def expected_of(model, x):
    for block in model:
        sink = dict(block.named_parameters()).get("sinks.weight", 0.0)
        x = x + oracle.attention(*block.heads(x), is_causal=True, sink=sink).transpose(1, 2).flatten(2)
    return x


@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: model(x),
        lambda model, x: checkpoint(model, x, use_reentrant=True),
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        pytest.param(lambda model, x: compiled(model)(x), marks=pytest.mark.slow),
        pytest.param(
            lambda model, x: compiled(lambda x: checkpoint(model, x, use_reentrant=False))(x),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["plain", "reentrant", "non-reentrant", "compiled", "compiled checkpoint"],
)
@pytest.mark.parametrize("backend", ["fused", "zero_key"])
def test_blocks(run, backend):
    model, x = stack(sink=1.0, learn_sink=True, backend=backend), sample().requires_grad_()
    assert_near(with_gradients(run(model, x), model), with_gradients(expected_of(model, x), model))


class Interrupted(Attention):
    def heads(self, x):
        q, k, v = self.qkv(x).split(8, 2)
        torch._dynamo.graph_break()
        return [y.view(2, 5, 2, 4).transpose(1, 2) for y in (q, k, v)]


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_graph_break_inside_a_block_keeps_the_sink(checkpointed):
    model, x = convert(nn.Sequential(Interrupted(), Interrupted()).double(), blocks=(Interrupted,)), sample()
    torch.compiler.reset()
    run = (lambda x: checkpoint(model, x, use_reentrant=False)) if checkpointed else model
    output = torch.compile(run, backend="aot_eager")(x)
    assert_near(with_gradients(output, model), with_gradients(expected_of(model, x), model))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copied_block_uses_its_own_weights(copied):
    model, x = copied(stack(learn_sink=True)), sample()
    assert_near(randomised(model)(x), expected_of(model, x))


def test_blocks_touch_no_other_thread_or_instance():
    model, x = stack(), sample()
    stock = Attention().double()
    expected = {model: expected_of(model, x), stock: stock(x)}
    with ThreadPoolExecutor(4) as pool:
        modules = [model, stock] * 50
        for module, output in zip(modules, pool.map(lambda module: module(x), modules), strict=True):
            assert_near(output, expected[module])


class Outer(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.inner, self.reentrant = Attention().double(), reentrant

    def forward(self, x):
        return (
            self.inner(x)
            if self.reentrant is None
            else checkpoint(self.inner, x, use_reentrant=self.reentrant)
        )


@pytest.mark.parametrize("blocks", [(Outer,), (Outer, Attention)])
def test_nested_blocks_add_one_sink(blocks):
    model, x = convert(Outer(), blocks=blocks, backend="zero_key"), sample()
    assert_near(model(x), expected_of([model.inner], x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_a_block_raises(reentrant):
    with pytest.raises(RuntimeError, match="checkpoints its attention"):
        convert(Outer(reentrant), blocks=(Outer,))(sample().requires_grad_())


def test_where_cannot_spare_a_block_inside_a_converted_one():
    with pytest.raises(ValueError, match="leaves out a block inside it"):
        convert(Outer(), blocks=(Outer, Attention), where=lambda name, module: name != "inner")
