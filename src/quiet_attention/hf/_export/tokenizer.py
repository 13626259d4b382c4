"""The tokenizer that goes beside an exported model."""

import copy
import json
import shutil
import warnings
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from .._models import find_tokenizer


def original_of(model: Any) -> Any:
    """The tokenizer where the model came from, unless the model shows that it has been changed since."""
    if (tokenizer := find_tokenizer(model.name_or_path)) is None:
        problem = f"the export has no tokenizer, as none could be loaded from {model.name_or_path!r}"
        return warnings.warn(f"{problem}. Pass tokenizer=", stacklevel=3)
    saved, _ = PreTrainedConfig.get_config_dict(model.name_or_path)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    from_tokenizer = {"vocab_size": len(tokenizer), **ends}
    for name, expected in from_tokenizer.items():
        now = getattr(model.config, name, None)
        if name in saved and now not in (saved[name], expected, [expected], None):
            raise ValueError(
                f"its {name} was {saved[name]} in {model.name_or_path!r} and is now {now}, so the tokenizer "
                "there is out of date. Pass yours as tokenizer="
            )
    return tokenizer


def save(tokenizer: Any, folder: Path, config: Any) -> None:
    """Save the tokenizer for a model with this config, with what llama.cpp reads and transformers drops."""
    settings: dict[str, Any] = {}
    if getattr(config, "add_bos_token", None) is False:  # `to_sink_model` sets this.
        tokenizer = _without_start_token(tokenizer)
        settings["add_bos_token"] = False
    tokenizer.save_pretrained(folder)
    if original := _sentencepiece_file(tokenizer):
        shutil.copyfile(original, folder / "tokenizer.model")
        added = tokenizer.added_tokens_decoder
        settings["added_tokens_decoder"] = {index: token.__getstate__() for index, token in added.items()}
    if settings:
        file = folder / "tokenizer_config.json"
        settings = json.loads(file.read_text(encoding="utf-8")) | settings
        file.write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _without_start_token(tokenizer: Any) -> Any:
    plain, special = (tokenizer.encode("a", add_special_tokens=x) for x in (False, True))
    if special[: len(plain)] == plain:
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    # Each setter rebuilds the tokenizer's template from both flags, which loading does not fill in.
    tokenizer.add_eos_token = special[-len(plain) :] != plain
    tokenizer.add_bos_token = False
    return tokenizer


def lacks_sentencepiece_file(tokenizer: Any) -> bool:
    return _is_sentencepiece(tokenizer) and not _sentencepiece_file(tokenizer)


def _is_sentencepiece(tokenizer: Any) -> bool:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return backend is not None and getattr(backend.model, "byte_fallback", False)


def _sentencepiece_file(tokenizer: Any) -> Path | None:
    """SentencePiece's own file, which alone holds the scores that llama.cpp merges by."""
    file = Path(getattr(tokenizer, "vocab_file", None) or "")
    return file if _is_sentencepiece(tokenizer) and file.suffix == ".model" and file.is_file() else None
