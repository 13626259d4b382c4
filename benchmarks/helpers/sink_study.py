"""The measurements of sink_model.py. Each yields the rows of a table, as soon as it has them.

A model comes with its `prefix`, which is the tokens that it wants in front of a text. The stock model has
those that `hf.absorb` stores, and the sink model has none. So both are scored on the same tokens.
"""

import contextlib
import copy
import math
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from tqdm import tqdm, trange
from transformers import get_linear_schedule_with_warmup

import quiet_attention as qa
from helpers import graph, int8
from helpers.chat import Decoder, open_session
from helpers.rolling import streaming_llm
from quiet_attention.diagnostics import measure

CHUNK = 512  # The tokens of a stream that are read at once.
FIRST = 64  # The tokens at the start of a row whose KL divergence is reported apart.
FAR = 1_000_000


def behind(prefix, row):
    """A batch of one row, with the prefix in front."""
    return torch.cat([row.new_tensor(prefix), row])[None]


def log_probabilities(model, prefix, row):
    """What the model predicts after each token of the row but the last."""
    return model(behind(prefix, row), use_cache=False).logits[0, len(prefix) : -1].log_softmax(1)


def perplexity(predictions, rows):
    return F.nll_loss(torch.cat(predictions), torch.cat([row[1:] for row in rows])).exp().item()


def divergences(predictions, references):
    """For each row, each token's KL divergence from the reference."""
    pairs = zip(predictions, references, strict=True)
    return [F.kl_div(x, reference, reduction="none", log_target=True).sum(1) for x, reference in pairs]


@torch.no_grad()
def fidelity(stock, prefix, sink_model, rows, given=()):
    """The sink model against the stock one. `given` stands in front of the sink model's rows."""
    before, peaks = [log_probabilities(stock, prefix, row) for row in rows], []
    with contextlib.ExitStack() as hooks:
        # `output_hidden_states` would leave out the last block's output, which can be the largest.
        for block in sink_model.base_model.layers:
            hooks.enter_context(block.register_forward_hook(lambda *call: peaks.append(call[2].abs().max())))
        after = [log_probabilities(sink_model, given, row) for row in rows]
    kl = divergences(after, before)
    return {
        "tokens": sum(map(len, kl)),
        "stock perplexity": perplexity(before, rows),
        "perplexity": perplexity(after, rows),
        f"KL, first {FIRST}": torch.cat([x[:FIRST] for x in kl]).mean().item(),
        "KL, later": torch.cat([x[FIRST:] for x in kl]).mean().item(),
        "largest activation": max(peaks).item(),
    }


@torch.no_grad()
def static_int8(model, prefix, calibration, rows, references):
    """Scores the model in ONNX Runtime, in float and on its int8 kernels, against the stock predictions."""
    threads = torch.get_num_threads()

    def score(file):
        decoder, predictions = Decoder(open_session(file, threads)), []
        for row in rows:
            decoder.reset()
            logits = decoder.read([*prefix, *row[:-1].tolist()], keep=len(row) - 1)
            predictions.append(torch.from_numpy(logits).log_softmax(1))
        kl = torch.cat(divergences(predictions, references)).mean().item()
        return {"perplexity": perplexity(predictions, rows), "KL": kl}

    with tempfile.TemporaryDirectory() as folder:
        floats, integers = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        graph.export(model, floats)
        yield {"precision": "float32", **score(floats)}
        activations = int8.calibrate(
            floats, [[*prefix, *row] for row in calibration.tolist()], threads=threads
        )
        for precision, helped in (("int8", False), ("int8, smoothed and rotated", True)):
            int8.per_tensor(floats, integers, activations, smooth=helped, rotate=helped)
            yield {"precision": precision, **score(integers)}


@torch.no_grad()
def outliers(model, prefix, rows):
    """The perplexity, and the outliers at their worst in any block of any row."""
    reports = [measure(model.base_model, [behind(prefix, row)]) for row in rows]
    blocks = [block for report in reports for block in report.layers.values()]
    return {
        "perplexity": perplexity([log_probabilities(model, prefix, row) for row in rows], rows),
        "largest activation": max(block["max_norm"] for block in blocks),
        "largest kurtosis": max(block["kurtosis"] for block in blocks),
        "sink rate": sum(report.sink_rate for report in reports) / len(reports),
    }


def fine_tune(model, prefix, training, held_out, steps, lr):
    """Trains every weight of a copy on one row a step, and measures it at the start and three more times."""
    model = copy.deepcopy(model)
    if model.config.model_type == "granite_swa":
        qa.convert(model)  # The function stays the same, and runs on the fused kernels.
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(0))
    yield {"step": 0, **outliers(model, prefix, held_out)}
    for step in trange(1, steps + 1, desc="fine-tuning"):
        row = training[order[step % len(order)]]
        F.nll_loss(log_probabilities(model.train(), prefix, row), row[1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step in (steps // 3, 2 * steps // 3, steps):
            yield {"step": step, **outliers(model.eval(), prefix, held_out)}


def plain_window(model, start=0):
    """A function that takes a stream's next tokens and gives their logits, from transformers' own cache."""
    cache = None

    def read(ids):
        nonlocal cache, start
        positions = torch.arange(start, start + ids.shape[1], device=ids.device)[None]
        output = model(ids, position_ids=positions, cache=cache, use_cache=True)
        cache, start = output.cache, start + ids.shape[1]
        return output.logits

    return read


@torch.no_grad()
def stream(read, prefix, ids, stretch):
    """The perplexity of each stretch of one long text, under the count of tokens read by its end."""
    if prefix:
        read(ids.new_tensor([prefix]))
    chunks = zip(ids[:-1].split(CHUNK), ids[1:].split(CHUNK), strict=True)
    progress = tqdm(chunks, desc="streaming", total=math.ceil((len(ids) - 1) / CHUNK))
    losses = torch.cat([F.cross_entropy(read(x[None])[0], y, reduction="none") for x, y in progress])
    return {
        f"to {index * stretch + len(part):,}": part.mean().exp().item()
        for index, part in enumerate(losses.split(stretch))
    }


def stream_stock(model, prefix, ids, window, stretch):
    pinned, plain = (streaming_llm(copy.deepcopy(model), window, keep) for keep in (4, 0))
    yield {"cache": "4 tokens pinned (StreamingLLM)", **stream(pinned, prefix, ids, stretch)}
    # One stretch is enough to show that the stock model needs its first token.
    yield {"cache": "nothing pinned", **stream(plain, prefix, ids[: stretch + 1], stretch)}


def stream_sink_model(model, ids, stretch):
    yield {"cache": "nothing pinned", **stream(plain_window(model), [], ids, stretch)}
    # Positions grow for as long as the stream lasts, and their float32 angles lose precision.
    far = stream(plain_window(model, FAR), [], ids[: stretch + 1], stretch)
    yield {"cache": f"nothing pinned, from position {FAR:,}", **far}
