"""softmax1, and attention whose heads can abstain."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from . import _moved
from ._attention import apply_sink, quiet_attention, quiet_varlen_attention
from ._backends.onnx import export_for_onnxruntime
from ._cache import KVCache
from ._convert.verify import verify
from ._decoding import decoding
from ._entry import convert, revert
from ._modules import QuietAttention, Softmax1
from ._sinks import LearnedSinks, sink_parameters
from ._softmax import log_softmax1, softmax1

__version__ = "0.4.0"
__all__ = [
    "KVCache",
    "LearnedSinks",
    "QuietAttention",
    "Softmax1",
    "apply_sink",
    "convert",
    "decoding",
    "export_for_onnxruntime",
    "log_softmax1",
    "quiet_attention",
    "quiet_varlen_attention",
    "revert",
    "sink_parameters",
    "softmax1",
    "verify",
]
_moved.keep_old_paths(__name__)

if TYPE_CHECKING:
    from . import diagnostics as diagnostics
    from . import hf as hf
    from . import testing as testing
else:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name: str) -> object:
        """The subpackages load on first use."""
        if name in ("diagnostics", "hf", "testing"):
            return _import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
