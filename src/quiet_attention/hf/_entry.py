"""`absorb`. Like `convert`, it is above the packages that do its work, and passes the integration down."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import PreTrainedModel

from .._core.checks import check_integer
from ._absorb.absorb import absorb_model
from ._storage.integration import HUGGING_FACE

_Model = TypeVar("_Model", bound=PreTrainedModel)


def absorb(
    model: _Model,
    prefix: Sequence[int] | Tensor | None = None,
    *,
    batches: Iterable[Any] | None = None,
    window: int | None = None,
) -> _Model:
    """Take the attention sink out of a causal language model, in place, and return the model.

    Each layer keeps the prefix's keys and values as constants, so the huge activations that lived on those
    tokens are never computed. A row that begins with the prefix gives what it gave before, and any other
    row has the prefix implied in front of it. `model.absorbed.prefix` holds the tokens.

    Args:
        model: A Hugging Face decoder, stock or converted, and not yet quantized. One that is absorbed
            already keeps its prefix and its keys, and takes the new `window`.
        prefix: Token ids. The default is the token that the model's tokenizer or its chat template puts
            first, or a space if there is neither. Without a tokenizer it is the config's start token.
        batches: Some text, as tensors of token ids or as dicts with `input_ids`. Tokens that still have
            outliers there are added to the prefix. A row never needs to hold those.
        window: Let each query see only the prefix and this many of the latest keys, its own included.
            The cache then stops growing, and a rotary model can read and generate without end.

    Raises:
        ValueError: If the model would not give the same outputs on a probe. It is then unchanged.

    Example:
        >>> import torch, transformers
        >>> from quiet_attention import hf
        >>> sizes = dict(n_embd=8, n_layer=1, n_head=2, vocab_size=20, bos_token_id=1, eos_token_id=1)
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
        >>> stock = model(torch.tensor([[1, 5, 6, 7]])).logits
        >>> hf.absorb(model).absorbed.prefix
        (1,)
        >>> torch.allclose(model(torch.tensor([[1, 5, 6, 7]])).logits, stock, atol=1e-6)
        True
    """
    if not isinstance(model, PreTrainedModel):
        wraps = isinstance(model, nn.Module) and any(isinstance(x, PreTrainedModel) for x in model.modules())
        advice = "absorb before you wrap it" if wraps else "absorbing needs its config, masks and cache"
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}: {advice}")
    if window is not None and (window := check_integer("window", window)) < 1:
        raise ValueError(f"window must be at least 1, got {window}")
    absorb_model(model, HUGGING_FACE, prefix, batches, window)
    return model
