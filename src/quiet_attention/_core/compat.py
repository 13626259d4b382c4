"""Asks PyTorch which mode it is running in, and wraps the private parts of `torch` that the library needs.

The adapters in `_backends/fused/` call the private attention operators themselves. When PyTorch changes
something that is used here, a test in `tests/core/test_compat.py` fails.
"""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.attention
from torch import Tensor, is_grad_enabled
from torch._C import (  # Every call reads these, and importing them saves the attribute look-ups.
    _are_functorch_transforms_active,
    _get_flash_sdp_enabled,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

_F = TypeVar("_F", bound=Callable[..., Any])
_CPU = torch.device("cpu")
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_HOOKS = ("forward_pre", "forward", "state_dict_pre", "load_state_dict_pre", "load_state_dict_post")

SDPA_CHOICE = torch.ops.aten._fused_sdp_choice.default
STOCK_SDPA = torch._C._nn.scaled_dot_product_attention  # This stays the same if someone patches `F`.
transforming = _are_functorch_transforms_active  # Whether a `torch.func` transform is running.
running_trace = torch._guards.TracingContext.try_get  # It stands for the graph that is being traced, if any.
function_modes = torch.overrides._get_current_function_mode_stack  # Those that this thread has entered.
assert_in_graph = torch._assert_async  # A graph makes this check each time, without waiting for the device.
no_torch_function = torch._C._disabled_torch_function_impl  # With it, a subclass acts as a plain tensor.
leaves = torch.utils._pytree.tree_leaves  # Everything inside nested tuples, lists and dicts.
map_only = torch.utils._pytree.tree_map_only  # It maps the leaves of one type, and keeps the nesting.


def eager_modes() -> tuple[Any, ...] | None:
    """Whether gradients, autocast and flash attention are on. None under a tracer or a transform."""
    if is_compiling() or _is_tracing() or transforming() or forward_ad._current_level >= 0:
        return None
    return is_grad_enabled(), _is_any_autocast_enabled(), _get_flash_sdp_enabled()


def device_modes(device: torch.device) -> tuple[Any, ...]:
    """The other settings that decide how a call runs under autocast, or on an accelerator."""
    return (
        autocast_dtype(device),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
        *torch._C._get_sdp_priority_order(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        flash_implementation(),
    )


def flash_implementation() -> str | None:
    """The flash attention that has been activated in place of torch's own, such as "FA4" (torch 2.10)."""
    current = getattr(torch.nn.attention, "current_flash_attention_impl", None)
    return None if current is None else current()


def forward_mode() -> bool:
    """Whether forward-mode AD is running."""
    return forward_ad._current_level >= 0


def exporting() -> bool:
    """Whether an exporter or `jit.trace` is recording. Their graphs lose a custom backward."""
    return _export_flag() or torch.jit.is_tracing()


def statically_true(condition: Any) -> bool:
    """Whether a condition on sizes holds. During export it must hold for all sizes that the graph may get.

    `torch.compile` needs no such care, since it guards the condition and recompiles when that fails.
    """
    if condition is True or condition is False:
        return condition
    return true_without_guard(condition) if exporting() else bool(condition)


def true_without_guard(condition: Any) -> bool:
    """Whether a condition holds for all sizes that a graph may get. It never causes a recompilation."""
    if not tracing():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return not isinstance(condition, Tensor) and statically_known_true(condition)


def tracing() -> bool:
    """Whether a graph is being compiled or exported, so that the code cannot branch on tensors' values."""
    return is_compiling() or torch.jit.is_tracing()


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, which forbids waiting for the device."""
    return device.type == "cuda" and not is_dynamo_compiling() and torch.cuda.is_current_stream_capturing()


def readable(tensor: Tensor) -> bool:
    """Whether the host may look at the tensor's values."""
    if tracing() or is_fake(tensor) or capturing(tensor.device):
        return False
    # `make_fx` can record a graph on real tensors, which none of the tests above would notice.
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is None


def is_fake(tensor: Tensor) -> bool:
    """Whether the tensor has a shape and no values."""
    return tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)


def on_accelerator(tensor: Tensor) -> bool:
    """Whether the tensor is not on the CPU, so that reading it would make the host wait for its device."""
    return not tensor.is_cpu


def softmax_backward(grad: Tensor, output: Tensor, dim: int, log: bool) -> Tensor:
    """`y * (g - sum(g * y))` in one pass, or with `log`, `g - exp(y) * sum(g)`. Rows need not sum to 1."""
    backward = torch._log_softmax_backward_data if log else torch._softmax_backward_data
    return backward(grad, output, dim, output.dtype)


def may_overwrite() -> bool:
    """Whether an operator's result may be changed in place.

    A dispatch mode may have kept that very tensor, as selective checkpointing does.
    """
    return not is_dynamo_compiling() and _len_torch_dispatch_stack() == 0


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast runs attention in, or None when it is off."""
    kind = "cpu" if device == _CPU else device.type  # Reading `device.type` takes a microsecond.
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else contextlib.nullcontext()


def needs_grad(value: object) -> bool:
    """Whether autograd records this tensor. Under `vmap`, `requires_grad` is False even when it does."""
    if not isinstance(value, Tensor) or not torch.is_grad_enabled():
        return False
    if transforming() and not is_compiling():
        while not value.requires_grad and torch._C._functorch.is_functorch_wrapped_tensor(value):
            value = torch._C._functorch.get_unwrapped(value)
    return value.requires_grad


def checkpoint_scope() -> tuple[object, ...]:
    """A value that differs inside and outside an activation checkpoint, reentrant or not.

    A compiled checkpoint replays its graph and runs no Python again, so there the value is always empty.
    """
    if is_compiling():
        return ()
    reentrant = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(False) or (None, None)
    return reentrant, pack if getattr(pack, "__module__", "") == "torch.utils.checkpoint" else None


def self_contained(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that undoes its own side effects, which a compiled checkpoint would refuse."""
    if is_dynamo_compiling():
        return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)
    return function(*args)


