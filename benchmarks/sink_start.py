"""How far each start of the learned sinks moves a pretrained model, and how many of them can then learn.

The sinks are fitted on 512 tokens of the Python manual, and judged on 512 others against the stock model.
A language model's distance is its KL, and an encoder's is one minus the cosine of its mean-pooled embeddings.
"""

import argparse
import copy
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from helpers.common import escape_markdown, non_empty
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import quiet_attention as qa

ADAM_EPS = 1e-8
MODELS = ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"]


def passages(tokenizer, topic_names):
    texts = [" ".join(topics[name].split()) for name in topic_names]
    return tokenizer(texts, max_length=128, truncation=True, return_tensors="pt").input_ids


def language_model(model, ids, stock):
    """The distance from the stock model, and a loss to train on."""
    output = model(ids, labels=ids)
    pair = (x.detach().double().flatten(0, 1).log_softmax(-1) for x in (output.logits, stock))
    return F.kl_div(*pair, log_target=True, reduction="batchmean"), output.loss


def encoder(model, ids, stock):
    """The loss is contrastive: each passage's first half must pick its own second half."""
    states = model(ids)[0]
    first, second = (F.normalize(half.mean(1)) for half in states.chunk(2, 1))
    distance = 1 - F.cosine_similarity(states.detach().double().mean(1), stock.double().mean(1)).mean()
    return distance, F.cross_entropy(first @ second.T, torch.arange(len(ids)))


def is_language_model(name):
    try:
        architectures = AutoConfig.from_pretrained(name).architectures or ()
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot load {name}: {error}") from error
    return any(architecture.endswith(("CausalLM", "LMHeadModel")) for architecture in architectures)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=non_empty, default=MODELS)
    models = {name: is_language_model(name) for name in parser.parse_args(argv).models}
    print("| Model | Start | Distance | Gradients under Adam's eps |\n|---|---|---|---|")
    for name, is_causal in models.items():
        stock = (AutoModelForCausalLM if is_causal else AutoModel).from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
        example = passages(tokenizer, ["class", "function", "try", "with"])
        other = passages(tokenizer, ["import", "naming", "assignment", "calls"])
        expected = stock.requires_grad_(False)(other)[0]
        for start in (-10.0, 0.0, "auto"):
            model = qa.convert(copy.deepcopy(stock), example=example, sink=start, learn_sink=True)
            distance, loss = (language_model if is_causal else encoder)(model, other, expected)
            gradients = torch.cat(torch.autograd.grad(loss, qa.sink_parameters(model)))
            dead = (gradients.abs() < ADAM_EPS).float().mean()
            print(f"| {escape_markdown(name)} | {start} | {distance:.2g} | {dead:.1%} |", flush=True)


if __name__ == "__main__":
    main()
