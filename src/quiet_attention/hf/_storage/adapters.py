"""peft adapters: they record their base model's conversion, and train its learned sinks."""

import contextlib
import copy
import json
import re
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import find_adapter_config_file

from ..._convert.apply import all_or_nothing
from ..._sinks import LearnedSinks, holds_converted
from .._absorb.absorb import absorb_again
from .._absorb.stored import is_absorbed
from . import loading, marks, record
from .integration import HUGGING_FACE
from .record import Record

FILE = "adapter_config.json"
# An adapter's config that was read from a file has this attribute: its record, or None for a stock adapter.
LOADED = "_quiet_attention"
# A config does not know its model. peft gets the weights before it saves the config, so that step leaves the
# model's record in this attribute.
_LATEST = "_quiet_attention_taken"
_DOWNLOAD_OPTIONS = ("cache_dir", "proxies", "token", "revision", "local_files_only", "subfolder")
_NOT_QUIET = (
    "these weights are of an adapter for a stock model, but the config that they are loaded under is "
    "of a quiet one: load them onto the stock model, or save the quiet adapter again"
)
_NOT_ABSORBED = (
    "the adapter is of a model that was not absorbed, and would not reach this one's stored keys: "
    "load it onto the stock model, merge it, and absorb the result"
)
_skip_marks: ContextVar[bool] = ContextVar("whether adapters' weights go without marks", default=False)


@contextlib.contextmanager
def without_marks() -> Iterator[None]:
    """For a library that takes an adapter's weights to compute with them, or as buffers to read into."""
    token = _skip_marks.set(True)
    try:
        yield
    finally:
        _skip_marks.reset(token)


def base_of(model: Any) -> Any:
    """The model inside the wrappers of torch.compile and peft."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "get_base_model"):
        return model.get_base_model()
    return model.model if hasattr(model, "inject_adapter") else model


def config_to_save(config: Any) -> Any:
    """A copy of an adapter's config that writes the record and the notice, or a stock adapter's itself."""
    if (stored := getattr(config, _LATEST, getattr(config, LOADED, None))) is None:
        return config
    ours = {record.KEY: {**stored, "peft_type": config.peft_type}, "peft_type": record.NOTICE}
    saved = copy.copy(config)
    saved.to_dict = lambda: {**config.to_dict(), **ours}
    return saved


def remove_notice(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of an adapter's config file, with its real `peft_type` back in place of the notice."""
    if not record.is_notice(stored.get("peft_type")):
        return stored
    own = stored.get(record.KEY)
    if not (isinstance(own, dict) and "peft_type" in own):
        raise record.damaged(".peft_type", f"is missing from {FILE}")
    return {**stored, "peft_type": own.pop("peft_type")}


def weights_to_save(model: Any, adapter: str, weights: dict[str, Any]) -> dict[str, Any]:
    """An adapter's weights, marked if its base is quiet. The record holds the base's own learned sinks."""
    config = model.peft_config[adapter]
    base = base_of(model) if holds_converted(model) else None
    if base is None or (stored := record.to_save(record.describe(base))) is None:
        if getattr(config, _LATEST, getattr(config, LOADED, None)):  # The model has been reverted.
            setattr(config, _LATEST, None)
        return weights
    frozen = _frozen_sinks(base, adapter)
    for name, values in _frozen_sinks(base).items():  # The base's own sinks serve while the adapter is off.
        if (entry := stored["modules"].get(name)) is not None:
            entry["sink"] = record.sink_as_json(values)
            if name in frozen:
                entry["frozen"] = True
    setattr(config, _LATEST, stored)
    if _skip_marks.get():
        return weights
    return marks.add(weights, "the adapter", [{"model_type": "", "record": stored}])


def _frozen_sinks(model: nn.Module, adapter: str | None = None) -> dict[str, Tensor]:
    """The base's own learned sinks, by attention module, without those that the adapter has a copy of."""
    found, copied = {}, set()
    for name, module in model.named_modules():
        if isinstance(module, LearnedSinks):
            owner, weight = record.plain_name(model, name).rpartition(".")[0], module.weight
            is_whole = type(weight) is nn.Parameter and len(weight) == module.num_heads  # It is not sharded.
            if f".modules_to_save.{adapter}." in f"{name}.":
                copied.add(owner)
            elif ".modules_to_save." not in name and is_whole and not weight.is_meta:
                found[owner] = weight.detach().cpu()
    return {name: weight for name, weight in found.items() if name not in copied}


def weights_to_load(model: Any, config: Any, weights: Any, *, may_convert: bool = False) -> Any:
    """An adapter's weights without their marks. It raises unless the base is converted as theirs was."""
    weights, labels = marks.remove(weights)
    in_config = _config_record(model, config)
    if not labels and in_config is not None and in_config["format_version"] >= 3 and not _skip_marks.get():
        raise ValueError(_NOT_QUIET)
    # Weights of format 2 have no label, so their config's record stands in.
    stored = labels[0]["parts"][0]["record"] if labels else in_config
    if stored is None and is_absorbed(model) and not _skip_marks.get():
        raise ValueError(_NOT_ABSORBED)
    if stored is not None:
        saved, base = record.read(stored), base_of(model)
        if may_convert and not holds_converted(base):
            setattr(config, LOADED, stored)
        _match_base(base, saved, may_convert=may_convert and saved.absorbed is None)
    has_sinks = any(x.endswith("sinks") for x in getattr(config, "modules_to_save", None) or ())
    if in_config is not None and has_sinks and not any(".sinks." in key for key in weights):
        raise record.damaged("", "promises learned sinks, which the adapter's weights lack")
    return weights


