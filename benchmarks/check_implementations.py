"""Run the conformance kit on real implementations, and print the table in benchmarks/README.md.

The third-party packages are not dependencies of this project. Put them in a folder of their own:

    pip install ".[test]"
    PEERS="softmax-one flash-attention-softmax-n einops gpt-oss==0.0.9 triton"
    pip install --no-deps --ignore-requires-python --target peers $PEERS
    PYTHONPATH=peers python benchmarks/check_implementations.py [--verbose] [--ggml LLAMA_CPP/lib]

An implementation that cannot be imported is listed as such.
"""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from helpers import served_kernels as served
from helpers.common import escape_markdown
from helpers.served_kernels import additive_mask
from torch import Tensor

import quiet_attention as qa
from quiet_attention.testing import Case, ConformanceError, Report, check_attention, check_softmax1

Checks = Iterator[tuple[str, Callable[[], Report]]]
INFERENCE = {"backward": False, "sink_types": ["tensor"]}


def ours() -> Checks:
    yield "`softmax1`", partial(check_softmax1, qa.softmax1)
    no_softcap = ["attn_mask", "is_causal", "scale", "enable_gqa", "sink", "window", "query_offset"]
    backends: dict[Any, list[str] | None] = {"reference": None, "zero_key": no_softcap, "fused": no_softcap}
    for backend, features in backends.items():
        fn = partial(qa.quiet_attention, backend=backend)
        yield f"`quiet_attention`, {backend}", partial(check_attention, fn, features=features)


def softmax_one() -> Checks:
    from softmax_one import softmax_one  # type: ignore[import-not-found]

    yield "`softmax_one`", partial(check_softmax1, softmax_one, features=["dim"])


def softmax_n() -> Checks:
    """These take n = exp(sink), and default to n = 0, which is ordinary softmax. They are given n = 1."""
    # Where it finds Triton, the package asks for a GPU as it is imported.
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "triton", None)
        from flash_attention_softmax_n import flash_attention_n, slow_attention_n, softmax_n

    def beyond_its_docs(case: Case) -> bool:
        """slow_attention_n documents float masks as (L, S) only, and no mask together with is_causal."""
        mask = case.arguments.get("attn_mask")
        return mask is not None and ("is_causal" in case.arguments or (mask.dtype != bool and mask.ndim != 2))

    def flash(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **keywords: Any) -> Tensor:
        if attn_mask is not None:  # it takes bool masks and float biases under different names
            name = "attn_mask" if attn_mask.dtype == torch.bool else "attn_bias"
            keywords[name] = attn_mask.expand(*query.shape[:-1], key.shape[-2])
        return flash_attention_n(query, key, value, softmax_n_param=1, **keywords)

    check = partial(check_attention, features=["attn_mask", "is_causal", "scale"])
    yield "`softmax_n`", partial(check_softmax1, partial(softmax_n, n=1.0))
    yield (
        "`slow_attention_n`",
        partial(check, partial(slow_attention_n, softmax_n_param=1.0), skip=beyond_its_docs),
    )
    yield "`flash_attention_n`", partial(check, flash)


def stock_module() -> Checks:
    def attention(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, is_causal: bool = False, **call: Any
    ) -> Tensor:
        """One head of the module, with identity projections, for each head of the case."""
        (batch, heads, length, width), keys = query.shape, key.shape[-2]
        module = torch.nn.MultiheadAttention(width, 1, bias=False, add_zero_attn=True, batch_first=True)
        module.in_proj_weight.data = torch.eye(width).repeat(3, 1)
        module.out_proj.weight.data = torch.eye(width)
        hint = is_causal and attn_mask is None  # the module's is_causal says that the mask is the causal one
        mask = additive_mask(query, key, attn_mask, is_causal)
        if mask is not None:
            mask = mask.expand(batch, heads, length, keys).flatten(0, 1)
        inputs = (tensor.flatten(0, 1) for tensor in (query, key, value))
        output, _ = module.to(query.dtype)(*inputs, attn_mask=mask, is_causal=hint, **call)
        return output.reshape(query.shape)

    for need_weights in (True, False):
        fn = partial(attention, need_weights=need_weights)
        check = partial(check_attention, fn, features=["attn_mask", "is_causal"])
        yield f"`add_zero_attn=True`, `need_weights={need_weights}`", check


