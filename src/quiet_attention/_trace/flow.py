"""Follows each softmax: where its input came from, and where its result goes. `softmaxes.py` judges that.

This is taint tracking. Each storage has a `Tag`, and each operator gives its result a tag from its inputs'.
"""

import enum
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import compat
from .._core.checks import Sink
from . import axes
from .softmaxes import LINEAR_ATTENTION, SOFT_MOE, Projection, TracedSoftmax, has_zero_key
from .stack import Frame, calling_line


class Role(enum.IntEnum):
    """What a tensor is on its way through attention. A result takes the highest role of its inputs."""

    CONSTANT = 0  # It is made from parameters and buffers alone.
    POSITIONS = 1  # It is made from a range of numbers, like the coordinates that a soft argmax averages.
    ACTIVATION = 2
    SHARES = 3  # The result of a router's or a classifier's softmax.
    PROJECTED = 4  # A product with a constant: a router's or classifier's logits, or a learned query's.
    OUTPUT = 5  # The output of an attention that has been reported.
    SCORES = 6  # A product of two activations.
    EXPONENTIALS = 7  # exp(scores), so perhaps a softmax that is written out by hand.
    WEIGHTS = 8  # The result of any other softmax.


class Tag(NamedTuple):
    role: Role
    axis: axes.Spans | None = None  # A projection's features, the heads of scores, or the keys of weights.
    sink: Sink = -math.inf  # It is NaN for a sink that is written by hand, and so cannot be read.
    ours: bool = False  # These weights are quiet.
    sources: tuple[Any, ...] = ()  # An output's reports, or the softmax calls that made weights or shares.
    projection: Projection | None = None  # These are its logits, their weights, or the values so pooled.
    factors: tuple[Projection | None, ...] = ()  # These scores are a product of those two projections.
    query_axis: axes.Spans | None = None  # In those pooled values, the axis of the projection's features.
    is_reduced: bool = False  # This is the largest of some scores, or the sum of some weights.
    is_relative: bool = False  # These are scores less their largest, or weights over their sum.
    is_reciprocal: bool = False
    # The next two follow attention that is written with an element-wise product or a late division.
    unsummed_output: "Weights | None" = None  # This is these weights times v, still to be summed over `axis`.
    undivided: tuple[Tensor, ...] = ()  # This is these exponentials @ v, still to be divided by their sum.


class Weights(NamedTuple):
    """The weights of an attention that an operator has just finished."""

    tag: Tag
    matrix: Tensor | None  # (L, S) or (batch * heads, L, S), if they can be had in that form.
    query_axis: axes.Spans | None = None  # Where the queries lie in the attention's output.
    keys: int = 1  # How many weights go into each sum.
    values: Projection | None = None


_ACTIVATION, _CONSTANT = Tag(Role.ACTIVATION), Tag(Role.CONSTANT)
_WEIGHT_SUM = Tag(Role.ACTIVATION, is_reduced=True)
_RESIZING = ("cat", "constant_pad_nd", "topk", "gather")
_MAXIMA = ("amax", "max", "logsumexp")
_SUMS = {"sum": 1, "mean": 1, "linalg_vector_norm": 2}  # Each has the position of its `dim` argument.


