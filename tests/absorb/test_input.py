"""An absorbed model takes ordinary input: rows that begin with the prefix, beside rows that do not."""

import copy
import functools
import io

import pytest
import torch
import torch.nn.functional as F
import transformers as T

from quiet_attention import convert, diagnostics, hf
from tests.support.absorbed import START, after, in_steps, pair, text
from tests.support.hf_models import CACHE, DECODERS, build, with_extra_logit
from tests.support.oracle import CPU_KERNEL, Operations, assert_near

PREFIX = (START, 9, 4)
models = functools.cache(pair)


def near(actual, expected):
    assert_near(actual, expected, torch.float32)


def whole(prefix, rows=2, length=6):
    return torch.cat([torch.tensor(prefix).expand(rows, -1), text(rows, length)], 1)


def alone(stock, prefix, rows):
    """The stock model's logits for each row by itself, with the prefix put in front where it is not."""
    logits = [stock(x[None]).logits if x[0] == START else after(stock, prefix, x[None]) for x in rows]
    return torch.cat(logits, 1)[0]


def mixed(prefix):
    """Rows of both kinds, with padding on either side that holds the start token. Also their real tokens."""
    given, implied = whole(prefix, 3, 12 - len(prefix)), text(2, 12)
    rows = [given[0], given[1, :5], given[2, :8], implied[0], implied[1, :7], given[0, : len(prefix)]]
    ids, real = torch.full((6, 12), START), torch.zeros(6, 12, dtype=torch.bool)
    for i, (row, left) in enumerate(zip(rows, (0, 7, 0, 0, 4, 12 - len(prefix)), strict=True)):
        ids[i, left : left + len(row)], real[i, left : left + len(row)] = row, True
    return ids, real, rows


@pytest.mark.parametrize("name", DECODERS)
def test_a_row_with_the_prefix_gives_the_stock_logits_and_loss(name):
    (stock, model), ids = models(name, PREFIX), whole(PREFIX)
    expected = stock(ids, labels=ids, output_hidden_states=True)
    actual = model(ids, labels=ids, output_hidden_states=True)
    near(actual.logits, expected.logits)
    near([actual.loss, actual.hidden_states[-1]], [expected.loss.double(), expected.hidden_states[-1]])
    near(model(inputs_embeds=model.get_input_embeddings()(ids), use_cache=False).logits, expected.logits)
    near(model.base_model(ids, return_dict=False)[0], expected.hidden_states[-1])
    near(model(ids[:, :2]).logits, expected.logits[:, :2])


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("prefix", [(START,), PREFIX])
def test_every_form_of_mask_and_positions_is_read_alike(name, prefix):
    (stock, model), (ids, real, rows) = models(name, prefix), mixed(prefix)
    expected, causal = alone(stock, prefix, rows), torch.ones(12, 12, dtype=torch.bool).tril()
    dense = causal & real[:, None, None]
    masks = [real.long(), dense, torch.where(dense, 0.0, -1e4)]
    if name == "gemma2":
        masks[1:] = [{"full_attention": dense, "sliding_attention": dense & causal.triu(-3)}]
    for mask in masks:
        for positions in (None, torch.arange(12)[None], (real.cumsum(1) - 1).clamp(min=0)):
            near(model(ids, attention_mask=mask, position_ids=positions).logits[real], expected)
    near(model(inputs_embeds=model.get_input_embeddings()(ids), attention_mask=real).logits[real], expected)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize("reach", [3, 6, 9])
def test_a_4d_mask_decides_who_sees_the_prefix(name, reach):
    """It may hide the prefix from late queries, or show it past a layer's own window of 4."""
    (stock, model), ids = models(name, PREFIX), whole(PREFIX)
    causal = torch.ones(2, 1, 9, 9, dtype=torch.bool).tril()
    shown = causal.triu(1 - reach)
    shown[0, 0, 7, 1] = False
    mask = torch.where(shown, 0.0, -torch.inf)
    expected = stock(ids, attention_mask=mask.double()).logits
    assert (expected - stock(ids).logits).abs().max() > 0.01
    near(model(ids, attention_mask=shown).logits, expected)
    cache = T.DynamicCache()
    with torch.no_grad():
        steps = [
            model(ids[:, a:b], attention_mask=mask[:, :, a:b, :b], **{CACHE: cache}).logits
            for a, b in ((0, 5), (5, 8), (8, 9))
        ]
    near(torch.cat(steps, 1), expected)


