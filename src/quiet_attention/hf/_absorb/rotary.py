"""Rotary positions for an endless stream: exact angles at any position, and rotating a query back.

transformers multiplies position by frequency in float32, which blurs neighbouring positions as they grow.
Here an angle is a whole number of 2**-32 turns, so the product wraps around and loses nothing.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_TURN = 2**32


class Rotation(NamedTuple):
    """How a layer's queries and keys rotate with their position. Pickled models refer to this by name."""

    frequencies: str  # The name of the decoder's buffer of F frequencies.
    start: int  # The first of the 2F columns that rotate.
    interleaved: bool  # Whether column 2i pairs with 2i + 1. Otherwise column i pairs with F + i.
    backwards: bool  # Whether the angle falls as the position grows.

    def apply(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`x` (B, H, L, E) rotated by angles (B, 1, L, F)."""
        stop, sign = self.start + 2 * cos.shape[-1], -1 if self.backwards else 1
        whole = stop - self.start == x.shape[-1]
        part = x if whole else x[..., self.start : stop]
        a, b = (part[..., 0::2], part[..., 1::2]) if self.interleaved else part.chunk(2, -1)
        pair = [torch.addcmul(a * cos, b, sin, value=-sign), torch.addcmul(b * cos, a, sin, value=sign)]
        part = (torch.stack(pair, -1).flatten(-2) if self.interleaved else torch.cat(pair, -1)).to(x.dtype)
        return part if whole else torch.cat([x[..., : self.start], part, x[..., stop:]], -1)


def frequencies(decoder: nn.Module) -> dict[str, Tensor]:
    """The rotary frequencies that the decoder uses, by name."""
    buffers = decoder.named_buffers()
    return {name: x for name, x in buffers if name.endswith("inv_freq") and "original_inv" not in name}


def cos_sin(positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine and sine of position times frequency, with one more dimension than `positions`."""
    steps = (frequencies.to(positions.device, torch.float32) * (_TURN / math.tau)).round().long()
    angles = (positions.long().unsqueeze(-1) % _TURN * steps % _TURN).float() * (math.tau / _TURN)
    return angles.cos(), angles.sin()


def candidates(decoder: nn.Module, width: int) -> Iterator[Rotation]:
    """Every way in which a head of this width might use the decoder's frequencies."""
    for name, buffer in frequencies(decoder).items():
        spare = width - 2 * len(buffer)
        if spare >= 0:
            for layout in itertools.product(sorted({0, spare}), (False, True), (False, True)):
                yield Rotation(name, *layout)


def exact_angles(rotary: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """A forward hook for a rotary embedding. Pickled models refer to it by name.

    It replaces the module's cosines and sines by exact ones. Models differ in the order of their columns
    and in a factor on both, so we read those from the module's own result for position 1.
    """
    layer_type = next((x for x in (*args, *kwargs.values()) if isinstance(x, str)), None)
    inv_freq = getattr(rotary, f"{layer_type}_inv_freq" if layer_type else "inv_freq")
    positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
    one = positions.new_ones((1, 1), dtype=torch.float32)
    cos, sin = rotary.forward(one, one.long(), *([layer_type] if layer_type else []))
    cos, sin, inv_freq = cos.flatten(), sin.flatten(), inv_freq.to(cos.device, torch.float32)
    columns = inv_freq[(torch.atan2(sin, cos).unsqueeze(-1) - inv_freq).abs().argmin(-1)]
    factor = (cos * cos + sin * sin).sqrt()
    return tuple((factor * x).to(output[0].dtype) for x in cos_sin(positions.to(cos.device), columns))
