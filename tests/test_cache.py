"""Decoding with a `KVCache` equals the full causal pass."""

import copy
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from quiet_attention import KVCache, QuietAttention, quiet_attention
from tests.support import oracle, torchscript
from tests.support.modules import by_oracle, compiled, randomised
from tests.support.oracle import assert_near

STORED = Path(__file__).parent / "stored" / "cache_v1.pt"  # never rewrite it


def layer(**options):
    return randomised(QuietAttention(8, 2, batch_first=True, **options))


def step(module, x, cache, **options):
    return module(x, x, x, cache=cache, **{"is_causal": True, "need_weights": False, **options})[0]


def decode(module, x, cache, sizes=1):
    return torch.cat([step(module, part, cache) for part in x.split(sizes, 1)], 1)


def full_pass(module, x, blocked):
    """The output and the weights, from the formula. `blocked` is (N, L, S) and lacks only the window."""
    projected = nn.functional.linear(x, module.in_proj_weight, module.in_proj_bias)
    q, k, v = projected.unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
    if module.window:
        blocked = blocked | torch.ones_like(blocked).tril(-module.window[0] - 1)
    if module.bias_k is not None:
        extra = (bias.view(2, 1, 4).expand(len(x), -1, -1, -1) for bias in (module.bias_k, module.bias_v))
        k, v = (torch.cat(pair, 2) for pair in zip((k, v), extra, strict=True))
        blocked = nn.functional.pad(blocked, (0, 1))
    terms = (q @ k.mT / 2).masked_fill(blocked[:, None], -math.inf).exp()
    sink = module.sinks.weight[:, None, None].exp() if "sinks" in module._modules else 1
    weights = terms / (sink + terms.sum(-1, keepdim=True))
    return module.out_proj((weights @ v).transpose(1, 2).flatten(2)), weights.mean(1)


@settings(max_examples=40)
@given(data=st.data())
def test_prefill_and_steps_equal_the_full_pass(data):
    flag = lambda: data.draw(st.booleans())  # noqa: E731
    pick = lambda *options: data.draw(st.sampled_from(options))  # noqa: E731
    torch.manual_seed(0)
    window, backend = pick(None, (0, 0), (3, 0), (20, 2)), pick("auto", *oracle.BACKENDS)
    module = layer(learn_sink=flag(), add_bias_kv=flag(), window=window, backend=backend)
    sizes = [pick(1, 7), *[1] * pick(2, 18), pick(1, 3, 30), 1]
    length, padded, masked, need_weights, grad = sum(sizes), pick(None, "new", "all"), flag(), flag(), flag()
    x = torch.randn(2, length, 8).double()
    padding = torch.rand(2, length) < (0.3 if padded else 0)
    if flag():
        padding[:, : sizes[0]] = False  # so the first mask may come late
    mask = torch.rand(length, length) < (0.2 if masked else 0)
    expected, weights = full_pass(module, x, padding[:, None] | mask | torch.ones_like(mask).triu(1))

    cache, outputs, module.batch_first = KVCache(), [], flag()
    swap = (lambda x: x) if module.batch_first else (lambda x: x.transpose(0, 1))
    for size in sizes:
        new, seen = slice(cache.length, cache.length + size), slice(cache.length + size)
        pads = padding[:, seen if padded == "all" else new]
        with torch.set_grad_enabled(grad):
            output, found = module(
                *[swap(x[:, new])] * 3,
                pads if pads.any() else None,
                need_weights,
                mask[new, seen] if masked else None,
                is_causal=True,
                cache=cache,
            )
        outputs.append(swap(output))
        if need_weights:
            assert_near(found, torch.cat([weights[:, new, seen], weights[:, new, length:]], 2))
    assert cache.length == length
    assert_near(torch.cat(outputs, 1), expected)
    if grad:
        parameters = list(module.parameters())
        assert_near(
            *(torch.autograd.grad(y.square().sum(), parameters) for y in (torch.cat(outputs, 1), expected))
        )


