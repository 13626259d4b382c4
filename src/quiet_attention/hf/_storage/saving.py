"""What goes into the files of a model that is being saved. Nothing here changes the live model."""

import contextlib
import copy
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedConfig

from . import marks, record


class Save(NamedTuple):
    """One call of `save_pretrained`. The patches that write its config and weights find it in `current`."""

    model: Any
    parts: list[dict[str, Any]]  # The model type and the record of the model, and of each of its towers.
    file: str | None  # The name of the weights' file, if they are being marked.

    def config_record(self, part: dict[str, Any]) -> dict[str, Any] | None:
        """A part's record as its config holds it, which is with the name of the marked file."""
        stored: dict[str, Any] | None = part["record"]
        return {**stored, "weights": self.file} if stored and self.file else stored


current: ContextVar[Save | None] = ContextVar("the save that is under way", default=None)


@contextlib.contextmanager
def saving(model: Any, file: str | None) -> Iterator[Save]:
    """Describe the model afresh for a save, since its modules may have changed after the conversion."""
    is_transformers = isinstance(model.config, PreTrainedConfig)
    towers = list(record.configs(model.config))[1:] if is_transformers else []
    pairs = [(model.config, model), *((config, _tower_of(model, config)) for config in towers)]
    parts: list[dict[str, Any]] = [
        {"model_type": str(getattr(x, "model_type", "")), "record": record.describe(y)} for x, y in pairs
    ]
    if record.to_save(parts[0]["record"]) is None:
        parts = [{**part, "record": None} for part in parts]
    save = Save(model, parts, file if parts[0]["record"] else None)
    token = current.set(save)
    try:
        yield save
    finally:
        current.reset(token)


def file_name(stem: str, variant: str | None, suffix: str = "safetensors") -> str:
    return ".".join(filter(None, (stem, variant, suffix)))


def config_to_save(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of the config with up-to-date records and the notices, or a stock model's config itself."""
    save, parts = current.get(), list(record.configs(config))
    records = live = [vars(part).get(record.KEY) for part in parts]
    if save is not None and save.model.config is config:
        records = list(map(save.config_record, save.parts))
    elif not any(map(record.to_save, records)):
        records = [None] * len(parts)
    if not any(records + live):
        return config

    saved = copy.deepcopy(config)
    record.erase(saved)
    # This is not written to the file, but transformers refuses to save output_attentions with another value.
    saved._attn_implementation = "eager"
    for part, stored in zip(record.configs(saved), records, strict=True):
        if stored is not None:
            vars(part).update({record.KEY: stored, **dict.fromkeys(record.NOTICE_KEYS, record.NOTICE)})
    return saved


def shard_to_save(weights: dict[str, Any], path: Path) -> dict[str, Any]:
    """The tensors for one file of a transformers model, marked if the model is quiet."""
    if (save := current.get()) is None or save.file is None:
        return weights
    if re.search(r"-(\d{5})-of-\1\.", path.name):
        # This is the last shard. Loaders would prefer a single file that an earlier save has left.
        path.with_name(save.file).unlink(missing_ok=True)
    return marks.add(weights, path.name, save.parts)


def _tower_of(model: nn.Module, config: PreTrainedConfig) -> nn.Module:
    """The outermost module that holds this sub-config, or else one that the user has put in its place."""
    held = [(module, vars(module).get("config")) for module in model.modules()]
    same = [module for module, own in held if own is config]
    alike = [module for module, own in held[1:] if type(own) is type(config)]
    return (same or alike or [nn.Identity()])[0]
