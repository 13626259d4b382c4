"""Time and memory against stock PyTorch, as ratios of interleaved runs.

    python benchmarks/benchmark.py                       # every group
    python benchmarks/benchmark.py window decode         # some of them
    python benchmarks/benchmark.py --device cuda
    python benchmarks/benchmark.py lengths --plot time.png

Each pair runs both sides back to back, in alternating order. A row gives the median ratio of the
pairs and their quartiles.
"""

import argparse
import contextlib
import copy
import ctypes
import importlib.util
import multiprocessing
import os
import platform
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from helpers.common import available_device, non_empty, non_negative_float, positive
from helpers.output import output_picture
from helpers.text_file import read_text
from helpers.timing import time_interleaved
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import quiet_attention as qa

sdpa = F.scaled_dot_product_attention


class Bench:
    def __init__(self, device, seconds, pairs):
        self.device, self.seconds, self.pairs = torch.device(device), seconds, pairs
        self.dtype = torch.float32 if self.device.type == "cpu" else torch.bfloat16

    def randn(self, *shape, grad=False):
        return torch.randn(shape, device=self.device, dtype=self.dtype, requires_grad=grad)

    def qkv(self, heads, length, width=64, grad=True):
        return [self.randn(1, heads, length, width, grad=grad) for _ in range(3)]

    def clock(self):
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        # A lone thread's CPU time is the wall time, less what other programs took from it.
        alone = self.device.type == "cpu" and torch.get_num_threads() == 1 and sys.platform == "linux"
        return time.thread_time() if alone else time.perf_counter()

    def peak(self, function):
        """The most bytes that `function` has allocated at one time."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device)
            function()
            return torch.cuda.max_memory_allocated(self.device) - before
        with torch.profiler.profile(profile_memory=True) as profile:
            function()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        live = peak = 0
        for event in sorted(events, key=lambda event: event.start_ns()):
            live += event.nbytes()
            peak = max(peak, live)
        return peak

    def compare(self, label, ours, stock, memory=False, few=False):
        sides = {"ours": ours, "stock": stock}
        # The first round warms up, and the second says how many calls fill ten milliseconds.
        once = {side: seconds[1] for side, seconds in time_interleaved(sides, 2, self.clock).items()}
        repeats = {side: max(1, int(0.01 / once[side])) for side in sides}
        pair_seconds = sum(repeats[side] * once[side] for side in sides)
        pairs = max(min(self.pairs, 5) if few else self.pairs, int(self.seconds / pair_seconds))
        runs = {side: partial(repeat, sides[side], repeats[side]) for side in sides}
        totals = time_interleaved(runs, pairs, self.clock)
        times = [[seconds / repeats[side] for seconds in totals[side]] for side in sides]
        low, ratio, high = statistics.quantiles([a / b for a, b in zip(*times, strict=True)])
        space = f"{self.peak(ours) / self.peak(stock):.3f}" if memory else ""
        stock_ms = 1e3 * statistics.median(times[1])
        print(
            f"| {label} | {stock_ms:.4g} | {ratio:.3f} | {low:.3f}-{high:.3f} | {space} |",
            flush=True,
        )


def repeat(function, times):
    for _ in range(times):
        function()


def step(function, *inputs, **options):
    """Forward and backward, as a function of nothing."""
    leaves = [x for x in inputs if x.requires_grad]
    grad = torch.randn_like(function(*inputs, **options))
    return lambda: torch.autograd.grad(function(*inputs, **options), leaves, grad)


@contextlib.contextmanager
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def padding(batch, length, device):
    """(batch, length), True for the real tokens. Lengths are spread evenly, so that 56% are real."""
    lengths = torch.linspace(0.12 * length, length, batch, device=device).round()
    return torch.arange(length, device=device) < lengths.unsqueeze(1)


def attention(bench):
    """Forward + backward, 12 heads x 64, against SDPA"""
    for length in (512, 1024, 2048, 4096):
        inputs = bench.qkv(12, length)
        for causal in (False, True):
            ours, stock = (step(f, *inputs, is_causal=causal) for f in (qa.quiet_attention, sdpa))
            bench.compare(f"L = {length}{', causal' * causal}", ours, stock, memory=True)
    inputs = bench.qkv(12, 1024)
    stock = step(sdpa, *inputs, is_causal=True)
    learned = step(
        lambda q, k, v, sink: qa.quiet_attention(q, k, v, is_causal=True, sink=sink),
        *inputs,
        bench.randn(12, grad=True),
    )
    bench.compare("L = 1024, causal, learned sinks", learned, stock, memory=True)
    bench.compare("L = 1024, causal, SDPA against itself", stock, stock)
    for backend in ("zero_key", "reference"):
        ours = step(qa.quiet_attention, *inputs, is_causal=True, backend=backend)
        bench.compare(f"L = 1024, causal, `{backend}`", ours, stock, memory=True, few=True)


def hidden_keys(bench):
    """Padded batches of 8 and causal sequences, 12 heads x 64, against SDPA"""

    def both(label, inputs, mask=None, causal=False):
        ours = partial(qa.quiet_attention, attn_mask=mask, is_causal=causal)
        stock = partial(sdpa, attn_mask=mask, is_causal=causal)
        if causal and mask is not None:  # SDPA takes a mask or the flag, and not both.
            stock = partial(sdpa, attn_mask=mask.expand(-1, -1, mask.shape[3], -1).tril())
        bench.compare(f"{label}, training", step(ours, *inputs), step(stock, *inputs), memory=True)
        plain = [x.detach() for x in inputs]
        bench.compare(f"{label}, inference", partial(ours, *plain), partial(stock, *plain), memory=True)

    for length, causal in ((128, False), (256, False), (512, False), (512, True)):
        inputs = [bench.randn(8, 12, length, 64, grad=True) for _ in range(3)]
        mask = padding(8, length, bench.device)[:, None, None]
        both(f"padded{' and causal' * causal}, L = {length}", inputs, mask, causal)
    for length in (128, 256, 512, 1024):
        both(f"causal, L = {length}", bench.qkv(12, length), causal=True)


@one_thread()
def small(bench):
    """Small calls on one thread, against SDPA and torch.softmax"""
    functions = (qa.quiet_attention, sdpa)
    for shape in ((1, 4, 16, 32), (8, 4, 64, 16), (32, 4, 64, 32)):
        inputs = [bench.randn(*shape, grad=True) for _ in range(3)]
        bench.compare(f"causal {shape}, training", *(step(f, *inputs, is_causal=True) for f in functions))
        inputs = [x.detach() for x in inputs]
        bench.compare(f"causal {shape}, inference", *(partial(f, *inputs, is_causal=True) for f in functions))
    inputs = (bench.randn(1, 12, 1, 64), *bench.qkv(12, 128, grad=False)[:2])
    for label, mask in (("", None), (", a bool mask", bench.randn(1, 1, 1, 128) < 1)):
        bench.compare(
            f"decode, 12 heads x 64, 128 keys{label}", *(partial(f, *inputs, mask) for f in functions)
        )
    for shape in ((8, 10), (32, 4, 64, 64)):
        x = bench.randn(*shape)
        bench.compare(
            f"softmax1 {shape}, inference", partial(qa.softmax1, x, -1), partial(torch.softmax, x, -1)
        )


def sink_keys(bench):
    """One sink key with its value, against SDPA with none"""

    def ours(q, k, v, sink_key, sink_value, **options):
        return qa.quiet_attention(q, k, v, sink_key=sink_key, sink_value=sink_value, **options)

    inputs, own = bench.qkv(8, 1024), [bench.randn(8, 1, 64, grad=True) for _ in range(2)]
    sides = step(ours, *inputs, *own, is_causal=True), step(sdpa, *inputs, is_causal=True)
    bench.compare("L = 1024, 8 heads x 64, causal, forward + backward", *sides, memory=True)
    for heads, width in ((8, 64), (32, 128)):
        query, *own = (bench.randn(1, heads, 1, width) for _ in range(3))
        inputs = (query, *bench.qkv(heads, 4096, width, grad=False)[:2])
        label = f"a decode step over 4096 keys, {heads} heads x {width}"
        bench.compare(label, partial(ours, *inputs, *own), partial(sdpa, *inputs))


def unfused(bench):
    """Calls that no fused kernel takes, 4 heads x 64, L = 8192, causal, against plain SDPA"""
    inputs, sinks = bench.qkv(4, 8192), bench.randn(4, grad=True)
    for label, options in (
        ("learned sinks on `zero_key`", {"backend": "zero_key"}),
        ("softcap", {"softcap": 30.0}),
    ):

        def ours(q, k, v, sink, options=options):
            return qa.quiet_attention(q, k, v, is_causal=True, sink=sink, **options)

        stock = partial(sdpa, is_causal=True)
        forward = (torch.no_grad()(f) for f in (partial(ours, *inputs, sinks), partial(stock, *inputs)))
        bench.compare(f"{label}, forward", *forward, memory=True, few=True)
        both = step(ours, *inputs, sinks), step(stock, *inputs)
        bench.compare(f"{label}, forward + backward", *both, memory=True, few=True)


def resident_peak():
    """In MB, on Linux."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def resident_growth(length, options):
    """The MB that a training step adds to the resident peak of this process, after a short one to warm up."""

    def peak(length):
        inputs = [torch.randn(1, 2, length, 32, requires_grad=True) for _ in range(3)]
        if "documents" in options:
            offsets = torch.linspace(0, length, length // 250 + 1).int()
            inputs = [x[0].transpose(0, 1) for x in inputs]
            output = qa.quiet_varlen_attention(
                *inputs, offsets, offsets, 250, 250, backend=options["documents"]
            )
        else:
            output = qa.quiet_attention(*inputs, is_causal=True, **options)
        output.sum().backward()
        return resident_peak()

    before = peak(250)
    return peak(length) - before


def resident(bench):
    """MB that forward + backward adds to a fresh process's resident peak, 2 heads x 32, on the CPU"""
    lengths = (3000, 6000, 12000)
    print(f"| work | {' | '.join(f'L = {length:,}' for length in lengths)} |\n{'|---' * 4}|")
    for label, options in (
        ("causal", {}),
        ("causal, softcap", {"softcap": 30.0}),
        ("causal, dropout on `reference`", {"dropout_p": 0.1, "backend": "reference"}),
        ("a window of 256", {"window": (255, 0)}),
        ("a window of 256 on `zero_key`", {"window": (255, 0), "backend": "zero_key"}),
        ("a window of 256, softcap", {"window": (255, 0), "softcap": 30.0}),
        ("documents of 250", {"documents": "fused"}),
        ("documents of 250 on `reference`", {"documents": "reference"}),
    ):
        cells = []
        for length in lengths:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                cells.append(f"{process.submit(resident_growth, length, options).result():.0f}")
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def decode(bench):
    """One decode step, 32 heads x 128, against SDPA"""
    for groups, keys in ((32, 4096), (8, 4096), (8, 128)):
        inputs = (bench.randn(1, 32, 1, 128), *bench.qkv(groups, keys, 128, grad=False)[:2])
        stock = partial(sdpa, *inputs, enable_gqa=groups < 32)
        ours = partial(qa.quiet_attention, *inputs, enable_gqa=groups < 32)
        bench.compare(f"{groups} KV heads, {keys} keys", ours, stock)
        if groups == 32:
            bench.compare(
                f"{groups} KV heads, {keys} keys, `zero_key`", partial(ours, backend="zero_key"), stock
            )


def module(bench):
    """QuietAttention(512, 8), batch 4, need_weights=False, against nn.MultiheadAttention"""
    like = {"batch_first": True, "device": bench.device, "dtype": bench.dtype}
    ours, stock = qa.QuietAttention(512, 8, **like), nn.MultiheadAttention(512, 8, **like)
    zero_attn = nn.MultiheadAttention(512, 8, add_zero_attn=True, **like)

    def work(layer, x, training, **options):
        def forward(x, *parameters):
            with torch.set_grad_enabled(training):
                return layer.train(training)(x, x, x, need_weights=False, **options)[0]

        return step(forward, x, *layer.parameters()) if training else partial(forward, x)

    for length in (128, 1024):
        x = bench.randn(4, length, 512, grad=True)
        for training in (True, False):
            label = f"L = {length}, {'train' if training else 'eval'}"
            bench.compare(label, work(ours, x, training), work(stock, x, training))
            bench.compare(
                f"{label}, stock `add_zero_attn`", work(zero_attn, x, training), work(stock, x, training)
            )
    future = nn.Transformer.generate_square_subsequent_mask(length, bench.device, bench.dtype)
    sides = (work(layer, x, True, attn_mask=future, is_causal=True) for layer in (ours, stock))
    bench.compare(f"L = {length}, train, causal mask and hint", *sides)
    sides = (
        work(layer, x, True, key_padding_mask=~padding(4, length, bench.device)) for layer in (ours, stock)
    )
    bench.compare(f"L = {length}, train, 56% of the keys real", *sides)


@torch.no_grad()
def cached(bench):
    """Decoding with a cache, against a cache that is sliced by hand, and against stock's whole-prefix loop"""
    for heads, groups, width in ((8, 8, 64), (32, 8, 128)):
        query, (key, value, _) = bench.randn(1, heads, 1, width), bench.qkv(groups, 4097, width, grad=False)
        attend, cache = partial(qa.quiet_attention, is_causal=True, enable_gqa=True), qa.KVCache()
        attend(key[:, :, :-1], key[:, :, :-1], value[:, :, :-1], cache=cache)
        new = key[:, :, -1:].clone(), value[:, :, -1:].clone()
        buffers = [F.pad(x, (0, 0, 0, 2047)) for x in (key, value)]

        # A single step would time whether the other side has just pushed these keys out of the CPU's cache.
        def ours(query=query, attend=attend, cache=cache, new=new):
            for _ in range(16):
                attend(query, *new, cache=cache)
            cache.crop(4096)

        def by_hand(query=query, attend=attend, buffers=buffers, new=new):
            for at in range(4096, 4096 + 16):
                buffers[0][:, :, at : at + 1], buffers[1][:, :, at : at + 1] = new
                attend(query, *(x[:, :, : at + 1] for x in buffers), query_offset=at)

        bench.compare(f"16 steps behind 4,096 keys, {heads} heads x {width} over {groups}", ours, by_hand)

    stock = nn.Transformer(512, 8, batch_first=True, device=bench.device, dtype=bench.dtype).eval()
    model = qa.convert(copy.deepcopy(stock, {id(x): x for x in stock.parameters()}))
    source = bench.randn(1, 64, 512)
    future = nn.Transformer.generate_square_subsequent_mask(256, bench.device, bench.dtype)

    def with_cache():
        memory, token = model.encoder(source), source[:, :1]
        with qa.decoding(model.decoder):
            for _ in range(256):
                token = model.decoder(token, memory)

    def whole_prefix():
        memory, text = stock.encoder(source), source[:, :1]
        for length in range(1, 257):
            output = stock.decoder(text, memory, future[:length, :length], tgt_is_causal=True)
            text = torch.cat([text, output[:, -1:]], 1)

    bench.compare("256 tokens from `nn.Transformer(512, 8)`", with_cache, whole_prefix, few=True)


def softmax(bench):
    """softmax1 forward + backward, (24, 1024, 1024), against torch.softmax"""
    x = bench.randn(24, 1024, 1024, grad=True)
    stock = step(torch.softmax, x, dim=-1)
    bench.compare("eager", step(qa.softmax1, x), stock, memory=True)
    bench.compare("compiled", step(torch.compile(qa.softmax1, fullgraph=True), x), stock)


def window_mask(length, device, size=256):
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - size)


