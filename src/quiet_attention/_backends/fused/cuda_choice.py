"""Which CUDA kernels take a call. SDPA is asked, so its limits and `sdpa_kernel` hold here too."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..._core import compat
from ..._core.call import Call
from . import cuda
from .cuda import ALIGNMENT, Cudnn, Efficient, Flash, PackedFlash, flash_takes_band
from .kernel import Candidates

_CUDNN_MAX_BATCH_OR_HEADS = 65535
_MAX_DECODE_QUERIES = 16


def candidates(call: Call, fold_gqa: bool, keys_trimmed: bool) -> Candidates:
    if call.mask is not None and call.mask.dtype not in (torch.bool, call.query.dtype):
        return [], [f"the CUDA kernels would round attn_mask from {call.mask.dtype} to {call.query.dtype}"]
    if call.dropout_p >= 1.0:
        return [], ["the CUDA kernels divide by zero at dropout_p=1"]
    grouped = call.query.shape[1] != call.key.shape[1] and not fold_gqa
    if call.packing is None and call.band.is_full_or_causal():
        found = _for_full_or_causal(call, grouped, keys_trimmed)
    else:
        found = _for_window_or_documents(call, grouped)
    return found, [] if found else ["SDPA would use none of its fused kernels for these inputs and settings"]


def _for_full_or_causal(call: Call, grouped: bool, keys_trimmed: bool) -> list[tuple[str, bool]]:
    queries, masked, causal = call.query.shape[2], call.mask is not None, call.band.is_causal()
    names = _kernels_for(call, grouped, masked, causal)
    # cuDNN builds a plan for each new number of keys, and needs an L x S mask to be causal with padding.
    is_decoding = queries <= _MAX_DECODE_QUERIES and queries < call.key.shape[2]
    if keys_trimmed or is_decoding or (masked and causal):
        names = [x for x in names if x != Cudnn.name] + [x for x in names if x == Cudnn.name]
    return [(name, False) for name in names]


def _for_window_or_documents(call: Call, grouped: bool) -> list[tuple[str, bool]]:
    """Flash takes these itself. The memory-efficient kernel needs blocks or a mask, and cuDNN a mask."""
    band, packing, found = call.band, call.packing, []
    if packing is None:
        flash, fits = Flash.name, flash_takes_band(*band, call.query.shape[2], call.key.shape[2])
    else:
        flash = PackedFlash.name
        fits = (band.is_full() or packing.is_square or not cuda.ROCM) and not compat.transforming()
    if fits and call.mask is None and Flash.name in _kernels_for(call, grouped, masked=False, causal=False):
        found.append((flash, False))
    names = _kernels_for(call, grouped, masked=True, causal=False)
    in_blocks = call.dropout_p == 0.0 and not compat.needs_grad(call.mask)
    # The host splits a call into documents, and it cannot read their offsets during graph capture.
    readable = packing is None or packing.host_offsets is not None or not compat.capturing(call.query.device)
    if Efficient.name in names and readable and (in_blocks or packing is None):
        found.append((Efficient.name, in_blocks))
    if Cudnn.name in names and packing is None:
        found.append((Cudnn.name, False))
    return found


def _kernels_for(call: Call, grouped: bool, masked: bool, causal: bool) -> list[str]:
    """The kernels that SDPA allows, then the memory-efficient one if it only needs K and V repeated."""
    (batch, heads, queries, _), keys = call.query.shape, call.key.shape[2]
    flags = {
        "too_large_for_cudnn": batch > _CUDNN_MAX_BATCH_OR_HEADS or heads > _CUDNN_MAX_BATCH_OR_HEADS,
        "one_query": queries == 1,
        "one_key": keys == 1,
        "square": queries == keys,
        "causal": causal,
        "masked": masked,
        "dropout": call.dropout_p > 0.0,
        "fine_dropout": call.dropout_p * 16 != int(call.dropout_p * 16),
        "grad": call.needs_grad(),
        "mask_grad": compat.needs_grad(call.mask),
    }
    # The conditionals and `index` turn the compiler's symbolic values into constants.
    flags = {name: True if flag else False for name, flag in flags.items()}  # noqa: SIM210
    widths = [operator.index(x.shape[3] + -x.shape[3] % ALIGNMENT) for x in (call.query, call.value)]
    tensors = (call.query.device, call.query.dtype, *widths)
    names = list(ask_sdpa(*tensors, grouped=True if grouped else False, **flags))  # noqa: SIM210
    must_repeat = grouped and not Efficient.takes_groups
    if must_repeat and Efficient.name in ask_sdpa(*tensors, grouped=False, **flags):
        names.append(Efficient.name)
    return names


class SdpaCase(NamedTuple):
    """All that SDPA's choice of kernel depends on. These are constants to the compiler."""

    device: torch.device
    dtype: torch.dtype
    width: int
    value_width: int
    grouped: bool
    too_large_for_cudnn: bool
    one_query: bool
    one_key: bool
    square: bool
    causal: bool
    masked: bool
    dropout: bool
    fine_dropout: bool  # The probability is no multiple of 1/16, to which cuDNN would round it.
    grad: bool
    mask_grad: bool

    def arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None, float, bool]:
        """SDPA's positional arguments, for a call like this one."""
        queries = 1 if self.one_query else 64
        keys = 1 if self.one_key else queries if self.square else 128

        def blank(heads: int, rows: int, columns: int, grad: bool) -> Tensor:
            tensor = torch.empty(1, heads, rows, columns, device=self.device, dtype=self.dtype)
            batch = _CUDNN_MAX_BATCH_OR_HEADS + 1 if self.too_large_for_cudnn else 1
            return tensor.expand(batch, -1, -1, -1).requires_grad_(grad)

        return (
            blank(4 if self.grouped else 2, queries, self.width, self.grad),
            blank(2, keys, self.width, self.grad),
            blank(2, keys, self.value_width, self.grad),
            blank(1, queries, keys, self.mask_grad) if self.masked else None,
            0.1 if self.fine_dropout else 0.5 if self.dropout else 0.0,
            self.causal,
        )


_NAMES = {
    SDPBackend.FLASH_ATTENTION.value: Flash.name,
    SDPBackend.EFFICIENT_ATTENTION.value: Efficient.name,
    SDPBackend.CUDNN_ATTENTION.value: Cudnn.name,
}


@compat.run_while_compiling
def ask_sdpa(*args: Any, **kwargs: Any) -> tuple[str, ...]:
    """The kernels that SDPA allows for `SdpaCase(*args, **kwargs)`, with its own choice first."""
    case = SdpaCase(*args, **kwargs)
    arguments = case.arguments()
    parameters = torch.backends.cuda.SDPAParams(*arguments, case.grouped)
    allowed = {
        Flash.name: torch.backends.cuda.can_use_flash_attention(parameters),
        Efficient.name: torch.backends.cuda.can_use_efficient_attention(parameters),
        Cudnn.name: torch.backends.cuda.can_use_cudnn_attention(parameters),
    }
    chosen = torch._fused_sdp_choice(*arguments, enable_gqa=case.grouped) if any(allowed.values()) else -1
    if (choice := _NAMES.get(chosen)) is None or not allowed[choice]:
        return ()
    return (choice, *(name for name, allows in allowed.items() if allows and name != choice))