class Flow:
    """A tag for each storage, which its views share."""

    def __init__(self, model: nn.Module, running: Callable[[], list[Frame]], on_softmax: Any) -> None:
        self.running, self.on_softmax = running, on_softmax
        self.tags: weakref.WeakKeyDictionary[Any, Tag] = weakref.WeakKeyDictionary()
        self.tag([*model.parameters(), *model.buffers()], _CONSTANT)

    def tag(self, tensors: Any, tag: Tag) -> None:
        for tensor in _tensors(tensors):
            self.tags[tensor.untyped_storage()] = tag

    def tag_of(self, tensor: Tensor) -> Tag:
        if isinstance(tensor, nn.Parameter):
            return _CONSTANT
        return self.tags.get(tensor.untyped_storage(), _ACTIVATION) if _is_dense(tensor) else _ACTIVATION

    def is_router(self, logits: Tensor, dim: int) -> bool:
        """Whether a softmax of these logits over `dim` is over a projection's features, or over constants."""
        tag = self.tag_of(logits)
        is_best_one = tag.axis == () and logits.shape[dim] == 1  # A single feature has no strides to follow.
        is_over_features = tag.role == Role.PROJECTED and (is_best_one or axes.covers(logits, tag.axis, dim))
        return is_over_features or tag.role == Role.CONSTANT

    def after_softmax(self, result: Tensor, logits: Tensor, dim: int, is_router: bool, **quiet: Any) -> None:
        """Begin to follow a softmax. For `softmax1`, `quiet` has the fields `sink` and `ours`."""
        if not _is_dense(result) or result.ndim == 0:
            return
        tag = self.tag_of(logits)
        projection = tag.projection if tag.role == Role.PROJECTED else None
        facts = result.shape[dim], projection, tag.factors, is_router, tag.is_relative
        softmax = TracedSoftmax(self.running(), calling_line(), *facts, **quiet)
        self.on_softmax(softmax)
        if not is_router:
            tag = Tag(Role.WEIGHTS, axes.of_dim(result, dim), sources=(softmax,), projection=projection)
            return self.tag(result, tag._replace(**quiet))
        if projection and projection.numel == result.numel():
            projection.reason = SOFT_MOE  # This tells only on a softmax over the same projection's tokens.
        self.tag(result, Tag(Role.SHARES, sources=(softmax,)))

    def note_product(self, tags: list[Tag]) -> None:
        """Either factor of a product may be a softmax's result, and the other activations or positions."""
        for tag, other in (tags, tags[::-1]):
            if tag.role in (Role.SHARES, Role.WEIGHTS) and other.role not in (Role.CONSTANT, tag.role):
                for softmax in tag.sources:
                    softmax.used_in = softmax.used_in or self.running()
                    softmax.averages_positions |= other.role == Role.POSITIONS

    def note_mixing(self, weights: Weights) -> Weights:
        for softmax in weights.tag.sources:
            softmax.note_mixing(self.running(), weights.keys, weights.values)
            softmax.is_renormalised |= weights.tag.is_relative
        return weights

    def after_matmul(self, result: Tensor, left: Tensor, right: Tensor) -> Weights | None:
        """Tag a matrix product. If it finishes an attention, return that one's weights."""
        if not all(map(_is_dense, (result, left, right))):
            return None
        if right.ndim == 1:
            result, right = result.unsqueeze(-1), right.unsqueeze(-1)
        # Each factor with its summed dimension last, and the product with that factor's rows first.
        sides = [(left, self.tag_of(left), result), (right.mT, self.tag_of(right), result.mT)]
        for (matrix, tag, _), (other, other_tag, product) in (sides, sides[::-1]):
            is_one_matrix = matrix.ndim == 2 or matrix.shape[0] == 1 or matrix.stride(0) == 0
            if tag.role == Role.CONSTANT and is_one_matrix:
                self.tag(result, self._times_constant(other, other_tag, product))
                return None
        self.note_product([tag for _, tag, _ in sides])
        for (matrix, tag, product), (other, other_tag, _) in (sides, sides[::-1]):
            if tag.role >= Role.EXPONENTIALS and other_tag.role == Role.POSITIONS:  # This is a soft argmax.
                self.tag(result, _ACTIVATION)
                return None
            if tag.role == Role.EXPONENTIALS:
                tag = _by_row_sums(matrix, tag)
            if tag.role == Role.WEIGHTS:
                return self._mixing(matrix, tag, other, other_tag, product)
            is_query = Role.ACTIVATION <= other_tag.role <= Role.PROJECTED and other.shape[-2] > 1
            if tag.projection and is_query and axes.covers(matrix, tag.query_axis, -1):
                tag.projection.reason = LINEAR_ATTENTION
        known = [x for x in sides if x[1].axis is not None and x[1].role != Role.CONSTANT]
        heads = max((_head_axis(*side) for side in known), key=axes.size, default=None)
        undivided = tuple(matrix for matrix, tag, _ in sides if tag.role == Role.EXPONENTIALS)
        factors = tuple(tag.projection for _, tag, _ in sides)
        self.tag(result, Tag(Role.SCORES, heads, factors=factors, undivided=undivided))
        return None

    def _mixing(self, matrix: Tensor, tag: Tag, values: Tensor, values_tag: Tag, product: Tensor) -> Weights:
        weights = Weights(tag, matrix, axes.of_dim(product, -2), matrix.numel())
        if matrix.shape[-1] == 1 or axes.covers(matrix, tag.axis, -1):  # The product sums over the keys.
            weights = weights._replace(keys=matrix.shape[-1], values=values_tag.projection)
            for softmax in tag.sources:
                softmax.has_zero_key |= has_zero_key(values.mT, matrix.shape[-2])
        return self.note_mixing(weights)

    def after_other(self, name: str, pointwise: bool, args: Any, kwargs: Any, result: Any) -> Weights | None:
        """Like `after_matmul`, for an operator that is no view, matrix product or attention kernel."""
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        if not inputs or not outputs:
            self.tag(outputs, Tag(Role.POSITIONS) if name in ("arange", "linspace") else _ACTIVATION)
            return None
        tags = [self.tag_of(x) for x in inputs]
        unsummed = tags[0].unsummed_output
        if unsummed and name in ("sum", "mean") and _sums_keys(tags[0], *args[:2]):
            self.note_mixing(unsummed)
            if tags[0].role != Role.WEIGHTS:  # Otherwise it may as well be the sum of masked weights.
                return unsummed
        if name in ("div", "div_", "mul", "mul_") and (weights := _late_division(name, inputs, tags)):
            return weights
        self._tag_outputs(name, pointwise, args, inputs, outputs)
        self.tag([x for x in outputs if not x.is_floating_point() and self.tag_of(x).sources], _ACTIVATION)
        if undivided := {id(x): x for tag in tags for x in tag.undivided}:
            self.tag(outputs[0], self.tag_of(outputs[0])._replace(undivided=tuple(undivided.values())))
        if unsummed and (pointwise or name == "_to_copy") and "add" not in name:
            self._tag_unsummed(inputs[0], tags[0], outputs[0], unsummed)
        elif name in ("mul", "mul_") and len(inputs) == 2:
            return self._after_mul(inputs, tags, outputs[0])
        return None

    def _tag_outputs(self, name: str, pointwise: bool, args: Any, inputs: list[Tensor], outputs: Any) -> None:
        tags = [self.tag_of(x) for x in inputs]
        output, first, role = outputs[0], tags[0], max(tag.role for tag in tags)
        if name == "_safe_softmax":  # Only SDPA's math back end calls this.
            return self.tag(output, Tag(Role.WEIGHTS))
        if name in ("_softmax", "_log_softmax"):
            is_router = self.is_router(args[0], args[1])
            if name == "_softmax":
                return self.after_softmax(output, args[0], args[1], is_router)
            scores = Tag(Role.SCORES, first.axis, factors=first.factors)  # `exp` would make them weights.
            return self.tag(output, first if is_router else scores)
        if name.startswith("new_"):
            return self.tag(outputs, _CONSTANT if role == Role.CONSTANT else _ACTIVATION)
        if name in ("_cdist_forward", "_euclidean_dist"):  # Distances are treated like a matrix product.
            constant = [dim for dim, tag in zip((-2, -1), tags, strict=False) if tag.role == Role.CONSTANT]
            return self.tag(output, self._projected(output, constant[0]) if constant else Tag(Role.SCORES))
        if name == "convolution" and Role.CONSTANT < role < Role.EXPONENTIALS and tags[1] is _CONSTANT:
            return self.tag(output, self._projected(output, 1))
        if role == Role.POSITIONS and name not in ("embedding", "index"):
            return self.tag(outputs, Tag(Role.POSITIONS))
        if role == Role.CONSTANT:
            return self.tag(outputs, _CONSTANT)
        if role <= Role.ACTIVATION:  # A sum of weights stays one when an epsilon is added to it.
            is_sum = any(tag.is_reduced for tag in tags) and output.numel() <= inputs[0].numel()
            return self.tag(outputs, _WEIGHT_SUM if is_sum else _ACTIVATION)
        if role == Role.WEIGHTS and name in _SUMS and _sums_keys(first, args[0], *args[_SUMS[name] :][:1]):
            return self.tag(output, _WEIGHT_SUM)
        if name in ("div", "div_") and first.role == Role.OUTPUT and tags[-1] is _WEIGHT_SUM:
            for softmax in (x for attention in first.sources for x in attention.softmaxes):
                softmax.is_renormalised = True
        self.tag(outputs[1:], Tag(role) if role != Role.PROJECTED else _ACTIVATION)
        self.tag(output, _inherited(name.rstrip("_"), pointwise, inputs, tags, output))

    def _after_mul(self, inputs: list[Tensor], tags: list[Tag], output: Tensor) -> Weights | None:
        """Weights times values are attention once they are summed over the keys, or if there is one key."""
        (other, other_tag), (main, tag) = sorted(zip(inputs, tags, strict=True), key=lambda x: x[1].role)
        self.note_product(tags)
        are_values = Role.ACTIVATION <= other_tag.role < Role.WEIGHTS and other.is_floating_point()
        is_smaller = max(other.numel(), output.numel() - 1) < main.numel()
        if tag.role != Role.WEIGHTS or not are_values or is_smaller:
            return None
        keys = main.numel() if tag.axis is None else math.prod(x.size for x in axes.parts(main, tag.axis))
        weights = Weights(tag, _as_matrix(main, tag), None, keys, other_tag.projection)
        if keys == 1 and output.numel() > main.numel():
            return self.note_mixing(weights)
        self._tag_unsummed(main, tag, output, weights)
        return None

    def _tag_unsummed(self, source: Tensor, tag: Tag, output: Tensor, weights: Weights) -> None:
        keys = axes.in_result(source, tag.axis or (), output, may_resize=False)
        self.tag(output, self.tag_of(output)._replace(axis=keys, unsummed_output=weights))

    def _times_constant(self, matrix: Tensor, tag: Tag, product: Tensor) -> Tag:
        """A product with a constant is a new projection, unless it only mixes the heads' weights."""
        if tag.role == Role.CONSTANT or (tag.role == Role.EXPONENTIALS and matrix.shape == product.shape):
            return tag._replace(axis=None)
        is_weights = tag.role == Role.WEIGHTS and tag.unsummed_output is None
        if is_weights and tag.axis and not axes.covers(matrix, tag.axis, -1):
            return tag._replace(axis=axes.in_result(matrix, tag.axis, product, may_resize=False))
        return self._projected(product, -1)

    def _projected(self, result: Tensor, features: int) -> Tag:
        projection = Projection(result.numel(), self.running())
        return Tag(Role.PROJECTED, axes.of_dim(result, features), projection=projection)


