"""The largest sizes that fit in a budget, by the memory model and the planner that a run uses.

The model gets the probes that a run would give it, and all else is estimated. So the budget may be
larger than this machine's memory.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
from torch import nn

from trainer_rank.carry.offload import Offload
from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.cost.profile_file import ProfileStore
from trainer_rank.inputs import Unset
from trainer_rank.loop.admit import Admission, Limits, admit
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.layers import Recompute
from trainer_rank.planning.batching import Queue
from trainer_rank.planning.item import arrange, plan_leanest
from trainer_rank.planning.plan import MARGIN_PERCENT, Child, Estimate
from trainer_rank.planning.tree import PackingOptions, PrefixIndex
from trainer_rank.profiling.profiler import Profiler
from trainer_rank.profiling.self_checks import SelfChecks
from trainer_rank.requests import OutputSpec, Request
from trainer_rank.utils.messages import warn

MOST_TOKENS = 2**22  # where the search ends
# A run corrects its estimates by what it sees, which would refuse a length that only just fitted.
RESERVE_PERCENT = 5
# Each length that is tried in chunks is a search of its own, so the longest is found to about 3%.
_STEPS_PER_DOUBLING = 32

# The kinds of plan. Each may do what the ones before it do, and is slower and smaller.
Kind = Literal["whole", "recomputed", "chunked", "offloaded"]
_IN_CHUNKS = "chunked", "offloaded"
Uses = dict[str, int]


class Capacity:
    """Finds what fits, for sequences that share nothing and have a target at every position.

    A step's first micro-batch makes the gradients as its activations go. A later one runs beside
    all of them, and beside the outputs of the one before. A size must fit as both.
    """

    def __init__(
        self, module: nn.Module, budget_bytes: int, recompute: Recompute, offload: Offload
    ) -> None:
        self.model = CausalLM(module, recompute)
        self._budget_bytes = budget_bytes
        self._profiler = Profiler(ProfileStore(None, warn), warn)
        self._runner = replace(SelfChecks(warn).runner(self.model, budget_bytes), offload=offload)
        self._key = self.model.adapters.label(Unset), True
        self._packing = self._runner.packing(PackingOptions(packed=True, share_prefixes=False))
        cost = self._cost(1)
        self.gradient_bytes = cost.plan_memory.new_gradients([self._key])
        self.recomputable_layers = cost.recomputable_layers
        self.offload_limit_bytes = cost.offload_limit_bytes
        is_open: dict[Kind, bool] = {
            "whole": True,
            "recomputed": self.recomputable_layers > 0,
            "chunked": cost.can_chunk,
            "offloaded": cost.can_chunk and self.offload_limit_bytes > 0,
        }
        self.kinds = [kind for kind in is_open if is_open[kind]]

    @property
    def packed(self) -> bool:
        return self._runner.packed

    def longest(self) -> dict[Kind, int]:
        """The longest sequence for each kind of plan that allows a longer one than those before."""
        found: dict[Kind, int] = {}
        known = 0
        for kind in self.kinds:
            length = self.longest_above(known, kind)
            if length > known:
                found[kind] = known = length
        return found

    def longest_above(self, known: int, kind: Kind, *, alone: bool = False) -> int:
        """The longest sequence with this kind of plan, or `known` if none is longer than that. With
        `alone`, it need fit only as the one micro-batch of its step."""
        most = min(self.model.max_positions or MOST_TOKENS, MOST_TOKENS)
        fits = partial(self.fits, kind, alone=alone)
        return _largest(fits, known, most, roughly=kind in _IN_CHUNKS)

    def sequences(self, length: int) -> int:
        """How many of this length one forward takes, if it recomputes nothing."""
        return _largest(partial(self.fits, "whole", length), 0, MOST_TOKENS // length)

    def fits(self, kind: Kind, length: int, count: int = 1, *, alone: bool = False) -> bool:
        """Whether `count` sequences fit in one micro-batch. Chunks are for a single one."""
        moments = self._uses_at_each_moment(kind, length, count, alone)
        return all(sum(uses.values()) <= self._budget_bytes for uses in moments)

    def uses(self, kind: Kind, length: int) -> Uses:
        """What the budget goes to at one sequence's peak."""
        moments = self._uses_at_each_moment(kind, length, count=1, alone=False)
        return max(moments, key=lambda uses: sum(uses.values()))

    def admit(self, length: int, *, later: bool) -> tuple[Admission, float]:
        """What a run would admit for one request, and that plan's predicted time over the time of a
        forward which keeps everything."""
        requests = self._requests(1, length)
        cost, gradient_bytes, held_bytes = self._moment(requests, later)
        left_bytes = max(0, self._budget_bytes - gradient_bytes - held_bytes)
        queue = Queue([0], [requests], PrefixIndex(requests, self._packing))
        admission = admit(queue, cost, Limits(left_bytes))
        whole = map(Child, queue.trees(0, 1))
        return admission, cost.time.of(admission.plan.children) / cost.time.of(whole)

    def _uses_at_each_moment(
        self, kind: Kind, length: int, count: int, alone: bool
    ) -> Iterator[Uses]:
        requests = self._requests(count, length)
        for later in (False,) if alone else (True, False):
            cost, gradient_bytes, held_bytes = self._moment(requests, later)
            left_bytes = self._budget_bytes - gradient_bytes - held_bytes
            estimate = self._estimate(kind, requests, cost, left_bytes)
            yield _uses(estimate, gradient_bytes, held_bytes)

    def _moment(self, requests: list[Request], later: bool) -> tuple[MemoryModel, int, int]:
        """The cost model for a step's first micro-batch or a later one, and the bytes of the
        gradients and of the outputs that are there before it."""
        cost = self._cost(len(requests[0].tokens))
        if not later:
            return cost, 0, 0
        held_bytes = cost.plan_memory.item_output_bytes(requests)
        return cost.after_backward([self._key]), self.gradient_bytes, held_bytes

    def _estimate(
        self, kind: Kind, requests: list[Request], cost: MemoryModel, left_bytes: int
    ) -> Estimate:
        """That of a plan of this kind that fits beside the reserve, or else of the smallest."""
        trees = PrefixIndex(requests, self._packing).trees(requests)
        if kind not in _IN_CHUNKS:
            uncut = arrange(trees, layers=0 if kind == "whole" else cost.recomputable_layers)
            # The room that a new loss is left for a second backward refuses nothing.
            return replace(cost.estimate(uncut), retained_graph_room_bytes=0)
        if kind == "chunked":
            cost = replace(cost, offload_limit_bytes=0)
        percent = 100 + MARGIN_PERCENT
        limit_bytes = left_bytes * percent // (percent + RESERVE_PERCENT)
        return plan_leanest(trees, self._packing, cost, limit_bytes).estimate

    def _cost(self, length: int) -> MemoryModel:
        return self._profiler.memory_model(self._runner, {self._key}, length, self._budget_bytes)

    def _requests(self, count: int, length: int) -> list[Request]:
        tokens = np.zeros(length, np.int64)
        spec = OutputSpec(length, tokens)
        return [Request(item, (), tokens, spec, *self._key) for item in range(count)]


