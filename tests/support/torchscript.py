"""TorchScript's entry points. Torch 2.16 has none, so there a test stops as skipped when it needs one."""

import pytest
import torch


def _skip(*args, **kwargs):
    pytest.skip("this torch has no TorchScript")


trace, script = (getattr(torch.jit, name, _skip) for name in ("trace", "script"))
