"""Draws reports and attention weights. This is the only file that imports matplotlib."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_MAPS = {"first_token": "First token", "abstention": "Abstention", "sink_weight": "Sink tokens"}
_AS_TYPED = {"parse_math": False, "usetex": False}  # Otherwise matplotlib reads "$" in a label as maths.
_LAYER = "layer, in running order"
_MOST_LABELS = 48


def _figure(width: float, height: float, title: str) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plot needs matplotlib: pip install matplotlib") from error
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(title, **_AS_TYPED)
    return figure


def plot(reports: Mapping[str, Any]) -> Any:
    """`reports` are by label, which is empty for a report that is drawn alone."""
    quantized = any(report.quantization for report in reports.values())
    rates = ", ".join(f"{label} {report.sink_rate:.1%}".strip() for label, report in reports.items())
    figure = _figure(13 if quantized or len(reports) > 1 else 10, 7, f"Sink rate on the first token: {rates}")
    maps = [(key, label, report) for key in _MAPS for label, report in reports.items()]
    # A stock model never abstains, so it gets no panel for that.
    maps = [x for x in maps if x[0] != "abstention" or any(max(y[x[0]]) > 1e-3 for y in x[2].heads.values())]
    grid = figure.add_gridspec(2, 1)
    top = grid[0].subgridspec(1, 2 + quantized).subplots()
    bottom = grid[1].subgridspec(1, len(maps)).subplots()
    _draw_layers(top, reports)
    for axes, (key, label, report) in zip(bottom, maps, strict=True):
        image = _draw_modules(axes, key, report)
        axes.set_title(f"{_MAPS[key]}\n{label}".strip(), **_AS_TYPED)
    bottom[0].set_ylabel("attention module, in running order")
    figure.colorbar(image, ax=bottom[-1], label="mean weight")
    for axes in (*top, *bottom):
        axes.locator_params("x", integer=True, min_n_ticks=1)
    return figure


def _draw_layers(panels: Any, reports: Mapping[str, Any]) -> None:
    for axes, key in zip(panels, ("max_norm", "kurtosis"), strict=False):
        for report in reports.values():
            axes.plot([layer[key] for layer in report.layers.values()], marker="o")
        values = [y for line in axes.lines for y in line.get_ydata() if 0 < y < math.inf] or [1]
        # A narrow range would look like a spike on a log axis, or on one that does not start at 0.
        scale = {"yscale": "log"} if max(values) > 20 * min(values) else {"ylim": (0, 1.5 * max(values))}
        axes.set(title=key.replace("_", " ").capitalize(), xlabel=_LAYER, **scale)
    panels[1].axhline(3, color="gray", linestyle=":")
    # A legend drops labels that start with an underscore, so it gets them only once it is made.
    names = {line: name for line, name in zip(panels[1].lines, [*reports, "Gaussian"], strict=True) if name}
    legend = panels[1].legend(names, ["-"] * len(names))
    for text, name in zip(legend.get_texts(), names.values(), strict=True):
        text.set(text=name, **_AS_TYPED)
    for axes in panels[2:]:
        for index, report in enumerate(reports.values()):
            errors = [*report.quantization["layers"].values()] if report.quantization else []
            means, margins = ([error[key] for error in errors] for key in ("mean", "margin"))
            axes.errorbar(range(len(errors)), means, margins, marker="o", capsize=3, color=f"C{index}")
        axes.set(title="Quantization error, with 95% intervals", xlabel=_LAYER, ylim=(0, None))
        axes.yaxis.set_major_formatter("{x:.1%}")


def _draw_modules(axes: Any, key: str, report: Any) -> Any:
    """A row for each attention module, numbered within its kind."""
    rows: list[list[float]] = []
    labels = {}
    for kind, sinks in report.sinks.items():
        axes.axhline(len(rows) - 0.5, color="white")
        for index in range(0, len(sinks["modules"]), math.ceil(len(report.heads) / 12)):
            labels[len(rows) + index] = f"{kind} 0" if index == 0 else str(index)
        rows += [report.heads[name][key] for name in sinks["modules"]]
    padded = [row + [math.nan] * (max(map(len, rows)) - len(row)) for row in rows]
    axes.set_yticks(list(labels), labels.values())
    axes.set_xlabel("head")
    return axes.imshow(padded, vmin=0, vmax=1, aspect="auto", interpolation="nearest")


def plot_heads(name: str, weights: Tensor, tokens: Sequence[str] | None, image: Any, grid: Any) -> Any:
    """A panel for each head of `weights`, (H, L, S). With a `grid` of patches, they lie over `image`."""
    columns = min(len(weights), 4)
    rows = math.ceil(len(weights) / columns)
    size = 3 + min(0 if tokens is None else len(tokens), _MOST_LABELS) / 16
    key = "Red is from 0 to 1, and blue is on each head's own scale"
    figure = _figure(max(size * columns, 7), size * rows + 0.5, name if grid else f"{name}\n{key}")
    for head, own in enumerate(weights):
        axes = figure.add_subplot(rows, columns, head + 1)
        title = _draw_patches(axes, own, image, grid) if grid else _draw_tokens(axes, own, tokens)
        axes.set_title(f"head {head}: {title}", fontsize="medium")
    return figure


def _draw_tokens(axes: Any, weights: Tensor, tokens: Sequence[str] | None) -> str:
    """The sink and the first token are on a scale of their own, so that they do not swamp the rest."""
    (queries, keys), sink = weights.shape, (1 - weights.sum(1, keepdim=True)).clamp(min=0)
    width, bottom = max(keys / 24, 1), queries - 0.5
    options = {"vmin": 0, "aspect": "auto", "interpolation": "nearest"}
    left = torch.cat([sink, weights[:, :1]], 1)
    axes.imshow(left, "Reds", vmax=1, extent=(0.5 - 2 * width, 0.5, bottom, -0.5), **options)
    if keys > 1:
        axes.imshow(weights[:, 1:], "Blues", extent=(0.5, keys - 0.5, bottom, -0.5), **options)
    step = math.ceil(keys / (8 if tokens is None else _MOST_LABELS))
    labels = [str(x) for x in (range(keys) if tokens is None else tokens)]
    ticks = [0.5 - 1.5 * width, 0.5 - width / 2, *range(step, keys, step)]
    axes.set_xticks(ticks, ["sink", *labels[::step]], rotation=90, fontsize="small", **_AS_TYPED)
    if queries == keys:
        axes.set_yticks(range(0, keys, step), labels[::step], fontsize="small", **_AS_TYPED)
    axes.set_xlim(0.5 - 2 * width, keys - 0.5)
    return f"sink {sink.mean():.0%}, first token {weights[:, 0].mean():.0%}"


def _draw_patches(axes: Any, weights: Tensor, image: Any, grid: tuple[int, int]) -> str:
    extra = weights.shape[1] - math.prod(grid)
    row = weights[0] if extra else weights.mean(0)
    axes.imshow(image, "gray", extent=(0, grid[1], grid[0], 0))
    axes.imshow(row[extra:].view(grid), "inferno", vmin=0, alpha=0.7, extent=(0, grid[1], grid[0], 0))
    axes.set_axis_off()
    return f"sink {max(1 - row.sum().item(), 0):.0%}, patches {row[extra:].sum():.0%}"
