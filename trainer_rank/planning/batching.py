"""Finds how many items fit in one micro-batch."""

import functools
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from trainer_rank.planning.item import plan_item
from trainer_rank.planning.plan import CostModel, Estimate, Plan, StopReason
from trainer_rank.planning.search import largest_count
from trainer_rank.planning.splitting import arrange, within_cap
from trainer_rank.planning.tree import PrefixIndex, PrefixTree
from trainer_rank.requests import Request

Items = Sequence[Sequence[Request]]

# Padded items go together while the padding is at most this fraction of the rows, or this few rows.
_PADDING_FRACTION = 0.25
_FREE_PADDING_ROWS = 256


def order_items(items: Items, prefixes: PrefixIndex) -> list[int]:
    """Sorts items so that neighbours share a prefix or, when padded, have similar lengths. Empty
    items come first."""

    def position(item: int) -> int:
        positions = [prefixes.position(request) for request in items[item]]
        return (min if prefixes.packing.packed else max)(positions, default=-1)

    return sorted(range(len(items)), key=position)


def plan_micro_batch(
    pending: Sequence[int],
    items: Items,
    prefixes: PrefixIndex,
    cost: CostModel,
    limit_bytes: int,
    guess: int = 1,
) -> Plan:
    """A plan for the first items of `pending`, as many as fit. The search starts at `guess` items.

    Several items always run unsplit. If the first needs a split, it gets the micro-batch to itself.
    If it does not fit at all, the result is its smallest plan, which requires more than the limit.
    Empty items must come first in `pending`. They go with one that has requests, so that the caller
    has a loss to take.
    """
    empty_count = bisect_left(pending, True, key=lambda item: bool(items[item]))
    if empty_count == len(pending):
        return Plan(tuple(pending), (), Estimate(0), limited_by="items")

    @functools.cache
    def plan(count: int) -> Plan:
        chosen = tuple(pending[:count])
        children = arrange(prefixes.trees(request for item in chosen for request in items[item]))
        return Plan(chosen, children, cost.estimate(children))

    @functools.cache
    def obstacle(count: int) -> StopReason | None:
        """Why the first `count` items cannot go together."""
        if count > len(pending):
            return "items"
        candidate = plan(count)
        trees = [child.tree for child in candidate.children]
        if candidate.required_bytes > limit_bytes:
            return "memory"
        if any(map(_mostly_padding, trees)):
            return "padding"
        if not all(within_cap(tree, prefixes.packing.max_child_tokens) for tree in trees):
            return "max_child_tokens"
        if count == len(pending):
            return None
        # A `for` loop still holds these outputs while the next item runs, so that must fit too.
        following, left_bytes = pending[count], limit_bytes - candidate.estimate.carried_bytes
        beside = plan_item(
            following, items[following], prefixes, cost, left_bytes, first_fit_wins=True
        )
        return None if beside.required_bytes <= left_bytes else "memory"

    def spare_bytes(count: int) -> int:
        return limit_bytes - plan(count).required_bytes

    good = min(guess, len(pending))  # a count of items that is known to work
    if good <= empty_count + 1 or obstacle(good):
        first, good = pending[empty_count], empty_count + 1
        alone = plan_item(first, items[first], prefixes, cost, limit_bytes)
        recomputes = any(child.recomputed_layers for child in alone.children)
        if alone.split or recomputes or alone.required_bytes > limit_bytes:
            return replace(alone, items=tuple(pending[:good]))

    good = largest_count(lambda n: not obstacle(n), spare_bytes, good, len(pending) + 1, guess)
    return replace(plan(good), limited_by=obstacle(good + 1) or "memory")


def _mostly_padding(tree: PrefixTree) -> bool:
    padding = tree.rows - int(tree.lengths.sum())
    return padding > max(_FREE_PADDING_ROWS, _PADDING_FRACTION * tree.rows)
