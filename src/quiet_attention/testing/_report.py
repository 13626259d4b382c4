"""What a run tells its user: a report if it passed, and otherwise an error that lists the likely faults."""

import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from ._case import LAYOUTS, Case, inputs_of
from ._diagnosis import Diagnosis, diagnose
from ._faults import DESCRIPTIONS
from ._probe import RunKernel
from ._verdict import Failure, Verdict

_SHOWN = 10  # The findings after so many are only named.
_SHOWN_WITH_ARRAYS = 3


@dataclass(frozen=True, repr=False)
class Report:
    """A run in which every case passed.

    Attributes:
        ran: The ids of the cases that ran.
        left_out: The reason for each case that did not, by id.
        worst: The largest error seen, as a share of its tolerance.
        notes: What else was not checked.
    """

    ran: tuple[str, ...]
    left_out: Mapping[str, str]
    worst: float
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        lines = [f"{len(self.ran)} cases passed; the largest error is {self.worst:.2f} of its tolerance"]
        if self.left_out:
            reasons = ", ".join(f"{why} ({count})" for why, count in Counter(self.left_out.values()).items())
            lines.append(f"{len(self.left_out)} left out: {reasons}")
        return "\n  ".join([*lines, *self.notes])


class ConformanceError(AssertionError):
    """A run in which some case failed.

    Attributes:
        faults: The names of the likely faults, such as "one-after-max", the best supported first.
        failed: The cases that failed. The first is the plainest that shows the first fault.
    """

    faults: tuple[str, ...] = ()
    failed: tuple[Case, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {"faults": self.faults}  # Cases hold closures, which do not pickle.


def report_or_raise(
    verdicts: Mapping[Case, Verdict],
    left_out: Mapping[str, str],
    notes: Sequence[str],
    rerun: Callable[[Case], str],
    call: RunKernel | None = None,
) -> Report:
    """`rerun` gives the call or command that runs one case again. `call` runs the kernel."""
    __tracebackhide__ = True
    failures = [verdict for verdict in verdicts.values() if isinstance(verdict, Failure)]
    if not failures:
        inputs_of.cache_clear()
        worst = max(verdict for verdict in verdicts.values() if not isinstance(verdict, Failure))
        return Report(tuple(case.id for case in verdicts), left_out, worst, tuple(notes))

    findings = diagnose(failures, call)
    headline = f"Likely fault: {_description(findings[0])}"
    if not findings[0].explains_most_of(failures):
        headline = "No one fault explains most of them."
    paragraphs = [f"{len(failures)} of {len(verdicts)} cases failed. {headline}"]
    for number, finding in enumerate(findings[:_SHOWN], 1):
        lines = [_common_traits(finding, list(verdicts)), *_evidence(finding, number <= _SHOWN_WITH_ARRAYS)]
        body = textwrap.indent("\n".join([*lines, f"rerun: {rerun(finding.failures[0].case)}"]), "   ")
        paragraphs.append(f"{number}. [{finding.fault}] {_description(finding)}\n{body}")
    if rest := findings[_SHOWN:]:
        paragraphs.append(f"{len(rest)} more findings: {', '.join(dict.fromkeys(f.fault for f in rest))}")
    if notes:
        paragraphs.append("\n".join(notes))
    error = ConformanceError("\n\n".join(paragraphs))
    error.faults = tuple(dict.fromkeys(finding.fault for finding in findings))
    error.failed = tuple(failure.case for finding in findings for failure in finding.failures)
    inputs_of.cache_clear()
    raise error from next((failure.error for failure in findings[0].failures if failure.error), None)


def _description(finding: Diagnosis) -> str:
    reading = finding.reading
    return reading.sentence if reading and reading.fault == finding.fault else DESCRIPTIONS[finding.fault]


def _evidence(finding: Diagnosis, with_arrays: bool) -> list[str]:
    plainest, others = finding.failures[0], ", ".join(finding.alternatives)
    details = [*(_input_lines(plainest) if with_arrays else []), *_result_lines(plainest, with_arrays)]
    if finding.reading is not None:
        details += [f"its weights, with equal logits: {finding.reading.sentence}", *finding.reading.picture]
    lines = [f"the same results would come from: {others}"] if others else []
    return [*lines, f"plainest: {plainest.case.id}", *(textwrap.indent(line, "  ") for line in details)]


def _common_traits(finding: Diagnosis, ran: list[Case]) -> str:
    """Count a finding's failures, and say what they share that the run as a whole does not."""

    def traits(case: Case) -> set[str]:
        found = {f"in {case.dtype}", *(f"with {name}" for name in case._features)}
        return found if "sink" in case._features else found | {"with sink left to its default"}

    shared = set.intersection(*(traits(f.case) | {f.mode} for f in finding.failures))
    shared -= set.intersection(*map(traits, ran)) | {""}
    count = len(finding.failures)
    if count == 1:
        return " ".join(["explains 1 case", finding.failures[0].mode]).strip()
    return f"explains {count} cases" + (f", all {' and '.join(sorted(shared))}" if shared else "")


def _input_lines(failure: Failure) -> list[str]:
    case = failure.case
    lines = [_format(name, item) for name, item in case.arguments.items()]
    if failure.quantity != "output":
        lines.append(_format("grad_output", case.grad_output))
    return lines + ([LAYOUTS[case._layout]] if case._layout in LAYOUTS else [])


def _result_lines(failure: Failure, with_arrays: bool) -> list[str]:
    if failure.actual is None:
        return [failure.detail] if failure.detail else []
    answer = failure.answers[failure.quantity]
    ratio = answer.error_ratio(failure.actual)
    index = np.unravel_index(ratio.argmax(), ratio.shape)
    # The position is given in the whole result, of which the failure may hold only a block.
    starts = [span.start for span in failure.block or ()]
    position = [start + i for start, i in zip_longest(starts, index, fillvalue=0)]
    where = f"{failure.quantity}[{', '.join(map(str, position))}]" if index else failure.quantity
    expected, actual = answer.expected[index], failure.actual[index]
    worst = (
        f"worst: {where} is {actual:.9g}, expected {expected:.9g} "
        f"(off by {abs(actual - expected):.2g}, tolerance {answer.tolerance[index]:.2g})"
    )
    if not with_arrays or failure.block is not None:
        return [worst]
    both = (("expected", answer.expected), ("actual", failure.actual))
    return [*(_format(f"{side} {failure.quantity}", array) for side, array in both), worst]


def _format(name: str, item: Any) -> str:
    if not isinstance(item, np.ndarray):
        return f"{name} = {item!r}"
    formatter: Any = {"float_kind": "{:.6g}".format}
    edge = 3 if item.size == max(item.shape, default=1) else 1
    text = np.array2string(item, separator=", ", threshold=32, edgeitems=edge, formatter=formatter)
    return f"{name} {item.shape} = {' '.join(text.split())}"