def in_window(size):
    return lambda batch, head, query, key: (key <= query) & (query - key < size)


def flex_window(bench):
    """A causal window of 128, 16 heads x 64 over 2 KV heads, L = 4096, against FlexAttention with no sink"""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = create_block_mask(in_window(128), None, None, 4096, 4096, bench.device)
    flex = partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks, enable_gqa=True)
    ours = partial(qa.quiet_attention, window=(127, 0), enable_gqa=True)
    for dtype in (torch.float32, torch.bfloat16):
        inputs = [bench.randn(1, heads, 4096, 64).to(dtype) for heads in (16, 2, 2)]
        bench.compare(
            f"{str(dtype).removeprefix('torch.')}, inference", *(partial(f, *inputs) for f in (ours, flex))
        )


def window(bench):
    """A window of 256 keys, 4 heads x 64, L = 4096, against SDPA with that mask"""
    inputs, mask = bench.qkv(4, 4096), window_mask(4096, bench.device)
    ours, stock = partial(qa.quiet_attention, window=(255, 0)), partial(sdpa, attn_mask=mask)
    plain = [x.detach() for x in inputs]
    bench.compare("forward", partial(ours, *plain), partial(stock, *plain), memory=True)
    bench.compare("forward + backward", step(ours, *inputs), step(stock, *inputs), memory=True)
    real = (torch.arange(4096, device=bench.device) < 4000)[None]
    padded = step(ours, *inputs, attn_mask=real), step(sdpa, *inputs, attn_mask=mask & real)
    bench.compare("forward + backward, padded", *padded, memory=True)
    long = step(ours, *bench.qkv(4, 40960))
    bench.compare("forward + backward at L = 40,960, against itself at 4096", long, step(ours, *inputs), True)


