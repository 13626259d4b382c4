import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from quiet_attention._core import prepare
from tests.support.card import Card

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers, and the programs that they start, share the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    prepare._checked.clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], ids=["stand-in", "cuda"])
def card(request):
    with Card(request.param) as card:
        yield card


def pytest_collection_finish():
    """The imported libraries hold a great many objects, which the garbage collector need not visit again."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
