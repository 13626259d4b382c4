"""Gloo processes on loopback, each compared with the single-process oracle."""

import copy
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from quiet_attention import QuietAttention, convert, quiet_attention, sink_parameters
from tests.support import oracle, ranks
from tests.support.modules import by_oracle
from tests.support.oracle import assert_near, qkv, sinks
from tests.support.ranks import whole

if not dist.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

pytestmark = pytest.mark.slow
BATCH, HEADS, LENGTH, WIDTH, WHOLE = Shard(0), Shard(1), Shard(2), Shard(3), Replicate()


def data_parallel(mesh, wrap):
    module = QuietAttention(8, 2, batch_first=True, sink=torch.tensor([0.5, 2]), learn_sink=True).double()
    alone, x = copy.deepcopy(module), torch.randn(4, 5, 8).double()
    by_oracle(alone, x, sink=alone.sinks.weight).square().mean().backward()
    part, wrapped = x.chunk(2)[mesh.get_rank()], wrap(module)
    wrapped(part, part, part, need_weights=False)[0].square().mean().backward()
    assert_near([whole(p.grad) for p in module.parameters()], [p.grad for p in alone.parameters()])


def ddp(mesh, folder):
    data_parallel(mesh, nn.parallel.DistributedDataParallel)


def fsdp2(mesh, folder):
    data_parallel(mesh, lambda module: fully_shard(module, mesh=mesh))


def fsdp2_from_meta(mesh, folder):
    module = QuietAttention(8, 2, sink=torch.tensor([0.5, 2]), learn_sink=True, device="meta")
    fully_shard(module, mesh=mesh).to_empty(device="cpu").sinks.reset_parameters()
    assert module.sinks.weight.full_tensor().tolist() == [0.5, 2]


def sinks_added_after_wrapping_are_refused(mesh, folder):
    for wrap in (nn.parallel.DistributedDataParallel, lambda module: fully_shard(module, mesh=mesh)):
        with pytest.raises(ValueError, match="before FSDP or DDP"):
            convert(wrap(nn.TransformerEncoderLayer(8, 2)), learn_sink=True)


def compare(mesh, tensors, placed, **options):
    """`tensors` are the arguments by name, and `placed` says how to shard some of them."""
    parts = {name: x.detach() for name, x in tensors.items()}
    for name, placements in placed.items():
        placements = placements if isinstance(placements, list) else [placements]
        parts[name] = distribute_tensor(parts[name], mesh, placements, src_data_rank=None)
    leaves = [name for name, x in tensors.items() if x.requires_grad]
    for name in leaves:
        parts[name].requires_grad_()
    output = quiet_attention(**parts, **options, enable_gqa=True)
    assert output.placements == parts["query"].placements

    q, k, v, *rest = tensors
    right = oracle.attention(
        tensors[q], tensors[k], tensors[v], **{x: tensors[x] for x in rest}, **options, enable_gqa=True
    )
    assert_near(output.full_tensor(), right)
    gradients = torch.autograd.grad(output.full_tensor().square().sum(), [parts[name] for name in leaves])
    assert_near(
        [whole(x) for x in gradients], torch.autograd.grad(right.square().sum(), [tensors[x] for x in leaves])
    )


def arguments(heads=4, groups=2, queries=7, **more):
    named = dict(
        zip(("query", "key", "value"), qkv(heads=heads, groups=groups, queries=queries, keys=7), strict=True)
    )
    return {**named, "sink": sinks(heads), **more}


def all_three(placement):
    return dict.fromkeys(("query", "key", "value"), placement)


def sharded_batches_and_heads(mesh, folder):
    for heads, groups, placed in [
        (4, 2, {**all_three(HEADS), "sink": Shard(0)}),
        (4, 1, {**all_three(WHOLE), "query": HEADS, "sink": WHOLE}),
        (3, 3, {**all_three(HEADS), "sink": Shard(0)}),
        (4, 4, all_three(HEADS)),
        (6, 3, all_three(HEADS)),
        (4, 2, {**all_three(BATCH), "sink": WHOLE}),
    ]:
        mask = torch.rand(2, heads, 7, 7) < 0.8
        compare(mesh, arguments(heads, groups, attn_mask=mask), placed, is_causal=True)


def sharded_sequences(mesh, folder):
    for options in ({"is_causal": True}, {"window": (2, 1)}):
        for heads, groups in [
            (4, 2),
            (4, 1),
            (3, 3),
            (6, 3),
            (1, 1),
        ]:  # the last leaves a rank without a head
            compare(mesh, arguments(heads, groups), all_three(LENGTH), **options)


