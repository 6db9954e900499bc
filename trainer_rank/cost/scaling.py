"""Predicts a model's memory at any size from its allocations at two tiny ones.

A peak is a maximum over moments, and the moment that wins changes with size, so peaks are never
fitted. Each allocation is given a law of growth (none, with the rows, with pairs of rows, ...) and
the recorded sequence is added up again in those terms. Probes have prime lengths, so a size tells
its law; the two sequences need not line up, and expert routing or a loop may differ.
"""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer_rank.head.cost import Workspaces
from trainer_rank.requests import Ints

# One kind of attention call, as plain data. Its temporaries are counted by whoever describes it.
AttentionCallFields = tuple[Any, ...]
# A row for each moment: a coefficient for each law, and then one for each kernel.
PeakCandidates = NDArray[np.float64]
# Where oneDNN's scratch space for a 16-bit product was seen to grow, roughly.
_BLOCKED_ROWS = range(48, 288)


class ScalingTerms(NamedTuple):
    """What an allocation's size can be a multiple of. A packed child is one sequence."""

    fixed: int
    length: int  # shared by the sequences, as rotary tables are
    length_squared: int
    sequences: int
    rows: int
    pairs: int
    chunks: int  # of all sequences
    states: int  # one before each chunk, and one after the last
    state_pairs: int  # a scan done as one product
    states_squared: int
    blocked_rows: int  # a library's scratch space stops growing at the size of its blocks


