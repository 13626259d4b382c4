"""The patches that only absorbed models need: generation, caches, soft prompts, loading and exporting."""

from typing import Any

from transformers import Cache

from ..._core.patching import patch
from . import cache as _cache
from . import hooks
from .placement import SOFT
from .stored import absorbed_of, without_prefix

_CACHES = "transformers.cache_utils"
_BATCHING = "transformers.generation.continuous_batching.continuous_api"


@patch("transformers.generation.utils", "GenerationMixin._prepare_cache_for_generation")
def prepare_cache(original: Any, self: Any, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
    """Bound the cache to an absorbed model's window, before assisted generation tells it to keep its past."""
    result = original()
    if (absorbed := absorbed_of(self)) is not None and absorbed.window is not None:
        cache: Any = model_kwargs.get("cache", model_kwargs.get("past_key_values"))
        _cache.limit_to_window(cache, absorbed.window)
        if generation_config.is_assistant and hasattr(cache, "activate_past_recording"):
            cache.activate_past_recording()
    return result


@patch(_BATCHING, "ContinuousBatchingManager.add_request")
def add_request(original: Any, self: Any, input_ids: Any) -> Any:
    """A paged cache cannot say which of its slots are the prefix's, so the prompt goes in without them."""
    if (absorbed := absorbed_of(self.model)) is None:
        return original()
    if not (text := without_prefix(absorbed, input_ids)):
        raise ValueError(f"input_ids must hold a token after the absorbed prefix, got {input_ids}")
    return original(input_ids=text)


# A cache remembers how each row began, and that must follow the rows when they are rearranged.


@patch(_CACHES, "Cache.reorder_cache")
def reorder_rows(original: Any, self: Any, beam_idx: Any) -> None:
    original()
    _cache.follow_rows(self, lambda x: x[beam_idx.to(x.device)])


@patch(_CACHES, "Cache.batch_select_indices")
def select_rows(original: Any, self: Any, indices: Any) -> None:
    original()
    _cache.follow_rows(self, lambda x: x[indices])


@patch(_CACHES, "Cache.batch_repeat_interleave")
def repeat_rows(original: Any, self: Any, repeats: int) -> None:
    original()
    _cache.follow_rows(self, lambda x: x.repeat_interleave(repeats, 0))


@patch("peft.peft_model", "PeftModel._adjust_prompt_learning_kwargs")
def count_soft_tokens(original: Any, self: Any, peft_config: Any, kwargs: dict[str, Any]) -> None:
    """An absorbed model looks for its prefix behind the soft prompt that peft puts in front of each row."""
    original()
    if absorbed_of(self) is not None:
        kwargs[SOFT] = peft_config.num_virtual_tokens


@patch("transformers.modeling_utils", "PreTrainedModel.from_pretrained")
def compute_prefix_states(original: Any) -> Any:
    """Format 2 lacks the prefix's final states, which are best computed before anyone quantizes the model."""
    loaded = original()
    hooks.complete(loaded[0] if isinstance(loaded, tuple) else loaded)
    return loaded


@patch("transformers.exporters.utils", "prepare_for_export")
def export_plain_cache(original: Any, model: Any, inputs: Any) -> Any:
    """The exporters make inputs of all of a cache's attributes, and a graph must take its tensors alone."""
    if (absorbed := absorbed_of(model)) is not None:
        for name, value in list(inputs.items()):
            if isinstance(value, Cache):
                inputs[name] = _cache.plain_copy(value, model.config, absorbed.window is not None)
    return original()
