"""What `convert` and `revert` do for a model that has a Hugging Face part."""

from dataclasses import replace
from functools import partial

from torch import nn
from transformers import PreTrainedModel

from ..._convert.apply import Integration
from ..._convert.kinds import Kind, repr_with_sink
from ..._sinks import Settings, is_converted
from .. import _bloom, _models
from .._absorb.hooks import release
from . import record


class _InterfaceKind(Kind):
    """A module that looks its attention function up in transformers' registry, and needs only settings."""

    def takes(self, module: nn.Module) -> bool:
        return _models.uses_interface(module)

    def undo(self, module: nn.Module) -> None:
        vars(module).pop("extra_repr", None)
        super().undo(module)


def _show_sink(module: nn.Module) -> None:
    """The module keeps its class, so it gets an `extra_repr` of its own, in a form that pickles."""
    vars(module)["extra_repr"] = partial(str, repr_with_sink(module, type(module).extra_repr(module)))


class _HuggingFace(Integration):
    kinds = (_InterfaceKind(), *Integration.kinds)

    def refusal(self, module: nn.Module) -> str | None:
        if not _models.uses_interface(module):
            return None
        if _models.picks_blocks_of_keys(module):
            return "picks sparse keys in a way that only transformers' own kernels read"
        is_hooked = hasattr(module, "_hf_hook") or hasattr(module, "_is_hooked")  # These wrap the forward.
        if "forward" in vars(module) and not is_hooked and not is_converted(module):
            return "has had its forward replaced, and may not use the attention interface"
        return None

    def wrote(self, module: nn.Module) -> bool:
        return type(module).__module__.startswith(("transformers.", "diffusers."))

    def first_settings(self, module: nn.Module, settings: Settings) -> Settings:
        if _bloom.is_bloom(module) and settings.softmax is not None:
            return replace(settings, softmax={**settings.softmax, **_bloom.FROM_THE_QUERY})
        return settings

    def install(self, model: nn.Module) -> None:
        _models.install(model)
        for module in filter(_models.uses_interface, filter(is_converted, model.modules())):
            _show_sink(module)
        models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        # Several models may share a config. Its record is that of the outermost.
        for outermost in {id(x.config): x for x in reversed(models)}.values():
            record.write(outermost)
        record.update_diffusers(model)

    def uninstall(self, model: nn.Module) -> None:
        configs = _models.uninstall(model)
        release(model)
        for config in configs:
            record.erase(config)
        record.update_diffusers(model)


HUGGING_FACE = _HuggingFace()
