"""Admission: which items the next micro-batch takes and how they run, or why they are refused.

There are two steps, and this file has them in order:

1. `admit_next` decides which of the call's pending items to offer.
2. `admit` makes a plan for them within the `Limits`. `_attempts` lists all that it tries.

Neither runs a micro-batch or removes an item. They only ask the memory model, which may take a
probe that it had put off. So others can ask again: before it refuses, the `Scheduler` repeats both
steps with new probes or a leaner runner, and it repeats the second to make room for other ranks'
forwards or after running out of memory. A refusal's advice and `trainer-rank plan` call it too.

`planning/` does the searching. Given one number of bytes, it finds the fastest plan within them, or
else the first item's smallest. `HeldMemory` in `learn.py` explains held outputs and leftovers.

Two rules hold throughout. Only the *limit* refuses an item: an *aim* is a lower figure, which a
plan keeps to if it can. And a guess never refuses an item: plans are made for the heaviest loss
that the measurements allow (`Bound.UPPER`), but refused only by what they prove (`Bound.LOWER`).
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trainer_rank.cost.bounds import Bound
from trainer_rank.cost.loss_profile import signature_of
from trainer_rank.cost.memory_model import MemoryModel, ready_for_a_retained_graph
from trainer_rank.loop.item_sizes import ItemSizes
from trainer_rank.memory.cuda import Fragmentation
from trainer_rank.planning.batching import Items, Queue, order_items, plan_micro_batch
from trainer_rank.planning.plan import Plan, requests_of
from trainer_rank.planning.tree import PackingOptions, PrefixIndex

UNLIMITED_BYTES = 2**62

# An item's outputs are bulky if they take more than this fraction of the limit.
_BULKY_FRACTION = 1 / 8
# Leftovers below this fraction of the limit are no reason to change the order of items.
_NEGLIGIBLE_LEFTOVERS = 0.02
# How much of the spare memory a plan in the smallest children may take for larger ones.
_SHARE_FOR_SPEED = 1 / 8
# A split gets that share too if it computes more than this many times its item's rows.
_WASTEFUL = 8
# A refusal is for the item that lacks most memory, to within this fraction of what that one needs.
_NEARLY_THE_WORST = 1 / 32


@dataclass(frozen=True)
class Limits:
    """What one micro-batch may use.

    Attributes:
        limit_bytes: What may be allocated now: the rest of the budget, or the free memory if that
            is less. All that the loop holds has already been taken off it.
        aim_bytes: The call's aim. It has one after a forward ran out of memory, beside another
            call, or when other ranks' forwards need room.
        allocator: Has an aim of its own on CUDA, which leaves room for fragments.
        held_output_bytes: The previous micro-batch's outputs, which the next yield should free.
        outputs_were_freed: Whether this loop has been seen to free them in that way.
        leftover_bytes: What else the last loop body left alive, and the next one should replace.
        largest_leftover_bytes: The most that any loop body of the call has left alive.
        reserved_gradient_bytes: What has been taken off the limit for gradients still to come.
    """

    limit_bytes: int
    aim_bytes: int = UNLIMITED_BYTES
    allocator: Fragmentation = field(default_factory=Fragmentation)
    held_output_bytes: int = 0
    outputs_were_freed: bool = False
    leftover_bytes: int = 0
    largest_leftover_bytes: int = 0
    reserved_gradient_bytes: int = 0

    @property
    def freed_output_bytes(self) -> int:
        """The held outputs, if their memory can be counted on for the next loss and backward."""
        return self.held_output_bytes if self.outputs_were_freed else 0

    def lowest_aim_bytes(self, gradient_bytes: int, *, split: bool) -> int:
        """The aim for a plan that makes these gradients: the call's, or the allocator's."""
        allocator_bytes = self.allocator.aim_bytes(gradient_bytes, split=split)
        if allocator_bytes is None:
            return self.aim_bytes
        return min(self.aim_bytes, allocator_bytes + self.freed_output_bytes)


@dataclass(frozen=True)
class Admission:
    """A plan that may run or, if `fits` is false, the smallest plan of an item that is refused."""

    plan: Plan
    queue: Queue  # the items that were offered
    memory_model: MemoryModel  # with the assumptions under which the plan was estimated
    limits: Limits
    also_refused: frozenset[int] = frozenset()  # other items, if this one does not fit

    @property
    def available_bytes(self) -> int:
        return self.limits.limit_bytes + self.memory_model.freed_output_bytes

    @property
    def missing_bytes(self) -> int:
        return self.plan.required_bytes - self.available_bytes

    @property
    def fits(self) -> bool:
        return self.missing_bytes <= 0

    @property
    def refused_indices(self) -> list[int]:
        own = {request.item for request in requests_of(self.plan.children)}
        return sorted(own | self.also_refused)


class PendingItems:
    """The items of a call that this rank has still to run.

    `items` keeps an entry for every item of the call, so that indices mean the same everywhere.
    The entries of other ranks' items are empty.
    """

    def __init__(self, items: Items, own: Sequence[int]) -> None:
        self.indices, mine = list(own), set(own)
        self.items = [item if index in mine else [] for index, item in enumerate(items)]
        self.requests = [request for item in self.items for request in item]
        self.longest = max((len(request.tokens) for request in self.requests), default=0)
        self.is_untouched = True  # no micro-batch has been taken yet
        self._last_count = 1  # the items in the last micro-batch
        self._prefixes: PrefixIndex | None = None
        self._signatures = {index: signature_of(items[index]) for index in own if items[index]}
        self._signature_counts = Counter(self._signatures.values())

    def queue(self, packing: PackingOptions, memory: MemoryModel, limit_bytes: int) -> Queue:
        """All of them, in an order that is chosen once for each `packing`.

        Empty items come first, then those with bulky outputs, and then the small ones, which are
        saved in case one has to run between two bulky ones. Within each of these stages, items
        with a common prefix are neighbours.
        """

        def stage(index: int) -> int:
            if not self.items[index]:
                return 0
            return 1 if self._is_bulky(index, memory, limit_bytes) else 2

        if self._prefixes is None or self._prefixes.packing != packing:
            self._prefixes, pending = PrefixIndex(self.requests, packing), set(self.indices)
            order = [index for index in order_items(self.items, self._prefixes) if index in pending]
            self.indices = sorted(order, key=stage)
        return Queue(self.indices, self.items, self._prefixes, guess=self._last_count)

    def item_to_measure_loss_on(self, memory: MemoryModel, limit_bytes: int) -> int | None:
        """The item to measure an unknown loss on, or None if every pending item's is known."""
        unknown = set()
        for signature, count in self._signature_counts.items():
            if count and not memory.loss_model.is_known(signature):
                unknown.add(signature)
        if not unknown:
            return None

        # Small items are kept back while each is needed between two bulky ones.
        bulky = {index for index in self._signatures if self._is_bulky(index, memory, limit_bytes)}
        small_ones_are_needed = len(self._signatures) - len(bulky) < len(bulky)

        def preference(index: int) -> tuple[bool, bool, int, int]:
            """The smallest item that has rows for the loss to work on, and can be spared."""
            specs = [request.spec for request in self.items[index]]
            rows = (spec.returned if spec.targets is None else spec.scored for spec in specs)
            shows_nothing = not any(map(len, rows))
            is_needed = small_ones_are_needed and index not in bulky
            output_bytes = memory.plan_memory.item_output_bytes(self.items[index])
            return shows_nothing, is_needed, output_bytes, sum(spec.length for spec in specs)

        indices = [index for index, signature in self._signatures.items() if signature in unknown]
        return min(indices, key=preference)

    def remove(self, taken: Collection[int]) -> None:
        for index in taken:
            self.indices.remove(index)
            if self.items[index]:
                self._signature_counts[self._signatures.pop(index)] -= 1
        self.is_untouched = False
        self._last_count = len(taken) or self._last_count

    def _is_bulky(self, index: int, memory: MemoryModel, limit_bytes: int) -> bool:
        output_bytes = memory.plan_memory.item_output_bytes(self.items[index])
        return output_bytes > _BULKY_FRACTION * limit_bytes


