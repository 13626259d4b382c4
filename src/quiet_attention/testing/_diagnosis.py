"""Finds the fewest known faults that explain a run's failures."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from ._arguments import Array
from ._case import HALF, Case, arrays_of, differentiated_inputs, oracle_of, output_dtype, roundoff
from ._fault_models import MODELLED_FAULTS, ModelledFault
from ._faults import NON_FINITE_FAULTS, NonFiniteFault
from ._oracle import Oracle, row_sum
from ._probe import Probe, RunKernel, read_weights
from ._tolerances import Answer
from ._verdict import PER_QUERY, Failure

Fault = ModelledFault | NonFiniteFault

_MAX_MISSES = 20  # After so many failures that fit no fault, the search stops, to save time.
_CHANCE_RATIO = 4  # Evidence that is outnumbered this many times over is put down to chance.
_MODEL_SLACK = 0.03  # How closely a model must predict, as a share of the error that it predicts.
_ORDINARY, _SMALL = 10, 2**12  # The largest number in a plain case, and its most elements.
_VAGUE = ("not-finite", "wrong-output", "wrong-gradient", "raises", "backward-raises")  # These name no cause.


class Diagnosis(NamedTuple):
    fault: str
    failures: list[Failure]  # The plainest is first.
    alternatives: tuple[str, ...] = ()  # Other faults that explain the same failures.
    reading: Probe | None = None  # What the kernel's weights show on the plainest.

    def explains_most_of(self, failures: list[Failure]) -> bool:
        return 2 * len(self.failures) > len(failures)


def diagnose(failures: list[Failure], call: RunKernel | None) -> list[Diagnosis]:
    """One that explains most failures comes first, and vague ones last. Otherwise larger ones lead."""
    failures = sorted(failures, key=_strangeness)
    with np.errstate(all="ignore"):
        found = _explain([_Evidence(failure) for failure in failures if not failure.fault])
        found = found if call is None else _with_weights(found, call)
    found += _group([failure for failure in failures if failure.fault])
    found.sort(key=lambda f: (not f.explains_most_of(failures), f.fault in _VAGUE, -len(f.failures)))
    return found


def _with_weights(found: list[Diagnosis], call: RunKernel) -> list[Diagnosis]:
    """Read the weights of each plainest case. They name the wrong outputs that no known fault explains."""
    by_name: dict[str, Diagnosis] = {}
    for item in found:
        reading = read_weights(call, item.failures[0].case) if item.failures[0].quantity == "output" else None
        name = reading and item.fault in ("wrong-output", "wrong-denominator") and reading.fault
        item = item._replace(fault=name or item.fault, reading=reading)
        both = sorted([item, by_name.get(item.fault, item)], key=lambda x: _strangeness(x.failures[0]))
        failures = list(dict.fromkeys(both[0].failures + both[1].failures))
        by_name[item.fault] = both[0]._replace(failures=failures)
    return list(by_name.values())


def _strangeness(failure: Failure) -> tuple[Any, ...]:
    """A plain case has ordinary numbers, few features and few elements. An empty one shows nothing."""
    case, arguments = failure.case, failure.case.arguments
    extreme = max(np.abs(arguments.get(name, 0.0)).max(initial=0.0) for name in ("input", "key", "sink"))
    is_exotic = not extreme < _ORDINARY or arguments.get("query_offset", 0) < 0
    size = sum(array.size for array in arrays_of(case).values())
    return _is_empty(case), is_exotic, size > _SMALL, len(case._features), size


def _is_empty(case: Case) -> bool:
    return any(array.size == 0 for array in arrays_of(case).values())


def _group(failures: list[Failure]) -> list[Diagnosis]:
    """Group the failures whose fault the runner has named: by that fault, and exceptions by their kind."""
    on_other_inputs = {failure.exception_kind for failure in failures if not _is_empty(failure.case)}
    groups = defaultdict(list)
    for failure in failures:
        if failure.exception_kind and failure.exception_kind not in on_other_inputs:
            groups["empty-input", ""].append(failure)
        else:
            groups[str(failure.fault), failure.exception_kind].append(failure)
    return [Diagnosis(name, group) for (name, _), group in groups.items()]


def _explain(evidence: list["_Evidence"]) -> list[Diagnosis]:
    """Name the known faults that fit wrong numbers, and give the failures that are left their symptom."""
    symptoms = {item.failure: item.symptom() for item in evidence}

    def unexplained(findings: list[Diagnosis]) -> list[Failure]:
        explained = {failure for finding in findings for failure in finding.failures}
        return [failure for failure in symptoms if failure not in explained]

    findings = _match_faults(evidence)
    counts = Counter(symptoms[failure] for failure in unexplained(findings))
    # A fault that fits only a few of many failures with the same symptom fits them by chance.
    rivals = [min(counts[symptoms[failure]] for failure in finding.failures) for finding in findings]
    findings = [x for x, n in zip(findings, rivals, strict=True) if n < _CHANCE_RATIO * len(x.failures)]
    rest = unexplained(findings)
    return findings + [Diagnosis(symptom, [f for f in rest if symptoms[f] == symptom]) for symptom in counts]


def _match_faults(evidence: list["_Evidence"]) -> list[Diagnosis]:
    """Take the plainest failure, name the fault that explains it and the most others, and repeat."""
    # If most outputs are wrong, the others are right only by luck, and their wrong gradients prove nothing.
    wrong_outputs = sum(item.in_output for item in evidence)
    trust_gradients = wrong_outputs <= _CHANCE_RATIO * (len(evidence) - wrong_outputs)
    modelled = [fault for fault in MODELLED_FAULTS if trust_gradients or not fault.backward]
    faults: list[Fault] = [*modelled, *NON_FINITE_FAULTS]
    findings, remaining, misses = [], evidence, 0
    for item in evidence:
        if item not in remaining or misses == _MAX_MISSES:
            continue
        matches = {f.name: [e for e in remaining if e.fits(f)] for f in faults if item.suggests(f)}
        if not matches:
            misses += item.in_output or trust_gradients
            continue
        name, best = max(matches.items(), key=lambda pair: len(pair[1]))
        alternatives = tuple(other for other in matches if other != name and matches[other] == best)
        findings.append(Diagnosis(name, [e.failure for e in best], alternatives))
        remaining = [e for e in remaining if e not in best]
    return findings


class _Evidence:
    """One failure's wrong numbers, and whether a given fault would produce them."""

    def __init__(self, failure: Failure) -> None:
        assert failure.actual is not None
        self.failure, self.case, self.actual = failure, failure.case, failure.actual
        self.answer = failure.answers[failure.quantity]
        self.wrong = self.answer.error_ratio(self.actual) > 1
        self.in_output = failure.quantity == "output"

    def suggests(self, fault: Fault) -> bool:
        """Whether this failure alone is reason to suspect the fault, which asks more than that it fits."""
        if isinstance(fault, ModelledFault) and not fault.backward:
            all_zeros = (self.actual == 0).any() and _max_abs(self.actual) == 0
            if not self.in_output or (all_zeros and not fault.gives_zeros):
                return False
        return self.fits(fault)

    def fits(self, fault: Fault) -> bool:
        if self.failure.block is not None and self.failure.quantity not in PER_QUERY:
            return False  # The gradient is a sum over more queries than a model can hold.
        if isinstance(fault, NonFiniteFault):
            return self._fits_rows(fault)
        if fault.needs and self.case.arguments.get(fault.needs) is None:
            return False
        if fault.backward and self.in_output:
            return False
        return any(self._comes_from(faulty) for faulty in fault.model(self.case, self._oracle()))

    def symptom(self) -> str:
        """What can be said of the failure if no fault explains it."""
        expected, tolerance = self.answer
        if not np.isfinite(self.actual[self.wrong]).all():
            return "not-finite"
        if np.isnan(expected[self.wrong]).all():
            return "nan-hidden"
        if not self.in_output:
            return "wrong-gradient"
        # An imprecise output is a few tolerances off or, in float32 and float64, as good as half precision.
        half = output_dtype(self.case) in HALF
        slack = 3 * tolerance if half else 4 * roundoff("bfloat16") * _max_abs(expected)
        if Answer(expected, tolerance + slack).accepts(self.actual):
            return "imprecise"
        return "wrong-denominator" if self._rows_are_rescaled() else "wrong-output"

    def _oracle(self) -> Oracle:
        """It is made anew each time, since hundreds of failures cannot all keep their logits in memory."""
        return oracle_of(self.case, self.failure.block)

    def _comes_from(self, faulty: Oracle) -> bool:
        if self.in_output or self.case.grad_output is None:
            return self._agrees_with(faulty.output())
        predicted = faulty.gradients(self.case.grad_output[self.failure.block or ...])
        names, failed = differentiated_inputs(self.case), self.failure.quantity.removeprefix("grad_")
        # The gradients before the one that failed were right, so the model must leave them nearly right.
        for name in names[: names.index(failed)]:
            if (self.failure.answers[f"grad_{name}"].error_ratio(predicted[name]) > 2).any():
                return False
        return self._agrees_with(predicted[failed])

    def _agrees_with(self, predicted: Array) -> bool:
        """The numbers must be near the prediction, and at most half as far from it as from the answer."""
        expected, tolerance = self.answer
        if predicted.size != expected.size:
            return False
        predicted = predicted.reshape(expected.shape)  # Attention's oracle gives a sink two more dimensions.
        neither_finite = ~np.isfinite(predicted) & ~np.isfinite(self.actual)
        actual = np.where(neither_finite, predicted, self.actual)
        near = Answer(predicted, tolerance + _MODEL_SLACK * _max_abs(predicted - expected)).accepts(actual)
        nearer = _max_abs((actual - predicted)[self.wrong]) <= _max_abs((actual - expected)[self.wrong]) / 2
        return near and nearer

    def _fits_rows(self, fault: NonFiniteFault) -> bool:
        """Whether there are NaN or inf, and only in rows that the fault would spoil."""
        spoilt = self.wrong & ~np.isfinite(self.actual)
        if fault.gives_zeros and self.in_output and not spoilt.any():
            spoilt = self.wrong & (self.actual == 0)
        if not spoilt.any():
            return False
        oracle = self._oracle()
        rows = fault.rows(self.case, oracle)
        if not self.in_output:
            return bool(rows.any())  # One such row can spoil a whole gradient.
        if self.case.op == "softmax1":
            rows = oracle.output_from(np.broadcast_to(rows, oracle.logits.shape))
        return not (spoilt & ~rows).any()

    def _rows_are_rescaled(self) -> bool:
        """Whether each row is the right one times a positive factor, which is found by least squares."""
        dim = self.case.arguments.get("dim", -1)
        arrays = self.actual, *self.answer
        actual, expected, tolerance = (np.moveaxis(np.atleast_1d(array), dim, -1) for array in arrays)
        factor = row_sum(actual * expected) / row_sum(expected * expected)
        rescaled = Answer(factor * expected, (1 + factor) * tolerance)
        return bool((factor > 0).all()) and rescaled.accepts(actual)


def _max_abs(array: Array) -> float:
    """The largest finite magnitude, or 0."""
    return float(np.abs(array[np.isfinite(array)]).max(initial=0.0))
