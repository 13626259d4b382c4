"""A quantized copy's errors in a report, and two reports side by side."""

import copy
import io
import json
import math

import numpy as np
import pytest
import torch
from torch import nn

import quiet_attention as qa
from quiet_attention.diagnostics import Report, compare, fake_quantize, measure
from quiet_attention.diagnostics._errors import interval
from tests.support.measured_models import encoder, hugging_face, snapshot

STUDENT = {2: 12.7062, 3: 4.3027, 5: 2.7764, 31: 2.0423, 1001: 1.9623}  # the 97.5% point, by sample size


def relative(found, right):
    return ((found - right).norm(dim=-1) / right.norm(dim=-1)).mean().item()


def assert_figure(figure, batches):
    assert figure["batches"] == pytest.approx(batches, rel=1e-6)
    assert 0 < figure["mean"] == pytest.approx(np.mean(batches), rel=1e-6)
    margin = STUDENT[len(batches)] * np.std(batches, ddof=1) / math.sqrt(len(batches))
    assert figure["margin"] == pytest.approx(margin, rel=1e-4)


@pytest.mark.parametrize("count", STUDENT)
def test_the_interval_is_students(count):
    values = torch.rand(count).tolist()
    assert_figure(interval(values), values)


@pytest.mark.parametrize("batch_first", [True, False])
def test_each_layers_error_and_the_outputs_leave_padding_out(batch_first):
    model = qa.convert(encoder(batch_first)).eval()
    model.norm = nn.LayerNorm(16, dtype=torch.float64)
    inputs, real = torch.randn(3, 4, 4, 16, dtype=torch.float64), torch.ones(4, 4, dtype=torch.bool).tril()
    batches = [(x, None, ~real) for x in inputs]
    real = real if batch_first else real.T

    def states(model, x, _, pad):
        first = model.layers[0](x, None, pad)
        return first[real], model.layers[1](first, None, pad)[real], model(x, None, pad)[real]

    with fake_quantize(copy.deepcopy(model), batches, activation_bits=5) as quantized, torch.no_grad():
        before = snapshot(model), snapshot(quantized)
        found = measure(model, iter(batches), quantized=quantized).quantization
        assert (snapshot(model), snapshot(quantized)) == before
        errors = [list(map(relative, states(quantized, *x), states(model, *x))) for x in batches]
    assert list(found["output"]) == ["weights_alone", "activations_alone", "error"]
    figures = [*found["layers"].values(), found["output"]["error"]]
    for figure, expected in zip(figures, zip(*errors, strict=True), strict=True):
        assert_figure(figure, expected)


def test_logits_of_a_really_quantized_model_also_give_a_divergence():
    torchao = pytest.importorskip("torchao.quantization")
    model, batches = hugging_face("llama").float(), torch.randint(3, 50, (2, 2, 6))
    quantized = copy.deepcopy(model)
    torchao.quantize_(quantized, torchao.Int8DynamicActivationInt8WeightConfig())
    report = measure(model, [{"input_ids": ids, "labels": ids} for ids in batches], quantized=quantized)
    with torch.no_grad():
        pairs = [[m(ids).logits.double().softmax(-1) for m in (model, quantized)] for ids in batches]
    assert_figure(
        report.quantization["output"]["kl"], [(p * (p / q).log()).sum(-1).mean().item() for p, q in pairs]
    )
    assert "output KL divergence: " in str(report)


def test_one_batch_has_no_interval_and_an_exact_copy_no_error():
    model = encoder()
    report = measure(model, [torch.randn(2, 5, 16, dtype=torch.float64)], quantized=copy.deepcopy(model))
    plain = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert plain["quantization"]["layers"]["layers.1"] == {"mean": 0, "margin": None, "batches": [0]}
    assert "output error: 0.00% +/- ?" in str(report) and row(report, "layers.1")[-3:] == [
        "0.00%",
        "+/-",
        "?",
    ]
    assert row(compare(report, report), "output error")[-1] == "?"


def test_what_is_no_copy_is_refused():
    model, batches = encoder(), [torch.randn(2, 5, 16, dtype=torch.float64)]
    longer, shorter = copy.deepcopy(model), copy.deepcopy(model)
    longer.layers.append(longer.layers[1])
    shorter.forward = shorter.layers[0].forward
    for other, message in [
        (model, "got the model itself"),
        (encoder(layers=1), "got one without 'layers.1'"),
        (longer, "other calls or shapes in 'layers.1'"),
        (shorter, "other calls or shapes in 'layers.0'"),
    ]:
        with pytest.raises(ValueError, match=message):
            measure(model, batches, quantized=other)
    with pytest.raises(TypeError, match=r"quantized must be an nn\.Module, got bool"):
        measure(model, batches, quantized=True)


def made_up(scale, errors=None, prefix=""):
    layers = {prefix + "block": {"max_norm": 100.0 * scale, "kurtosis": 30.0 * scale}}
    first = [0.1 * scale, 0.3 * scale]
    heads = {
        prefix + "attn": {"first_token": first, "abstention": [0.0, 0.2 / scale], "sink_weight": [0.8, 0]}
    }
    sinks = {"modules": list(heads), "rate": 0.5, "first_token_rate": 0.25 * scale, "tokens_per_head": 1}
    sinks |= {"places": [["last token", 1.0]], "positions": [[9, 1.0]], "tokens": []}
    figures = errors and {
        "layers": {prefix + "block": interval(errors)},
        "output": {"error": interval(errors)},
    }
    return Report(layers, heads, 0.25 * scale, {"encoder": sinks}, figures)