def admit_next(
    pending: PendingItems,
    packing: PackingOptions,
    memory: MemoryModel,
    limits: Limits,
    loss_is_light: bool = False,
) -> Admission:
    """The call's next micro-batch or, if its `fits` is false, the refusal."""
    queue = pending.queue(packing, memory, limits.limit_bytes)
    sizes = ItemSizes(queue, memory)

    # 1. At the start every item is checked, so that a refusal comes before any gradient is added.
    # A lone item needs no check besides its own admission.
    if pending.is_untouched and len(queue.order) > 1:
        refused, before_gradients = _check_all(queue, memory, sizes, limits.limit_bytes)
        if refused:
            return replace(_worst_of(refused, queue, sizes), also_refused=frozenset(refused))
        # 2. Items that fit only while no gradients exist run first, and together. They are planned
        # again, with the aims and the loss's upper bound. If that leaves one out, the check's own
        # plan runs, since that item could never run later.
        if before_gradients is not None:
            cautious = admit(before_gradients.queue, memory, limits)
            takes_all = cautious.plan.items == before_gradients.plan.items
            return cautious if takes_all else before_gradients

    # 3. While the loss is unknown for some kind of output, one small item with it runs alone.
    # 4. Otherwise the whole queue is offered.
    offered = queue
    sample = None if loss_is_light else pending.item_to_measure_loss_on(memory, limits.limit_bytes)
    if sample is not None:
        offered = queue.only([*_empty_items(queue), sample], because="loss_unknown")
    admission = admit(offered, memory, limits)
    if admission.fits:
        return admission

    # 5. A refusal also names the other items that would not fit even if the loop held nothing.
    emptied_bytes = limits.limit_bytes + limits.held_output_bytes + limits.leftover_bytes
    if len(queue.order) == 1:
        return admission
    refused, _ = _check_all(queue, memory, sizes, emptied_bytes)
    return replace(admission, also_refused=frozenset(refused))


