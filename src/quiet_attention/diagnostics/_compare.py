"""`compare`: two reports side by side."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ._errors import interval
from ._plot import plot
from ._report import HEAD_LABELS, MARGINS, OUTPUT_LABELS, Report, describe_sinks, share, table, with_margin

_SEEDS = "Training seeds can differ by far more than batches: compare several before you credit a change"


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two reports by their labels. It prints as a table."""

    reports: dict[str, Report]

    def plot(self) -> Any:
        """A matplotlib Figure with both reports on the same scales; call its `savefig`."""
        return plot(self.reports)

    def __repr__(self) -> str:
        first, second = self.reports.values()
        labels = list(self.reports)

        def columns(title: str, *more: str) -> list[str]:
            return [f"{title}: {labels[0]}", labels[1], *more]

        layers = [["layer", *columns("max norm"), *columns("kurtosis")]]
        for name, pair in _paired(first.layers, second.layers):
            cells = [_cell(x, key, "{:.1f}".format) for key in ("max_norm", "kurtosis") for x in pair]
            layers.append([name, *cells])
        heads = [["attention", *(x for label in HEAD_LABELS.values() for x in columns(label))]]
        for name, pair in _paired(first.heads, second.heads):
            cells = [_cell(x, key, lambda y: share(fmean(y))) for key in HEAD_LABELS for x in pair]
            heads.append([name, *cells])

        errors = [["quantization error", *labels, "difference", "beyond batch noise"]]
        both = [report.quantization or {"layers": {}, "output": {}} for report in (first, second)]
        for name, pair in _paired(*(side["layers"] for side in both)):
            errors.append([name, *_error_cells(*pair, "error")])
        for kind, label in OUTPUT_LABELS.items():
            if any(pair := tuple(side["output"].get(kind) for side in both)):
                errors.append([label, *_error_cells(pair[0], pair[1], kind)])

        rates = ", ".join(f"{label} {report.sink_rate:.1%}" for label, report in self.reports.items())
        notes = [f"sink rate on the first token: {rates}"]
        notes += [f"{label}, {x}" for label, report in self.reports.items() for x in describe_sinks(report)]
        notes += [MARGINS, _SEEDS] if errors[1:] else []
        return "\n\n".join([*(table(rows) for rows in (layers, heads, errors) if rows[1:]), "\n".join(notes)])


def compare(*reports: Report, **labelled: Report) -> Comparison:
    """Put two reports side by side, to print or plot. Pass them by keyword to label them.

    Where both hold quantization errors, it also gives the second's less the first's, with a 95% interval
    over batches, and says whether that interval excludes zero. It does not cover the luck of training.

    Example:
        >>> import torch
        >>> from quiet_attention import convert
        >>> from quiet_attention.diagnostics import compare, measure
        >>> model, x = torch.nn.MultiheadAttention(8, 2, batch_first=True), torch.zeros(1, 3, 8)
        >>> stock = measure(model, [(x, x, x)])
        >>> compare(stock=stock, quiet=measure(convert(model), [(x, x, x)]))  # doctest: +ELLIPSIS
        layer ...
        attention  first token: stock  quiet  abstention: stock  quiet ...
        (model)                 0.333  0.250              0.000  0.250 ...
        sink rate on the first token: stock 100.0%, quiet 0.0%
        ...
    """
    given = dict(zip(("first", "second"), reports, strict=False)) | labelled
    if len(given) != 2 or len(reports) + len(labelled) != 2:
        raise TypeError(f"compare takes two reports with two labels, got {len(reports) + len(labelled)}")
    for label, report in given.items():
        if not isinstance(report, Report):
            raise TypeError(f"{label} must be a Report from measure, got {type(report).__name__}")
    return Comparison(given)


def _paired(first: dict[str, Any], second: dict[str, Any]) -> list[tuple[str, tuple[Any, Any]]]:
    """Pair two reports' entries by name, or in running order if a wrapper has changed every name."""
    if len(first) == len(second) and not first.keys() & second.keys():
        second = dict(zip(first, second.values(), strict=True))
    return [(name or "(model)", (first.get(name), second.get(name))) for name in first | second]


def _cell(figures: dict[str, Any] | None, key: str, show: Callable[[Any], str]) -> str:
    return "-" if figures is None else show(figures[key])


def _error_cells(first: dict[str, Any] | None, second: dict[str, Any] | None, kind: str) -> list[str]:
    cells = ["-" if figure is None else with_margin(figure, kind) for figure in (first, second)]
    if first is None or second is None:
        return [*cells, "-", "-"]
    if len(first["batches"]) == len(second["batches"]):
        # Paired differences cancel how hard each batch is. They are valid for unrelated batches too.
        gap = interval([b - a for a, b in zip(first["batches"], second["batches"], strict=True)])
    else:
        margin = math.hypot(first["margin"], second["margin"])
        gap = {"mean": second["mean"] - first["mean"], "margin": margin}
    verdict = "?" if math.isnan(gap["margin"]) else "yes" if abs(gap["mean"]) > gap["margin"] else "no"
    return [*cells, with_margin(gap, kind, "+"), verdict]
