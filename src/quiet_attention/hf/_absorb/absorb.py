"""`absorb`: store a prefix's keys and values in each layer, and check that nothing else changes."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel

from ..._convert.apply import Integration, all_or_nothing
from ..._convert.convert import convert_model
from ..._convert.heads import has_builtin_sinks
from ..._convert.request import Request
from ..._core import events
from ..._core.call import Call
from ..._core.distributed import is_dtensor
from ..._sinks import holds_converted, settings_of
from ..._trace.model_state import full_precision, inspecting
from ..._trace.stack import running_module
from .. import _models
from . import freshness, hooks, record, rotary
from . import prefix as _prefix
from .rotary import Rotation
from .stored import Absorbed, NotPlaced, StoredKeys, absorbed_of, decoder_of, relative_error, rope_parameters

Calls = dict[nn.Module, Call]

_PROBE = 12  # The number of tokens in each of the probe's two rows.
_FAR = 10**9 + 7  # A position that only exact rotary angles get right.
_ENCODER = "an encoder, where the start token reads the text and so has no constant key"


class _Refusal(Exception):
    """Why a model cannot be absorbed."""


def absorb_model(model: Any, integration: Integration, prefix: Any, batches: Any, window: int | None) -> None:
    tokens = None if prefix is None else _prefix.check(model, prefix)
    with _transaction(model, integration):
        if (before := absorbed_of(model)) is not None:
            is_same = tokens in (None, list(before.prefix), list(before.prefix[: before.given]))
            if batches is not None or not is_same:
                raise _Refusal("it already is, with another prefix. Call quiet_attention.revert(model) first")
            _change_window(model, integration, before, window)
        elif tokens is None and (first := _prefix.default(model)) is None:
            _absorb(model, integration, [0], 1, window)  # If it cannot be absorbed at all, say that first.
            raise ValueError(f"prefix must be given, since {type(model).__name__} names no start token")
        else:
            tokens = tokens or [first]  # type: ignore[list-item]
            whole = tokens if batches is None else _prefix.extend(model, tokens, batches)
            _absorb(model, integration, whole, len(tokens), window)


def absorb_again(model: Any, integration: Integration, stored: Any) -> None:
    """Absorb a model as a saved record says that it once was."""
    absorbed = record.read_prefix(model, stored)
    with _transaction(model, integration):
        _absorb(model, integration, list(absorbed.prefix), absorbed.given, absorbed.window)


@contextlib.contextmanager
def _transaction(model: PreTrainedModel, integration: Integration) -> Iterator[None]:
    """Check the model before a change. Restore it after an error, and else update its saved record."""
    precision = full_precision(_prefix.input_device(model))
    try:
        _check_structure(model)
        with all_or_nothing(model), precision, torch.inference_mode(False), torch.no_grad():
            yield
    except _Refusal as refusal:
        raise ValueError(f"{type(model).__name__} cannot be absorbed: {refusal}") from refusal.__cause__
    integration.install(model)


def _change_window(model: Any, integration: Integration, before: Absorbed, window: int | None) -> None:
    """Absorb again, and keep the stored tensors, since the model may have been trained around them."""
    freshness.check(decoder_of(model))
    kept = {name: x for name, x in model.named_buffers() if ".sink_keys." in name}
    hooks.release(model)
    _absorb(model, integration, list(before.prefix), before.given, window)
    for name, buffer in kept.items():
        owner, _, attribute = name.rpartition(".")
        model.get_submodule(owner).register_buffer(attribute, buffer)


def _check_structure(model: PreTrainedModel) -> None:
    if getattr(model.config, "is_encoder_decoder", False) or model.main_input_name != "input_ids":
        raise _Refusal(f"it has {_ENCODER}")
    if model.device.type == "meta" and not hasattr(model, "hf_device_map"):
        raise _Refusal("its weights are on the meta device")
    if any("base_layer" in module._modules for module in model.modules()):
        raise _Refusal("it has an adapter, which would be saved without the keys it shaped: merge it first")
    if any(map(is_dtensor, model.parameters())):
        raise _Refusal("it is sharded. Absorb it on one process, save it, and shard it as you load it")


def _drop_unused_window(config: Any, calls: Calls) -> None:
    """Clear a `sliding_window` that the architecture does not have, as in a Llama made from a Mistral.

    Its attention ignores that setting, but transformers' caches obey it, and drop keys that are still needed.
    The config is a copy that `_use_quiet_attention` made, so after an error the model gets its old one back.
    """
    is_stray = "sliding_window" in vars(config) and not hasattr(type(config), "sliding_window")
    is_used = getattr(config, "layer_types", None) or any(x.band.low is not None for x in calls.values())
    if is_stray and not is_used:
        config.sliding_window = None


def _absorb(model: Any, integration: Integration, prefix: list[int], given: Any, window: int | None) -> None:
    """Store the prefix's keys, and compare the model's outputs with those that it gave before."""
    text, size = _probe_text(model, prefix), len(prefix)
    whole = torch.cat([text.new_tensor(prefix).expand(len(text), -1), text], 1)
    probed, (expected, _) = model, _forward(model, whole, use_cache=False)
    if expected.shape[:2] != whole.shape:  # A classifier's head pools the tokens, so compare below it.
        probed, (expected, _) = model.base_model, _forward(model.base_model, whole, use_cache=False)

    _use_quiet_attention(model, integration)
    decoder = decoder_of(model)
    calls = _attention_calls(model, whole)
    _check_layers(model, decoder, calls, whole[:1, :size])
    _drop_unused_window(model.config.get_text_config(), calls)
    is_rotary = bool(rotary.frequencies(decoder))
    if is_rotary:
        _check_long_texts(model, decoder, whole[:1, : size + 1], window)
    rotations = _find_rotations(model, decoder, whole[:1, :1]) if is_rotary and window else {}

    keys, reach = _stored_keys(calls, size, window, rotations)
    end = None if is_rotary else getattr(decoder.config, "max_position_embeddings", None)
    rope = rope_parameters(decoder.config.get_text_config())
    hooks.attach(model, Absorbed(tuple(prefix), window, given, end, rope), keys)
    with _errors_as_refusals():
        hooks.complete(model)

    # Probe the text alone, and then behind the part of the prefix that a row holds. That part's last token
    # gives the output of the whole prefix's last token.
    text, for_text, given = text[:, :reach], expected[:, size:][:, :reach], given or size
    _probe(probed, text, for_text)
    for_prefix = torch.cat([expected[:, : given - 1], expected[:, size - 1 : size]], 1)
    _probe(probed, torch.cat([whole[:, :given], text], 1), torch.cat([for_prefix, for_text], 1))


def _stored_keys(calls: Calls, size: int, window: Any, rotations: Any) -> tuple[dict[Any, StoredKeys], Any]:
    """Each layer's keys for the prefix, and for how many tokens of text the stock model sees the same."""
    keys: dict[nn.Module, StoredKeys] = {}
    reach: Any = window
    for module, call in calls.items():
        span = None if call.band.low is None else 1 - call.band.low
        if span is not None and window is not None and span > window:
            if span <= size:
                raise _Refusal(f"its sliding window of {span} keys cannot hold the prefix and a window")
            reach = min(reach, span - size)
            span = None  # The prefix stays right behind our narrower window.
        key, value = (x[0, :, :size].clone(memory_format=torch.contiguous_format) for x in call[1:3])
        keys[module] = StoredKeys(key, value, span, None if span else rotations.get(module))
    return keys, reach


