"""`fake_quantize`: integer quantization, simulated in floating point."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._core.checks import accumulation_dtype, check_integer
from .._trace.batches import Batch
from .._trace.model_state import SIMULATIONS, adding_hooks, held_attribute, no_compile, no_fast_path
from ._calibration import Calibration, Range, range_of
from ._products import Weight, at_products
from ._sites import Site, at_sites, projections
from ._structure import ancestors, check_model

_SMALLEST_SCALE = torch.finfo(torch.float32).tiny  # PyTorch's operators invert the scale in float32.


@contextlib.contextmanager
def fake_quantize(
    model: nn.Module,
    batches: Iterable[Batch],
    *,
    weight_bits: int | None = 8,
    activation_bits: int | None = 8,
    scheme: Literal["plain", "production"] = "plain",
) -> Iterator[nn.Module]:
    """Inside the `with`, the model computes as if it were quantized. Afterwards it is as it was.

    Every weight of a matrix product or a convolution is rounded on a symmetric grid. Their inputs, and
    each transformer block's output, are rounded on an asymmetric grid whose range is the least and
    greatest value that the unquantized model gave there on `batches`.

    Args:
        model: Stock or converted.
        batches: For calibration, as in `measure`.
        weight_bits: 2 to 16, or None to leave the weights alone.
        activation_bits: Likewise.
        scheme: "plain" is the above, with one grid for each tensor. "production" rounds as deployed int8
            does: a grid for each output channel of a weight, the projections' inputs but not the blocks'
            outputs, and nothing in the output head.

    Example:
        >>> import torch
        >>> from quiet_attention.diagnostics import fake_quantize
        >>> model = torch.nn.Linear(3, 3, bias=False).requires_grad_(False)
        >>> _ = torch.nn.init.eye_(model.weight)
        >>> x = torch.tensor([[1.0, 3.0, 2040.0]])
        >>> with fake_quantize(model, [x]):  # one outlier leaves no steps for the other values
        ...     model(x).tolist()
        [[0.0, 0.0, 2040.0]]
    """
    check_model("model", model)
    bits = _check_bits("weight_bits", weight_bits), _check_bits("activation_bits", activation_bits)
    if scheme not in ("plain", "production"):
        raise ValueError(f"scheme must be 'plain' or 'production', got {scheme!r}")
    matrices = _projection_matrices(model)
    calibration = Calibration(model, matrices)
    calibration.calibrate(batches)
    simulation = Simulation(calibration, matrices, *bits, scheme)
    # Compiled code would ignore the new hooks.
    with adding_hooks(), no_fast_path(), no_compile(), contextlib.ExitStack() as stack:
        SIMULATIONS[model] = simulation
        stack.callback(SIMULATIONS.pop, model, None)
        for name, weight in matrices.items():
            stack.enter_context(_swapped(model, name, simulation.round_weight(weight, name)))
        if calibration.other_weights:  # Watching every operator takes time, so do it only where needed.
            stack.enter_context(at_products(model, simulation.round_factors, matrices))
        blocks = calibration.blocks if scheme == "plain" else ()
        stack.enter_context(at_sites(model, simulation.round_activation, blocks))
        yield model


@dataclass
class Simulation:
    """How a model is being rounded."""

    calibration: Calibration
    matrices: dict[str, Weight]
    weight_bits: int | None
    activation_bits: int | None
    scheme: str

    def __post_init__(self) -> None:
        self.heads = self.calibration.output_heads() if self.scheme == "production" else set()
        if all(self.is_head(name) for name, _ in self.calibration.ranges):
            raise ValueError("model must hold more than its output head, which scheme='production' skips")

    def __str__(self) -> str:
        sides = {"weights": self.weight_bits, "activations": self.activation_bits}
        parts = (f"{bits}-bit {name}" if bits else f"float {name}" for name, bits in sides.items())
        return f"the {self.scheme} scheme with {' and '.join(parts)}"

    def is_head(self, name: str) -> bool:
        return not self.heads.isdisjoint(ancestors(name))

    def round_activation(self, site: Site, tensor: Tensor) -> Tensor:
        if self.activation_bits is None or self.is_head(site[0]) or tensor.numel() == 0:
            return tensor
        # A site that calibration never reached, such as a rare expert's, takes the range of this input.
        limits = self.calibration.ranges.get(site) or range_of(site, tensor)
        return _rounded_activation(tensor, limits, self.activation_bits)

    def round_weight(self, weight: Weight, name: str) -> Tensor:
        if self.weight_bits is None or self.is_head(name):
            return weight.values
        return _rounded_weight(weight, self.weight_bits, self.scheme == "production")

    def round_factors(self, weight: Weight, activation: Tensor) -> tuple[Tensor, Tensor]:
        name = self.calibration.running_projection()
        if name is None:  # Otherwise its hook has rounded the input.
            name = weight.parameter
            activation = self.round_activation((name, "input"), activation)
        is_rounded = weight.parameter in self.matrices
        return weight.values if is_rounded else self.round_weight(weight, name), activation

    @contextlib.contextmanager
    def alone(self, side: str) -> Iterator[None]:
        """Round only the "weights", or only the "activations"."""
        other = "activation_bits" if side == "weights" else "weight_bits"
        with held_attribute(self, other, None), contextlib.ExitStack() as stack:
            for name, weight in self.matrices.items() if side == "activations" else ():
                stack.enter_context(_swapped(self.calibration.model, name, weight.values))
            yield


def _check_bits(name: str, bits: Any) -> int | None:
    if bits is not None and not 2 <= check_integer(name, bits) <= 16:
        raise ValueError(f"{name} must be from 2 to 16, or None, got {bits}")
    return None if bits is None else int(bits)


def _projection_matrices(model: nn.Module) -> dict[str, Weight]:
    """By name, the projections' weights that are parameters. They can be rounded once, ahead of the calls."""
    for name, module in model.named_modules():
        # torch.ao packs its weights. torchao's are tensor subclasses that pass for floating-point parameters.
        if hasattr(module, "_packed_params") or not all(map(_is_ordinary, module.parameters(recurse=False))):
            raise ValueError(
                f"model must hold floating-point weights, got a sharded or quantized module in {name!r}"
            )
    if not any(parameter.ndim > 1 for parameter in model.parameters()):
        raise ValueError(f"model must hold a weight matrix, got a {type(model).__name__} with none")
    matrices = {}
    for prefix, module, attributes in projections(model):
        summed = 1 if isinstance(module, nn.Linear | nn.MultiheadAttention) else 0  # Conv1D is transposed.
        for attribute in attributes:
            if attribute in module._parameters:
                name = f"{prefix}.{attribute}".lstrip(".")
                matrices[name] = Weight(name, getattr(module, attribute), (summed,), (0, 1))
    return matrices


