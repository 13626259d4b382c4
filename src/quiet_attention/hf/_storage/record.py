"""The record of a conversion: making it from a model, keeping it in a config, and reading it back."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig

from ..._convert.apply import Plan
from ..._convert.heads import has_builtin_sinks
from ..._core import fields
from ..._core.checks import BACKENDS
from ..._core.fields import BOOLEAN, OBJECT, TEXT, Field, integer, list_of, one_of
from ..._sinks import LearnedSinks, Settings, is_converted, learns_sink, settings_of
from .. import _bloom, _models
from .._absorb import record as absorbed_record

KEY = "quiet_attention"
VERSION = 4
_NOTICE_START = "this model uses quiet attention"  # Format 1 ends it differently.
NOTICE = f"{_NOTICE_START}: install quiet-attention, and run `import quiet_attention.hf` before loading it"
# transformers refuses a value that it does not know under these keys, and quotes it.
NOTICE_KEYS = ("attn_implementation", "experts_implementation")
_FUSIONS = "fusion_config"  # Format 2 has a notice here too.

_STOCK_IMPLEMENTATIONS = ("eager", "sdpa")
# What the wrappers of peft, activation checkpointing, FSDP and torch.compile add to a module's name.
_WRAPPERS = re.compile(
    r"\.(base_layer|original_module|modules_to_save\.[^.]+|_(checkpoint|fsdp)_wrapped_module|_orig_mod)\b"
    r"|(?<=attn)\.model\b"  # peft's adaption prompt holds the attention module under this name.
)


class Record(NamedTuple):
    """A record that has been read and checked."""

    version: int
    modules: dict[str, Plan]
    implementation: str | None  # transformers' own, before conversion. Some models pick their classes by it.
    absorbed: dict[str, Any] | None
    frozen: set[str]  # In an adapter, the modules whose learned sinks keep the values in their entries.


def plain_name(model: nn.Module, name: str) -> str:
    """A name that stays the same when the base model gets another head, or a module gets a wrapper."""
    return _WRAPPERS.sub("", f".{name}")[1:].removeprefix(f"{getattr(model, 'base_model_prefix', '')}.")


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules by their plain names. Of a wrapper and what it wraps, the inner one is listed."""
    return {plain_name(model, name): module for name, module in model.named_modules()}


def configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """A config and all its sub-configs, outermost first."""
    yield config
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            yield from configs(part)


def describe(model: nn.Module) -> dict[str, Any] | None:
    """The record of the model as it stands, as JSON, or None if none of its attention is quiet."""
    modules = named_modules(model)
    if not any(map(is_converted, modules.values())):
        return None
    classes = {class_name(module) for module in modules.values() if settings_of(module)}
    listed = {name: module for name, module in modules.items() if needs_entry(module, classes)}
    entries = {name: _describe_module(x) if is_converted(x) else None for name, x in listed.items()}
    record: dict[str, Any] = {"format_version": VERSION, "modules": entries}
    if (implementation := stock_implementation(model)) in _STOCK_IMPLEMENTATIONS:
        record["implementation"] = implementation
    if (absorbed := absorbed_record.describe_prefix(model)) is not None:
        record["absorbed"] = absorbed
    return record


def to_save(record: dict[str, Any] | None) -> dict[str, Any] | None:
    """The record, or None if it adds no sink, so that the model computes what a stock one does."""
    entries = filter(None, record["modules"].values()) if record else ()
    adds_sinks = any(x["sink"] is not None or x.get("learned_heads") for x in entries)
    return record if record and (adds_sinks or "absorbed" in record) else None


def stock_implementation(model: nn.Module) -> str | None:
    """The attention that transformers ran before the conversion, or None for another library's model."""
    has_config = isinstance(vars(model).get("config"), PreTrainedConfig)
    return _models.stock_implementation(model) if has_config else None


def needs_entry(module: nn.Module, classes: set[tuple[str, str]]) -> bool:
    """Whether a module is attention. A record lists ordinary attention too, so a lost entry is noticed."""
    is_stock_attention = isinstance(module, nn.MultiheadAttention) or _models.uses_interface(module)
    return is_stock_attention or class_name(module) in classes


def class_name(module: nn.Module) -> tuple[str, str]:
    """Conversion may give a module a subclass of the same name, so classes are compared by name."""
    return type(module).__module__, type(module).__name__


def sink_as_json(sink: Any) -> Any:
    logits = torch.as_tensor(sink, dtype=torch.float64, device="cpu")
    values = [None if value == -math.inf else value for value in logits.reshape(-1).tolist()]
    return values if logits.ndim else values[0]


def _describe_module(module: Any) -> dict[str, Any]:
    settings = module._quiet
    sink = -math.inf if has_builtin_sinks(module) else settings.sink  # A record says what `convert` adds.
    entry = {"sink": sink_as_json(sink), "backend": str(settings.backend)}
    if learns_sink(module):
        sinks = next(x for x in module.sinks.modules() if isinstance(x, LearnedSinks))  # peft may wrap them.
        entry["learned_heads"] = sinks.num_heads
    if settings.softmax is not None:
        entry["softmax"] = settings.softmax
    return entry


def write(model: Any) -> None:
    """Put the record in a transformers model's config, so that a model built from that is converted too."""
    if (record := describe(model)) is not None:
        setattr(model.config, KEY, record)


def in_configs(module: nn.Module) -> dict[nn.Module, Any]:
    """The outermost modules whose transformers configs hold a record, each with that record."""
    config = vars(module).get("config")
    if isinstance(config, PreTrainedConfig) and KEY in vars(config):
        return {module: vars(config)[KEY]}
    return {part: x for child in module.children() for part, x in in_configs(child).items()}