def _inherited(name: str, pointwise: bool, inputs: list[Tensor], tags: list[Tag], output: Tensor) -> Tag:
    """Most operators, such as a mask, a cast or dropout, hand on the tag of their main input."""
    main, tag = max(zip(inputs, tags, strict=True), key=lambda pair: (pair[1].role, pair[0].numel()))
    role, sink = tag.role, tag.sink
    if role == Role.WEIGHTS and pointwise and output.numel() > main.numel():
        return _ACTIVATION  # The weights have scaled some activations.
    if role == Role.SCORES and name == "exp":
        role = Role.EXPONENTIALS
    elif role == Role.EXPONENTIALS and name == "div":
        sink = math.nan

    # The axis comes from the largest input that has one. Keys and features are never taken for each other.
    axis = query_axis = None
    is_weights = role == Role.WEIGHTS
    alike = [(x, y) for x, y in zip(inputs, tags, strict=True) if (y.role == Role.WEIGHTS) == is_weights]
    if with_axis := [(x, y.role, y.axis) for x, y in alike if y.axis is not None]:
        x, _, spans = max(with_axis, key=lambda each: (each[0].numel(), each[1]))
        if x.ndim == output.ndim or (pointwise and x.ndim < output.ndim):
            axis = axes.in_result(x, spans, output, may_resize=name in _RESIZING)
    if tag.query_axis and main.shape == output.shape:
        query_axis = axes.in_result(main, tag.query_axis, output, may_resize=False)

    peers = [other for other in tags if other.role == tag.role]
    takes_maximum = role != Role.WEIGHTS and name in _MAXIMA and output.numel() < main.numel()
    normalises = name in (("div", "mul") if role == Role.WEIGHTS else ("sub", "add")) and not tag.is_reduced
    return Tag(role, axis, sink, tag.ours, projection=tag.projection, query_axis=query_axis)._replace(
        sources=tuple({id(source): source for other in peers for source in other.sources}.values()),
        factors=next((x.factors for x in peers if x.factors and all(x.factors)), ()),
        is_reduced=takes_maximum or tag.is_reduced,
        is_relative=any(x.is_relative for x in peers) or (normalises and any(x.is_reduced for x in tags)),
        is_reciprocal=name == "reciprocal" or (tag.is_reciprocal and len(inputs) == 1),
    )


