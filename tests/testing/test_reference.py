"""The references against 50-digit arithmetic, written one scalar at a time, and its numerical derivatives."""

import math

import mpmath
import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

from quiet_attention.testing import (
    _arguments,
    reference_attention,
    reference_attention_grads,
    reference_softmax1,
    reference_softmax1_grads,
)

INF = math.inf
exact = np.vectorize(mpmath.mpf, otypes=[object])


@pytest.fixture(autouse=True)
def fifty_digits():
    with mpmath.workdps(50):
        yield


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def exact_softmax1(input, sink, dim):
    terms = np.vectorize(mpmath.exp, otypes=[object])
    return terms(input) / (terms(sink) + terms(input).sum(dim, keepdims=True))


def exact_attention(query, key, value, sink, attn_mask=None, is_causal=False, **keywords):
    scale, cap = keywords.get("scale", 1 / mpmath.sqrt(query.shape[-1])), keywords.get("softcap")
    left, right = keywords.get("window", (None, None))
    output = exact(np.zeros(query.shape[:-1] + value.shape[-1:]))
    for b, h, i in np.ndindex(query.shape[:-1]):
        kv = (b % key.shape[0], h * key.shape[1] // query.shape[1])
        position, total = i + keywords.get("query_offset", 0), mpmath.exp(sink[h] if sink.ndim else sink[()])
        for j in range(key.shape[2]):
            entry = 0 if attn_mask is None else attn_mask[i, j]
            outside = (left is not None and j < position - left) or (
                right is not None and j > position + right
            )
            if outside or (is_causal and j > position) or entry is np.False_:
                continue
            logit = scale * mpmath.fdot(query[b, h, i], key[kv][j])
            logit = cap * mpmath.tanh(logit / cap) if cap else logit
            term = mpmath.exp(logit + (0 if entry is np.True_ else entry))
            output[b, h, i] += value[kv][j] * term
            total += term
        output[b, h, i] /= total or 1
    return output


def assert_exact(fn, inputs, output, grads_for):
    inputs = {name: exact(array) for name, array in inputs.items()}
    np.testing.assert_allclose(output, fn(**inputs).astype(float), rtol=1e-13, atol=1e-15)
    upstream, step = normal(*output.shape), mpmath.mpf(10) ** -25
    grads, before = grads_for(upstream), (fn(**inputs) * upstream).sum()
    assert grads.keys() == inputs.keys()
    for name, array in inputs.items():
        expected = np.zeros(array.shape)
        for index in np.ndindex(array.shape):
            moved = array.copy()
            moved[index] += step
            expected[index] = ((fn(**inputs | {name: moved}) * upstream).sum() - before) / step
        assert grads[name].shape == array.shape
        np.testing.assert_allclose(grads[name], expected, rtol=1e-12, atol=1e-14, err_msg=name)


@pytest.mark.parametrize(
    ("input", "dim", "sink"),
    [
        (normal(5), -1, 0.0),
        (normal(2, 3, 2), 1, normal(2, 1, 2)),
        (normal(3, 2), 0, normal(2)),
        (normal(2, 3), -1, -INF),
        (normal(2, 3) + 1000, -1, 1001.0),
        (normal(2, 3) - 1000, -1, -1001.0),
        (np.array([[0, -INF], [-INF, -INF]]), -1, 0.5),
    ],
)
def test_softmax1_is_exact(input, dim, sink):
    assert_exact(
        lambda input, sink: exact_softmax1(input, sink, dim),
        {"input": input, "sink": sink},
        reference_softmax1(input, dim, sink=sink),
        lambda upstream: reference_softmax1_grads(upstream, input, dim, sink=sink),
    )


@pytest.mark.parametrize(
    ("query_batch", "key_batch", "sink", "keywords"),
    [
        ((1, 1), (1, 1), 0.0, {}),
        ((1, 2), (1, 2), [0.5, -INF], {"is_causal": True, "query_offset": -1}),
        ((1, 4), (1, 2), [1, 0, -1, 2], {"enable_gqa": True, "is_causal": True}),
        ((2, 2), (1, 1), 0.7, {"scale": -0.4}),
        ((1, 1), (1, 1), 0.3, {"window": (1, 0), "query_offset": 1}),
        ((1, 1), (1, 1), 0.3, {"window": (None, 1), "query_offset": 0}),
        ((1, 1), (1, 1), -INF, {"attn_mask": np.array([[True, False, True], [False] * 3])}),
        ((1, 2), (1, 2), [2, -1], {"softcap": 0.8, "attn_mask": np.array([[2, -INF, 0], [-1, 0.5, 3]])}),
    ],
)
def test_attention_is_exact(query_batch, key_batch, sink, keywords):
    inputs = {
        "query": normal(*query_batch, 2, 2),
        "key": normal(*key_batch, 3, 2),
        "value": normal(*key_batch, 3, 1),
        "sink": np.array(sink, float),
    }
    keywords = dict(keywords)
    if "attn_mask" in keywords and keywords["attn_mask"].dtype != bool:
        inputs["attn_mask"] = keywords.pop("attn_mask")
    assert_exact(
        lambda **tensors: exact_attention(**tensors, **keywords),
        inputs,
        reference_attention(**inputs, **keywords),
        lambda upstream: reference_attention_grads(upstream, **inputs, **keywords),
    )


@pytest.mark.parametrize("block_size", [1, 25, 100, 500])
@pytest.mark.parametrize(
    ("query_batch", "key_batch", "mask_shape", "sink"),
    [
        ((3, 6), (3, 2), (3, 1, 1, 7), normal(6)),
        ((2, 3, 4), (1, 4), (5, 7), 0.5),
        ((2, 4), (2, 1), (7,), 0.0),
    ],
)
def test_blocks_change_nothing(monkeypatch, block_size, query_batch, key_batch, mask_shape, sink):
    inputs = (
        normal(*query_batch, 5, 2),
        normal(*key_batch, 7, 2),
        normal(*key_batch, 7, 3),
        normal(*mask_shape),
    )
    keywords = {"enable_gqa": True, "sink": sink, "window": (3, 1), "query_offset": 2}
    keywords |= {"sink_key": normal(key_batch[-1], 2, 2), "sink_value": normal(key_batch[-1], 2, 3)}

    def results():
        grads = reference_attention_grads(normal(*query_batch, 5, 3), *inputs, **keywords)
        return {"output": reference_attention(*inputs, **keywords), **grads}

    whole = results()
    monkeypatch.setattr(_arguments, "BLOCK_SIZE", block_size)
    torch.testing.assert_close(results(), whole, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("with_value", [True, False])
def test_sink_keys_are_exact(with_value):
    """They are more keys, which the mask leaves alone."""
    inputs = {"query": normal(2, 4, 2, 2), "key": normal(2, 2, 3, 2), "value": normal(2, 2, 3, 1)}
    inputs |= {"sink": normal(4), "sink_key": normal(2, 2, 2)}
    inputs |= {"sink_value": normal(2, 2, 1)} if with_value else {}
    keywords = {"enable_gqa": True, "is_causal": True, "softcap": 2.0}

    def joined(query, key, value, sink, sink_key, sink_value=None):
        sink_value = exact(np.zeros((2, 2, 1))) if sink_value is None else sink_value
        key, value = (
            np.concatenate([[more] * 2, x], -2) for more, x in ((sink_key, key), (sink_value, value))
        )
        return exact_attention(query, key, value, sink, query_offset=2, **keywords)

    assert_exact(
        joined,
        inputs,
        reference_attention(**inputs, **keywords),
        lambda upstream: reference_attention_grads(upstream, **inputs, **keywords),
    )


def test_known_gradients():
    assert reference_attention_grads([[1]], [[1]], [[1]], [[2]])["query"] == pytest.approx(0.3932, abs=5e-5)
    assert reference_attention_grads([[1]], [[0]], [[0]], [[1]])["sink"] == -0.25


def test_edges():
    assert reference_softmax1(0.0) == 0.5
    assert reference_softmax1(np.zeros((3, 0))).shape == (3, 0)
    assert reference_softmax1([-INF], sink=-INF).tolist() == [0]
    rows = reference_softmax1([[math.nan, 0], [INF, 0], [0, -INF]])
    np.testing.assert_array_equal(rows, [[math.nan] * 2, [math.nan] * 2, [0.5, 0]])
    assert reference_attention(np.ones((1, 2)), np.ones((0, 2)), np.ones((0, 3))).tolist() == [[0, 0, 0]]


def test_tensors_of_any_dtype_are_taken():
    output = reference_softmax1(
        torch.zeros(3, dtype=torch.bfloat16, requires_grad=True), sink=torch.tensor(0)
    )
    assert output.dtype == np.float64
    assert output.tolist() == [0.25] * 3


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"query": "text"}, TypeError, "query must hold real numbers, got str"),
        ({"query": np.ones(4)}, ValueError, r"query must have shape \(..., length, width\)"),
        ({"key": np.ones((2, 5, 3))}, ValueError, "query and key must have the same width"),
        ({"query": np.ones((4, 3, 4))}, ValueError, "heads must match unless enable_gqa"),
        ({"query": np.ones((3, 3, 4)), "enable_gqa": True}, ValueError, "must divide"),
        ({"attn_mask": np.ones((3, 4))}, ValueError, r"attn_mask must broadcast to .* \(2, 3, 5\)"),
        ({"attn_mask": np.ones((3, 5), int)}, TypeError, "attn_mask must be bool or floating point"),
        ({"attn_mask": causal_lower_right(3, 5)}, TypeError, "attn_mask is a CausalBias"),
        ({"sink": None}, TypeError, "sink must hold real numbers, got NoneType"),
        ({"sink": math.nan}, ValueError, "sink must be finite or -inf"),
        ({"sink": np.ones(3)}, ValueError, r"sink must be a scalar, or have shape \(2,\)"),
        ({"sink_key": np.ones((2, 1, 3))}, ValueError, r"sink_key must have shape \(2, P, 4\)"),
        ({"sink_value": np.ones((2, 1, 4))}, ValueError, "sink_value needs a sink_key"),
        ({"dropout_p": 0.1}, ValueError, "dropout_p must be 0"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"scale": INF}, ValueError, "scale must be finite"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"query_offset": 1.5}, TypeError, "query_offset must be an int"),
        ({"window": 3}, TypeError, r"window must be a pair \(left, right\)"),
        ({"window": (-1, 0)}, ValueError, "each side of window must be at least 0"),
        ({"window": (1, 0)}, ValueError, "window.* is ambiguous"),
    ],
)
def test_bad_attention_arguments(change, error, words):
    arguments = {"query": np.ones((2, 3, 4)), "key": np.ones((2, 5, 4)), "value": np.ones((2, 5, 4))}
    with pytest.raises(error, match=words):
        reference_attention(**arguments | change)


def test_bad_softmax1_arguments():
    with pytest.raises(ValueError, match="dim=2 is out of range"):
        reference_softmax1(np.ones((2, 3)), 2)
    with pytest.raises(TypeError, match="dim must be an integer, got None"):
        reference_softmax1(np.ones((2, 3)), None)
    with pytest.raises(ValueError, match=r"sink must broadcast to shape \(2, 1\), got shape \(3,\)"):
        reference_softmax1(np.ones((2, 3)), sink=np.ones(3))
    with pytest.raises(ValueError, match=r"grad_output must have the output's shape \(2, 3\)"):
        reference_softmax1_grads(np.ones(3), np.ones((2, 3)))
