"""Estimates plans from the model's part and the caller's, and learns from the ones that ran."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from trainer_rank.cost.bounds import Bound
from trainer_rank.cost.floors import LossMemory
from trainer_rank.cost.plan_memory import PlanMemory
from trainer_rank.cost.profile import (
    LossProfile,
    OutputSignature,
    Profile,
    is_part_of,
    signature_entry,
)
from trainer_rank.planning.plan import Child, Estimate
from trainer_rank.requests import Request

# Until a loss has been seen, it is taken to make this many copies of the outputs.
_UNSEEN_LOSS_COPIES = 4


@dataclass(frozen=True, eq=False)
class MemoryModel:
    """The cost model for one micro-batch, with the model as it is now.

    A cautious one reads each learned curve at its upper bound. The other reads the lower bound, and
    is for an item that would otherwise be refused on a guess.
    """

    profile: Profile
    mode: str
    plan_memory: PlanMemory
    bound: Bound = Bound.UPPER
    # What the caller kept from one micro-batch of this call. The budget has been charged for it.
    kept_bytes: int = 0
    # The previous micro-batch's outputs, where they are counted through the forward only.
    freed_output_bytes: int = 0
    matched_floors: list[str] = field(default_factory=list)

    def estimate(self, children: Sequence[Child]) -> Estimate:
        model = self.plan_memory.plan(children, self.bound)
        share = self._share(children)
        floor_bytes = 0
        if len({request.item for request in _requests(children)}) == 1:
            share = share.union(self.profile.floors.loss_memory(_requests(children)) or share)
            if floor := self.profile.floors.find(children, self.floor_mode(children)):
                floor_bytes = floor.peak_bytes
                self.matched_floors.append(floor.composition)
        loss = model.retained + model.output_gradients + share.loss_bytes
        backward = model.retained + model.backward + share.backward_bytes
        return Estimate(
            peak_bytes=max(model.forward, loss, backward),
            forward_beside_outputs_bytes=self.freed_output_bytes + model.forward,
            floor_bytes=floor_bytes,
            output_bytes=model.outputs,
            output_gradient_bytes=model.output_gradients,
            gradient_bytes=model.gradients,
            loss_bytes=share.loss_bytes if loss > backward else share.backward_bytes,
        )

    def is_cold(self, children: Sequence[Child]) -> bool:
        signature = signature_of(children)
        return any(
            signature not in self.plan_memory.models[child.key].signatures_seen
            for child in children
        )

    def _share(self, children: Sequence[Child]) -> LossMemory:
        signature = signature_of(children)
        if signature in self.profile.losses:
            return self._seen_share(
                self.profile.losses[signature], self.output_sizes(children, signature)
            )
        if self.bound is Bound.LOWER:
            return LossMemory()
        # Outputs that were seen in other company are taken to cost what they did there.
        share, unseen = LossMemory(), signature
        for other, caller in self.profile.losses.items():
            if any(sizes := self.output_sizes(children, other)):
                share = share.union(self._seen_share(caller, sizes))
                unseen -= other
        floating_bytes = sum(
            self.plan_memory.item_output_bytes([r]) - 8 * r.spec.top_k * len(r.spec.returned)
            for r in _requests(children)
            if signature_entry(r) in unseen
        )
        return share._replace(loss_bytes=share.loss_bytes + _UNSEEN_LOSS_COPIES * floating_bytes)

    def _seen_share(self, caller: LossProfile, output_sizes: Sequence[int]) -> LossMemory:
        credit = 0 if self.bound is Bound.UPPER else self.kept_bytes
        return LossMemory(
            *(max(0, bounds.read(self.bound, output_sizes) - credit) for bounds in caller)
        )

    def output_sizes(
        self, children: Sequence[Child], signature: OutputSignature
    ) -> tuple[int, int, int]:
        """The bytes of these outputs: all, the largest item's and the largest request's."""
        by_item: Counter[int] = Counter()
        largest = 0
        for request in _requests(children):
            entry = signature_entry(request)
            parts = (
                [entry]
                if entry in signature
                else [one for one in signature if is_part_of(one, entry)]
            )
            nbytes = max(
                (self.plan_memory.head(request).output_bytes(request.spec, part) for part in parts),
                default=0,
            )
            by_item[request.item] += nbytes
            largest = max(largest, nbytes)
        return by_item.total(), max(by_item.values()), largest

    def floor_mode(self, children: Sequence[Child]) -> object:
        return self.mode, self.plan_memory.new_gradients(child.key for child in children)


def _requests(children: Sequence[Child]) -> Iterator[Request]:
    return (request for child in children for request in child.tree.requests)


def signature_of(children: Sequence[Child]) -> OutputSignature:
    return frozenset(map(signature_entry, _requests(children)))
