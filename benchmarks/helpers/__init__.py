"""Code that the benchmarks share. It is not part of the library.

The benchmarks also use the examples' helpers, so this package takes in that folder too.
"""

from pathlib import Path

__path__.append(str(Path(__file__).resolve().parents[2] / "examples" / "helpers"))
