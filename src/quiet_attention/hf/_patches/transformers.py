"""transformers: saving, building and loading a model.

A save starts at `save_model`, and a load at `read_config`, `_new_model` and then `load_weights`. They call
`_storage`, which has the formats. transformers' registries cannot do this job: a model has one quantizer,
which QLoRA needs, and fusions and class patches never see a model's config.
"""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from ..._core.patching import patch, require
from ..._sinks import holds_converted
from ..._state_dict import entries_of
from .. import _converted
from .._absorb import freshness
from .._storage import adapters, checks, loading, marks, record, saving

_CONFIGS, _MODELS = "transformers.configuration_utils", "transformers.modeling_utils"
_BATCHING = "transformers.generation.continuous_batching.continuous_api"


@patch(_CONFIGS, "PreTrainedConfig.__post_init__")
def read_config(original: Any, self: Any, kwargs: dict[str, Any]) -> None:
    """Take the notices out before transformers would refuse them."""
    if record.remove_notices(kwargs) and record.KEY not in kwargs:
        raise record.damaged("", "is missing from a config that says that it has quiet attention")
    original()


@patch(_CONFIGS, "PreTrainedConfig.save_pretrained")
def save_config(original: Any, self: Any) -> Any:
    return original(self=saving.config_to_save(self))


@patch(_CONFIGS, "PreTrainedConfig.get_mtp_config")
def draft_config(original: Any) -> Any:
    """Multi-token prediction drafts with stock layers. The quiet model checks each of their tokens."""
    config = original()
    if config._attn_implementation in _converted.IMPLEMENTATIONS:
        record.erase(config)
        config._attn_implementation = "eager"
    return config


@patch(_BATCHING, "ContinuousBatchingManager.switch_to_cb_friendly_attn")
def keep_quiet_attention(original: Any, model: Any) -> Any:
    """Continuous batching would switch the model to one of transformers' own attention functions."""
    return _converted.still_quiet(model, ()) if holds_converted(model) else original()


def _set_output_attentions(config: PreTrainedConfig, value: bool) -> None:
    """transformers allows this only with "eager" attention, but ours can return weights too."""
    if config._attn_implementation in _converted.IMPLEMENTATIONS:
        config._output_attentions = value
    else:
        _output_attentions.fset(config, value)


_output_attentions: Any = vars(PreTrainedConfig).get("output_attentions")
if isinstance(_output_attentions, property):
    PreTrainedConfig.output_attentions = _output_attentions.setter(_set_output_attentions)  # type: ignore[method-assign,assignment]


@patch(_MODELS, "PreTrainedModel.save_pretrained")
def save_model(original: Any, self: Any, variant: Any = None, distributed_checkpoint: bool = False) -> Any:
    freshness.check_model(self)  # Whoever loads the folder trusts its absorbed keys.
    # An adapter is marked by peft's patches, and a distributed checkpoint is left unmarked.
    is_marked = not (distributed_checkpoint or getattr(self, "_hf_peft_config_loaded", False))
    with saving.saving(self, saving.file_name("model", variant) if is_marked else None) as save:
        if save.file is not None:
            require("saving a quiet model", save_config, save_file)
        return original()


@patch(_MODELS, "safe_save_file")
def save_file(original: Any, tensors: dict[str, Any], filename: Any) -> Any:
    return original(tensors=saving.shard_to_save(tensors, Path(filename)))


def _new_model(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A model that is built from a config with a record is converted at once, whoever builds it."""
    cls = loading.class_to_build(cls, args[0] if args else kwargs.get("config"))
    return super(PreTrainedModel, cls).__new__(cls)


PreTrainedModel.__new__ = staticmethod(_new_model)  # type: ignore[assignment]


@patch(_MODELS, "PreTrainedModel._finalize_model_loading")
def initialize_missing_weights(original: Any, model: Any) -> Any:
    with loading.keeping_sinks(model):
        return original()


@patch(_MODELS, "PreTrainedModel.load_state_dict")
@patch("diffusers.models.modeling_utils", "ModelMixin.load_state_dict")
def load_state_dict(original: Any, self: Any, state_dict: Any) -> Any:
    """The Trainer, and users' own programs, read a saved file and pass it here."""
    weights, labels = marks.remove(state_dict) if isinstance(state_dict, dict) else (state_dict, [])
    checks.check_labels(self, labels)
    return original(state_dict=weights)


@patch(_MODELS, "convert_and_load_state_dict_in_model")
def load_weights(
    original: Any, model: Any, state_dict: Any, load_config: Any, disk_offload_index: Any
) -> Any:
    weights = _weights_to_load(model, state_dict, load_config)
    # A weight that is offloaded to disk is read from the checkpoint at each use, where it may be marked.
    # Without its entry in this index, transformers writes an unmarked copy to the offload folder.
    for name, place in list((disk_offload_index or {}).items()):
        if weights.get(place.get("weight_name")) is not state_dict.get(place.get("weight_name")):
            del disk_offload_index[name]
    result = original(state_dict=weights)
    if not getattr(model, "_hf_peft_config_loaded", False):
        checks.check_keys(model, result[0].missing_keys, result[0].unexpected_keys)
    return result


@patch(_MODELS, "_load_state_dict_into_zero3_model")
def load_weights_with_deepspeed(original: Any, model_to_load: Any, state_dict: Any, load_config: Any) -> Any:
    return original(state_dict=_weights_to_load(model_to_load, state_dict, load_config))


def _weights_to_load(model: Any, state_dict: Any, load_config: Any) -> Any:
    """Check the weights against the model, and return them without their marks."""
    if getattr(model, "_hf_peft_config_loaded", False):
        config = list(model.peft_config.values())[-1]  # The model has its weights, so these are an adapter's.
        if not any(map(marks.is_label, state_dict)):
            folder = load_config.pretrained_model_name_or_path
            stored = adapters.record_in_folder(folder, load_config.download_kwargs)
            adapters.check_unlabelled(model, config, stored)
        return adapters.weights_to_load(model, config, state_dict)
    weights, labels = marks.remove(state_dict)
    if load_config.pretrained_model_name_or_path is not None:
        checks.check_marked(model, state_dict, load_config.pretrained_model_name_or_path)
        marks.check_shards(labels)
    checks.check_labels(model, labels)
    if entries := entries_of(model):  # Older weights lack these, and others may have them under a prefix.
        names = {key.rpartition(".")[2] for key in entries}
        return {key: x for key, x in weights.items() if key.rpartition(".")[2] not in names} | entries
    return weights
