"""Whether absorbing helps a model in int8, against the alternatives, on ONNX Runtime's CPU kernels.

    python benchmarks/absorb.py HuggingFaceTB/SmolLM2-135M-Instruct

Each row is measured for the stock model and for the absorbed one. Both are given what a user would give:
a prompt, in the chat template if there is one, and a reply, whose tokens are scored. Each result is saved as
it is made, and --resume continues a run. It needs onnx, onnxscript and onnxruntime.
"""

import argparse
import copy
import functools
import hashlib
import json
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from helpers import graph, int8
from helpers.chat import Decoder, open_session
from helpers.common import markdown, non_empty, positive
from helpers.output import output_folder
from helpers.passages import passages
from helpers.pretrained import check_length, load
from helpers.text_file import add_text_arguments, read_text
from helpers.timing import time_interleaved
from matplotlib.figure import Figure
from tqdm import tqdm

from quiet_attention import hf
from quiet_attention.diagnostics import _errors

SIDES = ("stock", "absorbed")
PREFILL, CACHED = 256, 1000  # The timed prompt's tokens, and the keys that a timed decode step sees.


class Row(NamedTuple):
    label: str
    scales: str  # "float", "static", "dynamic" or "blocks"
    smooth: bool = False
    rotate: bool = False
    first_alone: bool = False  # The first token runs in a pass of its own, which only the stock model needs.


ROWS = {
    "float": Row("Float", "float"),
    "static": Row("Static", "static"),
    "static-smooth": Row("Static, SmoothQuant", "static", smooth=True),
    "static-rotate": Row("Static, SmoothQuant and rotation", "static", smooth=True, rotate=True),
    "dynamic": Row("Dynamic", "dynamic"),
    "dynamic-split": Row("Dynamic, first token apart", "dynamic", first_alone=True),
    "dynamic-smooth": Row("Dynamic, SmoothQuant", "dynamic", smooth=True),
    "blocks": Row("MatMulNBits", "blocks"),
}


class Graphs:
    """The graphs of one model in a folder. Each is made when it is first needed."""

    def __init__(self, folder, stock, absorbed, calibration, threads):
        self.folder, self.stock, self.threads = folder, stock, threads
        self.texts = [passage.prompt + passage.reply for passage in calibration]
        prefix = absorbed.absorbed.prefix[: absorbed.absorbed.given]
        self.starts = {"stock": (None, ()), "absorbed": (graph.stored_keys(absorbed), prefix)}
        self.activations, self.sessions = {}, {}

    def decoder(self, row, side):
        """Both sides run the stock model's graph. The absorbed side starts from the stored keys."""
        is_calibrated = row.scales == "static" or row.smooth
        name = row.scales + "-smooth" * row.smooth + "-rotate" * row.rotate + f"-{side}" * is_calibrated
        path, source = self.folder / f"{name}.onnx", self.folder / "float.onnx"
        if not source.exists():
            graph.export(self.stock, source)
        if not path.exists() and row.scales == "blocks":
            int8.per_block(source, path)
        elif not path.exists():
            if is_calibrated and side not in self.activations:
                self.activations[side] = int8.calibrate(source, self.texts, *self.starts[side], self.threads)
            options = {"dynamic": row.scales == "dynamic", "smooth": row.smooth, "rotate": row.rotate}
            int8.per_tensor(source, path, self.activations[side] if is_calibrated else None, **options)
        if name not in self.sessions:
            self.sessions[name] = open_session(path, self.threads)
        return Decoder(self.sessions[name], *self.starts[side])


def read_afresh(decoder, row, ids, keep):
    """The logits of the last `keep` tokens of a new text."""
    decoder.reset()
    ids = decoder.without_prefix(ids)
    if not row.first_alone or len(ids) == 1:
        return decoder.read(ids, keep)
    return np.concatenate([decoder.read(ids[:1]), decoder.read(ids[1:], min(keep, len(ids) - 1))])[-keep:]


def in_one_pass(decoder, row, passage):
    logits = read_afresh(decoder, row, passage.prompt + passage.reply[:-1], len(passage.reply))
    return torch.from_numpy(logits).log_softmax(1)


def in_steps(decoder, row, passage, count):
    steps = [read_afresh(decoder, row, passage.prompt, 1)]
    steps += [decoder.read([token]) for token in passage.reply[:count][:-1]]
    return torch.from_numpy(np.concatenate(steps)).log_softmax(1)


def compare_tokens(actual, expected, reply):
    """The mean KL and the mean rise in the loss, of log-probabilities against the float model's."""
    expected, index = expected[: len(actual)], torch.tensor(reply[: len(actual)])[:, None]
    difference = expected - actual
    return {
        "KL": (expected.exp() * difference).sum(1).mean().item(),
        "rise": difference.gather(1, index).mean().item(),
        "loss": -actual.gather(1, index).mean().item(),
    }


