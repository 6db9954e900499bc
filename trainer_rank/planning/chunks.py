"""Cuts a prefix tree into chunks, each of which is computed from the state of earlier ones.

This module only cuts, to a size that it is given. `item.py` chooses the size.

The tree's rows are in depth-first order, and a chunk is a run of them. In chunks of three, the
requests `a b c d e` and `a b f` become::

    chunk      0       1
    row        a b c | d e f
    position   0 1 2 | 3 4 2

The part of a request that lies in a chunk is a *piece*. Chunk 1 has the pieces `d e`, which starts
at position 3, and `f`, which starts at 2. The depth-first order makes the rest simple:

- All that a chunk's rows see outside it lies on one *path*, the ancestors of its first row. A piece
  that starts at position `p` sees the first `p` rows of that path.
- All that later chunks see of a chunk is one run of positions in one piece. That is what it *hands
  on*. Its *exits* are the positions at which later pieces start from that run: here 2 and 3.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Ints, OutputSpec, Request


@dataclass(eq=False)
class Chunk:
    """One run of a tree's rows, and its place among the others."""

    whole: PrefixTree
    index: int
    is_last: bool
    pieces: PrefixTree  # as requests of their own, with the outputs of their positions
    starts: Ints  # the position at which each piece starts in its request
    # For each piece, the request that gets its outputs. None for a piece that has none to give.
    owners: tuple[Request | None, ...]
    parent: "Chunk | None"  # the chunk that has the last row of its path
    most_rows_before: int = 0  # in any one of the earlier chunks
    handed_on: int = 0  # the piece that later chunks go on from, if there are any exits
    exits: list[int] = field(default_factory=list)  # ascending

    @property
    def path_length(self) -> int:
        return int(self.starts[0])

    def path(self, window: int | None = None) -> Iterator[tuple["Chunk", int]]:
        """The chunks that its path runs through, and the position before which it leaves each. They
        come nearest first, and as far back as a layer with this window can see."""
        chunk, stop = self.parent, self.path_length
        unseen = int(self.starts[self.starts > 0].min()) + 1 - window if window and stop else 0
        while chunk is not None and stop > unseen:
            start = chunk.kept().start
            if start < stop:  # or the path has left this chunk's branch before it
                yield chunk, stop
            chunk, stop = chunk.parent, min(start, stop)

    def kept(self, window: int | None = None) -> range:
        """The positions whose keys later chunks read, in a layer with this window."""
        if not self.exits:
            return range(0)
        start = int(self.starts[self.handed_on])
        return range(max(start, self.exits[0] + 1 - window) if window else start, self.exits[-1])


def cut_into_chunks(
    tree: PrefixTree, max_rows: int, *, keeps_media_whole: bool = False
) -> list[Chunk]:
    """Chunks of `max_rows`. The first has what is left over, because the last is the one that may
    keep its activations. To keep an image whole, a chunk is shorter, or else is that image."""
    rows, cuts = _Rows(tree), [tree.rows]
    while cuts[-1]:
        first = max(0, cuts[-1] - max_rows)
        if keeps_media_whole and (block := rows.block_around(first)):
            first = block.stop if block.stop < cuts[-1] else block.start
        cuts.append(first)
    chunks: list[Chunk] = []
    path: list[Chunk] = []  # of the chunk that is made next
    for first, stop in pairwise(reversed(cuts)):
        chunk = rows.chunk(len(chunks), first, stop, path[-1] if path else None)
        if chunks:
            chunk.most_rows_before = max(chunks[-1].most_rows_before, chunks[-1].pieces.rows)
        _add_exits(path, chunk.starts)
        chunks.append(chunk)
        if stop < tree.rows:
            entry = rows.position(stop)
            while path and path[-1].kept().start >= entry:
                path.pop()
            if (piece := _piece_before(chunk, entry)) is not None:
                chunk.handed_on, chunk.exits = piece, [entry]
                path.append(chunk)
    return chunks


def last_readers(chunks: Sequence[Chunk], window: int | None) -> dict[Chunk, Chunk]:
    """For each chunk, the last that may read its state through this window, or else itself."""
    readers = {chunk: chunk for chunk in chunks}
    if window:
        for chunk in chunks:
            readers.update((ancestor, chunk) for ancestor, _ in chunk.path(window))
        return readers
    for chunk in reversed(chunks):  # walking every path would take quadratic time
        if chunk.parent is not None and readers[chunk.parent] is chunk.parent:
            readers[chunk.parent] = readers[chunk]
    return readers