def test_a_4d_mask_that_weighs_the_prefix_is_refused():
    (_, model), causal = models("llama", PREFIX), torch.ones(1, 4, 9, 9, dtype=torch.bool).tril()
    biased, by_head = torch.where(causal, 0.0, -torch.inf), causal.clone()
    biased[:, :, 5, 0], by_head[:, 2, 5, 0] = -1.0, False
    for mask in (biased, by_head):
        with pytest.raises(ValueError, match="attention_mask must show or hide the absorbed prefix"):
            model(whole(PREFIX), attention_mask=mask)


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("new", [1, 2])
@torch.no_grad()
def test_a_cache_that_the_stock_model_filled_is_refused(name, static, new):
    _, model = models(name, PREFIX)
    ids, real = F.pad(whole(PREFIX), (2, 0)), (torch.arange(11) >= 2).long().expand(2, 11)
    stock = build(name, bos_token_id=START)
    cache = T.StaticCache(stock.config, 11) if static else T.DynamicCache()
    positions = (torch.arange(11 - new) - 2).clamp(min=0)[None]
    stock(ids[:, :-new], attention_mask=real[:, :-new], position_ids=positions, **{CACHE: cache})
    with pytest.raises((ValueError, RuntimeError), match="must be filled by the absorbed model"):
        model(ids[:, -new:], attention_mask=real, **{CACHE: cache})


@pytest.mark.parametrize("name", ["gpt2", "mistral", "gemma2"])
@pytest.mark.parametrize("sizes", [[1] * 12, [4, 4, 1, 3]])
def test_a_cache_is_filled_in_any_steps(name, sizes):
    (stock, model), (ids, real, rows) = models(name, PREFIX), mixed(PREFIX)
    static = T.StaticCache(model.config, 14)
    with torch.no_grad():
        for cache in (T.DynamicCache(config=model.config), static):
            near(in_steps(model, ids, real, sizes, cache)[real], alone(stock, PREFIX, rows))
        static.reset()
        near(
            in_steps(model, ids.flip(0), real.flip(0), sizes, static)[real.flip(0)],
            alone(stock, PREFIX, rows[::-1]),
        )
        ids = whole(PREFIX, length=9)
        near(in_steps(model, ids, None, sizes, T.DynamicCache(config=model.config)), stock(ids).logits)


@pytest.mark.parametrize("window", [None, 4])
def test_a_cache_can_be_reordered_copied_rebuilt_and_cropped(window):
    _, model = models("llama", PREFIX, window)
    ids, cache = torch.cat([whole(PREFIX, 1), text(1)]), T.DynamicCache()
    expected = model(ids, use_cache=False).logits.double()

    def check(cache, rows, start):
        near(model(ids[rows, start:], **{CACHE: copy.deepcopy(cache)}).logits, expected[rows, start:])

    with torch.no_grad():
        model(ids[:, :7], **{CACHE: cache})
        cache.reorder_cache(torch.tensor([1, 0]))
        check(cache, [1, 0], 7)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 2, 0]))
        check(cache, [0, 0, 1], 7)
        if window is None:
            check(T.DynamicCache([(x.keys, x.values) for x in cache.layers]), [0, 0, 1], 7)
            for removed, left in ((3, 4), (2, 2), (2, 0)):
                cache.crop(-removed)
                check(cache, [0, 0, 1], left)


def test_the_rows_of_a_cache_can_be_reordered_in_its_tensors():
    (stock, model), (ids, real, rows), cache = models("llama", PREFIX), mixed(PREFIX), T.DynamicCache()
    first = model(ids[:, :10], attention_mask=real[:, :10], **{CACHE: cache}).logits.flip(0)
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys.flip(0), layer.values.flip(0)
    ids, real = ids.flip(0), real.flip(0)
    steps = [model(ids[:, [i]], attention_mask=real[:, : i + 1], **{CACHE: cache}).logits for i in (10, 11)]
    near(torch.cat([first, *steps], 1)[real], alone(stock, PREFIX, rows[::-1]))


def test_a_mask_that_a_hook_catches_can_be_read_copied_and_saved():
    stock, caught, file = build("llama", "sdpa"), [], io.BytesIO()
    ids, real, _ = mixed(PREFIX)
    for model in (stock, convert(copy.deepcopy(stock))):
        model.model.layers[0].register_forward_pre_hook(
            lambda _, __, kwargs: caught.append(kwargs["attention_mask"]), with_kwargs=True
        )
        model(ids, attention_mask=real)
    expected, mask = caught
    torch.save(mask, file)
    file.seek(0)
    for actual in (mask, mask.numpy(), copy.deepcopy(mask), torch.load(file)):
        assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral"])
