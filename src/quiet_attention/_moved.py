"""Keeps the paths that users' pickles name resolving, after their code has moved."""

import sys
from types import ModuleType

# For each package: a module that pickles name, a name in it, and where that is now.
_MOVED = {
    "quiet_attention": [
        ("_adopt", "_blank", "_convert.kinds.blank"),
        ("_convert.position_bias", "check_first_mask", "_modules._keep_forward"),
    ],
    "quiet_attention.hf": [
        ("_interface", "still_quiet", "_converted.still_quiet"),
        ("_interface", "pass_on_output_attentions", "_converted.pass_on_output_attentions"),
    ],
}


def keep_old_paths(package: str) -> None:
    """A package calls this once it has imported its modules. Unpickling imports the package first."""
    for module, name, path in _MOVED[package]:
        owner, _, new_name = f"{package}.{path}".rpartition(".")
        old = sys.modules.setdefault(f"{package}.{module}", ModuleType(f"{package}.{module}"))
        setattr(old, name, getattr(sys.modules[owner], new_name))
