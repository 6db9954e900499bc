"""The size of a child's forward, in the terms that its memory grows with."""

from collections import Counter
from dataclasses import dataclass, field

from trainer_rank.cost.scaling import Shape, Sized, Term
from trainer_rank.planning.chunks import Chunk
from trainer_rank.planning.plan import Child
from trainer_rank.planning.segments import Forks, launches, levels
from trainer_rank.planning.tree import PrefixTree


def shape_of(child: Child) -> Sized:
    tree = child.tree
    if not tree.packed:
        return Shape(len(tree.requests), tree.longest)
    return _TreeShape(tree, child.chunk)


@dataclass(frozen=True, eq=False)
class _TreeShape:
    """A packed child is one sequence, except in its recurrent layers. There, a convolution pads
    each branch, and a scan has some of the segments in each launch.

    The launches are added up, as what they save for backward is. A forward that saves nothing holds
    the temporaries of one launch at a time, and so takes less than is predicted.
    """

    tree: PrefixTree
    chunk: Chunk | None
    _terms: dict[tuple[int, bool], dict[Term, int]] = field(default_factory=dict, init=False)

    def terms(self, chunk_rows: int, varlen: bool = False) -> dict[Term, int]:
        key = chunk_rows, varlen
        if key not in self._terms:
            terms = Shape(1, self.tree.rows).terms(chunk_rows)
            self._terms[key] = terms | (self._scans(chunk_rows, varlen) if chunk_rows > 1 else {})
        return self._terms[key]

    def _scans(self, block_rows: int, varlen: bool) -> dict[Term, int]:
        forks = Forks.of(self.tree, self.chunk)
        if varlen:  # each segment has a state, and there are at least as many as branches
            blocks = [-(-one.length // block_rows) for level in levels(forks) for one in level]
            shapes = [Shape(count, n * block_rows) for n, count in Counter(blocks).items()]
            sequences = len(blocks)
        else:
            planned = launches(forks, block_rows)
            shapes = [Shape(len(segments), n * block_rows) for segments, n in planned]
            sequences = len(forks.parents)
        each = [shape.terms(block_rows) for shape in shapes]
        in_scans = Term.CHUNKS, Term.STATES, Term.STATE_PAIRS, Term.STATES_SQUARED
        terms = {term: sum(one[term] for one in each) for term in in_scans}
        return terms | {Term.SEQUENCES: sequences}
