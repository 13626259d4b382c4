"""The patches of other libraries, in a file for each. Importing `quiet_attention.hf` applies them.

Each function's first parameter, `original`, calls the method that it wraps. The others are those arguments
of the method that it needs: see `_core/patching.py`.

None changes anything for a model without quiet attention. Saved weights are marked so that a stock loader
refuses them, so a patch that misses its target in a new release leads to an error, not to ordinary softmax.
"""

from . import diffusers, peft, trainer, transformers  # noqa: F401
