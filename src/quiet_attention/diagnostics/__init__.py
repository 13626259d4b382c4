"""Does it help my model? Attention sinks, activation outliers, and simulated quantization."""

from ._compare import Comparison, compare
from ._maps import AttentionMaps, attention_maps
from ._measure import measure
from ._quantize import fake_quantize
from ._report import Report
from ._watch import Watcher, watch

__all__ = [
    "AttentionMaps",
    "Comparison",
    "Report",
    "Watcher",
    "attention_maps",
    "compare",
    "fake_quantize",
    "measure",
    "watch",
]
