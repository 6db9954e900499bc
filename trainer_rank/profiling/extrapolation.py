"""Derives a `Scaling` from the allocations of two probes. `cost/scaling.py` explains the idea.

Take a two-layer Llama with a hidden size of 32, in float32.

1. Each allocation size in the larger probe is given a scaling term. The probes have prime lengths,
   so a size shows how it grows:

       allocation                   at 5 tokens   at 67 tokens   so it is
       a hidden state                       640          8,576   128 * rows
       a norm's statistic                    20            268   4 * rows
       the head weight's gradient        32,896         32,896   fixed

2. The larger probe's allocations and releases are added up again in those terms, which gives the
   memory in use at every moment as a function of the shape.
3. The moments that can never be the highest are dropped. Of several hundred, five remain for
   backward's peak, and two of them are:

       the head's gradient is made   34,252 + 4,724 * rows   the peak up to 67 rows
       later, inside the layers           8 + 5,232 * rows   the peak from 68 rows on

   The second is the real peak at 2,000 tokens, although it was the peak in neither probe. A line
   through the two probes' peaks would have been 9% too low.

Only sizes are compared, and never their order. So the two probes may route to different experts, or
run a loop a different number of times.

A size that only the larger probe has may grow, as an expert's share of the rows does. Or it may be
a weight that is dequantised only for more than a few rows. A third probe, of another size, decides.
"""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer_rank.cost.scaling import (
    AttentionCallFields,
    PeakCandidates,
    ProbeInfo,
    Scaling,
    Shape,
    Term,
    peak_candidates_among,
)
from trainer_rank.requests import Ints

# The rows that a causal convolution may add to each sequence: about its kernel's width.
_CONVOLUTION_PADDINGS = range(2, 7)
# Unexplained sizes matter from this fraction of the memory that grows with the length.
_WORTH_EXPLAINING = 0.01


class Events(NamedTuple):
    """A sequence of allocations and releases."""

    sizes: Ints  # positive for an allocation, negative for a release, 0 for one that is left out
    # Each attention call, by the event at which both its results and its temporaries are alive.
    attention_calls: dict[int, AttentionCallFields]
    scratch: Set[int] = frozenset()  # the sizes that may be a library's scratch space


@dataclass(frozen=True, eq=False)
class Trace:
    """All that one probe recorded."""

    shape: Shape
    events: Events  # the forward, and then the backward
    forward_events: int  # how many of them belong to the forward
    # For each event of the backward, whether its memory was allocated in the backward.
    from_backward: NDArray[np.bool_]
    # For each event of the backward, the bytes of parameter gradients that the probe has dropped.
    dropped_gradient_bytes: Ints
    replayed: Events  # a second forward, which saves no activations
    info: ProbeInfo
    # For each layer that we may checkpoint, the sizes of what is allocated from its call on, and
    # outlives the forward.
    retained_from_layers: Sequence[Ints] = ()


def extrapolate(
    smaller: Trace,
    larger: Sequence[Trace],
    block_rows: int | None,
    third: Trace | None = None,
    *,
    varlen: bool = False,
) -> Scaling:
    """A `Scaling` that covers each trace in `larger`, which all have one shape.

    `block_rows` is what a padded model rounds its sequences up to, and None for a packed model.
    A size that the `third` probe allocates just as often is fixed, unless a term explains it.
    `varlen` is whether the model's scans take their segments end to end.
    """
    calls: dict[AttentionCallFields, None] = {}  # each of them once, in order
    for trace in larger:
        for events in (trace.events, trace.replayed):
            calls |= dict.fromkeys(events.attention_calls.values())
    first = larger[0]
    fixed = set() if third is None else _allocated_as_often(first, third)
    moments, kept = [], []
    for trace in larger:
        classifier = _SizeClassifier(smaller, trace, block_rows, fixed, varlen)
        moments.append(_moments(trace, classifier, tuple(calls)))
        kept.append([classifier.coefficients(sizes).sum(0) for sizes in trace.retained_from_layers])
    candidates = (peak_candidates_among(np.vstack(parts)) for parts in zip(*moments, strict=True))
    return Scaling(
        probed=first.shape,
        block_rows=block_rows or 1,
        attention_calls=tuple(calls),
        peak_candidates=tuple(candidates),
        info=first.info,
        retained_from_layers=tuple(map(tuple, np.max(kept, 0).round(3).tolist())),
        varlen=varlen,
    )


