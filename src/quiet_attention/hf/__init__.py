"""Hugging Face transformers. This is the only package that imports it.

`_interface.py` is the attention function, and registers it as `attn_implementation="fused_sinks"`. `convert`
enters at `_storage/integration.py`. Saving and loading enter at `_patches/`, and work in `_storage/`.
"""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("quiet_attention.hf needs transformers: install the 'hf' extra") from error

from .. import _moved
from .._core import patching as _patching
from . import _converted, _patches  # noqa: F401
from ._absorb import patches as _absorb_patches  # noqa: F401
from ._absorb.attention import converted_or_absorbed
from ._entry import absorb
from ._export.export import export
from ._export.sink_model.report import SinkModelReport
from ._export.sink_model.sink_model import to_sink_model
from ._storage.loading import from_pretrained

__all__ = ["SinkModelReport", "absorb", "export", "from_pretrained", "to_sink_model"]

_patching.start()
_converted.register(converted_or_absorbed)
_moved.keep_old_paths(__name__)