def admit(queue: Queue, memory: MemoryModel, limits: Limits) -> Admission:
    """The first of the `_attempts` that fits, or else the last, which is then the refusal.

    A plan that is to run also gets what keeps it within the limit if backward retains the graph.
    """
    memory = replace(
        memory,
        freed_output_bytes=limits.freed_output_bytes,
        largest_leftover_bytes=limits.largest_leftover_bytes,
    )
    for attempt in _attempts(queue, memory, limits):
        if attempt.fits and queue.first_fit_wins:  # this plan will not run
            return attempt
        if attempt.fits:
            available_bytes = attempt.available_bytes
            plan = ready_for_a_retained_graph(attempt.plan, attempt.memory_model, available_bytes)
            return replace(attempt, plan=plan, queue=queue)
    return attempt


def _attempts(queue: Queue, memory: MemoryModel, limits: Limits) -> Iterator[Admission]:
    """Plans for the front of the queue, from the safest to the boldest."""
    # 1. As many items as fit, with every cautious assumption. If not even the first item fits,
    # this is its smallest plan, and the rest is about getting that item to run.
    attempt = _plan(queue, memory, limits)
    yield attempt

    # 2. Count on the loop freeing the held outputs, though it has not yet been seen to.
    if limits.held_output_bytes > limits.freed_output_bytes:
        hopeful = replace(memory, freed_output_bytes=limits.held_output_bytes)
        attempt = _plan(queue.only(attempt.plan.items), hopeful, limits)
        yield attempt

    # 3. If the last loop body left much alive, run a smaller item first, to replace that. This is
    # safer than the next step, which assumes a light loss.
    much_is_left = limits.leftover_bytes > _NEGLIGIBLE_LEFTOVERS * limits.limit_bytes
    if much_is_left:
        yield from _a_smaller_item(queue, memory, limits, attempt.plan)

    # 4. Assume only as heavy a loss as has been measured. The check of all items always does.
    if memory.bound is Bound.UPPER:
        attempt = _with_the_measured_loss(attempt)
        yield attempt

    # 5. Run a smaller item first, however little that frees.
    if not much_is_left:
        yield from _a_smaller_item(queue, memory, limits, attempt.plan)


