"""A converted model's state dict says which sink it has, and tools that handle state dicts go on working."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn

from quiet_attention import QuietAttention, convert, revert
from tests.support import oracle
from tests.support.blocks import Attention
from tests.support.modules import by_oracle, encoder, randomised, sample, zero_key_twin
from tests.support.oracle import assert_near

ENTRY = "needs_quiet_attention_convert_with_"
SINKS = [0.0, 2.0, -2.0, 2.001, 1e-7, 1e7, torch.tensor([0.0, 1.0]), torch.tensor([1.0, 0.0])]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Fused(Attention):
    def forward(self, x):
        return x + nn.functional.scaled_dot_product_attention(*self.heads(x), is_causal=True).transpose(
            1, 2
        ).flatten(2)


def multihead(**options):
    return randomised(nn.MultiheadAttention(8, 2, batch_first=True, **options))


def block():
    return randomised(Fused())


def entries(model):
    return [key for key in model.state_dict() if ENTRY in key]


def assert_has(module, weights, sink):
    """The module computes attention with these weights and this sink."""
    x = sample()
    if isinstance(module, Attention):
        q, k, v = weights.heads(x)
        attended = oracle.attention(q, k, v, is_causal=True, sink=sink)
        assert_near(module(x), x + attended.transpose(1, 2).flatten(2))
    else:
        assert_near(module(x, x, x)[0], by_oracle(weights, x, sink=sink))


@pytest.mark.parametrize("make", [multihead, block])
def test_a_state_dict_goes_only_into_a_model_with_its_sink(make):
    for sink in SINKS:
        saved = convert(make(), sink=sink)
        others = [convert(make(), sink=x) for x in SINKS if x is not sink]
        for other in (make(), convert(make(), learn_sink=True), *others):
            with pytest.raises(RuntimeError, match=f'Unexpected key.*"{ENTRY}sink_'):
                other.load_state_dict(saved.state_dict())
        alike = convert(make(), sink=torch.as_tensor(sink).expand(2))
        alike.load_state_dict(saved.state_dict())
        assert_has(alike, saved, torch.as_tensor(sink).expand(2))


def test_the_names_that_files_hold():
    options = [{}, {"sink": -1.5}, {"sink": torch.tensor([0.1, -math.inf])}, {"learn_sink": True}]
    names = [x.removeprefix(ENTRY) for given in options for x in entries(convert(multihead(), **given))]
    assert names == ["sink_0", "sink_minus_1_point_5", "sink_for_each_head_3b7b30d1", "learn_sink"]


@pytest.mark.parametrize("make", [multihead, block])
@pytest.mark.parametrize("how", ["copy", "assign", "to_empty", "deepcopy", "pickle"])
def test_a_stock_state_dict_still_loads(make, how):
    stock = make()
    with torch.device("meta" if how in ("assign", "to_empty") else "cpu"):
        model = convert(make(), sink=2.0)
    if how == "to_empty":
        model.to_empty(device="cpu").get_buffer(f"{ENTRY}sink_2").fill_(math.nan)
        assert model.state_dict()[f"{ENTRY}sink_2"] == 0
    model = {"deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x))}.get(
        how, lambda x: x
    )(model)
    weights = stock.state_dict()
    model.load_state_dict(weights, assign=how == "assign")
    assert weights.keys() == stock.state_dict().keys() and entries(model) == [f"{ENTRY}sink_2"]
    assert_has(model.to("cpu"), stock, 2.0)


def test_a_module_whose_function_convert_did_not_change_has_no_entry():
    assert not entries(convert(multihead(), sink=-math.inf))
    assert not entries(convert(multihead(add_zero_attn=True)))
    assert not entries(convert(QuietAttention(8, 2), backend="reference"))
    assert entries(convert(encoder(), where=lambda name, _: "1" in name)) == [
        f"layers.1.self_attn.{ENTRY}sink_0"
    ]


def test_a_quiet_attention_takes_the_state_dict_of_a_conversion_with_its_sink():
    saved, built = convert(multihead(), sink=2.0), QuietAttention(8, 2, batch_first=True).double()
    with pytest.raises(RuntimeError, match=f"{ENTRY}sink_2"):
        built.load_state_dict(saved.state_dict())
    built.sink = 2.0
    built.load_state_dict(saved.state_dict())
    assert not entries(built)
    assert_has(built, saved, 2.0)


def test_the_entry_follows_the_sink_and_leaves_with_revert():
    module = convert(convert(multihead(), sink=-math.inf), sink=1.0)
    assert entries(module) == [f"{ENTRY}sink_1"]
    module.sink = 3.0
    assert entries(module) == [f"{ENTRY}sink_3"]
    module = revert(pickle.loads(pickle.dumps(module)))
    assert not entries(module) and b"quiet_attention" not in pickle.dumps(module)


def test_averages_and_casts_keep_what_the_entry_says():
    first, second = convert(encoder(), sink=0.1), convert(encoder(), sink=0.1)
    for name, weight in first.state_dict().items():
        weight.lerp_(second.state_dict()[name], 0.5)
    first.load_state_dict({name: x.bfloat16() for name, x in first.state_dict().items()})
    first.load_state_dict(copy.deepcopy(second).half().state_dict())

    average, x = torch.optim.swa_utils.AveragedModel(convert(encoder()), use_buffers=True), sample()
    stocks, mean = [encoder(), encoder()], encoder()
    for stock in stocks:
        average.update_parameters(convert(copy.deepcopy(stock)))
    mean.load_state_dict({k: sum(x.state_dict()[k] for x in stocks) / 2 for k in mean.state_dict()})
    assert_near(average(x), zero_key_twin(mean)(x))


def test_export_and_a_functional_call():
    stock, x = encoder(), sample()
    model, expected = convert(copy.deepcopy(stock)), zero_key_twin(stock)(x)
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    assert_near(torch.export.load(file).module()(x), expected)
    assert_near(torch.func.functional_call(model, model.state_dict(), x, strict=True), expected)


def test_distributed_checkpoints(tmp_path):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    def load(folder, sink, **options):
        model = convert(multihead(), sink=sink)
        compiled = torch.compile(model, backend="eager")  # Its keys have a prefix.
        state = get_model_state_dict(compiled)
        dcp.load(state, checkpoint_id=tmp_path / folder, **options)
        set_model_state_dict(compiled, state)
        return model

    saved = multihead()
    dcp.save(get_model_state_dict(saved), checkpoint_id=tmp_path / "older")
    dcp.save(get_model_state_dict(convert(saved, sink=2.0)), checkpoint_id=tmp_path / "new")
    assert_has(load("new", 2.0), saved, 2.0)
    assert_has(load("older", 2.0, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)), saved, 2.0)
    with pytest.raises(dcp.CheckpointException, match=f"{ENTRY}sink_0"):
        load("new", 0.0)


@pytest.mark.slow
def test_lightning_does_not_load_a_converted_checkpoint_as_ordinary_softmax(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, sink=None):
            super().__init__()
            self.attention = multihead() if sink is None else convert(multihead(), sink=sink)

    model, trainer = convert(Model(), sink=2.0), lightning.Trainer(logger=False, accelerator="cpu")
    trainer.strategy.connect(model)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(RuntimeError, match=f"attention.{ENTRY}sink_2"):
        Model.load_from_checkpoint(tmp_path / "last.ckpt")
    assert_has(Model.load_from_checkpoint(tmp_path / "last.ckpt", sink=2.0).attention, model.attention, 2.0)


def test_a_partly_converted_dict_does_not_load_into_a_wholly_converted_model():
    partly, whole = convert(encoder(), where=lambda name, module: ".0." in name), convert(encoder())
    with pytest.raises(RuntimeError, match=r"Missing key.*layers\.1\.self_attn\.needs_quiet_attention"):
        whole.load_state_dict(partly.state_dict())
    whole.load_state_dict(encoder().state_dict())