@pytest.mark.parametrize("prefix", [(START,), PREFIX])
def test_packed_documents(name, prefix):
    stock, model = models(name, prefix)
    rows = mixed(prefix)[2]
    rows = [rows[i] for i in (1, 5, 4, 2, 3, 0)] + [text(1, 1)[0], rows[1]]
    ids, expected = torch.cat(rows)[None], alone(stock, prefix, rows)
    positions = torch.cat([torch.arange(len(x)) for x in rows])[None]
    ends = F.pad(torch.tensor([len(x) for x in rows]).cumsum(0), (1, 0))
    offsets, documents = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}, (positions[0] == 0).cumsum(0)
    cases = [{"position_ids": positions, "use_cache": False}, offsets, {"position_ids": positions, **offsets}]
    if name != "mistral":
        cases.append({"attention_mask": (documents[:, None] == documents).tril()[None, None]})
    for keywords in cases:
        near(model(ids, **keywords).logits[0], expected)
    near(model(ids.expand(2, -1), **cases[0]).logits[1], expected)
    ids, cache, ends = whole(prefix, 1), T.DynamicCache(), torch.tensor([0, len(prefix) + 4])
    first = model(ids[:, :-2], cu_seq_lens_q=ends, cu_seq_lens_k=ends, **{CACHE: cache}).logits
    near(torch.cat([first, model(ids[:, -2:], **{CACHE: cache}).logits], 1), stock(ids).logits)


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize(
    "options",
    [{"use_cache": False}, {"num_beams": 2}, {"cache_implementation": "static", "prefill_chunk_size": 4}],
)
def test_generate_gives_the_stock_ids(name, options):
    (stock, model), (ids, real, _) = models(name, (START,)), mixed((START,))
    ids, real = ids[[0, 1, 5]], real[[0, 1, 5]].long()
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True, **options}
    twins = (copy.deepcopy(stock).float(), model)
    for inputs in ({"inputs": ids, "attention_mask": real}, {}):
        expected, actual = (x.generate(**inputs, **options) for x in twins)
        assert torch.equal(actual.sequences, expected.sequences)
        near(actual.logits, expected.logits)


def test_the_gradients_are_those_of_the_text_alone():
    _, model = pair("llama", PREFIX)
    model.train().activation_checkpointing_enable()
    ids, positions = whole(PREFIX, 2), torch.arange(9).repeat(1, 2)
    results = [
        model(text(2, 6)).logits,
        model(ids).logits[:, 3:],
        model(ids.view(1, -1), position_ids=positions).logits.view(2, 9, -1)[:, 3:],
    ]
    expected, *others = (torch.autograd.grad(x.sin().sum(), list(model.parameters())) for x in results)
    for actual in others:
        near(actual, [x.double() for x in expected])


def test_unpadded_rows_stay_on_the_kernels_that_take_no_mask():
    _, model = models("llama", PREFIX)
    with torch.no_grad(), Operations() as seen:
        in_steps(model, whole(PREFIX), None, [8, 1], T.DynamicCache())
    assert [key.shape[2] for _, key, *_ in seen.arguments(CPU_KERNEL)] == [
        5,
        5,
        9,
        9,
    ]  # A step has the prefix too.


@pytest.mark.parametrize("length", [4, 1100])
@pytest.mark.parametrize("sink", [None, 0.0])
def test_a_decode_step_on_a_short_or_a_long_cache(length, sink):
    model = build("llama", num_hidden_layers=1, head_dim=32)
    stock = copy.deepcopy(model) if sink is None else with_extra_logit(model, sink)
    hf.absorb(model if sink is None else convert(model, sink=sink), PREFIX)
    ids = whole(PREFIX, length=length)
    with torch.no_grad():
        expected = stock.double()(ids).logits[:, -1]
        for rows in (ids, ids[:, 3:]):
            near(in_steps(model, rows, None, [rows.shape[1] - 1, 1], T.DynamicCache())[:, -1], expected)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_prefix_and_the_padding_before_it_add_no_activations_of_their_own(name):
    model, outputs = hf.absorb(build(name), PREFIX), []
    for module in model.base_model.modules():
        if type(module).__name__ in ("Linear", "Conv1D"):
            module.register_forward_hook(lambda _, __, output: outputs.append(output))
    ids, real, _ = mixed(PREFIX)
    model(ids[:2], attention_mask=real[:2])
    model(ids[:1])
    for output in outputs:
        for row, idle in zip(output, (3, 10), strict=False):
            near(row[:idle], row[-1].expand(idle, -1).double())
    assert len(outputs) >= 16


def test_diagnostics_leave_the_prefix_out():
    _, model = models("llama", PREFIX)
    reports = (diagnostics.measure(model, [ids]) for ids in (whole(PREFIX), text(2, 6)))
    actual, expected = (x.heads["model.layers.1.self_attn"]["abstention"] for x in reports)
    assert actual == pytest.approx(expected, abs=1e-5)


def test_the_first_token_stands_for_a_prefix_that_was_searched_for():
    model = build("llama", bos_token_id=START)
    stock = copy.deepcopy(model).double()
    for twin in (model, stock):
        twin.model.embed_tokens.register_forward_hook(
            lambda _, args, x: x + 100.0 * ((args[0] == 7) & ((args[0] == 7).cumsum(1) == 1))[..., None]
        )
    hf.absorb(model, batches=[torch.tensor([[START, 20, 7, 21, 22, 23]])])
    assert model.absorbed.prefix == (START, 7)
    expected = stock(torch.tensor([[START, 7, 20, 21]])).logits
    near(model(torch.tensor([[START, 20, 21]])).logits, expected[:, 1:])


