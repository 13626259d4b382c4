"""The entry by which a converted module's state dict says that it is one.

The entry is a buffer that holds a zero, and its name says which sink the module has. So any loader that
checks its keys refuses another conversion, and no cast or average of the values can change what it says.
"""

import contextlib
import math
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ._sinks import first_weight, learns_sink, sink_values

_START = "needs_quiet_attention_convert_with_"


def is_entry(key: str) -> bool:
    return key.rpartition(".")[2].startswith(_START)


def entries_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's entries by their keys, for a loader that would miss them in older weights."""
    named = model.named_buffers(remove_duplicate=False)
    return {key: torch.zeros((), device="cpu") for key, _ in named if is_entry(key)}


def entry_name(module: Any) -> str | None:
    """The name of a quiet module's entry, or None if the module computes what the stock one does."""
    if learns_sink(module):
        return f"{_START}learn_sink"
    # Six digits are the same in float32 and in float64. Adding zero takes the sign off -0.0.
    values = [f"{x + 0.0:g}" for x in sink_values(module._quiet.sink)]
    if len(set(values)) > 1:
        return f"{_START}sink_for_each_head_{zlib.crc32(' '.join(values).encode()):08x}"
    stock = 0.0 if isinstance(module, nn.MultiheadAttention) and module.add_zero_attn else -math.inf
    if float(values[0]) == stock and "sink_keys" not in module._modules:
        return None
    return f"{_START}sink_" + values[0].replace("-", "minus_").replace("+", "").replace(".", "_point_")


def add_hooks(module: nn.Module) -> None:
    """From now on, `update_entry` keeps an entry in this module."""
    if write_entry not in module._state_dict_pre_hooks.values():
        module.register_state_dict_pre_hook(write_entry)
        module.register_load_state_dict_pre_hook(read_entry)


def add_model_hook(model: nn.Module) -> None:
    hooks = [getattr(x, "hook", x) for x in model._load_state_dict_pre_hooks.values()]
    if check_entries not in hooks and len(entries_of(model)) > 1:
        model.register_load_state_dict_pre_hook(check_entries)


def update_entry(module: nn.Module) -> None:
    """Name the entry for the module's present sink. A module without the hooks gets none."""
    remove_entry(module)
    if write_entry in module._state_dict_pre_hooks.values() and (name := entry_name(module)):
        like = first_weight(module)
        # On the meta device the entry would stay empty, since stock weights have nothing to fill it with.
        device = "cpu" if like is None or like.is_meta else like.device
        with torch.inference_mode(False):  # A tensor that was made in that mode could not be loaded into.
            module.register_buffer(name, torch.zeros((), device=device, dtype=getattr(like, "dtype", None)))


def remove_entry(module: nn.Module) -> None:
    for name in list(filter(is_entry, module._buffers)):
        delattr(module, name)


@contextlib.contextmanager
def without_entries(model: nn.Module) -> Iterator[None]:
    """For another library's strict copy of weights, where the conversion is checked in another way."""
    for module in model.modules():
        remove_entry(module)
    try:
        yield
    finally:
        for module in model.modules():
            update_entry(module)


def write_entry(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """A hook, which pickles name. `to_empty` leaves any value in a buffer, and NaN would equal nothing."""
    for name, buffer in module.named_buffers(recurse=False):
        if is_entry(name) and not buffer.is_inference():
            buffer.zero_()


def read_entry(module: nn.Module, state_dict: dict[str, Any], prefix: str, *unused: Any) -> None:
    """A hook, which pickles name. It supplies a missing entry, in torch's own copy of the dict."""
    device = next((x.device for x in state_dict.values() if isinstance(x, Tensor)), None)
    for name, buffer in module.named_buffers(recurse=False):
        if is_entry(name):
            state_dict.setdefault(prefix + name, torch.zeros_like(buffer, device=device))


def check_entries(model: nn.Module, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
    """A hook, which pickles name. A dict with some entries is of a partly converted model."""
    keys = [prefix + key for key in entries_of(model)]
    if any(key in state_dict for key in keys):
        args[2].extend(key for key in keys if key not in state_dict)  # These are torch's missing keys.
