"""peft: saving, adding, loading and merging an adapter. transformers and diffusers use peft for theirs."""

from typing import Any

import torch

from ..._core.patching import patch, require
from ..._sinks import holds_converted
from ..._state_dict import entries_of, without_entries
from .._absorb.freshness import accepting_adapter
from .._absorb.stored import is_absorbed
from .._storage import adapters, marks, record
from .._storage.adapters import sink_wrappers

_CONFIG, _WEIGHTS = "config.PeftConfigMixin", "utils.save_and_load"


@patch("peft", f"{_CONFIG}.save_pretrained")
def save_config(original: Any, self: Any) -> Any:
    return original(self=adapters.config_to_save(self))


@patch("peft", f"{_CONFIG}.from_json_file")
def read_config(original: Any) -> dict[str, Any]:
    stored = adapters.remove_notice(original())
    if record.KEY in stored:
        require("loading a quiet adapter", make_config, wrap_model, add_prompt, inject_adapter, set_weights)
    return stored


@patch("peft", f"{_CONFIG}.from_peft_type")
def make_config(original: Any, kwargs: dict[str, Any]) -> Any:
    stored = kwargs.pop(record.KEY, None)
    config = original()
    setattr(config, adapters.LOADED, stored)
    return config


# peft adds an adapter to a model in these three places. The model must be converted before it does.


@patch("peft", "PeftModel.__init__")
def wrap_model(original: Any, model: Any, peft_config: Any) -> None:
    _add_adapter(original, model, peft_config, getattr(model, "peft_config", {}))


@patch("peft", "PeftModel.add_adapter")
def add_prompt(original: Any, self: Any, peft_config: Any) -> None:
    """A model's first adapter passes `wrap_model`, and all but soft prompts pass `inject_adapter`."""
    if not (peft_config.is_prompt_learning and self.peft_config):
        return original()
    _add_adapter(original, self.base_model, peft_config, self.peft_config)


@patch("peft", "tuners.tuners_utils.BaseTuner.inject_adapter")
def inject_adapter(original: Any, self: Any, model: Any, adapter_name: str, state_dict: Any = None) -> None:
    if state_dict is not None and not hasattr(self.peft_config[adapter_name], adapters.LOADED):
        return original()  # diffusers has made this config for these weights, and passes them on next.
    _add_adapter(original, model, self.peft_config[adapter_name], self.peft_config)


def _add_adapter(original: Any, model: Any, config: Any, configs: dict[str, Any]) -> None:
    is_quiet = getattr(config, adapters.LOADED, None) is not None or holds_converted(model)
    if is_quiet:
        require("an adapter on a quiet model", get_weights, set_weights)
    # The record and the sinks are those of the model with its layers replicated, so we do that before peft.
    layers = getattr(config, "layer_replication", None) if is_quiet else None
    if layers:
        _replicate_layers(model, layers)
        config.layer_replication = None
    try:
        adapters.fit_base(model, config, [x for x in configs.values() if x is not config])
        with accepting_adapter(model):
            original()
    finally:
        if layers:
            config.layer_replication = layers


def _replicate_layers(model: Any, layers: list[tuple[int, int]]) -> None:
    from peft.tuners.tuners_utils import replicate_layers

    if is_absorbed(model):
        raise ValueError("layer_replication would outdate an absorbed prefix: merge first, and then absorb")
    shared = [vars(x)["config"] for x in model.modules() if "config" in vars(x)]
    replicate_layers(model, layers)
    for module in model.modules():  # A copied layer must follow the config that its masks are made for.
        if (own := vars(module).get("config")) is not None and not any(own is x for x in shared):
            module.config = next(x for x in reversed(shared) if type(x) is type(own))


@patch("peft", "PeftModel.load_adapter")
def load_folder(original: Any, self: Any, model_id: Any, adapter_name: str, kwargs: dict[str, Any]) -> Any:
    """peft does not read the folder's config for a name that it already has."""
    if (config := self.peft_config.get(adapter_name)) is not None:
        stored = adapters.record_in_folder(model_id, kwargs)
        adapters.check_unlabelled(self, config, stored, may_convert=_may_convert(self))
    return original()


def _may_convert(model: Any) -> bool:
    """Whether this is a `PeftModel` with one adapter. Converting would change what another one computes.

    diffusers unloads a LoRA without telling us, so its models are never converted for one.
    """
    return hasattr(model, "get_base_model") and len(model.peft_config) == 1


@patch("peft", f"{_WEIGHTS}.get_peft_model_state_dict")
def get_weights(original: Any, model: Any, adapter_name: str) -> dict[str, Any]:
    return adapters.weights_to_save(model, adapter_name, original())


