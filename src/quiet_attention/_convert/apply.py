"""Changes a model's modules as their plans say. `convert` and the loading of a saved model end here."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _state_dict
from .._modules import QuietAttention
from .._sinks import LearnedSinks, Settings, add_learned_sinks, first_weight, learns_sink
from .._trace.model_state import snapshot
from .heads import has_builtin_sinks
from .kinds import BlockKind, Kind, MultiheadKind


class Plan(NamedTuple):
    """How one module is converted, or that it is left out."""

    settings: Settings
    learned_heads: int | None = None  # The number of learned sinks to add.


class Integration:
    """What a model's library adds to a conversion. This one is for plain PyTorch, and `hf` has another."""

    kinds: tuple[Kind, ...] = (MultiheadKind(), BlockKind())

    def kind_of(self, module: nn.Module) -> Kind:
        return next(kind for kind in self.kinds if kind.takes(module))

    def is_block(self, module: nn.Module) -> bool:
        return isinstance(self.kind_of(module), BlockKind)

    def refusal(self, module: nn.Module) -> str | None:
        """Why the library's own module cannot be converted, if so."""
        return None

    def wrote(self, module: nn.Module) -> bool:
        """Whether the module's class is the library's own, whose attention is never hidden from `forward`."""
        return False

    def first_settings(self, module: nn.Module, settings: Settings) -> Settings:
        """The settings that `convert` gives a stock module. A saved record keeps those that it has."""
        return settings

    def install(self, model: nn.Module) -> None:
        """Bring the rest of the model into line with its modules' settings."""

    def uninstall(self, model: nn.Module) -> None:
        """Undo `install`."""


def apply(model: nn.Module, plans: dict[nn.Module, Plan], integration: Integration) -> None:
    """Convert these modules of `model`, all of them or none."""
    for name, module in model.named_modules():
        if module in plans and not plans[module].settings.left_out:
            _check_plan(name, module, plans[module], integration.kind_of(module))
    with all_or_nothing(model):
        for module, (settings, heads) in plans.items():
            if settings.left_out:
                vars(module)["_quiet"] = settings
                continue
            # The code that built a `QuietAttention` says so itself, and a layer keeps sinks of its own.
            keeps_sinks = has_builtin_sinks(module) and not integration.is_block(module)
            if not (isinstance(module, QuietAttention) or keeps_sinks):
                _state_dict.add_hooks(module)
            integration.kind_of(module).apply(module, settings)
            if heads and not learns_sink(module):
                add_learned_sinks(module, heads, settings.sink, weight_like(module, first_weight(model)))
            _state_dict.update_entry(module)
        _state_dict.add_model_hook(model)
        integration.install(model)


@contextlib.contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    """Puts every module back, class and attributes, after an error or an interrupt."""
    before = [(module, type(module), snapshot(module)) for module in model.modules()]
    try:
        yield
    except BaseException:
        for module, cls, restore in before:
            if type(module) is not cls:
                module.__class__ = cls
            restore()
        raise


def weight_like(module: nn.Module, fallback: Tensor | None = None) -> Tensor:
    """A tensor with the dtype and the device of the module's weights, for the tensors that we add to it."""
    weight = next(x for x in (first_weight(module), fallback, torch.empty(0)) if x is not None)
    # accelerate has offloaded these weights, so what we add must be real, and on the CPU.
    offloaded = weight.is_meta and any(hasattr(x, "_hf_hook") for x in module.modules())
    return torch.empty(0, dtype=weight.dtype, device="cpu") if offloaded else weight


def _check_plan(name: str, module: nn.Module, plan: Plan, kind: Kind) -> None:
    settings, learned = plan
    kind.check(name, module)
    name, heads = name or "model", kind.heads(module, settings)
    if learned and heads not in (None, learned):
        raise ValueError(f"learned_heads must be {heads} for {name}, got {learned}")
    heads = heads or learned
    if isinstance(settings.sink, Tensor) and heads is not None and settings.sink.shape != (heads,):
        raise ValueError(f"sink must have shape ({heads},) for {name}, got {tuple(settings.sink.shape)}")
    if learns_sink(module):
        if not any(isinstance(x, LearnedSinks) for x in module.modules()):
            raise ValueError(f"{name} already has a submodule named sinks, a name that conversion needs")
    elif learned and getattr(module, "sinks", None) is not None:
        raise ValueError(f"{name} already has an attribute named sinks, a name that learn_sink needs")