def packed(bench):
    """16 packed causal documents of 256, 4 heads x 64, against SDPA with a block mask"""
    inputs = [bench.randn(4096, 4, 64, grad=True) for _ in range(3)]
    offsets = torch.arange(0, 4097, 256, dtype=torch.int32)
    mask = torch.block_diag(*[torch.ones(256, 256, device=bench.device).tril()] * 16).bool()
    ours = step(qa.quiet_varlen_attention, *inputs, offsets, offsets, max_q=256, max_k=256, is_causal=True)
    stock = step(lambda *qkv: sdpa(*(x.transpose(0, 1)[None] for x in qkv), attn_mask=mask), *inputs)
    bench.compare("forward + backward", ours, stock, memory=True)


def gpu(bench):
    """bfloat16, 32 heads x 128, causal, forward + backward unless it says otherwise, against SDPA"""
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    @torch.compile(dynamic=False)
    def flex(q, k, v, sink, block_mask):
        output, aux = flex_attention(q, k, v, block_mask=block_mask, return_aux=AuxRequest(lse=True))
        return qa.apply_sink(output, aux.lse, sink)

    def learned(q, k, v, sink):
        return qa.quiet_attention(q, k, v, is_causal=True, sink=sink)

    sinks = torch.randn(32, device=bench.device, requires_grad=True)
    for length in (2048, 4096, 8192):
        inputs = bench.qkv(32, length, 128)
        stock, ours = (step(f, *inputs, is_causal=True) for f in (sdpa, qa.quiet_attention))
        bench.compare(f"L = {length}", ours, stock, memory=True)
        bench.compare(f"L = {length}, learned sinks", step(learned, *inputs, sinks), stock, memory=True)
        zero_key = step(qa.quiet_attention, *inputs, is_causal=True, backend="zero_key")
        bench.compare(f"L = {length}, `zero_key`", zero_key, stock, memory=True)
        one = (bench.randn(1, 32, 1, 128), *(x.detach() for x in inputs[1:]))
        bench.compare(
            f"a decode step over {length} keys", partial(qa.quiet_attention, *one), partial(sdpa, *one)
        )
    bench.compare(f"L = {length}, a window of 256", step(qa.quiet_attention, *inputs, window=(255, 0)), stock)
    for kernel in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(kernel):
            try:
                stock()
            except RuntimeError:
                print(f"| {kernel.name}: not on this card | | | | |")
                continue
            bench.compare(f"L = {length}, both on {kernel.name}", ours, stock, memory=True)
    for length in (2048, 4096, 8192):
        inputs = bench.qkv(32, length, 128)
        causal = create_block_mask(lambda b, h, q, k: q >= k, None, None, length, length, bench.device)
        sides = step(flex, *inputs, sinks, block_mask=causal), step(sdpa, *inputs, is_causal=True)
        bench.compare(f"L = {length}, FlexAttention with `apply_sink`", *sides, memory=True)


