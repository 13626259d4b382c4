"""Train the same small model with six kinds of attention, on paired seeds, and compare them.

    python benchmarks/ab.py                              # the backcopy task
    python benchmarks/ab.py --init torch                 # from PyTorch's default initialisation
    python benchmarks/ab.py --task text --text book.txt  # a byte-level language model
    torchrun --nproc-per-node 8 benchmarks/ab.py --task text --text corpus.txt --device cuda --bfloat16 \\
        --layers 12 --heads 12 --width 768 --length 512 --batch 256 --steps 50000 --lr 6e-4

For one seed every variant gets the same batches and the same initial weights. Each model and its
figures are saved as soon as it is trained. Under torchrun, --batch is the total over all processes.

The variants are PyTorch's softmax, softmax1, a learned sink for each head that starts at 0, and the three
rivals in helpers/rivals.py: gated, clipped and differential attention. The figures see the weights that
meet the values, so a closed gate counts as abstention, and differential attention's "abstention" is only
its lambda. Max norm is the largest block's, and kurtosis is the mean over blocks. A text's last tenth is
held out. N(0, 0.02) is the default initialisation because it shows the effect most cleanly.

No variant is tuned. Clipped softmax was designed for longer sequences, and differential attention's maps
are half as wide as the others'.
"""

import argparse
import json
import os
import statistics

import torch
import torch.distributed as dist
from helpers.common import available_device, markdown, non_empty, non_negative_float, positive, spread
from helpers.output import output_folder
from helpers.tasks import Backcopy, Text
from helpers.text_file import add_text_arguments, read_text
from helpers.tiny_lm import VARIANTS, next_token_loss, paired_model
from matplotlib.figure import Figure
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from quiet_attention.diagnostics import fake_quantize, measure

DEFAULTS = {
    "backcopy": {"layers": 1, "heads": 1, "width": 64, "length": 32, "batch": 32, "steps": 1000},
    "text": {"layers": 4, "heads": 4, "width": 64, "length": 64, "batch": 16, "steps": 1500},
}
FORMATS = {
    "loss": ".3f",
    "sink rate": ".2f",
    "first token": ".2f",
    "abstention": ".2f",
    "max norm": ".1f",
    "kurtosis": ".1f",
    "W8A8 loss": ".3f",
    "W4A4 loss": ".2f",
}


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--task", choices=DEFAULTS, help="default: backcopy, or text with --text")
    add_text_arguments(parser)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument(
        "--init", choices=["normal", "torch"], default="normal", help="N(0, 0.02), or PyTorch's"
    )
    for name in DEFAULTS["text"]:
        defaults = ", ".join(f"{values[name]} for {task}" for task, values in DEFAULTS.items())
        parser.add_argument(f"--{name}", type=positive, help=f"default: {defaults}")
    parser.add_argument("--lr", type=non_negative_float, default=3e-3)
    parser.add_argument("--eval-batches", type=positive, default=8)
    parser.add_argument("--device", type=available_device, default="cpu")
    parser.add_argument("--bfloat16", action="store_true", help="train under autocast")
    parser.add_argument("--out", type=non_empty, help="default: runs/ab-TASK-INIT")
    args = parser.parse_args(argv)
    args.task = args.task or ("text" if args.text else "backcopy")
    if (args.text or args.encoding) and args.task != "text":
        parser.error(f"--text and --encoding need --task text, got {args.task}")
    if len(set(args.seeds)) < len(args.seeds) or not all(0 <= seed < 2**31 for seed in args.seeds):
        parser.error(f"--seeds must be distinct, and from 0 to 2**31 - 1, got {args.seeds}")
    for name, value in DEFAULTS[args.task].items():
        setattr(args, name, getattr(args, name) or value)
    if args.width % (4 * args.heads):
        parser.error(f"--width must be a multiple of 4 x --heads, got {args.width} and {args.heads}")
    if args.batch % int(os.environ.get("WORLD_SIZE", 1)):
        parser.error(f"--batch must be a multiple of the number of processes, got {args.batch}")
    return args


def model_shape(task, args):
    sizes = {name: getattr(args, name) for name in ("length", "width", "layers", "heads")}
    return {"vocabulary": task.vocabulary, "rotary": args.task == "text", **sizes}


