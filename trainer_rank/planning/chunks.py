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

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise, zip_longest
from operator import attrgetter
from typing import NamedTuple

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
    form: Hashable  # equal for chunks whose pieces differ only in their ids and their `starts`
    starts: Ints  # the position at which each piece starts in its request
    # For each piece, the request that gets its outputs. None for a piece that has none to give.
    owners: tuple[Request | None, ...]
    parent: "Chunk | None"  # the chunk that has the last row of its path
    most_rows_before: int = 0  # in any one of the earlier chunks
    handed_on: int = 0  # the piece that later chunks go on from, if there are any exits
    exits: list[int] = field(default_factory=list)  # ascending

    @property
    def path_length(self) -> int:
        return self.starts.item(0)

    @property
    def first_handed_on(self) -> int:
        return self.starts.item(self.handed_on)

    def form_in_place(self, widest_window: int) -> Hashable:
        """Its `form`, and all about its place that the memory of its own passes depends on. It
        reads its path one chunk at a time, so a path that is longer than any chunk or window is
        like any other. Most of a long request's chunks are thus alike."""
        starts, most_rows = self.starts.tolist(), max(self.pieces.rows, self.most_rows_before)
        return (
            self.form,
            most_rows,
            min(starts[0], max(most_rows, widest_window)),
            len(set(starts)),
            0 in starts,
            self.handed_on,
            *[position - starts[self.handed_on] for position in self.exits],
        )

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
        start = self.first_handed_on
        return range(max(start, self.exits[0] + 1 - window) if window else start, self.exits[-1])


def cut_into_chunks(
    tree: PrefixTree, max_rows: int, *, keeps_media_whole: bool = False
) -> list[Chunk]:
    return Cutter(tree, keeps_media_whole).chunks(max_rows)


def last_readers(chunks: Sequence[Chunk], window: int | None) -> dict[Chunk, Chunk]:
    """For each chunk, the last that may read its state through this window, or else itself."""
    readers = {chunk: chunk for chunk in chunks}
    if window:
        for chunk in chunks:
            readers.update((ancestor, chunk) for ancestor, _ in chunk.path(window))
        return readers
    path: list[Chunk] = []  # walking every chunk's own would take quadratic time
    for chunk, following in zip_longest(chunks, chunks[1:]):
        still_read = following.path_length if following else 0  # the earlier chunks' positions
        if chunk.exits:
            still_read = chunk.first_handed_on
        while path and path[-1].first_handed_on >= still_read:
            readers[path.pop()] = chunk
        if chunk.exits:
            path.append(chunk)
    return readers


class _Span(NamedTuple):
    """The positions that one request has in a chunk."""

    place: int  # of the request, in the order of the layout
    start: int
    stop: int
    shared: int  # how many of them the span before it has too


