"""The masks of a converted model, and what is known of their structure without building or reading them.

A dense mask takes L x S memory, and reading it synchronizes with the device. transformers describes a mask by
a function of the query's and the key's index, so we work out the band, the padding and the packed documents
from that function. The model gets a lazy tensor that carries this structure. Our attention reads the
structure, and the dense mask is built only if other code uses the tensor.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from .._backends import onnx
from .._core import compat
from .._core.band import CAUSAL, FULL, Band
from .._core.position_bias import HIDDEN

_NEVER_SKIP = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


class Structure(NamedTuple):
    """A mask hides every key outside its band. If `exact` is set, the other fields say what else it hides."""

    band: Band = FULL
    exact: bool = False
    padding: Tensor | None = None  # (B, slots), False for padding, with the slots that a cache has dropped.
    key_padding: Tensor | None = None  # (B, 1, 1, S), the same for the keys that the layer has.
    # The offsets of the packed documents, on the CPU and with the rows end to end, and the greatest length.
    documents: tuple[Tensor, int] | None = None


class _LazyMask(Tensor):
    """A mask that is built when an operator first uses it. Operators return plain tensors."""

    __torch_function__: Any = compat.no_torch_function
    structure: Structure
    build: Callable[[], Tensor]

    @staticmethod
    def make(build: Callable[[], Tensor], structure: Structure, shape: Any, like: Tensor) -> "_LazyMask":
        with torch.inference_mode(False):  # A tensor that is made in inference mode has no version counter.
            mask = Tensor._make_wrapper_subclass(_LazyMask, shape, dtype=like.dtype, device=like.device)
        mask.build, mask.structure = build, structure
        return mask

    @functools.cached_property
    def dense(self) -> Tensor:
        with torch.inference_mode(False):
            return self.build().contiguous()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = compat.map_only(cls, lambda x: x.dense, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """With the next method, this lets torch.compile take the mask as an input, which builds it."""
        return ["dense"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: Any) -> "_LazyMask":
        dense = parts["dense"]
        mask = _LazyMask.make(lambda: dense, Structure(), dense.shape, dense)
        mask.dense = dense
        return mask

    # These four methods bypass `__torch_dispatch__`, and would find no data.
    def numpy(self, *, force: bool = False) -> Any:
        return self.dense.numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.dense.tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dense.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """Keep the structure on a move to another device, as accelerate makes between layers."""
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        like = empty.to(*args, **kwargs)
        if like is empty:
            return self
        if like.dtype != self.dtype or compat.version(self):
            return self.dense.to(*args, **kwargs)
        padding = self.structure.key_padding
        structure = self.structure._replace(key_padding=None if padding is None else padding.to(like.device))
        return _LazyMask.make(lambda: self.build().to(like.device, copy=True), structure, self.shape, like)


def structure_of(mask: Tensor) -> Structure:
    """What is known of a mask. Nothing is known once it has been edited in place."""
    is_lazy = type(mask) is _LazyMask and not torch.compiler.is_compiling()
    is_known = is_lazy or (_for_onnxruntime() and "structure" in mask.__dict__)
    return mask.__dict__["structure"] if is_known and not compat.version(mask) else Structure()


def dense(mask: Tensor) -> Tensor:
    """The mask as a plain tensor."""
    return mask.dense if isinstance(mask, _LazyMask) else mask


def padding_or_dense(mask: Tensor) -> Tensor | None:
    """The 2-D mask or the None that a 4-D mask was made from, if it is known, and else the mask itself."""
    structure = structure_of(mask)
    return structure.padding if structure.exact and structure.documents is None else dense(mask)


def as_bool(mask: Tensor) -> Tensor:
    """A bool or additive mask as a bool one."""
    return mask if mask.dtype == torch.bool else mask > HIDDEN


def _for_onnxruntime() -> bool:
    """Whether this is an export to onnxruntime, whose kernel is fastest when it is told the band."""
    return not torch.compiler.is_dynamo_compiling() and onnx.recording()


def bool_mask(**arguments: Any) -> Tensor | None:
    """The mask that transformers makes for SDPA. It is None for plain causal attention."""
    return _make_mask(masking_utils.sdpa_mask, torch.bool, **arguments)


def additive_mask(**arguments: Any) -> Tensor | None:
    """The mask that transformers makes for eager attention."""
    dtype = arguments.get("dtype", torch.float32)
    return _make_mask(masking_utils.eager_mask, dtype, **{**arguments, "allow_is_causal_skip": False})


def _make_mask(
    builder: Callable[..., Any],
    mask_dtype: torch.dtype,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    """What transformers' `builder` would return for these arguments, as a lazy mask where possible."""
    sizes = {"q_length": q_length, "kv_length": kv_length, "kv_offset": kv_offset}
    build = functools.partial(builder, mask_function=mask_function, **sizes, **options)
    if compat.tracing() or compat.transforming():  # A graph or a functorch transform needs a real tensor.
        mask: Tensor | None = build(q_offset=q_offset, attention_mask=attention_mask)
        if mask is not None and _for_onnxruntime() and not isinstance(q_offset, Tensor):
            band, exact, documents = _analyze(mask_function)
            exact = exact and attention_mask is None and documents is None
            mask.__dict__["structure"] = Structure(band.shifted(q_offset - kv_offset), exact)
        return mask

    band, exact, documents = _analyze(mask_function)
    may_sync = _may_sync(band, q_length, kv_length, options.get("config"))
    if isinstance(q_offset, Tensor) and may_sync and compat.readable(q_offset):  # A static cache's offset.
        q_offset, may_sync = int(q_offset), False
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if attention_mask is not None and padding is attention_mask:  # A mask of all ones hides nothing.
        padding = None if may_sync and compat.readable(attention_mask) and attention_mask.all() else padding
    # We decide below whether the mask can be None. transformers would synchronize to decide it.
    build = functools.partial(build, q_offset=q_offset, attention_mask=padding, **_NEVER_SKIP)
    if isinstance(q_offset, Tensor) or isinstance(kv_offset, Tensor):  # The band's position is unknown.
        return build()  # type: ignore[no-any-return]

    band = band.shifted(q_offset - kv_offset)
    if exact and padding is None and documents is None:
        causal = band.within(0, 1, 0, kv_length).is_full() if q_length == 1 else band.is_causal()
        if causal and options.get("allow_is_causal_skip", True):
            return None
        if band.is_full() and options.get("allow_is_bidirectional_skip"):
            return None
    if q_length == 1:  # A decode step gets a dense mask, so that a static cache is never sliced to a band.
        return build()  # type: ignore[no-any-return]

    structure = _structure(band, exact, padding, documents, slice(kv_offset, kv_offset + kv_length))
    like = torch.empty(0, dtype=mask_dtype, device=options.get("device", "cpu"))
    build = functools.partial(build, attention_mask=structure.padding)
    return _LazyMask.make(build, structure, (options["batch_size"], 1, q_length, kv_length), like)


