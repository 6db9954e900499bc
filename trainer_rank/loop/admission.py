"""Chooses the next micro-batch, and decides whether it may run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainer_rank.cost.bounds import Bound
from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.loop.pending import PendingItems
from trainer_rank.planning.batching import plan_micro_batch
from trainer_rank.planning.plan import Plan, requests_of

# Leftovers below this fraction of the free memory are no reason to change the order.
_NEGLIGIBLE = 0.02


@dataclass(frozen=True)
class Admission:
    """A plan, the memory model that estimated it, and the memory that it was held against."""

    plan: Plan
    memory_model: MemoryModel
    available_bytes: int
    reserved_gradient_bytes: int = 0  # taken off `available_bytes`, for gradients still to come
    also_refused: frozenset[int] = frozenset()  # other items, if this one does not fit

    @property
    def missing_bytes(self) -> int:
        return self.plan.required_bytes - self.available_bytes

    @property
    def refused_indices(self) -> list[int]:
        own = {request.item for request in requests_of(self.plan.children)}
        return sorted(own | self.also_refused)

    @property
    def fits(self) -> bool:
        return self.missing_bytes <= 0


@dataclass(frozen=True)
class Limits:
    """The memory that the next micro-batch may use."""

    free_bytes: int  # what may be allocated now
    # The previous micro-batch's outputs. They are not in `free_bytes`, and the caller's loop is
    # expected to free them between the forward and the loss.
    freeable_bytes: int = 0
    # What the last loop body's variables still hold. The next body is likely to replace it.
    leftover_bytes: int = 0
    # A lower limit that a plan keeps to if it can, for example after a forward ran out of memory.
    ceiling_bytes: int | None = None


def admit(
    candidates: Sequence[int], pending: PendingItems, memory_model: MemoryModel, limits: Limits
) -> Admission:
    """Plans a micro-batch of the first `candidates`, as many as fit.

    If not even the first fits, each cautious assumption is dropped in turn before it is refused:

    1. Count on the loop freeing the previous outputs, even if it has not been seen to.
    2. Use only the loss memory that was really measured, without extrapolating it.
    3. Run an item with small outputs first, which replaces what the loop still holds of the
       previous micro-batch. This comes before 2 if the loop body has left much behind.

    If none of that helps, the result is the nearest plan, and its `fits` is false.
    """

    def attempt(candidates: Sequence[int], memory_model: MemoryModel) -> Admission:
        available = limits.free_bytes + memory_model.freed_output_bytes
        ceiling = available if limits.ceiling_bytes is None else limits.ceiling_bytes
        plan = plan_micro_batch(
            candidates,
            pending.items,
            pending.prefixes,
            memory_model,
            min(available, ceiling),
            pending.last_count,
        )
        return Admission(plan, memory_model, available)

    best = attempt(candidates, memory_model)
    if not best.fits and limits.freeable_bytes > memory_model.freed_output_bytes:
        hopeful = replace(memory_model, freed_output_bytes=limits.freeable_bytes)
        best = attempt(best.plan.items, hopeful)
    if best.fits:
        return best

    def smaller_item_first() -> Admission | None:
        def output_bytes(index: int) -> int:
            return memory_model.plan_memory.item_output_bytes(pending.items[index])

        smallest = min(filter(pending.items.__getitem__, candidates), key=output_bytes)
        if smallest in best.plan.items:
            return None
        other = admit([smallest], pending, memory_model, limits)
        frees = other.plan.estimate.carried_bytes < limits.freeable_bytes + limits.leftover_bytes
        return other if other.fits and frees else None

    if limits.leftover_bytes > _NEGLIGIBLE * limits.free_bytes and (other := smaller_item_first()):
        return other

    # The nearest plan is kept if it now fits, because it leaves the most room for the loss.
    measured = replace(best.memory_model, bound=Bound.LOWER)
    nearest = replace(best.plan, estimate=measured.estimate(best.plan.children))
    best = Admission(nearest, measured, best.available_bytes)
    if not best.fits:
        best = attempt(nearest.items, measured)
    return best if best.fits else smaller_item_first() or best