def has_unexplained_sizes(smaller: Trace, larger: Trace, block_rows: int | None) -> bool:
    """Whether much memory would be taken to grow with the rows, only for want of evidence."""
    classifier, events = _SizeClassifier(smaller, larger, block_rows), larger.events.sizes
    guesses = [size for size in set(np.abs(events).tolist()) if classifier.is_a_guess(size)]
    guessed_bytes = np.where(np.isin(np.abs(events), guesses), events, 0).cumsum().max()
    growing_bytes = np.where(events % larger.shape.length == 0, events, 0).cumsum().max()
    return bool(guessed_bytes > _WORTH_EXPLAINING * growing_bytes)


def _allocated_as_often(first: Trace, other: Trace) -> set[int]:
    """The sizes that two probes of different shapes allocate equally often."""
    ours, theirs = (Counter(trace.events.sizes.tolist()) for trace in (first, other))
    return {size for size, count in ours.items() if size > 0 and theirs[size] == count}


def _moments(
    trace: Trace, classifier: "_SizeClassifier", attention_calls: Sequence[AttentionCallFields]
) -> list[PeakCandidates]:
    """For each field of `Peaks`, in order, the memory in use at each moment that it spans."""

    def levels(events: Events) -> PeakCandidates:
        calls = np.zeros((len(events.sizes), len(attention_calls)))
        for event, call in events.attention_calls.items():
            calls[event, attention_calls.index(call)] = 1
        return np.hstack([classifier.coefficients(events.sizes).cumsum(0), calls])

    split = trace.forward_events
    forward, backward = np.split(levels(trace.events), [split])
    first_backward = backward.copy()
    first_backward[:, Term.FIXED] += trace.dropped_gradient_bytes
    from_backward = np.append(np.zeros(split, bool), trace.from_backward)
    backwards_own = trace.events._replace(sizes=np.where(from_backward, trace.events.sizes, 0))
    backward_alone = levels(backwards_own)[split:]
    replayed = levels(trace.replayed)
    retained, replayed_retained = forward[-1:], replayed[-1:]
    return [
        forward,
        retained,
        replayed,
        replayed_retained,
        backward,
        first_backward,
        backward_alone,
    ]