def row(shown, start):
    return next(line for line in str(shown).splitlines() if line.startswith(start + " ")).split()


@pytest.mark.parametrize("prefix", ["", "wrapper."])
def test_two_reports_print_side_by_side(prefix):
    shown = compare(stock=made_up(2), quiet=made_up(1, prefix=prefix))
    assert row(shown, "layer")[1:] == ["max", "norm:", "stock", "quiet", "kurtosis:", "stock", "quiet"]
    assert row(shown, "block")[1:] == ["200.0", "100.0", "60.0", "30.0"]
    assert row(shown, "attn")[1:] == ["0.400", "0.200", "0.050", "0.100", "0.400", "0.400"]
    assert "sink rate on the first token: stock 50.0%, quiet 25.0%" in str(shown)
    assert "quiet, encoder: 50.0% of heads have a sink, 25.0% on the first token" in str(shown)


@pytest.mark.parametrize(
    ("second", "cells"),
    [
        ([0.09, 0.189, 0.291], ["-1.00%", "+/-", "0.25%", "yes"]),  # though the two intervals overlap
        ([0.19, 0.09, 0.29], ["-1.00%", "+/-", "24.84%", "no"]),
        ([0.8, 0.8], ["+60.00%", "+/-", "24.84%", "yes"]),
        (None, ["24.84%", "-", "-", "-"]),
    ],
)
def test_a_difference_is_told_from_noise(second, cells):
    assert row(compare(made_up(1, [0.1, 0.2, 0.3]), made_up(1, second)), "output error")[-4:] == cells


def test_two_reports_plot_on_the_same_axes():
    pytest.importorskip("matplotlib")
    reports = {"stock": made_up(2, [0.1, 0.2, 0.3]), "quiet": made_up(1, [0.1, 0.1, 0.1])}
    norm, _, errors, *maps = compare(**reports).plot().axes
    assert [list(line.get_ydata()) for line in norm.lines] == [[200], [100]]
    bars = [bars.get_segments()[0][:, 1].tolist() for bars in errors.collections]
    assert bars == [pytest.approx([0.2 - 0.2484, 0.2 + 0.2484], abs=1e-4), pytest.approx([0.1, 0.1])]
    expected = [
        [report.heads["attn"][key]] for key in ("first_token", "abstention") for report in reports.values()
    ]
    assert [axes.images[0].get_array().tolist() for axes in maps[:4]] == expected


def test_a_verdict_says_that_it_does_not_cover_seeds():
    shown = str(compare(made_up(1, [0.1, 0.2, 0.3]), made_up(1, [0.8, 0.8])))
    assert "beyond batch noise" in shown and "Training seeds can differ by far more" in shown


@pytest.mark.parametrize("labels", [("cost_$a_$b", "$5 vs $10"), ("_base", r"a\$b")])
def test_labels_are_drawn_as_typed(labels):
    matplotlib = pytest.importorskip("matplotlib")
    page, figure = io.StringIO(), compare(**dict.fromkeys(labels, made_up(1))).plot()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(page, format="svg")
    for label in labels:  # in the legend and over three maps, and then in the title
        assert page.getvalue().count(f">{label}</text>") == 4 and f" {label} 25.0%" in page.getvalue()


class LanguageModel(nn.Module):
    def __init__(self, pack, classes, vocabulary):
        super().__init__()
        self.pack, self.embedding, self.body = pack, nn.Embedding(vocabulary, 16), encoder(layers=1)
        self.head = nn.Linear(16, classes)

    def forward(self, ids):
        logits = self.head(self.body(self.embedding(ids)))
        return self.pack(logits, logits.sum())


@pytest.mark.parametrize(
    ("pack", "classes", "vocabulary"),
    [
        (lambda logits, loss: (logits, loss), 3, 11),
        (lambda logits, loss: (logits, loss), 16, 16),  # as wide as the hidden states
        (lambda logits, loss: (loss, logits), 3, 11),
        (lambda logits, loss: {"logits": logits}, 3, 11),
        (lambda logits, loss: (logits.flatten(0, 1), None), 11, 11),
        (lambda logits, loss: logits, 11, 11),
    ],
)
def test_logits_give_a_divergence_however_they_are_returned(pack, classes, vocabulary):
    model, batches = LanguageModel(pack, classes, vocabulary).double().eval(), torch.randint(11, (2, 2, 6))
    with fake_quantize(copy.deepcopy(model), list(batches), weight_bits=4) as quantized, torch.no_grad():
        report = measure(model, list(batches), quantized=quantized)
        model.pack = quantized.pack = lambda logits, loss: logits.softmax(-1)
        expected = [(model(x) * (model(x) / quantized(x)).log()).sum(-1).mean().item() for x in batches]
    assert_figure(report.quantization["output"]["kl"], expected)


def test_compare_takes_two_reports():
    with pytest.raises(TypeError, match="two reports with two labels, got 3"):
        compare(made_up(1), made_up(1), made_up(1))
    with pytest.raises(TypeError, match="quiet must be a Report from measure, got dict"):
        compare(stock=made_up(1), quiet={})
