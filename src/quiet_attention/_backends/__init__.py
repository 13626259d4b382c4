"""How a call runs. `dispatch` chooses one of three back ends, which all compute the same function.

- `fused/` runs PyTorch's own attention kernels, and rescales their output.
- `zero_key.py` runs the public SDPA over one more key.
- `reference.py` is the definition in plain PyTorch.

`blockwise.py` splits large calls for the last two, and `onnx.py` serves only `export_for_onnxruntime`.
"""

from .dispatch import attend, attend_with_weights, dispatch

__all__ = ["attend", "attend_with_weights", "dispatch"]