class _SizeClassifier:
    """Decides which term each allocation size of the larger probe grows with.

    A term *explains* a size if it divides it, and the smaller probe has an allocation of the size
    that the term then predicts. When nothing settles it, a size is taken to grow with the rows.
    """

    def __init__(
        self,
        smaller: Trace,
        larger: Trace,
        block_rows: int | None,
        same_in_third: Set[int] = frozenset(),
        varlen: bool = False,
    ) -> None:
        sizes = larger.events.sizes
        self._same_in_third = same_in_third
        self._small_counts = _most_alive(smaller.events.sizes)
        self._large_counts = _most_alive(sizes)
        self._small_terms = smaller.shape.terms(block_rows or 1)
        self._large_terms = larger.shape.terms(block_rows or 1)
        self._shape = larger.shape
        self._padded, self._varlen = block_rows is not None, varlen
        self._scratch = larger.events.scratch
        self._never_freed = Counter(sizes.tolist()) - Counter((-sizes).tolist())
        in_forward = set(sizes[: larger.forward_events].tolist())
        self._gradient_sizes = set(larger.info.gradients.values()) - in_forward

    def coefficients(self, events: Ints) -> PeakCandidates:
        """For each event, its signed size as a coefficient for each term."""
        sizes, size_index = np.unique(np.abs(events), return_inverse=True)
        by_size = np.zeros((len(sizes), len(Term)))
        for row, size in zip(by_size, sizes.tolist(), strict=True):
            is_fixed = size in self._same_in_third and self.is_a_guess(size)
            term = Term.FIXED if is_fixed else self._term(size)
            padding = self._convolution_padding(size) if term is Term.ROWS else 0
            row[term] = size / (self._large_terms[term] + padding * self._shape.sequences)
            row[Term.SEQUENCES] += row[term] * padding
        signed: PeakCandidates = by_size[size_index] * np.sign(events)[:, None]
        return signed

    def is_a_guess(self, size: int) -> bool:
        """Whether the two probes have this size grow with the rows, though it is no multiple."""
        is_odd = size % self._shape.length != 0 and not self._convolution_padding(size)
        return is_odd and self._term(size) is Term.ROWS

    def _term(self, size: int) -> Term:
        multiple_of_length = size % self._shape.length == 0
        if self._never_freed[size] and not multiple_of_length:
            return Term.FIXED  # a library's workspace, made at its first use
        if self._is_scratch(size):
            return Term.FIXED if self._small_counts[size] else Term.SCRATCH_ROWS
        if self._large_counts[size] <= self._small_counts[size]:
            return self._term_of_unchanged(size)
        if multiple_of_length:
            return self._term_of_multiple_of_length(size)
        if not self._padded or self._convolution_padding(size):
            return Term.ROWS
        return self._term_in_recurrent_layer(size)

    def _term_of_unchanged(self, size: int) -> Term:
        """For a size that the smaller probe has just as many allocations of."""
        # If both probes fit in one block, what grows with the blocks looks fixed too.
        same_blocks = self._large_terms[Term.BLOCKS] == self._small_terms[Term.BLOCKS]
        if self._padded and same_blocks and size not in self._gradient_sizes:
            return Term.BLOCKS
        return Term.FIXED

    def _term_of_multiple_of_length(self, size: int) -> Term:
        if size % self._shape.sequences:  # one allocation serves all the sequences
            linear, square = Term.LENGTH, Term.LENGTH_SQUARED
        else:
            linear, square = Term.ROWS, Term.PAIRS
        # The smaller probe need not have a square: a window's mask is made only past the window.
        is_square = size % self._large_terms[square] == 0 and not self._explains(Term.ROWS, size)
        return square if is_square else linear

    def _term_in_recurrent_layer(self, size: int) -> Term:
        small, large = self._small_terms, self._large_terms
        # A varlen kernel has no loop over the blocks, so this is a segment's first or last state.
        several_blocks = large[Term.BLOCKS] > large[Term.SEQUENCES]
        if self._varlen and several_blocks and self._explains(Term.SEQUENCES, size):
            return Term.SEQUENCES
        if self._explains(Term.BLOCKS, size):
            return Term.BLOCKS
        if large[Term.STATES_SQUARED] > small[Term.STATES_SQUARED]:
            for term in (Term.STATE_PAIRS, Term.STATES_SQUARED, Term.STATES):
                if self._explains(term, size):
                    return term
        # A loop over the blocks makes more allocations, and not larger ones.
        per_sequence, rest = divmod(size, self._shape.sequences)
        return Term.BLOCKS if rest == 0 and self._small_counts[per_sequence] else Term.ROWS

    def _is_scratch(self, size: int) -> bool:
        """Whether a short-lived allocation has a size that no tensor of the model would have."""
        if size not in self._scratch or self._convolution_padding(size):
            return False
        usual = Term.LENGTH, Term.LENGTH_SQUARED, Term.ROWS, Term.PAIRS
        return not any(self._explains(term, size) for term in usual)

    def _convolution_padding(self, size: int) -> int:
        """The rows that a causal convolution has added to each sequence of this size, or 0."""
        if not self._padded or size % self._shape.length == 0:
            return 0
        for padding in _CONVOLUTION_PADDINGS:
            if (self._shape.length + padding).bit_count() == 1:
                continue  # a power of two is a sequence that was rounded up to whole blocks
            row_bytes, rest = divmod(size, self._shape.rows + padding * self._shape.sequences)
            small_size = row_bytes * (self._small_terms[Term.ROWS] + padding)
            if rest == 0 and self._small_counts[small_size]:
                return padding
        return 0

    def _explains(self, term: Term, size: int) -> bool:
        coefficient, rest = divmod(size, self._large_terms[term])
        return rest == 0 and self._small_counts[coefficient * self._small_terms[term]] > 0


def _most_alive(events: Ints) -> Counter[int]:
    """For each size, the most allocations of it that existed at once."""
    alive: Counter[int] = Counter()
    most: Counter[int] = Counter()
    for event in events.tolist():
        size = abs(event)
        alive[size] += 1 if event > 0 else -1
        most[size] = max(most[size], alive[size])
    return most
