"""Estimates plans from the model's part and the caller's, and learns from the ones that ran."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from trainer_rank.cost.bounds import Bounds
from trainer_rank.cost.floors import LossMemory
from trainer_rank.cost.plan_memory import PlanBytes, PlanMemory
from trainer_rank.cost.profile import (
    LossProfile,
    ModelProfile,
    OutputSignature,
    Profile,
    is_part_of,
    signature_entry,
)
from trainer_rank.memory.monitor import ForwardUsage, LossUsage
from trainer_rank.planning.plan import Child, Estimate, Plan
from trainer_rank.requests import Request

# Until a loss has been seen, it is taken to make this many copies of the outputs.
_UNSEEN_LOSS_COPIES = 4
# A prediction that is this little too low is left to the margin. Learned, it would be multiplied.
_NOISE = 0.05
_AGE_OF_A_REFUSAL = 8  # in micro-batches


@dataclass(eq=False)
class MemoryModel:
    """The cost model for one micro-batch, with the model as it is now.

    A cautious one reads each learned curve at its upper bound. The other reads the lower bound, and
    is for an item that would otherwise be refused on a guess.
    """

    profile: Profile
    mode: str
    plan_memory: PlanMemory
    cautious: bool = True
    # What the caller kept from one micro-batch of this call. The budget has been charged for it.
    kept_bytes: int = 0
    # The previous micro-batch's outputs, where they are counted through the forward only.
    held_bytes: int = 0

    def estimate(self, children: Sequence[Child]) -> Estimate:
        model = self.plan_memory.plan(children, self._read)
        share = self._share(children)
        floor_bytes = 0
        if len({request.item for request in _requests(children)}) == 1:
            share = share.union(self.profile.floors.share(children))
            floor_bytes = self.profile.floors.floor_bytes(children, self._floor_mode(children))
        loss = model.retained + model.output_gradients + share.loss_bytes
        backward = model.retained + model.backward + share.backward_bytes
        return Estimate(
            peak_bytes=max(model.forward, loss, backward),
            with_held_bytes=self.held_bytes + model.forward,
            floor_bytes=floor_bytes,
            output_bytes=model.outputs,
            output_gradient_bytes=model.output_gradients,
            gradient_bytes=model.gradients,
            caller_bytes=share.loss_bytes if loss > backward else share.backward_bytes,
        )

    def is_cold(self, children: Sequence[Child]) -> bool:
        signature = _signature(children)
        return any(
            signature not in self.plan_memory.models[child.kind].signatures_seen
            for child in children
        )

    def learn(self, plan: Plan, forwards: Sequence[ForwardUsage], body: LossUsage) -> bool:
        """Takes in a micro-batch that ran to its end. False if its floor found no room."""
        children = plan.children
        if not children:
            return True
        signature = _signature(children)
        for child, seen in zip(children, forwards, strict=True):
            memory = self.plan_memory.models[child.kind]
            memory.saw(signature)
            if not child.replayed:
                predicted = self.plan_memory.child(child)
                sizes = [predicted.forward]
                memory.forward_excess.add(sizes, _excess(seen.peak_bytes, predicted.forward))
                memory.retained_excess.add(sizes, _excess(seen.retained_bytes, predicted.retained))

        model = self.plan_memory.plan(children, Bounds.lower)
        share = _callers_share(model, body)
        self.profile.caller(signature).add(self._output_sizes(children, signature), share)
        new_gradients = self.plan_memory.new_gradients(children)
        self.kept_bytes = max(self.kept_bytes, body.kept_bytes - new_gradients)
        return not plan.split or self.profile.floors.record(
            children, self._floor_mode(children), body.peak_bytes, share
        )

    def refused(self, plan: Plan, available_bytes: int) -> None:
        """A refusal brings no observation, so one heavy call could refuse all others for ever. What
        refused this plan, if it was no floor and not the probes, therefore grows older."""
        children = plan.children
        models = {kind: ModelProfile(one.scaling) for kind, one in self.plan_memory.models.items()}
        unlearned = replace(
            self,
            profile=Profile(self.profile.floors),
            plan_memory=replace(self.plan_memory, models=models),
        )
        if unlearned.estimate(children).required_bytes <= available_bytes:
            for kind in {child.kind for child in children}:
                for bounds in self.plan_memory.models[kind].corrections:
                    bounds.age(_AGE_OF_A_REFUSAL)
            for bounds in self.profile.callers.get(_signature(children), ()):
                bounds.age(_AGE_OF_A_REFUSAL)

    def _share(self, children: Sequence[Child]) -> LossMemory:
        signature = _signature(children)
        if signature in self.profile.callers:
            return self._seen_share(
                self.profile.callers[signature], self._output_sizes(children, signature)
            )
        if not self.cautious:
            return LossMemory()
        # Outputs that were seen in other company are taken to cost what they did there.
        share, unseen = LossMemory(), signature
        for other, caller in self.profile.callers.items():
            if any(sizes := self._output_sizes(children, other)):
                share = share.union(self._seen_share(caller, sizes))
                unseen -= other
        floating_bytes = sum(
            self.plan_memory.output_bytes(r) - 8 * r.spec.top_k * len(r.spec.returned)
            for r in _requests(children)
            if signature_entry(r) in unseen
        )
        return share._replace(loss_bytes=share.loss_bytes + _UNSEEN_LOSS_COPIES * floating_bytes)

    def _seen_share(self, caller: LossProfile, output_sizes: Sequence[int]) -> LossMemory:
        credit = 0 if self.cautious else self.kept_bytes
        return LossMemory(*(max(0, self._read(bounds, output_sizes) - credit) for bounds in caller))

    def _output_sizes(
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
                (self.plan_memory.output_bytes(request, part) for part in parts), default=0
            )
            by_item[request.item] += nbytes
            largest = max(largest, nbytes)
        return by_item.total(), max(by_item.values()), largest

    def _read(self, bounds: Bounds, sizes: Sequence[int]) -> int:
        return bounds.upper(sizes) if self.cautious else bounds.lower(sizes)

    def _floor_mode(self, children: Sequence[Child]) -> object:
        return self.mode, self.plan_memory.new_gradients(children)


def _requests(children: Sequence[Child]) -> Iterator[Request]:
    return (request for child in children for request in child.tree.requests)


def _signature(children: Sequence[Child]) -> OutputSignature:
    return frozenset(map(signature_entry, _requests(children)))


def _callers_share(model: PlanBytes, body: LossUsage) -> LossMemory:
    """The loss is seen apart from the model, so its share is exact. During backward the two are
    mixed: what the model does not explain is the caller's, and may come at any moment."""
    output_gradients = min(model.output_gradients, body.held_bytes)  # a sum's take no memory
    loss_bytes, held = body.loss_bytes - output_gradients, body.held_bytes - output_gradients
    unexplained = body.backward_bytes - model.backward_alone
    share = LossMemory(loss_bytes, held)
    if unexplained > model.backward_alone // 4:  # more than an error of the probes could be
        share = LossMemory(
            max(loss_bytes, held + body.backward_bytes - model.gradients), held + unexplained
        )
    # A backward that retains its graph allocates no more than another, but frees nothing.
    at_the_loss = model.retained + model.output_gradients + share.loss_bytes
    if body.peak_in_backward and body.peak_bytes > at_the_loss:
        return share.union(LossMemory(0, _excess(body.peak_bytes, model.retained + model.backward)))
    return share


def _excess(seen_bytes: int, predicted_bytes: int) -> int:
    return seen_bytes - predicted_bytes if seen_bytes > (1 + _NOISE) * predicted_bytes else 0
