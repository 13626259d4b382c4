"""Lists all of a model's attention, from its modules' classes, their code and what an example showed."""

from collections.abc import Iterable

import torch
from torch import nn

from .._sinks import is_converted, settings_of
from .._trace.softmaxes import has_attention_name
from .._trace.stack import Line
from .apply import Integration
from .example_run import Classes, ExampleRun, Finding, Findings
from .heads import has_builtin_sinks, stated_heads
from .names import graph_attends
from .question import Doubt
from .reading import Reading

# This attribute of a module names classes that look like attention, and in which an example found none.
CLEARED = "_quiet_cleared"
_GRAPH = "attends in an fx, exported or TorchScript graph: convert the model that it was made from"
_STAYS_ORDINARY = "would stay ordinary softmax: call quiet_attention or apply_sink there"
_WRITTEN_OUT = "may have attention that is written out"
# A class that is named as attention accounts for its name by one of these: it is quiet, or it is a gate.
_ACCOUNTS = {"quiet_attention", "softmax1", "Softmax1", "apply_sink", "sigmoid", "Sigmoid"}


class Finder:
    """Its `found` has a finding for each module that is or may be attention. `cleared` is for `CLEARED`."""

    def __init__(self, model: nn.Module, integration: Integration, listed: Classes, example: ExampleRun):
        self.integration, self.listed, self.example = integration, listed, example
        self.modules = set(model.modules())
        self.found: Findings = {}
        self.accounted: set[nn.Module] = set()
        remembered = {name for module in self.modules for name in vars(module).get(CLEARED, ())}
        self.cleared = set() if example.modules else remembered
        # A layer that the example skipped is like another of its class that ran.
        self.twins = {(type(x), stated_heads(x)): finding for x, finding in example.found.items()}
        self.kin = {type(x): finding for x, finding in example.found.items()}
        self.ran_without_attention = {type(x) for x in example.modules if x not in example.found}
        # A block redirects the calls of its children too, and of those whose methods it calls directly.
        blocks = (x for x in self.modules if isinstance(x, listed) or is_converted(x) or x in example.found)
        self.in_block = {x for block in filter(integration.is_block, blocks) for x in block.modules()}
        for module in reversed(list(model.modules())):  # Children come before their parents.
            if (finding := self.judge(module)) is not None:
                self.found[module] = finding
                self.accounted.add(module)

    def judge(self, module: nn.Module) -> Finding | None:
        """The module's finding, or None if it does not attend."""
        if not self.integration.is_block(module):
            return Finding(problem=self.integration.refusal(module))
        if isinstance(module, (torch.fx.GraphModule, torch.jit.ScriptModule)) and graph_attends(module):
            return Finding(problem=_GRAPH)
        seen = self.example.found.get(module)
        if is_converted(module):
            return seen or Finding()
        reading = Reading(module, self.modules, only_forward=self.integration.wrote(module))
        finding = self.judge_code(reading) if seen is None else self.judge_other_paths(reading, seen)
        if finding is not None and has_builtin_sinks(module) and not isinstance(module, self.listed):
            return Finding(problem="has sinks of its own, and conversion would add a second")
        return finding

    def judge_other_paths(self, reading: Reading, seen: Finding) -> Finding:
        """A converted block catches a softmax on a path that the example missed, but not an `exp`."""
        lines = reading.exp_lines() - self.example.modules[reading.module]
        return seen._replace(doubt=_doubtful(_WRITTEN_OUT, lines).doubt) if lines and not seen.doubt else seen

    def judge_code(self, reading: Reading) -> Finding | None:
        module, example = reading.module, self.example
        has_run, lines = module in example.modules, self.unexplained_lines(reading)
        twin = self.twins.get((type(module), stated_heads(module)))
        if twin is not None and (lines or type(module) not in self.ran_without_attention):
            return twin
        if lines and (alike := self.kin.get(type(module))) and not alike.doubt:
            return Finding(problem=alike.problem)  # Its number of heads differs, so the layout does not fit.
        if isinstance(module, self.listed):
            return self.judge_listed(reading)
        if module in self.in_block and self.is_covered(reading):
            return None
        if reading.kernel and reading.calls_sdpa:
            return _doubtful(f"may attend by {reading.kernel} in place of SDPA")
        if reading.kernel:
            return Finding(problem=f"can attend by {reading.kernel}, which {_STAYS_ORDINARY}")
        if lines:
            return _doubtful(_WRITTEN_OUT, lines)
        if reading.calls_sdpa:
            return Finding()
        if settings_of(module) is not None:  # An example found it once, and `where` left it out.
            return _doubtful("was not seen to attend")
        if reading.names & _ACCOUNTS:
            self.accounted.add(module)
        is_unexplained = has_attention_name(module) and self.accounted.isdisjoint(module.modules())
        if is_unexplained and reading.methods and not self.integration.wrote(module):
            if has_run or type(module) in self.ran_without_attention:
                self.cleared.add(type(module).__qualname__)
            elif type(module).__qualname__ not in self.cleared:
                return _doubtful("is named as attention, and its code does not show how it attends")
        return None

    def judge_listed(self, reading: Reading) -> Finding:
        """The user says that this is attention, and no example showed it."""
        inside = list(reading.module.modules())
        calls_sdpa = any(Reading(x, self.modules).calls_sdpa for x in inside)
        if calls_sdpa or any(x in self.found for x in inside):
            return Finding()
        if reading.module in self.example.modules:
            return Finding(problem="is in blocks, but on the example it called neither softmax nor SDPA")
        return _doubtful("is in blocks and shows no call of SDPA, so it needs an example")

    def is_covered(self, reading: Reading) -> bool:
        """Whether the block around this module redirects its attention."""
        around = (x for x in self.modules if isinstance(x, self.listed) or is_converted(x))
        if reading.calls_sdpa and any(reading.module in x.modules() for x in around):
            return True
        ran = {code for lines in self.example.modules.values() for code, _ in lines}
        is_called_directly = any(x.line[0] in ran for x in reading.mentions)
        return is_called_directly and reading.module not in self.example.modules

    def unexplained_lines(self, reading: Reading) -> set[Line]:
        """The lines that may be written-out attention, less those that an example has explained."""
        module, name = reading.module, type(reading.module).__qualname__
        lines = reading.doubtful_lines()
        if self.integration.wrote(module) and not has_attention_name(module):
            lines = reading.softmax_lines(products=2, sums=False)
        if lines and self.example.modules:
            self.cleared.add(name)
        elif name in self.cleared:
            return set()
        if module in self.example.modules:  # It ran, so only a whole attention on another path is in doubt.
            return reading.softmax_lines(products=2, sums=False) - self.example.modules[module]
        return lines - self.example.harmless_lines


def _doubtful(what: str, lines: Iterable[Line] = ()) -> Finding:
    return Finding(doubt=Doubt(what, min(lines, key=lambda x: (x[0].co_filename, x[1]), default=None)))
