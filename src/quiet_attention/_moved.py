"""Keeps the paths that users' pickles name resolving, after their code has moved."""

import sys
from types import ModuleType

# For each package: a module that pickles name, the one that took over from it, and the names that moved.
_MOVED = {
    "quiet_attention": [
        ("_adopt", "_convert.kinds", "_blank=blank"),
        ("_convert.position_bias", "_modules", "check_first_mask=_keep_forward"),
    ],
    "quiet_attention.hf": [
        ("_interface", "_converted", "still_quiet pass_on_output_attentions"),
        ("_absorbed", "_absorb.stored", "Absorbed StoredKeys"),
        ("_absorbed", "_absorb.hooks", "behind_the_prefix fill_idle_tokens after_the_prefix"),
        ("_rotary", "_absorb.rotary", "Rotation exact_angles"),
        ("_placement.cache", "_absorb.cache", "Start"),
    ],
}


def keep_old_paths(package: str) -> None:
    """A package calls this once it has imported its modules. Unpickling imports the package first."""
    for old, new, names in _MOVED[package]:
        module = sys.modules.setdefault(f"{package}.{old}", ModuleType(f"{package}.{old}"))
        for name in names.split():  # "old=new" is a name that has changed too.
            setattr(module, name.split("=")[0], getattr(sys.modules[f"{package}.{new}"], name.split("=")[-1]))
