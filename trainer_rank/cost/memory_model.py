"""Estimates the memory of a plan, from the model's part and the loss's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from trainer_rank.cost.bounds import Bound
from trainer_rank.cost.loss_model import LossModel
from trainer_rank.cost.loss_profile import LossMemory
from trainer_rank.cost.loss_sizes import signature_of
from trainer_rank.cost.plan_memory import PlanBytes, PlanMemory
from trainer_rank.cost.profile import ModelProfile, Profile
from trainer_rank.planning.plan import Child, Estimate, ForwardKey, requests_of
from trainer_rank.planning.time_model import TimeModel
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
    mode: str  # a digest of all that the model's memory depends on
    plan_memory: PlanMemory
    loss_model: LossModel
    bound: Bound = Bound.UPPER
    # The most that a loop body of this call has left alive. The budget has been charged for it, so
    # the lower bound does not ask for it again.
    largest_leftover_bytes: int = 0
    # The previous micro-batch's outputs, if the loop is expected to free them before the loss.
    freed_output_bytes: int = 0
    # `estimate` adds each floor that it finds to this list, which copies of the model share. The
    # scheduler then marks them as recently used.
    matched_floors: list[str] = field(default_factory=list)
    offload_limit_bytes: int = 0
    time: TimeModel = field(default_factory=TimeModel)

    @property
    def recomputable_layers(self) -> int:
        return self.plan_memory.recomputation.layers

    @property
    def can_chunk(self) -> bool:
        return self.plan_memory.chunks is not None

    def estimate(self, children: Sequence[Child]) -> Estimate:
        requests = requests_of(children)
        plan_bytes = self.plan_memory.plan(children, self.bound)
        loss, leftover_bytes, cached_bytes = self.loss_model.estimate(requests, self.bound)
        if self.bound is Bound.LOWER:
            loss = LossMemory(*(max(0, nbytes - self.largest_leftover_bytes) for nbytes in loss))
        elif cached_bytes > self.largest_leftover_bytes:  # this call has yet to fill that cache
            loss = LossMemory(*(nbytes + cached_bytes for nbytes in loss))
        floor_bytes = 0
        if all(request.item == requests[0].item for request in requests):
            loss = loss.union(self.profile.floors.loss_memory(requests) or loss)
            own_layers = self.plan_memory.recomputation.own_layers
            if floor := self.profile.floors.find(children, self.floor_mode(children), own_layers):
                floor_bytes = floor.peak_bytes
                self.matched_floors.append(floor.composition)
        phases = (  # the model's part of each, and the loop body's
            (plan_bytes.retained + plan_bytes.backward, loss.backward_bytes),
            (plan_bytes.retained + plan_bytes.output_gradients, loss.loss_bytes),
            (plan_bytes.outputs + plan_bytes.gradients, loss.after_backward_bytes),
        )
        model_bytes, body_bytes = max(phases, key=sum)
        at_backward = plan_bytes.retained + loss.backward_bytes
        lasting_bytes = max(
            plan_bytes.between_forwards,
            plan_bytes.outputs + plan_bytes.output_gradients + loss.loss_bytes,
            plan_bytes.between_backwards + loss.backward_bytes,
            sum(phases[-1]),
        )
        return Estimate(
            peak_bytes=max(plan_bytes.forward, model_bytes + body_bytes),
            floor_bytes=floor_bytes,
            output_bytes=plan_bytes.outputs,
            output_gradient_bytes=plan_bytes.output_gradients,
            gradient_bytes=plan_bytes.gradients,
            loss_bytes=body_bytes,
            forward_beside_outputs_bytes=self.freed_output_bytes + plan_bytes.forward,
            leftover_bytes=leftover_bytes,
            offloaded_bytes=plan_bytes.offloaded,
            lasting_bytes=lasting_bytes,
            retaining_bytes=at_backward + plan_bytes.output_gradients + plan_bytes.backward_alone,
            second_backward_bytes=at_backward + plan_bytes.second_backward,
            retained_graph_room_bytes=self._retained_graph_room(
                children, requests, plan_bytes, at_backward
            ),
        )

    def _retained_graph_room(
        self,
        children: Sequence[Child],
        requests: Sequence[Request],
        plan_bytes: PlanBytes,
        at_backward: int,
    ) -> int:
        """The memory to leave for a loop body that retains the graph or runs backward twice.

        A loss that has not been measured may do either. A second backward can save activations by
        replaying in parts, so its room is only for what that does not shrink: a forward's
        temporaries, and a recomputed layer.
        """
        if self.plan_memory.unsharded:  # FSDP2 allows only one
            return 0
        second = 0
        if self.loss_model.repeats_backward():
            second = plan_bytes.second_backward
        elif self.bound is Bound.UPPER and not self.loss_model.is_known(signature_of(requests)):
            recomputes = any(map(self.plan_memory.recomputes, children))
            second = plan_bytes.second_backward if recomputes else plan_bytes.least_second_backward
        elif not self.loss_model.retains_graph():
            return 0
        return at_backward + max(second, plan_bytes.backward + plan_bytes.retained_by_heads)

    def is_cold(self, children: Sequence[Child]) -> bool:
        """Whether no loop body has finished yet for these outputs, in this mode of the model."""
        signature, models = signature_of(requests_of(children)), self.plan_memory.models
        return any(signature not in models[child.key].signatures_seen for child in children)

    def floor_mode(self, children: Sequence[Child]) -> object:
        """The state of the model, as the keys of floors have it."""
        return self.mode, self.plan_memory.new_gradients(child.key for child in children)

    def after_backward(self, keys: Iterable[ForwardKey]) -> Self:
        """This model once forwards with these keys have made their gradients."""
        return replace(self, plan_memory=self.plan_memory.after_backward(keys))

    def unlearned(self) -> Self:
        """This model with the probes alone, as it would be after `reset_profile()`."""
        models = {key: ModelProfile(one.scaling) for key, one in self.plan_memory.models.items()}
        recomputation = self.plan_memory.recomputation.unlearned()
        plan_memory = replace(self.plan_memory, models=models, recomputation=recomputation)
        loss_model = LossModel({}, plan_memory, 0)
        return replace(self, profile=Profile(), plan_memory=plan_memory, loss_model=loss_model)
