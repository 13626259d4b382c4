"""Nothing in the process changes until a quiet module exists. Each case needs a process of its own."""

import subprocess
import sys

import pytest
import torch

import quiet_attention as qa
from tests.support.blocks import Attention

pytestmark = pytest.mark.slow

FUNCTIONS = """
import sys, torch, torch._dynamo
from transformers import PreTrainedModel
state = lambda: (list(sys.meta_path), dict(vars(PreTrainedModel)))
before = state()
import quiet_attention as qa, quiet_attention.testing, quiet_attention.diagnostics
x = torch.randn(1, 2, 3, 4, requires_grad=True)
(qa.quiet_attention(x, x, x) + qa.softmax1(x) + qa.log_softmax1(x)).sum().backward()
qa.testing.check_softmax1(qa.softmax1)
assert state() == before
qa.QuietAttention(4, 2)
assert all(now != then for now, then in zip(state(), before))
"""
FIRST_MODULE = """
import importlib.util, sys, torch, quiet_attention as qa
class OldFinder:
    def find_module(self, name, path=None):
        return None
before = list(sys.meta_path)
module = {}
assert len(sys.meta_path) == len(before) + 1
sys.meta_path.insert(1, OldFinder())
assert importlib.util.find_spec("peft").name == "peft"
"""


def test_the_functions_and_the_kit_change_nothing():
    subprocess.run([sys.executable, "-c", FUNCTIONS], check=True)


@pytest.mark.parametrize("code", ["qa.LearnedSinks(2)", "qa.convert(torch.nn.MultiheadAttention(4, 2))"])
def test_the_first_module_installs_a_hook_that_copes_with_an_old_finder(code):
    subprocess.run([sys.executable, "-c", FIRST_MODULE.format(code)], check=True)


@pytest.mark.parametrize(
    "make", [lambda: qa.LearnedSinks(2), lambda: qa.convert(Attention(), blocks=(Attention,))]
)
def test_so_does_the_first_that_is_unpickled(make, tmp_path):
    torch.save(make(), tmp_path / "module.pt")
    code = FIRST_MODULE.format("torch.load(sys.argv[1], weights_only=False)")
    subprocess.run([sys.executable, "-c", code, tmp_path / "module.pt"], check=True)
