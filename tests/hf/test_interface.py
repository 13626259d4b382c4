"""What transformers hands to attention: masks, keywords, and other implementations' names."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers as T
from transformers import masking_utils

from quiet_attention import convert, hf
from quiet_attention._core import compat
from quiet_attention.hf import _converted, _interface, _masks
from tests.support.hf_models import CACHE, build, inputs, logits, with_extra_logit
from tests.support.oracle import CPU_KERNEL, Operations, assert_near

WAITS = {
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "nonzero",
    "equal",
    "allclose",
    "masked_select",
    "_unique2",
}


def waits(function):
    with Operations() as seen, torch.no_grad():
        function()
    return sum(name in WAITS for name, _ in seen.calls)


def tokens(rows, length):
    return torch.randint(2, 50, (rows, length), generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "bert"])
def test_a_forward_pass_waits_for_the_device_once_at_most(name):
    model = convert(build(name), learn_sink=True)
    batches = [{"input_ids": tokens(2, 130)}, *(inputs(name, 130, padded)[0] for padded in (False, True))]
    model(**batches[0])  # the kernels check themselves once
    assert [waits(lambda batch=batch: model(**batch)) for batch in batches] == [0, 1, 1]
    packed = {"position_ids": (torch.arange(130) % 70)[None], "use_cache": False}
    stock = build(name, "eager")  # whose waits are transformers' own search for the documents
    assert waits(lambda: model(tokens(1, 130), **packed)) <= waits(lambda: stock(tokens(1, 130), **packed))


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("prepare", [convert, lambda model: hf.absorb(model, [1], window=6)])
def test_a_decode_step_never_waits_and_keeps_the_caches_shape(name, static, prepare, monkeypatch):
    monkeypatch.setattr(compat, "on_accelerator", lambda tensor: True)
    model = prepare(build(name, bos_token_id=1, attn_logit_softcapping=None))
    cache = T.StaticCache(model.config, 16) if static else T.DynamicCache(config=model.config)
    real = (torch.arange(16) >= torch.tensor([[0], [3]])).long()
    with torch.no_grad():
        model(tokens(2, 8).index_fill(1, torch.tensor(0), 1), attention_mask=real[:, :8], **{CACHE: cache})
    shapes = []
    for length in (9, 10, 11):
        with Operations() as seen, torch.no_grad():
            model(tokens(2, 1), attention_mask=real[:, :length], **{CACHE: cache})
        assert not WAITS & {name for name, _ in seen.calls}
        shapes.append([key.shape[2] for _, key, *_ in seen.arguments(CPU_KERNEL)])
    assert len(shapes[0]) == 2 and (not static or shapes[0] == shapes[1] == shapes[2])


@pytest.mark.parametrize(
    "make",
    [
        masking_utils.create_causal_mask,
        masking_utils.create_sliding_window_causal_mask,
        masking_utils.create_chunked_causal_mask,
        masking_utils.create_bidirectional_sliding_window_mask,
    ],
)
def test_a_masks_structure_is_true(make):
    config = convert(build("mistral", attention_chunk_size=5)).config
    config._attn_implementation = _converted.ADDITIVE_MASKS
    cache = T.DynamicCache()
    cache.update(torch.zeros(2, 1, 3, 1), torch.zeros(2, 1, 3, 1), 0)
    plain = {"attention_mask": None, CACHE: None}
    cases = [
        {**plain, CACHE: cache},
        {**plain, "attention_mask": torch.ones(2, 12)},
        {**plain, "attention_mask": torch.ones(2, 12).tril(10)},
        {**plain, "attention_mask": torch.ones(2, 15).triu(), CACHE: cache},
        {**plain, "or_mask_function": lambda b, h, q, k: k == 11},
    ]
    if "bidirectional" not in make.__name__:
        cases.append({**plain, "position_ids": torch.arange(12) % torch.tensor([[7], [5]])})
    for keywords in cases:
        mask = make(config, torch.zeros(2, 12, 1), **keywords)
        structure = _masks.structure_of(mask)
        assert structure.band.is_full() == ("or_mask_function" in keywords)
        assert structure.exact == (not structure.band.is_full() and "chunked" not in make.__name__)
        if not structure.band.is_full():
            shown = structure.band.mask(*mask.shape[2:], "cpu").expand_as(mask)
            assert not (mask == 0)[~shown].any()
        if structure.exact:
            if structure.documents is not None:
                documents = torch.bucketize(torch.arange(24), structure.documents[0], right=True).view(
                    2, 1, 12
                )
                shown = shown & (documents[..., None] == documents[:, :, None])
            assert torch.equal(
                mask == 0, shown if structure.key_padding is None else shown & structure.key_padding
            )


LONG = 1500
DOCUMENTS = {"position_ids": (torch.arange(LONG) % 50)[None], "use_cache": False}
OFFSETS = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.arange(0, LONG + 1, 50))
PADDED = {"attention_mask": (torch.arange(LONG) >= torch.tensor([[0], [50]])).long()}


@pytest.mark.parametrize(
    ("name", "window", "cases"),
    [
        ("mistral", "converted", [(1, {}), (2, PADDED), (2, DOCUMENTS)]),
        ("llama", "converted", [(1, DOCUMENTS), (1, {**DOCUMENTS, **OFFSETS})]),
        ("mistral", None, [(1, {}), (2, PADDED), (2, DOCUMENTS)]),
        ("llama", 8, [(1, {}), (1, {"use_cache": False}), (2, PADDED), (2, DOCUMENTS), (1, OFFSETS)]),
    ],
)
def test_no_window_or_packed_batch_builds_a_square_mask(name, window, cases):
    model = build(name, num_hidden_layers=1)
    model = convert(model) if window == "converted" else hf.absorb(model, [1], window=window)
    for rows, keywords in cases:
        ids = tokens(rows, LONG)
        ids[0, ::100] = 1
        with Operations() as seen, torch.no_grad():
            model(ids, **keywords)
        sizes = [x.numel() for _, args in seen.calls for x in args if type(x) is torch.Tensor]
        assert max(sizes) < LONG**2 / 10


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_rows_of_packed_documents(name):
    model, ids, lengths = build(name), tokens(2, 12), [7, 5, 1, 11]
    twin, positions = with_extra_logit(model), torch.cat([torch.arange(n) for n in lengths]).view(2, 12)
    expected = torch.cat([twin(x).logits for x in ids.view(1, -1).split(lengths, 1)], 1).view(2, 12, -1)
    convert(model)
    for weights in (False, True):
        output = model(ids, position_ids=positions, use_cache=False, output_attentions=weights)
        assert_near(output.logits, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("moved", [False, True])
def test_an_edit_of_the_mask_counts(mode, moved):
    def block_a_key(module, args, kwargs):
        mask = kwargs["attention_mask"].to("cpu", copy=moved)
        mask[..., 100] = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        return args, {**kwargs, "attention_mask": mask}

    model = build("mistral", sliding_window=16)
    twins = with_extra_logit(model), convert(model)
    with mode():
        unedited = model(tokens(1, 128)).logits
        for twin in twins:
            twin.model.layers[1].register_forward_pre_hook(block_a_key, with_kwargs=True)
        expected, actual = (twin(tokens(1, 128)).logits for twin in twins)
    assert (unedited - expected).abs().max() > 0.1
    assert_near(actual, expected)


def test_a_mask_keeps_its_band_when_accelerate_moves_it():
    send_to_device = pytest.importorskip("accelerate.utils").send_to_device
    config = convert(build("mistral")).config
    with torch.inference_mode():
        mask = masking_utils.create_sliding_window_causal_mask(config, torch.zeros(1, 9, 1), None, None)
        moved = send_to_device({"attention_mask": mask}, "meta")["attention_mask"]
        assert moved.is_meta and _masks.structure_of(moved) == _masks.Structure((-3, 0), exact=True)
        assert all(
            type(x) is torch.Tensor for x in (mask.to(torch.float32), ~mask, mask[:, :, 1:], mask.clone())
        )
        mask[..., 0] = False
        assert _masks.structure_of(mask.to("meta")) == _masks.Structure()


@pytest.mark.slow
def test_a_compiled_layer_takes_a_mask_that_is_lazy():
    model = build("mistral", num_hidden_layers=1)
    expected = logits(with_extra_logit(model), "mistral", padded=False)
    torch.compiler.reset()
    convert(model).model.layers[0].compile(fullgraph=True, backend="eager")
    assert_near(logits(model, "mistral", padded=False), expected)


@pytest.mark.parametrize("name", ["gpt2", "mistral", "gemma2"])
@pytest.mark.parametrize("others", ["nothing", "position_ids", "padding"])
def test_cu_seq_lens_keep_documents_apart(name, others):
    model, ids, lengths = build(name), tokens(1, 20), [7, 1, 12]
    twin, offsets = with_extra_logit(model), torch.tensor([0, 7, 8, 20], dtype=torch.int32)
    positions = (
        torch.cat([torch.arange(n) for n in lengths]) if others == "position_ids" else torch.arange(20)
    )
    real = (torch.arange(20) != 10) | (others != "padding")
    parts = zip(*(x.split(lengths, 1) for x in (ids, positions[None], real[None].long())), strict=True)
    expected = torch.cat([twin(x, position_ids=y, attention_mask=z).logits for x, y, z in parts], 1)
    keywords = {
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets.clone(),
        "max_length_q": 12,
        "max_length_k": 12,
    }
    if others == "position_ids":
        keywords |= {"position_ids": positions[None], "use_cache": False}
    elif others == "padding":
        keywords["attention_mask"] = real[None].long()
    with Operations() as seen:
        actual = convert(model)(ids, **keywords).logits
    weights = [x.get_input_embeddings().weight for x in (model, twin)]
    gradients = [
        torch.autograd.grad(x[0, real].sin().sum(), w)
        for x, w in zip((actual, expected), weights, strict=True)
    ]
    assert_near([actual[0, real], *gradients[0]], [expected[0, real], *gradients[1]])
    if others != "padding" and name != "gemma2":  # the packed path, which never meets a whole row
        assert max(key.shape[2] for _, key, *_ in seen.arguments(CPU_KERNEL)) <= 12


def test_keywords_that_cannot_be_honoured_raise():
    model, ids, offsets = convert(build("llama")), tokens(1, 6), torch.tensor([0, 2, 6])
    both = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    for keywords, message in [
        ({"cu_seq_lens_q": offsets}, "must be passed together"),
        ({**both, "cu_seq_lens_q": offsets[:2], "cu_seq_lens_k": offsets[:2]}, "number of tokens, 6"),
        ({**both, "input_ids": tokens(2, 3)}, "one row.*got 2 rows"),
        ({"block_indices": offsets}, "given block_indices"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(**{"input_ids": ids, **keywords})


def test_is_causal_false_makes_a_decoder_read_both_ways():
    model = build("llama")
    expected = with_extra_logit(model)(tokens(1, 6), attention_mask=torch.zeros(1, 1, 6, 6)).logits
    assert_near(convert(model)(tokens(1, 6), is_causal=False).logits, expected)


@pytest.mark.slow
def test_every_keyword_that_a_model_passes_is_known():
    """Fails when a release of transformers adds one, so that someone decides what it means here."""
    said_by_the_mask = {"sliding_window", "position_ids"}
    changes_nothing = {"deterministic", "max_length_q", "max_length_k", "output_attentions"}
    known = {"is_causal", "indices", "block_indices", "cu_seq_lens_q", "cu_seq_lens_k"}
    known |= {
        x for f in (_interface.read_call, _converted.converted_call) for x in inspect.signature(f).parameters
    }
    passed = set()
    for path in Path(T.__file__).parent.glob("models/*/modeling_*.py"):
        for _, call in re.findall(
            r"^( +)[^\n]*= (attention_interface\(\n.*?\n\1\))", path.read_text("utf-8"), re.S | re.M
        ):
            passed |= {keyword.arg for keyword in ast.parse(call, mode="eval").body.keywords if keyword.arg}
    assert {"scaling", "s_aux"} <= passed <= known | said_by_the_mask | changes_nothing


@pytest.mark.parametrize("name", ["llama", "gemma2", "absorbed"])
def test_generate_batch(name):
    model, prompts = (
        build(name.replace("absorbed", "llama")),
        [x.tolist() for x in tokens(1, 16)[0].split([9, 2, 5])],
    )
    oracle = hf.absorb(model, window=4) if name == "absorbed" else with_extra_logit(model, 2.0)
    options = T.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0)
    expected = [oracle.generate(torch.tensor([x]), options)[0, len(x) :].tolist() for x in prompts]
    assert expected != [
        build("llama" if name == "absorbed" else name)
        .generate(torch.tensor([x]), options)[0, len(x) :]
        .tolist()
        for x in prompts
    ]
    if name != "absorbed":
        convert(model, sink=2.0)
    batching = T.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=8)  # so that a prompt is split
    results = model.generate_batch(prompts, options, continuous_batching_config=batching, progress_bar=False)
    assert [result.generated_tokens for result in results.values()] == expected
    if name == "absorbed":
        results = model.generate_batch([[1, *prompts[0]]], options, continuous_batching_config=batching)
        assert [result.generated_tokens for result in results.values()] == expected[:1]


@pytest.mark.parametrize("window", [None, 2])
def test_a_step_of_continuous_batching_that_is_padded_to_a_fixed_size(window):
    model = convert(build("llama"), sink=2.0)
    attention = T.AttentionInterface()[model.config._attn_implementation]
    q, k, v = (torch.randn(1, 2, length, 4, dtype=torch.float64) for length in (6, 10, 10))
    offsets = {"cu_seq_lens_q": torch.tensor([0, 3, 4, 4]), "cu_seq_lens_k": torch.tensor([0, 3, 7, 7])}
    layer = model.model.layers[0].self_attn
    output, _ = attention(layer, q, k, v, read_index=[], sliding_window=window, **offsets)
    assert output.isfinite().all()
    for query, (first, last) in enumerate([(0, 1), (0, 2), (0, 3), (3, 7)]):
        keys = slice(first if window is None else max(first, last - window), last)
        weights = (q[:, :, query, None] @ k[:, :, keys].mT / 2).exp()
        expected = weights @ v[:, :, keys] / (torch.e**2 + weights.sum(-1, keepdim=True))
        assert_near(output[:, query], expected[:, :, 0])


@pytest.mark.parametrize("name", ["gpt2", "mistral", "t5"])
def test_switching_to_eager_gives_quiet_attention_and_its_weights(name):
    model = build(name)
    expected = logits(with_extra_logit(model), name)
    convert(model).set_attn_implementation("eager")
    layer, seen = next(x for x in model.modules() if "_quiet" in vars(x)), []
    layer.register_forward_hook(lambda module, args, output: seen.append(output[-1]))
    for _ in range(2):
        assert_near(logits(model, name), expected)
    assert len(seen) == 2 and all(0 < weights[0].sum(-1).min() < 0.9 for weights in seen)


def test_whispers_token_timestamps():
    model, (keywords, _) = build("whisper"), inputs("whisper")
    model.generation_config.update(
        alignment_heads=[[0, 0], [0, 1]],
        begin_suppress_tokens=None,
        eos_token_id=49,
        allow_custom_entries=True,
    )
    model.generation_config._from_model_config = False
    model.config.median_filter_width = 1
    twin, options = with_extra_logit(model), {"max_new_tokens": 4, "return_dict_in_generate": True}
    expected = twin.generate(keywords["input_features"], output_attentions=True, **options)
    actual = convert(model).generate(keywords["input_features"], return_token_timestamps=True, **options)
    assert torch.equal(actual["sequences"], expected["sequences"])
    assert actual["token_timestamps"].shape == actual["sequences"].shape
    assert_near(actual["cross_attentions"][-1], expected["cross_attentions"][-1])
    assert_near(logits(model, "whisper"), logits(twin, "whisper"))
