"""The part of a record that describes an absorbed prefix."""

import json
from functools import partial
from typing import Any

import torch
from torch import nn

from ..._convert.apply import weight_like
from ..._core.fields import OBJECT, Field, check, damaged, integer, list_of, one_of
from ..._sinks import settings_of
from . import hooks, rotary
from .rotary import Rotation
from .stored import Absorbed, StoredKeys, absorbed_of, decoder_of, given_in_format_2, rope_parameters

_PATH = "quiet_attention.absorbed"


def describe_prefix(model: nn.Module) -> dict[str, Any] | None:
    """The absorbed state as JSON, with shapes in place of tensors. None if the model is not absorbed."""
    layers = [x for x in model.modules() if isinstance(x, StoredKeys)]
    if not layers or (absorbed := absorbed_of(model)) is None:
        return None
    states = layers[-1]._buffers.get("states")
    return {
        "prefix": list(absorbed.prefix),
        "given": absorbed.given,
        "window": absorbed.window,
        "max_positions": absorbed.max_positions,
        "rope_parameters": json.loads(absorbed.rope_parameters or "null"),
        "states": None if states is None else list(states.shape),
        "layers": [_describe_layer(keys, absorbed.window) for keys in layers],
    }


def _describe_layer(keys: StoredKeys, window: int | None) -> dict[str, Any]:
    """The span and the rotation hold for this window alone."""
    shapes = {"key": list(keys.key.shape), "value": list(keys.value.shape)}
    rotation = keys.rotation and keys.rotation._asdict()
    return {**shapes, "window": window, "span": keys.span, "rotation": rotation}


def read_prefix(model: Any, stored: Any) -> Absorbed:
    """Parse what `describe_prefix` gave. It must suit this model's vocabulary and rotary settings."""
    config, size = model.config.get_text_config(), lambda: len(stored["prefix"])
    table = {
        "prefix": list_of(integer(0, config.vocab_size - 1)),
        "window": integer(1).or_null(),
        "max_positions": Field("past the prefix", lambda x: x is None or integer(size() + 1).fits(x)),
        "layers": list_of(OBJECT),
    }
    if isinstance(stored, dict) and "start_token" in stored:  # This is format 2.
        check(_PATH, stored, {**table, "start_token": integer(0).or_null()})
        given, rope = given_in_format_2(stored["prefix"], stored["start_token"]), None
    else:
        table |= {
            "given": Field("within the prefix", lambda x: x is None or integer(1, size()).fits(x)),
            "rope_parameters": OBJECT.or_null(),
            "states": _shape(2, 0, stored).or_null(),
        }
        check(_PATH, stored, table)
        given, rope = stored["given"], stored["rope_parameters"]
    current = rope_parameters(config)
    if rope is not None and not _agrees(rope, json.loads(current or "null")):
        raise ValueError(
            f"rope_parameters must be those that the absorbed keys were computed with, {rope}, got "
            f"{current}: load the stock model with the new ones, and absorb that"
        )
    return Absorbed(tuple(stored["prefix"]), stored["window"], given, stored["max_positions"], current)


def rebuild(model: nn.Module, stored: Any) -> None:
    """Give a converted model the structure that a record describes, with zeros for a checkpoint to fill."""
    modules, decoder = list(filter(settings_of, model.modules())), decoder_of(model)
    absorbed, shape = read_prefix(decoder, stored), _shape(3, 1, stored)
    if len(stored["layers"]) != len(modules):
        raise damaged(f"{_PATH}.layers", f"must have {len(modules)} items, got {len(stored['layers'])}")
    keys = {}
    for number, (module, layer) in enumerate(zip(modules, stored["layers"], strict=True)):
        is_known = partial(_is_rotation, decoder, layer)
        table = {
            "key": shape,
            "value": shape,
            "window": one_of(absorbed.window)._replace(required="given" in stored),
            "span": integer(1, absorbed.window or float("inf")).or_null(),
            "rotation": Field("one of this model's", is_known).or_null() if absorbed.window else one_of(None),
        }
        check(f"{_PATH}.layers[{number}]", layer, table)
        rotation = Rotation(**layer["rotation"]) if layer["rotation"] else None
        key, value = torch.zeros(layer["key"]), torch.zeros(layer["value"])
        keys[module] = StoredKeys(key, value, layer["span"], rotation)
    # Format 2 has no window in its layers, but a rotary model's window gives each a span or a rotation.
    fits_window = "given" in stored or any(x.span or x.rotation for x in keys.values())
    if absorbed.window and rotary.frequencies(decoder) and not fits_window:
        raise damaged(f"{_PATH}.window", "is set, but the layers were absorbed without one")
    if stored.get("states") is not None:
        keys[modules[-1]].register_buffer("states", torch.zeros(stored["states"]))
    hooks.attach(model, absorbed, {x: own.to(weight_like(x)) for x, own in keys.items()})


def _is_rotation(decoder: nn.Module, layer: Any, rotation: Any) -> bool:
    return rotation in [x._asdict() for x in rotary.candidates(decoder, layer["key"][2])]


def _shape(length: int, axis: int, stored: Any) -> Field:
    sizes = list_of(integer(1), length)
    expected = f"{length} sizes, with the prefix's length at index {axis}"
    return Field(expected, lambda x: sizes.fits(x) and x[axis] == len(stored["prefix"]))


def _agrees(recorded: Any, current: Any) -> bool:
    """Whether all that was recorded still holds. A later transformers may add settings of its own."""
    if isinstance(recorded, dict) and isinstance(current, dict):
        return all(_agrees(value, current.get(key)) for key, value in recorded.items())
    return bool(recorded == current)