def _piece_before(chunk: Chunk, position: int) -> int | None:
    """The piece that has the parent of the row after `chunk`, which is at this position.

    In depth-first order, a row's parent is an ancestor of the row before it, or that row itself.
    """
    ends = np.cumsum(chunk.pieces.lengths - chunk.pieces.shared)
    last = int(np.searchsorted(ends, chunk.pieces.rows))
    return last if chunk.starts[last] < position else None


def _add_exits(path: list[Chunk], starts: Ints) -> None:
    ancestors = reversed(path)
    ancestor = next(ancestors, None)
    for start in np.unique(starts[starts > 0])[::-1].tolist():
        while ancestor is not None and ancestor.kept().start >= start:
            ancestor = next(ancestors, None)
        assert ancestor is not None
        ancestor.exits = sorted({*ancestor.exits, start})


class _Rows:
    """A tree's requests in the order of its layout, and the rows that each of them adds."""

    def __init__(self, tree: PrefixTree) -> None:
        order, shared, _ = tree.branching
        self._tree, self._requests = tree, [tree.requests[index] for index in order]
        self._shared, self._lengths = np.array(shared), tree.lengths[order]
        self._stops = np.cumsum(self._lengths - self._shared)
        self._first_needed = np.array([request.spec.first_needed for request in self._requests])

    def position(self, row: int) -> int:
        adder = self._adder(row)
        return int(self._lengths[adder] - (self._stops[adder] - row))

    def block_around(self, row: int) -> range | None:
        """The rows of the placeholders that a cut before this row would part, if it would."""
        media, position = self._requests[self._adder(row)].media, self.position(row)
        for block in media.blocks if media else ():
            if block.start < position < block.stop:
                return range(row + block.start - position, row + block.stop - position)
        return None

    def chunk(self, index: int, first: int, stop: int, parent: Chunk | None) -> Chunk:
        low, high = self._adder(first), self._adder(stop - 1)
        # From the request that adds a row onwards, each has as much of that row's path as all of
        # the requests in between do.
        starts = np.minimum.accumulate([self.position(first), *self._shared[low + 1 :]])
        beyond = np.minimum.accumulate([self.position(stop - 1) + 1, *self._shared[high + 1 :]])
        stops = np.concatenate([self._lengths[low:high], beyond])
        has_outputs = stops > np.maximum(starts, self._first_needed[low:])
        adds_rows = np.zeros_like(has_outputs)
        adds_rows[: high + 1 - low] = (self._lengths > self._shared)[low : high + 1]
        chosen = np.flatnonzero(has_outputs | adds_rows)

        # Two pieces share the least of what each neighbouring pair between them shares.
        with_next = np.append(self._shared[low + 1 :], 0)
        common = np.minimum.reduceat(with_next[: chosen[-1] + 1], chosen)[:-1]
        starts, stops, has_outputs = starts[chosen], stops[chosen], has_outputs[chosen]
        common = np.minimum(common, np.minimum(stops[1:], stops[:-1]))
        shared = np.concatenate([[0], np.maximum(0, common - starts[1:])])

        requests = [self._requests[low + place] for place in chosen.tolist()]
        pieces = map(_piece, requests, starts.tolist(), stops.tolist(), has_outputs.tolist())
        owners = (
            request if has else None for request, has in zip(requests, has_outputs, strict=True)
        )
        return Chunk(
            whole=self._tree,
            index=index,
            is_last=stop == self._tree.rows,
            pieces=PrefixTree(tuple(pieces), shared, packed=True),
            starts=starts,
            owners=tuple(owners),
            parent=parent,
        )

    def _adder(self, row: int) -> int:
        """The request that adds this row to the tree."""
        return int(np.searchsorted(self._stops, row, side="right"))


def _piece(request: Request, start: int, stop: int, has_outputs: bool) -> Request:
    spec = request.spec.between(start, stop) if has_outputs else OutputSpec(stop - start)
    return replace(request, tokens=request.tokens[start:stop], spec=spec)
