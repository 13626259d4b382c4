"""Turns `convert`'s arguments into a plan for each module, and refuses those that cannot take effect."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._core.checks import Backend, Sink
from .._sinks import Settings, is_converted, learns_sink, sink_values
from .apply import Integration, Plan
from .example_run import Finding, Findings
from .heads import has_builtin_sinks, module_heads
from .reading import Reading
from .softmax_layout import heads_of, is_written_out


class Request(NamedTuple):
    """`convert`'s checked arguments. None stands for one that was not passed."""

    sink: Sink | None = None
    fits_sink: bool = False  # The sink is "auto".
    learn_sink: bool | None = None
    backend: Backend | None = None


def first_of(items: list[str]) -> str:
    """For an error message, the first item and the number of the others."""
    return items[0] + (f" (and {len(items) - 1} more)" if len(items) > 1 else "")


def make_plans(
    chosen: dict[Any, str], found: Findings, layouts: Any, request: Request, integration: Integration
) -> dict[nn.Module, Plan]:
    """A plan for each chosen module, and one that leaves out each other module that is still stock."""
    plans = {}
    for module, name in chosen.items():
        name, fresh = name or "model", Settings(softmax=layouts.get(module), bias_is_unchecked=True)
        settings = module._quiet if is_converted(module) else integration.first_settings(module, fresh)
        settings = replace(settings, backend=request.backend or settings.backend)
        if _has_own_sinks(module, integration):
            plans[module] = Plan(settings)
            continue
        _check_effect(name, module, settings, request)
        if request.fits_sink and not _has_zero_key(module):
            settings.sink = -math.inf  # The fit starts from ordinary softmax.
        elif request.sink is not None and not learns_sink(module):
            settings.sink = request.sink
        learns = bool(request.learn_sink) and not learns_sink(module)
        by_head = learns or isinstance(settings.sink, Tensor)
        heads = _count_heads(name, module, settings, found[module]) if by_head else None
        plans[module] = Plan(settings, heads if learns else None)

    _check_any_effect(chosen, plans, request, integration)
    left_out = [module for module in found if module not in chosen and not is_converted(module)]
    return plans | {module: Plan(Settings(left_out=True, by_where=True)) for module in left_out}


def _check_any_effect(
    chosen: dict[nn.Module, str], plans: dict[nn.Module, Plan], request: Request, integration: Integration
) -> None:
    """Refuse an argument that every chosen module would ignore."""
    names = first_of([name or "model" for name in chosen.values()] or ["the model"])
    adds_sinks = request.learn_sink and not (chosen and all(map(learns_sink, chosen)))
    sets_sink = request.sink is not None or request.fits_sink or adds_sinks
    if sets_sink and all(_has_own_sinks(module, integration) for module in chosen):
        raise ValueError(
            f"sink and learn_sink have no effect on {names}, where the architecture has sinks of its own: "
            "leave them out"
        )
    has_backend = (not is_written_out(y.softmax) or Reading(x).calls_sdpa for x, (y, _) in plans.items())
    if request.backend not in (None, "auto", "reference") and not any(has_backend):
        raise ValueError(
            f"backend={request.backend!r} has no effect on {names}, whose attention is written out and "
            "runs on softmax1: leave it out"
        )


def heads_to_fit(plans: dict[nn.Module, Plan]) -> dict[nn.Module, int]:
    """The modules whose sinks "auto" fits. One that was trained with a zero key keeps its sink of 0."""
    return {x: heads for x, (_, heads) in plans.items() if heads and not _has_zero_key(x)}


def _has_own_sinks(module: nn.Module, integration: Integration) -> bool:
    if integration.is_block(module):  # The user may have given it `LearnedSinks`.
        return vars(module)["_quiet"].owns_sinks if is_converted(module) else learns_sink(module)
    return has_builtin_sinks(module)


def _has_zero_key(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) and module.add_zero_attn


def _check_effect(name: str, module: nn.Module, settings: Settings, request: Request) -> None:
    """Refuse a sink that this module would ignore. `settings` still has the one from before this call."""
    sink, fits, learn_sink, backend = request
    changes = fits or (sink is not None and sink_values(sink) != sink_values(settings.sink))
    is_off = not fits and max(sink_values(settings.sink if sink is None else sink)) == -math.inf
    if learns_sink(module):
        # The call that added these sinks may be repeated, as by a notebook's cell.
        if changes or (sink is not None and not learn_sink) or learn_sink is False:
            raise ValueError(
                f"{'learn_sink=False' if learn_sink is False else 'sink'} has no effect on {name}, which has "
                "learned sinks: to discard them, call revert(model) first; to set or freeze them, use "
                "sink_parameters(model)"
            )
    elif "sink_keys" in module._modules and (changes or (is_off and sink is None and backend is None)):
        raise ValueError(
            f"sink has no effect on the keys that {name} has absorbed, which were computed with "
            f"sink={settings.sink}: revert the model, convert it, and then absorb it"
        )
    elif learn_sink and is_off:
        raise ValueError(f"learn_sink has no effect on {name}, as -inf has no gradient: pass a finite sink")
    elif changes and not fits and _has_zero_key(module) and not is_converted(module):
        raise ValueError(
            f"sink must be 0 for {name}, whose add_zero_attn=True is a sink of 0 that the weights rely on, "
            f'got {sink}: leave sink out, or pass sink="auto", which keeps that one'
        )


def _count_heads(name: str, module: nn.Module, settings: Settings, finding: Finding) -> int:
    """The number of heads, for a sink that has a value for each."""
    sink = settings.sink
    if settings.softmax is not None and is_written_out(settings.softmax):
        if (heads := heads_of(settings.softmax)) is None:
            raise ValueError(
                f"a sink for each head needs to know where the heads are in the scores of {name}, and the "
                "example did not show that: pass one number as sink, or leave the module out with where"
            )
    elif (heads := finding.heads or module_heads(module)) is None:
        if not isinstance(sink, Tensor):
            raise ValueError(
                f"a sink for each head needs the number of heads of {name}, which no example showed: "
                "give it a num_heads attribute, pass a sink of shape (heads,), or leave it out with where"
            )
        heads = len(sink)
    if isinstance(sink, Tensor) and sink.shape != (heads,):
        raise ValueError(f"sink must have shape ({heads},) for {name}, got {tuple(sink.shape)}")
    return heads


def check_trainable(model: nn.Module, plans: dict[nn.Module, Plan]) -> None:
    """Refuse to add learned sinks inside a wrapper that would not know of the new parameters."""
    learners = [module for module, plan in plans.items() if plan.learned_heads]
    if learners and any(hasattr(x, "peft_config") for x in model.modules()):
        raise ValueError("learn_sink must come before get_peft_model, or the adapter would lack the sinks")
    wrappers = (x for x in model.modules() if isinstance(x, nn.parallel.DistributedDataParallel))
    replicated = {module for wrapper in wrappers for module in wrapper.modules()}
    if any(x in replicated or hasattr(x, "_is_fsdp_managed_module") for x in learners):
        raise ValueError(
            "learn_sink must come before FSDP or DDP wraps the model, or each rank would train its own "
            "sinks. To load a model already sharded, convert and save it in one process first"
        )
