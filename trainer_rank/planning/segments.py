"""Cuts a prefix tree into segments, and batches them for a recurrent layer's scan.

A *segment* is a run of rows with no fork inside it. A scan goes through a segment from the state
in which it left the segment's parent. The requests `p q a b`, `p q a c` and `p q d` become::

    p q ─┬─ a ─┬─ b        launch 1   p q
         │     └─ c        launch 2   a
         └─ d              launch 3   b, c and d

Segments with children run level by level, and all the leaves after them. A kernel works on whole
*blocks* of rows, and one launch takes the same number of blocks from each of its segments. So a
level has a launch for each length, or else for each power of two if that makes fewer: segments of
5, 4 and 1 blocks take a launch of 4 blocks and one of 1. Launches therefore grow with the tree's
depth and not with its nodes, and a segment is padded only to the end of its last block.

A very short segment does not pay for a launch, as when completions share their first token by
chance. If its children have room in their padding, it is *folded*: each scans its rows again.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from trainer_rank.planning.chunks import Chunk
from trainer_rank.planning.tree import PrefixTree

NO_PARENT = -1

# A segment may be folded if it fills less than this fraction of a block.
_FOLDED_FRACTION = 0.25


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

    def blocks(self, block_rows: int, more_rows: int = 0) -> int:
        return -(-(self.length + more_rows) // block_rows)


class Launch(NamedTuple):
    segments: list[Segment]
    blocks: int  # it takes the next this many from each


def launches(forks: Forks, block_rows: int, *, fold: bool = True) -> list[Launch]:
    """The calls of a scan that cover the tree, in order. Folding never adds to their blocks."""
    depths: dict[Segment | None, int] = {None: -1}
    levels: defaultdict[int, list[Segment]] = defaultdict(list)
    leaves = []
    for segment in _segments(forks):
        if not segment.children:
            leaves.append(segment)
        elif fold and segment.last_row not in forks.exits and _can_fold(segment, block_rows):
            for child in segment.children:
                child.runs, child.parent = [*segment.runs, *child.runs], segment.parent
                child.length += segment.length
        else:
            depths[segment] = depths[segment.parent] + 1
            levels[depths[segment]].append(segment)
    groups = [*(levels[depth] for depth in sorted(levels)), leaves]
    return [launch for group in groups for launch in _covering(group, block_rows)]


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


def _can_fold(segment: Segment, block_rows: int) -> bool:
    """Its own block is saved, so one child may gain a block."""
    gains = (
        child.blocks(block_rows, segment.length) - child.blocks(block_rows)
        for child in segment.children
    )
    return segment.length < _FOLDED_FRACTION * block_rows and sum(gains) <= 1


def _covering(segments: Sequence[Segment], block_rows: int) -> list[Launch]:
    """Launches for segments of which none depends on another."""
    counts = {segment: segment.blocks(block_rows) for segment in segments}
    lengths = sorted(set(counts.values()), reverse=True)
    bits = functools.reduce(operator.or_, lengths)
    powers = [1 << bit for bit in reversed(range(bits.bit_length())) if bits >> bit & 1]
    if len(lengths) <= len(powers):
        return [Launch([one for one in segments if counts[one] == n], n) for n in lengths]
    return [Launch([one for one in segments if counts[one] & n], n) for n in powers]