def _use_quiet_attention(model: Any, integration: Integration) -> None:
    """Convert a stock model without changing its outputs. A sink of -inf is ordinary softmax."""
    if holds_converted(model):
        return integration.install(model)
    try:
        has_sinks = all(map(has_builtin_sinks, filter(_models.uses_interface, model.modules())))
        convert_model(model, integration, Request(sink=None if has_sinks else -math.inf))
    except ValueError as error:
        raise _Refusal(str(error)) from error


def _probe_text(model: Any, prefix: list[int]) -> Tensor:
    """Two rows of random token ids, none of which is in the prefix or is padding."""
    config = model.config.get_text_config()
    special = {*prefix, getattr(config, "pad_token_id", None)}
    generator = torch.Generator().manual_seed(0)
    shuffled = torch.randperm(min(config.vocab_size, 5000), generator=generator, device="cpu").tolist()
    ids = ([id for id in shuffled if id not in special] * 2 * _PROBE)[: 2 * _PROBE]
    return torch.tensor(ids, device=_prefix.input_device(model)).view(2, _PROBE)


@contextlib.contextmanager
def _errors_as_refusals() -> Iterator[None]:
    try:
        yield
    except NotPlaced:
        raise _Refusal("its layers do not pass keywords down to its attention, which needs them") from None
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise _Refusal(f"a probe raised {type(error).__name__}: {error}") from error


def _forward(model: Any, ids: Tensor, **keywords: Any) -> tuple[Tensor, Any]:
    """The main output, and the cache."""
    with _errors_as_refusals(), inspecting(model):
        output = model(input_ids=ids, return_dict=True, **keywords)
    return output[0], next((x for x in output.values() if isinstance(x, Cache)), None)


def _attention_calls(model: Any, ids: Tensor, **keywords: Any) -> Calls:
    """Run the model, and return the call that each attention module makes."""
    calls: Calls = {}
    names = {module: name for name, module in model.named_modules() if settings_of(module) is not None}

    def note(event: events.Event) -> None:
        if event.call is not None and (module := running_module(names)) is not None:
            if module in calls:
                raise _Refusal(f"{type(module).__name__} attends more than once in a forward pass")
            calls[module] = event.call

    with events.subscribed(note):
        _forward(model.base_model, ids, use_cache=False, **keywords)
    for module, name in names.items():
        if module not in calls or not _models.uses_interface(module):
            raise _Refusal(
                f"{name} is not reached by text and its keywords alone. If the model also takes images or "
                "sound, load its text part"
            )
    return calls