def _plan(queue: Queue, memory: MemoryModel, limits: Limits) -> Admission:
    """The fastest plan within the aim. An item that cannot keep to it gets nearly its smallest."""
    forward_keys = memory.plan_memory.models.keys()
    gradient_bytes = memory.plan_memory.new_gradients(forward_keys)
    aim_bytes = limits.lowest_aim_bytes(gradient_bytes, split=False)
    admission = _search(queue, memory, limits, aim_bytes)

    # The allocator's aim is lower for a split, and only the search tells whether there is one.
    plan = admission.plan
    if plan.split and admission.fits:
        split_aim_bytes = limits.lowest_aim_bytes(plan.estimate.gradient_bytes, split=True)
        if split_aim_bytes < min(aim_bytes, plan.required_bytes):
            smaller = _search(queue, memory, limits, split_aim_bytes)
            if smaller.fits:
                admission, aim_bytes = smaller, split_aim_bytes

    # Past the aim, memory may be scarcer than the limit says. So the plan's own size stands in for
    # what is spare.
    if admission.plan.required_bytes > aim_bytes:
        return _with_larger_children(admission, most_spare_bytes=admission.plan.required_bytes)
    return admission


def _search(
    queue: Queue, memory: MemoryModel, limits: Limits, aim_bytes: int = UNLIMITED_BYTES
) -> Admission:
    """Asks the planner for a plan within both the limit and this aim, or else for its smallest."""
    available_bytes = limits.limit_bytes + memory.freed_output_bytes
    # A refusal quotes the smallest plan by the lower bound. By the upper, it only has to run.
    asked = replace(queue, most_bytes=available_bytes) if memory.bound is Bound.UPPER else queue
    plan = plan_micro_batch(asked, memory, min(aim_bytes, available_bytes))
    return Admission(plan, queue, memory, limits)


def _with_larger_children(smallest: Admission, most_spare_bytes: int) -> Admission:
    """The smallest chunks are far slower than ones that take a little more, and so is the finest
    split of a conversation. So such a plan may use a small share of the memory that it leaves
    spare, or of `most_spare_bytes` if that is less."""
    if not (smallest.fits and (_has_chunks(smallest.plan) or _is_wasteful(smallest))):
        return smallest
    plan, spare_bytes = smallest.plan, min(-smallest.missing_bytes, most_spare_bytes)
    aim_bytes = plan.required_bytes + int(_SHARE_FOR_SPEED * spare_bytes)
    queue = smallest.queue.only(plan.items)
    faster = _search(queue, smallest.memory_model, smallest.limits, aim_bytes)
    return faster if faster.fits else smallest


def _with_the_measured_loss(too_large: Admission) -> Admission:
    """Estimates an item by the lower bound of its loss.

    The loss may well be heavier than that, so nearly all the spare memory is left to it. The item
    starts from the plan that is smallest by the upper bound or, if that does not fit, from the one
    that is smallest by the lower bound.
    """
    plan, limits = too_large.plan, too_large.limits
    queue = too_large.queue.only(plan.items)
    memory = replace(too_large.memory_model, bound=Bound.LOWER)
    plan = replace(plan, estimate=memory.estimate(plan.children))
    smallest = Admission(plan, queue, memory, limits)
    if not smallest.fits or _has_chunks(plan):
        smallest = _search(queue, memory, limits, aim_bytes=0)  # no plan is within that aim
    if not smallest.fits:
        # That search stops within 1/64 of the smallest plan, so it may miss one that just fits.
        if not _search(replace(queue, first_fit_wins=True), memory, limits).fits:
            return smallest
        return _search(queue, memory, limits)
    # No more can be spare than a plan may aim for.
    gradient_bytes = smallest.plan.estimate.gradient_bytes
    return _with_larger_children(smallest, limits.lowest_aim_bytes(gradient_bytes, split=False))