@patch("peft", f"{_WEIGHTS}.set_peft_model_state_dict")
def set_weights(original: Any, model: Any, peft_model_state_dict: Any, adapter_name: str) -> Any:
    config = model.peft_config[adapter_name]
    weights = adapters.weights_to_load(model, config, peft_model_state_dict, may_convert=_may_convert(model))
    if weights is peft_model_state_dict and getattr(config, adapters.LOADED, None) is None:
        # An adapter of a stock model has no sinks, so its copies start from the base's.
        wrappers = {k: x for k, x in sink_wrappers(model).items() if adapter_name in x.modules_to_save}
        starts = {f"{name}.weight": x.original_module.weight.detach().clone() for name, x in wrappers.items()}
        weights = {**starts, **weights} if starts else weights
    # peft wants every key of a module in `modules_to_save`, and a stock or older adapter has no entries.
    own = f".modules_to_save.{adapter_name}."
    entries = {key.replace(own, "."): x for key, x in entries_of(model).items() if own in key}
    with accepting_adapter(model):
        return original(peft_model_state_dict={**entries, **weights} if entries else weights)


@patch("peft.utils.hotswap", "hotswap_adapter_from_state_dict")
def hotswap(original: Any, model: Any, state_dict: Any, adapter_name: str, config: Any) -> Any:
    """peft puts new weights under the old adapter's config. `config` is the new adapter's."""
    old_config, stored = model.peft_config[adapter_name], getattr(config, adapters.LOADED, False)
    adapters.check_unlabelled(model, old_config, stored)
    weights = adapters.weights_to_load(model, config if stored else old_config, state_dict)
    if weights is not state_dict and any(key.endswith(".sinks.weight") for key in weights):
        raise ValueError("peft cannot hotswap an adapter's learned sinks: load it with load_adapter")
    with accepting_adapter(model):
        return original(state_dict=weights)


@patch("accelerate.utils.fsdp_utils", "save_fsdp_model")
def fsdp_checkpoint(original: Any) -> Any:
    """A sharded checkpoint is read into the adapter's own weights, so their names and shapes must agree."""
    with adapters.without_marks():
        return original()


@patch("accelerate.utils.fsdp_utils", "load_fsdp_model")
def load_fsdp_checkpoint(original: Any, fsdp_plugin: Any, model: Any) -> Any:
    """A sharded checkpoint must hold every key that the model has, and an older one has no entries."""
    with without_entries(model if "SHARDED" in str(fsdp_plugin.state_dict_type) else torch.nn.Module()):
        return fsdp_checkpoint(original)


@patch("peft", "LoraModel.subtract_mutated_init")
def save_as_lora(original: Any, output_state_dict: dict[str, Any]) -> Any:
    """peft saves a PiSSA or OLoRA adapter as a LoRA by computing new factors, and drops everything else."""
    weights, labels = marks.remove(output_state_dict)
    with adapters.without_marks():
        factors = original(output_state_dict=weights)
    if not labels:
        return factors
    sinks = {key: x for key, x in weights.items() if key.endswith(".sinks.weight")}
    return marks.add({**factors, **sinks}, labels[0]["file"], labels[0]["parts"])


@patch("peft", "LoraModel.add_weighted_adapter")
def add_weighted(original: Any, self: Any, adapters: list[str], weights: Any, adapter_name: str) -> None:
    """peft would give the new adapter the base's sinks. They move by the weighted sum, as the weights do."""
    is_new = adapter_name not in self.peft_config
    original()
    for wrapper in sink_wrappers(self).values() if is_new else ():
        start, copies = wrapper.original_module.weight, wrapper.modules_to_save
        shares = zip(adapters, weights, strict=True)
        moves = [share * (copies[name].weight - start) for name, share in shares if name in copies]
        if moves and adapter_name not in copies:
            raise ValueError("adapters must begin with the one that has trained the sinks")
        if moves:
            with torch.no_grad():
                copies[adapter_name].weight.copy_(start + sum(moves))


@patch("peft", "LNTuningModel._unload_and_optionally_merge")
def unwrap_sinks(original: Any, merge: bool, adapter_names: list[str] | None) -> Any:
    """Unlike the other methods, LN tuning leaves the wrappers of `modules_to_save` in the merged model."""
    model = original()
    for name, wrapper in sink_wrappers(model).items():
        model.set_submodule(name, wrapper.unload_and_optionally_merge_module(merge, False, adapter_names))
    return model


@patch("peft", "PeftModel._enable_peft_forward_hooks")
def refuse_mixed_batch(original: Any, self: Any, kwargs: dict[str, Any]) -> Any:
    """peft would raise in the middle of the forward pass, and leave its hooks on the model."""
    names = kwargs.get("adapter_names")
    if names is not None and self.has_active_enabled_adapter and sink_wrappers(self):
        raise ValueError(
            "adapter_names cannot be used on a model whose adapters train the sinks, since all the rows of a "
            f"batch share their sinks, got {names}: call set_adapter for each batch, or train the adapters "
            "with modules_to_save=[]"
        )
    return original()
