"""The runtimes that read an export, and what each is known to get wrong."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from .tokenizer import lacks_sentencepiece_file

# llama.cpp runs YaRN with these settings, whatever the checkpoint says.
_LLAMA_CPP_YARN: dict[str, Any] = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_LLAMA_CPP_YARN |= dict.fromkeys(("attention_factor", "mscale_all_dim"))


def _vllm_faults(config: Any, tokenizer: Any) -> Iterator[str]:
    if config.model_type != "granite_swa":
        return
    if config.hidden_act != "silu":
        yield f"would not load it, as it has only silu and not {config.hidden_act}"
    if (scaling := config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
        yield f"would not let the {scaling} rotary scaling follow the length of the text"


def _llama_cpp_faults(config: Any, tokenizer: Any) -> Iterator[str]:
    if lacks_sentencepiece_file(tokenizer):
        yield (
            "would split text into other tokens, as the tokenizer has lost its tokenizer.model "
            "(pass the tokenizer of the original checkpoint)"
        )
    if config.model_type != "granite_swa":
        return
    width = config.hidden_size // config.num_attention_heads
    if getattr(config, "head_dim", width) != width:
        yield f"would not load it, as it takes head_dim to be {width} and not {config.head_dim}"
    if config.hidden_act not in ("silu", "swish"):
        yield f"would run silu in place of {config.hidden_act}"
    if (scaling := config.rope_parameters["rope_type"]) not in ("default", "linear", "llama3", "yarn"):
        yield f"would drop the {scaling} rotary scaling"
    for name, assumed in _LLAMA_CPP_YARN.items():
        if scaling == "yarn" and (value := config.rope_parameters.get(name)) not in (None, assumed):
            yield f"would ignore YaRN's {name}={value}"
    if set(config.layer_rope_theta) != {config.rope_parameters["rope_theta"]}:
        yield "would ignore layer_rope_theta"


_FAULTS: dict[str, Callable[[Any, Any], Iterable[str]]] = {
    "transformers": lambda config, tokenizer: (),  # `check_same_function` has just run the model there.
    "vllm": _vllm_faults,
    "llama.cpp": _llama_cpp_faults,
}


def check_names(runtimes: object) -> None:
    if isinstance(runtimes, str) or not isinstance(runtimes, Collection):
        raise TypeError(f"runtimes must be a list of names, such as ['vllm'], got {runtimes!r}")
    if not runtimes or not all(name in list(_FAULTS) for name in runtimes):
        raise ValueError(f"runtimes must name one or more of {list(_FAULTS)}, got {runtimes!r}")


def check(runtimes: Collection[str], config: Any, tokenizer: Any) -> None:
    """Raise ValueError if one of these runtimes would get a stock model with this config wrong."""
    faults = {name: list(find_faults(config, tokenizer)) for name, find_faults in _FAULTS.items()}
    if reasons := [f"{name} {fault}" for name in runtimes for fault in faults[name]]:
        right = [name for name in faults if not faults[name]]
        raise ValueError(f"{'; '.join(reasons)}. To run it only where it is right, pass runtimes={right}")
