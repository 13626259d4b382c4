"""The A/B's models and data."""

import math

import numpy as np
import pytest
import torch
from helpers.tasks import Backcopy, Text
from helpers.tiny_lm import VARIANTS, Attention, paired_model

from tests.support import oracle

SHAPE = {"vocabulary": 11, "length": 9, "width": 16, "layers": 2, "heads": 2, "rotary": True}


def one_head(variant, module, head, x):
    """One head's output for x (L, 16), a query at a time, from the papers' equations."""
    p = {name: value.detach().numpy() for name, value in module.named_parameters()}
    q, k, v = (
        part[:, 8 * head : 8 * head + 8] for part in np.split(x @ p["qkv.weight"].T + p["qkv.bias"], 3, 1)
    )
    for i in range(len(x)):

        def softmax(columns=slice(None), extra=0.0, i=i):
            terms = np.exp(k[: i + 1, columns] @ q[i, columns] / math.sqrt(len(q[i, columns])))
            return terms / (extra + terms.sum())

        values = v[: i + 1]
        if variant == "gated":
            gate = p["gate.linear.weight"][head] @ x[i] + p["gate.linear.bias"][head]
            yield softmax() @ values / (1 + np.exp(-gate))
        elif variant == "clipped":
            yield np.clip(1.03 * softmax() - 0.03, 0, 1) @ values
        elif variant == "differential":
            a, b, c, d = (p[f"difference.factors.{n}"] for n in range(4))
            start = 0.8 - 0.6 * math.exp(-0.3 * 2)
            y = (softmax(slice(4)) - (np.exp(a @ b) - np.exp(c @ d) + start) * softmax(slice(4, 8))) @ values
            yield y / np.sqrt(np.mean(y**2) + 1e-5) * (1 - start)
        else:
            extra = np.exp(p["sink"][head]) if variant == "learned-sink" else float(variant == "softmax1")
            yield softmax(extra=extra) @ values


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_attention_follows_its_equation(variant):
    module, x = Attention(variant, 16, 2, 2, rotary=False).double(), torch.randn(7, 16, dtype=torch.float64)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    heads = np.hstack([list(one_head(variant, module, head, x.numpy())) for head in range(2)])
    oracle.assert_near(module(x[None])[0], module.out(torch.tensor(heads)))


@pytest.mark.parametrize("init", ["normal", "torch"])
@pytest.mark.parametrize("variant", VARIANTS[1:])
def test_variants_start_from_the_same_weights_and_train_them_all(variant, init):
    model = paired_model(variant, 1, init, **SHAPE)
    same, other = (paired_model("softmax", seed, init, **SHAPE).state_dict() for seed in (1, 2))
    assert all(torch.equal(model.state_dict()[name], value) for name, value in same.items())
    assert not torch.equal(model.head.weight, other["head.weight"])
    model(torch.randint(11, (2, 9))).square().sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


def test_backcopy_repeats_the_symbol_before_each_trigger():
    ids = Backcopy().sample(500, 32, torch.Generator().manual_seed(0))
    assert ids.shape == (500, 33) and (ids[:, 0] == 32).all() and (ids[:, 1:] < 32).all()
    before, trigger, after = ids[:, :-2], ids[:, 1:-1] < 3, ids[:, 2:]
    assert torch.equal(after[trigger], before[trigger])
    drawn = after[~trigger]  # about 13,000, so the rate's standard error is 0.003
    assert (drawn < 3).double().mean() == pytest.approx(0.15, abs=0.01)


def test_held_out_text_is_never_trained_on():
    task, generator = Text("a" * 90 + "b" * 10), torch.Generator().manual_seed(0)
    assert task.sample(500, 10, generator)[:, 1:].unique().tolist() == [ord("a")]
    assert task.sample(500, 10, generator, held_out=True)[:, 1:].unique().tolist() == [ord("b")]