def _largest(fits: Callable[[int], bool], known: int, most: int, roughly: bool = False) -> int:
    """The largest size up to `most` that fits, if it is above `known`, and otherwise `known`."""
    if roughly and not fits(min(most, known + 1 + known // _STEPS_PER_DOUBLING)):
        return known
    while known < most:
        doubled = min(max(1, 2 * known), most)
        if not fits(doubled):
            break
        known = doubled
    step = max(1, known // _STEPS_PER_DOUBLING) if roughly else 1
    sizes = range(known, min(2 * known, most), step)[1:]
    return known + step * bisect_left(sizes, True, key=lambda size: not fits(size))


def _uses(estimate: Estimate, gradient_bytes: int, held_bytes: int) -> Uses:
    outputs = estimate.output_bytes + estimate.output_gradient_bytes + estimate.loss_bytes
    gradients = min(estimate.gradient_bytes, max(0, estimate.peak_bytes - outputs))
    reserve = estimate.peak_bytes * RESERVE_PERCENT // 100
    return {
        "activation_bytes": estimate.peak_bytes - outputs - gradients,
        "gradient_bytes": gradients + gradient_bytes,
        "output_bytes": outputs + held_bytes,
        "margin_bytes": estimate.required_bytes - estimate.peak_bytes + reserve,
    }
