"""Predicts a model's memory at any size from its allocations at two tiny ones.

A peak is a maximum over moments, and the moment that wins changes with size, so peaks are never
fitted. Each allocation is sorted by how it grows (not at all, with the rows, or with pairs of rows)
and the recorded sequence is added up again in those three terms. Probes have prime lengths, so a
size tells its kind; the two sequences need not line up, and expert routing or a loop may differ.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from trainer_rank.head.cost import HeadCost
from trainer_rank.requests import Ints

# Primes, so that an allocation's size tells how it grows. The long one passes 64, the chunk size of
# most recurrent kernels, and waits for a call that has room for it.
SHORT_PROBES = (5, 11)
LONG_PROBE = 67


@dataclass(frozen=True, eq=False)
class Trace:
    """One probe. Events are sizes: positive for an allocation, negative for its release."""

    rows: int
    events: Ints  # forward, then backward
    forward_events: int  # how many of them belong to the forward
    backward_events: Ints  # backward alone, without the release of what the forward kept
    dropped: Ints  # at each event, the bytes of parameter gradients dropped so far
    gradients: dict[str, int]  # the bytes of each parameter's gradient
    head: HeadCost


@dataclass(frozen=True)
class Shape:
    """A child's size, in the terms that a model's memory grows by."""

    rows: int
    pairs: int  # (query, key) pairs whose scores can exist at once
    workspace_bytes: int = 0  # of kernels that do not show it at a probe's size
    padded_sequences: int = 0


class Envelope:
    """The highest of some moments, each `fixed + per_row * rows + per_pair * pairs` bytes."""

    def __init__(self, moments: NDArray[np.float64]) -> None:
        moments = np.maximum(moments, 0)
        kept = [np.zeros(3)]
        while len(moments):  # a moment that another covers in all three terms can never win
            kept.append(moments[moments.sum(1).argmax()])
            moments = moments[(moments > kept[-1]).any(1)]
        self._moments = np.array(kept)

    def at(self, shape: Shape) -> int:
        return int((self._moments @ (1, shape.rows, shape.pairs)).max())


@dataclass(frozen=True, eq=False)
class Measurement:
    """One child's memory above its baseline, in one mode of the model, less the head's rows."""

    trace: Trace
    forward: Envelope
    retained: Envelope  # when the forward ends, with the hidden states
    backward: Envelope  # adding to gradients that exist
    first_backward: Envelope  # creating them
    backward_alone: Envelope  # backward's own allocations
    # A kernel that rounds each sequence up to a chunk makes a short one cost this many more rows.
    rounding_rows: int

    def rounded(self, shape: Shape) -> Shape:
        return replace(shape, rows=shape.rows + shape.padded_sequences * self.rounding_rows)


def measure(smaller: Trace, larger: Trace) -> Measurement:
    terms = _terms(smaller, larger)

    def levels(events: Ints) -> NDArray[np.float64]:
        sizes = np.array([terms[abs(size)] for size in events.tolist()]).reshape(-1, 3)
        return np.cumsum(sizes * np.sign(events)[:, None], axis=0)

    moments = levels(larger.events)
    forward, backward = np.split(moments, [larger.forward_events])
    kept_gradients = np.outer(larger.dropped[larger.forward_events :], (1, 0, 0))
    whole, smaller_peak = Envelope(moments), smaller.events.cumsum().max(initial=0)
    too_few = (
        n for n in range(smaller.rows, larger.rows) if whole.at(Shape(n, n * n)) < smaller_peak
    )
    return Measurement(
        trace=larger,
        forward=Envelope(forward),
        retained=Envelope(forward[-1:]),
        backward=Envelope(backward),
        first_backward=Envelope(backward + kept_gradients),
        backward_alone=Envelope(levels(larger.backward_events)),
        rounding_rows=sum(1 for _ in too_few),
    )


def _terms(smaller: Trace, larger: Trace) -> dict[int, tuple[float, float, float]]:
    """Each size in the larger probe as (fixed, per row, per pair). In doubt, it is per row."""
    before, after = _most_alive(smaller.events), _most_alive(larger.events)
    few, rows = smaller.rows, larger.rows
    left_over = Counter(larger.events.tolist()) - Counter((-larger.events).tolist())

    def term(size: int) -> tuple[float, float, float]:
        # What outlives a probe is a library's workspace, made at its first use.
        if after[size] <= before[size] or (left_over[size] and size % rows):
            return size, 0, 0
        per_pair, rest = divmod(size, rows * rows)
        if rest == 0 and before[per_pair * few * few] and not before[size // rows * few]:
            return 0, 0, per_pair
        return 0, size / rows, 0

    return {size: term(size) for size in after}


def _most_alive(events: Ints) -> Counter[int]:
    """For each size, the most blocks of it that existed at once."""
    alive: Counter[int] = Counter()
    most: Counter[int] = Counter()
    for event in events.tolist():
        size = abs(event)
        alive[size] += 1 if event > 0 else -1
        most[size] = max(most[size], alive[size])
    return most