@torch.no_grad()
def test_a_window_bounds_the_cache_even_after_a_long_prompt():
    module, cache, x = layer(window=(4, 0)), KVCache(), torch.randn(1, 300, 8).double()
    outputs = []
    for part in x.split([200, *[1] * 100], 1):
        outputs.append(step(module, part, cache, key_padding_mask=torch.zeros(part.shape[:2]).bool()))
        assert all(buffer.untyped_storage().nbytes() <= (4 + 32) * 8 * 8 for buffer in cache._held.buffers)
        assert cache._held.padding.shape == (1, 4 + 16)
    assert_near(torch.cat(outputs, 1), by_oracle(module, x, is_causal=True, window=(4, 0)))


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("options", [{}, {"add_bias_kv": True, "learn_sink": True}])
@torch.no_grad()
def test_a_step_does_not_copy_the_cache(options, need_weights):
    module, cache, x = (
        QuietAttention(256, 2, batch_first=True, **options),
        KVCache(),
        torch.randn(2, 202, 256),
    )
    decode(module, x[:, :201], cache, 200)
    with torch.profiler.profile(profile_memory=True) as profile:
        step(module, x[:, 201:], cache, need_weights=need_weights, key_padding_mask=torch.zeros(2, 1).bool())
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < x.nbytes / 8


