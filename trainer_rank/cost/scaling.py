"""A model's memory at any size, as it was learned from probes of a few tokens.

A peak cannot be extrapolated directly. It is the maximum over all the moments of a forward or a
backward, and which moment is highest changes with the size: a weight's gradient dominates a short
child, and the activations a long one. A single allocation is simple, though. Its size is a multiple
of one *scaling term*, such as the number of rows or of pairs of rows. So the memory in use at any
moment is a sum like

    18,000 + 5,300 * rows + 16 * pairs

and a peak is the largest of these sums. Only the few moments that can be the highest at some size
are kept. They are the *peak candidates*.

This module evaluates them. `profiling/extrapolation.py` derives them from two probes.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer_rank.head.cost import Workspaces
from trainer_rank.planning.plan import Child
from trainer_rank.planning.segments import Forks, launches, levels

# The fields of an `AttentionCall`, which this layer stores but does not interpret.
AttentionCallFields = tuple[Any, ...]
# One row for each moment. A row has a coefficient for each `Term`, and then a flag for each
# attention call, which is 1 if that call's temporaries are alive at the moment.
PeakCandidates = NDArray[np.float64]

# Roughly the row counts between which oneDNN's scratch space for a 16-bit matmul was seen to grow.
_MIN_SCRATCH_ROWS, _MAX_SCRATCH_ROWS = 48, 288


class Term(IntEnum):
    """What an allocation's size can be a multiple of.

    The value is the term's column in `PeakCandidates`. Profiles store those, so the order is fixed.
    A recurrent layer's scan works on *blocks* of a sequence, and carries a state from each to the
    next.
    """

    FIXED = 0  # a weight's gradient, a library's workspace
    LENGTH = 1  # a rotary table, which serves all the sequences
    LENGTH_SQUARED = 2  # a causal mask, likewise
    SEQUENCES = 3  # the padding that a causal convolution adds to each, or a varlen scan's state
    ROWS = 4  # an ordinary activation
    PAIRS = 5  # attention scores
    BLOCKS = 6  # of all the sequences together
    STATES = 7  # one before each block, and one after a sequence's last
    STATE_PAIRS = 8  # a scan over each sequence's states that is done as one matmul
    STATES_SQUARED = 9  # the mask of that scan, which serves all the sequences
    SCRATCH_ROWS = 10  # a library's scratch space, which stops growing at a few hundred rows


Terms = dict[Term, int]  # the value of each for one forward, in the order of `Term`


class Shape(NamedTuple):
    """The size of a forward whose sequences all have one length."""

    sequences: int
    length: int

    @property
    def rows(self) -> int:
        return self.sequences * self.length

    def terms(self, block_rows: int) -> Terms:
        sequences, length = self
        blocks = -(-length // block_rows)
        states = blocks + 1
        return {
            Term.FIXED: 1,
            Term.LENGTH: length,
            Term.LENGTH_SQUARED: length**2,
            Term.SEQUENCES: sequences,
            Term.ROWS: self.rows,
            Term.PAIRS: sequences * length**2,
            Term.BLOCKS: sequences * blocks,
            Term.STATES: sequences * states,
            Term.STATE_PAIRS: sequences * states**2,
            Term.STATES_SQUARED: states**2,
            Term.SCRATCH_ROWS: min(max(self.rows, _MIN_SCRATCH_ROWS), _MAX_SCRATCH_ROWS),
        }


class ProbeInfo(NamedTuple):
    """What a probe shows that does not depend on its size."""

    gradients: dict[str, int]  # the bytes of each trained parameter's gradient, by name
    hidden_width: int  # of the head's input
    hidden_dtype: str
    head_tile: Workspaces  # one tile's memory, for a head that is more than a linear layer


class Peaks(NamedTuple):
    """One child's bytes above the level at which it starts. The head is counted elsewhere."""

    forward: int  # the forward's peak
    retained: int  # what the graph holds when the forward ends, without the hidden states
    replayed_forward: int  # the forward's peak when it saves no activations
    replayed_retained: int  # what such a graph holds all the same
    backward: int  # backward's peak, activations included, if the gradients exist already
    first_backward: int  # the same, if backward has to create the gradients
    backward_alone: int  # the peak of backward's own allocations, without the activations


