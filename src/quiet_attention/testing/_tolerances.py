"""The results that a case must give, and the tolerance on each of their elements.

A tolerance is a bound, element by element, on the rounding error of a correct implementation.
The implementation is taken to keep logits and sums in float32 (float64 for float64), to add in any order,
and to round to the case's dtype a few times on the way: the weights before they meet the values, a partial
result, a rescaling factor, the result. The bound is first order in those errors and scales with the
magnitudes that are added, not with their sum, so cancellation raises no false alarm and a small result is
still held tightly.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ._arguments import Array, Arrays, AttentionArguments
from ._case import Case, differentiated_inputs, oracle_of, output_dtype, roundoff, underflow
from ._oracle import AttentionOracle, Oracle, finite_or_zero, row_max, row_sum

# How many roundings an implementation is allowed.
_DTYPE_ROUNDINGS = 4  # To the case's dtype.
_SOFTMAX_ROUNDINGS = 16  # In the accumulator, besides the sums: exp, log, division and rescaling.
_LOGIT_ROUNDINGS = 4  # In the accumulator, for each logit: scale, change of base, mask and shift.


class Answer(NamedTuple):
    """One expected result. An infinite tolerance accepts anything. Otherwise an expected NaN must be NaN."""

    expected: Array
    tolerance: Array

    def error_ratio(self, actual: Array) -> Array:
        """Each element's error divided by its tolerance, so an element is wrong if this is above 1."""
        with np.errstate(all="ignore"):
            ratio = np.asarray(np.abs(actual - self.expected) / self.tolerance)
        if np.isfinite(ratio).all():
            return ratio
        passes = np.isinf(self.tolerance) | (actual == self.expected)
        passes = passes | (np.isnan(actual) & np.isnan(self.expected))
        return np.where(passes, 0.0, np.where(np.isnan(ratio), np.inf, ratio))

    def accepts(self, actual: Array) -> bool:
        return bool((self.error_ratio(actual) <= 1).all())


Answers = Mapping[str, Answer]  # The keys are "output" and "grad_NAME".


@np.errstate(all="ignore")
def compute_answers(case: Case) -> Answers:
    if case.op == "softmax1":
        oracle = oracle_of(case)
        expected, bounds = _results_and_bounds(case, oracle, case.grad_output)
        # A NaN logit must make its row NaN, but a row with a logit of +inf may hold anything.
        has_inf = row_max(oracle.logits) == np.inf
        unspecified = oracle.output_from(np.broadcast_to(has_inf, oracle.logits.shape))
    else:
        call, expected, bounds = AttentionArguments(**case.arguments), {}, {}
        for block in call.blocks():
            grad_output = None if case.grad_output is None else case.grad_output[block]
            block_results, block_bounds = _results_and_bounds(case, AttentionOracle(call, block), grad_output)
            call.accumulate(expected, block, block_results)
            call.accumulate(bounds, block, block_bounds)
        unspecified = np.isnan(expected["output"])
    tolerance = np.where(np.isnan(expected["output"]), 0.0, bounds["output"] + underflow(output_dtype(case)))
    answers = {"output": Answer(expected["output"], np.where(unspecified, np.inf, tolerance))}
    for name in differentiated_inputs(case):
        answers[f"grad_{name}"] = Answer(expected[name], np.asarray(bounds[name] + underflow(case.dtype)))
    return answers


