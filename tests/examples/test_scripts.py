import re

import pytest
import torch

from tests.support import oracle
from tests.support.modules import randomised
from tests.support.scripts import run


@pytest.mark.slow
def test_quickstart():
    output = run("examples/quickstart.py", "--steps", "30")
    first, last = map(float, re.findall(r"loss (\S+)", output))
    shares = [float(share) for share in re.findall(r"(\S+)%", output)]
    assert last < first - 1 and output.count("fused") == 2
    assert len(shares) == 8 and all(0 < share < 100 for share in shares)


@pytest.mark.pretrained
@pytest.mark.manual
def test_finetune(tmp_path):
    try:
        pytest.importorskip("transformers").AutoModel.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 could not be downloaded: {error}")
    output = run("examples/finetune.py", "--steps", "1", "--out", str(tmp_path))
    stock, _, started, _ = map(float, re.findall(r"perplexity.*: (\S+)", output))
    assert started == pytest.approx(stock, rel=1e-3)
    assert output.count("(12 values)") == 12 and " to " in output


@pytest.mark.slow
def test_the_trainer_callback_logs_beside_the_loss(tmp_path):
    pytest.importorskip("transformers")
    import watch_training

    history = watch_training.main(["--steps", "2", "--every", "1", "--out", str(tmp_path)])
    assert [line["step"] for line in history if "loss" in line] == [1, 2]
    name = "abstention/model.layers.1.self_attn/1"
    first, _ = (line[name] for line in history if name in line)
    # At the start every logit is near 0, so a query with n keys leaves 1 / (n + 1).
    assert first == pytest.approx(sum(1 / (n + 1) for n in range(1, 65)) / 64, rel=0.02)


@pytest.mark.slow
def test_the_gpt_trains():
    output = run("examples/gpt.py", "--steps", "30")
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first - 1 and "greedy: 'The value of " in output and "4 beams: 'The value of " in output


@pytest.mark.parametrize("beams", [1, 3])
@torch.no_grad()
def test_the_gpts_cached_search_finds_what_an_uncached_one_finds(beams, monkeypatch):
    import gpt

    model, texts, scores = randomised(gpt.GPT()), torch.arange(30)[None], torch.zeros(1, 1)
    found = gpt.generate(model, texts[0], 25, beams)
    monkeypatch.setattr(
        gpt.qa, "quiet_attention", lambda *qkv, cache, **options: oracle.attention(*qkv, **options)
    )
    for _ in range(25):
        best, indices = (scores + model(texts)[:, -1].log_softmax(-1)).flatten().topk(beams)
        scores, texts = best[:, None], torch.cat([texts[indices // 256], indices[:, None] % 256], 1)
    assert torch.equal(found, texts[0])