class _Pieces:
    """Makes the pieces of one tree's requests, each once."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._wholes = requests
        self._made: dict[tuple[int, ...], Request] = {}
        self._forms: dict[tuple[int, ...], Hashable] = {}

    def owner(self, span: _Span) -> Request | None:
        whole = self._wholes[span.place]
        return whole if span.stop > max(span.start, whole.spec.first_needed) else None

    def form(self, span: _Span) -> Hashable:
        place, start, stop = key = span[:3]
        if key not in self._forms:
            whole = self._wholes[place]
            if whole.media is not None:  # what those take depends on where they are
                self._forms[key] = whole, start, stop
            elif self.owner(span):
                self._forms[key] = whole.spec.form_between(start, stop)
            else:
                self._forms[key] = stop - start
        return self._forms[key]

    def request(self, span: _Span) -> Request:
        place, start, stop = key = span[:3]
        if key not in self._made:
            whole, has_outputs = self._wholes[place], self.owner(span)
            spec = whole.spec.between(start, stop) if has_outputs else OutputSpec(stop - start)
            self._made[key] = whole.with_part(whole.tokens[start:stop], spec)
        return self._made[key]


class _TreeLike(PrefixTree):
    """A chunk's tree that has the form of an earlier one, and takes its figures from that. A search
    throws most chunks away, so the requests are made only if they are asked for."""

    _FIGURES = "shared", "packed", "key", "lengths", "rows", "pairs", "projected_rows"
    _pieces: _Pieces
    _spans: Sequence[_Span]

    def __init__(self, like: PrefixTree, pieces: _Pieces, spans: Sequence[_Span]) -> None:
        figures = zip(self._FIGURES, attrgetter(*self._FIGURES)(like), strict=True)
        vars(self).update(figures, _pieces=pieces, _spans=spans)

    @cached_property
    def requests(self) -> tuple[Request, ...]:
        return tuple(map(self._pieces.request, self._spans))


class Cutter:
    """Cuts one tree, to as many sizes as a search tries. It makes each cut once.

    It keeps the tree's requests in the order of its layout, and the rows that each of them adds.
    """

    def __init__(self, tree: PrefixTree, keeps_media_whole: bool) -> None:
        order, self._shared, _ = tree.branching
        self._tree, self._requests = tree, [tree.requests[index] for index in order]
        self._keeps_media_whole = keeps_media_whole
        self._lengths: list[int] = tree.lengths[order].tolist()
        self._stops = list(accumulate(tree.branch_rows()))
        self._first_needed = [request.spec.first_needed for request in self._requests]
        self._arrays = np.array([self._shared, self._first_needed])
        self._cuts: dict[int, list[Chunk]] = {}
        self._pieces = _Pieces(self._requests)
        self._first_of_form: dict[Hashable, PrefixTree] = {}

    def chunks(self, max_rows: int) -> list[Chunk]:
        """Chunks of `max_rows`. The first has what is left over, because the last is the one that
        may keep its activations. To keep an image whole, a chunk is shorter, or is that image."""
        if max_rows not in self._cuts:
            self._cuts[max_rows] = self._cut(max_rows)
        return self._cuts[max_rows]

    def last_chunk(self, max_rows: int) -> Chunk:
        """The last of `chunks`, without the others. It can be estimated, but cannot run."""
        stop = self._tree.rows
        return self._chunk(1, self._first_row(stop, max_rows), stop, None)[0]

    def _cut(self, max_rows: int) -> list[Chunk]:
        cuts = [self._tree.rows]
        while cuts[-1]:
            cuts.append(self._first_row(cuts[-1], max_rows))
        chunks: list[Chunk] = []
        path: list[Chunk] = []  # of the chunk that is made next
        for first, stop in pairwise(reversed(cuts)):
            chunk, last_piece = self._chunk(len(chunks), first, stop, path[-1] if path else None)
            if chunks:
                chunk.most_rows_before = max(chunks[-1].most_rows_before, chunks[-1].pieces.rows)
            _add_exits(path, chunk.starts)
            chunks.append(chunk)
            if not chunk.is_last:
                entry = self._position(stop)
                while path and path[-1].first_handed_on >= entry:
                    path.pop()
                # In depth-first order, a row's parent is the row before it, or an ancestor of that.
                if chunk.starts.item(last_piece) < entry:
                    chunk.handed_on, chunk.exits = last_piece, [entry]
                    path.append(chunk)
        return chunks

    def _first_row(self, stop: int, max_rows: int) -> int:
        """Where the chunk begins that ends before the row `stop`."""
        row = max(0, stop - max_rows)
        media = self._requests[self._adder(row)].media if self._keeps_media_whole else None
        for block in media.blocks if media else ():
            if block.start < (position := self._position(row)) < block.stop:
                after = row + block.stop - position
                return after if after < stop else row + block.start - position
        return row

    def _chunk(self, index: int, first: int, stop: int, parent: Chunk | None) -> tuple[Chunk, int]:
        """The chunk of these rows, and the piece that adds the last of them."""
        spans = list(self._adding_spans(first, stop))
        last_piece = len(spans) - 1
        spans += self._following_spans(spans[-1])
        _, starts, _, shared = zip(*spans, strict=True)
        form = self._tree.key, shared, *map(self._pieces.form, spans)
        pieces: PrefixTree
        if like := self._first_of_form.get(form):
            pieces = _TreeLike(like, self._pieces, spans)
        else:
            requests = tuple(map(self._pieces.request, spans))
            pieces = self._first_of_form[form] = PrefixTree(requests, np.array(shared), packed=True)
        chunk = Chunk(
            whole=self._tree,
            index=index,
            is_last=stop == self._tree.rows,
            pieces=pieces,
            form=form,
            starts=np.array(starts),
            owners=tuple(map(self._pieces.owner, spans)),
            parent=parent,
        )
        return chunk, last_piece

    def _adding_spans(self, first: int, stop: int) -> Iterator[_Span]:
        """The spans from the request that adds the first row to the one that adds the last. Two
        requests share the least of what each neighbouring pair between them shares."""
        low, high = self._adder(first), self._adder(stop - 1)
        start, common = self._position(first), 0
        for place in range(low, high + 1):
            length, shared = self._lengths[place], self._shared[place]
            start, common = min(start, shared) if place > low else start, min(common, shared)
            end = length if place < high else self._position(stop - 1) + 1
            if length > shared or end > max(start, self._first_needed[place]):
                yield _Span(place, start, end, max(0, min(common, end) - start))
                common = end

    def _following_spans(self, last: _Span) -> Iterator[_Span]:
        """The spans of the later requests that have outputs among the rows of this one."""
        after, start = last.place + 1, last.start
        if after == len(self._shared) or self._shared[after] <= start:
            return
        shared, first_needed = self._arrays[:, after:]
        stops = np.minimum(np.minimum.accumulate(shared), last.stop)
        chosen = np.flatnonzero(stops > np.maximum(start, first_needed))
        for place, stop in zip(chosen.tolist(), stops[chosen].tolist(), strict=True):
            yield _Span(after + place, start, stop, stop - start)

    def _position(self, row: int) -> int:
        adder = self._adder(row)
        return self._lengths[adder] - (self._stops[adder] - row)

    def _adder(self, row: int) -> int:
        """The request that adds this row to the tree."""
        return bisect_right(self._stops, row)


def _add_exits(path: list[Chunk], starts: Ints) -> None:
    ancestors = reversed(path)
    ancestor = next(ancestors, None)
    for start in sorted(set(starts.tolist()) - {0}, reverse=True):
        while ancestor is not None and ancestor.first_handed_on >= start:
            ancestor = next(ancestors, None)
        assert ancestor is not None
        place = bisect_left(ancestor.exits, start)
        if start not in ancestor.exits[place : place + 1]:
            ancestor.exits.insert(place, start)
