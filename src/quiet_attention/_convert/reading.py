"""What the names in a module's code say of its attention."""

import inspect
import re
from collections.abc import Container
from types import FunctionType

from torch import nn

from .._trace.softmaxes import has_attention_name
from .._trace.stack import Line
from .names import KERNEL, MATMUL, SDPA, SOFTMAX, SUM, Mention, Reach, class_scopes, is_library, matching

_SAMPLES = re.compile("multinomial|Categorical")


class Reading:
    """The mentions of each method of one module. Nothing is kept by class, as instances hold other code."""

    def __init__(self, module: nn.Module, registered: Container[nn.Module] = (), only_forward: bool = False):
        self.module, self.methods, registered = module, {}, registered or set(module.modules())
        for name, function in _methods(module).items():
            if name == "forward" or not only_forward:
                reach = Reach(function, module, registered)
                steps = (_steps(child, line, registered) for child, line in reach.children.items())
                self.methods[name] = reach.mentions.union(*steps)
        self.mentions: set[Mention] = set().union(*self.methods.values())
        self.names = {x.name for x in self.mentions}
        self.calls_sdpa = any(map(SDPA.fullmatch, self.names))
        kernels = () if "apply_sink" in self.names else filter(KERNEL.fullmatch, self.names)
        self.kernel = min(kernels, default=None)

    def softmax_lines(self, *, products: int = 1, sums: bool = True) -> set[Line]:
        """Each softmax of a method that also has this many matrix products, or a sum if `sums`."""
        lines = set()
        for mentions in self.methods.values():
            is_summed = sums and matching(SUM, mentions) and not matching(_SAMPLES, mentions)
            if is_summed or len(matching(MATMUL, mentions)) >= products:
                lines |= {x.line for x in matching(SOFTMAX, mentions)}
        return lines

    def exp_lines(self) -> set[Line]:
        """Each `exp` of a function that has a matrix product and a sum, and no softmax."""
        lines = set()
        for line in (x.line for x in self.mentions if x.name in ("exp", "exp_")):
            beside = [x for x in self.mentions if x.line[0] is line[0]]
            is_normalised = any(x.name in ("sum", "logsumexp", "log_softmax") for x in beside)
            if is_normalised and matching(MATMUL, beside) and not matching(SOFTMAX, beside):
                lines.add(line)
        return lines

    def doubtful_lines(self) -> set[Line]:
        """The lines that may be written-out attention."""
        return self.softmax_lines(products=0 if has_attention_name(self.module) else 1) | self.exp_lines()

    def attending_methods(self) -> set[str]:
        """The methods that may attend in their own code, and not only by calling another that does."""
        attending = {name: x for name, x in self.methods.items() if _may_attend(x)}
        own = {k: x.difference(*(y for y in attending.values() if y < x)) for k, x in attending.items()}
        return {name for name, mentions in own.items() if _may_attend(mentions)}


def _methods(module: nn.Module) -> dict[str, object]:
    """The methods that a user may call. A `forward` that was set on the module comes with the class's."""
    methods: dict[str, object] = {}
    for scope in class_scopes(type(module)):
        for name, member in scope.items():
            if name in ("forward", "__call__") or (isinstance(member, FunctionType) and name[:2] != "__"):
                methods.setdefault(name, member)
    if "forward" in vars(module):
        methods["forward"] = [vars(module)["forward"], methods.get("forward")]
    return methods


def _may_attend(mentions: set[Mention]) -> bool:
    has_product = matching(MATMUL, mentions) or matching(SUM, mentions)
    return bool(matching(SDPA, mentions) or (has_product and matching(SOFTMAX, mentions)))


def _steps(child: nn.Module, line: Line, registered: Container[nn.Module]) -> set[Mention]:
    """A child may be one step of its parent's attention: its softmax, or without weights a product."""
    if is_library(type(child).__module__):  # It may be `nn.Softmax`, or a container with one.
        own = {Mention("softmax", line)} if SOFTMAX.fullmatch(type(child).__name__) else set()
        return own.union(*(_steps(x, line, registered) for x in child.children()))
    mentions = Reach(inspect.getattr_static(child, "forward"), child, registered).mentions
    if _may_attend(mentions):
        return set()
    products = matching(MATMUL, mentions) if next(child.parameters(), None) is None else []
    return {*matching(SOFTMAX, mentions), *(Mention(x.name, line) for x in products)}
