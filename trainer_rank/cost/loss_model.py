"""Predicts the memory of the caller's loop body from what the profile has measured of it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trainer_rank.cost.bounds import Bound
from trainer_rank.cost.loss_profile import LossMemory, LossProfile
from trainer_rank.cost.loss_sizes import (
    OutputSignature,
    Sizes,
    is_part_of,
    loss_sizes,
    signature_entry,
    signature_of,
)
from trainer_rank.cost.plan_memory import PlanMemory
from trainer_rank.requests import Request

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