def _structure(band: Band, exact: bool, padding: Any, documents: Tensor | None, keys: slice) -> Structure:
    padding = None if padding is None else padding.to(torch.bool, copy=True)
    structure = Structure(band, exact, padding, None if padding is None else padding[:, None, None, keys])
    if documents is None or not (exact and compat.readable(documents)):
        return structure._replace(exact=exact and documents is None)
    # transformers has just synchronized to find these documents, so reading them costs little.
    lengths = [len(list(tokens)) for row in documents.tolist() for _, tokens in itertools.groupby(row)]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")
    return structure._replace(documents=(offsets, max(lengths)))


def _may_sync(band: Band, queries: int, keys: int, config: Any) -> bool:
    """Whether this is the one mask of a forward pass for which we synchronize. A decode step has none."""
    if queries == 1:
        return False
    if band.low is not None:
        return "full_attention" not in (getattr(config, "layer_types", None) or ())
    return band.high is not None or queries == keys


def _analyze(function: Any) -> tuple[Band, bool, Tensor | None]:
    """The band of a mask function, whether it is fully understood, and the document (B, L) of each token.

    transformers composes the function from closures, which are known here by their names and variables.
    """
    if function is masking_utils.causal_mask_function:
        return CAUSAL, True, None
    if function is masking_utils.bidirectional_mask_function:
        return FULL, True, None
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return FULL, False, None
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    variables = dict(zip(function.__code__.co_freevars, cells, strict=True))
    match function.__qualname__.partition(".")[0], variables:
        case "and_masks", {"mask_functions": parts}:
            bands, exact, packed = zip(*map(_analyze, parts), strict=True)
            low = max((band.low for band in bands if band.low is not None), default=None)
            high = min((band.high for band in bands if band.high is not None), default=None)
            documents = [x for x in packed if x is not None]
            return Band(low, high), all(exact) and len(documents) < 2, next(iter(documents), None)
        case "sliding_window_overlay", {"sliding_window": int(size)}:
            return Band(1 - size, None), True, None
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)}:
            return Band(-size, size), True, None
        case "chunked_overlay", {"chunk_size": int(size)}:
            return Band(1 - size, size - 1), False, None
        case "packed_sequence_mask_function", {"packed_sequence_mask": numbers}:
            return FULL, True, numbers
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            return _analyze(inner)  # This changes no distance within a document.
    return FULL, False, None
