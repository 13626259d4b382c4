import copy
import itertools
import json
import math
import pickle
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
import transformers as T

import quiet_attention as qa
from tests.support import hf_models
from tests.support.exported import FAMILIES, LONGROPE, SHORT, SINKS, sentencepiece_tokenizer, stock
from tests.support.oracle import assert_near

TEXT, UNSEEN = torch.randint(2, 50, (2, 4, 30), generator=torch.Generator().manual_seed(0))
PREFIX = torch.ones_like(TEXT[:, :1])


def without_rotation(kind="llama", **changes):
    """A model whose keys lie in dimensions that all but stand still. Its sink model is exact."""
    rope = {"rope_type": "default", **changes.pop("rope_parameters", {}), "rope_theta": 1e20}
    model = stock(kind, rope_parameters=rope, **changes)
    for name, weight in model.named_parameters():
        if "k_proj" in name or "qkv_proj" in name:
            keys = weight.data if "k_proj" in name else weight.data[32:48]
            keys.view(2, 2, 4, -1)[:, :, :2] = 0  # Each half of a head has the frequencies 1, 1e-5, 1e-10...
    return model


def behind_the_prefix(model, ids, mask=None):
    """The float64 logits of the stock model, with its prefix in front."""
    return copy.deepcopy(model).double()(torch.cat([PREFIX, ids], 1), attention_mask=mask).logits[:, 1:]


def largest_activation(model, ids):
    decoder = copy.deepcopy(model.model)
    decoder.norm = torch.nn.Identity()  # The last hidden state is then the last layer's own output.
    return max(x.abs().max().item() for x in decoder(ids, output_hidden_states=True).hidden_states[1:])


def fitted(model, batches=(TEXT,), **options):
    return qa.hf.to_sink_model(qa.hf.absorb(copy.deepcopy(model), [1], **options), batches)


@pytest.mark.parametrize("family", ["llama-tied-biased", "yarn", "mistral", "qwen2", "phi3", "granite"])
def test_it_is_exact_where_nothing_rotates_and_exports(family, tmp_path):
    kind, changes = FAMILIES[family]
    model = without_rotation(kind, **changes | ({"sliding_window": None} if kind == "phi3" else {}))
    sink_model, report = fitted(model)
    qa.hf.export(sink_model, tmp_path)
    loaded = T.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(sink_model) is type(loaded) is T.GraniteSWAForCausalLM and abs(report.kl) < 1e-6
    assert (sink_model.lm_head.weight is sink_model.model.embed_tokens.weight) == ("tied" in family)
    assert_near(loaded(UNSEEN).logits, behind_the_prefix(model, UNSEEN))


def test_a_window_slides_with_nothing_pinned():
    model, positions = without_rotation(), torch.arange(31)
    distance = positions[:, None] - positions
    sees = (distance >= 0) & ((distance < 5) | (positions == 0))
    sink_model, _ = fitted(model, window=5)
    assert (sink_model.config.sliding_window, set(sink_model.config.layer_types)) == (
        5,
        {"sliding_attention"},
    )
    assert_near(sink_model(UNSEEN).logits, behind_the_prefix(model, UNSEEN, sees[None, None]))


def test_two_sizes_of_window_are_refused():
    with pytest.raises(ValueError, match=r"cannot become a sink model: .* windows of \[5, 9\]"):
        fitted(stock("qwen2", **FAMILIES["qwen2-window"][1]), window=9)


def test_the_report_is_measured_on_rows_that_do_not_shape_the_model():
    model, rows = stock("llama"), torch.randint(2, 50, (4, 80), generator=torch.Generator().manual_seed(1))
    sink_model, report = fitted(model, [rows])
    held_out = rows[1:2].expand(4, -1)
    before, after = (
        behind_the_prefix(model, held_out)[0],
        copy.deepcopy(sink_model).double()(held_out).logits[0],
    )
    kl = (before.softmax(1) * (before.log_softmax(1) - after.log_softmax(1))).sum(1)
    perplexities = [F.cross_entropy(x[:-1], rows[1, 1:]).exp().item() for x in (before, after)]
    largest = [
        largest_activation(model, torch.cat([PREFIX, held_out], 1)),
        largest_activation(sink_model, held_out),
    ]
    expected = [80, kl.mean().item(), kl[:64].mean().item(), kl[64:].mean().item(), *perplexities, *largest]
    assert list(vars(report).values()) == pytest.approx(expected, rel=1e-4)
    assert all(f"{x:.4f}" in str(report) for x in (report.kl_first, report.kl_rest))

    rows[1] = rows[1].flip(0)
    torch.testing.assert_close(fitted(model, [rows])[0].state_dict(), sink_model.state_dict(), rtol=0, atol=0)


