"""Cuts a prefix tree into segments, and batches them for a recurrent layer's scan.

A *segment* is a run of rows with no fork inside it. A scan goes through a segment from the state
in which it left the segment's parent. The requests `p q a b`, `p q a c` and `p q d` become::

    p q ─┬─ a ─┬─ b        launch 1   p q
         │     └─ c        launch 2   a
         └─ d              launch 3   b, c and d

Segments with children run level by level, and all the leaves after them. A *varlen* kernel takes
segments of any lengths end to end, so each of the `levels` is one launch, and nothing is padded.

Any other kernel takes a batch of one length, and `launches` plans those. It works on whole *blocks*
of rows, and one launch takes the same number of blocks from each of its segments. So a level has a
launch for each length, or else for each power of two if that makes fewer: segments of 5, 4 and 1
blocks take a launch of 4 blocks and one of 1. Launches therefore grow with the tree's depth and not
with its nodes, and a segment is padded only to the end of its last block.

In a batch, a segment shorter than a block may not pay for one, as when completions share their
first token by chance. It is then *folded*: each child of it scans those rows again. The folds are
those that give the fewest blocks. So a tree never takes more than its requests would apart, and
never fewer when work is added to it.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from trainer_rank.planning.chunks import Chunk
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.utils.sizes import spans

NO_PARENT = -1
# The most in one batch. Mamba-2's kernels find a block's state by a 32-bit offset, which overflows
# at 2,048 blocks in large models, and a CUDA grid's second axis ends at 65,535 segments x heads.
MAX_BATCH_BLOCKS = 512


class Forks(NamedTuple):
    """A packed layout's shape. Any row that is not in `parents` follows the row before it."""

    rows: int
    parents: Mapping[int, int]  # for the first row of each branch, its parent's or `NO_PARENT`
    exits: Set[int] = frozenset()  # the rows after which a later chunk needs the state

    @classmethod
    def of(cls, tree: PrefixTree, chunk: Chunk | None = None) -> "Forks":
        """Those of the layout that `tree` will get, if it is whole or the pieces of `chunk`."""
        order, shared, _ = tree.branching
        parents, exits, end = {}, set(), 0
        path: list[tuple[int, int]] = []  # the depth and the row at which each of its runs begins

        def last_row(depth: int) -> int:
            """The last of the path's first `depth` rows."""
            rows = (row + depth - 1 - start for start, row in reversed(path) if start < depth)
            return next(rows, NO_PARENT)

        for index, length, common in zip(order, tree.lengths[order].tolist(), shared, strict=True):
            while path and path[-1][0] >= common:
                path.pop()
            if length > common:
                parents[end] = last_row(common)
                path.append((common, end))
                end += length - common
            if chunk is not None and index == chunk.handed_on:
                exits = {last_row(position - int(chunk.starts[index])) for position in chunk.exits}
        return cls(end, parents, exits)


@dataclass(eq=False)
class Segment:
    runs: list[range]  # the rows of any ancestors that were folded into it, and then its own
    length: int
    parent: "Segment | None"
    children: list["Segment"] = field(default_factory=list)

    @property
    def last_row(self) -> int:
        return self.runs[-1][-1]


class Launch(NamedTuple):
    segments: list[Segment]
    blocks: int  # it takes the next this many from each


def levels(forks: Forks) -> list[list[Segment]]:
    """The tree's segments, in groups that each depend only on earlier groups."""
    return _levels(_segments(forks), frozenset())


def launches(forks: Forks, block_rows: int) -> list[Launch]:
    """The batches that cover the tree, in order."""
    segments = _segments(forks)
    groups = _levels(segments, _best_folds(segments, forks.exits, block_rows))
    batches = (launch for group in groups for launch in _covering(group, block_rows))
    return [part for launch in batches for part in _within_the_limit(launch)]


def _levels(segments: Sequence[Segment], folds: Set[tuple[Segment, int]]) -> list[list[Segment]]:
    depths: dict[Segment | None, int] = {None: -1}
    by_depth: defaultdict[int, list[Segment]] = defaultdict(list)
    leaves = []
    for segment in segments:
        if not segment.children:
            leaves.append(segment)
        elif (segment, segment.length) in folds:
            for child in segment.children:
                child.runs, child.parent = [*segment.runs, *child.runs], segment.parent
                child.length += segment.length
        else:
            depths[segment] = depths[segment.parent] + 1
            by_depth[depths[segment]].append(segment)
    return [*(by_depth[depth] for depth in sorted(by_depth)), leaves]


def _segments(forks: Forks) -> list[Segment]:
    """Each comes after its parent."""
    last_rows = {*forks.parents.values(), *forks.exits}
    cuts = {*forks.parents, *(row + 1 for row in last_rows), forks.rows}
    by_last_row: dict[int, Segment] = {}
    for start, stop in pairwise(sorted(cuts)):
        parent = by_last_row.get(forks.parents.get(start, start - 1))
        by_last_row[stop - 1] = Segment([range(start, stop)], stop - start, parent)
        if parent is not None:
            parent.children.append(by_last_row[stop - 1])
    return list(by_last_row.values())


def _best_folds(
    segments: Sequence[Segment], exits: Set[int], block_rows: int
) -> set[tuple[Segment, int]]:
    """The segments to fold, each with the lengths at which to: its own folded ancestors add to its
    length. Of two choices with as many blocks, folding has fewer launches."""
    lengths: dict[Segment, list[int]] = {}  # that each may come to have
    foldable: dict[Segment | None, list[int]] = {None: []}  # those at which it may be folded
    for segment in segments:
        lengths[segment] = [
            segment.length + inherited for inherited in (0, *foldable[segment.parent])
        ]
        may_fold = segment.children and segment.last_row not in exits
        foldable[segment] = [
            length for length in lengths[segment] if may_fold and length < block_rows
        ]

    folds = set()
    fewest: dict[tuple[Segment, int], int] = {}  # the blocks of a segment and all that is below it
    for segment in reversed(segments):
        below = sum(fewest[child, child.length] for child in segment.children)
        for length in lengths[segment]:
            fewest[segment, length] = -(-length // block_rows) + below
        for length in foldable[segment]:
            folded = sum(fewest[child, child.length + length] for child in segment.children)
            if folded <= fewest[segment, length]:
                fewest[segment, length] = folded
                folds.add((segment, length))
    return folds


def _covering(segments: Sequence[Segment], block_rows: int) -> list[Launch]:
    """Launches for segments of which none depends on another."""
    counts = {segment: -(-segment.length // block_rows) for segment in segments}
    lengths = sorted(set(counts.values()), reverse=True)
    bits = functools.reduce(operator.or_, lengths)
    powers = [1 << bit for bit in reversed(range(bits.bit_length())) if bits >> bit & 1]
    if len(lengths) <= len(powers):
        return [Launch([s for s in segments if counts[s] == blocks], blocks) for blocks in lengths]
    return [Launch([s for s in segments if counts[s] & blocks], blocks) for blocks in powers]


def _within_the_limit(launch: Launch) -> Iterator[Launch]:
    """Cuts a batch along its segments, and across them if even one is too long."""
    for run in spans(launch.blocks, MAX_BATCH_BLOCKS):
        blocks = run.stop - run.start
        for some in spans(len(launch.segments), MAX_BATCH_BLOCKS // blocks):
            yield Launch(launch.segments[some], blocks)
