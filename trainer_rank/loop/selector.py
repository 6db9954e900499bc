"""Picks the items that are candidates for the next micro-batch."""

from collections.abc import Sequence
from dataclasses import replace

from trainer_rank.cost import learning
from trainer_rank.cost.memory_model import MemoryModel, ready_for_a_retained_graph
from trainer_rank.loop.admission import Admission, Admitter
from trainer_rank.loop.carryover import Carryover
from trainer_rank.loop.pending import PendingItems
from trainer_rank.loop.precheck import precheck
from trainer_rank.memory.cuda import Fragmentation
from trainer_rank.planning.plan import StopReason


class Selector:
    """Decides which of a call's items are offered to the `Admitter` next.

    `choose` goes by the first of these that applies:

    1. Before the first micro-batch, all items are checked. Any that can never fit are refused.
    2. Items that fit only while no gradients exist run first.
    3. While the loss is unknown for some kind of output, one small item with it runs alone.
    4. Otherwise the whole queue is offered, in its order.
    """

    def __init__(
        self, pending: PendingItems, carryover: Carryover, fragmentation: Fragmentation
    ) -> None:
        self.ceiling_bytes: int | None = None  # after running out of memory, or beside other calls
        self._pending, self._carryover, self._fragmentation = pending, carryover, fragmentation
        self._candidates: Sequence[int] = ()
        self._why_no_more: StopReason = "memory"  # if all the candidates are taken

    def choose(self, memory_model: MemoryModel, limit_bytes: int) -> Admission:
        """The next micro-batch or, if its `fits` is false, the refusal."""
        pending = self._pending
        self._candidates, self._why_no_more = pending.indices, "memory"
        if pending.is_untouched and len(pending.indices) > 1:
            verdict = precheck(pending, memory_model, limit_bytes)
            learning.mark_floors_used(memory_model)
            if verdict.refused:
                worst = max(verdict.refused.values(), key=lambda one: one.missing_bytes)
                return replace(worst, also_refused=frozenset(verdict.refused))
            if verdict.first is not None:
                # An ordinary plan leaves more room for the loss, but may not take all these items.
                self._candidates = verdict.first.plan.items
                ordinary = self.replan(memory_model, limit_bytes)
                takes_all = ordinary.plan.items == self._candidates
                return ordinary if takes_all else _ready_to_run(verdict.first)

        if (trial := pending.trial_item(memory_model, limit_bytes)) is not None:
            self._candidates, self._why_no_more = pending.with_empty_items([trial]), "loss_unknown"
        admission = self.replan(memory_model, limit_bytes)
        if admission.fits:
            return admission
        return replace(admission, also_refused=self._others_too_large(memory_model, limit_bytes))

    def replan(
        self, memory_model: MemoryModel, limit_bytes: int, ceiling_bytes: int | None = None
    ) -> Admission:
        """Admits the candidates that `choose` last picked, perhaps under a lower ceiling."""
        carryover = self._carryover
        admitter = Admitter(
            self._pending,
            limit_bytes,
            held_bytes=carryover.held_bytes,
            leftover_bytes=carryover.last_leftover_bytes,
            ceiling_bytes=self.ceiling_bytes if ceiling_bytes is None else ceiling_bytes,
        )
        memory_model = replace(
            memory_model,
            largest_leftover_bytes=carryover.largest_leftover_bytes,
            freed_output_bytes=carryover.held_bytes if carryover.outputs_were_freed else 0,
        )
        admission = _ready_to_run(self._admit_within_the_aim(admitter, memory_model))
        learning.mark_floors_used(memory_model)
        plan = admission.plan
        if plan.limited_by == "items" and len(plan.items) < len(self._pending.indices):
            return replace(admission, plan=replace(plan, limited_by=self._why_no_more))
        return admission

    def _admit_within_the_aim(self, admitter: Admitter, memory_model: MemoryModel) -> Admission:
        """Leaves the allocator room for fragments. A split needs more, so it is planned twice."""

        def admit(gradient_bytes: int, split: bool) -> Admission:
            ceiling = self._fragmentation.aim_bytes(gradient_bytes, split=split)
            if ceiling is None:
                return admitter.admit(self._candidates, memory_model)
            ceiling += memory_model.freed_output_bytes
            if admitter.ceiling_bytes is not None:
                ceiling = min(ceiling, admitter.ceiling_bytes)
            return replace(admitter, ceiling_bytes=ceiling).admit(self._candidates, memory_model)

        plan_memory = memory_model.plan_memory
        admission = admit(plan_memory.new_gradients(plan_memory.models), split=False)
        plan = admission.plan
        if not (plan.split and admission.fits):
            return admission
        aim = self._fragmentation.aim_bytes(plan.estimate.gradient_bytes, split=True)
        if aim is None or plan.required_bytes <= aim:
            return admission
        smaller = admit(plan.estimate.gradient_bytes, split=True)
        return smaller if smaller.fits else admission

    def _others_too_large(self, memory_model: MemoryModel, limit_bytes: int) -> frozenset[int]:
        """The pending items that would not fit even if the loop carried nothing over."""
        carryover = self._carryover
        limit_bytes += carryover.held_bytes + carryover.last_leftover_bytes
        return frozenset(precheck(self._pending, memory_model, limit_bytes).refused)


def _ready_to_run(admission: Admission) -> Admission:
    if not admission.fits:
        return admission
    plan, available_bytes = admission.plan, admission.available_bytes
    ready = ready_for_a_retained_graph(plan, admission.memory_model, available_bytes)
    return replace(admission, plan=ready)