def _results_and_bounds(case: Case, oracle: Oracle, grad_output: Array | None) -> tuple[Arrays, Arrays]:
    """The output and the gradients by name, and the bounds on their errors under the same names."""
    # For float64 the oracle's own error is as large as the implementation's.
    unit = 2 * roundoff("float64") if case.dtype == "float64" else roundoff("float32")
    relative_error = _accumulator_error(oracle, unit)
    absolute = _with_absolute_values(oracle)
    visible = oracle.logits > -np.inf

    def weight_error(dtype: str, further_terms: int) -> Array:
        error = relative_error + (unit * further_terms + _DTYPE_ROUNDINGS * roundoff(dtype))
        error *= oracle.weights
        error += underflow(dtype) * visible
        return error

    results = {"output": oracle.output()}
    bounds = {"output": absolute.output_from(weight_error(output_dtype(case), 0))}
    if grad_output is None:
        return results, bounds

    # This follows `Oracle.gradients` step by step, with every term replaced by its magnitude or its error.
    # Attention's backward pass also sums over the queries and over the value's width.
    summed = case.arguments["query"].shape[2] + grad_output.shape[-1] if case.op == "attention" else 0
    error, grad_size = weight_error(case.dtype, summed), np.abs(grad_output)
    d_weights = absolute.weight_gradients(grad_size)
    delta, delta_error = _row_dot(oracle.weights, d_weights), _row_dot(error, d_weights)
    difference = d_weights + delta
    d_logits_error = error * difference
    d_logits_error += oracle.weights * delta_error
    d_logits_error += underflow(case.dtype) * visible
    # An implementation may take the sink's gradient as minus the sum of the logits' gradients.
    d_sink_error = row_sum(d_logits_error) + oracle.sink_weight * delta_error
    if isinstance(absolute, AttentionOracle):
        # On average a partial sum is half as large as the whole.
        rounding = _rounded_partial_sums(case) / 2 * roundoff(case.dtype) * oracle.weights
        for_key = d_logits_error + rounding * difference
        bounds |= absolute.input_gradients(error + rounding, d_logits_error, d_sink_error, grad_size, for_key)
    else:
        bounds |= absolute.input_gradients(error, d_logits_error, d_sink_error, grad_size)
    results |= oracle.gradients(grad_output)
    checked = ["output", *differentiated_inputs(case)]
    return {name: results[name] for name in checked}, {name: bounds[name] for name in checked}


def _rounded_partial_sums(case: Case) -> int:
    """How often the gradients of key and value may be rounded while they are summed.

    PyTorch's CPU flash kernel keeps them in the case's dtype while it adds each head of a group and each
    block of queries. Its blocks have 32 queries in a short sequence, and grow to 256.
    """
    _, heads, queries, _ = case.arguments["query"].shape
    blocks = max(min(math.ceil(queries / 32), 12), math.ceil(queries / 256))
    return max(blocks * (heads // case.arguments["key"].shape[1]) - 1, 0)


def _accumulator_error(oracle: Oracle, unit: float) -> Array:
    """The relative error of each weight from its logit and its row's sum, at `unit` for each rounding."""
    # A hidden key's error is kept finite, so that its weight of 0 cancels it.
    error = np.fmin(np.abs(oracle.logits), 1e300)
    error *= _LOGIT_ROUNDINGS * unit
    if isinstance(oracle, AttentionOracle):
        roundings = row_sum(oracle.query != 0) + _LOGIT_ROUNDINGS  # Adding a product of 0 is exact.
        query_error = unit * abs(oracle.scale) * roundings * np.abs(oracle.query)
        error += query_error @ np.abs(oracle.key).swapaxes(-1, -2)
        if oracle.softcap:
            error += unit * _LOGIT_ROUNDINGS * oracle.softcap
    in_sum = _LOGIT_ROUNDINGS * np.abs(finite_or_zero(oracle.lse)) + error.shape[-1] + _SOFTMAX_ROUNDINGS
    error += _row_dot(oracle.weights, error) + unit * in_sum
    return error


def _row_dot(first: Array, second: Array) -> Array:
    return np.einsum("...j,...j->...", first, second)[..., None]


def _with_absolute_values(oracle: Oracle) -> Oracle:
    """The same linear maps with every coefficient made positive, so that errors add and never cancel."""
    if not isinstance(oracle, AttentionOracle):
        return oracle
    operands = {name: np.abs(getattr(oracle, name)) for name in ("query", "key", "value", "scale")}
    return oracle.replace(softcap_slope=1.0, **operands)
