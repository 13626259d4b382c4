"""Reads the number of heads, and any sinks, from the attributes of someone else's attention module."""

from torch import Tensor, nn

_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads", "num_head")


def has_builtin_sinks(module: nn.Module) -> bool:
    """Whether the module was built with sinks, as gpt-oss's are."""
    sinks, projection = getattr(module, "sinks", None), getattr(module, "sink_proj", None)
    return isinstance(sinks, Tensor) or isinstance(projection, nn.Module)


def stated_heads(*holders: object) -> int | None:
    """The first number of heads that these modules or configs give, under any of its usual names."""
    counts = (getattr(holder, name, None) for holder in holders for name in _HEAD_COUNTS)
    return next((count for count in counts if isinstance(count, int) and count > 0), None)


def module_heads(module: nn.Module) -> int | None:
    """The number of query heads. The module is asked before its config, since layers of one config differ."""
    width = getattr(getattr(module, "o_proj", None), "in_features", 0)
    head_dim = getattr(module, "head_dim", 0)
    measured = width // head_dim if width and head_dim and not hasattr(module, "v_head_dim") else None
    # A module without projections of its own need not have the heads that its config gives.
    has_projections = sum(parameter.ndim > 1 for parameter in module.parameters()) > 1
    config = getattr(module, "config", None) if has_projections else None
    return stated_heads(module) or measured or stated_heads(config, *module.modules())