@dataclass(frozen=True, eq=False)
class Scaling:
    """Predicts `Peaks` at any shape, for one adapter and gradient mode of one model."""

    probed: Shape  # the larger of the two probes that this came from
    block_rows: int  # what a recurrent layer rounds a sequence up to; 1 if none is padded
    attention_calls: tuple[AttentionCallFields, ...]
    peak_candidates: tuple[PeakCandidates, ...]  # for each field of `Peaks`, in order
    info: ProbeInfo
    # For each layer that we may checkpoint, the coefficients of the part of `Peaks.retained` that
    # is allocated from that layer on. There are none under `recompute="model"`.
    retained_from_layers: tuple[tuple[float, ...], ...] = ()
    varlen: bool = False  # whether the scans take their segments end to end, without padding

    @cached_property
    def has_backward(self) -> bool:
        """Whether the forward builds a graph. It can do so with every parameter frozen, for a
        trained tensor outside the model or after `enable_input_require_grads()`."""
        return self.at(self.probed).backward_alone > 0

    def at(self, shape: Shape) -> Peaks:
        """The peaks at this shape, without attention's temporaries."""
        return self.peaks(shape.terms(self.block_rows), [0] * len(self.attention_calls))

    def peaks(self, terms: Terms, attention_bytes: Sequence[int]) -> Peaks:
        """`attention_bytes` has the temporaries of each of `attention_calls`, for this forward."""
        values = np.array([*terms.values(), *attention_bytes], np.float64)
        return Peaks(*(round((moments @ values).max()) for moments in self.peak_candidates))

    def retained_from(self, layer: int, terms: Terms) -> int:
        """The part of `Peaks.retained` that is allocated from this layer on."""
        values = np.array([*terms.values()], np.float64)
        return round(float(values @ self.retained_from_layers[layer]))

    def terms_of(self, child: Child) -> Terms:
        """The size of a child's forward. A packed tree is one sequence, except in its recurrent
        layers: a convolution pads each branch, and a scan has some of the segments in each launch.

        The launches are added up, as what they save for backward is. A forward that saves nothing
        holds the temporaries of one launch at a time, and so takes less than is predicted.
        """
        tree, block_rows = child.tree, self.block_rows
        if not tree.packed:
            return Shape(len(tree.requests), tree.longest).terms(block_rows)
        terms = Shape(1, tree.rows).terms(block_rows)
        if block_rows == 1:
            return terms
        forks = Forks.of(tree, child.chunk)
        if self.varlen:  # each segment has a state, and there are at least as many as branches
            segments = [segment for level in levels(forks) for segment in level]
            counts = Counter(-(-segment.length // block_rows) for segment in segments)
            shapes = [Shape(count, blocks * block_rows) for blocks, count in counts.items()]
            terms[Term.SEQUENCES] = len(segments)
        else:
            planned = launches(forks, block_rows)
            shapes = [Shape(len(segments), blocks * block_rows) for segments, blocks in planned]
            terms[Term.SEQUENCES] = len(forks.parents)
        scans = [shape.terms(block_rows) for shape in shapes]
        for term in (Term.BLOCKS, Term.STATES, Term.STATE_PAIRS, Term.STATES_SQUARED):
            terms[term] = sum(scan[term] for scan in scans)
        return terms


def peak_candidates_among(moments: PeakCandidates) -> PeakCandidates:
    """Drops each moment that another equals or exceeds in every term: it is never the highest."""
    moments = np.maximum(moments.round(3), 0)
    kept = []
    while len(moments):
        kept.append(moments[moments.sum(1).argmax()])
        moments = moments[(moments > kept[-1]).any(1)]
    return np.array(kept) if kept else np.zeros((1, moments.shape[1]))