def break_graph() -> None:
    """Under `torch.compile`, end the graph here, so that what follows sees all that it has done."""
    if is_dynamo_compiling():
        torch._dynamo.graph_break()


def run_while_compiling(function: _F) -> _F:
    """Make `torch.compile` run a function and keep its result as a constant, rather than trace it.

    This is `torch.compiler.assume_constant_result`, without the seconds it takes to import the compiler.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_compiling
def _export_flag() -> bool:
    # Traced directly, `is_exporting` is true under plain `torch.compile` in torch 2.9.
    return torch.compiler.is_exporting()


def is_operator(target: object) -> bool:
    """Whether a graph's node calls one of the dispatcher's operators."""
    return isinstance(target, torch._ops.OperatorBase)


@contextlib.contextmanager
def restoring_dispatch_flags() -> Iterator[None]:
    """On exit, restore PyTorch's global "in a dispatch mode" flags. `torch.compile` is off while one is set.

    Each mode restores the flags that it found, so modes that overlap in two threads would leave them set.
    """
    module = torch.utils._python_dispatch
    flags = {name: x for name, x in vars(module).items() if name.startswith("_is_in_") and type(x) is bool}
    try:
        yield
    finally:
        vars(module).update(flags)
        if hasattr(module, "set_is_in_mode_without_ignore_compile_internals"):  # C++ has a copy of one flag.
            flag = module.is_in_any_mode_without_ignore_compile_internals()
            module.set_is_in_mode_without_ignore_compile_internals(flag)


def version(tensor: Tensor) -> int:
    """A count that each edit in place raises. A tensor that was made under `inference_mode` has none."""
    return tensor._version


def is_plain(tensor: object) -> bool:
    """Whether this is a tensor, or of a subclass that changes no operator, as `nn.Parameter` is."""
    kind: Any = type(tensor)
    is_unchanged = getattr(kind, "__torch_function__", None) is no_torch_function
    return kind is Tensor or (is_unchanged and kind.__torch_dispatch__ is Tensor.__torch_dispatch__)


def nested_from_mask(padded: Tensor, real: Tensor) -> Tensor:
    """Each row's real tokens as a nested tensor, in a way that does not fix their lengths in a trace."""
    return torch._nested_tensor_from_mask(padded, real, mask_check=False)


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def by_name(names: Iterable[str], args: Iterable[Any]) -> dict[str, Any]:
    """A call's positional arguments under their parameters' names. Either may be the longer."""
    return dict(zip(names, args))  # noqa: B905, since torch 2.9's compiler reads `strict=False` as True.


def remove_hooks(module: torch.nn.Module, *functions: Callable[..., Any]) -> None:
    """Remove hooks of any kind whose handles are gone, as they are from a copied or unpickled module."""
    for name in _HOOKS:
        hooks = getattr(module, f"_{name}_hooks")
        # A hook for loading is inside a wrapper, and may be a `partial`.
        unwrapped = {key: getattr(x, "hook", x) for key, x in hooks.items()}
        for key in [key for key, x in unwrapped.items() if getattr(x, "func", x) in functions]:
            del hooks[key]
            getattr(module, f"_{name}_hooks_with_kwargs", {}).pop(key, None)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_composite(operator: Any) -> bool:
    """Whether PyTorch defines the operator by others. A dispatch mode is usually handed those instead."""
    name = operator.name() if isinstance(operator, torch._ops.OpOverload) else ""
    is_dispatched = bool(name) and torch._C._dispatch_has_kernel(name)
    return is_dispatched and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")


def in_backward() -> bool:
    """Whether autograd is running this code, as it does when a checkpoint recomputes."""
    return torch._C._current_graph_task_id() != -1


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    """A subclass's `run` is given each operator that this thread calls, and returns its result."""

    supports_higher_order_operators = True
    run: Callable[..., Any]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {})


class ModuleCall(NamedTuple):
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    frame: FrameType  # It tells one call of a module from the next.


def running_modules() -> list[ModuleCall]:
    """The modules that this thread is inside, outermost first, with their arguments. It needs no hook."""
    found, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            names = frame.f_locals
            found.append(ModuleCall(names["self"], names["args"], names["kwargs"], frame))
        frame = frame.f_back
    return found[::-1]


def in_compiled_code() -> bool:
    """Whether this thread is inside a call of something that `torch.compile` returned."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" for frame, _ in frames)
