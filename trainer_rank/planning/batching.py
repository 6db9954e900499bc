"""Finds how many items go in one micro-batch. `item.py` plans an item that has to run alone."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial

from trainer_rank.planning.item import Children, Cuts, PlanSearch, arrange, plan_item, within_cap
from trainer_rank.planning.plan import CostModel, EncoderPlan, Estimate, Plan, StopReason, TimeModel
from trainer_rank.planning.tree import PrefixIndex, PrefixTree
from trainer_rank.requests import Request

Items = Sequence[Sequence[Request]]

# Padded items go together while the padding is at most this fraction of the rows, or this few rows.
_PADDING_FRACTION = 0.25
_FREE_PADDING_ROWS = 256
# A micro-batch ends for speed only where that loses at most 1/32 of its time.
_NEGLIGIBLE = 32
# At most so many items are split together, and only if they share this part of the first's work.
_MOST_SPLIT_TOGETHER, _WORTH_SHARING = 64, 1 / 8
_ENCODER_PASSES = 3  # a trained encoder's forward, and a backward of twice that work
_AIMED_TRIES = 7
_MOST_GROWTH = 8  # from one try to the next, so that no try is much larger than the result


@dataclass(frozen=True, eq=False)
class Queue:
    """The items that are offered to one micro-batch, which takes some from the front."""

    order: Sequence[int]  # indices into `items`, of which those of empty items come first
    items: Items
    prefixes: PrefixIndex
    guess: int = 1  # how many items may fit, which is where the search starts
    ends_for: StopReason = "items"  # the `limited_by` of a micro-batch that takes them all
    # Only whether the first item fits is asked, which saves the search for its fastest plan.
    first_fit_wins: bool = False
    # An item that is left out cannot run later, so speed and padding are no reasons to stop.
    is_last_chance: bool = False
    most_bytes: int | None = None  # see `plan_item`
    cuts: Cuts = field(default_factory=Cuts)

    def only(self, order: Sequence[int], because: StopReason = "memory") -> "Queue":
        """A queue of just these items. `because` is why the others are held back. The other
        settings go back to their defaults."""
        ends_for = because if len(order) < len(self.order) else self.ends_for
        return Queue(order, self.items, self.prefixes, ends_for=ends_for, cuts=self.cuts)

    def to_check(self, index: int) -> "Queue":
        """A queue for asking whether this item fits at all."""
        return Queue([index], self.items, self.prefixes, first_fit_wins=True, cuts=self.cuts)

    def plan_alone(self, index: int, cost: CostModel, within_bytes: int) -> Plan:
        """The plan for this item in a micro-batch of its own."""
        return plan_item(
            index,
            self.items[index],
            self.prefixes,
            cost,
            within_bytes,
            first_fit_wins=self.first_fit_wins,
            most_bytes=self.most_bytes,
            cuts=self.cuts,
        )

    def plan_as_one(self, count: int, cost: CostModel, within_bytes: int) -> Plan | None:
        """The plan for the first `count` items as if they were one, unless that does not fit."""
        requests = self.requests(0, count)
        plan = partial(plan_item, 0, requests, self.prefixes, cost, within_bytes, cuts=self.cuts)
        for first_fit_wins in True, False:  # the first spares a search for the smallest plan
            found = plan(first_fit_wins=first_fit_wins)
            if found.required_bytes > within_bytes:
                return None
        return replace(found, items=tuple(self.order[:count]))

    def requests(self, start: int, stop: int) -> tuple[Request, ...]:
        """Those of the items from one place in the queue to another."""
        return tuple(request for index in self.order[start:stop] for request in self.items[index])

    def trees(self, start: int, stop: int) -> list[PrefixTree]:
        """The fewest trees for those requests."""
        return self.cuts.trees(self.prefixes, self.requests(start, stop))


def order_items(items: Items, prefixes: PrefixIndex) -> list[int]:
    """Sorts items so that neighbours share a prefix or, when padded, have similar lengths. Empty
    items come first."""

    def position(item: int) -> int:
        positions = [prefixes.position(request) for request in items[item]]
        return (min if prefixes.packing.packed else max)(positions, default=-1)

    return sorted(range(len(items)), key=position)


def plan_micro_batch(queue: Queue, cost: CostModel, within_bytes: int) -> Plan:
    """A plan for the first items of `queue`, as many as fit.

    The micro-batch ends sooner where a larger one would be no faster or would part the items of one
    prompt, and takes more, with recomputed layers, where that is faster. Several items are split
    together only if the first would be split alone, or if those left out could not run later. If
    the first does not fit at all, the result is its smallest plan, which requires more than the
    limit. Empty items go with one that has requests, so that the caller has a loss to take.
    """
    order, items = queue.order, queue.items
    empty_count = bisect_left(order, True, key=lambda index: bool(items[index]))
    if empty_count == len(order):
        return Plan(tuple(order), (), Estimate(0), limited_by=queue.ends_for)
    if queue.is_last_chance and (of_all := queue.plan_as_one(len(order), cost, within_bytes)):
        return replace(of_all, limited_by=queue.ends_for)
    batches = _UnsplitBatches(queue, cost, within_bytes)

    good = min(queue.guess, len(order))  # a count of items that is known to work
    if good <= empty_count + 1 or batches.obstacle(good):
        first, good = order[empty_count], empty_count + 1
        alone = queue.plan_alone(first, cost, within_bytes)
        alone = replace(alone, items=tuple(order[:good]))
        if alone.required_bytes > within_bytes or queue.first_fit_wins:
            return alone
        if alone.split:
            grown = batches.grow_by_recomputing(alone)
            lacks_memory = grown is alone and alone.limited_by == "memory"
            return batches.split_with_its_group(alone) if lacks_memory else grown
        if alone.recomputed_layers:
            plan = batches.plan_and_reason(good, alone.recomputed_layers)
            return batches.grow_by_recomputing(plan)
    most = batches.most_items(good, len(order) + 1, queue.guess)
    count = batches.best_end(empty_count + 1, most)
    return batches.grow_by_recomputing(batches.plan_and_reason(count))


class _UnsplitBatches:
    """The micro-batches that the first `count` items of a queue make, unsplit, when their children
    recompute so many `layers`. Each is estimated once."""

    def __init__(self, queue: Queue, cost: CostModel, within_bytes: int) -> None:
        self._queue, self._cost, self._within_bytes = queue, cost, within_bytes
        time = cost.time._replace(ample_work=None) if queue.is_last_chance else cost.time
        self._work = QueueWork(queue, time)
        self._trees: dict[tuple[int, int], list[PrefixTree]] = {}
        self._plans: dict[tuple[int, int], Plan] = {}
        self._obstacles: dict[tuple[int, int], StopReason | None] = {}

    def most_items(self, good: int, bad: int, guess: int, layers: int = 0) -> int:
        """The largest count without an obstacle, from `good` up to one less than `bad`."""
        return largest_count(
            lambda count: not self.obstacle(count, layers),
            lambda count: self._within_bytes - self._plan(count, layers).required_bytes,
            good,
            good + 1 if self._work.is_ample(good) else bad,
            guess,
        )

    def best_end(self, fewest: int, most: int, layers: int = 0) -> int:
        """`most`, or a smaller count that leaves less of a shared prefix to compute again."""
        if self._queue.is_last_chance or self.obstacle(most + 1, layers) == "speed":
            return most
        best = self._work.best_end(fewest, most)
        return most if best < most and self.obstacle(best, layers) else best

    def plan_and_reason(self, count: int, layers: int = 0) -> Plan:
        reason = self.obstacle(count + 1, layers) or self._reason_to_end_early(count, layers)
        return replace(self._plan(count, layers), limited_by=reason)

    def obstacle(self, count: int, layers: int = 0) -> StopReason | None:
        """Why the first `count` items do not go together."""
        if (count, layers) not in self._obstacles:
            self._obstacles[count, layers] = self._find_obstacle(count, layers)
        return self._obstacles[count, layers]

    def grow_by_recomputing(self, plan: Plan) -> Plan:
        """Doubles a full micro-batch for as long as recomputing more layers takes less time than
        running the added items afterwards, with their prefix and a forward's overhead again."""
        while plan.limited_by == "memory":
            larger = self._faster_and_larger(plan)
            if larger is None:
                break
            plan = larger
        return plan

    def split_with_its_group(self, alone: Plan) -> Plan:
        """Takes along the next items of the same prompt or image, which would each compute that
        again, and plans them all as one item. Their number doubles for as long as that is faster
        than running the added ones afterwards, so no search is much larger than the result."""
        count, work = len(alone.items), self._work_with_encoders
        first, most = count - 1, min(count - 1 + _MOST_SPLIT_TOGETHER, len(self._queue.order))
        if self._work.shared(count) <= 0:
            return alone
        shared = work(first, count) + work(count, count + 1) - work(first, count + 1)
        if shared < _WORTH_SHARING * work(first, count):
            return alone

        plans, end = [alone], self._work.end_of_group(count, most)
        while count < end:
            stop = min(2 * count - first, end)
            joined = self._queue.plan_as_one(stop, self._cost, self._within_bytes)
            if joined is None:
                break
            # Added items that need a split too are taken to be as slow as those before them.
            time, unsplit = self._time_of(plans[-1], 0, count), self._fewest_layers(count, stop)
            afterwards = time * work(count, stop) // work(first, count)
            if unsplit is not None:
                afterwards = self._time_of(unsplit, count, stop)
            if self._time_of(joined, 0, stop) >= time + afterwards:
                break
            plans.append(joined)
            count = stop
        roomy = (plan for plan in reversed(plans[1:]) if self._leaves_room(plan, len(plan.items)))
        return next(roomy, alone)

    def _time_of(self, plan: Plan, start: int, stop: int) -> int:
        """The time of a plan for the items between these places, with their trained encoders'."""
        passes = _ENCODER_PASSES + plan.children[0].encoder
        return self._cost.time.of(plan.children) + passes * self._encoder_work(start, stop)

    def _work_with_encoders(self, start: int, stop: int) -> int:
        work = self._cost.time.work(self._queue.trees(start, stop))
        return work + _ENCODER_PASSES * self._encoder_work(start, stop)

    def _encoder_work(self, start: int, stop: int) -> int:
        """One forward of the trained encoders, which is what replaying them adds."""
        having = [request for request in self._queue.requests(start, stop) if request.media]
        return dict(self._cost.encoder_plans(having)).get(EncoderPlan.REPLAYED, 0) if having else 0

    def _reason_to_end_early(self, count: int, layers: int) -> StopReason:
        """The next item would go in, but a later one with the same prefix would not."""
        known = self._obstacles.items()
        later = [(n, why) for (n, of), why in known if why and n > count and of == layers]
        return min(later)[1] if later else "memory"

    def _find_obstacle(self, count: int, layers: int) -> StopReason | None:
        queue = self._queue
        if count > len(queue.order):
            return queue.ends_for
        if self._work.is_ample(count - 1):
            return "speed"
        plan, cap = self._plan(count, layers), queue.prefixes.packing.max_child_tokens
        if plan.required_bytes > self._within_bytes:
            return "memory"
        if not queue.is_last_chance and any(_mostly_padding(child.tree) for child in plan.children):
            return "padding"
        if not all(within_cap(child.tree, cap) for child in plan.children):
            return "max_child_tokens"
        return None if self._leaves_room(plan, count) else "memory"

    def _leaves_room(self, plan: Plan, count: int) -> bool:
        """A `for` loop still holds these outputs while the next item runs, so that must fit too."""
        queue = self._queue
        if count == len(queue.order):
            return True
        index, left_bytes = queue.order[count], self._within_bytes - plan.estimate.held_after_bytes
        beside = queue.to_check(index).plan_alone(index, self._cost, left_bytes)
        return beside.required_bytes <= left_bytes

    def _faster_and_larger(self, plan: Plan) -> Plan | None:
        count, queued = len(plan.items), len(self._queue.order)
        most_layers, time = self._cost.recomputable_layers, self._cost.time
        if not most_layers or count == queued:
            return None
        stop = min(2 * count, queued)
        if self._work.shared(count) > time.overhead:
            stop = self._work.end_of_group(count, stop)
        apart = time.of((*self._children(0, count), *self._children(count, stop)))
        saved = apart - time.of(self._children(0, stop))
        one_layer = time.of(self._children(0, count, 1)) - time.of(self._children(0, count))
        if not one_layer:
            return None
        # Estimating recomputed layers takes a probe, so hopeless cases are ruled out without one.
        if not plan.split and (
            saved <= one_layer
            or saved <= one_layer * (self._layers_at_least(stop) - plan.recomputed_layers)
        ):
            return None

        most = self.most_items(count, stop + 1, stop, most_layers)
        fitting = self.best_end(count, most, most_layers)
        if fitting == count:
            return None
        afterwards = self._fewest_layers(count, stop)
        if afterwards is None:
            return None
        # If only some of the added items fit, they are credited with their share of that time.
        credit = time.of(afterwards.children) * (fitting - count) // (stop - count)
        together = self._fewest_layers(0, fitting, time.of(plan.children) + credit)
        if together is None:
            return None
        return self.plan_and_reason(fitting, together.recomputed_layers)

    def _layers_at_least(self, count: int) -> int:
        """How many these items must recompute, if all their memory were the layers' activations."""
        excess = 1 - self._within_bytes / self._plan(count, 0).required_bytes
        return int(excess * self._cost.recomputable_layers)

    def _fewest_layers(self, start: int, stop: int, time_to_beat: int | None = None) -> Plan | None:
        chosen = tuple(self._queue.order[start:stop])
        search = PlanSearch(chosen, self._cost, self._within_bytes, time_to_beat=time_to_beat)
        if not search.try_plan(self._children(start, stop)):
            search.try_recomputing(self._trees[start, stop])
        return search.fastest

    def _children(self, start: int, stop: int, layers: int = 0) -> Children:
        if (start, stop) not in self._trees:
            self._trees[start, stop] = self._queue.trees(start, stop)
        return arrange(self._trees[start, stop], layers=layers)

    def _plan(self, count: int, layers: int) -> Plan:
        if (count, layers) not in self._plans:
            chosen, children = tuple(self._queue.order[:count]), self._children(0, count, layers)
            self._plans[count, layers] = Plan(chosen, children, self._cost.estimate(children))
        return self._plans[count, layers]


