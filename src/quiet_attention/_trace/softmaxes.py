"""One softmax that ran, what became of its result, and the rule that says whether it is attention."""

import math
import re
from dataclasses import dataclass

from torch import Tensor, nn

from .._core import compat
from .._core.checks import Sink
from .stack import Frame, Line

# These are the only reasons to leave a softmax that meets activations. Any other is converted or asked about.
ROUTER = "a router or a gate, over a projection's features or over parameters"
SOFT_MOE = "Soft MoE"
LINEAR_ATTENTION = "linear attention"
SOFT_ARGMAX = "a soft argmax"
GATE = "a gate, whose products are not summed"
_ATTENTION_CLASS = re.compile(r"(?!.*(Rout|Gat[ei]|Classif)).*(Atten[dt]|Attn)")


@dataclass(eq=False)
class Projection:
    """The result of one linear layer or convolution. Every tag that derives from it shares this object.

    A softmax over its tokens may be attention by learned queries, unless a later operator sets `reason`.
    In Soft MoE that is a second softmax of the whole projection, over its features. In linear attention it is
    a product of the tokens' queries and the pooled values, which sums over those features.
    """

    numel: int
    running: list[Frame]
    reason: str | None = None


@dataclass(eq=False)
class TracedSoftmax:
    running: list[Frame]
    line: Line
    keys: int  # The length of the dimension that it normalises.
    projection: Projection | None  # Its logits are this projection's.
    factors: tuple[Projection | None, ...]  # Its logits are a product of these, as of queries and keys.
    is_router: bool
    is_shifted: bool  # The largest logit was subtracted first.
    sink: Sink = -math.inf
    ours: bool = False
    # The rest is filled in as its result is used.
    used_in: list[Frame] | None = None  # What was running when the result met activations.
    mixed_keys: int = 0  # How many of its weights went into a weighted sum.
    averages_positions: bool = False
    is_textbook: bool = False  # One module projected its queries, its keys and its values.
    is_renormalised: bool = False
    has_zero_key: bool = False

    def note_mixing(self, running: list[Frame], keys: int, values: Projection | None) -> None:
        """Its weights have made a weighted sum of this many activations, which come from `values`."""
        self.used_in = self.used_in if self.mixed_keys else running
        self.mixed_keys += keys
        owner, parts = self.owners()[0], (*self.factors, values)
        self.is_textbook |= len(parts) == 3 and all(x is not None and owner in x.running for x in parts)

    def owners(self) -> list[Frame]:
        """The innermost call that both made and used the weights, then those inside it that made them."""
        shared = sum(frame in (self.used_in or self.running) for frame in self.running)
        return self.running[shared - 1 :]

    @property
    def reason(self) -> str | None:
        """Why it is not attention, where that is known."""
        if self.is_router:
            return ROUTER
        if self.projection is not None and self.projection.reason:
            return self.projection.reason
        return None if self.mixed_keys else SOFT_ARGMAX if self.averages_positions else GATE

    @property
    def is_attention(self) -> bool:
        """Whether that is certain. With no `reason` either, only the user can say."""
        is_named = any(has_attention_name(frame.module) for frame in self.owners())
        return self.reason is None and (self.is_textbook or is_named)


def has_attention_name(module: nn.Module) -> bool:
    return any(_ATTENTION_CLASS.match(base.__name__) for base in type(module).__mro__)


def has_zero_key(values: Tensor, queries: int) -> bool:
    """Whether these values, (..., keys, width), have a key beside the tokens' that is the only zero one."""
    if values.ndim < 2 or values.shape[-2] in (0, 1, queries) or compat.is_fake(values):
        return False
    is_zero = ~values.movedim(-2, 0).flatten(1).any(1)
    return bool(is_zero.sum() == 1 and (is_zero[0] or is_zero[-1]))
