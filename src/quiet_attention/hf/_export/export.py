"""`export`: a checkpoint that stock transformers and inference servers read without this library."""

import copy
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import GraniteSWAForCausalLM, PreTrainedModel

from ..._convert.heads import has_builtin_sinks
from ..._sinks import holds_converted, is_converted
from .._absorb.stored import is_absorbed
from .._storage import record
from . import folder, granite_swa, stock
from . import runtimes as _runtimes
from . import tokenizer as _tokenizer


def export(
    model: PreTrainedModel,
    path: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    runtimes: Collection[str] = ("transformers", "vllm", "llama.cpp"),
    max_shard_size: int | str = "5GB",
) -> None:
    """Write a converted language model as a checkpoint that keeps its sinks and needs no library.

    Llama, Mistral, Qwen2, Phi-3 and Granite models become transformers' `granite_swa`. A model whose sinks
    are its own, such as gpt-oss or the result of `to_sink_model`, stays what it is. Nothing is written
    until the stock model has given the same logits on a probe.

    Args:
        model: The model, with its language-modelling head. It is not changed.
        path: A folder that is new or empty.
        tokenizer: Saved beside the model. The default is the one at the place the model was loaded from.
        runtimes: Those that you will run the checkpoint in. It must be right in each of them.
        max_shard_size: The most bytes in one file of weights, as for `save_pretrained`.

    Raises:
        ValueError: If no stock architecture computes the same function, if one of `runtimes` is known to
            get it wrong, or if the model no longer fits the default tokenizer. Nothing is written.
        FileExistsError: If `path` is a file, or a folder with something in it.

    >>> import tempfile, transformers, quiet_attention as qa
    >>> sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    >>> model = qa.convert(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes)))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     qa.hf.export(model, folder)
    ...     transformers.AutoConfig.from_pretrained(folder).architectures
    ['GraniteSWAForCausalLM']
    """
    stock.check_is_model("model", model)
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a str or a path, got {path!r}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must be a transformers tokenizer, got {tokenizer!r}")
    _runtimes.check_names(runtimes)
    folder.check_empty(Path(path))
    try:
        twin = _stock_twin(model)
        stock.check_same_function(model, twin)
        if tokenizer is None and model.name_or_path:
            tokenizer = _tokenizer.original_of(model)
        _runtimes.check(runtimes, twin.config, tokenizer)
    except ValueError as error:
        raise ValueError(f"{type(model).__name__} cannot be exported: {error}") from None
    with folder.drafting(Path(path)) as draft:
        twin.save_pretrained(draft, max_shard_size=max_shard_size)
        if tokenizer is not None:
            _tokenizer.save(tokenizer, draft, twin.config)


def _stock_twin(model: Any) -> Any:
    """The stock model that would be loaded from the export. It shares the tensors of `model`."""
    if is_absorbed(model):
        raise ValueError(
            "it has absorbed a prefix, and no stock architecture holds keys outside its input. "
            "quiet_attention.hf.to_sink_model(model, batches) makes a close approximation that can be "
            "exported. To keep it exact, use save_pretrained, or export to ONNX"
        )
    stock.check_weights_are_plain(model)
    if any(has_builtin_sinks(module) for module in model.modules()):
        return stock.build(type(model), _own_config(model), model.state_dict(), model)
    granite_swa.check_family(model)
    if not holds_converted(model):
        raise ValueError("it has not been converted. Call convert(model), or save it as it is")
    return stock.build(GraniteSWAForCausalLM, *granite_swa.rewrite(model), model)


def _own_config(model: Any) -> dict[str, Any]:
    """The config of a model that was built with sinks, less this library's record."""
    for name, module in model.named_modules():
        if is_converted(module) and not has_builtin_sinks(module):
            raise ValueError(f"{name} was given a sink, and the stock model has none there")
    config = copy.deepcopy(model.config)
    record.erase(config)
    if config.model_type == "granite_swa":
        config.update(granite_swa.window_settings(config, granite_swa.layer_windows(config)))
    return dict(config.to_dict())
