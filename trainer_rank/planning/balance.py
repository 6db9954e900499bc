"""Assigns a call's items to ranks, so that each has about the same work.

Every rank computes the assignment for itself. It therefore depends on nothing but the items and the
time model, and uses only whole numbers.
"""

import heapq
from typing import NamedTuple

from trainer_rank.planning.batching import Items, order_items
from trainer_rank.planning.queue_work import QueueWork
from trainer_rank.planning.time_model import TimeModel
from trainer_rank.planning.tree import PackingOptions, PrefixIndex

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

    Items with a common prefix stay together where that helps. Empty items go to a rank that has
    requests, because that rank has a loss to take.
    """
    requests = (request for item in items for request in item)
    prefixes = PrefixIndex(requests, PackingOptions(True, share_prefixes))
    order = [index for index in order_items(items, prefixes) if items[index]]
    queue = QueueWork(order, items, prefixes, time)
    alone = [queue.alone(place) for place in range(len(order))]
    saved = [queue.shared(place) for place in range(len(order))]
    mean = (sum(alone) - sum(saved)) // ranks
    tried = []
    for divisor in _GROUP_DIVISORS:
        groups = _prefix_groups(order, alone, saved, mean // divisor)
        tried.append(_assign(groups, ranks))
        if 100 * tried[-1][0] <= _REGROUP_PERCENT * mean or len(groups) == len(order):
            break
    _, assignment = min(tried, key=lambda one: one[0])
    with_requests = next(filter(None, assignment), assignment[0])
    with_requests.extend(index for index, item in enumerate(items) if not item)
    return [sorted(indices) for indices in assignment]


def _prefix_groups(
    order: list[int], alone: list[int], saved: list[int], max_work: int
) -> list[_PrefixGroup]:
    groups: list[_PrefixGroup] = []
    for i, index in enumerate(order):
        added = alone[i] - saved[i]
        related = i > 0 and _WORTH_KEEPING * saved[i] >= min(alone[i - 1], alone[i])
        if related and groups[-1].work + added <= max_work:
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
    swaps = (
        (max(loads[busiest] - moved, loads[rank] + moved), moved, rank, i, j)
        for i, given in enumerate(assigned[busiest])
        for rank, own in enumerate(assigned)
        for j, taken in enumerate(own)
        if 0 < (moved := given.work - taken.work) < loads[busiest] - loads[rank]
    )
    if (best := min(swaps, default=None)) is None:
        return False
    _, moved, rank, i, j = best
    assigned[busiest][i], assigned[rank][j] = assigned[rank][j], assigned[busiest][i]
    loads[busiest] -= moved
    loads[rank] += moved
    return True
