"""Check a softmax1 or sink-attention program in any language, through files."""

import argparse
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from ._case import DTYPES, FEATURES, Case
from ._catalogue import catalogue
from ._exchange import compare_results, read_cases, write_cases
from ._options import CaseOptions
from ._report import ConformanceError, report_or_raise
from ._selection import select

_FEATURES = list(dict.fromkeys(name for names in FEATURES.values() for name in names))
_PROGRAM = "python -m quiet_attention.testing"


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 on a fault, and 2 if the arguments or the files are unusable."""
    args = _parser().parse_args(argv)
    try:
        print(_export(args) if args.command == "export" else _check(args))
    except ConformanceError as error:
        print(error)
        return 1
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def _export(args: argparse.Namespace) -> str:
    if args.shapes and args.op == "softmax1":
        raise ValueError("--shapes gives sizes of attention, and --op is softmax1")
    op = "attention" if args.shapes else args.op
    if op and (unknown := [name for name in args.features or [] if name not in FEATURES[op]]):
        raise ValueError(f"--features: {op} has no {', '.join(unknown)}")
    features = _FEATURES if args.features is None else args.features
    cases: list[Case] = []
    for name in [op] if op else FEATURES:
        supported = [feature for feature in features if feature in FEATURES[name]]
        extras = (args.head_dims, args.value_dims, args.mask_grad, args.shapes) if name == "attention" else ()
        cases += catalogue(
            CaseOptions(name, args.dtypes, supported, not args.no_backward, ["tensor"], *extras)
        )
    # A file holds no strides, and gives all the tensors of a case one dtype.
    cases = [case for case in cases if case._layout == "contiguous" and case._sink_dtype is None]
    cases, _ = select(cases, features, args.only, args.skip)
    write_cases(args.directory, cases)
    return f"wrote {len(cases)} cases to {args.directory}"


def _check(args: argparse.Namespace) -> str:
    stored = read_cases(args.directory)
    cases, left_out = select(list(stored), _FEATURES, args.only, args.skip)
    command = f"{_PROGRAM} check {shlex.join([str(args.directory), str(args.results)])}"
    verdicts = compare_results(args.results, {case: stored[case] for case in cases})
    return str(report_or_raise(verdicts, left_out, [], lambda case: f"{command} --only {case.id}"))


def _shape(text: str) -> list[int]:
    if not re.fullmatch(r"\d+([,x]\d+){5}", text):
        raise argparse.ArgumentTypeError(f"expected batch,heads,kv_heads,queries,keys,width, got {text!r}")
    return [int(size) for size in re.split("[,x]", text)]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=_PROGRAM, description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    export = commands.add_parser("export", help="write inputs and expected results", allow_abbrev=False)
    export.add_argument("directory", type=Path, metavar="DIR", help="a new or empty directory")
    export.add_argument("--op", choices=list(FEATURES), help="default: both")
    export.add_argument("--dtypes", nargs="+", choices=list(DTYPES), help="default: all but float64")
    features = f"the keywords that the program supports; default: all of {', '.join(_FEATURES)}"
    export.add_argument("--features", nargs="*", choices=_FEATURES, metavar="NAME", help=features)
    export.add_argument("--no-backward", action="store_true", help="ask for no gradients")
    export.add_argument("--head-dims", nargs="+", type=int, metavar="D", help="default: 4 20 64")
    export.add_argument("--value-dims", nargs="+", type=int, metavar="D", help="other widths of value")
    export.add_argument("--mask-grad", action="store_true", help="ask for gradients of float masks")
    shapes = "attention at these sizes, in place of the kit's own cases"
    export.add_argument("--shapes", nargs="+", type=_shape, metavar="B,H,HKV,L,S,D", help=shapes)

    check = commands.add_parser("check", help="judge the results that a program wrote", allow_abbrev=False)
    check.epilog = "Exit status: 0 if every case passes, 1 on a fault, 2 if a file cannot be used."
    check.add_argument("directory", type=Path, metavar="DIR", help="the exported cases")
    check.add_argument("results", type=Path, metavar="RESULTS", help="holds ID.npz for each case")

    for command in (export, check):
        command.add_argument("--only", nargs="+", metavar="PATTERN", help="only the cases whose ids match")
        command.add_argument("--skip", nargs="+", metavar="PATTERN", help="not the cases whose ids match")
    return parser


if __name__ == "__main__":
    sys.exit(main())
