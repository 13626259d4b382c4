"""Times a decode step of the graph that deploy.py ships, against the stock model's best graph.

    python benchmarks/benchmark_deploy.py HuggingFaceTB/SmolLM2-135M

The stock graph is the decode step of transformers' `export_for_generation`, with `ort_fusions="cpu"`. In
int8 it has static scales, and none of the smoothing and rotation that the deployed graph pays for.
"""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from helpers import graph, int8
from helpers.chat import Decoder, open_session
from helpers.common import markdown, non_empty, positive
from helpers.timing import median_ratio, time_interleaved
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.exporters import OnnxConfig, OnnxExporter
from transformers.exporters.utils import decompose_for_generation


@torch.no_grad()
def export_both(config, folder):
    """Write the four graphs. The weights are random, as their values do not change the time."""
    model, ids = (
        AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval(),
        torch.arange(2, 10)[None],
    )
    graph.export(model, folder / "deployed-float.onnx")
    with graph.quietly():
        step = decompose_for_generation(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})[
            "decode"
        ]
        exported = OnnxExporter().export(*step, OnnxConfig(dynamic=True, ort_fusions="cpu"))
    graph.save(exported.program, folder / "stock-float.onnx")
    activations = int8.calibrate(folder / "deployed-float.onnx", ids.tolist(), threads=1)
    for side, is_tuned in (("stock", False), ("deployed", True)):
        paths = folder / f"{side}-float.onnx", folder / f"{side}-int8.onnx"
        int8.per_tensor(*paths, activations, smooth=is_tuned, rotate=is_tuned)


def decode_steps(folder, precision, keys):
    """For each side, a function that runs one step behind the same cache."""
    sessions = {side: open_session(folder / f"{side}-{precision}.onnx", 1) for side in ("stock", "deployed")}
    generator, empty = np.random.default_rng(0), Decoder(sessions["deployed"]).start
    cache = [generator.standard_normal((*x.shape[:2], keys, x.shape[3]), np.float32) for x in empty]
    inputs = Decoder(sessions["deployed"], cache).inputs([5])
    inputs["attention_mask"] = np.ones((1, keys + 1), np.int64)
    return {
        side: functools.partial(session.run, None, {x.name: inputs[x.name] for x in session.get_inputs()})
        for side, session in sessions.items()
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=non_empty, help="a name on Hugging Face or a folder, for its config")
    parser.add_argument(
        "--shrink", type=positive, default=1, help="divide the depth and the vocabulary by this"
    )
    parser.add_argument("--keys", type=positive, default=1000, help="in the cache; default: 1000")
    parser.add_argument("--rounds", type=positive, default=101, help="default: 101")
    args = parser.parse_args(argv)
    config = AutoConfig.from_pretrained(args.model)
    if args.shrink > config.num_hidden_layers:
        parser.error(f"--shrink must be at most the {config.num_hidden_layers} layers, got {args.shrink}")
    config.num_hidden_layers //= args.shrink
    config.vocab_size //= args.shrink
    config.pad_token_id = None  # It may lie past the smaller vocabulary.
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    table = [["Precision", "Stock, ms", "Deployed, ms", "Ratio"]]
    with tempfile.TemporaryDirectory() as folder:
        export_both(config, Path(folder))
        for precision in ("float", "int8"):
            seconds = time_interleaved(decode_steps(Path(folder), precision, args.keys), args.rounds)
            times = [f"{1000 * statistics.median(x):.2f}" for x in seconds.values()]
            table.append([precision, *times, f"{median_ratio(seconds['deployed'], seconds['stock']):.2f}"])
    print(markdown(table))


if __name__ == "__main__":
    main()
