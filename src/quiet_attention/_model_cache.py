"""The caches of all of a model's `QuietAttention` modules, which `decoding` gives to one thread."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ._cache import KVCache, check_rows
from ._core import compat
from ._core.host_cache import read_on_host


class _Thread(threading.local):
    def __init__(self) -> None:
        self.caches: list[ModelCache] = []
        self.steps: dict[int, object] = {}  # For a module's id, the call of the model in which it last ran.


this_thread = _Thread()


def model_cache_of(module: nn.Module) -> "ModelCache | None":
    """The cache of the `with decoding(...)` that this thread is in, if that holds the module."""
    for cache in this_thread.caches:
        if module in cache._names:
            return cache
    return None


class _Memory(NamedTuple):
    """What a cross-attention keeps. Every tensor has the batch's rows first."""

    given: list[Any]  # The first call's key, value and padding.
    reordered: list[Any]  # The same after every `reorder`, and then the projected keys and values.


class ModelCache:
    """A cache for each attention of a model. It has the members of a `KVCache`, which act on all of them."""

    def __init__(self, names: dict[nn.Module, str], attentions: list[nn.Module]) -> None:
        self._names, self._memories = names, dict[nn.Module, _Memory]()
        self._caches = {module: KVCache() for module in attentions}

    @property
    def length(self) -> int:
        """The number of tokens that the model has seen, padding included."""
        return min([cache.length for cache in self._used()] or [0])

    def reorder(self, indices: Tensor | Sequence[int]) -> None:
        """Keep these rows of the batch, in this order. A row may be picked more than once, as for beams."""
        compat.break_graph()
        for cache in self._used():
            cache.reorder(indices)
        for module, (given, reordered) in self._memories.items():
            rows = check_rows(indices, reordered[0])
            picked = [None if x is None else x.index_select(0, rows) for x in reordered]
            self._memories[module] = _Memory(given, picked)

    def crop(self, length: int) -> None:
        """Go back to the first `length` tokens. With a window, only the last 16 are sure to be removable."""
        for cache in self._used() or [KVCache()]:
            cache._check_crop(length)
        for cache in self._used():
            cache.crop(length)

    def reset(self) -> None:
        """Forget every token and the memory, to start again with any batch."""
        for cache in self._caches.values():
            cache.reset()
        self._memories.clear()

    def __repr__(self) -> str:
        return f"ModelCache(length={self.length})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("the cache of decoding cannot be copied or pickled: reorder or crop it")

    def _used(self) -> list[KVCache]:
        return [cache for cache in self._caches.values() if cache._owner is not None]

    def _for_self_attention(self, module: nn.Module, new: int, is_causal: bool) -> KVCache:
        cache, name = self._caches[module], self._names[module]
        if not is_causal and new > 1:
            raise ValueError(
                f"{name} must be causal to decode, got {new} tokens with neither a mask nor is_causal. "
                "Run an encoder outside the model that you give to decoding"
            )
        if _runs_again(id(module)):
            raise ValueError(
                f"{name} runs more than once in a call of the model, so one cache cannot serve it: "
                "pass a KVCache for each of its calls, as cache="
            )
        for other in self._used():
            if other.length != cache.length and other.length != cache.length + new:
                raise ValueError(
                    f"{name} has seen {cache.length} tokens and another layer {other.length}, as after a "
                    "step that failed or skipped a layer: crop the cache to its length, or reset it"
                )
        return cache

    def _for_cross_attention(
        self, module: nn.Module, inputs: list[Any], project: Callable[[], Sequence[Tensor]]
    ) -> list[Any]:
        """The padding, keys and values of the memory. `inputs` are this call's key, value and padding."""
        if module not in self._memories:
            given = [None if x is None else x.detach().clone() for x in inputs]
            self._memories[module] = _Memory(given, [*given, *(x.contiguous() for x in project())])
            return self._memories[module].reordered[2:]
        given, reordered = self._memories[module]
        arguments = "key", "value", "key_padding_mask"
        for argument, x, *known in zip(arguments, inputs, given, reordered[:3], strict=True):
            if x is not None and not _is_among(x, known, f"{self._names[module]} {argument}"):
                raise ValueError(
                    f"{argument} of {self._names[module]} must be the memory's from the first step, or the "
                    "query itself, got another. For a new memory, reset the cache. For self-attention whose "
                    "query and key differ, pass a KVCache as cache="
                )
        return reordered[2:]


def _is_among(tensor: Tensor, known: list[Tensor | None], name: str) -> bool:
    """Whether the tensor equals one of these. Where the host may not read them, the device asserts it."""
    alike = [x for x in known if x is not None and x.shape == tensor.shape]
    if not alike:
        return False
    found = read_on_host(name, lambda: any(torch.equal(tensor, x) for x in alike[::-1]), tensor, *alike)
    if found is None:
        equal = torch.stack([(tensor == x).all() for x in alike]).any()
        compat.assert_in_graph(equal, f"{name} must be the memory's from the first step")
    return found is not False


@compat.run_while_compiling
def _runs_again(module: int) -> bool:
    """Whether the module with this id has attended already in this call of the model, or in this graph."""
    names = next(x._names for x in this_thread.caches if module in map(id, x._caches))
    calls = (call.frame for call in compat.running_modules() if call.module in names)
    before, now = this_thread.steps.get(module), compat.running_trace() or next(calls, object())
    # The answer stays True, since after an error the compiler tries again in smaller graphs.
    this_thread.steps[module] = True if before is now or before is True else now
    return this_thread.steps[module] is True
