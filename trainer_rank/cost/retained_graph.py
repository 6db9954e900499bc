"""The memory of a plan whose loop body retains its graph, or runs backward more than once.

An estimate counts on backward freeing the activations as it goes, and nothing tells beforehand that
it will not. Two things keep such a body within the limit:

- Where there is no room for all the activations to stay, the children free them even under
  `retain_graph`, and a second backward replays their forwards, in parts if need be. Where there is
  room they stay, and a second backward costs what it does in plain PyTorch.
- Admission leaves room for what those replays cannot avoid.

Neither applies under FSDP2. It allows only one backward, and drops each child's graph itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainer_rank.cost.bounds import Bound
from trainer_rank.cost.loss_profile import LossMemory, LossModel, signature_of
from trainer_rank.cost.plan_memory import PlanBytes, PlanMemory
from trainer_rank.planning.plan import Child, requests_of, with_margin

_MOST_PARTS = 8  # each is a whole forward


@dataclass(frozen=True, eq=False)
class RetainedGraph:
    """Works out one plan's replays in parts, and the room that it is left."""

    children: Sequence[Child]
    plan_memory: PlanMemory
    plan_bytes: PlanBytes
    loss: LossMemory

    @property
    def start_bytes(self) -> int:
        """What the forwards and the loop body hold when backward begins."""
        return self.plan_bytes.retained + self.loss.backward_bytes

    def room_bytes(self, loss_model: LossModel, bound: Bound) -> int:
        """What admission asks for, by what loop bodies have been seen to do.

        A loss that has not been measured may do either. Its second backward can save activations by
        replaying in parts, so its room is only for what that does not shrink: a forward's
        temporaries, and a recomputed layer.
        """
        if self.plan_memory.unsharded:
            return 0
        if loss_model.repeats_backward():
            second = second_backward_bytes(self.plan_bytes)
        elif bound is Bound.UPPER and not self._has_a_known_loss(loss_model):
            recomputes = any(map(self.plan_memory.recomputes, self.children))
            second = second_backward_bytes(self.plan_bytes, in_parts=not recomputes)
        elif loss_model.retains_graph():
            second = 0
        else:
            return 0
        kept = self._kept_by_heads() + self.plan_bytes.kept_by_encoders
        return self.start_bytes + max(second, self.plan_bytes.backward + kept)

    def with_replay_parts(self, available_bytes: int) -> tuple[Child, ...]:
        """The children, with the `replay_parts` that keep them within `available_bytes`."""
        if self.plan_memory.unsharded or self._activations_may_stay(available_bytes):
            return tuple(self.children)
        second_bytes = self.start_bytes + second_backward_bytes(self.plan_bytes)
        missing_bytes = with_margin(second_bytes) - available_bytes

        def in_parts(child: Child) -> Child:
            activation_bytes = self.plan_memory.activation_bytes(child)
            room_bytes = max(1, activation_bytes - missing_bytes)
            parts = max(1, math.ceil(activation_bytes / room_bytes))
            return replace(child, replay_parts=min(parts, _MOST_PARTS))

        return tuple(in_parts(child) if child.grad else child for child in self.children)

    def _has_a_known_loss(self, loss_model: LossModel) -> bool:
        return loss_model.is_known(signature_of(requests_of(self.children)))

    def _activations_may_stay(self, available_bytes: int) -> bool:
        if any(child.replayed for child in self.children):
            return False  # a replay's own estimate counts on its activations going
        backward_bytes = self.plan_bytes.output_gradients + self.plan_bytes.backward_alone
        return with_margin(self.start_bytes + backward_bytes) <= available_bytes

    def _kept_by_heads(self) -> int:
        """What the heads have saved, where the estimate of backward takes it to be freed already.

        That estimate frees a kept child's share for the rest of backward, so those shares add up.
        It leaves out a replayed child's only while that child is replayed, so the largest counts.
        """
        kept = replayed = 0
        for child, cost, _ in self.plan_bytes.trained:
            if child.replayed:
                replayed = max(replayed, cost.head_saved)
            else:
                kept += cost.head_saved
        return kept + replayed


def second_backward_bytes(plan_bytes: PlanBytes, *, in_parts: bool = False) -> int:
    """As `plan_bytes.backward`, for a backward that begins beside the gradients of the first and
    replays each child. With `in_parts`, the least that it takes if no replay saves activations."""
    peak = -sum(cost.released for _, cost, _ in plan_bytes.trained) if in_parts else 0
    freed = 0  # by the later children, whose backward comes first
    for child, cost, excess in reversed(plan_bytes.trained):
        emptied = -freed - cost.released  # the level from which this child is replayed
        if in_parts:
            peak = max(peak, emptied + cost.least_replay)
        else:
            backward = cost.backward + (excess if child.replayed else 0) - freed
            peak = max(peak, backward, emptied + cost.replay)
        freed += cost.released + (0 if child.replayed else excess)
    return plan_bytes.output_gradients + plan_bytes.gradients + peak
