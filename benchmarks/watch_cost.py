"""What `diagnostics.watch` adds to a training step, as the ratio of interleaved runs on one thread."""

import argparse
import statistics
from functools import partial

import torch
from helpers.common import markdown, positive
from helpers.timing import median_ratio, time_interleaved
from torch import nn
from tqdm import tqdm

import quiet_attention as qa

# Layers, width, heads, batch and length.
SIZES = [(2, 64, 4, 16, 64), (4, 256, 4, 4, 128)]
STEPS = 4


def training_step(layers, width, heads, batch, length, padded):
    layer = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, batch_first=True)
    model = qa.convert(nn.TransformerEncoder(layer, layers))
    optimizer, x = torch.optim.AdamW(model.parameters(), 1e-5), torch.randn(batch, length, width)
    padding = torch.arange(length) >= torch.randint(length // 2, length, (batch, 1)) if padded else None

    def step():
        optimizer.zero_grad()
        (model(x, src_key_padding_mask=padding) - x).square().mean().backward()
        optimizer.step()

    return model, step


def plain_steps(step):
    for _ in range(STEPS):
        step()


def watched_steps(model, step):
    with qa.diagnostics.watch(model) as watcher:
        plain_steps(step)
        watcher.read()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=positive, default=30)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rows = [["layers, width, heads, batch, length", "padded", "step", "watched / plain"]]
    for size in SIZES:
        for padded in (False, True):
            model, step = training_step(*size, padded)
            step()
            runs = {"plain": partial(plain_steps, step), "watched": partial(watched_steps, model, step)}
            with tqdm(total=args.pairs, leave=False) as progress:
                plain, watched = time_interleaved(runs, args.pairs, after_round=progress.update).values()
            cells = [
                f"{1000 * statistics.median(plain) / STEPS:.0f} ms",
                f"{median_ratio(watched, plain):.3f}",
            ]
            rows.append([", ".join(map(str, size)), "yes" if padded else "no", *cells])
    print(markdown(rows))


if __name__ == "__main__":
    main()
