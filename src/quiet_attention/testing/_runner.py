"""Runs cases through a PyTorch function."""

import contextlib
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._arguments import Array
from ._case import DTYPES, OPERANDS, STALE, Case, differentiated_inputs, dtype_of, output_dtype
from ._subject import Subject
from ._tolerances import Answers, compute_answers
from ._verdict import Failure, Verdict, compare

_MARGIN = 16  # The elements on each side of a sliced row. A multiple of 16 keeps its buffer's alignment.


class Runner:
    """Calls the function under test on one device, and gives a verdict on each case."""

    def __init__(self, subject: Subject, device: torch.device | str) -> None:
        try:
            self.device = torch.device(device)
            torch.zeros(1, device=self.device).cpu()
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            raise ValueError(f"device={device!r} cannot be used: {error}") from None
        self.subject, self.takes_numpy = subject, False
        self._exception_kinds: set[str] = set()

    def run_case(self, case: Case) -> Verdict:
        answers = compute_answers(case)
        # Tensors made inside a caller's inference_mode could not be differentiated.
        with torch.inference_mode(False):
            verdict = self._run_with_and_without_grad(case, answers, case._layout)
            if isinstance(verdict, Failure) and case._layout != "contiguous":
                # The strides are to blame if the same values pass when they are contiguous.
                again = self._run_with_and_without_grad(case, answers, "contiguous")
                fault = "reads-unused-slots" if case._layout == STALE else "assumes-contiguous"
                return again if isinstance(again, Failure) else replace(verdict, fault=fault)
        return verdict

    @torch.no_grad()
    def output_of(self, case: Case) -> Array | None:
        """The output alone, or None if `fn` raises or gives something of another shape."""
        with contextlib.suppress(Exception):
            output = self._call(case, self._tensors(case, "contiguous"))
            return _to_array(output).reshape(*case.arguments["query"].shape[:3], -1)
        return None

    def switch_to_numpy(self, case: Case) -> bool:
        """Give `fn` NumPy arrays from now on, if it runs this case on those."""
        self.takes_numpy = True
        try:
            self.takes_numpy = isinstance(self._call(case, self._tensors(case, "contiguous")), Tensor)
        except Exception:
            self.takes_numpy = False
        return self.takes_numpy

    def _tensors(self, case: Case, layout: str) -> dict[str, Tensor]:
        arrays = {k: x for k, x in self.subject.arguments_for(case).items() if isinstance(x, np.ndarray)}
        tensors = {name: self._to_tensor(array, dtype_of(case, name)) for name, array in arrays.items()}
        for name in ("key", "value") if layout == STALE else ():
            tensors[name][:, :, case.arguments["query_offset"] + tensors["query"].shape[2] :] = math.nan
        return tensors

    def _call(self, case: Case, tensors: dict[str, Tensor]) -> Any:
        keywords = {name: tensors.get(name, x) for name, x in self.subject.arguments_for(case).items()}
        if self.takes_numpy:
            keywords |= {name: tensors[name].numpy() for name in keywords.keys() & tensors.keys()}
        elif keywords.get("dtype"):
            keywords["dtype"] = DTYPES[output_dtype(case)]
        operands = [keywords.pop(name) for name in OPERANDS[case.op]]
        output = self.subject.fn(*operands, **keywords)
        is_numpy = self.takes_numpy and isinstance(output, np.ndarray | np.generic)
        return torch.tensor(output) if is_numpy else output

    def _run_with_and_without_grad(self, case: Case, answers: Answers, layout: str) -> Verdict:
        """Inference and training often take different paths. If only one output is wrong, say which."""
        with torch.no_grad():
            inference = self._call_and_compare(case, answers, layout, [])
        if case.grad_output is None:
            return inference
        with torch.enable_grad():
            training = self._call_and_compare(case, answers, layout, differentiated_inputs(case))
        output_wrong = isinstance(training, Failure) and training.quantity == "output"
        if isinstance(inference, Failure):
            return inference if output_wrong else replace(inference, mode="under no_grad")
        if isinstance(training, Failure):
            return replace(training, mode="when the inputs require grad") if output_wrong else training
        return max(inference, training)

    def _call_and_compare(self, case: Case, answers: Answers, layout: str, leaves: list[str]) -> Verdict:
        """Call `fn` once, and run its backward pass if `leaves` names inputs to differentiate."""
        originals = self._tensors(case, layout)
        if leaves:
            originals["grad_output"] = self._to_tensor(case.grad_output, output_dtype(case))
        tensors = {name: _with_layout(name, x.clone(), layout) for name, x in originals.items()}
        inputs = {name: tensors[name].requires_grad_() for name in leaves}
        try:
            output, device = self._call(case, tensors), next(iter(tensors.values())).device
            if failure := _malformed(case, output, answers["output"].expected.shape, device):
                return failure
            forward = compare(case, answers, {"output": _to_array(output)})
        except Exception as error:
            return self._exception_failure(case, "output", "raises", error)
        if isinstance(forward, Failure) or not leaves:
            return _overwritten_input(case, originals, tensors) or forward

        try:
            gradients = _gradients(output, inputs, tensors["grad_output"])
        except Exception as error:
            return self._exception_failure(case, "gradients", "backward-raises", error)
        if failure := _overwritten_input(case, originals, tensors):
            return failure
        backward = compare(case, answers, gradients)
        if isinstance(backward, Failure):
            return backward if output.requires_grad else Failure(case, "gradients", fault="no-backward")
        return max(forward, backward)

    def _exception_failure(self, case: Case, quantity: str, fault: str, error: Exception) -> Failure:
        """An exception's traceback keeps the case's tensors alive, so only the first of each kind is kept."""
        failure = Failure(case, quantity, fault=fault, detail=f"{type(error).__name__}: {error}")
        if failure.exception_kind in self._exception_kinds:
            return failure
        self._exception_kinds.add(failure.exception_kind)
        return replace(failure, error=error)

    def _to_tensor(self, array: Any, dtype: str) -> Tensor:
        tensor = torch.from_numpy(array.copy())
        return (tensor if tensor.dtype == torch.bool else tensor.to(DTYPES[dtype])).to(self.device)


