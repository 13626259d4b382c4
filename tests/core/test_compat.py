"""Each use of PyTorch's private API still means what the library takes it to mean."""

import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import BaseTorchDispatchMode, is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint

import quiet_attention
from quiet_attention._core import compat
from tests.support import oracle, torchscript
from tests.support.oracle import assert_near

CPU = torch.device("cpu")


def inside(wrap, question):
    """The answer to `question(x)` inside the function that `wrap` runs."""
    answers = []
    wrap(lambda x: (answers.append(question(x)), x.sin().sum())[1])(torch.ones(2, requires_grad=True))
    return answers[0]


def exported(function):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    return lambda x: torch.export.export(module, (x.detach(),), strict=False)


def traced(function):
    return lambda x: torchscript.trace(function, x, check_trace=False)


def test_private_api_is_used_only_here_and_in_the_kernels():
    source = Path(quiet_attention.__file__).parent
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|from torch[\w.]*\._|from torch\S* import _|\._version\b")
    users = {
        str(path.relative_to(source)) for path in source.rglob("*.py") if private.search(path.read_text())
    }
    assert {name for name in users if "fused" not in name} == {str(Path("_core/compat.py"))}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [torch.vmap, torch.func.grad, torch.func.jacfwd, traced, exported])
def test_nothing_is_planned_under_a_tracer_or_a_transform(wrap):
    assert compat.eager_modes() is not None
    assert inside(wrap, lambda x: compat.eager_modes()) is None
    assert inside(wrap, lambda x: compat.exporting()) == (wrap in (traced, exported))
    assert inside(wrap, lambda x: compat.transforming()) == (wrap not in (traced, exported))


def test_forward_mode():
    with forward_ad.dual_level():
        assert compat.forward_mode() and compat.eager_modes() is None
    assert not compat.forward_mode()


def test_each_setting_changes_the_modes():
    flash, efficient, cudnn = (
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.CUDNN_ATTENTION,
    )
    settings = [
        torch.enable_grad(),
        torch.no_grad(),
        torch.autocast("cpu"),
        torch.autocast("cpu", torch.float16),
    ]
    settings += [sdpa_kernel(x) for x in ([], [flash], [efficient], [cudnn], [SDPBackend.MATH])]
    settings += [sdpa_kernel(x, set_priority=True) for x in ([flash, cudnn], [cudnn, flash])]
    seen = set()
    for setting in settings:
        with setting:
            seen.add((compat.eager_modes(), compat.device_modes(CPU)))
    assert len(seen) == len(settings)
    with torch.autocast("cpu"):
        assert compat.eager_modes()[1]


@pytest.mark.skipif(torch.__version__ < "2.10", reason="flash attention can be replaced from torch 2.10")
def test_the_flash_implementation_is_named():
    assert torch.nn.attention.current_flash_attention_impl() is compat.flash_implementation() is None


def test_needs_grad_sees_through_vmap():
    assert inside(torch.vmap, lambda x: (x.requires_grad, compat.needs_grad(x))) == (False, True)


def test_a_dispatch_mode_may_keep_results():
    with BaseTorchDispatchMode():
        assert not compat.may_overwrite()
    assert compat.may_overwrite()


def test_fake_and_plain_tensors():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2)
    assert compat.is_fake(fake) and not compat.is_fake(torch.ones(2))
    assert compat.is_plain(torch.nn.Parameter(torch.ones(2))) and not compat.is_plain(fake)
    assert not compat.is_plain(torch.ones(2).as_subclass(type("Logged", (torch.Tensor,), {})))


@pytest.mark.parametrize("log", [False, True])
def test_softmax_backward_holds_for_rows_that_sum_to_less_than_one(log):
    x, grad = torch.randn(3, 4, dtype=torch.float64, requires_grad=True), torch.randn(3, 4).double()
    output = oracle.softmax1(x).log() if log else oracle.softmax1(x)
    assert_near(compat.softmax_backward(grad, output, 1, log), *torch.autograd.grad(output, x, grad))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_changes_the_scope(reentrant):
    wrap = lambda function: lambda x: checkpoint(function, x, use_reentrant=reentrant)  # noqa: E731
    assert inside(wrap, lambda x: compat.checkpoint_scope()) != compat.checkpoint_scope()


def test_an_edit_through_a_view_changes_the_version():
    x = torch.zeros(3)
    before = compat.version(x)
    x[1:].add_(1)
    assert compat.version(x) > before


def test_the_assertion_raises():
    compat.assert_in_graph(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="not so"):
        compat.assert_in_graph(torch.tensor(False), "not so")


def test_sdpa_and_operators_are_known():
    assert compat.STOCK_SDPA is F.scaled_dot_product_attention
    assert compat.is_operator(torch.ops.aten.add.Tensor) and not compat.is_operator(torch.add)


def test_dispatch_flags_are_put_back():
    first, second = BaseTorchDispatchMode(), BaseTorchDispatchMode()
    with compat.restoring_dispatch_flags():
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None), second.__exit__(None, None, None)  # as in overlapping threads
        assert is_in_torch_dispatch_mode()
    assert not is_in_torch_dispatch_mode()


def test_what_the_compiler_is_told():
    untraceable = compat.run_while_compiling(lambda: int(sys.getrefcount(CPU) > 0))
    calls = []

    def logged(x):
        calls.append(None)
        calls.pop()
        return x.sin() * untraceable()

    def run(x):
        return checkpoint(lambda x: compat.self_contained(logged, x), x, use_reentrant=False)

    x = torch.ones(2, requires_grad=True)
    assert_near(torch.compile(run, fullgraph=True, backend="eager")(x), x.sin())


def test_a_dispatch_mode_sees_operators_with_their_argument_names():
    seen = []

    class Mode(compat.DispatchMode):
        def run(self, func, args, kwargs):
            seen.append((compat.argument_names(func), compat.leaves((args, {"more": [kwargs]}))))
            return func(*args, **(kwargs or {}))

    x = torch.ones(2)
    with Mode():
        torch.add(x, x, alpha=3)
    assert seen == [(["self", "other", "alpha"], [x, x, 3])]


def test_a_hook_is_removed_without_its_handle():
    module, x = torch.nn.Identity(), torch.ones(1)
    hooks = [lambda module, args: args[0] + 1, lambda module, args: args[0] * 5]
    for hook in hooks:
        module.register_forward_pre_hook(hook)
    compat.remove_hooks(module, hooks[0])
    assert module(x).item() == 5


def test_in_backward():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(compat.in_backward()))
    (2 * x).backward()
    assert seen == [True] and not compat.in_backward()


def test_running_modules_come_outermost_first_with_their_arguments():
    class Inner(nn.Module):
        def forward(self, x):
            return [call[:3] for call in compat.running_modules()]

    model = nn.Sequential(Inner())
    assert model(input=1) == [(model, (), {"input": 1}), (model[0], (1,), {})]
    model[0].register_forward_pre_hook(lambda module, args: (2,))
    assert model(1) == [(model, (1,), {}), (model[0], (2,), {})]
    assert compat.running_modules() == []


def test_function_modes():
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert compat.function_modes() == [mode]
    assert compat.function_modes() == []


def test_in_compiled_code():
    seen = []

    def compiler(graph, inputs):
        return lambda *args: seen.append(compat.in_compiled_code()) or graph(*args)

    torch.compile(lambda x: x + 1, backend=compiler)(torch.ones(1))
    assert seen == [True] and not compat.in_compiled_code()
