"""Finds how many items go in one micro-batch."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from trainer_rank.planning.item import (
    Children,
    Contest,
    arrange,
    enter_recomputed,
    plan_item,
    within_cap,
)
from trainer_rank.planning.plan import CostModel, Estimate, Plan, StopReason, TimeModel
from trainer_rank.planning.tree import PrefixIndex, PrefixTree
from trainer_rank.requests import Request

# MERGED Finds the largest count that works, in few tries. Each try costs an estimate of a whole plan.


_AIMED_TRIES = 7
_MOST_GROWTH = 8  # from one try to the next, so that no try is much larger than the result


def largest_count(
    works: Callable[[int], bool],
    spare_bytes: Callable[[int], int],
    good: int,
    bad: int,
    guess: int,
) -> int:
    """A count that works, while the next does not. `good` is known to work, and `bad` not to.

    Memory is nearly linear in the count. So after the `guess`, each try aims at where a straight
    line would have no `spare_bytes` left. If a few of those do not settle it, or something other
    than memory is in the way, a plain search takes over.
    """
    first, count = good, guess
    for _ in range(_AIMED_TRIES):
        if bad - good == 1:
            return good
        count = min(max(count, good + 1), bad - 1)
        if works(count):
            good = count
        else:
            bad = count
            if spare_bytes(count) >= 0:
                break
        each_bytes = max(1, (spare_bytes(first) - spare_bytes(count)) / (count - first))
        count = min(count + int(spare_bytes(count) // each_bytes), _MOST_GROWTH * count)

    step = 1
    while good + step < bad and works(good + step):
        good, step = good + step, 2 * step
    untried = range(good + 1, min(good + step, bad))
    return good + bisect_left(untried, True, key=lambda count: not works(count))


# MERGED The work of the items in a queue, and what is lost by parting two neighbours.


# A micro-batch ends for speed only where that loses at most 1/32 of its time.
_NEGLIGIBLE = 32


class QueueWork:
    """`order` has the indices of `items`, with neighbours that have the most in common. Only as
    much of the queue is read as is asked about, because it may be thousands of micro-batches long.
    """

    def __init__(
        self,
        order: Sequence[int],
        items: Sequence[Sequence[Request]],
        prefixes: PrefixIndex,
        time: TimeModel,
    ) -> None:
        self._order, self._items, self._prefixes, self._time = order, items, prefixes, time
        self._alone: dict[int, int] = {}
        # How far `is_ample` has read, the work that the next item adds to, and what it has found.
        self._read = self._work_so_far = 0
        self._is_ample = False

    def alone(self, place: int) -> int:
        """The work of the item at this place in the queue."""
        if place not in self._alone:
            self._alone[place] = self._work(place, place + 1)
        return self._alone[place]

    def shared(self, place: int) -> int:
        """What an item saves by running beside the one before it. Padding makes that negative."""
        if place in (0, len(self._order)):
            return 0
        return self.alone(place - 1) + self.alone(place) - self._work(place - 1, place + 1)

    def is_ample(self, count: int) -> bool:
        """Whether a micro-batch of `count` items, or of fewer, is as fast as any larger one."""
        ample_work = self._time.ample_work
        while ample_work is not None and not self._is_ample and self._read < count:
            work = self._work_so_far + self.alone(self._read)
            self._read += 1
            shared = self.shared(self._read)
            self._work_so_far = work - shared
            self._is_ample = work >= max(ample_work, _NEGLIGIBLE * (shared + self._time.overhead))
        return self._is_ample and self._read <= count

    def end_of_group(self, place: int, last: int) -> int:
        """The first place after this one where under half as much is shared, or else `last`."""
        if (shared := self.shared(place)) <= self._time.overhead:
            return last
        return next((end for end in range(place + 1, last) if 2 * self.shared(end) < shared), last)

    def _work(self, start: int, stop: int) -> int:
        requests = (one for item in self._order[start:stop] for one in self._items[item])
        return self._time.work(self._prefixes.trees(requests))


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

    The micro-batch ends sooner where a larger one would be no faster, and takes more, with
    recomputed layers, where that is faster. Several items always run unsplit. If the first does not
    fit at all, the result is its smallest plan, which requires more than the limit. Empty items
    must come first in `pending`. They go with one that has requests, so that the caller has a loss
    to take.
    """
    empty_count = bisect_left(pending, True, key=lambda item: bool(items[item]))
    if empty_count == len(pending):
        return Plan(tuple(pending), (), Estimate(0), limited_by="items")
    queue = _Queue(pending, items, prefixes, cost, limit_bytes)

    good = min(guess, len(pending))  # a count of items that is known to work
    if good <= empty_count + 1 or queue.obstacle(good):
        first, good = pending[empty_count], empty_count + 1
        alone = plan_item(first, items[first], prefixes, cost, limit_bytes)
        alone = replace(alone, items=tuple(pending[:good]))
        if alone.required_bytes > limit_bytes:
            return alone
        if alone.split:
            return queue.grow_by_recomputing(alone)
        if layers := alone.recomputed_layers:
            return queue.grow_by_recomputing(queue.plan_and_reason(good, layers))
    most = queue.most_items(good, len(pending) + 1, guess)
    return queue.grow_by_recomputing(queue.plan_and_reason(most))