def score(graphs, row, side, scored, decoded, progress):
    """For each passage, the results in one pass and in cached decoding."""
    decoder, results = graphs.decoder(row, side), {"one pass": [], "decoding": []}
    for index, passage in enumerate(scored):
        whole, reference = in_one_pass(decoder, row, passage), graphs.folder / f"reference-{index}.npy"
        if (row, side) == (ROWS["float"], "stock"):
            np.save(reference, whole.numpy())
        expected = torch.from_numpy(np.load(reference))
        # Only a dynamic scale for the whole tensor depends on which other tokens share a pass.
        steps = in_steps(decoder, row, passage, decoded) if row.scales == "dynamic" else whole[:decoded]
        results["one pass"].append(compare_tokens(whole, expected, passage.reply))
        results["decoding"].append(compare_tokens(steps, expected, passage.reply))
        progress.update()
    return results


def measure_speeds(graphs, cells, ids, cached, rounds):
    """For each cell, the median CPU seconds of a prompt of `ids`, and of a step behind `cached` keys."""
    prefills, steps, cache = {}, {}, None
    for name, (row, side) in cells.items():
        prefills[name] = functools.partial(read_afresh, graphs.decoder(row, side), row, ids, 1)
        decoder = graphs.decoder(row, side)
        if cache is None:  # A step takes as long whatever the cache holds, so the rows share one.
            generator = np.random.default_rng(0)
            shapes = [(*x.shape[:2], cached, x.shape[3]) for x in decoder.start]
            cache = [generator.standard_normal(shape, np.float32) for shape in shapes]
        steps[name] = functools.partial(
            decoder.session.run, None, Decoder(decoder.session, cache).inputs(ids[-1:])
        )
    seconds = {"prefill": time_interleaved(prefills, rounds), "step": time_interleaved(steps, 5 * rounds)}
    return {name: {key: statistics.median(x[name]) for key, x in seconds.items()} for name in cells}


@torch.no_grad()
def compare(args, folder):
    text = None if args.text is None else read_text(args.text, args.encoding)
    tokenizer, stock = load(args.model, "cpu")
    if hasattr(stock, "absorbed"):
        raise ValueError(f"model must be one that is not absorbed yet, got {args.model}")
    calibration, scored = passages(tokenizer, text, args.length)
    prefix = None if args.prefix is None else tokenizer.encode(args.prefix, add_special_tokens=False)
    batches = [torch.tensor([x.prompt + x.reply]) for x in calibration] if args.search else None
    absorbed = hf.absorb(copy.deepcopy(stock), prefix, batches=batches)
    prefix = absorbed.absorbed.prefix
    check_length(stock, len(prefix) + max(len(x.prompt + x.reply) for x in calibration + scored))
    graphs = Graphs(folder, stock, absorbed, calibration, args.threads)
    del absorbed

    positions = getattr(stock.config, "max_position_embeddings", CACHED + 1)
    settings = {
        "model": args.model,
        "prefix": [tokenizer.decode(id) for id in prefix],
        "passages": hashlib.sha256(json.dumps([calibration, scored]).encode()).hexdigest(),
        "kinds": [passage.kind for passage in scored],
        "tokens": sum(len(passage.reply) for passage in scored),
        "decoded": sum(len(passage.reply[: args.decoded]) for passage in scored),
        "prefill": min(PREFILL, positions - len(prefix), sum(map(len, graphs.texts))),
        "cached": min(CACHED, positions - 1),
    }
    path = folder / "absorb.json"
    record = json.loads(path.read_text()) if path.exists() else {**settings, "results": {}, "seconds": {}}
    if changed := [key for key in settings if record.get(key) != settings[key]]:
        raise ValueError(f"--resume needs the model and flags of the run in {folder}, got other {changed[0]}")

    def save():
        path.with_suffix(".part").write_text(json.dumps(record))
        path.with_suffix(".part").replace(path)

    save()
    cells = {
        f"{name} {side}": (ROWS[name], side)
        for name in dict.fromkeys(["float", *args.rows])
        for side in (SIDES[:1] if ROWS[name].first_alone else SIDES)
    }
    missing = [name for name in cells if name not in record["results"]]
    with tqdm(total=len(missing) * len(scored), unit="passage") as progress:
        for name in missing:
            progress.set_description(name)
            record["results"][name] = score(graphs, *cells[name], scored, args.decoded, progress)
            save()
    if args.rounds and not set(cells) <= set(record["seconds"]):
        ids = [id for text in graphs.texts for id in text][: record["prefill"]]
        record["seconds"] = measure_speeds(graphs, cells, ids, record["cached"], args.rounds)
        save()
    return record


