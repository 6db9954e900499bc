"""Estimates the memory of a plan, from the model's part, the loss's part and any floor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from trainer_rank.cost.bounds import Bound
from trainer_rank.cost.loss_profile import LossEstimate, LossMemory, LossModel, signature_of
from trainer_rank.cost.plan_memory import PlanMemory
from trainer_rank.cost.profile import Profile
from trainer_rank.cost.profile_keys import ProfileKeys, item_key
from trainer_rank.cost.retained_graph import RetainedGraph
from trainer_rank.planning.balance import AlignedForward
from trainer_rank.planning.plan import (
    Child,
    EncoderPlan,
    Estimate,
    ForwardKey,
    Plan,
    TimeModel,
    requests_of,
)
from trainer_rank.requests import Request


@dataclass(frozen=True, eq=False)
class MemoryModel:
    """The planner's `CostModel` for one micro-batch, with the model as it is now.

    A plan's peak is the highest of four phases:

    1. The forwards, from `PlanMemory`.
    2. The loss: what the forwards retain, the outputs' gradients, and the loss's own memory from
       `LossModel`.
    3. The model's backward, with whatever the loop body still holds.
    4. The rest of the loop body, beside the outputs and the gradients.

    It only reads the profile. `learning.py` writes to it.
    """

    profile: Profile
    keys: ProfileKeys
    plan_memory: PlanMemory
    loss_model: LossModel
    bound: Bound = Bound.UPPER
    # The most that a loop body of this call has left alive. The budget has been charged for it, so
    # the lower bound does not ask for it again.
    largest_leftover_bytes: int = 0
    # The previous micro-batch's outputs, if the loop is expected to free them before the loss.
    freed_output_bytes: int = 0
    # `estimate` adds each floor that it finds to this list, which copies of the model share.
    # `learning.mark_floors_used` empties it.
    matched_floors: list[str] = field(default_factory=list)
    offload_limit_bytes: int = 0
    time: TimeModel = field(default_factory=TimeModel)
    # The `item_key` of each set of requests. Copies of the model share these.
    _item_keys: dict[frozenset[Request], str] = field(default_factory=dict)

    @property
    def mode(self) -> str:
        """A digest of the settings that the model's memory depends on."""
        return self.keys.mode

    @property
    def recomputable_layers(self) -> int:
        return self.plan_memory.recomputable_layers

    @property
    def can_chunk(self) -> bool:
        return self.plan_memory.chunks is not None

    def encoder_plans(self, requests: Sequence[Request]) -> Sequence[tuple[EncoderPlan, int]]:
        assert self.plan_memory.media is not None
        return self.plan_memory.media.encoder_plans(requests)

    def estimate(self, children: Sequence[Child]) -> Estimate:
        requests = requests_of(children)
        plan_bytes = self.plan_memory.plan(children, self.bound)
        loss, leftover_bytes, _ = self.loop_body(requests)
        phases = (  # the model's part of each, and the loop body's
            (plan_bytes.retained + plan_bytes.backward, loss.backward_bytes),
            (plan_bytes.retained + plan_bytes.output_gradients, loss.loss_bytes),
            (plan_bytes.outputs + plan_bytes.gradients, loss.after_backward_bytes),
        )
        model_bytes, body_bytes = max(phases, key=sum)
        lasting_bytes = max(
            plan_bytes.between_forwards,
            plan_bytes.outputs + plan_bytes.output_gradients + loss.loss_bytes,
            plan_bytes.between_backwards + loss.backward_bytes,
            sum(phases[-1]),
        )
        retained_graph = RetainedGraph(children, self.plan_memory, plan_bytes, loss)
        return Estimate(
            peak_bytes=max(plan_bytes.forward, model_bytes + body_bytes),
            floor_bytes=0 if self.loss_in_floors(requests) is None else self._floor_bytes(children),
            output_bytes=plan_bytes.outputs,
            output_gradient_bytes=plan_bytes.output_gradients,
            gradient_bytes=plan_bytes.gradients,
            loss_bytes=body_bytes,
            forward_beside_outputs_bytes=self.freed_output_bytes + plan_bytes.forward,
            leftover_bytes=leftover_bytes,
            offloaded_bytes=plan_bytes.offloaded,
            offloaded_surplus_bytes=plan_bytes.offloaded_surplus,
            lasting_bytes=lasting_bytes,
            retained_graph_room_bytes=retained_graph.room_bytes(self.loss_model, self.bound),
        )

    def loop_body(self, requests: Sequence[Request]) -> LossEstimate:
        """The `LossModel`'s estimate, with what this call and the item's floors have shown."""
        estimate = self.loss_model.estimate(requests, self.bound)
        loss = estimate.memory
        if self.bound is Bound.LOWER:
            loss = LossMemory(*(max(0, nbytes - self.largest_leftover_bytes) for nbytes in loss))
        elif estimate.cached_bytes > self.largest_leftover_bytes:  # this call has yet to fill it
            loss = LossMemory(*(nbytes + estimate.cached_bytes for nbytes in loss))
        return estimate._replace(memory=loss.union(self.loss_in_floors(requests) or loss))

    def is_cold(self, children: Sequence[Child]) -> bool:
        """Whether no loop body has finished yet for these outputs, in this mode of the model."""
        signature, models = signature_of(requests_of(children)), self.plan_memory.models
        return any(signature not in models[child.key].signatures_seen for child in children)

    def floor_key(self, children: Sequence[Child]) -> str:
        new_gradient_bytes = self.plan_memory.new_gradients(child.key for child in children)
        return self.keys.floor(children, new_gradient_bytes)

    def after_backward(self, keys: Iterable[ForwardKey]) -> Self:
        """This model once forwards with these keys have made their gradients."""
        return replace(self, plan_memory=self.plan_memory.after_backward(keys))

    def unlearned(self) -> Self:
        """This model with the probes alone, as it would be after `reset_profile()`."""
        plan_memory = replace(self.plan_memory, is_corrected=False)
        loss_model = LossModel({}, plan_memory.head, 0)
        return replace(self, profile=Profile(), plan_memory=plan_memory, loss_model=loss_model)

    def loss_in_floors(self, requests: Sequence[Request]) -> LossMemory | None:
        """The most that the loss took, if any plan for just these requests has a floor."""
        if not self.profile.floors:
            return None
        together = frozenset(requests)
        if together not in self._item_keys:
            self._item_keys[together] = item_key(requests)
        return self.profile.floors.loss_memory(self._item_keys[together])

    def _floor_bytes(self, children: Sequence[Child]) -> int:
        floor = self.profile.floors.find(self.floor_key(children))
        if floor is None:
            return 0
        self.matched_floors.append(floor.key)
        return floor.peak_bytes


