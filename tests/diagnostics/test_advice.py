"""A report ends in sentences that say what was found, and what to try."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from quiet_attention.diagnostics import fake_quantize, measure
from tests.support.modules import encoder, sample


def ending(report):
    return " ".join(str(report).rpartition("\n\n")[2].split())


class Spiky(nn.Module):
    """Token 7 has a huge value in channel 3, which the block's last norm hides."""

    def __init__(self, is_causal):
        super().__init__()
        self.embedding, self.is_causal = nn.Embedding(9, 64), is_causal
        self.layer = nn.TransformerEncoderLayer(64, 2, 8, batch_first=True)
        self.layer.norm1, self.embedding.weight.data[7, 3] = nn.Identity(), 500.0
        nn.init.zeros_(self.layer.self_attn.in_proj_weight)

    def forward(self, ids):
        return self.layer(self.embedding(ids), torch.ones(32, 32).triu(1).bool() & self.is_causal)


@pytest.mark.parametrize(
    ("is_causal", "position", "place", "step"),
    [
        (False, 5, "on the token '$7'", "Nothing in this library removes an encoder's outliers"),
        (True, 0, "on the first token", "try hf.absorb(model)."),
        (True, 5, "on the token '$7'", "try hf.absorb(model, batches=...)."),
    ],
)
def test_outliers_in_front_of_a_blocks_last_norm(is_causal, position, place, step):
    model, ids = Spiky(is_causal), torch.randint(7, (2, 32)).index_fill(1, torch.tensor(position), 7)
    report = measure(model, ids, tokenizer=SimpleNamespace(decode=lambda ids: f"${ids[0]}"))
    assert (
        report.layers["layer"]["max_norm"] > 300
        and measure(model, ids, layers=["layer"]).layers["layer"]["max_norm"] < 8
    )
    text = ending(report)
    assert "no attention sink" in text and "in the input of layer.norm2" in text
    assert f"in channel 3, {place}." in text and step in text and "No quantizer was simulated" in text


def test_the_error_of_the_weights_alone_and_of_the_activations_alone():
    model, batches = encoder().eval(), [sample(), sample()]

    def quantized(**bits):
        with fake_quantize(copy.deepcopy(model), batches, **bits) as other:
            return measure(model, batches, quantized=other)

    report = quantized(weight_bits=2, activation_bits=6)
    weights = quantized(weight_bits=2, activation_bits=None).quantization["output"]["error"]
    activations = quantized(weight_bits=None, activation_bits=6).quantization["output"]["error"]
    output = report.quantization["output"]
    assert (output["weights_alone"], output["activations_alone"]) == (weights, activations)
    assert output["error"] not in (weights, activations)
    text = ending(report)
    assert (
        "the plain scheme with 2-bit weights and 6-bit activations" in text
        and "No measured layer has" in text
    )
    assert f"weights alone cost {weights['mean']:.1%}" in text and "try scheme='production' first" in text
    assert "That is little" in ending(quantized(weight_bits=16, activation_bits=16))


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = encoder()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.inner(x + torch.randn_like(x))


def test_buffers_and_random_numbers_are_left_as_they_were():
    model, other, x = Restless(), Restless(), sample()
    state = torch.get_rng_state()
    with fake_quantize(other, [x]):
        measure(model, [x], quantized=other)
    assert model.calls == other.calls == 0 and torch.equal(state, torch.get_rng_state())


def test_a_healthy_stock_model_is_drawn_flat_with_numbered_layers_and_no_empty_panel():
    pytest.importorskip("matplotlib")
    panels = {axes.get_title(): axes for axes in measure(encoder(), [sample()]).plot().axes}
    assert "Abstention" not in panels
    assert panels["Kurtosis"].get_yscale() == "linear" and panels["Kurtosis"].get_ylim()[0] == 0
    assert [x.get_text() for x in panels["First token"].get_yticklabels()] == ["encoder 0", "1"]