def sharded_sequences_with_other_arguments(mesh, folder):
    bias = torch.randn(1, 1, 7, 7).double().requires_grad_()
    compare(mesh, arguments(attn_mask=bias), {**all_three(LENGTH), "attn_mask": LENGTH, "sink": Shard(0)})
    compare(mesh, arguments(queries=3), all_three(LENGTH), is_causal=True, window=(3, 0), query_offset=4)
    for placement in (HEADS, LENGTH):
        per_query = torch.randn(arguments()["query"].shape[1:3]).double().requires_grad_()
        compare(mesh, arguments(sink=per_query), all_three(placement))
    compare(mesh, arguments(1, 1, sink=torch.tensor(1.5).double().requires_grad_()), all_three(LENGTH))
    compare(mesh, arguments(), {**all_three(LENGTH), "query": WHOLE}, softcap=2.0)
    compare(mesh, arguments(), all_three(WIDTH))
    flat = {name: x[0, 0].detach().requires_grad_() for name, x in arguments().items() if name != "sink"}
    output = quiet_attention(
        *(distribute_tensor(x.detach(), mesh, [Shard(0)]) for x in flat.values()), is_causal=True
    )
    assert_near(output.full_tensor(), oracle.attention(*flat.values(), is_causal=True))


def sink_keys_follow_their_heads(mesh, folder):
    for heads, groups, batch, placed in [
        (4, 2, (), all_three(LENGTH)),
        (6, 3, (), all_three(LENGTH)),
        (1, 1, (), all_three(LENGTH)),
        (4, 2, (), {**all_three(HEADS), "sink_key": Shard(0)}),
        (4, 2, (2,), all_three(BATCH)),
    ]:
        own = {
            x: torch.randn(*batch, groups, 2, 8).double().requires_grad_() for x in ("sink_key", "sink_value")
        }
        compare(mesh, arguments(heads, groups, **own), placed, is_causal=True, window=(2, 0))


def misfits_raise(mesh, folder):
    from torch.distributed.tensor.experimental import context_parallel

    inputs = [x.detach() for x in qkv(queries=8)]
    q, k, v = (distribute_tensor(x, mesh, [LENGTH]) for x in inputs)
    with pytest.raises(TypeError, match="got a plain key"):
        quiet_attention(q, inputs[1], v)
    with pytest.raises(ValueError, match=r"sink must .* \(4,\)"):
        quiet_attention(q, k, v, sink=torch.zeros(2))
    with pytest.raises(ValueError, match="key of shape"):
        quiet_attention(q, k[:, :2], v[:, :2])
    with context_parallel(mesh, buffers=inputs, buffer_seq_dims=[2, 2, 2]):
        for backend in ("auto", *oracle.BACKENDS):
            with pytest.raises(RuntimeError, match="context_parallel"):
                quiet_attention(*inputs, is_causal=True, backend=backend)
    assert_near(quiet_attention(*inputs), oracle.attention(*inputs))


class Block(nn.Module):
    num_heads = 4

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32).double() for _ in range(4))

    def forward(self, x, attend=None):
        q, k, v = (f(x).view(2, 5, -1, 8).transpose(1, 2) for f in (self.q, self.k, self.v))
        output = (attend or F.scaled_dot_product_attention)(q, k, v, is_causal=True)
        return self.out(output.transpose(1, 2).flatten(2))


def a_tensor_parallel_block(mesh, folder):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    block, x, sink = Block(), torch.randn(2, 5, 32).double(), sinks()
    expected = block(x, lambda *qkv, **options: oracle.attention(*qkv, sink=sink, **options))
    (gradient,) = torch.autograd.grad(expected.square().sum(), sink)
    convert(block, blocks=(Block,), sink=sink.detach(), learn_sink=True)
    parallelize_module(block, mesh, {**{name: ColwiseParallel() for name in "qkv"}, "out": RowwiseParallel()})
    output = block(x)
    output.square().sum().backward()
    assert_near([output, block.sinks.weight.grad], [expected, gradient])


def sequence_and_heads_on_a_mesh_of_two_dimensions(mesh, folder):
    mesh = dist.init_device_mesh("cpu", (2, 2))
    for heads, groups in [(8, 4), (4, 2), (3, 3)]:
        for placements in ([LENGTH, HEADS], [BATCH, LENGTH], [LENGTH, LENGTH]):
            compare(mesh, arguments(heads, groups), all_three(placements), is_causal=True, window=(3, 0))


test_on_two_processes = ranks.as_test(
    ddp,
    fsdp2,
    fsdp2_from_meta,
    sinks_added_after_wrapping_are_refused,
    sharded_batches_and_heads,
    sharded_sequences,
    sharded_sequences_with_other_arguments,
    sink_keys_follow_their_heads,
    misfits_raise,
    a_tensor_parallel_block,
)
test_on_four_processes = pytest.mark.manual(
    ranks.as_test(sequence_and_heads_on_a_mesh_of_two_dimensions, ranks=4)
)


@pytest.mark.manual
def test_the_torchrun_example_trains_as_one_process_does():
    examples = Path(__file__).parents[2] / "examples"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "--nproc-per-node", "2", examples / "train_fsdp.py", "--steps", "5"],
        capture_output=True,
        text=True,
        env={**os.environ, "GLOO_SOCKET_IFNAME": ranks.LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    example = importlib.import_module("train_fsdp")
    model = example.build()
    first, *_, last = example.train(model, 5)
    learned = torch.cat(sink_parameters(model))
    assert last < first and learned.abs().max() > 0.1
    printed = [float(number) for number in re.findall(r"-?\d+\.\d+", done.stdout)]
    assert printed == pytest.approx([first.item(), last.item(), *learned.tolist()], abs=1e-4)
