"""Show a pretrained language model's attention sinks and outliers, and what W8A8 does to it.

    python benchmarks/inspect_model.py openai-community/gpt2
    python benchmarks/inspect_model.py HuggingFaceTB/SmolLM2-135M --text book.txt

Each sequence is led by the start token. Every second one calibrates the quantizer. The others are
measured and scored. Nothing is random.
"""

import argparse
import json
import math
import string
import unicodedata
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from helpers.common import available_device, markdown, non_empty, positive
from helpers.output import output_folder
from helpers.pretrained import check_length, load, sequences
from helpers.text_file import add_text_arguments, read_text
from tqdm import tqdm

from quiet_attention.diagnostics import fake_quantize, measure

KINDS = ("first token", "whitespace", "punctuation", "other")
SCHEMES = {
    "W8": {"activation_bits": None},
    "A8": {"weight_bits": None},
    "W8A8": {},
    "W8A8, production": {"scheme": "production"},
}


def kind(piece):
    if piece.isspace():
        return "whitespace"
    marks = [
        c in string.punctuation or unicodedata.category(c).startswith("P") for c in "".join(piece.split())
    ]
    return "punctuation" if marks and all(marks) else "other"


def by_kind(counts, on_first, first_id, decode):
    """Shares of `counts`, by token id, of which `on_first` are at the first position."""
    kinds = Counter({"first token": on_first})
    for token, count in (counts - Counter({first_id: on_first})).items():
        kinds[kind(decode([token]))] += count
    return {name: kinds[name] / max(kinds.total(), 1) for name in KINDS}


def outlier_shares(report, ids, decode):
    """A layer with one huge value has few outliers, so pooling hides it and a mean over layers shows it."""
    share = partial(by_kind, first_id=ids[0, 0].item(), decode=decode)
    layers = [layer for layer in report.layers.values() if layer["outliers"]]
    counts = [Counter(dict(layer["outlier_tokens"])) for layer in layers]
    on_first = [dict(layer["outlier_positions"]).get(0, 0) for layer in layers]
    each = list(map(share, counts, on_first))
    return {
        "tokens": share(Counter(ids.flatten().tolist()), len(ids)),
        "outliers, pooled": share(sum(counts, Counter()), sum(on_first)),
        "outliers, mean over layers": {name: sum(row[name] / len(each) for row in each) for name in KINDS},
    }


def batches(ids, size, label):
    return ({"input_ids": part, "use_cache": False} for part in tqdm(ids.split(size), label, unit="batch"))


@torch.no_grad()
def perplexity(model, batches):
    total = count = 0
    for batch in batches:
        total += model(**batch, labels=batch["input_ids"]).loss.item() * len(batch["input_ids"])
        count += len(batch["input_ids"])
    return math.exp(total / count)


def inspect(args):
    text = read_text(args.text, args.encoding)
    if args.length < 2:
        raise ValueError(f"--length must be at least 2, got {args.length}")
    default = f"runs/inspect-{Path(args.model).resolve().name}"
    out = output_folder(args.out, default, ["report.json", "report.png"])
    tokenizer, model = load(args.model, args.device)
    check_length(model, args.length)
    ids = sequences(tokenizer, text, args.length, 2 * args.sequences, least=2).to(args.device)
    calibration, scored = ids[0::2], ids[1::2]

    report = measure(model, batches(scored, args.batch, "measuring"))
    shares = outlier_shares(report, scored, tokenizer.decode)
    scores = {"float32": perplexity(model, batches(scored, args.batch, "float32"))}
    for name, options in SCHEMES.items():
        sample = batches(calibration[:1] if name == "W8" else calibration, args.batch, "calibrating")
        with fake_quantize(model, sample, **options):
            scores[name] = perplexity(model, batches(scored, args.batch, name))

    print(f"{args.model}: {len(scored)} sequences of {args.length} tokens", report, sep="\n\n", end="\n\n")
    rows = [[name, *(f"{share:.1%}" for share in row.values())] for name, row in shares.items()]
    print(markdown([["share of", *KINDS], *rows]), end="\n\n")
    print(markdown([["", *scores], ["perplexity", *(f"{score:.1f}" for score in scores.values())]]))
    record = {**report.to_dict(), "shares": shares, "perplexity": scores}
    (out / "report.json").write_text(json.dumps(record))
    figure = report.plot()
    figure.suptitle(f"{args.model}: sink rate {report.sink_rate:.1%}", parse_math=False)
    figure.savefig(out / "report.png", dpi=100)
    print(f"\nSaved report.json and report.png in {out}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "model", type=non_empty, help="a causal language model's name on Hugging Face, or its folder"
    )
    add_text_arguments(parser)
    parser.add_argument("--length", type=positive, default=64, help="tokens in a sequence")
    parser.add_argument("--sequences", type=positive, default=32, help="the most to score")
    parser.add_argument("--batch", type=positive, default=8)
    parser.add_argument("--device", type=available_device, default="cpu")
    parser.add_argument("--out", type=non_empty, help="default: runs/inspect-MODEL")
    try:
        inspect(parser.parse_args(argv))
    except ValueError as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