class Shape(NamedTuple):
    sequences: int
    length: int

    @property
    def rows(self) -> int:
        return self.sequences * self.length

    def laws(self, chunk_rows: int) -> ScalingTerms:
        count, length = self
        chunks = -(-length // chunk_rows)
        return ScalingTerms(
            fixed=1,
            length=length,
            length_squared=length**2,
            sequences=count,
            rows=count * length,
            pairs=count * length**2,
            chunks=count * chunks,
            states=count * (chunks + 1),
            state_pairs=count * (chunks + 1) ** 2,
            states_squared=(chunks + 1) ** 2,
            blocked_rows=min(max(count * length, _BLOCKED_ROWS.start), _BLOCKED_ROWS.stop),
        )


class Events(NamedTuple):
    sizes: Ints  # positive for an allocation, negative for its release, or 0
    attention_calls: dict[
        int, AttentionCallFields
    ]  # by the event at which each has its results and its temporaries
    scratch: Set[int] = frozenset()  # sizes that may be a library's scratch space


@dataclass(frozen=True, eq=False)
class Trace:
    """One probe."""

    shape: Shape
    events: Events  # forward, then backward
    forward_events: int  # how many of them belong to the forward
    own: NDArray[np.bool_]  # of backward's events, those that are not releases of the forward's
    dropped: Ints  # at each of backward's events, the bytes of parameter gradients dropped so far
    replayed: Events  # another forward, which keeps no activations
    info: "ProbeInfo"


class ProbeInfo(NamedTuple):
    """What a probe shows that does not depend on its size."""

    gradients: dict[str, int]  # the bytes of each parameter's gradient
    hidden_width: int
    hidden_dtype: str
    head_chunk: Workspaces  # of a head that is more than a weight


class Peaks(NamedTuple):
    """One child's memory above its baseline, less the head's rows."""

    forward: int
    retained: int  # when the forward ends, without the hidden states
    replayed_forward: int
    replayed_retained: int  # what a graph holds without having saved it
    backward: int  # adding to gradients that exist
    first_backward: int  # creating them
    backward_alone: int  # backward's own allocations


@dataclass(frozen=True, eq=False)
class Scaling:
    """For each of `Peaks`, the moments that can be the highest."""

    probed: Shape
    chunk_rows: int
    attention_calls: tuple[AttentionCallFields, ...]
    peak_candidates: tuple[PeakCandidates, ...]
    info: ProbeInfo

    def at(self, shape: Shape, attention_bytes: Sequence[int]) -> Peaks:
        terms = np.array([*shape.laws(self.chunk_rows), *attention_bytes], np.float64)
        return Peaks(*(round((moments @ terms).max()) for moments in self.peak_candidates))


def measure(smaller: Trace, larger: Sequence[Trace], chunk_rows: int | None) -> Scaling:
    """Covers each of `larger`, which have one shape. `chunk_rows` is what a padded model rounds its
    sequences up to; a packed one has none."""
    recorded = [events for trace in larger for events in (trace.events, trace.replayed)]
    attention_calls = tuple(
        dict.fromkeys(k for events in recorded for k in events.attention_calls.values())
    )
    moments = [
        _moments(trace, _Growth(smaller, trace, chunk_rows), attention_calls) for trace in larger
    ]
    peak_candidates = tuple(
        peak_candidates_among(np.vstack(parts)) for parts in zip(*moments, strict=True)
    )
    return Scaling(
        larger[0].shape, chunk_rows or 1, attention_calls, peak_candidates, larger[0].info
    )


def _moments(
    trace: Trace, growth: "_Growth", attention_calls: Sequence[AttentionCallFields]
) -> list[PeakCandidates]:
    """In the order of `Peaks`."""

    def levels(events: Events, counted: NDArray[np.bool_] | bool = True) -> PeakCandidates:
        calls = np.zeros((len(events.sizes), len(attention_calls)))
        for event, call in events.attention_calls.items():
            calls[event, attention_calls.index(call)] = 1
        return np.hstack([growth.terms(events.sizes * counted).cumsum(0), calls])

    split = trace.forward_events
    forward, backward = np.split(levels(trace.events), [split])
    first_backward = backward.copy()
    first_backward[:, 0] += trace.dropped
    alone = levels(trace.events, np.append(np.zeros(split, bool), trace.own))[split:]
    replayed = levels(trace.replayed)
    return [forward, forward[-1:], replayed, replayed[-1:], backward, first_backward, alone]


def peak_candidates_among(moments: PeakCandidates) -> PeakCandidates:
    """A moment that another covers in every term can never be the highest."""
    moments = np.maximum(moments.round(3), 0)
    kept = []
    while len(moments):
        kept.append(moments[moments.sum(1).argmax()])
        moments = moments[(moments > kept[-1]).any(1)]
    return np.array(kept) if kept else np.zeros((1, moments.shape[1]))


class _Growth:
    """Gives each size in the larger probe a law. A law is believed when it also explains a size in
    the smaller probe. In doubt, a size grows with the rows."""

    def __init__(self, smaller: Trace, larger: Trace, chunk_rows: int | None) -> None:
        events = larger.events.sizes
        self._before, self._after = _most_alive(smaller.events.sizes), _most_alive(events)
        self._few, self._many = (t.shape.laws(chunk_rows or 1) for t in (smaller, larger))
        self._chunked = chunk_rows is not None
        self._scratch = larger.events.scratch
        self._sequences = larger.shape.sequences
        self._left_over = Counter(events.tolist()) - Counter((-events).tolist())
        in_forward = set(events[: larger.forward_events].tolist())
        self._gradients = set(larger.info.gradients.values()) - in_forward

    def terms(self, events: Ints) -> PeakCandidates:
        sizes, which = np.unique(np.abs(events), return_inverse=True)
        terms = np.zeros((len(sizes), len(ScalingTerms._fields)))
        for row, size in zip(terms, sizes.tolist(), strict=True):
            law = self._law(size)
            more = self._convolution_rows(size) if law == "rows" else 0
            unit = size / (getattr(self._many, law) + more * self._sequences)
            row[ScalingTerms._fields.index(law)] = unit
            row[ScalingTerms._fields.index("sequences")] = unit * more
        signed: PeakCandidates = terms[which] * np.sign(events)[:, None]
        return signed

    def _law(self, size: int) -> str:
        by_length = size % self._many.length == 0
        if self._left_over[size] and not by_length:  # a library's workspace, made at its first use
            return "fixed"
        if self._is_scratch(size):
            return "fixed" if self._before[size] else "blocked_rows"
        if self._after[size] <= self._before[size]:
            # Within one chunk of one sequence, what grows with the chunks looks fixed too.
            unresolved = self._chunked and self._many.chunks == self._few.chunks
            return "chunks" if unresolved and size not in self._gradients else "fixed"
        if by_length:
            if size % self._sequences:
                return "length_squared" if self._is_square(size, "length_squared") else "length"
            return "pairs" if self._is_square(size, "pairs") else "rows"
        if not self._chunked or self._convolution_rows(size):
            return "rows"
        if self._many.states_squared > self._few.states_squared and not self._explains(
            size, "chunks"
        ):
            for law in ("state_pairs", "states_squared", "states"):
                if self._explains(size, law):
                    return law
        # A loop over chunks makes more blocks, and not larger ones.
        in_loop = size % self._sequences == 0 and self._before[size // self._sequences]
        return "chunks" if in_loop or self._explains(size, "chunks") else "rows"

    def _is_scratch(self, size: int) -> bool:
        laws = ("length", "length_squared", "rows", "pairs")
        return size in self._scratch and not (
            any(self._explains(size, law) for law in laws) or self._convolution_rows(size)
        )

    def _convolution_rows(self, size: int) -> int:
        """What a causal convolution adds to each sequence."""
        for more in range(2, 7) if self._chunked and size % self._many.length else ():
            unit, rest = divmod(size, self._many.rows + more * self._sequences)
            rounded = (self._many.length + more).bit_count() == 1
            if rest == 0 and not rounded and self._before[unit * (self._few.rows + more)]:
                return more
        return 0

    def _is_square(self, size: int, law: str) -> bool:
        """The smaller probe need not have it: a window's mask is made only past the window."""
        return size % getattr(self._many, law) == 0 and not self._explains(size, "rows")

    def _explains(self, size: int, law: str) -> bool:
        unit, rest = divmod(size, getattr(self._many, law))
        return rest == 0 and self._before[unit * getattr(self._few, law)] > 0


def _most_alive(events: Ints) -> Counter[int]:
    """For each size, the most blocks of it that existed at once."""
    alive: Counter[int] = Counter()
    upper: Counter[int] = Counter()
    for event in events.tolist():
        size = abs(event)
        alive[size] += 1 if event > 0 else -1
        upper[size] = max(upper[size], alive[size])
    return upper
