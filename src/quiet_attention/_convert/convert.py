"""The steps of `convert`, which swaps quiet attention into someone else's model, and of `revert`."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .._core import compat, position_bias
from .._sinks import Settings, is_converted, settings_of
from .._state_dict import check_entries, read_entry, remove_entry, write_entry
from .._trace.batches import Batch, unpack_batch
from . import auto_sink
from .apply import Integration, Plan, all_or_nothing, apply
from .example_run import Classes, ExampleRun, Findings, run_example
from .find import CLEARED, Finder
from .kinds import Kind
from .question import label, question
from .reading import Reading
from .request import Request, check_trainable, first_of, heads_to_fit, make_plans
from .verify import check_converted, check_runnable, drifting_module

Where = Callable[[str, nn.Module], bool]


def convert_model(
    model: nn.Module,
    integration: Integration,
    request: Request,
    example: Batch | None = None,
    where: Where | None = None,
    listed: Classes = (),
) -> None:
    """`listed` are the classes in the user's `blocks`."""
    example_run = ExampleRun()
    if example is not None:
        args, kwargs = unpack_batch(example, "example")
        check_runnable(model)
        example_run = run_example(model, args, kwargs, integration.is_block, listed)
    finder = Finder(model, integration, listed, example_run)
    found = finder.found
    chosen = _choose(model, found, where, listed)
    if not chosen and not (found and example_run.has_quiet_attention):
        raise ValueError(_nothing_to_convert(model, len(found), example is not None))
    blocks = {x for x in found if integration.is_block(x) and (x in chosen or is_converted(x))}
    _check_left_out(model, set(filter(integration.is_block, found.keys() - chosen.keys())), blocks)
    layouts = {x: example_run.layout(found[x].seen_in or x, blocks) for x in blocks}
    plans = make_plans(chosen, found, layouts, request, integration)
    check_trainable(model, plans)
    unchecked = {x: name for x, name in chosen.items() if plans[x].settings.bias_is_unchecked}

    with all_or_nothing(model):
        # With sink="auto", the learned sinks are added only once it is known where they start.
        fixed = {module: Plan(plan.settings) for module, plan in plans.items()}
        apply(model, fixed if request.fits_sink else plans, integration)
        if example is not None:
            _check_on_example(model, args, kwargs, unchecked)
            for module in (x for x in model.modules() if type(x).__qualname__ in finder.cleared):
                vars(module)[CLEARED] = {type(module).__qualname__}
        if request.fits_sink and (heads := heads_to_fit(plans)):
            for module, fitted in auto_sink.fit(model, args, kwargs, heads).items():
                plans[module].settings.sink = fitted
        if request.fits_sink:
            apply(model, plans, integration)


def _choose(model: nn.Module, found: Findings, where: Where | None, listed: Classes) -> dict[nn.Module, str]:
    """The modules to convert, with their names. Without `where`, an earlier call's choice stands."""
    chosen = {module: name for name, module in model.named_modules() if module in found}
    if where is not None:
        chosen = {module: name for module, name in chosen.items() if where(name, module)}
    elif any(map(is_converted, found)):
        left_out = {x for x in chosen if (settings_of(x) or Settings()).by_where}
        chosen = {x: name for x, name in chosen.items() if x not in left_out or isinstance(x, listed)}
    if problems := [f"{label(name, x)} {found[x].problem}" for x, name in chosen.items() if found[x].problem]:
        raise ValueError(f"{type(model).__name__} cannot be converted: {first_of(problems)}")
    if doubts := [(name, x, doubt) for x, name in chosen.items() if (doubt := found[x].doubt)]:
        raise ValueError(f"convert cannot tell which of these are attention:\n{question(doubts, listed)}")
    return chosen


def _check_left_out(model: nn.Module, left_out: set[nn.Module], blocks: set[nn.Module]) -> None:
    """A block would redirect the SDPA calls of a module inside it."""
    for name, block in model.named_modules():
        inside = set(block.modules()) if block in blocks else set()
        if any(Reading(x, inside).calls_sdpa for x in left_out & inside if not is_converted(x)):
            raise ValueError(f"where picks the block {name or 'model'} but leaves out a block inside it")


def _check_on_example(model: nn.Module, args: Any, kwargs: Any, unchecked: dict[nn.Module, str]) -> None:
    """Verify the converted model, and check the position bias of the `unchecked` modules."""
    try:
        check_converted(model, args, kwargs)
        if (module := drifting_module(model, args, kwargs, set(unchecked))) is not None:
            raise RuntimeError(f"{label(unchecked[module], module)} {position_bias.PROBLEM}")
    except RuntimeError as error:
        raise ValueError(f"{type(model).__name__} cannot be converted: {error}") from error


def _nothing_to_convert(model: nn.Module, found: int, has_example: bool) -> str:
    if found:
        return f"where left out all {found} attention modules of {type(model).__name__}"
    if has_example:
        return f"found no attention to convert in {type(model).__name__}: no ordinary one ran on the example"
    return (
        f"found no attention to convert in {type(model).__name__}. Pass a batch for it to run on, "
        "convert(model, example=batch), or name the classes that call SDPA, convert(model, blocks=(Block,))"
    )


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