def _mostly_padding(tree: PrefixTree) -> bool:
    padding = tree.rows - int(tree.lengths.sum())
    return padding > max(_FREE_PADDING_ROWS, _PADDING_FRACTION * tree.rows)


class QueueWork:
    """The work of the items in a queue, and what is lost by parting two neighbours.

    Only as much of the queue is read as is asked about, because it may be thousands of
    micro-batches long.
    """

    def __init__(self, queue: Queue, time: TimeModel) -> None:
        self._queue, self._time = queue, time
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
        if place in (0, len(self._queue.order)):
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

    def best_end(self, fewest: int, most: int) -> int:
        """The count of items, between these two, at which ending a micro-batch loses the least time
        for the work that it has done. The next one computes the shared prefix again, and pays for
        its own passes. So this is the end of a group, unless that leaves very little."""
        time, at_most = self._time, self.shared(most)
        if at_most <= time.overhead:
            return most

        def lost(shared: int, work: int) -> Fraction:
            idle = max(0, 2 * time.launches - work)  # a device waits for a short pass's launches
            return Fraction(shared + time.overhead + idle, work)

        work = self._work(0, most)
        best, least = most, lost(at_most, work)
        for count in range(most - 1, fewest - 1, -1):
            shared = self.shared(count)
            work -= self.alone(count) - shared
            if work <= 0 or lost(0, work) >= least:
                break
            if at_most - shared > time.overhead and lost(shared, work) < least:
                best, least = count, lost(shared, work)
        return best

    def end_of_group(self, place: int, last: int) -> int:
        """The first place after this one where under half as much is shared, or else `last`."""
        shared = self.shared(place)
        return next((end for end in range(place + 1, last) if 2 * self.shared(end) < shared), last)

    def _work(self, start: int, stop: int) -> int:
        return self._time.work(self._queue.trees(start, stop))


def largest_count(
    works: Callable[[int], bool],
    spare_bytes: Callable[[int], int],
    good: int,
    bad: int,
    guess: int,
) -> int:
    """A count that works, while the next does not. `good` is known to work, and `bad` not to.

    Each try costs an estimate of a whole plan, and memory is nearly linear in the count. So after
    the `guess`, each try aims at where a straight line through the last two would have no
    `spare_bytes` left. If a few of those do not settle it, or something other than memory is in the
    way, a plain search takes over.
    """
    before, count, untried_bad = good, guess, bad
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
        each_bytes = max(1, (spare_bytes(before) - spare_bytes(count)) / (count - before))
        aim = min(count + int(spare_bytes(count) // each_bytes), _MOST_GROWTH * count)
        if aim < good or bad < min(aim, untried_bad):  # memory is far from linear here
            aim = (good + bad) // 2
        before, count = count, aim

    step = 1
    while good + step < bad and works(good + step):
        good, step = good + step, 2 * step
    untried = range(good + 1, min(good + step, bad))
    return good + bisect_left(untried, True, key=lambda count: not works(count))