def test_padding_a_prefix_and_repeated_rows_change_nothing():
    model = stock("llama")
    expected, report = fitted(model)
    ids = F.pad(torch.cat([PREFIX, TEXT], 1), (3, 2))
    padded = T.BatchEncoding({"input_ids": ids, "attention_mask": (ids != 0).long()})
    actual, same = fitted(model, itertools.cycle([padded, TEXT]))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert same == report and report.kl_rest is None and "no row is long enough" in str(report)


def test_each_form_that_a_tokenizer_gives():
    model, rows = stock("llama"), [row[: 30 - index] for index, row in enumerate(TEXT.tolist())]
    padded = torch.tensor([[0] * (30 - len(row)) + row for row in rows])
    forms = [
        T.BatchEncoding({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}),
        T.BatchEncoding({"input_ids": padded, "attention_mask": padded != 0}),
        [{"input_ids": padded.numpy(), "attention_mask": padded.numpy() != 0}],
        ({"input_ids": row} for row in rows),
        [torch.tensor(row) for row in rows],
    ]
    assert {fitted(model, x)[1] for x in forms} == {fitted(model, [torch.tensor([row]) for row in rows])[1]}
    assert fitted(model, TEXT)[1] == fitted(model, [TEXT])[1]


@pytest.mark.parametrize(("length", "count"), [(20, 2), (20, 4), (520, 3)])
def test_a_system_prompt_that_the_fit_saw_is_not_in_the_report(length, count):
    model = stock("llama", max_position_embeddings=1024)
    system = torch.randint(2, 50, (1, length), generator=torch.Generator().manual_seed(2))
    chats = torch.cat([system.expand(4, -1), TEXT], 1)
    sink_model, report = fitted(model, [chats[:count]])
    before, after = (
        x[1, length:] for x in (behind_the_prefix(model, chats), sink_model(chats).logits.double())
    )
    kl = (before.softmax(1) * (before.log_softmax(1) - after.log_softmax(1))).sum(1).mean()
    perplexity = F.cross_entropy(after[:-1], TEXT[1, 1:]).exp()
    assert (report.tokens, report.kl, report.perplexity_after) == pytest.approx(
        (30, kl.item(), perplexity.item()), rel=1e-3
    )
    chats[0, length:] = UNSEEN[0]  # The fit reads past the system prompt.
    sinks = (x.model.layers[0].self_attn.sinks for x in (sink_model, fitted(model, [chats[:count]])[0]))
    assert not torch.equal(*sinks)


def test_three_long_texts_that_begin_with_one_word_are_no_template():
    texts = torch.randint(2, 50, (3, 530), generator=torch.Generator().manual_seed(3))
    texts[:, 0] = 5
    assert fitted(stock("llama"), texts)[1].tokens == 18 + 512 + 18  # A template's texts would end at 512.


@pytest.mark.parametrize("lengths", [[118, 2], [2, 118], [59, 2, 59]])
def test_a_short_row_starves_neither_the_fit_nor_the_report(lengths):
    assert 55 < fitted(stock("llama"), TEXT.flatten().split(lengths))[1].tokens < 65


def test_a_half_precision_model_loads_as_it_was_measured(tmp_path):
    sink_model, _ = fitted(stock("llama").bfloat16())
    sink_model.save_pretrained(tmp_path)
    loaded = T.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(UNSEEN).logits, sink_model(UNSEEN).logits)


def test_phi3_with_longrope_does_not_generate_from_stale_keys():
    sink_model, _ = fitted(stock("phi3", rope_parameters=LONGROPE, **SHORT))
    ids = sink_model.generate(UNSEEN[:1, :10], max_new_tokens=20, eos_token_id=None)
    assert ids[0, 17:].tolist() == sink_model(ids).logits[0, 16:-1].argmax(1).tolist()


@pytest.mark.parametrize("lengths", [[120], [40, 9, 17, 2, 25]])
def test_one_row_or_rows_of_many_lengths(lengths):
    model = without_rotation()
    sink_model, _ = fitted(model, [x[None] for x in TEXT.flatten()[: sum(lengths)].split(lengths)])
    assert_near(sink_model(UNSEEN).logits, behind_the_prefix(model, UNSEEN))


def test_the_fit_improves_on_its_start_where_keys_rotate(monkeypatch):
    model = stock("llama")
    wanted = behind_the_prefix(model, UNSEEN)[:, :4]
    errors = [(fitted(model)[0](UNSEEN[:, :4]).logits - wanted).norm()]
    monkeypatch.setattr(torch.optim.LBFGS, "step", lambda self, closure: None)
    errors.append((fitted(model)[0](UNSEEN[:, :4]).logits - wanted).norm())
    assert errors[0] < 0.9 * errors[1]