class _Queue:
    """The micro-batches that the first `count` pending items make, unsplit, when their children
    recompute so many `layers`."""

    def __init__(
        self,
        pending: Sequence[int],
        items: Items,
        prefixes: PrefixIndex,
        cost: CostModel,
        limit_bytes: int,
    ) -> None:
        self._pending, self._items, self._prefixes = pending, items, prefixes
        self._cost, self._limit_bytes = cost, limit_bytes
        self._work = QueueWork(pending, items, prefixes, cost.time)
        self._trees: dict[tuple[int, int], list[PrefixTree]] = {}
        self._plans: dict[tuple[int, int], Plan] = {}
        self._obstacles: dict[tuple[int, int], StopReason | None] = {}

    def most_items(self, good: int, bad: int, guess: int, layers: int = 0) -> int:
        """The largest count without an obstacle, from `good` up to one less than `bad`."""
        return largest_count(
            lambda count: not self.obstacle(count, layers),
            lambda count: self._limit_bytes - self._plan(count, layers).required_bytes,
            good,
            good + 1 if self._work.is_ample(good) else bad,
            guess,
        )

    def plan_and_reason(self, count: int, layers: int = 0) -> Plan:
        reason = self.obstacle(count + 1, layers) or "memory"
        return replace(self._plan(count, layers), limited_by=reason)

    def obstacle(self, count: int, layers: int = 0) -> StopReason | None:
        """Why the first `count` items do not go together."""
        if (count, layers) not in self._obstacles:
            self._obstacles[count, layers] = self._find_obstacle(count, layers)
        return self._obstacles[count, layers]

    def grow_by_recomputing(self, plan: Plan) -> Plan:
        """Doubles a full micro-batch for as long as recomputing more layers takes less time than
        running the added items afterwards, with their prefix and a forward's overhead again."""
        while plan.limited_by == "memory" and (larger := self._faster_and_larger(plan)):
            plan = larger
        return plan

    def _faster_and_larger(self, plan: Plan) -> Plan | None:
        count, most_layers, time = len(plan.items), self._cost.recomputable_layers, self._cost.time
        if not most_layers or count == len(self._pending):
            return None
        stop = self._work.end_of_group(count, min(2 * count, len(self._pending)))
        apart = time.of((*self._children(0, count), *self._children(count, stop)))
        saved = apart - time.of(self._children(0, stop))
        one_layer = time.of(self._children(0, count, 1)) - time.of(self._children(0, count))
        if not one_layer or (saved <= one_layer and not plan.split):
            return None

        fitting = self.most_items(count, stop + 1, stop, most_layers)
        if fitting == count or (afterwards := self._fewest_layers(count, stop)) is None:
            return None
        # If only some of the added items fit, they are credited with their share of that time.
        credit = time.of(afterwards.children) * (fitting - count) // (stop - count)
        together = self._fewest_layers(0, fitting, time.of(plan.children) + credit)
        return together and self.plan_and_reason(fitting, together.recomputed_layers)

    def _fewest_layers(self, start: int, stop: int, time_to_beat: int | None = None) -> Plan | None:
        chosen = tuple(self._pending[start:stop])
        contest = Contest(chosen, self._cost, self._limit_bytes, time_to_beat=time_to_beat)
        if not contest.enter(self._children(start, stop)):
            enter_recomputed(contest, self._trees[start, stop], self._cost.recomputable_layers)
        return contest.fastest

    def _children(self, start: int, stop: int, layers: int = 0) -> Children:
        if (start, stop) not in self._trees:
            requests = (one for item in self._pending[start:stop] for one in self._items[item])
            self._trees[start, stop] = self._prefixes.trees(requests)
        return arrange(self._trees[start, stop], layers=layers)

    def _plan(self, count: int, layers: int) -> Plan:
        if (count, layers) not in self._plans:
            chosen, children = tuple(self._pending[:count]), self._children(0, count, layers)
            self._plans[count, layers] = Plan(chosen, children, self._cost.estimate(children))
        return self._plans[count, layers]

    def _find_obstacle(self, count: int, layers: int) -> StopReason | None:
        if count > len(self._pending):
            return "items"
        if self._work.is_ample(count - 1):
            return "speed"
        plan, cap = self._plan(count, layers), self._prefixes.packing.max_child_tokens
        if plan.required_bytes > self._limit_bytes:
            return "memory"
        if any(_mostly_padding(child.tree) for child in plan.children):
            return "padding"
        if not all(within_cap(child.tree, cap) for child in plan.children):
            return "max_child_tokens"
        if count == len(self._pending):
            return None
        # A `for` loop still holds these outputs while the next item runs, so that must fit too.
        item, left_bytes = self._pending[count], self._limit_bytes - plan.estimate.carried_bytes
        beside = plan_item(
            item, self._items[item], self._prefixes, self._cost, left_bytes, first_fit_wins=True
        )
        return None if beside.required_bytes <= left_bytes else "memory"


def _mostly_padding(tree: PrefixTree) -> bool:
    padding = tree.rows - int(tree.lengths.sum())
    return padding > max(_FREE_PADDING_ROWS, _PADDING_FRACTION * tree.rows)
