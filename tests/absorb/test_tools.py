"""Real tools on an absorbed chat model, against the stock one. They need `pip install lm-eval trl`."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers as T

from quiet_attention import hf

pytestmark = pytest.mark.manual
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Name a colour.", "Now name another one, please.", "Thanks!"]


def chat(*turns):
    """The system prompt is short, so that the tests are."""
    roles = ["system", "user", "assistant"]
    return [{"role": role, "content": x} for role, x in zip(roles, ["Be brief.", *turns], strict=False)]


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)


@pytest.fixture(scope="module")
def tokenizer():
    return T.AutoTokenizer.from_pretrained(NAME, padding_side="left")


@pytest.fixture(scope="module")
def models():
    stock = T.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return stock, hf.absorb(copy.deepcopy(stock))


def test_a_chat_pipeline_over_three_turns_with_a_streamer(models, tokenizer):
    def talk(model):
        pipeline, messages, streamed = T.pipeline("text-generation", model, tokenizer=tokenizer), chat(), []
        for question in QUESTIONS:
            streamer = T.TextIteratorStreamer(tokenizer, skip_prompt=True)
            messages = [*messages, {"role": "user", "content": question}]
            messages = pipeline(messages, max_new_tokens=5, do_sample=False, streamer=streamer)
            messages = messages[0]["generated_text"]
            streamed.append("".join(streamer))
        return messages, streamed

    expected, actual = map(talk, models)
    assert models[1].absorbed.prefix == (tokenizer.convert_tokens_to_ids("<|im_start|>"),)
    assert actual == expected and len(actual[0]) == 7 and all(actual[1])


def test_a_left_padded_batch_has_the_stock_tokens_and_no_outliers(models, tokenizer):
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    batch = tokenizer.apply_chat_template([chat(x) for x in QUESTIONS[1:]], **options)
    assert not batch["attention_mask"].all()

    def run(model):
        peaks = []
        parts = [x for x in model.model.layers.modules() if isinstance(x, torch.nn.Linear)]
        hooks = [
            x.register_forward_hook(lambda _, __, output: peaks.append(output.abs().max()))
            for x in (*parts, *model.model.layers)
        ]
        output = model.generate(**batch, max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
        for hook in hooks:
            hook.remove()
        return output, max(peaks)

    (expected, stock_peak), (actual, peak) = map(run, models)
    assert torch.equal(actual.sequences, expected.sequences)
    close(actual.logits, expected.logits)
    assert peak < 3000 < stock_peak


def test_lm_eval(models, tokenizer):
    huggingface = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    def requests(kind, *arguments):
        return [Instance(kind, {}, x, index) for index, x in enumerate(arguments)]

    def evaluate(model):
        lm = huggingface.HFLM(model, tokenizer=tokenizer, batch_size=2, max_length=32)
        prompt = lm.apply_chat_template(chat(QUESTIONS[0]))
        pairs = requests("loglikelihood", (prompt, "Blue."), ("<|im_start|>The sky is", " blue"), ("", "Yes"))
        rolling = requests("loglikelihood_rolling", ("A head with nothing to say should stay quiet.",))
        scores = [score for score, _ in lm.loglikelihood(pairs)] + lm.loglikelihood_rolling(rolling)
        return scores, lm.generate_until(requests("generate_until", (prompt, {"max_gen_toks": 4})))

    (expected, reply), (actual, absorbed_reply) = map(evaluate, models)
    close(actual, expected)
    assert absorbed_reply == reply and reply[0]


RELOAD = """
import sys, torch, peft, quiet_attention.hf
model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
ids, expected = torch.load(sys.argv[1] + "/expected.pt")
assert model.absorbed.prefix == (1,)
torch.testing.assert_close(model(ids).logits, expected, rtol=1e-4, atol=1e-3)
"""


def test_sft_with_lora_and_its_adapter_in_a_fresh_process(models, tokenizer, tmp_path):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    data = datasets.Dataset.from_list([{"messages": chat(x, "Green.")} for x in QUESTIONS[:2]])
    options = {"use_cpu": True, "bf16": False, "logging_steps": 1, "learning_rate": 1e-3, "report_to": []}

    def train(model, steps):
        trainer = trl.SFTTrainer(
            copy.deepcopy(model),
            trl.SFTConfig(tmp_path, max_steps=steps, save_strategy="no", **options),
            train_dataset=data,
            processing_class=T.AutoTokenizer.from_pretrained(NAME),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
        )
        trainer.train()
        return trainer, [step["loss"] for step in trainer.state.log_history if "loss" in step]

    (_, stock_losses), (trainer, losses) = train(models[0], 1), train(models[1], 2)
    close(losses[0], stock_losses[0])
    assert losses[1] < losses[0]
    trainer.save_model(tmp_path)
    ids = tokenizer.apply_chat_template(chat(QUESTIONS[0]), return_tensors="pt")["input_ids"]
    with torch.no_grad():
        expected = trainer.model.eval()(ids).logits
        assert (expected - models[0](ids).logits).abs().max() > 0.1
    torch.save((ids, expected), tmp_path / "expected.pt")
    subprocess.run([sys.executable, "-c", RELOAD, tmp_path], check=True)