def test_templated_rows_are_fitted_for_the_way_that_they_begin():
    model, chats = stock("llama"), torch.cat([torch.tensor([[5, 6, 7]]).expand(4, -1), TEXT], 1)
    wanted, mixed = behind_the_prefix(model, chats)[0, :3], torch.cat([chats[:3], chats[3:].flip(1)])
    errors = [(fitted(model, [rows])[0](chats).logits[0, :3] - wanted).norm() for rows in (chats, mixed)]
    assert errors[0] < 0.7 * errors[1]


def test_a_sink_that_the_model_had_is_kept():
    # With keys of zero, the prefix and the sink have constant logits, and so merge exactly.
    model = stock("llama")
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight.data.zero_()
    wanted = behind_the_prefix(hf_models.with_extra_logit(model, 1.5), UNSEEN)
    assert_near(fitted(qa.convert(model, sink=1.5))[0](UNSEEN).logits, wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_absorbed_model_is_not_changed_even_by_training_the_result(dtype):
    model = qa.convert(
        stock("llama", attention_bias=True).to(dtype), sink=SINKS.clamp(min=-9), learn_sink=True
    )
    absorbed = qa.hf.absorb(model, [1]).train()
    before = copy.deepcopy(absorbed.state_dict())
    with torch.inference_mode(), torch.autocast("cpu"):
        sink_model, _ = qa.hf.to_sink_model(absorbed, [TEXT])
    assert sink_model.dtype == dtype and not sink_model.training
    sink_model(TEXT, labels=TEXT).loss.backward()
    assert all(x.grad is not None for x in sink_model.parameters())
    torch.optim.SGD(sink_model.parameters(), lr=1.0).step()
    assert all(x.training for x in absorbed.modules()) and all(x.grad is None for x in absorbed.parameters())
    torch.testing.assert_close(absorbed.state_dict(), before, rtol=0, atol=0)
    for each in (absorbed, sink_model):  # A hook that was left behind would make this fail.
        assert torch.equal(pickle.loads(pickle.dumps(each)).lm_head.weight, each.lm_head.weight)


def test_a_system_prompt_as_the_prefix_is_refused_however_little_it_moves_the_report():
    model = stock("llama")
    model.lm_head.weight.data *= 0.01
    with pytest.raises(ValueError, match=r"prefix of 4 tokens.*system prompt"):
        qa.hf.to_sink_model(qa.hf.absorb(model, [1, 7, 8, 9]), [TEXT])


def test_a_prefix_that_the_search_lengthened():
    def outlier_unless_in_the_prefix(module, args, output):
        (ids,) = args
        return torch.where(
            ((ids == 7) & (ids[:, :2] != 7).all(1, keepdim=True))[..., None], output * 1000, output
        )

    model = stock("llama")
    for layer in model.model.layers:  # With keys of zero, the two tokens merge exactly.
        layer.self_attn.k_proj.weight.data.zero_()
    wanted = behind_the_prefix(model, F.pad(UNSEEN, (1, 0), value=7))[:, 1:]
    with model.model.embed_tokens.register_forward_hook(outlier_unless_in_the_prefix):
        absorbed = qa.hf.absorb(model, [1], batches=[torch.tensor([[20, 21, 7, 22, 23]])])
    assert absorbed.absorbed.prefix == (1, 7)
    assert_near(qa.hf.to_sink_model(absorbed, [TEXT])[0](UNSEEN).logits, wanted)


def test_a_ruined_model_is_refused():
    model = stock("llama")
    model.lm_head.weight.data *= 30
    with pytest.raises(ValueError, match=r"(?s)ruined.*Perplexity"):
        fitted(model)
    absorbed = qa.hf.absorb(stock("llama"), [1])
    absorbed.model.layers[0].self_attn.sink_keys.value[0] = math.nan
    with pytest.raises(ValueError, match="ruined"):
        qa.hf.to_sink_model(absorbed, [TEXT])


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ("some text", TypeError, "batches must be a batch or .* got str"),
        (["some text"], TypeError, r"batches\[0\] .* got str"),
        ([{"text": "a"}], TypeError, "dicts with input_ids, got None"),
        ([TEXT.float()], TypeError, "integer token ids"),
        ([TEXT[None]], TypeError, "integer token ids"),
        ([TEXT + 49], ValueError, "token ids from 0 to 49"),
        ([{"input_ids": TEXT, "attention_mask": TEXT[:1]}], ValueError, "must have its ids' shape"),
        ([], ValueError, "at least one batch, got none"),
        ([TEXT[:1]] * 9, ValueError, "in distinct rows, .* got 30"),
    ],
)
def test_bad_batches(batches, error, message):
    with pytest.raises(error, match=message):
        fitted(stock("llama"), batches)


