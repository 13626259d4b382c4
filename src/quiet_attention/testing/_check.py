"""The public checks. Each goes through the same steps:

1. `Subject` reads the signature of `fn`, and `CaseOptions` checks the other arguments.
2. `catalogue` lists the cases, and `select` keeps those that `fn` supports and the user wants.
3. For each case, `Runner` gets the expected results from `compute_answers`, calls `fn`, and compares.
4. `report_or_raise` returns a `Report`, or has `diagnose` name the likely faults and raises.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ._case import DTYPES, STALE, Case
from ._catalogue import catalogue
from ._options import DEFAULT_DTYPES, CaseOptions, Dtypes, Names, Shapes, Sizes
from ._report import Report, report_or_raise
from ._runner import Runner
from ._selection import Only, Skip, select
from ._subject import Subject


def check_softmax1(
    fn: Callable[..., Any],
    *,
    device: torch.device | str = "cpu",
    dtypes: Dtypes = None,
    features: Names = None,
    backward: bool = True,
    sink_types: Names = None,
    only: Only = None,
    skip: Skip = None,
) -> Report:
    """Check that `fn(input, dim=...)` is softmax1, and name the likely fault if it is not.

    The features are "dim", "sink" and "dtype". Without "dim", only the last dimension is checked. The
    options, the result and the errors are those of `check_attention`.

    Example:
        >>> import torch
        >>> from quiet_attention.testing import check_softmax1
        >>> try:
        ...     check_softmax1(torch.softmax, only="*-one-logit")
        ... except AssertionError as error:
        ...     print(error.faults)
        ('sink-dropped',)
    """
    __tracebackhide__ = True
    subject = Subject(fn, "softmax1", features)
    options = CaseOptions("softmax1", dtypes, subject.features, backward, sink_types)
    return _check_catalogue(Runner(subject, device), options, only, skip)


def check_attention(
    fn: Callable[..., Any],
    *,
    device: torch.device | str = "cpu",
    dtypes: Dtypes = None,
    features: Names = None,
    backward: bool = True,
    sink_types: Names = None,
    head_dims: Sizes = None,
    value_dims: Sizes = None,
    mask_grad: bool = False,
    shapes: Shapes = None,
    only: Only = None,
    skip: Skip = None,
) -> Report:
    """Check that `fn(query, key, value, ...)` is quiet attention, and name the likely fault if it is not.

    Args:
        fn: Called like `quiet_attention`, with query (B, H, L, D) and key and value (B, Hkv, S, D) by
            position and all else by keyword. It returns one tensor, (B, H, L, D).
        device: Where the inputs are put.
        dtypes: torch dtypes or their names. By default float32, float16 and bfloat16.
        features: The keywords of `quiet_attention` that `fn` supports. By default those in its signature,
            and all of them if it takes **kwargs. Cases that need another are left out.
        backward: False for an inference kernel.
        sink_types: What `sink` may be: "float", "tensor" (one for each query head) or, by default, both.
        head_dims: The head sizes D to use. By default 4, 20 and 64.
        value_dims: Widths of `value` to try besides D. By default none.
        mask_grad: Also check the gradient of a float mask.
        shapes: Check these sizes in place of the kit's own cases. Each is (batch, heads, kv_heads,
            queries, keys, width), with at most 2**26 elements in a tensor and 2**32 logits.
        only: Run only the cases whose ids match these shell patterns.
        skip: Leave out the cases whose ids match these patterns, or for which this function is true.

    Returns:
        What ran and what was left out.

    Raises:
        ConformanceError: An AssertionError, if any case fails. An exception in `fn` fails its case.
        ValueError, TypeError: If the options are wrong, or leave nothing to check.

    Example:
        >>> from quiet_attention import quiet_attention
        >>> from quiet_attention.testing import check_attention
        >>> check_attention(quiet_attention, only="attention-float32-one-key").ran
        ('attention-float32-one-key',)
    """
    __tracebackhide__ = True
    subject = Subject(fn, "attention", features)
    options = CaseOptions(
        "attention", dtypes, subject.features, backward, sink_types, head_dims, value_dims, mask_grad, shapes
    )
    return _check_catalogue(Runner(subject, device), options, only, skip)


def check_case(fn: Callable[..., Any], case: Case, *, device: torch.device | str = "cpu") -> Report:
    """Check `fn` on one case. A whole run tells similar faults apart better than one case can.

    Example:
        >>> from quiet_attention import softmax1
        >>> from quiet_attention.testing import check_case, softmax1_cases
        >>> check_case(softmax1, softmax1_cases()[0]).ran
        ('softmax1-float32-one-logit',)
    """
    __tracebackhide__ = True
    if not isinstance(case, Case):
        raise TypeError(f"case must be a Case, got {case!r}. To run a case by its id, pass it as only=")
    runner = Runner(Subject(fn, case.op), device)
    if missing := sorted(case._features - runner.subject.accepted):
        raise ValueError(f"case {case} needs {', '.join(missing)}, which fn does not take: pass features=")
    rerun = f"check_case(fn, error.failed[0], device={str(runner.device)!r})"
    return report_or_raise({case: runner.run_case(case)}, {}, [], lambda _: rerun, runner.output_of)


def _check_catalogue(runner: Runner, options: CaseOptions, only: Only, skip: Skip) -> Report:
    __tracebackhide__ = True
    if missing := [name for name in options.features if name not in runner.subject.accepted]:
        raise ValueError(f"features names {', '.join(missing)}, which fn does not take as a keyword")
    cases, left_out = select(catalogue(options), options.features, only, skip)
    verdicts = {cases[0]: runner.run_case(cases[0])}
    refuses_tensors = getattr(verdicts[cases[0]], "fault", None) in ("raises", "wrong-type")
    if refuses_tensors and runner.switch_to_numpy(cases[0]):
        # NumPy has no gradients, and no bfloat16.
        options.backward, options.dtypes = False, tuple(x for x in options.dtypes if x != "bfloat16")
        (cases, left_out), verdicts = select(catalogue(options), options.features, only, skip), {}
    verdicts |= {case: runner.run_case(case) for case in cases[len(verdicts) :]}
    notes = [*runner.subject.notes, *_not_checked(options, only)]
    return report_or_raise(verdicts, left_out, notes, partial(_rerun_call, runner, options), runner.output_of)


def _rerun_call(runner: Runner, options: CaseOptions, case: Case) -> str:
    """The source of a call that runs this case alone. It leaves out options that have their defaults."""
    keywords: dict[str, Any] = {"only": case.id}
    if runner.device.type != "cpu":
        keywords["device"] = str(runner.device)
    if case.dtype not in DEFAULT_DTYPES:
        keywords["dtypes"] = [case.dtype]
    defaults = CaseOptions(options.op, options.dtypes, runner.subject.default_features)
    keywords |= {name: value for name, value in vars(options).items() if value != getattr(defaults, name)}
    return f"check_{options.op}(fn, {', '.join(f'{name}={value!r}' for name, value in keywords.items())})"


def _not_checked(options: CaseOptions, only: Only) -> list[str]:
    gaps, features = {dtype: dtype not in options.dtypes for dtype in DTYPES}, options.features
    gaps["gradients"] = not options.backward
    if options.op == "attention":
        gaps["the kit's own cases, which run without shapes"] = bool(options.shapes)
        gaps["mask gradients"] = options.backward and "attn_mask" in features and not options.mask_grad
        gaps["other value widths"] = not options.value_dims
        gaps["dropout"] = "dropout_p" in features
        stale = f"NaN in unused slots (only='*-{STALE}-*')"
        gaps[stale] = "query_offset" in features and STALE not in str(only)
    names = [name for name, is_gap in gaps.items() if is_gap]
    return [f"not checked: {', '.join(names)}"] if names else []