def interval(result, key):
    """The mean over the passages, and half the width of its 95% interval."""
    result = _errors.interval([passage[key] for passage in result])
    return result["mean"], result["margin"]


def report(record):
    header = ["KL, one pass", "Perplexity, one pass", "KL, decoding", "Perplexity, decoding"]
    table = [["Int8", "Model", *header, "Prefill, ms", "Step, ms"]]
    for name, row in ROWS.items():
        for side in SIDES:
            if (results := record["results"].get(f"{name} {side}")) is None:
                continue
            cells = []
            for result in results.values():
                (kl, kl_error), (rise, error) = interval(result, "KL"), interval(result, "rise")
                cells += [
                    f"{abs(kl):.3f} ± {kl_error:.3f}",
                    f"{np.expm1(rise):+.1%} ± {100 * np.exp(rise) * error:.1f}",
                ]
            seconds = record["seconds"].get(f"{name} {side}", {})
            cells += [f"{1000 * seconds[key]:.0f}" if seconds else "" for key in ("prefill", "step")]
            table.append([row.label, side, *cells])
    perplexity = np.exp(interval(record["results"]["float stock"]["one pass"], "loss")[0])
    return (
        f"{record['model']}, absorbed with the prefix {record['prefix']}\n\n{markdown(table)}\n\n"
        f"KL and perplexity are against the stock float model, whose perplexity is {perplexity:.2f}, on "
        f"{record['tokens']:,} tokens in one pass and {record['decoded']:,} in decoding, with 95% "
        f"intervals.\nTimes are CPU time, for a prompt of {record['prefill']} tokens and a step behind "
        f"{record['cached']:,} keys."
    )


def plot(record):
    names = [name for name in ROWS if f"{name} stock" in record["results"]]
    figure = Figure(figsize=(11, 1.3 + 0.45 * len(names)), layout="constrained")
    figure.suptitle(f"{record['model']} in ONNX Runtime. Shorter is better.", parse_math=False)
    titles = {
        "one pass": "KL from float, one pass",
        "decoding": "KL from float, cached decoding",
        "prefill": f"ms for {record['prefill']} tokens",
        "step": "ms a decode step",
    }
    panels = figure.subplots(1, 4, width_ratios=(3, 3, 2, 2), sharey=True)
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        is_time = key in ("prefill", "step")
        for side, colour, shift in zip(SIDES, ("#b0b0b0", "C0"), (-0.2, 0.2), strict=True):
            found = record["seconds" if is_time else "results"]
            cells = {
                i + shift: found[f"{x} {side}"][key] for i, x in enumerate(names) if f"{x} {side}" in found
            }
            values = [1000 * x if is_time else max(interval(x, "KL")[0], 0) for x in cells.values()]
            bars = axes.barh(list(cells), values, 0.4, color=colour, label=side)
            axes.bar_label(bars, fmt="%.0f" if is_time else "%.3f", padding=2, fontsize=8)
        axes.set(xlabel=title, xmargin=0.22)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), [ROWS[name].label for name in names])
    panels[0].invert_yaxis()
    panels[0].legend(frameon=False, loc="lower right")
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "model", type=non_empty, help="a causal language model's name on Hugging Face, or its folder"
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="default: all")
    parser.add_argument("--prefix", type=non_empty, metavar="TEXT", help="default: absorb's own")
    parser.add_argument("--search", action="store_true", help="let absorb lengthen the prefix")
    add_text_arguments(parser, "passages of prose, code and chat")
    parser.add_argument("--length", type=positive, default=224, help="tokens in a reply; default: 224")
    parser.add_argument(
        "--decoded", type=positive, default=16, help="of those, decoded one by one; default: 16"
    )
    parser.add_argument("--rounds", type=int, default=5, help="of timing, or 0 for none; default: 5")
    parser.add_argument("--threads", type=positive, default=1, help="ONNX Runtime's; default: 1")
    parser.add_argument("--out", type=non_empty, help="default: runs/absorb-NAME")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out")
    args = parser.parse_args(argv)
    if args.rounds < 0:
        parser.error(f"--rounds must be at least 0, got {args.rounds}")
    if args.resume and not (args.out and Path(args.out, "absorb.json").exists()):
        parser.error(f"--resume needs --out to name the folder of an earlier run, got {args.out!r}")
    folder = (
        Path(args.out) if args.resume else output_folder(args.out, f"runs/absorb-{Path(args.model).name}")
    )
    try:
        record = compare(args, folder)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from error
    print(report(record))
    plot(record).savefig(folder / "absorb.png", dpi=100)
    print(f"\nSaved absorb.json, absorb.png and the graphs in {folder}")


if __name__ == "__main__":
    main()