def _is_ordinary(parameter: Tensor) -> bool:
    is_plain = type(parameter) is Tensor or issubclass(type(parameter), nn.Parameter)
    return is_plain and parameter.dtype not in (torch.int8, torch.uint8)


def _rounded_activation(tensor: Tensor, limits: Range, bits: int) -> Tensor:
    (low, high), top = limits, 2**bits - 1
    scale = max((high - low) / top, _SMALLEST_SCALE)
    wide = tensor.to(accumulation_dtype(tensor.dtype))
    return torch.fake_quantize_per_tensor_affine(wide, scale, round(-low / scale), 0, top).to(tensor.dtype)


def _rounded_weight(weight: Weight, bits: int, by_channel: bool) -> Tensor:
    """A copy on a symmetric grid for each matrix, or for each output channel."""
    if not weight.values.isfinite().all():
        raise ValueError(f"model must have finite weights, got NaN or infinity in {weight.parameter!r}")
    rounded, dims = weight.values.detach().clone(), weight.channel_dims if by_channel else weight.matrix_dims
    if rounded.numel():
        by_grid = rounded.movedim(dims, tuple(range(-len(dims), 0)))
        rows = by_grid.reshape(-1, math.prod(rounded.shape[dim] for dim in dims))
        rows, top = rows.to(accumulation_dtype(rows.dtype)), 2 ** (bits - 1) - 1
        scales = (rows.abs().amax(1).float() / top).clamp_min(_SMALLEST_SCALE)
        zeros = torch.zeros_like(scales, dtype=torch.int32)
        rows = torch.fake_quantize_per_channel_affine(rows, scales, zeros, 0, -top, top)
        by_grid.copy_(rows.view_as(by_grid))
    return rounded


@contextlib.contextmanager
def _swapped(model: nn.Module, name: str, values: Tensor) -> Iterator[None]:
    """Sets the parameter aside and never writes to it, so an embedding tied to it keeps its values."""
    owner, _, attribute = name.rpartition(".")
    parameters = model.get_submodule(owner)._parameters
    stand_in = values if isinstance(values, nn.Parameter) else nn.Parameter(values, requires_grad=False)
    original, parameters[attribute] = parameters[attribute], stand_in
    try:
        yield
    finally:
        parameters[attribute] = original