def _head_axis(matrix: Tensor, tag: Tag, product: Tensor) -> axes.Spans:
    """The heads of scores are those of a factor's features that the product does not sum over.

    They lie in the batch dimension, or among the rows when several query heads share one key head.
    """
    parts = axes.parts(matrix, tag.axis or ())
    kept = matrix.ndim - 1 if any(part.dim == matrix.ndim - 1 for part in parts) else matrix.ndim - 2
    return axes.spans_of(product, [part for part in parts if part.dim < kept])


def _late_division(name: str, inputs: list[Tensor], tags: list[Tag]) -> Weights | None:
    """The attention that ends when a product of exponentials and values is divided by their sum."""
    if len(inputs) != 2:
        return None
    first = 0 if tags[0].undivided else 1
    exponentials, total, total_tag = tags[first].undivided, inputs[1 - first], tags[1 - first]
    is_total = total_tag.role == Role.EXPONENTIALS and (name.startswith("div") or total_tag.is_reciprocal)
    if not (exponentials and is_total):
        return None
    matrix, ordinary = exponentials[0], Weights(Tag(Role.WEIGHTS), None)
    if len(exponentials) > 1 or total.numel() * matrix.shape[-1] != matrix.numel() or matrix.is_meta:
        return ordinary  # The weights cannot be rebuilt, so nothing shows that they are quiet.
    total = total if name.startswith("div") else total.reciprocal()
    weights = matrix / total.reshape(*matrix.shape[:-1], 1)
    tag = _by_row_sums(weights, Tag(Role.EXPONENTIALS, sink=math.nan))
    return Weights(tag, weights) if tag.role == Role.WEIGHTS else ordinary


