"""Shares a call's items out among ranks, by the work that each takes.

Every rank works this out for itself, so it depends on nothing but the items: whole numbers only.
"""

import heapq
from collections.abc import Sequence

from trainer_rank.planning.batching import Items, order_items
from trainer_rank.planning.tree import PackingOptions, PrefixIndex

# Attention over this many earlier tokens is about as much work as the rest of a row.
_ROW_KEYS = 2**14
# Neighbours go to one rank when that saves this part of the smaller one's work,
_WORTH_KEEPING = 8
# in bundles of at most this part of a rank's. Smaller ones are tried while shares are uneven.
_BUNDLE_PARTS = (1, 2, 4, 8)


def assign_to_ranks(items: Items, ranks: int, share_prefixes: bool) -> list[list[int]]:
    """Each rank's items, for the least work on the busiest. Items with a common prefix stay
    together where that helps. Empty items go to a rank with requests, which has a loss to take."""
    prefixes = PrefixIndex(
        (one for item in items for one in item), PackingOptions(True, share_prefixes)
    )
    order = [item for item in order_items(items, prefixes) if items[item]]
    alone = [work(items, [item], prefixes) for item in order]
    saved = [0] + [
        alone[i - 1] + alone[i] - work(items, order[i - 1 : i + 1], prefixes)
        for i in range(1, len(order))
    ]
    even = (sum(alone) - sum(saved)) // ranks
    best: tuple[int, list[list[int]]] | None = None
    for parts in _BUNDLE_PARTS:
        bundles = _bundles(order, alone, saved, even // parts)
        busiest, shares = _deal(bundles, ranks)
        if best is None or busiest < best[0]:
            best = busiest, shares
        if 100 * busiest <= 102 * even or len(bundles) == len(order):
            break
    assert best is not None
    shares = best[1]
    next(filter(None, shares), shares[0]).extend(i for i, item in enumerate(items) if not item)
    return [sorted(share) for share in shares]


def work(items: Items, chosen: Sequence[int], prefixes: PrefixIndex) -> int:
    """In keys attended to. A backward takes about two forwards."""
    total = 0
    for tree in prefixes.trees(one for item in chosen for one in items[item]):
        rows = tree.lengths - tree.shared
        keys = rows * (_ROW_KEYS + (tree.lengths + tree.shared) // 2)
        total += int(keys.sum()) * (3 if tree.requests[0].grad else 1)
    return total


Bundle = tuple[int, list[int]]  # its work, and its items


def _bundles(order: list[int], alone: list[int], saved: list[int], most: int) -> list[Bundle]:
    works: list[int] = []
    members: list[list[int]] = []
    for i, item in enumerate(order):
        added = alone[i] - saved[i]
        related = i > 0 and _WORTH_KEEPING * saved[i] >= min(alone[i - 1], alone[i])
        if related and works[-1] + added <= most:
            works[-1] += added
            members[-1].append(item)
        else:
            works.append(alone[i])
            members.append([item])
    return list(zip(works, members, strict=True))


def _deal(bundles: list[Bundle], ranks: int) -> tuple[int, list[list[int]]]:
    """The largest first, each to the rank that has least. Then the busiest trades."""
    hands: list[list[Bundle]] = [[] for _ in range(ranks)]
    heap = [(0, rank) for rank in range(ranks)]
    for bundle in sorted(bundles, reverse=True):
        load, rank = heap[0]
        hands[rank].append(bundle)
        heapq.heapreplace(heap, (load + bundle[0], rank))
    loads = [load for load, _ in sorted(heap, key=lambda entry: entry[1])]
    for _ in range(4 * ranks):
        if 100 * ranks * max(loads) <= 101 * sum(loads) or not _trade(hands, loads):
            break
    return max(loads), [[item for _, members in hand for item in members] for hand in hands]


def _trade(hands: list[list[Bundle]], loads: list[int]) -> bool:
    """Swaps a bundle of the busiest rank for a smaller one, if that leaves both with less."""
    top = loads.index(max(loads))
    swaps = (
        (max(loads[top] - gain, loads[rank] + gain), gain, rank, i, j)
        for i, (given, _) in enumerate(hands[top])
        for rank, hand in enumerate(hands)
        for j, (taken, _) in enumerate(hand)
        if 0 < (gain := given - taken) < loads[top] - loads[rank]
    )
    if (swap := min(swaps, default=None)) is None:
        return False
    _, gain, rank, i, j = swap
    hands[top][i], hands[rank][j] = hands[rank][j], hands[top][i]
    loads[top] -= gain
    loads[rank] += gain
    return True