def gpt_oss() -> Checks:
    from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sink: Tensor,
        scale: float,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        enable_gqa: bool = False,
    ) -> Tensor:
        module: Any = SimpleNamespace(
            sinks=sink, num_key_value_groups=query.shape[1] // key.shape[1], training=False
        )
        mask = additive_mask(query, key, attn_mask, is_causal)
        return eager_attention_forward(module, query, key, value, mask, scale)[0].transpose(1, 2)

    yield "gpt-oss `eager_attention_forward`", partial(check_attention, attention, sink_types=["tensor"])


def gpt_oss_package() -> Checks:
    from gpt_oss.triton.attention import attention, attention_ref

    check = partial(check_attention, **INFERENCE, head_dims=[64], skip=served.is_beyond_causal)
    yield "Triton kernel", only_in(partial(check, served.gpt_oss(attention)), "float32", "float16")
    yield "its `attention_ref`", only_in(partial(check, served.gpt_oss(attention_ref)), "bfloat16")


def onnxruntime() -> Checks:
    def is_refused(case: Case) -> bool:
        """Behind a past, the operator takes one query or one sequence."""
        batch, _, queries, _ = case.arguments["query"].shape
        return served.is_beyond_causal(case) or (min(batch, queries) > 1 and "query_offset" in case.arguments)

    import onnxruntime  # noqa: F401

    check = partial(check_attention, served.onnxruntime, **INFERENCE, head_dims=[8, 64], skip=is_refused)
    yield "`GroupQueryAttention` with `head_sink`", only_in(check, "float32", "float16")


def ggml(folder: str) -> Checks:
    for name, flash in (("`flash_attn_ext` with sinks", True), ("`soft_max_ext` with sinks", False)):
        kernel = served.ggml(folder, flash)
        check = partial(check_attention, kernel, **INFERENCE, head_dims=[64], skip=served.is_beyond_ggml)
        yield name, only_in(check, "float32", "float16")


def only_in(check: Callable[..., Report], *supported: str) -> Callable[..., Report | None]:
    """The same check, without the dtypes that its kernel lacks."""

    def narrowed(dtypes: list[str]) -> Report | None:
        return check(dtypes=kept) if (kept := [x for x in dtypes if x in supported]) else None

    return narrowed


def verdict(check: Callable[..., Report], dtypes: list[str], verbose: bool) -> str:
    try:
        result: Report | ConformanceError = check(dtypes=dtypes)
    except ConformanceError as error:
        result = error
    if verbose:
        print(f"\n{result}\n")
    if result is None:
        return "not run"
    if isinstance(result, Report):
        return f"passes {len(result.ran)} cases"
    return f"fails {len(result.failed)}: " + ", ".join(f"`{fault}`" for fault in result.faults)


PACKAGES = {
    "quiet-attention": ours,
    "softmax-one": softmax_one,
    "flash-attention-softmax-n": softmax_n,
    "torch": stock_module,
    "transformers": gpt_oss,
    "gpt-oss": gpt_oss_package,
    "onnxruntime": onnxruntime,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--verbose", action="store_true", help="also print every report in full")
    parser.add_argument("--ggml", metavar="FOLDER", help="where llama.cpp's libggml-cpu.so is")
    args = parser.parse_args()
    verbose, packages = args.verbose, PACKAGES | ({"ggml": partial(ggml, args.ggml)} if args.ggml else {})
    os.environ["TRITON_INTERPRET"] = "1"  # Triton then runs its kernels on the CPU, in NumPy.
    warnings.simplefilter("ignore")  # the packages' own deprecation notices

    rows = ["| Package | Function | float32 | Half precision |", "|---|---|---|---|"]
    for package, checks in packages.items():
        try:
            found = list(checks())
        except (ImportError, OSError) as error:
            rows.append(f"| {package} | not run: {escape_markdown(error)} | | |")
            continue
        for name, check in found:
            if verbose:
                print(f"==== {package}: {name}")
            cells = [verdict(check, dtypes, verbose) for dtypes in (["float32"], ["float16", "bfloat16"])]
            release = served.ggml_version(args.ggml) if package == "ggml" else version(package)
            rows.append(f"| {package} {release} | {name} | {' | '.join(cells)} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
