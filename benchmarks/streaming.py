"""Perplexity under a rolling cache that keeps the first 0, 1 or 4 tokens, as StreamingLLM does.

    python benchmarks/streaming.py --models runs/ab-text-normal        # what ab.py --task text saved
    python benchmarks/streaming.py --pretrained HuggingFaceTB/SmolLM2-135M
    python benchmarks/streaming.py --pretrained HuggingFaceTB/SmolLM2-135M --endless 100000

If softmax1 frees a model from its first token, keeping none should cost it nothing. Kept tokens count
towards the cache, positions count within the cache, and only tokens after it has filled are scored.

--endless reads one long text with hf.absorb(model, window=...), beside StreamingLLM with four kept tokens.
"""

import argparse
import copy
import json
import statistics
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from helpers.common import available_device, markdown, non_empty, positive, spread
from helpers.output import output_folder
from helpers.rolling import pretrained_logits, rolling_cache, streaming_llm
from helpers.tasks import Text
from helpers.text_file import add_text_arguments, read_text
from helpers.tiny_lm import TinyLM
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter
from tqdm import tqdm

KEPT = (0, 1, 4)
COLUMNS = (*(f"keep {keep}" for keep in KEPT), "no eviction")


@torch.no_grad()
def perplexities(logits, ids, size, progress):
    scores = {}
    caches = [*(partial(rolling_cache, size=size, keep=keep) for keep in KEPT), None]
    for column, cache in zip(COLUMNS, caches, strict=True):
        losses = []
        for row in ids:
            losses.append(F.cross_entropy(logits(row[None, :-1], cache)[0, size:], row[size + 1 :]))
            progress.update()
        scores[column] = torch.stack(losses).mean().exp().item()
    return scores


def sizes(args, cache):
    cache = args.cache or cache
    length = args.length or 4 * cache
    if not max(KEPT) < cache < length:
        raise ValueError(f"--cache must be above {max(KEPT)} and below --length, got {cache} and {length}")
    return cache, length


def stream_pretrained(args):
    from helpers.pretrained import load, sequences

    text, (cache, length) = read_text(args.text, args.encoding), sizes(args, 256)
    tokenizer, model = load(args.pretrained, args.device)
    logits = pretrained_logits(model)
    ids = sequences(tokenizer, text, length + 1, args.sequences or 4).to(args.device)
    with tqdm(total=len(ids) * len(COLUMNS), unit="sequence") as progress:
        return {args.pretrained: [perplexities(logits, ids, cache, progress)]}, cache, length


def stream_endless(args, out):
    from helpers.endless import compare, plot_stream, table
    from helpers.pretrained import load, sequences

    text, cache = read_text(args.text, args.encoding), args.cache or 256
    if not max(KEPT) < cache < args.endless:
        raise ValueError(
            f"--cache must be above {max(KEPT)} and below --endless, got {cache} and {args.endless}"
        )
    tokenizer, model = load(args.pretrained, args.device)
    ids = sequences(tokenizer, text, args.endless + 2, 1).to(args.device)
    twin = copy.deepcopy(model)
    rival = streaming_llm(twin, cache, max(KEPT))
    steps = compare(model, rival, ids, cache, args.every or 1)
    (out / "endless.json").write_text(json.dumps({"cache": cache, "steps": steps}))
    print(markdown(table(steps)))
    plot_stream(steps, f"{args.pretrained}, with a cache of {cache} keys").savefig(
        out / "endless.png", dpi=100
    )
    print(f"\nSaved endless.json and endless.png in {out}")


