"""transformers' `Trainer`: no weight decay on learned sinks, and no resuming without the conversion."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..._core.patching import patch
from ..._sinks import sink_parameters
from .._storage import adapters, loading, record

_TRAINER = "transformers.trainer"


@patch(_TRAINER, "Trainer.get_decay_parameter_names")
def exclude_sinks_from_decay(original: Any, model: Any) -> list[str]:
    sinks = set(sink_parameters(model))
    excluded = {name for name, parameter in model.named_parameters() if parameter in sinks}
    return [name for name in original() if name not in excluded]


@patch(_TRAINER, "Trainer.train")
def resume(original: Any, self: Any, resume_from_checkpoint: Any) -> Any:
    """The Trainer loads whichever weights fit, and a checkpoint of DeepSpeed's or FSDP's has no marks."""
    from transformers.trainer_utils import get_last_checkpoint

    checkpoint = resume_from_checkpoint
    if checkpoint is True:
        checkpoint = get_last_checkpoint(self.args.output_dir)
    if not checkpoint:
        return original()
    if self.model_init is None:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        # An optimizer or a wrapper such as FSDP would not know of the sinks that converting adds.
        is_untouched = self.optimizer is None and self.model_wrapped is self.model
        _match_checkpoint(model, checkpoint, may_convert=is_untouched)
        return original()

    def build(*args: Any, **kwargs: Any) -> Any:
        model = type(self).call_model_init(self, *args, **kwargs)
        _match_checkpoint(model, checkpoint, may_convert=True)
        return model

    self.call_model_init = build  # With `model_init`, `train` begins by building the model again.
    try:
        return original()
    finally:
        del self.call_model_init


def _match_checkpoint(model: nn.Module, checkpoint: str, *, may_convert: bool) -> None:
    """Convert a stock model as the checkpoint's config says, or check a converted one against it."""
    base, may_convert = adapters.base_of(model), may_convert and not hasattr(model, "peft_config")
    paths = (Path(checkpoint, adapters.FILE), Path(checkpoint, "config.json"))
    if (path := next(filter(Path.is_file, paths), None)) is None:
        return
    if (stored := adapters.remove_notice(json.loads(path.read_bytes())).get(record.KEY)) is not None:
        loading.restore_or_check(base, record.read(stored), "the checkpoint", may_convert=may_convert)
    elif record.to_save(record.describe(base)) is not None:
        raise ValueError(
            f"{path} is of a stock model, but this one is quiet: resume with the stock model, or load "
            "the checkpoint's weights, convert them, and start a new run"
        )


@patch(_TRAINER, "Trainer._load_optimizer_and_scheduler")
def load_optimizer(original: Any, self: Any) -> Any:
    """In a checkpoint of version 0.1.0, the sinks are in the optimizer's group with weight decay."""
    optimizer = getattr(self.optimizer, "optimizer", self.optimizer)  # accelerate wraps it.
    if not (sink_parameters(self.model) and isinstance(optimizer, torch.optim.Optimizer)):
        return original()
    with optimizer.register_load_state_dict_pre_hook(functools.partial(_regroup_sinks, self.model)):
        return original()


def _regroup_sinks(model: nn.Module, optimizer: Any, saved: dict[str, Any]) -> dict[str, Any] | None:
    """The saved state with the sinks moved to the group without decay, or None if they are there."""
    sinks = {parameter for parameter in sink_parameters(model) if parameter.requires_grad}
    groups = [group["params"] for group in optimizer.param_groups]
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    if not sinks or len(groups) != 2 or sizes != [len(groups[0]) + len(sinks), len(groups[1]) - len(sinks)]:
        return None
    # The state numbers the parameters group by group, each in the model's order.
    decayed = {*groups[0], *sinks}
    order = [x for x in model.parameters() if x in decayed] + [x for x in groups[1] if x not in sinks]
    index = dict(zip(order, (i for group in saved["param_groups"] for i in group["params"]), strict=True))
    pairs = zip(saved["param_groups"], groups, strict=True)
    return {**saved, "param_groups": [{**old, "params": [index[x] for x in new]} for old, new in pairs]}
