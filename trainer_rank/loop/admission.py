"""Plans a micro-batch, and relaxes the cautious assumptions until the plan fits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainer_rank.cost.bounds import Bound
from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.loop.pending import PendingItems
from trainer_rank.planning.batching import plan_micro_batch
from trainer_rank.planning.plan import Plan, requests_of

# Leftovers below this fraction of the limit are no reason to change the order of items.
_NEGLIGIBLE = 0.02
_SHARE_FOR_SPEED = 1 / 8


@dataclass(frozen=True)
class Admission:
    """A plan, the memory model that estimated it, and the memory that it was held against."""

    plan: Plan
    memory_model: MemoryModel
    available_bytes: int  # the limit, plus the previous outputs if they are expected to be freed
    reserved_gradient_bytes: int = 0  # taken off `available_bytes`, for gradients still to come
    also_refused: frozenset[int] = frozenset()  # other items, if this one does not fit

    @property
    def fits(self) -> bool:
        return self.missing_bytes <= 0

    @property
    def missing_bytes(self) -> int:
        return self.plan.required_bytes - self.available_bytes

    @property
    def refused_indices(self) -> list[int]:
        own = {request.item for request in requests_of(self.plan.children)}
        return sorted(own | self.also_refused)


@dataclass(frozen=True)
class Admitter:
    """Admits one micro-batch. `carryover.py` explains the held outputs and the leftovers."""

    pending: PendingItems
    limit_bytes: int  # what may be allocated now
    held_bytes: int = 0
    leftover_bytes: int = 0
    # A lower limit that a plan keeps to if it can, for example after a forward ran out of memory.
    ceiling_bytes: int | None = None

    def admit(self, candidates: Sequence[int], memory_model: MemoryModel) -> Admission:
        """Plans the first `candidates`, as many as fit. If not even the first does, and nothing
        below helps, the result is its smallest plan and `fits` is false."""
        best = self._plan(candidates, memory_model)
        if best.fits:
            return best

        # Count on the loop freeing the held outputs, even if it has not been seen to.
        if self.held_bytes > memory_model.freed_output_bytes:
            hopeful = replace(memory_model, freed_output_bytes=self.held_bytes)
            best = self._plan(best.plan.items, hopeful)
            if best.fits:
                return best

        # Getting rid of large leftovers is safer than assuming a light loss, so it comes first.
        much_is_left = self.leftover_bytes > _NEGLIGIBLE * self.limit_bytes
        if much_is_left and (other := self._smaller_item(candidates, memory_model, best.plan)):
            return other
        best = self._with_the_measured_loss(best)
        if best.fits:
            return best
        return self._smaller_item(candidates, memory_model, best.plan) or best

    def _plan(self, candidates: Sequence[int], memory_model: MemoryModel) -> Admission:
        """An item that cannot keep to the ceiling gets its smallest plan, or nearly so."""
        ceiling = self.ceiling_bytes
        admission = self._plan_within(ceiling, candidates, memory_model)
        if ceiling is None or admission.plan.required_bytes <= ceiling:
            return admission
        return self._with_larger_chunks(admission, admission.plan.required_bytes)

    def _plan_within(
        self, ceiling_bytes: int | None, candidates: Sequence[int], memory_model: MemoryModel
    ) -> Admission:
        pending, available = self.pending, self.limit_bytes + memory_model.freed_output_bytes
        aim = available if ceiling_bytes is None else min(available, ceiling_bytes)
        plan = plan_micro_batch(
            candidates, pending.items, pending.prefixes, memory_model, aim, pending.last_count
        )
        return Admission(plan, memory_model, available)

    def _with_larger_chunks(self, smallest: Admission, most_spare_bytes: int) -> Admission:
        """The smallest chunks are far slower than ones that take a little more. So chunks may use a
        small share of the memory that their smallest plan leaves spare."""
        if not (smallest.fits and _has_chunks(smallest)):
            return smallest
        plan, spare_bytes = smallest.plan, min(-smallest.missing_bytes, most_spare_bytes)
        ceiling = plan.required_bytes + int(_SHARE_FOR_SPEED * spare_bytes)
        faster = self._plan_within(ceiling, plan.items, smallest.memory_model)
        return faster if faster.fits else smallest

    def _with_the_measured_loss(self, too_large: Admission) -> Admission:
        """Estimates an item by the lower bound, so that a guess never refuses it.

        The loss may well be heavier than that, so the item never gets a faster plan for it. It
        keeps the plan that is smallest by the upper bound or, if that does not fit, takes the one
        that is smallest by the lower bound.
        """
        measured = replace(too_large.memory_model, bound=Bound.LOWER)
        smallest = replace(too_large.plan, estimate=measured.estimate(too_large.plan.children))
        admission = Admission(smallest, measured, too_large.available_bytes)
        if admission.fits and not _has_chunks(admission):
            return admission
        admission = self._plan_within(0, smallest.items, measured)
        if not admission.fits:  # the search for the smallest plan passes over the last few bytes
            return self._plan_within(None, smallest.items, measured)
        return self._with_larger_chunks(admission, self.ceiling_bytes or self.limit_bytes)

    def _smaller_item(
        self, candidates: Sequence[int], memory_model: MemoryModel, too_large: Plan
    ) -> Admission | None:
        """The candidate with the smallest outputs, if running it first would free memory. Its
        outputs and variables replace the larger ones that the loop holds now."""
        items, output_bytes = self.pending.items, memory_model.plan_memory.item_output_bytes
        with_requests = (index for index in candidates if items[index])
        smallest = min(with_requests, key=lambda index: output_bytes(items[index]))
        if smallest in too_large.items:
            return None
        other = self.admit([smallest], memory_model)
        frees = other.plan.estimate.carried_bytes < self.held_bytes + self.leftover_bytes
        return other if other.fits and frees else None


def _has_chunks(admission: Admission) -> bool:
    return any(child.chunk for child in admission.plan.children)
