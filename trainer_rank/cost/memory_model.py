"""Estimates the memory of a plan, from the model's part and the loss's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from trainer_rank.cost.bounds import Bound
from trainer_rank.cost.loss_profile import (
    LossMemory,
    LossProfile,
    OutputSignature,
    Sizes,
    is_part_of,
    loss_sizes,
    signature_entry,
    signature_of,
)
from trainer_rank.cost.plan_memory import PlanBytes, PlanMemory
from trainer_rank.cost.profile import ModelProfile, Profile
from trainer_rank.planning.balance import AlignedForward
from trainer_rank.planning.plan import (
    Child,
    Estimate,
    ForwardKey,
    Plan,
    TimeModel,
    requests_of,
    with_margin,
)
from trainer_rank.requests import Request

# MERGED Predicts the memory of the caller's loop body from what the profile has measured of it.


# Until a loss has been measured, an item's plan leaves room for this many copies of its outputs.
_UNKNOWN_LOSS_COPIES = 4


class LossEstimate(NamedTuple):
    memory: LossMemory = LossMemory()
    leftover_bytes: int = 0  # what the body's variables still hold during the next micro-batch
    cached_bytes: int = 0  # what it takes besides, if it is the first body of its call


class LossModel:
    """Looks a micro-batch's loss up by its output signature. It is made for one micro-batch.

    While an item's own signature has not been measured, its loss is *unknown*, and the `Selector`
    runs one small such item alone. Items of several signatures may then make a new one together.
    Each kind of request in it is taken to cost what it did in the latest micro-batch that had it.
    """

    def __init__(
        self,
        losses: Mapping[OutputSignature, LossProfile],
        plan_memory: PlanMemory,
        longest_in_call: int,
    ) -> None:
        self._losses, self._plan_memory, self._longest = losses, plan_memory, longest_in_call
        # Splitting tries many plans for the same requests.
        self._estimates: dict[tuple[Bound, frozenset[Request]], LossEstimate] = {}

    def is_known(self, signature: OutputSignature) -> bool:
        return signature in self._losses and self._losses[signature].is_known

    def repeats_backward(self) -> bool:
        """Whether a loop body has been seen to run several backwards, whatever its outputs."""
        return any(profile.repeats_backward for profile in self._losses.values())

    def retains_graph(self) -> bool:
        """Whether a loop body has been seen to use `retain_graph`, whatever its outputs."""
        return any(profile.retains_graph for profile in self._losses.values())

    def sizes(self, requests: Sequence[Request], signature: OutputSignature) -> Sizes:
        def outputs(request: Request) -> tuple[str, int]:
            entry = signature_entry(request)
            if entry not in signature:  # only the outputs that `signature` knows of count
                entry = max(one for one in signature if is_part_of(one, entry))
            return entry, self._plan_memory.head(request).output_bytes(request.spec, entry)

        return loss_sizes(requests, signature, self._longest, outputs)

    def estimate(self, requests: Sequence[Request], bound: Bound) -> LossEstimate:
        key = bound, frozenset(requests)
        if key not in self._estimates:
            self._estimates[key] = self._estimate(requests, bound)
        return self._estimates[key]

    def _estimate(self, requests: Sequence[Request], bound: Bound) -> LossEstimate:
        signature = signature_of(requests)
        profile = self._losses.get(signature)
        if profile is not None and profile.is_known:
            return self._measured(requests, signature, bound)
        guess = self._guess(requests) if bound is Bound.UPPER else LossEstimate()
        if profile is None:
            return guess
        overruns = profile.read_overruns(bound, self.sizes(requests, signature))
        return guess._replace(memory=guess.memory.union(overruns))

    def _measured(
        self, requests: Sequence[Request], signature: OutputSignature, bound: Bound
    ) -> LossEstimate:
        profile, sizes = self._losses[signature], self.sizes(requests, signature)
        gradient_bytes = self._differentiable_bytes([one for one in requests if one.grad])
        memory = profile.read(bound, sizes, gradient_bytes)
        return LossEstimate(memory, profile.leftover.read(bound, sizes), profile.cached_bytes)

    def _guess(self, requests: Sequence[Request]) -> LossEstimate:
        by_entry = defaultdict(list)
        for request in requests:
            by_entry[signature_entry(request)].append(request)
        loss_bytes = backward_bytes = after_bytes = leftover_bytes = 0
        for entry, alike in by_entry.items():
            if (signature := self._latest_with(entry)) is None:
                loss_bytes += _UNKNOWN_LOSS_COPIES * self._differentiable_bytes(alike)
                signature = self._latest_with(entry, or_a_part=True)
            if signature is not None:
                part = self._measured(alike, signature, Bound.UPPER)
                loss_bytes += part.memory.loss_bytes
                backward_bytes += part.memory.backward_bytes
                after_bytes += part.memory.after_backward_bytes
                leftover_bytes += part.leftover_bytes
        return LossEstimate(LossMemory(loss_bytes, backward_bytes, after_bytes), leftover_bytes)

    def _latest_with(self, entry: str, *, or_a_part: bool = False) -> OutputSignature | None:
        for signature in reversed(list(self._losses)):
            found = entry in signature or (
                or_a_part and any(is_part_of(one, entry) for one in signature)
            )
            if found and self._losses[signature].is_known:
                return signature
        return None

    def _differentiable_bytes(self, requests: Sequence[Request]) -> int:
        return sum(self._plan_memory.head(one).output_gradient_bytes(one.spec) for one in requests)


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


# MERGED Keeps a plan within its limit if the caller's backward turns out to retain the graph.
#
# An estimate counts on backward freeing the activations as it goes, and nothing tells beforehand that
# it will not. Where there is room for them all to stay, they may, and a second backward costs what it
# does in plain PyTorch. Otherwise the children free them all the same, and replay for a second one.


_MOST_PARTS = 8  # each is a whole forward


def ready_for_a_retained_graph(plan: Plan, memory_model: MemoryModel, available_bytes: int) -> Plan:
    """`plan`, with the `replay_parts` that its children need."""
    # A replay's own estimate counts on its activations going, so `retaining_bytes` cannot vouch.
    replays = any(child.replayed for child in plan.children)
    has_room = not replays and with_margin(plan.estimate.retaining_bytes) <= available_bytes
    if has_room or memory_model.plan_memory.unsharded:  # FSDP2 drops each child's graph itself
        return plan
    missing_bytes = with_margin(plan.estimate.second_backward_bytes) - available_bytes

    def in_parts(child: Child) -> Child:
        activation_bytes = memory_model.plan_memory.activation_bytes(child)
        room_bytes = max(1, activation_bytes - missing_bytes)
        parts = max(1, math.ceil(activation_bytes / room_bytes))
        return replace(child, replay_parts=min(parts, _MOST_PARTS))

    children = tuple(in_parts(child) if child.grad else child for child in plan.children)
    return replace(plan, children=children)


# MERGED The memory that a plan takes when it has to run in lockstep with other ranks' plans.


def with_dummy_forwards(
    plan: Plan, aligned: Sequence[AlignedForward], memory_model: MemoryModel
) -> Plan:
    """`plan` with its children in the aligned order, and an estimate that includes the dummies."""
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