def converted_and_stock(bench, loader, name, change=qa.convert):
    stock = loader.from_pretrained(name, dtype=bench.dtype)
    # One set of weights for both: a plain copy lies elsewhere in memory, which alone shifts the ratio.
    shared = {id(weight): weight for weight in stock.to(bench.device).parameters()}
    return change(copy.deepcopy(stock, shared)), stock


def smollm(bench):
    """Converted SmolLM2-135M, against the stock model on sdpa"""
    from transformers import AutoModelForCausalLM

    models = converted_and_stock(bench, AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = torch.randint(1000, (1, 1024), device=bench.device)

    def train(model):
        model.train()(tokens[:, :512], labels=tokens[:, :512], use_cache=False).loss.backward()
        model.zero_grad()

    def train_padded(model):
        batch, real = tokens.view(2, 512), padding(2, 512, bench.device)
        model.train()(batch, real.long(), labels=batch.where(real, -100), use_cache=False).loss.backward()
        model.zero_grad()

    def generate(model):
        model.eval().generate(tokens[:, :32], min_new_tokens=64, max_new_tokens=64, do_sample=False)

    forward = torch.no_grad()(lambda model: model(tokens, use_cache=False))
    for label, work in (
        ("1,024-token forward", forward),
        ("512-token training step", train),
        ("training step on texts of 61 and 512 tokens", train_padded),
        ("generating 64 tokens", generate),
    ):
        bench.compare(label, *(partial(work, model) for model in models))


def absorbed(bench):
    """Absorbed SmolLM2-135M, against the stock model on sdpa"""
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    models = converted_and_stock(bench, AutoModelForCausalLM, name, qa.hf.absorb)
    text = torch.randint(3, 1000, (1, 32), device=bench.device)
    started = torch.cat([text.new_tensor([models[0].absorbed.prefix]), text[:, 1:]], 1)
    options = {"min_new_tokens": 64, "max_new_tokens": 64, "do_sample": False}
    for label, prompt in (("with its start token", started), ("with the start token implied", text)):
        sides = (partial(model.generate, prompt, **options) for model in models)
        bench.compare(f"generating 64 tokens, {label}", *sides)


def minilm(bench):
    """Converted all-MiniLM-L6-v2 on 16 texts of mixed length, 56% real, against the stock model on sdpa"""
    from transformers import AutoModel

    models = converted_and_stock(bench, AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    for length in (64, 128, 256, 512):
        tokens = torch.randint(1000, 20000, (16, length), device=bench.device)
        mask = padding(16, length, bench.device)[torch.randperm(16)].long()
        sides = (torch.no_grad()(partial(model, tokens, mask)) for model in models)
        bench.compare(f"embedding texts of up to {length} tokens", *sides)


def sink_model(bench, name, **sizes):
    """A small model on fused_sinks and on eager. Its heads and windows have their real sizes."""
    import transformers

    import quiet_attention.hf  # noqa: F401

    small = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 8}
    small |= {"intermediate_size": 32, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    small |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = transformers.AutoConfig.for_model(name, **small | sizes)
    eager = transformers.AutoModel.from_config(config, attn_implementation="eager")
    shared = {id(weight): weight for weight in eager.to(bench.device, bench.dtype).parameters()}
    ours = copy.deepcopy(eager, shared)
    ours.set_attn_implementation("fused_sinks")
    return ours, eager


def sink_models(bench):
    """Models that ship with sinks, four layers of 8 heads, on fused_sinks against eager"""
    tokens = torch.randint(64, (1, 4096), device=bench.device)

    def train(model):
        model(tokens[:, :2048], use_cache=False).last_hidden_state.square().mean().backward()
        model.zero_grad()

    routed = {"n_routed_experts": 4, "moe_intermediate_size": 32}
    latent = {"num_key_value_heads": 1, "q_lora_rank": 32, "o_lora_rank": 32, "index_n_heads": 8}
    for name, sizes in (
        ("gpt_oss", {"num_local_experts": 4}),
        ("openai_privacy_filter", {"num_local_experts": 4}),
        ("mimo_v2_flash", routed),
        ("deepseek_v4", routed | latent),
    ):
        sides = (partial(train, model) for model in sink_model(bench, name, **sizes))
        bench.compare(f"`{name}`, a training step on 2,048 tokens", *sides, memory=True, few=True)

    @torch.no_grad()
    def decode_step(model, cache):
        cache = copy.copy(cache)  # Every timed step is then the 4,097th.
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        model(tokens[:, :1], cache=cache)

    models = sink_model(bench, "gpt_oss", num_local_experts=4)
    with torch.no_grad():
        cache = models[0](tokens, use_cache=True).cache
    sides = (partial(decode_step, model, cache) for model in models)
    bench.compare("`gpt_oss`, a decode step behind 4,096 keys", *sides)


def gpt_oss(bench):
    """gpt-oss's attention at its real size, 64 heads x 64 over 8 KV heads, L = 2048, forward + backward"""
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    def eager(q, k, v, sink, mask):
        k, v = (x.repeat_interleave(8, 1) for x in (k, v))
        logits = (q @ k.mT / 8).masked_fill(~mask, -torch.inf)
        return torch.cat([logits, sink.view(1, -1, 1, 1).expand(1, -1, 2048, 1)], 3).softmax(3)[..., :-1] @ v

    @torch.compile(dynamic=False)
    def flex(q, k, v, sink, mask):
        output, aux = flex_attention(
            q, k, v, block_mask=mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return qa.apply_sink(output, aux.lse, sink)

    def ours(q, k, v, sink, size):
        return qa.quiet_attention(q, k, v, sink=sink, window=(size - 1, 0), enable_gqa=True)

    inputs = (bench.qkv(64, 2048)[0], *bench.qkv(8, 2048)[:2], bench.randn(64, grad=True))
    for label, size in (("a window of 128", 128), ("causal", 2048)):
        work, mask = step(ours, *inputs, size=size), window_mask(2048, bench.device, size)
        bench.compare(f"{label}, against eager", work, step(eager, *inputs, mask=mask), memory=True, few=True)
        if bench.device.type == "cuda":  # FlexAttention has no backward on the CPU.
            blocks = create_block_mask(in_window(size), None, None, 2048, 2048, bench.device)
            bench.compare(
                f"{label}, against FlexAttention", work, step(flex, *inputs, mask=blocks), memory=True
            )


def long_documents(bench, plot):
    """openai/privacy-filter in bfloat16: one pass over a text"""
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(8, 3.4), layout="constrained")
    print(f"\n{long_documents.__doc__}\n\n| attention | tokens | seconds | added GB |\n{'|---' * 4}|")
    for name, sizes in (
        ("eager", (1024, 2048, 4096, 8192)),
        ("fused_sinks", (1024, 2048, 4096, 8192, 32768)),
    ):
        costs = []
        for length in sizes:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                costs.append(process.submit(cost_of_a_pass, name, length, torch.get_num_threads()).result())
            print(f"| {name} | {length:,} | {costs[-1][0]:.0f} | {costs[-1][1]:.2f} |", flush=True)
        for axes, values in zip(panels, zip(*costs, strict=True), strict=True):
            axes.plot(sizes, values, "o-", label=name)
    for axes, label in zip(panels, ("CPU seconds", "GB beside the weights"), strict=True):
        axes.set(xlabel="tokens", ylabel=label, xticks=range(0, 32769, 8192), ylim=(0, None))
    panels[0].legend()
    figure.suptitle(long_documents.__doc__)
    figure.savefig(plot, dpi=110)
    print(f"\nWrote {plot}")


def cost_of_a_pass(implementation, length, threads):
    """The CPU seconds, and the GB that the pass adds to the resident peak of this process."""
    import transformers

    import quiet_attention.hf  # noqa: F401

    torch.set_num_threads(threads)
    name, loader = "openai/privacy-filter", transformers.AutoModelForTokenClassification
    model = loader.from_pretrained(name, attn_implementation=implementation).requires_grad_(False)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(read_text(), return_tensors="pt").input_ids
    for weight in model.parameters():  # The weights are mapped from their file, and count once they are read.
        weight.amax()
    model(tokens[:, :64])
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise the pass would reuse what loading has freed, unseen.
    with open("/proc/self/clear_refs", "w") as file:  # This forgets the peak that loading reached.
        file.write("5")
    before, start = resident_peak(), time.process_time()
    model(tokens[:, :length])
    return time.process_time() - start, (resident_peak() - before) / 1024


def lengths(bench, plot):
    """Forward + backward time against length, 4 heads x 64"""
    import matplotlib.pyplot as plt

    sizes, curves = [256, 512, 1024, 2048, 4096, 8192], {}
    for length in sizes:
        inputs = bench.qkv(4, length)
        works = {
            "SDPA, window as a mask": step(sdpa, *inputs, attn_mask=window_mask(length, bench.device)),
            "SDPA, causal": step(sdpa, *inputs, is_causal=True),
            "quiet_attention, causal": step(qa.quiet_attention, *inputs, is_causal=True),
            "quiet_attention, window of 256": step(qa.quiet_attention, *inputs, window=(255, 0)),
        }
        for label, times in time_interleaved(works, bench.pairs, bench.clock).items():
            curves.setdefault(label, []).append(1e3 * statistics.median(times))
    figure, axes = plt.subplots(figsize=(6.4, 4), layout="constrained")
    for (label, times), style in zip(curves.items(), ("s-", "o-", "x--", "^-"), strict=True):
        axes.loglog(sizes, times, style, label=label)
    axes.set(xlabel="sequence length", ylabel="milliseconds", title=f"{lengths.__doc__}, {bench.device}")
    axes.set_xticks(sizes, sizes)
    axes.set_xticks([], minor=True)
    axes.legend()
    figure.savefig(plot, dpi=110)
    print(f"\nWrote {plot}")


GROUPS = {
    group.__name__: group
    for group in (
        attention,
        hidden_keys,
        small,
        decode,
        sink_keys,
        module,
        cached,
        softmax,
        window,
        flex_window,
        packed,
        unfused,
        resident,
        gpu,
        smollm,
        absorbed,
        minilm,
        sink_models,
        gpt_oss,
    )
}
PLOTS = {
    "lengths": (lengths, "time-against-length.png"),
    "long_documents": (long_documents, "long-documents.png"),
}
NEEDS = {
    "transformers": {"smollm", "absorbed", "minilm", "sink_models", "long_documents"},
    "matplotlib": {*PLOTS},
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="*", help=f"any of: {', '.join([*GROUPS, *PLOTS])}")
    parser.add_argument(
        "--device", type=available_device, default="cpu", help="float32 on the CPU, bfloat16 elsewhere"
    )
    parser.add_argument("--seconds", type=non_negative_float, default=4.0, help="time to spend on a row")
    parser.add_argument("--pairs", type=int, default=11, help="fewest pairs in a row")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads(), help="on the CPU")
    parser.add_argument("--plot", type=non_empty, help=f"the picture of {' or '.join(PLOTS)}")
    args = parser.parse_args()
    if unknown := set(args.groups) - {*GROUPS, *PLOTS}:
        parser.error(f"unknown groups: {', '.join(sorted(unknown))}")
    if args.pairs < 2:
        parser.error(f"--pairs must be at least 2, got {args.pairs}")
    if {"resident", "long_documents"} & {*args.groups} and sys.platform != "linux":
        parser.error("the resident and long_documents groups need Linux")
    cuda = args.device.startswith("cuda")
    if "gpu" in args.groups and not cuda:
        parser.error("the gpu group needs --device cuda")
    skipped = set() if cuda else {"gpu"}
    for package, groups in NEEDS.items():
        if importlib.util.find_spec(package) is None:
            if asked := groups.intersection(args.groups):
                parser.error(f"the {min(asked)} group needs another package: pip install {package}")
            skipped |= groups
    if cuda or sys.platform != "linux":
        skipped.add("resident")
    plots = {
        name: output_picture(args.plot, PLOTS[name][1], "--plot") for name in args.groups if name in PLOTS
    }
    if args.plot and len(plots) != 1:
        parser.error(f"--plot needs the lengths group or long_documents, got {args.plot!r} with {len(plots)}")

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler's banners would break the tables
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    bench = Bench(args.device, args.seconds, args.pairs)
    machine = torch.cuda.get_device_name(bench.device) if cuda else f"{platform.machine()} {args.device}"
    print(f"torch {torch.__version__}, {machine}, {torch.get_num_threads()} threads, {bench.dtype}")
    for name in args.groups or [name for name in GROUPS if name not in skipped]:
        if name in PLOTS:
            PLOTS[name][0](bench, plots[name])
            continue
        print(f"\n{GROUPS[name].__doc__}\n")
        if name != "resident":
            print(f"| work | stock, ms | time | quartiles | peak memory |\n{'|---' * 5}|")
        GROUPS[name](bench)


if __name__ == "__main__":
    main()
