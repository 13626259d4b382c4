"""`revert`: give a converted model its ordinary attention back."""

from torch import nn

from .._core import compat
from .._sinks import is_converted, settings_of
from .._state_dict import check_entries, read_entry, remove_entry, write_entry
from .apply import Integration, all_or_nothing
from .find import CLEARED
from .kinds import Kind


def revert_model(model: nn.Module, integration: Integration) -> None:
    marked = {name: module for name, module in model.named_modules() if settings_of(module) is not None}
    if not any(map(is_converted, marked.values())):
        raise ValueError(f"model must be converted, got a {type(model).__name__} with no converted module")
    # A module that was left out has only its settings to lose, which the base `Kind` removes.
    kinds = {x: integration.kind_of(x) if is_converted(x) else Kind() for x in marked.values()}
    for name, module in marked.items():
        kinds[module].check_undo(name, module)
    with all_or_nothing(model):
        for module in model.modules():
            remove_entry(module)
            compat.remove_hooks(module, write_entry, read_entry, check_entries)
            vars(module).pop(CLEARED, None)
        for module, kind in kinds.items():
            kind.undo(module)
        integration.uninstall(model)
