"""The sentences that end a report. docs/diagnostics.md states their thresholds."""

import math
import textwrap
from typing import Any

_SINK_RATE = 0.1  # A model has a sink if this share of its heads do.
_KURTOSIS = 100  # A layer has outliers from this kurtosis on. A Gaussian's is 3.
_SMALL_ERROR = 0.05


def advice(report: Any) -> str:
    kind, sinks = max(report.sinks.items(), key=lambda pair: pair[1]["rate"])
    found = "There is no attention sink on a token."
    if sinks["rate"] >= _SINK_RATE:
        place = _place(report, sinks["positions"][0][0], sinks["tokens"][0][0] if sinks["tokens"] else None)
        found = f"There is an attention sink in {sinks['rate']:.0%} of the {kind} heads, most of all {place}."
    layers = {name: x for name, x in report.layers.items() if not math.isnan(x["kurtosis"])}
    name = max(layers, key=lambda name: layers[name]["kurtosis"], default=None)
    worst = layers[name] if name is not None and layers[name]["kurtosis"] >= _KURTOSIS else None
    sentences = found, _outliers(report, name, worst), _quantizer(report), _next_step(report, worst)
    return "\n".join(textwrap.fill(x, 110, break_long_words=False, break_on_hyphens=False) for x in sentences)


def _place(report: Any, position: int, token: int | None) -> str:
    if position == 0 or token is None:
        return f"at position {position}" if position else "on the first token"
    return f"on the token {report.token_texts[token]!r}" if report.token_texts else f"on token {token}"


def _outliers(report: Any, name: str | None, worst: Any) -> str:
    if worst is None:
        return f"No measured layer has outliers, which would show as a kurtosis of {_KURTOSIS} or more."
    site = f"the input of {worst['input_of']}" if worst["input_of"] else name or "the output"
    peak = worst["peak"]
    place = _place(report, peak["position"], peak["token"])
    return (
        f"There are outliers. The worst are in {site}, with a kurtosis of {worst['kurtosis']:,.0f}. "
        f"They reach {peak['value']:,.0f} in channel {peak['channel']}, {place}."
    )


def _quantizer(report: Any) -> str:
    if report.quantization is None:
        return "No quantizer was simulated. For that, pass quantized= a copy that is inside fake_quantize."
    errors, quantizer = _output_errors(report), report.quantization["quantizer"]
    found = f"The quantizer was {quantizer}." if quantizer else "The quantizer was your own."
    found += f" It moves the output by {errors['error']:.1%}." if "error" in errors else ""
    if "weights_alone" in errors:
        weights, activations = errors["weights_alone"], errors["activations_alone"]
        found += f" The weights alone cost {weights:.1%}, and the activations {activations:.1%}."
    return found


def _output_errors(report: Any) -> dict[str, float]:
    return {kind: x["mean"] for kind, x in (report.quantization or {"output": {}})["output"].items()}


def _next_step(report: Any, worst: Any) -> str:
    errors = _output_errors(report)
    if errors.get("error", math.inf) < _SMALL_ERROR:
        return "That is little, so check it on your own task before you change anything."
    steps = []
    if errors.get("weights_alone", 0) > errors.get("activations_alone", 0):
        remedy = "scheme='production'" if "plain" in report.quantization["quantizer"] else "more bits"
        steps.append(f"Sinks do not change the weights' error, so try {remedy} first.")
    if worst is None:
        steps.append("With no outliers to remove, a quiet model is unlikely to quantize better.")
    elif set(report.sinks) != {"decoder"}:
        steps.append(
            "Nothing in this library removes an encoder's outliers: keep its activations in floating "
            "point, or smooth them, as SmoothQuant does."
        )
    else:
        call = "hf.absorb(model)" if worst["peak"]["position"] == 0 else "hf.absorb(model, batches=...)"
        steps.append(f"If you can choose the quantizer, try SmoothQuant or a rotation. If not, try {call}.")
    return " ".join(steps)
