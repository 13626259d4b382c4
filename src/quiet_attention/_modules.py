"""`Softmax1`, and `QuietAttention` in place of `nn.MultiheadAttention`."""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._cache import KVCache, Step, attend_uncached
from ._cached_step import attend_cached
from ._core import checks, compat, position_bias
from ._core.call import SinkKeys
from ._core.checks import Backend, Sink, Window, check_backend, check_flag, check_integer, check_window
from ._core.module_masks import additive_mask, additive_padding, merged_mask, resolve_causality
from ._core.options import Options, RawCall
from ._model_cache import ModelCache, model_cache_of
from ._sinks import LearnedSinks, Settings, add_learned_sinks, check_module_sink, current_sink, learns_sink
from ._softmax import softmax1
from ._state_dict import entry_name, update_entry

_STATICALLY_QUANTIZED_LINEAR = "torch.ao.nn.quantized.modules.linear"
_NOT_SELF_ATTENTION = (
    "cache serves self-attention, got a key that is not the query. Pass is_causal=True if they are the same "
    "tokens, and no cache for cross-attention"
)


def _refuse_scripting(module: nn.Module) -> NoReturn:
    raise TypeError(
        f"torch.jit.script cannot compile {type(module).__name__}: use torch.export.export or torch.jit.trace"
    )


