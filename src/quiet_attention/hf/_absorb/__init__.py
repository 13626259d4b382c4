"""All of absorbing. A reader of the rest of `hf` can skip this package.

`absorb.py` stores a prefix's keys in each layer, and `stored.py` has what the model then holds. At each call,
`hooks.py` has `placement.py` read the input, and `attention.py` attends with the stored keys as sink keys.
`freshness.py` notices when the weights have changed under the stored keys. The keyword `quiet_placement`
carries the call's `Placement` down to the layers. In its place, a string says that the prefix itself is
running, and a `FirstAttention` asks for the first layer's keys.

A row may also begin with the prefix's own tokens, which must not count twice. Those tokens, and any padding
in front of them, are called idle. They keep their slots in the batch and in the cache, but no query sees
them, and their outputs are replaced by stored ones. A slot is an index along the sequence, with the cache
counted in. A row's slots hold any soft tokens of peft's prompt tuning, the idle tokens, and then the text.
"""