def _by_row_sums(matrix: Tensor, tag: Tag) -> Tag:
    """Exponentials are ordinary weights if rows sum to 1, and quiet ones if a division left them less."""
    missing, slack = 1 - matrix.sum(-1), 8 * torch.finfo(matrix.dtype).eps
    if bool((missing.abs() <= slack).all()):
        return Tag(Role.WEIGHTS)
    if math.isnan(tag.sink) and bool((matrix >= 0).all() and (missing >= -slack).all()):
        # A hidden row, or an epsilon in the denominator, leaves an ordinary softmax short too.
        quiet = bool(((missing > max(slack, 1e-3)) & (missing < 1)).any())
        return Tag(Role.WEIGHTS, sink=math.nan if quiet else -math.inf, ours=quiet)
    return tag


def _as_matrix(weights: Tensor, tag: Tag) -> Tensor | None:
    """Weights that have a last dimension of 1 for their values' width, as (batch * heads, L, S)."""
    if weights.ndim < 3 or weights.shape[-1] != 1 or not axes.covers(weights, tag.axis, -2):
        return None
    weights = weights.squeeze(-1)
    return weights.unsqueeze(1) if weights.ndim == 2 else weights.flatten(0, -3)


def _sums_keys(tag: Tag, weights: Tensor, dims: list[int] | None = None) -> bool:
    return not (tag.axis and dims) or any(axes.covers(weights, tag.axis, dim) for dim in dims or ())


def _is_dense(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in compat.leaves(tree) if _is_dense(x)]
