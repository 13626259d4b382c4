"""Giving a model the conversion that a record describes."""

import contextlib
import copy
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal, TypeVar, overload

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..._convert.apply import Plan, all_or_nothing, apply
from ..._convert.convert import convert_model
from ..._convert.heads import has_builtin_sinks
from ..._convert.request import Request
from ..._sinks import LearnedSinks, holds_converted, settings_of
from .. import _models
from .._absorb.record import rebuild
from .._absorb.stored import is_absorbed
from . import checks, record
from .integration import HUGGING_FACE
from .record import Record

_Model = TypeVar("_Model", bound=nn.Module)
_Path = str | os.PathLike[str]
_building: ContextVar[bool] = ContextVar("whether a model with a record is being built", default=False)


@overload
def from_pretrained(
    auto_class: type[_Model], name_or_path: _Path, *, output_loading_info: Literal[True], **kwargs: Any
) -> tuple[_Model, dict[str, Any]]: ...
@overload
def from_pretrained(
    auto_class: type[_Model], name_or_path: _Path, *, output_loading_info: Literal[False] = ..., **kwargs: Any
) -> _Model: ...
@overload
def from_pretrained(auto_class: type, name_or_path: _Path, **kwargs: Any) -> Any: ...
def from_pretrained(auto_class: Any, name_or_path: _Path, **kwargs: Any) -> Any:
    """`auto_class.from_pretrained(name_or_path, **kwargs)`, which raises unless the model comes back quiet.

    Once `quiet_attention.hf` is imported, the class's own `from_pretrained` restores a model just as well.

    Args:
        auto_class: An auto class, such as `AutoModelForCausalLM`, or a model class.
        name_or_path: A folder or a Hub name.
        **kwargs: For `auto_class.from_pretrained`.

    Returns:
        The model, with the sinks, back ends and `where` selection that it was saved with.

    Example:
        >>> import tempfile, quiet_attention as qa
        >>> from transformers import GPT2Config, GPT2Model
        >>> config = GPT2Config(n_embd=4, n_layer=1, n_head=2)
        >>> model = qa.convert(GPT2Model(config), sink=1.0, learn_sink=True)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save_pretrained(folder)
        ...     qa.hf.from_pretrained(GPT2Model, folder).h[0].attn.sinks.weight.tolist()
        [1.0, 1.0]
    """
    if not (isinstance(auto_class, type) and hasattr(auto_class, "from_pretrained")):
        raise TypeError(f"auto_class must be a class such as AutoModelForCausalLM, got {auto_class!r}")
    if "attn_implementation" in kwargs:
        raise ValueError(f"attn_implementation cannot be chosen here, got {kwargs['attn_implementation']!r}")
    loaded = auto_class.from_pretrained(name_or_path, **kwargs)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if any(map(settings_of, model.modules())):
        return loaded
    if {has_builtin_sinks(x) for x in model.modules() if _models.uses_interface(x)} != {True}:
        raise ValueError(
            f"name_or_path must be a converted model, got {str(name_or_path)!r}, whose config lacks "
            f"{record.KEY!r}: load a stock model as usual, and convert it"
        )
    # Every layer has sinks of its own, so the converted model was saved as a stock one.
    convert_model(model, HUGGING_FACE, Request())
    return loaded


def class_to_build(cls: type, config: object) -> type:
    """`cls`, or if the config holds a record, a subclass whose `__init__` also converts the model."""
    if not isinstance(config, PreTrainedConfig) or _building.get():
        return cls
    return _converting_subclass(cls) if any(record.KEY in vars(x) for x in record.configs(config)) else cls


