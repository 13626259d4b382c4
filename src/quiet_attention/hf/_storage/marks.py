"""The marks by which saved weights say that they are quiet. docs/internals.md describes them.

A loader ignores a tensor that it has no place for, but refuses one of the wrong shape. So one weight of each
layer is stored with six more dimensions of size 1, and one more tensor, the label, holds the record.
"""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import fields
from ..._core.fields import OBJECT, TEXT, list_of
from .record import NOTICE, is_notice

_MARK = (1,) * 6  # No real weight's shape ends in so many ones.
_LAYER = re.compile(r".*?\.\d+\.|")  # A key up to its first index, or "" if it is outside the layers.
_SHARD = re.compile(r"(?P<start>.*-)\d{5}(?P<end>-of-(?P<count>\d{5})\..*)")
_OURS = re.compile(r"\.(sinks|sink_keys)\.")
_LABEL = {"file": TEXT, "parts": list_of(OBJECT)}
_PART = {"model_type": TEXT, "record": OBJECT.or_null()}


def add(weights: Mapping[str, Any], file: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the weights with marks and a label. `parts` has the model's record, and then its towers'."""
    weights = remove(weights)[0]

    def preference(key: str) -> tuple[bool, bool, int, str]:
        """The smallest is the cheapest to copy, but diffusers reads a LoRA's rank from lora_B's shape."""
        return not key.endswith("weight"), "lora_B" in key, weights[key].numel(), key

    # A quantized or sharded tensor may not be reshaped, and a stock loader would ignore one of ours.
    plain = [key for key, x in weights.items() if type(x) in (Tensor, nn.Parameter) and x.ndim > 0]
    chosen: dict[str, str] = {}
    for key in sorted(plain, key=preference):
        if not _OURS.search(key):
            chosen.setdefault(_LAYER.findall(key)[0], key)
    if len(chosen) > 1 or _SHARD.fullmatch(file):  # Outside the layers are embeddings, which may be tied.
        chosen.pop("", None)
    marked = {key: weights[key].reshape(*weights[key].shape, *_MARK) for key in chosen.values()}
    text = json.dumps({"file": file, "parts": parts}, sort_keys=True).encode()
    # The label's name starts with a weight's. So it is unique among shards, and survives code that picks
    # tensors by name, as diffusers picks those with "lora".
    name = f"{min(chosen.values() or weights, default='')}: {NOTICE}"
    # Its bytes are stored as floats, so that a mean or a `lerp` of saved weights leaves it as it is.
    return {**weights, **marked, name: torch.tensor(list(text), dtype=torch.float32, device="cpu")}


def is_label(key: object) -> bool:
    return isinstance(key, str) and is_notice(key.partition(": ")[2])


def remove(weights: Any, *, is_marked: bool = False) -> tuple[Any, list[dict[str, Any]]]:
    """Return the weights without marks, and their labels. Values may be safetensors' lazy slices.

    `is_marked` is for a shard whose label lies in another shard. Unmarked weights are not copied.
    """
    labels = [key for key in weights if is_label(key)]
    if not (labels or is_marked):
        return weights, []
    plain = copy.copy(weights)
    for key, x in weights.items():
        shape = tuple(x.get_shape() if hasattr(x, "get_shape") else getattr(x, "shape", ()))
        if shape[-len(_MARK) :] == _MARK:
            plain[key] = x[...].reshape(shape[: -len(_MARK)])
    tensors = [plain.pop(key)[...] for key in labels]
    # DeepSpeed reads values on one rank only, and gives the others meta tensors.
    return plain, [_read_label(x) for x in tensors if not x.is_meta]


def _read_label(tensor: Tensor) -> dict[str, Any]:
    try:  # A script may have cast or averaged all the tensors of an adapter.
        label = json.loads(bytes(tensor.cpu().float().round().long().tolist()))
    except (TypeError, ValueError) as error:
        raise fields.damaged("the weights' label", f"is not JSON: {error}") from None
    for part in fields.check("label", label, _LABEL)["parts"]:
        fields.check("label.parts", part, _PART)
    return label


def check_shards(labels: list[dict[str, Any]]) -> None:
    """Raise if a shard has no label. An interrupted save leaves shards of the save before it."""
    files = {label["file"] for label in labels}
    for found in filter(None, map(_SHARD.fullmatch, files)):
        for index in range(int(found["count"])):
            file = f"{found['start']}{index + 1:05d}{found['end']}"
            if file not in files:
                raise ValueError(f"{file} is not marked as quiet, but {found[0]} is: save the model again")