def stream_trained(args):
    path = Path(args.models, "results.json")
    record = json.loads(path.read_text()) if path.is_file() else None
    if record is None or record["settings"]["task"] != "text":
        raise ValueError(f"--models must be a folder that ab.py --task text wrote, got {args.models}")
    cache, length = sizes(args, record["settings"]["length"])
    source = vars(args) if args.text else record["settings"]
    task = Text(read_text(source["text"], args.encoding or source.get("encoding")))
    generator = torch.Generator().manual_seed(0)
    ids = task.sample(args.sequences or 32, length, generator, held_out=True).to(args.device)
    runs = [(variant, seed) for variant, seeds in record["results"].items() for seed in seeds]
    results = {}
    with tqdm(total=len(runs) * len(ids) * len(COLUMNS), unit="sequence") as progress:
        for variant, seed in runs:
            saved = torch.load(Path(args.models, f"{variant}-{seed}.pt"), map_location="cpu")
            model = TinyLM(variant, **saved["shape"])
            model.load_state_dict(saved["state"])
            scores = perplexities(model.to(args.device).eval(), ids, cache, progress)
            results.setdefault(variant, []).append(scores)
    return results, cache, length


def plot(results, title):
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, dots = figure.subplots(), []
    for index, runs in enumerate(results.values()):
        places = [place + 0.1 * (index - (len(results) - 1) / 2) for place in range(len(COLUMNS))]
        means = [statistics.fmean(run[column] for run in runs) for column in COLUMNS]
        scores = [run[column] for run in runs for column in COLUMNS]
        dots += axes.plot(places * len(runs), scores, "o", color=f"C{index}", alpha=0.6)
        axes.plot(places, means, "_", color="black", markersize=12)
    axes.set(title=title, ylabel="perplexity", yscale="log", xlim=(-0.5, len(COLUMNS) - 0.5))
    axes.yaxis.set_major_formatter(LogFormatter())
    axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 1)))
    axes.set_xticks(range(len(COLUMNS)), COLUMNS)
    for label in axes.legend(dots, list(results)).get_texts():
        label.set_parse_math(False)
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--models", type=non_empty, help="a folder that ab.py --task text wrote")
    source.add_argument("--pretrained", type=non_empty, help="a Llama-like model's Hub name, or its folder")
    add_text_arguments(parser, "the A/B's, or Python's reference manual")
    parser.add_argument("--cache", type=positive, help="keys kept; default: the training length, or 256")
    parser.add_argument("--length", type=positive, help="tokens in a sequence; default: 4 x --cache")
    parser.add_argument("--sequences", type=positive, help="default: 32, or 4 with --pretrained")
    parser.add_argument("--endless", type=positive, metavar="TOKENS", help="stream this many, absorbed")
    parser.add_argument("--every", type=positive, help="with --endless: score 1,000 in so many thousand")
    parser.add_argument("--device", type=available_device, default="cpu")
    parser.add_argument("--out", type=non_empty, help="default: runs/streaming-NAME")
    args = parser.parse_args(argv)
    if args.endless and (args.models or args.length or args.sequences):
        parser.error("--endless needs --pretrained, and takes neither --length nor --sequences")
    if args.every and not args.endless:
        parser.error("--every needs --endless")
    name = "endless" if args.endless else "streaming"
    default = Path("runs", f"streaming-{Path(args.models or args.pretrained).resolve().name}")
    out = output_folder(args.out, default, writes=[f"{name}.json", f"{name}.png"])
    try:
        if args.endless:
            return stream_endless(args, out)
        results, cache, length = stream_trained(args) if args.models else stream_pretrained(args)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from error

    (out / "streaming.json").write_text(json.dumps({"cache": cache, "length": length, "results": results}))
    title = f"A cache of {cache} keys on sequences of {length} tokens"
    rows = [
        [name, *(spread([run[column] for run in runs], ".2f") for column in COLUMNS)]
        for name, runs in results.items()
    ]
    print(title, markdown([["perplexity", *COLUMNS], *rows]), sep="\n\n")
    plot(results, title).savefig(out / "streaming.png", dpi=100)
    print(f"\nSaved streaming.json and streaming.png in {out}")


if __name__ == "__main__":
    main()
