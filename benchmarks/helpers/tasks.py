"""The A/B's data. A task samples ids (count, length + 1) that begin with a start token."""

import numpy as np
import torch


class Backcopy:
    """Bigram-Backcopy, after Guo et al., "Active-Dormant Attention Heads".

    Symbols follow fixed random bigrams, but after a trigger the symbol before the trigger repeats.
    Attention is needed at the triggers and has nothing to do anywhere else.
    """

    symbols, triggers, trigger_rate = 32, 3, 0.15
    start, vocabulary = symbols, symbols + 1

    def __init__(self):
        rows = np.random.default_rng(0).dirichlet([0.3] * (self.symbols - self.triggers), self.vocabulary)
        triggers = np.full((self.vocabulary, self.triggers), self.trigger_rate / self.triggers)
        self.bigrams = torch.tensor(np.hstack([triggers, rows * (1 - self.trigger_rate)]))
        self.bigrams[self.start, : self.triggers] = 0  # there would be nothing to copy

    def sample(self, count, length, generator, held_out=False):
        cumulative = self.bigrams.cumsum(1) / self.bigrams.sum(1, keepdim=True)
        draws = torch.rand(length, count, 1, generator=generator, dtype=torch.float64)
        columns = [torch.full((count,), self.start)] * 2
        for draw in draws:
            drawn = (cumulative[columns[-1], :-1] <= draw).sum(1)
            columns.append(torch.where(columns[-1] < self.triggers, columns[-2], drawn))
        return torch.stack(columns[1:], 1)


class Text:
    """Random stretches of a text's UTF-8 bytes. Its last tenth is held out."""

    start, vocabulary = 256, 257

    def __init__(self, text):
        data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        self.training, self.held_out = data.tensor_split([len(data) - len(data) // 10])

    def sample(self, count, length, generator, held_out=False):
        if len(self.held_out) < length:
            size = len(self.training) + len(self.held_out)
            raise ValueError(f"the text is too short: it has {size} bytes, and {10 * length} are needed")
        data = self.held_out if held_out else self.training
        starts = torch.randint(len(data) - length + 1, (count, 1), generator=generator)
        return torch.cat([torch.full((count, 1), self.start), data[starts + torch.arange(length)].long()], 1)
