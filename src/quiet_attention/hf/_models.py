"""Switching a transformers model over to the quiet attention function, and back."""

import copy
import functools
import re
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from torch import nn
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel

from .._convert.names import class_scopes, codes
from .._core import compat
from .._sinks import Settings, is_converted, learns_sink, settings_of
from . import _bloom, _converted
from ._converted import ADDITIVE_MASKS, BOOL_MASKS
from ._interface import FUSED_SINKS

# Each module that holds a switched config gets two attributes: the implementation that it had before, and
# whether it was converted alone, which is without the `PreTrainedModel` that makes its masks.
_STOCK, _ALONE = "_quiet_stock_implementation", "_quiet_alone"
_SINKS = "sinks.weight"
# In front of a pattern of tied weights, these keep it from matching the tensors that we add.
_NO_SINKS, _NO_ENTRY = r"(?!.*\.(?:sinks|sink_keys)\.)", r"(?!.*\.needs_quiet_attention)"


def uses_interface(module: nn.Module) -> bool:
    """Whether this is an attention module that looks its function up in transformers' registry."""
    return _names(module, "ALL_ATTENTION_FUNCTIONS") and not isinstance(module, PreTrainedModel)


def picks_blocks_of_keys(module: nn.Module) -> bool:
    return any("block_indices" in _strings(code) for code in _own_code(module))


def _own_code(module: nn.Module) -> Iterable[CodeType]:
    return (code for scope in class_scopes(type(module)) for x in scope.values() for code in codes(x))


def _names(module: nn.Module, name: str) -> bool:
    return any(name in code.co_names for code in _own_code(module))


def _strings(code: CodeType) -> set[str]:
    """The code's string constants and the names of its keywords."""
    groups = (x if isinstance(x, (tuple, frozenset)) else [x] for x in code.co_consts)
    return {x for group in groups for x in group if isinstance(x, str)}


def install(part: nn.Module) -> None:
    """Point the configs of a model, or of a part of one, at our attention function, and add its hooks."""
    modules, inside = list(part.modules()), _inside_models(part)
    for module in filter(uses_interface, modules):
        if is_converted(module):
            _converted.add_hooks(module)
        elif settings_of(module) is None:  # It shares the config, so it will call our function too.
            module.__dict__["_quiet"] = Settings(left_out=True)
    for module in modules:
        _bloom.install(module)

    # A layer of a model that is switched already goes on sharing that model's config.
    held = {x: config for x, config in _configs(part).items() if x in inside or not _is_switched(config)}
    _unshare_configs(modules if held else [])
    configs = {module: vars(module)["config"] for module in held}
    of_models = {id(config) for module, config in configs.items() if module in inside}
    for module, config in configs.items():
        if not _is_switched(config):
            vars(module)[_STOCK] = config._attn_implementation_internal
        vars(module)[_ALONE] = id(config) not in of_models

    models = [module for module in modules if isinstance(module, PreTrainedModel)]
    is_additive = any(_needs_additive_masks(type(x)) or _has_eager_blocks(x) for x in models)
    for module, config in configs.items():
        if not any(uses_interface(x) and is_converted(x) for x in module.modules()):
            continue
        additive = _layer_needs_additive_masks(module) if vars(module)[_ALONE] else is_additive
        config._attn_implementation_internal = ADDITIVE_MASKS if additive else BOOL_MASKS

    for model in models:  # An inner model comes after the one around it, so its settings win.
        _switch_copied_configs(model)
        _keep_untied(model)
        if any(map(learns_sink, model.modules())):  # transformers then gives them FSDP groups of their own.
            model._keep_in_fp32_modules_strict = {*(model._keep_in_fp32_modules_strict or ()), _SINKS}
        is_tower = "input_ids" not in str(model.main_input_name) and not model.config.sub_configs
        for settings in filter(None, map(settings_of, model.modules())):
            settings.reads_text = not is_tower


def _switch_copied_configs(model: PreTrainedModel) -> None:
    """A layer that was left out is handed its model's masks, so its own copy of the config must agree."""
    if _is_switched(model.config):
        inner = {x for child in model.children() for x in _inside_models(child)}
        for module, config in _configs(model).items():
            if module not in inner and type(config) is type(model.config) and not _is_switched(config):
                config._attn_implementation_internal = model.config._attn_implementation


def _keep_untied(model: PreTrainedModel) -> None:
    """A model that shares whole layers, as Zamba does, would tie their sinks each time it ties weights."""
    tied = model._tied_weights_keys
    if isinstance(tied, dict):
        patterns = {x for pair in tied.items() for x in pair if _NO_ENTRY not in x}
        quiet = [f"{name}." for name, module in model.named_modules() if is_converted(module)]
        is_shared = any(re.match(x, name) for x in patterns for name in quiet)
        spared = {x: _NO_ENTRY + _NO_SINKS + x for x in patterns if is_shared and not x.endswith("weight")}
        if spared:
            model._tied_weights_keys = {spared.get(a, a): spared.get(b, b) for a, b in tied.items()}


