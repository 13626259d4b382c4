"""Draw a head that dumps its attention on the first token beside one that abstains.

    python benchmarks/sink_picture.py

It trains two one-head models on the backcopy task, exactly as ab.py does, and shows both the same sequence.
"""

import argparse
import math

import ab
import torch
from helpers.common import markdown, non_empty, positive
from helpers.output import output_picture
from helpers.tasks import Backcopy
from matplotlib.figure import Figure
from tqdm import tqdm

from quiet_attention import softmax1

SINKS = {"softmax": -math.inf, "softmax1": 0.0}
TITLES = {"softmax": "softmax: dumps on the first token", "softmax1": "softmax1: abstains"}
SETTLED = 8  # earlier queries have few keys, and would give the first a large share by chance


@torch.no_grad()
def attention_weights(model, ids, sink):
    """(B, L, L), from the model's only head."""
    block, length = model.blocks[0], ids.shape[1]
    q, k, _ = block.attention.project(block.norm(model.embedding(ids) + model.positions.weight[:length]))
    future = torch.full((length, length), -math.inf).triu(1)
    return softmax1(q @ k.mT / math.sqrt(q.shape[-1]) + future, sink=sink)[:, 0]


def plot(maps):
    figure = Figure(figsize=(9, 4.3), layout="constrained")
    panels = figure.subplots(1, 4, sharey=True, width_ratios=[16, 1, 16, 1])
    style = {"vmin": 0, "vmax": 1, "aspect": "auto", "interpolation": "nearest"}
    for (name, weights), keys, nowhere in zip(maps.items(), panels[0::2], panels[1::2], strict=True):
        image = keys.imshow(weights.numpy(), cmap="Blues", **style)
        keys.set(title=name, xlabel="key position")
        keys.spines["left"].set_position(("outward", 3))
        nowhere.imshow(1 - weights.sum(1, keepdim=True).numpy(), cmap="Blues", **style)
        nowhere.set_xticks([0], ["no key"])
        nowhere.tick_params(left=False)
    panels[0].set_ylabel("query position")
    figure.colorbar(image, ax=panels, label="attention weight", fraction=0.03, pad=0.02)
    figure.suptitle("One head, trained twice on a task where most queries have nothing to look up")
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=positive, default=1000)
    parser.add_argument("--out", type=non_empty, help="default: runs/sink-vs-abstain.png")
    args = parser.parse_args(argv)
    task, settings = Backcopy(), ab.parse(["--steps", str(args.steps), "--seeds", str(args.seed)])
    out = output_picture(args.out, "runs/sink-vs-abstain.png")

    ids = task.sample(256, settings.length, torch.Generator().manual_seed(2**31))[:, :-1]
    idle = (ids >= task.triggers) & (torch.arange(settings.length) >= SETTLED)
    maps, rows = {}, [["queries with nothing to copy", "on the first token", "abstention"]]
    with tqdm(total=len(SINKS) * args.steps, unit="step") as progress:
        for variant, sink in SINKS.items():
            weights = attention_weights(ab.train(variant, args.seed, task, settings, progress), ids, sink)
            first, abstention = weights[idle][:, 0].mean(), (1 - weights[idle].sum(1).mean()).clamp(min=0)
            rows.append([variant, f"{first:.3f}", f"{abstention:.3f}"])
            maps[TITLES[variant]] = weights[0]
    print(markdown(rows))
    plot(maps).savefig(out, dpi=110)
    print(f"Saved {out}")


if __name__ == "__main__":
    main()
