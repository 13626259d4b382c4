"""diffusers: saving, building and loading a model. Its LoRA files are made by peft."""

import json
from typing import Any

import torch
from torch import nn

from ..._convert.apply import Plan
from ..._core.patching import patch, require
from ..._sinks import Settings
from ..._state_dict import without_entries
from .._storage import checks, loading, marks, record, saving

_CONFIGS, _MODELS = "diffusers.configuration_utils", "diffusers.models.modeling_utils"
# diffusers ignores unknown keys, but refuses an unknown quantization method. So the notice poses as one.
_QUANTIZATION = "quantization_config"


@patch(_CONFIGS, "ConfigMixin.to_json_string")
def write_config(original: Any, self: Any) -> str:
    text: str = original()
    own = record.to_save(record.describe(self)) if isinstance(self, nn.Module) else None
    if own is None and record.KEY not in text:
        return text
    stored = {key: x for key, x in json.loads(text).items() if key != record.KEY}
    if own is not None:
        save = saving.current.get()
        stored[record.KEY] = save.config_record(save.parts[0]) if save and save.model is self else own
        stored[_QUANTIZATION] = {"quant_method": record.NOTICE, _QUANTIZATION: stored.get(_QUANTIZATION)}
    return json.dumps(stored, indent=2, sort_keys=True) + "\n"


@patch(_CONFIGS, "ConfigMixin._dict_from_json_file")
def read_config(original: Any) -> Any:
    stored = original()
    quantization = stored.get(_QUANTIZATION)
    if isinstance(quantization, dict) and record.is_notice(quantization.get("quant_method")):
        require("loading a quiet model", build_model)
        if record.KEY not in stored:
            raise record.damaged("", "is missing from a config that says that it has quiet attention")
        if (own := stored.pop(_QUANTIZATION).get(_QUANTIZATION)) is not None:
            stored[_QUANTIZATION] = own
    return stored


@patch(_CONFIGS, "ConfigMixin.from_config")
def build_model(original: Any, config: Any) -> Any:
    if not (isinstance(config, dict) and record.KEY in config):
        return original()
    built = original(config={key: x for key, x in config.items() if key != record.KEY})
    model = built[0] if isinstance(built, tuple) else built
    loading.restore_new(model, {model: config[record.KEY]})
    return built


@patch(_MODELS, "ModelMixin.save_pretrained")
def save_model(
    original: Any, self: Any, variant: Any, safe_serialization: bool, use_flashpack: bool = False
) -> Any:
    suffix = "safetensors" if safe_serialization else "bin"
    file = saving.file_name("diffusion_pytorch_model", variant, suffix)
    with saving.saving(self, None if use_flashpack else file) as save:
        if save.file is None:
            return original()
        require("saving a quiet model", write_config, load_file)

        def add_marks(module: Any, weights: dict[str, Any], *unused: Any) -> None:
            if saving.current.get() is save:  # Another thread gets the plain state dict.
                weights.update(marks.add(weights, file, save.parts))

        with self.register_state_dict_post_hook(add_marks):
            return original()


@patch("diffusers.models.model_loading_utils", "_load_shard_file")
def load_file(
    original: Any,
    shard_file: Any,
    model: Any,
    loaded_keys: list[str],
    unexpected_keys: list[str],
    dtype: Any,
    keep_in_fp32_modules: list[str] | None,
    disable_mmap: bool = False,
) -> Any:
    from diffusers.models.model_loading_utils import load_state_dict

    checks.check_marked(model, loaded_keys, "the model's folder")
    changes: dict[str, Any] = {}
    if any(map(marks.is_label, loaded_keys)):
        # diffusers takes a state dict in place of the file's path.
        weights = load_state_dict(shard_file, disable_mmap=disable_mmap)
        changes["shard_file"], labels = marks.remove(weights, is_marked=True)
        checks.check_labels(model, labels)
        unexpected_keys[:] = [key for key in unexpected_keys if not marks.is_label(key)]
    if record.KEY in model.config and dtype != torch.float64:
        changes["keep_in_fp32_modules"] = [*(keep_in_fp32_modules or ()), "sinks"]
    return original(**changes)


@patch("diffusers.models.unets.unet_motion_model", "UNetMotionModel.from_unet2d")
@patch("diffusers.models.controlnets.controlnet", "ControlNetModel.from_unet")
def copy_unet(original: Any, unet: Any) -> Any:
    """These build another class around the UNet's blocks. New attention, as for motion, stays ordinary."""
    with without_entries(unet):
        model = original()
    if (stored := record.describe(unet)) is not None:
        saved = record.read(stored)
        modules = record.named_modules(unet)
        classes = {record.class_name(modules[name]) for name in saved.modules}
        for name, module in record.named_modules(model).items():
            if record.needs_entry(module, classes):
                saved.modules.setdefault(name, Plan(Settings(left_out=True, by_where=True)))
        loading.restore(model, {model: saved})
    return model