def uninstall(part: nn.Module) -> list[PreTrainedConfig]:
    """Undo `install`, and return the configs. They change in place, since an outer model may share them."""
    inside, configs = _inside_models(part), _configs(part)
    of_models = {id(config) for module, config in configs.items() if module in inside}
    for module, config in configs.items():
        if _is_switched(config) and id(config) not in of_models and not vars(module).get(_ALONE):
            raise ValueError(
                f"model must be the whole model that was converted, got a {type(part).__name__}, "
                "whose masks are made outside it: revert the whole, and convert it again with where"
            )
    stock = {module: stock_implementation(module) for module in configs}
    hooks = _converted.still_quiet, _converted.pass_on_output_attentions, _bloom.bias_from_the_query
    for module in part.modules():
        compat.remove_hooks(module, *hooks)
        if isinstance(tied := vars(module).get("_tied_weights_keys"), dict):
            plain = {x: x.removeprefix(_NO_ENTRY).removeprefix(_NO_SINKS) for x in sum(tied.items(), ())}
            vars(module)["_tied_weights_keys"] = {plain[a]: plain[b] for a, b in tied.items()}
        if kept := vars(module).get("_keep_in_fp32_modules_strict"):
            vars(module)["_keep_in_fp32_modules_strict"] = set(kept) - {_SINKS}
        vars(module).pop(_STOCK, None)
        vars(module).pop(_ALONE, None)
        if uses_interface(module) and _names(module, "sinks") and not hasattr(module, "sinks"):
            vars(module)["sinks"] = None  # Learned sinks had replaced this placeholder.
    for module, config in configs.items():
        config._attn_implementation_internal = stock[module]
    return list(configs.values())


def stock_implementation(module: nn.Module) -> Any:
    """The attention implementation that a module's config would have without the conversion."""
    config = vars(module)["config"]
    return vars(module).get(_STOCK, "eager") if _is_switched(config) else config._attn_implementation


def _is_switched(config: PreTrainedConfig) -> bool:
    return config._attn_implementation in _converted.IMPLEMENTATIONS


def _inside_models(part: nn.Module) -> set[nn.Module]:
    return {x for model in part.modules() if isinstance(model, PreTrainedModel) for x in model.modules()}


def _configs(part: nn.Module) -> dict[nn.Module, PreTrainedConfig]:
    held = {module: vars(module).get("config") for module in part.modules()}
    return {module: config for module, config in held.items() if isinstance(config, PreTrainedConfig)}


def _unshare_configs(modules: list[nn.Module]) -> None:
    """Give these modules their own copy of each config, so that other models built from it do not switch."""
    copies: dict[int, Any] = {}
    for module in modules:
        for name, config in list(vars(module).items()):
            if isinstance(config, PreTrainedConfig):
                setattr(module, name, copy.deepcopy(config, copies))


def _needs_additive_masks(cls: type[PreTrainedModel]) -> bool:
    """Whether a model needs eager attention's masks, since it was not written to work from `is_causal`."""
    if not (cls._supports_sdpa or cls._supports_flash_attn):
        return True
    # A model may adapt its masks only if the implementation is named "sdpa", which ours is not.
    return any(_has_sdpa_branch(x) for x in cls.__mro__[: cls.__mro__.index(PreTrainedModel)])


@functools.cache
def _has_sdpa_branch(cls: type) -> bool:
    """Whether code in the class's file may do something only if the implementation is named "sdpa"."""
    source = sys.modules.get(cls.__module__)
    if source is None:
        return True
    own = [x for x in vars(source).values() if isinstance(x, (type, FunctionType))]
    own = [x for x in (*own, cls) if x.__module__ == cls.__module__]
    members = [member for x in own for member in (vars(x).values() if isinstance(x, type) else [x])]
    if any(isinstance(x, type) and "forward" in vars(x) and not any(codes(vars(x)["forward"])) for x in own):
        return True  # A `forward` is not Python, so it cannot be read.
    all_code = (code for member in members for code in codes(member))
    return any("_attn_implementation" in code.co_names and "sdpa" in _strings(code) for code in all_code)


def _has_eager_blocks(model: PreTrainedModel) -> bool:
    """Whether the model has attention outside the interface, which expects the additive masks that it had."""
    return stock_implementation(model) in ("eager", FUSED_SINKS) and any(
        settings_of(x) is not None and not uses_interface(x) and not isinstance(x, nn.MultiheadAttention)
        for x in model.modules()
    )


def _layer_needs_additive_masks(layer: nn.Module) -> bool:
    """Judge a layer that is converted alone by the models in its file, which go on making stock masks."""
    source = vars(sys.modules[type(layer).__module__]) if type(layer).__module__ in sys.modules else {}
    classes = (x for x in source.values() if isinstance(x, type) and x.__module__ == type(layer).__module__)
    additive = any(_needs_additive_masks(cls) for cls in classes if issubclass(cls, PreTrainedModel))
    stock = stock_implementation(layer)
    if stock not in (None, "eager", FUSED_SINKS) and (additive or stock != "sdpa"):
        raise ValueError(
            f"{type(layer).__name__} cannot be converted alone, since the model around it would go on making "
            f"masks for {stock!r}: convert that model, and pick the layers with where"
        )
    return additive


def find_tokenizer(source: str) -> Any:
    """The tokenizer of the folder or Hub name that a model came from, or None."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError):
        return None
    # Where there are no files, transformers may make up a tokenizer of special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1 else None