def train(variant, seed, task, args, progress):
    model = paired_model(variant, seed, args.init, **model_shape(task, args)).to(args.device)
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    runner = DistributedDataParallel(model) if world > 1 else model
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, args.lr, betas=(0.9, 0.99), fused=True)
    # Warm up over the first twentieth of the steps, and decay over the last fifth.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(20 * (step + 1) / args.steps, 1, 5 * (1 - step / args.steps))
    )
    generator = torch.Generator().manual_seed(seed)
    for _ in range(args.steps):
        ids = task.sample(args.batch, args.length, generator)[rank::world].to(args.device)
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=args.bfloat16):
            loss = next_token_loss(runner, ids)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        progress.update()
    return model.eval()


def evaluation_batches(task, args):
    """Training data to calibrate on and held-out data to score, the same for every run."""
    generator = torch.Generator().manual_seed(2**31)
    return [
        [task.sample(32, args.length, generator, held_out).to(args.device) for _ in range(args.eval_batches)]
        for held_out in (False, True)
    ]


@torch.no_grad()
def evaluate(model, calibration, held_out):
    def loss():
        return statistics.fmean(next_token_loss(model, ids).item() for ids in held_out)

    report = measure(model, (ids[:, :-1] for ids in held_out))
    heads, layers = report.heads.values(), report.layers.values()
    figures = {
        "loss": loss(),
        "sink rate": report.sink_rate,
        "first token": statistics.fmean(value for head in heads for value in head["first_token"]),
        "abstention": statistics.fmean(value for head in heads for value in head["abstention"]),
        "max norm": max(layer["max_norm"] for layer in layers),
        "kurtosis": statistics.fmean(layer["kurtosis"] for layer in layers),
    }
    for bits in (8, 4):
        with fake_quantize(
            model, (ids[:, :-1] for ids in calibration), weight_bits=bits, activation_bits=bits
        ):
            figures[f"W{bits}A{bits} loss"] = loss()
    return figures


def table(results):
    """`results[variant][seed]` holds one run's figures."""
    paired = "softmax" in results
    rows = [["attention", *FORMATS, *(["loss - softmax's"] if paired else [])]]
    for variant, runs in results.items():
        row = [
            variant,
            *(spread([run[name] for run in runs.values()], spec) for name, spec in FORMATS.items()),
        ]
        if paired:
            gaps = [run["loss"] - results["softmax"][seed]["loss"] for seed, run in runs.items()]
            row.append("" if variant == "softmax" else spread(gaps, ".3f"))
        rows.append(row)
    return markdown(rows)


def plot(results, title):
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    figure.suptitle(f"{title}: a dot for each seed, a bar at the mean")
    for axes, name in zip(figure.subplots(2, 4, sharey=True).flat, FORMATS, strict=True):
        for row, runs in enumerate(results.values()):
            values = [run[name] for run in runs.values()]
            axes.plot(values, [row] * len(values), "o", color=f"C{row}", alpha=0.6)
            axes.plot(statistics.fmean(values), row, "|", color="black", markersize=16)
        axes.set(title=name, ylim=(len(results) - 0.5, -0.5))
        axes.set_yticks(range(len(results)), list(results))
        axes.locator_params(axis="x", nbins=4)
        axes.ticklabel_format(axis="x", useOffset=False)
        if name in ("sink rate", "first token", "abstention"):
            axes.update_datalim([(0, 0), (1, 0)])
    return figure


def compare(task, args, leader):
    calibration, held_out = evaluation_batches(task, args)
    results = {variant: {} for variant in args.variants}
    with tqdm(total=len(args.seeds) * len(results) * args.steps, unit="step", disable=not leader) as progress:
        for seed in args.seeds:
            for variant in results:
                progress.set_description(f"{variant}, seed {seed}")
                model = train(variant, seed, task, args, progress)
                if not leader:
                    continue
                saved = {"variant": variant, "shape": model_shape(task, args), "state": model.state_dict()}
                torch.save(saved, args.out / f"{variant}-{seed}.pt")
                results[variant][seed] = evaluate(model, calibration, held_out)
                record = {"settings": vars(args), "results": results}
                (args.out / "results.json").write_text(json.dumps(record, indent=1, default=str))
    return results


def main(argv=None):
    args = parse(argv)
    leader = int(os.environ.get("RANK", 0)) == 0
    if leader:
        default = f"runs/ab-{args.task}-{args.init}"
        args.out = output_folder(args.out, default, ["results.json", "ab.png", "*.pt"])
    if "RANK" in os.environ:
        if args.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    try:
        task = Text(read_text(args.text, args.encoding)) if args.task == "text" else Backcopy()
        results = compare(task, args, leader)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from error
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    if leader:
        print(table(results))
        plot(results, f"{args.task}, {args.init} initialisation").savefig(args.out / "ab.png", dpi=100)
        print(f"Saved the models, results.json and ab.png in {args.out}")


if __name__ == "__main__":
    main()
