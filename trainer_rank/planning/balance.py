"""Plans across ranks: which rank gets which items, and which forwards they must make together.

Every rank works both out for itself. They therefore depend on nothing but what all ranks know, and
use only whole numbers.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainer_rank.planning.batching import Items, Queue, QueueWork, order_items
from trainer_rank.planning.plan import Child, ForwardKey, TimeModel
from trainer_rank.planning.tree import PackingOptions, PrefixIndex, PrefixTree
from trainer_rank.requests import Ints, OutputSpec, Request

# Neighbours stay on one rank if their common prefix saves 1/8 of the smaller one's work.
_WORTH_KEEPING = 8
# A prefix group takes at most 1, 1/2, ... of a rank's work. Smaller ones balance better.
_GROUP_DIVISORS = (1, 2, 4, 8)
# How far above the mean the busiest rank may be before smaller groups, or swaps, are tried.
_REGROUP_PERCENT, _SWAP_PERCENT = 102, 101
_SWAPS_PER_RANK = 4


class _PrefixGroup(NamedTuple):
    """Items that go to one rank together."""

    work: int
    items: list[int]


def assign_to_ranks(
    items: Items, ranks: int, share_prefixes: bool, time: TimeModel
) -> list[list[int]]:
    """Each rank's item indices, chosen for the least work on the busiest rank.

    Items with a common prefix or the same media stay together where that helps. Empty items go to a
    rank that has requests, because that rank has a loss to take.
    """
    requests = (request for item in items for request in item)
    prefixes = PrefixIndex(requests, PackingOptions(True, share_prefixes))
    order = [index for index in order_items(items, prefixes) if items[index]]
    work = QueueWork(Queue(order, items, prefixes), time)
    alone = [work.alone(place) for place in range(len(order))]
    saved = [work.shared(place) for place in range(len(order))]
    # Neighbours with the same media also save an encoding, which may be most of their work.
    media = [{r.encoding_key for r in items[index] if r.media is not None} for index in order]
    related = [
        i > 0
        and (
            _WORTH_KEEPING * saved[i] >= min(alone[i - 1], alone[i])
            or not media[i].isdisjoint(media[i - 1])
        )
        for i in range(len(order))
    ]
    mean = (sum(alone) - sum(saved)) // ranks
    tried = []
    for divisor in _GROUP_DIVISORS:
        groups = _prefix_groups(order, alone, saved, related, mean // divisor)
        busiest_work, assignment = _assign(groups, ranks)
        tried.append((busiest_work, assignment))
        if 100 * busiest_work <= _REGROUP_PERCENT * mean or len(groups) == len(order):
            break
    _, assignment = min(tried, key=lambda pair: pair[0])
    with_requests = next(filter(None, assignment), assignment[0])
    with_requests.extend(index for index, item in enumerate(items) if not item)
    return [sorted(indices) for indices in assignment]


def _prefix_groups(
    order: list[int], alone: list[int], saved: list[int], related: list[bool], max_work: int
) -> list[_PrefixGroup]:
    groups: list[_PrefixGroup] = []
    for i, index in enumerate(order):
        added = alone[i] - saved[i]
        if related[i] and groups[-1].work + added <= max_work:
            groups[-1].items.append(index)
            groups[-1] = groups[-1]._replace(work=groups[-1].work + added)
        else:
            groups.append(_PrefixGroup(alone[i], [index]))
    return groups


def _assign(groups: list[_PrefixGroup], ranks: int) -> tuple[int, list[list[int]]]:
    """Gives each group, largest first, to the rank that has least, and then improves on that by
    swaps. Returns the busiest rank's work, and each rank's items."""
    assigned: list[list[_PrefixGroup]] = [[] for _ in range(ranks)]
    heap = [(0, rank) for rank in range(ranks)]
    for group in sorted(groups, reverse=True):
        load, rank = heap[0]
        assigned[rank].append(group)
        heapq.heapreplace(heap, (load + group.work, rank))
    loads = [sum(group.work for group in own) for own in assigned]
    for _ in range(_SWAPS_PER_RANK * ranks):
        if 100 * ranks * max(loads) <= _SWAP_PERCENT * sum(loads) or not _swap(assigned, loads):
            break
    return max(loads), [[index for group in own for index in group.items] for own in assigned]


def _swap(assigned: list[list[_PrefixGroup]], loads: list[int]) -> bool:
    """Swaps a group of the busiest rank for a smaller one of another rank, if that leaves both
    with less than the busiest had. Returns whether it found such a pair."""
    busiest = loads.index(max(loads))
    swaps = []
    for i, given in enumerate(assigned[busiest]):
        for rank, own in enumerate(assigned):
            for j, taken in enumerate(own):
                moved = given.work - taken.work
                if 0 < moved < loads[busiest] - loads[rank]:
                    higher_load = max(loads[busiest] - moved, loads[rank] + moved)
                    swaps.append((higher_load, moved, rank, i, j))
    if not swaps:
        return False
    _, moved, rank, i, j = min(swaps)
    assigned[busiest][i], assigned[rank][j] = assigned[rank][j], assigned[busiest][i]
    loads[busiest] -= moved
    loads[rank] += moved
    return True


# What a rank tells the others of its plan: each child's adapter, gradient mode and replay.
Outline = Sequence[tuple[str, bool, bool]]


@dataclass(frozen=True, eq=False)
class AlignedForward:
    """One forward that all ranks make together, with one adapter and one gradient mode."""

    own: Child | None  # None if this rank has no child to run here
    dummy: Child  # a few tokens, which it then runs in order to join the others' collectives
    replayed_somewhere: bool

    @property
    def child(self) -> Child:
        return self.own or self.dummy

    @property
    def is_dummy(self) -> bool:
        return self.own is None


def outline(children: Sequence[Child]) -> Outline:
    return [(child.adapter, child.grad, child.replayed) for child in children]


def align_forwards(
    own: Sequence[Child], everyone: Sequence[Outline], dummy_tokens: Ints, packed: bool
) -> list[AlignedForward]:
    """The forwards that all ranks make, under an engine such as FSDP2 where each joins them all.

    The children of one forward key keep their order, and the ranks' lists are aligned at their
    ends. Dummies therefore run first, while memory is emptiest, and one rank's replayed children
    tend to coincide with another's.
    """
    # For each key: whether any rank replays its last child, its last but one, and so on.
    replayed: defaultdict[ForwardKey, dict[int, bool]] = defaultdict(dict)
    for theirs in everyone:
        seen: Counter[ForwardKey] = Counter()
        for adapter, grad, is_replayed in reversed(theirs):
            flags, from_end = replayed[adapter, grad], seen[adapter, grad]
            flags[from_end] = flags.get(from_end, False) or is_replayed
            seen[adapter, grad] += 1

    aligned = []
    for key in sorted(replayed, key=lambda key: key[::-1]):  # those without gradients first
        request = Request(0, (), dummy_tokens, OutputSpec(len(dummy_tokens)), *key)
        dummy = Child(PrefixTree((request,), np.zeros(1, np.int64), packed))
        mine = [child for child in own if child.key == key]
        for from_end in reversed(range(len(replayed[key]))):
            child = mine[-1 - from_end] if from_end < len(mine) else None
            aligned.append(AlignedForward(child, dummy, replayed[key][from_end]))
    return aligned