def _to_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().to(torch.float64, copy=True).numpy()


def _with_layout(name: str, tensor: Tensor, layout: str) -> Tensor:
    """The same values with other strides. The gaps hold NaN, so that reading them spoils the result."""
    if layout == "transposed" and tensor.ndim >= 3:  # A projection leaves (B, L, H, D) in memory.
        return tensor.transpose(-2, -3).contiguous().transpose(-2, -3).detach()
    if layout == "expanded" and name == "grad_output":  # This is what output.sum().backward() sends.
        return tensor.new_ones(()).expand(tensor.shape)
    if layout in ("sliced", "strided") and tensor.ndim:
        width = tensor.shape[-1]
        size, used = width + 2 * _MARGIN, slice(_MARGIN, -_MARGIN)
        if layout == "strided":
            size, used = 2 * width, slice(None, None, 2)
        buffer = tensor.new_full((*tensor.shape[:-1], size), True if tensor.dtype == torch.bool else math.nan)
        return buffer[..., used].copy_(tensor).detach()
    return tensor


def _gradients(output: Tensor, leaves: dict[str, Tensor], grad_output: Tensor) -> dict[str, Array]:
    """A gradient that autograd does not reach counts as zero."""
    gradients: Any = [None] * len(leaves)
    if output.requires_grad:
        # A hook sends grad_output back, since passing it to autograd.grad imports SymPy, which takes seconds.
        output = output.view_as(output)
        output.register_hook(lambda _: grad_output)
        gradients = torch.autograd.grad(output.sum(), list(leaves.values()), allow_unused=True)
    return {
        f"grad_{name}": np.zeros(leaf.shape) if gradient is None else _to_array(gradient)
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True)
    }


def _malformed(case: Case, output: Any, shape: tuple[int, ...], device: torch.device) -> Failure | None:
    if not isinstance(output, Tensor):
        return Failure(case, fault="wrong-type", detail=f"expected a Tensor, got {type(output).__name__}")
    for what, got, expected in (
        ("shape", tuple(output.shape), shape),
        ("dtype", output.dtype, DTYPES[output_dtype(case)]),
        ("device", output.device, device),
    ):
        if got != expected:
            return Failure(case, fault=f"wrong-{what}", detail=f"expected {what} {expected}, got {got}")
    return None


def _overwritten_input(case: Case, before: dict[str, Tensor], after: dict[str, Tensor]) -> Failure | None:
    for name, old in before.items():
        new = after[name].detach()
        if torch.equal(new, old):  # This is quick, but false for an input that holds NaN.
            continue
        if new.shape != old.shape or not ((new == old) | (new.isnan() & old.isnan())).all():
            quantity = "gradients" if name == "grad_output" else "output"
            detail = f"{name} changed during the call"
            return Failure(case, quantity, fault="input-overwritten", detail=detail)
    return None
