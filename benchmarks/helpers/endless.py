"""Reads one long text with an absorbed model and a rival, and reports their perplexity along it."""

import math

import psutil
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from tqdm import tqdm
from transformers import Cache

from quiet_attention import hf

CHUNK = 500
NAMES = ("absorbed", "StreamingLLM")


@torch.no_grad()
def compare(model, rival, ids, size, every=1):
    """A record for each scored chunk of `ids`, which begins with the start token. Both hold `size` keys.

    The absorbed model reads everything. Two chunks are scored at the end of each `every` pairs. The rival,
    which forgets all but its cache anyway, reads those, the chunk before them, and the first.
    """
    hf.absorb(model, ids[0, :1], window=size - 1)
    rival(ids[:, :1])
    chunks = list(zip(ids[:, 1:-1].split(CHUNK, 1), ids[0, 2:].split(CHUNK), strict=True))
    steps, cache, read = [], {}, 0
    with tqdm(total=ids.shape[1] - 2, unit="token") as progress:
        for index, (inputs, targets) in enumerate(chunks):
            to_go = (len(chunks) - 1 - index) % (2 * every)
            output = model(inputs, use_cache=True, logits_to_keep=0 if to_go < 2 else 1, **cache)
            cache = {name: x for name, x in output.items() if isinstance(x, Cache)}
            theirs = rival(inputs) if to_go < 3 or index == 0 else None
            read += len(targets)
            progress.update(len(targets))
            if to_go < 2:
                layers = next(iter(cache.values())).layers
                losses = (
                    F.cross_entropy(x[0], targets, reduction="sum").item() for x in (output.logits, theirs)
                )
                steps.append(
                    {
                        "read": read,
                        "tokens": len(targets),
                        **dict(zip(NAMES, losses, strict=True)),
                        "cache MB": sum(x.keys.nbytes + x.values.nbytes for x in layers) / 1e6,
                        "process MB": psutil.Process().memory_info().rss / 1e6,
                    }
                )
    return steps


def stretches(steps, count):
    """For each of about `count` stretches, how many tokens had been read by its end, and its steps."""
    size = math.ceil(len(steps) / count)
    parts = [steps[start : start + size] for start in range(0, len(steps), size)]
    return [(part[-1]["read"], part) for part in parts]


def perplexity(steps, name):
    return math.exp(sum(step[name] for step in steps) / sum(step["tokens"] for step in steps))


def table(steps):
    parts = [(f"to {end:,}", part) for end, part in stretches(steps, 5)]
    rows = [
        [
            label,
            *(f"{perplexity(part, name):.2f}" for name in NAMES),
            f"{max(step['cache MB'] for step in part):.1f}",
            f"{max(step['process MB'] for step in part):,.0f}",
        ]
        for label, part in [*parts, ("all", steps)]
    ]
    return [["tokens", *NAMES, "cache, MB", "process, MB"], *rows]


def plot_stream(steps, title):
    figure = Figure(figsize=(8, 4), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    ends, parts = zip(*stretches(steps, 10), strict=True)
    for name, style in zip(NAMES, ("-", "--"), strict=True):
        top.plot(ends, [perplexity(part, name) for part in parts], style, label=name)
    top.set_title(title, parse_math=False)
    top.set(ylabel="perplexity", ylim=0)
    top.legend()
    memory = [max(step["process MB"] for step in part) for part in parts]
    bottom.plot(ends, memory, color="gray")
    bottom.set(xlabel="tokens read", ylabel="process, MB", ylim=(0, 1.2 * max(memory)))
    return figure
