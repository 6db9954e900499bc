"""Decides which of a call's pending items run next."""

from collections.abc import Sequence
from dataclasses import replace

from trainer_rank.cost import learning
from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.loop.admission import Admission, Limits, admit
from trainer_rank.loop.held_outputs import HeldOutputs
from trainer_rank.loop.pending import PendingItems
from trainer_rank.loop.precheck import precheck


class Selector:
    """Puts a call's items through admission, and carries what one micro-batch leaves to the next.

    `choose` goes by the first of these that applies:

    1. Before the first micro-batch, all items are checked. Any that can never fit are refused.
    2. Items that fit only while no gradients exist run first.
    3. While the loss is unknown for some kind of output, one small item with it runs alone.
    4. Otherwise the next items in the queue run, as many as fit.
    """

    def __init__(self, pending: PendingItems) -> None:
        self.pending = pending
        self.held = HeldOutputs()
        self.ceiling_bytes: int | None = None  # set by a forward that ran out of memory
        self._has_started = False
        self._candidates: Sequence[int] = ()
        self._leftover_bytes = 0  # what the last loop body left alive, gradients apart
        self._kept_bytes = 0  # the most that any of them has

    def choose(self, memory_model: MemoryModel, limit_bytes: int) -> Admission:
        """The next micro-batch or, if its `fits` is false, the refusal."""
        pending, self._candidates = self.pending, self.pending.indices
        if not self._has_started and len(pending.indices) > 1:
            verdict = precheck(pending, memory_model, limit_bytes)
            learning.mark_floors_used(memory_model)
            if verdict.refused:
                worst = max(verdict.refused.values(), key=lambda one: one.missing_bytes)
                return replace(worst, also_refused=frozenset(verdict.refused))
            if verdict.first is not None:
                self._candidates = verdict.first.plan.items
                cautious = self.admit(memory_model, limit_bytes)
                return cautious if cautious.plan.items == self._candidates else verdict.first

        trial = pending.trial_item(memory_model, limit_bytes)
        if trial is not None:
            self._candidates = pending.with_empty_items([trial])
        admission = self.admit(memory_model, limit_bytes)
        if not admission.fits:
            # What has been learned since the first check may refuse other items too.
            generous_bytes = limit_bytes + self.held.freeable_bytes + self._leftover_bytes
            others = precheck(
                pending, replace(memory_model, kept_bytes=self._kept_bytes), generous_bytes
            )
            return replace(admission, also_refused=frozenset(others.refused))
        if trial is not None and len(admission.plan.items) < len(pending.indices):
            return replace(admission, plan=replace(admission.plan, limited_by="loss_unknown"))
        return admission

    def admit(
        self, memory_model: MemoryModel, limit_bytes: int, ceiling_bytes: int | None = None
    ) -> Admission:
        """Plans the items that `choose` last picked again, perhaps under a lower ceiling."""
        limits = Limits(
            free_bytes=limit_bytes,
            freeable_bytes=self.held.freeable_bytes,
            leftover_bytes=self._leftover_bytes,
            ceiling_bytes=self.ceiling_bytes if ceiling_bytes is None else ceiling_bytes,
        )
        memory_model = replace(
            memory_model,
            kept_bytes=self._kept_bytes,
            freed_output_bytes=limits.freeable_bytes if self.held.seen_freed else 0,
        )
        admission = admit(self._candidates, self.pending, memory_model, limits)
        learning.mark_floors_used(memory_model)
        if admission.plan.limited_by == "items" and len(admission.plan.items) < len(
            self.pending.indices
        ):
            return replace(admission, plan=replace(admission.plan, limited_by="memory"))
        return admission

    def handed_over(self, items: Sequence[int]) -> None:
        self._has_started = True
        self.pending.remove(items)

    def body_ended(self, leftover_bytes: int) -> None:
        self._leftover_bytes = leftover_bytes
        self._kept_bytes = max(self._kept_bytes, leftover_bytes)
