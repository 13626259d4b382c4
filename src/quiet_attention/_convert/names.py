"""Reads the names that a module's code uses, without running it and without its source file.

Names cannot prove that code is attention. They show that it calls SDPA, or that it has the parts of an
attention, which are a softmax and a product. `convert` then asks for an example.
"""

import contextlib
import dis
import functools
import itertools
import re
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._sinks import is_converted
from .._trace.stack import Line

# General libraries are not read. The few of their functions that attend are known by name.
_LIBRARY = re.compile(
    r"(torch|numpy|einops|einx|accelerate|peft|huggingface_hub|safetensors|(pytorch_)?lightning|quiet_attention)(\.|$)"
    r"|transformers\.(?!models\.|integrations\.(sdpa|flash|flex))|diffusers\.(utils|loaders|models\.modeling_utils)"
)
SDPA = re.compile("scaled_dot_product_attention|dispatch_attention_fn")  # diffusers calls it by the second.
KERNEL = re.compile(
    r"flex_attention|flash_attn\w*_func|_flash_attention_forward|memory_efficient_attention|sageattn\w*"
    r"|multi_head_attention_forward|varlen_attn|_scaled_dot_product_\w+"
)
SOFTMAX = re.compile(r"(?!.*(log|gumbel)).*softmax(2d)?", re.IGNORECASE)
MATMUL = re.compile("matmul|mm|bmm|addmm|baddbmm|einsum|tensordot|contract|dot|mv|inner")
SUM = re.compile("sum|vecdot|index_add_?|scatter_add_?")
_MOST_FUNCTIONS = 200  # A method that reaches more has wandered into some large library.
_WRAPPED = ("__wrapped__", "__func__", "__self__", "func", "args", "keywords", "fget", "_init_fn")


class Mention(NamedTuple):
    name: str
    line: Line


def matching(pattern: re.Pattern[str], mentions: Iterable[Mention]) -> list[Mention]:
    return [x for x in mentions if pattern.fullmatch(x.name)]


def is_library(module_name: str | None) -> bool:
    name = module_name or ""
    return bool(_LIBRARY.match(name)) or name.partition(".")[0] in sys.stdlib_module_names


def class_scopes(cls: type) -> Iterator[dict[str, Any]]:
    """The members of a class and of each base, less those that an override hides and does not call."""
    hidden: set[str] = set()
    for base in cls.__mro__:
        if not (is_library(base.__module__) or "_quiet_stock" in vars(base)):
            members = {name: x for name, x in vars(base).items() if name not in hidden}
            hidden |= {name for name, x in members.items() if not any(name in c.co_names for c in codes(x))}
            yield members


def codes(member: Any) -> Iterator[CodeType]:
    """The code of a function under its decorators, and that of every function inside it."""
    if isinstance(member, CodeType):
        yield member
        for constant in member.co_consts:
            yield from codes(constant) if isinstance(constant, CodeType) else ()
    elif isinstance(member, (staticmethod, classmethod)):
        yield from codes(member.__func__)
    elif isinstance(member, FunctionType):
        yield from codes(vars(member).get("__wrapped__", member.__code__))


def _operations(source: str) -> set[tuple[int, int | None]]:
    return {(x.opcode, x.arg) for x in dis.get_instructions(compile(source, "", "exec"))}


_AT_SIGN = _operations("a @ b; a @= b") - _operations("a + b; a += b")  # Each Python spells it differently.


@functools.lru_cache(2**14)
def _names(code: CodeType) -> list[tuple[str, int]]:
    """The globals and attributes that the code reads, each with its line. `getattr` may read any string."""
    starts, line, was_string = dict(dis.findlinestarts(code)), code.co_firstlineno, False
    names: list[tuple[str, int]] = []
    for x in dis.get_instructions(code):
        line = starts.get(x.offset) or line
        is_builtin_sum = x.argval == "sum" and x.opname == "LOAD_GLOBAL"
        is_read = x.opcode in dis.hasname and "STORE" not in x.opname and not is_builtin_sum
        is_string = x.opcode in dis.hasconst and isinstance(x.argval, str) and "getattr" in code.co_names
        if x.opname == "COMPARE_OP" and was_string:  # A string that is compared is a value, and no name.
            names.pop()
        elif (x.opcode, x.arg) in _AT_SIGN:
            names.append(("matmul", line))
        elif x.opname == "IMPORT_NAME":
            names.append((f"import {x.argval}", line))
        elif is_read or is_string:
            names.append((x.argval, line))
        was_string = is_string
    return names


