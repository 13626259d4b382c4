"""The checks that a model and the weights that it is given belong to the same conversion."""

import math
import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ..._convert.heads import has_builtin_sinks
from ..._sinks import settings_of
from . import marks, record
from .record import Record

# A model has this attribute from being built until its weights load, if its config names a marked file.
EXPECTED_FILE = "_quiet_promised_weights"
_OUR_WEIGHTS = re.compile(r"(?P<owner>.*)\.(sinks\.weight|(?P<absorbed>sink_keys)\.\w+)")
_ABSORBED = f"{record.KEY}.absorbed"


def difference(model: nn.Module, saved: Record | None) -> str | None:
    """The first way in which the model's conversion differs from a record. A stock model's record is None."""
    own, modules = record.describe(model), record.named_modules(model)
    if saved is not None and modules.keys().isdisjoint(saved.modules):
        return f"it had {next(iter(saved.modules))}, which is not here"
    theirs, ours = _in_words(saved), _in_words(record.read(own) if own else None)
    for name in (_ABSORBED, *modules):
        default = "none" if name == _ABSORBED else "ordinary attention"
        had, has = theirs.get(name, default), ours.get(name, default)
        if had != has and not has_builtin_sinks(modules.get(name, model)):  # Such a module takes no other.
            return f"{name or 'the model'} had {had}, and here has {has}"
    return None


def _in_words(saved: Record | None) -> dict[str, str]:
    """What each quiet module computes. Its back end and the start of its learned sinks do not matter."""
    if saved is None:
        return {}
    words = {}
    if (absorbed := saved.absorbed) is not None:
        words[_ABSORBED] = f"the prefix {absorbed.get('prefix')} with window={absorbed.get('window')}"
    for name, (settings, learned_heads) in saved.modules.items():
        sink = settings.sink.tolist() if isinstance(settings.sink, Tensor) else settings.sink
        if not settings.left_out and (learned_heads or sink != -math.inf):
            words[name] = "learned sinks" if learned_heads else f"sink={sink}"
            if bias := (settings.softmax or {}).get("bias"):
                words[name] += f" with a bias {bias}"
    return words


def check_labels(model: nn.Module, labels: list[dict[str, Any]]) -> None:
    """Raise unless the model is converted as the labels of the weights that it is about to get say."""
    own_type = getattr(vars(model).get("config"), "model_type", None)
    for index, label in enumerate(labels):
        if index and label["parts"] == labels[index - 1]["parts"]:
            continue  # The shards of one save all hold the same records.
        # The model may be one tower of the model that was saved.
        parts = [x for x in label["parts"] if x["model_type"] == own_type] or label["parts"][:1]
        problems = [difference(model, x["record"] and record.read(x["record"])) for x in parts]
        if all(problems):
            raise ValueError(
                f"{label['file']} is of a model that was converted differently: {problems[0]}. "
                "Use the config that was saved with them, or convert this model in the same way"
            )


def check_marked(model: nn.Module, keys: Iterable[str], folder: Any) -> None:
    """Raise if the model's config was saved with marked weights, and these have no label."""
    if (name := vars(model).pop(EXPECTED_FILE, None)) is not None and not any(map(marks.is_label, keys)):
        raise ValueError(
            f"the config in {folder} was saved with the quiet weights {name}, but those that were read are "
            "not marked as quiet. If they are another variant, pass their own config. If another program "
            f"wrote them from the quiet model, delete {record.KEY}.weights from the config. Otherwise the "
            "save was interrupted: save again"
        )


def check_keys(model: nn.Module, missing: set[str], unexpected: set[str]) -> None:
    """Raise if learned sinks or absorbed keys were missing or left over. Unmarked weights rely on this."""
    recorded = {module for part in record.in_configs(model) for module in part.modules()}
    modules = record.named_modules(model)
    for key in sorted(missing | unexpected):
        if (found := _OUR_WEIGHTS.fullmatch(key)) is None:
            continue
        name = record.plain_name(model, found["owner"])
        if (module := modules.get(name)) is None:
            continue
        if module in recorded and settings_of(module) is not None:
            path = ".absorbed" if found["absorbed"] else f".modules[{name!r}].learned_heads"
            if key in missing:
                raise record.damaged(path, f"promises {key}, which the weights lack")
            raise record.damaged(path, f"is not set, but the weights hold {key}")
        is_attention = record.needs_entry(module, set()) or "attention" in type(module).__name__.lower()
        if key in unexpected and is_attention and settings_of(module) is None:
            raise ValueError(
                f"the weights hold {key}, but the config is that of a stock model, which would run ordinary "
                "softmax: pass the config that was saved with them, or none"
            )
