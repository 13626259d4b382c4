"""Learned sinks in a half-precision model, under the tools that cast, wrap and shard it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from quiet_attention import LearnedSinks, QuietAttention, convert, sink_parameters
from tests.support import ranks
from tests.support.ranks import whole

pytestmark = pytest.mark.slow
START, RATE = -9.98, 1e-3  # bfloat16 holds neither this start nor such a step from it.


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = QuietAttention(8, 2, batch_first=True, sink=START, learn_sink=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0].float().square().sum()


def assert_took_one_step(model):
    """Adam's first step has the size of the learning rate."""
    for sink in map(whole, sink_parameters(model)):
        assert sink.dtype == torch.float32
        torch.testing.assert_close((sink - START).abs(), torch.full_like(sink, RATE), rtol=0.02, atol=0)


def step(model, loss):
    loss.backward()
    torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0, eps=1e-12).step()
    assert_took_one_step(model)


def ddp(mesh, folder):
    model = nn.parallel.DistributedDataParallel(Model().bfloat16())
    step(model, model(torch.randn(2, 5, 8).bfloat16()))


def fsdp_with_the_sinks_in_groups_of_their_own(mesh, folder):
    from torch.distributed.fsdp import fully_shard

    model = Model().bfloat16()
    for module in model.modules():
        if isinstance(module, LearnedSinks):
            fully_shard(module, mesh=mesh)
    step(model, fully_shard(model, mesh=mesh)(torch.randn(2, 5, 8).bfloat16()))


def transformers_shards_as_it_loads(mesh, folder):
    import transformers

    from tests.support.hf_models import build

    convert(build("llama"), sink=START, learn_sink=True).save_pretrained(folder / "whole")
    dist.barrier()
    options = {"distributed_config": transformers.DistributedConfig(fsdp_size=2), "dtype": torch.bfloat16}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "whole", **options)
    tokens = torch.arange(1, 19).view(2, 9)
    step(model, model(tokens, labels=tokens).loss)


test_on_two_processes = ranks.as_test(
    ddp, fsdp_with_the_sinks_in_groups_of_their_own, transformers_shards_as_it_loads
)


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=RATE, weight_decay=0, eps=1e-12)

    task, options = Task(), {"accelerator": "cpu", "barebones": True, "default_root_dir": tmp_path}
    batches = torch.utils.data.DataLoader(torch.randn(2, 5, 8), batch_size=2)
    lightning.Trainer(precision="bf16-true", max_steps=1, **options).fit(task, batches)
    assert task.model.attention.in_proj_weight.dtype == torch.bfloat16
    assert_took_one_step(task)