def _a_smaller_item(
    queue: Queue, memory: MemoryModel, limits: Limits, too_large: Plan
) -> Iterator[Admission]:
    """Yields the item with the smallest outputs, if it fits and running it would free memory. Its
    outputs and variables replace the larger ones that the loop holds."""
    with_requests = [index for index in queue.order if queue.items[index]]
    output_bytes = memory.plan_memory.item_output_bytes
    index = min(with_requests, key=lambda index: output_bytes(queue.items[index]))
    if index in too_large.items:
        return
    for other in _attempts(queue.only([index]), memory, limits):
        if other.fits:
            if (
                other.plan.estimate.held_after_bytes
                < limits.held_output_bytes + limits.leftover_bytes
            ):
                yield other
            return


class _Check(NamedTuple):
    """The memory that an item is checked against."""

    memory: MemoryModel
    limits: Limits

    def passes(self, queue: Queue, index: int) -> bool:
        return admit(queue.to_check(index), *self).fits


def _check_all(
    queue: Queue, memory: MemoryModel, sizes: ItemSizes, limit_bytes: int
) -> tuple[dict[int, _Check], Admission | None]:
    """Checks every item against the memory that it will have when its turn comes.

    That is less than there is now: the first backward makes the parameter gradients, and they stay.
    Returns the check that each item fails which cannot fit, and one micro-batch of those that fit
    only before the gradients exist, if there are any.
    """
    memory = replace(memory, bound=Bound.LOWER)
    keys = {
        index: {(request.adapter, request.grad) for request in queue.items[index]}
        for index in queue.order
        if queue.items[index]
    }
    users = Counter(key for own in keys.values() for key in own)

    def later(index: int) -> _Check:
        """Once the other items have made their gradients."""
        keys_of_others = users - Counter(keys[index])
        reserved_bytes = memory.plan_memory.new_gradients(keys_of_others)
        limits = Limits(
            max(0, limit_bytes - reserved_bytes), reserved_gradient_bytes=reserved_bytes
        )
        return _Check(memory.after_backward(keys_of_others), limits)

    now = _Check(memory, Limits(limit_bytes))
    failing_now = too_large = sizes.failing(keys, lambda index: later(index).passes(queue, index))
    if memory.plan_memory.new_gradients(users):  # or the two checks are the same
        failing_now = sizes.failing(too_large, lambda index: now.passes(queue, index))
    refused = dict.fromkeys(failing_now, now)
    only_first = [index for index in too_large if index not in refused]
    if not only_first:
        return refused, None
    together = replace(queue.only([*_empty_items(queue), *only_first]), is_last_chance=True)
    first = admit(together, *now)
    refused |= {index: later(index) for index in only_first if index not in first.plan.items}
    return refused, first


def _worst_of(checks: Mapping[int, _Check], queue: Queue, sizes: ItemSizes) -> Admission:
    """The refusal of the item that lacks most, with its smallest plan. That plan takes a long
    search, so the others are only asked whether the memory that this one lacks would do."""
    largest, *others = sizes.largest_of(checks)
    worst = admit(queue.only([largest]), *checks[largest])
    for index in others:
        memory, limits = checks[index]
        more_bytes = worst.missing_bytes + int(_NEARLY_THE_WORST * worst.plan.required_bytes)
        if not _Check(memory, Limits(limits.limit_bytes + more_bytes)).passes(queue, index):
            worst = admit(queue.only([index]), memory, limits)
    return worst


def _empty_items(queue: Queue) -> list[int]:
    """Empty items go with the first micro-batch, whichever items that has."""
    return [index for index in queue.order if not queue.items[index]]


def _is_wasteful(admission: Admission) -> bool:
    """Whether its children compute their shared prefixes many times over."""
    children = admission.plan.children
    whole = admission.queue.prefixes.trees(requests_of(children))
    return sum(child.tree.rows for child in children) > _WASTEFUL * sum(tree.rows for tree in whole)


def _has_chunks(plan: Plan) -> bool:
    return any(child.chunk for child in plan.children)