def update_diffusers(part: nn.Module) -> None:
    """Put the record in the config of each diffusers model, or take it out, for `from_config` to find."""
    for model in part.modules():
        if hasattr(type(model), "register_to_config") and (config := vars(model).get("_internal_dict")):
            kept, record = {key: x for key, x in config.items() if key != KEY}, describe(model)
            vars(model)["_internal_dict"] = type(config)(kept if record is None else {**kept, KEY: record})


def erase(config: PreTrainedConfig) -> None:
    """Make a config, with its sub-configs, that of a stock model."""
    for part in configs(config):
        vars(part).pop(KEY, None)
        # The config of a model that an earlier release pickled may hold a window and notices.
        vars(part).pop("quiet_attention_window", None)
        remove_notices(vars(part))


def is_notice(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_NOTICE_START)


def remove_notices(config: dict[str, Any]) -> bool:
    """Take the notices out of a transformers config's keys, and return whether there were any."""
    found = [config.pop(key) for key in NOTICE_KEYS if is_notice(config.get(key))]
    fusions = config.get(_FUSIONS)
    if isinstance(fusions, dict) and any(map(is_notice, fusions)):
        found.append(config.pop(_FUSIONS))
        if others := {name: x for name, x in fusions.items() if not is_notice(name)}:
            config[_FUSIONS] = others
    return bool(found)


def damaged(path: str, problem: str) -> ValueError:
    return fields.damaged(f"{KEY}{path}", problem)


_LOGIT = Field(
    "a number", lambda x: (type(x) is float and x < math.inf) or (type(x) is int and abs(x) < 2**63)
).or_null()
_RECORD = {
    "format_version": integer(1, VERSION),
    "modules": Field("an object that names a converted module", lambda x: OBJECT.fits(x) and any(x.values())),
    "implementation": one_of(*_STOCK_IMPLEMENTATIONS).optional(),
    "absorbed": OBJECT.optional(),
    "weights": TEXT.optional(),
}
_ENTRY = {
    "sink": Field("a number, null or a list of those", lambda x: _LOGIT.fits(x) or list_of(_LOGIT).fits(x)),
    "backend": one_of(*BACKENDS),
    "learned_heads": integer(1, 2**16).optional(),
    "frozen": one_of(True).optional(),
    "softmax": OBJECT.optional(),
    "float32": BOOLEAN.optional(),  # Format 2 has it. Learned sinks are now always float32.
}
_ENTRY_OF_FORMAT_1 = {**_ENTRY, "learned_heads": integer(1, 2**16).or_null()}
_CALLS = Field("a list of objects", lambda x: x == [] or list_of(OBJECT).fits(x))
_SOFTMAX = {"calls": _CALLS, "bias": one_of(_bloom.FROM_THE_QUERY["bias"]).optional()}


def read(record: Any) -> Record:
    """Check a stored record of any format, and parse it."""
    version: Any = record.get("format_version") if isinstance(record, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"the saved {KEY} record has format_version {version}, and this release reads up to {VERSION}: "
            "upgrade quiet-attention"
        )
    fields.check(KEY, record, _RECORD)
    stored = {_WRAPPERS.sub("", name): entry for name, entry in record["modules"].items()}
    table = _ENTRY_OF_FORMAT_1 if version == 1 else _ENTRY
    entries = {name: _read_entry(f"{KEY}.modules[{name!r}]", entry, table) for name, entry in stored.items()}
    frozen = {name for name, entry in stored.items() if entry and "frozen" in entry}
    return Record(version, entries, record.get("implementation"), record.get("absorbed"), frozen)


def _read_entry(path: str, entry: Any, table: dict[str, Field]) -> Plan:
    if entry is None:
        return Plan(Settings(left_out=True, by_where=True))
    sink, heads = fields.check(path, entry, table)["sink"], entry.get("learned_heads")
    if "softmax" in entry:
        for index, call in enumerate(fields.check(f"{path}.softmax", entry["softmax"], _SOFTMAX)["calls"]):
            fields.check(f"{path}.softmax.calls[{index}]", call, _call_table(call))
    if heads and isinstance(sink, list) and len(sink) != heads:
        raise fields.damaged(f"{path}.learned_heads", f"is {heads}, but its sink has {len(sink)} values")
    logits = [-math.inf if x is None else x for x in (sink if isinstance(sink, list) else [sink])]
    with torch.inference_mode(False):  # Autograd cannot save a tensor that was made in inference mode.
        values = torch.tensor(logits, dtype=torch.float64, device="cpu")
    sink = values if isinstance(sink, list) else values.item()
    return Plan(Settings(sink, entry["backend"], softmax=entry.get("softmax")), heads)


def _call_table(call: dict[str, Any]) -> dict[str, Field]:
    """`_convert/softmax_layout.py` explains the keys."""
    dim = Field("a dimension below ndim", lambda x: integer(0, call["ndim"] - 1).fits(x))
    parts = (dim, integer(1), one_of("whole", "inner", "outer"))

    def is_layout(x: Any) -> bool:
        is_triple = isinstance(x, list) and len(x) == 3
        return is_triple and all(a.fits(b) for a, b in zip(parts, x, strict=True)) and x[0] != call["dim"]

    heads = Field("a list of layouts", lambda x: isinstance(x, list) and all(map(is_layout, x)))
    table = {"ndim": integer(1), "dim": dim, "attends": BOOLEAN, "heads": heads.or_null()}
    return {**table, "site": TEXT.optional(), "product": BOOLEAN.optional()}  # These came with format 4.
