"""`convert` and `revert`: they check their arguments, and choose the integration for the model's library.

This is the top floor, and the only one that imports `hf`, which it does once a model needs it.
"""

import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from torch import nn

from ._convert.apply import Integration
from ._convert.convert import Where, convert_model, revert_model
from ._convert.request import Request
from ._core.checks import Backend, Sink, check_backend, check_flag, check_module
from ._core.patching import REPEAT, patch
from ._sinks import LearnedSinks, check_module_sink, is_converted
from ._trace.batches import Batch

_Model = TypeVar("_Model", bound=nn.Module)


class _Default(NamedTuple):
    """Shows a default in the signature, and tells an argument that was left out from an explicit one."""

    value: object

    def __repr__(self) -> str:
        return repr(self.value)


_ZERO: Any = _Default(0.0)
_FALSE: Any = _Default(False)
_AUTO: Any = _Default("auto")


def convert(
    model: _Model,
    *,
    example: Batch | None = None,
    sink: Sink | Literal["auto"] = _ZERO,
    learn_sink: bool = _FALSE,
    where: Where | None = None,
    blocks: Sequence[type[nn.Module]] = (),
    backend: Backend = _AUTO,
) -> _Model:
    """Make a model's attention quiet, in place, and return the model.

    Afterwards every attention in the model is quiet, or was left out by `where`. Parameters, hooks and the
    modules themselves stay the same objects. A second call changes only what it names.

    Args:
        model: The model, or any part of one.
        example: One batch: a tensor, a tuple of arguments or a dict of keywords. Attention that is written
            out as a softmax between two matmuls needs it. The model runs on it to find its attention, and
            again to verify the result.
        sink: The extra logit: a float, or a constant tensor (heads,). "auto" gives each head the highest
            sink that takes at most 1% of any query's weight on `example`, as a start for `learn_sink`.
        learn_sink: Give each module a trainable `sinks.weight`, (heads,), started at `sink`.
            These are new parameters, which an existing optimizer does not know.
        where: `where(name, module)` picks the modules to convert, and says that the others are to stay.
        blocks: Module classes that are attention, for where `convert` cannot know that.
        backend: As for `quiet_attention`.

    Raises:
        ValueError: If a module may or may not be attention, some attention cannot be converted, there is
            none, or an argument cannot take effect. The model is then unchanged.

    Example:
        >>> import torch
        >>> from quiet_attention import convert
        >>> class Attention(torch.nn.Module):
        ...     def forward(self, x, value):
        ...         return (x @ x.mT).softmax(-1) @ value
        >>> batch = torch.zeros(3, 4), torch.ones(3, 1)
        >>> model = convert(Attention(), example=batch)
        >>> model(*batch).flatten().tolist()  # three keys and the sink share the weight
        [0.75, 0.75, 0.75]
    """
    _check_arguments(model, where, blocks)
    request = _request(sink, learn_sink, backend, example is not None)
    convert_model(model, integration_for(model), request, example, where, tuple(blocks))
    return model


def revert(model: _Model) -> _Model:
    """Undo `convert`, in place, and return the model.

    The modules get their stock classes back, and learned sinks are discarded. Other weights stay as they
    are, so a model that was trained with its sinks will not compute what it learned to.

    Raises:
        ValueError: If nothing is converted, or something cannot be reverted. The model is then unchanged.

    Example:
        >>> import torch
        >>> from quiet_attention import convert, revert
        >>> attention = convert(torch.nn.MultiheadAttention(8, 2), learn_sink=True)
        >>> type(revert(attention)).__name__, "sinks.weight" in attention.state_dict()
        ('MultiheadAttention', False)
    """
    check_module("model", model)
    revert_model(model, integration_for(model))
    return model


def integration_for(model: nn.Module) -> Integration:
    """Hugging Face's integration if the model has a part of theirs. Importing it patches their libraries."""
    holders = (x for module in model.modules() for x in (module, vars(module).get("config")))
    packages = {base.__module__.partition(".")[0] for cls in set(map(type, holders)) for base in cls.__mro__}
    if packages.isdisjoint({"transformers", "diffusers", "peft"}):
        return Integration()
    from .hf._storage.integration import HUGGING_FACE

    return HUGGING_FACE


@patch("peft", "tuners.tuners_utils.BaseTuner.__init__")
@patch("transformers.trainer", "Trainer.__init__")
def _import_hf(original: Any, model: Any) -> Any:
    """Converting a plain PyTorch module does not import `hf`, but training and saving need its patches."""
    may_need = isinstance(model, nn.Module) and "quiet_attention.hf" not in sys.modules
    if not (may_need and any(is_converted(x) or isinstance(x, LearnedSinks) for x in model.modules())):
        return original()
    from . import hf  # noqa: F401

    return REPEAT


@patch("peft", "PeftModel.save_pretrained")
@patch("transformers.modeling_utils", "PreTrainedModel.save_pretrained")
@patch("diffusers.models.modeling_utils", "ModelMixin.save_pretrained")
def _import_hf_before_saving(original: Any, self: Any) -> Any:
    return _import_hf(original, self)


def _request(sink: Any, learn_sink: bool, backend: Backend, has_example: bool) -> Request:
    if learn_sink is not _FALSE:
        check_flag("learn_sink", learn_sink)
    if backend is not _AUTO:
        check_backend(backend)
    fits = isinstance(sink, str)
    if fits and sink != "auto":
        raise ValueError(f'sink must be a number, a tensor or "auto", got {sink!r}')
    if fits and not has_example:
        raise ValueError('sink="auto" needs a batch to fit the sinks on, got example=None')
    if fits and learn_sink is not True:
        raise ValueError(
            'sink="auto" needs learn_sink=True, since a state dict holds no fixed sink and could not be '
            "loaded again, got learn_sink=False. To keep the sinks fixed, freeze sink_parameters(model)"
        )
    sink = None if sink is _ZERO or fits else check_module_sink(sink, None)
    learns = None if learn_sink is _FALSE else learn_sink
    return Request(sink, fits, learns, None if backend is _AUTO else backend)


def _check_arguments(model: nn.Module, where: object, blocks: Any) -> None:
    check_module("model", model)
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of (name, module), got {where!r}")
    is_list = isinstance(blocks, (tuple, list))
    if not (is_list and all(isinstance(x, type) and issubclass(x, nn.Module) for x in blocks)):
        raise TypeError(f"blocks must be a tuple of nn.Module classes, such as (Attention,), got {blocks!r}")
    for block in blocks:
        if not any(isinstance(module, block) for module in model.modules()):
            raise ValueError(f"blocks lists {block.__name__}, but {type(model).__name__} has no such module")
