"""Compares the items of a call by their sizes, so that few have to be planned to check them all.

Memory does not fall as an item grows. So an item that is smaller in every respect than one that
fits will fit too. One that is larger than one that does not, branch for branch, will not.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property

from trainer_rank.cost.bounds import is_at_least
from trainer_rank.cost.loss_profile import signature_entry
from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.planning.batching import Queue
from trainer_rank.planning.plan import requests_to_encode
from trainer_rank.requests import Request


class _Size:
    """The sizes of one item. Two items can be compared only if they are of one `kind`."""

    def __init__(self, index: int, queue: Queue, memory: MemoryModel) -> None:
        self._queue, self._item = queue, queue.items[index]
        by_kind = defaultdict(list)
        for request in self._item:
            media_kind = request.media.content.kind if request.media else ()
            by_kind[request.adapter, signature_entry(request), media_kind].append(request)
        self.kind = sorted(by_kind)
        self.figures = _figures(self._item, queue, memory)
        if len(by_kind) > 1:  # a long request of a light kind says nothing of a heavy one
            for kind in self.kind:
                self.figures += _figures(by_kind[kind], queue, memory)
        self._has_floors = memory.loss_in_floors(self._item) is not None

    def fits_if(self, other: "_Size") -> bool:
        is_smaller = self.kind == other.kind and is_at_least(other.figures, self.figures)
        return is_smaller and not self._has_floors

    def fails_if(self, other: "_Size") -> bool:
        is_larger = self.kind == other.kind and is_at_least(self.figures, other.figures)
        if not (is_larger and other._says_all):
            return False
        return all(map(int.__ge__, self._branches, other._branches))

    @cached_property
    def _says_all(self) -> bool:
        """Whether nothing but its sizes can have made the item fail."""
        has_media = any(request.media is not None for request in self._item)
        return len(self.kind) == 1 and not self._has_floors and not has_media

    @cached_property
    def _branches(self) -> list[int]:
        trees = self._queue.cuts.trees(self._queue.prefixes, tuple(self._item))
        return sorted((rows for tree in trees for rows in tree.branch_rows()), reverse=True)


def _figures(requests: Sequence[Request], queue: Queue, memory: MemoryModel) -> tuple[int, ...]:
    """Each respect in which these requests can be larger than others of their kinds."""
    lengths = [len(request.tokens) for request in requests]
    rows = lengths[0]
    if len(requests) > 1:
        rows = sum(tree.rows for tree in queue.cuts.trees(queue.prefixes, tuple(requests)))
    outputs = [memory.plan_memory.item_output_bytes([request]) for request in requests]
    scored = sum(len(request.spec.scored) for request in requests)
    figures = [max(lengths), rows, sum(lengths), len(requests), sum(outputs), max(outputs), scored]
    if media := memory.plan_memory.media:
        extents = (media.size(request).extent for request in requests_to_encode(requests))
        for sizes in zip(*extents, strict=True):
            figures += sum(sizes), max(sizes)
    return tuple(figures)


class ItemSizes:
    """The sizes of a queue's items, each of which is worked out when it is first needed."""

    def __init__(self, queue: Queue, memory: MemoryModel) -> None:
        self._queue, self._memory = queue, memory
        self._sizes: dict[int, _Size] = {}

    def largest_of(self, indices: Iterable[int]) -> list[int]:
        """Some of these items, from the largest, such that all the others fit if these do."""
        largest: list[int] = []
        for index in self._from_the_largest(indices):
            if not any(self._sizes[index].fits_if(self._sizes[other]) for other in largest):
                largest.append(index)
        return largest

    def failing(self, indices: Collection[int], passes: Callable[[int], bool]) -> list[int]:
        """The items that do not pass a check of their memory, in the order given. The largest are
        asked first, and once one has failed the rest are bisected."""
        passed: list[_Size] = []
        failed: list[_Size] = []

        def fails(index: int) -> bool:
            size = self._sizes[index]
            if any(map(size.fits_if, passed)):
                return False
            if any(map(size.fails_if, failed)):
                return True
            has_passed = passes(index)
            (passed if has_passed else failed).append(size)
            return not has_passed

        order, failing = self._from_the_largest(indices), set[int]()
        spans = [range(len(order))]
        while spans:
            if span := spans.pop():
                place = span[len(span) // 2 if failing else 0]
                larger, smaller = range(span.start, place), range(place + 1, span.stop)
                if fails(order[place]):
                    failing.add(order[place])
                    spans += larger, smaller
                else:
                    spans += smaller, larger
        return [index for index in indices if index in failing]

    def _from_the_largest(self, indices: Iterable[int]) -> list[int]:
        indices = list(indices)
        for index in indices:
            if index not in self._sizes:
                self._sizes[index] = _Size(index, self._queue, self._memory)
        return sorted(indices, key=lambda index: self._sizes[index].figures, reverse=True)
