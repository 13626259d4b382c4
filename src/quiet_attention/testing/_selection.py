"""Which cases run, and why the others do not."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from ._case import STALE, Case
from ._catalogue import catalogue
from ._options import CaseOptions, Dtypes, Names, Shapes, Sizes

Only = str | Iterable[str] | None
Skip = str | Iterable[str] | Callable[[Case], bool] | None


def softmax1_cases(
    *,
    dtypes: Dtypes = None,
    features: Names = None,
    backward: bool = True,
    sink_types: Names = None,
    only: Only = None,
    skip: Skip = None,
) -> list[Case]:
    """The cases that `check_softmax1` runs with these options. `features` defaults to all of them.

    Example:
        >>> from quiet_attention.testing import softmax1_cases
        >>> softmax1_cases(dtypes=["float16"], only="*-hidden-row")
        [<Case softmax1-float16-hidden-row>]
    """
    options = CaseOptions("softmax1", dtypes, features, backward, sink_types)
    return select(catalogue(options), options.features, only, skip)[0]


def attention_cases(
    *,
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
) -> list[Case]:
    """The cases that `check_attention` runs with these options. `features` defaults to all of them.

    Example:
        >>> from quiet_attention.testing import attention_cases
        >>> attention_cases(dtypes=["float32"], only="*-causal-one-query")
        [<Case attention-float32-causal-one-query>]
    """
    options = CaseOptions(
        "attention", dtypes, features, backward, sink_types, head_dims, value_dims, mask_grad, shapes
    )
    return select(catalogue(options), options.features, only, skip)[0]


def select(
    cases: list[Case], features: Iterable[str], only: Only, skip: Skip
) -> tuple[list[Case], dict[str, str]]:
    """The cases to run, and by id the reason why each of the others is left out."""
    in_only = _matcher("only", "*" if only is None else only)
    skipped = skip if callable(skip) else _matcher("skip", () if skip is None else skip)
    selected, left_out = [], {}
    for case in (x for x in cases if x._layout != STALE or STALE in str(only)):
        if missing := case._features.difference(features):
            left_out[case.id] = f"needs {min(missing)}"
        elif not in_only(case):
            left_out[case.id] = "not in only"
        elif skipped(case):
            left_out[case.id] = "skipped"
        else:
            selected.append(case)
    if not selected:
        raise ValueError(
            f"only={only!r} and skip={skip!r} leave none of the cases that the other options allow, so "
            f"nothing would be checked. Ids look like {cases[0].id!r}"
        )
    return selected, left_out


def _matcher(name: str, patterns: Any) -> Callable[[Case], bool]:
    is_collection = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    patterns = list(patterns) if is_collection else [patterns]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{name} must hold case ids or patterns such as '*-causal*', got {patterns!r}")
    return lambda case: any(fnmatchcase(case.id, pattern) for pattern in patterns)