def ready_for_a_retained_graph(plan: Plan, memory_model: MemoryModel, available_bytes: int) -> Plan:
    """`plan`, with the `replay_parts` that its children need. `memory_model` made its estimate."""
    children, plan_memory = plan.children, memory_model.plan_memory
    if not any(child.grad for child in children):
        return plan
    plan_bytes = plan_memory.plan(children, memory_model.bound)
    loss = memory_model.loop_body(requests_of(children)).memory
    retained_graph = RetainedGraph(children, plan_memory, plan_bytes, loss)
    return replace(plan, children=retained_graph.with_replay_parts(available_bytes))


def with_dummy_forwards(
    plan: Plan, aligned: Sequence[AlignedForward], memory_model: MemoryModel
) -> Plan:
    """`plan` as it runs in lockstep with other ranks' plans: with its children in the aligned
    order, and an estimate that includes the dummy forwards by which it joins theirs."""
    plan_memory = memory_model.plan_memory
    own = tuple(forward.child for forward in aligned if not forward.is_dummy)
    estimate = memory_model.estimate(own) if own else Estimate(0)
    alone = plan_memory.plan(own, Bound.LOWER)
    joined = plan_memory.plan([forward.child for forward in aligned], Bound.LOWER)

    backward = joined.backward
    for forward in aligned:
        # While another rank replays, this one runs a dummy forward in the middle of its backward.
        if forward.replayed_somewhere and not forward.child.replayed:
            dummy_bytes = plan_memory.child(forward.dummy).forward
            backward = max(backward, joined.output_gradients + joined.gradients + dummy_bytes)
    peak = max(estimate.peak_bytes + joined.retained - alone.retained, joined.forward)
    if backward > alone.backward:
        peak = max(peak, joined.retained + backward + estimate.loss_bytes)
    estimate = replace(
        estimate,
        peak_bytes=peak,
        forward_beside_outputs_bytes=memory_model.freed_output_bytes + joined.forward,
        gradient_bytes=joined.gradients,
    )
    return replace(plan, children=own, estimate=estimate)
