"""What shipping costs: time in ONNX Runtime with and without its kernel, and the memory of `hf.export`."""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from helpers.common import markdown, positive
from helpers.timing import median_ratio, time_interleaved

import quiet_attention as qa

HEADS, GROUPS, WIDTH = 9, 3, 64  # SmolLM2-135M's
CALLS = {
    "causal": {"is_causal": True},
    "causal, a sink for each head": {"is_causal": True, "sink": torch.linspace(0, 2, HEADS)},
    "causal, a window of 128": {"is_causal": True, "window": (127, 0)},
    "not causal": {},
    "causal, with a padding mask": {"is_causal": True, "padded": True},
    "not causal, with a padding mask": {"padded": True},
}


class Attention(torch.nn.Module):
    """Takes and returns (B, L, heads x width), as the projections around it do."""

    def __init__(self, padded=False, **options):
        super().__init__()
        self.padded, self.options = padded, options

    def forward(self, projected):
        mask = torch.arange(projected.shape[1]) >= 8 if self.padded else None
        parts = projected.split([HEADS * WIDTH, GROUPS * WIDTH, GROUPS * WIDTH], 2)
        heads = (x.unflatten(2, (-1, WIDTH)).transpose(1, 2) for x in parts)
        return qa.quiet_attention(*heads, mask, enable_gqa=True, **self.options).transpose(1, 2).flatten(2)


def onnx_table(args):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    projected = torch.randn(1, args.length, (HEADS + 2 * GROUPS) * WIDTH)
    feed, shapes = {"projected": projected.numpy()}, [{1: torch.export.Dim("length")}]
    rows = [["Call", "Standard graph, ms", "Fused kernel, ms", "Ratio"]]
    for name, options in CALLS.items():
        model, sessions = Attention(**options).eval(), []
        for export in (torch.onnx.export, qa.export_for_onnxruntime):
            graph = export(model, (projected,), dynamic_shapes=shapes, verbose=False).model_proto
            sessions.append(onnxruntime.InferenceSession(graph.SerializeToString(), settings))
            torch.testing.assert_close(torch.from_numpy(sessions[-1].run(None, feed)[0]), model(projected))
        runs = {index: partial(session.run, None, feed) for index, session in enumerate(sessions)}
        plain, fused = time_interleaved(runs, args.pairs).values()
        times = (f"{statistics.median(side) * 1e3:.1f}" for side in (plain, fused))
        rows.append([name, *times, f"{median_ratio(fused, plain):.2f}"])
    return rows


def export_memory(kind, dtype, layers):
    """Bytes of the model, and how far an export raises the peak of a process that has only built it."""
    import resource

    import transformers

    def build(width, layers):
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
        config = transformers.AutoConfig.for_model(kind, num_attention_heads=8, **sizes)
        return qa.convert(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype))

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    with tempfile.TemporaryDirectory() as folder:
        qa.hf.export(build(16, 1), Path(folder, "small"))  # imports all that an export needs
        model = build(1024, layers)
        before = peak()
        qa.hf.export(model, Path(folder, "large"), max_shard_size="200MB")
        return model.get_memory_footprint(), peak() - before


def memory_table(args):
    rows = [["Model", "Model, MB", "One shard, MB", "Added to the peak, MB"]]
    for kind, dtype in [("llama", torch.float32), ("phi3", torch.bfloat16)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            size, added = process.submit(export_memory, kind, dtype, args.layers).result()
        rows.append([f"{kind}, {dtype}", f"{size / 1e6:.0f}", "200", f"{added / 1e6:.0f}"])
    return rows


def main():
    tables = {"onnx": onnx_table, "memory": memory_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--length", type=positive, default=1024, help="for onnx: of the sequence")
    parser.add_argument("--pairs", type=positive, default=21, help="for onnx: interleaved runs of the two")
    parser.add_argument("--layers", type=positive, default=16, help="for memory: of the model")
    args = parser.parse_args()
    if args.length < 2:
        parser.error(f"--length must be at least 2, got {args.length}")
    print(markdown(tables[args.table](args)))


if __name__ == "__main__":
    main()