def test_a_frozen_modules_cache_leaves_earlier_steps_differentiable():
    module, x = layer(learn_sink=True).requires_grad_(False), torch.randn(2, 6, 8).double()
    sink = module.sinks.weight.requires_grad_()
    outputs = decode(module, x, KVCache()), by_oracle(module, x, is_causal=True, sink=sink)
    assert_near(*(torch.autograd.grad(y.sum(), sink) for y in outputs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tangents_and_vmap_pass_through_the_cache():
    module, (x, tangent) = layer().requires_grad_(False), torch.randn(2, 2, 5, 8).double()
    cached = lambda x: decode(module, x, KVCache())  # noqa: E731
    exact = lambda x: full_pass(module, x, torch.ones(1, 5, 5).bool().triu(1))[0]  # noqa: E731
    expected = torch.func.jvp(exact, (x,), (tangent,))
    assert_near(torch.func.jvp(cached, (x,), (tangent,)), expected)
    with forward_ad.dual_level():
        assert_near(forward_ad.unpack_dual(cached(forward_ad.make_dual(x, tangent))).tangent, expected[1])
    assert_near(torch.vmap(cached)(x[:, None])[:, 0], expected[0])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_may_not_run_a_step_again(use_reentrant):
    module, cache, x = layer(window=(2, 0)), KVCache(), torch.randn(2, 6, 8).double().requires_grad_()
    step(module, x[:, :4], cache)
    output = checkpoint(step, module, x[:, 4:], cache, use_reentrant=use_reentrant)
    with pytest.raises(ValueError, match="no cache to a checkpointed call"):
        output.sum().backward()
    assert cache.length == 6


def test_the_mode_may_change_between_steps():
    module, cache, x = layer(), KVCache(), torch.randn(2, 6, 8).double()
    modes = [torch.inference_mode, torch.no_grad, torch.enable_grad] * 2
    outputs = [mode()(step)(module, token, cache) for mode, token in zip(modes, x.split(1, 1), strict=True)]
    assert_near(torch.cat(outputs, 1), by_oracle(module, x, is_causal=True))


@torch.no_grad()
def test_decodes_under_autocast_and_unbatched():
    module, cache, x = layer(), KVCache(), torch.randn(6, 8)
    expected = by_oracle(module, x[None].double(), is_causal=True)[0]
    with torch.autocast("cpu"):
        output = torch.cat([step(module.float(), part, cache) for part in x.split([4, 1, 1])])
    torch.testing.assert_close(output.double(), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("branch", [copy.copy, copy.deepcopy])
@torch.no_grad()
def test_a_copy_goes_its_own_way(branch):
    module, cache, x = layer(), KVCache(), torch.randn(2, 6, 8).double()
    step(module, x[:, :3], cache)
    other = branch(cache)
    step(module, x[:, 3:4], cache)
    decode(module, -x, other)
    assert_near(decode(module, x[:, 4:], cache), by_oracle(module, x, is_causal=True)[:, 4:])


@torch.no_grad()
def test_a_module_that_serves_two_layers_takes_a_cache_for_each():
    module, caches, x = layer(), [KVCache(), KVCache()], torch.randn(2, 4, 8).double()
    steps = [step(module, step(module, token, caches[0]), caches[1]) for token in x.split(1, 1)]
    assert_near(torch.cat(steps, 1), by_oracle(module, by_oracle(module, x, is_causal=True), is_causal=True))
    shared = KVCache()
    with pytest.raises(ValueError, match="the cache's length 4, got 0"):
        step(module, step(module, x, shared, query_offset=0), shared, query_offset=0)


@torch.no_grad()
def test_a_stored_cache_opens():
    module, cache, x = torch.load(STORED, weights_only=False)
    expected = by_oracle(module, x, is_causal=True, window=(3, 0))
    assert_near(decode(module, x[:, 5:], cache), expected[:, 5:])


@settings(max_examples=60)
@given(data=st.data())
def test_steps_reorders_and_crops_of_the_function_equal_the_full_pass(data):
    pick = lambda *options: data.draw(st.sampled_from(options))  # noqa: E731
    torch.manual_seed(0)
    randn = partial(torch.randn, dtype=torch.float64)
    groups, window, padded = pick(1, 2, 4), pick(None, (0, 0), (3, 0), (20, 0)), pick(None, "new", "all")
    options = {"is_causal": True, "enable_gqa": True, "window": window, "softcap": pick(None, 2.0)}
    if pick(False, True):
        options |= {"sink_key": randn(groups, 2, 8), "sink_value": randn(groups, 2, 6)}
    cache, grad, longest = KVCache(), pick(False, True), 0
    keys, values, real = randn(2, groups, 0, 8), randn(2, groups, 0, 6), torch.ones(2, 0).bool()
    for _ in range(pick(4, 14)):
        action, rows, length = pick("step", "step", "step", "reorder", "crop"), len(keys), keys.shape[2]
        if action == "reorder" and longest:
            indices = torch.randint(rows, (pick(1, 3),))
            cache.reorder(pick(indices, indices.tolist()))
            keys, values, real = keys[indices], values[indices], real[indices]
        elif action == "crop":
            length = max(length - pick(0, 1, 5, 40), 0)
            try:
                cache.crop(length)
                keys, values, real = keys[:, :, :length], values[:, :, :length], real[:, :length]
            except ValueError:
                assert window and 0 < length < longest - 16
        elif action == "step":
            new = pick(1, 1, 2, 30)
            q, k, v = (
                randn(rows, 4, new, 8).requires_grad_(grad),
                randn(rows, groups, new, 8),
                randn(rows, groups, new, 6),
            )
            keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
            real = torch.cat([real, torch.rand(rows, new) > (pick(0, 0.4) if padded else 0)], 1)
            mask = real[:, None, None, 0 if padded == "all" else length :]
            sink, longest = pick(0.0, randn(4), randn(rows, 4, new)), max(longest, length + new)
            output = quiet_attention(q, k, v, None if mask.all() else mask, sink=sink, cache=cache, **options)
            expected = oracle.attention(
                q, keys, values, real[:, None, None], sink=sink, query_offset=length, **options
            )
            assert_near(output, expected)
        assert cache.length == keys.shape[2]


def test_a_crop_or_a_window_that_needs_dropped_keys_raises_and_changes_nothing():
    cache, (q, k, v) = KVCache(), torch.randn(3, 1, 2, 41, 4).double()
    attend = lambda tokens, left=3: quiet_attention(  # noqa: E731
        *(x[:, :, tokens] for x in (q, k, v)), window=(left, 0), cache=cache
    )
    attend(slice(40))
    with pytest.raises(ValueError, match="window has dropped, got 23 of 40"):
        cache.crop(23)
    with pytest.raises(ValueError, match="dropped 21 keys, which a wider window"):
        attend(slice(40, 41), left=20)
    expected = oracle.attention(q, k, v, window=(3, 0))
    assert_near(attend(slice(40, 41)), expected[:, :, 40:])
    cache.crop(25)
    assert_near(attend(slice(25, 41)), expected[:, :, 25:])
    cache.reset()
    assert_near(attend(slice(41)), expected)


def test_a_mask_over_all_the_tokens_stands_alone():
    cache, (q, k, v), mask = KVCache(), torch.randn(3, 2, 2, 6, 4).double(), torch.rand(2, 1, 6, 6) < 0.5
    mask[:, :, 0, 0] = False
    steps = [
        quiet_attention(
            q[:, :, a:b], k[:, :, a:b], v[:, :, a:b], mask[:, :, a:b, :b], is_causal=True, cache=cache
        )
        for a, b in [(0, 1), (1, 2), (2, 5), (5, 6)]
    ]
    assert_near(torch.cat(steps, 2), oracle.attention(q, k, v, mask, is_causal=True))


def test_a_mask_without_a_row_for_each_sequence_keeps_the_padding():
    cache, (q, k, v), real = KVCache(), torch.randn(3, 2, 2, 6, 4).double(), torch.ones(2, 1, 1, 6).bool()
    real[0, ..., :2], causal = False, torch.ones(6, 6).bool().tril()
    quiet_attention(*(x[:, :, :4] for x in (q, k, v)), real[..., :4], is_causal=True, cache=cache)
    cache.crop(torch.tensor(3))
    draft = quiet_attention(*(x[:, :, 3:] for x in (q, k, v)), causal[3:], cache=cache)
    assert_near(draft, oracle.attention(q, k, v, real & causal)[:, :, 3:])


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_block_may_keep_its_cache_as_an_attribute():
    class Block(nn.Module):
        def forward(self, x):
            return quiet_attention(x + self.cache.length, x, x, is_causal=True, cache=self.cache)

    block, x = Block(), torch.randn(2, 2, 12, 4).double()
    block.cache = KVCache()
    steps = list(map(compiled(block), [token.contiguous() for token in x.split(1, 2)]))
    assert_near(torch.cat(steps, 2), oracle.attention(x + torch.arange(12)[:, None], x, x, is_causal=True))


@pytest.mark.parametrize("learned", ["query", "prompt"])
def test_gradients_survive_a_crop_a_copy_and_later_steps(learned):
    cache, (q, k, v) = KVCache(), torch.randn(3, 1, 2, 6, 4).double()
    prompt = k[:, :, :3].clone()
    leaf = (q if learned == "query" else prompt).requires_grad_()
    attend = lambda a, b, key: quiet_attention(q[:, :, a:b], key, v[:, :, a:b], is_causal=True, cache=cache)  # noqa: E731
    outputs = [attend(0, 3, prompt), attend(3, 4, k[:, :, 3:4])]
    cache = copy.deepcopy(cache)
    outputs += [attend(4, 5, k[:, :, 4:5]), attend(5, 6, k[:, :, 5:])]
    cache.crop(4)
    with torch.no_grad():
        attend(4, 5, -k[:, :, 4:5])
    expected = oracle.attention(q, torch.cat([prompt, k[:, :, 3:]], 2), v, is_causal=True)
    assert_near(*(torch.autograd.grad(y.square().sum(), leaf) for y in (torch.cat(outputs, 2), expected)))


GENERATIONS = [(2, 5), (3, 9), (1, 2), (4, 1), (1, 30)]  # Each has a batch size and a prompt's length.


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["function", "whole masks", "module", "module with weights"])
@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "aot_eager"},
        {"backend": "eager", "dynamic": True},
        pytest.param({}, marks=pytest.mark.manual),
    ],
    ids=["aot_eager", "dynamic", "inductor"],
)
@torch.no_grad()
def test_five_compiled_generations_stay_within_the_limit_of_graphs(kind, settings):
    module = layer(window=(3, 0), learn_sink=True)

    def forward(x, padding, cache):
        x = x + 0.1 * (torch.arange(x.shape[1]) + cache.length)[:, None]
        if "module" in kind:
            return step(module, x, cache, key_padding_mask=padding, need_weights="weights" in kind)
        q, k, v = (
            nn.functional.linear(x, module.in_proj_weight, module.in_proj_bias)
            .view(*x.shape[:2], 3, 2, 4)
            .permute(2, 0, 3, 1, 4)
        )
        mask = None if padding is None else ~padding[:, None, None]
        output = quiet_attention(
            q, k, v, mask, is_causal=True, window=(3, 0), sink=module.sinks(q), cache=cache
        )
        return module.out_proj(output.transpose(1, 2).view(x.shape))

    torch.compiler.reset()
    forward = torch.compile(forward, fullgraph=True, **settings)
    for rows, length in GENERATIONS:
        cache, x, outputs = KVCache(), torch.randn(rows, length + 40, 8).double(), []
        padding = torch.arange(length + 40) < torch.arange(rows)[:, None].clamp(max=length - 1)
        for part in x.split([length, *[1] * 40], 1):
            seen = padding[:, : cache.length + part.shape[1]].clone()
            outputs.append(
                forward(part.clone(), None if cache.length and kind != "whole masks" else seen, cache)
            )
        future = torch.ones(length + 40, length + 40).bool().triu(1)
        expected, _ = full_pass(
            module, x + 0.1 * torch.arange(length + 40)[:, None], padding[:, None] | future
        )
        assert_near(torch.cat(outputs, 1), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_steps_have_gradients_and_may_crop(dynamic):
    module, cache, x = layer(window=(2, 0)), KVCache(), torch.randn(1, 6, 8).double()

    def twice(x, cache):
        step(module, -x, cache)
        cache.crop(cache.length - x.shape[1])
        return step(module, x, cache)

    torch.compiler.reset()
    once = torch.compile(partial(step, module), backend="aot_eager", fullgraph=True, dynamic=dynamic)
    outputs = [once(x[:, :4], cache), once(x[:, 4:5], cache)]
    expected = by_oracle(module, x, is_causal=True, window=(2, 0))
    pair = torch.cat(outputs, 1), expected[:, :5]
    assert_near(*(torch.autograd.grad(y.square().sum(), module.in_proj_weight) for y in pair))
    with torch.no_grad():
        assert_near(
            torch.compile(twice, backend="aot_eager", dynamic=dynamic)(x[:, 5:], cache), expected[:, 5:]
        )


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@torch.no_grad()
def test_misuse_is_refused_and_leaves_the_cache_as_it_was():
    module, cache, x = layer(window=(1, 0)), KVCache(), torch.randn(2, 6, 8).double()
    step(module, x[:, :5], cache)
    token = x[:, 5:]

    for call, error, message in [
        (
            lambda: module(token, x, x, is_causal=True, query_offset=5, cache=cache),
            ValueError,
            "new tokens alone",
        ),
        (lambda: module(token, *[-token] * 2, cache=cache), ValueError, "no cache for cross-attention"),
        (lambda: step(layer(), token, copy.copy(cache)), ValueError, "a KVCache of its own"),
        (lambda: setattr(cache, "length", 0), AttributeError, "length|set"),
        (lambda: cache.crop(6), ValueError, "length must be from 0 to the cache's length 5, got 6"),
        (lambda: cache.crop(-1), ValueError, "got -1"),
        (lambda: cache.crop(2.0), TypeError, "length"),
        (lambda: cache.reorder([0, 2]), ValueError, r"2 rows, got \[0, 2\]"),
        (lambda: cache.reorder(torch.tensor([True, False])), TypeError, "indices"),
        (lambda: step(layer(), token, cache), ValueError, "a KVCache of its own"),
        (lambda: step(module, token[:1], cache), ValueError, r"batch size.*\(2, .*got \[\(1, "),
        (lambda: step(module, token, cache, query_offset=0), ValueError, "the cache's length 5, got 0"),
        (
            lambda: step(module, token, cache, attn_mask=torch.zeros(1, 2)),
            ValueError,
            "attn_mask must cover the 6",
        ),
        (
            lambda: step(module, token, cache, key_padding_mask=x[:, :2, 0]),
            ValueError,
            "1 new tokens or all 6, got 2",
        ),
        (lambda: step(module, token, {}), TypeError, "cache must be a KVCache or None, got dict"),
        (
            lambda: torchscript.trace(lambda x: step(module, x, cache), token),
            ValueError,
            "cannot record a cache",
        ),
    ]:
        module.requires_grad_(False)
        with pytest.raises(error, match=message):
            call()
    handle = module.out_proj.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        step(module, -token, cache)
    handle.remove()
    assert_near(step(module, token, cache), by_oracle(module, x, is_causal=True, window=(1, 0))[:, 5:])