class Softmax1(nn.Module):
    """`exp(x_i) / (1 + sum_j exp(x_j))` along `dim`, in place of `nn.Softmax`.

    Example:
        >>> Softmax1(dim=0)(torch.zeros(3))
        tensor([0.2500, 0.2500, 0.2500])
    """

    __prepare_scriptable__ = _refuse_scripting

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = check_integer("dim", dim)

    def forward(self, input: Tensor) -> Tensor:
        return softmax1(input, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


def _keep_forward(module: nn.Module, *arguments: Any) -> None:
    """A forward pre-hook that does nothing. Pickled modules refer to it by this name.

    In inference `nn.TransformerEncoderLayer` reads its attention's weights and runs ordinary softmax
    on them, unless some module in it has a hook.
    """


class QuietAttention(nn.MultiheadAttention):
    """`nn.MultiheadAttention` with weights `exp(x_i) / (exp(sink) + sum_j exp(x_j))`.

    The arguments, initialisation and state dict are the stock module's. `add_zero_attn=True` names
    the sink's own zero key: the output stays the same, and the weights gain its column last.

    Args:
        sink: The extra logit: a float, or a constant tensor (num_heads,).
        learn_sink: Train one sink a head, `sinks.weight`, started at `sink`.
        window: `(left, right)` keys around each query, inclusive; None is unbounded.
        backend: As for `quiet_attention`.

    Example:
        >>> x = torch.zeros(3, 16)
        >>> output, weights = QuietAttention(16, 2)(x, x, x)
        >>> weights.sum(-1).detach()  # three equal keys leave a quarter to the sink
        tensor([0.7500, 0.7500, 0.7500])
    """

    sinks: LearnedSinks
    window: Window | None = None
    __prepare_scriptable__ = _refuse_scripting

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        sink: Sink = 0.0,
        learn_sink: bool = False,
        window: Window | None = None,
        backend: Backend = "auto",
    ) -> None:
        optional = {name: size for name, size in (("kdim", kdim), ("vdim", vdim)) if size is not None}
        for name, size in {"embed_dim": embed_dim, "num_heads": num_heads, **optional}.items():
            if check_integer(name, size) <= 0:
                raise ValueError(f"{name} must be positive, got {size}")
        if embed_dim % num_heads != 0:
            raise ValueError(f"num_heads must divide embed_dim, got {num_heads} and {embed_dim}")
        checks.check_probability("dropout", 0.0 if dropout is False else dropout)
        check_flag("learn_sink", learn_sink)
        check_backend(backend)
        sink, window = check_module_sink(sink, num_heads), check_window(window)
        stock = embed_dim, num_heads, dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first
        super().__init__(*stock, device, dtype)
        self.window, self._quiet = window, Settings(sink, backend)
        if learn_sink:
            add_learned_sinks(self, num_heads, sink, self.out_proj.weight)
        self._disable_fast_path()

    @property
    def sink(self) -> Sink:
        """The fixed sink, or a copy of the learned sinks as they are now."""
        if learns_sink(self):
            learned: Tensor = self.sinks(torch.empty(0))  # peft's wrapper needs an argument.
            return learned.detach()
        return self._quiet.sink

    @sink.setter
    def sink(self, sink: Sink) -> None:
        if learns_sink(self):
            raise ValueError(
                f"sink cannot be set on a module that learns its sinks, got {sink!r}: "
                "write to its sinks.weight under torch.no_grad()"
            )
        self._quiet.sink = check_module_sink(sink, self.num_heads)
        update_entry(self)

    @property
    def backend(self) -> Backend:
        return self._quiet.backend

    @backend.setter
    def backend(self, backend: Backend) -> None:
        check_backend(backend)
        self._quiet.backend = backend

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Take the state dict of a module that `convert` gave this sink. torch passes a copy of it."""
        if (name := entry_name(self)) and name not in self._buffers:
            state_dict.pop(prefix + name, None)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _disable_fast_path(self) -> None:
        if _keep_forward not in self._forward_pre_hooks.values():
            self.register_forward_pre_hook(_keep_forward)

    def merge_masks(self, *args: Any, **kwargs: Any) -> tuple[Tensor | None, int | None]:
        """`nn.TransformerEncoderLayer` calls this just before its fast path, so a lost hook shows here."""
        if _keep_forward not in self._forward_pre_hooks.values():
            raise RuntimeError(
                "QuietAttention's forward pre-hook was removed, so nn.TransformerEncoderLayer would run "
                "ordinary softmax in its place: call quiet_attention.convert(model) to restore it"
            )
        return super().merge_masks(*args, **kwargs)

    def _reset_parameters(self) -> None:
        super()._reset_parameters()
        if learns_sink(self):
            self.sinks.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise every parameter as the constructor does, for instance after `to_empty`."""
        self.out_proj.reset_parameters()
        self._reset_parameters()

    def extra_repr(self) -> str:
        sizes, sink = f"{self.embed_dim}, {self.num_heads}", "learned" if learns_sink(self) else self.sink
        return f"{sizes}, sink={sink}, window={self.window}, backend={self.backend!r}"

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool | None = False,
        *,
        query_offset: int | None = None,
        cache: KVCache | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Attend, as the stock module does.

        Args:
            query: (L, N, embed_dim); (N, L, embed_dim) with `batch_first`; or unbatched (L, embed_dim).
            key: Likewise, with S and `kdim`.
            value: Likewise, with S and `vdim`.
            key_padding_mask: (N, S) or unbatched (S,): bool (True is blocked) or added to the logits.
            need_weights: Also return the weights. Pass False to run on the fused kernels.
            attn_mask: (L, S) or (N * num_heads, L, S), of either kind.
            average_attn_weights: Average the weights over the heads.
            is_causal: Hide later keys. It needs no `attn_mask`, and combines with one. With fewer queries
                than keys it needs `query_offset`, or else `attn_mask` alone decides what is seen.
            query_offset: Query `i` stands at key position `i + query_offset`. Decoding passes `S - L`.
            cache: Holds the earlier tokens, so that the inputs are the new ones alone. S counts both, but
                `key_padding_mask` may cover only the new ones, and is remembered.

        Returns:
            The output, shaped like `query`, and None or the weights, (N, L, S) or (N, num_heads, L, S).
        """
        self._check_wrappers(query)
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            checks.check_floating(name, tensor)
        if query.is_nested or key.is_nested or value.is_nested:
            if not (query is key is value and self.batch_first and key_padding_mask is cache is None):
                raise ValueError("a nested query needs self-attention, batch_first, and no padding or cache")
            options = need_weights, attn_mask, average_attn_weights, is_causal
            return self._forward_nested(query, *options, query_offset=query_offset)
        self._check_inputs(query, key, value)
        is_causal = bool(is_causal) if is_causal in (None, 0, 1) else is_causal  # As the stock module does.
        check_flag("is_causal", is_causal)
        batched, model_cache = query.ndim == 3, model_cache_of(self) if cache is None else None
        if model_cache is not None and not _is_self_attention(query, key):
            if query_offset is None and (is_causal or self.window is not None):
                raise ValueError("to decode, cross-attention with is_causal or a window needs query_offset")
            heads, padding = self._read_memory(model_cache, query, key, value, key_padding_mask)
        else:
            heads = q, k, _ = self._project(query, key, value)
            if model_cache is not None:
                is_bounded = is_causal or attn_mask is not None or (self.window or (0, None))[1] == 0
                cache = model_cache._for_self_attention(self, q.shape[2], is_bounded)
            elif cache is not None and not (is_causal or _is_self_attention(query, key)):
                raise ValueError(_NOT_SELF_ATTENTION)
            padding = additive_padding(key_padding_mask, k, k.shape[2] if cache is None else None, batched)

        raw = self._raw_call(heads, attn_mask, is_causal, query_offset, cache)
        output, weights = self._attend(Step(raw, padding, False, need_weights), cache, batched)
        if not need_weights:
            return output, None
        shown = (weights[0] if self.add_zero_attn else weights[0][..., :-1]).contiguous()
        shown = shown.mean(1) if average_attn_weights else shown
        return output, shown if batched else shown.squeeze(0)

    def _raw_call(
        self, heads: list[Tensor], attn_mask: Tensor | None, is_causal: bool, offset: int | None, cache: Any
    ) -> RawCall:
        """The attention call for these projections, with this module's sinks and options."""
        q, k, v = heads
        if q.shape[0] != k.shape[0]:
            raise ValueError(f"query and key must have one batch size, got {q.shape[0]} and {k.shape[0]}")
        is_causal, offset = resolve_causality(q, k, attn_mask, is_causal, offset)
        keys, position = (k.shape[2], offset) if cache is None else (None, getattr(cache, "length", 0))
        mask = additive_mask(attn_mask, q, keys, is_causal, position)
        if self._quiet.bias_is_unchecked and attn_mask is not None and (attn_mask.ndim > 2 or not is_causal):
            position_bias.check_once(self, attn_mask, attn_mask.shape[-2], attn_mask.shape[-1], is_causal)
        dropout_p, sink_keys = float(self.dropout) if self.training else 0.0, None
        options = Options(dropout_p, is_causal, window=check_window(self.window), backend=self.backend)
        if self.bias_k is not None and self.bias_v is not None:  # No mask or window hides this key.
            bias_k, bias_v = (x.to(q.dtype).view(self.num_heads, 1, -1) for x in (self.bias_k, self.bias_v))
            sink_keys = SinkKeys(bias_k, bias_v)
        return RawCall(q, k, v, mask, current_sink(self, q), options, offset, sink_keys)

    def _attend(self, step: Step, cache: KVCache | None, batched: bool) -> tuple[Tensor, list[Tensor]]:
        """The projected output, and the weights if they are needed. After an error the cache is as it was."""
        before = vars(cache).copy() if isinstance(cache, KVCache) and not compat.tracing() else None
        try:
            if cache is None:
                raw = step.raw._replace(mask=merged_mask(step.raw.mask, step.padding))
                output, *weights = attend_uncached(raw, step.need_weights)
            else:
                output, *weights = attend_cached(cache, step, self)
            output = output.transpose(1, 2) if self.batch_first or not batched else output.permute(2, 0, 1, 3)
            return self.out_proj(output.flatten(2) if batched else output.flatten(2).squeeze(0)), weights
        except BaseException:
            if before is not None:
                vars(cache).update(before)
            raise

    def _read_memory(
        self, model_cache: ModelCache, query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """The query's projection, and the keys, values and padding that the cache holds for the memory."""
        batch = 0 if self.batch_first else 1
        memory = [x[None] if x.ndim == 2 else x.transpose(0, batch) for x in (key, value)]
        (q,), project = self._project(query), lambda: self._project(query, key, value)[1:]
        padding = additive_padding(padding, memory[0].to(q.dtype), memory[0].shape[1], key.ndim == 3)
        padding, k, v = model_cache._for_cross_attention(self, [*memory, padding], project)
        return [q, k, v], padding

    def _forward_nested(self, nested: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        """Pad a nested input, which `nn.TransformerEncoder` passes in inference, and nest the output."""
        # The lengths stay in tensors, so that a traced graph serves other lengths too.
        padding = torch.nested.to_padded_tensor(torch.ones_like(nested), 0.0)[..., 0] == 0
        x = torch.nested.to_padded_tensor(nested, 0.0)
        output, weights = QuietAttention.forward(self, x, x, x, padding, *args, **kwargs)
        if weights is not None:
            padded_queries = padding[:, :, None] if weights.ndim == 3 else padding[:, None, :, None]
            weights = weights.masked_fill(padded_queries, 0.0)
        if nested.layout == torch.jagged:
            return torch.nested.nested_tensor_from_jagged(output[~padding], nested.offsets()), weights
        return compat.nested_from_mask(output, ~padding), weights

    def _check_wrappers(self, query: Any) -> None:
        """Refuse static quantization and Opacus, which know the stock module and would mishandle this one."""
        is_quantized = getattr(query, "is_quantized", False) is True
        if is_quantized or type(self.out_proj).__module__ == _STATICALLY_QUANTIZED_LINEAR:
            raise TypeError(
                "QuietAttention takes no part in torch.ao's static quantization, got "
                f"a quantized {'query' if is_quantized else 'out_proj'}. Set its qconfig to "
                "None and put it between a DeQuantStub and a QuantStub, or use quantize_dynamic"
            )
        if "ft_compute_sample_grad" in self.__dict__:  # Opacus would call `forward` with the query alone.
            raise TypeError(
                "Opacus cannot take per-sample gradients of QuietAttention. Run ModuleValidator.fix on the "
                "model with nn.MultiheadAttention, then quiet_attention.convert(model, example=inputs), "
                "and then wrap it"
            )

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        weight = self.in_proj_weight if self._qkv_same_embed_dim else self.q_proj_weight
        inputs = ("query", query, self.embed_dim), ("key", key, self.kdim), ("value", value, self.vdim)
        for name, x, width in inputs:
            if x.ndim not in (2, 3) or x.ndim != query.ndim or x.shape[-1] != width:
                raise ValueError(
                    f"{name} must have width {width} and, like the other inputs, "
                    f"3 dimensions or 2 when unbatched, got {tuple(x.shape)}"
                )
            checks.check_device(name, x, weight.device)
            if x.dtype != weight.dtype and compat.autocast_dtype(x.device) is None:
                raise TypeError(f"{name} must be {weight.dtype} like the module's weights, got {x.dtype}")
        if key.shape[:-1] != value.shape[:-1]:
            got = f"{tuple(key.shape)} and {tuple(value.shape)}"
            raise ValueError(f"key and value must have one batch size and one length, got {got}")

    def _project(self, *inputs: Tensor) -> list[Tensor]:
        """The heads of the query, and of the key and the value if they are given."""
        bias = self.in_proj_bias
        if not self._qkv_same_embed_dim:
            weights: Any = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        elif len(inputs) == 3 and inputs[0] is inputs[1] is inputs[2]:
            return [self._split_heads(x) for x in F.linear(inputs[0], self.in_proj_weight, bias).chunk(3, -1)]
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = (None, None, None) if bias is None else bias.chunk(3)
        return [self._split_heads(F.linear(x, weights[i], biases[i])) for i, x in enumerate(inputs)]

    def _split_heads(self, x: Tensor) -> Tensor:
        """To (N, num_heads, length, head_dim)."""
        # With `unflatten`, TorchScript's ONNX exporter would make the lengths constants.
        x = x.view(*x.shape[:-1], self.num_heads, self.head_dim)
        if x.ndim == 3:
            return x.unsqueeze(0).transpose(1, 2)
        return x.transpose(1, 2) if self.batch_first else x.permute(1, 2, 0, 3)


def _is_self_attention(query: Tensor, key: Tensor) -> bool:
    return query is key or (query.shape == key.shape and compat.readable(key) and torch.equal(query, key))