@functools.cache
def _converting_subclass(cls: type[PreTrainedModel]) -> type[PreTrainedModel]:
    """Loaders discard weights that have no place in the model, so it needs its sinks once it is built.

    The subclass serves only to run this `__init__`, which first turns the model back into a `cls`.
    """

    def init(self: PreTrainedModel, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
        self.__class__ = cls
        config = copy.deepcopy(config)  # It may belong to a running model.
        for part in record.configs(config):
            if record.KEY in vars(part):
                saved = record.read(vars(part)[record.KEY])
                part._attn_implementation_internal = saved.implementation or "eager"
        # The models inside this one share its config. They are built stock, and converted with the whole.
        token = _building.set(True)
        try:
            cls.__init__(self, config, *args, **kwargs)
        finally:
            _building.reset(token)
        restore_new(self, record.in_configs(self))

    return type(cls.__name__, (cls,), {"__init__": init, "__module__": cls.__module__})


def restore_new(model: nn.Module, stored: dict[nn.Module, Any]) -> None:
    """Convert a model that has just been built from a config, and note which file that config names."""
    restore(model, {part: record.read(x) for part, x in stored.items()})
    for name in {x["weights"] for x in stored.values() if "weights" in x}:
        vars(model)[checks.EXPECTED_FILE] = name


def restore(model: nn.Module, records: dict[nn.Module, Record]) -> None:
    """Convert each part of the model as its record says. A record that does not fit changes nothing."""
    plans = dict(pair for part, saved in records.items() for pair in _match_plans(part, saved))
    with all_or_nothing(model):
        try:
            apply(model, plans, HUGGING_FACE)
        except ValueError as error:
            raise ValueError(f"the saved {record.KEY}.modules does not fit the model: {error}") from error
        for part, saved in records.items():
            if saved.absorbed is not None and not is_absorbed(part):
                rebuild(part, saved.absorbed)
                HUGGING_FACE.install(model)  # This writes the prefix into the configs' records.


def _match_plans(model: nn.Module, saved: Record) -> list[tuple[nn.Module, Plan]]:
    """Pair each module with its saved plan. Plans may be left over, since a part of a model can be loaded."""
    modules = record.named_modules(model)
    fitted = {name: (modules[name], plan) for name, plan in saved.modules.items() if name in modules}
    classes = {record.class_name(module) for module, _ in fitted.values()} if saved.version > 1 else set()
    unknown = [name for name, x in modules.items() if name not in fitted and record.needs_entry(x, classes)]
    if unknown or not fitted:
        raise ValueError(
            f"the saved {record.KEY}.modules does not say how {(unknown or ['any module'])[0]} of "
            f"{type(model).__name__} was converted: use the class and the sizes that it was saved with. To "
            f"build another model from a converted model's config, `del config.{record.KEY}` and convert the "
            "new model"
        )
    return list(fitted.values())


def restore_or_check(model: nn.Module, saved: Record, source: str, *, may_convert: bool) -> None:
    """Before an adapter or a checkpoint is loaded: convert a stock model, or check a converted one."""
    if holds_converted(model):
        if problem := checks.difference(model, saved):
            raise ValueError(
                f"{source} is of a model that was converted differently: {problem}. Convert this one in the "
                "same way, or pass the stock model"
            )
        return
    # Some architectures pick the class of their attention by the implementation.
    implementation, modules = record.stock_implementation(model), record.named_modules(model)
    has_blocks = any(HUGGING_FACE.is_block(modules[x]) for x in saved.modules if x in modules)
    if has_blocks and saved.implementation not in (None, implementation):
        raise ValueError(
            f"{source} is of a quiet model that ran with attn_implementation={saved.implementation!r}, "
            f"got a model with {implementation!r}: load the model with that argument"
        )
    if not may_convert:
        verb = "convert" if saved.absorbed is None else "absorb"
        problem = checks.difference(model, saved)
        raise ValueError(
            f"{source} is of a quiet model ({problem}), but this {type(model).__name__} "
            f"cannot be converted this late: {verb} it in the same way as soon as it is built"
        )
    restore(model, {model: saved})


@contextlib.contextmanager
def keeping_sinks(model: nn.Module) -> Iterator[None]:
    """A context for the initialiser that runs after loading, which knows nothing of learned sinks.

    Those that were loaded keep their values, and those that the checkpoint lacked get their start.
    """
    sinks = [x for x in model.modules() if isinstance(x, LearnedSinks)]
    loaded = {x: x.weight.detach().clone() for x in sinks if not x.weight.is_meta}
    yield
    for module in set(sinks) - loaded.keys():
        module.reset_parameters()
    for module, values in loaded.items():  # This comes last, since a missing weight may be tied to these.
        module.weight.detach().copy_(values)