def _config_record(model: Any, config: Any) -> Any:
    """The record that a config was read with. For one of the model's own configs, `revert` voids it."""
    is_own = any(x is config for x in model.peft_config.values())
    return None if is_own and not holds_converted(model) else getattr(config, LOADED, None)


def record_in_folder(folder: Any, download: dict[str, Any]) -> Any:
    """The record in an adapter's config on disk or on the Hub: None if it is stock, False with no file."""
    options = {key: download[key] for key in _DOWNLOAD_OPTIONS if download.get(key) is not None}
    file = find_adapter_config_file(folder, **options)
    return file is not None and remove_notice(json.loads(Path(file).read_bytes())).get(record.KEY)


def check_unlabelled(model: Any, config: Any, stored: Any, *, may_convert: bool = False) -> None:
    """Check weights without a label, which are about to load under a config that may not be theirs.

    Only `stored`, from the config in their own folder, tells those of format 2 from a stock adapter's.
    """
    in_config = _config_record(model, config)
    if stored is None and in_config is not None and in_config["format_version"] < 3:
        raise ValueError(_NOT_QUIET)
    if stored and (saved := record.read(stored)).version < 3:
        is_converted_by_adapter = in_config is not None or not holds_converted(model) or is_absorbed(model)
        _match_base(base_of(model), saved, may_convert=may_convert and saved.absorbed is None)
        if is_converted_by_adapter:  # A model that its user converted goes on taking stock adapters.
            setattr(config, LOADED, stored)


def _match_base(model: nn.Module, saved: Record, *, may_convert: bool) -> None:
    """Convert or check the base model, which must also have the sinks that were frozen in training."""
    loading.restore_or_check(model, saved, "the adapter", may_convert=may_convert)
    for name, has in _frozen_sinks(model).items():
        if name in saved.frozen:
            had = torch.as_tensor(saved.modules[name].settings.sink).to(has)
            if not torch.allclose(had, has, rtol=1e-6, atol=0):
                raise ValueError(
                    f"the adapter was trained beside the frozen sinks {had.tolist()} in {name}, got a model "
                    f"with {has.tolist()}: pass the base that it was trained on, or the stock model"
                )


def fit_base(model: nn.Module, config: Any, others: list[Any]) -> None:
    """Get a base model and a config ready for peft to add the adapter. `others` are the configs on it."""
    if (stored := getattr(config, LOADED, None)) is not None:
        saved = record.read(stored)
        with all_or_nothing(model):
            # Converting would change what other adapters compute. An adapter holds no absorbed keys.
            if saved.absorbed is not None and not others and not is_absorbed(model):
                _match_base(model, saved._replace(absorbed=None), may_convert=True)
                absorb_again(model, HUGGING_FACE, saved.absorbed)
            _match_base(model, saved, may_convert=not others)
        return
    if hasattr(config, LOADED) and any(getattr(x, LOADED, None) for x in others):
        raise ValueError("the adapter is of a stock model, but this one holds a quiet one: use two models")
    if hasattr(config, LOADED) and is_absorbed(model):
        raise ValueError(_NOT_ABSORBED)
    if not config.inference_mode:
        _train_sinks(model, config)


def _train_sinks(model: Any, config: Any) -> None:
    """Add the learned sinks to `modules_to_save`. peft freezes everything else, and saves nothing else."""
    from peft.tuners.tuners_utils import check_target_module_exists

    saved = list(getattr(config, "modules_to_save", None) or ())
    paths = [name for name, module in model.named_modules() if isinstance(module, LearnedSinks)]
    names = dict.fromkeys(re.sub(r"\.(original_module|modules_to_save\.[^.]+)$", "", x) for x in paths)
    is_frozen = getattr(config, "modules_to_save", []) == []
    if names and not is_frozen and _is_pipeline_lora(model):
        model._hf_peft_config_loaded = hasattr(model, "peft_config")  # `add_adapter` has just set this.
        raise ValueError(
            "diffusers' LoRA files cannot hold learned sinks that train: pass modules_to_save=[] to keep "
            "them frozen, or use peft's get_peft_model in place of add_adapter"
        )
    wanted = [name for name in names if not any(f".{other}." in f".{name}." for other in saved)]
    if not wanted:
        return
    if is_frozen:
        reason = "is empty" if hasattr(config, "modules_to_save") else f"is not in {type(config).__name__}"
        warnings.warn(f"the learned sinks will not train, since modules_to_save {reason}", stacklevel=1)
        return
    for name in wanted if getattr(config, "target_modules", None) else ():
        owner = name.rpartition(".")[0].removesuffix(".base_layer")
        is_multihead = isinstance(model.get_submodule(owner), nn.MultiheadAttention)
        if is_multihead and check_target_module_exists(config, owner):
            raise ValueError(
                f"target_modules picks all of {owner}, and peft cannot train learned sinks inside a module "
                "that it wraps: target its out_proj instead, or pass modules_to_save=[] to keep them frozen"
            )
    config.modules_to_save = saved + wanted


def _is_pipeline_lora(model: Any) -> bool:
    """Whether `add_adapter` was called on a model whose LoRA goes into diffusers' files.

    Those are diffusers' own models, and CLIP, which is the text encoder that its pipelines adapt.
    """
    is_clip = getattr(vars(model).get("config"), "model_type", None) == "clip_text_model"
    is_part = is_clip or hasattr(model, "load_lora_adapter")
    return is_part and getattr(model, "_hf_peft_config_loaded", False)


def sink_wrappers(model: nn.Module) -> dict[str, Any]:
    """peft's wrappers around learned sinks, which hold a copy for each adapter that trains them."""
    named = model.named_modules()
    return {name: x for name, x in named if isinstance(x._modules.get("original_module"), LearnedSinks)}
