"""Chooses the next micro-batch, giving an item ever more benefit of the doubt before refusal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.planning.batching import Items, order_items, plan_micro_batch
from trainer_rank.planning.plan import Plan
from trainer_rank.planning.tree import PrefixIndex
from trainer_rank.requests import Request

_BULKY_SHARE = 1 / 8


@dataclass(frozen=True)
class Admission:
    plan: Plan
    cost: MemoryModel  # as it was read for the plan
    available_bytes: int

    @property
    def fits(self) -> bool:
        return self.plan.required_bytes <= self.available_bytes


def running_order(
    items: Items, prefixes: PrefixIndex, cost: MemoryModel, limit_bytes: int
) -> list[int]:
    """Items with bulky outputs go first, while there are small ones left to put between them."""

    def group(item: int) -> int:
        if not items[item]:
            return 0
        return 1 if _output_bytes(items[item], cost) > _BULKY_SHARE * limit_bytes else 2

    return sorted(order_items(items, prefixes), key=group)


def admit(
    pending: Sequence[int],
    items: Items,
    prefixes: PrefixIndex,
    cost: MemoryModel,
    limit_bytes: int,
    held_bytes: int,
    ceiling_bytes: int | None,
    guess: int = 1,
) -> Admission:
    """`limit_bytes` has been charged `held_bytes`, which the caller is expected to free before the
    loss. A plan stays under `ceiling_bytes` if it can."""

    def attempt(pending: Sequence[int], cost: MemoryModel) -> Admission:
        available = limit_bytes + cost.held_bytes
        target = available if ceiling_bytes is None else min(available, ceiling_bytes)
        plan = plan_micro_batch(pending, items, prefixes, cost, target, guess)
        return Admission(plan, cost, available)

    best = attempt(pending, cost)
    if not best.fits and held_bytes > cost.held_bytes:
        best = attempt(best.plan.items, replace(cost, held_bytes=held_bytes))
    if best.fits:
        return best

    # Only what was really seen can refuse an item. The guesses still choose its plan: the one that
    # leaves them most room.
    kind = replace(best.cost, cautious=False)
    smallest = replace(best.plan, estimate=kind.estimate(best.plan.children))
    best = Admission(smallest, kind, best.available_bytes)
    if not best.fits:
        best = attempt(smallest.items, kind)
    if best.fits or not held_bytes:
        return best

    # The outputs that the loop holds may be all that is in the way. Smaller ones can replace them.
    spacer = min(pending, key=lambda item: _output_bytes(items[item], cost))
    if spacer in best.plan.items or _output_bytes(items[spacer], cost) >= held_bytes:
        return best
    other = admit([spacer], items, prefixes, cost, limit_bytes, held_bytes, ceiling_bytes)
    return other if other.fits else best


def _output_bytes(item: Sequence[Request], cost: MemoryModel) -> int:
    return sum(map(cost.plan_memory.output_bytes, item))
