"""Times several functions in turns, so that a change in the machine's load affects them all alike."""

import statistics
import time


def time_interleaved(functions, rounds, clock=time.process_time, after_round=None):
    """Calls each of `functions`, a dict by name, once a round. Returns each one's seconds in every round.

    The order is reversed in every second round, because the first to run finds other data in the caches.
    The default clock counts CPU time over all threads. Pass `time.perf_counter` for wall time, and on an
    accelerator a function that synchronizes before it reads that. Nothing is warmed up.
    """
    seconds = {name: [] for name in functions}
    for index in range(rounds):
        for name in reversed(functions) if index % 2 else functions:
            start = clock()
            functions[name]()
            seconds[name].append(clock() - start)
        if after_round is not None:
            after_round()
    return seconds


def median_ratio(seconds, baseline):
    """The median, over the rounds, of one function's time divided by another's."""
    return statistics.median(a / b for a, b in zip(seconds, baseline, strict=True))
