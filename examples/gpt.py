"""A small GPT to copy: rotary positions, grouped heads, a window and learned sinks.

It trains on Python's own documentation for under a minute, and then decodes greedily and by beams.
"""

import argparse
import time
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import quiet_attention as qa

WIDTH, HEADS, KV_HEADS, HEAD_DIM, LAYERS, WINDOW, LENGTH = 64, 4, 2, 16, 2, 32, 64


def rotate(x, start):
    """Rotary positions for (batch, heads, tokens, width), whose first token stands at `start`."""
    half = x.shape[-1] // 2
    frequencies = 10000.0 ** (-torch.arange(half, device=x.device) / half)
    angles = (start + torch.arange(x.shape[2], device=x.device))[:, None] * frequencies
    (a, b), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM, bias=False)
        self.out = nn.Linear(HEADS * HEAD_DIM, WIDTH, bias=False)
        self.sinks = qa.LearnedSinks(HEADS)

    def forward(self, x, cache=None):
        heads = self.qkv(x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        start = 0 if cache is None else cache.length
        q, k = rotate(q, start), rotate(k, start)
        y = qa.quiet_attention(
            q, k, v, is_causal=True, enable_gqa=True, window=(WINDOW - 1, 0), sink=self.sinks(q), cache=cache
        )
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.RMSNorm(WIDTH), Attention()
        self.mlp = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, cache=None):
        x = x + self.attention(self.norm(x), cache)
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens, caches=(None,) * LAYERS):
        x = self.embedding(tokens)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, cache)
        return self.head(x)


def train(model, text, steps, seconds):
    sinks = qa.sink_parameters(model)
    rest = [p for p in model.parameters() if all(p is not sink for sink in sinks)]
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": sinks, "weight_decay": 0.0}], lr=5e-3)
    passages, deadline = text.unfold(0, LENGTH + 1, 1), time.monotonic() + seconds
    for step in range(1, steps + 1):
        batch = passages[torch.randint(len(passages), (16,))]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        is_last = step == steps or time.monotonic() > deadline
        if step == 1 or step % 200 == 0 or is_last:
            print(f"step {step:4}  loss {loss.item():.3f}", flush=True)
        if is_last:
            break


@torch.no_grad()
def generate(model, prompt, count, beams=1):
    """The likeliest continuation that a search with this many beams finds. One beam is greedy decoding."""
    caches = [qa.KVCache() for _ in model.blocks]
    texts = new = prompt[None]
    scores = torch.zeros(1, 1)
    for _ in range(count):
        candidates = scores + model(new, caches)[:, -1].log_softmax(-1)
        best, indices = candidates.flatten().topk(beams)
        scores, rows, new = best[:, None], indices // 256, indices[:, None] % 256
        for cache in caches:
            cache.reorder(rows)
        texts = torch.cat([texts[rows], new], 1)
    return texts[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=40, help="stop training after this long")
    args = parser.parse_args()
    if args.steps < 1 or not args.seconds > 0:
        parser.error(f"--steps and --seconds must be above 0, got {args.steps} and {args.seconds}")

    torch.manual_seed(0)
    model, text = GPT(), " ".join(" ".join(topics.values()).split())
    train(model, torch.tensor(list(text.encode())), args.steps, args.seconds)
    for index, block in enumerate(model.blocks):
        print(f"sinks of layer {index}:", *(f"{x:.2f}" for x in block.attention.sinks.weight.tolist()))
    for label, beams in (("greedy", 1), ("4 beams", 4)):
        tokens = generate(model.eval(), torch.tensor(list(b"The value of ")), 80, beams)
        print(f"{label}: {bytes(tokens.tolist()).decode(errors='replace')!a}")


if __name__ == "__main__":
    main()