def _check_layers(model: Any, decoder: Any, calls: Calls, prefix: Tensor) -> None:
    """Refuse a model in which constant keys cannot stand for the prefix (1, P), given its probe's `calls`."""
    size, tolerance = prefix.shape[1], _tolerance(model)
    for call in calls.values():
        sees_ahead = call.mask is None and call.band.high != 0
        if sees_ahead or relative_error(*call.key[:, :, :size]) > tolerance:  # The probe's two rows differ.
            raise _Refusal(f"it is {_ENCODER}")
    cache = DynamicCache(config=decoder.config)
    if any(hasattr(layer, "conv_states") for layer in cache.layers):
        raise _Refusal("it has recurrent or convolution layers, which carry the prefix outside attention")
    if any(cache.is_sliding) and any(x.mask is not None for x in calls.values()):
        raise _Refusal("a layer limits its keys by a rule other than a sliding window, such as chunks")
    if "position_ids" not in inspect.signature(decoder.forward).parameters:
        raise _Refusal("it takes no position_ids, so its positions cannot be moved behind the prefix")
    for module, alone in _attention_calls(model, prefix).items():
        if relative_error(alone.key, calls[module].key[:1, :, :size]) > tolerance:
            raise _Refusal(
                "the prefix's keys depend on the rest of the batch, as they do when activations are "
                "quantized: absorb first, then quantize"
            )


def _check_long_texts(model: Any, decoder: Any, ids: Tensor, window: int | None) -> None:
    """Some rotary models change their frequencies with the text's length, and the prefix's keys with them."""
    positions = torch.arange(ids.shape[1], device=ids.device).unsqueeze(0)
    positions[0, -1] = 2 * getattr(decoder.config, "max_position_embeddings", 2**16)
    with inspecting(model):
        near = _attention_calls(model, ids)  # A short input resets the dynamic frequencies.
        before = {name: x.clone() for name, x in rotary.frequencies(decoder).items()}
        # Without a mask, transformers would take the jump in the positions for a new document.
        far = _attention_calls(model, ids, position_ids=positions, attention_mask=torch.ones_like(ids))
        fixed = all(torch.equal(x, before[name]) for name, x in rotary.frequencies(decoder).items())
    tokens = ids.shape[1] - 1
    error = max(relative_error(far[x].key[0, :, :tokens], near[x].key[0, :, :tokens]) for x in near)
    if error > _tolerance(model) or not (fixed or (window is None and tokens == 1)):
        raise _Refusal(
            "its rotary positions change with the length of the text, which at best allows a prefix of one "
            "token and no window"
        )


def _find_rotations(model: Any, decoder: Any, token: Tensor) -> dict[nn.Module, Rotation | None]:
    """How each layer rotates its queries. A lone token's query depends on its position in no other way."""
    far = torch.full_like(token, _FAR)
    before = _attention_calls(model, token, position_ids=torch.zeros_like(token))
    hooks.use_exact_angles(decoder)
    after = _attention_calls(model, token, position_ids=far)
    angles = {name: rotary.cos_sin(far.unsqueeze(1), x) for name, x in rotary.frequencies(decoder).items()}
    rotations = {}
    for module, call in before.items():
        start, end = (torch.cat([x.query, x.key], 1) for x in (call, after[module]))
        errors: dict[Rotation | None, float] = {None: relative_error(start, end)}
        for rotation in rotary.candidates(decoder, start.shape[-1]):
            cos, sin = (x.to(start.device) for x in angles[rotation.frequencies])
            errors[rotation] = relative_error(rotation.apply(start, cos, sin), end)
        rotations[module] = min(errors, key=errors.__getitem__)
        if not errors[rotations[module]] <= _tolerance(model):
            raise _Refusal("its queries move with their position by more than a rotation: pass no window")
    return rotations


def _probe(model: Any, text: Tensor, expected: Tensor) -> None:
    """Compare with the model as it was: plainly, with padding, and one token on from a cache."""
    results = {"": _forward(model, text, use_cache=False)[0]}
    real, tolerance = torch.ones_like(text), _tolerance(model)
    if text.shape[1] > 1:
        padding = torch.zeros_like(text[:, :2])
        ids, real = torch.cat([padding, text], 1), torch.cat([padding, real], 1)
        first, cache = _forward(model, ids[:, :-1], attention_mask=real[:, :-1], use_cache=True)
        results[" with left padding"] = first[:, 2:]
        if cache is not None:
            name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
            last, _ = _forward(model, ids[:, -1:], attention_mask=real, use_cache=True, **{name: cache})
            results[" from a cache"] = torch.cat([first[:, 2:], last], 1)
    for case, actual in results.items():
        if not (error := relative_error(actual, expected[:, : actual.shape[1]])) <= tolerance:
            raise _Refusal(
                f"on a probe{case}, its outputs moved by {error:.2g} of their size, where rounding explains "
                f"{tolerance:.2g}. The prefix reaches the text by more than its keys and values"
            )


def _tolerance(model: Any) -> float:
    """How far rounding moves a model's outputs. Models compute norms and angles in float32 at best."""
    if model.dtype in (torch.float16, torch.bfloat16):
        return 10 * torch.finfo(model.dtype).eps
    uses_tf32 = model.device.type != "cpu" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return 1e-2 if uses_tf32 else 1e-4