def test_input_with_no_right_result_is_refused():
    _, model = models("llama", PREFIX)
    ids = whole(PREFIX)
    with pytest.raises(ValueError, match="position_ids must count from 0"):
        model(ids, position_ids=torch.arange(5, 14)[None])
    with pytest.raises(ValueError, match="is_causal must be True"):
        model(ids, is_causal=False)
    ends, cache = torch.tensor([0, 9, 18]), T.DynamicCache()
    model(ids.view(1, -1), cu_seq_lens_q=ends, cu_seq_lens_k=ends, **{CACHE: cache})
    with pytest.raises(ValueError, match="one document in each row"):
        model(text(1, 2), **{CACHE: cache})
    ids[1, 2] = 5
    for sizes in ([9], [1] * 9):
        with pytest.raises(ValueError, match=r"the rest of it, \[1, 9, 4\]: pass the whole conversation"):
            in_steps(model, ids, None, sizes, T.DynamicCache())
    with pytest.raises(
        ValueError, match=r"input_ids must hold rows of one or more tokens, got shape \(2, 0\)"
    ):
        model(ids[:, :0])


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
@pytest.mark.parametrize("window", [None, 6])
def test_the_prefix_is_counted_once_behind_a_soft_prompt(kind, window):
    peft = pytest.importorskip("peft")
    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(pair("llama", window=window)[1], config)
    ids, real = F.pad(whole([START]), (2, 0)), (torch.arange(9) >= 2).long().expand(2, 9)
    expected = model(text(2, 6)).logits[:, -6:].double()
    near(model(ids[:, 2:], use_cache=False).logits[:, -6:], expected)
    near(model(ids, attention_mask=real).logits[:, -6:], expected)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(text(2, 6), attention_mask=real[:, 3:], **options).logits
    near(model.generate(ids, attention_mask=real, **options).logits, expected)


class Step(torch.nn.Module):
    """A model with its cache as plain tensors, as an exported decoder has it."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, past=()):
        cache = T.DynamicCache(past) if past else T.DynamicCache()
        logits = self.model(ids, attention_mask=mask, **{CACHE: cache}).logits
        return logits, [(layer.keys, layer.values) for layer in cache.layers]


@pytest.mark.slow
def test_exported_graphs():
    (stock, model), (ids, real, rows) = models("llama", PREFIX, num_hidden_layers=1), mixed(PREFIX)
    mask, example = real.long(), (text(6, 10), torch.ones(6, 10, dtype=torch.long))
    with torch.no_grad():
        prefill = torch.export.export(Step(model), example).module()
        first, past = prefill(ids[:, :10], mask[:, :10])
        last, _ = torch.export.export(Step(model), (text(6, 2), mask, past)).module()(ids[:, 10:], mask, past)
        near(torch.cat([first, last], 1)[real], alone(stock, PREFIX, rows))
        ids[0, 1] = 5
        assert prefill(ids[:, :10], mask[:, :10])[0].isnan().any(2).all(1).tolist() == [True] + [False] * 5


@pytest.mark.manual
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("window", [None, 12])
def test_onnx(dynamo, window):
    onnxruntime = pytest.importorskip("onnxruntime")
    (stock, model), (ids, real, rows) = (
        models("llama", PREFIX, window, num_key_value_heads=2 if dynamo else 4),
        mixed(PREFIX),
    )
    file, example = io.BytesIO(), (text(3, 5), torch.ones(3, 5, dtype=torch.long))
    free = {0: "rows", 1: "length"}
    sizes = {"dynamic_shapes": [free, free]} if dynamo else {"dynamic_axes": {"ids": free, "mask": free}}
    with torch.no_grad():
        torch.onnx.export(
            Step(model).eval(), example, file, input_names=["ids", "mask"], dynamo=dynamo, **sizes
        )
    logits = onnxruntime.InferenceSession(file.getvalue()).run(
        None, {"ids": ids.numpy(), "mask": real.long().numpy()}
    )
    near(torch.from_numpy(logits[0])[real], alone(stock, PREFIX, rows))


@pytest.mark.manual
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("static", [False, True])
def test_compiled_steps(name, static):
    (stock, model), (ids, real, rows) = models(name, PREFIX), mixed(PREFIX)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    cache = T.StaticCache(model.config, 12) if static else T.DynamicCache(config=model.config)
    with torch.no_grad():
        near(in_steps(compiled, ids, real, [10, 1, 1], cache)[real], alone(stock, PREFIX, rows))