class Reach:
    """All that one function mentions, with the functions and plain objects that it names or holds.

    A name is looked up in the function's globals, and in every object that has been met so far. The modules
    in `registered` are not entered, since each is read for itself.
    """

    def __init__(self, function: Any, module: nn.Module, registered: Container[nn.Module]) -> None:
        self.mentions: set[Mention] = set()
        self.children: dict[nn.Module, Line] = {}  # The registered modules that it names.
        self._registered, self._seen = registered, {id(module): module}
        self._scopes: list[Mapping[str, Any]] = [vars(module), module._modules, *class_scopes(type(module))]
        self._functions: list[FunctionType] = []
        self._visit(function, (Reach.__init__.__code__, 0))
        for found in itertools.islice(self._functions, _MOST_FUNCTIONS):  # The list grows, nearest first.
            self._read(found.__code__, found.__globals__)

    def _visit(self, obj: Any, line: Line) -> None:
        if obj is None or isinstance(obj, (str, int, float, Tensor)):
            return
        if callable(obj) and line[1] and not isinstance(obj, type):
            name = type(obj).__name__ if isinstance(obj, nn.Module) else getattr(obj, "__name__", "")
            self.mentions.add(Mention(str(name), line))
            if SDPA.fullmatch(str(name)) or KERNEL.fullmatch(str(name)):
                return
        if id(obj) in self._seen:
            return
        self._seen[id(obj)] = obj
        if isinstance(obj, nn.Module) and obj in self._registered:
            self.children[obj] = line
        elif isinstance(obj, torch.jit.ScriptFunction) and graph_attends(obj):
            self.mentions.add(Mention("_scaled_dot_product_in_torchscript", line))
        elif isinstance(obj, nn.MultiheadAttention) and not is_converted(obj):
            self.mentions.add(Mention("multi_head_attention_forward", line))
        else:
            for held in self._open(obj):
                self._visit(held, line)
            if isinstance(obj, FunctionType) and not is_library(obj.__globals__.get("__name__")):
                self._functions.append(obj)

    def _open(self, obj: Any) -> Iterator[Any]:
        """Let later names find an object's members, and yield what may run when it is called or indexed."""
        if isinstance(obj, (list, tuple, set, dict)):
            yield from dict.values(obj) if isinstance(obj, dict) else obj
        elif isinstance(obj, ModuleType):
            self._scopes += [] if is_library(obj.__name__) else [vars(obj)]
        elif isinstance(obj, FunctionType):
            yield from (vars(obj).get("__wrapped__"), obj.__defaults__, obj.__kwdefaults__)
            for cell in obj.__closure__ or ():
                with contextlib.suppress(ValueError):  # The variable was never set.
                    yield cell.cell_contents
        elif not (isinstance(obj, type) and issubclass(obj, nn.Module)):
            cls = obj if isinstance(obj, type) else type(obj)
            scopes = list(class_scopes(cls))
            self._scopes += scopes if cls is obj else [*scopes, getattr(obj, "__dict__", {})]
            yield from (scope.get(name) for scope in scopes for name in ("__call__", "forward"))
            if isinstance(obj, nn.Module):
                yield from obj.children()
            elif cls is not obj and (callable(obj) or hasattr(cls, "__get__")):
                yield from (getattr(obj, name, None) for name in _WRAPPED)

    def _read(self, code: CodeType, scope: dict[str, Any]) -> None:
        for name, number in _names(code):
            found = [x[name] for x in (scope, *self._scopes) if name in x]
            if name.startswith("import "):
                found = [sys.modules.get(x + name[7:]) for x in ("", f"{scope.get('__package__')}.")]
            elif "getattr" in code.co_names:  # A stored string may be a name too.
                for stored in [x for x in found if isinstance(x, str)]:
                    found += [x[stored] for x in (scope, *self._scopes) if stored in x]
                    self.mentions.add(Mention(stored, (code, number)))
            if not found or hasattr(Tensor, name):  # Otherwise it counts as what it stands for.
                self.mentions.add(Mention(name, (code, number)))
            for obj in found:
                self._visit(obj, (code, number))
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._read(constant, scope)


def graph_attends(holder: Any) -> bool:
    """Whether an fx or TorchScript graph has attention's parts."""
    try:
        text = str(holder.graph)
    except RuntimeError:  # A traced module that never ran has no graph.
        return False
    has_kernel = re.search("scaled_dot_product|multi_head_attention|transformer_encoder_layer", text)
    return bool(has_kernel or (re.search(r"\b_?softmax\b", text) and re.search("matmul|bmm|einsum", text)))
