"""All of absorbing. A reader of the rest of `hf` can skip this package.

`absorb.py` stores a prefix's keys in each layer, and `stored.py` has what the model then holds. At each call,
`hooks.py` has `placement.py` read the input, and `attention.py` attends with the stored keys as sink keys.

A row may also begin with the prefix's own tokens, which must not count twice. Those tokens, and any padding
in front of them, are called idle. They keep their slots in the batch and in the cache, but no query sees
them, and their outputs are replaced by stored ones. A slot is an index along the sequence, with the cache
counted in. A row's slots hold any soft tokens of peft's prompt tuning, the idle tokens, and then the text.
"""
