"""Chooses the back end of a call, and runs it."""

import contextlib
from functools import partial
from typing import Any

from torch import Tensor

from .._core import compat, events
from .._core.call import Call
from .._core.checks import check_backend
from .._core.distributed import is_dtensor, map_shards, refuse_context_parallel
from .._core.events import Event
from .._core.nested import map_sequences
from .._core.options import CheckedOptions, RawCall
from .._core.prepare import prepare
from . import blockwise, onnx, reference, self_check, zero_key
from .fused.choice import KernelChoice, kernel_choices
from .fused.launch import launch_kernel
from .layout import laid_out_like

Route = KernelChoice | str  # A fused kernel, or the name of another back end.


def attend(raw: RawCall) -> Tensor:
    """The output of a call, in the shape that its caller expects. A call for weights does not come here."""
    for tensor in raw[:3]:
        if type(tensor) is not Tensor and is_dtensor(tensor):
            return map_shards(attend, raw)
        if getattr(tensor, "is_nested", False) is True:
            return map_sequences(attend, raw)
    call, checked = prepare(raw)
    output, leading = dispatch(call, raw.options.backend, checked), checked.leading_shape
    return output if len(leading) == 2 else output.reshape(*leading, *output.shape[2:])


def dispatch(call: Call, backend: str, checked: CheckedOptions | None = None) -> Tensor:
    """The call's output, (B, H, L, Ev).

    `checked` lets calls with one signature share their choice of a route. Pass it only together with the very
    call that `prepare` returned it for.
    """
    uses_all_keys = checked is not None and checked.uses_all_keys and call.packing is None
    trimmed = call if uses_all_keys else call.without_unseen_keys()
    keys_trimmed = trimmed.key is not call.key
    if checked is None or checked.routes is None:
        route = _choose_route(trimmed, backend, keys_trimmed)
    else:
        route_key = None if uses_all_keys else _route_key(trimmed, keys_trimmed)
        route = checked.routes.get(route_key, "")
        if not route:
            route = _choose_route(trimmed, backend, keys_trimmed)
            # During capture a kernel cannot be checked, so a better route may exist afterwards.
            if not compat.capturing(call.query.device):
                checked.routes[route_key] = route
        if checked.autocast is None and not events.subscribers:  # Most calls end here.
            return _compute(route, trimmed)[0]
    # The inputs are already cast, and autocast must not round the float32 logits as well.
    with compat.without_autocast(call.query.device):
        if events.wanted():
            return events.publish(partial(_compute_event, route, call, trimmed))
        return _compute(route, trimmed)[0]


def _route_key(call: Call, keys_trimmed: bool) -> tuple[Any, ...]:
    """Everything that `_choose_route` may depend on, and that the call's signature leaves out."""
    (low, high), packing, keys = call.band, call.packing, call.key.shape[2]
    diagonal = keys - call.query.shape[2]
    return (
        keys_trimmed,
        keys.bit_length(),
        diagonal > 0,
        diagonal < 0,
        None if low is None else low <= diagonal,
        None if high is None else (high >= diagonal, high == 0),
        packing and (packing.is_square, packing.host_offsets is None, compat.capturing(call.query.device)),
    )


def _choose_route(call: Call, backend: str, keys_trimmed: bool) -> Route:
    """The first route that `backend` allows, that takes the call, and that passes its check on first use."""
    check_backend(backend)
    refuse_context_parallel()
    if backend == "reference" or call.is_empty():  # An empty tensor makes some kernels kill the process.
        return "reference"
    if backend == "auto" and onnx.fits(call):
        return "onnxruntime"
    query, warn = call.query, backend == "auto"
    if backend != "zero_key":
        choices, reasons = kernel_choices(call, keys_trimmed)
        # The conditional turns the compiler's symbolic bool into a plain one.
        dropout = True if call.dropout_p > 0.0 else False  # noqa: SIM210
        for choice in choices:
            fault = self_check.find_fault(choice.kernel.name, query.device, query.dtype, dropout, warn)
            if not fault:
                return choice
            reasons.append(fault)
    # For a mask's gradient, SDPA on the CPU builds all the weights. `reference` runs in blocks.
    if backend == "auto" and query.is_cpu and compat.needs_grad(call.mask) and compat.eager_modes():
        return "reference"
    if backend != "fused":
        reasons = zero_key.refusals(call) or _sdpa_faults(query, warn)
        if not reasons:
            return "zero_key"
    if backend == "auto":
        return "reference"
    raise ValueError(
        f"backend='{backend}' cannot run this call: {'; '.join(reasons)}. "
        "backend='auto' takes the fastest that can, and backend='reference' takes every call"
    )


def _sdpa_faults(query: Tensor, warn: bool) -> list[str]:
    """Check an accelerator's SDPA, unless it is not about to run, or the host may not wait for it."""
    is_recorded = compat.exporting() or compat.is_fake(query) or compat.capturing(query.device)
    if is_recorded or not compat.on_accelerator(query):
        return []
    fault = self_check.find_fault("zero_key", query.device, query.dtype, False, warn)
    return [fault] if fault else []


def _compute(route: Route, call: Call) -> tuple[Tensor, Tensor | None]:
    """The output and, from a fused kernel, the gate that it was multiplied by."""
    if not isinstance(route, str):
        return launch_kernel(route, call)
    if route == "onnxruntime":
        return onnx.group_query_attention(call), None
    if call.is_empty():
        return reference.attention_output(call), None
    attention = blockwise.zero_key_in_blocks if route == "zero_key" else blockwise.reference_in_blocks
    return laid_out_like(call.query, blockwise.by_document_or_window(attention, call)), None


def _compute_event(route: Route, call: Call, trimmed: Call) -> Event:
    output, gate = _compute(route, trimmed)
    kept = None if gate is None else partial(_kept_share, gate, trimmed)
    return Event(route if isinstance(route, str) else "fused", call.sink, output, call, kept=kept)


def _kept_share(gate: Tensor, call: Call) -> Tensor:
    """Each row's total weight on the keys. That is the gate, except in a row that sees no key."""
    gate, masked_rows = gate.reshape(call.query.shape[:3]), call.fully_masked_rows()
    return gate if masked_rows is None else gate.masked_fill(masked_rows, 0.0)


def attend_with_weights(call: Call, backend: str, keys_only: bool = False) -> tuple[Tensor, Tensor]:
    """The output and the weights, as `reference.output_and_weights` gives them.

    Only `reference` has weights. If `backend` names another, that one still makes the output, and the weights
    are those before dropout.
    """
    check_backend(backend)
    refuse_context_parallel()
    is_other, publishes = backend not in ("auto", "reference"), events.wanted()
    muted = events.muted() if publishes else contextlib.nullcontext()
    with compat.without_autocast(call.query.device), muted:
        weighed = call._replace(dropout_p=0.0) if is_other else call
        output, weights = reference.output_and_weights(weighed, keys_only)
    if is_other:
        output = dispatch(call, backend)
    elif publishes:
        kept = None if call.dropout_p > 0.0 else lambda: weights[..., : call.key.shape[2]].sum(3)
        events.publish(lambda: Event("reference", call.sink, output, call, kept=kept))
    return output, weights
