"""Convert a stock nn.TransformerEncoder, train it, see how much each head abstains, and generate text."""

import argparse
import time
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import quiet_attention as qa

WIDTH, HEADS, LAYERS, LENGTH, BATCH = 64, 4, 2, 64, 16


class ByteModel(nn.Module):
    """An ordinary causal language model over bytes. Nothing in it knows of quiet attention."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, LAYERS, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)
        self.register_buffer("future", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def embed(self, tokens, start=0):
        return 0.1 * (self.tokens(tokens) + self.positions[start : start + tokens.shape[1]])

    def forward(self, tokens):
        return self.head(self.encoder(self.embed(tokens), self.future, is_causal=True))


@torch.no_grad()
def abstention(model, tokens):
    """For each layer, the mean share of weight that each head gives to no key."""
    x = model.embed(tokens)
    for layer in model.encoder.layers:
        normed = layer.norm1(x)
        _, weights = layer.self_attn(normed, normed, normed, is_causal=True, average_attn_weights=False)
        yield (1 - weights.sum(-1)).mean((0, 2)).tolist()
        x = layer(x, model.future, is_causal=True)


@torch.no_grad()
def generate(model, prompt):
    """Continue the prompt to the model's length. Each call takes only the new bytes."""
    text = list(prompt.encode())
    tokens = torch.tensor([text])
    with qa.decoding(model.encoder) as cache:
        while len(text) < LENGTH:
            hidden = model.encoder(model.embed(tokens, cache.length), is_causal=True)
            tokens = torch.multinomial((model.head(hidden[:, -1]) / 0.5).softmax(-1), 1)
            text.append(tokens.item())
    return bytes(text).decode(errors="replace")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=40, help="stop training after this long")
    args = parser.parse_args()
    if args.steps < 1 or not args.seconds > 0:
        parser.error(f"--steps and --seconds must be above 0, got {args.steps} and {args.seconds}")

    torch.manual_seed(0)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    passages = text.unfold(0, LENGTH + 1, 1)

    model = qa.convert(ByteModel(), backend="fused")
    print(qa.verify(model, passages[:1, :-1]), end="\n\n")

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses, deadline = [], time.monotonic() + args.seconds
    for step in (bar := trange(args.steps, desc="training", leave=False, mininterval=0.5)):
        batch = passages[torch.randint(len(passages), (BATCH,))]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        last = step + 1 == args.steps or time.monotonic() > deadline
        if step == 0 or (step + 1) % 100 == 0 or last:
            bar.write(f"step {step + 1:4}  loss {sum(losses) / len(losses):.3f}")
            losses.clear()
        if last:
            break
    bar.close()

    print("\nAbstention of each head: the weight that it gives to no key")
    sample = passages[torch.randint(len(passages), (64,)), :-1]
    for index, heads in enumerate(abstention(model.eval(), sample)):
        print(f"layer {index}  " + "  ".join(f"{share:5.1%}" for share in heads))

    print(f"\nGenerated with a cache: {generate(model, 'The value of ')!a}")


if __name__ == "__main__":
    main()
