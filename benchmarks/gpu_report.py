"""Run the CUDA tests and the benchmark, and write one Markdown report to paste into a bug report.

    python benchmarks/gpu_report.py

It runs from a bare checkout. It needs torch and numpy, installs nothing and downloads nothing.
"""

import argparse
import importlib.metadata
import os
import platform
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import SkipTest

import torch
from helpers.common import markdown, non_empty, non_negative_float
from helpers.output import output_file

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT)]

from benchmark import GROUPS  # noqa: E402

import quiet_attention  # noqa: E402
from tests.backends.cuda_cases import CASES  # noqa: E402
from tests.support.card import Card  # noqa: E402


def machine(device):
    rows = {"Card": "none: the tests ran on CPU stand-ins for the CUDA kernels"}
    if device == "cuda":
        major, minor = torch.cuda.get_device_capability()
        rows["Card"] = f"{torch.cuda.get_device_name()}, compute capability {major}.{minor}"
        rows["Runtime"] = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        rows["cuDNN"] = torch.backends.cudnn.version()
    rows |= {"quiet-attention": quiet_attention.__version__, "torch": torch.__version__}
    for package in ("triton", "transformers"):
        rows[package] = next(
            (found.version for found in importlib.metadata.distributions(name=package)), "none"
        )
    rows["Python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    return markdown([["Part", "Version"], *rows.items()])


def tests(device, words):
    """The report's section, and whether every test passed."""
    chosen = [case for case in CASES if words in case.name and (device == "cuda" or not case.needs_card)]
    failures, skipped = [], 0
    for index, case in enumerate(chosen, 1):
        print(f"[{index}/{len(chosen)}] {case.name}", file=sys.stderr, flush=True)
        try:
            torch.manual_seed(0)
            with Card(device) as card:
                case.run(card)
        except SkipTest:
            skipped += 1
        except Exception:
            trace = traceback.format_exc(limit=-4).replace(f"{ROOT}{os.sep}", "")
            failures.append(f"### {case.name}\n\n```text\n{trace[-3000:]}```")
    counts = f"{len(chosen) - len(failures) - skipped} passed, {len(failures)} failed, {skipped} skipped."
    return "\n\n".join([counts, *failures]), not failures


def benchmark(device, group, seconds):
    """A group's table, and whether it finished. Each has its own process, so that a crash loses no other."""
    print(f"benchmark: {group}", file=sys.stderr, flush=True)
    script = [sys.executable, ROOT / "benchmarks" / "benchmark.py", group, "--device", device]
    run = subprocess.run(
        [*script, "--seconds", str(seconds), "--pairs", "11" if seconds else "2"],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    table = run.stdout.partition("\n\n")[2].rstrip()
    if run.returncode:
        return f"{table}\n\nThe `{group}` group failed:\n\n```text\n{run.stderr[-3000:]}```", False
    return table, True


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=non_empty, help="default: gpu-report.md")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the stand-ins")
    parser.add_argument("--tests", default="", help="run only the tests whose names hold this text")
    parser.add_argument("--groups", nargs="*", choices=GROUPS, help="of benchmark.py; default: the main ones")
    parser.add_argument(
        "--seconds", type=non_negative_float, default=0.5, help="time to spend on a row of the benchmark"
    )
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --device cpu runs the tests on stand-ins")
    if not any(args.tests in case.name for case in CASES):
        parser.error(f"--tests must be part of a test's name, got {args.tests!r}")
    if args.groups is None:
        args.groups = ["gpu", "gpt_oss"] * (args.device == "cuda") + [
            "decode",
            "sink_keys",
            "window",
            "packed",
            "module",
        ]
    if "gpu" in args.groups and args.device != "cuda":
        parser.error("the gpu group needs --device cuda")
    out = output_file(args.out, "gpu-report.md")

    with out.open("w", encoding="utf-8") as report:  # written as it goes, in case a time limit ends it
        print(f"# quiet-attention on a GPU\n\n{machine(args.device)}\n\n## Tests\n", file=report, flush=True)
        text, fine = tests(args.device, args.tests)
        print(f"{text}\n\n## Time and memory, over stock PyTorch's", file=report, flush=True)
        for group in args.groups:
            text, finished = benchmark(args.device, group, args.seconds)
            print(f"\n{text}", file=report, flush=True)
            fine = fine and finished
    print(f"Wrote {out}")
    sys.exit(0 if fine else 1)


if __name__ == "__main__":
    main()
