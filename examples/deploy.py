"""Absorbs a causal language model, exports it with its KV cache, quantizes it to int8, and chats with it.

    pip install onnx onnxscript onnxruntime
    python examples/deploy.py HuggingFaceTB/SmolLM2-135M-Instruct

For that model it takes about four minutes and 4 GB of memory. The folder that it writes runs by itself,
without PyTorch or this library: python FOLDER/chat.py
"""

import argparse
import contextlib
import copy
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import torch
from helpers import chat, graph, int8
from helpers.common import non_empty, positive
from helpers.output import output_folder
from helpers.passages import encode_prompt, passages
from helpers.pretrained import check_length, load
from helpers.text_file import add_text_arguments, read_text
from tqdm import tqdm

from quiet_attention import hf

SAMPLE = "Name a colour."


def absorb(model, window):
    """Return the model to export, the cache that each text starts from, and what was absorbed.

    A stock model's graph has ONNX Runtime's fused attention. Started from the stored keys, it computes what
    the absorbed model does. A window needs the absorbed model's own graph, which holds the keys itself.
    """
    if window is not None:
        hf.absorb(model, window=window)
    if hasattr(model, "absorbed"):
        return model, [], model.absorbed
    absorbed = hf.absorb(copy.deepcopy(model))
    return model, graph.stored_keys(absorbed), absorbed.absorbed


def chat_settings(model, tokenizer, absorbed):
    """What chat.py must know of the model and its tokenizer."""
    stop = model.generation_config.eos_token_id
    positions = absorbed.max_positions
    if absorbed.window is None:
        positions = getattr(model.config, "max_position_embeddings", None)
    settings = {
        "prefix": list(absorbed.prefix[: absorbed.given]),
        "window": absorbed.window,
        "most_tokens": positions and positions - len(absorbed.prefix),
        "stop": [tokenizer.eos_token_id, *(stop if isinstance(stop, list) else [stop])],
        "template": tokenizer.get_chat_template() if tokenizer.chat_template else None,
        "special_tokens": tokenizer.special_tokens_map,
    }
    ids = chat.encode(tokenizer.backend_tokenizer, settings, [{"role": "user", "content": SAMPLE}])
    if ids != encode_prompt(tokenizer, SAMPLE):
        raise ValueError("chat.py would give this model other tokens than its tokenizer does")
    model(torch.tensor([ids]))  # This raises if the template lacks a system prompt that was absorbed.
    return settings


def kl_from(model, decoder, ids):
    """The KL of a graph's predictions from the PyTorch model's, both behind the prefix."""
    ids = decoder.without_prefix(ids)
    expected = model(torch.tensor([decoder.prefix + ids])).logits[0, -len(ids) :].log_softmax(1)
    steps = [decoder.read(ids[:-1], len(ids) - 1), decoder.read(ids[-1:])]
    actual = torch.from_numpy(np.concatenate(steps)).log_softmax(1)
    return (expected.exp() * (expected - actual)).sum(1).mean().item()


@contextlib.contextmanager
def stage(number, name):
    """Print a stage's name, and show its time running, since an export reports no progress."""
    print(f"[{number}/5] {name}", flush=True)
    bar, done = tqdm(bar_format="      {elapsed}", leave=False, disable=None), threading.Event()

    def tick():
        while not done.wait(1):
            bar.refresh()

    threading.Thread(target=tick, daemon=True).start()
    with bar:
        try:
            yield
        finally:
            done.set()


@torch.no_grad()
def deploy(args, folder):
    floats, record = folder / "float.onnx", folder / "chat.json"
    print("For 135 million parameters this takes about four minutes and 4 GB of memory.", flush=True)
    with stage(1, "Loading and absorbing"):
        text = None if args.text is None else read_text(args.text, args.encoding)
        tokenizer, model = load(args.model, "cpu")
        calibration, others = (
            [x.prompt + x.reply for x in part] for part in passages(tokenizer, text, args.length)
        )
        model, start, absorbed = absorb(model, args.window)
        check_length(model, len(absorbed.prefix) + max(map(len, [*calibration, others[0]])))
        settings = chat_settings(model, tokenizer, absorbed)

    def check(path):
        decoder = chat.Decoder(
            chat.open_session(path, args.threads), start, settings["prefix"], absorbed.window
        )
        return kl_from(model, decoder, others[0])

    with stage(2, f"Exporting to {folder}, which takes most of the time"):
        if not floats.exists():  # With --resume it does, and the check shows whether it is this model's.
            graph.export(model, floats)
    if not record.exists():
        record.write_text(json.dumps(settings), encoding="utf-8")
    elif json.loads(record.read_text(encoding="utf-8")) != settings:  # The check is shorter than a window.
        raise ValueError(f"--resume needs the model and the --window of the run in {folder}, got others")
    if not (kl := check(floats)) < 1e-4:
        raise ValueError(f"{floats} does not compute what {args.model} does: their KL is {kl:.2g}")
    print("[3/5] Calibrating", flush=True)
    activations = int8.calibrate(floats, calibration, start, settings["prefix"], args.threads)
    print("[4/5] Quantizing to static int8", flush=True)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    np.savez(folder / "start.npz", *start)
    shutil.copy(chat.__file__, folder)
    int8.per_tensor(floats, folder / "model.onnx", activations, smooth=True, rotate=True)
    with stage(5, "Checking"):
        kl = check(folder / "model.onnx")
    for name in ("float.onnx", "float.onnx.data"):
        (folder / name).unlink()
    print(
        f"On an unseen passage, the int8 model's KL from the float one is {kl:.3f}. Ship {folder}.",
        flush=True,
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "model", type=non_empty, help="a causal language model's name on Hugging Face, or its folder"
    )
    parser.add_argument(
        "--say", nargs="+", default=[], help="messages to send; default: the lines that you type"
    )
    parser.add_argument("--window", type=positive, help="keep only this many keys, to chat without end")
    add_text_arguments(parser, "passages of prose, code and chat, to calibrate on")
    parser.add_argument("--length", type=positive, default=224, help="tokens in a passage; default: 224")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads(), help="ONNX Runtime's")
    parser.add_argument("--out", type=non_empty, help="a new or empty folder; default: runs/deploy-NAME")
    parser.add_argument(
        "--resume", action="store_true", help="reuse the float graph that a run left in --out"
    )
    args = parser.parse_args(argv)
    if args.resume and not (args.out and Path(args.out, "float.onnx").exists()):
        parser.error(f"--resume needs --out to name a folder that holds float.onnx, got {args.out!r}")
    if args.resume and Path(args.out, "model.onnx").exists():
        parser.error(f"--resume needs a run that did not finish, got {args.out!r}, which holds model.onnx")
    folder = (
        Path(args.out) if args.resume else output_folder(args.out, f"runs/deploy-{Path(args.model).name}")
    )
    try:
        deploy(args, folder)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from error
    command = [sys.executable, folder / "chat.py", "--threads", str(args.threads), "--", *args.say]
    raise SystemExit(subprocess.run(command).returncode)


if __name__ == "__main__":
    main()
