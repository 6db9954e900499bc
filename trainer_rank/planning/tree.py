"""Prefix trees: the requests of one forward, and the tokens that they have in common.

Sorted by their tokens, requests are the leaves of their prefix tree in depth-first order. That
order, and what each request shares with the one before it, is therefore the whole tree.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from trainer_rank.requests import Ints, Request

# A cut must take at least 1/4 as many rows off the larger part as the most even cut would.
_LEAST_GAIN = 4


@dataclass(frozen=True)
class PackingOptions:
    """How requests may be put together in a child."""

    packed: bool  # as one sequence with tree attention, or else as a right-padded batch
    share_prefixes: bool = True
    max_child_tokens: int | None = None
    # Past this length the model's RoPE depends on the longest request in the child, so a longer
    # request goes only with others of its own length.
    rope_length_limit: int | None = None
    keeps_media_whole: bool = False  # no chunk ends inside an image, whose rows attend both ways


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """The requests of one child, and the tokens that they have in common.

    For `[a b c]`, `[a b d]` and `[e]`, `shared` is `[0, 2, 0]` and the model computes 5 rows.
    Padded requests share nothing, and are in order of length.
    """

    requests: tuple[Request, ...]
    shared: Ints  # the leading tokens that each request takes from the one before it
    packed: bool

    @cached_property
    def lengths(self) -> Ints:
        return np.array([len(request.tokens) for request in self.requests])

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max())

    @cached_property
    def rows(self) -> int:
        """The rows that the model computes."""
        if self.packed:
            return int((self.lengths - self.shared).sum())
        return len(self.requests) * self.longest

    @cached_property
    def pairs(self) -> int:
        """How many keys the rows attend to, all together."""
        if self.packed:
            return int((self.lengths - self.shared) @ (self.lengths + self.shared + 1)) // 2
        return self.rows * (self.longest + 1) // 2

    @cached_property
    def projected_rows(self) -> int:
        """At most how many rows the head projects onto the vocabulary."""
        projected = sum(request.spec.projected_bits.bit_count() for request in self.requests)
        return min(self.rows, projected)

    @cached_property
    def has_media(self) -> bool:
        return any(request.media is not None for request in self.requests)

    @cached_property
    def key(self) -> tuple[str, bool]:
        """The adapter that its requests all run with, and whether they have gradients."""
        return self.requests[0].adapter, self.requests[0].grad

    @property
    def grad(self) -> bool:
        return self.key[1]

    @cached_property
    def branching(self) -> "Branching":
        """The order in which the tree is laid out. It is found by walking up from the leaves, and
        joining the subtrees that part at one depth."""
        if len(self.requests) == 1:
            return Branching([0], [0], [])
        forks = []
        open_forks: list[tuple[int, list[_Subtree]]] = []
        following = [*self.shared[1:].tolist(), -1]
        for index, (length, shared) in enumerate(
            zip(self.lengths.tolist(), following, strict=True)
        ):
            subtree = _Subtree(length, length, [index], [])
            while open_forks and open_forks[-1][0] > shared:
                depth, parts = open_forks.pop()
                subtree = _join([*parts, subtree], depth)
                if depth and subtree.rows > subtree.longest:
                    forks.append((depth, subtree.rows - subtree.longest))
            if not open_forks or open_forks[-1][0] < shared:
                open_forks.append((shared, []))
            open_forks[-1][1].append(subtree)
        return Branching(subtree.order, [0, *subtree.shared], forks)

    def halves(self) -> tuple["PrefixTree", ...]:
        """Two balanced trees, cut where little is shared. A single request stays whole."""
        count = len(self.requests)
        if count == 1:
            return (self,)
        if self.packed:
            left = np.cumsum(self.lengths - self.shared)[:-1]
            right = self.rows - left + self.shared[1:]
        else:  # padded requests are in order of length
            left = np.arange(1, count) * self.lengths[:-1]
            right = np.arange(count - 1, 0, -1) * self.longest
        larger = np.maximum(left, right)
        cut = 1 + int(np.argmin(larger + self.shared[1:]))
        # Along a conversation least is shared at the first turn, and a cut there gains nothing.
        if _LEAST_GAIN * (self.rows - larger[cut - 1]) < self.rows - larger.min():
            cut = 1 + int(np.argmin(larger))
        return self._part(slice(cut)), self._part(slice(cut, None))

    def pieces(self, max_rows: int) -> list["PrefixTree"]:
        """Cuts the tree into the fewest pieces of at most `max_rows`, or of one request."""
        starts, rows = [0], 0
        for index, (length, shared) in enumerate(
            zip(self.lengths.tolist(), self.shared.tolist(), strict=True)
        ):
            # Padded requests are in order of length.
            rows = rows + length - shared if self.packed else (index + 1 - starts[-1]) * length
            if rows > max_rows and index > starts[-1]:
                starts.append(index)
                rows = length
        return [self._part(slice(*span)) for span in pairwise([*starts, len(self.requests)])]

    def branch_rows(self) -> list[int]:
        """The rows that each request adds to those before it in the layout."""
        order, shared, _ = self.branching
        return list(map(int.__sub__, self.lengths[order].tolist(), shared))

    def longest_alone(self) -> "PrefixTree":
        place = int(self.lengths.argmax())
        return self._part(slice(place, place + 1))

    def _part(self, span: slice) -> "PrefixTree":
        shared = self.shared[span].copy()
        shared[0] = 0
        return PrefixTree(self.requests[span], shared, self.packed)


class Branching(NamedTuple):
    """A tree's layout, with the longest branch first at every fork.

    The longest request is then one run of rows. With any other order, adding a request could
    shrink the largest attention block, and memory would fall as work is added.
    """

    order: list[int]  # of the tree's requests, depth-first
    shared: list[int]  # with the request before, in that order
    forks: list[tuple[int, int]]  # the depth of each, and its rows off the longest branch


@dataclass(slots=True)
class _Subtree:
    longest: int
    rows: int  # from the root
    order: list[int]
    shared: list[int]  # between neighbours


def _join(parts: list[_Subtree], depth: int) -> _Subtree:
    first, *others = sorted(parts, key=attrgetter("longest"), reverse=True)
    for part in others:
        first.order.extend(part.order)
        first.shared.extend((depth, *part.shared))
        first.rows += part.rows - depth
    return first


class PrefixIndex:
    """Gives the prefix tree of any subset of a call's requests, without comparing tokens again.

    The requests are sorted once, and the prefix that each has in common with the next is measured.
    Planning tries many subsets, and each then costs time in its requests and not in their tokens.
    """

    def __init__(self, requests: Iterable[Request], packing: PackingOptions) -> None:
        self.packing, requests = packing, list(requests)
        if not packing.packed:
            self._sorted = sorted(requests, key=lambda request: len(request.tokens))
        elif packing.share_prefixes:
            width = ">u8" if any(request.media for request in requests) else ">u4"
            self._sorted = sorted(requests, key=lambda r: r.keys.astype(width).tobytes())
        else:
            self._sorted = requests
        self._positions = {request: place for place, request in enumerate(self._sorted)}
        self._shared_with_next = np.zeros(len(self._sorted), np.int64)
        if packing.packed and packing.share_prefixes:
            self._shared_with_next[:-1] = [
                _common_length(a.keys, b.keys) for a, b in pairwise(self._sorted)
            ]

    def position(self, request: Request) -> int:
        """The place of `request` in the sorted order."""
        return self._positions[request]

    def trees(self, requests: Iterable[Request]) -> list[PrefixTree]:
        """The fewest trees for `requests`: one for each set that can go through one forward."""
        limit = self.packing.rope_length_limit
        groups: dict[tuple[str, bool, int], list[int]] = {}
        for request in requests:
            length = len(request.tokens)
            own_length = length if limit is not None and length > limit else 0
            groups.setdefault((request.adapter, request.grad, own_length), []).append(
                self.position(request)
            )
        return [self._tree(sorted(groups[key])) for key in sorted(groups)]

    def _tree(self, positions: Sequence[int]) -> PrefixTree:
        # Two sorted sequences share the least of what each neighbouring pair between them shares.
        shared = np.minimum.reduceat(self._shared_with_next[: positions[-1] + 1], positions)
        requests = tuple(self._sorted[rank] for rank in positions)
        return PrefixTree(requests, np.concatenate([[0], shared[:-1]]), self.packing.packed)


def _common_length(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length