def test_bad_models():
    with pytest.raises(TypeError, match=r"absorbed must be .* got Linear"):
        qa.hf.to_sink_model(torch.nn.Linear(2, 2), [TEXT])
    with pytest.raises(ValueError, match=r"hf\.absorb\(model\) first"):
        qa.hf.to_sink_model(stock("llama"), [TEXT])
    with pytest.raises(ValueError, match=r"no stock architecture .* gpt2 does"):
        fitted(hf_models.build("gpt2"))


@pytest.mark.parametrize("adds_end_token", [False, True])
def test_the_exported_tokenizer_adds_no_start_token(adds_end_token, tmp_path):
    pytest.importorskip("sentencepiece")
    tokenizer, text = sentencepiece_tokenizer(tmp_path), "the clause"
    tokenizer.add_eos_token = adds_end_token
    with_start = tokenizer.encode(text)
    tokenizer.save_pretrained(tmp_path)
    stock("llama", vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    sink_model, _ = fitted(T.AutoModelForCausalLM.from_pretrained(tmp_path))
    qa.hf.export(sink_model, tmp_path / "found")
    # The model is still known for a sink model after it has been saved and loaded, as for fine-tuning.
    sink_model.save_pretrained(tmp_path / "saved")
    reloaded = T.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    qa.hf.export(reloaded, tmp_path / "given", tokenizer=tokenizer)
    assert with_start[0] == 1 and tokenizer.encode(text) == with_start
    for folder in (tmp_path / "found", tmp_path / "given"):
        assert T.AutoTokenizer.from_pretrained(folder).encode(text) == with_start[1:]
        assert json.loads((folder / "tokenizer_config.json").read_text())["add_bos_token"] is False


@pytest.mark.manual
def test_smollm2_stays_close_and_loses_its_outliers():
    name = "HuggingFaceTB/SmolLM2-135M"
    tokenizer = T.AutoTokenizer.from_pretrained(name)
    absorbed = qa.hf.absorb(T.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    ids = tokenizer.encode("\n".join(dict.fromkeys(topics[x] for x in sorted(topics))), verbose=False)
    rows = torch.tensor(ids[: len(ids) // 128 * 128]).view(-1, 128)
    sink_model, report = qa.hf.to_sink_model(absorbed, [rows[:: len(rows) // 16][:16]])
    print(report)
    assert report.kl_rest <= 0.04 and report.perplexity_after <= 1.03 * report.perplexity_before
    assert report.largest_activation_after < 2000 < 19_000 < report.largest_activation_before
    first_tokens = torch.tensor([tokenizer.encode(x) for x in ".,;"])  # These are the hardest.
    assert largest_activation(sink_model, first_tokens) < 2000


@pytest.mark.manual
def test_smollm2_instruct_on_chats():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = T.AutoTokenizer.from_pretrained(name)
    absorbed = qa.hf.absorb(T.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    chats = (Path(__file__).parents[2] / "examples/helpers/chats.txt").read_text("utf-8").split("\n\n")
    messages = [
        [
            {"role": role, "content": x}
            for role, x in zip(("user", "assistant"), chat.split("\n", 1), strict=True)
        ]
        for chat in chats[:12]
    ]
    rows = torch.tensor([x[:128] for x in tokenizer.apply_chat_template(messages, return_dict=False)])
    sink_model, report = qa.hf.to_sink_model(absorbed, [rows])
    assert report.kl_rest <= 0.04 and report.perplexity_after <= 1.03 * report.perplexity_before
    assert report.largest_activation_after < 2000

    with torch.no_grad():  # These are the held-out rows, with the template's start token left in.
        before, after = (x(rows[1::4], output_hidden_states=True) for x in (absorbed, sink_model))
    wanted, actual = (x.logits.log_softmax(2) for x in (before, after))
    # Like the report, leave out the beginning that a row shares with a fitted one.
    starts = (rows[1::4, None] == rows[torch.arange(12) % 4 != 1]).cumprod(2).sum(2).amax(1)
    kls = [kl[start:] for kl, start in zip((wanted.exp() * (wanted - actual)).sum(2), starts, strict=True)]
    first, later = torch.cat([x[:64] for x in kls]), torch.cat([x[64:] for x in kls])
    largest = max(x.abs().max() for x in after.hidden_states)
    print(f"{report}\nWith the start token: KL {first.mean():.4f}, {later.mean():.4f}; {largest:,.0f}")
    assert len(first) + len(later) == report.tokens and later.mean() <= 0.04 and largest > 20_000
